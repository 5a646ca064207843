"""Write the report of `--envlint-json`."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import pytest

from envlint._base.paths import to_portable_path
from envlint._pytest_plugin.report.aggregation import EventAggregator
from envlint._pytest_plugin.report.outcomes import is_rerun, merge_outcome
from envlint._pytest_plugin.report.reading import REPORT_VERSION, compute_source_digest
from envlint._pytest_plugin.report.records import (
    LeakRecord,
    OutcomeRecord,
    PytestOutcome,
    RunReport,
)
from envlint._pytest_plugin.report.serializing import to_json
from envlint._pytest_plugin.report.xdist_workers import get_worker_id


class JsonReportWriter:
    def __init__(
        self, path: Path, aggregator: EventAggregator, rootdir: Path, project_root: str
    ) -> None:
        self._path = path
        self._aggregator = aggregator
        self._rootdir = rootdir
        self._relative_rootdir = to_portable_path(rootdir, project_root)
        self._clock = time.time
        self._start_time = self._clock()
        self._workers: dict[str, list[OutcomeRecord]] = {}
        self._rerun_nodeids: dict[str, str] = {}
        self._did_file_exist = path.exists()
        # Detect an unwritable path before the run, and overwrite any previous report.
        self._write_report(complete=False)
        # pytest treats every argument that is an existing path as a test path when it determines
        # rootdir, and each xdist worker determines it again.
        if path.is_file() and not path.is_symlink():
            with contextlib.suppress(OSError):
                path.unlink()

    def pytest_report_header(self, config: pytest.Config) -> list[str]:
        directory, arguments = config.invocation_params.dir, config.invocation_params.args
        has_other_rootdir = config.rootpath != directory and config.inipath is None
        if not (has_other_rootdir and self._did_file_exist and "--envlint-json" in arguments):
            return []
        return [
            "envlint: pytest may have taken the existing report for a test path and missed your "
            "settings; write --envlint-json=PATH, with the `=`"
        ]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when in ("call", "teardown") and report.outcome == "passed":
            return
        worker = get_worker_id(report)
        tests = self._workers.setdefault(worker, [])
        if report.when == "setup" and self._rerun_nodeids.pop(worker, None) == report.nodeid:
            tests.pop()  # A test is listed once, with the outcome of its last attempt.
        if is_rerun(report):
            self._rerun_nodeids[worker] = report.nodeid
        if report.when == "setup" or not tests or tests[-1].nodeid != report.nodeid:
            tests.append(OutcomeRecord(report.nodeid, PytestOutcome.PASSED))
        tests[-1].outcome = merge_outcome(report, tests[-1].outcome)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        has_finished = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        test_count = sum(map(len, self._workers.values()))
        self._write_report(complete=has_finished and test_count >= session.testscollected)

    def _write_report(self, *, complete: bool) -> None:
        leaks = self._aggregator.get_leaks()
        report = RunReport(
            version=REPORT_VERSION,
            leaks=leaks,
            victims=self._aggregator.victims,
            remembered=self._aggregator.cached_values,
            workers=dict(sorted(self._workers.items())),
            mode=self._aggregator.mode,
            complete=complete,
            rootdir=self._relative_rootdir,
            uses=self._aggregator.get_uses(),
            digests=dict(self._compute_digests(leaks)),
        )
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(to_json(report) + "\n", encoding="utf-8")
        except OSError as error:
            message = f"--envlint-json: cannot write {self._path}: {error.strerror}"
            raise pytest.UsageError(message) from None

    def _compute_digests(self, leaks: Iterable[LeakRecord]) -> Iterator[tuple[str, str]]:
        """Yield (path, digest) for each source file that `leaks` refer to.

        Omit a file that was modified or removed during the run, so that readers treat it as stale.
        """
        paths: set[str] = set()
        for leak in leaks:
            paths.update(site.rpartition(":")[0] for site in leak.stack)
            if leak.owner_code:
                paths.add(leak.owner_code.path)
        for path in sorted(paths):
            file = self._rootdir / path
            with contextlib.suppress(OSError):
                if not self._start_time < file.stat().st_mtime <= self._clock():
                    yield path, compute_source_digest(file.read_bytes())
