"""Write untested edits to the user's files so that they can be reverted even after a crash.

`envlint-hunt --fix` tests an edit by writing it and running the suite. Before it writes, it saves
the original contents in a journal in the project root. The journal exists exactly as long as an
untested edit may be on disk, so any envlint command that finds one without a running hunt reverts
those edits.
"""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple
lazy import hashlib
lazy import json
lazy import signal
lazy from pathlib import Path

lazy from envlint._base.disk import WriteError, read_bytes, write_atomically
lazy from envlint._base.project_lock import ProjectLockedError, lock_project

JOURNAL_NAME = ".envlint-trial-edits.json"


class RevertError(Exception):
    """An untested edit could not be reverted. The message names the file."""


# `NamedTuple` evaluates its annotations, which would import pathlib on every run of `envlint`.
type _LazyPath = Path


class FileReplacement(NamedTuple):
    path: _LazyPath
    before: bytes | None
    """None if the edit creates the file."""
    after: bytes


type Patch = tuple[FileReplacement, ...]


class _EditedFile(NamedTuple):
    original: bytes | None
    trial_digests: list[str]
    """Of each version written since `original`. Any other content is the user's own edit."""


class TrialEdits:
    """The untested edits in the project at `root`. The caller must hold the project's lock.

    No method overwrites a file that someone else has saved in the meantime.
    """

    def __init__(self, root: str) -> None:
        self._root = os.path.realpath(root)
        self._journal_path = os.path.join(self._root, JOURNAL_NAME)
        self._edited_files: dict[str, _EditedFile] = {}
        self._last_writes: dict[tuple[str, int], tuple[bytes, float]] = {}
        """By path and size, the content that was last written, and the time of that."""

    def apply(self, patch: Patch) -> None:
        """Write all of `patch`, or else none of it and raise `WriteError`."""
        paths = [self._resolve_path(edit.path) for edit in patch]
        contents = {path: edit.after for path, edit in zip(paths, patch, strict=True)}
        for path, content in contents.items():
            # pytest's bytecode cache identifies a source file by its size and its mtime in seconds.
            last_content, write_time = self._last_writes.get((path, len(content)), (content, 0))
            if last_content != content:
                time.sleep(min(max(write_time + 1 - time.time(), 0), 1))
        with _defer_signals():
            previous_files = dict(self._edited_files)
            for path, edit in zip(paths, patch, strict=True):
                original, digests = self._edited_files.get(path, (edit.before, []))
                self._edited_files[path] = _EditedFile(original, [*digests, _hash(edit.after)])
            written: list[tuple[str, FileReplacement]] = []
            try:
                self._save_journal()
                for path, edit in zip(paths, patch, strict=True):
                    _replace_file(path, edit.before, edit.after)
                    written.append((path, edit))
            except WriteError:
                for path, edit in reversed(written):
                    _replace_file(path, edit.after, edit.before)
                self._edited_files = previous_files
                self._save_journal()
                raise
            for path, content in contents.items():
                self._last_writes[path, len(content)] = content, time.time()

    def keep(self) -> None:
        """Make the applied edits permanent."""
        self._edited_files = {}
        self._save_journal()

    def revert(self, *, forget_conflicts: bool = True) -> list[str]:
        """Restore each edited file, and return the paths of those that had to be rewritten.

        Raise `RevertError` if a file cannot be written or was changed by someone else. The former
        stays in the journal for the next command; the latter only without `forget_conflicts`.
        """
        reverted_paths, failures = [], []
        with _defer_signals():
            for path, (original, trial_digests) in list(self._edited_files.items()):
                try:
                    current = _read_if_exists(path)
                    if current is not None and current != original:
                        if _hash(current) in trial_digests:
                            _replace_file(path, current, original)
                            reverted_paths.append(path)
                        else:
                            failures.append(f"{path}: it changed after envlint-hunt edited it")
                            if not forget_conflicts:
                                continue
                    del self._edited_files[path]
                except (WriteError, OSError) as error:
                    failures.append(f"{path}: {error}")
            if not self._edited_files or forget_conflicts:
                # An outdated journal is harmless, because reverting twice changes nothing.
                with suppress(WriteError):
                    self._save_journal()
        if failures:
            raise RevertError(
                "\n".join(f"an untested edit may be left in {failure}" for failure in failures)
            )
        return reverted_paths

    def recover(self, *, forget_conflicts: bool = True) -> list[str]:
        """Revert the edits in the journal of a hunt that was killed; return a message for each."""
        try:
            journal = _read_if_exists(self._journal_path)
            if journal is None:
                return []
            for name, (original, digests) in json.loads(journal).items():
                self._edited_files[self._resolve_path(os.path.join(self._root, name))] = (
                    _EditedFile(
                        None if original is None else original.encode("latin-1"), list(digests)
                    )
                )
        except (OSError, ValueError, TypeError, AttributeError, WriteError) as error:
            raise RevertError(
                f"cannot use {self._journal_path}: {error}; check your files for untested edits "
                "by envlint-hunt, then delete it"
            ) from None
        return [
            f"reverted an untested edit in {path}, left by an envlint-hunt that was killed"
            for path in self.revert(forget_conflicts=forget_conflicts)
        ]

    def _resolve_path(self, path: str | Path) -> str:
        """Return the real path of `path`, or raise `WriteError` if it is outside the project.

        A journal may come from an untrusted checkout, so it must not name any other file.
        """
        real_path = Path(os.path.realpath(path))
        if not real_path.is_relative_to(self._root):
            raise WriteError(f"{real_path} is outside the project")
        if ".git" in real_path.relative_to(self._root).parts or real_path.suffix != ".py":
            raise WriteError(f"{real_path} is not a Python file of the project")
        return str(real_path)

    def _save_journal(self) -> None:
        """Write `self._edited_files` to the journal, or delete the journal if there are none."""
        entries = {
            os.path.relpath(path, self._root): [
                None if original is None else original.decode("latin-1"),
                digests,
            ]
            for path, (original, digests) in self._edited_files.items()
        }
        current = _read_if_exists(self._journal_path)
        _replace_file(
            self._journal_path, current, json.dumps(entries).encode() if entries else None
        )


def recover_trial_edits(paths: Iterable[str]) -> list[str]:
    """Revert what a killed hunt left in the projects that contain `paths`; return the messages.

    Without a journal, this costs one `stat` call for each ancestor directory.
    """
    directories: dict[str, None] = {}
    for path in map(os.path.abspath, paths):
        while path not in directories:
            directories[path] = None
            path = os.path.dirname(path)
    messages = []
    for root in directories:
        if os.path.isfile(os.path.join(root, JOURNAL_NAME)):
            try:
                with lock_project(root):
                    messages += TrialEdits(root).recover()
            except ProjectLockedError:
                messages.append(f"envlint-hunt is running in {root}, and has untested edits there")
            except RevertError as error:
                messages += str(error).splitlines()
    return messages


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _read_if_exists(path: str) -> bytes | None:
    try:
        return read_bytes(path)
    except FileNotFoundError:
        return None


def _replace_file(path: str, expected: bytes | None, data: bytes | None) -> None:
    """Change the contents of `path` from `expected` to `data`, where None means no file."""
    try:
        if data is not None:
            write_atomically(path, data, expected=expected)
        elif expected is not None:
            os.unlink(path)
    except (WriteError, OSError) as error:
        raise WriteError(f"{path} cannot be written: {error}") from None


@contextmanager
def _defer_signals() -> Iterator[None]:
    """Delay `KeyboardInterrupt` until the block ends, since one file's edit may need another's."""
    received_signals = []
    numbers = [
        number
        for number in signal.valid_signals()
        if signal.getsignal(number) is signal.default_int_handler
    ]
    for number in numbers:
        signal.signal(number, lambda received, _: received_signals.append(received))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.default_int_handler)
    if received_signals:
        raise KeyboardInterrupt
