"""Plan a pytest-bdd or behave scenario that consists of a single step."""

import os

from envlint._interpreter.entry_points import DefinitionRef, EntryPointRole
from envlint._library_specs.scopes import Scope
from envlint._lifecycle.owners import Owner, SetupTeardownStep, Step, TestStep
from envlint._lifecycle.planning import CollectedTest, LifecyclePlanner, SetupTeardownNames
from envlint._project.suite import Framework
from envlint._syntax import operations as ir
from envlint._syntax.facts import format_dotted_name
from envlint._syntax.lowering import get_lowered_statements
from envlint._syntax.modules import Module, OutlineNode

_BEHAVE_HOOKS = (
    SetupTeardownNames(Scope.SESSION, ("before_all",), ("after_all",)),
    SetupTeardownNames(Scope.MODULE, ("before_feature",), ("after_feature",)),
    SetupTeardownNames(Scope.FUNCTION, ("before_tag",), ("after_tag",)),
    SetupTeardownNames(Scope.FUNCTION, ("before_scenario",), ("after_scenario",)),
    SetupTeardownNames(Scope.FUNCTION, ("before_step",), ("after_step",)),
)


def plan_step_lifecycle(
    planner: LifecyclePlanner, step: OutlineNode, framework: Framework
) -> Owner | None:
    """Return the innermost owner of a scenario that runs only the step function `step`."""
    module = step.module
    (statement,) = get_lowered_statements(step)
    assert isinstance(statement, ir.Define)
    reference = DefinitionRef(module.path, (step.name,))
    if framework is Framework.pytest_bdd:
        scope = planner.context.get_module_scope(module)
        test = CollectedTest(reference, statement.function, scope, framework=framework)
        return planner.plan_lifecycle(module, None, test)
    directories = planner.project.layout.list_ancestor_directories(module.path)
    paths = (os.path.join(directory, "environment.py") for directory in directories)
    path = next(filter(planner.project.is_behave_environment, paths), None)
    test_step = TestStep(reference, statement.function, framework=framework)
    environment = planner.project.get_module(path) if path else None
    return plan_behave_lifecycle(planner, environment, test_step)


def plan_behave_lifecycle(
    planner: LifecyclePlanner, environment: Module | None, test_step: TestStep
) -> Owner | None:
    """Return the owner that runs `test_step` inside the behave hooks of `environment`."""
    steps: list[tuple[Scope, Step]] = []
    for pair in _BEHAVE_HOOKS if environment else ():
        assert environment
        container = DefinitionRef(environment.path)
        role = EntryPointRole.HOOK if pair.scope is Scope.SESSION else EntryPointRole.SETUP
        hook_steps = [step for _, step in planner.iter_setup_steps(container, (pair,), role)]
        for hook in planner.project.find_binders(environment.outline_nodes, pair.setup_names[0]):
            used_fixtures = (
                call.args[0] for call in hook.facts.find_calls("use_fixture") if call.args
            )
            hook_steps += [
                SetupTeardownStep(container, format_dotted_name(fixture), "", role)
                for fixture in used_fixtures
            ]
        steps += [(pair.scope, step) for step in hook_steps]
    steps.append((Scope.FUNCTION, test_step))
    owner = planner.plan_import(environment) if environment else None
    for scope in (Scope.SESSION, Scope.MODULE, Scope.FUNCTION):
        scope_steps = [step for step_scope, step in steps if step_scope == scope]
        owner = planner.build_owner(scope, scope_steps, owner, framework=Framework.behave)
    return owner
