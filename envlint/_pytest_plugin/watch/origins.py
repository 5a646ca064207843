"""Determine from the call stack which code is responsible for a read or a write."""

import os
import sys
from collections.abc import Iterator
from inspect import CO_GENERATOR
from types import FrameType
from typing import Any, NamedTuple

_ENVIRON_IMPLEMENTATION_MODULES = frozenset(
    {"os", "collections.abc", "_collections_abc", "envlint._pytest_plugin.watch.interception"}
)
_PATCHING_MODULES = frozenset({"_pytest.monkeypatch", "unittest.mock", "mock.mock"})
_UNDO_FUNCTIONS = frozenset({"undo", "_unpatch_dict", "__exit__"})
_CLEANUP_FUNCTIONS = frozenset({"tearDown", "asyncTearDown", "doCleanups", "__exit__", "__aexit__"})
# A non-wrapper implementation of these hooks calls the test or fixture, whose writes count.
_HOOKS_RUNNING_USER_CODE = frozenset(
    {"pytest_pyfunc_call", "pytest_runtest_call", "pytest_fixture_setup"}
)


class CallSite(NamedTuple):
    path: str
    line: int

    def __str__(self) -> str:
        return f"{self.path}:{self.line}"


class AccessOrigin(NamedTuple):
    """A summary of the call stack of one access to the environment or the working directory."""

    sites: tuple[CallSite, ...]
    """The project's frames, innermost first."""
    library: str | None
    """The calling module, if it is not part of the project."""
    function: str
    """The name of the calling function."""
    writer: str
    """The qualified name of the calling function, such as `app.auth.login`."""
    on_import_of: str | None
    """The module whose top level is running, if other code of the project is importing it."""
    method: str
    """The name of the `os.environ` method that was called."""
    is_patch_undo: bool
    """Whether `monkeypatch` or `mock` is undoing a patch."""
    is_cleanup: bool
    is_configuration: bool
    """Whether a pytest hook, or the top level of a `conftest.py` or test package, is running."""

    @property
    def site(self) -> CallSite | None:
        return self.sites[0] if self.sites else None

    @property
    def is_patch(self) -> bool:
        return self.library in _PATCHING_MODULES

    @property
    def is_use(self) -> bool:
        """Whether the caller uses the value. Patching, `clear`, pytest and envlint do not."""
        by_pytest = (self.library or "").startswith(("_pytest.", "envlint."))
        return not (self.is_patch or by_pytest or self.method == "clear")

    @property
    def is_delenv(self) -> bool:
        return self.is_patch and self.function == "delitem"


def get_frame_module(frame: FrameType) -> str:
    try:
        return str(frame.f_globals["__name__"])
    except KeyError:  # Not a default for `get`: each read of `f_code` raises an audit event.
        return frame.f_code.co_filename


def iter_user_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield the frames from the caller of `os.environ` or `os` out to the enclosing pytest hook."""
    while frame is not None and get_frame_module(frame) in _ENVIRON_IMPLEMENTATION_MODULES:
        frame = frame.f_back
    in_hook = False
    while frame is not None:
        module = get_frame_module(frame)
        if not module.startswith("pluggy."):
            yield frame
            in_hook = module.startswith("_pytest.") or frame.f_code.co_name.startswith("pytest_")
        elif in_hook or _is_called_by_pytest(frame):  # a library may have hooks of its own
            return
        frame = frame.f_back


def _is_called_by_pytest(frame: FrameType) -> bool:
    while frame.f_back is not None and get_frame_module(frame).startswith("pluggy."):
        frame = frame.f_back
    return get_frame_module(frame).startswith(("_pytest.", "xdist."))


class FrameResolver:
    """Maps stack frames to lines in the project, as opposed to libraries.

    `root` is pytest's rootdir. The `os.path` functions are bound in `__init__`, because tests mock
    them.
    """

    def __init__(self, root: str, project_root: str) -> None:
        self._sep = os.sep
        self._root = root
        self._normalize_path = os.path.normpath
        self._roots = [
            (resolve(directory).rstrip(os.sep) + os.sep, os.path.relpath(directory, root))
            for directory in (root, project_root)
            for resolve in (os.path.abspath, os.path.realpath)
        ]
        library_directories = {
            sys.prefix,
            sys.base_prefix,
            os.path.dirname(os.path.dirname(__file__)),
        }
        self._library_prefixes = tuple(
            directory + os.sep
            for directory in library_directories
            if not (root + os.sep).startswith(directory + os.sep)
        )
        self._paths: dict[str, str | None] = {}
        self._last_patch: tuple[object, AccessOrigin] | None = None
        self._teardown_origins: dict[str, AccessOrigin] = {}
        self.doctest: Any = None
        """The running `doctest.DocTest`, whose examples have no file name of their own."""

    def get_relative_path(self, filename: str) -> str | None:
        """Return `filename` relative to pytest's rootdir, or None if it is not a project file."""
        if filename not in self._paths:
            self._paths[filename] = self._compute_relative_path(filename)
        return self._paths[filename]

    def get_absolute_path(self, path: str) -> str:
        return self._normalize_path(f"{self._root}{self._sep}{path}")

    def _compute_relative_path(self, filename: str) -> str | None:
        if filename.startswith(self._library_prefixes):
            return None
        for prefix, relative_root in self._roots:
            if filename.startswith(prefix):
                suffix = filename[len(prefix) :]
                if "site-packages" in suffix:
                    return None
                return (suffix if relative_root == "." else f"{relative_root}/{suffix}").replace(
                    self._sep, "/"
                )
        return None

    def get_site(self, frame: FrameType) -> CallSite | None:
        """Return the current line of `frame`, or None if its code is not in the project."""
        filename, test = frame.f_code.co_filename, self.doctest
        if test is None and self._paths.get(filename, "") is None:
            return None  # Most frames are pytest's, and `f_lineno` searches a table.
        line = frame.f_lineno or 0
        if test is not None and filename.startswith(f"<doctest {test.name}["):
            example = test.examples[int(filename[filename.rindex("[") + 1 : -2])]
            filename, line = str(test.filename), (test.lineno or 0) + example.lineno + line
        path = self.get_relative_path(filename)
        return None if path is None else CallSite(path, line)

    def get_origin(self, frame: FrameType) -> AccessOrigin:
        method_frame = frame
        while (
            method_frame.f_back is not None
            and get_frame_module(method_frame.f_back) in _ENVIRON_IMPLEMENTATION_MODULES
        ):
            method_frame = method_frame.f_back
        caller = method_frame.f_back
        function = caller.f_code.co_name if caller else ""
        if function == "undo" and caller and _is_monkeypatch_fixture(caller.f_back):
            # Only pytest's frames are above the fixture's teardown, so all tests share the origin.
            method = method_frame.f_code.co_name
            if method not in self._teardown_origins:
                self._teardown_origins[method] = self._build_origin(frame, method_frame)
            return self._teardown_origins[method]
        if caller is None or function not in ("_unpatch_dict", "_clear_dict"):
            return self._build_origin(frame, method_frame)
        # Exiting `patch.dict` accesses every variable several times from one call: reuse the
        # origin.
        cache_key = id(caller), caller.f_lasti, method_frame.f_code.co_name
        if self._last_patch is None or self._last_patch[0] != cache_key:
            self._last_patch = cache_key, self._build_origin(frame, method_frame)
        return self._last_patch[1]

    def _build_origin(self, frame: FrameType, method_frame: FrameType) -> AccessOrigin:
        """Summarize the stack above `frame`. `method_frame` runs the called `os.environ` method."""
        self._last_patch = None
        frames = list(iter_user_frames(frame)) or [frame]
        caller = frames[0]
        sites = [self.get_site(outer) for outer in frames]
        names = [outer.f_code.co_name for outer in frames]
        module, is_importing = get_frame_module(caller), "<module>" in names
        return AccessOrigin(
            sites=tuple(filter(None, sites)),
            library=None if sites[0] else module,
            function=names[0],
            writer=_get_qualified_name(caller),
            on_import_of=_find_importing_module(frames, sites) if is_importing else None,
            method=method_frame.f_code.co_name,
            is_patch_undo=module in _PATCHING_MODULES and not _UNDO_FUNCTIONS.isdisjoint(names[:2]),
            is_cleanup=not _CLEANUP_FUNCTIONS.isdisjoint(names),
            is_configuration=_is_hook_frame(frames[-1])
            or (is_importing and self._is_package_setup(frames)),
        )

    def _is_package_setup(self, frames: list[FrameType]) -> bool:
        """Return whether `frames` are pytest's import of a `conftest.py` or of a test package."""
        imported = [
            outer.f_code
            for outer in frames
            if not get_frame_module(outer).startswith(
                ("_pytest.", "importlib", "_frozen_importlib")
            )
        ]
        if not imported or imported[-1].co_name != "<module>":
            return False
        files = [
            code.co_filename.rpartition(self._sep)[2]
            for code in imported
            if code.co_name == "<module>" and self.get_relative_path(code.co_filename)
        ]
        return files[-1:] == ["conftest.py"] or set(files) == {"__init__.py"}


def _is_monkeypatch_fixture(frame: FrameType | None) -> bool:
    if frame is None or get_frame_module(frame) != "_pytest.monkeypatch":
        return False
    return frame.f_code.co_name == "monkeypatch"


def _get_qualified_name(frame: FrameType) -> str:
    code = frame.f_code
    if code.co_name == "<module>":
        return get_frame_module(frame)
    return f"{get_frame_module(frame)}.{code.co_qualname}"


def _find_importing_module(frames: list[FrameType], sites: list[CallSite | None]) -> str | None:
    """Return the innermost module in `frames` that project code is importing for the first time.

    `sites` has the project line of each frame, or None for a library frame.
    """
    for depth, frame in enumerate(frames):
        outer = frames[depth + 1 : depth + 2]
        if (
            frame.f_code.co_name == "<module>"
            and outer
            and "importlib" in get_frame_module(outer[0])
        ):
            is_reload = any(caller.f_code.co_name == "reload" for caller in frames[depth:])
            return get_frame_module(frame) if any(sites[depth + 1 :]) and not is_reload else None
    return None


def _is_hook_frame(frame: FrameType) -> bool:
    """Return whether `frame` is a plugin's or conftest's hook, other than one that calls a test."""
    code = frame.f_code
    if get_frame_module(frame).startswith("_pytest.") or not code.co_name.startswith("pytest_"):
        return False
    return code.co_name not in _HOOKS_RUNNING_USER_CODE or bool(code.co_flags & CO_GENERATOR)
