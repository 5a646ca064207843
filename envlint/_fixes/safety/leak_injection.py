"""Execute test code abstractly, with a value that an earlier test has leaked."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, NoReturn

from envlint._fixes.safety.collected_tests import SuiteTest, TestCollection
from envlint._fixes.safety.event_interpreter import (
    Condition,
    EventInterpreter,
    EventKind,
    ReaderPlanner,
)
from envlint._fixes.safety.reads import ReadDetector
from envlint._interpreter import values as v
from envlint._interpreter.entry_points import get_reference
from envlint._interpreter.exceptions import set_signal
from envlint._interpreter.interpreter import Interpreter
from envlint._interpreter.state import AbstractState, RaiseSignal, Resource, ResourceKind
from envlint._interpreter.values import Arguments, Value
from envlint._library_specs.scopes import Scope
from envlint._library_specs.spec_types import AccessKind, StatePart
from envlint._lifecycle.collection import is_test
from envlint._lifecycle.owners import IsolatedStep, Owner
from envlint._lifecycle.runner import LifecycleRunner, OwnerRun
from envlint._project.call_graph import CallGraph
from envlint._syntax import operations as ir
from envlint._syntax.limits import NotAnalyzed
from envlint._syntax.modules import OutlineNode

SHELL_VARIABLES = ("PATH", "HOME", "USER", "PWD", "SHELL", "LANG", "TERM")
"""The variables that are set even in a clean shell."""
LEAKED, _OTHER_LEAKED = v.Unknown("leaked"), v.Unknown("other leaked")


class Scenario(NamedTuple):
    """A leak of `resource` by another test of `shared_scope`, followed by `test`."""

    resource: Resource
    test: SuiteTest
    """A test; or a setup, to run around a stub test; or a helper, to run in isolation."""
    shared_scope: Scope | None
    """The lowest scope whose setups precede the leak; None if no code does."""
    nodes: tuple[OutlineNode, ...] = ()
    """The definitions between a read and `test`, which the interpreter must enter."""
    is_removal: bool = False

    @property
    def is_set(self) -> bool:
        """Whether the resource has a value without the leak. A removal may hide a real key."""
        return self.is_removal or v.get_string(self.resource.key) in (None, *SHELL_VARIABLES)

    @property
    def other_leak(self) -> Value:
        """A value to compare with `LEAKED`."""
        return _OTHER_LEAKED if self.is_set else v.UNSET

    def is_followed(self, detector: ReadDetector, node: OutlineNode) -> bool:
        class_names = (member.parent.name for member in self.nodes if member.parent)
        is_getter = self.nodes and node.may_contain("env") and detector.has_computed_read(node)
        return bool(is_getter) or node in self.nodes or any(map(node.may_contain, class_names))


class LeakInterpreter(EventInterpreter):
    """Executes `scenario` with the value `leaked`, or with no leak if that is None.

    Besides the events, it records the resource's values at each location. It follows an exception
    that the test may catch, since that path may skip a write.
    """

    def __init__(self, detector: ReadDetector, scenario: Scenario, leaked: Value | None) -> None:
        index, test = detector.index, scenario.test
        follows = partial(scenario.is_followed, detector)
        call_graph = index.memoize("call graph", lambda: CallGraph(index.project))
        # The executions of one planner share their unknown values, and so can be compared.
        key = "planner", test.module, scenario.nodes and (scenario.nodes, detector)
        planner = index.memoize(key, lambda: ReaderPlanner(call_graph, test.module, follows))
        super().__init__(planner.context, scenario.resource, detector, is_set=scenario.is_set)
        self.scenario, self.leaked, self.follows = scenario, leaked, follows
        self.modes, self._with_depth = self.modes._replace(calls_may_fail=True), 0
        self.has_read_leak = False
        self.values = defaultdict[Hashable, set[Value]](set)
        """The values during each site and outline node, and after each scope's passing teardown."""
        self.required_conditions: set[Condition] = set()
        """The conditions without which some statement raises, as an assertion does."""
        owner = planner.planner.build_owner(Scope.FUNCTION, [IsolatedStep(test.reference)], None)
        if is_test(self.context.settings.pytest, test.node):
            owner = planner.collector.plan_test(test.module, test.reference)
        elif TestCollection.get_shared(index).get_scope(test.node):
            cls, fixture = get_reference(test.cls) if test.cls else None, test.node.fixture
            owner = planner.planner.plan_lifecycle(
                test.module, cls, None, fixture.name if fixture else None
            )
        elif _may_write_argument(test.node):
            raise NotAnalyzed("a mapping from the caller of this helper may hold the leak")
        if owner:
            _LeakInjectingRunner(self).run(owner)

    def _record_values(self, states: Iterable[AbstractState], site: ir.Site | None = None) -> None:
        nodes = (function.site.definition.outline_node for function in self.modes.call_stack)
        values = {state.value for state in states if not state.has_failed}
        for key in (site, *self.modes.call_sites, *nodes) if values else ():
            self.values[key] |= values

    def run_block(
        self, block: list[ir.Stmt], states: list[AbstractState], resume_at: ir.Yield | None = None
    ) -> list[AbstractState]:
        self._record_values(states)
        return super().run_block(block, states, resume_at)

    def run_statement(
        self, statement: ir.Stmt, states: list[AbstractState], resume_at: ir.Yield | None
    ) -> list[AbstractState]:
        self._record_values(states, None if resume_at else getattr(statement, "site", None))
        exposed = [s.copy() for s in states if s.value == s.initial_value and not resume_at]
        conditions = {pair for state in states for pair in state.path_condition}
        self._with_depth += isinstance(statement, ir.With)
        outcomes = super().run_statement(statement, states, resume_at)
        self._with_depth -= isinstance(statement, ir.With)
        if passing := [{*s.path_condition} for s in outcomes if type(s.signal) is not RaiseSignal]:
            self.required_conditions |= set.intersection(*passing) - conditions
        still_exposed = [s.copy() for s in outcomes if s.value == s.initial_value and not s.signal]
        if isinstance(statement, ir.Loop) and bool(exposed) != bool(still_exposed):
            # A loop over an unknown value runs once. It may skip a write, or repeat after an undo.
            super().run_statement(statement, still_exposed, None)
            skipping = self.evaluate_in_states(statement.source, exposed)
            outcomes += [state for state in skipping if isinstance(state.result, v.Unknown)]
        elif self.modes.handled_exceptions:  # Not only a call may raise before the write.
            outcomes += set_signal(still_exposed, RaiseSignal(is_speculative=True))
        return outcomes

    def call(self, function: Value, arguments: Arguments) -> Value:
        self._record_values([self.state], arguments.site)
        return super().call(function, arguments)

    def should_enter(
        self, callee: v.FunctionValue | v.ClassValue | v.ExternalRef, arguments: Arguments
    ) -> bool:
        if isinstance(callee, v.ExternalRef) or getattr(callee.node, "is_nested", False):
            return True
        node = callee.node.site.definition.outline_node
        # A context manager may suppress an exception, even if it does not access the resource.
        may_catch = node.may_contain("except") and node.may_contain("yield")
        is_manager = may_catch or any(member.name == "__exit__" for member in node.members)
        if is_manager or arguments.must_enter or node is self.scenario.test.node:
            return True
        is_needed = self.follows(node) or self._detector.may_change(node)
        return is_needed and super().should_enter(callee, arguments)

    def on_read(self) -> None:
        self.has_read_leak |= LEAKED in (self.state.value, self.state.initial_value)
        super().on_read()

    def _may_only_save(self, node: OutlineNode) -> bool:
        return super()._may_only_save(node) and not self._detector.find_all_reads(node)

    def raise_exception(self, raised: RaiseSignal) -> NoReturn:
        if not self.modes.handled_exceptions and raised.exception_name != "KeyError":
            self._record_event(EventKind.USES_OPERAND, "raise")
        super().raise_exception(raised)

    def fork_exception(self, raised: RaiseSignal) -> None:
        if self.modes.in_try_body or self._with_depth:
            Interpreter.fork_exception(self, raised)


def _may_write_argument(helper: OutlineNode) -> bool:
    """Return whether `helper` may copy a mapping that it receives into the environment."""
    writes = (access for access in helper.accesses if access.action is AccessKind.WRITE)
    has_update = any(access.part is StatePart.VARIABLES and not access.key for access in writes)
    return has_update and bool(helper.facts.parameters[bool(helper.parent) :])


class _LeakInjectingRunner(LifecycleRunner):
    """Injects the leak after the setups of the shared scope and above, and before their ends."""

    execution: LeakInterpreter

    def _is_inner(self, owner: Owner | None) -> bool:
        scope = self.execution.scenario.shared_scope
        return bool(owner and (not scope or scope.is_higher_than(owner.scope)))

    def _inject_leak(self, state: AbstractState) -> AbstractState:
        value = self.execution.leaked or state.value
        is_hidden = self.execution.resource.kind is ResourceKind.PUTENV
        environ_value = state.environ_value if is_hidden else value
        return replace(state, value=value, environ_value=environ_value)

    def run(self, owner: Owner) -> OwnerRun:
        result = super().run(owner)
        if values := {state.value for state in result.final_states if not state.has_failed}:
            self.execution.values[owner.scope] = values
        return result

    def build_start_state(self, owner: Owner, state: AbstractState) -> AbstractState:
        if self._is_inner(owner) and not self._is_inner(owner.outer):
            self.execution.events.clear()
            self.execution.has_read, state = False, self._inject_leak(state)
        return super().build_start_state(owner, state)

    def build_teardown_state(self, owner: Owner, state: AbstractState) -> AbstractState:
        return state if self._is_inner(owner) else self._inject_leak(state)
