"""Plot the speedups that the `paths` section measured at the larger size."""

from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

LOADER_MARKERS = {"threads": "o", "processes": "s", "DataLoader": "^", "StatefulDataLoader": "v", "Lightning": "D"}
STORAGE_TITLES = {"disk": "From disk", "store": "From an object store"}
SPEEDUP_TICKS = [0.5, 1, 2, 4, 8]


def plot_speedups(speedups: dict[str, dict[str, dict[str, float]]], output_path: Path) -> None:
    """Write a chart of `speedups[storage][loader_name][input_name]` to `output_path`, with one panel per storage."""
    figure = Figure((10, 5.5), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, (storage, title) in zip(panels, STORAGE_TITLES.items(), strict=True):
        for loader_name, speedup_by_input in speedups[storage].items():
            marker = LOADER_MARKERS[loader_name]
            axes.plot(list(speedup_by_input.values()), list(speedup_by_input), marker, label=loader_name, alpha=0.8)
        axes.axvline(1, color="black", linewidth=1)
        axes.axvline(2, color="grey", linewidth=1, linestyle="--")
        axes.set(title=title, xscale="log", xlabel="speedup over the fastest peer")
        axes.set_xticks(SPEEDUP_TICKS, [f"{tick}x" for tick in SPEEDUP_TICKS])
        axes.minorticks_off()
        axes.grid(axis="y", alpha=0.3)
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(LOADER_MARKERS))
    # A fixed salt and no date make the file reproducible.
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(output_path, metadata={"Date": None})
