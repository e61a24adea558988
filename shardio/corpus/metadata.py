"""The metadata namespace: the names that `ls`, `Corpus.to_arrow` and `filters=` can use, and their values.

A sample's metadata is its key, its stored fields, and these fields derived from its audio and arrays:

| name | value |
|---|---|
| `duration` | seconds of the main audio, or of all clips of a conversation |
| `NAME_duration` | seconds of each audio field other than `audio` |
| `NAME_frames` | length of each array's first axis |
| `NAME_lens` | frames of each audio field and array |
| `NAME_channels` | channels of each audio field |

A stored field may have one of these names. `duration` is then always the derived value. In a listing, so are
`NAME_duration` and `NAME_frames`; in `filters=`, so are `NAME_lens` and `NAME_channels`. Otherwise the stored field
takes precedence, in all samples of the corpus.
"""

from collections.abc import Callable, Container, Iterable, Iterator
from functools import lru_cache
from itertools import chain, count, repeat
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardio.corpus.concat_index import ConcatIndex
from shardio.corpus.segments import MIN_STORED_ROWS, Segment
from shardio.errors import SettingsError
from shardio.format.media import MEDIA_KEY
from shardio.format.messages import is_part_of_duration
from shardio.format.rows import Row, omit_job_markers
from shardio.validation import format_suggestion

if TYPE_CHECKING:
    from shardio.corpus.column_scan import MetadataBatch

Condition = Callable[[Row], bool]
type BatchCondition = Callable[[MetadataBatch], NDArray[np.bool_]]
type _Candidate = tuple[int, Row, bool]
"""A row id, its row, and whether the vectorized condition has already accepted it."""

_MAX_REPORTED_KEYS = 5


class SampleMetadata(NamedTuple):
    """One sample of a listing.

    Attributes:
        row_id: The id of the sample's row.
        row: The row as it is stored.
        metadata: The key, the stored fields and the derived fields.
    """

    row_id: int
    row: Row
    metadata: Row


def derive_fields(row: Row, duration_field: str | None, stored_fields: Container[str] = ()) -> Row:
    """Return the fields derived from the media entries of `row`.

    Args:
        row: A stored row, with its media entries. It is not modified.
        duration_field: The audio field that `duration` refers to, or None if there is no audio.
        stored_fields: Field names that `NAME_duration` and `NAME_frames` must not shadow.

    Example:
        >>> derive_fields({"_media": {"audio": {"frames": 8000, "sample_rate": 16000, "channels": 1}}}, "audio")
        {'audio_lens': 8000, 'audio_channels': 1, 'duration': 0.5}
    """
    derived: Row = {}
    for name, entry in row[MEDIA_KEY].items():
        lens_name, channels_name, duration_name, frames_name = _format_derived_names(name)
        derived[lens_name] = entry["frames"]
        if "sample_rate" in entry:
            derived[channels_name] = entry["channels"]
            length_name = duration_name
            length = entry["frames"] / entry["sample_rate"]
            if is_part_of_duration(name, duration_field):
                derived["duration"] = derived.get("duration", 0) + length
        else:
            length_name = frames_name
            length = entry["frames"]
        if name != "audio" and length_name not in stored_fields:
            derived[length_name] = length
    return derived


@lru_cache(maxsize=1024)
def _format_derived_names(name: str) -> tuple[str, str, str, str]:
    """Cached, because a scan would otherwise format and hash the same strings for every row."""
    return f"{name}_lens", f"{name}_channels", f"{name}_duration", f"{name}_frames"


def list_metadata_names(index: ConcatIndex) -> list[str]:
    """Return every name that a condition on `index` may use: `key`, the stored fields and the derived fields."""
    names = [*_list_default_columns(index), *index.fields, "duration"]
    for name in index.media:
        names += [f"{name}_lens", f"{name}_channels"]
    return list(dict.fromkeys(names))


def resolve_columns(index: ConcatIndex, columns: Iterable[str] | None) -> list[str]:
    """Return `columns` without duplicates, or the default columns of a listing if it is None.

    Raises:
        SettingsError: A column is not in `list_metadata_names(index)`.
    """
    if columns is None:
        return _list_default_columns(index)
    if isinstance(columns, str):
        columns = [columns]
    columns = list(dict.fromkeys(columns))
    valid_names = list_metadata_names(index)
    for name in columns:
        if name not in valid_names:
            raise SettingsError(f"{index}: no sample has the field {name!r}. {format_suggestion(name, valid_names)}")
    return columns


def iterate_metadata(
    index: ConcatIndex,
    keys: Iterable[str] | None = None,
    where: Condition | None = None,
    columns: Iterable[str] | None = None,
    where_batch: BatchCondition | None = None,
    is_where_slow: bool = False,
) -> Iterator[SampleMetadata]:
    """Yield the metadata of the selected samples, in corpus order.

    Args:
        index: The corpora to list.
        keys: Select only the samples with these keys.
        where: Select only the samples for which this is true. It sees every metadata name.
        columns: Names to include in `metadata` in addition to the default columns.
        where_batch: The vectorized form of `where`, with which only the rows that pass are read.
        is_where_slow: Use `where_batch` even on a small corpus.

    Raises:
        SettingsError: No sample has one of `keys`. It is raised after the last sample.
    """
    duration_field = _get_duration_field(index)
    default_names = set(_list_default_columns(index))
    requested_names = set(columns or ())
    # A stored field other than a job marker is a default column, so it is never shadowed by one of these.
    optional_names = [name for name in list_metadata_names(index) if name not in default_names]
    output_names = _list_length_names(index) + [name for name in optional_names if name in requested_names]
    omitted_names = [name for name in optional_names if name not in requested_names and (where or name in index.fields)]
    derived_names = output_names + omitted_names

    for row_id, row, has_passed in _select_rows(index, keys, where_batch, is_where_slow):
        derived = derive_fields(row, duration_field)
        metadata = row.copy()
        del metadata[MEDIA_KEY]
        for name in derived_names:
            if name in derived:
                metadata[name] = derived[name]
        if has_passed or where is None or where(metadata):
            for name in omitted_names:
                metadata.pop(name, None)
            yield SampleMetadata(row_id, row, metadata)


def scan_listing[R](index: ConcatIndex, function: Callable[[MetadataBatch], R]) -> Iterator[R]:
    """Yield `function(batch)` for consecutive batches of samples, with the metadata that a listing has."""
    from shardio.corpus.column_scan import scan_batches

    stored_names = index.fields.keys() - _list_length_names(index)
    return scan_batches(index, function, _get_duration_field(index), stored_names)


def iterate_keys(index: ConcatIndex) -> Iterator[str]:
    """Return an iterator over the keys of all samples, in corpus order."""
    if index.sample_count < MIN_STORED_ROWS:
        return (row["key"] for row in index.iterate_rows())
    return chain.from_iterable(scan_listing(index, lambda batch: batch.get_values("key").to_list()))


def _read_candidate_rows(index: ConcatIndex, condition: BatchCondition | None, must_scan: bool) -> Iterator[_Candidate]:
    """Yield each sample that may pass `condition`."""
    # Reading all rows of a small corpus takes less time than importing pyarrow.
    if condition is None or (index.sample_count < MIN_STORED_ROWS and not must_scan):
        yield from zip(count(), index.iterate_rows(), repeat(False))
        return

    def find_candidates(batch: MetadataBatch) -> tuple[Segment, int, NDArray[np.intp], bool]:
        try:
            return batch.segment, batch.first_row_id, np.flatnonzero(condition(batch)), True
        except SettingsError:  # The caller raises it when it reaches that row, which a limit may prevent.
            return batch.segment, batch.first_row_id, np.arange(batch.length), False

    for segment, first_row_id, indices, has_passed in scan_listing(index, find_candidates):
        rows = segment.corpus.iterate_selected_rows(segment.row_ids.start + indices)
        yield from zip((first_row_id + indices).tolist(), rows, repeat(has_passed))


def _select_rows(
    index: ConcatIndex, keys: Iterable[str] | None, where_batch: BatchCondition | None, must_scan: bool
) -> Iterator[_Candidate]:
    """Yield each sample that has one of `keys`, or else each that may pass `where_batch`."""
    if keys is None:
        yield from _read_candidate_rows(index, where_batch, must_scan)
        return
    missing_keys = dict.fromkeys(keys)
    requested_keys = set(missing_keys)

    def match_keys(batch: MetadataBatch) -> NDArray[np.bool_]:
        return np.fromiter(map(requested_keys.__contains__, batch.get_values("key").to_list()), bool)

    for row_id, row, _ in _read_candidate_rows(index, match_keys, must_scan=False):
        if row["key"] in requested_keys:
            yield row_id, row, False
            missing_keys.pop(row["key"], None)
        # Keys are unique only within one corpus.
        if not missing_keys and len(index.corpora) == 1:
            return
    if missing_keys:
        examples = ", ".join(map(repr, list(missing_keys)[:_MAX_REPORTED_KEYS]))
        if len(missing_keys) > _MAX_REPORTED_KEYS:
            examples += f" and {len(missing_keys) - _MAX_REPORTED_KEYS:,} more"
        raise SettingsError(f"{index}: no sample has the key {examples}")


def _get_duration_field(index: ConcatIndex) -> str | None:
    return index.select_main_field([name for name in index.media if index.is_audio(name)])


def _list_length_names(index: ConcatIndex) -> list[str]:
    """Return the derived fields that a listing includes by default."""
    names = ["duration"] if _get_duration_field(index) else []
    for name in index.media:
        if name != "audio":
            names.append(f"{name}_duration" if index.is_audio(name) else f"{name}_frames")
    return names


def _list_default_columns(index: ConcatIndex) -> list[str]:
    return list(dict.fromkeys(["key", *omit_job_markers(index.fields), *_list_length_names(index)]))
