"""The fix of a helper's leak goes into the files that call it."""

import pytest

import envlint
from tests.cli.project import CALLER, HELPER

GUARDED = """\
import os
from unittest import mock

from support import log_in


@mock.patch.dict(os.environ)
def test_it():
    log_in()
"""
CALLERS = ["tests/test_a.py", "tests/test_b.py"]


def write_suite(project):
    for name in CALLERS:
        project.write(name, CALLER)
    return project.write("tests/support.py", HELPER)


def test_each_caller_is_guarded_and_keeps_its_bytes(project):
    def on_windows(text):
        return text.replace("\n", "\r\n").encode("utf-8-sig")

    write_suite(project)
    windows = project.write("tests/test_c.py", on_windows(CALLER))
    assert project.run("--diff").status == 1
    assert project.read("tests/test_a.py") == CALLER
    assert project.run("--fix") == (0, b"", "Found 1 finding (1 fixed in 3 files, 0 remaining).\n")
    assert [project.read(name) for name in CALLERS] == [GUARDED, GUARDED]
    assert windows.read_bytes() == on_windows(GUARDED)
    assert project.read("tests/support.py") == HELPER


def test_no_file_outside_the_given_paths_is_edited(project):
    write_suite(project)
    result = project.run("--fix", "tests/support.py", "tests/test_a.py")
    assert result.status == 1
    assert "the fix edits other files that call this function" in result.out
    assert [project.read(name) for name in CALLERS] == [CALLER, CALLER]


def test_a_baselined_leak_stays(project):
    write_suite(project)
    assert project.run("--baseline=known.json", "--update-baseline").status == 0
    assert project.run("--baseline=known.json", "--fix").status == 0
    assert [project.read(name) for name in CALLERS] == [CALLER, CALLER]


def test_a_caller_that_cannot_be_written_is_reported(project):
    write_suite(project)
    (project.root / "tests/test_b.py").chmod(0o444)
    result = project.run("--fix")
    assert (result.status, result.files) == (2, ["tests/support.py"])
    assert "tests/test_b.py: not fixed" in result.err
    assert project.read("tests/test_b.py") == CALLER


def test_the_api_names_the_files_and_edits_none(project):
    helper = write_suite(project)
    [finding] = envlint.check_source(HELPER, helper)
    assert finding.fix is None
    paths = tuple(str(project.root / name) for name in CALLERS)
    assert finding.spanning_fix == envlint.SpanningFix(paths, safe=True)
    assert envlint.fix_source(HELPER, helper) == (HELPER, 0, [finding])


FAULTY_GUARDS = """\
import os
from contextlib import contextmanager


@contextmanager
def preserve_environ():
    saved = dict(os.environ)
    try:
        yield
    finally:
        os.environ.update(saved)


@contextmanager
def preserve_directory():
    start = os.getcwd()
    yield
    os.chdir(start)
"""
GUARD_USER = """\
import os

from support import preserve_directory, preserve_environ


def test_variable():
    with preserve_environ():
        os.environ["{name}"] = "1"
        assert os.sep


def test_directory():
    with preserve_directory():
        os.chdir(os.sep)
        assert os.sep
"""


def write_guard_users(project):
    project.write("tests/support.py", FAULTY_GUARDS)
    texts = [GUARD_USER.format(name=name) for name in ("APP_A", "APP_B")]
    for path, text in zip(CALLERS, texts, strict=True):
        project.write(path, text)
    return texts


def test_a_faulty_guard_is_repaired_and_its_users_are_unchanged(project):
    texts = write_guard_users(project)
    assert project.run("--fix") == (0, b"", "Found 4 findings (4 fixed in 1 file, 0 remaining).\n")
    assert [project.read(path) for path in CALLERS] == texts
    assert project.read("tests/support.py") == FAULTY_GUARDS.replace(
        "        os.environ.update", "        os.environ.clear()\n        os.environ.update"
    ).replace("    yield\n    os.chdir", "    try:\n        yield\n    finally:\n        os.chdir")


def test_a_faulty_guard_outside_the_given_paths_leaves_the_fix_to_its_users(project):
    write_guard_users(project)
    assert project.run("--fix", *CALLERS).status == 0
    assert project.read("tests/support.py") == FAULTY_GUARDS
    assert all("monkeypatch.setenv" in project.read(path) for path in CALLERS)


@pytest.mark.parametrize(
    "other_user",
    [
        GUARD_USER.format(name="APP_C"),
        GUARD_USER.format(name="APP_C").replace('"1"', '"1"  # noqa: ENV202'),
        "import app\nfrom support import preserve_environ\n\n\n"
        "def test_start():\n    with preserve_environ():\n        app.start()\n",
    ],
    ids=["reported", "suppressed", "code under test"],
)
def test_a_guard_is_not_completed_if_a_test_depends_on_what_it_misses(project, other_user):
    write_guard_users(project)
    project.write("app.py", 'import os\n\n\ndef start():\n    os.environ["APP_C"] = "1"\n')
    project.write("tests/test_c.py", other_user)
    project.write("tests/test_d.py", 'import os\n\n\ndef test_it():\n    os.environ["APP_C"]\n')
    project.run("--fix")
    assert "clear" not in project.read("tests/support.py")
    assert "monkeypatch.setenv" in project.read("tests/test_a.py")


@pytest.mark.parametrize(
    ("support", "test"),
    [
        (
            "import os\ndef run(action):\n    start = os.getcwd()\n    os.chdir(os.sep)\n"
            "    action()\n    os.chdir(start)\n",
            "def test_{}():\n    support.run(support.action)\n",
        ),
        (
            "import os\nimport unittest\nclass Base(unittest.TestCase):\n    def setUp(self):\n"
            "        os.environ['APP_MODE'] = 'fast'\n",
            "class Test{}(support.Base):\n    def test_mode(self):\n        pass\n",
        ),
    ],
    ids=["helper", "base class"],
)
def test_function_with_too_many_callers_gets_an_unsafe_fix(project, support, test):
    project.write("tests/support.py", support)
    for number in range(51):
        project.write(f"tests/test_{number}.py", "import support\n" + test.format(number))
    assert "too many tests call this function" in project.run("--fix").out
    assert project.read("tests/support.py") == support
    assert project.run("--fix", "--unsafe-fixes").status == 0
    assert project.run().status == 0
