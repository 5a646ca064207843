"""One invocation of `envlint-hunt`: run the suite, diagnose or fix, and return the exit status."""

import os
import re
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path

from envlint._base.disk import WriteError
from envlint._base.errors import SettingsError
from envlint._base.nodeids import get_nodeid_path
from envlint._base.printable import format_count
from envlint._base.project_lock import ProjectLockedError
from envlint._base.trial_edits import RevertError
from envlint._hunt import messages
from envlint._hunt.diagnosis import SINGLE_TEST_REPEAT_COUNT, SUITE_REPEAT_COUNT, OrderDiagnoser
from envlint._hunt.diagnosis_types import OrderDiagnosis
from envlint._hunt.display import HuntConsole
from envlint._hunt.project_claim import ProjectClaim
from envlint._hunt.project_environment import find_test_interpreter
from envlint._hunt.refusal_report import format_refusals
from envlint._hunt.runs import HuntError, PytestRun, PytestRunner
from envlint._hunt.shared_causes import find_shared_diagnosis
from envlint._hunt.suite_runs import RecordedOrder, SuiteRunner, read_failing_orders
from envlint._hunt.watchdog import Watchdog
from envlint._pytest_plugin.report import messages as report_messages
from envlint._pytest_plugin.report.records import PytestOutcome
from envlint._sandbox.session import Sandbox
from envlint._settings.load import load_settings
lazy from envlint._hunt.autofix.fix_session import FixSession

EXIT_CLEAN, EXIT_FINDINGS, EXIT_ERROR, EXIT_INTERRUPTED = 0, 1, 2, 130
_DEFAULT_SHUFFLE_COUNT = 5
_EXPECTED_ERRORS = (HuntError, SettingsError, ProjectLockedError, RevertError, WriteError, OSError)
_OPTION_WITH_SEPARATE_VALUE = re.compile(r"--[^=]+|-[^qvxsl-]")
type PlannedRun = tuple[str, Callable[[], PytestRun]]


def run_session(options: Namespace) -> int:
    """Run `envlint-hunt` with the parsed command line `options`, and return its exit status."""
    console = HuntConsole()
    try:
        with ExitStack() as exit_stack:
            return _run_in_project(options, console, exit_stack)
    except _EXPECTED_ERRORS as error:
        console.print_error(error)
        return EXIT_ERROR
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except Exception as error:
        if os.environ.get("ENVLINT_DEBUG"):
            raise
        # A traceback would exit with status 1, which means that the hunt found something.
        hint = "set ENVLINT_DEBUG=1 to see the traceback"
        console.print_error(HuntError(f"internal error: {error!r}; {hint}"))
        return EXIT_ERROR


def _run_in_project(options: Namespace, console: HuntConsole, exit_stack: ExitStack) -> int:
    """Acquire the hunt's resources on `exit_stack`, run its mode, and return the exit status."""
    directory = _find_test_directory(options.pytest_args)
    settings = load_settings(directory)
    python = find_test_interpreter(settings)
    scratch_directory = exit_stack.enter_context(
        tempfile.TemporaryDirectory(prefix="envlint-hunt-", ignore_cleanup_errors=True)
    )
    watchdog = exit_stack.enter_context(Watchdog(scratch_directory))
    project = ProjectClaim(exit_stack, watchdog, console.print_lines)
    project.claim_directory(directory)
    sandbox = Sandbox(Path(scratch_directory, "sandbox"), Path(settings.root))
    runner = PytestRunner(
        python, Path(scratch_directory), sandbox, watchdog, console.show_test_progress
    )
    suite_runner = SuiteRunner(runner, project, options, console.print_lines)
    session: _DiagnosisSession | FixSession
    if options.fix:
        session = FixSession(suite_runner, runner, Path(scratch_directory), console)
    else:
        session = _DiagnosisSession(options, suite_runner, runner, console)
    if python != sys.executable:
        console.print_lines([f"Running the tests with {python}"])
    try:
        with console.progress:
            return session.run()
    except _EXPECTED_ERRORS as error:
        if isinstance(error, OSError) and not options.fix:
            raise  # On a full disk, the results so far are unreliable.
        console.print_error(error)
        exit_status = EXIT_ERROR
    except KeyboardInterrupt:
        test = runner.interrupted_run and runner.interrupted_run.unfinished_test
        console.print_lines(["", f"Interrupted during {test}." if test else "Interrupted."])
        exit_status = EXIT_INTERRUPTED
    session.report_partial_results()
    return exit_status


def _find_test_directory(pytest_args: list[str]) -> str:
    """Return the directory of the first test path in `pytest_args`, or the working directory.

    The project must be known before pytest first runs. A path that follows an option may be that
    option's value, as in `--cov src`, so it counts only after a flag such as `-q`.
    """
    for previous, argument in pairwise(["", *pytest_args]):
        path = os.path.abspath(get_nodeid_path(argument))
        if argument.startswith("-") or _OPTION_WITH_SEPARATE_VALUE.fullmatch(previous):
            continue
        if os.path.exists(path):
            return path if os.path.isdir(path) else os.path.dirname(path)
    return os.getcwd()


class _DiagnosisSession:
    """The default mode: run the suite in several orders, and diagnose each test that varies."""

    def __init__(
        self,
        options: Namespace,
        suite_runner: SuiteRunner,
        runner: PytestRunner,
        console: HuntConsole,
    ) -> None:
        self._options, self.suite_runner, self._runner = options, suite_runner, runner
        self.print_lines, self._show_run_progress = console.print_lines, console.show_run_progress
        self._recorded_orders: list[RecordedOrder] = []
        self.diagnoses: list[OrderDiagnosis] = []
        self._requested_test: str | None = None
        """The node ID for `--failing-test`, once a run has shown it."""
        self._has_printed_totals = False

    def run(self) -> int:
        if self._options.failing_test is None:
            self.run_all_orders()
            self.diagnose_suite()
        else:
            self.diagnose_single_test(self._options.failing_test)
        self._report_totals()
        is_order_dependent = any(diagnosis.is_order_dependent for diagnosis in self.diagnoses)
        if is_order_dependent or self._runner.refusals:
            return EXIT_FINDINGS
        if early_end := self._find_early_end():
            raise HuntError(f"not every order was tested: {early_end}")
        return EXIT_CLEAN

    def _report_totals(self) -> None:
        refusals = format_refusals(self._runner.refusals, self.suite_runner.first_run)
        self.print_lines(
            [*refusals, "", *messages.format_totals(self.suite_runner, self.diagnoses)]
        )
        self._has_printed_totals = True

    def _find_early_end(self) -> str | None:
        """Describe the first run that ended early, since it cannot show that the suite is clean."""
        runs = [self.suite_runner.first_run, *self.suite_runner.suite_runs]
        return next(filter(None, map(PytestRun.describe_early_end, runs)), None)

    def run_all_orders(self) -> None:
        self._execute_runs(
            self._plan_replays() if self._options.report else self._plan_orders(), quiet=False
        )
        for order in self._recorded_orders:
            self._report_replay_differences(order)
        if self._options.each_file:
            files = self.suite_runner.list_test_files()
            planned_runs = [
                (f"{file} alone", partial(self.suite_runner.run_file, file)) for file in files
            ]
            self._execute_runs(list(planned_runs), quiet=True)

    def _plan_orders(self) -> list[PlannedRun]:
        seed, shuffle_count = self._options.seed, self._options.runs
        orders = {"usual order": "usual", "reverse order": "reverse", "every test twice": "twice"}
        for shuffle_seed in range(
            seed, seed + (_DEFAULT_SHUFFLE_COUNT if shuffle_count is None else shuffle_count)
        ):
            orders[f"shuffle with seed {shuffle_seed}"] = f"shuffle:{shuffle_seed}"
        return [
            (label, partial(self.suite_runner.run_suite, label, f"--envlint-order={order}"))
            for label, order in orders.items()
        ]

    def _plan_replays(self) -> list[PlannedRun]:
        self._recorded_orders = read_failing_orders(self._options.report)
        # The recorded order may be harmful on this machine, so it cannot be the reference run.
        run = self.suite_runner.run_with_options("--envlint-order=usual")
        if not run.tests:
            raise run.create_error()
        self.print_lines([messages.format_run_summary("usual order", run)])
        orders_by_label = {f"the order of {order.worker}": order for order in self._recorded_orders}
        return [
            (label, partial(self.suite_runner.run_recorded_order, label, order))
            for label, order in orders_by_label.items()
            for _ in range(self._options.runs or 1)
        ]

    def _execute_runs(self, planned_runs: list[PlannedRun], *, quiet: bool) -> None:
        """Execute `planned_runs` and print a line for each; if `quiet`, only for failures."""
        for index, (label, start_run) in enumerate(planned_runs):
            self._show_run_progress(label, index, len(planned_runs))
            run = start_run()
            if not quiet or not run.has_passed:
                self.print_lines([messages.format_run_summary(label, run)])

    def _report_replay_differences(self, order: RecordedOrder) -> None:
        """Print the tests of `order` that did not run, or did not fail, in its replay."""
        results = self.suite_runner.results
        if missing_tests := [test for test in order.tests if test not in results]:
            test_count = format_count(len(missing_tests), "test")
            self.print_lines([f"{test_count} of {order.worker} did not run here"])
        for test in order.failed:
            outcomes = self.suite_runner.get_outcomes(test)
            if outcomes in ({PytestOutcome.PASSED}, {PytestOutcome.SKIPPED}):
                local_outcome = outcomes.pop().value
                self.print_lines(
                    [f"{test} failed on {order.worker}; here it {local_outcome} in that order"]
                )

    def diagnose_suite(self) -> None:
        tests = self.suite_runner.list_tests_to_diagnose()
        known_causes: list[tuple[str, ...]] = []
        for index, test in enumerate(tests):
            if test in self._get_diagnosed_tests():
                continue
            self._show_run_progress(test, index, len(tests))
            for diagnosis in OrderDiagnoser(
                test, self.suite_runner, self._runner, known_causes, SUITE_REPEAT_COUNT
            ).diagnose_test():
                self._report_diagnosis(diagnosis)
                explained = self._get_diagnosed_tests()
                others = (other for other in tests if other not in explained)
                if shared := find_shared_diagnosis(
                    diagnosis, others, self.suite_runner, self._runner
                ):
                    self._report_diagnosis(shared)

    def diagnose_single_test(self, name: str) -> None:
        """Diagnose only the test `name`, for `--failing-test`.

        Stop running orders as soon as one gives an outcome that differs from the isolated one.
        """
        first, *orders = self._plan_replays() if self._options.report else self._plan_orders()
        self._execute_runs([first], quiet=False)
        while self._options.report and orders and name not in self.suite_runner.results:
            self._execute_runs([orders.pop(0)], quiet=False)  # it ran on another worker
        test = self._requested_test = self.suite_runner.resolve_nodeid(name)
        others = [other for other in self.suite_runner.first_run.tests if other != test]
        if not self._options.report and self.suite_runner.first_run.tests[-1] != test:
            orders.insert(0, ("that test last", partial(self._run_test_last, test, others)))
        diagnoser = OrderDiagnoser(
            test, self.suite_runner, self._runner, [], SINGLE_TEST_REPEAT_COUNT
        )
        isolated_outcome = diagnoser.run_in_isolation()
        while orders and self.suite_runner.get_outcomes(test) == {isolated_outcome}:
            self._execute_runs([orders.pop(0)], quiet=False)
        if (
            isolated_outcome
            and isolated_outcome is not PytestOutcome.FAILED
            and self.suite_runner.get_outcomes(test) == {isolated_outcome}
        ):
            self.print_lines(
                ["", f"{test} {isolated_outcome.value} alone and in each of these orders"]
            )
            return
        for test_diagnosis in diagnoser.diagnose_test():
            self._report_diagnosis(test_diagnosis)

    def _run_test_last(self, test: str, others: list[str]) -> PytestRun:
        return self.suite_runner.run_suite(
            "that test last", self._runner.write_order_option([*others, test])
        )

    def _report_diagnosis(self, diagnosis: OrderDiagnosis) -> None:
        self.diagnoses.append(diagnosis)
        self.print_lines(["", *messages.format_diagnosis(diagnosis)])

    def _get_diagnosed_tests(self) -> set[str]:
        return {test for diagnosis in self.diagnoses for test in diagnosis.tests}

    def report_partial_results(self) -> None:
        """After an error or an interrupt, print the failing tests that have no diagnosis yet."""
        if not self.suite_runner.suite_runs or self._has_printed_totals:
            return
        explained = self._get_diagnosed_tests()
        for test in self.suite_runner.list_tests_to_diagnose():
            is_requested = self._options.failing_test is None or test == self._requested_test
            if is_requested and test not in explained:
                results = self.suite_runner.results[test]
                labels = (
                    result.label for result in results if result.outcome is not PytestOutcome.PASSED
                )
                failed_labels = report_messages.format_names(labels, None)
                self.print_lines(
                    [f"NOT YET EXPLAINED {test}", f"  did not pass in: {failed_labels}"]
                )
        self._report_totals()
