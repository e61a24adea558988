"""SpeechBrain manifests: CSV with an `ID` column, or one JSON object keyed by id. Segments are counted in frames."""

import re

from shardio.errors import BadSampleError
from shardio.format.rows import Row
from shardio.importers.fields import AUDIO_FIELD_NAMES, find_field_name
from shardio.importers.input_path import InputPath
from shardio.importers.parsers.columns import ManifestColumns
from shardio.importers.parsers.json_rows import get_representative_row, is_json, read_json_rows
from shardio.importers.parsers.manifest import read_manifest, read_table
from shardio.importers.parsers.table_rows import find_header, get_normalized_names
from shardio.importers.record import Audio, DerivedBlob, FileRange, Operation, Records
from shardio.redaction import redact_credentials

_COLUMNS = ManifestColumns(audio=["wav", *AUDIO_FIELD_NAMES], key=["ID"], start=[])
_ROOT_PLACEHOLDER_PATTERN = re.compile(r"^(\$?\{\w+\}|\$\w+)/*")
_WAV_OPTS_PATTERN = re.compile(r"(start|stop):(\S+)")
"""Early SpeechBrain manifests store the segment in a `wav_opts` column, as `start:0 stop:16000`."""
_FRAME_INDEX_PATTERN = re.compile(r"\s*(\d{1,15})([.,]0)?\s*")


def matches_format(source: InputPath) -> bool:
    """Return whether `source` has SpeechBrain's id and audio fields."""
    header = find_header(source)
    if not header:
        row = get_representative_row(source)
        audio_field = find_field_name(list(row), source.options.audio_field, _COLUMNS.audio)
        return bool(audio_field) and row.keys() & {"ID", "audio_filepath", "key"} == {"ID"}
    names = get_normalized_names(header)
    has_times_in_seconds = "offset" in names or ("start" in names and "stop" not in names)
    has_id = "ID" in header.names or {"id", "duration"} <= names
    return has_id and not has_times_in_seconds and any("wav" in name for name in names)


def read_records(source: InputPath) -> Records:
    """Return a record for each row. A leading placeholder such as `{data_root}/` is removed from paths."""

    def locate_audio(value: str | Row, row: Row) -> FileRange | DerivedBlob | Audio:
        entry = value if isinstance(value, dict) else {"file": value}
        origin = _resolve_origin(source, entry)
        if source.options.start_field is not None:
            return origin
        wav_opts = dict(_WAV_OPTS_PATTERN.findall(str(row.get("wav_opts"))))
        start = _parse_frame_index("start", entry, row, wav_opts)
        stop = _parse_frame_index("stop", entry, row, wav_opts)
        if not start and not stop:
            return Audio(origin)
        if stop and stop < start:
            raise BadSampleError(f"the segment's `stop` (frame {stop:,}) is before its `start` (frame {start:,})")
        frame_count = stop - start if stop > start else None  # None extends to the end of the file.
        return Audio(origin, start, frame_count, in_frames=True)

    if is_json(source):
        return read_manifest(source, read_json_rows(source), _COLUMNS, locate_audio)
    return read_table(source, _COLUMNS, locate_audio)


def _resolve_origin(source: InputPath, entry: Row) -> FileRange | DerivedBlob:
    """Return the `file` of `entry`, or its `files` as the channels of one waveform.

    The paths in `entry` are redacted in place, because `entry` is also stored as a field.
    """
    paths = entry.get("files") or [entry.get("file")]
    if not isinstance(paths, list) or not all(isinstance(path, str) for path in paths):
        raise BadSampleError(
            "the audio must be a path, or an object with a path in `file` or a list of paths in `files`"
        )
    files = [source.locate(_ROOT_PLACEHOLDER_PATTERN.sub("", path)) for path in paths]
    if entry.get("files"):
        entry["files"] = [redact_credentials(path) for path in paths]
    else:
        entry["file"] = redact_credentials(paths[0])
    if len(files) == 1:
        return files[0]
    channels = [Audio(file) for file in files]
    return DerivedBlob(Operation.STACK, [channels, [], None], files[0].path)


def _parse_frame_index(name: str, *mappings: Row) -> int:
    """Return the first non-empty value of `name` in `mappings`, or 0. The name may be in title case or upper case."""
    for mapping in mappings:
        value = mapping.get(name, mapping.get(name.title(), mapping.get(name.upper())))
        if value in (None, ""):
            continue
        match = _FRAME_INDEX_PATTERN.fullmatch(str(value))
        if not match:
            raise BadSampleError(f"`{name}` must be a non-negative integer frame index, got {value!r:.40}")
        return int(match[1])
    return 0
