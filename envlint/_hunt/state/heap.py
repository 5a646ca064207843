"""Take a snapshot of the heap, compare it later, and restore single slots in place."""

import contextlib
import json
import logging
import os
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from envlint._hunt.state import slots
from envlint._hunt.state.records import AccessPath, SlotKind, StateChange

_RUNNER_PACKAGES = frozenset(
    ("__main__", "_pytest", "coverage", "envlint", "execnet", "pluggy", "py", "pytest", "xdist")
)
"""Their state changes with every test, and restoring it would break the run."""
_IGNORED_ATTRIBUTES = frozenset(
    ("__builtins__", "__warningregistry__", "__spec__", "__loader__", "__annotations_cache__")
)
_FIXTURE_PREFIX = "fixture "
# Tokens and passwords nearly always have a digit or punctuation, and setting names rarely do.
_WORD_PATTERN = re.compile(r"[A-Za-z_][A-Za-z_.]{0,31}")


class Node(NamedTuple):
    """An object in the snapshot: its shortest access path, and a shallow copy of its slots."""

    instance: Any
    root: str
    """The name of a module, or that of a fixture after `_FIXTURE_PREFIX`."""
    parent: Node | None
    step: str | int | tuple[int, object]
    """An attribute's or a root's name, an index, or the position and key of a dict's item."""
    attributes: dict[str, Any]
    content: list[Any]


class Slot(NamedTuple):
    """An attribute or an entry of the object of `node`, or its content if `key` is None."""

    node: Node
    kind: SlotKind
    key: str | None = None

    def read_old(self) -> list[Any]:
        return self._select_values(self.node.attributes, self.node.content)

    def read_current(self) -> list[Any]:
        return self._select_values(*_read_slots(self.node.instance))

    def _select_values(self, attributes: dict[str, Any], content: list[Any]) -> list[Any]:
        return content if self.key is None else [attributes.get(self.key, slots.ABSENT)]

    def restore(self) -> None:
        instance, old = self.node.instance, self.read_old()
        # A read-only slot stays as it is; a trial that needs it restored then fails.
        with contextlib.suppress(AttributeError, TypeError):
            if self.key is None:
                slots.write_content(instance, old)
            elif self.kind is SlotKind.ENTRY:
                slots.write_entry(instance, self.key, old[0])
            else:
                slots.write_attribute(instance, self.key, old[0])


def are_same_values(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(slots.is_same_value, first, second, strict=True))


_NAME_TABLE_IDS = (id(sys.modules), id(logging.Logger.manager.loggerDict))
"""The dicts whose keys are names and no secret. Each of their entries is a slot of its own."""


def _read_slots(instance: Any) -> tuple[dict[str, Any], list[Any]]:
    if id(instance) in _NAME_TABLE_IDS:
        return dict(instance), []
    return slots.read_attributes(instance), slots.read_content(instance)


def _is_runner_module(name: str) -> bool:
    return name.partition(".")[0] in _RUNNER_PACKAGES or name.startswith("pytest_cov")


class HeapSnapshot:
    """A shallow copy of each object that is reachable from a module or from `fixture_values`.

    With `current = Bus("audit")` in shop/bus.py, the snapshot has these nodes, among others:

        shop.bus                     attributes {"Bus": <class>, "current": <Bus>}
        shop.bus.current             attributes {"listeners": <list>}
        shop.bus.current.listeners   content ["audit"]

    A test that rebinds `current` changes a slot of the first node, and one that appends a listener
    changes the third. Restoring a slot in place keeps every alias of its object valid.
    """

    def __init__(
        self,
        fixture_values: Mapping[str, object],
        is_project_file: Callable[[str], bool],
        changes: Sequence[StateChange] = (),
    ) -> None:
        """If there are `changes`, copy only what their roots reach, which is far less.

        An object's shortest path does not depend on the other roots, so each keeps its name.
        """
        self._is_project_file = is_project_file
        self._nodes: list[Node] = []
        # The plugin's leak tracker restores the environment, so that C code sees it too.
        environ = (os.environ, getattr(os, "environb", None), getattr(os.environ, "_data", None))
        visited = set(map(id, environ))
        # `sys.modules` lists a module before its importers, so an object is named where it is
        # defined. An alias such as `os.path` comes last.
        roots: list[tuple[str, object]] = []
        roots += sorted(sys.modules.items(), key=lambda item: not _has_name(item[1], item[0]))
        for name, module in roots:
            visited.add(id(slots.get_instance_dict(module)))
            if _is_runner_module(name):
                visited.add(id(module))
        roots += ((_FIXTURE_PREFIX + name, value) for name, value in fixture_values.items())
        requested_roots = {_get_root_name(change.path) for change in changes}
        queue: deque[tuple[object, Node | None, Any]] = deque()
        for name, root in roots:
            if id(root) not in visited and (not changes or name in requested_roots):
                queue.append((root, None, name))
            visited.add(id(root))
        while queue:
            instance, parent, step = queue.popleft()
            attributes, content = _read_slots(instance)
            if _is_runner_module(_get_defining_module(instance, attributes)):
                continue
            node = Node(
                instance, parent.root if parent else step, parent, step, attributes, content
            )
            self._nodes.append(node)
            for step, child in _iter_children(node):
                if id(child) not in visited:
                    visited.add(id(child))
                    if not slots.is_scalar(child):
                        queue.append((child, node, step))

    def iter_changed_slots(self) -> Iterator[Slot]:
        for node in self._nodes:
            attributes, content = _read_slots(node.instance)
            if (content or node.content) and not are_same_values(node.content, content):
                content_kind = slots.get_layout(node.instance).content_kind
                assert content_kind
                yield Slot(node, content_kind)
            for key in node.attributes | attributes:
                old, new = node.attributes.get(key, slots.ABSENT), attributes.get(key, slots.ABSENT)
                if old is new or key in _IGNORED_ATTRIBUTES or slots.is_same_value(old, new):
                    continue
                yield Slot(node, _get_keyed_kind(node), key)

    def find_slot(self, change: StateChange) -> Slot | None:
        """Return the slot that `change`, from another trial, describes."""
        root = _get_root_name(change.path)
        for node in self._nodes:
            if node.root == root and _build_path(node) == change.path:
                return Slot(node, change.kind, change.key)
        return None

    def describe_change(self, slot: Slot) -> StateChange:
        path = _build_path(slot.node)
        return StateChange(
            slot.kind,
            path,
            slot.key,
            was_absent=slot.key not in slot.node.attributes if slot.key else not slot.node.content,
            is_in_project=path.is_fixture or self._is_project_file(_get_module_file(path.root)),
        )


def _get_root_name(path: AccessPath) -> str:
    return _FIXTURE_PREFIX * path.is_fixture + path.root


def _build_path(node: Node) -> AccessPath:
    steps: list[tuple[Node, object]] = []
    while node.parent:  # not recursive, since a linked list can be deeper than the stack
        steps.append((node.parent, node.step))
        node = node.parent
    root = node.root.removeprefix(_FIXTURE_PREFIX)
    template, name = "{}", node.root
    for parent, step in reversed(steps):
        match step:
            case str() if id(parent.instance) not in _NAME_TABLE_IDS:
                suffix = f".{step}"
            case int(position), key if not _is_printable_key(key, root):
                template, name = f"list({template}.values())[{position}]", f"{name}[...]"
                continue
            case (_, key) | key:
                suffix = f"[{json.dumps(key)}]"
        template += suffix.replace("{", "{{").replace("}", "}}")
        name += suffix
    return AccessPath(root, template, name, is_fixture=root != node.root)


def _get_keyed_kind(node: Node) -> SlotKind:
    if id(node.instance) in _NAME_TABLE_IDS:
        return SlotKind.ENTRY
    is_class = slots.get_layout(node.instance).is_class
    return SlotKind.CLASS_ATTRIBUTE if is_class else SlotKind.ATTRIBUTE


def _iter_children(node: Node) -> Iterator[tuple[Any, object]]:
    """Yield each step that a Python expression can take from `node`, with its target."""
    for name, value in node.attributes.items():
        if name not in _IGNORED_ATTRIBUTES:
            yield name, value
    kind = slots.get_layout(node.instance).content_kind
    if kind is SlotKind.DICT:
        yield from zip(enumerate(node.content[::2]), node.content[1::2], strict=True)
    elif kind is SlotKind.LIST or kind is SlotKind.DEQUE:
        yield from enumerate(node.content)
    elif kind is SlotKind.CONTEXT_VARIABLE:
        yield from (("get()", value) for value in node.content)
    elif issubclass(type(node.instance), tuple):
        yield from enumerate(tuple.__iter__(node.instance))


def _get_defining_module(instance: object, attributes: dict[str, Any]) -> str:
    """Return the module name of a function or a class, or that of another object's class."""
    layout = slots.get_layout(instance)
    if type(instance) is FunctionType:
        name = dict.get(instance.__globals__, "__name__")
    else:
        name = attributes.get("__module__") if layout.is_class else None
    return name if type(name) is str else layout.module


def _has_name(module: ModuleType, name: str) -> bool:
    return slots.is_same_value(slots.get_instance_dict(module).get("__name__"), name)


def _get_module_file(module_name: str) -> str:
    file = slots.get_instance_dict(sys.modules.get(module_name)).get("__file__")
    return file if type(file) is str else ""


def _is_printable_key(key: object, module_name: str) -> bool:
    """Return whether `key` is a word that the source of `module_name` spells, and so no secret."""
    return (
        type(key) is str
        and _WORD_PATTERN.fullmatch(key) is not None
        and key in _read_quoted_words(_get_module_file(module_name))
        and key not in os.environ.values()
    )


@cache
def _read_quoted_words(file: str) -> frozenset[str]:
    try:
        source = Path(file).read_text(encoding="utf-8", errors="replace")
    except OSError:
        return frozenset()
    return frozenset(re.findall(r"""(?<=["'])[\w.]+(?=["'])""", source))
