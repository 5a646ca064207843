"""Run the test suite in several orders, and record each test's outcome in each run."""

import difflib
import os
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from envlint._base.nodeids import get_nodeid_path
from envlint._base.paths import to_portable_path
from envlint._base.trial_edits import TrialEdits
from envlint._hunt.project_claim import ProjectClaim
from envlint._hunt.runs import HuntError, PytestRun, PytestRunner
from envlint._pytest_plugin.report import messages
from envlint._pytest_plugin.report.reading import ReportError, read_report
from envlint._pytest_plugin.report.records import AccessRecord, PytestOutcome
from envlint._pytest_plugin.report.shell_commands import (
    append_options,
    format_command,
    to_pytest_argument,
)
from envlint._sandbox.session import Sandbox

_TESTS_FAILED, _INTERNAL_ERROR, _USAGE_ERROR = 1, 3, 4


class OrderedTestResult(NamedTuple):
    """The outcome of the test at index `position` of `run`; `label` names that run."""

    label: str
    run: PytestRun
    position: int
    outcome: PytestOutcome

    @property
    def accesses(self) -> list[AccessRecord]:
        return self.run.accesses.get(self.position, [])

    @property
    def is_repeat(self) -> bool:
        """Whether the same test ran just before, as with `--envlint-order=twice`."""
        return (
            self.position > 0 and self.run.tests[self.position - 1] == self.run.tests[self.position]
        )

    @property
    def differs_on_repeat(self) -> bool:
        return self.is_repeat and self.run.outcomes[self.position - 1] is not self.outcome

    def get_preceding_steps(self) -> set[str]:
        """Return the test files that were imported and the tests that ran before this test."""
        return {*self.run.files, *self.run.tests[: self.position]}


class RecordedOrder(NamedTuple):
    worker: str
    tests: list[str]
    failed: list[str]


def read_failing_orders(path: Path) -> list[RecordedOrder]:
    """Return the test order of each worker that had a failure, from the report at `path`."""
    try:
        report = read_report(path)
    except ReportError as error:
        raise HuntError(str(error)) from None
    orders = [
        RecordedOrder(
            worker,
            [test.nodeid for test in tests],
            [
                test.nodeid
                for test in tests
                if test.outcome in (PytestOutcome.FAILED, PytestOutcome.ERROR)
            ],
        )
        for worker, tests in report.workers.items()
    ]
    if not any(order.failed for order in orders):
        raise HuntError(f"{path} records no failed test, so there is no order to replay")
    return [order for order in orders if order.failed]


class SuiteRunner:
    """Runs the suite with the user's pytest arguments, and indexes the results by node ID."""

    def __init__(
        self,
        runner: PytestRunner,
        project: ProjectClaim,
        options: Namespace,
        print_lines: Callable[[Iterable[str]], None],
    ) -> None:
        self._runner, self._project, self._print_lines = runner, project, print_lines
        self._hunt_args: list[str] = options.hunt_args
        self.pytest_args: list[str] = options.pytest_args
        self.suite_runs: list[PytestRun] = []
        self.file_runs: list[PytestRun] = []
        self.results: dict[str, list[OrderedTestResult]] = {}

    @property
    def first_run(self) -> PytestRun:
        """The reference run: the user's ordinary run, in the usual order."""
        assert self._runner.reference_run
        return self._runner.reference_run

    @property
    def trial_edits(self) -> TrialEdits:
        return self._project.trial_edits

    @property
    def sandbox(self) -> Sandbox:
        return self._runner.sandbox

    def format_target(self, nodeid: str) -> str:
        """Return `nodeid`, which is relative to the rootdir, as an argument for pytest here."""
        return to_pytest_argument(nodeid, self.first_run.root, os.getcwd())

    def run_with_options(
        self, *options: str, watched_functions: Sequence[tuple[str, str]] = ()
    ) -> PytestRun:
        """Run pytest with the user's arguments plus `options`, without recording the results.

        The first call makes the reference run, so its `options` must keep the usual order.
        """
        if self._runner.reference_run is None:
            return self._make_reference_run(options)
        options = (*options, "--maxfail=0")
        if crashed_test := self.first_run.unfinished_test:
            # Otherwise no run could contain both a test before it and a test after it.
            options = (*options, f"--envlint-exclude={crashed_test}")
        return self._runner.run_pytest(
            append_options(self.pytest_args, options), watched_functions=watched_functions
        )

    def _make_reference_run(self, options: tuple[str, ...]) -> PytestRun:
        """Run the suite unrestricted, as the user does, and return a run that includes every test.

        The user's `-x` or `--maxfail` stays in effect, because the failed test may be the one whose
        leak protects the rest. The suite then runs again to its end, in the sandbox.
        """
        run = self._runner.reference_run = self._run_with_missing_setup(options)
        if run.root:
            self._project.claim_directory(run.root)
        is_stopped_by_maxfail = run.exit_status == _TESTS_FAILED and run.has_shut_down
        if run.is_complete or not (is_stopped_by_maxfail and run.failed_tests):
            return run
        full_run = self.run_with_options(*options)
        if full_run.refusals:
            refusal = full_run.refusals[0]
            raise HuntError(
                f"-x or --maxfail stops your run at {run.failed_tests[-1]}, and without it "
                f"{refusal.nodeid or 'pytest'} would {refusal.describe()}; fix that test, or "
                "pass `-- --maxfail=0` to allow that"
            )
        self._runner.reference_run = full_run
        return full_run

    def _run_with_missing_setup(self, options: tuple[str, ...]) -> PytestRun:
        """Run pytest with `options`, and detect a missing setup, such as Django settings.

        Add the missing options and retry where possible, else raise `HuntError` with the remedy.
        """
        options = (*options, "--envlint-stop-for-setup")
        run = self._runner.run_pytest(append_options(self.pytest_args, options))
        missing = run.missing_setup
        needs_user = missing and (missing.needs_pytest_django or missing.is_settings_module_guessed)
        if missing and missing.is_required and not needs_user:
            self.pytest_args = append_options(self.pytest_args, missing.options)
            added = format_command(missing.options, (), {}, "Added for pytest:")
            self._print_lines([*messages.format_missing_setup_causes(missing), added])
            run = self._runner.run_pytest(append_options(self.pytest_args, options))
        if missing := run.missing_setup:
            arguments = [*self._hunt_args, "--", *append_options(self.pytest_args, missing.options)]
            lines = messages.format_missing_setup(
                missing, format_command(arguments, (), os.environ, "envlint-hunt")
            )
            if missing.is_required:
                raise HuntError("\n".join(lines))
            self._print_lines(lines)
        return run

    def run_suite(self, label: str, *options: str) -> PytestRun:
        """Run the suite with `options`, and record its results under `label`."""
        run = self.run_with_options(*options)
        has_no_result = not run.tests or run.exit_status in (_INTERNAL_ERROR, _USAGE_ERROR)
        if has_no_result and not (run.refusals or run.timeout):
            raise run.create_error()
        self.suite_runs.append(run)
        self.record_results(label, run)
        return run

    def run_recorded_order(self, label: str, order: RecordedOrder) -> PytestRun:
        """Replay `order` from a report, and record its results under `label`."""
        run = self._runner.run_pytest(
            append_options(
                self.pytest_args, [self._runner.write_order_option(order.tests), "--maxfail=0"]
            )
        )
        # If a failed test is not collected, the replay would pass without having tested it.
        missing = [test for test in order.failed if test not in run.tests]
        if run.root and missing and len(run.tests) == run.collected_count and not run.uncollected:
            raise HuntError(
                f"{missing[0]} failed on {order.worker} but is not collected here; "
                "give the pytest arguments of that run after `--`"
            )
        if not (run.tests or run.refusals):
            raise run.create_error()
        self.suite_runs.append(run)
        self.record_results(label, run)
        return run

    def list_test_files(self) -> list[str]:
        return list(dict.fromkeys(get_nodeid_path(test) for test in self.results))

    def run_file(self, file: str) -> PytestRun:
        """Run only the tests of `file`, and record their results."""
        tests = [test for test in self.results if get_nodeid_path(test) == file]
        arguments = [*self.first_run.options, f"--rootdir={self.first_run.root}", "--maxfail=0"]
        run = self._runner.run_pytest(
            [*arguments, self._runner.write_order_option(tests), self.format_target(file)]
        )
        if not run.tests:  # Collection failed; attribute that to the file's first test.
            run.tests, run.outcomes = tests[:1], [run.uncollected.get(file, PytestOutcome.FAILED)]
        self.file_runs.append(run)
        self.record_results(f"{file} alone", run)
        return run

    def record_results(self, label: str, run: PytestRun) -> None:
        for index, (test, outcome) in enumerate(zip(run.tests, run.outcomes, strict=True)):
            results = self.results.setdefault(test, [])
            if not run.is_refused(test):
                results.append(OrderedTestResult(label, run, index, outcome))

    def get_outcomes(self, test: str) -> set[PytestOutcome]:
        return {result.outcome for result in self.results.get(test, ())}

    def resolve_nodeid(self, name: str) -> str:
        """Return the node ID for `name`, whose path is relative to the rootdir or the cwd.

        Raise `HuntError` if no such test ran.
        """
        path, separator, rest = name.partition("::")
        from_root = to_portable_path(path or ".", self.first_run.root)
        for test in (name, from_root + separator + rest):
            if test in self.results:
                return test
        similar = difflib.get_close_matches(name, self.results, n=1)
        hint = f"; did you mean {similar[0]}?" if similar else ""
        raise HuntError(f"no test that ran is named {name}{hint}")

    def list_tests_to_diagnose(self) -> list[str]:
        """Return the tests whose outcome varied between runs, then those that always failed."""
        outcomes_by_test = {test: self.get_outcomes(test) for test in self.results}
        differing = [test for test, outcomes in outcomes_by_test.items() if len(outcomes) > 1]
        return differing + [
            test
            for test, outcomes in outcomes_by_test.items()
            if outcomes == {PytestOutcome.FAILED}
        ]
