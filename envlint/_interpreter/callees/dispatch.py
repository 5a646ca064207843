"""Select the model for a call to code outside the project."""

from envlint._interpreter import context_managers
from envlint._interpreter import values as v
from envlint._interpreter.callees import builtin, library, methods, unittest_case
from envlint._interpreter.execution import Execution
from envlint._interpreter.models import (
    directory,
    guards,
    patches,
    pytest_fixtures,
    stacks,
    stubs,
    testfixtures,
)
from envlint._interpreter.state import WriteMechanism
from envlint._interpreter.values import NONE, Arguments, ObjectKind, Value
from envlint._library_specs import name_heuristics


def call_model(execution: Execution, function: Value, arguments: Arguments) -> Value | None:
    """Run the model of `function`, and return its result. Return None if there is no model."""
    if spec := guards.find_guard_spec(execution, function):
        return guards.create_guard(execution, spec, arguments, function)
    match function:
        case v.ModelledMethod(receiver, name):
            return _call_method(execution, receiver, name, arguments)
        case v.HeapObject(ObjectKind.REPLACER):
            return testfixtures.call_replacer_method(execution, function, "__call__", arguments)
        case v.MarkValue():
            return arguments.get(0) if v.unwrap_function(arguments.get(0)) else function
        case v.ExternalRef(name):
            return (
                _call_operator_function(execution, name, arguments)
                or library.call_library_function(execution, name, arguments)
                or _call_by_method_name(execution, function, arguments)
            )
        case v.Unknown() if side_effect := stubs.get_stub_function(execution, function):
            return execution.call(side_effect, arguments)
        case v.Unknown():
            return _call_by_method_name(execution, function, arguments)
    return None


def _call_method(
    execution: Execution, receiver: Value, name: str, arguments: Arguments
) -> Value | None:
    kind = receiver.kind if isinstance(receiver, v.HeapObject) else None
    if kind in (
        ObjectKind.PATCH,
        ObjectKind.CONTEXTMANAGER,
        ObjectKind.ENVIRONMENT_GUARD,
        ObjectKind.MONKEYPATCH,
    ):
        if name in ("__enter__", "__aenter__") and kind is not ObjectKind.PATCH:
            return context_managers.enter_manager(execution, receiver, arguments.site)
        if name in ("__exit__", "__aexit__", "stop", "cleanUp", "tearDown"):
            with execution.override_modes(in_teardown=True, calls_may_fail=False):
                context_managers.exit_manager(execution, receiver, None, arguments.site)
            return NONE
    if v.is_environ(receiver) or kind in (ObjectKind.DICT, ObjectKind.ENVIRONMENT_GUARD):
        return methods.call_mapping_method(execution, receiver, name, arguments)
    if kind is ObjectKind.LIST or isinstance(receiver, v.TupleValue):
        return methods.call_sequence_method(execution, receiver, name, arguments)
    if kind is ObjectKind.INSTANCE or isinstance(receiver, v.ClassValue):
        return unittest_case.call_testcase_method(execution, receiver, name, arguments)
    match kind, name:
        case ObjectKind.PATCH, "start":
            return patches.start_patch_manually(execution, receiver, arguments.site)
        case ObjectKind.PATCH, "__enter__" | "setUp":
            return patches.start_patch(execution, receiver, arguments.site, WriteMechanism.PATCHER)
        case ObjectKind.MONKEYPATCH, _:
            return patches.call_monkeypatch_method(execution, receiver, name, arguments)
        case ObjectKind.REPLACER, _:
            return testfixtures.call_replacer_method(execution, receiver, name, arguments)
        case ObjectKind.STACK, _:
            return stacks.call_exit_stack_method(execution, receiver, name, arguments)
        case ObjectKind.REQUEST | ObjectKind.MOCKER, _:
            return pytest_fixtures.call_fixture_method(execution, receiver, name, arguments)
        case ObjectKind.GENERATOR, "__next__" | "send" | "close":
            return builtin.advance_generator(
                execution, receiver, arguments.drop_positional(len(arguments.positional))
            )
    if isinstance(receiver, (v.SavedValue, v.Const)) and name in ("chdir", "cd"):
        return _call_path_chdir(execution, receiver, arguments)
    return None if kind else methods.call_string_method(execution, receiver, name, arguments)


def _call_by_method_name(
    execution: Execution, function: Value, arguments: Arguments
) -> Value | None:
    """Model a call that is recognized by its dotted name alone, whatever its receiver is."""
    dotted_name = v.get_dotted_name(function)
    prefix, _, name = dotted_name.rpartition(".")
    receiver = function.source if isinstance(function, v.Unknown) else v.ExternalRef(prefix)
    if (
        receiver
        and "." in dotted_name
        and not arguments.values
        and _is_path_chdir(execution, receiver, name)
    ):
        return _call_path_chdir(execution, receiver, arguments)
    if prefix == "unittest.mock" and name.endswith("Mock"):
        return stubs.call_mock_class(execution, arguments)
    is_mock = name_heuristics.is_mock_name(dotted_name) and not name.startswith("assert")
    if is_mock and not any(map(v.unwrap_function, arguments.values)):
        return execution.get_unknown(arguments.site, dotted_name=dotted_name + "()")
    if not arguments.values and name_heuristics.is_directory_getter(dotted_name):
        return directory.read_cwd(execution)
    if name == "abspath" and (path := directory.get_absolute_path(execution, arguments.get(0))):
        return path
    if name_heuristics.is_inert_call(dotted_name):
        taint = v.Taint.NONE if dotted_name.startswith("os.path.") else None
        return execution.get_unknown(
            dotted_name, *arguments.values, dotted_name=dotted_name + "()", taint=taint
        )
    return (
        methods.call_unknown_method(execution, receiver, name, arguments)
        if receiver and "." in dotted_name
        else None
    )


def _is_path_chdir(execution: Execution, receiver: Value, method: str) -> bool:
    """Return whether `receiver.method()` changes the working directory to `receiver`.

    Nearly all objects whose `chdir` takes no argument are paths, such as `py.path.local`.
    """
    if method not in ("chdir", "cd") or not isinstance(receiver, v.Unknown):
        return False
    if name_heuristics.is_path_object(receiver.dotted_name):
        return True
    # An object from another library, such as paramiko's `SFTPClient` or a mock, is not a path.
    origin = v.get_origin(receiver)
    is_from_library = isinstance(origin, v.ExternalRef) and not origin.module_path
    is_mock = name_heuristics.is_mock_name(receiver.dotted_name)
    return not (method == "cd" or is_from_library or is_mock or execution.context.has_chdir_method)


def _call_path_chdir(execution: Execution, path: Value, arguments: Arguments) -> Value:
    """Model `tmpdir.chdir()`, which returns the previous working directory."""
    previous_directory = directory.get_cwd(execution)
    directory.change_directory(execution, path, arguments.site)
    return previous_directory


def _call_operator_function(execution: Execution, name: str, arguments: Arguments) -> Value | None:
    receiver = arguments.get(0)
    if receiver and name in ("operator.setitem", "operator.delitem"):
        return _call_method(
            execution,
            receiver,
            f"__{name.removeprefix('operator.')}__",
            arguments.drop_positional(),
        )
    return None
