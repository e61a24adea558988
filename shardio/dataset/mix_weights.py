"""Resolve the weights of a `Mix` against the sizes of its sources, into the samples that an epoch draws from each."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardio.dataset.mix import Mix, Source
from shardio.dataset.schedule import get_scheduled_value
from shardio.errors import SettingsError
from shardio.format.tables import MAX_CORPUS_SAMPLES
from shardio.sampling.quotas import ShareSchedule, SourceQuota, apportion_quotas

if TYPE_CHECKING:
    from shardio.dataset.sample_index import SampleIndex


class SourceSize(NamedTuple):
    sample_count: int
    seconds: Fraction
    token_count: int = 0
    """It is computed only for a mix by tokens."""


class _ResolvedMix(NamedTuple):
    """A source or mix whose weights have been resolved against the sizes of its sources."""

    size: SourceSize
    mean_seconds: Fraction
    """The mean duration of a sample that is drawn from it."""
    mean_tokens: Fraction
    fractions: list[Fraction]
    """The fraction of those samples that comes from each source."""


def apply_mix_weights(index: SampleIndex, mix: Mix) -> SampleIndex:
    """Return `index` with the quotas of `mix`, which has all of its sources or its first ones."""
    source_sizes = measure_sources(index)
    mix_sizes = source_sizes[: len(list(mix.iterate_sources()))]
    points = mix.list_schedule_points()
    schedule = ShareSchedule(points, partial(_compute_shares, mix, mix_sizes)) if points else None
    quotas = _compute_quotas(mix, mix_sizes, schedule) + [0] * (len(source_sizes) - len(mix_sizes))
    max_quotas = (schedule.shares.max(axis=0) * sum(quotas)).tolist() if schedule else quotas
    epoch_fraction = min(index.config.shuffle_buffer_size / sum(quotas), 1)
    # How often a sample of each source can occur in one rank's buffer.
    copy_counts = [
        math.ceil(epoch_fraction * quota / size.sample_count) if quota else 1
        for quota, size in zip(max_quotas, source_sizes, strict=True)
    ]
    return replace(
        index,
        source_quotas=list(map(SourceQuota, index.id_map.get_source_ranges(), quotas, strict=True)),
        schedule=schedule,
        lengths=replace(index.lengths, copies_per_source=np.array(copy_counts) if max(copy_counts) > 1 else None),
    )


def measure_sources(index: SampleIndex) -> list[SourceSize]:
    """Return the size of each source after filtering and truncation."""
    source_sizes = []
    is_by_tokens = index.config.mix.is_by_tokens
    for source_range in index.id_map.get_source_ranges():
        sample_count = 0
        frame_count = 0
        for chunk in index.id_map.iterate_chunks(source_range):
            lengths = index.lengths.get_window_lengths(index.id_map.locate_samples(chunk))
            lengths = np.minimum(lengths, index.lengths.length_transforms.truncate_length)
            if index.filter_mask is not None:
                lengths = lengths[index.filter_mask[chunk]]
            sample_count += len(lengths)
            frame_count += int(lengths.sum())
        seconds = Fraction(frame_count, index.schema.duration_sample_rate)
        token_count = _count_tokens(index, source_range) if is_by_tokens else 0
        source_sizes.append(SourceSize(sample_count, seconds, token_count))
    return source_sizes


def _count_tokens(index: SampleIndex, source_range: range) -> int:
    """Return the tokens that the selected samples of `source_range` count against `batch_tokens` in epoch 0."""
    tokens = index.config.token_options
    if not tokens or not tokens.batch_tokens:
        raise SettingsError("Mix(by='tokens') requires tokens=Tokens(batch_tokens=), which defines what is counted")
    token_count = 0
    for chunk in index.id_map.iterate_chunks(source_range):
        sample_ids = np.arange(chunk.start, chunk.stop, dtype=np.uint32)
        if index.filter_mask is not None:
            sample_ids = sample_ids[index.filter_mask[chunk]]
        lengths = index.lengths.compute_lengths(0, sample_ids)
        if index.constraints.token_rates:
            token_count += int(index.constraints.count_tokens(lengths).sum())
        else:
            token_count += sum(int(lengths[name].sum()) for name in index.schema.token_fields)
    return token_count


def _compute_shares(mix: Mix, source_sizes: Sequence[SourceSize], sample_count: int) -> NDArray[np.float64]:
    """Return the fraction of the draws that each source gets after `sample_count` samples."""
    return np.array(list(map(float, _resolve_weights(mix, iter(source_sizes), sample_count).fractions)))


def _compute_quotas(mix: Mix, source_sizes: Sequence[SourceSize], schedule: ShareSchedule | None) -> list[int]:
    """Return the number of samples that the first epoch draws from each source of `iterate_sources`."""
    if mix.has_repetitions:
        return _compute_repetition_quotas(mix, source_sizes)
    _, mean_seconds, _, fractions = _resolve_weights(mix, iter(source_sizes), 0)
    if mix.epoch_hours:
        epoch_size = round(Fraction(mix.epoch_hours) * 3600 / mean_seconds) if mean_seconds else 0
    else:
        drawn_sizes = compress(source_sizes, schedule.shares.any(axis=0) if schedule else fractions)
        epoch_size = mix.epoch_size or sum(size.sample_count for size in drawn_sizes)
    _validate_epoch_size(mix, epoch_size, sum(map(bool, fractions)))
    return schedule.count_draws(epoch_size) if schedule else apportion_quotas(fractions, epoch_size)


def _compute_repetition_quotas(mix: Mix, source_sizes: Sequence[SourceSize]) -> list[int]:
    if mix.has_weights:
        raise SettingsError(f"{mix}: repetitions cannot be combined with weights, a temperature or an epoch size")
    quotas = [
        max(1, round(source.repetitions * size.sample_count)) if size.sample_count else 0
        for source, size in zip(mix.iterate_sources(), source_sizes, strict=True)
    ]
    _validate_epoch_size(mix, sum(quotas), 1)
    return quotas


def _validate_epoch_size(mix: Mix, epoch_size: int, min_epoch_size: int) -> None:
    if not min_epoch_size <= epoch_size <= MAX_CORPUS_SAMPLES:
        raise SettingsError(
            f"{mix}: an epoch must have {min_epoch_size:,} to {MAX_CORPUS_SAMPLES:,} samples, got {epoch_size:,}"
        )


def _resolve_weights(mix: Mix, source_sizes: Iterator[SourceSize], position: int) -> _ResolvedMix:
    """Resolve `mix` after `position` samples of the run. It consumes the size of each of its sources."""
    children = []
    weights = []
    for entry in mix.entries:
        if isinstance(entry, Mix):
            child = _resolve_weights(entry, source_sizes, position)
        else:
            size = next(source_sizes)
            sample_count = max(1, size.sample_count)
            child = _ResolvedMix(
                size, size.seconds / sample_count, Fraction(size.token_count, sample_count), [Fraction(1)]
            )
        children.append(child)
        weights.append(_compute_sample_weight(mix, entry, child, position))
    total_weight = sum(weights) or 1
    weighted_children = [(weight / total_weight, child) for weight, child in zip(weights, children, strict=True)]
    return _ResolvedMix(
        size=SourceSize(
            sum(child.size.sample_count for child in children),
            sum((child.size.seconds for child in children), Fraction()),
            sum(child.size.token_count for child in children),
        ),
        mean_seconds=_round_to_fraction(sum(weight * child.mean_seconds for weight, child in weighted_children)),
        mean_tokens=_round_to_fraction(sum(weight * child.mean_tokens for weight, child in weighted_children)),
        fractions=[weight * fraction for weight, child in weighted_children for fraction in child.fractions],
    )


def _compute_sample_weight(mix: Mix, entry: Source | Mix, resolved: _ResolvedMix, position: int) -> Fraction:
    """Return the weight of `entry` in units of samples."""
    size, mean_size = {
        "samples": (Fraction(resolved.size.sample_count), Fraction(1)),
        "hours": (resolved.size.seconds, resolved.mean_seconds),
        "tokens": (Fraction(resolved.size.token_count), resolved.mean_tokens),
    }[mix.by]
    weight = get_scheduled_value(entry.weight, position)
    if weight and not size:
        raise SettingsError(f"{entry} has weight={weight:g}, but no {mix.by} that pass the filters")
    if not size or weight == 0:
        return Fraction()
    return _round_to_fraction((weight or float(size)) ** get_scheduled_value(mix.temperature, position) / mean_size)


def _round_to_fraction(value: float | Fraction) -> Fraction:
    """Round to 12 digits: `**` can differ between machines in its last bits, and all ranks need the same quotas."""
    return Fraction(f"{float(value):.11e}")
