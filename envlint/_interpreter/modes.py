"""The interpreter's modes: what encloses the code that is being interpreted."""

from collections.abc import Callable
from typing import NamedTuple, TypedDict

from envlint._interpreter.entry_points import EntryPoint, EntryPointRole
from envlint._interpreter.state import AbstractState, RaiseSignal, WriteAttribution
from envlint._interpreter.values import NameScope, Value
from envlint._syntax import operations as ir

type _TestCaseRunner = Callable[[AbstractState], list[AbstractState]]


class Modes(NamedTuple):
    """The modes of an execution. `Execution.override_modes` replaces them for a `with` block."""

    scope: NameScope
    entry_point: EntryPoint = EntryPoint(EntryPointRole.IMPORT)
    call_stack: tuple[ir.Function, ...] = ()
    call_sites: tuple[ir.Site | None, ...] = ()
    """Where each function in `call_stack` was called or resumed."""
    in_teardown: bool = False
    """Whether a `finally` block, an `__exit__`, a cleanup or a teardown is running."""
    calls_may_fail: bool = False
    """Whether a call of unknown code is an early exit, as it is in a test body."""
    in_try_body: bool = False
    """Whether an enclosing `try` has an `except` clause that an exception could reach."""
    handled_exceptions: tuple[str | None, ...] = ()
    """The exception names in the `except` clauses of the innermost `try`."""
    follows_all_calls: bool = False
    """Whether to evaluate code under test even if its file shows no access to a resource."""
    current_exception: RaiseSignal | None = None
    """The exception that a bare `raise` would raise again."""
    expected_raise_site: ir.Site | None = None
    """The statement that an enclosing `pytest.raises` expects to raise."""
    decorated_function: Value | None = None
    """The function that the running decorator is being applied to."""
    test_case_runner: _TestCaseRunner | None = None
    """Runs the test when an override of `TestCase.run` calls the inherited method."""
    argument_item_count: int = 0
    """The number of items in the collections that were passed to the running function."""
    attribution: WriteAttribution | None = None
    """Where to report the writes of the running code, if not at their own location."""
    condition_operands: list[Value] | None = None
    """The operands evaluated so far in the condition of an `assert` or `while`; else None."""


class ModeChanges(TypedDict, total=False):
    """The keyword arguments of `Execution.override_modes`. mypy checks them against `Modes`."""

    scope: NameScope
    entry_point: EntryPoint
    call_stack: tuple[ir.Function, ...]
    call_sites: tuple[ir.Site | None, ...]
    in_teardown: bool
    calls_may_fail: bool
    in_try_body: bool
    handled_exceptions: tuple[str | None, ...]
    follows_all_calls: bool
    current_exception: RaiseSignal | None
    expected_raise_site: ir.Site | None
    decorated_function: Value | None
    test_case_runner: _TestCaseRunner | None
    argument_item_count: int
    attribution: WriteAttribution | None
    condition_operands: list[Value] | None


_FIELD_INDEXES = {name: index for index, name in enumerate(Modes._fields)}


def change_modes(modes: Modes, changes: ModeChanges) -> Modes:
    """Return `modes._replace(**changes)`, in half the time."""
    values: list[object] = [*modes]
    for name, value in changes.items():
        values[_FIELD_INDEXES[name]] = value
    return tuple.__new__(Modes, values)
