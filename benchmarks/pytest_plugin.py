"""What the pytest plugin adds to a run of 2,000 tests that each call `monkeypatch.setenv`.

    python benchmarks/pytest_plugin.py                  CPU and wall time
    python benchmarks/pytest_plugin.py --instructions   instructions, with valgrind
    python benchmarks/pytest_plugin.py --memory         peak memory, where every test leaks

Instruction counts hardly vary, so they settle the question on a busy machine.
Exits 1 if the plugin adds more than 15% when on, or more than 1% when off; with --memory, if
ten times the leaks take more than twelve times the memory that the plugin adds.
"""

import argparse
import os
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FILES, TESTS_PER_FILE, VARIABLES = 20, 100, 45
TEST = 'def test_{0}(monkeypatch):\n    monkeypatch.setenv("KEY", "{0}")\n'
PLUGIN = ["-p", "envlint._pytest_plugin.plugin"]
# The options, and the largest share that they may add.
MODES = {
    "not installed": ([], 0.0),
    "off": (PLUGIN, 0.01),
    "--envlint": ([*PLUGIN, "--envlint"], 0.15),
    "--envlint-fail --envlint-json": ([*PLUGIN, "--envlint-fail", "--envlint-json=out.json"], 0.15),
}


def write_suite(directory: Path) -> None:
    (directory / "pyproject.toml").write_text("[tool.pytest.ini_options]\n")
    tests = "".join(map(TEST.format, range(TESTS_PER_FILE)))
    for number in range(FILES):
        (directory / f"test_{number}.py").write_text(tests)


def run_pytest(directory: Path, options: list[str], prefix: tuple[str, ...] = ()) -> str:
    environ = {f"VARIABLE_{number}": "some value" for number in range(VARIABLES)}
    environ |= {"PATH": os.environ["PATH"], "PYTHONHASHSEED": "0"}
    environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    command = [*prefix, sys.executable, "-m", "pytest", "-q", *options]
    process = subprocess.run(command, cwd=directory, env=environ, capture_output=True, text=True)
    if f"{FILES * TESTS_PER_FILE} passed" not in process.stdout:
        sys.exit(process.stdout + process.stderr)
    return process.stderr


def count_instructions(directory: Path, options: list[str]) -> dict[str, float]:
    valgrind = ("valgrind", "--tool=cachegrind", "--cache-sim=no", "--cachegrind-out-file=counts")
    [count] = re.findall(r"I\s+refs:\s+([\d,]+)", run_pytest(directory, options, valgrind))
    return {"million instructions": int(count.replace(",", "")) / 1e6}


def measure_time(directory: Path, options: list[str]) -> dict[str, float]:
    def get_cpu_seconds() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    cpu_before, before = get_cpu_seconds(), time.perf_counter()
    run_pytest(directory, options)
    return {"s CPU": get_cpu_seconds() - cpu_before, "s wall": time.perf_counter() - before}


def measure_peak_megabytes(directory: Path, options: list[str]) -> float:
    environ = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-q", *options]
    process = subprocess.Popen(command, cwd=directory, env=environ, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed in {directory}")
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def check_memory_growth() -> int:
    """Return exit status 1 if the plugin's memory grows more than 12-fold for 10 times the leaks.

    Each test leaks a new variable, so the environment grows with the suite.
    """
    added = []
    for size in (200, 2000):
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory)
            for start in range(0, size, TESTS_PER_FILE):
                tests = "".join(
                    f"def test_{number}():\n    os.environ['LEAK_{number}'] = '1'\n"
                    for number in range(start, start + TESTS_PER_FILE)
                )
                (directory / f"test_{start}.py").write_text(f"import os\n{tests}")
            baseline_megabytes = measure_peak_megabytes(directory, [])
            plugin_megabytes = measure_peak_megabytes(directory, [*PLUGIN, "--envlint"])
        print(
            f"{size:5} leaking tests: {plugin_megabytes:.0f} MB with --envlint,"
            f" {baseline_megabytes:.0f} MB without"
        )
        added.append(plugin_megabytes - baseline_megabytes)
    return 0 if added[1] <= 12 * added[0] else 1


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--instructions", action="store_true")
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--rounds", type=int, default=15, help="for times; the best one counts")
    arguments = parser.parse_args()
    if arguments.memory:
        return check_memory_growth()
    if arguments.instructions and not shutil.which("valgrind"):
        parser.error("--instructions needs valgrind")
    measure, rounds = (
        (count_instructions, 1) if arguments.instructions else (measure_time, arguments.rounds)
    )
    samples: dict[str, list[dict[str, float]]] = {name: [] for name in MODES}
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        write_suite(directory)
        for options, _ in MODES.values():
            run_pytest(directory, options)  # fills the bytecode caches
        for _ in range(rounds):
            for name, (options, _) in MODES.items():
                samples[name].append(measure(directory, options))
    best = {
        name: {unit: min(sample[unit] for sample in measurements) for unit in measurements[0]}
        for name, measurements in samples.items()
    }
    is_within_limits = True
    for name, (_, limit) in MODES.items():
        added = {
            unit: value / best["not installed"][unit] - 1 for unit, value in best[name].items()
        }
        figures = (f"{best[name][unit]:,.2f} {unit} ({added[unit]:+.1%})" for unit in added)
        print(f"{name:30}", "  ".join(figures))
        is_within_limits &= next(iter(added.values())) <= limit
    return 0 if is_within_limits else 1


if __name__ == "__main__":
    sys.exit(main())
