"""Conversion of a serialized Lhotse cut to a sample's key, media and fields.

A `MixedCut` is a list of tracks, each with a nested cut, so most functions here are recursive. They take the cut's
type as an argument because Lhotse stores the type of a nested cut in its track.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import itemgetter
from typing import Any

from shardio.errors import BadSampleError, ShardioError
from shardio.format.rows import Row
from shardio.importers import commands
from shardio.importers.fields import (
    SOURCE_FIELD_PREFIX,
    as_seconds,
    join_segment_texts,
    parse_key,
    rename_conflicting_field,
)
from shardio.importers.formats.lhotse.arrays import TIME_TOLERANCE_SECONDS, resolve_custom_array, resolve_features
from shardio.importers.input_path import InputPath
from shardio.importers.record import Array, Audio, DerivedBlob, FileRange, Operation, SampleParts

_PARAMETERS_BY_TRANSFORM = {"Speed": "factor", "Volume": "factor", "Resample": "target_sampling_rate"}
_SAMPLE_FIELDS_BY_SUPERVISION_FIELD = {"language": "lang", "speaker": "speaker", "gender": "gender"}
_ALIGNMENT_ITEM_FIELDS = ("symbol", "start", "duration", "score")
_ALIGNMENT_TOLERANCE_SECONDS = 0.1
"""How far alignment items may extend beyond their supervision."""


@contextmanager
def translate_schema_errors() -> Iterator[None]:
    """Convert the errors from accessing a malformed row to `BadSampleError`.

    Lhotse's rows are deeply nested, so this replaces validation at each level.
    """
    try:
        yield
    except ShardioError:
        raise
    except KeyError as error:
        raise BadSampleError(f"invalid Lhotse row: the field `{error.args[0]}` is missing") from None
    except (TypeError, ValueError, AttributeError, IndexError, ArithmeticError, RecursionError) as error:
        raise BadSampleError(f"invalid Lhotse row: {error}") from None


def convert_cut(source: InputPath, cut: Row) -> SampleParts:
    """Return the key, media and fields of `cut`.

    Args:
        source: The manifest, which provides the import options and resolves relative paths.
        cut: The cut's JSON object. The Shar importer substitutes a `FileRange` for an audio source or a storage key,
            and an `Array` for a complete array manifest.

    Raises:
        BadSampleError: The cut is malformed, lacks the requested media, or uses an unsupported feature.
    """
    with translate_schema_errors():
        cut_type = cut.get("type", "MonoCut")
        media = _resolve_main_media(source, cut, cut_type)

        fields: Row = {"id": cut["id"], "duration": _compute_duration(cut, cut_type)}
        recording = cut.get("recording")
        if cut_type != "MixedCut" and isinstance(recording, dict):
            fields["recording_id"] = recording["id"]
            fields["offset"] = cut["start"]
        supervisions = _collect_supervisions(cut, cut_type)
        if supervisions:
            _add_supervision_fields(fields, supervisions)

        custom_fields = _collect_custom_fields(cut, cut_type)
        if len(supervisions) == 1:
            custom_fields += (supervisions[0].get("custom") or {}).items()
        for name, value in custom_fields:
            custom_media = _resolve_custom_media(source, cut, name, value)
            if custom_media is not None:
                media[name] = custom_media
                continue
            while name in fields and fields[name] != value:
                name = SOURCE_FIELD_PREFIX + name
            fields[name] = value
        return parse_key(cut["id"]), media, fields


def _resolve_main_media(source: InputPath, cut: Row, cut_type: str) -> dict[str, Audio | Array]:
    """Return the media that the `media` option selects. The default is the audio if it exists, else the features."""
    selection = source.options.media
    has_audio = _has_audio(cut, cut_type)
    media: dict[str, Audio | Array] = {}
    if selection in ("audio", "both") or (has_audio and not selection):
        if not has_audio:
            raise BadSampleError(f"the cut has no recording, which --media {selection} requires")
        media["audio"] = _resolve_audio(source, cut, cut_type)
    if selection in ("features", "both") or not media:
        if cut_type in ("MixedCut", "PaddingCut"):
            raise BadSampleError(f"the features of a {cut_type} are not supported, only its audio")
        if not cut.get("features"):
            if has_audio:
                raise BadSampleError(f"the cut has no features, which --media {selection} requires")
            raise BadSampleError("the cut has neither a recording nor features")
        media["features"] = resolve_features(source, cut)
    return media


# Tracks


def _get_audible_tracks(cut: Row) -> list[Row]:
    """Return the tracks that are not muted, or all tracks if every one is."""
    return [track for track in cut["tracks"] if not track.get("mute")] or cut["tracks"]


def _get_track_type(track: Row) -> str:
    return str(track.get("type") or track["cut"].get("type", "MonoCut"))


def _drop_padding(tracks: list[Row]) -> list[Row]:
    return [track for track in tracks if _get_track_type(track) != "PaddingCut"]


def _has_audio(cut: Row, cut_type: str) -> bool:
    if cut_type == "MixedCut":
        return all(_has_audio(track["cut"], _get_track_type(track)) for track in _get_audible_tracks(cut))
    if cut_type == "PaddingCut":
        return bool(cut.get("num_samples"))
    if cut_type not in ("Cut", "MonoCut", "MultiCut"):
        raise BadSampleError(f"the cut type {cut_type!r} is not supported")
    return bool(cut.get("recording"))


def _compute_duration(cut: Row, cut_type: str) -> float:
    if cut_type != "MixedCut":
        return as_seconds(cut["duration"], "duration")
    end_times = (
        track.get("offset", 0) + _compute_duration(track["cut"], _get_track_type(track))
        for track in _get_audible_tracks(cut)
    )
    return float(round(max(end_times), 8))


def _get_sample_rate(cut: Row) -> int:
    if "tracks" in cut:
        return _get_sample_rate(cut["tracks"][0]["cut"])
    return int((cut.get("recording") or cut)["sampling_rate"])


# Supervisions


def _collect_supervisions(cut: Row, cut_type: str, offset: float = 0) -> list[Row]:
    """Return copies of the supervisions of `cut`, which starts `offset` seconds into the sample."""
    if cut_type != "MixedCut":
        return [_shift_supervision(supervision, cut["start"], offset) for supervision in cut.get("supervisions") or ()]
    supervisions = []
    for track in _get_audible_tracks(cut):
        supervisions += _collect_supervisions(track["cut"], _get_track_type(track), offset + track.get("offset", 0))
    return supervisions


def _shift_supervision(supervision: Row, cut_start: float, offset: float) -> Row:
    """Return a copy of `supervision` whose times are relative to the sample.

    In Lhotse, a supervision's start is relative to its cut, but its alignment is relative to the recording.
    """
    shifted = {**supervision, "start": round(supervision["start"] + offset, 8)} if offset else dict(supervision)
    if not supervision.get("alignment"):
        return shifted
    alignment = {
        unit: [_shift_alignment_item(item, offset - cut_start) for item in items]
        for unit, items in supervision["alignment"].items()
    }
    min_start = shifted["start"] - _ALIGNMENT_TOLERANCE_SECONDS
    max_end = shifted["start"] + shifted["duration"] + _ALIGNMENT_TOLERANCE_SECONDS
    if all(min_start <= item["start"] <= max_end - item["duration"] for items in alignment.values() for item in items):
        shifted["alignment"] = alignment
    else:
        # Shar resets the cut's start to 0 without shifting the alignment, so the correct times are unknown.
        rename_conflicting_field(shifted, "alignment")
    return shifted


def _shift_alignment_item(item: Row | list[Any], shift_seconds: float) -> Row:
    """Return `item` as a shifted object. Lhotse writes items as lists, and its older versions as objects."""
    if not isinstance(item, dict):
        item = dict(zip(_ALIGNMENT_ITEM_FIELDS, item, strict=False))
    return {**item, "start": round(item["start"] + shift_seconds, 8)}


def _add_supervision_fields(fields: Row, supervisions: list[Row]) -> None:
    """Add `segments`, the joined `text`, and each of `lang`, `speaker` and `gender` that has one distinct value."""
    segments = sorted(supervisions, key=itemgetter("start"))
    fields["segments"] = segments
    text = join_segment_texts(segments)
    if text is not None:
        fields["text"] = text
    for supervision_field, sample_field in _SAMPLE_FIELDS_BY_SUPERVISION_FIELD.items():
        values = {segment.get(supervision_field) for segment in segments} - {None}
        if len(values) == 1:
            fields[sample_field] = values.pop()


# Custom fields


def _collect_custom_fields(cut: Row, cut_type: str) -> list[tuple[str, Any]]:
    """Return the `(name, value)` pairs in `custom`. The tracks of a `MixedCut` may repeat a name."""
    if cut_type != "MixedCut":
        return list((cut.get("custom") or {}).items())
    custom_fields = []
    for track in _drop_padding(_get_audible_tracks(cut)):
        custom_fields += _collect_custom_fields(track["cut"], _get_track_type(track))
    return custom_fields


def _resolve_custom_media(source: InputPath, cut: Row, name: str, value: Any) -> Audio | Array | None:
    """Return the array or recording that the custom field `name` refers to, or None if `value` is plain metadata."""
    if isinstance(value, Array):
        return value
    if not isinstance(value, dict):
        return None
    is_recording = "sources" in value and "sampling_rate" in value
    is_array = "storage_type" in value or "temporal_dim" in value
    if not is_recording and not is_array:
        return None
    if "tracks" in cut:
        raise BadSampleError(f"the custom field {name!r} is an array or a recording, which a MixedCut cannot store")
    if not is_recording:
        return resolve_custom_array(source, cut, name, value)
    custom = cut.get("custom") or {}
    channel = custom.get(f"{name}_channel_selector")
    if custom.get(f"{name}_unaligned"):
        return _resolve_recording(source, value, channel, start=0, duration=None)
    return _resolve_recording(source, value, channel, cut["start"], cut["duration"])


# Audio


def _resolve_audio(source: InputPath, cut: Row, cut_type: str) -> Audio:
    if cut_type == "MixedCut":
        return _resolve_mixed_audio(source, cut)
    if cut_type == "PaddingCut":  # Silence is a mix of no tracks.
        return Audio(DerivedBlob(Operation.MIX, [[], None, _compute_duration(cut, cut_type), cut["sampling_rate"]]))
    start = as_seconds(cut["start"], "start")
    return _resolve_recording(source, cut["recording"], cut["channel"], start, _compute_duration(cut, cut_type))


def _resolve_mixed_audio(source: InputPath, cut: Row) -> Audio:
    if transforms := cut.get("transforms"):
        raise BadSampleError(f"the transform {transforms[0]['name']} is not supported on a MixedCut")
    non_padding_tracks = _drop_padding(cut["tracks"])
    mix_inputs = []
    for track in _drop_padding(_get_audible_tracks(cut)):
        audio = _resolve_audio(source, track["cut"], _get_track_type(track))
        offset = as_seconds(track.get("offset", 0), "offset")
        mix_inputs.append([audio, offset, track.get("snr")])
    reference_audio = None
    if any(snr is not None for _, _, snr in mix_inputs):
        reference_track = _find_snr_reference(cut, non_padding_tracks)
        reference_audio = _resolve_audio(source, reference_track["cut"], _get_track_type(reference_track))
    duration = _compute_duration(cut, "MixedCut")
    return Audio(DerivedBlob(Operation.MIX, [mix_inputs, reference_audio, duration, _get_sample_rate(cut)]))


def _find_snr_reference(cut: Row, tracks: list[Row]) -> Row:
    """Return the track that SNRs are relative to: the marked one, or else the first without an SNR. It may be muted."""
    candidates: list[Row]
    if cut.get("snr_reference"):
        candidates = [cut["snr_reference"]]
    else:
        candidates = [track for track in tracks if track.get("is_snr_reference")]
    candidates = candidates or [track for track in tracks if track.get("snr") is None]
    if not candidates:
        raise BadSampleError("every track of the MixedCut has an SNR, so there is no reference track")
    return candidates[0]


def _resolve_recording(source: InputPath, recording: Row, channel: Any, start: float, duration: float | None) -> Audio:
    """Return `duration` seconds of `recording` from `start`. `channel` is an id, a list of ids, or None for all."""
    if duration == 0:  # In an `Audio`, 0 would select the rest of the file.
        raise BadSampleError("the duration must be > 0, got 0")
    channel_ids = [channel] if isinstance(channel, int) else channel
    channel_sources = _select_channels(source, recording, channel_ids)
    transform_steps = [_parse_transform(transform) for transform in recording.get("transforms") or ()]
    audio = channel_sources[0]
    if transform_steps or len(channel_sources) > 1:
        arguments = [channel_sources, transform_steps, recording["sampling_rate"]]
        audio = Audio(DerivedBlob(Operation.STACK, arguments, audio.origin.path))
    if not start and (duration is None or duration > recording["duration"] - TIME_TOLERANCE_SECONDS):
        return audio
    return audio._replace(offset=start, duration=duration)


def _select_channels(source: InputPath, recording: Row, channel_ids: list[int] | None) -> list[Audio]:
    """Return an `Audio` for each audio source of `recording` that has any of `channel_ids`. None selects all."""
    available_ids = {channel_id for audio_source in recording["sources"] for channel_id in audio_source["channels"]}
    if missing_ids := set(channel_ids or ()) - available_ids:
        raise BadSampleError(f"the recording {recording['id']!r} has no channel {min(missing_ids)}")
    selected = []
    for audio_source in recording["sources"]:
        source_ids = audio_source["channels"]
        indices = [
            index for index, channel_id in enumerate(source_ids) if channel_ids is None or channel_id in channel_ids
        ]
        if indices:
            channels = indices if len(indices) < len(source_ids) else None
            selected.append(Audio(_resolve_audio_source(source, audio_source), channels=channels))
    return selected


def _parse_transform(transform: Row) -> list[Any]:
    """Return the `[name, value]` step of `Operation.STACK` that applies a recording's `transform`."""
    name = transform["name"]
    if name not in _PARAMETERS_BY_TRANSFORM:
        raise BadSampleError(f"the transform {name} is not supported, only {', '.join(_PARAMETERS_BY_TRANSFORM)}")
    return [name, float(transform["kwargs"][_PARAMETERS_BY_TRANSFORM[name]])]


def _resolve_audio_source(source: InputPath, audio_source: Row) -> FileRange | DerivedBlob:
    location = audio_source["source"]
    if isinstance(location, FileRange):  # A member of a Shar tar.
        return location
    source_type = audio_source["type"]
    if source_type in ("file", "url"):
        return source.locate(location)
    if source_type == "command":
        return commands.create_command_blob(source, location)
    hint = ". Its tar must be in the same directory as the cuts" if source_type == "shar" else ""
    raise BadSampleError(f"an audio source with type={source_type!r} cannot be read{hint}")
