"""`Execution`: the base class of the interpreter, which explores several paths."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from typing import Any, NamedTuple, NoReturn, Unpack

from envlint._base.records import identity_record
from envlint._interpreter import values as v
from envlint._interpreter.context import InterpreterContext
from envlint._interpreter.entry_points import DefinitionRef, EntryPoint
from envlint._interpreter.heap import HeapManager
from envlint._interpreter.join import join_states
from envlint._interpreter.modes import ModeChanges, Modes, change_modes
from envlint._interpreter.state import (
    AbstractState,
    CallTrace,
    LoggedWrite,
    RaiseSignal,
    Resource,
    UnresolvedRestore,
    WriteMechanism,
    partition_by_signal,
)
from envlint._interpreter.values import Arguments, NameScope, Value
from envlint._syntax import operations as ir
from envlint._syntax.modules import Module

type StateTransformer = Callable[[list[AbstractState]], list[AbstractState]]


class PathTerminated(Exception):
    """The current path has raised an exception or is infeasible. `run_action` catches this."""


class WriteEvent(NamedTuple):
    """A write to any resource, whether or not the execution tracks that resource."""

    site: ir.Site
    entry_point: EntryPoint
    mechanism: WriteMechanism
    is_plain_set: bool
    trace: CallTrace


class BulkAccess(StrEnum):
    """A way to access variables without a constant key."""

    NAMES = "names"
    """Code gets the names of the variables, as by iterating over `os.environ` or a copy."""
    VALUES = "values"
    """Code saves or replaces their values, as `copy()`, `clear()` and `patch.dict` do."""
    COMPUTED_WRITE = "computed write"


@dataclass
class EffectLog:
    """The effects of all paths through one owner that their final states do not show."""

    write_events: dict[Resource, dict[WriteEvent, None]] = field(default_factory=dict)
    restore_sites: dict[ir.Site, dict[ir.Site, None]] = field(default_factory=dict)
    """The location of each change that some path undid, with the restores that undid it."""
    restored_changes: dict[ir.Site, LoggedWrite] = field(default_factory=dict)
    """The writes that some path undid while they had the role `CHANGE`."""
    entered_functions: set[ir.Function] = field(default_factory=set)
    has_change: bool = False
    bulk_accesses: set[BulkAccess] = field(default_factory=set)
    patchers: set[Value] = field(default_factory=set)
    """The objects that saved a single variable, such as `monkeypatch`."""
    accesses: list[tuple[Value, Hashable] | None] = field(default_factory=list)
    """In the discovery: the key and the details of each access, and None for each early exit."""
    unresolved_restores: dict[ir.Site | None, UnresolvedRestore] = field(default_factory=dict)
    """The code that may undo the write at each site. The key None stands for every write."""
    assumed_restores: dict[ir.Site, UnresolvedRestore] = field(default_factory=dict)
    """The code that was executed as the restore of the write at each site, and may not be one."""
    related_patches: dict[ir.Site, ir.Site] = field(default_factory=dict)
    """The patch that explains the leak of the write at each site.

    That is the enclosing patch of a `MISORDERED` one, or the `monkeypatch.delenv` that saved the
    variable before the write.
    """
    probed_keys: set[Value] = field(default_factory=set)
    """The variables that code reads in a way that allows them to be unset, as `in` and `get` do."""
    asserted_restored: set[ir.Site] = field(default_factory=set)
    """The writes that a later assertion shows to be undone whenever the test passes."""
    call_results: set[Value] = field(default_factory=set)
    """The results of this owner's calls of unknown code, which may differ from call to call."""
    has_restore_in_test: bool = False
    exposes_writer: bool = False
    """Whether a fixture gives its tests an object with which they can change a resource."""
    shares_state: bool = False
    """Whether an isolated function may return a saved value, or uses one that an import saved."""
    setup_variant_count: int = 0

    def copy(self) -> EffectLog:
        """Return a copy that shares none of this log's collections."""
        fields: dict[str, Any] = {
            name: value if isinstance(value, int) else value.copy()
            for name, value in vars(self).items()
        }
        for name in ("write_events", "restore_sites"):
            fields[name] = {key: value.copy() for key, value in fields[name].items()}
        return EffectLog(**fields)


def add_write_event(execution: Execution, resource: Resource, event: WriteEvent) -> None:
    execution.effect_log.write_events.setdefault(resource, {})[event] = None


def add_probed_key(execution: Execution, key: Value) -> None:
    execution.effect_log.probed_keys.add(key)


def add_call_result(execution: Execution, result: Value) -> None:
    execution.effect_log.call_results.add(result)


def add_bulk_access(execution: Execution, kind: BulkAccess) -> None:
    execution.effect_log.bulk_accesses.add(kind)


def add_patcher(execution: Execution, patcher: Value) -> None:
    execution.effect_log.patchers.add(patcher)


def add_entered_function(execution: Execution, function: ir.Function) -> None:
    execution.effect_log.entered_functions.add(function)


@identity_record
class _ChoicePoint:
    """The outcomes of one `choose_outcome` call, and the index of the one being explored."""

    options: list[AbstractState]
    index: int = 0


class _ModeOverride:
    """Give `execution` other `modes` for the duration of a `with` block.

    This is a class because `contextlib.contextmanager` would take 5% of each execution's time.
    """

    __slots__ = ("_execution", "_modes")

    def __init__(self, execution: Execution, modes: Modes) -> None:
        self._execution, self._modes = execution, modes

    def __enter__(self) -> None:
        self._modes, self._execution.modes = self._execution.modes, self._modes

    def __exit__(self, *_: object) -> None:
        self._execution.modes = self._modes


class _SiteOverride:
    """Give `execution` another `site` until the end of a `with` block, which may change it."""

    __slots__ = ("_execution", "_site")

    def __init__(self, execution: Execution, site: ir.Site | None) -> None:
        self._execution, self._site = execution, site

    def __enter__(self) -> None:
        self._site, self._execution.site = self._execution.site, self._site

    def __exit__(self, *_: object) -> None:
        self._execution.site = self._site


class AssertionOutcome(Enum):
    """What is known about the condition of an assertion on one path."""

    HOLDS = auto()
    FAILS = auto()
    UNDECIDED = auto()


class Execution(HeapManager, ABC):
    """The abstract execution of test code for one resource and one initial state.

    A statement maps a list of states to a list of states. An expression or a model is written for a
    single path: it reads and writes `self.state`, and forks by calling `choose_outcome`.
    `run_action` repeats such code until every combination of outcomes has been explored.

    For example, with `flag` unknown, this statement is one action:

        os.environ["MODE"] = "a" if flag else "b"

        pass 1: choose_outcome computes two states and returns "a"; MODE is set to "a"
        pass 2: choose_outcome reuses those states and returns "b"; MODE is set to "b"

    `run_action` returns both final states. The modules of the interpreter call each other, and
    report events, through the abstract methods, which `Interpreter` implements.
    """

    def __init__(self, context: InterpreterContext, resource: Resource, *, is_set: bool) -> None:
        super().__init__(context, resource, is_set=is_set)
        self.evaluated_names: set[tuple[NameScope, str]] = set()
        self.shared_members: dict[tuple[NameScope, str], Value | None] = {}
        """The module and class variables whose values do not depend on the resource."""
        self.unshared_lookup_count = 0
        self.references: dict[tuple[DefinitionRef, bool], Value | None] = {}
        """The results of `evaluate_reference`, with and without `Modes.follows_all_calls`."""
        self.effect_log = EffectLog()
        # A statement compares these counters before and after it runs, to learn what it did.
        self.resource_read_count = self.access_count = self.restore_count = self.write_count = 0
        self.unknown_exit_count = 0
        """How many exceptions have reached an `__exit__` that may or may not suppress them."""
        self.is_discovery = False
        """Whether this execution finds an owner's writes, and records statements for replay."""
        self._outcomes: list[AbstractState] = []
        self._choice_points: list[_ChoicePoint] = []
        self._choice_index = 0
        self.site: ir.Site | None = None
        """The location of the statement or call that is running."""

    @abstractmethod
    def evaluate(self, node: ir.Expr) -> Value: ...

    @abstractmethod
    def run_block(
        self, block: list[ir.Stmt], states: list[AbstractState], resume_at: ir.Yield | None = None
    ) -> list[AbstractState]:
        """Run `block` from each of `states`, and return the resulting states.

        With `resume_at`, start at that `yield`, and throw each state's signal into the generator.
        """

    @abstractmethod
    def run_statement(
        self, statement: ir.Stmt, states: list[AbstractState], resume_at: ir.Yield | None
    ) -> list[AbstractState]:
        """Run one statement of a block, like `run_block`."""

    @abstractmethod
    def find_attribute(self, base_object: Value, name: str) -> Value | None:
        """Return the attribute `name` of `base_object`, or None unless it is known to exist."""

    @abstractmethod
    def enter_manager(self, manager: Value, site: ir.Site) -> Value: ...

    @abstractmethod
    def exit_manager(self, manager: Value, raised: RaiseSignal | None, site: ir.Site) -> bool:
        """Exit the context manager, and return whether it suppresses the exception `raised`."""

    @abstractmethod
    def call(self, function: Value, arguments: Arguments) -> Value:
        """Call `function`. Every call passes through here, also that of a wrapped function."""

    @abstractmethod
    def should_enter(
        self, callee: v.FunctionValue | v.ClassValue | v.ExternalRef, arguments: Arguments
    ) -> bool:
        """Return whether to interpret the call of `callee`, instead of treating it as unknown.

        An `ExternalRef` is code under test that has not been loaded. If the result is true for one,
        its definition is loaded, and this method is called again with the definition.
        """

    @abstractmethod
    def should_evaluate(self, module: Module, name: str) -> bool:
        """Return whether to evaluate `name` in `module` now, or leave it as an `ExternalRef`."""

    @abstractmethod
    def should_keep_cleanup(self, function: Value, arguments: Arguments) -> bool:
        """Return whether to put `function` on a cleanup stack, to be called at teardown.

        `arguments` are those of `addCleanup`, so they start with `function`.
        """

    @abstractmethod
    def on_read(self) -> None:
        """Handle a read of the resource: by name from `os.environ` or a copy, or by `getcwd`.

        A `del` statement, and a patch that saves the value, do not count as reads.
        """

    @abstractmethod
    def on_key_access(self, key: Value, operation: Hashable, value: Value | None = None) -> None:
        """Handle an `operation` on any variable `key`, with a written or default `value`."""

    @abstractmethod
    def on_restore(self) -> None:
        """Handle a write to the resource in teardown code."""

    @abstractmethod
    def on_assertion(self, outcome: AssertionOutcome, values: tuple[Value, ...]) -> None:
        """Handle an `assert`, a `TestCase.assert*` call or similar, with the operands `values`."""

    def run_replayable(
        self, key: Hashable, states: list[AbstractState], run: StateTransformer
    ) -> list[AbstractState]:
        """Return `run(states)`. A subclass may instead replay an earlier run with the same `key`.

        `key` must identify all that `run` depends on, other than the modes and the state.
        """
        return run(states)

    def override_modes(self, **changes: Unpack[ModeChanges]) -> AbstractContextManager[None]:
        """Return a context manager that applies `changes` to `modes`, and then reverts them."""
        return _ModeOverride(self, change_modes(self.modes, changes))

    def override_site(self, site: ir.Site | None) -> AbstractContextManager[None]:
        """Return a context manager that sets `self.site`, and then restores the previous one."""
        return _SiteOverride(self, site)

    @contextmanager
    def capture_effects(self) -> Iterator[EffectLog]:
        """Record the effects of a `with` block in a new log, instead of in `effect_log`.

        Both logs share their `entered_functions`.
        """
        outer = self.effect_log, self.journal.effects
        self.effect_log = EffectLog(entered_functions=self.effect_log.entered_functions)
        self.journal.effects = []
        try:
            yield self.effect_log
        finally:
            self.effect_log, self.journal.effects = outer

    def record_effect[*Parts](
        self, effect: Callable[[Execution, *Parts], None], *arguments: *Parts
    ) -> None:
        """Call `effect`, such as `add_write_event`, now and in each replay of this statement."""
        self.journal.effects.append((effect, arguments))
        effect(self, *arguments)

    def get_counts(self) -> tuple[int, int, int, int]:
        """Return the counters that a statement can change without depending on the resource."""
        return (
            self.access_count,
            self.write_count,
            self.unknown_exit_count,
            self.unshared_lookup_count,
        )

    def add_counts(self, accesses: int, writes: int, exits: int, lookups: int) -> None:
        self.access_count += accesses
        self.write_count += writes
        self.unknown_exit_count += exits
        self.unshared_lookup_count += lookups

    def get_call_trace(self) -> CallTrace:
        return CallTrace(tuple(filter(None, self.modes.call_sites)), None, self.modes.call_stack)

    def record_early_exit(self, state: AbstractState, *sites: ir.Site | None) -> None:
        """Record `sites` as early exits of `state`, if it has or in a replay may have writes."""
        if state.writes or self.is_discovery:
            latest_sites = {site.definition: site for site in sites if site}
            earlier_sites = [
                site for site in state.early_exits if site.definition not in latest_sites
            ]
            state.early_exits = (*latest_sites.values(), *earlier_sites)

    def evaluate_in_states(self, node: ir.Expr, states: list[AbstractState]) -> list[AbstractState]:
        return self.run_action(states, lambda: self.evaluate(node))

    def run_action(
        self, states: list[AbstractState], action: Callable[[], Value | None]
    ) -> list[AbstractState]:
        """Run `action` from each of `states`, once per path, and return the final states.

        The return value of `action` is stored in the `result` of each state.
        """
        if self.first_step is None:
            self.first_step = self.context.step_count
            try:
                return self.run_action(states, action)
            finally:
                self.first_step = None
        outer_context = self.state, self._outcomes, self._choice_points, self._choice_index
        outcomes = self._outcomes = []
        try:
            for state in states:
                choice_points = self._choice_points = []
                while True:
                    self.count_steps(1 + len(state.heap) // 200)
                    self.state, self._choice_index = state.copy(), 0
                    try:
                        result = action()
                        self.state.result = result or v.NONE
                        outcomes.append(self.state)
                    except PathTerminated:
                        pass
                    while choice_points:
                        last = choice_points[-1]
                        last.index += 1
                        if last.index < len(last.options):
                            break
                        choice_points.pop()
                    else:
                        break
        finally:
            self.state, self._outcomes, self._choice_points, self._choice_index = outer_context
        return outcomes

    def choose_outcome(self, explore: Callable[[AbstractState], list[AbstractState]]) -> Value:
        """Continue with one of the states that `explore` returns, and return its `result`.

        `run_action` repeats the current action for each other state. `explore` runs only the first
        time. States with a signal become outcomes of the action at once.
        """
        if self._choice_index == len(self._choice_points):
            continuing, exiting = partition_by_signal(join_states(self, explore(self.state)))
            self._outcomes += exiting
            self._choice_points.append(_ChoicePoint(continuing))
        choice_point = self._choice_points[self._choice_index]
        self._choice_index += 1
        if not choice_point.options:
            raise PathTerminated
        self.state = choice_point.options[choice_point.index].copy()
        return self.state.result

    def fork_exception(self, raised: RaiseSignal) -> None:
        """Add a path on which `raised` is raised here. The current path continues."""
        failed_state = self.state.copy()
        failed_state.signal, failed_state.result = raised, v.NONE
        self.record_early_exit(failed_state, *self.modes.call_sites, self.site)
        self._outcomes.append(failed_state)

    def raise_exception(self, raised: RaiseSignal) -> NoReturn:
        """Raise `raised` in the interpreted code, which ends the current action on this path."""
        self.fork_exception(raised)
        raise PathTerminated
