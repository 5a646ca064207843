"""Taint analysis within one function: find the names that receive a value read on a given line."""

import ast
import linecache
import warnings
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

_AstFunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_STORING_METHODS = frozenset({"add", "append", "extend", "insert", "setdefault", "update"})


class ValueDestination(NamedTuple):
    stored_in: frozenset[str]
    """The root names of the assignment targets: `cache` for `cache[key].mode = ...`."""
    is_returned: bool


class AssignmentAnalyzer:
    def __init__(self) -> None:
        self._trees: dict[str, ast.Module | None] = {}
        self.find_destination = cache(self._find_destination)

    def _find_destination(self, filename: str, line: int) -> ValueDestination:
        """Return where the function or module at `filename:line` stores that line's value."""
        tree = self._parse_file(filename)
        if tree is None:
            return ValueDestination(frozenset(), is_returned=False)
        functions = [node for node in ast.walk(tree) if isinstance(node, _AstFunctionNode)]
        enclosing_functions = [
            node
            for node in functions
            if _contains_line(node, line) and line >= _get_first_body_line(node)
        ]
        propagator = _TaintPropagator(line)
        scope = enclosing_functions[-1] if enclosing_functions else tree
        if isinstance(scope, ast.Lambda):
            return ValueDestination(frozenset(), is_returned=True)
        propagator.propagate_taint(scope.body, is_control_dependent=False)
        is_constructor = getattr(scope, "name", "") in ("__init__", "__post_init__")
        return ValueDestination(
            frozenset(propagator.tainted),
            propagator.is_returned or (is_constructor and "self" in propagator.tainted),
        )

    def _parse_file(self, filename: str) -> ast.Module | None:
        if filename not in self._trees:
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    self._trees[filename] = ast.parse("".join(linecache.getlines(filename)))
            except SyntaxError, ValueError, RecursionError:
                self._trees[filename] = None
        return self._trees[filename]


class _TaintPropagator:
    """Collects in `tainted` the names whose values depend on the value computed on `line`."""

    def __init__(self, line: int) -> None:
        self._line = line
        self.tainted: set[str] = set()
        self.is_returned = False

    def propagate_taint(self, body: list[ast.stmt], *, is_control_dependent: bool) -> None:
        """Update `tainted` and `is_returned` for the statements of `body`.

        `is_control_dependent` is whether a tainted condition decides if `body` runs.
        """
        for node in body:
            if (node.end_lineno or node.lineno) < self._line:
                continue
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                if _contains_line(node, self._line):  # a default argument, or a class attribute
                    self.tainted.add(node.name)
            elif blocks := list(_iter_blocks(node)):
                test = getattr(node, "test", None) or getattr(node, "subject", None)
                is_test_tainted = test is not None and self._is_tainted(test)
                if test is not None and is_test_tainted:
                    self.tainted.update(_iter_assigned_names(test))
                for block in blocks:
                    self.propagate_taint(
                        block, is_control_dependent=is_control_dependent or is_test_tainted
                    )
            elif self._is_tainted(node) or (
                is_control_dependent and not isinstance(node, ast.AugAssign | ast.Expr)
            ):
                self.tainted.update(_iter_assigned_names(node))
                self.is_returned |= isinstance(node, ast.Return)

    def _is_tainted(self, node: ast.stmt | ast.expr) -> bool:
        return _contains_line(node, self._line) or any(
            isinstance(name, ast.Name)
            and isinstance(name.ctx, ast.Load)
            and name.id in self.tainted
            for name in ast.walk(node)
        )


def _contains_line(node: ast.stmt | ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def _get_first_body_line(function: _AstFunctionNode) -> int:
    """Return the first line of `function` that is not taken to hold a default argument."""
    if isinstance(function, ast.Lambda) or function.args.defaults or function.args.kw_defaults:
        return function.lineno + 1
    return function.lineno


def _iter_blocks(node: ast.AST) -> Iterator[list[ast.stmt]]:
    for field in ("body", "handlers", "cases", "orelse", "finalbody"):
        children = getattr(node, field, None) or []
        if field in ("handlers", "cases"):
            yield from (child.body for child in children)
        elif children:
            yield children


def _iter_assigned_names(statement: ast.AST) -> Iterator[str]:
    """Yield the root name of each target that `statement` assigns or mutates, as by `append`."""
    for node in ast.walk(statement):
        target = node
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            if node.func.attr not in _STORING_METHODS:
                continue
            target = node.func
        elif not isinstance(getattr(node, "ctx", None), ast.Store):
            continue
        while isinstance(target, ast.Attribute | ast.Subscript):
            target = target.value
        if isinstance(target, ast.Name):
            yield target.id
