import gc

import pytest

from tests.cli.project import CliProject


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full collection traverses every imported module and test item.


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty project that uses pytest, as the working directory."""
    for name in ("NO_COLOR", "FORCE_COLOR", "ENVLINT_NO_SHORTCUTS", "ENVLINT_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("ENVLINT_DEBUG", "1")
    project = CliProject(tmp_path.resolve() / "project")
    project.configure("")
    monkeypatch.chdir(project.root)
    return project
