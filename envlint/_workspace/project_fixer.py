"""Apply fixes to many files in memory, then write the files."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from envlint._base.disk import WriteError, write_atomically
from envlint._base.findings import Location
from envlint._base.source import encode_source
from envlint._project.files import get_read_paths
from envlint._workspace.scheduler import CheckScheduler
from envlint._workspace.workspace import CheckTarget, FileResult, Workspace

_MAX_ITERATIONS = 100


class ProjectFixer:
    """Iterates fixes to a fixpoint, since fixing one file can change the findings of another.

    For example, `conftest.py` has a leaking fixture that `test_a.py` uses, and workers have
    rewritten both files against the original text:

        1. Accept the rewrite of conftest.py, because test_a.py depends on it.
        2. Check and rewrite test_a.py again with the new conftest.py, and accept that.
        3. Check each other file that has a changed dependency.
        4. Repeat until no file has an applicable fix.

    `fix_until_stable` does this with overlays. Only `save_files` writes to disk.
    """

    def __init__(
        self,
        workspace: Workspace,
        scheduler: CheckScheduler,
        targets: dict[str, CheckTarget],
        results: dict[str, FileResult],
    ) -> None:
        self._workspace, self._scheduler, self._targets = workspace, scheduler, targets
        self.results = results
        """The latest result of each file, by path."""
        self.fixed_contents: dict[str, bytes] = {}
        """The new bytes of each changed file, by path."""
        self.failures: dict[str, str] = {}
        """The error message for each file that cannot be encoded or written, by path."""
        self._prerequisites: dict[str, set[str]] = {}
        """For each changed file, the other changed files whose new text its fixes depend on."""
        self._saved_paths: set[str] = set()

    def fix_until_stable(self) -> None:
        """Apply fixes in memory until no file has an applicable fix."""
        if edited_paths := self._repair_shared_helpers():
            rewrites = ((path, result.rewrite) for path, result in self.results.items())
            outdated = (
                path for path, old in rewrites if old and old.dependency_paths & edited_paths
            )
            self._recheck_stale_files({*edited_paths, *outdated})
        # A cached result has the findings but not the fixed text.
        self._recheck_files([path for path in self.results if self._has_pending_fix(path)])
        for _ in range(_MAX_ITERATIONS):
            if self._accept_rewrites():
                self._recheck_stale_files(set())
            elif edited_paths := self._fix_across_files():
                self._recheck_stale_files(edited_paths)
            else:
                return

    def apply_runtime_fixes(self, build_fixed_texts: Callable[[set[str]], dict[str, str]]) -> None:
        """Call `accept_runtime_fixes`, and check the affected files again."""
        changed_paths = self.accept_runtime_fixes(build_fixed_texts)
        self._workspace.applies_fixes = False
        self._recheck_stale_files(changed_paths)
        self._workspace.applies_fixes = True

    def accept_runtime_fixes(
        self, build_fixed_texts: Callable[[set[str]], dict[str, str]]
    ) -> set[str]:
        """Accept the fixes for leaks from reports of runs, and return the changed paths.

        `build_fixed_texts` takes the editable paths and returns the new texts by path.
        """
        texts = build_fixed_texts(self._targets.keys() - self._workspace.frozen_paths)
        return {path for path, text in texts.items() if self._accept_external_edit(path, text)}

    def save_files(self) -> None:
        """Write the changed files.

        If a write fails, that file keeps its original findings, and the fixes that depend on it are
        planned again.
        """
        while unsaved_paths := self._write_files(
            [path for path in self.fixed_contents if path not in self._saved_paths]
        ):
            for path in unsaved_paths:
                del self.fixed_contents[path], self._prerequisites[path]
                self._workspace.remove_overlay(path)
            self._workspace.frozen_paths |= self._saved_paths | self.failures.keys()
            self._recheck_stale_files(unsaved_paths)
            self.fix_until_stable()

    def _write_files(self, paths: list[str]) -> set[str]:
        """Write `paths`. Return those that failed or were skipped because a prerequisite failed."""
        written: dict[str, bytes] = {}
        unsaved_paths: set[str] = set()
        with _raise_on_termination():
            for path in paths:
                if self._prerequisites[path] & unsaved_paths:
                    unsaved_paths.add(path)
                    continue
                real_path, data = os.path.realpath(path), self.fixed_contents[path]
                try:
                    if written.get(real_path) != data:  # else already written through a symlink
                        write_atomically(path, data, expected=self._workspace.original_bytes[path])
                        written[real_path] = data
                    self._saved_paths.add(path)
                except WriteError as error:
                    self.failures[path] = str(error)
                    unsaved_paths.add(path)
        return unsaved_paths

    def _has_pending_fix(self, path: str) -> bool:
        """Return whether `path` has an applicable single-file fix and no rewritten text yet."""
        settings, result = self._targets[path].settings, self.results[path]
        if result.rewrite or path in self._workspace.frozen_paths:
            return False
        findings = self._workspace.filter_visible(settings, result.findings)
        return any(self._workspace.may_apply_fix(finding, settings) for finding in findings)

    def _accept_rewrites(self) -> bool:
        """Accept the rewrites in `results`, and return whether any file changed.

        Files that other rewrites depend on are accepted first, one at a time, and their dependents
        are checked again. The remaining files are independent of each other.
        """
        results = self.results.items()
        prerequisites = {
            path: result.rewrite.prerequisite_paths for path, result in results if result.rewrite
        }
        paths = sorted(prerequisites)
        all_prerequisites = set().union(*prerequisites.values())
        priority_paths = [path for path in paths if path in all_prerequisites]
        priority_paths.sort(
            key=lambda path: (os.path.basename(path) != "conftest.py", path.count(os.sep))
        )
        changed_paths: set[str] = set()
        outdated_paths: set[str] = set()
        for group in (
            *([path] for path in priority_paths),
            [path for path in paths if path not in all_prerequisites],
        ):
            self._recheck_files(
                [
                    path
                    for path in group
                    if path in outdated_paths or prerequisites[path] & changed_paths
                ]
            )
            for path in filter(self._accept_rewrite, group):
                changed_paths.add(path)
                outdated_paths |= prerequisites[path]
        return bool(changed_paths)

    def _accept_rewrite(self, path: str) -> bool:
        """Accept the rewrite of `path`. Return False if there is none or it cannot be encoded."""
        rewritten = self.results[path].rewrite
        if rewritten is None:
            return False
        if isinstance(rewritten.original_source, bytes):
            self._workspace.original_bytes[path] = rewritten.original_source
        if not self._accept_text(path, rewritten.text, rewritten.dependency_paths):
            self._recheck_files([path])
            return False
        self.results[path] = rewritten.result
        return True

    def _fix_across_files(self) -> set[str]:
        """Apply one round of multi-file fixes, and return the changed paths.

        These run last, because a single-file fix in a caller may already cover its helper's leak.
        """
        editable_paths = self._targets.keys() - self._workspace.frozen_paths
        changed_paths = set()
        for path in sorted(
            path for path in editable_paths if self._has_spanning_fix(path, editable_paths)
        ):
            changed_paths |= self._accept_texts(self._targets[path], editable_paths)
        return changed_paths

    def _repair_shared_helpers(self) -> set[str]:
        """Correct the faulty restores that tests in other files rely on; return the changed paths.

        This runs first, because the single-file fixes would guard each of those tests instead. One
        user of a restore plans its repair, and verifies it for all the others.
        """
        editable_paths = self._targets.keys() - self._workspace.frozen_paths
        users_by_restore: dict[Location, CheckTarget] = {}
        for path, result in sorted(self.results.items()):
            target = self._targets[path]
            for finding in self._workspace.filter_visible(target.settings, result.findings):
                if finding.restore and path != finding.restore.path in editable_paths:
                    users_by_restore.setdefault(finding.restore, target)
        changed_paths = set()
        for restore, user in users_by_restore.items():
            changed_paths |= self._accept_texts(user, {restore.path})
        return changed_paths

    def _accept_texts(self, target: CheckTarget, editable_paths: set[str]) -> set[str]:
        """Apply one round of the fixes of `target` to `editable_paths`; return those changed."""
        texts = self._workspace.rewrite_across_files(target, editable_paths)
        changed = (path for path in texts if texts[path] != self._workspace.get_text(path))
        return {path for path in changed if self._accept_external_edit(path, texts[path])}

    def _has_spanning_fix(self, path: str, editable_paths: set[str]) -> bool:
        settings = self._targets[path].settings
        findings = self._workspace.filter_visible(settings, self.results[path].findings)
        spanning = (finding for finding in findings if finding.spanning_fix)
        return any(
            self._workspace.may_apply_fix(finding, settings, editable_paths) for finding in spanning
        )

    def _accept_text(self, path: str, text: str, dependency_paths: set[str]) -> bool:
        """Make `text` the overlay of `path`. Return False if it cannot be encoded."""
        try:
            self.fixed_contents[path] = encode_source(text, self._workspace.original_bytes[path])
        except WriteError as error:
            self.failures[path] = str(error)
            self._workspace.frozen_paths.add(path)
            return False
        self._prerequisites.setdefault(path, set()).update(
            dependency_paths & self.fixed_contents.keys() - {path}
        )
        self._workspace.set_overlay(path, text)
        return True

    def _accept_external_edit(self, path: str, text: str) -> bool:
        """Accept `text` from a multi-file or runtime fix, and return whether that succeeded."""
        return self._accept_text(path, text, get_read_paths(self.results[path].dependencies))

    def _recheck_stale_files(self, edited_paths: set[str]) -> None:
        """Check `edited_paths` again, and each file with a dependency whose value has changed."""
        targets = self._targets.items()
        self._recheck_files(
            [
                path
                for path, target in targets
                if path in edited_paths or not self._is_result_valid(target)
            ]
        )

    def _recheck_files(self, paths: list[str]) -> None:
        if paths:
            self.results.update(
                self._scheduler.check_targets([self._targets[path] for path in paths])
            )

    def _is_result_valid(self, target: CheckTarget) -> bool:
        checker = self._workspace.get_checker(target.settings)
        result = self.results[target.path]
        return all(
            key[1] in result.safety_only_paths or checker.get_dependency_value(key) == value
            for key, value in result.dependencies.items()
        )


@contextmanager
def _raise_on_termination() -> Iterator[None]:
    """Convert SIGTERM and SIGHUP to `SystemExit`, so that temporary files are removed."""

    def raise_system_exit(signal_number: int, _: object) -> None:
        raise SystemExit(128 + signal_number)

    signal_numbers = [
        getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)
    ]
    unhandled_signals = [
        signal_number
        for signal_number in signal_numbers
        if signal.getsignal(signal_number) == signal.SIG_DFL
    ]
    for signal_number in unhandled_signals:
        signal.signal(signal_number, raise_system_exit)
    try:
        yield
    finally:
        for signal_number in unhandled_signals:
            signal.signal(signal_number, signal.SIG_DFL)
