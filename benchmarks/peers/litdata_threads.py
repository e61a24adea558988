"""LitData with threads as workers. They avoid copying each batch between processes, but contend for the GIL."""

from collections.abc import Iterable

from benchmarks.peers import litdata
from benchmarks.peers.litdata import SUPPORTS_S3, write_corpus

__all__ = ["SUPPORTS_S3", "create_loader", "write_corpus"]


def create_loader(
    url: str, worker_count: int, batch_seconds: float, storage_options: dict | None = None, epoch_count: int = 1
) -> Iterable[dict]:
    return litdata.create_loader(url, worker_count, batch_seconds, storage_options, epoch_count, backend="thread")
