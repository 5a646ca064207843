"""Decide from its path whether a file may be test code."""

import os
import re
from collections.abc import Hashable
from fnmatch import fnmatchcase, translate
lazy from glob import glob

from envlint._library_specs.lookup import get_library_specs
from envlint._settings.exclusions import is_vendored
from envlint._settings.model import Settings

_CONFTEST = os.sep + "conftest.py"
_TEST_DIRECTORY_NAMES = ("test", "tests")


def matches_name(name: str, patterns: tuple[str, ...]) -> bool:
    """Return whether `name` matches one of `patterns` as a prefix or a glob, as in pytest."""
    return name.startswith(patterns) or any(
        fnmatchcase(name, pattern) for pattern in patterns if not pattern.isidentifier()
    )


def is_named_for_tests(path: str) -> bool:
    """Return whether the file name in `path` has the word "test" or "tests".

    `api_tests.py` and `LoaderTest.py` match, but `latest.py` and `testing.py` do not.
    """
    name = path.rpartition(os.sep)[2]
    words = re.findall(r"[A-Z]?[a-z]+", name) if "est" in name else ()
    return any(word.lower() in _TEST_DIRECTORY_NAMES for word in words)


def get_module_stem(path: str) -> str:
    """Return the last part of the dotted name of the module at `path`."""
    directory, name = os.path.split(path)
    return os.path.basename(directory) if name == "__init__.py" else name.removesuffix(".py")


class ProjectLayout:
    """Classifies paths as test modules, test helpers or code under test, from `settings`."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.known = get_library_specs(settings.guards, settings.writers)
        self._prefix = os.path.join(settings.root, "")
        self._test_directories: dict[str, bool] = {}
        self._test_code_by_path: dict[str, bool] = {}
        patterns = settings.pytest.python_files
        by_name = [translate(pattern) for pattern in patterns if "/" not in pattern]
        self._name_pattern = re.compile("|".join(by_name) or "(?!)")
        self._matches_every_name = bool(self._name_pattern.match("module.py"))
        """True for `python_files = *.py`, which is not meant for the code under test."""
        self._path_patterns = [f"*/{pattern}" for pattern in patterns if "/" in pattern]

    @property
    def key(self) -> Hashable:
        """A value that is equal for layouts that classify all paths, and all fixtures, alike."""
        settings, options = self.settings, self.settings.pytest
        extended = settings.extend_test_files, settings.config_directory
        fixtures = options.usefixtures, options.plugins
        return settings.root, options.python_files, options.testpaths, extended, fixtures

    def is_inside(self, path: str) -> bool:
        return path.startswith(self._prefix) or path == self.settings.root

    def list_ancestor_directories(self, path: str) -> list[str]:
        """Return the directory of `path` and its parents, up to the project root."""
        directories = [os.path.dirname(path)]
        while directories[-1].startswith(self._prefix) and directories[-1] != self.settings.root:
            directories.append(os.path.dirname(directories[-1]))
        return directories

    def is_in_test_directory(self, directory: str) -> bool:
        """Return whether `directory` or a parent is `test`, `tests` or in `testpaths`."""
        if directory not in self._test_directories:
            parent, name = os.path.split(directory)
            self._test_directories[directory] = (
                directory.startswith(self._prefix)
                and directory != self.settings.root
                and (
                    name in _TEST_DIRECTORY_NAMES
                    or self._is_in_testpaths(directory)
                    or self.is_in_test_directory(parent)
                )
            )
        return self._test_directories[directory]

    def _is_in_testpaths(self, directory: str) -> bool:
        testpaths = self.settings.pytest.testpaths
        if not any(directory == path or fnmatchcase(directory, path) for path in testpaths):
            return False
        return os.path.basename(directory) != "src" and not self._is_tested_package(directory)

    def _is_tested_package(self, directory: str) -> bool:
        """Return whether `directory` is a package of the code under test, though in `testpaths`.

        In its first two levels, such a package has a `tests` directory, or else no test module: it
        is then listed for its doctests.
        """
        if not os.path.isfile(os.path.join(directory, "__init__.py")):
            return False
        paths = glob("*", root_dir=directory) + glob(os.path.join("*", "*"), root_dir=directory)
        names = set(map(os.path.basename, paths))
        has_test_module = any(
            self._name_pattern.match(name) or is_named_for_tests(name) for name in names
        )
        return not names.isdisjoint(_TEST_DIRECTORY_NAMES) or not has_test_module

    def list_testpaths(self) -> list[str]:
        """Return the `testpaths` that are test directories, which depends on their contents."""
        directories = list(self.settings.pytest.testpaths)
        if any(character in directory for directory in directories for character in "*?["):
            directories += sorted(match for pattern in directories for match in glob(pattern))
        return [directory for directory in directories if self.is_in_test_directory(directory)]

    def is_test_module(self, path: str) -> bool:
        """Return whether a test runner collects tests from the file at `path`."""
        directory, _, name = path.rpartition(os.sep)
        if self._name_pattern.match(name) or name in ("test.py", "tests.py"):
            return name.endswith(".py") and (
                not self._matches_every_name
                or is_named_for_tests(name)
                or self.is_in_test_directory(directory)
            )
        if (
            name.startswith("test")
            and name.endswith(".py")
            and self.is_in_test_directory(directory)
        ):
            return True
        for pattern in self._path_patterns:
            if fnmatchcase(path.replace(os.sep, "/"), pattern):
                return True
        return self.settings.matches_patterns(path, self.settings.extend_test_files)

    def is_always_test_code(self, path: str) -> bool:
        return path.endswith(_CONFTEST) or self.is_test_module(path)

    def may_be_test_code(self, path: str) -> bool:
        if path not in self._test_code_by_path:
            is_in_test_directory = path.endswith(".py") and self.is_in_test_directory(
                path.rpartition(os.sep)[0]
            )
            self._test_code_by_path[path] = is_in_test_directory or self.is_always_test_code(path)
        return self._test_code_by_path[path]

    def may_use_test_code(self, path: str) -> bool:
        """Return whether to search `path` for the callers and subclasses of test helpers."""
        below_root = path[len(self._prefix) :].lower()
        is_likely = "test" in below_root or f"{os.sep}steps{os.sep}" in below_root
        return is_likely or self.may_be_test_code(path)

    def is_vendored(self, path: str) -> bool:
        return any(map(is_vendored, path[len(self._prefix) :].split(os.sep)))
