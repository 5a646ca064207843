"""A project with a scratch home directory, and pytest runs of it under the sandbox."""

import os
from pathlib import Path

from envlint._sandbox.session import Sandbox
from tests.fork_server import PYTEST_COMMAND
from tests.runtime.project import PluginProject

HOME_VARIABLE = "USERPROFILE" if os.name == "nt" else "HOME"
PRELUDE = f"""\
import multiprocessing, shutil, socket, sqlite3, subprocess, sys, tempfile
from pathlib import Path
HOME = {HOME_VARIABLE!r}
"""
USER_DATA = "the user's data"


class SandboxedProject(PluginProject):
    """`root`, `home` and `real_directory` hold the files that no later run may change."""

    def __init__(self, directory):
        super().__init__(directory / "project")
        self.home, self.real_directory = directory / "home", directory / "real"
        self.home.mkdir()
        self.real_directory.mkdir()
        self.environ |= {"HOME": str(self.home), "USERPROFILE": str(self.home)}
        self.environ.pop("XDG_CONFIG_HOME", None)
        self._directory = directory
        self._user_files = {}
        self.sandbox = None
        self.uses_fork = True
        """Whether pytest is forked. Otherwise a new interpreter starts the sandbox by itself."""

    def write_module(self, name, *parts):
        self.write(name, "\n".join([PRELUDE, *parts]))

    def add_user_file(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(USER_DATA)
        self.protect_file(path)

    def protect_file(self, path):
        self._user_files[path] = path.read_bytes()

    def list_damaged_files(self):
        return [
            path
            for path, content in self._user_files.items()
            if not path.is_file() or path.read_bytes() != content
        ]

    def run_reference(self, *arguments):
        self.sandbox = Sandbox(self._directory / "sandbox", self.root)
        result = self._run(self.sandbox.prepare_run(is_reference=True), arguments)
        assert not self.list_damaged_files(), "the ordinary run must be harmless"
        return result

    def run_sandboxed(self, *arguments, watched_functions=()):
        return self._run(self.sandbox.prepare_run(watched_functions=watched_functions), arguments)

    def _run(self, run, arguments):
        arguments = [f"--basetemp={Path(self._directory, 'basetemp')}", *arguments]
        if self.uses_fork:
            result = self.run_pytest(*arguments, **run.environ)
        else:
            result = self.run([*PYTEST_COMMAND, *arguments], **run.environ)
        result.sandbox = self.sandbox.finish_run(run)
        result.refusals = {}
        for refusal in result.sandbox.refusals:
            result.refusals.setdefault(refusal.nodeid.rpartition("::")[2], refusal)
        return result
