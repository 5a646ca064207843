"""Name resolution and fixture lookup, as the fixer and the safety analysis use them."""

import pytest

from envlint._checker import Checker
from envlint._fixes.safety.event_interpreter import ReaderPlanner
from envlint._interpreter.entry_points import DefinitionRef
from envlint._lifecycle.owners import FixtureStep
from envlint._project.call_graph import CallGraph
from envlint._project.project import Project
from envlint._project.resolution import NameResolver
from envlint._settings.load import load_settings
from envlint._syntax.modules import Module

SUPPORT = """\
from shutil import rmtree as remove
from support import *

class Base:
    def prepare(self): pass
    def finish(self): pass

def helper(): pass
"""
TESTS = """\
import os.path
import pytest
import support
from pathlib import Path
from support import Base, remove

@pytest.fixture
def home():
    return Path.home()

class Checks(Base):
    def prepare(self): pass
    def test_it(self, input, home):
        from support import helper as late

class TestFirst(Checks): pass
class TestSecond(Checks):
    class TestInner(Checks): pass
class TestOwn(Checks):
    def test_it(self): pass
"""


@pytest.fixture
def project_and_test(project):
    project.write("tests/support.py", SUPPORT)
    path = project.write("tests/test_it.py", TESTS)
    checker = Checker(load_settings(str(project.root)))
    project_index = Project(checker.layout, checker.files)
    module = project_index.get_module(str(path))
    [test] = [
        outline_node
        for outline_node in module.iter_all_nodes()
        if outline_node.qualified_name == "Checks.test_it"
    ]
    return project_index, test


@pytest.mark.parametrize(
    ("name", "definitions"),
    [
        ("late", ["helper"]),
        ("support.helper", ["helper"]),
        ("self.prepare", ["Checks.prepare", "Base.prepare"]),
        ("super().prepare", ["Base.prepare"]),
        ("cls.finish", ["Base.finish"]),
        ("Checks().finish", ["Base.finish"]),
        ("Base.unknown", ["Base"]),
        ("support.missing", []),
        ("remove", []),
    ],
)
def test_name_resolves_to_its_definitions(project_and_test, name, definitions):
    project, test = project_and_test
    resolved = NameResolver(project).find_definitions(test, name)
    assert [outline_node.qualified_name for outline_node in resolved] == definitions


@pytest.mark.parametrize(
    ("name", "full"),
    [
        ("remove", "shutil.rmtree"),
        ("support.remove", "shutil.rmtree"),
        ("open", "builtins.open"),
        ("os.path.exists", "os.path.exists"),
        ("Path().read_text", "pathlib.Path.read_text"),
        ("input", None),
        ("late", None),
    ],
)
def test_name_resolves_to_its_library_name(project_and_test, name, full):
    project, test = project_and_test
    assert NameResolver(project).find_library_name(test, name) == full


@pytest.mark.parametrize(
    ("decorator", "declaration"),
    [
        ("pytest.fixture", ("given", "function", False, False)),
        ("fixture(autouse=None, name='other')", ("other", "function", False, False)),
        ("fixture(autouse=False)  # autouse=True", ("given", "function", False, False)),
        ("fixture(scope='class', autouse=True)", ("given", "class", True, True)),
        ("fixture(scope=pick, autouse=ON)", ("given", None, False, True)),
        ("pytest.mark.usefixtures('fixture')", None),
    ],
)
def test_a_fixture_s_declaration(decorator, declaration):
    [outline_node] = Module("a.py", f"@{decorator}\ndef given(): pass\n").outline_nodes
    assert outline_node.fixture == declaration


def test_lifecycle_includes_only_the_selected_fixtures(project_and_test):
    def build_lifecycles(wants_fixture):
        collection = ReaderPlanner(CallGraph(project), test.module, wants_fixture).collector
        tests = (DefinitionRef(test.module.path, (*cls, test.name)) for cls in classes)
        return [collection.plan_test(test.module, reference) for reference in tests]

    def list_fixture_names(owner):
        return [step.name for step in owner.steps if isinstance(step, FixtureStep)]

    project, test = project_and_test
    classes = [("TestFirst",), ("TestSecond",), ("TestSecond", "TestInner")]
    assert [
        (owner.cls.names, list_fixture_names(owner)) for owner in build_lifecycles(lambda _: False)
    ] == [(cls, []) for cls in classes]
    assert [
        list_fixture_names(owner)
        for owner in build_lifecycles(lambda outline_node: outline_node.name == "home")
    ] == [["home"]] * 3
