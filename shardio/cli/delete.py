"""`shardio delete`"""

import json
from typing import Annotated

from typer import Argument, Option

from shardio.cli.options import AsJson, StorageJson, parse_storage_options
from shardio.cli.sample_options import KeyFile, Keys, Where
from shardio.cli.terminal import format_count, print_stderr, print_stdout
from shardio.packing.progress import show_progress


def run_delete(
    corpus: Annotated[str, Argument(metavar="CORPUS", help="A directory or URL.")],
    key: Keys = None,
    key_file: KeyFile = None,
    where: Where = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Report what would be deleted, and change nothing.")] = False,
    skip_unknown: Annotated[bool, Option("--skip-unknown", help="Skip keys that no sample has.")] = False,
    allow_remaining_audio: Annotated[
        bool, Option("--allow-remaining-audio", help="Delete even if external files or other samples keep the audio.")
    ] = False,
    storage_options: StorageJson = "{}",
    as_json: AsJson = False,
) -> None:
    """Remove the selected samples permanently, and every file of the corpus that contained their data."""
    from shardio.corpus.operations.delete import delete, format_examples

    options = parse_storage_options(storage_options)
    if key_file is not None:
        from shardio.dataset.filters import read_keys
        from shardio.storage.resolver import StoreResolver

        key = [*(key or ()), *read_keys(key_file, StoreResolver("", options))]
    with show_progress("samples") as on_progress:
        report = delete(
            corpus,
            keys=key,
            where=where,
            dry_run=dry_run,
            skip_unknown=skip_unknown,
            allow_remaining_audio=allow_remaining_audio,
            storage_options=options,
            on_progress=on_progress,
        )

    if report.unknown_keys:
        print_stderr(f"warning: no sample has the key {format_examples(report.unknown_keys)}")
    if locations := report.format_remaining_audio():
        print_stderr(f"warning: the selected audio remains in {locations}")
    if as_json:
        print_stdout(json.dumps(report.to_json()))
        return
    if report.deleted:
        samples = format_count(report.deleted, "sample")
        shards = format_count(report.rewritten_shards, "shard")
        action = "Would delete" if dry_run else "Deleted"
        examples = ", ".join(map(repr, report.examples))
        print_stdout(f"{action} {samples} from {shards}, leaving {report.remaining:,}. First keys: {examples}")
    else:
        print_stdout("No sample matches the selection")
    if report.removed_files:
        print_stdout(f"Removed {format_count(report.removed_files, 'file')} of earlier versions")
