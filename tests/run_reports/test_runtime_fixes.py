"""`--from REPORT --fix` on each case, verified by a plugin that shares no code with envlint."""

from pathlib import Path

import pytest

from tests.cases.loader import load_cases
from tests.fixes.helpers import collect_ruff_violations, run_tests
from tests.run_reports.helpers import generate_report

CASES = [case for path in sorted(Path(__file__).parent.glob("*.md")) for case in load_cases(path)]


@pytest.mark.parametrize("case", CASES, ids=[case.name for case in CASES])
def test_leaks_are_fixed_and_no_outcome_changes(project, case):
    directory = case.write(project.root)
    before, violations = run_tests(directory), collect_ruff_violations(directory)
    assert before.leaked
    generate_report(directory)
    check_result = project.run("--from=leaks.json")
    assert "ENV401" in check_result.codes
    if case.required:
        marks = [f"{name}:{line} {min(codes)}" for (name, line), codes in case.required.items()]
        assert check_result.locations == sorted(marks)

    fix_result = project.run("--from=leaks.json", "--fix", "--output-format=full")
    after = run_tests(directory)
    changed = [name for name, text in case.files.items() if project.read(name) != text]
    assert all("test" in name for name in changed)
    assert after.outcomes == before.outcomes
    assert collect_ruff_violations(directory) <= violations
    if case.runs == "dependent" or case.fix == "withheld":
        assert fix_result.status == 1 and after.leaked and after.leaked <= before.leaked
        assert case.fix != "withheld" or not changed
    else:
        assert (fix_result.status, after.leaked) == (0, set()), fix_result.out
    text = "".join(map(project.read, case.files)) + fix_result.out
    for verb, fragment in case.after:
        assert (fragment in text) == (verb == "has"), text
