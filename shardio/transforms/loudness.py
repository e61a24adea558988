"""Measurement and normalization of integrated loudness, as specified by ITU-R BS.1770."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from shardio.transforms.base import WAVEFORM_FLOW, Batch, Context, Transform
from shardio.transforms.dsp import (
    clear_padding,
    convolve,
    count_chunk_rows,
    extract_windows,
    split_rows,
    unsqueeze_like,
)
from shardio.validation import Bounds, validate_fields

_OFFSET_DB = -0.691
_ABSOLUTE_GATE_LUFS = -70.0
_ABSOLUTE_GATE_POWER = 10 ** ((_ABSOLUTE_GATE_LUFS - _OFFSET_DB) / 10)
_RELATIVE_GATE_RATIO = 0.1
# Gating blocks are 400 ms long and overlap by 75%.
_HOPS_PER_SECOND = 10
_HOPS_PER_BLOCK = 4

_SHELF_HZ = 1500
_SHELF_GAIN_DB = 4
_HIGH_PASS_HZ = 38


@dataclass(frozen=True, kw_only=True, slots=True)
class NormalizeLoudness(Transform):
    """Scale each sample to a target integrated loudness (ITU-R BS.1770), without clipping.

    Channels have equal weights. A sample shorter than 400 ms is measured as one block, and a sample that never reaches
    -70 LUFS is unchanged.

    Attributes:
        lufs: The target loudness, from -70 to 0.

    Raises:
        SettingsError: If a setting is invalid.

    Example:
        transforms = [NormalizeLoudness(lufs=-23)]
    """

    lufs: Annotated[float, Bounds(_ABSOLUTE_GATE_LUFS, 0)] = -25.0
    needs_audio = True
    data_flow = WAVEFORM_FLOW

    def __post_init__(self) -> None:
        validate_fields(self)

    def draw(self, context: Context) -> int:
        """Return the sample rate, which the batch does not contain."""
        return context.sample_rate

    def apply(self, batch: Batch, drawn: int) -> Batch:
        normalize_loudness(batch["audio"], batch["audio_lens"], sample_rate=drawn, lufs=self.lufs)
        return batch


def normalize_loudness(audio: Tensor, lengths: Tensor, sample_rate: int, lufs: float) -> Tensor:
    """Scale each row of `audio` to `lufs`, in place and without clipping. Silent rows are unchanged."""
    gains_db = lufs - measure_loudness(audio, lengths, sample_rate)
    gains = torch.exp(gains_db * (math.log(10) / 20)).nan_to_num(nan=1.0, posinf=1.0)
    return audio.mul_(unsqueeze_like(gains, audio))


def measure_loudness(audio: Tensor, lengths: Tensor, sample_rate: int) -> Tensor:
    """Return the LUFS of each row of `audio`, `[B, T]` or `[B, C, T]`, or `-inf` if no block of it reaches -70.

    Channels have equal weights. A row shorter than the standard's 400 ms block is measured as one block.
    """
    hop = round(sample_rate / _HOPS_PER_SECOND)
    block_length = _HOPS_PER_BLOCK * hop
    hop_energies = _compute_hop_energies(audio, lengths, sample_rate, hop)
    block_powers = hop_energies.unfold(1, _HOPS_PER_BLOCK, 1).sum(-1) / lengths.clamp(1, block_length)[:, None]

    last_block_indices = ((lengths - block_length).float() / hop).round().clamp(min=0)
    is_included = torch.arange(block_powers.shape[1], device=audio.device) <= last_block_indices[:, None]
    is_included &= block_powers > _ABSOLUTE_GATE_POWER
    is_included &= block_powers > _RELATIVE_GATE_RATIO * _compute_gated_mean(block_powers, is_included)[:, None]
    return 10 * _compute_gated_mean(block_powers, is_included).log10() + _OFFSET_DB


def _compute_hop_energies(audio: Tensor, lengths: Tensor, sample_rate: int, hop: int) -> Tensor:
    """Return `[B, hop_count]`: the K-weighted energy of every `hop` frames, summed over channels."""
    hop_count = max(_HOPS_PER_BLOCK, math.ceil(audio.shape[-1] / hop))
    k_weighting = _create_k_weighting_filter(sample_rate, audio.device)
    energies = audio.new_empty(len(audio), hop_count)
    for chunk, chunk_lengths, out in split_rows(count_chunk_rows(audio), audio, lengths, energies):
        weighted = clear_padding(convolve(chunk, k_weighting), chunk_lengths)
        windows = extract_windows(weighted, start=0, size=hop, hop=hop, count=hop_count)
        norms = torch.linalg.vector_norm(windows, dim=-1)
        torch.sum(norms.square().reshape(len(norms), -1, hop_count), 1, out=out)
    return energies


def _compute_gated_mean(block_powers: Tensor, is_included: Tensor) -> Tensor:
    return (block_powers * is_included).sum(1) / is_included.sum(1).clamp(min=1)


@cache
def _create_k_weighting_filter(sample_rate: int, device: torch.device) -> Tensor:
    """Return the impulse response `[1, taps]` of a high shelf followed by a high-pass. It decays within 50 ms."""
    # The bilinear transform: `s` is the Laplace variable, normalized to each filter's corner frequency.
    warped_frequencies = 1j * np.tan(np.pi * np.fft.rfftfreq(sample_rate))
    s = warped_frequencies / np.tan(np.pi * _SHELF_HZ / sample_rate)
    gain = 10 ** (_SHELF_GAIN_DB / 40)
    shelf = gain * (gain * s**2 + np.sqrt(2 * gain) * s + 1) / (s**2 + np.sqrt(2 * gain) * s + gain)
    s = warped_frequencies / np.tan(np.pi * _HIGH_PASS_HZ / sample_rate)
    high_pass = (s / (s + 1)) ** 2
    impulse_response = np.fft.irfft(shelf * high_pass, sample_rate)[None, : sample_rate // 20]
    return torch.tensor(impulse_response, dtype=torch.float32).to(device)
