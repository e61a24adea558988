"""A disk cache of decoded recordings whose segments are in several shards, so that each is decoded only once."""

import json
import shutil
import uuid
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardio.audio.decode import AudioInfo, decode_audio, probe_audio
from shardio.audio.types import Waveform
from shardio.packing.spill import RecordIds
from shardio.storage.cache_directory import lock_key


class PcmCacheEntry(NamedTuple):
    """The cache directory of one recording. The first process that needs a file decodes it while the others wait.

    Attributes:
        directory: Holds raw float32 PCM and its `AudioInfo`, for each file of the recording.
        min_free_bytes: Nothing is written while the disk has less free space than this.
    """

    directory: Path
    min_free_bytes: int

    def load_waveform(self, name: str, read_encoded: Callable[[], bytes]) -> tuple[Waveform, AudioInfo]:
        """Return the memory-mapped waveform `name`, decoding `read_encoded()` on a cache miss.

        If the disk is full, the waveform is decoded into memory instead.
        """
        pcm_path = self.directory / name
        info_path = self.directory / f"{name}.json"
        with suppress(OSError):
            self._write_if_missing(pcm_path, info_path, read_encoded)
            info = AudioInfo(*json.loads(info_path.read_text()))
            pcm = np.memmap(pcm_path, np.float32, "r", shape=(info.frame_count, info.channel_count))
            return np.asarray(pcm), info
        return decode_audio(read_encoded())

    def _write_if_missing(self, pcm_path: Path, info_path: Path, read_encoded: Callable[[], bytes]) -> None:
        """Write the PCM, and then `info_path`, which marks it as complete. The lock only avoids duplicate work."""
        self.directory.mkdir(parents=True, exist_ok=True)
        with lock_key(pcm_path):
            if info_path.exists() or shutil.disk_usage(self.directory).free <= self.min_free_bytes:
                return
            partial_path = self.directory / uuid.uuid4().hex
            with partial_path.open("wb") as pcm_file:
                info = probe_audio(read_encoded(), lambda chunk: pcm_file.writelines([chunk.data]))
            partial_path.rename(pcm_path)
            partial_path.write_text(json.dumps(info))
            partial_path.rename(info_path)


class PcmCache:
    """Decides which recordings are cached, and deletes each after its last shard is written.

    The cache uses at most half of the disk space that was free when it was created.

    Args:
        directory: The cache directory. Its parent must exist.
        recording_ids: For each record, a hash of the files that it is a segment of, or 0.
    """

    def __init__(self, directory: Path, recording_ids: NDArray[np.uint64]) -> None:
        self._directory = directory
        self._recording_ids = recording_ids
        self._min_free_bytes = shutil.disk_usage(directory.parent).free // 2
        self._pending_shard_counts = Counter[int]()
        self._cached_ids = set[int]()

    def add_recordings(self, record_ids: RecordIds) -> None:
        """Cache the recordings of these records, even if only one shard uses them."""
        self._cached_ids |= self._get_recording_ids(record_ids)

    def retain_recordings(self, shards: Iterable[RecordIds]) -> None:
        """Count the `shards` that use each recording, and cache the recordings that several use."""
        for record_ids in shards:
            self._pending_shard_counts.update(self._get_recording_ids(record_ids))
        self._cached_ids |= {recording_id for recording_id, count in self._pending_shard_counts.items() if count > 1}

    def release_recordings(self, record_ids: RecordIds) -> None:
        """Mark the shard with these records as written, and delete the recordings that no other shard needs."""
        for recording_id in self._get_recording_ids(record_ids) & self._cached_ids:
            self._pending_shard_counts[recording_id] -= 1
            if not self._pending_shard_counts[recording_id]:
                shutil.rmtree(self._directory / str(recording_id), ignore_errors=True)

    def get_entries(self, record_ids: RecordIds) -> dict[int, PcmCacheEntry]:
        """Return the entry of each record whose recording is cached, keyed by the record's index in `record_ids`."""
        entries = {
            recording_id: PcmCacheEntry(self._directory / str(recording_id), self._min_free_bytes)
            for recording_id in self._get_recording_ids(record_ids) & self._cached_ids
        }
        recording_ids = self._recording_ids[record_ids].tolist()
        return {
            index: entries[recording_id] for index, recording_id in enumerate(recording_ids) if recording_id in entries
        }

    def _get_recording_ids(self, record_ids: RecordIds) -> set[int]:
        return set(self._recording_ids[record_ids].tolist()) - {0}
