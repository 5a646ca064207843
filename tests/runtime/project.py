"""A small project on disk, and real pytest processes to run in it."""

import json
import os
import re
import sys
import textwrap
from pathlib import Path

from tests.entry_points import build_command
from tests.fork_server import PYTEST_COMMAND, run_command, run_forked

HUNT_COMMAND = build_command("envlint-hunt")
_FORKABLE_COMMANDS = {
    "pytest": ("pytest", build_command("pytest", "import sys; del sys.path[0]")),
    "python -m pytest": ("pytest", PYTEST_COMMAND),
    "envlint": ("envlint", build_command("envlint")),
    "envlint-hunt": ("envlint", HUNT_COMMAND),
}
"""The server's name and the equivalent Python command, by the start of a shell command."""
IMPORTS = "import contextlib, functools, os, unittest; from unittest import mock; import pytest\n"


class PluginProject:
    def __init__(self, root):
        self.root = root
        self.environ = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("PYTEST_", "COV_", "APP_", "VIRTUAL_ENV", "FORCE_COLOR"))
        }
        self.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        self.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # pytest would rewrite each plugin anew
        self.configure()

    def configure(self, addopts="", envlint="", ini='pythonpath = ["."]'):
        text = f"[tool.pytest.ini_options]\naddopts = '-p envlint {addopts}'\n{ini}\n"
        self.write("pyproject.toml", f"{text}[tool.envlint]\n{envlint}\n")

    def write(self, name, text):
        """Write the dedented `text` to the file `name`. A Python file gets `IMPORTS` as line 1."""
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        text = textwrap.dedent(text).lstrip("\n")
        path.write_text(IMPORTS + text if name.endswith(".py") else text, encoding="utf-8")
        # pytest would reuse the bytecode of a text with the same size from the same second.
        for bytecode_path in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):
            bytecode_path.unlink()

    def find_marked_line(self, name, mark):
        """Return `name:line` for the line of the file `name` that ends with `# {mark}`."""
        lines = (self.root / name).read_text(encoding="utf-8").splitlines()
        [number] = [n for n, line in enumerate(lines, 1) if line.endswith(f"# {mark}")]
        return f"{name}:{number}"

    def log_runs(self):
        """Write a `conftest.py` that logs each pytest run for `count_runs`."""
        hook = "def pytest_sessionstart(session): open(session.config.rootpath / 'runs.log', 'a')"
        self.write("conftest.py", f"{hook}.write('x')\n")

    def count_runs(self):
        return (self.root / "runs.log").stat().st_size

    def run(self, command, cwd=".", **environ):
        """Run the argument list `command` in a new process."""
        return ProcessResult(*run_command(command, self.root / cwd, self.environ | environ))

    def run_shell_command(self, line, cwd=".", **environ):
        """Run the command `line`. If a fork can run its program, the shell only expands it."""
        for program, (server_name, command) in _FORKABLE_COMMANDS.items():
            if hasattr(os, "fork") and f"{line} ".startswith(f"{program} "):
                expansion = self.run(f"printf '%s\\0' {line}", cwd, **environ)
                if expansion.status:
                    return expansion
                arguments = expansion.output.split("\0")[len(program.split()) : -1]
                return self._run_forked(server_name, [*command, *arguments], cwd, environ)
        return self.run(line, cwd, **environ)

    def _run_forked(self, server_name, command, cwd, environ):
        directory = self.root / cwd
        return ProcessResult(*run_forked(server_name, command, directory, self.environ | environ))

    def run_pytest(self, *arguments, cwd=".", **environ):
        return self._run_forked("pytest", [*PYTEST_COMMAND, *arguments], cwd, environ)

    def run_with_report(self, *arguments, cwd=".", **environ):
        """Run pytest with `--envlint-json`, and load the JSON into the result's `report`."""
        path = self.root / "report.json"
        result = self.run_pytest(f"--envlint-json={path}", *arguments, cwd=cwd, **environ)
        result.report = json.loads(path.read_text(encoding="utf-8"))
        return result

    def run_hunt(self, *arguments, prelude="", **environ):
        """Run the code `prelude` and then `envlint-hunt`. It and its pytest runs are forks.

        The hunt is not the parent of those runs, so `HUNT_PID` has its process ID.
        """
        prelude += "\nimport os; os.environ['HUNT_PID'] = str(os.getpid())"
        command = [*build_command("envlint-hunt", prelude), *arguments]
        return self._run_forked("envlint", command, ".", environ)


class ProcessResult:
    def __init__(self, status, output):
        assert "INTERNALERROR" not in output, output
        self.status = status
        self.output = output
        self.report = {}

    def __repr__(self):
        return f"exit {self.status}\n{self.output}"

    @property
    def leaks(self):
        """An `(owner name, variable or state, "path:line")` tuple for each leak in `report`."""
        return [
            (
                leak["owner"].rpartition("::")[2],
                leak["variable"] or leak["state"],
                f"{leak['path']}:{leak['line']}",
            )
            for leak in self.report["leaks"]
        ]

    @property
    def outcomes(self):
        workers = self.report["workers"].values()
        return {t["nodeid"].rpartition("::")[2]: t["outcome"] for ts in workers for t in ts}

    @property
    def replay_commands(self):
        return list(dict.fromkeys(re.findall(r"replay: (pytest .*)", self.output)))
