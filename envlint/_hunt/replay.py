"""Build and run replay commands, so that the printed command is the one that was tested."""

import json
import os
from collections.abc import Sequence
from typing import NamedTuple

from envlint._base.nodeids import get_nodeid_path
from envlint._hunt.runs import PytestRun, PytestRunner, get_plugin_options
from envlint._hunt.suite_runs import SuiteRunner
from envlint._pytest_plugin.report.shell_commands import (
    build_order_options,
    format_command,
    is_file_nodeid,
)


class ReplayCommand(NamedTuple):
    """The arguments of a pytest command that runs a few tests."""

    options: tuple[str, ...]
    targets: tuple[str, ...]

    @property
    def has_order_option(self) -> bool:
        return any(option.startswith("--envlint-order=") for option in self.options)

    def with_collected_order(self) -> ReplayCommand:
        """Return a copy that runs the targets in order; pytest or a plugin may reorder them."""
        return self._replace(options=(*self.options, "--envlint-order=collected"))

    def with_leaks_undone(self, keys: Sequence[str]) -> ReplayCommand:
        """Return a copy in which the plugin undoes each leak of the resources named in `keys`."""
        return self._replace(options=(*self.options, f"--envlint-undo={json.dumps(list(keys))}"))

    def format_command(self) -> str:
        """Return the command line, quoted for the user's shell."""
        needs_plugin = any(option.startswith("--envlint") for option in self.options)
        loader = get_plugin_options() if needs_plugin else []
        return format_command([*loader, *self.options], self.targets, os.environ)


class Replayer:
    def __init__(self, suite_runner: SuiteRunner, runner: PytestRunner) -> None:
        self._suite_runner = suite_runner
        self._runner = runner
        self._runs: dict[ReplayCommand, list[PytestRun]] = {}

    def build_command(self, steps: Sequence[str]) -> ReplayCommand:
        """Return a command for `steps`, each a test to run or a test file to import."""
        options = list(self._suite_runner.first_run.options)
        options += [f"--deselect={step}::" for step in steps if is_file_nodeid(step)]
        options += build_order_options(steps)
        targets = (self._suite_runner.format_target(self._get_target(step)) for step in steps)
        return ReplayCommand(tuple(options), tuple(dict.fromkeys(targets)))

    def _get_target(self, step: str) -> str:
        """Return the node ID to pass to pytest for `step`; for a file, that of its first test.

        pytest imports a file that is given by path only after those that are given by node ID,
        which would change the import order.
        """
        return next(
            (test for test in self._suite_runner.results if get_nodeid_path(test) == step), step
        )

    def run_command(self, replay_command: ReplayCommand, attempt: int = 0) -> PytestRun:
        """Return run number `attempt` of `replay_command`; each attempt is run once and cached."""
        runs = self._runs.setdefault(replay_command, [])
        while len(runs) <= attempt:
            runs.append(
                self._runner.run_pytest(
                    [*replay_command.options, *replay_command.targets], as_console_script=True
                )
            )
        return runs[attempt]
