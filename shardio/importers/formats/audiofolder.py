"""Hugging Face AudioFolder: `metadata.csv` or `metadata.jsonl`, with relative paths in the `file_name` column."""

from shardio.importers.fields import find_field_name, normalize_name
from shardio.importers.file_names import is_absolute
from shardio.importers.input_path import InputPath
from shardio.importers.parsers.columns import ManifestColumns
from shardio.importers.parsers.json_rows import get_representative_row, is_json, read_json_rows
from shardio.importers.parsers.manifest import read_manifest, read_table
from shardio.importers.parsers.table_rows import find_header
from shardio.importers.record import Record, Records
from shardio.importers.splits import SPLIT_FIELD_NAMES, parse_split_name

_PATH_SUFFIX = "_file_name"


def matches_format(source: InputPath) -> bool:
    """Return whether `source` is named `metadata.*` and has a `file_name` or `*_file_name` column."""
    if not source.name.lower().startswith("metadata."):
        return False
    names = [normalize_name(name) for name in _get_column_names(source)]
    return "audio_filepath" not in names and any(name.endswith("file_name") for name in names)


def read_records(source: InputPath) -> Records:
    """Return a record for each row. A column `NAME_file_name` holds the additional waveform `NAME`."""
    names = _scan_json_field_names(source) if is_json(source) else _get_column_names(source)
    path_columns = [name for name in names if normalize_name(name).endswith(_PATH_SUFFIX)]
    has_main_column = source.options.audio_field or "file_name" in map(normalize_name, names)
    extra_columns = path_columns if has_main_column else path_columns[1:]
    columns = ManifestColumns(
        audio=["file_name", *path_columns],
        extra_audio=[(name[: -len(_PATH_SUFFIX)], name) for name in extra_columns],
    )
    records = read_manifest(source, read_json_rows(source), columns) if is_json(source) else read_table(source, columns)
    path_column = find_field_name(names, source.options.audio_field, columns.audio)
    if source.is_in_split or not path_column or find_field_name(names, None, SPLIT_FIELD_NAMES):
        return records
    return _select_splits(source, records, path_column)


def _select_splits(source: InputPath, records: Records, path_column: str) -> Records:
    """Yield the `records` in the requested splits, for one table that lists the files of `train/` and `test/`."""
    for record in records:
        path = record.fields.get(path_column) if isinstance(record, Record) else None
        directory_names = path.split("/")[:-1] if isinstance(path, str) and not is_absolute(path) else ()
        name = next(filter(None, map(parse_split_name, directory_names)), None)
        if not name or source.split_selector.select_row([name]):
            yield record


def _get_column_names(source: InputPath) -> list[str]:
    header = find_header(source)
    return header.names if header else list(get_representative_row(source))


def _scan_json_field_names(source: InputPath) -> list[str]:
    """Return the field names of all rows, because any one row may omit an additional waveform.

    Of names that differ only in letter case, the first is returned.
    """
    rows = (row for _, row in read_json_rows(source) if isinstance(row, dict))
    spellings: dict[str, str] = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        spellings.setdefault(normalize_name(name), name)
    return list(spellings.values())
