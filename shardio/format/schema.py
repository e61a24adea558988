"""Schemas of the stored JSON documents: rows, the manifest and the annotation log.

A checksum proves only that a file is unchanged since it was written, possibly by another program, so documents are
also validated when they are read. Unknown keys are ignored. A malformed document raises `CorruptDataError`, like any
other corruption.
"""

import json
import math
import os
from typing import Any

import numpy as np
from pydantic_core import CoreSchema, SchemaValidator, ValidationError, core_schema, from_json

from shardio.audio import decode
from shardio.errors import CorruptDataError
from shardio.format import layout
from shardio.format.media import ARRAY_FORMAT, MEDIA_KEY
from shardio.format.rows import Row


def validate_document(document: Any, validator: SchemaValidator) -> Any:
    """Return `document` without its unknown keys, or raise a `CorruptDataError` with the path of the first error."""
    try:
        return validator.validate_python(document)
    except ValidationError as error:
        first_error = error.errors()[0]
        path = ".".join(map(str, first_error["loc"])) or "the top level"
        raise CorruptDataError(f"is malformed at {path:.200}: {first_error['msg']}") from None


def parse_rows(data: bytes) -> list[Row]:
    """Parse and validate the JSON Lines in `data`, or raise `CorruptDataError`."""
    return parse_row_lines(data.splitlines())


def parse_row_lines(lines: list[bytes]) -> list[Row]:
    """Parse and validate one row from each of `lines`, with a single call to the JSON parser."""
    try:
        rows: list[Row] = parse_json(b"[%b]" % b",".join(lines))
    except (ValueError, RecursionError) as error:
        raise CorruptDataError(f"is not JSON Lines: {error}") from None
    if len(rows) != len(lines):
        raise CorruptDataError("does not have exactly one row per line")
    validate_document(rows, _ROWS_VALIDATOR)
    return rows


def parse_json(data: bytes) -> Any:
    """Return the JSON value in `data`, without validating it."""
    try:
        return from_json(data, cache_strings="keys")
    except ValueError:  # pydantic's parser is twice as fast, but rejects the lone surrogates of some file names.
        return json.loads(data)


def build_integer_schema(minimum: int = 0, maximum: int = 2**62) -> CoreSchema:
    """Return the schema of an integer within inclusive bounds. Booleans and floats are rejected."""
    return core_schema.int_schema(ge=minimum, le=maximum, strict=True)


def build_object_schema(required: dict[str, CoreSchema], **optional: CoreSchema) -> CoreSchema:
    """Return the schema of a JSON object with the `required` and `optional` keys."""
    fields = {
        name: core_schema.typed_dict_field(value_schema, required=name in required)
        for name, value_schema in (required | optional).items()
    }
    return core_schema.typed_dict_schema(fields)


def _build_pattern_schema(pattern: str) -> CoreSchema:
    return core_schema.str_schema(pattern=f"^(?:{pattern})$")


def _build_counter_schema(key_schema: CoreSchema, min_length: int = 1) -> CoreSchema:
    return core_schema.dict_schema(key_schema, build_integer_schema(1, 2**32), min_length=min_length)


def _validate_absolute_url(url: str) -> None:
    if b"\0" in os.fsencode(url) or not (url.startswith("/") or "://" in url):
        raise ValueError("expected an absolute path or a URL")


def _validate_array_shape(entry: dict[str, Any]) -> None:
    data_bytes = math.prod(entry["shape"]) * np.dtype(entry["dtype"]).itemsize
    if entry["frames"] != entry["shape"][0] or data_bytes > entry["size"]:
        raise ValueError("shape is inconsistent with frames or size")


def _get_entry_kind(entry: Any) -> str:
    return "array" if isinstance(entry, dict) and entry.get("format") == ARRAY_FORMAT else "audio"


# Scalars

STRING_SCHEMA = core_schema.is_instance_schema(str)
"""Unlike pydantic's string schema, it accepts lone surrogates."""
_CHECKSUM_SCHEMA = _build_pattern_schema("[0-9a-f]{16}")
_DTYPE_SCHEMA = _build_pattern_schema(r"[<>|](b1|[iu][1248]|f([248]|16)|c(8|16|32))")
_BASE64_SCHEMA = _build_pattern_schema("([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?")
_INTEGER_STRING_SCHEMA = _build_pattern_schema("[1-9][0-9]{0,6}")
_AXIS_LENGTH_SCHEMA = build_integer_schema(0, 2**31 - 1)
_URL_SCHEMA = core_schema.no_info_after_validator_function(_validate_absolute_url, STRING_SCHEMA)
_SIDECAR_NAME_SCHEMA = _build_pattern_schema(layout.SIDECAR_PATTERN.pattern)

# Rows

_BYTE_RANGE_FIELDS = {
    "offset": build_integer_schema(),
    "size": build_integer_schema(1, decode.MAX_FILE_BYTES),
    "xxh3": _CHECKSUM_SCHEMA,
}
_AUDIO_ENTRY_SCHEMA = build_object_schema(
    {
        "format": STRING_SCHEMA,
        "sample_rate": build_integer_schema(decode.MIN_SAMPLE_RATE, decode.MAX_SAMPLE_RATE),
        "channels": build_integer_schema(1, decode.MAX_CHANNELS),
        "frames": build_integer_schema(1, decode.MAX_PCM_VALUES),
        **_BYTE_RANGE_FIELDS,
    },
    file=_URL_SCHEMA,
    sidecar=_SIDECAR_NAME_SCHEMA,
    int16=core_schema.bool_schema(strict=True),
    sequential=core_schema.bool_schema(strict=True),
    gain=core_schema.float_schema(gt=0, le=4e38, strict=True),
    head=_BASE64_SCHEMA,
    start=build_integer_schema(0, decode.MAX_PCM_VALUES),
    select=core_schema.list_schema(build_integer_schema(0, decode.MAX_CHANNELS - 1), min_length=1),
)
_ARRAY_ENTRY_SCHEMA = build_object_schema(
    {
        "dtype": _DTYPE_SCHEMA,
        "shape": core_schema.list_schema(_AXIS_LENGTH_SCHEMA, min_length=1, max_length=64),
        "frames": _AXIS_LENGTH_SCHEMA,
        **_BYTE_RANGE_FIELDS,
    },
    file=_URL_SCHEMA,
    sidecar=_SIDECAR_NAME_SCHEMA,
    transposed=core_schema.bool_schema(strict=True),
)
_ENTRY_SCHEMA = core_schema.tagged_union_schema(
    {
        "audio": _AUDIO_ENTRY_SCHEMA,
        "array": core_schema.no_info_after_validator_function(_validate_array_shape, _ARRAY_ENTRY_SCHEMA),
    },
    _get_entry_kind,
)
_ROW_SCHEMA = build_object_schema(
    {"key": STRING_SCHEMA, MEDIA_KEY: core_schema.dict_schema(STRING_SCHEMA, _ENTRY_SCHEMA)}
)
_ROWS_VALIDATOR = SchemaValidator(core_schema.list_schema(_ROW_SCHEMA))

# The manifest

_STRING_COUNTER_SCHEMA = _build_counter_schema(STRING_SCHEMA)
_INTEGER_COUNTER_SCHEMA = _build_counter_schema(_INTEGER_STRING_SCHEMA)
_AUDIO_COUNTERS = {"sample_rates": _INTEGER_COUNTER_SCHEMA, "channels": _INTEGER_COUNTER_SCHEMA}
_ARRAY_COUNTERS = {"dtypes": _build_counter_schema(_DTYPE_SCHEMA), "axes": _INTEGER_COUNTER_SCHEMA}
# One name may be audio in some samples and an array in others.
_MEDIA_COUNTS_SCHEMA = core_schema.union_schema(
    [
        build_object_schema(
            {"formats": _STRING_COUNTER_SCHEMA, **counters},
            elsewhere=_STRING_COUNTER_SCHEMA,
            sidecars=_STRING_COUNTER_SCHEMA,
        )
        for counters in (_AUDIO_COUNTERS | _ARRAY_COUNTERS, _AUDIO_COUNTERS, _ARRAY_COUNTERS)
    ],
    mode="left_to_right",
)
_COUNTS_SCHEMA = build_object_schema(
    {
        "fields": _build_counter_schema(STRING_SCHEMA, min_length=0),
        "media": core_schema.dict_schema(STRING_SCHEMA, _MEDIA_COUNTS_SCHEMA),
    }
)
_TABLE_FILE_SCHEMA = build_object_schema(
    {
        "file": _build_pattern_schema(layout.TABLE_PATTERN.pattern),
        "size": build_integer_schema(),
        "xxh3": _CHECKSUM_SCHEMA,
    }
)
MANIFEST_VALIDATOR = SchemaValidator(
    build_object_schema(
        {
            "format": core_schema.literal_schema(["shardio"]),
            "version": build_integer_schema(1),
            "id": _CHECKSUM_SCHEMA,
            "samples": build_integer_schema(1, 2**32 - 1),
            "size": build_integer_schema(),
            "first_shard": build_integer_schema(0, 10**12),
            "shards": build_integer_schema(1),
            "counts": _COUNTS_SCHEMA,
            "tables": core_schema.dict_schema(STRING_SCHEMA, _TABLE_FILE_SCHEMA),
        },
        tars=core_schema.dict_schema(STRING_SCHEMA, _build_pattern_schema(layout.TAR_PATTERN.pattern)),
        sidecar_size=build_integer_schema(),
    )
)

# The annotation log

ANNOTATION_LOG_VALIDATOR = SchemaValidator(
    build_object_schema(
        {
            "rows": core_schema.list_schema(_build_pattern_schema(layout.ROWS_PATTERN.pattern)),
            "unused_since": core_schema.dict_schema(STRING_SCHEMA, core_schema.float_schema(allow_inf_nan=False)),
        },
        sidecars=core_schema.list_schema(_SIDECAR_NAME_SCHEMA),
    )
)
