"""Models of `os.environ`, of `os.putenv`, and of assignment to the attribute `os.environ`."""

from envlint._base import variables
from envlint._interpreter import values as v
from envlint._interpreter import write_log
from envlint._interpreter.execution import BulkAccess, Execution, add_bulk_access, add_probed_key
from envlint._interpreter.models import directory
from envlint._interpreter.state import (
    RaiseSignal,
    Resource,
    ResourceKind,
    UnresolvedRestore,
    WriteMechanism,
)
from envlint._interpreter.values import UNSET, Const, Taint, Value
from envlint._syntax import operations as ir

BINDING = Resource(ResourceKind.BINDING)
_SAVED_IN_VARIABLES = "<other variables that hold a saved value>"
_PROCESS_WRITES = "<putenv and unsetenv calls that os.environ does not reflect>"
_PYTEST_CURRENT_TEST = Const("PYTEST_CURRENT_TEST")
"""pytest sets this variable for each phase of a test and then removes it, so it cannot leak."""
_PWD = Const("PWD")
"""The shell sets this variable to the directory in which the run starts."""
_STRING_CONVERSIONS = ("builtins.str()", "os.fspath()")


def normalize_key(key: Value) -> Value:
    key = v.unwrap_saved(key)
    if isinstance(key, Const) and isinstance(key.value, bytes):
        return Const(key.value.decode("utf-8", "replace"))
    return key


def _canonicalize_key(execution: Execution, key: Value) -> Value:
    """Return `key`, or on Windows the tracked key if the two differ only in case."""
    key = normalize_key(key)
    name = variables.IGNORE_CASE and v.get_string(key)
    if name and execution.is_tracked((variables.normalize_name(name),)):
        return execution.resource.key or key
    return key


def is_resource_key(execution: Execution, key: Value) -> bool:
    """Return whether `key` names the tracked variable, and count the access."""
    is_match = execution.is_tracked(_canonicalize_key(execution, key))
    execution.resource_read_count += is_match
    execution.access_count += 1
    execution.on_key_access(key, "test")
    return is_match


def get_untracked_value(execution: Execution, key: Value) -> Value:
    return execution.get_unknown("variable", normalize_key(key), taint=Taint.ENVIRONMENT)


def read_variable(execution: Execution, key: Value, default: Value | None = None) -> Value:
    """Model `os.environ.get(key, default)`, or `os.environ[key]` if `default` is None."""
    record_read(execution, key)
    if default:
        execution.record_effect(add_probed_key, normalize_key(key))
    return _get_value(execution, key, default)


def record_read(execution: Execution, key: Value) -> None:
    execution.on_key_access(key, "read")
    if execution.is_tracked(_canonicalize_key(execution, key)):
        execution.on_read()


def _get_value(execution: Execution, key: Value, default: Value | None) -> Value:
    execution.on_key_access(key, "get", default)
    if not is_resource_key(execution, key):
        if default is None and execution.modes.in_try_body:
            execution.fork_exception(RaiseSignal("KeyError", is_speculative=True))
        if saved_value := execution.get_field(_SAVED_IN_VARIABLES, normalize_key(key)):
            return saved_value
        if _is_directory_variable(execution, normalize_key(key)):
            return v.SavedValue(v.ORIGINAL)
        return get_untracked_value(execution, key)
    if key is v.ANY_KEY:
        execution.record_effect(add_bulk_access, BulkAccess.VALUES)
    if execution.state.environ_value is not UNSET:
        return v.SavedValue(execution.state.environ_value)
    if default is None:
        execution.raise_exception(RaiseSignal("KeyError"))
    return v.SavedValue(v.unwrap_saved(default), is_default=True)


def _is_directory_variable(execution: Execution, key: Value) -> bool:
    return key == _PWD and directory.is_tracked(execution)


def _get_directory_variable_value(execution: Execution, value: Value) -> Value:
    """Return what a read of PWD gives after `value` is assigned to it.

    A wrapper of `os.chdir(path)` assigns `path` or `str(path)`, which saves the working directory.
    """
    is_conversion = isinstance(value, v.Unknown) and value.dotted_name in _STRING_CONVERSIONS
    path = value.operands[-1] if is_conversion and isinstance(value, v.Unknown) else value
    if path == execution.state.value:
        return v.SavedValue(execution.state.value)
    return get_untracked_value(execution, _PWD) if value is UNSET else value


def read_membership(execution: Execution, key: Value) -> Value:
    """Return the value of `key in os.environ`, and report the read to `Execution.on_read`."""
    record_read(execution, key)
    execution.record_effect(add_probed_key, normalize_key(key))
    return get_membership(execution, key)


def get_membership(execution: Execution, key: Value) -> Value:
    """Return the value of `key in os.environ`, without reporting a read."""
    if is_resource_key(execution, key):
        return Const(execution.state.environ_value is not UNSET)
    return execution.get_unknown("is set", normalize_key(key))


def read_all_variables(
    execution: Execution, kind: BulkAccess = BulkAccess.VALUES
) -> dict[Value, Value]:
    """Return the modelled items of `os.environ`: only the tracked variable, if it is set."""
    execution.record_effect(add_bulk_access, kind)
    execution.resource_read_count += 1
    key, value = execution.resource.key, execution.state.environ_value
    return {key: v.SavedValue(value)} if key and value is not UNSET else {}


def _raise_if_expected(execution: Execution, site: ir.Site) -> None:
    if site is execution.modes.expected_raise_site:
        execution.raise_exception(RaiseSignal())


def _record_write(
    execution: Execution,
    kind: ResourceKind,
    key: Value,
    value: Value,
    site: ir.Site,
    mechanism: WriteMechanism,
) -> None:
    """Add a write of `key` to the effect log, and note if it may restore the tracked variable."""
    is_saved = isinstance(value, v.SavedValue) or (
        isinstance(value, v.Unknown) and bool(value.taint)
    )
    is_plain_set = mechanism is WriteMechanism.DIRECT and value is not UNSET and not is_saved
    write_log.record_write_event(
        execution, Resource(kind, normalize_key(key)), site, mechanism, is_plain_set
    )
    execution.on_key_access(key, (kind, site, mechanism), value)
    key = _canonicalize_key(execution, key)
    if v.get_string(key) is None:
        execution.record_effect(add_bulk_access, BulkAccess.COMPUTED_WRITE)
    if write_log.may_undo_writer(execution, key, value, is_saved=is_saved):
        restore = UnresolvedRestore(site, "a write to a variable that the call may have set")
        write_log.record_unresolved_restore(execution, restore, execution.state.writes or None)
    elif (
        execution.modes.in_teardown
        and is_saved
        and not execution.is_tracked(key)
        and write_log.may_be_resource_key(execution, key)
    ):
        restore = UnresolvedRestore(site, "a write whose variable name is computed differently")
        write_log.record_unresolved_restore(execution, restore, execution.state.writes)


def set_variable(
    execution: Execution,
    key: Value,
    value: Value,
    site: ir.Site,
    mechanism: WriteMechanism = WriteMechanism.DIRECT,
) -> None:
    """Model `os.environ[key] = value`. A `value` of UNSET removes the variable."""
    _raise_if_expected(execution, site)
    original_key, key, unwrapped_value = (
        key,
        _canonicalize_key(execution, key),
        v.unwrap_saved(value),
    )
    if isinstance(unwrapped_value, Const) and not isinstance(unwrapped_value.value, (str, bytes)):
        if execution.is_tracked(key):
            write_log.record_failed_restore(execution, site)
        execution.raise_exception(RaiseSignal("TypeError"))
    if key == _PYTEST_CURRENT_TEST:
        return
    _record_write(execution, ResourceKind.VARIABLE, original_key, value, site, mechanism)
    if execution.get_field(_PROCESS_WRITES, key):
        execution.discard(_PROCESS_WRITES, key)
    if _is_directory_variable(execution, key) and mechanism is WriteMechanism.DIRECT:
        execution.store(_SAVED_IN_VARIABLES, key, _get_directory_variable_value(execution, value))
    elif type(value) is v.SavedValue and not execution.is_tracked(key) and v.get_string(key):
        execution.store(_SAVED_IN_VARIABLES, key, value)
    elif execution.get_field(_SAVED_IN_VARIABLES, key):
        execution.discard(_SAVED_IN_VARIABLES, key)
    if not execution.is_tracked(key) or (
        unwrapped_value is UNSET and execution.state.environ_value is UNSET
    ):
        return
    is_untracked_write = execution.resource.kind is ResourceKind.PUTENV and not (
        execution.modes.in_teardown or type(value) is v.SavedValue
    )
    write_log.assign_resource(
        execution, value, site, WriteMechanism.MANAGED if is_untracked_write else mechanism
    )
    execution.state.environ_value = execution.state.value


def delete_variable(
    execution: Execution, key: Value, site: ir.Site, default: Value | None = None
) -> Value:
    _raise_if_expected(execution, site)
    value = _get_value(execution, key, default)
    set_variable(execution, key, UNSET, site)
    return value


def set_default(execution: Execution, key: Value, value: Value, site: ir.Site) -> Value:
    record_read(execution, key)
    if not is_resource_key(execution, key) or execution.state.environ_value is UNSET:
        set_variable(execution, key, value, site)
    return _get_value(execution, key, value)


def clear_variables(
    execution: Execution, site: ir.Site, mechanism: WriteMechanism = WriteMechanism.DIRECT
) -> None:
    _raise_if_expected(execution, site)
    for key in read_all_variables(execution):
        set_variable(execution, key, UNSET, site, mechanism)


def assume_restored_by_update(execution: Execution, site: ir.Site) -> None:
    """Model `os.environ.update(unknown)` for a variable that teardown code has just removed.

    The mapping may be a snapshot that the interpreter could not follow, so the result is
    inconclusive.
    """
    if not execution.modes.in_teardown or execution.resource.kind is not ResourceKind.VARIABLE:
        return
    key, state = execution.resource.key, execution.state
    if key and state.writes and state.value is UNSET:
        set_variable(execution, key, execution.get_unknown("snapshot", dotted_name="saved"), site)


def set_process_variable(execution: Execution, key: Value, value: Value, site: ir.Site) -> None:
    """Model `os.putenv`, or `os.unsetenv` if `value` is UNSET. Neither changes `os.environ`."""
    _raise_if_expected(execution, site)
    if key == _PYTEST_CURRENT_TEST:
        return
    _record_write(execution, ResourceKind.PUTENV, key, value, site, WriteMechanism.DIRECT)
    key = _canonicalize_key(execution, key)
    if execution.resource.kind is ResourceKind.VARIABLE and execution.resource.key in (
        key,
        v.ANY_KEY,
    ):
        execution.store(_PROCESS_WRITES, key, v.ModelData((value, site)))
    if execution.resource == Resource(ResourceKind.PUTENV, key):
        write_log.assign_resource(execution, value, site)


def reload_environ(execution: Execution) -> Value:
    """Model `os.reload_environ()`: each earlier `putenv` becomes a write to `os.environ`."""
    if execution.resource.kind is ResourceKind.PUTENV:
        execution.state.environ_value = execution.state.value
        return v.NONE
    for key, write in execution.get_record(_PROCESS_WRITES).items():
        assert isinstance(key, Value) and isinstance(write, v.ModelData)
        set_variable(execution, key, *write.data)
    return v.NONE


def get_environ(execution: Execution) -> Value:
    """Return the object that `os.environ` refers to on this path. A test may have replaced it."""
    return execution.get_field(v.OS, "environ") or v.ENVIRON


def rebind_environ(
    execution: Execution,
    value: Value,
    site: ir.Site,
    mechanism: WriteMechanism = WriteMechanism.DIRECT,
) -> None:
    write_log.record_write_event(execution, BINDING, site, mechanism)
    replace_os_attribute(execution, "environ", value)
    if execution.is_tracked(BINDING):
        write_log.assign_resource(
            execution, v.ORIGINAL if value == v.ENVIRON else value, site, mechanism
        )


def replace_os_attribute(execution: Execution, name: str, value: Value | None) -> None:
    """Replace the attribute `name` of `os`. None or the real attribute removes the replacement."""
    if value is None or value == v.ExternalRef(f"os.{name}"):
        execution.discard(v.OS, name)
    else:
        execution.store(v.OS, name, value)
