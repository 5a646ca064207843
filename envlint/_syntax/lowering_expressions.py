"""Lower LibCST expressions to the intermediate representation in `operations.py`."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import libcst as cst

from envlint._syntax import operations as ir
from envlint._syntax.byte_search import normalize_identifiers
from envlint._syntax.modules import mangle_name
from envlint._syntax.parsed_definition import ParsedDefinition

NONE = ir.Literal(None)
_KEYWORD_CONSTANTS = {"None": NONE, "True": ir.Literal(True), "False": ir.Literal(False)}


@dataclass
class LexicalScope:
    """The names and properties collected for a scope while its body is lowered."""

    in_function: bool = False
    bound_names: set[str] = field(default_factory=set)
    globals: set[str] = field(default_factory=set)
    nonlocals: set[str] = field(default_factory=set)
    is_generator: bool = False
    has_closures: bool = False


def get_dotted_name(node: cst.CSTNode) -> str:
    """Return `a.b.c` if `node` is a name or a chain of attributes on a name, otherwise ""."""
    if isinstance(node, cst.Attribute):
        prefix = get_dotted_name(node.value)
        return prefix and f"{prefix}.{get_dotted_name(node.attr)}"
    return normalize_identifiers(node.value) if isinstance(node, cst.Name) else ""


def evaluate_string(node: cst.SimpleString) -> str | bytes | None:
    """Return the value of the string literal `node`, or None if it has an invalid escape."""
    text = node.value
    if text[0] in "'\"" and "\\" not in text:
        return text[3:-3] if text[:3] in ('"""', "'''") else text[1:-1]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return node.evaluated_value
        except SyntaxError, ValueError:
            return None


class ExpressionLowering(cst.CSTVisitor):
    """Visitor that converts a LibCST expression to an `ir.Expr`.

    Each `visit_*` method lowers the children that it needs and stores its result in `self.value`.
    Call `lower_expression` to get the result.
    """

    def __init__(self, definition: ParsedDefinition) -> None:
        super().__init__()
        self.definition = definition
        self.scope = LexicalScope()
        self.class_name = (
            definition.outline_node.parent.name if definition.outline_node.parent else ""
        )
        self.value: ir.Expr | None = None

    def on_visit(self, node: cst.CSTNode) -> bool:
        super().on_visit(node)
        return False  # LibCST's own traversal would copy every node, whitespace included.

    def on_leave(self, original_node: cst.CSTNode) -> None:
        """Skip LibCST's lookup of `leave_*` methods, since this visitor defines none."""

    def create_site(self, node: cst.CSTNode) -> ir.Site:
        return ir.Site(self.definition, node)

    @contextmanager
    def enter_scope(self, in_function: bool) -> Iterator[LexicalScope]:
        outer, self.scope = self.scope, LexicalScope(in_function)
        yield self.scope
        self.scope = outer

    def lower_expression(self, node: cst.CSTNode) -> ir.Expr:
        """Lower `node`. A node type without a `visit_*` method becomes an opaque operation."""
        node.visit(self)
        value, self.value = self.value, None
        return value or ir.Operation(type(node).__name__, [ir.Literal(id(node))])

    def lower_optional(self, node: cst.CSTNode | None) -> ir.Expr:
        return NONE if node is None else self.lower_expression(node)

    def lower_target(self, node: cst.CSTNode) -> ir.Expr:
        """Lower the assignment target `node`, and record the names it binds in `self.scope`."""
        if isinstance(node, cst.Name):
            self.scope.bound_names.add(node.value)
        elif isinstance(node, cst.Tuple | cst.List):
            return ir.Display([self.lower_target(element) for element in node.elements], False)
        elif isinstance(node, cst.StarredElement):
            return ir.Star(self.lower_target(node.value))
        elif isinstance(node, cst.Element):
            return self.lower_target(node.value)
        return self.lower_expression(node)

    def lower_function(
        self,
        name: str,
        node: cst.FunctionDef | cst.Lambda,
        decorators: list[ir.Expr],
        lower_body: Callable[[], list[ir.Stmt]],
    ) -> ir.Function:
        """Lower the `def` or lambda `node`, calling `lower_body` inside the function's scope."""
        signature = node.params
        groups: list[tuple[ir.ParameterKind, list[object]]] = [
            (ir.ParameterKind.POSITIONAL, [*signature.posonly_params, *signature.params]),
            (ir.ParameterKind.VAR_POSITIONAL, [signature.star_arg]),
            (ir.ParameterKind.KEYWORD, [*signature.kwonly_params]),
            (ir.ParameterKind.VAR_KEYWORD, [signature.star_kwarg]),
        ]
        parameters = [
            ir.Parameter(
                get_dotted_name(parameter.name),
                kind,
                self.lower_expression(parameter.default) if parameter.default else None,
            )
            for kind, group in groups
            for parameter in group
            if isinstance(parameter, cst.Param)
        ]
        self.scope.has_closures = True
        is_nested = self.scope.in_function or isinstance(node, cst.Lambda)
        with self.enter_scope(in_function=True) as scope:
            body = lower_body()
        bound_names = scope.bound_names.union(parameter.name for parameter in parameters)
        return ir.Function(
            name,
            parameters,
            decorators,
            body,
            self.create_site(node),
            local_names=frozenset(bound_names - scope.globals - scope.nonlocals),
            global_names=frozenset(scope.globals),
            is_generator=scope.is_generator,
            has_closures=scope.has_closures,
            is_nested=is_nested,
        )

    def visit_Lambda(self, node: cst.Lambda) -> None:
        self.value = self.lower_function(
            "<lambda>", node, [], lambda: [ir.Return(self.lower_expression(node.body))]
        )

    def visit_Name(self, node: cst.Name) -> None:
        self.value = _KEYWORD_CONSTANTS.get(node.value) or ir.Name(get_dotted_name(node))

    def visit_Attribute(self, node: cst.Attribute) -> None:
        self.value = ir.Attribute(
            self.lower_expression(node.value),
            mangle_name(get_dotted_name(node.attr), self.class_name),
        )

    def visit_Subscript(self, node: cst.Subscript) -> None:
        keys = [self.lower_expression(element.slice) for element in node.slice]
        key = keys[0] if len(keys) == 1 else ir.Display(keys, False)
        self.value = ir.Index(self.lower_expression(node.value), key)

    def visit_Index(self, node: cst.Index) -> None:
        self.value = self.lower_expression(node.value)

    def visit_Slice(self, node: cst.Slice) -> None:
        self.value = ir.Operation(
            "Slice", [*map(self.lower_optional, (node.lower, node.upper, node.step))]
        )

    def visit_Call(self, node: cst.Call) -> None:
        args: list[ir.Expr] = []
        keywords: list[tuple[str | None, ir.Expr]] = []
        for argument in node.args:
            value = self.lower_expression(argument.value)
            if argument.keyword or argument.star == "**":
                keywords.append(
                    (get_dotted_name(argument.keyword) if argument.keyword else None, value)
                )
            else:
                args.append(ir.Star(value) if argument.star else value)
        self.value = ir.Call(
            self.lower_expression(node.func), args, keywords, self.create_site(node)
        )

    def visit_Integer(self, node: cst.Integer) -> None:
        is_small = len(node.value) < 20 and node.value.isdecimal()
        self.value = ir.Literal(int(node.value)) if is_small else ir.Operation(node.value, [])

    def visit_SimpleString(self, node: cst.SimpleString) -> None:
        value = evaluate_string(node)
        self.value = ir.Operation(node.value, []) if value is None else ir.Literal(value)

    def visit_ConcatenatedString(self, node: cst.ConcatenatedString) -> None:
        parts = []
        remaining: cst.CSTNode = node
        while isinstance(remaining, cst.ConcatenatedString):
            parts.append(self.lower_expression(remaining.left))
            remaining = remaining.right
        self.value = ir.Operation("Format", [*parts, self.lower_expression(remaining)])

    def visit_FormattedString(self, node: cst.FormattedString) -> None:
        self.value = ir.Operation("Format", [self.lower_expression(part) for part in node.parts])

    def visit_FormattedStringText(self, node: cst.FormattedStringText) -> None:
        has_escapes = any(character in node.value for character in "\\{}")
        self.value = ir.Operation(node.value, []) if has_escapes else ir.Literal(node.value)

    def visit_FormattedStringExpression(
        self, node: cst.FormattedStringExpression | cst.TemplatedStringExpression
    ) -> None:
        value = self.lower_expression(node.expression)
        is_plain = not (node.conversion or node.format_spec or node.equal)
        format_spec = map(self.lower_expression, node.format_spec or ())
        self.value = value if is_plain else ir.Operation("Convert", [value, *format_spec])

    def visit_TemplatedString(self, node: cst.TemplatedString) -> None:
        self.value = ir.Operation("Template", [self.lower_expression(part) for part in node.parts])

    visit_TemplatedStringExpression = visit_FormattedStringExpression

    def visit_Element(self, node: cst.Element) -> None:
        self.value = self.lower_expression(node.value)

    def visit_StarredElement(self, node: cst.StarredElement) -> None:
        self.value = ir.Star(self.lower_expression(node.value))

    def visit_List(self, node: cst.List | cst.Set | cst.Tuple) -> None:
        items = [self.lower_expression(element) for element in node.elements]
        self.value = ir.Display(items, mutable=not isinstance(node, cst.Tuple))

    visit_Set = visit_Tuple = visit_List

    def visit_Dict(self, node: cst.Dict) -> None:
        items = []
        for element in node.elements:
            key = (
                self.lower_expression(element.key) if isinstance(element, cst.DictElement) else None
            )
            items.append((key, self.lower_expression(element.value)))
        self.value = ir.DictDisplay(items)

    def lower_comprehension(self, clause: cst.CompFor | None, innermost: ir.Stmt) -> ir.Stmt:
        """Lower the `for` and `if` clauses from `clause` on to nested statements around
        `innermost`.
        """
        if clause is None:
            return innermost
        body = self.lower_comprehension(clause.inner_for_in, innermost)
        for condition in reversed(clause.ifs):
            body = ir.If([(self.lower_expression(condition.test), [body])], [])
        with self.enter_scope(self.scope.in_function):
            target = self.lower_target(clause.target)
        return ir.Loop(target, self.lower_expression(clause.iter), [body], [])

    def visit_ListComp(self, node: cst.ListComp | cst.SetComp | cst.GeneratorExp) -> None:
        collect = ir.Collect(None, self.lower_expression(node.elt))
        self.value = ir.Comprehension(self.lower_comprehension(node.for_in, collect), is_dict=False)

    visit_SetComp = visit_GeneratorExp = visit_ListComp

    def visit_DictComp(self, node: cst.DictComp) -> None:
        collect = ir.Collect(self.lower_expression(node.key), self.lower_expression(node.value))
        self.value = ir.Comprehension(self.lower_comprehension(node.for_in, collect), is_dict=True)

    def visit_StarredDictComp(self, node: cst.StarredDictComp) -> None:
        collect = ir.Collect(None, ir.Star(self.lower_expression(node.value)))
        self.value = ir.Comprehension(self.lower_comprehension(node.for_in, collect), is_dict=True)

    def visit_BinaryOperation(self, node: cst.BinaryOperation) -> None:
        operands = [self.lower_expression(node.left), self.lower_expression(node.right)]
        self.value = ir.Operation(type(node.operator).__name__, operands)

    def visit_Comparison(self, node: cst.Comparison) -> None:
        operands = [self.lower_expression(node.left)]
        operands += [
            self.lower_expression(comparison.comparator) for comparison in node.comparisons
        ]
        operators = [type(comparison.operator).__name__ for comparison in node.comparisons]
        negated_operator = {"NotEqual": "Equal", "NotIn": "In", "IsNot": "Is"}.get(
            " ".join(operators)
        )
        if negated_operator:
            self.value = ir.Not(ir.Operation(negated_operator, operands))
        else:
            self.value = ir.Operation(" ".join(operators), operands)

    def visit_UnaryOperation(self, node: cst.UnaryOperation) -> None:
        value = self.lower_expression(node.expression)
        match node.operator, value:
            case cst.Not(), _:
                self.value = ir.Not(value)
            case cst.Minus(), ir.Literal(int() as number):
                self.value = ir.Literal(-number)
            case _:
                self.value = ir.Operation(type(node.operator).__name__, [value])

    def visit_BooleanOperation(self, node: cst.BooleanOperation) -> None:
        is_and = isinstance(node.operator, cst.And)
        left, right = self.lower_expression(node.left), self.lower_expression(node.right)
        if isinstance(left, ir.BooleanOperation) and left.is_and == is_and:
            left.operands.append(right)
            self.value = left
        else:
            self.value = ir.BooleanOperation(is_and, [left, right])

    def visit_IfExp(self, node: cst.IfExp) -> None:
        test, then = self.lower_expression(node.test), self.lower_expression(node.body)
        self.value = ir.Conditional(test, then, self.lower_expression(node.orelse))

    def visit_NamedExpr(self, node: cst.NamedExpr) -> None:
        self.lower_target(node.target)
        self.value = ir.Walrus(get_dotted_name(node.target), self.lower_expression(node.value))

    def visit_Await(self, node: cst.Await) -> None:
        self.value = self.lower_expression(node.expression)

    def visit_Yield(self, node: cst.Yield) -> None:
        self.scope.is_generator = True
        self.value = ir.Operation("Sent", [self.lower_optional(node.value)])
