"""Names ignore case on Windows, and only there. Both ways are tried on every system."""

import json

import pytest

from tests.cli.project import LEAK


@pytest.fixture(params=[True, False], ids=["any case", "exact case"])
def ignores_case(request, monkeypatch):
    monkeypatch.setattr("envlint._base.variables.IGNORE_CASE", request.param)
    return request.param


def collect_findings(project, *arguments):
    rows = json.loads(project.run("--output-format=json", *arguments).out)
    return [(row["location"]["row"], row["code"], row["variable"]) for row in rows]


@pytest.mark.parametrize(
    "body",
    [
        'monkeypatch.setenv("PROXY", "0")\n    os.environ["proxy"] = "1"',
        'old = os.environ["Proxy"]\n    os.environ["proxy"] = "1"\n    os.environ["PROXY"] = old',
    ],
)
def test_a_restore_under_another_spelling(project, ignores_case, body):
    project.write("test_a.py", f"import os\ndef test_a(monkeypatch):\n    {body}\n")
    assert ((4, "ENV101", "proxy") in collect_findings(project)) != ignores_case
    assert (project.run().status == 0) == ignores_case


def test_findings_and_the_baseline_keep_each_line_s_spelling(project, ignores_case):
    writes = '    os.environ["proxy"] = "1"\n    os.environ["PROXY"] = "1"\n'
    project.write("test_a.py", f"import os\ndef test_a():\n{writes}")
    assert collect_findings(project) == [(3, "ENV101", "proxy"), (4, "ENV101", "PROXY")]
    project.run("--update-baseline")
    rows = json.loads(project.read("envlint-baseline.json"))["files"]["test_a.py"]
    assert [row["variable"] for row in rows] == ["PROXY", "proxy"]
    assert project.run("--fix", "--no-baseline").status == 0


def test_allow(project, ignores_case):
    project.configure('allow = ["api_*"]')
    project.write("test_a.py", LEAK)
    assert project.run().codes == ([] if ignores_case else ["ENV101"])


def test_a_baseline_entry_under_another_spelling(project, ignores_case):
    project.write("test_a.py", LEAK)
    project.run("--update-baseline")
    project.write("test_a.py", LEAK.replace("API_KEY", "api_key"))
    statuses = project.run().status, project.run("--prune-baseline").status
    assert statuses == ((0, 0) if ignores_case else (1, 1))


def test_a_later_test_that_needs_the_leak_under_another_spelling(project, ignores_case):
    project.write("test_a.py", LEAK)
    project.write("test_b.py", 'import os\ndef test_b():\n    assert os.environ["api_key"]\n')
    project.run("--fix")
    assert (project.read("test_a.py") == LEAK) == ignores_case
