"""The records that describe why a test's outcome varies."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from envlint._hunt.runs import PytestRun
from envlint._hunt.state.fixture import TestedFixture
from envlint._hunt.state.search import StateProof
from envlint._pytest_plugin.report.records import PytestOutcome


class DiagnosisKind(Enum):
    ORDER_DEPENDENT = auto()
    FAILS_IN_ISOLATION = auto()
    FLAKY = auto()
    NOT_BISECTED = auto()
    CANNOT_RUN_IN_ISOLATION = auto()
    REFUSED = auto()
    """The sandbox refused an operation in a run that the diagnosis needs."""


class OrderDiagnosis(NamedTuple):
    kind: DiagnosisKind
    tests: tuple[str, ...]
    """More than one if the tests have the same causes and were confirmed in one run."""
    run_label: str = ""
    isolated_outcome: PytestOutcome | None = None
    outcome_after_causes: PytestOutcome | None = None
    causes: tuple[str, ...] = ()
    """Node IDs of tests, or paths of test files whose import is sufficient."""
    command: str | None = None
    """A replay command; the one in which the test fails, if there is one."""
    reproducing_run: PytestRun | None = None
    proof: StateProof | None = None
    """The result of the search for the state that the causes change."""
    fixture: TestedFixture | None = None
    shared_files: Mapping[str, str] = {}
    """The files that the test opened after another test had changed them, with that test."""
    inherited_variables: Sequence[str] = ()
    """The variables of the user's shell without which a test that fails alone passes."""

    @property
    def is_order_dependent(self) -> bool:
        return self.kind in (DiagnosisKind.ORDER_DEPENDENT, DiagnosisKind.NOT_BISECTED)
