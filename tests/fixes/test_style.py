"""Fixed code follows the project: its line length, import order and oldest Python."""

import subprocess

import pytest
import ruff

import envlint
from tests.fixes.helpers import collect_ruff_violations, fix_text

METHOD = """

class ModeTest(unittest.TestCase):
    def test_mode(self):
        os.environ["APP_MODE"] = "1"
        self.assertTrue({used})
"""
ANNOTATED = """

def test_directory(tmp_path) -> None:
    os.chdir(tmp_path)
    assert {used}
"""
SET_UP = """import os
import unittest


class ModeTest(unittest.TestCase):
    def setUp(self):
        os.environ["APP_MODE"] = "1"

    def test_mode(self):
        self.assertIn("APP_MODE", os.environ)
"""


def assert_ruff_still_accepts(directory, source, settings=""):
    result = fix_text(directory, source, settings=settings)
    (directory / "test_app.py").write_text(source)
    assert collect_ruff_violations(directory) == set()
    (directory / "test_app.py").write_text(result.source)
    assert result.fixed
    assert not result.remaining
    assert collect_ruff_violations(directory) == set(), result.source


@pytest.mark.parametrize("line_length", [50, 60, 72, 79, 88, 120])
def test_line_length(tmp_path, line_length):
    source = (
        "import os\n\n\ndef test_settings(tmp_path, capsys, caplog):\n"
        '    os.environ["APP_FOLDER"] = str(tmp_path / "a")\n'
        '    os.environ.setdefault("APP_LOG_LEVEL", "info")\n'
        '    os.environ["PATH"] += os.pathsep + "/opt/bin"\n'
        "    assert capsys\n"
    )
    assert_ruff_still_accepts(tmp_path, source, f"[tool.ruff]\nline-length = {line_length}")


@pytest.mark.parametrize(
    ("imports", "used"),
    [
        (
            "import os\nimport unittest\nfrom pathlib import Path\nfrom uuid import UUID\n",
            "Path, UUID",
        ),
        ("import os\nimport unittest\nfrom unittest import SkipTest, skip\n", "SkipTest, skip"),
        (
            "import os\nimport unittest\nfrom unittest.mock import Mock\n\nimport yaml\n",
            "Mock, yaml",
        ),
        ("import os\nimport unittest\n\n# needed below\nfrom . import base\n", "base"),
        ("import os\nimport unittest\nfrom unittest import (\n    SkipTest,\n)\n", "SkipTest"),
    ],
)
def test_mock_is_imported_in_order(tmp_path, imports, used):
    assert_ruff_still_accepts(tmp_path, imports + METHOD.format(used=used))


@pytest.mark.parametrize(
    ("imports", "used"),
    [
        ("import os\n", "tmp_path"),
        ('"""Docs."""\n\nimport os\n', "tmp_path"),
        ("from __future__ import annotations\n\nimport os\n", "tmp_path"),
        ("import json\nimport os\n\nimport attr\nimport yaml\n", "json, attr and yaml"),
        ("import os\n\nfrom yaml import load\n", "load"),
        ("import os\n\nfrom product import run\n", "run"),
        ("import os\nimport sys\n\nfrom . import base\n", "sys, base"),
    ],
)
def test_pytest_is_imported_and_os_is_removed(tmp_path, imports, used):
    (tmp_path / "product.py").touch()
    assert_ruff_still_accepts(tmp_path, imports + ANNOTATED.format(used=used))


@pytest.mark.parametrize("option", ["force-sort-within-sections", "force-single-line"])
def test_isort_options(tmp_path, option):
    imports = "import os\nimport unittest\nfrom unittest import skip\n"
    settings = f"[tool.ruff.lint.isort]\n{option} = true"
    assert_ruff_still_accepts(tmp_path, imports + METHOD.format(used="skip"), settings)


@pytest.mark.parametrize(("oldest", "is_used"), [("3.9", False), ("3.11", True)])
def test_enter_context_only_where_every_python_has_it(tmp_path, oldest, is_used):
    settings = f'[project]\nname = "app"\nrequires-python = ">={oldest}"'
    result = fix_text(tmp_path, SET_UP, settings=settings)
    assert result.fixed == 1
    assert ("self.enterContext(mock.patch.dict(os.environ))" in result.source) is is_used


def test_import_that_an_f_string_uses_stays(tmp_path):
    source = "import os\n" + ANNOTATED.format(used='f"{os.sep}"')
    assert fix_text(tmp_path, source).source.startswith("import os\n")


def test_import_that_another_file_takes_from_here_stays(tmp_path):
    (tmp_path / "test_other.py").write_text("from test_app import os\n")
    (tmp_path / "test_app.py").touch()
    source = "import os\n" + ANNOTATED.format(used="tmp_path")
    assert fix_text(tmp_path, source).source.startswith("import os\n")


def test_form_feeds_stay(tmp_path):
    source = 'import os\n\n\n\fdef test_key():\n\f    os.environ["A"] = "1"\n    assert os.sep\n'
    expected = source.replace("()", "(monkeypatch)")
    expected = expected.replace('os.environ["A"] = "1"', 'monkeypatch.setenv("A", "1")')
    assert fix_text(tmp_path, source).source == expected


def test_fix_of_many_variables_is_verified(tmp_path):
    writes = "".join(f'    os.environ["APP_{number}"] = "1"\n' for number in range(500))
    assert fix_text(tmp_path, f"import os\n\n\ndef test_many():\n{writes}").fixed == 500


@pytest.mark.parametrize(
    "other",
    [
        'def test_other():\n    assert {"call": "os.system"}, f"{print}"\n',
        "def test_other():\n    import os\n\n    assert os.sep\n",
    ],
    ids=["named in a string", "imported again"],
)
def test_import_that_only_looks_used_is_removed(tmp_path, other):
    source = "import os\n" + ANNOTATED.format(used="tmp_path") + "\n\n" + other
    assert fix_text(tmp_path, source).source.startswith("import pytest\n")


def test_return_type_loses_the_parentheses_that_it_no_longer_needs(tmp_path):
    source = f"import os\n\n\ndef test_{'x' * 70}() -> (\n    None\n):\n    os.chdir(os.sep)\n"
    assert_ruff_still_accepts(tmp_path, source)


@pytest.mark.parametrize("future", ["from __future__ import annotations\n\n", ""])
def test_pytest_that_only_the_type_checker_imports(tmp_path, future):
    imports = (
        "import os\nfrom typing import TYPE_CHECKING\n\nif TYPE_CHECKING:\n    import pytest\n"
    )
    test = '\n\ndef test_it(capsys: "pytest.CaptureFixture"):\n    os.chdir(os.sep)\n'
    assert_ruff_still_accepts(tmp_path, future + imports + test)


def test_import_below_the_function_is_not_relied_on(tmp_path):
    source = "import os\nimport unittest\n" + METHOD.format(used="mock")
    result = fix_text(tmp_path, source + "\n\nfrom unittest import mock\n")
    assert (result.fixed, result.remaining) == (1, [])
    assert "patch.dict" not in result.source


def test_comment_inside_an_update_stays_with_its_key(tmp_path):
    source = (
        "import os\n\n\ndef test_it():\n    os.environ.update(\n"
        '        A="1",\n        # second\n        B="2",\n        C="3",  # third\n    )\n'
    )
    assert fix_text(tmp_path, source).source.endswith(
        '    monkeypatch.setenv("A", "1")\n    # second\n    monkeypatch.setenv("B", "2")\n'
        '    # third\n    monkeypatch.setenv("C", "3")\n'
    )


@pytest.mark.parametrize(
    "change",
    [
        'os.environ["MODE"] = "fast"',
        'os.environ["MODE"] = "fast"\nimport app',
        "import dotenv\ndotenv.load_dotenv()",
        'def setUpModule():\n    os.environ["MODE"] = "fast"',
        'def prepare():\n    os.environ["MODE"] = "fast"\nprepare()',
    ],
)
def test_suite_without_pytest_is_advised_nothing_of_pytests(tmp_path, change):
    (tmp_path / "pyproject.toml").write_text("")
    case = "class ModeTest(unittest.TestCase):\n    def test_mode(self):\n        pass\n"
    source = f"import os\nimport unittest\n{change}\n{case}"
    [finding] = envlint.check_source(source, tmp_path / "test_app.py")
    advice = f"{finding.message} {finding.no_fix}"
    assert [word for word in ("fixture", "conftest", "pytest") if word in advice] == []


def test_project_ruff_rules_report_nothing_new(tmp_path):
    settings = (
        "[tool.ruff.lint]\nselect = ['D102', 'D202', 'I', 'COM812', 'E501', 'PTH109']\n"
        "isort.no-sections = true"
    )
    source = f'''import os
import sys


class TestMode:
    def setup_method(self):
        """Select the mode."""
        os.environ["APP_MODE"] = "{"x" * 50}"

    def test_level(self):
        """Select the level."""
        before = os.environ.get("APP_LEVEL", "")

        os.environ["APP_LEVEL"] = "1"
        assert sys.argv
        os.environ["APP_LEVEL"] = before
'''
    result = fix_text(tmp_path, source, settings=settings)
    assert (result.fixed, result.remaining) == (2, [])
    (tmp_path / "test_app.py").write_text(result.source)
    command = [ruff.find_ruff_bin(), "check", "--no-cache"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout


def test_fix_that_breaks_a_ruff_rule_is_withheld(tmp_path):
    source = "import os\nimport unittest\n" + METHOD.format(used="os.sep").replace(
        'os.environ["APP_MODE"] = "1"', "os.chdir(os.sep)"
    )
    settings = "[tool.ruff.lint]\nselect = ['PTH109']"
    [finding] = fix_text(tmp_path, source, settings=settings).remaining
    assert "PTH109" in finding.no_fix
    assert not finding.fix.safe
    result = fix_text(tmp_path, "from pathlib import Path\n" + source, settings=settings)
    assert "self.addCleanup(os.chdir, Path.cwd())" in result.source


def test_flake8_line_length(tmp_path):
    (tmp_path / ".flake8").write_text("[flake8]\nmax-line-length = 79\n")
    source = f'import os\n\n\ndef test_mode():\n    os.environ["APP_MODE"] = "{"x" * 45}"\n'
    result = fix_text(tmp_path, source)
    assert result.fixed == 1
    assert max(map(len, result.source.splitlines())) <= 79


def test_module_setup_is_not_added_for_twisted_trial(tmp_path):
    (tmp_path / "pyproject.toml").write_text("")
    source = (
        'import os\nfrom twisted.trial import unittest\nos.environ["APP_MODE"] = "1"\n'
        "class ModeTest(unittest.TestCase):\n    def test_mode(self):\n        pass\n"
    )
    [finding] = envlint.check_source(source, tmp_path / "test_app.py")
    assert finding.fix is None


def test_unused_name_leaves_an_import_with_a_trailing_comma(tmp_path):
    imports = "from os import (\n    chdir,\n    pathsep,\n    sep,\n)\n"
    test = "\n\ndef test_directory():\n    chdir(sep)\n    assert pathsep\n"
    fixed = fix_text(tmp_path, imports + test).source
    assert fixed.startswith(imports.replace("    chdir,\n", ""))


def test_number_sign_in_a_nested_string_is_not_a_comment(tmp_path):
    value = 'f"{dict(a="#")["a"]}#"'
    source = f'import os\n\n\ndef test_mode():\n    os.environ["A"] = {value}  # why # not\n'
    fixed = fix_text(tmp_path, source).source
    assert fixed.endswith(f'    monkeypatch.setenv("A", {value})  # why # not\n')


def test_patch_follows_the_style_of_nearby_files(tmp_path):
    neighbor = 'from unittest.mock import patch\n\npatcher = patch.dict("os.environ")\n'
    (tmp_path / "test_other.py").write_text(neighbor)
    fixed = fix_text(tmp_path, "import os\nimport unittest\n" + METHOD.format(used="1")).source
    assert "from unittest.mock import patch\n" in fixed
    assert '    @patch.dict("os.environ")\n' in fixed


@pytest.mark.parametrize(("codes", "tail"), [("B003", ""), ("B003, X1", "  # noqa: X1")])
def test_replaced_assignment_loses_its_noqa_code(tmp_path, codes, tail):
    source = f"import os\n\n\ndef test_mode():\n    os.environ = {{}}  # noqa: {codes}\n"
    fixed = fix_text(tmp_path, source).source
    assert fixed.endswith(f'    monkeypatch.setattr(os, "environ", {{}}){tail}\n')
