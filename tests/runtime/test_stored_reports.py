"""Reports of earlier releases load whole. No command prints every field of a loaded report."""

import json
from pathlib import Path

import pytest

from envlint._pytest_plugin.report.reading import ReportError, read_report
from envlint._pytest_plugin.report.serializing import to_json

VERSION_1 = Path(__file__).with_name("report_version_1.json")
VERSION_2 = Path(__file__).with_name("report_version_2.json")
"""Written by 5621880. Each optional field has a non-default value in at least one record."""


def select_stored_keys(stored, loaded):
    """Return `loaded` with only the keys of `stored`, at every depth."""
    if isinstance(stored, dict):
        return {key: select_stored_keys(value, loaded[key]) for key, value in stored.items()}
    if isinstance(stored, list):
        return [select_stored_keys(*pair) for pair in zip(stored, loaded, strict=True)]
    return loaded


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_report_loads_without_data_loss(tmp_path, encoding):
    text = VERSION_1.read_text()
    (tmp_path / "report.json").write_text(text, encoding=encoding)
    report = read_report(tmp_path / "report.json")
    assert select_stored_keys(json.loads(text), json.loads(to_json(report))) == json.loads(text)
    assert (len(report.leaks), report.mode) == (2, None)


def test_a_report_of_version_2_opens_whole():
    loaded = json.loads(to_json(read_report(VERSION_2)))
    stored = json.loads(VERSION_2.read_text())
    assert select_stored_keys(stored, loaded) == stored


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"workers"', "", "damaged (not JSON"),
        ('"version": 1', '"version": "1"', "is not a report"),
        ('"version": 1', '"version": 3', "upgrade envlint"),
        ('"version": 1', '"version": 2', "mode is missing"),
        ('"leaks"', '"leeks"', "leaks is missing"),
        ('"line": 7', '"line": "7"', "leaks[1].line: expected an integer"),
        ('"failed"', "[]", "workers.main[2].outcome: expected one of passed, failed"),
    ],
)
def test_corrupt_report_is_rejected_with_the_cause(tmp_path, old, new, message):
    (tmp_path / "leaks.json").write_text(VERSION_1.read_text().replace(old, new))
    with pytest.raises(ReportError) as error:
        read_report(tmp_path / "leaks.json")
    assert "leaks.json" in str(error.value) and message in str(error.value)
