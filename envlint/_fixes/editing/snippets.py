"""Parse and inspect single logical lines, existing or generated, outside their surrounding code."""

import ast
import re
from collections import Counter
from collections.abc import Collection, Iterable
from functools import lru_cache
from itertools import chain, count

from envlint._syntax.facts import Facts, get_callee_name
from envlint._syntax.outline import mask_strings_and_comments
from envlint._syntax.python_tree import parse_facts

INDENT = "\t"
"""A prefix that nests a generated statement one level deeper than its anchor line."""
_STUB_BODY = INDENT + "pass"
_PREFIX_LINES = {
    **dict.fromkeys(("elif", "else"), ("if 1:", _STUB_BODY)),
    **dict.fromkeys(("except", "finally"), ("try:", _STUB_BODY)),
}
_SUFFIX_LINES = {"try": ("finally:", _STUB_BODY), "@": ("def _():", _STUB_BODY)}
_PURE_BUILTINS = {"str", "dict", "list", "set", "tuple", "sorted", "len", "int", "bool", "repr"}
_PURE_LIBRARY_FUNCTIONS = {"Path", "suppress", "getenv", "getcwd", "deepcopy"}
_PURE_METHODS = {
    *("fspath", "cwd", "absolute", "resolve", "startswith", "endswith"),
    *("items", "keys", "values", "copy", "upper", "lower", "format", "join"),
}


def indent_code(statements: Iterable[str]) -> list[str]:
    return [INDENT + code for code in statements]


def format_for_each(name: str, items: list[str], body: list[str]) -> list[str]:
    """Return a loop of `name` over `items` with `body`; only `body` if `name` is the one item."""
    return body if items == [name] else [f"for {name} in ({', '.join(items)}):", *indent_code(body)]


def get_leading_keyword(code: str) -> str:
    """Return the first word of `code`, "@" for a decorator, or ""."""
    match = re.match(r"\w+|@", code)
    return match[0] if match else ""


def build_context_lines(code: str) -> tuple[list[str], list[str]]:
    """Return the lines needed before and after `code` to form a complete statement.

    For `except OSError:` they are `try: pass` and a `pass` body. Both lists are empty for a simple
    statement.
    """
    keyword = get_leading_keyword(code)
    body = [_STUB_BODY] if mask_strings_and_comments(code).rstrip().endswith(":") else []
    return [*_PREFIX_LINES.get(keyword, ())], [*body, *_SUFFIX_LINES.get(keyword, ())]


@lru_cache(maxsize=4096)
def parse_line(code: str) -> Facts:
    """Return the facts of the logical line `code`, which may be a clause header or a decorator."""
    code = code.lstrip(INDENT)
    before, after = build_context_lines(code)
    if get_leading_keyword(code) == "match" and after:
        after = [f"{INDENT}case _: pass"]
    facts = parse_facts("\n".join([*before, code, *after, ""]), 1 - len(before), is_indented=False)
    if facts.is_opaque and get_leading_keyword(code) == "case":
        return parse_facts(
            "\n".join(["match 1:", f" {code}{' pass' if after else ''}\n"]), 0, is_indented=False
        )
    return facts


def generate_name(used_names: Collection[str], *preferred_names: str) -> str:
    """Return the first of `preferred_names` that is not used; else the first with a number."""
    numbered = (f"{preferred_names[0]}_{number}" for number in count(2))
    return next(name for name in chain(preferred_names, numbered) if name not in used_names)


def count_name_reads(all_facts: Iterable[Facts]) -> Counter[str]:
    """Count the reads of each variable and attribute. An attribute's key is `.name`."""
    read_counts = Counter[str]()
    for facts in all_facts:
        for node in facts.find_nodes(ast.Name, ast.Attribute):
            assert isinstance(node, ast.Name | ast.Attribute)
            is_augmented = isinstance(facts.parents[node], ast.AugAssign)
            if is_augmented or not isinstance(node.ctx, ast.Store):
                read_counts[node.id if isinstance(node, ast.Name) else f".{node.attr}"] += 1
    return read_counts


def find_comments(code: str) -> dict[int, str]:
    """Map the offset of each comment in the logical line `code` to its text."""
    # The marker before a `#` survives the mask unless it is inside a string or an earlier comment.
    masked = mask_strings_and_comments(code.replace("#", "$#"))
    offsets = (match.start() for match in re.finditer("#", code))
    starts = (start for index, start in enumerate(offsets) if masked[start + index] == "$")
    return {start: code[start:].partition("\n")[0] for start in starts}


def is_pure(facts: Facts, allowed_calls: Collection[str] = ()) -> bool:
    """Return whether the code in `facts` calls only functions known to have no side effects.

    `allowed_calls` lists further functions to accept, by the last part of their names. Assignments
    are not considered.
    """
    if facts.is_opaque or facts.find_nodes(ast.Await, ast.Yield, ast.YieldFrom, ast.NamedExpr):
        return False
    return all(_is_pure_call(get_callee_name(call), allowed_calls) for call in facts.calls)


def _is_pure_call(dotted_name: str, allowed_calls: Collection[str]) -> bool:
    *qualifiers, name = dotted_name.split(".")
    if name in allowed_calls or name in _PURE_LIBRARY_FUNCTIONS:
        return True
    if not qualifiers:
        return name in _PURE_BUILTINS
    return (
        name in _PURE_METHODS
        or qualifiers[-2:] in (["os", "path"], ["platform"])
        or [qualifiers[-1], name] == ["environ", "get"]
    )
