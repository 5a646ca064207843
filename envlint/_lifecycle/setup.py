"""Execute fixtures, setup functions and hooks, and defer their teardown to a cleanup stack."""

from envlint._interpreter import attributes, generators, names
from envlint._interpreter import values as v
from envlint._interpreter.entry_points import DefinitionRef, EntryPoint, EntryPointRole
from envlint._interpreter.execution import Execution, add_entered_function
from envlint._interpreter.models import pytest_fixtures, stacks
from envlint._interpreter.state import HeapRecord
from envlint._interpreter.values import Arguments, ObjectKind, Value
from envlint._library_specs.scopes import Scope
from envlint._lifecycle.dynamic_fixtures import FixtureRequester
from envlint._lifecycle.fixtures import SUBTESTS, is_static
from envlint._lifecycle.owners import FixtureStep, Owner, SetupTeardownStep, TestStep
from envlint._lifecycle.parameters import choose_fixture_parameter
from envlint._project.suite import Framework
from envlint._syntax import operations as ir

_TEST_WRAPPING_HOOKS = (
    "pytest_runtest_protocol",
    "pytest_runtest_call",
    "pytest_pyfunc_call",
    "pytest_runtestloop",
)
"""The hook wrappers whose `yield` encloses the test. Any other wrapper runs in one piece."""


def get_instance(execution: Execution, reference: DefinitionRef | None) -> Value | None:
    """Return the single abstract instance of the class at `reference`; None if not a class."""
    cls = names.resolve_reference(execution, reference) if reference else None
    if not isinstance(cls, v.ClassValue):
        return None
    return execution.context.get_persistent_object(ObjectKind.INSTANCE, cls, cls)


def build_entry_point(
    execution: Execution,
    owner: Owner,
    role: EntryPointRole,
    function: Value,
    *,
    is_run_wide: bool = False,
) -> EntryPoint:
    return EntryPoint(role, v.get_function_node(function), owner.scope, is_run_wide, owner.case)


def _build_request(execution: Execution, owner: Owner, stack: Value, site: ir.Site) -> Value:
    """Return a model of pytest's `request`, whose finalizers are pushed on `stack`."""
    instance = get_instance(execution, owner.cls)
    record: HeapRecord = {"stack": stack}
    record[pytest_fixtures.REQUESTER_KEY] = v.ModelData(FixtureRequester(owner, run_fixture))
    if isinstance(instance, v.HeapObject) and instance.cls:
        record |= {"instance": instance, "cls": instance.cls}
    if isinstance(test := owner.steps[-1], TestStep) and test.marks is not None:
        record[pytest_fixtures.MARKS_KEY] = v.TupleValue(tuple(map(v.Const, sorted(test.marks))))
    return execution.allocate(ObjectKind.REQUEST, site, record)


def build_arguments(
    execution: Execution,
    owner: Owner,
    step: FixtureStep | TestStep,
    stack: Value,
    function: ir.Function | None,
) -> Arguments:
    """Return the fixture values, and `request`, that pytest passes to `function` in `step`."""
    site = function.site if function else execution.context.runner_site
    keywords = {
        name: value
        for name, fixture in step.arguments
        if (value := execution.get_field(pytest_fixtures.FIXTURE_VALUES_KEY, fixture))
    }
    if function and any(parameter.name == "request" for parameter in function.parameters):
        keywords["request"] = _build_request(execution, owner, stack, site)
        if parameter := choose_fixture_parameter(execution, function):
            execution.store(keywords["request"], "param", parameter)
    return Arguments((), keywords, site)


def push_cleanup_stack(execution: Execution, owner: Owner, name: object) -> Value:
    """Return the cleanup stack `name`, which is unwound in the teardown of `owner`."""
    stack = stacks.get_named_stack(execution, name)
    stacks.push_cleanup(execution, stacks.get_named_stack(execution, owner.scope), stack)
    return stack


def run_fixture(execution: Execution, owner: Owner, step: FixtureStep) -> None:
    """Execute the setup of the fixture `step`, and store its value for those that request it."""
    stack = push_cleanup_stack(execution, owner, step)
    fixture = names.resolve_reference(execution, step.definition) if step.definition else None
    arguments = build_arguments(execution, owner, step, stack, v.get_function_node(fixture))
    if step.name == SUBTESTS and fixture is None:
        value = _build_subtests(execution, arguments.site)
    elif fixture is None or step.definition is None:
        value = pytest_fixtures.set_up_fixture(execution, step.name, stack, arguments)
    elif step.is_passive and (function := _get_skippable_function(execution, fixture, arguments)):
        execution.record_effect(add_entered_function, function)
        value = execution.get_unknown("fixture", step.name, dotted_name=step.name)
    else:
        if step.definition.names[1:] and not is_static(fixture):
            container = DefinitionRef(step.definition.path, step.definition.names[:-1])
            arguments = arguments.prepend_positional(get_instance(execution, container) or v.NONE)
        entry_point = build_entry_point(
            execution, owner, EntryPointRole.FIXTURE, fixture, is_run_wide=step.is_run_wide
        )._replace(is_assumed=step.is_assumed)
        value = _run_setup(execution, entry_point, fixture, arguments, stack)
    execution.store(pytest_fixtures.FIXTURE_VALUES_KEY, step, value)
    execution.store(pytest_fixtures.FIXTURE_VALUES_KEY, step.name, value)


def _get_skippable_function(
    execution: Execution, fixture: Value, arguments: Arguments
) -> ir.Function | None:
    """Return the function of `fixture` if calling it with `arguments` cannot affect a resource."""
    function = fixture.function if isinstance(fixture, v.FixtureValue) else None
    if not isinstance(function, v.FunctionValue) or not execution.context.shortcuts:
        return None
    for name, value in arguments.keywords.items():
        is_opaque = type(value) is v.Unknown and not value.taint and not execution.get_record(value)
        if not is_opaque and value != v.NONE and name != "request":
            return None
    return (
        None if execution.should_enter(function, arguments._replace(keywords={})) else function.node
    )


def _build_subtests(execution: Execution, site: ir.Site) -> Value:
    """Return a model of the `subtests` fixture, whose `test()` suppresses failures."""
    sub_test = v.ModelledMethod(
        execution.context.get_persistent_object(ObjectKind.INSTANCE, SUBTESTS), "subTest"
    )
    return execution.allocate(ObjectKind.OBJECT, site, {"test": sub_test})


def get_behave_context(execution: Execution, owner: Owner) -> Value:
    """Return behave's `context`, with `add_cleanup` bound to the teardown of `owner`."""
    context = execution.context.get_persistent_object(ObjectKind.OBJECT, "context")
    execution.store(
        context,
        "add_cleanup",
        v.ModelledMethod(stacks.get_named_stack(execution, owner.scope), "callback"),
    )
    return context


def resolve_hook(execution: Execution, reference: DefinitionRef) -> Value:
    """Return the hook at `reference`, bound to the plugin object if it is a method."""
    container = DefinitionRef(reference.path, reference.names[:-1])
    plugin = (
        get_instance(execution, container)
        or names.resolve_reference(execution, container)
        or v.NONE
    )
    return attributes.get_attribute(execution, plugin, reference.names[-1])


def build_hook_arguments(execution: Execution, owner: Owner, site: ir.Site) -> Arguments:
    """Return the arguments for a hook of `owner`.

    All hooks get the same objects, so one can restore a value that another saved on `item`.
    """
    if owner.framework is Framework.behave:
        return Arguments((get_behave_context(execution, owner),), {}, site)
    return Arguments(
        (),
        {name: execution.get_unknown("hook", name, dotted_name=name) for name in v.HOOK_ARGUMENTS},
        site,
    )


def _run_setup(
    execution: Execution,
    entry_point: EntryPoint,
    function: Value,
    arguments: Arguments,
    stack: Value,
) -> Value:
    """Call `function` and return its value. Defer the rest of a generator to `stack`."""
    with execution.override_modes(entry_point=entry_point):
        value = execution.call(function, arguments)
        if not v.is_kind(value, ObjectKind.GENERATOR):
            return value
        generator, value = value, generators.resume_generator(execution, value)
        stacks.push_cleanup(execution, stack, generator)
    return value


def run_setup_teardown_step(execution: Execution, owner: Owner, step: SetupTeardownStep) -> None:
    container = names.resolve_reference(execution, step.container) or v.NONE
    has_instance = owner.scope is Scope.FUNCTION or step.role is EntryPointRole.HOOK
    is_class = isinstance(container, v.ClassValue)
    receiver = get_instance(execution, step.container) if is_class and has_instance else container
    run_setup_and_defer_teardown(
        execution, owner, receiver or v.NONE, step, stacks.get_named_stack(execution, owner.scope)
    )


def run_setup_and_defer_teardown(
    execution: Execution, owner: Owner, receiver: Value, step: SetupTeardownStep, stack: Value
) -> None:
    """Call the setup of `step` on `receiver`, and push its teardown on `stack`.

    If the setup raises an exception, the teardown is not pushed, as in pytest and unittest.
    """
    for name in filter(None, (step.setup, step.teardown)):
        function = attributes.find_attribute(execution, receiver, name)
        definition = v.unwrap_function(function)
        if function is None or definition is None:
            continue
        is_unbound = isinstance(function, v.FunctionValue) and not isinstance(
            receiver, v.HeapObject
        )
        arguments = Arguments((receiver,) if is_unbound else (), {}, definition.node.site)
        is_hook = step.role is EntryPointRole.HOOK
        if is_hook or owner.framework is Framework.behave:
            arguments = build_hook_arguments(execution, owner, arguments.site)
        entry_point = build_entry_point(execution, owner, step.role, function, is_run_wide=is_hook)
        is_wrapper = definition.node.is_generator and name.startswith("pytest_")
        with execution.override_modes(entry_point=entry_point):
            if name == step.setup and is_wrapper and name not in _TEST_WRAPPING_HOOKS:
                generators.exhaust_generator(execution, execution.call(function, arguments))
            elif name == step.setup:
                _run_setup(execution, entry_point, function, arguments, stack)
            elif is_wrapper:
                generator = execution.call(function, arguments)
                stacks.push_cleanup(execution, stack, generator)  # runs to the `yield`
                stacks.push_cleanup(execution, stack, generator)  # runs the remainder
            else:
                keywords = (*arguments.keywords.items(),)
                stacks.push_cleanup(
                    execution,
                    stack,
                    v.PartialCall(function, arguments.positional, keywords, arguments.site),
                )


def run_teardown(execution: Execution, name: str) -> None:
    """Run the callbacks of the cleanup stack `name`, last in, first out."""
    stacks.unwind_stack(
        execution, stacks.get_named_stack(execution, name), execution.context.runner_site
    )
