"""Models of the methods of `os.environ`, dicts, lists and strings.

Each `call_*` function returns None if it has no model for the method `name`.
"""

from envlint._interpreter import operators, write_log
from envlint._interpreter import values as v
from envlint._interpreter.execution import Execution
from envlint._interpreter.models import containers, directory, environment
from envlint._interpreter.state import UnresolvedRestore
from envlint._interpreter.values import NONE, Arguments, Const, ObjectKind, Value

_SET_OPERATORS = {"difference": "Subtract", "intersection": "BitAnd", "union": "BitOr"}
_AFFIX_TESTS = ("startswith", "endswith")
_STRING_METHODS = ("upper", "lower", "strip", "lstrip", "rstrip", "replace", *_AFFIX_TESTS)
_PATH_IDENTITY_METHODS = (
    "resolve",
    "absolute",
    "as_posix",
    "realpath",
    "expanduser",
    "__fspath__",
    "__str__",
)


def call_mapping_method(
    execution: Execution, receiver: Value, name: str, arguments: Arguments
) -> Value | None:
    """Model the method `name` of a dict, `os.environ` or CPython's `EnvironmentVarGuard`."""
    key, second, site = arguments.get(0, "key"), arguments.get(1, "default"), arguments.site
    is_dict = v.is_kind(receiver, ObjectKind.DICT)
    match name:
        case "get" if key:
            default = second or NONE
            if is_dict:
                return containers.lookup_key(execution, receiver, key, default)
            return environment.read_variable(execution, key, default)
        case "__getitem__" if key:
            return containers.get_item(execution, receiver, key)
        case "__contains__" | "has_key" if key:
            return containers.evaluate_contains(execution, receiver, key)
        case "__setitem__" | "set" if key and second:
            containers.set_item(execution, receiver, key, second, site)
        case "__delitem__" | "unset" if key:
            for removed_key in arguments.positional:
                containers.delete_item(execution, receiver, removed_key, site)
        case "pop" if key:
            return _pop_item(execution, receiver, key, second, arguments)
        case "popitem":
            items = containers.get_pairs(execution, receiver)
            if items:
                containers.delete_item(execution, receiver, items[-1][0], site)
            return v.TupleValue(items[-1]) if items else execution.get_unknown(site)
        case "setdefault" if key:
            return _set_default(
                execution, receiver, key, second or arguments.keywords.get("value", NONE), arguments
            )
        case "update" | "__ior__":
            record = (
                containers.to_record(execution, arguments.positional[0])
                if arguments.positional
                else {}
            )
            containers.update_mapping(
                execution, receiver, record | containers.from_keywords(arguments.keywords), site
            )
        case "clear" if v.is_environ(receiver):
            environment.clear_variables(execution, site)
        case "clear" if is_dict:
            execution.set_record(receiver, {})
        case "clear":
            for removed_key in containers.get_elements(execution, receiver):
                containers.delete_item(execution, receiver, removed_key, site)
        case "copy":
            return execution.allocate(
                ObjectKind.DICT, site, containers.to_record(execution, receiver)
            )
        case "items" | "keys" | "values":
            return v.TupleValue(
                tuple(containers.get_view(containers.get_pairs(execution, receiver), name))
            )
        case _:
            return None
    return NONE


def _pop_item(
    execution: Execution, receiver: Value, key: Value, default: Value | None, arguments: Arguments
) -> Value:
    if v.is_environ(receiver):
        environment.record_read(execution, key)
        return environment.delete_variable(execution, key, arguments.site, default)
    if v.is_kind(receiver, ObjectKind.DICT):
        value = containers.lookup_key(execution, receiver, key, default)
    else:
        value = environment.read_variable(execution, key, default)
    containers.delete_item(execution, receiver, key, arguments.site)
    return value


def _set_default(
    execution: Execution, receiver: Value, key: Value, value: Value, arguments: Arguments
) -> Value:
    if v.is_environ(receiver):
        return environment.set_default(execution, key, value, arguments.site)
    if containers.evaluate_contains(execution, receiver, key) == v.TRUE:
        return containers.get_item(execution, receiver, key)
    containers.set_item(execution, receiver, key, value, arguments.site)
    return value


def call_sequence_method(
    execution: Execution, receiver: Value, name: str, arguments: Arguments
) -> Value | None:
    first, items = arguments.get(0), containers.get_elements(execution, receiver)
    if first and name in _SET_OPERATORS:
        return containers.combine_collections(
            execution, _SET_OPERATORS[name], receiver, first, arguments.site
        )
    if name == "copy":
        return containers.create_list(execution, arguments.site, items)
    if not v.is_kind(receiver, ObjectKind.LIST):
        return None
    result: Value = NONE
    match name:
        case "append" if first:
            items.append(first)
        case "add" if first:
            if first not in items:
                items.append(first)
        case "insert" | "appendleft" if first:
            is_front = name == "appendleft" or first == Const(0)
            items.insert(0 if is_front else len(items), arguments.positional[-1])
        case "extend" | "update" if first:
            items += containers.get_elements(execution, first)
        case "remove" | "discard" if first:
            items = [item for item in items if item != first]
        case "pop" | "popleft" if items:
            result = items.pop(0 if name == "popleft" or first == Const(0) else -1)
        case "reverse":
            items.reverse()
        case "clear":
            items = []
        case "sort":
            pass
        case _:
            return None
    containers.replace_items(execution, receiver, items)
    return result


def call_string_method(
    execution: Execution, receiver: Value, name: str, arguments: Arguments
) -> Value | None:
    """Model the method `name` of a string, or of a path, which is represented by its string."""
    if name in _PATH_IDENTITY_METHODS and (
        path := directory.get_absolute_path(execution, receiver)
    ):
        return path
    if name in ("encode", "decode") or (name == "strip" and isinstance(receiver, v.SavedValue)):
        return receiver
    if name in ("exists", "is_dir", "check") and isinstance(receiver, v.SavedValue):
        return v.TRUE if directory.is_tracked(execution) else None
    if name in _AFFIX_TESTS and isinstance(affixes := arguments.get(0), v.TupleValue):
        results = {
            call_string_method(
                execution, receiver, name, arguments.drop_positional().prepend_positional(affix)
            )
            for affix in affixes.items
        }
        return None if None in results else Const(v.TRUE in results)
    text, string_arguments = (
        v.get_string(receiver),
        [v.get_string(argument) for argument in arguments.positional],
    )
    if text is not None and name == "format" and not arguments.keywords:
        return operators.format_template(execution, text.split("{}"), arguments.positional, "{")
    if text is None or None in string_arguments or arguments.keywords:
        return None
    try:
        if (
            name in _STRING_METHODS
            and len(text) + sum(len(argument or "") for argument in string_arguments) < 1000
        ):
            return Const(getattr(text, name)(*string_arguments))
        if name == "split":
            parts = text.split(*string_arguments)  # type: ignore[arg-type]
            return containers.create_list(execution, arguments.site, map(Const, parts))
    except TypeError, ValueError:
        return None  # The interpreted call has invalid arguments, so its result is unknown.
    return None


def call_unknown_method(
    execution: Execution, receiver: Value, name: str, arguments: Arguments
) -> Value | None:
    """Model dict and string methods of an unknown `receiver`.

    `keys()`, `items()` and `copy()` refer back to `receiver`, so they all yield the same unknown
    key.
    """
    if name in containers.VIEW_METHODS and not arguments.values:
        return execution.get_unknown("view", receiver, name, dotted_name=name, source=receiver)
    if name == "copy" and not arguments.values:
        return execution.allocate(
            ObjectKind.DICT, arguments.site, {containers.REMAINDER_KEY: receiver}
        )
    if name in _AFFIX_TESTS and execution.is_tracked(receiver) and receiver is not v.ANY_KEY:
        prefix, affix = (
            receiver.prefix if isinstance(receiver, v.Unknown) else "",
            v.get_string(arguments.get(0)),
        )
        if (
            name == "startswith"
            and affix
            and (prefix.startswith(affix) or not affix.startswith(prefix))
        ):
            return Const(prefix.startswith(affix))
        # A guard that selects keys by prefix or suffix may select the tracked key.
        restore = UnresolvedRestore(arguments.site, "a guard that selects variables by their names")
        write_log.record_unresolved_restore(execution, restore, None)
    if name in _STRING_METHODS:
        return execution.get_unknown("text method", receiver, name, *arguments.positional)
    return None
