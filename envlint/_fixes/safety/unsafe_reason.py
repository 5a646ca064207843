"""The result of the safety analysis for a fix that is not safe."""

from typing import NamedTuple

from envlint._base.findings import UnsafeKind
from envlint._interpreter import values as v
from envlint._interpreter.state import Resource, ResourceKind


class UnsafeReason(NamedTuple):
    """What may go wrong after a fix, and what the user can do about it."""

    reason: str
    advice: str = ""
    is_incorrect: bool = False
    """Whether the fixed code would itself be wrong, so that not even an unsafe fix is offered."""
    path: str | None = None
    """The file that the reason is about. A fix in that file may remove the reason."""
    line: int = 0
    """The line in `path`: of the dependent test, or of the leak to fix first."""
    kind: UnsafeKind = "other"
    """The category that callers test, so that no behavior depends on the message text."""
    resource: Resource | None = None
    """The leaked resource that the reason is about, if it concerns only one."""

    def __str__(self) -> str:
        return f"{self.reason}; {self.advice}" if self.advice else self.reason


def get_resource_name(resource: Resource) -> str:
    """Return the name of `resource` for use after "the leaked" in a message."""
    if resource.kind is ResourceKind.BINDING:
        return "os.environ"
    return v.get_string(resource.key) or "working directory"


def describe_protective_leak(test: str, resource: Resource, location: str = "") -> UnsafeReason:
    """Return the reason for a leak that keeps `test` away from real files or accounts."""
    reason = f"without the leaked {get_resource_name(resource)}, {test} may modify real files"
    if resource.kind is ResourceKind.DIRECTORY:
        advice = "give that test its own directory with monkeypatch.chdir"
    else:
        reason += " or accounts"
        advice = "set it to a temporary value for the whole session in conftest.py"
    return UnsafeReason(reason + location, advice, kind="protective-leak")
