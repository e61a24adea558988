"""The batched mel spectrogram that all feature extractors share.

Each row is mirrored at its own length, not at the batch's width, so a sample's features do not depend on its batch.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from shardio.errors import SettingsError
from shardio.transforms.dsp import count_chunk_rows, create_fft_buffer, split_rows

_CPU_FILTERS_PER_BAND = 16


class FilterBand(NamedTuple):
    """Adjacent mel filters, restricted to the few FFT bins on which they are nonzero."""

    fft_bins: slice
    weights: Tensor
    """`[fft_bin_count, filter_count]`."""


class StftConfig(NamedTuple):
    """The parameters of a mel spectrogram, with its constant tensors on one device."""

    window: Tensor
    fft_size: int
    hop: int
    left_padding: int
    """The number of audio frames by which the first window starts before the audio."""
    padding_mode: Literal["reflect", "symmetric"]
    """As in `numpy.pad`: `symmetric` repeats the edge value, and `reflect` does not."""
    bands: list[FilterBand]


def split_into_bands(filters: Tensor, device: torch.device) -> list[FilterBand]:
    """Split the filterbank `filters`, `[fft_bins, mel_bins]`, into dense bands that omit most of its zeros.

    A GPU gets one band, because it multiplies the zeros in less time than further kernel launches take.
    """
    if filters.element_size() < 4:
        raise SettingsError(
            f"torchaudio cannot compute mel filters while torch's default dtype is {filters.dtype}. "
            "Call torch.set_default_dtype(torch.float32) before loading the first batch"
        )
    bands = []
    for weights in filters.split(_CPU_FILTERS_PER_BAND if device.type == "cpu" else filters.shape[1], dim=1):
        nonzero_bins = weights.any(1).nonzero()[:, 0].tolist() or [0]
        fft_bins = slice(nonzero_bins[0], nonzero_bins[-1] + 1)
        bands.append(FilterBand(fft_bins, weights[fft_bins].contiguous().to(device, torch.float32)))
    return bands


def write_windowed_frames(audio: Tensor, config: StftConfig, out: Tensor) -> None:
    """Fill `out`, `[B, frames, window_size]`, with the frames of `audio` times the window function."""
    torch.mul(audio.unfold(-1, config.window.shape[0], config.hop), config.window, out=out)


def compute_mel_energies(
    audio: Tensor,
    lengths: Tensor,
    config: StftConfig,
    frame_count: int,
    write_frames: Callable[[Tensor, StftConfig, Tensor], None] = write_windowed_frames,
) -> Tensor:
    """Return the mel power spectrogram `[B, frame_count, mel_bins]` of `audio`, `[B, T]`.

    Frames past a row's end have arbitrary finite values. `write_frames` does the framing and windowing.
    """
    mel_bin_count = sum(band.weights.shape[1] for band in config.bands)
    energies = audio.new_empty(audio.shape[0], frame_count, mel_bin_count)
    if not frame_count:
        return energies

    window_size = config.window.shape[0]
    framed_width = (frame_count - 1) * config.hop + window_size
    padding_indices, source_indices = _compute_mirror_indices(lengths, config)
    rows_per_chunk = min(count_chunk_rows(audio), audio.shape[0])
    # All chunks reuse this buffer. Its columns from `window_size` on stay zero, as the FFT's padding.
    frame_buffer = create_fft_buffer(audio, rows_per_chunk * frame_count, config.fft_size)
    for chunk, padding, sources, out in split_rows(rows_per_chunk, audio, padding_indices, source_indices, energies):
        padded = torch.nn.functional.pad(chunk, (config.left_padding, window_size))
        padded.scatter_(1, padding, padded.gather(1, sources))
        frames = frame_buffer[: chunk.shape[0] * frame_count]
        write_frames(padded[:, :framed_width], config, frames.view(-1, frame_count, config.fft_size)[..., :window_size])
        spectra = torch.fft.rfft(frames) if audio.is_cpu else torch.fft.rfft(frame_buffer)[: frames.shape[0]]
        _apply_filterbank(spectra, config.bands, out=out.flatten(0, 1))
    return energies


def _apply_filterbank(spectra: Tensor, bands: list[FilterBand], out: Tensor) -> None:
    """Fill `out`, `[N, mel_bins]`, with the filtered powers of `spectra`, `[N, fft_bins]`, which are overwritten."""
    powers = torch.add(*torch.view_as_real(spectra).square_().unbind(-1))
    for band, band_out in zip(bands, out.split(bands[0].weights.shape[1], 1), strict=True):
        torch.mm(powers[:, band.fft_bins], band.weights, out=band_out)


def _compute_mirror_indices(lengths: Tensor, config: StftConfig) -> tuple[Tensor, Tensor]:
    """Return the indices of the padding on both sides of each row, and the indices that they mirror.

    Both index the audio after `config.left_padding` has been prepended.
    """
    lengths = lengths[:, None]
    offsets = torch.arange(-config.left_padding, config.window.shape[0], device=lengths.device)
    # Negative offsets are relative to a row's start, and the others to its end.
    padding_indices = torch.where(offsets < 0, offsets, offsets + lengths)
    # Mirroring is periodic, which matters for a row that is shorter than its padding.
    is_symmetric = config.padding_mode == "symmetric"
    periods = 2 * (lengths if is_symmetric else lengths - 1)
    phases = padding_indices % periods.clamp_(min=1)
    source_indices = torch.minimum(phases, (periods - 1 if is_symmetric else periods) - phases)
    return padding_indices.add_(config.left_padding), source_indices.add_(config.left_padding)
