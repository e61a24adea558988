"""`--format lhotse`: cut manifests, or recording and feature manifests with their supervisions."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import chain

from shardio.errors import BadSampleError, ShardioError
from shardio.format.rows import Row
from shardio.importers.formats.lhotse.arrays import TIME_TOLERANCE_SECONDS
from shardio.importers.formats.lhotse.cuts import convert_cut, translate_schema_errors
from shardio.importers.input_path import InputPath
from shardio.importers.parsers.json_rows import get_representative_row, read_json_rows
from shardio.importers.record import Records, SampleParts

_MANIFEST_TYPES_BY_FIELD = {
    "tracks": "cuts",
    "supervisions": "cuts",
    "sources": "recordings",
    "storage_type": "features",
}
_JOINED_MANIFEST_TYPES = ("recordings", "supervisions", "features")
_MANIFEST_TYPE_PATTERN = re.compile("|".join(_JOINED_MANIFEST_TYPES))
_FEATURE_TOLERANCE_FRAMES = 5
"""The number of feature frames by which a cut may extend past the end of its features."""

_logger = logging.getLogger("shardio")

type _RowsByRecording = dict[str, list[tuple[int, Row]]]
"""The rows of a manifest with their line numbers, by recording id."""


def matches_format(source: InputPath) -> bool:
    """Return whether `source` is a manifest of cuts, recordings, supervisions or features."""
    return _detect_manifest_type(source) is not None


def get_corpus_id(source: InputPath) -> str:
    """Return an id that is equal for files such as `x_recordings_dev.jsonl` and `x_supervisions_dev.jsonl`."""
    return source.parent.url + _MANIFEST_TYPE_PATTERN.sub("", source.name)


def read_records(sources: Sequence[InputPath]) -> Records:
    """Yield the records of the cut manifests in `sources`, then those of the other manifests, joined by recording id.

    Raises:
        ShardioError: Supervisions have neither recordings nor features, or a joined manifest has an invalid row.
    """
    manifest_types = [_detect_manifest_type(source) or "cuts" for source in sources]
    # With at most one manifest of each type, the file names need not match.
    is_single_corpus = len(set(manifest_types)) == len(manifest_types)
    manifests_by_corpus: dict[str, dict[str, InputPath]] = defaultdict(dict)
    for source, manifest_type in zip(sources, manifest_types, strict=True):
        if manifest_type == "cuts":
            yield from source.records(read_json_rows(source), partial(convert_cut, source))
        else:
            corpus_id = "" if is_single_corpus else get_corpus_id(source)
            manifests_by_corpus[corpus_id][manifest_type] = source
    for manifests in manifests_by_corpus.values():
        yield from _read_joined_manifests(_add_sibling_manifests(manifests))


def _detect_manifest_type(source: InputPath) -> str | None:
    row = get_representative_row(source)
    if "audio_filepath" in row or not {"duration", "tracks"} & row.keys():
        return None
    if row.get("type") == "PaddingCut":
        return "cuts"
    if {"id", "recording_id", "start"} <= row.keys() and not {"wav", "audio", "path"} & row.keys():
        return "supervisions"
    for field_name, manifest_type in _MANIFEST_TYPES_BY_FIELD.items():
        if field_name in row:
            return manifest_type
    return None


def _add_sibling_manifests(manifests: dict[str, InputPath]) -> dict[str, InputPath]:
    """Return `manifests` and, for each missing type, the file in the same directory with the corresponding name."""
    first_manifest = next(iter(manifests.values()))
    siblings = {}
    for manifest_type in _JOINED_MANIFEST_TYPES:
        sibling = first_manifest.parent / _MANIFEST_TYPE_PATTERN.sub(manifest_type, first_manifest.name)
        if manifest_type not in manifests and sibling.name != first_manifest.name and sibling.exists():
            siblings[manifest_type] = sibling
    return manifests | siblings


def _read_joined_manifests(manifests: dict[str, InputPath]) -> Records:
    """Yield a record for each supervision or, without supervisions, for each recording or feature matrix."""
    media_manifest = manifests.get("recordings") or manifests.get("features")
    if not media_manifest:
        raise ShardioError(
            f"{manifests['supervisions'].redacted_url} has only supervisions. Also pass the recordings manifest"
        )
    supervision_manifest = manifests.get("supervisions")
    recordings = _group_by_recording(manifests.get("recordings"), "id")
    features = _group_by_recording(manifests.get("features"), "recording_id")

    def convert_row(row: Row) -> SampleParts:
        """Build the cut that spans a supervision, a recording or a feature matrix, and convert it."""
        with translate_schema_errors():
            recording_id = row.get("recording_id") or row["id"]
            start = row.get("start", 0)
            end = start + row["duration"]
            if recording_id not in recordings and recording_id not in features:
                raise BadSampleError(f"the recording {recording_id!r} is not in {media_manifest.redacted_url}")
            channel = row.get("channel", 0 if supervision_manifest else row.get("channels"))
            cut = {
                "type": "MultiCut",
                "id": row.get("id") or _format_cut_id(recording_id, channel, start),
                "start": start,
                "duration": row["duration"],
                "channel": channel,
                "supervisions": [{**row, "start": 0.0}] if supervision_manifest else [],
                "recording": recordings[recording_id][0][1] if recording_id in recordings else None,
                "features": _find_features(features.get(recording_id, ()), channel, start, end),
            }
        return convert_cut(media_manifest, cut)

    if not supervision_manifest:
        yield from media_manifest.records(read_json_rows(media_manifest), convert_row)
        return
    supervisions = _group_by_recording(supervision_manifest, "recording_id")
    yield from supervision_manifest.records(chain.from_iterable(supervisions.values()), convert_row)
    if unused_ids := recordings.keys() - supervisions.keys():
        _logger.warning(
            "%s: %d recordings, such as %r, have no supervision",
            media_manifest.redacted_url,
            len(unused_ids),
            min(unused_ids),
        )


def _group_by_recording(manifest: InputPath | None, id_field: str) -> _RowsByRecording:
    """Group the rows of `manifest` by `id_field`. The values of the field `id` must be unique."""
    if not manifest:
        return {}
    groups = defaultdict(list)
    for line_number, row in read_json_rows(manifest):
        if isinstance(row, BadSampleError):
            raise ShardioError(f"{manifest.redacted_url}:{line_number}: {row}")
        recording_id = row.get(id_field)
        if not isinstance(recording_id, str):
            raise ShardioError(
                f"{manifest.redacted_url}:{line_number}: `{id_field}` must be a string, got {recording_id!r:.60}"
            )
        if id_field == "id" and recording_id in groups:
            raise ShardioError(f"{manifest.redacted_url}:{line_number}: duplicate recording id {recording_id!r}")
        groups[recording_id].append((line_number, row))
    return groups


def _format_cut_id(recording_id: str, channel: object, start: float) -> str:
    """Return the key of a feature matrix, which has no `id` field."""
    return f"{recording_id}-{channel}@{start}" if start else f"{recording_id}-{channel}"


def _find_features(numbered_rows: Sequence[tuple[int, Row]], channel: object, start: float, end: float) -> Row | None:
    """Return the first feature manifest that covers `channel` from `start` to `end` seconds."""
    for _, features in numbered_rows:
        tolerance = _FEATURE_TOLERANCE_FRAMES * features["frame_shift"]
        channels = features.get("channels")
        has_channel = channel is None or channels in (None, channel) or [channels] == channel
        if (
            has_channel
            and features["start"] - TIME_TOLERANCE_SECONDS <= start
            and end <= features["start"] + features["duration"] + tolerance
        ):
            return features
    return None
