"""Find the tests in which two self-restoring patches of one resource may end in the wrong order.

    @mock.patch.dict(os.environ, MODE="slow")
    def test_mode(monkeypatch):
        monkeypatch.setenv("MODE", "fast")

`monkeypatch` saves "slow", and writes it back after `patch.dict` has removed the variable. Neither
line is a write that could leak by itself, so the search for writes would skip this test.

The inner patch must be *deferred*: a fixture or a cleanup undoes it, not the end of its block. The
outer one is in the same code, in a definition that the code names, or in a fixture. Definitions are
matched by name. This is a cheap over-approximation; the interpreter decides the order.

A patch is *nested safely* if it cannot end between a statement of a test and the teardown of the
test's `monkeypatch`: a helper ends it before it returns, or a fixture of a higher scope holds it.
"""

import ast
import re
from collections.abc import Iterable, Iterator
from functools import cache, cached_property

from envlint._library_specs.scopes import Scope
from envlint._project.patch_facts import (
    DEFERRING_METHODS,
    MONKEYPATCH_WORDS,
    PatchFinder,
    is_in_nested_scope,
)
from envlint._project.write_names import (
    ANY_TARGET,
    DIRECTORY_TARGET,
    Aliases,
    NamedPatch,
    Patch,
    PatchEnd,
    PatchStart,
)
from envlint._syntax.byte_search import extract_words
from envlint._syntax.facts import Facts, format_dotted_name, get_callee_last_name
from envlint._syntax.modules import Module, OutlineNode

_CONSTANT_KEY = re.compile(r"\.(?:set|del)env\(\s*[A-Z_]")
_TEST_MODULE_IMPORT = re.compile(r"\n(?:from|import) [^\n]*(?:\btest_|_test\b)")
_FIXTURE_REQUEST = re.compile(r"fixture[sv]|_fixture|indirect")
_IMPLICIT_STARTS = (PatchStart.IMPLICIT, PatchStart.EARLY)
_SETUP_NAMES = ("setUp", "asyncSetUp", "setup_method", "setup_function")


def find_named_patches(module: Module, imported: Iterable[NamedPatch] = ()) -> set[NamedPatch]:
    """Return the patches that the fixtures, helpers and constants of `module` start.

    `imported` is the result for the modules whose definitions `module` may use.
    """
    return _PatchIndex(module, imported).list_named_patches()


def find_overlapping_nodes(module: Module, aliases: Aliases) -> list[OutlineNode]:
    """Return the nodes of `module` that may start a deferred patch inside another patch."""
    manager_patches = (
        NamedPatch(name, Patch(target, PatchEnd.BLOCK, name))
        for name in aliases.managers
        for target in (ANY_TARGET, DIRECTORY_TARGET)
    )
    return module.memoize(
        ("overlapping nodes", aliases),
        lambda: _PatchIndex(module, [*aliases.patches, *manager_patches]).find_overlapping_nodes(),
    )


class _PatchIndex:
    """The patches that each node of `module` may start, itself or through the names that it uses.

    A node is parsed only if its text may have a patch, and most only if one may conflict with it.
    """

    def __init__(self, module: Module, imported: Iterable[NamedPatch]) -> None:
        self._module, self._finder = module, PatchFinder(module)
        self._other_nodes = set(self._finder.find_other_nodes())
        self._own_patches: dict[OutlineNode, list[tuple[Patch, ast.expr]]] = {}
        self._get_used_words = cache(_find_used_words)
        self._imported: dict[str, list[NamedPatch]] = {}
        self._imported_fixture_patches: set[Patch] = set()
        self._early_patches: set[Patch] = set()
        # A base class or a fixture from another test module may request any fixture.
        imports_tests = bool(_TEST_MODULE_IMPORT.search(module.text))
        for named in imported:
            if is_named := module.may_contain(named.name):
                self._imported.setdefault(named.name, []).append(named)
            is_requested = named.start is PatchStart.REQUEST and (is_named or imports_tests)
            if named.start is PatchStart.EARLY and not is_named:
                self._early_patches.add(named.patch)
            elif not named.is_nested_safely and (is_requested or named.start in _IMPLICIT_STARTS):
                self._imported_fixture_patches.add(named.patch)

    def list_named_patches(self) -> set[NamedPatch]:
        if not (self._other_nodes or self._imported or self._monkeypatch_nodes):
            return set()
        seeds = self._other_nodes | self._monkeypatch_nodes | self._find_users(self._imported)
        helpers = (node for node in self._add_users(seeds) if not _is_test(node))
        return {named for node in helpers for named in self._iter_named_patches(node)}

    def _iter_named_patches(self, node: OutlineNode) -> Iterator[NamedPatch]:
        patches = unsafe_patches = self._collect_patches([node])
        if any(patch.end is PatchEnd.BLOCK for patch in patches):
            own_patches, names = self._find_unsafe_parts(node)
            unsafe_patches = own_patches | self._collect_patches([], names, is_unsafe_only=True)
        start = _get_patch_start(node)
        for patch in patches:
            is_safe = patch.end is PatchEnd.BLOCK and patch not in unsafe_patches
            yield from (NamedPatch(name, patch, start, is_safe) for name in _get_names(node))

    def find_overlapping_nodes(self) -> list[OutlineNode]:
        other_names = [
            name
            for name, patches in self._imported.items()
            if any(named.patch.end is not PatchEnd.MONKEYPATCH for named in patches)
        ]
        fixture_patches = self._fixture_patches | self._early_patches
        words = {_get_search_word(patch) for patch in fixture_patches}
        words = {word for word in words if word and word in self._module.text}
        # A conflict needs a patch that is not `monkeypatch`'s.
        has_constant_key = fixture_patches and _CONSTANT_KEY.search(self._module.text)
        if not (self._other_nodes or other_names or words or has_constant_key):
            return []
        other_users = self._add_users(self._other_nodes | self._find_users(other_names))
        classes_with_setup = {n.parent for n in other_users if n.parent and n.name in _SETUP_NAMES}
        return [
            node
            for node in sorted(self._find_deferring_nodes(), key=lambda node: node.start)
            if node in other_users
            or node.parent in other_users
            or node.parent in classes_with_setup
            or any(map(node.may_contain, words))
            or (has_constant_key and _CONSTANT_KEY.search(self._module.text, node.start, node.end))
            if self._may_overlap(node)
        ]

    @cached_property
    def _monkeypatch_nodes(self) -> set[OutlineNode]:
        module, text = self._module, self._module.text
        # Many other objects have a `chdir` method.
        has_patcher = "monkeypatch" in text or "MonkeyPatch" in text
        matches = (
            match
            for word in ((*MONKEYPATCH_WORDS, ".chdir(") if has_patcher else MONKEYPATCH_WORDS)
            if word in text
            for match in re.finditer(re.escape(word), text)
        )
        offsets = (match.start() for match in matches)
        return set(module.find_nodes_at(o for o in offsets if not text.endswith("os", 0, o)))

    @cached_property
    def _fixture_patches(self) -> set[Patch]:
        """The patches that may be active around any test, except those of `monkeypatch`."""
        fixtures = filter(_may_enclose_tests, self._add_users(self._other_nodes))
        patches = self._collect_patches(fixtures, is_unsafe_only=True)
        patches |= self._imported_fixture_patches
        return {patch for patch in patches if patch.end is not PatchEnd.MONKEYPATCH}

    @cached_property
    def _definitions(self) -> dict[str, list[OutlineNode]]:
        """The nodes that may start a patch and are not tests, by each name that they bind."""
        seeds = self._other_nodes | self._monkeypatch_nodes | self._find_users(self._imported)
        definitions: dict[str, list[OutlineNode]] = {}
        for node in self._add_users(seeds):
            for name in _get_names(node):
                definitions.setdefault(name, []).append(node)
        return definitions

    def _find_deferring_nodes(self) -> set[OutlineNode]:
        """Return a superset of the nodes that start a deferred patch."""
        names = (
            name
            for name, patches in self._imported.items()
            if any(named.patch.may_outlast_call for named in patches)
        )
        deferring = self._module.find_nodes_containing("mocker.patch.dict", *DEFERRING_METHODS)
        seeds = self._monkeypatch_nodes | self._other_nodes.intersection(deferring)
        return self._add_users(seeds | self._find_users(names, suffix="("), suffix="(")

    def _find_users(self, names: Iterable[str], suffix: str = "") -> set[OutlineNode]:
        """Return the nodes, other than imports, that contain one of `names` before `suffix`."""
        return {
            node
            for name in names
            if name + suffix in self._module.text
            for node in self._module.find_nodes_with_word(name)
            if node.may_contain(name + suffix)
            and name in self._get_used_words(node)
            and not node.is_import
        }

    def _add_users(self, nodes: set[OutlineNode], suffix: str = "") -> set[OutlineNode]:
        """Return `nodes`, and the nodes that use their names directly or indirectly."""
        nodes, pending = set(nodes), list(nodes)
        for node in pending:
            new_users = self._find_users(_get_names(node), suffix) - nodes
            nodes |= new_users
            pending += new_users
        return nodes

    def _locate_own_patches(self, node: OutlineNode) -> list[tuple[Patch, ast.expr]]:
        if node not in self._own_patches:
            has_patch = node in self._other_nodes or node in self._monkeypatch_nodes
            self._own_patches[node] = self._finder.find_patches(node) if has_patch else []
        return self._own_patches[node]

    def _get_own_patches(self, node: OutlineNode) -> set[Patch]:
        return {patch for patch, _ in self._locate_own_patches(node)}

    def _find_unsafe_parts(self, node: OutlineNode) -> tuple[set[Patch], Iterable[str]]:
        """Return the patches of `node`, and the names in it, except those that it nests safely."""
        if not node.is_function or node.facts.is_opaque:
            return self._get_own_patches(node), self._get_used_words(node)
        facts = node.facts
        items = _find_completed_items(facts)
        entered = Facts(*(item.context_expr for item in items)).parents
        patchers = tuple(
            f"{format_dotted_name(item.optional_vars)}."
            for item in items
            if item.optional_vars and get_callee_last_name(item.context_expr) == "context"
        )
        if "MonkeyPatch()" not in self._module.text:
            patchers += ("self.monkeypatch.",)
        has_higher_scope = node.fixture and not _may_enclose_tests(node)
        patches = {
            patch
            for patch, start in self._locate_own_patches(node)
            if start not in entered and not format_dotted_name(start).startswith(patchers)
            if not has_higher_scope or is_in_nested_scope(facts, start)
        }
        # A method of a patcher, such as `chdir`, is not the project's function of that name.
        names = {*facts.parameters, *facts.strings}
        names.update(name.id for name in facts.find_nodes(ast.Name) if name not in entered)
        names.update(
            attribute.attr
            for attribute in facts.find_nodes(ast.Attribute)
            if attribute not in entered and not format_dotted_name(attribute).startswith(patchers)
        )
        return patches, self._get_used_words(node) & names

    def _collect_patches(
        self,
        nodes: Iterable[OutlineNode],
        names: Iterable[str] = (),
        *,
        is_unsafe_only: bool = False,
    ) -> set[Patch]:
        """Return the patches of `nodes`, of the definitions of `names`, and of all they use.

        `is_unsafe_only` omits those that a used definition nests safely.
        """
        patches: set[Patch] = set()
        pending, seen = list(names), set[str]()
        for node in nodes:
            patches |= self._get_own_patches(node)
            pending += self._get_used_words(node)
        for name in pending:
            if name not in seen:
                seen.add(name)
                for named in self._imported.get(name, ()):
                    if not (is_unsafe_only and named.is_nested_safely):
                        patches.add(named.patch)
                for node in self._definitions.get(name, ()):
                    own_patches, words = (
                        self._find_unsafe_parts(node)
                        if is_unsafe_only
                        else (self._get_own_patches(node), self._get_used_words(node))
                    )
                    patches |= own_patches
                    pending += words
        return patches

    def _may_overlap(self, node: OutlineNode) -> bool:
        """Return whether a deferred patch that `node` starts may outlast an enclosing one."""
        called_names = set(map(get_callee_last_name, node.facts.calls))
        inner_patches = [
            *(patch for patch in self._get_own_patches(node) if patch.end is not PatchEnd.BLOCK),
            *(patch for patch in self._collect_patches([], called_names) if patch.may_outlast_call),
        ]
        if inner_patches and node.name in ("run", "__call__"):
            return True  # A cleanup that `TestCase.run` registers is lost if the test is skipped.
        enclosing = [node]
        if node.parent and _is_test(node):
            enclosing += [node.parent, *(m for m in node.parent.members if m.name in _SETUP_NAMES)]
        outer_patches = self._collect_patches(enclosing)
        conflicts = [
            (inner, outer)
            for inner in inner_patches
            for outer in outer_patches
            if _may_conflict(inner, outer)
        ]
        if conflicts and "monkeypatch" in node.facts.parameters:
            # A helper's block encloses the body of `node` only if the helper is its decorator.
            decorators = Facts(*(each for outer in enclosing for each in outer.facts.decorators))
            unsafe_patches = self._collect_patches(enclosing, is_unsafe_only=True)
            unsafe_patches |= self._collect_patches([], decorators.words)
            own_patches = self._locate_own_patches(node)
            direct = {p for p, start in own_patches if not is_in_nested_scope(node.facts, start)}
            conflicts = [
                pair for pair in conflicts if pair[0] not in direct or pair[1] in unsafe_patches
            ]
        return bool(conflicts) or any(
            _may_conflict(inner, outer)
            for inner in inner_patches
            for outer in self._iter_fixture_patches(node, inner)
        )

    def _iter_fixture_patches(self, node: OutlineNode, inner: Patch) -> Iterator[Patch]:
        """Yield the patches of fixtures whose target `inner`, which `node` starts, may name.

        `node` need not name such a fixture. Without a common target, nearly every test would match.
        """
        is_fixture = inner.end is PatchEnd.MONKEYPATCH and "monkeypatch" in node.facts.parameters
        for patch in (*self._fixture_patches, *(() if is_fixture else self._early_patches)):
            is_named = inner.target == ANY_TARGET and patch.target in node.facts.strings
            if patch.target != ANY_TARGET and (is_named or patch.target == inner.target):
                yield patch


def _may_conflict(inner: Patch, outer: Patch) -> bool:
    """Return whether undoing `inner` may reapply a value that it saved from `outer`."""
    if inner.origin == outer.origin or not outer.target:
        return False
    if inner.end is outer.end is PatchEnd.MONKEYPATCH:
        return False
    if DIRECTORY_TARGET in (inner.target, outer.target):
        return inner.target == outer.target
    return (
        inner.end is PatchEnd.SNAPSHOT_CLEANUP
        or inner.target == outer.target
        or ANY_TARGET in (inner.target, outer.target)
    )


def _get_search_word(patch: Patch) -> str:
    """Return a word that code must contain to name the target of `patch`, or "" if any will do."""
    return {ANY_TARGET: "", DIRECTORY_TARGET: "chdir"}.get(patch.target, patch.target)


def _is_test(node: OutlineNode) -> bool:
    return node.name.lower().startswith("test") and not node.fixture


def _get_names(node: OutlineNode) -> Iterable[str]:
    """Return the names by which other code can start the patches of `node`."""
    if node.parent and node.name in ("__init__", "__enter__"):
        return [node.parent.name]
    if _is_test(node) or node.name in _SETUP_NAMES or (node.is_class and node.is_decorated):
        return []
    if node.fixture:
        return [node.fixture.name]
    return node.bound_names.difference(imported.name for imported in node.imports)


def _find_used_words(node: OutlineNode) -> frozenset[str]:
    """Return the words by which `node` may use a definition.

    Comments and strings count only where a string may name a fixture.
    """
    end = node.body_start if node.members else node.end
    code = node.module.masked[node.start : end]
    if not node.name or _FIXTURE_REQUEST.search(code):
        code = node.module.text[node.start : end]
    return extract_words(code.replace("monkeypatch.chdir", "monkeypatch").replace("os.chdir", "os"))


def _find_completed_items(facts: Facts) -> list[ast.withitem]:
    """Return the items of the `with` blocks in `facts` that no `yield` leaves active."""
    yields = (*facts.find_nodes(ast.Yield), *facts.find_nodes(ast.YieldFrom))
    suspended = {outer for node in yields for outer in facts.iter_ancestors(node)}
    return [item for item in facts.find_nodes(ast.withitem) if facts.parents[item] not in suspended]


def _get_patch_start(node: OutlineNode) -> PatchStart:
    if node.name.startswith("pytest_"):  # A hook can add a fixture to any test.
        return PatchStart.IMPLICIT
    if not _may_enclose_tests(node):
        return PatchStart.USE
    is_requested = node.fixture and not node.fixture.may_be_autouse and not node.parent
    return PatchStart.REQUEST if is_requested else PatchStart.IMPLICIT


def _may_enclose_tests(node: OutlineNode) -> bool:
    """Return whether `node` may run after `monkeypatch` is set up, and before a test."""
    return (
        node.fixture.scope in (Scope.FUNCTION, None) if node.fixture else node.name in _SETUP_NAMES
    )
