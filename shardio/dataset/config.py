"""The settings of a dataset. Each class validates its values when it is constructed."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Annotated, Any, Literal

import numpy as np

from shardio.audio.decode import MAX_SAMPLE_RATE, MIN_SAMPLE_RATE
from shardio.dataset.audio_tokens import Subsampling
from shardio.dataset.filters import Filter
from shardio.dataset.mix import Mix, Sources, to_mix
from shardio.errors import SettingsError
from shardio.length_transforms.lengths import Concatenate
from shardio.redaction import format_redacted_repr
from shardio.storage import StorageOptions
from shardio.storage.options import RemoteOptions
from shardio.transforms.order import validate_transform_order
from shardio.validation import (
    Bounds,
    Convert,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    raise_invalid_value,
    to_tuple,
    validate_fields,
)

Sample = dict[str, Any]
PreprocessFunction = Callable[[Sample, np.random.Generator], Sample]

_MAX_BINS = 2000
_DEPENDENT_TOKEN_PARAMETERS = {
    "batch_tokens": (
        *("packed", "token_equivalent_duration", "audio_token_count", "array_fields"),
        *("cost_mode", "quadratic_factor"),
    ),
    "packed": ("sequence_multiple", "pad_to_budget", "flat_audio"),
    "tokenizer": ("min_tps", "max_tps", "filter_bins"),
}
"""The parameters of `Tokens` that require each of these."""


def _get_dtype_name(dtype: Any) -> str:
    """Return the name of a NumPy or torch dtype. A string is returned unchanged."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


def _replace_infinity(bound: Any) -> Any:
    return None if isinstance(bound, float) and bound == math.inf else bound


_FloatDtype = Annotated[Literal["float16", "bfloat16", "float32", "float64"], Convert(_get_dtype_name)]
_IntDtype = Annotated[Literal["uint8", "int8", "int16", "int32", "int64"], Convert(_get_dtype_name)]
_UpperBound = Annotated[NonNegativeFloat | None, Convert(_replace_infinity)]
_SampleRate = Annotated[int, Bounds(MIN_SAMPLE_RATE, MAX_SAMPLE_RATE)]


@dataclass(frozen=True, slots=True)
class Fields:
    """Selects what a batch contains, and in which dtypes.

    Attributes:
        names: The metadata fields, audio fields and arrays to return. The default is all. The others are not read.
        metadata_only: Return the lengths of audio and arrays without reading either.
        alt_text: Make an additional sample, over the same audio, for each entry of a sample's `alt_text`.
        float_dtype: The dtype of floating-point arrays. Audio is always float32.
        int_dtype: The dtype of integer arrays and of tokens.
        aligned: How each time-aligned field follows cropping and speed changes: the frame rate in Hz for frame labels
            and arrays, `True` for audio that is aligned with the main audio and for lists of timed items, and `False`
            for a field that is not time-aligned.

    Example:
        fields = shardio.Fields(["audio", "text", "km"], aligned={"km": 50})
    """

    names: Sequence[str] | None = None
    _: KW_ONLY
    metadata_only: bool = False
    alt_text: bool = False
    float_dtype: _FloatDtype = "float32"
    int_dtype: _IntDtype = "int64"
    aligned: Mapping[str, PositiveFloat | bool] = field(default_factory=dict)

    def __post_init__(self) -> None:
        validate_fields(self)


@dataclass(frozen=True, slots=True)
class Tokens:
    """Tokenizes `text` into `tokens` and `target_text` into `target_tokens`, and sets token budgets.

    Attributes:
        tokenizer: Maps a string to token ids. If it has a parameter for the language, it receives the sample's `lang`.
            With None, no text is tokenized, and only audio and `array_fields` count against `batch_tokens`.
        batch_tokens: The maximum of batch size times the token count of the longest sample. With `packed`, the maximum
            of the sum of the samples' token counts.
        packed: Fill each batch with samples of any length, for a model that attends within each sample separately.
        token_equivalent_duration: Also count audio against `batch_tokens`, at this many seconds per token.
        audio_token_count: Also count audio, exactly: a non-decreasing function from the number of frames at the
            dataset's sample rate, or of rows of features, to tokens. It takes an integer or a NumPy array of them.
        array_fields: Stored arrays of tokens. Each of their rows counts against `batch_tokens`.
        sequence_multiple: With `packed`, pad each sample's sequence to a multiple of this many tokens.
        pad_to_budget: With `packed`, pad the total of each batch to `batch_tokens`, for compiled models.
        flat_audio: With `packed`, concatenate the audio of a batch, so that `batch_duration` limits its sum.
        cost_mode: What counts against `batch_tokens`. `"sum"` adds a sample's audio and text tokens, `"input"` counts
            its audio or else its `text`, and `"per_field"` limits each field separately. The default is `"sum"` with
            `packed`, `array_fields` or a token count for audio, and otherwise `"per_field"`.
        quadratic_factor: Count `n` tokens as `n + n² / quadratic_factor`.
        min_tps: Drop samples with fewer tokens per second.
        max_tps: Drop samples with more tokens per second.
        filter_bins: Ascending `[seconds, tokens]` or `[seconds, tokens, max_tps]` bounds. Keep only the audio that fits
            one of the bins with the lowest `seconds` that holds it.
        pad_id: The value that pads token sequences.

    Example:
        tokens = shardio.Tokens(str.encode, batch_tokens=4000)
    """

    tokenizer: Callable[..., Any] | None = None
    _: KW_ONLY
    batch_tokens: PositiveInt | None = None
    packed: bool = False
    token_equivalent_duration: PositiveFloat | None = None
    audio_token_count: Subsampling | Callable[..., Any] | None = None
    array_fields: Sequence[str] = ()
    sequence_multiple: PositiveInt | None = None
    pad_to_budget: bool = False
    flat_audio: bool = False
    cost_mode: Literal["sum", "input", "per_field"] | None = None
    quadratic_factor: PositiveFloat | None = None
    min_tps: NonNegativeFloat | None = None
    max_tps: _UpperBound = None
    filter_bins: Sequence[Sequence[NonNegativeFloat]] = ()
    pad_id: Annotated[int, Bounds(-(2**31))] = 0

    def __post_init__(self) -> None:
        validate_fields(self)
        for required_parameter, parameters in _DEPENDENT_TOKEN_PARAMETERS.items():
            for parameter in parameters:
                if getattr(self, parameter) and getattr(self, required_parameter) in (None, False):
                    raise SettingsError(f"Tokens: {parameter} requires {required_parameter}", parameter=parameter)
        if self.tokenizer is None and not self.batch_tokens:
            raise SettingsError("Tokens: a tokenizer or batch_tokens is required")
        if self.token_equivalent_duration and self.audio_token_count:
            raise SettingsError(
                "Tokens: token_equivalent_duration and audio_token_count are mutually exclusive",
                parameter="audio_token_count",
            )
        if self.cost_mode == "per_field" and self.requires_total:
            raise SettingsError(
                "Tokens: cost_mode='per_field' requires a tokenizer, and cannot be combined with packed, "
                "audio_token_count or array_fields. Use 'sum'",
                parameter="cost_mode",
            )
        bounds = [tuple(item[:2]) for item in self.filter_bins]
        if {len(item) for item in self.filter_bins} not in (set(), {2}, {3}) or bounds != sorted(bounds):
            expected = "an ascending list of [seconds, tokens] or of [seconds, tokens, max_tps]"
            raise_invalid_value("filter_bins", self.filter_bins, expected, prefix="Tokens: ")

    @property
    def is_per_field(self) -> bool:
        """Whether `batch_tokens` limits each field separately."""
        if self.cost_mode:
            return self.cost_mode == "per_field"
        return not (self.token_equivalent_duration or self.requires_total)

    @property
    def requires_total(self) -> bool:
        """Whether an option is set that has no meaning with `cost_mode="per_field"`."""
        return bool(self.packed or self.audio_token_count or self.array_fields or self.tokenizer is None)

    @property
    def has_rate_bounds(self) -> bool:
        return bool(self.min_tps) or self.max_tps is not None


@dataclass(frozen=True, kw_only=True, slots=True)
class Buckets:
    """Restricts which samples share a batch, and sets the padding. By default, samples of similar length share one.

    Attributes:
        bins: Ascending, inclusive upper bounds in seconds, or `[seconds, tokens]` pairs. A sample goes to the first
            bin that holds it. Without audio, the unit is frames or tokens. If the bounds are single numbers and there
            is no `batch_sizes` or `pad_to_bin`, longer samples form one additional bin.
        batch_sizes: The batch size of each bin.
        in_tokens: The bounds are single numbers that limit a sample's token count, by `Tokens.cost_mode`.
        drop_outliers: Drop the samples that fit in no batch, instead of raising `SettingsError`.
        category: A field whose value is the same throughout each batch.
        pad_to_bin: Pad each batch to the bounds of its bin.
        pad_to_multiple: Pad to a multiple of this many frames. A mapping sets it per field.

    Example:
        buckets = shardio.Buckets(bins=[5, 10, 20], batch_sizes=[64, 32, 16])
    """

    bins: Sequence[PositiveFloat] | Sequence[Sequence[PositiveFloat]] = ()
    batch_sizes: Sequence[PositiveInt] = ()
    in_tokens: bool = False
    drop_outliers: bool = False
    category: str | None = None
    pad_to_bin: bool = False
    pad_to_multiple: PositiveInt | Mapping[str, PositiveInt] | None = None

    def __post_init__(self) -> None:
        validate_fields(self)
        bin_bounds = self.bin_bounds
        if len(bin_bounds) > _MAX_BINS or {len(bounds) for bounds in bin_bounds} not in (set(), {1}, {2}):
            expected = f"up to {_MAX_BINS:,} numbers, or up to {_MAX_BINS:,} [seconds, tokens] pairs"
            raise_invalid_value("bins", self.bins, expected, prefix="Buckets: ")
        for previous, current in pairwise(bin_bounds):
            if previous > current:
                raise SettingsError(
                    f"Buckets: bins must be ascending, got {list(previous)} before {list(current)}", parameter="bins"
                )
        if not self.is_2d:
            object.__setattr__(self, "bins", tuple(bound for (bound,) in bin_bounds))
        if self.batch_sizes and len(self.batch_sizes) != len(bin_bounds):
            raise SettingsError(
                f"Buckets: batch_sizes must have one entry per bin, got {len(self.batch_sizes)} for "
                f"{len(bin_bounds)} bins",
                parameter="batch_sizes",
            )
        if self.in_tokens and (self.is_2d or self.pad_to_bin):
            raise SettingsError(
                "Buckets: in_tokens cannot be combined with 2D bins or pad_to_bin", parameter="in_tokens"
            )
        if self.pad_to_bin and not bin_bounds:
            raise SettingsError(
                "Buckets: pad_to_bin requires bins. `shardio bins` estimates them", parameter="pad_to_bin"
            )

    @property
    def bin_bounds(self) -> list[tuple[float, ...]]:
        """`bins`, with each bin as a tuple of one or two bounds."""
        return [to_tuple(bounds) for bounds in self.bins]

    @property
    def is_2d(self) -> bool:
        return any(len(bounds) == 2 for bounds in self.bin_bounds)


@dataclass(frozen=True)
class DatasetConfig:
    """The parameters of `Dataset`, which documents them. They are also the top-level keys of a YAML config."""

    corpus: Sources
    _: KW_ONLY
    batch_duration: PositiveFloat | Mapping[str, PositiveFloat] | None = None
    quadratic_duration: PositiveFloat | None = None
    batch_frames: PositiveInt | Mapping[str, PositiveInt] | None = None
    batch_size: PositiveInt | None = None
    buckets: Buckets | None = None
    tokens: Tokens | Callable[..., Any] | None = None
    drop_last: bool = False
    min_duration: NonNegativeFloat | None = None
    max_duration: _UpperBound = None
    filters: Sequence[Filter] = ()
    fields: Fields | Sequence[str] | None = None
    sample_rate: _SampleRate | Mapping[str, _SampleRate] | None = None
    channel_selector: NonNegativeInt | str = "average"
    shuffle: bool = True
    seed: NonNegativeInt = 0
    shuffle_buffer_size: PositiveInt = 10_000
    rank: NonNegativeInt | None = None
    world_size: PositiveInt | None = None
    transforms: Sequence[Any] = ()
    preprocess: PreprocessFunction | None = None
    collate_fn: Callable[..., Any] | None = None
    max_bad_samples: NonNegativeInt = 0
    storage_options: StorageOptions | None = field(default=None, repr=False)
    remote: RemoteOptions | None = None

    __repr__ = format_redacted_repr

    def __post_init__(self) -> None:
        object.__setattr__(self, "corpus", self.mix)
        validate_fields(self, prefix="")
        tokens = self.token_options
        budgets = (self.batch_duration, self.batch_size, self.batch_frames, self.bucket_options.batch_sizes)
        if not any(budgets) and not (tokens and tokens.batch_tokens):
            raise SettingsError(
                "a batch budget is required: set batch_duration (seconds of audio per batch, padding included), "
                "batch_size, or both"
            )
        if self.quadratic_duration and not self.batch_duration:
            raise SettingsError("quadratic_duration requires batch_duration", parameter="quadratic_duration")
        int_range = np.iinfo(self.field_options.int_dtype)
        if tokens and not int_range.min <= tokens.pad_id <= int_range.max:
            raise SettingsError(f"int_dtype={self.field_options.int_dtype} cannot hold pad_id={tokens.pad_id}")
        if self.bucket_options.is_2d and not tokens:
            raise SettingsError("bins of [seconds, tokens] require a tokenizer. Pass tokens=")
        if self.bucket_options.in_tokens and (not tokens or tokens.is_per_field):
            raise SettingsError(
                "Buckets(in_tokens=True) requires Tokens with cost_mode='sum' or 'input'", parameter="buckets"
            )
        has_concatenate = any(isinstance(transform, Concatenate) for transform in self.transforms)
        if has_concatenate and tokens and (tokens.packed or tokens.audio_token_count):
            raise SettingsError(
                "Concatenate cannot be combined with Tokens(packed=True) or audio_token_count, which count each sample "
                "separately. Remove Concatenate",
                parameter="transforms",
            )
        validate_transform_order(self.transforms)

    # Four parameters accept shorthand forms. These properties return them in their full form.

    @cached_property
    def mix(self) -> Mix:
        return to_mix(self.corpus)

    @cached_property
    def bucket_options(self) -> Buckets:
        return self.buckets or Buckets()

    @cached_property
    def token_options(self) -> Tokens | None:
        return self.tokens if self.tokens is None or isinstance(self.tokens, Tokens) else Tokens(self.tokens)

    @cached_property
    def field_options(self) -> Fields:
        return self.fields if isinstance(self.fields, Fields) else Fields(self.fields)
