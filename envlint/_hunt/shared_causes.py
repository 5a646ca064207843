"""Test a confirmed cause on all undiagnosed tests at once, which saves a bisection for each."""

from collections.abc import Iterable
from dataclasses import replace

from envlint._base.nodeids import get_nodeid_path
from envlint._hunt.diagnosis_types import DiagnosisKind, OrderDiagnosis
from envlint._hunt.replay import ReplayCommand, Replayer
from envlint._hunt.runs import PytestRun, PytestRunner
from envlint._hunt.state.records import TrialRequest
from envlint._hunt.state.trials import run_trial
from envlint._hunt.suite_runs import SuiteRunner
from envlint._pytest_plugin.report.records import PytestOutcome


def find_shared_diagnosis(
    confirmed: OrderDiagnosis,
    unexplained: Iterable[str],
    suite_runner: SuiteRunner,
    runner: PytestRunner,
) -> OrderDiagnosis | None:
    """Return a copy of `confirmed` for the tests in `unexplained` that have the same causes.

    Return None if fewer than two do; a single test gets a diagnosis of its own.
    """
    if confirmed.kind is not DiagnosisKind.ORDER_DEPENDENT or confirmed.causes == confirmed.tests:
        return None
    replayer = Replayer(suite_runner, runner)
    proof = confirmed.proof if confirmed.proof and confirmed.proof.changes else None
    tests = [test for test in unexplained if _may_share_causes(confirmed, test, suite_runner)]
    # Repeat after removing any test, because that test may have caused the others' outcomes.
    while len(tests) > 1:
        without_causes, after_causes = (
            replayer.build_command(tests),
            replayer.build_command([*confirmed.causes, *tests]),
        )
        checks: list[tuple[ReplayCommand, TrialRequest | None, PytestOutcome | None]] = [
            (after_causes, None, confirmed.outcome_after_causes),
            (without_causes, None, confirmed.isolated_outcome),
        ]
        if proof:
            request = replace(proof.request, victim_count=len(tests))
            checks.append((after_causes, request, confirmed.isolated_outcome))
        for command, trial, outcome in checks:
            run = run_trial(runner, command, trial)[0] if trial else replayer.run_command(command)
            matching_tests = _select_tests_with_outcome(outcome, tests, run)
            if run.refusals and matching_tests == tests:
                return None  # The command would be harmful outside the sandbox.
            if matching_tests != tests:
                tests = matching_tests
                break
        else:
            failing_command = (
                without_causes
                if confirmed.isolated_outcome is PytestOutcome.FAILED
                else after_causes
            )
            return confirmed._replace(
                tests=tuple(tests),
                run_label="",
                proof=proof,
                fixture=None,
                shared_files={},
                command=failing_command.format_command(),
                reproducing_run=replayer.run_command(after_causes),
            )
    return None


def _may_share_causes(confirmed: OrderDiagnosis, test: str, suite_runner: SuiteRunner) -> bool:
    """Return whether `test` ever had the outcome in `confirmed` after the same causes."""
    results = suite_runner.results[test]
    if not {test, get_nodeid_path(test)}.isdisjoint(confirmed.causes):
        return False
    if any(result.differs_on_repeat for result in results):
        return False  # It also pollutes itself, which needs a separate diagnosis.
    return any(
        result.outcome is confirmed.outcome_after_causes
        and result.get_preceding_steps() >= set(confirmed.causes)
        for result in results
    )


def _select_tests_with_outcome(
    outcome: PytestOutcome | None, tests: list[str], run: PytestRun
) -> list[str]:
    indexes = {test: run.find_last_index(test) for test in tests}
    return [
        test
        for test, index in indexes.items()
        if index is not None and run.outcomes[index] is outcome and not run.is_refused(test)
    ]
