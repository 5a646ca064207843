"""Generate a real plugin report in a test project."""

from tests.fork_server import run_pytest

APP = """\
import os


def log_in(user="ada"):
    os.environ["APP_USER"] = user
    return True


def greeting():
    return f"hello {os.environ.get('APP_USER', 'stranger')}"
"""
LOG_IN = "import app\n\n\ndef test_log_in():\n    assert app.log_in()\n"


def generate_report(directory, *arguments, name="leaks.json", mode="--envlint-restore"):
    """Run pytest in `directory` with the plugin option `mode`, and return its exit status.

    The report is written to the file `name`.
    """
    home = directory.parent / "home"
    home.mkdir(exist_ok=True)
    plugins = ["-penvlint", "--assert=plain"]
    if any("asyncio" in path.read_text("utf-8", "replace") for path in directory.rglob("*.py")):
        plugins.append("-ppytest_asyncio.plugin")
    options = [*plugins, mode, f"--envlint-json={name}", f"--basetemp={directory.parent / 'tmp'}"]
    status, output = run_pytest([*options, *arguments], directory, HOME=str(home))
    assert (directory / name).exists(), output
    return status
