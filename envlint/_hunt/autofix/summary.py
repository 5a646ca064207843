"""Format the result of `envlint-hunt --fix`: what was fixed, what remains, and why."""

import os
from collections.abc import Iterable, Iterator, Mapping

from envlint._base.paths import to_portable_path
from envlint._base.printable import format_count
from envlint._facade import LeakFix, LeakId, get_leak_id
from envlint._hunt.autofix.fix_search import Rejection, Trial
from envlint._pytest_plugin.report import messages
from envlint._pytest_plugin.report.records import LeakRecord

type _SuiteLeaks = tuple[list[LeakRecord], list[LeakRecord]]
"""All leaks of one version of the suite, and those that a plain run shows."""

_MAX_OWNERS, _MAX_FIXED_LINES = 3, 10
_NOT_TRIED = Rejection("the fix of its write covers other tests only; restore it manually")


def format_fixed_leaks(before: list[LeakRecord], after: list[LeakRecord]) -> Iterator[str]:
    """Yield a line for each write that leaks in `before` and not in `after`, most tests first."""
    remaining_ids = set(map(get_leak_id, after))
    fixed_leaks = (leak for leak in before if get_leak_id(leak) not in remaining_ids)
    groups = sorted(messages.group_by_write_site(fixed_leaks), key=_count_tests, reverse=True)
    for leaks in groups[:_MAX_FIXED_LINES]:
        yield _format_heading("FIXED", leaks)
    if omitted_count := len(groups[_MAX_FIXED_LINES:]):
        yield f"... and {format_count(omitted_count, 'more write')}"


def format_remaining_leaks(
    leaks: list[LeakRecord], rejections: Mapping[LeakId, Rejection]
) -> Iterator[str]:
    """Yield those of `leaks` that are not known, grouped so that each reason appears once."""

    def get_rejection(leak: LeakRecord) -> Rejection:
        return rejections.get(get_leak_id(leak), _NOT_TRIED)

    for group in messages.group_records(
        (leak for leak in leaks if not leak.known_by), get_rejection
    ):
        reason, is_protective = get_rejection(group[0])
        for site_leaks in messages.group_by_write_site(group):
            yield _format_heading("PROTECTIVE LEAK" if is_protective else "REMAINING", site_leaks)
            yield f"  by {messages.format_names((leak.owner for leak in site_leaks), _MAX_OWNERS)}"
        yield f"  {reason}"


def format_other_findings(
    kept_trials: list[Trial], rejections: Mapping[LeakFix, Rejection]
) -> Iterator[str]:
    """Yield the result for the findings that did not leak in any run, such as ENV201."""
    if fixed_count := sum(not fix.leak_ids for trial in kept_trials for fix in trial.fixes):
        findings = format_count(fixed_count, "finding")
        yield f"Also fixed: {findings} that did not leak in these runs"
    unfixed = (fix for fix in rejections if not fix.leak_ids)
    for fixes in messages.group_records(unfixed, rejections.get):
        names = (
            "::".join(filter(None, [to_portable_path(fix.path, os.getcwd()), fix.scope]))
            for fix in fixes
        )
        name_list = messages.format_names(names, _MAX_OWNERS)
        yield f"Not fixed, and did not leak in these runs: {name_list}"
        yield f"  {rejections[fixes[0]].reason}"


def format_totals(before: _SuiteLeaks, after: _SuiteLeaks) -> Iterator[str]:
    """Yield the number of leaking tests, and of leaking imports if any, `before` and `after`."""
    if import_count := _count_imports(before[0]):
        yield f"Leaking imports: {import_count} before, {_count_imports(after[0])} after"
    yield f"Leaking tests: {_format_total(*before, 'before')}, {_format_total(*after, 'after')}"


def _format_total(leaks: list[LeakRecord], plain_leaks: list[LeakRecord], label: str) -> str:
    """Return a phrase such as "5 before (2 masked by earlier leaks)"."""
    test_count = _count_tests(leaks)
    masked_count = test_count - _count_tests(plain_leaks)
    known_count = test_count - _count_tests(leak for leak in leaks if not leak.known_by)
    remarks = [f"{masked_count} masked by earlier leaks"] if masked_count else []
    remarks += [f"{known_count} known"] if known_count else []
    return f"{test_count} {label}" + (f" ({', '.join(remarks)})" if remarks else "")


def _format_heading(label: str, leaks: list[LeakRecord]) -> str:
    """Return the first line for `leaks`, which share one write site."""
    names = messages.format_names(map(messages.format_resource, leaks))
    test_count = _count_tests(leaks)
    site = messages.format_write_site(leaks[0], with_caller=test_count <= 1)
    return f"{label} {names}: {site}" + (f" [{test_count} tests]" if test_count > 1 else "")


def _count_tests(leaks: Iterable[LeakRecord]) -> int:
    """Count the tests that cause `leaks`, themselves or through a fixture that they set up."""
    return len({leak.trigger for leak in leaks if not leak.is_by_import})


def _count_imports(leaks: Iterable[LeakRecord]) -> int:
    return len({leak.owner for leak in leaks if leak.is_by_import})
