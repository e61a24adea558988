"""`shardio verify`"""

import json

import typer

from shardio.cli.options import AsJson, Corpora, Jobs, StorageJson, parse_storage_options
from shardio.cli.terminal import format_count, print_stdout
from shardio.packing.progress import show_progress


def run_verify(
    corpora: Corpora, jobs: Jobs = None, storage_options: StorageJson = "{}", as_json: AsJson = False
) -> None:
    """Check every byte of a corpus and list all corruption. The exit status is 1 if there is any."""
    from shardio.corpus.operations.verify import verify

    options = parse_storage_options(storage_options)
    with show_progress("shards") as on_progress:
        report = verify(corpora, jobs=jobs, storage_options=options, on_progress=on_progress)
    if as_json:
        print_stdout(json.dumps(report.to_json(), indent=1))
    elif report.ok:
        print_stdout("No corruption found.")
    else:
        print_stdout(
            "\n".join([*map(str, report.corruptions), f"Found {format_count(len(report.corruptions), 'error')}."])
        )
    raise typer.Exit(0 if report.ok else 1)
