"""Library callables that start processes, match strings against a pattern, or run tests.

A name in these tables stands for that object and for everything that is reached through it, so
"multiprocessing" covers `multiprocessing.get_context().Pool().map`.
"""

_PROCESS_STARTERS = frozenset(
    [
        "accelerate.debug_launcher",
        "accelerate.notebook_launcher",
        "anyio.to_process",
        "billiard",
        "concurrent.futures.ProcessPoolExecutor",
        "concurrent.futures.process",
        "joblib.Parallel",
        "joblib.delayed",
        "loky",
        "multiprocess",
        "multiprocessing",
        "os.fork",
        "pathos.multiprocessing",
        "pebble.ProcessPool",
        "pebble.concurrent.process",
        "pty.fork",
        "ray",
        "subprocess",
        "torch.distributed.launcher",
        "torch.multiprocessing",
    ]
)
_THREAD_POOLS = frozenset(["multiprocessing.dummy", "multiprocessing.pool.ThreadPool"])
_NON_CALLERS = frozenset(
    [
        "atexit",
        "cloudpickle",
        "dill",
        "functools.update_wrapper",
        "functools.wraps",
        "inspect",
        "os.register_at_fork",
        "pickle",
    ]
)
"""These take a function, and call it after the tests or never."""
_PATTERN_FUNCTIONS = frozenset(["fnmatch", "re", "regex"])
SUBPROCESS_MARKS = frozenset(["forked", "isolate", "subprocess"])
"""The marks of pytest-forked, pytest-isolate and ddtrace that run a test in a child process."""
SUBPROCESS_DECORATORS = frozenset(["forked", "run_in_subprocess", "run_test_using_subprocess"])
"""The decorators of py, ddtrace and transformers that do so, from whichever module they come."""
_OTHER_TEST_CASES = frozenset(
    [
        "seleniumbase.BaseCase",
        "seleniumbase.fixtures.base_case.BaseCase",
        *(
            f"{module}.{name}"
            for module in ("odoo.tests", "odoo.tests.common")
            for name in ("HttpCase", "SavepointCase", "SingleTransactionCase", "TransactionCase")
        ),
    ]
)
"""The subclasses of `unittest.TestCase` whose names do not end in "TestCase"."""


def _is_listed(dotted_name: str, names: frozenset[str]) -> bool:
    """Return whether `dotted_name`, or a name that it is reached through, is in `names`."""
    parts = dotted_name.replace("()", "").split(".")
    return any(".".join(parts[:end]) in names for end in range(1, len(parts) + 1))


def starts_process(dotted_name: str) -> bool:
    """Return whether `dotted_name` runs code in another process."""
    return _is_listed(dotted_name, _PROCESS_STARTERS) and not _is_listed(dotted_name, _THREAD_POOLS)


def ignores_callbacks(dotted_name: str) -> bool:
    """Return whether `dotted_name` does not call its function arguments during the tests."""
    return _is_listed(dotted_name, _NON_CALLERS)


def is_test_case_class(dotted_name: str) -> bool:
    """Return whether the library class `dotted_name` is a subclass of `unittest.TestCase`.

    The suffix is needed, because any library can define one, as Django's `SimpleTestCase` is.
    """
    return dotted_name.endswith("TestCase") or dotted_name in _OTHER_TEST_CASES


def is_pattern_match(dotted_name: str) -> bool:
    return _is_listed(dotted_name, _PATTERN_FUNCTIONS)
