"""Parsed definitions, functions and statements, linked to the source lines that a fix edits."""

import ast
from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import libcst as cst

from envlint._fixes.editing.edit_buffer import UnfixableError
from envlint._fixes.editing.snippets import generate_name, parse_line
from envlint._fixes.editing.source_lines import LogicalLine, SourceLines
from envlint._project.resolution import NameResolver
from envlint._syntax.facts import Facts, get_callee_name, iter_scope_nodes
from envlint._syntax.operations import Site
from envlint._syntax.parsed_definition import ParsedDefinition, Span
from envlint._syntax.python_tree import parse_facts

BASES_WITHOUT_HOOKS = ("builtins.object", "unittest.TestCase", "unittest.IsolatedAsyncioTestCase")


@dataclass(eq=False)
class SourceStatement:
    """A statement with its position, its parent and its nested statements.

    `node` is the LibCST node, which supplies source positions. `facts` comes from `ast` and
    describes what the statement does. `block` lists the statements of the same block, this one
    included.
    """

    definition: EditableDefinition
    node: cst.CSTNode
    span: Span
    parent: SourceStatement | None
    block: list[SourceStatement]
    clause: str
    """The parent's clause that contains the statement: "body", "else", "except" or "finally"."""
    children: list[SourceStatement] = field(default_factory=list)

    @cached_property
    def line(self) -> LogicalLine:
        """The logical line on which the statement starts, not counting decorators."""
        return self.definition.source.get_line(self.span.line)

    @cached_property
    def lines(self) -> list[LogicalLine]:
        """All logical lines of the statement, including its decorators."""
        first = self.definition.get_span([*getattr(self.node, "decorators", ()), self.node][0])
        source = self.definition.source
        start, end = source.get_line(first.line), source.get_line(self.span.end_line)
        return source.lines[start.index : end.index + 1]

    @cached_property
    def has_own_line(self) -> bool:
        """Whether no other statement or clause header shares the statement's first line."""
        is_first = not self.definition.source.get_code_offset(self.line, *self.span[:2])
        return is_first and ";" not in self.line.masked.rstrip(" ;")

    @cached_property
    def facts(self) -> Facts:
        if not self.children:
            return parse_line(self.definition.source.get_text(self.span))
        code = "".join(f"{line.text}\n" for line in self.lines)
        return parse_facts(code, self.lines[0].first_row, is_indented=bool(self.line.indent))

    @property
    def tree(self) -> ast.AST | None:
        return next(iter(self.facts.tree), None)

    @property
    def later_siblings(self) -> list[SourceStatement]:
        return self.block[self.block.index(self) + 1 :]

    @property
    def path(self) -> list[SourceStatement]:
        """The statements that contain this one, outermost first, and then this one."""
        return [*self.parent.path, self] if self.parent else [self]

    def get_text(self, node: ast.AST) -> str:
        """Return the source of `node`, a part of the `tree` of a simple statement."""
        return ast.get_source_segment(self.definition.source.get_text(self.span), node) or ""

    def contains_span(self, span: Span) -> bool:
        return self.span[:2] <= span[:2] < self.span[2:]

    def is_only(self, node: cst.CSTNode) -> bool:
        """Return whether the statement is `node`, or evaluates `node` and discards the result."""
        return node is (self.node.value if isinstance(self.node, cst.Expr) else self.node)

    def iter_descendants(self, *, enters_definitions: bool = True) -> Iterator[SourceStatement]:
        for child in self.children:
            yield child
            if enters_definitions or not isinstance(child.node, cst.FunctionDef | cst.ClassDef):
                yield from child.iter_descendants(enters_definitions=enters_definitions)


def _iter_suites(node: cst.CSTNode) -> Iterator[tuple[str, cst.BaseSuite]]:
    """Yield the clause name and the body of each block of the compound statement `node`.

    An `elif` and a `case` count as "else", because they run conditionally.
    """
    if isinstance(node, cst.Match):
        yield from (("else", case.body) for case in node.cases)
    elif isinstance(node, cst.BaseCompoundStatement):
        yield "body", node.body
        yield from (("except", handler.body) for handler in getattr(node, "handlers", ()))
        clause = node
        while clause := getattr(clause, "orelse", None):  # type: ignore[assignment]
            yield "else", clause.body
        if finalbody := getattr(node, "finalbody", None):
            yield "finally", finalbody.body


class EditableDefinition:
    """A function, class member or top-level statement, as a tree of `SourceStatement`."""

    def __init__(self, source: SourceLines, resolver: NameResolver, parsed: ParsedDefinition):
        self.source, self.parsed_definition, self.resolver = source, parsed, resolver
        self.outline_node, self.get_span = parsed.outline_node, parsed.get_span
        self.top_statements = self._build_block(parsed.nodes, None, "body")

    def _build_block(
        self, nodes: Sequence[cst.CSTNode], parent: SourceStatement | None, clause: str
    ) -> list[SourceStatement]:
        block: list[SourceStatement] = []
        for outer in nodes:
            for node in outer.body if isinstance(outer, cst.SimpleStatementLine) else [outer]:
                statement = SourceStatement(self, node, self.get_span(node), parent, block, clause)
                block.append(statement)
                for child_clause, suite in _iter_suites(node):
                    statement.children += self._build_block(suite.body, statement, child_clause)
        return block

    def find_statement(self, node: cst.CSTNode) -> SourceStatement:
        """Return the innermost statement that contains `node`."""
        span, innermost, block = self.get_span(node), self.top_statements[0], self.top_statements
        while index := bisect_right(block, span[:2], key=lambda statement: statement.span[:2]):
            if not block[index - 1].contains_span(span):
                break
            innermost, block = block[index - 1], block[index - 1].children
        return innermost

    def get_text(self, node: cst.CSTNode) -> str:
        return self.source.get_text(self.get_span(node))

    def find_values(self, node: ast.expr) -> list[ast.expr | None]:
        """Return the expressions that the variable or attribute `node` is assigned, or `[node]`.

        A variable is looked up in this definition or else in its module, and an attribute in the
        enclosing class. An item is None for an unknown value, such as an import or a parameter.
        """
        scope, values = self.outline_node, list[ast.expr | None]()
        find_binders = self.resolver.project.find_binders
        if isinstance(node, ast.Name):
            if not (values := find_assigned_values(scope.facts, node.id)):
                for binder in find_binders(scope.module.outline_nodes, node.id):
                    values += find_assigned_values(binder.facts, node.id) or [None]
        elif isinstance(node, ast.Attribute):
            for member in scope.parent.members if scope.parent else [scope]:
                for target, value in member.facts.assignments:
                    if node.attr in (getattr(target, "attr", ""), getattr(target, "id", "")):
                        values.append(value)
        return values or [node]


def find_assigned_values(facts: Facts, name: str) -> list[ast.expr | None]:
    """Return the value of each binding of the variable `name` in `facts`.

    An item is None for a binding without a value expression: a parameter or a loop variable, for
    example.
    """
    assigned = dict(facts.assignments)
    stores = (node for node in facts.find_nodes(ast.Name) if isinstance(node.ctx, ast.Store))
    values = [assigned.get(node) for node in stores if node.id == name]
    return values + [None for parameter in facts.find_nodes(ast.arg) if parameter.arg == name]


class EditableFunction:
    """The test, fixture, setup, teardown or helper function that a fix edits."""

    def __init__(self, definition: EditableDefinition, node: cst.FunctionDef) -> None:
        self.definition, self.node, self.source = definition, node, definition.source
        self.statement = definition.find_statement(node.name)
        self.name, self.outline_node = node.name.value, definition.outline_node
        self.header, self.body = self.statement.line, self.statement.children
        self.is_teardown = "teardown" in self.name.lower()

    @cached_property
    def lines(self) -> list[LogicalLine]:
        """The logical lines of the function's body."""
        return self.source.get_body_lines(self.header)

    @cached_property
    def facts(self) -> Facts:
        """The facts of the whole function, including its decorators and parameters."""
        return self.statement.facts if self.statement.parent else self.outline_node.facts

    @cached_property
    def body_facts(self) -> Facts:
        return Facts(*self.facts.definition.body) if self.facts.definition else self.facts

    @property
    def body_indent(self) -> str:
        """The indentation of the body. Raises `UnfixableError` for a one-line `def`."""
        if not self.header.is_header:
            raise UnfixableError("the function body is on the `def` line; move it to its own lines")
        return self.body[0].line.indent

    @cached_property
    def parameters(self) -> list[cst.Param]:
        return [child for child in self.node.params.children if isinstance(child, cst.Param)]

    @property
    def decorator_names(self) -> list[str]:
        """The dotted names of the function's decorators."""
        return [get_callee_name(decorator) for decorator in self.facts.decorators]

    @property
    def is_context_manager(self) -> bool:
        return any(name.endswith("contextmanager") for name in self.decorator_names)

    @property
    def all_decorators(self) -> list[ast.expr]:
        """The decorators of the function and of its class."""
        parent = self.outline_node.parent
        return [*self.facts.decorators, *(parent.facts.decorators if parent else ())]

    @property
    def receiver(self) -> str | None:
        """The name of a method's first parameter; None for a function or a static method."""
        outer = self.statement.parent
        is_method = isinstance(outer.node, cst.ClassDef) if outer else self.outline_node.parent
        is_bound = is_method and self.parameters and "staticmethod" not in self.decorator_names
        return self.parameters[0].name.value if is_bound else None

    @property
    def has_custom_base(self) -> bool:
        """Whether the function's class has a base that may define its own setup or teardown."""
        cls, find_name = self.outline_node.parent, self.definition.resolver.find_library_name
        bases = [find_name(cls, base) for base in cls.facts.bases] if cls else []
        return not set(bases) <= set(BASES_WITHOUT_HOOKS)

    @cached_property
    def own_statements(self) -> list[SourceStatement]:
        """The body's statements in source order, without those of nested functions or classes."""
        return list(self.statement.iter_descendants(enters_definitions=False))

    @property
    def return_statements(self) -> list[SourceStatement]:
        return [own for own in self.own_statements if isinstance(own.node, cst.Return)]

    @property
    def returns_value(self) -> bool:
        return any(getattr(statement.node, "value", None) for statement in self.return_statements)

    @property
    def first_statement(self) -> SourceStatement:
        """The first statement after the docstring, or the docstring if there is no other."""
        return self.body[:2][-1 if self.node.get_docstring() is not None else 0]

    @property
    def first_line(self) -> LogicalLine:
        """The line of `first_statement`, or the first of the comment lines directly above it."""
        return self.source.find_comment_start(self.first_statement.lines[0])

    @property
    def last_line(self) -> LogicalLine:
        """The last line of code in the body, ignoring trailing comments."""
        return self.body[-1].lines[-1]

    def get_path(self, statement: SourceStatement) -> list[SourceStatement]:
        """Return the part of `statement.path` that is inside this function."""
        return statement.path[len(self.statement.path) :] or [statement]

    def contains_site(self, site: Site) -> bool:
        is_own = site.definition is self.definition.parsed_definition
        return is_own and self.statement.contains_span(site.definition.get_span(site.node))

    def is_unconditional(self, statement: SourceStatement) -> bool:
        """Return whether only `with`, `try` and `for` bodies enclose `statement`."""
        path = self.get_path(statement)
        is_plain = all(isinstance(outer.node, cst.With | cst.Try | cst.For) for outer in path[:-1])
        return is_plain and all(inner.clause == "body" for inner in path[1:])

    @cached_property
    def is_generator(self) -> bool:
        nodes = iter_scope_nodes(*self.body_facts.tree)
        return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in nodes)

    @cached_property
    def used_names(self) -> set[str]:
        names = {parameter.arg for parameter in self.facts.find_nodes(ast.arg)}
        names.update(*(line.facts.bound_names for line in self.lines))
        return names | self.facts.names | self.facts.global_names

    def find_binding_line(self, name: str) -> LogicalLine | None:
        """Return the first line that binds `name` as a parameter or local variable, or None."""
        if any(parameter.name.value == name for parameter in self.parameters):
            return self.header
        return next((line for line in self.lines if name in line.facts.bound_names), None)

    def generate_name(self, *preferred_names: str, reserved_names: Collection[str] = ()) -> str:
        """Return a name for a new variable that is neither used here nor reserved."""
        return generate_name({*self.used_names, *reserved_names}, *preferred_names)
