"""A child process that cleans up after `envlint-hunt` if the hunt dies, as by SIGKILL.

The hunt writes one JSON line to the watchdog's stdin whenever its state changes. When the hunt
ends normally, it kills the watchdog. So the end of stdin means that the hunt has died. The watchdog
then kills pytest, reverts the untested edits and deletes the scratch directory.
"""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from typing import Any, Self
lazy import shutil

lazy from envlint._base.printable import escape_unprintable
lazy from envlint._base.project_lock import ProjectLockedError, lock_project
lazy from envlint._base.trial_edits import RevertError, TrialEdits


class Watchdog:
    """The hunt's handle on the watchdog process, which runs for the duration of a `with` block."""

    def __init__(self, scratch_directory: str) -> None:
        self._process = subprocess.Popen(
            # With -P, no module in the user's working directory can shadow one of these imports.
            [sys.executable, "-P", "-m", __name__, scratch_directory],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            # A signal for the hunt's process group or console must not reach the watchdog.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._process:
            self._process.kill()

    def set_pytest_pid(self, pid: int | None) -> None:
        self._send_state("pytest_pid", pid)

    def set_project_root(self, root: str) -> None:
        self._send_state("project_root", root)

    def _send_state(self, name: str, value: object) -> None:
        assert self._process.stdin
        with suppress(OSError):  # Without a watchdog, the next command still reads the journal.
            self._process.stdin.write(json.dumps({name: value}).encode() + b"\n")


def kill_process_tree(pid: int) -> None:
    """Kill the process `pid`, which leads its process group, and its children."""
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/T", "/F", "/PID", str(pid)], capture_output=True)
        with suppress(OSError):
            os.kill(pid, signal.SIGTERM)
    else:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)


def _clean_up_after_hunt(scratch_directory: str) -> None:
    state: dict[str, Any] = {}
    for line in sys.stdin.buffer:
        state |= json.loads(line)
    if pid := state.get("pytest_pid"):
        kill_process_tree(pid)
    messages = []
    if root := state.get("project_root"):
        try:
            with lock_project(root):
                # Nobody may be reading stderr, so leave a conflict for the next command to report.
                messages = TrialEdits(root).recover(forget_conflicts=False)
        except ProjectLockedError:
            pass  # The command that holds the lock has read the journal.
        except RevertError as error:
            messages = str(error).splitlines()
    shutil.rmtree(scratch_directory, ignore_errors=True)
    with suppress(OSError):
        for message in messages:
            print(f"envlint-hunt: {escape_unprintable(message)}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    _clean_up_after_hunt(sys.argv[1])
