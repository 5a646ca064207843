"""Recognize the statements that behave the same before and after a restore.

A restore that only such statements follow can be deleted in favour of a later guard.
"""

import ast

from envlint._fixes.editing.definition import EditableFunction, find_assigned_values
from envlint._fixes.editing.snippets import is_pure
from envlint._fixes.fix_targets import FixTarget
from envlint._interpreter.state import ResourceKind
from envlint._library_specs.lookup import get_last_name
from envlint._library_specs.specs import ENVIRON_ATTRIBUTES
from envlint._syntax.accesses import find_accesses
from envlint._syntax.facts import Facts, format_dotted_name, get_callee_name, get_string_constant

_ITERATOR_CALLS = ("map()", "filter()", "iter()", "zip()", "enumerate()")
_COMPARISON_METHODS = {
    *("assertEqual", "assertNotEqual", "assertTrue", "assertFalse", "assertIn", "assertNotIn"),
    *("assertIs", "assertIsNot", "assertIsNone", "assertIsNotNone", "assertCountEqual"),
    *("assertDictEqual", "assertListEqual", "assertGreater", "assertLess", "assertRegex"),
}
_VIEW_CALLS = ("keys()", "values()", "items()")
_INERT_TYPES = {ast.Name, ast.Constant, ast.Tuple}
_DELETING_VERBS = ("rmtree", "rmdir", "unlink")
_RELEASING_VERBS = (*_DELETING_VERBS, "remove", "close", "cleanup", "stop", "deactivate")


def is_release(tree: ast.AST | None, target: FixTarget, *, in_teardown: bool) -> bool:
    """Return whether the statement `tree` only deletes files or, `in_teardown`, releases objects.

    Only in a teardown does the safety analysis follow such a call to a read of a variable. No such
    call is independent of the working directory, which it may delete.
    """
    if not isinstance(tree, ast.Expr | ast.If) or ResourceKind.DIRECTORY in target.resource_kinds:
        return False
    facts, verbs = Facts(tree), _RELEASING_VERBS if in_teardown else _DELETING_VERBS
    names = [get_last_name(get_callee_name(call)) for call in facts.calls]
    may_read = find_accesses(facts) or facts.find_nodes(ast.Yield, ast.Assert)
    return bool(names) and not may_read and all(name.startswith(verbs) for name in names)


def is_independent(tree: ast.AST | None, function: EditableFunction, target: FixTarget) -> bool:
    """Return whether a restore of the resources of `target` cannot affect the statement `tree`.

    For example, it cannot affect `assert result == 3` if `function` has computed `result` earlier.
    """
    callee = format_dotted_name(getattr(tree, "value", None)).removesuffix("()")
    match tree:
        case ast.Expr() | ast.Return() if callee.startswith("super()."):
            return "teardown" in callee.lower().replace("_", "") and not function.has_custom_base
        case ast.Assign([ast.Name() | ast.Attribute()], value) | ast.Return(value):
            return not value or {*map(type, Facts(value).parents)} <= _INERT_TYPES
        case ast.Assert():
            facts = Facts(tree)
        case ast.Expr(ast.Call() as call) if callee.removeprefix("self.") in _COMPARISON_METHODS:
            facts = Facts(*call.args, *call.keywords)
        case _:
            return is_release(tree, target, in_teardown=function.is_teardown)
    names, keys = facts.find_nodes(ast.Name), target.variables
    is_plain = is_pure(facts) and not facts.attributes and keys.isdisjoint(facts.strings)
    return is_plain and all(_is_precomputed(name, function, keys) for name in names)


def _is_precomputed(name: ast.Name, function: EditableFunction, variables: set[str]) -> bool:
    """Return whether reading `name` in `function` cannot read one of the leaked `variables`."""
    values = function.definition.find_values(name)
    is_imported = None in values and not find_assigned_values(function.facts, name.id)
    has_key = not variables.isdisjoint(map(get_string_constant, values))
    return not (is_imported or has_key or any(map(_may_read_lazily, values)))


def _may_read_lazily(value: ast.expr | None) -> bool:
    """Return whether `value` is a view, iterator or object that may read the state when used."""
    chain = format_dotted_name(value)
    receiver, _, method = chain.rpartition(".")
    is_view = get_last_name(receiver if method in _VIEW_CALLS else method) in ENVIRON_ATTRIBUTES
    calls = (part for part in chain.split(".") if "()" in part)
    is_object = any(call.startswith(_ITERATOR_CALLS) or call[0].isupper() for call in calls)
    return is_view or is_object or isinstance(value, ast.Lambda | ast.GeneratorExp)
