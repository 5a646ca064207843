"""The journal: what a statement depended on, and what it did outside its states.

`_analysis/replay.py` uses it to reuse a statement's outcomes for other resources. For that to be
correct, the interpreter must access the heap, the tracked resource and the effect log only through
the methods of `HeapManager` and `Execution`, which add to the journal.
"""

from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, cast

from envlint._interpreter.values import NameScope, Value

type Effect = tuple[Callable[..., None], tuple[Any, ...]]
"""A function that takes an execution, and its further arguments."""


class Journal:
    """Lists with repetitions, because an append must be cheap and most are never read."""

    __slots__ = (
        "conditions",
        "depends_on_resource",
        "effects",
        "fields",
        "has_partial_assertion",
        "members",
        "records",
        "subjects",
    )

    def __init__(self, create_list: Callable[[], list[Any]] = list) -> None:
        self.records: list[Hashable] = create_list()
        """The heap keys whose records were read or replaced as a whole."""
        self.fields: list[tuple[Hashable, Hashable]] = create_list()
        """The heap key and the name of each single item that was read or written."""
        self.members: list[tuple[NameScope, str, Value | None]] = create_list()
        """The module and class variables that each execution evaluates itself, with their value."""
        self.conditions: list[Value] = create_list()
        """The values that were looked up in the path condition."""
        self.subjects: list[Hashable] = create_list()
        """The arguments for which `HeapManager.is_tracked` was false."""
        self.effects: list[Effect] = create_list()
        self.depends_on_resource = False
        """Whether the outcomes hold only for the resource of this execution."""
        self.has_partial_assertion = False
        """Whether a path with an assertion was joined with one that has no call or assertion."""

    def extend(self, nested: Journal) -> None:
        """Add the journal of a `nested` statement."""
        self.depends_on_resource |= nested.depends_on_resource
        if not self.depends_on_resource:
            self.records += nested.records
            self.fields += nested.fields
            self.members += nested.members
            self.conditions += nested.conditions
            self.subjects += nested.subjects
            self.effects += nested.effects
            self.has_partial_assertion |= nested.has_partial_assertion


def create_discarding_journal() -> Journal:
    """Return a journal that stores nothing, which spares each access a check for `None`."""
    sink = cast(list[Any], deque(maxlen=0))
    journal = Journal(lambda: sink)
    journal.depends_on_resource = True
    return journal
