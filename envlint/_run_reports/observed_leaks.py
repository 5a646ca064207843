"""Load a run report, and locate the test code in this checkout that led to each leak."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from envlint._base.findings import Location
from envlint._interpreter.entry_points import DefinitionRef, is_lifecycle_name
from envlint._library_specs.scopes import Scope, parse_fixture_scope
from envlint._pytest_plugin.report.reading import ReportError, read_report, resolve_verified_path
from envlint._pytest_plugin.report.records import LeakRecord, OutcomeRecord, OwnerRole, RunReport
from envlint._syntax.modules import Module, OutlineNode

type ModuleLookup = Callable[[str], Module | None]
"""Returns the module at a path if it is test code, and None for any other file."""


@dataclass(eq=False)
class LoadedReport:
    """A report of the pytest plugin, with the absolute path of its rootdir in this checkout."""

    report: RunReport
    rootdir: str

    @property
    def tests(self) -> Iterator[OutcomeRecord]:
        return (test for tests in self.report.workers.values() for test in tests)

    def resolve_path(self, relative: str) -> str:
        return os.path.normpath(os.path.join(self.rootdir, relative))

    def resolve_test(self, nodeid: str) -> DefinitionRef:
        return resolve_nodeid(self.rootdir, nodeid)

    def resolve_stack(self, leak: LeakRecord) -> list[Location]:
        """Return the stack of `leak` with absolute paths, innermost frame (the write) first."""
        sites = (site.rpartition(":") for site in leak.stack)
        return [Location(self.resolve_path(path), int(line)) for path, _, line in sites]


def resolve_nodeid(rootdir: str, nodeid: str) -> DefinitionRef:
    """Return the absolute path and the qualified name in `nodeid`, without its parameter ID."""
    path, _, names = nodeid.partition("::")
    return DefinitionRef(
        os.path.normpath(os.path.join(rootdir, path)),
        tuple(filter(None, names.partition("[")[0].split("::"))),
    )


class OwnerLine(NamedTuple):
    """The line in a test, fixture, setup method or module whose execution led to a leak."""

    path: str
    line: int
    function: str
    role: OwnerRole


class LocatedLeak(NamedTuple):
    record: LeakRecord
    run: LoadedReport
    owner: OwnerLine | None
    """None if no readable test code led to the leak."""

    @property
    def scope(self) -> Scope:
        """The scope of the fixture that leaked, or "function" for any other owner."""
        return parse_fixture_scope(self.record.kind.partition(" ")[0]) or Scope.FUNCTION


def load_report(path: str, roots: list[str]) -> tuple[str, LoadedReport]:
    """Read the report at `path`, and return it with the project root that it belongs to.

    That is the first of `roots` in which the files that the report names are unchanged. Raise
    `ReportError` if there is none.
    """
    report = read_report(path)
    errors = []
    for root in dict.fromkeys(roots):
        try:
            for name in sorted(set(_iter_referenced_files(report))):
                resolve_verified_path(report, name, root)
            return root, LoadedReport(report, os.path.join(root, report.rootdir))
        except ReportError as error:
            errors.append(error)
    raise ReportError(f"{path}: {errors[0]}")


def _iter_referenced_files(report: RunReport) -> Iterator[str]:
    """Yield the paths in the leaks of `report` that must be verified against the checkout."""
    for leak in report.leaks:
        for site in leak.stack:
            path, _, line = site.rpartition(":")
            if not line.isdecimal():
                raise ReportError(f"the report is damaged: {site!r} names no line")
            # A file that a test generated and deleted has no digest, and is never edited.
            is_inside = not os.path.isabs(path) and os.pardir not in path.split("/")
            if report.version == 1 or path in report.digests or not is_inside:
                yield path
        if leak.owner_code:
            yield leak.owner_code.path


def locate_leaks(run: LoadedReport, get_test_module: ModuleLookup) -> list[LocatedLeak]:
    return [
        LocatedLeak(leak, run, _find_owner_line(run, leak, get_test_module))
        for leak in run.report.leaks
    ]


def _find_owner_line(
    run: LoadedReport, leak: LeakRecord, get_test_module: ModuleLookup
) -> OwnerLine | None:
    """Return the line of test code that led to `leak`, or None if there is none.

    Raise `ReportError` if the report names a line that is not in the function that it names.
    """
    code = leak.owner_code
    if code and (module := get_test_module(path := run.resolve_path(code.path))):
        name = code.function.rpartition(".")[2]
        enclosing_nodes = (
            outline_node
            for outline_node in module.iter_all_nodes()
            if code.line in _get_line_range(outline_node)
        )
        if code.role is not OwnerRole.DOCTEST and not any(
            outline_node.may_contain(name) for outline_node in enclosing_nodes
        ):
            raise ReportError(
                f"the report is damaged: line {code.line} of {code.path} is not in {code.function}"
            )
        return OwnerLine(path, code.line, code.function, code.role)
    # The report has version 1, or the owner is a fixture in the code under test: search by name.
    owner_reference, frames = run.resolve_test(leak.owner), run.resolve_stack(leak)[::-1]
    if leak.is_by_import:
        module_frames = (
            frame
            for frame in frames
            if frame.path == owner_reference.path and get_test_module(frame.path)
        )
        return next((OwnerLine(*frame, "", OwnerRole.IMPORT) for frame in module_frames), None)
    if not owner_reference.names:
        return None
    return _find_owner_by_name(
        owner_reference, frames, leak, get_test_module
    ) or _find_generated_test_owner(frames, leak, get_test_module)


def _find_owner_by_name(
    owner_reference: DefinitionRef,
    frames: list[Location],
    leak: LeakRecord,
    get_test_module: ModuleLookup,
) -> OwnerLine | None:
    """Return the first of `frames` that is inside a function named like `owner_reference`.

    If no frame is, fall back to the line of that function's definition.
    """
    for frame in [*frames, Location(owner_reference.path, 0)]:
        module = get_test_module(frame.path)
        for outline_node in (
            module.find_nodes_with_word(owner_reference.names[-1]) if module else ()
        ):
            is_exact_match = (
                outline_node.qualified_name == ".".join(owner_reference.names)
                and frame.path == owner_reference.path
            )
            if outline_node.name == owner_reference.names[-1] and (
                frame.line in _get_line_range(outline_node) if frame.line else is_exact_match
            ):
                role = OwnerRole.FIXTURE if leak.is_by_fixture else OwnerRole.TEST
                role = (
                    OwnerRole.SETUP
                    if is_lifecycle_name(outline_node.name) and not outline_node.fixture
                    else role
                )
                line = frame.line or outline_node.module.get_line_number(outline_node.header_start)
                return OwnerLine(frame.path, line, outline_node.qualified_name, role)
    return None


def _get_line_range(outline_node: OutlineNode) -> range:
    return range(
        outline_node.module.get_line_number(outline_node.start),
        outline_node.module.get_line_number(outline_node.end - 1) + 1,
    )


def _find_generated_test_owner(
    frames: list[Location], leak: LeakRecord, get_test_module: ModuleLookup
) -> OwnerLine | None:
    """Return the first of `frames` inside a function whose name is a prefix of the test's.

    Libraries such as `parameterized` generate `test_mode_0_fast` from `test_mode`.
    """
    name = leak.owner.rpartition("::")[2]
    for path, line in frames if not leak.is_by_fixture else ():
        module = get_test_module(path)
        for outline_node in module.iter_all_nodes() if module else ():
            if (
                outline_node.is_function
                and line in _get_line_range(outline_node)
                and name.startswith(outline_node.name)
            ):
                return OwnerLine(path, line, outline_node.qualified_name, OwnerRole.TEST)
    return None
