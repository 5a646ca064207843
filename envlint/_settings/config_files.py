"""Read and parse TOML and INI configuration files."""

import io
import os
from typing import Any
lazy import configparser
lazy import tomllib

from envlint._base.disk import read_bytes
from envlint._base.errors import SettingsError

type TomlTable = dict[str, Any]


class ConfigFiles:
    """A reader that caches each configuration file's bytes and parsed TOML."""

    def __init__(self) -> None:
        self._data: dict[str, bytes] = {}
        self._documents: dict[str, TomlTable] = {}

    def _read_bytes(self, path: str) -> bytes:
        if path not in self._data:
            try:
                self._data[path] = read_bytes(path)
            except OSError as error:
                raise SettingsError(f"{path}: cannot be read: {error.strerror}", path) from None
        return self._data[path]

    def read_text(self, path: str) -> str:
        """Return the text of `path`, or "" if it is unreadable. Invalid UTF-8 is replaced."""
        try:
            return self._read_bytes(path).decode("utf-8-sig", "replace")
        except SettingsError:
            return ""

    def read_toml(self, path: str) -> TomlTable:
        if path not in self._documents:
            try:
                text = self._read_bytes(path).decode("utf-8-sig")
            except UnicodeDecodeError as error:
                message = f"{path}: is not UTF-8, as TOML must be: {error}"
                raise SettingsError(message, path) from None
            self._documents[path] = parse_toml(text, path)
        return self._documents[path]

    def read_toml_if_valid(self, path: str) -> TomlTable:
        """Return the TOML in `path`, or {} on an error, which the file's own tool reports."""
        try:
            return self.read_toml(path)
        except SettingsError:
            return {}

    def read_ini_section(self, path: str, name: str) -> dict[str, str] | None:
        """Return the section `name` of the INI file `path`, or None if it is absent.

        Only that section is parsed, because other tools' sections may not be valid for
        configparser.
        """
        text = self.read_text(path)
        if f"[{name}]" not in text:
            return None
        lines = io.StringIO(text, newline=None).readlines()
        headers = [index for index, line in enumerate(lines) if line.startswith("[")]
        start = next((index for index in headers if lines[index].startswith(f"[{name}]")), None)
        if start is None:
            return None
        end = next((index for index in headers if index > start), None)
        parser = configparser.RawConfigParser(strict=False)
        parser.optionxform = str  # type: ignore[assignment, method-assign]  # keep the case of keys
        try:
            parser.read_file([""] * start + lines[start:end], path)
        except configparser.Error as error:
            cause = " ".join(str(error).split())
            raise SettingsError(f"{path}: cannot be parsed: {cause}", path) from None
        return {key: value for section in parser.sections() for key, value in parser.items(section)}


def parse_toml(text: str, origin: str) -> TomlTable:
    """Parse `text`, or raise a `SettingsError` that names `origin`, a file or an option."""
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        line = error.lineno if isinstance(error, tomllib.TOMLDecodeError) else None
        raise SettingsError(f"{origin}: is not valid TOML: {error}", origin, line=line) from None


def resolve_extend_path(path: str, extend: str) -> str:
    """Resolve the `extend` setting of the file at `path` to an absolute path, as ruff does."""
    expanded = os.path.expandvars(os.path.expanduser(extend))
    return os.path.abspath(os.path.join(os.path.dirname(path), expanded))


def get_table(document: TomlTable, *keys: str) -> TomlTable:
    """Return the table nested in `document` under `keys`, or {} if there is none."""
    for key in keys:
        value = document.get(key)
        document = value if isinstance(value, dict) else {}
    return document
