"""The plugin with other plugins, after crashes and forks, and when disabled."""

import json

import pytest

from tests.fork_server import PYTEST_COMMAND

LEAKS = """
@pytest.mark.parametrize("n", range(4))
def test_leak(n): os.environ[f"APP_{n}"] = "1"
"""
FORK = """
import pickle
from _pytest.runner import runtestprotocol
def pytest_runtest_protocol(item):
    reading, writing = os.pipe()
    if not os.fork():
        os.write(writing, pickle.dumps(runtestprotocol(item, log=False)))
        os._exit(0)
    os.wait()
    for report in pickle.loads(os.read(reading, 1 << 16)):
        item.ihook.pytest_runtest_logreport(report=report)
    return True
"""


def test_disabled_plugin_imports_nothing_and_enabled_plugin_no_libcst(project):
    project.write(
        "test_a.py",
        """
        import sys
        def test_it(request):
            loaded = {name for name in sys.modules if name.startswith("envlint._pytest_plugin.")}
            off = loaded == {"envlint._pytest_plugin.plugin"} and type(os) is type(sys)
            assert off != request.config.option.envlint
            assert "libcst" not in sys.modules
        """,
    )
    off = project.run([*PYTEST_COMMAND, "-q"])
    assert off.status == 0 and "envlint" not in off.output
    assert project.run([*PYTEST_COMMAND, "--envlint"]).status == 0


def test_workers_give_one_summary(project):
    project.write("test_a.py", "os.environ['APP_IMPORT'] = '1'\n" + LEAKS)
    result = project.run_with_report("-pxdist", "-n2")
    assert result.output.count("envlint: 5 leaks") == 1
    ran_on = {t["nodeid"]: name for name, ts in result.report["workers"].items() for t in ts}
    assert set(ran_on.values()) == {"gw0", "gw1"}
    assert {leak["owner"]: leak["worker"] for leak in result.report["leaks"][1:]} == ran_on


def test_leaks_of_a_crashed_worker_are_reported(project):
    project.write("test_a.py", LEAKS + "def test_crash(): os._exit(1)\n")
    result = project.run_with_report("-pxdist", "-n1")
    assert len(result.leaks) == 4
    assert result.report["workers"]["gw0"][-1] == {
        "nodeid": "test_a.py::test_crash",
        "outcome": "failed",
    }


@pytest.mark.parametrize("forker", ["conftest", "pytest-forked"])
def test_nothing_leaks_from_a_fork(project, forker):
    module_fixture = (
        "@pytest.fixture(scope='module', autouse=True)\n"
        "def higher_scoped(): os.environ['APP_W'] = '1'\n"
    )
    project.write("test_a.py", module_fixture + LEAKS)
    options = ["-ppytest_forked", "--forked"] if forker == "pytest-forked" else []
    if not options:
        project.write("conftest.py", FORK)
    elif project.run_pytest(*options).status:
        pytest.skip("this pytest-forked does not work with this pytest")
    result = project.run_with_report(*options, "--envlint-fail")
    assert (result.status, result.leaks) == (0, []) and "4 passed" in result.output, result


def test_plugin_works_with_every_installed_plugin(project):
    del project.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"]
    project.write(
        "test_a.py",
        """
        import asyncio
        async def work():
            os.environ["APP_A"] = "1"  # task
        @pytest.mark.asyncio
        async def test_async(): await asyncio.create_task(work())
        def test_clean(monkeypatch): monkeypatch.setenv("APP_B", "1")
        """,
    )
    result = project.run_with_report("--cov=.", "-n2")
    assert "randomly-seed" in result.output and result.status == 0
    assert result.leaks == [("test_async", "APP_A", project.find_marked_line("test_a.py", "task"))]


@pytest.mark.parametrize("options", [["--envlint"], ["--envlint-restore", "-pxdist", "-n1"]])
def test_a_deleted_directory_and_undecodable_bytes(project, options):
    project.write(
        "test_a.py",
        """
        def test_deleted(tmp_path):
            os.chdir(tmp_path)
            tmp_path.rmdir()
        def test_bytes(): os.environb[b"APP_\\xff\\x1b"] = b"\\xff"
        def test_fails(): assert os.environb.get(b"APP_\\xff\\x1b") == b"other"
        """,
    )
    result = project.run_with_report("--envlint-show-values", *options)
    assert [leak[:2] for leak in result.leaks] == [
        ("test_deleted", "directory"),
        ("test_bytes", "APP_\udcff\x1b"),
    ]
    assert "APP_\\udcff\\x1b" in result.output and "1 failed, 2 passed" in result.output


def test_the_interception_is_invisible(project):
    project.write(
        "test_a.py",
        """
        import copy, pickle, sys
        def test_behaviour():
            assert isinstance(sys, type(os)) and type(os.environ) is os._Environ
            assert pickle.loads(pickle.dumps(os)) is os
            assert copy.deepcopy(os.environ) == dict(os.environ)
            for wrong in (1, None, b"x", []):
                with pytest.raises(TypeError, match="str expected"):
                    os.environ[wrong]
            with pytest.raises(ValueError):
                os.environ["A=B"] = "1"
            with pytest.raises(OSError):
                os.environ[""] = "1"
        def test_mocks(monkeypatch):
            for name in "getcwd", "chdir", "getpid", "path", "environ":
                monkeypatch.setattr(os, name, {} if name == "environ" else mock.Mock())
            os.putenv("APP_A", "1")
            os.unsetenv("APP_A")
            monkeypatch.undo()
        def test_traceback(): os.environ["APP_ABSENT"]
        """,
    )
    result = project.run_with_report()
    assert "1 failed, 2 passed" in result.output, result
    assert result.leaks == [] and "interception.py" not in result.output


def test_a_report_outside_the_project_does_not_move_the_workers_root(project, tmp_path_factory):
    project.write("test_a.py", "def test_it(): os.environ['APP_A'] = '1'\n")
    path = tmp_path_factory.mktemp("elsewhere") / "report.json"
    options = ["-p", "envlint", "--envlint-json", str(path)]
    first = project.run_pytest("-p", "xdist", "-n1", *options)
    [leak] = json.loads(path.read_text())["leaks"]
    assert (leak["owner"], leak["path"]) == ("test_a.py::test_it", "test_a.py")
    assert "with the `=`" not in first.output
    assert "with the `=`" in project.run_pytest(*options).output
