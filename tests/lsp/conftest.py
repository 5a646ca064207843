import os

import pytest


@pytest.fixture
def customize_server(tmp_path, monkeypatch):
    """A function that takes code for the server and its worker process to run when they start."""
    directory = tmp_path / "customization"
    directory.mkdir()
    monkeypatch.setenv("PYTHONPATH", str(directory), prepend=os.pathsep)
    return (directory / "sitecustomize.py").write_text
