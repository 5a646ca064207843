"""All that a front end may use of the checker and the fixer. `lint-imports` enforces that.

| To | Use |
| --- | --- |
| check or fix one text | `Checker` |
| check or fix a project once | `ProjectCheck` |
| check single files repeatedly, with overlays or a cache | `Workspace`, `ResultCache` |
| build the patch for any subset of a run's leaks | `FixPlanner` |

The other names are their arguments and results. Each import is lazy, so that a front end loads only
what it uses.
"""

lazy from envlint._checker import Checker
lazy from envlint._fixes.safety.leak_usage import LeakUsage
lazy from envlint._fixes.session_directories import SessionPath
lazy from envlint._interpreter.entry_points import DefinitionRef
lazy from envlint._project.files import Dependencies, DependencyKind
lazy from envlint._run_reports.leak_fix import LeakFix, LeakId, get_leak_id
lazy from envlint._run_reports.observed_leaks import resolve_nodeid
lazy from envlint._syntax.libcst_startup import defer_libcst_initialization
lazy from envlint._workspace.cache import ResultCache
lazy from envlint._workspace.fix_planner import FixPlanner
lazy from envlint._workspace.project_check import BaselineMode, CheckOptions, FixMode, ProjectCheck
lazy from envlint._workspace.report import CheckReport, ProgressListener
lazy from envlint._workspace.workspace import CheckTarget, FileResult, Workspace, get_baseline_path

__all__ = [
    "BaselineMode",
    "CheckOptions",
    "CheckReport",
    "CheckTarget",
    "Checker",
    "DefinitionRef",
    "Dependencies",
    "DependencyKind",
    "FileResult",
    "FixMode",
    "FixPlanner",
    "LeakFix",
    "LeakId",
    "LeakUsage",
    "ProgressListener",
    "ProjectCheck",
    "ResultCache",
    "SessionPath",
    "Workspace",
    "defer_libcst_initialization",
    "get_baseline_path",
    "get_leak_id",
    "resolve_nodeid",
]
