"""Find the imports whose last use a fix removes."""

import ast
import re
from collections.abc import Iterator

from envlint._base.findings import apply_edits
from envlint._fixes.editing.edit_buffer import LineEdit
from envlint._fixes.editing.snippets import count_name_reads, parse_line
from envlint._fixes.editing.source_lines import SourceLines
from envlint._project.project import Project
from envlint._project.test_paths import get_module_stem
from envlint._syntax.facts import Facts
from envlint._syntax.modules import Module, OutlineNode

_DOCTEST_PATTERN = re.compile(r"^\s*(?:>>>|\.\.\.) +(.*)", re.MULTILINE)


def is_left_unused(project: Project, source: SourceLines, edits: list[LineEdit], name: str) -> bool:
    """Return whether the global `name` is read in `source` before `edits`, and not after them."""
    module = source.module
    edited = {*module.find_nodes_at(edit.line.start + edit.line.code_start for edit in edits)}
    if not all(node in edited for node in _iter_readers(module, name)):
        return False
    text = apply_edits(module.source, (edit.build_text_edit(source) for edit in edits))
    is_unread = not any(_iter_readers(Module(module.path, text), name))
    return (
        is_unread and any(_iter_readers(module, name)) and not _is_exported(project, module, name)
    )


def _iter_readers(module: Module, name: str) -> Iterator[OutlineNode]:
    """Yield the nodes that read the global `name`, also in a string annotation or a doctest."""
    for node in module.find_nodes_with_word(name):
        facts = node.facts
        texts = (getattr(each.value, "value", "") for each in facts.find_nodes(ast.Expr))
        code = [line for text in texts for line in _DOCTEST_PATTERN.findall(str(text))]
        for child in facts.parents:
            if annotation := getattr(child, "annotation", None) or getattr(child, "returns", None):
                code += Facts(annotation).strings
        body = Facts(*facts.definition.body) if node.is_function and facts.definition else Facts()
        is_local = name in {*facts.parameters, *body.bound_names} - facts.global_names
        local_count = count_name_reads([body])[name] if is_local else 0
        if count_name_reads([facts, *map(parse_line, code)])[name] > local_count:
            yield node


def _is_exported(project: Project, module: Module, name: str) -> bool:
    """Return whether `__all__`, a patch target or another file references `name` in `module`."""
    stem = get_module_stem(module.path)
    for user in [module, *project.iter_importers(module.path)]:
        if any(imported.module.rpartition(".")[2] == stem for imported in user.star_imports):
            return True
        for facts in (node.facts for node in user.find_nodes_with_word(name)):
            references = {*facts.attribute_chains, *facts.strings}
            references.update(imported.origin for imported in facts.imports)
            if user is module and not facts.names.isdisjoint(("__all__", "__name__")):
                references.update(f"{stem}.{text.lstrip('.')}" for text in facts.strings)
            if any(f".{stem}.{name}." in f".{reference}." for reference in references):
                return True
    return False
