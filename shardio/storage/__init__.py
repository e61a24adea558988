"""Access to bytes on local file systems and in object stores.

`open_store` returns a `Store` (`store.py`): a directory that is local (`local.py`) or remote (`remote.py`). A remote
store uses a client (`s3.py` with `s3_client.py`, `gcs.py`, `hub.py`, or any of fsspec's), `retry.py` with
`library_errors.py`, and `conditional_write.py`. Readers pass checksummed byte ranges (`ranges.py`) to a `Fetcher`
(`fetcher.py`), which prefetches the remote ones (`downloads.py`, `download_registry.py`) into a disk cache
(`range_cache.py`, in a `cache_directory.py`) and memory-maps large ones (`mapping.py`). `resolver.py` reads the input
files that a corpus is built from or refers to.
"""

import os
from collections.abc import Mapping
from typing import Any

from shardio.storage import urls
from shardio.storage.local import LocalStore
from shardio.storage.options import RemoteOptions
from shardio.storage.store import Store

StorageOptions = Mapping[str, Any]
"""Keyword arguments for the fsspec file system, such as credentials, an endpoint or headers."""


def open_store(
    url: str | os.PathLike[str], storage_options: StorageOptions | None = None, remote: RemoteOptions | None = None
) -> Store:
    """Return the store for a directory, without any I/O.

    Args:
        url: The directory's path or URL.
        storage_options: Passed to fsspec if `url` is remote.
        remote: The timeout, retry and cache settings that apply if `url` is remote.

    Example:
        manifest = open_store("s3://bucket/corpus").read_file("shardio.json")
    """
    root = urls.to_absolute(os.fspath(url))
    if not urls.get_scheme(root):
        return LocalStore(root)
    from shardio.storage.remote import RemoteStore  # fsspec is slow to import.

    return RemoteStore(root, storage_options or {}, remote or RemoteOptions())


def open_parent_store(url: str | os.PathLike[str], storage_options: StorageOptions | None = None) -> tuple[Store, str]:
    """Return the store for the directory that contains the file `url`, and the file's name in it."""
    directory, name = urls.split(urls.to_absolute(os.fspath(url)))
    return open_store(directory, storage_options), name
