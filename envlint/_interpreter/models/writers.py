"""Known writers, such as `load_dotenv`, whose writes are reported at the call."""

from collections.abc import Callable

from envlint._interpreter import values as v
from envlint._interpreter import write_log
from envlint._interpreter.execution import Execution
from envlint._interpreter.models import environment, guards
from envlint._interpreter.state import WriteKind
from envlint._interpreter.values import Arguments, Value
from envlint._library_specs.spec_types import WriterSpec
from envlint._project.requirements import allows_version

_OVERWRITE_OPTIONS = ("override", "overwrite")


def find_writer_spec(execution: Execution, function: Value) -> WriterSpec | None:
    writer_specs = execution.context.library_specs.writers
    if isinstance(function, v.FunctionValue):
        if function.node.name not in writer_specs.by_last_name:
            return None
        outline_node = function.node.site.definition.outline_node
        module_name = execution.context.project.get_dotted_name(outline_node.module.path)
        name = f"{module_name}.{outline_node.qualified_name}"
    else:
        name = v.get_dotted_name(function)
        if name.rpartition(".")[2] not in writer_specs.by_last_name:
            return None
    spec = writer_specs.specs.get(name.replace("()", "")) or writer_specs.find_in_package(name)
    if spec and spec.removed_in and allows_version(execution.context.project, *spec.removed_in):
        return None
    return spec


def call_writer(
    execution: Execution, spec: WriterSpec, arguments: Arguments, run_callee: Callable[[], Value]
) -> Value:
    """Call a known writer through `run_callee`, and attribute its writes to the call.

    If the call makes no visible write, it is assumed to set one variable with an unknown key.
    """
    initial_write_count = execution.write_count
    with execution.override_modes(
        attribution=write_log.attribute_writes_to(execution, arguments.site, WriteKind.CALLED),
        calls_may_fail=False,
    ):
        result = run_callee()
        has_observed_write = (
            execution.write_count > initial_write_count
            or arguments.site in execution.context.observed_writer_calls
        )
        if has_observed_write:
            execution.context.observed_writer_calls.add(arguments.site)
        elif environment.get_environ(execution) == v.ENVIRON:
            environment.set_variable(
                execution,
                _get_written_key(execution, spec, arguments),
                execution.get_unknown(arguments.site),
                arguments.site,
            )
    return result


def _get_written_key(execution: Execution, spec: WriterSpec, arguments: Arguments) -> Value:
    options = map(arguments.keywords.get, _OVERWRITE_OPTIONS)
    is_overwrite = not spec.only_adds or any(guards.is_option_enabled(flag) for flag in options)
    dotted_name = v.OVERWRITTEN if is_overwrite else v.ADDED
    return execution.get_unknown("written", dotted_name, dotted_name=dotted_name)
