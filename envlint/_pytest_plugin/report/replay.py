"""Build the shell commands that the plugin prints, from the arguments of the current run."""

import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence

import pytest

from envlint._base.nodeids import get_nodeid_path
from envlint._base.paths import to_portable_path
from envlint._pytest_plugin.report.shell_commands import (
    append_options,
    build_order_options,
    format_command,
    is_file_nodeid,
    to_pytest_argument,
)

# A replay omits options that select, order or distribute tests, or only affect the output.
_DROPPED_WITH_VALUE = re.compile(
    r"-[nkr]|--(numprocesses|maxprocesses|dist|tx|max-worker-restart|maxfail|deselect|tb|color"
    r"|durations(-min)?|basetemp|junit-?xml|html|report-log|cov-(report|fail-under|config|context)"
    r"|reruns(-delay)?|splits|group|lfnf|last-failed-no-failures"
    r"|randomly-seed|random-order-(seed|bucket)|envlint-(json|order|journal|undo|keep))"
)
_DROPPED = re.compile(
    r"@.*|-[qvxd]|-[nkr].+|--(quiet|verbose|exitfirst|no-header|lf|last-failed|ff|failed-first|nf"
    r"|new-first|sw|stepwise|cache-clear|cov|cov-.*|reverse|random-order|randomly-.*"
    r"|envlint(?!-restore|-fail).*)"
)
_ENVLINT_OPTION = re.compile(r"--envlint(-restore|-fail|-show-values|-(json|order)(=.*)?)?")
_ENVLINT_OPTIONS_WITH_VALUE = ("--envlint-json", "--envlint-order")
_COMBINED_SHORT_OPTIONS = re.compile(r"(-[qvxsl])(.+)")  # -xvs
_PLUGIN_NAMES = ("envlint", "envlint._pytest_plugin.plugin")
_TEST_FILE = re.compile(r"conftest\.py|test_[^/]*\.py|tests?/__init__\.py")


class ReplayCommandBuilder:
    def __init__(self, config: pytest.Config, initial_environ: Mapping[str, str]) -> None:
        self._config = config
        self._initial_environ = initial_environ
        self._invocation_directory = str(config.invocation_params.dir)
        self._argv = sys.argv[:] or [""]
        self._addopts = [
            *config.getini("addopts"),
            *shlex.split(initial_environ.get("PYTEST_ADDOPTS", "")),
        ]
        preserved_arguments = list(self._iter_preserved_arguments())
        self._options = [*self._iter_override_options(preserved_arguments), *preserved_arguments]
        self._has_known_shuffler = config.pluginmanager.hasplugin("randomly") or any(
            argument.startswith("--random-order") for argument in config.invocation_params.args
        )
        self.is_reordered = False
        """Whether a plugin or hook changed the order of the collected tests."""

    def _iter_preserved_arguments(self) -> Iterator[str]:
        """Yield this run's arguments, except test paths and selection, order and output options."""
        arguments = [str(argument) for argument in self._config.invocation_params.args]
        for path in self._config.option.file_or_dir or ():
            indexes = [index for index, argument in enumerate(arguments) if argument == path]
            # In `pytest app --cov app`, only the first `app` is a test path.
            positional_indexes = [
                index
                for index in indexes
                if not (index and self._has_value(arguments[index - 1], path))
            ]
            if indexes:
                del arguments[(positional_indexes or indexes)[-1]]
        while arguments:
            argument = arguments.pop(0)
            if combined := _COMBINED_SHORT_OPTIONS.fullmatch(argument):
                argument, arguments[:0] = combined[1], [f"-{combined[2]}"]
            name, equals, _ = argument.partition("=")
            has_value = not equals and arguments and not arguments[0].startswith("-")
            if _DROPPED_WITH_VALUE.fullmatch(name) or name == "--cov":
                del arguments[: 1 if has_value else 0]
            elif argument == "-p" and arguments and arguments[0] in _PLUGIN_NAMES:
                del arguments[0]
            elif (
                not _DROPPED.fullmatch(name)
                and argument != "--"
                and argument[2:] not in _PLUGIN_NAMES
            ):
                yield argument

    def _has_value(self, option: str, value: str) -> bool:
        """Return whether pytest parsed `value` as the value of the command-line `option`."""
        option_value: object = (
            self._config.getoption(option, None) if option.startswith("-") else None
        )
        return value in map(str, option_value if isinstance(option_value, list) else [option_value])

    def _iter_override_options(self, preserved_arguments: list[str]) -> Iterator[str]:
        """Yield options that override the parts of `addopts` that would defeat a replay."""
        config, addopts = self._config, self._addopts
        has_plugin = config.pluginmanager.hasplugin
        is_distributed = hasattr(config, "workerinput") or any(
            re.match(r"-[qvxsl]*n|--numprocesses|--tx", argument) for argument in addopts
        )
        if is_distributed and (has_plugin("xdist") or has_plugin("xdist.plugin")):
            yield "-n0"
        if has_plugin("randomly"):
            # With `-p no:randomly`, that plugin's options in `addopts` would be usage errors.
            is_configured = any(
                "randomly" in argument for argument in (*addopts, *preserved_arguments)
            )
            yield from ["--randomly-dont-reorganize"] if is_configured else ["-p", "no:randomly"]
        if any(argument.startswith("--random-order") for argument in addopts):
            yield "--random-order-bucket=none"
        if any(
            re.fullmatch(r"-[qvsl]*x.*|--exitfirst|--maxfail.*", argument) for argument in addopts
        ):
            yield "--maxfail=0"
        if hasattr(config.option, "cov_fail_under") and any(
            argument.startswith("--cov") for argument in addopts
        ):
            # A few tests cannot reach the threshold, which coverage's own settings may also give.
            yield "--cov-fail-under=0"
        paths = set(config.option.file_or_dir or ()) & set(config.getini("addopts"))
        if paths:
            remaining_addopts = [
                argument for argument in config.getini("addopts") if argument not in paths
            ]
            yield from ["-o", f"addopts={shlex.join(remaining_addopts)}"]

    def build_options(self) -> list[str]:
        """Return the options with which a replay behaves like this run, in a single process."""
        return [*self._options, *self._build_pythonpath_options()]

    def build_replay_command(self, nodeids: Sequence[str]) -> str:
        """Return a pytest command that runs `nodeids` in the given order; the last is the victim.

        Before the victim, a file's node ID requests only its import. Its tests are deselected,
        since they might undo the leak.
        """
        imported = {get_nodeid_path(nodeid) for nodeid in nodeids if not is_file_nodeid(nodeid)}
        nodeids = [nodeid for nodeid in nodeids if nodeid not in imported]
        options = self.build_options()
        options += [f"--deselect={file}::" for file in nodeids[:-1] if is_file_nodeid(file)]
        moves_failures = any(argument in ("--ff", "--failed-first") for argument in self._addopts)
        if order := build_order_options(nodeids):
            options += order
        elif moves_failures or (self.is_reordered and not self._has_known_shuffler):
            options.append("--envlint-order=collected")
        root = str(self._config.rootpath)
        targets = dict.fromkeys(
            to_pytest_argument(nodeid, root, self._invocation_directory) for nodeid in nodeids
        )
        return format_command(options, targets, self._initial_environ)

    def build_rerun_command(self, options: Sequence[str]) -> str:
        """Return this run's command with `options` appended.

        It uses `python -m pytest`, which puts the current directory on `sys.path` as unittest does.
        """
        arguments = append_options(
            [str(argument) for argument in self._config.invocation_params.args], options
        )
        return format_command(arguments, (), self._initial_environ, "python -m pytest")

    def build_fix_command(self) -> str:
        """Return `envlint --from REPORT --fix` if this run's report suits, else `envlint-hunt
        --fix`.
        """
        option = self._config.option
        if option.envlint_json and option.envlint_restore:
            report = os.path.expanduser(option.envlint_json)
            return format_command(["--from", report, "--fix"], (), {}, "envlint")
        return self.build_hunt_command("--fix")

    def build_hunt_command(self, *options: str) -> str:
        """Return an `envlint-hunt` command with `options` and this run's pytest arguments."""
        arguments = [str(argument) for argument in self._config.invocation_params.args]
        pytest_arguments = [
            argument
            for previous, argument in zip(["", *arguments], arguments, strict=False)
            if not _ENVLINT_OPTION.fullmatch(argument)
            and previous not in _ENVLINT_OPTIONS_WITH_VALUE
        ]
        program = format_command((), options, {}, "envlint-hunt")
        return (
            format_command(["--", *pytest_arguments], (), self._initial_environ, program)
            if pytest_arguments
            else program
        )

    def _build_pythonpath_options(self) -> list[str]:
        """Return `-o pythonpath=...` if this run imported modules through the current directory.

        `python -m pytest` puts that directory on `sys.path`, but the replay's `pytest` does not.
        """
        config, directory = self._config, self._invocation_directory
        program = getattr(config, "workerinput", {}).get("mainargv", self._argv)[0]
        if not program.endswith("__main__.py") or sys.path.count(directory) != 1:
            return []
        local_files = set(_iter_files_imported_from(directory))
        # pytest adds the directory itself if it contains a conftest, a test or a test package.
        modifies_sys_path = config.getoption("importmode") != "importlib"
        if not local_files or (modifies_sys_path and any(map(_TEST_FILE.fullmatch, local_files))):
            return []
        base = config.inipath.parent if config.inipath else directory
        paths = [to_portable_path(path, base) for path in (directory, *config.getini("pythonpath"))]
        return ["-o", f"pythonpath={shlex.join(paths)}"]


def iter_imported_modules() -> Iterator[tuple[str, str]]:
    """Yield (name, file) for each module in `sys.modules`, without loading a lazy module."""
    for name, module in list(sys.modules.items()):
        if type(module) is type(sys) and isinstance(file := vars(module).get("__file__"), str):
            yield name, file


def _iter_files_imported_from(directory: str) -> Iterator[str]:
    """Yield the relative path of each module that was imported via `directory` on `sys.path`."""
    for name, file in iter_imported_modules():
        stem = name.replace(".", os.sep)
        for relative in (f"{stem}.py", f"{stem}{os.sep}__init__.py"):
            if file == directory + os.sep + relative:
                yield relative.replace(os.sep, "/")
