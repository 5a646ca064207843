"""Recognize the commands that change nothing, whichever directory and variables they inherit."""

_READ_ONLY_PROGRAMS = frozenset(
    {
        *("cat", "cmp", "diff", "echo", "exit", "false", "grep", "head", "id", "ls", "printenv"),
        *("printf", "pwd", "sleep", "stat", "tail", "test", "true", "uname", "wc", "which"),
        "whoami",
    }
)
_READ_ONLY_GIT_COMMANDS = frozenset(
    {"describe", "diff", "log", "ls-files", "rev-list", "rev-parse", "show", "status", "version"}
)
_SYSTEM_DIRECTORIES = ("", "/bin", "/usr/bin")
_SHELLS = ("sh", "bash")
_SHELL_OPERATORS = frozenset("<>|&;`()\n")


def is_read_only_command(program: str, arguments: list[str]) -> bool:
    """Return whether `program` only reads, given the `arguments` after its name.

    A program outside the system directories never counts, since any script can be named `test`.
    """
    directory, _, name = program.rpartition("/")
    if directory not in _SYSTEM_DIRECTORIES or "\\" in name:
        return False
    match arguments:
        case ["-c", line] if name in _SHELLS:
            words = line.split() if _SHELL_OPERATORS.isdisjoint(line) else []
            return bool(words) and "=" not in words[0] and is_read_only_command(words[0], words[1:])
        case ["--version"]:
            return True
        case [subcommand, *options] if name == "git":
            has_output_file = any("--output" in option for option in options)
            return subcommand in _READ_ONLY_GIT_COMMANDS and not has_output_file
    return name in _READ_ONLY_PROGRAMS or (name == "env" and not arguments)
