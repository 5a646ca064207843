import os
import random

import pytest

from tests.cli.project import CALLER, CHDIR, CLEAN, HELPER, LEAK


def test_discovery_skips_environments_and_build_directories(project):
    project.write("env/pyvenv.cfg", "")
    project.write("conda/conda-meta/history", "")
    project.write("tests/dist/__init__.py", "")
    for directory in (
        ".tox",
        "env/lib",
        "conda/lib",
        "node_modules/x",
        "dist",
        "tests/dist",
        "tests",
    ):
        project.write(f"{directory}/test_a.py")
    project.write("app.py")
    assert project.run().files == ["tests/dist/test_a.py", "tests/test_a.py"]
    assert project.run(".tox").files == [".tox/test_a.py"]
    assert project.run("--force-exclude", ".tox/test_a.py", "env/lib/test_a.py").files == []


@pytest.mark.parametrize("directory", ["tests", "tests/unit", "qa"])
@pytest.mark.parametrize("marker", ["conda-meta/zlib.json", "pyvenv.cfg"])
def test_a_directory_is_not_skipped_for_one_name_inside_it(project, directory, marker):
    project.write(f"{directory}/{marker}", "")
    project.write(f"{directory}/lib/data.txt", "")
    path = project.write(f"{directory}/test_a.py")
    assert project.run().codes == project.run("--force-exclude", str(path)).codes == ["ENV101"]


def test_conda_history_file_marks_an_environment(project):
    project.write("prefix/conda-meta/history", "")
    project.write("prefix/test_a.py")
    assert project.run().files == project.run("--force-exclude", "prefix/test_a.py").files == []


def test_callers_are_found_beside_a_stray_pyvenv_cfg(project):
    project.write("tests/pyvenv.cfg", "")
    project.write("tests/support.py", HELPER)
    project.write("tests/test_a.py", CALLER)
    assert project.run().files == ["tests/support.py"]


@pytest.mark.parametrize(
    ("directory", "files", "reason"),
    [
        ("app/_vendor", {}, "is vendored"),
        ("vendor", {}, "is vendored"),
        ("third_party", {"third_party/kit/pyproject.toml": ""}, "is vendored"),
        ("copied", {"ruff.toml": 'exclude = ["copied"]'}, "the project excludes from ruff"),
        (
            "app/copied",
            {
                "ruff.toml": 'extend = "app/base.toml"',
                "app/base.toml": 'extend-exclude = ["./cop*"]',
            },
            "the project excludes from ruff",
        ),
        (
            "old",
            {"pyproject.toml": '[tool.envlint]\nextend-exclude = ["old"]'},
            "matches extend-exclude",
        ),
        ("tests/dist", {}, "is in a hidden, built or installed directory"),
        ("tests/made", {".gitignore": "made"}, "git ignores"),
    ],
)
def test_skipped_test_code_is_named_and_never_fixed(project, directory, files, reason):
    for name, text in files.items():
        project.write(name, text)
    project.write("test_own.py", CLEAN)
    project.write(f"{directory}/kit/module.py")
    assert "Skipped" not in project.run().err
    name = f"{directory}/kit/test_a.py"
    project.write(name)
    summary = f"Found 0 findings in 1 file.\nSkipped test code that {reason}: {directory}\n"
    assert project.run("--fix") == (0, b"", summary)
    assert project.read(name) == LEAK
    assert project.run(directory).files == project.run(name).files == [name]
    assert "Skipped" not in project.run(".", directory).err
    assert project.run("--force-exclude", name).files == ([name] if reason == "git ignores" else [])


def test_environments_and_builds_outside_the_tests_are_skipped_silently(project):
    project.write(".gitignore", "build")
    for directory in (".venv/lib", "build/lib/tests", "node_modules"):
        project.write(f"{directory}/test_a.py")
    assert "Skipped" not in project.run().err


def test_named_file_that_is_not_test_code_is_skipped_with_a_notice(project):
    project.write("app.py")
    project.write("tests/support.py", HELPER)
    result = project.run("app.py", "tests/support.py")
    assert result.status == 0
    assert "Skipped 2 files that are not test code: app.py, tests/support.py" in result.err
    project.write("tests/test_a.py", CALLER)
    assert project.run("tests/support.py").locations == ["tests/support.py:5 ENV101"]


def test_a_file_named_twice_is_reported_once(project):
    project.write("tests/test_a.py")
    assert project.run(".", "tests", "tests/../tests/test_a.py").files == ["tests/test_a.py"]


def test_paths_are_relative_below_the_working_directory(project, monkeypatch):
    above = project.write("test_a.py")
    monkeypatch.chdir(project.write("tests/test_b.py").parent)
    assert project.run("..").files == [str(above), "test_b.py"]


def test_exclusions_apply_to_named_paths_only_with_force_exclude(project):
    project.configure('extend-exclude = ["tests/old"]')
    for name in ("tests/old/test_a.py", "tests/test_b.py", "tests/test_c.py"):
        project.write(name)
    assert project.run().files == ["tests/test_b.py", "tests/test_c.py"]
    assert project.run("--extend-exclude", "*_{b,x}.py,other").files == ["tests/test_c.py"]
    for name in ("tests/old", "tests/old/test_a.py"):
        assert project.run(name).files == ["tests/old/test_a.py"]
        forced = project.run("--force-exclude", name)
        assert (forced.status, forced.files) == (0, [])
        assert f"Skipped 1 excluded path: {name}" in forced.err


def test_an_exclusion_on_the_command_line_starts_at_the_working_directory(project, monkeypatch):
    project.write("tests/old/test_a.py")
    monkeypatch.chdir(project.write("tests/test_b.py").parent)
    assert project.run("--extend-exclude", "old/test_a.py").files == ["test_b.py"]


def test_each_directory_has_its_nearest_settings(project):
    project.configure('ignore = ["ENV101"]')
    project.write("own/pyproject.toml", '[tool.envlint]\nignore = ["ENV102"]')
    for directory in (".", "own"):
        project.write(f"{directory}/test_a.py")
        project.write(f"{directory}/test_b.py", CHDIR)
    assert project.run().files == ["own/test_a.py", "test_b.py"]


def test_invalid_nested_settings_are_an_error_only_beside_tests(project):
    project.write("tests/data/broken/pyproject.toml", "[[[")
    project.write("tests/data/broken/module.py", "")
    assert project.run().status == 0
    project.write("tests/data/broken/test_a.py")
    result = project.run()
    assert result.status == 2
    assert "broken/pyproject.toml: is not valid TOML" in result.err
    assert project.run("--extend-exclude", "broken").status == 0


def test_naming_the_files_of_a_broken_sample_project(project):
    project.write("template/pyproject.toml", "name = {{ name }}")
    names = ["template/module.py", "template/test_a.py", "test_b.py"]
    for name in names:
        project.write(name)
    assert project.run("template/module.py").status == 0
    assert project.run("--force-exclude", *names).status == 2
    project.configure('extend-exclude = ["template"]')
    assert project.run("--force-exclude", *names).files == ["test_b.py"]
    assert project.run(*names).status == 2
    project.configure("selct = []")
    assert project.run("template/module.py").status == 2


def test_a_directory_that_cannot_be_listed_is_an_error_if_named_or_for_tests(project, monkeypatch):
    project.write("locked/test_a.py")
    scandir = os.scandir

    def scandir_with_permission_error(path):  # root ignores permissions
        if path.endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scandir_with_permission_error)
    for argument, status in ((".", 0), ("locked", 2)):
        result = project.run(argument)
        assert result.status == status
        assert "locked: cannot be listed: Permission denied" in result.err
    project.write("tests/locked/test_a.py")
    project.write("tests/test_b.py")
    result = project.run()
    assert (result.status, result.files) == (2, ["tests/test_b.py"])


def test_symlink_loops_and_fifos_are_skipped(project):
    tests = project.write("tests/test_a.py").parent
    (tests / "up").symlink_to("..")
    (tests / "test_loop.py").symlink_to("test_loop.py")
    (tests / "test_gone.py").symlink_to("absent.py")
    os.mkfifo(tests / "test_pipe.py")
    assert project.run().files == ["tests/test_a.py"]
    assert project.run("tests/test_pipe.py").status == 0
    assert "symbolic links" in project.run("tests/test_loop.py").err


def test_an_unreadable_file_is_a_finding(project, monkeypatch):
    project.write("test_a.py")
    project.write("test_b.py")

    open_file = open

    def open_with_permission_error(path, *arguments, **options):  # root ignores permissions
        if str(path).endswith("test_a.py"):
            raise PermissionError(13, "Permission denied")
        return open_file(path, *arguments, **options)

    monkeypatch.setattr("builtins.open", open_with_permission_error)
    result = project.run()
    assert result.locations == ["test_a.py:1 ENV901", "test_b.py:5 ENV101"]
    assert "Permission denied" in result.out


def test_gitignore_applies_from_any_directory_but_not_to_named_paths(project):
    project.write(".gitignore", "build/\r\ntests/test_generated.py\r\n")
    for name in ("build/sub/test_a.py", "tests/test_generated.py", "tests/test_b.py"):
        project.write(name)
    assert project.run().files == project.run("tests").files == ["tests/test_b.py"]
    assert project.run("build").files == ["build/sub/test_a.py"]
    assert project.run("tests/test_generated.py").files == ["tests/test_generated.py"]


PATTERNS = [
    *("a", "a/", "/a", "a/b", "a/*", "a/**", "**/b", "a/**/test_x.py", "*", "*/", "*.py", "b/*.py"),
    *("test_x.py", "/test_x.py", "test_[xz].py", "test_[!x].py", "test_?.py", "test_x*", "b/**/"),
    *("test_y.py  ", "\\#c", "#c", "te*_*y.py", "*/b", "**/a/b", "test_\\x.py", "a/*/", "**"),
    *("/a/b/", "a/test_[x].py", "/b/?/test_y.py", "\\a/b", "[ab]/a", "b/a/*.py "),
    *("*.py[cod]", "*.p[y]", "/*.py", "/a/b/*x.py", "a//b", "/", "a/b/test_y.py", "t*x*", "a["),
]


@pytest.mark.parametrize("seed", range(4))
def test_gitignore_agrees_with_git(project, seed):
    generator = random.Random(seed)
    project.run_git("init", "-q")
    for directory in (".", "a", "b", "a/a", "a/b", "b/a", "a/b/a", "b/a/b", "#c"):
        for name in ("test_x.py", "test_y.py"):
            project.write(f"{directory}/{name}")
    for _ in range(40):
        lines = {
            name: [
                generator.choice(["", "", "!"]) + generator.choice(PATTERNS) for _ in range(count)
            ]
            for name, count in ((".gitignore", 4), ("a/.gitignore", 2), (".git/info/exclude", 1))
        }
        for name, patterns in lines.items():
            project.write(name, "\n".join(patterns))
        expected = project.run_git("ls-files", "--others", "--exclude-standard", "*.py").split()
        assert sorted(project.run("--jobs=1").files) == sorted(expected), lines


@pytest.mark.parametrize(
    ("patterns", "testpaths", "checked", "skipped"),
    [
        (["tests"], [], ["tests/test_a.py"], ["app/copied/tests/test_b.py"]),
        (["tests/*"], [], ["tests/unit/test_a.py"], []),
        (["test/**/*.py", "copied"], [], ["test/unit/test_a.py"], ["copied/test_b.py"]),
        (["tests", "tests/data"], [], ["tests/test_a.py"], ["tests/data/test_b.py"]),
        (["test_*.py"], [], ["tests/test_a.py"], ["other/test_b.py"]),
        (["qa", "copied"], ["qa"], ["qa/test_a.py"], ["copied/test_b.py"]),
        (["src"], ["src/*/qa"], ["src/app/qa/test_a.py"], ["src/app/copied/test_b.py"]),
        (["app/checks"], [], ["app/checks/test_a.py", "app/checks/unit/test_b.py"], []),
        (["tests"], [], ["app/a/tests/test_a.py", "app/b/tests/test_b.py"], []),
        (["one", "two"], [], [], ["one/test_a.py", "two/test_b.py"]),
        (["copied"], ["."], ["test_a.py"], ["copied/test_b.py"]),
    ],
)
def test_own_tests_are_checked_although_ruff_excludes_them(
    project, patterns, testpaths, checked, skipped
):
    project.write("ruff.toml", f"exclude = {patterns}")
    project.write("pytest.toml", f"[pytest]\ntestpaths = {testpaths}")
    for name in checked + skipped:
        project.write(name)
    result = project.run()
    assert result.files == project.run("--force-exclude", *checked, *skipped).files == checked
    assert ("the project excludes from ruff" in result.err) == bool(skipped)


def test_tests_of_a_nested_project_that_ruff_excludes_stay_vendored(project):
    project.write("ruff.toml", 'exclude = ["copied"]')
    project.write("copied/pyproject.toml", "")
    name = "copied/tests/test_a.py"
    project.write(name)
    assert project.run().files == project.run("--force-exclude", name).files == []


def test_nested_checkouts_are_named_and_fixed_only_on_request(project):
    project.write("tests/test_a.py")
    for command in ("init -q", "add .", "commit -qm initial", "worktree add -q branch"):
        project.run_git(*command.split())
    project.run_git("clone", "-q", ".", "clone")
    project.run_git("-c", "protocol.file.allow=always", "submodule", "add", "-q", "./", "module")
    result = project.run("--fix")
    assert "(1 fixed in 1 file" in result.err
    assert "another repository: branch, clone, module\n" in result.err
    assert project.run("branch", "module").files == [
        "branch/tests/test_a.py",
        "module/tests/test_a.py",
    ]
    project.write(".git/info/exclude", "test_a.py")
    result = project.run("branch")
    assert (result.files, "git ignores: branch/tests/test_a.py" in result.err) == ([], True)


def test_clones_in_a_plain_directory_are_checked(project):
    project.write("clone/test_a.py")
    project.run_git("init", "-q", "clone")
    assert project.run().files == ["clone/test_a.py"]


def test_tracked_tests_in_ignored_or_hidden_directories_are_named(project):
    project.write(".gitignore", "build")
    for directory in ("app/build", ".ci", "build"):
        project.write(f"{directory}/test_a.py")
    project.run_git("init", "-q")
    project.run_git("add", "--force", "app", ".ci")
    assert project.run().err.splitlines()[1:] == [
        "Skipped test code that is in a hidden, built or installed directory: .ci",
        "Skipped test code that git ignores: app/build",
    ]


def test_linked_directory_is_named_unless_its_target_is_scanned(project):
    project.write("tests/unit/test_a.py")
    project.write("../shared/test_b.py")
    (project.root / "tests/again").symlink_to("unit")
    (project.root / "tests/shared").symlink_to("../../shared")
    assert project.run().err.endswith("is behind a symbolic link: tests/shared\n")


@pytest.mark.parametrize("name", ["-test_a.py", "-q/test_a.py", "--fix_test.py"])
def test_existing_file_whose_name_starts_with_a_dash_is_a_path(project, name):
    project.configure('extend-test-files = ["-*.py"]')
    project.write(name)
    project.write("test_b.py")
    project.write("-script", "#!/usr/bin/env python")
    assert project.run("--force-exclude", name, "-script", "test_b.py").files == [name, "test_b.py"]


def test_tests_that_pytest_ignores_are_named(project):
    options = 'addopts = "--ignore=tests/slow"\nnorecursedirs = ["manual", "data"]'
    project.write("pyproject.toml", f"[tool.pytest.ini_options]\n{options}\n")
    project.write("tests/conftest.py", 'collect_ignore_glob = ["*_old.py"]\n')
    for name in ("slow/deep/test_a.py", "manual/test_b.py", "test_old.py", "data/sample.py"):
        project.write(f"tests/{name}")
    result = project.run()
    assert result.status == 0
    expected = "configured to ignore: tests/manual, tests/slow, tests/test_old.py\n"
    assert expected in result.err.replace(os.sep, "/")
