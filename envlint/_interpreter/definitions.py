"""`def` and `class` statements, and their decorators."""

from envlint._interpreter import context_managers, expressions, names
from envlint._interpreter import values as v
from envlint._interpreter.execution import Execution
from envlint._interpreter.values import Value, WrapperKind
from envlint._library_specs.scopes import Scope
from envlint._syntax import operations as ir
from envlint._syntax.lowering import get_lowered_statements

_WRAPPER_KINDS = {
    "builtins.staticmethod": WrapperKind.STATICMETHOD,
    "builtins.classmethod": WrapperKind.CLASSMETHOD,
    "builtins.property": WrapperKind.PROPERTY,
    "functools.cached_property": WrapperKind.PROPERTY,
    "contextlib.contextmanager": WrapperKind.CONTEXTMANAGER,
    "contextlib.asynccontextmanager": WrapperKind.CONTEXTMANAGER,
}


def evaluate_decorators(execution: Execution, nodes: list[ir.Expr]) -> list[Value]:
    with execution.override_modes(follows_all_calls=True, calls_may_fail=False):
        return [
            names.load_definition(execution, _evaluate_decorator(execution, node)) for node in nodes
        ]


def _evaluate_decorator(execution: Execution, node: ir.Expr) -> Value:
    if isinstance(node, ir.Call) and len(node.args) > 1:
        function = expressions.evaluate_expression(execution, node.function)
        if function == v.ExternalRef("pytest.mark.parametrize"):
            # Skip the parameter values, which may be numerous. Only the names are needed.
            node = ir.Call(node.function, node.args[:1], node.keywords, node.site)
    return expressions.evaluate_expression(execution, node)


def define_function(execution: Execution, node: ir.Function) -> None:
    decorators = evaluate_decorators(execution, node.decorators)
    value = expressions.evaluate_expression(execution, node)
    for decorator in reversed(decorators):
        value = apply_decorator(execution, decorator, value, node.site)
    names.bind_name(execution, node.name, value)


def apply_decorator(
    execution: Execution, decorator: Value, function: Value, site: ir.Site
) -> Value:
    """Return the value of `function` after `decorator` is applied.

    A decorator that is not interpreted is assumed to call the function and do nothing else.
    """
    if kind := _WRAPPER_KINDS.get(v.get_dotted_name(decorator)):
        return v.WrappedFunction(kind, function)
    if isinstance(decorator, v.ModelledMethod) and isinstance(
        wrapped := decorator.receiver, v.WrappedFunction
    ):
        return (
            v.WrappedFunction(wrapped.kind, wrapped.function, function)
            if decorator.name == "setter"
            else wrapped
        )
    if decorator == v.ExternalRef("pytest.fixture"):
        decorator = v.FixtureValue(Scope.FUNCTION, autouse=False, name=None)
    if isinstance(decorator, v.FixtureValue):
        return v.FixtureValue(decorator.scope, decorator.autouse, decorator.name, function)
    if isinstance(function, v.FixtureValue):
        return function
    if guard := context_managers.get_decorator_manager(execution, decorator, site):
        return v.GuardedFunction(guard, function, site)
    definition = v.unwrap_function(decorator)
    cls = decorator.cls if isinstance(decorator, v.HeapObject) else None
    is_followed = bool(cls and names.find_class_member(execution, cls, "__call__"))
    is_followed = is_followed or isinstance(decorator, v.ModelledMethod)  # `@self.addCleanup`
    decorates_guard = bool(definition) and _is_relevant_decorator(execution, function)
    if definition:
        outline_node = definition.node.site.definition.outline_node
        is_followed = (
            decorates_guard
            or execution.context.call_graph.may_access_resource(
                outline_node, follows_all_calls=True
            )
            or context_managers.may_create_wrapper(outline_node)
            or _has_relevant_closure(execution, definition)
        )
    if is_followed:
        with execution.override_modes(
            follows_all_calls=True, calls_may_fail=False, decorated_function=function
        ):
            result = execution.call(
                decorator, v.Arguments((function,), {}, site, must_enter=decorates_guard)
            )
        if isinstance(result, v.FixtureValue) or v.unwrap_function(result):
            return result
    return function


def _is_relevant_decorator(execution: Execution, function: Value) -> bool:
    """Return whether `function` may be a decorator that guards a resource.

    A decorator on top of it, such as one that makes its arguments optional, changes its calls.
    """
    node = v.get_function_node(function)
    if node is None or not node.body:
        return False
    nested_names = {
        statement.function.name for statement in node.body if isinstance(statement, ir.Define)
    }
    match node.body[-1]:
        case ir.Return(ir.Name(name) | ir.Call(args=[ir.Name(name)])) if name in nested_names:
            return execution.is_relevant(function)
        case ir.Return(ir.Call(ir.Call(), [ir.Name(name)])) if node.parameters:
            # The function applies another decorator, as in `return patch.dict(...)(function)`.
            return name == node.parameters[0].name and execution.is_relevant(function)
    return False


def _has_relevant_closure(execution: Execution, decorator: v.FunctionValue) -> bool:
    """Return whether an enclosing call of `decorator` holds a decorator that guards a resource."""
    scope: v.NameScope | None = decorator.scope
    while scope and scope.function:
        if any(
            _is_relevant_decorator(execution, value)
            for value in execution.get_record(scope).values()
        ):
            return True
        scope = scope.parent
    return False


def is_wrapper_name(name: str) -> bool:
    return name in _WRAPPER_KINDS


def define_class(execution: Execution, node: ir.Class) -> None:
    with execution.override_modes(follows_all_calls=True, calls_may_fail=False):
        base_expressions = [
            base.owner if isinstance(base, ir.Index) else base for base in node.bases
        ]
        bases = [
            names.load_definition(execution, expressions.evaluate_expression(execution, base))
            for base in base_expressions
        ]
    decorators = evaluate_decorators(execution, node.decorators)
    key = (node, execution.modes.scope)
    scope = execution.context.scopes.setdefault(
        key, v.NameScope(execution.modes.scope.module, execution.modes.scope, node.members)
    )
    bases = [base for base in bases if not (isinstance(base, v.ClassValue) and base.scope is scope)]
    scope.cls = v.ClassValue(scope, node, tuple(bases), tuple(decorators))
    names.bind_name(execution, node.name, scope.cls)
    if execution.modes.scope.function:
        # Members are evaluated on lookup. Statements that bind no name must be run here.
        effects = [
            effect
            for member in node.members
            if not member.bound_names
            for effect in get_lowered_statements(member)
        ]
        if effects := [
            effect
            for effect in effects
            if not isinstance(effect, ir.Evaluate) or isinstance(effect.value, ir.Call)
        ]:
            with execution.override_modes(scope=scope):
                execution.choose_outcome(lambda state: execution.run_block(effects, [state]))
