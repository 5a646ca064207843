"""Get each file's result from the prefilter, the cache, this process or a worker pool."""

import os
import sys
import time
from collections.abc import Callable, Sequence

from envlint._project.files import DependencyKind
from envlint._project.test_paths import is_named_for_tests
from envlint._workspace.parallel_prefilter import import_analysis, prefilter_targets
from envlint._workspace.report import ProgressListener
from envlint._workspace.workspace import PREFILTERED_RESULT, CheckTarget, FileResult, Workspace
lazy from envlint._workspace.cache import ResultCache
lazy from envlint._workspace.parallel import run_in_workers

_MIN_FILES_FOR_CACHE_FIRST = 40
"""With fewer files, prefiltering them is faster than loading the cache, so it comes first."""
_MIN_FILES_PER_WORKER = 3
_MAX_WORKERS = 12


class CheckScheduler:
    def __init__(self, workspace: Workspace, progress: ProgressListener, jobs: int | None) -> None:
        self._workspace = workspace
        self._progress = progress
        self._jobs = jobs if workspace.shortcuts else 1
        self._start_time_ns = time.time_ns()
        self._quick_paths: set[str] = set()
        """The files whose check is too short to count towards starting a worker."""
        self.test_file_count = 0
        """How many checked files are test code. Computed only if there is no visible finding."""

    def check_all(
        self, targets: list[CheckTarget], *, use_cache: bool, cache_directory: str | None
    ) -> dict[str, FileResult]:
        """Return the result of each target by path, using the prefilter and the cache."""
        results: dict[str, FileResult] = {}
        caches: dict[int, ResultCache] = {}
        remaining, use_cache = targets, use_cache and self._workspace.shortcuts
        if len(targets) < _MIN_FILES_FOR_CACHE_FIRST or not use_cache:
            remaining = self._prefilter(targets, results, caches)
        if use_cache and remaining:
            results |= self._check_with_cache(remaining, caches, cache_directory)
        else:
            results |= self.check_targets(remaining)
        filter_visible = self._workspace.filter_visible
        if not any(filter_visible(settings, results[path].findings) for path, settings in targets):
            self._count_test_files(targets, results, caches)
        for cache in caches.values():
            cache.save()
        return results

    def _check_with_cache(
        self,
        targets: list[CheckTarget],
        caches: dict[int, ResultCache],
        cache_directory: str | None,
    ) -> dict[str, FileResult]:
        """Return the results of `targets`, checking only the cache misses.

        Each cache that is opened is added to `caches`, by the `id` of its checker.
        """
        results: dict[str, FileResult] = {}
        signatures: dict[str, str | None] = {}  # The packages of a monorepo may have one root.
        cache_misses: dict[str, tuple[CheckTarget, ResultCache]] = {}
        for target in targets:
            checker = self._workspace.get_checker(target.settings)
            if id(checker) not in caches:
                caches[id(checker)] = ResultCache(
                    target.settings, checker, cache_directory, self._start_time_ns, signatures
                )
            result = caches[id(checker)].get_result(target.path)
            if result and self._workspace.has_requested_fixes(target.settings, result.findings):
                results[target.path] = result
            else:
                cache_misses[target.path] = target, caches[id(checker)]
        missed_targets = [target for target, _ in cache_misses.values()]
        remaining = self._prefilter(missed_targets, results, caches)
        results |= self.check_targets(remaining)
        for path, (_, cache) in cache_misses.items():
            cache.store_result(path, results[path])
        return results

    def check_targets(self, targets: Sequence[CheckTarget]) -> dict[str, FileResult]:
        """Check `targets` without the cache, and return their results by path."""
        self._progress.begin_phase("Checking", len(targets))
        results = self._map_targets(self._workspace.check_file, targets)
        cause = "internal error: the process that checked it died"
        return {
            target.path: results[target.path] or self._workspace.build_error_result(target, cause)
            for target in targets
        }

    def _prefilter(
        self,
        targets: list[CheckTarget],
        results: dict[str, FileResult],
        caches: dict[int, ResultCache],
    ) -> list[CheckTarget]:
        """Return the targets that may write a resource. Add the others to `results`.

        What their rejection depends on is added to `caches`, unless that is empty.
        """
        paths, dependencies = prefilter_targets(
            self._workspace,
            self._progress,
            targets,
            self._jobs or _get_cpu_count(),
            with_dependencies=bool(caches),
        )
        self._quick_paths.update(path for path, is_quick in paths.items() if is_quick)
        for path, settings in targets:
            if path not in paths:
                results[path] = PREFILTERED_RESULT
            if values := dependencies.pop(id(settings), None):
                caches[id(self._workspace.get_checker(settings))].add_prefilter_dependencies(values)
        return [target for target in targets if target.path in paths]

    def _count_test_files(
        self,
        targets: list[CheckTarget],
        results: dict[str, FileResult],
        caches: dict[int, ResultCache],
    ) -> None:
        """Set `test_file_count` for the summary line.

        A helper module without findings needs a query, since its check may not have determined
        whether it is test code.
        """
        for path, settings in targets:
            checker, result = self._workspace.get_checker(settings), results[path]
            if result.findings or checker.layout.is_always_test_code(path):
                self.test_file_count += 1
            elif result != PREFILTERED_RESULT or is_named_for_tests(path):
                cache = caches.get(id(checker))
                get_value = cache.get_dependency_value if cache else checker.get_dependency_value
                self.test_file_count += bool(get_value((DependencyKind.IS_TEST_CODE, path)))

    def _map_targets[ResultT](
        self, function: Callable[[CheckTarget], ResultT], targets: Sequence[CheckTarget]
    ) -> dict[str, ResultT | None]:
        """Return `function(target)` by path, in worker processes if there are enough targets.

        The value is None for a target whose worker process died.
        """
        results: dict[str, ResultT | None] = {}

        def store_result(target: CheckTarget, result: ResultT | None) -> None:
            results[target.path] = result
            self._progress.advance()

        slow_count = sum(target.path not in self._quick_paths for target in targets)
        default_worker_count = min(slow_count // _MIN_FILES_PER_WORKER, _get_cpu_count())
        worker_count = min(len(targets), self._jobs or default_worker_count)
        if worker_count < 2:
            for target in targets:
                store_result(target, function(target))
            return results
        if sys.platform == "linux":  # forked workers inherit the imports
            import_analysis()
        # Start the slowest files first, so that no worker is still busy long after the others.
        run_in_workers(
            function,
            sorted(targets, key=self._estimate_cost, reverse=True),
            worker_count,
            store_result,
        )
        return results

    def _estimate_cost(self, target: CheckTarget) -> tuple[bool, int]:
        """Return a sort key that grows with the expected time to check `target`.

        Helper modules rank above test modules, because their callers in other files are analyzed
        too.
        """
        is_test_module = self._workspace.get_checker(target.settings).layout.is_test_module
        return not is_test_module(target.path), _get_file_size(target.path)


def _get_file_size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return 0


def _get_cpu_count() -> int:
    cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cpu_count or 1, _MAX_WORKERS)
