"""Convert a row that holds a conversation, in any supported layout, to stored `messages` and references to its clips.

| layout | turns | audio |
|---|---|---|
| Hugging Face chat | `role`, `content` | audio parts |
| LLaMA-Factory, ms-swift | either spelling | `audios`, at the `<audio>` markers |
| NeMo `share_gpt` | `from`, `value` | `sound`, at the `<sound>` and `<speech>` markers of user turns |
| NeMo `multimodal_conversation` | `from`, `type`, `value` | turns of the type `audio` |

Every layout is first rewritten to the Hugging Face one, in which a marker is an audio part without audio.
"""

import binascii
import io
from collections.abc import Callable
from contextlib import suppress
from itertools import groupby
from typing import Any

import numpy as np
from pydantic_core import from_json

from shardio.corpus.clips import Clip, detach_clips, find_audio_parts, get_source_path, is_turn_list
from shardio.errors import BadSampleError
from shardio.format.messages import MESSAGES_FIELD, Part, Turn, describe_value
from shardio.format.rows import Row
from shardio.importers.fields import as_seconds, rename_conflicting_field
from shardio.importers.input_path import InputPath
from shardio.importers.options import CONVERSATION_FORMATS, FormatName, ImportOptions
from shardio.importers.parsers.markers import CLIP_FIELDS, has_listed_clips, insert_listed_clips
from shardio.importers.record import Array, Audio, DerivedBlob, FileRange
from shardio.importers.rendering import encode_wav

TURN_FIELDS = (MESSAGES_FIELD, "conversations")
_ROLES_BY_ALIAS = {"developer": "system", "human": "user", "gpt": "assistant", "model": "assistant"}
type _Locator = Callable[[Any], FileRange | DerivedBlob | Audio]


def is_conversation(row: Row, audio_name: str | None, options: ImportOptions, has_audio: bool = False) -> bool:
    """Return whether to import `row`, which has one of `TURN_FIELDS`, as a conversation.

    Turns without audio are an ordinary field of a row that has a waveform, unless a conversation format is requested.

    Args:
        row: The parsed row.
        audio_name: The row's field for the main waveform, if it has one.
        options: The import options.
        has_audio: Whether the sample has a waveform that no field refers to, as in a tar.
    """
    if options.format in (*CONVERSATION_FORMATS, FormatName.NEMO):
        return options.format != FormatName.NEMO
    _, turns = _find_turns(row)
    if find_audio_parts(turns):
        return True
    if options.audio_field is not None:
        return False
    if not has_audio and not (audio_name and row[audio_name]):
        return is_turn_list(turns) or not audio_name
    if not is_turn_list(turns):
        return False
    has_audio_turn = any(isinstance(turn, dict) and turn.get("type") == "audio" for turn in turns)
    return has_audio_turn or has_listed_clips(row, turns)


def convert_conversation(
    row: Row, audio_name: str | None, input_path: InputPath, locate: _Locator
) -> tuple[dict[str, Audio | Array], bool]:
    """Replace the turns of `row` by stored `messages`, and remove the field that listed their clips.

    Args:
        row: The parsed row. It is modified in place.
        audio_name: The row's field for the main waveform, if it has one.
        input_path: The manifest.
        locate: Returns the origin of a path.

    Returns:
        The clips by name, and whether the field `audio_name` holds a waveform that is not one of them.

    Raises:
        BadSampleError: The conversation is invalid.
    """
    turn_field, turns = _find_turns(row)
    if not isinstance(turns, list):
        raise BadSampleError(f"`{turn_field}` must be a list of turns, got {describe_value(turns)}")
    is_typed = any(isinstance(turn, dict) and "value" in turn and "type" in turn for turn in turns)
    turns = [_rename_turn_keys(turn, turn_index) for turn_index, turn in enumerate(turns)]
    if is_typed:
        groups = groupby(turns, lambda turn: turn.pop("role"))
        turns = [{"role": role, "content": _join_typed_turns(list(group))} for role, group in groups]
    is_share_gpt = not is_typed and (turn_field != MESSAGES_FIELD or any(name in row for name in CLIP_FIELDS))
    if is_share_gpt and isinstance(row.get("system"), str) and row["system"] and not _has_system_turn(turns):
        turns.insert(0, {"role": "system", "content": row["system"]})
    if audio_name and not _is_waveform_field(row, audio_name, input_path.options):
        audio_name = None
    insert_listed_clips(row, turns, audio_name, is_share_gpt)

    messages, clips = detach_clips(turns)
    del row[turn_field]
    if row.get(MESSAGES_FIELD) is not None:
        rename_conflicting_field(row, MESSAGES_FIELD)
    row[MESSAGES_FIELD] = messages
    waveform = row.get(audio_name or "")
    has_waveform = bool(waveform) and all(waveform != clip.source for clip in clips.values())
    return {name: _create_audio(name, clip, input_path, locate) for name, clip in clips.items()}, has_waveform


def _find_turns(row: Row) -> tuple[str, Any]:
    """Return the name and the value of the field with the turns. Tables often hold them as a string of JSON."""
    values = {name: row[name] for name in TURN_FIELDS if name in row}
    for name, value in values.items():
        with suppress(ValueError):
            turns = from_json(value) if isinstance(value, str) else value
            if is_turn_list(turns):
                return name, turns
    return next(iter(values.items()))


def _is_waveform_field(row: Row, name: str, options: ImportOptions) -> bool:
    """Return whether the field `name` holds audio. Beside turns, a field such as `path` or `file` may be anything."""
    return bool(options.audio_field) or name in ("audio", "audio_filepath") or isinstance(row[name], dict)


def _has_system_turn(turns: list[Turn]) -> bool:
    return any(turn.get("role") == "system" for turn in turns)


# Turns


def _rename_turn_keys(turn: Any, turn_index: int) -> Turn:
    if not isinstance(turn, dict):
        raise BadSampleError(f"turn {turn_index} must be an object with a role and content, got {describe_value(turn)}")
    other_fields = dict(turn)
    role = other_fields.pop("role" if "role" in turn else "from", None)
    content = other_fields.pop("content" if "content" in turn else "value", None)
    if isinstance(role, str):
        role = _ROLES_BY_ALIAS.get(role.lower(), role.lower())
    return {"role": role, "content": content, **other_fields}


def _join_typed_turns(turns: list[Turn]) -> str | list[Part]:
    """Return the content of consecutive `multimodal_conversation` turns. As in NeMo, a space separates their texts."""
    parts: list[Part] = []
    for turn in turns:
        part_type = str(turn.pop("type", None) or "text")
        value = turn.pop("content")
        if part_type == "text" and isinstance(value, str) and parts and parts[-1]["type"] == "text":
            value = f" {value}"
        other_fields = {key: field for key, field in turn.items() if field is not None and key != part_type}
        parts.append({"type": part_type, part_type: value, **other_fields})
    is_plain_text = len(parts) == 1 and parts[0].keys() == {"type", "text"}
    return parts[0]["text"] if is_plain_text else parts


# References to audio


def _create_audio(name: str, clip: Clip, input_path: InputPath, locate: _Locator) -> Audio:
    try:
        offset = None if clip.offset is None else as_seconds(clip.offset, "offset")
        duration = None if clip.duration is None else as_seconds(clip.duration, "duration")
        if data := _decode_inline_audio(clip.source):
            return Audio(input_path.copy_to_scratch(io.BytesIO(data)), offset, duration or None)
        is_parquet_cell = isinstance(clip.source, dict) and isinstance(clip.source.get("origin"), tuple)
        path = (get_source_path(clip.source) or "").strip()
        if not path and not is_parquet_cell:
            raise BadSampleError(
                f"the audio must be a path, a URL or an embedded file, got {describe_value(clip.source)}"
            )
        origin = locate(clip.source if is_parquet_cell else path)
    except BadSampleError as error:
        raise type(error)(f"{name}: {error}") from None
    return origin if isinstance(origin, Audio) else Audio(origin, offset, duration or None)


def _decode_inline_audio(source: Any) -> bytes | None:
    """Return the file that `source` embeds as bytes, Base64 or floats, or None if it has none."""
    fields = source if isinstance(source, dict) else {"bytes": source, "url": source}
    try:
        if isinstance(fields.get("bytes"), bytes):
            return bytes(fields["bytes"])
        if fields.get("array"):
            channels = np.atleast_2d(np.array(fields["array"], np.float32))
            return encode_wav(channels.T, int(fields.get("sampling_rate") or 0))
        url = fields.get("url")
        encoded = url.partition(",")[2] if isinstance(url, str) and url.startswith("data:") else fields.get("data")
        return binascii.a2b_base64(encoded) if encoded else None
    except (TypeError, ValueError) as error:
        raise BadSampleError(f"the embedded audio is malformed: {error}") from None
