"""Translate line numbers between a file's original text and its fixed text."""

import os
import re
from collections.abc import Mapping
from difflib import SequenceMatcher
from functools import partial

from envlint._base.findings import Edit, Finding, Fix, InconclusiveWrite, Location
from envlint._base.source import LineIndex, split_lines

_LINE_REFERENCE_PATTERN = (
    r"\bline (?P<line>\d+)(?: of (?P<of_path>\S+\.py)\b)?|(?P<path>[^\s(]+\.py):(?P<path_line>\d+)"
)


class LineMapping:
    """Maps positions in `source_text` to `target_text`, another version of the same file."""

    def __init__(self, source_text: str, target_text: str) -> None:
        self._source, self._target = LineIndex(source_text), LineIndex(target_text)
        self._lines: dict[int, int] = {}
        if source_text == target_text:
            return
        source, target = (
            [line.strip() for line in split_lines(text)] for text in (source_text, target_text)
        )
        opcodes = SequenceMatcher(None, source, target, autojunk=False).get_opcodes()
        for _, start, end, target_start, target_end in opcodes:
            for offset in range(1, end - start + 1):
                self._lines[start + offset] = max(min(target_start + offset, target_end), 1)

    def map_line(self, line: int) -> int:
        """Return the counterpart of `line`, or the nearest line if it was added or rewritten."""
        return self._lines.get(line, line)

    def map_position(self, line: int, column: int) -> tuple[int, int]:
        """Return the counterpart of (`line`, `column`), allowing for a change of indentation."""
        target_line = self.map_line(line)
        source, target = self._source.get_line(line), self._target.get_line(target_line)
        shift = len(target) - len(target.lstrip()) - (len(source) - len(source.lstrip()))
        return target_line, max(min(column + shift, len(target) + 1), 1)

    def map_edit(self, edit: Edit) -> Edit | None:
        """Return `edit` for the target text, or None unless the lines that it touches are equal."""
        first_line, column = self._source.get_position(edit.start)
        last_line, _ = self._source.get_position(edit.end)
        source_start = edit.start - column + 1
        target_start = self._target.get_offset(self.map_line(first_line))
        source_end = self._source.get_offset(last_line) + len(self._source.get_line(last_line))
        if not self._target.text.startswith(
            self._source.text[source_start:source_end], target_start
        ):
            return None
        shift = target_start - source_start
        return Edit(edit.start + shift, edit.end + shift, edit.text)


def map_finding(finding: Finding, mappings: Mapping[str, LineMapping]) -> Finding:
    """Return `finding` with every position translated by the mapping of its file, if it has one.

    That includes the lines that `message` and `no_fix` refer to. A fix is dropped if its edits do
    not apply to the target text.
    """
    map_location = partial(_map_location, mappings=mappings)
    mapped = finding._replace(
        message=_map_restore_line(finding, mappings),
        no_fix=finding.no_fix and _map_references(finding.no_fix, finding.path, mappings),
        restore=finding.restore and map_location(finding.restore),
        skipped_by=finding.skipped_by and map_location(finding.skipped_by),
        unsafe_location=finding.unsafe_location and map_location(finding.unsafe_location),
        calls=tuple(map(map_location, finding.calls)),
    )
    if (mapping := mappings.get(finding.path)) is None:
        return mapped
    line, column = mapping.map_position(finding.line, finding.column)
    end_line, end_column = mapping.map_position(finding.end_line, finding.end_column)
    return mapped._replace(
        line=line,
        column=column,
        end_line=end_line,
        end_column=end_column,
        fix=finding.fix and _map_fix(finding.fix, mapping),
    )


def map_inconclusive_write(
    write: InconclusiveWrite, mappings: Mapping[str, LineMapping]
) -> InconclusiveWrite:
    line = _map_location(Location(write.path, write.line), mappings).line
    return write._replace(line=line, reason=_map_references(write.reason, write.path, mappings))


def _map_location(location: Location, mappings: Mapping[str, LineMapping]) -> Location:
    mapping = mappings.get(location.path)
    return location._replace(line=mapping.map_line(location.line)) if mapping else location


def _map_restore_line(finding: Finding, mappings: Mapping[str, LineMapping]) -> str:
    """Return the message of `finding`, in which only the line of `restore` can have moved."""
    if not (restore := finding.restore):
        return finding.message
    line = _map_location(restore, mappings).line
    return finding.message.replace(f" on line {restore.line}", f" on line {line}", 1)


def _map_references(text: str, finding_path: str, mappings: Mapping[str, LineMapping]) -> str:
    """Translate each "line 3", "line 3 of a.py" and "a.py:3" in a message about `finding_path`."""

    def map_reference(match: re.Match[str]) -> str:
        group, name = "line" if match["line"] else "path_line", match["of_path"] or match["path"]
        path = _resolve_path(name, finding_path, mappings) if name else finding_path
        line = _map_location(Location(path, int(match[group])), mappings).line
        before, after = (
            text[match.start() : match.start(group)],
            text[match.end(group) : match.end()],
        )
        return f"{before}{line}{after}"

    return re.sub(_LINE_REFERENCE_PATTERN, map_reference, text)


def _map_fix(fix: Fix, mapping: LineMapping) -> Fix | None:
    edits = tuple(filter(None, map(mapping.map_edit, fix.edits)))
    return fix._replace(edits=edits) if len(edits) == len(fix.edits) else None


def _resolve_path(name: str, finding_path: str, mappings: Mapping[str, LineMapping]) -> str:
    """Resolve `name` against the nearest parent of `finding_path` in which that file exists.

    A path in `mappings` counts as existing. Return `name` itself if no parent has the file.
    """
    directory = finding_path
    while directory != (directory := os.path.dirname(directory)):
        path = os.path.normpath(os.path.join(directory, name))
        if path in mappings or os.path.exists(path):
            return path
    return name
