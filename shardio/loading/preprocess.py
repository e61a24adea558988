"""Run the `preprocess` hook on one row of a batch, and validate its result."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardio.audio.arrays import to_numpy
from shardio.dataset.batch_spec import BatchSpec
from shardio.dataset.chat import LABELS_FIELD
from shardio.dataset.config import Sample
from shardio.errors import BadSampleError
from shardio.format.media import get_batch_keys
from shardio.loading.arrays import convert_array
from shardio.loading.waveforms import WaveformBatch
from shardio.sampling.constraints import CLIPS_FIELD


def preprocess_row(
    spec: BatchSpec,
    sample: Sample,
    waveforms: Mapping[str, WaveformBatch],
    row: int,
    clip_rows: range | None,
    rng: np.random.Generator,
) -> Sample:
    """Return the hook's result for `sample`. The audio that it returns is written to `row` of `waveforms`.

    For a conversation, `CLIPS_FIELD` is a list of the audio in `clip_rows`.
    """
    assert spec.preprocess
    key = sample["key"]
    array_dtypes = spec.schema.array_dtypes
    hook_input = dict(sample)
    for name, audio in waveforms.items():
        is_clips = name == CLIPS_FIELD and clip_rows is not None
        hook_input[name] = list(map(audio.get_row, clip_rows or ())) if is_clips else audio.get_row(row)
    for name, dtype in array_dtypes.items():
        if sample[name] is not None:
            hook_input[name] = convert_array(sample[name], dtype, key, name)

    output = spec.preprocess(hook_input, rng)

    if not isinstance(output, dict) or not {"key", *waveforms} <= output.keys():
        raise BadSampleError(f"sample {key!r}: preprocess must return a dict with the keys {['key', *waveforms]}")
    derived_keys = {derived for name in (*waveforms, *array_dtypes) for derived in get_batch_keys(name)[1:]}
    if reserved_keys := output.keys() & {"is_repeat", *derived_keys}:
        raise BadSampleError(
            f"sample {key!r}: preprocess returned {min(reserved_keys)!r}, which is a reserved batch key"
        )
    for name, audio in waveforms.items():
        if name == CLIPS_FIELD and clip_rows is not None:
            _replace_clips(audio, clip_rows, output[name], key)
        else:
            audio.replace_row(row, output[name], key)
    arrays = {name: to_numpy(output[name]) for name in array_dtypes if output.get(name) is not None}
    for name, array in arrays.items():
        original_length = 0 if sample[name] is None else len(sample[name])
        if not array.ndim or (name in spec.constraints.constrained_fields and len(array) > original_length):
            raise BadSampleError(
                f"sample {key!r}: preprocess changed {name} from length {original_length} to shape {array.shape}. "
                "It can only shorten it, so that the batch stays within its budget"
            )
    if spec.chat and any(len(arrays.get(name, ())) != len(sample[name]) for name in ("tokens", LABELS_FIELD)):
        raise BadSampleError(f"sample {key!r}: preprocess must keep the length of a conversation's tokens and labels")
    return output | arrays


def _replace_clips(audio: WaveformBatch, rows: range, clips: Any, key: str) -> None:
    lengths = audio.lengths[rows.start : rows.stop]
    if not isinstance(clips, list) or [np.shape(clip)[-1:] for clip in clips] != [(length,) for length in lengths]:
        raise BadSampleError(
            f"sample {key!r}: preprocess must return {CLIPS_FIELD!r} as a list of clips with the lengths {lengths}, "
            "which determine the audio tokens"
        )
    for row, clip in zip(rows, clips, strict=True):
        audio.replace_row(row, clip, key)


def convert_added_tensors(rows: list[Sample], names: list[str]) -> dict[str, str]:
    """Find the fields among `names` that the hook has set to tensors or arrays, and convert those to arrays in `rows`.

    Returns:
        The dtype of each of these fields, promoted if it differs between rows.
    """
    dtypes = {}
    for name in names:
        rows_with_field = [row for row in rows if row.get(name) is not None]
        if not rows_with_field or not all(_is_numeric_sequence(row[name]) for row in rows_with_field):
            continue
        if f"{name}_lens" in names:
            raise BadSampleError(
                f"sample {rows_with_field[0]['key']!r}: preprocess returned the tensor {name!r}, whose lengths are "
                f"stored under '{name}_lens'. Remove or rename the field '{name}_lens'"
            )
        dtype = reduce(torch.promote_types, {_get_torch_dtype(row[name]) for row in rows_with_field})
        dtypes[name] = str(dtype).removeprefix("torch.")
        for row in rows_with_field:
            row[name] = to_numpy(row[name])
    return dtypes


def _is_numeric_sequence(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0 and value.dtype.kind in "biufc"
    return isinstance(value, Tensor) and value.ndim > 0


def _get_torch_dtype(value: Tensor | NDArray[Any]) -> torch.dtype:
    return value.dtype if isinstance(value, Tensor) else getattr(torch, value.dtype.name)
