"""Fix a leak in a helper by guarding each test, fixture or setup that calls it.

Before:

    def test_north():
        use_region("north")  # sets REGION

After, with the helper unchanged:

    @mock.patch.dict(os.environ)
    def test_north():
        use_region("north")
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from envlint._fixes.candidate_fix import CandidateFix, RestorePoint, combine_fixes
from envlint._fixes.editing.edit_buffer import UnfixableError
from envlint._fixes.rewrites import shared_guard, write_context
from envlint._fixes.rewrites.rewrite import FixProposer, FunctionKind, Rewrite

_SHARED_HELPER_MESSAGE = "the write is in a shared helper; restore the value in every caller"
type RewriteSelector = Callable[[Rewrite], Iterator[FixProposer]]


def guard_callers(
    select: RewriteSelector,
    helper: Rewrite,
    *,
    shares_guards: bool = False,
    restores_last: bool = False,
) -> CandidateFix:
    """Guard every caller of `helper.function`, in any file, with a rewrite that `select` gives.

    With `shares_guards`, a large enough group of tests in a class or module gets one guard. With
    `restores_last`, a caller gets its latest guard, for a teardown that needs the change.
    """
    function, file, reports = helper.function, helper.file, helper.target.reports
    if not helper.target.is_fully_traced:
        raise UnfixableError(
            "too many tests call this function to guard each; use envlint-hunt --fix"
        )
    # A memoized helper would not repeat the write for the next test.
    is_plain = all(name.endswith(("method", "contextmanager")) for name in function.decorator_names)
    is_plain &= not function.facts.global_names
    # A snapshot would also undo a write that is allowed or is not being fixed.
    sites = {leak.site for report in reports for leak in report.leaks}
    undoes_others = file.writes_allowed_variable(*reports) or not sites <= file.requested_sites
    if not is_plain or (helper.needs_snapshot and undoes_others):
        raise UnfixableError(_SHARED_HELPER_MESSAGE)
    callers, fixes = list(_iter_callers(helper)), []
    tests = [caller for caller in callers if caller.kind is FunctionKind.TEST]
    groups = shared_guard.group_by_scope(tests) if shares_guards else {}
    for scope, group in groups.items():
        with suppress(UnfixableError):
            fixes.append(shared_guard.add_shared_guard(group, scope))
            callers = [caller for caller in callers if caller not in group]
    for caller in callers:
        options = []
        for propose in select(caller):
            with suppress(UnfixableError):
                options.append(propose(caller))
                if not restores_last:
                    break
        if not options:
            raise UnfixableError(_SHARED_HELPER_MESSAGE)
        fixes.append(max(options, key=lambda fix: fix.restore_point.value))
    return combine_fixes("Restore it in each caller", RestorePoint.CALLER_END, fixes)


def _iter_callers(helper: Rewrite) -> Iterator[Rewrite]:
    """Yield a `Rewrite` for each entry point that leaks through `helper`."""
    leaks_by_function = defaultdict(list)
    for leak in helper.leaks:
        leaks_by_function[leak.entry_point.function].append(leak)
    for called, leaks in leaks_by_function.items():
        if not called or called.site.node is helper.function.node:
            raise UnfixableError(_SHARED_HELPER_MESSAGE)
        node = called.site.definition.outline_node
        file = helper.file.get_other_file(node.module)
        function = file.get_function(node) if file.context.suite.is_test_node(node) else None
        if not function or function.node is not called.site.node:
            raise UnfixableError(_SHARED_HELPER_MESSAGE)
        caller = replace(helper, function=function, file=file, leaks=leaks)
        # The other file's own writes have had no safety analysis, and a snapshot undoes them.
        has_own_writes = file is not helper.file and write_context.has_direct_variable_write(node)
        if (has_own_writes and caller.needs_snapshot) or caller.kind is FunctionKind.HELPER:
            raise UnfixableError(_SHARED_HELPER_MESSAGE)
        yield caller
