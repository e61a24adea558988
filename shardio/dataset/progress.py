"""Which samples of each corpus a run has consumed in its current pass, in terms that outlast a change of the dataset.

A pass consumes blocks in a known order, so its progress is a `Visit`: a number of blocks, and the selection that
applied to them. A change of the selection adds another. The exceptions are the *pending* samples, which were drawn into
a shuffle buffer but not delivered. They are listed, because replaying that buffer would require the lengths of all its
samples, and a source can have been removed or overwritten.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardio.dataset.selections import Selection
from shardio.format.rows import encode_json
from shardio.sampling.blocks import SampleIds, count_selected, remove_pass_indices
from shardio.sampling.passes import BlockOrder, OrderedPass, list_block_orders
from shardio.sampling.resumption import RunPosition
from shardio.sampling.sampler import SamplerState
from shardio.storage.ranges import compute_checksum

if TYPE_CHECKING:
    from shardio.dataset.sample_index import SampleIndex

NO_SAMPLES = np.empty(0, np.uint64)


class Visit(NamedTuple):
    """The samples of `selection` in the first `block_count` blocks of `order`. They have been drawn.

    Attributes:
        subset_checksum: The checksum of a later selection that has no other samples in those blocks. A dataset with
            that selection need not recompute this one.
    """

    order: BlockOrder
    block_count: int
    selection: Selection
    subset_checksum: str | None = None


class CorpusProgress(NamedTuple):
    """The progress of the current pass over one corpus.

    Attributes:
        pass_index: The index of that pass.
        visits: What it has drawn, oldest first.
        pending_ids: The ascending ids, within the corpus, of the pending samples. A shuffle buffer can hold several
            passes, so their upper 32 bits count how many passes before the current one they were drawn.
    """

    pass_index: int = 0
    visits: tuple[Visit, ...] = ()
    pending_ids: NDArray[np.uint64] = NO_SAMPLES


class CorpusDescription(NamedTuple):
    """What identifies a corpus of a dataset, and what a summary of changes needs. States store it in this order.

    Attributes:
        source_name: `Source.name`.
        location: The redacted path or URL, as it was given.
        overrides_checksum: That of the source's tags and renamed fields.
        source_filters: The names of the source's own filters.
        corpus_id: The manifest's `id`.
        shard_count: The number of shards, of which `corpus_id` is the checksum.
        row_count: The number of rows.
        selected_count: The number of samples that pass the filters.
        weight: The source's weight or repetitions, as text.
        selection: The samples that pass the filters.
    """

    source_name: str | None
    location: str
    overrides_checksum: str
    source_filters: str
    corpus_id: str
    shard_count: int
    row_count: int
    selected_count: int
    weight: str
    selection: Selection

    @property
    def label(self) -> str:
        return repr(self.source_name or self.location)


class SavedCorpus(NamedTuple):
    description: CorpusDescription
    progress: CorpusProgress


@dataclass(frozen=True, kw_only=True, eq=False)
class Origin:
    """The point from which a run's order is computed after it has changed its dataset.

    Attributes:
        position: The position of the run: that of the last change, or the start of a later epoch.
        change_count: The number of changes.
        corpora: The progress of each corpus of the dataset at the last change.
        source_positions: The number of samples that were drawn from each source between that progress and `position`.
        paused_corpora: The corpora of the sources that have weight 0.
    """

    position: RunPosition
    change_count: int
    corpora: Sequence[CorpusProgress]
    source_positions: Sequence[int]
    paused_corpora: Sequence[SavedCorpus]


def describe_corpora(index: SampleIndex) -> list[CorpusDescription]:
    id_map = index.id_map
    descriptions = []
    for corpus_index, sample_ids in enumerate(id_map.get_corpus_ranges()):
        source_index = id_map.corpus_source_indices[corpus_index]
        source = id_map.sources[source_index]
        manifest = id_map.corpus.corpora[corpus_index].manifest
        description = CorpusDescription(
            source_name=source.name,
            location=id_map.corpus_locations[corpus_index],
            overrides_checksum=compute_checksum(encode_json([source.tags, dict(source.rename)]))[:8],
            source_filters=", ".join(applied.name for applied in index.selections.filters_by_source[source_index]),
            corpus_id=manifest.id,
            shard_count=manifest.shard_count,
            row_count=manifest.sample_count,
            selected_count=count_selected(sample_ids, index.filter_mask),
            weight=source.format_weight(),
            selection=index.selections.current[corpus_index],
        )
        descriptions.append(description)
    return descriptions


def measure_progress(index: SampleIndex, state: SamplerState) -> tuple[RunPosition, list[CorpusProgress]]:
    """Return the position of the run at `state`, and the progress of each corpus."""
    sampler = index.create_sampler(world_size=1)
    block_size = state.block_size or sampler.block_size
    buffer_stop, unconsumed_ids = sampler.find_unconsumed_samples(state)
    sample_count = buffer_stop - len(unconsumed_ids)
    epoch_start = index.shuffle.get_epoch_range(state.epoch).start
    is_origin_epoch = index.origin and index.origin.position.epoch == state.epoch
    earlier_count = index.origin.position.epoch_sample_count if index.origin and is_origin_epoch else 0
    position = RunPosition(state.epoch, state.step, earlier_count + sample_count, epoch_start + sample_count)

    meter = _ProgressMeter(index, state.epoch, block_size)
    draw_counts = index.shuffle.count_draws(state.epoch, block_size, buffer_stop)
    ids_by_source = _split_by_range(unconsumed_ids, [ranges[0].start for ranges in meter.ranges_by_source])
    progresses: list[CorpusProgress] = []
    for source_index, draw_count in enumerate(draw_counts):
        progresses += meter.measure_source(source_index, draw_count, ids_by_source[source_index])
    return position, progresses


def advance_origin(index: SampleIndex, epoch: int) -> Origin | None:
    """Return the origin of `index`, moved to the start of `epoch` and without the passes that have ended by then."""
    origin = index.origin
    if not origin or not index.resumption or epoch == origin.position.epoch:
        return origin
    corpora = list(origin.corpora)
    positions = index.shuffle.count_draws(epoch, block_size=0, position=0)
    for source_index, corpus_indices in enumerate(index.corpus_groups):
        interrupted = index.resumption.passes[source_index]
        has_ended = positions[source_index] > interrupted.size
        if interrupted.is_started and (has_ended or not index.source_quotas):
            positions[source_index] = max(0, positions[source_index] - interrupted.size)
            for corpus_index in corpus_indices:
                corpora[corpus_index] = CorpusProgress(interrupted.pass_index + 1)
    position = RunPosition(epoch, 0, 0, index.shuffle.get_epoch_range(epoch).start)
    return replace(origin, position=position, corpora=corpora, source_positions=positions)


class _CurrentPass(NamedTuple):
    """The pass over a source that has its latest draw.

    Attributes:
        pass_index: The index of the pass.
        order: The order of its blocks, or None if it has drawn from none since the origin.
        draw_count: The number of samples that it has drawn from `order`.
        is_drawn: Whether it has drawn all of its samples.
        earlier_progress: The progress that it had made in each corpus at the origin.
        pending_ids: The samples that were pending at the origin and have not been drawn since.
    """

    pass_index: int
    order: OrderedPass | None
    draw_count: int
    is_drawn: bool
    earlier_progress: list[CorpusProgress]
    pending_ids: NDArray[np.uint64]


class _ProgressMeter:
    """Measures the progress of the sources of `index` within `epoch`."""

    def __init__(self, index: SampleIndex, epoch: int, block_size: int) -> None:
        self._index = index
        self._epoch = epoch
        self._block_size = block_size
        self._is_weighted = bool(index.source_quotas)
        corpus_ranges = index.id_map.get_corpus_ranges()
        self.ranges_by_source = [corpus_ranges[group.start : group.stop] for group in index.corpus_groups]

    def measure_source(self, source_index: int, draw_count: int, unconsumed_ids: SampleIds) -> Iterator[CorpusProgress]:
        """Yield the progress of each corpus of a source, which has drawn `draw_count` samples since the origin."""
        corpus_indices = self._index.corpus_groups[source_index]
        corpus_ranges = self.ranges_by_source[source_index]
        current = self._find_current_pass(source_index, draw_count)
        if current.is_drawn and self._is_weighted and not len(unconsumed_ids):
            yield from [CorpusProgress(current.pass_index + 1)] * len(corpus_indices)
            return

        pending_ids = [unconsumed_ids, current.pending_ids]
        if current.order:
            block_counts, undrawn_ids = current.order.split_after(current.draw_count)
            pending_ids.append(undrawn_ids | _to_pass_bits(current.pass_index))
        ids_by_corpus = _split_by_range(np.concatenate(pending_ids), [ids.start for ids in corpus_ranges])
        for offset, (earlier, sample_ids) in enumerate(zip(current.earlier_progress, corpus_ranges, strict=True)):
            visits = earlier.visits
            if current.order:
                selection = self._index.selections.current[corpus_indices[offset]]
                visits = _add_visit(visits, Visit(current.order.orders[offset], block_counts[offset], selection))
            local_ids = _to_local_ids(ids_by_corpus[offset], sample_ids.start, current.pass_index)
            excluded_ids = self._find_excluded_samples(earlier.pending_ids, sample_ids)
            yield CorpusProgress(current.pass_index, visits, np.sort(np.concatenate([local_ids, excluded_ids])))

    def _find_current_pass(self, source_index: int, draw_count: int) -> _CurrentPass:
        """Return the pass that has the last of a source's `draw_count` draws since the origin."""
        origin = self._index.origin
        resumption = self._index.resumption
        if not origin or not resumption or not (self._is_weighted or self._epoch == origin.position.epoch):
            return self._find_complete_pass(source_index, 0, draw_count)
        interrupted = resumption.passes[source_index]
        if not interrupted.is_started:
            return self._find_complete_pass(source_index, interrupted.pass_index, draw_count)
        if draw_count > interrupted.size:
            return self._find_complete_pass(source_index, interrupted.pass_index + 1, draw_count - interrupted.size)

        block_draw_count = draw_count - len(interrupted.pending_ids)
        return _CurrentPass(
            pass_index=interrupted.pass_index,
            order=resumption.order_remaining(source_index, self._block_size) if block_draw_count > 0 else None,
            draw_count=block_draw_count,
            is_drawn=0 < draw_count == interrupted.size,
            earlier_progress=[origin.corpora[corpus_index] for corpus_index in self._index.corpus_groups[source_index]],
            pending_ids=interrupted.pending_ids[draw_count:],
        )

    def _find_complete_pass(self, source_index: int, first_pass_index: int, draw_count: int) -> _CurrentPass:
        """Return the pass that has the last of `draw_count` draws since the start of pass `first_pass_index`."""
        corpus_ranges = self.ranges_by_source[source_index]
        filter_mask = self._index.filter_mask
        pass_size = count_selected(range(corpus_ranges[0].start, corpus_ranges[-1].stop), filter_mask)
        finished_pass_count = max(0, draw_count - 1) // max(1, pass_size)
        pass_index = first_pass_index + finished_pass_count
        draw_count -= finished_pass_count * pass_size
        order_index = pass_index if self._is_weighted else self._epoch
        orders = list_block_orders(corpus_ranges, not self._is_weighted, order_index, self._block_size)
        return _CurrentPass(
            pass_index=pass_index,
            order=OrderedPass(self._index.shuffle_seed, corpus_ranges, orders, filter_mask) if draw_count else None,
            draw_count=draw_count,
            is_drawn=0 < draw_count == pass_size,
            earlier_progress=[CorpusProgress()] * len(corpus_ranges),
            pending_ids=NO_SAMPLES,
        )

    def _find_excluded_samples(self, pending_ids: NDArray[np.uint64], sample_ids: range) -> NDArray[np.uint64]:
        """Return the pending samples of the current pass that the filters exclude. A later change can admit them."""
        if self._index.filter_mask is None:
            return NO_SAMPLES
        current_ids = pending_ids[pending_ids < 2**32]
        return current_ids[~self._index.filter_mask[sample_ids.start + current_ids]]


def _add_visit(visits: tuple[Visit, ...], visit: Visit) -> tuple[Visit, ...]:
    """Return `visits` and `visit`, which replaces the last of them if it only continues that."""
    if visits:
        last = visits[-1]
        if (last.order, last.selection[:2]) == (visit.order, visit.selection[:2]):
            return (*visits[:-1], visit._replace(block_count=max(last.block_count, visit.block_count)))
    return (*visits, visit)


def _to_pass_bits(pass_index: int) -> np.uint64:
    return np.uint64(pass_index % 2**32 << 32)


def _to_local_ids(sample_ids: NDArray[np.uint64], first_sample_id: int, pass_index: int) -> NDArray[np.uint64]:
    """Return `sample_ids` in the form of `CorpusProgress.pending_ids`, for a corpus that is in pass `pass_index`."""
    plain_ids = remove_pass_indices(sample_ids)
    age_bits = _to_pass_bits(pass_index) - (sample_ids - plain_ids)
    return age_bits | (plain_ids - np.uint32(first_sample_id))


def _split_by_range(sample_ids: SampleIds, starts: list[int]) -> list[NDArray[np.uint64]]:
    """Return those of `sample_ids` that are in each of the consecutive ranges that begin at `starts`."""
    sample_ids = sample_ids[remove_pass_indices(sample_ids).argsort()].astype(np.uint64)
    bounds = [*remove_pass_indices(sample_ids).searchsorted(np.array(starts, np.uint32)), len(sample_ids)]
    return [sample_ids[start:stop] for start, stop in pairwise(bounds)]
