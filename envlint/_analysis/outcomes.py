"""What an owner does to one resource, and the variables that can share one such outcome."""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from envlint._analysis.classification import ExecutionResult, StaticLeak, classify_writes
from envlint._interpreter.execution import EffectLog
from envlint._interpreter.state import ANY_VARIABLE, CallTrace, Resource, UnresolvedRestore
from envlint._syntax import operations as ir
from envlint._syntax.limits import MAX_STEPS, NotAnalyzed

EQUIVALENT_SAMPLE_SIZE = 8
"""Of the variables that the same lines write, this many with one outcome represent the rest."""
_MAX_SAMPLE_STEPS = 20_000
"""Once a sample has taken this many steps, two variables are enough."""


class ResourceOutcome(NamedTuple):
    """What an owner does to one resource."""

    leaks: tuple[StaticLeak, ...] = ()
    is_left_changed: bool = False
    is_left_changed_when_passing: bool = False
    unresolved_restores: tuple[tuple[ir.Site, UnresolvedRestore], ...] = ()
    """The inconclusive writes, each with the code that may restore it."""


class EquivalentVariable(NamedTuple):
    """An earlier variable with the same access pattern as a later one."""

    resource: Resource
    sites: dict[ir.Site, ir.Site]
    """Maps each site of the earlier variable to the corresponding site of the later one."""

    def translate_outcome(self, outcome: ResourceOutcome) -> ResourceOutcome:
        """Return the later variable's outcome, given the earlier variable's `outcome`."""
        leaks = (
            leak._replace(
                site=self.sites.get(leak.site, leak.site),
                restore=leak.restore and self.sites.get(leak.restore, leak.restore),
                trace=CallTrace(
                    tuple(self.sites.get(call, call) for call in leak.trace.calls),
                    leak.trace.skipped_by,
                ),
            )
            for leak in outcome.leaks
        )
        return outcome._replace(leaks=tuple(leaks))


class VariableSample:
    """Lets a few executed variables represent the hundreds that one owner may write."""

    def __init__(
        self, effect_log: EffectLog, equivalents: dict[Resource, EquivalentVariable]
    ) -> None:
        self._events = {key: frozenset(events) for key, events in effect_log.write_events.items()}
        self._equivalents = equivalents
        self.outcomes: dict[Resource, ResourceOutcome] = {}
        self._outcomes_by_events: dict[Hashable, list[ResourceOutcome]] = {}
        self._steps_by_events: Counter[Hashable] = Counter()
        self._costs: list[int] = []
        self._unexecuted: set[Hashable] = set()
        self._resource_count = 0

    def expect(self, resources: list[Resource]) -> None:
        """Record which of `resources` will need executions of their own."""
        self._resource_count = len(resources)
        self._unexecuted = {
            self._events[resource]
            for resource in resources
            if resource not in self._equivalents or self._equivalents[resource].resource == resource
            if len(self._events[resource]) > 1
        }

    def find_outcome(self, resource: Resource) -> ResourceOutcome | None:
        """Return the outcome of `resource` if the variables executed so far imply it."""
        events = self._events.get(resource)
        outcomes = self._outcomes_by_events.get(events, []) if events else []
        is_expensive = self._steps_by_events[events] > _MAX_SAMPLE_STEPS
        sample_size = 2 if is_expensive else EQUIVALENT_SAMPLE_SIZE
        if len(outcomes) >= sample_size and len(set(outcomes)) == 1:
            return outcomes[0]
        equivalent = self._equivalents.get(resource)
        if equivalent and equivalent.resource in self.outcomes:
            return equivalent.translate_outcome(self.outcomes[equivalent.resource])
        return None

    def add_outcome(self, resource: Resource, outcome: ResourceOutcome, steps: int) -> None:
        """Record an executed `resource`. Raise `NotAnalyzed` if the rest cannot fit the limit."""
        events = self._events.get(resource)
        self._outcomes_by_events.setdefault(events, []).append(outcome)
        self._steps_by_events[events] += steps
        self._unexecuted.discard(events)
        self._costs.append(steps)
        is_full = len(self._costs) == EQUIVALENT_SAMPLE_SIZE
        if is_full and min(self._costs) * len(self._unexecuted) > MAX_STEPS:
            raise NotAnalyzed(
                f"following {self._resource_count:,} variables takes more than {MAX_STEPS:,} steps"
            )


def compute_outcome(resource: Resource, results: list[ExecutionResult]) -> ResourceOutcome:
    changed = [
        (result, state)
        for result in results
        for state in result.final_states
        if state.value != state.initial_value
    ]
    # Without their resource, the outcomes of different variables can be compared and reused.
    leaks, unresolved_restores = classify_writes(resource, results)
    leaks = [leak._replace(resource=ANY_VARIABLE) for leak in leaks]
    is_left_changed_when_passing = any(
        not state.has_failed and not (result.is_set and resource.key) for result, state in changed
    )
    return ResourceOutcome(
        tuple(leaks),
        bool(changed),
        is_left_changed_when_passing,
        tuple(unresolved_restores.items()),
    )
