"""Sample rate conversion of whole batches, for audio that is already on a GPU.

The filter is four times as long as that of speed perturbation, and rates such as 22,254 Hz have thousands of phases.
So it is applied by overlap-save instead of as a matrix product, which also makes it independent of TF32 and autocast.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardio.transforms.dsp import (
    SincFilter,
    apply_fft,
    count_chunk_rows,
    extract_windows,
    round_up_to_power_of_two,
    split_rows,
)

# Fitted to soxr's default quality, at the lower of the two rates. It is flat up to 0.913 of the Nyquist frequency, and
# attenuates by 125 dB from that frequency on.
_FILTER = SincFilter(half_width=97, cutoff=0.956872, kaiser_beta=13.04)
# A block is at least this many times as long as the margin that is discarded at each of its ends.
_MIN_MARGINS_PER_BLOCK = 16


class _BlockLayout(NamedTuple):
    """The overlapping blocks at one sample rate, in frames."""

    size: int
    margin: int

    @property
    def hop(self) -> int:
        return self.size - 2 * self.margin


def resample_batch(audio: Tensor, source_rate: int, target_rate: int) -> Tensor:
    """Resample `audio` on its device.

    The difference from soxr's default quality is at least 60 dB below the signal for speech, and 50 dB for white noise.

    Args:
        audio: Zero-padded float32 `[..., frames]`.
        source_rate: The sample rate of `audio`, in Hz.
        target_rate: The sample rate of the result, in Hz.

    Returns:
        float32 `[..., ceil(frames * target_rate / source_rate)]`, or `audio` itself if the rates are equal. The filter
        rings past the end of a padded row, so pass the result to `clear_padding`.
    """
    if source_rate == target_rate:
        return audio
    width = -(-audio.shape[-1] * target_rate // source_rate)
    output = audio.new_empty(*audio.shape[:-1], width)
    if not output.numel():
        return output

    source, target, gains = _design_blocks(source_rate, target_rate, audio.device)
    block_count = math.ceil(width / target.hop)
    input_rows = audio.reshape(-1, audio.shape[-1])
    output_rows = output.view(-1, width)
    rows_per_chunk = min(count_chunk_rows(input_rows), count_chunk_rows(output_rows))
    for inputs, outputs in split_rows(rows_per_chunk, input_rows, output_rows):
        blocks = extract_windows(inputs, start=-source.margin, size=source.size, hop=source.hop, count=block_count)
        spectra = apply_fft(torch.fft.rfft, blocks, source.size)[..., : gains.shape[0]] * gains
        resampled_blocks = apply_fft(torch.fft.irfft, spectra, target.size)[..., target.margin : -target.margin]
        outputs.copy_(resampled_blocks.flatten(1)[:, :width])
    return output


@lru_cache(maxsize=64)
def _design_blocks(
    source_rate: int, target_rate: int, device: torch.device
) -> tuple[_BlockLayout, _BlockLayout, Tensor]:
    """Return the blocks at both rates, and the gain of each FFT bin up to the lower Nyquist frequency."""
    # Blocks and margins consist of periods: the shortest duration that is a whole number of frames at both rates.
    source_period = source_rate // math.gcd(source_rate, target_rate)
    target_period = target_rate // math.gcd(source_rate, target_rate)
    margin_periods = math.ceil(_FILTER.half_width / min(source_period, target_period))
    block_periods = round_up_to_power_of_two(_MIN_MARGINS_PER_BLOCK * margin_periods)
    source = _BlockLayout(block_periods * source_period, margin_periods * source_period)
    target = _BlockLayout(block_periods * target_period, margin_periods * target_period)

    # The filter is sampled at half frames, so that its transition band does not alias.
    size = min(source.size, target.size)
    weights = _FILTER.compute_weights(np.arange(-size, size) / 2)
    gains = np.fft.rfft(np.fft.ifftshift(weights)).real[: size // 2 + 1] * (target_rate / source_rate)
    return source, target, torch.tensor(gains, dtype=torch.float32).to(device)
