"""The stack is smaller on Windows, and must still hold the deepest code that Python follows."""

import sys

import pytest

from tests.cli.project import ENVLINT
from tests.test_any_file import LONG, WRITE, wrap_in_test

CHAINS = {"ors": "a or ", "choices": "1 if a else "}
DEEP = {name: f"{WRITE}x = {link * 1_400}a" for name, link in CHAINS.items()}
DEEP |= {name: LONG[name][0] for name in ("helpers", "elifs", "strings", "brackets", "lambdas")}


@pytest.mark.skipif(sys.platform != "win32", reason="tests/test_any_file.py covers Linux")
def test_deep_code_is_analyzed_without_a_crash(project):
    for name, body in DEEP.items():
        project.write(f"test_{name}.py", wrap_in_test(body))
    result = project.spawn(*ENVLINT, "--jobs=1")
    assert result.codes == ["ENV101"] * len(DEEP), result
