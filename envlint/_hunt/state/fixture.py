"""Write an autouse fixture that restores the polluted state after each test."""

import builtins
import json
import keyword
import re
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from envlint._hunt.state.records import AccessPath, SlotKind, StateChange

# For each kind of slot: the expression that saves it, and the statements that restore it.
_TEMPLATES: dict[SlotKind, tuple[str | None, str]] = {
    SlotKind.ATTRIBUTE: ("{object}.{name}", "{object}.{name} = {saved}"),
    # `vars` keeps a descriptor, such as a `staticmethod`, that attribute access would call.
    SlotKind.CLASS_ATTRIBUTE: ("vars({object})[{key}]", "{object}.{name} = {saved}"),
    SlotKind.ENTRY: ("{object}[{key}]", "{object}[{key}] = {saved}"),
    SlotKind.DICT: (
        "dict({object})",
        "for key in {object}.keys() - {saved}.keys():\n    del {object}[key]\n"
        "{object}.update({saved})",
    ),
    SlotKind.LIST: ("list({object})", "{object}[:] = {saved}"),
    SlotKind.SET: ("set({object})", "{object}.clear()\n{object}.update({saved})"),
    SlotKind.DEQUE: ("list({object})", "{object}.clear()\n{object}.extend({saved})"),
    SlotKind.CACHE: (None, "{object}.cache_clear()"),
    SlotKind.RANDOM: ("{object}.getstate()", "{object}.setstate({saved})"),
    SlotKind.CONTEXT_VARIABLE: ("{object}.get()", "{object}.set({saved})"),
    SlotKind.VARIABLE: (
        "{object}.get({key})",
        "{object}.pop({key}, None)\nif {saved} is not None:\n    {object}[{key}] = {saved}",
    ),
    SlotKind.DIRECTORY: ("{object}.getcwd()", "{object}.chdir({saved})"),
}
_DELETE_ATTRIBUTE = "with contextlib.suppress(AttributeError):\n    del {object}.{name}"
_DELETE_ENTRY = "{object}.pop({key}, None)"


def format_fixture(changes: Sequence[StateChange], scope: str = "function") -> str:
    """Return the text of a `conftest.py` with a fixture of `scope` that undoes `changes`."""
    imports: set[str] = set()
    used_names = {"contextlib", "importlib", "key", "pytest", "request", *vars(builtins)}
    root_names: dict[str, str] = {}
    setup: list[str] = []
    teardown: list[str] = []

    def allocate_name(preferred_name: str) -> str:
        name = re.sub(r"\W|^\d", "_", preferred_name)
        while name in used_names or keyword.iskeyword(name):
            name += "_"
        used_names.add(name)
        return name

    def bind_root(path: AccessPath) -> str:
        if path.root not in root_names:
            name = root_names[path.root] = allocate_name(path.root.rpartition(".")[2])
            if path.is_fixture:
                setup.append(f'{name} = request.getfixturevalue("{path.root}")')
            elif name == path.root and name in ("logging", "os", "random", "sys"):
                imports.add(name)
            else:  # Unlike `import a.b`, this also works if a function `a.b` shadows the module.
                imports.add("importlib")
                setup.append(f'{name} = importlib.import_module("{path.root}")')
        return root_names[path.root]

    # An attribute is restored before the content of the object that it held.
    for change in sorted(changes, key=lambda change: len(change.path.name)):
        save, restore = _TEMPLATES[change.kind]
        if change.was_absent and change.kind is SlotKind.CONTEXT_VARIABLE:
            save = "{object}.get(None)"
        elif change.was_absent and change.key:
            save = None
            restore = _DELETE_ENTRY if change.kind is SlotKind.ENTRY else _DELETE_ATTRIBUTE
        if restore is _DELETE_ATTRIBUTE:
            imports.add("contextlib")
        last_word = re.findall(r"[^\W\d]\w*", change.name)[-1].strip("_").lower()
        fields = {
            "object": change.path.template.format(bind_root(change.path)),
            "name": change.key,
            "key": json.dumps(change.key),
            "saved": allocate_name(f"saved_{last_word}"),
        }
        if save:
            setup.append(f"{fields['saved']} = {save.format_map(fields)}")
        teardown.append(restore.format_map(fields))
    fixtures = sorted({change.path.root for change in changes if change.path.is_fixture})
    if fixtures:
        condition = " or ".join(f'"{name}" not in request.fixturenames' for name in fixtures)
        setup.insert(0, f"if {condition}:\n    yield\n    return")
    scope_argument = "" if scope == "function" else f', scope="{scope}"'
    return "\n".join(
        [
            *(f"import {name}" for name in sorted(imports)),
            "\nimport pytest\n\n",
            f"@pytest.fixture(autouse=True{scope_argument})",
            f"def restore_state({'request' if fixtures else ''}):",
            textwrap.indent("\n".join([*setup, "yield", *teardown]), "    "),
        ]
    ).lstrip()


class TestedFixture(NamedTuple):
    source: str
    fixes_order: bool
    """Whether the victim passes with it in the whole failing order, not only after the polluter."""
    broken_tests: list[str]
    """The tests that pass in that order without the fixture, and fail with it."""
