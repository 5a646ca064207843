"""Models of Python's built-in functions."""

from envlint._interpreter import attributes, conditions, generators
from envlint._interpreter import values as v
from envlint._interpreter.execution import Execution
from envlint._interpreter.models import containers
from envlint._interpreter.state import RaiseSignal
from envlint._interpreter.values import Arguments, Const, ObjectKind, Value
from envlint._library_specs.lookup import get_last_name

_CALLABLE_CLASSES = ("collections.abc.Callable", "typing.Callable")


def call_builtin(execution: Execution, name: str, arguments: Arguments) -> Value | None:
    """Model a call of the builtin `name`. Return None if there is no model for it."""
    first, site = arguments.get(0), arguments.site
    match name:
        case "dict" | "frozendict":
            record = containers.to_record(execution, first) if first else {}
            return execution.allocate(
                ObjectKind.DICT, site, record | containers.from_keywords(arguments.keywords)
            )
        case "dict.__init__" | "dict.update" if first:
            items_dict = containers.find_inherited_dict(execution, first) or first
            update = v.ModelledMethod(items_dict, "update")
            return execution.call(update, arguments.drop_positional())
        case "dict.fromkeys" | "frozendict.fromkeys" if first:
            keys = map(v.unwrap_saved, generators.get_iterable_items(execution, first))
            return execution.allocate(
                ObjectKind.DICT, site, dict.fromkeys(keys, arguments.get(1) or v.NONE)
            )
        case "list" | "set" | "sorted" | "tuple" | "frozenset" | "iter" | "reversed":
            if name == "iter" and v.is_kind(first, ObjectKind.GENERATOR):
                return first
            items = generators.get_iterable_items(execution, first) if first else []
            return containers.create_list(
                execution, site, items[::-1] if name == "reversed" else items
            )
        case "enumerate" if first:
            numbered = enumerate(generators.get_iterable_items(execution, first))
            return v.TupleValue(
                tuple(v.TupleValue((Const(index), item)) for index, item in numbered)
            )
        case "zip":
            columns = [
                generators.get_iterable_items(execution, column) for column in arguments.positional
            ]
            return v.TupleValue(tuple(map(v.TupleValue, zip(*columns, strict=False))))
        case "map" if first and len(arguments.positional) == 2:
            items = generators.get_iterable_items(execution, arguments.positional[1])
            results = [execution.call(first, Arguments((item,), {}, site)) for item in items]
            return v.TupleValue(tuple(results))
        case "next" if first and v.is_kind(first, ObjectKind.GENERATOR):
            return advance_generator(execution, first, arguments.drop_positional())
        case "str" if isinstance(first, v.SavedValue) and not first.is_default:
            return first
        case "str" if first and isinstance(constant := v.unwrap_saved(first), Const):
            return Const(str(constant.value))
        case "any" | "all" if first:
            truths = {
                conditions.get_truth(execution, item, execution.state)
                for item in generators.get_iterable_items(execution, first)
            }
            if (name == "any") in truths or None not in truths:
                return Const(any(truths) if name == "any" else False not in truths)
        case "bool" if first:
            return conditions.negate_value(execution, conditions.negate_value(execution, first))
        case "isinstance" if first and (class_info := arguments.get(1)):
            return _evaluate_isinstance(first, v.get_dotted_name(class_info))
        case "callable":
            return _evaluate_is_callable(first)
        case "len" if isinstance(first, v.TupleValue) and all(
            isinstance(item, Const) or v.unwrap_function(item) for item in first.items
        ):
            return Const(len(first.items))
        case "object":
            return execution.allocate(ObjectKind.OBJECT, site)
        case "type" if isinstance(first, v.HeapObject):
            return first.cls
        case "super":
            return _call_super(execution, arguments)
        case "getattr" | "hasattr" | "setattr" | "delattr" if first:
            return _call_attribute_builtin(execution, name, first, arguments)
    return None


def _evaluate_isinstance(value: Value, class_name: str) -> Value | None:
    """Model `isinstance(value, cls)` for the class with the dotted `class_name`."""
    if class_name == "builtins.type":
        return evaluate_is_class(value)
    if class_name in _CALLABLE_CLASSES:
        return _evaluate_is_callable(value)
    if class_name == "builtins.str" and isinstance(value, v.SavedValue):
        return Const(not value.is_default or v.get_string(value) is not None)
    if class_name == "builtins.str" and v.unwrap_function(value):
        return v.FALSE
    # Doctests are not analyzed, so a guard that only they get covers no test. The class is often
    # an attribute of `pluginmanager.getplugin("doctest")`, which has no qualified name.
    return v.FALSE if get_last_name(class_name) == "DoctestItem" else None


def _is_data(value: Value | None) -> bool:
    """Return whether `value` is a constant or a built-in collection."""
    is_collection = v.is_kind(value, ObjectKind.DICT, ObjectKind.LIST)
    return is_collection or isinstance(value, Const | v.TupleValue)


def _evaluate_is_callable(value: Value | None) -> Value | None:
    if v.unwrap_function(value) or isinstance(value, v.ClassValue):
        return v.TRUE
    return v.FALSE if _is_data(value) else None


def evaluate_is_function(value: Value | None) -> Value | None:
    """Return whether `value` is a function, or None if that is unknown."""
    if isinstance(value, v.FunctionValue | v.GuardedFunction):
        return v.TRUE
    return v.FALSE if _is_data(value) or isinstance(value, v.ClassValue) else None


def evaluate_is_class(value: Value | None) -> Value | None:
    """Return whether `value` is a class, or None if that is unknown."""
    if isinstance(value, v.ClassValue):
        return v.TRUE
    return v.FALSE if _is_data(value) or v.unwrap_function(value) else None


def advance_generator(execution: Execution, generator: Value, arguments: Arguments) -> Value:
    """Model `next(generator)`, whose optional default is in `arguments`.

    Code after the first `yield` is teardown code, as in a fixture.
    """
    is_resumed = "at" in execution.get_record(generator)
    with execution.override_modes(
        in_teardown=execution.modes.in_teardown or is_resumed, calls_may_fail=False
    ):
        value = generators.resume_generator(execution, generator)
    if value != generators.FINISHED:
        return value
    if not arguments.positional:
        execution.fork_exception(RaiseSignal("StopIteration"))
    return arguments.get(0) or v.NONE


def _call_super(execution: Execution, arguments: Arguments) -> Value | None:
    cls, receiver = arguments.get(0), arguments.get(1)
    scope: v.NameScope | None = execution.modes.scope
    while scope and cls is None:
        if scope.function and scope.function.parameters and scope.parent and scope.parent.cls:
            cls = scope.parent.cls
            receiver = execution.get_field(scope, scope.function.parameters[0].name)
        scope = scope.parent
    return v.SuperProxy(cls, receiver) if isinstance(cls, v.ClassValue) and receiver else None


def _call_attribute_builtin(
    execution: Execution, builtin_name: str, base_object: Value, arguments: Arguments
) -> Value | None:
    """Model `getattr`, `hasattr`, `setattr` or `delattr` with a constant attribute name."""
    name, third = v.get_string(arguments.get(1)), arguments.get(2)
    if name is None:
        return None
    if builtin_name == "setattr" and third:
        attributes.set_attribute(execution, base_object, name, third, arguments.site)
        return v.NONE
    if builtin_name == "delattr":
        attributes.delete_attribute(execution, base_object, name)
        return v.NONE
    attribute = attributes.find_attribute(execution, base_object, name)
    is_project_value = isinstance(base_object, v.HeapObject | v.ClassValue)
    if builtin_name == "hasattr":
        return (
            Const(attribute is not None)
            if is_project_value and not isinstance(attribute, v.ModelledMethod)
            else None
        )
    return (
        attribute
        or (third if is_project_value else None)
        or attributes.get_attribute(execution, base_object, name)
    )
