"""Match the leaks that a run observed to those that static analysis finds."""

from envlint._analysis.classification import StaticLeak
from envlint._base.findings import Location
from envlint._checker import Checker
from envlint._interpreter import values as v
from envlint._interpreter.state import Resource, ResourceKind
from envlint._pytest_plugin.report.records import LeakAction, LeakRecord, RecordedResourceKind
from envlint._run_reports.observed_leaks import LocatedLeak


def get_leaked_resource(record: LeakRecord) -> Resource:
    """Return the interpreter's resource for `record`; `BINDING` means a replaced `os.environ`."""
    if record.state is not RecordedResourceKind.VARIABLE:
        is_directory = record.state is RecordedResourceKind.DIRECTORY
        return Resource(ResourceKind.DIRECTORY if is_directory else ResourceKind.BINDING)
    bypasses_environ = record.action in (LeakAction.PUTENV, LeakAction.UNSETENV)
    return Resource(
        ResourceKind.PUTENV if bypasses_environ else ResourceKind.VARIABLE, v.Const(record.key)
    )


class StaticLeakIndex:
    """The static leaks of one version of the project, computed for each file on demand.

    This includes leaks whose findings are ignored in the settings or suppressed by a comment.
    """

    def __init__(self, checker: Checker) -> None:
        self._checker = checker
        self._by_path: dict[str, list[StaticLeak]] = {}

    def find_match(self, located_leak: LocatedLeak) -> StaticLeak | None:
        """Return the static leak that corresponds to `located_leak`, or None.

        It must leak the same resource, and be in the same function or on a line of the observed
        stack. A static leak with a non-constant key matches any variable, but only by line.
        """
        resource = get_leaked_resource(located_leak.record)
        for frame in located_leak.run.resolve_stack(located_leak.record):
            for leak in self._get_leaks(frame.path):
                is_same_resource = _is_same_resource(leak.resource, resource)
                is_owner = located_leak.owner and get_definition_key(leak) == (
                    located_leak.owner.path,
                    located_leak.owner.function,
                )
                has_dynamic_key = (
                    resource.key and leak.resource.key and not v.get_string(leak.resource.key)
                )
                if (is_same_resource and is_owner) or (
                    (is_same_resource or has_dynamic_key) and _is_at_frame(leak, frame)
                ):
                    return leak
        return None

    def contains_leak(self, previous_leak: StaticLeak) -> bool:
        """Return whether `previous_leak`, from an earlier version of the files, remains."""
        return any(
            get_definition_key(leak) == get_definition_key(previous_leak)
            and v.get_string(leak.resource.key) == v.get_string(previous_leak.resource.key)
            for leak in self._get_leaks(previous_leak.site.definition.path)
        )

    def _get_leaks(self, path: str) -> list[StaticLeak]:
        if path not in self._by_path:
            self._by_path[path] = self._checker.find_leaks(path)
        return self._by_path[path]


def _is_same_resource(first: Resource, second: Resource) -> bool:
    return first.key == second.key if first.key else first == second


def get_definition_key(leak: StaticLeak) -> tuple[str, str]:
    """Return the path and qualified name of the definition with the write of `leak`."""
    return leak.site.definition.path, leak.site.definition.outline_node.qualified_name


def _is_at_frame(leak: StaticLeak, frame: Location) -> bool:
    """Return whether `frame` is on the write of `leak` or on its faulty restore."""
    sites = (
        site for site in (leak.site, leak.restore) if site and site.definition.path == frame.path
    )
    spans = (site.definition.get_span(site.node) for site in sites)
    return any(span.line <= frame.line <= span.end_line for span in spans)
