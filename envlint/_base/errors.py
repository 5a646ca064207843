"""The exceptions that end a run without a traceback: invalid input, and cancellation."""

from collections.abc import Iterator
from contextlib import contextmanager


class SettingsError(Exception):
    """The settings are invalid. The message names the file or option, and the cause.

    An editor marks the error in the file `path`, at `line` or else where `key` is assigned.
    """

    def __init__(self, message: str, path: str | None = None, *, line: int | None = None) -> None:
        super().__init__(message)
        self.path, self.line = path, line
        self.key: str | None = None


@contextmanager
def attribute_errors_to(path: str | None, key: str) -> Iterator[None]:
    """Set `path` and `key` on a `SettingsError` that the block raises."""
    try:
        yield
    except SettingsError as error:
        error.path, error.key = path, key
        raise


class UsageError(Exception):
    """The command line is invalid or names a missing path. The message states the cause."""


class Interrupted(BaseException):
    """The check was canceled. A `BaseException`, because an `Exception` would become ENV901."""


class InterruptFlag:
    """Set `is_requested` to make the running check raise `Interrupted`.

    The flag is polled only where `NotAnalyzed` can also be raised, so caches stay consistent.
    """

    is_requested = False


INTERRUPT_FLAG = InterruptFlag()
"""The process-wide flag. One suffices, because only one check runs at a time."""
