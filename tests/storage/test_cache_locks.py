"""The caches with a suspended lock holder, and on a file system without locks."""

import errno
import fcntl
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardio import Dataset, RemoteOptions
from shardio.corpus.column_cache import Column, ColumnCache
from shardio.packing.index_cache import IndexCache
from shardio.storage import range_cache
from shardio.storage.cache_directory import create_private_directory, lock_file
from shardio.storage.fetcher import Fetcher
from tests.storage.test_fetcher import assert_ranges_are_readable, measure_directory, write_ranges
from tests.support.corpora import write_manifest


@pytest.fixture
def no_locks(monkeypatch):
    """Fail as Lustre does without its `flock` mount option."""

    def raise_enosys(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", raise_enosys)
    monkeypatch.setattr(fcntl, "lockf", raise_enosys)


def compute_column(cache_dir, cache_key, compute_value):
    column = Column("a", lambda: [[compute_value({})]], "B", "1")
    [values] = ColumnCache(cache_key, cache_dir).compute_columns([column])
    return values.tolist()


def assert_ranges_are_cached(server):
    ranges = write_ranges(server.directory, server.url, 3, 5000)
    with Fetcher(RemoteOptions()) as fetcher:
        assert_ranges_are_readable(fetcher, ranges * 2)
    assert len(server.requests) == 3


def test_suspended_scan_blocks_only_the_same_scan(cache_dir):
    scan_started = threading.Event()
    scan_resumed = threading.Event()
    compute_column(cache_dir, "cached", lambda _: 1)
    with ThreadPoolExecutor() as pool:
        pool.submit(compute_column, cache_dir, "slow", lambda _: scan_started.set() or scan_resumed.wait(20))
        assert scan_started.wait(10)
        same_scan = pool.submit(compute_column, cache_dir, "slow", lambda _: 2)
        assert pool.submit(compute_column, cache_dir, "cached", lambda _: 2).result(10) == [1]
        assert pool.submit(compute_column, cache_dir, "other", lambda _: 2).result(10) == [2]
        scan_resumed.set()
        assert same_scan.result(10) == [1]


def test_index_build_does_not_block_one_with_a_similar_key(cache_dir):
    with IndexCache(cache_dir, "aa0").lock_build(pytest.fail), IndexCache(cache_dir, "aa1").lock_build(pytest.fail):
        assert len(list(cache_dir.glob("*/aa?.lock"))) == 2


def test_suspended_writer_does_not_block_the_range_cache(http_server, cache_dir, monkeypatch):
    monkeypatch.setattr(range_cache, "_USAGE_LOCK_TIMEOUT_SECONDS", 0.01)
    with lock_file(create_private_directory(cache_dir, "spans") / "usage"):
        assert_ranges_are_cached(http_server)


@pytest.mark.usefixtures("no_locks")
class TestWithoutLocks:
    def test_ranges_are_cached(self, http_server):
        assert_ranges_are_cached(http_server)

    def test_cache_size_is_respected(self, http_server, cache_dir):
        with Fetcher(RemoteOptions(cache_size="21kB")) as fetcher:
            for index in range(10):
                directory = http_server.directory / str(index)
                directory.mkdir()
                assert_ranges_are_readable(fetcher, write_ranges(directory, f"{http_server.url}/{index}", 1, 5000))
        assert 5000 < measure_directory(cache_dir) <= 21_000

    def test_columns_are_cached(self, cache_dir):
        assert compute_column(cache_dir, "key", lambda _: 1) == compute_column(cache_dir, "key", lambda _: 2) == [1]

    def test_index_is_built_concurrently_cached_and_kept_while_it_may_be_in_use(self, tmp_path, cache_dir, capsys):
        manifest_path = write_manifest(tmp_path, 4)
        with ThreadPoolExecutor() as pool:
            old_datasets = list(pool.map(lambda _: Dataset(manifest_path, batch_size=1), range(3)))
        capsys.readouterr()
        Dataset(manifest_path, batch_size=1)
        assert "Indexing" not in capsys.readouterr().err
        manifest_path.write_text(manifest_path.read_text() + "\n")
        Dataset(manifest_path, batch_size=1)
        assert len(list(cache_dir.glob("indexes-*/*/shardio.json"))) == 2
        assert len(list(old_datasets[0])) == 4
