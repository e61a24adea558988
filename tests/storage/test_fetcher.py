"""Prefetching, hedged requests, memory mapping and the disk cache of byte ranges."""

import resource
import shutil
import stat
import subprocess
import sys
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
from torch.utils.data import DataLoader

from shardio import Corpus, Dataset, Loader, RemoteOptions, StorageError
from shardio.errors import CorruptDataError
from shardio.storage import download_registry, downloads, open_store
from shardio.storage.download_registry import DownloadRegistry
from shardio.storage.fetcher import Fetcher
from shardio.storage.range_cache import RangeCache
from shardio.storage.ranges import ByteRange, compute_checksum
from shardio.storage.store import RequestContext
from tests.support.corpora import generate_keys, read_directory, write_corpus
from tests.support.invariants import assert_audio_matches_source, get_non_repeat_keys
from tests.support.servers import FaultyServer, get_s3_options

SMALL_CACHE_READER_SCRIPT = """
import sys, shardio
remote = shardio.RemoteOptions(cache_size="400kB")
loader = shardio.Loader(shardio.Dataset(sys.argv[1], batch_size=4, seed=int(sys.argv[2]), remote=remote))
for epoch in range(100):
    for batch in loader:
        print(flush=True)
"""


def assert_epoch_is_correct(url, expected_keys=None, **remote_options):
    dataset = Dataset(url, batch_duration=2, shuffle_buffer_size=20, remote=RemoteOptions(**remote_options))
    batches = list(Loader(dataset))
    assert_audio_matches_source(batches)
    assert sorted(get_non_repeat_keys(batches)) == sorted(expected_keys or generate_keys(120))


def measure_directory(directory):
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def wait_until_idle(server):
    request_count = None
    while request_count != len(server.requests):
        request_count = len(server.requests)
        time.sleep(0.3)


def write_ranges(directory, url, range_count, range_size, storage_options=None):
    """Write a file of random bytes to `directory`, which is served at `url`, and return its consecutive ranges."""
    data = np.random.default_rng(0).bytes(range_count * range_size)
    (directory / "file").write_bytes(data)
    store = open_store(url, storage_options)
    return [
        ByteRange(store, "file", offset, range_size, compute_checksum(data[offset : offset + range_size]))
        for offset in range(0, len(data), range_size)
    ]


def assert_ranges_are_readable(fetcher, ranges):
    for byte_range in ranges:
        get_data = fetcher.request_range(byte_range)
        assert byte_range.matches_checksum(get_data())


def get_prefetch_threads():
    return {thread for thread in threading.enumerate() if thread.name == "shardio-fetch-prefetch"}


def test_cache_serves_other_ranks_and_workers_and_is_private(http_server, cache_dir):
    assert_epoch_is_correct(http_server.url)
    wait_until_idle(http_server)
    http_server.requests.clear()
    dataset = Dataset(http_server.url, batch_size=3, seed=1, rank=1, world_size=2)
    assert_audio_matches_source(DataLoader(dataset, batch_size=None, num_workers=2))
    assert [path for path, _ in http_server.requests] == ["/shardio.json"]
    assert all(stat.S_IMODE(path.stat().st_mode) & 0o077 == 0 for path in cache_dir.rglob("*"))


def test_shuffle_buffer_is_prefetched_with_coalesced_requests(http_server):
    batches = iter(Loader(Dataset(http_server.url, batch_size=2)))
    next(batches)
    wait_until_idle(http_server)
    shard_count = len(list(http_server.directory.glob("*.tar")))
    assert sum(".tar" in path for path, _ in http_server.requests) <= shard_count + 2
    http_server.requests.clear()
    assert len(get_non_repeat_keys(batches)) == 118
    assert http_server.requests == []


def test_resume_reads_no_consumed_audio(http_server):
    loader = Loader(Dataset(http_server.directory, batch_duration=2, shuffle=False))
    consumed_keys = get_non_repeat_keys(islice(loader, len(loader) * 3 // 4))
    remote_dataset = Dataset(http_server.url, batch_duration=2, shuffle=False)
    # Unlike a `Loader`, this iterator does not prefetch the next epoch, which reads the consumed samples again.
    iterator = iter(remote_dataset)
    iterator.load_state_dict(loader.state_dict())
    assert consumed_keys + get_non_repeat_keys(iterator) == generate_keys(120)
    assert http_server.count_bytes_sent("shard-000000") == http_server.count_bytes_sent("shard-000001") == 0

    resumed_loader = Loader(remote_dataset)
    resumed_loader.load_state_dict(loader.state_dict())
    assert next(iter(resumed_loader))["key"][0] == generate_keys(120)[len(consumed_keys)]
    assert http_server.count_bytes_sent("shard-000000") == http_server.count_bytes_sent("shard-000001") == 0


def test_cache_size_is_respected_by_concurrent_and_killed_processes(http_server, cache_dir):
    command = [sys.executable, "-c", SMALL_CACHE_READER_SCRIPT, http_server.url]
    processes = [subprocess.Popen([*command, seed], stdout=subprocess.PIPE) for seed in ("0", "1")]
    try:
        for process in processes:
            assert all(process.stdout.readline() for _ in range(70))
    finally:
        for process in processes:
            process.kill()
            process.communicate()
    assert 0 < measure_directory(cache_dir) <= 400_000
    assert_epoch_is_correct(http_server.url, cache_size="400kB")


def test_truncated_and_overwritten_cache_files_are_misses(http_server, cache_dir):
    assert_epoch_is_correct(http_server.url)
    wait_until_idle(http_server)
    for index, (name, data) in enumerate(read_directory(cache_dir).items()):
        corrupt_data = b"\xff" * len(data) if index % 2 else data[: len(data) // 2]
        (cache_dir / name).write_bytes(corrupt_data)
    assert_epoch_is_correct(http_server.url)


def test_replaced_corpus_is_not_served_from_the_cache(http_server):
    assert_epoch_is_correct(http_server.url)
    wait_until_idle(http_server)
    shutil.rmtree(http_server.directory)
    write_corpus(http_server.directory, 120, start=1000)
    assert_epoch_is_correct(http_server.url, generate_keys(120, 1000))


def test_reading_succeeds_if_the_cache_directory_cannot_be_created(http_server, tmp_path):
    (tmp_path / "file").touch()
    assert_epoch_is_correct(http_server.url, cache_dir=tmp_path / "file/cache")


def test_reading_succeeds_if_cache_writes_fail(http_server):
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    dataset = Dataset(http_server.url, batch_size=4)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, hard_limit))  # Writes now fail as on a full disk.
    try:
        batches = list(Loader(dataset))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert_audio_matches_source(batches)
    assert len(get_non_repeat_keys(batches)) == 120


@pytest.mark.parametrize(
    ("cache_size", "expected_type", "expected_request_count"), [("1GB", memoryview, 1), ("1MB", bytes, 2)]
)
def test_large_range_is_downloaded_once_and_mapped_if_it_fits_the_cache(
    http_server, cache_size, expected_type, expected_request_count
):
    [byte_range] = write_ranges(http_server.directory, http_server.url, 1, 5_000_000)
    expected_data = (http_server.directory / "file").read_bytes()
    for _ in range(2):
        with Fetcher(RemoteOptions(cache_size=cache_size)) as fetcher:
            data = fetcher.read_mapped(byte_range)
        assert data == expected_data
        assert isinstance(data, expected_type)
    assert len(http_server.requests) == expected_request_count


@pytest.mark.parametrize(("range_count", "range_size", "expected_request_count"), [(100, 5000, 1), (3, 6_000_000, 3)])
def test_cache_miss_reuses_an_in_flight_download(http_server, range_count, range_size, expected_request_count):
    ranges = write_ranges(http_server.directory, http_server.url, range_count, range_size)
    with Fetcher(RemoteOptions()) as fetcher:
        prefetch_futures = fetcher.prefetch_ranges(ranges)
        pending_reads = [fetcher.request_range(byte_range) for byte_range in ranges]
        assert ranges[-1].matches_checksum(fetcher.read_mapped(ranges[-1]))
        for byte_range, get_data in zip(ranges, pending_reads, strict=True):
            assert byte_range.matches_checksum(get_data())
        wait(prefetch_futures)
    assert len(http_server.requests) == expected_request_count
    assert http_server.count_bytes_sent() == range_count * range_size


def test_cache_miss_in_a_stalled_large_download_sends_a_hedged_request(http_server):
    ranges = write_ranges(http_server.directory, http_server.url, 100, 50_000)
    http_server.faults = ["stall"]
    with Fetcher(RemoteOptions(timeout_seconds=60)) as fetcher:
        [prefetch_future] = fetcher.prefetch_ranges(ranges)
        while not http_server.injected_faults:
            time.sleep(0.01)
        http_server.faults = []
        assert_ranges_are_readable(fetcher, [ranges[50]])
        assert not prefetch_future.done()


def test_streamed_s3_download_is_cached_despite_truncated_responses(tmp_path):
    (tmp_path / "bucket").mkdir()
    with FaultyServer(tmp_path) as server, Fetcher(RemoteOptions()) as fetcher:
        ranges = write_ranges(tmp_path / "bucket", "s3://bucket", 30, 333_333, get_s3_options(server.port))
        server.faults = ["short body"]
        server.fault_rate = 0.9
        wait(fetcher.prefetch_ranges(ranges))
        server.faults = [403]
        assert_ranges_are_readable(fetcher, ranges)
        assert fetcher.request_context.pop_counts() == {"cache_hits": 30, "retries": len(server.injected_faults)}
        assert server.injected_faults


def test_closing_a_fetcher_cancels_queued_requests_and_keeps_the_threads(http_server):
    # The gaps between alternate ranges are too large to coalesce.
    ranges = write_ranges(http_server.directory, http_server.url, 400, 5000)[::2]
    http_server.faults = [503]
    with Fetcher(RemoteOptions()) as fetcher:
        prefetch_futures = fetcher.prefetch_ranges(ranges)
    wait(prefetch_futures)
    # Each thread retries one request until the fetcher closes, so all other requests are still queued then.
    cancelled_count = sum(isinstance(future.exception(), CancelledError) for future in prefetch_futures)
    assert cancelled_count >= len(ranges) - downloads._SMALL_PREFETCH_THREAD_COUNT > 50

    http_server.faults = []
    expected_threads = get_prefetch_threads()
    assert expected_threads
    with Fetcher(RemoteOptions()) as fetcher:
        wait(fetcher.prefetch_ranges(ranges))
        assert_ranges_are_readable(fetcher, ranges)
    assert get_prefetch_threads() == expected_threads


def test_corpus_does_not_cache_a_transient_error(http_server):
    corpus = Corpus(http_server.url, remote=RemoteOptions(retry_seconds=0))
    http_server.faults = [503]
    http_server.fault_path_filter = ".jsonl"
    with pytest.raises(StorageError, match="HTTP 503"):
        list(corpus)
    wait_until_idle(http_server)
    http_server.faults = []
    assert [sample["key"] for sample in corpus] == generate_keys(120)


@pytest.mark.parametrize("cause", ["HTTP 403", "division by zero"])
def test_failed_prefetch_is_logged_once_and_its_ranges_are_read_on_demand(http_server, monkeypatch, caplog, cause):
    ranges = write_ranges(http_server.directory, http_server.url, 6, 5000)[::2]
    http_server.faults = [403]
    with Fetcher(RemoteOptions()) as fetcher:
        if cause == "division by zero":
            monkeypatch.setattr(ranges[0].store, "stream_range", lambda *_: 1 / 0)
        wait(fetcher.prefetch_ranges(ranges))
        assert caplog.text.count("A prefetch failed") == 1
        assert cause in caplog.text
        http_server.faults = []
        assert_ranges_are_readable(fetcher, ranges)


def test_batch_waits_for_the_prefetch_of_another_fetcher(http_server):
    """Two fetchers share only the cache directory, like a loader's process and its worker."""
    ranges = write_ranges(http_server.directory, http_server.url, 1000, 100)
    with Fetcher(RemoteOptions()) as prefetcher, Fetcher(RemoteOptions()) as reader, ThreadPoolExecutor(1) as executor:
        with prefetcher.announce_prefetch():
            future = executor.submit(reader.request_ranges, dict(enumerate(ranges)))
            while not reader.request_context.pop_counts():
                time.sleep(0.01)
            prefetcher.prefetch_ranges(ranges)
        read_range = future.result()
        assert all(byte_range.matches_checksum(read_range(index)) for index, byte_range in enumerate(ranges))
    assert len(http_server.requests) == 1


def test_batch_does_not_depend_on_a_stalled_prefetch_of_another_fetcher(http_server):
    ranges = write_ranges(http_server.directory, http_server.url, 10, 100)
    http_server.next_faults["GET"] = ["stall"]
    with Fetcher(RemoteOptions(timeout_seconds=60)) as prefetcher, Fetcher(RemoteOptions()) as reader:
        [prefetch_future] = prefetcher.prefetch_ranges(ranges)
        while not http_server.injected_faults:
            time.sleep(0.01)
        assert ranges[3].matches_checksum(reader.request_ranges({0: ranges[3]})(0))
        assert not prefetch_future.done()


def test_registry_reports_only_announced_ranges(tmp_path):
    ranges = write_ranges(tmp_path, tmp_path, 4, 100)
    writer = DownloadRegistry(str(tmp_path))
    reader = DownloadRegistry(str(tmp_path))
    writer.add_download(ranges[1:3])
    writer.add_download(ranges[3:])
    writer.remove_download(ranges[3:])
    assert list(map(reader.is_pending, ranges)) == [False, True, True, False]
    writer.close()
    assert not any(map(reader.is_pending, ranges))


def test_planning_announcement_of_a_suspended_process_expires(tmp_path, monkeypatch):
    [byte_range] = write_ranges(tmp_path, tmp_path, 1, 100)
    clock = SimpleNamespace(time=lambda: 1000)
    monkeypatch.setattr(download_registry, "time", clock)
    reader = DownloadRegistry(str(tmp_path))
    with DownloadRegistry(str(tmp_path)).announce_planning():
        assert reader.is_pending(byte_range)
        clock.time = lambda: 1010
        assert not reader.is_pending(byte_range)


def test_batch_does_not_wait_for_a_suspended_download_once_its_ranges_are_cached(http_server, monkeypatch):
    ranges = write_ranges(http_server.directory, http_server.url, 10, 100)
    with Fetcher(RemoteOptions()) as fetcher:
        wait(fetcher.prefetch_ranges(ranges))
        range_cache = RangeCache(RemoteOptions().cache_root, RemoteOptions().cache_bytes)
    suspended_registry = DownloadRegistry(range_cache.directory)
    suspended_registry.add_download(ranges)
    context = RequestContext()
    monkeypatch.setattr(context.cancelled, "wait", lambda _: pytest.fail("the reader waited for a cached range"))
    assert downloads.Downloader(range_cache, context).request_ranges(ranges) == {}


def test_range_is_read_from_a_cache_file_that_was_deleted_and_created_again(http_server, cache_dir):
    ranges = write_ranges(http_server.directory, http_server.url, 2, 100)
    with Fetcher(RemoteOptions()) as fetcher:
        assert_ranges_are_readable(fetcher, [ranges[0]] * 2)
        [path] = cache_dir.glob("*/*-0")
        path.unlink()
        assert_ranges_are_readable(fetcher, [ranges[1]] * 2)
    assert len(http_server.requests) == 2


def test_batch_refetches_overwritten_cache_bytes_and_reports_a_corrupt_range_by_key(http_server, cache_dir):
    ranges = write_ranges(http_server.directory, http_server.url, 3, 20_000)
    with Fetcher(RemoteOptions()) as fetcher:
        wait(fetcher.prefetch_ranges(ranges[:2]))
        [path] = cache_dir.glob("*/*-0")
        path.write_bytes(b"\xff" * 40_000)
        read_range = fetcher.request_ranges({0: ranges[0], 1: ranges[1], 2: ranges[2]._replace(checksum="0" * 16)})
        with pytest.raises(CorruptDataError, match="checksum"):
            read_range(2)
        assert all(ranges[key].matches_checksum(read_range(key)) for key in (0, 1))


def test_prefetch_coalesces_ranges_across_gaps_of_up_to_max_gap_bytes(http_server):
    ranges = write_ranges(http_server.directory, http_server.url, 20, 5000)
    with Fetcher(RemoteOptions()) as fetcher:
        wait(fetcher.prefetch_ranges(ranges[::2], max_gap_bytes=5000))
        assert_ranges_are_readable(fetcher, ranges[:-1])
    assert len(http_server.requests) == 1
