"""`shardio bench`"""

import json
import textwrap
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from shardio.cli.config_options import add_config_options, get_default_budget
from shardio.cli.options import AsJson
from shardio.cli.terminal import print_stdout

if TYPE_CHECKING:
    from shardio.config import Config

_LABEL_WIDTH = 15
_LINE_WIDTH = 100


@add_config_options(sampling_only=False)
def run_bench(
    config: Config,
    seconds: Annotated[float, Option(metavar="S", min=0, max=86400, help="The duration of the benchmark.")] = 10,
    as_json: AsJson = False,
) -> None:
    """Measure one rank's loading throughput without a model, and identify the bottleneck."""
    from shardio.concurrency import get_cpu_count
    from shardio.tuning.bottleneck import ADVICE, benchmark_loader, find_bottleneck

    loader = config.loader(rank=config.get("rank") or 0, **get_default_budget(config))
    result = benchmark_loader(loader, seconds)
    core_count = get_cpu_count()
    bottleneck = find_bottleneck(result, min(core_count, config.get("loader.num_threads") or core_count))
    report = {
        "audio_seconds_per_second": result.stats.audio_seconds_per_second,
        "first_batch_seconds": result.first_batch_seconds,
        "cores": core_count,
        "cores_used": None if config.get("loader.num_workers") else result.cores_used,
        "epochs_finished": result.epoch_count,
        "stage_seconds": result.stats.stage_seconds,
        "bottleneck": bottleneck,
        "advice": ADVICE[bottleneck],
        "stats": result.stats.to_json(),
    }
    print_stdout(json.dumps(report, indent=1) if as_json else _format_report(report))


def _format_report(report: dict[str, Any]) -> str:
    stats = report["stats"]
    stage_seconds = report["stage_seconds"]
    total_seconds = sum(stage_seconds.values())
    samples_per_second = stats["samples"] / stats["elapsed_seconds"]
    rows = {
        "speed": f"{report['audio_seconds_per_second']:,.0f} audio s/s, {samples_per_second:,.0f} samples/s",
        "measured": f"{stats['batches']:,} batches in {stats['elapsed_seconds']:.1f} s",
        "first batch": f"{report['first_batch_seconds']:.2f} s",
        "time by stage": ", ".join(
            f"{stage} {seconds / total_seconds:.0%}" for stage, seconds in stage_seconds.items()
        ),
    }
    if report["cores_used"] is not None:
        rows["cores"] = f"{report['cores_used']:.1f} busy of {report['cores']}"
    if stats["cache_hits"] or stats["cache_misses"]:
        rows["cache"] = "{cache_hits:,} hits, {cache_misses:,} misses, {retries:,} retries".format(**stats)
    if report["epochs_finished"]:
        rows["note"] = "The corpus was read more than once, so caching may overstate the speed of storage."
    rows["bottleneck"] = report["bottleneck"]
    rows["advice"] = report["advice"]
    return "\n".join(
        textwrap.fill(f"{label:<{_LABEL_WIDTH}}{text}", _LINE_WIDTH, subsequent_indent=" " * _LABEL_WIDTH)
        for label, text in rows.items()
    )
