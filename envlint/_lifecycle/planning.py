"""Build the nested owners of a test, with their steps in the order of pytest or unittest."""

import ast
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from envlint._interpreter import definitions, names
from envlint._interpreter import values as v
from envlint._interpreter.entry_points import (
    DefinitionRef,
    EntryPointRole,
    UnittestStatus,
)
from envlint._interpreter.execution import Execution
from envlint._interpreter.models import containers
from envlint._library_specs.callables import is_test_case_class
from envlint._library_specs.scopes import FIXTURE_SCOPES, Scope
from envlint._lifecycle.conditional_steps import ConditionalStepFilter
from envlint._lifecycle.fixtures import (
    FixtureClosure,
    FixtureIndex,
    FixtureLevel,
    evaluate_reference,
    get_required_parameters,
)
from envlint._lifecycle.hook_conditions import PytestItem
from envlint._lifecycle.owners import (
    FixtureStep,
    ImportStep,
    Owner,
    SetupTeardownStep,
    Step,
    TestStep,
)
from envlint._lifecycle.plugins import (
    PluginAdditions,
    find_assumed_fixtures,
    find_plugin_additions,
    restrict_additions,
)
from envlint._lifecycle.subprocess_tests import runs_in_subprocess
from envlint._project.suite import Framework
from envlint._project.test_paths import matches_name
from envlint._project.writer_callers import ProjectWriterCallers
from envlint._syntax import operations as ir
from envlint._syntax.facts import get_call_argument
from envlint._syntax.modules import Module, OutlineNode


class SetupTeardownNames(NamedTuple):
    """The accepted names of a setup and of its teardown. The first that is defined is used."""

    scope: Scope
    setup_names: tuple[str, ...]
    teardown_names: tuple[str, ...] = ()


class CollectedTest(NamedTuple):
    """A test function, with the reference by which it was collected and its defining scope."""

    reference: DefinitionRef
    function: ir.Function
    scope: v.NameScope
    is_stubbed: bool = False
    """Whether to replace the body with a stub that only passes or fails."""
    framework: Framework | None = None


_MODULE_PAIR = SetupTeardownNames(
    Scope.MODULE, ("setUpModule", "setup_module"), ("tearDownModule", "teardown_module")
)
_FUNCTION_PAIR = SetupTeardownNames(Scope.FUNCTION, ("setup_function",), ("teardown_function",))
MODULE_SETUP_NAMES = frozenset(
    name
    for pair in (_MODULE_PAIR, _FUNCTION_PAIR)
    for name in (*pair.setup_names, *pair.teardown_names)
)
_CLASS_PAIRS = (
    SetupTeardownNames(Scope.CLASS, ("setUpClass",), ("tearDownClass",)),
    SetupTeardownNames(Scope.CLASS, ("setup_class",), ("teardown_class",)),
    SetupTeardownNames(Scope.FUNCTION, ("setup_method",), ("teardown_method",)),
)
XUNIT_PAIRS = (_MODULE_PAIR, _FUNCTION_PAIR, *_CLASS_PAIRS)
_PACKAGE_PAIR = _MODULE_PAIR._replace(scope=Scope.PACKAGE)
_DJANGO_PAIR = SetupTeardownNames(Scope.CLASS, ("setUpTestData",))
_SCENARIO_HOOKS = (
    SetupTeardownNames(
        Scope.FUNCTION, ("pytest_bdd_before_scenario",), ("pytest_bdd_after_scenario",)
    ),
)
RUN_HOOKS = (
    SetupTeardownNames(Scope.SESSION, ("pytest_configure",), ("pytest_unconfigure",)),
    SetupTeardownNames(Scope.SESSION, ("pytest_sessionstart",), ("pytest_sessionfinish",)),
    SetupTeardownNames(Scope.SESSION, ("pytest_collection",)),
    SetupTeardownNames(Scope.SESSION, ("pytest_collectstart",)),
    SetupTeardownNames(Scope.SESSION, ("pytest_generate_tests",)),
    SetupTeardownNames(Scope.SESSION, ("pytest_itemcollected",)),
    SetupTeardownNames(Scope.SESSION, ("pytest_collection_modifyitems",)),
    SetupTeardownNames(Scope.SESSION, ("pytest_collection_finish",)),
    SetupTeardownNames(Scope.FUNCTION, ("pytest_runtest_protocol",)),
    SetupTeardownNames(Scope.FUNCTION, ("pytest_runtest_setup",), ("pytest_runtest_teardown",)),
)
CALL_HOOKS = (
    SetupTeardownNames(Scope.FUNCTION, ("pytest_runtest_call",)),
    SetupTeardownNames(Scope.FUNCTION, ("pytest_pyfunc_call",)),
)
CALL_HOOK_NAMES = [name for pair in CALL_HOOKS for name in pair.setup_names]


class LifecyclePlanner:
    """Builds and interns owners, so that tests share their higher-scoped owners.

    For a `TestCase` method with `setUpClass` and an autouse fixture, the plan is:

        Owner("class", [SetupTeardownStep("setUpClass", "tearDownClass")])
            Owner("function", [FixtureStep("the_fixture"), TestStep("test_method")])

    A scope without relevant steps gets no owner.
    """

    def __init__(self, execution: Execution, caller_index: ProjectWriterCallers) -> None:
        self.execution, self.context, self.project = (
            execution,
            execution.context,
            execution.context.project,
        )
        self.fixtures = FixtureIndex(execution)
        self._caller_index = caller_index
        self._step_filter = ConditionalStepFilter(execution)
        self._owners: dict[Owner, Owner] = {}
        self._import_owners: dict[Module, Owner | None] = {}
        self._additions: dict[Module, PluginAdditions] = {}
        self._plugins: dict[Module, list[Module]] = {}

    def build_owner(
        self,
        scope: Scope,
        steps: list[Step],
        outer: Owner | None,
        cls: DefinitionRef | None = None,
        case: UnittestStatus = UnittestStatus.NO,
        framework: Framework | None = None,
    ) -> Owner | None:
        """Return the interned owner of `steps` inside `outer`, or `outer` if there are no steps."""
        if not steps:
            return outer
        owner = Owner(scope, tuple(steps), outer, cls, case, framework)
        return self._owners.setdefault(owner, owner)

    def get_plugins(self, module: Module) -> list[Module]:
        """Return the project's plugins and `conftest.py` files that apply to `module`, in order."""
        if module not in self._plugins:
            loaded = [*self.project.get_plugins(module), *self.project.get_conftests(module.path)]
            self._plugins[module] = [
                other for other in dict.fromkeys(loaded) if other is not module
            ]
        return self._plugins[module]

    def is_plugin(self, module: Module) -> bool:
        """Return whether `module` is a `conftest.py` or is loaded as a pytest plugin."""
        is_conftest = os.path.basename(module.path) == "conftest.py"
        return is_conftest or module in self.project.get_plugins(module)

    def plan_import(self, module: Module) -> Owner | None:
        """Return the innermost owner for the imports of the plugins of `module`, and of itself.

        Only a module that may write on import gets an owner. Return None if there is none.
        """
        if module not in self._import_owners:
            owner = None
            django_settings = self._find_django_settings(module)
            for loaded in dict.fromkeys([*django_settings, *self.get_plugins(module), module]):
                if self._caller_index.may_write_on_import(loaded):
                    outline_nodes = tuple(filter(self._runs_on_import, loaded.outline_nodes))
                    is_run_wide = self.is_plugin(loaded) or loaded.path.endswith("__init__.py")
                    is_run_wide = is_run_wide or self.project.is_behave_environment(loaded.path)
                    is_run_wide = is_run_wide or loaded in django_settings
                    step = ImportStep(loaded.path, outline_nodes, is_run_wide)
                    owner = self.build_owner(Scope.IMPORT, [step], owner)
            self._import_owners[module] = owner
        return self._import_owners[module]

    def _find_django_settings(self, module: Module) -> list[Module]:
        """Return Django's settings module, after the modules that it imports with `*`.

        pytest-django imports them before any `conftest.py`.
        """
        name = self.context.settings.pytest.django_settings_module
        path = self.project.resolve_import(module.path, name) if name else None
        modules = list(filter(None, [self.project.get_module(path) if path else None]))
        for importer in modules:
            for imported in importer.star_imports:
                source = self.project.get_imported_module(importer, imported)
                modules += [source] if source and source not in modules else []
        return modules[::-1]

    def _runs_on_import(self, outline_node: OutlineNode) -> bool:
        """Return whether importing the module of `outline_node` may access a resource in it."""
        if outline_node.members:
            return any(map(self._runs_on_import, outline_node.members))
        if outline_node.is_function or outline_node.is_import or outline_node.is_main_guard:
            return self._caller_index.is_called_in_decorators(outline_node)
        return self.context.call_graph.may_access_resource(outline_node)

    def get_test_case_status(self, cls: v.ClassValue) -> UnittestStatus:
        """Return whether `cls` is a `TestCase`; `MAYBE` if it has an unknown base class."""
        bases = names.get_external_base_names(self.execution, cls)
        if not bases:
            return UnittestStatus.NO
        if any(map(is_test_case_class, bases)):
            return UnittestStatus.YES
        classes = names.get_project_classes(self.execution, cls)
        parts = (
            part
            for base in classes
            for part in base.node.site.definition.outline_node.iter_with_members()
        )
        return UnittestStatus.YES if any(map(_uses_test_case_api, parts)) else UnittestStatus.MAYBE

    def is_collected(self, cls: v.ClassValue) -> bool:
        """Return whether pytest or unittest collects tests from `cls`."""
        flag = names.find_class_member(self.execution, cls, "__test__")
        if isinstance(flag, v.Const) and not flag.value:
            return False
        case = self.get_test_case_status(cls)
        if case is UnittestStatus.NO and names.find_class_member(self.execution, cls, "__init__"):
            return False
        is_named = matches_name(cls.node.name, self.context.settings.pytest.python_classes)
        is_concrete = case is UnittestStatus.MAYBE and not is_abstract_class_name(cls.node.name)
        return is_named or flag == v.TRUE or case is UnittestStatus.YES or is_concrete

    def _get_class_pairs(self, container: DefinitionRef) -> tuple[SetupTeardownNames, ...]:
        """Return the setup and teardown names for the class `container`.

        Django's `setUpTestData` is included if a third-party base class may call it.
        """
        cls = evaluate_reference(self.execution, container)
        bases = (
            names.get_external_base_names(self.execution, cls)
            if isinstance(cls, v.ClassValue)
            else []
        )
        bases_without_test_data = ("unittest.", "django.test.Simple", "django.test.Transaction")
        if all(base.startswith(bases_without_test_data) for base in bases):
            return _CLASS_PAIRS
        return (_CLASS_PAIRS[0], _DJANGO_PAIR, *_CLASS_PAIRS[1:])

    def plan_package_setup(self, package: Module) -> list[Step]:
        """Return the step for the `setup_module` and `teardown_module` of `package`."""
        if not any(map(package.may_contain, MODULE_SETUP_NAMES)):
            return []
        return [
            step for _, step in self.iter_setup_steps(DefinitionRef(package.path), (_PACKAGE_PAIR,))
        ]

    def _find_enclosing_packages(self, module: Module) -> list[Module]:
        """Return the `__init__.py` of each test package that contains `module`, outermost first."""
        directories = self.project.layout.list_ancestor_directories(module.path)[::-1]
        paths = (os.path.join(directory, "__init__.py") for directory in directories)
        modules = map(self.project.get_module, filter(self.project.may_be_test_code, paths))
        return list(filter(None, modules))

    def raises_at_yield(self, hook: DefinitionRef) -> bool:
        """Return whether `hook` has `wrapper=True`, so its `yield` raises a test failure."""
        function = v.get_function_node(evaluate_reference(self.execution, hook))
        if function is None or hook.names[-1] not in CALL_HOOK_NAMES:
            return False
        decorators = function.site.definition.outline_node.facts.find_decorators(function.name)
        flags = (get_call_argument(decorator, None, "wrapper") for decorator in decorators)
        return any(isinstance(flag, ast.Constant) and flag.value for flag in flags)

    def iter_hook_steps(
        self, container: DefinitionRef, pairs: tuple[SetupTeardownNames, ...]
    ) -> Iterator[tuple[Scope, Step]]:
        return self.iter_setup_steps(container, pairs, EntryPointRole.HOOK)

    def iter_setup_steps(
        self,
        container: DefinitionRef,
        pairs: tuple[SetupTeardownNames, ...],
        role: EntryPointRole = EntryPointRole.SETUP,
    ) -> Iterator[tuple[Scope, Step]]:
        """Yield (scope, step) for each of `pairs` of which `container` defines a function."""
        for scope, setup_names, teardown_names in pairs:
            setup, teardown = (
                next(
                    (
                        name
                        for name in group
                        if self._is_relevant_function(container.get_member(name))
                    ),
                    "",
                )
                for group in (setup_names, teardown_names)
            )
            if setup or teardown:
                yield scope, SetupTeardownStep(container, setup, teardown, role)

    def _is_relevant_function(self, reference: DefinitionRef) -> bool:
        """Return whether `reference` is a setup function, or a hook that may access a resource."""
        value = evaluate_reference(self.execution, reference)
        definition = v.unwrap_function(value)
        if definition is None or isinstance(value, v.FixtureValue):
            return False
        is_hook = reference.names[-1].startswith("pytest_")
        outline_node = definition.node.site.definition.outline_node
        if is_hook and outline_node.parent:
            return self.context.call_graph.may_access_resource(outline_node.parent)
        return not is_hook or self.context.call_graph.may_access_resource(
            outline_node, follows_all_calls=True
        )

    def evaluate_decorators(self, function: ir.Function, scope: v.NameScope) -> list[v.Value]:
        """Return the values of the decorators of `function`, evaluated in `scope`."""

        def evaluate() -> v.Value:
            with self.execution.override_modes(scope=scope):
                return v.TupleValue(
                    tuple(definitions.evaluate_decorators(self.execution, function.decorators))
                )

        outcomes = self.execution.run_action([self.execution.create_initial_state()], evaluate)
        result = next((state.result for state in outcomes if state.signal is None), None)
        return list(result.items) if isinstance(result, v.TupleValue) else []

    def _collect_marks(
        self, module: Module, classes: list[v.ClassValue], test_decorators: list[v.Value]
    ) -> list[v.MarkValue]:
        """Return the marks in `test_decorators`, on `classes` and on `module`, closest first."""
        values = test_decorators[::-1]
        for cls in (base for outer in classes[::-1] for base in self._get_project_classes(outer)):
            values += [*cls.decorators[::-1], *self._get_pytestmark(cls.scope)]
        values += self._get_pytestmark(self.context.get_module_scope(module))
        library_names = (value.name for value in values if isinstance(value, v.ExternalRef))
        marks = [
            v.MarkValue(name.rpartition(".")[2])
            for name in library_names
            if name.startswith("pytest.mark.")
        ]
        return [value for value in values if isinstance(value, v.MarkValue)] + marks

    def _get_project_classes(self, cls: v.ClassValue) -> list[v.ClassValue]:
        return names.get_project_classes(self.execution, cls)

    def _get_pytestmark(self, scope: v.NameScope) -> list[v.Value]:
        value = names.find_scope_member(self.execution, scope, "pytestmark")
        if value is None or isinstance(value, v.MarkValue | v.ExternalRef):
            return [value] if value else []
        return containers.get_elements(self.execution, value)

    def plan_lifecycle(
        self,
        module: Module,
        cls: DefinitionRef | None,
        test: CollectedTest | None,
        fixture: str | None = None,
    ) -> Owner | None:
        """Return the innermost owner of `test`, which is in `module` and the class `cls`.

        If `test` is None, plan a stub test that requests `fixture`. Return None if the test runs in
        a subprocess, where it cannot leak.
        """
        path = cls.names if cls else ()
        containers = [DefinitionRef(module.path, path[: end + 1]) for end in range(len(path))]
        values = (evaluate_reference(self.execution, container) for container in containers)
        classes = [value for value in values if isinstance(value, v.ClassValue)]
        case = self.get_test_case_status(classes[-1]) if classes else UnittestStatus.NO
        decorators = self.evaluate_decorators(test.function, test.scope) if test else []
        marks = self._collect_marks(module, classes, decorators)
        definitions: list[ir.Class | ir.Function] = [outer.node for outer in classes]
        definitions += [test.function] if test else []
        if runs_in_subprocess(self.context, marks, definitions):
            return None
        plugin_additions = [self._get_additions(plugin) for plugin in self.get_plugins(module)]
        item = self._build_item(module, test, marks) if test else None
        if item and any(additions.fixtures or additions.marks for additions in plugin_additions):
            plugin_additions = restrict_additions(plugin_additions, item)
        plugins = [DefinitionRef(plugin.path) for plugin in self.get_plugins(module)]
        plugins += dict.fromkeys(
            container for additions in plugin_additions for container in additions.plugin_classes
        )
        levels = [
            self.fixtures.get_level(container)
            for container in [*plugins, DefinitionRef(module.path), *containers]
        ]
        assumed = find_assumed_fixtures(plugin_additions, item) if item else set()
        assumed.difference_update(
            (parameter.name for parameter in (test.function.parameters if test else ())),
            _get_mark_arguments(marks, "usefixtures"),
        )
        closure = FixtureClosure(
            self.execution, levels, set(_get_mark_arguments(marks, "parametrize")), assumed
        )
        steps = self._list_hook_steps(plugins, RUN_HOOKS)
        for package in self._find_enclosing_packages(module):
            steps += [(Scope.PACKAGE, step) for step in self.plan_package_setup(package)]
        steps += self._plan_implicit_setup(closure, levels, len(plugins))
        step_count = len(closure.steps)
        added_marks = {name for additions in plugin_additions for name in additions.marks}
        closure.request_fixtures(
            [name for additions in plugin_additions for name in additions.fixtures]
        )
        closure.request_fixtures(_get_mark_arguments(marks, "usefixtures"))
        test_step = TestStep(None, None, closure.request_fixtures([fixture] if fixture else []))
        if test:
            is_method = bool(cls) and v.ExternalRef("builtins.staticmethod") not in decorators
            requested = (
                []
                if case is UnittestStatus.YES
                else get_required_parameters(test.function, is_method=is_method)
            )
            arguments = closure.request_fixtures(requested)
            closure.request_fixtures(
                closure.list_early_requests(
                    test.function.site.definition.outline_node, Scope.FUNCTION
                )
            )
            mark_names = (
                None
                if closure.may_read_marks(added_marks)
                else frozenset(mark.name for mark in marks)
            )
            definition = None if test.is_stubbed else test.reference
            test_step = TestStep(
                definition, test.function, arguments, mark_names, framework=test.framework
            )
        steps += [(step.scope, step) for step in closure.steps[step_count:]]
        steps += self._plan_call_phase(plugins, test_step, case)
        if item:
            steps = self._drop_inactive_steps(steps, item, added_marks)
        owner = self.plan_import(module)
        for scope in FIXTURE_SCOPES:
            scope_steps = [step for step_scope, step in steps if step_scope == scope]
            if scope in (Scope.CLASS, Scope.FUNCTION) or any(map(_is_method_fixture, scope_steps)):
                owner = self.build_owner(scope, scope_steps, owner, cls, case)
            else:
                owner = self.build_owner(scope, scope_steps, owner)
        return owner

    def _build_item(
        self, module: Module, test: CollectedTest, marks: list[v.MarkValue]
    ) -> PytestItem:
        relative_path = os.path.relpath(module.path, self.context.settings.root)
        mark_names = frozenset(mark.name for mark in marks)
        return PytestItem(relative_path.replace(os.sep, "/"), test.reference.names, mark_names)

    def _drop_inactive_steps(
        self, steps: list[tuple[Scope, Step]], item: PytestItem, added_marks: set[str]
    ) -> list[tuple[Scope, Step]]:
        """Return `steps` without the hooks and fixtures that do nothing for `item`."""
        *earlier_steps, (test_scope, test) = steps
        assert isinstance(test, TestStep)
        is_inactive = partial(self._step_filter.is_inactive, item=item, added_marks=added_marks)
        wrappers = tuple(
            hook
            for hook in test.wrappers
            for container in [DefinitionRef(hook.path, hook.names[:-1])]
            if not is_inactive(
                SetupTeardownStep(container, hook.names[-1], "", EntryPointRole.HOOK)
            )
        )
        return [
            *(
                pair
                for pair in earlier_steps
                if pair[0] is not Scope.FUNCTION or not is_inactive(pair[1])
            ),
            (test_scope, replace(test, wrappers=wrappers)),
        ]

    def _plan_call_phase(
        self, plugins: list[DefinitionRef], test: TestStep, case: UnittestStatus
    ) -> list[tuple[Scope, Step]]:
        """Return (scope, step) for the hooks that run just before `test`, and for `test`."""
        steps, wrappers = [], []
        for scope, step in self._list_hook_steps(plugins, CALL_HOOKS):
            assert isinstance(step, SetupTeardownStep)
            hook = step.container.get_member(step.setup)
            # A `TestCase` catches its own failures, so none is raised at the wrapper's `yield`.
            if case is UnittestStatus.NO and self.raises_at_yield(hook):
                wrappers.append(hook)
            else:
                steps.append((scope, step))
        scenario = self._list_hook_steps(plugins, _SCENARIO_HOOKS) if test.framework else []
        return [*steps, *scenario, (Scope.FUNCTION, replace(test, wrappers=tuple(wrappers)))]

    def _list_hook_steps(
        self, plugins: list[DefinitionRef], pairs: tuple[SetupTeardownNames, ...]
    ) -> list[tuple[Scope, Step]]:
        return [step for plugin in plugins for step in self.iter_hook_steps(plugin, pairs)]

    def has_conditional_fixtures(self, module: Module) -> bool:
        """Return whether a hook may add a fixture to only some of the tests in `module`."""
        all_additions = map(self._get_additions, self.get_plugins(module))
        return any(
            conditions
            for additions in all_additions
            for _, conditions in additions.conditional_fixtures
        )

    def _get_additions(self, plugin: Module) -> PluginAdditions:
        if plugin not in self._additions:
            self._additions[plugin] = find_plugin_additions(
                plugin, self.context.call_graph.resolver
            )
        return self._additions[plugin]

    def _plan_implicit_setup(
        self, closure: FixtureClosure, levels: list[FixtureLevel], plugin_count: int
    ) -> list[tuple[Scope, Step]]:
        """Return (scope, step) for xunit-style setup and autouse fixtures, outermost first.

        The first `plugin_count` of `levels` are plugins. The module and its classes follow.
        """
        steps: list[tuple[Scope, Step]] = []

        def request_fixtures(requested: list[str]) -> None:
            step_count = len(closure.steps)
            closure.request_fixtures(requested)
            steps.extend((step.scope, step) for step in closure.steps[step_count:])

        request_fixtures(list(self.context.settings.pytest.usefixtures))
        for index, level in enumerate(levels):
            if index == plugin_count:
                in_class = len(levels) > plugin_count + 1
                pairs = (_MODULE_PAIR,) if in_class else (_MODULE_PAIR, _FUNCTION_PAIR)
                steps += self.iter_setup_steps(level.container, pairs)
            elif level is levels[-1] and index > plugin_count:
                steps += self.iter_setup_steps(
                    level.container, self._get_class_pairs(level.container)
                )
            request_fixtures(level.autouse)
        return steps


def is_abstract_class_name(class_name: str) -> bool:
    """Return whether `class_name` suggests a base class or mixin that is not run itself."""
    return class_name[0] == "_" or any(word in class_name for word in ("Mixin", "Base", "Abstract"))


def _is_method_fixture(step: Step) -> bool:
    return isinstance(step, FixtureStep) and bool(step.definition and step.definition.names[1:])


def _get_mark_arguments(marks: list[v.MarkValue], name: str) -> list[str]:
    return [value for mark in marks if mark.name == name for value in mark.arguments]


def _uses_test_case_api(outline_node: OutlineNode) -> bool:
    """Return whether `outline_node` is a `setUp` method or calls a method of `TestCase`."""
    methods = ("assertEqual", "addCleanup")
    if outline_node.name == "setUp":
        return True
    return any(map(outline_node.may_contain, methods)) and any(
        f"self.{method}" in outline_node.facts.attribute_chains for method in methods
    )
