"""Convert the watcher's in-memory objects to serializable records.

Records omit variable values, which may be secrets, unless `--envlint-show-values` is given.
"""

import os
import time
from dataclasses import replace

import pytest

from envlint._pytest_plugin.owner_code import OwnerCodeLocator
from envlint._pytest_plugin.report.records import (
    MAIN_WORKER,
    AccessRecord,
    CachedValueRecord,
    LeakAction,
    LeakRecord,
    PytestOutcome,
    RecordedResourceKind,
    SuppressionKind,
    UseRecord,
    VictimRecord,
)
from envlint._pytest_plugin.report.replay import ReplayCommandBuilder
from envlint._pytest_plugin.watch.cached_values import CachedValue
from envlint._pytest_plugin.watch.owner_changes import RuntimeLeak
from envlint._pytest_plugin.watch.process_state import DIRECTORY_KEY, ENVIRON_KEY
from envlint._pytest_plugin.watch.process_watcher import LeakAccess
from envlint._pytest_plugin.watch.uses import LeakUse

_RESOURCE_KINDS = {
    DIRECTORY_KEY: RecordedResourceKind.DIRECTORY,
    ENVIRON_KEY: RecordedResourceKind.ENVIRON,
}


class RecordBuilder:
    def __init__(
        self, config: pytest.Config, definitions: OwnerCodeLocator, replay: ReplayCommandBuilder
    ) -> None:
        self._definitions, self._replay = definitions, replay
        self._shows_values: bool = config.option.envlint_show_values
        self._worker: str = getattr(config, "workerinput", {}).get("workerid", MAIN_WORKER)
        self._is_directory = os.path.isdir  # tests mock it
        self._epoch = time.time() - time.perf_counter()

    def build_leak_record(
        self, leak: RuntimeLeak, known_by: SuppressionKind | None = None
    ) -> LeakRecord:
        """Return the record of `leak`. `known_by` names the suppression that covers it, if any."""
        owner, write, previous_leak = leak.owner, leak.write, leak.previous_leak
        sites = write.origin.sites if write else ()
        is_masked = leak.final_value == leak.initial_value
        delenv_site = owner.ineffective_delenv_sites.get(leak.key)
        owner_code = self._definitions.find_owner_code(leak)
        record = LeakRecord(
            state=_RESOURCE_KINDS.get(leak.key, RecordedResourceKind.VARIABLE),
            variable=None if leak.key in _RESOURCE_KINDS else leak.key,
            owner=owner.name,
            kind=f"{owner.scope} fixture" if owner.scope else owner.kind.value,
            worker=self._worker,
            path=sites[0].path if sites else None,
            line=sites[0].line if sites else None,
            stack=[str(site) for site in sites],
            library=write.origin.library if write else None,
            action=_classify_action(leak),
            hidden_by=previous_leak.owner.name if previous_leak and is_masked else None,
            cleans_up_after=previous_leak.owner.name
            if previous_leak and leak.final_value == leak.clean_value
            else None,
            delenv=str(delenv_site) if delenv_site else None,
            restored=leak.restored,
            trigger=_get_trigger_nodeid(leak),
            time=round(self._epoch + leak.time, 6),
            owner_code=owner_code,
            writer=write.origin.writer if write else None,
            on_import_of=write.origin.on_import_of if write else None,
            known_by=known_by,
            was_set=None
            if is_masked or leak.key in _RESOURCE_KINDS
            else leak.initial_value.visible is not None,
            is_deleted=leak.key == DIRECTORY_KEY
            and not self._is_directory(leak.final_value.inherited or ""),
        )
        if not self._shows_values or leak.key == ENVIRON_KEY:
            return record
        before = (leak.clean_value if is_masked else leak.initial_value).inherited
        after = write.value if write and is_masked else leak.final_value.inherited
        return replace(record, shows_values=True, before=before, after=after)

    def build_victim_record(
        self, nodeid: str, accesses: list[LeakAccess], required_leaks: list[RuntimeLeak]
    ) -> VictimRecord:
        """Return the record of test `nodeid`, which made `accesses` to leaked state.

        The record's replay command runs the owners of `required_leaks` (oldest first), then
        `nodeid`.
        """
        causes = [
            AccessRecord(
                access.kind, access.site and str(access.site), self.build_leak_record(access.leak)
            )
            for access in sorted(accesses, key=lambda access: access.leak.time)
        ]
        polluters = list(dict.fromkeys(map(_get_trigger_nodeid, required_leaks)))
        is_own_victim = any(leak.owner.name == nodeid for leak in required_leaks)
        if nodeid in polluters and not is_own_victim:
            polluters.remove(nodeid)
        return VictimRecord(
            nodeid, self._worker, causes, self._replay.build_replay_command([*polluters, nodeid])
        )

    def build_use_record(self, use: LeakUse, nodeid: str, outcome: PytestOutcome) -> UseRecord:
        """Return the record of `use`, made by test or file `nodeid`, which ended with `outcome`."""
        return UseRecord(
            state=_RESOURCE_KINDS.get(use.key, RecordedResourceKind.VARIABLE),
            variable=None if use.key in _RESOURCE_KINDS else use.key,
            nodeid=nodeid,
            worker=self._worker,
            outcome=outcome,
            how=use.kind,
            site=str(use.site) if use.site else None,
            reader=use.reader,
            leaked_by=use.leak.owner.name if use.leak else None,
            in_effect=use.leak is not None and not use.leak.restored,
        )

    def build_cached_value_record(self, cached_value: CachedValue, owner: str) -> CachedValueRecord:
        path, line = cached_value.site
        return CachedValueRecord(
            cached_value.variable,
            owner,
            self._worker,
            path,
            line,
            cached_value.holder,
            cached_value.in_cache,
        )


def _get_trigger_nodeid(leak: RuntimeLeak) -> str:
    """Return the node ID of the test or file that pytest must run to reproduce `leak`."""
    assert isinstance(leak.owner.node, pytest.Item | pytest.Collector)
    return leak.owner.node.nodeid


def _classify_action(leak: RuntimeLeak) -> LeakAction:
    if leak.key == DIRECTORY_KEY:
        return LeakAction.CHDIR
    if leak.key == ENVIRON_KEY:
        return LeakAction.REBOUND
    is_removed = (leak.write.value if leak.write else leak.final_value.inherited) is None
    if leak.write and leak.write.putenv:
        return LeakAction.UNSETENV if is_removed else LeakAction.PUTENV
    return LeakAction.REMOVED if is_removed else LeakAction.SET
