"""The audio clips of a batch of conversations. Each has its own row of the audio, where it is treated as a sample."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray

from shardio.corpus.reader import MediaRef
from shardio.dataset.batch_plan import ClipPlan
from shardio.dataset.batch_spec import BatchSpec
from shardio.dataset.schema import CLIP_KEYS
from shardio.format.media import get_batch_keys
from shardio.loading.batch_layout import AudioSlices
from shardio.sampling.constraints import CLIPS_FIELD
from shardio.transforms.base import Batch


class ClipLayout:
    """Maps between the samples of a batch and the rows of its clips.

    A batch without clips gets one empty row until its transforms have run, so that they need not support zero rows.

    Attributes:
        sample_indices: The sample of each row.
        rows_by_sample: The rows of each sample's clips.
    """

    def __init__(self, clips: ClipPlan, sample_count: int, spec: BatchSpec) -> None:
        self._clips = clips
        self._spec = spec
        self._token_counts = spec.audio_token_counter(clips.lengths) if spec.audio_token_counter else None
        self._token_starts = np.zeros(0, np.int64)
        self.sample_indices: list[int] = clips.sample_indices.tolist() or [0]
        edges = clips.sample_indices.searchsorted(np.arange(sample_count + 1)).tolist()
        self.rows_by_sample = [range(start, stop) for start, stop in pairwise(edges)]

    def compute_audio_slices(self) -> AudioSlices:
        slices = AudioSlices.from_lengths(self._clips.stored_lengths.tolist() or [0])
        return slices._replace(lengths=self._clips.lengths.tolist() or [0])

    def assign_rows(self, media_refs: list[MediaRef]) -> list[MediaRef]:
        """Return `media_refs`, with each clip renamed to `CLIPS_FIELD` and indexed by its own row."""
        names = [self._spec.schema.clip_fields[index] for index in self._clips.field_indices.tolist()]
        rows = {clip: row for row, clip in enumerate(zip(self.sample_indices, names, strict=False))}
        assigned_refs = []
        for media in media_refs:
            if media.name not in self._spec.schema.clip_fields:
                assigned_refs.append(media)
            elif (row := rows.get((media.row_index, media.name))) is not None:
                assigned_refs.append(replace(media, row_index=row, name=CLIPS_FIELD))
        return assigned_refs

    def list_token_counts(self) -> list[list[int]]:
        """Return the audio token count of each clip, by sample."""
        counts = [] if self._token_counts is None else self._token_counts.tolist()
        return [counts[rows.start : rows.stop] for rows in self.rows_by_sample]

    def set_token_starts(self, starts_by_sample: list[NDArray[np.int64]]) -> None:
        self._token_starts = np.concatenate(starts_by_sample)

    def build_batch_entries(self) -> Batch:
        """Return the `CLIP_KEYS` that apply."""
        arrays = {"clip_sample_indices": self._clips.sample_indices}
        if self._token_counts is not None:
            arrays["clip_token_counts"] = self._token_counts
        if self._spec.chat:
            arrays["clip_token_starts"] = self._token_starts
        return {key: torch.tensor(values) for key, values in arrays.items()}


def list_clip_keys(batch: Batch, spec: BatchSpec) -> list[str]:
    """Return the keys of `batch` that have one entry per clip."""
    is_computed = "features" not in spec.schema.array_fields
    keys = [*get_batch_keys(CLIPS_FIELD), *(get_batch_keys("features") if is_computed else ()), *CLIP_KEYS]
    return [key for key in keys if isinstance(batch.get(key), torch.Tensor)]
