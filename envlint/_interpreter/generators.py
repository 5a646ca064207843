"""Generators. The record of one holds its frame and the `yield` at which it is suspended."""

from envlint._interpreter import values as v
from envlint._interpreter.execution import Execution
from envlint._interpreter.models import containers
from envlint._interpreter.state import RETURN_VALUE_KEY, AbstractState, RaiseSignal, YieldSignal
from envlint._interpreter.values import Value
from envlint._syntax import operations as ir

FINISHED = v.ModelData("finished")
YIELDED_ITEMS_KEY = "<items>"
"""The key, in the frame of a generator being exhausted, of the list of yielded values."""


def resume_generator(
    execution: Execution, generator: Value, thrown: RaiseSignal | None = None
) -> Value:
    """Run `generator` to its next `yield`, and return the yielded value or `FINISHED`.

    `thrown` is an exception to raise at the `yield` where the generator is suspended.
    """
    record = execution.get_record(generator)
    frame, position = record.get("frame"), record.get("at")
    if not isinstance(frame, v.ModelData):
        if thrown:
            execution.raise_exception(thrown)
        return FINISHED
    scope: v.NameScope = frame.data
    assert scope.function
    node, resume_at = scope.function, position.data if isinstance(position, v.ModelData) else None
    if node in execution.modes.call_stack[-1:] and scope is execution.modes.scope:
        return FINISHED

    def explore(state: AbstractState) -> list[AbstractState]:
        state.signal = thrown if resume_at else None
        with (
            execution.override_modes(
                scope=scope,
                follows_all_calls=False,
                condition_operands=None,
                call_stack=(*execution.modes.call_stack, node),
                call_sites=(*execution.modes.call_sites, execution.site),
            ),
            execution.override_site(None),
        ):
            outcomes = execution.run_block(node.body, [state], resume_at)
        for outcome in outcomes:
            variables = dict(execution.get_record(scope, outcome))
            value = variables.pop(RETURN_VALUE_KEY, v.NONE)
            is_paused = isinstance(outcome.signal, YieldSignal)
            outcome.heap[scope] = variables if is_paused or node.has_closures else {}
            outcome.heap[generator], outcome.result = {}, FINISHED
            if isinstance(outcome.signal, YieldSignal):
                outcome.heap[generator] = {
                    "frame": frame,
                    "at": v.ModelData(outcome.signal.statement),
                }
                outcome.result = value
            if is_paused or outcome.signal is ir.JumpKind.RETURN:
                outcome.signal = None
        return outcomes

    return execution.choose_outcome(explore)


def exhaust_generator(execution: Execution, generator: Value) -> list[Value]:
    """Run `generator` to its end, and return the values that it yields."""
    frame = execution.get_field(generator, "frame")
    if not isinstance(frame, v.ModelData):
        return []
    collected = containers.create_list(execution, generator, ())
    execution.store(frame.data, YIELDED_ITEMS_KEY, collected)
    resume_generator(execution, generator)
    return containers.get_elements(execution, collected)


def get_iterable_items(execution: Execution, iterable: Value) -> list[Value]:
    if v.is_kind(iterable, v.ObjectKind.GENERATOR):
        return exhaust_generator(execution, iterable)
    return containers.get_elements(execution, iterable)
