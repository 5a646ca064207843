import ast
import sysconfig
import tokenize
from pathlib import Path

import pytest

from envlint._syntax import outline
from envlint._syntax.modules import Module

UNUSUAL_SOURCE = '''\
#!/usr/bin/env python
"""def not_code():
x = 1"""
import os; import sys
x = [
1, ")",  # (
]
y = 1 + \\
2
@first(
a=1)
# between
@second
async \\
  def f(a: "#:" = {1: 2}, b=lambda: 3) -> "x": return """
class A: pass
"""
\x0c
\x0cclass B(
    object,
):
# at the margin
\tz = 'it\\'s'

\tclass C: pass
\tif z:
\t\tpass
\telse:
\t\tpass
\tdef g(self):
\t\treturn (
\t1)
try: pass
except Exception: pass
else: pass
finally: pass
elsewhere = rf"\\{x}{{" f"{x!r:{y}}\\N{EM DASH}"'''
LIBRARY = Path(sysconfig.get_path("stdlib"))


def list_outline_spans(module, outline_nodes):
    return [
        (module.get_line_number(node.start), module.get_line_number(node.end - 1), node.name)
        for outline_node in outline_nodes
        for node in [outline_node, *outline_node.members]
    ]


def list_ast_spans(body, *, members=True):
    spans = []
    for node in body:
        first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
        is_definition = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
        if not spans or first > spans[-1][1]:
            spans.append((first, node.end_lineno, node.name if is_definition else ""))
        if members and isinstance(node, ast.ClassDef) and node.body[0].lineno > node.lineno:
            spans += list_ast_spans(node.body, members=False)
    return spans


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_outline_of_unusual_layouts_matches_ast(newline):
    module = Module("odd.py", UNUSUAL_SOURCE.replace("\n", newline))
    assert list_outline_spans(module, module.outline_nodes) == list_ast_spans(
        ast.parse(UNUSUAL_SOURCE).body
    )


@pytest.mark.parametrize("name", ["argparse", "dataclasses", "inspect", "tokenize", "typing"])
def test_outline_of_stdlib_modules_matches_ast(name):
    with tokenize.open(LIBRARY / f"{name}.py") as file:
        source = file.read()
    module = Module(name, source)
    assert list_outline_spans(module, module.outline_nodes) == list_ast_spans(
        ast.parse(source).body
    )


@pytest.mark.parametrize(
    "string",
    [
        "''",
        "'#'",
        r"'\\'",
        r"'\''",
        "'a\\\nb'",
        '"""a"b""\n"""',
        'f"{x["a"]}"',
        'f"{f"{"}"}"}"',
        'f"{x:{"<"}10} {{"',
        'f"{x:#x}"',
        'f"{\n  x  # "\n}"',
        't"{x["a"]!r}"',
    ],
)
def test_a_string_is_masked_to_its_end(string):
    prefix = string[: len(string) - len(string.lstrip("ft"))]
    masked = outline.mask_strings_and_comments(f"\nx = {string} + y  # it's\n")
    assert masked == "\nx = " + (prefix + '"').ljust(len(string)) + " + y        \n"


def test_unterminated_string_is_marked():
    assert (
        outline.mask_strings_and_comments('\nx = "a\ny = "b"\n')
        == f'\nx = {outline.UNTERMINATED_STRING}a\ny = "  \n'
    )
