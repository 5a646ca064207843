"""Find why a test's outcome varies, and confirm the cause with a replay command.

A step is the node ID of a test to run, or the path of a test file to import.
"""

import json
import tempfile
from collections.abc import Iterator, Sequence

from envlint._base.nodeids import get_nodeid_path
from envlint._hunt.bisection import bisect_multiple_causes, bisect_single_cause
from envlint._hunt.diagnosis_types import DiagnosisKind, OrderDiagnosis
from envlint._hunt.replay import ReplayCommand, Replayer
from envlint._hunt.runs import PytestRun, PytestRunner
from envlint._hunt.state.records import StateChange
from envlint._hunt.state.search import StateProof
from envlint._hunt.state.trials import PollutionPair, describe_leak, find_inherited_variables
from envlint._hunt.suite_runs import OrderedTestResult, SuiteRunner
from envlint._pytest_plugin.report.records import LeakRecord, PytestOutcome
from envlint._pytest_plugin.report.shell_commands import append_options, is_file_nodeid

_MAX_KNOWN_CAUSES_TRIED = 2
# A whole suite needs more repeats: the more tests are diagnosed, the likelier it is that a flaky
# one repeats its outcome by chance.
SUITE_REPEAT_COUNT, SINGLE_TEST_REPEAT_COUNT = 3, 2


class _FlakyTestError(Exception):
    """Raised when two runs in the same order give the test different outcomes."""


class _RefusedRunError(Exception):
    """Raised when the sandbox refused an operation in a run of a replay command.

    The outcome of such a run is void, and its command is harmful outside the sandbox.
    """


class OrderDiagnoser:
    """Finds the preceding steps, and their leaks, that change the outcome of `test`.

    For example, test_c passes in isolation and fails after test_a and test_b:

        pytest test_c                              passes: the isolated outcome
        pytest test_b test_c                       passes: bisection keeps test_a
        pytest test_a test_c                       fails: test_a is the polluter
        pytest test_a test_c, with MODE restored   passes: MODE is the polluted state

    `known_causes` is shared between diagnosers and appended to, because one polluter often has many
    victims. Where no leak explains an outcome, a command must give that outcome `repeat_count`
    times, or the test is reported as flaky.
    """

    def __init__(
        self,
        test: str,
        suite_runner: SuiteRunner,
        runner: PytestRunner,
        known_causes: list[tuple[str, ...]],
        repeat_count: int,
    ) -> None:
        self._test = test
        self._suite_runner = suite_runner
        self._runner = runner
        self._known_causes = known_causes
        self._repeat_count = repeat_count
        self._replayer = Replayer(suite_runner, runner)
        self._isolated_command = self._replayer.build_command([test])

    def run_in_isolation(self) -> PytestOutcome | None:
        """Return the test's outcome when it is the only test, or None if it cannot run alone."""
        try:
            return self._get_stable_outcome(self._isolated_command)
        except _RefusedRunError:
            return None

    def diagnose_test(self) -> Iterator[OrderDiagnosis]:
        """Yield the test's diagnoses: one, or two if it also pollutes its own second run."""
        try:
            yield from map(self._add_shared_files, self._generate_diagnoses())
        except _FlakyTestError:
            yield self._add_shared_files(OrderDiagnosis(DiagnosisKind.FLAKY, (self._test,)))
        except _RefusedRunError:
            yield OrderDiagnosis(DiagnosisKind.REFUSED, (self._test,))

    def _add_shared_files(self, diagnosis: OrderDiagnosis) -> OrderDiagnosis:
        """Add the files through which another test may affect this one, if nothing else does."""
        if diagnosis.inherited_variables or (diagnosis.proof and diagnosis.proof.changes):
            return diagnosis
        results = self._suite_runner.results[self._test]
        runs = [result.run for result in results if result.outcome is not PytestOutcome.PASSED]
        if diagnosis.reproducing_run:
            runs = [diagnosis.reproducing_run]
        files = (run.shared_files.get(self._test) for run in runs)
        return diagnosis._replace(shared_files=next(filter(None, files), {}))

    def _generate_diagnoses(self) -> Iterator[OrderDiagnosis]:
        isolated_outcome = self._get_stable_outcome(self._isolated_command)
        if isolated_outcome is None:  # for example, because its node ID is random
            yield OrderDiagnosis(DiagnosisKind.CANNOT_RUN_IN_ISOLATION, (self._test,))
            return
        differing_results = [
            other
            for other in self._suite_runner.results[self._test]
            if other.outcome != isolated_outcome
        ]
        # pytest reports a higher-scoped fixture's teardown error on whichever test runs last.
        if (
            not differing_results
            or self._replayer.run_command(self._isolated_command).teardown_errors
        ):
            self._get_stable_outcome(self._isolated_command, repeat_count=2)
            yield OrderDiagnosis(
                DiagnosisKind.FAILS_IN_ISOLATION,
                (self._test,),
                isolated_outcome=isolated_outcome,
                command=self._isolated_command.format_command(),
                inherited_variables=find_inherited_variables(
                    self._runner, self._isolated_command, self._test
                )
                if isolated_outcome is PytestOutcome.FAILED
                else (),
            )
            return
        repeat_results = [other for other in differing_results if other.differs_on_repeat]
        first_results = [other for other in differing_results if not other.differs_on_repeat]
        reported_causes = set()
        for group in filter(None, (first_results, repeat_results)):
            result = min(group, key=lambda other: (not other.accesses, other.position))
            diagnosis = self._diagnose_result(result, isolated_outcome)
            if diagnosis.causes not in reported_causes:
                reported_causes.add(diagnosis.causes)
                yield diagnosis

    def _diagnose_result(
        self, result: OrderedTestResult, isolated_outcome: PytestOutcome
    ) -> OrderDiagnosis:
        """Find the steps that make the outcome in `result` differ from `isolated_outcome`."""
        for causes in self._generate_candidate_causes(result):
            if diagnosis := self._confirm_causes(causes, result, isolated_outcome):
                return diagnosis
        self._get_stable_outcome(self._isolated_command, repeat_count=self._repeat_count)
        if result.run.refusals:
            raise _RefusedRunError
        for _ in range(self._repeat_count):
            self._check_order_is_reproducible(result)
        command_text = (
            self._isolated_command.format_command()
            if isolated_outcome is PytestOutcome.FAILED
            else self._format_full_order_command(result)
        )
        return OrderDiagnosis(
            DiagnosisKind.NOT_BISECTED,
            (self._test,),
            result.label,
            isolated_outcome,
            result.outcome,
            (),
            command_text,
        )

    def _generate_candidate_causes(self, result: OrderedTestResult) -> Iterator[tuple[str, ...]]:
        """Yield tuples of steps that may cause the outcome in `result`, cheapest first.

        Computing a candidate may run pytest, so the caller stops at the first one that it confirms.
        """

        def reproduces_outcome(steps: list[str]) -> bool:
            return self._get_last_outcome(self._run_steps(steps, result)) is result.outcome

        triggers = (access.leak.trigger for access in result.accesses)
        leaking_steps = [
            step for step in dict.fromkeys(triggers) if step != get_nodeid_path(self._test)
        ]
        if len(leaking_steps) == 1:
            yield tuple(leaking_steps)
        elif leaking_steps and reproduces_outcome(leaking_steps):
            yield tuple(bisect_single_cause(leaking_steps, reproduces_outcome))
            yield tuple(bisect_multiple_causes(leaking_steps, reproduces_outcome)) or tuple(
                leaking_steps
            )
        if result.is_repeat:
            yield (self._test,)
        earlier = result.get_preceding_steps() - {self._test, get_nodeid_path(self._test)}
        yield from [known for known in self._known_causes if earlier >= set(known)][
            -_MAX_KNOWN_CAUSES_TRIED:
        ]

        tests = result.run.tests[: result.position]
        files = [file for file in result.run.files if file != get_nodeid_path(self._test)]
        are_imports_sufficient = bool(files) and reproduces_outcome(files)
        if steps := files if are_imports_sufficient else tests:
            yield tuple(bisect_single_cause(steps, reproduces_outcome))
        # Rule out a flaky test before the slower search; these two calls raise if it is one.
        self._get_stable_outcome(self._isolated_command, repeat_count=self._repeat_count)
        self._check_order_is_reproducible(result)
        if causes := bisect_multiple_causes([*files, *tests], reproduces_outcome):
            imported_files = {
                get_nodeid_path(cause) for cause in causes if not is_file_nodeid(cause)
            }
            yield tuple(cause for cause in causes if cause not in imported_files)

    def _confirm_causes(
        self, causes: tuple[str, ...], result: OrderedTestResult, isolated_outcome: PytestOutcome
    ) -> OrderDiagnosis | None:
        """Return a diagnosis if the test reproduces `result` after `causes`, else None."""
        replay_command = self._replayer.build_command([*causes, self._test])
        if self._get_stable_outcome(replay_command) is None and not replay_command.has_order_option:
            replay_command = replay_command.with_collected_order()
        if self._get_stable_outcome(replay_command) is not result.outcome:
            return None
        pair = PollutionPair(self._runner, replay_command, causes, self._test)
        proof = self._find_state(pair, replay_command, causes, isolated_outcome)
        fixture = None
        if proof.changes and isolated_outcome is PytestOutcome.PASSED:
            fixture = pair.find_fixture(
                proof.changes, self._build_order_command(result), result.run
            )
        if causes not in self._known_causes and self._test not in causes:
            self._known_causes.append(causes)
        return OrderDiagnosis(
            DiagnosisKind.ORDER_DEPENDENT,
            (self._test,),
            result.label,
            isolated_outcome,
            result.outcome,
            causes,
            (
                self._isolated_command
                if isolated_outcome is PytestOutcome.FAILED
                else replay_command
            ).format_command(),
            self._replayer.run_command(replay_command),
            proof,
            fixture,
        )

    def _find_state(
        self,
        pair: PollutionPair,
        replay_command: ReplayCommand,
        causes: Sequence[str],
        isolated_outcome: PytestOutcome,
    ) -> StateProof:
        """Find the state whose restore after `causes` gives the test its `isolated_outcome`."""
        run = self._replayer.run_command(replay_command)
        # An import-time leak that also occurs in isolation cannot change the outcome.
        own_import_leaks = {
            (leak.key, leak.writer)
            for leak in self._replayer.run_command(self._isolated_command).leaks
            if leak.is_by_import or leak.on_import_of
        }
        leaks: dict[str, StateChange] = {
            leak.key: describe_leak(leak)
            for leak in select_leaks_of_steps(causes, run)
            if (leak.key, leak.writer) not in own_import_leaks
        }
        accessed_keys = {access.leak.key for access in run.accesses.get(len(run.tests) - 1, ())}
        search = pair.create_search(list(leaks.values()), isolated_outcome)
        proof = search.prove_leaks([leak for key, leak in leaks.items() if key in accessed_keys])
        if proof.changes:
            return proof
        # Rule out a flaky test before the slower search; these two calls raise if it is one.
        self._get_stable_outcome(replay_command, repeat_count=self._repeat_count)
        self._get_stable_outcome(self._isolated_command, repeat_count=self._repeat_count)
        return search.find_state()

    def _build_order_command(self, result: OrderedTestResult) -> ReplayCommand:
        """Return a command that repeats the run of `result`, up to the diagnosed test."""
        order = self._runner.write_order_option(result.run.tests[: result.position + 1])
        arguments = append_options(self._suite_runner.pytest_args, [order, "--maxfail=0"])
        return ReplayCommand(tuple(arguments), ())

    def _get_stable_outcome(
        self, replay_command: ReplayCommand, repeat_count: int = 1
    ) -> PytestOutcome | None:
        """Return the test's outcome under `replay_command`, or None if it did not run last.

        Raise `_FlakyTestError` unless `repeat_count` runs of the command agree.
        """
        outcomes = set()
        for attempt in range(repeat_count):
            run = self._replayer.run_command(replay_command, attempt)
            if run.refusals:
                raise _RefusedRunError
            outcomes.add(self._get_last_outcome(run))
            if len(outcomes) > 1:
                raise _FlakyTestError
        return outcomes.pop()

    def _get_last_outcome(self, run: PytestRun) -> PytestOutcome | None:
        """Return the test's outcome if it was the last test of `run`, else None.

        If no test ran, return the outcome of the first file that could not be collected.
        """
        if run.tests:
            return (
                run.outcomes[-1] if run.find_last_index(self._test) == len(run.tests) - 1 else None
            )
        return next(iter(run.uncollected.values()), None)

    def _check_order_is_reproducible(self, result: OrderedTestResult) -> None:
        """Rerun the order of `result`, and raise `_FlakyTestError` if the outcome differs."""
        order = result.run.tests[: result.position + 1]
        if any(result.run is run for run in self._suite_runner.file_runs):
            run = self._run_steps(order[:-1], result)
        else:
            run = self._suite_runner.run_with_options(self._runner.write_order_option(order))
        if self._get_last_outcome(run) is not result.outcome:
            raise _RefusedRunError if run.refusals else _FlakyTestError

    def _run_steps(self, steps: list[str], result: OrderedTestResult) -> PytestRun:
        """Run the tests in `steps` and then the diagnosed test, importing only their files.

        The files are imported in the order of the run that produced `result`.
        """
        suite_runner, steps = self._suite_runner, [*steps, self._test]
        requested_files = {get_nodeid_path(step) for step in steps}
        files = [
            suite_runner.format_target(file) for file in result.run.files if file in requested_files
        ]
        order = self._runner.write_order_option(steps)
        common_options = [
            f"--rootdir={suite_runner.first_run.root}",
            "--maxfail=0",
            "--continue-on-collection-errors",
        ]
        files = files or [suite_runner.format_target(get_nodeid_path(self._test))]
        return self._runner.run_pytest(
            [*suite_runner.first_run.options, *common_options, order, *files]
        )

    def _format_full_order_command(self, result: OrderedTestResult) -> str:
        """Return a pytest command that replays the order of `result` up to the diagnosed test.

        The order is saved in a temporary file that is kept, so the command works after envlint-hunt
        exits.
        """
        descriptor, path = tempfile.mkstemp(prefix="envlint-order-", suffix=".json")
        with open(descriptor, "w", encoding="utf-8") as file:
            json.dump(result.run.tests[: result.position + 1], file, indent=0)
        options = (*self._suite_runner.pytest_args, "--maxfail=0", f"--envlint-order=file:{path}")
        return ReplayCommand(options, ()).format_command()


def select_leaks_of_steps(causes: Sequence[str], run: PytestRun) -> list[LeakRecord]:
    """Return the leaks in `run` that `causes`, or the imports of their files, triggered."""
    triggers = {*causes, *map(get_nodeid_path, causes)}
    return [leak for leak in run.leaks if leak.trigger in triggers]
