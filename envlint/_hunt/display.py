"""Terminal output of `envlint-hunt`: results on stdout, progress bars and errors on stderr."""

from collections.abc import Iterable

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from envlint._base.printable import escape_unprintable
from envlint._pytest_plugin.report import messages


class HuntConsole:
    def __init__(self) -> None:
        self._console = Console(
            stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        self.progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            disable=not self._console.is_terminal,
        )
        self._run_task = self.progress.add_task("runs")
        self._test_task = self.progress.add_task("tests", total=None)

    def show_run_progress(self, label: str, completed: int, total: int) -> None:
        description = escape_unprintable(label)[-60:]
        self.progress.update(
            self._run_task, description=description, completed=completed, total=total
        )

    def show_test_progress(self, started: int, total: int) -> None:
        self.progress.update(self._test_task, completed=started, total=total or None)

    def print_lines(self, lines: Iterable[str]) -> None:
        """Print `lines` on stdout without styling or wrapping, so that commands can be copied."""
        live = self.progress.live
        was_started = live.is_started
        live.stop()
        print(messages.join_printable_lines(lines), flush=True)
        if was_started:
            live.start()

    def print_error(self, error: Exception) -> None:
        """Print `error` on stderr. Re-raise a `BrokenPipeError`, which ends the hunt silently."""
        if isinstance(error, BrokenPipeError):
            raise error
        message = str(error)
        if isinstance(error, OSError) and error.strerror:
            message = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
        self._console.print(messages.join_printable_lines(f"envlint-hunt: {message}".splitlines()))
