"""The lifecycle of a test as immutable data: nested owners, each with a sequence of steps."""

from dataclasses import dataclass, replace
from enum import Enum, auto

from envlint._base.records import value_record
from envlint._interpreter.entry_points import DefinitionRef, EntryPointRole, UnittestStatus
from envlint._library_specs.scopes import Scope
from envlint._project.suite import Framework
from envlint._syntax import operations as ir
from envlint._syntax.modules import OutlineNode


@value_record
class ImportStep:
    """The top-level statements of the module at `path` that may access a resource."""

    path: str
    outline_nodes: tuple[OutlineNode, ...]
    is_run_wide: bool


@dataclass(frozen=True, repr=False, slots=True)
class FixtureStep:
    """The setup of one fixture. Its teardown runs at the end of the owner."""

    name: str
    definition: DefinitionRef | None
    """None for a fixture that envlint models, such as `monkeypatch`."""
    arguments: tuple[tuple[str, FixtureStep], ...] = ()
    scope: Scope = Scope.FUNCTION
    is_run_wide: bool = False
    is_passive: bool = False
    """Whether the fixture can affect a resource only through the values of its `arguments`."""
    is_assumed: bool = False
    """Whether a hook adds the fixture under a condition whose outcome is unknown."""
    has_request: bool = False
    """Whether the fixture takes `request`, through which it depends on the test."""

    def __hash__(self) -> int:
        # Hashing `arguments` would visit each shared dependency once for every path to it.
        return hash(self.name)


@value_record
class SetupTeardownStep:
    """A setup and a teardown function of `container`, by name. An absent one is ""."""

    container: DefinitionRef
    setup: str
    teardown: str
    role: EntryPointRole = EntryPointRole.SETUP


class ResultUse(Enum):
    """How an isolated execution uses the closure or context manager that a unit provides."""

    NONE = auto()
    INTENDED = auto()
    """A closure is called once, and a context manager is entered once."""
    ALL = auto()
    """Each may also be left unused, or used twice, as a summary requires."""


@value_record
class IsolatedStep:
    """A helper called with unknown arguments, or a context manager around a stub block."""

    definition: DefinitionRef
    result_use: ResultUse = ResultUse.NONE


@value_record
class StubBody:
    """What a stub test does, besides passing or failing."""

    helper: IsolatedStep | None = None
    fixture_value_use: ResultUse = ResultUse.NONE
    injects_write: bool = False
    """Whether it sets or removes the tracked resource, to detect a guard."""


@value_record
class TestStep:
    """The call of a test function or of a BDD step."""

    __test__ = False

    definition: DefinitionRef | None
    """None if the body is a stub, which only passes or fails."""
    function: ir.Function | None = None
    arguments: tuple[tuple[str, FixtureStep], ...] = ()
    marks: frozenset[str] | None = None
    """The names of the test's marks, or None if a plugin may add one that a fixture reads."""
    wrappers: tuple[DefinitionRef, ...] = ()
    """The hook wrappers that receive the test's exception at their `yield`, outermost first."""
    framework: Framework | None = None
    """The BDD framework, if `function` is a step of a scenario."""
    stub: StubBody | None = None


Step = ImportStep | FixtureStep | SetupTeardownStep | TestStep | IsolatedStep


@value_record
class Owner:
    """A sequence of steps whose writes must be restored by the end of their teardown.

    `outer` is the next higher-scoped owner with steps.
    """

    scope: Scope
    steps: tuple[Step, ...]
    outer: Owner | None
    cls: DefinitionRef | None = None
    case: UnittestStatus = UnittestStatus.NO
    framework: Framework | None = None
    """The BDD framework, if the owner is part of a scenario."""

    def replace_stub(self, stub: StubBody) -> Owner:
        """Return this owner, which ends in a stub test, with `stub` as the body of that test."""
        *steps, test_step = self.steps
        assert isinstance(test_step, TestStep)
        return replace(self, steps=(*steps, replace(test_step, stub=stub)))

    def list_outer_owners(self) -> list[Owner]:
        """Return the owners that enclose this one, innermost first."""
        return [self.outer, *self.outer.list_outer_owners()] if self.outer else []
