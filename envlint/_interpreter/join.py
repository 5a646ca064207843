"""Join states that differ only in values that are irrelevant to the tracked resource.

Without joins, each branch in a test would double the number of paths. The join is commutative, so
that swapping the branches of an `if` changes no finding.
"""

from collections.abc import Hashable

from envlint._interpreter.heap import HeapManager
from envlint._interpreter.state import AbstractState, HeapRecord, LoggedWrite, WriteRole
from envlint._interpreter.values import (
    EITHER,
    HOOK_ARGUMENTS,
    OS,
    FunctionValue,
    HeapObject,
    NameScope,
    TupleValue,
    Unknown,
    Value,
)

_COARSE_JOIN_THRESHOLD = 24
"""Above this many states, those that differ only in the sites of their changes are joined too."""
_PRUNE_THRESHOLD = 4
"""Pruning loses paths, so it is skipped for this many states or fewer, which are cheap."""
_ROLE_ORDER = (None, WriteRole.AFTER_ASSERTION, WriteRole.AFTER_CALL)
"""The join of two values of `next_write_role` is the later one here.

A write is assumed to be a restore if a call or assertion precedes it on either path. It turns into
a change again if a later call would make it one on either path.
"""


def join_states(heap_manager: HeapManager, states: list[AbstractState]) -> list[AbstractState]:
    """Join `states` where possible, and return the remaining ones. Mutates the input states."""
    if len(states) < 2:
        return states
    if len(states) == 2:  # The most frequent case needs no hashing.
        heap_manager.count_steps(2)
        kept, other = states
        is_equivalent = _get_group_key(kept, kept.writes) == _get_group_key(other, other.writes)
        return [kept] if is_equivalent and _join_into(heap_manager, kept, other) else [kept, other]
    joined_states = _join_groups(heap_manager, states, is_coarse=False)
    return (
        _join_groups(heap_manager, joined_states, is_coarse=True)
        if len(joined_states) > _COARSE_JOIN_THRESHOLD
        else joined_states
    )


def prune_states(states: list[AbstractState], *, is_expensive: bool) -> list[AbstractState]:
    """Keep only the first and last of the `states` that leak through the same writes.

    Otherwise each iteration of a loop that suppresses failures, as with `subTest`, would double the
    paths. If `is_expensive`, states that do not leak are pruned too, such as those that differ
    only in which patches are active.
    """
    if len(states) <= _PRUNE_THRESHOLD:
        return states
    groups: dict[Hashable, list[AbstractState]] = {}
    for state in states:
        writes = frozenset((write.site, write.role) for write in state.writes)
        is_leaking = state.value != state.initial_value and bool(writes)
        is_prunable = is_leaking or is_expensive
        groups.setdefault(
            (writes, is_leaking, state.setup_variant) if is_prunable else state, []
        ).append(state)
    return [state for group in groups.values() for state in dict.fromkeys((group[0], group[-1]))]


def _join_groups(
    heap_manager: HeapManager, states: list[AbstractState], *, is_coarse: bool
) -> list[AbstractState]:
    groups: dict[Hashable, list[AbstractState]] = {}
    heap_manager.count_steps(len(states))
    for state in states:
        writes = _get_coarse_key(state.writes) if is_coarse else state.writes
        group = groups.setdefault(_get_group_key(state, writes), [])
        for kept in group:
            if _join_into(heap_manager, kept, state):
                break
        else:
            group.append(state)
    return [state for group in groups.values() for state in group]


def _get_group_key(state: AbstractState, writes: Hashable) -> Hashable:
    """Return a key that is equal for the states that may be joined."""
    return (
        state.signal,
        state.value,
        state.environ_value,
        state.initial_value,
        state.setup_variant,
        writes,
    )


def _get_coarse_key(writes: tuple[LoggedWrite, ...]) -> Hashable:
    """Return a grouping key for the write log `writes` that ignores where its changes were made."""
    non_changes = [
        (write.site, write.role) for write in writes if write.role is not WriteRole.CHANGE
    ]
    return (bool(writes) and writes[-1].role, *non_changes)


def _join_into(heap_manager: HeapManager, kept: AbstractState, other: AbstractState) -> bool:
    """Join `other` into `kept` unless they differ in a relevant value. Return whether joined."""
    heap_manager.count_steps()
    result: Value | None = kept.result
    if result is not other.result:
        result = _join_values(heap_manager, kept, other, kept.result, other.result)
    if result is None:
        return False
    if kept.heap != other.heap and not _join_heaps(heap_manager, kept, other):
        return False
    kept.result = result
    kept.has_failed = kept.has_failed and other.has_failed
    if kept.next_write_role is not other.next_write_role:
        role = max(kept.next_write_role, other.next_write_role, key=_ROLE_ORDER.index)
        heap_manager.journal.has_partial_assertion |= role is WriteRole.AFTER_ASSERTION
        kept.next_write_role = role
    if kept.restored_changes is not other.restored_changes:
        kept.restored_changes = tuple(dict.fromkeys(kept.restored_changes + other.restored_changes))
        kept.undone_values = tuple(dict.fromkeys(kept.undone_values + other.undone_values))
    if other.early_exits and other.early_exits is not kept.early_exits:
        definitions = {site.definition for site in kept.early_exits}
        kept.early_exits += tuple(
            [site for site in other.early_exits if site.definition not in definitions]
        )
    if kept.path_condition != other.path_condition[: len(kept.path_condition)]:
        is_shared = set(other.path_condition).__contains__
        kept.path_condition = tuple(filter(is_shared, kept.path_condition))
    if kept.writes != other.writes:
        kept.writes = _join_write_logs(kept.writes, other.writes)
    return True


def _join_heaps(heap_manager: HeapManager, kept: AbstractState, other: AbstractState) -> bool:
    """Join the heap of `other` into that of `kept`, if possible. Return whether it was."""
    kept_heap, other_heap = kept.heap, other.heap
    differing = [key for key, record in other_heap.items() if kept_heap.get(key) is not record]
    if not kept_heap.keys() <= other_heap.keys():
        differing += [key for key in kept_heap if key not in other_heap]
    joined_records = {}
    for heap_key in differing:
        kept_record, other_record = kept_heap.get(heap_key), other_heap.get(heap_key)
        if kept_record == other_record:
            continue
        if kept_record is None:
            kept_record = _get_default_record(heap_manager, heap_key)
        elif other_record is None:
            other_record = _get_default_record(heap_manager, heap_key)
        if other_record is None:
            continue
        record = other_record
        if kept_record is not None:
            is_scope = type(heap_key) is NameScope
            joined = _join_records(heap_manager, kept, other, kept_record, record, is_scope)
            if joined is None:
                return False
            record = joined
        joined_records[heap_key] = record
    kept_heap.update(joined_records)
    return True


def _join_write_logs(
    kept_writes: tuple[LoggedWrite, ...], other_writes: tuple[LoggedWrite, ...]
) -> tuple[LoggedWrite, ...]:
    """Return a log with the changes of both logs, whose other writes are the same.

    Each change keeps its position among those other writes, so that a restore attempt follows a
    change in the result exactly if it does in one of the logs.
    """
    writes_by_position: dict[tuple[int, bool, Hashable], LoggedWrite] = {}
    for writes in (kept_writes, other_writes):
        non_change_count = 0
        for write in writes:
            is_change = write.role is WriteRole.CHANGE
            writes_by_position.setdefault((non_change_count, not is_change, write.site), write)
            non_change_count += not is_change
    positions = sorted(writes_by_position, key=lambda position: position[:2])
    return tuple(writes_by_position[position] for position in positions)


def _get_default_record(heap_manager: HeapManager, heap_key: Hashable) -> HeapRecord | None:
    """Return the record of `heap_key` on a path that never wrote it; None if it has none there."""
    if heap_key in heap_manager.static_heap:
        return heap_manager.static_heap[heap_key]
    if isinstance(heap_key, HeapObject):
        return {} if heap_key in heap_manager.context.persistent_objects else None
    if isinstance(heap_key, Unknown):
        return {} if heap_key.dotted_name in HOOK_ARGUMENTS else None
    return (
        {}
        if heap_key == OS
        or (isinstance(heap_key, NameScope) and heap_key.outline_nodes is not None)
        else None
    )


def _join_records(
    heap_manager: HeapManager,
    kept: AbstractState,
    other: AbstractState,
    kept_record: HeapRecord,
    other_record: HeapRecord,
    is_scope: bool,
) -> HeapRecord | None:
    """Return the join of two records, or None if they differ in a relevant value."""
    joined = {**other_record, **kept_record}
    for name, value in joined.items():
        other_value = other_record.get(name)
        if value is other_value and name in kept_record:
            continue
        kept_value = kept_record.get(name)
        if kept_value is None or other_value is None:
            if is_scope and type(value) is FunctionValue and value.node.name == name:
                continue  # The path that skipped this `def` cannot call the function.
            if heap_manager.is_tracked(name) or heap_manager.is_relevant(
                value, other if kept_value is None else kept
            ):
                return None
        elif (
            joined_value := _join_values(heap_manager, kept, other, kept_value, other_value)
        ) is None:
            return None
        else:
            joined[name] = joined_value
    return joined


def _join_values(
    heap_manager: HeapManager,
    kept: AbstractState,
    other: AbstractState,
    kept_value: Value,
    other_value: Value,
) -> Value | None:
    """Return a value that stands for both values, or None if they differ and one is relevant."""
    if kept_value == other_value:
        return kept_value
    if heap_manager.is_relevant(kept_value, kept) or heap_manager.is_relevant(other_value, other):
        return None
    return heap_manager.get_unknown(
        "either",
        *sorted((kept_value, other_value), key=hash),
        dotted_name=EITHER,
        source=TupleValue((kept_value, other_value)),
    )
