"""The `full` output format: findings grouped by definition, with source excerpts and fixes."""

from difflib import SequenceMatcher
from unicodedata import combining, east_asian_width

from envlint._base.findings import Edit, Finding, Fix, InconclusiveWrite, Location, apply_edits
from envlint._base.printable import escape_unprintable
from envlint._base.source import LineIndex, split_lines
from envlint._cli.terminal import OutputStream
from envlint._facade import CheckReport

_MAX_EXCERPT_LINES = 4
_MAX_EXCERPT_COLUMNS = 200
_GUTTER_WIDTH = 6
_PRECONDITION_NOTES = {
    "failure": "it leaks only after a failure or an early exit",
    "preset": "it leaks only if the variable was preset, or the run started in another directory",
}


def format_full(report: CheckReport, stream: OutputStream) -> list[str]:
    formatter = _FullFormatter(report, stream)
    restore_groups = report.group_by_shared_restore()
    groups: dict[Location | tuple[str, str], list[Finding]] = {}
    restores = {id(finding): key for key, group in restore_groups.items() for finding in group}
    for finding in report.findings:
        restore = restores.get(id(finding))
        groups.setdefault(restore or (finding.path, finding.scope), []).append(finding)
    for key, findings in groups.items():
        if isinstance(key, Location):
            formatter.add_restore_group(key, findings)
        else:
            formatter.add_definition_group(*key, findings)
    if report.inconclusive_writes:
        formatter.add_inconclusive_writes(report.inconclusive_writes)
    return formatter.lines


class _FullFormatter:
    def __init__(self, report: CheckReport, stream: OutputStream) -> None:
        self._report = report
        self._apply_style = stream.apply_style
        self._line_indexes: dict[str, LineIndex] = {}
        self._current_path = ""
        self.lines: list[str] = []

    def add_definition_group(self, path: str, scope: str, findings: list[Finding]) -> None:
        title = "::".join(
            [self._report.format_path(path), *filter(None, escape_unprintable(scope).split("."))]
        )
        self.lines.append(self._apply_style(title, "bold", "cyan"))
        for previous, finding in zip([None, *findings], findings, strict=False):
            is_repeated = previous is not None and previous.calls == finding.calls
            self._add_finding(finding._replace(calls=()) if is_repeated else finding)
        self._add_remedies(findings)

    def add_restore_group(self, restore: Location, findings: list[Finding]) -> None:
        """Add the faulty `restore` once, followed by one line for each of its `findings`."""
        self._current_path = restore.path
        location = f"{self._report.format_path(restore.path)}:{restore.line}"
        restore_kind = findings[0].restore_kind
        title = f"One {restore_kind} causes {len(findings)} findings: {location}"
        self.lines.append(self._apply_style(title, "bold", "cyan"))
        self._add_related_location(restore, f"the {restore_kind}", "yellow")
        for finding in findings:
            self._add_message(finding)
        self._add_remedies(findings)

    def add_inconclusive_writes(self, writes: list[InconclusiveWrite]) -> None:
        title = "Inconclusive, and not counted as findings (`pytest --envlint` shows if they leak):"
        self.lines.append(self._apply_style(title, "bold", "cyan"))
        for path, line, scope, reason in writes:
            location = f"{self._report.format_path(path)}:{line}"
            text = f"in {scope}, {reason}" if scope else reason
            self.lines.append(f"  {location}: {escape_unprintable(text)}")
        self.lines.append("")

    def _add_remedies(self, findings: list[Finding]) -> None:
        """End a group with each distinct fix and `no_fix` reason of `findings`."""
        fix_blocks = []
        for path, fix in dict.fromkeys((finding.path, finding.fix) for finding in findings):
            if fix:
                start = len(self.lines)
                self._add_fix(path, fix)
                fix_blocks.append(tuple(self.lines[start:]))
                del self.lines[start:]
        # The fixes of many tests often print alike, as when each gets the same decorator.
        for block in dict.fromkeys(fix_blocks):
            self.lines += block
        for reason in dict.fromkeys(finding.no_fix for finding in findings if finding.no_fix):
            self.lines.append(
                f"  {self._apply_style('help:', 'bold', 'yellow')} {escape_unprintable(reason)}"
            )
        self.lines.append("")

    def _add_message(self, finding: Finding) -> None:
        location = f"{self._report.format_path(finding.path)}:{finding.line}:{finding.column}"
        code = self._apply_style(finding.code, "bold", "red")
        self.lines.append(
            f"{location}: {code} {self._apply_style(escape_unprintable(finding.message), 'bold')}"
        )

    def _add_finding(self, finding: Finding) -> None:
        self._add_message(finding)
        self._current_path = finding.path
        for call, label in finding.why[: len(finding.calls)]:
            self._add_related_location(call, label, "cyan")
        self._switch_file(Location(finding.path, finding.line))
        source = self._get_line_index(finding.path)
        for line_number in range(
            finding.line, min(finding.end_line + 1, finding.line + _MAX_EXCERPT_LINES)
        ):
            text = source.get_line(line_number)
            start = finding.column - 1 if line_number == finding.line else _get_indent_width(text)
            end = finding.end_column - 1 if line_number == finding.end_line else len(text)
            self._add_excerpt(line_number, text, start, end, "^", "", "red")
        for related_location, label in finding.why[len(finding.calls) :]:
            self._add_related_location(related_location, label, "yellow")
        if finding.needs:
            self.lines.append(
                f"  {self._apply_style('note:', 'bold')} {_PRECONDITION_NOTES[finding.needs]}"
            )

    def _add_related_location(self, location: Location, label: str, color: str) -> None:
        self._switch_file(location)
        text = self._get_line_index(location.path).get_line(location.line)
        self._add_excerpt(
            location.line, text, _get_indent_width(text), len(text), "-", f" {label}", color
        )

    def _switch_file(self, location: Location) -> None:
        """Add a `--> path:line` header if `location` is not in the file of the previous excerpt."""
        if location.path != self._current_path:
            self._current_path = location.path
            name = self._report.format_path(location.path)
            self.lines.append(f"{'-->':>{_GUTTER_WIDTH + 2}} {name}:{location.line}")

    def _add_excerpt(
        self, line_number: int, text: str, start: int, end: int, marker: str, label: str, color: str
    ) -> None:
        """Add the source line `text`, and underline `text[start:end]` with `marker` and `label`."""
        if not text.strip():
            return
        gutter = self._apply_style(f"{line_number:>{_GUTTER_WIDTH}} |", "dim")
        self.lines.append(f"{gutter} {_format_source_line(text)}")
        start, end = (
            _get_display_width(text[: min(column, _MAX_EXCERPT_COLUMNS)]) for column in (start, end)
        )
        underline = self._apply_style(marker * max(end - start, 1) + label, "bold", color)
        self.lines.append(
            f"{self._apply_style(' ' * _GUTTER_WIDTH + ' |', 'dim')} {' ' * start}{underline}"
        )

    def _add_fix(self, path: str, fix: Fix) -> None:
        label = self._apply_style("fix:" if fix.safe else "unsafe fix:", "bold", "green")
        self.lines.append(f"  {label} {escape_unprintable(fix.title)}")
        source = self._get_line_index(path)
        for edits in _group_adjacent_edits(source, fix):
            # Diff only the edited lines, because `SequenceMatcher` takes quadratic time.
            first_line, column = source.get_position(edits[0].start)
            last_line, end_column = source.get_position(edits[-1].end)
            start = edits[0].start - column + 1
            before = (
                source.text[start : edits[-1].end] + source.get_line(last_line)[end_column - 1 :]
            )
            shifted_edits = [
                Edit(edit.start - start, edit.end - start, edit.text) for edit in edits
            ]
            self._add_diff(first_line, before, apply_edits(before, shifted_edits))

    def _add_diff(self, first_line: int, before: str, after: str) -> None:
        old, new = ([line.rstrip("\r\n") for line in split_lines(text)] for text in (before, after))
        for tag, start, end, new_start, new_end in SequenceMatcher(None, old, new).get_opcodes():
            if tag == "equal":
                continue
            for line_number, text in enumerate(old[start:end], first_line + start):
                self.lines.append(
                    self._apply_style(
                        f"{line_number:>{_GUTTER_WIDTH}} - {_format_source_line(text)}", "red"
                    )
                )
            for text in new[new_start:new_end]:
                self.lines.append(
                    self._apply_style(
                        f"{'':>{_GUTTER_WIDTH}} + {_format_source_line(text)}", "green"
                    )
                )

    def _get_line_index(self, path: str) -> LineIndex:
        if path not in self._line_indexes:
            self._line_indexes[path] = LineIndex(self._report.get_text(path))
        return self._line_indexes[path]


def _group_adjacent_edits(source: LineIndex, fix: Fix) -> list[list[Edit]]:
    """Split the edits of `fix` into groups that touch the same or consecutive lines."""
    groups: list[list[Edit]] = []
    last_line = -2
    for edit in sorted(fix.edits, key=lambda edit: edit[:2]):
        if source.get_position(edit.start)[0] > last_line + 1:
            groups.append([])
        groups[-1].append(edit)
        last_line = source.get_position(edit.end)[0]
    return groups


def _get_indent_width(text: str) -> int:
    return len(text) - len(text.lstrip())


def _format_source_line(text: str) -> str:
    """Return `text` with tabs expanded, unprintable characters escaped and long lines truncated."""
    escaped = escape_unprintable(text[:_MAX_EXCERPT_COLUMNS].replace("\t", "    "))
    return f"{escaped}..." if len(text) > _MAX_EXCERPT_COLUMNS else escaped


def _get_display_width(text: str) -> int:
    return sum(
        0 if combining(char) else 2 if east_asian_width(char) in "WF" else 1
        for char in _format_source_line(text)
    )
