"""Exit statuses, bad input, the progress bar and Ctrl-C."""

import os
import signal
import subprocess
import time

import pytest

from tests.entry_points import build_command
from tests.runtime.project import HUNT_COMMAND

posix_only = pytest.mark.skipif(os.name != "posix", reason="uses signals and terminals")


@pytest.mark.parametrize(
    ("arguments", "test_file", "message"),
    [
        ([], "import absent_module", "No module named 'absent_module'"),
        ([], "", "exit status 5"),
        (["--", "--no-such-option"], "def test_a(): pass", "unrecognized arguments"),
        (["tests"], "", "go after `--`"),
        (["--runs=-1"], "", "0 or more"),
        (["--from=absent.json"], "", "cannot read absent.json"),
        (["--from=list.json"], "", "is not a report"),
        (["--failing-test=test_a.py::test_b"], "def test_a(): pass", "mean test_a.py::test_a?"),
        (["--from=green.json"], "", "records no failed test"),
        (["--fix", "--runs=2"], "", "takes no --from or --runs"),
        (["--fix"], "def test_a(): os._exit(1)\ndef test_b(): pass", "plain run is incomplete"),
    ],
)
def test_invalid_invocation_exits_2(project, arguments, test_file, message):
    project.write("test_a.py", test_file)
    project.write("list.json", "[]")
    passing_report = '{"version": 1, "leaks": [], "victims": [], "remembered": [], "workers": {}}'
    project.write("green.json", "\ufeff" + passing_report)
    result = project.run_hunt(*arguments)
    assert result.status == 2 and message in result.output, result
    assert "envlint/_hunt" not in result.output


@posix_only
@pytest.mark.parametrize("argument", ["--runs=0", "--help"])
def test_closed_pipe_exits_141_without_a_traceback(project, argument):
    project.write("test_a.py", "def test_a(): pass\n")
    project.environ.pop("PYTHONUNBUFFERED", None)
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe:
        command, streams = [*HUNT_COMMAND, argument], {"stdout": pipe, "stderr": subprocess.PIPE}
        process = subprocess.run(command, cwd=project.root, env=project.environ, **streams)
    assert (process.returncode, process.stderr) == (141, b"")


def test_a_missing_extra_is_named(project):
    result = project.run(build_command("envlint-hunt", "import sys; sys.modules['rich'] = None"))
    assert result.status == 2 and "needs rich" in result.output and "`hunt` extra" in result.output


@posix_only
def test_a_terminal_gets_a_progress_bar(project):
    project.write("test_a.py", "def test_a(): pass\n")
    master_fd, slave_fd = os.openpty()
    environ = {**project.environ, "TERM": "xterm"}
    with subprocess.Popen(
        [*HUNT_COMMAND, "--runs=0"], cwd=project.root, env=environ, stdout=slave_fd, stderr=slave_fd
    ) as hunt:
        os.close(slave_fd)
        output = b""
        while b"runs passed" not in output:
            output += os.read(master_fd, 4096)
    os.close(master_fd)
    assert hunt.returncode == 0 and b"1/3" in output


@posix_only
def test_ctrl_c_terminates_children_and_prints_partial_results(project):
    (project.root / "__pycache__").mkdir()  # The sandbox allows writes there.
    os.mkfifo(project.root / "__pycache__/held")
    project.write(
        "child.py",
        """
        import signal, time
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        with open("__pycache__/held", "w"): time.sleep(300)
        """,
    )
    project.write(
        "test_a.py",
        """
        import subprocess, sys, time
        ran = []
        def test_victim(): assert "other" not in ran
        def test_other():
            if "other" in ran:
                subprocess.Popen([sys.executable, "child.py"])
                time.sleep(300)
            ran.append("other")
        """,
    )
    with subprocess.Popen(
        HUNT_COMMAND, cwd=project.root, env=project.environ, stdout=subprocess.PIPE, text=True
    ) as hunt:
        with open(project.root / "__pycache__/held") as fifo:  # waits for the grandchild
            start_time = time.monotonic()
            hunt.send_signal(signal.SIGINT)
            assert fifo.read() == "" and time.monotonic() - start_time < 100
        output = hunt.stdout.read()
    assert hunt.returncode == 130
    assert "NOT YET EXPLAINED test_a.py::test_victim\n  did not pass in: reverse order" in output
    assert "Interrupted during test_a.py::test_other." in output
    assert "1 of 2 runs passed" in output
