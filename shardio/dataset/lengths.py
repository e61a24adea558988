"""The length of each sample, before and after length transforms."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardio.audio.decode import compute_resampled_length
from shardio.dataset.audio_tokens import AudioTokenCounter
from shardio.dataset.batch_plan import ClipPlan
from shardio.dataset.sample_ids import SampleIdMap, SampleLocations
from shardio.dataset.schema import BatchSchema
from shardio.format.manifest import count_packed_samples
from shardio.length_transforms.aligned_fields import AlignedFields
from shardio.length_transforms.lengths import CropParams, Lengths, LengthTransforms
from shardio.sampling.blocks import SampleIds
from shardio.sampling.concat import ConcatConfig
from shardio.sampling.constraints import (
    CLIP_COUNT_KEY,
    CLIPS_FIELD,
    DUPLICATE_KEY,
    LONGEST_CLIP_KEY,
    SPEED_KEY,
    LengthsByField,
    format_audio_token_key,
)
from shardio.sampling.rng import RngStream, hash_sample_ids

_MAX_COPY_IDS = 16


@dataclass(frozen=True)
class LengthCalculator:
    """Computes lengths as pure functions of the index, the seed and the epoch. Audio is in output frames."""

    id_map: SampleIdMap
    schema: BatchSchema
    length_transforms: LengthTransforms
    aligned_fields: AlignedFields
    columns: dict[str, NDArray[Any]]
    """Token counts and category ids, by text id."""
    seed: int
    copies_per_source: NDArray[np.int64] | None = None
    """For each source of a mix, how often one sample can occur in a rank's partition of a shuffle buffer."""
    audio_token_counter: AudioTokenCounter | None = None
    encoded_fields: Sequence[str] = ()
    """The fields that `audio_token_counter` applies to."""

    @property
    def field_names(self) -> set[str]:
        """The keys of the lengths that this calculator returns."""
        return {*self._measured_fields, *self.columns, *map(format_audio_token_key, self.encoded_fields)}

    @cached_property
    def _measured_fields(self) -> list[str]:
        """Before `annotate` added media to a text-only corpus, its states were sorted by "audio", of length 0."""
        is_packed_without_media = not any(map(count_packed_samples, self.id_map.corpus.media.values()))
        return list(dict.fromkeys([*self.schema.measured_fields, *(["audio"] if is_packed_without_media else [])]))

    def get_stored_lengths(self, name: str, locations: SampleLocations) -> Lengths:
        """Return the lengths of the complete recordings or arrays in the field `name`: 0 where a sample has none."""
        if name == CLIPS_FIELD and self.schema.clip_fields:
            return reduce(np.add, self._iterate_clip_lengths(locations))
        return self._read_lengths(name, locations, self.schema.sample_rates.get(name))

    def plan_clips(self, locations: SampleLocations, crops: CropParams | None) -> ClipPlan:
        """Return the clips of the samples of one batch."""
        lengths_by_field = np.stack(list(self._iterate_clip_lengths(locations)), axis=1)
        sample_indices, field_indices = lengths_by_field.nonzero()
        stored_lengths = lengths_by_field[sample_indices, field_indices]
        speed_ids = crops.speed_ids[sample_indices] if crops else 0
        lengths = self.length_transforms.compute_output_lengths(stored_lengths, speed_ids)
        return ClipPlan(sample_indices, field_indices, stored_lengths, lengths)

    def get_original_lengths(self, locations: SampleLocations) -> Lengths:
        """Return the stored lengths of the audio that durations refer to."""
        return self.get_stored_lengths(self.schema.duration_field or "", locations)

    def get_window_lengths(self, locations: SampleLocations) -> Lengths:
        """Return the lengths after `Windows`, before any random crop or speed change."""
        return self.length_transforms.compute_window_lengths(
            self.get_original_lengths(locations), locations.window_indices
        )

    def get_max_lengths(self, locations: SampleLocations) -> LengthsByField:
        """Return the maximum length of each field over all random crops and speeds."""
        if not self.length_transforms:
            return self._get_field_lengths(locations, None)
        max_lengths = self.length_transforms.compute_max_lengths(self.get_window_lengths(locations))
        speed_factors = self.length_transforms.speed_factors
        return self._get_field_lengths(locations, max_lengths, speed_factors.index(min(speed_factors)))

    def compute_crops(self, epoch: int, sample_ids: SampleIds, locations: SampleLocations) -> CropParams:
        """Return the crop and speed of each sample in `epoch`. The windows of one recording share an offset."""
        first_window_ids = sample_ids - np.asarray(locations.window_indices, sample_ids.dtype)
        speed_hashes = hash_sample_ids(self.seed, RngStream.SPEED, epoch, sample_ids)
        offset_hashes = hash_sample_ids(self.seed, RngStream.OFFSET, epoch, first_window_ids)
        original_lengths = self.get_original_lengths(locations)
        return self.length_transforms.compute_crop_params(
            original_lengths, locations.window_indices, speed_hashes, offset_hashes
        )

    def compute_lengths(self, epoch: int, sample_ids: SampleIds) -> LengthsByField:
        """Return the sampler's input: the length of each field in `epoch`, and the grouping keys."""
        locations = self.id_map.locate_samples(sample_ids)
        group_keys = {}
        if self.copies_per_source is not None or self.id_map.has_alt_text:
            group_keys[DUPLICATE_KEY] = self._compute_copy_ids(sample_ids, locations)
        if not self.length_transforms:
            return self._get_field_lengths(locations, None) | group_keys
        crops = self.compute_crops(epoch, sample_ids, locations)
        lengths = self._get_field_lengths(locations, crops.output_lengths, crops.speed_ids)
        return lengths | group_keys | {SPEED_KEY: crops.speed_ids}

    def build_concat_config(self) -> ConcatConfig | None:
        concatenate = self.length_transforms.concatenate
        if not concatenate:
            return None
        gap = self.length_transforms.gap_frames
        gaps = dict.fromkeys(self.aligned_fields.audio_fields, gap)
        for name in self.aligned_fields.label_rates:
            gaps[name] = math.ceil(gap * self._get_labels_per_frame(name))
        main_field = self.aligned_fields.audio_fields[0]
        return ConcatConfig(
            main_field, gaps, round(100 * concatenate.duration_factor), self.length_transforms.max_concat_length
        )

    def _compute_copy_ids(self, sample_ids: SampleIds, locations: SampleLocations) -> Lengths:
        """Return ids that differ between the samples in a shuffle buffer that have the same audio."""
        copy_counts: Any = 1
        if self.copies_per_source is not None:
            copy_counts = self.copies_per_source[self.id_map.get_source_ids(locations.row_ids)]
        pass_indices = (sample_ids.astype(np.uint64) >> 32).astype(np.int64)
        copy_ids: Lengths = (pass_indices % copy_counts + copy_counts * locations.alternative_indices) % _MAX_COPY_IDS
        return copy_ids

    def _get_field_lengths(
        self, locations: SampleLocations, transformed_lengths: Lengths | None, speed_ids: Lengths | int = 0
    ) -> LengthsByField:
        lengths = {name: column[locations.text_ids].astype(np.int64) for name, column in self.columns.items()}
        for name in self._measured_fields:
            if name == CLIPS_FIELD and self.schema.clip_fields:
                lengths |= self._measure_clips(locations, speed_ids)
                continue
            stored_lengths = self.get_stored_lengths(name, locations)
            if transformed_lengths is not None and name in self.aligned_fields.audio_fields:
                lengths[name] = transformed_lengths
            elif transformed_lengths is not None and name in self.aligned_fields.label_rates:
                # This is an upper bound: an array keeps its stored length if its audio happens to be unchanged.
                label_counts = np.ceil(transformed_lengths * self._get_labels_per_frame(name)).astype(np.int64)
                may_be_unchanged = transformed_lengths >= self.get_original_lengths(locations)
                lengths[name] = np.maximum(label_counts * (stored_lengths > 0), stored_lengths * may_be_unchanged)
            else:
                lengths[name] = stored_lengths
        if (counter := self.audio_token_counter) and not self.schema.clip_fields:
            lengths |= {format_audio_token_key(name): counter(lengths[name]) for name in self.encoded_fields}
        return lengths

    def _measure_clips(self, locations: SampleLocations, speed_ids: Lengths | int) -> LengthsByField:
        """Reduce one clip field at a time: a shuffle buffer's lengths in all of them could take gigabytes."""
        token_key = format_audio_token_key(CLIPS_FIELD)
        totals: defaultdict[str, Any] = defaultdict(int)
        for lengths in self._iterate_clip_lengths(locations):
            if self.length_transforms:
                lengths = self.length_transforms.compute_output_lengths(lengths, speed_ids)
            totals[CLIPS_FIELD] += lengths
            totals[CLIP_COUNT_KEY] += lengths > 0
            totals[LONGEST_CLIP_KEY] = np.maximum(totals[LONGEST_CLIP_KEY], lengths)
            if self.audio_token_counter:
                totals[token_key] += self.audio_token_counter(lengths)
        return totals

    def _iterate_clip_lengths(self, locations: SampleLocations) -> Iterator[Lengths]:
        sample_rate = self.schema.sample_rates[CLIPS_FIELD]
        return (self._read_lengths(name, locations, sample_rate) for name in self.schema.clip_fields)

    def _read_lengths(self, stored_name: str, locations: SampleLocations, sample_rate: int | None) -> Lengths:
        corpus = self.id_map.corpus
        lengths: Lengths = corpus.read_frame_counts(stored_name)[locations.row_ids].astype(np.int64)
        if not sample_rate or corpus.media[stored_name]["sample_rates"].keys() == {str(sample_rate)}:
            return lengths
        stored_rates = corpus.read_sample_rates(stored_name)[locations.row_ids].astype(np.int64)
        return compute_resampled_length(lengths, stored_rates, sample_rate)

    def _get_labels_per_frame(self, name: str) -> float:
        return self.aligned_fields.label_rates[name] / self.schema.duration_sample_rate
