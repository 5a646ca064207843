"""Inspect a frame's bytecode for operations that cannot be intercepted at run time."""

import dis
from functools import lru_cache
from types import CodeType, FrameType

_DIRECTORY_READERS = frozenset(
    {"getcwd", "getcwdb", "cwd", "abspath", "absolute", "realpath", "resolve", "O_RDONLY"}
)
_REMOVAL_NAMES = frozenset({"pop", "clear", "unsetenv", "__delitem__"})


def is_call_result_used(frame: FrameType) -> bool:
    """Return whether `frame` uses the result of the call that it is currently making."""
    following = (
        instruction
        for instruction in _get_instructions(frame.f_code)
        if instruction.offset > frame.f_lasti
    )
    return next((instruction.opname for instruction in following), "") != "POP_TOP"


def may_have_read_directory(frame: FrameType) -> bool:
    """Return whether `frame` refers to `getcwd` or similar before its current instruction."""
    preceding = (
        instruction
        for instruction in _get_instructions(frame.f_code)
        if instruction.offset < frame.f_lasti
    )
    return any(
        instruction.opcode in dis.hasname and instruction.argval in _DIRECTORY_READERS
        for instruction in preceding
    )


def may_remove_variable(frame: FrameType) -> bool:
    """Return whether the code of `frame` has a `del x[...]`, `pop` or similar, executed or not."""
    code = frame.f_code
    has_del_statement = any(
        instruction.opname == "DELETE_SUBSCR" for instruction in _get_instructions(code)
    )
    return has_del_statement or not _REMOVAL_NAMES.isdisjoint(code.co_names)


@lru_cache(maxsize=64)
def _get_instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))
