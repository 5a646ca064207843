"""Find the seeds of the search: the outline nodes of the checked file that may leak a write."""

import ast

from envlint._analysis.summaries import is_neutral_manager
from envlint._interpreter.context import InterpreterContext
from envlint._library_specs.lookup import get_last_name
from envlint._lifecycle.collection import is_test
from envlint._project.aliases import find_alias_users
from envlint._project.changes import find_written_parameters, writes_only_through_parameters
from envlint._project.parameter_flow import ParameterFlow
from envlint._project.write_names import ALIAS_STEM, Aliases
from envlint._syntax.facts import Facts, format_dotted_name
from envlint._syntax.modules import OutlineNode


def find_writer_seeds(context: InterpreterContext, aliases: Aliases) -> list[OutlineNode]:
    """Return the nodes of the checked file whose own code may leak a write."""
    parameter_flow = ParameterFlow(context.project, aliases)
    return [
        outline_node
        for outline_node in context.project.get_writing_nodes(context.target)
        if _may_leak(context, outline_node)
        and not _writes_only_other_mappings(context, parameter_flow, outline_node)
    ]


def find_alias_seeds(context: InterpreterContext, aliases: Aliases) -> list[OutlineNode]:
    """Return the nodes of the checked file that may write through one of `aliases`."""
    seeds = find_alias_users(context.target, aliases._replace(managers=frozenset()))
    return seeds + [
        outline_node
        for name in sorted(aliases.managers)
        for outline_node in find_alias_users(context.target, Aliases(frozenset([name])))
        if _may_enter_faulty_manager(context, outline_node, name)
    ]


def _may_leak(context: InterpreterContext, outline_node: OutlineNode) -> bool:
    """Return whether a write in `outline_node` may be to a resource, and not self-restoring."""
    facts = outline_node.facts
    parameters = (parameter.arg.lower() for parameter in facts.find_nodes(ast.arg))
    has_env_parameter = any(ALIAS_STEM in parameter for parameter in parameters)
    if not has_env_parameter and not context.call_graph.may_access_resource(outline_node):
        return False
    if not facts.words.isdisjoint(context.library_specs.writers.by_last_name):
        return True
    used = {get_last_name(format_dotted_name(access.accessor)) for access in outline_node.accesses}
    if not used or not used <= {"setenv", "delenv"} or facts.find_nodes(ast.Subscript):
        return True
    # `setenv` and `delenv` leak only through a `MonkeyPatch` that the project creates itself.
    return bool(context.project.files.find_containing("MonkeyPatch"))


def _writes_only_other_mappings(
    context: InterpreterContext, parameter_flow: ParameterFlow, outline_node: OutlineNode
) -> bool:
    """Return whether `outline_node` writes only to parameters that never get `os.environ`.

    Many helpers fill an `env` dictionary for a subprocess.
    """
    if outline_node.fixture or is_test(context.settings.pytest, outline_node):
        return False
    parameters = find_written_parameters(outline_node)
    return (
        bool(parameters)
        and writes_only_through_parameters(outline_node, context.library_specs)
        and not any(parameter_flow.may_receive_resource(outline_node, name) for name in parameters)
    )


def _may_enter_faulty_manager(
    context: InterpreterContext, outline_node: OutlineNode, name: str
) -> bool:
    """Return whether `name`, in `outline_node`, is a context manager that is not neutral.

    A method or a variable that merely has the name of an exported manager resolves to nothing.
    """
    facts = outline_node.facts
    if facts.is_opaque:
        return True
    # `Manager.log(text)` enters nothing, but `with Manager.create():` may.
    entered = Facts(*facts.find_nodes(ast.withitem)).attribute_chains
    dotted_names = {
        chain
        for chain in facts.attribute_chains
        if name in (chain.split(".") if chain in entered else [get_last_name(chain)])
    }
    dotted_names.update(imported.name for imported in facts.imports if imported.attribute == name)
    resolver = context.call_graph.resolver
    definitions = (
        definition
        for dotted_name in sorted(dotted_names)
        for definition in resolver.find_definitions(outline_node, dotted_name)
        if context.call_graph.is_code_under_test(definition)
    )
    return not all(is_neutral_manager(context, definition) for definition in definitions)
