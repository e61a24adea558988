"""WeNet's `data.list`: JSON rows with `key` and `wav` (`--format wenet`), or a tar on each line (`shard_list`)."""

from collections.abc import Sequence
from dataclasses import replace

from shardio.errors import ShardioError
from shardio.importers.file_names import ARCHIVE_PATTERN
from shardio.importers.input_path import InputPath
from shardio.importers.options import FormatName
from shardio.importers.parsers.columns import ManifestColumns
from shardio.importers.parsers.json_rows import get_representative_row, read_json_rows
from shardio.importers.parsers.manifest import read_manifest
from shardio.importers.record import Records
from shardio.redaction import redact_credentials

_COLUMNS = ManifestColumns(audio=["wav"], start=["start"], end=["end"])


def matches_format(source: InputPath) -> bool:
    """Return whether `source` has JSON rows with `key` and `wav`, and without NeMo's `audio_filepath`."""
    row = get_representative_row(source)
    return "key" in row and "wav" in row and "audio_filepath" not in row


def read_records(source: InputPath) -> Records:
    """Return a record for each row."""
    return read_manifest(source, read_json_rows(source), _COLUMNS)


def is_shard_list(source: InputPath) -> bool:
    """Return whether the first line of `source` is the path or URL of an archive."""
    first_line = source.head.strip().partition("\n")[0].strip()
    return "\0" not in first_line and bool(ARCHIVE_PATTERN.search(redact_credentials(first_line)))


def read_shard_lists(shard_lists: Sequence[InputPath]) -> list[InputPath]:
    """Return the tars that `shard_lists` name, in order.

    Raises:
        ShardioError: The first tar does not exist.
    """
    shards = [
        shard_list.with_url(shard_list.resolve_path(line.strip()))
        for shard_list in shard_lists
        for _, line in shard_list.lines()
    ]
    if shards and not shards[0].exists():
        raise ShardioError(
            f"{shards[0].redacted_url}: no such file. If paths are relative to another directory, pass --audio-root"
        )
    options = replace(shard_lists[0].options, format=FormatName.TAR)
    return [replace(shard, options=options) for shard in shards]
