"""Run each virtual environment check at the earliest hook at which its inputs are final."""

import sys
from collections.abc import Iterable
from pathlib import Path

import pytest

from envlint._pytest_plugin.report.messages import join_printable_lines
from envlint._pytest_plugin.start import get_settings
from envlint._pytest_plugin.venv_check.checkout import check_imported_checkout
from envlint._pytest_plugin.venv_check.environments import (
    check_environment_consistency,
    check_project_environment,
    get_running_environment,
)
from envlint._pytest_plugin.venv_check.lock_files import check_locked_versions, find_lock_files
from envlint._pytest_plugin.venv_check.mismatch import VenvMismatch

_PLUGIN_NAME = "envlint-check-venv"


def start_venv_check(config: pytest.Config) -> None:
    if config.pluginmanager.has_plugin(_PLUGIN_NAME):
        return
    settings = get_settings(config)
    root = Path(settings.root).resolve()
    _raise_on_mismatch(
        [*check_environment_consistency(root), *check_project_environment(root, settings.venv)]
    )
    _raise_on_mismatch(check_locked_versions(root))
    config.pluginmanager.register(_VenvCheckPlugin(root), _PLUGIN_NAME)


def _raise_on_mismatch(mismatches: Iterable[VenvMismatch]) -> None:
    if lines := [line for mismatch in mismatches for line in mismatch.format_lines()]:
        raise pytest.UsageError(join_printable_lines(lines))


class _VenvCheckPlugin:
    def __init__(self, root: Path) -> None:
        self._root = root

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        """Check import paths, after `pythonpath` and the initial conftests have set `sys.path`."""
        _raise_on_mismatch(check_imported_checkout(session.config, self._root))

    def pytest_report_header(self) -> str:
        active_prefix = get_running_environment()
        name = (
            f"environment {active_prefix}"
            if active_prefix
            else f"no virtual environment, {sys.executable}"
        )
        return join_printable_lines(
            [
                f"envlint: {name}"
                + "".join(f", matches {file}" for file in find_lock_files(self._root))
            ]
        )
