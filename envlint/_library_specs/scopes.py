"""The scopes of pytest's fixtures, which unittest's setup functions and imports have too."""

from enum import StrEnum


class Scope(StrEnum):
    """How long a setup stays active. Each member equals its name in pytest, such as "module".

    From the highest to the lowest, each encloses the next:

        IMPORT > SESSION > PACKAGE > MODULE > CLASS > FUNCTION
    """

    IMPORT = "import"
    """The top-level code of a module, which has no teardown. No fixture has this scope."""
    SESSION = "session"
    PACKAGE = "package"
    MODULE = "module"
    CLASS = "class"
    FUNCTION = "function"

    def is_higher_than(self, other: Scope) -> bool:
        """Return whether this scope encloses `other`. The `<` of `str` compares only names."""
        return _DEPTHS[self] < _DEPTHS[other]


_DEPTHS = {scope: depth for depth, scope in enumerate(Scope)}
FIXTURE_SCOPES = tuple(scope for scope in Scope if scope is not Scope.IMPORT)
"""The scopes that a fixture can have, highest first."""


def parse_fixture_scope(name: str | None) -> Scope | None:
    """Return the scope that pytest calls `name`, or None if there is none."""
    return Scope(name) if name in FIXTURE_SCOPES else None
