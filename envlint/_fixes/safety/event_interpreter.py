"""An interpreter that records each use of one resource, on the paths where a test passes."""

from collections.abc import Callable, Hashable, Iterable
from enum import Enum, auto
from typing import Any, NamedTuple, NoReturn

from envlint._fixes.safety.reads import ReadDetector, ReadKind, has_side_effect, is_guard
from envlint._interpreter import values as v
from envlint._interpreter.context import InterpreterContext
from envlint._interpreter.entry_points import EntryPointRole, is_lifecycle_name
from envlint._interpreter.execution import AssertionOutcome, PathTerminated
from envlint._interpreter.interpreter import Interpreter
from envlint._interpreter.state import RaiseSignal, Resource, ResourceKind
from envlint._interpreter.values import Arguments, Value
from envlint._library_specs import name_heuristics
from envlint._library_specs.lookup import READERS, find_variable_readers
from envlint._lifecycle.collection import Collector
from envlint._lifecycle.planning import LifecyclePlanner
from envlint._project.call_graph import CallGraph
from envlint._project.writer_callers import ProjectWriterCallers
from envlint._syntax import operations as ir
from envlint._syntax.limits import NotAnalyzed
from envlint._syntax.modules import Module, OutlineNode

_MAX_STEPS = 30_000
"""The limit for one execution of one test. Exceeding it makes the fix unsafe."""
_RESTORED = "<on this path, a teardown has restored the resource>"

type Condition = tuple[Value, bool]
"""An unknown value, and its truth on one path."""


class EventKind(Enum):
    READS = auto()
    """The code reads the variable, or uses a relative path."""
    MODIFIES = auto()
    """The code writes, deletes or connects."""
    CALLS = auto()
    """The code calls a function that the interpreter does not enter."""
    USES_OPERAND = auto()
    """A subscript, or a call that runs no project code, may fail because of its operands."""
    RAISES_KEY_ERROR = auto()
    """The code raises a KeyError that it does not handle."""
    STORES = auto()
    """The code returns a value, or assigns it to an attribute or a global."""
    ASSERTS = auto()


_STATELESS_KINDS = (EventKind.ASSERTS, EventKind.MODIFIES, EventKind.USES_OPERAND)
PASSING_KINDS = (EventKind.CALLS, EventKind.USES_OPERAND)
"""The events in which code that the interpreter cannot see receives `values`."""


class ResourceEvent(NamedTuple):
    kind: EventKind
    node: OutlineNode
    name: str
    values: tuple[Value, ...]
    state: Value | None
    """The resource's value, if the event depends on it other than through `values`."""
    writer: str | None
    """The qualified name of the function whose write in the current owner is in effect."""
    in_teardown: bool
    outcome: AssertionOutcome | None = None

    @property
    def has_value_argument(self) -> bool:
        return any(isinstance(value, v.SavedValue) for value in self.values)


class ReaderPlanner(CallGraph):
    """Plans the tests of `module` with the fixtures and hooks that `is_reader` selects.

    A check plans only those that `base` finds may write a resource.
    """

    def __init__(
        self, base: CallGraph, module: Module, is_reader: Callable[[OutlineNode], bool]
    ) -> None:
        super().__init__(base.project)
        self._base, self._is_reader = base, is_reader
        self.context = InterpreterContext(base.project, module, shortcuts=True, summaries=self)
        any_variable = Resource(ResourceKind.VARIABLE, v.ANY_KEY)
        interpreter = Interpreter(self.context, any_variable, is_set=True)
        self.planner = LifecyclePlanner(interpreter, ProjectWriterCallers(base.project))
        self.collector = Collector(self.planner)

    def may_access_resource(self, start: OutlineNode, *, follows_all_calls: bool = False) -> bool:
        is_run_by_pytest = start.is_decorated or start.name.startswith("pytest_")
        return self._base.may_access_resource(start, follows_all_calls=follows_all_calls) or (
            is_run_by_pytest and not start.parent and self._is_reader(start)
        )


class EventInterpreter(Interpreter):
    follows: Callable[[OutlineNode], bool]
    """Selects definitions to enter, besides those that may write the resource."""

    def __init__(
        self,
        context: InterpreterContext,
        resource: Resource,
        detector: ReadDetector,
        *,
        is_set: bool,
    ) -> None:
        super().__init__(context, resource, is_set=is_set)
        self._detector = detector
        self._variable = v.get_string(resource.key)
        self.events: dict[ResourceEvent, set[frozenset[Condition]]] = {}
        """Each event, with the path condition of each of its occurrences."""
        self.has_read = False
        """Whether any path read the resource, if only to save it."""
        self.tracks_restores = self.has_restored = False
        """If the write is in code that is not entered, a restore is recorded as the `writer`."""
        context.step_count = 0

    def count_steps(self, count: int = 1) -> None:
        super().count_steps(count)
        if self.context.step_count > _MAX_STEPS:
            raise NotAnalyzed(f"a test takes more than {_MAX_STEPS:,} steps", 1)

    def _get_running_node(self) -> OutlineNode | None:
        function = (self.modes.entry_point.function, *self.modes.call_stack)[-1]
        is_import = self.modes.entry_point.role is EntryPointRole.IMPORT
        return function.site.definition.outline_node if function and not is_import else None

    def _record_event(
        self,
        kind: EventKind,
        name: str = "",
        values: tuple[Value, ...] = (),
        outcome: AssertionOutcome | None = None,
    ) -> None:
        if (node := self._get_running_node()) and not self.state.has_failed:
            writer = _RESTORED if self.get_record(_RESTORED) else None
            if self.state.writes and not self.tracks_restores:
                writer = self.state.writes[-1].site.definition.outline_node.qualified_name
            state = None if kind in _STATELESS_KINDS else self.state.value
            in_teardown, values = self.modes.in_teardown, values + self._list_saved_items(values)
            event = ResourceEvent(kind, node, name, values, state, writer, in_teardown, outcome)
            self.events.setdefault(event, set()).add(frozenset(self.state.path_condition))
            self.has_read |= kind in (EventKind.READS, EventKind.RAISES_KEY_ERROR)

    def fork_exception(self, raised: RaiseSignal) -> None:
        """Add no failing path, since a fix is meant to change what follows a failure."""

    def raise_exception(self, raised: RaiseSignal) -> NoReturn:
        node = self._get_running_node()
        is_handled = "Exception" in self.modes.handled_exceptions
        is_expected = is_handled or (node and "KeyError" in node.facts.words)
        if raised.exception_name == "KeyError" and not is_expected:
            self._record_event(EventKind.RAISES_KEY_ERROR)
        super().fork_exception(raised)
        raise PathTerminated

    def on_assertion(self, outcome: AssertionOutcome, values: tuple[Value, ...]) -> None:
        self._record_event(EventKind.ASSERTS, "assert", values, outcome)

    def on_restore(self) -> None:
        if self.tracks_restores:
            self.has_restored = True
            self.store(_RESTORED, _RESTORED, v.TRUE)

    def on_read(self) -> None:
        self.has_read, node = True, self._get_running_node()
        is_visible = self.state.environ_value == self.state.value  # unlike after `putenv`
        # A cleanup such as `os.environ.setdefault` runs outside any function, and only restores.
        is_cleanup = self.modes.in_teardown and not self.modes.call_stack
        if is_visible and node and not (is_cleanup or self._may_only_save(node)):
            self._record_event(EventKind.READS)

    def _may_only_save(self, node: OutlineNode) -> bool:
        """Return whether `node` is test code or a guard that also writes the variable."""
        may_restore = is_guard(node) or self.context.is_test_code(node.module.path)
        return may_restore and any(access.is_write for access in self._detector.find_accesses(node))

    def should_evaluate(self, module: Module, name: str) -> bool:
        binders = self.context.project.find_possible_binders(module.outline_nodes, name)
        return super().should_evaluate(module, name) or any(map(self.follows, binders))

    def should_enter(
        self, callee: v.FunctionValue | v.ClassValue | v.ExternalRef, arguments: Arguments
    ) -> bool:
        if isinstance(callee, v.ExternalRef) or super().should_enter(callee, arguments):
            return True
        return self.follows(callee.node.site.definition.outline_node)

    def should_keep_cleanup(self, function: Value, arguments: Arguments) -> bool:
        return True

    def call(self, function: Value, arguments: Arguments) -> Value:
        name, values, state = v.get_dotted_name(function), arguments.values, self.state.value
        is_library = not isinstance(function, v.FunctionValue)
        library_name = name.replace("()", "") if is_library else ""
        is_reader = READERS.find(library_name) in find_variable_readers(self._variable or "")
        if is_reader or self._is_indirect_read(arguments.site):
            self._record_event(EventKind.READS, name, values[:1])
        if has_side_effect(library_name, map(v.get_string, values)):
            path = values[:1] if isinstance(function, v.ExternalRef) else (function,)
            self._record_event(EventKind.MODIFIES, name, (state,) if is_reader else path)
        if is_reader:  # Whatever is built from the result differs when the variable does.
            return self.get_unknown(name, state, *values, dotted_name=f"{name}()")
        result = super().call(function, arguments)
        name = function.node.name if isinstance(function, v.FunctionValue) else name
        if name and v.get_dotted_name(result) == f"{name}()" and self._may_run_code(name):
            is_named = is_library and self.resource.key in values
            self._record_event(EventKind.READS if is_named else EventKind.CALLS, name, values)
        if _may_reject_operand(function, result):
            self._record_event(EventKind.USES_OPERAND, name, (function, *values))
        return result

    def get_unknown(self, operation: Hashable, *operands: Hashable, **fields: Any) -> v.Unknown:
        joins_none = operation == "text" and v.SavedValue(v.NONE, is_default=True) in operands
        if operation == "item" or joins_none:
            values = tuple(operand for operand in operands if isinstance(operand, Value))
            self._record_event(EventKind.USES_OPERAND, "[]", values)
        saved = self._list_saved_items(operands)
        return super().get_unknown((operation, saved) if saved else operation, *operands, **fields)

    def _list_saved_items(self, values: Iterable[Hashable]) -> tuple[Value, ...]:
        """Return what the objects in `values` hold of the resource, which their identity hides."""
        objects = (value for value in values if isinstance(value, v.HeapObject))
        records = (self.get_record(o) for o in objects if o not in self.context.persistent_objects)
        items = (item for record in records for item in record.values())
        return tuple(
            i
            for i in items
            if isinstance(i, v.SavedValue) or getattr(i, "taint", 0) is v.Taint.RESOURCE
        )

    def _is_indirect_read(self, site: ir.Site) -> bool:
        reads = self._detector.find_reads_and_saves(site.definition.outline_node)
        lines = [read.line for read in reads if read.kind is ReadKind.INDIRECT]
        return bool(lines) and site.definition.get_span(site.node).line in lines

    def _may_run_code(self, name: str) -> bool:
        """Return whether the function `name`, which was not entered, may use the resource."""
        stack = [function.name for function in self.modes.call_stack]
        is_in_test = any(name.startswith("test") or is_lifecycle_name(name) for name in stack)
        is_in_runner = stack[:1] in (["run"], ["__call__"]) and not is_in_test
        is_assertion = name_heuristics.is_assertion(name) or name_heuristics.is_mock_name(name)
        return not (is_in_runner or is_assertion or name_heuristics.is_inert_call(name))


def _may_reject_operand(function: Value, result: Value) -> bool:
    """Return whether a call of `function` may fail for its receiver or arguments, unseen."""
    name = v.get_dotted_name(function)
    if isinstance(function, v.ModelledMethod):
        if v.unwrap_saved(function.receiver) == v.NONE:
            return True
        if name_heuristics.is_assertion(name):  # The interpreter has reported its outcome.
            return False
    is_output = name.startswith(("builtins.print", "logging."))
    is_library = not isinstance(function, v.FunctionValue | v.BoundMethod)
    return is_library and isinstance(result, v.Unknown) and not is_output
