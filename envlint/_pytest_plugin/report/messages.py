"""Format the plugin's records as terminal text."""

import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from envlint._base.install_command import format_install_command
from envlint._base.nodeids import strip_parameter_id
from envlint._base.printable import escape_unprintable, format_count
from envlint._pytest_plugin.report.records import (
    FORK_SERVER_HOLDER,
    MAIN_WORKER,
    AccessRecord,
    CachedValueRecord,
    LeakAccessKind,
    LeakAction,
    LeakRecord,
    MissingSetup,
    RecordedResourceKind,
    ResourceRecord,
    UseRecord,
    VictimRecord,
)
from envlint._sandbox.differences import DIRECTORY_KEY
lazy from envlint._sandbox.session import Refusal

_MAX_NAMES = 8
_ACCESS_KINDS_BY_SEVERITY = (
    LeakAccessKind.DELETED,
    LeakAccessKind.WROTE,
    LeakAccessKind.KNOWN_READER,
    LeakAccessKind.INHERITED,
)
_ACTION_VERBS = {
    LeakAction.SET: "set",
    LeakAction.REMOVED: "removed",
    LeakAction.PUTENV: "set with putenv",
    LeakAction.UNSETENV: "removed with unsetenv",
    LeakAction.CHDIR: "changed",
    LeakAction.REBOUND: "rebound",
}


def join_printable_lines(lines: Iterable[str]) -> str:
    return "\n".join(escape_unprintable(line) for line in lines)


def format_names(names: Iterable[str], limit: int | None = _MAX_NAMES) -> str:
    """Join the distinct `names` with commas; after `limit` names, end with "and N more"."""
    distinct = list(dict.fromkeys(names))
    shown = distinct[:limit]
    more = f" and {len(distinct) - len(shown)} more" if len(distinct) > len(shown) else ""
    return ", ".join(shown) + more


def group_records[RecordT](
    records: Iterable[RecordT], key: Callable[[RecordT], Hashable]
) -> list[list[RecordT]]:
    """Group `records` by `key`, in order of first occurrence."""
    groups: dict[Hashable, list[RecordT]] = {}
    for record in records:
        groups.setdefault(key(record), []).append(record)
    return list(groups.values())


def format_resource(record: ResourceRecord) -> str:
    if record.variable:
        return record.variable
    return (
        "the working directory" if record.state is RecordedResourceKind.DIRECTORY else "os.environ"
    )


def _format_resource_with_values(leak: LeakRecord) -> str:
    if not leak.shows_values:
        return format_resource(leak)
    before, after = ("unset" if text is None else repr(text) for text in (leak.before, leak.after))
    return f"{format_resource(leak)} ({before} -> {after})"


def _format_owner(leak: LeakRecord) -> str:
    if leak.is_by_import:
        return f"the import of {leak.owner}"
    return f"the {leak.kind} {leak.owner}" if leak.is_by_fixture else leak.owner


def _format_worker_suffix(worker: str) -> str:
    return "" if worker == MAIN_WORKER else f" on {worker}"


def _format_caller_suffix(leak: LeakRecord) -> str:
    stack = leak.stack
    return f", called from {stack[-1]}" if stack and stack[-1] != stack[0] else ""


def format_write_site(leak: LeakRecord, *, with_caller: bool = True) -> str:
    verb = _ACTION_VERBS[leak.action]
    if not leak.stack:
        return f"{verb} by {leak.library or 'code outside Python'}"
    text = f"{verb} at {leak.stack[0]}{_format_caller_suffix(leak) if with_caller else ''}"
    if leak.on_import_of:
        return f"{text} (by the first import of {leak.on_import_of})"
    return f"{text} (through {leak.library})" if leak.library else text


def _format_notes(leak: LeakRecord) -> Iterator[str]:
    if leak.delenv:
        yield (
            f"monkeypatch.delenv at {leak.delenv} does not restore {leak.variable}: it records "
            "nothing for an absent variable; call monkeypatch.setenv before it"
        )
    if leak.cleans_up_after:
        yield f"this write only reverts the leak of {leak.cleans_up_after}; fix that leak first"


def group_by_write_site(leaks: Iterable[LeakRecord]) -> list[list[LeakRecord]]:
    return group_records(leaks, lambda leak: format_write_site(leak, with_caller=False))


def format_leak_group(
    leaks: Sequence[LeakRecord], max_owners: int | None, label: str = "LEAKED"
) -> Iterator[str]:
    """Yield the summary lines for `leaks`, which share one write site, under the heading `label`.

    At most `max_owners` owners are listed. None lists every owner and every variable.
    """
    has_one_caller = len({_format_caller_suffix(leak) for leak in leaks}) == 1
    names = format_names(
        map(_format_resource_with_values, leaks), None if max_owners is None else _MAX_NAMES
    )
    remarks = [format_count(len(leaks), "leak")] if len(leaks) > 1 else []
    if all(leak.restored for leak in leaks):
        remarks.append("restored")
    if all(leak.known_by for leak in leaks):
        remarks.append("known")
    heading = f"{label} {names}: {format_write_site(leaks[0], with_caller=has_one_caller)}"
    yield f"{heading} [{', '.join(remarks)}]" if remarks else heading

    owners = group_records(leaks, _format_owner)
    shown = owners
    if max_owners is not None and len(owners) > max_owners:
        functions = group_records(owners, lambda group: strip_parameter_id(group[0].owner))
        shown = [parametrized[0] for parametrized in functions[:max_owners]]
    for group in shown:
        line = f"  by {_format_owner(group[0])}{_format_worker_suffix(group[0].worker)}"
        if not has_one_caller:
            line += _format_caller_suffix(group[0])
        if all(leak.hidden_by for leak in group):
            line += " (hidden by an earlier leak)"
        if group is shown[-1] and len(shown) < len(owners):
            line += f", and {len(owners) - len(shown)} more"
        yield line
        yield from dict.fromkeys(f"    {note}" for leak in group for note in _format_notes(leak))


def format_leaks(leaks: Iterable[LeakRecord]) -> Iterator[str]:
    for group in group_by_write_site(leaks):
        yield from format_leak_group(group, None)


def format_leak_error(leaks: Sequence[LeakRecord]) -> str:
    """Return the `--envlint-fail` error message for `leaks`.

    The first line names a leaking fixture, because pytest's short summary shows that line beside a
    test that may not use the fixture.
    """

    def format_fixture_prefix(leak: LeakRecord) -> str:
        return f"{_format_owner(leak)} " if leak.is_by_fixture else ""

    parts = (
        f"{format_fixture_prefix(group[0])}leaked {format_names(map(format_resource, group))}"
        for group in group_records(leaks, format_fixture_prefix)
    )
    return join_printable_lines([f"envlint: {'; '.join(parts)}", *format_leaks(leaks)])


def format_access(access: AccessRecord) -> Iterator[str]:
    leak = access.leak
    name = _format_resource_with_values(leak)
    is_removed = leak.action in (LeakAction.REMOVED, LeakAction.UNSETENV)
    presence, inheritance = ("without", "without") if is_removed else ("with", "that inherited")
    description = {
        LeakAccessKind.READ: f"read {name}",
        LeakAccessKind.RAN_IN: f"ran in {name}",
        LeakAccessKind.SCANNED: f"read the whole environment, {presence} {name}",
        LeakAccessKind.INHERITED: f"started a process {inheritance} {name}",
        LeakAccessKind.REPLACED: "ran with a replacement object for os.environ",
    }[access.how]
    worker_suffix = _format_worker_suffix(leak.worker)
    yield f"{description}, which {_format_owner(leak)} leaked earlier{worker_suffix}"
    yield format_write_site(leak)


def format_victim(victim: VictimRecord) -> Iterator[str]:
    for access in victim.causes:
        yield from format_access(access)
    yield f"replay: {victim.replay}"


def format_victim_group(victims: Sequence[VictimRecord]) -> Iterator[str]:
    """Yield the summary lines for `victims`, failed tests that accessed the same leaks."""
    first, *others = victims
    yield f"FAILED {first.nodeid}"
    yield from (f"  {line}" for line in format_victim(first))
    if others:
        yield f"  same cause: {format_names((victim.nodeid for victim in others), 2)}"


def format_protective_leak(uses: Sequence[UseRecord], max_tests: int | None) -> Iterator[str]:
    """Yield the warning for a leak that keeps tests away from real files or accounts.

    `uses` all concern one resource. At most `max_tests` tests are listed; None lists all.
    """
    first = uses[0]
    name = format_resource(first)
    undone = "" if first.in_effect else ", and undone in this run"
    yield f"PROTECTIVE LEAK {name}, leaked by {first.leaked_by}{undone}"
    tests = group_records(uses, lambda use: use.nodeid)
    for group in tests[:max_tests]:
        use = min(group, key=lambda use: _ACCESS_KINDS_BY_SEVERITY.index(use.how))
        operation = f"{use.how.value} files through {name}"
        if use.how is LeakAccessKind.KNOWN_READER:
            operation = f"read {name}, which {use.reader} uses"
        elif use.how is LeakAccessKind.INHERITED:
            operation = f"started a process that inherited {name}"
        yield f"  {use.nodeid} {operation}" + (f", at {use.site}" if use.site else "")
    if max_tests is not None and len(tests) > max_tests:
        yield f"  and {format_count(len(tests) - max_tests, 'more test')}"
    remedy = _format_isolation_remedy(first.key)
    yield f"  without the leak, these tests may modify your real files or accounts; first {remedy}"


def _format_isolation_remedy(key: str) -> str:
    if key == DIRECTORY_KEY:
        return "add monkeypatch.chdir(tmp_path) to each affected test"
    return f"set {key} to a safe value for the whole session, in conftest.py"


def format_refusals(refusals: Iterable[Refusal]) -> Iterator[str]:
    """Yield the error for operations that were refused because a protective leak was undone."""
    leaked_by: dict[str, str] = {}
    for refusal in refusals:
        yield f"envlint: refused to {refusal.describe()}"
        leaked_by |= refusal.leaked_by
    for key, owner in leaked_by.items():
        name = "the working directory" if key == DIRECTORY_KEY else key
        yield f"PROTECTIVE LEAK {name}, leaked by {owner}, and undone in this run"
        yield f"  before you fix that leak, {_format_isolation_remedy(key)}"


def format_cached_value_group(
    records: Sequence[CachedValueRecord], max_owners: int | None
) -> Iterator[str]:
    """Yield the warning for `records`, cached values that were all read on the same line."""
    first = records[0]
    owners = format_names(
        (f"{record.owner}{_format_worker_suffix(record.worker)}" for record in records), max_owners
    )
    yield f"WARNING {owners}"
    for group in group_records(records, lambda record: record.holder):
        kind = "the functools cache of" if group[0].in_cache else "the global"
        holder = f"{kind} {group[0].holder}"
        if group[0].holder == FORK_SERVER_HOLDER:
            holder = "multiprocessing's fork server, from which later processes inherit it"
        variables = format_names(record.variable for record in group)
        yield f"  its value of {variables} is still in {holder}"
    action = "started" if first.holder == FORK_SERVER_HOLDER else "read"
    yield f"  {action} at {first.path}:{first.line}"


def format_missing_setup_causes(missing_setup: MissingSetup) -> Iterator[str]:
    if missing_setup.needs_django_setup:
        yield "These are Django tests, which need pytest-django and the project's settings."
    if missing_setup.uncollected_files:
        files = format_names(missing_setup.uncollected_files, 2)
        yield f"pytest does not collect the test classes in {files}, because of the file's name."


def format_missing_setup(missing_setup: MissingSetup, command: str) -> Iterator[str]:
    """Yield the causes of `missing_setup` and the remedy: `command`, with the needed options."""
    yield from format_missing_setup_causes(missing_setup)
    if missing_setup.is_settings_module_guessed:
        yield "Check that --ds names the settings module for your tests, and run:"
    else:
        yield "Run:"
    if missing_setup.needs_pytest_django:
        yield f"  {format_install_command(sys.executable, ['pytest-django'])}"
    yield f"  {command}"
