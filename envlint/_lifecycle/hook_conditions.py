"""Decide whether a statement in a pytest hook applies to a given test.

    def pytest_collection_modifyitems(items):
        for item in items:
            if "integration" in item.nodeid:
                item.fixturenames.append("isolated")

Here `isolated` guards only the tests whose ID contains "integration". A condition on anything but
the item's ID, name, path, class or marks is unknown, and the statement is then assumed to apply.
"""

import ast
import os
from collections.abc import Iterator
from copy import deepcopy
from typing import NamedTuple

from envlint._syntax.facts import Facts, format_dotted_name, get_call_argument, get_string_constant
from envlint._syntax.modules import OutlineNode

type HookCondition = tuple[ast.expr, bool]
"""The test of an `if`, and the truth value with which a statement is reached."""

_ITEM = "item"
"""The name of the item in a `HookCondition`, whatever the hook calls it."""
_MARK = "<mark>"
_ITEM_EXPRESSIONS = ("item", "pyfuncitem", "metafunc", "metafunc.definition", "request.node")
_STRING_TESTS = {"startswith": str.startswith, "endswith": str.endswith}


class PytestItem(NamedTuple):
    """What a hook can see of one collected test."""

    path: str
    """Relative to the project root, with forward slashes."""
    names: tuple[str, ...]
    """The enclosing classes, then the function."""
    marks: frozenset[str]

    def get_string(self, attribute: str) -> str | None:
        """Return `str(item.<attribute>)`, or None if it is unknown."""
        match attribute:
            case "nodeid":
                return "::".join([self.path, *self.names])
            case "name" | "originalname" | "function.__name__" | "obj.__name__":
                return self.names[-1]
            case "path" | "fspath" | "fspath.strpath" | "path.as_posix()":
                return f"/{self.path}"
            case "path.name" | "fspath.basename":
                return os.path.basename(self.path)
            case "path.stem" | "fspath.purebasename":
                return os.path.basename(self.path).removesuffix(".py")
            case "path.parent.name" if directory := os.path.dirname(self.path):
                return os.path.basename(directory)
            case "cls.__name__" | "parent.name" if self.names[1:]:
                return self.names[-2]
        return None


class _ConditionNormalizer(ast.NodeTransformer):
    """Renames the item to `_ITEM`, and replaces other names by their definitions.

    A local variable or a constant of the module must get one value. A function of the module must
    consist of one `return`.
    """

    def __init__(self, function: OutlineNode, item_names: tuple[str, ...]) -> None:
        self._facts, self._module, self._item_names = function.facts, function.module, item_names
        self._replaced_names: set[str] = set()
        """The variables whose values are being visited. Skipping them prevents a cycle."""

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.Name | ast.Attribute):
            if (name := format_dotted_name(node)) in self._item_names:
                return ast.Name(_ITEM)
            is_replaceable = isinstance(node, ast.Name) and name not in self._replaced_names
            if is_replaceable and (value := self._find_value(name)):
                return self._visit_replacement(name, deepcopy(value))
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            name = node.func.id
            if name not in self._replaced_names and (result := self._inline_call(name, node)):
                return self._visit_replacement(name, result)
        return self.generic_visit(node)

    def _visit_replacement(self, name: str, replacement: ast.AST) -> ast.AST:
        self._replaced_names.add(name)
        replacement = self.visit(replacement)
        self._replaced_names.remove(name)
        return replacement

    def _find_top_level_facts(self, name: str) -> Facts | None:
        """Return the facts of the one top-level statement that binds or mutates `name`."""
        nodes = self._module.find_nodes_with_word(name)
        binders = [node for node in nodes if not node.parent and node.binds_name(name)]
        return binders[0].facts if len(binders) == 1 else None

    def _find_value(self, name: str) -> ast.expr | None:
        facts = self._find_top_level_facts(name) if name.isupper() else None
        return _find_only_value(facts or self._facts, name)

    def _inline_call(self, name: str, call: ast.Call) -> ast.AST | None:
        """Return the expression that the function `name` returns for the arguments of `call`."""
        facts = self._find_top_level_facts(name)
        if facts and not facts.decorators and len(facts.parameters) == len(call.args):
            match facts.definition:
                case ast.FunctionDef(
                    body=[ast.Return(ast.expr() as result)]
                    | [ast.Expr(ast.Constant()), ast.Return(ast.expr() as result)]
                ):
                    return _substitute(result, dict(zip(facts.parameters, call.args, strict=True)))
        return None


class _NameSubstituter(ast.NodeTransformer):
    def __init__(self, values: dict[str, ast.expr]) -> None:
        self._values = values

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return deepcopy(self._values.get(node.id, node))


def _substitute(node: ast.expr, values: dict[str, ast.expr]) -> ast.expr:
    """Return a copy of `node` with `values` in place of the variables that they name."""
    result: ast.expr = _NameSubstituter(values).visit(deepcopy(node))
    return result


def _find_only_value(facts: Facts, name: str) -> ast.expr | None:
    """Return the value of the local variable `name`, if it is bound once and never mutated."""
    bindings = [
        node
        for node in facts.find_nodes(ast.Name)
        if node.id == name and not isinstance(node.ctx, ast.Load)
    ]
    if len(bindings) != 1 or name in facts.parameters:
        return None
    assignment = facts.parents[bindings[0]]
    if not isinstance(assignment, ast.Assign):
        return None
    is_mutable = isinstance(assignment.value, ast.List | ast.Set) and any(
        chain.startswith(f"{name}.") for chain in facts.attribute_chains
    )
    return None if is_mutable else assignment.value


def find_item_conditions(function: OutlineNode, node: ast.AST) -> Iterator[HookCondition]:
    """Yield the conditions under which `node` runs for an item, including a loop's filters."""
    facts = function.facts
    loops = [parent for parent in facts.iter_ancestors(node) if isinstance(parent, ast.For)]
    item_names = (*_ITEM_EXPRESSIONS, *(_get_item_variable(facts, loop) for loop in loops))
    conditions = [(test, expected, item_names) for test, expected in find_conditions(facts, node)]
    for loop in loops:
        items = _find_only_value(facts, format_dotted_name(loop.iter)) or loop.iter
        match items:
            case ast.ListComp(ast.Name(name), [source]) | ast.GeneratorExp(
                ast.Name(name), [source]
            ) if _get_item_variable(facts, loop):
                conditions += [(test, True, (name,)) for test in source.ifs]
    for test, expected, names in conditions:
        normalized = _ConditionNormalizer(function, (*filter(None, names),)).visit(deepcopy(test))
        assert isinstance(normalized, ast.expr)
        yield normalized, expected


def _get_item_variable(facts: Facts, loop: ast.For) -> str:
    """Return the variable of `loop` if it holds a collected item, or else ""."""
    name = format_dotted_name(loop.target)
    prefixes = (f"{name}.fixturenames", f"{name}.add_marker")
    return name if any(chain.startswith(prefixes) for chain in facts.attribute_chains) else ""


def find_conditions(facts: Facts, node: ast.AST) -> Iterator[HookCondition]:
    """Yield the conditions under which `node` runs, including those of an earlier `continue`."""
    child = node
    for parent in facts.iter_ancestors(node):
        for field, block in ast.iter_fields(parent):
            if isinstance(block, list) and isinstance(child, ast.stmt) and child in block:
                if isinstance(parent, ast.If):
                    yield parent.test, field == "body"
                for earlier in block[: block.index(child)]:
                    match earlier:
                        case ast.If(test, [*_, ast.Continue() | ast.Return()], []):
                            yield test, False
        child = parent


def may_apply(conditions: tuple[HookCondition, ...], item: PytestItem) -> bool:
    """Return False only if one of `conditions` is known not to hold for `item`."""
    return all(_evaluate_truth(test, item) in (None, expected) for test, expected in conditions)


def is_undecided(conditions: tuple[HookCondition, ...], item: PytestItem, fixture: str) -> bool:
    """Return whether the outcome of one of the `conditions` for adding `fixture` is unknown.

    `if fixture not in item.fixturenames` does not count: either way, the test has the fixture.
    """
    unknown = (Facts(test) for test, _ in conditions if _evaluate_truth(test, item) is None)
    return any(facts.strings != {fixture} or "fixturenames" not in facts.words for facts in unknown)


def _evaluate_truth(node: ast.expr, item: PytestItem) -> bool | None:
    """Return the truth value of `node` for `item`, or None if it is unknown."""
    match node:
        case ast.UnaryOp(ast.Not(), operand):
            return _negate(_evaluate_truth(operand, item))
        case ast.BoolOp(operator, operands):
            return _evaluate_operands(operands, item, decisive=isinstance(operator, ast.Or))
        case ast.Call(
            ast.Name("any" | "all" as function),
            [ast.GeneratorExp(test, [source]) | ast.ListComp(test, [source])],
        ) if not source.ifs and (elements := _list_elements(source.iter, item)) is not None:
            variable = format_dotted_name(source.target)
            operands = [_substitute(test, {variable: element}) for element in elements]
            return _evaluate_operands(operands, item, decisive=function == "any")
        case ast.Call(ast.Attribute(ast.Name("re"), "search"), [pattern, subject]):
            # Only alternatives of plain words are matched. Another pattern could take very long.
            words, string = (
                (get_string_constant(pattern) or "").split("|"),
                _evaluate_string(subject, item),
            )
            if string and all(word.replace("/", "_").isidentifier() for word in words):
                return any(word in string for word in words) or _get_mismatch(item)
        case ast.Compare(left, [operator], [right]):
            truth = _evaluate_comparison(left, operator, right, item)
            return _negate(truth) if isinstance(operator, ast.NotIn | ast.NotEq | ast.Is) else truth
        case ast.Attribute(ast.Name(name), "cls") if name == _ITEM:
            return bool(item.names[1:])
        case ast.Call(ast.Name("any" | "list"), [ast.Call() as call]) if (
            format_dotted_name(call) == f"{_ITEM}.iter_markers()"
        ):
            return _has_mark(call, item)
        case ast.Call() if format_dotted_name(node) == f"{_ITEM}.get_closest_marker()":
            return _has_mark(node, item)
        case ast.Call(ast.Attribute(receiver, method), [argument]) if method in _STRING_TESTS:
            string, affixes = _evaluate_string(receiver, item), _get_strings(argument)
            if method == "endswith" and format_dotted_name(receiver) == f"{_ITEM}.module.__name__":
                string = None if "." in "".join(affixes) else item.get_string("path.stem")
            is_absolute_prefix = method == "startswith" and (string or "").startswith("/")
            if string and affixes and not is_absolute_prefix:
                return _STRING_TESTS[method](string, affixes) or _get_mismatch(item)
    return None


def _evaluate_operands(
    operands: list[ast.expr], item: PytestItem, *, decisive: bool
) -> bool | None:
    """Return the `or` of `operands` if `decisive` is true, and otherwise their `and`."""
    truths = [_evaluate_truth(operand, item) for operand in operands]
    return decisive if decisive in truths else None if None in truths else not decisive


def _list_elements(node: ast.expr, item: PytestItem) -> list[ast.expr] | None:
    """Return the items of a literal collection, or the marks of `item` as `mark(name)` calls."""
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        return node.elts
    if isinstance(node, ast.Call) and (node.args or node.keywords):
        return None
    if format_dotted_name(node) == f"{_ITEM}.iter_markers()":
        return [ast.Call(ast.Name(_MARK), [ast.Constant(name)]) for name in item.marks]
    return None


def _has_mark(call: ast.Call, item: PytestItem) -> bool | None:
    """Return whether `item` has the mark that `call` names; None if the name is not a literal."""
    name = get_string_constant(get_call_argument(call, 0, "name"))
    return name in item.marks if name else None


def _get_strings(node: ast.expr) -> tuple[str, ...]:
    """Return the literal string `node`, or the items of a collection of them; otherwise ()."""
    elements = node.elts if isinstance(node, ast.Tuple | ast.List | ast.Set) else [node]
    strings = tuple(filter(None, map(get_string_constant, elements)))
    return strings if len(strings) == len(elements) else ()


def _evaluate_comparison(
    left: ast.expr, operator: ast.cmpop, right: ast.expr, item: PytestItem
) -> bool | None:
    """Return `left in right`, `left == right` or `left is not None`, as `operator` selects."""
    if isinstance(operator, ast.Is | ast.IsNot):
        is_none = isinstance(right, ast.Constant) and right.value is None
        is_optional = format_dotted_name(left) in (f"{_ITEM}.get_closest_marker()", f"{_ITEM}.cls")
        return _evaluate_truth(left, item) if is_none and is_optional else None
    left_string, right_string = _evaluate_string(left, item), _evaluate_string(right, item)
    if left_string is None:
        return None
    if isinstance(operator, ast.Eq | ast.NotEq) and right_string is not None:
        return left_string == right_string
    if not isinstance(operator, ast.In | ast.NotIn):
        return None
    if right_string is None and (strings := _get_strings(right)):
        return left_string in strings or _get_mismatch(item)
    root, _, attribute = format_dotted_name(right).partition(".")
    if root == _ITEM and attribute in ("keywords", "path.parts"):
        keywords = [*item.marks, *item.names] if attribute == "keywords" else []
        return left_string in (*keywords, *item.path.split("/"))
    if (root, attribute) == (_ITEM, "module.__name__") and "." not in left_string:
        # The module's name has the directories only if they are packages.
        is_in_stem = left_string in (item.get_string("path.stem") or "")
        return is_in_stem or (None if left_string in item.path else False)
    return None if right_string is None else left_string in right_string or _get_mismatch(item)


def _evaluate_string(node: ast.expr, item: PytestItem) -> str | None:
    match node:
        case ast.Call(ast.Name("str"), [argument]):
            return _evaluate_string(argument, item)
        case ast.Attribute(ast.Call(ast.Name(function), [name]), "name") if function == _MARK:
            return get_string_constant(name)
        case ast.Call(ast.Attribute(receiver, "lower"), []):
            string = _evaluate_string(receiver, item)
            return string and string.lower()
    root, _, attribute = format_dotted_name(node).partition(".")
    return item.get_string(attribute) if root == _ITEM else get_string_constant(node)


def _get_mismatch(item: PytestItem) -> bool | None:
    """Return the result of a failed substring test: unknown if parameters may extend the ID."""
    return None if "parametrize" in item.marks else False


def _negate(truth: bool | None) -> bool | None:
    return None if truth is None else not truth
