"""Resolve the fixtures of a test, and their setup order, by pytest's rules."""

import ast
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import partial

from envlint._interpreter import names
from envlint._interpreter import values as v
from envlint._interpreter.entry_points import DefinitionRef
from envlint._interpreter.execution import Execution
from envlint._interpreter.models import pytest_fixtures
from envlint._library_specs.scopes import Scope, parse_fixture_scope
from envlint._lifecycle.owners import FixtureStep
from envlint._project.resolution import ResolvedNode
from envlint._syntax import operations as ir
from envlint._syntax.facts import (
    Facts,
    ImportBinding,
    format_dotted_name,
    get_call_argument,
    get_callee_name,
    get_string_constant,
    iter_scope_nodes,
)
from envlint._syntax.fixture_facts import (
    find_dynamic_fixture_requests,
    has_computed_fixture_request,
    is_fixture_decorator_name,
)
from envlint._syntax.modules import Module, OutlineNode

SUBTESTS = "subtests"


@dataclass
class FixtureLevel:
    """The fixtures that one plugin, `conftest.py`, test module or class provides."""

    container: DefinitionRef
    attributes: dict[str, str] = field(default_factory=dict)
    """Maps a fixture name to the attribute of `container` that may hold that fixture."""
    autouse: list[str] = field(default_factory=list)


def evaluate_reference(execution: Execution, reference: DefinitionRef) -> v.Value | None:
    """Return the value at `reference` in a fresh state, or None if evaluating it fails."""
    key = reference, execution.modes.follows_all_calls
    if key not in execution.references:
        resolve = partial(names.resolve_reference, execution, reference)
        outcomes = execution.run_action([execution.create_initial_state()], resolve)
        results = (state.result for state in outcomes if state.signal is None)
        execution.references[key] = next(results, None)
    return execution.references[key]


def get_fixture(execution: Execution, reference: DefinitionRef) -> v.FixtureValue | None:
    """Return the fixture at `reference`, or None if it is not one that the project defines."""
    value = evaluate_reference(execution, reference)
    value = value.function if isinstance(value, v.WrappedFunction) else value
    return value if isinstance(value, v.FixtureValue) and v.unwrap_function(value) else None


def is_static(value: v.Value | None) -> bool:
    """Return whether `staticmethod` is among the decorators of `value`."""
    while isinstance(value, v.FixtureValue | v.WrappedFunction | v.GuardedFunction):
        if isinstance(value, v.WrappedFunction) and value.kind is v.WrapperKind.STATICMETHOD:
            return True
        value = value.function
    return False


def get_required_parameters(function: ir.Function, *, is_method: bool) -> list[str]:
    """Return the names that pytest treats as fixture requests: parameters without a default."""
    variadic_kinds = (ir.ParameterKind.VAR_POSITIONAL, ir.ParameterKind.VAR_KEYWORD)
    named = (parameter for parameter in function.parameters if parameter.kind not in variadic_kinds)
    required = [parameter.name for parameter in named if parameter.default is None]
    return required[1:] if is_method else required


class FixtureIndex:
    """Finds and caches the fixtures of each module and class."""

    def __init__(self, execution: Execution) -> None:
        self.execution, self.project = execution, execution.context.project
        self._levels: dict[DefinitionRef, FixtureLevel] = {}
        self._exported: dict[Module, dict[str, bool]] = {}

    def get_level(self, container: DefinitionRef) -> FixtureLevel:
        """Return the fixtures of the module or class `container`, imported or inherited too."""
        if container not in self._levels:
            candidates: dict[str, bool] = {}
            if not container.names and (module := self.project.get_module(container.path)):
                candidates = self._find_module_candidates(module)
            elif isinstance(cls := evaluate_reference(self.execution, container), v.ClassValue):
                for base in reversed(names.get_project_classes(self.execution, cls)):
                    candidates |= self._find_candidates(base.node.members)
            self._levels[container] = self._build_level(container, candidates)
        return self._levels[container]

    def _build_level(self, container: DefinitionRef, candidates: dict[str, bool]) -> FixtureLevel:
        level = FixtureLevel(container)
        for attribute, has_options in sorted(candidates.items()):
            if not has_options:
                level.attributes.setdefault(attribute, attribute)
            elif fixture := get_fixture(self.execution, container.get_member(attribute)):
                level.attributes[fixture.name or attribute] = attribute
                if fixture.autouse:
                    level.autouse.append(fixture.name or attribute)
        return level

    def _find_candidates(self, outline_nodes: list[OutlineNode]) -> dict[str, bool]:
        """Map each name in `outline_nodes` that may be a fixture to whether it has options.

        A fixture with options must be evaluated to find its name and its `autouse` flag.
        """
        candidates: dict[str, bool] = {}
        for outline_node in outline_nodes:
            if outline_node.fixture:
                candidates[outline_node.name] = outline_node.fixture.may_be_autouse or _has_options(
                    outline_node
                )
            elif (
                outline_node.is_function
                and outline_node.is_decorated
                and self._may_have_fixture_decorator(outline_node)
            ):
                candidates[outline_node.name] = True
            elif (
                not outline_node.name
                and _uses_fixture_decorator(outline_node)
                and not outline_node.is_import
            ):
                candidates |= dict.fromkeys(outline_node.bound_names, True)
        return candidates

    def _may_have_fixture_decorator(self, function: OutlineNode) -> bool:
        """Return whether a decorator of `function` is, or wraps, `pytest.fixture`."""
        resolver = self.execution.context.call_graph.resolver
        for name in function.decorator_names:
            for resolution in resolver.iter_module_resolutions(
                function.module, name, self._has_no_fixtures
            ):
                if isinstance(resolution, ResolvedNode):
                    if _uses_fixture_decorator(resolution.outline_node):
                        return True
                elif is_fixture_decorator_name(resolution.rpartition(".")[2]):
                    return True
        return False

    def _has_no_fixtures(self, module: Module, name: str = "") -> bool:
        """Return whether `module` certainly neither defines nor re-exports a fixture.

        `name` is unused. It makes the method a `PrunePredicate`.
        """
        if module.may_contain("fixture"):
            return False
        is_package = module.path.endswith("__init__.py")
        if self.project.layout.may_be_test_code(module.path):
            return not (is_package or module.star_imports)
        return not (is_package and module.may_contain("pytest"))

    def _find_module_candidates(self, module: Module) -> dict[str, bool]:
        if module in self._exported:
            return self._exported[module]
        candidates = self._exported[module] = {}
        for outline_node in module.outline_nodes:
            for imported in outline_node.imports:
                candidates |= self._find_imported_candidates(module, imported)
        candidates |= self._find_candidates(module.outline_nodes)
        return candidates

    def _find_imported_candidates(self, module: Module, imported: ImportBinding) -> dict[str, bool]:
        if not imported.attribute and imported.name != "*":
            return {}
        source = self.project.get_imported_module(module, imported)
        if source is None or self._has_no_fixtures(source):
            return {}
        exported = self._find_module_candidates(source)
        if imported.name == "*":
            return exported
        is_exported = imported.attribute in exported
        return {imported.name: exported[imported.attribute or ""]} if is_exported else {}


def _uses_fixture_decorator(outline_node: OutlineNode) -> bool:
    return outline_node.may_contain("fixture") and any(
        map(is_fixture_decorator_name, outline_node.facts.words)
    )


def _has_options(fixture: OutlineNode) -> bool:
    """Return whether `fixture` has a `name` argument, or a decorator that is not pytest's."""
    decorators = fixture.facts.find_decorators(fixture.name)
    return any(
        get_call_argument(decorator, None, "name")
        or not get_callee_name(decorator).startswith("pytest.")
        for decorator in decorators
    )


def _provides_patcher(fixture: Facts) -> bool:
    """Return whether the value of `fixture` may be `monkeypatch` or an `ExitStack`."""
    values = [node.value for node in fixture.find_nodes(ast.Return)]
    values += (node.value for node in fixture.find_nodes(ast.Yield))
    has_stack = not fixture.words.isdisjoint(("ExitStack", "AsyncExitStack"))
    return any(
        value and (has_stack or format_dotted_name(value) == "monkeypatch") for value in values
    )


class FixtureClosure:
    """The fixtures that one test requests, directly or through other fixtures.

    `levels` runs from the outermost plugin to the test's class, and a later level overrides an
    earlier one. `steps` lists the fixtures that may affect a resource, in setup order. `assumed`
    has the names for `FixtureStep.is_assumed`.
    """

    def __init__(
        self,
        execution: Execution,
        levels: list[FixtureLevel],
        parametrized: set[str],
        assumed: Collection[str] = (),
    ) -> None:
        self.execution, self.levels, self.parametrized = execution, levels, parametrized
        self._assumed = assumed
        self.steps: list[FixtureStep] = []
        self._steps_by_name: dict[tuple[str, int], FixtureStep | None] = {}
        self._autouse = {name for level in levels for name in level.autouse}

    def _find_definition(
        self, name: str, level_count: int
    ) -> tuple[int, DefinitionRef, v.FixtureValue] | None:
        """Return the level index, reference and value of the fixture `name`, or None.

        Only the first `level_count` levels are searched, innermost first.
        """
        for index in range(level_count - 1, -1, -1):
            level = self.levels[index]
            if name in level.attributes:
                reference = level.container.get_member(level.attributes[name])
                if fixture := get_fixture(self.execution, reference):
                    return index, reference, fixture
        return None

    def request_fixture(
        self, name: str, level_count: int | None = None, *, is_run_wide: bool = False
    ) -> FixtureStep | None:
        """Add the fixture `name` and its dependencies to `steps`, and return its step.

        Return None if it is unknown or cannot affect a resource. A fixture that requests its own
        name passes `level_count`, to get the definition that it overrides.
        """
        level_count = len(self.levels) if level_count is None else level_count
        if (name, level_count) not in self._steps_by_name and name not in self.parametrized:
            self._steps_by_name[name, level_count] = None  # breaks dependency cycles
            step = self._steps_by_name[name, level_count] = self._build_step(
                name, level_count, is_run_wide
            )
            if step and step not in self.steps:
                self.steps.append(step)
        return self._steps_by_name.get((name, level_count))

    def request_fixtures(self, requested: list[str]) -> tuple[tuple[str, FixtureStep], ...]:
        """Request each name in `requested`, and return (name, step) for the relevant fixtures."""
        return tuple((name, step) for name in requested if (step := self.request_fixture(name)))

    def list_early_requests(self, function: OutlineNode, scope: Scope) -> list[str]:
        """Return the literal `getfixturevalue` names that can be set up before `function` runs.

        A fixture of the same `scope` that is requested after a write cannot, because it would not
        restore that write. `FixtureRequester` sets it up when the call is executed.
        """
        facts = function.facts
        requested = find_dynamic_fixture_requests(facts)
        if not requested or not facts.definition:
            return requested
        last_line = max(call.lineno for call in facts.find_calls("getfixturevalue"))
        earlier = (
            statement
            for statement in iter_scope_nodes(*facts.definition.body)
            if isinstance(statement, ast.stmt) and (statement.end_lineno or 0) < last_line
        )
        if not self.execution.context.call_graph.may_part_reach_write(function, Facts(*earlier)):
            return requested
        definitions = ((name, self._find_definition(name, len(self.levels))) for name in requested)
        return [name for name, located in definitions if not located or located[2].scope != scope]

    def may_read_marks(self, marks: set[str]) -> bool:
        """Return whether a fixture in `steps` contains one of `marks` as a string literal."""
        references = (step.definition for step in self.steps if marks and step.definition)
        functions = (
            v.get_function_node(evaluate_reference(self.execution, reference))
            for reference in references
        )
        return any(
            marks & function.site.definition.outline_node.facts.strings
            for function in functions
            if function
        )

    def _build_step(self, name: str, level_count: int, is_run_wide: bool) -> FixtureStep | None:
        located = self._find_definition(name, level_count)
        if name in self.execution.context.settings.guards:
            return FixtureStep(name, None, scope=located[2].scope if located else Scope.FUNCTION)
        if located is None and name == SUBTESTS:
            return FixtureStep(name, None)
        if located is None:
            if name not in pytest_fixtures.MODELLED_FIXTURE_SCOPES:
                return None
            requested = (
                ["monkeypatch"] if name in pytest_fixtures.FIXTURES_USING_MONKEYPATCH else []
            )
            return FixtureStep(
                name,
                None,
                self.request_fixtures(requested),
                pytest_fixtures.MODELLED_FIXTURE_SCOPES[name],
            )
        index, reference, fixture = located
        definition = v.unwrap_function(fixture)
        assert definition
        outline_node = definition.node.site.definition.outline_node
        scope = self._resolve_scope(fixture, outline_node)
        is_run_wide = scope is Scope.SESSION and (is_run_wide or name in self._autouse)
        is_method = len(reference.names) > 1
        has_receiver = is_method and not is_static(evaluate_reference(self.execution, reference))
        requested = get_required_parameters(definition.node, is_method=has_receiver)
        arguments = tuple(
            (other, step)
            for other in [*requested, *self.list_early_requests(outline_node, scope)]
            if (
                step := self.request_fixture(
                    other, index if other == name else None, is_run_wide=is_run_wide
                )
            )
        )
        has_relevant_argument = any(
            step.definition or step.name != "monkeypatch" for _, step in arguments
        )
        is_passive = not (
            is_method
            or has_computed_fixture_request(outline_node.facts)
            or _provides_patcher(outline_node.facts)
            or self._may_access_resource(outline_node)
        )
        if has_relevant_argument or not is_passive:
            return FixtureStep(
                name,
                reference,
                arguments,
                scope,
                is_run_wide,
                is_passive,
                name in self._assumed,
                has_request=any(each.name == "request" for each in definition.node.parameters),
            )
        return None

    def _resolve_scope(self, fixture: v.FixtureValue, outline_node: OutlineNode) -> Scope:
        """Return the scope of `fixture`, evaluating the `return` values of a callable `scope`.

        If the callable can return several scopes, "function" is assumed for a fixture that may be a
        guard. Otherwise a guard that is on by default would not count.
        """
        if not outline_node.fixture or outline_node.fixture.scope:
            return fixture.scope
        scopes = set(self._iter_returned_scopes(outline_node))
        if len(scopes) == 1 and (scope := parse_fixture_scope(*scopes)):
            return scope
        may_leak = outline_node in self.execution.context.project.get_writing_nodes(
            self.execution.context.target
        )
        return Scope.FUNCTION if Scope.FUNCTION in scopes and not may_leak else fixture.scope

    def _iter_returned_scopes(self, fixture: OutlineNode) -> Iterator[str | None]:
        """Yield each string that the callable `scope` of `fixture` returns, or None if unknown."""
        resolver = self.execution.context.call_graph.resolver
        scope_arguments = (
            get_call_argument(node, None, "scope")
            for node in fixture.facts.find_decorators(fixture.name)
        )
        results: list[ast.expr | None] = []
        for scope in filter(None, scope_arguments):
            if isinstance(scope, ast.Lambda):
                results.append(scope.body)
            for function in resolver.find_definitions(fixture, format_dotted_name(scope)):
                results += [node.value for node in function.facts.find_nodes(ast.Return)]
        for result in results:
            if isinstance(result, ast.IfExp):
                results += [result.body, result.orelse]
            else:
                yield get_string_constant(result)

    def _may_access_resource(self, fixture: OutlineNode) -> bool:
        """Return whether the body of `fixture`, or code that it calls, may access a resource."""
        may_enter_guard = bool(fixture.facts.find_nodes(ast.withitem))
        call_graph, facts = self.execution.context.call_graph, fixture.facts
        if not call_graph.may_access_resource(fixture, follows_all_calls=may_enter_guard):
            return False
        if may_enter_guard or not facts.definition or len(facts.decorators) > 1:
            return True
        # A read in the decorator, as in `autouse="DEBUG" in os.environ`, is not in the body.
        has_environ_option = "environ" in Facts(*facts.decorators).words
        return not has_environ_option or call_graph.may_part_access_resource(
            fixture, Facts(*facts.definition.body)
        )
