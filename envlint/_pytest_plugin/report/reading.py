"""Read and validate a JSON report of any supported version. This module does not import pytest."""

import hashlib
import json
import os
import re
from pathlib import Path

from envlint._pytest_plugin.report.records import RunReport
from envlint._pytest_plugin.report.serializing import SchemaError, deserialize_value

REPORT_VERSION = 2
_REQUIRED_VERSION_2_KEYS = ("mode", "complete", "rootdir", "uses", "digests")
_NOQA = re.compile(rb"(?i)(?<![ \t])[ \t]*# ?noqa[^\r\n]*")
_RERUN_HINT = "run pytest with --envlint-json again"


class ReportError(Exception):
    """The report cannot be used. The message names the file and the cause."""


def read_report(path: str | os.PathLike[str]) -> RunReport:
    try:
        document = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise ReportError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ReportError(f"{path} is damaged (not JSON: {error}); {_RERUN_HINT}") from None
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise ReportError(f"{path} is not a report written by `pytest --envlint-json`")
    if version > REPORT_VERSION:
        raise ReportError(
            f"{path} has version {version}, which is newer than this envlint reads "
            f"({REPORT_VERSION}); upgrade envlint"
        )
    try:
        report: RunReport = deserialize_value(RunReport, document)
        for key in _REQUIRED_VERSION_2_KEYS:
            if version >= 2 and document.get(key) is None:
                raise SchemaError(f"{key} is missing")
    except SchemaError as error:
        raise ReportError(f"{path} is damaged ({error}); {_RERUN_HINT}") from None
    return report


def compute_source_digest(data: bytes) -> str:
    """Return the SHA-256 of the source file `data`, ignoring CRLF line endings and noqa comments.

    Neither changes a line number, so neither should make a report stale.
    """
    return hashlib.sha256(_NOQA.sub(b"", data.replace(b"\r\n", b"\n"))).hexdigest()


def resolve_verified_path(report: RunReport, path: str, project_root: str) -> Path:
    """Return the absolute path of `path`, a source file that `report` refers to.

    Raise `ReportError` if the file is outside `project_root`, is unreadable, or has changed since
    the run. A version 1 report has no digests, so changes are not detected for it.
    """
    root = Path(os.path.realpath(project_root))
    try:
        file = Path(os.path.realpath(root / report.rootdir / path))
        if not file.is_relative_to(root):
            raise ReportError(f"the report names {path}, which is outside the project {root}")
        data = file.read_bytes()
    except OSError, ValueError:
        raise ReportError(
            f"the report names {path}, which cannot be read in {root}; is it from another checkout?"
        ) from None
    if report.version >= 2 and report.digests.get(path) != compute_source_digest(data):
        raise ReportError(f"{path} has changed since the report's run began; {_RERUN_HINT}")
    return file
