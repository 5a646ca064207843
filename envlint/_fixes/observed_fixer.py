"""Fix the leaks that a pytest run observed, with the rewrites and the search of static findings."""

from collections.abc import Callable, Collection
from contextlib import suppress
from itertools import starmap

from envlint._base.findings import Fix
from envlint._fixes.checked_file import CheckedFile, create_empty_analysis
from envlint._fixes.editing.edit_buffer import UnfixableError
from envlint._fixes.fix_targets import create_observed_target
from envlint._fixes.fixer import Fixer
from envlint._fixes.no_fix_reasons import describe_error
from envlint._fixes.observed import ObservedLeak
from envlint._fixes.safety.safety_analysis import SafetyAnalysis
from envlint._fixes.safety.unsafe_reason import UnsafeReason
from envlint._project.project import Project
from envlint._syntax.limits import NotAnalyzed
from envlint._syntax.module_cache import get_cached_module
from envlint._syntax.validation import validate_module

type OwnerLeaks = tuple[ObservedLeak, ...]
"""The observed leaks of one test, fixture or setup function."""


class ObservedFixer:
    """Adds guards to files in memory, and collects the results in `fixed_texts`.

    `read_source` returns the current text of a path. A `conftest.py` gets a shared guard only if it
    is in `editable_paths`.
    """

    def __init__(
        self, project: Project, read_source: Callable[[str], str], editable_paths: Collection[str]
    ) -> None:
        self._project, self._read_source = project, read_source
        self._editable_paths = editable_paths
        self._is_unsafe_allowed = project.settings.unsafe_fixes
        self.fixed_texts: dict[str, str] = {}
        """The new text of each file that has received a guard, by path."""
        self._checked_files: dict[str, CheckedFile] = {}
        self._safety: SafetyAnalysis | None = None

    def find_unsafe_reason(self, leak: ObservedLeak) -> UnsafeReason | None:
        """Return why any fix of `leak` is unsafe, or None.

        One `SafetyAnalysis` serves all leaks, since they have the same other tests.
        """
        try:
            self._safety = self._safety or SafetyAnalysis(self._get_file(leak.path))
            return self._safety.check_observed_leak(leak)
        except Exception as error:
            return UnsafeReason(describe_error(error))

    def build_fix(self, owner: OwnerLeaks) -> Fix | str:
        """Return, without applying it, a fix within the file of `owner`, or the `no_fix` reason."""
        try:
            target = create_observed_target(self._get_file(owner[0].path), owner, None)
            fixer = Fixer([target])
            fixes, plan = fixer.search_all(), fixer.plans[target]
        except Exception as error:
            return describe_error(error)
        if not plan.selected_fix or (plan.unsafe_reason and not self._is_unsafe_allowed):
            return str(plan.unsafe_reason or plan.no_fix_reason)
        return fixes[target]

    def apply_guards(
        self, owners: list[OwnerLeaks], remaining: list[ObservedLeak]
    ) -> dict[OwnerLeaks, str | None]:
        """Guard each of `owners`, with shared guards where possible. Return those left unguarded.

        No guard restores one of the `remaining` leaks, which other tests may depend on. Each owner
        that is left has the error that stopped the fixer, or None if `build_fix` gives the reason.
        """
        unfixed = dict.fromkeys(owners)
        paths = {*self._editable_paths, *(owner[0].path for owner in owners)}
        while unfixed:
            targets = []
            try:
                for owner in unfixed:
                    with suppress(UnfixableError, NotAnalyzed):
                        file = self._get_file(owner[0].path)
                        targets.append(create_observed_target(file, owner, remaining))
                fixer = Fixer(targets)
                if not (texts := fixer.apply_next_batch(paths, unsafe=self._is_unsafe_allowed)):
                    break
            except Exception as error:
                return dict.fromkeys(unfixed, describe_error(error))
            for path in texts.keys() - self.fixed_texts.keys():
                self._read_source(path)  # This records the original bytes for the write.
            self.fixed_texts |= texts
            modules = starmap(get_cached_module, texts.items())
            self._project, self._checked_files = self._project.replace_modules(modules), {}
            for target in fixer.applied_targets:
                del unfixed[target.observed_leaks]
        return unfixed

    def _get_file(self, path: str) -> CheckedFile:
        if path not in self._checked_files:
            module = get_cached_module(path, self.fixed_texts.get(path) or self._read_source(path))
            validate_module(module)
            self._checked_files[path] = CheckedFile(create_empty_analysis(self._project, module))
        return self._checked_files[path]
