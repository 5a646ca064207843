"""Execute the body of a test, inside its `TestCase` machinery if it has any."""

from functools import partial

from envlint._interpreter import attributes, context_managers, generators, names, write_log
from envlint._interpreter import values as v
from envlint._interpreter.entry_points import (
    DefinitionRef,
    EntryPoint,
    EntryPointRole,
    UnittestStatus,
)
from envlint._interpreter.execution import Execution
from envlint._interpreter.join import join_states
from envlint._interpreter.models import stacks, stubs
from envlint._interpreter.state import AbstractState, RaiseSignal, catch_exception
from envlint._interpreter.values import Arguments, ObjectKind, Value
from envlint._library_specs.scopes import Scope
from envlint._lifecycle import class_guards, isolation, parameters, setup, skips
from envlint._lifecycle.owners import Owner, SetupTeardownStep, TestStep
from envlint._project.suite import Framework
from envlint._syntax import operations as ir
from envlint._syntax.lowering import get_lowered_statements


def run_test_step(execution: Execution, owner: Owner, step: TestStep) -> None:
    """Execute the test of `step`, inside `setUp` and `tearDown` if its class is a `TestCase`.

    A `TestCase` that overrides `__call__` or `run` to access a resource is entered through that
    method, and the test runs where the method calls the inherited one.
    """
    instance = setup.get_instance(execution, owner.cls)
    if not isinstance(instance, v.HeapObject) or instance.cls is None:
        _run_wrapped_body(execution, owner, step, None, step.wrappers)
        return
    site = instance.cls.node.site
    if context_managers.has_guard_base(execution, instance.cls) or class_guards.is_guarded(
        execution, instance.cls
    ):
        guard = Arguments((context_managers.create_full_guard(execution, site),), {}, site)
        stacks.push_context(execution, stacks.get_named_stack(execution, Scope.FUNCTION), guard)
    if owner.case is UnittestStatus.NO:
        _run_wrapped_body(execution, owner, step, instance, step.wrappers)
        return

    def run_case(state: AbstractState) -> list[AbstractState]:
        with execution.override_modes(test_case_runner=None, call_stack=()):
            ended = execution.run_action(
                [state], lambda: _run_test_case(execution, owner, step, instance)
            )
            ended = join_states(execution, [catch_exception(outcome) for outcome in ended])
            return execution.run_action(ended, lambda: setup.run_teardown(execution, "case"))

    def run_or_skip_case(state: AbstractState) -> list[AbstractState]:
        """Run `TestCase.run` for an override, whose cleanups are lost if the test is skipped."""
        assert instance.cls
        if not (skip_site := skips.find_unittest_skip(execution, instance.cls)):
            return run_case(state)
        skipped = state.copy()
        execution.record_early_exit(skipped, skip_site)
        return [*run_case(state), skipped]

    for name in ("__init__", "__call__", "run"):
        method = attributes.find_attribute(execution, instance, name)
        definition = v.unwrap_function(method)
        if method and definition and _may_access_resource(execution, definition.node, instance.cls):
            with execution.override_modes(
                entry_point=setup.build_entry_point(execution, owner, EntryPointRole.SETUP, method),
                test_case_runner=run_or_skip_case,
            ):
                execution.call(method, Arguments((), {}, site))
            if name != "__init__":
                return
    execution.choose_outcome(run_case)


def _may_access_resource(execution: Execution, method: ir.Function, cls: v.ClassValue) -> bool:
    """Return whether `method`, or a member of `cls` that it uses, may access a resource."""
    call_graph, outline_node = execution.context.call_graph, method.site.definition.outline_node
    members = [base.node.members for base in names.get_project_classes(execution, cls)]
    return (
        call_graph.may_access_resource(outline_node, follows_all_calls=True)
        or call_graph.analyze_method(outline_node, members)[0]
    )


def _run_wrapped_body(
    execution: Execution,
    owner: Owner,
    step: TestStep,
    instance: v.HeapObject | None,
    wrappers: tuple[DefinitionRef, ...],
) -> Value:
    """Execute the test at the `yield` of each hook in `wrappers`, which is outermost first."""
    if not wrappers:
        _run_body(execution, owner, step, instance)
        return v.NONE
    hook = setup.resolve_hook(execution, wrappers[0])
    function = v.get_function_node(hook)
    assert function
    with execution.override_modes(
        entry_point=setup.build_entry_point(
            execution, owner, EntryPointRole.HOOK, hook, is_run_wide=True
        )
    ):
        generator = execution.call(
            hook, setup.build_hook_arguments(execution, owner, function.site)
        )
        inner = partial(_run_wrapped_body, execution, owner, step, instance, wrappers[1:])
        return context_managers.call_in_manager(
            execution, generator, function.site, lambda _: inner()
        )


def _run_test_case(
    execution: Execution, owner: Owner, step: TestStep, instance: v.HeapObject
) -> None:
    """Execute `setUp` and the test, and defer `tearDown` and the cleanups to the "case" stack."""
    stack = stacks.get_named_stack(execution, "case")
    stacks.push_cleanup(execution, stack, stacks.get_named_stack(execution, "cleanups"))
    for pair in (("setUp", "tearDown"), ("asyncSetUp", "asyncTearDown")):
        setup.run_setup_and_defer_teardown(
            execution, owner, instance, SetupTeardownStep(DefinitionRef(""), *pair), stack
        )
    _run_body(execution, owner, step, instance)


def _run_body(
    execution: Execution, owner: Owner, step: TestStep, instance: v.HeapObject | None
) -> None:
    """Call the test with its fixtures, once for each `parametrize` row that passes a writer.

    Each input state is one variant of the setup. The variants are numbered so that the
    classification can recognize a guard that the setup enables conditionally.
    """
    if step.definition is None or step.function is None:
        _run_stub_body(execution, owner, step, instance)
        return
    test = _evaluate_step_function(execution, step.function) if step.framework else None
    test = test or names.resolve_reference(execution, step.definition) or v.NONE
    if instance and instance.cls:
        test = _apply_class_decorators(execution, test, instance.cls, step.function)
        test = attributes.bind_member(execution, test, instance.cls, instance)
    stack = setup.push_cleanup_stack(execution, owner, "test")
    arguments = setup.build_arguments(execution, owner, step, stack, step.function)
    if step.framework is Framework.behave:
        arguments = arguments.prepend_positional(setup.get_behave_context(execution, owner))
    rows = parameters.get_parametrized_functions(execution, step.function, instance) or [{}]

    def call_test(row: dict[str, Value]) -> None:
        stubs.reset_pending_stubs(execution)
        result = execution.call(test, arguments._replace(keywords=arguments.keywords | row))
        if v.is_kind(result, ObjectKind.GENERATOR) and step.framework:
            generators.resume_generator(execution, result)
            stacks.push_cleanup(execution, stack, result)
        elif v.is_kind(result, ObjectKind.GENERATOR):  # as under Twisted's `inlineCallbacks`
            with execution.override_modes(calls_may_fail=True):
                generators.exhaust_generator(execution, result)

    def run_variant(state: AbstractState) -> list[AbstractState]:
        state.setup_variant = execution.effect_log.setup_variant_count = (
            execution.effect_log.setup_variant_count + 1
        )
        with execution.override_modes(
            entry_point=EntryPoint(EntryPointRole.TEST, step.function, unittest_status=owner.case)
        ):
            outcomes = [
                outcome
                for row in rows
                for outcome in execution.run_action([state], partial(call_test, row))
            ]
        for outcome in outcomes:
            write_log.finalize_test_writes(outcome)
            outcome.result = v.NONE
        return outcomes

    execution.choose_outcome(run_variant)


def _run_stub_body(
    execution: Execution, owner: Owner, step: TestStep, instance: v.HeapObject | None
) -> None:
    """Execute a stub in place of the test: it calls unknown code, then passes or fails."""
    with execution.override_modes(
        entry_point=EntryPoint(EntryPointRole.TEST, step.function, unittest_status=owner.case)
    ):
        stubs.reset_pending_stubs(execution)
        stubs.call_pending_stubs(execution, "test", execution.context.runner_site)
    if step.function is None and instance and instance.cls:
        _run_in_class_decorators(execution, step, instance.cls, instance.cls.decorators)
    elif step.stub:
        isolation.run_stub_actions(execution, step, step.stub)
    execution.fork_exception(RaiseSignal())


def _run_in_class_decorators(
    execution: Execution, step: TestStep, cls: v.ClassValue, decorators: tuple[Value, ...]
) -> Value:
    """Execute the stub test `step` inside those of the class's `decorators` that are patches.

    A stub replaces a real test's body; it may call one helper, or write the resource to detect a
    guard.
    """
    if not decorators:
        if step.stub:
            isolation.run_stub_actions(execution, step, step.stub)
        return v.NONE
    run_inner = partial(_run_in_class_decorators, execution, step, cls, decorators[1:])
    site = cls.node.site
    if manager := context_managers.get_decorator_manager(execution, decorators[0], site):
        return context_managers.call_in_manager(execution, manager, site, lambda _: run_inner())
    return run_inner()


def _evaluate_step_function(execution: Execution, function: ir.Function) -> Value:
    """Execute the definition of the BDD step `function`, and return its decorated value.

    Steps often share one name, so a lookup by name would return the last of them.
    """
    outline_node = function.site.definition.outline_node
    with execution.override_modes(scope=execution.context.get_module_scope(outline_node.module)):
        execution.choose_outcome(
            lambda state: execution.run_block(get_lowered_statements(outline_node), [state])
        )
        return names.lookup_name(execution, function.name)


def _apply_class_decorators(
    execution: Execution, test: Value, cls: v.ClassValue, function: ir.Function
) -> Value:
    """Return `test` wrapped in the patches that decorate `cls` and its base classes.

    A class decorator wraps inherited tests too, so this applies those of each class up to the one
    that defines `function`.
    """
    for base in names.get_project_classes(execution, cls):
        for decorator in reversed(base.decorators):
            guard = context_managers.get_decorator_manager(execution, decorator, base.node.site)
            if guard and isinstance(test, v.WrappedFunction):
                test = v.WrappedFunction(
                    test.kind, v.GuardedFunction(guard, test.function, base.node.site)
                )
            elif guard:
                test = v.GuardedFunction(guard, test, base.node.site)
        if names.find_scope_member(execution, base.scope, function.name):
            break
    return test
