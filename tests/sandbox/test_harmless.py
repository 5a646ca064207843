"""The sandbox refuses nothing that a harmless suite does, also after a real leak."""

import importlib.util
import os
import socket

import pytest

from envlint._sandbox.read_only_commands import is_read_only_command

SUITE = """
import asyncio, http.server, threading, urllib.request, uuid
ROOT = Path(__file__).parent
SERVER = "import socket; s = socket.create_server(('127.0.0.1', 0)); print(s.getsockname()[1], flush=True); s.accept()"

@pytest.fixture(scope="session")
def token():
    with mock.patch.dict(os.environ, APP_URL=f"http://localhost/{uuid.uuid4()}"):
        yield

def test_leak(token): os.environ["APP_MODE"] = "fast"
def test_taint(token): os.getenv("APP_MODE")
def test_child(token): assert os.system("cd .") == 0
def test_same_value(token):
    os.environ["APP_MODE"] = "fast"
    assert os.environ["APP_MODE"] and os.system("cd .") == 0
def test_temporary(token, tmp_path):
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile():
        shutil.copytree(ROOT / "data", Path(directory, "copy"), copy_function=shutil.copy)
        sqlite3.connect(tmp_path / "test.db").close()
    open(os.devnull, "w").close()
def test_project_files(token):
    path = ROOT / f"{uuid.uuid4()}.db"
    sqlite3.connect(path).close()
    path.unlink()
    (ROOT / "data").mkdir(exist_ok=True)
    (ROOT / "data" / "output").write_text("rewritten in each run")
def test_output_of_a_child(token):
    name = f"{uuid.uuid4()}.txt"
    assert os.system(f"echo x > {name}") == 0
    os.remove(name)
def test_generated_script(token, tmp_path):
    script = tmp_path / f"{uuid.uuid4()}.bat"
    script.write_text("exit 0" if os.name == "nt" else "#!/bin/sh")
    script.chmod(0o755)
    subprocess.run([script], check=True)
def test_closed_port(token):
    if sys.platform == "linux":
        with socket.socket() as client:
            assert client.connect_ex(("127.0.0.1", int(os.environ["APP_CLOSED_PORT"])))
def test_server(token):
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        socket.create_connection(server.server_address).close()
    asyncio.run(asyncio.sleep(0))
def test_server_in_a_child(token):
    os.getenv("APP_MODE")
    with subprocess.Popen([sys.executable, "-c", SERVER], stdout=subprocess.PIPE) as child:
        try:
            socket.create_connection(("127.0.0.1", int(child.stdout.readline()))).close()
        finally:
            child.kill()
def test_pool(token):
    with multiprocessing.Pool(1) as pool:
        assert pool.apply(abs, [-1]) == 1
def test_unclosed_file(token, tmp_path):
    def write():
        file = open(tmp_path / "file", "w")
        file.write("x")
    write()
    assert (tmp_path / "file").read_text() == "x"
def test_mocks(token, tmp_path):
    with mock.patch("os.path.exists") as exists, mock.patch("os.getcwd") as getcwd:
        (tmp_path / "file").write_text("x")
    assert not exists.called and not getcwd.called
"""  # noqa: E501


@pytest.mark.parametrize(
    ("module", "options"),
    [
        ("pytest", ["-Werror::pytest.PytestWarning", "-Wignore::ResourceWarning"]),
        ("pytest_cov", ["-p", "pytest_cov", "--cov=.", "--junitxml=junit.xml"]),
        ("xdist", ["-p", "xdist", "-n2"]),
    ],
    ids=["plain", "coverage", "xdist"],
)
def test_nothing_is_refused(project, request, module, options):
    if not importlib.util.find_spec(module):
        pytest.skip(f"needs {module}")
    project.uses_fork &= module != "pytest"
    project.write_module("test_a.py", SUITE)
    project.write("data/output", "")
    reservation = socket.socket()  # It never listens, and keeps other tests off its port.
    request.addfinalizer(reservation.close)
    reservation.bind(("127.0.0.1", 0))
    project.environ["APP_CLOSED_PORT"] = str(reservation.getsockname()[1])
    reference = project.run_reference(*options)
    assert reference.status == 0, reference

    for option in ["--envlint-restore", "--envlint-order=reverse"][
        : 2 if module == "pytest" else 1
    ]:
        result = project.run_sandboxed(*options, option)
        assert result.sandbox.refusals == [] and result.status == 0, result


@pytest.mark.skipif(os.name != "posix", reason="needs sh")
def test_children_that_a_lost_leak_cannot_redirect_may_start(project):
    project.write_module(
        "test_a.py",
        """
def add_stubs(): os.environ["PATH"] = f"{Path(__file__).parent}/stubs:" + os.environ["PATH"]
def test_leak(): add_stubs(); os.environ["TZ"] = "Europe/Paris"; os.chdir(tempfile.mkdtemp())
def test_read_only(): subprocess.run(["ls", "-l"], check=True); assert not os.system("echo $TZ")
def test_exec(): subprocess.run([sys.executable, "-c", "import os; os.execlp('ls', 'ls')"], check=True)
def test_own_stubs(tmp_path): add_stubs(); subprocess.run("cd .", shell=True, cwd=tmp_path)
""",  # noqa: E501
    )
    project.run_reference()

    result = project.run_sandboxed("--envlint-order=reverse")

    assert result.sandbox.refusals == [] and result.status == 0, result


def test_read_only_commands():
    read_only = [["/bin/ls"], ["git", "status"], ["make", "--version"], ["sh", "-c", "echo $A"]]
    others = [["./test"], ["git", "clean"], ["git", "diff", "--output=a"], ["env", "rm", "a"]]
    others += [["sh", "-c", line] for line in ("echo > a", "echo $(rm a)", "A=1 --version", "")]
    commands = [*read_only, *others]
    assert [each for each in commands if is_read_only_command(each[0], each[1:])] == read_only


def test_a_temporary_home_for_the_session_replaces_a_leaked_one(project):
    project.write_module(
        "test_a.py",
        "def test_leak(): os.environ[HOME] = tempfile.mkdtemp()",
        "def test_reset(): shutil.rmtree(Path.home() / '.app', True); assert not os.system('cd .')",
    )
    project.run_reference()
    project.write_module("conftest.py", "os.environ[HOME] = tempfile.mkdtemp()")

    result = project.run_sandboxed("--envlint-restore")

    assert result.status == 0 and not result.refusals and not result.sandbox.differing_reads, result


def test_watched_functions_are_reported_with_their_tests(project):
    project.write("app.py", "class Store:\n    def reset(self): pass\ndef unused(): pass")
    project.write_module(
        "test_a.py",
        "import app",
        "def test_first(): app.Store().reset()",
        "def test_other(): pass",
        "def test_child(): subprocess.run([sys.executable, '-c', 'import app; app.Store().reset()'])",  # noqa: E501
    )
    project.run_reference()
    reset, unused = ((str(project.root / "app.py"), name) for name in ("Store.reset", "unused"))

    result = project.run_sandboxed(watched_functions=[reset, unused])

    executions = result.sandbox.executions
    assert executions.list_tests(reset) == {"test_a.py::test_first", "test_a.py::test_child"}
    assert not executions.list_tests(unused)


def test_files_that_one_test_changes_and_another_uses_are_reported(project):
    project.write_module(
        "test_a.py",
        """
def test_write(tmp_path): Path("data/file").write_text("x"); (tmp_path / "file").touch()
def test_read(): Path("data/file").read_text()
def test_list(): os.listdir("data")
def test_unrelated(tmp_path): Path("data/other").read_text(); (tmp_path / "file").touch()
""",
    )
    project.write("data/other", "")

    shared_files = project.run_reference().sandbox.shared_files

    writers = {os.path.normcase(project.root / "data" / "file"): "test_a.py::test_write"}
    assert shared_files == {"test_a.py::test_read": writers, "test_a.py::test_list": writers}
