"""`shardio export`"""

import json
import shlex
from typing import Annotated, Literal

from typer import Argument, Option

from shardio.cli.options import AsJson, Corpora, Jobs, StorageJson, parse_storage_options
from shardio.cli.sample_options import Where
from shardio.cli.terminal import format_count, print_stdout
from shardio.packing.progress import show_progress


def run_export(
    corpora: Corpora,
    dest: Annotated[str, Argument(metavar="DEST", help="The output directory or URL.")],
    format: Annotated[Literal["lhotse", "nemo", "parquet", "webdataset"], Option(help="The format to write.")],
    where: Where = None,
    exclude: Annotated[
        list[str] | None, Option(metavar="NAME", help="Leave out this field, audio field or array. Repeatable.")
    ] = None,
    shard_size: Annotated[str, Option(metavar="SIZE", help="The target size of a Parquet file or a tar.")] = "256MB",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a previous export at DEST.")] = False,
    jobs: Jobs = None,
    storage_options: StorageJson = "{}",
    as_json: AsJson = False,
) -> None:
    """Write samples as Lhotse cuts, a NeMo manifest, Hugging Face Parquet files or WebDataset tars."""
    from shardio.exporters.export import export
    from shardio.storage import urls

    with show_progress("samples") as on_progress:
        result = export(
            corpora,
            dest,
            format=format,
            where=where,
            exclude=exclude or (),
            shard_size=shard_size,
            overwrite=overwrite,
            jobs=jobs,
            storage_options=parse_storage_options(storage_options),
            on_progress=on_progress,
        )

    source = result.files[0]
    directory, _ = urls.split(source)
    if len(result.files) > 1:
        source = urls.join(directory, f"data-*.{source.rpartition('.')[2]}")
    pack_command = shlex.join(["shardio", "pack", source, "DEST", *result.pack_options])
    if as_json:
        print_stdout(json.dumps({"files": result.files, "samples": result.sample_count, "pack": pack_command}))
    else:
        print_stdout(f"{directory}: {format_count(result.sample_count, 'sample')}. To pack them again: {pack_command}")
