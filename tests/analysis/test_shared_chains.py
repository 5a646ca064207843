"""Files that inherit one setup chain share its summary, unless they can affect the chain."""

import pytest

from envlint._analysis.shared_chains import SharedChain
from envlint._checker import Checker
from envlint._project.files import get_read_paths
from envlint._settings.load import load_settings

BASE = """\
import os, unittest
from restoring import restore
class Base(unittest.TestCase):
    is_isolated = True
    options = {"restore": True}
    def setUp(self):
        self.saved = os.environ.copy()
    def tearDown(self):
        is_enabled = getattr(self, "is_enabled", True)
        if self.is_isolated and is_enabled and self.options.get("restore"):
            restore(self.saved)
"""
CLEANUP_BASE = """\
import os, unittest.mock
class Base(unittest.TestCase):
    def setUp(self):
        self.enterContext(unittest.mock.patch.dict(os.environ))
"""
RESTORING = """\
import os
def restore(saved):
    os.environ.clear()
    os.environ.update(saved)
"""
DERIVED = """\
import os
from support import Base
class Tests(Base):
    def test_it(self):
        os.environ["A"] = "1"
"""
EXTENDED_SETUP = "    def setUp(self):\n        super().setUp()\n        self.client = connect()\n"


@pytest.fixture
def checker(project):
    project.write("tests/support.py", BASE)
    project.write("tests/restoring.py", RESTORING)
    return Checker(load_settings(str(project.root)))


def test_subclasses_share_one_summary_with_its_dependencies(project, checker, monkeypatch):
    chains, initialize = [], SharedChain.__init__
    monkeypatch.setattr(
        SharedChain, "__init__", lambda *arguments: chains.append(initialize(*arguments))
    )
    sources = [DERIVED, DERIVED + EXTENDED_SETUP, DERIVED.replace('"A"', '"B"')]
    paths = [project.write(f"tests/test_{index}.py", text) for index, text in enumerate(sources)]
    restoring_path = str(project.root / "tests" / "restoring.py")
    for path in paths:
        result = checker.check(str(path), path.read_bytes())
        assert result.findings == []
        read_paths = get_read_paths(result.dependency_keys)
        assert restoring_path in read_paths
        assert read_paths.isdisjoint(str(other) for other in paths if other != path)
    assert len(chains) == 1

    checker.overlay_source(restoring_path, RESTORING.replace("os.environ.clear()", "pass"))
    assert [finding.line for finding in checker.check(str(paths[0]), DERIVED).findings] == [5]


@pytest.mark.parametrize(
    "members",
    [
        "    is_isolated = False\n",
        "    def tearDown(self):\n        self.client.close()\n",
        "    def tearDown(self):\n        assert self.client\n        super().tearDown()\n",
        "    def tearDown(self):\n        if self.client: super().tearDown()\n",
        "    def tearDown(self):\n        self.saved = os.environ.copy()\n"
        "        super().tearDown()\n",
        "    def setUp(self):\n        super().setUp()\n        self.is_isolated = False\n",
        EXTENDED_SETUP + "        setattr(self, 'is_isolated', False)\n",
        EXTENDED_SETUP + "        self.disable()\n    def disable(self): self.saved = {}\n",
        EXTENDED_SETUP + "        self.options.clear()\n",
        EXTENDED_SETUP + "        self.is_enabled = False\n",
    ],
)
def test_a_subclass_that_defeats_the_inherited_guard_is_reported(project, checker, members):
    plain = project.write("tests/test_plain.py", DERIVED)
    assert checker.check(str(plain), DERIVED).findings == []
    path = project.write("tests/test_derived.py", DERIVED + members)
    assert [finding.line for finding in checker.check(str(path), path.read_bytes()).findings] == [5]


def test_a_setup_that_runs_the_inherited_cleanups_early_is_reported(project):
    project.write("tests/support.py", CLEANUP_BASE)
    checker = Checker(load_settings(str(project.root)))
    sources = [DERIVED, DERIVED + EXTENDED_SETUP + "        self.doCleanups()\n"]
    paths = [project.write(f"tests/test_{index}.py", text) for index, text in enumerate(sources)]
    results = [checker.check(str(path), path.read_bytes()) for path in paths]
    assert [[finding.line for finding in result.findings] for result in results] == [[], [5]]
