"""Follow callers backwards, from the reads of a resource to the tests that may run them."""

import ast
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from itertools import chain, pairwise, tee
from typing import NamedTuple

from envlint._fixes.reachability import iter_reachable
from envlint._fixes.safety.collected_tests import SuiteTest, TestCollection, is_in_teardown
from envlint._fixes.safety.computed_reads import iter_computed_reads
from envlint._fixes.safety.directory_reads import DirectoryReadDetector
from envlint._fixes.safety.overwrites import is_overwritten_in_helper
from envlint._fixes.safety.reads import Read, ReadDetector, ReadKind, has_side_effect
from envlint._fixes.safety.saves import is_only_saved
from envlint._fixes.safety.variable_reads import VariableReadDetector
from envlint._interpreter.entry_points import get_reference, is_lifecycle_name
from envlint._interpreter.state import Resource, ResourceKind
from envlint._interpreter.values import get_string
from envlint._library_specs.scopes import Scope
from envlint._project.usage_index import (
    IncompleteSearchError,
    Reference,
    UsageIndex,
    get_header_line,
)
from envlint._syntax.facts import Facts
from envlint._syntax.modules import Module, OutlineNode

_MAX_DEFINITIONS = 2_000
"""The limit on definitions under test between the reads of one resource and the tests."""
_MAX_DEFINITIONS_BEFORE_PACKAGES = 50
"""Up to this many, a test that calls a read is preferred to one that only imports its package."""
_MAX_EXECUTED_PATH_LENGTH = 5
"""The interpreter seldom keeps track of a longer chain of calls."""
_SIDE_EFFECT_DISTANCE = 3
"""A side effect in the reader or its two nearest callers is assumed to use the value read."""

type _Caller = tuple[CallPath, Reference]


class CallPath(NamedTuple):
    """A chain of references from a read up to `nodes[-1]`."""

    read: Read
    nodes: tuple[OutlineNode, ...] = ()
    is_dynamic: bool = False
    """Whether a step is by import or registration, so that any user of the package may take it."""
    side_effect: OutlineNode | None = None
    """A function on the chain that may write, delete or connect with the value read."""
    caller: Reference | None = None
    """The line that runs the read, in the first test, fixture, setup or teardown on the chain."""
    scope: Scope = Scope.FUNCTION
    """The scope of `caller`."""

    @property
    def setup(self) -> OutlineNode | None:
        """The definition of `caller`, if its scope is above "function"."""
        return self.caller.node if self.caller and self.scope is not Scope.FUNCTION else None

    @property
    def is_in_teardown(self) -> bool:
        return bool(self.setup and self.caller and is_in_teardown(*self.caller))

    @property
    def is_traceable(self) -> bool:
        """Whether the interpreter can follow the chain from a test to the read."""
        is_direct = not (self.is_dynamic or self.setup or self.read.kind is ReadKind.INDIRECT)
        return is_direct and len(self.nodes) <= _MAX_EXECUTED_PATH_LENGTH

    @property
    def assumed_method(self) -> OutlineNode | None:
        """The last ordinary method that the chain leaves through its class, not through a call."""
        members = (member for member, cls in pairwise(self.nodes) if cls is member.parent)
        methods = (m for m in members if m.is_function and not m.name.startswith("__"))
        return [None, *(m for m in methods if not (m.fixture or is_lifecycle_name(m.name)))][-1]


class Reach(NamedTuple):
    """A path, and a function that lists the tests which run it. Those may be a whole suite."""

    path: CallPath
    iter_tests: Callable[[], Iterable[SuiteTest]]
    module: Module | None = None
    """The test module of all those tests, if it is known without listing them."""


def is_searchable(resource: Resource) -> bool:
    """Return whether a read can name `resource`: the directory, or a variable with a known name."""
    return resource.kind is ResourceKind.DIRECTORY or bool(get_string(resource.key))


def get_detector(index: UsageIndex, resource: Resource) -> ReadDetector:
    """Return the shared detector for `resource`: a named variable, or the directory."""
    if name := get_string(resource.key):
        return index.memoize(
            ("detector", name), lambda: VariableReadDetector(index, name, is_only_saved)
        )
    return index.memoize("directory detector", lambda: DirectoryReadDetector(index, is_only_saved))


def _iter_reads(detector: ReadDetector) -> Iterator[Read]:
    for node in detector.iter_possible_readers():
        yield from detector.find_all_reads(node)
    if isinstance(detector, VariableReadDetector):
        yield from detector.index.memoize(detector, lambda: list(iter_computed_reads(detector)))


def may_reach_own_read(detector: ReadDetector, starts: Iterable[OutlineNode]) -> bool:
    """Return whether `starts` may reach a read of the resource of `detector`.

    Unlike in `ReadDetector.may_reach_read`, a getter for any name under test does not suffice.
    """
    index, candidates = detector.index, filter(detector.may_reach_read, starts)
    if not detector.variable:
        return any(candidates)
    reached = set()
    for node in iter_reachable(index.resolver, candidates):
        if node is None:
            is_test = TestCollection.get_shared(index).is_test
            return not all(is_test(read.node) for read in _iter_reads(detector))
        if detector.find_all_reads(node) or (
            index.is_test_code(node) and detector.has_computed_read(node)
        ):
            return True
        reached.add(get_reference(node))  # `node` may be from a fixed version of its file.
    return bool(reached) and any(get_reference(r.node) in reached for r in _iter_reads(detector))


class ReachingTests:
    """The tests that may run a read of the resource of one detector.

    Given

        def get_mode(): return os.environ["MODE"]       # the read
        def run(): return get_mode()
        def test_a(): run()
        def test_b(monkeypatch): monkeypatch.setenv("MODE", "x"); run()

    the search goes from `get_mode` to `run` and yields `test_a`. It drops the reference in
    `test_b`, which follows a write. The search is lazy, since one dependent test decides a fix,
    and all leaks of the resource in a run share its results.
    """

    def __init__(self, detector: ReadDetector, only_protected: bool) -> None:
        """`only_protected` keeps the paths with a side effect or an assertion of absence."""
        self._detector, self._index, self._only_protected = detector, detector.index, only_protected
        self._collection = TestCollection.get_shared(detector.index)
        (self._results,) = tee(self._search(), 1)
        self._error = "the search was interrupted"
        self._seen: set[Hashable] = set()
        self._definitions: set[OutlineNode] = set()
        self._dynamic_paths = deque[tuple[CallPath, int]]()

    def __iter__(self) -> Iterator[Reach]:
        yield from tee(self._results, 1)[0]
        if self._error:
            raise IncompleteSearchError(self._error)

    def _search(self) -> Iterator[Reach]:
        try:
            yield from chain(self._iter_named_reaches(), self._iter_package_reaches())
            self._error = ""
        except IncompleteSearchError as error:
            self._error = str(error)

    def _iter_named_reaches(self) -> Iterator[Reach]:
        variable = self._detector.variable
        for test in self._collection.iter_doctests(variable) if variable else ():
            path = CallPath(Read(test.node, get_header_line(test.node)), is_dynamic=True)
            yield Reach(path, [test].copy)
        for read in _iter_reads(self._detector):
            # Each item is lazy, so the first dependent test spares parsing the other callers.
            pending: list[Iterable[_Caller]] = [[(CallPath(read), Reference(read.node, read.line))]]
            for path, reference in chain.from_iterable(pending):
                if len(self._definitions) > _MAX_DEFINITIONS_BEFORE_PACKAGES:
                    yield from self._iter_package_reaches()
                if not (extended := self._extend_path(path, reference)):
                    continue
                is_protected = extended.side_effect or extended.read.kind is ReadKind.ABSENCE
                if is_protected or not self._only_protected:
                    yield from self._iter_reaches(extended, reference.line)
                elif len(extended.nodes) >= _SIDE_EFFECT_DISTANCE and not _is_constant(extended):
                    continue
                pending.append(self._iter_callers(extended, reference.line))

    def _extend_path(self, path: CallPath, reference: Reference) -> CallPath | None:
        """Return `path` with `reference`; None if that was visited or has set the resource."""
        node = reference.node
        is_test, scope = self._collection.is_test(node), self._collection.get_scope(node)
        if is_test or scope:  # Its execution can wait until nothing cheaper clears the test.
            if not path.caller or (scope not in (None, Scope.FUNCTION) and not path.setup):
                path = path._replace(caller=reference, scope=scope or Scope.FUNCTION)
        elif node.is_main_guard or is_overwritten_in_helper(self._detector, *reference):
            return None
        elif not (path.setup or (node.is_class and self._index.is_test_code(node))):
            path = path._replace(caller=None)  # It is an ordinary call, which many paths share.
        if not path.side_effect and len(path.nodes) < _SIDE_EFFECT_DISTANCE:
            is_own_read = path.read.kind is ReadKind.DIRECT and not path.nodes
            may_use_value = self._detector.variable and (not is_test or is_own_read)
            if path.read.has_side_effect or (may_use_value and self._has_side_effect(node)):
                path = path._replace(side_effect=node)
        self._definitions |= set() if self._index.is_test_code(node) else {node}
        if len(self._definitions) > _MAX_DEFINITIONS:
            raise IncompleteSearchError(f"more than {_MAX_DEFINITIONS:,} definitions may read it")
        return path._replace(nodes=(*path.nodes, node)) if self._is_new(node, path) else None

    def _has_side_effect(self, node: OutlineNode) -> bool:
        calls = {call: self._detector.get_library_name(node, call) for call in node.facts.calls}
        return any(has_side_effect(name, Facts(call).strings) for call, name in calls.items())

    def _is_new(self, target: OutlineNode | Module, path: CallPath) -> bool:
        """Record `path` to `target`. Return False if one that is judged alike has reached it."""
        flags = path.is_dynamic, not path.side_effect, not path.assumed_method
        key = target, path.read.kind, path.read.root_path, path.caller, flags
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _iter_reaches(self, path: CallPath, line: int) -> Iterator[Reach]:
        """Yield the tests that run the last definition of `path` with no caller in between."""
        node, collection, index = path.nodes[-1], self._collection, self._index
        if collection.is_test(node):
            yield Reach(path, partial(collection.iter_inheriting_tests, node))
        elif collection.is_automatic(node):
            if not node.parent:
                yield Reach(path, partial(collection.iter_tests_in_scope, node.module))
        else:
            yield Reach(path, partial(collection.find_tests, node))
            path = path._replace(is_dynamic=True)
            if node.name and not (node.parent and index.is_common_member_name(node.name)):
                yield Reach(path, partial(collection.iter_doctests, node.name))
            self._dynamic_paths.append((path, line))

    def _iter_package_reaches(self) -> Iterator[Reach]:
        """Yield the tests that import a package whose code may read without being named."""
        index = self._index
        while self._dynamic_paths:
            path, line = self._dynamic_paths.popleft()
            node = path.nodes[-1]
            if _runs_on_import(path, line):
                is_unnamed = not index.is_loaded_at_collection(node.module)
            else:
                is_unnamed = not _is_constant(path) and index.is_entry_point(node)
            for user in index.find_package_users(node.module) if is_unnamed else ():
                if self._is_new(user, path):
                    module = user if index.layout.is_test_module(user.path) else None
                    yield Reach(path, partial(self._collection.iter_tests_in_scope, user), module)

    def _iter_callers(self, path: CallPath, line: int) -> Iterator[_Caller]:
        node, index = path.nodes[-1], self._index
        if self._collection.is_test(node):
            return
        is_automatic = self._collection.is_automatic(node)
        if node.parent and (is_automatic or index.is_registered(node)):
            yield path, Reference(node.parent)
        if _runs_on_import(path, line):
            for reference in index.iter_reimports(node.module):
                yield path._replace(is_dynamic=True), reference
            if not _may_run_later(path):
                return
        for reference in index.iter_references(node) if node.fixture or not is_automatic else ():
            if _is_constant(path) and self._detector.names_resource(reference.node):
                for read in self._detector.find_all_reads(reference.node):
                    yield CallPath(read), Reference(read.node, read.line)
            else:
                yield path, reference


def _is_constant(path: CallPath) -> bool:
    """Return whether the last definition of `path` only holds the name of the variable."""
    return path.read.kind is ReadKind.CONSTANT and not any(node.name for node in path.nodes)


def _runs_on_import(path: CallPath, line: int) -> bool:
    return bool(line) and not path.nodes[-1].name and not _is_constant(path)


def _may_run_later(path: CallPath) -> bool:
    """Return whether the value of the module or class statement that ends `path` can still read.

    `MODE = get_mode()` reads only at import time. `HANDLERS = [get_mode]` and
    `settings = Settings()` let each user of the name read again.
    """
    *inner, statement = path.nodes
    if not inner:
        return path.read.is_deferred
    name, facts = inner[-1].name, statement.facts
    uses = facts.find_nodes(ast.Name, ast.Attribute)
    use_count = sum(name in (getattr(use, "id", ""), getattr(use, "attr", "")) for use in uses)
    makes_object = any(not node.is_function or node.facts.definitions[1:] for node in inner)
    is_deferred = bool(facts.find_nodes(ast.Lambda) or facts.definitions)
    return makes_object or is_deferred or use_count > len(facts.find_calls(name))
