"""The on-disk cache of check results, with one cache file per set of settings.

A result is valid while the checked file has the same bytes and each of its dependencies has the
same value. A dependency is a query that the check made about other files, such as the content of a
`conftest.py`. A stat signature (times, size and inode) avoids reading an unchanged file, where file
times are reliable.
"""

import json
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from typing import Any
lazy from importlib.machinery import PathFinder

import envlint
from envlint._base.disk import read_bytes
from envlint._base.findings import (
    Edit,
    Finding,
    Fix,
    InconclusiveWrite,
    LeakedResource,
    Location,
    SpanningFix,
)
from envlint._base.rules import RuleCode
from envlint._checker import Checker
from envlint._project.files import Dependencies, DependencyKey, DependencyKind, compute_digest
from envlint._settings.model import Settings
from envlint._workspace.workspace import PREFILTERED_RESULT, FileResult

CACHE_DIRECTORY_NAME = ".envlint_cache"
_CACHE_FILE_SUFFIX = ".envlint.json"
_CENTISECOND_NS = 10**7
_FINE_RESOLUTION_NS = 5 * 10**7
"""An upper bound on the clock tick of a file system with sub-centisecond times."""
_COARSE_RESOLUTION_NS = 2 * 10**9
"""The time resolution of FAT, assumed for a time that is a multiple of `_CENTISECOND_NS`."""
_HAS_CHANGE_TIMES = sys.platform != "win32"
"""Whether `st_ctime` is the change time.

On Windows it is the creation time, so a write that preserves `st_mtime` would go undetected.
"""
_MAX_AGE_SECONDS = 30 * 24 * 3600
_CACHEDIR_TAG = b"Signature: 8a477f597d28d172789f06886806bc55\n"


class ResultCache:
    def __init__(
        self,
        settings: Settings,
        checker: Checker,
        directory: str | None,
        start_time_ns: int,
        signatures: dict[str, str | None] | None = None,
    ):
        """Load the cache for `settings` from `directory`, by default in the project root.

        `start_time_ns` is a wall-clock time before which this run read no source file.
        """
        self._checker = checker
        self._start_time_ns = start_time_ns
        self._directory = directory or os.path.join(settings.root, CACHE_DIRECTORY_NAME)
        self._path = os.path.join(
            self._directory, _compute_cache_key(settings, checker) + _CACHE_FILE_SUFFIX
        )
        self._signatures = {} if signatures is None else signatures
        """The stat signatures by path, which the caches of one run may share."""
        self._is_dirty = False
        self.get_dependency_value = cache(self._compute_dependency_value)
        """Returns the current value of a dependency key, from the cache if possible."""
        stored = self._load()
        self._prefiltered_files: dict[str, str] = stored.get("plain", {})
        """The stat signature of each file that the prefilter rejected, by path."""
        self._prefilter_groups: dict[str, dict[str, str]] = stored.get("plain dependencies", {})
        """The dependencies of those rejections, in the format of `_group_by_kind`."""
        self._prefilter_tree_digest: str | None = stored.get("plain tree")
        """A `_tree_digest` for which those dependencies are known to be unchanged."""
        self._results: dict[str, list[Any]] = stored.get("results", {})
        self._stored_tree_digest: str | None = stored.get("tree")
        self._stored_search_results: dict[str, dict[str, str]] = stored.get("searches", {})
        """Values of the searches, valid while `_tree_digest` equals the stored one."""
        self._new_search_results: Dependencies = {}
        self._dependency_digests: dict[str, list[str]] = stored.get("reads", {})
        """The stat signature and the digest of each file that a check depended on, by path."""
        self._listings: dict[str, list[Any]] = stored.get("listings", {})
        self._has_validated_rejections = False

    def _validate_prefiltered_files(self) -> None:
        """Discard all rejections by the prefilter if an alias that one of them saw has changed.

        An unchanged file can start to pass when a helper module defines `env = os.environ`.
        """
        was_validated, self._has_validated_rejections = self._has_validated_rejections, True
        if was_validated or (
            self._tree_digest and self._tree_digest == self._prefilter_tree_digest
        ):
            return
        get_value = self._checker.get_dependency_value
        if any(get_value(key) != value for key, value in _iter_items(self._prefilter_groups)):
            self._prefiltered_files, self._prefilter_groups = {}, {}
        self._prefilter_tree_digest, self._is_dirty = self._tree_digest, True

    def add_prefilter_dependencies(self, dependencies: Dependencies) -> None:
        """Record what the files that the prefilter rejected in this run depend on."""
        self._validate_prefiltered_files()
        _group_by_kind(dependencies, self._prefilter_groups)

    def get_result(self, path: str) -> FileResult | None:
        """Return the cached result for `path`, or None if it is missing or stale."""
        signature = self._get_stat_signature(path)
        if signature and self._prefiltered_files.get(path) == signature:
            self._validate_prefiltered_files()
            if path in self._prefiltered_files:
                return PREFILTERED_RESULT
        if path not in self._results:
            return None
        old_signature, source_digest, dependency_groups, findings, is_partial, writes = (
            self._results[path]
        )
        if signature is None or signature != old_signature:
            if _compute_file_digest(path) != source_digest:
                return None
            self._results[path][0] = signature
            self._is_dirty |= signature != old_signature
        dependencies = dict(_iter_items(dependency_groups))
        if any(self.get_dependency_value(key) != value for key, value in dependencies.items()):
            return None
        return FileResult(
            [_deserialize_finding(row) for row in findings],
            dependencies,
            source_digest,
            is_partial,
            [InconclusiveWrite(*row) for row in writes],
        )

    def store_result(self, path: str, result: FileResult) -> None:
        """Cache `result` for `path`, unless it has no `source_digest`.

        Call `get_result(path)` before the check. It takes the stat signature, which must not be
        newer than the checked bytes, or an edit during the check would go undetected.
        """
        signature = self._signatures[path]
        self._is_dirty = True
        self._prefiltered_files.pop(path, None)
        self._results.pop(path, None)
        if result.source_digest == PREFILTERED_RESULT.source_digest:
            if signature is not None:
                self._prefiltered_files[path] = signature
        elif result.source_digest is not None:
            self._results[path] = [
                signature,
                result.source_digest,
                _group_by_kind(result.dependencies, {}),
                result.findings,
                result.is_partial,
                result.inconclusive_writes,
            ]
            for (kind, argument), value in result.dependencies.items():
                if kind is DependencyKind.CONTENT:
                    self._record_dependency_digest(argument, value)
                elif kind is not DependencyKind.PATH_KIND:
                    self._new_search_results[kind, argument] = value

    def save(self) -> None:
        """Write the cache file if its content changed. Ignore I/O errors."""
        if self._new_search_results and self._tree_digest is not None:
            stored_values = dict(_iter_items(self._valid_search_results))
            search_results = _group_by_kind(stored_values | self._new_search_results, {})
            self._is_dirty |= (self._tree_digest, search_results) != (
                self._stored_tree_digest,
                self._stored_search_results,
            )
            self._stored_tree_digest, self._stored_search_results = (
                self._tree_digest,
                search_results,
            )
        if not self._is_dirty:
            return
        stored = {
            "plain": self._filter_existing_files(self._prefiltered_files),
            "plain dependencies": self._prefilter_groups,
            "plain tree": self._prefilter_tree_digest,
            "results": self._filter_existing_files(self._results),
            "reads": self._filter_existing_files(self._dependency_digests),
            "listings": self._listings,
            "tree": self._stored_tree_digest,
            "searches": self._stored_search_results,
        }
        body = json.dumps(stored, separators=(",", ":")).encode()
        with suppress(OSError):  # a missing cache only slows the next run
            self._write(b'["%s",\n%s]' % (_compute_checksum(body), body))

    def _load(self) -> dict[str, Any]:
        """Return the content of the cache file, or {} if it is missing or its checksum is wrong."""
        with suppress(OSError, ValueError), open(self._path, "rb") as file:
            header, _, remainder = file.read().partition(b"\n")
            if header == b'["%s",' % _compute_checksum(remainder[:-1]):
                return dict(json.loads(remainder[:-1]))
        return {}

    def _write(self, data: bytes) -> None:
        """Write `data` to the cache file, and delete cache files older than `_MAX_AGE_SECONDS`."""
        with suppress(FileExistsError):
            os.makedirs(self._directory)
        names = os.listdir(self._directory)
        cache_file_names = [name for name in names if _CACHE_FILE_SUFFIX in name]
        # `--cache-dir` may name a directory with other files, which git must not ignore.
        if cache_file_names == names or os.path.basename(self._directory) == CACHE_DIRECTORY_NAME:
            for name, content in ((".gitignore", b"*\n"), ("CACHEDIR.TAG", _CACHEDIR_TAG)):
                if name not in names:
                    self._write_atomically(os.path.join(self._directory, name), content)
        self._write_atomically(self._path, data)
        for name in cache_file_names:
            path = os.path.join(self._directory, name)
            if os.path.getmtime(path) < time.time() - _MAX_AGE_SECONDS:
                os.unlink(path)

    def _write_atomically(self, path: str, data: bytes) -> None:
        """Write `data` to `path` through a temporary file.

        A full disk could otherwise leave an empty `.gitignore`, which no later run would replace.
        """
        temporary_path = f"{self._path}.{os.urandom(4).hex()}"
        try:
            with open(temporary_path, "xb") as file:
                file.write(data)
            os.replace(temporary_path, path)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(temporary_path)

    def _filter_existing_files(self, entries: dict[str, Any]) -> dict[str, Any]:
        return {
            path: entry
            for path, entry in entries.items()
            if self._signatures.get(path) or os.path.exists(path)
        }

    def _compute_dependency_value(self, key: DependencyKey) -> str:
        kind, argument = key
        if kind is DependencyKind.CONTENT:
            signature, value = self._dependency_digests.get(argument, ("", ""))
            if signature != self._get_stat_signature(argument):
                value = self._checker.get_dependency_value(key)
                self._record_dependency_digest(argument, value)
            return value
        if kind is DependencyKind.PATH_KIND:
            return self._checker.get_dependency_value(key)
        stored_values = self._valid_search_results.get(kind, {})
        if argument not in stored_values:
            self._new_search_results[key] = self._checker.get_dependency_value(key)
            return self._new_search_results[key]
        return stored_values[argument]

    def _record_dependency_digest(self, path: str, value: str) -> None:
        # "absent" for a file that exists means a read error, which may be transient.
        if value != "absent" and (signature := self._get_stat_signature(path)):
            self._dependency_digests[path] = [signature, value]
            self._is_dirty = True

    @cached_property
    def _valid_search_results(self) -> dict[str, dict[str, str]]:
        """The stored values of the searches if no searched file has changed, else {}."""
        is_tree_unchanged = (
            self._stored_tree_digest is not None and self._stored_tree_digest == self._tree_digest
        )
        return self._stored_search_results if is_tree_unchanged else {}

    @cached_property
    def _tree_digest(self) -> str | None:
        """A digest of the paths and stat signatures of all files that text searches cover.

        None if one of those files, or its directory, has no reliable signature.
        """
        listings, get_signature = self._checker.files.listings, self._get_stat_signature
        for directory, (old_signature, subdirectories, names) in self._listings.items():
            if old_signature == get_signature(directory):
                listings.setdefault(directory, (subdirectories, names))
        paths = self._checker.files.python_files
        signed_listings = {
            directory: [get_signature(directory), *listing]
            for directory, listing in listings.items()
            if get_signature(directory)
        }
        self._is_dirty |= signed_listings != self._listings
        self._listings = signed_listings
        signatures = [*map(get_signature, paths)]
        # Only the directory's signature reveals a file that was deleted during this run.
        if None in signatures or any(
            names and directory not in signed_listings for directory, (_, names) in listings.items()
        ):
            return None
        return compute_digest(os.fsencode("\0".join([*paths, *filter(None, signatures)])))

    def _get_stat_signature(self, path: str) -> str | None:
        """Return the times, size and inode of `path` as a string, or None if they are unreliable.

        They are unreliable for a file modified within one timestamp resolution of the start of the
        run, because a second write could leave the same times.
        """
        if path in self._signatures:
            return self._signatures[path]
        self._signatures[path] = None
        if not _HAS_CHANGE_TIMES:
            return None
        try:
            stat_result = os.stat(path)
        except OSError:
            return None
        mtime_ns, ctime_ns = stat_result.st_mtime_ns, stat_result.st_ctime_ns
        cutoff_ns = self._start_time_ns - (
            _FINE_RESOLUTION_NS if ctime_ns % _CENTISECOND_NS else _COARSE_RESOLUTION_NS
        )
        if mtime_ns <= cutoff_ns and ctime_ns <= cutoff_ns:
            self._signatures[path] = (
                f"{mtime_ns} {ctime_ns} {stat_result.st_size} {stat_result.st_ino}"
            )
        return self._signatures[path]


def _compute_cache_key(settings: Settings, checker: Checker) -> str:
    """Return a digest of the settings and interpreter properties that affect results."""
    ignores = [(pattern, sorted(codes)) for pattern, codes in settings.per_file_ignores]
    other_settings = settings._replace(
        enabled=frozenset(), per_file_ignores=(), unsafe_fixes=False, baseline=None
    )
    test_paths = checker.layout.list_testpaths()
    # The file system encoding determines how paths are decoded.
    interpreter_key = sys.prefix, sys.getfilesystemencoding()
    return compute_digest(
        ascii(
            (sorted(settings.enabled), ignores, other_settings, test_paths, interpreter_key)
        ).encode()
    )


def _compute_checksum(body: bytes) -> bytes:
    """Return a digest of `body` and this installation, to reject corrupt or foreign caches."""
    return compute_digest(_get_installation_signature() + body).encode()


@cache
def _get_installation_signature() -> bytes:
    """Return bytes that change when envlint, LibCST, ruff or Python is reinstalled.

    Installations from git share a version number, so file times and sizes are included.
    """
    libraries = map(PathFinder.find_spec, ("libcst", "ruff"))
    paths = [library.origin for library in libraries if library and library.origin]
    paths += _iter_module_paths(os.path.dirname(envlint.__file__))
    signatures = [
        (stat_result.st_mtime_ns, stat_result.st_size)
        for stat_result in map(os.stat, sorted(paths))
    ]
    return repr((envlint.__version__, sys.version, signatures)).encode()


def _iter_module_paths(directory: str) -> Iterable[str]:
    for entry in os.scandir(directory):
        if entry.name.endswith(".py"):
            yield entry.path
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _iter_module_paths(entry.path)


def _compute_file_digest(path: str) -> str | None:
    try:
        return compute_digest(read_bytes(path))
    except OSError:
        return None


def _group_by_kind(
    dependencies: Dependencies, groups: dict[str, dict[str, str]]
) -> dict[str, dict[str, str]]:
    """Add `dependencies` to `groups` as `{kind: {argument: value}}`, for JSON. Return `groups`."""
    for (kind, argument), value in dependencies.items():
        groups.setdefault(kind, {})[argument] = value
    return groups


def _iter_items(groups: dict[str, dict[str, str]]) -> Iterator[tuple[DependencyKey, str]]:
    """Yield the dependencies in a result of `_group_by_kind`."""
    for name, values in groups.items():
        kind = DependencyKind(name)
        yield from (((kind, argument), value) for argument, value in values.items())


def _deserialize_finding(row: list[Any]) -> Finding:
    fields = dict(zip(Finding._fields, row, strict=True))
    for name in ("restore", "skipped_by", "unsafe_location"):
        fields[name] = fields[name] and Location(*fields[name])
    fields["calls"] = tuple(Location(*call) for call in fields["calls"])
    fields["resources"] = tuple(LeakedResource(*resource) for resource in fields["resources"])
    if fields["fix"]:
        title, edits, safe = fields["fix"]
        fields["fix"] = Fix(title, tuple(Edit(*edit) for edit in edits), safe)
    if fields["spanning_fix"]:
        paths, safe = fields["spanning_fix"]
        fields["spanning_fix"] = SpanningFix(tuple(paths), safe)
    fields["code"] = RuleCode(fields["code"])
    return Finding(**fields)
