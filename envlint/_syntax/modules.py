"""A source file as a list of outline nodes, each parsed and lowered on first use."""

import ast
import re
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Iterator
from enum import Enum
from functools import cached_property
from itertools import pairwise
from operator import itemgetter
from typing import Any

from envlint._syntax import byte_search, outline
from envlint._syntax.accesses import ACCESS_WORDS, Access, find_accesses, find_key_parameter
from envlint._syntax.facts import (
    Facts,
    ImportBinding,
    format_dotted_name,
    get_callee_name,
    get_string_constant,
)
from envlint._syntax.fixture_facts import (
    FixtureDeclaration,
    find_fixture_declaration,
    is_fixture_decorator_name,
    may_name_fixtures_in_strings,
)
from envlint._syntax.limits import MAX_CHARACTERS, NotAnalyzed
from envlint._syntax.python_tree import find_python_error, parse_facts, parse_import_statement

_STDLIB_MODULES = ("os", "subprocess", "asyncio")
"""Modules whose attributes, such as `subprocess.run`, must not match helpers of the same name."""
_OUTLINE_BYTES_PER_CHARACTER = 4
_FACTS_BYTES_PER_CHARACTER = 48
_CHARACTERS_PER_BATCH = 10_000


class OutlineNodeKind(Enum):
    """The kind of an outline node. Each value is the statement's keyword."""

    FUNCTION = "def"
    CLASS = "class"
    OTHER = ""


_KINDS_BY_KEYWORD = {kind.value: kind for kind in OutlineNodeKind}


class OutlineNode:
    """A module-level or class-level statement, located by its offsets in `module.text`.

    For example, this file has two top-level nodes, and the second has one member:

        import os                     # name "", kind OTHER
        class TestA:                  # name "TestA", kind CLASS
            def test_a(self): ...     # name "test_a", kind FUNCTION

    `start` is the offset of the first decorator, and `header_start` that of the statement after the
    decorators. `may_contain`, `text_words` and `candidate_bound_names` only search the text.
    `facts` parses the node with `ast`, and `lowering.py` parses it with LibCST.

    `is_nested` marks a member of a class that the outline does not split, such as a class inside a
    function. Such a node has the offsets and the facts of its `parent`.
    """

    def __init__(
        self, module: Module, parent: OutlineNode | None, start: int, header_start: int, end: int
    ):
        self.module, self.parent = module, parent
        self.start, self.header_start, self.end = start, header_start, end
        keyword, self.name = outline.match_definition(module.masked, header_start)
        self.kind = _KINDS_BY_KEYWORD[keyword]
        self.is_nested = False
        self.sibling_index: dict[str, list[OutlineNode]] | None = None
        """For the first node of a module or class body, its nodes by `candidate_bound_names`."""
        self.lowered: Any = None
        """The `LoweredDefinition`, cached here by `lowering.py` so it is freed with the node."""

    @property
    def mangled_name(self) -> str:
        """The attribute name of a member: `_Base__reset` for the method `__reset` of `Base`."""
        return mangle_name(self.name, self.parent.name) if self.parent else self.name

    @property
    def is_function(self) -> bool:
        return self.kind is OutlineNodeKind.FUNCTION

    @property
    def is_class(self) -> bool:
        return self.kind is OutlineNodeKind.CLASS

    @property
    def is_decorated(self) -> bool:
        if self.is_nested:
            return bool(self.facts.find_decorators(self.name))
        return (
            self.header_start > self.start
            and "\n" in self.module.masked[self.start : self.header_start]
        )

    @cached_property
    def is_import(self) -> bool:
        if self.name or self.is_nested or not self.may_contain("import"):
            return False
        if self._plain_imports:
            return True
        tree = self.facts.tree
        return len(tree) == 1 and isinstance(tree[0], ast.Import | ast.ImportFrom)

    @cached_property
    def imports(self) -> list[ImportBinding]:
        """The imports of this statement that bind a name in the enclosing module or class."""
        if self.name or not self.may_contain("import") or self.is_main_guard:
            return []
        return self._plain_imports or self.facts.scope_imports

    @cached_property
    def _plain_imports(self) -> list[ImportBinding] | None:
        """The bindings of a top-level import statement. Many files have the same one."""
        text = self.module.text
        if self.parent or not text.startswith(("import ", "from "), self.start):
            return None
        return parse_import_statement(text[self.start : self.end])

    @cached_property
    def fixture(self) -> FixtureDeclaration | None:
        """The fixture that this function's decorator declares, or None.

        The decorator is recognized by name; one defined in the project is not resolved.
        """
        if not self.is_function or not self.is_decorated or not self.may_contain("ixture"):
            return None
        # Many tests have the word only in `usefixtures` or in an annotation.
        end = self.end if self.is_nested else self.header_start
        words = byte_search.extract_words(self.module.masked[self.start : end])
        if not any(map(is_fixture_decorator_name, words)):
            return None
        return find_fixture_declaration(self.facts, self.name)

    @property
    def is_fixture(self) -> bool:
        return self.fixture is not None

    @cached_property
    def is_main_guard(self) -> bool:
        """Whether this statement is `if __name__ == "__main__":` without an `else` clause."""
        if self.name or not self.may_contain("__main__"):
            return False
        match self.facts.tree:
            case [ast.If(ast.Compare(left, [ast.Eq()], [right]), orelse=[])]:
                sides = {
                    get_string_constant(side) or format_dotted_name(side) for side in (left, right)
                }
                return sides == {"__name__", "__main__"}
        return False

    @cached_property
    def body_start(self) -> int:
        if not self.name or self.is_nested:
            return self.end if self.is_nested else self.start
        return outline.find_header_end(self.module.masked, self.header_start, self.end)

    @property
    def _own_text(self) -> str:
        """The source text of this node, or only its header if it has `members`."""
        return self.module.text[self.start : self.body_start if self.members else self.end]

    def may_contain(self, word: str) -> bool:
        """Return whether `word` is a substring of this node's text, excluding its `members`."""
        if self.module.is_normalized:
            end = self.body_start if self.members else self.end
            return self.module.text.find(word, self.start, end) >= 0
        return word in byte_search.normalize_identifiers(self._own_text)

    @cached_property
    def text_words(self) -> frozenset[str]:
        """The identifier-like words in this node's own text, including comments and strings."""
        return byte_search.extract_words(self._own_text)

    @cached_property
    def referenced_names(self) -> frozenset[str]:
        """The names through which this node may reference other definitions.

        They are variable, attribute and imported names, the names and parameters of nested
        functions, and strings if the code requests fixtures by name or calls `getattr`. A parameter
        of the node itself counts only if the body uses it.
        """
        facts = self.facts
        if facts.is_opaque:
            return self.text_words
        names = set(facts.names)
        attributes = facts.find_nodes(ast.Attribute)
        names.update(
            node.attr
            for node in attributes
            if format_dotted_name(node.value) not in _STDLIB_MODULES
        )
        for imported in facts.imports:
            names.update(
                [imported.name, *imported.origin.split("."), *imported.loaded_module.split(".")]
            )
        for nested_definition in facts.definitions:
            if nested_definition is not facts.definition:
                names.update([nested_definition.name, *Facts(nested_definition).parameters])
        if may_name_fixtures_in_strings(facts) or "getattr" in facts.names:
            names.update(part.strip() for text in facts.strings for part in text.split(","))
        return frozenset(names)

    @cached_property
    def members(self) -> list[OutlineNode]:
        """The outline nodes of this class's body. Empty for a one-line class or any other node."""
        if not self.is_class or self.is_nested:
            return []
        masked = self.module.masked
        if not (indent := outline.find_body_indent(masked, self.body_start, self.end)):
            return []
        spans = outline.split_statements(masked, self.body_start, self.end, indent)
        return [OutlineNode(self.module, self, *span) for span in spans]

    @cached_property
    def facts(self) -> Facts:
        """The `ast` facts of this node, or only of its header if it has `members`."""
        if self.is_nested and self.parent:
            return self.parent.facts
        text = self._own_text + " pass\n" if self.members else self._own_text
        self.module.weight += len(text) * _FACTS_BYTES_PER_CHARACTER
        return parse_facts(
            text, self.module.get_line_number(self.start), is_indented=bool(self.parent)
        )

    @property
    def has_facts(self) -> bool:
        return "facts" in vars(self)

    def discard_facts(self) -> None:
        """Free the `ast` of this node. No other object may still hold a part of that tree."""
        if vars(self).pop("facts", None):
            vars(self).pop("accesses", None)
            self.module.weight -= len(self._own_text) * _FACTS_BYTES_PER_CHARACTER

    @cached_property
    def decorator_names(self) -> list[str]:
        """The dotted callee name of each decorator, computed without parsing the body."""
        if self.is_nested or self.has_facts or not self.is_decorated:
            return list(map(get_callee_name, self.facts.find_decorators(self.name)))
        header = self.module.text[self.start : self.header_start] + "def _(): pass\n"
        return list(
            map(get_callee_name, parse_facts(header, 1, is_indented=bool(self.parent)).decorators)
        )

    @cached_property
    def accesses(self) -> list[Access]:
        return [] if ACCESS_WORDS.isdisjoint(self.text_words) else find_accesses(self.facts)

    @cached_property
    def key_parameter(self) -> str | None:
        """The parameter that names the variable in a pure setter; see `find_key_parameter`."""
        is_plain = self.is_function and not self.is_nested and self.may_contain("environ")
        return find_key_parameter(self.facts, self.accesses) if is_plain else None

    def iter_with_members(self) -> Iterator[OutlineNode]:
        yield self
        for member in self.members:
            yield from member.iter_with_members()

    @cached_property
    def candidate_bound_names(self) -> frozenset[str]:
        """A superset of the names that this statement binds or mutates, found without parsing."""
        if self.name:
            return frozenset([self.name, self.mangled_name])
        return byte_search.extract_words(
            outline.extract_binding_text(self.module.masked[self.start : self.end])
        )

    @cached_property
    def bound_names(self) -> frozenset[str]:
        if not self.name and (imports := self._plain_imports):
            return frozenset(imported.name for imported in imports) - {"*"}
        if self.name or self.facts.is_opaque:
            return self.candidate_bound_names
        return frozenset() if self.is_main_guard else self.facts.bound_names

    def binds_name(self, name: str) -> bool:
        """Return whether this statement binds `name` or mutates it, as `name.append(x)` does."""
        return name in self.candidate_bound_names and (
            name in self.bound_names or (not self.is_import and name in self.facts.mutated_names)
        )

    @property
    def qualified_name(self) -> str:
        outer = self.parent.qualified_name if self.parent else ""
        return ".".join(filter(None, [outer, self.name]))


class Module:
    """The text and outline of one file.

    It depends only on `path` and `source`, so `module_cache.py` shares it between checks. Offsets
    refer to `text`, which is `source` with normalized newlines and one more newline at each end.
    """

    def __init__(self, path: str, source: str) -> None:
        if len(source) > MAX_CHARACTERS:
            raise NotAnalyzed(
                f"the file exceeds the limit of {MAX_CHARACTERS:,} characters", 1, path
            )
        self.path, self.source = path, source
        # The leading newline lets patterns that start with a newline match the first line.
        text = source.replace("\r\n", "\n").replace("\r", "\n") if "\r" in source else source
        self.text = f"\n{text}\n"
        self.parsed_code: set[str] = set()
        self.weight = len(source) * _OUTLINE_BYTES_PER_CHARACTER
        """An estimate of the memory that this module holds, in bytes."""
        self._line_checkpoints = [(0, 0)]
        """Sorted `(offset, line number)` pairs, from which `get_line_number` resumes counting."""
        self._memoized: dict[Hashable, Any] = {}
        self._contains: dict[str, bool] = {}
        self._nodes_by_word: dict[str, list[OutlineNode]] = {}

    def memoize[AnswerT](self, key: Hashable, compute: Callable[[], AnswerT]) -> AnswerT:
        """Return the result of `compute()`, cached under `key`.

        `compute` must depend only on this module's text, because the cache outlives a check.
        """
        if key not in self._memoized:
            self._memoized[key] = compute()
        value: AnswerT = self._memoized[key]
        return value

    @cached_property
    def masked(self) -> str:
        return outline.mask_strings_and_comments(self.text)

    @cached_property
    def outline_nodes(self) -> list[OutlineNode]:
        spans = outline.split_statements(self.masked, 0, len(self.masked), "")
        return [OutlineNode(self, None, *span) for span in spans]

    @property
    def has_outline(self) -> bool:
        """Whether `outline_nodes` has already been computed."""
        return "outline_nodes" in vars(self)

    @cached_property
    def is_unbalanced(self) -> bool:
        """Whether a string or bracket is unclosed, which makes the outline unreliable."""
        return (
            outline.UNTERMINATED_STRING in self.masked
            or outline.count_open_brackets(self.masked) != 0
        )

    @cached_property
    def _normalized_text(self) -> str:
        return byte_search.normalize_identifiers(self.text)

    @cached_property
    def is_normalized(self) -> bool:
        """Whether `text` is already in NFKC form, so that a name can be searched for directly."""
        return self._normalized_text == self.text

    def may_contain(self, word: str) -> bool:
        """Return whether `word` is a substring of the normalized text."""
        if word not in self._contains:
            self._contains[word] = word in self._normalized_text
        return self._contains[word]

    def may_contain_word(self, word: str) -> bool:
        """Return whether `word` may occur as a whole identifier in the normalized text."""
        return bool(byte_search.find_word_offsets(word, self._normalized_text))

    def find_nodes_containing(self, *words: str) -> list[OutlineNode]:
        """Return the innermost outline nodes that contain one of `words` as a substring."""
        present_words = [word for word in words if self.may_contain(word)]
        if present_words and not self.is_normalized:
            return [
                node for node in self.iter_all_nodes() if any(map(node.may_contain, present_words))
            ]
        return self.find_nodes_at(
            offset
            for word in present_words
            for offset in byte_search.find_substring_offsets(word, self.text)
        )

    def find_nodes_with_word(self, word: str) -> list[OutlineNode]:
        """Return the innermost outline nodes that may contain `word` as a whole identifier."""
        if not self.is_normalized:
            return [node for node in self.find_nodes_containing(word) if word in node.text_words]
        if word not in self._nodes_by_word:
            self._nodes_by_word[word] = self.find_nodes_at(
                byte_search.find_word_offsets(word, self.text)
            )
        return self._nodes_by_word[word]

    def find_nodes_with_words(self, words: frozenset[str]) -> list[OutlineNode]:
        """Return the innermost outline nodes that may contain one of `words`, in source order."""
        if not self.is_normalized:
            nodes = self.find_nodes_containing(*words)
            return [node for node in nodes if not words.isdisjoint(node.text_words)]
        return self.find_nodes_at(byte_search.find_offsets_of_words(words, self.text))

    def find_nodes_at(self, offsets: Iterable[int]) -> list[OutlineNode]:
        """Return the innermost outline nodes at `offsets` in `text`, sorted and unique."""
        nodes = (_find_innermost_node(self.outline_nodes, offset) for offset in sorted(offsets))
        return [node for node in dict.fromkeys(nodes) if node]

    @cached_property
    def star_imports(self) -> list[ImportBinding]:
        nodes = self.find_nodes_at(byte_search.find_star_import_offsets(self.text))
        imports = (imported for node in nodes for imported in node.imports)
        return [imported for imported in imports if imported.name == "*"]

    def get_parser_input(self, start: int, end: int) -> str:
        """Return `text[start:end]` without line-leading form feeds, which LibCST reads as
        indentation.
        """
        if "\f" not in self.text[start:end]:
            return self.text[start:end]
        pieces = []
        for form_feed in re.compile(r"(?<=\n)[ \t\f]*\f").finditer(self.masked, start, end):
            pieces.append(self.text[start : form_feed.start()])
            start = form_feed.end()
        return "".join([*pieces, self.text[start:end]])

    def get_line_number(self, offset: int) -> int:
        index = bisect_right(self._line_checkpoints, offset, key=itemgetter(0))
        start, line = self._line_checkpoints[index - 1]
        line += self.text.count("\n", start, offset)
        self._line_checkpoints.insert(index, (offset, line))
        return line

    def iter_all_nodes(self) -> Iterator[OutlineNode]:
        for node in self.outline_nodes:
            yield from node.iter_with_members()

    @cached_property
    def python_error(self) -> Exception | None:
        """The error with which the running Python rejects this file, or None.

        The parser needs 100 bytes for each character, so it first gets the statements in batches.
        Only `global` and `__future__` statements can be invalid because of an earlier batch.
        """
        text, starts = self.text, [1]
        for node in self.outline_nodes:
            if node.start - starts[-1] > _CHARACTERS_PER_BATCH:
                starts.append(node.start)
        batches = [text[start:end] for start, end in pairwise([*starts, len(text)])]
        has_context = len(batches) > 1 and (
            self.masked.find("__future__", starts[1]) >= 0 or "\nglobal" in self.masked
        )
        if not has_context and not any(map(find_python_error, batches)):
            return None
        return find_python_error(text[1:])


def mangle_name(name: str, class_name: str) -> str:
    """Apply Python's private name mangling to `name`: `__saved` in class `A` is `_A__saved`."""
    prefix = class_name.lstrip("_")
    is_private = prefix and name.startswith("__") and not name.endswith("__")
    return f"_{prefix}{name}" if is_private else name


def unmangle_name(name: str, class_name: str) -> str:
    """Invert `mangle_name`: return `name` as written in the body of `class_name`."""
    source_name = name[len(class_name.lstrip("_")) + 1 :]
    return source_name if "__" in name and mangle_name(source_name, class_name) == name else name


def _find_innermost_node(nodes: list[OutlineNode], offset: int) -> OutlineNode | None:
    index = bisect_right(nodes, offset, key=lambda node: node.start)
    if not index or offset >= nodes[index - 1].end:
        return None
    node = nodes[index - 1]
    is_in_body = node.members and offset >= node.body_start
    return _find_innermost_node(node.members, offset) if is_in_body else node
