"""How `StoreResolver` classifies storage failures."""

import pytest

from shardio import RemoteOptions
from shardio.errors import BadSampleError, MissingSampleFileError, StorageError
from shardio.storage.resolver import StoreResolver
from tests.support.servers import FaultyServer

RESOLVER = StoreResolver("", None, RemoteOptions(retry_seconds=0))


@pytest.mark.parametrize("access_file", [RESOLVER.get_status, RESOLVER.read_bytes], ids=["get_status", "read_bytes"])
def test_missing_file_and_directory_are_bad_samples_but_an_outage_is_not(tmp_path, access_file):
    with pytest.raises(BadSampleError, match="directory"):
        access_file(str(tmp_path))
    with FaultyServer(tmp_path) as server:
        for directory_url in (tmp_path, server.url):
            with pytest.raises(MissingSampleFileError, match=r"^no such file$"):
                access_file(f"{directory_url}/missing.wav")
        server.faults = [503]
        with pytest.raises(StorageError, match="HTTP 503"):
            access_file(f"{server.url}/missing.wav")
