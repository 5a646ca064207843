"""One recorded run of a statement, which can be applied to any state with the same inputs."""

from collections.abc import Hashable
from itertools import groupby
from operator import sub
from typing import Any, NamedTuple, cast

from envlint._interpreter import names
from envlint._interpreter import values as v
from envlint._interpreter.execution import Execution
from envlint._interpreter.journal import Journal
from envlint._interpreter.state import UNDECIDED_ROLES, AbstractState, HeapRecord, WriteRole
from envlint._syntax import operations as ir

INHERITED_EXITS = (ir.Site(cast(Any, None), cast(Any, None)),)
"""The early exits at the start of a recording, which stand for those of the state in a replay.

A new early exit is inserted before this placeholder, and one from a joined path after it.
"""
_EMPTY_RECORD: HeapRecord = {}

type _Fields = list[tuple[Hashable, v.Value | None]]
"""Names in a record, each with its value, or None if it is absent."""
type _PartialRecord = tuple[Hashable, HeapRecord, _Fields]
"""A heap key, its record at the start of the recording, and the items of it that matter."""


class _Outcome(NamedTuple):
    """How the final `state` of one path differs from the start state."""

    state: AbstractState
    replaced_records: dict[Hashable, HeapRecord]
    updated_records: list[_PartialRecord]
    conditions: tuple[tuple[v.Value, bool], ...]


class _Transfer(NamedTuple):
    """The inputs of a statement, and its outcomes for any state with those inputs."""

    records: list[tuple[Hashable, HeapRecord | None]]
    fields: list[_PartialRecord]
    conditions: list[tuple[v.Value, bool | None]]
    outcomes: list[_Outcome]


class Recording:
    """The run of a statement in `execution` from `start`, which has no write role.

    `counts` are those of `execution` before the run.
    """

    __slots__ = (
        "_counts",
        "_journal",
        "_modes",
        "_outcomes",
        "_site",
        "_start",
        "_static_heap",
        "_subjects",
        "_transfer",
        "size",
    )

    def __init__(
        self,
        execution: Execution,
        start: AbstractState,
        outcomes: list[AbstractState],
        journal: Journal,
        counts: tuple[int, ...],
    ) -> None:
        self._modes, self._site = execution.modes, execution.site
        self._static_heap = execution.static_heap
        self._start, self._outcomes = start, [outcome.copy() for outcome in outcomes]
        self._journal, final_counts = journal, execution.get_counts()
        self._counts = (
            () if final_counts == counts else tuple(map(sub, final_counts, counts, strict=True))
        )
        self._subjects: frozenset[Hashable] | None = None
        self._transfer: _Transfer | None = None
        """Both are computed on first use, since an owner without a write replays nothing."""
        self.size = len(journal.fields) + (len(outcomes) + 1) * (len(start.heap) + 10)
        """The memory that the recording takes, in units of about one dictionary item."""

    def replay(self, execution: Execution, state: AbstractState) -> list[AbstractState] | None:
        """Return the statement's outcomes from `state`, or None if the recording does not apply."""
        if execution.modes != self._modes or state.signal != self._start.signal:
            return None
        if self._subjects is None:
            self._subjects = frozenset(self._journal.subjects)
        if not self._subjects.isdisjoint(execution.tracked_subjects):
            return None
        transfer = self._transfer or self._compute_transfer()
        if not self._has_same_roles(state) or not self._has_same_inputs(execution, state, transfer):
            return None
        execution.count_steps(len(transfer.outcomes) + len(state.heap) // 200)
        execution.site = self._site
        if execution.is_discovery:
            execution.journal.extend(self._journal)
        for effect, arguments in self._journal.effects:
            effect(execution, *arguments)
        if self._counts:
            execution.add_counts(*self._counts)
        return [_apply_outcome(execution, outcome, state) for outcome in transfer.outcomes]

    def _has_same_roles(self, state: AbstractState) -> bool:
        """Return whether `resume_path` gives the write roles that an execution from `state` has."""
        if self._journal.has_partial_assertion and state.next_write_role is WriteRole.AFTER_CALL:
            return False
        for write in state.writes:
            if write.role in UNDECIDED_ROLES:  # A call or an assertion may make it a change.
                return not any(outcome.next_write_role for outcome in self._outcomes)
        return True

    def _has_same_inputs(
        self, execution: Execution, state: AbstractState, transfer: _Transfer
    ) -> bool:
        # These come first, because evaluating one adds its objects to the static heap.
        for scope, name, value in self._journal.members:
            if names.get_static_member(execution, scope, name) != value:
                return False
        heap, static_heap = state.heap, execution.static_heap
        for heap_key, expected_record, fields in transfer.fields:
            if (record := heap.get(heap_key)) is None:
                record = static_heap.get(heap_key, _EMPTY_RECORD)
            if record is not expected_record:
                for field_name, value in fields:
                    if (actual := record.get(field_name)) is not value and actual != value:
                        return False
        for heap_key, whole_record in transfer.records:
            if (record := heap.get(heap_key)) is None:
                record = static_heap.get(heap_key)
            if record is not whole_record and record != whole_record:
                return False
        for condition, truth in transfer.conditions:
            if state.find_condition(condition) is not truth:
                return False
        return True

    def _compute_transfer(self) -> _Transfer:
        journal, start = self._journal, self._start
        journal.members = list(dict.fromkeys(journal.members))
        journal.fields = list(dict.fromkeys(journal.fields))
        journal.effects = [effect for effect, _ in groupby(journal.effects)]

        def get_start_record(heap_key: Hashable) -> HeapRecord | None:
            record = start.heap.get(heap_key)
            return self._static_heap.get(heap_key) if record is None else record

        records = {heap_key: get_start_record(heap_key) for heap_key in journal.records}
        fields: dict[Hashable, _PartialRecord] = {}
        for heap_key, name in journal.fields:
            if heap_key not in records:
                if heap_key not in fields:
                    fields[heap_key] = heap_key, get_start_record(heap_key) or _EMPTY_RECORD, []
                _, record, items = fields[heap_key]
                items.append((name, record.get(name)))
        outcomes = []
        for state in self._outcomes:
            outcome = _Outcome(state, {}, [], state.path_condition[len(start.path_condition) :])
            outcomes.append(outcome)
            for heap_key, record in state.heap.items():
                if record is start.heap.get(heap_key):
                    continue
                if heap_key in fields:
                    _, earlier, items = fields[heap_key]
                    changes = [
                        (name, new) for name, old in items if (new := record.get(name)) is not old
                    ]
                    outcome.updated_records.append((heap_key, earlier, changes))
                else:
                    records.setdefault(heap_key, get_start_record(heap_key))
                    outcome.replaced_records[heap_key] = record
        conditions = [(each, start.find_condition(each)) for each in set(journal.conditions)]
        self._transfer = _Transfer([*records.items()], [*fields.values()], conditions, outcomes)
        return self._transfer


def _apply_outcome(execution: Execution, outcome: _Outcome, start: AbstractState) -> AbstractState:
    """Return a copy of `start` with the changes of `outcome`."""
    recorded, replaced_records, updated_records, conditions = outcome
    state = start.copy()
    heap = state.heap
    if replaced_records:
        heap.update(replaced_records)
    for heap_key, earlier, changes in updated_records:
        if (record := heap.get(heap_key)) is None:
            record = execution.static_heap.get(heap_key, _EMPTY_RECORD)
        if record is earlier:
            heap[heap_key] = recorded.heap[heap_key]
            continue
        record = heap[heap_key] = record.copy()
        for name, value in changes:
            if value is None:
                del record[name]
            else:
                record[name] = value
    state.signal, state.result = recorded.signal, recorded.result
    if conditions:
        state.path_condition += conditions
    resume_path(execution, state, start, recorded)
    return state


def resume_path(
    execution: Execution, state: AbstractState, start: AbstractState, recorded: AbstractState
) -> None:
    """Give `state` the write role and early exits of `start`, followed by those of `recorded`."""
    role, early_exits = recorded.next_write_role, recorded.early_exits
    if role is None or start.next_write_role is WriteRole.AFTER_ASSERTION:
        role = start.next_write_role
    state.next_write_role, state.early_exits = role, start.early_exits
    if early_exits != INHERITED_EXITS and (state.writes or execution.is_discovery):
        sites_by_definition: dict[object, ir.Site] = {}
        for site in early_exits:
            for each in start.early_exits if site is INHERITED_EXITS[0] else (site,):
                sites_by_definition.setdefault(each.definition, each)
        state.early_exits = tuple(sites_by_definition.values())
