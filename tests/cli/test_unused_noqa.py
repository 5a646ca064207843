"""ENV902."""

import json

import pytest

from tests.cli.project import CALLER, CONFTEST_DEFAULT, FIXED, HELPER, LEAK

WRITE = 'os.environ["API_KEY"] = "test-key"'


@pytest.fixture(autouse=True)
def select_env902(project):
    project.configure('extend-select = ["ENV902"]')


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("x = 1  # noqa: ENV101\n", "x = 1\n"),
        ("x = 1  # NOQA:ENV1", "x = 1"),
        ("x = 1  # noqa: ENV110, ENV901,\n", "x = 1\n"),
        ("x = 1  # noqa: E501, ENV101\n", "x = 1  # noqa: E501\n"),
        ("x = 1  # noqa: ENV101, E501\n", "x = 1  # noqa: E501\n"),
        ("x = 1  # noqa:E1,ENV101,ENV401 ENV102  why \n", "x = 1  # noqa:E1,ENV401  why \n"),
        ("x = 1  # noqa: ENV101 - on purpose\n", "x = 1  # - on purpose\n"),
        ("x = 1  # noqa: ENV101  # type: ignore\n", "x = 1  # type: ignore\n"),
        ("x = 1  # type: ignore # noqa: ENV101\n", "x = 1  # type: ignore\n"),
        ("x = [\n    # noqa: ENV101\n    1,  # noqa: ENV102\n]\n", "x = [\n    1,\n]\n"),
        ("# ruff: noqa: ENV101\nx = 1\n", "x = 1\n"),
        ("# flake8: noqa: ENV101, E501\nx = 1\n", "# flake8: noqa: E501\nx = 1\n"),
        ("\ufeffx = 'é𝒳'\t# noqa: ENV101\r\ny = 2 \r\n", "\ufeffx = 'é𝒳'\r\ny = 2 \r\n"),
    ],
)
def test_the_fix_removes_only_what_is_unused(project, before, after):
    project.write("test_a.py", before)
    assert set(project.run().codes) == {"ENV902"}
    assert (project.run("--fix").status, project.read("test_a.py")) == (0, after)


@pytest.mark.parametrize(
    "source",
    [
        LEAK.replace(WRITE, f"{WRITE}  # noqa: ENV101"),
        LEAK.replace(WRITE, f"{WRITE}  # noqa: ENV1"),
        LEAK.replace(WRITE, f'{WRITE}; os.chdir("/")  # noqa: ENV101, ENV102'),
        LEAK.replace('"test-key"', '(\n        "test-key"\n    )  # noqa: ENV101'),
        "# ruff: noqa: ENV101\n" + LEAK,
        FIXED + "x = 1  # noqa\ny = 1  # noqa: E501\nz = '# noqa: ENV101'\n",
        FIXED.replace("):", "):  # noqa: ENV401"),
        "x = 1  # noqa: ENV101, ENV902\n",
        "def test_a(:  # noqa: ENV101\n",
        LEAK.replace("():", "(:  # noqa: ENV901, ENV101"),
    ],
)
@pytest.mark.parametrize("arguments", [[], ["--select=ENV902"]])
def test_possibly_used_noqa_is_kept(project, source, arguments):
    project.write("test_a.py", source)
    assert project.run("--fix", *arguments).codes == []
    assert project.read("test_a.py") == source


def test_a_rule_that_is_off_still_uses_its_noqa(project):
    project.write("conftest.py", CONFTEST_DEFAULT.replace('"1"', '"1"  # noqa: ENV302'))
    assert project.run().codes == []


def test_a_noqa_in_a_helper_is_unused_once_its_callers_restore(project):
    project.write("tests/support.py", HELPER.replace('"1"', '"1"  # noqa: ENV101'))
    project.write("tests/test_a.py", CALLER)
    assert project.run().codes == []
    guarded = CALLER.replace("():\n", '(monkeypatch):\n    monkeypatch.setenv("TOKEN", "")\n')
    project.write("tests/test_a.py", guarded)
    assert project.run().locations == ["tests/support.py:5 ENV902"]


def test_a_wrong_code_gives_two_findings_and_both_are_fixed(project):
    project.write("test_a.py", LEAK.replace(WRITE, f"{WRITE}  # noqa: ENV102"))
    rows = json.loads(project.run("--output-format=json").out)
    assert [(row["code"], row["scope"], row["location"]["column"]) for row in rows] == [
        ("ENV101", "test_key", 5),
        ("ENV902", "test_key", 41),
    ]
    assert "2 fixed" in project.run("--fix").err
    assert project.read("test_a.py") == FIXED


def test_env902_is_off_unless_selected_by_full_code(project):
    project.configure("")
    project.write("test_a.py", "x = 1  # noqa: ENV101\n")
    assert project.run("--select=ENV").codes == project.run_flake8("--select=ENV").codes == []
    assert project.run_flake8("--extend-select=ENV902").locations == ["test_a.py:1 ENV902"]
    assert project.run_flake8("--extend-select=ENV902", "--disable-noqa").codes == []


def test_baselined_env902_is_not_fixed(project):
    project.write("test_a.py", "x = 1  # noqa: ENV101\n")
    project.run("--update-baseline")
    project.write("test_a.py", "x = 1  # noqa: ENV101\ny = 1  # noqa: ENV101\n")
    assert project.run("--fix").status == 0
    assert project.read("test_a.py") == "x = 1  # noqa: ENV101\ny = 1\n"


def test_a_noqa_stays_while_a_caller_cannot_be_read(project):
    project.write("tests/support.py", HELPER.replace('"1"', '"1"  # noqa: ENV101'))
    guarded = CALLER.replace("():\n", '(monkeypatch):\n    monkeypatch.setenv("TOKEN", "")\n')
    project.write("tests/test_a.py", guarded)
    project.write("tests/test_b.py", CALLER + "    x = = 1\n")
    assert "ENV902" not in project.run().codes
