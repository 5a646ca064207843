"""Compare two runs of a suite in the same order, to find what an edit made worse."""

from collections import defaultdict, deque
from typing import NamedTuple

from envlint._base.nodeids import strip_parameter_id
from envlint._hunt.messages import OUTCOME_VERBS
from envlint._hunt.runs import PytestRun
from envlint._pytest_plugin.report.records import PytestOutcome


class Regression(NamedTuple):
    test: str
    """The node ID in the earlier run, or "" if the regression concerns the run as a whole."""
    description: str
    """A clause such as "test_a.py::test_b fails"."""


def match_tests(before: PytestRun, after: PytestRun) -> dict[str, int]:
    """Map the node ID of each test in `before` to the index of the same test in `after`.

    A parameter ID may differ between runs, as when it contains a `uuid4()` or an address. Such
    tests are matched by their position among the unmatched tests of the same function.
    """
    indexes = {test: index for index, test in enumerate(after.tests)}
    matches = {test: indexes.pop(test) for test in before.tests if test in indexes}
    unmatched_indexes: defaultdict[str, deque[int]] = defaultdict(deque)
    for test, index in indexes.items():
        unmatched_indexes[strip_parameter_id(test)].append(index)
    for test in before.tests:
        if test not in matches and (candidates := unmatched_indexes[strip_parameter_id(test)]):
            matches[test] = candidates.popleft()
    return matches


def find_regressions(before: PytestRun, after: PytestRun) -> list[Regression]:
    """Return how `after` is worse than `before`. A test that newly passes is no regression.

    Tests that `after` never reached are not listed if a crash or a timeout explains them.
    """
    matches, regressions = match_tests(before, after), []
    early_end = after.describe_early_end()
    for test, outcome in zip(before.tests, before.outcomes, strict=True):
        if test not in matches:
            if not early_end:
                regressions.append(Regression(test, f"{test} {OUTCOME_VERBS[None]}"))
        elif early_end and after.unfinished_test and matches[test] == len(after.tests) - 1:
            regressions.append(Regression(test, early_end))
        elif (new_outcome := after.outcomes[matches[test]]) not in (outcome, PytestOutcome.PASSED):
            regressions.append(Regression(test, f"{test} {OUTCOME_VERBS[new_outcome]}"))
    matched_indexes = set(matches.values())
    regressions += [
        Regression(test, f"{test} fails")
        for index, (test, outcome) in enumerate(zip(after.tests, after.outcomes, strict=True))
        if index not in matched_indexes and outcome is PytestOutcome.FAILED
    ]
    if early_end and not after.unfinished_test:
        regressions.append(Regression("", early_end))
    elif after.has_shutdown_error and not before.has_shutdown_error:
        regressions.append(Regression("", "pytest raises an exception while it shuts down"))
    # A failed test explains status 1. Reporting the status too would hide that the test is flaky.
    elif after.exit_status not in (0, before.exit_status) and not (
        early_end or (after.exit_status == 1 and after.failed_tests)
    ):
        statuses = f"{after.exit_status} instead of {before.exit_status}"
        regressions.append(Regression("", f"pytest exits with status {statuses}"))
    return regressions
