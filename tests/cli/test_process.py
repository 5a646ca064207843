"""The command as a process: workers, signals, pipes, terminals and locales."""

import multiprocessing
import os
import pty
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from envlint._workspace.workspace import Workspace
from tests.cli.project import CALLER, CHDIR, CLEAN, ENVLINT, FIXED, HELPER, LEAK, LEAKY_FIXTURE

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="workers must inherit a stub")

BLOCKING_COMMAND = """
import os, sys, time
from envlint._cli.main import main
from envlint._workspace.workspace import PREFILTERED_RESULT, Workspace

def check_file(workspace, target):
    open(f"started-{os.getpid()}", "w").close()
    deadline = time.monotonic() + 60
    while not os.path.exists("resume") and time.monotonic() < deadline:
        time.sleep(0.02)
    return PREFILTERED_RESULT

Workspace.check_file = check_file
sys.exit(main())
"""


def run_in_terminal(command, on_output=lambda output: None, **variables):
    master_fd, slave_fd = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", **variables}
    with subprocess.Popen(command, stdout=slave_fd, stderr=slave_fd, env=environment):
        os.close(slave_fd)
        output = b""
        with suppress(OSError):  # Linux's way to say that the other side has closed
            while chunk := os.read(master_fd, 4096):
                output += chunk
                on_output(output)
    os.close(master_fd)
    return output.decode()


def test_workers_and_shortcuts_change_nothing(project, monkeypatch):
    project.write("tests/support.py", HELPER)
    for index, source in enumerate([LEAK, CHDIR, CLEAN, CALLER] * 3):
        project.write(f"tests/test_{index}.py", source)
    arguments = ("--no-cache", "--output-format=full")
    serial_results = project.run("--jobs=1", *arguments), project.run("--jobs=1", "--diff")
    assert serial_results[0].out.count(": ENV") == 7
    assert (
        project.run("--jobs=3", *arguments),
        project.run("--jobs=3", "--diff"),
    ) == serial_results
    monkeypatch.setenv("ENVLINT_NO_SHORTCUTS", "1")
    assert (project.run(*arguments), project.run("--diff")) == serial_results


def test_workers_that_are_spawned_and_not_forked(project):
    for name in "abc":
        project.write(f"test_{name}.py")
    script = (
        "import multiprocessing, sys; from envlint._cli import main;"
        "from envlint._workspace import parallel;"
        "parallel._USES_FORK = False;"
        "multiprocessing.set_start_method('spawn'); sys.exit(main.main())"
    )
    assert project.spawn(sys.executable, "-c", script, "--jobs=2", "--fix").status == 0
    assert project.read("test_c.py") == FIXED


@needs_fork
def test_no_fork_while_there_is_a_thread(project):
    # Between two pools, the main process checks the fixed files on a thread.
    project.write("conftest.py", LEAKY_FIXTURE)
    for name in "abc":
        project.write(f"test_{name}.py")
    script = (
        "import os; from envlint._cli.main import main; counts = [];"
        "os.register_at_fork(before=lambda: counts.append(len(os.listdir('/proc/self/task'))));"
        "[main(['--jobs=2', '--diff', '--no-cache']) for _ in range(5)]; print(set(counts))"
    )
    assert project.spawn(sys.executable, "-c", script).out.splitlines()[-1] == "{1}"


@needs_fork
def test_worker_crash_affects_only_its_file(project, monkeypatch):
    for index in range(70):
        project.write(f"test_{index:02}.py")
    check_file, parent = Workspace.check_file, os.getpid()

    def crash_in_worker(workspace, target):
        if target.path.endswith("test_11.py") and os.getpid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)
        return check_file(workspace, target)

    monkeypatch.setattr(Workspace, "check_file", crash_in_worker)
    assert project.run("--jobs=2").codes == ["ENV101"] * 11 + ["ENV901"] + ["ENV101"] * 58
    monkeypatch.setattr(Workspace, "check_file", check_file)
    assert project.run().codes == ["ENV101"] * 70


@needs_fork
def test_prefilter_worker_crash_loses_no_finding(project, monkeypatch):
    for index in range(200):
        project.write(f"test_{index:03}.py", CLEAN if index % 40 else LEAK)
    project.write("conftest.py", "import os\nTABLE = os.environ\n")
    project.write("test_alias.py", 'from conftest import TABLE\ndef test(): TABLE["A"] = "1"\n')
    find_rejection_keys, parent, crash_marker = (
        Workspace.find_rejection_keys,
        os.getpid(),
        project.root / "died",
    )

    def crash_in_worker(workspace, target):
        if os.getpid() != parent:
            crash_marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return find_rejection_keys(workspace, target)

    def wait_for_the_worker():
        deadline = time.monotonic() + 60
        while not crash_marker.exists() and time.monotonic() < deadline:
            time.sleep(0.01)

    monkeypatch.setattr(Workspace, "find_rejection_keys", crash_in_worker)
    monkeypatch.setattr(
        "envlint._workspace.parallel_prefilter.import_analysis", wait_for_the_worker
    )
    assert project.run("--jobs=2").codes == ["ENV101"] * 6
    assert crash_marker.exists()


def test_check_runs_serially_if_no_process_can_start(project, monkeypatch):
    for index in range(200):
        project.write(f"test_{index:03}.py", CLEAN if index % 100 else LEAK)

    def fail_to_start(*_):
        raise BlockingIOError

    monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", fail_to_start)
    monkeypatch.setattr(os, "fork", fail_to_start, raising=False)
    assert project.run("--jobs=2").codes == ["ENV101", "ENV101"]


@needs_fork
@pytest.mark.parametrize("jobs", [1, 2])
def test_ctrl_c_ends_the_run_and_its_workers_quietly(project, jobs):
    project.write("test_a.py")
    project.write("test_b.py")
    with subprocess.Popen(
        [sys.executable, "-c", BLOCKING_COMMAND, f"--jobs={jobs}"],
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while len(list(project.root.glob("started-*"))) < jobs and process.poll() is None:
            time.sleep(0.02)
        os.killpg(process.pid, signal.SIGINT)
        # Each worker holds the pipe open for as long as it lives.
        assert process.communicate(timeout=30)[1] == b""
    assert process.returncode == 130


@needs_fork
def test_workers_end_when_the_command_is_killed(project):
    project.write("test_a.py")
    project.write("test_b.py")
    with subprocess.Popen(
        [sys.executable, "-c", BLOCKING_COMMAND, "--jobs=2"],
        stderr=subprocess.PIPE,
    ) as process:
        while len(list(project.root.glob("started-*"))) < 2 and process.poll() is None:
            time.sleep(0.02)
        process.kill()
        assert process.communicate(timeout=30)[1] == b""


def test_a_long_run_shows_progress_on_a_terminal(project):
    project.write("test_a.py")

    def resume_after_progress(output):
        if b" s)" in output:
            project.write("resume", "")

    output = run_in_terminal([sys.executable, "-c", BLOCKING_COMMAND], resume_after_progress)
    progress, _, summary = output.rpartition("\r\x1b[K")
    assert re.search(r"Checking 0/1 files \(\d+ s\)", progress)
    assert "Found 0 findings" in summary


def test_a_terminal_gets_colour_unless_no_color_is_set(project):
    project.write("test_a.py")
    assert "\x1b[1;31mENV101" in run_in_terminal(ENVLINT)
    assert "\x1b[1" not in run_in_terminal(ENVLINT, NO_COLOR="1")


def test_closed_pipe_does_not_change_the_exit_status(project):
    project.write("test_a.py")
    reader, writer = os.pipe()
    os.close(reader)
    for arguments, status in (([], 1), (["--diff"], 1), (["--explain=ENV101"], 0), (["--help"], 0)):
        process = subprocess.run(
            [*ENVLINT, "-q", *arguments], stdout=writer, stderr=subprocess.PIPE
        )
        assert (process.returncode, process.stderr) == (status, b"")
    assert subprocess.run([*ENVLINT, "--fix"], stdout=writer, stderr=writer).returncode == 0
    os.close(writer)
    assert project.read("test_a.py") == FIXED


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_output_write_failure_is_an_error(project):
    project.write("test_a.py")
    with open("/dev/full", "wb") as full:
        process = subprocess.run(ENVLINT, stdout=full, stderr=subprocess.PIPE)
    assert process.returncode == 2
    assert process.stderr == b"envlint: error: cannot write the output: No space left on device\n"


def test_the_c_locale(project):
    project.write("t\u00ebsts/test_\u00e9.py", LEAK.replace("API_KEY", "CL\u00c9"))
    environ = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    for name in ("concise", "json", "sarif", "full", "github"):
        arguments = ("--output-format", name)
        assert project.spawn(*ENVLINT, *arguments, env=environ) == project.run(*arguments)
    assert (
        project.spawn(*ENVLINT, "--baseline=b.json", "--update-baseline", env=environ).status == 0
    )
    assert project.run("--baseline=b.json").status == 0
    project.configure('extend-exclude = ["t\u00ebsts"]')
    assert project.spawn(*ENVLINT, env=environ).status == 0


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_file_name_that_is_not_text(project):
    project.write(os.fsdecode(b"test_\xff.py"))
    assert project.run().files == project.run().files == ["test_\\xff.py"]
    assert project.run("--baseline=b.json", "--update-baseline").status == 0
    assert project.run("--baseline=b.json").status == 0


def test_a_deleted_working_directory(project, monkeypatch):
    os.mkdir("gone")
    monkeypatch.chdir("gone")
    (project.root / "gone").rmdir()
    assert project.run() == (2, b"", "envlint: error: the working directory does not exist\n")
