import json
import os
from pathlib import Path

import pytest

import envlint
from envlint._checker import Checker
from envlint._fixes.safety.leak_usage import find_leak_usage
from envlint._interpreter.entry_points import DefinitionRef
from envlint._interpreter.state import Resource, ResourceKind
from envlint._interpreter.values import Const
from envlint._settings.load import load_settings
from tests.cases.loader import load_cases
from tests.cli.project import LEAK

CASES = load_cases(Path(__file__).with_name("other_tests.md"))


@pytest.mark.parametrize("case", CASES, ids=[case.name for case in CASES])
def test_the_fix_is_withheld_only_if_another_test_may_need_the_leak(project, case):
    path = case.write(project.root) / "tests" / "test_a.py"
    result = envlint.fix_source(path.read_text(), path)
    if case.fix == "safe":
        assert (result.fixed, result.remaining) == (1, [])
    else:
        [finding] = result.remaining
        assert "_b (" in finding.no_fix or "the teardown" in finding.no_fix
        assert result.source == path.read_text()


@pytest.mark.parametrize("directory", ["near", "far"])
def test_in_a_large_suite_a_reader_is_found_at_any_distance(project, directory):
    path = project.write("tests/near/test_a.py")
    for number in range(15):
        project.write(f"tests/near/test_m{number}.py", "# API_KEY\n" * 10_000)
    assert envlint.fix_source(LEAK, path).fixed == 1
    reader = 'import os\ndef test_b():\n    assert os.environ["API_KEY"]\n'
    project.write(f"tests/{directory}/test_b.py", reader)
    [finding] = envlint.fix_source(LEAK, path).remaining
    assert "test_b" in finding.no_fix


def test_parameter_in_code_under_test_does_not_request_a_fixture(project):
    fixture = 'import os, pytest\n@pytest.fixture\ndef key():\n    return os.getenv("API_KEY")\n'
    project.write("tests/conftest.py", fixture)
    project.write("app.py", "".join(f"def use_{number}(key): pass\n" for number in range(2_000)))
    assert envlint.fix_source(LEAK, project.write("tests/test_a.py")).fixed == 1


def test_too_many_callers_make_the_fix_unsafe(project):
    calls = "".join(f"def step_{n + 1}(): step_{n}()\n" for n in range(2_001))
    project.write("app.py", f'import os\ndef step_0(): os.getenv("API_KEY")\n{calls}')
    [finding] = envlint.fix_source(LEAK, project.write("tests/test_a.py")).remaining
    assert "more than 2,000 definitions" in finding.no_fix and not finding.fix.safe


def test_dependent_test_in_an_undecodable_file_makes_the_fix_unsafe(project):
    project.write("test_b.py", b'import os\ndef test_b():\n    os.environ["API_KEY"]  # caf\xe9\n')
    [finding] = envlint.fix_source(LEAK, project.write("test_a.py")).remaining
    assert "test_b (" in finding.no_fix and not finding.fix.safe


def test_syntax_error_in_a_test_that_names_the_variable_makes_the_fix_unsafe(project):
    project.write("test_b.py", 'def helper():\n    x = = 1\n    os.environ["API_KEY"]\n')
    [finding] = envlint.fix_source(LEAK, project.write("test_a.py")).remaining
    assert "test_b.py:1 has a syntax error" in finding.no_fix and not finding.fix.safe


def test_last_writer_hides_a_leak_from_every_other_file(project):
    tests = "".join(f"def test_{name}(tmp_path):\n    os.chdir(tmp_path)\n" for name in "abc")
    source = f"import os\n{tests}"
    project.write("tests/unit/test_b.py", 'import os\ndef test_clean():\n    os.rmdir("build")\n')
    [finding] = envlint.fix_source(source, project.write("tests/test_a.py", source)).remaining
    assert (finding.scope, finding.unsafe_kind) == ("test_c", "protective-leak")


def test_fix_does_not_depend_on_an_unrelated_file(project):
    unrelated = project.write("tests/test_b.py", "def test_b():\n    assert 1\n")
    checker = Checker(load_settings(str(project.root)))
    result = checker.check(str(project.write("tests/test_a.py")), LEAK, fixes=True)
    assert result.findings[0].fix.safe
    assert str(unrelated) not in {argument for _, argument in result.dependency_keys}


@pytest.mark.parametrize("old_name", ["other", "other.json"])
def test_cached_fix_notices_a_newly_named_data_file(project, old_name):
    reader = "import json, os\ndef test_b():\n    for k in json.load(open({!r})): os.getenv(k)\n"
    project.write("tests/test_a.py")
    project.write("keys.json", '["API_KEY"]')
    for name, is_safe in [(old_name, True), ("keys.json", False)]:
        project.write("tests/test_b.py", reader.format(name))
        [finding] = json.loads(project.run("--output-format=json").out)
        assert (finding["no_fix"] is None) is is_safe


@pytest.mark.parametrize(
    ("reader", "evidence"),
    [
        ("app.get_key()", "the leaked API_KEY through app.py:3;"),
        ("app.start()", "the leaked API_KEY through app.py:3, if it runs handle;"),
        ("os.system('api status')", "API_KEY through a child process;"),
    ],
)
def test_reason_states_how_the_test_may_reach_the_read(project, reader, evidence):
    getter = "import os, web\ndef get_key():\n    return os.getenv('API_KEY')\n"
    handler = "@web.route\ndef handle(): get_key()\ndef start(): web.run()\n"
    project.write("app.py", getter + handler)
    project.write("test_b.py", f"import os, app\ndef test_b():\n    {reader}\n")
    [finding] = envlint.fix_source(LEAK, project.write("test_a.py")).remaining
    assert evidence in finding.no_fix


def test_last_writer_may_define_a_function_and_follow_a_helper_that_changes_directory(project):
    source = (
        "import os\nimport app\ndef enter(path):\n    os.chdir(path)\n    os.listdir()\n"
        "def test_a(tmp_path):\n    os.chdir(tmp_path)\n"
        "def test_b(tmp_path):\n    enter(tmp_path)\n"
        "def test_c(tmp_path):\n    os.chdir(tmp_path)\n    def get_one(): return 1\n"
        "def test_d():\n    assert os.listdir()\n"
    )
    findings = project.check(source)
    assert [finding.fix.safe for finding in findings if finding.scope == "test_a"] == [True]
    assert [finding.fix.safe for finding in findings if finding.scope == "test_c"] == [False]


def test_variable_name_is_not_a_regular_expression(project):
    source = LEAK.replace("API_KEY", "API([_KEY")
    assert envlint.fix_source(source, project.write("test_a.py", source)).fixed == 1


def test_an_unreadable_test_file_makes_the_fix_unsafe(project, monkeypatch):
    path, unreadable = project.write("test_a.py"), project.write("test_b.py", "")
    open_file = os.open

    def deny_access(name, *arguments):
        if name == str(unreadable):
            raise PermissionError
        return open_file(name, *arguments)

    monkeypatch.setattr(os, "open", deny_access)
    [finding] = envlint.fix_source(LEAK, path).remaining
    assert "test_b.py is unreadable" in finding.no_fix and not finding.fix.safe


def test_every_key_of_a_dotenv_file_is_searched(project):
    project.write(".env", "".join(f"KEY_{number}=1\n" for number in range(60)))
    project.write("test_b.py", 'import os\ndef test_b():\n    assert os.environ["KEY_59"]\n')
    source = "import dotenv\ndef test_a():\n    dotenv.load_dotenv()\n"
    [finding] = envlint.fix_source(source, project.write("test_a.py", source)).remaining
    assert "test_b (test_b.py:3) may depend on the leaked KEY_59" in finding.no_fix


def test_usage_of_an_import_time_leak_names_the_side_effect(project):
    polluter = project.write("test_a.py", 'import os\nos.environ["HOME"] = "/scratch"\n')
    app = project.write("app.py", "import os\ndef reset(): os.rmdir(os.path.expanduser('~/.a'))\n")
    test = project.write("test_b.py", "import app\ndef test_b(): app.reset()\n")
    checker = Checker(load_settings(str(project.root)))
    home = Resource(ResourceKind.VARIABLE, Const("HOME"))
    leak = DefinitionRef(str(polluter))
    usage = find_leak_usage(checker.layout, checker.files, home, leak, is_removal=False)
    tests = {DefinitionRef(str(test), ("test_b",))}
    assert usage == (tests, {DefinitionRef(str(app), ("reset",)): tests}, True)


TEST_CASE = """\
import os
import unittest

import app


class TestApp(unittest.TestCase):
    def test_a(self):
        os.environ["APP_MODE"] = "test"
        app.start()
"""
KEYED_GUARD = 'self.addCleanup(restore_env, "APP_MODE", '


def test_snapshot_is_refused_for_a_write_beyond_the_search_limit(project):
    steps = "".join(f"def step_{number}(): pass\n" for number in range(300))
    calls = "".join(f"    step_{number}()\n" for number in range(300))
    writer = 'def log_in(): os.environ["APP_USER"] = "ada"\ndef finish(): log_in()\n'
    project.write("app.py", f"import os\n{writer}{steps}def start():\n{calls}    finish()\n")
    path = project.write("test_a.py", TEST_CASE)
    assert "patch.dict" in envlint.fix_source(TEST_CASE, path).source
    project.write("test_b.py", 'import os\ndef test_b():\n    assert os.environ["APP_USER"]\n')
    assert KEYED_GUARD in envlint.fix_source(TEST_CASE, path).source


def test_snapshot_is_refused_for_a_variable_set_through_ctypes(project):
    project.write("app.py", "def start(): pass\n")
    project.write("conftest.py", 'import ctypes\nctypes.CDLL(None).setenv(b"HIDDEN", b"1", 1)\n')
    assert (
        KEYED_GUARD in envlint.fix_source(TEST_CASE, project.write("test_a.py", TEST_CASE)).source
    )


@pytest.mark.parametrize(
    "setup",
    [
        "@classmethod\n    def setUpClass(cls):",
        "@pytest.fixture(autouse=True)\n    def set_other(self):",
    ],
)
def test_fix_of_a_setup_keeps_the_protective_leak_of_its_test(project, setup):
    source = (
        "import os\nimport tempfile\nimport unittest\n\nimport pytest\n\n\n"
        f'class TestApp(unittest.TestCase):\n    {setup}\n        os.environ["OTHER"] = "1"\n\n'
        '    def test_a(self):\n        os.environ["HOME"] = tempfile.mkdtemp()\n'
    )
    project.write("test_b.py", "import os\ndef test_b(): os.rmdir(os.path.expanduser('~/.a'))\n")
    result = envlint.fix_source(source, project.write("test_a.py", source))
    [finding] = result.remaining
    assert (finding.variable, finding.unsafe_kind) == ("HOME", "protective-leak")
    assert "patch.dict" not in result.source and "environ.copy" not in result.source


@pytest.mark.parametrize("is_base_first", [True, False])
def test_snapshot_may_follow_the_protective_leak_of_a_base_setup(project, is_base_first):
    statements = ["super().setUp()", 'os.environ["OTHER"] = "1"'][:: 1 if is_base_first else -1]
    source = (
        "import os\nimport tempfile\nimport unittest\n\n\nclass Base(unittest.TestCase):\n"
        '    def setUp(self):\n        os.environ["HOME"] = tempfile.mkdtemp()\n\n\n'
        "class TestApp(Base):\n    def setUp(self):\n        {}\n        {}\n\n"
        "    def test_a(self):\n        pass\n"
    ).format(*statements)
    project.write("test_b.py", "import os\ndef test_b(): os.rmdir(os.path.expanduser('~/.a'))\n")
    result = envlint.fix_source(source, project.write("test_a.py", source))
    assert [finding.variable for finding in result.remaining] == ["HOME"]
    assert ("patch.dict" in result.source) is is_base_first


def test_override_of_monkeypatch_may_undo_it_in_its_teardown(project):
    project.write(
        "conftest.py",
        'import pytest\n@pytest.fixture(name="monkeypatch")\ndef wrap(monkeypatch):\n'
        "    yield monkeypatch\n    monkeypatch.undo()\n",
    )
    assert "(monkeypatch):" in envlint.fix_source(LEAK, project.write("test_a.py")).source


def test_second_round_of_fixes_sees_the_teardown_in_its_own_file(project):
    source = (
        "import os\nimport unittest\n\n\nclass TestApp(unittest.TestCase):\n"
        '    def setUp(self):\n        os.chdir("/")\n\n'
        '    def tearDown(self):\n        assert os.environ["APP_MODE"]\n\n'
        '    def test_a(self):\n        os.environ["APP_MODE"] = "test"\n'
    )
    result = envlint.fix_source(source, project.write("test_a.py", source))
    assert result.fixed == 2 and "@mock.patch.dict" not in result.source


def test_directory_that_chdir_returns_is_a_saved_value(project):
    project.write("test_a.py", "def test_a(tmpdir):\n    tmpdir.chdir()\n")
    project.write("test_c.py", 'import os\ndef test_c():\n    assert os.listdir(".")\n')
    source = "def test_b(tmpdir):\n    old = tmpdir.chdir()\n    assert run()\n    old.chdir()\n"
    assert envlint.fix_source(source, project.write("test_b.py", source)).fixed == 1


def test_empty_string_argument_is_no_relative_path(project):
    project.write("app.py", "import os\ndef has_template(path):\n    return os.path.isfile(path)\n")
    source = "import os\ndef test_a(tmp_path):\n    os.chdir(tmp_path)\n"
    for path, fixed_count in [("", 1), ("job.sh", 0)]:
        project.write("test_b.py", f"import app\ndef test_b():\n    app.has_template({path!r})\n")
        assert envlint.fix_source(source, project.write("test_a.py", source)).fixed == fixed_count
