"""NeMo manifests, and any other JSON Lines file whose rows have an audio path."""

import re

from shardio.importers.fields import find_field_name
from shardio.importers.input_path import InputPath
from shardio.importers.parsers.columns import ManifestColumns
from shardio.importers.parsers.json_rows import get_representative_row, read_json_rows
from shardio.importers.parsers.manifest import read_manifest
from shardio.importers.record import Records

_SHARD_NUMBER_PATTERN = re.compile(r"(?<!\d)0\d{4,}(?=\.[^/]*$)")


def matches_format(source: InputPath) -> bool:
    """Return whether `source` has JSON rows with an audio field."""
    field_names = list(get_representative_row(source))
    return bool(find_field_name(field_names, source.options.audio_field, ManifestColumns().audio))


def get_corpus_id(source: InputPath) -> str:
    """Return the URL without a zero-padded number, so that shards such as Emilia's `DE_B00000.jsonl` share an id."""
    return _SHARD_NUMBER_PATTERN.sub("*", source.url)


def read_records(source: InputPath) -> Records:
    """Return a record for each row."""
    row = get_representative_row(source)
    # NeMo selects a segment with `offset`. In any other manifest, a field such as `start` might select one.
    uses_nemo_names = "offset" in row or {"audio_filepath", "duration"} <= row.keys()
    return read_manifest(source, read_json_rows(source), ManifestColumns(start_is_ambiguous=not uses_nemo_names))
