"""Interruptions, and the other open buffers, change no fix that the session plans."""

from contextlib import suppress
from itertools import count

import pytest

import envlint
from envlint._base.errors import Interrupted, InterruptFlag
from envlint._lsp.disk_monitor import DiskMonitor
from envlint._lsp.session import AnalysisSession, Buffer, Stage
from tests.cases.loader import load_all_cases

CASES = [case for case in load_all_cases() if case.topic.startswith("fix")][::15]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_fixes_after_interruptions_equal_those_of_a_new_check(case, tmp_path):
    case.write(tmp_path)
    buffers = {
        name: Buffer(str(tmp_path / name), text, None)
        for name, text in case.files.items()
        if name.endswith(".py")
    }
    session = AnalysisSession(DiskMonitor())
    session.update_buffers(buffers)
    for name, buffer in buffers.items():
        for poll_limit in (3, 30, 300):
            poll_counter = count()
            is_past_limit = property(
                lambda _, poll_counter=poll_counter, poll_limit=poll_limit: (
                    next(poll_counter) > poll_limit
                )
            )
            with pytest.MonkeyPatch.context() as patch, suppress(Interrupted):
                patch.setattr(InterruptFlag, "is_requested", is_past_limit)
                session.analyze_buffer(name, Stage.QUICK_FIXES)
        findings = session.analyze_buffer(name, Stage.QUICK_FIXES).findings
        assert findings == envlint.check_source(buffer.text, buffer.path)
