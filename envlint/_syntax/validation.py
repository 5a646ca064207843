"""Check the syntax of a whole file, since the analysis parses only the parts that it needs."""

from itertools import pairwise

from envlint._syntax.limits import (
    MAX_TOKENS,
    NotAnalyzed,
    ResourcesExhausted,
    describe_exceeded_limit,
    has_more_tokens,
)
from envlint._syntax.modules import Module


def validate_module(module: Module) -> None:
    """Raise `NotAnalyzed` unless `module` is valid Python within the size limits."""
    text, masked = module.text, module.masked
    if has_more_tokens(MAX_TOKENS, text, masked):
        raise NotAnalyzed(f"the file exceeds the limit of {MAX_TOKENS:,} tokens")
    if not (error := module.python_error):
        return
    if "\0" in text:
        raise NotAnalyzed("the file contains a null byte", module.get_line_number(text.index("\0")))
    if (conflict := masked.find("\n<<<<<<< ")) >= 0:
        raise NotAnalyzed(
            "the file contains a merge conflict", module.get_line_number(conflict + 1)
        )
    for start, end in pairwise([1, *(node.start for node in module.iter_all_nodes()), len(text)]):
        if limit_message := describe_exceeded_limit(text[start:end], masked[start:end]):
            raise NotAnalyzed(limit_message, module.get_line_number(start))
    if not isinstance(error, SyntaxError):
        error_class = ResourcesExhausted if isinstance(error, MemoryError) else NotAnalyzed
        raise error_class(f"Python cannot parse the file: {error}")
    line = min(error.lineno or 1, module.get_line_number(len(text.rstrip("\n"))))
    raise NotAnalyzed(f"syntax error: {error.msg}", line)
