"""`Store.compare_and_swap` with racing, stalled and killed writers, and lost responses."""

import multiprocessing
import os

import pytest
import s3fs

from shardio.errors import UnsupportedRequestError
from shardio.storage import open_store
from shardio.storage.s3 import S3FileSystem
from tests.support.servers import FaultyServer, get_s3_options


@pytest.fixture(params=["disk", "s3"])
def store(request, tmp_path):
    if request.param == "disk":
        return open_store(tmp_path / "store")
    return open_store(request.getfixturevalue("s3_url"), request.getfixturevalue("minio").options)


def test_swap_requires_the_expected_contents(store):
    assert not store.compare_and_swap("file", b"", b"a")
    assert store.compare_and_swap("file", None, b"")
    assert not store.compare_and_swap("file", None, b"")
    assert store.compare_and_swap("file", b"", b"a")
    assert not store.compare_and_swap("file", b"", b"a")
    assert store.compare_and_swap("file", b"a", b"a")
    assert store.read_file("file") == b"a"
    assert store.list_directory() == ["file"]


def increment_counter(store, increment_count):
    while increment_count:
        value = store.read_optional_file("counter")
        if store.compare_and_swap("counter", value, b"%d" % (int(value or 0) + 1)):
            increment_count -= 1


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_racing_processes_lose_no_update(store):
    store.list_file_sizes()  # Imports the client once, before the fork.
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=increment_counter, args=(store, 10)) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert store.read_file("counter") == b"40"


@pytest.mark.parametrize("function_name", ["fsync", "listdir", "replace"])
@pytest.mark.parametrize("other_data", [b"mine", b"other"])
def test_stalled_writer_neither_blocks_nor_overwrites(tmp_path, monkeypatch, function_name, other_data):
    store = open_store(tmp_path)
    store.write_file("file", b"old")

    def run_other_writer_first(*arguments):
        monkeypatch.undo()
        assert store.compare_and_swap("file", b"old", other_data)
        return getattr(os, function_name)(*arguments)

    monkeypatch.setattr(os, function_name, run_other_writer_first)
    assert not store.compare_and_swap("file", b"old", b"mine")
    assert store.read_file("file") == other_data
    assert store.list_directory() == ["file"]


def test_retransmitted_nfs_rename_is_a_success(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "replace", lambda *paths: [os.rename(*paths) for _ in range(2)])
    assert open_store(tmp_path).compare_and_swap("file", None, b"new")


@pytest.mark.parametrize("fault", ["lost response", "drop", (409, "ConditionalRequestConflict")])
def test_write_with_a_lost_request_or_response_is_a_success(minio, s3_url, fault):
    with FaultyServer(upstream_port=minio.port) as proxy:
        store = open_store(s3_url, get_s3_options(proxy.port))
        proxy.fault_path_filter = "/file"
        proxy.next_faults["PUT"] = [fault]
        assert store.compare_and_swap("file", None, b"")
        proxy.next_faults["PUT"] = [fault]
        assert not store.compare_and_swap("file", None, b"")
        proxy.next_faults["PUT"] = [fault]
        assert store.compare_and_swap("file", b"", b"new")
        assert store.read_file("file") == b"new"


def test_store_without_conditional_write_raises():
    with pytest.raises(UnsupportedRequestError):
        open_store("memory://swap").compare_and_swap("file", None, b"")


def test_write_with_a_lost_response_is_a_success_after_a_later_write(minio, s3_url, monkeypatch):
    store = open_store(s3_url, minio.options)

    def write_twice_and_disconnect(*arguments, **options):
        monkeypatch.undo()
        S3FileSystem.write_if_match(*arguments, **options)
        assert store.compare_and_swap("file", b"", b"later")
        raise ConnectionResetError

    assert store.compare_and_swap("file", None, b"old")
    monkeypatch.setattr(S3FileSystem, "write_if_match", write_twice_and_disconnect)
    assert store.compare_and_swap("file", b"old", b"")
    assert store.read_file("file") == b"later"


def test_store_that_ignores_preconditions_raises(minio, s3_url, monkeypatch):
    other_client = s3fs.S3FileSystem(**minio.options)
    monkeypatch.setattr(S3FileSystem, "write_if_match", lambda _, path, *__, **___: other_client.pipe(path, b""))
    store = open_store(s3_url, minio.options)
    with pytest.raises(UnsupportedRequestError, match="ignores the precondition"):
        store.compare_and_swap("file", None, b"new")
    assert store.list_file_sizes() == {}
