"""Lower LibCST statements to the intermediate representation in `operations.py`."""

from collections.abc import Sequence

import libcst as cst

from envlint._syntax import operations as ir
from envlint._syntax.limits import NotAnalyzed
from envlint._syntax.lowering_expressions import NONE, ExpressionLowering, get_dotted_name
from envlint._syntax.modules import OutlineNode, OutlineNodeKind
from envlint._syntax.parsed_definition import ParsedDefinition


def get_parsed_definition(outline_node: OutlineNode) -> ParsedDefinition:
    return _lower_once(outline_node).definition


def get_lowered_statements(outline_node: OutlineNode) -> list[ir.Stmt]:
    return _lower_once(outline_node).statements


def _lower_once(outline_node: OutlineNode) -> ir.LoweredDefinition:
    if outline_node.lowered is None:
        outline_node.lowered = _lower_outline_node(outline_node)
    lowered: ir.LoweredDefinition = outline_node.lowered
    return lowered


def _lower_outline_node(outline_node: OutlineNode) -> ir.LoweredDefinition:
    """Parse `outline_node` with LibCST and lower it. Raise `NotAnalyzed` if parsing fails.

    For the body of a function, the error is deferred until the body runs, so that the other tests
    of the file are still analyzed. The members of a class are parsed separately.
    """
    try:
        definition = ParsedDefinition(outline_node, is_header_only=bool(outline_node.members))
    except NotAnalyzed as error:
        if not outline_node.is_function:
            raise
        return _lower_function_header(outline_node, error)
    statements = StatementLowering(definition).lower_statements(definition.nodes)
    if outline_node.members and isinstance(statements[0], ir.Class):
        statements[0].members = outline_node.members
    return ir.LoweredDefinition(definition, statements)


def _lower_function_header(outline_node: OutlineNode, error: NotAnalyzed) -> ir.LoweredDefinition:
    """Lower the function `outline_node` with a body that raises `error`."""
    definition = ParsedDefinition(outline_node, is_header_only=True)
    (statement,) = StatementLowering(definition).lower_statements(definition.nodes)
    assert isinstance(statement, ir.Define)
    statement.function.body = [ir.Unparsed(error)]
    return ir.LoweredDefinition(definition, [statement])


class StatementLowering(ExpressionLowering):
    """Visitor whose `visit_*` methods append `ir.Stmt` nodes to the block being built.

    Statements without a `visit_*` method, such as `pass`, produce no IR.
    """

    def __init__(self, definition: ParsedDefinition) -> None:
        super().__init__(definition)
        self._current_block: list[ir.Stmt] = []

    def emit(self, *statements: ir.Stmt) -> None:
        self._current_block += statements

    def lower_statements(self, nodes: Sequence[cst.CSTNode]) -> list[ir.Stmt]:
        outer, self._current_block = self._current_block, []
        for node in nodes:
            node.visit(self)
        lowered, self._current_block = self._current_block, outer
        return lowered

    def lower_clause(self, clause: cst.Else | cst.Finally | None) -> list[ir.Stmt]:
        return self.lower_statements(clause.body.body) if clause else []

    def visit_SimpleStatementLine(self, node: cst.SimpleStatementLine) -> None:
        for statement in node.body:
            statement.visit(self)

    def visit_Expr(self, node: cst.Expr) -> None:
        self.emit(
            *(self.lower_yield(node.value) or [ir.Evaluate(self.lower_expression(node.value))])
        )

    def lower_yield(self, node: cst.BaseExpression | None) -> list[ir.Stmt]:
        """Return the IR statements for `node` if it is a `yield`, otherwise an empty list.

        The interpreter can suspend and resume a generator only between statements.
        """
        if not isinstance(node, cst.Yield):
            return []
        self.scope.is_generator = True
        if not isinstance(node.value, cst.From):
            return [ir.Yield(self.lower_optional(node.value))]
        self.scope.bound_names.add(ir.DELEGATED)
        delegate, value = self.lower_expression(node.value.item), ir.Name(ir.DELEGATED)
        return [ir.With(delegate, value, [ir.Yield(value)], self.create_site(node))]

    def lower_assignment(
        self, node: cst.CSTNode, targets: list[cst.BaseExpression], value: cst.BaseExpression
    ) -> None:
        yield_statements = self.lower_yield(value)
        result = ir.Operation("Sent", []) if yield_statements else self.lower_expression(value)
        self.emit(
            *yield_statements,
            ir.Assign(
                [self.lower_target(target) for target in targets], result, self.create_site(node)
            ),
        )

    def visit_Assign(self, node: cst.Assign) -> None:
        self.lower_assignment(node, [assigned.target for assigned in node.targets], node.value)

    def visit_AnnAssign(self, node: cst.AnnAssign) -> None:
        if node.value is None:
            self.lower_target(node.target)
        else:
            self.lower_assignment(node, [node.target], node.value)

    def visit_AugAssign(self, node: cst.AugAssign) -> None:
        operator = type(node.operator).__name__.removesuffix("Assign")
        target, value = self.lower_target(node.target), self.lower_expression(node.value)
        self.emit(ir.AugmentedAssign(target, operator, value, self.create_site(node)))

    def visit_Del(self, node: cst.Del) -> None:
        target = self.lower_target(node.target)
        targets = target.items if isinstance(target, ir.Display) else [target]
        self.emit(ir.Delete(targets, self.create_site(node)))

    def visit_Return(self, node: cst.Return) -> None:
        yield_statements = self.lower_yield(node.value)
        self.emit(
            *yield_statements,
            ir.Return(
                NONE if yield_statements else self.lower_optional(node.value),
                self.create_site(node),
            ),
        )

    def visit_Raise(self, node: cst.Raise) -> None:
        self.emit(
            ir.Raise(self.lower_expression(node.exc) if node.exc else None, self.create_site(node))
        )

    def visit_Assert(self, node: cst.Assert) -> None:
        self.emit(ir.Assert(self.lower_expression(node.test), self.create_site(node)))

    def visit_Break(self, node: cst.Break) -> None:
        self.emit(ir.Jump(ir.JumpKind.BREAK, self.create_site(node)))

    def visit_Continue(self, node: cst.Continue) -> None:
        self.emit(ir.Jump(ir.JumpKind.CONTINUE, self.create_site(node)))

    def visit_Global(self, node: cst.Global) -> None:
        self.scope.globals.update(get_dotted_name(item.name) for item in node.names)

    def visit_Nonlocal(self, node: cst.Nonlocal) -> None:
        self.scope.nonlocals.update(get_dotted_name(item.name) for item in node.names)

    def visit_Import(self, node: cst.Import | cst.LazyImport) -> None:
        for alias in node.names:
            path = get_dotted_name(alias.name)
            module = path if alias.asname else path.partition(".")[0]
            name = get_dotted_name(alias.asname.name) if alias.asname else module
            self.scope.bound_names.add(name)
            self.emit(ir.Import(name, module, 0, None, path))

    def visit_ImportFrom(self, node: cst.ImportFrom | cst.LazyImportFrom) -> None:
        module, level = get_dotted_name(node.module) if node.module else "", len(node.relative)
        if isinstance(node.names, cst.ImportStar):
            self.emit(ir.Import("*", module, level, None, module))
            return
        for alias in node.names:
            name = get_dotted_name(alias.asname.name if alias.asname else alias.name)
            self.scope.bound_names.add(name)
            self.emit(ir.Import(name, module, level, get_dotted_name(alias.name), module))

    visit_LazyImport = visit_Import
    visit_LazyImportFrom = visit_ImportFrom

    def visit_If(self, node: cst.If) -> None:
        branches = []
        clause: cst.If | cst.Else | None = node
        while isinstance(clause, cst.If):
            branches.append(
                (self.lower_expression(clause.test), self.lower_statements(clause.body.body))
            )
            clause = clause.orelse
        self.emit(ir.If(branches, self.lower_clause(clause)))

    def visit_Match(self, node: cst.Match) -> None:
        subject = self.lower_expression(node.subject)
        branches = [
            (self.lower_case_test(subject, case), self.lower_statements(case.body.body))
            for case in node.cases
        ]
        self.emit(ir.Evaluate(subject), ir.If(branches, []))

    def lower_case_test(self, subject: ir.Expr, case: cst.MatchCase) -> ir.Expr:
        """Return the condition under which `subject` matches `case`.

        Wildcard, capture, `str()` and value patterns are modelled. Any other pattern becomes an
        unknown condition.
        """
        pattern = case.pattern
        test: ir.Expr = ir.Operation("Match", [ir.Literal(id(case))])
        if isinstance(pattern, cst.MatchAs) and pattern.pattern is None:
            test = ir.Walrus(get_dotted_name(pattern.name), subject) if pattern.name else NONE
            self.scope.bound_names.update([get_dotted_name(pattern.name)] if pattern.name else [])
            test = ir.BooleanOperation(False, [test, ir.Literal(True)])
        elif isinstance(pattern, cst.MatchClass) and get_dotted_name(pattern.cls) == "str":
            test = ir.Call(
                ir.Name("isinstance"), [subject, ir.Name("str")], [], self.create_site(pattern)
            )
            for subpattern in (element.value for element in pattern.patterns):
                if isinstance(subpattern, cst.MatchAs) and subpattern.name:
                    self.scope.bound_names.add(get_dotted_name(subpattern.name))
                    capture = ir.BooleanOperation(
                        False,
                        [ir.Walrus(get_dotted_name(subpattern.name), subject), ir.Literal(True)],
                    )
                    test = ir.BooleanOperation(True, [test, capture])
        elif isinstance(pattern, cst.MatchValue | cst.MatchSingleton):
            test = ir.Operation("Equal", [subject, self.lower_expression(pattern.value)])
        return (
            ir.BooleanOperation(True, [test, self.lower_expression(case.guard)])
            if case.guard
            else test
        )

    def visit_For(self, node: cst.For) -> None:
        target, source = self.lower_target(node.target), self.lower_expression(node.iter)
        body, orelse = self.lower_statements(node.body.body), self.lower_clause(node.orelse)
        self.emit(ir.Loop(target, source, body, orelse, self.create_site(node.target)))

    def visit_While(self, node: cst.While) -> None:
        test = self.lower_expression(node.test)
        self.emit(
            ir.Loop(
                None, test, self.lower_statements(node.body.body), self.lower_clause(node.orelse)
            )
        )

    def visit_Try(self, node: cst.Try | cst.TryStar) -> None:
        body = self.lower_statements(node.body.body)
        handlers = []
        for handler in node.handlers:
            name = get_dotted_name(handler.name.name) if handler.name else None
            self.scope.bound_names.update([name] if name else [])
            errors = self.lower_expression(handler.type) if handler.type else None
            handlers.append(ir.Handler(errors, name, self.lower_statements(handler.body.body)))
        self.emit(
            ir.Try(
                body, handlers, self.lower_clause(node.orelse), self.lower_clause(node.finalbody)
            )
        )

    visit_TryStar = visit_Try

    def visit_With(self, node: cst.With) -> None:
        body = self.lower_statements(node.body.body)
        for item in reversed(node.items):
            target = self.lower_target(item.asname.name) if item.asname else None
            body = [
                ir.With(self.lower_expression(item.item), target, body, self.create_site(item.item))
            ]
        self.emit(*body)

    def visit_FunctionDef(self, node: cst.FunctionDef) -> None:
        self.scope.bound_names.add(get_dotted_name(node.name))
        decorators = [self.lower_expression(line.decorator) for line in node.decorators]
        function = self.lower_function(
            get_dotted_name(node.name),
            node,
            decorators,
            lambda: self.lower_statements(node.body.body),
        )
        self.emit(ir.Define(function))

    def visit_ClassDef(self, node: cst.ClassDef) -> None:
        self.scope.bound_names.add(get_dotted_name(node.name))
        self.scope.has_closures = True
        bases = [self.lower_expression(base.value) for base in node.bases]
        decorators = [self.lower_expression(line.decorator) for line in node.decorators]
        outer_name, self.class_name = self.class_name, get_dotted_name(node.name)
        members = [self.lower_class_member(statement) for statement in node.body.body]
        self.class_name = outer_name
        self.emit(
            ir.Class(get_dotted_name(node.name), bases, decorators, members, self.create_site(node))
        )

    def lower_class_member(self, node: cst.CSTNode) -> OutlineNode:
        """Lower the class-body statement `node`, and wrap it in a new `OutlineNode`.

        This handles classes that the outline does not split, such as one inside a function. The new
        node has `is_nested` set and shares the text range of the enclosing outline node.
        """
        with self.enter_scope(self.scope.in_function) as scope:
            lowered = self.lower_statements([node])
        outer, bound_names = self.definition.outline_node, frozenset(scope.bound_names)
        member = OutlineNode(outer.module, outer, outer.start, outer.header_start, outer.end)
        member.is_nested, member.lowered = True, ir.LoweredDefinition(self.definition, lowered)
        match lowered:
            case [ir.Define(function)]:
                member.kind, member.name = OutlineNodeKind.FUNCTION, function.name
            case [ir.Class(name)]:
                member.kind, member.name = OutlineNodeKind.CLASS, name
            case _:
                member.kind, member.name = OutlineNodeKind.OTHER, ""
        vars(member).update(bound_names=bound_names, candidate_bound_names=bound_names)
        return member
