"""Find the directories that a module adds to `sys.path`, without evaluating its expressions."""

import ast
import os
import re

from envlint._syntax.facts import Facts, format_dotted_name, get_callee_name, get_string_constant
from envlint._syntax.modules import Module

_ADDING_CALLS = ("sys.path.insert", "sys.path.append", "sys.path.extend")
_MAX_VARIABLE_DEPTH = 3


def find_added_paths(module: Module) -> tuple[str, ...]:
    """Return the constant end of each path that `module` adds to `sys.path`.

    `sys.path.insert(0, str(Path(__file__).parent / ".." / "tools" / "lib"))` gives `tools/lib`.
    """

    def find_paths() -> tuple[str, ...]:
        paths = (
            _list_components(module, node.facts, call.args[-1], _MAX_VARIABLE_DEPTH)
            for node in module.find_nodes_containing(*_ADDING_CALLS)
            for call in node.facts.calls
            if call.args and get_callee_name(call) in _ADDING_CALLS
        )
        return tuple(os.path.join(*components) for components in paths if components)

    return module.memoize("added paths", find_paths) if module.may_contain("sys.path") else ()


def _list_components(module: Module, facts: Facts, expression: ast.AST, depth: int) -> list[str]:
    """Return the directory names in the strings of `expression` and of the variables it reads."""
    if text := get_string_constant(expression):
        return [name for name in re.split(r"[/\\]", text) if name.strip(".")]
    if not isinstance(expression, ast.Name):
        children = ast.iter_child_nodes(expression)
        return [name for each in children for name in _list_components(module, facts, each, depth)]
    statements = (node for node in module.find_nodes_with_word(expression.id) if not node.name)
    for scope in (facts, *(node.facts for node in statements)) if depth else ():
        for target, value in scope.assignments:
            if format_dotted_name(target) == expression.id:
                return _list_components(module, scope, value, depth - 1)
    return []
