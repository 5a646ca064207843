"""Search for the owners that reach the writes of the checked file, in that file and in others."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import filterfalse

from envlint._analysis.candidates import OwnerCollector, SearchProgress
from envlint._analysis.classification import InconclusiveWrites
from envlint._analysis.cross_file_callers import CrossFileCallers
from envlint._analysis.summaries import Summaries, is_neutral_function, is_neutral_manager
from envlint._analysis.tracing import Fault, OwnerReport, OwnerTracer
from envlint._interpreter.context import InterpreterContext
from envlint._interpreter.entry_points import is_lifecycle_name
from envlint._lifecycle.collection import is_test
from envlint._lifecycle.owners import Owner
from envlint._project.writer_callers import WriterCallerIndex
from envlint._syntax.limits import NotAnalyzed
from envlint._syntax.modules import Module, OutlineNode

_UNPRUNED_STEPS = 4_000
"""The search in other files continues this far even if every fault has a witness.

That covers a few dozen small tests, so in a small project a message reflects every caller.
"""
_UNPRUNED_STEPS_IN_OWN_FILE = 20_000
"""The same for the checked file, where most files end well before it."""
MAX_SEARCH_STEPS = 40_000
"""The budget for the search for witnesses in other files."""
_MAX_TRACING_STEPS = 60_000
"""The budget for tracing all callers of a helper for its fix, which takes about a second."""
MAX_FIXED_CALLERS = 50
"""The most tests in other files to trace for a helper's fix, which is unsafe beyond that."""
_CHARACTERS_PER_STEP = 100
"""Outlining and searching this much of a file takes about as long as one interpreter step."""


class OwnerSelection:
    """Traces the owners that a set of seeds needs, and collects them in `reports`.

    `find_witnesses` traces as few as the findings need. `trace_callers` then adds those that a fix
    needs.
    """

    def __init__(self, context: InterpreterContext) -> None:
        self.context = context
        if context.shortcuts and not context.traces_patches:
            context.is_neutral_function = cache(partial(is_neutral_function, context))
        self._tracer = OwnerTracer(context, partial(is_neutral_manager, context))
        self.summaries = Summaries(self._tracer)
        self.planner, self._caller_index = self.summaries.planner, self.summaries.caller_index
        self._cross_file_callers = CrossFileCallers(self.planner, self.summaries)
        self.reports: dict[Owner, OwnerReport] = {}
        self._progress = SearchProgress()
        self._search_cost = 0

    @property
    def _cost(self) -> int:
        """The work so far, in interpreter steps. It does not depend on the machine or a cache."""
        return self._tracer.total_steps + self._search_cost

    def collect_inconclusive_writes(self) -> InconclusiveWrites:
        return self._tracer.collect_inconclusive_writes()

    def find_witnesses(self, writers: list[OutlineNode], alias_users: list[OutlineNode]) -> None:
        """Trace enough of the owners that reach these seeds to determine the findings."""
        self._progress.alias_users = set(alias_users)
        self._search_witnesses(list(dict.fromkeys(writers + alias_users)))
        self._tracer.discard_recordings()

    def _search_witnesses(self, seeds: list[OutlineNode]) -> None:
        remaining = self._trace_own_file(seeds, may_prune=True)
        start = self._cost
        while remaining:
            searched, remaining = remaining, []
            for owner in self._iter_cross_file_owners(searched, may_prune=True):
                spent = self._cost - start
                may_prune = spent >= _UNPRUNED_STEPS
                if spent >= MAX_SEARCH_STEPS or not self._trace_within(
                    owner, MAX_SEARCH_STEPS - spent, may_skip_resources=may_prune
                ):
                    self._decide_by_summaries(searched)
                    return
                if may_prune:
                    unwitnessed = [seed for seed in searched if not self._has_witnesses(seed)]
                    # Restarting for each seed that gets its witnesses would take quadratic time.
                    if len(unwitnessed) <= len(searched) * 3 // 4:
                        remaining = unwitnessed
                        self._cross_file_callers.reset_search()
                        break
        self._trace_unused_units()

    def trace_all(self, seeds: list[OutlineNode]) -> None:
        """Trace every owner that reaches `seeds`, to verify a fix or to check without shortcuts."""
        shared = self._trace_own_file(seeds, may_prune=False)
        start = self._cost
        for owner in self._iter_cross_file_owners(shared, may_prune=False):
            self._trace(owner)
            if self.context.shortcuts and self._cost - start > 2 * _MAX_TRACING_STEPS:
                raise NotAnalyzed(f"its callers take more than {2 * _MAX_TRACING_STEPS:,} steps")
        self._trace_unused_units()

    def trace_callers(self, seeds: list[OutlineNode]) -> set[OutlineNode]:
        """Trace the owners of `seeds` that `find_witnesses` skipped.

        Return the seeds that have too many callers for that.
        """
        by_module = self._caller_index.by_module
        over_limit = set(filterfalse(self._trace_own_callers, seeds))
        seeds = [seed for seed in seeds if seed not in over_limit]
        over_limit |= {
            seed
            for seed in self._trace_own_file(seeds, may_prune=False)
            if not self._trace_cross_file_callers(seed)
        }
        self._caller_index.by_module = by_module
        return over_limit

    def _trace_own_callers(self, seed: OutlineNode) -> bool:
        """Return False if `seed` has many tests in its own file, and they exceed the budget."""
        options = self.context.settings.pytest
        if seed.fixture or is_test(options, seed):
            return True
        callers = self._index_own_file([seed])
        tests = (node for node in callers.outline_nodes if is_test(options, node))
        if (test_count := sum(map(callers.is_referenced_in_body, tests))) <= MAX_FIXED_CALLERS:
            return True
        owners = self._create_collector(may_prune=False).iter_owners(callers.module, callers)
        return self._trace_within_budget(owners, test_count)

    def _trace_cross_file_callers(self, seed: OutlineNode) -> bool:
        """Trace all owners of `seed` in other files. Return False if they exceed a limit."""
        options, test_counts = self.context.settings.pytest, dict[Module, int]()
        for module, callers in self._iter_user_modules([seed]):
            tests = (node for node in callers.outline_nodes if is_test(options, node))
            test_counts[module] = max(1, sum(map(callers.is_referenced_in_body, tests)))
            if sum(test_counts.values()) > MAX_FIXED_CALLERS:
                return False
        owners = self._iter_cross_file_owners([seed], may_prune=False)
        return self._trace_within_budget(owners, sum(test_counts.values()) or 1)

    def _trace_within_budget(self, owners: Iterator[Owner | None], test_count: int) -> bool:
        """Trace `owners`. Return False as soon as `test_count` such owners cannot fit the budget.

        A quarter of the budget is available at once, and each owner adds its share of the whole.
        """
        start, allowance = self._cost, _MAX_TRACING_STEPS // 4
        for owner in owners:
            allowance += _MAX_TRACING_STEPS // test_count if owner else 0
            remaining = start + min(allowance, _MAX_TRACING_STEPS) - self._cost
            if remaining <= 0 or not self._trace_within(owner, remaining, may_skip_resources=False):
                return False
        return True

    def _trace_own_file(self, seeds: list[OutlineNode], *, may_prune: bool) -> list[OutlineNode]:
        """Trace the owners in the checked file. Return the seeds that other files may affect."""
        callers = self._index_own_file(seeds)
        if not callers.outline_nodes:
            return []
        start, remaining = self._cost, seeds
        while searched := remaining:
            remaining, index = [], callers if searched is seeds else self._index_own_file(searched)
            for owner in self._create_collector(may_prune).iter_owners(index.module, index):
                self._trace(owner)
                if may_prune and self._cost - start >= _UNPRUNED_STEPS_IN_OWN_FILE:
                    start, self._progress.is_large_file = self._cost, True
                    needed = list(filterfalse(self._has_witnesses, searched))
                    if len(needed) < len(searched):
                        remaining = needed
                        break
        self._caller_index.by_module = {callers.module: callers}
        return [
            seed
            for seed in seeds
            if seed in callers.outline_nodes
            and not self._is_only_run_by_own_file(seed, callers)
            and not self.summaries.is_neutral(seed, callers.names)
        ]

    def _index_own_file(self, seeds: list[OutlineNode]) -> WriterCallerIndex:
        callers = WriterCallerIndex(
            self.context.target, self.summaries.is_neutral_on_return, is_lifecycle_name
        )
        self._caller_index.by_module = {callers.module: callers}
        callers.extend(seeds, set())
        return callers

    def _is_only_run_by_own_file(self, seed: OutlineNode, callers: WriterCallerIndex) -> bool:
        if not seed.name and not seed.parent:
            return not callers.get_exposed_names(seed)
        is_test_module = self.context.project.layout.is_test_module(seed.module.path)
        return is_test_module and not seed.parent and is_test(self.context.settings.pytest, seed)

    def _create_cross_file_index(self, module: Module) -> WriterCallerIndex:
        return WriterCallerIndex(module, self.summaries.is_neutral, is_lifecycle_name)

    def _create_collector(self, may_prune: bool) -> OwnerCollector:
        return OwnerCollector(self.summaries, self._progress, may_prune=may_prune)

    def _iter_cross_file_owners(
        self, seeds: list[OutlineNode], *, may_prune: bool
    ) -> Iterator[Owner | None]:
        """Yield the owners in other files, and None wherever the caller can check its budget."""
        collector = self._create_collector(may_prune)
        for module, callers in self._iter_user_modules(seeds):
            yield None
            yield from collector.iter_owners(module, callers)

    def _iter_user_modules(
        self, seeds: list[OutlineNode]
    ) -> Iterator[tuple[Module, WriterCallerIndex]]:
        """Yield each other module that refers to `seeds`, again whenever it gains callers."""
        target = self.context.target
        by_module = self._caller_index.by_module = {target: self._caller_index.by_module[target]}
        self._cross_file_callers.reset_exports()
        exported = self._create_cross_file_index(target)
        exported.extend(seeds, set())
        # Generators are consumed lazily, so that an early witness saves loading the other users.
        searches = [self._cross_file_callers.iter_users(target, exported)]
        for search in searches:
            for module, incoming in search:
                self._search_cost += len(module.source) // _CHARACTERS_PER_STEP
                callers = by_module.setdefault(module, self._create_cross_file_index(module))
                if callers.extend([], incoming):
                    yield module, callers
                    searches.append(self._cross_file_callers.iter_users(module, callers))

    def _trace(self, innermost: Owner | None) -> None:
        for report in self._tracer.get_reports(innermost) if innermost else ():
            self._add_report(report)

    def _trace_within(
        self, innermost: Owner | None, max_steps: int, *, may_skip_resources: bool
    ) -> bool:
        """Trace `innermost`. Return False, and keep no report, if it exceeds `max_steps`."""
        if innermost is None:
            return True
        is_decided = self._is_decided if may_skip_resources else None
        reports = self._tracer.get_reports(innermost, is_decided=is_decided, max_steps=max_steps)
        if any(report.limit_error for report in reports):
            return False
        for report in reports:
            self._add_report(report)
        return True

    def _add_report(self, report: OwnerReport) -> None:
        if self.reports.get(report.owner) is not report:
            self.reports[report.owner] = report
            self._progress.mark_used(report.entered)
            self._progress.witnessed.update((leak.site, leak.resource) for leak in report.leaks)

    def _is_decided(self, fault: Fault) -> bool:
        """Return whether `fault` has a witness, or its write has turned out to be a restore."""
        return fault in self._progress.witnessed or fault[0] in self._tracer.restore_sites

    def _has_witnesses(self, seed: OutlineNode) -> bool:
        """Return whether further callers could only repeat the findings on the lines of `seed`."""
        summary = self.summaries.summarize_function(seed)
        if summary is None or not all(map(self._is_decided, summary.faults)):
            return False
        # The writers that `seed` calls are seeds themselves, so it need not have entered them.
        return self.summaries.is_conclusive(seed, summary, ())

    def _decide_by_summaries(self, seeds: Collection[OutlineNode]) -> None:
        """Report the faults that `seeds` have in isolation, since the search has no budget left.

        A write that restored a resource in a traced owner is exempt: in isolation, the `stop` of a
        `start` and `stop` pair looks like a leak.
        """
        decided = self._tracer.restore_sites.union(site for site, _ in self._progress.witnessed)

        def is_decided(seed: OutlineNode, fault: Fault) -> bool:
            """The writes of the other definitions in the chain belong to other seeds."""
            writer = fault[0].definition.outline_node
            return fault[0] in decided or (writer is not seed and writer in seeds)

        for seed in seeds:
            owner = None if self._has_witnesses(seed) else self.summaries.plan_fallback(seed)
            predicate = partial(is_decided, seed)
            for report in self._tracer.get_reports(owner, is_decided=predicate) if owner else ():
                leaks = [leak for leak in report.leaks if leak.site not in decided]
                if leaks and report.owner not in self.reports:
                    self._add_report(replace(report, leaks=leaks))

    def _trace_unused_units(self) -> None:
        """Trace in isolation each fixture and context manager that no test uses."""
        self._progress.mark_used(self.summaries.wrapped_functions)
        for owner, functions in self._cross_file_callers.isolated_owners.items():
            nodes = (function.site.definition.outline_node for function in functions)
            if self._progress.used_nodes.isdisjoint(nodes):
                self._trace(owner)
