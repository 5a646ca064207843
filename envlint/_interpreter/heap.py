"""The heap of the current path, the step limits, and which values are relevant to the resource."""

from collections.abc import Hashable
from enum import StrEnum

from envlint._base.errors import INTERRUPT_FLAG, Interrupted
from envlint._base.variables import normalize_name
from envlint._interpreter import values as v
from envlint._interpreter.context import InterpreterContext
from envlint._interpreter.journal import create_discarding_journal
from envlint._interpreter.modes import Modes
from envlint._interpreter.state import AbstractState, HeapRecord, Resource
from envlint._interpreter.values import HeapObject, ObjectKind, Taint, Unknown, Value
from envlint._library_specs.lookup import OS_NAMES, PATCHERS
from envlint._library_specs.spec_types import PatcherModel
from envlint._syntax.limits import MAX_STEPS, MAX_STEPS_PER_EXECUTION, NotAnalyzed

_EMPTY_RECORD: HeapRecord = {}
_NO_TAINT = Taint.NONE
_STUB_TYPES = (v.FunctionValue, v.BoundMethod)
_CONTAINER_KINDS = (ObjectKind.LIST, ObjectKind.DICT, ObjectKind.INSTANCE, ObjectKind.OBJECT)
_STATE_FUNCTIONS = OS_NAMES.union(
    name for name, spec in PATCHERS.by_last_name.items() if spec.model is PatcherModel.UNDO
)


class KeyClass(StrEnum):
    """The kinds of tracked key that an access to a differently named variable may concern."""

    COMPUTED = "<computed key>"
    WRITTEN_BY_CALL = "<key that a known writer sets>"
    ADDED_BY_CALL = "<key that a known writer sets if it is unset>"


def _list_subjects(resource: Resource) -> list[Hashable]:
    """Return the arguments for which `is_tracked` is true in an execution for `resource`."""
    key = resource.key
    if key is None:
        return [resource]
    if name := v.get_string(key):
        return [key, (normalize_name(name),)]
    subjects: list[Hashable] = [key] if key is v.ANY_KEY else [key, KeyClass.COMPUTED]
    if v.get_dotted_name(key) == v.ADDED:
        subjects.append(KeyClass.ADDED_BY_CALL)
    if v.get_dotted_name(key) in (v.ADDED, v.OVERWRITTEN):
        subjects.append(KeyClass.WRITTEN_BY_CALL)
    return subjects


class HeapManager:
    """Reads, writes and allocates heap records in `state`, the state of the current path.

    A record is keyed by the object, scope or value that it describes. `is_set` says whether the
    tracked resource is initially set.
    """

    def __init__(self, context: InterpreterContext, resource: Resource, *, is_set: bool) -> None:
        self.context, self._resource, self.is_set = context, resource, is_set
        self.tracked_subjects = frozenset(_list_subjects(resource))
        self.journal = create_discarding_journal()
        self.static_heap: dict[Hashable, HeapRecord] = {}
        """The records created by imports. A state's heap holds only those that differ."""
        self._session_value = self._get_session_value()
        self.state = self.create_initial_state()
        self.modes = Modes(context.get_module_scope(context.target))
        self.first_step: int | None = None
        """The step count when the outermost `run_action` began, or None outside it."""
        self.has_inspected_keys = False
        """Whether code has used a variable name that it got by iterating over `os.environ`."""

    @property
    def resource(self) -> Resource:
        """The tracked resource. A statement that reads this cannot be replayed for another one."""
        self.journal.depends_on_resource = True
        return self._resource

    def is_tracked(self, subject: Hashable) -> bool:
        """Return whether `subject` identifies the tracked resource.

        That is its key, a `KeyClass` of its key, a tuple of its normalized name, or the resource
        itself if it has no key. A statement can be replayed where the results are the same.
        """
        if subject in self.tracked_subjects:
            self.journal.depends_on_resource = True
            return True
        self.journal.subjects.append(subject)
        return False

    def create_initial_state(self) -> AbstractState:
        return AbstractState({}, self._session_value, self._session_value, self._session_value)

    def _get_session_value(self) -> Value:
        """Return the resource's value after pytest's plugins have applied their configuration."""
        variable = self.context.find_session_variable(self.resource.key)
        if variable is None or (variable.is_default and self.is_set):
            return v.ORIGINAL if self.is_set else v.UNSET
        if variable.is_removed:
            return v.UNSET
        return self.get_unknown("configured") if variable.value is None else v.Const(variable.value)

    def count_steps(self, count: int = 1) -> None:
        """Add `count` steps. Raise if a step limit is exceeded or an interruption is requested."""
        if INTERRUPT_FLAG.is_requested:
            raise Interrupted
        total = self.context.step_count = self.context.step_count + count
        if total > MAX_STEPS:
            raise self.create_limit_error(f"{MAX_STEPS:,} steps")
        if self.first_step is not None and total - self.first_step > MAX_STEPS_PER_EXECUTION:
            raise self.create_limit_error(f"{MAX_STEPS_PER_EXECUTION:,} steps for one resource")

    def create_limit_error(self, limit: str) -> NotAnalyzed:
        """Return the error for exceeding `limit`, such as "100 nested calls"."""
        function = self.modes.entry_point.function
        name = function.name if function else "module-level code"
        return NotAnalyzed(f"analysis of {name} exceeded its limit of {limit}")

    def get_record(self, heap_key: Hashable, state: AbstractState | None = None) -> HeapRecord:
        """Return the record of `heap_key` in `state` or the current state. Do not mutate it."""
        self.journal.records.append(heap_key)
        record = (state or self.state).heap.get(heap_key)
        return self.static_heap.get(heap_key, _EMPTY_RECORD) if record is None else record

    def set_record(self, heap_key: Hashable, record: HeapRecord) -> None:
        self.journal.records.append(heap_key)
        self.state.heap[heap_key] = record

    def get_field(
        self, heap_key: Hashable, name: Hashable, state: AbstractState | None = None
    ) -> Value | None:
        """Return the item `name` of a record, or None. The caller depends on no other item."""
        self.journal.fields.append((heap_key, name))
        if (record := (state or self.state).heap.get(heap_key)) is None:
            record = self.static_heap.get(heap_key, _EMPTY_RECORD)
        return record.get(name)

    def _copy_for_write(self, heap_key: Hashable, name: Hashable) -> HeapRecord:
        """Replace the record of `heap_key` with a copy in which `name` may be changed."""
        self.journal.fields.append((heap_key, name))
        heap = self.state.heap
        if (record := heap.get(heap_key)) is None:
            record = self.static_heap.get(heap_key, _EMPTY_RECORD)
        self.context.step_count += len(record) // 200
        record = heap[heap_key] = record.copy()
        return record

    def store(self, heap_key: Hashable, name: Hashable, value: Value) -> None:
        self._copy_for_write(heap_key, name)[name] = value

    def discard(self, heap_key: Hashable, name: Hashable) -> Value | None:
        """Remove `name` from the record of `heap_key`, and return its value or None."""
        return self._copy_for_write(heap_key, name).pop(name, None)

    def allocate(
        self,
        kind: ObjectKind,
        origin: Hashable,
        record: HeapRecord | None = None,
        cls: v.ClassValue | None = None,
    ) -> HeapObject:
        """Return a new object of `kind` whose contents are `record`.

        Objects are interned by `origin`, the allocation site, so two paths that run the same
        code get the same object and can be joined.
        """
        count = 0
        while True:
            key = (kind, origin, self.modes.scope, cls, count)
            heap_object = self.context.objects.get(key)
            if heap_object is None:
                heap_object = self.context.objects[key] = HeapObject(kind, cls)
            if heap_object not in self.state.heap and heap_object not in self.static_heap:
                self.set_record(heap_object, record or {})
                return heap_object
            count += 1
            self.context.step_count += count % 20 == 0

    def get_unknown(
        self,
        operation: Hashable,
        *operands: Hashable,
        dotted_name: str = "",
        taint: Taint | None = None,
        prefix: str = "",
        source: Value | None = None,
    ) -> Unknown:
        """Return the interned `Unknown` for the result of `operation` on `operands`.

        `taint` defaults to the highest taint of the operands.
        """
        unwrapped_operands, max_taint = operands, _NO_TAINT
        for operand in operands:
            if type(operand) is Unknown:
                if operand.taint > max_taint:
                    max_taint = operand.taint
                elif operand is v.ANY_KEY:
                    self.has_inspected_keys = True
            elif type(operand) is v.SavedValue:
                max_taint = Taint.RESOURCE
                unwrapped_operands = tuple(
                    each.value if type(each) is v.SavedValue else each for each in operands
                )
            elif type(operand) is v.ModelledMethod:
                if type(operand.receiver) is v.SavedValue:
                    max_taint = Taint.RESOURCE
            elif type(operand) is HeapObject and taint is None and self.is_relevant(operand):
                max_taint = Taint.RESOURCE
        taint = max_taint if taint is None else taint
        key = (operation, taint, unwrapped_operands)
        unknown = self.context.unknowns.get(key)
        if unknown is None:
            unknown = self.context.unknowns[key] = Unknown(
                dotted_name, taint, prefix, source, operands
            )
        return unknown

    def is_relevant(
        self, value: Value, state: AbstractState | None = None, visited: set[Value] | None = None
    ) -> bool:
        """Return whether `value` holds the resource's key or saved value, or can access it.

        States that differ in a relevant value are not joined, and calls that receive one are
        entered.
        """
        match value:
            case v.Const():
                return self.is_tracked(value)
            case Unknown():
                side_effect = self.get_field(value, v.SIDE_EFFECT, state)
                is_stub = isinstance(side_effect, _STUB_TYPES) and self.is_relevant(side_effect)
                return is_stub or self.is_tracked(value)
            case v.SavedValue() | v.ModelData() | v.PartialCall() | v.GuardedFunction():
                return True
            case v.ExternalRef(name):
                return name.rpartition(".")[2] in _STATE_FUNCTIONS
            case v.TupleValue(items):
                return any(self.is_relevant(item, state, visited) for item in items)
            case HeapObject(kind) if kind in _CONTAINER_KINDS:
                visited = visited or set()
                if value in visited:
                    return False
                visited.add(value)
                record = self.get_record(value, state)
                item_relevance = (
                    self.is_relevant(item, state, visited) for item in record.values()
                )
                has_key = kind is not ObjectKind.LIST and any(map(self.is_tracked, record))
                return has_key or any(item_relevance)
            case HeapObject():
                return True
            case v.ModelledMethod(receiver):
                return self.is_relevant(receiver, state, visited)
            case v.BoundMethod() | v.WrappedFunction() | v.FunctionValue():
                function = v.unwrap_function(value)
                return function is not None and self.context.may_access_resource(function.node)
        return False
