"""Models of the methods of `unittest.TestCase` and similar classes, and of `pytest.raises`."""

from envlint._interpreter import (
    conditions,
    context_managers,
    exceptions,
    operators,
    testcase_methods,
    write_log,
)
from envlint._interpreter import values as v
from envlint._interpreter.execution import AssertionOutcome, Execution
from envlint._interpreter.models import containers, patches, stacks
from envlint._interpreter.state import RaiseSignal, WriteMechanism
from envlint._interpreter.values import NONE, Arguments, ObjectKind, Value

_COMPARISONS = {
    **dict.fromkeys(("assertEqual", "assertNotEqual"), "Equal"),
    **dict.fromkeys(("assertIs", "assertIsNot", "assertIsNone", "assertIsNotNone"), "Is"),
    **dict.fromkeys(("assertIn", "assertNotIn"), "In"),
}


def call_testcase_method(
    execution: Execution, receiver: Value, name: str, arguments: Arguments
) -> Value | None:
    if name in testcase_methods.STACK_NAME_BY_METHOD:
        stack = stacks.get_instance_stack(execution, receiver) or stacks.get_named_stack(
            execution, testcase_methods.STACK_NAME_BY_METHOD[name]
        )
        return _call_cleanup_method(execution, stack, name, arguments)
    if name == "setUp" and stacks.get_instance_stack(execution, receiver):
        return execution.call(
            execution.find_attribute(receiver, "_setUp") or execution.get_unknown("_setUp"),
            arguments,
        )
    if name == "subTest":
        return execution.allocate(
            ObjectKind.SUPPRESS, arguments.site, {"errors": v.ModelData(("Exception",))}
        )
    if name.startswith("assertRaises"):
        return call_raises(execution, arguments, 2 if "Regex" in name else 1)
    if name.startswith("assert"):
        return _call_assert_method(execution, name, arguments)
    if name == "fail":
        execution.on_assertion(AssertionOutcome.FAILS, arguments.values)
    if name in ("skipTest", "fail"):
        execution.raise_exception(
            RaiseSignal("SkipTest" if name == "skipTest" else "AssertionError")
        )
    if name in ("run", "__call__"):
        return (
            execution.choose_outcome(execution.modes.test_case_runner)
            if execution.modes.test_case_runner
            else None
        )
    if name == "patch":  # Twisted and testtools
        attribute, value = (
            patches.get_os_attribute_name(arguments.get(0), arguments.get(1)),
            arguments.get(2),
        )
        if not attribute or not value:
            return None
        patcher = patches.create_patcher(
            execution, patches.OsAttributesPatch(((attribute, value),)), arguments.site
        )
        return _call_cleanup_method(
            execution,
            stacks.get_named_stack(execution, "cleanups"),
            "enter",
            arguments.drop_positional(3).prepend_positional(patcher),
        )
    return NONE


def _call_cleanup_method(
    execution: Execution, stack: Value, name: str, arguments: Arguments
) -> Value:
    if name.startswith("add"):
        return stacks.push_call(execution, stack, arguments)
    if name.startswith("do"):
        stacks.unwind_stack(execution, stack, arguments.site)
        return NONE
    if name.endswith("Pyfakefs"):
        arguments = arguments.prepend_positional(
            patches.create_patcher(execution, patches.FakeFilesystemPatch(), arguments.site)
        )
    manager = arguments.get(0, "cm")
    if execution.modes.test_case_runner and manager and v.is_kind(manager, ObjectKind.PATCH):
        # In an override of `run`, the undo is not automatic: a skipped test runs no cleanups.
        stacks.push_cleanup(execution, stack, manager, arguments.site)
        return patches.start_patch(execution, manager, arguments.site, WriteMechanism.PATCHER)
    return stacks.push_context(execution, stack, arguments)


def _call_assert_method(execution: Execution, name: str, arguments: Arguments) -> Value:
    """Model the `assert*` method `name`, which forks a failing path.

    If it asserts that the tracked variable is unset while that has its original value, the test
    cannot pass in this initial state, and only the failing path remains.
    """
    first, second = arguments.get(0), arguments.get(1)
    execution.on_assertion(_get_assertion_outcome(execution, name, arguments), arguments.values)
    is_refuted = False
    if (
        name == "assertNotIn"
        and first
        and second
        and (v.is_environ(second) or arguments.has_read_resource)
    ):
        is_refuted = containers.evaluate_contains(execution, second, first) == v.TRUE
    elif name in ("assertIsNone", "assertFalse") and isinstance(first, v.SavedValue):
        is_refuted = conditions.get_truth(execution, first, execution.state) is True
    elif name in ("assertTrue", "assertFalse") and arguments.has_read_resource:
        is_refuted = first == v.Const(name == "assertFalse")
    elif name in ("assertEqual", "assertIs") and v.NONE in (first, second):
        is_refuted = any(
            isinstance(operand, v.SavedValue) and not operand.is_default
            for operand in (first, second)
        )
    initial_value = execution.state.initial_value
    execution.journal.depends_on_resource |= is_refuted or isinstance(first, v.SavedValue)
    compares_to_initial = (
        name == "assertEqual"
        and first != second
        and isinstance(first, v.SavedValue)
        and isinstance(second, v.SavedValue)
        and initial_value in (first.value, second.value)
    )
    if compares_to_initial or (is_refuted and initial_value is v.UNSET):
        write_log.record_asserted_restore(execution, execution.state)
    if is_refuted and execution.resource.key and write_log.has_original_value(execution.state):
        execution.raise_exception(RaiseSignal("AssertionError"))
    write_log.fork_assertion_failure(execution)
    return execution.get_unknown(arguments.site, dotted_name=f"unittest.{name}()")


def _get_assertion_outcome(
    execution: Execution, name: str, arguments: Arguments
) -> AssertionOutcome:
    first, second = arguments.get(0), v.NONE if name.endswith("None") else arguments.get(1)
    condition = first if name in ("assertTrue", "assertFalse") else None
    if first and second and name in _COMPARISONS:
        condition = operators.apply_operator(
            execution, _COMPARISONS[name], [first, second], arguments.site
        )
    truth = conditions.get_truth(execution, condition, execution.state) if condition else None
    if truth is None:
        return AssertionOutcome.UNDECIDED
    is_negative = "Not" in name or name == "assertFalse"
    return AssertionOutcome.FAILS if truth == is_negative else AssertionOutcome.HOLDS


def get_exception_names(value: Value | None) -> tuple[str | None, ...]:
    if isinstance(value, v.TupleValue):
        return tuple(name for item in value.items for name in get_exception_names(item))
    if isinstance(value, v.ClassValue):
        return (value.node.name,)
    return (value.name.rpartition(".")[2] if isinstance(value, v.ExternalRef) else None,)


def call_raises(execution: Execution, arguments: Arguments, callable_index: int = 1) -> Value:
    """Model `pytest.raises` or `assertRaises`.

    Call the function at `callable_index` in `arguments`, or without one return a context manager.
    """
    manager = execution.allocate(
        ObjectKind.RAISES,
        arguments.site,
        {"errors": v.ModelData(get_exception_names(arguments.get(0)))},
    )
    function = arguments.get(callable_index)
    if function is None:
        return manager

    def call_function(_: Value) -> Value:
        definition = v.unwrap_function(function)
        site = exceptions.find_raising_site(definition.node.body) if definition else arguments.site
        with execution.override_modes(expected_raise_site=site):
            return execution.call(function, arguments.drop_positional(callable_index + 1))

    return context_managers.call_in_manager(execution, manager, arguments.site, call_function)
