"""Read which major version of a distribution the project's lock files and requirements select."""

import os
import re

from envlint._project.project import Project

_LOCK_FILES = ("uv.lock", "poetry.lock", "pdm.lock", "pylock.toml", "Pipfile.lock")
_REQUIREMENT_FILES = (
    "requirements.txt",
    "requirements-dev.txt",
    "requirements/base.txt",
    "pyproject.toml",
    "setup.cfg",
    "setup.py",
    "Pipfile",
)
_UPPER_BOUND = re.compile(r"(===?|~=?|\^|<=?|\A\s*=\s*[\"'])\s*(\d+)((?:\.\d+)*)")
"""Matches `==9.5`, `~=9.5`, `<15`, and Poetry's `^9.5` and `= "9.5"`."""


def allows_version(project: Project, distribution: str, major_version: int) -> bool:
    """Return whether the project declares `distribution`, and may get `major_version` or later.

    A lock file decides. Without one, an installer takes the latest release that is allowed.
    """
    name = re.escape(distribution)
    locked = re.compile(rf'"{name}"(?:\nversion = "|: \{{[^{{}}]*"version": "==)(\d+)')
    required = re.compile(rf"""(?im)(?:^\s*|["']){name}(?![\w.-])(?:\[[^]]*\])?([^\n;#]*)""")
    for file_name in _LOCK_FILES:
        if match := locked.search(_read_text(project, file_name)):
            return int(match[1]) >= major_version
    constraints = [
        re.split(r"""["']\s*[],]""", match[1])[0]
        for file_name in _REQUIREMENT_FILES
        for match in required.finditer(_read_text(project, file_name))
    ]
    return bool(constraints) and not any(
        _excludes_version(bound, major_version)
        for constraint in constraints
        for bound in _UPPER_BOUND.finditer(constraint)
    )


def _excludes_version(bound: re.Match[str], major_version: int) -> bool:
    """Return whether `bound`, a match of `_UPPER_BOUND`, is below `major_version`."""
    operator, major, rest = bound.groups()
    is_exclusive = operator == "<" and not rest.strip(".0")
    return int(major) - is_exclusive < major_version


def _read_text(project: Project, file_name: str) -> str:
    data = project.files.read(os.path.join(project.settings.root, *file_name.split("/")))
    return (data or b"").decode("utf-8", "replace").replace("\r\n", "\n")
