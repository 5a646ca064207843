"""Compound statements: `if`, `for`, `while`, `try` and `with`."""

from collections.abc import Sequence
from functools import partial
from itertools import count

from envlint._interpreter import (
    conditions,
    context_managers,
    exceptions,
    expressions,
    generators,
    write_log,
)
from envlint._interpreter import values as v
from envlint._interpreter.execution import BulkAccess, EffectLog, Execution, add_bulk_access
from envlint._interpreter.join import join_states, prune_states
from envlint._interpreter.models import containers, environment, guards
from envlint._interpreter.state import (
    AbstractState,
    RaiseSignal,
    partition_by_signal,
)
from envlint._interpreter.values import ObjectKind
from envlint._syntax import operations as ir

_MAX_STALLED_ITERATIONS = 50
"""After this many iterations that shrink no collection, other code is assumed to end a `while`."""
_SHORT_LOOP_LENGTH = 3
_MAX_IDLE_STEPS = 3_000
"""After this many steps without access to a resource, a loop's other iterations may be skipped."""


def run_compound_statement(
    execution: Execution, node: ir.Stmt, states: list[AbstractState], resume_at: ir.Yield | None
) -> list[AbstractState]:
    if isinstance(node, ir.Try):
        return _run_try(execution, node, states, resume_at)
    if isinstance(node, ir.With):
        return _run_with(execution, node, states, resume_at)
    if resume_at:
        outcomes = execution.run_block(_find_block_containing(node, resume_at), states, resume_at)
        return (
            _clear_signals(outcomes, ir.JumpKind.BREAK, ir.JumpKind.CONTINUE)
            if type(node) is ir.Loop
            else outcomes
        )
    if isinstance(node, ir.If):
        return _run_if(execution, node, states)
    assert isinstance(node, ir.Loop)
    return (_run_for if node.target else _run_while)(execution, node, states)


def _find_block_containing(node: ir.Stmt, resume_at: ir.Yield) -> list[ir.Stmt]:
    return next(
        block for block in ir.get_child_blocks(node) if resume_at in ir.flatten_block(block)
    )


def _clear_signals(states: list[AbstractState], *signals: ir.JumpKind) -> list[AbstractState]:
    for state in states:
        if state.signal in signals:
            state.signal = None
    return states


def _run_if(execution: Execution, node: ir.If, states: list[AbstractState]) -> list[AbstractState]:
    outcomes: list[AbstractState] = []
    for condition, body in node.branches:
        true_states, states, failed = conditions.evaluate_condition(execution, condition, states)
        outcomes += failed + execution.run_block(body, join_states(execution, true_states))
        states = join_states(execution, states)
    return outcomes + execution.run_block(node.orelse, states)


def _run_iteration(
    execution: Execution, node: ir.Loop, states: list[AbstractState], item: v.Value = v.NONE
) -> tuple[list[AbstractState], list[AbstractState]]:
    """Run the loop `node` once, for `item`. Return the continuing and the exiting states."""

    def run_body(states: list[AbstractState]) -> list[AbstractState]:
        if node.target:
            states = _bind_target(execution, node.target, item, states, node.site)
        states, failed = partition_by_signal(states)
        return failed + _clear_signals(execution.run_block(node.body, states), ir.JumpKind.CONTINUE)

    continuing, exiting = partition_by_signal(
        execution.run_replayable((node, execution.modes.scope, item), states, run_body)
    )
    is_expensive = execution.context.step_count - (execution.first_step or 0) > _MAX_IDLE_STEPS
    return prune_states(join_states(execution, continuing), is_expensive=is_expensive), exiting


def _run_for(
    execution: Execution, node: ir.Loop, states: list[AbstractState]
) -> list[AbstractState]:
    """Unroll the `for` loop `node` over its known items. An unknown collection has one item."""

    def evaluate_items() -> v.Value:
        iterable = execution.evaluate(node.source)
        return v.TupleValue(tuple(generators.get_iterable_items(execution, iterable)))

    evaluated, exited = partition_by_signal(execution.run_action(states, evaluate_items))
    groups: dict[v.Value, list[AbstractState]] = {}
    for state in evaluated:
        groups.setdefault(state.result, []).append(state)
        state.result = v.NONE
    finished: list[AbstractState] = []
    for collection, continuing in groups.items():
        assert isinstance(collection, v.TupleValue)
        initial_step_count, initial_access_count = (
            execution.context.step_count,
            execution.access_count,
        )
        may_skip_remaining = False
        for iteration_index, item in enumerate(collection.items):
            if (
                iteration_index == 1
                and len(collection.items) > _SHORT_LOOP_LENGTH
                and _are_plain_data(execution, collection.items, continuing)
            ):
                may_skip_remaining = _has_found_all_writes(
                    execution,
                    node,
                    continuing,
                    is_idle=execution.access_count == initial_access_count,
                )
            if (
                not may_skip_remaining
                and execution.access_count == initial_access_count
                and execution.context.step_count - initial_step_count > _MAX_IDLE_STEPS
            ):
                may_skip_remaining = not _may_iteration_access_resource(execution, node, continuing)
            if (
                may_skip_remaining
                and iteration_index < len(collection.items) - 1
                and not execution.is_relevant(item, continuing[0] if continuing else None)
            ):
                continue
            continuing, exiting = _run_iteration(execution, node, continuing, item)
            if exiting:
                exited = join_states(execution, exited + exiting)
        finished += continuing
    return _clear_signals(exited, ir.JumpKind.BREAK) + execution.run_block(node.orelse, finished)


def _has_found_all_writes(
    execution: Execution, node: ir.Loop, states: list[AbstractState], *, is_idle: bool
) -> bool:
    """Return whether no further item of the loop `node` can lead to an unrecorded write.

    This applies only to the execution that discovers resources. `is_idle` is whether the first
    iteration accessed none, which makes it worth a trial to see what its method calls store.
    """
    if not execution.is_discovery:
        return False
    body = ir.flatten_block(node.body)
    has_method_call = any(map(_is_method_call, body))
    if any(map(_may_retain_item, body)) or (has_method_call and not is_idle):
        return False
    known_events = execution.effect_log.write_events
    initial_access_count = execution.access_count
    trial_log, outcomes = _run_trial_iteration(execution, node, states)
    if has_method_call and any(_has_changed_objects(execution, states, each) for each in outcomes):
        return False
    has_found_all = all(
        resource.key is not v.ANY_KEY and events.keys() <= known_events.get(resource, {}).keys()
        for resource, events in trial_log.write_events.items()
    )
    if has_found_all and execution.access_count > initial_access_count:
        # The skipped iterations read variables, which the execution for each of those needs.
        execution.journal.depends_on_resource = True
        execution.record_effect(add_bulk_access, BulkAccess.NAMES)
    return has_found_all


def _has_changed_objects(
    execution: Execution, start_states: list[AbstractState], outcome: AbstractState
) -> bool:
    """Return whether `outcome` differs from `start_states` in more than the local variables."""
    return any(
        all(start.heap.get(heap_key) != record for start in start_states)
        for heap_key, record in outcome.heap.items()
        if heap_key is not execution.modes.scope
        and not (isinstance(heap_key, v.HeapObject) and heap_key.kind is ObjectKind.RAISES)
    )


def _are_plain_data(
    execution: Execution, items: Sequence[v.Value], states: list[AbstractState]
) -> bool:
    """Return whether `items` hold no functions or instances, which could each run other code."""
    pending = list(items)
    for value in pending:
        if isinstance(value, v.TupleValue):
            pending += value.items
        elif (
            states
            and v.is_kind(value, ObjectKind.LIST, ObjectKind.DICT)
            and len(pending) < _MAX_IDLE_STEPS
        ):
            pending += execution.get_record(value, states[0]).values()
        elif not isinstance(value, v.Const | v.Unknown):
            return False
    return True


def _may_retain_item(statement: ir.Stmt) -> bool:
    """Return whether `statement` may keep a loop item that a later write uses as its key."""
    match statement:
        case ir.Collect() | ir.Yield() | ir.Return() | ir.Jump() | ir.AugmentedAssign():
            return True
        case ir.Assign(targets, value):
            return not isinstance(value, ir.Call) or not isinstance(targets[0], ir.Name)
    return False


def _is_method_call(statement: ir.Stmt) -> bool:
    match statement:
        case ir.Evaluate(ir.Call(ir.Attribute(name=method))):
            return not method.startswith("assert")
    return False


def _run_trial_iteration(
    execution: Execution, node: ir.Loop, states: list[AbstractState]
) -> tuple[EffectLog, list[AbstractState]]:
    """Run the loop `node` for one unknown item, and return its effects and final states."""
    with execution.capture_effects() as effect_log:
        item = execution.get_unknown("any item", node)
        continuing, exiting = _run_iteration(execution, node, states, item)
    return effect_log, continuing + exiting


def _may_iteration_access_resource(
    execution: Execution, node: ir.Loop, states: list[AbstractState]
) -> bool:
    """Return whether an iteration of the loop `node` with an unknown item accesses a resource."""
    initial_access_count = execution.access_count
    _run_trial_iteration(execution, node, states)
    return execution.access_count > initial_access_count


def _bind_target(
    execution: Execution,
    target: ir.Expr,
    item: v.Value,
    states: list[AbstractState],
    site: ir.Site | None = None,
) -> list[AbstractState]:
    return execution.run_action(
        states, lambda: expressions.assign_target(execution, target, item, site)
    )


def _run_while(
    execution: Execution, node: ir.Loop, states: list[AbstractState]
) -> list[AbstractState]:
    """Iterate while the condition is known, as when a list is being emptied; otherwise run once."""
    finished: list[AbstractState] = []
    exited: list[AbstractState] = []
    is_endless = isinstance(node.source, ir.Literal)
    initial_step_count, initial_access_count = execution.context.step_count, execution.access_count
    stalled_count, size = 0, -1
    for iteration_index in count():
        operands: list[v.Value] = []
        with execution.override_modes(condition_operands=operands):
            true_states, false_states, failed = conditions.evaluate_condition(
                execution, node.source, states
            )
        previous_size, size = (
            size,
            containers.count_items(execution, operands, true_states[0]) if true_states else 0,
        )
        stalled_count += size >= previous_size
        is_last = is_endless or (true_states and false_states)
        finished += false_states if iteration_index or not true_states else []
        states, exiting = _run_iteration(execution, node, join_states(execution, true_states))
        exited += failed + exiting
        is_idle = (
            execution.access_count == initial_access_count
            and execution.context.step_count - initial_step_count > _MAX_IDLE_STEPS
        )
        if (
            is_last
            or not states
            or (size >= previous_size and (is_idle or stalled_count >= _MAX_STALLED_ITERATIONS))
        ):
            break
    if not (
        is_endless
        and any(state.signal in (ir.JumpKind.BREAK, ir.JumpKind.RETURN) for state in exited)
    ):
        finished += states
    return _clear_signals(exited, ir.JumpKind.BREAK) + execution.run_block(node.orelse, finished)


def _get_handled_names(handler: ir.Handler) -> list[str | None]:
    if handler.errors is None:
        return ["BaseException"]
    exception_nodes = (
        handler.errors.items if isinstance(handler.errors, ir.Display) else [handler.errors]
    )
    return [exceptions.get_exception_name(exception_node) for exception_node in exception_nodes]


def _run_try(
    execution: Execution, node: ir.Try, states: list[AbstractState], resume_at: ir.Yield | None
) -> list[AbstractState]:
    block = _find_block_containing(node, resume_at) if resume_at else node.body
    if block is node.body:
        in_try_body = execution.modes.in_try_body or (
            bool(node.handlers) and not execution.modes.in_teardown
        )
        expected_raise_site = _find_expected_raise_site(node) or execution.modes.expected_raise_site
        handled_names = tuple(
            name for handler in node.handlers for name in _get_handled_names(handler)
        )
        with execution.override_modes(
            in_try_body=in_try_body,
            expected_raise_site=expected_raise_site,
            handled_exceptions=handled_names,
        ):
            continuing, exiting = partition_by_signal(execution.run_block(block, states, resume_at))
        outcomes = execution.run_block(node.orelse, continuing)
        outcomes += _run_handlers(execution, node.handlers, exiting)
    else:
        outcomes = execution.run_block(block, states, resume_at)
    if not execution.modes.in_try_body:
        outcomes = [
            state
            for state in outcomes
            if not (type(state.signal) is RaiseSignal and state.signal.is_speculative)
        ]
    if not node.finalbody or block is node.finalbody:
        return outcomes
    return exceptions.run_finally(
        execution, outcomes, lambda group, _: execution.run_block(node.finalbody, group)
    )


def _run_handlers(
    execution: Execution, handlers: list[ir.Handler], exiting: list[AbstractState]
) -> list[AbstractState]:
    """Run each state in `exiting` through the `handlers` that may catch its exception."""
    outcomes: list[AbstractState] = []
    for signal, group in exceptions.group_by_signal(exiting).items():
        for handler in handlers if isinstance(signal, RaiseSignal) else ():
            assert isinstance(signal, RaiseSignal)
            is_match = exceptions.is_caught(_get_handled_names(handler), signal.exception_name)
            if is_match is False:
                continue
            caught = exceptions.set_signal([state.copy() for state in group], None)
            if handler.name:
                caught = _bind_target(
                    execution, ir.Name(handler.name), execution.get_unknown("error"), caught
                )
            with execution.override_modes(current_exception=signal):
                outcomes += execution.run_block(handler.body, caught)
            if is_match:
                break
        else:
            outcomes += group
    return outcomes


def _run_with(
    execution: Execution, node: ir.With, states: list[AbstractState], resume_at: ir.Yield | None
) -> list[AbstractState]:
    def enter_manager() -> None:
        with execution.override_modes(follows_all_calls=True):
            manager = guards.as_manager(
                execution, expressions.evaluate_expression(execution, node.manager), node.site
            )
        can_fail = not all(isinstance(statement, ir.Yield) for statement in node.body)
        enter_result = (
            context_managers.enter_with_block if can_fail else context_managers.enter_manager
        )(execution, manager, node.site)
        execution.store(execution.modes.scope, node, manager)
        if node.target:
            expressions.assign_target(execution, node.target, enter_result, node.site)

    def exit_manager(group: list[AbstractState], raised: RaiseSignal | None) -> list[AbstractState]:
        def call_exit() -> v.Value:
            manager = execution.discard(execution.modes.scope, node) or v.NONE
            return v.Const(context_managers.exit_manager(execution, manager, raised, node.site))

        return execution.run_action(group, call_exit)

    continuing, failed = (
        (states, [])
        if resume_at
        else partition_by_signal(execution.run_action(states, enter_manager))
    )
    managers_by_state = [
        execution.get_field(execution.modes.scope, node, state) for state in continuing
    ]
    expects_error = any(v.is_kind(manager, ObjectKind.RAISES) for manager in managers_by_state)
    expected_raise_site = exceptions.find_raising_site(node.body) if expects_error else None
    if expects_error:
        _record_expected_key_error(execution, node.body, continuing)
    with execution.override_modes(
        expected_raise_site=expected_raise_site or execution.modes.expected_raise_site
    ):
        outcomes = execution.run_block(node.body, continuing, resume_at)
    return failed + exceptions.run_finally(execution, outcomes, exit_manager)


def _record_expected_key_error(
    execution: Execution, body: list[ir.Stmt], states: list[AbstractState]
) -> None:
    """Treat `os.environ[key]`, as the `body` of `pytest.raises`, as `assert key not in ...`."""

    def record_assertion(lookup: ir.Index) -> None:
        if v.is_environ(execution.evaluate(lookup.owner)):
            is_set = environment.read_membership(execution, execution.evaluate(lookup.key))
            if is_set == v.TRUE and execution.state.initial_value is v.UNSET:
                write_log.record_asserted_restore(execution, execution.state)

    match body:
        case [ir.Evaluate(lookup) | ir.Assign(value=lookup)]:
            match lookup:
                case ir.Index(ir.Name() | ir.Attribute(ir.Name()), ir.Literal() | ir.Name()):
                    execution.run_action(states, partial(record_assertion, lookup))


def _find_expected_raise_site(node: ir.Try) -> ir.Site | None:
    """Return the statement that must raise, if the `try` body ends in `fail()` or `assert 0`."""
    match [*node.body, *node.orelse[:1]]:
        case [*block, ir.Assert(ir.Literal(False | 0))]:
            return exceptions.find_raising_site(block)
        case [*block, ir.Evaluate(ir.Call(function))] if (
            exceptions.get_exception_name(function) == "fail"
        ):
            return exceptions.find_raising_site(block)
    return None
