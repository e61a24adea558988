"""The counters and timers of `Loader.stats`."""

import dataclasses
import time
from itertools import islice

import pytest

from shardio import Dataset, Loader
from shardio.loading.stats import Stats
from shardio.transforms import LogMel
from tests.support.corpora import SAMPLE_RATE, flip_bit

parametrize_worker_count = pytest.mark.parametrize("worker_count", [0, 2])


@parametrize_worker_count
def test_totals_match_the_received_batches(corpus, worker_count):
    loader = Loader(Dataset(corpus, batch_duration=2, transforms=[LogMel()]), num_workers=worker_count)
    batches = list(loader)
    audio_frames = sum(int(batch["audio_lens"].sum()) for batch in batches)
    padded_frames = sum(batch["audio"].numel() for batch in batches)
    stats = loader.stats
    assert stats.batches == len(batches)
    assert stats.samples == 120
    assert stats.audio_seconds == pytest.approx(audio_frames / SAMPLE_RATE)
    assert stats.padding_share == pytest.approx(1 - audio_frames / padded_frames)
    assert stats.audio_seconds_per_second == stats.audio_seconds / stats.elapsed_seconds
    assert [stage for stage, seconds in stats.stage_seconds.items() if not seconds] == ["transfer"]


def test_snapshots_are_frozen_and_can_be_subtracted(corpus):
    loader = Loader(Dataset(corpus, batch_size=4))
    assert loader.stats == Stats(sources={str(corpus): (0, 0, 0)})
    assert str(loader.stats).startswith("0 batches, 0 audio s/s, waited 0.0%")
    list(islice(loader, 2))
    snapshot = loader.stats
    list(islice(loader, 3))
    assert snapshot.batches == 2
    assert (loader.stats - snapshot).batches == 3
    with pytest.raises(dataclasses.FrozenInstanceError):
        snapshot.batches = 0


def test_wait_seconds_include_a_slow_collate_fn_and_exclude_the_loop_body(corpus):
    def collate_slowly(samples):
        time.sleep(0.02)
        return samples

    loader = Loader(Dataset(corpus, batch_size=30, collate_fn=collate_slowly), prefetch=0)
    for _ in loader:
        time.sleep(0.03)
    assert loader.stats.wait_seconds >= 4 * 0.02
    assert loader.stats.elapsed_seconds - loader.stats.wait_seconds >= 4 * 0.03


@parametrize_worker_count
def test_cache_hits_cache_misses_and_retries_are_counted(http_server, worker_count, monkeypatch, tmp_path):
    loader = Loader(Dataset(http_server.url, batch_size=20), num_workers=worker_count)
    # The cache directory is resolved when the dataset is built, so neither threads nor workers use this one.
    unused_cache_directory = tmp_path / "unused"
    monkeypatch.setenv("SHARDIO_CACHE_DIR", str(unused_cache_directory))
    http_server.faults = [503]
    http_server.fault_rate = 0.3
    http_server.fault_path_filter = ".tar"

    list(loader)
    first_epoch = loader.stats
    assert first_epoch.cache_hits + first_epoch.cache_misses >= 120
    # A prefetch request can still be retrying when the last batch is returned.
    assert 0 < first_epoch.retries <= len(http_server.injected_faults)

    list(loader)
    second_epoch = loader.stats - first_epoch
    assert second_epoch.cache_misses == 0
    assert second_epoch.retries == 0
    # Reads are counted when they happen, and the second epoch's first batches are prefetched during the first.
    assert loader.stats.cache_hits + loader.stats.cache_misses >= 240
    assert second_epoch.cache_hits > 0
    assert not unused_cache_directory.exists()


@parametrize_worker_count
def test_skipped_samples_are_counted(corpus_copy, worker_count):
    flip_bit(corpus_copy / "shard-000000.tar", 3000)
    loader = Loader(Dataset(corpus_copy, batch_size=20, max_bad_samples=1), num_workers=worker_count)
    list(loader)
    assert loader.stats.skipped_samples == 1
    assert loader.stats.repeats == 0
    assert loader.stats.cache_hits == 0


@parametrize_worker_count
def test_repeats_are_counted(corpus, worker_count):
    loader = Loader(Dataset(corpus, batch_size=1, rank=120, world_size=121), num_workers=worker_count)
    list(loader)
    assert loader.stats.repeats == 1
