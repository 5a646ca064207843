"""The output of a rewrite: edits that are not yet verified or checked for safety."""

from collections import defaultdict
from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

from envlint._base.findings import apply_edits
from envlint._fixes.checked_file import CheckedFile
from envlint._fixes.editing.edit_buffer import LineEdit
from envlint._fixes.editing.wrapping import finalize_edits
from envlint._syntax.modules import Module, OutlineNode


class RestorePoint(Enum):
    """The point in a test's lifecycle at which the new code restores the resources."""

    UNCHANGED = auto()
    """Where the old code restored them in a passing run."""
    INNER_BLOCK_END = auto()
    """At the end of, and inside, the existing `with` block that contains the writes."""
    FUNCTION_END = auto()
    CALLER_END = auto()
    CLEANUP = auto()
    """In a cleanup or finalizer, which runs after the function's decorators have exited."""
    MONKEYPATCH_TEARDOWN = auto()
    """In the teardown of the `monkeypatch` fixture, which the test and its fixtures share."""
    TEARDOWN_END = auto()
    MODULE_END = auto()


class FileEdits(NamedTuple):
    """The part of a fix that is in one file."""

    file: CheckedFile
    edits: list[LineEdit]
    imports: set[str]
    """The import statements to add."""


class CandidateFix(NamedTuple):
    """The edits of one rewrite, with the properties that the safety analysis needs."""

    title: str
    parts: list[FileEdits]
    restore_point: RestorePoint
    restores_snapshot: bool = False
    """Whether the fix restores the whole environment, not only the leaked variables."""
    shared_helper: OutlineNode | None = None
    """The helper whose restore the fix completes, if tests of other targets may also run it."""

    @property
    def paths(self) -> set[str]:
        return {part.file.module.path for part in self.parts}


def combine_fixes(title: str, point: RestorePoint, fixes: list[CandidateFix]) -> CandidateFix:
    """Return one candidate fix with the edits of all `fixes`, which restores at `point`."""
    parts = [part for fix in fixes for part in fix.parts]
    return CandidateFix(title, parts, point, any(fix.restores_snapshot for fix in fixes))


def apply_candidates(
    candidates: Iterable[CandidateFix], *, wraps: bool = True
) -> dict[Module, str]:
    """Return the text of each file with `candidates` applied. Raise `ValueError` if they conflict.

    Without `wraps`, long lines are not wrapped, which saves a run of ruff.
    """
    parts_by_module, texts = defaultdict(list), {}
    for candidate in {id(candidate): candidate for candidate in candidates}.values():
        for part in candidate.parts:
            parts_by_module[part.file.module].append(part)
    for module, parts in parts_by_module.items():
        edits = merge_edits(parts)
        added = ((edit.line.index, output) for edit in edits for output in edit.output_lines)
        headers = [pair for pair in added if pair[1].is_new and pair[1].code.startswith("def ")]
        if len(set(headers)) < len(headers):
            raise ValueError("two fixes add different functions with the same name")
        [final_edits] = finalize_edits(parts[0].file.source, [edits], wraps=wraps)
        texts[module] = apply_edits(module.source, final_edits)
    return texts


def merge_edits(parts: list[FileEdits]) -> list[LineEdit]:
    """Return the distinct edits of `parts` of one file, preceded by those of its imports."""
    edits = [edit for part in parts for edit in part.edits]
    edits = list({(edit.line.index, edit.output_lines): edit for edit in edits}.values())
    new_imports = {imported for part in parts for imported in part.imports}
    return [*parts[0].file.import_block.build_edits(new_imports, edits), *edits]
