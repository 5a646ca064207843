"""Execute a helper without a real caller, and the stub tests from which summaries are made."""

import ast
from collections.abc import Callable
from functools import partial

from envlint._interpreter import attributes, context_managers, names
from envlint._interpreter import values as v
from envlint._interpreter.entry_points import DefinitionRef, EntryPoint, EntryPointRole
from envlint._interpreter.execution import Execution
from envlint._interpreter.models import containers, directory, environment, pytest_fixtures, stacks
from envlint._interpreter.state import AbstractState, RaiseSignal
from envlint._interpreter.values import Arguments, ObjectKind, Value
from envlint._library_specs.scopes import Scope
from envlint._lifecycle import setup
from envlint._lifecycle.owners import IsolatedStep, ResultUse, StubBody, TestStep
from envlint._syntax import operations as ir

_MAX_CLOSURE_DEPTH = 3
"""A decorator factory returns a decorator, which returns a wrapper, which may return a closure."""
_CLEANUP_METHODS = ("addCleanup", "addfinalizer")


def run_in_isolation(execution: Execution, step: IsolatedStep) -> None:
    """Call the helper of `step` with unknown arguments, and enter it if it is a context manager."""
    helper = names.resolve_reference(execution, step.definition) or v.NONE
    function = v.get_function_node(helper)
    site = function.site if function else execution.context.runner_site
    is_manager = isinstance(helper, v.ClassValue) or _is_generator_manager(helper)
    with execution.override_modes(entry_point=EntryPoint(EntryPointRole.MANAGER, function)):
        cleanups = stacks.get_named_stack(execution, "cleanups")
        stacks.push_cleanup(execution, stacks.get_named_stack(execution, Scope.FUNCTION), cleanups)
        arguments = _build_arguments(execution, helper, site, cleanups)
        container = DefinitionRef(step.definition.path, step.definition.names[:-1])
        instance = setup.get_instance(execution, container)
        if function and isinstance(instance, v.HeapObject) and instance.cls:
            helper = attributes.bind_member(execution, helper, instance.cls, instance)
        if not is_manager:
            with execution.override_modes(calls_may_fail=True):
                result = execution.call(helper, arguments)
                execution.effect_log.shares_state |= _may_hold_state(
                    result
                ) or _has_import_time_state(execution)
                _use_result(execution, result, site, step.result_use)
            return
        _enter_manager(execution, partial(execution.call, helper, arguments), site, step.result_use)


def _enter_manager(
    execution: Execution, create_manager: Callable[[], Value], site: ir.Site, use: ResultUse
) -> None:
    """Create a context manager, and enter it around a block that may fail."""
    manager = create_manager()
    # One that keeps its saved value in a global or on `self` may not be re-entrant.
    facts = site.definition.outline_node.facts
    has_shared_state = bool(facts.global_names) or any(
        isinstance(target, ast.Attribute) for target, _ in facts.assignments
    )

    def run_block(entered: Value) -> Value:
        if entered != manager:
            _use_result(execution, entered, site, use)
        if use is ResultUse.ALL and has_shared_state:
            reenter = partial(_enter_manager, execution, create_manager, site, ResultUse.NONE)
            _fork(execution, _do_nothing, reenter)
        execution.fork_exception(RaiseSignal())
        return v.NONE

    enter = partial(context_managers.call_in_manager, execution, manager, site, run_block)
    # A caller may create an object and never enter it.
    _fork(execution, enter, *([_do_nothing] if use is ResultUse.ALL else []))


def run_stub_actions(execution: Execution, step: TestStep, stub: StubBody) -> None:
    """Execute what `stub` adds to the body of the stub test `step`."""
    site = execution.context.runner_site
    if stub.helper:
        run_in_isolation(execution, stub.helper)
    with execution.override_modes(entry_point=EntryPoint(EntryPointRole.TEST), calls_may_fail=True):
        fixture_values = execution.get_record(pytest_fixtures.FIXTURE_VALUES_KEY)
        for _, fixture in step.arguments:
            _use_result(
                execution, fixture_values.get(fixture, v.NONE), site, stub.fixture_value_use
            )
        if stub.injects_write:
            value, key = execution.get_unknown("injected value"), execution.resource.key
            if key is None:
                directory.change_directory(execution, value, site)
            else:
                write = partial(environment.set_variable, execution, key, site=site)
                _fork(execution, partial(write, value), partial(write, v.UNSET))


def _is_generator_manager(value: Value) -> bool:
    while isinstance(value, v.WrappedFunction):
        if value.kind is v.WrapperKind.CONTEXTMANAGER:
            return True
        value = value.function
    return False


def _build_arguments(
    execution: Execution, helper: Value, site: ir.Site, cleanups: Value
) -> Arguments:
    """Return unknown arguments for `helper`, on which `addCleanup` pushes to `cleanups`.

    A helper that is passed the test case or the request would otherwise never restore.
    """
    if isinstance(helper, v.ClassValue):
        helper = names.find_class_member(execution, helper, "__init__") or v.NONE
    keywords: dict[str, Value] = {}
    if function := v.get_function_node(helper):
        facts = function.site.definition.outline_node.facts
        for call in facts.find_calls(*_CLEANUP_METHODS):
            match call.func:
                case ast.Attribute(ast.Name(name), method) if name in facts.parameters:
                    if not function.site.definition.outline_node.parent or name != "self":
                        keywords[name] = execution.get_unknown("argument", name, dotted_name=name)
                        defer = v.ModelledMethod(cleanups, "callback")
                        execution.store(keywords[name], method, defer)
    return Arguments((), keywords, site, may_have_more=True)


def _use_result(
    execution: Execution, value: Value, site: ir.Site, use: ResultUse, depth: int = 0
) -> None:
    """Call `value` if it is a closure: once, or with `ResultUse.ALL` also zero times and twice.

    Zero calls detect a helper that returns its own undo function, and two calls a closure that
    overwrites its saved value. Any other value that can write makes the summary inconclusive.
    """
    if use is ResultUse.NONE:
        return
    function = v.get_function_node(value)
    is_closure = function.is_nested if function else isinstance(value, v.PartialCall)
    if not is_closure or depth == _MAX_CLOSURE_DEPTH:
        execution.effect_log.exposes_writer |= _may_write_through(execution, value, depth=3)
        return

    def call_closure() -> None:
        result = execution.call(value, Arguments((), {}, site, may_have_more=True))
        _use_result(execution, result, site, use, depth + 1)

    def call_closure_repeatedly() -> None:
        call_closure()
        # Repeating at every depth would multiply the paths without showing another fault.
        if not (function and function.has_closures):
            _fork(execution, _do_nothing, call_closure)

    if use is ResultUse.ALL:
        _fork(execution, _do_nothing, call_closure_repeatedly)
    else:
        call_closure()


def _may_write_through(execution: Execution, value: Value, depth: int) -> bool:
    """Return whether `value`, or an item up to `depth` levels inside it, can write the resource.

    A saved copy of the resource cannot.
    """
    if isinstance(value, v.HeapObject) and value.cls:
        context = execution.context
        nodes = (
            member
            for cls in names.get_project_classes(execution, value.cls)
            if context.is_test_code(cls.scope.module.path)
            for member in cls.node.members
        )
        if any(node.name != "__init__" and context.call_graph.may_write(node) for node in nodes):
            return True
    if isinstance(value, v.TupleValue):
        return any(_may_write_through(execution, item, depth) for item in value.items)
    if v.is_kind(value, ObjectKind.LIST, ObjectKind.DICT, ObjectKind.OBJECT, ObjectKind.INSTANCE):
        record = execution.get_record(value)
        items = (item for key, item in record.items() if key != containers.REMAINDER_KEY)
        return depth > 0 and any(_may_write_through(execution, item, depth - 1) for item in items)
    is_data = isinstance(value, v.SavedValue | v.Unknown | v.Const)
    return not is_data and not v.is_kind(value, ObjectKind.REQUEST) and execution.is_relevant(value)


def _may_hold_state(value: Value) -> bool:
    if isinstance(value, v.TupleValue):
        return any(map(_may_hold_state, value.items))
    return bool(value.taint) if isinstance(value, v.Unknown) else not isinstance(value, v.Const)


def _has_import_time_state(execution: Execution) -> bool:
    """Return whether a module or class variable that `execution` has read holds a saved value."""
    return any(
        isinstance(value, v.SavedValue) or v.is_environ(value) or getattr(value, "taint", False)
        for record in execution.static_heap.values()
        for value in record.values()
    )


def _fork(execution: Execution, *actions: Callable[[], Value | None]) -> None:
    """Continue with the outcomes of each of `actions`, on a path of its own."""

    def explore(state: AbstractState) -> list[AbstractState]:
        return [outcome for action in actions for outcome in execution.run_action([state], action)]

    execution.choose_outcome(explore)


def _do_nothing() -> None:
    pass
