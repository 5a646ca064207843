"""Execute the steps of an owner, and then its teardown, for one resource."""

from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

from envlint._interpreter import names, statements
from envlint._interpreter import values as v
from envlint._interpreter.entry_points import EntryPoint, EntryPointRole
from envlint._interpreter.execution import EffectLog, Execution
from envlint._interpreter.join import join_states
from envlint._interpreter.state import (
    AbstractState,
    HeapRecord,
    Resource,
    ResourceKind,
    catch_exception,
    partition_by_signal,
)
from envlint._library_specs.scopes import Scope
from envlint._lifecycle import bodies, isolation, setup
from envlint._lifecycle.owners import (
    FixtureStep,
    ImportStep,
    IsolatedStep,
    Owner,
    Step,
    TestStep,
)
from envlint._lifecycle.skips import is_skipped
from envlint._syntax import operations as ir
from envlint._syntax.facts import Facts
from envlint._syntax.lowering import get_lowered_statements
from envlint._syntax.modules import OutlineNode

_PLUGIN_HOOK = EntryPoint(EntryPointRole.HOOK, scope=Scope.SESSION, is_run_wide=True)
"""The entry point of a plugin that sets variables from the configuration, such as pytest-env."""
type StepResult = tuple[list[AbstractState], list[AbstractState]]
"""The states that continue after some steps, and those in which a step failed."""


class OwnerRun(NamedTuple):
    """The result of executing one owner."""

    final_states: list[AbstractState]
    """The states after the teardown. One whose `value` is not its `initial_value` has a leak."""
    effect_log: EffectLog
    outer_writer: EntryPoint | None
    """The entry point that last wrote the resource for a higher scope."""


class LifecycleRunner:
    """Executes owners for one resource and one initial state.

    Take a test with a module-scoped fixture:

        @pytest.fixture(scope="module")
        def mode():
            os.environ["MODE"] = "fast"
            yield

        def test_run(mode):
            os.environ["MODE"] = "slow"

    It has two owners: the module, with the step `mode`, and inside it the function, with the step
    `test_run`. Running the function owner first runs the module owner, and caches its states from
    before the teardown, in which MODE is "fast". The test starts from those. It ends with
    `initial_value` "fast" and `value` "slow", which is a leak.
    """

    def __init__(self, execution: Execution) -> None:
        self.execution = execution
        self._states_after_setup: dict[Owner, list[AbstractState]] = {}
        self.outer_resources: set[object] = {
            Resource(ResourceKind.VARIABLE, v.Const(variable.name))
            for variable in execution.context.settings.pytest.session_variables
        }
        """The resources written by pytest's plugins, or by higher-scoped owners that have run."""
        self._last_writers: dict[Owner, EntryPoint] = {}

    def run(self, owner: Owner) -> OwnerRun:
        """Execute the setup and the teardown of `owner`, after the setup of its outer owners."""
        execution = self.execution
        running, failed = self._run_setup(owner)
        ended = [catch_exception(state) for state in running + failed]
        final_states = execution.run_action(
            join_states(execution, [self.build_teardown_state(owner, state) for state in ended]),
            lambda: setup.run_teardown(execution, owner.scope),
        )
        return OwnerRun(final_states, execution.effect_log, self._find_outer_writer(owner))

    def _run_setup(self, owner: Owner) -> StepResult:
        """Execute all steps of `owner`, and keep the states in which its nested owners start."""
        execution = self.execution
        running = [
            self.build_start_state(owner, state)
            for state in self._get_states_after_setup(owner.outer)
        ]
        skip_log = execution.effect_log = EffectLog()
        running = [] if is_skipped(execution, owner) else running
        execution.effect_log = EffectLog()
        running, ended = self.run_setup_steps(owner, running)
        execution.effect_log.accesses += skip_log.accesses
        running, failed = self._run_steps(owner, owner.steps[-1:], running)
        if owner.scope is not Scope.FUNCTION:
            self._states_after_setup[owner] = _join_for_nested_owners(execution, running)
            writes = [write for state in running for write in state.writes]
            if writes:
                self._last_writers[owner] = writes[-1].entry_point
            self.outer_resources.update(execution.effect_log.write_events)
        return running, ended + failed

    def run_setup_steps(self, owner: Owner, states: list[AbstractState]) -> StepResult:
        """Execute all steps of `owner` but the last, starting from `states`."""
        return self._run_steps(owner, owner.steps[:-1], states)

    def _run_steps(
        self, owner: Owner, steps: tuple[Step, ...], states: list[AbstractState]
    ) -> StepResult:
        ended: list[AbstractState] = []
        for step in steps:
            outcomes = join_states(self.execution, self._run_step(owner, step, states))
            states, failed = partition_by_signal(outcomes)
            ended += failed
        return states, ended

    def _find_outer_writer(self, owner: Owner) -> EntryPoint | None:
        writers = (self._last_writers.get(outer) for outer in owner.list_outer_owners())
        is_configured = self.execution.context.find_session_variable(self.execution.resource.key)
        return next(filter(None, writers), _PLUGIN_HOOK if is_configured else None)

    def run_outer_owner(self, owner: Owner) -> None:
        """Execute `owner` to get the states in which its nested owners start."""
        self.run(owner)

    def _get_states_after_setup(self, owner: Owner | None) -> list[AbstractState]:
        """Return the states in which the owners nested in `owner` start."""
        if owner and owner not in self._states_after_setup:
            self.run_outer_owner(owner)
        return (self._states_after_setup[owner] if owner else []) or [
            self.execution.create_initial_state()
        ]

    def build_start_state(self, owner: Owner, state: AbstractState) -> AbstractState:
        """Return a copy of `state` with an empty write log, for the first step of `owner`."""
        start = state.copy()
        start.initial_value, start.next_write_role = state.value, None
        start.writes = start.restored_changes = start.undone_values = ()
        return start

    def build_teardown_state(self, owner: Owner, state: AbstractState) -> AbstractState:
        """Return the state in which the teardown of `owner` starts. Subclasses override this."""
        return state

    def _run_step(
        self, owner: Owner, step: Step, states: list[AbstractState]
    ) -> list[AbstractState]:
        execution = self.execution
        if isinstance(step, ImportStep):
            module = execution.context.project.get_module(step.path)
            assert module
            with execution.override_modes(
                entry_point=EntryPoint(EntryPointRole.IMPORT, None, Scope.IMPORT, step.is_run_wide)
            ):
                return self._run_import(
                    execution.context.get_module_scope(module), step.outline_nodes, states
                )
        if isinstance(step, TestStep):
            return execution.run_action(
                states, lambda: bodies.run_test_step(execution, owner, step)
            )
        if isinstance(step, IsolatedStep):
            return execution.run_action(states, lambda: isolation.run_in_isolation(execution, step))
        run_setup = (
            partial(setup.run_fixture, execution, owner, step)
            if isinstance(step, FixtureStep)
            else partial(setup.run_setup_teardown_step, execution, owner, step)
        )
        key = (
            step,
            owner
            if isinstance(step, FixtureStep) and step.has_request
            else (owner.scope, owner.case, owner.framework),
        )
        return execution.run_replayable(
            key, states, lambda start: execution.run_action(start, run_setup)
        )

    def _run_import(
        self,
        scope: v.NameScope,
        outline_nodes: tuple[OutlineNode, ...],
        states: list[AbstractState],
    ) -> list[AbstractState]:
        """Execute `outline_nodes` in `scope` as an import does, including class bodies."""
        execution, exited = self.execution, []
        for outline_node in outline_nodes:
            if outline_node.is_class:
                cls = names.find_scope_member(execution, scope, outline_node.name)
                if isinstance(cls, v.ClassValue) and (
                    cls.node.site.definition.outline_node is outline_node
                ):
                    members = tuple(filter(_may_act_on_import, cls.node.members))
                    states = self._run_import(cls.scope, members, states)
            else:
                with execution.override_modes(scope=scope):
                    states = statements.run_block(
                        execution, _get_import_time_statements(outline_node), states
                    )
            states, exiting = partition_by_signal(states)
            exited += exiting
        return states + exited


class CachingRunner(LifecycleRunner):
    """Starts each test from the states that an earlier test with the same fixtures reached.

    The execution's event hooks are not called again for those fixtures, nor for the teardown of an
    outer owner.
    """

    def __init__(self, execution: Execution) -> None:
        super().__init__(execution)
        self._results: dict[Hashable, tuple[StepResult, EffectLog]] = {}

    def run_outer_owner(self, owner: Owner) -> None:
        self._run_setup(owner)

    def run_setup_steps(self, owner: Owner, states: list[AbstractState]) -> StepResult:
        *steps, test = owner.steps
        if not steps or not states or not isinstance(test, TestStep):
            return super().run_setup_steps(owner, states)
        key = (owner.outer, owner.cls, owner.framework, tuple(steps), test.marks)
        if (result := self._results.get(key)) is None or _requests_dynamically(test, result[1]):
            step_result = super().run_setup_steps(owner, states)
            result = self._results[key] = step_result, self.execution.effect_log
        (running, failed), effect_log = result
        self.execution.effect_log = effect_log.copy()
        return [state.copy() for state in running], [state.copy() for state in failed]


def _join_for_nested_owners(
    execution: Execution, states: list[AbstractState]
) -> list[AbstractState]:
    """Return the join of `states`, without regard to their write logs and pending cleanups.

    Those concern only the teardown of their own owner. Otherwise each nested owner would be
    executed once for each combination of the conditional patches in a higher-scoped fixture.
    """
    stacks: dict[Hashable, HeapRecord] = {
        heap_key: record
        for state in reversed(states)
        for heap_key, record in state.heap.items()
        if isinstance(heap_key, v.HeapObject) and heap_key.kind is v.ObjectKind.STACK
    }
    copies = [state.copy() for state in states]
    for state in copies:
        state.heap.update(stacks)
        state.writes = ()
    return join_states(execution, copies)


def _requests_dynamically(test: TestStep, setup_log: EffectLog) -> bool:
    """Return whether the `request` of a fixture may be used in a way that depends on `test`."""
    functions = filter(None, (test.function, *setup_log.entered_functions))
    nodes = (function.site.definition.outline_node for function in functions)
    return any(node.may_contain("getfixturevalue") for node in nodes)


def _may_act_on_import(member: OutlineNode) -> bool:
    """Return whether the class member `member` may run code when its class is defined."""
    if not member.is_function:
        return True
    return member.is_decorated and len(Facts(*member.facts.decorators).calls) > 1


def _get_import_time_statements(outline_node: OutlineNode) -> list[ir.Stmt]:
    """Return the statements of `outline_node` that an import executes.

    For a function, these are only the arguments of its decorators. The function itself is bound
    lazily, when its name is looked up.
    """
    match get_lowered_statements(outline_node):
        case [ir.Define(function)]:
            calls = [call for call in function.decorators if isinstance(call, ir.Call)]
            arguments = [value for call in calls for value in call.args]
            arguments += [value for call in calls for _, value in call.keywords]
            return [ir.Evaluate(value) for value in arguments]
    return get_lowered_statements(outline_node)
