"""Find the transitive callers of the definitions that write a resource.

The search follows names backwards from the writes, so most of a file is never parsed.
"""

import ast
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property

from envlint._library_specs.lookup import get_last_name
from envlint._library_specs.spec_types import AccessKind
from envlint._project.project import Project
from envlint._project.write_names import ALIASABLE_NAMES, WRITING_GUARDS
from envlint._syntax.facts import Facts, format_dotted_name, get_callee_last_name, get_callee_name
from envlint._syntax.modules import Module, OutlineNode

_SEARCHES_BEFORE_INDEX = 100
AUTOUSE = "<autouse>"
"""A pseudo-name from another file: an autouse fixture among the callers applies to all tests."""
REEXPORTED = "<passed on>"
"""A pseudo-name from another file: this module re-exports the names, as `import *` does."""
type NeutralPredicate = Callable[[OutlineNode, Collection[str]], bool]


class WriterCallerIndex:
    """The outline nodes of one module that contain a write, or transitively refer to one.

    Take this module, with `set_mode` as the seed:

        def set_mode(): os.environ["MODE"] = "fast"
        def prepare(): set_mode()
        def test_fast(): prepare()
        def test_other(): pass

    `outline_nodes` gets the first three functions, and `names` gets their names. Matching is by
    name only, so the result may include nodes that never reach the write.
    """

    def __init__(
        self, module: Module, is_neutral: NeutralPredicate, is_setup: Callable[[str], bool]
    ) -> None:
        """The search stops at a node for which `is_neutral(node, self.names)` is true.

        A method name for which `is_setup` is true is not followed: the test runner calls it.
        """
        self.module, self._is_neutral, self._is_setup = module, is_neutral, is_setup
        self.outline_nodes: set[OutlineNode] = set()
        self.names: set[str] = set()
        self.incoming_names: set[str] = set()
        self._method_names: set[str] = set()
        """The subset of `names` that only methods have."""
        self._seeds: set[OutlineNode] = set()

    @property
    def is_autouse(self) -> bool:
        return AUTOUSE in self.names

    @property
    def reexports_names(self) -> bool:
        return REEXPORTED in self.names

    def extend(self, seeds: list[OutlineNode], incoming: set[str]) -> bool:
        """Add `seeds`, and the nodes that refer to them or to the names in `incoming`.

        `incoming` has the names of callers in other files. Return whether anything was added.
        """
        size = len(self.outline_nodes), len(self.names)
        self._seeds.update(seeds)
        incoming = incoming - self._find_own_methods(incoming)
        self.incoming_names |= incoming - {AUTOUSE, REEXPORTED}
        pending = [*seeds, *self._find_referrers(incoming)]
        for outline_node in pending:
            if outline_node not in self.outline_nodes and not self._is_neutral(
                outline_node, self.names
            ):
                self.outline_nodes.add(outline_node)
                if outline_node.parent:
                    pending.append(outline_node.parent)
                names = self.get_exposed_names(outline_node)
                if outline_node.parent and outline_node.is_function and not outline_node.fixture:
                    self._method_names |= {outline_node.name} - self.names
                if not outline_node.parent and outline_node.name in self._method_names:
                    self._method_names.remove(outline_node.name)
                    # Search again, since a function's name also matches without a receiver.
                    self.names.discard(outline_node.name)
                pending += self._find_referrers(names)
        return size != (len(self.outline_nodes), len(self.names))

    def _find_own_methods(self, incoming: set[str]) -> set[str]:
        """Return the names in `incoming` that refer to an unrelated method of this module.

        Return none if a class here derives from a caller, since a method may then override one.
        """
        methods = {
            name
            for name in incoming
            for outline_node in self.module.find_nodes_with_word(name)
            if outline_node.parent
            and outline_node.is_function
            and outline_node.name == name
            and not outline_node.is_decorated
        }
        if not methods:
            return methods
        users = (self.module.find_nodes_with_word(name) for name in self.incoming_names | incoming)
        classes = (
            outline_node
            for outline_nodes in users
            for outline_node in outline_nodes
            if outline_node.is_class
        )
        bases = {
            get_last_name(base) for outline_node in classes for base in outline_node.facts.bases
        }
        return methods if bases.isdisjoint(self.incoming_names | incoming) else set()

    def _find_referrers(self, names: Iterable[str]) -> list[OutlineNode]:
        """Add `names` to `self.names`, and return the nodes that refer to one of the new names."""
        new_names = sorted(set(names) - self.names)
        self.names.update(new_names)
        uses_index = len(self.names) > _SEARCHES_BEFORE_INDEX
        return [
            outline_node
            for name in new_names
            for outline_node in (
                self._index.get(name, ()) if uses_index else self.module.find_nodes_with_word(name)
            )
            if not outline_node.is_main_guard
            and (
                name == outline_node.name
                or name in outline_node.referenced_names
                or name in outline_node.facts.parameters
            )
            and not is_bare_own_class_reference(outline_node, name)
            and (name not in self._method_names or _may_resolve_to_method(outline_node, name))
        ]

    @cached_property
    def _index(self) -> dict[str, list[OutlineNode]]:
        index: dict[str, list[OutlineNode]] = {}
        for outline_node in self.module.iter_all_nodes():
            for word in outline_node.text_words:
                index.setdefault(word, []).append(outline_node)
        return index

    def get_exposed_names(self, outline_node: OutlineNode) -> set[str]:
        """Return the names through which other code can reach the write in `outline_node`."""
        imports = [] if outline_node.name else outline_node.imports
        relevant_names = self.names | ALIASABLE_NAMES if outline_node.is_import else ALIASABLE_NAMES
        renamed = {
            imported.name
            for imported in imports
            if imported.name != get_last_name(imported.origin)
            and (outline_node in self._seeds or get_last_name(imported.origin) in relevant_names)
        }
        if outline_node.is_import:
            origin_parts = (name for imported in imports for name in imported.origin.split("."))
            return renamed | self.incoming_names.intersection(
                [*outline_node.bound_names, *origin_parts]
            )
        aliases = self._find_aliases(outline_node)
        if not outline_node.name:
            if self._has_only_direct_accesses(outline_node):
                return aliases
            unrelated_imports = (
                {imported.name for imported in imports} - self.incoming_names - ALIASABLE_NAMES
            )
            return aliases | renamed | (outline_node.bound_names - unrelated_imports - {"os"})
        is_special = outline_node.name.startswith("__") and outline_node.name.endswith("__")
        if is_special or (outline_node.parent and self._is_setup(outline_node.name)):
            return aliases
        return aliases | {
            outline_node.name,
            outline_node.mangled_name,
            outline_node.fixture.name if outline_node.fixture else outline_node.name,
        }

    def _has_only_direct_accesses(self, statement: OutlineNode) -> bool:
        """Return whether no variable that `statement` binds, as in a `for` loop, can write."""
        facts = statement.facts
        if facts.imports or any((facts.definitions, facts.find_nodes(ast.Lambda))):
            return False
        return (
            bool(statement.accesses)
            and all(access.action is not AccessKind.ESCAPE for access in statement.accesses)
            and facts.words.isdisjoint((*self.names, *WRITING_GUARDS, "MonkeyPatch"))
        )

    def _find_aliases(self, outline_node: OutlineNode) -> set[str]:
        """Return the attributes and globals that `outline_node` binds to a resource or caller."""
        facts = outline_node.facts
        nested_names = {definition.name for definition in facts.definitions}
        aliases = set()
        for target, value in facts.assignments:
            value_name = get_last_name(format_dotted_name(value))
            is_stored = (
                isinstance(target, ast.Attribute)
                or format_dotted_name(target) in facts.global_names
            )
            is_writer = (
                value_name in ALIASABLE_NAMES
                or value_name in self.names
                or value_name in nested_names
            )
            if is_writer and (is_stored or not outline_node.name):
                aliases.add(get_last_name(format_dotted_name(target)))
        return set(
            filter(str.isidentifier, aliases if outline_node.name else aliases - ALIASABLE_NAMES)
        )

    def get_member_names(self, outline_node: OutlineNode) -> set[str]:
        """Return the exposed names of the callers among the members of the class `outline_node`."""
        members = (member for member in outline_node.members if member in self.outline_nodes)
        inherited = self.incoming_names if outline_node.members else set()
        return inherited | {name for member in members for name in self.get_exposed_names(member)}

    def is_referenced_in_body(self, outline_node: OutlineNode) -> bool:
        """Return whether `outline_node` reaches a write other than by requesting a fixture."""
        if outline_node in self._seeds or outline_node.is_nested:
            return True
        if outline_node.module is self.module and outline_node not in self.outline_nodes:
            return False
        return not (
            self.names.isdisjoint(outline_node.text_words)
            or self.names.isdisjoint(outline_node.referenced_names)
        )

    def is_referenced_in_decorators(self, outline_node: OutlineNode) -> bool:
        """Return whether a decorator of `outline_node` contains the name of a caller."""
        if not outline_node.is_decorated:
            return False
        decorators = Facts(*outline_node.facts.decorators)
        return not self.names.isdisjoint(decorators.words | decorators.strings)


def is_bare_own_class_reference(outline_node: OutlineNode, name: str) -> bool:
    """Return whether `name` is the method's own class, and the method does not instantiate it.

    `super(Tests, self)` is such a reference. It runs no code of `Tests`.
    """
    cls = outline_node.parent
    if cls is None or cls.name != name or not outline_node.is_function:
        return False
    return not any(get_callee_name(call) == name for call in outline_node.facts.calls)


def _may_resolve_to_method(outline_node: OutlineNode, name: str) -> bool:
    """Return whether `x.name` in `outline_node` may resolve to the writing method `name`.

    False if the node constructs `x` itself: if that class is a caller, the node is found by the
    name of the class.
    """
    facts = outline_node.facts
    if outline_node.name == name:
        return bool(outline_node.parent and outline_node.parent.facts.bases)
    if not outline_node.is_function or name in facts.strings or name in facts.names:
        return True

    def is_constructed_locally(node: ast.expr) -> bool:
        values = [
            value
            for target, value in facts.assignments
            if format_dotted_name(target) == format_dotted_name(node)
        ]
        calls = values if isinstance(node, ast.Name) and values else [node]
        return all(
            isinstance(call, ast.Call) and get_callee_name(call)[0].isupper() for call in calls
        )

    uses = (node for node in facts.find_nodes(ast.Attribute) if node.attr == name)
    return not all(is_constructed_locally(node.value) for node in uses)


class ProjectWriterCallers:
    """The `WriterCallerIndex` of each module that has been searched."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self.by_module: dict[Module, WriterCallerIndex] = {}

    def _get_nodes(self, module: Module) -> set[OutlineNode]:
        return self.by_module[module].outline_nodes if module in self.by_module else set()

    def is_caller(self, outline_node: OutlineNode) -> bool:
        while outline_node.is_nested and outline_node.parent:
            outline_node = outline_node.parent
        return outline_node in self._get_nodes(outline_node.module)

    def iter_named_callers(self, names: Collection[str]) -> Iterator[OutlineNode]:
        """Yield the callers, in any module, that are defined with one of `names`."""
        for callers in self.by_module.values():
            for name in sorted(callers.names.intersection(names)):
                nodes = callers.module.find_nodes_with_word(name)
                yield from (
                    node for node in nodes if node.name == name and node in callers.outline_nodes
                )

    def has_only_named_callers(self, outline_node: OutlineNode) -> bool:
        """Return whether each caller that `outline_node` refers to is a definition."""
        callers = self.by_module.get(outline_node.module)
        names = callers.names & outline_node.referenced_names if callers else set()
        return names <= {node.name for node in self.iter_named_callers(names)}

    def may_write_on_import(self, module: Module) -> bool:
        """Return whether importing `module` may execute a write or a caller of one."""
        return any(
            self.is_called_in_decorators(outline_node)
            or not (outline_node.is_function or outline_node.is_import or outline_node.members)
            for outline_node in [*self._project.get_writing_nodes(module), *self._get_nodes(module)]
        )

    def is_called_in_decorators(self, outline_node: OutlineNode) -> bool:
        """Return whether a decorator argument of `outline_node` calls a writer, at import time."""
        if (
            not outline_node.is_function
            or not outline_node.is_decorated
            or not self.is_caller(outline_node)
        ):
            return False
        decorators = outline_node.facts.decorators
        calls = (call for call in Facts(*decorators).calls if call not in decorators)
        return not self.by_module[outline_node.module].names.isdisjoint(
            map(get_callee_last_name, calls)
        )
