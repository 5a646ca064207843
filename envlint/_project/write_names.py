"""Names that may indicate a write, in addition to those in the library specs."""

from enum import StrEnum
from typing import NamedTuple

from envlint._library_specs.lookup import GUARDS, OS_NAMES, PATCHERS
from envlint._library_specs.spec_types import PatcherModel

ALIAS_STEM = "env"
"""A name that contains this, in any case, may be an alias of `os.environ` or of a patcher."""
ALIASABLE_NAMES = OS_NAMES | {"MonkeyPatch"}
"""The objects that can still write a resource after they are bound to another name."""

WRITING_GUARDS = frozenset(
    [name for name, row in GUARDS.by_last_name.items() if not row.is_also_a_value]
    + [
        name
        for name, row in PATCHERS.by_last_name.items()
        if row.model is PatcherModel.RECORDING_MAPPING
    ]
)
"""The guards that write a resource when they start, and so leak if they are never stopped."""


class Export(NamedTuple):
    """A holder or a context manager that a module binds at its top level."""

    name: str
    is_manager: bool


ANY_TARGET, DIRECTORY_TARGET = "*", "<directory>"


class PatchEnd(StrEnum):
    """What undoes a patch."""

    BLOCK = "block"
    """The end of its `with` block, decorated function or fixture."""
    MONKEYPATCH = "monkeypatch"
    """The `monkeypatch` fixture, which undoes all its patches in the right order."""
    CLEANUP = "cleanup"
    SNAPSHOT_CLEANUP = "snapshot cleanup"
    """A cleanup that restores every variable, not only the patch's targets."""


class Patch(NamedTuple):
    """One target of a self-restoring patch, as far as the syntax shows it."""

    target: str
    """A variable's name, `DIRECTORY_TARGET`, or `ANY_TARGET` if the name is not a literal."""
    end: PatchEnd
    origin: str
    """Identifies the call. It has no line number, so that most edits keep cached results valid."""
    is_at_setup: bool = False
    """Whether a fixture starts it directly, so that no call in a test can."""

    @property
    def may_outlast_call(self) -> bool:
        """Whether a call may start this patch, and leave it to a fixture or a cleanup."""
        return self.end is not PatchEnd.BLOCK and not self.is_at_setup


class PatchStart(StrEnum):
    """What makes a definition start its patches."""

    USE = "use"
    """A call, or a request for a fixture of a higher scope."""
    REQUEST = "request"
    """A request for a function-scoped fixture, which may be set up after `monkeypatch`."""
    IMPLICIT = "implicit"
    """The same, for a test whose module need not name the fixture, as with `autouse`."""
    EARLY = "early"
    """`autouse` on a function-scoped fixture that is certainly set up before `monkeypatch`."""


class NamedPatch(NamedTuple):
    """A patch that the fixture, helper or constant called `name` starts."""

    name: str
    patch: Patch
    start: PatchStart = PatchStart.USE
    is_nested_safely: bool = False
    """Whether the patch ends before the helper returns, or else after the test's `monkeypatch`."""


class Aliases(NamedTuple):
    """The names through which files pass a resource, such as `os.environ`, to each other."""

    holders: frozenset[str] = frozenset()
    """Variables and attributes that hold a resource, and functions and fixtures that return one."""
    receivers: frozenset[str] = frozenset()
    """Functions and classes that are called with a resource as an argument."""
    managers: frozenset[str] = frozenset()
    """Context managers in the code under test that write a resource."""
    patches: frozenset[NamedPatch] = frozenset()
    """The patches of `conftest.py` files, plugins and helper modules. See `overlapping_patches`."""
