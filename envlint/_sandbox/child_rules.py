"""Decide whether a child process may start. Only a sandboxed Python child is checked further."""

import sys
lazy from types import FrameType
lazy from typing import Any

from envlint._sandbox import callers, log, operations
from envlint._sandbox.differences import (
    BLOCKS_ALWAYS,
    BLOCKS_IF_USED,
    DIRECTORY_KEY,
    compute_digest,
    compute_entries,
    decode_name,
)
from envlint._sandbox.read_only_commands import is_read_only_command
from envlint._sandbox.run_state import RunState
from envlint._sandbox.system import IS_WINDOWS, read_bytes, real_os, resolve_path

SPAWN_EVENTS = frozenset(
    {
        *("subprocess.Popen", "os.system", "os.posix_spawn", "os.exec", "os.spawn", "os.startfile"),
        *("_posixsubprocess.fork_exec", "_winapi.CreateProcess"),
    }
)
_SHELL = "cmd" if IS_WINDOWS else "sh"
_WORD_SEPARATORS = str.maketrans(dict.fromkeys("=,;'\"`()<>|&", " "))
# A script is searched for variable names up to this size, which bounds the cost for a data file.
_MAX_SCRIPT_BYTES = 1 << 16
_PYTHON_DIRECTORY = real_os.path.dirname(sys.executable)
_PYTHON_EXECUTABLE = sys.executable


class ChildProcess:
    """A process that is about to start. `environ` and `directory` are None if it inherits them."""

    def __init__(self, event: str, arguments: tuple[Any, ...]) -> None:
        command: Any = ()
        program = directory = environ = None
        match event, arguments:
            case "subprocess.Popen", _:
                program, command, directory, environ = arguments
            case "os.system" | "os.startfile", (line, *_):
                command = (_SHELL, "-c", line)
            case "os.posix_spawn" | "os.exec", _:
                program, command, environ = arguments
            case "os.spawn", _:
                _, program, command, environ = arguments
            case "_posixsubprocess.fork_exec", (programs, command, _):
                program = programs[0]
            case "_winapi.CreateProcess", (program, *_):
                pass
        if isinstance(command, str | bytes):  # Windows has one command line.
            line = real_os.fsdecode(command)
            first, _, rest = line[1:].partition('"') if line[:1] == '"' else line.partition(" ")
            command = first, *rest.split()
        self.arguments = [real_os.fsdecode(argument) for argument in command or ()]
        self.program = real_os.fsdecode(program or (self.arguments or [""])[0])
        self.directory = None if directory is None else real_os.fsdecode(directory)
        self.environ: dict[str, str] | None = None
        if environ is not None and environ is not real_os.environ:
            self.environ = {
                decode_name(name): real_os.fsdecode(value) for name, value in environ.items()
            }

    @property
    def name(self) -> str:
        """The program's name, with its subcommand if it seems to have one, such as `git push`."""
        subcommand = [word for word in self.arguments[1:2] if word.replace("-", "").isalpha()]
        return " ".join([real_os.path.basename(self.program), *subcommand])

    def list_existing_paths(self) -> set[str]:
        """Return the child's working directory, and the existing paths that its arguments name."""
        arguments = self.arguments[1:]
        words = [word for text in arguments for word in text.translate(_WORD_SEPARATORS).split()]
        paths = (
            real_os.path.join(self.directory or "", word) for word in (".", *arguments, *words)
        )
        return {resolve_path(path) for path in paths if real_os.path.exists(path)}


class ChildRules:
    """`has_startup_hook` is whether this Python environment starts the sandbox in each process."""

    def __init__(self, state: RunState, *, has_startup_hook: bool) -> None:
        self._state = state
        self._has_startup_hook = has_startup_hook

    def check_spawn(self, event: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
        """Record the child process of the audit `event` in the reference run, or else check it.

        A child is refused if it inherits a dangerous difference, names a new path, or is a new
        command in a tainted run: one in which any code has read a differing variable. A test that
        failed in the reference run may now get further, so it gets new commands and project paths.
        """
        __tracebackhide__ = True
        module, state = callers.get_module_prefix(frame), self._state
        if module == "subprocess." and event != "subprocess.Popen":
            return  # The event of `Popen` came first, and had more detail.
        try:
            child = ChildProcess(event, arguments)
            if self._is_sandboxed(child, is_multiprocessing=module.startswith("multiprocessing.")):
                return
            # `os.execvp` tries the name in each directory of PATH, although most lack it.
            is_missing = event == "os.exec" and not real_os.path.exists(child.program)
            program = real_os.path.basename(child.program) if is_missing else child.program
            if is_read_only_command(program, child.arguments[1:]):
                return
            command = self._name_command(child)
            paths = [
                path
                for path in child.list_existing_paths()
                if not (state.is_exempt(path) or state.exemptions.is_temporary(path))
            ]
        except AttributeError, OSError, TypeError, ValueError:
            return  # The call itself will fail, as for an argument of the wrong type.
        # The rights are per command: `git status` in a directory does not allow `git clean` there.
        targets = {f"{command} on {path}": path for path in sorted(paths)}
        if state.is_reference:
            for target in (command, *targets):
                state.add_right(operations.START, target)
            return
        if keys := self._find_blocking_keys(child):
            state.refuse_operation(operations.START, command, frame, keys)
        for target, path in targets.items():
            is_new_project_output = state.has_failed_in_reference and state.is_in_project(path)
            if (operations.START, target) not in state.rights and not is_new_project_output:
                state.refuse_operation(operations.START, target, frame)
        state.synchronize()
        is_new_command = (operations.START, command) not in state.rights
        if is_new_command and state.taint_keys and not state.has_failed_in_reference:
            state.refuse_operation(operations.START, command, frame, state.taint_keys)

    def _name_command(self, child: ChildProcess) -> str:
        """Return a name for the command of `child` that is the same in every run."""
        program = real_os.path.join(child.directory or "", child.program)
        if real_os.path.dirname(child.program) and self._state.is_exempt(resolve_path(program)):
            return "a generated program"  # Its name may be random.
        return f"`{child.name}`"

    def _get_child_value(self, child: ChildProcess, name: str) -> str | None:
        if child.environ is None:
            return self._state.tracker.get_value(name)
        return child.environ.get(name)

    def _find_executable(self, child: ChildProcess) -> str:
        if real_os.path.dirname(child.program):
            return real_os.path.join(child.directory or "", child.program)
        search_path = self._get_child_value(child, "PATH") or real_os.defpath
        paths = (
            real_os.path.join(directory, child.program)
            for directory in search_path.split(real_os.pathsep)
        )
        return next(filter(real_os.path.isfile, paths), child.program)

    def _is_sandboxed(self, child: ChildProcess, *, is_multiprocessing: bool) -> bool:
        """Return whether `child` is a Python process that will start the sandbox itself."""
        run_directory = self._get_child_value(child, log.RUN_VARIABLE)
        if not self._has_startup_hook or run_directory != self._state.run_directory:
            return False
        if is_multiprocessing:
            return True
        executable = self._find_executable(child)
        if _is_own_python(executable):
            # `-S` disables the `site` module, and so the hook.
            options = [
                word for word in child.arguments[1:] if word[:1] == "-" and word[1:].isalpha()
            ]
            return not any("S" in option for option in options)
        first_line = read_bytes(executable, limit=512).partition(b"\n")[0]
        return first_line.startswith(b"#!") and _is_own_python(real_os.fsdecode(first_line[2:]))

    def _find_blocking_keys(self, child: ChildProcess) -> list[str]:
        """Return the differing keys that `child` inherits and that may change what it does."""
        tracker = self._state.tracker
        keys = []
        for key, difference in list(tracker.differences.items()):
            digest, blocks, _, inherited_entries, lost_entries = difference
            if key == DIRECTORY_KEY:
                is_inherited = not real_os.path.isabs(child.directory or "")
                if is_inherited and blocks == BLOCKS_ALWAYS and tracker.is_differing(key):
                    keys.append(key)
            elif lost_entries:
                # A test that extends the inherited list is still without the lost entries.
                value = self._get_child_value(child, key) or ""
                entries = compute_entries(value, self._state.exemptions)
                if inherited_entries <= entries and not lost_entries <= entries:
                    keys.append(key)
            elif (blocks == BLOCKS_IF_USED and key in tracker.read_keys) or (
                compute_digest(self._get_child_value(child, key)) == digest
                and (
                    blocks == BLOCKS_ALWAYS
                    or (blocks == BLOCKS_IF_USED and self._may_read(child, key))
                )
            ):
                keys.append(key)
        return keys

    def _may_read(self, child: ChildProcess, variable: str) -> bool:
        """Return whether `variable` is named after the program, or in its command or script."""
        program = real_os.path.basename(child.program).partition(".")[0]
        if variable.startswith(f"{program.upper()}_"):
            return True
        if any(variable in argument for argument in child.arguments):
            return True
        directory = child.directory or ""
        makefile = [real_os.path.join(directory, "Makefile")] if program == "make" else []
        paths = (self._find_executable(child), *makefile, *child.list_existing_paths())
        scripts = (
            read_bytes(path, limit=_MAX_SCRIPT_BYTES) for path in filter(real_os.path.isfile, paths)
        )
        return any(real_os.fsencode(variable) in text and b"\0" not in text for text in scripts)


def _is_own_python(executable: str) -> bool:
    """Return whether `executable` is this interpreter, in this virtual environment."""
    directory = real_os.path.dirname(executable)
    return (
        bool(directory)
        and resolve_path(directory) == resolve_path(_PYTHON_DIRECTORY)
        and resolve_path(executable) == resolve_path(_PYTHON_EXECUTABLE)
    )
