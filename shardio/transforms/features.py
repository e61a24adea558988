"""Transforms of computed or stored features of shape `[B, frames, bins]`."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from shardio.errors import SettingsError
from shardio.transforms.base import Batch, Context, DataFlow, Transform
from shardio.transforms.dsp import count_chunk_rows, split_rows
from shardio.transforms.padded import length_mask
from shardio.validation import Bounds, NonNegativeInt, Probability, validate_fields

_STD_EPSILON = 1e-5

_MaskCount = Annotated[int, Bounds(0, 1000)]


@dataclass(frozen=True, kw_only=True, slots=True)
class NormalizeFeatures(Transform):
    """Normalize each sample's features to zero mean and, optionally, unit variance.

    The statistics exclude padding. The result is float32 `[B, frames, bins]`.

    Attributes:
        per_bin: Whether to compute the statistics for each bin, instead of over all bins.
        variance: Whether to divide by the standard deviation.
        field: The batch key of the features: the output of a feature extractor, or a stored array.

    Raises:
        SettingsError: If a setting is invalid, or if a batch's `field` is not of shape `[B, frames, bins]`.

    Example:
        transforms = [LogMel(), NormalizeFeatures(variance=False)]
    """

    per_bin: bool = True
    variance: bool = True
    field: str = "features"

    def __post_init__(self) -> None:
        validate_fields(self)

    @property
    def data_flow(self) -> DataFlow:
        return DataFlow(self.field, self.field)

    def apply(self, batch: Batch, drawn: None) -> Batch:
        features, lengths = _get_features(batch, self.field, self)
        axes = 1 if self.per_bin else (1, 2)
        reference_bins = slice(None) if self.per_bin else slice(1)
        value_counts = lengths[:, None, None] if self.per_bin else lengths[:, None, None] * features.shape[2]
        degrees_of_freedom = (value_counts - 1).clamp_(min=1)
        is_valid = length_mask(features, lengths).float()
        chunks = split_rows(
            count_chunk_rows(features), features, is_valid, value_counts.clamp(min=1), degrees_of_freedom
        )
        for chunk, mask, mean_divisors, variance_divisors in chunks:
            # Subtracting the first frame makes a constant bin exactly 0. Otherwise the rounding error of its mean would
            # be divided by a standard deviation of nearly 0.
            chunk.sub_(chunk[:, :1, reference_bins].clone()).mul_(mask)
            chunk.addcmul_(chunk.sum(axes, keepdim=True).div_(mean_divisors), mask, value=-1)
            if self.variance:
                variances = chunk.square().sum(axes, keepdim=True).div_(variance_divisors)
                chunk.div_(variances.sqrt_().add_(_STD_EPSILON))
        return {**batch, self.field: features}


@dataclass(frozen=True, kw_only=True, slots=True)
class SpecAugment(Transform):
    """Replace random ranges of bins and of frames with the sample's mean.

    Each mask's width is uniform between 0 and its maximum. There is no time warping, which would misalign frame labels.
    The result is float32 `[B, frames, bins]`.

    Attributes:
        frequency_masks: The number of frequency masks per sample.
        frequency_width: The maximum width of a frequency mask, in bins.
        time_masks: The number of time masks per sample.
        time_width: The maximum width of a time mask, in frames.
        time_share: A second maximum for the width of a time mask, as a fraction of the sample's frame count.
        probability: The probability that a sample is masked.
        field: The batch key of the features: the output of a feature extractor, or a stored array.

    Raises:
        SettingsError: If a setting is invalid, or if a batch's `field` is not of shape `[B, frames, bins]`.

    Example:
        transforms = [LogMel(), SpecAugment(time_masks=2, time_width=40)]
    """

    frequency_masks: _MaskCount = 2
    frequency_width: NonNegativeInt = 27
    time_masks: _MaskCount = 10
    time_width: NonNegativeInt = 100
    time_share: Annotated[float, Bounds(0, 1)] = 0.05
    probability: Probability = 1.0
    field: str = "features"

    def __post_init__(self) -> None:
        validate_fields(self)

    @property
    def data_flow(self) -> DataFlow:
        return DataFlow(self.field, self.field)

    def draw(self, context: Context) -> Tensor:
        """Return `[2, B, masks, 1]`: widths and starts, as fractions of sizes that only `apply` knows."""
        row_count = len(context.lengths)
        fractions = context.rng.random((2, row_count, self.frequency_masks + self.time_masks), np.float32)
        is_skipped = context.rng.random(row_count) >= self.probability
        fractions[0, is_skipped] = 0
        return torch.from_numpy(fractions[..., None])

    def apply(self, batch: Batch, drawn: Tensor) -> Batch:
        features, lengths = _get_features(batch, self.field, self)
        _, frame_count, bin_count = features.shape
        frequency_fractions, time_fractions = drawn.split_with_sizes([self.frequency_masks, self.time_masks], dim=2)
        is_valid = length_mask(features, lengths)
        lengths = lengths[:, None, None]

        max_frequency_width = min(self.frequency_width, bin_count)
        frequency_mask = _build_mask(frequency_fractions, max_frequency_width, bin_count, bin_count)
        max_time_widths = (lengths.float() * self.time_share).long().clamp_(max=self.time_width)
        time_mask = _build_mask(time_fractions, max_time_widths, lengths, frame_count).mT

        value_counts = (lengths * bin_count).clamp_(min=1)
        chunks = split_rows(count_chunk_rows(features), features, is_valid, frequency_mask, time_mask, value_counts)
        for chunk, valid_frames, masked_bins, masked_frames, mean_divisors in chunks:
            means = chunk.where(valid_frames, 0).sum((1, 2), keepdim=True).div_(mean_divisors)
            torch.where((masked_bins & valid_frames).logical_or_(masked_frames), means, chunk, out=chunk)
        return {**batch, self.field: features}


def _build_mask(fractions: Tensor, max_width: Tensor | int, length: Tensor | int, axis_size: int) -> Tensor:
    """Return bool `[B, 1, axis_size]`: the union of each row's masks, all of which end within `length`."""
    width_fractions, start_fractions = fractions.unbind()
    widths = (width_fractions * (max_width + 1)).long()
    starts = (start_fractions * (length + 1 - widths)).long()
    indices = torch.arange(axis_size, device=fractions.device)
    return ((indices >= starts) & (indices < starts + widths)).any(1, keepdim=True)


def _get_features(batch: Batch, field: str, transform: Transform) -> tuple[Tensor, Tensor]:
    """Return `batch[field]` as float32, and its lengths."""
    features = batch.get(field)
    if not isinstance(features, Tensor) or features.ndim != 3:
        raise SettingsError(
            f"{type(transform).__name__}: field={field!r} is not a tensor of shape [B, frames, bins] in the batch. "
            "Add LogMel, Fbank or WhisperLogMel before this transform, or set field to the name of a stored array",
            parameter="field",
        )
    return features.float(), batch[f"{field}_lens"]
