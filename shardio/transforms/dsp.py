"""Signal-processing primitives for batches. Rows are the first axis, and audio has time as its last axis."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# A CPU is fastest on chunks that fit its cache. On a GPU, the chunk size only bounds temporary memory.
_CPU_CHUNK_ELEMENTS = 2**18
_GPU_CHUNK_ELEMENTS = 2**23
# Torch does not cache FFT plans on the CPU. Above this size, planning costs as much as the FFT.
_MAX_CPU_CONVOLUTION_FFT_SIZE = 2**13
# One size for all filters. It covers one second at 16 kHz per partition, and each partition costs a kernel launch.
_GPU_CONVOLUTION_FFT_SIZE = 2**15
# A smaller FFT takes a GPU no longer than its kernel launch.
_MIN_GPU_FFT_ELEMENTS = 2**22


class SincFilter(NamedTuple):
    """A low-pass filter for resampling: a Kaiser-windowed sinc."""

    half_width: float
    """In frames."""
    cutoff: float
    """As a fraction of the Nyquist frequency."""
    kaiser_beta: float

    def compute_weights(self, distances: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the weights at `distances` in frames from the filter's center. They sum to 1 over the first axis."""
        kaiser_window = np.i0(self.kaiser_beta * np.sqrt(np.maximum(0, 1 - (distances / self.half_width) ** 2)))
        kaiser_window *= abs(distances) < self.half_width
        weights: NDArray[np.float64] = np.sinc(self.cutoff * distances) * kaiser_window
        weights /= weights.sum(0)
        return weights


def count_chunk_rows(batch: Tensor) -> int:
    """Return how many rows of `batch` to process at once, for their size and device."""
    row_elements = math.prod(batch.shape[1:])
    if batch.is_cpu:
        return max(1, _CPU_CHUNK_ELEMENTS // max(1, row_elements))
    # A convolution pads each row to a whole FFT, so its memory grows with the row count even if the rows are short.
    return max(1, _GPU_CHUNK_ELEMENTS // max(_GPU_CONVOLUTION_FFT_SIZE // 4, row_elements))


def split_rows(rows_per_chunk: int, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    """Return the corresponding chunks of `tensors`, as views. A single chunk, as is usual on a GPU, costs no call."""
    if tensors[0].shape[0] <= rows_per_chunk:
        return [tensors]
    return list(zip(*(tensor.split(rows_per_chunk) for tensor in tensors), strict=True))


def slice_rows(padded: Tensor, lengths: Sequence[int]) -> list[Tensor]:
    """Return the views `padded[row, :lengths[row]]`, with two torch calls in all if `padded` is contiguous."""
    if not padded.is_contiguous():
        return [row[:length] for row, length in zip(padded, lengths, strict=True)]
    width = padded.shape[1]
    sizes = [size for length in lengths for size in (min(length, width), max(0, width - length))]
    return list(padded.flatten(0, 1).split_with_sizes(sizes)[::2])


def create_fft_buffer(like: Tensor, row_count: int, row_size: int) -> Tensor:
    """Return zeros `[N, row_size]` for the input of an FFT, with `N >= row_count`.

    cuFFT needs a plan for each shape, and making one takes milliseconds. On a GPU, `N` is therefore a power of two.
    """
    if not like.is_cpu:
        row_count = round_up_to_power_of_two(max(row_count, _MIN_GPU_FFT_ELEMENTS // row_size))
    return like.new_zeros(row_count, row_size)


def apply_fft(fft: Callable[[Tensor, int], Tensor], blocks: Tensor, fft_size: int) -> Tensor:
    """Return `fft(blocks, fft_size)` for `torch.fft.rfft` or `irfft`, with one of a few fixed shapes on a GPU."""
    if blocks.is_cpu:
        return fft(blocks, fft_size)
    leading_shape = blocks.shape[:-1]
    block_count = math.prod(leading_shape)
    row_size = fft_size // 2 + 1 if blocks.dtype.is_complex else fft_size
    buffer = create_fft_buffer(blocks, block_count, row_size)
    buffer[:block_count, : blocks.shape[-1]].view(blocks.shape).copy_(blocks)
    return fft(buffer, fft_size)[:block_count].view(*leading_shape, -1)


def copy_from_host(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`. A copy to a GPU uses pinned memory, because a pageable one can synchronize."""
    if tensor.device == device:
        return tensor
    if tensor.is_cpu and device.type == "cuda":
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=True)


def unsqueeze_like(values: Tensor, batch: Tensor) -> Tensor:
    """Insert axes after the first one of `values`, `[B]` or `[B, T]`, so that it broadcasts over `batch`."""
    new_axes = (None,) * (batch.ndim - values.ndim)
    return values[:, *new_axes] if new_axes else values


def compute_row_norms(batch: Tensor) -> Tensor:
    """Return the L2 norm of each row, `[B]`."""
    norms: Tensor = torch.linalg.vector_norm(batch, dim=tuple(range(1, batch.ndim)))
    return norms


def compute_gains(target_norms: Tensor, actual_norms: Tensor) -> Tensor:
    """Return `target_norms / actual_norms`, or 0 for a silent row, which no gain would change."""
    return (target_norms / actual_norms).nan_to_num_(nan=0.0, posinf=0.0)


def clear_padding(audio: Tensor, lengths: Tensor) -> Tensor:
    """Zero each row of `audio` from its length on, in place, and return `audio`. All values must be finite."""
    # On a CPU, an integer mask from arithmetic is twice as fast as a boolean mask.
    frame_indices = torch.arange(audio.shape[-1], dtype=torch.int32, device=audio.device)
    mask = (lengths.int()[:, None] - frame_indices).clamp_(0, 1)
    return audio.mul_(unsqueeze_like(mask, audio))


def extract_windows(audio: Tensor, *, start: int, size: int, hop: int, count: int) -> Tensor:
    """Return sliding windows `[..., count, size]` of zero-padded `audio`. The first begins at `start` <= 0."""
    end = start + (count - 1) * hop + size
    padded = torch.nn.functional.pad(audio, (-start, end - audio.shape[-1]))  # Negative padding truncates.
    return padded.unfold(-1, size, hop)


def convolve(audio: Tensor, impulse_responses: Tensor, zero_delay_tap: int = 0) -> Tensor:
    """Convolve the rows of `audio` with `impulse_responses`, by uniformly partitioned overlap-save.

    Args:
        audio: `[B, ..., T]`.
        impulse_responses: `[B, taps]`, or `[1, taps]` to filter all rows with the same one.
        zero_delay_tap: The index of the tap that causes no delay.

    Returns:
        The filtered audio, with the shape of `audio`.
    """
    end = zero_delay_tap + audio.shape[-1]
    tap_count = max(1, min(impulse_responses.shape[-1], end))
    fft_size = _GPU_CONVOLUTION_FFT_SIZE
    if audio.is_cpu:
        fft_size = min(_MAX_CPU_CONVOLUTION_FFT_SIZE, round_up_to_power_of_two(4 * tap_count))
    overlap = min(tap_count, fft_size // 2)
    hop = fft_size - overlap

    block_count = max(1, math.ceil(end / hop))
    blocks = extract_windows(audio, start=-overlap, size=fft_size, hop=hop, count=block_count)
    block_spectra = apply_fft(torch.fft.rfft, blocks, fft_size)
    partition_count = math.ceil(tap_count / overlap)
    partitions = extract_windows(impulse_responses, start=0, size=overlap, hop=overlap, count=partition_count)
    partition_spectra = apply_fft(torch.fft.rfft, partitions, fft_size)
    first_spectrum, *later_spectra = partition_spectra[:, :, *(None,) * (audio.ndim - 1)].unbind(1)

    # The partition at index `delay` of the impulse response is multiplied with the block that is `delay` hops earlier.
    output_spectra = block_spectra * first_spectrum
    for delay, partition_spectrum in enumerate(later_spectra, start=1):
        output_spectra[..., delay:, :].addcmul_(block_spectra[..., :-delay, :], partition_spectrum)
    output_blocks = apply_fft(torch.fft.irfft, output_spectra, fft_size)[..., overlap:]
    return output_blocks.flatten(-2)[..., zero_delay_tap:end]


def round_up_to_power_of_two(size: int) -> int:
    """Return the smallest power of two that is >= `size`."""
    return 1 << (size - 1).bit_length()
