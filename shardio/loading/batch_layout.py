"""Where each sample of a `BatchPlan` goes in its batch. A row holds one sample, or several concatenated."""

from typing import NamedTuple

import numpy as np

from shardio.dataset.batch_plan import BatchPlan
from shardio.dataset.batch_spec import BatchSpec
from shardio.length_transforms.aligned_fields import count_labels
from shardio.length_transforms.lengths import Lengths


class AudioSlices(NamedTuple):
    """The layout of one audio field, in frames. The first three lists have one entry per sample, the rest per row."""

    source_starts: list[int]
    """The first frame that is read from the sample's recording."""
    frame_counts: list[int]
    row_offsets: list[int]
    """The frame of its row at which the sample is written."""
    decoded_lengths: list[int]
    """The row's length before the speed change."""
    lengths: list[int]
    """The row's length after the speed change."""
    has_gaps: bool = False
    """Whether rows have silence between their samples."""

    @classmethod
    def from_lengths(cls, lengths: list[int]) -> AudioSlices:
        """Return the layout of one complete recording per row."""
        zeros = [0] * len(lengths)
        return cls(zeros, lengths, zeros, lengths, lengths)


class BatchLayout:
    """The layout of all fields.

    Attributes:
        row_starts: The index of the first sample of each row.
        row_indices: The row of each sample.
        offsets: The frame at which each sample starts in its row, after the speed change.
        is_cropped: Whether each sample is shorter than its recording. Only set if the plan has crops.
        is_changed: Whether each sample is cropped or has its speed changed. Only set if the plan has crops.
    """

    def __init__(self, plan: BatchPlan, spec: BatchSpec) -> None:
        self._plan = plan
        self._spec = spec
        samples_per_row = np.ones(len(plan), np.int64) if plan.samples_per_row is None else plan.samples_per_row
        self.row_starts = samples_per_row.cumsum() - samples_per_row
        self.row_indices: list[int] = np.repeat(np.arange(len(samples_per_row)), samples_per_row).tolist()
        self.offsets = np.zeros(len(plan), np.int64)
        if crops := plan.crops:
            original_lengths = plan.stored_lengths[spec.schema.duration_field or ""]
            self.is_cropped = crops.source_lengths < original_lengths
            self.is_changed = self.is_cropped | (crops.output_lengths != original_lengths)
            lengths_with_gap = crops.output_lengths + spec.length_transforms.gap_frames
            starts = lengths_with_gap.cumsum() - lengths_with_gap
            self.offsets = starts - starts[self.row_starts][self.row_indices]

    def compute_audio_slices(self, name: str) -> AudioSlices:
        stored_lengths = self._plan.stored_lengths[name]
        crops = self._plan.crops
        if not crops or name not in self._spec.aligned_fields.audio_fields:
            return AudioSlices.from_lengths(stored_lengths.tolist())
        frame_counts = np.clip(stored_lengths - crops.start_frames, 0, crops.source_lengths)
        row_offsets = self._spec.length_transforms.compute_source_lengths(self.offsets, crops.speed_ids)
        has_audio = self._compute_row_maxima(stored_lengths) > 0
        return AudioSlices(
            source_starts=crops.start_frames.tolist(),
            frame_counts=frame_counts.tolist(),
            row_offsets=row_offsets.tolist(),
            decoded_lengths=(self._compute_row_maxima(row_offsets + frame_counts) * has_audio).tolist(),
            lengths=(self._compute_row_maxima(self.offsets + crops.output_lengths) * has_audio).tolist(),
            has_gaps=len(self.row_starts) < len(self._plan),
        )

    def compute_row_lengths(self, name: str) -> list[int]:
        """Return the length of each row of an audio field or array without reading it."""
        crops = self._plan.crops
        frame_rate = self._spec.aligned_fields.label_rates.get(name)
        if not crops or not frame_rate:
            return self.compute_audio_slices(name).lengths
        stored_lengths = self._plan.stored_lengths[name]
        sample_rate = self._spec.schema.duration_sample_rate
        retimed_counts = np.maximum(1, count_labels(crops.output_lengths / sample_rate, frame_rate))
        label_counts = np.where(self.is_changed, retimed_counts, stored_lengths)
        ends = (count_labels(self.offsets / sample_rate, frame_rate) + label_counts) * (stored_lengths > 0)
        last_samples = np.append(self.row_starts[1:], len(self._plan)) - 1
        return list(ends[last_samples].tolist())

    def _compute_row_maxima(self, values: Lengths) -> Lengths:
        return np.maximum.reduceat(values, self.row_starts)
