"""Recognize a hook or a fixture that accesses a resource only for other tests.

    @pytest.fixture(autouse=True)
    def isolate(request):
        if "integration" in request.node.nodeid:
            with mock.patch.dict(os.environ):
                yield
        else:
            yield

For a test without "integration" in its ID, this fixture is not a guard, and is not planned.
"""

import ast
from functools import partial

from envlint._interpreter import values as v
from envlint._interpreter.entry_points import DefinitionRef, EntryPointRole
from envlint._interpreter.execution import Execution
from envlint._lifecycle.fixtures import evaluate_reference
from envlint._lifecycle.hook_conditions import (
    HookCondition,
    PytestItem,
    find_item_conditions,
    may_apply,
)
from envlint._lifecycle.owners import FixtureStep, SetupTeardownStep, Step
from envlint._project.call_graph import CallGraph
from envlint._project.project import Project
from envlint._syntax.facts import Facts
from envlint._syntax.modules import OutlineNode

type _AccessConditions = list[tuple[HookCondition, ...]]


class ConditionalStepFilter:
    """Decides, for each test, which of its function-scoped steps can have no effect."""

    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self._conditions: dict[DefinitionRef, tuple[_AccessConditions, frozenset[str]]] = {}

    def is_inactive(self, step: Step, item: PytestItem, added_marks: set[str]) -> bool:
        """Return whether each access in `step` has a condition that is false for `item`.

        A function that names one of `added_marks`, which a hook may give `item`, counts as active.
        """
        references = _get_references(step)
        for reference in references:
            conditions, strings = self._get_conditions(reference)
            if not conditions or added_marks & strings:
                return False
            if any(may_apply(access_conditions, item) for access_conditions in conditions):
                return False
        return bool(references)

    def _get_conditions(self, reference: DefinitionRef) -> tuple[_AccessConditions, frozenset[str]]:
        """Return the conditions of each access in the function at `reference`, and its strings."""
        if reference not in self._conditions:
            self._conditions[reference] = [], frozenset()
            function = v.get_function_node(evaluate_reference(self._execution, reference))
            node = function.site.definition.outline_node if function else None
            if node and node.is_function and _may_inspect_item(node):
                conditions = _get_access_conditions(self._execution.context.project, node)
                tests = (test for access in conditions for test, _ in access)
                self._conditions[reference] = conditions, node.facts.strings | Facts(*tests).strings
        return self._conditions[reference]


def _get_references(step: Step) -> list[DefinitionRef]:
    if isinstance(step, FixtureStep) and step.definition and not step.is_passive:
        return [step.definition]
    if isinstance(step, SetupTeardownStep) and step.role is EntryPointRole.HOOK:
        return [step.container.get_member(name) for name in (step.setup, step.teardown) if name]
    return []


def _may_inspect_item(function: OutlineNode) -> bool:
    return function.may_contain("if ") and any(
        map(function.may_contain, ("item.", "(item)", "request.node"))
    )


def _get_access_conditions(project: Project, function: OutlineNode) -> _AccessConditions:
    """Return `_find_access_conditions`, from an earlier check if that saw the same files."""
    find_conditions = partial(_find_access_conditions, CallGraph(project), function)
    if not project.is_shared(function.module):
        return find_conditions()
    key = ("access conditions", project.layout, function.module.path, function.start)
    return project.files.memoize(key, find_conditions)


def _find_access_conditions(call_graph: CallGraph, function: OutlineNode) -> _AccessConditions:
    """Return the conditions of each expression of `function` that may access a resource."""
    facts = function.facts
    expressions = [
        child
        for parent in facts.find_nodes(*ast.stmt.__subclasses__(), ast.withitem)
        if parent is not facts.definition
        for child in ast.iter_child_nodes(parent)
        if isinstance(child, ast.expr)
    ]
    return [
        tuple(find_item_conditions(function, expression))
        for expression in expressions
        if "getfixturevalue" in (part := Facts(expression)).words
        or call_graph.may_part_access_resource(function, part)
    ]
