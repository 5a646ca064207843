"""Execute a statement once, and replay its outcomes for each resource that it does not concern.

An owner is executed twice for each variable, and most of its statements concern none of them. The
execution that discovers the variables records each statement. That for MODE then does this:

    def test_mode():
        old = os.environ["MODE"]      # executed: it accesses MODE
        os.environ["LEVEL"] = "1"     # replayed
        os.environ["MODE"] = "fast"   # executed
        with connect() as client:     # replayed as a whole, with the path on which it fails
            client.send("ping")
        print(old)                    # executed: `old` has another value than in the recording

A recording applies only if all that the statement read has the same value, so a replay has the
outcomes of an execution. Later tests replay the statements of their setup in the same way.
"""

from collections import deque
from collections.abc import Hashable

from envlint._analysis.leak_interpreter import LeakInterpreter
from envlint._analysis.recording import INHERITED_EXITS, Recording, resume_path
from envlint._interpreter import statements
from envlint._interpreter import values as v
from envlint._interpreter.context import InterpreterContext
from envlint._interpreter.execution import Execution, StateTransformer
from envlint._interpreter.join import join_states
from envlint._interpreter.journal import Journal
from envlint._interpreter.models import environment
from envlint._interpreter.state import ANY_VARIABLE, AbstractState, Resource
from envlint._syntax import operations as ir

_CHEAP_STATEMENTS = frozenset([ir.Import, ir.Define, ir.Jump, ir.Yield])
"""These take no longer to execute than to replay."""
_MAX_CANDIDATES = 6
"""How many recordings of a statement to try, starting at the one that was used last."""
_MAX_STORE_SIZE = 400_000
"""The total `Recording.size` to store for one file, which takes about 25 MB."""


class RecordingStore:
    """The recordings of one checked file, by the key of `Execution.run_replayable`.

    Those of one statement form a ring, because a loop replays them in the order of recording.
    """

    def __init__(self) -> None:
        self.rings: dict[Hashable, deque[Recording]] = {}
        self._size = 0

    def add(self, key: Hashable, recording: Recording) -> None:
        if self._size < _MAX_STORE_SIZE:
            self._size += recording.size
            ring = self.rings.setdefault(key, deque())
            ring.rotate(-1)
            ring.appendleft(recording)

    def make_room(self) -> None:
        """Discard all recordings if those of another owner may not fit."""
        if self._size > _MAX_STORE_SIZE // 2:
            self.clear()

    def clear(self) -> None:
        self.rings.clear()
        self._size = 0


class ReplayInterpreter(LeakInterpreter):
    """Replays a statement from `store` where a recording applies, and otherwise executes it."""

    def __init__(
        self,
        context: InterpreterContext,
        resource: Resource,
        store: RecordingStore,
        *,
        is_set: bool,
    ) -> None:
        super().__init__(context, resource, is_set=is_set)
        self._store = store
        self._statement: ir.Stmt | None = None
        """The statement that started last."""

    def run_statement(
        self, statement: ir.Stmt, states: list[AbstractState], resume_at: ir.Yield | None
    ) -> list[AbstractState]:
        is_docstring = type(statement) is ir.Evaluate and type(statement.value) is ir.Literal
        if is_docstring or statement is resume_at:
            return states
        if type(statement) in _CHEAP_STATEMENTS:
            return statements.run_statement(self, statement, states, resume_at)
        self._statement = statement
        return self.run_replayable(
            (statement, self.modes.scope, resume_at),
            states,
            lambda start: statements.run_statement(self, statement, start, resume_at),
        )

    def run_replayable(
        self, key: Hashable, states: list[AbstractState], run: StateTransformer
    ) -> list[AbstractState]:
        if not (ring := self._store.rings.get(key)):
            return run(states)
        outcomes: list[AbstractState] = []
        remaining = []
        for state in states:
            if (replayed := self._replay(ring, state)) is None:
                remaining.append(state)
            else:
                outcomes += replayed
        return outcomes + run(remaining) if remaining else outcomes

    def _replay(self, ring: deque[Recording], state: AbstractState) -> list[AbstractState] | None:
        """Return the outcomes from `state` by a recording in `ring`, or None if none applies."""
        # Validating a recording may evaluate a module variable, which can add to `ring`.
        for index in range(min(len(ring), _MAX_CANDIDATES)):
            if (outcomes := ring[index].replay(self, state)) is not None:
                ring.rotate(-index)
                return outcomes
        return None


class RecordingInterpreter(ReplayInterpreter):
    """Tracks "any variable", and adds to `store` each statement that does not depend on that."""

    def __init__(self, context: InterpreterContext, store: RecordingStore) -> None:
        super().__init__(context, ANY_VARIABLE, store, is_set=True)
        self.is_discovery = True
        self._unrecordable: set[Hashable] = set()

    def on_key_access(
        self, key: v.Value, operation: Hashable, value: v.Value | None = None
    ) -> None:
        key = environment.normalize_key(key)
        if isinstance(value, v.Unknown) and value is environment.get_untracked_value(self, key):
            value = v.ORIGINAL  # so that `os.environ[name] = saved[name]` is equal for each name
        position = self._statement, self.modes.scope, len(self.state.path_condition)
        self.record_effect(_add_access, (key, (position, operation, value)))

    def record_early_exit(self, state: AbstractState, *sites: ir.Site | None) -> None:
        super().record_early_exit(state, *sites)
        self.record_effect(_add_access, None)

    def run_replayable(
        self, key: Hashable, states: list[AbstractState], run: StateTransformer
    ) -> list[AbstractState]:
        if self.modes.condition_operands is not None:  # A replay would not add to that list.
            return run(states)
        outcomes: list[AbstractState] = []
        for index, state in enumerate(states):
            ring = self._store.rings.get(key)
            if ring and (replayed := self._replay(ring, state)) is not None:
                outcomes += replayed
            elif key in self._unrecordable and len(states) > 1:
                # States that run together can be joined inside the statement.
                return outcomes + run(states[index:])
            else:
                outcomes += self._record(key, state, run)
        return outcomes

    def _record(
        self, key: Hashable, state: AbstractState, run: StateTransformer
    ) -> list[AbstractState]:
        """Return `run([state])`, and store its recording under `key` if that can be replayed."""
        start = state.copy()
        start.next_write_role, start.early_exits = None, INHERITED_EXITS
        counts, outer_journal = self.get_counts(), self.journal
        journal = self.journal = Journal()
        try:
            outcomes = run([start.copy()])
            outcomes = join_states(self, outcomes) if len(outcomes) > 2 else outcomes
        finally:
            self.journal = outer_journal
        outer_journal.extend(journal)
        if journal.depends_on_resource:
            self._unrecordable.add(key)
        else:
            self._store.add(key, Recording(self, start, outcomes, journal, counts))
        for outcome in outcomes:
            resume_path(self, outcome, state, outcome)
        return outcomes


def _add_access(execution: Execution, access: tuple[v.Value, Hashable] | None) -> None:
    if execution.is_discovery:
        execution.effect_log.accesses.append(access)
