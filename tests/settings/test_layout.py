import shutil

import pytest

from tests.cli.project import LEAK


def find_root(project, directory):
    """Return the root of the tests in `directory`, which is where the command keeps its cache."""
    path = project.write(f"{directory}/test_a.py")
    project.run(str(path))
    [cache_directory] = project.root.parent.rglob(".envlint_cache")
    shutil.rmtree(cache_directory)
    return cache_directory.parent.relative_to(project.root).as_posix()


@pytest.mark.parametrize(
    ("files", "directory", "root"),
    [
        (["pyproject.toml", "a/pyproject.toml"], "a/tests", "a"),
        (["pyproject.toml", "a/setup.py"], "a/tests", "."),
        (["pyproject.toml", "a/.git"], "a/tests", "a"),
        ([".git", "a/setup.cfg"], "a/tests", "a"),
        ([".git", "a/pytest.ini"], "a/b", "a"),
        ([".git", "a/tox.ini"], "a/b", "."),
        (["setup.py", "tests/pytest.ini"], "tests/unit", "."),
        ([".git", "a/__init__.py", "a/setup.py"], "a/tests", "."),
        (["tests/pytest.ini"], "tests/unit", "tests"),
        ([], "a/tests/b/test/c", "a"),
        (["a/b/__init__.py", "a/b/c/__init__.py"], "a/b/c", "a"),
        (["a/conftest.py"], "a/b/c", "a"),
        ([], "a/b", "a/b"),
    ],
)
def test_the_root(project, files, directory, root):
    (project.root / "pyproject.toml").unlink()
    for name in files:
        project.write(name, "")
    assert find_root(project, directory) == root


def test_a_home_directory_called_test_is_no_test_directory(project, monkeypatch):
    (project.root / "pyproject.toml").unlink()
    monkeypatch.setenv("HOME", str(project.root / "test"))
    assert find_root(project, "test/app/tests") == "test/app"


def test_a_package_without_our_table_takes_the_one_above(project):
    project.configure('extend-exclude = ["a/old"]')
    project.write("a/pyproject.toml", "[project]")
    assert find_root(project, "a/tests") == "a"
    project.write("a/old/test_a.py")
    assert project.run("a").files == ["a/tests/test_a.py"]
    project.write("a/pyproject.toml", "[tool.envlint]")
    assert project.run("a").files == ["a/old/test_a.py", "a/tests/test_a.py"]


def test_root_includes_a_conftest_that_pytest_loads(project):
    project.write("a/pyproject.toml", "[project]")
    project.write("conftest.py", "")
    assert find_root(project, "a/tests") == "."
    project.write("a/src/names.py", 'KEY = "FROM_SRC"\n')
    source = "from names import KEY\n" + LEAK.replace('"API_KEY"', "KEY")
    assert project.check(source, "a/tests/test_a.py")[0].message.startswith("FROM_SRC is set")
    project.write("a/pytest.ini", "")
    assert find_root(project, "a/tests") == "a"
