"""Read and write the slots of any object without running the user's code.

`isinstance`, `getattr`, `vars` and hashing can all call a proxy's or a lazy module's methods. This
module uses only `type`, identity and the descriptors of built-in types.
"""

import _random
import _thread
import contextvars
import functools
from collections import OrderedDict, deque
from types import CellType, FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any, NamedTuple

from envlint._hunt.state.records import SlotKind

ABSENT: Any = object()
"""The value of an attribute or an entry that does not exist."""

_get_mro = vars(type)["__mro__"].__get__
_get_class_dict = vars(type)["__dict__"].__get__
_get_flags = vars(type)["__flags__"].__get__
_IMMUTABLE_TYPE_FLAG = 1 << 8
_CONTENT_KINDS: list[tuple[type, SlotKind]] = [
    (OrderedDict, SlotKind.DICT),
    (dict, SlotKind.DICT),
    (list, SlotKind.LIST),
    (set, SlotKind.SET),
    (deque, SlotKind.DEQUE),
    (type(functools.cache(len)), SlotKind.CACHE),
    (_random.Random, SlotKind.RANDOM),
    (contextvars.ContextVar, SlotKind.CONTEXT_VARIABLE),
]
_BUILTIN_ATTRIBUTES: list[tuple[type, tuple[str, ...]]] = [
    (FunctionType, ("__closure__", "__defaults__", "__kwdefaults__")),
    (CellType, ("cell_contents",)),
]


class Layout(NamedTuple):
    """Where the instances of one type keep their state."""

    type_: type
    """Keeps the type alive, since layouts are cached by its `id`."""
    module: str
    is_class: bool
    dict_descriptor: Any
    descriptors: dict[str, Any]
    """Those of `__slots__`, and of the members of a built-in type."""
    content_kind: SlotKind | None
    content_type: Any
    """The built-in base class whose methods read and write the content."""


class _ThreadLocalDict:
    def __get__(self, instance: Any, _owner: object = None) -> Any:
        return _thread._local.__getattribute__(instance, "__dict__")


_layouts: dict[int, Layout] = {}


def get_layout(instance: object) -> Layout:
    try:
        return _layouts[id(type(instance))]
    except KeyError:
        return _layouts.setdefault(id(type(instance)), _compute_layout(type(instance)))


def _compute_layout(type_: type) -> Layout:
    bases = _get_mro(type_)
    base_ids = set(map(id, bases))
    members = [item for base in reversed(bases) for item in _get_class_dict(base).items()]
    descriptors = {name: value for name, value in members if type(value) is MemberDescriptorType}
    dict_descriptor: Any = descriptors.pop("__dict__", None)
    for name, value in members:
        if name == "__dict__" and type(value) is GetSetDescriptorType:
            dict_descriptor = value
    # A thread-local object runs its `__init__` at the first access in each thread.
    if id(_thread._local) in base_ids and not any(
        name == "__init__" and type(value) is FunctionType for name, value in members
    ):
        dict_descriptor = _ThreadLocalDict()
    for builtin, names in _BUILTIN_ATTRIBUTES:
        if type_ is builtin:
            descriptors = {name: vars(builtin)[name] for name in names}
    content_type, content_kind = next(
        (pair for pair in _CONTENT_KINDS if id(pair[0]) in base_ids), (None, None)
    )
    module = _get_class_dict(type_).get("__module__")
    is_class = id(type) in base_ids
    return Layout(
        type_,
        module if type(module) is str else "",
        is_class,
        dict_descriptor,
        {} if is_class else descriptors,
        content_kind,
        content_type,
    )


def get_instance_dict(instance: object) -> dict[str, Any]:
    """Return the dict that holds the attributes of `instance`, or an empty one."""
    layout = get_layout(instance)
    if layout.is_class or not layout.dict_descriptor:
        return {}
    try:
        namespace = layout.dict_descriptor.__get__(instance)
    except Exception:  # A C type's descriptor may raise anything, as for an uninitialized proxy.
        return {}
    is_dict = type(namespace) is dict or get_layout(namespace).content_type is dict
    return namespace if is_dict else {}


def read_attributes(instance: object) -> dict[str, Any]:
    """Return a copy of the attributes that `instance` itself stores."""
    layout = get_layout(instance)
    if not layout.is_class:
        items = list(dict.items(get_instance_dict(instance))) if layout.dict_descriptor else []
    elif _get_flags(instance) & _IMMUTABLE_TYPE_FLAG:
        items = []
    else:
        items = list(_get_class_dict(instance).items())
    attributes = {name: value for name, value in items if type(name) is str}
    for name, descriptor in layout.descriptors.items():
        try:
            attributes[name] = descriptor.__get__(instance)
        except AttributeError, TypeError, ValueError:  # an empty slot or cell
            continue
    return attributes


def write_attribute(instance: Any, name: str, value: object) -> None:
    """Set the attribute `name` of `instance`, or delete it if `value` is `ABSENT`."""
    layout = get_layout(instance)
    if layout.is_class:
        if value is ABSENT:
            type.__delattr__(instance, name)
        else:
            type.__setattr__(instance, name, value)
    elif descriptor := layout.descriptors.get(name):
        if value is ABSENT:
            descriptor.__delete__(instance)
        else:
            descriptor.__set__(instance, value)
    else:
        write_entry(get_instance_dict(instance), name, value)


def write_entry(mapping: dict[str, Any], key: str, value: object) -> None:
    if value is ABSENT:
        dict.pop(mapping, key, None)
    else:
        dict.__setitem__(mapping, key, value)


def read_content(instance: Any) -> list[Any]:
    """Return a shallow copy of a container's content. That of a dict alternates keys and values."""
    layout = get_layout(instance)
    base = layout.content_type
    match layout.content_kind:
        case None:
            return []
        case SlotKind.DICT:
            # An OrderedDict hashes each key when it is iterated.
            return [part for item in list(dict.items(instance)) for part in item]
        case SlotKind.SET:
            return sorted(set.__iter__(instance), key=id)
        case SlotKind.CACHE:
            # A hit counts as a change, because the caller may have modified the cached object.
            return list(base.cache_info(instance))
        case SlotKind.RANDOM:
            return list(base.getstate(instance))
        case SlotKind.CONTEXT_VARIABLE:
            try:
                return [instance.get()]
            except LookupError:
                return []
        case _:
            return list(base.__iter__(instance))


def write_content(instance: Any, content: list[Any]) -> None:
    """Give `instance` the `content` that `read_content` returned, in place. A cache is cleared."""
    layout = get_layout(instance)
    base = layout.content_type
    match layout.content_kind:
        case SlotKind.CACHE:
            base.cache_clear(instance)
        case SlotKind.RANDOM:
            base.setstate(instance, tuple(content))
        case SlotKind.CONTEXT_VARIABLE:
            instance.set(content[0] if content else None)  # No API unsets a context variable.
        case SlotKind.DICT:
            base.clear(instance)
            for key, value in zip(content[::2], content[1::2], strict=True):
                base.__setitem__(instance, key, value)
        case kind:
            base.clear(instance)
            (base.update if kind is SlotKind.SET else base.extend)(instance, content)


def is_same_value(first: object, second: object) -> bool:
    """Return whether the values are one object, or equal strings or numbers."""
    type_ = type(first)
    return first is second or (is_scalar(first) and type_ is type(second) and first == second)


_SCALAR_TYPE_IDS = frozenset(map(id, (str, bytes, int, float, bool, type(None))))


def is_scalar(value: object) -> bool:
    return id(type(value)) in _SCALAR_TYPE_IDS
