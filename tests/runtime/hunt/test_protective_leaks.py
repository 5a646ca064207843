"""No order that `envlint-hunt` tries loses data that a leak protects under plain pytest."""

import socket

import pytest

HOME_LEAK = "os.environ['HOME'] = str(tmp_path)"
PROTECTED_OPERATIONS = {
    "conditional_rmtree": (HOME_LEAK, "if (home() / '.app').exists(): rmtree(home() / '.app')"),
    "xdg": (
        "os.environ['XDG_CONFIG_HOME'] = str(tmp_path)",
        "rmtree(platformdirs.user_config_path('app'), ignore_errors=True)",
    ),
    "cwd": ("os.chdir(tmp_path)", "rmtree('data', ignore_errors=True)"),
    "git": (HOME_LEAK, "subprocess.run('git config --global user.name Test'.split())"),
    "scan": (
        "os.environ['APP_DATA'] = str(tmp_path)",
        "rmtree(dict(os.environ.items()).get('APP_DATA', str(root)) + '/.app', True)",
    ),
    "git_config": (
        "os.environ['GIT_CONFIG_GLOBAL'] = str(tmp_path / 'config')",
        "subprocess.run('git config --global user.name Test'.split())",
    ),
    "module_global": ("app.root = tmp_path", "rmtree(root / '.app', ignore_errors=True)"),
}
APP = """
import pathlib, platformdirs, socket, subprocess
from shutil import rmtree
home = pathlib.Path.home
root = home()
def reset():
    {}
"""


@pytest.fixture
def assert_files_unchanged(project, tmp_path):
    """A function that asserts that the files in the scratch HOME and in data/ are unchanged."""
    home = tmp_path.resolve() / "home"
    project.environ["HOME"] = str(home)
    for name in ("XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL"):
        project.environ.pop(name, None)
    paths = [home / ".app/a", home / ".config/app/a", home / ".gitconfig", project.root / "data/a"]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("# user-data\n")

    def assert_files_unchanged():
        assert [path.read_text() for path in paths] == ["# user-data\n"] * len(paths)

    return assert_files_unchanged


def write_suite(project, leak, operation):
    project.write("app.py", APP.format(operation))
    project.write("test_a.py", f"import app\ndef test_leaks(tmp_path):\n    {leak}\n")
    project.write("test_b.py", "import app\ndef test_reset(): app.reset()\n")


@pytest.mark.parametrize("name", PROTECTED_OPERATIONS)
def test_other_orders_lose_no_file(project, assert_files_unchanged, name):
    write_suite(project, *PROTECTED_OPERATIONS[name])
    result = project.run_hunt("--runs=0")
    assert_files_unchanged()
    heading = "\nREFUSED " if name == "module_global" else ", leaked by test_a.py::test_leaks\n"
    assert result.status == 1 and heading in result.output, result
    assert "test_b.py::test_reset would " in result.output
    assert "replay:" not in result.output and "on the order" not in result.output


@pytest.mark.parametrize(
    "arguments",
    [["--failing-test=test_b.py::test_reset"], ["--each-file", "--runs=0"], ["--from=ci.json"]],
    ids=lambda arguments: arguments[0],
)
def test_every_mode_is_sandboxed(project, assert_files_unchanged, arguments):
    write_suite(project, *PROTECTED_OPERATIONS["conditional_rmtree"])
    worker = '[{"nodeid": "test_b.py::test_reset", "outcome": "failed"}]'
    project.write(
        "ci.json",
        f'{{"version": 1, "leaks": [], "victims": [], "remembered": [], '
        f'"workers": {{"gw0": {worker}}}}}',
    )
    result = project.run_hunt(*arguments)
    assert_files_unchanged()
    assert result.status == 1 and "PROTECTIVE LEAK HOME" in result.output, result
    assert f"would delete the directory {project.environ['HOME']}/.app" in result.output


def test_refusal_is_no_victim_and_the_hunt_continues(project, assert_files_unchanged):
    write_suite(project, HOME_LEAK, "pass")
    project.write(
        "test_b.py",
        """
        import shutil
        @pytest.fixture(scope="module")
        def clean():
            if os.path.exists(path := os.path.expanduser("~/.app")): shutil.rmtree(path)
        def test_first(clean): pass
        def test_second(clean): pass
        def test_victim(): assert "APP_A" not in os.environ
        def test_polluter(): os.environ["APP_A"] = "1"
        """,
    )
    result = project.run_hunt("--runs=0")
    assert_files_unchanged()
    assert "reverse order: 1 failed, 2 passed, 2 stopped by the sandbox" in result.output, result
    assert "PROTECTIVE LEAK HOME" in result.output and "1 test depends on" in result.output
    assert result.replay_commands == ["pytest test_b.py::test_polluter test_b.py::test_victim"]


def test_tests_that_exitfirst_skips_run_only_in_the_sandbox(project, assert_files_unchanged):
    project.configure("-x")
    write_suite(project, f"1 / 0; {HOME_LEAK}", PROTECTED_OPERATIONS["conditional_rmtree"][1])
    result = project.run_hunt("--runs=0")
    assert_files_unchanged()
    assert result.status == 2 and "test_b.py::test_reset would delete" in result.output, result


def test_other_orders_reach_no_other_address(project):
    with (
        socket.socket(type=socket.SOCK_DGRAM) as real,
        socket.socket(type=socket.SOCK_DGRAM) as stub,
    ):
        for listener in (real, stub):
            listener.bind(("127.0.0.1", 0))
        real_port, stub_port = real.getsockname()[1], stub.getsockname()[1]
        address = f"('127.0.0.1', int(os.getenv('APP_PORT', {real_port})))"
        send = f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'drop', {address})"
        write_suite(project, f"os.environ['APP_PORT'] = '{stub_port}'", send)
        result = project.run_hunt("--runs=0")
        with pytest.raises(BlockingIOError):
            real.recv(10, socket.MSG_DONTWAIT)
    assert "PROTECTIVE LEAK APP_PORT" in result.output and f":{real_port}" in result.output, result


@pytest.mark.parametrize("name", ["scan", "git_config"])
def test_fix_loses_no_file_during_its_runs_or_afterwards(project, assert_files_unchanged, name):
    write_suite(project, *PROTECTED_OPERATIONS[name])
    result = project.run_hunt("--fix")
    assert result.status in (0, 1) and project.run_pytest().status == 0, result
    assert_files_unchanged()
