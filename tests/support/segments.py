"""Small segments, so that corpora of a few dozen samples have several column files."""

import pytest

from shardio import Writer
from shardio.corpus import metadata, segments


def shrink_segments(monkeypatch: pytest.MonkeyPatch, process_count: int = 1) -> None:
    monkeypatch.setattr(segments, "MAX_SEGMENT_ROWS", 20)
    monkeypatch.setattr(segments, "MIN_STORED_ROWS", 8)
    monkeypatch.setattr(metadata, "MIN_STORED_ROWS", 8)
    monkeypatch.setattr("shardio.corpus.process_pool.get_cpu_count", lambda: process_count)


def write_numbered_samples(directory, numbers, **options):
    """Write text-only samples, about six to a shard."""
    with Writer(directory, shard_size="8kB", **options) as writer:
        for number in numbers:
            writer.write(f"utt-{number}", number=number, text="a" * (1 + number % 7))
    return directory
