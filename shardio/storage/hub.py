"""A Hugging Face Hub file system that stays within the Hub's API quota, which is as low as 500 calls in 5 minutes.

`HfFileSystem` has one instance per thread, and each looks up the repository and lists a directory before it reads a
file. Here a download needs no API call, and the threads of a process share one instance and its cached listings.
"""

import os
import threading
from typing import Any
from urllib.parse import quote

from fsspec.utils import tokenize
from huggingface_hub import HfFileSystem, get_session, hf_hub_url, hf_raise_for_status, parse_hf_uri
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from shardio.storage.ranges import IDENTITY_ENCODING


class HubFileSystem(HfFileSystem):
    """Takes the options of `HfFileSystem`. It is thread-safe for reading."""

    cachable = False

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._listing_lock = threading.RLock()

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, *, timeout: float) -> bytes:
        """Return the file `path`, or its bytes from `start` to `end`. `timeout` is the socket timeout in seconds."""
        headers = build_hf_headers(token=self.token)
        if end is not None:
            headers |= IDENTITY_ENCODING | {"Range": f"bytes={start}-{end - 1}"}
        response = get_session().get(self._get_download_url(path), headers=headers, timeout=timeout)
        hf_raise_for_status(response)
        return response.content

    def ls(self, *args: Any, **kwargs: Any) -> Any:
        """List a directory. Concurrent callers wait, and then find the listing in the cache."""
        with self._listing_lock:
            return super().ls(*args, **kwargs)

    def info(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Return a file's entry in the listing of its directory."""
        with self._listing_lock:
            return super().info(*args, **kwargs)

    def _get_download_url(self, path: str) -> str:
        uri = parse_hf_uri(f"hf://{path}")
        if uri.is_bucket:
            return f"{self.endpoint}/buckets/{uri.id}/resolve/{quote(uri.path_in_repo)}"
        return hf_hub_url(uri.id, uri.path_in_repo, repo_type=uri.type, revision=uri.revision, endpoint=self.endpoint)


_filesystems: dict[str, HubFileSystem] = {}
os.register_at_fork(after_in_child=_filesystems.clear)


def get_hub_filesystem(options: dict[str, Any]) -> HubFileSystem:
    """Return this process's file system for `options`."""
    return _filesystems.setdefault(tokenize(options), HubFileSystem(**options))
