"""Compare one baseline with current findings, and apply the differences to it."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from functools import cache, partial
from typing import NamedTuple

from envlint._base.baseline import (
    Baseline,
    BaselineEntry,
    build_entries,
    count_keys,
    match_line_entries,
)
from envlint._base.findings import Finding
lazy from envlint._syntax.limits import NotAnalyzed
lazy from envlint._syntax.module_cache import get_cached_module


class FileEntry(NamedTuple):
    """A baseline entry together with the file that it is listed under."""

    relative_path: str
    """The file's key in the baseline, from `Baseline.get_relative_path`."""
    entry: BaselineEntry

    @property
    def definition(self) -> _DefinitionKey:
        return self.relative_path, self.entry.scope


type _DefinitionKey = tuple[str, str]
"""A file's key in the baseline, and a scope in that file."""

# What a moved definition keeps, from most to least specific.
_SIMILARITY_KEYS: tuple[Callable[[str, str], Hashable], ...] = (
    lambda path, scope: (path.rpartition("/")[2], scope),  # moved to another directory
    lambda path, scope: scope,  # moved to another file
    lambda path, scope: (path, scope.rpartition(".")[2]),  # moved to another class
    lambda path, scope: path,  # renamed
)


class FileDiff(NamedTuple):
    """The differences between the entries and the findings of one file."""

    stale_entries: Counter[BaselineEntry]
    new_entries: Counter[BaselineEntry]
    migrations: list[tuple[BaselineEntry, list[BaselineEntry]]]
    """Each version 1 entry that matches a finding, with the entries that replace it."""


def diff_file(
    entries: Counter[BaselineEntry], findings: list[Finding], checked_codes: Collection[str]
) -> FileDiff:
    """Compare the baseline's `entries` for one file with its `findings`.

    `checked_codes` are the rule codes for which `findings` is complete. An entry with another code
    is neither stale nor migrated.
    """
    line_pairs = match_line_entries(entries, findings)
    migrations = [
        (entry, build_entries(findings[index]))
        for index, entry in line_pairs.items()
        if findings[index].resources and entry.code in checked_codes
    ]
    stored = entries - Counter(line_pairs.values())
    current = Counter(
        entry
        for index, finding in enumerate(findings)
        if index not in line_pairs
        for entry in build_entries(finding)
    )
    stale = _subtract_by_key(stored, current)
    return FileDiff(
        Counter({entry: count for entry, count in stale.items() if entry.code in checked_codes}),
        _subtract_by_key(current, stored),
        migrations,
    )


def _subtract_by_key(
    entries: Counter[BaselineEntry], others: Counter[BaselineEntry]
) -> Counter[BaselineEntry]:
    """Return `entries` without those that equal one of `others`, or else have the same key."""
    available = count_keys((others - entries).items())
    difference = entries - others
    for entry, count in difference.items():
        matched_count = min(count, available[entry.key])
        available[entry.key] -= matched_count
        difference[entry] -= matched_count
    return +difference


class BaselineDiff:
    """The differences between one baseline and the files passed to `add_file`."""

    def __init__(self, baseline: Baseline, format_path: Callable[[str], str]) -> None:
        """`format_path` converts an absolute path for the messages that list the changes."""
        self.baseline = baseline
        self._format_path = format_path
        self.stale_entries: Counter[FileEntry] = Counter()
        """Baseline entries that were checked and that no finding matches."""
        self.new_entries: Counter[FileEntry] = Counter()
        """Entries for the leaks that the baseline does not list."""
        self._migrations: list[tuple[FileEntry, list[BaselineEntry]]] = []
        self._findings: dict[_DefinitionKey, list[Finding]] = defaultdict(list)

    def add_file(self, relative_path: str, diff: FileDiff, findings: list[Finding]) -> None:
        """Record the `diff` of the file `relative_path`, whose findings are `findings`."""
        for entry, count in diff.stale_entries.items():
            self.stale_entries[FileEntry(relative_path, entry)] = count
        for entry, count in diff.new_entries.items():
            self.new_entries[FileEntry(relative_path, entry)] = count
        self._migrations += [(FileEntry(relative_path, old), new) for old, new in diff.migrations]
        for finding in findings:
            self._findings[relative_path, finding.scope].append(finding)

    def update_baseline(self) -> list[str]:
        """Remove the stale entries and add the new ones. Return one message per change."""
        messages = self._migrate_entries() + self._remove_stale_entries()
        for file_entry in self.new_entries.elements():
            self.baseline.add_entry(*file_entry)
        messages += self._format_changes("Added", self.new_entries)
        self.new_entries.clear()
        return messages

    def prune_baseline(self, get_text: Callable[[str], str]) -> list[str]:
        """Move or remove the stale entries, and add none. Return one message per change.

        An entry is moved if its definition was renamed or relocated. `get_text` returns the source
        of a path.
        """
        messages = []
        for old, definition in self._find_moves(get_text).items():
            while self.stale_entries[old] and (moved := self._find_moved_entries(old, definition)):
                self.baseline.remove_entry(*old, 1)
                self.stale_entries[old] -= 1
                for new in moved:
                    self.baseline.add_entry(*new)
                    self.new_entries[new] -= 1
                    messages.append(f"Moved {self._format_entry(old)} to {self._format_entry(new)}")
        return self._migrate_entries() + messages + self._remove_stale_entries()

    def _migrate_entries(self) -> list[str]:
        for old, new_entries in self._migrations:
            self.baseline.remove_entry(*old, 1)
            for entry in new_entries:
                self.baseline.add_entry(old.relative_path, entry)
        count = len(self._migrations)
        noun = "entry" if count == 1 else "entries"
        return [f"Migrated {count} {noun} from version 1"] if count else []

    def _remove_stale_entries(self) -> list[str]:
        for file_entry, count in self.stale_entries.items():
            self.baseline.remove_entry(*file_entry, count)
        return self._format_changes("Dropped", self.stale_entries)

    def _format_changes(self, verb: str, entries: Counter[FileEntry]) -> list[str]:
        return sorted(f"{verb} {self._format_entry(entry)}" for entry in entries.elements())

    def _format_entry(self, file_entry: FileEntry) -> str:
        relative_path, entry = file_entry
        path = self._format_path(self.baseline.get_absolute_path(relative_path))
        nodeid = "::".join([path, *filter(None, entry.scope.split("."))])
        return " ".join(filter(None, [nodeid, entry.code, entry.variable]))

    def _find_moved_entries(self, old: FileEntry, definition: _DefinitionKey) -> list[FileEntry]:
        """Return the new entries in `definition` that one occurrence of `old` would cover."""
        relative_path, scope = definition
        moved = old.entry._replace(scope=scope)
        for finding in self._findings[definition]:
            entries = build_entries(finding)
            if not match_line_entries(Counter([moved]), [finding]):
                entries = [entry for entry in entries if entry.key == moved.key]
            file_entries = [FileEntry(relative_path, entry) for entry in entries]
            if entries and all(self.new_entries[entry] > 0 for entry in file_entries):
                return file_entries
        return []

    def _find_moves(self, get_text: Callable[[str], str]) -> dict[FileEntry, _DefinitionKey]:
        """Return the new definition of each stale entry whose own was renamed or relocated.

        The stale entry's definition must no longer exist; otherwise its leak was fixed, and the new
        entry is a new leak. The new definition must have no baseline entry. Ambiguous matches are
        not paired.
        """
        targets = {
            target
            for target in self.new_entries
            if all(
                entry.scope != target.entry.scope
                for entry in self.baseline.get_entries(target.relative_path)
            )
        }
        if not targets:
            return {}
        get_scopes = cache(partial(self._collect_scopes, get_text))
        sources = [
            source
            for source in self.stale_entries
            if source.entry.scope not in get_scopes(source.relative_path)
        ]
        moves: dict[FileEntry, _DefinitionKey] = {}
        for similarity_key in _SIMILARITY_KEYS:
            unmoved = (source for source in sources if source not in moves)
            target_groups = _group_by_similarity(targets, similarity_key)
            for key, source_group in _group_by_similarity(unmoved, similarity_key).items():
                target_group = target_groups.get(key, [])
                old_definitions = {source.definition for source in source_group}
                new_definitions = {target.definition for target in target_group}
                if len(old_definitions) == len(new_definitions) == 1:
                    moves |= dict.fromkeys(source_group, new_definitions.pop())
                    targets.difference_update(target_group)
        return moves

    def _collect_scopes(self, get_text: Callable[[str], str], relative_path: str) -> set[str]:
        """Return the qualified names defined in a baseline file, with "" for its top level.

        If the file cannot be analyzed, assume that every scope in the baseline still exists.
        """
        path = self.baseline.get_absolute_path(relative_path)
        if not os.path.exists(path):
            return set()
        try:
            nodes = get_cached_module(path, get_text(path)).iter_all_nodes()
            return {"", *(node.qualified_name for node in nodes)}
        except NotAnalyzed:
            return {entry.scope for entry in self.baseline.get_entries(relative_path)}


def _group_by_similarity(
    entries: Iterable[FileEntry], similarity_key: Callable[[str, str], Hashable]
) -> dict[Hashable, list[FileEntry]]:
    """Group `entries` by category, variable and `similarity_key(relative_path, scope)`."""
    groups: dict[Hashable, list[FileEntry]] = {}
    for file_entry in entries:
        entry = file_entry.entry
        key = similarity_key(*file_entry.definition), entry.category, entry.normalized_variable
        groups.setdefault(key, []).append(file_entry)
    return groups
