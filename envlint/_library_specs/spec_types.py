"""The record types of the library specifications in `specs.py`.

A spec's `name` is the dotted name that the library exports. `*.name` matches a method of that name
on any object, and `package.*` matches everything in a package. Variable names may be glob patterns.
"""

from enum import Enum, Flag, auto
from typing import NamedTuple

from envlint._library_specs.scopes import Scope


class StatePart(Flag):
    """The process state that a spec affects: environment variables, working directory or both."""

    VARIABLES = auto()
    DIRECTORY = auto()
    BOTH = VARIABLES | DIRECTORY


class AccessKind(Enum):
    """How code accesses the environment or the working directory."""

    READ = auto()
    WRITE = auto()
    DELETE = auto()
    BULK_READ = auto()
    """Read all variables without naming one, as `os.environ.copy()` does."""
    ESCAPE = auto()
    """Pass `os.environ`, or a function such as `os.chdir`, to other code or bind it to a name."""


class PrimitiveSpec(NamedTuple):
    """A function that accesses the state directly; for a variable, argument 0 is the name."""

    name: str
    action: AccessKind
    part: StatePart = StatePart.VARIABLES


class GuardSpec(NamedTuple):
    """A context manager, decorator or base class that restores the state on exit."""

    name: str
    part: StatePart
    variables: tuple[str, ...] = ()
    """The variables that the guard sets and restores. If no field names any, it restores all."""
    variables_option: tuple[str, ...] = ()
    """A keyword parameter, then the keys of a nested option that turns `variables` off if false."""
    key_parameter: str = ""
    """The name of the first parameter, if that holds the one variable to set and restore."""
    mapping_parameter: tuple[int, str] | None = None
    """The index and name of the parameter that holds a mapping of variables to set and restore."""
    is_snapshot: bool = False
    """Whether the guard restores every variable, not only those in `mapping_parameter`."""
    snapshot_parameter: tuple[int, str] | None = None
    """The index and name of the parameter that turns `is_snapshot` off if it is false."""
    clears: bool = False
    """Whether the guard removes every variable before it sets those in `mapping_parameter`."""
    is_decorator: bool = False
    """Whether the guard also decorates without parentheses, and wraps each method of a class."""
    path_parameter: str = ""
    """The name of the first parameter, if that holds the directory to change to."""
    is_also_a_value: bool = False
    """Whether the object is a guard only in a `with` statement, like `path.Path`."""


class WriterSpec(NamedTuple):
    """A library function that sets variables with unknown names and does not restore them."""

    name: str
    only_adds: bool = False
    """Whether existing variables are kept unless the call passes `override` or `overwrite`."""
    removed_in: tuple[str, int] | None = None
    """The distribution, and its first major version in which the function sets no variable."""


class PatcherModel(Enum):
    """The interpreter's model for a `PatcherSpec` or a `FixtureSpec`."""

    MONKEYPATCH = auto()
    PYTESTER = auto()
    MOCKER = auto()
    FAKE_FILESYSTEM = auto()
    RECORDING_MAPPING = auto()
    """A proxy for `os.environ` that restores the variables that were written through it."""
    ATTRIBUTE = auto()
    """Replaces an attribute that is given as a dotted string."""
    ATTRIBUTE_OF_OBJECT = auto()
    REPLACER = auto()
    """testfixtures' `Replacer`, which replaces items and attributes until it is restored."""
    REPLACE = auto()
    """testfixtures' `Replace`, a context manager for one such replacement."""
    RESTORER = auto()
    """Takes a snapshot of the environment, and returns a function that restores it."""
    UNDO = auto()
    """Undoes active patches, as `mock.patch.stopall` does."""


class PatcherSpec(NamedTuple):
    """Library code that saves and restores state in a way that `GuardSpec` cannot describe."""

    name: str
    model: PatcherModel
    part: StatePart = StatePart.BOTH


class FixtureSpec(NamedTuple):
    """A fixture of pytest or a plugin that restores the changes made through it."""

    name: str
    model: PatcherModel
    scope: Scope = Scope.FUNCTION


class ReadEffect(Enum):
    """What a library does with the variable or the path that it reads."""

    INSPECTS = auto()
    RETURNS_PATH = auto()
    """Returns a path, under which the caller may write or delete."""
    HAS_SIDE_EFFECT = auto()
    """Writes files, deletes files or opens a connection."""
    CACHES = auto()
    """Copies the value into process state that persists after the variable is restored."""


class ReaderSpec(NamedTuple):
    """A library function or package whose behavior depends on `variables`."""

    name: str
    variables: tuple[str, ...]
    effect: ReadEffect


class PathFunctionSpec(NamedTuple):
    """A library function that takes a path, which may be relative to the working directory."""

    name: str
    effect: ReadEffect
    defaults_to_directory: bool = False
    takes_argument: bool = False
    """Whether a method takes the path as an argument (`frame.to_csv(path)`), not as its receiver.
    """

    @property
    def is_receiver_path(self) -> bool:
        return self.name.startswith("*") and not self.takes_argument


type LibrarySpec = (
    PrimitiveSpec
    | GuardSpec
    | WriterSpec
    | PatcherSpec
    | FixtureSpec
    | ReaderSpec
    | PathFunctionSpec
)
