"""Turn the leaks in a project's run reports into ENV401 findings and their fixes."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from envlint._analysis.classification import StaticLeak
from envlint._base.findings import Fix, UnsafeKind
from envlint._base.noqa import NoqaComments
from envlint._base.rules import RuleCode
from envlint._checker import Checker
from envlint._fixes.observed import ObservedLeak
from envlint._fixes.observed_fixer import ObservedFixer
from envlint._fixes.safety.safety_analysis import SafetyAnalysis
from envlint._fixes.safety.unsafe_reason import UnsafeReason
from envlint._interpreter.entry_points import EntryPointRole
from envlint._lifecycle.collection import is_test
from envlint._project.project import Project
from envlint._pytest_plugin.report.records import (
    LeakAction,
    OwnerRole,
    PluginMode,
    RecordedResourceKind,
)
from envlint._run_reports.leaking_lines import LeakingLine, group_leaks_by_line
from envlint._run_reports.observed_leaks import LoadedReport, LocatedLeak, locate_leaks
from envlint._run_reports.run_evidence import RunEvidenceIndex
from envlint._run_reports.static_leaks import (
    StaticLeakIndex,
    get_definition_key,
    get_leaked_resource,
)
from envlint._syntax.modules import Module

_ENTRY_POINT_ROLES = {
    OwnerRole.TEST: EntryPointRole.TEST,
    OwnerRole.FIXTURE: EntryPointRole.FIXTURE,
    OwnerRole.SETUP: EntryPointRole.SETUP,
}
_NO_FIX_REASONS = {
    OwnerRole.IMPORT: "the write happens during collection, where no fixture can restore it",
    OwnerRole.DOCTEST: "the write is in a doctest; restore the value manually",
}


class RuntimeFixResult(NamedTuple):
    """The fix of a line, if it has one, and the reason why that fix is absent or unsafe."""

    fix: Fix | None
    no_fix: str | None
    unsafe_kind: UnsafeKind | None = None


class RuntimeFindings:
    """The leaks in the reports `runs`, split by whether static analysis also finds them.

    `lines` holds the lines of test code that lead to the other leaks, which are reported as ENV401.
    `unlocated_leaks` holds those with no such line. `read_text` returns the current text of a path.

    Create the instance before any file is fixed, because the reports have the original line
    numbers.
    """

    def __init__(
        self, runs: list[LoadedReport], checker: Checker, read_text: Callable[[str], str]
    ) -> None:
        self._read_text = read_text
        self._runs, self._checker, settings = runs, checker, checker.settings
        self._project = Project(checker.layout, checker.files)
        self._evidence_index = RunEvidenceIndex(runs)
        self._fixed_lines: list[LeakingLine] = []
        self._unsafe_reasons: dict[LeakingLine, UnsafeReason | None] = {}
        self._errors: dict[LeakingLine, str | None] = {}
        """The error that kept `apply_fixes` from fixing each line, which `plan_fixes` reports."""
        self.leaks = [leak for run in runs for leak in locate_leaks(run, self._get_test_module)]
        self._added_keys = {leak.record.key for leak in self.leaks if leak.record.was_set is False}
        static_leaks = StaticLeakIndex(checker)
        self.static_matches: list[tuple[LocatedLeak, StaticLeak]] = []
        runtime_only_leaks = []
        for leak in self.leaks:
            if static_leak := static_leaks.find_match(leak):
                self.static_matches.append((leak, static_leak))
            elif not (leak.record.variable and settings.is_variable_allowed(leak.record.variable)):
                runtime_only_leaks.append(leak)
        self.unlocated_leaks = [leak.record for leak in runtime_only_leaks if not leak.owner]
        self.lines = list(self._filter_reported_lines(group_leaks_by_line(runtime_only_leaks)))

    def _get_test_module(self, path: str) -> Module | None:
        is_test_code = self._checker.layout.is_inside(path) and self._checker.is_test_code(path)
        return self._project.get_module(path) if is_test_code else None

    def _filter_reported_lines(self, lines: list[LeakingLine]) -> Iterator[LeakingLine]:
        """Yield those of `lines` for which ENV401 is enabled and not suppressed by a comment."""
        noqa_by_path: dict[str, NoqaComments] = {}
        for line in lines:
            path, module = line.owner.path, self._project.get_module(line.owner.path)
            if module and RuleCode.LEAKED_AT_RUN_TIME in self._checker.settings.get_enabled_codes(
                path
            ):
                noqa = noqa_by_path.setdefault(path, NoqaComments(module.source))
                if not noqa.is_suppressed(line.owner.line, RuleCode.LEAKED_AT_RUN_TIME):
                    yield line

    @property
    def may_hide_leaks(self) -> bool:
        """Whether there are leaks and no run restored any, so that one leak may mask another."""
        return bool(self.leaks) and not any(leak.record.restored for leak in self.leaks)

    def has_full_coverage(self, path: str, test_files: Collection[str]) -> bool:
        """Return whether every test that could leak through `path` ran with leaks restored.

        For a helper module, which is not in `test_files`, that means the tests of all test files.
        """
        runs = [
            run
            for run in self._runs
            if run.report.mode is PluginMode.RESTORE and run.report.complete
        ]
        if path not in test_files:
            return bool(runs) and all(
                self.has_full_coverage(other, test_files) for other in test_files
            )
        executed_tests = {run.resolve_test(test.nodeid) for run in runs for test in run.tests}
        names = {test.names[-1] for test in executed_tests if test.path == path and test.names}
        module, options = self._project.get_module(path), self._checker.settings.pytest
        tests = (
            [
                outline_node
                for outline_node in module.iter_all_nodes()
                if is_test(options, outline_node)
            ]
            if module
            else []
        )
        return bool(runs) and all(test.name in names for test in tests)

    def find_withheld_static_fixes(self) -> dict[tuple[str, str], UnsafeReason]:
        """Map (path, qualified name) to a reason, for each static fix that a run shows unsafe."""
        reasons = {}
        for leak, static_leak in (
            self.static_matches if not self._checker.settings.unsafe_fixes else ()
        ):
            if unsafe_reason := SafetyAnalysis.check_run_evidence(self._build_fixer_input([leak])):
                reasons[get_definition_key(static_leak)] = unsafe_reason
        return reasons

    def _create_fixer(self, editable_paths: Collection[str]) -> ObservedFixer:
        """Return a fixer with its own `Project`, since `_project` has the texts before any fix."""
        project = Project(self._checker.layout, self._checker.files)
        return ObservedFixer(project, self._read_text, editable_paths)

    def plan_fixes(self, lines: list[LeakingLine]) -> dict[LeakingLine, RuntimeFixResult]:
        """Return the fix of each of `lines`, limited to that line's own file. Edit nothing."""
        fixer = self._create_fixer(())
        unsafe_reasons, results = self._find_unsafe_reasons(fixer, lines), {}
        for line in lines:
            reason = _NO_FIX_REASONS.get(line.owner.role) or self._errors.get(line)
            fix = reason or fixer.build_fix(self._build_fixer_inputs(line))
            if isinstance(fix, str):
                results[line] = RuntimeFixResult(None, fix)
            elif unsafe_reason := unsafe_reasons.get(line):
                results[line] = RuntimeFixResult(
                    fix._replace(safe=False), str(unsafe_reason), unsafe_reason.kind
                )
            else:
                results[line] = RuntimeFixResult(fix, None)
        return results

    def apply_fixes(
        self, lines: list[LeakingLine], editable: Collection[str]
    ) -> tuple[dict[str, str], set[LeakingLine]]:
        """Fix `lines` in memory, editing only the paths in `editable`.

        Return the new text of each edited file, and the lines that were not fixed.
        """
        fixer = self._create_fixer(editable)
        unfixed_lines = {line for line in lines if line.owner.role in _NO_FIX_REASONS}
        if not self._checker.settings.unsafe_fixes:
            unfixed_lines.update(self._find_unsafe_reasons(fixer, lines))
        fixable_lines = [line for line in lines if line not in unfixed_lines]
        by_function: dict[tuple[str, str], list[LeakingLine]] = defaultdict(list)
        for line in fixable_lines:
            by_function[line.owner.path, line.owner.function].append(line)
        owners = {
            self._build_fixer_inputs(*function_lines): function_lines
            for function_lines in by_function.values()
        }
        remaining_leaks = [
            self._build_fixer_input([leak]) for leak in self._list_remaining_leaks(fixable_lines)
        ]
        for owner, error in fixer.apply_guards(list(owners), remaining_leaks).items():
            unfixed_lines.update(owners[owner])
            self._errors |= dict.fromkeys(owners[owner], error)
        self._fixed_lines = [line for line in lines if line not in unfixed_lines]
        return fixer.fixed_texts, unfixed_lines

    def _find_unsafe_reasons(
        self, fixer: ObservedFixer, lines: list[LeakingLine]
    ) -> dict[LeakingLine, UnsafeReason]:
        """Return the unsafe reason of each of `lines` that has one.

        A line that leaks several resources is unsafe if any of them is, because one fix restores
        them all.
        """
        lines = [line for line in lines if line.owner.role in _ENTRY_POINT_ROLES]
        reasons_by_line = {}
        for line in lines:
            if line not in self._unsafe_reasons:
                unsafe_reasons = (
                    fixer.find_unsafe_reason(self._build_fixer_input(leaks))
                    for leaks in line.leaks.values()
                )
                self._unsafe_reasons[line] = next(filter(None, unsafe_reasons), None)
            if unsafe_reason := self._unsafe_reasons[line]:
                reasons_by_line[line] = unsafe_reason
        remaining_leaks = self._list_remaining_leaks(
            [*self._fixed_lines, *(line for line in lines if line not in reasons_by_line)]
        )
        if deleted_directory_leak := next(
            (leak for leak in remaining_leaks if leak.record.is_deleted), None
        ):
            owner = deleted_directory_leak.record.owner
            reason = f"{owner} leaves a deleted directory, where this fix would raise"
            for line in lines:
                if any(
                    leaks[0].record.state is RecordedResourceKind.DIRECTORY
                    for leaks in line.leaks.values()
                ):
                    reasons_by_line.setdefault(line, UnsafeReason(reason, "fix that leak first"))
        return reasons_by_line

    def _list_remaining_leaks(self, fixed_lines: list[LeakingLine]) -> list[LocatedLeak]:
        """Return the leaks that remain after `fixed_lines` and the static fixes made so far."""
        static_leaks = StaticLeakIndex(self._checker)
        fixed_ids = {
            id(leak) for line in fixed_lines for leaks in line.leaks.values() for leak in leaks
        }
        fixed_ids |= {
            id(leak)
            for leak, static_leak in self.static_matches
            if not static_leaks.contains_leak(static_leak)
        }
        return [leak for leak in self.leaks if id(leak) not in fixed_ids]

    def _build_fixer_inputs(self, *lines: LeakingLine) -> tuple[ObservedLeak, ...]:
        """Return a fixer input for each resource of `lines` and each test that leaked it."""
        fixer_inputs: list[ObservedLeak] = []
        for leaks in (leaks for line in lines for leaks in line.leaks.values()):
            observed = self._build_fixer_input(leaks)
            tests = dict.fromkeys(leak.run.resolve_test(leak.record.trigger) for leak in leaks)
            fixer_inputs += (observed._replace(test=test) for test in tests)
        return tuple(fixer_inputs)

    def _build_fixer_input(self, leaks: list[LocatedLeak]) -> ObservedLeak:
        """Describe `leaks`, which have one owner and one resource, in the fixer's terms."""
        record, run, owner = first = leaks[0]
        return ObservedLeak(
            owner.path if owner else "",
            owner.function if owner else "",
            _ENTRY_POINT_ROLES.get(owner.role if owner else OwnerRole.TEST, EntryPointRole.IMPORT),
            first.scope,
            get_leaked_resource(record),
            record.action in (LeakAction.REMOVED, LeakAction.UNSETENV),
            run.resolve_test(record.trigger),
            self._evidence_index.get_evidence(leaks),
            self._get_initial_state(leaks),
        )

    def _get_initial_state(self, leaks: list[LocatedLeak]) -> bool | None:
        """Return whether the variable of `leaks` is set before their owner, if that is certain."""
        states, key = {leak.record.was_set for leak in leaks}, leaks[0].record.key
        # A value from another leak is gone once that leak is fixed.
        if len(states) > 1 or (True in states and key in self._added_keys):
            return None
        return states.pop()
