"""Decide which paths hold nothing of the user's, so that any run may change them."""

from envlint._sandbox.system import IS_WINDOWS, list_ancestors, real_os

_CACHE_DIRECTORIES = frozenset(
    {"__pycache__", ".pytest_cache", ".hypothesis", ".mypy_cache", ".ruff_cache"}
)
_DEVICE_PREFIXES = ("\\\\.\\",) if IS_WINDOWS else ("/dev/", "/proc/")


def is_cache_or_device(path: str) -> bool:
    parts = path.split(real_os.sep)
    return path.startswith(_DEVICE_PREFIXES) or not _CACHE_DIRECTORIES.isdisjoint(parts)


class PathExemptions:
    """The paths that did not exist before the first run, tool caches and devices.

    `listings` maps a directory to the case-folded names that it held before the first run. It
    covers each of `temporary_roots`, without subdirectories, and the project. So with /tmp/project
    in the listing of /tmp, the new /tmp/x is temporary, but /tmp/project/data is not.
    """

    def __init__(self, temporary_roots: set[str], listings: dict[str, set[str]]) -> None:
        self._temporary_roots = temporary_roots
        self._listings = listings
        self.created_paths: set[str] = set()
        """The paths that this run or the reference run created."""

    def is_exempt(self, path: str) -> bool:
        """Return whether the resolved `path` may be created, changed and deleted freely."""
        return is_cache_or_device(path) or self._is_created(path) or self._is_unlisted(path)

    def is_temporary(self, path: str) -> bool:
        """Return whether the resolved `path` is the temporary directory, or a run's own path."""
        return path in self._temporary_roots or self._is_created(path) or self._is_unlisted(path)

    def _is_created(self, path: str) -> bool:
        return not self.created_paths.isdisjoint(list_ancestors(path))

    def _is_unlisted(self, path: str) -> bool:
        """Return whether `path` is new in a temporary root, or new and present in the project.

        A project path that exists but is not listed was created by C code or by a child process.
        """
        ancestors = list_ancestors(path)
        for child, parent in zip(ancestors, ancestors[1:], strict=False):  # noqa: RUF007
            if parent in self._listings:
                return (
                    child not in self._listings
                    and real_os.path.basename(child).casefold() not in self._listings[parent]
                    and (parent in self._temporary_roots or real_os.path.lexists(child))
                )
        return False
