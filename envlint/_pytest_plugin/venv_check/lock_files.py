"""Check the installed package versions against the project's lock files."""

from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import pytest
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from envlint._pytest_plugin.venv_check.mismatch import VenvMismatch, read_toml

# (file name, key of its package array, command that installs it)
_LOCK_FORMATS = (
    ("uv.lock", "package", "`uv sync`"),
    ("pylock.toml", "packages", "`uv pip sync pylock.toml`, or your installer's equivalent"),
    ("poetry.lock", "package", "`poetry install`"),
)
_MAX_SHOWN_PACKAGES = 10


def find_lock_files(root: Path) -> list[str]:
    return [name for name, _, _ in _LOCK_FORMATS if (root / name).is_file()]


def check_locked_versions(root: Path) -> Iterator[VenvMismatch]:
    for name, array, command in _LOCK_FORMATS:
        if not (root / name).is_file():
            continue
        installed = _read_installed_versions()
        mismatches = [
            (package, versions, installed[package])
            for package, versions in sorted(_read_locked_versions(root / name, array).items())
            if package in installed
            and not any(
                _matches_locked_version(installed[package], version) for version in versions
            )
        ]
        if mismatches:
            shown = mismatches[:_MAX_SHOWN_PACKAGES]
            more = (
                f" and {len(mismatches) - len(shown)} more" if len(mismatches) > len(shown) else ""
            )
            yield VenvMismatch(
                f"installed versions differ from {name}",
                ", ".join(
                    f"{package} {' or '.join(map(str, locked))}" for package, locked, _ in shown
                ),
                ", ".join(f"{package} {version}" for package, _, version in shown) + more,
                command,
            )


def _read_installed_versions() -> dict[str, str]:
    """Map each distribution's name to its version. The first on `sys.path` takes precedence."""
    versions: dict[str, str] = {}
    for distribution in metadata.distributions():
        try:
            fields = distribution.metadata
        except OSError, ValueError:  # what an interrupted install left behind
            continue
        if fields and "Name" in fields and "Version" in fields:
            versions.setdefault(canonicalize_name(fields["Name"]), fields["Version"])
    return versions


def _read_locked_versions(path: Path, array: str) -> dict[str, list[str | None]]:
    """Map each package in the TOML `array` of lock file `path` to its locked versions."""
    packages = read_toml(path).get(array, [])
    if not isinstance(packages, list) or not all(
        isinstance(package, dict) and isinstance(package.get("name"), str) for package in packages
    ):
        raise pytest.UsageError(f"envlint: cannot read {path}: `{array}` must list named packages")
    versions: dict[str, list[str | None]] = {}
    for package in packages:
        version = str(package["version"]) if "version" in package else None
        versions.setdefault(canonicalize_name(package["name"]), []).append(version)
    return versions


def _matches_locked_version(installed: str, locked: str | None) -> bool:
    """Return whether version `installed` satisfies `locked`.

    None matches any version, and `2.0` matches `2.0+cpu`, as the specifier `==2.0` does.
    """
    if locked is None or installed == locked:
        return True
    try:
        return Version(locked) in (Version(installed), Version(Version(installed).public))
    except InvalidVersion:
        return False
