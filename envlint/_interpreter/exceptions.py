"""Matching exceptions to handlers, and running cleanup code on every exit from a block."""

import builtins
from collections.abc import Callable

from envlint._interpreter import values as v
from envlint._interpreter.execution import Execution
from envlint._interpreter.join import join_states
from envlint._interpreter.state import AbstractState, ControlSignal, RaiseSignal, YieldSignal
from envlint._syntax import operations as ir

_BASE_EXCEPTION_NAMES = ("Skipped", "Failed", "SystemExit", "KeyboardInterrupt", "GeneratorExit")


def get_exception_name(node: ir.Expr) -> str | None:
    if isinstance(node, ir.Attribute):
        return node.name
    return node.id if isinstance(node, ir.Name) else None


def is_caught(handler_names: list[str | None], exception_name: str | None) -> bool | None:
    """Return whether a handler for `handler_names` catches `exception_name`; None if unknown."""
    if "BaseException" in handler_names or (exception_name and exception_name in handler_names):
        return True
    if exception_name in _BASE_EXCEPTION_NAMES:
        return False
    if "Exception" in handler_names:
        return True
    raised_class = getattr(builtins, exception_name or "", None)
    if not isinstance(raised_class, type):
        return None
    handler_classes = [getattr(builtins, name or "", None) for name in handler_names]
    if any(
        isinstance(handler_class, type) and issubclass(raised_class, handler_class)
        for handler_class in handler_classes
    ):
        return True
    return False if all(name and name[0].isupper() for name in handler_names) else None


def group_by_signal(states: list[AbstractState]) -> dict[ControlSignal, list[AbstractState]]:
    groups: dict[ControlSignal, list[AbstractState]] = {}
    for state in states:
        groups.setdefault(state.signal, []).append(state)
    return groups


def set_signal(states: list[AbstractState], signal: ControlSignal) -> list[AbstractState]:
    for state in states:
        state.signal = signal
    return states


def run_finally(
    execution: Execution,
    states: list[AbstractState],
    run_cleanup: Callable[[list[AbstractState], RaiseSignal | None], list[AbstractState]],
) -> list[AbstractState]:
    """Call `run_cleanup` on `states` as a `finally` block runs, then resume each state's signal.

    A cleanup result of TRUE suppresses an exception, as that of `__exit__` does. A suspended
    generator has not left its block, so it gets no cleanup.
    """
    outcomes: list[AbstractState] = []
    for signal, group in group_by_signal(join_states(execution, states)).items():
        if isinstance(signal, YieldSignal):
            outcomes += group
            continue
        raised = signal if isinstance(signal, RaiseSignal) else None
        with execution.override_modes(in_teardown=True, calls_may_fail=False, in_try_body=False):
            cleanup_outcomes = run_cleanup(set_signal(group, None), raised)
        for state in cleanup_outcomes:
            if state.signal is None and not (raised and state.result == v.TRUE):
                state.signal = signal
            state.result = v.NONE
        outcomes += cleanup_outcomes
    return outcomes


def find_raising_site(block: list[ir.Stmt]) -> ir.Site | None:
    """Return the location of the last statement of `block`, if it is the one expected to raise.

    `block` must raise, as in `with pytest.raises(...)`. Return None if an earlier call or item
    assignment could be the statement that raises.
    """
    for statement in block[:-1]:
        is_write = isinstance(statement, ir.Assign) and isinstance(statement.targets[0], ir.Index)
        if is_write or isinstance(statement, ir.Evaluate):
            return None
    match block[-1:]:
        case [ir.Assign(site=site) | ir.AugmentedAssign(site=site) | ir.Delete(site=site)]:
            return site
        case [ir.Evaluate(ir.Call(site=site)) | ir.Return(ir.Call(site=site))]:
            return site
    return None
