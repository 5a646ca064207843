"""Reduce a module to the test that is being edited, whose findings can then be shown first.

The time of a check follows the number of tests that write. For an edit on line 5:

    1  def test_a():                  pass
    2      os.environ["A"] = "1"
    3                           ->
    4  def test_b():                  def test_b():
    5      os.environ["B"] = "1"          os.environ["B"] = "1"

The result is only a preview, which the check of the whole module replaces a moment later.
"""

import ast
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from envlint._base.source import split_lines

type _Function = ast.FunctionDef | ast.AsyncFunctionDef


class IsolatedTest(NamedTuple):
    source: str
    """The module without its other tests. Line numbers are unchanged."""
    lines: range
    """The 1-based lines of the test."""


def isolate_edited_test(source: str, changed_lines: range) -> IsolatedTest | None:
    """Return None unless `changed_lines` are below the `def` of one of several tests."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tests = list(_iter_tests(ast.parse(source).body))
    except SyntaxError, ValueError, RecursionError, MemoryError:
        return None  # The check of the whole module reports it.
    lines, edited_lines = split_lines(source), None
    for test in tests:
        first_line = min(node.lineno for node in (test, *test.decorator_list))
        stop_line = (test.end_lineno or test.lineno) + 1
        if test.lineno < changed_lines.start and changed_lines.stop <= stop_line:
            edited_lines = range(first_line, stop_line)
        else:
            indentation = lines[test.lineno - 1][: test.col_offset]
            blank_lines = ["\n"] * (stop_line - first_line - 1)
            lines[first_line - 1 : stop_line - 1] = [f"{indentation}pass\n", *blank_lines]
    if edited_lines is None or len(tests) == 1:
        return None
    return IsolatedTest("".join(lines), edited_lines)


def _iter_tests(statements: list[ast.stmt]) -> Iterator[_Function]:
    for statement in statements:
        if isinstance(statement, ast.ClassDef):
            yield from _iter_tests(statement.body)
        elif isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef) and _is_test(statement):
            yield statement


def _is_test(function: _Function) -> bool:
    callees = (
        node.func if isinstance(node, ast.Call) else node for node in function.decorator_list
    )
    names = (getattr(callee, "attr", None) or getattr(callee, "id", None) for callee in callees)
    return function.name.startswith("test") and "fixture" not in names
