"""Load the executable Markdown cases in this directory. README.md describes their format."""

import re
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from envlint._checker import Checker
from envlint._settings.load import load_settings

CASES_DIRECTORY = Path(__file__).parent
_MARK = re.compile(r"\s+# (ENV\d{3}(?:\|ENV\d{3})*)(\??)$")
_BLOCK = re.compile(r"^```\w+ (\S+)\n(.*?)^```$", re.M | re.S)
_FIELDS = {"fix": {"safe", "unsafe", "withheld"}, "runs": {"leaky", "clean", "dependent"}}


@dataclass
class Case:
    name: str
    fix: str = "any"
    runs: str = "as_marked"
    after: list = field(default_factory=list)
    """`("has" or "lacks", text)` assertions about the fixed code."""
    files: dict = field(default_factory=dict)
    allowed: dict = field(default_factory=dict)
    """The codes that may be reported at each (file, line)."""
    required: dict = field(default_factory=dict)
    """The part of `allowed` that must be reported."""

    @property
    def topic(self):
        return self.name.partition("/")[0]

    def write(self, directory):
        for name, text in {"pyproject.toml": "[tool.pytest.ini_options]\n", **self.files}.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text(text, encoding="utf-8")
        return directory

    def collect_findings(self, directory, check):
        """Return the findings of `check(source, path)` in `directory`, by `(file, line)`."""
        return {
            (name, finding.line): finding
            for name, source in self.files.items()
            if name.endswith(".py")
            for finding in check(source, directory / name)
        }

    def list_mismatches(self, findings):
        """Describe each difference between `findings` and the case's marked lines."""
        missed = [
            f"missed {'|'.join(sorted(codes))} at {name}:{line}"
            for (name, line), codes in self.required.items()
            if (name, line) not in findings
        ]
        return missed + [
            f"unexpected {finding.code} at {name}:{line}"
            for (name, line), finding in findings.items()
            if finding.code not in self.allowed.get((name, line), ())
        ]


def check_without_fixes(source, path, *, shortcuts=True):
    """Like `envlint.check_source`, which always plans fixes and always takes the shortcuts."""
    checker = Checker(load_settings(str(path.parent)), shortcuts=shortcuts)
    return checker.check(str(path), source).findings


def load_cases(path):
    sections = re.split(r"^## ", path.read_text(encoding="utf-8"), flags=re.M)[1:]
    return [_parse_case(path.stem, section) for section in sections]


@cache
def load_all_cases():
    return [
        case
        for path in sorted(CASES_DIRECTORY.glob("*.md"))
        if path.stem != "README"
        for case in load_cases(path)
    ]


def _parse_case(topic, section):
    fields = dict(re.findall(r"^(fix|runs): (\w+)$", section, re.M))
    case = Case(
        f"{topic}/{section.splitlines()[0]}",
        after=re.findall(r"^after (has|lacks): `(.+)`$", section, re.M),
        **fields,
    )
    for name, value in fields.items():
        if value not in _FIELDS[name]:
            raise ValueError(f"{case.name}: `{name}: {value}` means nothing")
    for name, text in _BLOCK.findall(section):
        lines = text.splitlines()
        for number, line in enumerate(lines, 1):
            if mark := _MARK.search(line):
                case.allowed[name, number] = set(mark[1].split("|"))
                if not mark[2]:
                    case.required[name, number] = case.allowed[name, number]
        case.files[name] = "".join(_MARK.sub("", line) + "\n" for line in lines)
    return case
