"""One run of the command: turn its arguments into a check, and print the result."""

import os
from argparse import Namespace
lazy import json

from envlint._base.errors import UsageError
from envlint._base.printable import format_count
from envlint._cli.arguments import OutputFormat
from envlint._cli.progress import ProgressLine
from envlint._cli.summary import format_skips, format_summary
from envlint._cli.terminal import OutputStream
from envlint._facade import BaselineMode, CheckOptions, CheckReport, FixMode, ProjectCheck
from envlint._settings.config_files import TomlTable, parse_toml
from envlint._settings.load import SettingsLoader
from envlint._settings.options import SettingsLayer, check_patterns, check_selectors, validate_layer
lazy from envlint._cli.formats import json_formats, one_line
lazy from envlint._cli.formats.diff import print_diffs
lazy from envlint._cli.formats.full import format_full


class CheckRun:
    """One run of `envlint`. Call `execute`, then `print_results` with its report."""

    def __init__(
        self, arguments: Namespace, stdout: OutputStream, stderr: OutputStream, stdin: bytes | None
    ) -> None:
        self._arguments, self._stdout, self._stderr = arguments, stdout, stderr
        options = CheckOptions(
            paths=arguments.paths,
            stdin=stdin,
            stdin_filename=arguments.stdin_filename,
            fix_mode=_select_fix_mode(arguments),
            baseline_mode=_select_baseline_mode(arguments),
            report_paths=arguments.reports,
            certain_only=arguments.certain_only,
            force_exclude=arguments.force_exclude,
            jobs=arguments.jobs,
            use_cache=not arguments.no_cache,
            cache_directory=arguments.cache_dir or os.environ.get("ENVLINT_CACHE_DIR"),
        )
        self._check = ProjectCheck(options, _create_settings_loader(arguments))

    def execute(self) -> CheckReport:
        with ProgressLine(self._stderr, is_requested=not self._arguments.quiet) as progress:
            return self._check.execute(progress)

    def print_results(self, report: CheckReport) -> int:
        """Print the findings or save the baselines, and return the exit status."""
        arguments = self._arguments
        for warning in report.warnings:
            self._stderr.print_warning(warning)
        if arguments.writes_baseline:
            update = self._check.save_baselines()
            summary = update.summary_lines + format_skips(report)
            has_failed = arguments.prune_baseline and update.has_changed
        else:
            if arguments.add_noqa is None:
                summary = self._print_findings(report)
            else:
                added_count = self._check.add_noqa_comments(arguments.add_noqa)
                summary = [f"Added {format_count(added_count, 'noqa directive')}."]
                summary += self._print_findings(report) if report.findings else format_skips(report)
            fails_on_fix = arguments.diff or arguments.exit_non_zero_on_fix
            has_failed = report.findings or (report.fixed_contents and fails_on_fix)
        for message in report.errors:
            self._stderr.print_error(message)
        if not arguments.quiet:
            self._stderr.print(*summary)
        if report.errors:
            return 2
        return 1 if has_failed and not arguments.exit_zero else 0

    def _print_findings(self, report: CheckReport) -> list[str]:
        """Print the diff and the findings, and return the summary lines for standard error."""
        arguments = self._arguments
        if arguments.diff and report.fixed_contents:
            print_diffs(self._stdout, report)
        is_stdout_used = arguments.diff or (arguments.fix and arguments.reads_stdin)
        stream = self._stderr if is_stdout_used else self._stdout
        is_json = arguments.output_format.is_json
        if report.findings or report.inconclusive_writes or is_json:
            stream.print(
                *_render_report(report, stream, arguments.output_format, arguments.statistics)
            )
        if is_json and is_stdout_used:
            return []  # A summary on the same stream would make the JSON invalid.
        return format_summary(report, self._stderr, is_diff=arguments.diff)


def _select_fix_mode(arguments: Namespace) -> FixMode:
    if arguments.diff or arguments.fix:
        return FixMode.DIFF if arguments.diff else FixMode.APPLY
    is_fix_displayed = arguments.output_format.includes_fixes or arguments.statistics
    return FixMode.PLAN if is_fix_displayed and not arguments.writes_baseline else FixMode.NONE


def _select_baseline_mode(arguments: Namespace) -> BaselineMode:
    if arguments.no_baseline:
        return BaselineMode.IGNORE
    if arguments.writes_baseline:
        return BaselineMode.UPDATE if arguments.update_baseline else BaselineMode.PRUNE
    return BaselineMode.APPLY


def _create_settings_loader(arguments: Namespace) -> SettingsLoader:
    """Return a loader with the overrides from `--config` and the other options in `arguments`."""
    directory = os.getcwd()
    files, layers = [], []
    for argument in arguments.config or ():
        if "=" in argument and not os.path.exists(argument):
            layers.append(validate_layer(parse_toml(argument, "--config"), "--config", directory))
        else:
            files.append(argument)
    if any("extend" in layer.values for layer in layers):
        raise UsageError("--config: `extend` belongs in a file; use --config FILE")
    if len(files) > 1:
        raise UsageError(f"--config takes one file, not {' and '.join(files)}")
    if files and arguments.isolated:
        raise UsageError(f"--isolated cannot be used with --config {files[0]}")
    overrides: TomlTable = {
        "select": arguments.select,
        "extend-select": arguments.extend_select,
        "ignore": arguments.ignore,
        "extend-exclude": arguments.extend_exclude,
        "unsafe-fixes": arguments.unsafe_fixes,
        "baseline": arguments.baseline,
    }
    for key in ("select", "extend-select", "ignore"):
        check_selectors(overrides[key] or (), f"--{key}")
    if arguments.extend_exclude:
        check_patterns(arguments.extend_exclude, "--extend-exclude")
    layers.append(
        SettingsLayer(
            {key: value for key, value in overrides.items() if value is not None}, directory
        )
    )
    config = files[0] if files else None
    return SettingsLoader(config=config, isolated=arguments.isolated, overrides=layers)


def _render_report(
    report: CheckReport, stream: OutputStream, output_format: OutputFormat, statistics: bool
) -> list[str]:
    if output_format.is_json:
        build = (
            json_formats.build_sarif
            if output_format is OutputFormat.SARIF
            else json_formats.build_findings
        )
        # The output is ASCII, so it is valid in any locale and has no raw control characters.
        text = json.dumps(
            (json_formats.build_statistics if statistics else build)(report), indent=2
        )
        return text.replace("\x7f", "\\u007f").split("\n")
    if output_format is OutputFormat.FULL and not statistics:
        return format_full(report, stream)
    if output_format is OutputFormat.GITHUB:
        return one_line.format_github(report)
    return (one_line.format_statistics if statistics else one_line.format_concise)(report, stream)
