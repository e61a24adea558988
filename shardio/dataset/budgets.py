"""Convert budgets in seconds and tokens to the sampler's integer constraints, and check that every sample fits."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from shardio.audio.frames import seconds_to_frames
from shardio.corpus.concat_index import ConcatIndex
from shardio.dataset.audio_tokens import AudioTokenCounter
from shardio.dataset.config import DatasetConfig, Tokens
from shardio.dataset.lengths import LengthCalculator
from shardio.dataset.schema import BatchSchema, validate_field_names
from shardio.errors import SettingsError
from shardio.sampling.blocks import FilterMask
from shardio.sampling.constraints import (
    CLIPS_FIELD,
    MAX_LENGTH,
    TOKEN_COUNT_KEY,
    BatchConstraints,
    LengthBudget,
    LengthsByField,
    TokenRate,
    format_audio_token_key,
)

_MAX_RATE_DENOMINATOR = 10**6


def build_constraints(config: DatasetConfig, schema: BatchSchema, corpus: ConcatIndex) -> BatchConstraints:
    """Return the constraints for one rank."""
    buckets = config.bucket_options
    tokens = config.token_options
    sort_fields = [schema.length_field, *schema.token_fields] if schema.length_field else schema.token_fields
    sort_fields = sort_fields or ["audio"]
    if buckets.is_2d and len(sort_fields) < 2:
        raise SettingsError("without audio, 2D bins require both `text` and `target_text`, but the corpus has only one")

    sample_rate = schema.sample_rate
    bin_scale = 1 if buckets.in_tokens else sample_rate or 1
    bins = [(seconds_to_frames(first, bin_scale), *map(int, rest)) for first, *rest in buckets.bin_bounds]
    if bins and not (buckets.is_2d or buckets.batch_sizes or buckets.pad_to_bin):
        bins.append((MAX_LENGTH,))
    frames_per_token = None
    if tokens and tokens.batch_tokens and schema.length_field and "tokens" in schema.token_fields:
        frames_per_token = max(1, round((tokens.token_equivalent_duration or 0) * (sample_rate or 0)))
    padded_fields = [*schema.sample_rates, *schema.array_fields, *schema.token_fields]
    multiples = _expand_by_field(corpus, "pad_to_multiple", buckets.pad_to_multiple, sort_fields[:1], padded_fields)
    budgets = tuple(_iterate_budgets(config, schema, corpus))
    packed_fields = []
    if tokens and tokens.packed:
        flat_fields = {*schema.sample_rates, schema.length_field} if tokens.flat_audio else set()
        packed_fields = list(dict.fromkeys([TOKEN_COUNT_KEY, *(b.field for b in budgets if b.field in flat_fields)]))
    if tokens and not tokens.is_per_field:
        _validate_counted_fields(config, tokens, schema)
    if schema.clip_fields and buckets.pad_to_bin:
        raise SettingsError(
            "pad_to_bin cannot pad the clips of conversations. Use pad_to_multiple", parameter="buckets"
        )
    sequence_multiple = tokens.sequence_multiple if tokens else None
    if tokens and tokens.chat and not tokens.packed:  # The field `tokens` is padded with its audio tokens.
        sequence_multiple = multiples.get("tokens")
    return BatchConstraints(
        world_size=1,
        bucket_fields=tuple(sort_fields[: 2 if buckets.is_2d else 1]),
        frames_per_token=frames_per_token,
        budgets=budgets,
        batch_size=config.batch_size,
        bucket_boundaries=tuple(bins),
        bucket_batch_sizes=tuple(buckets.batch_sizes),
        pad_to_bucket=buckets.pad_to_bin,
        pad_multiples=tuple(multiples.items()),
        drop_last=config.drop_last,
        token_rates=tuple(_iterate_token_rates(tokens, schema)) if tokens and not tokens.is_per_field else (),
        counts_input_only=bool(tokens and tokens.cost_mode == "input"),
        buckets_in_tokens=buckets.in_tokens,
        packed_fields=tuple(packed_fields),
        sequence_multiple=sequence_multiple,
    )


def select_encoded_fields(tokens: Tokens | None, schema: BatchSchema) -> list[str]:
    """Return the fields that `audio_token_count` applies to: the audio, or the features if batches have no audio."""
    if tokens and schema.clip_fields:
        return [CLIPS_FIELD] if tokens.audio_token_count or tokens.token_equivalent_duration else []
    if not tokens or not tokens.audio_token_count:
        return []
    if schema.length_field in schema.array_fields and not schema.audio_fields:
        return [name for name in [schema.length_field] if name and name not in tokens.array_fields]
    return sorted(schema.sample_rates, key=lambda name: name != schema.duration_field)


def create_audio_token_counter(tokens: Tokens | None, schema: BatchSchema) -> AudioTokenCounter | None:
    """Return the counter for `select_encoded_fields`. Each clip is rounded up separately, so it has no `TokenRate`."""
    if tokens and tokens.audio_token_count:
        return AudioTokenCounter(tokens.audio_token_count)
    if tokens and tokens.token_equivalent_duration and schema.clip_fields:
        return AudioTokenCounter(_build_token_rate(CLIPS_FIELD, tokens.token_equivalent_duration, schema).count_tokens)
    return None


def _build_token_rate(name: str, seconds_per_token: float, schema: BatchSchema) -> TokenRate:
    seconds = Fraction(max(seconds_per_token, 1 / _MAX_RATE_DENOMINATOR))
    frames_per_token = seconds.limit_denominator(_MAX_RATE_DENOMINATOR) * schema.sample_rates[name]
    return TokenRate(name, frames_per_token.denominator, frames_per_token.numerator)


def _validate_counted_fields(config: DatasetConfig, tokens: Tokens, schema: BatchSchema) -> None:
    if not any(_iterate_token_rates(tokens, schema)):
        raise SettingsError(
            "no field counts against batch_tokens. Give Tokens a tokenizer, array_fields, or for audio "
            "audio_token_count or token_equivalent_duration",
            parameter="tokens",
        )
    counts_audio = tokens.audio_token_count or tokens.token_equivalent_duration
    if tokens.chat and schema.clip_fields and not (counts_audio and tokens.chat.audio_token):
        raise SettingsError(
            "the corpus has audio, which requires Chat(audio_token=), and audio_token_count or "
            "token_equivalent_duration in Tokens",
            parameter="tokens",
        )
    if tokens.packed and schema.audio_fields and not (counts_audio or config.batch_duration or config.batch_frames):
        raise SettingsError(
            "Tokens(packed=True) would not limit the audio of a batch. Set audio_token_count, "
            "token_equivalent_duration or batch_duration, or exclude the audio with fields=",
            parameter="tokens",
        )


def _iterate_token_rates(tokens: Tokens, schema: BatchSchema) -> Iterator[TokenRate]:
    """Yield the main audio first, because the first non-empty field is a sample's input."""
    if tokens.token_equivalent_duration and not schema.clip_fields:
        for name in sorted(schema.sample_rates, key=lambda name: name != schema.duration_field):
            yield _build_token_rate(name, tokens.token_equivalent_duration, schema)
    for name in select_encoded_fields(tokens, schema):
        yield TokenRate(format_audio_token_key(name), 1, 1)
    for name in [*schema.token_fields, *tokens.array_fields]:
        yield TokenRate(name, 1, 1)


def _iterate_budgets(config: DatasetConfig, schema: BatchSchema, corpus: ConcatIndex) -> Iterator[LengthBudget]:
    audio_fields = list(schema.sample_rates)
    durations = _expand_by_field(corpus, "batch_duration", config.batch_duration, audio_fields, audio_fields)
    for name, seconds in durations.items():
        yield _build_budget(name, seconds, config.quadratic_duration, schema.sample_rates[name])

    length_fields = [schema.length_field] if schema.length_field else []
    valid_fields = [*audio_fields, *schema.array_fields, *length_fields]
    frame_counts = _expand_by_field(corpus, "batch_frames", config.batch_frames, length_fields, valid_fields)
    for name, frame_count in frame_counts.items():
        yield LengthBudget(name, frame_count)

    tokens = config.token_options
    if tokens and tokens.batch_tokens and not tokens.is_per_field:
        yield _build_budget(TOKEN_COUNT_KEY, tokens.batch_tokens, tokens.quadratic_factor, 1)
    elif tokens and tokens.batch_tokens:
        units_per_token = dict.fromkeys(schema.token_fields, 1.0)
        if seconds_per_token := tokens.token_equivalent_duration:
            units_per_token |= {name: seconds_per_token * rate for name, rate in schema.sample_rates.items()}
        for name, scale in units_per_token.items():
            yield _build_budget(name, tokens.batch_tokens, tokens.quadratic_factor, scale)


def _build_budget(name: str, budget: float, quadratic: float | None, scale: float) -> LengthBudget:
    """`scale` converts `budget` and `quadratic` to the unit of the field `name`."""
    scaled_quadratic = max(1, seconds_to_frames(quadratic, scale)) if quadratic else None
    return LengthBudget(name, max(1, seconds_to_frames(budget, scale)), scaled_quadratic)


def _expand_by_field(
    corpus: ConcatIndex, parameter: str, value: Any, default_fields: Sequence[str], valid_fields: Sequence[str]
) -> dict[str, Any]:
    """Return `value` as a mapping by field. A single number applies to each of `default_fields`."""
    if isinstance(value, Mapping):
        validate_field_names(corpus, parameter, value, valid_fields)
        return dict(value)
    if not value:
        return {}
    if not default_fields:
        raise SettingsError(
            f"{parameter} requires audio, but the batches have none. "
            "Use batch_frames for arrays, Tokens(batch_tokens=) for text, or batch_size",
            parameter=parameter,
        )
    return dict.fromkeys(default_fields, value)


def compute_fit_mask(constraints: BatchConstraints, lengths: LengthsByField) -> FilterMask:
    """Return which samples fit in a batch of their own."""
    return (constraints.compute_capacities(lengths) > 0) & (constraints.compute_bucket_lengths(lengths) < MAX_LENGTH)


def validate_samples_fit_batch(
    calculator: LengthCalculator, config: DatasetConfig, constraints: BatchConstraints, filter_mask: FilterMask | None
) -> None:
    """Raise if a selected sample can exceed a budget on its own, or if no budget applies to it."""
    id_map = calculator.id_map
    # Audio that is too short for one token still costs 1.
    budget_fields = list(dict.fromkeys([*constraints.budget_fields, *calculator.encoded_fields]))
    has_size_limit = constraints.batch_size or constraints.bucket_batch_sizes
    unbounded_count = 0
    outlier_count = 0
    outlier_lengths = dict.fromkeys(sorted(constraints.constrained_fields), 0)
    for chunk in id_map.iterate_chunks():
        lengths = calculator.get_max_lengths(id_map.locate_samples(chunk))
        is_selected = True if filter_mask is None else filter_mask[chunk]
        if not has_size_limit and not any(lengths[name].all() for name in budget_fields):
            is_bounded = np.any([lengths[name] for name in budget_fields], axis=0)
            unbounded_count += int((~is_bounded & is_selected).sum())
        # All samples fit if one with every field's maximum length does, unless a longer field can lower the cost.
        chunk_maxima = {name: values.max(keepdims=True) for name, values in lengths.items()}
        is_monotonic = not (constraints.bucket_boundaries or constraints.counts_input_only)
        if not is_monotonic or not compute_fit_mask(constraints, chunk_maxima):
            is_outlier = ~compute_fit_mask(constraints, lengths) & is_selected
            outlier_count += int(is_outlier.sum())
            for name, max_length in outlier_lengths.items():
                outlier_lengths[name] = int(lengths[name][is_outlier].max(initial=max_length))

    sample_count = len(id_map) if filter_mask is None else np.count_nonzero(filter_mask)
    if unbounded_count:
        raise SettingsError(
            f"{id_map.corpus}: {unbounded_count:,} of {sample_count:,} samples have no {' or '.join(budget_fields)}, "
            "so their batch size would be unbounded. Also set batch_size or Tokens(batch_tokens=), or filter them out"
        )
    if outlier_count:
        schema = calculator.schema
        maxima = ", ".join(_format_max_length(name, length, schema) for name, length in outlier_lengths.items())
        raise SettingsError(
            f"{id_map.corpus}: {outlier_count:,} of {sample_count:,} samples cannot fit in a batch with "
            f"{_format_budgets(config)}; {maxima}. Increase the budget, or drop them with "
            f"{_format_drop_option(constraints, list(outlier_lengths), schema)}"
        )


def _format_budgets(config: DatasetConfig) -> str:
    values = {
        "batch_duration": config.batch_duration,
        "quadratic_duration": config.quadratic_duration,
        "batch_frames": config.batch_frames,
        "batch_tokens": config.token_options and config.token_options.batch_tokens,
    }
    budgets = [f"{parameter}={value}" for parameter, value in values.items() if value]
    tokens = config.token_options
    if tokens and not tokens.is_per_field:
        budgets.append(f"cost_mode={tokens.cost_mode or 'sum'!r}")
    if config.bucket_options.bins:
        budgets.append("these bins")
    return " and ".join(budgets) or "the limit of 2³¹ frames"


def _format_max_length(name: str, length: int, schema: BatchSchema) -> str:
    subject = "the longest" if name == "audio" else f"the longest {name}"
    if name in schema.sample_rates:
        return f"{subject} is {length / schema.sample_rates[name]:.2f} s"
    return f"{subject} has length {length:,}"


def _format_drop_option(constraints: BatchConstraints, field_names: list[str], schema: BatchSchema) -> str:
    """Return the setting that drops exactly the samples that do not fit."""
    if len(field_names) > 1 or not schema.sample_rate or schema.clip_fields:
        return "Buckets(drop_outliers=True)"

    def is_too_long(length: int) -> bool:
        return not compute_fit_mask(constraints, {field_names[0]: np.array([length])})

    max_length = bisect_left(range(1, MAX_LENGTH), True, key=is_too_long)
    return f"max_duration={math.floor(1000 * max_length / schema.sample_rate) / 1000}"
