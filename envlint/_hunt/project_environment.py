"""Choose the Python interpreter that runs the project's tests.

Under uvx or pipx, `envlint-hunt` has an environment of its own, which lacks the project's
dependencies. Tests would be skipped or fail there, so a run would prove nothing about an edit.
"""

import json
import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from envlint import __version__
from envlint._base.install_command import format_install_command
from envlint._hunt.runs import HuntError
from envlint._pytest_plugin.venv_check.mismatch import is_environment
from envlint._settings.model import Settings

_DISTRIBUTION = "flake8-envlint"
_MIN_PYTHON = (3, 15)
_TOOL_ENVIRONMENT_MARKERS = ("pipx_metadata.json", "uv-receipt.toml")
# This runs on whatever Python the project has, so it avoids newer syntax and modules.
_PROBE_CODE = """\
import importlib.util, json, sys
sys.path[:] = filter(None, sys.path)
version = importlib.util.find_spec("envlint") and __import__("envlint").__version__
print(json.dumps([sys.version_info[:2], bool(importlib.util.find_spec("pytest")), version]))
"""


def find_test_interpreter(settings: Settings) -> str:
    """Return the path of the Python that runs the tests of the project that `settings` describe.

    If it belongs to another environment than this process, put its directory first on PATH.
    Raise `HuntError` with the remedy if that environment is unknown or lacks this envlint version.
    """
    environment = _find_other_environment(settings)
    if environment is None:
        return sys.executable
    python = _find_python(environment)
    _check_interpreter(python, environment)
    # uvx puts its own environment first, where a test's subprocess would find the wrong `python`.
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(python), *os.get_exec_path()])
    return python


def _find_other_environment(settings: Settings) -> Path | None:
    """Return the project's virtual environment, or None to use this process's interpreter."""
    root = Path(settings.root)
    if settings.venv is not None and is_environment(Path(settings.venv)):
        candidates = [Path(settings.venv)]
    elif Path(sys.prefix).is_relative_to(root):  # such as one of tox's
        return None
    else:
        active = os.environ.get("VIRTUAL_ENV")
        candidates = [*([Path(active)] if active else []), root / ".venv", root / "venv"]
        # Prefer the conda environment that the hunt runs in, except `base`, which is always active.
        is_in_conda = os.environ.get("CONDA_PREFIX") == sys.prefix
        if is_in_conda and not active and os.environ.get("CONDA_DEFAULT_ENV") != "base":
            return None
    if environment := next(filter(_is_usable_environment, candidates), None):
        return None if _is_in_use(environment) else environment
    return _find_environment_on_path() if _is_tool_environment(Path(sys.prefix)) else None


def _is_usable_environment(directory: Path) -> bool:
    """Return False also for an environment of another machine, as in a mounted checkout."""
    return is_environment(directory) and os.path.isfile(_find_python(directory))


def _is_in_use(environment: Path) -> bool:
    """Return whether this process imports from `environment`, as under `uv run --with`."""
    prefix = environment.resolve()
    return prefix == Path(sys.prefix).resolve() or any(
        path.name == "site-packages" and path.is_relative_to(prefix)
        for path in (Path(entry).resolve() for entry in sys.path)
    )


def _is_tool_environment(prefix: Path) -> bool:
    """Return whether pipx, `uv tool install` or uvx created the environment `prefix`."""
    is_in_uv_cache = prefix.resolve().parent.name.startswith("archive-v")
    return is_in_uv_cache or any((prefix / name).is_file() for name in _TOOL_ENVIRONMENT_MARKERS)


def _find_environment_on_path() -> Path:
    """Return the environment of the first `pytest` on PATH that is not envlint's own."""
    for directory in os.get_exec_path():
        if command := shutil.which("pytest", path=directory):
            environment = Path(command).resolve().parent.parent
            if not _is_in_use(environment) and os.path.isfile(_find_python(environment)):
                return environment
    raise HuntError(
        f"this is envlint's own environment ({sys.prefix}), and the project's was not found; "
        "activate the one that runs the tests, or name it in the `venv` setting"
    )


def _find_python(environment: Path) -> str:
    names = (
        ("Scripts/python.exe", "python.exe") if os.name == "nt" else ("bin/python", "bin/python3")
    )
    paths = [environment.absolute() / name for name in names]
    return str(next(filter(Path.is_file, paths), paths[0]))


def _check_interpreter(python: str, environment: Path) -> None:
    """Raise `HuntError` unless `python` has pytest and the plugin that matches this envlint."""
    subject = f"the project's environment, {environment},"
    try:
        output = subprocess.check_output(
            [python, "-c", _PROBE_CODE], stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        python_version, has_pytest, envlint_version = json.loads(output.splitlines()[-1])
    except OSError, ValueError, IndexError, subprocess.CalledProcessError:
        raise HuntError(f"{subject} is broken: cannot run {python}") from None
    if tuple(python_version) < _MIN_PYTHON:
        raise HuntError(
            "{} has Python {}.{}, and the pytest plugin needs {}.{}; ".format(
                subject, *python_version, *_MIN_PYTHON
            )
            + "activate an environment of the project with that version"
        )
    missing = {} if has_pytest else {"pytest": "pytest"}
    if envlint_version != __version__:
        missing[f"envlint {__version__}"] = _get_own_requirement()
    if missing:
        command = format_install_command(python, list(missing.values()))
        raise HuntError(f"{subject} lacks {' and '.join(missing)}. Run:\n  {command}")


def _get_own_requirement() -> str:
    """Return a requirement that installs this envlint from the source that it came from."""
    try:
        origin = json.loads(
            metadata.distribution(_DISTRIBUTION).read_text("direct_url.json") or "{}"
        )
    except metadata.PackageNotFoundError:
        origin = {}
    if "url" not in origin:
        return f"{_DISTRIBUTION}=={__version__}"
    url = origin["url"]
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    return f"{_DISTRIBUTION} @ {url}"
