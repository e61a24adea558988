"""The inputs on which the `paths` section compares all loaders."""

import math
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

from benchmarks import corpora
from benchmarks.harness import BATCH_SECONDS, FEATURE_FRAME_RATE
from benchmarks.peers.shared_stages import Row

_ESTIMATED_SAMPLE_OVERHEAD_BYTES = 4096


class InputSpec(NamedTuple):
    """The durations, encoding, metadata and sharding of one input."""

    distribution: str
    codec: str
    hours: float = 1
    """The base size."""
    batch_seconds: int = BATCH_SECONDS
    timed_word_count: int = 0
    """The number of words with timestamps in each row's metadata."""
    samples_per_shard: float | None = None
    """With None, shardio uses its default shard size and the peers use `PEER_SHARD_COUNT` shards."""

    @property
    def dataset_settings(self) -> dict:
        """The batch budget, as keywords for `shardio.Dataset`."""
        if self.codec == "features":
            return {"batch_frames": self.batch_seconds * FEATURE_FRAME_RATE}
        return {"batch_duration": self.batch_seconds}

    def create_rows(self, size_factor: int) -> list[Row]:
        """Return manifest rows for `size_factor` times the base size. The source files are repeated as needed."""
        timed_words = [
            {"word": f"word{index}", "start": index / 4, "end": index / 4 + 0.2, "score": 0.93}
            for index in range(self.timed_word_count)
        ]
        extra_fields = {"words": timed_words} if timed_words else {}
        remaining_seconds = size_factor * self.hours * 3600
        rows = []
        for row in cycle(corpora.load_rows(self.distribution, self.codec)):
            rows.append({**row, "key": f"{len(rows):07}", **extra_fields})
            remaining_seconds -= row["duration"]
            if remaining_seconds <= 0:
                break
        return rows

    def count_shards(self, rows: list[Row]) -> int:
        if self.samples_per_shard is None:
            return corpora.PEER_SHARD_COUNT
        return max(1, int(len(rows) / self.samples_per_shard))

    def pack_rows(self, directory: Path, rows: list[Row]) -> None:
        """Write `rows` to `directory` as a shardio corpus."""
        options = []
        if self.codec == "features":
            options += ["--audio-field", "", "--array-field", "features"]
        if self.samples_per_shard is not None:
            file_bytes = sum(Path(row["audio_filepath"]).stat().st_size for row in rows)
            total_bytes = file_bytes + len(rows) * _ESTIMATED_SAMPLE_OVERHEAD_BYTES
            options += ["--shard-size", str(total_bytes // self.count_shards(rows))]
        corpora.pack_rows(directory, rows, *options)


INPUTS = {
    "FLAC, long": InputSpec("long", "flac"),
    "FLAC, short": InputSpec("short", "flac"),
    "WAV, long": InputSpec("long", "wav"),
    "WAV, short": InputSpec("short", "wav"),
    "FLAC, half a second": InputSpec("clips", "flac", hours=0.4),
    "WAV, half a second": InputSpec("clips", "wav", hours=0.4),
    "FLAC, ten minutes": InputSpec("recordings", "flac", batch_seconds=1500),
    "FLAC, 48 kHz 24-bit stereo": InputSpec("long", "flac24", hours=0.15),
    "WAV, 48 kHz 24-bit stereo": InputSpec("long", "wav24", hours=0.15),
    "FLAC, 6 kB of metadata": InputSpec("short", "flac", hours=0.7, timed_word_count=100),
    "FLAC, one shard": InputSpec("long", "flac", samples_per_shard=math.inf),
    "FLAC, tiny shards": InputSpec("short", "flac", samples_per_shard=4),
    "features": InputSpec("long", "features"),
    "MP3, 48 kHz": InputSpec("long", "mp3", hours=0.25),
    "Opus, 16 kHz": InputSpec("long", "opus", hours=0.1),
    "Opus, 48 kHz": InputSpec("long", "opus48", hours=0.1),
}
