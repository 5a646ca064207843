"""Format commands for a POSIX shell, or for cmd.exe on Windows, without printing secrets."""

import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise

from envlint._base.nodeids import get_nodeid_path
from envlint._base.paths import to_portable_path

_IS_WINDOWS = os.name == "nt"
_MIN_SECRET_LENGTH = 6
_SECRET_NAME = re.compile(r"PASS|PWD?$|SECRET|TOKEN|KEY$|CREDENTIAL", re.IGNORECASE)
_SHELL_MANAGED_VARIABLES = ("PWD", "OLDPWD", "_")
_SECRET_OPTION = (
    r"(?<![\w-])-*(?P<name>(?:[a-z0-9]+[-_])*[a-z]*"
    r"(?:(?<![a-z])(?:pass|pw|key|auth)|passw(?:or)?d|passphrase|pwd|secret|token|apikey|credentials?))"
)
# As in `--db-password=VALUE`, or up to a separator as in `user=me;password=VALUE;port=1`.
_SECRET_ASSIGNMENT = re.compile(
    rf"(?P<whole>^(?=--))?{_SECRET_OPTION}=(?P<value>(?(whole).+|[^;&]+))",
    re.IGNORECASE | re.DOTALL,
)
_SECRET_OPTION_WITHOUT_VALUE = re.compile(rf"(?=--){_SECRET_OPTION}", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/\s]+)@")
_GENERATED_OPTION_PREFIXES = ("--envlint", "--deselect=", "no:")


def format_command(
    options: Iterable[str],
    targets: Iterable[str],
    environ: Mapping[str, str],
    program: str = "pytest",
) -> str:
    """Return the quoted command line `program options targets`.

    Where an option contains the value of a variable in `environ`, which may be a secret, the
    command references the variable instead. Any other value of an option such as `--password`
    becomes a variable that the user has to set.
    """
    names_by_value = {
        value: name
        for name, value in environ.items()
        if value and name.isascii() and name.isidentifier() and name not in _SHELL_MANAGED_VARIABLES
    }
    quoted_options = (
        _quote_option(argument, previous, names_by_value)
        for previous, argument in pairwise(["", *options])
    )
    return " ".join([program, *quoted_options, *map(quote_argument, targets)])


def append_options(arguments: Sequence[str], options: Sequence[str]) -> list[str]:
    """Return `arguments` with `options` added last, to take precedence, but before any `--`."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    return [*arguments[:end], *options, *arguments[end:]]


def _quote_option(argument: str, previous: str, names_by_value: Mapping[str, str]) -> str:
    """Quote `argument`, replacing each possible secret in it with a variable reference.

    `previous` is the preceding argument, which may be the option that `argument` is the value of.
    """
    if argument.startswith(_GENERATED_OPTION_PREFIXES):
        return quote_argument(argument)
    parts: list[tuple[str, str]] = []
    offset = 0
    for start, end, name in sorted(_find_secret_spans(argument, previous, names_by_value)):
        parts.append((argument[offset:start], name))
        offset = end
    if not parts:
        return quote_argument(argument)
    if _IS_WINDOWS:
        return _quote_for_cmd(parts, argument[offset:])
    pieces = [
        (text and quote_argument(text))
        + (f'"${name}"' if name in names_by_value.values() else f'"${{{name}:?}}"')
        for text, name in parts
    ]
    return "".join(pieces) + (argument[offset:] and quote_argument(argument[offset:]))


def _quote_for_cmd(parts: Sequence[tuple[str, str]], suffix: str) -> str:
    """Return one cmd.exe argument: each (text, variable name) of `parts`, then `suffix`.

    A quotation mark is doubled, so cmd.exe and the program agree on which text is quoted. A percent
    sign is enclosed in quotation marks, so it cannot start a variable reference.
    """

    def escape_text(text: str) -> str:
        text = re.sub(r'(\\+)(?=["%])', r"\1\1", text)
        return text.replace('"', '""').replace("%", '"%"')

    prefix = "".join(f"{escape_text(text)}%{name}%" for text, name in parts)
    trailing_backslashes = suffix[len(suffix.rstrip("\\")) :]
    return f'"{prefix}{escape_text(suffix)}{trailing_backslashes}"'


def _iter_password_spans(argument: str, previous: str) -> Iterator[tuple[int, int, str]]:
    """Yield (start, end, variable name) for each part of `argument` labelled as a secret."""
    for match in _URL_PASSWORD.finditer(argument):
        yield *match.span(1), "URL_PASSWORD"
    for assignment in _SECRET_ASSIGNMENT.finditer(argument):
        yield *assignment.span("value"), _to_variable_name(assignment["name"])
    option = _SECRET_OPTION_WITHOUT_VALUE.fullmatch(previous)
    # After a flag such as `--no-auth`, the next argument is an option or a test path.
    if option and argument[:1] not in ("", "-") and not os.path.exists(get_nodeid_path(argument)):
        yield 0, len(argument), _to_variable_name(option["name"])


def _to_variable_name(option_name: str) -> str:
    name = option_name.upper().replace("-", "_")
    return (
        name if name.isidentifier() and name not in _SHELL_MANAGED_VARIABLES else f"OPTION_{name}"
    )


def _find_secret_spans(
    argument: str, previous: str, names_by_value: Mapping[str, str]
) -> list[tuple[int, int, str]]:
    """Return non-overlapping (start, end, variable name) for possible secrets in `argument`.

    A secret that no variable holds gets a new name. The longer of two overlapping spans is kept.
    """
    value_start = 2 if argument.startswith("-") else 0
    if argument.startswith("--"):
        value_start = argument.find("=") + 1 or len(argument)
    passwords = []
    for start, end, name in _iter_password_spans(argument, previous):
        while name in names_by_value.values():  # That variable holds another value.
            name += "_VALUE"
        passwords.append((start, end, names_by_value.get(argument[start:end], name)))
    values = []
    for value, name in names_by_value.items():
        if value in argument and (len(value) >= _MIN_SECRET_LENGTH or _SECRET_NAME.search(name)):
            text = re.escape(value)
            pattern = text if len(value) >= _MIN_SECRET_LENGTH else rf"(?<![^\W_]){text}(?![^\W_])"
            matches = re.compile(pattern).finditer(argument, value_start)
            values += [(*match.span(), name) for match in matches]
    spans: list[tuple[int, int, str]] = []
    for start, end, name in sorted([*values, *passwords], key=lambda span: span[0] - span[1]):
        if all(end <= other[0] or other[1] <= start for other in spans):
            spans.append((start, end, name))
    return spans


def quote_argument(argument: str) -> str:
    """Quote `argument` for the shell. On POSIX, write unprintable characters as octal escapes."""
    if _IS_WINDOWS:
        return (
            argument if re.fullmatch(r"[\w+=:./\\-]+", argument) else _quote_for_cmd([], argument)
        )
    if argument.isprintable():
        return shlex.quote(argument)
    escaped = "".join(
        character
        if character.isprintable() and character != "\\"
        else "".join(f"\\0{byte:03o}" for byte in character.encode(errors="surrogateescape"))
        for character in argument
    )
    return f'"$(printf %b {shlex.quote(escaped)})"'


def is_file_nodeid(nodeid: str) -> bool:
    return "::" not in nodeid


def to_pytest_argument(nodeid: str, root: str, directory: str) -> str:
    """Return the argument with which a pytest started in `directory` collects `nodeid`.

    `nodeid` is relative to `root`. pytest rejects a path that contains `[`, so for such a path the
    result is its nearest ancestor directory without one.
    """
    path, separator, rest = nodeid.partition("::")
    if root != directory:
        path = to_portable_path(os.path.join(root, path), directory)
    # pytest would parse the path as an option or as an argument file.
    if path.startswith(("-", "@")):
        path = f"./{path}"
    if "[" in path:
        return path.partition("[")[0].rpartition("/")[0] or "."
    return path + separator + rest


def build_order_options(nodeids: Sequence[str]) -> list[str]:
    """Return `--envlint-order=list:...` if positional arguments cannot express `nodeids`.

    That is the case if a test occurs twice or a path contains `[`. Otherwise return no option.
    """
    if len(set(nodeids)) == len(nodeids) and not any(
        "[" in get_nodeid_path(node) for node in nodeids
    ):
        return []
    tests = [nodeid for nodeid in nodeids if not is_file_nodeid(nodeid)]
    return [f"--envlint-order=list:{json.dumps(tests)}"]
