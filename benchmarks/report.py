"""Formats results as Markdown: each feltdb backend with the fastest peer, then the slower peers."""

from statistics import median

from benchmarks.results import Results, Rounds
from benchmarks.workload import Workload
from benchmarks.workloads import WORKLOADS

EMPTY_CELL = "-"
HEADER = ["Workload", "Engine", "Per second (range)", "p50", "p99", "Ratio", "Must", "Goal"]


def format_value(workload: Workload, value: float) -> str:
    return f"{value:.1%}" if workload.is_share else f"{value:,.0f}"


def format_duration(seconds: float) -> str:
    amount, unit = (seconds * 1e6, "µs") if seconds < 1e-3 else (seconds * 1e3, "ms")
    return f"{amount:,.{1 if amount < 10 else 0}f} {unit}"


def format_table(header: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths, strict=False)) + " |" for line in lines)


def format_measurement_cells(workload: Workload, rounds: Rounds) -> list[str]:
    """The value, p50 and p99, each the median of the rounds."""
    values = [measurement.value for measurement in rounds]
    spread = (
        f" ({format_value(workload, min(values))} to {format_value(workload, max(values))})" if len(values) > 1 else ""
    )
    percentiles = [measurement.p50 for measurement in rounds], [measurement.p99 for measurement in rounds]
    latencies = [EMPTY_CELL if None in samples else format_duration(median(samples)) for samples in percentiles]
    return [format_value(workload, median(values)) + spread, *latencies]


def format_target_cells(results: Results, name: str, engine: str) -> list[str]:
    workload, ratio = WORKLOADS[name], results.compute_ratio(name, engine)
    score = results.get_value(name, engine) if workload.is_share else ratio
    target = workload.targets.get(engine)

    def format_verdict(threshold: float) -> str:
        text = f"{threshold:.0%}" if workload.is_share else f"{threshold:g}x"
        return text if score is None else f"{text} {'met' if score >= threshold else 'MISSED'}"

    verdicts = [format_verdict(target.minimum), format_verdict(target.goal)] if target else ["", ""]
    return [f"{ratio:.2f}x" if ratio is not None and engine in workload.targets else "", *verdicts]


def format_report(results: Results) -> str:
    rows, slower = [], []
    for name, readings in results.readings.items():
        workload, peers = WORKLOADS[name], results.list_peers(name)
        for index, engine in enumerate(results.list_feltdb_engines(name) + peers[:1]):
            label = "" if index else f"`{name}`"
            rows.append(
                [
                    label,
                    engine,
                    *format_measurement_cells(workload, readings[engine]),
                    *format_target_cells(results, name, engine),
                ]
            )
        if rest := [f"{peer} {format_value(workload, results.get_value(name, peer))}" for peer in peers[1:]]:
            slower.append([f"`{name}`", "; ".join(rest)])
    parts = ["\n".join(results.conditions), format_table(HEADER, rows)]
    if slower:
        parts.append(format_table(["Workload", "Slower peers, per second"], slower))
    return "\n\n".join(parts)
