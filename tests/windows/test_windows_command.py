"""The command and the flake8 plugin, where Windows differs. Most tests run anywhere."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import threading
import time

import pytest

from tests.cli.project import CHDIR, CLEAN, FIXED, LEAK

ENVLINT = shutil.which("envlint", path=sysconfig.get_path("scripts"))
CP1252 = os.environ | {"PYTHONIOENCODING": "cp1252"}
on_windows = pytest.mark.skipif(sys.platform != "win32", reason="see scripts/test-windows")


def test_wildcards(project):
    for name in ("[x]/test_a.py", "[x]/test_bb.py", "deep/er/test_c.py"):
        project.write(name)
    assert project.run(os.path.join("[x]", "test_?.py")).files == ["[x]/test_a.py"]
    assert project.run("**/test_c.py").files == ["deep/er/test_c.py"]
    assert project.run("de*").files == ["deep/er/test_c.py"]
    result = project.run("no*.py")
    assert result.status == 2
    assert "no*.py: no path matches" in result.err


def test_workers_fix_crlf_files_and_obey_the_baseline(project):
    """Through the installed command, whose workers on Windows are spawned."""
    project.write("tests/test_known.py", CHDIR)
    project.run("--update-baseline")
    assert list(json.loads(project.read("envlint-baseline.json"))["files"]) == [
        "tests/test_known.py"
    ]
    for key in "AB":
        project.write(f"tests/test_{key}.py", LEAK.replace("API", key).replace("\n", "\r\n"))
    result = project.spawn(ENVLINT, "--fix", "--jobs=2")
    assert result.status == 0, result
    for key in "AB":
        fixed = FIXED.replace("API", key).replace("\n", "\r\n")
        assert project.read(f"tests/test_{key}.py") == fixed
    assert project.read("tests/test_known.py") == CHDIR


def test_a_cp1252_pipe_gets_escapes(project):
    project.write("test_é変.py", LEAK.replace("API_KEY", "鍵"))
    result = project.spawn(ENVLINT, "--output-format=full", env=CP1252)
    assert result.status == 1, result
    assert r"test_é\u5909.py:5:5: ENV101 \u9375 is set" in result.raw.decode("cp1252")


def test_flake8_in_workers_and_through_a_cp1252_pipe(project):
    project.write("tests/test_known.py", CHDIR)
    project.run("--update-baseline")
    project.write("tests/test_a.py", LEAK.replace("API_KEY", "鍵"))
    result = project.spawn(sys.executable, "-m", "flake8", "--jobs=2", "tests", env=CP1252)
    assert result.locations == ["tests/test_a.py:5 ENV101"], result


def test_closed_pipe_is_not_an_error(project):
    project.write("test_a.py")
    reading, writing = os.pipe()
    os.close(reading)
    process = subprocess.run([ENVLINT, "-q"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (process.returncode, process.stderr) == (1, b"")


def test_the_cache_sees_an_edit_that_keeps_size_and_time(project):
    for number in range(45):  # enough for the cache to be asked about files with no change
        project.write(f"test_{number}.py", CLEAN.ljust(len(LEAK)))
    leaking, clean = project.write("test_a.py"), project.root / "test_0.py"
    long_ago = (time.time() - 3600,) * 2
    for path in project.root.iterdir():
        os.utime(path, long_ago)
    time.sleep(0.1)
    assert project.run().files == ["test_a.py"]
    for path, text in ((leaking, CLEAN.ljust(len(LEAK))), (clean, LEAK)):
        path.write_bytes(text.encode())
        os.utime(path, long_ago)
    assert project.run().files == ["test_0.py"]


def test_cache_hit_skips_the_analysis(project, monkeypatch):
    project.write("test_a.py")
    first = project.run()
    monkeypatch.delattr("envlint._checker.Checker.check")
    assert project.run() == first


@on_windows
def test_briefly_locked_file_is_fixed(project):
    path = project.write("test_a.py")

    def release_during_the_write():
        deadline = time.monotonic() + 60
        while not list(project.root.glob(".envlint-*.tmp")) and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.3)
        open_file.close()

    with path.open() as open_file:
        scanner = threading.Thread(target=release_during_the_write)
        scanner.start()
        result = project.run("--fix")
        scanner.join()
    assert (result.status, project.read("test_a.py")) == (0, FIXED)


@on_windows
def test_locked_file_is_reported_and_unchanged(project):
    with project.write("test_a.py").open():
        result = project.run("--fix", "--no-cache")
    assert (result.status, project.read("test_a.py")) == (2, LEAK)
    assert "test_a.py: not fixed: " in result.err
    assert "has it open" in result.err
    assert sorted(os.listdir()) == ["pyproject.toml", "test_a.py"]


@on_windows
def test_a_path_in_another_case_is_the_same_file(project):
    project.write("tests/test_a.py")
    assert project.run(r"TESTS\Test_A.PY").files == ["tests/test_a.py"]
    project.run("--update-baseline")
    assert project.run(str(project.root / "tests" / "test_a.py").swapcase()).status == 0


def test_a_project_on_another_drive(project, second_drive):
    (second_drive / "test_a.py").write_text(LEAK)
    assert project.run(str(second_drive)).codes == ["ENV101"]
    assert project.run("--output-format=sarif", str(second_drive)).status == 1
    arguments = "--baseline=known.json", str(second_drive)
    assert (
        project.run("--update-baseline", *arguments).status == project.run(*arguments).status == 0
    )
    assert "\\" not in project.read("known.json")
