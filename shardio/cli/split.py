"""`shardio split`"""

import json
from typing import Annotated, Literal

from typer import Argument, Option

from shardio.cli import options
from shardio.cli.sample_options import Where
from shardio.cli.terminal import format_count, print_stdout
from shardio.errors import SettingsError
from shardio.packing.progress import show_progress


def run_split(
    corpus: Annotated[str, Argument(metavar="CORPUS", help="The directory or URL of the corpus.")],
    dest: Annotated[str, Argument(metavar="DEST", help="The directory or URL that will contain the parts.")],
    into: Annotated[
        str, Option(metavar="NAME=SHARE,...", help="The parts and their shares, such as train=90,dev=5,test=5.")
    ],
    by: Annotated[str | None, Option(metavar="FIELD", help="Keep each value of this field in one part.")] = None,
    unit: Annotated[Literal["samples", "hours"], Option(help="What the shares are of.")] = "samples",
    where: Where = None,
    seed: Annotated[int, Option(min=0, help="The seed of the assignment.")] = 0,
    index_only: Annotated[
        bool, Option("--index-only", help="Copy no audio: the parts reference the files of CORPUS.")
    ] = False,
    shard_size: Annotated[str, Option(metavar="SIZE", help="The target size of a shard.")] = "256MB",
    skip_bad: Annotated[bool, Option("--skip-bad", help="Omit the samples whose bytes are corrupt.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace existing parts with these names.")] = False,
    jobs: options.Jobs = None,
    storage_options: options.StorageJson = "{}",
    as_json: options.AsJson = False,
) -> None:
    """Divide a corpus at random into the corpora DEST/NAME.

    After an interruption, run the same command again: finished parts and shards are reused.
    """
    from shardio.packing.split import split

    with show_progress("rows") as on_progress:
        parts = split(
            corpus,
            dest,
            _parse_into(into),
            by=by,
            unit=unit,
            where=where,
            seed=seed,
            index_only=index_only,
            shard_size=shard_size,
            skip_bad=skip_bad,
            overwrite=overwrite,
            jobs=jobs,
            storage_options=options.parse_storage_options(storage_options),
            on_progress=on_progress,
        )
    if as_json:
        print_stdout(json.dumps({name: part.to_json() for name, part in parts.items()}))
        return
    for part in parts.values():
        groups = f", {format_count(part.group_count, 'value')} of {by}" if by else ""
        samples = format_count(part.sample_count, "sample")
        print_stdout(f"{part.url}: {samples}, {part.hours:,.2f} hours{groups} ({part.share:.1%} of the {unit})")


def _parse_into(text: str) -> dict[str, float]:
    try:
        items = [item.split("=") for item in text.split(",")]
        shares = {name.strip(): float(share.removesuffix("%")) for name, share in items}
    except ValueError:
        raise SettingsError(f"--into must be like train=90,dev=5,test=5, got {text!r}", parameter="into") from None
    if len(shares) < len(items):
        raise SettingsError(f"--into has a part's name more than once: {text!r}", parameter="into")
    return shares
