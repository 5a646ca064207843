"""Record the file operations of the reference run, and refuse any others in later runs."""

lazy from types import FrameType

from envlint._sandbox import callers, operations
from envlint._sandbox.differences import DIRECTORY_KEY
from envlint._sandbox.operations import FileOperation
from envlint._sandbox.run_state import RunState
from envlint._sandbox.system import list_ancestors, real_os

_DELETIONS = (operations.DELETE, operations.DELETE_TREE, operations.MOVE)


def check_file_operation(state: RunState, operation: FileOperation, frame: FrameType) -> None:
    """Record or check `operation`, which the code in `frame` is about to perform."""
    __tracebackhide__ = True
    name, path = operation.name, operation.path
    if state.is_exempt(path):
        return
    parent = real_os.path.dirname(path)
    if state.is_reference:
        if not callers.is_called_by_tool(frame):
            state.add_right(name, path)
            if name == operations.CREATE:
                state.add_right(operations.CREATE_IN, parent)
    elif not _is_allowed(state, operation):
        keys = [DIRECTORY_KEY] if operation.is_relative else state.tracker.read_keys
        state.refuse_operation(name, path, frame, list(filter(state.tracker.is_differing, keys)))
    if name == operations.CREATE and real_os.path.isdir(parent):
        state.add_created_path(path)


def _is_allowed(state: RunState, operation: FileOperation) -> bool:
    name, path, rights = operation.name, operation.path, state.rights
    if name == operations.UPDATE and state.taint_keys:
        # Opening a database says nothing about what is done to it, and that may now differ.
        return False
    if (name, path) in rights:
        return True
    if any((operations.DELETE_TREE, ancestor) in rights for ancestor in list_ancestors(path)):
        return True
    if name == operations.CREATE:
        parent = real_os.path.dirname(path)
        if (
            (operations.CREATE_IN, parent) in rights
            or any((deletion, path) in rights for deletion in _DELETIONS)
            # The test may get further than it did, and write its usual output.
            or (state.has_failed_in_reference and state.is_in_project(path))
        ):
            return True
        if real_os.path.isdir(parent):
            return False
    # The call will fail, as the path or its parent is missing. But if a difference led to that
    # path, the same call would succeed on a machine that has it.
    return not operation.exists and not state.tracker.has_used_difference(
        is_relative=operation.is_relative
    )
