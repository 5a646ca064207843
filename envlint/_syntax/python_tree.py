"""Parse single definitions with the standard library's `ast` module."""

import ast
import warnings
from functools import lru_cache
lazy import symtable

from envlint._syntax.deep_stack import run_with_deep_stack
from envlint._syntax.facts import Facts, ImportBinding, iter_import_bindings
from envlint._syntax.limits import NotAnalyzed, describe_exceeded_limit
from envlint._syntax.outline import mask_strings_and_comments

_MAX_CHARACTERS_ON_CURRENT_STACK = 10_000
"""Longer code may be nested deeply enough to overflow the stack, so it gets a larger one."""


def parse_facts(code: str, first_line: int, *, is_indented: bool) -> Facts:
    """Parse `code`, which starts at line `first_line` of its file, and return its facts.

    Pass `is_indented` for a class member. The facts are opaque if `code` is invalid or too large.
    """
    # `if 1:` replaces the class header, so that an indented member parses at its real columns.
    wrapper = "if 1:\n" if is_indented else ""
    try:
        if len(code) <= _MAX_CHARACTERS_ON_CURRENT_STACK:
            body = _parse(wrapper + code)
        elif describe_exceeded_limit(code, mask_strings_and_comments(code)):
            return Facts(is_opaque=True)
        else:
            body = run_with_deep_stack(lambda: _parse(wrapper + code))
    except SyntaxError, ValueError, RecursionError, MemoryError, NotAnalyzed:
        return Facts(is_opaque=True)
    if is_indented and body and isinstance(body[0], ast.If):
        return Facts(*body[0].body, first_line=first_line - 1)
    return Facts(*body, first_line=first_line)


@lru_cache(maxsize=4096)
def parse_import_statement(statement: str) -> list[ImportBinding] | None:
    """Return the bindings that `statement` imports, or None unless it is one valid statement."""
    try:
        (node,) = ast.parse(statement).body
    except SyntaxError, ValueError, RecursionError, MemoryError:
        return None
    return list(iter_import_bindings(node))


def find_python_error(code: str) -> Exception | None:
    """Return the error with which the running Python rejects `code`, or None.

    `symtable` runs the parser without creating `ast` objects, which saves time and memory.
    """
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            symtable.symtable(code, "<test>", "exec")
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        return error
    return None


def _parse(code: str) -> list[ast.stmt]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(code).body
