"""The text search of `ProjectFiles` and its index, which no finding distinguishes."""

import os

from envlint._checker import Checker
from envlint._settings.load import load_settings
from tests.cli.project import CALLER


def create_checker(project):
    return Checker(load_settings(str(project.root)))


def test_searching_and_the_index_give_the_same_importers_and_follow_overlays(project):
    caller = str(project.write("tests/test_a.py", CALLER))
    other = str(project.write("tests/test_b.py", "support = 1\n"))
    files = create_checker(project).files
    for iteration in range(20):
        assert files.find_importing("support") == [[caller], [other]][iteration % 2]
        files.set_overlay(caller, ["", CALLER][iteration % 2])
        files.set_overlay(other, [CALLER, ""][iteration % 2])


def test_variables_that_share_a_first_word_are_distinguished_and_follow_overlays(project):
    first = str(project.write("tests/test_a.py", "'APP_ONE'\n"))
    second = str(project.write("app.py", "'APP_TWO'\n"))
    files = create_checker(project).files
    assert [files.find_containing_anywhere(word) for word in ("APP_ONE", "APP_TWO")] == [
        [first],
        [second],
    ]
    files.set_overlay(second, "")
    files.set_overlay(first, "'APP_TWO', 'APP_SIX'\n")
    assert files.find_containing_anywhere("APP_ONE") == []
    assert files.find_containing_anywhere("APP_TWO") == files.find_containing("APP_SIX") == [first]


def test_search_skips_environments_hidden_directories_symlink_loops_and_fifos(project):
    expected_path = project.write("tests/test_a.py")
    for directory in ("env", ".tox", "node_modules"):
        project.write(f"{directory}/tests/test_a.py")
    project.write("env/pyvenv.cfg", "")
    project.write("env/bin/python", "")
    (project.root / "tests/loop").symlink_to(project.root)
    (project.root / "tests/test_self.py").symlink_to("test_self.py")
    os.mkfifo(project.root / "tests/test_pipe.py")
    assert create_checker(project).files.find_containing("environ") == [str(expected_path)]
