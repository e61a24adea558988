"""The transforms that change a sample's length, and their arithmetic.

They are resolved in the sampler, from the index alone, so that budgets and step counts are exact before any audio is
read. The decoder then applies the resulting `CropParams`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardio.audio.frames import seconds_to_frames
from shardio.errors import SettingsError
from shardio.sampling.constraints import MAX_LENGTH
from shardio.validation import Bounds, PositiveFloat, raise_invalid_value, validate_fields

Lengths = NDArray[np.int64]
RandomHashes = NDArray[np.uint64]
OffsetType = Literal["random", "start", "end"]

_UNLIMITED_FRAMES = 2**10 * MAX_LENGTH
"""Exceeds every length at every speed. The value is part of the fingerprint in saved states."""


@dataclass(frozen=True, slots=True)
class Speed:
    """Speed perturbation: resample each sample by a random factor, which changes both tempo and pitch.

    The factor is drawn uniformly in each epoch, among those that keep the sample within the dataset's `min_duration`
    and `max_duration`.

    Attributes:
        factors: Speed factors from 0.25 to 4, with at most two decimals. A factor above 1 shortens the sample.

    Raises:
        SettingsError: If `factors` is empty or has an invalid value.

    Example:
        shardio.Dataset("corpus", batch_duration=360, transforms=[Speed((0.9, 1.0, 1.1))])
    """

    factors: Sequence[Annotated[float, Bounds(0.25, 4)]] = (0.9, 1.0, 1.1)

    def __post_init__(self) -> None:
        validate_fields(self)
        if not self.factors or any(round(factor, 2) != round(factor, 9) for factor in self.factors):
            expected = "one or more numbers with at most two decimals"
            raise_invalid_value("factors", self.factors, expected, prefix="Speed: ")


@dataclass(frozen=True, slots=True)
class Truncate:
    """Crop each sample that is longer than `duration` to that duration.

    Attributes:
        duration: The maximum duration in seconds, after any speed change.
        offset_type: The part to keep: the "start", the "end", or a "random" part in each epoch.
        keep_excessive_supervisions: Whether to keep a transcript segment that crosses a crop boundary. With None, it
            is kept, but a transcript without timestamps is an error, because its remaining words are unknown.

    Raises:
        SettingsError: If an attribute is invalid.

    Example:
        shardio.Dataset("corpus", batch_duration=360, fields=["audio"], transforms=[Truncate(10, "start")])
    """

    duration: PositiveFloat
    offset_type: OffsetType = "random"
    keep_excessive_supervisions: bool | None = None

    def __post_init__(self) -> None:
        validate_fields(self)


@dataclass(frozen=True, slots=True)
class Windows:
    """Split each sample into windows, each of which is a sample of the epoch. The last window can be shorter.

    Attributes:
        duration: The maximum duration of a window in seconds, after any speed change.
        hop: The seconds between the starts of consecutive windows. Defaults to `duration`: no overlap and no gap.
        keep_excessive_supervisions: Whether to keep a transcript segment that crosses a window boundary. With None, it
            is kept, but a transcript without timestamps is an error, because its remaining words are unknown.

    Raises:
        SettingsError: If an attribute is invalid.

    Example:
        shardio.Dataset("corpus", batch_duration=360, fields=["audio"], transforms=[Windows(30, hop=25)])
    """

    duration: PositiveFloat
    hop: PositiveFloat | None = None
    keep_excessive_supervisions: bool | None = None

    def __post_init__(self) -> None:
        validate_fields(self)


@dataclass(frozen=True, kw_only=True, slots=True)
class Concatenate:
    """Concatenate short samples into one row of the batch, which reduces padding.

    Samples are combined within random pools of 64.

    Attributes:
        gap_seconds: The silence between two samples.
        duration_factor: The maximum duration of a row, as a multiple of the longest sample in its pool.
        merge_supervisions: Whether to join the samples' texts with a space. Otherwise `text` is a list.
        lufs: The loudness to which each sample is normalized before concatenation, or None to keep its level.

    Raises:
        SettingsError: If an attribute is invalid.

    Example:
        shardio.Dataset("corpus", batch_duration=360, transforms=[Concatenate(duration_factor=2)])
    """

    gap_seconds: Annotated[float, Bounds(0, 3600)] = 0.1
    duration_factor: Annotated[float, Bounds(0.01, 10_000)] = 1.0
    merge_supervisions: bool = True
    lufs: Annotated[float, Bounds(-70, 0)] | None = -25.0

    def __post_init__(self) -> None:
        validate_fields(self)


LengthTransform = Speed | Truncate | Windows | Concatenate


class CropParams(NamedTuple):
    """The crop and speed of each sample.

    Attributes:
        start_frames: The first frame of the recording that the sample uses.
        source_lengths: The number of frames that it uses.
        speed_ids: The index of its factor in `LengthTransforms.speed_factors`.
        output_lengths: Its length after the speed change.
    """

    start_frames: Lengths
    source_lengths: Lengths
    speed_ids: Lengths
    output_lengths: Lengths


class LengthTransforms:
    """A dataset's length transforms and duration bounds, in frames. A sample without audio has length 0 and keeps it.

    Epoch membership does not depend on the RNG. Windows are therefore sized for the slowest speed, and a sample near a
    duration bound draws among the speeds that keep it within the bound.

    *Source* lengths count frames of the recording. *Output* lengths count frames after the speed change.

    Args:
        transforms: The dataset's transforms. Those that do not change lengths are ignored.
        sample_rate: The sample rate of all lengths.
        min_duration: The minimum output duration in seconds.
        max_duration: The maximum output duration in seconds.

    Raises:
        SettingsError: If `transforms` has two length transforms of the same type.
    """

    def __init__(
        self, transforms: Sequence[Any], sample_rate: int, min_duration: float | None, max_duration: float | None
    ) -> None:
        self._sample_rate = sample_rate
        self.speed = _find_transform(transforms, Speed)
        self.truncate = _find_transform(transforms, Truncate)
        self.windows = _find_transform(transforms, Windows)
        self.concatenate = _find_transform(transforms, Concatenate)

        factors = self.speed.factors if self.speed else (1.0,)
        self.speed_factors = [Fraction(factor).limit_denominator(100) for factor in factors]
        self.gap_frames = round(self.concatenate.gap_seconds * sample_rate) if self.concatenate else 0

        # Output lengths.
        self.min_length = math.ceil((min_duration or 0) * sample_rate - 1e-6)
        self.max_length = MAX_LENGTH if max_duration is None else seconds_to_frames(max_duration, sample_rate)
        self.truncate_length = _UNLIMITED_FRAMES
        if self.truncate:
            self.truncate_length = max(1, seconds_to_frames(self.truncate.duration, sample_rate))

        # Source lengths, which have the configured duration at the slowest speed.
        self._truncate_source_length = self._to_slowest_source_length(self.truncate_length)
        self._window_length = _UNLIMITED_FRAMES
        self._hop_length = _UNLIMITED_FRAMES
        if self.windows:
            hop_seconds = self.windows.hop or self.windows.duration
            self._window_length = self._to_slowest_source_length(seconds_to_frames(self.windows.duration, sample_rate))
            self._hop_length = self._to_slowest_source_length(seconds_to_frames(hop_seconds, sample_rate))

    def __bool__(self) -> bool:
        return bool(self.transforms)

    def with_duration_bounds(self, min_duration: float | None, max_duration: float | None) -> LengthTransforms:
        """Return the same transforms with other bounds, in seconds."""
        return LengthTransforms(self.transforms, self._sample_rate, min_duration, max_duration)

    @property
    def transforms(self) -> list[LengthTransform]:
        """The length transforms that the dataset has."""
        return [transform for transform in (self.speed, self.truncate, self.windows, self.concatenate) if transform]

    @property
    def crop_transforms(self) -> list[Truncate | Windows]:
        """The transforms that remove audio from a sample."""
        return [transform for transform in (self.truncate, self.windows) if transform]

    @property
    def display_name(self) -> str:
        """The class names for error messages, such as "Speed and Truncate"."""
        return " and ".join(type(transform).__name__ for transform in self.transforms)

    @property
    def max_concat_length(self) -> int:
        """The maximum length of a concatenated row, which must respect `max_duration`, `Truncate` and `Windows`."""
        max_window_length = math.ceil(self._window_length / min(self.speed_factors))
        return min(self.max_length, self.truncate_length, max_window_length)

    @property
    def fingerprint_values(self) -> list[Any]:
        """All values that determine lengths. Saved states depend on their order and types."""
        factors = [str(factor) for factor in self.speed_factors]
        concat_values = [self.gap_frames, self.concatenate.duration_factor] if self.concatenate else None
        return [factors, self.truncate_length, self._window_length, self._hop_length, concat_values]

    def count_windows(self, source_lengths: Lengths) -> Lengths:
        """Return the number of windows of each recording, at least 1."""
        source_lengths = np.minimum(source_lengths, self._truncate_source_length)
        # Stop at the first window that reaches the end, and never start one past the end, as a large hop could.
        counts_to_reach_end = 1 - (self._window_length - source_lengths) // self._hop_length
        counts_starting_inside = -(-source_lengths // self._hop_length)
        return np.maximum(1, np.minimum(counts_to_reach_end, counts_starting_inside))

    def compute_window_lengths(self, source_lengths: Lengths, window_indices: Lengths) -> Lengths:
        """Return the source length of the window `window_indices` of each recording."""
        if not self.windows:
            return source_lengths
        remaining_lengths = np.minimum(source_lengths, self._truncate_source_length) - window_indices * self._hop_length
        return np.minimum(remaining_lengths, self._window_length)

    def compute_in_bounds_mask(self, source_lengths: Lengths) -> NDArray[np.bool_]:
        """Return whether each sample is within the duration bounds at one or more speeds."""
        _, is_in_bounds = self._compute_lengths_by_speed(source_lengths)
        return np.asarray(is_in_bounds.any(axis=0))

    def compute_croppable_mask(self, source_lengths: Lengths) -> NDArray[np.bool_]:
        """Return whether `Truncate` or `Windows` can remove audio from each sample."""
        return source_lengths > min(self._truncate_source_length, self._window_length)

    def compute_max_lengths(self, source_lengths: Lengths) -> Lengths:
        """Return the maximum output length of each sample over the speeds that keep it within the duration bounds."""
        output_lengths, is_in_bounds = self._compute_lengths_by_speed(source_lengths)
        return np.asarray((output_lengths * is_in_bounds).max(axis=0))

    def compute_crop_params(
        self, source_lengths: Lengths, window_indices: Lengths, speed_hashes: RandomHashes, offset_hashes: RandomHashes
    ) -> CropParams:
        """Choose the speed and the crop of each sample.

        Args:
            source_lengths: The length of each sample's complete recording.
            window_indices: The index of each sample's window in its recording.
            speed_hashes: Random values that select the speeds.
            offset_hashes: Random values that select the `Truncate` offsets. They must be equal for the windows of one
                recording, because the recording is truncated before it is split.
        """
        start_frames = np.zeros_like(source_lengths)
        if self.windows:
            excess_frames = np.maximum(0, source_lengths - self._truncate_source_length)
            start_frames = self._choose_offsets(excess_frames, offset_hashes) + window_indices * self._hop_length
            source_lengths = self.compute_window_lengths(source_lengths, window_indices)

        lengths_by_speed, is_in_bounds = self._compute_lengths_by_speed(source_lengths)
        speed_ids = _choose_true_rows(is_in_bounds, speed_hashes)
        output_lengths = lengths_by_speed[speed_ids, np.arange(len(speed_ids))]
        cropped_lengths = np.maximum(1, self.compute_source_lengths(output_lengths, speed_ids))
        cropped_lengths = np.minimum(source_lengths, cropped_lengths)
        start_frames = start_frames + self._choose_offsets(source_lengths - cropped_lengths, offset_hashes)
        return CropParams(start_frames, cropped_lengths, speed_ids, output_lengths)

    def compute_source_lengths(self, output_lengths: Lengths, speed_ids: Lengths) -> Lengths:
        """Return the number of source frames that produce `output_lengths` at the speeds `speed_ids`, rounded down."""
        numerators, denominators = np.array([factor.as_integer_ratio() for factor in self.speed_factors]).T
        source_lengths: Lengths = output_lengths * numerators[speed_ids] // denominators[speed_ids]
        return source_lengths

    def compute_output_lengths(self, source_lengths: Lengths, speed_ids: Lengths | int) -> Lengths:
        """Return the uncropped lengths of `source_lengths` at the speeds `speed_ids`."""
        numerators, denominators = np.array([factor.as_integer_ratio() for factor in self.speed_factors]).T
        output_lengths: Lengths = -(-source_lengths * denominators[speed_ids] // numerators[speed_ids])
        return output_lengths

    def _to_slowest_source_length(self, output_length: int) -> int:
        return max(1, int(output_length * min(self.speed_factors)))

    def _compute_lengths_by_speed(self, source_lengths: Lengths) -> tuple[Lengths, NDArray[np.bool_]]:
        """Return the output lengths as `[speed, sample]`, and whether each is within the duration bounds."""
        resampled_lengths = [
            source_lengths if factor == 1 else -(-source_lengths * factor.denominator // factor.numerator)
            for factor in self.speed_factors
        ]
        output_lengths = np.minimum(resampled_lengths, self.truncate_length)
        is_in_bounds = (output_lengths >= self.min_length) & (output_lengths <= self.max_length)
        return output_lengths, is_in_bounds | (source_lengths == 0)

    def _choose_offsets(self, excess_frames: Lengths, hashes: RandomHashes) -> Lengths:
        """Return how many of the `excess_frames` are removed from the start of each sample."""
        offset_type = self.truncate.offset_type if self.truncate else "start"
        if offset_type == "random":
            return _to_uniform_integers(hashes, excess_frames + 1)
        return excess_frames if offset_type == "end" else np.zeros_like(excess_frames)


def _find_transform[T](transforms: Sequence[Any], transform_type: type[T]) -> T | None:
    matches = [transform for transform in transforms if isinstance(transform, transform_type)]
    if len(matches) > 1:
        raise SettingsError(
            f"transforms must contain at most one {transform_type.__name__}, got {len(matches)}", parameter="transforms"
        )
    return matches[0] if matches else None


def _choose_true_rows(mask: NDArray[np.bool_], hashes: RandomHashes) -> Lengths:
    """Return, for each column of `mask`, the index of a uniformly random True row, or 0 if it has none."""
    true_counts = mask.cumsum(axis=0)
    choices = _to_uniform_integers(hashes, np.maximum(1, true_counts[-1]))
    rows: Lengths = (true_counts > choices).argmax(axis=0)
    return rows


def _to_uniform_integers(hashes: RandomHashes, upper_bounds: Lengths) -> Lengths:
    """Map `hashes` to `range(upper_bounds)`. The shift keeps them non-negative as int64."""
    return (hashes >> 1).astype(np.int64) % upper_bounds
