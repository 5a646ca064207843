"""Calls. Each one enters a project function, runs a model, or is treated as unknown code."""

import ast
from collections.abc import Collection, Hashable, Iterator

from envlint._interpreter import attributes, context_managers, definitions, names, write_log
from envlint._interpreter import values as v
from envlint._interpreter.callees import dispatch
from envlint._interpreter.entry_points import EntryPointRole, is_lifecycle_name
from envlint._interpreter.execution import (
    AssertionOutcome,
    Execution,
    add_call_result,
    add_entered_function,
)
from envlint._interpreter.heap import KeyClass
from envlint._interpreter.models import containers, environment, processes, stubs, writers
from envlint._interpreter.state import (
    RETURN_VALUE_KEY,
    AbstractState,
    HeapRecord,
    Resource,
    ResourceKind,
    UnresolvedRestore,
    WriteMechanism,
    partition_by_signal,
)
from envlint._interpreter.values import (
    Arguments,
    ClassValue,
    FunctionValue,
    NameScope,
    ObjectKind,
    Value,
    WrapperKind,
)
from envlint._library_specs import callables, name_heuristics
from envlint._library_specs.lookup import get_last_name
from envlint._syntax import operations as ir
from envlint._syntax.limits import MAX_CALL_DEPTH
from envlint._syntax.modules import OutlineNode

_PURE_MODULES = ("builtins.", "json.", "pathlib.", "os.fs", "os.path.", "os.pathsep.", "os.sep.")
"""Prefixes of the functions that return equal results for equal arguments."""


def call_value(execution: Execution, function: Value, arguments: Arguments) -> Value:
    """Call `function` with `arguments` on the current path, and return the result."""
    execution.count_steps()
    execution.site = arguments.site
    stubs.record_call(execution, function)
    if writer_spec := writers.find_writer_spec(execution, function):
        forced_arguments = arguments._replace(must_enter=True)
        callee = names.load_definition(execution, function)
        return writers.call_writer(
            execution,
            writer_spec,
            arguments,
            lambda: _dispatch_call(execution, callee, forced_arguments),
        )
    return _dispatch_call(execution, function, arguments)


def _dispatch_call(execution: Execution, function: Value, arguments: Arguments) -> Value:
    if isinstance(function, v.ExternalRef) and function.module_path:
        is_needed = execution.should_enter(function, arguments)
        function = names.load_definition(execution, function) if is_needed else function
    match function:
        case FunctionValue():
            if not _is_unbounded_recursion(
                execution, function, arguments
            ) and execution.should_enter(function, arguments):
                return _enter_function(execution, function, arguments)
            return call_unknown(execution, function, arguments)
        case v.BoundMethod(inner, receiver):
            return execution.call(inner, arguments.prepend_positional(receiver))
        case v.PartialCall(inner, positional, keywords, site):
            merged_keywords = {**dict(keywords), **arguments.keywords}
            return execution.call(
                inner,
                arguments.prepend_positional(*positional)._replace(
                    keywords=merged_keywords, site=site
                ),
            )
        case v.WrappedFunction(WrapperKind.CONTEXTMANAGER, inner):
            generator_call = v.PartialCall(
                inner, arguments.positional, (*arguments.keywords.items(),), arguments.site
            )
            record: HeapRecord = {
                "start": generator_call,
                "may_have_more": v.Const(arguments.may_have_more),
            }
            return execution.allocate(ObjectKind.CONTEXTMANAGER, arguments.site, record)
        case v.WrappedFunction(_, inner) | v.FixtureValue(function=Value() as inner):
            return execution.call(inner, arguments)
        case v.GuardedFunction(manager, inner, site):
            return context_managers.call_in_manager(
                execution, manager, site, lambda _: execution.call(inner, arguments)
            )
        case ClassValue():
            return _instantiate_class(execution, function, arguments)
        case v.HeapObject(cls=ClassValue() as cls) if names.find_class_member(
            execution, cls, "__call__"
        ):
            return execution.call(
                attributes.get_attribute(execution, function, "__call__"), arguments
            )
        case v.FixtureValue() | v.HeapObject() if len(arguments.positional) == 1:
            return definitions.apply_decorator(
                execution, function, arguments.positional[0], arguments.site
            )
    return dispatch.call_model(execution, function, arguments) or call_unknown(
        execution, function, arguments
    )


def call_unknown(execution: Execution, function: Value, arguments: Arguments) -> Value:
    """Model a call that is not interpreted, and return an `Unknown` result.

    The callee neither changes nor restores the resource itself. It may raise, fill an empty
    container, and call the callbacks in `arguments` and any pending stub.
    """
    dotted_name = (
        function.node.name if isinstance(function, FunctionValue) else v.get_dotted_name(function)
    )
    if name_heuristics.is_assertion(dotted_name):
        execution.on_assertion(AssertionOutcome.UNDECIDED, (function, *arguments.values))
        write_log.fork_assertion_failure(execution)
    else:
        write_log.fork_call_failure(execution)
    if (
        execution.modes.in_teardown
        and callables.is_pattern_match(dotted_name)
        and any(
            execution.is_tracked(value) and value is not v.ANY_KEY for value in arguments.values
        )
    ):
        restore = UnresolvedRestore(arguments.site, "a guard that selects variables by a pattern")
        write_log.record_unresolved_restore(execution, restore, execution.state.writes)
    for name, value in [*enumerate(arguments.positional), *arguments.keywords.items()]:
        if type(value) is v.Const:
            continue
        containers.mark_escaped(execution, value)
        callback = stubs.get_stub_function(execution, value)
        if (
            callback
            and name != "preexec_fn"
            and value != execution.modes.decorated_function
            and execution.is_relevant(callback)
            and processes.may_call_back_in_process(execution, function)
        ):
            stubs.call_stub(execution, callback, arguments.site)
    stubs.call_pending_stubs(execution, dotted_name, arguments.site)
    keywords = [part for pair in arguments.keywords.items() for part in pair]
    result = execution.get_unknown(
        "call", function, *arguments.positional, *keywords, dotted_name=dotted_name + "()"
    )
    if not isinstance(function, v.ModelledMethod) and not dotted_name.startswith(_PURE_MODULES):
        execution.record_effect(add_call_result, result)
    # A named tuple, dataclass or namespace exposes its keyword arguments as attributes.
    relevant_keywords: HeapRecord = {
        name: value for name, value in arguments.keywords.items() if execution.is_relevant(value)
    }
    if relevant_keywords:
        execution.set_record(result, relevant_keywords)
    return result


def _is_unbounded_recursion(
    execution: Execution, function: FunctionValue, arguments: Arguments
) -> bool:
    """Return whether to stop at this recursive call of `function`.

    Recursion is followed one level deep, and further while the collections in `arguments` shrink.
    """
    if execution.modes.call_stack.count(function.node) < 2:
        return False
    return (
        containers.count_items(execution, arguments.values) >= execution.modes.argument_item_count
    )


def should_enter_callee(
    execution: Execution, callee: FunctionValue | ClassValue | v.ExternalRef, arguments: Arguments
) -> bool:
    """Return whether the call of `callee` with `arguments` can affect the resource."""
    if isinstance(callee, FunctionValue):
        return _should_enter_function(execution, callee, arguments)
    if _is_variable_declaration(execution, callee, arguments):
        return True
    if isinstance(callee, v.ExternalRef):
        return execution.modes.follows_all_calls or any(
            map(execution.is_relevant, arguments.values)
        )
    outline_nodes = [
        cls.node.site.definition.outline_node
        for cls in names.get_project_classes(execution, callee)
    ]
    may_reach_resource = any(
        map(execution.context.call_graph.may_access_resource, outline_nodes)
    ) or any(map(execution.is_relevant, arguments.values))
    return may_reach_resource and not execution.context.call_graph.is_large_code_under_test(
        outline_nodes[0]
    )


def _is_variable_declaration(
    execution: Execution, callee: ClassValue | v.ExternalRef, arguments: Arguments
) -> bool:
    """Return whether a call at import time looks like `DEBUG = Variable("APP_DEBUG", bool)`.

    Such an object is instantiated so that `os.environ[DEBUG.name]` has a constant key.
    """
    name = callee.node.name if isinstance(callee, ClassValue) else get_last_name(callee.name)
    is_class = name.lstrip("_")[:1].isupper()
    key = v.get_string(arguments.get(0, "name")) or ""
    return (
        execution.modes.entry_point.role is EntryPointRole.IMPORT
        and is_class
        and key.isupper()
        and key.isidentifier()
    )


def _should_enter_function(
    execution: Execution, function: FunctionValue, arguments: Arguments
) -> bool:
    node, context = function.node, execution.context
    if arguments.must_enter and node not in execution.modes.call_stack:
        return True
    outline_node = node.site.definition.outline_node
    if (
        node.is_nested
        or node is execution.modes.entry_point.function
        or function == execution.modes.decorated_function
    ):
        return True
    if context.call_graph.is_large_code_under_test(outline_node):
        return False
    if is_lifecycle_name(node.name) and context.is_test_code(outline_node.module.path):
        return True
    if context.call_graph.may_access_resource(
        outline_node, follows_all_calls=execution.modes.follows_all_calls
    ):
        return True
    if execution.modes.follows_all_calls and context_managers.may_create_wrapper(outline_node):
        return True
    values = arguments.values
    if function.scope.cls and values and isinstance(values[0], v.HeapObject | ClassValue):
        if _may_method_reach_resource(execution, outline_node, values[0]):
            return True
        values = values[1:]
    if context.call_graph.is_relevant_only_as_guard(outline_node):
        return False
    global_variables = execution.get_record(context.get_module_scope(outline_node.module))
    used_globals = (
        value for name, value in global_variables.items() if name in outline_node.facts.words
    )
    return any(
        execution.is_relevant(value) and not execution.is_tracked(value)
        for value in (*values, *used_globals)
    )


def _may_method_reach_resource(
    execution: Execution, method_node: OutlineNode, receiver: v.HeapObject | ClassValue
) -> bool:
    """Return whether the method, or one that it calls on `receiver`, can reach the resource."""
    cls = receiver if isinstance(receiver, ClassValue) else receiver.cls
    if cls is None:
        return False
    classes = names.get_project_classes(execution, cls)
    may_reach_resource, used_names = execution.context.call_graph.analyze_method(
        method_node, [base.node.members for base in classes]
    )
    return may_reach_resource or any(
        execution.is_relevant(value)
        for heap_key in (receiver, *(base.scope for base in classes))
        for value in _iter_used_attributes(execution, heap_key, used_names)
    )


def _iter_used_attributes(
    execution: Execution, heap_key: Hashable, used_names: Collection[str]
) -> Iterator[Value]:
    """Yield the attributes of `heap_key` whose name, mangled or not, is in `used_names`."""
    for key, value in execution.get_record(heap_key).items():
        name = str(key)
        if name in used_names or ("__" in name and name[name.index("__") :] in used_names):
            yield value


def _enter_function(execution: Execution, function: FunctionValue, arguments: Arguments) -> Value:
    node, context = function.node, execution.context
    if len(execution.modes.call_stack) >= MAX_CALL_DEPTH:
        raise execution.create_limit_error(f"{MAX_CALL_DEPTH} nested calls")
    execution.record_effect(add_entered_function, node)
    if _may_skip_setter(execution, node, arguments):
        return v.NONE
    execution.site = arguments.site
    item_count = containers.count_items(execution, arguments.values)
    scope = _allocate_frame(execution, function, arguments.site)
    execution.set_record(scope, _bind_parameters(execution, function, arguments))
    if node.is_generator:
        return execution.allocate(
            ObjectKind.GENERATOR, arguments.site, {"frame": v.ModelData(scope)}
        )
    is_test = (
        node is execution.modes.entry_point.function
        and execution.modes.entry_point.role is EntryPointRole.TEST
    )

    def explore(state: AbstractState) -> list[AbstractState]:
        with (
            execution.override_modes(
                scope=scope,
                calls_may_fail=execution.modes.calls_may_fail or is_test,
                # A guard in the code under test may be reached via files that access no resource.
                follows_all_calls=execution.modes.follows_all_calls
                and context.call_graph.is_code_under_test(node.site.definition.outline_node),
                handled_exceptions=(),
                condition_operands=None,
                argument_item_count=item_count,
                call_stack=(*execution.modes.call_stack, node),
                call_sites=(*execution.modes.call_sites, execution.site),
            ),
            execution.override_site(None),
        ):
            outcomes = execution.run_block(node.body, [state])
        for outcome in outcomes:
            frame = dict(outcome.heap.pop(scope, {}))
            return_value = frame.pop(RETURN_VALUE_KEY, v.NONE)
            outcome.result = return_value if outcome.signal is ir.JumpKind.RETURN else v.NONE
            outcome.signal = None if outcome.signal is ir.JumpKind.RETURN else outcome.signal
            if node.has_closures:
                outcome.heap[scope] = frame
        return _drop_failed_restores(outcomes, saved_values) if may_be_restore else outcomes

    saved_values = [value.value for value in arguments.values if type(value) is v.SavedValue]
    may_be_restore = False
    if saved_values and not context.is_test_code(node.site.definition.path):
        execution.journal.depends_on_resource = True
        may_be_restore = bool(execution.state.writes)
    return execution.choose_outcome(explore)


def _drop_failed_restores(
    outcomes: list[AbstractState], saved_values: list[Value]
) -> list[AbstractState]:
    """Return `outcomes` without those that raise, if the call writes back one of `saved_values`.

    The callee then wraps a restore such as `os.chdir(saved)`, which is assumed not to fail.
    """
    returned, _ = partition_by_signal(outcomes)
    is_restore = any(state.value in saved_values and not state.writes for state in returned)
    return returned if is_restore else outcomes


def _may_skip_setter(execution: Execution, function: ir.Function, arguments: Arguments) -> bool:
    """Return whether `function` is a helper like `set_variable(name, value)` for another variable.

    A setup may call one for dozens of variables, and each call would leave a cleanup on every path.
    """
    outline_node = function.site.definition.outline_node
    if function.is_nested or not outline_node.key_parameter or not execution.context.shortcuts:
        return False
    parameter_names = [parameter.name for parameter in function.parameters]
    key = arguments.get(
        parameter_names.index(outline_node.key_parameter), outline_node.key_parameter
    )
    if key is None or v.get_string(key) is None or v.SavedValue in map(type, arguments.values):
        return False
    # The discovery needs the exact writes of the checked file.
    is_in_target = execution.modes.attribution or outline_node.module is execution.context.target
    if (
        (execution.is_discovery and is_in_target)
        or execution.is_tracked(KeyClass.COMPUTED)
        or environment.is_resource_key(execution, key)
    ):
        return False
    if execution.is_discovery and environment.get_environ(execution) == v.ENVIRON:
        resource = Resource(ResourceKind.VARIABLE, key)
        write_log.record_write_event(execution, resource, function.site, WriteMechanism.DIRECT)
        others = (value for value in arguments.values if value != key)
        execution.on_key_access(key, (function, arguments.site, *others))
    return True


def _allocate_frame(execution: Execution, function: FunctionValue, site: ir.Site) -> NameScope:
    """Return an interned scope, not in use on this path, for a call of `function` at `site`."""
    count = 0
    while True:
        key = (function.node, function.scope, site, execution.modes.scope, count)
        scope = execution.context.scopes.get(key)
        if scope is None:
            scope = NameScope(function.scope.module, function.scope, function=function.node)
            execution.context.scopes[key] = scope
        if scope not in execution.state.heap and scope not in execution.static_heap:
            return scope
        count += 1


def _bind_parameters(
    execution: Execution, function: FunctionValue, arguments: Arguments
) -> HeapRecord:
    """Return the initial local variables of `function` when it is called with `arguments`."""
    positional, keywords = list(arguments.positional), dict(arguments.keywords)
    may_have_more = arguments.may_have_more or containers.EXTRA_KEYWORDS_KEY in keywords
    defaults = {} if may_have_more else dict(function.defaults)
    frame: HeapRecord = {}
    for parameter in function.node.parameters:
        name = parameter.name
        if parameter.kind is ir.ParameterKind.VAR_POSITIONAL:
            is_unknown = arguments.may_have_more and not positional
            frame[name] = (
                execution.get_unknown(parameter) if is_unknown else v.TupleValue(tuple(positional))
            )
            positional = []
        elif parameter.kind is ir.ParameterKind.VAR_KEYWORD:
            record = containers.from_keywords(keywords)
            if arguments.may_have_more:
                record[containers.REMAINDER_KEY] = execution.get_unknown(parameter)
            frame[name] = execution.allocate(ObjectKind.DICT, parameter, record)
        else:
            keyword_argument = keywords.pop(name, None)
            argument = (
                positional.pop(0)
                if positional and parameter.kind is ir.ParameterKind.POSITIONAL
                else keyword_argument
            )
            frame[name] = (
                argument or defaults.get(name) or execution.get_unknown(parameter, dotted_name=name)
            )
    return frame


def _instantiate_class(execution: Execution, cls: ClassValue, arguments: Arguments) -> Value:
    if context_managers.has_guard_base(execution, cls):
        return context_managers.create_full_guard(execution, arguments.site)
    classes = names.get_project_classes(execution, cls)
    if not execution.should_enter(cls, arguments):
        return call_unknown(
            execution, execution.get_unknown("class", cls, dotted_name=cls.node.name), arguments
        )
    instance = execution.allocate(ObjectKind.INSTANCE, arguments.site, cls=cls)
    containers.add_inherited_dict(execution, instance, cls)
    initializer = names.find_class_member(execution, cls, "__init__")
    if isinstance(initializer, FunctionValue):
        if initializer.node not in execution.modes.call_stack:
            execution.call(
                initializer, arguments.prepend_positional(instance)._replace(must_enter=True)
            )
    elif initializer is None and (items := containers.find_inherited_dict(execution, instance)):
        execution.call(v.ModelledMethod(items, "update"), arguments)
    elif initializer is None:
        fields = [field for base in classes[::-1] for field in _get_annotated_fields(base)]
        field_values = dict(zip(fields, arguments.positional, strict=False))
        execution.set_record(instance, dict([*field_values.items(), *arguments.keywords.items()]))
        for field in (name for name in fields if name not in execution.get_record(instance)):
            default = names.find_class_member(execution, cls, field)
            if isinstance(default, v.WrappedFunction) and default.kind is WrapperKind.FACTORY:
                execution.store(
                    instance, field, execution.call(default, Arguments((), {}, arguments.site))
                )
        if post_init := attributes.find_attribute(execution, instance, "__post_init__"):
            execution.call(post_init, Arguments((), {}, arguments.site))
    return instance


def _get_annotated_fields(cls: ClassValue) -> list[str]:
    """Return the annotated names in the body of `cls`: its fields, if it is a dataclass."""
    outline_node = cls.node.site.definition.outline_node
    if outline_node.members is cls.node.members:
        members = (member for member in cls.node.members if not member.name)
        statements = [node for member in members for node in member.facts.tree]
    else:  # The class is nested in another statement, or its body is on the `class` line.
        class_nodes = outline_node.facts.find_definitions(cls.node.name)
        statements = [node for class_node in class_nodes[:1] for node in class_node.body]
    return [
        node.target.id
        for node in statements
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name)
    ]
