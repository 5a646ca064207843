"""Stubs: the functions and mocks with which a test replaces a function or a module.

A stub can write to a resource, so the interpreter must decide where it runs. It runs where
interpreted code calls it or passes it to unknown code. If no interpreted code calls it, it is
pending, and is assumed to run in the next unknown call that could reach it. The first execution of
a test finds out which case applies.
"""

from envlint._interpreter import names
from envlint._interpreter import values as v
from envlint._interpreter.entry_points import EntryPointRole
from envlint._interpreter.execution import Execution
from envlint._interpreter.values import SIDE_EFFECT, Arguments, Value
from envlint._library_specs import name_heuristics
from envlint._library_specs.lookup import OS_NAMES
from envlint._syntax import operations as ir

_INSTALLED_STUBS = "<stubs, and whether each is still to run>"


def create_mock(execution: Execution, arguments: Arguments) -> Value:
    mock = execution.get_unknown("mock", arguments.site, dotted_name="unittest.mock.MagicMock()")
    if side_effect := arguments.keywords.get(SIDE_EFFECT) or arguments.keywords.get("wraps"):
        execution.store(mock, SIDE_EFFECT, side_effect)
    return mock


def call_mock_class(execution: Execution, arguments: Arguments) -> Value:
    mock = create_mock(execution, arguments)
    for value in arguments.values:
        register_stub(execution, value, arguments.site)
    return mock


def get_stub_function(execution: Execution, value: Value) -> Value | None:
    """Return the project function that `value` runs, such as a mock's `side_effect`, or None."""
    function = execution.get_field(value, SIDE_EFFECT) if type(value) is v.Unknown else value
    return (
        function
        if v.unwrap_function(function) and not isinstance(function, v.FixtureValue)
        else None
    )


def call_stub(execution: Execution, function: Value, site: ir.Site) -> None:
    """Call the stub `function` with unknown arguments, if it is relevant and not running."""
    if v.get_function_node(function) not in execution.modes.call_stack and execution.is_relevant(
        function
    ):
        execution.call(function, Arguments((), {}, site, may_have_more=True))


def register_stub(execution: Execution, value: Value, site: ir.Site) -> None:
    """Record that unknown code can call the stub `value` from now on."""
    function = get_stub_function(execution, value)
    if (
        function is None
        or execution.modes.entry_point.role is EntryPointRole.IMPORT
        or not execution.is_relevant(function)
    ):
        return
    _mark_pending(execution, function)


def _mark_pending(execution: Execution, function: Value) -> None:
    execution.journal.depends_on_resource = True  # Later executions know more `called_stubs`.
    has_known_caller = (
        v.get_function_node(function),
        execution.modes.entry_point.function,
    ) in execution.context.called_stubs
    execution.store(_INSTALLED_STUBS, function, v.Const(not has_known_caller))


def reset_pending_stubs(execution: Execution) -> None:
    """Make the installed stubs pending again: the test may call them even if its setup did."""
    for stub in execution.get_record(_INSTALLED_STUBS):
        assert isinstance(stub, Value)
        _mark_pending(execution, stub)


def has_stubs(execution: Execution) -> bool:
    """Return whether a relevant stub is installed, or an attribute of `os` is replaced."""
    return bool(execution.get_record(_INSTALLED_STUBS) or execution.get_record(v.OS))


def record_call(execution: Execution, function: Value) -> None:
    """If `function` is an installed stub, record that interpreted code calls it."""
    if (stubs := execution.get_record(_INSTALLED_STUBS)) and function in stubs:
        execution.store(_INSTALLED_STUBS, function, v.FALSE)
        execution.context.called_stubs.add(
            (v.get_function_node(function), execution.modes.entry_point.function)
        )


def call_pending_stubs(execution: Execution, dotted_name: str, site: ir.Site) -> None:
    """Call the pending stubs, if the unknown callee `dotted_name` may call into the project."""
    stubs = execution.get_record(_INSTALLED_STUBS)
    if (
        not stubs
        or execution.modes.in_teardown
        or not name_heuristics.may_call_project_code(dotted_name)
    ):
        return
    pending_stubs = [stub for stub in stubs if stubs[stub] == v.TRUE and isinstance(stub, Value)]
    execution.set_record(_INSTALLED_STUBS, {})
    for stub in pending_stubs:
        call_stub(execution, stub, site)
    execution.set_record(_INSTALLED_STUBS, dict.fromkeys(stubs, v.FALSE))


def resolve_patch_target(
    execution: Execution, target: Value | None, attribute: Value | None, replacement: Value
) -> tuple[Value | None, str] | None:
    """Return the object (None if unknown) and attribute name that a patch replaces.

    Return None if neither the attribute nor `replacement` can affect a resource.
    """
    target_name, _, name = (v.get_string(attribute) or v.get_string(target) or "").rpartition(".")
    is_resource_api = (
        name == "os"
        or name in OS_NAMES
        or name in execution.context.library_specs.writers.by_last_name
    )
    function = get_stub_function(execution, replacement)
    if not is_resource_api and not (function and execution.is_relevant(function)):
        return None
    if not name:
        return None, name
    return names.resolve_dotted_name(execution, target_name) if target_name else target, name


def replace_attribute(
    execution: Execution, target: Value, name: str, replacement: Value | None
) -> Value | None:
    """Set `target.name` to `replacement`, and return the previous one. None means the original."""
    heap_key = names.get_heap_key(execution, target)
    previous_replacement = execution.discard(heap_key, name)
    if replacement:
        execution.store(heap_key, name, replacement)
    return previous_replacement
