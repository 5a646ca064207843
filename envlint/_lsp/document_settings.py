"""The settings of open documents. While a settings file is invalid, the last valid ones apply."""

import os
import re
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from envlint._base.baseline import Baseline, BaselineError
from envlint._base.disk import read_bytes
from envlint._base.errors import SettingsError
from envlint._base.source import split_lines
from envlint._facade import Checker
from envlint._settings.exclusions import is_excluded
from envlint._settings.gitignore import extend_ignore_files, is_ignored, load_ancestor_ignore_files
from envlint._settings.load import SettingsLoader
from envlint._settings.model import Settings


class SettingsProblem(NamedTuple):
    """An error in the settings file or baseline at `path`."""

    path: str
    line: int
    line_text: str
    message: str


class DocumentSettings(NamedTuple):
    settings: Settings | None
    """None if the document is not checked: it is excluded, or never had valid settings."""
    baseline: Baseline | None = None
    problem: SettingsProblem | None = None


class DocumentSettingsCache:
    def __init__(self) -> None:
        self._loader = SettingsLoader()
        self._baselines: dict[str, Baseline] = {}
        self._last_valid: dict[str, tuple[Settings, Baseline | None]] = {}
        """By directory. This outlives `clear`."""

    def clear(self) -> None:
        self._loader, self._baselines = SettingsLoader(), {}

    def load_for_document(self, path: str, workspace_directory: str | None) -> DocumentSettings:
        directory, problem = os.path.dirname(path), None
        was_truncated = self._is_truncated(directory)
        try:
            settings, baseline = self._load_for_directory(directory)
            if not (was_truncated or self._is_truncated(directory)):
                self._last_valid[directory] = settings, baseline
        except SettingsError as error:
            problem = _locate_error(error, path)
            fallback = self._find_last_valid(directory, error)
            if fallback is None:
                is_skipped = _is_skipped(path, workspace_directory)
                return DocumentSettings(None, problem=None if is_skipped else problem)
            settings, baseline = fallback
        if is_excluded(path, settings, workspace_directory):
            return DocumentSettings(None)
        return DocumentSettings(settings, baseline, problem)

    def _is_truncated(self, directory: str) -> bool:
        """Return whether the file of the last valid settings is empty, as it is during a save."""
        if directory not in self._last_valid:
            return False
        path = _get_pyproject_path(self._last_valid[directory][0])
        try:
            return os.path.getsize(path) == 0
        except OSError:
            return False

    def _load_for_directory(self, directory: str) -> tuple[Settings, Baseline | None]:
        settings = self._loader.load_for_directory(directory)
        if settings.baseline is None:
            return settings, None
        if settings.baseline not in self._baselines:
            try:
                self._baselines[settings.baseline] = Baseline(settings.baseline)
            except BaselineError as error:
                error.path = settings.baseline
                if not os.path.isfile(settings.baseline):
                    error.path, error.key = _get_pyproject_path(settings), "baseline"
                raise
        return settings, self._baselines[settings.baseline]

    def _find_last_valid(
        self, directory: str, error: SettingsError
    ) -> tuple[Settings, Baseline | None] | None:
        """Return the last valid settings of `directory`, or of a directory that shares `error`."""
        if directory in self._last_valid:
            return self._last_valid[directory]
        for other_directory, (settings, baseline) in self._last_valid.items():
            if Path(directory).is_relative_to(settings.root):
                try:
                    self._load_for_directory(other_directory)
                except SettingsError as other_error:
                    if other_error.path == error.path:
                        return settings, baseline
        return None


def _get_pyproject_path(settings: Settings) -> str:
    return os.path.join(settings.config_directory or settings.root, "pyproject.toml")


def _locate_error(error: SettingsError, document_path: str) -> SettingsProblem:
    """Return `error` with its line. An error that has no file is shown in `document_path`."""
    path = error.path or document_path
    try:
        lines = split_lines(read_bytes(path).decode("utf-8-sig", "replace")) or [""]
    except OSError:  # The message of `error` states this.
        lines = [""]
    line = min(error.line or _find_key_line(lines, error.key), len(lines))
    message = str(error).removeprefix(f"{path}: ")
    return SettingsProblem(path, line, lines[line - 1].rstrip("\r\n"), message)


def _find_key_line(lines: list[str], key: str | None) -> int:
    """Return the number of the line that assigns `key`, preferably in envlint's table; else 1."""
    table_index = next((index for index, text in enumerate(lines) if "[tool.envlint" in text), 0)
    if key:
        assignment = re.compile(rf"""(?:^|[\s."']){re.escape(key)}["']?\s*[=\]]""")
        for index in chain(range(table_index, len(lines)), range(table_index)):
            if assignment.search(lines[index]):
                return index + 1
    return 1


def _is_skipped(path: str, workspace_directory: str | None) -> bool:
    """Return whether `envlint`, run in an enclosing root, would not check `path`.

    The roots are `workspace_directory` and each project of the repository that contains `path`. The
    server shows no settings error for such a file.
    """
    for root in _list_candidate_roots(path, workspace_directory):
        try:
            settings = SettingsLoader().load_for_directory(root)
        except SettingsError:
            settings = Settings(root, enabled=frozenset())
        else:
            if not Checker(settings).is_test_code(path):
                return True  # Invalid settings matter only for test code.
        if is_excluded(path, settings, root) or _is_git_ignored(path, root):
            return True
    return False


def _list_candidate_roots(path: str, workspace_directory: str | None) -> list[str]:
    roots = [workspace_directory] if workspace_directory else []
    for directory in Path(path).parents:
        is_repository = os.path.exists(directory / ".git")
        if is_repository or os.path.exists(directory / "pyproject.toml"):
            roots.append(str(directory))
        if is_repository:
            break
    return roots


def _is_git_ignored(path: str, root: str) -> bool:
    ignores, directory = load_ancestor_ignore_files(root, root), root
    for name in Path(path).relative_to(root).parts:
        ignores = extend_ignore_files(
            directory,
            ignores,
            is_repository=os.path.exists(os.path.join(directory, ".git")),
            has_gitignore=os.path.isfile(os.path.join(directory, ".gitignore")),
        )
        child_path = os.path.join(directory, name)
        if is_ignored(ignores, child_path, name, is_directory=child_path != path):
            return True
        directory = child_path
    return False
