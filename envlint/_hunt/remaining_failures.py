"""Explain the tests that still fail after `envlint-hunt --fix`."""

from collections.abc import Callable, Iterable

from envlint._hunt import messages
from envlint._hunt.diagnosis import SINGLE_TEST_REPEAT_COUNT, OrderDiagnoser
from envlint._hunt.runs import PytestRun, PytestRunner
from envlint._hunt.suite_runs import SuiteRunner
from envlint._pytest_plugin.report.messages import format_names
from envlint._pytest_plugin.report.records import PytestOutcome

_MAX_DIAGNOSED_TESTS = 3
"""A diagnosis takes about ten short runs, and a suite may have many unrelated failures."""


def report_remaining_failures(
    run: PytestRun,
    suite_runner: SuiteRunner,
    runner: PytestRunner,
    print_lines: Callable[[Iterable[str]], None],
) -> bool:
    """Name the failed tests of `run`, and return whether one of them depends on the order.

    No fix of a leak helps a test that receives a variable's old value from a cache or a global. So
    a test that fails after the plugin saw such a value is diagnosed, if it passes alone.
    """
    indexes = (run.find_last_index(value.owner) for value in run.cached_values)
    first_index = min((index for index in indexes if index is not None), default=len(run.tests))
    failed_tests = list(dict.fromkeys(run.failed_tests))
    later_tests = set(run.tests[first_index + 1 :])
    suite_runner.results.clear()  # Earlier runs had other files.
    suite_runner.record_results("usual order", run)
    known_causes: list[tuple[str, ...]] = [(value.owner,) for value in run.cached_values[:1]]
    is_order_dependent = False
    for test in [test for test in failed_tests if test in later_tests][:_MAX_DIAGNOSED_TESTS]:
        diagnoser = OrderDiagnoser(
            test, suite_runner, runner, known_causes, SINGLE_TEST_REPEAT_COUNT
        )
        if diagnoser.run_in_isolation() is not PytestOutcome.PASSED:
            continue
        for diagnosis in diagnoser.diagnose_test():
            print_lines(["", *messages.format_diagnosis(diagnosis)])
            is_order_dependent |= diagnosis.is_order_dependent
        failed_tests.remove(test)
    if failed_tests:
        names = format_names(failed_tests, _MAX_DIAGNOSED_TESTS)
        print_lines([f"Still failing: {names}; `envlint-hunt --failing-test ID` explains one"])
    return is_order_dependent
