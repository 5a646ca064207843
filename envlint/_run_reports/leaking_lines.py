"""Group observed leaks by the line of test code that led to them, and build ENV401 findings."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from envlint._analysis.messages import format_names_with_verb
from envlint._base.findings import Finding, LeakedResource, Location
from envlint._base.printable import escape_unprintable
from envlint._base.rules import RuleCode
from envlint._base.source import LineIndex
from envlint._pytest_plugin.report.records import (
    LeakAction,
    LeakRecord,
    OwnerRole,
    RecordedResourceKind,
)
from envlint._run_reports.observed_leaks import LocatedLeak, OwnerLine

_ACTION_VERBS = {
    LeakAction.SET: "set",
    LeakAction.REMOVED: "removed",
    LeakAction.PUTENV: "set with os.putenv",
    LeakAction.UNSETENV: "removed with os.unsetenv",
}
_REMEDIES = {
    OwnerRole.IMPORT: "import it in a fixture that restores it, or in conftest.py",
    OwnerRole.DOCTEST: "restore it in an autouse fixture",
}


@dataclass(eq=False)
class LeakingLine:
    """One line of test code with its leaks from all parameters, workers and runs."""

    owner: OwnerLine
    leaks: dict[str, list[LocatedLeak]]
    """The leaks of each resource, by the resource's key."""

    def create_finding(self, text: LineIndex, line_number: int, keys: Iterable[str]) -> Finding:
        """Return the ENV401 finding for the resources in `keys`, at `line_number` of `text`.

        `line_number` differs from `owner.line` if other fixes have moved the line.
        """
        leaks = [self.leaks[key][0] for key in keys]
        records, (path, line, function, role) = [leak.record for leak in leaks], self.owner
        code = text.get_line(line_number).rstrip()
        column = len(code) - len(code.lstrip()) + 1
        remedy = _REMEDIES.get(
            role, "save the value before this line, and restore it in a teardown"
        )
        # Omit the innermost frame, which the message names, unless it is a call into a library.
        frames = leaks[0].run.resolve_stack(records[0])[0 if records[0].library else 1 :][::-1]
        owner_location = Location(path, line)
        callee_frames = (
            frames[frames.index(owner_location) + 1 :] if owner_location in frames else []
        )
        changes = _describe_changes(records) + _describe_writer(records[0])
        return Finding(
            *(path, line_number, column, line_number, len(code) + 1),
            RuleCode.LEAKED_AT_RUN_TIME,
            escape_unprintable(f"{changes}, and never restored; {remedy}"),
            variable=min(filter(None, (record.variable for record in records)), default=None),
            scope=function,
            resources=tuple(
                LeakedResource(record.state.value, record.variable) for record in records
            ),
            calls=tuple(callee_frames),
        )


def group_leaks_by_line(leaks: Iterable[LocatedLeak]) -> list[LeakingLine]:
    """Group `leaks` by their owner's path and line, sorted; omit leaks with no owner line."""
    lines: dict[tuple[str, int], LeakingLine] = {}
    for leak in leaks:
        if owner := leak.owner:
            line = lines.setdefault(owner[:2], LeakingLine(owner, defaultdict(list)))
            line.leaks[leak.record.key].append(leak)
    return [lines[location] for location in sorted(lines)]


def _describe_changes(records: list[LeakRecord]) -> str:
    """Return a phrase such as "MODE set and the working directory is changed" for `records`."""
    variables = [record for record in records if record.state is RecordedResourceKind.VARIABLE]
    verbs = {_ACTION_VERBS.get(record.action, "changed") for record in variables}
    names = sorted({record.key for record in variables})
    parts = (
        [f"{format_names_with_verb(names)} {verbs.pop() if len(verbs) == 1 else 'changed'}"]
        if names
        else []
    )
    states = {record.state for record in records}
    if RecordedResourceKind.DIRECTORY in states:
        parts.append("the working directory is changed")
    if RecordedResourceKind.ENVIRON in states:
        parts.append("os.environ is replaced")
    return " and ".join(parts)


def _describe_writer(record: LeakRecord) -> str:
    """Return a phrase such as " by configure at app.py:3" for the code that wrote `record`."""
    location = f"{record.path}:{record.line}" if record.path else None
    if record.library:
        name = record.writer or record.library
        return f" by {name}, called at {location}" if len(record.stack) > 1 else f" by {name}"
    if record.writer and location:
        return f" by {record.writer} at {location}"
    return f" at {location}" if location else " by code that the plugin could not trace"
