"""environs' `read_env` is a writer only where the project may install a version before 15."""

import pytest

SOURCE = "from environs import Env\n\ndef test_settings():\n    Env().read_env()\n"


@pytest.mark.parametrize(
    ("file_name", "text", "is_writer"),
    [
        ("requirements.txt", "django\n", True),
        ("requirements.txt", "environs==9.5.0\n", True),
        ("requirements.txt", "environs[django]>=9,<15\n", True),
        ("requirements.txt", "environs>=9\ndjango<5\n", False),
        ("requirements.txt", "environs<15.2\n", False),
        ("pyproject.toml", '[project]\ndependencies = ["environs", "django<5"]\n', False),
        ("pyproject.toml", '[project]\ndependencies = ["environs~=14.1"]\n', True),
        ("pyproject.toml", '[tool.poetry.dependencies]\nenvirons = "^11.0"\n', True),
        ("uv.lock", '[[package]]\nname = "environs"\nversion = "14.2.0"\n', True),
        ("uv.lock", '[[package]]\nname = "environs"\nversion = "15.3.0"\n', False),
    ],
)
def test_the_declared_version_decides(project, file_name, text, is_writer):
    project.write(file_name, text)
    project.write("test_a.py", SOURCE)
    assert project.run().codes == ["ENV105"] * is_writer
