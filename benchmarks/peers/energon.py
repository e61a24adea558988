"""Megatron-Energon: WebDataset tars with Energon's index, batched by its packing hook.

- Samples stay encoded in the buffer, and `collate_samples` decodes them. Energon's decoder opens FFmpeg per sample.
- A worker reads one shard at a time, sequentially, because each switch of shard opens an index file.
- The packing buffer is the only shuffle buffer.
- `BasicDataLoader` saves no state. Its watchdog and its garbage collection every ten batches are disabled.
- It is not run on S3, where its forked workers stalled for a minute or received truncated tars.
"""

import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from pathlib import Path

import orjson
from megatron.energon import Cooker, TaskEncoder, WorkerConfig, get_train_dataset, stateless
from megatron.energon.flavors import BaseWebdatasetFactory
from megatron.energon.savable_loader import BasicDataLoader

from benchmarks.peers import webdataset
from benchmarks.peers.shared_stages import (
    Row,
    Sample,
    collate_samples,
    compute_worker_buffer_size,
    drain_buffer,
    repeat_epochs,
)
from shardio.concurrency import get_cpu_count

SUPPORTS_S3 = False


def write_corpus(directory: Path, rows: list[Row], shard_count: int) -> None:
    webdataset.write_corpus(directory, rows, shard_count)
    shard_names = sorted(path.name for path in directory.glob("*.tar"))
    with redirect_stdout(sys.stderr):
        BaseWebdatasetFactory.prepare_dataset(
            directory, shard_names, split_parts_ratio=[("train", 1)], workers=get_cpu_count()
        )
    (directory / ".nv-meta/dataset.yaml").write_text("__module__: megatron.energon\n__class__: CrudeWebdataset\n")


def create_loader(
    url: str, worker_count: int, batch_seconds: float, storage_options: dict | None = None, epoch_count: int = 1
) -> Iterable[dict]:
    dataset = get_train_dataset(
        url,
        worker_config=WorkerConfig(rank=0, world_size=1, num_workers=worker_count),
        task_encoder=_BucketingEncoder(batch_seconds),
        batch_size=None,
        packing_buffer_size=compute_worker_buffer_size(worker_count),
        shuffle_buffer_size=None,
        max_samples_per_sequence=None,
        parallel_shard_iters=1,
        repeat=False,
    )
    loader = BasicDataLoader(dataset, gc_collect_every_n_steps=0, watchdog_timeout_seconds=None)
    return repeat_epochs(loader, epoch_count)


@stateless
def _parse_record(record: dict) -> Sample:
    return record["payload"], orjson.loads(record["json"])


class _BucketingEncoder(TaskEncoder):
    """Treats each batch as one pack."""

    cookers = (Cooker(_parse_record),)
    decoder = None

    def __init__(self, batch_seconds: float) -> None:
        self.batch_seconds = batch_seconds

    def select_samples_to_pack(self, samples: list[Sample]) -> list[list[Sample]]:
        return list(drain_buffer(samples, self.batch_seconds))

    def pack_selected_samples(self, samples: list[Sample]) -> dict:
        return collate_samples(samples)
