"""Format the polluted state, its proof and its fixture for the terminal."""

import os
import textwrap
from collections.abc import Iterator, Mapping, Sequence

from envlint._base.paths import to_portable_path
from envlint._hunt.state.fixture import TestedFixture
from envlint._hunt.state.records import SlotKind, StateChange
from envlint._hunt.state.search import StateProof
from envlint._pytest_plugin.report.messages import format_names, group_records

_MAX_KEYS = 8
"""With more required keys than fit on a line, their object is named instead."""


def format_state_names(changes: Sequence[StateChange]) -> str:
    names: list[str] = []
    for group in group_records(changes, lambda change: change.path):
        is_long = len(group) > _MAX_KEYS
        names += [group[0].path.name] if is_long else (change.name for change in group)
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def format_locations(proof: StateProof) -> Iterator[str]:
    """Yield a line for each place in the project that changes the state in `proof`."""
    located = [(change, stack) for change, stack in proof.locations if stack]
    for group in group_records(located, lambda pair: (pair[1][0], pair[1][-1])):
        changes, stack = [change for change, _ in group], group[0][1]
        is_cache = all(change.kind is SlotKind.CACHE for change in changes)
        verb = f"{'was' if len(changes) == 1 else 'were'} {'called' if is_cache else 'changed'}"
        caller = f", called from {stack[-1]}" if stack[-1] != stack[0] else ""
        subject = format_state_names(changes)
        yield f"{subject}{', a cache,' * is_cache} {verb} at {stack[0]}{caller}"


def format_fixture_advice(fixture: TestedFixture, order_label: str) -> Iterator[str]:
    """Yield the source of `fixture`, after a line that says how it was tested."""
    if fixture.fixes_order:
        heading = f"This fixture in conftest.py fixes it (tested in: {order_label}):"
    else:
        heading = (
            "This fixture in conftest.py fixes the replay, but another polluter remains "
            f"(seen in: {order_label}):"
        )
    yield from ["", heading, "", *textwrap.indent(fixture.source, "    ").splitlines()]
    if fixture.broken_tests:
        names = format_names(fixture.broken_tests)
        yield from ["", f"With the fixture, these fail, because they depend on that state: {names}"]


def format_shared_files(writers: Mapping[str, str]) -> Iterator[str]:
    """Yield the files that the victim opened, given the test that had changed each in `writers`."""
    for group in group_records(writers, writers.get):
        names = format_names(to_portable_path(path, os.getcwd()) for path in group)
        yield f"the cause may be on disk: {writers[group[0]]} changed {names}, which it then opened"
