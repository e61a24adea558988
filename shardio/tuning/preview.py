"""Plan an epoch from the index alone, and summarize its batches."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardio.dataset.sample_index import SampleIndex
from shardio.sampling.buffer import ShuffleBuffer
from shardio.sampling.constraints import TOKEN_COUNT_KEY, BatchConstraints, LengthsByField
from shardio.sampling.sampler import BatchSampler, SamplerState
from shardio.tuning.bins import MAX_EXAMINED_SAMPLES

Report = dict[str, Any]

_MAX_HISTOGRAM_BINS = 20
_MAX_EXAMPLE_ROWS = 100
_USED_TOKENS_KEY = "_used_tokens"
_ATTENTION_COST_KEY = "_attention_cost"


class _BufferSummary(NamedTuple):
    """The batches of one shuffle buffer. Per-batch arrays are ordered by step and then by rank."""

    batch_sizes: NDArray[np.int64]
    repeat_count: int
    total_lengths: LengthsByField
    """The sum of the unpadded row lengths of each batch."""
    widths: LengthsByField
    """The padded length of each field, and under `TOKEN_COUNT_KEY` the largest token count of a row."""
    bucket_capacities: NDArray[np.int64]
    """The batch size of each batch's bin. It is empty without `bucket_batch_sizes`."""
    pack_totals: LengthsByField
    """For packed batches, the sum of the costs in each packed field, of the tokens, and of their squares."""
    totals_by_source: NDArray[Any]
    """`[2, sources]`: the sample count and the frame count."""
    example_row_ids: list[int]


def preview_epoch(
    index: SampleIndex, world_size: int, epoch: int = 0, max_samples: int = MAX_EXAMINED_SAMPLES
) -> Report:
    """Return the report that `shardio plan --json` prints, plus `example_rows`.

    Of an epoch with more than `max_samples` samples, only some shuffle buffers are planned and totals are extrapolated.
    """
    sampler = index.create_sampler(world_size)
    constraints = sampler.constraints
    buffers = _iterate_buffers(sampler, epoch, max_samples)
    summaries = [_summarize_buffer(index, sampler, buffer, epoch) for buffer in buffers if buffer.step_count]
    if not summaries:
        return {"world_size": world_size, "steps": 0}

    field_names = sorted(constraints.constrained_fields)
    batch_sizes = np.concatenate([summary.batch_sizes for summary in summaries])
    total_lengths = {name: np.concatenate([s.total_lengths[name] for s in summaries]) for name in field_names}
    widths = {name: np.concatenate([summary.widths[name] for summary in summaries]) for name in summaries[0].widths}
    bucket_capacities = np.concatenate([summary.bucket_capacities for summary in summaries])
    padded_totals = {name: (batch_sizes * widths[name]).sum() for name in field_names}
    source_samples, source_frames = np.sum([summary.totals_by_source for summary in summaries], axis=0)

    is_estimate = _needs_subsampling(sampler, max_samples)
    scale = len(index) / source_samples.sum() if is_estimate else 1
    sample_rate = index.schema.sample_rate
    hours_per_frame = scale / sample_rate / 3600 if sample_rate else 0
    cost_widths = widths[TOKEN_COUNT_KEY] if constraints.token_rates else constraints.compute_sort_lengths(widths)
    pack_totals = {key: np.concatenate([s.pack_totals[key] for s in summaries]) for key in summaries[0].pack_totals}
    costs = pack_totals.get(TOKEN_COUNT_KEY, batch_sizes * cost_widths).reshape(-1, world_size)
    if pack_totals:  # Sequences are concatenated, so only audio and arrays can have padding.
        padded_fields = set(index.schema.measured_fields) - set(constraints.packed_fields)
        if tokens := index.config.token_options:
            padded_fields -= {*tokens.array_fields, *(index.schema.sample_rates if tokens.flat_audio else ())}
        padded_totals = {name: total for name, total in padded_totals.items() if name in padded_fields}
    frames_by_rank = total_lengths[constraints.bucket_fields[0]].reshape(-1, world_size).sum(axis=0)
    budget_use = _compute_budget_use(constraints, batch_sizes, widths, bucket_capacities, pack_totals)
    sources = zip(index.id_map.sources, index.compute_source_sizes(), source_samples, source_frames, strict=True)
    return {
        "world_size": world_size,
        "steps": round(len(costs) * scale),
        "samples": round(source_samples.sum() * scale),
        "hours": source_frames.sum() * hours_per_frame,
        "repeats": sum(summary.repeat_count for summary in summaries),
        "estimated_from_samples": int(source_samples.sum()) if is_estimate else None,
        "batch_size": {
            "min": int(batch_sizes.min()),
            "mean": batch_sizes.mean(),
            "max": int(batch_sizes.max()),
            "histogram": _build_histogram(batch_sizes),
        },
        "padding": {name: 1 - total_lengths[name].sum() / total for name, total in padded_totals.items() if total},
        "budget_use": {
            "min": budget_use.min(),
            "mean": budget_use.mean(),
            "max": budget_use.max(),
            "histogram": _build_histogram(100 * budget_use),
        },
        **({"packing": _summarize_packing(constraints, pack_totals)} if pack_totals else {}),
        "rank_hours": (frames_by_rank * hours_per_frame).tolist(),
        "rank_idle": 1 - costs.mean(axis=1).sum() / max(1, float(costs.max(axis=1).sum())),
        "sources": [
            {
                "source": str(source),
                "samples": round(sample_count * scale),
                "hours": frame_count * hours_per_frame,
                "share_of_samples": sample_count / source_samples.sum(),
                "share_of_hours": frame_count / source_frames.sum() if sample_rate and frame_count else 0.0,
                "passes": sample_count * scale / max(1, size.sample_count),
            }
            for source, size, sample_count, frame_count in sources
        ],
        "removed": [
            {"filter": name, "samples": samples, "hours": hours} for name, samples, hours in index.filter_stats
        ],
        "example_rows": summaries[0].example_row_ids,
    }


def _summarize_packing(constraints: BatchConstraints, pack_totals: LengthsByField) -> Report:
    batch_tokens = next(budget.max_cost for budget in constraints.budgets if budget.field == TOKEN_COUNT_KEY)
    attention_costs = pack_totals[_ATTENTION_COST_KEY].reshape(-1, constraints.world_size).astype(np.float64)
    return {
        "fill": pack_totals[_USED_TOKENS_KEY].mean() / batch_tokens,
        "attention_imbalance": attention_costs.max(axis=1).sum() / max(1, attention_costs.mean(axis=1).sum()),
    }


def _compute_pack_totals(
    constraints: BatchConstraints, lengths: LengthsByField, batch_sizes: NDArray[np.int64]
) -> LengthsByField:
    if not constraints.packed_fields:
        return {}
    budget_lengths = constraints.compute_budget_lengths(lengths)
    values = {
        budget.field: budget.compute_costs(budget_lengths[budget.field])
        for budget in constraints.budgets
        if budget.field in constraints.packed_fields
    }
    values[_USED_TOKENS_KEY] = constraints.count_tokens(lengths)
    values[_ATTENTION_COST_KEY] = budget_lengths[TOKEN_COUNT_KEY] ** 2
    return {key: _reduce_groups(np.add, column, batch_sizes) for key, column in values.items()}


def _get_global_buffer_size(sampler: BatchSampler) -> int:
    return max(sampler.buffer_size, sampler.constraints.batch_size or 1) * sampler.constraints.world_size


def _needs_subsampling(sampler: BatchSampler, max_samples: int) -> bool:
    return len(sampler.block_shuffle) > max(max_samples, 2 * _get_global_buffer_size(sampler))


def _iterate_buffers(sampler: BatchSampler, epoch: int, max_samples: int) -> Iterator[ShuffleBuffer]:
    if not _needs_subsampling(sampler, max_samples):
        for cursor in sampler.iterate_buffers(SamplerState(epoch)):
            yield cursor.buffer
        return
    buffer_count = max(1, max_samples // _get_global_buffer_size(sampler))
    for buffer_index in range(buffer_count):
        yield sampler.build_cursor(
            SamplerState(epoch, buffer_start=len(sampler.block_shuffle) * buffer_index // buffer_count)
        ).buffer


def _summarize_buffer(index: SampleIndex, sampler: BatchSampler, buffer: ShuffleBuffer, epoch: int) -> _BufferSummary:
    id_map = index.id_map
    constraints = sampler.constraints
    batches = [
        buffer.get_batch(step, rank) for step in range(buffer.step_count) for rank in range(constraints.world_size)
    ]
    ids_by_batch, samples_per_row_by_batch, is_repeat = zip(*batches, strict=True)
    sample_ids = np.concatenate(ids_by_batch)
    sample_counts = np.array(list(map(len, ids_by_batch)))
    sample_lengths = sampler.compute_lengths(epoch, sample_ids)

    is_original = ~np.repeat(is_repeat, sample_counts)
    source_ids = id_map.get_source_ids(id_map.locate_samples(sample_ids).row_ids)[is_original]
    frame_counts = sample_lengths[constraints.bucket_fields[0]][is_original]
    totals_by_source = [np.bincount(source_ids, weights, len(id_map.sources)) for weights in (None, frame_counts)]

    batch_sizes = sample_counts
    row_lengths = {name: sample_lengths[name] for name in constraints.constrained_fields}
    if concat_config := sampler.concat_config:
        batch_sizes = np.array(list(map(len, samples_per_row_by_batch)))
        samples_per_row = np.concatenate(samples_per_row_by_batch)
        for name, lengths in row_lengths.items():
            gaps = (samples_per_row - 1) * concat_config.gap_lengths.get(name, 0)
            row_lengths[name] = _reduce_groups(np.add, lengths, samples_per_row) + gaps

    max_lengths = {name: _reduce_groups(np.maximum, lengths, batch_sizes) for name, lengths in row_lengths.items()}
    widths = constraints.compute_padded_lengths(max_lengths)
    if constraints.token_rates:
        token_counts = constraints.count_tokens(constraints.compute_padded_lengths(row_lengths))
        widths[TOKEN_COUNT_KEY] = _reduce_groups(np.maximum, token_counts, batch_sizes)
    bucket_capacities = np.empty(0, np.int64)
    if constraints.bucket_batch_sizes:
        bucket_ids = _reduce_groups(np.maximum, constraints.compute_bucket_ids(row_lengths), batch_sizes)
        bucket_capacities = np.take(constraints.bucket_batch_sizes, bucket_ids)
    rank_zero_batches = ids_by_batch[:: constraints.world_size][:_MAX_EXAMPLE_ROWS]
    return _BufferSummary(
        batch_sizes=batch_sizes,
        repeat_count=int((sample_counts * is_repeat).sum()),
        total_lengths={name: _reduce_groups(np.add, lengths, batch_sizes) for name, lengths in row_lengths.items()},
        widths=widths,
        bucket_capacities=bucket_capacities,
        pack_totals=_compute_pack_totals(constraints, row_lengths, batch_sizes),
        totals_by_source=np.array(totals_by_source),
        example_row_ids=id_map.locate_samples(np.array([ids[0] for ids in rank_zero_batches])).row_ids.tolist(),
    )


def _reduce_groups(operation: np.ufunc, values: NDArray[np.int64], group_sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    """Reduce each consecutive group of `values`."""
    return operation.reduceat(values, group_sizes.cumsum() - group_sizes)


def _compute_budget_use(
    constraints: BatchConstraints,
    batch_sizes: NDArray[np.int64],
    widths: LengthsByField,
    bucket_capacities: NDArray[np.int64],
    pack_totals: LengthsByField,
) -> NDArray[np.float64]:
    """Return, for each batch, the largest fraction that it uses of any budget."""
    fractions = [batch_sizes / constraints.batch_size] if constraints.batch_size else []
    if constraints.bucket_batch_sizes:
        fractions.append(batch_sizes / bucket_capacities)
    for name, budget, quadratic in constraints.budgets:
        if name in pack_totals:
            fractions.append(pack_totals[name] / budget)
        else:
            fractions.append(batch_sizes * widths[name] * (1 + widths[name] / (quadratic or np.inf)) / budget)
    return np.asarray(np.max(fractions, axis=0))


def _build_histogram(values: NDArray[Any]) -> list[Report]:
    """Return a histogram with integer edges."""
    minimum = int(values.min())
    bin_width = (int(values.max()) - minimum) // _MAX_HISTOGRAM_BINS + 1
    counts = np.bincount((values.astype(np.int64) - minimum) // bin_width).tolist()
    return [
        {"from": minimum + index * bin_width, "to": minimum + (index + 1) * bin_width, "batches": count}
        for index, count in enumerate(counts)
    ]
