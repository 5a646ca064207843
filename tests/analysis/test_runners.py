"""Suites that pytest does not collect by name, each checked against its real runner."""

import os
import subprocess
import sys
import time

import pytest

import envlint
from tests.cli.project import CLEAN, LEAK

PROBE = """\
import atexit, os, runpy, sys
atexit.register(lambda: print("leaked:", *sorted(key for key in os.environ if "APP_" in key)))
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""
DJANGO = """\
import os
from unittest import mock

from django.test import SimpleTestCase, TestCase


class LeakingTest(TestCase):
    @classmethod
    def setUpTestData(cls):
        os.environ["APP_LEAKED"] = "1"

    def test_it(self):
        self.assertIn("APP_LEAKED", os.environ)


class GuardedTest(TestCase):
    @classmethod
    def setUpClass(cls):
        patcher = mock.patch.dict(os.environ)
        patcher.start()
        cls.addClassCleanup(patcher.stop)
        super().setUpClass()

    @classmethod
    def setUpTestData(cls):
        os.environ["APP_GUARDED"] = "1"

    def test_it(self):
        self.assertIn("APP_GUARDED", os.environ)


class SimpleTest(SimpleTestCase):
    @classmethod
    def setUpTestData(cls):
        os.environ["APP_NEVER_SET"] = "1"

    def test_it(self):
        self.assertNotIn("APP_NEVER_SET", os.environ)
"""
SETTINGS = 'DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3"}}\n'
FEATURE = """\
Feature: Modes
  Scenario: All steps
    Given a leak
    And a guard
    And a teardown
    Then all are set
"""
BDD_STEPS = """\
import os
from unittest import mock

from pytest_bdd import given, then


@given("a leak")
def _():
    os.environ["APP_LEAKED"] = "1"


@given("a guard")
def _(monkeypatch):
    monkeypatch.setenv("APP_GUARDED", "0")
    os.environ["APP_GUARDED"] = "1"


@given("a teardown")
def _():
    with mock.patch.dict(os.environ):
        os.environ["APP_TORN_DOWN"] = "1"
        yield


@then("all are set")
def _():
    assert os.environ["APP_LEAKED"] and os.environ["APP_GUARDED"] and os.environ["APP_TORN_DOWN"]
"""
BEHAVE_STEPS = """\
import os
from unittest import mock

from behave import given, then


@given("a leak")
def step_impl(context):
    os.environ["APP_LEAKED"] = "1"


@given("a guard")
def step_impl(context):
    patcher = mock.patch.dict(os.environ)
    patcher.start()
    context.add_cleanup(patcher.stop)
    os.environ["APP_GUARDED"] = "1"


@given("a teardown")
def step_impl(context):
    pass


@then("all are set")
def step_impl(context):
    assert os.environ["APP_LEAKED"] and os.environ["APP_GUARDED"]
"""
BEHAVE_GUARDS = {
    "hooks": """\
import os

def before_scenario(context, scenario):
    context.saved = dict(os.environ)

def after_scenario(context, scenario):
    os.environ.clear()
    os.environ.update(context.saved)
""",
    "fixture": """\
import os
from unittest import mock
from behave import fixture, use_fixture

@fixture
def isolated(context):
    with mock.patch.dict(os.environ):
        yield

def before_scenario(context, scenario):
    use_fixture(isolated, context)
""",
}
TEST_CASE = """\
import os
import unittest


class ApiTests(unittest.TestCase):
    def test_it(self):
        os.environ["APP_LEAKED"] = "1"
"""


def run_and_list_leaks(project, *command):
    """Run the module `command`, assert success, and return the APP_ variables left set."""
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    arguments = [sys.executable, "-c", PROBE, *command]
    run = subprocess.run(
        arguments, cwd=project.root, env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout.rpartition("leaked:")[2].split()


def list_reported_variables(project):
    lines = project.run().out.splitlines()
    return [line.split()[2] for line in lines if " ENV" in line]


def test_set_up_test_data_of_django(project):
    project.write("shop/__init__.py", "")
    project.write("shop/tests.py", DJANGO)
    project.write("settings.py", SETTINGS)
    command = ("django", "test", "--settings=settings")
    assert (
        list_reported_variables(project) == run_and_list_leaks(project, *command) == ["APP_LEAKED"]
    )
    project.run("--fix", "--unsafe-fixes")
    assert list_reported_variables(project) == run_and_list_leaks(project, *command)


@pytest.mark.parametrize("home", ["tests/conftest.py", "tests/steps.py"])
def test_the_steps_of_pytest_bdd(project, home):
    project.write("tests/modes.feature", FEATURE)
    path = project.write(home, BDD_STEPS)
    imports = "from steps import *\n" if home.endswith("steps.py") else ""
    project.write("tests/test_it.py", f"{imports}import pytest_bdd\npytest_bdd.scenarios('.')\n")
    command = ("pytest", "-p", "pytest_bdd.plugin")
    assert (
        list_reported_variables(project) == run_and_list_leaks(project, *command) == ["APP_LEAKED"]
    )
    project.run("--fix", "--unsafe-fixes")
    assert path.read_text() == BDD_STEPS


@pytest.mark.parametrize("guard", [None, *BEHAVE_GUARDS])
def test_the_steps_of_behave(project, guard):
    project.write("features/modes.feature", FEATURE)
    without_own_guard = BEHAVE_STEPS.replace("patcher.start()", "pass")
    project.write("features/steps/modes.py", without_own_guard if guard else BEHAVE_STEPS)
    if guard:
        project.write("features/environment.py", BEHAVE_GUARDS[guard])
    assert (
        list_reported_variables(project)
        == run_and_list_leaks(project, "behave")
        == ([] if guard else ["APP_LEAKED"])
    )


def test_a_hook_of_behave_is_an_owner(project):
    project.write("features/modes.feature", "Feature: Modes\n  Scenario: One\n    Given it\n")
    project.write("features/steps/modes.py", "@given('it')\ndef step_impl(context): pass\n")
    hook = (
        'import os\ndef before_scenario(context, scenario):\n    os.environ["APP_LEAKED"] = "1"\n'
    )
    project.write("features/environment.py", hook)
    assert (
        list_reported_variables(project) == run_and_list_leaks(project, "behave") == ["APP_LEAKED"]
    )


@pytest.mark.parametrize("name", ["tests/api_tests.py", "pkg/tests_api.py", "pkg/api.py"])
def test_testcase_is_test_code_in_any_file(project, name):
    project.write(name, TEST_CASE)
    assert (
        list_reported_variables(project)
        == run_and_list_leaks(project, "unittest", name)
        == ["APP_LEAKED"]
    )
    assert project.run(name).codes == ["ENV101"]
    project.run("--fix")
    assert list_reported_variables(project) == run_and_list_leaks(project, "unittest", name) == []


def test_fix_is_withheld_if_a_later_testcase_method_needs_the_leak(project):
    reader = '\n    def test_later(self):\n        self.assertTrue(os.environ["APP_LEAKED"])\n'
    project.write("pkg/api.py", TEST_CASE + reader)
    assert project.run("--fix").codes == ["ENV101"]
    assert run_and_list_leaks(project, "unittest", "pkg/api.py") == ["APP_LEAKED"]


def test_vendored_code_is_no_test_code(project):
    project.write("pkg/_vendor/api.py", TEST_CASE)
    assert project.run("pkg/_vendor/api.py").codes == []


def test_the_summary_counts_only_test_code(project):
    project.write("tests/test_a.py", CLEAN)
    project.write("tests/api_tests.py", TEST_CASE.replace("os.environ[", "{}["))
    project.write("tests/script.py", LEAK)
    project.write("tests/data.py", "ROWS = []\n")
    project.write("pkg/app.py", LEAK)
    result = project.run()
    assert "Found 0 findings in 2 files." in result.out + result.err


def test_an_ignored_file_need_not_be_python(project):
    project.write("conftest.py", 'collect_ignore = ["test_old.py"]\n')
    project.write("test_old.py", LEAK + '    print "done"\n')
    assert project.run().codes == []


def test_owner_past_a_limit_does_not_hide_other_findings(project):
    growth = "    x = (x, x)\n" * 40
    endless = f'\n\ndef test_endless(a):\n    x = (a,)\n{growth}    os.environ["B"] = "1"\n'
    source = LEAK + endless + LEAK.replace("test_key", "test_later")
    path = project.write("test_a.py", source)
    result = project.run("--fix")
    assert result.codes == ["ENV101", "ENV901", "ENV101"]
    assert "test_a.py:9:1: ENV901 not analyzed: analysis of test_endless" in result.out
    assert path.read_text() == source


def test_cached_file_is_rechecked_when_a_helper_aliases_environ(project):
    for number in range(50):
        project.write(f"tests/test_{number}.py", CLEAN)
    project.write("tests/test_a.py", 'from support import T\ndef test():\n    T["A"] = "1"\n')
    project.write("tests/support.py", "T = {}\n")
    time.sleep(0.06)  # the cache distrusts very recent stat signatures
    assert project.run().codes == []
    project.write("tests/support.py", "import os\nT = os.environ\n")
    assert project.run().codes == ["ENV101"]


def test_long_save_and_restore_functions_in_code_under_test_are_followed(project):
    padding = "    work()\n" * 80
    project.write(
        "app.py",
        f"import contextlib, os\ndef save():\n{padding}    return dict(os.environ)\n"
        f"def back(old):\n{padding}    os.environ.clear()\n    os.environ.update(old)\n"
        f"@contextlib.contextmanager\ndef kept():\n{padding}    with inner():\n        yield\n"
        "@contextlib.contextmanager\ndef inner():\n    old = save()\n"
        "    try:\n        yield\n    finally:\n        back(old)\n",
    )
    source = "import os, app\ndef test():\n    with app.kept():\n        os.environ['A'] = '1'\n"
    path = project.write("tests/test_a.py", source)
    assert envlint.check_source(source, path) == []
    assert envlint.check_source(source.replace("kept", "other"), path)
