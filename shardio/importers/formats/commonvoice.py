"""Common Voice: an unquoted TSV file next to a `clips/` directory."""

from shardio.format.rows import Row
from shardio.importers.file_names import strip_extension
from shardio.importers.input_path import InputPath
from shardio.importers.parsers.columns import ManifestColumns
from shardio.importers.parsers.manifest import read_table
from shardio.importers.parsers.table_rows import find_header, get_normalized_names, read_table_rows
from shardio.importers.record import FileRange, Record, Records
from shardio.importers.splits import TRAINING_SPLIT, parse_split_name

_VALIDATED_TABLE = "validated"


def matches_format(source: InputPath) -> bool:
    """Return whether `source` has the columns `path` and `sentence`, and either `client_id` or a `clips/` sibling."""
    names = get_normalized_names(find_header(source))
    return {"path", "sentence"} <= names and ("client_id" in names or (source.parent / "clips").exists())


def is_redundant(source: InputPath) -> bool:
    """Return whether `source` is an unrequested table such as `validated.tsv`, next to a `train.tsv`."""
    is_split = parse_split_name(source.name) or strip_extension(source.name) in source.options.splits
    return not is_split and (source.parent / "train.tsv").exists()


def read_records(source: InputPath) -> Records:
    """Return a record for each row. Paths are relative to `clips/`, with or without that prefix."""
    clips_url = source.find_audio_directory("clips")

    def locate_audio(path: str, row: Row) -> FileRange:
        return source.locate(path.removeprefix("clips/"), clips_url)

    records = read_table(source, ManifestColumns(audio=["path"]), locate_audio, tabs_are_quoted=False)
    if source.name == f"{_VALIDATED_TABLE}.tsv" and _VALIDATED_TABLE not in source.options.splits:
        return _select_validated_records(source, records)
    return records


def _select_validated_records(source: InputPath, records: Records) -> Records:
    """`validated.tsv` repeats the clips of the evaluation tables beside it. Its other clips are for training."""
    splits_by_path: dict[object, str] = {}
    for split in ("dev", "test"):
        table = source.parent / f"{split}.tsv"
        if table.exists():
            rows = (row for _, row in read_table_rows(table, tabs_are_quoted=False) if isinstance(row, dict))
            splits_by_path |= {row.get("path"): split for row in rows}
    for record in records:
        if isinstance(record, Record):
            split = splits_by_path.get(record.fields.get("path"), TRAINING_SPLIT)
            if not source.split_selector.select_row([split]):
                continue
        yield record
