"""Find the project definitions that code reaches by name, and their effects."""

from collections.abc import Iterable, Iterator

from envlint._fixes.checked_file import CheckedFile
from envlint._library_specs.spec_types import StatePart
from envlint._project.resolution import NameResolver
from envlint._project.usage_index import UsageIndex
from envlint._syntax.facts import Facts, format_dotted_name
from envlint._syntax.modules import OutlineNode

_MAX_DEFINITIONS = 200
"""A search that reaches more definitions stops, and its caller assumes that it reaches any."""


def iter_reachable(
    resolver: NameResolver, starts: Iterable[OutlineNode]
) -> Iterator[OutlineNode | None]:
    """Yield `starts` and the definitions that they reach, nearest first; then None if cut off."""
    reached = dict.fromkeys(starts)
    pending, limit = list(reached), len(reached) + _MAX_DEFINITIONS
    for node in pending:
        yield node
        for used in _iter_used(resolver, node, node.facts):
            if used not in reached:
                reached[used] = None
                pending.append(used)
        if len(pending) > limit:
            yield None
            return


def _iter_used(resolver: NameResolver, node: OutlineNode, facts: Facts) -> Iterator[OutlineNode]:
    for chain in sorted(facts.attribute_chains):
        for definition in resolver.find_definitions(node, chain):
            yield from definition.iter_with_members()


def find_reachable_from(resolver: NameResolver, starts: Iterable[OutlineNode]) -> list[OutlineNode]:
    """Return what `iter_reachable` yields; if cut off, with every writer in the code under test."""
    reached = list(iter_reachable(resolver, starts))
    index = UsageIndex.get_shared(resolver.project.layout, resolver.project.files)
    with index.track_dependencies():
        writers = find_writers_under_test(index) if None in reached else []
    return [*filter(None, reached), *writers]


def find_used(file: CheckedFile, start: OutlineNode, facts: Facts) -> list[OutlineNode]:
    """Return the definitions and fixtures that `facts`, all or part of `start`, names."""
    parameters = sorted(facts.names.intersection(start.facts.parameters))
    fixtures = (fixture for name in parameters for fixture in file.fixtures.find_by_name(name))
    return [*_iter_used(file.resolver, start, facts), *fixtures]


def find_writers_under_test(index: UsageIndex) -> list[OutlineNode]:
    """Return the functions outside test code that may write a variable."""

    def search_project() -> list[OutlineNode]:
        words = ("environ", "putenv", *index.layout.known.writers.by_last_name)
        modules = dict.fromkeys(module for word in words for module in index.iter_modules(word))
        under_test = (file for file in modules if not index.layout.may_be_test_code(file.path))
        writers = map(index.project.get_writing_nodes, under_test)
        return [node for nodes in writers for node in nodes if node.is_function]

    return index.memoize("writers under test", search_project)


def iter_written_variables(
    file: CheckedFile, nodes: Iterable[OutlineNode]
) -> Iterator[tuple[OutlineNode, str | None]]:
    """Yield each function among `nodes` with each variable it writes; None if not a constant."""
    loaders = file.project.layout.known.writers.by_last_name
    for node in (node for node in nodes if node.is_function):
        for access in node.accesses:
            is_patch = format_dotted_name(access.accessor).startswith("monkeypatch.")
            if access.is_write and access.part is StatePart.VARIABLES and not is_patch:
                yield node, access.variable
        if node.facts.find_calls(*loaders):
            yield node, None


def find_indirect_writes(file: CheckedFile, starts: Iterable[OutlineNode]) -> set[str | None]:
    """Return the variables that the code under test may write when `starts` run.

    None stands for a name that is not a constant.
    """
    is_test_code = file.project.layout.may_be_test_code
    reached = find_reachable_from(file.resolver, starts)
    under_test = (node for node in reached if not is_test_code(node.module.path))
    return {variable for _, variable in iter_written_variables(file, under_test)}
