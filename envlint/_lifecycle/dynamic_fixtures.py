"""Set up the fixture that `request.getfixturevalue(name)` asks for while a test runs.

If `name` is a literal parameter, each of its values is a path, on which that fixture is set up. If
it cannot be resolved, later writes are inconclusive, but only for a resource that one of the
test's visible fixtures would restore.
"""

from collections.abc import Callable
from functools import partial
from itertools import chain, product

from envlint._base.records import value_record
from envlint._interpreter import names, operators
from envlint._interpreter import values as v
from envlint._interpreter.entry_points import DefinitionRef
from envlint._interpreter.execution import BulkAccess, Execution, add_bulk_access
from envlint._interpreter.models import patches, pytest_fixtures, stacks
from envlint._interpreter.state import AbstractState, UnresolvedRestore, WriteMechanism
from envlint._interpreter.values import Value
from envlint._lifecycle import parameters
from envlint._lifecycle.fixtures import (
    FixtureClosure,
    FixtureIndex,
    FixtureLevel,
    evaluate_reference,
    get_fixture,
)
from envlint._lifecycle.owners import FixtureStep, Owner, TestStep
from envlint._syntax import operations as ir


@value_record
class FixtureRequester:
    """The `getfixturevalue` of the `request` objects in `owner`."""

    owner: Owner
    run_fixture: Callable[[Execution, Owner, FixtureStep], None]

    def request_fixture(self, execution: Execution, name: Value, site: ir.Site) -> Value | None:
        """Set up the fixture called `name`. Return its value, or None if that is unknown."""
        # Which write a fixture restores is not visible in the execution that discovers resources.
        for kind in BulkAccess:
            execution.record_effect(add_bulk_access, kind)
        levels = self._get_levels(execution)
        fixture_names = self._resolve_names(execution, name)
        if fixture_names is None:
            self._assume_any_guard(execution, levels, name, site)
            return None
        step_lists = [self._plan_steps(execution, levels, other) for other in fixture_names]

        def explore(state: AbstractState) -> list[AbstractState]:
            actions = (
                partial(self._set_up, execution, steps) for steps in dict.fromkeys(step_lists)
            )
            return [
                outcome for action in actions for outcome in execution.run_action([state], action)
            ]

        value = execution.choose_outcome(explore)
        return None if value == v.NONE else value

    def _get_classes(self, execution: Execution) -> list[v.ClassValue]:
        cls = evaluate_reference(execution, self.owner.cls) if self.owner.cls else None
        return names.get_project_classes(execution, cls) if isinstance(cls, v.ClassValue) else []

    def _get_levels(self, execution: Execution) -> list[FixtureLevel]:
        """Return the plugins, module and classes whose fixtures the test can request."""
        project, test, cls = execution.context.project, self.owner.steps[-1], self.owner.cls
        module = execution.modes.scope.module
        if cls:
            module = project.get_module(cls.path) or module
        elif isinstance(test, TestStep) and test.function:
            module = test.function.site.definition.outline_node.module
        modules = [*project.get_plugins(module), *project.get_conftests(module.path), module]
        containers = [DefinitionRef(other.path) for other in dict.fromkeys(modules)]
        if cls:
            containers += [
                cls._replace(names=cls.names[: end + 1]) for end in range(len(cls.names))
            ]
        return list(map(FixtureIndex(execution).get_level, containers))

    def _resolve_names(self, execution: Execution, name: Value) -> list[str] | None:
        """Return the strings that `name` can be, or None if they are not all literals."""
        values, test, function = [name], self.owner.steps[-1], execution.modes.entry_point.function
        decorated: list[ir.Function | ir.Class] = []
        if isinstance(test, TestStep):
            decorated += [test.function] if test.function else []
            decorated += [cls.node for cls in self._get_classes(execution)]
        if isinstance(name, v.ModelledMethod) and name.name == "param" and function:
            values = parameters.get_parameter_values(
                execution, decorated, function.name, is_indirect=True
            ) or parameters.get_fixture_parameters(execution, function)
        elif isinstance(name, v.Unknown) and not name.operands:
            values = parameters.get_parameter_values(
                execution, decorated, name.dotted_name, is_indirect=False
            ) or self._list_fixture_parameters(execution, name.dotted_name)
        elif isinstance(name, v.Unknown) and name.dotted_name == v.EITHER:
            assert isinstance(name.source, v.TupleValue)
            branches = [self._resolve_names(execution, item) or [""] for item in name.source.items]
            values = [v.Const(string) for string in sorted(chain(*branches))]
        elif parts := operators.get_concatenated_parts(execution, name):
            options = [self._resolve_names(execution, part) or [] for part in parts]
            values = [v.Const("".join(strings)) for strings in product(*options)]
        strings = [string for value in values if (string := v.get_string(value))]
        return strings if values and len(strings) == len(values) else None

    def _list_fixture_parameters(self, execution: Execution, name: str) -> list[Value]:
        """Return the `params` of the fixture `name`, if its value is its `request.param`."""
        levels = (level for level in self._get_levels(execution)[::-1] if name in level.attributes)
        references = (level.container.get_member(level.attributes[name]) for level in levels)
        reference = next(references, None)
        function = v.get_function_node(get_fixture(execution, reference)) if reference else None
        match function and function.body:
            case [*_, ir.Return(ir.Attribute(_, "param")) | ir.Yield(ir.Attribute(_, "param"))]:
                assert function
                return parameters.get_fixture_parameters(execution, function)
        return []

    def _plan_steps(
        self, execution: Execution, levels: list[FixtureLevel], name: str
    ) -> tuple[FixtureStep, ...]:
        """Return the fixtures to set up for `name`, in order. A higher scope has its own owner."""
        closure = FixtureClosure(execution, levels, set())
        step = closure.request_fixture(name)
        if step is None or step.scope != self.owner.scope:
            return ()
        return tuple(other for other in closure.steps if other.scope == step.scope)

    def _set_up(self, execution: Execution, steps: tuple[FixtureStep, ...]) -> Value | None:
        """Set up each of `steps` that is not active yet, and return the value of the last."""
        with execution.override_modes(calls_may_fail=False, in_teardown=False, attribution=None):
            for step in steps:
                if step.name not in execution.get_record(pytest_fixtures.FIXTURE_VALUES_KEY):
                    self.run_fixture(execution, self.owner, step)
        values = execution.get_record(pytest_fixtures.FIXTURE_VALUES_KEY)
        return values.get(steps[-1].name) if steps else None

    def _assume_any_guard(
        self, execution: Execution, levels: list[FixtureLevel], name: Value, site: ir.Site
    ) -> None:
        """Make later writes inconclusive if the unresolved `name` may guard the resource."""
        prefix = name.prefix if isinstance(name, v.Unknown) else ""
        candidates = self._get_guard_candidates(execution, levels)
        for candidate, steps in list(candidates.items()):
            if not candidate.startswith(prefix):
                continue
            with execution.capture_effects() as effect_log:
                # The trial is not a use of the fixtures, which must still be analyzed in isolation.
                effect_log.entered_functions = set()
                is_guard = self._restores_resource(execution, steps)
            has_access = effect_log.write_events or effect_log.bulk_accesses
            if execution.resource.key is v.ANY_KEY and not (is_guard or has_access):
                del candidates[candidate]  # It restores no other resource either.
            if is_guard:
                patcher = patches.create_monkeypatch(execution, site, WriteMechanism.MANAGED)
                description = f"a fixture with a computed name, such as {candidate}"
                patches.add_unresolved_restore(
                    execution, patcher, UnresolvedRestore(site, description)
                )
                stack = stacks.get_named_stack(execution, self.owner.scope)
                stacks.push_cleanup(execution, stack, patcher)
                return

    def _get_guard_candidates(
        self, execution: Execution, levels: list[FixtureLevel]
    ) -> dict[str, tuple[FixtureStep, ...]]:
        """Return the steps of each fixture in `levels` that may be a guard, by fixture name.

        All executions with the same visible and active fixtures share the dictionary.
        """
        active = frozenset(execution.get_record(pytest_fixtures.FIXTURE_VALUES_KEY))
        key = (self.owner.scope, self.owner.cls, active, *(level.container for level in levels))
        if key not in execution.context.guard_candidates:
            candidates = [candidate for level in levels for candidate in level.attributes]
            candidates += [guard for guard in execution.context.settings.guards if "." not in guard]
            execution.context.guard_candidates[key] = {
                candidate: steps
                for candidate in dict.fromkeys(candidates)
                if (steps := self._plan_steps(execution, levels, candidate))
            }
        return execution.context.guard_candidates[key]

    def _restores_resource(self, execution: Execution, steps: tuple[FixtureStep, ...]) -> bool:
        """Return whether the teardown of `steps` undoes a write that follows their setup."""
        context, probe = execution.context, execution.get_unknown("probe")
        stack = stacks.get_named_stack(execution, self.owner.scope)

        def run_trial() -> None:
            execution.set_record(stack, {})
            self._set_up(execution, steps)
            execution.state.value = execution.state.environ_value = probe
            stacks.unwind_stack(execution, stack, context.runner_site)

        outcomes = execution.run_action([execution.state], run_trial)
        return any(outcome.value is not probe for outcome in outcomes)
