"""Derive the timeouts of later pytest runs from the durations in the first run."""

from dataclasses import dataclass, field

_DURATION_FACTOR = 10
_MIN_TEST_TIMEOUT_SECONDS = 10
"""A test of a few milliseconds can stall for seconds on a loaded machine."""
_MIN_SESSION_TIMEOUT_SECONDS = 30
_SLOWEST_TEST_FACTOR = 3
_UNMEASURED_TEST_TIMEOUT_SECONDS = 600


@dataclass
class RunDurations:
    """Wall-clock seconds of one pytest run, accurate to the interval at which it was polled."""

    by_test: dict[str, float] = field(default_factory=dict)
    outside_tests: float = 0.0
    """Startup, collection and shutdown together."""
    slowest_test: float = 0.0

    def add_time(self, test: str | None, seconds: float) -> None:
        if test is None:
            self.outside_tests += seconds
        else:
            self.by_test[test] = self.by_test.get(test, 0) + seconds
            self.slowest_test = max(self.slowest_test, self.by_test[test])

    def get_timeout(self, test: str | None, *, is_complete: bool) -> float:
        """Return the seconds that a later run may spend in `test`, or between tests if None.

        In another order, any test may pay for a higher-scoped fixture or a first import. The
        slowest test bounds that cost, and replaces the duration of a test with a random ID.
        `is_complete` is whether the first run reached every test.
        """
        if test is None:
            return _MIN_SESSION_TIMEOUT_SECONDS + _DURATION_FACTOR * self.outside_tests
        if not is_complete and test not in self.by_test:
            return _UNMEASURED_TEST_TIMEOUT_SECONDS
        return (
            _MIN_TEST_TIMEOUT_SECONDS
            + _DURATION_FACTOR * self.by_test.get(test, self.slowest_test)
            + _SLOWEST_TEST_FACTOR * self.slowest_test
        )
