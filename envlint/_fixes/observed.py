"""A leak that a pytest run observed, and the run's evidence about the tests after it."""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from envlint._interpreter.entry_points import DefinitionRef, EntryPointRole
from envlint._interpreter.state import Resource
from envlint._library_specs.scopes import Scope


class LaterTestStatus(Enum):
    """What a run shows about whether one other test depends on a leak."""

    UNAFFECTED = auto()
    """The test ran before the leak, or sets the resource itself."""
    PASSES_WITHOUT_LEAK = auto()
    INCONCLUSIVE = auto()
    NOT_RUN = auto()


class RunEvidence(NamedTuple):
    """What a run shows about the tests that may depend on one leak."""

    get_test_status: Callable[[DefinitionRef], LaterTestStatus]
    protected_test: str | None = None
    """A test that wrote, deleted or connected to something that the leaked resource selects."""
    failed_test: str | None = None
    """A test that read the resource and failed, in a run that restored the leak."""
    reading_test: str | None = None
    """A test that read the resource while the leak was in effect."""
    inconclusive_reason: str | None = None
    """Why the run cannot show that no test depends on the leak."""


class ObservedLeak(NamedTuple):
    """One resource that one function left changed in a pytest run."""

    path: str
    function: str
    """The qualified name of the test, fixture or setup that led to the write: `TestApi.test_key`.
    """
    role: EntryPointRole
    scope: Scope
    resource: Resource
    is_removal: bool
    test: DefinitionRef
    """The test that was running when the leak was observed."""
    evidence: RunEvidence
    was_set: bool | None = None
    """Whether the variable was set before the owner ran; None if the run does not show it."""

    @property
    def resource_key(self) -> object:
        """A key that is equal for writes to one variable through `os.environ` or `putenv`."""
        return self.resource.key or self.resource.kind
