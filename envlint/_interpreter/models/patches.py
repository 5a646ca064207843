"""Models of `mock.patch`, `MonkeyPatch` and other objects that save a resource and restore it.

A patcher is a heap object. Its record holds a `Patch` that describes what to change and, once it is
started, a checkpoint of the tracked resource.
"""

from envlint._base.records import value_record
from envlint._interpreter import values as v
from envlint._interpreter import write_log
from envlint._interpreter.execution import BulkAccess, Execution, add_bulk_access, add_patcher
from envlint._interpreter.models import directory, environment, stubs
from envlint._interpreter.state import RaiseSignal, ResourceKind, UnresolvedRestore, WriteMechanism
from envlint._interpreter.values import UNSET, Arguments, ObjectKind, Value
from envlint._library_specs.lookup import OS_NAMES
from envlint._syntax import operations as ir

_STARTED_PATCHES = "<started patches>"


@value_record
class EnvironPatch:
    """A patch like `patch.dict(os.environ)`, which sets `values` and restores every variable."""

    values: tuple[tuple[Value, Value], ...] = ()
    should_clear: bool = False


@value_record
class VariablesPatch:
    """A patch that restores only the variables that it sets."""

    values: tuple[tuple[Value, Value], ...]


@value_record
class DirectoryPatch:
    path: Value


@value_record
class OsAttributesPatch:
    values: tuple[tuple[str, Value], ...]


@value_record
class StubPatch:
    """A patch that replaces a function, or a module's own reference to `os`, with `value`."""

    target: Value | None
    name: str
    value: Value


@value_record
class FakeFilesystemPatch:
    """pyfakefs, under which `os.chdir` does not change the real working directory."""


@value_record
class FullGuardPatch:
    """A guard that restores every resource, such as one named in the `guards` setting."""


Patch = (
    EnvironPatch
    | VariablesPatch
    | DirectoryPatch
    | OsAttributesPatch
    | StubPatch
    | FakeFilesystemPatch
    | FullGuardPatch
)


def create_patcher(execution: Execution, patch: Patch, site: ir.Site) -> Value:
    return execution.allocate(ObjectKind.PATCH, site, {"patch": v.ModelData(patch)})


def get_os_attribute_name(target: Value | None, name: Value | None) -> str | None:
    """Return the modelled attribute of `os` that a patch replaces, or None.

    `target` is a dotted string such as "app.os.chdir", or the module `os` with the attribute
    `name`.
    """
    dotted_name = f"os.{v.get_string(name)}" if target == v.OS else v.get_string(target) or ""
    module_name, _, attribute = dotted_name.rpartition(".")
    return attribute if module_name.rpartition(".")[2] == "os" and attribute in OS_NAMES else None


def start_patch(
    execution: Execution, patcher: Value, site: ir.Site, mechanism: WriteMechanism
) -> Value:
    """Save what `patcher` will restore, apply its patch, and return the result of entering it."""
    patch_data = execution.get_field(patcher, "patch")
    if not isinstance(patch_data, v.ModelData):
        return patcher
    patch: Patch = patch_data.data
    if not isinstance(patch, StubPatch):
        execution.record_effect(add_bulk_access, BulkAccess.VALUES)
    execution.set_record(patcher, {"patch": patch_data})
    match patch:
        case EnvironPatch(values, should_clear):
            if execution.resource.key:
                execution.store(patcher, "checkpoint", write_log.create_checkpoint(execution, site))
            if should_clear:
                environment.clear_variables(execution, site, mechanism)
            for key, value in values:
                environment.set_variable(execution, key, value, site, mechanism)
            return environment.get_environ(execution)
        case VariablesPatch(values):
            for key, value in values:
                _save_variable(execution, patcher, key, site)
                write_log.record_patched_key(execution, environment.normalize_key(key))
                environment.set_variable(execution, key, value, site, mechanism)
        case DirectoryPatch(path):
            patch_directory(execution, patcher, path, site, mechanism)
            return path
        case OsAttributesPatch(replaced):
            for name, value in replaced:
                patch_os_attribute(execution, patcher, name, value, site, mechanism)
            return replaced[0][1]
        case StubPatch():
            _install_stub(execution, patcher, patch, site)
            return patch.value
        case FakeFilesystemPatch():
            patch_os_attribute(
                execution, patcher, "chdir", execution.get_unknown("fake chdir"), site, mechanism
            )
        case FullGuardPatch():
            execution.store(patcher, "checkpoint", write_log.create_checkpoint(execution, site))
            execution.store(patcher, "is_full_guard", v.TRUE)
    return execution.get_unknown("entered", site)


def start_patch_manually(execution: Execution, patcher: Value, site: ir.Site) -> Value:
    """Model `patcher.start()`, which also registers the patcher for `patch.stopall()`."""
    execution.store(_STARTED_PATCHES, patcher, patcher)
    return start_patch(execution, patcher, site, WriteMechanism.PATCHER)


def stop_patch(execution: Execution, patcher: Value, site: ir.Site) -> None:
    if patcher in execution.get_record(_STARTED_PATCHES):
        execution.discard(_STARTED_PATCHES, patcher)
    undo_patch(execution, patcher, site)


def stop_all_patches(execution: Execution, site: ir.Site) -> None:
    for patcher in reversed(execution.get_record(_STARTED_PATCHES).values()):
        stop_patch(execution, patcher, site)


def undo_patch(execution: Execution, patcher: Value, site: ir.Site) -> None:
    """Restore what `patcher` saved: attributes of `os`, stubs and the tracked resource."""
    record = execution.get_record(patcher)
    execution.set_record(
        patcher, {name: record[name] for name in ("patch", "mechanism") if name in record}
    )
    for name in OS_NAMES:
        if isinstance(saved_attribute := record.get(name), v.ModelData):
            environment.replace_os_attribute(execution, name, saved_attribute.data)
    for stub, previous_stub in reversed(record.items()):
        if isinstance(stub, StubPatch) and stub.target and isinstance(previous_stub, v.ModelData):
            stubs.replace_attribute(execution, stub.target, stub.name, previous_stub.data)
    if isinstance(checkpoint := record.get("checkpoint"), v.ModelData):
        if "is_full_guard" in record and execution.resource.kind is ResourceKind.PUTENV:
            # `roll_back` only restores a variable that is in `os.environ`.
            execution.state.environ_value = execution.state.value
        write_log.roll_back(execution, checkpoint.data, site)
    if isinstance(unresolved := record.get("unresolved_restore"), v.ModelData):
        restore, earlier_writes = unresolved.data
        later_writes = (write for write in execution.state.writes if write not in earlier_writes)
        write_log.record_unresolved_restore(execution, restore, later_writes)


def add_unresolved_restore(
    execution: Execution, patcher: Value, restore: UnresolvedRestore
) -> None:
    """Record that undoing `patcher` may undo the writes that are made from now on."""
    if "unresolved_restore" not in execution.get_record(patcher):
        execution.store(
            patcher, "unresolved_restore", v.ModelData((restore, execution.state.writes))
        )


def _save_resource(
    execution: Execution, patcher: Value, site: ir.Site, *, is_removal: bool = False
) -> None:
    if "checkpoint" not in execution.get_record(patcher):
        checkpoint = write_log.create_checkpoint(execution, site, is_removal=is_removal)
        execution.store(patcher, "checkpoint", checkpoint)


def _save_variable(
    execution: Execution, patcher: Value, key: Value, site: ir.Site, *, is_removal: bool = False
) -> None:
    """Make `patcher` restore the tracked variable later, if `key` names that variable.

    `is_removal` is whether the patch deletes the variable. If `key` is a computed name that only
    may equal the tracked one, the restore is recorded as unresolved.
    """
    execution.record_effect(add_patcher, patcher)
    execution.on_key_access(key, patcher)
    if environment.is_resource_key(execution, key):
        _save_resource(execution, patcher, site, is_removal=is_removal)
    elif write_log.may_be_resource_key(execution, environment.normalize_key(key)):
        restore = UnresolvedRestore(site, "a patch whose variable name is computed differently")
        add_unresolved_restore(execution, patcher, restore)


def patch_directory(
    execution: Execution, patcher: Value, path: Value, site: ir.Site, mechanism: WriteMechanism
) -> None:
    if directory.is_tracked(execution) and "chdir" not in execution.get_record(v.OS):
        _save_resource(execution, patcher, site)
    directory.change_directory(execution, path, site, mechanism)


def patch_os_attribute(
    execution: Execution,
    patcher: Value,
    name: str,
    value: Value,
    site: ir.Site,
    mechanism: WriteMechanism,
) -> None:
    if not execution.get_field(patcher, name):
        execution.store(patcher, name, v.ModelData(execution.get_field(v.OS, name)))
    if name != "environ":
        environment.replace_os_attribute(execution, name, value)
        return
    if execution.is_tracked(environment.BINDING):
        _save_resource(execution, patcher, site)
    environment.rebind_environ(execution, value, site, mechanism)


def _install_stub(execution: Execution, patcher: Value, stub: StubPatch, site: ir.Site) -> None:
    if stub.target and not execution.get_field(patcher, stub):
        execution.store(
            patcher,
            stub,
            v.ModelData(stubs.replace_attribute(execution, stub.target, stub.name, stub.value)),
        )
    stubs.register_stub(execution, stub.value, site)


def create_monkeypatch(execution: Execution, site: ir.Site, mechanism: WriteMechanism) -> Value:
    return execution.allocate(ObjectKind.MONKEYPATCH, site, {"mechanism": v.Const(mechanism)})


def _get_mechanism(execution: Execution, patcher: Value) -> WriteMechanism:
    return WriteMechanism(
        v.get_string(execution.get_field(patcher, "mechanism")) or WriteMechanism.MANAGED
    )


def patch_variable(
    execution: Execution, patcher: Value, key: Value, value: Value, site: ir.Site
) -> None:
    """Model `monkeypatch.setenv`: save the variable `key` in `patcher`, then set or remove it."""
    if (
        execution.get_field(patcher, "real_environ") or environment.get_environ(execution)
    ) != v.ENVIRON:
        return
    _save_variable(execution, patcher, key, site, is_removal=value is UNSET)
    unwrapped_value = v.unwrap_saved(value)
    if isinstance(unwrapped_value, v.Const) and not isinstance(unwrapped_value.value, str):
        value = v.Const(str(unwrapped_value.value))
    environment.set_variable(execution, key, value, site, _get_mechanism(execution, patcher))
    if value is not UNSET:
        write_log.record_patched_key(execution, environment.normalize_key(key))


def _remove_variable(
    execution: Execution, patcher: Value, key: Value, raising: bool, site: ir.Site
) -> None:
    """Model `monkeypatch.delenv`. It saves nothing if the variable is unset, as in pytest."""
    is_absent = environment.get_membership(execution, key) == v.FALSE
    if is_absent and raising and environment.get_environ(execution) == v.ENVIRON:
        execution.raise_exception(RaiseSignal("KeyError"))
    if raising:
        write_log.record_patched_key(execution, environment.normalize_key(key))
    if not is_absent:
        patch_variable(execution, patcher, key, UNSET, site)


def _get_setattr_stub(execution: Execution, arguments: Arguments) -> StubPatch | None:
    second, third = arguments.get(1, "name"), arguments.get(2, "value")
    value = third or second or v.NONE
    target = stubs.resolve_patch_target(
        execution, arguments.get(0, "target"), third and second, value
    )
    return target and StubPatch(*target, value)


def call_monkeypatch_method(
    execution: Execution, patcher: Value, name: str, arguments: Arguments
) -> Value | None:
    site, mechanism = arguments.site, _get_mechanism(execution, patcher)
    if name in ("setitem", "delitem") and v.is_environ(arguments.get(0, "dic")):
        name, arguments = name.replace("item", "env"), arguments.drop_positional()
    key = arguments.get(0, "name")
    match name:
        case "setenv" if key and (value := arguments.get(1, "value")):
            is_prepended = arguments.get(2, "prepend") not in (None, v.NONE)
            patch_variable(
                execution,
                patcher,
                key,
                execution.get_unknown(site) if is_prepended else value,
                site,
            )
        case "delenv" if key:
            _remove_variable(
                execution, patcher, key, arguments.get(1, "raising") in (None, v.TRUE), site
            )
        case "chdir" if path := arguments.get(0, "path"):
            patch_directory(execution, patcher, path, site, mechanism)
        case "setattr" if attribute := get_os_attribute_name(
            arguments.get(0, "target"), arguments.get(1, "name")
        ):
            value = arguments.get(2, "value") or arguments.get(1, "name") or v.NONE
            patch_os_attribute(execution, patcher, attribute, value, site, mechanism)
        case "setattr" if stub := _get_setattr_stub(execution, arguments):
            _install_stub(execution, patcher, stub, site)
        case "undo":
            undo_patch(execution, patcher, site)
        case "context":
            return create_monkeypatch(execution, site, WriteMechanism.MANAGED)
        case "setattr" | "delattr" | "setitem" | "delitem" | "syspath_prepend":
            return None if any(map(v.unwrap_function, arguments.values)) else v.NONE
        case _:
            return None
    return v.NONE
