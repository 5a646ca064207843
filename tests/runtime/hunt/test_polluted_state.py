"""`envlint-hunt` names the polluted state, proves it, and blames nothing that it cannot prove."""

import textwrap


def explain_victim(project, source, **environ):
    project.write("test_a.py", source)
    return project.run_hunt("--runs=0", "--failing-test=test_a.py::test_victim", **environ).output


def test_variable_and_its_copy_are_both_named_and_the_printed_fixture_works(project):
    project.write(
        "options.py",
        """
        VALUES, calls = {"user": ""}, []
        def load():
            calls.append(1)
            VALUES["user"] = os.environ.get("APP_USER") or VALUES["user"]  # write
            return VALUES["user"]
        """,
    )
    output = explain_victim(
        project,
        """
        import options
        def test_polluter(): os.environ["APP_USER"] = "hunter2"; options.load()
        def test_victim(): assert options.load() == ""
        """,
    )
    assert f"VALUES was changed at {project.find_marked_line('options.py', 'write')}" in output
    assert 'with os.environ["APP_USER"] and options.VALUES restored, it passes\n\n' in output
    assert "hunter2" not in output and "calls" not in output
    fixture = output.partition("(tested in: usual order):")[2].rpartition("0 of 1 run")[0]
    project.write("conftest.py", textwrap.dedent(fixture))
    assert "2 passed" in project.run_pytest().output


def test_state_of_a_module_that_the_polluter_imports_first(project):
    project.write("registry.py", "names = set()\n")
    output = explain_victim(
        project,
        """
        def test_polluter(): import registry; registry.names.add(1)
        def test_victim(): import registry; assert not registry.names
        """,
    )
    assert "with registry.names restored, it passes" in output


def test_value_of_a_shared_fixture_is_part_of_the_initial_state(project):
    output = explain_victim(
        project,
        """
        connections = []
        @pytest.fixture(scope="module")
        def config(): connections.append(1); return {"debug": False}
        def test_polluter(config): config["debug"] = True
        def test_victim(config): assert connections and not config["debug"]
        """,
    )
    assert "with fixture config restored, it passes" in output and "fixes it" in output


def test_patch_that_an_import_never_stops(project):
    project.write("app.py", "def get_name(): return 'real'\n")
    project.write("test_b.py", "mock.patch('app.get_name').start()\ndef test_b(): pass\n")
    output = explain_victim(
        project, "import app\ndef test_victim(): assert app.get_name() == 'real'"
    )
    assert "app.get_name was changed at test_b.py:2" in output
    assert "with app.get_name restored, it passes" in output and "fixture" not in output


def test_file_is_named_and_a_trial_that_passes_because_of_it_proves_nothing(project):
    output = explain_victim(
        project,
        """
        history = []
        def test_polluter():
            history.append(1)
            with open("count", "a") as count:
                count.write("x")
                if count.tell() <= 4: open("lock", "w").close()
        def test_victim():
            if os.path.exists("lock"): os.remove("lock"); assert False
        """,
    )
    assert "on disk: test_a.py::test_polluter changed lock" in output
    assert "it passes" not in output


def test_crashed_trial_is_not_a_result(project):
    output = explain_victim(
        project,
        """
        seen = []
        def test_polluter(): seen.append(1)
        def test_victim(request):
            if not seen and len(request.session.items) > 1: os._exit(0)
            assert not seen
        """,
    )
    assert "the polluted state is unknown" in output and "it passes" not in output


def test_variable_of_the_shell_is_the_polluter(project):
    output = explain_victim(
        project,
        """
        CORES = os.environ.get("APP_CORES")
        def test_victim(): assert os.environ["APP_NEEDED"] and CORES is None
        """,
        APP_CORES="secret-8",
        APP_NEEDED="1",
    )
    assert "with APP_CORES from your shell removed, it passes" in output
    assert "secret-8" not in output


def test_fix_explains_a_test_that_fails_because_of_a_cached_value(project):
    project.write("app.py", "@functools.cache\ndef get_mode(): return os.getenv('APP_MODE')\n")
    project.write(
        "test_a.py",
        """
        import app
        def test_broken(): assert False
        def test_polluter(monkeypatch): monkeypatch.setenv("APP_MODE", "x"); app.get_mode()
        def test_victim(): assert app.get_mode() is None
        """,
    )
    result = project.run_hunt("--fix")
    assert result.status == 1 and "with app.get_mode restored, it passes" in result.output
    assert "app.get_mode.cache_clear()" in result.output
    assert "Still failing: test_a.py::test_broken;" in result.output
