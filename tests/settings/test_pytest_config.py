import re
from pathlib import Path

import pytest

import envlint
from tests.cli.project import GUARD, HELPER, LEAK
from tests.fork_server import run_pytest

INI = "python_files =\n    {0}_*.py\n    # a comment\n    '{0} x.py'\ntestpaths = qa\n"
TOML = 'python_files = ["{0}_*.py", "{0} x.py"]\ntestpaths = ["qa"]\n'
FORMS = {
    "pytest.toml": "[pytest]\n" + TOML,
    ".pytest.toml": "[pytest]\n" + TOML,
    "pytest.ini": "[pytest]\n" + INI,
    ".pytest.ini": "[pytest]\n" + INI,
    "pyproject.toml": "[tool.pytest]\n" + TOML,
    "tox.ini": "[tox]\nenvlist = py\n[pytest]\n" + INI + "[testenv]\ncommands = %\n",
    "setup.cfg": "[tool:pytest]\n" + INI,
}


@pytest.mark.parametrize("first", range(len(FORMS)), ids=list(FORMS))
def test_each_file_wins_over_the_later_ones(project, first):
    project.write("pyproject.toml", "[project]")
    for index, (name, form) in list(enumerate(FORMS.items()))[first:]:
        project.write(name, form.format(index))
    names = [f"qa/{index}{ending}.py" for index in range(len(FORMS)) for ending in (" x", "_a")]
    for name in names:
        project.write(name)
    assert project.run().files == [f"qa/{first} x.py", f"qa/{first}_a.py"]
    project.write("qa/support.py", HELPER)
    project.write(f"qa/{first}_a.py", "import support\n")
    assert project.is_test_code("qa/support.py")


def test_the_options_are_the_ones_that_pytest_sees(project):
    project.write(
        "pyproject.toml",
        "[tool.pytest.ini_options]\n"
        'python_classes = "Describe *Suite"\npython_functions = ["it"]\nusefixtures = "a b"\n'
        'pythonpath = ["lib"]\naddopts = "-q -p one -ptwo -p no:doctest -o python_files=spec_*"\n',
    )
    for module, fixture in (("one", "a"), ("two", "b")):
        project.write(
            f"lib/{module}.py",
            f"import pytest\n@pytest.fixture\ndef {fixture}(monkeypatch): "
            f"monkeypatch.setenv('{fixture}', '')\n",
        )
    body = "(self):\n        os.environ.update(a='1', b='1')\n        os.chdir('..')\n"
    source = "import os\n" + "".join(
        f"class {name}:\n    def it_works{body}    def check_it{body}"
        for name in ("DescribeApp", "AppSuite", "TestApp")
    )
    findings = [
        finding for name in ("spec_a.py", "test_a.py") for finding in project.check(source, name)
    ]
    assert {finding.code for finding in findings} == {"ENV102"}
    _, output = run_pytest(["--collect-only"], project.root)
    assert [
        f"{Path(finding.path).name}::{finding.scope.replace('.', '::')}" for finding in findings
    ] == re.findall(r"^\S+::\S+", output, re.M)


def test_an_empty_pytest_ini_counts_and_the_nearest_wins(project):
    project.write("pytest.ini", "[pytest]\npython_functions = check")
    project.write("tests/pytest.ini", "")
    assert (len(project.check(LEAK)), len(project.check(LEAK, "tests/test_a.py"))) == (0, 1)


@pytest.mark.parametrize("text", ["[pytest]\nno value here", "[pytest]\npython_files = 'a"])
def test_a_fault_names_the_file(project, text):
    project.write("pytest.ini", text)
    with pytest.raises(envlint.SettingsError, match=r"pytest\.ini: "):
        envlint.check_source("")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pyproject.toml", '[project.entry-points.pytest11]\nkit = "kit.plugin"'),
        ("pyproject.toml", '[tool.poetry.plugins.pytest11]\nkit = "kit.plugin:thing"'),
        ("setup.cfg", "[options.entry_points]\npytest11 =\n  kit = kit.plugin\nother =\n  a = b"),
        ("setup.py", 'setup(entry_points={"pytest11": ["kit = kit.plugin"], "x": ["a = b"]})'),
    ],
)
def test_the_projects_own_plugins(project, name, text):
    project.write(name, text)
    assert project.check(LEAK)
    project.write("kit/plugin.py", GUARD)
    assert project.check(LEAK) == []


@pytest.mark.parametrize(
    ("name", "text", "configured"),
    [
        ("pyproject.toml", '[dependency-groups]\ndev = ["pytest>=8"]', True),
        ("pyproject.toml", '[tool.poetry.group.dev.dependencies]\npytest = "*"', True),
        ("requirements/dev.txt", "black\npytest==8.0", True),
        ("test-requirements.txt", "pytest-cov", True),
        ("setup.py", "setup(tests_require=['pytest'])", True),
        ("tox.ini", "[testenv]\ndeps = pytest", True),
        ("requirements.txt", "# not pytest\nnose", False),
        ("pyproject.toml", '[tool.ruff]\nexclude = [".pytest_cache"]', False),
    ],
)
def test_whether_the_project_uses_pytest(project, name, text, configured):
    project.write("pyproject.toml", "[project]")
    project.write(name, text)
    source = "import os, unittest\nos.environ['A'] = '1'\nclass Test(unittest.TestCase): pass\n"
    [finding] = project.check(source)
    assert ("fixture" in finding.message) == configured
