"""`shardio index`"""

import json
import os
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any

from typer import Argument

from shardio.cli import options
from shardio.cli.pack import pack_and_report
from shardio.cli.sample_options import Where
from shardio.cli.source_options import PrefixKeys, add_source_options
from shardio.cli.terminal import format_count, print_stdout
from shardio.errors import SettingsError
from shardio.importers.options import ImportOptions
from shardio.packing.progress import show_progress

SourcesAndDest = Annotated[
    list[str],
    Argument(metavar="[SOURCE...] DEST", help="Tars, manifests or corpora, then the directory or URL of the index."),
]


@add_source_options
def run_index(
    paths: SourcesAndDest,
    where: Where = None,
    prefix_keys: PrefixKeys = False,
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
    """Create a corpus that refers to existing files, by writing only an index.

    After an interruption, run the same command again. With no SOURCE, rebuild the missing or corrupt index of a
    packed corpus from its shards.
    """
    from shardio.concurrency import get_cpu_count
    from shardio.packing.executors import start_fork_server

    *sources, dest = paths
    jobs = jobs or get_cpu_count()
    if sources:
        start_fork_server(jobs)  # It starts up during the slow imports below.

    from shardio.packing.pack import PackSettings

    settings = PackSettings(
        import_options=import_options,
        in_place=True,
        where=where,
        prefix_keys=prefix_keys,
        overwrite=overwrite,
        append=append,
        skip_bad=skip_bad,
        jobs=jobs,
        part=options.parse_part(part),
        scheduler=scheduler,
        storage_options=options.parse_storage_options(storage_options),
    )
    if sources:
        pack_and_report(sources, dest, settings, as_json)
    elif settings != PackSettings(in_place=True, jobs=settings.jobs, storage_options=settings.storage_options):
        raise SettingsError("these options require `shardio index SOURCE... DEST`, but there is only one path")
    else:
        _rebuild_indexes(dest, settings.storage_options, jobs, as_json)


def _rebuild_indexes(pattern: str, storage_options: Mapping[str, Any] | None, jobs: int, as_json: bool) -> None:
    from shardio.corpus.operations.rebuild import rebuild_index
    from shardio.storage import open_store, urls

    corpus_urls = urls.expand_braces(pattern)
    if os.path.isfile(corpus_urls[0]):
        raise SettingsError(f"{corpus_urls[0]} is a file, not a corpus to rebuild. To index it, also pass DEST")
    for store in [open_store(url, storage_options) for url in corpus_urls]:
        with show_progress("shards") as on_progress:
            manifest = rebuild_index(store, jobs, partial(on_progress, "Indexing"))
        if as_json:
            print_stdout(
                json.dumps({"corpus": str(store), "samples": manifest.sample_count, "shards": manifest.shard_count})
            )
        else:
            samples = format_count(manifest.sample_count, "sample")
            print_stdout(f"{store}: indexed {samples} in {format_count(manifest.shard_count, 'shard')}")
