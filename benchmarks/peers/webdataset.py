"""webdataset: tars that are read sequentially. It has no bucketing, so it uses `bucket_samples`.

On S3, it streams presigned URLs through curl, which has less overhead for it than any S3 client.
"""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import fsspec
import orjson
import webdataset
from torch.utils.data import DataLoader

from benchmarks.harness import BATCH_SECONDS
from benchmarks.peers.shared_stages import Row, bucket_samples, collate_samples, read_payload, repeat_epochs

SUPPORTS_S3 = True


def write_corpus(directory: Path, rows: list[Row], shard_count: int) -> None:
    shard_size = math.ceil(len(rows) / shard_count)
    with webdataset.ShardWriter(f"{directory}/%06d.tar", maxcount=shard_size, maxsize=math.inf, verbose=0) as writer:
        for row in rows:
            writer.write({"__key__": row["key"], "payload": read_payload(row), "json": row})


def create_loader(
    url: str,
    worker_count: int,
    batch_seconds: float = BATCH_SECONDS,
    storage_options: dict | None = None,
    epoch_count: int = 1,
) -> Iterable[dict]:
    file_system, directory = fsspec.url_to_fs(url, **storage_options or {})
    shard_urls = sorted(file_system.ls(directory, detail=False))
    if url.startswith("s3://"):
        shard_urls = [f"pipe:curl -sf '{file_system.url(shard_url)}'" for shard_url in shard_urls]

    def batch_records(records: Iterator[dict]) -> Iterator[dict]:
        samples = ((record["payload"], orjson.loads(record["json"])) for record in records)
        return map(collate_samples, bucket_samples(samples, worker_count, batch_seconds))

    pipeline = webdataset.DataPipeline(
        webdataset.SimpleShardList(shard_urls, seed=0),
        webdataset.split_by_worker,
        webdataset.tarfile_to_samples(),
        batch_records,
    )
    loader = DataLoader(pipeline, batch_size=None, num_workers=worker_count, persistent_workers=epoch_count > 1)
    return repeat_epochs(loader, epoch_count)
