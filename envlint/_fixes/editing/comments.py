"""Decide which comments describe nothing but the code that a fix deletes or replaces."""

import re

_TASK_PATTERN = re.compile(
    r"\b(todo|fixme|xxx|hack|bug|nb|note|warning|workaround)\b|://|#\d|\b[a-z]+-\d+\b", re.I
)
_PRAGMA_PATTERN = re.compile(r"#\s*(noqa|nosec|(type|pragma|pylint|pyright|ruff|fmt):)")
_RESTORE_PATTERN = re.compile(
    r"restor|clean|clear|reset|revert|undo|remov|delet|unset|\bpop|back|return|tear|tid[yi]|leav"
    r"|sav(e|ing)|stor(e|ing)|remember|record|keep|preserv|orig|previous|\bold|current|initial"
    r"|leak|pollut|affect|afterward",
    re.I,
)
_FILLER_WORDS = frozenset(
    """a after again all an and any are as at avoid be before can change changed changes cwd
    dir directory do does don done down end env environ environment existing exists for from
    get go if in is it its later make next not now of off other our put s set so state sure t test
    tests that the them then this to up value values var variable variables vars was we were what
    when where will with working""".split()  # noqa: SIM905
)


def remove_obsolete_noqa(comment: str) -> str:
    """Return `comment` without a `noqa` of B003, since no replacement assigns to `os.environ`."""
    return re.sub(r"\s*#\s*noqa: *B003\s*$|\bB003, *|, *B003\b", "", comment)


def is_task(comment: str) -> bool:
    """Return whether `comment` has a marker such as TODO, a link or an issue number."""
    return bool(_TASK_PATTERN.search(comment))


def is_about_deleted_code(comments: list[str], code: str, *, may_describe_more: bool) -> bool:
    """Return whether the consecutive `comments` can be deleted together with `code`.

    A task never can. `may_describe_more` tells that other statements
    follow in the same paragraph; then every word must be about saving or restoring, or occur in
    `code`. So "Restore the old value" is deleted, and "Save the value and start the server" is not.
    """
    text = " ".join(comment for comment in comments if not _PRAGMA_PATTERN.match(comment))
    if is_task(text) or (text and not _RESTORE_PATTERN.search(text)):
        return False
    words = set(re.findall(r"[a-z]+", text.lower())) - set(re.findall(r"[a-z]+", code.lower()))
    other_words = [word for word in words - _FILLER_WORDS if not _RESTORE_PATTERN.search(word)]
    return not (may_describe_more and other_words)
