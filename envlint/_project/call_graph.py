"""Decide, from syntactic facts, whether a definition or its callees may access a resource.

The interpreter enters only the definitions that may. It treats the others as unknown code.
"""

import ast
from collections.abc import Collection, Hashable, Iterable, Iterator

from envlint._library_specs.lookup import FIXTURES, PRIMITIVES, get_last_name
from envlint._library_specs.spec_types import AccessKind
from envlint._library_specs.specs import ENVIRON_ATTRIBUTES
from envlint._project.changes import renames_resource
from envlint._project.project import Project
from envlint._project.resolution import NameResolver, ResolvedNode
from envlint._project.write_names import WRITING_GUARDS
from envlint._syntax.accesses import WRITING_METHODS, Access, find_accesses
from envlint._syntax.facts import (
    Facts,
    format_dotted_name,
    get_callee_last_name,
    get_string_constant,
)
from envlint._syntax.modules import Module, OutlineNode

_MAX_SAVER_STATEMENTS = 6
_MAX_WRITER_STATEMENTS = 50
_MAX_WRITER_METHODS = 15
_GUARD_EXIT_METHODS = (
    "__exit__",
    "__aexit__",
    "tearDown",
    "tearDownClass",
    "teardown_method",
    "disable",
)
_RESTORE_WORDS = ("close", "stop", "restore", "cleanup", "reset", "undo", "leave", "teardown")
_CLEANUP_METHODS = ("addCleanup", "addClassCleanup", "addfinalizer", "callback", "enterContext")
DEFERRING_NAMES = frozenset(
    [*FIXTURES.specs, *_CLEANUP_METHODS, "enter_context", "useFixture", "undo", "stopall"]
)
_AMBIGUOUS = {
    *ENVIRON_ATTRIBUTES,
    *(name for name, row in PRIMITIVES.by_last_name.items() if ".Path." in row.name),
}
"""Names such as `environ` and `cwd` that count only where the facts have an `Access`."""
_READS = (AccessKind.READ, AccessKind.BULK_READ)
_ABSOLUTE_PATH_FUNCTIONS = ("resolve", "absolute", "abspath", "realpath")


class CallGraph:
    """Reachability of resource accesses over the names that definitions refer to.

    Any access in test code counts. In code under test, only one that may save or restore does.
    """

    def __init__(self, project: Project) -> None:
        self.project, self.resolver = project, NameResolver(project)
        self._known = project.layout.known
        self._resource_names = self._known.state_names - _AMBIGUOUS
        self._write_names = (self._known.write_names | self._known.guard_names) - _AMBIGUOUS
        self._transitive_access: dict[tuple[OutlineNode, bool], bool] = {}
        self._transitive_write: dict[OutlineNode, bool] = {}
        self._part_write: dict[Facts, bool] = {}
        self._access_free: dict[Module, bool] = {}
        self._callees_by_chain: dict[Hashable, dict[str, list[OutlineNode | str]]] = {}
        self._direct_access: dict[OutlineNode, bool] = {}
        self._decorator_access: dict[OutlineNode, bool] = {}
        self._method_access: dict[tuple[OutlineNode, tuple[int, ...]], tuple[bool, set[str]]] = {}

    def may_access_resource(self, start: OutlineNode, *, follows_all_calls: bool = False) -> bool:
        """Return whether `start`, or a definition that it transitively names, may access a
        resource.

        `follows_all_calls` is for code that is used as a guard. It also searches modules of the
        code under test whose text shows no access.
        """
        if (start, follows_all_calls) in self._transitive_access:
            return self._transitive_access[start, follows_all_calls]
        seen, pending = {start}, [start]
        for outline_node in pending:
            cached = self._transitive_access.get((outline_node, follows_all_calls))
            if cached is False:
                continue
            callees = (
                None if cached else self._get_relevant_callees(outline_node, follows_all_calls)
            )
            if callees is None:
                return self._transitive_access.setdefault((start, follows_all_calls), True)
            pending += (used for used in callees if used not in seen)
            seen.update(callees)
        self._transitive_access.update(
            ((outline_node, follows_all_calls), False) for outline_node in seen
        )
        return False

    def _get_relevant_callees(
        self, outline_node: OutlineNode, follows_all_calls: bool
    ) -> list[OutlineNode] | None:
        """Return `_find_relevant_callees`, from an earlier check if that saw the same files.

        The shared result has only locations, so that it keeps no module in memory.
        """
        project, path = self.project, outline_node.module.path
        if outline_node.is_nested or not project.is_shared(outline_node.module):
            return self._find_relevant_callees(outline_node, follows_all_calls)

        def find_locations() -> list[tuple[str, int]] | None:
            # The caches of this graph would hide the queries on which the result depends.
            callees = CallGraph(project)._find_relevant_callees(outline_node, follows_all_calls)
            return None if callees is None else [(used.module.path, used.start) for used in callees]

        key = ("callees", project.layout, path, outline_node.start, follows_all_calls)
        if (locations := project.files.memoize(key, find_locations)) is None:
            return None
        return [
            used
            for used_path, offset in locations
            if (module := project.get_module(used_path))
            for used in module.find_nodes_at([offset])
        ]

    def _find_relevant_callees(
        self, outline_node: OutlineNode, follows_all_calls: bool
    ) -> list[OutlineNode] | None:
        """Return the callees to search for an access, or None if `outline_node` may make one."""
        if self.is_large_code_under_test(outline_node):
            return []
        if self._has_direct_access(outline_node):
            return None
        callees: dict[OutlineNode, None] = {}
        for used in self._iter_callees(outline_node, follows_all_calls):
            if isinstance(used, str):
                if self._is_resource_function(outline_node, used, follows_all_calls):
                    return None
            elif follows_all_calls or not self._is_read_only_callee(outline_node, used):
                callees[used] = None
        return list(callees)

    def may_outlast_test(self, start: OutlineNode) -> bool:
        """Return whether `start` may do more than read a resource or patch it for one block."""
        return any(map(self._may_leave_change, self._iter_accessing_nodes(start, WRITING_GUARDS)))

    def may_reach_write(self, start: OutlineNode) -> bool:
        """Return whether `start`, or a definition that it transitively names, may write."""
        if start not in self._transitive_write:
            self._transitive_write[start] = self.may_access_resource(start) and any(
                self.may_write(node) or self._may_leave_change(node)
                for node in self._iter_accessing_nodes(start, ())
            )
        return self._transitive_write[start]

    def may_part_reach_write(self, outline_node: OutlineNode, part: Facts) -> bool:
        """Return whether `part` of `outline_node` may write or patch, itself or by a callee."""
        if part not in self._part_write:
            self._part_write[part] = (
                not self._write_names.isdisjoint(part.words)
                or any(access.action not in _READS for access in find_accesses(part))
                or any(
                    self._is_write_function(used)
                    if isinstance(used, str)
                    else self.may_reach_write(used)
                    for used in self._resolve_chains(outline_node, part.attribute_chains)
                )
            )
        return self._part_write[part]

    def _iter_accessing_nodes(
        self, start: OutlineNode, skipped_names: Collection[str]
    ) -> Iterator[OutlineNode]:
        """Yield `start`, the transitive callees that may access a resource, and their members."""
        seen, pending = {start}, [start]
        for outline_node in pending:
            yield from outline_node.iter_with_members()
            for used in self._iter_callees(outline_node, follows_all_calls=False):
                if isinstance(used, str) or used in seen or used.name in skipped_names:
                    continue
                seen.add(used)
                if self.may_access_resource(used):
                    pending.append(used)

    def _may_leave_change(self, outline_node: OutlineNode) -> bool:
        may_defer = self.is_code_under_test(outline_node) or not DEFERRING_NAMES.isdisjoint(
            outline_node.text_words
        )
        if may_defer and self.may_write(outline_node):
            return True
        return not self.is_code_under_test(
            outline_node
        ) and outline_node in self.project.get_writing_nodes(outline_node.module)

    def iter_accessing_test_code(self, outline_node: OutlineNode) -> Iterator[OutlineNode]:
        """Yield the definitions in test code that `outline_node` names and that may access a
        resource.
        """
        for used in self._iter_callees(outline_node, follows_all_calls=False):
            if isinstance(used, str) or not used.name or self.is_code_under_test(used):
                continue
            if self.may_access_resource(used):
                yield used

    def analyze_method(
        self, start: OutlineNode, classes: list[list[OutlineNode]]
    ) -> tuple[bool, set[str]]:
        """Return whether the method `start` may access a resource, and the attributes it uses.

        `self.name` is followed into `classes`, which has the members of each class in the
        hierarchy.
        """
        key = (start, tuple(map(id, classes)))
        if key not in self._method_access:
            attributes: set[str] = set()
            pending = [start]
            for outline_node in pending:
                own_attributes = {
                    name
                    for part in outline_node.iter_with_members()
                    for name in _iter_own_attributes(part)
                }
                for name in sorted(own_attributes - attributes):
                    for members in classes:
                        pending += self.project.find_binders(members, name)
                attributes |= own_attributes
            self._method_access[key] = any(map(self.may_access_resource, pending)), attributes
        return self._method_access[key]

    def may_decorators_access_resource(self, outline_node: OutlineNode) -> bool:
        """Return whether the decorators of `outline_node`, or what they name, may access a
        resource.
        """
        if outline_node not in self._decorator_access:
            facts = Facts(*outline_node.facts.find_decorators(outline_node.name))
            self._decorator_access[outline_node] = self.may_part_access_resource(
                outline_node, facts
            )
        return self._decorator_access[outline_node]

    def may_part_access_resource(self, outline_node: OutlineNode, part: Facts) -> bool:
        """Return whether `part` of `outline_node` may transitively access a resource."""
        return not part.words.isdisjoint(self._known.state_names) or any(
            self._is_resource_function(outline_node, used, follows_all_calls=False)
            if isinstance(used, str)
            else self.may_access_resource(used)
            for used in self._resolve_chains(outline_node, part.attribute_chains)
        )

    def is_code_under_test(self, outline_node: OutlineNode) -> bool:
        return not self.project.may_be_test_code(outline_node.module.path)

    def is_large_code_under_test(self, outline_node: OutlineNode) -> bool:
        """Return whether `outline_node` is code under test that is too large to be a mere writer.

        A definition that has the structure of a guard is exempt from the size limits.
        """
        if not self.is_code_under_test(outline_node):
            return False
        if outline_node.members:
            methods = [member for member in outline_node.members if member.is_function]
            is_large = len(methods) > _MAX_WRITER_METHODS or any(
                method.name == "__init__" and self.is_large_code_under_test(method)
                for method in methods
            )
            return is_large and not any(map(self._is_guard_exit, methods))
        facts = outline_node.facts
        if facts.statement_count <= _MAX_WRITER_STATEMENTS or (
            facts.decorators and facts.find_nodes(ast.Yield)
        ):
            return False
        may_guard = _has_guard_shape(facts) or _saves_or_clears_environ(outline_node)
        return not (may_guard and self._has_direct_access(outline_node))

    def _is_guard_exit(self, method: OutlineNode) -> bool:
        """Return whether `method` ends a guard, as `__exit__` or a writing `stop` does."""
        has_restore_word = not set(method.name.split("_")).isdisjoint(_RESTORE_WORDS)
        return method.name in _GUARD_EXIT_METHODS or (has_restore_word and self.may_write(method))

    def is_relevant_only_as_guard(self, outline_node: OutlineNode) -> bool:
        """Return whether `outline_node` is code under test that is longer than a simple getter.

        The reads of such code are ignored. It is entered only if it may save or restore a resource.
        """
        if not self.is_code_under_test(outline_node):
            return False
        size = 0
        for part in outline_node.iter_with_members():
            size += part.facts.statement_count
            if size > _MAX_SAVER_STATEMENTS:
                return True
        return False

    def is_irrelevant_code_under_test(self, module: Module, name: str) -> bool:
        """Return whether `module` defines `name`, and is code under test without accesses."""
        if self.project.may_be_test_code(module.path) or not module.may_contain(name):
            return False
        binders = self.project.find_possible_binders(module.outline_nodes, name)
        is_defined = any(outline_node.name for outline_node in binders)
        return is_defined and self._is_access_free_code_under_test(module)

    def _is_access_free_code_under_test(self, module: Module) -> bool:
        if module not in self._access_free:
            self._access_free[module] = not (
                self.project.may_be_test_code(module.path)
                or module.memoize(("state", self._known), lambda: self._mentions_resource(module))
            )
        return self._access_free[module]

    def _mentions_resource(self, module: Module) -> bool:
        words = self._resource_names - {"undo"}
        outline_nodes = module.find_nodes_with_words(words | _AMBIGUOUS)
        return any(
            outline_node.accesses or not words.isdisjoint(outline_node.referenced_names)
            for outline_node in outline_nodes
        )

    def _has_direct_access(self, outline_node: OutlineNode) -> bool:
        if outline_node not in self._direct_access:
            must_be_guard = self.is_relevant_only_as_guard(outline_node)
            self._direct_access[outline_node] = any(
                self._may_guard(part) if must_be_guard else self._may_access_directly(part)
                for part in outline_node.iter_with_members()
            )
        return self._direct_access[outline_node]

    def _may_access_directly(self, outline_node: OutlineNode) -> bool:
        facts = outline_node.facts
        if facts.is_opaque:
            return not outline_node.text_words.isdisjoint(
                (*self._resource_names, *ENVIRON_ATTRIBUTES)
            )
        if not self._resource_names.isdisjoint(facts.words) or _reads_directory_implicitly(facts):
            return True
        return renames_resource(facts, self._known) or any(
            self._is_process_environment(outline_node, access) for access in outline_node.accesses
        )

    def _may_guard(self, outline_node: OutlineNode) -> bool:
        """Return whether `outline_node` may write a resource, or return a copy of it."""
        return (
            self.may_write(outline_node)
            or (outline_node.may_contain("environ") and _saves_or_clears_environ(outline_node))
            or (outline_node.may_contain("cwd()") and _returns_working_directory(outline_node))
        )

    def may_write(self, outline_node: OutlineNode) -> bool:
        """Return whether `outline_node`, without its callees, contains a write or a patch."""
        if self._write_names.isdisjoint(outline_node.text_words) and _AMBIGUOUS.isdisjoint(
            outline_node.text_words
        ):
            return False
        facts = outline_node.facts
        if not self._write_names.isdisjoint(facts.words):
            return True
        return any(
            (access.is_write or _is_patched(facts, access))
            and self._is_process_environment(outline_node, access)
            for access in outline_node.accesses
        )

    def _is_process_environment(self, outline_node: OutlineNode, access: Access) -> bool:
        """Return whether `access` may be to the process's state, not a web request's `environ`."""
        name = format_dotted_name(access.accessor)
        owner, _, attribute = name.rpartition(".")
        if attribute not in ENVIRON_ATTRIBUTES or owner.endswith(("os", "()", "[]")):
            return True
        for resolution in self.resolver.iter_resolutions(
            outline_node, name, self.is_irrelevant_code_under_test
        ):
            if isinstance(resolution, str) or not resolution.outline_node.name:
                return True
        return "os" in outline_node.facts.attribute_chains

    def _is_resource_function(
        self, user: OutlineNode, library_name: str, follows_all_calls: bool
    ) -> bool:
        """Return whether `library_name`, which `user` may import under an alias, accesses a
        resource.
        """
        name = get_last_name(library_name)
        if not follows_all_calls and self.is_relevant_only_as_guard(user):
            return name in self._write_names
        return name in self._resource_names or not set(ENVIRON_ATTRIBUTES).isdisjoint(
            library_name.split(".")
        )

    def _is_write_function(self, library_name: str) -> bool:
        """Return whether `library_name`, perhaps imported under an alias, can write a resource."""
        name = get_last_name(library_name)
        if name in WRITING_METHODS or name in ENVIRON_ATTRIBUTES:
            return not set(ENVIRON_ATTRIBUTES).isdisjoint(library_name.split("."))
        return name in self._write_names

    def _is_read_only_callee(self, user: OutlineNode, used: OutlineNode) -> bool:
        """Return whether `used` only reads, and its caller `user` is relevant only as a guard."""
        if not self.is_relevant_only_as_guard(user) or self.is_relevant_only_as_guard(used):
            return False
        return not any(map(self._may_guard, used.iter_with_members()))

    def _iter_callees(
        self, outline_node: OutlineNode, follows_all_calls: bool
    ) -> Iterator[OutlineNode | str]:
        """Yield the definitions and the library names that `outline_node` refers to."""
        if not self.is_code_under_test(outline_node):
            for part in outline_node.iter_with_members():
                yield from self._resolve_chains(
                    part, part.facts.attribute_chains, pruned=not follows_all_calls
                )
            return
        # In code under test, following imports from every file would read the whole project.
        may_follow_imports = self._is_access_free_code_under_test(outline_node.module)
        for part in outline_node.iter_with_members():
            yield from self._resolve_chains(
                part, part.facts.attribute_chains, is_file_local=not may_follow_imports
            )
            if follows_all_calls:
                yield from self._resolve_chains(part, _find_possible_guards(part), pruned=False)

    def _resolve_chains(
        self,
        outline_node: OutlineNode,
        chains: Iterable[str],
        *,
        pruned: bool = True,
        is_file_local: bool = False,
    ) -> Iterator[OutlineNode | str]:
        def should_prune(module: Module, name: str) -> bool:
            return is_file_local or (pruned and self.is_irrelevant_code_under_test(module, name))

        scope = outline_node if outline_node.facts.imports else outline_node.module
        callees = self._callees_by_chain.setdefault((scope, pruned, is_file_local), {})
        for chain in sorted(chains):
            if chain not in callees:
                callees[chain] = [
                    resolution.outline_node if isinstance(resolution, ResolvedNode) else resolution
                    for resolution in self.resolver.iter_resolutions(
                        outline_node, chain, should_prune
                    )
                ]
            yield from callees[chain]


def _iter_own_attributes(outline_node: OutlineNode) -> Iterator[str]:
    """Yield the attribute names that `outline_node` may access on its own instance or class."""
    for node in outline_node.facts.find_nodes(ast.Attribute):
        owner = get_last_name(format_dotted_name(node.value))
        if owner in ("self", "cls", "__class__") or owner.endswith("()") or owner[0].isupper():
            yield node.attr


def _is_patched(facts: Facts, access: Access) -> bool:
    """Return whether the object of `access` is an argument of a `patch` call."""
    parent = facts.parents[access.accessor]
    parent = facts.parents[parent] if isinstance(parent, ast.keyword) else parent
    is_argument = access.action is AccessKind.ESCAPE and isinstance(parent, ast.Call)
    return is_argument and "patch" in format_dotted_name(parent).removesuffix("()").split(".")


def _has_guard_shape(facts: Facts) -> bool:
    """Return whether `facts` can defer code: it has `finally`, `yield`, a cleanup or a patch."""
    if facts.has_finally or facts.find_nodes(ast.Yield):
        return True
    return not facts.words.isdisjoint((*_CLEANUP_METHODS, *WRITING_GUARDS, "patch"))


def _saves_or_clears_environ(outline_node: OutlineNode) -> bool:
    """Return whether `outline_node` returns a copy of `os.environ` or clears it, as guards do."""
    for access in outline_node.accesses:
        ancestors = list(outline_node.facts.iter_ancestors(access.accessor))[:3]
        is_saved = access.action is AccessKind.BULK_READ and ast.Return in map(type, ancestors)
        is_cleared = access.action is AccessKind.DELETE and access.key is None
        if (is_saved or is_cleared) and format_dotted_name(access.accessor) == "os.environ":
            return True
    return False


def _returns_working_directory(outline_node: OutlineNode) -> bool:
    """Return whether `outline_node` has no parameters and may return `os.getcwd()`."""
    facts = outline_node.facts
    if not outline_node.is_function or facts.parameters:
        return False
    returned = {format_dotted_name(node.value) for node in facts.find_nodes(ast.Return)}
    returned.update(
        [
            format_dotted_name(value)
            for target, value in facts.assignments
            if format_dotted_name(target) in returned
        ]
    )
    return any(get_last_name(name) in ("getcwd()", "cwd()") for name in returned)


def _find_possible_guards(outline_node: OutlineNode) -> set[str]:
    """Return the names that `outline_node` enters, inherits, returns or is decorated with."""
    facts = outline_node.facts
    if (
        outline_node.parent
        and outline_node.is_function
        and not _is_protocol_method(outline_node.name)
    ):
        return set()
    nodes = [item.context_expr for item in facts.find_nodes(ast.withitem)] + facts.decorators
    nodes += [node.value for node in facts.find_nodes(ast.Return) if node.value]
    nodes += [
        argument
        for call in facts.find_calls("enter_context", *_CLEANUP_METHODS)
        for argument in call.args
    ]
    has_exit_code = (
        facts.has_finally or facts.find_nodes(ast.Yield) or outline_node.name in _GUARD_EXIT_METHODS
    )
    names = {format_dotted_name(node) for node in (nodes + facts.calls if has_exit_code else nodes)}
    assigned = (value for target, value in facts.assignments if format_dotted_name(target) in names)
    names |= {format_dotted_name(value) for value in assigned}
    return names | set(facts.bases) if outline_node.name else set(facts.attribute_chains)


def _is_protocol_method(method: str) -> bool:
    return method.startswith("__") or method in _GUARD_EXIT_METHODS


def _reads_directory_implicitly(facts: Facts) -> bool:
    """Return whether `facts` reads the working directory without `getcwd`.

    The forms are `os.curdir`, `Path().resolve()`, `abspath(".")` and `with path.Path(name):`.
    """
    if "curdir" in facts.words:
        return True
    for call in facts.find_calls(*_ABSOLUTE_PATH_FUNCTIONS):
        path_call = (
            call.func.value if isinstance(call.func, ast.Attribute) and not call.args else call
        )
        if isinstance(path_call, ast.Call) and all(
            get_string_constant(path) in ("", ".") for path in path_call.args
        ):
            return True
    return any(
        get_callee_last_name(item.context_expr) == "Path" for item in facts.find_nodes(ast.withitem)
    )
