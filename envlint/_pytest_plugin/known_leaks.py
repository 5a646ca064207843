"""Match run-time leaks against `# noqa` comments and the baseline.

`--envlint-fail` does not fail a test for a leak that either of them suppresses.
"""

from collections.abc import Iterator

import pytest

from envlint._base.baseline import Baseline, BaselineError
from envlint._base.findings import LeakedResource
from envlint._base.noqa import NoqaComments
from envlint._base.rules import RuleCode
from envlint._pytest_plugin.owner_code import OwnerCodeLocator
from envlint._pytest_plugin.report.records import OwnerCode, SuppressionKind
from envlint._pytest_plugin.watch.origins import CallSite, FrameResolver
from envlint._pytest_plugin.watch.owner_changes import RuntimeLeak
from envlint._pytest_plugin.watch.process_state import DIRECTORY_KEY, ENVIRON_KEY
from envlint._settings.model import Settings

_CALL_SITE_RULE_CODES = (
    RuleCode.RESTORE_SKIPPED,
    RuleCode.RESTORE_INCOMPLETE,
    RuleCode.RESTORE_LOSES_ORIGINAL,
    RuleCode.IMPORT_TIME_CHANGE,
)
"""Rules that the linter may report on any line of the write's call stack."""


class KnownLeaks:
    def __init__(
        self, project: FrameResolver, definitions: OwnerCodeLocator, settings: Settings
    ) -> None:
        self._project, self._definitions, self._settings = project, definitions, settings
        self._noqa_by_path: dict[str, NoqaComments] = {}
        try:
            self._baseline = Baseline(settings.baseline) if settings.baseline else None
        except BaselineError as error:
            raise pytest.UsageError(f"envlint: {error}") from None

    def find_suppression(
        self, leak: RuntimeLeak, sibling_leaks: list[RuntimeLeak]
    ) -> SuppressionKind | None:
        """Return the kind of suppression that covers `leak`, or None if the leak is new.

        `sibling_leaks` are all leaks that were collected together with `leak`. A baseline entry may
        name the variable of another leak from the same line.
        """
        owner_code = self._definitions.find_owner_code(leak)
        for site, code in _iter_possible_findings(leak, owner_code):
            if self._is_test_code(site.path, owner_code) and self._has_noqa(site, code):
                return SuppressionKind.NOQA
            if self._is_in_baseline(site, code, leak, sibling_leaks):
                return SuppressionKind.BASELINE
        return None

    def _is_test_code(self, path: str, owner_code: OwnerCode | None) -> bool:
        """Return whether `path`, relative to pytest's rootdir, is test code.

        A `# noqa` counts only there: a bare one in code under test is meant for another linter.
        """
        *directories, name = path.split("/")
        filename, settings = self._project.get_absolute_path(path), self._settings
        return (
            (owner_code is not None and path == owner_code.path)
            or name == "conftest.py"
            or not {"test", "tests"}.isdisjoint(directories)
            or any(
                filename.startswith(directory) and directory != settings.root
                for directory in settings.pytest.testpaths
            )
            or settings.matches_patterns(
                filename, settings.pytest.python_files + settings.extend_test_files
            )
        )

    def _has_noqa(self, site: CallSite, code: RuleCode) -> bool:
        if site.path not in self._noqa_by_path:
            self._noqa_by_path[site.path] = NoqaComments(self._definitions.read_source(site.path))
        return self._noqa_by_path[site.path].is_suppressed(site.line, code)

    def _is_in_baseline(
        self, site: CallSite, code: RuleCode, leak: RuntimeLeak, sibling_leaks: list[RuntimeLeak]
    ) -> bool:
        """Return whether the baseline lists `leak` as rule `code` in the scope of `site`."""
        return self._baseline is not None and self._baseline.has_entry(
            self._project.get_absolute_path(site.path),
            self._definitions.get_scope_name(site),
            code,
            _get_leaked_resource(leak.key),
            [
                other.key
                for other in sibling_leaks
                if other.write and site in other.write.origin.sites
            ],
        )


def _iter_possible_findings(
    leak: RuntimeLeak, owner_code: OwnerCode | None
) -> Iterator[tuple[CallSite, RuleCode]]:
    """Yield each (line, rule code) at which the static linter may report `leak`."""
    if owner_code:
        yield CallSite(owner_code.path, owner_code.line), RuleCode.LEAKED_AT_RUN_TIME
    if leak.write is None:
        return
    if leak.key == DIRECTORY_KEY:
        direct_write_code = RuleCode.CWD_NOT_RESTORED
    elif leak.key == ENVIRON_KEY:
        direct_write_code = RuleCode.ENVIRON_REBOUND
    else:
        direct_write_code = (
            RuleCode.PUTENV_NOT_RESTORED if leak.write.putenv else RuleCode.ENV_NOT_RESTORED
        )
    sites = leak.write.origin.sites
    for site in sites[:1]:
        yield from ((site, code) for code in (direct_write_code, RuleCode.PATCH_NEVER_UNDONE))
    for site in sites:
        yield from ((site, code) for code in _CALL_SITE_RULE_CODES)
        if leak.key not in (DIRECTORY_KEY, ENVIRON_KEY):
            yield site, RuleCode.CALL_NOT_RESTORED


def _get_leaked_resource(key: str) -> LeakedResource:
    """Convert the plugin's `key` of a resource to the form that findings and baselines use."""
    if key == DIRECTORY_KEY:
        return LeakedResource("directory")
    return LeakedResource("environ") if key == ENVIRON_KEY else LeakedResource("variable", key)
