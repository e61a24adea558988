"""`BatchPlan`: the message from the sampler to the decoder."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardio.dataset.schema import BatchSchema
from shardio.length_transforms.lengths import CropParams, Lengths
from shardio.sampling.blocks import SampleIds
from shardio.sampling.concat import IndexArray
from shardio.sampling.sampler import SamplerState


class ClipPlan(NamedTuple):
    """The audio clips of a batch of conversations, in order. Arrays have one entry per clip."""

    sample_indices: NDArray[np.intp]
    field_indices: NDArray[np.intp]
    """The indices into `BatchSchema.clip_fields`."""
    stored_lengths: Lengths
    lengths: Lengths
    """After the speed change."""

    def select_samples(self, is_selected: NDArray[np.bool_]) -> ClipPlan:
        clips = ClipPlan(*(values[is_selected[self.sample_indices]] for values in self))
        return clips._replace(sample_indices=is_selected.cumsum()[clips.sample_indices] - 1)


@dataclass(frozen=True, kw_only=True, slots=True)
class BatchPlan:
    """Everything that the sampler has decided about one batch of one rank. Arrays have one entry per sample."""

    sample_ids: SampleIds
    """They seed the random generators of hooks and transforms."""
    row_ids: NDArray[Any]
    source_ids: NDArray[Any]
    alternative_indices: NDArray[Any]
    window_indices: NDArray[Any]
    stored_lengths: dict[str, Lengths]
    """The length of each audio field and array before cropping, and each token count that a budget depends on."""
    crops: CropParams | None
    """None without length transforms."""
    samples_per_row: IndexArray | None
    """With `Concatenate`, how many consecutive samples each row of the batch holds. It has one entry per row."""
    is_repeat: bool
    next_state: SamplerState
    """The sampler state after every rank has taken this step."""
    clips: ClipPlan | None = None
    """None unless the dataset has `BatchSchema.clip_fields`."""

    def __len__(self) -> int:
        return len(self.sample_ids)

    @property
    def epoch(self) -> int:
        return self.next_state.epoch

    def get_seconds(self, schema: BatchSchema) -> NDArray[np.float64] | float:
        """Return the duration of each sample's main audio, or 0 if the batches have none."""
        if not schema.sample_rate or schema.length_field not in self.stored_lengths:
            return 0.0
        return (
            self.crops.output_lengths if self.crops else self.stored_lengths[schema.length_field]
        ) / schema.sample_rate

    def drop_samples(self, indices: list[int]) -> BatchPlan:
        """Return the plan without the samples at `indices`."""
        is_kept = np.ones(len(self), bool)
        is_kept[indices] = False
        samples_per_row = None
        if self.samples_per_row is not None:
            row_indices = np.repeat(np.arange(len(self.samples_per_row)), self.samples_per_row)
            counts = np.bincount(row_indices[is_kept])
            samples_per_row = counts[counts > 0]
        return replace(
            self,
            sample_ids=self.sample_ids[is_kept],
            row_ids=self.row_ids[is_kept],
            source_ids=self.source_ids[is_kept],
            alternative_indices=self.alternative_indices[is_kept],
            window_indices=self.window_indices[is_kept],
            stored_lengths={name: lengths[is_kept] for name, lengths in self.stored_lengths.items()},
            crops=self.crops and CropParams(*(values[is_kept] for values in self.crops)),
            samples_per_row=samples_per_row,
            clips=self.clips and self.clips.select_samples(is_kept),
        )
