"""LitData: uncompressed, memory-mapped chunks, read by `StreamingDataLoader`.

- An item is a pair of byte strings, which is the cheapest type for LitData to deserialize.
- LitData batches only by sample count or by tokens, so each worker runs `bucket_samples` and `collate_samples`.
- On S3, it prefetches complete chunks with obstore, into a cache that starts empty.
"""

import math
import os
import tempfile
from collections.abc import Iterable, Iterator
from operator import itemgetter
from pathlib import Path

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"

import orjson
from litdata import StreamingDataLoader, StreamingDataset
from litdata.streaming.downloader import _OBSTORE_CLIENT_OPTIONS
from litdata.streaming.writer import BinaryWriter

from benchmarks.peers.shared_stages import (
    Row,
    bucket_samples,
    collate_samples,
    get_payload_path,
    read_payload,
    repeat_epochs,
)

SUPPORTS_S3 = True
MAX_CHUNK_BYTES = 2**31
"""Half of the range of a chunk's 32-bit offsets."""

# The benchmark's object store serves plain HTTP on loopback. LitData has no public setting that allows it in obstore.
_OBSTORE_CLIENT_OPTIONS["allow_http"] = True


def write_corpus(directory: Path, rows: list[Row], shard_count: int) -> None:
    total_bytes = sum(get_payload_path(row).stat().st_size for row in rows)
    chunk_count = max(shard_count, math.ceil(total_bytes / MAX_CHUNK_BYTES))
    writer = BinaryWriter(str(directory), chunk_size=math.ceil(len(rows) / chunk_count))
    for index, row in enumerate(rows):
        writer.add_item(index, (read_payload(row), orjson.dumps(row)))
    writer.done()
    writer.merge()


def create_loader(
    url: str,
    worker_count: int,
    batch_seconds: float,
    storage_options: dict | None = None,
    epoch_count: int = 1,
    backend: str = "process",
) -> Iterable[dict]:
    with tempfile.TemporaryDirectory() as cache_directory:
        remote_settings = {}
        if storage_options:
            remote_settings = {"cache_dir": cache_directory, "storage_options": _to_boto_options(**storage_options)}
        loader = StreamingDataLoader(
            _BucketingDataset(url, batch_seconds, **remote_settings),
            num_workers=worker_count,
            collate_fn=itemgetter(0),
            backend=backend,
            shm_coalesce=False,  # It only helps batches of many small tensors.
            persistent_workers=epoch_count > 1,
        )
        yield from repeat_epochs(loader, epoch_count)


def _to_boto_options(endpoint_url: str, key: str, secret: str) -> dict:
    return {"endpoint_url": endpoint_url, "aws_access_key_id": key, "aws_secret_access_key": secret}


class _BucketingDataset(StreamingDataset):
    """Yields collated batches instead of items."""

    def __init__(self, url: str, batch_seconds: float, **settings: object) -> None:
        super().__init__(url, shuffle=True, **settings)
        self.batch_seconds = batch_seconds

    def __iter__(self) -> Iterator[dict]:
        super().__iter__()
        items = iter(self.__next__, None)
        samples = ((payload, orjson.loads(encoded_row)) for payload, encoded_row in items)
        return map(collate_samples, bucket_samples(samples, self.num_workers, self.batch_seconds))
