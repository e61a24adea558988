"""The audio fields of a batch during the decode stage: their memory, their decoding, and their speed and loudness."""

import math
from typing import Any

import numpy as np
import torch

from shardio.corpus.reader import MediaRef
from shardio.dataset.batch_plan import BatchPlan
from shardio.dataset.config import Sample
from shardio.dataset.schema import get_sample_channel
from shardio.format.media import MediaEntry
from shardio.loading.batch_layout import AudioSlices, BatchLayout
from shardio.loading.clips import ClipLayout
from shardio.loading.device_resampling import DeviceWaveformBatch
from shardio.loading.packed_batch import list_flat_fields, to_single_row
from shardio.loading.stages import SpeedGroups, StageResources
from shardio.loading.waveforms import WaveformBatch
from shardio.sampling.constraints import CLIPS_FIELD
from shardio.storage.fetcher import MIN_MAPPED_BYTES
from shardio.transforms.loudness import measure_loudness


class BatchAudioDecoder:
    """The audio of one attempt to decode `plan`.

    Attributes:
        clips: The layout of `CLIPS_FIELD` if the samples are conversations.
        slices: The layout of each measured audio field, also if it is not loaded.
        waveforms: The loaded fields, after `allocate_waveforms`.
    """

    def __init__(self, plan: BatchPlan, layout: BatchLayout, resources: StageResources) -> None:
        self._plan = plan
        self._layout = layout
        self._resources = resources
        self._spec = resources.spec
        self._schema = resources.spec.schema
        self.clips = plan.clips and ClipLayout(plan.clips, len(plan), resources.spec)
        self.slices = {name: self._compute_slices(name) for name in self._schema.sample_rates}
        self.waveforms: dict[str, WaveformBatch] = {}

    def get_sample_index(self, media: MediaRef) -> int:
        """Return the sample that `media` belongs to. A clip's `row_index` is its own row."""
        clips = self._get_clips(media.name)
        return clips.sample_indices[media.row_index] if clips else media.row_index

    def allocate_waveforms(self, audio_refs: list[MediaRef], samples: list[Sample], widths: dict[str, int]) -> None:
        schema = self._schema
        channel_selectors: list[Any] = [self._spec.channel_selector] * len(samples)
        if schema.channel_field:
            channel_selectors = [get_sample_channel(sample, schema.channel_field) for sample in samples]
        for name in schema.audio_fields:
            if name in schema.loaded_fields:
                entries = {media.row_index: media.entry for media in audio_refs if media.name == name}
                self.waveforms[name] = self._create_waveform_batch(name, entries, channel_selectors, widths[name])

    def get_read_options(self, audio_refs: list[MediaRef]) -> dict[str, Any]:
        """Return the arguments with which `read_media` decodes `audio_refs` into `waveforms`."""
        waveforms = self.waveforms
        return {
            "consumers": {name: audio.decode_sample for name, audio in waveforms.items()},
            "decode_seconds": sum(audio.estimate_decode_seconds() for audio in waveforms.values()),
            # A large file of which only a part is decoded is memory-mapped, so that the rest is not read again.
            "mapped_indices": {
                index
                for index, media in enumerate(audio_refs)
                if media.byte_range.size >= MIN_MAPPED_BYTES and waveforms[media.name].is_partial_read(media.row_index)
            },
        }

    def normalize_loudness(self, lufs: float) -> float:
        """Scale each concatenated sample and its aligned audio so that it has `lufs`, and return the threads' time."""
        aligned_audio = [self.waveforms[name] for name in self._spec.aligned_fields.audio_fields]
        sample_rate = self._schema.duration_sample_rate

        def normalize_sample(sample_index: int) -> None:
            waveform = torch.from_numpy(aligned_audio[0].get_sample_view(sample_index))[None]
            if not waveform.numel():
                return
            measured_lufs = float(measure_loudness(waveform, torch.tensor(waveform.shape[-1:]), sample_rate))
            if math.isfinite(measured_lufs):
                for audio in aligned_audio:
                    audio.get_sample_view(sample_index)[:] *= np.float32(10 ** ((lufs - measured_lufs) / 20))

        return self._resources.executor.run_for_each_index("loudness", normalize_sample, len(self._plan))

    def group_rows_by_speed(self) -> SpeedGroups:
        length_transforms = self._spec.length_transforms
        if not (self._plan.crops and length_transforms.speed and self._schema.length_field in self.waveforms):
            return []
        first_sample_indices = self.clips.sample_indices if self.clips else self._layout.row_starts
        speed_indices = self._plan.crops.speed_ids[first_sample_indices]
        return [
            (length_transforms.speed_factors[index], torch.from_numpy(np.flatnonzero(speed_indices == index)))
            for index in np.unique(speed_indices)
        ]

    def apply_speeds(self, speed_groups: SpeedGroups) -> None:
        if speed_groups:
            for name in self._spec.aligned_fields.audio_fields:
                self.waveforms[name].apply_speeds(speed_groups, self._resources.buffer_pool)

    def _get_clips(self, name: str) -> ClipLayout | None:
        return self.clips if name == CLIPS_FIELD else None

    def _compute_slices(self, name: str) -> AudioSlices:
        clips = self._get_clips(name)
        return clips.compute_audio_slices() if clips else self._layout.compute_audio_slices(name)

    def _create_waveform_batch(
        self, name: str, entries: dict[int, MediaEntry], channel_selectors: list[Any], width: int
    ) -> WaveformBatch:
        spec = self._spec
        slices = self.slices[name]
        row_indices = self._layout.row_indices
        if clips := self._get_clips(name):
            row_indices = list(range(len(clips.sample_indices)))
            channel_selectors = [channel_selectors[index] for index in clips.sample_indices]
        channel_count = self._schema.channel_counts[name]
        is_read_on_host = spec.preprocess or spec.length_transforms.concatenate
        is_finished_on_device = self._resources.transforms_on_device and not is_read_on_host
        resamples_on_device = is_finished_on_device and not channel_count
        # Flat audio needs padded rows only for transforms, for `preprocess`, and to pad its channels.
        if name in list_flat_fields(spec) and not (spec.has_transforms or spec.preprocess or channel_count):
            slices = to_single_row(slices)
            row_indices = [0] * len(row_indices)
            [width] = slices.lengths
            resamples_on_device = False
        return (DeviceWaveformBatch if resamples_on_device else WaveformBatch)(
            slices,
            row_indices,
            entries,
            channel_selectors,
            channel_count=channel_count,
            width=width,
            sample_rate=self._schema.sample_rates[name],
            buffer_pool=self._resources.buffer_pool,
            keep_int16=is_finished_on_device,
        )
