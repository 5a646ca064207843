"""Truth values and branches. A path records the outcome of each unknown condition."""

from envlint._interpreter import values as v
from envlint._interpreter.execution import Execution
from envlint._interpreter.join import join_states
from envlint._interpreter.models import containers
from envlint._interpreter.state import AbstractState, partition_by_signal
from envlint._interpreter.values import ObjectKind, Value
from envlint._syntax import operations as ir

_NEGATION = "<not>"


def negate_value(execution: Execution, value: Value) -> Value:
    truth = get_truth(execution, value, execution.state)
    if truth is not None:
        return v.Const(not truth)
    return execution.get_unknown("not", value, dotted_name=_NEGATION, source=value)


def _strip_negations(value: Value) -> tuple[Value, bool]:
    """Return `value` without any `not` operators, and whether their number was even."""
    polarity = True
    while isinstance(value, v.Unknown) and value.dotted_name == _NEGATION and value.source:
        value, polarity = value.source, not polarity
    return v.unwrap_saved(value), polarity


def get_truth(execution: Execution, value: Value, state: AbstractState) -> bool | None:
    """Return the truth of `value` in `state`, or None if it is unknown."""
    if (
        isinstance(value, v.SavedValue)
        and not value.is_default
        and not isinstance(value.value, v.Const)
    ):
        return True  # Assume that a variable that is set is not empty.
    value, polarity = _strip_negations(value)
    truth: bool | None = True
    if isinstance(value, v.Const):
        truth = bool(value.value)
    elif isinstance(value, v.TupleValue):
        truth = bool(value.items)
    elif v.is_kind(value, ObjectKind.LIST, ObjectKind.DICT):
        truth = containers.has_items(execution.get_record(value, state))
    elif isinstance(value, (v.Unknown, v.ModelledMethod, v.ExternalRef)) and not v.is_environ(
        value
    ):
        truth = None
    if truth is None:
        execution.journal.conditions.append(value)
        truth = state.find_condition(value)
    return None if truth is None else truth == polarity


def split_by_truth(
    execution: Execution, states: list[AbstractState]
) -> tuple[list[AbstractState], list[AbstractState]]:
    """Return the states in which `result` is true, and those in which it is false.

    A state with an unknown result is forked, and each copy gets the outcome as a path condition.
    """
    sides: tuple[list[AbstractState], list[AbstractState]] = ([], [])
    for state in states:
        truth = get_truth(execution, state.result, state)
        if truth is not None:
            sides[not truth].append(state)
            continue
        value, polarity = _strip_negations(state.result)
        for outcome, side in ((True, state.copy()), (False, state)):
            side.path_condition = (*side.path_condition, (value, outcome == polarity))
            sides[not outcome].append(side)
    return sides


def evaluate_condition(
    execution: Execution, condition: ir.Expr, states: list[AbstractState]
) -> tuple[list[AbstractState], list[AbstractState], list[AbstractState]]:
    """Return the states in which `condition` is true, is false, and has raised."""
    if isinstance(condition, ir.Not):
        false_states, true_states, failed = evaluate_condition(execution, condition.value, states)
        return true_states, false_states, failed
    if isinstance(condition, ir.BooleanOperation):
        short_circuited: list[AbstractState] = []
        failed = []
        for operand in condition.operands:
            true_states, false_states, raised = evaluate_condition(execution, operand, states)
            states, decided = (
                (true_states, false_states) if condition.is_and else (false_states, true_states)
            )
            states = join_states(execution, states)
            short_circuited += decided
            failed += raised
        return (
            (states, short_circuited, failed)
            if condition.is_and
            else (short_circuited, states, failed)
        )
    evaluated, failed = partition_by_signal(execution.evaluate_in_states(condition, states))
    if execution.modes.condition_operands is not None:
        execution.modes.condition_operands.extend(state.result for state in evaluated)
    true_states, false_states = split_by_truth(execution, evaluated)
    for state in true_states + false_states:
        state.result = v.NONE
    return true_states, false_states, failed
