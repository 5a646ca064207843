"""Which fixes are safe, unsafe or withheld, and the reasons that are reported."""

import re

import pytest

import envlint
from tests.fixes.helpers import fix_text
from tests.text_edits import apply_edits

POLLUTER = 'def test_login():\n    os.environ["APP_USER"] = "me"\n    assert os.sep\n'


def build_module(*definitions):
    return "import os\n\n\n" + "\n\n".join(definitions)


@pytest.mark.parametrize(
    "reader",
    [
        'def test_page():\n    assert os.environ["APP_USER"]\n',
        'def test_page():\n    assert os.path.expandvars("$APP_USER") == "me"\n',
        'KEY = "APP_USER"\n\n\ndef test_page():\n    assert os.getenv(KEY)\n',
        'def user():\n    return os.getenv("APP_USER")\n\n\ndef test_page():\n    assert user()\n',
    ],
)
def test_later_reader_makes_the_fix_unsafe(tmp_path, reader):
    source = build_module(POLLUTER, reader)
    result = fix_text(tmp_path, source)
    assert result.source == source
    assert re.match(
        r"test_page \(test_app.py:\d+\) may depend on the leaked APP_USER",
        result.remaining[0].no_fix,
    )
    assert result.remaining[0].unsafe_kind == "dependent-test"
    assert not result.remaining[0].fix.safe
    assert fix_text(tmp_path, source, unsafe=True).remaining == []


@pytest.mark.parametrize(
    "other",
    [
        'def test_page():\n    assert "APP_USER" not in os.environ\n',
        'def test_page():\n    assert "set APP_USER first" != os.sep\n',
        'def test_page(monkeypatch):\n    monkeypatch.setenv("APP_USER", "you")\n'
        '    assert os.environ["APP_USER"]\n',
    ],
)
def test_other_mentions_keep_the_fix_safe(tmp_path, other):
    assert fix_text(tmp_path, build_module(POLLUTER, other)).fixed == 1


def test_reader_that_runs_first_keeps_the_fix_safe(tmp_path):
    reader = 'def test_page():\n    assert os.getenv("APP_USER") != "me"\n'
    assert fix_text(tmp_path, build_module(reader, POLLUTER)).fixed == 1


def test_change_under_an_unknown_with_block_gets_a_snapshot_if_more_follows(tmp_path):
    source = (
        "import os\n\nfrom cloud import sandbox\n\n\ndef test_key():\n    with sandbox():\n"
        '        os.environ["APP_KEY"] = "1"\n    assert os.getenv("APP_KEY")\n'
    )
    result = fix_text(tmp_path, source)
    assert "@mock.patch.dict(os.environ)\ndef test_key():" in result.source
    assert result.remaining == []


def test_change_under_an_unknown_with_block_in_a_fixture_gets_an_outer_snapshot(tmp_path):
    source = (
        "import os\n\nimport pytest\nfrom cloud import sandbox\n\n\n@pytest.fixture\ndef key():\n"
        '    with sandbox():\n        os.environ["APP_KEY"] = "1"\n    yield\n'
    )
    result = fix_text(tmp_path, source)
    assert "    with mock.patch.dict(os.environ):\n        with sandbox():\n" in result.source
    assert result.remaining == []


@pytest.mark.parametrize(
    "use",
    [
        'def test_page(mocker):\n    mocker.patch("tests.test_app.os.getpid")\n',
        'def test_page(mocker):\n    mocker.patch(f"{__name__}.os")\n',
        'def page():\n    """\n    >>> os.sep\n    """\n',
    ],
)
def test_import_stays_if_a_string_needs_it(tmp_path, use):
    polluter = 'def test_login():\n    os.environ["APP_USER"] = "me"\n'
    assert "import os" not in fix_text(tmp_path, build_module(polluter)).source
    result = fix_text(tmp_path, build_module(polluter, use))
    assert (result.fixed, "import os" in result.source) == (1, True)


def test_naming_environ_does_not_make_a_test_a_reader(tmp_path):
    source = (
        'from os import environ\n\nenviron["A"] = "0"  # noqa: ENV301\n\n\n'
        'def test_one():\n    environ["A"] = "1"\n\n\ndef test_two():\n    assert environ\n'
    )
    assert fix_text(tmp_path, source).remaining == []


def test_cleanup_that_needs_the_directory_rules_out_every_fix(tmp_path):
    source = (
        "import os\n\n\nclass TestReport:\n    def teardown_method(self):\n"
        '        os.remove("report.txt")\n\n'
        "    def test_write(self, tmp_path):\n        os.chdir(tmp_path)\n"
    )
    result = fix_text(tmp_path, source, unsafe=True)
    assert result.source == source
    assert "a teardown depends on the change" in result.remaining[0].no_fix


def test_allowed_variable_is_not_restored_by_a_snapshot(tmp_path):
    source = (
        "import os\nimport unittest\n\n\nclass Test(unittest.TestCase):\n    def test_it(self):\n"
        '        os.environ["TZ"] = "UTC"\n        os.environ["APP_KEY"] = "1"\n'
    )
    result = fix_text(tmp_path, source, settings='[tool.envlint]\nallow = ["TZ"]')
    assert 'self.addCleanup(restore_env, "APP_KEY", ' in result.source
    assert "patch" not in result.source and result.source.count("TZ") == 1


def test_each_fix_is_valid_in_isolation(tmp_path):
    tests = (f"def test_{name}(tmp_path) -> None:\n    os.chdir(tmp_path)\n" for name in "ab")
    source, path = build_module(*tests), str(tmp_path / "test_app.py")
    findings = envlint.check_source(source, path)
    assert len(findings) == 2
    for finding in findings:
        fixed = apply_edits(source, finding.fix.edits)
        assert fixed.startswith("import os\n\nimport pytest\n\n\n")
        assert finding.scope not in [other.scope for other in envlint.check_source(fixed, path)]
