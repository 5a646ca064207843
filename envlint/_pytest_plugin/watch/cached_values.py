"""Detect a variable's value that a test set and that a cache or global retains after the test.

At each read, record the contents of the globals that the code on the stack refers to. When the test
ends, report a global that has gained an object, still holds it, and that object is the value or was
computed from it. Objects are inspected through the garbage collector, which runs none of their
code. Only their ids are stored, so that no object's lifetime is extended.
"""

import functools
import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from envlint._pytest_plugin.watch.assignments import AssignmentAnalyzer
from envlint._pytest_plugin.watch.origins import CallSite, FrameResolver, get_frame_module

_LRU_CACHE_TYPE = type(functools.lru_cache(len))
_OPAQUE_TYPES = (
    ModuleType,
    type,
    FunctionType,
    BuiltinFunctionType,
    MethodType,
    CodeType,
    FrameType,
)
_FRAMEWORK_MODULE_PREFIXES = (
    "_pytest.",
    "importlib",
    "_frozen_importlib",
    "unittest.",
    "asyncio.",
    "doctest",
)
# These limits bound the time spent per global and per test, at the cost of missed values.
_MAX_DEPTH, _MAX_OBJECTS_PER_LEVEL, _MAX_READS_PER_TEST = 5, 400, 50


class CachedValue(NamedTuple):
    variable: str
    site: CallSite
    holder: str
    in_cache: bool
    is_still_held: Callable[[], bool]


class _StackEntry(NamedTuple):
    module: str
    code: CodeType
    line: int


@dataclass(slots=True)
class _WatchedGlobal:
    module: str
    name: str
    initial_ids: list[int]
    added_ids: set[int] | None = None
    """The ids of the objects gained between the read and the next write; None until then."""

    def get_object(self) -> object:
        return _get_module_namespace(self.module).get(self.name)

    def list_contents(self) -> list[object]:
        return _collect_reachable_objects(self.get_object())

    def contains_any(self, ids: set[int]) -> bool:
        return any(id(part) in ids for part in self.list_contents())


@dataclass(slots=True)
class _VariableRead:
    variable: str
    value: str
    by_name: bool
    site: CallSite
    stack: list[_StackEntry]
    globals: list[_WatchedGlobal] = field(default_factory=list)
    caches: list[tuple[Any, int]] = field(default_factory=list)
    """The `functools` caches being filled, each with its size at the read."""


class CachedValueDetector:
    def __init__(self, resolver: FrameResolver) -> None:
        self._resolver = resolver
        self._assignment_analyzer = AssignmentAnalyzer()
        self._reads: dict[tuple[str, tuple[tuple[str, int], ...]], _VariableRead] = {}
        self._variables: set[str] = set()
        self._pending_globals: list[_WatchedGlobal] = []
        self._added_values: list[CachedValue] = []
        self._pending_values: list[tuple[CachedValue, str]] = []
        """(value, node ID) pairs from finished tests, kept until a later test's setup ends."""
        self._holders_cleared_in_setup: set[str] = set()

    def is_watching(self, variable: str) -> bool:
        return variable in self._variables

    def record_read(
        self, variable: str, value: str, frames: list[FrameType], *, by_name: bool
    ) -> None:
        """Record a read of `value`, which the running test assigned to `variable`.

        Store the current contents of the globals and the sizes of the caches that `frames` refer
        to.
        """
        frames = _filter_relevant_frames(frames)
        stack = [
            _StackEntry(get_frame_module(frame), frame.f_code, frame.f_lineno or 0)
            for frame in frames
        ]
        key = variable, tuple((entry.module, entry.line) for entry in stack)
        if not stack or (key not in self._reads and len(self._reads) >= _MAX_READS_PER_TEST):
            return
        sites = (self._resolver.get_site(frame) for frame in frames)
        site = next(filter(None, sites), CallSite(stack[0].module, stack[0].line))
        read = _VariableRead(variable, value, by_name, site, stack)
        # Keep the contents from before the first read as the basis of the comparison.
        if key in self._reads:
            self._reads[key].value = value
            return
        running_code_ids = {id(entry.code) for entry in stack}
        for module, name in dict.fromkeys(_iter_referenced_globals(stack)):
            content = _get_module_namespace(module).get(name)
            for cache in _iter_lru_caches(content, stack):
                if _is_cached_function_running(cache, running_code_ids) and all(
                    cache is not known for known, _ in read.caches
                ):
                    read.caches.append((cache, cache.cache_info().currsize))
            if type(content) is not _LRU_CACHE_TYPE:
                read.globals.append(
                    _WatchedGlobal(
                        module, name, [id(part) for part in _collect_reachable_objects(content)]
                    )
                )
        self._reads[key] = read
        self._variables.add(variable)
        self._pending_globals += read.globals

    def record_read_after_restore(self, variable: str, frames: list[FrameType]) -> None:
        """Handle a read of `variable` after the test has restored it.

        Stop watching caches that have been cleared, and module-level reads that a reload has
        repeated.
        """
        frames = _filter_relevant_frames(frames)
        locations = [(get_frame_module(frame), frame.f_lineno) for frame in frames]
        for key, read in list(self._reads.items()):
            if read.variable != variable:
                continue
            emptied = [entry for entry in read.caches if entry[0].cache_info().currsize == 0]
            read.caches = [entry for entry in read.caches if entry not in emptied]
            if read.stack[-1].code.co_name == "<module>" and list(key[1]) == locations:
                self._reads.pop(key, None)

    def flush_globals(self) -> None:
        """Record the objects that each watched global has gained since the read.

        This runs at each write and before teardown. Otherwise an older object that cleanup code
        puts back would count as gained.
        """
        pending, self._pending_globals = self._pending_globals, []
        for watched in pending:
            contents = watched.list_contents()
            ids = [id(content) for content in contents]
            if ids != watched.initial_ids:
                scalars = {id(content) for content in contents if type(content) in (bool, int)}
                watched.added_ids = (set(ids) - set(watched.initial_ids)) or scalars
                watched.added_ids.discard(id(None))

    def add_values(self, values: Iterable[CachedValue]) -> None:
        """Add `values` of the running test that are held outside this process."""
        self._added_values += values

    def end_test(self, test: str) -> None:
        """Find the values that the test with node ID `test` left cached, and queue them."""
        self._pending_values += [(value, test) for value in self._added_values]
        self._added_values = []
        if not self._reads:
            return
        self.flush_globals()
        reads, self._reads, self._variables = self._reads.values(), {}, set()
        values = [value for read in reads for value in islice(self._find_holders(read), 1)]
        unique_values = {(value.variable, value.holder): value for value in reversed(values)}
        self._pending_values += [(value, test) for value in unique_values.values()]

    def pop_surviving_values(self) -> list[tuple[CachedValue, str]]:
        """Dequeue (value, node ID) pairs, and return those that are still cached.

        Call this after the next test's setup, which may clear a cache or reload a module.
        """
        pending, self._pending_values = self._pending_values, []
        surviving = []
        for value, test in pending:
            if value.is_still_held():
                surviving.append((value, test))
            else:
                self._holders_cleared_in_setup.add(value.holder)
        return surviving

    def pop_remaining_values(self) -> list[tuple[CachedValue, str]]:
        """Return the (value, node ID) pairs that are still cached at the end of the session.

        Omit holders that some test's setup cleared: it would do so here too, in another order.
        """
        cleared = set(self._holders_cleared_in_setup)
        return [entry for entry in self.pop_surviving_values() if entry[0].holder not in cleared]

    def _find_holders(self, read: _VariableRead) -> Iterator[CachedValue]:
        """Yield each `functools` cache and each global that retains the value of `read`."""
        for cache, size in read.caches:
            info = cache.cache_info()
            is_filled = info.currsize > size or 0 < info.currsize == info.maxsize
            if is_filled and (
                read.by_name
                or any(
                    _matches_read_value(content, read)
                    for content in _collect_reachable_objects(cache)
                )
            ):
                name = f"{cache.__module__}.{getattr(cache, '__qualname__', '?')}"
                is_still_held = functools.partial(_has_not_been_cleared, cache, info.misses)
                yield CachedValue(read.variable, read.site, name, True, is_still_held)
        for candidate in read.globals:
            if candidate.added_ids is not None and not candidate.added_ids:
                continue
            added_ids = candidate.added_ids
            initial_ids = set(candidate.initial_ids)
            new_contents = [
                content
                for content in candidate.list_contents()
                if content is not None
                and (id(content) in added_ids if added_ids else id(content) not in initial_ids)
            ]
            has_matching_content = any(
                _matches_read_value(content, read) for content in new_contents
            )
            if has_matching_content or (
                new_contents and read.by_name and self._is_assigned_to(read, candidate)
            ):
                name = f"{candidate.module}.{candidate.name}"
                is_still_held = functools.partial(
                    candidate.contains_any, set(map(id, new_contents))
                )
                yield CachedValue(read.variable, read.site, name, False, is_still_held)

    def _is_assigned_to(self, read: _VariableRead, target: _WatchedGlobal) -> bool:
        """Return whether the code that made `read` stores the value in the global `target`."""
        for entry in read.stack:
            destination = self._assignment_analyzer.find_destination(
                entry.code.co_filename, entry.line
            )
            names = set(destination.stored_in)
            if "cls" in names:
                names.update(_find_defining_classes(entry))
            if entry.module == target.module and target.name in names:
                return target.name not in entry.code.co_varnames
            if _is_stored_inside(target.get_object(), entry, names):
                return True
            is_function = entry.code.co_name[0] != "<" and entry.code.co_flags & 1
            if is_function and not destination.is_returned:
                break
        return False


def _has_not_been_cleared(cache: Any, misses: int) -> bool:
    return bool(cache.cache_info().misses >= misses)


def _filter_relevant_frames(frames: list[FrameType]) -> list[FrameType]:
    """Return `frames` up to the first module-level frame, without test framework frames.

    Frames beyond that one only import the module, and do not receive the value.
    """
    relevant_frames = []
    for frame in frames:
        if not get_frame_module(frame).startswith(_FRAMEWORK_MODULE_PREFIXES):
            relevant_frames.append(frame)
            if frame.f_code.co_name == "<module>":
                break
    return relevant_frames


def _get_module_namespace(module: str) -> dict[str, Any]:
    loaded = sys.modules.get(module)
    return vars(loaded) if type(loaded) is ModuleType else {}


def _iter_referenced_globals(stack: list[_StackEntry]) -> Iterator[tuple[str, str]]:
    for entry in stack:
        namespace = _get_module_namespace(entry.module)
        for name in (entry.code.co_name, *entry.code.co_names, *_find_defining_classes(entry)):
            content = namespace.get(name)
            if type(content) is ModuleType:  # `config.settings.load()`
                module_namespace = vars(content)
                module = str(module_namespace.get("__name__"))
                if module not in ("os", "sys"):
                    yield from (
                        (module, name) for name in entry.code.co_names if name in module_namespace
                    )
            elif name in namespace or entry.code.co_name == "<module>":
                yield entry.module, name


def _find_defining_classes(entry: _StackEntry) -> list[str]:
    return [
        name
        for name, content in list(_get_module_namespace(entry.module).items())
        if issubclass(type(content), type) and entry.code.co_name in vars(content)
    ]


def _is_stored_inside(content: object, entry: _StackEntry, names: set[str]) -> bool:
    """Return whether assigning `names` in the code of `entry` modifies the object `content`.

    That holds for a closure variable of the function `content`, and for `self` in its methods.
    """
    code = entry.code
    if type(content) is FunctionType:
        return content.__code__ is code and not names.isdisjoint(code.co_freevars)
    if "self" not in names or code.co_name in ("__init__", "__post_init__"):
        return False
    classes = map(vars, type(content).__mro__)
    return any(
        members.get("__module__") == entry.module and code.co_name in members for members in classes
    )


def _iter_lru_caches(content: object, stack: list[_StackEntry]) -> Iterator[Any]:
    candidates = [content]
    if issubclass(type(content), type):
        methods = [vars(content).get(entry.code.co_name) for entry in stack]
        wrapped = [
            method for method in methods if type(method) in (staticmethod, classmethod, property)
        ]
        candidates += [*methods, *gc.get_referents(*wrapped)]
    return (candidate for candidate in candidates if type(candidate) is _LRU_CACHE_TYPE)


def _is_cached_function_running(cache: Any, running_code_ids: set[int]) -> bool:
    """Return whether the function that `cache` wraps is among `running_code_ids`."""
    wrapped = vars(cache).get("__wrapped__")
    if issubclass(type(wrapped), type):
        functions = [vars(base).get("__init__") for base in wrapped.__mro__]
    else:
        functions = [wrapped]
    return any(
        type(function) is FunctionType and id(function.__code__) in running_code_ids
        for function in functions
    )


def _collect_reachable_objects(root: object) -> list[object]:
    """Return the data objects reachable from `root`, breadth-first, within the search limits."""
    reachable = [root]
    if issubclass(type(root), type):
        reachable += [
            content for name, content in list(vars(root).items()) if not name.startswith("__")
        ]
    elif type(root) is FunctionType:
        reachable += [root.__defaults__, root.__kwdefaults__, root.__closure__, vars(root)]
    level = reachable[:]
    for _ in range(_MAX_DEPTH):
        containers = [content for content in level if not issubclass(type(content), _OPAQUE_TYPES)]
        level = gc.get_referents(*containers)[-_MAX_OBJECTS_PER_LEVEL:] if containers else []
        reachable += level
    return reachable


def _matches_read_value(content: object, read: _VariableRead) -> bool:
    """Return whether `content` is the value of `read`, contains it, or is its parsed form.

    Short values must match by identity or under a matching dict key, to avoid coincidences.
    """
    value = read.value
    if type(content) is str:
        return bool(value) and (content is value or (len(value) > 3 and value in content))
    if type(content) is dict:  # a settings object with `debug=True`, after `APP_DEBUG=1`
        name = f"_{read.variable.lower()}"
        return any(
            type(key) is str and name.endswith(f"_{key.lower()}") and _is_parsed_value(entry, value)
            for key, entry in islice(list(content.items()), _MAX_OBJECTS_PER_LEVEL)
        )
    return type(content) is int and len(value) > 2 and _is_parsed_value(content, value)


def _is_parsed_value(content: object, value: str) -> bool:
    """Return whether `content` is the bool or number that the string `value` denotes."""
    if type(content) is bool:
        return value.lower() in (
            ("1", "true", "yes", "on") if content else ("0", "false", "no", "off")
        )
    try:
        return type(content) in (int, float) and content == float(value)
    except ValueError:
        return False
