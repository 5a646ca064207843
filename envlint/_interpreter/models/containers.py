"""Models of lists, sets, tuples and dicts, and of `os.environ` used as a mapping.

A container's heap record maps its keys or indexes to values. Different abstract keys are assumed to
differ at run time. A snapshot of the environment holds only the tracked variable.
"""

from collections.abc import Hashable, Iterable
from functools import partial
from typing import Any

from envlint._interpreter import names
from envlint._interpreter import values as v
from envlint._interpreter.execution import BulkAccess, Execution, add_bulk_access
from envlint._interpreter.models import environment, patches
from envlint._interpreter.state import AbstractState, HeapRecord, RaiseSignal
from envlint._interpreter.values import Const, ObjectKind, TupleValue, Unknown, Value
from envlint._syntax import operations as ir

REMAINDER_KEY = "<rest>"
"""The key, in a record, of the unknown collection or `os.environ` that supplies all other items."""
EXTRA_KEYWORDS_KEY = "**"
VIEW_METHODS = ("items", "keys", "values")
_INHERITED_DICT_KEY = "<dict>"
"""The key, in the record of an instance of a subclass of `dict`, of the dict with its items."""
_DICT_CLASSES = ("builtins.dict", "typing.Dict", "collections.OrderedDict", "collections.UserDict")


def is_container(value: Value) -> bool:
    return v.is_environ(value) or v.is_kind(value, ObjectKind.LIST, ObjectKind.DICT)


def add_inherited_dict(execution: Execution, instance: v.HeapObject, cls: v.ClassValue) -> None:
    """Give `instance` an empty dict for its items, if `cls` is a subclass of a dict class."""
    base_names = map(v.get_dotted_name, names.get_resolution_order(execution, cls))
    if base_name := next((name for name in base_names if name in _DICT_CLASSES), None):
        items = execution.allocate(ObjectKind.DICT, instance)
        execution.store(instance, _INHERITED_DICT_KEY, items)
        if base_name.endswith("UserDict"):
            execution.store(instance, "data", items)


def find_inherited_dict(execution: Execution, value: Value) -> Value | None:
    """Return the dict with the items of `value`, if that is an instance of a subclass of `dict`."""
    is_instance = v.is_kind(value, ObjectKind.INSTANCE)
    return execution.get_field(value, _INHERITED_DICT_KEY) if is_instance else None


def create_list(execution: Execution, origin: Hashable, items: Iterable[Value]) -> Value:
    return execution.allocate(ObjectKind.LIST, origin, dict(enumerate(items)))


def append_item(execution: Execution, target: Value, item: Value) -> None:
    record = execution.get_record(target)
    execution.store(target, len(record) - (REMAINDER_KEY in record), item)


def replace_items(execution: Execution, target: Value, items: Iterable[Value]) -> None:
    execution.set_record(target, dict(enumerate(items)))


def has_items(record: HeapRecord) -> bool | None:
    """Return whether the container with `record` is non-empty, or None if that is unknown."""
    rest = record.get(REMAINDER_KEY)
    if len(record) > (rest is not None) or rest == v.ENVIRON:
        return True
    return None if rest else False


def count_items(
    execution: Execution, values: Iterable[Value], state: AbstractState | None = None
) -> int:
    """Return the number of known items in those `values` that are collections."""
    return sum(
        len(value.items)
        if isinstance(value, TupleValue)
        else len(execution.get_record(value, state))
        for value in values
        if isinstance(value, TupleValue) or v.is_kind(value, ObjectKind.LIST, ObjectKind.DICT)
    )


def mark_escaped(execution: Execution, value: Value) -> None:
    """Give `value` unknown contents if it is an empty container: unknown code may fill it."""
    if v.is_kind(value, ObjectKind.LIST, ObjectKind.DICT) and not execution.get_record(value):
        execution.store(value, REMAINDER_KEY, execution.get_unknown("contents", value))


def _get_unknown_element(execution: Execution, collection: Value) -> Value:
    return execution.get_unknown("element", collection)


def get_elements(execution: Execution, value: Value) -> list[Value]:
    """Return the items of the iterable `value`. One `Unknown` stands for all unknown items."""
    value = find_inherited_dict(execution, value) or v.unwrap_saved(value)
    if isinstance(value, TupleValue):
        return list(value.items)
    if v.is_environ(value):
        return list(environment.read_all_variables(execution, BulkAccess.NAMES))
    if v.is_kind(value, ObjectKind.DICT, ObjectKind.ENVIRONMENT_GUARD):
        return [key for key, _ in get_pairs(execution, value)]
    if v.is_kind(value, ObjectKind.LIST):
        record = execution.get_record(value)
        return [
            _get_unknown_element(execution, item) if key == REMAINDER_KEY else item
            for key, item in record.items()
        ]
    if isinstance(value, Unknown) and value.dotted_name in VIEW_METHODS and value.source:
        return get_view(get_pairs(execution, value.source), value.dotted_name)
    return [_get_unknown_element(execution, value)]


def get_view(items: list[tuple[Value, Value]], name: str) -> list[Value]:
    if name == "items":
        return [TupleValue(pair) for pair in items]
    return [pair[name == "values"] for pair in items]


def to_record(execution: Execution, value: Value) -> HeapRecord:
    """Return the heap record of `dict(value)`."""
    value = find_inherited_dict(execution, value) or value
    if v.is_environ(value) or v.is_kind(value, ObjectKind.ENVIRONMENT_GUARD):
        return {**environment.read_all_variables(execution), REMAINDER_KEY: v.ENVIRON}  # type: ignore[dict-item]
    if v.is_kind(value, ObjectKind.DICT):
        return dict(execution.get_record(value))
    if isinstance(value, Unknown) and value.dotted_name == "items" and value.source:
        return {REMAINDER_KEY: value.source}
    if isinstance(value, TupleValue) or v.is_kind(value, ObjectKind.LIST):
        unpacked = (unpack_value(execution, item, 2) for item in get_elements(execution, value))
        return {v.unwrap_saved(key): item for key, item in unpacked}
    stored = {
        key: item for key, item in execution.get_record(value).items() if isinstance(key, Value)
    }
    return {**stored, REMAINDER_KEY: value}  # type: ignore[dict-item]


def get_pairs(execution: Execution, value: Value) -> list[tuple[Value, Value]]:
    record = to_record(execution, value)
    if record.get(REMAINDER_KEY) is v.ENVIRON:
        execution.record_effect(add_bulk_access, BulkAccess.NAMES)
    return get_record_pairs(execution, record)


def get_record_pairs(execution: Execution, record: HeapRecord) -> list[tuple[Value, Value]]:
    pairs = [(key, item) for key, item in record.items() if isinstance(key, Value)]
    rest = record.get(REMAINDER_KEY)
    if rest and rest != v.ENVIRON and (key := _get_unknown_element(execution, rest)) not in record:
        pairs.append((key, execution.get_unknown("item", rest, key)))
    return pairs


def to_keywords(execution: Execution, value: Value) -> dict[str, Value]:
    """Return the keyword arguments that `**value` passes.

    Items whose keys are not constant strings are stored together under `EXTRA_KEYWORDS_KEY`.
    """
    record = to_record(execution, value)
    names_by_key = {key: v.get_string(key) if isinstance(key, Value) else None for key in record}
    keywords = {name: record[key] for key, name in names_by_key.items() if name is not None}
    if dynamic_items := tuple(
        (key, record[key]) for key, name in names_by_key.items() if name is None
    ):
        is_unknown = (
            dynamic_items[0][0] == REMAINDER_KEY
            and len(dynamic_items) == 1
            and dynamic_items[0][1] != v.ENVIRON
        )
        keywords[EXTRA_KEYWORDS_KEY] = (
            dynamic_items[0][1] if is_unknown else v.ModelData(dynamic_items)
        )
    return keywords


def from_keywords(keywords: dict[str, Value]) -> HeapRecord:
    """Return the heap record of `dict(**keywords)`. This is the inverse of `to_keywords`."""
    record: HeapRecord = {
        Const(name): value for name, value in keywords.items() if name != EXTRA_KEYWORDS_KEY
    }
    if extra_keywords := keywords.get(EXTRA_KEYWORDS_KEY):
        record.update(
            extra_keywords.data
            if isinstance(extra_keywords, v.ModelData)
            else {REMAINDER_KEY: extra_keywords}
        )
    return record


def unpack_value(execution: Execution, value: Value, count: int) -> list[Value]:
    is_known = isinstance(value, TupleValue) or v.is_kind(value, ObjectKind.LIST)
    items = get_elements(execution, value) if is_known else []
    if v.is_kind(value, ObjectKind.INSTANCE, ObjectKind.OBJECT):  # a named tuple
        items = list(execution.get_record(value).values())
    if len(items) == count:
        return items
    return [execution.get_unknown("item", value, Const(index)) for index in range(count)]


def _call_special_method(
    execution: Execution, container: Value, name: str, site: ir.Site | None, *arguments: Value
) -> Value | None:
    if (
        isinstance(container, v.HeapObject)
        and container.cls
        and (method := execution.find_attribute(container, name))
    ):
        return execution.call(method, v.Arguments(arguments, {}, site or container.cls.node.site))
    return None


def lookup_key(execution: Execution, container: Value, key: Value, default: Value | None) -> Value:
    """Model `container.get(key, default)` on a dict, or `container[key]` if `default` is None."""
    record, key = execution.get_record(container), v.unwrap_saved(key)
    if record.get(REMAINDER_KEY) == v.ENVIRON:
        environment.record_read(execution, key)
    if key in record:
        return record[key]
    rest = record.get(REMAINDER_KEY)
    if rest == v.ENVIRON and execution.is_tracked(key):
        if default is None:
            execution.raise_exception(RaiseSignal("KeyError"))
        return v.SavedValue(v.unwrap_saved(default), is_default=True)
    if rest == v.ENVIRON:
        return environment.get_untracked_value(execution, key)
    is_certain = not rest and (isinstance(key, Const) or execution.is_tracked(key) or not record)
    if is_certain and default is None and "KeyError" in execution.modes.handled_exceptions:
        execution.raise_exception(RaiseSignal("KeyError"))
    return (
        default if default and is_certain else execution.get_unknown("item", rest or container, key)
    )


def get_item(execution: Execution, container: Value, key: Value) -> Value:
    if v.is_environ(container) or v.is_kind(container, ObjectKind.ENVIRONMENT_GUARD):
        return environment.read_variable(execution, key)
    if v.is_kind(container, ObjectKind.DICT):
        return lookup_key(execution, container, key, None)
    if isinstance(container, TupleValue) or v.is_kind(container, ObjectKind.LIST):
        items = get_elements(execution, container)
        if isinstance(key, Const) and type(key.value) is int and abs(key.value + 0.5) < len(items):
            return items[key.value]
        if (
            isinstance(key, Unknown)
            and key.dotted_name == "<slice>"
            and isinstance(key.source, TupleValue)
        ):
            bounds: list[Any] = [
                bound.value if isinstance(bound, Const) else "" for bound in key.source.items
            ]
            if all(bound is None or type(bound) is int for bound in bounds) and bounds[2] != 0:
                return TupleValue(tuple(items[slice(*bounds)]))
    if container == v.ExternalRef("sys.modules") and (module := v.get_string(key)):
        return names.resolve_dotted_name(execution, module) or execution.get_unknown(
            "item", container, key
        )
    item = execution.get_field(container, v.unwrap_saved(key)) or _call_special_method(
        execution, container, "__getitem__", None, key
    )
    return item or execution.get_unknown("item", container, key)


def set_item(
    execution: Execution, container: Value, key: Value, value: Value, site: ir.Site
) -> None:
    if v.is_environ(container):
        environment.set_variable(execution, key, value, site)
    elif v.is_kind(container, ObjectKind.ENVIRONMENT_GUARD):
        patches.patch_variable(execution, container, key, value, site)
    elif v.is_kind(container, ObjectKind.LIST):
        if isinstance(key, Const) and key.value in execution.get_record(container):
            execution.store(container, key.value, value)
    elif _call_special_method(execution, container, "__setitem__", site, key, value) is None:
        execution.store(container, v.unwrap_saved(key), value)


def delete_item(execution: Execution, container: Value, key: Value, site: ir.Site) -> None:
    if v.is_environ(container):
        environment.delete_variable(execution, key, site)
    elif v.is_kind(container, ObjectKind.ENVIRONMENT_GUARD):
        patches.patch_variable(execution, container, key, v.UNSET, site)
    elif v.is_kind(container, ObjectKind.DICT):
        execution.on_key_access(key, "remove")  # The dict may hold saved values.
        execution.discard(container, v.unwrap_saved(key))
    else:
        _call_special_method(execution, container, "__delitem__", site, key)


def evaluate_contains(execution: Execution, container: Value, item: Value) -> Value:
    """Return the value of `item in container`: TRUE, FALSE or an `Unknown`."""
    if v.is_environ(container) or v.is_kind(container, ObjectKind.ENVIRONMENT_GUARD):
        return environment.read_membership(execution, item)
    item, container = v.unwrap_saved(item), find_inherited_dict(execution, container) or container
    get_unknown_result = partial(execution.get_unknown, "in", item, container, taint=v.Taint.NONE)
    if v.is_kind(container, ObjectKind.DICT):
        record = execution.get_record(container)
        members, rest = [key for key in record if isinstance(key, Value)], record.get(REMAINDER_KEY)
    elif isinstance(container, TupleValue) or v.is_kind(container, ObjectKind.LIST):
        members, rest = (
            [*map(v.unwrap_saved, get_elements(execution, container))],
            execution.get_field(container, REMAINDER_KEY),
        )
    elif item in execution.get_record(container):
        return v.TRUE
    else:
        substring, string = v.get_string(item), v.get_string(container)
        return (
            get_unknown_result()
            if substring is None or string is None
            else Const(substring in string)
        )
    if rest == v.ENVIRON:
        environment.record_read(execution, item)
    if item in members:
        return v.TRUE
    if rest == v.ENVIRON:
        is_known = execution.is_tracked(item)
        return (
            v.FALSE
            if is_known
            else execution.get_unknown("is set", environment.normalize_key(item))
        )
    is_resource_key = execution.is_tracked(item) and item is not v.ANY_KEY
    all_constant = all(isinstance(member, Const) for member in (item, *members))
    # An empty list proves nothing: a list of the environment's keys omits untracked variables.
    is_certain = (
        is_resource_key or (all_constant and bool(members)) or (not members and item is v.ANY_KEY)
    )
    is_certain = is_certain or (not members and v.is_kind(container, ObjectKind.DICT))
    return v.FALSE if is_certain and not rest else get_unknown_result()


def differ_in_resource(execution: Execution, *sides: Value) -> bool:
    """Return whether `sides` are environment snapshots that differ in the tracked variable."""
    are_mappings = all(v.is_environ(side) or v.is_kind(side, ObjectKind.DICT) for side in sides)
    if not are_mappings or (key := execution.resource.key) is None:
        return False
    records = [to_record(execution, side) for side in sides]
    are_snapshots = all(record.get(REMAINDER_KEY) == v.ENVIRON for record in records)
    return are_snapshots and len({record.get(key) for record in records}) > 1


def extend_container(execution: Execution, target: Value, source: Value, site: ir.Site) -> None:
    if v.is_kind(target, ObjectKind.LIST):
        replace_items(
            execution, target, get_elements(execution, target) + get_elements(execution, source)
        )
    else:
        update_mapping(execution, target, to_record(execution, source), site)


def update_mapping(execution: Execution, target: Value, record: HeapRecord, site: ir.Site) -> None:
    if v.is_kind(target, ObjectKind.DICT):
        execution.set_record(target, {**execution.get_record(target), **record})
        return
    for key, value in get_record_pairs(execution, record):
        set_item(execution, target, key, value, site)
    if v.is_environ(target) and record.get(REMAINDER_KEY) not in (None, v.ENVIRON):
        environment.assume_restored_by_update(execution, site)


def combine_collections(
    execution: Execution, operator: str, left: Value, right: Value, origin: Hashable
) -> Value | None:
    """Model `+`, `|`, `&` or `-`. Return None unless `left` or `right` is a collection."""
    if not any(isinstance(side, TupleValue) or is_container(side) for side in (left, right)):
        return None
    if operator == "BitOr" and any(
        v.is_environ(side) or v.is_kind(side, ObjectKind.DICT) for side in (left, right)
    ):
        return execution.allocate(
            ObjectKind.DICT, origin, {**to_record(execution, left), **to_record(execution, right)}
        )
    left_items, right_items = get_elements(execution, left), get_elements(execution, right)
    if operator == "Add":
        return create_list(execution, origin, left_items + right_items)
    if operator == "BitOr":
        return create_list(execution, origin, dict.fromkeys(left_items + right_items))
    return create_list(
        execution,
        origin,
        [item for item in left_items if (item in right_items) == (operator == "BitAnd")],
    )
