"""Check the specifications of guards and writers against the real packages."""

import ast
import json
import os
import subprocess
import sys

import pytest

from tests.cases.loader import CASES_DIRECTORY, load_cases

CASES = load_cases(CASES_DIRECTORY.parent / "analysis" / "library_cases.md")


def find_marked_tests(case):
    """Return the names of the test functions in `case` that contain a marked line."""
    return {
        node.name
        for (file_name, line) in case.required
        for node in ast.walk(ast.parse(case.files[file_name]))
        if isinstance(node, ast.FunctionDef) and node.lineno <= line <= node.end_lineno
    }


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_exactly_the_marked_tests_leak(case, tmp_path):
    report_path = tmp_path / "report.json"
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(tmp_path),
        "PYTHONPATH": str(CASES_DIRECTORY.parent / "fixes"),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [sys.executable, "-m", "pytest", "-q", "-p", "leak_oracle", "--oracle-reset"]
    process = subprocess.run(
        [*command, "--oracle-out", report_path],
        cwd=case.write(tmp_path / "project"),
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert process.returncode == 0, process.stdout
    leaks = json.loads(report_path.read_text())["leaks"]
    leaking_tests = {leak["owner"].rpartition("::")[2] for leak in leaks if leak["kind"] == "test"}
    assert leaking_tests == find_marked_tests(case)
