"""Context managers: in `with` statements, as decorators and on cleanup stacks."""

from collections.abc import Callable
from dataclasses import replace

from envlint._interpreter import (
    conditions,
    exceptions,
    generators,
    names,
    write_log,
)
from envlint._interpreter import values as v
from envlint._interpreter.execution import AssertionOutcome, Execution
from envlint._interpreter.models import environment, guards, patches, stacks
from envlint._interpreter.state import (
    AbstractState,
    RaiseSignal,
    WriteKind,
    WriteMechanism,
    WriteRole,
    partition_by_signal,
)
from envlint._interpreter.values import Arguments, ObjectKind, Value
from envlint._library_specs.lookup import PATCHERS, get_last_name
from envlint._library_specs.spec_types import PatcherModel
from envlint._syntax import operations as ir
from envlint._syntax.facts import Facts, FunctionNode
from envlint._syntax.modules import OutlineNode

_WRAPPER_WORDS = frozenset(("fixture", "usefixtures", "contextmanager"))


def create_full_guard(execution: Execution, site: ir.Site) -> Value:
    """Return a context manager that restores every resource when it exits."""
    return patches.create_patcher(execution, patches.FullGuardPatch(), site)


def has_guard_base(execution: Execution, cls: v.ClassValue) -> bool:
    """Return whether `cls` or one of its bases is a known guard of every resource."""
    return any(
        guards.is_full_guard(execution, base) for base in names.get_resolution_order(execution, cls)
    )


def may_create_wrapper(outline_node: OutlineNode) -> bool:
    """Return whether the decorator `outline_node` may create a fixture, mark or context manager."""
    definition = outline_node.facts.definition
    if not isinstance(definition, FunctionNode) or outline_node.is_nested:
        return False
    return not (
        _WRAPPER_WORDS.isdisjoint(outline_node.facts.words)
        or _WRAPPER_WORDS.isdisjoint(Facts(*definition.body).words)
    )


def get_decorator_manager(execution: Execution, decorator: Value, site: ir.Site) -> Value | None:
    """Return the context manager in which `decorator` runs its function, or None."""
    if guards.is_full_guard(execution, decorator):
        return create_full_guard(execution, site)
    spec = guards.find_guard_spec(execution, decorator)
    if spec and spec.is_decorator:
        return guards.create_guard(execution, spec, Arguments((), {}, site), decorator)
    patcher = PATCHERS.by_last_name.get(
        get_last_name(v.get_dotted_name(decorator).removesuffix("()"))
    )
    if patcher and patcher.model is PatcherModel.FAKE_FILESYSTEM:
        return patches.create_patcher(execution, patches.FakeFilesystemPatch(), site)
    if isinstance(decorator, v.HeapObject) and decorator.cls:
        defined_methods = {
            name
            for name in ("__enter__", "__call__")
            if names.find_class_member(execution, decorator.cls, name)
        }
        return decorator if defined_methods == {"__enter__"} else None
    return decorator if v.is_kind(decorator, ObjectKind.PATCH, ObjectKind.CONTEXTMANAGER) else None


def guard_setup_method(execution: Execution, cls: v.ClassValue, method: Value) -> Value:
    """Return the setup or teardown `method` inside the guards that wrap each method of `cls`."""
    for base in names.get_project_classes(execution, cls):
        for decorator in base.decorators:
            spec = guards.find_guard_spec(execution, decorator)
            if (
                spec
                and spec.is_decorator
                and (guard := get_decorator_manager(execution, decorator, base.node.site))
            ):
                method = v.GuardedFunction(guard, method, base.node.site)
    return method


def _find_protocol_method(execution: Execution, manager: Value, name: str) -> Value | None:
    """Return `__enter__` or `__aenter__` of `manager` if `name` is "enter"; likewise for "exit"."""
    return execution.find_attribute(manager, f"__{name}__") or execution.find_attribute(
        manager, f"__a{name}__"
    )


def enter_manager(execution: Execution, manager: Value, site: ir.Site) -> Value:
    """Enter the context manager `manager`, and return the value for the `as` target."""
    if not isinstance(manager, v.HeapObject):
        return manager
    if manager.kind is ObjectKind.PATCH:
        return patches.start_patch(execution, manager, site, WriteMechanism.MANAGED)
    if manager.kind is ObjectKind.CLOSING:
        return execution.get_record(manager)["entered"]
    execution.site = site
    with execution.override_modes(
        calls_may_fail=False,
        attribution=write_log.attribute_writes_to(execution, site, WriteKind.ENTERED),
    ):
        return _enter_project_manager(execution, manager, site)


def enter_with_block(execution: Execution, manager: Value, site: ir.Site) -> Value:
    """Enter `manager` for a `with` statement, whose body may fail even outside a test body."""
    previous_writes = execution.state.writes
    enter_result = enter_manager(execution, manager, site)
    has_written = (
        v.is_kind(manager, ObjectKind.CONTEXTMANAGER, ObjectKind.INSTANCE)
        and execution.state.writes != previous_writes
    )
    if has_written and not execution.modes.calls_may_fail and not execution.modes.in_teardown:
        _fork_body_failure(execution, manager, site, len(previous_writes))
    return enter_result


def _enter_project_manager(execution: Execution, manager: v.HeapObject, site: ir.Site) -> Value:
    generator: Value = manager
    if manager.kind is ObjectKind.CONTEXTMANAGER:
        record = execution.get_record(manager)
        arguments = Arguments((), {}, site, may_have_more=record["may_have_more"] == v.TRUE)
        with execution.override_modes(follows_all_calls=True):
            generator = execution.call(record["start"], arguments)
        execution.store(manager, "generator", generator)
        if not v.is_kind(generator, ObjectKind.GENERATOR):
            return generator
    if v.is_kind(generator, ObjectKind.GENERATOR):
        return generators.resume_generator(execution, generator)
    if manager.cls and (method := _find_protocol_method(execution, manager, "enter")):
        if not isinstance(method, v.ModelledMethod):
            return _call_protocol_method(execution, method, Arguments((), {}, site))
        if any(
            base.startswith("fixtures.")
            for base in names.get_external_base_names(execution, manager.cls)
        ):
            execution.call(
                execution.find_attribute(manager, "setUp") or v.NONE, Arguments((), {}, site)
            )
    return manager


def _call_protocol_method(execution: Execution, method: Value, arguments: Arguments) -> Value:
    is_plain_method = isinstance(method, v.BoundMethod) and isinstance(
        method.function, v.FunctionValue
    )
    return execution.call(method, arguments._replace(must_enter=is_plain_method))


def _fork_body_failure(
    execution: Execution, manager: Value, site: ir.Site, earlier_write_count: int
) -> None:
    """Fork a path on which the body of a `with` raises, to test whether `manager` restores then.

    Calls in setup code are assumed not to fail, so a manager without `finally` would otherwise
    pass. The first `earlier_write_count` writes are not the manager's, and are exempt on that path.
    """

    def explore(state: AbstractState) -> list[AbstractState]:
        failing = state.copy()
        exempt_writes = (
            write._replace(role=WriteRole.EXEMPT) for write in state.writes[:earlier_write_count]
        )
        failing.writes = (*exempt_writes, *state.writes[earlier_write_count:])
        failing.signal = RaiseSignal()
        execution.record_early_exit(failing, site)
        outcomes = exceptions.run_finally(
            execution,
            [failing],
            lambda group, raised: _exit_in_states(execution, group, manager, raised, site),
        )
        return [
            state,
            *(
                outcome
                for outcome in partition_by_signal(outcomes)[1]
                if len(outcome.writes) > earlier_write_count
            ),
        ]

    execution.choose_outcome(explore)


def _exit_in_states(
    execution: Execution,
    states: list[AbstractState],
    manager: Value,
    raised: RaiseSignal | None,
    site: ir.Site,
) -> list[AbstractState]:
    return execution.run_action(
        states, lambda: v.Const(exit_manager(execution, manager, raised, site))
    )


def exit_manager(
    execution: Execution, manager: Value, raised: RaiseSignal | None, site: ir.Site
) -> bool:
    """Exit `manager`, and return whether it suppresses the exception `raised`."""
    if not isinstance(manager, v.HeapObject):
        execution.unknown_exit_count += raised is not None
        return False
    record, execution.site = execution.get_record(manager), site
    match manager.kind:
        case ObjectKind.PATCH:
            patches.stop_patch(execution, manager, site)
        case ObjectKind.MONKEYPATCH | ObjectKind.REPLACER:
            patches.undo_patch(execution, manager, site)
        case ObjectKind.ENVIRONMENT_GUARD:
            patches.undo_patch(execution, manager, site)
            if environment.get_environ(execution) != record["real_environ"]:
                environment.rebind_environ(execution, record["real_environ"], site)
            execution.store(manager, "real_environ", record["real_environ"])
        case ObjectKind.CLOSING if "close" in record:
            execution.call(record["close"], Arguments((), {}, site))
        case ObjectKind.STACK:
            stacks.unwind_stack(execution, manager, site, raised)
        case ObjectKind.RAISES | ObjectKind.SUPPRESS:
            return _exit_exception_filter(execution, manager, raised)
        case ObjectKind.GENERATOR:
            generators.resume_generator(execution, manager, raised)
            return True
        case ObjectKind.CONTEXTMANAGER if v.is_kind(record.get("generator"), ObjectKind.GENERATOR):
            generators.resume_generator(execution, record["generator"], raised)
            return True
        case ObjectKind.INSTANCE if method := _find_protocol_method(execution, manager, "exit"):
            exception_class = (
                v.ExternalRef(f"builtins.{raised.exception_name}") if raised else v.NONE
            )
            exception_object = execution.allocate(ObjectKind.OBJECT, site) if raised else v.NONE
            exit_arguments = (
                exception_object if raised and not raised.exception_name else exception_class,
                exception_object,
                exception_object,
            )
            result = _call_protocol_method(execution, method, Arguments(exit_arguments, {}, site))
            is_suppressed = conditions.get_truth(execution, result, execution.state)
            execution.unknown_exit_count += raised is not None and is_suppressed is None
            return is_suppressed is True
    return False


def _exit_exception_filter(
    execution: Execution, manager: v.HeapObject, raised: RaiseSignal | None
) -> bool:
    """Exit `pytest.raises` or `contextlib.suppress`, and return whether it suppresses `raised`."""
    exception_names = execution.get_record(manager)["errors"]
    assert isinstance(exception_names, v.ModelData)
    is_match = (
        exceptions.is_caught(list(exception_names.data), raised.exception_name) if raised else None
    )
    if is_match is None and raised and manager.kind is ObjectKind.SUPPRESS:
        execution.fork_exception(raised)
    if manager.kind is ObjectKind.RAISES:
        execution.on_assertion(
            AssertionOutcome.HOLDS if is_match else AssertionOutcome.UNDECIDED, ()
        )
        with execution.override_modes(in_teardown=False):
            write_log.fork_assertion_failure(execution)
    return is_match is not False


def call_in_manager(
    execution: Execution, manager: Value, site: ir.Site, body: Callable[[Value], Value]
) -> Value:
    """Call `body` inside `manager`, with the result of entering it, and return the result."""

    def explore(state: AbstractState) -> list[AbstractState]:
        continuing, failed = partition_by_signal(
            execution.run_action([state], lambda: enter_manager(execution, manager, site))
        )
        outcomes = execution.run_action(continuing, lambda: body(execution.state.result))
        results = {outcome.result for outcome in outcomes if outcome.signal is None}
        outcomes = exceptions.run_finally(
            execution,
            outcomes,
            lambda group, raised: _exit_in_states(execution, group, manager, raised, site),
        )
        result = results.pop() if len(results) == 1 else execution.get_unknown("result", site)
        return failed + [replace(outcome, result=result) for outcome in outcomes]

    return execution.choose_outcome(explore)
