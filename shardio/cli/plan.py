"""`shardio plan`"""

import json
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from shardio.cli.config_options import add_config_options, get_default_budget
from shardio.cli.html_page import (
    Bar,
    Html,
    render_bar_chart,
    render_page,
    render_section,
    render_table,
    render_wide_table,
)
from shardio.cli.options import AsJson
from shardio.cli.plan_run import MAX_LISTED_SOURCES, describe_run, format_run_title, render_run_section
from shardio.cli.terminal import format_count, format_table, print_stdout
from shardio.errors import SettingsError

if TYPE_CHECKING:
    from shardio.config import Config
    from shardio.corpus.concat_index import ConcatIndex

Report = dict[str, Any]

_MAX_RANK_BARS = 256


@add_config_options(sampling_only=True)
def run_plan(
    config: Config,
    world_size: Annotated[
        int | None, Option(metavar="N", min=1, max=2**16, help="The number of ranks.  [default: 1]")
    ] = None,
    epoch: Annotated[int, Option(metavar="N", min=0, max=10**9, help="The epoch to plan.")] = 0,
    epochs: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            max=10**6,
            help="Also show each source's share and passes over this many epochs.  [default: those of a schedule]",
        ),
    ] = None,
    html: Annotated[str | None, Option(metavar="FILE", help="Also write an HTML page with plots and samples.")] = None,
    samples: Annotated[int, Option(metavar="N", min=0, max=100, help="The number of samples on that page.")] = 6,
    as_json: AsJson = False,
) -> None:
    """Show an epoch's step count, padding, budget use, rank balance and sources, from the index alone."""
    from shardio.storage import open_parent_store
    from shardio.tuning.preview import preview_epoch
    from shardio.tuning.run_preview import preview_run

    index = config.build_index(**get_default_budget(config))
    report = preview_epoch(index, world_size or index.config.world_size or 1, epoch)
    if not report["steps"]:
        raise SettingsError(
            f"drop_last leaves no step: there are fewer samples ({len(index):,}) than ranks ({report['world_size']:,})"
        )
    if epochs or index.schedule:
        report["run"] = preview_run(index, epochs)
    example_row_ids = list(dict.fromkeys(report.pop("example_rows")))[:samples]
    if html:
        store, file_name = open_parent_store(html, config.get("storage_options"))
        store.write_file(file_name, _render_report(index.corpus, report, example_row_ids))
    print_stdout(json.dumps(report, indent=1) if as_json else _format_report(report))


def _format_report(report: Report) -> str:
    lines = format_table(_describe_epoch(report) | _describe_batches(report) | _describe_ranks(report))
    sections = {"sources": _describe_sources(report), "dropped": _describe_filters(report)}
    if run := report.get("run"):
        sections[format_run_title(run)] = describe_run(run)
    for title, rows in sections.items():
        if rows:
            lines += ["", title, *(f"  {name}: {value}" for name, value in rows.items())]
    return "\n".join(lines)


def _render_report(corpus: ConcatIndex, report: Report, example_row_ids: list[int]) -> bytes:
    from shardio.cli.html_samples import render_samples_section

    size_chart = _render_histogram("Batches by their size", report["batch_size"]["histogram"])
    budget_chart = _render_histogram("Batches by budget use, in %", report["budget_use"]["histogram"])
    sections = [
        render_section("Epoch", render_table(_describe_epoch(report)), size_chart),
        render_section("Batches", render_table(_describe_batches(report)), budget_chart),
    ]
    if rank_rows := _describe_ranks(report):
        rank_hours = enumerate(report["rank_hours"][:_MAX_RANK_BARS])
        bars = [Bar(str(rank), hours, f"rank {rank}: {hours:,.2f} h") for rank, hours in rank_hours]
        sections.append(
            render_section("Ranks", render_table(rank_rows), render_bar_chart("Hours of audio by rank", bars))
        )
    sources = enumerate(report["sources"][:MAX_LISTED_SOURCES], 1)
    bars = [Bar(str(position), 100 * source["share_of_samples"], source["source"]) for position, source in sources]
    source_charts = [render_bar_chart("Samples by source, in %", bars)] if len(bars) > 1 else []
    sections.append(render_section("Sources", render_wide_table(_describe_sources(report)), *source_charts))
    if run := report.get("run"):
        sections.append(render_run_section(run))
    if filter_rows := _describe_filters(report):
        sections.append(render_section("Dropped", render_wide_table(filter_rows)))
    if example_row_ids:
        sections.append(render_samples_section(corpus, example_row_ids))
    return render_page(f"Plan for {corpus}", *sections)


def _render_histogram(caption: str, histogram: list[Report]) -> Html:
    bars = [
        Bar(str(entry["from"]), entry["batches"], f"{entry['from']} to under {entry['to']}: {entry['batches']:,}")
        for entry in histogram
    ]
    return render_bar_chart(caption, bars, is_histogram=True)


def _describe_epoch(report: Report) -> dict[str, str]:
    rows = {
        "steps": f"{report['steps']:,} on {format_count(report['world_size'], 'rank')}",
        "samples": _format_amount(report),
    }
    if report["repeats"]:
        rows["repeats"] = f"{report['repeats']:,}, to equalize step counts"
    if sample_count := report["estimated_from_samples"]:
        rows["estimated"] = f"from shuffle buffers with {sample_count:,} samples in total"
    return rows


def _describe_batches(report: Report) -> dict[str, str]:
    rows = {
        "batch size": "{min:,} to {max:,}, mean {mean:,.1f}".format(**report["batch_size"]),
        "padding": ", ".join(f"{fraction:.1%} of {name}" for name, fraction in report["padding"].items()) or "none",
        "budget use": "{min:.1%} to {max:.1%}, mean {mean:.1%}".format(**report["budget_use"]),
    }
    if packing := report.get("packing"):
        rows["fill"] = f"{packing['fill']:.2%} of batch_tokens"
        rows["attention"] = f"the slowest rank costs {packing['attention_imbalance']:.3f} times the mean"
    return rows


def _describe_ranks(report: Report) -> dict[str, str]:
    if report["world_size"] == 1:
        return {}
    rows = {}
    if report["hours"]:
        rows["each rank"] = f"{min(report['rank_hours']):,.2f} to {max(report['rank_hours']):,.2f} h"
    rows["ranks idle"] = f"{report['rank_idle']:.1%} of a step, waiting for its largest batch"
    return rows


def _describe_sources(report: Report) -> dict[str, str]:
    rows = {}
    for position, source in enumerate(report["sources"][:MAX_LISTED_SOURCES], 1):
        parts = [_format_amount(source), f"{source['share_of_samples']:.1%} of samples"]
        if report["hours"]:
            parts.append(f"{source['share_of_hours']:.1%} of hours")
        parts.append(f"{source['passes']:.2f} passes")
        rows[f"{position}. {source['source']}"] = ", ".join(parts)
    if omitted_count := len(report["sources"]) - len(rows):
        rows[f"{omitted_count:,} more"] = "see --json"
    return rows


def _describe_filters(report: Report) -> dict[str, str]:
    return {entry["filter"]: _format_amount(entry) for entry in report["removed"]}


def _format_amount(entry: Report) -> str:
    return f"{entry['samples']:,}" + (f" ({entry['hours']:,.2f} h)" if entry["hours"] else "")
