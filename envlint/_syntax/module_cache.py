"""A least-recently-used cache of `Module` objects, shared between checks and bounded in memory."""

import gc
from weakref import WeakValueDictionary

from envlint._base.errors import INTERRUPT_FLAG, Interrupted
from envlint._syntax.modules import Module

_MAX_MODULES = 400
_MAX_WEIGHT = 45_000_000
_EVICTED_WEIGHT_PER_COLLECTION = 20_000_000
"""The total `Module.weight` to evict before forcing a garbage collection."""
_CHARACTERS_PER_WEIGHT_CHECK = 20_000
"""Characters of source to add between two sums of the weights, since a sum visits every module."""


class _ModuleCache:
    def __init__(self) -> None:
        self._modules: dict[tuple[str, str], Module] = {}
        self._evicted = WeakValueDictionary[tuple[str, str], Module]()
        """The evicted modules that are still in memory, such as those of the usage index."""
        self._added_characters = self._retained_weight = 0

    def get(self, path: str, source: str) -> Module:
        """Return the cached `Module` for `path` and `source`, creating it if necessary.

        Raise `Interrupted` if cancellation of the current check was requested.
        """
        if INTERRUPT_FLAG.is_requested:
            raise Interrupted
        module = self._modules.pop((path, source), None)
        if module is None:
            self._evict_modules(source)
            module = self._evicted.pop((path, source), None) or Module(path, source)
        self._modules[path, source] = module
        return module

    def peek(self, path: str, source: str) -> Module:
        """Return the cached `Module` for `path` and `source`, or else a new one, uncached."""
        return self._modules.get((path, source)) or Module(path, source)

    def add(self, module: Module) -> None:
        """Cache a `module` that was created by `peek`, unless an equal one is cached."""
        self._evict_modules(module.source)
        self._modules.setdefault((module.path, module.source), module)

    def _evict_modules(self, source: str) -> None:
        """Evict the least recently used modules as needed to make room for `source`."""
        self._added_characters += len(source)
        if (
            self._added_characters < _CHARACTERS_PER_WEIGHT_CHECK
            and len(self._modules) < _MAX_MODULES
        ):
            return
        total_weight, self._added_characters = (
            sum([module.weight for module in self._modules.values()]),
            0,
        )
        while total_weight > _MAX_WEIGHT or len(self._modules) >= _MAX_MODULES:
            key = next(iter(self._modules))
            module = self._evicted[key] = self._modules.pop(key)
            total_weight -= module.weight

    def collect_evicted(self) -> None:
        """Run the garbage collector if enough modules have been evicted.

        Call this between checks, because a running check still references evicted modules.
        """
        # What survived the last collection raises the threshold, or each would traverse it again.
        if self._sum_evicted_weight() > 2 * self._retained_weight + _EVICTED_WEIGHT_PER_COLLECTION:
            # Evicted modules have reference cycles and are in the oldest GC generation.
            gc.collect()
            self._retained_weight = self._sum_evicted_weight()

    def _sum_evicted_weight(self) -> int:
        return sum(module.weight for module in self._evicted.values())


_MODULE_CACHE = _ModuleCache()
get_cached_module = _MODULE_CACHE.get
peek_module = _MODULE_CACHE.peek
cache_module = _MODULE_CACHE.add
collect_evicted_modules = _MODULE_CACHE.collect_evicted
