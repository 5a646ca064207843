import json

import pytest

from tests.cli.project import AT_IMPORT, CLEAN, ENVLINT, FIXED, GUARD, LEAK

STDIN_ARGUMENTS = ("--stdin-filename", "tests/test_a.py", "-")


def test_stdin_replaces_the_named_file(project):
    project.write("tests/test_a.py", CLEAN)
    result = project.spawn(*ENVLINT, *STDIN_ARGUMENTS, stdin=LEAK)
    assert (result.status, result.locations) == (1, ["tests/test_a.py:5 ENV101"])
    assert project.run("--fix", *STDIN_ARGUMENTS, stdin=LEAK)[:2] == (0, FIXED.encode())
    assert project.read("tests/test_a.py") == CLEAN
    assert not (project.root / ".envlint_cache").exists()


def test_the_paths_conftest_and_settings_apply(project):
    project.write("tests/conftest.py", GUARD)
    project.write("allowing/pyproject.toml", '[tool.envlint]\nallow = ["API_KEY"]')
    for name, status in (
        ("tests/new/test_a.py", 0),
        ("allowing/test_a.py", 0),
        ("new/test_a.py", 1),
    ):
        assert project.run("--stdin-filename", name, stdin=LEAK).status == status


def test_source_without_a_name_is_a_test_module(project):
    project.write("pytest.ini", "[pytest]\npython_files = check_*.py")
    assert project.run("-", stdin=LEAK).locations == ["-:5 ENV101"]


@pytest.mark.parametrize(
    ("table", "name", "source", "status"),
    [
        ("", "test_a.py", CLEAN.encode(), 0),
        ("", "test_a.py", b"", 0),
        ("", "test_a.py", AT_IMPORT.encode(), 1),
        ("", "test_a.py", LEAK.replace("():", "(").encode(), 1),
        ("", "test_a.py", LEAK.encode("utf-16"), 1),
        ("", "test_a.py", LEAK.encode() + b"# \xff\n", 1),
        ("", "app.py", LEAK.encode(), 0),
        ('extend-exclude = ["test_a.py"]', "test_a.py", LEAK.encode(), 0),
        ("unknown = 1", "test_a.py", LEAK.encode(), 2),
        ('baseline = "absent.json"', "test_a.py", LEAK.encode(), 2),
    ],
    ids=range(10),
)
def test_fix_always_echoes_the_whole_source(project, table, name, source, status):
    project.configure(table)
    result = project.run("--fix", "--force-exclude", "--stdin-filename", name, "-", stdin=source)
    assert (result.status, result.raw) == (status, source)
    assert (f"{name}:" in result.err) == (status == 1)


@pytest.mark.parametrize(
    "arguments",
    [["-", "--fixx"], ["--stdin-filename="], ["--stdin-filename"], ["-", "test_a.py"]],
)
def test_usage_error_with_fix_echoes_the_source(project, arguments):
    assert project.run("--fix", *arguments, stdin=LEAK)[:2] == (2, LEAK.encode())
    assert project.run(*arguments, stdin=LEAK)[:2] == (2, b"")
    assert project.run("--fix", "--diff", *arguments, stdin=LEAK)[:2] == (2, b"")


def test_with_fix_stderr_is_one_json_document(project):
    result = project.run("--fix", "--output-format=json", *STDIN_ARGUMENTS, stdin=AT_IMPORT)
    assert [row["code"] for row in json.loads(result.err)] == ["ENV301"]


def test_diff(project):
    result = project.run("--diff", *STDIN_ARGUMENTS, stdin=LEAK)
    assert result.status == 1
    assert "\n+def test_key(monkeypatch):\n" in result.out
