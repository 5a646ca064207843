"""The result types of a check. They are named tuples, because `dataclasses` is slow to import."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from envlint._base.rules import RuleCode

type Precondition = Literal["preset", "failure"]
type RestoreKind = Literal["faulty restore", "enclosing patch", "incomplete guard"]
type UnsafeKind = Literal["protective-leak", "dependent-test", "limit", "other"]


class Edit(NamedTuple):
    """Replace `source[start:end]` with `text`. Offsets count characters."""

    start: int
    end: int
    text: str


def merge_adjacent_edits(edits: Iterable[Edit]) -> tuple[Edit, ...]:
    """Sort `edits` and merge those that touch, because editors apply those in different orders."""
    merged: list[Edit] = []
    for edit in sorted(edits, key=lambda edit: (edit.start, edit.end)):
        if merged and merged[-1].end == edit.start:
            merged[-1] = Edit(merged[-1].start, edit.end, merged[-1].text + edit.text)
        else:
            merged.append(Edit(*edit))
    return tuple(merged)


class Fix(NamedTuple):
    """The edits for one test, fixture or setup method. Apply all of them or none."""

    title: str
    edits: tuple[Edit, ...]
    safe: bool


class SpanningFix(NamedTuple):
    """A fix that edits other files, such as a helper's callers. Only the command applies it."""

    paths: tuple[str, ...]
    safe: bool


class Location(NamedTuple):
    path: str
    line: int


class LeakedResource(NamedTuple):
    """A variable, the working directory, or the object that `os.environ` is bound to."""

    kind: Literal["variable", "directory", "environ"]
    variable: str | None = None
    """The variable's name; None for the other kinds, and for a computed name."""


class Finding(NamedTuple):
    """One write that is not restored. Lines and columns start at 1; columns count characters."""

    path: str
    line: int
    column: int
    end_line: int
    end_column: int
    """The column after the end of the statement or call that writes."""
    code: RuleCode
    message: str
    variable: str | None = None
    """The environment variable's name, if it is a constant in the source."""
    scope: str = ""
    """The enclosing definition, such as `TestApi.test_key`; empty at the top level."""
    restore: Location | None = None
    """The faulty restore, for ENV201, ENV202 and ENV204."""
    fix: Fix | None = None
    no_fix: str | None = None
    """Why there is no safe fix, and how to fix the leak manually."""
    calls: tuple[Location, ...] = ()
    """The calls that lead to the write, starting with the one in the test or fixture."""
    skipped_by: Location | None = None
    """For ENV201, a line that can raise or return before the restore."""
    needs: Precondition | None = None
    """The leak's precondition; None if it occurs in a passing run from a clean shell."""
    spanning_fix: SpanningFix | None = None
    unsafe_kind: UnsafeKind | None = None
    """The category of `no_fix`, if a rewrite exists but is unsafe."""
    resources: tuple[LeakedResource, ...] = ()
    """Everything that the line leaks; empty for ENV901 and ENV902."""
    restore_kind: RestoreKind = "faulty restore"
    """What is at `restore`. An incomplete guard is a `delenv` that saves only set variables."""
    unsafe_location: Location | None = None
    """The dependent test or other line that makes the fix unsafe, if `no_fix` names one."""

    @property
    def why(self) -> list[tuple[Location, str]]:
        """`calls`, `skipped_by` and `restore` as (location, label) pairs, in execution order."""
        steps = [(call, "this call leads to the change") for call in self.calls]
        if self.skipped_by:
            steps.append((self.skipped_by, "a failure or an exit here skips the restore"))
        if self.restore:
            steps.append((self.restore, f"the {self.restore_kind}"))
        return steps


class InconclusiveWrite(NamedTuple):
    """A write that is not reported, because code that envlint cannot resolve may restore it."""

    path: str
    line: int
    scope: str
    """The qualified name of the enclosing definition."""
    reason: str
    """One sentence that names the resource and the unresolved code."""


class FixResult(NamedTuple):
    """The result of `fix_source`."""

    source: str
    fixed: int
    """How many findings the fixes removed."""
    remaining: list[Finding]
    """The findings in the fixed source."""


def apply_edits(source: str, edits: Iterable[Edit]) -> str:
    """Return `source` with `edits` applied. Raise `ValueError` if they overlap.

    Insertions at the same offset keep their order.
    """
    pieces = []
    offset = 0
    for edit in sorted(edits, key=lambda edit: (edit.start, edit.end)):
        if edit.start < offset:
            raise ValueError(f"edits overlap at offset {edit.start}")
        pieces += [source[offset : edit.start], edit.text]
        offset = edit.end
    return "".join([*pieces, source[offset:]])
