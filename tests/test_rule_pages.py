"""The examples of `--explain` and of docs/rules.md, and that page's table, match the linter."""

import re

import pytest

from tests.cases.loader import load_all_cases
from tests.cli.project import REPOSITORY
from tests.fork_server import run_pytest
from tests.run_reports.helpers import APP, generate_report

PAGE = (REPOSITORY / "docs" / "rules.md").read_text(encoding="utf-8")
RULE_TABLE = re.findall(r"^\| (ENV\d+) \| `(.+?)` \|.*\| (on|off) \|$", PAGE, re.M)


def list_examples(markdown):
    return re.findall(r"^```python\n(.*?)^```$", markdown, re.M | re.S)


@pytest.mark.parametrize("code", [code for code, *_ in RULE_TABLE])
def test_the_explained_example_is_reported_and_its_remedy_is_not(project, code):
    project.configure('extend-select = ["ENV302", "ENV902"]')
    example, remedy = list_examples(project.run("--explain", code).out)
    for source, expected_codes in [(example, [code]), (remedy, [])]:
        project.write("conftest.py" if code == "ENV302" else "test_a.py", source)
        if code == "ENV401":
            project.write("app.py", APP)
            generate_report(project.root)
        assert project.run(*["--from=leaks.json"] * (code == "ENV401")).codes == expected_codes


def test_each_example_of_the_page_passes_and_gets_the_findings_it_shows(project):
    project.configure('extend-select = ["ENV302"]')
    examples = list_examples(PAGE)
    assert examples
    for example in examples:
        lines = enumerate(example.splitlines(), 1)
        marks = [f"test_a.py:{number} {line[-6:]}" for number, line in lines if "  # ENV" in line]
        project.write("test_a.py", example)
        assert project.run("--no-cache").locations == marks, example
        status, output = run_pytest(["-q"], project.root)
        assert status == 0, output


def test_the_code_the_page_and_the_cases_have_the_same_rules(project):
    rules = project.list_rules()
    assert [
        (code, rule["name"], "on" if rule["defaultConfiguration"]["enabled"] else "off")
        for code, rule in rules.items()
    ] == RULE_TABLE
    headings = " ".join(re.findall(r"^### .*", PAGE, re.M))
    assert re.findall(r"ENV\d+", headings) == list(rules)
    marks = [
        codes for case in load_all_cases() for codes in case.required.values() if len(codes) == 1
    ]
    # These two have tests/run_reports/ and tests/cli/test_unused_noqa.py.
    assert set().union(*marks) == set(rules) - {"ENV401", "ENV902"}
