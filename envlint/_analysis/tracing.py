"""Execute one owner for each resource that the checked file writes in it, and report the leaks."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

from envlint._analysis.classification import (
    ALWAYS_SET,
    ExecutionResult,
    InconclusiveWrites,
    StaticLeak,
)
from envlint._analysis.equivalence import (
    VariableStatements,
    compute_access_signatures,
    group_statements_by_key,
)
from envlint._analysis.leak_interpreter import LeakInterpreter
from envlint._analysis.outcomes import (
    EQUIVALENT_SAMPLE_SIZE,
    EquivalentVariable,
    ResourceOutcome,
    VariableSample,
    compute_outcome,
)
from envlint._analysis.replay import RecordingInterpreter, RecordingStore, ReplayInterpreter
from envlint._analysis.saved_values import find_saved_names, may_alter_saved_value
from envlint._base.rules import RuleCode
from envlint._base.variables import normalize_name
from envlint._interpreter import values as v
from envlint._interpreter.context import InterpreterContext
from envlint._interpreter.entry_points import EntryPointRole
from envlint._interpreter.execution import BulkAccess, EffectLog, WriteEvent
from envlint._interpreter.state import (
    ANY_VARIABLE,
    Resource,
    ResourceKind,
    WriteKind,
    WriteMechanism,
)
from envlint._lifecycle.owners import Owner, StubBody, TestStep
from envlint._lifecycle.runner import CachingRunner, LifecycleRunner
from envlint._project.call_graph import DEFERRING_NAMES
from envlint._syntax import operations as ir
from envlint._syntax.limits import MAX_STEPS, STEPS_PER_OWNER, NotAnalyzed
from envlint._syntax.modules import Module, OutlineNode

UNNAMED_VARIABLE = Resource(ResourceKind.VARIABLE, v.Unknown("injected variable"))
"""Represents every variable that a setup chain does not write by name."""
_STEPS_AFTER_LIMIT_ERROR = 100_000
"""Enough for an ordinary owner, while each further one over the limit fails sooner."""
_MAX_DISCOVERY_DEPTH = 2
"""For resources that are written only while another is tracked.

A loop that names new variables after those in the environment would otherwise never end.
"""
_CHARACTERS_PER_STEP = 2
"""Parsing and lowering this much of a function takes about as long as one interpreter step."""

type Fault = tuple[ir.Site, Resource]
"""A write that is not restored, and the resource that it leaves changed."""
type FaultPredicate = Callable[[Fault], bool]


@dataclass
class OwnerReport:
    """The writes and leaks of one owner."""

    owner: Owner
    touched: dict[Resource, dict[WriteEvent, None]] = field(default_factory=dict)
    """The writes to each resource, in any file."""
    leaks: list[StaticLeak] = field(default_factory=list)
    """The leaks whose write is in the checked file."""
    cross_file_leaks: list[StaticLeak] = field(default_factory=list)
    """The leaks whose write is in another file."""
    left_changed: set[Resource] = field(default_factory=set)
    """Includes resources without a leak, as when two correct restores run in the wrong order."""
    left_changed_when_passing: set[Resource] = field(default_factory=set)
    inconclusive_writes: InconclusiveWrites = field(default_factory=dict)
    entered: set[ir.Function] = field(default_factory=set)
    saved_names: set[str] = field(default_factory=set)
    """For a stub test: the attributes and globals that hold a saved value or a patcher."""
    exposes_writer: bool = False
    """Whether a summarized unit gives its caller an object that can write a resource."""
    shares_state: bool = False
    """`EffectLog.shares_state` in any execution."""
    access_signatures: dict[v.Value, Hashable] | None = None
    """The result of `compute_access_signatures` for the discovery."""
    has_skipped_resources: bool = False
    limit_error: NotAnalyzed | None = None
    """Set if the execution exceeded a limit. The report is then empty."""

    def get_resources_written_in(self, module: Module) -> set[Resource]:
        return {
            resource
            for resource, events in self.touched.items()
            if any(event.site.definition.path == module.path for event in events)
        }


class OwnerTracer:
    """Produces and caches the report of each owner.

    A first execution, for "any variable", discovers the resources that the owner writes. Each of
    those is then executed once for each initial state, unless a shortcut gives its outcome.
    """

    def __init__(
        self, context: InterpreterContext, is_neutral_manager: Callable[[OutlineNode], bool] | None
    ) -> None:
        """The writes of a context manager for which `is_neutral_manager` is true are not tracked.

        If it is None, every write in any file is tracked, to summarize such a manager.
        """
        self.context, self._is_neutral_manager = context, is_neutral_manager
        self.total_steps = 0
        """The cost of all reports so far, including the parsing of the functions they entered."""
        self._runners: dict[tuple[Resource, bool] | None, LifecycleRunner] = {}
        """The runner for each resource and initial state. That for None discovers resources."""
        self._recordings = RecordingStore()
        self._reports: dict[Owner, OwnerReport] = {}
        self._setup_outcomes: dict[Hashable, tuple[ResourceOutcome, set[str]]] = {}
        """The outcomes that depend on no test body, with the names that hold the saved values."""
        self._counted_nodes: set[OutlineNode] = set()
        self.restore_sites: set[ir.Site] = set()
        """The writes that restored a resource on some path of any execution."""

    def get_reports(
        self,
        innermost: Owner,
        *,
        is_decided: FaultPredicate | None = None,
        max_steps: int = MAX_STEPS,
    ) -> list[OwnerReport]:
        """Return the reports of `innermost` and of its outer owners, outermost first.

        A resource is skipped if `is_decided` is true for all its writes in the checked file. An
        owner that takes more than `max_steps` gets a report with a `limit_error`.
        """
        owners = [*reversed(innermost.list_outer_owners()), innermost]
        return [self._get_report(owner, is_decided, max_steps) for owner in owners]

    def discard_recordings(self) -> None:
        """Free the recordings now, which spares the garbage collector most of a file's objects."""
        self._recordings.clear()

    def collect_inconclusive_writes(self) -> InconclusiveWrites:
        """Return the inconclusive writes of all reports so far, including those of summaries."""
        reports = reversed(self._reports.values())
        return {
            site: cause for report in reports for site, cause in report.inconclusive_writes.items()
        }

    def _get_report(
        self, owner: Owner, is_decided: FaultPredicate | None, max_steps: int
    ) -> OwnerReport:
        report = self._reports.get(owner)
        if report and (is_decided or not report.has_skipped_resources):
            return report
        context, report = self.context, OwnerReport(owner)
        carried_steps = max(context.step_count - STEPS_PER_OWNER, 0)
        first_step = context.step_count = max(carried_steps, MAX_STEPS - max_steps)
        try:
            self._fill_report(report, is_decided)
        except NotAnalyzed as error:
            if context.traces_patches or error.path not in (None, context.target.path):
                raise
            line = error.line if error.path else self._find_line(report)
            report = OwnerReport(owner, limit_error=NotAnalyzed(error.cause, line))
            self._runners.clear()
        finally:
            spent = context.step_count - first_step
            self.total_steps += spent + self._count_parsing_steps(report)
            context.step_count = min(carried_steps + spent, MAX_STEPS - _STEPS_AFTER_LIMIT_ERROR)
        if not report.limit_error or max_steps == MAX_STEPS:
            self._reports[owner] = report
        return report

    def _count_parsing_steps(self, report: OwnerReport) -> int:
        nodes = {function.site.definition.outline_node for function in report.entered}
        nodes -= self._counted_nodes
        self._counted_nodes |= nodes
        return sum(node.end - node.start for node in nodes) // _CHARACTERS_PER_STEP

    def _find_line(self, report: OwnerReport) -> int:
        """Return the line of the owner's test, or else of its first function in the file."""
        step, target = report.owner.steps[-1], self.context.target
        functions = [step.function] if isinstance(step, TestStep) and step.function else []
        functions += sorted(
            report.entered, key=lambda each: each.site.definition.outline_node.start
        )
        nodes = (function.site.definition.outline_node for function in functions)
        node = next((node for node in nodes if node.module is target), None)
        return target.get_line_number(node.header_start) if node else 1

    def probe_guard(self, owner: Owner, resource: Resource) -> set[str] | None:
        """Execute `owner` with a stub test that writes `resource`, and check that this is restored.

        Return None if it is not. Otherwise, return the attributes and globals that hold its saved
        value.
        """
        context, owner = self.context, owner.replace_stub(StubBody(injects_write=True))
        first_step = context.step_count = max(context.step_count - STEPS_PER_OWNER, 0)
        saved_names: set[str] = set()
        try:
            for is_set in _get_initial_states(resource):
                runner = self._get_runner(resource, is_set)
                states, effect_log, _ = runner.run(owner)
                changed = (state for state in states if state.value != state.initial_value)
                sites = {write.site for state in changed for write in state.writes}
                # An assumed restore needs the real tests, whose writes it makes inconclusive.
                if not states or context.runner_site in sites or effect_log.assumed_restores:
                    return None
                saved_names |= find_saved_names(runner.execution, states)
        except NotAnalyzed as error:
            if error.path:
                raise
            self._runners.clear()
            return None
        finally:
            self.total_steps += context.step_count - first_step
            context.step_count = first_step
        return saved_names

    def _get_runner(self, resource: Resource, is_set: bool) -> LifecycleRunner:
        if (resource, is_set) not in self._runners:
            context = self.context
            self._runners[resource, is_set] = (
                CachingRunner(ReplayInterpreter(context, resource, self._recordings, is_set=is_set))
                if context.shortcuts
                else LifecycleRunner(LeakInterpreter(context, resource, is_set=is_set))
            )
        return self._runners[resource, is_set]

    def _get_discovery_runner(self) -> LifecycleRunner:
        if None not in self._runners:
            context = self.context
            self._runners[None] = (
                CachingRunner(RecordingInterpreter(context, self._recordings))
                if context.shortcuts
                else LifecycleRunner(LeakInterpreter(context, ANY_VARIABLE, is_set=True))
            )
        return self._runners[None]

    def _execute(self, report: OwnerReport, runner: LifecycleRunner) -> ExecutionResult:
        """Execute the owner of `report` once, and add what that shows to `report`."""
        owner, resource, is_set = report.owner, runner.execution.resource, runner.execution.is_set
        try:
            states, effect_log, outer_writer = runner.run(owner)
        finally:  # These also locate the error if the execution exceeds a limit.
            report.entered |= runner.execution.effect_log.entered_functions
        report.shares_state |= effect_log.shares_state
        for restores in effect_log.restore_sites.values():
            self.restore_sites.update(restores)
        if isinstance(step := owner.steps[-1], TestStep) and step.function is None:
            report.saved_names |= find_saved_names(runner.execution, states)
        outer_writer = None if resource == ANY_VARIABLE else outer_writer
        return ExecutionResult(is_set, states, effect_log, outer_writer)

    def _fill_report(self, report: OwnerReport, is_decided: FaultPredicate | None) -> None:
        """Discover the resources that the owner writes, and add the outcome of each."""
        self._recordings.make_room()
        discovery = self._execute(report, self._get_discovery_runner())
        effect_log = discovery.effect_log
        report.exposes_writer = effect_log.exposes_writer
        report.access_signatures = compute_access_signatures(effect_log)
        pending = self._collect_new_resources(report, effect_log, [], is_decided)
        case_variants = _find_case_variants(report)
        # A write is not the only one to its variable if another spells the name in another case.
        effect_log.bulk_accesses.update(BulkAccess if case_variants else ())
        sample = VariableSample(
            effect_log, {} if case_variants else self._find_equivalents(report, effect_log, pending)
        )
        sample.expect(pending)
        depths: dict[Resource, int] = {}
        for resource in pending:
            setup_key = self._get_setup_key(report, resource, effect_log)
            outcome = self._find_trivial_outcome(resource, discovery)
            if outcome is None and setup_key in self._setup_outcomes:
                setup_outcome, saved_names = self._setup_outcomes[setup_key]
                outcome = None if _may_affect_teardown(report, saved_names) else setup_outcome
            outcome = outcome or (sample.find_outcome(resource) if self.context.shortcuts else None)
            if outcome is None:
                first_step = self.context.step_count
                results = [
                    self._execute(report, self._get_runner(resource, is_set))
                    for is_set in _get_initial_states(resource)
                ]
                for result in results:
                    new_resources = self._collect_new_resources(
                        report, result.effect_log, pending, is_decided
                    )
                    if (depth := depths.get(resource, 0)) < _MAX_DISCOVERY_DEPTH:
                        depths |= dict.fromkeys(new_resources, depth + 1)
                        pending += new_resources
                outcome = compute_outcome(resource, results)
                sample.add_outcome(resource, outcome, self.context.step_count - first_step)
                if setup_key and all(map(_is_decided_by_setup, results)):
                    self._cache_setup_outcome(report, setup_key, resource, outcome, results)
            sample.outcomes[resource] = outcome
            self._add_outcome(report, resource, outcome, case_variants.get(resource, set()))

    def _add_outcome(
        self,
        report: OwnerReport,
        resource: Resource,
        outcome: ResourceOutcome,
        case_variant_sites: set[ir.Site],
    ) -> None:
        """Add `outcome` to `report`. A case variant is reported under its own spelling instead."""
        step = report.owner.steps[-1]
        framework = report.owner.framework or (
            step.framework if isinstance(step, TestStep) else None
        )
        for leak in outcome.leaks:
            if leak.site not in case_variant_sites:
                leaks = report.leaks if self._is_in_target(leak.site) else report.cross_file_leaks
                leaks.append(leak._replace(resource=resource, framework=framework))
        for site, restore in outcome.unresolved_restores:
            report.inconclusive_writes.setdefault(site, (resource, restore))
        if outcome.is_left_changed:
            report.left_changed.add(resource)
        if outcome.is_left_changed_when_passing:
            report.left_changed_when_passing.add(resource)

    def _collect_new_resources(
        self,
        report: OwnerReport,
        effect_log: EffectLog,
        known: list[Resource],
        is_decided: FaultPredicate | None,
    ) -> list[Resource]:
        """Add the writes in `effect_log` to `report`. Return the resources to add to `known`."""
        new_resources, seen = [], set(known)
        entered_nodes = (function.site.definition.outline_node for function in report.entered)
        may_overlap = not set(entered_nodes).isdisjoint(self.context.overlapping_nodes)
        for resource, events in effect_log.write_events.items():
            report.touched.setdefault(resource, {}).update(events)
            if resource in seen or self._is_allowed(resource.key):
                continue
            if self.context.traces_patches or (
                may_overlap and any(self._is_in_target(event.site) for event in events)
            ):
                new_resources.append(resource)
            elif sites := {event.site for event in events if self._may_leak(event)}:
                if is_decided and all(is_decided((site, resource)) for site in sites):
                    report.has_skipped_resources = True
                else:
                    new_resources.append(resource)
        return new_resources

    def _may_leak(self, event: WriteEvent) -> bool:
        """Return whether `event` is a write in the checked file that does not restore itself."""
        if event.mechanism is WriteMechanism.MANAGED or not self._is_in_target(event.site):
            return False
        if self._is_neutral_manager is None:
            return True
        nodes = [function.site.definition.outline_node for function in event.trace.functions]
        # The write of a manager in the code under test is attributed to the `with` line.
        is_attributed = bool(nodes) and nodes[-1] is not event.site.definition.outline_node
        return not (is_attributed and any(map(self._is_neutral_manager, nodes)))

    def _is_in_target(self, site: ir.Site) -> bool:
        context, definition = self.context, site.definition
        is_same_file = definition.path == context.target.path
        return self._is_neutral_manager is None or (
            is_same_file and context.suite.is_test_node(definition.outline_node)
        )

    def _is_allowed(self, key: v.Value | None) -> bool:
        """Return whether the `allow` setting matches every variable that `key` may name."""
        # No pattern contains a null, so only a wildcard matches the unknown rest of a name.
        name = f"{key.prefix}\0" if isinstance(key, v.Unknown) else v.get_string(key)
        return name is not None and self.context.settings.is_variable_allowed(name)

    def _find_trivial_outcome(
        self, resource: Resource, discovery: ExecutionResult
    ) -> ResourceOutcome | None:
        """Return the outcome of a `resource` if its writes need no execution."""
        effect_log = discovery.effect_log
        events = list(effect_log.write_events.get(resource, ()))
        if not self.context.shortcuts or not events:
            return None
        if resource.kind is ResourceKind.VARIABLE and _has_only_one_patcher(resource, effect_log):
            return ResourceOutcome()
        if effect_log.bulk_accesses or len(events) != 1:
            return None
        [event] = events
        if event.mechanism is WriteMechanism.MANAGED:
            return ResourceOutcome()
        is_plain_set = event.is_plain_set and resource.kind is ResourceKind.VARIABLE
        if not is_plain_set or not discovery.final_states or not self._is_in_target(event.site):
            return None
        if resource.key in effect_log.probed_keys:
            return None  # An assertion may show that the variable is unset again.
        entry_point, code = event.entry_point, RuleCode.ENV_NOT_RESTORED
        if entry_point.role is EntryPointRole.IMPORT:
            code = (
                RuleCode.RUN_WIDE_SETTING
                if entry_point.is_run_wide
                else RuleCode.IMPORT_TIME_CHANGE
            )
        elif entry_point.is_run_wide or (resource in self._get_discovery_runner().outer_resources):
            return None
        leak = StaticLeak(event.site, resource, code, WriteKind.SET, entry_point, trace=event.trace)
        return ResourceOutcome((leak,), is_left_changed=True, is_left_changed_when_passing=True)

    def _get_setup_key(
        self, report: OwnerReport, resource: Resource, effect_log: EffectLog
    ) -> Hashable:
        """Return a key under which tests with the same setup share their result for `resource`.

        Return None if the result cannot be shared, as when the test's own body writes `resource`.
        """
        events = frozenset(effect_log.write_events.get(resource, ()))
        roles = {event.entry_point.role for event in events}
        if not self.context.shortcuts or not roles or EntryPointRole.TEST in roles:
            return None
        owner = report.owner
        step: Hashable = owner.steps[-1]
        if isinstance(step, TestStep):
            nodes = (function.site.definition.outline_node for function in report.entered)
            reads_marks = any(
                node.may_contain("_marker") or node.may_contain("keywords") for node in nodes
            )
            step = (step.marks if reads_marks else None, step.stub)
        return resource, events, owner.outer, owner.cls, owner.steps[:-1], step

    def _cache_setup_outcome(
        self,
        report: OwnerReport,
        setup_key: Hashable,
        resource: Resource,
        outcome: ResourceOutcome,
        results: list[ExecutionResult],
    ) -> None:
        states = [state for result in results for state in result.final_states]
        saved_names = find_saved_names(self._get_runner(resource, True).execution, states)
        if not _may_affect_teardown(report, saved_names):
            self._setup_outcomes[setup_key] = outcome, saved_names

    def _find_equivalents(
        self, report: OwnerReport, effect_log: EffectLog, resources: list[Resource]
    ) -> dict[Resource, EquivalentVariable]:
        """Map each of `resources` to the first that has the same access pattern."""
        if not self.context.shortcuts or self._get_discovery_runner().execution.has_inspected_keys:
            return {}
        keys = {resource: key for resource in resources if (key := v.get_string(resource.key))}
        equivalents = self._match_access_signatures(report, keys)
        if len({each.resource for each in equivalents.values()} or keys) > EQUIVALENT_SAMPLE_SIZE:
            equivalents |= self._match_statements(report, effect_log, keys)
        return equivalents

    def _match_access_signatures(
        self, report: OwnerReport, resources: Iterable[Resource]
    ) -> dict[Resource, EquivalentVariable]:
        """Match the variables that the same statements access, as in a loop over their names."""
        reports = [report, *map(self._reports.get, report.owner.list_outer_owners())]
        tables = [each and each.access_signatures for each in reports]
        if None in tables:
            return {}
        first_by_signature: dict[Hashable, Resource] = {}
        equivalents = {}
        for resource in resources:
            signature = (
                resource.kind,
                resource.key in ALWAYS_SET,
                self.context.find_session_variable(resource.key),
                *(table.get(resource.key) for table in tables if table and resource.key),
            )
            first = first_by_signature.setdefault(signature, resource)
            equivalents[resource] = EquivalentVariable(first, {})
        return equivalents

    def _match_statements(
        self, report: OwnerReport, effect_log: EffectLog, keys: dict[Resource, str]
    ) -> dict[Resource, EquivalentVariable]:
        """Match the variables that are each accessed on their own lines, in the same way."""
        statements_by_key = group_statements_by_key(report.entered, set(keys.values()))
        first_by_pattern: dict[Hashable, tuple[Resource, VariableStatements]] = {}
        equivalents = {}
        for resource, key in keys.items():
            statements = statements_by_key[key]
            is_special = resource.key in ALWAYS_SET or any(
                resource in self._reports[outer].touched
                for outer in report.owner.list_outer_owners()
                if outer in self._reports
            )
            if statements.sites and not is_special:
                events = tuple(
                    (statements.sites.get(event.site, event.site), *event[1:])
                    for event in effect_log.write_events[resource]
                )
                pattern = (resource.kind, events, *statements.pattern)
                first, first_statements = first_by_pattern.setdefault(
                    pattern, (resource, statements)
                )
                sites = dict(zip(first_statements.sites, statements.sites, strict=True))
                equivalents[resource] = EquivalentVariable(first, sites)
        return equivalents


def _get_initial_states(resource: Resource) -> tuple[bool, ...]:
    """Return the values of `is_set` for `resource`. Only a named variable can be unset."""
    return (True,) if resource.key in (None, v.ANY_KEY) else (True, False)


def _has_only_one_patcher(resource: Resource, effect_log: EffectLog) -> bool:
    """Return whether only one self-restoring patcher, such as `monkeypatch`, writes `resource`."""
    return (
        len(effect_log.patchers) == 1
        and BulkAccess.VALUES not in effect_log.bulk_accesses
        and all(
            event.mechanism is WriteMechanism.MANAGED
            for other, events in effect_log.write_events.items()
            if other.key and (other.key == resource.key or not _are_both_named(resource, other))
            for event in events
        )
    )


def _are_both_named(first: Resource, second: Resource) -> bool:
    return bool(v.get_string(first.key) and v.get_string(second.key))


def _find_case_variants(report: OwnerReport) -> dict[Resource, set[ir.Site]]:
    """Map a variable to the writes that spell it in another case, where names ignore case."""
    groups: dict[Hashable, dict[Resource, set[ir.Site]]] = {}
    for resource, events in report.touched.items():
        if name := v.get_string(resource.key):
            group = groups.setdefault((resource.kind, normalize_name(name)), {})
            group[resource] = {event.site for event in events}
    return {
        resource: set().union(*group.values()) - sites
        for group in groups.values()
        if len(group) > 1
        for resource, sites in group.items()
    }


def _may_affect_teardown(report: OwnerReport, saved_names: set[str]) -> bool:
    """Return whether the test of `report` defers a restore, or alters one of `saved_names`."""
    step = report.owner.steps[-1]
    if not isinstance(step, TestStep) or step.definition is None or step.function is None:
        return False
    test = step.function.site.definition.outline_node
    defers_patch = bool(test.accesses) and not DEFERRING_NAMES.isdisjoint(test.facts.attributes)
    return defers_patch or may_alter_saved_value(test, saved_names)


def _is_decided_by_setup(result: ExecutionResult) -> bool:
    """Return whether `result` would be the same for any test that does not write the resource."""
    return bool(result.final_states) and not result.effect_log.has_restore_in_test
