"""The public Python API, documented in docs/api.md."""

import os
import threading

from envlint._base.findings import (
    Edit,
    Finding,
    Fix,
    FixResult,
    LeakedResource,
    Location,
    SpanningFix,
)
from envlint._facade import Checker
from envlint._settings.load import SettingsError, SettingsLoader

__all__ = [
    "Edit",
    "Finding",
    "Fix",
    "FixResult",
    "LeakedResource",
    "Location",
    "SettingsError",
    "SpanningFix",
    "check_source",
    "fix_source",
]

_BOM = "\ufeff"
_CHECK_LOCK = threading.Lock()
"""Serializes calls, because all checks share the mutable cache of parsed modules."""


def check_source(source: str, path: str | os.PathLike[str] | None = None) -> list[Finding]:
    """Return the findings in `source` as the content of `path`, each with its fix if it has one.

    `path` need not exist. It determines the settings, the `conftest.py` files and whether `source`
    is test code. Without `path`, `source` is a test module in the working directory.
    """
    checker, path, text = _prepare_checker(source, path)
    with _CHECK_LOCK:
        findings = checker.check(path, text, fixes=True).findings
    return _shift_fix_offsets(findings, len(source) - len(text))


def fix_source(
    source: str, path: str | os.PathLike[str] | None = None, *, unsafe: bool = False
) -> FixResult:
    """Apply the safe fixes to `source`, or all fixes if `unsafe` is true. No file is written.

    `path` has the same meaning as in `check_source`.
    """
    checker, path, text = _prepare_checker(source, path)
    with _CHECK_LOCK:
        fixed = checker.fix(path, text, unsafe=unsafe)
    bom = source[: len(source) - len(text)]
    remaining = _shift_fix_offsets(fixed.final_check.findings, len(bom))
    if fixed.text is None:
        return FixResult(source, 0, remaining)
    return FixResult(
        bom + fixed.text, max(len(fixed.initial_findings) - len(remaining), 0), remaining
    )


def _prepare_checker(source: str, path: str | os.PathLike[str] | None) -> tuple[Checker, str, str]:
    """Return a checker, the absolute path, and `source` without its byte order mark."""
    if not isinstance(source, str):
        raise TypeError(f"source must be str, not {type(source).__name__}")
    if path is None:
        path, settings = SettingsLoader().load_for_unnamed_source()
    else:
        path = os.path.abspath(path)
        settings = SettingsLoader().load_for_file(path)
    checker = Checker(settings)
    text = source.removeprefix(_BOM)
    checker.overlay_source(path, text)
    return checker, path, text


def _shift_fix_offsets(findings: list[Finding], offset: int) -> list[Finding]:
    """Add `offset` to the edits of each finding's fix, to account for a byte order mark."""

    def shift_fix(fix: Fix) -> Fix:
        edits = (Edit(start + offset, end + offset, text) for start, end, text in fix.edits)
        return fix._replace(edits=tuple(edits))

    return [
        finding._replace(fix=shift_fix(finding.fix)) if finding.fix and offset else finding
        for finding in findings
    ]
