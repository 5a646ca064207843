"""Read ruff's configuration from the files that ruff would select."""

import os

from envlint._settings.config_files import ConfigFiles, TomlTable, get_table, resolve_extend_path
from envlint._settings.model import RuffExcludes
from envlint._settings.patterns import find_pattern_error, rebase_pattern
from envlint._settings.project_root import RUFF_FILES, MarkedDirectory


def load_ruff_tables(
    marked_directories: tuple[MarkedDirectory, ...], files: ConfigFiles
) -> dict[str, TomlTable]:
    """Return the nearest ruff configuration, then each one that it extends, by path."""
    candidates = (
        path
        for marked_directory in marked_directories
        for path in marked_directory.get_marker_paths(RUFF_FILES)
    )
    path = next((path for path in candidates if _read_ruff_table(path, files) is not None), None)
    tables: dict[str, TomlTable] = {}
    while path is not None and path not in tables:
        table = tables[path] = _read_ruff_table(path, files) or {}
        extended = table.get("extend")
        if not isinstance(extended, str) or "\0" in extended:
            break
        path = resolve_extend_path(path, extended)
    return tables


def _read_ruff_table(path: str, files: ConfigFiles) -> TomlTable | None:
    if os.path.basename(path) != "pyproject.toml":
        return files.read_toml_if_valid(path)
    tools = (
        get_table(files.read_toml_if_valid(path), "tool") if "ruff" in files.read_text(path) else {}
    )
    return get_table(tools, "ruff") if "ruff" in tools else None


def build_ruff_excludes(tables: dict[str, TomlTable]) -> RuffExcludes:
    """Combine the nearest `exclude` in `tables` with every `extend-exclude`."""
    if not tables:
        return RuffExcludes()
    directory = os.path.dirname(next(iter(tables)))
    nearest = [(path, table["exclude"]) for path, table in tables.items() if "exclude" in table][:1]
    added = [(path, table.get("extend-exclude")) for path, table in tables.items()]
    valid_patterns = (
        rebase_pattern(pattern, os.path.dirname(path), directory)
        for path, patterns in nearest + added
        if isinstance(patterns, list)
        for pattern in patterns
        if isinstance(pattern, str) and not find_pattern_error(pattern)
    )
    return RuffExcludes(directory, tuple(valid_patterns))
