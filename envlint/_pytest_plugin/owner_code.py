"""Name and locate the test, fixture or setup method that caused a leak, and its line."""

import ast
import inspect
import linecache
import re
import warnings
from typing import Any

import pytest

from envlint._pytest_plugin.report.records import OwnerCode, OwnerRole
from envlint._pytest_plugin.watch.origins import CallSite, FrameResolver
from envlint._pytest_plugin.watch.owner_changes import RuntimeLeak, RuntimeOwner, RuntimeOwnerKind

_XUNIT_FIXTURE_NAME = re.compile(
    r"_+(?:xunit|unittest)_(setup_module|setup_class|setUpClass)_fixture_.*"
)
_SETUP_AND_TEARDOWN_NAMES = frozenset(
    {
        *("setUp", "asyncSetUp", "setUpClass", "setUpModule", "setUpTestData"),
        *("tearDown", "asyncTearDown", "tearDownClass", "tearDownModule"),
        *("setup_function", "setup_method", "setup_class", "setup_module"),
        *("teardown_function", "teardown_method", "teardown_class", "teardown_module"),
    }
)


class OwnerCodeLocator:
    """Maps call sites to the project's definitions, named as in the linter's findings."""

    def __init__(self, project: FrameResolver) -> None:
        self._project = project
        self._scopes_by_path: dict[str, dict[int, str]] = {}
        self._fixture_sites: dict[object, CallSite | None] = {}
        self._fixtures: set[tuple[str, str]] = set()

    def register_fixture(self, fixturedef: pytest.FixtureDef[Any]) -> CallSite | None:
        """Record `fixturedef` as a fixture, and return its definition site (None in a library)."""
        if fixturedef not in self._fixture_sites:
            code = getattr(inspect.unwrap(fixturedef.func), "__code__", None)
            site = None
            if code and (path := self._project.get_relative_path(code.co_filename)):
                site = CallSite(path, code.co_firstlineno)
                self._fixtures.add((path, code.co_name))
            self._fixture_sites[fixturedef] = site
        return self._fixture_sites[fixturedef]

    def find_owner_code(self, leak: RuntimeLeak) -> OwnerCode | None:
        """Return the outermost test, fixture, setup method or module on the stack of `leak.write`.

        Fall back to the first line of the owner's definition, or None if that is not in the
        project.
        """
        for site in reversed(leak.write.origin.sites if leak.write else ()):
            if role := self._classify_site(leak.owner, site):
                return OwnerCode(role, site.path, self.get_scope_name(site), site.line)
        # The write came from a thread, a library's fixture, or a registered cleanup callback.
        role, definition_site = OwnerRole.FIXTURE, leak.owner.defined_at
        if leak.owner.kind is RuntimeOwnerKind.TEST and isinstance(
            leak.owner.node, pytest.Function
        ):
            filename, line, _ = leak.owner.node.reportinfo()
            path = self._project.get_relative_path(str(filename))
            role, definition_site = (
                OwnerRole.TEST,
                CallSite(path, (line or 0) + 1) if path else None,
            )
        return (
            OwnerCode(
                role,
                definition_site.path,
                self.get_scope_name(definition_site),
                definition_site.line,
            )
            if definition_site
            else None
        )

    def _classify_site(self, owner: RuntimeOwner, site: CallSite) -> OwnerRole | None:
        """Return the role of the definition that contains `site`, or None for a helper function."""
        if owner.kind is RuntimeOwnerKind.IMPORT:
            return OwnerRole.IMPORT if site.path == owner.name else None
        name = self.get_scope_name(site).rpartition(".")[2]
        if (site.path, name) in self._fixtures:
            return OwnerRole.FIXTURE
        if name in _SETUP_AND_TEARDOWN_NAMES:
            return OwnerRole.SETUP
        if owner.kind is not RuntimeOwnerKind.TEST:
            return None
        if hasattr(owner.node, "dtest"):
            return OwnerRole.DOCTEST
        return OwnerRole.TEST if name == getattr(owner.node, "originalname", None) else None

    def get_scope_name(self, site: CallSite) -> str:
        """Return the qualified name of the definition at `site`, such as `TestApi.test_key`.

        A line of a nested function maps to the enclosing function, and a module-level line to "".
        """
        if site.path not in self._scopes_by_path:
            scopes = self._scopes_by_path.setdefault(site.path, {})
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    _index_scopes(ast.parse(self.read_source(site.path)), "", scopes)
            except SyntaxError, ValueError, RecursionError:
                pass  # a doctest's text file
        return self._scopes_by_path[site.path].get(site.line, "")

    def read_source(self, path: str) -> str:
        return "".join(linecache.getlines(self._project.get_absolute_path(path)))


def _index_scopes(parent: ast.AST, prefix: str, scopes: dict[int, str]) -> None:
    """Add to `scopes` the qualified name for each line of each definition under `parent`."""
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            start = min(part.lineno for part in (node, *node.decorator_list))
            name = prefix + node.name
            scopes.update(dict.fromkeys(range(start, (node.end_lineno or start) + 1), name))
            if isinstance(node, ast.ClassDef):
                _index_scopes(node, f"{name}.", scopes)
        elif not isinstance(node, ast.expr):
            _index_scopes(node, prefix, scopes)


def get_fixture_name(fixturedef: pytest.FixtureDef[Any], request: Any) -> str:
    """Return a name such as `test_api.py::client`, or `test_api.py::Case::setUpClass`."""
    name = _XUNIT_FIXTURE_NAME.sub(r"\1", fixturedef.argname)
    return f"{request.node.nodeid}::{name}".removeprefix("::")


def is_session_configuration(fixturedef: pytest.FixtureDef[Any], request: Any) -> bool:
    """Return whether the fixture is an autouse session fixture, whose writes are not leaks."""
    if request.scope != "session":
        return False
    if hasattr(fixturedef, "_autouse"):
        return bool(fixturedef._autouse)
    by_node = request._fixturemanager._nodeid_autousenames  # before pytest 8.4
    return fixturedef.argname in by_node.get(fixturedef.baseid, ())
