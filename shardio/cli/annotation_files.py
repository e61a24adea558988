"""Read the input files of `shardio annotate`, with the parsers that read manifests."""

import json
import re
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardio.cli.annotation_media import (
    MEDIA_TYPES,
    has_one_media_field,
    load_media_files,
    parse_media_cell,
    read_media_field,
    read_sidecar,
)
from shardio.corpus.operations.matching import Annotation
from shardio.errors import BadSampleError, SettingsError
from shardio.format.media import MEDIA_KEY
from shardio.format.rows import Row
from shardio.importers.fields import find_field_name, parse_key
from shardio.importers.file_names import get_extension
from shardio.importers.input_path import InputPath, NumberedRows
from shardio.importers.options import ImportOptions
from shardio.importers.parsers.json_rows import is_json, read_json_rows
from shardio.importers.parsers.kaldi_tables import split_entry
from shardio.importers.parsers.table_rows import find_header, read_table_rows
from shardio.storage import urls
from shardio.storage.resolver import StoreResolver

type _FieldTypes = dict[str, str | None]

_DEFAULT_KEY_COLUMNS = ("key", "id")
_PARSERS_BY_TYPE: dict[str, Callable[[str], Any]] = {
    "text": str,
    "int": int,
    "float": float,
    "ints": lambda text: [int(word) for word in text.strip(" []").replace(",", " ").split()],
    "floats": lambda text: [float(word) for word in text.strip(" []").replace(", ", " ").split()],
    "json": json.loads,
}


@contextmanager
def open_annotation_files(patterns: Sequence[str], resolver: StoreResolver) -> Iterator[list[InputPath]]:
    """Open every file at once, so that a missing one fails before any work is done."""
    with tempfile.TemporaryDirectory(prefix="shardio-") as scratch_directory:
        paths = [path for pattern in patterns for path in urls.expand_braces(pattern)]
        input_paths = [
            InputPath.from_argument(path, ImportOptions(), resolver, Path(scratch_directory)) for path in paths
        ]
        for input_path in input_paths:
            _ = input_path.is_directory  # It raises if the path does not exist.
        yield input_paths


def read_annotations(
    input_paths: Sequence[InputPath],
    field_specs: Sequence[str],
    key_field: str | None,
    existing_fields: Collection[str],
) -> Iterator[Annotation]:
    """Yield one annotation per row or file. Each of `field_specs` is `NAME` or `NAME:TYPE`.

    A CSV or TSV column whose name differs from one of `existing_fields` only in case replaces that field.
    """
    types = dict(map(_parse_field_spec, field_specs))
    missing_fields = set(types)
    for input_path in input_paths:
        if get_extension(input_path.name) == "sidecar":
            annotations = read_sidecar(input_path)
        elif has_one_media_field(input_path):
            annotations = read_media_field(input_path, *_select_media_field(input_path, types))
        else:
            annotations = _read_table(input_path, types, key_field, existing_fields, missing_fields)
        if input_path.is_directory or any(type_name in MEDIA_TYPES for type_name in types.values()):
            annotations = load_media_files(annotations, input_path.resolver.read_bytes)
        is_empty = True
        for annotation in annotations:
            is_empty = False
            missing_fields.difference_update(annotation.fields)
            yield annotation
        if is_empty:
            cause = "directory has no .npy or audio files" if input_path.is_directory else "file has no annotations"
            raise SettingsError(f"{input_path.redacted_url}: the {cause}. Nothing was changed")
    if missing_fields:
        raise SettingsError(f"no file has the field {min(missing_fields)!r}. Nothing was changed")


def _select_media_field(input_path: InputPath, types: _FieldTypes) -> tuple[str, str | None]:
    """Return the name and type of the values in `input_path`, from the only `--field` that can be media."""
    names = [name for name, type_name in types.items() if type_name in MEDIA_TYPES]
    names = names or [name for name, type_name in types.items() if type_name is None]
    if len(names) != 1:
        raise SettingsError(
            f"{input_path.redacted_url}: pass one --field NAME for its arrays or audio. Beside other fields, write "
            "NAME:array or NAME:audio"
        )
    return names[0], types[names[0]]


def _read_table(
    input_path: InputPath,
    types: _FieldTypes,
    key_field: str | None,
    existing_fields: Collection[str],
    missing_fields: set[str],
) -> Iterator[Annotation]:
    """Yield one annotation per row, and remove the fields that have a column from `missing_fields`."""
    if get_extension(input_path.name) == "parquet":
        rows, has_decimal_commas = _read_parquet(input_path, types, key_field), False
        replaceable_fields = []
    else:
        rows, has_decimal_commas = _read_rows(input_path, list(types), key_field)
        replaceable_fields = [] if is_json(input_path) else list(existing_fields)
    column_names: tuple[str, ...] | None = None
    for line_number, row in rows:
        location = f"{input_path.redacted_url}:{line_number}"
        try:
            if isinstance(row, BadSampleError):
                raise row
            if tuple(row) != column_names:
                column_names = tuple(row)
                key_column, columns = _map_columns(column_names, list(types), key_field, replaceable_fields)
                missing_fields.difference_update(columns)
            fields = {}
            for name, column in columns.items():
                value = row[column]
                type_name = types.get(name)
                if type_name not in MEDIA_TYPES:
                    fields[name] = _parse_value(value, name, type_name, has_decimal_commas)
                elif value is not None and (not isinstance(value, str) or value.strip()):
                    fields[name] = parse_media_cell(value, type_name, input_path)
            yield Annotation(parse_key(row[key_column]), fields, location)
        except BadSampleError as error:
            raise BadSampleError(f"{location}: {error}. Nothing was changed") from None


def _read_parquet(input_path: InputPath, types: _FieldTypes, key_field: str | None) -> NumberedRows[Row]:
    from shardio.cli.annotation_parquet import read_parquet_rows  # pyarrow is slow to import.

    def select_columns(column_names: list[str]) -> dict[str, bool]:
        key_column, columns = _map_columns(column_names, list(types), key_field, [])
        return {key_column: False} | {column: types.get(name) in MEDIA_TYPES for name, column in columns.items()}

    return read_parquet_rows(input_path, select_columns)


def _parse_field_spec(spec: str) -> tuple[str, str | None]:
    name, _, type_name = spec.rpartition(":") if ":" in spec else (spec, "", None)
    if not name or type_name not in (None, *_PARSERS_BY_TYPE, *MEDIA_TYPES):
        raise SettingsError(
            f"--field must be NAME or NAME:TYPE, where TYPE is one of {', '.join(_PARSERS_BY_TYPE)}, audio, array, or "
            f"an array with a dtype such as array-int16, got {spec!r}"
        )
    return name, type_name


def _read_rows(input_path: InputPath, field_names: list[str], key_field: str | None) -> tuple[NumberedRows[Row], bool]:
    """Return the rows, and whether commas are decimal separators, as they are in tables delimited by semicolons."""
    if is_json(input_path):
        return read_json_rows(input_path), False
    has_table_extension = re.search(r"\.[ct]sv(\.\w+)?$", input_path.name, re.IGNORECASE)
    for key_column in [key_field] if key_field else _DEFAULT_KEY_COLUMNS:
        table = replace(input_path, options=ImportOptions(key_field=key_column))
        header = find_header(table)
        if header and find_field_name(header.names, key_column) and (has_table_extension or header.line == 1):
            return read_table_rows(table), header.separator == ";"

    first_line = input_path.head.lstrip().partition("\n")[0]
    has_other_columns = has_table_extension and first_line.count("\t") != 1
    if len(field_names) != 1 or key_field or has_other_columns:
        input_path.validate_utf8(input_path.head)
        raise SettingsError(
            f"{input_path.redacted_url}: there is no header with a column {key_field or 'key'!r}. Set the key column "
            "with --key-field. For lines of a key, a space and a value, pass one --field NAME"
        )
    column_names = ("key", *field_names)
    lines = input_path.lines()
    return (
        (line_number, dict(zip(column_names, split_entry(line), strict=True))) for line_number, line in lines
    ), False


def _map_columns(
    column_names: Sequence[str], selected_fields: list[str], key_field: str | None, existing_fields: list[str]
) -> tuple[str, dict[str, str]]:
    """Return the key column, and the column of each field."""
    key_column = find_field_name(column_names, key_field, _DEFAULT_KEY_COLUMNS)
    if not key_column:
        raise BadSampleError(f"the row has no {key_field or 'key'!r}, only {list(column_names)[:20]}. Pass --key-field")
    if selected_fields:
        return key_column, {name: column for name in selected_fields if (column := find_field_name(column_names, name))}
    columns = {name: name for name in column_names if name not in (key_column, MEDIA_KEY)}
    for name in list(columns):
        existing_name = find_field_name(existing_fields, name)
        if existing_name and existing_name not in columns:
            columns[existing_name] = columns.pop(name)
    return key_column, columns


def _parse_value(value: Any, name: str, type_name: str | None, has_decimal_commas: bool) -> Any:
    if type_name is None or type_name == "text" or not isinstance(value, str):
        return value
    if not value.strip() and type_name not in ("ints", "floats"):
        return None
    is_float_with_comma = "float" in type_name and "," in value
    try:
        return _PARSERS_BY_TYPE[type_name](
            value.replace(",", ".") if is_float_with_comma and has_decimal_commas else value
        )
    except ValueError, RecursionError:
        hint = ". Use a point as the decimal separator" if is_float_with_comma else ""
        raise BadSampleError(f"{name!r} must be of type {type_name}, got {value!r:.60}{hint}") from None
