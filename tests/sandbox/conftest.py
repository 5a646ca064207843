import pytest

from tests.sandbox.project import SandboxedProject


@pytest.fixture
def project(tmp_path):
    return SandboxedProject(tmp_path.resolve())
