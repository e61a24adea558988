"""Write a corpus that has only rows, which reference the tars and sidecars of another corpus.

Unlike `shardio index`, this reads no audio and needs no scan: the rows are valid, and their keys are unique.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardio.concurrency import map_ordered
from shardio.corpus.index import CorpusIndex
from shardio.corpus.transaction import WriteMode, WriteTransaction
from shardio.importers.corpus_source import CorpusSource, read_located_rows
from shardio.packing.executors import create_process_pool
from shardio.storage.ranges import compute_checksum
from shardio.storage.store import Store

_ESTIMATED_METADATA_BYTES = 256
_MAX_SHARD_ROWS = 2**14
_MAX_SHARD_ROW_BYTES = 16 * 2**20


@dataclass(frozen=True, slots=True)
class _IndexTask:
    """The rows of one shard. It is pickled for worker processes."""

    transaction: WriteTransaction
    shard_id: int
    input_fingerprint: str
    source_url: str
    source_index: CorpusIndex
    row_ids: NDArray[np.intp]

    def write_shard(self) -> int:
        """Write the shard, unless an earlier run has, and return its row count."""
        shards = self.transaction.shards
        if not shards.read_checkpoint(self.shard_id, self.input_fingerprint):
            with shards.write_external_shard(self.shard_id, self.input_fingerprint, {}) as writer:
                writer.add_selection(
                    read_located_rows(self.source_url, self.source_index, self.row_ids),
                    checksum=self.source_index.manifest.id + compute_checksum(self.row_ids),
                    metadata_bytes=_ESTIMATED_METADATA_BYTES * len(self.row_ids),
                )
        return len(self.row_ids)


def write_index(
    source: CorpusSource, store: Store, mode: WriteMode, process_count: int, on_progress: Callable[[int], None]
) -> None:
    """Commit a corpus in `store` with the selected rows of `source`. `on_progress` receives each shard's row count."""
    manifest = source.index.manifest
    mean_row_bytes = int(source.index.shards["rows_size"].sum()) / manifest.sample_count
    shard_row_count = max(1, min(_MAX_SHARD_ROWS, int(_MAX_SHARD_ROW_BYTES / mean_row_bytes)))
    row_ids = np.flatnonzero(source.mask)
    chunks = np.array_split(row_ids, -(-len(row_ids) // shard_row_count))
    description = ["index", source.url, manifest.tables["shards"]["xxh3"], compute_checksum(row_ids), len(chunks)]
    fingerprint = compute_checksum(ascii(description).encode())

    with closing(WriteTransaction.begin(store, mode)) as transaction, ExitStack() as stack:
        transaction.register_input(fingerprint)
        tasks = [
            _IndexTask(transaction, shard_id, fingerprint, source.url, source.index, chunk)
            for shard_id, chunk in enumerate(chunks, transaction.first_shard_id)
        ]
        process_count = min(process_count, len(tasks))
        row_counts: Iterable[int] = map(_IndexTask.write_shard, tasks)
        if process_count > 1:
            pool = stack.enter_context(create_process_pool(process_count))
            row_counts = map_ordered(pool, _IndexTask.write_shard, tasks, 2 * process_count)
        for row_count in row_counts:
            on_progress(row_count)
        stack.close()
        transaction.commit({task.shard_id: fingerprint for task in tasks}, with_columns=False)
