"""The write log: which writes changed the tracked resource, and which tried to restore it.

Each path has its own log, `AbstractState.writes`. It is emptied when the resource gets its initial
value back, so a log that is not empty at the end of an owner explains a leak. With MODE initially
set:

    old = os.environ["MODE"]      # []
    os.environ["MODE"] = "fast"   # [CHANGE]
    assert run()                  # forks a failing path, which ends with [CHANGE]
    os.environ["MODE"] = old      # []

With `del os.environ["MODE"]` as the last line, the passing path would end with
`[CHANGE, RESTORE_ATTEMPT]`: the test tried to restore MODE, but lost its value.
"""

from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

from envlint._interpreter import values as v
from envlint._interpreter.entry_points import EntryPoint, EntryPointRole
from envlint._interpreter.execution import Execution, WriteEvent, add_write_event
from envlint._interpreter.heap import KeyClass
from envlint._interpreter.state import (
    FAILED_CALL,
    UNDECIDED_ROLES,
    AbstractState,
    CallTrace,
    LoggedWrite,
    RaiseSignal,
    Resource,
    ResourceKind,
    UnresolvedRestore,
    WriteAttribution,
    WriteKind,
    WriteMechanism,
    WriteRole,
)
from envlint._interpreter.values import UNSET, Taint, Value
from envlint._library_specs import name_heuristics
from envlint._syntax import operations as ir

_PATCHED_KEYS = "<variables that a patch has recorded>"


class Checkpoint(NamedTuple):
    """The resource's value and write log when a patch started. Undoing the patch restores both."""

    value: Value
    writes: tuple[LoggedWrite, ...]
    initial_value: Value
    site: ir.Site
    """The call that started the patch."""
    entry_point: EntryPoint
    is_removal: bool
    """Whether that call is `monkeypatch.delenv`, which saves nothing for an unset variable."""
    trace: CallTrace


def record_write_event(
    execution: Execution,
    resource: Resource,
    site: ir.Site,
    mechanism: WriteMechanism,
    is_plain_set: bool = False,
) -> None:
    """Add a write to `resource`, tracked or not, to the effect log."""
    execution.access_count += 1
    execution.write_count += 1
    if attribution := _get_attribution(execution, site):
        site, is_plain_set = attribution.site, False
    event = WriteEvent(
        site,
        execution.modes.entry_point,
        mechanism,
        is_plain_set and not execution.modes.in_teardown,
        execution.get_call_trace(),
    )
    execution.record_effect(add_write_event, resource, event)


def _get_attribution(execution: Execution, site: ir.Site) -> WriteAttribution | None:
    """Return where to report a write at `site`, or None to report it at `site` itself.

    A context manager that is test code is responsible for its own writes.
    """
    attribution = execution.modes.attribution
    is_in_test_code = (
        attribution
        and attribution.kind is WriteKind.ENTERED
        and execution.context.is_test_code(site.definition.path)
    )
    return None if is_in_test_code else attribution


def attribute_writes_to(
    execution: Execution, site: ir.Site, write_kind: WriteKind
) -> WriteAttribution | None:
    """Return the attribution for the writes of the code that is called at `site`.

    An enclosing attribution takes precedence. Nothing is attributed to code under test.
    """
    is_test_code = execution.context.is_test_code(site.definition.path)
    return execution.modes.attribution or (
        WriteAttribution(site, write_kind) if is_test_code else None
    )


def assign_resource(
    execution: Execution,
    value: Value,
    site: ir.Site,
    mechanism: WriteMechanism = WriteMechanism.DIRECT,
) -> None:
    """Set the tracked resource to `value`, and update the current path's write log.

    A write that restores an earlier value removes the writes since then from the log. Any other
    write is appended.
    """
    state = execution.state
    new_value = v.unwrap_saved(value)
    attribution = _get_attribution(execution, site)
    site = attribution.site if attribution else site
    role = _classify_write(execution, value, site, mechanism)
    is_computed_restore = isinstance(value, v.Unknown) and (
        value.taint is Taint.RESOURCE
        or (execution.modes.in_teardown and name_heuristics.is_saved_value_name(value.dotted_name))
    )
    if (
        is_computed_restore
        and role is not WriteRole.CHANGE
        and mechanism is WriteMechanism.DIRECT
        and state.writes
    ):
        # Assume that a value computed from the resource is the original, such as PATH with
        # the new entry removed again. Otherwise every such restore would be a false positive.
        new_value, role = _get_assumed_original(execution, site), WriteRole.RESTORE_ATTEMPT
        if isinstance(value, v.Unknown) and value.taint is not Taint.RESOURCE:
            restore = UnresolvedRestore(
                site, "a value that code outside the project may have saved"
            )
            _record_assumed_restore(execution, restore, state.writes)
    elif (
        (role is WriteRole.CHANGE or mechanism is WriteMechanism.MANAGED)
        and new_value == state.initial_value
        and _depends_on_new_call(execution, value)
    ):
        new_value = execution.get_unknown("repeated call", new_value)
    if execution.modes.in_teardown:
        execution.restore_count += 1
        execution.on_restore()
    previous_value, state.value = state.value, new_value
    undone_indexes = [
        index for index, write in enumerate(state.writes) if write.previous_value == new_value
    ]
    if new_value == state.initial_value or (undone_indexes and role is WriteRole.RESTORE_ATTEMPT):
        kept_count = 0 if new_value == state.initial_value else undone_indexes[0]
        if role is not WriteRole.EXEMPT:
            _record_restore(execution, state.writes[kept_count:], site)
            state.restored_changes = tuple(
                write for write in state.writes[kept_count:] if write.role is WriteRole.CHANGE
            )
            if state.restored_changes and not _find_undone_changes(state, previous_value):
                state.undone_values += ((previous_value, state.restored_changes),)
        state.writes = state.writes[:kept_count]
        return
    if (
        role is WriteRole.RESTORE_ATTEMPT
        and new_value == previous_value
        and not execution.context.is_test_code(site.definition.path)
    ):
        return  # A guard in the code under test rewrites a variable that its body never changed.
    write_kind = (
        WriteKind.PATCHED
        if mechanism is WriteMechanism.PATCHER
        else WriteKind.REMOVED
        if new_value is UNSET
        else WriteKind.SET
    )
    if role is WriteRole.CHANGE:
        write_kind = attribution.kind if attribution else write_kind
        execution.effect_log.has_change = True
        state.next_write_role, state.early_exits = None, ()
    elif role is WriteRole.RESTORE_ATTEMPT and not state.writes:
        # The resource was already restored. This write reapplies a value that was saved after
        # the change, or overwrites a restore in the same function, so the change leaks again.
        is_saved_value = isinstance(value, v.SavedValue) and not value.is_default
        # A change that overwrote this very value is not part of it, and stays restored.
        changes = _find_undone_changes(state, new_value) if is_saved_value else ()
        reapplied = takewhile(
            lambda write: write.previous_value != new_value, changes or state.restored_changes
        )
        state.writes = tuple(
            write
            for write in reapplied
            if is_saved_value or write.site.definition is site.definition
        )
        write_kind = (
            WriteKind.DEFAULTED
            if not state.writes and _is_default_value(execution, value)
            else write_kind
        )
    _append_write(
        execution,
        LoggedWrite(
            site,
            role,
            write_kind,
            previous_value,
            execution.modes.entry_point,
            execution.get_call_trace(),
        ),
    )


def _find_undone_changes(state: AbstractState, value: Value) -> tuple[LoggedWrite, ...]:
    """Return the changes that first gave the resource `value`, if a restore has undone them."""
    changes = (write for each, writes in state.undone_values if each == value for write in writes)
    return tuple(dict.fromkeys(changes))


def _get_assumed_original(execution: Execution, site: ir.Site) -> Value:
    """Return the value that the restore at `site` is assumed to write.

    Code under test that has made a change of its own undoes that, and not the test's earlier one.
    """
    state, path = execution.state, site.definition.path
    if not execution.context.is_test_code(path):
        own_writes = takewhile(
            lambda write: write.role is WriteRole.EXEMPT and write.site.definition.path == path,
            reversed(state.writes),
        )
        if earlier_values := [write.previous_value for write in own_writes]:
            return earlier_values[-1]
    return state.initial_value


def _record_assumed_restore(
    execution: Execution, restore: UnresolvedRestore, writes: Iterable[LoggedWrite]
) -> None:
    """List the changes among `writes` as inconclusive, although `restore` undoes them."""
    for write in writes:
        if write.role is WriteRole.CHANGE and not write.entry_point.is_run_wide:
            execution.effect_log.assumed_restores.setdefault(write.site, restore)


def _depends_on_new_call(execution: Execution, value: Value) -> bool:
    """Return whether `value` was computed from an unknown call that the current owner made.

    Calls with equal source text share one `Unknown`, so that keys and conditions agree. Yet a
    test's `mkdtemp()` does not return the directory that the same call in `conftest.py` did.
    """
    pending: list[object] = [value]
    visited = set(pending)
    for operand in pending:
        if isinstance(operand, v.Unknown):
            if operand in execution.effect_log.call_results:
                return True
            pending += (inner for inner in operand.operands if inner not in visited)
            visited.update(operand.operands)
    return False


def record_failed_restore(execution: Execution, site: ir.Site) -> None:
    """Log a write that raises, such as `os.environ[key] = None`, as a restore attempt."""
    execution.restore_count += 1
    if execution.state.writes:
        _append_write(
            execution,
            LoggedWrite(
                site,
                WriteRole.RESTORE_ATTEMPT,
                WriteKind.SET,
                execution.state.value,
                execution.modes.entry_point,
            ),
        )


def _append_write(execution: Execution, new_write: LoggedWrite) -> None:
    """Append `new_write` to the log, unless the log has its site with the same role."""
    writes = execution.state.writes
    if not any(write.site is new_write.site and write.role is new_write.role for write in writes):
        execution.state.writes = (*writes, new_write)


def _is_default_value(execution: Execution, value: Value) -> bool:
    """Return whether a restore that writes `value` uses a default instead of a saved value."""
    is_default = value.is_default if isinstance(value, v.SavedValue) else isinstance(value, v.Const)
    return (
        is_default
        and execution.resource.kind is ResourceKind.VARIABLE
        and execution.state.initial_value in (UNSET, v.ORIGINAL)
    )


def _classify_write(
    execution: Execution, value: Value, site: ir.Site, mechanism: WriteMechanism
) -> WriteRole:
    """Return whether writing `value` at `site` is a change, a restore attempt or exempt."""
    state = execution.state
    is_test_code = execution.context.is_test_code(site.definition.path)
    if mechanism is WriteMechanism.MANAGED or (
        mechanism is WriteMechanism.PATCHER and not is_test_code
    ):
        return WriteRole.EXEMPT
    if mechanism is WriteMechanism.PATCHER:
        # `patcher.delenv` after `patcher.setenv` is a manual restore, not a second mistake.
        is_manual_restore = value is UNSET and any(
            write.kind is WriteKind.PATCHED and write.role is WriteRole.CHANGE
            for write in state.writes[-1:]
        )
        return WriteRole.RESTORE_ATTEMPT if is_manual_restore else WriteRole.CHANGE
    if (
        execution.resource.kind is ResourceKind.BINDING
        and v.unwrap_saved(value) != state.initial_value
    ):
        is_restore = any(write.previous_value == v.unwrap_saved(value) for write in state.writes)
        return (
            WriteRole.RESTORE_ATTEMPT
            if is_restore
            else WriteRole.CHANGE
            if is_test_code
            else WriteRole.EXEMPT
        )
    if execution.modes.in_teardown or (
        isinstance(value, v.SavedValue)
        and (state.writes or state.next_write_role or _find_undone_changes(state, value.value))
    ):
        return WriteRole.RESTORE_ATTEMPT
    if not is_test_code:
        return WriteRole.EXEMPT
    changes = [write for write in state.writes if write.role is not WriteRole.EXEMPT]
    if any(write.site is site and write.role is WriteRole.CHANGE for write in changes):
        return WriteRole.CHANGE
    if value is UNSET and any(write.kind is not WriteKind.REMOVED for write in changes):
        return WriteRole.RESTORE_ATTEMPT
    if (
        state.next_write_role
        and execution.modes.entry_point.role is EntryPointRole.TEST
        and (changes or value is UNSET)
    ):
        return state.next_write_role
    return WriteRole.CHANGE


def _record_restore(
    execution: Execution, restored_writes: tuple[LoggedWrite, ...], site: ir.Site
) -> None:
    """Record in the effect log that the restore at `site` undid `restored_writes`."""
    if (entry_point := execution.modes.entry_point).is_assumed:
        restore = UnresolvedRestore(site, "a fixture that a hook may not add to this test")
        other_writes = (write for write in restored_writes if write.entry_point != entry_point)
        _record_assumed_restore(execution, restore, other_writes)
    for change in restored_writes:
        execution.effect_log.has_restore_in_test |= (
            execution.modes.entry_point.role is EntryPointRole.TEST
        )
        execution.effect_log.restore_sites.setdefault(change.site, {})[site] = None
        if change.role is WriteRole.CHANGE:
            execution.effect_log.restored_changes[change.site] = change


def create_checkpoint(
    execution: Execution, site: ir.Site, *, is_removal: bool = False
) -> v.ModelData:
    """Return the `Checkpoint` for a patch that starts at `site`."""
    state = execution.state
    value = state.environ_value if execution.resource.key else state.value
    return v.ModelData(
        Checkpoint(
            value,
            state.writes,
            state.initial_value,
            site,
            execution.modes.entry_point,
            is_removal,
            execution.get_call_trace(),
        )
    )


def roll_back(execution: Execution, checkpoint: Checkpoint, site: ir.Site) -> None:
    """Reset the resource and the write log to `checkpoint`, as undoing a patch does."""
    value, writes, state = checkpoint.value, checkpoint.writes, execution.state
    execution.restore_count += value != state.value
    if execution.resource.kind is ResourceKind.PUTENV:
        # Undoing a patch only rewrites variables that are, or were, in `os.environ`.
        if value is UNSET and state.environ_value is UNSET:
            return
        writes = ()
    writes = () if value == state.initial_value else writes
    restored_writes = tuple(write for write in state.writes if write not in writes)
    _record_restore(execution, restored_writes, site)
    if checkpoint.is_removal:
        for write in restored_writes:
            execution.effect_log.related_patches.setdefault(write.site, checkpoint.site)
    if any(write not in state.writes for write in writes):
        # The patch is undone after the correct restore, and reapplies the change.
        writes = (
            *(_blame_misordered_patch(execution, checkpoint, site) or writes),
            LoggedWrite(
                site,
                WriteRole.RESTORE_ATTEMPT,
                WriteKind.REAPPLIED,
                state.value,
                execution.modes.entry_point,
            ),
        )
    state.value = state.environ_value = value
    state.writes = writes


def _blame_misordered_patch(
    execution: Execution, checkpoint: Checkpoint, undo_site: ir.Site
) -> tuple[LoggedWrite, ...]:
    """Return the write log after the patch of `checkpoint` has reapplied an undone write.

    In it, only that patch is a change. Return an empty log if a direct write in the same entry
    point is reapplied, because that write is not an enclosing patch and is the one to report.
    """
    if (
        not all(_is_enclosing_patch(execution, write, checkpoint) for write in checkpoint.writes)
        or checkpoint.initial_value != execution.state.initial_value
        or not execution.context.is_test_code(checkpoint.site.definition.path)
    ):
        return ()
    # A helper in another file is correct. The mistake is the call of it inside the other patch.
    sites, function = [*checkpoint.trace.calls, checkpoint.site], checkpoint.entry_point.function
    path = (function.site if function else checkpoint.site).definition.path
    index = max((i for i, site in enumerate(sites) if site.definition.path == path), default=-1)
    change = LoggedWrite(
        sites[index],
        WriteRole.CHANGE,
        WriteKind.MISORDERED,
        checkpoint.value,
        checkpoint.entry_point,
        CallTrace(tuple(sites[:index])),
    )
    execution.effect_log.has_change = True
    execution.effect_log.related_patches[change.site] = checkpoint.writes[-1].site
    execution.effect_log.restore_sites.setdefault(change.site, {})[undo_site] = None
    return (*(write._replace(role=WriteRole.EXEMPT) for write in checkpoint.writes), change)


def _is_enclosing_patch(execution: Execution, write: LoggedWrite, checkpoint: Checkpoint) -> bool:
    """Return whether `write` is correct by itself, and was active when `checkpoint` was made."""
    if write.role is WriteRole.EXEMPT:
        return True
    is_separate = write.kind is WriteKind.PATCHED or write.entry_point != checkpoint.entry_point
    is_by_manager = any(
        (function.is_generator or function.name == "__enter__")
        and function not in checkpoint.trace.functions
        for function in write.trace.functions
    )
    return (is_separate or is_by_manager) and not execution.state.writes


def record_unresolved_restore(
    execution: Execution, restore: UnresolvedRestore, writes: Iterable[LoggedWrite] | None
) -> None:
    """Record that `restore` may undo `writes`, or every write of the owner if that is None."""
    execution.journal.depends_on_resource = True
    for site in [None] if writes is None else [write.site for write in writes]:
        execution.effect_log.unresolved_restores.setdefault(site, restore)


def record_asserted_restore(execution: Execution, state: AbstractState) -> None:
    """Record that an assertion passes only if unknown code has undone the writes of `state`."""
    execution.effect_log.asserted_restored.update(write.site for write in state.writes)


def fork_early_exit(
    execution: Execution, role: WriteRole, exception_name: str | None = None
) -> None:
    """Fork a failing path at an assertion, or at a call in a test body.

    `role` is `AFTER_ASSERTION` or `AFTER_CALL`. A write that counted as a restore only because
    nothing followed it becomes a change.
    """
    state = execution.state
    if execution.modes.entry_point.role is EntryPointRole.TEST and not execution.modes.in_teardown:
        superseded_roles = (
            UNDECIDED_ROLES if role is WriteRole.AFTER_ASSERTION else UNDECIDED_ROLES[:1]
        )
        if state.writes and any(write.role in superseded_roles for write in state.writes):
            execution.journal.depends_on_resource = True
            execution.effect_log.has_change = True
            state.writes = tuple(
                write._replace(role=WriteRole.CHANGE) if write.role in superseded_roles else write
                for write in state.writes
            )
        state.next_write_role = (
            role
            if state.next_write_role is not WriteRole.AFTER_ASSERTION
            else state.next_write_role
        )
    execution.fork_exception(RaiseSignal(exception_name) if exception_name else FAILED_CALL)


def fork_call_failure(execution: Execution) -> None:
    """Fork a path on which a call of unknown code raises, in a test body or a `try` body."""
    if execution.modes.calls_may_fail:
        fork_early_exit(execution, WriteRole.AFTER_CALL)
    elif execution.modes.in_try_body:
        execution.fork_exception(RaiseSignal(is_speculative=True))


def fork_assertion_failure(execution: Execution) -> None:
    """Fork a path on which an assertion fails. In code under test, it counts as a call."""
    if execution.context.is_test_code(execution.modes.scope.module.path):
        fork_early_exit(execution, WriteRole.AFTER_ASSERTION, "AssertionError")
    else:
        fork_call_failure(execution)


def has_original_value(state: AbstractState) -> bool:
    """Return whether the resource has its value from before the test run, and no logged writes."""
    return state.value is v.ORIGINAL and not state.writes


def finalize_test_writes(state: AbstractState) -> None:
    """At the end of a test body, classify each undecided write as a restore attempt."""
    state.writes = tuple(
        write._replace(role=WriteRole.RESTORE_ATTEMPT, kind=WriteKind.LAST_IN_TEST)
        if write.role in UNDECIDED_ROLES
        else write
        for write in state.writes
    )
    state.next_write_role = None


def may_be_resource_key(execution: Execution, key: Value) -> bool:
    """Return whether `key`, which is another value, may name the tracked variable at run time."""
    if v.get_string(key) is not None and not execution.is_tracked(KeyClass.COMPUTED):
        return False
    resource_key = execution.resource.key
    if (
        resource_key is None
        or v.ANY_KEY in (resource_key, key)
        or v.get_dotted_name(resource_key) == v.ADDED
    ):
        return False
    if (
        isinstance(key, v.Unknown)
        and key.dotted_name == v.EITHER
        and isinstance(key.source, v.TupleValue)
    ):
        return any(
            option == resource_key or may_be_resource_key(execution, option)
            for option in key.source.items
        )
    resource_name, key_name = v.get_string(resource_key), v.get_string(key)
    resource_prefix = resource_name or (
        resource_key.prefix if isinstance(resource_key, v.Unknown) else ""
    )
    key_prefix = key_name or (key.prefix if isinstance(key, v.Unknown) else "")
    return resource_prefix.startswith(key_prefix) or key_prefix.startswith(resource_prefix)


def record_patched_key(execution: Execution, key: Value) -> None:
    """Record that a patch will restore `key`, which may be the variable that a writer adds."""
    if execution.is_tracked(KeyClass.ADDED_BY_CALL):
        execution.store(_PATCHED_KEYS, key, v.TRUE)


def may_undo_writer(execution: Execution, key: Value, value: Value, *, is_saved: bool) -> bool:
    """Return whether writing `value` to `key` may undo a writer such as `load_dotenv`.

    The key that the writer sets is unknown, so any restore may apply to it. Removing a key that a
    patch has saved also counts, because the patch will undo what the writer adds under it.
    """
    if not execution.is_tracked(KeyClass.WRITTEN_BY_CALL) or execution.is_tracked(key):
        return False
    if value is UNSET and key in execution.get_record(_PATCHED_KEYS):
        return True
    return bool(execution.state.writes) and (
        execution.modes.in_teardown or is_saved or value is UNSET
    )
