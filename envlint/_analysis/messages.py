"""Build one finding for each leaking line, with a message that names the problem and remedy."""

import os
from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

from envlint._analysis.classification import InconclusiveWrites, StaticLeak, is_test_runner_call
from envlint._base.findings import Finding, InconclusiveWrite, LeakedResource, Location, RestoreKind
from envlint._base.rules import RuleCode
from envlint._interpreter import values as v
from envlint._interpreter.context import InterpreterContext
from envlint._interpreter.entry_points import EntryPointRole, UnittestStatus
from envlint._interpreter.state import ResourceKind, WriteKind
from envlint._library_specs.scopes import Scope
from envlint._project.project import Project
from envlint._project.suite import Framework
from envlint._syntax import operations as ir

_PRECEDENCE = (
    RuleCode.ENVIRON_REBOUND,
    RuleCode.PUTENV_NOT_RESTORED,
    RuleCode.CALL_NOT_RESTORED,
    RuleCode.IMPORT_TIME_CHANGE,
    RuleCode.PATCH_NEVER_UNDONE,
    RuleCode.ENV_NOT_RESTORED,
    RuleCode.CWD_NOT_RESTORED,
    RuleCode.RESTORE_SKIPPED,
    RuleCode.RESTORE_INCOMPLETE,
    RuleCode.RESTORE_LOSES_ORIGINAL,
    RuleCode.RUN_WIDE_SETTING,
)
_VERBS = {
    WriteKind.DEFAULTED: "set",
    WriteKind.MISORDERED: "patched",
    WriteKind.CALLED: "set by this call",
    WriteKind.ENTERED: "changed by this context manager",
}
_RESOURCE_DESCRIPTIONS = {
    ResourceKind.VARIABLE: "the environment",
    ResourceKind.PUTENV: "the environment",
    ResourceKind.DIRECTORY: "the working directory",
    ResourceKind.BINDING: "os.environ",
}
_MAX_NAMES = 3
_MAX_NAME_LENGTH = 80


class AttributedFinding(NamedTuple):
    """A finding, and the leaks on its line, which a fix must remove."""

    finding: Finding
    leaks: list[StaticLeak]


def build_findings(
    leaks: list[StaticLeak], project: Project, codes: frozenset[str]
) -> list[AttributedFinding]:
    """Return one finding for each line of `leaks` whose rule code is in `codes`."""
    leaks_by_line: dict[int, list[StaticLeak]] = {}
    # Positions are slow to compute, so a definition without an enabled code gets none.
    reported_definitions = {leak.site.definition for leak in leaks if leak.code in codes}
    for leak in leaks:
        if leak.site.definition in reported_definitions:
            leaks_by_line.setdefault(_get_location(leak.site).line, []).append(leak)
    findings = []
    for _, line_leaks in sorted(leaks_by_line.items()):
        # Each write gets one code. Otherwise, ignoring a code would reveal the write's next one.
        code_by_site: dict[tuple[ir.Site, bool], str] = {}
        for leak in sorted(line_leaks, key=_get_sort_key):
            code_by_site.setdefault((leak.site, leak.code == RuleCode.RUN_WIDE_SETTING), leak.code)
        line_leaks = [
            leak
            for leak in line_leaks
            if code_by_site[leak.site, leak.code == RuleCode.RUN_WIDE_SETTING] in codes
        ]
        if line_leaks:
            findings.append(
                AttributedFinding(
                    _build_finding(sorted(line_leaks, key=_get_sort_key), project), line_leaks
                )
            )
    return findings


def _get_sort_key(leak: StaticLeak) -> tuple[int, int, bool, int]:
    column = leak.site.definition.get_span(leak.site.node).column
    restore = leak.restore.definition.get_span(leak.restore.node).line if leak.restore else 0
    return _PRECEDENCE.index(leak.code), column, leak.resource.key is not v.ANY_KEY, restore


def _build_finding(leaks: list[StaticLeak], project: Project) -> Finding:
    first = leaks[0]
    definition = first.site.definition
    span = definition.get_span(first.site.node)
    keys = [leak.resource.key for leak in leaks if leak.code == first.code and leak.resource.key]
    names = (
        [] if v.ANY_KEY in keys else sorted({name for key in keys if (name := v.get_string(key))})
    )
    restore_site = first.related_patch or first.restore or first.rebinding_restore
    restore = None
    if restore_site and restore_site.node is not restore_site.definition.tree:
        restore = _get_location(restore_site)
    early_exit = first.trace.skipped_by
    position = f" {_describe_position(restore, definition.path, project)}" if restore else ""
    if first.related_patch:
        message = _describe_patch_fault(first, names, position)
    else:
        problem = _describe_problem(first, names, f"the restore{position}")
        message = f"{problem}; {_describe_remedy(first, project)}"
    return Finding(
        definition.path,
        span.line,
        span.column + 1,
        span.end_line,
        span.end_column + 1,
        first.code,
        message,
        variable=names[0] if names else None,
        scope=definition.outline_node.qualified_name,
        resources=tuple(dict.fromkeys(map(_get_leaked_resource, leaks))),
        restore=restore,
        restore_kind=_get_restore_kind(first),
        calls=_get_call_locations(leaks),
        skipped_by=_get_location(early_exit)
        if early_exit and first.code == RuleCode.RESTORE_SKIPPED
        else None,
        needs=first.needs if all(leak.needs for leak in leaks) else None,
    )


def _get_restore_kind(leak: StaticLeak) -> RestoreKind:
    if not leak.related_patch:
        return "faulty restore"
    return "enclosing patch" if leak.verb is WriteKind.MISORDERED else "incomplete guard"


def describe_inconclusive_writes(
    context: InterpreterContext, candidates: InconclusiveWrites, leaks: Iterable[StaticLeak]
) -> list[InconclusiveWrite]:
    """Return those of `candidates` that are in the checked file, in line order.

    A write that is also among `leaks`, through another test, is omitted.
    """
    leaking_sites = {leak.site for leak in leaks}
    writes = set()
    for site, (resource, restore) in candidates.items():
        is_in_target = (
            site.definition.path == context.target.path and site is not context.runner_site
        )
        if is_in_target and site not in leaking_sites:
            path, line = _get_location(site)
            name = v.get_string(resource.key)
            subject = _format_name(name) if name else _RESOURCE_DESCRIPTIONS[resource.kind]
            position = _describe_position(_get_location(restore.site), path, context.project)
            reason = f"{subject} may be restored {position}, by {restore.description}"
            writes.add(
                InconclusiveWrite(path, line, site.definition.outline_node.qualified_name, reason)
            )
    return sorted(writes)


def _describe_position(location: Location, finding_path: str, project: Project) -> str:
    """Return "on line 3", or "on line 3 of tests/conftest.py" outside the file `finding_path`."""
    relative = os.path.relpath(location.path, project.settings.root).replace(os.sep, "/")
    return f"on line {location.line}" + ("" if location.path == finding_path else f" of {relative}")


def _describe_patch_fault(leak: StaticLeak, names: list[str], position: str) -> str:
    """Return the message for a leak that `leak.related_patch`, at `position`, explains."""
    assert leak.related_patch
    change = _describe_write(leak, names)
    if leak.verb is WriteKind.MISORDERED:
        return (
            f"{change} inside the patch{position} but undone after it, which reapplies the value"
            " of that patch; use the same patcher for both, or end this patch first"
        )
    holder = leak.related_patch.definition.outline_node
    name = f"the fixture {holder.name}" if holder.is_fixture else holder.name or "the setup"
    return (
        f"{change}, and monkeypatch.delenv{position} saves only variables that are already set;"
        f" use monkeypatch.setenv here, or add mock.patch.dict(os.environ) to {name}"
    )


def _get_leaked_resource(leak: StaticLeak) -> LeakedResource:
    kind, key = leak.resource
    if kind is ResourceKind.DIRECTORY:
        return LeakedResource("directory")
    if kind is ResourceKind.BINDING:
        return LeakedResource("environ")
    return LeakedResource("variable", (key and v.get_string(key)) or None)


def _get_location(site: ir.Site) -> Location:
    return Location(site.definition.path, site.definition.get_span(site.node).line)


def _get_call_locations(leaks: list[StaticLeak]) -> tuple[Location, ...]:
    """Return the call chain to the first leak's write, preferring one from a real test."""
    same_site_leaks = (
        leak for leak in leaks if (leak.site, leak.code) == (leaks[0].site, leaks[0].code)
    )
    leak = min(same_site_leaks, key=lambda leak: leak.entry_point.role is EntryPointRole.MANAGER)
    # If the write is attributed to a call, omit the frames inside that call.
    calls = takewhile(lambda call: call.node is not leak.site.node, leak.trace.calls)
    return tuple(
        dict.fromkeys(_get_location(call) for call in calls if not is_test_runner_call(call))
    )


def _format_name(name: str) -> str:
    name = name if len(name) <= _MAX_NAME_LENGTH else name[:_MAX_NAME_LENGTH] + "..."
    return name if name.isprintable() and name else repr(name)


def _describe_write(leak: StaticLeak, names: list[str]) -> str:
    """Return the start of a message, such as "MODE is set"."""
    if leak.resource.kind is ResourceKind.DIRECTORY:
        return "the working directory is changed"
    if leak.resource.kind is ResourceKind.BINDING:
        return "os.environ is replaced"
    verb = _VERBS.get(leak.verb, str(leak.verb))
    if leak.resource.kind is ResourceKind.PUTENV:
        verb += " with os.unsetenv" if leak.verb is WriteKind.REMOVED else " with os.putenv"
    if names:
        return f"{format_names_with_verb(names)} {verb}"
    if leak.resource.key is v.ANY_KEY or leak.verb is WriteKind.CALLED:
        return f"environment variables are {verb}"
    return f"an environment variable is {verb}"


def format_names_with_verb(names: list[str]) -> str:
    """Return `names` as the subject of a sentence: "A is", or "A and B are"."""
    *others, last = [_format_name(name) for name in names[:_MAX_NAMES]]
    if len(names) > _MAX_NAMES:
        others, last = [*others, last], f"{len(names) - _MAX_NAMES} more"
    return f"{', '.join(others)} and {last} are" if others else f"{last} is"


def _describe_problem(leak: StaticLeak, names: list[str], restore: str) -> str:
    change = _describe_write(leak, names)
    is_directory = leak.resource.kind is ResourceKind.DIRECTORY
    match leak.code:
        case RuleCode.RESTORE_SKIPPED:
            return f"{change}, and a failure or an early exit skips {restore}"
        case RuleCode.RESTORE_INCOMPLETE if leak.verb is WriteKind.DEFAULTED:
            return f"{change} to a default by {restore}, even if it had another value or none"
        case RuleCode.RESTORE_INCOMPLETE if (
            leak.restore is leak.site and leak.verb is WriteKind.REMOVED
        ):
            return f"{change} by this cleanup, although the project sets it for a higher scope"
        case RuleCode.RESTORE_INCOMPLETE if is_directory:
            return f"{change}, and {restore} does not return to the original directory"
        case RuleCode.RESTORE_INCOMPLETE if leak.leaks_when_set:
            return f"{change}, and {restore} does not write the original value"
        case RuleCode.RESTORE_INCOMPLETE:
            return f"{change}, and {restore} leaves it set if it was unset before"
        case RuleCode.RESTORE_LOSES_ORIGINAL if is_directory:
            wrong = "which is wrong if the run started in another directory"
            return f"{change}, and {restore} uses a fixed path, {wrong}"
        case RuleCode.RESTORE_LOSES_ORIGINAL:
            return f"{change}, and {restore} loses a value that the shell or CI had set"
        case RuleCode.PATCH_NEVER_UNDONE:
            return f"{change} by a patch that is never undone".replace("patched by", "changed by")
        case RuleCode.ENVIRON_REBOUND:
            return f"{change} by another object, which child processes do not see"
        case RuleCode.IMPORT_TIME_CHANGE:
            return f"{change} on import, which affects every later test"
        case RuleCode.RUN_WIDE_SETTING:
            return f"{change} for the whole run"
        case _ if leak.rebinding_restore:
            return f"{change}, and {restore} only replaces os.environ by a copy"
    return f"{change} and never restored"


def is_in_own_function(leak: StaticLeak) -> bool:
    """Return whether the write is in the test or fixture itself, rather than in a helper."""
    function = leak.entry_point.function
    return function is not None and function.site.definition is leak.site.definition


def _is_unittest_only(leak: StaticLeak, project: Project) -> bool:
    """Return whether the suite may not use pytest, so a fixture would be the wrong remedy."""
    module = leak.site.definition.outline_node.module
    if leak.entry_point.role not in (EntryPointRole.IMPORT, EntryPointRole.SETUP):
        return False
    if project.settings.pytest.configured or project.get_conftests(module.path):
        return False
    importers = module.find_nodes_containing("pytest")
    if any(
        imported.loaded_module == "pytest"
        for outline_node in importers
        for imported in outline_node.imports
    ):
        return False
    has_functions = any(
        outline_node.is_function and outline_node.name.startswith("test")
        for outline_node in module.outline_nodes
    )
    runner = leak.entry_point.function
    return not has_functions and not (runner and runner.name.startswith("setup_"))


def _describe_remedy(leak: StaticLeak, project: Project) -> str:
    is_directory, entry_point = leak.resource.kind is ResourceKind.DIRECTORY, leak.entry_point
    is_unittest = _is_unittest_only(leak, project)
    if leak.code == RuleCode.IMPORT_TIME_CHANGE and is_unittest:
        return "move the change into setUpModule, and undo it in tearDownModule"
    if leak.code == RuleCode.RUN_WIDE_SETTING and is_unittest:
        return "move it into a setup and undo it in the teardown, unless every test needs it"
    if leak.code == RuleCode.IMPORT_TIME_CHANGE:
        return "move the change into a fixture, or into conftest.py if it is meant for every test"
    if leak.code == RuleCode.RUN_WIDE_SETTING:
        return "use a fixture that restores it, unless every test needs it"
    if leak.restore is leak.site and leak.verb is WriteKind.REMOVED:
        return "keep it, or restore its previous value"
    if leak.framework is Framework.behave:
        return "restore it with context.add_cleanup, or in after_scenario"
    if (
        leak.code == RuleCode.RESTORE_SKIPPED
        and entry_point.function
        and entry_point.function.name in ("run", "__call__")
    ):
        return "restore it in a finally block, because a skipped test runs no cleanups"
    if leak.code == RuleCode.PATCH_NEVER_UNDONE or (
        leak.code == RuleCode.RESTORE_SKIPPED and leak.verb is WriteKind.PATCHED
    ):
        return "undo it in a cleanup, or use a with block"
    if leak.code == RuleCode.ENVIRON_REBOUND:
        return "change it in place, under mock.patch.dict(os.environ)"
    if leak.verb is WriteKind.ENTERED:
        return "make the context manager restore the original value in a finally block"
    if leak.verb is WriteKind.CALLED and not is_directory:
        setup = "setUpModule" if is_unittest else "a fixture"
        where = f"in {setup}, " if entry_point.role is EntryPointRole.IMPORT else ""
        return f"make the call {where}under mock.patch.dict(os.environ)"
    if not is_in_own_function(leak):
        return "restore it in a finally block or a cleanup, here or in every caller"
    if entry_point.role is EntryPointRole.MANAGER:
        return "restore the original value in a finally block"
    if entry_point.unittest_status is UnittestStatus.YES:
        add = "addClassCleanup" if entry_point.scope == Scope.CLASS else "addCleanup"
        if is_directory:
            return f"use {add}(os.chdir, os.getcwd()) first"
        also = " and write to os.environ" if leak.code == RuleCode.PUTENV_NOT_RESTORED else ""
        return f"use mock.patch.dict(os.environ){also}"
    if is_unittest and entry_point.role is EntryPointRole.SETUP:
        return "save the original value, and restore it in the teardown"
    if entry_point.scope != Scope.FUNCTION or entry_point.role is EntryPointRole.SETUP:
        return "use a pytest.MonkeyPatch that is undone in the teardown"
    method = "chdir" if is_directory else "delenv" if leak.verb is WriteKind.REMOVED else "setenv"
    return f"use monkeypatch.{method}"
