"""Evaluate a module-level list of strings, such as `pytest_plugins`, without importing it."""

import ast
from collections.abc import Callable, Iterable

from envlint._syntax.facts import ImportBinding, iter_import_bindings, iter_scope_nodes
from envlint._syntax.modules import Module

_MAX_STRINGS = 1000
_MAX_LENGTH = 1000
type _StringValue = str | list[str] | None
"""A string, the known items of a list, or None for an unknown value."""
type Importer = Callable[[Module, ImportBinding], Module | None]


class StringListEvaluator:
    def __init__(self, importer: Importer, *, with_conditional: bool) -> None:
        """`importer` resolves an import to a module of the project.

        With `with_conditional`, a list has the strings of any branch. Without it, a list has only
        those that are present on every path.
        """
        self._importer, self._with_conditional = importer, with_conditional
        self._values: dict[tuple[Module, str], _StringValue] = {}

    def evaluate_strings(self, module: Module, name: str) -> list[str]:
        """Return the known strings in the global variable `name` of `module`."""
        value = self._evaluate_name(module, name)
        return [value] if isinstance(value, str) else value or []

    def _evaluate_name(self, module: Module, name: str) -> _StringValue:
        key = (module, name)
        if key not in self._values:
            self._values[key] = None
            for outline_node in module.find_nodes_with_word(name):
                if (
                    not outline_node.name
                    and not outline_node.parent
                    and not outline_node.is_main_guard
                ):
                    self._run_statements(module, name, outline_node.facts.tree)
        return self._values[key]

    def _run_statements(self, module: Module, name: str, statements: tuple[ast.AST, ...]) -> None:
        """Update the value of `name` for each of `statements`, including nested ones."""
        all_statements = [
            node for node in iter_scope_nodes(*statements) if isinstance(node, ast.stmt)
        ]
        for statement in sorted(all_statements, key=lambda node: (node.lineno, node.col_offset)):
            before = self.evaluate_strings(module, name)
            value = self._apply_statement(module, name, statement)
            after = [value] if isinstance(value, str) else value or []
            if statement in statements or after == before:
                self._values[module, name] = value
            elif self._with_conditional:
                self._values[module, name] = list(dict.fromkeys(before + after))
            else:
                self._values[module, name] = [item for item in before if item in after]

    def _apply_statement(self, module: Module, name: str, statement: ast.stmt) -> _StringValue:
        """Return the value that the global variable `name` has after `statement`."""

        def is_name(node: ast.AST) -> bool:
            return isinstance(node, ast.Name) and node.id == name

        current = self._values[module, name]
        match statement:
            case ast.Assign(targets, value) if any(map(is_name, targets)):
                return self._evaluate(module, value, {})
            case ast.AnnAssign(target, value=ast.expr() as value) if is_name(target):
                return self._evaluate(module, value, {})
            case ast.AugAssign(target, ast.Add(), value) if is_name(target):
                return _concatenate(current, self._evaluate(module, value, {}))
            case ast.Expr(ast.Call(ast.Attribute(owner, method), [*_, last])) if is_name(owner):
                items = self._evaluate_items(module, [last], {})
                if method == "remove":
                    return [
                        item for item in self.evaluate_strings(module, name) if item not in items
                    ]
                if method in ("append", "insert", "extend"):
                    return _concatenate(current, items)
        for imported in iter_import_bindings(statement):
            if imported.name == name and imported.attribute:
                source = self._importer(module, imported)
                return self._evaluate_name(source, imported.attribute) if source else None
        return current

    def _evaluate_items(
        self, module: Module, nodes: Iterable[ast.expr], local_values: dict[str, str]
    ) -> list[str]:
        values = (self._evaluate(module, node, local_values) or [] for node in nodes)
        items = [item for value in values for item in ([value] if type(value) is str else value)]
        return items[:_MAX_STRINGS]

    def _evaluate(
        self, module: Module, node: ast.expr, local_values: dict[str, str]
    ) -> _StringValue:
        match node:
            case ast.Constant(str(text)):
                return text
            case ast.Name(name):
                return local_values.get(name) or self._evaluate_name(module, name)
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                return self._evaluate_items(module, items, local_values)
            case ast.Starred(inner) | ast.FormattedValue(inner, -1, None):
                return self._evaluate(module, inner, local_values)
            case ast.Call(ast.Name("list" | "tuple" | "sorted"), [inner]):
                return self._evaluate(module, inner, local_values)
            case ast.BinOp(left, ast.Add(), right):
                return _concatenate(
                    *(self._evaluate(module, side, local_values) for side in (left, right))
                )
            case ast.JoinedStr(parts):
                texts = [self._evaluate(module, part, local_values) for part in parts]
                known = [text for text in texts if isinstance(text, str)]
                return "".join(known)[:_MAX_LENGTH] if known == texts else None
            case ast.IfExp(_, first, second) if self._with_conditional:
                return self._evaluate_items(module, [first, second], local_values)
            case ast.ListComp(item, [ast.comprehension(ast.Name(name), source, conditions)]):
                if self._with_conditional or not conditions:
                    rows = (
                        {**local_values, name: row}
                        for row in self._evaluate_items(module, [source], local_values)
                    )
                    return [
                        text for row in rows for text in self._evaluate_items(module, [item], row)
                    ]
        return None


def _concatenate(left: _StringValue, right: _StringValue) -> _StringValue:
    """Return `left + right`. An unknown operand adds no list items, but makes a string unknown."""
    if isinstance(left, str) or isinstance(right, str):
        is_known = isinstance(left, str) and isinstance(right, str)
        return f"{left}{right}"[:_MAX_LENGTH] if is_known else None
    return [*(left or []), *(right or [])][:_MAX_STRINGS]
