"""`shardio pack`"""

import json
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from shardio.cli import options
from shardio.cli.sample_options import Where
from shardio.cli.source_options import PrefixKeys, Sources, add_source_options
from shardio.cli.terminal import format_count, format_size, print_stderr, print_stdout
from shardio.errors import BadSampleError
from shardio.importers.options import ImportOptions
from shardio.packing.progress import show_progress

if TYPE_CHECKING:
    from shardio.packing.pack import PackResult, PackSettings

_MAX_PRINTED_PROBLEMS = 20


@add_source_options
def run_pack(
    sources: Sources,
    dest: options.Dest,
    shard_size: Annotated[str, Option(metavar="SIZE", help="The target size of a shard.")] = "256MB",
    codec: Annotated[
        Literal["wav", "flac", "opus"] | None, Option(help="Convert to this codec.  [default: keep]")
    ] = None,
    sample_rate: Annotated[int | None, Option(metavar="HZ", help="Resample to this rate.  [default: keep]")] = None,
    channel_selector: Annotated[
        str, Option("--channel-selector", "--channel", metavar="N|average|all", help="The channels to keep.")
    ] = "all",
    bit_depth: Annotated[
        int | None, Option(metavar="16|24|32", help="Requantize to this bit depth.  [default: keep]")
    ] = None,
    where: Where = None,
    prefix_keys: PrefixKeys = False,
    shuffle: Annotated[bool, Option("--shuffle", help="Store the samples in random order.")] = False,
    seed: Annotated[int, Option(min=0, help="The seed for --shuffle.")] = 0,
    skip_bad: options.SkipBad = False,
    overwrite: options.Overwrite = False,
    append: options.Append = False,
    jobs: options.Jobs = None,
    part: options.Part = "0/1",
    scheduler: options.Scheduler = None,
    storage_options: options.StorageJson = "{}",
    as_json: options.AsJson = False,
    *,
    import_options: ImportOptions,
) -> None:
    """Pack audio and metadata into a corpus. With corpora as sources, merge, subset, reshuffle or compact them.

    After an interruption, run the same command again: finished shards are reused.
    """
    from shardio.concurrency import get_cpu_count
    from shardio.packing.executors import start_fork_server

    jobs = jobs or get_cpu_count()
    start_fork_server(jobs)  # It starts up during the slow imports below.

    from shardio.packing.pack import PackSettings

    settings = PackSettings(
        import_options=import_options,
        shard_size=shard_size,
        codec=codec,
        sample_rate=sample_rate,
        channel_selector=int(channel_selector) if channel_selector.isdecimal() else channel_selector,  # type: ignore[arg-type]
        bit_depth=bit_depth,
        where=where,
        prefix_keys=prefix_keys,
        shuffle=shuffle,
        seed=seed,
        overwrite=overwrite,
        append=append,
        skip_bad=skip_bad,
        jobs=jobs,
        part=options.parse_part(part),
        scheduler=scheduler,
        storage_options=options.parse_storage_options(storage_options),
    )
    pack_and_report(sources, dest, settings, as_json)


def pack_and_report(sources: list[str], dest: str, settings: PackSettings, as_json: bool) -> None:
    from shardio.format.layout import BAD_SAMPLES_FILE
    from shardio.packing.pack import pack
    from shardio.packing.report import format_missing_file_hint, format_remedy
    from shardio.storage import open_store

    with show_progress("rows") as on_progress:
        result = pack(sources, dest, settings, check=False, on_progress=on_progress)
    store = open_store(dest)
    report_url = store.get_url(BAD_SAMPLES_FILE)
    for problem in result.problems[:_MAX_PRINTED_PROBLEMS]:
        print_stderr(problem)
    if len(result.problems) > _MAX_PRINTED_PROBLEMS:
        print_stderr(f"... and {len(result.problems) - _MAX_PRINTED_PROBLEMS:,} more")
    if as_json:
        print_stdout(json.dumps(result.to_json()))
    elif result.status != "refused":
        print_stdout(_format_result(result, str(store), report_url))
    if result.status == "refused":
        prefix_option = "--prefix-keys" if result.source_corpus_count else ""
        raise BadSampleError(
            f"nothing was published, because of {format_count(len(result.problems), 'bad row')}, listed in "
            f"{report_url}. {format_missing_file_hint(result.problems, '--audio-root')}"
            f"{format_remedy(result.problems, '--key-field', '--skip-bad', prefix_option)}, "
            "and run again: finished shards are reused"
        )


def _format_result(result: PackResult, corpus_url: str, report_url: str) -> str:
    manifest = result.manifest
    if not manifest:
        return "This part is done. The last part to finish publishes; if none does, run the command without --part."
    samples = format_count(manifest.sample_count, "sample")
    shards = format_count(manifest.shard_count, "shard")
    lines = [f"{corpus_url}: {samples} in {shards}, {format_size(manifest.size_bytes)}"]
    if result.reused_shard_count:
        lines.append(f"Reused {format_count(result.reused_shard_count, 'shard')} from an earlier run.")
    if result.segment_count:
        lines.append(f"Cut {format_count(result.segment_count, 'sample')} from longer files by offset and duration.")
    if result.problems:
        lines.append(f"Skipped {format_count(len(result.problems), 'bad row')}, listed in {report_url}.")
    return "\n".join(lines)
