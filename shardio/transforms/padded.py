"""Functions for right-padded batches of shape `[B, T, ...]`.

Lengths are either absolute (integer frame counts) or relative (floating-point fractions of `T`, as in SpeechBrain). A
function that changes lengths returns them in the representation that it received.
"""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from shardio.transforms.dsp import copy_from_host, slice_rows

Axes = int | tuple[int, ...] | None


def pad_right(tensors: Sequence[Tensor], value: float = 0) -> tuple[Tensor, Tensor]:
    """Stack tensors into a batch, padding the end of every axis to its maximum size.

    Args:
        tensors: One or more tensors with the same number of axes.
        value: The padding value.

    Returns:
        The batch `[B, T, ...]`, and the size of each tensor's first axis, int64 `[B]`.

    Example:
        values, lengths = pad_right([torch.ones(3, 80), torch.ones(5, 80)])  # [2, 5, 80] and [3, 5]
    """
    shapes = [tensor.shape for tensor in tensors]
    width, *trailing_shape = (max(sizes) for sizes in zip(*shapes, strict=True))
    lengths = [shape[0] for shape in shapes]
    # One concatenation of the rows and their padding replaces a copy per row, each of which would launch a kernel.
    padding_lengths = [width - length for length in lengths]
    padding = tensors[0].new_full((sum(padding_lengths), *trailing_shape), value)
    rows = [_conform_row(tensor, padding, value) for tensor in tensors]
    pieces = chain.from_iterable(zip(rows, padding.split_with_sizes(padding_lengths), strict=True))
    padded = torch.cat(list(pieces)).view(len(tensors), width, *trailing_shape)
    return padded, copy_from_host(torch.tensor(lengths), padded.device)


def unpad(padded: Tensor, lengths: Tensor) -> list[Tensor]:
    """Split a batch into its rows, without padding. This synchronizes with the GPU.

    Args:
        padded: A tensor `[B, T, ...]`.
        lengths: Absolute or relative lengths, `[B]`.

    Returns:
        A view `[length, ...]` of each row.

    Example:
        waveforms = unpad(batch["audio"], batch["audio_lens"])
    """
    return slice_rows(padded, in_frames(lengths, padded.shape[1]).tolist())


def pad_to_multiple(padded: Tensor, lengths: Tensor, multiple: int, value: float = 0) -> tuple[Tensor, Tensor]:
    """Pad the time axis until its size is divisible by `multiple`.

    Args:
        padded: A tensor `[B, T, ...]`.
        lengths: Absolute or relative lengths, `[B]`.
        multiple: The divisor of the new width.
        value: The value of the added padding.

    Returns:
        The wider batch and its lengths. Relative lengths are rescaled to the new width.

    Example:
        features, lengths = pad_to_multiple(features, lengths, 8)
    """
    width = padded.shape[1]
    trailing_axes_padding = (0, 0) * (padded.ndim - 2)
    time_padding = (0, -width % multiple)
    widened = torch.nn.functional.pad(padded, trailing_axes_padding + time_padding, value=value)
    return widened, _convert_lengths(in_frames(lengths, width), widened.shape[1], like=lengths)


def concatenate(
    batches: Sequence[Tensor], lengths: Sequence[Tensor], starts: Sequence[Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """Concatenate the corresponding rows of several batches in time, without padding between them.

    Each row contributes `row[start:length]`, so a smaller length drops its end. This synchronizes with the GPU.

    Args:
        batches: Tensors `[B, T, ...]`, whose `T` may differ.
        lengths: Absolute or relative lengths `[B]`, for each batch.
        starts: Absolute or relative start offsets `[B]`, for each batch. The default is 0.

    Returns:
        The zero-padded batch, and its lengths in the representation of `lengths[0]`.

    Example:
        tokens, lengths = concatenate([prompts, answers], [prompt_lengths, answer_lengths])
    """
    starts = starts or [torch.zeros_like(batch_lengths) for batch_lengths in lengths]
    segments_by_batch = []
    for batch, batch_lengths, batch_starts in zip(batches, lengths, starts, strict=True):
        rows = unpad(batch, batch_lengths)
        start_frames = in_frames(batch_starts, batch.shape[1]).tolist()
        segments_by_batch.append([row[start:] for row, start in zip(rows, start_frames, strict=True)])
    concatenated, frame_counts = pad_right([torch.cat(segments) for segments in zip(*segments_by_batch, strict=True)])
    return concatenated, _convert_lengths(frame_counts, concatenated.shape[1], like=lengths[0])


def trim_to_shape(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Slice the start of each axis.

    Args:
        tensor: Any tensor.
        shape: The maximum size of each leading axis.

    Returns:
        The view `tensor[:shape[0], :shape[1], ...]`.

    Example:
        trim_to_shape(torch.ones(4, 6), (2, 3))  # [2, 3]
    """
    return tensor[tuple(slice(size) for size in shape)]


def length_mask(padded: Tensor, lengths: Tensor) -> Tensor:
    """Build a mask that is True on valid frames and False on padding.

    Args:
        padded: A tensor `[B, T, ...]`.
        lengths: Absolute or relative lengths, `[B]`.

    Returns:
        A bool tensor `[B, T, 1, ...]` that broadcasts over `padded`.

    Example:
        features *= length_mask(features, features_lens)
    """
    batch_size, width = padded.shape[:2]
    mask = torch.arange(width, device=padded.device) < in_frames(lengths, width)[:, None]
    trailing_shape = (1,) * (padded.ndim - 2)
    return mask.view(batch_size, width, *trailing_shape)


def masked_mean(padded: Tensor, lengths: Tensor, dim: Axes = 1, keepdim: bool = False) -> Tensor:
    """Compute the mean, excluding padding.

    Args:
        padded: A tensor `[B, T, ...]`.
        lengths: Absolute or relative lengths, `[B]`.
        dim: The axis or axes to reduce, or None for all of them. The default is time.
        keepdim: Whether to keep the reduced axes, with size 1.

    Returns:
        `padded` reduced over `dim`. The mean of no values is 0.

    Example:
        masked_mean(features, features_lens)  # [B, T, 80] -> [B, 80]
    """
    mask = length_mask(padded, lengths)
    value_counts = _count_valid_values(padded, mask, dim, keepdim)
    return padded.where(mask, 0).sum(dim, keepdim) / value_counts.clamp(min=1)


def masked_std(padded: Tensor, lengths: Tensor, dim: Axes = 1, keepdim: bool = False) -> Tensor:
    """Compute the standard deviation, excluding padding, with Bessel's correction as in `torch.std`.

    Args:
        padded: A tensor `[B, T, ...]`.
        lengths: Absolute or relative lengths, `[B]`.
        dim: The axis or axes to reduce, or None for all of them. The default is time.
        keepdim: Whether to keep the reduced axes, with size 1.

    Returns:
        `padded` reduced over `dim`. The standard deviation of fewer than two values is 0.

    Example:
        masked_std(features, features_lens)  # [B, T, 80] -> [B, 80]
    """
    mask = length_mask(padded, lengths)
    means = masked_mean(padded, lengths, dim, keepdim=True)
    squared_deviations = (padded - means).where(mask, 0).square()
    degrees_of_freedom = (_count_valid_values(padded, mask, dim, keepdim) - 1).clamp(min=1)
    return (squared_deviations.sum(dim, keepdim) / degrees_of_freedom).sqrt()


def masked_min(padded: Tensor, lengths: Tensor, dim: Axes = 1, keepdim: bool = False) -> Tensor:
    """Compute the minimum, excluding padding.

    Args:
        padded: A tensor `[B, T, ...]`.
        lengths: Absolute or relative lengths, `[B]`.
        dim: The axis or axes to reduce, or None for all of them. The default is time.
        keepdim: Whether to keep the reduced axes, with size 1.

    Returns:
        `padded` reduced over `dim`. The minimum of no values is the dtype's largest value.

    Example:
        masked_min(features, features_lens)  # [B, T, 80] -> [B, 80]
    """
    filled = padded.where(length_mask(padded, lengths), _get_dtype_limits(padded).max)
    return filled.amin(() if dim is None else dim, keepdim)


def masked_max(padded: Tensor, lengths: Tensor, dim: Axes = 1, keepdim: bool = False) -> Tensor:
    """Compute the maximum, excluding padding.

    Args:
        padded: A tensor `[B, T, ...]`.
        lengths: Absolute or relative lengths, `[B]`.
        dim: The axis or axes to reduce, or None for all of them. The default is time.
        keepdim: Whether to keep the reduced axes, with size 1.

    Returns:
        `padded` reduced over `dim`. The maximum of no values is the dtype's smallest value.

    Example:
        masked_max(features, features_lens)  # [B, T, 80] -> [B, 80]
    """
    filled = padded.where(length_mask(padded, lengths), _get_dtype_limits(padded).min)
    return filled.amax(() if dim is None else dim, keepdim)


def in_frames(lengths: Tensor, width: int) -> Tensor:
    """Convert lengths to frame counts.

    Args:
        lengths: Absolute or relative lengths, `[B]`.
        width: The size of the batch's time axis.

    Returns:
        Relative lengths rounded to int64 frame counts, or absolute lengths unchanged.

    Example:
        in_frames(torch.tensor([0.5, 1.0]), 8)  # [4, 8]
    """
    return (lengths * width).round().long() if lengths.is_floating_point() else lengths


def relative_lengths(lengths: Tensor, width: int) -> Tensor:
    """Convert lengths to fractions of the batch's width.

    Args:
        lengths: Absolute or relative lengths, `[B]`.
        width: The size of the batch's time axis.

    Returns:
        Absolute lengths as float32 fractions, or relative lengths unchanged.

    Example:
        relative_lengths(torch.tensor([4, 8]), 8)  # [0.5, 1.0]
    """
    return lengths if lengths.is_floating_point() else lengths.float() / max(1, width)


def _conform_row(row: Tensor, like: Tensor, value: float) -> Tensor:
    """Return `row` with the dtype, the device and all sizes but the first of `like`, padded with `value`."""
    if row.shape[1:] == like.shape[1:] and row.dtype == like.dtype and row.device == like.device:
        return row
    padded = like.new_full((len(row), *like.shape[1:]), value)
    trim_to_shape(padded, row.shape).copy_(row)
    return padded


def _convert_lengths(frame_counts: Tensor, width: int, *, like: Tensor) -> Tensor:
    """Return `frame_counts` in the representation, absolute or relative, of the lengths `like`."""
    return relative_lengths(frame_counts, width) if like.is_floating_point() else frame_counts


def _count_valid_values(padded: Tensor, mask: Tensor, dim: Axes, keepdim: bool) -> Tensor:
    """Return how many values that are not padding a reduction over `dim` includes."""
    if dim is None:
        dim = tuple(range(padded.ndim))
    axes = (dim,) if isinstance(dim, int) else dim
    # Summing an expanded mask would cost as much as the reduction, so multiply by the sizes of the broadcast axes.
    counts = mask.sum(axes, keepdim)
    for axis in axes:
        if axis % padded.ndim > 1:
            counts = counts * padded.shape[axis]
    return counts


def _get_dtype_limits(tensor: Tensor) -> torch.finfo | torch.iinfo:
    return torch.finfo(tensor.dtype) if tensor.is_floating_point() else torch.iinfo(tensor.dtype)
