"""Write to the standard streams, handling encodings, closed pipes and color."""

import errno
import os
import sys
from enum import Enum
from typing import TextIO
lazy import ctypes
lazy import msvcrt

from envlint._base.printable import decode_path, escape_unprintable

_SGR_CODES = {"bold": "1", "dim": "2", "red": "31", "green": "32", "yellow": "33", "cyan": "36"}
_VIRTUAL_TERMINAL_PROCESSING = 4


class ColorMode(Enum):
    AUTO = "auto"
    ALWAYS = "always"
    NEVER = "never"


class OutputError(Exception):
    """Writing the output failed, for a reason other than a closed pipe."""


class OutputStream:
    """A standard stream. Output is discarded if `file` is None or its pipe is closed."""

    def __init__(self, file: TextIO | None, color: ColorMode = ColorMode.AUTO) -> None:
        self._file = file
        self.is_terminal = file is not None and file.isatty()
        self.is_interactive = file is not None and self.is_terminal and _enable_ansi_escapes(file)
        self.has_color = color is ColorMode.ALWAYS
        if color is ColorMode.AUTO and not os.environ.get("NO_COLOR"):
            is_forced = os.environ.get("FORCE_COLOR", "") not in ("", "0")
            self.has_color = is_forced or self.is_interactive

    def apply_style(self, text: str, *styles: str) -> str:
        """Return `text` with the ANSI codes of `styles`, which are keys of `_SGR_CODES`, if color
        is on.
        """
        if not (self.has_color and text and styles):
            return text
        return f"\x1b[{';'.join(_SGR_CODES[style] for style in styles)}m{text}\x1b[0m"

    def print(self, *lines: str) -> None:
        self.write("".join(line + os.linesep for line in lines))

    def print_error(self, message: str) -> None:
        self._print_diagnostic(self.apply_style("error:", "bold", "red"), message)

    def print_warning(self, message: str) -> None:
        self._print_diagnostic(self.apply_style("warning:", "bold", "yellow"), message)

    def _print_diagnostic(self, label: str, message: str) -> None:
        self.print(f"envlint: {label} {escape_unprintable(decode_path(message))}")

    def write(self, text: str) -> None:
        encoding = self._file.encoding if self._file else "utf-8"
        # The C locale reports ASCII, but the terminal is nearly always UTF-8.
        is_ascii = encoding.lower() in ("ascii", "ansi_x3.4-1968", "us-ascii")
        self.write_bytes(text.encode("utf-8" if is_ascii else encoding, "backslashreplace"))

    def write_bytes(self, data: bytes) -> None:
        if self._file is None:
            return
        try:
            remaining = memoryview(data)
            while remaining:  # an unbuffered stream may do a partial write
                remaining = remaining[self._file.buffer.write(remaining) or 0 :]
            self._file.flush()
        except OSError as error:
            # Otherwise the flush at interpreter exit fails again and prints a warning.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._file.fileno())
            is_closed_on_windows = sys.platform == "win32" and error.errno == errno.EINVAL
            if not (isinstance(error, BrokenPipeError) or is_closed_on_windows):
                raise OutputError(f"cannot write the output: {error.strerror}") from None


def _enable_ansi_escapes(terminal: TextIO) -> bool:
    """Return whether `terminal` supports ANSI escapes, enabling them on a Windows console."""
    if os.environ.get("TERM") == "dumb":
        return False
    if sys.platform != "win32":
        return True
    # `SetConsoleMode` fails for NUL, for which `isatty` is also true.
    kernel, mode = ctypes.windll.kernel32, ctypes.c_ulong()
    handle = ctypes.c_void_p(msvcrt.get_osfhandle(terminal.fileno()))
    return bool(
        kernel.GetConsoleMode(handle, ctypes.byref(mode))
        and kernel.SetConsoleMode(handle, mode.value | _VIRTUAL_TERMINAL_PROCESSING)
    )
