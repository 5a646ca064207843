"""A temporary project, helpers that run envlint and other tools in it, and shared test sources."""

import io
import json
import os
import re
import subprocess
import sys
import warnings
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import envlint
from tests.entry_points import load_command

REPOSITORY = Path(__file__).parents[2]
ENVLINT = [sys.executable, "-m", "envlint"]
_run_envlint = load_command("envlint")

LEAK = """\
import os


def test_key():
    os.environ["API_KEY"] = "test-key"
    assert os.environ["API_KEY"]
"""
FIXED = """\
import os


def test_key(monkeypatch):
    monkeypatch.setenv("API_KEY", "test-key")
    assert os.environ["API_KEY"]
"""
NEW_TEST = LEAK.removeprefix("import os\n").replace("test_key", "test_new")
CLEAN = "def test_sum():\n    assert 1 + 1 == 2\n"
CHDIR = "import os\n\n\ndef test_cwd(tmp_path):\n    os.chdir(tmp_path)\n    assert os.getcwd()\n"
SKIPPED_RESTORE = LEAK + '    del os.environ["API_KEY"]\n'
AT_IMPORT = 'import os\n\nos.environ["MODE"] = "1"\n\n\ndef test_mode():\n    assert os.name\n'
CONFTEST_DEFAULT = 'import os\n\nos.environ["MODE"] = "1"\n'
GUARD = """\
import os
from unittest import mock

import pytest


@pytest.fixture(autouse=True)
def guard():
    with mock.patch.dict(os.environ):
        yield
"""
LEAKY_FIXTURE = """\
import os

import pytest


@pytest.fixture
def key():
    os.environ["API_KEY"] = "1"
"""
HELPER = 'import os\n\n\ndef log_in():\n    os.environ["TOKEN"] = "1"\n'
CALLER = "from support import log_in\n\n\ndef test_it():\n    log_in()\n"


def find_doc_code_block(page, language, substring):
    """Return the only `language` code block of `docs/{page}` that contains `substring`."""
    text = (REPOSITORY / "docs" / page).read_text(encoding="utf-8")
    blocks = re.findall(rf"^```{language}\n(.*?)^```$", text, re.M | re.S)
    [block] = [block for block in blocks if substring in block]
    return block


def limit_resource(name, limit):
    """Return a `preexec_fn` that sets the limit `resource.RLIMIT_{name}` of a POSIX process."""
    import resource

    return lambda: resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (limit, limit))


class CommandResult(NamedTuple):
    status: int
    raw: bytes
    err: str

    @property
    def out(self):
        return self.raw.decode()

    @property
    def locations(self):
        """`path:line CODE` for each finding in concise-format output."""
        lines = re.findall(r"^(?:\.[/\\])?(.+?:\d+):\d+: (ENV\d+) ", self.out, re.M)
        return [" ".join(line).replace(os.sep, "/") for line in lines]

    @property
    def files(self):
        return [location.rpartition(":")[0] for location in self.locations]

    @property
    def codes(self):
        return [location.split()[-1] for location in self.locations]


class CliProject:
    def __init__(self, root):
        self.root = root

    def write(self, name, content=LEAK):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def read(self, name):
        return (self.root / name).read_bytes().decode()

    def configure(self, table):
        return self.write("pyproject.toml", f"[tool.pytest.ini_options]\n[tool.envlint]\n{table}\n")

    def run(self, *arguments, stdin=b""):
        """Run envlint in this process, which avoids importing LibCST again for each test."""
        return self._call(_run_envlint, arguments, stdin)

    def run_both_ways(self, *arguments):
        """Run envlint without the cache, and assert that `ENVLINT_NO_SHORTCUTS` changes nothing."""
        result = self.run("--no-cache", "--jobs=1", *arguments)
        with mock.patch.dict(os.environ, ENVLINT_NO_SHORTCUTS="1"):
            assert self.run(*arguments) == result
        return result

    def check(self, source, name="test_a.py"):
        """Write `source` to the file `name`, and return the API's findings for that file."""
        return envlint.check_source(source, self.write(name, source))

    def is_test_code(self, name):
        """Return whether the command checks the file `name`, which it does only for test code."""
        return "in 1 file" in self.run("--no-cache", name).err

    def list_rules(self):
        """Return the SARIF description of each rule, by code."""
        output = self.run("--no-cache", "--output-format=sarif", "-").out
        [run] = json.loads(output)["runs"]
        return {rule["id"]: rule for rule in run["tool"]["driver"]["rules"]}

    def run_flake8(self, *arguments, stdin=b""):
        """Run flake8 in this process."""
        from flake8.main.cli import main as flake8_main
        from flake8.utils import stdin_get_value

        stdin_get_value.cache_clear()
        with mock.patch("envlint._flake8_plugin.Plugin._run", None):
            return self._call(flake8_main, list(arguments), stdin)

    def _call(self, program, arguments, stdin):
        data = stdin if isinstance(stdin, bytes) else stdin.encode()
        source, out, err = (
            io.TextIOWrapper(io.BytesIO(content), "utf-8") for content in (data, b"", b"")
        )
        with (
            redirect_stdout(out),
            redirect_stderr(err),
            mock.patch("sys.stdin", source),
            warnings.catch_warnings(),
        ):
            # The thread is xdist's. test_process.py checks that the command has none of its own.
            warnings.filterwarnings("ignore", ".* is multi-threaded", DeprecationWarning)
            status = program(arguments)
        raw, errors = (stream.detach().getvalue() for stream in (out, err))
        return CommandResult(status, raw, errors.decode())

    def spawn(self, *command, stdin="", **options):
        command = [str(argument) for argument in command]
        process = subprocess.run(
            command, input=stdin.encode(), capture_output=True, timeout=600, **options
        )
        return CommandResult(process.returncode, process.stdout, process.stderr.decode())

    def run_git(self, *arguments, **options):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        isolation_options = ["-c", "commit.gpgsign=false", "-c", "core.excludesFile="]
        result = self.spawn("git", *identity, *isolation_options, *arguments, **options)
        assert result.status == 0, result.err
        return result.out
