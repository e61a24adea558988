"""A mapped range is verified once, and survives a rewrite of its file, which would otherwise raise SIGBUS."""

import os
import threading

import numpy as np
import pytest

from shardio import RemoteOptions
from shardio.errors import CorruptDataError
from shardio.storage import fetcher as fetcher_module
from shardio.storage import mapping, open_store
from shardio.storage.fetcher import MIN_MAPPED_BYTES, Fetcher
from shardio.storage.ranges import ByteRange, compute_checksum

DATA = np.random.default_rng(0).bytes(MIN_MAPPED_BYTES + 1000)


@pytest.fixture
def byte_range(tmp_path):
    (tmp_path / "file").write_bytes(b"header" + DATA)
    return ByteRange(open_store(tmp_path), "file", 6, len(DATA), compute_checksum(DATA))


@pytest.fixture(params=["lease", "copy"])
def uses_lease(request, monkeypatch):
    if request.param == "copy":
        monkeypatch.setattr(mapping, "is_node_local", lambda device: False)
    return request.param == "lease"


def test_file_rewritten_during_a_read_raises_on_the_next_read(byte_range, tmp_path, cache_dir, uses_lease):
    writer = threading.Thread(target=(tmp_path / "file").write_bytes, args=[b"other"])
    with Fetcher(RemoteOptions()) as fetcher:
        with fetcher.open_mapped(byte_range) as data:
            writer.start()
            writer.join(0.2)
            assert bytes(data) == DATA
        writer.join(10)
        assert not writer.is_alive()
        with pytest.raises(CorruptDataError), fetcher.open_mapped(byte_range):
            pass
    assert uses_lease or cache_dir.exists()


def test_range_is_read_in_full_only_once(byte_range, monkeypatch, cache_dir, uses_lease):
    with Fetcher(RemoteOptions()) as fetcher:
        for _ in range(3):
            with fetcher.open_mapped(byte_range) as data:
                assert data[-10:] == DATA[-10:]
            monkeypatch.setattr(ByteRange, "matches_checksum", None)
    assert cache_dir.exists() != uses_lease


@pytest.mark.parametrize("cache_size", ["1GB", 0])
def test_kept_mapping_survives_truncation_and_deletion(byte_range, tmp_path, cache_size):
    with Fetcher(RemoteOptions(cache_size=cache_size)) as fetcher:
        data = fetcher.read_mapped(byte_range)
        os.truncate(tmp_path / "file", 0)
        assert bytes(data) == DATA
        with pytest.raises(CorruptDataError, match="ends after 0"):
            fetcher.read_mapped(byte_range)
        os.unlink(tmp_path / "file")
        with pytest.raises(CorruptDataError):
            fetcher.read_mapped(byte_range)


def test_network_file_system_is_detected(tmp_path, monkeypatch):
    (tmp_path / "mounts").write_text("1 0 900:1 / /a rw shared:1 - lustre mds rw\n2 0 900:2 / /b rw - xfs sda rw\n")
    monkeypatch.setattr(mapping, "_MOUNTS_PATH", tmp_path / "mounts")
    assert [mapping.is_node_local(os.makedev(900, minor)) for minor in (1, 2)] == [False, True]


def test_set_of_verified_mappings_is_bounded(byte_range, monkeypatch):
    monkeypatch.setattr(fetcher_module, "MIN_MAPPED_BYTES", 1)
    monkeypatch.setattr(mapping, "_MAX_VERIFIED_MAPPINGS", 10)
    with Fetcher(RemoteOptions()) as fetcher:
        for size in range(1, 50):
            with fetcher.open_mapped(byte_range._replace(size=size, checksum=compute_checksum(DATA[:size]))) as data:
                assert data == DATA[:size]
        assert 0 < len(fetcher._mapper._verified_mappings) <= 10
