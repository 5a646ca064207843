"""The read and assertion events that a subclass of the interpreter receives."""

import textwrap

import pytest

from envlint._analysis import tracing
from envlint._analysis.leak_interpreter import LeakInterpreter
from envlint._interpreter import values as v
from envlint._interpreter.execution import AssertionOutcome


@pytest.fixture
def record_events(project, monkeypatch):
    """A function that returns the events of a test body when A is initially unset."""
    events = []

    class EventRecorder(LeakInterpreter):
        def record_event(self, event):
            if self.resource.key == v.Const("A") and not self.is_set:
                events.append(event)

        def on_read(self):
            self.record_event("read")

        def on_assertion(self, outcome, values):
            self.record_event((outcome, v.SavedValue(v.Const("1")) in values))

    monkeypatch.setenv("ENVLINT_NO_SHORTCUTS", "1")
    monkeypatch.setattr(tracing, "LeakInterpreter", EventRecorder)

    def run(body):
        project.write(
            "test_a.py",
            "import os, unittest.mock\n"
            "class Case(unittest.TestCase):\n"
            "    def test_a(self):\n"
            "        os.environ['A'] = '0'\n"
            "        os.environ['A'] = '1'\n" + textwrap.indent(body, " " * 8),
        )
        project.run()
        return set(events)

    return run


@pytest.mark.parametrize(
    ("body", "is_read"),
    [
        ("os.environ['A']", True),
        ("os.environ.get('A')", True),
        ("os.getenv('A')", True),
        ("'A' in os.environ", True),
        ("os.environ.pop('A')", True),
        ("os.environ.setdefault('A', '')", True),
        ("os.environ.copy()['A']", True),
        ("os.environ['B']", False),
        ("dict(os.environ)", False),
        ("del os.environ['A']", False),
        ("with unittest.mock.patch.dict(os.environ, A='2'): pass", False),
    ],
)
def test_reads_by_name(record_events, body, is_read):
    assert record_events(body) == ({"read"} if is_read else set())


@pytest.mark.parametrize(
    ("body", "outcome"),
    [
        ("assert os.environ['A'] == '1'", AssertionOutcome.HOLDS),
        ("assert os.environ['A'] == '2'", AssertionOutcome.FAILS),
        ("assert is_valid(os.environ['A'])", AssertionOutcome.UNDECIDED),
        ("self.assertEqual(os.environ['A'], '1')", AssertionOutcome.HOLDS),
        ("self.assertIsNone(os.getenv('A'))", AssertionOutcome.FAILS),
        ("self.assertRegex(os.environ['A'], '1')", AssertionOutcome.UNDECIDED),
    ],
)
def test_assertions(record_events, body, outcome):
    assert record_events(body) == {"read", (outcome, True)}
