"""Run `python -m ...` or `python -c ...` in a fork of a process that has done its imports already.

Imports take nine tenths of a small pytest run, and the tests make thousands of them. The processes
that fork are this file, run as a script: an xdist worker has threads, and so cannot fork safely
itself. One has pytest loaded. The other has the linter, which would slow down each heap snapshot
of `envlint-hunt` if pytest's had it too.

A test of what happens at import or at interpreter start needs `run_command`. Where there is no
fork, every run starts an interpreter.
"""

import atexit
import contextlib
import gc
import importlib
import io
import json
import os
import runpy
import select
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from functools import cache
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

TIMEOUT = 600
PYTEST_COMMAND = [sys.executable, "-m", "pytest"]
_SANDBOX_HOOK = (Path(__file__).parents[1] / "envlint-sandbox.pth").read_text(encoding="utf-8")
_PRELOADED_MODULES = (
    "envlint._hunt.state.plugin",
    "envlint._pytest_plugin.known_leaks",
    "envlint._pytest_plugin.order",
    "envlint._pytest_plugin.plugin",
    "envlint._pytest_plugin.report.journal",
    "envlint._pytest_plugin.report.json_report",
    "envlint._pytest_plugin.sandbox_scopes",
    "envlint._pytest_plugin.start",
    "envlint._sandbox.startup",
    "envlint._settings.load",
    "execnet",
)
_WARM_UP_TESTS = """\
import os, unittest.mock, pytest

@pytest.mark.parametrize("value", "ab")
def test_function(value, monkeypatch, tmp_path):
    os.environ["MODE"] = value
    assert value == "a"

class Case(unittest.TestCase):
    def test_method(self):
        os.chdir(".")
"""


def run_command(command, cwd, environ):
    """Run `command` in a new process; return its exit status and combined stdout and stderr.

    A string `command` runs in the shell.
    """
    process = subprocess.run(
        command,
        shell=isinstance(command, str),
        cwd=cwd,
        env=environ,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        timeout=TIMEOUT,
    )
    return process.returncode, process.stdout


def run_pytest(arguments, cwd, **variables):
    """Run `python -m pytest` with `arguments`, `variables` and no plugin that they do not name.

    It writes no bytecode, which a later run would reuse for an edited file of the same size.
    """
    environ = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environ |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    return run_forked("pytest", [*PYTEST_COMMAND, *arguments], cwd, environ | variables)


def run_forked(server_name, command, cwd, environ):
    """Like `run_command`, in a fork of the server `server_name`: "pytest" or "envlint"."""
    if not hasattr(os, "fork"):
        return run_command(command, cwd, environ)
    with tempfile.NamedTemporaryFile() as output:
        try:
            status = _ForkedProcess(
                _start_server(server_name), command, cwd, environ, output
            ).wait()
        except BaseException:
            # The next request would read this request's late response, so use a new server.
            _start_server.cache_clear()
            raise
        return status, Path(output.name).read_text(encoding="utf-8")


@cache
def _start_server(name):
    server = subprocess.Popen(
        [sys.executable, __file__, name],
        cwd=Path(__file__).parent,
        env={name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
    )
    atexit.register(server.communicate)
    return server


class _ForkedProcess:
    """A child of `server` that writes to the file `output`. It has the interface of a `Popen`."""

    def __init__(self, server, command, cwd, environ, output):
        self._responses, self.returncode = server.stdout, None
        request = [list(map(str, command[1:])), str(cwd), dict(environ), output.name]
        server.stdin.write(json.dumps(request).encode() + b"\n")
        self.pid = int(self._responses.readline())

    def wait(self, timeout=None):
        if self.returncode is None:
            if not select.select([self._responses], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired(str(self.pid), timeout)
            self.returncode = int(self._responses.readline())
        return self.returncode


def _warm_up_pytest():
    """Run one session, which does pytest's deferred imports and compiles its patterns."""
    import pytest

    from envlint._library_specs.lookup import find_variable_readers

    find_variable_readers("MODE")
    _cache_metadata()
    for module in _PRELOADED_MODULES:
        importlib.import_module(module)
    os.environ.clear()
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        Path("pyproject.toml").write_text("[tool.pytest.ini_options]\n")
        Path("test_warm_up.py").write_text(_WARM_UP_TESTS)
        with contextlib.redirect_stdout(io.StringIO()):
            pytest.main(["--basetemp=temporary"])
    del sys.modules["test_warm_up"], sys.path[0]
    _preregister_builtin_plugins()


def _preregister_builtin_plugins():
    """Create the `Config` of the next session now, which would take a quarter of its time."""
    from _pytest import config as config_module

    create_config = config_module.get_config
    config = create_config()

    def get_config(args, plugins=None, **options):
        config_module.get_config = create_config
        if any("no:" in argument for argument in args):  # This may block a built-in plugin.
            return create_config(args, plugins, **options)
        config.invocation_params = config.InvocationParams(
            args=args, plugins=plugins, dir=Path.cwd()
        )
        return config

    config_module.get_config = get_config


def _cache_metadata():
    """Read the installed packages' metadata once. pytest reads all of it for each `-p` option."""
    list_distributions = metadata.distributions
    metadata.distributions = cache(lambda **options: list(list_distributions(**options)))
    metadata.version = cache(metadata.version)
    metadata.Distribution.entry_points = property(cache(metadata.Distribution.entry_points.fget))
    metadata.entry_points()


def _warm_up_envlint():
    """Load the linter and the fixer, and make `envlint-hunt` start pytest through a server."""
    import envlint
    from envlint._hunt import runs

    pytest_server = _start_server("pytest")
    _cache_metadata()

    def start_pytest(command, *, env, stdout, **_):
        """Fork pytest from the server, even if `command` names another environment's Python."""
        return _ForkedProcess(pytest_server, command, os.getcwd(), env, stdout)

    runs.subprocess = SimpleNamespace(**{**vars(subprocess), "Popen": start_pytest})
    for module in ("_cli.run", "_hunt.hunt_command", "_hunt.session", "_hunt.autofix.fix_session"):
        importlib.import_module(f"envlint.{module}")
    with tempfile.TemporaryDirectory() as directory:
        envlint.fix_source(_WARM_UP_TESTS, Path(directory, "test_warm_up.py"))


def _serve_requests():
    """Fork for each request on stdin, and print the child's ID and then its exit status."""
    gc.collect()
    gc.freeze()  # A collection in the child would copy every page.
    for line in sys.stdin:
        pid = os.fork()
        if pid == 0:
            _run_child(*json.loads(line))
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)


def _run_child(arguments, cwd, environ, output_path):
    """Do what `python` with `arguments` does, except for freeing every object at the end."""
    status = 1
    try:
        try:
            _reset_process(cwd, environ, output_path)
            _run_python(*arguments)
            status = 0
        except SystemExit as exit_request:
            status = int(exit_request.code or 0)
        except BaseException:
            traceback.print_exc()
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


def _reset_process(cwd, environ, output_path):
    os.setsid()  # `envlint-hunt` signals the process group of its pytest.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.alarm(TIMEOUT)
    atexit._clear()
    with open(os.devnull) as null_device, open(output_path, "w") as output:
        os.dup2(null_device.fileno(), 0)
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environ)
    tempfile.tempdir = None
    sys.dont_write_bytecode = bool(environ.get("PYTHONDONTWRITEBYTECODE"))
    sys.path[:0] = filter(None, environ.get("PYTHONPATH", "").split(os.pathsep))
    exec(_SANDBOX_HOOK, {})


def _run_python(option, target, *arguments):
    sys.argv[:] = [option, *arguments]
    if option == "-m":
        sys.path.insert(0, os.getcwd())
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, "")
        exec(target, {"__name__": "__main__"})


if __name__ == "__main__":
    del sys.path[0]  # This directory's names must not shadow a project's.
    {"pytest": _warm_up_pytest, "envlint": _warm_up_envlint}[sys.argv[1]]()
    _serve_requests()
