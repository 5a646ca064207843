"""`--prune-baseline`."""

import json

import pytest

from tests.cli.project import CHDIR, CONFTEST_DEFAULT, FIXED, LEAK

BASELINE_NAME = "envlint-baseline.json"


def generate_leaking_tests(*names, variable="API_KEY"):
    tests = (f'def {name}():\n    os.environ["{variable}"] = "1"\n' for name in names)
    return "import os\n" + "".join(tests)


def generate_leaking_class(name):
    methods = "".join(f'    def test_{n}(self):\n        os.environ["A"] = "1"\n' for n in "xy")
    return f"import os\nclass {name}:\n{methods}"


def list_baseline_entries(project):
    files = json.loads(project.read(BASELINE_NAME))["files"]
    return [f"{name} {row['scope']}" for name, rows in files.items() for row in rows]


@pytest.fixture
def baselined_project(project):
    project.write("tests/test_a.py", LEAK)
    project.write("tests/test_b.py", CHDIR)
    project.run("--update-baseline")
    return project


def test_prune_drops_entries_adds_none_and_exits_1_once(baselined_project):
    baselined_project.write("tests/test_a.py", FIXED)
    baselined_project.write("tests/test_c.py", generate_leaking_tests("test_new", variable="OTHER"))
    result = baselined_project.run("--prune-baseline")
    assert (result.status, list_baseline_entries(baselined_project)) == (
        1,
        ["tests/test_b.py test_cwd"],
    )
    assert "Dropped tests/test_a.py::test_key ENV101 API_KEY" in result.err
    assert "Not in the baseline: 1 finding" in result.err
    assert baselined_project.run("--prune-baseline").status == 0
    assert baselined_project.run().files == ["tests/test_c.py"]


def test_prune_only_decreases_a_count(project):
    line = '    os.environ["A"] = "1"\n    assert work()\n'
    counts = []
    for lines, option in ((2, "update"), (3, "prune"), (1, "prune")):
        project.write("test_a.py", "import os\ndef test_a():\n" + line * lines)
        project.run(f"--{option}-baseline")
        counts.append(json.loads(project.read(BASELINE_NAME))["files"]["test_a.py"][0]["count"])
    assert counts == [2, 2, 1]


def test_a_file_with_nothing_to_drop_keeps_its_bytes(baselined_project):
    saved = baselined_project.write(
        BASELINE_NAME, "\ufeff" + baselined_project.read(BASELINE_NAME).replace("\n", "\r\n")
    ).read_bytes()
    assert baselined_project.run("--prune-baseline").status == 0
    assert (baselined_project.root / BASELINE_NAME).read_bytes() == saved


ONE_TEST, TWO_TESTS = generate_leaking_tests("test_x"), generate_leaking_tests("test_x", "test_y")
FIXED_TEST = "import os\ndef test_x():\n    pass\n"
MOVES = {
    "file": (
        {"test_a.py": TWO_TESTS},
        {"test_b.py": TWO_TESTS},
        ["test_b.py test_x", "test_b.py test_y"],
    ),
    "name": (
        {"test_a.py": ONE_TEST},
        {"test_a.py": generate_leaking_tests("test_z")},
        ["test_a.py test_z"],
    ),
    "one test to another file": (
        {"test_a.py": TWO_TESTS},
        {"test_a.py": ONE_TEST, "test_b.py": generate_leaking_tests("test_y")},
        ["test_a.py test_x", "test_b.py test_y"],
    ),
    "directory": (
        {"old/test_a.py": ONE_TEST, "old/test_b.py": ONE_TEST},
        {"new/test_a.py": ONE_TEST, "new/test_b.py": ONE_TEST},
        ["new/test_a.py test_x", "new/test_b.py test_x"],
    ),
    "class": (
        {"test_a.py": generate_leaking_class("TestA")},
        {"test_a.py": generate_leaking_class("TestB")},
        ["test_a.py TestB.test_x", "test_a.py TestB.test_y"],
    ),
    "top level": ({"test_a.py": CONFTEST_DEFAULT}, {"test_b.py": CONFTEST_DEFAULT}, ["test_b.py "]),
    "not to one of two": (
        {"test_a.py": ONE_TEST},
        {"test_a.py": generate_leaking_tests("test_y", "test_z")},
        [],
    ),
    "not from one of two": (
        {"test_a.py": TWO_TESTS},
        {"test_a.py": generate_leaking_tests("test_z")},
        [],
    ),
    "not from a mended test": (
        {"test_a.py": ONE_TEST},
        {"test_a.py": FIXED_TEST + generate_leaking_tests("test_z")},
        [],
    ),
    "not to a mended test's namesake": (
        {"test_a.py": ONE_TEST},
        {"test_a.py": FIXED_TEST, "test_b.py": ONE_TEST},
        [],
    ),
    "not with both changed": (
        {"test_a.py": ONE_TEST},
        {"test_b.py": generate_leaking_tests("test_z")},
        [],
    ),
    "not to another variable": (
        {"test_a.py": ONE_TEST},
        {"test_a.py": generate_leaking_tests("test_z", variable="OTHER")},
        [],
    ),
}


@pytest.mark.parametrize(("before", "after", "entries"), MOVES.values(), ids=list(MOVES))
def test_an_entry_moves_only_where_that_is_unambiguous(project, before, after, entries):
    paths = [project.write(name, source) for name, source in before.items()]
    project.run("--update-baseline")
    for path in paths:
        path.unlink()
    for name, source in after.items():
        project.write(name, source)
    assert (project.run("--prune-baseline").status, list_baseline_entries(project)) == (1, entries)
    assert project.run().status == (0 if entries else 1)


@pytest.mark.parametrize("argument", ["other", "other/test_c.py", "--select=ENV2", "--ignore=ENV1"])
def test_entries_of_unchecked_files_and_rules_are_kept(baselined_project, argument):
    baselined_project.write("other/test_c.py", FIXED)
    baselined_project.write("tests/test_a.py", FIXED)
    (baselined_project.root / "tests/test_b.py").unlink()
    assert (
        baselined_project.run("--prune-baseline", argument).status,
        len(list_baseline_entries(baselined_project)),
    ) == (0, 2)
    assert (
        baselined_project.run("--prune-baseline").status,
        list_baseline_entries(baselined_project),
    ) == (1, [])


def test_a_broken_file_keeps_its_entries_also_without_env901_and_from_the_cache(baselined_project):
    baselined_project.write("tests/test_a.py", LEAK.replace("():", "("))
    for arguments in ([], ["--ignore=ENV901"], ["--ignore=ENV901"]):
        assert (
            baselined_project.run("--prune-baseline", *arguments).status,
            len(list_baseline_entries(baselined_project)),
        ) == (0, 2)


@pytest.mark.parametrize("option", ["--prune-baseline", "--update-baseline"])
def test_runtime_entries_are_kept(baselined_project, option):
    saved = (
        baselined_project.read(BASELINE_NAME)
        .replace("ENV101", "ENV401")
        .replace("ENV102", "ENV401")
    )
    baselined_project.write(BASELINE_NAME, saved)
    baselined_project.write("tests/test_a.py", FIXED)
    (baselined_project.root / "tests" / "test_b.py").unlink()
    assert (baselined_project.run(option).status, baselined_project.read(BASELINE_NAME)) == (
        0,
        saved,
    )
    assert "no longer" not in baselined_project.run().err


def test_without_a_baseline_there_is_nothing_to_do(project):
    project.write("test_a.py")
    result = project.run("--prune-baseline")
    assert (result.status, (project.root / BASELINE_NAME).exists()) == (0, False)
    assert "There is no baseline" in result.err


@pytest.mark.parametrize("argument", ["--update-baseline", "--fix", "--certain-only", "-"])
def test_conflicting_option_is_a_usage_error(project, argument):
    result = project.run("--prune-baseline", argument)
    assert result.status == 2
    assert "cannot be used with" in result.err
