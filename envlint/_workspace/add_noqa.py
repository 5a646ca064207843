"""`--add-noqa`: suppress findings with comments."""

from envlint._base.disk import write_atomically
from envlint._base.findings import Edit, Finding, apply_edits
from envlint._base.noqa import NoqaComments
from envlint._base.source import encode_source
from envlint._workspace.workspace import Workspace


def add_noqa_comments(
    workspace: Workspace, path: str, findings: list[Finding], reason: str
) -> list[Finding]:
    """Add a `noqa` for each of `findings` to the file at `path`, and return those that got none.

    `reason` is appended to each new comment. Raises `WriteError`.
    """
    original = text = workspace.get_text(path)
    # With another code, a comment would hide all leaks of an unanalyzed file, or be unused.
    pending = [finding for finding in findings if finding.code.is_leak]
    # Findings on joined lines share one comment, which a round can edit only once.
    for _ in range(len(pending)):
        comments = NoqaComments(text)
        edits: dict[int, Edit] = {}
        for finding in pending:
            if not comments.is_suppressed(finding.line, finding.code) and (
                edit := comments.build_suppression_edit(finding.line, finding.code, reason)
            ):
                edits.setdefault(edit.start, edit)
        if not edits:
            break
        text = apply_edits(text, edits.values())
    if text == original:
        return findings
    data = workspace.original_bytes[path]
    write_atomically(path, encode_source(text, data), expected=data)
    comments = NoqaComments(text)
    return [
        finding for finding in findings if not comments.is_suppressed(finding.line, finding.code)
    ]
