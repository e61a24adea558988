"""The part of `shardio plan` that shows each source's share over a run."""

from bisect import bisect_right
from typing import Any

from shardio.cli.html_page import Html, render_line_chart, render_section, render_wide_table
from shardio.cli.terminal import format_count

Report = dict[str, Any]

MAX_LISTED_SOURCES = 50

_MAX_PLOTTED_SOURCES = 10
_SHARE_COLUMN_COUNT = 5
_SPARKLINE_WIDTH = 20
_SPARKLINE_CHARACTERS = " ▁▂▃▄▅▆▇█"


def format_run_title(run: Report) -> str:
    return f"run of {format_count(run['epochs'], 'epoch')} ({run['samples']:,} samples)"


def describe_run(run: Report) -> dict[str, str]:
    """Return, for each source, its share at equal distances from the start to the end of the run, and its passes."""
    rows = {}
    for position, source in enumerate(run["sources"][:MAX_LISTED_SOURCES], 1):
        shares = " → ".join(f"{share:.1%}" for share in _sample_shares(run, source, _SHARE_COLUMN_COUNT))
        scale = (len(_SPARKLINE_CHARACTERS) - 1) / (max(source["shares"]) or 1)
        levels = (round(share * scale) for share in _sample_shares(run, source, _SPARKLINE_WIDTH))
        sparkline = "".join(_SPARKLINE_CHARACTERS[level] for level in levels)
        rows[f"{position}. {source['source']}"] = f"{sparkline} {shares}, {source['passes']:,.2f} passes"
    return rows


def render_run_section(run: Report) -> Html:
    """Plot the sources that contribute the most samples."""
    sources = sorted(run["sources"], key=lambda source: -source["samples"])[:_MAX_PLOTTED_SOURCES]
    lines = {
        source["source"]: [
            (position, 100 * share)
            for interval, share in zip(run["intervals"], source["shares"], strict=True)
            for position in interval
        ]
        for source in sources
    }
    chart = render_line_chart("Share in %, by the number of samples drawn", lines)
    return render_section(f"A {format_run_title(run)}", render_wide_table(describe_run(run)), chart)


def _sample_shares(run: Report, source: Report, count: int) -> list[float]:
    starts = [start for start, _ in run["intervals"]]
    positions = (index * run["samples"] // (count - 1) for index in range(count))
    return [source["shares"][bisect_right(starts, position) - 1] for position in positions]
