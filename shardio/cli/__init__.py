"""The command line. Each subcommand imports its implementation when it runs, so that `--help` is fast."""

import sys
from typing import Annotated

import typer

import shardio
from shardio.cli import (
    annotate,
    bench,
    bins,
    delete,
    export,
    extract,
    index,
    info,
    ls,
    map_batches,
    pack,
    plan,
    split,
    verify,
)
from shardio.cli.terminal import print_stderr
from shardio.errors import ShardioError

app = typer.Typer(
    help="Pack speech into tar shards, inspect and edit corpora, and tune data loading.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("pack")(pack.run_pack)
app.command("index")(index.run_index)
app.command("info")(info.run_info)
app.command("ls")(ls.run_ls)
app.command("annotate")(annotate.run_annotate)
app.command("map")(map_batches.run_map)
app.command("split")(split.run_split)
app.command("delete")(delete.run_delete)
app.command("extract")(extract.run_extract)
app.command("export")(export.run_export)
app.command("verify")(verify.run_verify)
app.command("bins")(bins.run_bins)
app.command("plan")(plan.run_plan)
app.command("bench")(bench.run_bench)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(shardio.__version__)
        raise typer.Exit


@app.callback()
def _accept_global_options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="shardio")
    except ShardioError as error:
        print_stderr(f"error: {error}")
        sys.exit(1)
