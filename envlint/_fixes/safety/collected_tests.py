"""Which tests a definition applies to, what runs around each test, and in which order they run."""

import ast
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property

from envlint._fixes.visible_fixtures import VisibleFixtures
from envlint._interpreter.entry_points import DefinitionRef, get_lifecycle_suffix, get_reference
from envlint._library_specs.scopes import Scope
from envlint._lifecycle.collection import is_test
from envlint._project.suite import SuiteIndex
from envlint._project.test_paths import matches_name
from envlint._project.usage_index import UsageIndex, get_conftest_directory
from envlint._syntax.facts import get_call_argument
from envlint._syntax.modules import Module, OutlineNode

_SCOPES_BY_SUFFIX = {
    **dict.fromkeys(("", "method", "function"), Scope.FUNCTION),
    **dict.fromkeys(("class", "testdata"), Scope.CLASS),
    "module": Scope.MODULE,
}
_LATE_HOOKS = ("pytest_sessionfinish", "pytest_unconfigure", "pytest_terminal_summary")
_CONFIG_FILES = ("pyproject.toml", "pytest.toml", "pytest.ini", "setup.cfg", "tox.ini")
_REORDERING_CALLS = ("sort", "sorted", "reverse", "reversed", "shuffle", "insert", "pop")
_ORDER_MARK = re.compile(r"mark\.(?:order|run|first|last)\b")


@dataclass(frozen=True)
class SuiteTest:
    """A test function or doctest, and the class that collects it, which may have inherited it."""

    node: OutlineNode
    cls: OutlineNode | None = None

    @property
    def module(self) -> Module:
        return (self.cls or self.node).module

    @cached_property
    def reference(self) -> DefinitionRef:
        outer = get_reference(self.cls) if self.cls else DefinitionRef(self.module.path)
        return outer.get_member(self.node.name)


class TestCollection:
    """Answers those questions from the syntax alone, without the interpreter."""

    __test__ = False

    def __init__(self, index: UsageIndex) -> None:
        self._index, self._options = index, index.layout.settings.pytest
        self._suite = SuiteIndex(index.project)
        self._get_fixtures = cache(lambda module: VisibleFixtures(module, index.project))
        self.find_setups, self.is_test = cache(self._find_setups), cache(self._is_test)
        self._is_ordered, self._is_ignored = cache(self._has_order), cache(self._suite.is_ignored)
        self.find_tests = cache(lambda node: list(self._iter_tests(node)))
        self._is_earlier_file = cache(self._compare_files)

    @staticmethod
    def get_shared(index: UsageIndex) -> TestCollection:
        return index.memoize("collection", lambda: TestCollection(index))

    def _is_test(self, node: OutlineNode) -> bool:
        return is_test(self._options, node) and self._suite.is_test_node(node)

    def is_skipped(self, test: OutlineNode) -> bool:
        """Return whether a decorator skips `test` unconditionally."""
        names = (self._index.resolver.find_library_name(test, n) for n in test.decorator_names)
        return any(name in ("unittest.skip", "pytest.mark.skip") for name in names)

    def get_scope(self, node: OutlineNode) -> Scope | None:
        """Return the scope of a fixture, setup, teardown or hook; None for other definitions."""
        if node.fixture:
            return node.fixture.scope or Scope.SESSION
        if node.name.startswith("pytest_runtest") or node.binds_name("pytestmark"):
            return Scope.FUNCTION
        suffix = get_lifecycle_suffix(node.name)
        if suffix is not None and self._suite.is_test_node(node):
            return _SCOPES_BY_SUFFIX.get(suffix.lstrip("_"))
        return Scope.SESSION if node.name in _LATE_HOOKS else None

    def is_automatic(self, node: OutlineNode) -> bool:
        """Return whether the test runner runs `node` for tests that do not request it."""
        if node.fixture:
            return node.fixture.may_be_autouse or node.fixture.name in self._options.usefixtures
        return self.get_scope(node) is not None

    def runs_first(self, node: OutlineNode) -> bool:
        """Return whether the top-level `node` of a `conftest.py` runs before the first test."""
        is_fixture = node.is_fixture and self.get_scope(node) is Scope.SESSION
        is_hook = node.name in ("pytest_configure", "pytest_sessionstart")
        return not node.name or is_hook or (is_fixture and self.is_automatic(node))

    def is_repeated(self, node: OutlineNode) -> bool:
        """Return whether `node` is a parametrized fixture of a scope above "function"."""
        is_shared = node.fixture and node.fixture.scope is not Scope.FUNCTION
        marks = node.facts.decorators if is_shared else []
        return any(get_call_argument(mark, None, "params") for mark in marks)

    def _iter_tests(self, node: OutlineNode) -> Iterator[SuiteTest]:
        """Yield the tests that the test or class `node` defines or inherits."""
        if not node.is_class:
            is_collected = not node.parent and self._index.layout.is_test_module(node.module.path)
            yield from [SuiteTest(node)] if is_collected and self.is_test(node) else []
            return
        is_named = matches_name(node.name, self._options.python_classes)
        if (is_named or node.facts.bases) and self._suite.may_be_collected(node):
            classes = self._index.resolver.find_class_hierarchy(node)
            members = {member.name: member for cls in classes[::-1] for member in cls.members}
            for member in members.values():
                if is_test(self._options, member):
                    yield SuiteTest(member, node)
                elif member.is_class and member.parent is node:
                    yield from self.find_tests(member)

    def iter_inheriting_tests(self, test: OutlineNode) -> Iterator[SuiteTest]:
        """Yield `test` once for its own class, and once for each subclass that inherits it."""
        owners = [test.parent, *self._index.find_subclasses(test.parent)] if test.parent else [test]
        return (found for owner in owners for found in self.find_tests(owner) if found.node is test)

    def iter_tests_in_scope(self, module: Module) -> Iterator[SuiteTest]:
        """Yield the tests that an autouse fixture or a hook in `module` applies to."""
        is_test_module = self._index.layout.is_test_module
        modules = self._index.iter_modules("", get_conftest_directory(module))
        for user in [module] if is_test_module(module.path) else modules:
            if is_test_module(user.path) and not self._is_ignored(user.path):
                yield from (test for node in user.outline_nodes for test in self.find_tests(node))

    def _find_setups(self, test: SuiteTest) -> list[OutlineNode]:
        """Return the fixtures, setups, teardowns and class decorators that apply to `test`."""
        fixtures = self._get_fixtures(test.module)
        classes = self._index.resolver.find_class_hierarchy(test.cls) if test.cls else []
        nodes = [*(member for cls in classes for member in cls.members), *test.module.outline_nodes]
        nearby: list[OutlineNode] = []
        for node in filter(self.is_automatic, nodes):
            # An override hides the setup of its base class, unless it calls `super`.
            overrides = (other for other in nearby if other.name == node.name)
            if all(node.name in override.facts.attributes for override in overrides):
                nearby.append(node)
        requested = [*fixtures.find_requested(test.node), *fixtures.find_automatic(test.node)]
        return [*classes, *nearby, *requested]

    def iter_doctests(self, word: str) -> Iterator[SuiteTest]:
        """Yield the definitions whose doctest mentions `word`, if pytest runs that doctest."""
        pattern = rf"(?:>>>|\.\.\.) .*\b{re.escape(word)}\b"
        roots = tuple(self._options.testpaths) or ""
        for node in self._index.find_nodes_matching(word, pattern) if self._runs_doctests else ():
            if node.module.path.startswith(roots) and not self._is_ignored(node.module.path):
                yield SuiteTest(node)

    @cached_property
    def _runs_doctests(self) -> bool:
        paths = (os.path.join(self._index.layout.settings.root, name) for name in _CONFIG_FILES)
        return any(b"--doctest-modules" in (self._index.files.read(path) or b"") for path in paths)

    def is_earlier(self, first: DefinitionRef, second: DefinitionRef) -> bool:
        """Return whether all tests of `first` certainly run before all tests of `second`.

        Each is a test, a class, or a whole file if it has no names.
        """
        if first.path != second.path:
            return self._is_earlier_file(first.path, second.path)
        module, cls = self._index.project.get_module(first.path), None
        nodes = module.outline_nodes if module and self._is_ordered(first.path) else []
        for names in zip(first.names, second.names, strict=False):
            binders = [self._index.project.find_binders(nodes, name) for name in names]
            if not all(binders):
                return False
            if names[0] != names[1]:
                is_sorted, is_above = names[0] < names[1], binders[0][0].start < binders[1][0].start
                if cls and self._suite.is_test_case(cls):
                    return is_sorted
                return is_above and (is_sorted or not (cls and cls.facts.bases))
            cls = binders[0][-1]
            nodes = cls.members
        return False

    def _compare_files(self, first_path: str, second_path: str) -> bool:
        """Return whether pytest certainly runs the tests at `first_path` earlier."""
        first, second = first_path.split(os.sep), second_path.split(os.sep)
        depth = len(os.path.commonpath([first_path, second_path]).split(os.sep)) + 1
        # Whether files come before directories depends on the version of pytest.
        is_same_kind = (len(first) == depth) == (len(second) == depth)
        is_one_tree = len(self._options.testpaths) < 2 or first[:-1] == second[:-1]
        is_before = is_same_kind and is_one_tree and first < second
        return is_before and self._is_ordered(first_path) and self._is_ordered(second_path)

    def _has_order(self, path: str) -> bool:
        """Return whether the tests at `path` run once, as they are defined.

        pytest groups the tests by each parameter of a higher-scoped fixture.
        """
        module = self._index.layout.is_test_module(path) and self._index.project.get_module(path)
        if not module or self._is_reordered or _ORDER_MARK.search(module.masked):
            return False
        candidates = self._index.find_nodes_matching("fixture", r"params\s*=")
        for node in filter(self.is_repeated, candidates):
            is_named = node.fixture and node.fixture.name in module.masked
            is_visible = node in self._get_fixtures(module).declarations
            if is_visible and (is_named or self.is_automatic(node) or node.module is module):
                return False
        return True

    @cached_property
    def _is_reordered(self) -> bool:
        """Whether a hook of the project may change the order of the tests."""
        return any(
            hook.facts.find_calls(*_REORDERING_CALLS)
            or any(isinstance(part.ctx, ast.Store) for part in hook.facts.find_nodes(ast.Subscript))
            or any(name.endswith("items.remove") for name in hook.facts.attribute_chains)
            for hook in self._index.iter_nodes("pytest_collection_modifyitems")
        )


def is_in_teardown(node: OutlineNode, line: int) -> bool:
    """Return whether `line` of the fixture, setup or hook `node` runs after the test."""
    if not node.fixture:
        return node.name in _LATE_HOOKS or "teardown" in node.name.lower().replace("_", "")
    yields = map(node.facts.get_line_number, node.facts.find_nodes(ast.Yield, ast.YieldFrom))
    return "addfinalizer" in node.facts.attributes or min(yields, default=line) < line
