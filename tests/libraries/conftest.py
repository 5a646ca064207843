"""These tests need the `libraries` extra, and open no connection.

They are skipped without that extra, unless ENVLINT_TEST_LIBRARIES is set.
"""

import importlib.util
import os

import pytest


@pytest.fixture(autouse=True)
def require_libraries():
    if not os.environ.get("ENVLINT_TEST_LIBRARIES") and not importlib.util.find_spec("testpath"):
        pytest.skip("needs the libraries extra")
