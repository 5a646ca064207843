"""Check that the tests import the project's packages from this checkout."""

import configparser
import json
import sys
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

import pytest

from envlint._base.install_command import format_install_command
from envlint._base.nodeids import get_nodeid_path
from envlint._pytest_plugin.venv_check.environments import get_site_directories
from envlint._pytest_plugin.venv_check.mismatch import VenvMismatch, read_toml

_NON_SOURCE_NAMES = frozenset({"test", "tests", "testing", "docs", "examples", "scripts", "tools"})
_TEST_FILES = ("test*.py", "*/test*.py", "test*/**/test*.py", "*/test*/test*.py")
_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg", ".git")


def read_project_name(root: Path) -> str | None:
    file = root / "pyproject.toml"
    document = read_toml(file) if file.is_file() else {}
    for table in (document.get("project"), document.get("tool", {}).get("poetry")):
        if isinstance(table, dict) and isinstance(table.get("name"), str):
            return str(table["name"])
    setup = configparser.RawConfigParser(strict=False)
    try:
        setup.read(root / "setup.cfg", encoding="utf-8-sig")
    except (configparser.Error, ValueError) as error:
        raise pytest.UsageError(f"envlint: cannot read {root / 'setup.cfg'}: {error}") from None
    return setup.get("metadata", "name", fallback=None)


def check_imported_checkout(config: pytest.Config, root: Path) -> Iterator[VenvMismatch]:
    """Yield a mismatch for each package under `root` that resolves to another checkout."""
    name = read_project_name(root)
    remedy = f"`{format_install_command(sys.executable, ['-e', str(root)])}`, and check PYTHONPATH"
    for package, local_path in _find_project_packages(root, name).items():
        imported_path = _find_import_path(package)
        if imported_path is None or imported_path == local_path.resolve():
            continue
        if package not in sys.modules and local_path.parents[
            package.count(".")
        ] in _find_prepended_directories(config):
            continue
        if not any(imported_path.is_relative_to(directory) for directory in get_site_directories()):
            # A build directory inside this checkout is not another checkout.
            if next(filter(_is_project_root, imported_path.parents), None) != root:
                problem = f"{package} is imported from another checkout"
                yield VenvMismatch(problem, str(local_path), str(imported_path), remedy)
        elif (source := _find_install_source(name or package)) and not source.is_relative_to(root):
            problem = f"{package} was installed from another checkout"
            yield VenvMismatch(
                problem, str(local_path), f"{imported_path}, a copy from {source}", remedy
            )


def _is_project_root(directory: Path) -> bool:
    return any((directory / name).exists() for name in _PROJECT_FILES)


def _find_project_packages(root: Path, name: str | None) -> dict[str, Path]:
    """Map the import name of each top-level package or module of project `name` to its path.

    Namespace packages are shared between projects, so `acme-core` owns `acme.core`, not `acme`.
    """
    stem = (name or "").lower().replace("-", "_").replace(".", "_")
    packages: dict[str, Path] = {}
    for directory in (root / "src", root, root / "lib", root / "python"):
        paths = [file.parent for file in sorted(directory.glob("*/__init__.py"))]
        paths += [directory / stem, directory / f"{stem}.py"] if stem else []
        paths += sorted(directory.glob("*.py")) if directory.name == "src" else []
        for path in filter(Path.exists, paths):
            is_project_code = (
                path.stem not in _NON_SOURCE_NAMES and path.stem not in sys.stdlib_module_names
            )
            if is_project_code and path.stem.isidentifier():
                packages.setdefault(path.stem, path)
        for file in sorted(directory.glob("*/*/__init__.py")):
            namespace, subpackage = file.parts[-3:-1]
            is_project_namespace = directory.name == "src" or stem.startswith(
                f"{namespace.lower()}_"
            )
            if is_project_namespace and namespace not in packages and namespace.isidentifier():
                packages.setdefault(f"{namespace}.{subpackage}", file.parent)
    return packages


def _find_import_path(package: str) -> Path | None:
    """Return the path from which `package` would be imported, without importing it."""
    package, _, subpackage = package.partition(".")
    try:
        spec = find_spec(package)
    except ImportError, ValueError:
        return None
    if spec is None:
        return None
    directories = list(spec.submodule_search_locations or ())
    if subpackage:
        portions = (Path(directory, subpackage).resolve() for directory in directories)
        return next((portion for portion in portions if (portion / "__init__.py").is_file()), None)
    if not directories and not spec.has_location:
        return None
    path = Path(directories[0] if directories else str(spec.origin))
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def _find_prepended_directories(config: pytest.Config) -> set[Path]:
    """Return the directories that pytest will prepend to `sys.path` when it imports the tests."""
    if config.getoption("importmode") != "prepend":
        return set()
    directories = set()
    for argument in config.args:
        path = (config.invocation_params.dir / get_nodeid_path(argument)).resolve()
        tests = (test for pattern in _TEST_FILES for test in path.glob(pattern))
        for test in [path] if path.is_file() else tests:
            directories.add(
                next(
                    directory
                    for directory in test.parents
                    if not (directory / "__init__.py").exists()
                )
            )
    return directories


def _find_install_source(distribution: str) -> Path | None:
    """Return the checkout from which `distribution` was installed, if that still exists."""
    try:
        origin = json.loads(
            metadata.distribution(distribution).read_text("direct_url.json") or "{}"
        )
    except metadata.PackageNotFoundError, ValueError:
        return None
    if "dir_info" not in origin:
        return None
    source = Path(url2pathname(urlparse(origin.get("url", "")).path)).resolve()
    return source if _is_project_root(source) else None
