"""What one check shares with the next, or skips, must not change any result."""

from envlint._checker import Checker
from envlint._settings.load import load_settings
from tests.cli.project import LEAK

RESTORE = "import os\ndef restore(saved):\n    os.environ.clear()\n    os.environ.update(saved)\n"
CONFTEST = """\
import os, pytest
from cleanup import clean_up

@pytest.fixture(autouse=True)
def guard():
    saved = dict(os.environ)
    yield
    clean_up(saved)
"""
MANAGER = """\
import contextlib, os

@contextlib.contextmanager
def enter(path):
    saved = os.getcwd()
    os.chdir(path)
    try: yield
    finally: os.chdir(saved)
"""


def test_call_graph_of_an_earlier_check_has_the_same_dependencies(project):
    project.write("tests/conftest.py", CONFTEST)
    project.write("tests/cleanup.py", "import state\ndef clean_up(saved): state.restore(saved)\n")
    state = str(project.write("tests/state.py", RESTORE))
    first, second = (str(project.write(f"tests/test_{name}.py")) for name in "ab")
    checker, new_checker = (Checker(load_settings(str(project.root))) for _ in range(2))
    checker.check(state, "def restore(saved): pass\nimport os; os.chdir('/')\n")  # not saved
    assert checker.check(first, LEAK).findings == []
    result = checker.check(second, LEAK)
    assert result == new_checker.check(second, LEAK)
    assert result.findings == []
    checker.overlay_source(state, "def restore(saved): pass\n")
    assert len(checker.check(second, LEAK).findings) == 1


def test_syntax_error_is_reported_only_for_a_user_of_a_faulty_manager(project):
    project.configure('extend-select = ["ENV902"]')
    source = "from app import enter\ndef test():\n    with enter('/'): pass  # noqa: ENV103\nif\n"
    project.write("tests/test_a.py", source)
    project.write("app.py", MANAGER)
    assert "ENV902" not in project.run("--no-cache").codes
    project.write("tests/test_a.py", source.replace("# noqa: ENV103", ""))
    assert project.run("--no-cache").codes == []
    project.write("app.py", MANAGER.replace("try: ", "").replace("finally", "if True"))
    assert project.run("--no-cache").codes == ["ENV901"]
