"""Compare the feltdb backends with other stores. Progress goes to stderr, Markdown tables to stdout."""

import argparse
import json
import math
import os
import platform
import sqlite3
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from benchmarks.report import format_report, format_value
from benchmarks.results import Results, Rounds
from benchmarks.workload import Measurement
from benchmarks.workloads import WORKLOADS

WORKLOADS_WITH_TARGETS = [name for name, workload in WORKLOADS.items() if any(workload.targets.values())]


def parse_options() -> argparse.Namespace:
    engines = list(dict.fromkeys(engine for workload in WORKLOADS.values() for engine in workload.engines))
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("-w", "--workloads", nargs="+", choices=[*WORKLOADS, "all"], help="default: those with targets")
    add("-e", "--engines", nargs="+", choices=engines, default=engines, help="default: all")
    add("-d", "--duration", type=float, default=0.6, help="seconds per measurement (default: %(default)s)")
    add("-r", "--rounds", type=int, default=3, help="measurements per engine (default: %(default)s)")
    add("--trio", action="store_true", help="run the feltdb backends on trio; the peers stay on asyncio")
    add("--folder", dest="directory", type=Path, default=Path(), help="store directory, on a real disk (default: .)")
    add("--save", type=Path, metavar="FILE.json", help="save the measurements to this file")
    add("--load", type=Path, nargs="+", metavar="FILE.json", help="report saved measurements, and measure nothing")
    add("--chart", type=Path, metavar="FILE.svg", help="draw the ratios to the fastest peer, as .svg or .png")
    options = parser.parse_args()
    if not 0 < options.duration < math.inf or options.rounds < 1:
        parser.error("--duration and --rounds must be positive numbers")
    if not options.directory.is_dir():
        parser.error(f"--folder: {options.directory} is not a directory")
    for path in filter(None, (options.save, options.chart)):
        if path.is_dir() or not path.parent.is_dir():
            parser.error(f"cannot write {path}: the path must be a file in an existing directory")
    if options.chart and options.chart.suffix not in (".svg", ".png"):
        parser.error("--chart: the name must end in .svg or .png")
    names = options.workloads or (WORKLOADS if options.load else WORKLOADS_WITH_TARGETS)
    options.workloads = list(WORKLOADS if "all" in names else dict.fromkeys(names))
    return options


def run_measurement(name: str, engine: str, options: argparse.Namespace) -> Measurement:
    loop = "trio" if options.trio and engine in WORKLOADS[name].targets else "asyncio"
    arguments = [name, engine, loop, str(options.duration), str(options.directory)]
    process = subprocess.run([sys.executable, "-m", "benchmarks.measure", *arguments], stdout=subprocess.PIPE)
    if process.returncode:
        sys.exit(f"{name} failed on {engine} (exit status {process.returncode}), so no figures are reported.")
    return Measurement(**json.loads(process.stdout))


def run_workload(name: str, options: argparse.Namespace) -> dict[str, Rounds]:
    workload = WORKLOADS[name]
    readings: dict[str, Rounds] = {engine: [] for engine in workload.engines if engine in options.engines}
    for round_index in range(options.rounds):
        # Alternate the order, so that drift in the machine's speed favours no engine.
        for engine in reversed(readings) if round_index % 2 else readings:
            measurement = run_measurement(name, engine, options)
            readings[engine].append(measurement)
            formatted_value = format_value(workload, measurement.value)
            print(
                f"{name:<16} round {round_index + 1}  {engine:<10}{formatted_value:>10}  {measurement.note}",
                file=sys.stderr,
            )
    return readings


def describe_conditions(options: argparse.Namespace) -> list[str]:
    packages = []
    for package in sorted({"msgspec", *(peer for workload in WORKLOADS.values() for peer in workload.peers)}):
        with suppress(PackageNotFoundError):  # sqlite3 comes with Python.
            packages.append(f"{package} {version(package)}")
    return [
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, "
        f"Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}, {', '.join(packages)}.",
        f"Rounds: {options.rounds} of {options.duration:g} s. "
        f"The feltdb backends ran on {'trio' if options.trio else 'asyncio'}.",
    ]


def run_workloads(options: argparse.Namespace) -> Results:
    results = Results(describe_conditions(options))
    for name in options.workloads:
        if options.trio and not WORKLOADS[name].runs_on_trio:
            print(f"{name} is skipped: it runs on asyncio only.", file=sys.stderr)
        elif reason := WORKLOADS[name].unavailable:
            print(f"{name} is skipped: {reason}", file=sys.stderr)
        else:
            results.readings[name] = run_workload(name, options)
            if options.save:  # Save after each workload, so that an interrupted run keeps its results.
                results.save(options.save)
    return results


def load_results(options: argparse.Namespace) -> Results:
    results = Results()
    for path in options.load:
        try:
            results.update_from(path)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            sys.exit(f"--load: cannot read {path} ({error}). Name a file that --save wrote.")
    results.readings = {
        name: {engine: rounds for engine, rounds in results.readings[name].items() if engine in options.engines}
        for name in options.workloads
        if name in results.readings
    }
    if options.save:
        results.save(options.save)
    return results


def main() -> None:
    options = parse_options()
    results = load_results(options) if options.load else run_workloads(options)
    print(format_report(results))
    if options.chart:
        from benchmarks.chart import draw_chart  # matplotlib is slow to import.

        draw_chart(results, options.chart)


if __name__ == "__main__":
    main()
