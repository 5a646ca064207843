"""Read and change the outcomes in pytest's reports of a test's setup, call and teardown."""

import pytest

from envlint._pytest_plugin.report.records import PytestOutcome


def add_error(report: pytest.TestReport | pytest.CollectReport, message: str) -> None:
    """Fail `report` with `message`, or add `message` as a section if it has already failed."""
    if report.failed:
        report.sections.append(("envlint", message))
    else:
        report.outcome, report.longrepr = "failed", message
        vars(report).pop("wasxfail", None)


def is_rerun(report: pytest.TestReport) -> bool:
    """Return whether pytest-rerunfailures has discarded the attempt of `report` for a rerun."""
    return str(report.outcome) == "rerun"


def merge_outcome(report: pytest.TestReport, previous_outcome: PytestOutcome) -> PytestOutcome:
    """Return a test's outcome after `report`. The first failure or error takes precedence."""
    if is_rerun(report):
        return PytestOutcome.PASSED
    if previous_outcome in (PytestOutcome.FAILED, PytestOutcome.ERROR) or report.passed:
        return previous_outcome
    if report.skipped:
        # Only a subtest's report has `context`; a skipped subtest does not skip the test.
        return previous_outcome if hasattr(report, "context") else PytestOutcome.SKIPPED
    return PytestOutcome.ERROR if report.when in ("setup", "teardown") else PytestOutcome.FAILED
