"""The plugin beside pytest-rerunfailures, pytest-django and pytest-cov, and secrets in options."""

VICTIM = """
def test_leak(): os.environ["APP_A"] = "1"
def test_victim(): assert not os.getenv("APP_A")
"""


def test_a_rerun_does_not_get_a_leak_past_fail_mode_and_is_listed_once(project):
    project.write(
        "test_a.py",
        """
        attempts = []
        @functools.cache
        def configure(): os.environ["APP_ONCE"] = "1"
        def test_once(): configure()
        def test_always(): os.environ["APP_ALWAYS"] = "1"
        def test_flaky():
            attempts.append(1)
            assert len(attempts) > 1
        """,
    )

    result = project.run_with_report("-p", "rerunfailures", "--reruns=2", "--envlint-fail")

    assert result.status == 1 and result.report["complete"], result
    outcomes = [test["outcome"] for test in result.report["workers"]["main"]]
    assert outcomes == ["error", "error", "passed"]
    assert [leak[:2] for leak in result.leaks] == [
        ("test_once", "APP_ONCE"),
        ("test_always", "APP_ALWAYS"),
    ]


def test_a_workers_replay_has_the_settings_module_and_no_coverage_threshold(project):
    project.configure("-p xdist -p django -p pytest_cov --cov=. --cov-fail-under=100")
    project.write("my_settings.py", "def unused():\n    pass")
    project.write("test_a.py", VICTIM)

    [command] = project.run_pytest("-n1", "--ds=my_settings", "--envlint").replay_commands
    project.write("test_a.py", VICTIM.replace('os.environ["APP_A"] = "1"', "pass"))

    assert "--ds=my_settings" in command
    result = project.run_shell_command(command)
    assert result.status == 0 and "2 passed" in result.output, result


def test_the_value_of_an_option_named_like_a_secret_is_neither_printed_nor_stored(project):
    project.write(
        "conftest.py",
        """
        def pytest_addoption(parser):
            for name in ("db-password", "api-key", "token", "secret", "bypass", "monkey"):
                parser.addoption(f"--{name}")
            parser.addoption("--no-auth", action="store_true")
            parser.addini("auth_token", "")
        """,
    )
    project.write("test_a.py", VICTIM)
    replayed_options = {
        "--db-password hunter2": '--db-password "${DB_PASSWORD:?}"',
        "--api-key=hunter2": '--api-key="${API_KEY:?}"',
        "-o auth_token=hunter2": '-o auth_token="${AUTH_TOKEN:?}"',
        "--token=hunter3": '--token="$HOLDER"',
        "--secret=hunter2": '--secret="${SECRET_VALUE:?}"',
        "--no-auth --bypass=1 --monkey x": "--no-auth --bypass=1 --monkey x",
    }
    environ = {"HOLDER": "hunter3", "SECRET": "other"}

    result = project.run_with_report(*" ".join(replayed_options).split(), **environ)

    assert "hunter" not in result.output + str(result.report)
    [command] = result.replay_commands
    assert " ".join(replayed_options.values()) in command
    environ |= dict.fromkeys(["DB_PASSWORD", "API_KEY", "AUTH_TOKEN", "SECRET_VALUE"], "x")
    assert "1 failed, 1 passed" in project.run_shell_command(command, **environ).output
