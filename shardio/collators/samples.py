"""Field access and padding that the collators share."""

from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from shardio.errors import BadSampleError
from shardio.transforms.base import Batch
from shardio.transforms.padded import pad_right

Sample = Mapping[str, Any]

_IDENTITY_FIELDS = ("key", "is_repeat")


def get_required_field(sample: Sample, field: str) -> Any:
    """Return `sample[field]`, or raise `BadSampleError` if it is missing or None."""
    value = sample.get(field)
    if value is None:
        available_fields = ", ".join(name for name in sample if sample[name] is not None)
        raise BadSampleError(f"sample {sample['key']!r} has no field {field!r}. Available fields: {available_fields}")
    return value


def parse_integer_sequence(sample: Sample, field: str) -> Tensor:
    """Return `sample[field]`, an array, a list or a string of space-separated integers, as an int64 vector."""
    value = get_required_field(sample, field)
    with suppress(TypeError, ValueError, RuntimeError):
        tensor = torch.as_tensor(list(map(int, value.split())) if isinstance(value, str) else value)
        # An empty list is valid, although torch gives it a floating-point dtype.
        if tensor.ndim == 1 and (not tensor.is_floating_point() or not len(tensor)):
            return tensor if tensor.dtype == torch.int64 else tensor.long()
    raise BadSampleError(f"sample {sample['key']!r}: field {field!r} must be a sequence of integers, got {value!r:.60}")


def collate_identity_fields(samples: Sequence[Sample]) -> Batch:
    """Return a batch with only `key` and `is_repeat`, which every collator that returns a dict includes."""
    return {
        "key": [sample["key"] for sample in samples],
        "is_repeat": torch.tensor([bool(sample.get("is_repeat")) for sample in samples]),
    }


def to_columns(samples: Sequence[Sample]) -> dict[str, list[Any]]:
    """Return the values of each field except `key` and `is_repeat`, with None where a sample lacks the field."""
    field_names = dict.fromkeys(name for sample in samples for name in sample)
    return {name: [sample.get(name) for sample in samples] for name in field_names if name not in _IDENTITY_FIELDS}


def has_time_last(field: str, field_names: Container[str]) -> bool:
    """Return whether `field` is a waveform, `[T]` or `[C, T]`. Every other tensor has time as its first axis."""
    return field == "audio" or f"{field}_channels" in field_names


def pad_column(values: Sequence[Any], is_time_last: bool) -> tuple[Tensor, Tensor] | None:
    """Return `values` as a zero-padded batch `[B, T, ...]` and its lengths. A None value becomes an empty row.

    Return None unless the other values are non-scalar tensors with the same `ndim` and dtype.
    """
    tensors = [value for value in values if value is not None]
    if not all(isinstance(tensor, Tensor) and tensor.ndim for tensor in tensors):
        return None
    if len({(tensor.ndim, tensor.dtype) for tensor in tensors}) != 1:
        return None
    empty_row = tensors[0].new_empty((0,) * tensors[0].ndim)
    rows = [empty_row if value is None else value for value in values]
    if is_time_last and tensors[0].ndim > 1:
        rows = [row.movedim(-1, 0) for row in rows]
    return pad_right(rows)
