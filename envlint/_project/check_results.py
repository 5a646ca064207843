"""What the check or the fix of one file returns."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from envlint._base.findings import Finding, InconclusiveWrite
from envlint._project.files import DependencyKey


class CheckResult(NamedTuple):
    """The result of checking one text of a file."""

    findings: list[Finding]
    """Sorted by position."""
    dependency_keys: Collection[DependencyKey] = ()
    """The queries that the check made about other files."""
    is_partial: bool = False
    """Whether findings may be missing, even if no ENV901 is reported."""
    inconclusive_writes: Sequence[InconclusiveWrite] = ()
    """The writes that are omitted because unresolved code may restore them."""
    has_transient_error: bool = False
    """Whether an error occurred that may not recur, so that the result must not be cached."""


class FileFixResult(NamedTuple):
    """The result of fixing one file until no applicable fix remains."""

    final_check: CheckResult
    """The result for `text`, or for the original text if no fix was applied."""
    text: str | None = None
    """The fixed text; None if no fix was applied."""
    initial_findings: Sequence[Finding] = ()
    """The findings of the original text, without planned fixes."""
    planning_keys: Collection[DependencyKey] = ()
    """The queries about other files that planning the applied fixes made."""
    traced_paths: Collection[str] = ()
    """The files that were read to compute the findings, or that an unsafe reason refers to."""
