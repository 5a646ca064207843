"""Heuristics that infer from a dotted name what unanalyzed code does.

A call within the name is written `()`, as in `unittest.mock.patch().start`.
"""

import re
import sys

_NON_RAISING_FUNCTIONS = ("os.getpid", "os.getuid", "os.close", "sys.exc_info", "sys.exception")
_RAISING_BUILTINS = ("open", "exec", "eval", "map", "int", "float", "__import__")
_PATH_OBJECT_PREFIXES = ("path.", "py.path.", "tmpdir", "self.tmpdir")
_CODE_RUNNING_MODULES = ("asyncio", "builtins", "concurrent", "importlib", "runpy", "threading")
_PYTEST_NAMES = ("pytest", "request", "tmp_path", "tmpdir", "capsys", "capfd", "caplog", "mocker")
_SAVED_VALUE_WORD = (
    r"(old|orig|original|prev|previous|saved?|start|starting|initial|curr?|current|cwd|pwd)"
    r"(dir|directory|cwd|pwd|wd|path|env|environ|val|value)?\d*"
)


def may_call_project_code(dotted_name: str) -> bool:
    """Return whether calling `dotted_name` may run project code that is not passed to it."""
    root, dot, _ = dotted_name.partition(".")
    if dotted_name == "builtins.open" or is_assertion(dotted_name):
        return False
    is_standard = root in sys.stdlib_module_names and root not in _CODE_RUNNING_MODULES
    return not (dot and (is_standard or not root or root in _PYTEST_NAMES))


def is_inert_call(dotted_name: str) -> bool:
    """Return whether `dotted_name` is assumed neither to raise nor to call its arguments."""
    owner, _, name = dotted_name.rpartition(".")
    if dotted_name.startswith("builtins."):
        return not (owner == "builtins" and name in _RAISING_BUILTINS)
    is_path_function = owner == "os.path" and name.isidentifier()
    return (
        is_path_function
        or dotted_name in _NON_RAISING_FUNCTIONS
        or dotted_name.startswith(("logging.", "functools.wraps"))
    )


def is_mock_name(dotted_name: str) -> bool:
    """Return whether `dotted_name` is `unittest.mock.patch`, a mock class, or a member of one."""
    if not dotted_name.startswith("unittest.mock."):
        return False
    factory = dotted_name.split(".")[2].replace("()", "")
    return factory == "patch" or factory.endswith("Mock")


def is_assertion(dotted_name: str) -> bool:
    return dotted_name.rpartition(".")[2].lstrip("_").startswith("assert")


def is_path_object(dotted_name: str) -> bool:
    """Return whether `dotted_name` comes from `py.path`, like `tmpdir`, or the `path` package."""
    return dotted_name.startswith(_PATH_OBJECT_PREFIXES)


def is_saved_value_name(dotted_name: str) -> bool:
    """Return whether the last part of `dotted_name` has a word for a saved value: `old_cwd`."""
    name = dotted_name.rpartition(".")[2]
    words = re.split(r"_|(?<=[a-z])(?=[A-Z])", name) if name.isidentifier() else []
    return any(re.fullmatch(_SAVED_VALUE_WORD, word.lower()) for word in words)


def is_directory_getter(dotted_name: str) -> bool:
    """Return whether `dotted_name` is like `compat.getcwd`, or `cwd` of a subclass of `Path`."""
    return dotted_name.endswith((".getcwd", ".cwd"))
