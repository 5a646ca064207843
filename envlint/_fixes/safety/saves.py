"""Recognize a function that reads a resource only to restore, default or extend it.

    old = os.environ.get("MODE")
    os.environ["MODE"] = "fast"
    if old is None: del os.environ["MODE"]      # only a save
    connect(old)                                # a use, and so a read
    os.environ["MODE"] = old                    # a use too, since it raises if MODE was unset

The interpreter executes the function after each of two leaks, and compares what it does.
"""

from collections.abc import Hashable
from contextlib import suppress
from itertools import chain

from envlint._fixes.safety.collected_tests import SuiteTest, TestCollection
from envlint._fixes.safety.event_interpreter import Condition, EventKind
from envlint._fixes.safety.leak_injection import LEAKED, LeakInterpreter, Scenario
from envlint._fixes.safety.reads import ReadDetector
from envlint._interpreter.execution import AssertionOutcome
from envlint._interpreter.state import RETURN_VALUE_KEY
from envlint._interpreter.values import Value
from envlint._library_specs.scopes import Scope
from envlint._syntax.limits import NotAnalyzed
from envlint._syntax.modules import OutlineNode


def is_only_saved(detector: ReadDetector, node: OutlineNode) -> bool:
    """Return whether the function `node` does the same with any leaked value, except to write."""
    is_shared = TestCollection.get_shared(detector.index).get_scope(node) not in (
        None,
        Scope.FUNCTION,
    )
    scope = Scope.IMPORT if is_shared else Scope.CLASS
    scenario = Scenario(detector.resource, SuiteTest(node, node.parent), scope)
    with suppress(NotAnalyzed):
        runs = [_UseInterpreter(detector, scenario, leak) for leak in (LEAKED, scenario.other_leak)]
        first, second = (set().union(*chain(*run.events.values())) for run in runs)
        uses, other_uses = (run.collect_uses(first & second) for run in runs)
        return node in runs[0].values and uses == other_uses
    return False


class _UseInterpreter(LeakInterpreter):
    """Also records the values that leave the function as its result, attributes or variables."""

    def _may_only_save(self, node: OutlineNode) -> bool:
        return True

    def store(self, heap_key: Hashable, name: Hashable, value: Value) -> None:
        is_local = getattr(heap_key, "function", None) and name != RETURN_VALUE_KEY
        if (
            isinstance(name, str)
            and not is_local
            and self._get_running_node() is self.scenario.test.node
        ):
            self._record_event(EventKind.STORES, name, (value,))
        super().store(heap_key, name, value)

    def on_key_access(self, key: Value, operation: Hashable, value: Value | None = None) -> None:
        if value and isinstance(operation, tuple) and not self.is_tracked(key):
            self._record_event(EventKind.USES_OPERAND, "write", (key, value))

    def collect_uses(self, common: set[Condition]) -> set[Hashable]:
        """Return each use, and whether it needs only the path conditions in `common`."""
        known = common | self.required_conditions
        return {
            (event.kind, event.name, event.values, any(map(known.issuperset, paths)))
            for event, paths in self.events.items()
            if event.outcome is not AssertionOutcome.HOLDS and event.kind is not EventKind.READS
            if event.kind is not EventKind.STORES or self._has_other_user(event.name)
        }

    def _has_other_user(self, name: str) -> bool:
        """Return whether code that did not run, and does not restore, may use the stored `name`."""
        users = self.scenario.test.module.find_nodes_with_word(name)
        others = (user for user in users if user not in self.values and user.is_function)
        is_restore = (
            user.name == "__init__" or self._detector.has_restore(user) for user in others
        )
        return name == RETURN_VALUE_KEY or not all(is_restore)
