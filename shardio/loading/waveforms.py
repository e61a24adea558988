"""One audio field of a batch. Each sample is decoded directly into its position in the padded array."""

import threading
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardio.audio.decode import ChannelSelector
from shardio.audio.types import BytesLike
from shardio.errors import BadSampleError, CorruptDataError
from shardio.format.media import MediaEntry, read_audio
from shardio.loading.batch_layout import AudioSlices
from shardio.loading.buffers import BufferPool
from shardio.loading.stages import SpeedGroups, UnresampledAudio
from shardio.transforms.speed import change_speed

_PCM_SECONDS_PER_FRAME = 1e-9
_CODEC_SECONDS_PER_FRAME = 1e-8


class WaveformBatch:
    """A `[rows, channels, frames]` array and the unpadded size of each row.

    Args:
        row_indices: The row of each sample.
        entries: The media entry of each sample that has this field, by sample index.
        channel_selectors: That of each sample.
        channel_count: The size of the channel axis of the output, or None if it has no such axis.
        width: The padded length after the speed change.
        keep_int16: Use int16 if that is lossless for all samples.
    """

    def __init__(
        self,
        slices: AudioSlices,
        row_indices: list[int],
        entries: dict[int, MediaEntry],
        channel_selectors: list[ChannelSelector],
        *,
        channel_count: int | None,
        width: int,
        sample_rate: int,
        buffer_pool: BufferPool,
        keep_int16: bool,
    ) -> None:
        self._slices = slices
        self._row_indices = row_indices
        self._entries = entries
        self._channel_selectors = channel_selectors
        self._has_channel_axis = bool(channel_count)
        self._width = width
        self._sample_rate = sample_rate
        self._valid_lengths = slices.decoded_lengths
        self.lengths = list(slices.lengths)
        row_count = len(self.lengths)
        self.channel_counts = [0 if channel_count else 1] * row_count
        if channel_count:
            for sample_index, entry in entries.items():
                row = row_indices[sample_index]
                self.channel_counts[row] = max(self.channel_counts[row], entry["channels"])
        dtype = np.int16 if keep_int16 and all(map(self._is_int16, entries.values())) else np.float32
        shape = (row_count, channel_count or 1, max(width, *slices.decoded_lengths))
        self._acquire_values = partial(buffer_pool.acquire, shape, dtype)
        self._allocation_lock = threading.Lock()
        self._is_allocated = False
        self._placements = list(
            zip(slices.source_starts, slices.frame_counts, slices.row_offsets, row_indices, strict=True)
        )

    def _allocate_values(self) -> None:
        """The first use calls this. A batch that waited for a thread then reuses the memory of a consumed one."""
        with self._allocation_lock:
            if self._is_allocated:
                return
            self._values = self._acquire_values()
            self._channels_last = self._values.transpose(0, 2, 1)
            if self._slices.has_gaps:
                self._values.fill(0)
            self._is_allocated = True

    def is_partial_read(self, sample_index: int) -> bool:
        """Return whether the sample is a segment of its file, or is over a second shorter than it."""
        entry = self._entries[sample_index]
        seconds = self._slices.frame_counts[sample_index] / self._sample_rate
        return "start" in entry or seconds < entry["frames"] / entry["sample_rate"] - 1

    def get_sample_view(self, sample_index: int) -> NDArray[Any]:
        """Return the `[channels, frames]` that a sample occupies."""
        start = self._slices.row_offsets[sample_index]
        stop = start + self._slices.frame_counts[sample_index]
        return self._values[self._row_indices[sample_index], :, start:stop]

    def estimate_decode_seconds(self) -> float:
        """Return a lower bound of the time that decoding all samples spends without the GIL."""
        is_pcm = all(
            entry["format"] == "wav" and entry["sample_rate"] == self._sample_rate for entry in self._entries.values()
        )
        return sum(self._slices.frame_counts) * (_PCM_SECONDS_PER_FRAME if is_pcm else _CODEC_SECONDS_PER_FRAME)

    def decode_sample(self, sample_index: int, data: BytesLike) -> None:
        source_start, frame_count, offset, row = self._placements[sample_index]
        if not frame_count:
            return
        if not self._is_allocated:
            self._allocate_values()
        entry = self._entries[sample_index]
        output = self._channels_last[row, offset : offset + frame_count, : entry["channels"]]
        try:
            read_audio(output, data, entry, self._sample_rate, self._channel_selectors[sample_index], source_start)
        except BadSampleError as error:
            raise CorruptDataError(f"cannot be decoded: {error}") from None

    def zero_padding(self) -> None:
        """Finish decoding. Call this before any method that reads the values."""
        self._allocate_values()
        _, channel_count, width = self._values.shape
        is_valid_channel = np.arange(channel_count) < np.array(self.channel_counts)[:, None]
        valid_lengths = (np.array(self._valid_lengths)[:, None] * is_valid_channel).ravel()
        padded_indices = np.flatnonzero(valid_lengths < width)
        # NumPy would release the GIL for each row, which costs more than the write.
        memory = self._values.reshape(-1).data
        zeros = np.zeros(width, self._values.dtype).data
        starts = (padded_indices * width).tolist()
        for start, length in zip(starts, valid_lengths[padded_indices].tolist(), strict=True):
            memory[start + length : start + width] = zeros[length:]

    def apply_speeds(self, speed_groups: SpeedGroups, buffer_pool: BufferPool) -> None:
        audio = torch.from_numpy(self._values)
        self._values = change_row_speeds(
            audio, torch.tensor(self.lengths), speed_groups, self._width, buffer_pool
        ).numpy()

    def get_row_shapes(self) -> list[tuple[int, ...] | None]:
        """Return the shape of each row without padding, or None where the sample has no such audio."""
        shapes = zip(self.channel_counts, self.lengths, strict=True) if self._has_channel_axis else zip(self.lengths)
        return [shape if length else None for shape, length in zip(shapes, self._slices.lengths, strict=True)]

    def get_row(self, row: int) -> Tensor | None:
        """Return a view of `row` without padding, or None if it is empty."""
        if not self.lengths[row]:
            return None
        audio = torch.from_numpy(self._values[row, : self.channel_counts[row], : self.lengths[row]])
        return audio if self._has_channel_axis else audio[0]

    def replace_row(self, row: int, audio: Any, key: str) -> None:
        """Store the `audio` that `preprocess` returned for the sample `key`."""
        original = self.get_row(row)
        if original is None:
            return
        replacement = torch.as_tensor(audio).detach()
        if not replacement.is_floating_point():
            raise BadSampleError(
                f"sample {key!r}: preprocess must return floating-point audio, got {replacement.dtype}"
            )
        if replacement.ndim != original.ndim or np.greater(replacement.shape, original.shape).any():
            raise BadSampleError(
                f"sample {key!r}: preprocess changed the audio shape from {tuple(original.shape)} to "
                f"{tuple(replacement.shape)}. It can only shorten audio, so that the batch stays within its budget"
            )
        channel_count, length = (1, *replacement.shape)[-2:]
        self.channel_counts[row] = channel_count
        self.lengths[row] = length
        self._values[row, :channel_count, :length] = replacement.float().numpy()

    def shrink_width(self, width: int) -> None:
        """Pad the rows to `width` after `replace_row` has shortened them."""
        self._values = np.ascontiguousarray(self._values[:, :, :width])
        self._valid_lengths = self.lengths
        self.zero_padding()

    def list_unresampled_audio(self) -> list[UnresampledAudio]:
        """Return the rows that `to_tensor` leaves for the device to fill."""
        return []

    def to_tensor(self) -> Tensor:
        return torch.from_numpy(self._values if self._has_channel_axis else self._values[:, 0])

    def _is_int16(self, entry: MediaEntry) -> bool:
        is_mono = entry["channels"] == 1 and "select" not in entry
        return "int16" in entry and is_mono and entry["sample_rate"] == self._sample_rate


def change_row_speeds(
    audio: Tensor, lengths: Tensor, speed_groups: SpeedGroups, width: int, buffer_pool: BufferPool
) -> Tensor:
    """Return `audio` with each row resampled by its speed factor to its entry of `lengths`, padded to `width`."""
    shape = (*audio.shape[:-1], width)
    output = torch.from_numpy(buffer_pool.acquire(shape)) if audio.is_cpu else audio.new_empty(shape)
    if width:
        for factor, rows in speed_groups:
            change_speed(audio, factor, rows=rows, new_lengths=lengths, out=output)
    return output
