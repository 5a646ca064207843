"""Find and fix tests that leak environment variables or the working directory.

PYTEST_DONT_REWRITE: the sandbox imports this package before pytest starts, which would warn.
"""

__version__ = "0.2.0"
__all__ = [
    "Edit",
    "Finding",
    "Fix",
    "FixResult",
    "LeakedResource",
    "Location",
    "SettingsError",
    "SpanningFix",
    "check_source",
    "fix_source",
]

# pytest and flake8 import this package on every start, so it loads nothing until a name is used.
lazy from envlint._api import check_source, fix_source
lazy from envlint._base.errors import SettingsError
lazy from envlint._base.findings import (
    Edit,
    Finding,
    Fix,
    FixResult,
    LeakedResource,
    Location,
    SpanningFix,
)
