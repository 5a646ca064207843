"""The model of the working directory."""

from envlint._interpreter import values as v
from envlint._interpreter import write_log
from envlint._interpreter.execution import Execution
from envlint._interpreter.state import RaiseSignal, Resource, ResourceKind, WriteMechanism
from envlint._interpreter.values import Const, Value
from envlint._syntax import operations as ir

DIRECTORY = Resource(ResourceKind.DIRECTORY)
PARENT = Const("..")


def is_tracked(execution: Execution) -> bool:
    """Return whether `execution` tracks the directory. What depends on that is not shared."""
    execution.unshared_lookup_count += 1
    return execution.is_tracked(DIRECTORY)


def read_cwd(execution: Execution) -> Value:
    """Return the working directory, and report the read to `Execution.on_read`."""
    if is_tracked(execution):
        execution.on_read()
    return get_cwd(execution)


def get_cwd(execution: Execution) -> Value:
    if is_tracked(execution):
        return v.SavedValue(execution.state.value)
    return execution.get_unknown("directory")


def get_absolute_path(execution: Execution, path: Value | None) -> Value | None:
    """Model `abspath(path)` if `path` is ".", ".." or a saved directory. Otherwise return None."""
    if path is None or v.get_string(path) in (".", "", "./"):
        return read_cwd(execution)
    if isinstance(path, v.SavedValue):
        return path
    return find_ancestor(read_cwd(execution), path) if _is_upward(path) else None


def find_ancestor(start: Value | None, path: Value | None = PARENT) -> Value | None:
    """Return the directory at `path`, such as "../..", from the saved directory `start`.

    Return None unless constant relative paths led to `start`.
    """
    if isinstance(start, v.SavedValue) and isinstance(start.value, v.TupleValue) and path:
        return v.SavedValue(_resolve_destination(start.value, path)) if _is_upward(path) else None
    return None


def _is_upward(path: Value) -> bool:
    return set((v.get_string(path) or "").rstrip("/").split("/")) == {".."}


def get_invocation_directory(
    execution: Execution, name: str, receiver_name: str = ""
) -> Value | None:
    """Return the original directory if `name` is an attribute like `config.invocation_dir`."""
    is_start_attribute = name in ("invocation_dir", "startdir", "startpath")
    if is_start_attribute or (
        name == "dir" and (not receiver_name or receiver_name.endswith("invocation_params"))
    ):
        return v.SavedValue(v.ORIGINAL) if is_tracked(execution) else None
    return None


def change_directory(
    execution: Execution,
    path: Value,
    site: ir.Site,
    mechanism: WriteMechanism = WriteMechanism.DIRECT,
) -> None:
    """Model `os.chdir(path)`. It has no effect while `os.chdir` is mocked."""
    if site is execution.modes.expected_raise_site:
        execution.raise_exception(RaiseSignal())
    if execution.get_field(v.OS, "chdir"):
        return
    write_log.record_write_event(execution, DIRECTORY, site, mechanism)
    if is_tracked(execution):
        write_log.assign_resource(
            execution, _resolve_destination(execution.state.value, path), site, mechanism
        )


def _resolve_destination(current_directory: Value, path: Value) -> Value:
    """Return the directory after `chdir(path)` in `current_directory`.

    A constant relative path is resolved by component, so that `chdir("..")` undoes `chdir("sub")`.
    """
    text = None if isinstance(path, v.SavedValue) else v.get_string(path)
    if text is None or text.startswith(("/", "\\")) or text[1:2] == ":":
        return path
    for part in text.replace("\\", "/").split("/"):
        if (
            part == ".."
            and isinstance(current_directory, v.TupleValue)
            and current_directory.items[-1] != PARENT
        ):
            current_directory = current_directory.items[0]
        elif part not in ("", "."):
            current_directory = v.TupleValue((current_directory, Const(part)))
    return current_directory
