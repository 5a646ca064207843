"""Recognize the tests that run in a child process, whose writes cannot leak."""

import ast

from envlint._interpreter import values as v
from envlint._interpreter.context import InterpreterContext
from envlint._interpreter.models.processes import may_start_process
from envlint._library_specs import callables
from envlint._library_specs.lookup import get_last_name
from envlint._lifecycle.hook_conditions import find_conditions
from envlint._syntax import operations as ir
from envlint._syntax.facts import FunctionNode, format_dotted_name, get_callee_name
from envlint._syntax.modules import OutlineNode

_PYTHON_LAUNCH_WORDS = frozenset(["executable", "fork", "Process", "Pool", "ProcessPoolExecutor"])
"""A decorator with none of these starts some other program, as in a check that git is installed."""


def runs_in_subprocess(
    context: InterpreterContext, marks: list[v.MarkValue], decorated: list[ir.Class | ir.Function]
) -> bool:
    """Return whether one of `marks`, or a decorator in `decorated`, runs a test in a subprocess."""
    if any(mark.name in callables.SUBPROCESS_MARKS for mark in marks):
        return True
    return any(
        _is_subprocess_decorator(context, outline_node, get_callee_name(decorator))
        for node in decorated
        for outline_node in [node.site.definition.outline_node]
        for decorator in outline_node.facts.find_decorators(node.name)
    )


def _is_subprocess_decorator(
    context: InterpreterContext, decorated: OutlineNode, dotted_name: str
) -> bool:
    if get_last_name(dotted_name) in callables.SUBPROCESS_DECORATORS:
        return True
    return any(
        _launches_wrapped_function(context, definition)
        for definition in context.call_graph.resolver.find_definitions(decorated, dotted_name)
        if definition.is_function
    )


def _launches_wrapped_function(context: InterpreterContext, decorator: OutlineNode) -> bool:
    """Return whether the wrapper that `decorator` defines passes its function to a Python process.

    Such a wrapper calls the function itself only under a condition, which holds in the child.
    """
    facts, launchers = decorator.facts, [decorator]
    if len(facts.definitions) < 2:
        return False
    for call in facts.calls:
        launchers += context.call_graph.resolver.find_definitions(decorator, get_callee_name(call))
    if not any(map(_may_launch_python, launchers)):
        return False
    parameters = {parameter.arg for parameter in facts.find_nodes(ast.arg)}
    is_called_directly = any(
        format_dotted_name(call.func) in parameters
        and not any(find_conditions(facts, call))
        and not _is_in_process_target(decorator, call)
        for call in facts.calls
    )
    return not is_called_directly and may_start_process(context, [decorator])


def _may_launch_python(function: OutlineNode) -> bool:
    return (
        function.is_function
        and any(map(function.may_contain, _PYTHON_LAUNCH_WORDS))
        and not _PYTHON_LAUNCH_WORDS.isdisjoint(function.facts.words)
    )


def _is_in_process_target(decorator: OutlineNode, call: ast.Call) -> bool:
    """Return whether `call` is in a nested function that is the `target` of a process."""
    facts = decorator.facts
    keywords = (keyword for keyword in facts.find_nodes(ast.keyword) if keyword.arg == "target")
    targets = {format_dotted_name(keyword.value) for keyword in keywords}
    ancestors = facts.iter_ancestors(call)
    return any(isinstance(outer, FunctionNode) and outer.name in targets for outer in ancestors)
