"""Numeric arrays, such as features, codec tokens and labels, stored as `.npy` files. The first axis is time."""

import io
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardio.audio.decode import validate_file_size
from shardio.audio.types import BytesLike
from shardio.errors import BadSampleError

_MAX_HEADER_BYTES = 4096
_MAX_AXIS_LENGTH = 2**31 - 1


class StoredArray(NamedTuple):
    """A validated `.npy` file.

    Attributes:
        data: The complete file, including its header.
        dtype: The dtype string, such as "<f4".
        shape: The shape. A scalar has `[1]`.
        is_transposed: Whether the values are in Fortran order.
    """

    data: bytes
    dtype: str
    shape: list[int]
    is_transposed: bool


def to_numpy(array: Any) -> NDArray[Any]:
    """Convert an array or a tensor on any device. Float dtypes that NumPy lacks, such as bfloat16, become float32."""
    if hasattr(array, "detach"):  # Detects a tensor without importing torch.
        if array.is_floating_point() and str(array.dtype) not in ("torch.float16", "torch.float64"):
            array = array.float()
        array = array.detach().cpu().numpy()
    return np.asarray(array)


def encode_array(array: Any) -> bytes:
    """Return an array or a tensor as a `.npy` file in C order. Raises `BadSampleError` if it is not numeric."""
    array = to_numpy(array)
    _validate_dtype(array.dtype)
    file = io.BytesIO()
    np.save(file, np.ascontiguousarray(array), allow_pickle=False)
    return file.getvalue()


def read_npy_header(data: BytesLike) -> tuple[tuple[int, ...], bool, np.dtype[Any], int] | None:
    """Return the shape, whether the order is Fortran, the dtype and the header size, or None if `data` is invalid."""
    file = io.BytesIO(data[:_MAX_HEADER_BYTES])
    try:
        is_version_1 = np.lib.format.read_magic(file) == (1, 0)
        parse_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
        return *parse_header(file), file.tell()
    except Exception:  # NumPy parses the header as Python source, and propagates any error of that parser.
        return None


def probe_array(data: bytes) -> StoredArray:
    """Describe the `.npy` file `data`. Raises `BadSampleError` unless it is complete and numeric."""
    validate_file_size(len(data))
    header = read_npy_header(data)
    if header is None:
        raise BadSampleError(f"not a .npy file, or its header is corrupt: it starts with {data[:12]!r}")
    shape, is_transposed, dtype, header_size = header
    _validate_dtype(dtype)
    expected_size = math.prod(shape) * dtype.itemsize
    actual_size = len(data) - header_size
    if actual_size != expected_size or not all(0 <= length <= _MAX_AXIS_LENGTH for length in shape):
        raise BadSampleError(
            f"the .npy file is truncated or corrupt: shape {shape} needs {expected_size:,} bytes, got {actual_size:,}"
        )
    return StoredArray(data, dtype.str, list(shape or [1]), is_transposed)


def decode_array(data: bytes) -> NDArray[Any]:
    """Return the values of the `.npy` file `data`. Unlike `np.load`, this validates the header against the size."""
    return view_array(*probe_array(data))


def view_array(data: BytesLike, dtype: str, shape: list[int], is_transposed: bool) -> NDArray[Any]:
    """Return a zero-copy view of the values of a file that `probe_array` has described."""
    header_size = len(data) - math.prod(shape) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, data, header_size, order="F" if is_transposed else "C")


def _validate_dtype(dtype: np.dtype[Any]) -> None:
    if dtype.hasobject:
        raise BadSampleError("an array of dtype object requires pickle, which shardio never loads. Use a numeric dtype")
    if dtype.kind not in "biufc":
        raise BadSampleError(f"an array must have a numeric dtype, got {dtype}")
