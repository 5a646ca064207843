"""The records that describe how one definition reads a resource."""

import ast
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto
from functools import cache, cached_property
from typing import Any, NamedTuple

from envlint._base.variables import parse_dotenv
from envlint._fixes.reachability import iter_reachable
from envlint._fixes.safety.commands import PROCESS_FUNCTIONS
from envlint._interpreter.models.directory import DIRECTORY
from envlint._interpreter.state import Resource, ResourceKind
from envlint._interpreter.values import Const
from envlint._library_specs.lookup import PATH_FUNCTIONS, READERS, get_last_name
from envlint._library_specs.spec_types import AccessKind, ReadEffect, StatePart
from envlint._project.usage_index import UsageIndex
from envlint._syntax.accesses import Access
from envlint._syntax.facts import Facts, FunctionNode, format_dotted_name, get_callee_name
from envlint._syntax.modules import OutlineNode

_OTHER_ACCESSOR = re.compile(r"monkeypatch\.|contextlib\.|self\..*environ")
"""A write through one of these is undone, or goes to a copy of the environment."""
CHILD_PROCESS = "a child process"
_UNDO_METHODS = ("undo", "stopall", "doCleanups", "stop", "close", "__exit__")
_READS = {AccessKind.READ, AccessKind.BULK_READ}

type SaveCheck = Callable[[ReadDetector, OutlineNode], bool]
"""The signature of `saves.is_only_saved`, whose interpreter itself needs a detector."""


class ReadKind(Enum):
    """How a line may come to depend on a resource."""

    DIRECT = auto()
    """It reads the resource when it runs."""
    ABSENCE = auto()
    """It asserts that the variable is unset."""
    REMOVAL = auto()
    """It removes the variable, and raises if that is unset."""
    CONSTANT = auto()
    """It binds the variable's name to a module or class constant, for other code to use."""
    INDIRECT = auto()
    """A path, a child process or a computed key reads it, which the interpreter cannot see."""


class Read(NamedTuple):
    """A line of `node` that may depend on a resource."""

    node: OutlineNode
    line: int
    kind: ReadKind = ReadKind.DIRECT
    has_side_effect: bool = False
    """Whether the line may write, delete or connect to something that the resource selects."""
    is_deferred: bool = False
    """Whether it reads only when other code uses what a module or class statement binds."""
    root_path: str | None = None
    """The relative path that the line reads, if only the project's root has that file."""
    is_required: bool = False
    """Whether the read raises KeyError if the variable is unset."""
    may_save: bool = False
    """Whether the read is an access in the function's own body, which may only save the value."""
    via: str = ""
    """What reads the resource, such as "a child process", for use in a message."""

    @staticmethod
    def create(node: OutlineNode, expression: ast.expr, kind: ReadKind, **fields: Any) -> Read:
        ancestors = node.facts.iter_ancestors(expression)
        depth = sum(isinstance(outer, ast.Lambda | FunctionNode) for outer in ancestors)
        fields["is_deferred"] = depth > 0 or fields.get("is_deferred", False)
        fields["may_save"] = depth == 1 and fields.get("may_save", False)
        return Read(node, node.facts.get_line_number(expression), kind, **fields)


class ReadDetector(ABC):
    """Finds the reads of one resource, and the code that may leak it."""

    def __init__(self, index: UsageIndex, variable: str | None, is_only_saved: SaveCheck) -> None:
        self._is_only_saved = is_only_saved
        self.index, self.resolver, self.variable = index, index.resolver, variable
        self.find_reads_and_saves = cache(lambda node: list(self.iter_reading_expressions(node)))
        self.find_all_reads = cache(self._search_reads)
        self.may_write, self.may_change = cache(self._search_write), cache(self._search_change)
        self.resource = Resource(ResourceKind.VARIABLE, Const(variable)) if variable else DIRECTORY
        self._reaches_read: dict[OutlineNode, bool] = {}

    @abstractmethod
    def iter_possible_readers(self) -> Iterable[OutlineNode]:
        """Yield the definitions whose text may have a read."""

    @abstractmethod
    def iter_reading_expressions(self, node: OutlineNode) -> Iterator[Read]:
        """Yield the reads in the code of `node` itself, also those after its own write."""

    @abstractmethod
    def iter_possible_writers(self) -> Iterable[OutlineNode]:
        """Yield the definitions whose text may have a write."""

    @abstractmethod
    def has_write(self, node: OutlineNode) -> bool:
        """Return whether the code of `node` itself may set or remove the resource."""

    def names_resource(self, node: OutlineNode) -> bool:
        """Return whether `node` names the resource in a way that `find_all_reads` classifies."""
        return False

    def has_computed_read(self, node: OutlineNode) -> bool:
        """Return whether `node` may read the resource by a name that it does not contain."""
        return False

    def _search_reads(self, node: OutlineNode) -> list[Read]:
        reads = self.find_reads_and_saves(node)
        may_save = any(read.may_save for read in reads) and self.has_restore(node)
        is_saved = may_save and node.is_function and self._is_only_saved(self, node)
        return [read for read in reads if not (is_saved and read.may_save)]

    def may_reach_read(self, start: OutlineNode) -> bool:
        """Return whether `start`, or a definition that it names transitively, may have a read."""
        if start not in self._reaches_read:
            self._reaches_read[start] = any(
                node is None
                or self._reaches_read.get(node)
                or self.has_computed_read(node)
                or self.find_all_reads(node)
                for node in iter_reachable(self.resolver, start.iter_with_members())
            )
        return self._reaches_read[start]

    def _search_write(self, node: OutlineNode) -> bool:
        """Return whether `node` may write the resource, or names a helper that may."""
        return self.has_write(node) or not self._helper_names.isdisjoint(node.text_words)

    @cached_property
    def _helper_names(self) -> set[str]:
        nodes = (node for node in self.iter_possible_writers() if node.is_function)
        helpers = (n for n in nodes if not n.fixture and not n.name.startswith("test"))
        writers = filter(self.has_write, helpers)
        return {n.parent.name if n.parent and n.name.endswith("__") else n.name for n in writers}

    def _search_change(self, start: OutlineNode, *, only_undo: bool = False) -> bool:
        """Return whether `start`, or test code that it names, may undo a write, or make one."""
        nodes = list(start.iter_with_members())
        for node in nodes:
            actions = {access.action for access in self.find_accesses(node)}
            is_writer = self.may_write(node) or not actions <= _READS
            if (is_writer and not only_undo) or not node.facts.words.isdisjoint(_UNDO_METHODS):
                return True
            used = (m for user in self.index.iter_used(node) for m in user.iter_with_members())
            nodes += (n for n in used if self.index.is_test_code(n) and n not in nodes)
        return False

    def has_restore(self, node: OutlineNode) -> bool:
        """Return whether `node`, or for a setup any helper of its class, writes the resource."""
        users = [node] if node.name.startswith("test") else list_with_setups(node)
        return any(access.is_write for user in users for access in self.find_accesses(user))

    def find_accesses(self, node: OutlineNode) -> list[Access]:
        """Return the accesses in `node` that may concern the resource."""
        part = StatePart.VARIABLES if self.variable else StatePart.DIRECTORY
        return [a for a in node.accesses if a.part is part and a.variable in (None, self.variable)]

    @cached_property
    def persistent_writers(self) -> list[OutlineNode]:
        """The definitions, also under test, that may set the resource and not restore it."""
        loaders = self.index.layout.known.writers.by_last_name if self.variable else {}
        nodes = dict.fromkeys([*self.iter_possible_writers(), *self.index.iter_nodes(*loaders)])
        return list(filter(self._may_leak, nodes))

    def _may_leak(self, node: OutlineNode) -> bool:
        writes = (a.accessor for a in self.find_accesses(node) if a.action is AccessKind.WRITE)
        is_writer = not all(map(_OTHER_ACCESSOR.match, map(format_dotted_name, writes)))
        is_restored = is_guard(node) and not self.index.is_test_code(node)
        loads = node.facts.find_calls(*self.index.layout.known.writers.by_last_name)
        is_writer |= bool(loads) and self.variable in find_dotenv_keys(self.index, node)
        return is_writer and not (is_restored or node.is_main_guard)

    def get_library_name(self, node: OutlineNode, call: ast.Call) -> str:
        """Return the qualified name of the library function that `call` runs, else its own name."""
        name = get_callee_name(call)
        return self.resolver.find_library_name(node, name) or name


def has_side_effect(function: str, strings: Iterable[str | None]) -> bool:
    """Return whether the library `function` writes, deletes, connects or starts a process.

    `strings` are its constant arguments, which include the mode of `open`.
    """
    if get_last_name(function) in ("open", "ZipFile") and PATH_FUNCTIONS.find(function):
        modes = (set(text) for text in strings if text)
        if any(mode <= set("rwaxbt+") and mode & set("wax+") for mode in modes):
            return True
    specs = PATH_FUNCTIONS.find(function), READERS.find(function)
    is_external = function in PROCESS_FUNCTIONS or function.startswith("socket.")
    return is_external or any(spec and spec.effect is ReadEffect.HAS_SIDE_EFFECT for spec in specs)


def list_with_setups(node: OutlineNode) -> list[OutlineNode]:
    """Return `node` and the members of its class, other than tests, which may save or restore."""
    members = node.parent.members if node.parent else []
    return [node, *(member for member in members if not member.name.startswith("test"))]


def find_enclosing[NodeT: ast.AST](
    facts: Facts, inner: ast.AST, *kinds: type[NodeT]
) -> NodeT | None:
    """Return the innermost node around `inner` that has one of `kinds`."""
    return next((outer for outer in facts.iter_ancestors(inner) if isinstance(outer, kinds)), None)


def is_guard(node: OutlineNode) -> bool:
    """Return whether `node` is a context manager or has a `finally`, and so restores its writes."""
    is_method = node.name in ("__enter__", "__exit__")
    return is_method or node.facts.has_finally or bool(node.facts.find_nodes(ast.Yield))


def find_dotenv_keys(index: UsageIndex, function: OutlineNode) -> list[str]:
    """Return the keys in `.env`, in the files that `function` names, and in the text it writes."""
    texts = index.collect_strings(function)
    names = {os.path.basename(text) for text in texts if "env" in text.lower()}
    paths = [path for name in names for path in index.find_paths_named(name)]
    directories = index.layout.list_ancestor_directories(function.module.path)
    for path in (*paths, *(os.path.join(directory, ".env") for directory in directories)):
        texts.add((index.files.read(path) or b"").decode("utf-8-sig", "replace"))
    return sorted({key for text in texts if "=" in text for key in parse_dotenv(text)})
