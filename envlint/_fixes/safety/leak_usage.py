"""Tell `envlint-hunt` which tests and functions a leak concerns, so that it can watch them run."""

from typing import NamedTuple

from envlint._fixes.safety.dependent_tests import DependentTests, LeakEffect
from envlint._fixes.safety.order_dependence import Dependence
from envlint._fixes.safety.reads import Read, ReadKind
from envlint._interpreter import values as v
from envlint._interpreter.entry_points import DefinitionRef, get_reference
from envlint._interpreter.state import Resource
from envlint._project.files import ProjectFiles
from envlint._project.test_paths import ProjectLayout
from envlint._project.usage_index import IncompleteSearchError, UsageIndex
from envlint._syntax.deep_stack import run_with_deep_stack


class LeakUsage(NamedTuple):
    dependent_tests: set[DefinitionRef]
    """The tests that are not cleared, and that reach a direct read by a chain of references."""
    side_effect_functions: dict[DefinitionRef, set[DefinitionRef]]
    """Each function that may write, delete, connect or start a process with the leaked value.

    The values are the tests that are not cleared and reach it by a chain of references. They are
    empty for a function that tests reach only by an import or a registration.
    """
    is_complete: bool
    """False if the search exceeded a limit or a file is unreadable."""


def find_leak_usage(
    layout: ProjectLayout,
    files: ProjectFiles,
    resource: Resource,
    leaking_test: DefinitionRef,
    *,
    is_removal: bool,
) -> LeakUsage:
    """Return the usage of `resource`, a named variable or the directory, in any test order."""
    index = UsageIndex.get_shared(layout, files)
    usage = LeakUsage(set(), {}, is_complete=True)
    variable = v.get_string(resource.key) or ""

    def collect_usage() -> None:
        search = DependentTests(index, LeakEffect(resource, leaking_test, is_removal))
        affected = search.iter_affected(lambda _, path: path.side_effect or not path.is_dynamic)
        for test, path, dependence in affected:
            is_unconfirmed = dependence in (Dependence.UNKNOWN, Dependence.READS)
            if is_unconfirmed and _is_ordinary_word(path.read, variable):
                continue
            tests = set() if path.is_dynamic else {test.reference}
            if dependence is Dependence.MODIFIES:
                function = get_reference(path.side_effect or path.read.node)
                usage.side_effect_functions.setdefault(function, set()).update(tests)
            if dependence is not Dependence.VICTIM and path.read.kind is not ReadKind.INDIRECT:
                usage.dependent_tests.update(tests)

    try:
        run_with_deep_stack(collect_usage)
        index.require_readable_files()
    except IncompleteSearchError:
        return usage._replace(is_complete=False)
    return usage


def _is_ordinary_word(read: Read, variable: str) -> bool:
    """Return whether `read` only spells a name such as `foo`, with no use of the environment."""
    return variable.isalpha() and variable.islower() and not read.node.accesses
