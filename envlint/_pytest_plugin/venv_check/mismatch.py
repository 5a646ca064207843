"""The result type and the helpers that the virtual environment checks share."""

import tomllib
from pathlib import Path
from typing import Any, NamedTuple

import pytest


class VenvMismatch(NamedTuple):
    problem: str
    expected: str
    actual: str
    remedy: str

    def format_lines(self) -> list[str]:
        return [
            f"envlint: {self.problem}",
            f"  expected: {self.expected}",
            f"  found:    {self.actual}",
            f"  to fix:   {self.remedy}",
        ]


def is_environment(directory: Path) -> bool:
    return (directory / "pyvenv.cfg").is_file() or (directory / "conda-meta").is_dir()


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise pytest.UsageError(f"envlint: cannot read {path}: {error}") from None
