"""Execute one test abstractly with a leak and without it, to see whether it depends on the leak."""

from contextlib import suppress
from enum import Enum, auto
from itertools import chain

from envlint._fixes.safety.event_interpreter import PASSING_KINDS, EventKind
from envlint._fixes.safety.leak_injection import LEAKED, LeakInterpreter, Scenario
from envlint._fixes.safety.reads import ReadDetector
from envlint._interpreter import values as v
from envlint._interpreter.execution import AssertionOutcome
from envlint._library_specs.scopes import Scope
from envlint._syntax.limits import NotAnalyzed


class Dependence(Enum):
    """How a test that reaches a read of a leaked resource is affected by the leak."""

    UNKNOWN = auto()
    """The interpreter did not get to the read, or cannot decide an assertion about it."""
    NONE = auto()
    """The test overwrites the resource before the read."""
    VICTIM = auto()
    """The assertions that the leak affects hold without it."""
    READS = auto()
    """The test reads the leaked value, and asserts nothing that is known to depend on it."""
    FAILS = auto()
    """The test fails without the leak."""
    MODIFIES = auto()
    """Without the leak, the test writes, deletes or connects to something else."""


def compare_executions(detector: ReadDetector, scenario: Scenario) -> Dependence:
    """Return how the leak affects the test. Only what the interpreter has seen can clear it."""
    with suppress(NotAnalyzed):
        without = LeakInterpreter(detector, scenario, None)
        # A guard that saves the value is also a read, but not the one on the path.
        readers = {event.node for event in without.events if event.kind not in PASSING_KINDS}
        if without.has_read and any(map(without.follows, readers)):
            leaked = v.UNSET if scenario.is_removal else LEAKED
            return _classify_difference(without, LeakInterpreter(detector, scenario, leaked))
    return Dependence.UNKNOWN


def _is_passing(run: LeakInterpreter) -> bool:
    errors = (event for event in run.events if event.kind is EventKind.RAISES_KEY_ERROR)
    return bool(run.values[Scope.FUNCTION]) and not any(error.in_teardown for error in errors)


def _classify_difference(without: LeakInterpreter, with_leak: LeakInterpreter) -> Dependence:
    # The real leak may take either side of a branch on its unknown value, so neither counts.
    known = with_leak.required_conditions.union(*chain(*without.events.values()))
    occurrences = with_leak.events.items()
    certain = {
        e._replace(writer=None) for e, paths in occurrences if any(map(known.issuperset, paths))
    }
    events = {event._replace(writer=None) for event in without.events}
    changed = events - certain
    if any(event.kind is EventKind.MODIFIES for event in changed):
        return Dependence.MODIFIES
    # An assertion that seems to fail either way has been misread.
    fails = any(event.outcome is AssertionOutcome.FAILS for event in changed) and all(
        event.outcome is not AssertionOutcome.FAILS for event in certain - events
    )
    if fails or (_is_passing(with_leak) and not _is_passing(without)):
        return Dependence.FAILS
    if outcomes := {event.outcome for event in changed if event.kind is EventKind.ASSERTS}:
        # An assertion may be too weak to show what a call with another argument would do.
        calls = {(event.name, event.values) for event in changed if event.kind in PASSING_KINDS}
        is_passed_on = calls - {(event.name, event.values) for event in certain}
        # `pytest.raises` has no operands that would show its dependence on the value.
        outcomes.update(event.outcome for event in events if event.outcome and not event.values)
        holds = outcomes == {AssertionOutcome.HOLDS} and not is_passed_on
        return Dependence.VICTIM if holds else Dependence.UNKNOWN
    is_read = any(e.kind not in PASSING_KINDS or e.has_value_argument for e in changed)
    return Dependence.READS if is_read else Dependence.NONE
