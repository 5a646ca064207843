"""The unit that `envlint-hunt --fix` keeps or reverts, and the identity of a leak across runs."""

from typing import NamedTuple

from envlint._base.nodeids import strip_parameter_id
from envlint._pytest_plugin.report.records import LeakRecord

type LeakId = tuple[str, str]
"""The owner of a leak, without its parameter ID, and the key of the leaked resource."""


def get_leak_id(leak: LeakRecord) -> LeakId:
    return strip_parameter_id(leak.owner), leak.key


class LeakFix(NamedTuple):
    """The edit for one variable in one definition, which is applied whole or not at all."""

    path: str
    scope: str
    """The qualified name of the definition; empty for the top level of the module."""
    variable: str | None
    """None for the working directory, or for a variable with a computed name."""
    leak_ids: frozenset[LeakId]
    """The observed leaks that the edit should remove; empty for a finding that did not leak."""
    is_guard: bool = False
    """Whether the edit guards the owners of `leak_ids`, instead of rewriting a finding's write."""

    @property
    def keys(self) -> set[str]:
        """The keys of the leaked resources."""
        return {key for _, key in self.leak_ids}
