"""The plugin's results as dataclasses. docs/json-report.md describes each field.

The field names of `RunReport` and its records are JSON keys: renaming one breaks stored reports. A
field that version 1 of the report lacks has a default.
"""

from dataclasses import dataclass, field
from enum import Enum

MAIN_WORKER = "main"
"""The worker's name in a run without xdist."""
FORK_SERVER_HOLDER = "multiprocessing.forkserver"
"""The `holder` of a value in the environment of multiprocessing's fork server."""


class PluginMode(Enum):
    PLAIN = "plain"
    RESTORE = "restore"
    FAIL = "fail"


class PytestOutcome(Enum):
    PASSED = "passed"
    FAILED = "failed"
    ERROR = "error"
    SKIPPED = "skipped"


class RecordedResourceKind(Enum):
    VARIABLE = "variable"
    DIRECTORY = "directory"
    ENVIRON = "environ"


class LeakAction(Enum):
    SET = "set"
    REMOVED = "removed"
    PUTENV = "putenv"
    UNSETENV = "unsetenv"
    CHDIR = "chdir"
    REBOUND = "rebound"


class OwnerRole(Enum):
    TEST = "test"
    FIXTURE = "fixture"
    SETUP = "set-up"
    IMPORT = "import"
    DOCTEST = "doctest"


class SuppressionKind(Enum):
    NOQA = "noqa"
    BASELINE = "baseline"


class LeakAccessKind(Enum):
    """The operation through which a test accessed leaked state."""

    READ = "read"
    RAN_IN = "ran in"
    SCANNED = "scanned"
    INHERITED = "inherited"
    REPLACED = "replaced"
    WROTE = "wrote"
    DELETED = "deleted"
    KNOWN_READER = "known reader"


@dataclass(frozen=True)
class ResourceRecord:
    """Identifies a variable, the working directory, or the `os.environ` binding."""

    state: RecordedResourceKind
    variable: str | None

    @property
    def key(self) -> str:
        """The variable's name, or `=directory` or `=environ`, which no variable can be named."""
        return self.variable or f"={self.state.value}"


@dataclass(frozen=True)
class OwnerCode:
    """The test, fixture, setup method or module that caused a write, and the responsible line."""

    role: OwnerRole
    path: str
    function: str
    line: int


@dataclass(frozen=True)
class LeakRecord(ResourceRecord):
    owner: str
    kind: str
    """`test`, `import`, or a scope followed by `fixture`, such as `module fixture`."""
    worker: str
    path: str | None
    line: int | None
    stack: list[str]
    library: str | None
    action: LeakAction
    hidden_by: str | None
    cleans_up_after: str | None
    delenv: str | None
    restored: bool
    trigger: str
    """The node ID to run in order to reproduce the leak."""
    time: float
    owner_code: OwnerCode | None = None
    writer: str | None = None
    on_import_of: str | None = None
    known_by: SuppressionKind | None = None
    is_deleted: bool = False
    """Whether the leaked working directory had been deleted when its owner ended."""
    was_set: bool | None = None
    """Whether the variable was in `os.environ` before its owner ran; None if it is masked."""
    shows_values: bool = False
    before: str | None = None
    after: str | None = None

    @property
    def is_by_import(self) -> bool:
        return self.kind == "import"

    @property
    def is_by_fixture(self) -> bool:
        return self.kind.endswith("fixture")


@dataclass(frozen=True)
class AccessRecord:
    """A test's access to state that `leak` had changed."""

    how: LeakAccessKind
    site: str | None
    leak: LeakRecord


@dataclass(frozen=True)
class VictimRecord:
    """A test that accessed leaked state, with the command that replays it after its polluters."""

    nodeid: str
    worker: str
    causes: list[AccessRecord]
    replay: str


@dataclass(frozen=True)
class UseRecord(ResourceRecord):
    """A test's use of a resource that another owner leaked, whether or not the leak was undone."""

    nodeid: str
    worker: str
    outcome: PytestOutcome
    how: LeakAccessKind
    site: str | None
    reader: str | None
    leaked_by: str | None
    in_effect: bool

    @property
    def is_protected(self) -> bool:
        """Whether the leak may keep the test away from the user's real files or accounts."""
        # A subprocess's file operations under a leaked home directory are not observable.
        in_a_child = (
            self.how is LeakAccessKind.INHERITED and self.state is RecordedResourceKind.VARIABLE
        )
        return in_a_child or self.how in (
            LeakAccessKind.WROTE,
            LeakAccessKind.DELETED,
            LeakAccessKind.KNOWN_READER,
        )


@dataclass(frozen=True)
class CachedValueRecord:
    """A value that test `owner` set, and that the cache or global `holder` retained afterwards."""

    variable: str
    owner: str
    worker: str
    path: str
    line: int
    holder: str
    in_cache: bool


@dataclass(frozen=True)
class MissingSetup:
    """The options that pytest needs to run a suite written for another test runner."""

    options: list[str]
    uncollected_files: list[str]
    """The files with test classes that pytest does not collect."""
    needs_django_setup: bool
    needs_pytest_django: bool
    is_settings_module_guessed: bool
    is_required: bool
    """Whether the suite cannot run at all without `options`."""


@dataclass
class OutcomeRecord:
    nodeid: str
    outcome: PytestOutcome


@dataclass
class RunReport:
    version: int
    leaks: list[LeakRecord]
    victims: list[VictimRecord]
    remembered: list[CachedValueRecord]
    workers: dict[str, list[OutcomeRecord]]
    mode: PluginMode | None = None
    complete: bool | None = None
    rootdir: str = "."
    uses: list[UseRecord] = field(default_factory=list)
    digests: dict[str, str] = field(default_factory=dict)
