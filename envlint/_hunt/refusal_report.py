"""Report what the sandbox refused, and which leak had prevented it in the reference run."""

from collections.abc import Iterable, Iterator

from envlint._hunt.runs import PytestRun
from envlint._pytest_plugin.report import messages
from envlint._pytest_plugin.report.records import LeakRecord
from envlint._sandbox.session import Refusal

_MAX_LINES_PER_GROUP = 5


def format_refusals(refusals: Iterable[Refusal], reference_run: PytestRun) -> Iterator[str]:
    """Yield a paragraph for each protective leak in `refusals`, and one for the other refusals."""
    lines_by_heading: dict[tuple[str, ...], dict[str, None]] = {}
    for refusal in refusals:
        leaks = _find_protective_leaks(refusal, reference_run)
        heading = tuple(
            f"PROTECTIVE LEAK {messages.format_resource(leak)}, leaked by {leak.owner}"
            for leak in leaks
        )
        subject = refusal.nodeid or "code outside the tests"
        line = f"{subject} would {refusal.describe()}"
        line = f"  without it, {line}" if leaks else f"  {line}{_format_inherited_keys(refusal)}"
        lines_by_heading.setdefault(heading, {})[line] = None
    for heading, lines in lines_by_heading.items():
        yield ""
        yield from heading or ["REFUSED operations that the usual order did not perform"]
        yield from list(lines)[:_MAX_LINES_PER_GROUP]
        if len(lines) > _MAX_LINES_PER_GROUP:
            yield f"  ... and {len(lines) - _MAX_LINES_PER_GROUP} more"
        if heading:
            yield "  the sandbox refused that, but plain pytest would not in such an order"
            yield "  give those tests a safe value of their own, or run `envlint-hunt --fix`"
        else:
            yield "  earlier tests may protect these through a module global, a cache or a file"


def _find_protective_leaks(refusal: Refusal, reference_run: PytestRun) -> list[LeakRecord]:
    """Return, for each key of `refusal`, the last leak before its test in `reference_run`."""
    indexes = {test: index for index, test in enumerate(reference_run.tests)}
    # Without a test index, a refusal at exit follows every leak, and a leak at import precedes all.
    refusal_index = indexes.get(refusal.nodeid, len(indexes))
    leaks_by_key = {
        leak.key: leak
        for leak in reference_run.leaks
        if leak.key in refusal.keys and indexes.get(leak.trigger, -1) < refusal_index
    }
    return list(leaks_by_key.values())


def _format_inherited_keys(refusal: Refusal) -> str:
    """Describe the leaks that reached the test of `refusal` only because the order changed."""
    sources = [
        f"{key.replace('=directory', 'its working directory')} from {owner}"
        for key, owner in refusal.leaked_by.items()
    ]
    return f", after it inherited {messages.format_names(sources, 3)}" if sources else ""
