"""The pytest plugin and the hunt. Commands go through the system's shell, on Windows cmd.exe."""

import json
import os
import re
import subprocess
import sys
import sysconfig

import pytest

from envlint._pytest_plugin.report.shell_commands import format_command, quote_argument
from tests.runtime.project import PluginProject

POLLUTER_AND_VICTIM = """
    def test_victim():
        assert "APP_MODE" not in os.environ

    def test_polluter():
        os.environ["APP_MODE"] = "1"
"""


@pytest.fixture
def project(tmp_path):
    project = PluginProject(tmp_path.resolve() / "my project")
    project.environ["PATH"] = sysconfig.get_path("scripts") + os.pathsep + project.environ["PATH"]
    project.environ["PYTHONIOENCODING"] = "utf-8"
    return project


@pytest.mark.skipif(sys.platform != "win32", reason="see scripts/test-windows")
def test_names_ignore_case(project):
    project.configure(envlint='allow = ["app_allowed"]')
    known = '{"scope": "test_known", "code": "ENV101", "variable": "app_known", "count": 1}'
    project.write(
        "envlint-baseline.json", f'{{"version": 1, "files": {{"a/test_a.py": [{known}]}}}}'
    )
    project.write(
        "a/test_a.py",
        """
        def test_restored():
            os.environ["app_restored"] = "1"
            del os.environ["APP_RESTORED"]
        def test_allowed():
            os.environ["App_Allowed"] = "1"
        def test_known():
            os.environ["app_known"] = "1"
        def test_polluter():
            os.environ["app_mode"] = "1"
        def test_victim():
            assert "App_Mode" not in os.environ
        """,
    )
    report = project.run_with_report("--envlint-fail").report
    leaks = [(leak["variable"], leak["known_by"]) for leak in report["leaks"]]
    assert leaks == [("APP_KNOWN", "baseline"), ("APP_MODE", None)]
    [victim] = project.run_with_report().report["victims"]
    assert victim["nodeid"] == "a/test_a.py::test_victim"


def test_a_test_that_moves_to_another_drive(project, second_drive):
    project.write("data.txt", "")
    project.write(
        "tests/test_a.py",
        f"""
        def test_polluter():
            os.chdir({str(second_drive)!r})  # leak
        def test_victim():
            open("data.txt").close()
        """,
    )
    result = project.run_with_report("--envlint-show-values")
    assert result.leaks == [
        ("test_polluter", "directory", project.find_marked_line("tests/test_a.py", "leak"))
    ]
    assert list(result.report["digests"]) == ["tests/test_a.py"]
    assert len(result.replay_commands) == 1


def test_a_run_from_another_drive_replays_through_the_shell(project, second_drive):
    project.write(
        "tests/test_a b.py",
        r"""
        @pytest.mark.parametrize("text", ['a "b" & c|d ^ <%PATH%> $HOME it\'s \\"'])
        def test_polluter(text):
            os.environ["APP_MODE"] = "1"
        def test_bystander():
            pass
        def test_victim():
            assert "APP_MODE" not in os.environ
        """,
    )
    secret = {"APP_TOKEN": "no such marker"}
    arguments = (
        "--envlint",
        project.root,
        "-m",
        "not (no_such_marker or other)",
        "-o",
        "x=no such marker",
    )
    [line] = project.run_pytest(*arguments, cwd=second_drive, **secret).replay_commands
    assert "no such marker" not in line
    replay = project.run(line, cwd=second_drive, **secret)
    assert "1 failed, 1 passed" in replay.output, (line, replay)


def test_the_hunt_and_the_plugin_through_a_cp1252_pipe(project):
    project.write("tests/test_a b.py", POLLUTER_AND_VICTIM.replace("APP_MODE", "APP_鍵"))
    process = subprocess.run(
        "envlint-hunt --runs 0",
        shell=True,
        cwd=project.root,
        env=project.environ | {"PYTHONIOENCODING": "cp1252"},
        capture_output=True,
        encoding="cp1252",
    )
    assert (process.returncode, "Traceback" in process.stderr) == (1, False), process
    assert r"APP_\u9375" in process.stdout
    [line] = set(re.findall(r"\bpytest .*test_polluter.*", process.stdout))
    replay = project.run(f"{line} --envlint", PYTHONIOENCODING="cp1252")
    assert "1 failed, 1 passed" in replay.output
    assert r"read APP_\u9375," in replay.output.partition("= envlint")[2]


def test_shell_quoting_preserves_each_argument(project):
    secret = {"APP_TOKEN": "a secret & more"}
    arguments = ["", "a b", '"', 'a\\"b', "a b\\", "%PATH%", "a\\%%b", "^&|<>()", "é,;!", "t[a]"]
    arguments += ["--x=a secret & more", 'a "b\\a secret & more%\\']
    project.write("echo.py", "import json, sys; print(json.dumps(sys.argv[1:]))")
    line = format_command(arguments, [], secret, f"{quote_argument(sys.executable)} echo.py")
    assert "secret" not in line
    assert json.loads(project.run(line, **secret).output) == arguments
