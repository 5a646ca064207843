"""The terminal summary: the most urgent sections first, truncated unless `-v` is given."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

import pytest

from envlint._base.printable import escape_unprintable, format_count
from envlint._pytest_plugin.report import messages
from envlint._pytest_plugin.report.aggregation import EventAggregator
from envlint._pytest_plugin.report.records import (
    CachedValueRecord,
    LeakRecord,
    PluginMode,
    UseRecord,
    VictimRecord,
)
from envlint._pytest_plugin.report.replay import ReplayCommandBuilder

# The maximum lines per section without -v, which keep the summary to about one screen.
_MAX_VICTIM_LINES, _MAX_PROTECTIVE_LEAK_LINES, _MAX_LEAK_LINES, _MAX_WARNING_LINES = 15, 10, 24, 9


class TerminalSummary:
    def __init__(
        self, config: pytest.Config, aggregator: EventAggregator, replay: ReplayCommandBuilder
    ) -> None:
        self._config = config
        self._replay = replay
        self._aggregator = aggregator
        self._is_verbose: bool = config.getoption("verbose", 0) > 0

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        """Report each leaking import as a collection error after the tests have run.

        Reported during collection, the error would make pytest run no tests.
        """
        result = yield
        for leaks in messages.group_records(
            self._aggregator.collection_errors, lambda leak: leak.trigger
        ):
            if terminal := self._config.pluginmanager.get_plugin("terminalreporter"):
                terminal.ensure_newline()
            report = pytest.CollectReport(
                leaks[0].trigger, "failed", messages.format_leak_error(leaks), []
            )
            self._config.hook.pytest_collectreport(report=report)
        return result

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        aggregator = self._aggregator
        leaks = aggregator.get_leaks()
        new_leaks = [leak for leak in leaks if not leak.known_by]
        cached_value_groups = messages.group_records(
            aggregator.cached_values, lambda value: (value.path, value.line)
        )
        # `--envlint-fail` does not undo a known leak, so it needs no protective leak warning.
        new_keys = {leak.key for leak in new_leaks}
        protected_uses = [
            use for use in aggregator.get_uses() if use.is_protected and use.key in new_keys
        ]

        title = _format_title(len(new_leaks), len(leaks) - len(new_leaks), len(cached_value_groups))
        missing_setup = aggregator.missing_setup
        if missing_setup and missing_setup.is_required and not leaks:
            title = "the suite needs setup"
        has_findings = bool(new_leaks or cached_value_groups or missing_setup)
        terminalreporter.write_sep("=", f"envlint: {title}", yellow=has_findings)
        for line in (
            *self._format_missing_setup(),
            *self._format_victims(aggregator.victims),
            *self._format_protective_leaks(protected_uses),
            *self._format_leaks(leaks if self._is_verbose else new_leaks),
            *self._format_cached_values(cached_value_groups),
            *(
                self._format_next_steps(has_protective_leak=bool(protected_uses))
                if new_leaks
                else ()
            ),
        ):
            terminalreporter.write_line(escape_unprintable(line))

    def _format_missing_setup(self) -> Iterator[str]:
        if missing_setup := self._aggregator.missing_setup:
            yield from messages.format_missing_setup(
                missing_setup, self._replay.build_rerun_command(missing_setup.options)
            )

    def _format_victims(self, victims: Sequence[VictimRecord]) -> Iterator[str]:
        def get_cause_key(victim: VictimRecord) -> object:
            return frozenset(
                (access.leak.key, access.leak.path, access.leak.line) for access in victim.causes
            )

        groups = messages.group_records(victims, id if self._is_verbose else get_cause_key)
        entries = [list(messages.format_victim_group(group)) for group in groups]
        return self._truncate_entries(entries, _MAX_VICTIM_LINES, "more cause")

    def _format_protective_leaks(self, protected_uses: Iterable[UseRecord]) -> Iterator[str]:
        max_tests = None if self._is_verbose else 2
        uses_by_key = messages.group_records(protected_uses, lambda use: use.key)
        entries = [list(messages.format_protective_leak(uses, max_tests)) for uses in uses_by_key]
        return self._truncate_entries(entries, _MAX_PROTECTIVE_LEAK_LINES, "more protective leak")

    def _format_leaks(self, leaks: Iterable[LeakRecord]) -> Iterator[str]:
        groups = sorted(messages.group_by_write_site(leaks), key=len, reverse=True)
        for max_owners in [None] if self._is_verbose else [3, 2, 1]:
            entries = [list(messages.format_leak_group(group, max_owners)) for group in groups]
            if sum(map(len, entries)) <= _MAX_LEAK_LINES:
                break
        return self._truncate_entries(entries, _MAX_LEAK_LINES, "more write site")

    def _format_cached_values(self, groups: Iterable[list[CachedValueRecord]]) -> Iterator[str]:
        max_owners = None if self._is_verbose else 1
        entries = [
            list(messages.format_cached_value_group(records, max_owners)) for records in groups
        ]
        return self._truncate_entries(entries, _MAX_WARNING_LINES, "more warning")

    def _truncate_entries(
        self, entries: list[list[str]], remaining_lines: int, noun: str
    ) -> Iterator[str]:
        """Yield the lines of the `entries` that fit in `remaining_lines`, then a count of the rest.

        The first entry is always shown. `noun` names the omitted entries.
        """
        for index, entry in enumerate(entries):
            if index and len(entry) > remaining_lines and not self._is_verbose:
                yield f"... and {format_count(len(entries) - index, noun)}; -v lists all"
                return
            remaining_lines -= len(entry)
            yield from entry

    def _format_next_steps(self, *, has_protective_leak: bool) -> Iterator[str]:
        if victims := self._aggregator.victims:
            yield "Fix the polluter (the test that leaked), not the failing test."
            yield "If a replay passes, find the cause:"
            yield f"  {self._replay.build_hunt_command('--failing-test', victims[0].nodeid)}"
        if has_protective_leak:
            yield "Isolate the tests listed under PROTECTIVE LEAK before you undo or fix that leak."
        elif self._aggregator.mode is PluginMode.PLAIN:
            yield "One leak can hide the next: `pytest --envlint-restore` shows them all."
        yield "To fix the leaks that no test depends on:"
        yield f"  {self._replay.build_fix_command()}"


def _format_title(new_count: int, known_count: int, cached_value_count: int) -> str:
    """Return the summary's title, such as "1 new leak, 2 known, 1 cached value".

    A cached value is a variable's old value that a cache or a global still holds.
    """
    noun = "new leak" if known_count else "leak"
    parts = [format_count(new_count, noun) if new_count else f"no {noun}s"]
    if known_count:
        parts.append(f"{known_count} known")
    if cached_value_count:
        parts.append(format_count(cached_value_count, "cached value"))
    return ", ".join(parts)
