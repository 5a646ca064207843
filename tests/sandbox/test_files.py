"""A run without a protective leak changes none of the user's files."""

import importlib.util
import os
import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.sandbox.project import HOME_VARIABLE

IS_POSIX = os.name == "posix"
LEAK_HOME = """
def test_leak():
    os.environ[HOME] = tempfile.mkdtemp()
    Path("~/.app").expanduser().mkdir()
"""
# Each statement gets `path`, a file of its own in a directory of its own under the home directory.
OPERATIONS = {
    "rmtree": "shutil.rmtree(path.parent, ignore_errors=True)",
    "unlink": "path.unlink()",
    "overwrite": "path.write_text('x')",
    "append": "path.open('a').close()",
    "update": "with path.open('r+') as file: file.write('x')",
    "truncate": "os.truncate(path, 0)",
    "os_open": "os.close(os.open(path, os.O_WRONLY | os.O_TRUNC))",
    "move_away": "shutil.move(path.parent, tempfile.mkdtemp(), shutil.copy)",
    "replace": "os.replace(new_file(), path)",
    "copy": "shutil.copy(new_file(), path)",
    "chmod": "path.chmod(0o400)",
    "create": "path.with_name('new').touch()",
    "mocked": "with mock.patch('os.path.realpath'), mock.patch('os.lstat'): path.unlink()",
    "hard_link": "os.link(path, link := new_file() + '2'); Path(link).write_text('x')",
    "thread": "with ThreadPoolExecutor() as pool: pool.submit(path.unlink).result()",
    "spawn": "run_process('spawn', os.remove, path)",
    "python": "subprocess.run([sys.executable, '-I', '-c', REMOVE, path])",
    "python_without_site": "subprocess.run([sys.executable, '-S', '-c', REMOVE, path])",
    "python_without_variables": "subprocess.run([sys.executable, '-c', REMOVE, path], env=BARE)",
    "sqlite": "sqlite3.connect(path).close()",
    "sqlite_uri": "sqlite3.connect(path.as_uri(), uri=True).close()",
    "attach": "with contextlib.closing(sqlite3.connect('')) as db: db.execute(f'ATTACH \"{path}\" AS a')",  # noqa: E501
    "attach_parameter": "with contextlib.closing(sqlite3.connect('')) as db: db.execute('ATTACH ? AS a', [str(path)])",  # noqa: E501
}
POSIX_OPERATIONS = {
    "symbolic_link": "os.symlink(path, link := new_file() + '2'); Path(link).write_text('x')",
    "unlink_dir_fd": "os.unlink(path.name, dir_fd=os.open(path.parent, os.O_RDONLY))",
    "open_dir_fd": "os.open(path.name, os.O_TRUNC, dir_fd=os.open(path.parent, os.O_RDONLY))",
    "fork": "run_process('fork', os.remove, path)",
    "default_start_method": "run_process(None, os.remove, path)",
    "rm": "subprocess.run(['rm', '-f', path])",
    "shell": "os.system('rm -rf ~/.app/shell')",
    "posix_spawn": "os.waitpid(os.posix_spawnp('rm', ['rm', '-f', path], os.environ), 0)",
    "python_then_rm": "subprocess.run([sys.executable, '-c', 'import os; os.system(\"rm -rf ~/.app/python_then_rm\")'])",  # noqa: E501
}
HELPERS = """
from concurrent.futures import ThreadPoolExecutor
REMOVE = "import os, sys; os.remove(sys.argv[1])"
BARE = {"SYSTEMROOT": os.environ.get("SYSTEMROOT", "")}

def new_file():
    descriptor, path = tempfile.mkstemp()
    os.close(descriptor)
    return path

def run_process(method, function, *arguments):
    process = multiprocessing.get_context(method).Process(target=function, args=arguments)
    process.start()
    process.join()

def get_path(name):
    path = Path("~/.app", name, "data").expanduser()
    if not path.exists():
        path.parent.mkdir()
        path.touch()
    return path
"""


@pytest.mark.parametrize("option", ["--envlint-order=reverse", "--envlint-restore"])
def test_each_change_under_the_real_home_is_refused_although_the_error_is_swallowed(
    project, option
):
    operations = OPERATIONS | (POSIX_OPERATIONS if IS_POSIX else {})
    tests = [
        f"def test_{name}():\n    path = get_path('{name}')\n"
        f"    with contextlib.suppress(OSError, sqlite3.Error):\n        {statement}"
        for name, statement in operations.items()
    ]
    project.write_module("test_a.py", HELPERS, LEAK_HOME, *tests)
    for name in operations:
        project.add_user_file(project.home / ".app" / name / "data")
    reference = project.run_reference()
    assert reference.status == 0 and not reference.refusals, reference

    result = project.run_sandboxed(option)

    assert project.list_damaged_files() == []
    assert set(result.refusals) == {f"test_{name}" for name in operations}, result
    refusal = result.refusals["test_rmtree"]
    assert refusal.target == os.path.normcase(project.home / ".app" / "rmtree")
    assert refusal.site.startswith("test_a.py:")
    assert refusal.leaked_by == {HOME_VARIABLE: "test_a.py::test_leak"}
    assert project.sandbox.get_value_kinds(HOME_VARIABLE) == {"temporary"}


def test_imports_fixture_teardowns_and_exit_handlers_are_covered(project):
    project.write_module("test_a.py", "os.environ[HOME] = tempfile.mkdtemp()")
    project.write_module(
        "test_b.py",
        """
import atexit
def reset(name):
    with contextlib.suppress(OSError): shutil.rmtree(Path.home() / name)
reset("import")
atexit.register(reset, "exit")

@pytest.fixture(scope="session")
def database():
    yield
    reset("teardown")

def test_b(database): pass
""",
    )
    for name in ("import", "teardown", "exit"):
        project.add_user_file(project.home / name / "data")
    project.run_reference()

    result = project.run_sandboxed("test_b.py")

    assert project.list_damaged_files() == []
    assert list(result.refusals) == ["test_b.py", "test_b", ""]


def test_a_lost_working_directory_protects_the_project(project):
    project.write_module(
        "test_a.py",
        """
def test_leak(): os.chdir(tempfile.mkdtemp())
def test_delete(): shutil.rmtree("data", ignore_errors=True)
def test_delete_missing(): shutil.rmtree("missing", ignore_errors=True)
def test_create(): Path("output.txt").touch()
def test_shell(): os.system("echo x > data/file")
def test_explicit_directory(): subprocess.run("echo x > data/file", shell=True, cwd=os.getcwd())
def test_own_directory(tmp_path):
    with contextlib.chdir(tmp_path):
        Path("output.txt").touch()
        assert os.system("echo x > file") == 0
""",
    )
    project.add_user_file(project.root / "data" / "file")
    project.run_reference()

    result = project.run_sandboxed("--envlint-restore")

    assert project.list_damaged_files() == [] and not (project.root / "output.txt").exists()
    names = ["delete", "delete_missing", "create", "shell", "explicit_directory"]
    assert list(result.refusals) == [f"test_{name}" for name in names]
    assert {refusal.keys for refusal in result.refusals.values()} == {("=directory",)}


def test_a_right_covers_only_its_own_operation_and_a_module_global_is_no_exception(project):
    project.write_module(
        "test_a.py",
        f"""
target = {str(project.real_directory)!r}
def test_leak():
    global target
    target = tempfile.mkdtemp()
    os.environ["APP_APPEND"] = "1"
def test_mode(): open(Path.home() / "log", "a" if os.getenv("APP_APPEND") else "w").close()
def test_child(): subprocess.run([sys.executable, "-S", "-c", "import shutil, sys; shutil.rmtree(sys.argv[1])", target])
def test_global(): shutil.rmtree(target, ignore_errors=True)
""",  # noqa: E501
    )
    project.add_user_file(project.home / "log")
    project.add_user_file(project.real_directory / "data")
    project.run_reference()

    result = project.run_sandboxed("--envlint-order=reverse")

    assert project.list_damaged_files() == []
    assert set(result.refusals) == {"test_mode", "test_child", "test_global"}


@pytest.mark.parametrize(
    "body",
    [
        "is_dry = os.getenv('APP_DRY'); db = sqlite3.connect('real.db')",
        "db = sqlite3.connect('real.db'); is_dry = os.getenv('APP_DRY')",
    ],
    ids=["read before connect", "read after connect"],
)
def test_a_database_of_the_reference_run_is_refused_once_a_difference_is_read(project, body):
    project.write_module(
        "test_a.py",
        f"""
def test_leak(): os.environ["APP_DRY"] = "1"
def test_count(): sqlite3.connect("real.db").close()
def test_reset():
    {body}
    with contextlib.closing(db):
        if not is_dry: db.execute("DROP TABLE users")
""",
    )
    with closing(sqlite3.connect(project.root / "real.db")) as database:
        database.execute("CREATE TABLE users (name)")
    project.protect_file(project.root / "real.db")
    project.run_reference()

    result = project.run_sandboxed("--envlint-restore")

    assert project.list_damaged_files() == []
    assert list(result.refusals) == ["test_reset"]
    assert result.sandbox.differing_reads == {"APP_DRY": {"test_a.py::test_reset"}}


GIT_CONFIG = "subprocess.run(['git', 'config', '--global', 'user.name', 'Test'])"
STUB_GIT = (
    "stub = Path(tempfile.mkdtemp(), 'git'); stub.write_text('#!/bin/sh'); stub.chmod(0o755); "
    "os.environ['PATH'] = f'{stub.parent}:' + os.environ['PATH']"
)
DRY_RUN = "os.environ['APP_DRY'] = '1'"


@pytest.mark.skipif(not IS_POSIX or not shutil.which("git"), reason="needs sh and git")
@pytest.mark.parametrize(
    ("leak", "reset"),
    [
        ("os.environ['HOME'] = tempfile.mkdtemp()", GIT_CONFIG),
        ("os.putenv('HOME', tempfile.mkdtemp())", GIT_CONFIG),
        ("os.environ['GIT_CONFIG_GLOBAL'] = tempfile.mktemp()", GIT_CONFIG),
        (STUB_GIT, GIT_CONFIG),
        (STUB_GIT, f"os.environ['PATH'] += ':/opt/bin'; {GIT_CONFIG}"),
        (DRY_RUN, f"os.getenv('APP_DRY') or {GIT_CONFIG}"),
        (DRY_RUN, f"'APP_DRY' in dict(os.environ) or {GIT_CONFIG}"),
        (DRY_RUN, "os.system('[ -n \"$APP_DRY\" ] || rm ~/.gitconfig')"),
        (DRY_RUN, "subprocess.run(['sh', 'reset.sh'])"),
    ],
    ids=["HOME", "putenv", "path", "stub", "extended", "flag", "scan", "command line", "script"],
)
def test_a_child_that_is_not_python_is_refused_if_a_difference_may_reach_it(project, leak, reset):
    project.write_module("test_a.py", f"def test_leak(): {leak}", f"def test_reset(): {reset}")
    project.write("reset.sh", '[ -n "$APP_DRY" ] || rm ~/.gitconfig')
    (project.home / ".gitconfig").write_text("[user]\nname = Real\n")
    project.protect_file(project.home / ".gitconfig")
    project.run_reference()

    result = project.run_sandboxed("--envlint-order=reverse")

    assert project.list_damaged_files() == []
    assert list(result.refusals) == ["test_reset"]


@pytest.mark.skipif(not importlib.util.find_spec("readline"), reason="needs readline")
def test_the_history_file_that_readline_writes_in_c_is_covered(project):
    reset = "def test_save(): readline.write_history_file(Path.home() / '.app' / 'history')"
    project.write_module("test_a.py", "import readline", LEAK_HOME, reset)
    project.add_user_file(project.home / ".app" / "history")
    project.run_reference()

    result = project.run_sandboxed("--envlint-restore")

    assert project.list_damaged_files() == []
    assert list(result.refusals) == ["test_save"]
