"""Convert writes to `os.environ` and the working directory into `MonkeyPatch` calls."""

import ast
import re
from collections.abc import Sequence

from envlint._fixes.editing.definition import SourceStatement
from envlint._fixes.editing.edit_buffer import UnfixableError
from envlint._fixes.editing.imports import ImportingBuffer
from envlint._fixes.editing.snippets import INDENT, generate_name, is_pure
from envlint._interpreter.state import ResourceKind
from envlint._library_specs.specs import ENVIRON_ATTRIBUTES
from envlint._syntax.facts import Facts, format_dotted_name, get_callee_last_name

_NO_EQUIVALENT_MESSAGE = (
    "monkeypatch has no equivalent of this statement; wrap it in mock.patch.dict(os.environ)"
)
_ATOM_TYPES = (ast.Name, ast.Attribute, ast.Call, ast.Subscript, ast.Constant, ast.JoinedStr)
_STRING_EXPRESSIONS = (
    *("str()", "repr()", "json.dumps()", "tempfile.mkdtemp()", "os.pathsep.join()"),
    *("os.getcwd()", "os.getenv()", "os.environ.get()", "os.fsdecode()", "os.environ[]"),
)
_ENVIRON_READ_NAMES = (*ENVIRON_ATTRIBUTES, "getenv", "getenvb", "expanduser", "expandvars")

type _Code = ast.AST | str
"""A part of the write's syntax tree, or new source text."""


class WriteConverter:
    """Converts the write in `statement` to calls on the `MonkeyPatch` named `patcher`.

        os.environ["A"] = "1"          ->  monkeypatch.setenv("A", "1")
        os.environ.pop("A", None)      ->  monkeypatch.delenv("A", raising=False)

    A write with no plain equivalent raises `UnfixableError`, and then stays as it is under a guard.
    """

    def __init__(self, buffer: ImportingBuffer, patcher: str, statement: SourceStatement) -> None:
        self._buffer, self._patcher, self._statement = buffer, patcher, statement
        self._definition, self._facts = (
            statement.definition,
            statement.definition.outline_node.facts,
        )

    def convert_write(self, kind: ResourceKind, is_nested: bool = False) -> list[str]:
        """Return the statements that replace the write, which changes a resource of `kind`.

        `is_nested` tells that the write is an expression inside the statement.
        """
        match self._statement.tree:
            case ast.Assign([target], ast.Call(ast.Attribute(environ)) as call) if is_nested:
                return self._convert_assigned_call(target, environ, call)
            case _ if is_nested:
                pass
            case ast.Assign([ast.Attribute(owner, name)], value):
                literal = self._buffer.source.format_string_literal(name)
                return [self._format_call("setattr", owner, literal, value)]
            case ast.Assign([ast.Subscript(environ, key)], value):
                # An assignment evaluates its value first, but a call its key.
                if _is_pure(value) or _is_pure(key):
                    return [self._format_write("set", environ, key, value)]
            case ast.AugAssign(ast.Subscript() as item, ast.Add(), value) if _is_pure(item):
                added = self._get_text(value)
                added = added if isinstance(value, (*_ATOM_TYPES, ast.BinOp)) else f"({added})"
                total = f"{self._get_text(item)} + {added}"
                return [self._format_write("set", item.value, item.slice, total)]
            case ast.Delete([ast.Subscript(environ, key)]):
                return [self._format_write("del", environ, key)]
            case ast.Expr(ast.Call(ast.Attribute(environ, "update"), arguments, keywords)):
                return self._convert_update(environ, [*arguments, *keywords])
            case ast.Expr(ast.Call() as call):
                return [self._convert_call(call, kind)]
        raise UnfixableError(_NO_EQUIVALENT_MESSAGE)

    def _get_text(self, node: _Code) -> str:
        """Return the source of `node`, as it can be passed to a call."""
        text = node if isinstance(node, str) else self._statement.get_text(node)
        return f"({text})" if isinstance(node, ast.NamedExpr | ast.Yield) else text

    def _format_call(self, method: str, *arguments: _Code) -> str:
        return f"{self._patcher}.{method}({', '.join(map(self._get_text, arguments))})"

    def _format_write(self, verb: str, environ: ast.expr, *arguments: _Code) -> str:
        """Return a call of `<verb>env`, unless `environ` has side effects or may hold bytes."""
        node = self._definition.outline_node
        origin = self._definition.resolver.find_library_name(node, format_dotted_name(environ))
        if not _is_pure(environ) or origin == "os.environb" or "environb" in node.module.masked:
            raise UnfixableError(_NO_EQUIVALENT_MESSAGE)
        return self._format_call(f"{verb}env", *arguments)

    def _convert_call(self, call: ast.Call, kind: ResourceKind) -> str:
        method = get_callee_last_name(call)
        nodes = [*call.args, *(keyword.value for keyword in call.keywords)]
        environ = call.func.value if isinstance(call.func, ast.Attribute) else call.func
        is_ordered = all(keyword.arg == "path" for keyword in call.keywords)
        if not is_ordered or any(isinstance(node, ast.Starred) for node in nodes):
            raise UnfixableError(_NO_EQUIVALENT_MESSAGE)
        match kind, method, nodes:
            case ResourceKind.DIRECTORY, "chdir" | "cd", [] if environ is not call.func:
                return self._format_call("chdir", environ)
            case ResourceKind.DIRECTORY, "chdir" | "cd", [path] if _is_pure(environ):
                return self._format_call("chdir", path)
            case ResourceKind.PUTENV, "putenv", [_, _] if _is_pure(environ):
                return self._format_call("setenv", *map(self._format_as_string, nodes))
            case ResourceKind.PUTENV, "unsetenv", [key] if _is_pure(environ):
                return self._format_call("delenv", self._format_as_string(key), "raising=False")
            case ResourceKind.VARIABLE, "pop", [key, *rest] if _is_pure(*rest):
                return self._format_write("del", environ, key, *["raising=False"][: len(rest)])
            case ResourceKind.VARIABLE, "setdefault", [key, _] if _is_pure(key):
                return self._format_write("set", environ, key, self._format_read(environ, nodes))
        raise UnfixableError(_NO_EQUIVALENT_MESSAGE)

    def _format_read(self, environ: ast.expr, arguments: list[ast.expr]) -> str:
        """Return the read with the result of `pop` or `setdefault` for these `arguments`."""
        texts = ", ".join(map(self._get_text, arguments))
        return self._get_text(environ) + (f".get({texts})" if arguments[1:] else f"[{texts}]")

    def _convert_update(self, environ: ast.expr, arguments: list[ast.AST]) -> list[str]:
        """Convert `environ.update(...)` to one `setenv` call per key, or else to a loop."""
        pairs = [pair for node in arguments for pair in self._list_pairs(node)]
        # `update` evaluates all values before its first write, so separate `setenv` calls are
        # equivalent only if the later values do not read the environment.
        later = Facts(*(part for pair in pairs[1:] for part in pair if isinstance(part, ast.AST)))
        is_explicit = pairs and all(len(pair) == 2 for pair in pairs)
        if is_explicit and is_pure(later) and later.words.isdisjoint(_ENVIRON_READ_NAMES):
            return [self._format_write("set", environ, *pair) for pair in pairs]
        match arguments:
            case [ast.Name() | ast.Attribute() as node] | [ast.keyword(None, ast.Name() as node)]:
                text = self._get_text(node)
                mapping = text if self._is_mapping(node) else f"dict({text})"
                used_names = {*self._facts.names, *self._facts.parameters}
                key = generate_name(used_names, "key", "name", "variable")
                value = generate_name(used_names, "value", "setting")
                loop = f"for {key}, {value} in {mapping}.items():"
                return [loop, INDENT + self._format_write("set", environ, key, value)]
        raise UnfixableError(_NO_EQUIVALENT_MESSAGE)

    def _list_pairs(self, argument: ast.AST) -> list[Sequence[_Code]]:
        """Return each key with its value in `argument`; other lengths for what is not explicit."""
        match argument:
            case ast.keyword(str(name), value):
                return [(self._buffer.source.format_string_literal(name), value)]
            case ast.keyword(None, ast.Dict(keys, values)) | ast.Dict(keys, values):
                return [[*filter(None, pair)] for pair in zip(keys, values, strict=True)]
            case ast.List(items) | ast.Tuple(items) if not Facts(argument).find_nodes(ast.Starred):
                return [getattr(item, "elts", ()) for item in items]
            case ast.Call(ast.Name("dict"), [], keywords):
                return [pair for keyword in keywords for pair in self._list_pairs(keyword)]
        return [()]

    def _is_mapping(self, node: ast.expr) -> bool:
        kwargs_names = [own.kwarg.arg for own in self._facts.find_nodes(ast.arguments) if own.kwarg]
        return format_dotted_name(node) in kwargs_names or all(
            isinstance(value, ast.Dict | ast.DictComp) or format_dotted_name(value) == "dict()"
            for value in self._definition.find_values(node)
        )

    def _format_as_string(self, node: ast.expr) -> str:
        """Return the source of `node`, wrapped in `os.fsdecode` unless it is known to be a `str`.

        `os.putenv` also accepts bytes and paths, which `os.environ` and `setenv` do not.
        """
        name, values = format_dotted_name(node), self._definition.find_values(node)
        for binder in self._facts.find_nodes(ast.arg, ast.For):
            match binder:
                case ast.arg(bound, ast.Name("str")) if bound == name:
                    return name
                case ast.For(ast.Name(bound), ast.Tuple(items) | ast.List(items)) if bound == name:
                    values = [*items]
        if all(map(is_string_expression, values)):
            return self._get_text(node)
        return f"{self._buffer.require('os.fsdecode')}({self._get_text(node)})"

    def _convert_assigned_call(
        self, target: ast.expr, environ: ast.expr, call: ast.Call
    ) -> list[str]:
        """Convert `target = call`, a `pop` or `setdefault` of `environ`, to a read and a write."""
        saved, write = self._get_text(target), self._convert_call(call, ResourceKind.VARIABLE)
        is_plain = re.fullmatch(r"[\w.]+", saved) and saved not in Facts(call).attribute_chains
        if not is_plain or not _is_pure(*call.args):
            raise UnfixableError(_NO_EQUIVALENT_MESSAGE)
        if get_callee_last_name(call) == "setdefault":
            write = self._format_write("set", environ, call.args[0], saved)
        return [f"{saved} = {self._format_read(environ, call.args)}", write]


def _is_pure(*nodes: ast.expr) -> bool:
    return is_pure(Facts(*nodes))


def is_string_expression(node: ast.expr | None) -> bool:
    """Return whether the syntax of `node` shows that it is not bytes, a path or a number."""
    match node:
        case ast.Constant(str()) | ast.JoinedStr():
            return True
        case ast.BinOp(left, ast.Add() | ast.Mod() | ast.Mult()):
            return is_string_expression(left)
        case ast.Call(ast.Attribute(receiver, method)) if is_string_expression(receiver):
            return method != "encode"
    return format_dotted_name(node) in _STRING_EXPRESSIONS
