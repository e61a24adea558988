"""`shardio info`"""

import json
from typing import TYPE_CHECKING, Annotated, Any

from typer import FileBinaryWrite, Option

from shardio.cli.html_page import Bar, render_bar_chart, render_page, render_section, render_table
from shardio.cli.options import AsJson, Corpora, StorageJson, parse_storage_options
from shardio.cli.terminal import format_size, format_table, print_stdout

if TYPE_CHECKING:
    from shardio.corpus.concat_index import ConcatIndex

Report = dict[str, Any]

_BAR_WIDTH = 40
_LABELS_BY_COUNT_KEY = {
    "codecs": "codecs",
    "sample_rates": "sample rates",
    "channels": "channels",
    "dtypes": "dtypes",
    "axes": "axes",
    "elsewhere": "external",
    "sidecars": "in sidecars",
}


def run_info(
    corpora: Corpora,
    html: Annotated[
        FileBinaryWrite | None, Option(metavar="FILE", help="Also write an HTML page with plots and samples.")
    ] = None,
    samples: Annotated[int, Option(min=0, max=200, metavar="N", help="The number of samples on that page.")] = 8,
    storage_options: StorageJson = "{}",
    as_json: AsJson = False,
) -> None:
    """Summarize a corpus. No audio is read, except for the samples of --html."""
    from shardio.corpus.concat_index import ConcatIndex
    from shardio.corpus.operations.describe import describe_corpus
    from shardio.storage.options import RemoteOptions

    index = ConcatIndex(corpora, parse_storage_options(storage_options), RemoteOptions())
    report = describe_corpus(index)
    if html is not None:
        document = _render_report(index, report, min(samples, index.sample_count))
        html.write(document)  # The file is opened only now, so a failure above leaves an existing page unchanged.
    print_stdout(json.dumps(report, indent=1) if as_json else _format_report(report))


def _format_report(report: Report) -> str:
    lines = format_table(_describe_totals(report))
    for name, media in report["media"].items():
        details = format_table(_describe_media(media, report["samples"]))
        lines += ["", name, *(f"  {line}" for line in details), "", *_format_histogram(media)]
    return "\n".join(lines)


def _format_histogram(media: Report) -> list[str]:
    max_count = max(entry["samples"] for entry in media["histogram"])
    labels = [_format_range(media, entry) for entry in media["histogram"]]
    label_width = max(map(len, labels))
    lines = []
    for label, entry in zip(labels, media["histogram"], strict=True):
        bar = "█" * -(-entry["samples"] * _BAR_WIDTH // max_count)
        lines.append(f"  {label:>{label_width}}  {bar:<{_BAR_WIDTH}} {entry['samples']:,}")
    return lines


def _render_report(index: ConcatIndex, report: Report, example_count: int) -> bytes:
    from shardio.cli.html_samples import render_samples_section

    sections = [render_section("Corpus", render_table(_describe_totals(report)))]
    for name, media in report["media"].items():
        bars = [
            Bar(f"{entry['from']:,.10g}", entry["samples"], f"{_format_range(media, entry)}: {entry['samples']:,}")
            for entry in media["histogram"]
        ]
        caption = f"Samples by length, in {'seconds' if 'duration' in media else 'frames'}"
        chart = render_bar_chart(caption, bars, is_histogram=True)
        sections.append(render_section(name, render_table(_describe_media(media, report["samples"])), chart))
    if example_count:
        evenly_spaced_ids = [(2 * i + 1) * index.sample_count // (2 * example_count) for i in range(example_count)]
        sections.append(render_samples_section(index, evenly_spaced_ids))
    return render_page(str(index), *sections)


def _describe_totals(report: Report) -> dict[str, str]:
    from shardio.format.rows import omit_job_markers

    return {
        "samples": f"{report['samples']:,}",
        "shards": f"{report['shards']:,} ({format_size(report['bytes'])})",
        **({"sidecars": format_size(report["sidecar_bytes"])} if "sidecar_bytes" in report else {}),
        "fields": _format_counts(omit_job_markers(report["fields"]), report["samples"]),
    }


def _describe_media(media: Report, corpus_sample_count: int) -> dict[str, str]:
    rows = {"samples": f"{media['samples']:,}"} if media["samples"] < corpus_sample_count else {}
    if "clips" in media:
        rows["clips"] = f"{media['clips']:,}"
    if "duration" in media:
        rows["hours"] = f"{media['hours']:,.2f}"
        rows["duration"] = "{min:,.2f} to {max:,.2f} s, mean {mean:,.2f} s".format(**media["duration"])
    else:
        rows["frames"] = "{min:,.0f} to {max:,.0f}, mean {mean:,.1f}".format(**media["frames"])
    for key, label in _LABELS_BY_COUNT_KEY.items():
        if key in media:
            rows[label] = _format_counts(media[key], media["clips" if "clips" in media else "samples"])
    return rows


def _format_counts(counts: dict[str, int], total: int) -> str:
    """A count that equals `total` is omitted."""
    return ", ".join(name if count == total else f"{name} ({count:,})" for name, count in counts.items()) or "none"


def _format_range(media: Report, entry: Report) -> str:
    return f"{entry['from']:,.10g} to {entry['to']:,.10g} {'s' if 'duration' in media else 'frames'}"
