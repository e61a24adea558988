"""The audio clips of an input conversation, and the frames that a segment's times select.

`Writer` and the importers share these rules.
"""

import os
from typing import Any, NamedTuple

from shardio.audio.decode import AudioInfo
from shardio.audio.frames import round_seconds_to_frames
from shardio.errors import BadSampleError
from shardio.format.messages import Part, Turn, format_clip_name, validate_messages
from shardio.redaction import redact_credentials

AUDIO_SOURCE_KEYS = ("audio", "path", "url", "audio_url", "input_audio")
"""The keys of an audio part that may hold its audio: those of transformers, then those of chat completion APIs."""
_AUDIO_PART_TYPES = ("audio", "audio_url", "input_audio")

# A duration that ends within this tolerance of the file's end is treated as rounded or imprecise, not as a segment.
_DURATION_TOLERANCE_SECONDS = 0.5
_DURATION_TOLERANCE_WITH_OFFSET_SECONDS = 0.02
# A segment may end this far past the end of its file, and is then clipped, as in Kaldi's extract-segments.
_MAX_OVERSHOOT_SECONDS = 0.5


class Clip(NamedTuple):
    """The unvalidated values of one audio part.

    Attributes:
        source: A path, or any other value that the caller accepts as audio.
        offset: The start of the segment in seconds, or None.
        duration: The duration of the segment in seconds, or None.
    """

    source: Any
    offset: Any
    duration: Any


def is_turn_list(value: Any) -> bool:
    """Return whether `value` is meant as a conversation, valid or not: a list with a turn that has a role."""
    return isinstance(value, list) and any(
        isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in value
    )


def find_audio_parts(turns: Any) -> list[Part]:
    """Return the audio parts of input `turns`, which may be any value."""
    if not is_turn_list(turns):
        return []
    contents = [turn.get("content") for turn in turns if isinstance(turn, dict)]
    return [part for content in contents if isinstance(content, list) for part in content if _is_audio_part(part)]


def get_audio_source(part: Part) -> Any:
    """Return the audio of `part`, or None if it is only a placeholder."""
    return next((part[key] for key in AUDIO_SOURCE_KEYS if part.get(key) is not None), None)


def get_source_path(source: Any) -> str | None:
    """Return the path or URL of a clip's `source`, or None if it has only inline audio."""
    if isinstance(source, dict):
        source = source.get("path") or source.get("url")
    path = os.fspath(source) if isinstance(source, os.PathLike) else source
    return path if isinstance(path, str) and not path.startswith("data:") else None


def detach_clips(turns: list[Any]) -> tuple[list[Turn], dict[str, Clip]]:
    """Return `turns` as they are stored, and their clips by name. `turns` is not modified.

    Raises:
        BadSampleError: The conversation is invalid, or an audio part has no audio.
    """
    clips: dict[str, Clip] = {}

    def convert_part(part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        # Arrow gives each part the keys of all parts. Chat templates test for a key, not for its value.
        part = {key: value for key, value in part.items() if value is not None}
        if not _is_audio_part(part):
            return part
        name = format_clip_name(len(clips))
        clips[name] = Clip(get_audio_source(part), part.get("offset"), part.get("duration"))
        if clips[name].source is None:
            raise BadSampleError(f"audio part {len(clips) - 1} has no audio. Set its `audio`, `path` or `url`")
        return _build_stored_part(part, name)

    messages = []
    for turn in turns:
        if isinstance(turn, dict) and isinstance(turn.get("content"), list):
            turn = {**turn, "content": list(map(convert_part, turn["content"]))}
        messages.append(turn)
    validate_messages(messages, clips)
    return messages, clips


def _is_audio_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _AUDIO_PART_TYPES


def _build_stored_part(part: Part, clip_name: str) -> Part:
    """Return a part that refers to `clip_name`. Its path and times are kept as provenance, as `source_<key>`."""
    stored_part = {"type": "audio", "audio": clip_name}
    provenance = {}
    for key, value in part.items():
        if key in ("offset", "duration"):
            provenance[f"source_{key}"] = value
        elif key in AUDIO_SOURCE_KEYS:
            path = get_source_path(value)
            if path and path.partition("/")[0] != clip_name:  # `extract` writes to a directory of that name.
                provenance[f"source_{key}"] = redact_credentials(path)
        elif key != "type":
            stored_part[key] = value
    return stored_part | {key: value for key, value in provenance.items() if key not in stored_part}


def resolve_segment(
    info: AudioInfo, offset: float | None, duration: float | None, in_frames: bool = False
) -> slice | None:
    """Return the frames that `offset` and `duration` select, or None for the entire file.

    Raises:
        BadSampleError: The segment is outside the file.
    """
    frames_per_unit = 1 if in_frames else info.sample_rate
    start = round_seconds_to_frames(offset or 0, frames_per_unit)
    if not 0 <= start < info.frame_count:
        raise BadSampleError(
            f"the offset is {start / info.sample_rate:.3f} s, "
            f"but the audio duration is {info.frame_count / info.sample_rate:.3f} s"
        )
    stop = info.frame_count
    if duration:
        stop = start + max(1, round_seconds_to_frames(duration, frames_per_unit))
    if offset is not None and stop - info.frame_count > _MAX_OVERSHOOT_SECONDS * info.sample_rate:
        raise BadSampleError(
            f"the segment from {start / info.sample_rate:.3f} s ends at {stop / info.sample_rate:.3f} s, "
            f"but the audio duration is {info.frame_count / info.sample_rate:.3f} s. "
            "Correct the segment's times, or restore the complete recording"
        )
    stop = min(stop, info.frame_count)

    if offset is None:
        tolerance_frames = _DURATION_TOLERANCE_SECONDS * info.sample_rate
    elif in_frames:
        tolerance_frames = 1  # Frame counts are exact.
    else:
        tolerance_frames = _DURATION_TOLERANCE_WITH_OFFSET_SECONDS * info.sample_rate
    if start or info.frame_count - stop >= tolerance_frames:
        return slice(start, stop)
    return None
