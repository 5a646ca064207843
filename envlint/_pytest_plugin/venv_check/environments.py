"""Check that exactly one virtual environment is in use, and that it is the project's."""

import os
import site
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest

from envlint._pytest_plugin.venv_check.mismatch import VenvMismatch, is_environment


def get_running_environment() -> Path | None:
    """Return the interpreter's virtual or conda environment, or None if it has none."""
    prefix = Path(sys.prefix)
    return prefix if sys.prefix != sys.base_prefix or is_environment(prefix) else None


def get_site_directories() -> list[Path]:
    directories = site.getsitepackages()
    if site.ENABLE_USER_SITE:
        directories.append(site.getusersitepackages())
    return [Path(directory).resolve() for directory in directories]


def _describe_running_environment() -> str:
    active_prefix = get_running_environment()
    return (
        f"{active_prefix}, by {sys.executable}"
        if active_prefix
        else f"no environment: {sys.executable}"
    )


def _get_interpreter_path(environment: Path) -> Path:
    return environment / ("Scripts" if os.name == "nt" else "bin") / "python"


def check_environment_consistency(root: Path) -> Iterator[VenvMismatch]:
    """Yield a mismatch if VIRTUAL_ENV or the imported pytest is not the interpreter's."""
    prefix = Path(sys.prefix).resolve()
    virtual_env = os.environ.get("VIRTUAL_ENV")
    if virtual_env and Path(virtual_env).resolve() != prefix:
        yield VenvMismatch(
            "VIRTUAL_ENV and sys.executable belong to different environments",
            f"{virtual_env}, which VIRTUAL_ENV names",
            _describe_running_environment(),
            "run `deactivate`, activate the project's environment and use `python -m pytest`",
        )
    # Resolve the directory, not the file: an installer may symlink files to its cache.
    pytest_directory = Path(pytest.__file__).parent.parent.resolve()
    pytest_environment = next(filter(is_environment, pytest_directory.parents), None)
    if pytest_directory in get_site_directories() or pytest_environment == prefix:
        return
    if pytest_environment or (
        get_running_environment() and not pytest_directory.is_relative_to(root)
    ):
        yield VenvMismatch(
            "pytest is imported from outside the running environment",
            f"pytest in {sys.prefix}",
            f"pytest in {pytest_directory}",
            f"remove that directory from PYTHONPATH, and install pytest in {sys.prefix}",
        )


def check_project_environment(root: Path, configured_path: str | None) -> Iterator[VenvMismatch]:
    """Yield a mismatch if the running environment does not belong to the project at `root`.

    `configured_path` is the `venv` setting. Without it, any environment inside `root` is accepted,
    and any at all if `root` has no `.venv` or `venv`.
    """
    active_prefix, prefix = get_running_environment(), Path(sys.prefix).resolve()
    if configured_path is not None:
        expected_path = Path(configured_path)
        # Accept a container that has no virtual environment at all.
        if prefix == expected_path.resolve() or not (active_prefix or expected_path.exists()):
            return
        expected = f"{expected_path}, which the `venv` setting names"
    else:
        project_environments = [
            root / name for name in (".venv", "venv") if is_environment(root / name)
        ]
        is_inside_root = prefix.is_relative_to(root) or Path(sys.prefix).is_relative_to(root)
        if (
            not project_environments
            or is_inside_root
            or prefix in [directory.resolve() for directory in project_environments]
        ):
            return
        expected_path = project_environments[0]
        expected = f"{expected_path}, or another environment inside {root}"
    remedy = f"activate {expected_path}, or run `{_get_interpreter_path(expected_path)} -m pytest`"
    if not expected_path.exists():
        remedy = f"create it with `python -m venv {expected_path}`, or correct the setting"
    yield VenvMismatch(
        "this is not the project's environment", expected, _describe_running_environment(), remedy
    )
