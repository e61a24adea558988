"""`--format csv`: any CSV or TSV file with a header."""

from functools import partial

from shardio.format.rows import Row
from shardio.importers.fields import AUDIO_FIELD_NAMES, find_field_name
from shardio.importers.file_names import strip_extension
from shardio.importers.input_path import InputPath
from shardio.importers.parsers.columns import ManifestColumns
from shardio.importers.parsers.manifest import read_table
from shardio.importers.parsers.table_rows import find_header, get_normalized_names
from shardio.importers.record import FileRange, Records


def matches_format(source: InputPath) -> bool:
    """Return whether `source` has a header with an audio column."""
    header = find_header(source)
    return bool(header and find_field_name(header.names, source.options.audio_field, AUDIO_FIELD_NAMES))


def read_records(source: InputPath) -> Records:
    """Return a record for each row. In SPGISpeech's `train.csv`, paths are relative to the directory `train`."""
    columns = ManifestColumns(start_is_ambiguous=True)
    if "wav_filesize" in get_normalized_names(find_header(source)) and not source.options.audio_root:
        split_name = strip_extension(source.name)
        for directory in (source.parent / split_name, source.parent / f"spgispeech/{split_name}"):
            if directory.exists():
                return read_table(source, columns, partial(_locate_in_split, source, directory))
    return read_table(source, columns)


def _locate_in_split(source: InputPath, directory: InputPath, path: str, row: Row) -> FileRange:
    return source.locate(path, None if path.startswith(f"{directory.name}/") else directory.url)
