import re

import pytest

import envlint
from tests.cli.project import AT_IMPORT, CHDIR, CONFTEST_DEFAULT, LEAK, REPOSITORY, SKIPPED_RESTORE

SOURCES = {
    "test_101.py": LEAK,
    "test_102.py": CHDIR,
    "test_201.py": SKIPPED_RESTORE,
    "test_301.py": AT_IMPORT,
    "in_302/conftest.py": CONFTEST_DEFAULT,
    "test_901.py": LEAK + "(",
    "test_902.py": "x = 1  # noqa: ENV101\n",
}
DEFAULT = {"ENV101", "ENV102", "ENV201", "ENV301", "ENV901"}


def collect_enabled_codes(project, directory="."):
    """Write a finding of each kind to `directory`, and return the codes that are reported."""
    for name, source in SOURCES.items():
        project.write(f"{directory}/{name}", source)
    return set(project.run("--jobs=1", directory).codes)


@pytest.mark.parametrize(
    ("table", "enabled"),
    [
        ("", DEFAULT),
        ('select = ["ALL"]', DEFAULT),
        ('select = ["ENV3"]', {"ENV301"}),
        ("select = []", set()),
        ('extend-select = ["ENV302"]', DEFAULT | {"ENV302"}),
        ('ignore = ["ENV1", "ENV2"]', {"ENV301", "ENV901"}),
        ('select = ["ENV101", "ENV9"]\nignore = ["ENV1"]', {"ENV101", "ENV901"}),
        ('select = ["ENV101"]\nignore = ["ENV101"]', set()),
    ],
)
def test_selection(project, table, enabled):
    project.configure(table)
    assert collect_enabled_codes(project) == enabled


def test_allow_takes_patterns_and_is_case_sensitive(project):
    project.configure('allow = ["TZ", "LC_*"]')
    findings = [project.check(LEAK.replace("API_KEY", name)) for name in ("LC_ALL", "TZ", "tz")]
    assert list(map(len, findings)) == [0, 0, 1]


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("per_file_ignores = {}", "did you mean 'per-file-ignores'?"),
        ("zzz = 1", "choose from select, extend-select"),
        ('select = ["EVN101"]', "select: unknown code 'EVN101'; did you mean 'ENV101'?"),
        ('ignore = [""]', "unknown code ''"),
        ('select = "ENV101"', "select must be a list of strings"),
        ("allow = [1]", "allow must be a list of strings"),
        ('unsafe-fixes = "yes"', "must be true or false"),
        ("baseline = true", "baseline must be a path"),
        ("per-file-ignores = []", "must be a table"),
        ('per-file-ignores = {a = ["ENV5"]}', "unknown code 'ENV5'"),
        ('extend-exclude = ["[z-a]"]', "cannot use the pattern '[z-a]'"),
        ('writers = ["load_env"]', "writers: 'load_env' is not a dotted name"),
        ('extend = "absent.toml"', "extend: there is no file 'absent.toml'"),
        ('extend = "pyproject.toml"', "creates a cycle"),
        ("select = [", "is not valid TOML"),
    ],
)
def test_faults_name_the_file_and_the_cause(project, table, cause):
    path = project.configure(table)
    with pytest.raises(
        envlint.SettingsError, match=f"^{re.escape(str(path))}: .*{re.escape(cause)}"
    ):
        envlint.check_source("")


def test_extend_overrides_values_and_keeps_paths_relative_to_each_file(project):
    project.write("shared/base.toml", 'ignore = ["ENV102"]\nbaseline = "known.json"\nallow = ["A"]')
    project.configure('extend = "shared/base.toml"\nextend-exclude = ["app/one", "two"]')
    table = 'extend = "../pyproject.toml"\nextend-exclude = ["sub/three"]\nallow = ["B"]'
    project.write("app/pyproject.toml", f"[tool.envlint]\n{table}")
    assert envlint.check_source(CHDIR, "app/test_b.py") == []
    sources = [LEAK.replace("API_KEY", name) for name in "AB"]
    assert [len(envlint.check_source(source, "app/test_b.py")) for source in sources] == [1, 0]
    for directory in ("one", "sub/two", "sub/three", "app/one"):
        project.write(f"app/{directory}/test_a.py")
    assert "shared/known.json" in project.run("app").err
    project.write("shared/known.json", '{"version": 1, "files": {}}')
    assert project.run("app").files == ["app/app/one/test_a.py"]


def test_encodings_of_the_file(project):
    project.write("pyproject.toml", '[tool.envlint]\r\nallow = ["A"]'.encode("utf-8-sig"))
    assert project.check(LEAK.replace("API_KEY", "A")) == []
    project.write("pyproject.toml", "[tool.envlint]".encode("utf-16"))
    with pytest.raises(envlint.SettingsError, match="is not UTF-8"):
        envlint.check_source("")


@pytest.mark.parametrize(
    ("pattern", "path", "matches"),
    [
        ("test_a.py", "x/y/test_a.py", True),
        ("old", "x/old/y/test_a.py", True),
        ("old/", "old/test_a.py", True),
        ("old", "older/test_a.py", False),
        ("x/old", "x/old/test_a.py", True),
        ("x/old", "y/x/old/test_a.py", False),
        ("./x/*.py", "x/y/test_a.py", True),
        ("**/old/*", "old/test_a.py", True),
        ("x/**/test_a.py", "x/test_a.py", True),
        ("test_{a,b}.py", "test_b.py", True),
        ("test_[!a-c].py", "test_b.py", False),
        ("test_?.py", "test_b.py", True),
        ("a+b_test.py", "aab_test.py", False),
        ("inner*", "test_a.py", False),
        ("project", "test_a.py", False),
    ],
)
def test_patterns(project, pattern, path, matches):
    table = f'[tool.envlint]\nper-file-ignores = {{"{pattern}" = ["ALL"]}}'
    project.write("inner [1]{*}/pyproject.toml", table)
    findings = project.check(LEAK, f"inner [1]{{*}}/{path}")
    assert len(findings) == (0 if matches else 1)


def test_per_file_ignores_can_be_negated(project):
    project.configure('per-file-ignores = {"!new/*" = ["ENV2"], "*_102.py" = ["ALL"]}')
    assert collect_enabled_codes(project, "new") == DEFAULT - {"ENV102"}
    assert collect_enabled_codes(project, "old") == DEFAULT - {"ENV102", "ENV201"}


def test_the_manual_lists_every_key(project):
    project.configure("zzz = 1")
    keys = project.run().err.partition("choose from ")[2].strip().split(", ")
    manual = (REPOSITORY / "docs/command.md").read_text(encoding="utf-8")
    assert len(keys) > 10
    assert [key for key in keys if f"| `{key}` |" not in manual] == []
