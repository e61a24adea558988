"""Write the sidecars of one shard for the arrays and audio that annotations set."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from functools import cache
from typing import IO, NamedTuple

from shardio.corpus.index import CorpusIndex
from shardio.corpus.operations.media_checks import format_packed_media_error
from shardio.corpus.operations.media_spool import MediaSpool
from shardio.errors import BadSampleError, CorruptDataError, CorruptShardError, MissingFileError
from shardio.format.media import MEDIA_KEY, MediaEntry
from shardio.format.rows import Row
from shardio.format.shard_index import SidecarFile
from shardio.format.sidecar import SidecarSample, write_sidecar
from shardio.storage.ranges import ByteRange
from shardio.storage.store import Store

type EntryChanges = dict[str, MediaEntry | None]
"""The media entries to set in one row, by name. None removes one."""


class _Source(NamedTuple):
    """The location of a value: in its current sidecar, or in the spool if `sidecar_name` is None."""

    key: str
    sidecar_name: str | None
    offset: int
    size: int
    checksum: str


class ShardUpdate(NamedTuple):
    """What to set in the rows of one shard.

    Attributes:
        shard_index: The index of the shard.
        fields_by_row: The JSON fields to set, by row index.
        entries_by_row: The media entries to set, by row index.
        sidecars: The sidecars that those entries reference.
    """

    shard_index: int
    fields_by_row: dict[int, Row]
    entries_by_row: dict[int, EntryChanges]
    sidecars: list[SidecarFile]


def write_shard_sidecars(
    index: CorpusIndex, spool: MediaSpool, removed_names: Collection[str], shard_fields: tuple[int, dict[int, Row]]
) -> ShardUpdate:
    """Write a sidecar for each media field that is set in a shard, with the new values and those that are kept.

    Unchanged values give the same file again, which repairs it if it was corrupt.

    Args:
        index: The version to change.
        spool: The bytes of the new values.
        removed_names: The fields whose previous values are not kept.
        shard_fields: The index of the shard, and the result of `AnnotationMatcher.read_shard_fields` for it.

    Raises:
        BadSampleError: A value would replace a packed one.
        CorruptShardError: A value that must be kept is corrupt.
    """
    shard_index, fields_by_row = shard_fields
    media_counts = index.manifest.counts["media"]
    media_names = spool.first_samples.keys() | {name for name in media_counts if name not in removed_names}
    entries_by_row = {row_index: _pop_entries(fields, media_names) for row_index, fields in fields_by_row.items()}
    update = ShardUpdate(shard_index, fields_by_row, entries_by_row, [])
    shard_id = index.manifest.first_shard_id + shard_index
    tar_name = index.shards["tar"][shard_index].decode()
    for name, samples in _collect_samples(index, update, removed_names).items():
        # The locations are copied, because `write_sidecar` changes the entries.
        sources = [
            _Source(key, entry.get("sidecar"), entry["offset"], entry["size"], entry["xxh3"])
            for _, key, entry in samples
        ]
        contents = _read_contents(index.store, spool, name, sources)
        update.sidecars.append(write_sidecar(index.store, shard_id, tar_name, name, samples, contents))
    return update


def _pop_entries(fields: Row, media_names: Collection[str]) -> EntryChanges:
    """Remove and return the media entries of `fields`, and the None values that it has for `media_names`."""
    cleared_names = [name for name, value in fields.items() if value is None and name in media_names]
    entries: EntryChanges = fields.pop(MEDIA_KEY, {})
    return entries | {name: fields.pop(name) for name in cleared_names}


def _collect_samples(
    index: CorpusIndex, update: ShardUpdate, removed_names: Collection[str]
) -> dict[str, list[SidecarSample]]:
    """Return the samples of each new sidecar, by media name. The entries that are kept are added to `update`."""
    names = sorted({name for entries in update.entries_by_row.values() for name in entries})
    samples_by_name = defaultdict(list)
    for rows in index.iterate_rows_by_shard([update.shard_index] if names else []):
        for row_index, row in enumerate(rows):
            entries = update.entries_by_row.setdefault(row_index, {})
            for name in names:
                old_entry = row[MEDIA_KEY].get(name)
                is_packed = old_entry and "sidecar" not in old_entry
                if is_packed and name in entries:
                    raise BadSampleError(f"{format_packed_media_error(row['key'], name)}. The corpus is unchanged")
                if old_entry and not is_packed and name not in removed_names:
                    entries.setdefault(name, old_entry)
                if entry := entries.get(name):
                    samples_by_name[name].append(SidecarSample(row_index, row["key"], entry))
    return samples_by_name


def _read_contents(store: Store, spool: MediaSpool, name: str, sources: list[_Source]) -> Iterator[bytes]:
    """Yield the bytes of each of `sources`, which are values of the media field `name`."""
    with ExitStack() as stack:

        @cache
        def open_sidecar(sidecar_name: str) -> IO[bytes]:
            return stack.enter_context(store.open_file(sidecar_name))

        for key, sidecar_name, offset, size, checksum in sources:
            if sidecar_name is None:
                yield spool.read_bytes(offset, size)
                continue
            try:
                file = open_sidecar(sidecar_name)
                file.seek(offset)
                data = file.read(size)
                ByteRange(store, sidecar_name, offset, size, checksum).verify_checksum(data)
            except (CorruptDataError, MissingFileError) as error:
                url = store.get_url(sidecar_name)
                cause = error if isinstance(error, CorruptDataError) else "is in a file that is missing"
                raise CorruptShardError(
                    f"{url}: sample {key!r} {cause}. Set its {name!r} too, or remove {name!r}. The corpus is unchanged",
                    url=url,
                    key=key,
                ) from None
            yield data
