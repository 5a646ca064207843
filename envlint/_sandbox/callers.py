"""Determine from the call stack on whose behalf an operation is performed."""

import sys
lazy from collections.abc import Iterator
lazy from opcode import opmap
lazy from types import FrameType

from envlint._sandbox.system import resolve_path

_ENVIRON_MODULES = (
    "os.",
    "collections.abc.",
    "_collections_abc.",
    "envlint._sandbox.",
    "envlint._pytest_plugin.watch.interception.",
)
_PATCHING_MODULES = ("_pytest.monkeypatch.", "unittest.mock.", "mock.mock.")
_RUNNER_MODULES = (
    "_pytest.",
    "pluggy.",
    "xdist.",
    "execnet.",
    "coverage.",
    "pytest_cov.",
    "envlint.",
)
# These modules change only their own caches and reports, whose names may vary from run to run.
_TOOL_MODULES = (
    *("_pytest.assertion.", "_pytest.cacheprovider.", "_pytest.junitxml.", "_pytest.pathlib."),
    *("_pytest.tmpdir.", "coverage.", "pytest_cov.", "envlint._pytest_plugin.report."),
)
# These run `uname`, `ldconfig` and the like once per process, in whichever test asks first.
_SYSTEM_QUERY_MODULES = ("platform.", "ctypes.util.", "uuid.")


def get_module_prefix(frame: FrameType) -> str:
    """Return the name of the module of `frame`, followed by a dot."""
    return f"{frame.f_globals.get('__name__')}."


def _iter_frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_standard_library(frame: FrameType) -> bool:
    package = get_module_prefix(frame).partition(".")[0]
    return package in sys.stdlib_module_names


def is_environ_frame(frame: FrameType) -> bool:
    """Return whether `frame` belongs to the implementation of `os.environ` or to its wrappers."""
    return get_module_prefix(frame).startswith(_ENVIRON_MODULES)


def _find_direct_caller(frame: FrameType) -> FrameType:
    """Return the first frame from `frame` outwards that does not implement `os.environ`."""
    return next((caller for caller in _iter_frames(frame) if not is_environ_frame(caller)), frame)


def _find_responsible_module(frame: FrameType) -> str:
    """Return the prefix of the innermost calling module outside the standard library."""
    for caller in _iter_frames(_find_direct_caller(frame)):
        prefix = get_module_prefix(caller)
        if not _is_standard_library(caller) or prefix.startswith(_SYSTEM_QUERY_MODULES):
            return prefix
    return ""


def is_called_by_tool(frame: FrameType) -> bool:
    """Return whether `frame` works for a tool that is trusted with its own files and commands."""
    if get_module_prefix(frame) == "importlib._bootstrap_external.":
        return True  # It writes bytecode, also under PYTHONPYCACHEPREFIX.
    return _find_responsible_module(frame).startswith(_TOOL_MODULES + _SYSTEM_QUERY_MODULES)


def is_environ_use(frame: FrameType, *, is_scan: bool) -> bool:
    """Return whether the read of `os.environ` in `frame` can influence what a test does.

    Reads by pytest or by a patch cannot. Nor can a scan by the standard library, which only passes
    the variables on, as `subprocess` does.
    """
    caller = _find_direct_caller(frame)
    if get_module_prefix(caller).startswith(_PATCHING_MODULES):
        return False
    if is_scan and _is_standard_library(caller):
        return False
    return not _find_responsible_module(caller).startswith(_RUNNER_MODULES)


def is_called_from(frame: FrameType, lines: set[tuple[str, int]]) -> bool:
    """Return whether the access to `os.environ` in `frame` is on a (path, line) in `lines`."""
    if not lines:
        return False
    caller = _find_direct_caller(frame)
    return (resolve_path(caller.f_code.co_filename), caller.f_lineno) in lines


def is_discarded_pop(frame: FrameType) -> bool:
    """Return whether the read in `frame` is for an `os.environ.pop` whose result is unused."""
    caller = _find_direct_caller(frame)
    callee = next((each for each in _iter_frames(frame) if each.f_back is caller), None)
    if callee is None or callee.f_code.co_name != "pop":
        return False
    following_opcodes = caller.f_code.co_code[caller.f_lasti + 2 :: 2]
    next_opcode = next((each for each in following_opcodes if each != opmap["CACHE"]), None)
    return next_opcode == opmap["POP_TOP"]


def is_called_by(frame: FrameType, module: str, function: str) -> bool:
    """Return whether `module.function` is the direct caller of the `os.environ` method."""
    caller = _find_direct_caller(frame)
    return get_module_prefix(caller) == f"{module}." and caller.f_code.co_name == function


def find_project_site(frame: FrameType, project_root: str) -> str | None:
    """Return `path:line` for the innermost frame of a project file, relative to `project_root`."""
    for caller in _iter_frames(frame):
        path = caller.f_code.co_filename.replace("\\", "/")
        relative_path = path.removeprefix(project_root.replace("\\", "/") + "/")
        if relative_path != path and "site-packages" not in path:
            return f"{relative_path}:{caller.f_lineno}"
    return None
