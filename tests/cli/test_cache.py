import errno
import json
import os
import sys
import time

import pytest

from envlint._workspace import scheduler
from envlint._workspace.workspace import Workspace
from tests.cli.project import (
    CALLER,
    CLEAN,
    ENVLINT,
    GUARD,
    HELPER,
    LEAK,
    SKIPPED_RESTORE,
    limit_resource,
)


@pytest.fixture(params=["fresh files", "settled files"])
def run_cached(request, project, monkeypatch):
    """A function that runs envlint with the cache and asserts that `--no-cache` agrees."""
    monkeypatch.setattr(scheduler, "_MIN_FILES_FOR_CACHE_FIRST", 0)

    def run_cached(*arguments):
        if request.param == "settled files":
            time.sleep(0.06)  # the cache distrusts very recent stat signatures
        cached = project.run(*arguments)
        assert cached == project.run("--no-cache", *arguments)
        return cached

    return run_cached


@pytest.fixture
def checked_files(monkeypatch):
    names = []
    check_file = Workspace.check_file

    def record_check(workspace, target):
        names.append(os.path.basename(target.path))
        return check_file(workspace, target)

    monkeypatch.setattr(Workspace, "check_file", record_check)
    return names


def test_cached_run_gives_the_same_output_without_libcst(project):
    project.write("tests/test_a.py", SKIPPED_RESTORE)
    project.write("tests/support.py", HELPER)
    project.write("tests/test_b.py", CALLER)
    first = project.spawn(*ENVLINT, "--output-format=json")
    second = project.spawn(sys.executable, "-Ximporttime", *ENVLINT[1:], "--output-format=json")
    assert first.out == second.out
    assert len(json.loads(first.out)) == 2
    assert "envlint._workspace.cache" in second.err
    assert " libcst" not in second.err


@pytest.mark.parametrize("name", ["full", "json", "sarif"])
def test_output_formats_share_the_cache(project, checked_files, name):
    project.write("test_a.py")
    plain = project.run()
    with_fixes = project.run("--output-format", name)
    assert "monkeypatch.setenv(" in with_fixes.out
    assert (project.run(), project.run("--output-format", name)) == (plain, with_fixes)
    assert checked_files == ["test_a.py", "test_a.py"]
    assert project.run("--no-cache", "--output-format", name) == with_fixes


def test_only_changed_files_are_checked_again(project, checked_files):
    project.write("test_a.py")
    project.write("test_b.py")
    project.run()
    checked_files.clear()
    project.write("test_a.py", SKIPPED_RESTORE)
    project.write("test_b.py")
    assert project.run().codes == ["ENV201", "ENV101"]
    assert checked_files == ["test_a.py"]


def test_edit_with_same_size_and_mtime_is_detected(project, run_cached):
    path = project.write("test_a.py", "")
    for source, codes in ((CLEAN, []), (LEAK, ["ENV101"]), (LEAK.replace("] =", "]=="), [])):
        path.write_text(source.ljust(200))
        os.utime(path, (1, 1))
        assert run_cached().codes == codes


def test_adding_changing_and_deleting_a_conftest_invalidates_the_cache(project, run_cached):
    project.write("tests/unit/test_a.py")
    assert run_cached("tests/unit").codes == ["ENV101"]
    conftest = project.write("conftest.py", GUARD)
    assert run_cached("tests/unit").codes == []
    conftest.write_text(GUARD.replace("True", "False"))
    assert run_cached("tests/unit").codes == ["ENV101"]
    conftest.write_text(GUARD)
    assert run_cached("tests/unit").codes == []
    conftest.unlink()
    assert run_cached("tests/unit").codes == ["ENV101"]


@pytest.mark.parametrize("path", [".", "tests/support.py"])
def test_adding_changing_and_deleting_a_caller_invalidates_the_cache(project, run_cached, path):
    project.write("tests/support.py", HELPER)
    project.write("tests/test_idle.py", "import support\n")
    assert run_cached(path).codes == run_cached(path).codes == []
    caller = project.write("tests/test_a.py", CALLER)
    assert run_cached(path).codes == ["ENV101"]
    caller.write_text(CLEAN)
    assert run_cached(path).codes == []
    caller.write_text(CALLER)
    assert run_cached(path).codes == ["ENV101"]
    caller.unlink()
    assert run_cached(path).codes == []


def test_a_caller_appears_in_a_new_directory_that_is_not_checked(project, run_cached):
    project.write("tests/support.py", HELPER)
    project.write("tests/__init__.py", "")
    project.write("other/deep/notes.txt", "")
    assert run_cached("tests").codes == run_cached("tests").codes == run_cached("tests").codes == []
    project.write("other/deep/new/test_a.py", CALLER.replace("support", "tests.support"))
    assert run_cached("tests").codes == run_cached("tests").codes == ["ENV101"]
    project.write("other/pyvenv.cfg", "")
    project.write("other/bin/python", "")
    assert run_cached("tests").codes == []


def test_conftest_edit_with_same_size_and_mtime_is_detected(project, run_cached):
    project.write("tests/test_a.py")
    for autouse, codes in (("True ", []), ("False", ["ENV101"]), ("True ", [])):
        os.utime(project.write("conftest.py", GUARD.replace("True", autouse)), (1, 1))
        assert run_cached("tests").codes == run_cached("tests").codes == codes


def test_cache_is_invalidated_when_a_package_becomes_code_under_test(project, run_cached):
    project.write("pyproject.toml", '[tool.pytest.ini_options]\ntestpaths = ["app"]\n')
    project.write("app/__init__.py", "")
    project.write("app/test_app.py", "")
    project.write("tests/test_a.py", "import support\n")
    project.write("tests/support.py", HELPER)
    project.write("app/inner/testing.py", CALLER.replace("support", "tests.support"))
    assert run_cached("tests").codes == run_cached("tests").codes == ["ENV101"]
    project.write("app/tests/__init__.py", "")
    assert run_cached("tests").codes == []


def test_transient_conftest_read_error_is_not_cached(project, monkeypatch):
    project.write("test_a.py")
    project.write("conftest.py", GUARD)
    time.sleep(0.06)  # the cache distrusts very recent stat signatures

    def open_with_io_error(path, *arguments, real=os.open, **options):
        if os.fspath(path).endswith("conftest.py"):
            raise OSError(errno.EIO, "Input/output error")
        return real(path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", open_with_io_error)
        assert project.run("test_a.py").codes == ["ENV101"]
    assert project.run("test_a.py").status == 0


def test_settings_change(project, run_cached):
    project.write("test_a.py")
    assert run_cached().codes == ["ENV101"]
    assert run_cached("--ignore=ENV101").codes == []
    project.write("pytest.ini", "[pytest]\npython_functions = check")
    assert run_cached().codes == []


def test_another_installation_does_not_use_the_cache(project, checked_files, monkeypatch):
    project.write("test_a.py")
    project.run()
    monkeypatch.setattr("envlint._workspace.cache._get_installation_signature", lambda: b"another")
    project.run()
    assert checked_files == ["test_a.py", "test_a.py"]


def test_cache_is_json_and_ignored_by_git(project):
    project.run_git("init", "-q")
    project.write("test_a.py")
    project.run()
    [stored] = (project.root / ".envlint_cache").glob("*.json")
    assert "API_KEY" in str(json.loads(stored.read_text()))
    assert ".envlint_cache" not in project.run_git("status", "--porcelain")


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-20], lambda data: data.replace(b"API_KEY", b"API_KEX"), lambda _: b"\xff"],
)
def test_corrupt_cache_does_not_change_output(project, damage):
    project.write("test_a.py")
    first = project.run()
    [stored] = (project.root / ".envlint_cache").glob("*.json")
    stored.write_bytes(damage(stored.read_bytes()))
    assert project.run() == first


def test_unwritable_cache_does_not_change_output(project):
    project.write("test_a.py")
    project.write(".envlint_cache", "a file, not a directory")
    assert project.run() == project.run("--no-cache")


def test_git_ignores_the_cache_after_a_run_on_a_full_disk(project):
    project.run_git("init")
    project.write("test_a.py")

    environ = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
    assert project.spawn(*ENVLINT, preexec_fn=limit_resource("FSIZE", 0), env=environ).codes == [
        "ENV101"
    ]
    assert os.listdir(".envlint_cache") == []
    project.run()
    assert list(project.root.glob(".envlint_cache/*.json"))
    assert ".envlint_cache" not in project.run_git("status", "--porcelain")


def test_cache_directory_option_and_variable(project, monkeypatch):
    project.write("tests/test_a.py")
    project.run("--no-cache")
    project.run("--cache-dir", "tests")
    monkeypatch.setenv("ENVLINT_CACHE_DIR", "elsewhere")
    project.run()
    assert sorted(os.listdir()) == ["elsewhere", "pyproject.toml", "tests"]
    assert ".gitignore" in os.listdir("elsewhere")
    assert ".gitignore" not in os.listdir("tests")
