"""Replaying statements and sharing executions between variables change no finding."""

import random
import textwrap

from envlint._checker import Checker
from envlint._settings.load import load_settings

SEEDS = (*range(30), 368, 440)
"""The last two have a caught exception, after which paths with different early exits join."""
NAMES = ("APP_A", "APP_B", "OTHER_C")
SAVES = (
    "saved[{key}] = os.environ.get({key})",
    "saved[{key}] = os.environ.get({key}, '')",
    "saved[{key}] = os.environ.pop({key}, None)",
    "saved[{key}] = snapshot.get({key})",
    "if {key} in os.environ: saved[{key}] = os.environ[{key}]",
)
CHANGES = (
    "os.environ[{key}] = '1'",
    "os.environ.pop({key}, None)",
    "os.environ.setdefault({key}, '1')",
    "monkeypatch.setenv({key}, '1')",
    "monkeypatch.delenv({key}, raising=False)",
    "assign({key}, compute())",
)
RESTORES = (
    "assign({key}, saved.get({key}))",
    "assign({key}, saved.get({key}))",
    "assign({key}, snapshot.get({key}))",
    "assign({key}, saved.get('APP_A'))",
    "if saved.get({key}): os.environ[{key}] = saved[{key}]",
    "os.environ.pop({key}, None)",
)
BULK_RESTORES = (
    "for key, value in saved.items(): assign(key, value)",
    "os.environ.clear(); os.environ.update(snapshot)",
    "os.environ.update(snapshot)",
    "for key in set(os.environ) - set(snapshot):\n    if key != 'APP_B': del os.environ[key]",
    "for key in list(os.environ):\n    if key.startswith('APP_'): assign(key, snapshot.get(key))",
)
OTHER_STATEMENTS = (
    "run()",
    "assert run()",
    "if FLAG: assert state.value",
    "if FLAG: return",
    "state.value = compute()",
    "is_done = True",
    "is_done = check(state)",
    "try: run()\nexcept ValueError: is_done = True",
    "with pytest.raises(ValueError): run()",
    "snapshot.pop('APP_B', None)",
    "del saved['APP_A']",
)
LOOP_STATEMENTS = ("run()", "assert FLAG", "if FLAG: break", "if key == 'APP_B': continue")
MODULE = """\
import os
from unittest import mock
import pytest
from library import FLAG, compute, run, state

def assign(key, value):
    if value is None: os.environ.pop(key, None)
    else: os.environ[key] = value

def check(state):
    assert state.value
    return os.getenv("OTHER_C")

@pytest.fixture(autouse=True)
def fixture(monkeypatch):
{fixture}

def test_first(monkeypatch):
{first}

def test_second(monkeypatch):
{second}
"""


def indent(statements):
    return textwrap.indent("\n".join(statements or ["pass"]), "    ")


def generate_accesses(generator, templates):
    """Return statements that apply one of `templates` to some of `NAMES`, in a loop or not."""
    names, template = (
        generator.sample(NAMES, generator.choice([2, 3, 3])),
        generator.choice(templates),
    )
    if generator.random() < 0.2:
        return [template.format(key=repr(name)) for name in names]
    body = [template.format(key="key")]
    if generator.random() < 0.3:
        body.insert(generator.randrange(2), generator.choice(LOOP_STATEMENTS))
    return [f"for key in {names}:\n{indent(body)}"]


def generate_body(generator, middle):
    """Return a function body that saves and changes variables, runs `middle`, and may restore."""
    snapshot = generator.choice(["os.environ.copy()", "{}", "{}"])
    start = [f"saved, snapshot, is_done = {{}}, {snapshot}, False"]
    start += generate_accesses(generator, SAVES)
    changes = [*generate_accesses(generator, CHANGES), *middle]
    restores = generate_accesses(generator, RESTORES)
    restores = generator.choice([restores, restores, [generator.choice(BULK_RESTORES)], []])
    protected = f"try:\n{indent(changes)}\nfinally:\n"
    return indent(
        start
        + generator.choice(
            [
                changes + restores,
                [protected + indent(restores)],
                [protected + indent([f"if not is_done:\n{indent(restores)}"])],
                [f"with mock.patch.dict(os.environ):\n{indent(changes)}", *restores],
            ]
        )
    )


def generate_module(seed):
    generator = random.Random(seed)
    first, second = (
        generate_body(generator, generator.choices(OTHER_STATEMENTS, k=generator.randrange(4)))
        for _ in range(2)
    )
    fixture = generate_body(generator, ["yield"]) if seed % 3 == 0 else "    yield"
    return MODULE.format(fixture=fixture, first=first, second=second)


def test_findings_are_equal_with_and_without_shortcuts(project):
    path, settings = project.write("tests/test_a.py", ""), load_settings(str(project.root))
    checkers = [Checker(settings, shortcuts=shortcuts) for shortcuts in (True, False)]
    finding_count = 0
    for seed in SEEDS:
        source = generate_module(seed)
        actual, expected = (checker.check(str(path), source).findings for checker in checkers)
        assert actual == expected, source
        finding_count += len(actual)
    assert finding_count > len(SEEDS)


def test_a_loop_whose_method_call_stores_its_items_is_not_shortened(project):
    source = textwrap.dedent("""\
        import os
        def test_names():
            names = []
            for name in ("A", "B", "C", "D", "E"):
                names.append(name)
            for name in names:
                os.environ[name] = "1"
            os.environ.pop("A"), os.environ.pop("B"), os.environ.pop("E")
        """)
    path = project.write("tests/test_a.py", source)
    findings = Checker(load_settings(str(project.root))).check(str(path), source).findings
    assert any(finding.message.startswith("C and D are set") for finding in findings)
