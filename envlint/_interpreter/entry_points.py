"""Entry points: the tests, fixtures, setup methods and hooks that the test runner calls."""

from enum import StrEnum
from functools import cache
from typing import NamedTuple

from envlint._library_specs.scopes import Scope
from envlint._syntax import operations as ir
from envlint._syntax.modules import OutlineNode


class UnittestStatus(StrEnum):
    """Whether a test class is a `unittest.TestCase`."""

    NO = "no"
    MAYBE = "maybe"
    """The class has a base from outside the project, which may or may not be a `TestCase`."""
    YES = "yes"


class DefinitionRef(NamedTuple):
    """A definition, by file and qualified name. Each execution resolves it to its own value."""

    path: str
    names: tuple[str, ...] = ()

    def get_member(self, name: str) -> DefinitionRef:
        return DefinitionRef(self.path, (*self.names, name))


def get_reference(outline_node: OutlineNode) -> DefinitionRef:
    return DefinitionRef(outline_node.module.path, tuple(outline_node.qualified_name.split(".")))


class EntryPointRole(StrEnum):
    """Why the test runner calls a function."""

    TEST = "test"
    FIXTURE = "fixture"
    SETUP = "set-up"
    """A setup or teardown function, such as `setUp` or `teardown_module`."""
    HOOK = "hook"
    IMPORT = Scope.IMPORT
    MANAGER = "manager"
    """A helper or context manager that is analyzed in isolation, without a calling test."""


class EntryPoint(NamedTuple):
    """The function that the test runner called, and that is responsible for the writes in it."""

    role: EntryPointRole
    function: ir.Function | None = None
    scope: Scope = Scope.FUNCTION
    is_run_wide: bool = False
    unittest_status: UnittestStatus = UnittestStatus.NO
    is_assumed: bool = False
    """Whether it is a fixture that a hook adds under a condition whose outcome is unknown."""


@cache
def get_lifecycle_suffix(name: str) -> str | None:
    """Return the lower-case rest of `name` after a setup or teardown prefix, or None.

    For example, return "class" for `setUpClass`, "" for `asyncTearDown` and None for `run`.
    """
    stem = name.lower().removeprefix("async")
    for prefix in ("setup", "set_up", "teardown", "tear_down"):
        if stem.startswith(prefix):
            return stem.removeprefix(prefix)
    return None


def is_lifecycle_name(name: str) -> bool:
    return get_lifecycle_suffix(name) is not None
