"""The command defers LibCST's initialization. The installed LibCST must behave as without that."""

import subprocess
import sys

SCRIPT = """\
import inspect, sys
from envlint._facade import defer_libcst_initialization

if sys.argv[1] == "deferred":
    defer_libcst_initialization()
import libcst
from libcst.metadata import MetadataWrapper, PositionProvider

tree = libcst.parse_module(sys.stdin.read())
has_provider = "libcst.metadata.scope_provider" in sys.modules
print("__dataclass_params__" in vars(libcst.Call), has_provider, file=sys.stderr)
positions = MetadataWrapper(tree).resolve(PositionProvider)
print(tree, tree.code, *positions.values())
for name in libcst.__all__:
    cls = getattr(libcst, name)
    if isinstance(cls, type) and issubclass(cls, libcst.CSTNode) and not inspect.isabstract(cls):
        try:
            print(cls())
        except (TypeError, libcst.CSTValidationError) as error:
            print(error)
        print(cls.__match_args__, cls.__hash__ is libcst.CSTNode.__hash__)
"""
SOURCE = """\
import os

@decorator(key=[*items], **{1: -2})
def function(a, /, b=f"{a!r:>{b}}", *c):  # comment
    try:
        os.environ["A"] += "1" "2"
    except E as error:
        yield lambda: (item for item in c if a < item)
"""


def test_deferred_initialization_saves_work_and_changes_no_node():
    deferred, eager = (
        subprocess.run(
            [sys.executable, "-c", SCRIPT, mode],
            input=SOURCE,
            capture_output=True,
            text=True,
            check=True,
        )
        for mode in ("deferred", "eager")
    )
    assert SOURCE in deferred.stdout
    assert deferred.stdout == eager.stdout
    assert (deferred.stderr, eager.stderr) == ("False False\n", "True True\n")
