"""Decide from its syntactic facts that a setup chain restores every write of a test.

Such a test is neither parsed by LibCST nor executed. The rule holds only for direct writes: a test
that defers code to the teardown, or alters what the chain saved, can defeat a correct guard.
"""

import ast
from collections.abc import Collection, Iterator

from envlint._analysis.saved_values import may_alter_saved_value
from envlint._analysis.summaries import ChainSummary, Summaries
from envlint._analysis.tracing import UNNAMED_VARIABLE
from envlint._interpreter import values as v
from envlint._interpreter.state import Resource, ResourceKind
from envlint._library_specs.spec_types import AccessKind, StatePart
from envlint._lifecycle.owners import Owner
from envlint._project.call_graph import DEFERRING_NAMES
from envlint._project.changes import may_write_indirectly
from envlint._project.write_names import WRITING_GUARDS
from envlint._project.writer_callers import is_bare_own_class_reference
from envlint._syntax.facts import get_callee_name, get_string_constant
from envlint._syntax.modules import OutlineNode

_INDIRECT_WRITE_NAMES = WRITING_GUARDS.union(
    ("__enter__", "doCleanups", "MonkeyPatch", "putenv", "unsetenv")
) - {"chdir"}
_DIRECTORY = Resource(ResourceKind.DIRECTORY)


class GuardedTests:
    """Finds the tests whose writes need no execution."""

    def __init__(self, summaries: Summaries, alias_users: Collection[OutlineNode]) -> None:
        """`alias_users` are the seeds that use a resource or a manager from another file."""
        self._caller_index = summaries.caller_index
        self._context = summaries.planner.context
        self._specs, self._alias_users = self._context.library_specs, alias_users
        self._strings: dict[tuple[Owner, bool], set[str]] = {}

    def find_guarded_nodes(
        self, test: OutlineNode, chain: ChainSummary, class_members: list[list[OutlineNode]]
    ) -> list[OutlineNode]:
        """Return `test` and the helpers that it may call, if `chain` restores all their writes.

        Otherwise return []. `class_members` has the members of each class in the test's hierarchy.
        """
        if _may_interfere_through_fixtures(test, chain):
            return []
        target = self._context.target
        restored_here = chain.get_resources_written_in(target)
        reached, resources = [], set[Resource]()
        for outline_node in self._iter_reached_nodes(test, class_members):
            if not self._has_only_direct_writes(outline_node):
                return []
            reached.append(outline_node)
            written = set(self._iter_written_resources(outline_node, chain))
            # A write in another file matters only if it can spoil a restore in the checked file.
            resources |= written if outline_node.module is target else written & restored_here
        # The probes add to `saved_names`, so they come before the check that reads it.
        is_guarded = all(
            self._is_guarded(chain, resource) for resource in sorted(resources, key=_get_sort_key)
        ) and not any(
            may_alter_saved_value(node, chain.saved_names) for node in (*reached, *chain.extensions)
        )
        return reached if is_guarded else []

    def _is_guarded(self, chain: ChainSummary, resource: Resource) -> bool:
        """Return whether `chain` restores `resource`, with as few probes as possible.

        A guard of all variables can exclude one only if it names it, other than to assign it.
        """
        name = v.get_string(resource.key)
        is_only_assigned = name and name not in self._get_strings(chain, with_assigned_keys=False)
        is_guarded = chain.is_guarded
        return bool(is_only_assigned and is_guarded(UNNAMED_VARIABLE)) or is_guarded(resource)

    def _iter_reached_nodes(
        self, test: OutlineNode, class_members: list[list[OutlineNode]]
    ) -> Iterator[OutlineNode]:
        """Yield `test`, and the test code that it may call which may access a resource."""
        call_graph, project = self._context.call_graph, self._context.project
        seen, pending = {test}, [test]
        for outline_node in pending:
            yield outline_node
            callees = list(self._caller_index.iter_named_callers(outline_node.referenced_names))
            callees += call_graph.iter_accessing_test_code(outline_node)
            callees += (
                member
                for name in sorted(outline_node.facts.attributes)
                for members in class_members
                for member in project.find_binders(members, name)
                if member.is_function and call_graph.analyze_method(member, class_members)[0]
            )
            for callee in callees:
                if callee.is_class and is_bare_own_class_reference(outline_node, callee.name):
                    continue  # The members that it uses are among `callees`.
                unseen = [node for node in callee.iter_with_members() if node not in seen]
                seen.update(unseen)
                pending += unseen

    def _iter_written_resources(
        self, outline_node: OutlineNode, chain: ChainSummary
    ) -> Iterator[Resource]:
        """Yield the resources whose guards `chain` needs for the writes of `outline_node`.

        A variable that the chain writes or names, perhaps to exclude it, needs its own probe. For a
        computed key it does not if the chain itself leaves that variable changed.
        """
        written_names = {v.get_string(resource.key) for resource in chain.written_resources}
        chain_names = self._get_strings(chain, with_assigned_keys=True)
        for access in outline_node.accesses:
            if not access.is_write and access.action is not AccessKind.ESCAPE:
                continue
            if access.part is StatePart.DIRECTORY:
                yield _DIRECTORY
                continue
            if access.variable:
                names = {access.variable} & (chain_names | written_names)
            else:
                names = set(filter(str.isupper, chain_names & outline_node.facts.strings))
                names.update(filter(outline_node.module.may_contain, filter(None, written_names)))
                names -= {v.get_string(resource.key) for resource in chain.left_changed}
            yield from (Resource(ResourceKind.VARIABLE, v.Const(name)) for name in names)
            if not names or not access.variable:
                yield UNNAMED_VARIABLE

    def _get_strings(self, chain: ChainSummary, *, with_assigned_keys: bool) -> set[str]:
        """Return the string literals of the functions in `chain`, and of the constants they use."""
        key = chain.owner, with_assigned_keys
        if key not in self._strings:
            resolver = self._context.call_graph.resolver
            functions = {function.site.definition.outline_node for function in chain.entered}
            constants = (
                definition
                for function in functions
                if function.accesses
                for dotted_name in function.facts.attribute_chains
                for definition in resolver.find_definitions(function, dotted_name)
                if not definition.name
            )
            self._strings[key] = {
                text
                for node in (*functions, *constants)
                for text in (
                    node.facts.strings if with_assigned_keys else _iter_other_strings(node)
                )
            }
        return self._strings[key]

    def _has_only_direct_writes(self, outline_node: OutlineNode) -> bool:
        facts = outline_node.facts
        if facts.is_opaque or facts.global_names or not outline_node.name:
            return False
        if not _INDIRECT_WRITE_NAMES.isdisjoint(facts.words):
            return False
        if not DEFERRING_NAMES.isdisjoint((*facts.attributes, *facts.parameters)):
            return False
        if "start" in facts.attributes and "patch" in facts.words:
            return False
        if not self._caller_index.has_only_named_callers(outline_node):
            return False
        if outline_node in self._alias_users or may_write_indirectly(outline_node, self._specs):
            return False
        return not any(
            isinstance(getattr(access.accessor, "ctx", None), ast.Store)
            for access in outline_node.accesses
        )


def _may_interfere_through_fixtures(test: OutlineNode, chain: ChainSummary) -> bool:
    """Return whether `test` calls one of its parameters, or requests a fixture of `chain`.

    Any other fixture of its own scope is set up after the chain's, and torn down before them.
    """
    parameters = set(test.facts.parameters[bool(test.parent) :])
    nodes = (function.site.definition.outline_node for function in chain.entered)
    names = [node.fixture.name for node in nodes if node.fixture]
    return not parameters.isdisjoint([*names, *map(get_callee_name, test.facts.calls)])


def _iter_other_strings(outline_node: OutlineNode) -> Iterator[str]:
    """Yield the string literals of `outline_node`, except the keys of its plain writes."""
    keys = {access.key for access in outline_node.accesses if access.action is AccessKind.WRITE}
    keys -= {access.key for access in outline_node.accesses if access.action is AccessKind.READ}
    for node in outline_node.facts.find_nodes(ast.Constant):
        if node not in keys and (text := get_string_constant(node)):
            yield text


def _get_sort_key(resource: Resource) -> tuple[str, str]:
    """Return a key that orders the probes, so that their cost does not depend on hashing."""
    return resource.kind, v.get_string(resource.key) or ""
