"""Fix a project on disk, then check the result with real ruff and pytest processes."""

import json
import subprocess
from pathlib import Path
from typing import NamedTuple

from ruff import find_ruff_bin

import envlint
from tests.fork_server import run_pytest

# These would add to the time of each small run.
UNUSED_PLUGINS = (
    *("cacheprovider", "faulthandler", "junitxml", "pastebin", "setuponly"),
    *("setupplan", "stepwise", "threadexception", "unraisableexception"),
)


def fix_text(directory, source, *, unsafe=False, settings=""):
    (directory / "pyproject.toml").write_text(f"[tool.pytest.ini_options]\n{settings}\n")
    return envlint.fix_source(source, directory / "test_app.py", unsafe=unsafe)


def collect_ruff_violations(directory):
    def run_ruff(*arguments):
        command = [find_ruff_bin(), *arguments, "--no-cache", "."]
        return subprocess.run(command, cwd=directory, capture_output=True, text=True)

    rows = json.loads(run_ruff("check", "--select=F,I", "--output-format=json").stdout)
    violations = {f"{row['code']} in {Path(row['filename']).name}" for row in rows}
    return violations | {"format"} if run_ruff("format", "--check").returncode else violations


class OracleResult(NamedTuple):
    outcomes: dict
    leaked: set
    written: set


def _is_conftest_import_leak(leak):
    files = {line.rpartition(":")[0] for stack in leak["stacks"] for line in stack}
    return leak["kind"] == "import" and {Path(file).name for file in files} == {"conftest.py"}


def run_tests(directory, preset=()):
    """Run pytest in `directory` under `leak_oracle.py`, with the `preset` variables set."""
    source = "".join(path.read_text(encoding="utf-8") for path in directory.rglob("*.py"))
    report_path = directory.parent / "oracle.json"
    report_path.unlink(missing_ok=True)
    arguments = ["-pleak_oracle", "-q", "--assert=plain", "--tb=line"]
    arguments += [f"--oracle-out={report_path}", f"--basetemp={directory.parent / 'tmp'}"]
    if "hypothesis" in source:
        arguments.append("-p_hypothesis_pytestplugin")
    if "asyncio" in source:
        arguments.append("-ppytest_asyncio.plugin")
    home = directory.parent / "home"  # a case may write to the home directory
    home.mkdir(exist_ok=True)
    variables = dict.fromkeys(preset, "from-the-shell") | {
        "HOME": str(home),
        "PYTEST_ADDOPTS": " ".join(f"-pno:{name}" for name in UNUSED_PLUGINS),
        "PYTHONPATH": str(Path(__file__).parent),
    }
    _, output = run_pytest(arguments, directory, **variables)
    assert report_path.exists(), output
    result = json.loads(report_path.read_text())
    leaked = {leak["key"] for leak in result["leaks"] if not _is_conftest_import_leak(leak)}
    return OracleResult(result["outcomes"], leaked, set(result["keys_written"]))
