"""Noise and impulse responses in device memory. A batch then needs only the positions of its segments from the host."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True, kw_only=True, slots=True)
class ClipSegments:
    """`N` segments in a result of `draw`, which `apply` receives as a zero-padded tensor `[N, width]`."""

    bank_key: str
    clip_indices: NDArray[np.int64]
    clip_starts: NDArray[np.int64]
    """The first frame that is read. A segment that passes the end of its clip continues at frame 0."""
    row_starts: NDArray[np.int64]
    """The frame of its row at which each segment begins."""
    lengths: NDArray[np.int64]
    width: int


class ClipBank:
    """The clips of one corpus in one device tensor, to which each is appended on first use. One thread may use it.

    Args:
        clip_lengths: The frame count of each clip.
        decode_clips: Returns the concatenation of the clips with the given indices.
    """

    def __init__(
        self, clip_lengths: NDArray[np.int64], decode_clips: Callable[[NDArray[np.int64]], NDArray[np.float32]]
    ) -> None:
        self._clip_lengths = clip_lengths
        self._decode_clips = decode_clips
        # Frame 0 is the zero that padding is read from, so an offset of 0 means that a clip is not loaded.
        self._clip_offsets = np.zeros_like(clip_lengths)
        self._used_frame_count = 1
        self._frames: Tensor | None = None

    def prepare_read(self, segments: ClipSegments) -> BankRead:
        """Do the host's part of a read. Copy each result to the device and pass it to `read_segments`, in order."""
        clip_indices = segments.clip_indices
        new_indices = np.unique(clip_indices[self._clip_offsets[clip_indices] == 0])
        new_offset = self._used_frame_count
        new_frames = None
        if len(new_indices):
            new_frames = torch.from_numpy(self._decode_clips(new_indices))
            new_lengths = self._clip_lengths[new_indices]
            self._clip_offsets[new_indices] = new_offset + new_lengths.cumsum() - new_lengths
            self._used_frame_count += len(new_frames)
        columns = [
            self._clip_offsets[clip_indices],
            self._clip_lengths[clip_indices],
            segments.clip_starts - segments.row_starts,
            segments.row_starts,
            segments.row_starts + segments.lengths,
        ]
        positions = torch.from_numpy(np.array(columns, np.int32)[..., None])
        return BankRead(self, positions, segments.width, new_frames, new_offset)

    def read_segments(self, read: BankRead) -> Tensor:
        """Return the segments of `read`, float32 `[N, width]`."""
        if self._frames is None:
            self._frames = read.positions.new_zeros(1 + int(self._clip_lengths.sum()), dtype=torch.float32)
        if read.new_frames is not None:
            self._frames[read.new_offset : read.new_offset + len(read.new_frames)] = read.new_frames
        clip_offsets, clip_lengths, shifts, row_starts, row_ends = read.positions.unbind()
        row_frames = torch.arange(read.width, dtype=torch.int32, device=self._frames.device)
        indices = (row_frames + shifts).remainder_(clip_lengths).add_(clip_offsets)
        indices.mul_(row_frames >= row_starts).mul_(row_frames < row_ends)
        return self._frames.index_select(0, indices.view(-1)).view(indices.shape)


class BankRead(NamedTuple):
    """`ClipSegments` that are located in their bank, with the clips that it does not have yet."""

    bank: ClipBank
    positions: Tensor
    """int32 `[5, N, 1]`. One tensor needs only one copy to the device."""
    width: int
    new_frames: Tensor | None
    new_offset: int
