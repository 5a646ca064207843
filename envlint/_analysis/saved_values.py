"""Find where a setup keeps what its teardown restores, and the tests that tamper with that."""

import ast

from envlint._interpreter import values as v
from envlint._interpreter.execution import Execution
from envlint._interpreter.state import AbstractState
from envlint._syntax.modules import OutlineNode


def find_saved_names(execution: Execution, states: list[AbstractState]) -> set[str]:
    """Return the attributes and globals in `states` that hold a saved value.

    A patcher, a context manager, or a closure that restores, counts as a saved value.
    """
    persistent_objects = execution.context.persistent_objects
    return {
        name
        for state in states
        for holder, record in state.heap.items()
        if holder in persistent_objects or (isinstance(holder, v.NameScope) and not holder.function)
        for name, value in record.items()
        if isinstance(name, str) and execution.is_relevant(value, state)
    }


def may_alter_saved_value(outline_node: OutlineNode, saved_names: set[str]) -> bool:
    """Return whether `outline_node` assigns, mutates or calls one of `saved_names`."""
    if not any(map(outline_node.may_contain, saved_names)):
        return False
    facts = outline_node.facts
    uses: list[ast.Name | ast.Attribute] = [
        node for node in facts.find_nodes(ast.Attribute) if node.attr in saved_names
    ]
    local_names = {
        node.id for node in facts.find_nodes(ast.Name) if isinstance(node.ctx, ast.Store)
    } - facts.global_names
    global_names = saved_names - local_names
    uses += (node for node in facts.find_nodes(ast.Name) if node.id in global_names)
    for node in uses:
        parent = facts.parents[node]
        is_called = isinstance(parent, ast.Call) and parent.func is node
        is_dereferenced = isinstance(parent, ast.Attribute | ast.Subscript | ast.withitem)
        if is_called or is_dereferenced or not isinstance(node.ctx, ast.Load):
            return True
    return False
