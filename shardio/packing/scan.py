"""The first pass: spill the records to disk, stat their files and estimate their sizes, without decoding any audio."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from shardio.audio.decode import MAX_FILE_BYTES
from shardio.concurrency import map_ordered
from shardio.corpus.scan import compute_file_checksum
from shardio.errors import BadSampleError, SettingsError
from shardio.format import layout
from shardio.format.rows import hash_key
from shardio.format.shard import compute_member_bytes, estimate_row_bytes
from shardio.importers.record import Problem, Record
from shardio.packing.executors import create_process_pool
from shardio.packing.scratch import ScratchDirectory
from shardio.packing.spill import (
    RECORD_STATS_DTYPE,
    OriginTuple,
    RecordSpillFile,
    RecordTuple,
    SelectionTuple,
    is_stored,
    load_block,
    serialize_deterministically,
)
from shardio.redaction import redact_credentials
from shardio.storage import urls
from shardio.storage.resolver import StoreResolver

_CHUNK_BYTES = 2**18
_CHUNKS_BEFORE_WORKERS = 8  # A shorter manifest does not repay the start of worker processes.
_MAX_WORKERS = 4
_PENDING_CHUNKS_PER_WORKER = 8

# Rough sizes of media that do not exist yet. `sharding` corrects them by encoding a few records.
_ESTIMATED_BYTES_PER_SECOND = 32_000
_ESTIMATED_BYTES_PER_FRAME = 2
_ESTIMATED_DERIVED_BLOB_BYTES = 200_000

_CHANGED_SOURCE_HINT = "The source corpus references this file. Restore it, or repeat the index or split"
_BAD_RECORD_STATS = (b"", 0, 0, 0, 0, True)

_ChunkResult = tuple[NDArray[Any], list[Problem]]


class NotIndexableError(SettingsError):
    """A sample's bytes cannot be referenced in place, so its source has to be packed."""


@dataclass(frozen=True, kw_only=True)
class InputScanner:
    """Computes the `RECORD_STATS_DTYPE` statistics of each record.

    Attributes:
        resolver: Stats the source files.
        scratch: Contains the files that importers unpacked.
        dest_url: The canonical URL of the corpus.
        converts_audio: Whether audio is re-encoded, so that its stored size is unknown.
        in_place: Whether only an index is written.
        uses_dask: Whether Dask workers write the shards.
    """

    resolver: StoreResolver
    scratch: ScratchDirectory
    dest_url: str
    converts_audio: bool
    in_place: bool
    uses_dask: bool

    def scan_records(
        self,
        records: Iterator[Record | Problem],
        spill_file: RecordSpillFile,
        process_count: int,
        on_progress: Callable[[int], None],
    ) -> list[Problem]:
        """Write `records` and their statistics to `spill_file`, and return the problems that need no decoding.

        Parsing saturates this process, so for a long manifest the statistics are computed by worker processes.
        """
        problems: list[Problem] = []
        chunks = _group_blocks(spill_file.write_records(records, problems))

        def collect_results(results: Iterable[_ChunkResult]) -> None:
            for stats, chunk_problems in results:
                spill_file.append_stats(stats)
                problems.extend(chunk_problems)
                on_progress(len(stats))

        worker_count = min(process_count - 1, _MAX_WORKERS)
        local_chunks = islice(chunks, _CHUNKS_BEFORE_WORKERS) if worker_count else chunks
        collect_results(map(self._scan_chunk, local_chunks))
        if next_chunk := next(chunks, None):
            remaining_chunks = chain([next_chunk], chunks)
            max_pending = _PENDING_CHUNKS_PER_WORKER * worker_count
            with create_process_pool(worker_count) as pool:
                collect_results(map_ordered(pool, self._scan_chunk, remaining_chunks, max_pending))
        return problems

    def _scan_chunk(self, blocks: list[bytes]) -> _ChunkResult:
        records = [record for block in blocks for record in load_block(block)]
        if self.in_place or self.uses_dask:
            for record in records:
                self._validate_accessible(record)
        paths = list({origin[0]: None for _, _, _, media, _ in records for _, origin, _ in media})
        statuses = dict(zip(paths, self.resolver.map_urls(self._stat_file, paths), strict=True))

        stats = []
        problems = []
        for source, line, key, media, fields in records:
            known_bytes = estimate_row_bytes(len(key) + len(serialize_deterministically(fields)), len(media))
            estimated_bytes = 0
            version_hash = 0
            recording_id = 0
            segmented_origins = set()
            try:
                for _, origin, selection in media:
                    path = origin[0]
                    status = statuses[path]
                    if isinstance(status, BadSampleError):
                        raise status
                    file_size, version = status
                    size, is_estimate = self._estimate_size(origin, selection, file_size)
                    if is_estimate:
                        known_bytes += compute_member_bytes(1)  # The tar header and padding.
                        estimated_bytes += size
                    else:
                        known_bytes += compute_member_bytes(size)
                    version_hash = xxh3_64_intdigest(version.encode(), version_hash ^ file_size)
                    has_offset = selection and selection[0] is not None and not is_stored(selection)
                    if has_offset and origin not in segmented_origins:  # Clips often share one recording.
                        segmented_origins.add(origin)
                        recording_id = xxh3_64_intdigest(serialize_deterministically(origin), recording_id)
                stats.append((hash_key(key), known_bytes, estimated_bytes, version_hash, recording_id, False))
            except BadSampleError as error:
                problem = Problem.from_error(source, line, redact_credentials(path) or None, error)
                is_absolute_in_row = problem.path and problem.path in fields.values()  # No audio root would help.
                if is_stored(selection):
                    problem = problem._replace(cause=f"{problem.cause}. {_CHANGED_SOURCE_HINT}", code=None)
                problems.append(problem._replace(code=None) if is_absolute_in_row else problem)
                stats.append(_BAD_RECORD_STATS)
        return np.array(stats, RECORD_STATS_DTYPE), problems

    def _stat_file(self, path: str) -> tuple[int, str] | BadSampleError:
        """Return a file's size and version, or the error for the records that use it."""
        if not path:
            return 0, ""
        if path.startswith(self.scratch.unpacked_prefix):
            return _stat_unpacked_file(path, os.path.getsize(path))
        try:
            return self.resolver.get_status(path)
        except BadSampleError as error:
            return error

    def _estimate_size(self, origin: OriginTuple, selection: SelectionTuple, file_size: int) -> tuple[int, bool]:
        """Return the stored size of one waveform or array, and whether that is only an estimate."""
        _, offset_or_operation, size = origin
        is_derived = isinstance(offset_or_operation, str)
        if is_derived:
            size = _ESTIMATED_DERIVED_BLOB_BYTES
        elif size is None:
            size = file_size
        if size > MAX_FILE_BYTES:
            raise BadSampleError(f"the data is {size:,} bytes, but the limit is 2 GiB. Split it into smaller files")
        if not selection:
            return size, is_derived

        if is_stored(selection):
            [entry] = selection
            if "start" in entry:
                return entry["frames"] * entry["channels"] * _ESTIMATED_BYTES_PER_FRAME, True
            return size, "select" in entry or (self.converts_audio and "sample_rate" in entry)

        offset, duration, in_frames, channels = selection
        if duration and (offset is not None or is_derived):
            bytes_per_unit = _ESTIMATED_BYTES_PER_FRAME if in_frames else _ESTIMATED_BYTES_PER_SECOND
            max_size = MAX_FILE_BYTES if is_derived else size
            return min(round(duration * bytes_per_unit), max_size), True
        return size, bool(is_derived or offset or channels or self.converts_audio)

    def _validate_accessible(self, record: RecordTuple) -> None:
        """Raise if an index or a Dask worker could not read the media of `record`."""
        source, _, key, media, _ = record
        for name, origin, _ in media:
            reason = self._explain_inaccessible(origin)
            if not reason:
                continue
            message = f"{source}: {name!r} of sample {key!r} {reason}"
            if self.in_place:
                raise NotIndexableError(f"{message}. Use `shardio pack`", parameter="in_place")
            raise SettingsError(
                f"{message}, into a local directory that Dask workers cannot read. "
                "Unpack it first, or omit --scheduler",
                parameter="scheduler",
            )

    def _explain_inaccessible(self, origin: OriginTuple) -> str | None:
        """Return why `origin` is inaccessible, as the predicate of a sentence, or None if it is accessible."""
        path, offset_or_operation, size_or_arguments = origin
        if self.scratch.unpacked_prefix in f"{path} {size_or_arguments}":
            return "must be unpacked from a compressed file, an archive or standard input"
        if not self.in_place:
            return None
        if isinstance(offset_or_operation, str):
            return f"is not a byte range of a file, and must be computed ({offset_or_operation.replace('_', ' ')})"
        if redact_credentials(path) != path:
            return "has a URL with a password or a query string, which an index never stores"
        if layout.TAR_PATTERN.search(path) and _get_parent_url(path) == self.dest_url:
            # The commit would delete this tar as a shard of the replaced corpus.
            raise SettingsError(
                f"the source {path!r} is inside DEST and is named like a shard. "
                "Use a separate output directory for the index",
                parameter="dest",
            )
        return None


def _group_blocks(blocks: Iterable[bytes]) -> Iterator[list[bytes]]:
    """Group `blocks` into chunks of about `_CHUNK_BYTES`, the unit of work of one worker call."""
    chunk = []
    chunk_bytes = 0
    for block in blocks:
        chunk.append(block)
        chunk_bytes += len(block)
        if chunk_bytes >= _CHUNK_BYTES:
            yield chunk
            chunk = []
            chunk_bytes = 0
    if chunk:
        yield chunk


@lru_cache(64)
def _get_parent_url(path: str) -> str:
    return urls.split(urls.to_canonical(path))[0]


@lru_cache(4096)
def _stat_unpacked_file(path: str, size: int) -> tuple[int, str]:
    """Return `size`, and a checksum as the version: an unpacked file has new timestamps in each run."""
    with open(path, "rb") as file:
        return size, compute_file_checksum(file)
