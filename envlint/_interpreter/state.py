"""The abstract state of one execution path, and the records that it is made of."""

from collections.abc import Hashable, Iterable
from dataclasses import field
from enum import StrEnum
from typing import NamedTuple

from envlint._base.records import identity_record, value_record
from envlint._interpreter.entry_points import EntryPoint
from envlint._interpreter.values import ANY_KEY, NONE, Unknown, Value
from envlint._syntax import operations as ir

type HeapRecord = dict[Hashable, Value]
"""The variables, attributes or items of one object. Copy before writing: states share records."""

RETURN_VALUE_KEY = "<returned>"
"""The key, in a frame's record, of the value that the function returned or yielded."""


class ResourceKind(StrEnum):
    """The kind of process state that an execution tracks."""

    VARIABLE = "variable"
    PUTENV = "putenv"
    """A variable as child processes see it, which `os.putenv` changes without `os.environ`."""
    DIRECTORY = "directory"
    BINDING = "binding"
    """The object that the attribute `os.environ` refers to."""


class WriteMechanism(StrEnum):
    """Whether a write is direct or made through a patch."""

    DIRECT = "direct"
    PATCHER = "patcher"
    """Through a patch that needs an explicit undo, such as `patch.dict(...).start()`."""
    MANAGED = "managed"
    """Through a patch that is undone automatically, such as the `monkeypatch` fixture's."""


class WriteKind(StrEnum):
    """What a write did to the resource. It selects the message of a finding."""

    SET = "set"
    REMOVED = "removed"
    PATCHED = "patched"
    DEFAULTED = "defaulted"
    """A restore that writes a default instead of the original value."""
    REAPPLIED = "reapplied"
    """A restore that reapplies a change that an earlier restore had undone."""
    CALLED = "called"
    """A write inside a known writer such as `load_dotenv`, attributed to the call."""
    ENTERED = "entered"
    """A write by a context manager of the code under test, attributed to the `with` statement."""
    MISORDERED = "misordered"
    """A patch that is undone after an enclosing one, and so reapplies that one's value."""
    LAST_IN_TEST = "last"
    """A write that counts as a restore only because no call or assertion follows it in the test."""


class Resource(NamedTuple):
    """One piece of process state that can leak. `key` is the name of a variable, else None."""

    kind: ResourceKind
    key: Value | None = None


ANY_VARIABLE = Resource(ResourceKind.VARIABLE, ANY_KEY)


class WriteRole(StrEnum):
    """Whether a write changes the resource or tries to restore it."""

    CHANGE = "change"
    RESTORE_ATTEMPT = "attempt"
    AFTER_CALL = "after a call"
    """A write after a call in a test: a restore attempt, unless a call or an assertion follows."""
    AFTER_ASSERTION = "after an assertion"
    """A write after an assertion: a restore attempt, unless another assertion follows."""
    EXEMPT = "exempt"
    """A write that is never reported: by the code under test, or by a managed patch."""


UNDECIDED_ROLES = (WriteRole.AFTER_CALL, WriteRole.AFTER_ASSERTION)


@value_record
class CallTrace:
    """How a path reached a write, for use in messages.

    All traces compare equal, so that different traces do not prevent two states from joining.
    """

    calls: tuple[ir.Site, ...] = field(default=(), compare=False)
    """The call sites that lead to the write, outermost first."""
    skipped_by: ir.Site | None = field(default=None, compare=False)
    """The early exit by which the path skipped the restore."""
    functions: tuple[ir.Function, ...] = field(default=(), compare=False)
    """The call stack at the write, outermost first."""


class LoggedWrite(NamedTuple):
    """One entry of a path's write log, `AbstractState.writes`."""

    site: ir.Site
    role: WriteRole
    kind: WriteKind
    previous_value: Value
    entry_point: EntryPoint
    trace: CallTrace = CallTrace()


class WriteAttribution(NamedTuple):
    """The location in test code at which the writes of a callee are reported."""

    site: ir.Site
    kind: WriteKind


class UnresolvedRestore(NamedTuple):
    """Code at `site` that may restore the tracked resource, which the interpreter cannot decide."""

    site: ir.Site
    description: str
    """A noun phrase for the code, such as "a restore with a computed variable name"."""


class RaiseSignal(NamedTuple):
    """A propagating exception. `exception_name` is None if its class is unknown."""

    exception_name: str | None = None
    is_speculative: bool = False
    """Whether the path exists only to reach an `except` clause, and is dropped if none matches."""
    is_failed_call: bool = False


FAILED_CALL = RaiseSignal(is_failed_call=True)


class YieldSignal(NamedTuple):
    """The suspension of a generator at `statement`."""

    statement: ir.Yield


type ControlSignal = RaiseSignal | YieldSignal | ir.JumpKind | None


@identity_record
class AbstractState:
    """The heap, the resource's value and the write log on one execution path."""

    heap: dict[Hashable, HeapRecord]
    value: Value
    """The current value of the tracked resource."""
    environ_value: Value
    """The variable's value in `os.environ`. It differs from `value` after `os.putenv`."""
    initial_value: Value
    writes: tuple[LoggedWrite, ...] = ()
    """The write log: the writes since the resource last had `initial_value`."""
    path_condition: tuple[tuple[Value, bool], ...] = ()
    next_write_role: WriteRole | None = None
    """The role of a test's next write, given the calls and assertions since the last change."""
    signal: ControlSignal = None
    result: Value = NONE
    has_failed: bool = False
    """Whether the test or its setup failed on every path that was joined into this state."""
    restored_changes: tuple[LoggedWrite, ...] = ()
    """The changes that the latest successful restore undid."""
    undone_values: tuple[tuple[Value, tuple[LoggedWrite, ...]], ...] = ()
    """Each value that a successful restore replaced, with the changes that had led to it."""
    setup_variant: int = 0
    """The number of the path through the setup by which this state reached the test body."""
    early_exits: tuple[ir.Site, ...] = ()
    """The latest early exit of each definition since the change, most recent first."""

    def find_condition(self, value: Value) -> bool | None:
        """Return the truth of the unknown `value` on this path, or None if it is undecided."""
        for condition, truth in self.path_condition:
            if condition is value or (type(condition) is not Unknown and condition == value):
                return truth
        return None

    def copy(self) -> AbstractState:
        return AbstractState(
            self.heap.copy(),
            self.value,
            self.environ_value,
            self.initial_value,
            self.writes,
            self.path_condition,
            self.next_write_role,
            self.signal,
            self.result,
            self.has_failed,
            self.restored_changes,
            self.undone_values,
            self.setup_variant,
            self.early_exits,
        )


def catch_exception(state: AbstractState) -> AbstractState:
    """Return a copy of `state` without its signal, marked as failed if it had one."""
    caught = state.copy()
    caught.signal, caught.result = None, NONE
    caught.has_failed = state.has_failed or state.signal is not None
    return caught


def partition_by_signal(
    states: Iterable[AbstractState],
) -> tuple[list[AbstractState], list[AbstractState]]:
    """Return the `states` that continue with the next statement, and those with a signal."""
    continuing: list[AbstractState] = []
    exiting: list[AbstractState] = []
    for state in states:
        (continuing if state.signal is None else exiting).append(state)
    return continuing, exiting
