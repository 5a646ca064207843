"""Run trials: pytest commands in which the plugin of this package carries out a request."""

import json
import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from envlint._hunt.bisection import bisect_multiple_causes
from envlint._hunt.replay import ReplayCommand
from envlint._hunt.runs import PytestRun, PytestRunner
from envlint._hunt.state.fixture import TestedFixture, format_fixture
from envlint._hunt.state.records import (
    AccessPath,
    SlotKind,
    StateChange,
    TrialReport,
    TrialRequest,
)
from envlint._hunt.state.search import StateSearch, TrialResult
from envlint._pytest_plugin.report.records import LeakRecord, PytestOutcome, RecordedResourceKind
from envlint._pytest_plugin.report.serializing import deserialize_value, to_json
from envlint._pytest_plugin.report.shell_commands import is_file_nodeid

_REQUIRED_VARIABLE_PATTERN = re.compile(
    r"PATH|HOME|USERPROFILE|SYSTEMROOT|TMPDIR|TE?MP|VIRTUAL_ENV|(PYTHON|PYTEST_|ENVLINT_|LD_).*"
)
"""Without these, pytest itself would start differently or use other directories."""
_MAX_SINGLE_VARIABLE_TRIALS = 6


def run_trial(
    runner: PytestRunner,
    command: ReplayCommand,
    request: TrialRequest,
    *,
    as_console_script: bool = True,
) -> tuple[PytestRun, TrialReport]:
    """Run `command` with `request`. The report is empty if pytest did not shut down normally."""
    if leak_keys := [change.leak_key for change in request.restored_changes if change.leak_key]:
        command = command.with_leaks_undone(sorted(leak_keys))
    with tempfile.TemporaryDirectory(prefix="envlint-trial-") as directory:
        request_path, report_path = Path(directory, "request.json"), Path(directory, "report.json")
        request_path.write_text(to_json(replace(request, report_path=str(report_path))))
        report_path.touch()
        options = ["-p", "envlint._hunt.state.plugin", f"--envlint-trial={request_path}"]
        run = runner.run_pytest(
            [*options, *command.options, *command.targets], as_console_script=as_console_script
        )
        return run, deserialize_value(TrialReport, json.loads(report_path.read_bytes() or b"{}"))


class PollutionPair:
    """The trials of `command`, which runs `causes` and then `victim`."""

    def __init__(
        self, runner: PytestRunner, command: ReplayCommand, causes: Sequence[str], victim: str
    ) -> None:
        self._runner, self._command, self._victim = runner, command, victim
        self._files = [cause for cause in causes if is_file_nodeid(cause)]
        self._has_tests = len(self._files) < len(causes)

    def create_search(
        self, leaks: Sequence[StateChange], isolated_outcome: PytestOutcome
    ) -> StateSearch:
        def run_request(request: TrialRequest) -> TrialResult:
            run, report = run_trial(self._runner, self._command, request)
            outcome = run.get_final_outcome(self._victim)
            return TrialResult(outcome and outcome is isolated_outcome, report)

        request = TrialRequest(polluter_files=self._files, has_polluter_tests=self._has_tests)
        return StateSearch(run_request, request, leaks)

    def find_fixture(
        self, changes: Sequence[StateChange], order: ReplayCommand, failing_run: PytestRun
    ) -> TestedFixture | None:
        """Return a fixture that undoes `changes` and makes the victim pass, if there is one.

        `order` repeats `failing_run` up to the victim. It may contain other polluters.
        """
        # A fixture is set up after collection, too late for a polluting import.
        # Module scope also undoes what a `setUpClass` or a module's own fixture changes.
        for scope in () if self._files else ("function", "module"):
            request = TrialRequest(fixture_source=format_fixture(changes, scope))
            run, _ = run_trial(self._runner, order, request, as_console_script=False)
            fixes_order = self._has_passed(run)
            if fixes_order or self._has_passed(run_trial(self._runner, self._command, request)[0]):
                broken_tests = [
                    test
                    for test in dict.fromkeys(run.failed_tests)
                    if test not in failing_run.failed_tests
                ]
                return TestedFixture(request.fixture_source or "", fixes_order, broken_tests)
        return None

    def _has_passed(self, run: PytestRun) -> bool:
        return run.get_final_outcome(self._victim) is PytestOutcome.PASSED


def describe_leak(leak: LeakRecord) -> StateChange:
    """Return `leak`, which the plugin's leak tracker can undo, as a candidate of the search."""
    if leak.state is RecordedResourceKind.VARIABLE:
        kind, path, key = SlotKind.VARIABLE, AccessPath("os", "{}.environ", "os.environ"), leak.key
    elif leak.state is RecordedResourceKind.ENVIRON:
        kind, path, key = SlotKind.ATTRIBUTE, AccessPath("os", "{}", "os"), "environ"
    else:
        kind, path, key = SlotKind.DIRECTORY, AccessPath("os", "{}", "the working directory"), None
    return StateChange(kind, path, key, leak_key=leak.key)


def find_inherited_variables(
    runner: PytestRunner, command: ReplayCommand, test: str
) -> Sequence[str]:
    """Return the variables of the user's shell without which `test` passes in `command`."""

    def passes_without(names: list[str]) -> bool:
        arguments = [*command.options, *command.targets]
        run = runner.run_pytest(arguments, as_console_script=True, unset_variables=names)
        return run.get_final_outcome(test) is PytestOutcome.PASSED

    _, report = run_trial(runner, command, TrialRequest(records_reads=True))
    names = [
        name
        for name in report.read_variables
        if name in os.environ and not _REQUIRED_VARIABLE_PATTERN.fullmatch(name)
    ]
    if not names:
        return []
    if passes_without(names):
        causes = bisect_multiple_causes(names, passes_without) or names
    else:  # The test may need one of the variables that it reads.
        singles = names[-_MAX_SINGLE_VARIABLE_TRIALS:] if len(names) > 1 else []
        causes = next(([name] for name in singles if passes_without([name])), [])
    # A test that has begun to pass with the variables too depends on something else.
    return causes if causes and not passes_without([]) else []
