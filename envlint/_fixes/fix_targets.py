"""Group the leaks that the analysis or a run found by the function that a fix would rewrite."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from envlint._analysis.classification import StaticLeak
from envlint._analysis.messages import AttributedFinding
from envlint._analysis.tracing import OwnerReport
from envlint._base.findings import Finding
from envlint._base.rules import RuleCode
from envlint._fixes.checked_file import CheckedFile, get_entered_nodes
from envlint._fixes.editing.definition import EditableFunction, SourceStatement
from envlint._fixes.editing.edit_buffer import UnfixableError
from envlint._fixes.observed import ObservedLeak
from envlint._interpreter import values as v
from envlint._interpreter.entry_points import (
    DefinitionRef,
    EntryPoint,
    EntryPointRole,
    UnittestStatus,
)
from envlint._interpreter.execution import WriteEvent
from envlint._interpreter.state import Resource, ResourceKind, WriteKind
from envlint._library_specs.spec_types import StatePart
from envlint._lifecycle.fixtures import evaluate_reference
from envlint._syntax import operations as ir
from envlint._syntax.accesses import Access
from envlint._syntax.facts import format_dotted_name
from envlint._syntax.lowering import get_lowered_statements
from envlint._syntax.modules import OutlineNode


def is_faulty_restore(leak: StaticLeak) -> bool:
    """Return whether the write of `leak` is itself a failed restore, which a fix replaces."""
    is_removal = leak.verb is WriteKind.REMOVED and leak.restore is leak.site
    return is_removal or leak.verb is WriteKind.DEFAULTED


def get_restoring_nodes(leaks: list[StaticLeak]) -> list[OutlineNode | None]:
    """Return the distinct definitions with the faulty restores of `leaks`; None for no restore."""
    return [*{leak.restore.definition.outline_node if leak.restore else None for leak in leaks}]


def is_entry_function(entry_point: EntryPoint, function: EditableFunction) -> bool:
    """Return whether `function` is the one that the test runner calls for `entry_point`."""
    return entry_point.function is not None and entry_point.function.site.node is function.node


@dataclass(eq=False)
class FixTarget:
    """The findings that one rewrite of `function` fixes together."""

    file: CheckedFile
    function: EditableFunction | None
    """The function to rewrite, or None for writes at import time."""
    findings: list[AttributedFinding] = field(default_factory=list)
    observed_leaks: tuple[ObservedLeak, ...] = ()
    """What a run showed, if the findings come from a run and not from the analysis."""
    retained_leaks: list[ObservedLeak] | None = None
    """The other leaks of that run that no guard may restore, or None if they are unknown."""
    is_fully_traced: bool = True
    """False if too many tests call `function`, so that `reports` has only one of them."""

    @cached_property
    def leaks(self) -> list[StaticLeak]:
        leaks = (leak for attributed in self.findings for leak in attributed.leaks)
        return sorted(leaks, key=lambda leak: leak.site.definition.get_span(leak.site.node))

    @cached_property
    def resources(self) -> set[Resource]:
        return {leak.resource for leak in self.leaks}

    @cached_property
    def variables(self) -> set[str]:
        """The names of the leaked variables, where they are constants."""
        return {name for resource in self.resources if (name := v.get_string(resource.key))}

    @cached_property
    def resource_kinds(self) -> set[ResourceKind]:
        return {resource.kind for resource in self.resources}

    @cached_property
    def entry_points(self) -> set[EntryPoint]:
        return {leak.entry_point for leak in self.leaks}

    @property
    def roles(self) -> set[EntryPointRole]:
        return {entry_point.role for entry_point in self.entry_points}

    @cached_property
    def outline_nodes(self) -> list[OutlineNode]:
        return list(dict.fromkeys(leak.site.definition.outline_node for leak in self.leaks))

    @cached_property
    def reports(self) -> list[OwnerReport]:
        """The analysis reports of the owners in which the leaking code runs."""
        definitions = dict.fromkeys(leak.site.definition for leak in self.leaks)
        groups = filter(None, map(self.file.reports_by_definition.get, definitions))
        reports = list({id(report): report for group in groups for report in group}.values())
        return reports if self.is_fully_traced else reports[:1]

    @cached_property
    def entered_nodes(self) -> list[OutlineNode]:
        return get_entered_nodes(*self.reports)

    @cached_property
    def write_statements(self) -> list[SourceStatement]:
        return list(map(self.file.get_statement, dict.fromkeys(leak.site for leak in self.leaks)))

    @cached_property
    def test_classes(self) -> set[OutlineNode | None]:
        """The classes whose tests run the leaking code; None for no class or an unresolved one."""
        references = {report.owner.cls for report in self.reports}
        values = (_evaluate_class(self.file, reference) for reference in references)
        return {cls.node.site.definition.outline_node if cls else None for cls in values}

    def contains_site(self, site: ir.Site | None) -> bool:
        """Return whether `site` is inside `function`."""
        return bool(site and self.function and self.function.contains_site(site))

    @property
    def has_own_restore(self) -> bool:
        """Whether `function` contains an attempt to restore each leak."""
        return all(self.contains_site(leak.restore) for leak in self.leaks)

    def may_be_written_by(self, access: Access) -> bool:
        """Return whether `access` is a write to one of the leaked resources, or may be one."""
        if access.part is StatePart.DIRECTORY:
            return access.is_write and ResourceKind.DIRECTORY in self.resource_kinds
        has_key = any(resource.key for resource in self.resources)
        return access.is_write and has_key and access.variable in (None, *self.variables)

    @property
    def is_also_monkeypatched(self) -> bool:
        """Whether the leaking function also writes a leaked resource through `monkeypatch`."""
        writes = filter(self.may_be_written_by, self.outline_nodes[0].accesses)
        accessors = (format_dotted_name(write.accessor) for write in writes)
        return any(accessor.startswith("monkeypatch.") for accessor in accessors)

    def iter_writes(self) -> Iterator[tuple[Resource, WriteEvent]]:
        """Yield each write to any resource by the owners in which the leaking code runs."""
        for report in self.reports:
            for resource, writes in report.touched.items():
                yield from ((resource, write) for write in writes)

    def iter_exempt_resources(self) -> Iterator[Resource]:
        """Yield the resources that `function` leaks under `noqa`, a baseline or `allow`."""
        own_sites = {leak.site for leak in self.leaks}
        is_allowed = self.file.project.settings.is_variable_allowed
        for report in self.reports:
            others = (leak for leak in report.leaks if leak.site not in own_sites)
            yield from (leak.resource for leak in others if self.contains_site(leak.site))
        for resource, write in self.iter_writes():
            is_exempt = resource.key and is_allowed(v.get_string(resource.key) or "")
            if is_exempt and self.contains_site(write.site):
                yield resource


def group_into_targets(
    file: CheckedFile, findings: list[AttributedFinding], untraced_nodes: Collection[OutlineNode]
) -> list[FixTarget]:
    """Return one target for each function with `findings`, and targets for import-time writes."""
    targets: dict[object, FixTarget] = {}
    for finding in findings:
        function = _find_function_to_fix(file, finding.leaks[0])
        key = function.node if function else finding.finding.code == RuleCode.RUN_WIDE_SETTING
        is_traced = finding.leaks[0].site.definition.outline_node not in untraced_nodes
        target = targets.setdefault(key, FixTarget(file, function, is_fully_traced=is_traced))
        target.findings.append(finding)
    return list(targets.values())


def _find_function_to_fix(file: CheckedFile, leak: StaticLeak) -> EditableFunction | None:
    """Return the outermost function that contains the write of `leak`, or None at import time.

    If that function only builds a wrapper with its own restore, as a decorator does, return the
    wrapper.
    """
    if not (functions := file.find_enclosing_functions(leak.site)):
        return None
    outer, inner = functions[0], functions[-1]
    is_factory = not outer.decorator_names and not is_entry_function(leak.entry_point, outer)
    return inner if is_factory and leak.restore and inner.contains_site(leak.restore) else outer


def create_observed_target(
    file: CheckedFile, observed: tuple[ObservedLeak, ...], retained: list[ObservedLeak] | None
) -> FixTarget:
    """Return a target for the function that leaked the resources in `observed`.

    The writes are in code that was not analyzed, so they are attributed to the function's first
    statement. Raise `UnfixableError` if the function cannot be found.
    """
    first = observed[0]
    nodes = [node for node in file.module.iter_all_nodes() if node.qualified_name == first.function]
    if len(nodes) != 1 or not (function := file.get_function(*nodes)):
        raise UnfixableError("the function has no unique definition; add the restore manually")
    steps = get_lowered_statements(*nodes)
    (defined,) = (step.function for step in steps if isinstance(step, ir.Define))
    status, code = _classify_test_case(file, first), RuleCode.LEAKED_AT_RUN_TIME
    entry_point = EntryPoint(first.role, defined, first.scope, unittest_status=status)
    site = ir.Site(function.definition.parsed_definition, function.first_statement.node)
    resources = dict.fromkeys(leak.resource for leak in observed)
    leaks = [StaticLeak(site, leaked, code, WriteKind.CALLED, entry_point) for leaked in resources]
    row = function.header.first_row
    finding = AttributedFinding(Finding(first.path, row, 1, row, 1, code, ""), leaks)
    return FixTarget(file, function, [finding], observed, retained)


def _classify_test_case(file: CheckedFile, leak: ObservedLeak) -> UnittestStatus:
    """Return whether the function that caused `leak` ran as a method of a `TestCase`."""
    if "." not in leak.function or leak.role is EntryPointRole.FIXTURE:
        return UnittestStatus.NO
    cls = _evaluate_class(file, DefinitionRef(leak.test.path, leak.test.names[:-1]))
    planner = file.analysis.tracer.selection.planner
    return planner.get_test_case_status(cls) if cls else UnittestStatus.MAYBE


def _evaluate_class(file: CheckedFile, reference: DefinitionRef | None) -> v.ClassValue | None:
    if reference and reference.names and file.project.get_module(reference.path):
        cls = evaluate_reference(file.analysis.tracer.selection.planner.execution, reference)
        return cls if isinstance(cls, v.ClassValue) else None
    return None
