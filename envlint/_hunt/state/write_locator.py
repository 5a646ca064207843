"""Find the project's line that changes a slot, by checking the slot after each line."""

import sys
import time
from collections.abc import Callable
from types import CodeType, FrameType

from envlint._hunt.state.heap import Slot, are_same_values
from envlint._sandbox.monitoring import acquire_tool_id

_TIMEOUT_SECONDS = 10
"""A check after each line can slow a loop a hundredfold, and the location is only a hint."""
_EVENTS = sys.monitoring.events
_EXIT_EVENTS = (_EVENTS.PY_RETURN, _EVENTS.PY_YIELD, _EVENTS.PY_UNWIND)
_get_time = time.monotonic  # bound early, because a polluter may patch the clock


class WriteLocator:
    """Records in `locations`, for each of `slots`, the project's stack at its last change."""

    def __init__(
        self, slots: list[Slot | None], get_project_path: Callable[[str], str | None]
    ) -> None:
        self._slots, self._get_project_path = slots, get_project_path
        self._values = [slot.read_current() if slot else [] for slot in slots]
        self.locations: list[list[str]] = [[] for _ in slots]
        self._previous_stack: list[str] = []
        self._deadline = _get_time() + _TIMEOUT_SECONDS
        self._tool_id = acquire_tool_id()
        sys.monitoring.register_callback(self._tool_id, _EVENTS.LINE, self._on_line)
        for event in _EXIT_EVENTS:
            sys.monitoring.register_callback(self._tool_id, event, self._on_exit)
        sys.monitoring.set_events(self._tool_id, _EVENTS.LINE | sum(_EXIT_EVENTS))

    def stop(self) -> None:
        sys.monitoring.free_tool_id(self._tool_id)

    def _on_line(self, code: CodeType, _line: int) -> object:
        if self._get_project_path(code.co_filename) is None:
            return sys.monitoring.DISABLE
        self._check_slots(sys._getframe(1))
        return None

    def _on_exit(self, code: CodeType, _offset: int, _value: object) -> None:
        # In `bus.current = Bus()`, the write follows the callee's exit on the caller's line.
        if self._get_project_path(code.co_filename) is not None:
            self._check_slots(sys._getframe(1).f_back)

    def _check_slots(self, frame: FrameType | None) -> None:
        """Attribute each new change to the previous stack, and make that of `frame` the next."""
        for index, slot in enumerate(self._slots):
            if slot and not are_same_values(self._values[index], values := slot.read_current()):
                self._values[index], self.locations[index] = values, self._previous_stack
        self._previous_stack = []
        while frame:
            if path := self._get_project_path(frame.f_code.co_filename):
                self._previous_stack.append(f"{path}:{frame.f_lineno}")
            frame = frame.f_back
        if _get_time() > self._deadline:
            sys.monitoring.set_events(self._tool_id, 0)
