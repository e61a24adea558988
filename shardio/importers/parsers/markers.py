"""Audio markers such as `<audio>`: the positions, in the text of a conversation, of the clips that a field lists."""

import re
from typing import Any

from shardio.corpus.clips import find_audio_parts, get_audio_source
from shardio.errors import BadSampleError
from shardio.format.messages import Part, Turn
from shardio.format.rows import Row
from shardio.importers.file_names import is_audio

_NEMO_CLIP_FIELDS = ("sound", "ori_sound")
CLIP_FIELDS = ("audios", *_NEMO_CLIP_FIELDS)

_AUDIO_MARKER_PATTERN = re.compile("<audio>")
_NEMO_MARKER_PATTERN = re.compile("<sound>|<speech>")
_ANY_MARKER_PATTERN = re.compile("<audio>|<sound>|<speech>")
_TAGGED_PATH_PATTERN = re.compile("<audio>([^<>]+)</audio>")
_TIME_KEYS = ("offset", "duration")


def has_listed_clips(row: Row, turns: list[Any]) -> bool:
    """Return whether `row` lists clips, and its `turns` have a marker."""
    return any(map(row.get, CLIP_FIELDS)) and bool(_ANY_MARKER_PATTERN.search(str(turns)))


def get_default_sound(row: Row, path: str) -> Row:
    """Return `path` as the field `sound` if the `share_gpt` `row` has markers but lists no clips, or else `{}`."""
    is_missing = not any(map(row.get, CLIP_FIELDS)) and _NEMO_MARKER_PATTERN.search(str(row.get("conversations")))
    return {"sound": path} if is_missing else {}


def insert_listed_clips(row: Row, turns: list[Turn], audio_name: str | None, is_share_gpt: bool) -> None:
    """Move the clips that a field of `row` lists to their markers, or to the audio parts that have no audio.

    Args:
        row: The parsed row. The field is removed from it.
        turns: Its turns, with `role` and `content`. They are modified in place.
        audio_name: The field to use if the row has none of `CLIP_FIELDS`.
        is_share_gpt: Whether the layout has markers even if the row lists no clips.

    Raises:
        BadSampleError: The markers do not match the clips.
    """
    audio_parts = find_audio_parts(turns)
    placeholders = [part for part in audio_parts if get_audio_source(part) is None]
    if audio_parts and not placeholders:
        return
    present_fields = [name for name in (*CLIP_FIELDS, audio_name) if name in row]
    clip_field = next(filter(row.get, present_fields), next(iter(present_fields), None))
    if not placeholders:
        placeholders = _replace_markers(row, turns, clip_field, is_share_gpt)
    if not placeholders and clip_field not in CLIP_FIELDS:
        return

    value = row.pop(clip_field or "", None) or []
    sources = value if isinstance(value, list) else [value]
    if clip_field in _NEMO_CLIP_FIELDS and len(sources) == 1 and placeholders:
        sources = sources * len(placeholders)  # NeMo repeats a single file at each marker.
    if len(sources) != len(placeholders):
        raise BadSampleError(
            f"the conversation has {len(placeholders)} audio marker(s), but {len(sources)} clip(s) in "
            f"`{clip_field or 'audios` or `sound'}`. Give each clip one marker: <audio> for `audios`, and <sound> or "
            "<speech> in a user turn for `sound`. If another field has the clips, pass --format share_gpt --audio-field"
        )
    has_row_segment = isinstance(value, str) and row.get("offset") is not None
    for part, source in zip(placeholders, sources, strict=True):
        part["audio"] = source
        if has_row_segment and all(part.get(key) is None for key in _TIME_KEYS):
            part.update({key: row.get(key) for key in _TIME_KEYS})


def _replace_markers(row: Row, turns: list[Turn], clip_field: str | None, is_share_gpt: bool) -> list[Part]:
    """Replace the markers of the row's layout in `turns` by audio parts without audio, and return those."""
    is_nemo = clip_field in _NEMO_CLIP_FIELDS
    if clip_field == "audios":
        pattern = _AUDIO_MARKER_PATTERN
    elif clip_field and not is_nemo and row[clip_field]:
        pattern = _ANY_MARKER_PATTERN
    elif is_nemo or is_share_gpt:
        pattern = _NEMO_MARKER_PATTERN
    else:
        _validate_no_unlisted_clip(row, turns)
        return []
    marked_turns = [turn for turn in turns if clip_field == "audios" or turn["role"] == "user"]
    marker_count = sum(len(pattern.findall(text)) for turn in marked_turns for text in _get_texts(turn))
    if not marker_count:
        _validate_no_unlisted_clip(row, turns)
    # NeMo puts all files at a single marker.
    sources = row.get(clip_field or "")
    clips_per_marker = 1
    if is_nemo and marker_count == 1 and isinstance(sources, list):
        clips_per_marker = max(1, len(sources))

    placeholders: list[Part] = []
    for turn in marked_turns:
        if any(map(pattern.search, _get_texts(turn))):
            turn["content"] = _split_content(turn["content"], pattern, clips_per_marker)
            turn_placeholders = find_audio_parts([turn])
            _move_turn_times(turn, turn_placeholders, first_clip_index=len(placeholders))
            placeholders += turn_placeholders
    return placeholders


def _validate_no_unlisted_clip(row: Row, turns: list[Turn]) -> None:
    """Raise if a marker evidently refers to a path in the text or in an unknown field, which would be ignored."""
    texts = [text for turn in turns for text in _get_texts(turn)]
    if any(is_audio(path) for text in texts for path in _TAGGED_PATH_PATTERN.findall(text)):
        raise BadSampleError(
            "the text has a path inside <audio></audio>. Move the paths to the list `audios`, and leave one <audio> "
            "marker for each"
        )
    for name, value in row.items():
        path = value[0] if isinstance(value, list) and value else value
        if name in CLIP_FIELDS or not isinstance(path, str) or not is_audio(path):
            continue
        if any(map(_ANY_MARKER_PATTERN.search, texts)):
            raise BadSampleError(
                f"the conversation has an audio marker, but no `audios` or `sound`. If `{name}` holds its clips, "
                f"pass --format share_gpt --audio-field {name!r}"
            )


def _get_texts(turn: Turn) -> list[str]:
    content = turn["content"]
    texts = [part.get("text") for part in content if isinstance(part, dict)] if isinstance(content, list) else [content]
    return [text for text in texts if isinstance(text, str)]


def _split_content(content: str | list[Any], pattern: re.Pattern[str], clips_per_marker: int) -> list[Any]:
    """Return `content` as parts, with audio parts in place of the markers. The text around them is unchanged."""
    parts = []
    for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
        if not isinstance(part, dict) or not isinstance(part.get("text"), str):
            parts.append(part)
            continue
        for piece_index, text in enumerate(pattern.split(part["text"])):
            if piece_index:
                parts += [{"type": "audio"} for _ in range(clips_per_marker)]
            if text:
                parts.append({**part, "text": text})
    return parts


def _move_turn_times(turn: Turn, placeholders: list[Part], first_clip_index: int) -> None:
    """Move the `offset` and `duration` of `turn` to its clips. As in NeMo, a list is indexed by the row's clips."""
    for key in _TIME_KEYS:
        value = turn.pop(key, None)
        times = value if isinstance(value, list) else [value]
        for clip_index, part in enumerate(placeholders, first_clip_index):
            if len(times) != 1 and clip_index >= len(times):
                raise BadSampleError(f"a turn's `{key}` has {len(times)} values, and none for clip {clip_index}")
            part[key] = times[clip_index if len(times) > 1 else 0]
