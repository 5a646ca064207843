"""List the fixes for the files that a run loaded, and build the patch for any subset of them."""

import os
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from envlint._base.baseline import Baseline
from envlint._base.disk import WriteError, read_bytes
from envlint._base.findings import Finding, Location
from envlint._base.nodeids import get_nodeid_path
from envlint._base.source import decode_source, encode_source
from envlint._base.trial_edits import FileReplacement, Patch
from envlint._fixes.safety.leak_usage import LeakUsage, find_leak_usage
from envlint._fixes.session_directories import SessionPath, add_session_value
from envlint._interpreter.entry_points import DefinitionRef
from envlint._project.project import Project
from envlint._pytest_plugin.report.records import LeakAction, LeakRecord
from envlint._run_reports.leak_fix import LeakFix, LeakId, get_leak_id
from envlint._run_reports.leaking_lines import group_leaks_by_line
from envlint._run_reports.observed_leaks import LocatedLeak, load_report
from envlint._run_reports.runtime_findings import RuntimeFindings
from envlint._run_reports.static_leaks import get_definition_key, get_leaked_resource
from envlint._settings.load import SettingsLoader, are_shortcuts_enabled
from envlint._settings.model import Settings
from envlint._settings.options import SettingsLayer
from envlint._syntax.deep_stack import run_with_deep_stack
from envlint._workspace.discovery import FileDiscovery
from envlint._workspace.project_fixer import ProjectFixer
from envlint._workspace.report import ProgressListener
from envlint._workspace.scheduler import CheckScheduler
from envlint._workspace.workspace import FileResult, Workspace, get_baseline_path

type _FindingKey = tuple[str, str, str | None]
"""The path, scope and variable of a finding, which edits to other lines do not change."""

_NO_REWRITE = "no rewrite applies to this code; restore it manually"
_NO_TEST_CODE = "no line of editable test code leads to this leak; restore it manually"
_DISABLED = "envlint's settings disable the finding for this leak"


class PlannedPatch(NamedTuple):
    patch: Patch
    no_fix_reasons: dict[LeakFix, str]
    """The requested fixes that are not in `patch`, each with the reason."""


class _SelectiveWorkspace(Workspace):
    """A workspace that hides, and so does not fix, the findings with one of `excluded_keys`."""

    excluded_keys: Collection[_FindingKey] = ()

    def filter_visible(self, settings: Settings, findings: list[Finding]) -> list[Finding]:
        return [
            finding
            for finding in super().filter_visible(settings, findings)
            if finding.code.is_leak and _get_key(finding) not in self.excluded_keys
        ]


class FixPlanner:
    """Runs the fixer in memory on the test code among `loaded_paths`, with unsafe fixes enabled.

    Call `list_fixes` once, then `build_patch` for each trial. The files on disk must be those that
    the run of `nodeids` executed, whenever a method is called.
    """

    def __init__(self, root: str, loaded_paths: Collection[str], nodeids: Iterable[str]) -> None:
        self._workspace = _SelectiveWorkspace(
            shortcuts=are_shortcuts_enabled(), plans_fixes=False, certain_only=False
        )
        # One process: the progress bar has a thread, which makes forking unsafe.
        self._scheduler = CheckScheduler(self._workspace, ProgressListener(), jobs=1)
        loader = SettingsLoader(overrides=[SettingsLayer({"unsafe-fixes": True}, root)])
        self._root, self._settings = root, loader.load_for_directory(root)
        self._checker = self._workspace.get_checker(self._settings)
        self._project = Project(self._checker.layout, self._checker.files)
        discovery = FileDiscovery(loader, self._workspace, force_exclude=False)
        discovery.add_paths([root])
        self._targets = {
            path: target
            for path, target in discovery.targets.items()
            if os.path.realpath(path) in loaded_paths
        }
        for target in self._targets.values():
            if target.settings.baseline and not self._workspace.get_baseline(target.settings):
                path = get_baseline_path(target.settings)
                self._workspace.baselines[path] = Baseline(path)
        self.test_files = {
            os.path.normpath(os.path.join(root, get_nodeid_path(test))) for test in nodeids
        }
        """The files whose tests a session fixture must apply to. The caller may add to them."""
        self._results: dict[str, FileResult] = {}
        self._findings: list[Finding] = []
        self._located_leaks: list[LocatedLeak] = []
        self._patches: dict[frozenset[LeakFix], PlannedPatch] = {}
        self._runtime_findings: RuntimeFindings
        self.unfixable_leaks: dict[LeakId, str] = {}
        """The observed leaks for which `list_fixes` returned no fix, each with the reason."""

    @property
    def testpaths(self) -> Sequence[str]:
        return self._settings.pytest.testpaths

    def find_usage(self, leak: LeakRecord, trigger: DefinitionRef) -> LeakUsage:
        """Return the code that may use the value that `trigger` leaves in `leak`."""
        return find_leak_usage(
            self._checker.layout,
            self._checker.files,
            get_leaked_resource(leak),
            trigger,
            is_removal=leak.action in (LeakAction.REMOVED, LeakAction.UNSETENV),
        )

    def get_definition_offsets(self, path: str) -> dict[str | None, int]:
        """Return where each top-level definition of the module at `path` starts, by name."""
        module = self._project.get_module(path)
        return {node.name: node.start for node in (module.outline_nodes if module else ())}

    def list_fixes(self, report_paths: Iterable[Path]) -> list[LeakFix]:
        """Return a fix for each finding, and a guard for each other leak in `report_paths`."""
        self._results = self._scheduler.check_all(
            list(self._targets.values()), use_cache=False, cache_directory=None
        )
        self._findings = [
            finding
            for path, result in sorted(self._results.items())
            for finding in self._workspace.filter_visible(
                self._targets[path].settings, result.findings
            )
        ]
        reports = [load_report(str(path), [self._settings.root])[1] for path in report_paths]
        self._runtime_findings = runtime_findings = run_with_deep_stack(
            partial(RuntimeFindings, reports, self._checker, self._workspace.get_text)
        )
        self._located_leaks = [leak for leak in runtime_findings.leaks if not leak.record.known_by]
        leak_ids: dict[_FindingKey, set[LeakId]] = {
            _get_key(each): set() for each in self._findings
        }
        for leak, static_leak in runtime_findings.static_matches:
            site = static_leak.site
            write = Location(site.definition.path, site.definition.get_span(site.node).line)
            for finding in self._match_findings(leak, write, get_definition_key(static_leak)):
                leak_ids[_get_key(finding)].add(get_leak_id(leak.record))
        fixes = [LeakFix(*key, frozenset(ids)) for key, ids in leak_ids.items()]
        for line in runtime_findings.lines:
            records = [leak.record for leaks in line.leaks.values() for leak in leaks]
            if line.owner.path in self._targets and not any(each.known_by for each in records):
                ids = frozenset(map(get_leak_id, records))
                fixes.append(LeakFix(line.owner.path, line.owner.function, None, ids, True))
        fixable_ids = {leak_id for fix in fixes for leak_id in fix.leak_ids}
        self.unfixable_leaks = {
            leak_id: _DISABLED if leak.owner and leak.owner.path in self._targets else _NO_TEST_CODE
            for leak in self._located_leaks
            if (leak_id := get_leak_id(leak.record)) not in fixable_ids
        }
        return list(dict.fromkeys(fixes))

    def _match_findings(
        self, leak: LocatedLeak, write: Location, definition_key: tuple[str, str]
    ) -> list[Finding]:
        """Return the findings for `leak`, whose static leak is at `write` in `definition_key`."""
        locations = [write, *leak.run.resolve_stack(leak.record)]
        on_stack = [
            finding
            for finding in self._findings
            if any(
                path == finding.path and finding.line <= line <= finding.end_line
                for path, line in locations
            )
        ]
        variable = leak.record.variable
        return [
            finding
            for finding in self._findings
            if finding.variable == variable
            and (finding in on_stack or (variable and _get_key(finding)[:2] == definition_key))
        ] or on_stack

    def build_patch(
        self, fixes: Collection[LeakFix], session_paths: Sequence[SessionPath] = ()
    ) -> PlannedPatch:
        """Return the patch with `fixes`, and with a session-wide value for each of `session_paths`.

        Raise `WriteError` if `conftest.py` cannot hold those values.
        """
        if (key := frozenset(fixes)) not in self._patches:
            try:
                self._patches[key] = planned = self._apply_in_memory(fixes)
                applied_fixes = key.difference(planned.no_fix_reasons)
                self._patches.setdefault(applied_fixes, PlannedPatch(planned.patch, {}))
            finally:
                for path in self._workspace.overlays:
                    original_text = decode_source(self._workspace.original_bytes[path])
                    self._workspace.set_overlay(path, original_text)
        patch, no_fix_reasons = self._patches[key]
        if session_paths:
            patch = self._add_session_values(patch, session_paths)
        return PlannedPatch(patch, no_fix_reasons)

    def _apply_in_memory(self, fixes: Collection[LeakFix]) -> PlannedPatch:
        """Apply `fixes` as overlays. An observed leak whose write has no rewrite gets a guard."""
        workspace = self._workspace
        rewrites = {fix[:3]: fix for fix in fixes if not fix.is_guard}
        workspace.excluded_keys = set(map(_get_key, self._findings)) - rewrites.keys()
        workspace.applies_fixes = True
        paths = sorted({fix.path for fix in rewrites.values()})
        results = self._results | self._scheduler.check_targets([self._targets[p] for p in paths])
        fixer = ProjectFixer(workspace, self._scheduler, self._targets, results)
        fixer.fix_until_stable()
        no_fix_reasons = {
            fix: finding.no_fix or _NO_REWRITE
            for path in paths
            for finding in fixer.results[path].findings
            if finding.code.is_leak and (fix := rewrites.get(_get_key(finding)))
        }
        guards = [fix for fix in fixes if fix.leak_ids and (fix.is_guard or fix in no_fix_reasons)]
        if guards:
            unguarded_reasons = self._apply_guards(fixer, guards)
            for fix in guards:
                reasons = [unguarded_reasons.get(leak_id) for leak_id in sorted(fix.leak_ids)]
                if all(reasons):
                    no_fix_reasons.setdefault(fix, reasons[0] or _NO_REWRITE)
                else:
                    no_fix_reasons.pop(fix, None)
        for fix in fixes:
            if fix.path in fixer.failures:
                no_fix_reasons[fix] = f"{fix.path} cannot be written: {fixer.failures[fix.path]}"
        patch = tuple(
            FileReplacement(Path(path), workspace.original_bytes[path], data)
            for path, data in sorted(fixer.fixed_contents.items())
        )
        return PlannedPatch(patch, no_fix_reasons)

    def _apply_guards(self, fixer: ProjectFixer, guards: list[LeakFix]) -> dict[LeakId, str]:
        """Guard the owners of the leaks of `guards`; return the reason for each that gets none."""
        leak_ids = {leak_id for fix in guards for leak_id in fix.leak_ids}
        reasons = dict.fromkeys(leak_ids, _NO_TEST_CODE)
        lines = group_leaks_by_line(
            leak
            for leak in self._located_leaks
            if get_leak_id(leak.record) in leak_ids
            and leak.owner
            and leak.owner.path in self._targets
        )

        def build_fixed_texts(editable_paths: set[str]) -> dict[str, str]:
            texts, unfixed_lines = self._runtime_findings.apply_fixes(lines, editable_paths)
            results = self._runtime_findings.plan_fixes(list(unfixed_lines))
            for line in lines:
                for leak in (leak for leaks in line.leaks.values() for leak in leaks):
                    if line in results:
                        reasons[get_leak_id(leak.record)] = results[line].no_fix or _NO_REWRITE
                    else:
                        reasons.pop(get_leak_id(leak.record), None)
            return texts

        fixer.accept_runtime_fixes(
            lambda paths: run_with_deep_stack(partial(build_fixed_texts, paths))
        )
        return reasons

    def find_static_unsafe_reason(self, fix: LeakFix) -> str | None:
        """Return why `envlint --fix` would not apply `fix`, or None if it would."""
        path, settings = self._targets[fix.path]
        findings = (
            self._workspace.get_checker(settings)
            .check(
                path,
                self._workspace.get_text(path),
                fixes=True,
                hidden=lambda findings: [each for each in findings if _get_key(each) != fix[:3]],
            )
            .findings
        )
        reasons = (
            finding.no_fix
            for finding in findings
            if _get_key(finding) == fix[:3]
            and not (finding.spanning_fix and finding.spanning_fix.safe)
        )
        return next(filter(None, reasons), None)

    @property
    def may_use_conftest(self) -> bool:
        """Whether pytest is the suite's runner. `python -m unittest` ignores `conftest.py`."""
        return (
            self._settings.pytest.configured
            or os.path.exists(self._find_session_conftest())
            or not any("TestCase" in self._workspace.get_text(path) for path in self.test_files)
        )

    def _find_session_conftest(self) -> str:
        """Return the outermost `conftest.py` above all tests, or else the path for a new one."""
        is_test_module = self._checker.layout.is_test_module
        directories = [os.path.dirname(path) for path in self.test_files if is_test_module(path)]
        directory = Path(os.path.commonpath(directories or [self._root]))
        if not directory.is_relative_to(self._root):
            directory = Path(self._root)
        candidates = [str(each / "conftest.py") for each in [directory, *directory.parents]]
        return next((path for path in reversed(candidates) if path in self._targets), candidates[0])

    def _add_session_values(self, patch: Patch, session_paths: Sequence[SessionPath]) -> Patch:
        path = self._find_session_conftest()
        edits = {str(edit.path): edit for edit in patch}
        if path in edits:
            _, before, data = edits[path]
        elif path in self._targets:
            before = data = read_bytes(path)
        elif os.path.lexists(path):
            raise WriteError(f"{path} is excluded from envlint's checks")
        else:
            before, data = None, b""
        project, text = Project(self._checker.layout, self._checker.files), decode_source(data)
        for session_path in session_paths:
            text = add_session_value(project, path, text, session_path)
        edits[path] = FileReplacement(Path(path), before, encode_source(text, data))
        return tuple(edits.values())


def _get_key(finding: Finding) -> _FindingKey:
    return finding.path, finding.scope, finding.variable
