"""Options that several subcommands share."""

import json
import re
from typing import Annotated, Any

from typer import Argument, Option

from shardio.errors import SettingsError

Corpora = Annotated[list[str], Argument(metavar="CORPUS...", help="Directories or URLs. Brace patterns are expanded.")]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Jobs = Annotated[int | None, Option("--jobs", "-j", min=1, help="The number of CPUs to use.  [default: all]")]
Dest = Annotated[str, Argument(metavar="DEST", help="The directory or URL of the corpus.")]
SkipBad = Annotated[bool, Option("--skip-bad", help="Publish the corpus without the bad rows.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the corpus at DEST.")]
Append = Annotated[bool, Option("--append", help="Add to the corpus at DEST.")]
Part = Annotated[str, Option(metavar="I/N", help="Process part I of N, counted from 0. The last to finish publishes.")]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Run on the Dask cluster with this scheduler.")]
StorageJson = Annotated[
    str,
    Option(
        "--storage-options",
        metavar="JSON",
        envvar="SHARDIO_STORAGE_OPTIONS",
        show_default=False,
        help="""Keyword arguments for fsspec, such as '{"endpoint_url": "..."}'. """
        "Pass secrets in the environment variable SHARDIO_STORAGE_OPTIONS.",
    ),
]


def parse_part(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match:
        raise SettingsError(f"--part must have the form I/N, such as 3/16, got {text!r}", parameter="part")
    return int(match[1]), int(match[2])


def parse_storage_options(text: str) -> dict[str, Any]:
    """`text` can hold credentials, so no error message repeats it."""
    try:
        options = json.loads(text)
    except json.JSONDecodeError as error:
        raise SettingsError(f"--storage-options is not JSON: {error}", parameter="storage_options") from None
    if not isinstance(options, dict):
        raise SettingsError("--storage-options must be a JSON object", parameter="storage_options")
    return options
