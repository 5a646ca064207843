"""Extract pytest fixture declarations and requests from the `ast` of one definition."""

import ast
from typing import NamedTuple

from envlint._library_specs.scopes import Scope, parse_fixture_scope
from envlint._syntax.facts import (
    Facts,
    get_call_argument,
    get_callee_last_name,
    get_string_constant,
)


class FixtureDeclaration(NamedTuple):
    name: str
    """The name by which tests request the fixture."""
    scope: Scope | None
    """The fixture's scope, or None if it is not a valid string constant."""
    autouse: bool
    """Whether `autouse` is a true constant. `may_be_autouse` also covers computed values."""
    may_be_autouse: bool


def is_fixture_decorator_name(name: str) -> bool:
    """Return whether `name` is `fixture` or a variant such as `yield_fixture` or `fixture_plus`."""
    return "fixture" in name.lower().split("_")


def find_fixture_declaration(facts: Facts, name: str) -> FixtureDeclaration | None:
    """Return the fixture that the decorators of the function `name` declare, or None."""
    for decorator in facts.find_decorators(name):
        if is_fixture_decorator_name(get_callee_last_name(decorator)):
            return _parse_fixture_decorator(decorator, name)
    return None


def _parse_fixture_decorator(decorator: ast.expr, name: str) -> FixtureDeclaration:
    has_unpacked_keywords = get_call_argument(decorator, None, None) is not None  # `**options`
    scope = get_call_argument(decorator, 0, "scope")
    autouse = get_call_argument(decorator, None, "autouse")
    is_constant = isinstance(autouse, ast.Constant)
    is_autouse = isinstance(autouse, ast.Constant) and bool(autouse.value)
    return FixtureDeclaration(
        get_string_constant(get_call_argument(decorator, None, "name")) or name,
        parse_fixture_scope(get_string_constant(scope))
        if scope or has_unpacked_keywords
        else Scope.FUNCTION,
        is_autouse,
        is_autouse if is_constant else autouse is not None or has_unpacked_keywords,
    )


def may_name_fixtures_in_strings(facts: Facts) -> bool:
    """Return whether the code of `facts` may request a fixture through a string.

    Examples are `usefixtures("db")`, `getfixturevalue("db")` and `parametrize(..., indirect=True)`.
    """
    if any(keyword.arg == "indirect" for keyword in facts.find_nodes(ast.keyword)):
        return True
    return any("fixture" in word for word in facts.words)


def find_dynamic_fixture_requests(facts: Facts) -> list[str]:
    """Return the constant names that the code of `facts` passes to `getfixturevalue`."""
    calls = sorted(facts.find_calls("getfixturevalue"), key=facts.get_line_number)
    return [
        name
        for call in calls
        if (name := get_string_constant(get_call_argument(call, 0, "argname")))
    ]


def has_computed_fixture_request(facts: Facts) -> bool:
    """Return whether `facts` calls `request.getfixturevalue` with a name that is not a constant."""
    return len(facts.find_calls("getfixturevalue")) > len(find_dynamic_fixture_requests(facts))
