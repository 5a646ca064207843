"""Name resolution in functions, classes and modules.

A module or class body is not run as a whole. Each of its names is evaluated on first lookup.
"""

import builtins
import os
from collections.abc import Hashable
from functools import cache

from envlint._interpreter import values as v
from envlint._interpreter.entry_points import DefinitionRef, EntryPoint, EntryPointRole
from envlint._interpreter.execution import Execution
from envlint._interpreter.journal import create_discarding_journal
from envlint._interpreter.state import partition_by_signal
from envlint._interpreter.values import ClassValue, ExternalRef, ModuleRef, NameScope, Value
from envlint._syntax import operations as ir
from envlint._syntax.limits import UnparsableCode
from envlint._syntax.lowering import get_lowered_statements
from envlint._syntax.modules import OutlineNode, unmangle_name

MODULE_NAME_PLACEHOLDER = "<imported>"
"""The value of `__name__` in every module."""
_LIBRARY_ALIASES = {
    "mock": "unittest.mock",
    "unittest.mock.mock": "unittest.mock",
    "unittest2": "unittest",
    "contextlib2": "contextlib",
    "posix": "os",
    "posixpath": "os.path",
    "os.path.os": "os",
    "pytest_asyncio.fixture": "pytest.fixture",
    "pytest.yield_fixture": "pytest.fixture",
    "_pytest.fixtures.fixture": "pytest.fixture",
    "_pytest.monkeypatch.MonkeyPatch": "pytest.MonkeyPatch",
    "_pytest.monkeypatch.monkeypatch": "pytest.MonkeyPatch",
    "unittest.case.TestCase": "unittest.TestCase",
}
_PATH_CONSTANTS = {
    f"{module}.{name}": v.Const(text)
    for module in ("os", "os.path")
    for name, text in (("curdir", "."), ("pardir", ".."))
}
_BUILTINS = {name: ExternalRef(f"builtins.{name}") for name in dir(builtins)}
_STAR_EXPORTS = {
    "os": frozenset(os.__all__) | {"environb", "fchdir", "unsetenv"},
    "unittest": frozenset(["TestCase", "IsolatedAsyncioTestCase", "SkipTest", "addModuleCleanup"]),
    "unittest.mock": frozenset(["patch"]),
    "contextlib": frozenset(["contextmanager", "ExitStack", "chdir", "suppress"]),
    "pytest": frozenset(["fixture", "mark", "raises", "skip", "MonkeyPatch"]),
}


@cache
def get_external_ref(name: str) -> ExternalRef:
    """Return the `ExternalRef` for `name`, with aliases normalized: `mock` is `unittest.mock`."""
    if name.endswith(".mock.patch"):  # as from `six.moves`, or a library's `compat` module
        return ExternalRef("unittest.mock.patch")
    first, dot, rest = name.partition(".")
    name = _LIBRARY_ALIASES.get(first, first) + dot + rest
    return ExternalRef(_LIBRARY_ALIASES.get(name, name))


def get_external_attribute(execution: Execution, module_name: str, name: str) -> Value:
    if module_name == "os" and (replacement := execution.get_field(v.OS, name)):
        return replacement
    dotted_name = f"{module_name}.{name}"
    return _PATH_CONSTANTS.get(dotted_name) or get_external_ref(dotted_name)


def lookup_name(execution: Execution, name: str) -> Value:
    scope: NameScope | None = execution.modes.scope
    while scope:
        if scope.function and name in scope.function.global_names:
            scope = execution.context.get_module_scope(scope.module)
        if scope.outline_nodes is None:
            if value := execution.get_field(scope, name):
                return value
            if scope.function and name in scope.function.local_names:
                return execution.get_unknown("unbound", scope, name)
        elif (scope.parent is None or scope is execution.modes.scope) and (
            value := find_scope_member(execution, scope, name)
        ):
            return value
        scope = scope.parent
    if name == "__name__":
        return v.Const(MODULE_NAME_PLACEHOLDER)
    return _BUILTINS.get(name) or execution.get_unknown("undefined", name, dotted_name=name)


def bind_name(execution: Execution, name: str, value: Value) -> None:
    scope = execution.modes.scope
    while scope.function and name not in scope.function.local_names and (outer := scope.parent):
        is_global = name in scope.function.global_names
        scope = execution.context.get_module_scope(scope.module) if is_global else outer
    execution.store(scope, name, value)


def find_scope_member(execution: Execution, scope: NameScope, name: str) -> Value | None:
    """Return the variable `name` of a module or class body, or None. Evaluate it on first use."""
    if value := execution.get_field(scope, name):
        return value
    return get_static_member(execution, scope, name) or (
        _find_in_star_imports(execution, scope, name)
        if scope.parent is None and scope.module.star_imports
        else None
    )


def get_static_member(execution: Execution, scope: NameScope, name: str) -> Value | None:
    """Return the value that an import gives to the variable `name` of `scope`, or None."""
    key = (scope, name)
    if key in execution.shared_members:
        return execution.shared_members[key]
    if key in execution.evaluated_names:
        execution.unshared_lookup_count += 1
        value = execution.static_heap.get((scope, "lazy"), {}).get(name)
    else:
        outer_journal, execution.journal = execution.journal, create_discarding_journal()
        try:
            value = _evaluate_member(execution, scope, name)
        finally:
            execution.journal = outer_journal
    if _is_local_class(scope):
        execution.journal.depends_on_resource = True  # Its body reads the current state.
    elif key not in execution.shared_members:
        execution.journal.members.append((scope, name, value))
    return value


def _is_local_class(scope: NameScope) -> bool:
    return bool(scope.parent and scope.parent.parent)


def _evaluate_member(execution: Execution, scope: NameScope, name: str) -> Value | None:
    """Evaluate `name` in `scope`. Share the value with later executions if it is valid for them.

    That is so for most imports, functions and constants: they access no resource, allocate no
    object, and use no value that does.
    """

    def count_effects() -> int:
        accesses = execution.access_count + execution.resource_read_count
        return accesses + execution.unshared_lookup_count

    execution.evaluated_names.add((scope, name))
    initial_count = count_effects()
    if binders := execution.context.project.find_binders(scope.outline_nodes or [], name):
        _evaluate_binders(execution, scope, name, binders)
    value = execution.static_heap.get((scope, "lazy"), {}).get(name)
    if count_effects() == initial_count and not _is_local_class(scope):
        execution.shared_members[scope, name] = value
    else:
        execution.unshared_lookup_count += 1
    return value


def _evaluate_binders(
    execution: Execution, scope: NameScope, name: str, binders: list[OutlineNode]
) -> None:
    """Run the statements that bind `name` in `scope`, and store the result in the static heap.

    They run as they did at import time, with the resource in its initial state.
    """
    initial_state = execution.create_initial_state()
    if _is_local_class(scope):
        # The body of a class in a function can read that function's local variables.
        initial_state.heap = execution.state.heap.copy()
    inherited_keys = set(initial_state.heap)
    try:
        block = [statement for binder in binders for statement in get_lowered_statements(binder)]
    except UnparsableCode:
        # A constant that LibCST cannot parse must not cost the findings of the tests that use it.
        call_graph = execution.context.call_graph
        if any(binder.name or call_graph.may_access_resource(binder) for binder in binders):
            raise
        unknown = execution.get_unknown("unparsable", scope, name, dotted_name=name)
        execution.static_heap.setdefault((scope, "lazy"), {})[name] = unknown
        return
    if not any(
        outline_node.name or outline_node.is_nested or outline_node.facts.is_opaque
        for outline_node in binders
    ):
        used_names = {name}.union(*(outline_node.facts.names for outline_node in binders))
        block = _remove_unused_imports(block, used_names)
    with (
        execution.override_modes(
            scope=scope,
            entry_point=EntryPoint(EntryPointRole.IMPORT),
            call_stack=(),
            call_sites=(),
            condition_operands=None,
            attribution=None,
            in_teardown=False,
            calls_may_fail=False,
            in_try_body=False,
            follows_all_calls=False,
        ),
        execution.override_site(None),
        execution.capture_effects(),
    ):
        finished, _ = partition_by_signal(execution.run_block(block, [initial_state]))
    results = [
        (state, value) for state in finished if (value := execution.get_field(scope, name, state))
    ]
    if not results:
        return
    # Prefer the first known value: the import, in `try: import x` / `except ImportError: x = None`.
    state, value = next(
        (result for result in results if not isinstance(result[1], v.Unknown)), results[0]
    )
    inherited_keys.update((scope, v.OS))
    if created := {key: record for key, record in state.heap.items() if key not in inherited_keys}:
        # This makes a new dictionary, because a recording refers to the earlier one.
        execution.static_heap = execution.static_heap | created
        execution.unshared_lookup_count += 1
    execution.static_heap.setdefault((scope, "lazy"), {})[name] = value


def _remove_unused_imports(block: list[ir.Stmt], used_names: set[str]) -> list[ir.Stmt]:
    """Return `block` without the imports that bind none of `used_names`.

    A package may import all its modules in one `if TYPE_CHECKING` block, which would load each.
    """
    kept: list[ir.Stmt] = []
    for statement in block:
        if isinstance(statement, ir.If):
            branches = [
                (test, _remove_unused_imports(body, used_names))
                for test, body in statement.branches
            ]
            kept.append(ir.If(branches, _remove_unused_imports(statement.orelse, used_names)))
        elif not isinstance(statement, ir.Import) or statement.name in used_names:
            kept.append(statement)
    return kept


def _find_in_star_imports(execution: Execution, scope: NameScope, name: str) -> Value | None:
    if name.startswith("__") or (scope, "*" + name) in execution.evaluated_names:
        return None
    execution.evaluated_names.add((scope, "*" + name))  # Star imports may form a cycle.
    try:
        for star in reversed(scope.module.star_imports):
            if path := execution.context.project.resolve_import(
                scope.module.path, star.module, star.level
            ):
                if value := find_module_member(execution, path, name):
                    return value
            elif name in _STAR_EXPORTS.get(get_external_ref(star.module).name, ()):
                return get_external_ref(f"{star.module}.{name}")
        return None
    finally:
        execution.evaluated_names.discard((scope, "*" + name))


def evaluate_import(execution: Execution, node: ir.Import) -> Value:
    """Return the value that the import `node` binds."""
    project = execution.context.project
    path = project.resolve_import(execution.modes.scope.module.path, node.module, node.level)
    if path and not path.endswith(".py") and not node.level:
        # A directory without `__init__.py` shadows an installed package only if it has the name.
        imported_name = ".".join(filter(None, [node.loaded_module, node.attribute]))
        path = (
            path
            if project.resolve_import(execution.modes.scope.module.path, imported_name)
            else None
        )
    if path:
        return (
            get_module_attribute(execution, path, node.attribute)
            if node.attribute
            else ModuleRef(path)
        )
    source = get_external_ref("." * node.level + node.module)
    return (
        get_external_attribute(execution, source.name, node.attribute) if node.attribute else source
    )


def find_module_member(execution: Execution, path: str, name: str) -> Value | None:
    context = execution.context
    module = context.project.get_module(path)
    if module is None:
        return None
    if name in context.library_specs.overriding_specs.by_last_name:
        dotted_name = f"{context.project.get_dotted_name(path)}.{name}"
        if dotted_name in context.library_specs.overriding_specs.specs:
            return ExternalRef(dotted_name)
    if not execution.should_evaluate(module, name):
        return ExternalRef(f"{context.project.get_dotted_name(path)}.{name}", module_path=path)
    return find_scope_member(execution, context.get_module_scope(module), name)


def get_module_attribute(execution: Execution, path: str, name: str) -> Value:
    submodule_path = execution.context.project.find_submodule(path, name)
    value = find_module_member(execution, path, name)
    if submodule_path and (value is None or isinstance(value, v.Unknown)):
        return ModuleRef(submodule_path)
    return value or ExternalRef(f"{execution.context.project.get_dotted_name(path)}.{name}")


def get_heap_key(execution: Execution, base_object: Value) -> Hashable:
    """Return the key of the heap record that holds the attributes of `base_object`."""
    if isinstance(base_object, ModuleRef) and (
        module := execution.context.project.get_module(base_object.path)
    ):
        return execution.context.get_module_scope(module)
    return base_object.scope if isinstance(base_object, ClassValue) else base_object


def resolve_dotted_name(execution: Execution, dotted_name: str) -> Value | None:
    """Return the value that a patch target such as "app.settings" names, or None."""
    first, *rest = dotted_name.split(".")
    value: Value | None = ModuleRef(execution.modes.scope.module.path)
    if first != MODULE_NAME_PLACEHOLDER:
        value = evaluate_import(execution, ir.Import(first, first, 0, None, first))
    for name in rest:
        value = value and execution.find_attribute(value, name)
    return value


def load_definition(execution: Execution, value: Value) -> Value:
    """Evaluate `value` if it is an `ExternalRef` to project code. Return other values unchanged."""
    if isinstance(value, ExternalRef) and value.module_path:
        with execution.override_modes(follows_all_calls=True):
            return (
                find_module_member(execution, value.module_path, value.name.rpartition(".")[2])
                or value
            )
    return value


def resolve_reference(execution: Execution, reference: DefinitionRef) -> Value | None:
    value: Value | None = ModuleRef(reference.path)
    for name in reference.names:
        if isinstance(value, ModuleRef):
            value = find_module_member(execution, value.path, name)
        else:
            value = (
                find_class_member(execution, value, name) if isinstance(value, ClassValue) else None
            )
    return value and load_definition(execution, value)


def get_resolution_order(execution: Execution, cls: ClassValue) -> list[Value]:
    """Return the C3 linearization of `cls`. A base from outside the project has no bases."""
    if cls not in execution.context.resolution_orders:
        linearizations = [
            list(get_resolution_order(execution, base)) if isinstance(base, ClassValue) else [base]
            for base in cls.bases
        ]
        linearizations.append(list(cls.bases))
        order: list[Value] = [cls]
        while linearizations := [
            linearization for linearization in linearizations if linearization
        ]:
            candidates = (
                linearization[0]
                for linearization in linearizations
                if not any(linearization[0] in other[1:] for other in linearizations)
            )
            order.append(next(candidates, linearizations[0][0]))
            linearizations = [
                [base for base in linearization if base != order[-1]]
                for linearization in linearizations
            ]
        execution.context.resolution_orders[cls] = order
    return execution.context.resolution_orders[cls]


def get_project_classes(execution: Execution, cls: ClassValue) -> list[ClassValue]:
    return [base for base in get_resolution_order(execution, cls) if isinstance(base, ClassValue)]


def get_external_base_names(execution: Execution, cls: ClassValue) -> list[str]:
    """Return the dotted names of the bases of `cls` from outside the project.

    Bases from `builtins`, `abc` and `typing` are omitted, because they cannot affect a resource.
    """
    dotted_names = (
        v.get_dotted_name(base)
        for base in get_resolution_order(execution, cls)
        if not isinstance(base, ClassValue)
    )
    return [
        dotted_name
        for dotted_name in dotted_names
        if not dotted_name.startswith(("builtins.", "abc.", "typing"))
    ]


def find_class_member(
    execution: Execution, cls: ClassValue, name: str, current_class: ClassValue | None = None
) -> Value | None:
    """Look up `name` in the MRO of `cls`, starting after `current_class` if that is given."""
    order = get_resolution_order(execution, cls)
    for base in order[order.index(current_class) + 1 :] if current_class in order else order:
        if isinstance(base, ClassValue):
            assigned = execution.get_field(base.scope, name)
            if value := assigned or find_scope_member(
                execution, base.scope, unmangle_name(name, base.node.name)
            ):
                return value
        elif name in ("setUp", "tearDown") and v.get_dotted_name(base) == "unittest.TestCase":
            return None  # `TestCase` does not call `super()`, so a later mixin never runs.
    return None
