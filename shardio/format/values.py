"""`Values`: one field of consecutive samples, as typed Arrow arrays that preserve every JSON value exactly."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardio.errors import CorruptDataError
from shardio.format.rows import encode_json

MISSING: Any = object()
"""The value of a field that a sample does not have. It differs from None, which is JSON's null."""

PART_TYPES = {
    "null": pa.bool_(),
    "bool": pa.bool_(),
    "int": pa.int64(),
    "float": pa.float64(),
    "string": pa.large_string(),
    "json": pa.large_string(),
}

_DICTIONARY_TYPE = pa.dictionary(pa.int32(), pa.large_string())
_PART_NAMES = {type(None): "null", bool: "bool", int: "int", float: "float", str: "string"}


@dataclass(frozen=True, slots=True)
class Values:
    """A column that is split by JSON type, so that a field whose type varies needs no conversion.

    Attributes:
        length: The number of samples.
        parts: An Arrow array of that length for each name of `PART_TYPES` that occurs. A sample is non-null in at most
            one of them, and in none if it lacks the field. `json` has the text of each value that fits no other part.
            An array of strings may be dictionary-encoded.
    """

    length: int
    parts: dict[str, Any]

    @classmethod
    def from_list(cls, items: Sequence[Any]) -> Self:
        """Return the column of `items`, which are JSON values or `MISSING`."""
        python_types = set(map(type, items))
        if len(python_types) == 1 and (name := _PART_NAMES.get(type(items[0]), "null")) != "null":
            with suppress(OverflowError, UnicodeEncodeError):
                return cls(len(items), {name: pa.array(items, PART_TYPES[name])})
        parts: dict[str, list[Any]] = {}
        for index, item in enumerate(items):
            if item is not MISSING:
                name, value = _convert_item(item)
                if name not in parts:
                    parts[name] = [None] * len(items)
                parts[name][index] = value
        return cls(len(items), {name: pa.array(part, PART_TYPES[name]) for name, part in parts.items()})

    @classmethod
    def concatenate(cls, chunks: Sequence[Values]) -> Self:
        """Return the samples of all `chunks`, in order."""
        names = [name for name in PART_TYPES if any(name in chunk.parts for chunk in chunks)]
        parts = {name: pa.concat_arrays([chunk.get_part(name) for chunk in chunks]) for name in names}
        return cls(sum(chunk.length for chunk in chunks), parts)

    @classmethod
    def decode(cls, data: bytes, length: int) -> Self:
        """Return the column of `length` samples that `encode` serialized, or raise `CorruptDataError`."""
        try:
            batch = pa.ipc.open_stream(data, options=pa.ipc.IpcReadOptions(use_threads=False)).read_next_batch()
            batch.validate(full=True)
        except (pa.ArrowException, OSError, StopIteration) as error:
            raise CorruptDataError(f"has a column that is not an Arrow stream: {error}") from None
        if batch.num_rows != length or not all(map(_has_valid_type, batch.schema)):
            raise CorruptDataError(f"has a column with an unknown type, or with a length other than {length:,}")
        return cls(length, dict(zip(batch.schema.names, batch.columns, strict=True)))

    def encode(self) -> bytes:
        """Return a compressed Arrow IPC stream with one record batch."""
        batch = pa.record_batch({name: _compress_strings(part) for name, part in self.parts.items()})
        sink = pa.BufferOutputStream()
        options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
        with pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
            writer.write_batch(batch)
        return bytes(sink.getvalue())

    def get_part(self, name: str) -> Any:
        """Return the array of the part `name`, which is all null if no sample has that type."""
        if name not in self.parts:
            return pa.nulls(self.length, PART_TYPES[name])
        part = self.parts[name]
        return part.dictionary_decode() if part.type == _DICTIONARY_TYPE else part

    def compute_presence_mask(self) -> NDArray[np.bool_]:
        """Return which samples have the field."""
        mask = np.zeros(self.length, bool)
        for part in self.parts.values():
            mask |= part.is_valid().to_numpy(zero_copy_only=False)
        return mask

    def fill_missing(self, fallback: Values) -> Values:
        """Return these values, with those of `fallback` for the samples that lack the field."""
        if not (self.parts and fallback.parts):
            return self if self.parts else fallback
        indices = np.arange(self.length) + self.length * ~self.compute_presence_mask()
        return Values.concatenate([self, fallback]).take(indices)

    def take(self, indices: NDArray[np.integer]) -> Values:
        """Return the samples at `indices`."""
        return Values(len(indices), {name: part.take(indices) for name, part in self.parts.items()})

    def to_list(self, default: Any = MISSING) -> list[Any]:
        """Return the Python values, with `default` for each sample that lacks the field."""
        items = np.full(self.length, default, object)
        for name, part in self.parts.items():
            part_items = _to_python(name, self.get_part(name).drop_null())
            if len(part_items) == self.length:
                return part_items
            items[part.is_valid().to_numpy(zero_copy_only=False)] = np.fromiter(part_items, object, len(part_items))
        return list(items)

    def to_uniform_array(self) -> Any:
        """Return one Arrow array, with null for None and `MISSING`, or None if no scalar type holds all values.

        Integers that are mixed with floats are converted, if float64 represents them exactly.
        """
        names = [name for name, part in self.parts.items() if name != "null" and part.null_count < self.length]
        parts = {name: self.get_part(name) for name in names}
        if parts.keys() == {"int", "float"}:
            with suppress(pa.ArrowInvalid):
                return parts["float"].fill_null(parts["int"].cast(pa.float64()))
        if len(parts) > 1 or "json" in parts:
            return None
        return next(iter(parts.values()), pa.nulls(self.length))

    def compute_codes(self) -> NDArray[np.intp]:
        """Return small integers that are equal exactly for the samples with the same type and value."""
        codes = np.zeros(self.length, np.intp)
        first_code = 1
        for part in self.parts.values():
            encoded = part.dictionary_encode()
            codes += encoded.indices.fill_null(-first_code).to_numpy() + first_code
            first_code += len(encoded.dictionary)
        return codes


def _has_valid_type(field: Any) -> bool:
    plain_type = PART_TYPES.get(field.name)
    return bool(field.type == plain_type or (field.type == _DICTIONARY_TYPE and plain_type == pa.large_string()))


def _compress_strings(array: Any) -> Any:
    """Dictionary-encode repetitive strings, such as languages and speakers, so that a scan need not hash them."""
    if array.type != pa.large_string():
        return array
    encoded = array.dictionary_encode()
    return encoded if len(encoded.dictionary) < len(array) / 4 else array


def _convert_item(item: Any) -> tuple[str, Any]:
    """Return the name of the part that stores `item`, and the value that it stores."""
    name = _PART_NAMES.get(type(item), "json")
    is_large_integer = name == "int" and not -(2**63) <= item < 2**63
    has_surrogate = name == "string" and not item.isascii() and item.encode(errors="ignore").decode() != item
    if name == "json" or is_large_integer or has_surrogate:
        return "json", encode_json(item)
    return name, True if item is None else item


def _to_python(part_name: str, array: Any) -> list[Any]:
    """Convert an `array` without nulls."""
    if part_name == "null":
        return [None] * len(array)
    items: list[Any] = array.to_numpy(zero_copy_only=False).tolist()
    return json.loads(f"[{','.join(items)}]") if part_name == "json" else items
