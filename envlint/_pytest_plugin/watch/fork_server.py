"""Detect a test's own variables in the environment of multiprocessing's fork server.

The server starts with the first pool or process, and every later child inherits its environment.
"""

import sys
from collections.abc import Iterator
from functools import partial

from envlint._pytest_plugin.report.records import FORK_SERVER_HOLDER
from envlint._pytest_plugin.watch.cached_values import CachedValue
from envlint._pytest_plugin.watch.origins import CallSite
from envlint._pytest_plugin.watch.owner_changes import RuntimeOwner
from envlint._pytest_plugin.watch.process_state import DIRECTORY_KEY, ENVIRON_KEY, ProcessState


def iter_fork_server_values(
    test: RuntimeOwner, state: ProcessState, site: CallSite
) -> Iterator[CachedValue]:
    """Yield the variables that `test` has changed as it starts the fork server at `site`."""
    for name, change in list(test.changes.items()):
        # multiprocessing sends each child the current working directory.
        if name not in (DIRECTORY_KEY, ENVIRON_KEY):
            value = state.get_value(name).inherited
            if value != change.initial_value.inherited:
                is_stale = partial(_is_stale, state, name, value)
                yield CachedValue(name, site, FORK_SERVER_HOLDER, False, is_stale)


def _is_stale(state: ProcessState, name: str, server_value: str | None) -> bool:
    """Return whether the server still runs, and `name` no longer has the value that it holds."""
    server = getattr(sys.modules.get(FORK_SERVER_HOLDER), "_forkserver", None)
    is_running = getattr(server, "_forkserver_pid", None) is not None
    return is_running and state.get_value(name).inherited != server_value
