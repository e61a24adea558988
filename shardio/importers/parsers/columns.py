"""Decide which field of a manifest row holds the audio, the key and the times."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardio.errors import BadSampleError, SettingsError
from shardio.format.rows import Row
from shardio.importers.fields import (
    AUDIO_FIELD_NAMES,
    TEXT_FIELD_NAMES,
    find_field_name,
)
from shardio.importers.input_path import InputPath
from shardio.importers.options import ImportOptions
from shardio.importers.parsers.time_columns import (
    find_possible_time_columns,
    find_time_column,
    get_time_unit,
)

_DATE_PATTERN = re.compile(r"\d{4}[-/]\d\d[-/]\d\d|\d\d?[./]\d\d?[./]\d{4}")
_FRAME_COUNT_NAMES = ("num_samples", "n_samples", "num_frames", "n_frames")


class ManifestColumns(NamedTuple):
    """A format's candidate field names for each role, in order of precedence. `ImportOptions` override them.

    Attributes:
        audio: The names for the main waveform.
        key: The names for the sample's key.
        start: The names for a segment's start, in seconds.
        end: The names for a segment's end, in seconds.
        duration: The names for the duration, in seconds.
        extra_audio: Pairs of an additional waveform's media name and its field name.
        array_dtypes: Pairs of a field's name and the dtype of its lists, in a format whose columns have types.
        comma_is_decimal: Whether a time such as `1,500` means 1.5.
        start_is_ambiguous: Whether a field such as `start` is an error unless `start_field` is set. In a generic
            format it could select a segment, or only record where a clip was cut from.
    """

    audio: Sequence[str] = AUDIO_FIELD_NAMES
    key: Sequence[str] = ("key", "id")
    start: Sequence[str] = ("offset",)
    end: Sequence[str] = ()
    duration: Sequence[str] = ("duration",)
    extra_audio: Sequence[tuple[str, str]] = ()
    array_dtypes: Sequence[tuple[str, str]] = ()
    comma_is_decimal: bool = False
    start_is_ambiguous: bool = False


class RareColumns(NamedTuple):
    """The columns that few manifests have, so that other manifests pay one test per row for all of them."""

    times_are_frames: bool
    has_channel_selector: bool
    text: str | None
    unused_times: list[str]


type Schema = tuple[str, list[str], str | None, str | None, str | None, RareColumns | None]
"""The audio, key, start, end and duration fields. It is unpacked once per row, which is slower for a `NamedTuple`."""


def infer_start_column(input_path: InputPath, columns: ManifestColumns, rows: Iterator[Row]) -> ManifestColumns:
    """Use a column such as `start_ms`, if it has a unit, an end and several values for one file in `rows`."""
    first_row = next(rows, {})
    names = list(first_row)
    audio_name = find_field_name(names, input_path.options.audio_field, columns.audio)
    start_name = find_time_column(names, "start")
    if not audio_name or not start_name or not columns.start or find_field_name(names, None, columns.start):
        return columns
    if not get_time_unit(start_name) or "frame" in start_name.lower():  # It could count video or feature frames.
        return columns
    if not any(_find_length_columns(names, start_name)):
        return columns
    segments = {(str(row.get(audio_name)), str(row.get(start_name))) for row in (first_row, *rows)}
    if len(segments) == len({path for path, _ in segments}):
        return columns
    return columns._replace(start=[start_name], start_is_ambiguous=False)


def resolve_schema(input_path: InputPath, columns: ManifestColumns, row: Row) -> Schema:
    """Return the roles of the fields of `row`, which apply to all rows with the same field names."""
    options = input_path.options
    names = tuple(row)
    if columns.start_is_ambiguous and options.start_field is None and options.audio_field != "":
        _validate_no_ambiguous_start(input_path, row, columns)
    for required_name in (options.start_field, options.end_field):
        if required_name and not find_field_name(names, required_name):
            raise BadSampleError(
                f"the row lacks the required field `{required_name}`. Its fields are {list(names)[:20]}"
            )

    audio_name = find_field_name(names, options.audio_field, columns.audio)
    if not audio_name:  # `_create_audio` reports this name as missing, unless it is "".
        audio_name = columns.audio[0] if options.audio_field is None else options.audio_field
    key_names = find_key_names(names, options, columns)
    start_name = find_field_name(names, options.start_field, columns.start)
    end_name = find_field_name(names, options.end_field, columns.end)
    duration_name = find_field_name(names, None, columns.duration)
    # With `offset`, `duration` is the segment's. With another start, it could be the recording's.
    if start_name and not end_name and not (duration_name and start_name.lower() == "offset"):
        detected_end_name, detected_duration_name = _find_length_columns(names, start_name)
        end_name = detected_end_name if options.end_field is None else None
        duration_name = duration_name or detected_duration_name

    times_are_frames = get_time_unit(start_name or end_name) == "frames"
    length_name = end_name or duration_name
    if start_name and length_name and _has_conflicting_units(start_name, end_name, length_name):
        raise SettingsError(
            f"{input_path.redacted_url}: the columns {start_name!r} and {length_name!r} have different units. "
            "Rename or convert one, so that both names state the same unit",
            parameter="end_field",
        )
    unused_times = []
    if audio_name in row and options.start_field is None:
        used_names = [audio_name, *key_names, start_name, end_name, duration_name]
        unused_times = find_possible_time_columns(row, used_names)
    text_name = find_field_name(names, options.text_field, TEXT_FIELD_NAMES)
    rare_columns = RareColumns(times_are_frames, "channel_selector" in row, text_name, unused_times)
    has_rare_columns = times_are_frames or rare_columns.has_channel_selector or unused_times
    return audio_name, key_names, start_name, end_name, duration_name, rare_columns if has_rare_columns else None


def find_key_names(names: Sequence[str], options: ImportOptions, columns: ManifestColumns) -> list[str]:
    """Return those of a row's field `names` that may hold its key, in order of precedence."""
    if options.key_field:  # `normalize_field_names` applies `key_field`, for every format.
        return []
    return [name for candidate in columns.key if (name := find_field_name(names, candidate))]


def _find_length_columns(names: Sequence[str], start_name: str) -> tuple[str | None, str | None]:
    """Return the end and duration columns that belong to `start_name`."""
    end_name = find_time_column(names, "end")
    if "onset" in start_name.lower():
        end_name = end_name or find_field_name(names, start_name.lower().replace("onset", "offset"))
    elif start_name.lower() == "offset" and find_time_column(set(names) - {start_name}, "start"):
        end_name = None  # It belongs to the other start.
    duration_name = find_time_column(names, "duration")
    if get_time_unit(start_name) == "frames":
        duration_name = find_field_name(names, None, _FRAME_COUNT_NAMES) or duration_name
    return end_name, duration_name


def _has_conflicting_units(start_name: str, end_name: str | None, length_name: str) -> bool:
    """Return whether only one column is in frames, or whether a time without a unit might not be in seconds."""
    units = {get_time_unit(start_name), get_time_unit(length_name)}
    return len(units) > 1 and ("frames" in units or (bool(end_name) and None in units and "seconds" not in units))


def _validate_no_ambiguous_start(input_path: InputPath, row: Row, columns: ManifestColumns) -> None:
    names = (name for name, value in row.items() if not _DATE_PATTERN.match(str(value)))
    if name := find_time_column((name for name in names if not find_field_name([name], None, columns.start)), "start"):
        raise SettingsError(
            f"{input_path.redacted_url}: the column {name!r} may select a part of each file. If it does, in "
            f"{get_time_unit(name) or 'seconds'}, pass --start-field {name!r} and any --end-field. "
            "If not, pass --start-field ''",
            parameter="start_field",
        )
