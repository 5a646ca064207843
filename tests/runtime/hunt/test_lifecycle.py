"""`envlint-hunt` with hangs, crashes, reruns, SIGKILL, a second instance and a full disk."""

import fcntl
import os
import signal
import subprocess
import time

import pytest

from tests.cli.project import limit_resource
from tests.entry_points import build_command
from tests.runtime.project import HUNT_COMMAND

SHORT_TIMEOUTS = "from envlint._hunt import timeouts; timeouts._MIN_TEST_TIMEOUT_SECONDS = 2"


def test_hanging_test_is_named_and_stopped(project):
    project.write(
        "test_a.py",
        """
        import time
        def test_waits():
            while "APP_A" in os.environ: time.sleep(0.1)
            os.environ["APP_A"] = "1"
        """,
    )
    result = project.run_hunt("--runs=0", prelude=SHORT_TIMEOUTS)
    assert "1 passed; test_a.py::test_waits does not finish in " in result.output, result
    assert result.status == 1 and "POLLUTES ITSELF test_a.py::test_waits" in result.output


def test_fix_that_makes_a_test_hang_is_reverted(project):
    source = """
        import time
        def test_leaks():
            os.environ["APP_A"] = "1"
        def test_waits():
            while "APP_A" not in os.environ: time.sleep(0.1)
        """
    project.write("test_a.py", source)
    original = (project.root / "test_a.py").read_bytes()
    result = project.run_hunt("--fix", prelude=SHORT_TIMEOUTS)
    assert "with the edit, test_a.py::test_waits does not finish in " in result.output, result
    assert result.status == 1 and (project.root / "test_a.py").read_bytes() == original


def test_interrupt_under_failing_test_lists_only_that_test(project):
    project.write(
        "test_a.py",
        """
        import signal, time
        def test_other(): assert False
        def test_requested(request):
            if len(request.session.items) == 1:
                os.kill(int(os.environ["HUNT_PID"]), signal.SIGINT)
                time.sleep(300)
            assert False
        """,
    )
    result = project.run_hunt("--failing-test=test_a.py::test_requested")
    assert result.status == 130 and "EXPLAINED test_a.py::test_requested" in result.output, result
    assert "test_other" not in result.output


def test_crash_in_a_middle_test_is_named_and_hides_no_victim(project):
    crash = "def test_exits(): os._exit(0)\n"
    victim = "def test_victim(): assert 'APP_A' not in os.environ\n"
    project.write("test_a.py", f"{victim}{crash}def test_leaks(): os.environ['APP_A'] = '1'\n")
    result = project.run_hunt("--runs=0")
    assert "1 not run; test_a.py::test_exits ends the pytest process" in result.output, result
    assert result.status == 1 and "VICTIM test_a.py::test_victim" in result.output

    project.write("test_a.py", victim + crash)
    result = project.run_hunt("--runs=0")
    assert result.status == 2 and "not every order was tested" in result.output, result


def test_summary_counts_reruns_once_and_names_what_did_not_run(project):
    project.configure('-p rerunfailures -k "not slow"')
    project.write(
        "test_a.py",
        """
        @pytest.mark.flaky(reruns=2)
        def test_retried(request): assert request.node.execution_count > 1
        def test_slow(): pass
        def test_skipped(): pytest.skip()
        """,
    )
    project.write("test_b.py", "pytest.importorskip('absent_module')\n")
    result = project.run_hunt("--runs=0")
    assert (
        "usual order: 1 passed, 1 skipped, 1 deselected, 1 rerun, "
        "1 file skipped at import (test_b.py)\n"
    ) in result.output, result
    assert result.status == 0 and "3 of 3 runs passed" in result.output


def test_tests_with_ordering_marks_keep_their_position(project):
    project.configure("-p pytest_order")
    project.write(
        "test_a.py",
        """
        rows = []
        @pytest.mark.order("last")
        def test_delete(): rows.pop()
        def test_read(): assert rows == [1]
        def test_count(): assert len(rows) == 1
        @pytest.mark.order(1)
        def test_create(): rows.append(1)
        """,
    )
    result = project.run_hunt("--runs=1")
    assert result.status == 0 and "every test twice: 6 passed" in result.output, result


@pytest.mark.parametrize("kills_watchdog", [False, True])
def test_sigkill_leaves_no_untested_edit(project, tmp_path, kills_watchdog):
    pid_path = tmp_path / "pytest.pid"
    project.environ["TMPDIR"] = str(tmp_path)
    project.write("test_a.py", "def test_leaks():\n    os.environ['APP_A'] = '1'\n")
    project.write(
        "test_b.py",
        f"""
        import fcntl, time
        def test_waits():
            if "monkeypatch" in open("test_a.py").read():
                with open({str(pid_path)!r}, "w", buffering=1) as file:
                    fcntl.flock(file, fcntl.LOCK_EX)
                    print(os.getpid(), file=file)
                    time.sleep(300)
        """,
    )
    test_file = project.root / "test_a.py"
    original = test_file.read_bytes()
    prelude = ""
    if kills_watchdog:  # as a power failure would
        prelude = (
            "from envlint._hunt.watchdog import Watchdog; "
            "Watchdog.set_project_root = lambda self, _: self._process.kill()"
        )
    options = {"cwd": project.root, "env": project.environ, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [*build_command("envlint-hunt", prelude), "--fix"], text=True, **options
    ) as hunt:
        while not (pid_path.exists() and pid_path.read_text()):
            assert hunt.poll() is None, hunt.stderr.read()
            time.sleep(0.05)
        assert test_file.read_bytes() != original
        second = project.run_hunt("--fix")
        assert second.status == 2 and "another envlint-hunt is running" in second.output, second
        hunt.kill()
        if kills_watchdog:
            os.kill(int(pid_path.read_text()), signal.SIGKILL)
        output = hunt.stderr.read()
    start_time = time.monotonic()
    with pid_path.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # blocks while pytest is running
    assert time.monotonic() - start_time < 100
    if kills_watchdog:
        assert test_file.read_bytes() != original
        output = project.run_shell_command("envlint").output
    else:
        assert not list(tmp_path.glob("envlint-hunt-*"))
    assert f"reverted an untested edit in {test_file}" in output
    assert test_file.read_bytes() == original and not list(project.root.glob(".envlint-*"))


def test_full_disk_gives_one_line(project):
    project.write("test_a.py", "".join(f"def test_{n}(): pass\n" for n in range(300)))
    process = subprocess.run(
        HUNT_COMMAND,
        cwd=project.root,
        env=project.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=limit_resource("FSIZE", 10_000),
        capture_output=True,
        text=True,
    )
    [line] = (process.stdout + process.stderr).splitlines()
    assert process.returncode == 2 and line.endswith(": File too large")
