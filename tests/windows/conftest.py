import os
import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def second_drive():
    """An empty directory, on a different drive from the project under scripts/test-windows."""
    with tempfile.TemporaryDirectory(dir=os.environ.get("SECOND_DRIVE")) as directory:
        yield Path(directory).resolve()
