"""Evaluating expressions on the current path, and assigning to targets."""

from collections.abc import Callable
from typing import Any

from envlint._interpreter import attributes, conditions, generators, names, operators
from envlint._interpreter import values as v
from envlint._interpreter.execution import Execution
from envlint._interpreter.models import containers
from envlint._interpreter.state import AbstractState, partition_by_signal
from envlint._interpreter.values import ObjectKind, Value
from envlint._syntax import operations as ir

COMPREHENSION_RESULT_KEY = "<collected>"


def evaluate_expression(execution: Execution, node: ir.Expr) -> Value:
    execution.context.step_count += 1
    return _EVALUATORS[type(node)](execution, node)


def _evaluate_items(execution: Execution, nodes: list[ir.Expr]) -> list[Value]:
    """Evaluate `nodes`, and expand each starred expression into its items."""
    items: list[Value] = []
    for node in nodes:
        if isinstance(node, ir.Star):
            items += generators.get_iterable_items(
                execution, evaluate_expression(execution, node.value)
            )
            execution.count_steps(len(items))
        else:
            items.append(evaluate_expression(execution, node))
    return items


def _evaluate_arguments(
    execution: Execution, node: ir.Call
) -> tuple[list[Value], dict[str, Value]]:
    """Return the positional and the keyword arguments of the call `node`."""
    if execution.modes.follows_all_calls and (node.args or node.keywords):
        # Only the callee can be a guard, not an argument.
        with execution.override_modes(follows_all_calls=False):
            return _evaluate_arguments(execution, node)
    positional = _evaluate_items(execution, node.args)
    keywords: dict[str, Value] = {}
    for name, argument in node.keywords:
        value = evaluate_expression(execution, argument)
        if name:
            keywords[name] = value
        else:
            keywords.update(containers.to_keywords(execution, value))
    return positional, keywords


def _evaluate_call(execution: Execution, node: ir.Call) -> Value:
    function = evaluate_expression(execution, node.function)
    initial_read_count = execution.resource_read_count
    positional, keywords = _evaluate_arguments(execution, node)
    arguments = v.Arguments(
        tuple(positional),
        keywords,
        node.site,
        False,
        execution.resource_read_count > initial_read_count,
    )
    if execution.modes.condition_operands is not None:
        execution.modes.condition_operands.extend(arguments.values)
    return execution.call(function, arguments)


def _evaluate_operation(execution: Execution, node: ir.Operation) -> Value:
    operands = [evaluate_expression(execution, operand) for operand in node.operands]
    if execution.modes.condition_operands is not None:
        execution.modes.condition_operands.extend(operands)
    return operators.apply_operator(execution, node.operator, operands, node)


def _evaluate_display(execution: Execution, node: ir.Display) -> Value:
    items = _evaluate_items(execution, node.items)
    if node.mutable:
        return containers.create_list(execution, node, items)
    # Count each nested tuple as a step: repeating `t = (t, t)` builds an exponentially large value.
    nested_tuples = [item for item in items if type(item) is v.TupleValue]
    for nested_tuple in nested_tuples:
        execution.count_steps()
        nested_tuples += [part for part in nested_tuple.items if type(part) is v.TupleValue]
    return v.TupleValue(tuple(items))


def _evaluate_dict_display(execution: Execution, node: ir.DictDisplay) -> Value:
    record: dict[Any, Value] = {}
    for key, value in node.items:
        if key is None:
            record.update(containers.to_record(execution, evaluate_expression(execution, value)))
        else:
            name = v.unwrap_saved(evaluate_expression(execution, key))
            record[name] = evaluate_expression(execution, value)
    return execution.allocate(ObjectKind.DICT, node, record)


def _evaluate_comprehension(execution: Execution, node: ir.Comprehension) -> Value:
    collected = execution.allocate(ObjectKind.DICT if node.is_dict else ObjectKind.LIST, node)
    key = (node, execution.modes.scope)
    scope = execution.context.scopes.setdefault(
        key, v.NameScope(execution.modes.scope.module, execution.modes.scope)
    )
    execution.set_record(scope, {COMPREHENSION_RESULT_KEY: collected})

    def explore(state: AbstractState) -> list[AbstractState]:
        with execution.override_modes(scope=scope):
            outcomes = execution.run_block([node.loop], [state])
        for outcome in outcomes:
            outcome.heap.pop(scope, None)
        return outcomes

    execution.choose_outcome(explore)
    return collected


def _evaluate_boolean_operation(execution: Execution, node: ir.BooleanOperation) -> Value:
    def explore(state: AbstractState) -> list[AbstractState]:
        continuing, finished = [state], []
        for operand in node.operands[:-1]:
            evaluated, failed = partition_by_signal(
                execution.evaluate_in_states(operand, continuing)
            )
            true_states, false_states = conditions.split_by_truth(execution, evaluated)
            continuing, short_circuited = (
                (true_states, false_states) if node.is_and else (false_states, true_states)
            )
            finished += failed + short_circuited
        return finished + execution.evaluate_in_states(node.operands[-1], continuing)

    return execution.choose_outcome(explore)


def _evaluate_conditional(execution: Execution, node: ir.Conditional) -> Value:
    def explore(state: AbstractState) -> list[AbstractState]:
        true_states, false_states, failed = conditions.evaluate_condition(
            execution, node.test, [state]
        )
        return (
            failed
            + execution.evaluate_in_states(node.then, true_states)
            + execution.evaluate_in_states(node.orelse, false_states)
        )

    return execution.choose_outcome(explore)


def _evaluate_walrus(execution: Execution, node: ir.Walrus) -> Value:
    value = evaluate_expression(execution, node.value)
    names.bind_name(execution, node.name, value)
    return value


def _evaluate_function(execution: Execution, node: ir.Function) -> Value:
    default_nodes = [(parameter.name, parameter.default) for parameter in node.parameters]
    defaults = tuple(
        (name, evaluate_expression(execution, default))
        for name, default in default_nodes
        if default
    )
    return v.FunctionValue(node, execution.modes.scope, defaults)


def assign_target(
    execution: Execution, target: ir.Expr, value: Value, site: ir.Site | None
) -> None:
    match target:
        case ir.Name(name):
            names.bind_name(execution, name, value)
        case ir.Attribute(base_object, name) if site:
            attributes.set_attribute(
                execution, evaluate_expression(execution, base_object), name, value, site
            )
        case ir.Index(base_object, key) if site:
            containers.set_item(
                execution,
                evaluate_expression(execution, base_object),
                evaluate_expression(execution, key),
                value,
                site,
            )
        case ir.Star(inner):
            assign_target(execution, inner, value, site)
        case ir.Display(targets):
            parts = containers.unpack_value(execution, value, len(targets))
            for inner, part in zip(targets, parts, strict=True):
                assign_target(execution, inner, part, site)


_EVALUATORS: dict[type, Callable[[Execution, Any], Value]] = {
    ir.Literal: lambda execution, node: v.Const(node.value),
    ir.Name: lambda execution, node: names.lookup_name(execution, node.id),
    ir.Attribute: lambda execution, node: attributes.get_attribute(
        execution, evaluate_expression(execution, node.owner), node.name
    ),
    ir.Index: lambda execution, node: containers.get_item(
        execution,
        evaluate_expression(execution, node.owner),
        evaluate_expression(execution, node.key),
    ),
    ir.Operation: _evaluate_operation,
    ir.Not: lambda execution, node: conditions.negate_value(
        execution, evaluate_expression(execution, node.value)
    ),
    ir.Star: lambda execution, node: evaluate_expression(execution, node.value),
    ir.Call: _evaluate_call,
    ir.Display: _evaluate_display,
    ir.DictDisplay: _evaluate_dict_display,
    ir.Comprehension: _evaluate_comprehension,
    ir.BooleanOperation: _evaluate_boolean_operation,
    ir.Conditional: _evaluate_conditional,
    ir.Walrus: _evaluate_walrus,
    ir.Function: _evaluate_function,
}
