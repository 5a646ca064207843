"""Values of variables that remain in a cache or global after the variable is restored."""

CONFIG = """
@functools.lru_cache
def cached():
    return os.getenv("APP_CACHED") == "1"  # cached
class Settings:
    def __init__(self):
        self.all = {k: v for k, v in os.environ.items() if k.startswith("APP_")}  # scan
get_settings = functools.cache(Settings)
@functools.cache
def parsed():
    found = dict(os.environ)  # parsed
    return {"parsed": found.get("APP_PARSED") == "1"}
class Client:
    _shared = None
    @staticmethod
    @functools.cache
    def region():
        return os.environ["APP_METHOD"].upper()  # method
    @classmethod
    def shared(cls):
        if cls._shared is None:
            cls._shared = float(os.environ["APP_CLASS"])  # class
    @functools.cached_property
    def url(self):
        return "https://" + os.environ["APP_PROPERTY"]  # property
client = Client()
_debug = None
calls = 0
def debug():
    global _debug, calls
    calls += 1
    if _debug is None:
        raw = os.environ.get("APP_MEMO", "")  # memo
        _debug = raw == "1"
    return _debug
_seen = {}
def lookup(name):
    return os.environ[name]  # dict
def memo(name):
    if name not in _seen:
        _seen[name] = int(lookup(name))
def counted():
    global calls
    calls += 1
    return os.environ["APP_A"]
@functools.cache
def strict():
    return int(os.environ["APP_A"])
"""


def collect_cached_values(result):
    assert result.status == 0, result
    return {
        record["variable"]: f"{record['path']}:{record['line']}"
        for record in result.report["remembered"]
    }


def test_caches_and_globals_are_named_with_the_reading_line(project):
    project.write("config.py", CONFIG)
    project.write("constants.py", "LEVEL = int(os.getenv('APP_IMPORT', '0'))  # import\n")
    project.write(
        "test_a.py",
        """
        import config
        USES = {
            "CACHED": lambda: config.cached(),
            "SCAN": lambda: config.get_settings(),
            "PARSED": lambda: config.parsed(),
            "METHOD": lambda: config.Client.region(),
            "CLASS": lambda: config.Client.shared(),
            "PROPERTY": lambda: config.client.url,
            "MEMO": lambda: config.debug(),
            "DICT": lambda: config.memo("APP_DICT"),
            "IMPORT": lambda: __import__("constants"),
        }
        @pytest.mark.parametrize("name", USES)
        def test_it(name, monkeypatch):
            monkeypatch.setenv("APP_" + name, "8080" if name == "PROPERTY" else "1")
            USES[name]()
        """,
    )
    result = project.run_with_report("--envlint-fail", "-Werror")
    marks = ["cached", "scan", "parsed", "method", "class", "property", "memo", "dict"]
    assert collect_cached_values(result) == {
        **{f"APP_{mark.upper()}": project.find_marked_line("config.py", mark) for mark in marks},
        "APP_IMPORT": project.find_marked_line("constants.py", "import"),
    }
    assert "still in the functools cache of config.cached" in result.output


def test_value_that_is_no_longer_cached_is_not_reported(project):
    project.write("config.py", CONFIG)
    project.write("constants.py", "LEVEL = os.getenv('APP_A', '0')\n")
    project.write("checks.py", "if os.getenv('APP_A') == 'never':\n    raise SystemExit\nN = 1\n")
    project.write(
        "test_a.py",
        """
        import importlib, sys, config
        @pytest.fixture(autouse=True)
        def variables(monkeypatch):
            for name in "A", "CACHED", "MEMO":
                monkeypatch.setenv("APP_" + name, "1")
        def test_plain_read(): assert config.counted() == "1"
        def test_cleared():
            config.cached()
            config.cached.cache_clear()
        def test_refilled(monkeypatch):
            config.cached()
            monkeypatch.undo()
            config.cached.cache_clear()
            config.cached()
        def test_hit(): config.cached()
        def test_raised(monkeypatch):
            monkeypatch.setenv("APP_A", "x")
            pytest.raises(ValueError, config.strict)
        def test_memo_reset():
            config.debug()
            config._debug = None
        def test_memo_patched(monkeypatch):
            config._debug = False
            monkeypatch.setattr(config, "_debug", None)
            assert config.debug()
        def test_unloaded():
            import constants
            del sys.modules["constants"]
        def test_reloaded(monkeypatch):
            import constants
            monkeypatch.undo()
            importlib.reload(constants)
        def test_only_checked():
            import checks
        def test_local_object(monkeypatch):
            monkeypatch.setenv("APP_PROPERTY", "example")
            config.Client().url, config.Settings()
        def test_from_the_shell(): config.memo("APP_SHELL")
        """,
    )
    assert collect_cached_values(project.run_with_report(APP_SHELL="1")) == {}


def test_a_memo_in_an_instance_or_a_closure_is_named(project):
    project.write(
        "config.py",
        """
        class Flags:
            _debug = None
            @property
            def debug(self):
                if self._debug is None:
                    self._debug = os.getenv("APP_SELF") == "1"  # self
                return self._debug
            def count(self):
                self.calls = 1
                return os.getenv("APP_COUNTED") == "1"
        flags = Flags()
        def once(function):
            memo = []
            def wrapper():
                if not memo:
                    memo.append(function())
                return memo[0]
            return wrapper
        @once
        def verbose(): return os.getenv("APP_CLOSURE") == "1"  # closure
        """,
    )
    project.write(
        "test_a.py",
        """
        from config import Flags, flags, verbose
        @pytest.fixture(autouse=True)
        def variables(monkeypatch):
            for name in "SELF", "CLOSURE", "COUNTED":
                monkeypatch.setenv("APP_" + name, "1")
        def test_local_instance(): assert Flags().debug and flags
        def test_not_stored(): assert flags.count()
        def test_instance(): assert flags.debug
        def test_closure(): assert verbose()
        """,
    )
    result = project.run_with_report()
    assert collect_cached_values(result) == {
        "APP_SELF": project.find_marked_line("config.py", "self"),
        "APP_CLOSURE": project.find_marked_line("config.py", "closure"),
    }
    assert len(result.report["remembered"]) == 2


def test_a_fork_server_that_starts_under_a_tests_own_variable_is_reported(project):
    project.write(
        "test_a.py",
        """
        import multiprocessing
        def get_in_child(name):
            with multiprocessing.get_context("forkserver").Pool(1) as pool:  # start
                return pool.apply(os.getenv, [name])
        @pytest.fixture(autouse=True)
        def shared(monkeypatch): monkeypatch.setenv("APP_SHARED", "1")
        def test_first(monkeypatch):
            monkeypatch.setenv("APP_MODE", "fast")
            assert get_in_child("APP_MODE") == "fast"
        def test_later(): assert get_in_child("APP_MODE") == "fast"
        """,
    )

    result = project.run_with_report()

    assert result.status == 0, result
    assert "its value of APP_MODE is still in multiprocessing's fork server" in result.output
    assert f"started at {project.find_marked_line('test_a.py', 'start')}" in result.output
    assert [record["variable"] for record in result.report["remembered"]] == ["APP_MODE"]
