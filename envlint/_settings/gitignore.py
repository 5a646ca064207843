"""Match paths against `.gitignore` files, for a scan that never enters an ignored directory.

Importing pathspec and testing every pattern on every path would take longer than a whole cached
run. So entries are first filtered by basename, and pathspec decides only the complex patterns.
"""

import os
import re
from fnmatch import fnmatchcase
from functools import cache
from typing import NamedTuple

lazy from pathspec import GitIgnoreSpec

from envlint._base.disk import read_bytes
from envlint._settings.git import get_exclude_file

_WILDCARD_REGEXES = {"*": ".*", "?": ".+", "[": ".+"}
"""Supersets, by first character. git matches `?` and a bracket against one byte of a name."""
_PLAIN_BRACKET = r"\[(?:a-[a-z]|A-[A-Z]|0-[0-9]|[A-Za-z0-9._])++\]"
"""A bracket that means the same in a regular expression."""


class _IgnoreRule(NamedTuple):
    pattern: str
    """The pattern without a leading `!` or a trailing slash."""
    is_ignore: bool
    """False for a negated pattern, which starts with `!`."""
    is_directory_only: bool
    literal_name: str | None
    """The last segment of the pattern, unless it has a wildcard or an escape."""
    name_regex: str
    """Matches every basename that the pattern matches, and no other if `is_simple`."""
    path_literal: str
    """A substring of every relative path that the pattern matches; "" if it names no directory."""

    @property
    def is_simple(self) -> bool:
        """Whether the pattern is only literal text and `*`."""
        return not re.search(r"[][?\\\s]|\*\*|//|/\Z|\A\Z", self.pattern)

    def matches(self, name: str, relative_path: str) -> bool:
        if not (
            self.path_literal in relative_path and re.fullmatch(self.name_regex, name, re.DOTALL)
        ):
            return False
        if not self.is_simple:
            return _matches_pattern(self.pattern, relative_path)
        pattern = self.pattern.removeprefix("/")
        # With equally many slashes, no `*` can match one.
        return "/" not in self.pattern or (
            pattern.count("/") == relative_path.count("/") and fnmatchcase(relative_path, pattern)
        )


class IgnoreFile:
    """The rules of the ignore file at `path`, which are relative to `directory`."""

    def __init__(self, directory: str, path: str) -> None:
        self._prefix_length = len(os.path.join(directory, ""))
        try:
            text = os.fsdecode(read_bytes(path).removeprefix(b"\xef\xbb\xbf"))
        except OSError:
            text = ""  # as git does
        lines = (line.removesuffix("\r") for line in reversed(text.split("\n")))
        self._rules = [_parse_rule(line) for line in lines if line.strip() and line[0] != "#"]
        # Most rules name one file. A set finds those without compiling a regex for them.
        self._literal_names = {rule.literal_name for rule in self._rules}
        wildcard_rules = [rule for rule in self._rules if rule.literal_name is None]
        # The name regex of `build/*` matches every entry, so its directory is compared instead.
        self._path_literals = {rule.path_literal for rule in wildcard_rules} - {""}
        regexes = {rule.name_regex for rule in wildcard_rules if not rule.path_literal}
        self._wildcard_regex = re.compile("|".join(sorted(regexes)) or "(?!)", re.DOTALL)

    def match_entry(self, path: str, name: str, is_directory: bool) -> bool | None:
        """Return whether the last rule that matches `path` ignores it; None if no rule matches."""
        relative_path = path[self._prefix_length :].replace(os.sep, "/")
        has_name_match = self._wildcard_regex.fullmatch(name)
        has_path_match = any(map(relative_path.__contains__, self._path_literals))
        if not (has_name_match or has_path_match or name in self._literal_names):
            return None
        for rule in self._rules:
            if rule.literal_name is not None:
                is_candidate = rule.literal_name == name
            else:
                is_candidate = bool(has_path_match if rule.path_literal else has_name_match)
            if (
                is_candidate
                and (is_directory or not rule.is_directory_only)
                and rule.matches(name, relative_path)
            ):
                return rule.is_ignore
        return None


def is_ignored(
    ignore_files: tuple[IgnoreFile, ...], path: str, name: str, is_directory: bool
) -> bool:
    """Return whether git ignores `path`, whose basename is `name`.

    `ignore_files` is ordered from the nearest directory to the farthest.
    """
    for ignore_file in ignore_files:
        result = ignore_file.match_entry(path, name, is_directory)
        if result is not None:
            return result
    return False


def extend_ignore_files(
    directory: str, inherited: tuple[IgnoreFile, ...], *, is_repository: bool, has_gitignore: bool
) -> tuple[IgnoreFile, ...]:
    """Return the ignore files that apply in `directory`, nearest first.

    A repository root discards the `inherited` files, as git does.
    """
    if is_repository:
        inherited = (IgnoreFile(directory, get_exclude_file(directory)),)
    if has_gitignore:
        return (IgnoreFile(directory, os.path.join(directory, ".gitignore")), *inherited)
    return inherited


def load_ancestor_ignore_files(start: str, root: str) -> tuple[IgnoreFile, ...]:
    """Return the ignore files of the ancestors of the directory `start`, nearest first.

    The search ends at the repository root or, outside a repository, at the project `root`.
    """
    ancestors = [start]
    while not os.path.exists(os.path.join(ancestors[-1], ".git")):
        parent = os.path.dirname(ancestors[-1])
        if parent == ancestors[-1]:
            ancestors = [directory for directory in ancestors if len(directory) >= len(root)]
            break
        ancestors.append(parent)
    ignore_files: tuple[IgnoreFile, ...] = ()
    for index in range(len(ancestors) - 1, 0, -1):
        directory, child = ancestors[index], ancestors[index - 1]
        ignore_files = extend_ignore_files(
            directory,
            ignore_files,
            is_repository=os.path.exists(os.path.join(directory, ".git")),
            has_gitignore=os.path.isfile(os.path.join(directory, ".gitignore")),
        )
        if is_ignored(ignore_files, child, os.path.basename(child), is_directory=True):
            ignore_files = ()  # an explicitly named directory is checked even if ignored
    return ignore_files


def _parse_rule(line: str) -> _IgnoreRule:
    pattern = line if line.endswith("\\ ") else line.rstrip(" ")
    is_ignore = not pattern.startswith("!")
    pattern = pattern.removeprefix("!")
    is_directory_only = pattern.endswith("/")
    pattern = pattern.removesuffix("/")
    directory, _, segment = pattern.rpartition("/")
    if directory == "**" and segment.strip("*"):
        pattern = segment  # It matches at any depth too, and needs no pathspec.
    literal_name = None if any(char in segment for char in "[*?\\") else segment
    tokens = re.findall(rf"\*+|{_PLAIN_BRACKET}|\[.*\]|\?|\\.?|[^*?[\\]+|\[", segment)
    name_regex = "".join(map(_translate_token, tokens))
    path = pattern.removeprefix("**/")
    path_literal = re.split(r"[][*?\\\s]", path)[0].lstrip("/") if "/" in path else ""
    return _IgnoreRule(
        pattern, is_ignore, is_directory_only, literal_name, name_regex, path_literal
    )


def _translate_token(token: str) -> str:
    if token[0] == "[" and re.fullmatch(_PLAIN_BRACKET, token):
        return token
    return _WILDCARD_REGEXES.get(token[0]) or re.escape(token.removeprefix("\\"))


def _matches_pattern(pattern: str, relative_path: str) -> bool:
    if "/" not in pattern:
        relative_path = relative_path.rpartition("/")[2]
    regex = _compile_pattern(pattern)
    if regex is None or not (match := regex.search(relative_path)):
        return False
    if "**" not in pattern:
        return pattern.lstrip("/").count("/") == relative_path.count("/")
    # pathspec also matches descendants of a match, which a later `!` rule may have re-included.
    return not any(match.groups())


@cache
def _compile_pattern(pattern: str) -> re.Pattern[str] | None:
    line = "\\" + pattern if pattern.startswith(("!", "#")) else pattern
    try:
        parsed = GitIgnoreSpec.from_lines([line]).patterns
    except ValueError, re.error:
        return None  # git skips a malformed line
    return next((getattr(rule, "regex", None) for rule in parsed), None)
