"""Exclusive use of a project by one `envlint-hunt`, from its start to its exit."""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack

from envlint._base.project_lock import lock_project
from envlint._base.trial_edits import TrialEdits
from envlint._hunt.watchdog import Watchdog
from envlint._settings.load import load_settings


class ProjectClaim:
    """Holds the project's lock and its trial edits until `exit_stack` is closed."""

    trial_edits: TrialEdits

    def __init__(
        self,
        exit_stack: ExitStack,
        watchdog: Watchdog,
        print_lines: Callable[[Iterable[str]], None],
    ) -> None:
        self._exit_stack, self._watchdog, self._print_lines = exit_stack, watchdog, print_lines
        self._locked_roots: set[str] = set()

    def claim_directory(self, directory: str) -> None:
        """Lock the project that contains `directory`, and revert what a killed hunt left there.

        The hunt claims the directory of the tests first, and after the first run pytest's rootdir,
        which an option such as `-c` can place in another project.
        """
        root = os.path.realpath(load_settings(directory).root)
        if root in self._locked_roots:
            return
        self._exit_stack.enter_context(lock_project(root))
        self._locked_roots.add(root)
        self.trial_edits = TrialEdits(root)
        if messages := self.trial_edits.recover():
            self._print_lines(messages)
        self._watchdog.set_project_root(root)
        self._exit_stack.callback(self.trial_edits.revert)
