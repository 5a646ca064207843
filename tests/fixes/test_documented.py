"""Each diff in docs/fixes.md is what the fixer does."""

import re

import pytest

from tests.cli.project import REPOSITORY
from tests.fixes.helpers import fix_text

PAGE = (REPOSITORY / "docs" / "fixes.md").read_text(encoding="utf-8")


def extract_diff_side(diff, excluded_prefix):
    return "".join(line[1:] + "\n" for line in diff.splitlines() if line[:1] != excluded_prefix)


@pytest.mark.parametrize(
    "diff", re.findall(r"^```diff\n(.*?)^```", PAGE, re.M | re.S), ids=lambda x: str(len(x))
)
def test_diff_is_real(diff, tmp_path):
    assert fix_text(
        tmp_path, extract_diff_side(diff, "+"), unsafe=True
    ).source == extract_diff_side(diff, "-")
