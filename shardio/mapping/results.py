"""Split the output of the mapped function into one validated result per sample."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from shardio.audio.arrays import StoredArray, to_numpy
from shardio.audio.convert import Conversion
from shardio.corpus.operations.media_spool import is_media_value
from shardio.corpus.writer import Audio, encode_waveform, to_stored_array
from shardio.errors import BadSampleError
from shardio.format.media import MEDIA_KEY, MediaEntry, StoredMedia, build_media_entry
from shardio.format.rows import Row, prepare_row_fields

_MAX_REPORTED_KEYS = 10
_JSON_TYPES = {bool: "a boolean", int: "a number", float: "a number", dict: "a dict", list: "a list", tuple: "a list"}


class SampleResult(NamedTuple):
    """What the function returned for one sample: JSON `fields`, which may be None, and encoded `media`."""

    key: str
    fields: Row
    media: dict[str, StoredMedia]


class ValueType(NamedTuple):
    """The `description` that all values of one name must share, and the `key` and media `entry` of an example."""

    description: str
    key: str
    entry: MediaEntry | None


type ValueTypes = dict[str, ValueType]


def format_keys(keys: Sequence[str]) -> str:
    """Return the first of `keys` as text, followed by the count of the others."""
    text = ", ".join(map(repr, keys[:_MAX_REPORTED_KEYS]))
    return f"{text} and {len(keys) - _MAX_REPORTED_KEYS:,} more" if len(keys) > _MAX_REPORTED_KEYS else text


def get_value_type(row: Row, name: str) -> ValueType:
    """Return the type of the field or media `name` of a stored `row`."""
    if name in row[MEDIA_KEY]:
        return _build_media_type(row["key"], row[MEDIA_KEY][name])
    return ValueType(_describe_json_type(row[name]), row["key"], None)


def list_value_types(results: list[SampleResult]) -> list[tuple[str, ValueType]]:
    """Return each name in `results` with its type, at least once for each distinct type. None has no type."""
    value_types: dict[tuple[object, ...], tuple[str, ValueType]] = {}
    for key, fields, media in results:
        for name, value in fields.items():
            if value is not None and (name, type(value)) not in value_types:
                value_types[name, type(value)] = (name, ValueType(_describe_json_type(value), key, None))
        for name, stored in media.items():
            type_id = (name, stored.dtype, len(stored.shape)) if isinstance(stored, StoredArray) else (name,)
            if type_id not in value_types:
                value_types[type_id] = (name, _build_media_type(key, build_media_entry(stored, 0, "")))
    return list(value_types.values())


class OutputSplitter:
    """Splits the outputs of one function. Its methods raise `BadSampleError` with the cause of an invalid output."""

    def __init__(self) -> None:
        self._unpadded_shapes: dict[str, tuple[int, ...]] = {}

    def split_output(self, output: Any, row_count: int) -> list[Row]:
        """Return a dict for each row of `output`, which is a mapping of columns, a list of dicts, or None."""
        if output is None:
            return [{} for _ in range(row_count)]
        if isinstance(output, list) and all(isinstance(row, Mapping | None) for row in output):
            _check_row_count("the list", output, row_count)
            return [dict(row or {}) for row in output]
        if not isinstance(output, Mapping):
            raise BadSampleError(
                f"expected a dict of values by name, or a list with one dict per sample, got {type(output).__name__}"
            )
        rows: list[Row] = [{} for _ in range(row_count)]
        length_names = {f"{name}_lens" for name in output}
        for name, column in output.items():
            if name not in length_names:
                values = self._split_column(name, column, output.get(f"{name}_lens"), row_count)
                for row, value in zip(rows, values, strict=True):
                    row[name] = value
        return rows

    def _split_column(self, name: str, column: Any, lengths: Any, row_count: int) -> list[Any]:
        if isinstance(column, Audio):
            waveforms = self._split_column(name, column.audio, None, row_count) if lengths is None else column.audio
            column = [Audio(waveform, column.sample_rate) for waveform in _copy_to_host(waveforms)]
        column = _copy_to_host(column)
        _check_row_count(repr(name), column, row_count)
        if lengths is not None:
            lengths = _copy_to_host(lengths)
            _check_row_count(f"'{name}_lens'", lengths, row_count)
            return [_remove_padding(name, value, length) for value, length in zip(column, lengths, strict=True)]
        if not isinstance(column, np.ndarray):
            return list(column)
        if column.ndim == 1:
            return list(column.tolist())
        if row_count > 1 and self._unpadded_shapes.setdefault(name, column.shape[1:]) != column.shape[1:]:
            raise BadSampleError(
                f"the rows of {name!r} have shape {column.shape[1:]}, but had {self._unpadded_shapes[name]} in an "
                f"earlier batch, so they contain padding. Also return their lengths as '{name}_lens', and use a new "
                "job name to discard the padded results"
            )
        return list(column)


def encode_result(key: str, values: Row) -> SampleResult:
    """Validate and encode one sample's `values`, or raise `BadSampleError`."""
    result = SampleResult(key, {}, {})
    for name, value in values.items():
        if not isinstance(name, str):
            raise BadSampleError(f"a name must be a string, got {name!r}")
        if is_media_value(value):
            result.media[name] = _encode_media(value)
        else:
            result.fields[name] = value.tolist() if hasattr(value, "tolist") else value
    prepare_row_fields(result.fields)
    return result


def _copy_to_host(column: Any) -> Any:
    """Convert a tensor with one copy from its device, instead of one for each row."""
    return to_numpy(column) if isinstance(column, Tensor) else column


def _check_row_count(subject: str, column: Any, row_count: int) -> None:
    if not (isinstance(column, list | tuple) or (isinstance(column, np.ndarray) and column.ndim)):
        raise BadSampleError(
            f"{subject} must be a list, an array or a tensor with a row per sample, got {column!r:.80}"
        )
    if len(column) != row_count:
        raise BadSampleError(f"{subject} has {len(column)} rows, but the batch has {row_count} samples")


def _remove_padding(name: str, value: Any, length: Any) -> Any:
    """As in a batch, the time axis is the last of a waveform, and the first of anything else."""
    if value is None:
        return None
    is_audio = isinstance(value, Audio)
    if not (isinstance(value, list | tuple) or is_media_value(value)):
        raise BadSampleError(f"'{name}_lens' is returned, but the rows of {name!r} have no time axis. Rename it")
    width = np.shape(value.audio)[-1] if is_audio else len(value)
    if length is None or not 0 <= length <= width or length % 1:
        raise BadSampleError(
            f"'{name}_lens' must hold integers from 0 to {width}, the size of the time axis of {name!r}, got {length}. "
            "An array must have the shape [batch, time, ...]"
        )
    return Audio(value.audio[..., : int(length)], value.sample_rate) if is_audio else value[: int(length)]


def _encode_media(value: Any) -> StoredMedia:
    if isinstance(value, Audio):
        if not (hasattr(value.audio, "dtype") and value.sample_rate):
            raise BadSampleError("an Audio must have an array or a tensor, and its sample_rate")
        return encode_waveform(value.audio, value.sample_rate, Conversion())
    return to_stored_array(value)


def _describe_json_type(value: Any) -> str:
    return next((text for json_type, text in _JSON_TYPES.items() if isinstance(value, json_type)), "a string")


def _build_media_type(key: str, entry: MediaEntry) -> ValueType:
    description = f"a {len(entry['shape'])}-D array of {np.dtype(entry['dtype'])}" if "dtype" in entry else "audio"
    return ValueType(description, key, entry)
