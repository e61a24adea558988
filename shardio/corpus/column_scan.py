"""Scan metadata a segment at a time, reading only the columns that are used. Importing this module imports pyarrow.

A segment without a column file in its corpus gets one in the node's cache, so all corpora are scanned in one way.
"""

import io
import os
from collections.abc import Callable, Container, Generator, Iterable, Sequence
from contextlib import suppress
from functools import cache, partial, reduce
from itertools import filterfalse
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike, NDArray

from shardio.concurrency import ThreadPool, get_cpu_count, map_ordered
from shardio.corpus.concat_index import ConcatIndex
from shardio.corpus.index import translate_corruption
from shardio.corpus.segments import (
    COLUMN_FILE_CACHE_NAME,
    BuilderPool,
    Segment,
    build_column_file,
    create_builder_pool,
    list_segments,
)
from shardio.errors import CorruptDataError, StorageError
from shardio.format.columns import parse_header
from shardio.format.derived_files import ColumnFile
from shardio.format.messages import is_clip_name, is_part_of_duration, select_clip_names
from shardio.format.rows import Row
from shardio.format.values import MISSING, Values
from shardio.storage.cache_directory import create_private_directory, evict_entries
from shardio.storage.fetcher import Fetcher
from shardio.storage.local import LocalStore
from shardio.storage.ranges import ByteRange, compute_checksum

_REMOTE_THREADS = 16
_MAX_LOCAL_THREADS = 8

type ColumnReader = Callable[[str], Values]


class MetadataBatch:
    """The metadata of consecutive samples. Each field is read when it is first used.

    Attributes:
        segment: The segment that contains the samples.
        first_row_id: The id of its first row in the concatenated corpora.
        length: The number of samples.
        get_values: Returns a field by name. A name that no sample has is valid.
    """

    def __init__(self, segment: Segment, first_row_id: int, length: int, read_values: ColumnReader) -> None:
        self.segment = segment
        self.first_row_id = first_row_id
        self.length = length
        self.get_values: ColumnReader = cache(read_values)

    def with_values(self, read_values: ColumnReader, length: int) -> MetadataBatch:
        """Return a batch of `length` samples that are derived from these."""
        return MetadataBatch(self.segment, self.first_row_id, length, read_values)

    def take(self, indices: NDArray[np.integer]) -> MetadataBatch:
        """Return the samples at `indices`."""
        return self.with_values(lambda name: self.get_values(name).take(indices), len(indices))

    def to_rows(self, names: Iterable[str]) -> list[Row]:
        """Return a dict for each sample, with those of the fields `names` that it has."""
        rows: list[Row] = [{} for _ in range(self.length)]
        for name in names:
            for row, value in zip(rows, self.get_values(name).to_list(), strict=True):
                if value is not MISSING:
                    row[name] = value
        return rows

    def group_samples(self, names: Iterable[str]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Group the samples that are equal in the fields `names`, in order of their first occurrence.

        Returns:
            Each sample's group, and each group's first sample.
        """
        codes = np.zeros(self.length, np.intp)
        for position, name in enumerate(names):
            field_codes = self.get_values(name).compute_codes()
            if position:
                _, codes = np.unique(codes * (field_codes.max(initial=0) + 1) + field_codes, return_inverse=True)
            else:
                codes = field_codes
        first_by_code = np.full(codes.max(initial=0) + 1, self.length)
        np.minimum.at(first_by_code, codes, np.arange(self.length))
        first_indices = np.sort(first_by_code[first_by_code < self.length])
        return first_indices.searchsorted(first_by_code)[codes], first_indices

    def map_distinct(self, function: Callable[[Row], Any], names: Sequence[str], dtype: DTypeLike) -> NDArray[Any]:
        """Return `function(sample)` for each sample, calling it once per distinct combination of the fields `names`.

        If it raises, it is called again with the sample's `key`, for the error message.
        """
        group_ids, first_indices = self.group_samples(names)
        results = np.empty(len(first_indices), dtype)
        for group_id, sample in enumerate(self.take(first_indices).to_rows(names)):
            try:
                results[group_id] = function({"key": None, **sample})
                continue
            except Exception:
                [sample] = self.take(first_indices[group_id : group_id + 1]).to_rows(["key", *names])
            results[group_id] = function(sample)
        return results[group_ids]


def scan_batches[R](
    index: ConcatIndex,
    function: Callable[[MetadataBatch], R],
    duration_field: str | None = None,
    stored_names: Container[str] = (),
) -> Generator[R]:
    """Yield `function(batch)` for each segment of `index`, in order. It is called in several threads.

    Args:
        index: The corpora to scan.
        function: Its batch has the key, the stored fields, and the fields that `corpus.metadata` derives.
        duration_field: The audio field that `duration` refers to, or None if it is not derived.
        stored_names: The names that are not derived either.
    """
    first_row_ids = dict(zip(index.corpora, index.first_rows.tolist(), strict=False))
    # The names are in the order of a row's clips, because a sum of floats depends on its order.
    media_names = [*filterfalse(is_clip_name, index.media), *select_clip_names(index.media)]
    duration_names = [name for name in media_names if is_part_of_duration(name, duration_field)]
    segments = [segment for segments in index.map_corpora(list_segments, index.corpora) for segment in segments]
    unstored_segments = [segment for segment in segments if not segment.file]
    directory = None
    if unstored_segments and index.remote.cache_bytes:
        with suppress(OSError):
            directory = create_private_directory(index.remote.cache_root, COLUMN_FILE_CACHE_NAME)
    uncached_segments = [
        segment for segment in unstored_segments if not (directory and (directory / segment.rows_checksum).exists())
    ]

    def process_segment(segment: Segment) -> R:
        if segment.file:
            read_column = _open_stored_file(fetcher, segment, segment.file)
        else:
            read_column = _open_cached_file(builders, segment, directory)
        read_values = partial(_read_field, cache(read_column), duration_names, stored_names)
        first_row_id = first_row_ids[segment.corpus] + segment.row_ids.start
        return function(MetadataBatch(segment, first_row_id, len(segment.row_ids), read_values))

    is_remote = any(corpus.is_remote for corpus in index.corpora)
    thread_count = min(get_cpu_count(), _REMOTE_THREADS if uncached_segments else _MAX_LOCAL_THREADS)
    thread_count = _REMOTE_THREADS if is_remote else thread_count
    with (
        create_builder_pool(uncached_segments, validate=True) as builders,
        Fetcher(index.remote) as fetcher,
        ThreadPool(thread_count, "scan") as pool,
    ):
        yield from map_ordered(pool, process_segment, segments, thread_count)
    pa.default_memory_pool().release_unused()
    if directory and uncached_segments:
        with suppress(OSError):
            evict_entries(directory, max_bytes=index.remote.cache_bytes)


def _read_field(
    read_column: ColumnReader, duration_names: list[str], stored_names: Container[str], name: str
) -> Values:
    """The vectorized form of `row | derive_fields(row)`."""
    stored = read_column(f"field/{name}")
    if name == "duration" and duration_names:
        return _sum_durations(read_column, duration_names).fill_missing(stored)
    if name in stored_names or name in ("audio_duration", "audio_frames"):
        return stored
    media_name, _, suffix = name.rpartition("_")
    if suffix in ("lens", "channels"):
        return read_column(f"{'frames' if suffix == 'lens' else 'channels'}/{media_name}").fill_missing(stored)
    if suffix not in ("duration", "frames") or not read_column(f"frames/{media_name}").parts:
        return stored
    if suffix == "duration":
        return _sum_durations(read_column, [media_name]).fill_missing(stored)
    is_array = read_column(f"sample_rate/{media_name}").get_part("int").is_null()
    frame_counts = pc.if_else(is_array, read_column(f"frames/{media_name}").get_part("int"), None)
    return Values(stored.length, {"int": frame_counts}).fill_missing(stored)


def _sum_durations(read_column: ColumnReader, audio_names: list[str]) -> Values:
    """Return the total seconds of `audio_names`. A sample that has none of them lacks the field."""

    def read_seconds(name: str) -> Any:
        frame_counts = read_column(f"frames/{name}").get_part("int")
        return pc.divide(frame_counts.cast(pa.float64()), read_column(f"sample_rate/{name}").get_part("int"))

    seconds = reduce(lambda left, right: pc.coalesce(pc.add(left, right), left, right), map(read_seconds, audio_names))
    return Values(len(seconds), {"float": seconds})


def _open_stored_file(fetcher: Fetcher, segment: Segment, file: ColumnFile) -> ColumnReader:
    header_range = ByteRange(segment.corpus.store, file["file"], 0, file["header_size"], file["header_xxh3"])
    with translate_corruption(header_range):
        ranges = parse_header(fetcher.request_range(header_range)(), file["size"])

    def read_column(name: str) -> Values:
        if name not in ranges:
            return Values(len(segment.row_ids), {})
        byte_range = ByteRange(segment.corpus.store, file["file"], *ranges[name])
        with translate_corruption(byte_range):
            return Values.decode(fetcher.request_range(byte_range)(), len(segment.row_ids))

    return read_column


def _open_cached_file(builders: BuilderPool, segment: Segment, directory: Path | None) -> ColumnReader:
    """A file that is missing or corrupt is built again. A cache that cannot be written is not an error."""

    @cache
    def build_file() -> bytes:
        data = build_column_file(builders, segment)
        if directory:
            with suppress(StorageError):
                LocalStore(str(directory)).write_file(segment.rows_checksum, data)
        return data

    def read_column(name: str) -> Values:
        if directory:
            with suppress(OSError, CorruptDataError), (directory / segment.rows_checksum).open("rb") as file:
                os.utime(file.fileno())
                return _read_file_column(file, name, len(segment.row_ids))
        return _read_file_column(io.BytesIO(build_file()), name, len(segment.row_ids))

    return read_column


def _read_file_column(file: IO[bytes], name: str, length: int) -> Values:
    ranges = parse_header(file.readline(), file.seek(0, os.SEEK_END))
    if name not in ranges:
        return Values(length, {})
    offset, size, checksum = ranges[name]
    file.seek(offset)
    data = file.read(size)
    if compute_checksum(data) != checksum:
        raise CorruptDataError("does not match its checksum")
    return Values.decode(data, length)
