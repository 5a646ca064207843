"""A later test is independent of a leak only if it certainly replaces the leaked value."""

import os
import re
import runpy
import sys
import textwrap
from pathlib import Path
from unittest import mock

import pytest

import envlint
from tests.cases.loader import load_cases
from tests.fixes.helpers import run_tests

CASES = load_cases(Path(__file__).with_name("apparent_overwrites.md"))
VARIABLE_LEAK = 'import os\ndef test_a():\n    os.environ["APP_MODE"] = "x"\n'
DIRECTORY_LEAK = "import os\ndef test_a(tmp_path):\n    os.chdir(tmp_path)\n"
APP = """\
import os
def get_mode():
    return os.getenv("APP_MODE", "default")
def require_mode():
    if os.getenv("APP_MODE"):
        raise ValueError
def configure(*arguments, **keywords):
    pass
def check_mode():
    if os.getenv("APP_MODE") != "x":
        raise ValueError
class Config:
    def __init__(self):
        self.mode = os.getenv("APP_MODE", "default")
    def run(self):
        return self.mode.index("x")
def connect():
    return os.readlink(__file__)
"""
TEST_MODULE = """\
import contextlib, operator, os, pathlib, pytest, mode_app as app
from unittest import mock
def configure(monkeypatch):
    monkeypatch.setenv("APP_MODE", "y")
@contextlib.contextmanager
def use_mode():
    with mock.patch.dict(os.environ, APP_MODE="y"):
        yield
def call_with(variables, function):
    with mock.patch.dict(os.environ, variables):
        function()
def set_all(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
def reset(patcher):
    patcher.undo()
def stop_all():
    mock.patch.stopall()
def stop_one(started):
    started.stop()
def reset_and_read(patcher):
    patcher.undo()
    mode = app.get_mode()
    patcher.setenv("APP_MODE", "y")
    return mode
@contextlib.contextmanager
def ignore_errors():
    try:
        yield
    except OSError:
        pass
@contextlib.contextmanager
def document_env(**variables):
    yield
@contextlib.contextmanager
def default_env(**variables):
    with mock.patch.dict(os.environ):
        for name, value in variables.items():
            os.environ.setdefault(name, value)
        yield
@contextlib.contextmanager
def set_env(**variables):
    with mock.patch.dict(os.environ, variables):
        yield
{decorator}
def test_b(monkeypatch, tmp_path, expected=None):
{body}
"""
# The interpreter cannot decide these assertions, so they do not show a failure without the leak.
NEEDS_LEAK = '; assert operator.contains(app.get_mode(), "x")'
NEEDS_WRITE = '; assert not operator.contains(app.get_mode(), "x")'
WEAK_ASSERTION = 'assert app.get_mode() != "y"; '
SET = 'monkeypatch.setenv("APP_MODE", "y")'
PATCHER = 'mock.patch.dict(os.environ, APP_MODE="y")'
SAVE = 'old = os.getenv("APP_MODE", "")'
POP = 'old = os.environ.pop("APP_MODE", "")'
RESTORE = 'os.environ["APP_MODE"] = old'
CLEAR = "with mock.patch.dict(os.environ, {}, clear=True): pass"
MAPPING = 'variables = {"APP_MODE": "y"}'

DEPENDENT_BODIES = {
    "undo": f"{SET}; monkeypatch.undo(){NEEDS_LEAK}",
    "undo-in-helper": f"{SET}; reset(monkeypatch){NEEDS_LEAK}",
    "stop-in-helper": f"p = {PATCHER}; p.start(); stop_one(p){NEEDS_LEAK}",
    "stopall-in-helper": f"{PATCHER}.start(); stop_all(){NEEDS_LEAK}",
    "undo-by-alias": f"{SET}; alias = monkeypatch; reset(alias){NEEDS_LEAK}",
    "undo-by-keyword": f"{SET}; reset(patcher=monkeypatch){NEEDS_LEAK}",
    "undo-before-read-in-helper": f"{SET}; "
    'assert operator.contains(reset_and_read(monkeypatch), "x")',
    "skipped-by-suppress": "with contextlib.suppress(OSError): "
    f"app.connect(); {SET}\npass{NEEDS_LEAK}",
    "skipped-by-raises": f"with pytest.raises(OSError): app.connect(); {SET}\npass{NEEDS_LEAK}",
    "skipped-by-manager": f"with ignore_errors(): app.connect(); {SET}\npass{NEEDS_LEAK}",
    "skipped-by-its-value": 'with contextlib.suppress(OSError): monkeypatch.setenv("APP_MODE", '
    f"app.connect())\npass{NEEDS_LEAK}",
    "skipped-by-handler": f"try: app.connect(); {SET}\nexcept OSError: pass\npass{NEEDS_LEAK}",
    "manager-without-write": f'with document_env(APP_MODE="y"): pass{NEEDS_LEAK}',
    "manager-with-default": f'with default_env(APP_MODE="y"): pass{NEEDS_LEAK}',
    "write-only-if-set": f'if bool("APP_MODE" in os.environ): {SET}\n'
    'assert app.get_mode() != "default"',
    "read-in-the-write": 'monkeypatch.setenv("OTHER", app.get_mode()); '
    f'{SET}; assert operator.contains(os.environ["OTHER"], "x")',
    "extend-in-a-list": f'{SAVE}; os.environ["APP_MODE"] = ":".join(["y", old]){NEEDS_LEAK}',
    "weak-branch": f'{WEAK_ASSERTION}pass\nif app.get_mode() != "x": app.connect()',
    "weak-early-return": f'{WEAK_ASSERTION}pass\nif app.get_mode() == "x": return\napp.connect()',
    "weak-short-circuit": f'{WEAK_ASSERTION}app.get_mode() == "x" or app.connect()',
    "weak-assertion-in-branch": f'{WEAK_ASSERTION}pass\nif app.get_mode() != "x": assert expected',
    "undo-in-loop": f"{SET}\nfor _ in range(2): mode = app.get_mode(); monkeypatch.undo()\n"
    'assert operator.contains(mode, "x")',
    "skipped-in-loop": 'for name in ["APP_MODE"]:\n    if name in os.environ: continue\n'
    f'    monkeypatch.setenv(name, "y")\npass{NEEDS_LEAK}',
    "stop": f"p = {PATCHER}; p.start(); p.stop(){NEEDS_LEAK}",
    "close": f"s = contextlib.ExitStack(); s.enter_context({PATCHER}); s.close(){NEEDS_LEAK}",
    "restore": f"{SAVE}; {SET}; {RESTORE}{NEEDS_LEAK}",
    "restore-popped": f"{POP}; {RESTORE}{NEEDS_LEAK}",
    "restore-copy": f"old = dict(os.environ); {SET}; os.environ.update(old){NEEDS_LEAK}",
    "prepend": f'monkeypatch.setenv("APP_MODE", "y", prepend=":"){NEEDS_LEAK}',
    "extend": f'os.environ["APP_MODE"] = "y" + os.getenv("APP_MODE", ""){NEEDS_LEAK}',
    "extend-required": 'os.environ["APP_MODE"] = os.environ["APP_MODE"] + "y"',
    "extend-by-method": 'old = os.getenv("APP_MODE"); monkeypatch.setenv("APP_MODE", old.upper())',
    "compare-with-saved": f'{SAVE}; os.environ["APP_MODE"] = "x"; '
    'assert os.environ["APP_MODE"] == old',
    "extend-saved": f'{SAVE}; new = "y" + old; os.environ["APP_MODE"] = new{NEEDS_LEAK}',
    "extend-in-patcher": "with mock.patch.dict(os.environ,\n"
    f'APP_MODE="y" + os.getenv("APP_MODE", "")):\n    pass\n    {NEEDS_LEAK[2:]}',
    "copy-to-other": f'os.environ["OTHER"] = os.getenv("APP_MODE", ""); {SET}; '
    'assert operator.contains(os.environ["OTHER"], "x")',
    "setdefault": f'os.environ.setdefault("APP_MODE", "y"){NEEDS_LEAK}',
    "putenv": f'os.putenv("APP_MODE", "y"){NEEDS_LEAK}',
    "unstarted-patcher": f"p = {PATCHER}{NEEDS_LEAK}; p.start(); p.stop()",
    "unentered-manager": f"manager = use_mode(){NEEDS_LEAK}",
    "namesake": f"app.configure(){NEEDS_LEAK}",
    "unused-mapping": MAPPING + NEEDS_LEAK,
    "mapping-argument": f'app.configure({{"APP_MODE": "y"}}){NEEDS_LEAK}',
    "restoring-helper": f'call_with({{"APP_MODE": "y"}}, print){NEEDS_LEAK}',
    "write-to-copy": f'environ = dict(os.environ); environ["APP_MODE"] = "y"{NEEDS_LEAK}',
    "clear-with-copy": CLEAR.format("os.environ.copy()") + NEEDS_LEAK,
    "clear-with-saved-copy": f"old = dict(os.environ)\n{CLEAR.format('old')}{NEEDS_LEAK}",
    "saved-argument": f'old = os.getenv("APP_MODE"); len(old); {SET}; os.environ["APP_MODE"] = old',
    "popped-argument": 'old = os.environ.pop("APP_MODE", None); len(old)',
    "popped-assertion": 'assert os.environ.pop("APP_MODE", None) == "x"',
    "weak-subscript": f'{WEAK_ASSERTION}{{"x": 1}}[app.get_mode()]',
    "weak-mock": f'{WEAK_ASSERTION}m = mock.Mock(); m(app.get_mode()); m.assert_called_with("x")',
    "weak-any-call": f'{WEAK_ASSERTION}m = mock.Mock(); m("x"); m.assert_any_call(app.get_mode())',
    "weak-method": f'{WEAK_ASSERTION}app.get_mode().index("x")',
    "weak-builtin": 'assert os.getenv("APP_MODE") != "y"; len(os.getenv("APP_MODE"))',
    "weak-none": 'assert os.getenv("APP_MODE") != "y"; os.getenv("APP_MODE").strip()',
    "weak-raises": f"{WEAK_ASSERTION}pass\nwith pytest.raises(ValueError): app.require_mode()",
    "expected-failure": 'with pytest.raises(AssertionError): assert "APP_MODE" not in os.environ',
}
DEPENDENT_DIRECTORY_BODIES = {
    "chdir-getcwd": 'monkeypatch.chdir(os.getcwd()); open("data").close()',
    "chdir-back": 'old = os.getcwd(); os.chdir(tmp_path); os.chdir(old); open("data").close()',
    "chdir-undo": 'monkeypatch.chdir(tmp_path); monkeypatch.undo(); open("data").close()',
    "chdir-unentered": 'manager = contextlib.chdir(tmp_path); open("data").close()',
    "saved-directory": 'old = os.getcwd(); os.chdir("/"); os.stat(old + "/data"); os.chdir(old)',
    "joined-directory": 'os.stat(os.getcwd() + "/data"); monkeypatch.chdir(tmp_path)',
}
INDEPENDENT_BODIES = {
    "setenv": SET,
    "started-patcher": f"p = {PATCHER}; p.start()",
    "entered-mapping": f"{MAPPING}\nwith mock.patch.dict(os.environ, variables): pass",
    "entered-manager": "with use_mode(): pass",
    "entered-mapping-manager": 'with set_env(APP_MODE="y"): pass',
    "write-in-both-branches": f"if expected: {SET}\nelse: {SET}\npass",
    "write-before-suppressed-error": f"with ignore_errors(): {SET}; app.connect()\npass",
    "setter": "configure(monkeypatch)",
    "mapping-setter": 'set_all(monkeypatch, {"APP_MODE": "y"})',
    "loop": 'for name in ["APP_MODE"]: monkeypatch.delenv(name, raising=False)\npass',
    "save-before-write": f'old = os.environ.pop("APP_MODE", None); {SET}',
    "unrelated-close": f"{SET}; open(os.devnull).close()",
    "clear": "with mock.patch.dict(os.environ, clear=True): pass",
}


def write_test(project, body, decorator=""):
    """Write `test_b.py` with one line for each statement of `body`, and return its path."""
    lines = []
    for line in body.splitlines():
        match = re.match(r"((?:with|for|if|else|try|except)\b.*?:) (.*)", line)
        header, block = match.groups() if match else ("", line)
        lines += [header] if header else []
        lines += [("    " if header else "") + statement for statement in block.split("; ")]
    source = TEST_MODULE.format(decorator=decorator, body=textwrap.indent("\n".join(lines), "    "))
    project.write("mode_app.py", APP)
    return project.write("test_b.py", source)


def is_fix_safe(project, source):
    [finding] = envlint.check_source(source, project.write("test_a.py", source))
    return finding.fix.safe


def run_test(path, *, has_leak):
    """Return whether `test_b` at `path` passes in this process, with or without both leaks."""
    leaked_directory = path.parent / "leaked"
    leaked_directory.mkdir(exist_ok=True)
    (leaked_directory / "data").touch()
    with (
        mock.patch.dict(os.environ),
        mock.patch.dict(sys.modules),
        pytest.MonkeyPatch.context() as outer,
    ):
        outer.syspath_prepend(path.parent)
        outer.chdir(leaked_directory if has_leak else path.parent)
        os.environ["APP_MODE"] = "x"
        if not has_leak:
            del os.environ["APP_MODE"]
        test = runpy.run_path(str(path))["test_b"]
        try:
            with pytest.MonkeyPatch.context() as monkeypatch:
                test(monkeypatch, path.parent)
        except Exception, pytest.fail.Exception:
            return False
        finally:
            os.environ["APP_MODE"] = ""  # This also replaces a value from `putenv`.
        return True


@pytest.mark.parametrize("name", [*DEPENDENT_BODIES, *DEPENDENT_DIRECTORY_BODIES])
def test_fix_is_unsafe_if_a_later_test_fails_without_the_leak(project, name):
    path = write_test(project, (DEPENDENT_BODIES | DEPENDENT_DIRECTORY_BODIES)[name])
    assert (run_test(path, has_leak=True), run_test(path, has_leak=False)) == (True, False)
    assert not is_fix_safe(project, VARIABLE_LEAK if name in DEPENDENT_BODIES else DIRECTORY_LEAK)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_fix_is_unsafe_if_it_makes_the_suite_fail(case, tmp_path):
    directory = case.write(tmp_path.resolve() / "case")
    (directory / "mode_app.py").write_text(APP)
    (path := directory / "test_a.py").write_text(VARIABLE_LEAK)
    assert set(run_tests(directory).outcomes.values()) == {"passed"}
    [finding] = envlint.check_source(VARIABLE_LEAK, path)
    assert finding.unsafe_kind == "dependent-test"
    path.write_text(envlint.fix_source(VARIABLE_LEAK, path, unsafe=True).source)
    assert set(run_tests(directory).outcomes.values()) != {"passed"}


@pytest.mark.parametrize("name", INDEPENDENT_BODIES)
def test_fix_is_safe_if_a_later_test_replaces_the_value(project, name):
    path = write_test(project, INDEPENDENT_BODIES[name] + NEEDS_WRITE)
    assert run_test(path, has_leak=True) and run_test(path, has_leak=False)
    assert is_fix_safe(project, VARIABLE_LEAK)


def test_victim_may_make_an_unconditional_call_after_its_assertion(project):
    write_test(project, 'assert app.get_mode() == "default"; app.configure()')
    assert is_fix_safe(project, VARIABLE_LEAK)


@pytest.mark.parametrize("decorator", ["document_env", "default_env"])
def test_decorator_with_env_in_its_name_may_set_nothing(project, decorator):
    path = write_test(project, f"pass{NEEDS_LEAK}", f'@{decorator}(APP_MODE="y")')
    assert (run_test(path, has_leak=True), run_test(path, has_leak=False)) == (True, False)
    assert not is_fix_safe(project, VARIABLE_LEAK)


def test_unknown_library_manager_is_no_write(project):
    body = f'import envtools\nwith envtools.check_env(APP_MODE="y"): pass{NEEDS_LEAK}'
    write_test(project, body)
    assert not is_fix_safe(project, VARIABLE_LEAK)


@pytest.mark.parametrize(("leaking_index", "is_safe"), [(0, True), (1, False)])
def test_module_fixture_replaces_the_value_only_for_its_first_user(project, leaking_index, is_safe):
    fixture = (
        "import operator, os, pytest, mode_app as app\n@pytest.fixture(scope='module')\n"
        "def mode():\n    with pytest.MonkeyPatch.context() as patcher:\n"
        "        patcher.setenv('APP_MODE', 'y')\n        yield\n"
    )
    tests = [
        "def test_b(mode):\n    pass\n",
        "def test_c(mode):\n    app.configure(app.get_mode())\n",
    ]
    tests.insert(leaking_index, VARIABLE_LEAK)
    project.write("mode_app.py", APP)
    assert is_fix_safe(project, fixture + "".join(tests)) is is_safe


@pytest.mark.parametrize("is_write_first", [True, False])
def test_session_fixture_may_read_after_its_own_write(project, is_write_first):
    statements = ["os.environ['APP_MODE'] = 'y'", "app.configure(app.get_mode())"]
    body = "\n    ".join(statements[:: 1 if is_write_first else -1])
    fixture = f"@pytest.fixture(scope='session')\ndef client():\n    {body}\n"
    project.write("mode_app.py", APP)
    project.write(
        "test_b.py", f"import os, pytest, mode_app as app\n{fixture}def test_b(client): pass"
    )
    assert is_fix_safe(project, VARIABLE_LEAK) is is_write_first


@pytest.mark.parametrize("is_write_first", [True, False])
def test_call_before_the_last_writer_may_read_the_directory(project, is_write_first):
    statements = ["monkeypatch.chdir(tmp_path)", "app.list_files()"]
    body = "\n    ".join(statements[:: 1 if is_write_first else -1])
    source = f"import app\n{DIRECTORY_LEAK}def test_b(monkeypatch, tmp_path):\n    {body}\n"
    source += "def test_c(tmp_path):\n    os.chdir(tmp_path)\n"
    project.write("app.py", "import os\ndef list_files():\n    return os.listdir()\n")
    assert project.check(source)[0].fix.safe is is_write_first


def test_module_teardown_that_extends_the_value_does_not_end_the_leak(project):
    write_test(project, f"pass{NEEDS_LEAK}")
    teardown = (
        'def teardown_module():\n    os.environ["APP_MODE"] = os.getenv("APP_MODE", "") + "y"\n'
    )
    findings = project.check(VARIABLE_LEAK + teardown)
    assert not findings[0].fix.safe


def test_mapping_in_parametrize_sets_nothing(project):
    decorator = '@pytest.mark.parametrize("expected", [{"APP_MODE": "x"}])'
    write_test(project, "assert app.get_mode() in expected.values()", decorator)
    assert not is_fix_safe(project, VARIABLE_LEAK)


@pytest.mark.parametrize(
    ("setup", "undo"),
    [
        (
            "self.patcher = mock.patch.dict(os.environ, APP_MODE='y'); self.patcher.start()",
            "self.patcher.stop()",
        ),
        (
            "self.patcher = mock.patch.dict(os.environ, APP_MODE='y'); self.patcher.start()",
            "self.stop_patcher()",
        ),
        (
            "self.old = os.getenv('APP_MODE', ''); os.environ['APP_MODE'] = 'y'",
            "os.environ['APP_MODE'] = self.old",
        ),
    ],
)
@pytest.mark.parametrize("is_undone_first", [True, False])
def test_later_test_may_undo_the_write_of_its_setup(project, setup, undo, is_undone_first):
    statements = [undo, "assert operator.contains(app.get_mode(), 'x')"]
    body = "; ".join(statements[:: 1 if is_undone_first else -1])
    source = (
        "import operator, os, unittest, mode_app as app\nfrom unittest import mock\n"
        f"class TestB(unittest.TestCase):\n    def setUp(self):\n        {setup}\n"
        "    def stop_patcher(self):\n        self.patcher.stop()\n"
        f"    def test_b(self):\n        {body}\n"
    )
    project.write("mode_app.py", APP)
    project.write("test_b.py", source.replace("; ", "\n        "))
    assert is_fix_safe(project, VARIABLE_LEAK) is not is_undone_first


@pytest.mark.parametrize(
    ("body", "is_safe"),
    [
        (f"{SET}; app.serve()", True),
        (f"app.serve(); {SET}; app.serve()", False),
        (f"{SET}; app.serve(); monkeypatch.undo(); app.serve()", False),
    ],
)
def test_any_call_outside_the_write_may_run_a_registered_reader(project, body, is_safe):
    handler = "import os, web\n@web.route\ndef handle(): return os.environ['APP_MODE']\n"
    project.write("mode_app.py", handler + "def serve(): web.run()\n")
    test = "import mode_app as app\ndef test_b(monkeypatch):\n    " + body
    project.write("test_b.py", test.replace("; ", "\n    "))
    assert is_fix_safe(project, VARIABLE_LEAK) is is_safe
