"""Decide from the text of `conftest.py` files that their autouse fixtures precede `monkeypatch`.

pytest sets up autouse fixtures first, from the outermost `conftest.py` inwards. A patch that is set
up before `monkeypatch` ends after it, so the two are nested correctly.
"""

from envlint._library_specs.scopes import Scope
from envlint._syntax.byte_search import find_word_offsets
from envlint._syntax.modules import Module, OutlineNode

_INDEPENDENT_FIXTURES = {"request", "tmp_path", "tmpdir", "tmp_path_factory", "capsys", "caplog"}
"""pytest's fixtures that do not request `monkeypatch`."""
_DYNAMIC_REQUEST_WORDS = ("pytest_plugins", "import_plugin", "fixturenames", "getfixturevalue")


def may_set_up_monkeypatch(conftest: Module) -> bool:
    """Return whether an autouse fixture or a plugin of `conftest` may request `monkeypatch`."""
    if any(map(conftest.may_contain, _DYNAMIC_REQUEST_WORDS)) or conftest.star_imports:
        return True
    return any(map(_may_request_fixture, conftest.find_nodes_containing("autouse"))) or any(
        _may_be_fixture(conftest, imported.name)
        for node in conftest.outline_nodes
        for imported in node.imports
        if imported.attribute and imported.module != "__future__"
    )


def _may_request_fixture(node: OutlineNode) -> bool:
    if not node.fixture:
        return True
    is_function_scoped = node.fixture.scope in (Scope.FUNCTION, None)
    return is_function_scoped and not _INDEPENDENT_FIXTURES.issuperset(node.facts.parameters)


def _may_be_fixture(conftest: Module, name: str) -> bool:
    """Return whether `conftest` uses the imported `name` only as a parameter, or not at all."""
    users = conftest.find_nodes_at(find_word_offsets(name, conftest.masked))
    return all(node.imports or name in node.facts.parameters for node in users)
