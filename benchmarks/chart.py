"""Draws the ratios as bars that start at 1x, on a log scale: twice as slow is as long as twice as fast."""

import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.results import Results

# These colours are distinguishable with colour blindness.
COLOURS = {"File": "#0072b2", "SQLiteWAL": "#e69f00", "Postgres": "#009e73"}
BAR_HEIGHT = 0.38  # Of the height of a row.
# A fixed salt makes the file reproducible. An opaque background keeps it readable on any page.
STYLE = {"svg.hashsalt": "ratios", "svg.fonttype": "none", "savefig.facecolor": "white"}


def draw_chart(results: Results, path: Path) -> None:
    rows = {
        name: ratios
        for name in results.readings
        if (
            ratios := {
                engine: ratio
                for engine in results.list_feltdb_engines(name)
                if (ratio := results.compute_ratio(name, engine))
            }
        )
    }
    if not rows:
        sys.exit("--chart: there is no ratio to draw. Measure a feltdb backend together with a peer.")
    figure = Figure(figsize=(8, 1.2 + 0.45 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for row, ratios in enumerate(rows.values()):
        for index, (engine, ratio) in enumerate(ratios.items()):
            middle = row + (index - (len(ratios) - 1) / 2) * BAR_HEIGHT
            bar = axes.barh(middle, ratio - 1, BAR_HEIGHT, left=1, color=COLOURS[engine])
            axes.bar_label(bar, [f"{ratio:.2f}x"], padding=3, fontsize=9)

    all_ratios = [1, *(ratio for ratios in rows.values() for ratio in ratios.values())]
    axes.set_xscale("log", base=2)
    axes.set_xlim(min(all_ratios) / 1.7, max(all_ratios) * 1.7)
    axes.xaxis.set_major_formatter(lambda ratio, _: f"{ratio:g}x")
    axes.set_xlabel("Rate as a multiple of the fastest peer's (log scale). Left of 1x, the peer is faster.")
    axes.set_yticks(range(len(rows)), [f"{name}\nvs {results.list_peers(name)[0]}" for name in rows], fontsize=9)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.tick_params(length=0)
    axes.axvline(1, color="black", linewidth=1)
    axes.grid(axis="x", color="#e4e4e4")
    axes.set_axisbelow(True)
    axes.spines[:].set_visible(False)
    engines = dict.fromkeys(engine for ratios in rows.values() for engine in ratios)
    legend_handles = [Patch(color=COLOURS[engine], label=engine) for engine in engines]
    figure.legend(handles=legend_handles, loc="outside upper center", ncols=len(legend_handles), frameon=False)
    with rc_context(STYLE):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
