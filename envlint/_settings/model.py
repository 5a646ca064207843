"""The resolved settings that apply to a file."""

from fnmatch import fnmatchcase
from typing import NamedTuple

from envlint._base.variables import normalize_name
from envlint._settings.patterns import compile_patterns


class SessionVariable(NamedTuple):
    """A variable that a pytest plugin sets or removes before any `conftest.py` is loaded."""

    name: str
    value: str | None
    """None if the value is not a constant, or if `is_removed`. It may be a secret."""
    is_default: bool = False
    """Whether a value from the shell is kept, as by `os.environ.setdefault`."""
    is_removed: bool = False


class PytestOptions(NamedTuple):
    python_files: tuple[str, ...] = ("test_*.py", "*_test.py")
    python_classes: tuple[str, ...] = ("Test",)
    python_functions: tuple[str, ...] = ("test",)
    testpaths: tuple[str, ...] = ()
    """Absolute paths, which may contain glob patterns."""
    pythonpath: tuple[str, ...] = ()
    """Absolute paths."""
    usefixtures: tuple[str, ...] = ()
    norecursedirs: tuple[str, ...] = ()
    """The patterns that the project configures, without pytest's defaults."""
    ignore: tuple[str, ...] = ()
    """The absolute paths of the `--ignore` options in `addopts`."""
    ignore_glob: tuple[str, ...] = ()
    """The absolute patterns of the `--ignore-glob` options in `addopts`."""
    plugins: tuple[str, ...] = ()
    """Modules that `addopts` loads with `-p`, and the project's own `pytest11` entry points."""
    session_variables: tuple[SessionVariable, ...] = ()
    """From the options of pytest-env, pytest-dotenv and pytest-django, one for each name."""
    django_settings_module: str | None = None
    """The dotted name that `session_variables` gives to `DJANGO_SETTINGS_MODULE`."""
    configured: bool = False
    """Whether the project configures pytest or lists it as a dependency."""
    is_nose_only: bool = False
    """Whether the project lists nose and not pytest, so that its tests cannot use fixtures."""


class CodeStyle(NamedTuple):
    """The formatting options and Python version that fixed code must conform to."""

    line_length: int = 88
    oldest_python: tuple[int, int] = (3, 8)
    ruff_settings: str = ""
    """The project's ruff configuration as text, so that a change invalidates cached fixes."""
    isort_settings: tuple[str, ...] = ()
    """ruff options for sorting imports, for a project whose ruff configuration is unusable."""


class RuffExcludes(NamedTuple):
    """The patterns of ruff's `exclude` and `extend-exclude`, relative to `directory`."""

    directory: str = ""
    patterns: tuple[str, ...] = ()

    def matches_path_or_parent(self, path: str) -> bool:
        return bool(self.patterns) and compile_patterns(
            self.directory, self.patterns
        ).matches_path_or_parent(path)

    def matches_path(self, path: str) -> bool:
        return bool(self.patterns) and compile_patterns(self.directory, self.patterns).matches_path(
            path
        )


class Settings(NamedTuple):
    root: str
    """The absolute project directory. The analysis reads no source file outside it."""
    enabled: frozenset[str]
    """Full codes, after `select`, `extend-select` and `ignore`."""
    per_file_ignores: tuple[tuple[str, frozenset[str]], ...] = ()
    extend_exclude: tuple[str, ...] = ()
    extend_test_files: tuple[str, ...] = ()
    guards: tuple[str, ...] = ()
    writers: tuple[str, ...] = ()
    """Dotted names of functions that change the environment."""
    allow: tuple[str, ...] = ()
    unsafe_fixes: bool = False
    baseline: str | None = None
    venv: str | None = None
    pytest: PytestOptions = PytestOptions()
    style: CodeStyle = CodeStyle()
    ruff_excludes: RuffExcludes = RuffExcludes()
    config_directory: str | None = None
    """The directory that patterns are relative to; None if that is `root`."""

    def get_enabled_codes(self, path: str) -> frozenset[str]:
        """Return the rule codes to report in `path`, after `per-file-ignores`."""
        ignored = (
            codes
            for pattern, codes in self.per_file_ignores
            if self.matches_patterns(path, (pattern.removeprefix("!"),)) != pattern.startswith("!")
        )
        return self.enabled.difference(*ignored)

    def matches_patterns(self, path: str, patterns: tuple[str, ...]) -> bool:
        """Return whether one of `patterns` matches `path` or one of its parent directories."""
        if not patterns:
            return False
        return compile_patterns(
            self.config_directory or self.root, patterns
        ).matches_path_or_parent(path)

    def is_entry_excluded(self, path: str) -> bool:
        """Return whether `extend-exclude` matches `path` itself, ignoring its parents."""
        if not self.extend_exclude:
            return False
        return compile_patterns(
            self.config_directory or self.root, self.extend_exclude
        ).matches_path(path)

    def is_variable_allowed(self, variable: str) -> bool:
        """Return whether `variable` matches the `allow` setting, so that it may leak."""
        return any(
            fnmatchcase(normalize_name(variable), normalize_name(pattern)) for pattern in self.allow
        )
