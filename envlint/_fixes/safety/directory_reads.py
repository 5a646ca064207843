"""Find the code that may depend on the working directory."""

import ast
import builtins
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from envlint._fixes.safety import commands
from envlint._fixes.safety.reads import (
    CHILD_PROCESS,
    Read,
    ReadDetector,
    ReadKind,
    SaveCheck,
    has_side_effect,
)
from envlint._library_specs.lookup import GUARDS, PATH_FUNCTIONS, get_last_name
from envlint._library_specs.spec_types import AccessKind, StatePart
from envlint._project.usage_index import UsageIndex
from envlint._syntax.facts import (
    Facts,
    format_dotted_name,
    get_call_argument,
    get_callee_last_name,
    get_callee_name,
    get_string_constant,
)
from envlint._syntax.modules import OutlineNode

_MAX_DEPTH = 3
"""The number of assignments, or of calls, through which a path is followed."""
_ABSOLUTE_WORDS = ("getcwd", "cwd", "abspath", "realpath", "resolve", "absolute")
_PATH_CONSTRUCTOR = re.compile(r"(.*\.)?(Path|PurePath|path\.join|(abs|real|norm|fs)path|str)")
"""The functions whose result is a relative path if their first argument is."""
_FILE_VERBS = {"read", "load", "save", "dump", "parse", "open", "from_file", "from_pyfile"}
_FILE_NAME = re.compile(r"[\w./-]*\.[a-z]{2,7}")
_PATH_WORDS = {*PATH_FUNCTIONS.by_last_name, "getcwd", "cwd"}
_READ_WORDS = {*_PATH_WORDS, *_FILE_VERBS, *commands.PROCESS_NAMES, "chdir"}
_CALLEE = re.compile(r"\b(\w+)\s*\(")
_GUARDS = {name for name, spec in GUARDS.by_last_name.items() if spec.part is StatePart.DIRECTORY}
_WRITE_WORDS = _GUARDS - {"Path"} | {"pytester", "testdir"}


class _Origin(NamedTuple):
    """Where relative paths in `node` come from: its constants, or else only `parameter`."""

    node: OutlineNode
    parameter: str = ""
    depth: int = 0


class DirectoryReadDetector(ReadDetector):
    """Finds constant relative paths, `getcwd`, and child processes without `cwd=`."""

    def __init__(self, index: UsageIndex, is_only_saved: SaveCheck) -> None:
        super().__init__(index, None, is_only_saved)
        self._find_parameter_uses = cache(self._search_parameter_uses)
        self._get_bindings = cache(lambda node: _collect_bindings(node.facts))

    def iter_possible_readers(self) -> Iterator[OutlineNode]:
        # A call of a library's path function is cheaper to confirm than a path passed to a helper.
        for is_direct in (True, False):
            nodes = (node for file in self.index.iter_modules("") for node in file.iter_all_nodes())
            yield from (n for n in nodes if bool(_find_callees(n) & _PATH_WORDS) is is_direct)

    def iter_possible_writers(self) -> Iterator[OutlineNode]:
        return self.index.iter_nodes("chdir")

    def has_write(self, node: OutlineNode) -> bool:
        return any(map(node.may_contain, _WRITE_WORDS))

    def iter_reading_expressions(self, node: OutlineNode) -> Iterator[Read]:
        # Only test code is searched for a path that it passes to the project's functions.
        names = _find_callees(node)
        may_pass = self.index.is_test_code(node) and not names <= {node.name, *dir(builtins)}
        if not node.is_function or not (may_pass or names & _READ_WORDS or node.may_contain("cwd")):
            return
        for access in self.find_accesses(node) if node.may_contain("cwd") else ():
            if access.action is AccessKind.READ:
                yield Read.create(node, access.accessor, ReadKind.DIRECT, may_save=True)
        for call, words in commands.iter_commands(self.resolver, node):
            has_directory = any(keyword.arg in ("cwd", None) for keyword in call.keywords)
            if not has_directory and not commands.is_inert(words):
                modifies = commands.may_modify_cwd(words)
                yield Read.create(
                    node, call, ReadKind.INDIRECT, has_side_effect=modifies, via=CHILD_PROCESS
                )
        for call, path, modifies in self._iter_path_uses(_Origin(node)):
            read = Read.create(node, call, ReadKind.INDIRECT, has_side_effect=modifies)
            is_at_root = not modifies and self._is_only_at_root(path)
            yield read._replace(root_path=path if is_at_root else None, via="a relative path")

    def _is_only_at_root(self, relative_path: str) -> bool:
        suffix = os.sep + os.path.normpath(relative_path)
        paths = self.index.find_paths_named(os.path.basename(suffix))
        return [path for path in paths if path.endswith(suffix)] == [self.index.files.root + suffix]

    def _iter_path_uses(self, origin: _Origin) -> Iterator[tuple[ast.Call, str, bool]]:
        """Yield each call that uses a path from `origin`, the path, and whether it modifies it."""
        for source in origin.node.facts.calls:
            is_cleanup = source.args and get_callee_last_name(source).endswith("Cleanup")
            call = ast.Call(source.args[0], source.args[1:]) if is_cleanup else source
            last_name = get_callee_last_name(call)
            name = self.get_library_name(origin.node, call) if last_name in _READ_WORDS else ""
            spec = PATH_FUNCTIONS.find(name)
            arguments: list[ast.expr | None] = [*call.args[: 1 + name.startswith("shutil.")]]
            if spec and spec.defaults_to_directory and not call.args:
                arguments = [None]
            elif name == "os.symlink":
                arguments = [*call.args[1:2]]  # Its target is relative to the link.
            elif spec and spec.is_receiver_path and isinstance(call.func, ast.Attribute):
                # `gzip.open` and `Image.open` take the path as an argument.
                is_function = last_name == "open" and _is_file_name(get_call_argument(call, 0))
                arguments = [call.func.value, *(arguments if is_function else ())]
            elif not spec and last_name != "chdir":
                yield from ((source, *use) for use in self._iter_passed_paths(origin, call))
                continue
            for path in filter(None, (self._find_relative_path(origin, a) for a in arguments)):
                yield source, path, has_side_effect(name, Facts(call).strings)

    def _iter_passed_paths(self, origin: _Origin, call: ast.Call) -> Iterator[tuple[str, bool]]:
        """Yield the paths of a `call` of the project's code, or of an unknown `read` or `load`."""
        last_name = get_callee_last_name(call)
        is_file_verb = not _FILE_VERBS.isdisjoint((last_name, last_name.partition("_")[0]))
        if not (is_file_verb or origin.parameter or self.index.is_test_code(origin.node)):
            return
        keywords = ((keyword.arg or "", keyword.value) for keyword in call.keywords)
        for slot, argument in (*enumerate(call.args), *keywords):
            path = self._find_relative_path(origin, argument)
            if path and " " not in path and get_string_constant(argument) != "":
                callees = self.resolver.find_definitions(origin.node, get_callee_name(call))
                if is_file_verb and not callees and _is_file_name(argument):
                    yield path, False
                for callee in callees if origin.depth < _MAX_DEPTH else ():
                    uses = self._find_parameter_uses(callee, slot, origin.depth + 1)
                    yield from [(path, any(uses))] if uses else []

    def _search_parameter_uses(self, callee: OutlineNode, slot: int | str, depth: int) -> set[bool]:
        """Return, for each use of the argument in `slot` as a path, whether it modifies it."""
        function = next(iter(self.index.project.find_binders(callee.members, "__init__")), callee)
        names = [name for name in function.facts.parameters if name not in ("self", "cls")]
        parameter = slot if isinstance(slot, str) else "".join(names[slot : slot + 1])
        users = [function, *(member for member in callee.members if member.may_contain("self."))]
        readers = (user for user in users if parameter in names and not self.has_write(user))
        origins = (_Origin(reader, parameter, depth) for reader in readers)
        return {modifies for origin in origins for *_, modifies in self._iter_path_uses(origin)}

    def _find_relative_path(
        self, origin: _Origin, expression: ast.expr | None, depth: int = 0
    ) -> str | None:
        """Return the start of the relative path that `expression` may be, or None."""
        match expression:
            case None:
                return None if origin.parameter else "."
            case ast.Constant(str(text)) if not origin.parameter:
                return (text or ".") if commands.is_relative(text) else None
            case ast.Name(name) if name == origin.parameter:
                return name
            case ast.BinOp(left=start) | ast.JoinedStr([start, *_]) | ast.FormattedValue(start):
                return self._find_relative_path(origin, start, depth)
            case ast.Call() if _PATH_CONSTRUCTOR.fullmatch(get_callee_name(expression)):
                return self._find_relative_path(origin, get_call_argument(expression, 0), depth)
            case ast.Call() if get_callee_last_name(expression) in ("getcwd", "cwd"):
                return None if origin.parameter or "chdir" in origin.node.facts.words else "."
            case ast.Name() | ast.Attribute() if depth < _MAX_DEPTH:
                for binder, value in self._iter_values(origin.node, format_dotted_name(expression)):
                    # A constant such as `ROOT = os.getcwd()` is absolute from before any leak.
                    if binder is origin.node or Facts(value).words.isdisjoint(_ABSOLUTE_WORDS):
                        inner = origin._replace(node=binder)
                        if path := self._find_relative_path(inner, value, depth + 1):
                            return path
        return None

    def _iter_values(self, node: OutlineNode, name: str) -> Iterator[tuple[OutlineNode, ast.expr]]:
        """Yield each value that the dotted `name` may have in `node`, with its binder."""
        is_member = name.startswith(("self.", "cls."))
        binders = node.parent.members if node.parent and is_member else [node]
        for binder in [*binders, *self.resolver.find_definitions(node, name)]:
            if binder.may_contain(last_name := get_last_name(name)):
                yield from ((binder, value) for value in self._get_bindings(binder)[last_name])


def _find_callees(node: OutlineNode) -> set[str]:
    """Return the last name of each call in the function `node`, by a search of its text."""
    return set(
        _CALLEE.findall(node.module.masked, node.start, node.end) if node.is_function else ()
    )


def _collect_bindings(facts: Facts) -> dict[str, list[ast.expr]]:
    """Map each name in `facts` to its assigned, iterated, default and parametrized values."""
    bindings = defaultdict(list)
    for target, value in facts.assignments:
        bindings[get_last_name(format_dotted_name(target))].append(value)
    for loop in facts.find_nodes(ast.For):
        bindings[format_dotted_name(loop.target)] += getattr(loop.iter, "elts", ())
    for signature in facts.find_nodes(ast.arguments):
        positional = zip(signature.args[::-1], signature.defaults[::-1], strict=False)
        keywords = zip(signature.kwonlyargs, signature.kw_defaults, strict=True)
        for parameter, default in (*positional, *keywords):
            bindings[parameter.arg] += filter(None, [default])
    for mark in facts.find_calls("parametrize"):
        # Any string of the table may go to any of its parameters.
        for name in re.findall(r"\w+", " ".join(Facts(*mark.args[:1]).strings)):
            bindings[name] += Facts(*mark.args[1:]).find_nodes(ast.Constant)
    return bindings


def _is_file_name(expression: ast.expr | None) -> bool:
    return _FILE_NAME.fullmatch(get_string_constant(expression) or "") is not None
