"""Run pytest in a subprocess, and read the events that the envlint plugin logs there."""

import contextlib
import errno
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from envlint._base.nodeids import get_nodeid_path
from envlint._hunt.timeouts import RunDurations
from envlint._hunt.watchdog import Watchdog, kill_process_tree
from envlint._pytest_plugin.report.events import PluginEvent, parse_event
from envlint._pytest_plugin.report.records import (
    AccessRecord,
    CachedValueRecord,
    LeakRecord,
    MissingSetup,
    PytestOutcome,
    UseRecord,
)
from envlint._sandbox.session import Executions, Refusal, Sandbox
from envlint._sandbox.system import read_bytes

# Unlike `python -m pytest`, the `pytest` command cannot import from the current directory.
_CONSOLE_SCRIPT_CODE = (
    "import sys; sys.path[:] = filter(None, sys.path); import pytest; sys.exit(pytest.main())"
)
_POLL_SECONDS, _GRACE_SECONDS = 0.1, 3
_DISK_PROBE_BYTES = 16 * 1024


class HuntError(Exception):
    """An error that stops `envlint-hunt` with exit status 2; the message is for the user."""


def get_plugin_options() -> list[str]:
    """Return the pytest options that load the envlint plugin even if autoloading is disabled."""
    installed = entry_points(group="pytest11", name="envlint")
    return ["-p", "envlint" if installed else "envlint._pytest_plugin.plugin"]


@dataclass
class PytestRun:
    """The results of one pytest process, accumulated from the plugin's events."""

    tests: list[str] = field(default_factory=list)
    outcomes: list[PytestOutcome] = field(default_factory=list)
    """Parallel to `tests`. An error counts as failed, and so does a test that never finished."""
    accesses: dict[int, list[AccessRecord]] = field(default_factory=dict)
    """The leaked state that each test accessed, by the test's index in `tests`."""
    teardown_errors: set[int] = field(default_factory=set)
    leaks: list[LeakRecord] = field(default_factory=list)
    cached_values: list[CachedValueRecord] = field(default_factory=list)
    uses: list[UseRecord] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    modules: list[str] = field(default_factory=list)
    """The paths of all imported modules."""
    uncollected: dict[str, PytestOutcome] = field(default_factory=dict)
    """The files that were skipped at import, or that could not be imported."""
    deselected: list[str] = field(default_factory=list)
    rerun_tests: set[str] = field(default_factory=set)
    """The tests that pytest-rerunfailures repeated. Each is in `tests` once."""
    collected_count: int = 0
    root: str = ""
    options: list[str] = field(default_factory=list)
    """The options that make a replay command behave like this run, serially and in order."""
    missing_setup: MissingSetup | None = None
    exit_status: int = 0
    output: str = ""
    unfinished_test: str | None = None
    """The test that is running, or that was running when the process ended."""
    timeout: float | None = None
    """The limit in seconds, if the process was killed for exceeding it."""
    durations: RunDurations = field(default_factory=RunDurations)
    refusals: list[Refusal] = field(default_factory=list)
    """The operations that the sandbox refused."""
    permission_errors: set[str] = field(default_factory=set)
    """The tests that failed with a `PermissionError`."""
    executions: Executions = field(default_factory=Executions)
    differing_reads: dict[str, set[str]] = field(default_factory=dict)
    """By variable, the tests that read another inherited value than in the reference run."""
    shared_files: dict[str, dict[str, str]] = field(default_factory=dict)
    """By test, each path that it used, and the other test that had changed that path before."""
    has_shut_down: bool = False
    has_shutdown_error: bool = False

    @property
    def is_complete(self) -> bool:
        """Whether every collected test finished, and pytest shut down by itself."""
        return self.describe_early_end() is None

    @property
    def has_passed(self) -> bool:
        return self.is_complete and not (
            self.failed_tests or self.has_collection_errors or self.refusals
        )

    @property
    def has_collection_errors(self) -> bool:
        return PytestOutcome.FAILED in self.uncollected.values()

    def is_refused(self, test: str) -> bool:
        """Return whether a refusal may have changed the outcome of `test`, which is then void.

        pytest re-raises the error of a refused higher-scoped fixture in each test that uses it.
        """
        owners = (test, get_nodeid_path(test))
        return any(
            refusal.nodeid in owners or test in self.permission_errors for refusal in self.refusals
        )

    def describe_early_end(self) -> str | None:
        """Return a clause that says why this run is incomplete, or None if it is complete."""
        position = f"after {self.tests[-1]}" if self.tests else "before the first test"
        if self.timeout is not None:
            subject = self.unfinished_test or f"pytest, {position},"
            return f"{subject} does not finish in {self.timeout:.0f} s"
        if self.unfinished_test:
            return f"{self.unfinished_test} ends the pytest process"
        if len(self.tests) < self.collected_count or not self.has_shut_down:
            return f"pytest stops {position}"
        return None

    @property
    def failed_tests(self) -> list[str]:
        results = zip(self.tests, self.outcomes, strict=True)
        return [test for test, outcome in results if outcome is PytestOutcome.FAILED]

    def get_final_outcome(self, nodeid: str) -> PytestOutcome | None:
        """Return the outcome of `nodeid` if it was the last test of a complete, unrefused run."""
        is_last = bool(self.tests) and self.find_last_index(nodeid) == len(self.tests) - 1
        return self.outcomes[-1] if is_last and self.is_complete and not self.refusals else None

    def find_last_index(self, nodeid: str) -> int | None:
        """Return the last index of `nodeid` in `self.tests`, or None.

        Fall back to a suffix match, because node IDs depend on pytest's rootdir.
        """
        suffix = nodeid.removeprefix(get_nodeid_path(nodeid).rpartition("/")[0]).lstrip("/")
        indexes = range(len(self.tests) - 1, -1, -1)
        exact_matches = (index for index in indexes if self.tests[index] == nodeid)
        suffix_matches = (index for index in indexes if self.tests[index].endswith(suffix))
        return next(exact_matches, next(suffix_matches, None))

    def record_event(self, event: PluginEvent, payload: Any) -> None:
        match event:
            case PluginEvent.START:
                self.tests.append(payload)
                self.outcomes.append(PytestOutcome.FAILED)
                self.unfinished_test = payload
                self.durations.add_time(payload, 0)
            case PluginEvent.PERMISSION_ERROR:
                self.permission_errors.add(payload)
            case PluginEvent.RERUN:
                self.rerun_tests.add(payload)
                self.teardown_errors.discard(len(self.tests) - 1)
            case PluginEvent.END:
                self.unfinished_test = None
                if payload is not PytestOutcome.ERROR:
                    self.outcomes[-1] = payload
            case PluginEvent.SHUTDOWN:
                self.has_shut_down, self.has_shutdown_error = True, payload
            case PluginEvent.DESELECTED:
                self.deselected += payload
            case PluginEvent.TEARDOWN_ERROR:
                self.teardown_errors.add(len(self.tests) - 1)
            case PluginEvent.VICTIM | PluginEvent.PASSED_WITH_LEAK:
                self.accesses[len(self.tests) - 1] = payload.causes
            case PluginEvent.LEAK:
                self.leaks.append(payload)
            case PluginEvent.CACHED_VALUE:
                self.cached_values.append(payload)
            case PluginEvent.FILE if payload not in self.files:
                self.files.append(payload)
            case PluginEvent.UNCOLLECTED:
                self.uncollected |= payload
            case PluginEvent.USE:
                self.uses.append(payload)
            case PluginEvent.LOADED:
                self.modules = payload
            case PluginEvent.MISSING_SETUP:
                self.missing_setup = payload
            case PluginEvent.TOTAL:
                self.collected_count = payload
            case PluginEvent.ROOT:
                self.root = payload
            case PluginEvent.OPTIONS:
                self.options = payload

    def create_error(self) -> HuntError:
        """Return an error with pytest's exit status and the last lines of its output."""
        tail = self.output.rstrip().splitlines()[-30:]
        return HuntError(
            "\n".join([f"pytest could not run (exit status {self.exit_status}):", *tail])
        )


class PytestRunner:
    """Starts pytest processes one at a time, and reports their progress to `on_progress`.

    `python` is the interpreter of the project's environment. Until `reference_run` is set, a run is
    the user's ordinary run. Every later run is confined by `sandbox` to the files and addresses of
    that run, and has timeouts that derive from its durations.
    """

    def __init__(
        self,
        python: str,
        scratch_directory: Path,
        sandbox: Sandbox,
        watchdog: Watchdog,
        on_progress: Callable[[int, int], None],
    ) -> None:
        self._python, self._scratch_directory = python, scratch_directory
        self._watchdog, self._on_progress = watchdog, on_progress
        self._plugin_options = get_plugin_options()
        self.sandbox = sandbox
        self.refusals: list[Refusal] = []
        """Of all runs, in order."""
        self.reference_run: PytestRun | None = None
        self.interrupted_run: PytestRun | None = None
        """The run that was in progress when the hunt received an interrupt."""

    def write_order_option(self, nodeids: Sequence[str]) -> str:
        """Write `nodeids` to a file, and return the option that runs those tests in that order.

        The next call overwrites the file.
        """
        path = self._scratch_directory / "order.json"
        path.write_text(json.dumps(list(nodeids)), encoding="utf-8")
        return f"--envlint-order=file:{path}"

    def run_pytest(
        self,
        arguments: Sequence[str],
        *,
        as_console_script: bool = False,
        watched_functions: Sequence[tuple[str, str]] = (),
        unset_variables: Collection[str] = (),
    ) -> PytestRun:
        """Run pytest with `arguments`, and return its results when it has exited.

        With `as_console_script`, behave like the `pytest` command instead of `python -m pytest`.
        `watched_functions` are the `(path, qualified name)` pairs for `executions`. pytest
        does not inherit the variables in `unset_variables`.
        """
        journal, log = self._scratch_directory / "journal", self._scratch_directory / "output"
        journal.write_bytes(b"")
        launcher = ["-c", _CONSOLE_SCRIPT_CODE] if as_console_script else ["-m", "pytest"]
        command = [
            self._python,
            *launcher,
            *self._plugin_options,
            f"--envlint-journal={journal}",
            *arguments,
        ]
        run = PytestRun()
        sandbox_run = self.sandbox.prepare_run(
            is_reference=self.reference_run is None, watched_functions=watched_functions
        )
        environ = {name: value for name, value in os.environ.items() if name not in unset_variables}
        with log.open("wb") as output:
            process = subprocess.Popen(
                command,
                env=environ | sandbox_run.environ,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            try:
                self._watchdog.set_pytest_pid(process.pid)
                self._follow_process(process, journal, run)
            except KeyboardInterrupt:
                # `run` lacks the events since the last poll, such as the start of the current test.
                self.interrupted_run = _read_partial_run(journal)
                raise
            finally:
                if process.returncode is None:
                    _terminate_process_group(process)
                self._watchdog.set_pytest_pid(None)
        run.exit_status = process.returncode
        run.output = log.read_text(errors="replace")
        self._check_disk_space(run)
        result = self.sandbox.finish_run(sandbox_run)
        run.refusals, run.differing_reads = result.refusals, result.differing_reads
        run.executions = result.executions
        run.shared_files = result.shared_files
        self.refusals += result.refusals
        return run

    def _follow_process(
        self, process: subprocess.Popen[bytes], journal: Path, run: PytestRun
    ) -> None:
        """Record the lines of `journal` in `run` until `process` exits or exceeds a timeout."""
        offset, phase = 0, (0, run.unfinished_test)
        poll_time = phase_start_time = time.monotonic()
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_SECONDS)
            previous_poll_time, poll_time = poll_time, time.monotonic()
            run.durations.add_time(run.unfinished_test, poll_time - previous_poll_time)
            # Reopened each time: on Windows, a file that was empty when opened stays at its end.
            *lines, _partial_line = read_bytes(str(journal), offset).split(b"\n")
            for line in lines:
                offset += len(line) + 1
                run.record_event(*parse_event(line))
            self._on_progress(len(run.tests), run.collected_count)
            if process.returncode is not None:
                return
            if phase != (new_phase := (len(run.tests), run.unfinished_test)):
                phase, phase_start_time = new_phase, poll_time
            elif self.reference_run:
                timeout = self.reference_run.durations.get_timeout(
                    run.unfinished_test, is_complete=self.reference_run.is_complete
                )
                if poll_time - phase_start_time > timeout:
                    run.timeout = timeout
                    return

    def _check_disk_space(self, run: PytestRun) -> None:
        """Raise `OSError` if the temporary directory was full, since `run` then proves nothing."""
        if run.is_complete and not run.exit_status:
            return
        directory = str(self._scratch_directory.parent)
        # A pytest that crashed on a full disk could not write the error to its journal.
        for code in (errno.ENOSPC, errno.EDQUOT):
            if not run.is_complete and f"[Errno {code}] " in run.output:
                raise OSError(code, os.strerror(code), directory)
        try:
            (self._scratch_directory / "probe").write_bytes(bytes(_DISK_PROBE_BYTES))
        except OSError as error:
            raise OSError(error.errno, error.strerror, directory) from None


def _read_partial_run(journal: Path) -> PytestRun:
    """Return the results in the complete lines of `journal`, which pytest may still be writing."""
    run = PytestRun()
    for line in journal.read_bytes().split(b"\n")[:-1]:
        run.record_event(*parse_event(line))
    return run


def _terminate_process_group(process: subprocess.Popen[bytes]) -> None:
    """Interrupt pytest so that it tears down its fixtures, then kill it and its children."""
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired, KeyboardInterrupt):
            os.killpg(process.pid, signal.SIGINT)
            process.wait(_GRACE_SECONDS)
    kill_process_tree(process.pid)
    process.wait()  # Windows cannot delete the journal while pytest has it open.
