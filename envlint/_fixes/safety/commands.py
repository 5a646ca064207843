"""What a child process may do, judged by the words of its command line."""

import ast
import ntpath
from collections.abc import Iterator

from envlint._library_specs.lookup import get_last_name
from envlint._project.resolution import NameResolver
from envlint._syntax.facts import Facts, format_dotted_name, get_callee_name, get_string_constant
from envlint._syntax.modules import OutlineNode

PROCESS_FUNCTIONS = (
    *(f"subprocess.{name}" for name in ("run", "call", "check_call", "check_output", "Popen")),
    *("subprocess.getoutput", "subprocess.getstatusoutput", "os.system", "os.popen"),
    *("asyncio.create_subprocess_exec", "asyncio.create_subprocess_shell", "pexpect.spawn"),
)
PROCESS_NAMES = sorted(set(map(get_last_name, PROCESS_FUNCTIONS)))
THIRD_PARTY_PROGRAMS = ("pip", "git", "hg", "tar", "unzip", "curl")
"""Programs that take a project's name as an argument without running its code."""
_INERT_PROGRAMS = ("true", "false", "exit", "echo", "sleep", "printenv", "uname")
_MODIFY_ARGUMENTS = {"rm", "rmdir", "mv", "cp", "mkdir", "touch", "ln", "tee", ">", ">>"}
_MODIFY_CWD = {"make", "tar", "unzip", "npm"}
_MODIFYING_GIT_SUBCOMMANDS = {
    *("init", "clone", "add", "rm", "mv", "commit", "clean", "reset", "checkout", "switch"),
    *("restore", "stash", "config", "push", "pull", "merge", "rebase", "tag", "branch", "remote"),
}


def iter_commands(
    resolver: NameResolver, node: OutlineNode
) -> Iterator[tuple[ast.Call, list[str]]]:
    """Yield each call in `node` that starts a child process, with the words of its command."""
    for call in node.facts.find_calls(*PROCESS_NAMES):
        if resolver.find_library_name(node, get_callee_name(call)) in PROCESS_FUNCTIONS:
            yield call, _get_words(node.facts, call) or ["$"]


def _get_words(facts: Facts, call: ast.Call) -> list[str]:
    """Return the command of `call` as words. A name with no local assignment becomes `$name`."""
    names = Facts(*call.args[:1]).names
    values = {format_dotted_name(target): value for target, value in facts.assignments}
    command = Facts(*call.args[:1], *(values[name] for name in names & values.keys()))
    parts = command.find_nodes(ast.Constant, ast.Name)
    texts = (
        f"${part.id}" if isinstance(part, ast.Name) else get_string_constant(part) or ""
        for part in sorted(parts, key=lambda part: (part.lineno, part.col_offset))
    )
    return " ".join(texts).split()


def is_relative(path: str) -> bool:
    is_absolute = path.startswith(("/", "\\", "~", "$", ":")) or ntpath.splitdrive(path)[0]
    return not is_absolute and "://" not in path and "\n" not in path


def is_inert(words: list[str]) -> bool:
    """Return whether the command `words` needs neither the working nor the home directory."""
    is_plain = words[0] in _INERT_PROGRAMS and set("".join(words)).isdisjoint("<>|;&*~")
    return is_plain or words[1:] == ["--version"]


def may_modify_cwd(words: list[str]) -> bool:
    if "-C" in words or "cd" in words or "--global" in words:
        return False
    is_git = "git" in words and not _MODIFYING_GIT_SUBCOMMANDS.isdisjoint(words)
    return is_git or words[0] in _MODIFY_CWD or any(map(is_relative, _find_targets(words)))


def may_modify_home(words: list[str]) -> bool:
    is_git = {"git", "config", "--global"}.issubset(words)
    return is_git or any(word.startswith(("~", "$HOME", "${HOME")) for word in _find_targets(words))


def _find_targets(words: list[str]) -> list[str]:
    """Return the arguments that follow a program such as `rm`, or a redirection."""
    first = next((index for index, word in enumerate(words) if word in _MODIFY_ARGUMENTS), None)
    return [] if first is None else [word for word in words[first + 1 :] if word[0] != "-"]
