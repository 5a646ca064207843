import pytest

from tests.runtime.project import PluginProject


@pytest.fixture
def project(tmp_path):
    return PluginProject(tmp_path.resolve() / "project")
