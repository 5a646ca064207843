"""Evaluate the values that `parametrize`, or a fixture's `params`, passes to a test.

A test receives only the functions that may write a resource. Other parameters stay unknown.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace

from envlint._interpreter import exceptions, names
from envlint._interpreter import values as v
from envlint._interpreter.execution import Execution
from envlint._interpreter.models import containers
from envlint._interpreter.values import Value
from envlint._syntax import operations as ir
from envlint._syntax.lowering import get_lowered_statements
from envlint._syntax.modules import OutlineNode


def get_parametrized_functions(
    execution: Execution, test: ir.Function, instance: v.HeapObject | None
) -> list[dict[str, Value]]:
    """Return a {parameter: function} dict for each `parametrize` row that passes a writer.

    The marks of `test` and those on the classes of `instance` are included.
    """
    classes = (
        names.get_project_classes(execution, instance.cls) if instance and instance.cls else []
    )
    decorated: list[ir.Function | ir.Class] = [test, *(cls.node for cls in classes)]
    rows = []
    for node in decorated:
        for mark in _find_relevant_marks(execution, node, "parametrize"):
            with _enter_module_scope(execution, node):
                rows += [] if _is_indirect(mark) else _evaluate_parametrize_mark(execution, mark)
    writer_rows = (
        {name: value for name, value in row.items() if _may_write_resource(execution, value)}
        for row in rows
    )
    return list(filter(None, writer_rows))


def get_parameter_values(
    execution: Execution, decorated: list[ir.Function | ir.Class], name: str, *, is_indirect: bool
) -> list[Value]:
    """Return the values that the `parametrize` marks of `decorated` give the parameter `name`.

    If `is_indirect`, `name` is a fixture, and the values are those of its `request.param`.
    """
    values: list[Value] = []
    marks = (mark for node in decorated for mark in _iter_applicable_marks(execution, node))
    for mark in dict.fromkeys(marks):
        is_parametrize = exceptions.get_exception_name(mark.function) == "parametrize"
        if is_parametrize and (is_indirect or not _is_indirect(mark, name)):
            with _enter_module_scope(execution, mark):
                rows = _evaluate_parametrize_mark(execution, mark)
            values += [row[name] for row in rows if name in row]
    return values


def _iter_applicable_marks(execution: Execution, node: ir.Function | ir.Class) -> Iterator[ir.Call]:
    """Yield the marks of `node`, of the classes around it and of its module.

    A mark is a decorator or an item of `pytestmark`, and may be a name for the call.
    """
    outline_node: OutlineNode | None = node.site.definition.outline_node
    assert outline_node
    project, top_level = execution.context.project, outline_node.module.outline_nodes

    def list_assigned(outline_nodes: list[OutlineNode], name: str) -> list[ir.Expr]:
        binders = project.find_binders(outline_nodes, name)
        statements = (each for binder in binders for each in get_lowered_statements(binder))
        return [each.value for each in statements if isinstance(each, ir.Assign)]

    marks = [*node.decorators, *list_assigned(top_level, "pytestmark")]
    while outline_node:
        marks += list_assigned(outline_node.members, "pytestmark")
        for statement in get_lowered_statements(outline_node) if outline_node.is_class else ():
            marks += statement.decorators if isinstance(statement, ir.Class) else ()
        outline_node = outline_node.parent
    expanded_names = set()
    for mark in marks:
        if isinstance(mark, ir.Call):
            yield mark
        elif isinstance(mark, ir.Display):
            marks += mark.items
        elif isinstance(mark, ir.Name) and mark.id not in expanded_names:
            expanded_names.add(mark.id)
            marks += list_assigned(top_level, mark.id)


def get_fixture_parameters(execution: Execution, fixture: ir.Function) -> list[Value]:
    """Return the items of the `params` of `fixture`."""
    tables = (dict(mark.keywords).get("params") for mark in _find_marks(fixture, "fixture"))
    with _enter_module_scope(execution, fixture):
        return [
            cell
            for table in filter(None, tables)
            for row in _evaluate_table(execution, table, is_single_column=True)
            for cell in row
        ]


def choose_fixture_parameter(execution: Execution, fixture: ir.Function) -> Value | None:
    """Fork one path for each writer in the `params` of `fixture`, and return that writer.

    The result is the value of `request.param`. Return None if no parameter is a writer.
    """
    if not _find_relevant_marks(execution, fixture, "fixture"):
        return None
    cells = get_fixture_parameters(execution, fixture)
    functions = [cell for cell in cells if _may_write_resource(execution, cell)]
    if not functions:
        return None
    return execution.choose_outcome(
        lambda state: [replace(state.copy(), result=function) for function in functions]
    )


def _enter_module_scope(
    execution: Execution, node: ir.Function | ir.Class | ir.Call
) -> AbstractContextManager[None]:
    scope = execution.context.get_module_scope(node.site.definition.outline_node.module)
    return execution.override_modes(scope=scope, calls_may_fail=False)


def _find_relevant_marks(
    execution: Execution, node: ir.Function | ir.Class, name: str
) -> list[ir.Call]:
    """Return `_find_marks(node, name)` if the decorators may access a resource, else none.

    A parameter table may be huge, so it is evaluated only where it can matter.
    """
    outline_node = node.site.definition.outline_node
    if not outline_node.may_contain(
        "param"
    ) or not execution.context.call_graph.may_decorators_access_resource(outline_node):
        return []
    return _find_marks(node, name)


def _find_marks(node: ir.Function | ir.Class, name: str) -> list[ir.Call]:
    """Return the decorator calls of `node` whose function is called `name`."""
    calls = (mark for mark in node.decorators if isinstance(mark, ir.Call))
    return [mark for mark in calls if exceptions.get_exception_name(mark.function) == name]


def _may_write_resource(execution: Execution, value: Value) -> bool:
    """Return whether `value` is a callable that is relevant to the tracked resource."""
    is_callable = v.unwrap_function(value) or isinstance(value, v.ExternalRef | v.ModelledMethod)
    return bool(is_callable) and execution.is_relevant(value)


def _is_indirect(mark: ir.Call, name: str = "") -> bool:
    """Return whether `mark` may pass the parameter `name`, or else any parameter, to a fixture."""
    match dict(mark.keywords).get("indirect"):
        case None | ir.Literal(False):
            return False
        case ir.Display(items=items) if name:
            return any(not isinstance(item, ir.Literal) or item.value == name for item in items)
    return True


def _evaluate_parametrize_mark(execution: Execution, mark: ir.Call) -> list[dict[str, Value]]:
    """Return, for each row of `mark`, the value of each parameter."""
    arguments = dict(zip(("argnames", "argvalues"), mark.args, strict=False))
    arguments.update((name, value) for name, value in mark.keywords if name)
    if "argnames" not in arguments or "argvalues" not in arguments:
        return []
    argnames_value = execution.evaluate(arguments["argnames"])
    texts = (
        [argnames_value]
        if v.get_string(argnames_value)
        else containers.get_elements(execution, argnames_value)
    )
    argnames = [part.strip() for text in texts for part in (v.get_string(text) or "").split(",")]
    is_single_column = len(argnames) == 1 and v.get_string(argnames_value) is not None
    return [
        dict(zip(argnames, row, strict=False))
        for row in _evaluate_table(execution, arguments["argvalues"], is_single_column)
    ]


def _evaluate_table(
    execution: Execution, table: ir.Expr, is_single_column: bool
) -> list[list[Value]]:
    """Return the values of each row of `table`, unwrapping `pytest.param(...)`.

    If `is_single_column`, each row is one value rather than a tuple of values.
    """

    def get_cells(row: Value) -> list[Value]:
        return [row] if is_single_column else containers.get_elements(execution, row)

    if not isinstance(table, ir.Display):
        return [
            get_cells(row) for row in containers.get_elements(execution, execution.evaluate(table))
        ]
    return [
        [execution.evaluate(cell) for cell in row.args]
        if isinstance(row, ir.Call) and exceptions.get_exception_name(row.function) == "param"
        else get_cells(execution.evaluate(row))
        for row in table.items
    ]
