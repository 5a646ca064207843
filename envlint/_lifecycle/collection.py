"""Decide which definitions pytest and unittest collect as tests."""

import ast

from envlint._interpreter import names
from envlint._interpreter import values as v
from envlint._interpreter.entry_points import DefinitionRef, is_lifecycle_name
from envlint._lifecycle.fixtures import evaluate_reference, get_fixture
from envlint._lifecycle.owners import Owner
from envlint._lifecycle.planning import CollectedTest, LifecyclePlanner
from envlint._project.test_paths import matches_name
from envlint._settings.model import PytestOptions
from envlint._syntax import operations as ir
from envlint._syntax.facts import format_dotted_name
from envlint._syntax.lowering import get_lowered_statements
from envlint._syntax.modules import Module, OutlineNode


def is_test_name(options: PytestOptions, name: str) -> bool:
    """Return whether a method called `name` is a test for pytest or for unittest."""
    is_helper = is_lifecycle_name(name) or name.startswith("_")
    is_configured = matches_name(name, options.python_functions) and not is_helper
    return name.startswith("test") or name == "runTest" or is_configured


def is_test(options: PytestOptions, outline_node: OutlineNode) -> bool:
    return (
        outline_node.is_function
        and is_test_name(options, outline_node.name)
        and not outline_node.is_fixture
    )


class Collector:
    def __init__(self, planner: LifecyclePlanner) -> None:
        self.planner, self.execution = planner, planner.execution
        self.context, self.project = planner.context, planner.project

    def plan_test(
        self, module: Module, test: DefinitionRef, *, is_stubbed: bool = False
    ) -> Owner | None:
        """Return the innermost owner of `test`, or None if it is not run in the test process.

        If `is_stubbed`, the test's body is replaced by a stub that only passes or fails.
        """
        value = evaluate_reference(self.execution, test)
        function_and_scope = self._find_definition(test, value)
        if (
            function_and_scope is None
            or get_fixture(self.execution, test)
            or self.get_test_flag(module, test) is False
        ):
            return None
        cls = DefinitionRef(test.path, test.names[:-1]) if test.names[1:] else None
        return self.planner.plan_lifecycle(
            module, cls, CollectedTest(test, *function_and_scope, is_stubbed)
        )

    def get_test_flag(self, module: Module, test: DefinitionRef) -> bool | None:
        """Return the constant that `module` assigns to `__test__` of `test`, or None.

        A `test` reference without names means the module itself.
        """
        target, flag = ".".join([*test.names[-1:], "__test__"]), None
        for outline_node in module.find_nodes_with_word("__test__"):
            class_name = outline_node.parent.qualified_name if outline_node.parent else ""
            match outline_node.facts.tree:
                case [ast.Assign([name], ast.Constant(value))] if (
                    format_dotted_name(name) == target
                ):
                    flag = bool(value) if class_name == ".".join(test.names[:-1]) else flag
        return flag

    def get_collected_class(self, reference: DefinitionRef) -> v.ClassValue | None:
        """Return the class at `reference` if the test runner collects it, else None."""
        cls = evaluate_reference(self.execution, reference)
        if not isinstance(cls, v.ClassValue) or not self.planner.is_collected(cls):
            return None
        # A nested class may inherit from its enclosing class, which would recurse without end.
        outer_names = (reference.names[:end] for end in range(1, len(reference.names)))
        outer_classes = (
            evaluate_reference(self.execution, DefinitionRef(reference.path, names))
            for names in outer_names
        )
        return None if cls in outer_classes else cls

    def get_members(self, cls: v.ClassValue) -> dict[str, OutlineNode]:
        """Return the methods and nested classes of `cls` by name, including inherited ones."""
        classes = names.get_project_classes(self.execution, cls)
        members = (member for base in classes[::-1] for member in base.node.members)
        return {member.name: member for member in members if member.name}

    def _find_definition(
        self, reference: DefinitionRef, value: v.Value | None
    ) -> tuple[ir.Function, v.NameScope] | None:
        """Return the undecorated function defined at `reference`, and its scope.

        `value` is the result of the decorators. It is the fallback if no `def` binds the name.
        """
        container = evaluate_reference(
            self.execution, DefinitionRef(reference.path, reference.names[:-1])
        )
        module = self.project.get_module(reference.path)
        scopes = [self.context.get_module_scope(module)] if module else []
        if isinstance(container, v.ClassValue):
            scopes = [cls.scope for cls in names.get_project_classes(self.execution, container)]
        name = reference.names[-1]
        for scope in scopes:
            binders = self.project.find_binders(scope.outline_nodes or [], name)
            statements = [
                inner
                for outline_node in binders
                for inner in ir.flatten_block(get_lowered_statements(outline_node))
            ]
            for statement in reversed(statements):
                if isinstance(statement, ir.Define) and statement.function.name == name:
                    return statement.function, scope
            if binders:
                break
        definition = v.unwrap_function(value)
        return (definition.node, definition.scope) if definition else None
