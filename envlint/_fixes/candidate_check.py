"""Check candidate fixes: verify their text, check their safety, and lint them."""

from collections.abc import Callable, Container
from functools import cache

from envlint._base.noqa import NoqaComments
from envlint._base.rules import RuleCode
from envlint._fixes.candidate_fix import CandidateFix, apply_candidates
from envlint._fixes.checked_file import (
    CheckedFile,
    FixedModules,
    create_empty_analysis,
    get_entered_nodes,
    list_leaks,
)
from envlint._fixes.editing.ruff_commands import list_violations
from envlint._fixes.fix_targets import FixTarget, get_restoring_nodes, group_into_targets
from envlint._fixes.rewrites.write_context import find_unanalyzed_writes
from envlint._fixes.safety.lifecycle_comparison import ProjectVersion
from envlint._fixes.safety.safety_analysis import SafetyAnalysis
from envlint._fixes.safety.unsafe_reason import UnsafeReason
from envlint._fixes.verification import Candidates, Rejection, verify_fixes
from envlint._interpreter.entry_points import EntryPointRole
from envlint._interpreter.values import get_string
from envlint._syntax.limits import NotAnalyzed
from envlint._syntax.module_cache import get_cached_module

_TOO_MANY_CALLERS = UnsafeReason(
    "too many tests call this function to check them all statically", kind="limit"
)
_MAX_HELPER_USER_FILES = 30
"""Each other file that leaks through a repaired helper is analyzed twice, before and after."""

type CheckResult = UnsafeReason | Rejection | None
"""None for a candidate that is verified and safe."""
type CheckResults = dict[FixTarget, CheckResult]


class CandidateChecker:
    """Checks the candidates for static and observed leaks, with one `SafetyAnalysis` per file."""

    def __init__(self) -> None:
        self._get_safety = cache(SafetyAnalysis)

    def check_target(self, target: FixTarget) -> UnsafeReason | None:
        """Return why every fix of `target` is unsafe, or None. A run has decided its own leaks."""
        if not target.is_fully_traced:
            return _TOO_MANY_CALLERS
        return None if target.observed_leaks else self._get_safety(target.file).check_target(target)

    def is_independent(self, target: FixTarget, fix: CandidateFix) -> bool:
        """Return whether `fix` is for a fixture, and holds whichever other fixtures are fixed.

        Their fixes can only delay its restore, which may affect a teardown. That is so if only
        named variables leak, and no other code of its tests writes them.
        """
        if target.roles != {EntryPointRole.FIXTURE} or fix.restores_snapshot:
            return False
        writes = (write for resource, write in target.iter_writes() if resource in target.resources)
        return (
            all(get_string(resource.key) for resource in target.resources)
            and all(target.contains_site(write.site) for write in writes)
            and (
                target.has_own_restore
                or not self._get_safety(target.file).is_needed_in_teardown(target)
            )
        )

    def check_candidates(
        self, candidates: Candidates, safe_only: Container[FixTarget]
    ) -> CheckResults:
        """Check `candidates` in one text. If that cannot be analyzed, bisect them.

        The targets in `safe_only` have no use for an unsafe candidate, so it is not verified.
        """
        try:
            texts = apply_candidates(candidates.values(), wraps=False)
            modules = {old: get_cached_module(old.path, text) for old, text in texts.items()}
            if any(new.python_error and not old.python_error for old, new in modules.items()):
                raise SyntaxError
            results = self._check_modules(modules, candidates, safe_only)
            for helper, repair in {fix.shared_helper: fix for fix in candidates.values()}.items():
                users = [target for target, fix in candidates.items() if helper and fix is repair]
                is_verified = users and not any(map(results.get, users))
                if is_verified and not self._is_safe_for_all_users(users[0].file, repair, modules):
                    results |= dict.fromkeys(users, Rejection.UNVERIFIED)
        except (SyntaxError, ValueError, NotAnalyzed) as error:
            if len(candidates) > 1:
                return _bisect(lambda half: self.check_candidates(half, safe_only), candidates)
            is_limit = isinstance(error, NotAnalyzed) and error.path is None
            rejection = Rejection.UNVERIFIED if is_limit else Rejection.STILL_LEAKS
            return dict.fromkeys(candidates, rejection)
        accepted = {target: fix for target, fix in candidates.items() if not results[target]}
        return results | _lint_candidates(accepted)

    def _check_modules(
        self, modules: FixedModules, candidates: Candidates, safe_only: Container[FixTarget]
    ) -> CheckResults:
        """Check the safety of `candidates`, which produce `modules`, and verify them."""
        results: CheckResults = {}
        for file in dict.fromkeys(target.file for target in candidates):
            project = file.project.replace_modules(modules.values())
            fixed = create_empty_analysis(project, modules.get(file.module, file.module))
            version, needed = ProjectVersion(fixed), dict[FixTarget, CandidateFix]()
            for target in (target for target in candidates if target.file is file):
                reason = self._get_safety(file).check_candidate(target, candidates[target], version)
                # If no candidate can be safe, the first correct one is the fix.
                is_accepted = reason and not reason.is_incorrect and self.check_target(target)
                results[target] = None if is_accepted else reason
                if not (results[target] and target in safe_only):
                    needed[target] = candidates[target]
            results |= verify_fixes(file, modules, needed)
        return results

    def _is_safe_for_all_users(
        self, file: CheckedFile, repair: CandidateFix, modules: FixedModules
    ) -> bool:
        """Return whether `repair` of a helper is also a safe fix for the tests outside `file`."""
        helper = repair.shared_helper
        assert helper
        reports = file.analyze(helper.module, frozenset([helper.qualified_name])).reports
        users = {leak.site.definition.outline_node.module for leak in list_leaks(*reports)}
        if len(users) > _MAX_HELPER_USER_FILES or file.writes_allowed_variable(*reports):
            return False
        for node in get_entered_nodes(*reports):
            if find_unanalyzed_writes(file.get_other_file(node.module), node):
                return False
        for module in users - {file.module}:
            analysis, noqa = file.analyze(module), NoqaComments(module.source)
            findings = analysis.build_findings(frozenset(RuleCode))
            findings = [found for found in findings if helper in get_restoring_nodes(found.leaks)]
            targets = group_into_targets(CheckedFile(analysis, findings), findings, ())
            if (
                any(noqa.is_suppressed(finding.line, finding.code) for finding, _ in findings)
                or any(map(self.check_target, targets))
                or any(
                    self._check_modules(modules, dict.fromkeys(targets, repair), targets).values()
                )
            ):
                return False
        return True


def _bisect(check: Callable[[Candidates], CheckResults], candidates: Candidates) -> CheckResults:
    """Return the results of `check` for each half of `candidates`."""
    items, half = list(candidates.items()), len(candidates) // 2
    return check(dict(items[:half])) | check(dict(items[half:]))


def _lint_candidates(candidates: Candidates) -> CheckResults:
    """Return a reason for each of `candidates` that breaks a ruff rule which its file obeys."""
    if not candidates or not (style := next(iter(candidates)).file.source.style).ruff_settings:
        return {}
    for old, text in apply_candidates(candidates.values()).items():
        codes = list_violations(text, old.path, style)
        if codes and (codes := codes - list_violations(old.source, old.path, style)):
            if len(candidates) > 1:
                return _bisect(_lint_candidates, candidates)
            reason = UnsafeReason(f"the fix would violate ruff's rule {min(codes)}")
            return dict.fromkeys(candidates, reason)
    return {}
