"""Detect a suite written for unittest's or Django's runner, and find the options pytest needs."""

import ast
import contextlib
import os
import shlex
import sys
import warnings
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import pytest

from envlint._base.paths import to_portable_path
from envlint._pytest_plugin.report.events import EventEmitter, PluginEvent
from envlint._pytest_plugin.report.records import MissingSetup
from envlint._pytest_plugin.report.replay import iter_imported_modules

_PYTEST_PATTERNS = ["test_*.py", "*_test.py"]
_UNITTEST_PATTERN = "test*.py"
_OTHER_PATTERNS = ("*_tests.py", "*tests.py")
_SETTINGS_VARIABLE = "DJANGO_SETTINGS_MODULE"
_DJANGO_SCRIPTS = ("manage.py", "runtests.py")


class MissingSetupDetector:
    """A plugin that emits `MISSING_SETUP` after collection if pytest cannot run the whole suite.

    It parses the files that pytest visits but does not collect. It never imports them.
    """

    def __init__(self, config: pytest.Config, emit: EventEmitter) -> None:
        self._config, self._emit = config, emit
        self._invocation_directory = config.invocation_params.dir
        self._visited_files: dict[Path, None] = {}
        self._collected_files: set[Path] = set()

    def pytest_collect_file(self, file_path: Path) -> None:
        if file_path.suffix == ".py":
            self._visited_files[file_path] = None

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.Module):
            self._collected_files.add(collector.path)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        pattern, uncollected_files = self._find_uncollected_test_files()
        lacks_django = self._needs_django_setup(
            uncollected_files, has_errors=session.testsfailed > 0
        )
        # A project that uses pytest may have named a file deliberately to exclude it.
        if self._collected_files and pattern != _UNITTEST_PATTERN:
            uncollected_files = []
        if not (lacks_django or uncollected_files):
            return
        options, is_guess = self._build_django_options() if lacks_django else ([], False)
        if uncollected_files:
            patterns = [*_PYTEST_PATTERNS, pattern] if self._collected_files else [pattern]
            options += ["-o", f"python_files={' '.join(patterns)}"]
        # Without these options, pytest would also run helpers named `test*`; unittest does not.
        if uncollected_files and not self._collected_files:
            options += ["-o", "python_classes=", "-o", "python_functions="]
        missing_setup = MissingSetup(
            options=options,
            uncollected_files=[
                to_portable_path(path, self._invocation_directory) for path in uncollected_files
            ],
            needs_django_setup=lacks_django,
            needs_pytest_django=lacks_django and find_spec("pytest_django") is None,
            is_settings_module_guessed=is_guess,
            is_required=lacks_django or not self._collected_files,
        )
        self._emit(PluginEvent.MISSING_SETUP, missing_setup)
        # Without pytest-django, a Django test would use the real database.
        if missing_setup.is_required and self._config.option.envlint_stop_for_setup:
            pytest.exit("envlint: the suite needs setup", pytest.ExitCode.NO_TESTS_COLLECTED)

    def _find_uncollected_test_files(self) -> tuple[str, list[Path]]:
        """Return the `python_files` pattern that adds most files with test classes, and those
        files.

        Return no files if the project has configured `python_files` itself.
        """
        if self._config.getini("python_files") != _PYTEST_PATTERNS:
            return _UNITTEST_PATTERN, []
        patterns = (_UNITTEST_PATTERN, *_OTHER_PATTERNS)
        targets = {
            Path(os.path.abspath(self._invocation_directory / argument))
            for argument in self._config.args
        }
        files = [
            path
            for path in self._visited_files
            if path not in self._collected_files
            and any(map(path.match, patterns))
            and not any(map(path.match, _PYTEST_PATTERNS))
            and not targets.isdisjoint(path.parents)
            and any(map(_is_test_class, _iter_ast_nodes(path)))
        ]
        # A file that a test module imports defines base classes, not tests to run.
        if files:
            imported = {file for _, file in iter_imported_modules()}
            files = [path for path in files if str(path) not in imported]
        matches = {pattern: [path for path in files if path.match(pattern)] for pattern in patterns}
        return max(matches.items(), key=lambda match: len(match[1]))

    def _needs_django_setup(self, uncollected_files: list[Path], *, has_errors: bool) -> bool:
        """Return whether test files import Django's test classes although Django is not set up.

        `has_errors` is whether collection reported errors.
        """
        plugins = self._config.pluginmanager
        test_files = [
            *uncollected_files,
            *(self._collected_files if "django" in sys.modules else ()),
        ]
        is_ready = _get_loaded_module_flag("django.apps", "apps", "ready")
        if not test_files or plugins.is_blocked("django"):
            return False
        if is_ready and plugins.hasplugin("django"):
            return False
        # The project may configure Django itself, in a conftest or with `settings.configure`.
        if is_ready or (self._collected_files and not has_errors):
            if any(name.endswith("conftest.py") for name, _ in plugins.list_name_plugin()):
                return False
            if (
                _get_loaded_module_flag("django.conf", "settings", "configured")
                and not self._find_django_script()
            ):
                return False
        return any(
            _is_django_test_import(node) for path in test_files for node in _iter_ast_nodes(path)
        )

    def _find_django_script(self) -> Path | None:
        """Return a `manage.py` or `runtests.py` in or above a visited directory, in rootdir."""
        directories = dict.fromkeys(
            [self._invocation_directory, *(path.parent for path in self._visited_files)]
        )
        root = self._config.rootpath
        for directory in list(directories):
            directories |= {
                ancestor: None for ancestor in directory.parents if ancestor.is_relative_to(root)
            }
        scripts = (directory / name for name in _DJANGO_SCRIPTS for directory in directories)
        return next(filter(Path.is_file, scripts), None)

    def _build_django_options(self) -> tuple[list[str], bool]:
        """Return the pytest options that set up Django, and whether `--ds` in them is a guess."""
        config, options, is_guess = self._config, [], False
        if find_spec("pytest_django") and not config.pluginmanager.hasplugin("django"):
            options += ["-p", "django"]
        script = self._find_django_script()
        script_directory = script.parent if script else self._invocation_directory
        # The variable takes precedence in manage.py too.
        if _SETTINGS_VARIABLE not in os.environ:
            settings_modules = set(
                filter(
                    None, map(_extract_settings_module, _iter_ast_nodes(script) if script else ())
                )
            )
            is_guess = len(settings_modules) != 1
            module = (
                self._guess_settings_module(script_directory) if is_guess else min(settings_modules)
            )
            options.append(f"--ds={module}")
        if script_directory != self._invocation_directory:
            base = config.inipath.parent if config.inipath else self._invocation_directory
            paths = (
                to_portable_path(directory, base)
                for directory in (script_directory, *config.getini("pythonpath"))
            )
            options += ["-o", f"pythonpath={shlex.join(paths)}"]
        return options, is_guess

    def _guess_settings_module(self, script_directory: Path) -> str:
        """Return the dotted name of a settings module under `script_directory`.

        Prefer names that contain "test", then short names. Fall back to the placeholder `MODULE`.
        """
        modules = [
            ".".join(path.relative_to(script_directory).with_suffix("").parts).removesuffix(
                ".__init__"
            )
            for path in self._visited_files
            if path.is_relative_to(script_directory)
            and "settings" in to_portable_path(path, script_directory)
        ]
        return min(modules, key=lambda name: ("test" not in name, len(name)), default="MODULE")


def _get_loaded_module_flag(module: str, name: str, flag: str) -> bool:
    """Return the boolean `module.name.flag`, or False if `module` has not been imported."""
    return bool(getattr(getattr(sys.modules.get(module), name, None), flag, False))


def _iter_ast_nodes(path: Path) -> Iterator[ast.AST]:
    """Yield every AST node of the file at `path`, or nothing if it cannot be read or parsed."""
    with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(path.read_bytes())
        yield from ast.walk(tree)


def _is_test_class(node: ast.AST) -> bool:
    return (
        isinstance(node, ast.ClassDef)
        and bool(node.bases)
        and any(
            isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef)
            and member.name.startswith("test")
            for member in node.body
        )
    )


def _is_django_test_import(node: ast.AST) -> bool:
    match node:
        case ast.ImportFrom(module=str(module), level=0):
            names = [f"{module}.{alias.name}" for alias in node.names]
        case ast.Import():
            names = [alias.name for alias in node.names]
        case _:
            return False
    packages = ("django.test.", "rest_framework.test.", "django.contrib.staticfiles.testing.")
    return any(f"{name}.".startswith(packages) for name in names)


def _extract_settings_module(node: ast.AST) -> str | None:
    """Return the string that `node` stores as `DJANGO_SETTINGS_MODULE`, or None."""
    match node:
        case (
            ast.Call(args=[ast.Constant(key), ast.Constant(str(module))])
            | ast.Assign(
                targets=[ast.Subscript(slice=ast.Constant(key))], value=ast.Constant(str(module))
            )
        ) if key == _SETTINGS_VARIABLE:
            return module
    return None
