"""Load the settings of a directory. They depend on its path, not on how a scan reached it."""

import os
from collections.abc import Iterable, Sequence

from envlint._base.errors import SettingsError, attribute_errors_to
from envlint._settings.config_files import ConfigFiles, get_table, resolve_extend_path
from envlint._settings.model import Settings
from envlint._settings.options import SettingsLayer, merge_layers, validate_layer
from envlint._settings.project_root import (
    BASELINE_FILE,
    MarkedDirectory,
    RootMarkerIndex,
    find_marked_root,
    has_shared_conftest,
    infer_root,
)
from envlint._settings.pytest_config import PytestConfig, find_pytest_config, load_pytest_options
from envlint._settings.ruff_config import build_ruff_excludes, load_ruff_tables
from envlint._settings.style import load_code_style

__all__ = ["SettingsError", "SettingsLoader", "are_shortcuts_enabled", "load_settings"]


def load_settings(directory: str, *, config: str | None = None, isolated: bool = False) -> Settings:
    """Return the settings for `directory`, which need not exist. Raises `SettingsError`."""
    return SettingsLoader(config=config, isolated=isolated).load_for_directory(
        os.path.abspath(directory)
    )


def are_shortcuts_enabled() -> bool:
    """Return False if `ENVLINT_NO_SHORTCUTS` disables the prefilter and other optimizations."""
    return os.environ.get("ENVLINT_NO_SHORTCUTS", "") in ("", "0")


class SettingsLoader:
    """Loads and caches settings. Directories with the same root markers share one object."""

    def __init__(
        self,
        *,
        config: str | None = None,
        isolated: bool = False,
        overrides: Sequence[SettingsLayer] = (),
    ) -> None:
        self._files = ConfigFiles()
        self._marker_index = RootMarkerIndex()
        self._isolated = isolated
        self._overrides = overrides
        # As in ruff, paths in a `--config` file are relative to the working directory.
        self._explicit_layers = [] if config is None else self._load_layers(config, os.getcwd())
        self._projects: dict[
            tuple[MarkedDirectory, ...], tuple[PytestConfig | None, str | None]
        ] = {}
        self._settings: dict[tuple[tuple[MarkedDirectory, ...], str], Settings] = {}
        self._by_directory: dict[str, Settings] = {}

    def load_for_file(self, path: str) -> Settings:
        return self.load_for_directory(os.path.dirname(path))

    def load_for_unnamed_source(self) -> tuple[str, Settings]:
        """Return a placeholder path and settings under which unnamed source is a test module."""
        name = "test_<stdin>.py"
        path = os.path.abspath(name)
        settings = self.load_for_file(path)
        return path, settings._replace(extend_test_files=(*settings.extend_test_files, name))

    def load_for_directory(self, directory: str, names: Iterable[str] | None = None) -> Settings:
        """Return the settings for the absolute path `directory`.

        `names` optionally lists the directory's entries, which saves `stat` calls.
        """
        if directory not in self._by_directory:
            marked_directories = self._marker_index.find_marked_directories(directory, names)
            if marked_directories not in self._projects:
                config = self._find_pytest_config(marked_directories)
                pytest_directory = os.path.dirname(config.path) if config else None
                self._projects[marked_directories] = (
                    config,
                    find_marked_root(marked_directories, pytest_directory),
                )
            config, project_directory = self._projects[marked_directories]
            key = marked_directories, project_directory or infer_root(directory)
            if key not in self._settings:
                self._settings[key] = self._build_settings(*key, config)
            self._by_directory[directory] = self._settings[key]
        return self._by_directory[directory]

    def _find_pytest_config(
        self, marked_directories: tuple[MarkedDirectory, ...]
    ) -> PytestConfig | None:
        try:
            return find_pytest_config(marked_directories, self._files)
        except SettingsError:
            if self._isolated:
                return None
            raise

    def _build_settings(
        self,
        marked_directories: tuple[MarkedDirectory, ...],
        project_directory: str,
        config: PytestConfig | None,
    ) -> Settings:
        root = project_directory
        pytest = load_pytest_options(config, project_directory, marked_directories, self._files)
        if config and has_shared_conftest(project_directory, os.path.dirname(config.path)):
            root = os.path.dirname(config.path)
            import_paths = (
                *pytest.pythonpath,
                project_directory,
                os.path.join(project_directory, "src"),
            )
            pytest = pytest._replace(pythonpath=import_paths)
        layers = self._explicit_layers or (
            []
            if self._isolated
            else self._load_nearest_layers(marked_directories, project_directory)
        )
        settings = merge_layers(
            root, layers[-1].directory if layers else root, [*layers, *self._overrides]
        )
        if settings.baseline is None:
            baseline_paths = (
                path
                for marked_directory in marked_directories
                for path in marked_directory.get_marker_paths([BASELINE_FILE])
            )
            settings = settings._replace(baseline=next(baseline_paths, None))
        ruff = load_ruff_tables(marked_directories, self._files)
        style = load_code_style(list(ruff.values()), project_directory, self._files)
        return settings._replace(
            pytest=pytest, style=style, ruff_excludes=build_ruff_excludes(ruff)
        )

    def _load_nearest_layers(
        self, marked_directories: tuple[MarkedDirectory, ...], project_directory: str
    ) -> list[SettingsLayer]:
        """Return the layers of the nearest `pyproject.toml` with `[tool.envlint]`, or []."""
        for marked_directory in marked_directories:
            for path in marked_directory.get_marker_paths(["pyproject.toml"]):
                if (
                    marked_directory.directory != project_directory
                    and "envlint" not in self._files.read_text(path)
                ):
                    continue
                if "envlint" in get_table(self._files.read_toml(path), "tool"):
                    return self._load_layers(path, marked_directory.directory)
        return []

    def _load_layers(self, path: str, directory: str) -> list[SettingsLayer]:
        """Return the layers of `path` and of the files that it extends, lowest precedence first.

        Relative paths in the file at `path` are resolved against `directory`.
        """
        layers = [self._load_layer(path, directory)]
        seen = {os.path.realpath(path)}
        while extend := layers[0].values.get("extend"):
            base_path = resolve_extend_path(path, extend)
            with attribute_errors_to(path, "extend"):
                if not os.path.isfile(base_path):
                    raise SettingsError(f"{path}: extend: there is no file {extend!r}")
                if os.path.realpath(base_path) in seen:
                    raise SettingsError(f"{path}: extend: {extend!r} creates a cycle")
            seen.add(os.path.realpath(base_path))
            layers.insert(0, self._load_layer(base_path, os.path.dirname(base_path)))
            path = base_path
        return layers

    def _load_layer(self, path: str, directory: str) -> SettingsLayer:
        document = self._files.read_toml(path)
        if "tool" in document or os.path.basename(path) == "pyproject.toml":
            return validate_layer(get_table(document, "tool").get("envlint", {}), path, directory)
        return validate_layer(document, path, directory)
