"""Read one entry of a Kaldi ark: audio, or a matrix or vector in binary, compressed, text or `.npy` form.

Each reader takes a stream that is positioned at the entry's data, and raises `BadSampleError` if the entry is invalid.
"""

import io
import math
import re
import struct
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from shardio.audio.arrays import decode_array
from shardio.audio.decode import MAX_FILE_BYTES
from shardio.errors import BadSampleError
from shardio.format.rows import MAX_ROW_BYTES
from shardio.importers.streams import read_up_to

_WAV_MAGIC = b"RIFF"
_AUDIO_MAGIC = b"AUDIO"
_NPY_MAGIC = b"NPY"
_PICKLE_MAGIC = b"PKL"
_BINARY_MAGIC = b"\0B"
_INT32_VECTOR_MAGIC = b"\0B\4"
_PEEK_BYTES = 8

_DENSE_TYPES = {b"FM": ("<f4", 2), b"DM": ("<f8", 2), b"FV": ("<f4", 1), b"DV": ("<f8", 1)}
"""The dtype and the number of dimensions of each uncompressed type token."""
_COMPRESSED_TYPES = (b"CM", b"CM2", b"CM3")
_QUANTILE_CODES = (0, 64, 192, 255)
_RANGE_TOLERANCE_ROWS = 3
"""Kaldi lets a range end this far past the last row, because segment times are rounded."""
_TRUNCATED_MESSAGE = "the ark is truncated"


def is_audio_entry(stream: IO[bytes]) -> bool:
    """Return whether the entry is audio. The position of `stream` is unchanged."""
    return _peek_header(stream).startswith((_WAV_MAGIC, _AUDIO_MAGIC))


def read_audio(stream: IO[bytes]) -> bytes:
    """Return the entry as an encoded audio file."""
    header = _peek_header(stream)
    if header.startswith(_WAV_MAGIC):
        riff_size = int.from_bytes(header[4:8], "little")
        return _read_exactly(stream, 8 + riff_size)
    if header.startswith(_AUDIO_MAGIC):
        return _read_length_prefixed(stream, _AUDIO_MAGIC)
    raise BadSampleError(f"the ark has no audio at this offset: the entry starts with {header!r}")


def read_matrix(stream: IO[bytes]) -> NDArray[Any]:
    """Return the entry as a matrix `[rows, columns]` or a vector."""
    header = _peek_header(stream)
    if header.startswith(_NPY_MAGIC):
        return decode_array(_read_length_prefixed(stream, _NPY_MAGIC))
    if header.lstrip().startswith(b"["):
        return _read_text_matrix(stream)
    if header.startswith(_INT32_VECTOR_MAGIC):
        _read_exactly(stream, len(_BINARY_MAGIC))
        length = _read_int32(stream)
        return _read_array(stream, [("size", "u1"), ("value", "<i4")], length)["value"]

    type_token, _, _ = header[len(_BINARY_MAGIC) :].partition(b" ")
    if not header.startswith(_BINARY_MAGIC) or type_token not in (*_DENSE_TYPES, *_COMPRESSED_TYPES):
        raise BadSampleError(f"the ark has no matrix at this offset: the entry starts with {header!r}")
    _read_exactly(stream, len(_BINARY_MAGIC + type_token + b" "))
    if type_token in _COMPRESSED_TYPES:
        return _read_compressed_matrix(stream, type_token)
    dtype, dimension_count = _DENSE_TYPES[type_token]
    shape = [_read_int32(stream) for _ in range(dimension_count)]
    return _read_array(stream, dtype, *shape)


def slice_matrix(matrix: NDArray[Any], ranges: str) -> NDArray[Any]:
    """Apply Kaldi's `ranges`, such as `0:99,:`, to `matrix`. Both ends of a range are inclusive."""
    slices = []
    for axis, axis_range in enumerate(ranges.split(",")):
        if axis_range in ("", ":"):
            slices.append(slice(None))
            continue
        axis_slice = _parse_range(axis_range)
        size = matrix.shape[axis] if axis < matrix.ndim else 0
        max_stop = size + _RANGE_TOLERANCE_ROWS if axis == 0 else size
        if axis_slice is None or axis_slice.start >= size or axis_slice.stop > max_stop:
            raise BadSampleError(f"the range [{ranges}] is invalid for a matrix of shape {matrix.shape}")
        slices.append(axis_slice)
    return matrix[tuple(slices)]


def _parse_range(text: str) -> slice | None:
    """Convert `first:last` or `index` to a slice, or return None if it is malformed or empty."""
    match = re.fullmatch(r"(\d+)(?::(\d+))?", text)
    if not match:
        return None
    first = int(match[1])
    last = int(match[2] or match[1])
    return slice(first, last + 1) if first <= last else None


def _read_compressed_matrix(stream: IO[bytes], type_token: bytes) -> NDArray[np.float32]:
    min_value, value_range, row_count, column_count = struct.unpack("<ffii", _read_exactly(stream, 16))

    def read_dequantized(dtype: str, *shape: int) -> NDArray[np.float32]:
        step = value_range / np.iinfo(dtype).max
        return np.asarray(min_value + _read_array(stream, dtype, *shape) * step, np.float32)

    if type_token == b"CM2":
        return read_dequantized("<u2", row_count, column_count)
    if type_token == b"CM3":
        return read_dequantized("u1", row_count, column_count)
    # Each column stores its 0th, 25th, 75th and 100th percentiles, and its one-byte codes interpolate between them.
    quantiles = read_dequantized("<u2", column_count, len(_QUANTILE_CODES))
    codes = _read_array(stream, "u1", column_count, row_count)
    columns = [
        np.interp(column_codes, _QUANTILE_CODES, column_quantiles)
        for column_codes, column_quantiles in zip(codes, quantiles, strict=True)
    ]
    return np.array(columns, np.float32).reshape(column_count, row_count).T


def _read_text_matrix(stream: IO[bytes]) -> NDArray[np.float32]:
    """Read the values between `[` and `]`. An entry on a single line is a vector."""
    lines = [stream.readline(MAX_ROW_BYTES)]
    while b"]" not in lines[-1]:
        line = stream.readline(MAX_ROW_BYTES)
        if not line:
            raise BadSampleError(_TRUNCATED_MESSAGE)
        lines.append(line)
    rows = [line.translate(None, b"[]").split() for line in lines]
    matrix = np.array([row for row in rows if row], np.float32)
    return matrix.reshape(-1) if len(lines) == 1 else matrix


def _peek_header(stream: IO[bytes]) -> bytes:
    header = stream.read(_PEEK_BYTES)
    stream.seek(-len(header), io.SEEK_CUR)
    if header.startswith(_PICKLE_MAGIC):
        raise BadSampleError("the ark entry is a pickle, which is never loaded, because unpickling can run code")
    return header


def _read_length_prefixed(stream: IO[bytes], magic: bytes) -> bytes:
    """Return the payload of an entry that consists of `magic`, the width of its length, its length, and the payload."""
    length_width = _read_exactly(stream, len(magic) + 1)[-1]
    length = int.from_bytes(_read_exactly(stream, length_width), "little")
    return _read_exactly(stream, length)


def _read_int32(stream: IO[bytes]) -> int:
    """Read a Kaldi integer: one byte for its width, then its value."""
    return int.from_bytes(_read_exactly(stream, 5)[1:], "little", signed=True)


def _read_array(stream: IO[bytes], dtype: Any, *shape: int) -> NDArray[Any]:
    if min(shape) < 0:
        raise BadSampleError(f"the ark entry declares the negative shape {shape}")
    size = np.dtype(dtype).itemsize * math.prod(shape)
    return np.frombuffer(_read_exactly(stream, size), dtype).reshape(shape)


def _read_exactly(stream: IO[bytes], size: int) -> bytes:
    if size > MAX_FILE_BYTES:
        raise BadSampleError(f"the ark entry declares {size:,} bytes, and the limit is 2 GiB")
    data = read_up_to(stream, size)
    if len(data) < size:
        raise BadSampleError(_TRUNCATED_MESSAGE)
    return data
