"""Installed commands, found through their entry points as their console scripts find them."""

import sys
from functools import cache
from importlib.metadata import entry_points


@cache
def _get_entry_point(command_name):
    return entry_points(group="console_scripts")[command_name]


def load_command(command_name):
    """Return the main function of the command `command_name`."""
    return _get_entry_point(command_name).load()


def build_command(command_name, prelude=""):
    """Return the arguments of a process that runs the code `prelude`, then `command_name`."""
    entry_point = _get_entry_point(command_name)
    statement = f"from {entry_point.module} import {entry_point.attr} as main"
    return [sys.executable, "-c", f"{prelude}\nimport sys; {statement}; sys.exit(main())"]
