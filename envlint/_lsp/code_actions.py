"""List a document's code actions from what is already known, and build the edits of one.

A listed action has no edits, only an `ActionData`. The list therefore needs no analysis, and the
edits come from a result that is verified when the user applies the action.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from lsprotocol import types
from pygls.exceptions import JsonRpcInvalidParams

from envlint._base.findings import Edit, Finding
from envlint._base.noqa import NoqaComments
from envlint._base.printable import escape_unprintable
from envlint._base.rules import RuleCode
from envlint._lsp.document import Document
from envlint._lsp.session import DocumentResult, Stage
from envlint._lsp.translator import ProtocolTranslator, describe_missing_fix

FIX_ALL_KIND = "source.fixAll.envlint"
QUICK_FIX_KIND = types.CodeActionKind.QuickFix.value


class ActionType(StrEnum):
    SAFE_FIX = "safe-fix"
    UNSAFE_FIX = "unsafe-fix"
    NOQA = "noqa"
    FIX_ALL = "fix-all"
    FIX_ON_SAVE = "fix-on-save"
    """Like `FIX_ALL`, but shows no message if there is nothing to fix."""

    @property
    def required_stage(self) -> Stage:
        if self is ActionType.NOQA:
            return Stage.NONE
        is_quick_fix = self in (ActionType.SAFE_FIX, ActionType.UNSAFE_FIX)
        return Stage.QUICK_FIXES if is_quick_fix else Stage.FIX_ALL


class ActionData(NamedTuple):
    """The `data` of a code action. `line` and `code` identify the finding of a quick fix."""

    uri: str
    version: int
    action_type: ActionType
    line: int = 0
    code: str = ""

    @classmethod
    def from_json(cls, data: Any) -> ActionData:
        match data:
            case [str(uri), int(version), str(action_type), int(line), str(code)] if (
                action_type in ActionType and line >= 0
            ):
                return cls(uri, version, ActionType(action_type), line, code)
        raise JsonRpcInvalidParams("`data` must be that of a code action from this server")


class ActionUnavailableError(Exception):
    """The action has no edits to apply. The message tells the user why."""


def list_actions(
    document: Document, params: types.CodeActionParams, translator: ProtocolTranslator
) -> list[types.CodeAction]:
    actions = []
    if is_kind_requested(QUICK_FIX_KIND, params.context):
        findings = select_findings(document, params.range)
        name_counts = Counter(map(_format_resources, findings))
        for finding in findings:
            name = _format_resources(finding)
            subject = name if name_counts[name] == 1 else f"{name}, line {finding.line}"
            label = f"envlint ({finding.code}) {subject.lstrip(', ')}".rstrip()
            diagnostics = [translator.create_diagnostic(finding)]
            actions += [
                types.CodeAction(
                    escape_unprintable(f"{label}: {title}"),
                    QUICK_FIX_KIND,
                    diagnostics,
                    is_preferred=action_type is ActionType.SAFE_FIX and finding.fix is not None,
                    data=_create_data(document, action_type, finding.line, finding.code),
                )
                for title, action_type in _list_quick_fixes(finding)
            ]
    if action_type := select_fix_all_type(document, params.context):
        data = _create_data(document, action_type)
        actions.append(types.CodeAction("envlint: fix all", FIX_ALL_KIND, data=data))
    return actions


def _create_data(
    document: Document, action_type: ActionType, line: int = 0, code: str = ""
) -> list[object]:
    return list(ActionData(document.uri, document.version, action_type, line, code))


def select_findings(document: Document, selection: types.Range) -> list[Finding]:
    """Return the findings of `document` that overlap the lines of `selection`."""
    first_line, last_line = selection.start.line + 1, selection.end.line + 1
    return [
        finding
        for finding in document.findings
        if finding.line <= last_line and first_line <= finding.end_line
    ]


def _list_quick_fixes(finding: Finding) -> Iterator[tuple[str, ActionType]]:
    """Yield the title and type of each quick fix. An editor preselects the first."""
    if finding.code is RuleCode.NOT_ANALYZED:
        return
    if finding.fix and finding.fix.safe:
        yield finding.fix.title, ActionType.SAFE_FIX
    elif not (finding.fix or finding.no_fix):  # The fix is not planned yet.
        yield "Fix if it is safe", ActionType.SAFE_FIX
    if finding.code.is_leak:
        yield "Disable for this line with noqa", ActionType.NOQA
    if finding.fix and not finding.fix.safe:
        yield f"{finding.fix.title} (unsafe)", ActionType.UNSAFE_FIX


def _format_resources(finding: Finding) -> str:
    names = {"variable": "computed variable", "directory": "working directory"}
    return ", ".join(
        dict.fromkeys(
            variable or names.get(kind, "os.environ") for kind, variable in finding.resources
        )
    )


def select_fix_all_type(document: Document, context: types.CodeActionContext) -> ActionType | None:
    """Return the type of the "fix all" action for `context`, or None to omit the action."""
    if not is_kind_requested(FIX_ALL_KIND, context):
        return None
    is_automatic = context.trigger_kind == types.CodeActionTriggerKind.Automatic
    if not context.only:  # A menu of all actions, or an automatic request after a cursor move.
        result = document.result
        is_empty = result and result.stage is Stage.FIX_ALL and not result.fix_all_edits
        return None if is_automatic or is_empty or not document.findings else ActionType.FIX_ALL
    if context.trigger_kind == types.CodeActionTriggerKind.Invoked:
        return ActionType.FIX_ALL
    is_clean = document.stage is not Stage.NONE and not document.findings
    return None if is_automatic and is_clean else ActionType.FIX_ON_SAVE


def is_kind_requested(kind: str, context: types.CodeActionContext) -> bool:
    only = context.only
    return not only or any(
        kind == requested or kind.startswith(requested + ".") for requested in only
    )


def build_edits(document: Document, data: ActionData, result: DocumentResult) -> Sequence[Edit]:
    """Return the edits of the action `data`, or raise `ActionUnavailableError`.

    `result` must have reached the `required_stage` of the action type.
    """
    if data.action_type is ActionType.NOQA:
        if edit := NoqaComments(document.buffer.text).build_suppression_edit(data.line, data.code):
            return [edit]
        raise ActionUnavailableError(f"The noqa comment on line {data.line} cannot be extended.")
    if data.action_type.required_stage is Stage.FIX_ALL:
        if result.fix_all_edits:
            return result.fix_all_edits
        raise ActionUnavailableError(_explain_empty_fix_all(result))
    for finding in result.findings:
        if (finding.line, finding.code) == (data.line, data.code):
            if finding.fix and (finding.fix.safe or data.action_type is ActionType.UNSAFE_FIX):
                return finding.fix.edits
            raise ActionUnavailableError(f"Nothing was changed. {_explain_finding(finding)}")
    raise ActionUnavailableError(f"Line {data.line} no longer has this finding.")


def _explain_empty_fix_all(result: DocumentResult) -> str:
    if not result.is_checked:
        cause = "its settings are invalid" if result.settings_problem else "it is excluded"
        return f"This file is not checked, because {cause}."
    if not result.findings:
        return "This file has no findings to fix."
    first, *others = result.findings
    remainder = f" Other findings with their own reasons: {len(others)}." if others else ""
    return f"No finding in this file has a safe fix. {_explain_finding(first)}{remainder}"


def _explain_finding(finding: Finding) -> str:
    subject = ", ".join(filter(None, [f"Line {finding.line}", _format_resources(finding)]))
    return f"{subject}: {' '.join(describe_missing_fix(finding) or [finding.message])}"
