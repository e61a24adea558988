"""Find the samples that remain of each source's pass, by replaying its saved progress on the current index."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardio.dataset.progress import NO_SAMPLES, CorpusProgress, Origin
from shardio.dataset.sample_index import SampleIndex
from shardio.sampling.blocks import FilterMask, count_selected, remove_pass_indices, select_samples
from shardio.sampling.passes import BlockOrder
from shardio.sampling.resumption import InterruptedPass, Resumption
from shardio.sampling.rng import RngStream, hash_sample_ids

# Pending samples are shuffled in groups of this many consecutive ids, so that neighbours are still read together.
_PENDING_GROUP_SIZE = 32


class UnknownSelectionError(Exception):
    """The samples that earlier filters selected cannot be recomputed, in the corpora at `corpus_indices`."""

    def __init__(self, corpus_indices: list[int]) -> None:
        self.corpus_indices = corpus_indices


class _CorpusRemainder(NamedTuple):
    progress: CorpusProgress
    order: BlockOrder | None
    """The order of the last visit, unless samples have joined the pass that this order would deliver in a row."""


def continue_from_origin(index: SampleIndex, origin: Origin) -> SampleIndex:
    """Return `index` with an order that starts at `origin`.

    Raises:
        UnknownSelectionError: See there.
    """
    corpus_ranges = index.id_map.get_corpus_ranges()
    pending_count = sum(len(progress.pending_ids) for progress in origin.corpora)
    remaining_mask = np.ones(len(index.id_map) + pending_count, bool)
    remainders = {}
    for corpus_index, (sample_ids, progress) in enumerate(zip(corpus_ranges, origin.corpora, strict=True)):
        corpus_mask = remaining_mask[sample_ids.start : sample_ids.stop]
        if remainder := _remove_visited_samples(corpus_mask, index, corpus_index, progress):
            remainders[corpus_index] = remainder
    if len(remainders) < len(corpus_ranges):
        raise UnknownSelectionError(sorted(set(range(len(corpus_ranges))) - remainders.keys()))

    passes = [
        _build_pass(index, corpus_ranges[group.start : group.stop], [remainders[i] for i in group], remaining_mask)
        for group in index.corpus_groups
    ]
    resumption = Resumption(
        start=origin.position,
        seed=index.shuffle_seed,
        change_count=origin.change_count,
        passes=passes,
        source_positions=origin.source_positions,
        remaining_mask=remaining_mask,
    )
    origin = replace(origin, corpora=[remainder.progress for remainder in remainders.values()])
    return replace(index, origin=origin, resumption=resumption)


def _remove_visited_samples(
    out: FilterMask, index: SampleIndex, corpus_index: int, progress: CorpusProgress
) -> _CorpusRemainder | None:
    """Set `out` to the selected samples of a corpus that its pass has not drawn. Return None if that is unknown.

    An earlier selection is recomputed only if selected samples remain in the blocks that it applied to. After filters
    have only become tighter, that is the case for the last one alone.
    """
    selections = index.selections
    checksum = selections.current[corpus_index].checksum
    out[:] = selections.get_mask(corpus_index)
    visits = list(progress.visits)
    exhausted_orders = set()
    continued_order = None
    for visit_index, visit in reversed(list(enumerate(visits))):
        if visit.order in exhausted_orders:  # A later visit has covered all blocks of this one.
            continue
        sample_count = visit.selection.sample_count
        candidates = visit.order.compute_visited_mask(index.shuffle_seed, sample_count, visit.block_count)
        candidates &= out[:sample_count]
        is_last_visit = visit_index == len(visits) - 1
        if candidates.any() and visit.subset_checksum != checksum:
            selected_mask = selections.recompute_mask(corpus_index, visit.selection)
            if selected_mask is None:
                return None
            if (candidates & ~selected_mask).any():
                out[:sample_count] &= ~(candidates & selected_mask)
                continue
            if is_last_visit:
                visits[visit_index] = visit._replace(subset_checksum=checksum)
        out[:sample_count] &= ~candidates
        exhausted_orders.add(visit.order)
        if is_last_visit and sample_count == len(out):
            continued_order = visit.order
    return _CorpusRemainder(progress._replace(visits=tuple(visits)), continued_order)


def _build_pass(
    index: SampleIndex, corpus_ranges: list[range], remainders: list[_CorpusRemainder], remaining_mask: FilterMask
) -> InterruptedPass:
    """Combine the corpora of one source. They can come from several earlier sources, with different pass indices."""
    progresses = [remainder.progress for remainder in remainders]
    # The samples of an unweighted dataset have no pass index, so that a change keeps their crops.
    pass_index = max(progress.pass_index for progress in progresses) if index.source_quotas else 0
    if not any(progress.visits or len(progress.pending_ids) for progress in progresses):
        return InterruptedPass(pass_index, False, corpus_ranges, None, NO_SAMPLES, 0)

    orders = [remainder.order for remainder in remainders if remainder.order]
    is_order_kept = len(orders) == len(remainders) and all(order.is_comparable(orders[0]) for order in orders)
    pending_ids = np.concatenate(
        [progress.pending_ids + np.uint64(ids.start) for progress, ids in zip(progresses, corpus_ranges, strict=True)]
    )
    return InterruptedPass(
        pass_index=pass_index,
        is_started=True,
        corpus_ranges=corpus_ranges,
        orders=orders if is_order_kept else None,
        pending_ids=_order_pending_samples(index, pending_ids, pass_index),
        remaining_count=count_selected(range(corpus_ranges[0].start, corpus_ranges[-1].stop), remaining_mask),
    )


def _order_pending_samples(index: SampleIndex, pending_ids: NDArray[np.uint64], pass_index: int) -> NDArray[np.uint64]:
    """Return the selected ones of `pending_ids`, those of the oldest pass first, with their pass indices."""
    pending_ids = select_samples(pending_ids, index.filter_mask).astype(np.uint64)
    plain_ids = remove_pass_indices(pending_ids)
    ages = pending_ids >> np.uint64(32)
    group_keys: NDArray[np.integer] = plain_ids // _PENDING_GROUP_SIZE
    if index.shuffle_seed is not None:
        group_keys = hash_sample_ids(index.shuffle_seed, RngStream.BLOCK_ORDER, 0, group_keys)
    sample_ids: NDArray[np.uint64] = (np.uint64(pass_index % 2**32) - ages) << np.uint64(32) | plain_ids
    return sample_ids[np.lexsort((group_keys, ~ages))]
