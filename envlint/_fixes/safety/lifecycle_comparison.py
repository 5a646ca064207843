"""Execute the tests that run the fixed code, before and after the fix, and compare their reads.

A fix moves the restore. Each read in the test, its fixtures and its teardowns must still get its
value from the same write.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from functools import cache, partial
from itertools import product
from typing import NamedTuple

from envlint._analysis.analysis import Analysis
from envlint._fixes.candidate_fix import RestorePoint
from envlint._fixes.fix_targets import FixTarget
from envlint._fixes.safety.collected_tests import is_in_teardown
from envlint._fixes.safety.event_interpreter import (
    EventInterpreter,
    EventKind,
    ReaderPlanner,
    ResourceEvent,
)
from envlint._fixes.safety.reaching_tests import get_detector, is_searchable, may_reach_own_read
from envlint._fixes.safety.unsafe_reason import UnsafeReason
from envlint._fixes.visible_fixtures import VisibleFixtures, has_teardown
from envlint._interpreter import values as v
from envlint._interpreter.entry_points import DefinitionRef, EntryPointRole, is_lifecycle_name
from envlint._interpreter.execution import AssertionOutcome
from envlint._interpreter.state import Resource, WriteKind
from envlint._library_specs.scopes import Scope
from envlint._lifecycle.owners import Owner, TestStep
from envlint._lifecycle.runner import LifecycleRunner
from envlint._project.usage_index import UsageIndex
from envlint._syntax.limits import NotAnalyzed
from envlint._syntax.modules import OutlineNode

_TEARDOWN_WORDS = ("Cleanup", "finalizer", "enterContext")
_TEARDOWN_POINTS = (RestorePoint.CLEANUP, RestorePoint.MONKEYPATCH_TEARDOWN)

type _WritersByRead = dict[LifecycleRead, set[str | None]]
"""For each read, the functions whose write may be in effect; None stands for no write."""

RESTORED_BEFORE_TEARDOWN = UnsafeReason(
    "a teardown depends on the change, and would run after it is undone",
    "restore it at the end of that teardown",
    is_incorrect=True,
)


class LifecycleRead(NamedTuple):
    """A use of the resource, identified without a line number, which a fix may change."""

    kind: EventKind
    function: str
    call: str
    in_teardown: bool


class Lifecycle(NamedTuple):
    """One test with its fixtures, to be executed for `resource`."""

    test: Owner | DefinitionRef
    resource: Resource
    is_set: bool
    observed_scope: Scope | None = None
    """The scope of the owner in which a run observed the leak; None for a static finding."""
    has_teardown_read: bool = False
    """Whether a teardown may read, perhaps in a method of an object that the setup creates."""


class ProjectVersion:
    """The project before or after a set of fixes, in which lifecycles are executed."""

    def __init__(self, analysis: Analysis) -> None:
        self._context = context = analysis.tracer.context
        self._index = UsageIndex.get_shared(context.project.layout, context.project.files)
        self._get_planner = cache(partial(ReaderPlanner, context.call_graph, context.target))
        self._has_teardown_read = cache(self._search_teardown_read)
        self._get_reads = cache(self._collect_reads)

    def is_read_in_teardown(self, target: FixTarget) -> bool:
        """Return whether a teardown uses a resource of `target` while it is changed."""
        lifecycles = self._iter_lifecycles(target, only_teardowns=True)
        reads = (pair for lifecycle in lifecycles for pair in self._get_reads(lifecycle).items())
        return any(read.in_teardown and writers != {None} for read, writers in reads)

    def compare(
        self, after: ProjectVersion, target: FixTarget, point: RestorePoint, *, only_errors: bool
    ) -> Iterator[UnsafeReason]:
        """Yield a reason for each read that changes in `after`, which restores at `point`.

        `only_errors` keeps the reasons that make the fix incorrect, which take less time to find.
        """
        # If the change lasts to the end of the test before and after, only a teardown can differ.
        function, restores = target.outline_nodes[0], (leak.restore for leak in target.leaks)
        nodes = (site.definition.outline_node for site in restores if site)
        is_undone = any(node.fixture or not is_in_teardown(node, 0) for node in nodes)
        is_test = target.roles == {EntryPointRole.TEST} and function.name.startswith("test")
        is_late = point in _TEARDOWN_POINTS or (is_test and point != RestorePoint.INNER_BLOCK_END)
        only_teardowns = (is_late and not is_undone) or (only_errors and target.has_own_restore)
        only_teardowns |= bool(target.observed_leaks)
        for lifecycle in self._iter_lifecycles(target, only_teardowns, only_direct=only_errors):
            for read, writers in after._get_reads(lifecycle).items():
                is_error, key = read.kind is EventKind.RAISES_KEY_ERROR, lifecycle.resource.key
                is_needless = only_errors and key and not is_error
                if is_needless or (only_teardowns and not read.in_teardown):
                    continue
                old = {} if lifecycle.observed_scope else self._get_reads(lifecycle)
                is_changed = read not in old if is_error else old.get(read, writers) != writers
                is_broken = is_changed and (is_error or (None in writers and not key))
                if read.in_teardown and (lifecycle.observed_scope or is_broken):
                    yield RESTORED_BEFORE_TEARDOWN
                elif is_changed and is_error:
                    reason = f"{read.function} needs the change, and would run without it"
                    yield UnsafeReason(reason, "add the restore manually", is_incorrect=True)
                elif is_changed:
                    name = v.get_string(key) or "the working directory"
                    yield UnsafeReason(f"{read.function} would see another value of {name}")

    def _iter_lifecycles(
        self, target: FixTarget, only_teardowns: bool, *, only_direct: bool = False
    ) -> Iterator[Lifecycle]:
        """Yield the lifecycles that run `target`; with `only_teardowns`, if a teardown may read.

        With `only_direct`, that read must be in the code of the teardown itself.
        """
        lifecycles = [Lifecycle(o.test, o.resource, True, o.scope) for o in target.observed_leaks]
        leaks = {} if lifecycles else {leak.resource: leak for leak in target.leaks}
        for test, (resource, leak) in product(_find_tests(target), leaks.items()):
            is_set = not resource.key or leak.verb is WriteKind.REMOVED
            lifecycles.append(Lifecycle(test, resource, is_set))
        # A helper may register a cleanup, and a test may inherit a teardown or use a fixture.
        tests = (test.cls if isinstance(test, Owner) else test for test, *_ in lifecycles)
        paths = {node.module.path for node in target.entered_nodes}
        paths |= {test.path for test in tests if test}
        for lifecycle in (each for each in lifecycles if is_searchable(each.resource)):
            resource = lifecycle.resource
            reads = (self._has_teardown_read(path, resource, only_direct) for path in sorted(paths))
            if (may_read := any(reads)) or not only_teardowns:
                yield lifecycle._replace(has_teardown_read=may_read)

    def _search_teardown_read(self, path: str, resource: Resource, only_direct: bool) -> bool:
        """Return whether a teardown of a test in the file at `path` may read `resource`."""
        if not (module := self._context.project.get_module(path)):
            return True
        classes = (node for node in module.iter_all_nodes() if node.is_class)
        bases = (base for cls in classes for base in self._index.resolver.find_class_hierarchy(cls))
        nodes = [*module.outline_nodes, *(member for base in bases for member in base.members)]
        # A setup counts too: it may register a cleanup, or create an object that a teardown uses.
        phases = [node for node in nodes if is_lifecycle_name(node.name)]
        phases += (node for node in nodes if any(map(node.may_contain, _TEARDOWN_WORDS)))
        phases += filter(has_teardown, VisibleFixtures(module, self._context.project).declarations)
        detector = get_detector(self._index, resource)
        # A teardown that reads its setup's value is no reader for other tests, but is one here.
        reads = (read for node in phases for read in detector.find_reads_and_saves(node))
        if any(is_in_teardown(read.node, read.line) for read in reads):
            return True
        if only_direct:
            return any(map(detector.find_all_reads, phases))
        return may_reach_own_read(detector, phases)

    def _collect_reads(self, lifecycle: Lifecycle) -> _WritersByRead:
        """Run `lifecycle`, whose test may come from another version, and return its reads."""
        interpreter = self._run(lifecycle)
        reads: _WritersByRead = defaultdict(set)
        for event in interpreter.events:
            # If a guard was not seen to restore, no read is known to precede it.
            is_guarded = interpreter.has_restored and not event.writer
            if not is_guarded and (kind := _classify_dependence(event, lifecycle.resource)):
                call = " ".join([event.name, *filter(None, map(v.get_string, event.values))])
                read = LifecycleRead(kind, event.node.qualified_name, call, event.in_teardown)
                reads[read].add(event.writer)
        return reads

    def _run(self, lifecycle: Lifecycle) -> EventInterpreter:
        test, resource, is_set, scope, may_read = lifecycle
        detector = get_detector(self._index, resource)

        def follows(node: OutlineNode) -> bool:
            modes = interpreter.modes
            is_object = node.is_class and modes.entry_point.role is not EntryPointRole.TEST
            return may_read and (modes.in_teardown or is_object) and detector.may_reach_read(node)

        planner = self._get_planner(detector.may_reach_read)
        interpreter = EventInterpreter(planner.context, resource, detector, is_set=is_set)
        interpreter.follows = follows
        runner, owner = LifecycleRunner(interpreter), self._plan_lifecycle(planner, test)
        while owner and scope not in (None, owner.scope):
            owner = owner.outer
        if scope and not owner:
            raise NotAnalyzed("the observed test or fixture is not in the source", 1)
        if scope and owner and owner.outer:
            runner.run(owner.outer)
            interpreter.events.clear()
        if owner:
            interpreter.tracks_restores = bool(scope)
            runner.run(owner)
        return interpreter

    def _plan_lifecycle(self, planner: ReaderPlanner, test: Owner | DefinitionRef) -> Owner | None:
        if isinstance(test, DefinitionRef):
            module = self._context.project.get_module(test.path)
            return planner.collector.plan_test(module, test) if module else None
        if not isinstance(step := test.steps[-1], TestStep):
            return planner.planner.build_owner(test.scope, [step], None)
        fixture = step.arguments[0][0] if step.arguments else None
        return planner.planner.plan_lifecycle(self._context.target, test.cls, None, fixture)


def _classify_dependence(event: ResourceEvent, resource: Resource) -> EventKind | None:
    if event.outcome is AssertionOutcome.FAILS:
        return EventKind.RAISES_KEY_ERROR
    if event.state and (not event.in_teardown or event.kind is not EventKind.CALLS):
        return event.kind
    # In a teardown, a function that is not entered counts only if it receives the value.
    has_value = (
        resource.key and event.has_value_argument and event.kind is not EventKind.USES_OPERAND
    )
    return EventKind.READS if event.in_teardown and has_value else None


def _find_tests(target: FixTarget) -> list[Owner | DefinitionRef]:
    """Return one test for each combination of setups in which the code of `target` runs.

    A stub test or an isolated helper has no definition, so its owner stands for it.
    """
    owners = {report.owner for report in target.reports}
    writers = {leak.entry_point.function for leak in target.leaks}
    tests: dict[Hashable, Owner | DefinitionRef] = {}
    for owner in (report.owner for report in target.file.analysis.reports):
        if owner.scope == Scope.FUNCTION and owners & {owner, *owner.list_outer_owners()}:
            *setups, body = owner.steps
            test: Owner | DefinitionRef = owner
            if isinstance(body, TestStep) and body.function:
                container = owner.cls or DefinitionRef(body.function.site.definition.path)
                test = body.definition or container.get_member(body.function.name)
            is_writer = getattr(body, "function", None) in writers or not isinstance(body, TestStep)
            tests.setdefault((owner.outer, owner.cls, *setups, is_writer and body), test)
    return list(tests.values())
