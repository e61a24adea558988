"""Combine all of a dataset's filters into one mask over its sample ids, and count what each filter drops."""

import logging
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardio.audio.frames import seconds_to_frames
from shardio.dataset.budgets import compute_fit_mask
from shardio.dataset.config import DatasetConfig, Tokens
from shardio.dataset.filter_columns import FilterResult
from shardio.dataset.filters import OptionalFilter
from shardio.dataset.lengths import LengthCalculator
from shardio.dataset.sample_ids import SampleIdMap, SampleLocations
from shardio.errors import SettingsError
from shardio.sampling.blocks import FilterMask
from shardio.sampling.constraints import LONGEST_CLIP_KEY, BatchConstraints

_logger = logging.getLogger("shardio")


class FilterStats(NamedTuple):
    """What one filter dropped from the samples that passed the filters before it."""

    filter: str
    samples: int
    hours: float


FilterKind = Literal["duration", "condition", "other"]


class AppliedFilter(NamedTuple):
    """The result of one filter, with one bit for each of the `sample_ids` that it applies to."""

    name: str
    kind: FilterKind
    source_index: int | None
    sample_ids: range
    packed_mask: NDArray[np.uint8]

    def get_mask(self, sample_ids: range) -> FilterMask:
        """Return which of `sample_ids`, a part of this filter's, pass it."""
        first_byte, first_bit = divmod(sample_ids.start - self.sample_ids.start, 8)
        bits = np.unpackbits(self.packed_mask[first_byte:], count=first_bit + len(sample_ids))
        return bits[first_bit:].view(bool)


class _Predicate(NamedTuple):
    name: str
    evaluate: Callable[[SampleLocations], FilterMask]
    kind: FilterKind = "other"
    source_index: int | None = None

    def evaluate_range(self, id_map: SampleIdMap, sample_ids: range) -> AppliedFilter:
        chunks = [np.packbits(self.evaluate(id_map.locate_samples(ids))) for ids in id_map.iterate_chunks(sample_ids)]
        return AppliedFilter(self.name, self.kind, self.source_index, sample_ids, np.concatenate(chunks))


def compute_filter_mask(
    calculator: LengthCalculator,
    config: DatasetConfig,
    constraints: BatchConstraints,
    filter_results: list[FilterResult],
) -> tuple[FilterMask | None, list[AppliedFilter], list[FilterStats]]:
    """Return which samples are selected, or None if all are, and the result and the statistics of each filter.

    `filter_results` are those of the filters on metadata. The other filters depend only on lengths.
    """
    predicates = list(_iterate_predicates(calculator, config, constraints, filter_results))
    if not predicates:
        return None, [], []
    id_map = calculator.id_map
    source_ranges = id_map.get_source_ranges()
    mask = np.ones(len(id_map), bool)
    applied_filters = []
    filter_stats = []
    for predicate in predicates:
        source_index = predicate.source_index
        applied = predicate.evaluate_range(
            id_map, range(len(id_map)) if source_index is None else source_ranges[source_index]
        )
        name = applied.name if source_index is None else f"{applied.name} in {id_map.sources[source_index]}"
        applied_filters.append(applied)
        filter_stats.append(FilterStats(name, *_drop_samples(mask, applied, calculator)))

    summary = "; ".join(f"{samples:,} ({hours:,.2f} h) by {name}" for name, samples, hours in filter_stats)
    if not mask.any():
        raise SettingsError(f"{id_map.corpus}: the filters drop all {len(mask):,} samples: {summary}")
    # A NeMo config enables these by default, so nothing in it shows that they drop samples.
    implicit_names = ["drop_outliers", *(item for item in config.filters if isinstance(item, OptionalFilter))]
    is_unexpected = any(stats.samples and stats.filter in implicit_names for stats in filter_stats)
    level = logging.WARNING if is_unexpected else logging.INFO
    _logger.log(level, "%s: of %s samples, dropped %s", id_map.corpus, f"{len(mask):,}", summary)
    return None if mask.all() else mask, applied_filters, filter_stats


def apply_duration_bounds(
    calculator: LengthCalculator, sample_ids: range, min_duration: float | None, max_duration: float | None
) -> AppliedFilter:
    return _build_duration_predicate(calculator, min_duration, max_duration).evaluate_range(
        calculator.id_map, sample_ids
    )


def _drop_samples(mask: FilterMask, applied: AppliedFilter, calculator: LengthCalculator) -> tuple[int, float]:
    """Clear the samples of `mask` that fail a filter, and return their count and their hours."""
    sample_count = 0
    frame_count = 0
    for chunk in calculator.id_map.iterate_chunks(applied.sample_ids):
        is_dropped = mask[chunk] & ~applied.get_mask(range(chunk.start, chunk.stop))
        if is_dropped.any():
            sample_count += int(np.count_nonzero(is_dropped))
            frame_count += int(calculator.get_window_lengths(calculator.id_map.locate_samples(chunk))[is_dropped].sum())
            mask[chunk] &= ~is_dropped
    return sample_count, frame_count / (3600 * calculator.schema.duration_sample_rate)


def _build_duration_predicate(
    calculator: LengthCalculator, min_duration: float | None, max_duration: float | None
) -> _Predicate:
    transforms = calculator.length_transforms.with_duration_bounds(min_duration, max_duration)
    return _Predicate(
        f"min_duration={min_duration}, max_duration={max_duration}",
        lambda locations: transforms.compute_in_bounds_mask(calculator.get_window_lengths(locations)),
        "duration",
    )


def _iterate_predicates(
    calculator: LengthCalculator,
    config: DatasetConfig,
    constraints: BatchConstraints,
    filter_results: list[FilterResult],
) -> Iterator[_Predicate]:
    def require_audio(predicate: _Predicate) -> _Predicate:
        if not calculator.schema.duration_field:
            raise SettingsError(f"{calculator.id_map.corpus}: {predicate.name} requires audio, but the corpus has none")
        return predicate

    if config.min_duration or config.max_duration is not None:
        yield require_audio(_build_duration_predicate(calculator, config.min_duration, config.max_duration))
    for name, is_condition, source_index, passes in filter_results:
        evaluate = partial(_get_filter_result, passes, calculator.id_map.get_source_text_start(source_index))
        yield _Predicate(name, evaluate, "condition" if is_condition else "other", source_index)
    tokens = config.token_options
    if tokens and tokens.has_rate_bounds:
        name = f"min_tps={tokens.min_tps}, max_tps={tokens.max_tps}"
        yield require_audio(_Predicate(name, partial(_is_token_rate_in_bounds, calculator, tokens)))
    if tokens and tokens.filter_bins:
        yield require_audio(_Predicate("filter_bins", partial(_fits_filter_bins, calculator, tokens)))
    if tokens and tokens.chat and tokens.chat.max_clip_duration and calculator.schema.clip_fields:
        max_length = seconds_to_frames(tokens.chat.max_clip_duration, calculator.schema.duration_sample_rate)
        yield _Predicate(
            f"max_clip_duration={tokens.chat.max_clip_duration}",
            lambda locations: calculator.get_max_lengths(locations)[LONGEST_CLIP_KEY] <= max_length,
        )
    if config.bucket_options.drop_outliers:
        yield _Predicate(
            "drop_outliers", lambda locations: compute_fit_mask(constraints, calculator.get_max_lengths(locations))
        )


def _get_filter_result(passes: NDArray[Any], first_text_id: int, locations: SampleLocations) -> FilterMask:
    return np.asarray(locations.take_text_values(passes, first_text_id), bool)


def _fits_filter_bins(calculator: LengthCalculator, tokens: Tokens, locations: SampleLocations) -> FilterMask:
    """A sample is measured at its slowest speed. A sample without audio always passes."""
    schema = calculator.schema
    lengths = calculator.get_max_lengths(locations)
    frame_counts = lengths[schema.duration_field or ""]
    token_counts = lengths[schema.token_fields[0]]
    tokens_per_second = token_counts * float(schema.duration_sample_rate) / np.maximum(1, frame_counts)
    bin_frames = np.array([seconds_to_frames(bounds[0], schema.duration_sample_rate) for bounds in tokens.filter_bins])
    duration_bounds = bin_frames.take(bin_frames.searchsorted(frame_counts), mode="clip")
    passes = np.zeros(len(frame_counts), bool)
    # The first bin that holds a sample decides, so it is applied last.
    for max_frames, (_, max_tokens, *max_tps) in zip(bin_frames[::-1], tokens.filter_bins[::-1], strict=True):
        is_in_bin = (duration_bounds == max_frames) & (frame_counts <= max_frames) & (token_counts <= max_tokens)
        passes[is_in_bin] = tokens_per_second[is_in_bin] <= min(max_tps, default=math.inf)
    return np.asarray(passes | (frame_counts == 0))


def _is_token_rate_in_bounds(calculator: LengthCalculator, tokens: Tokens, locations: SampleLocations) -> FilterMask:
    """A sample without audio always passes."""
    frame_counts = calculator.get_window_lengths(locations)
    token_counts = calculator.columns[calculator.schema.token_fields[0]][locations.text_ids]
    tokens_per_second = token_counts * float(calculator.schema.duration_sample_rate) / np.maximum(1, frame_counts)
    max_tps = math.inf if tokens.max_tps is None else tokens.max_tps
    is_in_bounds = (tokens_per_second >= (tokens.min_tps or 0)) & (tokens_per_second <= max_tps)
    return np.asarray(is_in_bounds | (frame_counts == 0))
