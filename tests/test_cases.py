"""Each case has exactly its marked findings, matches its snapshot, and passes once it is fixed."""

import ast
import os
import re
from dataclasses import replace
from functools import cached_property, partial

import pytest

from tests.cases import snapshots
from tests.cases.loader import CASES_DIRECTORY, check_without_fixes, load_all_cases, load_cases
from tests.fixes.helpers import collect_ruff_violations, run_tests

CASES = load_all_cases()
CHECK_ONLY_CASES = [
    case
    for path in sorted((CASES_DIRECTORY.parent / "analysis").glob("*_cases.md"))
    for case in load_cases(path)
]
FIX_FIELDS = ("fix", "no_fix", "spanning_fix", "unsafe_kind", "unsafe_location")


@pytest.fixture(autouse=True)
def raise_internal_errors(monkeypatch):
    monkeypatch.setenv("ENVLINT_DEBUG", "1")


class CaseVersion:
    """A case with its Python files replaced by `sources`, and lazily computed runs of it."""

    def __init__(self, case, sources, directory):
        self._case, self._directory = replace(case, files=case.files | sources), directory
        self.text = "".join(self._case.files.values())

    @cached_property
    def directory(self):
        return self._case.write(self._directory)

    @cached_property
    def plain_run(self):
        return run_tests(self.directory)

    @cached_property
    def defined_test_ids(self):
        """The node IDs that pytest's defaults give, if no test is parametrized or inherited."""

        def iter_test_ids(prefix, body):
            for node in body:
                if isinstance(node, ast.ClassDef):
                    yield from iter_test_ids(f"{prefix}::{node.name}", node.body)
                elif getattr(node, "name", "").startswith("test"):
                    yield f"{prefix}::{node.name}"

        return {
            test_id
            for name, text in self._case.files.items()
            if name.endswith(".py")
            for test_id in iter_test_ids(name, ast.parse(text).body)
        }

    @cached_property
    def leaked(self):
        """The keys leaked in a plain run, or in a run with every written variable preset."""
        preset = self.plain_run.written - set(os.environ)
        return self.plain_run.leaked | (
            run_tests(self.directory, preset).leaked if preset else set()
        )


def assert_no_regression(case, original, fixed, remaining, *, may_fail):
    assert fixed.text.count("assert") >= original.text.count("assert")
    # A fix may delete a comment only if the case lists it under `after lacks`.
    comments = set(re.findall(r"(?<= )# .*", original.text))
    lost = {comment for comment in comments if comment not in fixed.text}
    assert lost <= {text for verb, text in case.after if verb == "lacks"}
    if violations := collect_ruff_violations(fixed.directory):
        assert violations <= collect_ruff_violations(original.directory)

    outcomes = fixed.plain_run.outcomes
    if outcomes.keys() != original.defined_test_ids:  # Most cases need no run of the original.
        assert outcomes.keys() == original.plain_run.outcomes.keys()
    assert set(outcomes.values()) == {"passed"} or may_fail
    is_meant_to_stay = case.runs == "dependent" and "# noqa" in fixed.text
    if not remaining and case.runs != "leaky" and not is_meant_to_stay:
        assert fixed.leaked == set()
    elif fixed.leaked:
        assert fixed.leaked <= original.leaked


def assert_exactly_the_marked_findings(case, findings, exhaustive_findings):
    assert case.list_mismatches(findings) == []
    ignored_fields = dict.fromkeys(FIX_FIELDS)
    if "/stub-from-" in case.name:  # Shortcuts skip the calling test, so `calls` is empty.
        ignored_fields["calls"] = ()
    findings, exhaustive_findings = (
        {location: finding._replace(**ignored_fields) for location, finding in by_location.items()}
        for by_location in (findings, exhaustive_findings)
    )
    assert exhaustive_findings == findings


def collect_exhaustive_findings(case, directory):
    return case.collect_findings(directory, partial(check_without_fixes, shortcuts=False))


@pytest.mark.parametrize("case", CHECK_ONLY_CASES, ids=lambda case: case.name)
def test_exactly_the_marked_lines_are_reported_with_and_without_shortcuts(case, tmp_path):
    directory = case.write(tmp_path.resolve())
    findings = case.collect_findings(directory, check_without_fixes)
    assert_exactly_the_marked_findings(case, findings, collect_exhaustive_findings(case, directory))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case_has_its_findings_and_snapshot_and_passes_without_leaks_once_fixed(case, tmp_path):
    directory = case.write(tmp_path.resolve() / "case")
    exhaustive_findings = collect_exhaustive_findings(case, directory)
    snapshot, findings, safely_fixed, fully_fixed = snapshots.check_and_fix(case, directory)
    assert_exactly_the_marked_findings(case, findings, exhaustive_findings)
    hint = f"if this change is intended, run `python -m tests.cases.snapshots {case.topic}`"
    assert snapshot == snapshots.load_snapshots(case.topic).get(case.name), hint
    original = CaseVersion(case, {}, tmp_path / "original")
    safe = CaseVersion(case, safely_fixed.sources, tmp_path / "safe")
    final = CaseVersion(case, fully_fixed.sources, tmp_path / "final")

    if safe.text != original.text:
        assert case.fix != "withheld"
        assert_no_regression(case, original, safe, safely_fixed.remaining, may_fail=False)
    assert not (safely_fixed.remaining and case.fix == "safe")

    remaining = fully_fixed.remaining
    if final.text != safe.text:
        assert_no_regression(case, original, final, remaining, may_fail=case.runs == "dependent")
    assert not (remaining and case.fix == "unsafe")
    assert all(finding.no_fix or finding.code == "ENV901" for finding in remaining)
    if final.text != original.text:
        for verb, text in case.after:
            assert (text in final.text) == (verb == "has"), text
