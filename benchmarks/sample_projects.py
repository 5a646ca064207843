"""The projects that the benchmarks edit: temporary copies of repositories, and generated ones."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from envlint._settings.exclusions import is_excluded
from envlint._settings.load import SettingsLoader

GENERATED_FILE_COUNT, GENERATED_TEST_COUNT = 1000, 40
_PLAIN_TEST = """

def test_{0}(tmp_path):
    path = tmp_path / "file_{0}.txt"
    path.write_text(os.environ.get("KEY_{0}", ""))
    assert path.exists()
"""
_LEAKING_TEST = """

def test_benchmark_leak():
    import os

    os.environ["BENCHMARK_KEY"] = "{0}"
"""


class SampleProject(NamedTuple):
    name: str
    root: Path
    test_path: Path
    """The test module to edit."""
    original_text: str

    def build_leaking_text(self, edit_number: int) -> str:
        """Return the module with a leak on its last line. Each `edit_number` gives a new text."""
        return self.original_text + _LEAKING_TEST.format(edit_number)

    def write_leaking_text(self, edit_number: int) -> None:
        self.test_path.unlink()  # It may be a hard link to the original.
        self.test_path.write_text(self.build_leaking_text(edit_number), encoding="utf-8")


@contextmanager
def create_sample_project(repository: Path | None) -> Iterator[SampleProject]:
    """Yield a copy of `repository`, or a generated project if it is None.

    The module to edit is the test module of median size.
    """
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory).resolve() / "project"
        if repository:
            shutil.copytree(repository, root, symlinks=True, copy_function=_link_or_copy)
        else:
            _generate_project(root)
        loader = SettingsLoader(isolated=True)
        paths = [
            path
            for path in root.rglob("*.py")
            if b"def test" in path.read_bytes()
            and (path.name.startswith("test_") or b"TestCase" in path.read_bytes())
            and not is_excluded(str(path), loader.load_for_file(str(path)), str(root))
        ]
        paths.sort(key=lambda path: (path.stat().st_size, path))
        path = paths[len(paths) // 2]
        name = repository.name if repository else f"{GENERATED_FILE_COUNT:,} generated test files"
        yield SampleProject(name, root, path, path.read_text(encoding="utf-8"))


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # another file system
        shutil.copy2(source, target)


def _generate_project(root: Path) -> None:
    (root / "tests").mkdir(parents=True)
    (root / "pyproject.toml").write_text("[tool.pytest.ini_options]\n")
    text = "import os\n" + "".join(map(_PLAIN_TEST.format, range(GENERATED_TEST_COUNT)))
    for index in range(GENERATED_FILE_COUNT):
        (root / "tests" / f"test_{index}.py").write_text(text)
