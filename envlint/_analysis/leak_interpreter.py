"""The interpreter that searches for leaks, which can ignore code that only reads a resource."""

import ast
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from envlint._interpreter import values as v
from envlint._interpreter.context import InterpreterContext
from envlint._interpreter.interpreter import Interpreter
from envlint._interpreter.models import stubs
from envlint._interpreter.state import AbstractState, Resource
from envlint._syntax import operations as ir
from envlint._syntax.facts import Facts

_FUNCTION_TYPES = frozenset([v.FunctionValue, v.BoundMethod, v.WrappedFunction])


class _Closure(NamedTuple):
    """The code of a nested function, merged with that of any other of the same name."""

    facts: Facts
    captured_names: list[str]
    """The parameters and local variables of outer functions that it uses."""


class LeakInterpreter(Interpreter):
    """Treats a function value that cannot write as irrelevant, although a call still enters it.

    Otherwise each stub or callback that reads a variable, or is merely nested in a function that
    writes, would be executed wherever unknown code may call it. It would also keep the paths with
    and without it from joining.
    """

    def __init__(self, context: InterpreterContext, resource: Resource, *, is_set: bool) -> None:
        super().__init__(context, resource, is_set=is_set)
        if context.shortcuts:
            self.shared_members = context.shared_members

    def should_enter(
        self, callee: v.FunctionValue | v.ClassValue | v.ExternalRef, arguments: v.Arguments
    ) -> bool:
        if not Interpreter.should_enter(self, callee, arguments):
            return False
        return type(callee) is not v.FunctionValue or not self._is_neutral_call(callee, arguments)

    def _is_neutral_call(self, function: v.FunctionValue, arguments: v.Arguments) -> bool:
        """Return whether the call restores all that it changes, and runs no code of its caller."""
        node, modes = function.node, self.modes
        return (
            not (node.is_nested or arguments.must_enter or modes.follows_all_calls)
            and node is not modes.entry_point.function
            and node.site.definition.outline_node.facts.has_finally
            and not stubs.has_stubs(self)
            and not any(map(self.is_relevant, arguments.values))
            and self.context.is_neutral_function(node.site.definition.outline_node)
        )

    def is_relevant(
        self,
        value: v.Value,
        state: AbstractState | None = None,
        visited: set[v.Value] | None = None,
    ) -> bool:
        if type(value) not in _FUNCTION_TYPES or not self.context.shortcuts:
            return Interpreter.is_relevant(self, value, state, visited)
        function = v.unwrap_function(value)
        if function is None:
            return False
        call_graph, outline_node = (
            self.context.call_graph,
            function.node.site.definition.outline_node,
        )
        if not call_graph.may_reach_write(outline_node):
            return False
        closure = _get_closure(function.node)
        if closure is None or call_graph.may_part_reach_write(outline_node, closure.facts):
            return True
        visited = visited or set()
        if function in visited:
            return False
        visited.add(function)
        return any(
            captured is None or self.is_relevant(captured, state, visited)
            for captured in self._iter_captured_values(function, closure, state)
        )

    def _iter_captured_values(
        self, function: v.FunctionValue, closure: _Closure, state: AbstractState | None
    ) -> Iterator[v.Value | None]:
        """Yield the defaults of `function`, and the variables of outer functions that it uses.

        Yield None for a variable that is not assigned yet, and for an instance with methods.
        """
        yield from (default for _, default in function.defaults)
        for name in closure.captured_names:
            scope: v.NameScope | None = function.scope
            while scope and scope.function and not self.get_field(scope, name, state):
                scope = scope.parent
            if not scope or not scope.function:
                yield None
                continue
            value = self.get_field(scope, name, state)
            if isinstance(value, v.ClassValue) or v.is_kind(value, v.ObjectKind.INSTANCE):
                yield None
            elif (
                not v.is_kind(value, v.ObjectKind.REQUEST) or "addfinalizer" in closure.facts.words
            ):
                yield value


def _get_closure(function: ir.Function) -> _Closure | None:
    """Return the code of `function` if it is nested in another function."""
    outline_node = function.site.definition.outline_node
    if not function.is_nested or not outline_node.is_function or outline_node.facts.is_opaque:
        return None

    def build_closure() -> _Closure:
        outer = outline_node.facts
        lambdas = outer.find_nodes(ast.Lambda)
        facts = Facts(*outer.find_definitions(function.name) or lambdas)
        bound = Counter(_iter_bindings(outer)) - Counter(_iter_bindings(facts))
        return _Closure(facts, sorted(facts.names.intersection(bound) - {outline_node.name}))

    return outline_node.module.memoize((outline_node, function.name), build_closure)


def _iter_bindings(facts: Facts) -> Iterator[str]:
    """Yield the name of each parameter, assigned variable and definition in `facts`."""
    yield from (parameter.arg for parameter in facts.find_nodes(ast.arg))
    yield from (node.id for node in facts.find_nodes(ast.Name) if isinstance(node.ctx, ast.Store))
    yield from (definition.name for definition in facts.definitions)
