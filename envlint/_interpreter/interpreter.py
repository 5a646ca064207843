"""The concrete `Execution`, which connects the modules of the interpreter."""

from collections.abc import Hashable

from envlint._interpreter import attributes, calls, context_managers, expressions, statements
from envlint._interpreter import values as v
from envlint._interpreter.execution import AssertionOutcome, Execution
from envlint._interpreter.values import Arguments, Value
from envlint._syntax.modules import Module


class Interpreter(Execution):
    """Implements the abstract methods of `Execution`, where they are documented.

    Subclass it and override the `on_*` methods to observe what code does. An event can be reported
    more than once, because an action is repeated for each path.
    """

    evaluate = expressions.evaluate_expression
    run_block = statements.run_block
    run_statement = statements.run_statement
    call = calls.call_value

    def find_attribute(self, base_object: Value, name: str) -> Value | None:
        return attributes.find_attribute(self, base_object, name)

    enter_manager = context_managers.enter_manager
    exit_manager = context_managers.exit_manager
    should_enter = calls.should_enter_callee

    def should_evaluate(self, module: Module, name: str) -> bool:
        return (
            self.modes.follows_all_calls
            or not self.context.call_graph.is_irrelevant_code_under_test(module, name)
        )

    def should_keep_cleanup(self, function: Value, arguments: Arguments) -> bool:
        return bool(v.unwrap_function(function)) or any(map(self.is_relevant, arguments.values))

    def on_read(self) -> None:
        pass

    def on_key_access(self, key: Value, operation: Hashable, value: Value | None = None) -> None:
        pass

    def on_restore(self) -> None:
        pass

    def on_assertion(self, outcome: AssertionOutcome, values: tuple[Value, ...]) -> None:
        pass
