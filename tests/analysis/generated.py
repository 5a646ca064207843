"""Generate small random tests from a seed, and run them to observe their leaks.

A generated module reads three globals that the runner supplies and the analysis cannot know:
`PASSES` for its assertions, `FLAGS` for its branches and `DIRECTORIES` for its directories.
"""

import inspect
import itertools
import os
import random
import re
import unittest
from typing import NamedTuple

import pytest

KEYS = ("APP_A", "APP_B")
DIRECTORY = "<directory>"
_MAX_ASSERTIONS = 3
_FLAG_COUNT = 2


def _indent_lines(lines):
    return ["    " + line for line in lines or ["pass"]]


class _WriteSequence(NamedTuple):
    """Source lines that save a value, change it, and restore it correctly or incorrectly."""

    save: list
    change: list
    restore: list
    guard: str


class _TestGenerator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.choose = self.random.choice
        self.numbers = itertools.count()
        self.assertion_count = 0

    def generate_module(self):
        shape = self.choose(
            [
                self.generate_function,
                self.generate_function,
                self.generate_test_case,
                self.generate_fixture,
                self.generate_context_manager,
            ]
        )
        code = "\n".join(shape()) + "\n"
        imports_by_prefix = {
            "contextlib.": "import contextlib",
            "os.": "import os",
            "unittest.": "import unittest",
            "mock.": "from unittest import mock",
            "pytest.": "\nimport pytest",
        }
        return (
            "\n".join(line for prefix, line in imports_by_prefix.items() if prefix in code)
            + "\n\n\n"
            + code
        )

    def generate_function(self, parameter=""):
        return [f"def test_generated({parameter}):", *_indent_lines(self.generate_body())]

    def generate_test_case(self):
        sequence = self.generate_sequence("self.")
        register = [*self.generate_assertion(), "self.addCleanup(restore)"]
        steps = self.choose([register + sequence.change, sequence.change + register])
        registered = [*sequence.save, "def restore():", *_indent_lines(sequence.restore), *steps]
        methods = self.choose(
            [
                {"setUp": sequence.save + sequence.change, "tearDown": sequence.restore},
                {
                    "setUp": sequence.save,
                    "tearDown": sequence.restore,
                    "test_generated": sequence.change,
                },
                {"setUp": registered},
                {"test_generated": registered},
                {},
            ]
        )
        methods["test_generated"] = methods.get("test_generated", []) + self.generate_body()
        lines = ["class GeneratedTest(unittest.TestCase):"]
        for name, body in methods.items():
            lines += [*_indent_lines([f"def {name}(self):", *_indent_lines(body)]), ""]
        return lines[:-1]

    def generate_fixture(self):
        sequence = self.generate_sequence()
        lines = [*sequence.save, *sequence.change, "yield", *sequence.restore]
        fixture = ["@pytest.fixture", "def prepared():", *_indent_lines(lines), "", ""]
        return fixture + self.generate_function("prepared")

    def generate_context_manager(self):
        lines = self.arrange_sequence(
            self.generate_sequence(), ["yield"], self.choose(["inline", "finally", "finally"])
        )
        block = [
            "with prepared():",
            *_indent_lines(self.generate_assertion() + self.generate_block(1)),
        ]
        manager = ["@contextlib.contextmanager", "def prepared():", *_indent_lines(lines), "", ""]
        return [*manager, "def test_generated():", *_indent_lines(block)]

    def generate_body(self):
        return self.generate_change(0) + self.generate_block(2)

    def generate_block(self, depth):
        lines = []
        for _ in range(self.random.randint(0, 2)):
            kind = self.choose(["assertion"] * 3 + ["change", "change", "branch", "exit"])
            if kind == "change" and depth < 2:
                lines += self.generate_change(depth)
            elif kind == "branch" and depth < 2:
                lines += [
                    f"if {self.generate_condition()}:",
                    *_indent_lines(self.generate_block(depth + 1)),
                ]
            elif kind == "exit":
                lines += [f"if {self.generate_condition()}:", "    return"]
            else:
                lines += self.generate_assertion()
        return lines

    def generate_condition(self):
        return f"{self.choose(['', 'not '])}FLAGS[{self.random.randrange(_FLAG_COUNT)}]"

    def generate_assertion(self):
        if self.assertion_count == _MAX_ASSERTIONS:
            return []
        self.assertion_count += 1
        return [f"assert PASSES[{self.assertion_count - 1}]"]

    def generate_change(self, depth):
        styles = ["none", "inline", "late", "except", "both", "guard", "guard", *["finally"] * 6]
        return self.arrange_sequence(
            self.generate_sequence(), self.generate_block(depth + 1), self.choose(styles)
        )

    def arrange_sequence(self, sequence, body, style):
        save, change, restore, guard = sequence
        if self.random.random() < 0.2:
            condition = [f"if {self.generate_condition()}:"]
            change, restore = condition + _indent_lines(change), condition + _indent_lines(restore)
        match style:
            case "none":
                return change + body
            case "inline":
                return save + change + body + restore
            case "guard" if guard:
                return [f"with {guard}:", *_indent_lines(change + body)]
            case "except" | "both":
                handler = ["except AssertionError:", *_indent_lines([*restore, "raise"])]
                after = restore * (style == "both")
                return [*save, *change, "try:", *_indent_lines(body), *handler, *after]
        before = (
            change + self.generate_assertion() if style == "late" else self.choose([change, []])
        )
        body = body if before else change + body
        return [*save, *before, "try:", *_indent_lines(body), "finally:", *_indent_lines(restore)]

    def generate_sequence(self, prefix=""):
        number = next(self.numbers)
        old = f"{prefix}old_{number}"
        if self.random.random() < 0.25:
            restore_target = self.choose([old, old, old, '"/"'])
            change = f"os.chdir(DIRECTORIES[{number}])"
            return _WriteSequence(
                [f"{old} = os.getcwd()"], [change], [f"os.chdir({restore_target})"], ""
            )
        key = self.choose(KEYS)
        item, remove = f'os.environ["{key}"]', f'os.environ.pop("{key}", None)'
        change = self.choose(
            [
                *[f'{item} = "{number}"'] * 3,
                f'os.environ.update({key}="{number}")',
                f'os.environ.setdefault("{key}", "{number}")',
                remove,
            ]
        )
        get, copy = f'{old} = os.environ.get("{key}")', f"{old} = dict(os.environ)"
        reassign, merge = f"{item} = {old}", f"os.environ.update({old})"
        correct_restores = [
            ([get], [f"if {old} is None:", f"    {remove}", "else:", f"    {reassign}"]),
            ([get], [remove, f"if {old}:", f"    {reassign}"]),
            ([copy], ["os.environ.clear()", merge]),
            ([copy], [remove, merge]),
        ]
        incorrect_restores = [
            ([], [remove]),
            ([get], [f"if {old} is not None:", f"    {reassign}"]),
            ([f'{old} = os.environ.get("{key}", "")'], [reassign]),
            ([copy], [merge]),
        ]
        save, restore = self.choose(correct_restores * 3 + incorrect_restores)
        return _WriteSequence(save, [change], restore, "mock.patch.dict(os.environ)")


def generate_test_module(seed):
    """Return the source of a module with one test, determined by `seed`."""
    return _TestGenerator(seed).generate_module()


class Scenario(NamedTuple):
    is_preset: bool
    flags: tuple
    passes: tuple


class ScenarioResult(NamedTuple):
    passed: bool
    leaked: frozenset
    """The names of the leaked variables, and `DIRECTORY` if the working directory leaked."""


def run_all_scenarios(source, directory):
    """Run the test in `source` under every `Scenario`, starting in the existing `directory`."""
    code = compile(source, "<generated>", "exec")
    directories = [
        str(directory / str(number)) for number in re.findall(r"DIRECTORIES\[(\d+)", source)
    ]
    for path in directories:
        os.makedirs(path, exist_ok=True)
    by_number = {int(os.path.basename(path)): path for path in directories}
    numbers = range(max(map(int, re.findall(r"PASSES\[(\d)", source)), default=-1) + 1)
    booleans = (True, False)
    scenarios = itertools.product(
        booleans,
        itertools.product(booleans, repeat=_FLAG_COUNT if "FLAGS" in source else 0),
        itertools.product(booleans, repeat=len(numbers)),
    )
    original_environ, original_cwd = dict(os.environ), os.getcwd()
    try:
        return {
            Scenario(*fields): _run_scenario(code, Scenario(*fields), str(directory), by_number)
            for fields in scenarios
        }
    finally:
        os.chdir(original_cwd)
        os.environ.clear()
        os.environ.update(original_environ)


def _take_snapshot():
    return {DIRECTORY: os.getcwd(), **os.environ}


def _run_scenario(code, scenario, directory, directories):
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(dict.fromkeys(KEYS * scenario.is_preset, "from the shell"))
    before = _take_snapshot()
    module = {"PASSES": scenario.passes, "FLAGS": scenario.flags, "DIRECTORIES": directories}
    exec(code, module)
    if "GeneratedTest" in module:
        result = unittest.TestResult()
        module["GeneratedTest"]("test_generated").run(result)
        passed = result.wasSuccessful()
    else:
        passed = _run_function(module)
    changed = before.items() ^ _take_snapshot().items()
    return ScenarioResult(passed, frozenset(name for name, _ in changed))


def _run_function(module):
    """Run the module's test like pytest: set up fixtures in request order, tear down in reverse."""
    values, teardowns = {}, []

    def call(function):
        return function(
            **{name: get_fixture_value(name) for name in inspect.signature(function).parameters}
        )

    def get_fixture_value(name):
        if name == "monkeypatch" and name not in values:
            values[name] = pytest.MonkeyPatch()
            teardowns.append(values[name].undo)
        elif name not in values:
            values[name] = result = call(inspect.unwrap(module[name]))
            if inspect.isgenerator(result):
                values[name] = next(result)
                teardowns.append(lambda: next(result, None))
        return values[name]

    passed = _runs_without_error(lambda: call(module["test_generated"]))
    outcomes = [_runs_without_error(teardown) for teardown in reversed(teardowns)]
    return passed and all(outcomes)


def _runs_without_error(action):
    try:
        action()
    except Exception:
        return False
    return True
