"""Use `sys.monitoring` to observe single functions, at no cost to the others."""

import sys
lazy from collections.abc import Callable
lazy from types import CodeType, FrameType

from envlint._sandbox.system import resolve_path

# Profilers, coverage tools and debuggers expect the last three.
_TOOL_IDS = (4, 5, 3, 2, 1, 0)


def acquire_tool_id() -> int:
    """Claim and return an unused `sys.monitoring` tool ID."""
    tool_id = next((each for each in _TOOL_IDS if sys.monitoring.get_tool(each) is None), None)
    if tool_id is None:
        raise RuntimeError("envlint: sys.monitoring has no free tool ID")
    sys.monitoring.use_tool_id(tool_id, "envlint")
    return tool_id


class CodeMonitor:
    """Owns one `sys.monitoring` tool ID."""

    def __init__(self) -> None:
        self._tool_id = acquire_tool_id()
        self._pending_callbacks: dict[FrameType, Callable[[], None]] = {}
        event = sys.monitoring.events.INSTRUCTION
        sys.monitoring.register_callback(self._tool_id, event, self._handle_instruction)

    def watch_functions(
        self, functions: set[tuple[str, str]], on_start: Callable[[str, str], None]
    ) -> None:
        """Call `on_start` whenever one of `functions`, (resolved path, qualified name), starts.

        A generator also counts when it resumes, since a fixture's teardown may run in a later test
        than its setup. Names are used because a trial edit moves lines.
        """
        names = {name for _, name in functions}
        paths: dict[str, str] = {}

        def handle_start(code: CodeType, _offset: int) -> object:
            if code.co_qualname in names:
                if code.co_filename not in paths:
                    paths[code.co_filename] = resolve_path(code.co_filename)
                if (paths[code.co_filename], code.co_qualname) in functions:
                    on_start(paths[code.co_filename], code.co_qualname)
                    return None
            return sys.monitoring.DISABLE

        events = sys.monitoring.events
        for event in (events.PY_START, events.PY_RESUME):
            sys.monitoring.register_callback(self._tool_id, event, handle_start)
        sys.monitoring.set_events(self._tool_id, events.PY_START | events.PY_RESUME)

    def call_at_next_instruction(self, frame: FrameType, callback: Callable[[], None]) -> None:
        """Run `callback` when the C function that `frame` is calling has returned."""
        self._pending_callbacks[frame] = callback
        event = sys.monitoring.events.INSTRUCTION
        sys.monitoring.set_local_events(self._tool_id, frame.f_code, event)

    def _handle_instruction(self, code: CodeType, _offset: int) -> None:
        if callback := self._pending_callbacks.pop(sys._getframe(1), None):
            if all(frame.f_code is not code for frame in list(self._pending_callbacks)):
                sys.monitoring.set_local_events(self._tool_id, code, 0)
            callback()
