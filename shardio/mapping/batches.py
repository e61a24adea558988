"""Load the samples that one rank still has to compute, and identify the rows of each batch."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardio.corpus.reader import SampleReader
from shardio.dataset.batch_plan import BatchPlan
from shardio.dataset.sample_index import SampleIndex
from shardio.errors import SettingsError
from shardio.length_transforms.lengths import Truncate
from shardio.loading.distributed import DistributedInfo
from shardio.loading.iterator import BadSampleCounter
from shardio.loading.loader import Loader
from shardio.loading.pipeline import run_pipeline
from shardio.sampling.blocks import FilterMask
from shardio.sampling.sampler import SamplerState
from shardio.sampling.shuffle import BlockShuffle


class IdentifiedBatch(NamedTuple):
    """A `batch`, the `keys` and `row_ids` of its samples in planned order, and the corrupt rows that it lacks."""

    batch: Any
    keys: list[str]
    row_ids: NDArray[np.uint32]
    skipped_row_ids: NDArray[np.uint32]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class _PendingIndex(SampleIndex):
    complete_index: SampleIndex

    def iterate_fallback_plans(self, failed_plan: BatchPlan) -> Iterator[BatchPlan]:
        """Draw from all samples, because in a rerun the pending ones can be exactly those that are corrupt."""
        return self.complete_index.iterate_fallback_plans(failed_plan)


def validate_sample_mapping(index: SampleIndex) -> None:
    """Raise `SettingsError` unless each sample of `index` is one stored row, with the same audio in every run."""
    if index.id_map.has_alt_text:
        raise SettingsError(
            "map_batches stores one result per stored sample, but Fields(alt_text=True) makes several samples of one. "
            "Remove alt_text",
            parameter="dataset",
        )
    for transform in index.lengths.length_transforms.transforms:
        if not isinstance(transform, Truncate) or transform.offset_type == "random":
            raise SettingsError(
                f"map_batches stores one result per stored sample, but with {type(transform).__name__} a row of a "
                "batch is not that sample's audio. Remove it from transforms. To limit the length, use max_duration "
                "or Truncate(offset_type='start')",
                parameter="dataset",
            )


def select_rank_rows(index: SampleIndex, is_unpublished: FilterMask, distributed: DistributedInfo) -> FilterMask:
    """Assign blocks of the unpublished rows to the ranks in turn, and return the rows of this rank.

    The staged results are not an input, because ranks that start at different times see different ones.
    """
    if distributed.world_size == 1 or not is_unpublished.any():
        return is_unpublished
    shuffle = BlockShuffle(len(is_unpublished), is_unpublished, seed=0, shuffle=False)
    block_size = shuffle.choose_block_size(index.corpus.size_bytes, len(shuffle), distributed.world_size)
    is_own_position = np.repeat(np.arange(distributed.world_size) == distributed.rank, block_size)
    is_own_row = np.zeros_like(is_unpublished)
    is_own_row[is_unpublished] = np.resize(is_own_position, len(shuffle))
    return is_own_row


def iterate_batches(loader: Loader, is_pending: FilterMask) -> Generator[IdentifiedBatch]:
    """Yield each pending row once, in the batches that `loader` would form on one rank. Its position is unchanged."""
    options = loader.build_pipeline_options(is_continuous=False)
    options = replace(options, distributed=DistributedInfo(rank=0, world_size=1))
    if not is_pending.any():
        return
    spec = loader.dataset.spec
    index = _restrict_index(loader.dataset.index, is_pending)
    has_hooks = spec.preprocess or spec.signal_transforms or spec.collate_fn
    bad_samples = BadSampleCounter(spec.max_bad_samples)
    # A batch has no row ids, so the sampler runs a second time for them.
    sampler = index.create_sampler(world_size=1)
    cursors = sampler.iterate_buffers(SamplerState(0))
    planned_batches = (batch for cursor in cursors for batch in sampler.iterate_batches(cursor, 0))
    with (
        closing(run_pipeline(index, spec, SamplerState(0), options)) as results,
        SampleReader(spec.corpus, ()) as reader,
    ):
        for planned_batch, result in zip(planned_batches, results, strict=True):
            bad_samples.record_errors(0, result.errors)
            batch = options.transfer.receive_batch(result.batch)
            row_ids = planned_batch.sample_ids.astype(np.uint32)
            if not (has_hooks or result.errors):
                yield IdentifiedBatch(batch, list(batch["key"]), row_ids, row_ids[:0])
                continue
            keys = [row["key"] for row in reader.read_rows(row_ids)[0]]
            corrupt_keys = {error.key for error in result.errors}
            is_corrupt = np.array([key in corrupt_keys for key in keys])
            keys = [key for key in keys if key not in corrupt_keys]
            yield IdentifiedBatch(batch, keys, row_ids[~is_corrupt], row_ids[is_corrupt])


def get_batch_keys(batch: Any) -> list[str] | None:
    """Return the keys of the rows of `batch`, which may come from a `collate_fn`, or None if it has none."""
    if isinstance(batch, list) and all(isinstance(sample, Mapping) and "key" in sample for sample in batch):
        return [sample["key"] for sample in batch]
    keys = batch.get("key") if isinstance(batch, Mapping) else getattr(batch, "key", None)
    return list(keys) if isinstance(keys, list | tuple) else None


def _restrict_index(index: SampleIndex, mask: FilterMask) -> SampleIndex:
    """Return an index of the rows in `mask`, without the weights of a mix."""
    attributes = {attribute.name: getattr(index, attribute.name) for attribute in fields(index)}
    attributes["filter_mask"] = mask
    attributes["source_quotas"] = []
    attributes["lengths"] = replace(index.lengths, copies_per_source=None)
    return _PendingIndex(**attributes, complete_index=index)
