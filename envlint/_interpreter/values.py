"""The abstract values of the interpreter.

All values are immutable and hashable. The contents of a mutable object are not part of its value:
they are a record in the heap of each path (`AbstractState.heap`).
"""

from collections.abc import Hashable
from dataclasses import field
from enum import IntEnum, StrEnum
from typing import Any, ClassVar, NamedTuple

from envlint._base.records import identity_record, value_record
from envlint._library_specs.scopes import Scope
from envlint._syntax import operations as ir
from envlint._syntax.modules import Module, OutlineNode


class Value:
    __slots__ = ()


@value_record
class Const(Value):
    """A known Python constant, such as a string, a number or None."""

    value: object


class Taint(IntEnum):
    """Whether an `Unknown` was computed from the tracked resource or from another variable."""

    NONE = 0
    ENVIRONMENT = 1
    RESOURCE = 2


@identity_record
class Unknown(Value):
    """A value that the interpreter cannot compute.

    Instances are interned by operation and operands (`HeapManager.get_unknown`), so two evaluations
    of `config.debug` are the same object, and two conditions on it agree.
    """

    dotted_name: str = ""
    taint: Taint = Taint.NONE
    prefix: str = ""
    """A string that the value is known to start with: `"APP_"` for `f"APP_{name}"`."""
    source: Value | None = None
    """The value that this one is an attribute, a dict view or the negation of."""
    operands: tuple[Hashable, ...] = field(default=(), repr=False)
    """What the value was computed from."""


@value_record
class SavedValue(Value):
    """The result of reading the tracked resource, as in `old = os.environ.get("MODE")`.

    `value` is the resource's value at the time of the read. If the variable was unset, `value` is
    the reader's default and `is_default` is true.
    """

    value: Value
    is_default: bool = False


class ExternalRef(Value):
    """A dotted name whose definition the interpreter has not evaluated, such as `os.chdir`.

    `module_path` is None for a name from outside the project. Otherwise it is the project file that
    defines the name, and `names.load_definition` can evaluate it.

    Instances are interned, because each interpreter step hashes or compares several of them.
    """

    __slots__ = __match_args__ = ("name", "module_path")
    _instances: ClassVar[dict[tuple[str, str | None], ExternalRef]] = {}
    name: str
    module_path: str | None

    def __new__(cls, name: str, module_path: str | None = None) -> ExternalRef:
        if instance := cls._instances.get(key := (name, module_path)):
            return instance
        instance = super().__new__(cls)
        instance.name, instance.module_path = key
        return cls._instances.setdefault(key, instance)  # Another thread may have come first.


@value_record
class ModuleRef(Value):
    """A module or package of the project."""

    path: str


@value_record
class TupleValue(Value):
    items: tuple[Value, ...]


@identity_record
class NameScope:
    """A module, a class body or one function call. Its variables are a record in the heap."""

    module: Module
    parent: NameScope | None = None
    outline_nodes: list[OutlineNode] | None = None
    function: ir.Function | None = None
    cls: ClassValue | None = None


@value_record
class ClassValue(Value):
    """A class that the project defines, identified by the scope of its body."""

    scope: NameScope
    node: ir.Class = field(compare=False)
    bases: tuple[Value, ...] = field(compare=False)
    decorators: tuple[Value, ...] = field(compare=False)


class ObjectKind(StrEnum):
    """The type of a `HeapObject`, which selects the model that implements its methods."""

    LIST = "list"
    """A list, a set or a deque."""
    DICT = "dict"
    INSTANCE = "instance"
    """An instance of a class that the project defines."""
    OBJECT = "object"
    """An object with attributes and no methods, such as a `SimpleNamespace`."""
    GENERATOR = "generator"
    CONTEXTMANAGER = "contextmanager"
    PATCH = "patch"
    MONKEYPATCH = "monkeypatch"
    REPLACER = "replacer"
    """A `Replacer` or a `TempDirectory` of testfixtures."""
    ENVIRONMENT_GUARD = "environment guard"
    STACK = "stack"
    CLOSING = "closing"
    RAISES = "raises"
    SUPPRESS = "suppress"
    REQUEST = "request"
    MOCKER = "mocker"


@identity_record
class HeapObject(Value):
    """A reference to a mutable object. Its contents are a record in the heap of each path."""

    kind: ObjectKind
    cls: ClassValue | None = None


@value_record
class FunctionValue(Value):
    """A function or lambda of the project, with its defining scope and evaluated defaults."""

    node: ir.Function
    scope: NameScope
    defaults: tuple[tuple[str, Value], ...]


class WrapperKind(StrEnum):
    """The standard decorator or wrapper that a `WrappedFunction` stands for."""

    STATICMETHOD = "staticmethod"
    CLASSMETHOD = "classmethod"
    PROPERTY = "property"
    CONTEXTMANAGER = "contextmanager"
    FACTORY = "factory"
    """The `default_factory` of a dataclass field."""


@value_record
class WrappedFunction(Value):
    kind: WrapperKind
    function: Value
    setter: Value | None = None


@value_record
class GuardedFunction(Value):
    """A function decorated with the context manager `manager`, as by `@patch.dict(...)`."""

    manager: Value
    function: Value
    site: ir.Site


@value_record
class BoundMethod(Value):
    function: Value
    receiver: Value


@value_record
class ModelledMethod(Value):
    """The method `name` of `receiver`, which a model in `callees/` implements, if any does."""

    receiver: Value
    name: str


@value_record
class PartialCall(Value):
    """A function with stored arguments, from `functools.partial` or `addCleanup`."""

    function: Value
    positional: tuple[Value, ...]
    keywords: tuple[tuple[str, Value], ...]
    site: ir.Site


@value_record
class SuperProxy(Value):
    """The result of `super()`: attribute lookup starts after `current_class` in the MRO."""

    current_class: ClassValue
    receiver: Value


@value_record
class FixtureValue(Value):
    """The decorator `pytest.fixture(...)` if `function` is None; otherwise the fixture."""

    scope: Scope
    autouse: bool
    name: str | None
    function: Value | None = None


@value_record
class MarkValue(Value):
    """A `pytest.mark.*` decorator, or another decorator that returns its function unchanged."""

    name: str
    arguments: tuple[str, ...] = ()
    """The fixture names of `usefixtures`, or the parameter names of `parametrize`."""


@value_record
class ModelData(Value):
    """Internal data of a model, wrapped so that a heap record can store it."""

    data: Any


class Arguments(NamedTuple):
    """The evaluated arguments of a call, and the location of the call."""

    positional: tuple[Value, ...]
    keywords: dict[str, Value]
    site: ir.Site
    may_have_more: bool = False
    """Whether there may be further arguments, as when unknown code calls a callback."""
    has_read_resource: bool = False
    """Whether evaluating the arguments read the tracked resource."""
    must_enter: bool = False
    """Whether to enter the callee whatever its summary says, as for a guard's `__exit__`."""

    def get(self, index: int, name: str = "") -> Value | None:
        """Return the positional argument at `index`, else the keyword `name`, else None."""
        return self.positional[index] if index < len(self.positional) else self.keywords.get(name)

    def drop_positional(self, count: int = 1) -> Arguments:
        """Return a copy without the first `count` positional arguments."""
        return Arguments(self.positional[count:], *self[1:])

    def prepend_positional(self, *leading_values: Value) -> Arguments:
        return Arguments((*leading_values, *self.positional), *self[1:])

    @property
    def values(self) -> tuple[Value, ...]:
        return (*self.positional, *self.keywords.values()) if self.keywords else self.positional


_WRAPPER_TYPES = (WrappedFunction, GuardedFunction, BoundMethod, PartialCall, FixtureValue)
NONE, TRUE, FALSE = Const(None), Const(True), Const(False)
ENVIRON, OS = ExternalRef("os.environ"), ExternalRef("os")
_ENVIRONB = ExternalRef("os.environb")
UNSET = Unknown("unset")
ORIGINAL = Unknown("original", Taint.RESOURCE)
ANY_KEY = Unknown("any variable")
"""The key of the variables that code accesses without a name, as `os.environ.clear()` does."""
ADDED, OVERWRITTEN = "<added>", "<overwritten>"
"""The dotted names of the unknown key that `load_dotenv` sets: only if it is unset, or always."""
HOOK_ARGUMENTS = ("item", "config", "session", "pyfuncitem", "scenario")
"""The dotted names of the unknown objects that every pytest hook receives, on every path."""
SIDE_EFFECT = "side_effect"
"""The key, in the record of a mock, of the function that a call of the mock runs."""
EITHER = "<either>"
"""The dotted name of a joined `Unknown`, which is one of the two values in its `source`."""


def unwrap_saved(value: Value) -> Value:
    """Return the value inside a `SavedValue`, or any other `value` unchanged."""
    return value.value if type(value) is SavedValue else value


def get_string(value: Value | None) -> str | None:
    """Return the string that `value` holds, or None if it is not a constant string."""
    value = value and unwrap_saved(value)
    return value.value if isinstance(value, Const) and isinstance(value.value, str) else None


def get_dotted_name(value: Value) -> str:
    """Return the dotted name of an unknown or external value, or "" if it has none."""
    if type(value) is Unknown:
        return value.dotted_name
    if type(value) is ExternalRef:
        return value.name
    return (
        f"{get_dotted_name(value.receiver)}.{value.name}" if type(value) is ModelledMethod else ""
    )


def get_origin(value: Value) -> Hashable:
    """Return what a chain of unknown attributes and calls starts at: `a` for `a.b().c`.

    The result is a value, such as an unknown argument, or else the name of a fixture.
    """
    origin: Hashable = value
    while isinstance(origin, Unknown) and origin.operands:
        origin = origin.operands[0]
    return origin


def is_environ(value: Value | None) -> bool:
    return value is ENVIRON or value is _ENVIRONB


def is_kind(value: Value | None, *kinds: ObjectKind) -> bool:
    return type(value) is HeapObject and value.kind in kinds


def unwrap_function(value: Value | None) -> FunctionValue | None:
    """Return the project function inside `value` and its modelled wrappers, or None."""
    while isinstance(value, _WRAPPER_TYPES):
        value = value.function
    return value if isinstance(value, FunctionValue) else None


def get_function_node(value: Value | None) -> ir.Function | None:
    function = unwrap_function(value)
    return function.node if function else None
