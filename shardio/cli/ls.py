"""`shardio ls`"""

import sys
from typing import Annotated

from typer import Option

from shardio.cli.options import Corpora, StorageJson, parse_storage_options
from shardio.cli.sample_options import KeyFile, Keys, Limit, Where, select_samples
from shardio.redaction import escape_control_characters


def run_ls(
    corpora: Corpora,
    field: Annotated[
        list[str] | None, Option("--field", "-f", metavar="NAME", help="Print only the key and this field. Repeatable.")
    ] = None,
    key: Keys = None,
    key_file: KeyFile = None,
    where: Where = None,
    limit: Limit = None,
    raw: Annotated[bool, Option("--raw", help="Print the stored rows, with the byte ranges of the audio.")] = False,
    storage_options: StorageJson = "{}",
) -> None:
    """Print each sample's key, fields and duration as JSON Lines. No audio is read."""
    from shardio.corpus.concat_index import ConcatIndex
    from shardio.corpus.metadata import resolve_columns
    from shardio.format.rows import encode_json
    from shardio.storage.options import RemoteOptions

    index = ConcatIndex(corpora, parse_storage_options(storage_options), RemoteOptions())
    columns = resolve_columns(index, ["key", *field]) if field else None
    for sample in select_samples(index, key, key_file, where, limit, columns):
        row = sample.row if raw else sample.metadata
        if columns:
            row = {name: row[name] for name in columns if name in row}
        line = encode_json(row)
        if b"\x7f" in line or b"\xc2" in line:  # JSON escapes the other control characters.
            line = escape_control_characters(line.decode()).encode()
        sys.stdout.buffer.write(line + b"\n")
    sys.stdout.flush()  # typer handles a broken pipe here. In the flush at exit, Python would print an error.
