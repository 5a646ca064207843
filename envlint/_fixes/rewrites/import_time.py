"""Move a module's import-time writes into a module fixture, or into `setUpModule`.

Before:

    os.environ["MODE"] = "fast"

After:

    @pytest.fixture(scope="module", autouse=True)
    def _environment():
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setenv("MODE", "fast")
            yield
"""

import sys

from envlint._fixes.candidate_fix import CandidateFix, RestorePoint
from envlint._fixes.editing.edit_buffer import UnfixableError
from envlint._fixes.editing.monkeypatch_calls import WriteConverter
from envlint._fixes.editing.snippets import indent_code
from envlint._fixes.fix_targets import FixTarget
from envlint._fixes.rewrites import definitions
from envlint._fixes.rewrites.fix_builder import FileFixBuilder
from envlint._fixes.rewrites.write_context import find_reachable_functions
from envlint._interpreter.state import ResourceKind, WriteKind
from envlint._interpreter.values import get_string
from envlint._library_specs.lookup import PATH_FUNCTIONS
from envlint._library_specs.scopes import Scope
from envlint._syntax.accesses import find_accesses
from envlint._syntax.facts import Facts, FunctionNode, get_callee_name
from envlint._syntax.modules import OutlineNode

_FIXTURE_NAME = "_environment"
_STATE_INDEPENDENT_PREFIXES = (
    *("?.", "pytest.", "mock.", "patch.", "unittest.", "os.path."),
    *("Path.", "str.", "dict.", "list.", "set.", "range."),
)
_STATE_DEPENDENT_NAMES = ("abspath", "resolve", "expanduser", "expandvars")


def move_into_setup(target: FixTarget) -> CandidateFix:
    file, builder = target.file, FileFixBuilder(target.file)
    remedy = "move it into a fixture, or into conftest.py if the whole run needs it"
    if file.is_unittest:
        remedy = "move it into setUpModule, and undo it in tearDownModule"
    if not _is_movable(target):
        raise UnfixableError(remedy)
    if reason := _find_earlier_reader(target):
        raise UnfixableError(f"{reason}; {remedy}")
    if file.is_unittest:
        _add_module_setup(target, builder, remedy)
        return builder.build_fix("Move it into setUpModule", RestorePoint.MODULE_END)
    if any(leak.verb is WriteKind.CALLED for leak in target.leaks):
        manager, body = builder.format_snapshot_call(), _extract_writes(target, builder, "")
    else:
        manager = f"{builder.require('pytest.MonkeyPatch')}.context() as monkeypatch"
        body = _extract_writes(target, builder, "monkeypatch")
    options = f"scope={file.source.format_string_literal('module')}, autouse=True"
    body = [f"with {manager}:", *indent_code([*body, "yield"])]
    definitions.define_function(builder, None, _FIXTURE_NAME, body, options)
    return builder.build_fix("Move it into a module fixture", RestorePoint.MODULE_END)


def _add_module_setup(target: FixTarget, builder: FileFixBuilder, remedy: str) -> None:
    file, (start, stop) = target.file, target.file.patcher_method_names
    setup, teardown = (file.find_member(None, name) for name in ("setUpModule", "tearDownModule"))
    is_taken = file.count_references("_env_patcher") or file.find_member(None, "teardown_module")
    may_return = teardown and teardown.return_statements
    if target.resource_kinds != {ResourceKind.VARIABLE} or is_taken or may_return:
        raise UnfixableError(remedy)
    saves = ["global _env_patcher", f"_env_patcher = {builder.format_snapshot_call()}"]
    saves += [f"_env_patcher.{start}()", *_extract_writes(target, builder, "")]
    restores = [f"_env_patcher.{stop}()"]
    new_teardown = ["def tearDownModule():", *indent_code(restores)]
    if teardown:
        builder.insert_after(teardown.last_line, restores, teardown.body_indent)
    elif setup:
        builder.insert_after(setup.lines[-1], ["", "", *new_teardown], "")
    else:
        definitions.insert_definition(builder, new_teardown)
    if setup:
        builder.prepend_before(setup.first_line, saves, setup.body_indent)
    else:
        definitions.insert_definition(builder, ["def setUpModule():", *indent_code(saves)])


def _extract_writes(target: FixTarget, builder: FileFixBuilder, patcher: str) -> list[str]:
    """Delete the writes of `target`, and return their code with their comments.

    With `patcher`, the code is converted to calls on the `MonkeyPatch` of that name.
    """
    code, source = [], builder.source
    for site, kind in {leak.site: leak.resource.kind for leak in target.leaks}.items():
        statement = target.file.get_statement(site)
        line, converter = statement.line, WriteConverter(builder, patcher, statement)
        # Comments that start the file are its header, and stay.
        start = source.find_comment_start(line).index or line.index
        code += builder.extract_lines(source.lines[start : line.index + 1])
        code += converter.convert_write(kind) if patcher else [line.code]
    return code


def _is_movable(target: FixTarget) -> bool:
    """Return whether each write is a whole top-level line of a test module with a definition.

    `setup_module` would run before the moved writes, and Twisted's trial runs no `setUpModule`.
    """
    file = target.file
    for leak in target.leaks:
        statement = file.get_statement(leak.site)
        is_whole = statement.is_only(leak.site.node) and not statement.facts.bound_names
        if not is_whole or not statement.has_own_line or statement.line.indent:
            return False
    is_test_module = file.project.layout.is_test_module(file.module.path)
    has_test = is_test_module and definitions.find_first_definition(file, None) is not None
    is_trial = any(origin.startswith("twisted.trial") for origin in file.imports.by_origin)
    return has_test and not (is_trial or file.find_member(None, "setup_module"))


def _find_earlier_reader(target: FixTarget) -> str | None:
    """Describe code that may need the writes of `target` before a module's setup, if any."""
    file, nodes = target.file, target.file.module.outline_nodes
    if file.is_script:
        return "the file also runs as a script, where a fixture would not make the write"
    is_named = all(get_string(resource.key) for resource in target.resources if resource.key)
    used_names = {name for node in target.outline_nodes for name in node.facts.names}
    for node in nodes[nodes.index(target.outline_nodes[0]) :]:
        if node.is_main_guard or node in target.outline_nodes:
            continue
        if _may_read_state_on_import(node, target.variables if is_named else set()):
            line_number = file.module.get_line_number(node.start)
            return f"the code on line {line_number} may read the value during the import"
        for name in sorted(used_names & node.facts.bound_names):
            return f"{name} is rebound later in the import"
    for fixture, declared in file.fixtures.declarations.items():
        # Autouse fixtures of one scope are ordered by name, after those of `conftest.py`.
        is_first = fixture.module is not file.module or declared.name <= f"{_FIXTURE_NAME}_9"
        is_earlier = declared.scope == Scope.MODULE and declared.may_be_autouse and is_first
        is_higher = declared.scope in (None, Scope.SESSION, Scope.PACKAGE)
        if (is_earlier or is_higher) and _may_read_resource(target, fixture):
            return f"the fixture {fixture.name} would read the value before it is set"
    return None


def _may_read_resource(target: FixTarget, fixture: OutlineNode) -> bool:
    """Return whether `fixture`, or project code that it reaches, may read a leaked resource."""
    has_directory = ResourceKind.DIRECTORY in target.resource_kinds
    readers = {*PATH_FUNCTIONS.by_last_name, "getcwd", "cwd"} if has_directory else set()
    reached = (node.facts for node in find_reachable_functions(target.file, fixture))
    return any(target.variables & facts.strings or readers & facts.words for facts in reached)


def _may_read_state_on_import(node: OutlineNode, variables: set[str]) -> bool:
    """Return whether importing `node` may read the directory, or one of `variables`.

    With no `variables`, the leaked names are unknown, and any variable counts.
    """
    facts = node.facts
    if isinstance(definition := facts.definition, FunctionNode):
        facts = Facts(*definition.decorator_list, definition.args)
    packages = {imported.origin.partition(".")[0] for imported in facts.imports}
    accesses = find_accesses(facts)
    reads = {facts.parents[access.key] for access in accesses if access.key}
    called = (get_callee_name(call).replace("()", "") for call in facts.calls if call not in reads)
    return (
        not packages <= {"pytest", *sys.stdlib_module_names}
        # A read of another variable by its name, as in a `skipif` condition, is not affected.
        or any(access.is_write or access.variable in (None, *variables) for access in accesses)
        or bool(accesses and not variables)
        or not facts.words.isdisjoint(_STATE_DEPENDENT_NAMES)
        or not all(f"{name}.".startswith(_STATE_INDEPENDENT_PREFIXES) for name in called)
        or any(_may_read_state_on_import(member, variables) for member in node.members)
    )
