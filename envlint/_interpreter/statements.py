"""The transfer functions of statements, which map input states to output states."""

from collections.abc import Callable
from functools import partial
from typing import Any

from envlint._interpreter import (
    attributes,
    conditions,
    control_flow,
    definitions,
    exceptions,
    expressions,
    generators,
    names,
    operators,
    write_log,
)
from envlint._interpreter import values as v
from envlint._interpreter.execution import AssertionOutcome, Execution, PathTerminated
from envlint._interpreter.join import join_states
from envlint._interpreter.models import containers
from envlint._interpreter.state import (
    FAILED_CALL,
    RETURN_VALUE_KEY,
    AbstractState,
    RaiseSignal,
    YieldSignal,
    partition_by_signal,
)
from envlint._syntax import operations as ir

_SKIP_EXCEPTIONS = ("Skipped", "SkipTest")


def run_block(
    execution: Execution,
    block: list[ir.Stmt],
    states: list[AbstractState],
    resume_at: ir.Yield | None = None,
) -> list[AbstractState]:
    exited: list[AbstractState] = []
    start_index = (
        next(index for index, statement in enumerate(block) if contains_yield(statement, resume_at))
        if resume_at
        else 0
    )
    deferred_failures: list[AbstractState] = []
    has_later_finally = execution.modes.calls_may_fail and any(map(_has_finally, block[1:]))
    for statement in block[start_index:]:
        if not states:
            break
        initial_restore_count, initial_exit_count = (
            execution.restore_count,
            execution.unknown_exit_count,
        )
        outcomes = execution.run_statement(statement, states, resume_at)
        if len(outcomes) == 1 and outcomes[0].signal is None and not deferred_failures:
            states, resume_at = outcomes, None
            continue
        continuing, exiting = partition_by_signal(outcomes)
        if (
            not continuing
            and execution.unknown_exit_count > initial_exit_count
            and statement is not block[-1]
        ):
            continuing, exiting = _assume_suppressed(statement, exiting)
        states, resume_at = join_states(execution, continuing), None
        if (
            has_later_finally
            and _has_finally(statement)
            and execution.restore_count > initial_restore_count
        ):
            # A call between a change and the `try` that restores it is not an early exit.
            deferred_failures = []
        if has_later_finally and exiting:
            deferred_failures = join_states(
                execution,
                deferred_failures + [state for state in exiting if state.signal == FAILED_CALL],
            )
            exiting = [state for state in exiting if state.signal != FAILED_CALL]
        if exiting:
            exited = (
                join_states(execution, exited + exiting) if len(exited) < 8 else exited + exiting
            )
    return states + join_states(execution, exited + deferred_failures)


def _assume_suppressed(
    statement: ir.Stmt, exiting: list[AbstractState]
) -> tuple[list[AbstractState], list[AbstractState]]:
    """Resume the `exiting` states after `statement`, if it is a `with` that is meant to raise.

    Code follows the statement, so its unknown context manager is assumed to suppress the exception.
    Return the continuing and the exiting states.
    """
    body = [statement]
    while isinstance(body[-1], ir.With) and body[-1].body:
        body = body[-1].body
    has_raise = any(type(inner) is ir.Raise for inner in ir.flatten_block(body))
    is_intentional = has_raise or isinstance(body[-1], ir.Evaluate)
    if isinstance(statement, ir.With) and is_intentional:
        for state in exiting:
            raised = state.signal
            if (
                isinstance(raised, RaiseSignal)
                and not raised.is_failed_call
                and raised.exception_name not in _SKIP_EXCEPTIONS
            ):
                state.signal = None
    return partition_by_signal(exiting)


def contains_yield(statement: ir.Stmt, target: ir.Yield | None) -> bool:
    return statement is target or any(
        contains_yield(inner, target) for block in ir.get_child_blocks(statement) for inner in block
    )


def _has_finally(statement: ir.Stmt) -> bool:
    if isinstance(statement, ir.With):
        return any(map(_has_finally, statement.body))
    return isinstance(statement, ir.Try) and bool(statement.finalbody)


def run_statement(
    execution: Execution,
    statement: ir.Stmt,
    states: list[AbstractState],
    resume_at: ir.Yield | None,
) -> list[AbstractState]:
    if statement is resume_at:
        return states
    execution.site = getattr(statement, "site", None)
    if action := _SIMPLE_STATEMENT_RUNNERS.get(type(statement)):
        return execution.run_action(states, lambda: action(execution, statement))
    if isinstance(statement, ir.Assert):
        return _run_assert(execution, statement, states)
    if (
        isinstance(statement, ir.With)
        and not resume_at
        and _is_collected_yield_from(execution, statement, states[0])
    ):
        return execution.run_action(states, lambda: _run_yield_from(execution, statement))
    return control_flow.run_compound_statement(execution, statement, states, resume_at)


def _run_expression(execution: Execution, node: ir.Evaluate) -> None:
    expressions.evaluate_expression(execution, node.value)


def _run_assign(execution: Execution, node: ir.Assign) -> None:
    value = expressions.evaluate_expression(execution, node.value)
    for target in node.targets:
        expressions.assign_target(execution, target, value, node.site)


def _run_augmented_assign(execution: Execution, node: ir.AugmentedAssign) -> None:
    current = expressions.evaluate_expression(execution, node.target)
    operand = expressions.evaluate_expression(execution, node.value)
    if node.operator in ("BitOr", "Add") and containers.is_container(current):
        containers.extend_container(execution, current, operand, node.site)
    else:
        value = operators.apply_operator(execution, node.operator, [current, operand], node)
        expressions.assign_target(execution, node.target, value, node.site)


def _run_delete(execution: Execution, node: ir.Delete) -> None:
    for target in node.targets:
        if isinstance(target, ir.Index):
            container = expressions.evaluate_expression(execution, target.owner)
            containers.delete_item(
                execution,
                container,
                expressions.evaluate_expression(execution, target.key),
                node.site,
            )
        elif isinstance(target, ir.Attribute):
            attributes.delete_attribute(
                execution, expressions.evaluate_expression(execution, target.owner), target.name
            )


def _run_collect(execution: Execution, node: ir.Collect) -> None:
    collected = execution.get_record(execution.modes.scope)[expressions.COMPREHENSION_RESULT_KEY]
    key = v.unwrap_saved(expressions.evaluate_expression(execution, node.key)) if node.key else None
    value = expressions.evaluate_expression(execution, node.value)
    if key:
        execution.store(collected, key, value)
    elif isinstance(node.value, ir.Star):
        if v.is_kind(value, v.ObjectKind.GENERATOR):
            value = v.TupleValue(tuple(generators.exhaust_generator(execution, value)))
        containers.extend_container(execution, collected, value, execution.context.runner_site)
    else:
        containers.append_item(execution, collected, value)


def _run_yield(execution: Execution, node: ir.Yield) -> None:
    if collected := execution.get_field(execution.modes.scope, generators.YIELDED_ITEMS_KEY):
        containers.append_item(
            execution, collected, expressions.evaluate_expression(execution, node.value)
        )
    else:
        _run_return(execution, node)


def _is_collected_yield_from(execution: Execution, node: ir.With, state: AbstractState) -> bool:
    """Return whether `node` is a lowered `yield from` in a generator that is being exhausted."""
    is_delegation = isinstance(node.target, ir.Name) and node.target.id == ir.DELEGATED
    return is_delegation and bool(
        execution.get_field(execution.modes.scope, generators.YIELDED_ITEMS_KEY, state)
    )


def _run_yield_from(execution: Execution, node: ir.With) -> None:
    items = generators.get_iterable_items(
        execution, expressions.evaluate_expression(execution, node.manager)
    )
    collected = execution.get_record(execution.modes.scope)[generators.YIELDED_ITEMS_KEY]
    containers.extend_container(execution, collected, v.TupleValue(tuple(items)), node.site)


def _run_return(execution: Execution, node: ir.Return | ir.Yield) -> None:
    execution.store(
        execution.modes.scope,
        RETURN_VALUE_KEY,
        expressions.evaluate_expression(execution, node.value),
    )
    execution.state.signal = YieldSignal(node) if isinstance(node, ir.Yield) else ir.JumpKind.RETURN
    function = execution.modes.scope.function
    if isinstance(node, ir.Return) and function and node is not function.body[-1]:
        execution.record_early_exit(execution.state, node.site)


def _run_jump(execution: Execution, node: ir.Jump) -> None:
    execution.state.signal = node.kind
    execution.record_early_exit(execution.state, node.site)


def _run_raise(execution: Execution, node: ir.Raise) -> None:
    if node.error is None:
        execution.raise_exception(execution.modes.current_exception or RaiseSignal())
    exception_node = node.error.function if isinstance(node.error, ir.Call) else node.error
    name = exceptions.get_exception_name(exception_node)
    is_early_exit = execution.modes.calls_may_fail or execution.context.is_test_code(
        execution.modes.scope.module.path
    )
    if not is_early_exit and not execution.modes.in_try_body:
        raise PathTerminated  # Calls from setup and teardown code are assumed not to fail.
    execution.raise_exception(
        RaiseSignal(name if name and name[0].isupper() else None, is_speculative=not is_early_exit)
    )


def _run_unparsed(execution: Execution, node: ir.Unparsed) -> None:
    raise node.error.with_traceback(None)


def _run_import(execution: Execution, node: ir.Import) -> None:
    if node.name != "*":
        names.bind_name(execution, node.name, names.evaluate_import(execution, node))
    if execution.modes.in_try_body:
        execution.fork_exception(RaiseSignal("ImportError", is_speculative=True))


def _run_assert(
    execution: Execution, node: ir.Assert, states: list[AbstractState]
) -> list[AbstractState]:
    outcomes: list[AbstractState] = []
    for state in states:
        initial_read_count = execution.resource_read_count
        operands: list[v.Value] = []
        with execution.override_modes(condition_operands=operands):
            true_states, false_states, failed = conditions.evaluate_condition(
                execution, node.test, [state]
            )
        execution.site = node.site
        outcome = (
            (AssertionOutcome.UNDECIDED if true_states else AssertionOutcome.FAILS)
            if false_states
            else AssertionOutcome.HOLDS
        )
        report_assertion = partial(execution.on_assertion, outcome, tuple(dict.fromkeys(operands)))
        true_states, false_states = (
            execution.run_action(true_states, report_assertion),
            execution.run_action(false_states, report_assertion),
        )
        if execution.modes.in_teardown and not false_states:
            # In teardown code, an assertion that is known to hold is not an early exit.
            outcomes += failed + true_states
            continue
        # Continue after an assertion that seems false, because unknown code may have made it true.
        # The exception is an assertion about the variable's original value.
        if not true_states and not (
            execution.resource_read_count > initial_read_count
            and write_log.has_original_value(state)
        ):
            true_states, false_states = false_states, []
            if state.writes and _holds_initially(execution, node.test, state):
                write_log.record_asserted_restore(execution, state)
        outcomes += failed + execution.run_action(
            true_states, lambda: write_log.fork_assertion_failure(execution)
        )
        outcomes += partition_by_signal(
            execution.run_action(false_states, lambda: write_log.fork_assertion_failure(execution))
        )[1]
    return outcomes


def _holds_initially(execution: Execution, condition: ir.Expr, state: AbstractState) -> bool:
    """Return whether `condition` would be true in `state` if the resource had been restored."""
    restored = state.copy()
    restored.value = restored.environ_value = state.initial_value
    with execution.capture_effects(), execution.override_modes(condition_operands=None):
        true_states, false_states, _ = conditions.evaluate_condition(
            execution, condition, [restored]
        )
    return bool(true_states) and not false_states


_SIMPLE_STATEMENT_RUNNERS: dict[type, Callable[[Execution, Any], None]] = {
    ir.Evaluate: _run_expression,
    ir.Assign: _run_assign,
    ir.AugmentedAssign: _run_augmented_assign,
    ir.Delete: _run_delete,
    ir.Collect: _run_collect,
    ir.Return: _run_return,
    ir.Yield: _run_yield,
    ir.Jump: _run_jump,
    ir.Raise: _run_raise,
    ir.Import: _run_import,
    ir.Unparsed: _run_unparsed,
    ir.Define: lambda execution, node: definitions.define_function(execution, node.function),
    ir.Class: lambda execution, node: definitions.define_class(execution, node),
}
