"""The heap snapshot and the generated fixture, on one module and without a pytest subprocess."""

import sys
import textwrap
from types import ModuleType

import pytest

from envlint._hunt.state.fixture import format_fixture
from envlint._hunt.state.heap import HeapSnapshot

SOURCE = """
import collections, contextvars, functools, random, threading

flag = False
rows = [{"town": "Leeds"}]
settings = {"database": {"port": 1}, "sk-4f9a": ["first"]}
ordered = collections.OrderedDict(a=1, b=2)
names, queue = {"a"}, collections.deque([1])
pair = ([], 1)
generator = random.Random(0)
local = threading.local()
user = contextvars.ContextVar("user", default="nobody")
request_id = contextvars.ContextVar("request_id")

class Base:
    @staticmethod
    def build(): return 1

class Point:
    __slots__ = ("x", "y")

point = Point()
point.x = 0

@functools.cache
def load(): return []

def collect(item, seen=[]):
    seen.append(item)

def create_counter():
    count = 0
    def increment():
        nonlocal count
        count += 1
    return increment

increment = create_counter()
"""
CHANGES = [
    ("flag = True", "sample.flag", "flag"),
    ("del flag", "sample.flag", "flag"),
    ("rows[0]['town'] = 'Hull'", "sample.rows[0]", "rows"),
    ("rows.append(1)", "sample.rows", "rows"),
    ("settings['database']['port'] = 2", 'sample.settings["database"]', "settings"),
    ("settings['sk-4f9a'].clear()", "sample.settings[...]", "settings"),
    ("settings['hunter'] = 1", "sample.settings", "settings"),
    ("ordered['c'] = 3", "sample.ordered", "ordered"),
    ("names.add('b')", "sample.names", "names"),
    ("queue.pop()", "sample.queue", "queue"),
    ("pair[0].append(1)", "sample.pair[0]", "pair"),
    ("generator.random()", "sample.generator", "generator.getstate()"),
    ("local.name = 1", "sample.local.name", "vars(local)"),
    ("user.set('ann')", "sample.user", "user.get()"),
    ("request_id.set(1)", "sample.request_id", "request_id.get(None)"),
    ("Base.build = None", "sample.Base.build", "Base().build()"),
    ("Base.label = 1", "sample.Base.label", "hasattr(Base, 'label')"),
    ("point.x = 1", "sample.point.x", "point.x"),
    ("point.y = 1", "sample.point.y", "hasattr(point, 'y')"),
    ("load().append(1)", "sample.load", "load.cache_info().currsize"),
    ("collect(1)", "sample.collect.__defaults__[0]", "collect.__defaults__"),
    (
        "increment()",
        "sample.increment.__closure__[0].cell_contents",
        "increment.__closure__[0].cell_contents",
    ),
]


@pytest.fixture
def load_module(tmp_path, monkeypatch):
    def load(source):
        module = ModuleType("sample")
        module.__file__ = str(tmp_path / "sample.py")
        (tmp_path / "sample.py").write_text(source)
        exec(source, vars(module))
        monkeypatch.setitem(sys.modules, "sample", module)
        return module

    return load


def take_snapshot(module, fixture_values=None, changes=()):
    """Return a snapshot of `module` alone, without the test runner's own heap."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "modules", {"sample": module})
        return HeapSnapshot(fixture_values or {}, lambda _: True, changes)


@pytest.mark.parametrize(("statement", "name", "expression"), CHANGES)
def test_change_is_named_and_undone_by_the_snapshot_and_by_the_fixture(
    load_module, statement, name, expression
):
    module = load_module(SOURCE)
    namespace = vars(module)
    for imported in ("collections", "contextvars", "functools", "random", "threading"):
        del namespace[imported]
    expected = repr(eval(expression, namespace))
    snapshot = take_snapshot(module)
    exec(statement, namespace)
    [slot] = snapshot.iter_changed_slots()
    change = snapshot.describe_change(slot)
    assert change.name == name
    slot.restore()
    assert repr(eval(expression, namespace)) == expected

    source, conftest = format_fixture([change]), {}
    assert "4f9a" not in source and "hunter" not in source
    exec(source.replace("@pytest.fixture(autouse=True)", ""), conftest)
    fixture = conftest["restore_state"]()
    next(fixture)
    exec(statement, namespace)
    next(fixture, None)
    assert repr(eval(expression, namespace)) == expected


def test_snapshot_for_a_known_change_gives_it_the_same_name_and_omits_the_other_roots(load_module):
    module = load_module("rows = [[]]")
    fixture_values = {"first": module.rows, "second": [module.rows[0], []]}

    def list_changes(known_changes):
        snapshot = take_snapshot(module, fixture_values, known_changes)
        for items in fixture_values["second"]:
            items.append(1)
        module.flag = object()
        return [snapshot.describe_change(slot) for slot in snapshot.iter_changed_slots()]

    list_changes([])  # From now on, no slot was absent.
    changes = list_changes([])
    assert [change.name for change in changes] == [
        "sample.flag",
        "fixture first[0]",
        "fixture second[1]",
    ]
    for change in changes:
        known = list_changes([change])
        assert change in known and {other.path.root for other in known} == {change.path.root}


def test_inspection_runs_no_code_of_the_inspected_objects(load_module):
    source = """
        calls = []
        def record(*arguments):
            calls.append(arguments)
            return 1
        class Meta(type):
            __getattribute__ = __eq__ = __hash__ = __instancecheck__ = record
        class Proxy(dict, metaclass=Meta):
            __getattribute__ = __eq__ = __hash__ = __iter__ = __len__ = __bool__ = record
            items = __repr__ = record
            __class__ = __dict__ = property(record)
        proxy = Proxy()
        holder = {proxy: [proxy]}
        members = {proxy}
        __getattr__ = record
        lazy import absent_module
    """
    module = load_module(textwrap.dedent(source))
    module.calls.clear()
    snapshot = take_snapshot(module)
    dict.__setitem__(module.proxy, "key", 1)
    changes = [snapshot.describe_change(slot) for slot in snapshot.iter_changed_slots()]
    assert [change.name for change in changes] == ["sample.proxy"]
    assert len(module.calls) == 0
