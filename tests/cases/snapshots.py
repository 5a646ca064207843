"""Render the findings and fixes of each case as a Markdown snapshot.

`python -m tests.cases.snapshots [TOPIC...]` rewrites the files in `tests/snapshots/`.
"""

import difflib
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from functools import cache
from pathlib import Path
from typing import NamedTuple

import envlint
from tests.cases.loader import load_all_cases
from tests.cli.project import CliProject

SNAPSHOTS_DIRECTORY = Path(__file__).parent.parent / "snapshots"


def list_python_files(case):
    """Return the Python file names of `case` in the command's order: `conftest.py` files first."""
    names = sorted(name for name in case.files if name.endswith(".py"))
    return sorted(names, key=lambda name: Path(name).name != "conftest.py")


def describe_findings(findings, directory):
    """Return the snapshot's lines for `findings`, a list of `(file name, finding)` pairs."""
    lines = []
    for name, finding in findings:
        lines.append(f"- `{name}:{finding.line}:{finding.column}` {finding.code} {finding.message}")
        if finding.fix:
            lines.append(f"  - {'safe' if finding.fix.safe else 'unsafe'}: {finding.fix.title}")
        if fix := finding.spanning_fix:
            names = ", ".join(Path(path).relative_to(directory).as_posix() for path in fix.paths)
            lines.append(f"  - {'safe' if fix.safe else 'unsafe'}: edits {names}")
        if finding.no_fix and not (fix and fix.safe):
            lines.append(f"  - no safe fix: {finding.no_fix}")
    return lines or ["No findings."]


class FixedCase(NamedTuple):
    sources: dict
    """The text of each Python file, by name."""
    remaining: list


def fix_to_fixpoint(case, directory, *, unsafe):
    """Fix the files of `case` in `directory` until none changes, and return a `FixedCase`.

    This uses the API, except for multi-file fixes, which only the command applies.
    """

    def read_sources():
        return {
            name: (directory / name).read_text(encoding="utf-8") for name in list_python_files(case)
        }

    while True:
        before, remaining = read_sources(), []
        for name, text in before.items():
            result = envlint.fix_source(text, directory / name, unsafe=unsafe)
            (directory / name).write_text(result.source, encoding="utf-8")
            remaining += result.remaining
        if read_sources() == before and any(finding.spanning_fix for finding in remaining):
            options = ["--no-cache", "--jobs=1", "--exit-zero", *["--unsafe-fixes"] * unsafe]
            with chdir(directory):
                assert CliProject(directory).run("--fix", *options).status == 0
        # `fix_source` reaches the fixpoint of its own file, so a single file needs one round.
        if (after := read_sources()) == before or (len(after) == 1 and not remaining):
            return FixedCase(after, remaining)


def describe_changes(heading, before, after):
    lines = []
    for name, text in after.items():
        diff = difflib.unified_diff(before[name].splitlines(), text.splitlines(), n=2, lineterm="")
        if hunks := list(diff)[2:]:
            lines += [f"--- {name}", *(line.rstrip(" ") for line in hunks)]
    return ["", heading, "", "```diff", *lines, "```"] if lines else []


class CaseResult(NamedTuple):
    snapshot: str
    findings: dict
    """The findings of the original, by `(file, line)`."""
    safely_fixed: FixedCase
    fully_fixed: FixedCase
    """The case after `--fix` and then `--unsafe-fixes`."""


def check_and_fix(case, directory):
    case.write(directory)
    sources = {name: case.files[name] for name in list_python_files(case)}
    findings = [
        (name, finding)
        for name, source in sources.items()
        for finding in envlint.check_source(source, directory / name)
    ]
    lines = describe_findings(findings, directory)
    safely_fixed = fully_fixed = (
        fix_to_fixpoint(case, directory, unsafe=False) if findings else FixedCase(sources, [])
    )
    if safely_fixed.remaining:
        fully_fixed = fix_to_fixpoint(case, directory, unsafe=True)
    lines += describe_changes("`--fix`:", case.files, safely_fixed.sources)
    lines += describe_changes("Then `--unsafe-fixes`:", safely_fixed.sources, fully_fixed.sources)
    by_location = {(name, finding.line): finding for name, finding in findings}
    return CaseResult("\n".join(lines), by_location, safely_fixed, fully_fixed)


@cache
def load_snapshots(topic):
    sections = re.split(
        r"^## ", (SNAPSHOTS_DIRECTORY / f"{topic}.md").read_text(encoding="utf-8"), flags=re.M
    )
    parts = (section.partition("\n") for section in sections[1:])
    return {f"{topic}/{name}": body.strip() for name, _, body in parts}


def _describe_in_temporary_directory(case):
    with tempfile.TemporaryDirectory() as directory:
        return check_and_fix(case, Path(directory).resolve()).snapshot


def update_snapshots(topics):
    cases = [case for case in load_all_cases() if not topics or case.topic in topics]
    pages = {case.topic: [f"# Snapshots of `tests/cases/{case.topic}.md`"] for case in cases}
    with ProcessPoolExecutor() as pool:
        descriptions = pool.map(_describe_in_temporary_directory, cases, chunksize=8)
        for case, description in zip(cases, descriptions, strict=True):
            pages[case.topic] += [f"## {case.name.partition('/')[2]}", description]
    for topic, parts in pages.items():
        (SNAPSHOTS_DIRECTORY / f"{topic}.md").write_text(
            "\n\n".join(parts) + "\n", encoding="utf-8"
        )


if __name__ == "__main__":
    update_snapshots(sys.argv[1:])
