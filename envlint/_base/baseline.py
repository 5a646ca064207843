"""The baseline file, which lists known findings to hide. docs/command.md has its format."""

import json
import os
from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from typing import NamedTuple

from envlint._base.disk import read_bytes, write_atomically
from envlint._base.errors import SettingsError
from envlint._base.findings import Finding, LeakedResource
from envlint._base.paths import to_portable_path
from envlint._base.printable import decode_path
from envlint._base.rules import RuleCode
from envlint._base.variables import normalize_name

FORMAT_VERSION = 2
STATIC_LEAK_CATEGORY = "static"
_SEPARATE_CATEGORIES = (RuleCode.LEAKED_AT_RUN_TIME, RuleCode.NOT_ANALYZED, RuleCode.UNUSED_NOQA)
_RESOURCE_KIND_BY_CODE: dict[str, str] = {
    RuleCode.ENV_NOT_RESTORED: "variable",
    RuleCode.CWD_NOT_RESTORED: "directory",
    RuleCode.PUTENV_NOT_RESTORED: "variable",
    RuleCode.ENVIRON_REBOUND: "environ",
    RuleCode.CALL_NOT_RESTORED: "variable",
}


class BaselineError(SettingsError):
    """The baseline file is missing, unreadable, invalid or in a newer format."""


class BaselineEntry(NamedTuple):
    """One resource that one line leaks, identified without a line number.

    An entry without `resource` is a line entry: it hides a whole line, whose alphabetically first
    variable is `variable`. Version 1 has only line entries. Version 2 has them for ENV901 and
    ENV902, and for the version 1 entries that no run has checked yet.
    """

    scope: str
    code: str
    """The rule code when the entry was written. Only its `category` is matched."""
    variable: str | None
    resource: str | None = None
    """The `LeakedResource.kind`."""

    @property
    def category(self) -> str:
        """One value for all static leaks, since an edit elsewhere can change a leak's code."""
        return self.code if self.code in _SEPARATE_CATEGORIES else STATIC_LEAK_CATEGORY

    @property
    def normalized_variable(self) -> str | None:
        return self.variable and normalize_name(self.variable)

    @property
    def key(self) -> Hashable:
        """Equal for entries that hide the same leak."""
        return self.scope, self.category, self.normalized_variable, self.resource

    def may_have_kind(self, kind: str) -> bool:
        """Return whether the entry may be for a resource of `kind`; a line entry's code tells."""
        return (self.resource or _RESOURCE_KIND_BY_CODE.get(self.code, kind)) == kind


def build_entries(finding: Finding) -> list[BaselineEntry]:
    """Return the entries that together hide `finding`."""
    return [
        BaselineEntry(finding.scope, finding.code, variable, kind)
        for kind, variable in finding.resources
    ] or [_build_line_entry(finding)]


def _build_line_entry(finding: Finding) -> BaselineEntry:
    return BaselineEntry(finding.scope, finding.code, finding.variable)


def match_line_entries(
    entries: Counter[BaselineEntry], findings: list[Finding]
) -> dict[int, BaselineEntry]:
    """Pair line entries with `findings`, and return the entry of each paired finding by index.

    Findings that still have their entry's code are paired first.
    """
    unpaired: dict[Hashable, list[BaselineEntry]] = {}
    for entry, count in entries.items():
        if entry.resource is None:
            unpaired.setdefault(entry.key, []).extend([entry] * min(count, len(findings)))
    pairs: dict[int, BaselineEntry] = {}
    for requires_same_code in (True, False) if unpaired else ():
        for index, finding in enumerate(findings):
            candidates = [] if index in pairs else unpaired.get(_build_line_entry(finding).key, [])
            for entry in candidates:
                has_kind = any(entry.may_have_kind(kind) for kind, _ in finding.resources)
                if entry.code == finding.code or (has_kind and not requires_same_code):
                    pairs[index] = entry
                    candidates.remove(entry)
                    break
    return pairs


def count_keys(entries: Iterable[tuple[BaselineEntry, int]]) -> Counter[Hashable]:
    """Return the total count of each key in the (entry, count) pairs of `entries`."""
    counts: Counter[Hashable] = Counter()
    for entry, count in entries:
        counts[entry.key] += count
    return counts


class Baseline:
    """The entries of a baseline file, counted per source file."""

    def __init__(self, path: str, *, may_be_absent: bool = False) -> None:
        self.path = path
        self._directory = os.path.realpath(os.path.dirname(path))
        self._directory_prefixes: dict[str, str] = {}
        self._data: bytes | None = None
        try:
            self._data = read_bytes(path)
        except FileNotFoundError:
            if not may_be_absent:
                advice = "create it with `envlint --update-baseline`"
                raise BaselineError(f"{path}: the baseline does not exist; {advice}") from None
        except OSError as error:
            raise BaselineError(f"{path}: the baseline cannot be read: {error.strerror}") from None
        self._entries_by_path = {} if self._data is None else _parse_baseline(self._data, path)

    def __len__(self) -> int:
        return sum(entries.total() for entries in self._entries_by_path.values())

    def filter_hidden(self, findings: list[Finding]) -> list[Finding]:
        """Return those of one file's `findings` for which every resource has an entry.

        If more findings match an entry than its count, the first ones are hidden.
        """
        entries = self.get_entries(self.get_relative_path(findings[0].path)) if findings else None
        if not entries:
            return []
        line_pairs = match_line_entries(entries, findings)
        remaining = count_keys(item for item in entries.items() if item[0].resource)
        hidden = []
        for index, finding in enumerate(findings):
            required = Counter(entry.key for entry in build_entries(finding))
            if index in line_pairs:
                hidden.append(finding)
            elif all(remaining[key] >= count for key, count in required.items()):
                remaining.subtract(required)
                hidden.append(finding)
        return hidden

    def has_entry(
        self,
        path: str,
        scope: str,
        code: str,
        resource: LeakedResource,
        line_variables: Collection[str],
    ) -> bool:
        """Return whether an entry covers a leak of `resource` that a test run showed in `scope`.

        A static entry for a computed name covers any variable. `line_variables` are all variables
        that the same line leaked, any of which a line entry may name.
        """
        expected = BaselineEntry(scope, code, resource.variable)
        names = set(map(normalize_name, line_variables))
        for entry in self.get_entries(self.get_relative_path(path)):
            if (entry.scope, entry.category) != (scope, expected.category):
                continue
            name = entry.normalized_variable
            is_listed = name == expected.normalized_variable
            if entry.category == STATIC_LEAK_CATEGORY and resource.variable:
                is_listed |= name is None or (entry.resource is None and name in names)
            if is_listed and entry.may_have_kind(resource.kind):
                return True
        return False

    def filter_visible(self, findings: list[Finding]) -> list[Finding]:
        """Return those of one file's `findings` that the baseline does not list."""
        hidden_ids = {id(finding) for finding in self.filter_hidden(findings)}
        return [finding for finding in findings if id(finding) not in hidden_ids]

    @property
    def exists(self) -> bool:
        return self._data is not None

    def get_relative_paths(self) -> list[str]:
        return list(self._entries_by_path)

    def get_entries(self, relative_path: str) -> Counter[BaselineEntry]:
        return self._entries_by_path.get(relative_path) or Counter()

    def add_entry(self, relative_path: str, entry: BaselineEntry) -> None:
        self._entries_by_path.setdefault(relative_path, Counter())[entry] += 1

    def remove_entry(self, relative_path: str, entry: BaselineEntry, count: int) -> None:
        self._entries_by_path[relative_path] -= Counter({entry: count})

    def save(self) -> None:
        """Write the file with one sorted entry per line, for small diffs. Raises `WriteError`."""
        blocks = []
        for relative_path, entries in sorted(self._entries_by_path.items()):
            rows = sorted(_format_entry(entry, count) for entry, count in entries.items())
            if rows:
                body = ",\n      ".join(rows)
                blocks.append(f"\n    {json.dumps(relative_path)}: [\n      {body}\n    ]")
        files = ",".join(blocks) + "\n  " if blocks else ""
        data = f'{{\n  "version": {FORMAT_VERSION},\n  "files": {{{files}}}\n}}\n'.encode()
        if data != self._data:
            write_atomically(self.path, data, expected=self._data)
            self._data = data

    def get_absolute_path(self, relative_path: str) -> str:
        try:
            os.fsencode(relative_path)
        except UnicodeEncodeError:  # the C locale
            relative_path = os.fsdecode(relative_path.encode("utf-8", "backslashreplace"))
        return os.path.normpath(os.path.join(self._directory, relative_path))

    def get_relative_path(self, path: str) -> str:
        """Return the key of `path`: relative to the baseline's directory, with forward slashes."""
        directory, filename = os.path.split(path)
        if directory not in self._directory_prefixes:
            relative = to_portable_path(os.path.realpath(directory), self._directory)
            prefix = "" if relative == os.curdir else relative.rstrip("/") + "/"
            self._directory_prefixes[directory] = prefix
        return decode_path(self._directory_prefixes[directory] + filename, "surrogateescape")


def _format_entry(entry: BaselineEntry, count: int) -> str:
    resource = {"resource": entry.resource} if entry.resource else {}
    fields = {"scope": entry.scope, **resource, "variable": entry.variable, "code": entry.code}
    return json.dumps({**fields, "count": count})


def _parse_baseline(data: bytes, path: str) -> dict[str, Counter[BaselineEntry]]:
    def build_error(cause: object) -> BaselineError:
        advice = "restore it, or delete it and run `envlint --update-baseline`"
        return BaselineError(f"{path}: the baseline is invalid ({cause}); {advice}")

    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise build_error(f"not JSON: {error}") from None
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise build_error("it has no version")
    if version > FORMAT_VERSION:
        raise BaselineError(
            f"{path}: the baseline has version {version}, which is newer than this envlint reads"
            f" ({FORMAT_VERSION}); upgrade envlint"
        )
    if not isinstance(document.get("files"), dict):
        raise build_error('it has no "files" object')
    files: dict[str, Counter[BaselineEntry]] = {}
    for relative_path, rows in document["files"].items():
        if not isinstance(rows, list):
            raise build_error(f"{relative_path} has no list of entries")
        files[relative_path] = Counter()
        for row in rows:
            match row:
                case {
                    "scope": str(scope),
                    "code": str(code),
                    "variable": str() | None as variable,
                    "count": int(count),
                } if count > 0 and row.get("resource") in (None, *_RESOURCE_KIND_BY_CODE.values()):
                    entry = BaselineEntry(scope, code, variable, row.get("resource"))
                    files[relative_path][entry] += count
                case _:
                    fields = "scope, resource, variable, code or count"
                    raise build_error(f"an entry of {relative_path} lacks a valid {fields}")
    return files
