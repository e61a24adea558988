"""Pad the arrays of a batch along every axis, and convert them to the requested dtype."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardio.errors import BadSampleError
from shardio.loading.buffers import BufferPool


class ArrayBatch:
    """One array field of a batch. Its rows can be written in any order and from any thread.

    Args:
        keys: The sample key of each row.
        shapes: The shape of each row's array. A row without one is only padding.
        width: The minimum length of the rows' first axis.
        ndim: The number of axes of a row if no row has an array.
    """

    def __init__(
        self,
        name: str,
        keys: list[str],
        shapes: list[tuple[int, ...] | None],
        *,
        width: int,
        ndim: int,
        dtype: str,
        pad_value: int,
        buffer_pool: BufferPool,
    ) -> None:
        self._name = name
        self._keys = keys
        self._dtype = dtype
        self._pad_value = pad_value
        present_shapes = [shape for shape in shapes if shape is not None]
        if present_shapes:
            ndim = len(present_shapes[0])
        if any(len(shape) != ndim for shape in present_shapes):
            raise BadSampleError(f"sample {keys[0]!r}: the arrays {name!r} in its batch differ in their axis count")
        min_shape = (width,) + (0,) * (ndim - 1)
        row_shape = map(max, zip(min_shape, *present_shapes, strict=True))
        self._values = buffer_pool.acquire((len(shapes), *row_shape), _to_numpy_dtype(dtype))
        self._values[[shape is None for shape in shapes]] = pad_value

    def write_row(self, row_index: int, array: NDArray[Any]) -> None:
        _validate_int_range(array, self._dtype, self._keys[row_index], self._name)
        row = self._values[row_index]
        padding_start = len(array) if array.shape[1:] == row.shape[1:] else 0
        row[padding_start:] = self._pad_value
        row[tuple(map(slice, array.shape))] = array

    def to_tensor(self) -> Tensor:
        return torch.from_numpy(self._values).to(getattr(torch, self._dtype))


def convert_array(array: NDArray[Any], dtype: str, key: str, name: str) -> Tensor:
    """Return a copy of the array `name` of the sample `key`, as a tensor of `dtype`."""
    _validate_int_range(array, dtype, key, name)
    return torch.from_numpy(array.astype(_to_numpy_dtype(dtype))).to(getattr(torch, dtype))


def _to_numpy_dtype(dtype: str) -> str:
    return "float32" if dtype == "bfloat16" else dtype


def _validate_int_range(array: NDArray[Any], dtype: str, key: str, name: str) -> None:
    if "int" in dtype and array.size and not np.can_cast(array.dtype, dtype):
        limits = np.iinfo(dtype)
        if array.dtype.kind not in "iu" or array.min() < limits.min or array.max() > limits.max:
            raise BadSampleError(f"sample {key!r}: {name} has values that int_dtype={dtype} cannot hold")
