"""Decide whether code that is not interpreted runs a function in the test's own process.

A write in a child process cannot leak. The decision rests on the libraries that the code uses,
never on its name: `library.process_items(callback)` is assumed to call `callback` here.
"""

import ast

from envlint._interpreter import values as v
from envlint._interpreter.context import InterpreterContext
from envlint._interpreter.execution import Execution
from envlint._interpreter.values import Value
from envlint._library_specs import callables, name_heuristics
from envlint._syntax.facts import FunctionNode, format_dotted_name, iter_scope_nodes
from envlint._syntax.modules import OutlineNode

_MAX_CALL_DEPTH = 2
"""A launcher is this many calls from its process API at most. Deeper uses are unrelated code."""


def may_call_back_in_process(execution: Execution, callee: Value) -> bool:
    """Return whether the unknown call of `callee` may call a function argument in this process."""
    dotted_name = v.get_dotted_name(callee)
    if callables.starts_process(dotted_name) or callables.ignores_callbacks(dotted_name):
        return False
    if "." in dotted_name and name_heuristics.is_assertion(dotted_name):
        return False
    origin = _find_origin(execution, callee)
    return any(map(_calls_own_parameter, origin)) or not may_start_process(
        execution.context, origin
    )


def _calls_own_parameter(function: OutlineNode) -> bool:
    """Return whether `function` calls one of its parameters itself, without forking."""
    facts = function.facts
    if not isinstance(facts.definition, FunctionNode) or "fork" in facts.words:
        return False
    return any(
        isinstance(node, ast.Call) and format_dotted_name(node.func) in facts.parameters
        for node in iter_scope_nodes(*facts.definition.body)
    )


def _find_origin(execution: Execution, callee: Value) -> list[OutlineNode]:
    """Return the project definitions that `callee` is, or is an attribute or a result of.

    For `pool.map`, that is the fixture `pool`; for `Launcher().run`, the class `Launcher`.
    """
    context, origin = execution.context, v.get_origin(callee)
    if isinstance(origin, v.FunctionValue | v.ClassValue):
        return [origin.node.site.definition.outline_node]
    modules = []
    name = ""
    if isinstance(origin, v.ExternalRef) and origin.module_path:
        modules = [context.project.get_module(origin.module_path)]
        name = origin.name.rpartition(".")[2]
    elif isinstance(origin, v.Unknown | str):
        module = execution.modes.scope.module
        modules = [module, *context.project.get_conftests(module.path)]
        name = origin if isinstance(origin, str) else origin.dotted_name
    return [
        outline_node
        for module in filter(None, modules if name.isidentifier() else ())
        for outline_node in module.find_nodes_with_word(name)
        if outline_node.name == name
    ]


def may_start_process(context: InterpreterContext, definitions: list[OutlineNode]) -> bool:
    """Return whether `definitions`, or the project code that they name, use a process API."""
    resolver = context.call_graph.resolver
    for depth in range(_MAX_CALL_DEPTH + 1):
        references = [
            (part, chain)
            for definition in definitions
            for part in definition.iter_with_members()
            for chain in sorted(part.facts.attribute_chains)
        ]
        library_names = (resolver.find_library_name(*reference) for reference in references)
        if any(map(callables.starts_process, filter(None, library_names))):
            return True
        if depth < _MAX_CALL_DEPTH:
            callees = (
                node for reference in references for node in resolver.find_definitions(*reference)
            )
            definitions = [node for node in dict.fromkeys(callees) if node.is_function]
    return False
