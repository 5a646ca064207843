import pytest

from tests.cli.project import HELPER, LEAK


@pytest.mark.parametrize(
    ("name", "is_test_code", "is_test_code_if_imported"),
    [
        ("pkg/test_a.py", True, True),
        ("pkg/a_test.py", True, True),
        ("pkg/tests.py", True, True),
        ("pkg/conftest.py", True, True),
        ("pkg/testing.py", False, False),
        ("tests/testing.py", True, True),
        ("tests/deep/support.py", False, True),
        ("tests/data.txt", False, False),
        ("checks/support.py", False, True),
        ("product/core.py", False, False),
        ("doctested/core.py", False, False),
        ("product/tests/support.py", False, True),
    ],
)
def test_which_paths_are_test_code(project, name, is_test_code, is_test_code_if_imported):
    project.write(
        "pyproject.toml",
        '[tool.pytest.ini_options]\ntestpaths = ["checks", "product", "doctested"]',
    )
    project.write("doctested/__init__.py", "")
    project.write("product/__init__.py", "")
    project.write("product/tests/__init__.py", "")
    project.write(name, HELPER)
    assert project.is_test_code(name) == is_test_code
    module_name = name.partition(".")[0].replace("/", ".")
    project.write("test_importer.py", f"import {module_name}\ndef test_a(): pass\n")
    assert project.is_test_code(name) == is_test_code_if_imported


def test_a_name_matches_by_prefix_or_by_glob(project):
    project.write("pytest.ini", "[pytest]\npython_functions = check *_spec")
    names = ["check_a", "a_spec", "a_specs", "recheck"]
    findings = project.check("".join(LEAK.replace("test_key", name) for name in names))
    assert [finding.scope for finding in findings] == names[:2]
