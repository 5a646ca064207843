"""Minimize the state that must be restored between a polluter and its victim."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from envlint._hunt.bisection import bisect_multiple_causes
from envlint._hunt.state.records import SlotKind, StateChange, TrialReport, TrialRequest

_MAX_REQUIRED = 12
"""The most objects, or keys of one object, to isolate. Each costs a bisection of its own."""


class TrialResult(NamedTuple):
    is_restored: bool | None
    """Whether the victim had its isolated outcome; None after a crash, a timeout or a refusal."""
    report: TrialReport


class StateProof(NamedTuple):
    request: TrialRequest
    """The trial in which the victim has its isolated outcome, if it restores anything."""
    locations: Sequence[tuple[StateChange, list[str]]] = ()
    """The stack that made each change on the heap."""
    is_inconclusive: bool = False
    """Whether a trial gave no outcome, so that the absence of `changes` proves nothing."""

    @property
    def changes(self) -> list[StateChange]:
        return self.request.restored_changes


class StateSearch:
    """Finds the fewest changes to restore, by running the polluter and the victim repeatedly.

    Suppose that the polluter sets APP_USER, copies it to `options.VALUES`, and counts `app.calls`:

        restore nothing                       fails, and reports the three changes
        restore all three                     passes
        restore APP_USER                      fails
        restore APP_USER and options.VALUES   passes
        restore options.VALUES                fails, so both are required
        restore nothing                       fails again, so no file made the earlier trial pass

    `leaks` are the variables and the directory that the plugin saw the polluter leave changed.
    """

    def __init__(
        self,
        run_trial: Callable[[TrialRequest], TrialResult],
        request: TrialRequest,
        leaks: Sequence[StateChange],
    ) -> None:
        self._run_trial, self._request, self._leaks = run_trial, request, list(leaks)
        self._results: dict[tuple[bool, bool, frozenset[StateChange]], TrialResult] = {}

    def prove_leaks(self, leaks: Sequence[StateChange]) -> StateProof:
        """Try only `leaks`, which needs no snapshot and so is much cheaper than `find_state`."""
        return self._confirm(self._minimize(list(leaks)))

    def find_state(self) -> StateProof:
        """Search the leaks and everything on the heap that the polluter changes."""
        plain_request = self._request = replace(self._request, takes_snapshot=True)
        changes = self._search_heap()
        new_modules = self._restore([]).report.new_modules
        if new_modules and (not changes or any(map(_is_import, changes))):
            # The state of a module that the polluter imported first is not in the snapshot.
            self._request = replace(plain_request, preloaded_modules=new_modules)
            if module_state := self._search_heap():
                changes = module_state
            else:
                self._request = plain_request
        # Among many trials of a flaky test, one passes by chance.
        request = replace(self._request, restored_changes=changes)
        return self._confirm(changes if changes and self._run_trial(request).is_restored else [])

    def _confirm(self, changes: list[StateChange]) -> StateProof:
        """Return the proof for `changes`, if the victim still fails with nothing restored.

        If a trial changed a file, later ones may have passed whatever they restored.
        """
        if not changes:
            outcomes = [result.is_restored for result in self._results.values()]
            return StateProof(self._request, is_inconclusive=None in outcomes)
        located = [change for change in changes if change.leak_key is None]
        result = self._run_trial(replace(self._request, located_changes=located))
        if result.is_restored is None and located:
            result = self._run_trial(self._request)
        if result.is_restored is not False:
            return StateProof(self._request, is_inconclusive=result.is_restored is None)
        locations = tuple(zip(located, result.report.locations, strict=False))
        return StateProof(replace(self._request, restored_changes=changes), locations)

    def _restore(self, changes: Sequence[StateChange]) -> TrialResult:
        key = (
            self._request.takes_snapshot,
            bool(self._request.preloaded_modules),
            frozenset(changes),
        )
        if key not in self._results:
            request = replace(self._request, restored_changes=list(changes))
            self._results[key] = self._run_trial(request)
        return self._results[key]

    def _search_heap(self) -> list[StateChange]:
        unrestored = self._restore([])
        if unrestored.is_restored is not False:
            return []
        heap_changes = unrestored.report.changes
        # Restoring a library's internals, or forgetting an import, can break the victim by itself.
        candidates = self._leaks + [change for change in heap_changes if change.is_in_project]
        library_changes = [change for change in heap_changes if not change.is_in_project]
        for addition in (
            [],
            [change for change in library_changes if not _is_import(change)],
            [change for change in library_changes if _is_import(change)],
        ):
            candidates += addition
            if changes := self._minimize(candidates):
                return changes
        return []

    def _minimize(self, candidates: list[StateChange]) -> list[StateChange]:
        """Return the `candidates` that are required, or none if all of them are not sufficient."""
        if not candidates or not self._restore(candidates).is_restored:
            return []
        by_object: dict[object, list[StateChange]] = {}
        for change in candidates:
            by_object.setdefault(change.path, []).append(change)
        groups = self._bisect(list(by_object.values()), [])
        for index, group in enumerate(groups):
            others = [*chain(*groups[:index], *groups[index + 1 :])]
            groups[index] = [*chain(*self._bisect([[change] for change in group], others))]
        return [*chain(*groups)]

    def _bisect(
        self, groups: list[list[StateChange]], others: list[StateChange]
    ) -> list[list[StateChange]]:
        """Return the fewest `groups` that suffice together with `others`. All of them do."""

        def is_sufficient(selected: list[list[StateChange]]) -> bool:
            return bool(self._restore([*chain(others, *selected)]).is_restored)

        return bisect_multiple_causes(groups, is_sufficient, _MAX_REQUIRED) or groups


def _is_import(change: StateChange) -> bool:
    return change.kind is SlotKind.ENTRY and change.path.name == "sys.modules"
