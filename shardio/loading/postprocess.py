"""The transform and collate stages. They run on whichever device the batch is on."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardio.dataset.batch_spec import BatchSpec
from shardio.dataset.config import Sample
from shardio.errors import SettingsError
from shardio.format.media import get_batch_keys
from shardio.loading.clips import list_clip_keys
from shardio.loading.device import map_instances
from shardio.loading.host_tensors import update_host_tensors
from shardio.loading.packed_batch import flatten_field
from shardio.loading.stages import BatchResult, DecodedBatch, StageResources
from shardio.loading.waveforms import change_row_speeds
from shardio.transforms.base import Batch, Context, Transform
from shardio.transforms.clip_bank import BankRead
from shardio.transforms.dsp import clear_padding, slice_rows
from shardio.transforms.padded import trim_to_shape
from shardio.transforms.resample import resample_batch
from shardio.validation import raise_invalid_value


def apply_transforms(result: BatchResult, resources: StageResources) -> BatchResult:
    """Convert the audio of a `DecodedBatch` to float32, change its speed, and apply each signal transform."""
    if not resources.spec.has_transforms:
        return _transform_batch(resources, result)
    # The executor bounds how many batches are transformed at once. More than one per core thrashes the CPU caches.
    return resources.executor.map_items(partial(_transform_batch, resources), [result])[0]


def collate_batch(result: BatchResult, resources: StageResources) -> BatchResult:
    """Replace a `DecodedBatch` with the result of `collate_fn`, or else with its dict."""
    decoded: DecodedBatch = result.batch
    collate_fn = resources.spec.collate_fn
    if not collate_fn:
        return result._replace(batch=decoded.batch)
    keywords = {"rng": decoded.collate_rng} if decoded.collate_rng else {}
    with result.stats.measure_stage("collate"):
        inputs = _split_into_samples(decoded, resources.spec) if resources.spec.collates_samples else decoded.batch
        return result._replace(batch=collate_fn(inputs, **keywords))


def resolve_transforms(signal_transforms: Sequence[Any]) -> list[Transform]:
    """Return `signal_transforms` with each plain function wrapped as a `Transform`."""
    transforms = []
    for transform in signal_transforms:
        if isinstance(transform, Transform):
            transforms.append(transform)
        elif callable(transform) and not isinstance(transform, type):
            transforms.append(_FunctionTransform(transform))
        else:
            expected = "a list of instances, such as Speed(), or of functions of (batch, rng)"
            raise_invalid_value("transforms", transform, expected)
    return transforms


@dataclass(frozen=True, slots=True)
class _FunctionTransform(Transform):
    function: Callable[[Batch, np.random.Generator], Batch]

    def __str__(self) -> str:
        return f"the transform {getattr(self.function, '__name__', self.function)}"

    def draw(self, context: Context) -> np.random.Generator:
        return context.rng

    def apply(self, batch: Batch, drawn: np.random.Generator) -> Batch:
        return self.function(batch, drawn)


def _transform_batch(resources: StageResources, result: BatchResult) -> BatchResult:
    spec = resources.spec
    decoded: DecodedBatch = result.batch
    batch = dict(decoded.batch)
    host_tensors = decoded.host_tensors or {}
    with result.stats.measure_stage("transform"):
        for name in spec.schema.audio_fields:
            if name in batch and batch[name].dtype == torch.int16:
                batch[name] = batch[name].to(torch.float32).mul_(2**-15)
            for audio, source_rate, row_indices, lengths in decoded.unresampled_audio.get(name, ()):
                resampled = resample_batch(audio, source_rate, spec.schema.sample_rates[name])
                batch[name][row_indices, : resampled.shape[-1]] = clear_padding(resampled, lengths)
            if decoded.speed_groups and name in spec.aligned_fields.audio_fields:
                lengths = batch[f"{name}_lens"]
                width = decoded.widths[name]
                pool = resources.speed_buffer_pool
                batch[name] = change_row_speeds(batch[name], lengths, decoded.speed_groups, width, pool)
        transform_params = decoded.transform_params
        if resources.transforms_on_device:
            transform_params = map_instances(transform_params, BankRead, lambda read: read.bank.read_segments(read))
        for transform, params in zip(resolve_transforms(spec.signal_transforms), transform_params, strict=True):
            inputs = dict(batch)
            input_shapes = {name: batch[name].shape for name in spec.schema.audio_fields if name in batch}
            batch = _apply_transform(transform, batch, params, spec.schema.length_field or "audio")
            _validate_transform_output(transform, batch, input_shapes)
            host_tensors = update_host_tensors(host_tensors, transform, inputs, batch, spec)
        if decoded.clip_rows and not any(decoded.clip_rows):  # Remove the empty row that `ClipLayout` has added.
            batch |= {key: batch[key][:0] for key in list_clip_keys(batch, spec) if key not in decoded.flat_lengths}
        for name, row_lengths in decoded.flat_lengths.items():
            if name in batch:
                batch |= flatten_field(batch, name, row_lengths, is_audio=name in spec.schema.audio_fields)
    # A row shape no longer holds once a transform has replaced the lengths of its field.
    row_shapes = {
        name: shapes
        for name, shapes in decoded.row_shapes.items()
        if batch.get(f"{name}_lens") is decoded.batch[f"{name}_lens"]
    }
    transformed = decoded._replace(
        batch=batch,
        unresampled_audio={},
        speed_groups=[],
        transform_params=[],
        row_shapes=row_shapes,
        host_tensors=host_tensors,
    )
    return result._replace(batch=transformed)


def _apply_transform(transform: Transform, batch: Batch, params: Any, main_field: str) -> Batch:
    """A transform that needs audio finds the main audio under the key "audio", whatever its stored name."""
    if not transform.needs_audio or main_field == "audio":
        return transform.apply(batch, params)
    to_standard = dict(zip(get_batch_keys(main_field), get_batch_keys("audio"), strict=True))
    to_stored = {standard: stored for stored, standard in to_standard.items()}
    batch = transform.apply({to_standard.get(key, key): value for key, value in batch.items()}, params)
    return {to_stored.get(key, key): value for key, value in batch.items()}


def _validate_transform_output(transform: Transform, batch: Any, input_shapes: dict[str, torch.Size]) -> None:
    if not isinstance(batch, dict):
        raise SettingsError(f"{transform} must return the batch, got a {type(batch).__name__}")
    for name, shape in input_shapes.items():
        if name in batch and (batch[name].shape[0], batch[name].shape[-1]) != (shape[0], shape[-1]):
            raise SettingsError(
                f"{transform} changed the shape of {name} from {tuple(shape)} to {tuple(batch[name].shape)}. The "
                "sampler determines lengths: change them with Speed, Truncate, Windows or Concatenate"
            )


def _split_into_samples(decoded: DecodedBatch, spec: BatchSpec) -> list[Sample]:
    """Return one dict per row. Its tensors are unpadded views of the batch, or of the host's copy for `host_fields`.

    A value with one entry per clip is split into a list for each conversation.
    """
    host_tensors = decoded.host_tensors or {}
    host_fields = getattr(spec.collate_fn, "host_fields", ())
    audio_fields = spec.schema.audio_fields
    batch = decoded.batch | {name: host_tensors[name] for name in host_fields if name in host_tensors}
    row_count = len(batch["key"])
    columns: Batch = batch | {"is_repeat": [decoded.is_repeat] * row_count}
    for name, value in batch.items():
        if not isinstance(value, Tensor) or f"{name}_lens" not in batch:
            continue
        device_lengths: Tensor = columns.pop(f"{name}_lens")
        lengths = host_tensors.get(f"{name}_lens", device_lengths)
        shapes = decoded.row_shapes.get(name)
        if shapes is None:  # Only the time axis is unpadded: the last for audio, and otherwise the first.
            leading_shape = value.shape[1:-1] if name in audio_fields else ()
            shapes = [(*leading_shape, length) for length in lengths.tolist()]
        columns[name] = _unpad_rows(value, shapes) if len(value) else []
    if decoded.clip_rows:
        del columns["clip_sample_indices"]
        for name in columns.keys() & list_clip_keys(batch, spec):
            columns[name] = [columns[name][rows.start : rows.stop] for rows in decoded.clip_rows]
    row_values = zip(*(_split_column(value, row_count) for value in columns.values()), strict=True)
    return [dict(zip(columns, values, strict=True)) for values in row_values]


def _unpad_rows(padded: Tensor, shapes: Sequence[tuple[int, ...] | None]) -> list[Tensor | None]:
    """Return a view of each row with the leading sizes `shapes[row]`, or None where that is None."""
    rows = slice_rows(padded, [shape[0] if shape else 0 for shape in shapes])
    unpadded_rows: list[Tensor | None] = []
    for row, shape in zip(rows, shapes, strict=True):
        if shape is None:
            unpadded_rows.append(None)
        else:
            unpadded_rows.append(row if row.shape[: len(shape)] == shape else trim_to_shape(row, shape))
    return unpadded_rows


def _split_column(value: Any, row_count: int) -> Iterable[Any]:
    """A value without one entry per row, which a transform may have added, is passed to every sample."""
    is_sequence = isinstance(value, list) or getattr(value, "shape", None)
    return value if is_sequence and len(value) == row_count else [value] * row_count
