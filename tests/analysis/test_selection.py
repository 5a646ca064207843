"""What the analysis leaves out changes no finding, and the rest does not grow with the suite."""

import pytest

from envlint._analysis import selection
from envlint._analysis.tracing import OwnerTracer
from envlint._checker import Checker
from envlint._project.files import get_read_paths
from envlint._settings.load import load_settings
from tests.cli.project import CLEAN, LEAK

BASE = """\
import os
import unittest


class Base(unittest.TestCase):
    def setUp(self):
        for name in ("A", "B", "C"):
            self.override(name, "1")

    def override(self, name, value):
        def restore():
            if old is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = old

        old = os.environ.get(name)
        os.environ[name] = value
        self.addCleanup(restore)
"""
NEUTRAL_FIXTURE = """\
import os, pytest
@pytest.fixture
def workspace(tmp_path):
    start = os.getcwd()
    os.chdir(tmp_path)
    yield
    os.chdir(start)
"""
SAVING_BASE = """\
import os, unittest
class Base(unittest.TestCase):
    def setUp(self):
        self.start = os.getcwd()
        os.chdir("/")
    def tearDown(self):
        os.chdir(self.start)
    def load(self):
        return read(self.plugin)
"""
UNRELATED_MEMBERS = """\
import pytest
from support import Base
class Tests(Base):
    plugin = "art"
    @pytest.fixture(autouse=True)
    def create_client(self):
        self.client = connect()
    def test_it(self):
        assert self.load()
"""
DERIVED = """\
import os

from support import Base


class Tests(Base):
    def test_it(self):
        self.override("D", "1")
        os.environ["A"] = os.environ["D"] = "2"
        os.environ["E"] = "2"
"""
NEUTRAL_DECORATOR = """\
import os
def isolate(path):
    def decorate(function):
        def wrapper():
            start = os.getcwd()
            os.chdir(path)
            try: return function()
            finally: os.chdir(start)
        return wrapper
    return decorate
"""
NEUTRAL_FINALIZER = """\
import os
def isolate(request):
    start = os.getcwd()
    request.addfinalizer(lambda: os.chdir(start))
    os.chdir("/")
"""
SUBPROCESS_HELPER = 'def isolate(env):\n    env["HOME"] = "/"\n'
NEUTRAL_MANAGER = """\
import contextlib, os
@contextlib.contextmanager
def override(**values):
    saved = dict(os.environ)
    os.environ.update(values)
    try: yield
    finally:
        os.environ.clear()
        os.environ.update(saved)
"""
GUARD = """\
import os, pytest
from unittest import mock
@pytest.fixture(autouse=True)
def guard():
    with mock.patch.dict(os.environ): yield
"""
START_AND_STOP = """\
import os
def start():
    global previous
    previous = os.getcwd()
    os.chdir("/")
def stop():
    os.chdir(previous)
"""
RETURNS_UNDO = """\
import os
def start():
    previous = os.getcwd()
    os.chdir("/")
    return lambda: os.chdir(previous)
"""
RESTORING_TEST = """\
import os
def test():
    previous = os.getcwd()
    try: os.chdir("/")
    finally: os.chdir(previous)
"""
FACTORY_WITH_PARTIAL = """\
import functools, os, pytest
@pytest.fixture
def enter(request):
    def enter_directory(path):
        leave = functools.partial(os.chdir, os.getcwd())
        request.addfinalizer(leave)
        os.chdir(path)
        return leave
    return enter_directory
"""
FIXTURE_AROUND_FAULTY_HELPER = """\
import contextlib, os, pytest
def move(): os.chdir("/")
@pytest.fixture
def workspace():
    with contextlib.chdir("."):
        move()
        yield
"""
CLEANUP_MIXIN = """\
import os
class Mixin:
    def setUp(self):
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(self.directory)
"""
WITH_ISOLATE = "def test():\n    with support.isolate('/'): pass"
FAULTY = 'import os\ndef log_in():\n    os.environ["A"] = "1"\ndef move():\n    os.chdir("/")\n'


@pytest.fixture
def traced_reports(monkeypatch):
    reports, fill = [], OwnerTracer._fill_report
    monkeypatch.setattr(
        OwnerTracer,
        "_fill_report",
        lambda tracer, report, *rest: reports.append(report) or fill(tracer, report, *rest),
    )
    return reports


def list_finding_lines(project, path, **options):
    checker = Checker(load_settings(str(project.root)), **options)
    return [finding.line for finding in checker.check(str(path), path.read_bytes()).findings]


def test_a_helper_that_adds_its_own_cleanup_is_not_followed_into_its_users(project, traced_reports):
    support = project.write("tests/support.py", BASE)
    users = [project.write(f"tests/test_{number}.py", DERIVED) for number in range(20)]
    assert list_finding_lines(project, support) == []
    assert len(traced_reports) < 5
    assert (
        list_finding_lines(project, users[0])
        == list_finding_lines(project, users[0], shortcuts=False)
        == [10]
    )


def test_the_search_for_callers_ends_when_each_fault_has_a_witness(
    project, traced_reports, monkeypatch
):
    support = project.write("tests/support.py", FAULTY)
    for number in range(40):
        project.write(f"tests/test_{number}.py", "import support\ndef test(): support.log_in()\n")
    monkeypatch.setattr(selection, "_UNPRUNED_STEPS", 0)
    project.write("tests/test_last.py", "import support\ndef test(): support.move()\n")
    assert list_finding_lines(project, support) == [3, 5]
    assert len(traced_reports) < 20


def check_file(project, path, **options):
    checker = Checker(load_settings(str(project.root)))
    return checker.check(str(path), path.read_bytes(), **options).findings


@pytest.mark.parametrize(
    ("helper", "test"),
    [
        (NEUTRAL_DECORATOR, "@support.isolate('/')\ndef test(): pass"),
        (NEUTRAL_FINALIZER, "def test(request): support.isolate(request)"),
        (SUBPROCESS_HELPER, "def test(): support.isolate(dict(os.environ))"),
        ("from contextlib import chdir\nisolate = chdir\n", WITH_ISOLATE),
        (
            NEUTRAL_MANAGER.replace("override", "isolate") + "def f(x): x.__enter__()\n",
            WITH_ISOLATE,
        ),
        (
            NEUTRAL_FINALIZER.replace("(request)", "(request, home=os.environ.get('HOME'))", 1),
            "def test(request): support.isolate(request)",
        ),
    ],
)
def test_the_callers_of_a_neutral_helper_are_not_traced(project, traced_reports, helper, test):
    support = project.write("tests/support.py", helper)
    for number in range(10):
        project.write(f"tests/test_{number}.py", f"import os, support\n{test}\n")
    assert list_finding_lines(project, support) == []
    assert len(traced_reports) <= 1


def test_a_neutral_manager_in_the_code_under_test_is_summarized_once(project, traced_reports):
    manager = project.write("app/__init__.py", NEUTRAL_MANAGER)
    source = "from app import override\ndef test():\n    with override(A='1'): assert run()\n"
    paths = [project.write(f"tests/test_{number}.py", source) for number in range(3)]
    checker = Checker(load_settings(str(project.root)))
    for path in paths:
        result = checker.check(str(path), path.read_bytes())
        assert result.findings == []
        assert str(manager) in get_read_paths(result.dependency_keys)
    assert len(traced_reports) == 1
    checker.overlay_source(
        str(manager), NEUTRAL_MANAGER.replace("try: ", "").replace("finally", "if True")
    )
    assert [finding.line for finding in checker.check(str(paths[0]), source).findings] == [3]


def test_subclasses_that_cannot_affect_the_setup_share_its_summary(project, traced_reports):
    support = project.write("tests/support.py", SAVING_BASE)
    for number in range(10):
        project.write(f"tests/test_{number}.py", UNRELATED_MEMBERS)
    assert list_finding_lines(project, support) == []
    assert len(traced_reports) <= 2


def test_the_callers_of_a_helper_over_the_budget_get_no_summary(project, traced_reports):
    support = project.write("tests/support.py", FAULTY)
    source = "import support\ndef step_0():\n    with lock:\n        support.log_in()\n"
    source += "".join(f"        run_{number}(first, second)\n" for number in range(2_000))
    for number in range(1, 4):
        source += f"def step_{number}():\n    with lock: step_{number - 1}()\n"
    project.write("tests/steps.py", source)
    project.write("tests/test_a.py", "import steps\ndef test(): steps.step_3()\n")
    assert len(list_finding_lines(project, support)) == 1
    definitions = filter(None, (report.owner.steps[-1].definition for report in traced_reports))
    assert {each.names[-1] for each in definitions} - {"test", "log_in", "move"} == {"step_0"}


def test_the_users_of_a_fixture_that_makes_no_write_are_not_traced(project, traced_reports):
    source = "import pytest\n@pytest.fixture\ndef tools():\n    tools = create_mock()\n"
    source += "    tools.os.environ = {}\n    return tools\n"
    source += "".join(f"def test_{number}(tools, other_{number}): pass\n" for number in range(9))
    assert list_finding_lines(project, project.write("tests/test_a.py", source)) == []
    assert len(traced_reports) == 1


def test_a_large_file_skips_the_users_of_a_neutral_fixture_but_not_a_misordered_patch(
    project, traced_reports, monkeypatch
):
    monkeypatch.setattr(selection, "_UNPRUNED_STEPS_IN_OWN_FILE", 1)
    source = NEUTRAL_FIXTURE + "".join(
        f"def test_{number}(workspace, other_{number}): assert os.getcwd()\n" for number in range(9)
    )
    source += "def test_last(monkeypatch, workspace): monkeypatch.chdir('/')\n"
    path = project.write("tests/test_a.py", source)
    lines = list_finding_lines(project, path)
    assert len(traced_reports) <= 4
    assert lines == list_finding_lines(project, path, shortcuts=False) == [source.count("\n")]


def test_tests_whose_writes_are_guarded_are_not_traced(project, traced_reports):
    tests = "".join(f"def test_{number}():\n    os.environ['A'] = '1'\n" for number in range(20))
    assert list_finding_lines(project, project.write("tests/test_a.py", GUARD + tests)) == []
    assert len(traced_reports) == 1


def test_a_test_that_restores_by_itself_is_traced_without_its_fixtures(project, traced_reports):
    project.write("tests/conftest.py", GUARD)
    assert list_finding_lines(project, project.write("tests/test_a.py", RESTORING_TEST)) == []
    [report] = traced_reports
    assert len(report.owner.steps) == 1


def test_the_users_of_a_factory_that_returns_a_partial_are_not_traced(project, traced_reports):
    conftest = project.write("tests/conftest.py", FACTORY_WITH_PARTIAL)
    for number in range(10):
        project.write(f"tests/test_{number}.py", "def test(enter): enter('/')\n")
    assert list_finding_lines(project, conftest) == []
    assert len(traced_reports) <= 2


def test_the_search_in_other_files_stops_at_a_neutral_fixture(project, traced_reports):
    source = FIXTURE_AROUND_FAULTY_HELPER + "".join(
        f"@pytest.fixture\ndef client_{number}(workspace): return Client()\n" for number in range(9)
    )
    conftest = project.write("tests/conftest.py", source)
    project.write("tests/test_a.py", "def test(client_0): assert client_0\n")
    assert list_finding_lines(project, conftest) == []
    assert len(traced_reports) <= 3


def test_the_search_for_subclasses_ends_early_if_setup_adds_its_own_cleanup(
    project, traced_reports, monkeypatch
):
    support = project.write("tests/support.py", CLEANUP_MIXIN)
    source = "import support, unittest\nclass Tests(support.Mixin, unittest.TestCase):\n"
    source += "    directory = '/'\n    def test(self): pass\n"
    for number in range(10):
        project.write(f"tests/test_{number}.py", source)
    monkeypatch.setattr(selection, "_UNPRUNED_STEPS", 0)
    assert list_finding_lines(project, support) == []
    assert len(traced_reports) <= 3


def test_a_variable_named_like_an_imported_holder_is_not_a_seed(project, traced_reports):
    project.write("app/__init__.py", "import os\ntable = os.environ\n")
    source = "import app\ntable = app.create()\ndef test(): assert table.get('A')\n"
    assert list_finding_lines(project, project.write("tests/test_a.py", source)) == []
    assert traced_reports == []


def test_a_neutral_function_in_another_file_is_entered_only_by_its_summary(project, traced_reports):
    project.write("app/__init__.py", RESTORING_TEST.replace("test", "build"))
    tests = "".join(f"def test_{number}(): os.chdir(app.build())\n" for number in range(3))
    path = project.write("tests/test_a.py", "import app, os\n" + tests)
    assert list_finding_lines(project, path) == [2, 3, 4]
    entered = [function.name for report in traced_reports for function in report.entered]
    assert entered.count("build") == 1


def test_a_start_and_stop_pair_with_a_neutral_wrapper_needs_no_search(project, monkeypatch):
    support = project.write("tests/support.py", START_AND_STOP)
    base = "import support, unittest\nclass Base(unittest.TestCase):\n    def move(self):\n"
    project.write(
        "tests/base.py", base + "        support.start(); self.addCleanup(support.stop)\n"
    )
    source = "from base import Base\nclass Tests(Base):\n    def test(self): self.move()\n"
    for number in range(30):
        project.write(f"tests/test_{number}.py", source)
    monkeypatch.setattr(selection, "MAX_SEARCH_STEPS", 1_000)
    assert list_finding_lines(project, support) == []


def test_a_class_method_of_a_faulty_manager_makes_no_seed(project, traced_reports):
    source = "import os\nclass Logger:\n    def __enter__(self): os.environ['A'] = '1'\n"
    source += "    def __exit__(self, *_): del os.environ['A']\n"
    source += "    @classmethod\n    def log(cls): pass\n"
    project.write("app/__init__.py", source)
    path = project.write("tests/test_a.py", "import app\ndef test(): app.Logger.log()\n")
    assert list_finding_lines(project, path) == []
    assert traced_reports == []


def test_a_guarded_test_that_names_its_own_class_is_not_traced(project, traced_reports):
    source = GUARD + "class TestMode:\n    mode = 'fast'\n"
    source += "    def test(self): os.environ['A'] = TestMode.mode\n"
    assert list_finding_lines(project, project.write("tests/test_a.py", source)) == []
    assert [report.owner.steps[-1].definition for report in traced_reports] == [None]


def test_guarded_tests_with_other_fixtures_are_not_traced(project, traced_reports):
    tests = "".join(f"def test_{n}(other_{n}): os.environ['A'] = other_{n}\n" for n in range(9))
    assert list_finding_lines(project, project.write("tests/test_a.py", GUARD + tests)) == []
    assert len(traced_reports) == 1


def test_the_summary_decides_when_the_search_exhausts_its_budget(project, monkeypatch):
    support = project.write("tests/support.py", START_AND_STOP)
    source = "import support\ndef test():\n    support.start()\n    try: run()\n"
    for number in range(30):
        project.write(f"tests/test_{number}.py", source + "    finally: support.stop()\n")
    assert list_finding_lines(project, support) == []
    monkeypatch.setattr(selection, "MAX_SEARCH_STEPS", 2_000)
    [finding] = check_file(project, support)
    assert (finding.line, finding.code) == (5, "ENV102")


def test_a_misuse_is_not_assumed_when_the_search_exhausts_its_budget(project, monkeypatch):
    support = project.write("tests/support.py", RETURNS_UNDO)
    for number in range(5):
        source = "import support\ndef test(request): request.addfinalizer(support.start())\n"
        project.write(f"tests/test_{number}.py", source)
    monkeypatch.setattr(selection, "MAX_SEARCH_STEPS", 1)
    assert list_finding_lines(project, support) == []


def test_a_helper_with_too_many_callers_is_reported_without_a_fix(project, traced_reports):
    support = project.write("tests/support.py", FAULTY)
    count = selection.MAX_FIXED_CALLERS + 1
    tests = "".join(f"def test_{number}(): support.log_in()\n" for number in range(count))
    project.write("tests/test_a.py", "import support\n" + tests)
    [finding] = check_file(project, support, fixes=True)
    assert "envlint-hunt" in finding.no_fix
    assert [finding._replace(no_fix=None)] == check_file(project, support)


def test_write_in_a_late_loop_iteration_is_found(project):
    path = project.write(
        "tests/test_a.py",
        "import os\ndef test():\n    for row in 'a', 'b', 'c', 'd', 'e', 'f':\n"
        "        assert os.getenv('A') != row\n        if row == 'e':\n            os.chdir(row)\n",
    )
    assert list_finding_lines(project, path) == [6]


def test_loop_that_removes_listed_variables_does_not_restore_others(project):
    path = project.write(
        "tests/test_a.py",
        "import os\ndef test():\n    assert 'B' not in os.environ\n    try:\n"
        "        os.environ['A'] = '1'\n        os.environ['B'] = '1'\n"
        "        os.environ['X'] = '1'\n    finally:\n"
        "        for name in 'A', 'B', 'C':\n            os.environ.pop(name, None)\n",
    )
    assert (
        list_finding_lines(project, path)
        == list_finding_lines(project, path, shortcuts=False)
        == [5, 7]
    )


def test_one_name_of_a_package_does_not_read_all_that_it_may_import(project):
    project.write("app/__init__.py", "if os.name:\n    from .a import KEY\n    from .b import B\n")
    used, unused = project.write("app/a.py", "KEY = 'A'\n"), project.write("app/b.py", "B = 1\n")
    path = project.write(
        "tests/test_a.py", "import os\nfrom app import KEY\ndef test():\n    os.environ[KEY] = ''\n"
    )
    checker = Checker(load_settings(str(project.root)))
    result = checker.check(str(path), path.read_bytes())
    [finding] = result.findings
    assert finding.message.startswith("A is set")
    assert get_read_paths(result.dependency_keys) & {str(used), str(unused)} == {str(used)}


def test_files_that_are_read_in_a_worker_give_the_same_findings(project):
    project.write("tests/support.py", "import os\nTABLE = os.environ\n")
    alias = 'from support import TABLE\ndef test():\n    TABLE["A"] = "1"\n'
    for number in range(200):
        source = {0: LEAK, 1: alias}.get(number % 10 if number % 3 else -1, CLEAN)
        project.write(f"tests/test_{number}.py", source)
    serial_result = project.run("--no-cache", "--jobs", "1", ".")
    assert len(serial_result.codes) == 27
    assert project.run("--no-cache", "--jobs", "2", ".").out == serial_result.out
