"""Cleanup stacks: `addCleanup`, `addfinalizer`, `ExitStack` and the teardown of fixtures."""

from collections.abc import Hashable

from envlint._interpreter import names
from envlint._interpreter import values as v
from envlint._interpreter.execution import Execution
from envlint._interpreter.join import join_states
from envlint._interpreter.models import guards
from envlint._interpreter.state import AbstractState, RaiseSignal
from envlint._interpreter.values import Arguments, ObjectKind, Value
from envlint._syntax import operations as ir

INHERITED_METHODS = ("callback", "enter_context", "close", "cleanUp", "__enter__", "__exit__")
_EXIT_STACKS = frozenset(
    f"{module}.{name}"
    for module in ("contextlib", "contextlib2")
    for name in ("ExitStack", "AsyncExitStack")
)


def get_named_stack(execution: Execution, name: Hashable) -> Value:
    """Return the test runner's cleanup stack for `name`, such as "class" for class cleanups."""
    return execution.context.get_persistent_object(ObjectKind.STACK, name)


def get_instance_stack(execution: Execution, value: Value) -> Value | None:
    """Return the stack that `value` inherits from `ExitStack` or `fixtures.Fixture`, or None."""
    if not isinstance(value, v.HeapObject) or value.cls is None:
        return None
    bases = names.get_external_base_names(execution, value.cls)
    has_stack = any(base.startswith("fixtures.") or base in _EXIT_STACKS for base in bases)
    return get_named_stack(execution, value) if has_stack else None


def push_cleanup(
    execution: Execution, stack: Value, cleanup: Value, site: ir.Site | None = None
) -> None:
    """Push `cleanup` on `stack`: a `PartialCall` to call, or a context manager to exit."""
    execution.store(
        stack,
        len(execution.get_record(stack)),
        v.ModelData((cleanup, execution.modes.entry_point, site)),
    )


def push_call(execution: Execution, stack: Value, arguments: Arguments) -> Value:
    """Model `addCleanup(function, *args)`. Omit an irrelevant cleanup, so that paths can join."""
    function = arguments.get(0, "finalizer") or v.NONE
    if function != v.NONE and execution.should_keep_cleanup(function, arguments):
        keywords = tuple(
            (name, value) for name, value in arguments.keywords.items() if name != "finalizer"
        )
        push_cleanup(
            execution,
            stack,
            v.PartialCall(function, arguments.positional[1:], keywords, arguments.site),
        )
    return function


def push_context(execution: Execution, stack: Value, arguments: Arguments) -> Value:
    """Model `enter_context(manager)`: enter the manager, and push its exit on `stack`."""
    manager = guards.as_manager(execution, arguments.get(0, "cm") or v.NONE, arguments.site)
    enter_result = execution.enter_manager(manager, arguments.site)
    if isinstance(manager, v.HeapObject):
        push_cleanup(execution, stack, manager, arguments.site)
    return enter_result


def unwind_stack(
    execution: Execution, stack: Value, site: ir.Site, raised: RaiseSignal | None = None
) -> None:
    """Run the cleanups on `stack` in reverse order. One that raises does not stop the others."""

    def run_top_cleanup() -> None:
        cleanup_data = execution.discard(stack, len(execution.get_record(stack)) - 1)
        assert isinstance(cleanup_data, v.ModelData)
        cleanup, entry_point, push_site = cleanup_data.data
        with execution.override_modes(entry_point=entry_point):
            if isinstance(cleanup, v.PartialCall):
                execution.call(cleanup, Arguments((), {}, site))
            else:
                execution.exit_manager(cleanup, raised, push_site or site)

    def run_top_cleanups(states: list[AbstractState]) -> list[AbstractState]:
        return execution.run_action(states, run_top_cleanup)

    def explore(state: AbstractState) -> list[AbstractState]:
        pending, finished = [state], []
        with execution.override_modes(in_teardown=True, calls_may_fail=False, in_try_body=False):
            while True:
                finished += [
                    outcome for outcome in pending if not execution.get_record(stack, outcome)
                ]
                pending = [outcome for outcome in pending if execution.get_record(stack, outcome)]
                if not pending:
                    break
                key = stack, site, raised, len(execution.get_record(stack, pending[0]))
                pending = execution.run_replayable(key, pending, run_top_cleanups)
                for outcome in pending:
                    outcome.signal = None
                pending = join_states(execution, pending)
        return finished

    if execution.get_record(stack):
        execution.choose_outcome(explore)


def call_exit_stack_method(
    execution: Execution, stack: Value, name: str, arguments: Arguments
) -> Value | None:
    match name:
        case "enter_context" | "enter_async_context":
            return push_context(execution, stack, arguments)
        case "callback" | "push_async_callback":
            return push_call(execution, stack, arguments)
        case "push" | "push_async_exit" if isinstance(arguments.get(0), v.HeapObject):
            push_cleanup(execution, stack, arguments.positional[0])
        case "push" | "push_async_exit":
            return push_call(execution, stack, arguments)
        case "close" | "cleanUp" | "aclose" | "__exit__" | "__aexit__":
            unwind_stack(execution, stack, arguments.site)
        case "pop_all":
            new_stack = execution.allocate(
                ObjectKind.STACK, arguments.site, execution.get_record(stack)
            )
            execution.set_record(stack, {})
            return new_stack
        case "__enter__" | "__aenter__":
            return stack
        case _:
            return None
    return v.NONE
