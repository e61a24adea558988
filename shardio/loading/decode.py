"""The decode stage: read the samples of a `BatchPlan`, check their bytes, and decode them into padded tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardio.audio.types import BytesLike
from shardio.corpus.reader import MediaRef
from shardio.dataset.batch_plan import BatchPlan
from shardio.dataset.chat import IGNORED_LABEL, LABELS_FIELD
from shardio.dataset.config import Sample
from shardio.errors import CorruptShardError
from shardio.format.media import read_array
from shardio.loading.arrays import ArrayBatch
from shardio.loading.audio_decoder import BatchAudioDecoder
from shardio.loading.batch_layout import BatchLayout
from shardio.loading.media_reader import MediaConsumer, read_media
from shardio.loading.metadata import apply_overrides, build_batch_rows
from shardio.loading.packed_batch import list_flat_fields, pack_sequences
from shardio.loading.postprocess import resolve_transforms
from shardio.loading.preprocess import convert_added_tensors, preprocess_row
from shardio.loading.sample_executor import Workload
from shardio.loading.stages import BatchResult, DecodedBatch, RowShapes, StageResources
from shardio.loading.stats import StatsAccumulator
from shardio.sampling.rng import RngStream, create_rng
from shardio.transforms.base import Batch, Context


def decode_batch(result: BatchResult, resources: StageResources) -> BatchResult:
    """Turn a `BatchPlan` into a `DecodedBatch`. If samples are corrupt, record them and start again without them."""
    plan: BatchPlan = result.batch
    while True:
        try:
            with resources.executor.limit_concurrent_batches():
                batch = _BatchDecoder(plan, resources, result.stats).decode_plan()
            return result._replace(
                batch=batch, source_seconds=(plan.source_ids, plan.get_seconds(resources.spec.schema))
            )
        except _CorruptSamplesError as corruption:
            corrupt_indices = sorted(corruption.errors)
            result.errors.extend(corruption.errors[index] for index in corrupt_indices)
        if not resources.spec.max_bad_samples or len(corrupt_indices) == len(plan):
            return result._replace(batch=None, failed_plan=plan)
        plan = plan.drop_samples(corrupt_indices)


class _CorruptSamplesError(Exception):
    def __init__(self, errors: dict[int, CorruptShardError]) -> None:
        self.errors = errors


class _BatchDecoder:
    """The working state of one attempt to decode `plan`."""

    def __init__(self, plan: BatchPlan, resources: StageResources, stats: StatsAccumulator) -> None:
        self._plan = plan
        self._resources = resources
        self._spec = resources.spec
        self._schema = resources.spec.schema
        self._stats = stats
        self._layout = BatchLayout(plan, resources.spec)
        self._audio = BatchAudioDecoder(plan, self._layout, resources)
        self._clips = self._audio.clips
        self._waveforms = self._audio.waveforms
        self._flat_fields = list_flat_fields(resources.spec)
        self._metadata_fields = self._schema.metadata_fields
        self._array_dtypes = self._schema.array_dtypes
        self._samples: list[Sample] = []  # One per sample of the plan.
        self._rows: list[Sample] = []  # One per row of the batch.
        self._lengths: dict[str, list[int]] = {}
        self._widths: dict[str, int] = {}
        self._array_shapes: RowShapes = {}

    def decode_plan(self) -> DecodedBatch:
        spec = self._spec
        with self._stats.measure_stage("read"):
            stored_rows, media_refs = self._resources.reader.read_rows(self._plan.row_ids)
            self._samples = apply_overrides(stored_rows, self._plan, spec)
        audio_refs = [media for media in media_refs if media.name not in self._array_dtypes]
        if self._clips:
            audio_refs = self._clips.assign_rows(audio_refs)
        unread_arrays = [media for media in media_refs if media.name in self._array_dtypes]
        if spec.length_transforms or spec.preprocess:  # Otherwise arrays are read last, directly into the batch.
            self._read_arrays(unread_arrays, lambda name, index, array: self._samples[index].update({name: array}))
            unread_arrays = []
        self._rows = build_batch_rows(self._samples, self._plan, spec, self._layout, self._clips)
        self._measure_arrays(unread_arrays)
        self._decode_audio(audio_refs)

        if concatenate := spec.length_transforms.concatenate:
            self._metadata_fields = list(dict.fromkeys([*self._metadata_fields, "keys", "segments"]))
            if concatenate.lufs is not None and self._waveforms:
                self._stats.add(transform_seconds=self._audio.normalize_loudness(concatenate.lufs))
        speed_groups = self._audio.group_rows_by_speed()
        if spec.preprocess:  # The hook must see audio that matches its retimed fields, so speeds change before it.
            self._audio.apply_speeds(speed_groups)
            speed_groups = []
            self._run_preprocess()

        with self._stats.measure_stage("collate"):
            arrays = {name: self._pad_arrays(name) for name in self._array_dtypes}
        self._read_arrays(unread_arrays, lambda name, index, array: arrays[name].write_row(index, array))
        with self._stats.measure_stage("collate"):
            batch = self._build_batch(arrays)
        with self._stats.measure_stage("transform"):
            transform_params = self._draw_transform_params()
        self._count_samples()
        return DecodedBatch(
            batch=batch,
            unresampled_audio={name: audio.list_unresampled_audio() for name, audio in self._waveforms.items()},
            speed_groups=speed_groups,
            widths=self._widths,
            transform_params=transform_params,
            row_shapes=self._get_row_shapes() if spec.collates_samples else {},
            flat_lengths={name: self._lengths[name] for name in self._flat_fields},
            clip_rows=self._clips.rows_by_sample if self._clips else None,
            is_repeat=self._plan.is_repeat,
            collate_rng=self._create_rng(RngStream.COLLATE) if spec.collate_takes_rng else None,
        )

    def _read_arrays(self, array_refs: list[MediaRef], store: Callable[[str, int, NDArray[Any]], None]) -> None:
        entries = {(media.name, media.row_index): media.entry for media in array_refs}

        def store_array(name: str, sample_index: int, data: BytesLike) -> None:
            store(name, sample_index, read_array(data, entries[name, sample_index]))

        self._read_media("arrays", array_refs, {name: partial(store_array, name) for name in self._array_dtypes})

    def _measure_arrays(self, unread_arrays: list[MediaRef]) -> None:
        for name in self._array_dtypes:
            self._array_shapes[name] = [getattr(row.get(name), "shape", None) for row in self._rows]
        for media in unread_arrays:
            self._array_shapes[media.name][media.row_index] = tuple(media.entry["shape"])
        for name, shapes in self._array_shapes.items():
            self._lengths[name] = [shape[0] if shape else 0 for shape in shapes]

    def _update_widths(self) -> None:
        """Compute the padded width of every field."""
        constraints = self._spec.constraints
        names = {*self._lengths, *constraints.constrained_fields}
        max_lengths = {name: np.array([max(self._lengths.get(name, [0]))]) for name in names}
        self._widths = {name: int(width[0]) for name, width in constraints.compute_padded_lengths(max_lengths).items()}
        if self._spec.chat:
            self._widths[LABELS_FIELD] = self._widths["tokens"]

    def _decode_audio(self, audio_refs: list[MediaRef]) -> None:
        schema = self._schema
        self._lengths |= {name: slices.lengths for name, slices in self._audio.slices.items()}
        for name in schema.measured_fields:
            if name not in schema.loaded_fields and name not in schema.sample_rates:
                self._lengths[name] = self._layout.compute_row_lengths(name)
        self._update_widths()
        self._audio.allocate_waveforms(audio_refs, self._samples, self._widths)
        self._read_media("audio", audio_refs, **self._audio.get_read_options(audio_refs))
        for audio in self._waveforms.values():
            audio.zero_padding()

    def _read_media(
        self, workload: Workload, media_refs: list[MediaRef], consumers: dict[str, MediaConsumer], **options: Any
    ) -> None:
        errors = {}
        for media, cause in read_media(workload, media_refs, consumers, self._resources, self._stats, **options):
            sample_index = self._audio.get_sample_index(media)
            key = self._samples[sample_index]["key"]
            errors[sample_index] = CorruptShardError(media.format_error(key, cause), url=media.url, key=key)
        if errors:
            raise _CorruptSamplesError(errors)

    def _run_preprocess(self) -> None:
        input_fields = ("key", *self._metadata_fields, *self._schema.array_dtypes)

        def run_hook(row: int) -> None:
            sample = {name: self._rows[row].get(name) for name in input_fields}
            sample_id = int(self._plan.sample_ids[self._layout.row_starts[row]])
            rng = create_rng(self._spec.seed, RngStream.SAMPLE, self._plan.epoch, sample_id)
            clip_rows = self._clips.rows_by_sample[row] if self._clips else None
            self._rows[row] = preprocess_row(self._spec, sample, self._waveforms, row, clip_rows, rng)

        hook_seconds = self._resources.executor.run_for_each_index("preprocess", run_hook, len(self._rows))
        self._stats.add(transform_seconds=hook_seconds)

        output_fields = dict.fromkeys(name for row in self._rows for name in row)
        tensor_fields = {"key", *self._waveforms, *self._array_dtypes}
        self._metadata_fields = [name for name in output_fields if name not in tensor_fields]
        if not self._spec.collates_samples:  # That receives the hook's values as they are.
            self._array_dtypes = self._array_dtypes | convert_added_tensors(self._rows, self._metadata_fields)
            self._metadata_fields = [name for name in self._metadata_fields if name not in self._array_dtypes]
        self._measure_arrays([])
        planned_widths = self._widths
        self._lengths |= {name: audio.lengths for name, audio in self._waveforms.items()}
        self._update_widths()
        if self._spec.constraints.pad_to_bucket:  # A shortened batch stays in the bin that it was planned for.
            self._widths = planned_widths
        for name, audio in self._waveforms.items():
            audio.shrink_width(self._widths[name])

    def _pad_arrays(self, name: str) -> ArrayBatch:
        """Allocate the padded field `name`, and fill in the arrays that the rows hold."""
        pad_value = self._spec.pad_id if name in self._schema.token_fields else 0
        if self._spec.chat and name == LABELS_FIELD:
            pad_value = IGNORED_LABEL
        arrays = ArrayBatch(
            name,
            [row["key"] for row in self._rows],
            self._array_shapes[name],
            width=self._widths[name],
            ndim=self._schema.array_ndims.get(name, 1),
            dtype=self._array_dtypes[name],
            pad_value=pad_value,
            buffer_pool=self._resources.buffer_pool,
        )
        for row_index, row in enumerate(self._rows):
            if row.get(name) is not None:
                arrays.write_row(row_index, row[name])
        return arrays

    def _build_batch(self, arrays: dict[str, ArrayBatch]) -> Batch:
        rows = self._rows
        schema = self._schema
        padded_fields = self._waveforms | arrays
        batch: Batch = {"key": [row["key"] for row in rows]}
        for name in dict.fromkeys([*schema.audio_fields, *schema.array_fields, *arrays]):
            if name in padded_fields:
                batch[name] = padded_fields[name].to_tensor()
            batch[f"{name}_lens"] = torch.from_numpy(np.array(self._lengths[name], np.int64))
            if name in self._waveforms and schema.channel_counts[name]:
                batch[f"{name}_channels"] = torch.from_numpy(np.array(self._waveforms[name].channel_counts, np.int64))
        batch["is_repeat"] = torch.from_numpy(np.full(len(rows), self._plan.is_repeat))
        if self._clips:
            batch |= self._clips.build_batch_entries()
        if self._spec.packing and not self._spec.collates_samples:
            batch = pack_sequences(batch, self._lengths, self._spec)
        return batch | {name: [row.get(name) for row in rows] for name in self._metadata_fields}

    def _get_row_shapes(self) -> RowShapes:
        return {name: audio.get_row_shapes() for name, audio in self._waveforms.items()} | self._array_shapes

    def _get_main_audio_size(self) -> tuple[list[int], int]:
        """Return the length of each row of the main audio and its padded width. They are 0 if it is not loaded."""
        name = self._schema.length_field or ""
        if name not in self._waveforms:
            return [0] * len(self._rows), 0
        return self._lengths[name], self._widths[name]

    def _draw_transform_params(self) -> list[Any]:
        """Make the transforms' random choices, and read their noise and impulse responses, while on the host."""
        transform_params = []
        lengths, width = self._get_main_audio_size()
        for transform_index, transform in enumerate(resolve_transforms(self._spec.signal_transforms)):
            context = Context(
                lengths=np.array(lengths, np.int64),
                width=width,
                sample_rate=self._schema.sample_rate or 0,
                rng=self._create_rng(RngStream.TRANSFORM, transform_index),
                clips=self._resources.get_auxiliary_reader,
                empty=self._resources.buffer_pool.acquire,
            )
            transform_params.append(transform.draw(context))
        return transform_params

    def _count_samples(self) -> None:
        lengths, width = self._get_main_audio_size()
        sample_rate = self._schema.sample_rate or 1
        padded_length = sum(lengths) if self._schema.length_field in self._flat_fields else len(lengths) * width
        self._stats.add(
            samples=len(self._plan),
            repeats=len(self._plan) if self._plan.is_repeat else 0,
            audio_seconds=sum(lengths) / sample_rate,
            padded_seconds=padded_length / sample_rate,
        )

    def _create_rng(self, stream: RngStream, *coordinates: int) -> np.random.Generator:
        """A batch is identified by its epoch and its first sample."""
        return create_rng(self._spec.seed, stream, self._plan.epoch, int(self._plan.sample_ids[0]), *coordinates)
