"""Analyze one version of one file."""

from collections.abc import Collection
from typing import NamedTuple

from envlint._analysis.classification import link_rebinding_restore
from envlint._analysis.messages import (
    AttributedFinding,
    build_findings,
    describe_inconclusive_writes,
)
from envlint._analysis.seeds import find_alias_seeds, find_writer_seeds
from envlint._analysis.selection import OwnerSelection
from envlint._analysis.tracing import OwnerReport
from envlint._base.findings import InconclusiveWrite
from envlint._interpreter.context import InterpreterContext
from envlint._project.changes import iter_writing_nodes
from envlint._project.files import ProjectFiles
from envlint._project.overlapping_patches import find_overlapping_nodes
from envlint._project.project import Project
from envlint._project.test_paths import ProjectLayout
from envlint._project.write_names import Aliases
from envlint._syntax.limits import NotAnalyzed
from envlint._syntax.modules import Module, OutlineNode
from envlint._syntax.validation import validate_module

_NO_ALIASES = Aliases()


class Tracer:
    """The state of the analysis of one file, which the fixer reuses to plan and execute tests."""

    def __init__(self, context: InterpreterContext) -> None:
        self.context, self.selection = context, OwnerSelection(context)


class Analysis(NamedTuple):
    """The reports of the owners that `tracer` traced for one file."""

    tracer: Tracer
    reports: list[OwnerReport]

    @property
    def module(self) -> Module:
        return self.tracer.context.target

    @property
    def limit_errors(self) -> list[NotAnalyzed]:
        """The errors of the owners that exceeded a limit, one for each line."""
        errors = filter(None, (report.limit_error for report in self.reports))
        return list({error.line: error for error in errors}.values())

    @property
    def inconclusive_writes(self) -> list[InconclusiveWrite]:
        """The writes that are not reported only because unresolved code may restore them."""
        leaks = (leak for report in self.reports for leak in report.leaks)
        candidates = self.tracer.selection.collect_inconclusive_writes()
        return describe_inconclusive_writes(self.tracer.context, candidates, leaks)

    def build_findings(self, codes: frozenset[str]) -> list[AttributedFinding]:
        leaks = [leak for report in self.reports for leak in link_rebinding_restore(report.leaks)]
        return build_findings(leaks, self.tracer.context.project, codes)

    def trace_callers(self, seeds: Collection[OutlineNode]) -> tuple[Analysis, set[OutlineNode]]:
        """Return this analysis with all the owners of `seeds`, as a fix of their leaks needs.

        The second item has the seeds with too many callers to trace.
        """
        selection = self.tracer.selection
        if not self.tracer.context.shortcuts:
            return self, set()
        try:
            over_limit = selection.trace_callers(sorted(seeds, key=lambda seed: seed.start))
        except NotAnalyzed:  # A further caller cannot be parsed, so no fix can be verified.
            over_limit = set(seeds)
        return self._replace(reports=list(selection.reports.values())), over_limit


def analyze_module(
    module: Module,
    layout: ProjectLayout,
    files: ProjectFiles,
    *,
    shortcuts: bool,
    aliases: Aliases = _NO_ALIASES,
    traced_names: Collection[str] | None = None,
    edited_modules: Collection[Module] = (),
) -> Analysis:
    """Trace the owners that determine the findings of `module`.

    To verify a fix, `traced_names` instead selects every owner of the definitions with those
    qualified names, or of all writers if it is empty. Self-restoring patches are then traced too.
    `edited_modules` replace other files of the project.
    """
    # Parsing a whole file is slow, and most users of a context manager turn out to have no seed.
    may_have_no_seed = shortcuts and traced_names is None and aliases.managers
    if (
        not may_have_no_seed
        or module.is_unbalanced
        or any(iter_writing_nodes(module, layout.known))
    ):
        validate_module(module)
    unparsable_paths: set[str] = set()
    while True:
        project = Project(layout, files)
        for loaded_module in (module, *edited_modules):
            project.add_checked_module(loaded_module)
        for path in unparsable_paths:
            project.mark_unparsable(path)
        try:
            context = InterpreterContext(
                project,
                module,
                shortcuts=shortcuts,
                traces_patches=traced_names is not None,
                overlapping_nodes=() if traced_names else find_overlapping_nodes(module, aliases),
            )
            return _trace_module(Tracer(context), aliases, traced_names or ())
        except NotAnalyzed as error:
            if error.path in (None, module.path) or error.path in unparsable_paths:
                raise
            unparsable_paths.add(error.path)


def _trace_module(tracer: Tracer, aliases: Aliases, traced_names: Collection[str]) -> Analysis:
    context, selection = tracer.context, tracer.selection
    nodes = context.target.iter_all_nodes()
    if traced_names and (seeds := [node for node in nodes if node.qualified_name in traced_names]):
        selection.trace_all(seeds)
    elif not context.shortcuts:
        selection.trace_all(list(context.target.iter_all_nodes()))
    else:
        writers = list(
            dict.fromkeys([*find_writer_seeds(context, aliases), *context.overlapping_nodes])
        )
        alias_users = find_alias_seeds(context, aliases)
        if writers or alias_users:
            validate_module(context.target)
        if context.traces_patches:
            selection.trace_all(writers + alias_users)
        else:
            selection.find_witnesses(writers, alias_users)
    return Analysis(tracer, list(selection.reports.values()))
