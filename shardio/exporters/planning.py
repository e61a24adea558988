"""Select the samples of an export, validate them before anything is written, and divide them into shards."""

from array import array
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardio.corpus.concat_index import ConcatIndex
from shardio.corpus.expressions import Expression
from shardio.corpus.metadata import resolve_columns, scan_listing
from shardio.corpus.operations.extract import DECODING_KEYS
from shardio.corpus.reader import SampleReader
from shardio.errors import BadSampleError, SettingsError
from shardio.exporters.base import Exporter, MediaEntries
from shardio.format.media import MediaEntry
from shardio.format.rows import Row, encode_json, hash_key

_CHUNK_ROWS = 64
_MEMBER_OVERHEAD_BYTES = 768
"""A tar header and the mean padding. Counting it also bounds the number of samples in a shard."""
_BYTES_PER_DECODED_VALUE = 2

type RowIds = NDArray[np.uint32]


def select_row_ids(index: ConcatIndex, where: str | None) -> RowIds:
    """Return the ids of the samples for which `where` is true, or raise `SettingsError` if there are none."""
    row_ids = np.arange(index.sample_count, dtype=np.uint32)
    if where is not None:
        condition = Expression(where)
        resolve_columns(index, condition.names)
        row_ids = row_ids[np.concatenate([np.zeros(0, bool), *scan_listing(index, condition.evaluate_batch)])]
    if not len(row_ids):
        raise SettingsError(f"{index}: no sample matches the selection, so nothing was written", parameter="where")
    return row_ids


def drop_fields(row: Row, names: Collection[str]) -> Row:
    """Return `row` without the fields `names`."""
    return {name: value for name, value in row.items() if name not in names}


def plan_shards(
    index: ConcatIndex,
    reader: SampleReader,
    row_ids: RowIds,
    exporter: Exporter[Any],
    exclude: Collection[str],
    shard_bytes: int,
    on_progress: Callable[[int], None],
) -> list[RowIds]:
    """Pass each sample to `exporter.inspect_sample`, and return the row ids of each output file.

    Raises:
        SettingsError: The format cannot hold a sample, or several corpora have the same key.
    """
    sizes = array("q")
    has_media = array("b")
    key_hashes = bytearray()
    for row, entries in _iterate_rows(reader, row_ids):
        row = drop_fields(row, exclude)
        try:
            exporter.inspect_sample(row, entries)
        except BadSampleError as error:
            raise SettingsError(f"{index}: sample {row['key']!r} {error}", parameter="format") from None
        sizes.append(len(encode_json(row)) + _MEMBER_OVERHEAD_BYTES + sum(map(_estimate_size, entries.values())))
        has_media.append(bool(entries))
        if len(index.corpora) > 1:
            key_hashes += hash_key(row["key"])[:8]
        on_progress(1)
    _validate_unique_keys(index, reader, row_ids, np.frombuffer(key_hashes, np.uint64))

    if exporter.manifest_name:
        return [row_ids]
    mask = np.frombuffer(has_media, bool) | (not exporter.separates_text_samples)
    size_array = np.frombuffer(sizes, np.int64)
    return [
        shard for group in (mask, ~mask) for shard in _split_by_size(row_ids[group], size_array[group], shard_bytes)
    ]


def _iterate_rows(reader: SampleReader, row_ids: RowIds) -> Iterator[tuple[Row, MediaEntries]]:
    for start in range(0, len(row_ids), _CHUNK_ROWS):
        rows, media_refs = reader.read_rows(row_ids[start : start + _CHUNK_ROWS])
        entries: list[MediaEntries] = [{} for _ in rows]
        for media_ref in media_refs:
            entries[media_ref.row_index][media_ref.name] = media_ref.entry
        yield from zip(rows, entries, strict=True)


def _estimate_size(entry: MediaEntry) -> int:
    if DECODING_KEYS.isdisjoint(entry):
        return _MEMBER_OVERHEAD_BYTES + entry["size"]
    return _MEMBER_OVERHEAD_BYTES + entry["frames"] * entry["channels"] * _BYTES_PER_DECODED_VALUE


def _validate_unique_keys(index: ConcatIndex, reader: SampleReader, row_ids: RowIds, hashes: NDArray[Any]) -> None:
    sorted_hashes = np.sort(hashes)
    duplicates = sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]]
    if len(duplicates):
        rows, _ = reader.read_rows(row_ids[hashes == duplicates[0]])
        raise SettingsError(
            f"{index}: {len(duplicates):,} keys, such as {rows[0]['key']!r}, are in more than one of the corpora. "
            "Export each corpus to its own directory"
        )


def _split_by_size(row_ids: RowIds, sizes: NDArray[np.int64], shard_bytes: int) -> list[RowIds]:
    """Start a shard at each sample whose offset passes another multiple of `shard_bytes`. None is empty."""
    if not len(row_ids):
        return []
    shard_numbers = sizes.cumsum()
    shard_numbers -= sizes
    shard_numbers //= shard_bytes
    return np.split(row_ids, np.flatnonzero(shard_numbers[1:] != shard_numbers[:-1]) + 1)
