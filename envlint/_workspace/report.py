"""What one check of a project tells a front end: its progress, its findings and its counts."""

import os
from collections.abc import Callable, Mapping

from envlint._base.findings import Finding, InconclusiveWrite, Location
from envlint._base.printable import decode_path, escape_unprintable
from envlint._base.rules import RuleCode
from envlint._settings.exclusions import ExclusionReason


class ProgressListener:
    """Ignores all progress. A front end that displays it overrides both methods."""

    def begin_phase(self, phase: str, total_count: int) -> None:
        """Start the phase named `phase`, which processes `total_count` files."""

    def advance(self, count: int = 1) -> None:
        """Record that the current phase has processed `count` more files."""


class CheckReport:
    def __init__(self, get_text: Callable[[str], str], *, has_planned_fixes: bool) -> None:
        self.has_planned_fixes = has_planned_fixes
        self.get_text = get_text
        """Returns the text of a path, in the version that the findings refer to."""
        self.findings: list[Finding] = []
        self.fixable_findings: set[Finding] = set()
        """The findings that `--fix` would fix under the current settings."""
        self.inconclusive_writes: list[InconclusiveWrite] = []
        self.withheld_count = 0
        """The number of findings whose fix is unsafe and not enabled."""
        self.checked_file_count = 0
        self.has_applied_fixes = False
        """Whether the run applied the available fixes, on disk or for `--diff`."""
        self.initial_finding_count = 0
        """The number of visible findings before any fix was applied."""
        self.hidden_count = 0
        """The number of findings that the baseline hides."""
        self.stale_entry_count = 0
        self.uncertain_omitted_count = 0
        """The number of findings that `--certain-only` omits."""
        self.non_test_files: list[str] = []
        self.excluded_paths: list[str] = []
        self.skipped_paths: dict[ExclusionReason, list[str]] = {}
        self.unnamed_stdin_path: str | None = None
        """The placeholder path of standard input, when there is no `--stdin-filename`."""
        self.original_contents: dict[str, bytes] = {}
        self.fixed_contents: dict[str, bytes] = {}
        """The new bytes of each file that fixes changed; see `original_contents` for the old."""
        self.warnings: list[str] = []
        self.errors: list[str] = []
        """The paths that could not be read or written, each with its cause."""
        self._cwd_prefix = os.path.join(os.getcwd(), "")

    def get_relative_path(self, path: str) -> str:
        """Return `path` relative to the working directory if it is below it, as ruff does."""
        if path == self.unnamed_stdin_path:
            return "-"
        prefix_length = len(self._cwd_prefix)
        is_below = os.path.normcase(path[:prefix_length]) == os.path.normcase(self._cwd_prefix)
        return path[prefix_length:] if is_below else path

    def format_path(self, path: str) -> str:
        """Return the relative form of `path`, escaped for a terminal."""
        return escape_unprintable(decode_path(self.get_relative_path(path)))

    def add_write_errors(self, causes: Mapping[str, str]) -> None:
        """Add an error for each path in `causes`."""
        self.errors += (f"{self.format_path(path)}: {causes[path]}" for path in sorted(causes))

    def group_by_shared_restore(self) -> dict[Location, list[Finding]]:
        """Return the findings of each faulty restore that serves several definitions.

        Such a restore, typically a `tearDown` or a fixture, is one mistake with many findings.
        """
        groups: dict[Location, list[Finding]] = {}
        for finding in self.findings:
            # `os.environ = saved` is both a finding and the faulty restore of other findings.
            is_rebinding = finding.code is RuleCode.ENVIRON_REBOUND and not finding.restore
            if restore := Location(finding.path, finding.line) if is_rebinding else finding.restore:
                groups.setdefault(restore, []).append(finding)
        return {
            restore: findings
            for restore, findings in groups.items()
            if len({(finding.path, finding.scope) for finding in findings}) > 1
        }
