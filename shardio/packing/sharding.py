"""Assign records to shards before they are decoded, so that each shard can be written independently."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardio.concurrency import map_ordered
from shardio.corpus.transaction import WriteTransaction
from shardio.format.layout import MAX_SHARD_SAMPLES
from shardio.format.rows import encode_json
from shardio.format.shard import estimate_sample_bytes
from shardio.packing.encode import EncodedSample, SampleEncoder
from shardio.packing.executors import create_process_pool
from shardio.packing.pcm_cache import PcmCache
from shardio.packing.scratch import ScratchDirectory
from shardio.packing.shard_task import ShardTask, compute_input_fingerprint
from shardio.packing.spill import RecordIds, RecordLocations, RecordSpillFile
from shardio.storage.ranges import compute_checksum

_CALIBRATION_RECORD_COUNT = 8
_MIN_RECORDS_PER_PROCESS = 20_000  # Hashing fewer does not repay the start of a worker process.


class ShardPlan:
    """The records of each shard, and the tasks that write them. It is the same for every part of a job array.

    Args:
        spill_file: The scanned records.
        record_ids: The records to store, in output order.
        transaction: The write that the shards belong to.
        encoder: Converts records to samples.
        scratch: Holds the PCM cache.
        capacity_bytes: The bytes available to the samples of one shard.
        thread_count: The number of threads that encode the calibration records.
        process_count: The number of processes that may compute input fingerprints.
        uses_dask: Whether the tasks run on Dask workers, which cannot read the PCM cache.
    """

    def __init__(
        self,
        spill_file: RecordSpillFile,
        record_ids: RecordIds,
        *,
        transaction: WriteTransaction,
        encoder: SampleEncoder,
        scratch: ScratchDirectory,
        capacity_bytes: int,
        thread_count: int,
        process_count: int,
        uses_dask: bool,
    ) -> None:
        self._spill_file = spill_file
        self._transaction = transaction
        self._encoder = encoder
        self._scratch = scratch
        self._uses_dask = uses_dask
        self._pcm_cache = PcmCache(scratch.path / "pcm", spill_file.stats["recording_id"])
        size_ratio = 1 if encoder.in_place else self._estimate_size_ratio(record_ids, thread_count)
        shards = assign_shards(spill_file.stats, record_ids, capacity_bytes, size_ratio)
        self._record_ids_by_shard = dict(enumerate(shards, transaction.first_shard_id))
        self.shard_ids = list(self._record_ids_by_shard)
        fingerprints = self._compute_input_fingerprints(shards, process_count)
        self._input_fingerprints = dict(zip(self.shard_ids, fingerprints, strict=True))

    def count_records(self, shard_ids: Iterable[int]) -> int:
        """Return the total number of records in these shards."""
        return sum(len(self._record_ids_by_shard[shard_id]) for shard_id in shard_ids)

    def create_tasks(self, shard_ids: Iterable[int]) -> Iterator[ShardTask]:
        """Yield one task per shard, lazily, because a task holds its records in memory."""
        for shard_id in shard_ids:
            record_ids = self._record_ids_by_shard[shard_id]
            yield ShardTask(
                transaction=self._transaction,
                shard_id=shard_id,
                records=self._spill_file.read_records(record_ids),
                input_fingerprint=self._input_fingerprints[shard_id],
                encoder=self._encoder,
                scratch=self._scratch,
                pcm_entries={} if self._uses_dask else self._pcm_cache.get_entries(record_ids),
            )

    def compute_fingerprint(self) -> str:
        """Return a hash of the input of all shards."""
        return compute_checksum("".join(self._input_fingerprints.values()).encode())

    def retain_recordings(self, shard_ids: Iterable[int]) -> None:
        """Cache the decoded recordings that several of these shards use. Call this before `create_tasks`."""
        self._pcm_cache.retain_recordings(self._record_ids_by_shard[shard_id] for shard_id in shard_ids)

    def release_recordings(self, shard_id: int) -> None:
        """Delete the cached recordings that only this finished shard still used."""
        self._pcm_cache.release_recordings(self._record_ids_by_shard[shard_id])

    def _compute_input_fingerprints(self, shards: list[RecordIds], process_count: int) -> list[str]:
        version_hashes = self._spill_file.stats["version_hash"]
        compute_fingerprint = partial(_compute_shard_fingerprint, self._encoder, self._scratch)
        inputs = ((self._spill_file.locate_records(ids), version_hashes[ids]) for ids in shards)
        process_count = min(process_count, len(shards), sum(map(len, shards)) // _MIN_RECORDS_PER_PROCESS)
        if process_count <= 1:
            return list(map(compute_fingerprint, inputs))
        with create_process_pool(process_count) as pool:
            return list(map_ordered(pool, compute_fingerprint, inputs, 2 * process_count))

    def _estimate_size_ratio(self, record_ids: RecordIds, thread_count: int) -> float:
        """Encode a few records, and return the ratio of their actual size to their `estimated_bytes`."""
        stats = self._spill_file.stats
        candidate_ids = record_ids[stats["estimated_bytes"][record_ids] > 0]
        stride = max(1, len(candidate_ids) // _CALIBRATION_RECORD_COUNT)
        calibration_ids = candidate_ids[::stride]
        # Their shards decode the same recordings again.
        self._pcm_cache.add_recordings(calibration_ids)
        samples = self._encoder.encode_records(
            self._spill_file.read_records(calibration_ids), self._pcm_cache.get_entries(calibration_ids), thread_count
        )
        estimated_bytes = 0
        actual_bytes = 0
        for record_stats, sample in zip(stats[calibration_ids], samples, strict=True):
            if isinstance(sample, EncodedSample):
                sample_bytes = estimate_sample_bytes(sample.media, len(encode_json(sample.fields)))
                estimated_bytes += int(record_stats["estimated_bytes"])
                actual_bytes += max(0, sample_bytes - int(record_stats["known_bytes"]))
        return actual_bytes / estimated_bytes if actual_bytes else 1


def _compute_shard_fingerprint(
    encoder: SampleEncoder, scratch: ScratchDirectory, shard_input: tuple[RecordLocations, NDArray[np.uint64]]
) -> str:
    locations, version_hashes = shard_input
    return compute_input_fingerprint(locations.read_records(), version_hashes.tolist(), encoder, scratch)


def assign_shards(
    stats: NDArray[Any], record_ids: RecordIds, capacity_bytes: int, size_ratio: float
) -> list[RecordIds]:
    """Split `record_ids` into consecutive shards of at most `capacity_bytes`. A larger record gets its own shard.

    `size_ratio` scales the `estimated_bytes` in `stats`.
    """
    scaled_estimates = (stats["estimated_bytes"][record_ids] * size_ratio).astype(np.int64)
    sizes = stats["known_bytes"][record_ids] + scaled_estimates
    end_offsets = sizes.cumsum()
    shards = []
    start = 0
    while start < len(record_ids):
        start_offset = end_offsets[start] - sizes[start]
        fitting_count = int(end_offsets.searchsorted(start_offset + capacity_bytes, "right")) - start
        record_count = min(max(1, fitting_count), MAX_SHARD_SAMPLES)
        shards.append(record_ids[start : start + record_count])
        start += record_count
    return shards
