"""The manifest entries of the optional files that are computed from rows: column files and token counts."""

from typing import TypedDict

from pydantic_core import CoreSchema, SchemaValidator, core_schema

from shardio.format import layout
from shardio.format.schema import STRING_SCHEMA, build_integer_schema, build_object_schema

_MAX_FILE_BYTES = 2**35


class DerivedFile(TypedDict):
    """A file that is computed from some shards' rows. It is valid only while those have the checksum `rows_xxh3`."""

    file: str
    size: int
    xxh3: str
    shard_start: int
    shard_stop: int
    rows_xxh3: str


class ColumnFile(DerivedFile):
    """A column file, with the size and checksum of its first line."""

    header_size: int
    header_xxh3: str


class TokenCountFile(DerivedFile):
    """A table of token counts, with the `fields` that they were computed from."""

    fields: list[str]


def _build_file_schema(name_pattern: str, **other_fields: CoreSchema) -> CoreSchema:
    fields = {
        "file": core_schema.str_schema(pattern=f"^{name_pattern}$"),
        "size": build_integer_schema(1, _MAX_FILE_BYTES),
        "xxh3": STRING_SCHEMA,
        "shard_start": build_integer_schema(),
        "shard_stop": build_integer_schema(1),
        "rows_xxh3": STRING_SCHEMA,
    }
    return build_object_schema(fields | other_fields)


_COLUMN_FILE_SCHEMA = _build_file_schema(
    layout.COLUMN_FILE_PATTERN.pattern, header_size=build_integer_schema(1, 2**31), header_xxh3=STRING_SCHEMA
)
_TOKEN_COUNT_FILE_SCHEMA = _build_file_schema(
    layout.TABLE_PATTERN.pattern, shard_start=build_integer_schema(0, 0), fields=core_schema.list_schema(STRING_SCHEMA)
)
DERIVED_FILES_VALIDATOR = SchemaValidator(
    build_object_schema(
        {},
        columns=core_schema.list_schema(_COLUMN_FILE_SCHEMA),
        token_counts=core_schema.dict_schema(STRING_SCHEMA, _TOKEN_COUNT_FILE_SCHEMA),
    )
)
