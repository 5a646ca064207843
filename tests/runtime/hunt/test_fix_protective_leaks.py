"""`envlint-hunt --fix` removes a protective leak only together with a session-wide value."""

import os

import pytest

from tests.runtime.hunt.test_fix import read_sources

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses HOME and a POSIX shell")

LEAK_OF_HOME = """
def test_moves(tmp_path):
    os.environ["HOME"] = str(tmp_path)
def test_other():
    os.environ["APP_A"] = "1"
"""
CONDITIONAL_DELETION = """
import pathlib, shutil
def test_resets():
    if (path := pathlib.Path.home() / ".app").exists():
        shutil.rmtree(path)
"""


@pytest.fixture
def home(project, tmp_path):
    """The user's home directory, with a file that no run may delete."""
    home = tmp_path / "home"
    home.mkdir()
    (home / "user-data").touch()
    project.environ["HOME"] = str(home)
    yield home
    assert (home / "user-data").exists()


@pytest.mark.parametrize(
    ("writer", "deletion"),
    [
        ("os.environ['HOME'] = str(tmp_path)", "os.system(open('remove.txt').read())"),
        (
            "app.move(tmp_path)",
            "eval('os.remove')(os.path.join(eval('os.getenv')('HOME'), 'user-data'))",
        ),
    ],
    ids=["static leak, child process", "runtime leak, opaque deletion"],
)
def test_leaked_home_is_replaced_by_a_session_value(project, home, writer, deletion):
    project.write("remove.txt", 'rm "$HOME/user-data"')
    project.write("app.py", "def move(home): os.environ['HOME'] = str(home)\n")
    project.write("test_a.py", f"import app\ndef test_moves(tmp_path):\n    {writer}\n")
    project.write(
        "test_b.py",
        f"def test_deletes():\n    with contextlib.suppress(OSError):\n        {deletion}\n",
    )
    result = project.run_hunt("--fix")
    assert result.status == 0 and "Set HOME to a temporary path" in result.output, result
    assert project.run_pytest("test_b.py").status == 0
    assert (
        project.run_with_report().leaks == [] and project.run_shell_command("envlint").status == 0
    )
    fixed_sources = read_sources(project)
    assert project.run_hunt("--fix").status == 0 and read_sources(project) == fixed_sources


def test_deletion_that_does_nothing_on_this_machine_gets_a_session_value(project, home):
    project.write("conftest.py", "def get_name() -> str:\n    return 'app'\n")
    project.write("data.db", "")
    # Reading the session's HOME must not make the sandbox refuse the project's own database.
    project.write(
        "test_0.py",
        """
        import sqlite3
        def test_opens():
            assert os.path.expanduser("~")
            sqlite3.connect("data.db").close()
        """,
    )
    project.write("test_a.py", LEAK_OF_HOME)
    project.write("test_b.py", CONDITIONAL_DELETION)
    result = project.run_hunt("--fix")
    assert result.status == 0 and "Set HOME to a temporary path" in result.output, result
    assert b"TempPathFactory) -> " in read_sources(project)["conftest.py"]
    (home / ".app").mkdir()
    assert project.run_pytest().status == 0 and (home / ".app").exists()


@pytest.mark.parametrize(
    "conftest",
    [
        "import tempfile\nos.environ['HOME'] = tempfile.mkdtemp()\n",
        """
        @pytest.fixture(scope="session", autouse=True)
        def home(tmp_path_factory):
            with mock.patch.dict(os.environ, HOME=str(tmp_path_factory.mktemp("home"))):
                yield
        """,
    ],
    ids=["top level", "fixture"],
)
def test_existing_session_value_is_not_added_again(project, home, conftest):
    project.write("conftest.py", conftest)
    project.write("test_a.py", LEAK_OF_HOME)
    project.write("test_b.py", CONDITIONAL_DELETION + "    os.system('cd .')\n")
    result = project.run_hunt("--fix")
    assert result.status == 0 and "Edited and tested: test_a.py\n" in result.output, result


def test_leak_stays_if_the_session_value_breaks_a_test(project, home):
    needs_home = "def test_first():\n    assert os.path.exists(os.path.expanduser('~/user-data'))\n"
    project.write("test_a.py", needs_home + LEAK_OF_HOME)
    project.write("test_b.py", CONDITIONAL_DELETION)
    result = project.run_hunt("--fix")
    assert result.status == 1 and "FIXED APP_A" in result.output, result
    reason = result.output.partition("PROTECTIVE LEAK HOME")[2]
    assert "test_b.py::test_resets" in reason and "test_a.py::test_first fails" in reason, result
    assert "conftest.py" not in read_sources(project)


def test_teardown_that_outlasts_a_session_fixture_gets_an_assignment(project, home):
    project.write(
        "conftest.py",
        """
        import pathlib, shutil
        @pytest.fixture(scope="session", autouse=True)
        def _clean():
            yield
            if (path := pathlib.Path.home() / ".app").exists():
                shutil.rmtree(path)
        """,
    )
    project.write(
        "test_a.py", "def test_moves(tmp_path):\n    os.environ['HOME'] = str(tmp_path)\n"
    )
    result = project.run_hunt("--fix")
    assert result.status == 0 and "Set HOME to a temporary path" in result.output, result
    (home / ".app").mkdir()
    assert project.run_pytest().status == 0 and (home / ".app").exists()


def test_protective_leak_of_an_import_gets_an_assignment(project, home):
    project.write(
        "test_a.py",
        "import tempfile\nos.environ['HOME'] = tempfile.mkdtemp()\ndef test_a(): pass\n",
    )
    project.write("test_b.py", CONDITIONAL_DELETION + "test_resets()\n")
    result = project.run_hunt("--fix")
    assert result.status == 0 and "Leaking imports: 1 before, 0 after" in result.output, result
    assert read_sources(project)["conftest.py"] == (
        b"import os\nimport tempfile\n\n# Keep the tests away from the real HOME.\n"
        b'os.environ["HOME"] = tempfile.mkdtemp()\n'
    )
    (home / ".app").mkdir()
    assert project.run_pytest("test_b.py").status == 0 and (home / ".app").exists()


def test_leaked_emulator_address_stays_in_every_run(project, tmp_path):
    # As with gRPC, the sandbox sees no connection, so only the library's specification helps.
    log_path = project.root / "__pycache__" / "endpoints"
    log_path.parent.mkdir()
    project.write(
        "../libraries/google/cloud/storage.py",
        f"""
        class Client:
            def __init__(self):
                with open({str(log_path)!r}, "a") as file:
                    print(os.environ.get("STORAGE_EMULATOR_HOST", "production"), file=file)
        """,
    )
    project.write(
        "test_a.py", "def test_leaks():\n    os.environ['STORAGE_EMULATOR_HOST'] = 'emulator:1'\n"
    )
    project.write("test_b.py", "from google.cloud import storage\ndef test_b(): storage.Client()\n")
    result = project.run_hunt("--fix", PYTHONPATH=str(tmp_path / "libraries"))
    reason = result.output.partition("PROTECTIVE LEAK STORAGE_EMULATOR_HOST")[2]
    assert "test_b.py::test_b" in reason and "No edit was kept" in reason, result
    assert set(log_path.read_text().split()) == {"emulator:1"}


def test_leaked_stub_directory_stays_only_for_a_test_that_does_not_add_it(project, home):
    project.write("stubs/tool", "#!/bin/sh\n")
    (project.root / "stubs/tool").chmod(0o755)
    project.write(
        "app.py",
        """
        import shutil, subprocess
        def run_tool():
            if shutil.which("tool"):
                subprocess.run(["tool", "reset"])
        """,
    )
    test = """
        def test_{}():
            os.environ["PATH"] = os.path.abspath("stubs") + ":" + os.environ["PATH"]
            os.environ["TZ"] = "Europe/Paris"
            app.run_tool()"""
    project.write("test_a.py", "\n        import app" + test.format("first") + test.format("last"))
    project.write("test_b.py", "import app\ndef test_inherits(): app.run_tool()\n")
    result = project.run_hunt("--fix")
    reason = result.output.partition("PROTECTIVE LEAK PATH")[2]
    assert "by test_a.py::test_last\n  test_b.py::test_inherits may" in reason, result
    assert "2 before, 1 after" in reason and "LEAK TZ" not in result.output, result


def test_leak_stays_if_the_suite_is_not_run_by_pytest(project, home):
    (project.root / "pyproject.toml").write_text("[tool.envlint]\n")
    (project.root / "test_a.py").write_text(
        "import os, shutil, tempfile, unittest\n"
        "class TestApp(unittest.TestCase):\n"
        "    def test_moves(self):\n"
        "        os.environ['HOME'] = tempfile.mkdtemp()\n"
        "    def test_resets(self):\n"
        "        shutil.rmtree(os.path.expanduser('~/.app'), ignore_errors=True)\n"
    )
    result = project.run_hunt("--fix")
    assert "PROTECTIVE LEAK HOME" in result.output and "No edit" in result.output, result


def test_protective_working_directory_stays_and_other_leaks_are_fixed(project, home):
    (project.root / "data").mkdir()
    project.write(
        "test_a.py",
        """
        import shutil
        def test_moves(tmp_path):
            os.chdir(tmp_path)
        def test_cleans():
            os.environ["APP_A"] = "1"
            shutil.rmtree("data", ignore_errors=True)
        """,
    )
    result = project.run_hunt("--fix")
    assert result.status == 1 and "FIXED APP_A" in result.output, result
    assert "test_a.py::test_cleans" in result.output.partition("PROTECTIVE LEAK")[2], result
    assert (project.root / "data").exists()


def test_refusal_reverts_the_fix_and_names_the_path(project, home):
    project.write(
        "test_a.py",
        """
        def test_dry_run():
            os.environ["APP_DRY_RUN"] = "1"
        def test_deletes():
            if not eval("os.getenv")("APP_DRY" + "_RUN"):
                with contextlib.suppress(OSError):
                    os.remove(os.path.expanduser("~/user-data"))
        """,
    )
    result = project.run_hunt("--fix")
    reason = result.output.partition("PROTECTIVE LEAK APP_DRY_RUN")[2]
    assert "test_a.py::test_deletes" in reason and str(home / "user-data") in reason, result
    assert result.status == 1 and "No edit was kept" in reason
