"""Lhotse cuts: one cut per sample, which spans a recording of its own."""

import json
import posixpath
import shutil
import tempfile
from collections.abc import Iterable
from typing import IO, Any

from shardio.corpus.operations.extract import prefix_fields
from shardio.errors import BadSampleError, require_package
from shardio.exporters.base import ManifestExporter, MediaEntries, Sample
from shardio.format.media import MediaEntry
from shardio.format.rows import Row, is_timed_list
from shardio.storage import urls

with require_package("lhotse", "exporting Lhotse cuts"):
    from lhotse import AudioSource, CutSet, MonoCut, MultiCut, Recording, SupervisionSegment
    from lhotse.array import Array
    from lhotse.supervision import AlignmentItem

_SUPERVISION_ATTRIBUTES = {"text": "text", "lang": "language", "speaker": "speaker", "gender": "gender"}
"""The attribute of a supervision that holds each of these fields."""
_MANIFEST_KEYS = ({"width"}, {"storage_type"}, {"temporal_dim"}, {"sources", "sampling_rate"})
"""A custom value that has all keys of one of these sets is read as an image, an array or a recording."""


class LhotseExporter(ManifestExporter):
    """Paths are absolute, because Lhotse resolves a relative one against the working directory."""

    manifest_name = "cuts.jsonl.gz"

    def inspect_sample(self, row: Row, entries: MediaEntries) -> None:
        super().inspect_sample(row, entries)
        has_surrogate = _has_surrogate(row)
        for name, value in row.items():
            remedy = f"Pass --exclude {name!r}, or use another format"
            segments = value if name == "segments" and is_timed_list(value) else []
            if any(map(_resembles_manifest, [value, *(item for segment in segments for item in segment.values())])):
                raise BadSampleError(f"has a field {name!r} that Lhotse would read as a manifest. {remedy}")
            if has_surrogate and _has_surrogate([name, value]):
                raise BadSampleError(f"has a lone surrogate in {name!r}, which Lhotse cannot write. {remedy}")

    def write_samples(self, file: IO[bytes], samples: Iterable[Sample[str]]) -> None:
        with tempfile.NamedTemporaryFile(suffix=".jsonl.gz") as local_file:  # Lhotse's writer takes only a path.
            with CutSet.open_writer(local_file.name) as writer:
                for sample in samples:
                    writer.write(self._build_cut(sample))
            shutil.copyfileobj(local_file, file)

    def get_pack_options(self) -> list[str]:
        return []

    def _build_cut(self, sample: Sample[str]) -> Any:
        fields = dict(sample.row)
        key = fields.pop("key")
        recording = self._build_recording(key, sample.media["audio"], sample.entries["audio"])
        channel = 0 if recording.num_channels == 1 else recording.channel_ids
        supervisions = _extract_supervisions(fields, recording, channel)

        media: Row = {}
        reserved_names = []
        for name, entry in sample.entries.items():
            if name == "audio":
                continue
            if "sample_rate" not in entry:
                directory, file_name = posixpath.split(self._get_url(sample.media[name]))
                media[name] = Array("numpy_files", directory, file_name, entry["shape"])
                continue
            media[name] = self._build_recording(f"{key}-{name}", sample.media[name], entry)
            if media[name].duration != recording.duration:  # Lhotse would otherwise load only the cut's time range.
                media[f"{name}_unaligned"] = True
            reserved_names.append(f"{name}_channel_selector")
        custom = prefix_fields(fields, reserved_names) | media

        cut_class = MonoCut if recording.num_channels == 1 else MultiCut
        return cut_class(key, 0, recording.duration, channel, supervisions, recording=recording, custom=custom or None)

    def _build_recording(self, recording_id: str, path: str, entry: MediaEntry) -> Any:
        url = self._get_url(path)
        source = AudioSource("url" if urls.get_scheme(url) else "file", list(range(entry["channels"])), url)
        duration = entry["frames"] / entry["sample_rate"]
        return Recording(recording_id, [source], entry["sample_rate"], entry["frames"], duration)

    def _get_url(self, path: str) -> str:
        return urls.to_absolute(self._store.get_url(path))


def _resembles_manifest(value: Any) -> bool:
    return isinstance(value, dict) and any(keys <= value.keys() for keys in _MANIFEST_KEYS)


def _has_surrogate(value: Any) -> bool:
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        return True
    return False


def _extract_supervisions(fields: Row, recording: Any, channel: int | list[int]) -> list[Any]:
    """Return a supervision for each segment, or one for the entire sample. Remove from `fields` what they hold."""
    segments = [{"start": 0, "duration": recording.duration}]
    if fields.get("segments") and is_timed_list(fields["segments"]):
        segments = fields.pop("segments")

    for name, attribute in _SUPERVISION_ATTRIBUTES.items():
        value = fields.get(name)
        if not isinstance(value, str):
            continue
        if len(segments) == 1:  # The sample's value takes precedence, because it may have been annotated.
            replaced_names = [attribute] if segments[0].get(attribute) not in (None, value) else []
            segments = [prefix_fields(segments[0], replaced_names) | {attribute: fields.pop(name)}]
        elif name != "text":
            segments = [{attribute: segment.get(name, value)} | segment for segment in segments]
    return [
        _build_supervision(dict(segment), f"{recording.id}-{index}", recording.id, channel)
        for index, segment in enumerate(segments)
    ]


def _build_supervision(segment: Row, default_id: str, recording_id: str, channel: int | list[int]) -> Any:
    """Move the keys of `segment` that Lhotse knows to attributes. The others become custom fields."""
    attributes: Row = {"id": default_id, "recording_id": recording_id, "channel": channel}
    attributes["start"] = segment.pop("start")
    if "duration" not in segment:
        segment["duration"] = round(segment.pop("end") - attributes["start"], 9)
    attributes["duration"] = segment.pop("duration")
    for name in ("id", *_SUPERVISION_ATTRIBUTES.values()):
        if isinstance(segment.get(name), str):
            attributes[name] = segment.pop(name)
    if _is_alignment(segment.get("alignment")):
        alignment = segment.pop("alignment")
        attributes["alignment"] = {unit: [AlignmentItem(**item) for item in alignment[unit]] for unit in alignment}

    custom = segment.pop("custom") if isinstance(segment.get("custom"), dict) else {}
    other_fields = {name: value for name, value in segment.items() if (name, value) not in attributes.items()}
    custom = prefix_fields(other_fields, [*attributes, *custom]) | custom
    return SupervisionSegment(**attributes, custom=custom or None)


def _is_alignment(value: Any) -> bool:
    """Return whether `value` maps each unit to a list of items that `AlignmentItem` can hold."""
    if not isinstance(value, dict) or not all(map(is_timed_list, value.values())):
        return False
    return all(item.keys() - {"score"} == {"symbol", "start", "duration"} for items in value.values() for item in items)
