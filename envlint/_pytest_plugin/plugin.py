"""The plugin's entry point.

Every pytest run imports this module, so it defines the options and loads the rest on demand.
"""

import os
import re
from argparse import SUPPRESS, Namespace
from collections.abc import Generator

import pytest

_FLAG_HELP = {
    "--envlint": "report leaked environment variables and directories, and who set them",
    "--envlint-restore": "--envlint, and undo each leak when its test, fixture or import ends",
    "--envlint-fail": "--envlint-restore, and report an error for each test with a new leak",
    "--envlint-show-values": "--envlint, with the values, which may be secrets",
    "--envlint-check-venv": "stop unless this is the project's own virtual environment",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("envlint", "leaks of environment variables and the working directory")
    for flag, help_text in _FLAG_HELP.items():
        group.addoption(flag, action="store_true", help=help_text)
    group.addoption(
        "--envlint-json",
        metavar="PATH",
        help="--envlint, and write the leaks and each worker's order of tests to this file",
    )
    group.addoption(
        "--envlint-order",
        metavar="ORDER",
        help="run in one process, in this order: usual, collected, reverse, twice, "
        "shuffle:SEED, list:JSON or file:PATH",
    )
    # Internal options for envlint-hunt.
    # The path of the event journal.
    group.addoption("--envlint-journal", help=SUPPRESS)
    # A JSON list of the keys whose leaks are undone.
    group.addoption("--envlint-undo", help=SUPPRESS)
    # The path of a JSON object: by owner, the keys that stay leaked. Other new leaks are undone.
    group.addoption("--envlint-keep", help=SUPPRESS)
    # The node ID of a test that `--envlint-order` leaves out.
    group.addoption("--envlint-exclude", help=SUPPRESS)
    group.addoption("--envlint-stop-for-setup", action="store_true", help=SUPPRESS)


def _is_tracking_enabled(options: Namespace) -> bool:
    """Return whether `options` contains an option that turns on leak tracking."""
    suffixes = ("", "_restore", "_fail", "_show_values", "_json", "_journal")
    return any(
        getattr(options, f"envlint{suffix}", None) not in (None, False) for suffix in suffixes
    )


def _check_venv(config: pytest.Config, options: Namespace) -> None:
    if getattr(options, "envlint_check_venv", False):
        from envlint._pytest_plugin.venv_check.checks import start_venv_check

        start_venv_check(config)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    if "ENVLINT_SANDBOX" in os.environ:
        from envlint._pytest_plugin.sandbox_scopes import register_sandbox_scopes

        register_sandbox_scopes(early_config)
    options = early_config.known_args_namespace
    is_requested = any(value for name, value in vars(options).items() if name.startswith("envlint"))
    if is_requested and re.match(r"[1-7]\.", pytest.__version__):
        raise pytest.UsageError(f"envlint needs pytest 8 or later, not {pytest.__version__}")
    if is_requested and not (options.help or options.version):
        # Check before the conftests are imported: the wrong environment may break their imports.
        _check_venv(early_config, options)
        if _is_tracking_enabled(options):
            from envlint._pytest_plugin.start import start_watching

            start_watching(early_config, options)


# An old-style wrapper, because envlint may be installed beside a pytest that lacks `wrapper=True`.
@pytest.hookimpl(hookwrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object]:
    if config.option.envlint_order is not None:  # before xdist reads its options
        from envlint._pytest_plugin.order import OrderPlugin

        config.pluginmanager.register(OrderPlugin(config), "envlint-order")
    yield


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "envlint_allow(*patterns): this test may leave these variables changed; "
        "with no pattern, anything",
    )
    if config.option.help:
        return
    _check_venv(config, config.option)
    if _is_tracking_enabled(config.option):
        from envlint._pytest_plugin.start import start_reporting

        start_reporting(config)
