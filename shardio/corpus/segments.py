"""Divide a corpus into segments, the runs of shards that share a column file, and write those files.

A manifest entry has the checksum of the rows that its file was built from, and is ignored if the shards have other
rows. So no writer can leave stale columns, even one that does not know about them.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from numpy.typing import NDArray

from shardio.concurrency import ThreadPool, get_cpu_count, map_ordered
from shardio.corpus.index import CorpusIndex, get_rows_range, translate_corruption
from shardio.corpus.process_pool import ProcessPool
from shardio.errors import CorruptDataError, MissingFileError
from shardio.format import layout
from shardio.format.derived_files import ColumnFile, DerivedFile
from shardio.format.manifest import Manifest
from shardio.storage.ranges import ByteRange, compute_checksum
from shardio.storage.store import Store

COLUMN_FILE_CACHE_NAME = "metadata"
MAX_SEGMENT_ROWS = 2**16
MIN_STORED_ROWS = 2**15
"""Fewer rows get no column file: a reader parses them in about the time that it takes to import pyarrow."""

_MAX_SEGMENT_BYTES = 32 * 2**20
_MAX_CONCURRENT_SEGMENTS = 16
_CONCURRENT_READS = 16


class Segment(NamedTuple):
    """Consecutive shards of `corpus`, with their row ids, and their column file if the corpus has one."""

    corpus: CorpusIndex
    shard_indices: range
    row_ids: range
    file: ColumnFile | None

    @property
    def rows_checksum(self) -> str:
        """Identifies the content of the segment's rows."""
        return compute_rows_checksum(self.corpus.shards[self.shard_indices.start : self.shard_indices.stop])


def compute_rows_checksum(shards: NDArray[Any]) -> str:
    """Return the checksum of the concatenated `rows_xxh3` of `shards`, a slice of the `shards` table."""
    return compute_checksum(shards["rows_xxh3"].tobytes())


def is_current(index: CorpusIndex, file: DerivedFile) -> bool:
    """Return whether `file` was computed from the rows that its shards have in `index`."""
    is_in_bounds = file["shard_start"] < file["shard_stop"] <= index.manifest.shard_count
    shards = index.shards[file["shard_start"] : file["shard_stop"]]
    return is_in_bounds and file["rows_xxh3"] == compute_rows_checksum(shards)


def list_segments(index: CorpusIndex, first_shard_index: int = 0) -> list[Segment]:
    """Return segments that cover the rows of all shards from `first_shard_index`, in order."""
    first_rows = index.shard_first_rows
    runs: list[tuple[range, ColumnFile | None]] = []
    position = first_shard_index
    for file in index.manifest.column_files:
        if file["shard_start"] >= position and is_current(index, file):
            runs += [(run, None) for run in _group_shards(index, position, file["shard_start"])]
            runs.append((range(file["shard_start"], file["shard_stop"]), file))
            position = file["shard_stop"]
    runs += [(run, None) for run in _group_shards(index, position, index.manifest.shard_count)]
    segments = [Segment(index, run, range(first_rows[run.start], first_rows[run.stop]), file) for run, file in runs]
    return [segment for segment in segments if segment.row_ids]


def write_column_files(store: Store, manifest: Manifest, first_new_shard_index: int = 0) -> Manifest:
    """Write the column files that `manifest` lacks, and return it with them and without its stale files.

    Args:
        store: The corpus directory.
        manifest: A version whose tables are stored, and whose rows the caller has written or validated. It need not be
            committed.
        first_new_shard_index: For an append, its first shard. Earlier shards are included only if they are the
            remainder of small appends, so that the cost does not depend on the size of the corpus.
    """
    if manifest.sample_count < MIN_STORED_ROWS and not manifest.derived_files:
        return manifest
    index = CorpusIndex(store, memory_map=False, manifest=manifest)
    files = [file for file in manifest.column_files if is_current(index, file)]
    start = max((file["shard_stop"] for file in files if file["shard_stop"] <= first_new_shard_index), default=0)
    if index.shard_first_rows[first_new_shard_index] - index.shard_first_rows[start] >= MIN_STORED_ROWS:
        start = first_new_shard_index
    segments = [segment for segment in list_segments(index, start) if not segment.file]
    if segments and segments[-1].row_ids.start > manifest.sample_count - MIN_STORED_ROWS:
        segments.pop()  # A later append extends this segment.
    if segments:
        thread_count = min(1 + get_cpu_count(), _MAX_CONCURRENT_SEGMENTS)

        def write_segment(segment: Segment) -> ColumnFile:
            return write_column_file(segment, build_column_file(builders, segment))

        with create_builder_pool(segments, validate=False) as builders, ThreadPool(thread_count, "columns") as pool:
            files += map_ordered(pool, write_segment, segments, thread_count)
    return replace(
        manifest,
        column_files=sorted(files, key=lambda file: file["shard_start"]),
        token_counts={name: file for name, file in manifest.token_counts.items() if is_current(index, file)},
    )


type BuilderPool = ProcessPool[list[tuple[bytes, int]], bytes | tuple[int, CorruptDataError]]


def create_builder_pool(segments: list[Segment], validate: bool) -> BuilderPool:
    """Return a pool for `build_column_file`. It has processes only if `segments` repay their start."""
    if segments:
        import shardio.format.columns  # noqa: F401  # The processes inherit the import.
    row_count = sum(len(segment.row_ids) for segment in segments)
    return ProcessPool(partial(_encode_shards, validate=validate), len(segments) if row_count > MAX_SEGMENT_ROWS else 1)


def build_column_file(builders: BuilderPool, segment: Segment) -> bytes:
    """Read the rows of `segment`, and return the content of its column file, or raise `CorruptIndexError`."""
    index = segment.corpus
    first_rows = index.shard_first_rows
    row_counts = {
        get_rows_range(index.store, index.shards[shard_index]): row_count
        for shard_index in segment.shard_indices
        if (row_count := int(first_rows[shard_index + 1] - first_rows[shard_index]))
    }
    with ThreadPool(_CONCURRENT_READS if index.is_remote else 1, "rows") as pool:
        shards = list(zip(pool.map(_read_rows, row_counts), row_counts.values(), strict=True))
    [result] = builders.map([shards])
    if isinstance(result, bytes):
        return result
    position, error = result
    with translate_corruption(list(row_counts)[position]):
        raise error


def _read_rows(rows_range: ByteRange) -> bytes:
    """Bypass the range cache, in which rows that are read once would only displace audio."""
    with translate_corruption(rows_range):
        try:
            data = rows_range.store.read_range(rows_range.name, 0, rows_range.size)
        except MissingFileError:
            raise CorruptDataError("is in a file that is missing") from None
        rows_range.verify_checksum(data)
    return data


def _encode_shards(shards: list[tuple[bytes, int]], validate: bool) -> bytes | tuple[int, CorruptDataError]:
    """Return the column file of `shards`, each its rows and their count, or a malformed one's position and error."""
    from shardio.format.columns import SparseColumns, encode_column_file

    columns = SparseColumns(validate)
    for position, (data, row_count) in enumerate(shards):
        try:
            columns.add_rows(data, row_count)
        except CorruptDataError as error:
            return position, error
    return encode_column_file(columns)


def write_column_file(segment: Segment, data: bytes) -> ColumnFile:
    """Store `data` as the column file of `segment`, and return its manifest entry."""
    checksum = compute_checksum(data)
    name = layout.format_column_file_name(checksum)
    segment.corpus.store.write_file(name, data)
    header = data[: data.index(b"\n") + 1]
    return ColumnFile(
        file=name,
        size=len(data),
        xxh3=checksum,
        shard_start=segment.shard_indices.start,
        shard_stop=segment.shard_indices.stop,
        rows_xxh3=segment.rows_checksum,
        header_size=len(header),
        header_xxh3=compute_checksum(header),
    )


def _group_shards(index: CorpusIndex, start: int, stop: int) -> Iterator[range]:
    """Divide the shards from `start` to `stop` into runs that end when they reach a limit of rows or of bytes."""
    if start == stop:
        return
    first_rows = index.shard_first_rows[start : stop + 1].tolist()
    sizes = index.shards["rows_size"][start:stop].tolist()
    row_count = 0
    size_bytes = 0
    for shard_index, ((first_row, end_row), size) in enumerate(zip(pairwise(first_rows), sizes, strict=True), start):
        row_count += end_row - first_row
        size_bytes += size
        if row_count >= MAX_SEGMENT_ROWS or size_bytes >= _MAX_SEGMENT_BYTES or shard_index + 1 == stop:
            yield range(start, shard_index + 1)
            start = shard_index + 1
            row_count = 0
            size_bytes = 0
