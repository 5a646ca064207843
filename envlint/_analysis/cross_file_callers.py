"""Find the other files that may use the writers of a module, by import or as fixtures."""

import ast
import os
from collections.abc import Iterator

from envlint._analysis.summaries import Summaries, get_container
from envlint._interpreter import names
from envlint._interpreter import values as v
from envlint._interpreter.entry_points import DefinitionRef
from envlint._library_specs.scopes import Scope
from envlint._lifecycle.collection import is_test
from envlint._lifecycle.fixtures import evaluate_reference, get_fixture
from envlint._lifecycle.owners import IsolatedStep, Owner
from envlint._lifecycle.planning import LifecyclePlanner
from envlint._project.writer_callers import AUTOUSE, REEXPORTED, WriterCallerIndex
from envlint._syntax import operations as ir
from envlint._syntax.modules import Module, OutlineNode

_AUTOUSE_SAMPLE_SIZE = 10
"""An autouse fixture applies to every file, so a faulty one is tried with only this many."""

type User = tuple[Module, set[str]]
"""A module, and the names by which it may reach a writer in another module."""


class CrossFileCallers:
    """The import and fixture edges of the search, which remembers the names already followed."""

    def __init__(self, planner: LifecyclePlanner, summaries: Summaries) -> None:
        self._planner, self._execution, self._summaries = planner, planner.execution, summaries
        self._project = planner.project
        self._options = planner.context.settings.pytest
        self._exported: dict[Module, set[str]] = {}
        self.isolated_owners: dict[Owner, list[ir.Function]] = {}
        """The owner of each fixture and context manager, for use if no test runs its functions."""

    def reset_exports(self) -> None:
        """Start a new search, which follows every name again."""
        self._exported.clear()

    def reset_search(self) -> None:
        """Abandon a search. A unit that it found may have users that it has not traced."""
        self.isolated_owners.clear()

    def iter_users(self, module: Module, callers: WriterCallerIndex) -> Iterator[User]:
        """Yield the other modules that may use those of `callers` that are new to this search."""
        exported = self._exported.setdefault(module, set())
        shared_names: set[str] = set()
        autouse_names: set[str] = set()
        for node in module.outline_nodes:
            if node not in callers.outline_nodes:
                continue
            new_names = callers.get_exposed_names(node) - exported
            exported |= new_names
            if new_names and self._is_shared(node, callers):
                shared_names |= new_names | callers.get_member_names(node)
                if callers.is_autouse or (node.fixture and node.fixture.may_be_autouse):
                    autouse_names |= new_names
                yield from self._iter_fixture_users(node)
        if shared_names:
            yield from self._iter_importers(module, shared_names, autouse_names)
        for name in sorted(callers.incoming_names - exported) if callers.reexports_names else ():
            exported.add(name)
            yield from (
                (user, {name}) for user in self._project.iter_importers(module.path, {name})
            )
            if self._planner.is_plugin(module):
                yield from self._iter_plugin_users(module, name)

    def _iter_importers(
        self, module: Module, shared_names: set[str], autouse_names: set[str]
    ) -> Iterator[User]:
        """Yield the modules that import one of `shared_names` from `module`, or re-export them."""
        project = self._project
        for user in project.iter_importers(module.path, shared_names | {"*", "pytest_plugins"}):
            has_star_import = any(
                project.get_imported_module(user, imported) is module
                for imported in user.star_imports
            )
            markers = set()
            if has_star_import or module.path in project.get_declared_plugins(user):
                markers.add(REEXPORTED)
            if autouse_names and (has_star_import or _refers_to_any(user, autouse_names)):
                markers.add(AUTOUSE)
                if not project.layout.is_test_module(user.path):
                    yield from self._iter_plugin_users(user, None)
            if markers or any(map(user.may_contain, shared_names)):
                yield user, shared_names | markers

    def _is_shared(self, node: OutlineNode, callers: WriterCallerIndex) -> bool:
        """Return whether a use of the top-level `node` in another file can change a finding."""
        module = node.module
        is_test_module = self._project.layout.is_test_module(module.path)
        if node.is_import:
            return not is_test_module
        if not node.name:
            return not _is_library_alias(node, callers)
        if is_test(self._options, node) and is_test_module:
            return False
        reference = DefinitionRef(module.path, (node.name,))
        value = evaluate_reference(self._execution, reference)
        if isinstance(value, v.ClassValue):
            self._add_isolated_members(module, reference, value, callers)
            members = value.node.members
            has_helpers = any(
                member in callers.outline_nodes and not is_test(self._options, member)
                for member in members
            )
            has_tests = any(is_test(self._options, member) for member in members)
            runs_here = is_test_module and has_tests and self._planner.is_collected(value)
            return has_helpers or not runs_here
        self._add_isolated_owner(module, reference, value)
        if isinstance(value, v.ExternalRef):
            return False
        return not self._summaries.is_neutral(node, callers.names)

    def _add_isolated_members(
        self,
        module: Module,
        reference: DefinitionRef,
        cls: v.ClassValue,
        callers: WriterCallerIndex,
    ) -> None:
        """Add the fixtures and context managers of `cls`, and `cls` if it has `__enter__`."""
        for member in cls.node.members:
            is_helper = member in callers.outline_nodes and not is_test(self._options, member)
            if is_helper and member.is_function and member.is_decorated:
                method = reference.get_member(member.name)
                self._add_isolated_owner(
                    module, method, evaluate_reference(self._execution, method)
                )
        initializer, enter = (
            v.unwrap_function(names.find_class_member(self._execution, cls, name))
            for name in ("__init__", "__enter__")
        )
        owner = self._planner.build_owner(Scope.FUNCTION, [IsolatedStep(reference)], None)
        if enter and owner:
            self.isolated_owners[owner] = [method.node for method in (initializer, enter) if method]

    def _add_isolated_owner(
        self, module: Module, reference: DefinitionRef, value: v.Value | None
    ) -> None:
        """Add `value` to `isolated_owners`, if it is a fixture or a context manager."""
        definition = v.unwrap_function(value)
        while (
            isinstance(value, v.WrappedFunction) and value.kind is not v.WrapperKind.CONTEXTMANAGER
        ):
            value = value.function
        owner = None
        if isinstance(value, v.FixtureValue):
            name = value.name or reference.names[-1]
            owner = self._planner.plan_lifecycle(module, get_container(reference), None, name)
        elif isinstance(value, v.WrappedFunction):
            owner = self._planner.build_owner(Scope.FUNCTION, [IsolatedStep(reference)], None)
        if owner and definition:
            self.isolated_owners.setdefault(owner, []).append(definition.node)

    def _iter_fixture_users(self, node: OutlineNode) -> Iterator[User]:
        """Yield the modules that may request `node`, if it is a fixture of a plugin."""
        if node.name and self._planner.is_plugin(node.module):
            reference = DefinitionRef(node.module.path, (node.name,))
            if fixture := get_fixture(self._execution, reference):
                name = None if fixture.autouse else fixture.name or node.name
                yield from self._iter_plugin_users(node.module, name)

    def _iter_plugin_users(self, plugin: Module, name: str | None) -> Iterator[User]:
        """Yield the modules that contain the fixture `name` of `plugin`.

        For an autouse fixture `name` is None, and a sample of the test modules is yielded.
        """
        is_conftest = os.path.basename(plugin.path) == "conftest.py"
        directory = os.path.join(os.path.dirname(plugin.path), "") if is_conftest else ""
        candidates = self._project.files.find_containing(name or "")
        paths = [path for path in candidates if path.startswith(directory)]
        if name is None:
            paths = [*filter(self._project.layout.is_test_module, paths)][:_AUTOUSE_SAMPLE_SIZE]
        for path in paths:
            if path != plugin.path and (user := self._project.get_module(path)):
                yield user, {name or AUTOUSE}


def _is_library_alias(statement: OutlineNode, callers: WriterCallerIndex) -> bool:
    """Return whether `statement` only renames what its file does not define: `cd = os.chdir`.

    A write through such a name is on the line of its user, and is found when that file is checked.
    """
    match statement.facts.tree:
        case [ast.Assign([ast.Name()], ast.Name(name) | ast.Attribute(ast.Name(name)))]:
            return name not in callers.names
    return False


def _refers_to_any(module: Module, requested_names: set[str]) -> bool:
    nodes = (node for name in requested_names for node in module.find_nodes_with_word(name))
    return any(not requested_names.isdisjoint(node.referenced_names) for node in nodes)
