"""ENV902: the ENV codes in `noqa` comments that hide nothing."""

from envlint._analysis.analysis import Analysis
from envlint._base.findings import Finding, Fix
from envlint._base.noqa import NoqaComments, NoqaDirective
from envlint._base.rules import RULES, RuleCode
from envlint._project.files import get_read_paths
from envlint._syntax.modules import Module
from envlint._syntax.validation import validate_module


def find_unused_noqa(analysis: Analysis, noqa: NoqaComments) -> list[Finding]:
    """A code is in use if it would hide a finding under any selection of rules."""
    directives = noqa.find_directives()
    if not directives or analysis.limit_errors or _has_unparsable_dependency(analysis):
        return []
    codes_by_line = {
        finding.line: {leak.code for leak in leaks}
        for finding, leaks in analysis.build_findings(frozenset(RULES))
    }
    findings = []
    for directive in directives:
        # No reading of the source can tell whether a test leaks at run time.
        used = {RuleCode.LEAKED_AT_RUN_TIME, RuleCode.UNUSED_NOQA}.union(
            *(codes_by_line.get(line, ()) for line in directive.covered_lines or codes_by_line)
        )
        unused = [
            listed_code
            for listed_code in directive.codes
            if listed_code.startswith("ENV")
            and not any(directive.matches_code(listed_code, code) for code in used)
        ]
        if unused and not noqa.is_suppressed(directive.line, RuleCode.UNUSED_NOQA):
            findings.append(_build_finding(analysis.module, noqa, directive, unused))
    if findings:  # The analysis of a file without a seed may have skipped this.
        validate_module(analysis.module)
    return findings


def _has_unparsable_dependency(analysis: Analysis) -> bool:
    """The test that shows the leak may be in a file that cannot be parsed."""
    project = analysis.tracer.context.project
    read = [path for path in get_read_paths(project.files.dependency_keys) if path.endswith(".py")]
    return any(project.files.read(path) and project.get_module(path) is None for path in read)


def _build_finding(
    module: Module, noqa: NoqaComments, directive: NoqaDirective, unused: list[str]
) -> Finding:
    names = ", ".join(dict.fromkeys(unused))
    edit = noqa.build_removal_edit(directive, unused)
    scopes = [
        outline_node.qualified_name
        for outline_node in module.iter_all_nodes()
        if module.get_line_number(outline_node.header_start)
        <= directive.line
        <= module.get_line_number(outline_node.end - 1)
    ]
    return Finding(
        module.path,
        directive.line,
        directive.match.start() + 1,
        directive.line,
        directive.codes_end + 1,
        RuleCode.UNUSED_NOQA,
        f"the noqa for {names} hides nothing; remove it",
        scope=scopes[-1] if scopes else "",
        fix=Fix(f"Remove the unused noqa for {names}", (edit,), safe=True),
    )
