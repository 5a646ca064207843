"""Plan the fixes for one version of a file, so that an error in the fixer loses no finding."""

from collections.abc import Collection, Iterator
from functools import cache

from envlint._analysis.analysis import Analysis
from envlint._analysis.classification import StaticLeak
from envlint._analysis.messages import AttributedFinding
from envlint._base.findings import Finding, Location, SpanningFix
from envlint._fixes.checked_file import CheckedFile
from envlint._fixes.fix_targets import group_into_targets
from envlint._fixes.fixer import Fixer
from envlint._fixes.no_fix_reasons import describe_error
from envlint._fixes.safety.unsafe_reason import UnsafeReason, get_resource_name
from envlint._project.write_names import Aliases
from envlint._syntax.modules import OutlineNode

_OTHER_FILES_REASON = "the fix edits other files that call this function; pass them to --fix too"


class FileFixPlan:
    """Runs a `Fixer` for `leaks`.

    `apply_next_batch` and `build_findings` share one `Fixer`, so no candidate is verified twice.
    """

    def __init__(
        self,
        analysis: Analysis,
        leaks: list[AttributedFinding],
        aliases: Aliases,
        untraced_nodes: Collection[OutlineNode],
    ) -> None:
        def create_fixer() -> Fixer:
            file = CheckedFile(analysis, leaks, aliases=aliases)
            return Fixer(group_into_targets(file, leaks, untraced_nodes))

        self._leaks, self._get_fixer = leaks, cache(create_fixer)
        self.blocking_paths: set[str] = set()
        """The files named in the unsafe reasons. `build_findings` sets this."""
        self.error_reason: str | None = None
        """The `no_fix` reason of every finding, if the fixer has raised."""

    def apply_next_batch(self, editable_paths: Collection[str], *, unsafe: bool) -> dict[str, str]:
        """Return the result of `Fixer.apply_next_batch`. `build_findings` reports an error."""
        try:
            return self._get_fixer().apply_next_batch(editable_paths, unsafe=unsafe)
        except Exception as error:
            self.error_reason = describe_error(error)
            return {}

    def build_findings(self) -> list[Finding]:
        """Return each finding with its fix, or with the reason why it has no safe fix."""
        try:
            if not self.error_reason:
                return list(self._iter_findings())
        except Exception as error:
            self.error_reason = describe_error(error)
        return [finding._replace(no_fix=self.error_reason) for finding, _ in self._leaks]

    def _iter_findings(self) -> Iterator[Finding]:
        fixer = self._get_fixer()
        fixes = fixer.search_all()
        for target, plan in fixer.plans.items():
            spanning, reason, unsafe = None, plan.no_fix_reason, None
            if selected := plan.selected_fix:
                unsafe, reason = fixer.get_unsafe_reason(plan), None
                if other_paths := tuple(sorted(selected.paths - {target.file.module.path})):
                    spanning, reason = SpanningFix(other_paths, not unsafe), _OTHER_FILES_REASON
            if unsafe and unsafe.path:
                self.blocking_paths.add(unsafe.path)
            for finding, leaks in target.findings:
                finding = finding._replace(
                    fix=fixes.get(target), spanning_fix=spanning, no_fix=reason
                )
                yield _add_unsafe_reason(finding, leaks, unsafe) if unsafe else finding


def _add_unsafe_reason(finding: Finding, leaks: list[StaticLeak], unsafe: UnsafeReason) -> Finding:
    prefix = ""
    if unsafe.resource and all(leak.resource != unsafe.resource for leak in leaks):
        prefix = f"it is fixed together with {get_resource_name(unsafe.resource)}, and "
    location = Location(unsafe.path, unsafe.line) if unsafe.path and unsafe.line else None
    return finding._replace(
        no_fix=f"{prefix}{unsafe}", unsafe_kind=unsafe.kind, unsafe_location=location
    )
