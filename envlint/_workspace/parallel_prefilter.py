"""Run the prefilter on the files of a run, in parallel if there are many."""

import sys
from functools import cache, partial
from itertools import batched
from typing import NamedTuple

from envlint._project.files import Dependencies
from envlint._workspace.report import ProgressListener
from envlint._workspace.workspace import CheckTarget, Workspace
lazy from envlint._syntax.lowering import get_lowered_statements
lazy from envlint._syntax.modules import Module
lazy from envlint._workspace.forked_tasks import create_shared_flag, share_with_workers

_FILES_PER_WORKER = 150
_CHUNKS_PER_WORKER = 32


class Selection(NamedTuple):
    """The result of the prefilter for many files."""

    paths: dict[str, bool]
    """The files that need the analysis, each with the result of `Checker.is_quick_to_check`."""
    dependencies: dict[int, Dependencies]
    """What the rejection of the other files depends on, by the `id` of their settings."""


def prefilter_targets(
    workspace: Workspace,
    progress: ProgressListener,
    targets: list[CheckTarget],
    process_count: int,
    *,
    with_dependencies: bool,
) -> Selection:
    """Filter `targets` in at most `process_count` processes.

    After the first match LibCST is certain to be needed, so this process imports it while the
    workers filter the remaining files.
    """
    progress.begin_phase("Reading", len(targets))
    select = partial(_select_targets, workspace, with_dependencies=with_dependencies)
    worker_count = min(process_count - 1, len(targets) // _FILES_PER_WORKER)
    if not worker_count or sys.platform != "linux":
        return select(targets, progress)
    has_match = create_shared_flag()

    def select_chunk(chunk: list[CheckTarget]) -> Selection:
        selection = select(chunk, None)
        has_match[0] |= bool(selection.paths)
        return selection

    chunks = _split_into_chunks(workspace, targets, worker_count * _CHUNKS_PER_WORKER)
    results = share_with_workers(
        [partial(select_chunk, chunk) for chunk in chunks],
        worker_count,
        before_task=lambda: import_analysis() if has_match[0] else None,
    )
    merged = Selection({}, {})
    for chunk, result in zip(chunks, results, strict=True):
        # If a worker died, keep its whole chunk. The check then finds the file that crashes.
        paths, dependencies = result or Selection({target.path: False for target in chunk}, {})
        merged.paths.update(paths)
        for settings_id, values in dependencies.items():
            merged.dependencies.setdefault(settings_id, {}).update(values)
    progress.advance(len(targets))
    return merged


@cache
def import_analysis() -> None:
    """Import the analysis and LibCST now, so that workers forked later inherit them."""
    import envlint._file_check  # noqa: F401

    # LibCST may load its parser and its node classes only on first use.
    get_lowered_statements(Module("", "def f(a): a.b['c'] = d(e)").outline_nodes[0])


def _split_into_chunks(
    workspace: Workspace, targets: list[CheckTarget], chunk_count: int
) -> list[list[CheckTarget]]:
    """Group `targets` so that few files are read by several processes.

    Neighbouring files import the same modules, so chunks are contiguous. A test helper needs the
    aliases of its whole test directory, so all helpers form the last chunk. This process claims it
    first, and the workers that it forks for the analysis inherit what it has read.
    """
    helpers, others = list[CheckTarget](), list[CheckTarget]()
    for target in targets:
        layout, path = workspace.get_checker(target.settings).layout, target.path
        is_helper = layout.may_be_test_code(path) and not layout.is_test_module(path)
        (helpers if is_helper else others).append(target)
    return [*map(list, batched(others, len(targets) // chunk_count, strict=False)), helpers]


def _select_targets(
    workspace: Workspace,
    targets: list[CheckTarget],
    progress: ProgressListener | None,
    *,
    with_dependencies: bool,
) -> Selection:
    selection = Selection({}, {})
    for target in targets:
        keys = workspace.find_rejection_keys(target)
        if keys is None:
            checker = workspace.get_checker(target.settings)
            selection.paths[target.path] = checker.is_quick_to_check(target.path)
        elif with_dependencies:
            values = selection.dependencies.setdefault(id(target.settings), {})
            get_value = workspace.get_checker(target.settings).get_dependency_value
            values.update([(key, get_value(key)) for key in keys if key not in values])
        if progress:
            progress.advance()
    return selection
