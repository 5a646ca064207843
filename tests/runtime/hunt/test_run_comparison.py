"""`find_regressions`, which decides whether `envlint-hunt --fix` keeps an edit."""

import pytest

from envlint._hunt.run_comparison import find_regressions
from envlint._hunt.runs import PytestRun
from envlint._pytest_plugin.report.records import PytestOutcome


def build_run(results, **fields):
    """Return a run from `results` such as "a[1]=passed b=failed"."""
    pairs = [result.split("=") for result in results.split()]
    defaults = {
        "collected_count": len(pairs),
        "has_shut_down": True,
        "exit_status": int("failed" in results),
    }
    return PytestRun(
        [f"t.py::{name}" for name, _ in pairs],
        [PytestOutcome(outcome) for _, outcome in pairs],
        **defaults | fields,
    )


@pytest.mark.parametrize(
    ("before", "after", "fields", "expected"),
    [
        ("a=failed b=skipped", "a=passed b=passed", {}, []),
        ("a=passed", "a=skipped", {}, ["t.py::a is skipped"]),
        ("a=passed b=passed", "a=passed", {}, ["t.py::b does not run"]),
        ("a=passed", "a=passed b=failed", {}, ["t.py::b fails"]),
        ("a[x]=failed a[y]=passed", "a[y]=passed a[x]=failed", {}, []),
        ("a[1]=passed a[2]=failed", "a[3]=passed a[4]=failed", {}, []),
        ("a[1]=passed a[2]=failed", "a[3]=failed a[4]=passed", {}, ["t.py::a[1] fails"]),
        ("a=passed", "a=passed", {"exit_status": 1}, ["pytest exits with status 1 instead of 0"]),
        (
            "a=failed",
            "a=failed",
            {"has_shutdown_error": True},
            ["pytest raises an exception while it shuts down"],
        ),
        (
            "a=failed b=passed",
            "a=failed",
            {"unfinished_test": "t.py::a", "timeout": 12},
            ["t.py::a does not finish in 12 s"],
        ),
        ("a=passed b=passed", "a=passed", {"collected_count": 2}, ["pytest stops after t.py::a"]),
    ],
)
def test_regressions(before, after, fields, expected):
    regressions = find_regressions(build_run(before), build_run(after, **fields))
    assert [regression.description for regression in regressions] == expected
