"""Speed perturbation: polyphase resampling by a ratio of small integers, as one matrix product."""

import math
from fractions import Fraction
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from shardio.transforms.dsp import SincFilter, count_chunk_rows, extract_windows, split_rows, unsqueeze_like

# Flat up to 0.85 of the lower Nyquist frequency, and attenuated by 70 dB just above it.
_FILTER = SincFilter(half_width=24, cutoff=0.94, kaiser_beta=7.0)
# With fewer output frames per input window, copying the windows would cost more than multiplying them.
_MIN_OUTPUTS_PER_WINDOW = 32


def change_speed(audio: Tensor, factor: Fraction, *, rows: Tensor, new_lengths: Tensor, out: Tensor) -> None:
    """Fill `out[rows]` with `audio[rows]` played `factor` times as fast. All tensors must be on one device.

    Args:
        audio: `[B, ..., T]`. Each row must be zero from frame `ceil(new_lengths * factor)` on.
        factor: The speed. Output frame `n` is the input signal at frame `n * factor`.
        rows: The indices of the rows to resample.
        new_lengths: The output length of every row of the batch, `[B]`. The output is zero from that frame on.
        out: `[B, ..., width]`, of any width. It may be `audio` itself.
    """
    if factor == 1:
        _copy_rows(audio, rows, out)
        return
    width = out.shape[-1]
    kernel, half_width, ringing_offsets = _create_kernel(factor, audio.device)
    window_size, outputs_per_window = kernel.shape
    hop = window_size - 2 * half_width
    window_count = width // outputs_per_window + 1
    # Only the filter's ringing extends past a row's end, so only those frames must be cleared.
    ringing_indices = (new_lengths[rows, None] + ringing_offsets).clamp_(max=width)
    for chunk_rows, indices_to_clear in split_rows(count_chunk_rows(out), rows, ringing_indices):
        inputs = audio.index_select(0, chunk_rows)
        inputs = extract_windows(inputs, start=-half_width, size=window_size, hop=hop, count=window_count).contiguous()
        # Autocast does not apply to a product with `out=`, so this stays float32.
        outputs = audio.new_empty(*inputs.shape[:-1], outputs_per_window)
        resampled = torch.matmul(inputs, kernel, out=outputs).flatten(-2)
        resampled.scatter_(-1, unsqueeze_like(indices_to_clear, resampled).expand(*resampled.shape[:-1], -1), 0)
        out.index_copy_(0, chunk_rows, resampled[..., :width])


def _copy_rows(audio: Tensor, rows: Tensor, out: Tensor) -> None:
    """Copy `audio[rows]` to `out[rows]`, truncated or zero-padded to the width of `out`."""
    width = out.shape[-1]
    if audio.shape[-1] < width:
        audio = torch.nn.functional.pad(audio, (0, width - audio.shape[-1]))
    for (chunk_rows,) in split_rows(count_chunk_rows(out), rows):
        out.index_copy_(0, chunk_rows, audio[..., :width].index_select(0, chunk_rows))


@lru_cache(maxsize=256)
def _create_kernel(factor: Fraction, device: torch.device) -> tuple[Tensor, int, Tensor]:
    """Return the filter for `factor`.

    Returns:
        Its matrix `[window_size, outputs_per_window]`, its half-width in input frames, and the offsets from a row's end
        of the output frames that its ringing reaches.
    """
    outputs_per_window = factor.denominator * math.ceil(_MIN_OUTPUTS_PER_WINDOW / factor.denominator)
    # Downsampling lowers the cutoff to prevent aliasing, which widens the filter.
    filter_scale = max(1.0, float(factor))
    half_width = math.ceil(_FILTER.half_width * filter_scale)
    scaled_filter = _FILTER._replace(half_width=half_width, cutoff=_FILTER.cutoff / filter_scale)

    input_positions = np.arange(-half_width, int(outputs_per_window * factor) + half_width)
    output_positions = np.arange(outputs_per_window) * float(factor)
    weights = scaled_filter.compute_weights(input_positions[:, None] - output_positions)
    ringing_offsets = torch.arange(math.ceil((half_width + 1) / factor))
    return torch.tensor(weights, dtype=torch.float32).to(device), half_width, ringing_offsets.to(device)
