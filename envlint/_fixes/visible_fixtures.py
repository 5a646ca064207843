"""Look up the project's fixtures that a file can use, also those that the analysis skipped."""

import ast
from functools import cached_property

from envlint._library_specs.scopes import Scope
from envlint._project.project import Project
from envlint._project.resolution import NameResolver
from envlint._syntax.facts import Facts, format_dotted_name
from envlint._syntax.fixture_facts import FixtureDeclaration
from envlint._syntax.modules import Module, OutlineNode


def has_setup(fixture: OutlineNode) -> bool:
    """Return whether `fixture` makes a call before it yields or returns."""
    facts = fixture.facts
    exits: list[ast.Yield | ast.Return] = facts.find_nodes(ast.Yield, ast.Return)
    end = min((node.lineno for node in exits), default=0)
    return any(call.lineno <= end for call in facts.calls if call not in facts.decorators)


def has_teardown(fixture: OutlineNode) -> bool:
    facts = fixture.facts
    return bool(facts.find_nodes(ast.Yield, ast.YieldFrom)) or "addfinalizer" in facts.attributes


def may_run_per_test(node: OutlineNode) -> bool:
    """Return whether `node` is a fixture whose scope is, or may be, `function`."""
    return node.fixture is not None and node.fixture.scope in (Scope.FUNCTION, None)


def _is_passthrough(fixture: OutlineNode, name: str) -> bool:
    """Return whether `fixture` requests the fixture `name`, and returns or yields it unchanged."""
    facts = fixture.facts
    results = (getattr(node, "value", None) for node in facts.find_nodes(ast.Return, ast.Yield))
    is_assigned = any(format_dotted_name(target) == name for target, _ in facts.assignments)
    is_returned = set(map(format_dotted_name, results)) == {name}
    return name in facts.parameters and not is_assigned and is_returned


class VisibleFixtures:
    """The fixtures of `module`, its conftests and its plugins."""

    def __init__(self, module: Module, project: Project) -> None:
        self.module, self._project, self._resolver = module, project, NameResolver(project)

    @cached_property
    def declarations(self) -> dict[OutlineNode, FixtureDeclaration]:
        own, project = self.module, self._project
        modules = [own, *project.get_conftests(own.path), *project.get_plugins(own)]
        nodes = (node for module in modules for node in module.find_nodes_containing("ixture"))
        return {node: node.fixture for node in nodes if node.fixture}

    def find_by_name(self, name: str) -> list[OutlineNode]:
        """Return every fixture that `name` may refer to in the module, also an imported one."""
        fixtures = [node for node, declared in self.declarations.items() if declared.name == name]
        for binder in self._project.find_binders(self.module.outline_nodes, name):
            fixtures += self._resolver.find_definitions(binder, name)
        return [node for node in dict.fromkeys(fixtures) if node.fixture]

    def is_overridden(self, name: str) -> bool:
        """Return whether the project replaces the value of pytest's own fixture `name`."""
        return not all(_is_passthrough(fixture, name) for fixture in self.find_by_name(name))

    def find_requested(self, requester: OutlineNode) -> list[OutlineNode]:
        """Return the fixtures that `requester` requests as parameters, directly or transitively."""
        fixtures = [requester]
        for fixture in fixtures:
            for name in fixture.facts.parameters:
                fixtures += [other for other in self.find_by_name(name) if other not in fixtures]
        return fixtures[1:]

    def find_automatic(self, requester: OutlineNode) -> list[OutlineNode]:
        """Return the autouse and `usefixtures` fixtures of `requester`, with their dependencies."""
        classes = self._resolver.find_class_hierarchy(requester.parent) if requester.parent else []
        marks = [Facts(*node.facts.decorators) for node in [requester, *classes]]
        for binder in self._project.find_binders(self.module.outline_nodes, "pytestmark"):
            marks.append(binder.facts)
        names = Facts(*(call for mark in marks for call in mark.find_calls("usefixtures"))).strings
        fixtures = [fixture for name in sorted(names) for fixture in self.find_by_name(name)]
        for fixture, declared in self.declarations.items():
            if declared.may_be_autouse and fixture.parent in (None, *classes):
                fixtures.append(fixture)
        return [used for fixture in fixtures for used in (fixture, *self.find_requested(fixture))]
