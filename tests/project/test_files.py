import pytest

from tests.cli.project import GUARD, HELPER, LEAK


@pytest.mark.parametrize(
    "statement",
    [
        "import support",
        "import os, support as s",
        "import os, \\\n    support",
        "from support import log_in",
        "from support \\\n    import log_in",
        "from support import(log_in)",
        "from . import support",
        "from .support import *",
        "from tests import (  # (sic)\n    os,  # why\n    support,\n)",
        "from tests.support import log_in",
        "def late():\n    import support",
        "import os; import support",
        'pytest_plugins = ["tests.support"]',
    ],
)
def test_a_helper_is_test_code_once_a_test_imports_it(project, statement):
    project.write("tests/support.py", HELPER)
    assert not project.is_test_code("tests/support.py")
    project.write("tests/test_a.py", statement + "\n")
    assert project.is_test_code("tests/support.py")


@pytest.mark.parametrize(
    "text",
    ["# import support", '"""\nimport support\n"""', "import supported", "import os as support"],
)
def test_what_only_looks_like_an_import_does_not_make_test_code(project, text):
    project.write("tests/test_a.py", text + "\n")
    project.write("tests/support.py", HELPER)
    assert not project.is_test_code("tests/support.py")


def test_a_long_chain_of_imports_and_a_broken_importer(project):
    project.write("tests/support.py", HELPER)
    module = "tests.support"
    for number in range(1200):  # more than the recursion limit
        project.write(f"tests/part_{number // 30}/step_{number}.py", f"import {module}\n")
        module = f"tests.part_{number // 30}.step_{number}"
    assert not project.is_test_code("tests/support.py")
    project.write("tests/conftest.py", f'pytest_plugins = ["{module}", $]\n')
    assert project.is_test_code("tests/support.py")


def test_a_conftest_that_cannot_be_read_is_unknown_code(project):
    project.write("tests/conftest.py", GUARD.encode("utf-16"))
    assert [finding.code for finding in project.check(LEAK, "tests/test_it.py")] == ["ENV101"]
    project.write("tests/conftest.py", GUARD.replace("yield", "yield $"))
    assert [finding.code for finding in project.check(LEAK, "tests/test_it.py")] == ["ENV101"]
