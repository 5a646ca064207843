"""Detect tests that a `skipif` mark skips because of the tracked variable."""

from typing import TypeIs

from envlint._interpreter import conditions, exceptions, names
from envlint._interpreter import values as v
from envlint._interpreter.execution import Execution
from envlint._library_specs.lookup import get_last_name
from envlint._lifecycle.fixtures import evaluate_reference
from envlint._lifecycle.owners import Owner, TestStep
from envlint._syntax import operations as ir
from envlint._syntax.lowering import get_lowered_statements
from envlint._syntax.modules import OutlineNode

_SKIP_CONDITIONS = {"skipif": True, "skipIf": True, "skipUnless": False}
_UNITTEST_SKIPS = ("skip", "skipIf", "skipUnless")


def is_skipped(execution: Execution, owner: Owner) -> bool:
    """Return whether the test of `owner` is always skipped in the execution's initial state."""
    test = owner.steps[-1]
    if (
        not isinstance(test, TestStep)
        or test.function is None
        or not (execution.is_discovery or v.get_string(execution.resource.key))
    ):
        return False
    decorated: list[ir.Function | ir.Class] = [test.function]
    if owner.cls and isinstance(cls := evaluate_reference(execution, owner.cls), v.ClassValue):
        decorated += [base.node for base in names.get_project_classes(execution, cls)]
    results = [
        _is_skipping_decorator(execution, mark, node.site)
        for node in decorated
        for mark in node.decorators
    ]
    # The discovery evaluates the conditions only to log which variables they read.
    return any(results) and not execution.is_discovery


def find_unittest_skip(execution: Execution, cls: v.ClassValue) -> ir.Site | None:
    """Return the location of a `unittest` skip decorator on `cls` or on one of its tests.

    For such a test, unittest calls `TestCase.run`, but neither `setUp` nor any cleanup.
    """
    for base in names.get_project_classes(execution, cls):
        outline_node = base.node.site.definition.outline_node
        for member in [
            outline_node,
            *(node for node in base.node.members if node.name.startswith("test")),
        ]:
            if any(_is_unittest_skip(execution, member, name) for name in member.decorator_names):
                for statement in get_lowered_statements(member):
                    node = statement.function if isinstance(statement, ir.Define) else base.node
                    return next(
                        (call.site for call in node.decorators if _is_skip_call(call)), node.site
                    )
    return None


def _is_unittest_skip(execution: Execution, decorated: OutlineNode, decorator_name: str) -> bool:
    """Return whether `decorator_name` is a skip of `unittest`, or a definition that uses one."""
    resolver = execution.context.call_graph.resolver
    references = [(decorated, decorator_name)]
    references += [
        (resolution.outline_node, chain)
        for resolution in resolver.iter_resolutions(decorated, decorator_name)
        if not isinstance(resolution, str)
        for chain in resolution.outline_node.facts.attribute_chains
    ]
    library_names = (resolver.find_library_name(*reference) or "" for reference in references)
    return any(
        name.startswith("unittest.") and get_last_name(name.partition("(")[0]) in _UNITTEST_SKIPS
        for name in library_names
    )


def _is_skip_call(decorator: ir.Expr) -> TypeIs[ir.Call]:
    return (
        isinstance(decorator, ir.Call)
        and exceptions.get_exception_name(decorator.function) in _UNITTEST_SKIPS
    )


def _is_skipping_decorator(execution: Execution, decorator: ir.Expr, site: ir.Site) -> bool:
    """Return whether `decorator` has a condition that reads the resource and always skips."""
    if not isinstance(decorator, ir.Call) or not decorator.args:
        return False
    skip_condition = _SKIP_CONDITIONS.get(exceptions.get_exception_name(decorator.function) or "")
    if skip_condition is None or not site.definition.outline_node.accesses:
        return False
    read_count = execution.resource_read_count
    with execution.override_modes(
        scope=execution.context.get_module_scope(site.definition.outline_node.module)
    ):
        true_states, false_states, _ = conditions.evaluate_condition(
            execution, decorator.args[0], [execution.create_initial_state()]
        )
    return execution.resource_read_count > read_count and not (
        false_states if skip_condition else true_states
    )
