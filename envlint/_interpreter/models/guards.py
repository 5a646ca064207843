"""Models of the library calls that create a patch or another guard.

A guard is an object that saves a resource and restores it later, such as `patch.dict(os.environ)`.
"""

from envlint._interpreter import values as v
from envlint._interpreter.execution import Execution
from envlint._interpreter.models import containers, environment, patches, stubs, testfixtures
from envlint._interpreter.state import WriteMechanism
from envlint._interpreter.values import NONE, UNSET, Arguments, ObjectKind, Value
from envlint._library_specs.lookup import GUARDS, PATCHERS
from envlint._library_specs.spec_types import GuardSpec, PatcherModel, StatePart
from envlint._syntax import operations as ir


def find_guard_spec(execution: Execution, value: Value) -> GuardSpec | None:
    guard_specs = execution.context.library_specs.guards
    if isinstance(value, v.ClassValue):
        if value.node.name not in guard_specs.by_last_name:
            return None
        module = execution.context.project.get_dotted_name(value.scope.module.path)
        return guard_specs.specs.get(f"{module}.{value.node.name}")
    dotted_name = v.get_dotted_name(value).removesuffix("()")
    # A specification without a dot names a fixture, not a callable.
    return (
        guard_specs.find(dotted_name) or GUARDS.find_in_package(dotted_name)
        if "." in dotted_name
        else None
    )


def is_full_guard(execution: Execution, value: Value) -> bool:
    """Return whether `value` is a known guard of both the environment and the working directory."""
    spec = find_guard_spec(execution, value)
    return spec is not None and spec.part is StatePart.BOTH


def create_guard(
    execution: Execution, spec: GuardSpec, arguments: Arguments, callee: Value
) -> Value | None:
    """Return the result of calling `callee`, the known guard that `spec` describes."""
    if spec.is_decorator and (function := arguments.get(0, "func")) and function != NONE:
        guard = create_guard(execution, spec, Arguments((), {}, arguments.site), callee)
        is_function = guard and v.unwrap_function(function)
        return (
            v.GuardedFunction(guard, function, arguments.site)
            if guard and is_function
            else function
        )
    if spec.is_also_a_value:
        path = arguments.get(0)
        if (
            isinstance(path, v.SavedValue)
            and len(arguments.values) == 1
            and not execution.modes.follows_all_calls
        ):
            return path
        return execution.get_unknown(
            "call", callee, *arguments.values, dotted_name=spec.name + "()", source=path
        )
    return patches.create_patcher(
        execution, _create_patch_spec(execution, spec, arguments, callee), arguments.site
    )


def as_manager(execution: Execution, value: Value, site: ir.Site) -> Value:
    """Return the guard that `value` acts as in a `with`, as a `path.Path` does; else `value`."""
    if not isinstance(value, v.Unknown) or not value.dotted_name.endswith("()"):
        return value
    spec = GUARDS.specs.get(value.dotted_name.removesuffix("()"))
    if spec is None or not spec.is_also_a_value:
        return value
    return patches.create_patcher(execution, patches.DirectoryPatch(value.source or value), site)


def _create_patch_spec(
    execution: Execution, spec: GuardSpec, arguments: Arguments, callee: Value
) -> patches.Patch:
    unknown_value = execution.get_unknown(arguments.site)
    if spec.part is StatePart.BOTH:
        return patches.FullGuardPatch()
    if spec.part is StatePart.DIRECTORY:
        path = arguments.get(0, spec.path_parameter) if spec.path_parameter else None
        return patches.DirectoryPatch(path or unknown_value)
    if spec.key_parameter:
        value = arguments.get(1, "newvalue") or arguments.keywords.get("replacement", NONE)
        pairs = [(arguments.get(0, spec.key_parameter) or NONE, value)]
    elif spec.mapping_parameter:
        # Include the mapping passed to the receiver's constructor, as in `CliRunner(env=...)`.
        receiver = callee.source if isinstance(callee, v.Unknown) else None
        name = spec.mapping_parameter[1]
        mappings = (
            execution.get_field(receiver, name),
            arguments.get(*spec.mapping_parameter),
        )
        pairs = [
            pair
            for mapping in mappings
            if mapping and mapping != NONE
            for pair in containers.get_pairs(execution, mapping)
        ]
    elif spec.variables:
        option = _find_nested_option(execution, arguments, spec.variables_option)
        variables = spec.variables if is_option_enabled(option or v.TRUE) else ()
        pairs = [(v.Const(name), unknown_value) for name in variables]
    else:
        return patches.EnvironPatch()
    values = tuple((key, _to_variable_value(value)) for key, value in pairs)
    snapshot_option = arguments.get(*spec.snapshot_parameter) if spec.snapshot_parameter else None
    if spec.is_snapshot and is_option_enabled(snapshot_option or v.TRUE):
        return patches.EnvironPatch(values, spec.clears)
    return patches.VariablesPatch(values)


def _find_nested_option(
    execution: Execution, arguments: Arguments, path: tuple[str, ...]
) -> Value | None:
    """Return the value at `path`, a keyword of `arguments` and then dict keys; None if absent."""
    option = arguments.keywords.get(path[0]) if path else None
    for key in path[1:]:
        option = option and execution.get_field(option, v.Const(key))
    return option


def _to_variable_value(value: Value) -> Value:
    """Return what a guard stores in `os.environ` for `value`: UNSET for None, or else a string."""
    if value in (NONE, testfixtures.NOT_THERE):
        return UNSET
    is_number = isinstance(value, v.Const) and isinstance(value.value, int)
    return v.Const(str(value.value)) if is_number and isinstance(value, v.Const) else value


def call_patcher(execution: Execution, name: str, arguments: Arguments) -> Value | None:
    spec = PATCHERS.find_in_package(name)
    match spec and spec.model:
        case PatcherModel.RECORDING_MAPPING:
            real_environ = environment.get_environ(execution)
            return execution.allocate(
                ObjectKind.ENVIRONMENT_GUARD, arguments.site, {"real_environ": real_environ}
            )
        case PatcherModel.REPLACER:
            return testfixtures.create_replacer(execution, arguments.site)
        case PatcherModel.REPLACE:
            return testfixtures.call_replace(execution, arguments)
        case PatcherModel.RESTORER:
            patcher = patches.create_patcher(execution, patches.EnvironPatch(), arguments.site)
            patches.start_patch(execution, patcher, arguments.site, WriteMechanism.MANAGED)
            return v.ModelledMethod(patcher, "stop")
        case PatcherModel.ATTRIBUTE:
            return call_patch_attribute(execution, arguments, is_object=False)
        case PatcherModel.ATTRIBUTE_OF_OBJECT:
            return call_patch_attribute(execution, arguments, is_object=True)
        case PatcherModel.FAKE_FILESYSTEM if not any(map(v.unwrap_function, arguments.values)):
            return patches.create_patcher(execution, patches.FakeFilesystemPatch(), arguments.site)
    return None


def is_option_enabled(option: Value | None) -> bool:
    """Return whether the optional argument `option` is true. An unknown value counts as true."""
    return bool(option.value) if isinstance(option, v.Const) else option is not None


def call_patch_dict(execution: Execution, arguments: Arguments) -> Value | None:
    target = arguments.get(0, "in_dict")
    if target and patches.get_os_attribute_name(target, None) == "environ":
        target = environment.get_environ(execution)
    if not v.is_environ(target):
        return None
    values = arguments.get(1, "values")
    record = containers.to_record(execution, values) if values else {}
    parameter_names = ("in_dict", "values", "clear")
    record |= containers.from_keywords(
        {name: value for name, value in arguments.keywords.items() if name not in parameter_names}
    )
    should_clear = is_option_enabled(arguments.get(2, "clear"))
    patch = patches.EnvironPatch(
        tuple(containers.get_record_pairs(execution, record)), should_clear
    )
    return patches.create_patcher(execution, patch, arguments.site)


def call_patch_attribute(
    execution: Execution, arguments: Arguments, *, is_object: bool
) -> Value | None:
    """Model `mock.patch`, or `patch.object` if `is_object`. Return None for irrelevant targets."""
    name = arguments.get(1, "attribute") if is_object else None
    attribute = patches.get_os_attribute_name(arguments.get(0, "target"), name)
    value = arguments.get(1 + is_object, "new")
    if attribute is None:
        value = value or stubs.create_mock(execution, arguments)
        target = stubs.resolve_patch_target(execution, arguments.get(0, "target"), name, value)
        return target and patches.create_patcher(
            execution, patches.StubPatch(*target, value), arguments.site
        )
    value = value or execution.get_unknown("mock", arguments.site)
    return patches.create_patcher(
        execution, patches.OsAttributesPatch(((attribute, value),)), arguments.site
    )


def call_patch_multiple(execution: Execution, arguments: Arguments) -> Value | None:
    target = arguments.get(0, "target")
    patched_object = v.OS if v.get_string(target) == "os" else target
    replaced = tuple(
        (name, value)
        for name, value in arguments.keywords.items()
        if patched_object == v.OS and patches.get_os_attribute_name(patched_object, v.Const(name))
    )
    return (
        patches.create_patcher(execution, patches.OsAttributesPatch(replaced), arguments.site)
        if replaced
        else None
    )


def call_stopall(execution: Execution, arguments: Arguments) -> Value:
    patches.stop_all_patches(execution, arguments.site)
    return NONE
