"""Make the import of LibCST cheaper, in a process that runs nothing but envlint.

LibCST imports a pure-Python parser and all metadata providers, and compiles five methods for each
of 170 node classes. A check needs one provider at most, and hardly any of those methods.
`tests/project/test_libcst_startup.py` fails if a release of LibCST is incompatible with this.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any
lazy import dataclasses

_TYPED_VISITOR_BASES = ("CSTTypedVisitorFunctions", "CSTTypedTransformerFunctions")
"""Base classes with 1,500 empty `visit_*` and `leave_*` methods, which only type checkers need."""
_TOKEN_CLASSES = ("SimpleWhitespace", "Comment", "Newline", "Integer", "Float", "Imaginary")
"""Node classes whose validation only repeats the tokenizer's."""
_GENERATED_ATTRIBUTES = ("__dataclass_fields__", "__match_args__")


def defer_libcst_initialization() -> None:
    """Make a later import of LibCST defer its own imports, and its node classes, until first use.

    This replaces `dataclasses.dataclass` and makes nodes mutable, so a host such as flake8, which
    shares both with other code, must not call it.
    """
    sys.meta_path.insert(0, _LibcstFinder())


class _LibcstFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.partition(".")[0] == "libcst" else None
        if not (spec and spec.origin and isinstance(spec.loader, SourceFileLoader)):
            return None
        spec.loader = _LibcstLoader(name, spec.origin)
        return spec


class _LibcstLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == "libcst._typed_visitor":
            vars(module).update({name: type(name, (), {}) for name in _TYPED_VISITOR_BASES})
            return
        if module.__name__ == "libcst":
            vars(dataclasses)["dataclass"] = _wrap_decorator(dataclasses.dataclass)
        vars(module)["__lazy_modules__"] = _AllModules()
        super().exec_module(module)
        if module.__name__ == "libcst._add_slots":
            # `add_slots` needs the fields, which a node class does not have until its first use.
            vars(module)["add_slots"] = lambda cls: cls


class _AllModules:
    def __contains__(self, name: str) -> bool:
        return True


def _wrap_decorator(decorate: Callable[..., Any]) -> Callable[..., Any]:
    """Return a `dataclass` that decorates a node class only when it needs the generated code."""

    def decorate_class(cls: Any = None, /, **options: bool) -> Any:
        if cls is None:
            return lambda cls: decorate_class(cls, **options)
        base_names = [base.__name__ for base in cls.__mro__]
        if not cls.__module__.startswith("libcst.") or "CSTNode" not in base_names:
            return decorate(cls, **options)
        _defer_decoration(cls, decorate)
        return cls

    return decorate_class


def _defer_decoration(cls: Any, decorate: Callable[..., Any]) -> None:
    """Give the node class `cls` stand-ins for the attributes that `decorate` generates.

    The parser passes all fields by keyword, except those whose default is a class attribute. Such a
    call needs no generated `__init__`.
    """
    factory_fields = {name for name, value in vars(cls).items() if type(value) is dataclasses.Field}

    def complete_class() -> None:
        for name in ("__init__", *_GENERATED_ATTRIBUTES):
            delattr(cls, name)
        decorate(cls, repr=False, eq=False)  # `CSTNode` defines both methods.

    def initialize_node(node: Any, /, *args: object, **fields: object) -> None:
        if args or not fields or not fields.keys() >= factory_fields:
            complete_class()
            node.__init__(*args, **fields)
            return
        for name, value in fields.items():
            setattr(node, name, value)
        node.__post_init__()

    cls.__init__ = initialize_node
    for name in _GENERATED_ATTRIBUTES:
        setattr(cls, name, _DeferredAttribute(name, complete_class))
    if cls.__name__ in _TOKEN_CLASSES:
        cls.__post_init__ = lambda node: None


class _DeferredAttribute:
    """A class attribute that `complete_class` replaces when it is first read."""

    def __init__(self, name: str, complete_class: Callable[[], None]) -> None:
        self._name, self._complete_class = name, complete_class

    def __get__(self, instance: object, owner: type) -> object:
        self._complete_class()
        return getattr(owner, self._name)
