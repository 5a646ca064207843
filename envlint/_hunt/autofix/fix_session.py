"""One `envlint-hunt --fix`: measure the leaks, keep the fixes that pass, and print the result."""

import os
from collections.abc import Iterable
from pathlib import Path

from envlint._base.disk import WriteError
from envlint._base.errors import SettingsError, UsageError
from envlint._base.paths import to_portable_path
from envlint._facade import FixPlanner, LeakFix, LeakId, LeakUsage, SessionPath, get_leak_id
from envlint._hunt.autofix import summary
from envlint._hunt.autofix.fix_search import FixSearch, Rejection, Trial
from envlint._hunt.autofix.measurement import FixRunner, LeakMeasurement, ReportedRun
from envlint._hunt.autofix.protective_leaks import LeakDependents
from envlint._hunt.display import HuntConsole
from envlint._hunt.remaining_failures import report_remaining_failures
from envlint._hunt.run_comparison import match_tests
from envlint._hunt.runs import HuntError, PytestRun, PytestRunner
from envlint._hunt.suite_runs import SuiteRunner
from envlint._library_specs.readers import HOME_VARIABLES
from envlint._pytest_plugin.report.messages import format_names
from envlint._pytest_plugin.report.reading import ReportError
from envlint._pytest_plugin.report.records import LeakRecord, PytestOutcome
from envlint._sandbox.inheritance import OTHER, TEMPORARY_DIRECTORY, TEMPORARY_PATH
from envlint._sandbox.session import Executions

_MAX_ROUNDS = 10
"""A second round is rare: it is for leaks that no run could show until others were fixed."""
_MAX_LISTED_TESTS = 3


class FixSession:
    """Fixes leaks in rounds, until every remaining leak has a reason to stay.

    A typical session has one round and three or four runs:

        plain run           the outcomes to preserve, and the sandbox's reference
        with leaks undone   the masked leaks, and the executed functions with side effects
        with 8 edits        every fix at once; `FixSearch` splits them if this run fails
        with leaks undone   only if leaks remain, since they may mask others
    """

    def __init__(
        self,
        suite_runner: SuiteRunner,
        pytest_runner: PytestRunner,
        scratch_directory: Path,
        console: HuntConsole,
    ) -> None:
        self._suite_runner, self._print_lines = suite_runner, console.print_lines
        self._pytest_runner = pytest_runner
        self._runner = FixRunner(suite_runner, scratch_directory, console)
        self._initial_leaks: list[LeakRecord] = []
        """The leaks of the unedited suite, including those that only a later round revealed."""
        self._leak_rejections: dict[LeakId, Rejection] = {}
        self._fix_rejections: dict[LeakFix, Rejection] = {}
        self._usages: dict[LeakId, LeakUsage] = {}
        self._kept_trials: list[Trial] = []
        self._recovered_tests: list[str] = []

    def run(self) -> int:
        """Fix the suite and print the result. Return 1 if a new leak or a victim remains."""
        reference = plain = self._runner.run_reference()
        after = None
        untried_ids: set[LeakId] = set()
        for _ in range(_MAX_ROUNDS):
            try:
                after = self._run_round(plain, after)
            except (SettingsError, UsageError, ReportError) as error:
                raise HuntError(str(error)) from None
            remaining_ids = {get_leak_id(leak) for leak in after.leaks if not leak.known_by}
            previous_ids, untried_ids = untried_ids, remaining_ids - self._leak_rejections.keys()
            if not untried_ids or untried_ids == previous_ids:
                break
            plain = after.plain
        assert after is not None
        self._print_summary(reference.run, after)
        has_victim = report_remaining_failures(
            after.plain.run, self._suite_runner, self._pytest_runner, self._print_lines
        )
        return 1 if remaining_ids or has_victim else 0

    def report_partial_results(self) -> None:
        self._print_lines(self._format_kept_edits())

    def _run_round(self, plain: ReportedRun, measured: LeakMeasurement | None) -> LeakMeasurement:
        """Keep the fixes that pass for the files as `plain` ran them; return the leaks afterwards.

        `measured` is the previous round's measurement with `plain`, if there was such a round.
        """
        planner = FixPlanner(plain.run.root, _list_loaded_paths(plain.run), plain.run.tests)
        keys, sandbox = {leak.key for leak in plain.run.leaks}, self._suite_runner.sandbox
        dependents = LeakDependents(
            planner,
            plain.run,
            location_keys={key for key in keys if sandbox.get_value_kinds(key) - {OTHER}},
            replaced_keys=set(filter(self._has_session_value, keys)),
            known_usages=self._usages,
        )
        self._usages |= dependents.usages
        planner.test_files |= dependents.protected_files
        new_functions = dependents.side_effect_functions - self._runner.watched_functions
        self._runner.watched_functions |= new_functions
        before = measured
        if before is None or new_functions:
            # The sandbox cannot see what C code does, so no run lacks a leak that may be protective
            # until one run has shown which functions execute.
            kept_ids = dependents.possibly_protective_ids | dependents.find_active_protections(
                Executions()
            )
            before = self._runner.measure_leaks(plain, (), kept_ids)
            if new_functions and not (before.undone and before.undone.run.is_complete):
                self._runner.run_control()
        initial_ids = set(map(get_leak_id, self._initial_leaks))
        self._initial_leaks += [
            leak for leak in before.leaks if get_leak_id(leak) not in initial_ids
        ]
        fixes = [fix for fix in planner.list_fixes(before.report_paths) if self._is_untried(fix)]
        for leak_id, reason in planner.unfixable_leaks.items():
            self._leak_rejections.setdefault(leak_id, Rejection(reason))
        session_paths = self._find_session_paths(plain.run) if planner.may_use_conftest else {}
        search = FixSearch(self._runner, planner, dependents, before, session_paths)
        try:
            accepted, rejections, after = search.find_fixes(fixes)
            self._find_recovered_tests(plain.run, after.plain.run)
        except KeyboardInterrupt:
            self._keep_trial(search.get_confirmed_trial())
            raise
        self._keep_trial(accepted)
        self._fix_rejections |= rejections
        for fix, rejection in rejections.items():
            self._leak_rejections |= dict.fromkeys(fix.leak_ids, rejection)
        return after

    def _is_untried(self, fix: LeakFix) -> bool:
        """Return whether no earlier round has rejected `fix`, or a fix for all of its leaks."""
        if fix.leak_ids:
            return not fix.leak_ids <= self._leak_rejections.keys()
        return fix not in self._fix_rejections

    def _has_session_value(self, key: str) -> bool:
        """Return whether `conftest.py` already sets the variable `key` to a temporary path."""
        return self._suite_runner.sandbox.has_temporary_default(key) or any(
            path.variable == key for trial in self._kept_trials for path in trial.session_paths
        )

    def _find_session_paths(self, run: PytestRun) -> dict[str, SessionPath]:
        """Return a session-wide value for each variable that `run` leaks with a temporary path."""
        # A fixture is set up after collection, so it cannot replace what an import leaks.
        import_keys = {leak.key for leak in run.leaks if leak.is_by_import}
        session_paths = {}
        for variable in {leak.variable for leak in run.leaks if leak.variable}:
            kinds = self._suite_runner.sandbox.get_value_kinds(variable)
            if kinds & {TEMPORARY_DIRECTORY, TEMPORARY_PATH} and not self._has_session_value(
                variable
            ):
                is_directory = TEMPORARY_DIRECTORY in kinds or variable in HOME_VARIABLES
                session_paths[variable] = SessionPath(
                    variable, is_directory, is_assignment=variable in import_keys
                )
        return session_paths

    def _find_recovered_tests(self, before: PytestRun, after: PytestRun) -> None:
        """Record the tests that fail in `before`, and pass in `after` because of its edits."""

        def list_passing(tests: list[str], run: PytestRun) -> list[str]:
            indexes = match_tests(before, run)
            outcomes = {test: run.outcomes[index] for test, index in indexes.items()}
            return [test for test in tests if outcomes.get(test) is PytestOutcome.PASSED]

        if tests := list_passing(before.failed_tests, after):
            # A test may pass on any second run, as when its first run creates a file.
            passing_anyway = list_passing(tests, self._runner.run_control())
            self._recovered_tests += [test for test in tests if test not in passing_anyway]

    def _keep_trial(self, trial: Trial) -> None:
        if trial.patch:
            try:
                self._suite_runner.trial_edits.apply(trial.patch)
                self._suite_runner.trial_edits.keep()
            except WriteError as error:
                raise HuntError(str(error)) from None
            self._kept_trials.append(trial)

    def _print_summary(self, reference: PytestRun, after: LeakMeasurement) -> None:
        lines = ["", *summary.format_fixed_leaks(self._initial_leaks, after.leaks)]
        lines += summary.format_remaining_leaks(after.leaks, self._leak_rejections)
        lines += summary.format_other_findings(self._kept_trials, self._fix_rejections)
        if self._recovered_tests:
            names = format_names(self._recovered_tests, _MAX_LISTED_TESTS)
            lines.append(f"No longer failing: {names}")
        lines += self._format_kept_edits()
        lines += summary.format_totals(
            (self._initial_leaks, reference.leaks), (after.leaks, after.plain.run.leaks)
        )
        self._print_lines(lines)

    def _format_kept_edits(self) -> list[str]:
        lines = [
            f"Set {path.variable} to a temporary path for the whole session, in conftest.py"
            for trial in self._kept_trials
            for path in trial.session_paths
        ]
        names = format_names(
            to_portable_path(str(edit.path), os.getcwd())
            for trial in self._kept_trials
            for edit in trial.patch
        )
        return [*lines, f"Edited and tested: {names}" if names else "No edit was kept."]


def _list_loaded_paths(run: PytestRun) -> set[str]:
    """Return the real paths of the files that `run` imported. No run tests an edit to another."""

    def resolve_paths(paths: Iterable[str]) -> set[str]:
        return {os.path.realpath(os.path.join(run.root, path)) for path in paths}

    return resolve_paths([*run.files, *run.modules]) - resolve_paths(run.uncollected)
