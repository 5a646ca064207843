"""Measure the command's wall time relative to a reference command, and its peak memory.

The commands of one comparison are interleaved, so that system load affects them equally. Requires
POSIX. docs/performance.md has the results.
"""

import argparse
import compileall
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import count
from pathlib import Path
from typing import NamedTuple

from sample_projects import create_sample_project
from shapes import FIXED_SHAPES, SHAPES

import envlint

SCRIPTS = Path(sys.executable).parent
ENVLINT, RUFF = str(SCRIPTS / "envlint"), str(SCRIPTS / "ruff")
# Prints the CPU time of the plugin and of the rest. A warm run omits pycodestyle's slow checks.
FLAKE8_TIMED = """
import atexit, sys, time
from flake8.checker import FileChecker
from flake8.main.cli import main
from envlint._flake8_plugin import Plugin
inside, run, parse_options = [], Plugin.run, Plugin.parse_options
def timed(work, *arguments):
    before = time.process_time()
    result = work(*arguments)
    inside.append(time.process_time() - before)
    return result
Plugin.run = lambda self: timed(list, run(self))
Plugin.parse_options = lambda options: timed(parse_options, options)
if sys.argv[1] == "warm":
    FileChecker.process_tokens = lambda self: None
main(["--isolated", "--jobs=1", "--output-file=/dev/null", "."])
timed(atexit._run_exitfuncs)
print(sum(inside), time.process_time() - sum(inside))
"""
# Excludes the per-run fixed costs: the imports and the alias search.
TIMED_CHECK = """
import functools, gc, pathlib, sys, time
import libcst
import envlint._file_check, envlint._syntax.lowering
from envlint._checker import Checker
from envlint._settings.load import SettingsLoader
gc.set_threshold(200_000, 20, 100)
loader, get_checker = SettingsLoader(), functools.cache(Checker)
def timed(work, *arguments):
    started = time.process_time()
    work(*arguments)
    return time.process_time() - started
def check(path):
    checker = get_checker(loader.load_for_file(str(path)))
    checker.prefilter(str(path), b"")
    return timed(checker.check, str(path), path.read_bytes())
"""
RANK_FILES = (
    TIMED_CHECK + 'print(*sorted(pathlib.Path.cwd().rglob("*.py"), key=check)[::-1], sep="\\n")'
)
CHECK_AND_PARSE = (
    TIMED_CHECK
    + "path = pathlib.Path(sys.argv[1])\n"
    + "print(check(path), timed(libcst.parse_module, path.read_bytes()))"
)
SLOWEST_FILES = 3
PYPROJECT = '[project]\nname = "sample"\n\n[tool.pytest.ini_options]\ntestpaths = ["tests"]\n'
PLAIN_TEST = "\n\ndef test_{0}():\n    assert sorted([{0}, 0])[-1] == {0}\n"
PATCHED_TEST = """

def test_{0}(monkeypatch):
    monkeypatch.setenv("KEY", "{0}")
    assert os.environ["KEY"] == "{0}"
"""
LEAKING_TEST = """

def test_{0}():
    os.environ["KEY_{0}"] = "1"
    assert os.environ["KEY_{0}"]
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float
    """Peak resident memory of the largest process."""


def measure_command(command, directory):
    started = time.perf_counter()
    null_device = subprocess.DEVNULL
    process = subprocess.Popen(command, cwd=directory, stdout=null_device, stderr=null_device)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in (0, 1):
        sys.exit(f"{command} in {directory} ended with status {process.returncode}")
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / unit)


def compare_commands(title, commands, directory, rounds, *, warm_up=True):
    """Print the median cost of each of `commands`, and its median time ratio to the first."""
    for command in commands.values() if warm_up else ():
        measure_command(command, directory)
    samples = [
        [measure_command(command, directory) for command in commands.values()]
        for _ in range(rounds)
    ]
    print(title)
    for index, name in enumerate(commands):
        cost = Cost(
            *map(statistics.median, zip(*(sample[index] for sample in samples), strict=True))
        )
        ratio = statistics.median(sample[index].seconds / sample[0].seconds for sample in samples)
        print(
            f"  {name:<24}{ratio:6.2f}x {cost.seconds:8.3f} s {cost.cpu_seconds:8.3f} s CPU"
            f" {cost.megabytes:5.0f} MB",
            flush=True,
        )


def write_project(directory, test, *, files, tests):
    (directory / "tests").mkdir(parents=True)
    (directory / "pyproject.toml").write_text(PYPROJECT)
    names = [f"tests/test_{number}.py" for number in range(files)]
    for index, name in enumerate(names):
        numbers = range(index * tests, (index + 1) * tests)
        text = "import os\n" * ("os." in test) + "".join(map(test.format, numbers))
        (directory / name).write_text(text)
    return names


def benchmark_trees(options, work_directory):
    for tree in options.directories:
        commands = {
            "ruff": [RUFF, "check", "--isolated", "--no-cache", "."],
            "envlint, no cache": [ENVLINT, "--no-cache", "."],
            "envlint, warm cache": [ENVLINT, "."],
        }
        compare_commands(tree, commands, tree, options.rounds)


def benchmark_fixes(options, work_directory):
    for tree in options.directories:
        commands = {
            "check": [ENVLINT, "--no-cache", "."],
            "--diff": [ENVLINT, "--no-cache", "--diff", "."],
        }
        compare_commands(tree, commands, tree, options.rounds, warm_up=False)


def benchmark_slowest(options, work_directory):
    """Print the CPU time of each tree's slowest files, each checked in a new process."""
    for tree in options.directories:
        print(tree, flush=True)
        ranked = subprocess.run(
            [sys.executable, "-c", RANK_FILES], cwd=tree, check=True, capture_output=True, text=True
        )
        for path in ranked.stdout.splitlines()[:SLOWEST_FILES]:
            command = [sys.executable, "-c", CHECK_AND_PARSE, path]
            rounds = [subprocess.check_output(command).split() for _ in range(options.rounds)]
            check, parse = (
                statistics.median(map(float, times)) for times in zip(*rounds, strict=True)
            )
            name = os.path.relpath(path, tree)
            print(
                f"  {check / parse:6.1f}x {check:7.3f} s, parse {parse:.3f} s  {name}", flush=True
            )


def benchmark_commit(options, work_directory):
    for title, test in (("plain", PLAIN_TEST), ("with monkeypatch", PATCHED_TEST)):
        names = write_project(work_directory / title, test, files=10, tests=30)
        commands = {"python -c pass": [sys.executable, "-c", "pass"], "envlint": [ENVLINT, *names]}
        compare_commands(
            f"ten files, {title}", commands, work_directory / title, options.rounds * 6
        )


def benchmark_hooks(options, work_directory):
    """Run each pre-commit hook on one file with a leak. The file is edited before each run."""
    for tree in options.directories:
        with create_sample_project(tree) as project:
            hook = [ENVLINT, "--force-exclude", str(project.test_path.relative_to(project.root))]
            commands = [[sys.executable, "-c", "import libcst"], hook, [*hook, "--fix"]]
            edit_numbers, samples = count(), []
            for _ in range(options.rounds + 1):  # The first round fills the cache.
                samples.append([])
                for command in commands:
                    project.write_leaking_text(next(edit_numbers))
                    samples[-1].append(measure_command(command, project.root).cpu_seconds)
        reference, check, fix = map(statistics.median, zip(*samples[1:], strict=True))
        print(
            f"{project.name}: envlint {check / reference:.1f}x, envlint-fix {fix / reference:.1f}x"
            f" ({check:.2f} s and {fix:.2f} s against {reference:.2f} s CPU for `import libcst`)",
            flush=True,
        )


def benchmark_flake8(options, work_directory):
    """Time the plugin within one flake8 run, which is less noisy than comparing two runs."""
    command = [sys.executable, "-P", "-c", FLAKE8_TIMED]
    for tree in options.directories:
        (cold, rest), (warm, _) = (
            map(float, subprocess.check_output([*command, cache_state], cwd=tree).split())
            for cache_state in ("cold", "warm")
        )
        print(
            f"{tree.name}: the plugin adds {cold / rest:.1%}, or {warm / rest:.1%} with a warm"
            f" cache ({cold:.2f} s and {warm:.2f} s to {rest:.1f} s CPU)",
            flush=True,
        )


def benchmark_scaling(options, work_directory):
    growths = {"files": [(100, 3), (1000, 3)], "tests in a file": [(1, 300), (1, 3000)]}
    for title, sizes in growths.items():
        commands = {}
        for files, tests in sizes:
            name = f"{files} x {tests} tests"
            write_project(work_directory / name, LEAKING_TEST, files=files, tests=tests)
            commands[name] = [ENVLINT, "--no-cache", "--jobs", "1", name]
        compare_commands(
            f"ten times the {title}", commands, work_directory, options.rounds, warm_up=False
        )
    benchmark_shapes(options, work_directory)


def benchmark_shapes(options, work_directory):
    for title, (module, small) in (SHAPES | FIXED_SHAPES).items():
        commands, flags = {}, ["--diff"] if title in FIXED_SHAPES else []
        for size in (small, small * 10):
            name = f"test_{module.__name__}_{size}.py"
            (work_directory / name).write_text(module(size))
            commands[f"{size}"] = [ENVLINT, "--no-cache", "--jobs", "1", *flags, name]
        compare_commands(
            f"ten times the {title}", commands, work_directory, options.rounds, warm_up=False
        )


def main():
    parts = {
        "trees": benchmark_trees,
        "fixes": benchmark_fixes,
        "slowest": benchmark_slowest,
        "commit": benchmark_commit,
        "flake8": benchmark_flake8,
        "hooks": benchmark_hooks,
        "scaling": benchmark_scaling,
        "shapes": benchmark_shapes,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("directories", nargs="*", type=Path, help="trees of tests")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_intermixed_args()
    if bool(options.directories) != (options.part not in ("commit", "scaling", "shapes")):
        parser.error("commit, scaling and shapes take no directories; other parts require them")
    compileall.compile_dir(envlint.__path__[0], quiet=1)  # as an installer does
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores")
    with tempfile.TemporaryDirectory() as work_directory:
        os.environ["ENVLINT_CACHE_DIR"] = os.path.join(work_directory, "cache")
        parts[options.part](options, Path(work_directory))
    print(f"load average: {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
