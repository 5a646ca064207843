"""Decide whether any caller may pass a resource, such as `os.environ`, to a parameter."""

import ast

from envlint._library_specs.specs import ENVIRON_ATTRIBUTES
from envlint._project.aliases import find_aliases
from envlint._project.changes import is_mapping_copy
from envlint._project.project import Project
from envlint._project.write_names import Aliases
from envlint._syntax.facts import (
    FunctionNode,
    format_dotted_name,
    get_call_argument,
    get_callee_last_name,
)
from envlint._syntax.modules import Module, OutlineNode

_MAX_FILES = 50
"""A name that occurs in more files is assumed to receive a resource, to bound the search."""


class ParameterFlow:
    """Follows arguments backwards through the calls in test code, matching callees by name."""

    def __init__(self, project: Project, aliases: Aliases) -> None:
        self._project, self._holders = project, aliases.holders
        self._results: dict[tuple[OutlineNode, str], bool] = {}

    def may_receive_resource(self, function: OutlineNode, parameter: str) -> bool:
        """Return whether a call of `function` may pass a resource for `parameter`."""
        key = (function, parameter)
        if key not in self._results:
            self._results[key] = False  # A recursive call adds no new argument.
            self._results[key] = self._search_calls(function, parameter)
        return self._results[key]

    def _search_calls(self, function: OutlineNode, parameter: str) -> bool:
        definition, name = function.facts.definition, function.name
        if name == "__init__" and function.parent:
            name = function.parent.name
        if not isinstance(definition, FunctionNode) or name.startswith(("__", "test")):
            return True
        if function.fixture or parameter not in function.facts.parameters:
            return True
        paths = self._project.files.find_containing(name)
        if len(paths) > _MAX_FILES:
            return True
        positional = [arg.arg for arg in (*definition.args.posonlyargs, *definition.args.args)]
        indexes = []
        if parameter in positional:
            index = positional.index(parameter)
            # A method is called with or without its receiver among the arguments.
            indexes = [index - 1, index] if function.parent and index else [index]
        modules = dict.fromkeys([function.module, *map(self._project.get_module, paths)])
        return any(
            self._may_pass_resource(caller, name, parameter, indexes)
            for module in filter(None, modules)
            for caller in module.find_nodes_with_word(name)
        )

    def _may_pass_resource(
        self, caller: OutlineNode, name: str, parameter: str, indexes: list[int]
    ) -> bool:
        """Return whether `caller` may pass a resource to `name`, by keyword or at `indexes`."""
        facts = caller.facts
        if facts.is_opaque or any(
            imported.attribute == name != imported.name for imported in facts.imports
        ):
            return True
        references: list[ast.expr] = [
            *(node for node in facts.find_nodes(ast.Name) if node.id == name),
            *(node for node in facts.find_nodes(ast.Attribute) if node.attr == name),
        ]
        for reference in references:
            call = facts.parents[reference]
            if not isinstance(call, ast.Call):
                continue
            if call.func is not reference:
                # `addCleanup(name, env)` and `partial(name, env)` pass on their other arguments.
                arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
                arguments = [argument for argument in arguments if argument is not reference]
            else:
                by_name = get_call_argument(call, None, parameter)
                arguments = [by_name] if by_name else self._find_positional(call, indexes)
            if any(self._may_be_resource(caller, argument, set()) for argument in arguments):
                return True
        return False

    def _find_positional(self, call: ast.Call, indexes: list[int]) -> list[ast.expr]:
        unpacked = [keyword.value for keyword in call.keywords if keyword.arg is None]
        if any(isinstance(argument, ast.Starred) for argument in call.args):
            return [*call.args, *unpacked]
        is_bound = not format_dotted_name(call.func).rpartition(".")[0][:1].isupper()
        index = indexes[:1] if is_bound else indexes
        return [*(call.args[i] for i in index if i < len(call.args)), *unpacked]

    def _may_be_resource(self, caller: OutlineNode, node: ast.expr, seen: set[str]) -> bool:
        """Return whether the expression `node` in `caller` may be, or contain, a resource."""
        match node:
            case _ if is_mapping_copy(node):
                return False
            case ast.Name(name):
                return name not in seen and self._may_hold_resource(caller, name, seen | {name})
            case ast.Attribute(attr=name):
                return name in ENVIRON_ATTRIBUTES or name in self._get_holders(caller.module)
            case ast.Call():
                name = get_callee_last_name(node)
                return name == "MonkeyPatch" or name in self._get_holders(caller.module)
        children = (child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr))
        return any(self._may_be_resource(caller, child, seen) for child in children)

    def _may_hold_resource(self, caller: OutlineNode, name: str, seen: set[str]) -> bool:
        facts = caller.facts
        values = [
            value for target, value in facts.assignments if format_dotted_name(target) == name
        ]
        is_local = values and caller.is_function and name not in facts.global_names
        is_imported = name in ENVIRON_ATTRIBUTES and (not is_local or caller.may_contain("import"))
        if is_imported or name in self._get_holders(caller.module):
            return True
        if any(self._may_be_resource(caller, value, seen) for value in values):
            return True
        is_parameter = any(parameter.arg == name for parameter in facts.find_nodes(ast.arg))
        return (
            is_parameter and name not in ("self", "cls") and self.may_receive_resource(caller, name)
        )

    def _get_holders(self, module: Module) -> frozenset[str]:
        """Return the names of attributes and functions that may give `module` a tracked object."""
        return self._holders | module.memoize("aliases", lambda: find_aliases(module)).holders
