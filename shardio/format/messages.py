"""Conversations: rows whose field `messages` is in the Hugging Face chat layout.

    [
        {"role": "user", "content": [{"type": "text", "text": "Translate:"}, {"type": "audio", "audio": "clip.0"}]},
        {"role": "assistant", "content": "Guten Tag"},
    ]

An audio part names a clip: an ordinary audio field of the same row. Clips are numbered from 0 in order of appearance.
Turns and parts may have other keys, which readers ignore. Text never contains markers: it is always literal.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from shardio.errors import BadSampleError
from shardio.format.media import MAX_MEDIA_COUNT
from shardio.redaction import redact_credentials

MESSAGES_FIELD = "messages"
ROLES = ("system", "user", "assistant")
MAX_TURN_COUNT = 10_000
MAX_CLIP_COUNT = MAX_MEDIA_COUNT

type Turn = dict[str, Any]
type Part = dict[str, Any]

_CLIP_NAME_PATTERN = re.compile(r"clip\.(0|[1-9][0-9]*)")


def format_clip_name(clip_index: int) -> str:
    """Return the media name of a conversation's clip, such as `clip.0`."""
    return f"clip.{clip_index}"


def is_clip_name(name: str) -> bool:
    """Return whether `name` is a result of `format_clip_name`."""
    return _CLIP_NAME_PATTERN.fullmatch(name) is not None


def select_clip_names(media_names: Iterable[str]) -> list[str]:
    """Return the clip names among `media_names`, in numerical order."""
    return sorted(filter(is_clip_name, media_names), key=lambda name: (len(name), name))


def is_part_of_duration(name: str, duration_field: str | None) -> bool:
    """Return whether the audio `name` adds to a sample's `duration`. A conversation's is the sum of its clips'."""
    return name == duration_field or (duration_field in ("audio", "clip.0") and is_clip_name(name))


def iterate_audio_parts(messages: Any) -> Iterator[Part]:
    """Yield the audio parts of `messages` in order. Any value is accepted, and malformed items are skipped."""
    for turn in messages if isinstance(messages, list) else ():
        content = turn.get("content") if isinstance(turn, dict) else None
        for part in content if isinstance(content, list) else ():
            if isinstance(part, dict) and part.get("type") == "audio":
                yield part


def validate_messages(messages: Any, media_names: Collection[str]) -> None:
    """Validate that `messages` is a conversation whose clips are exactly those among the row's `media_names`.

    Raises:
        BadSampleError: The layout is invalid, a role is unknown, no turn is the assistant's, the audio parts do not
            match the clips, or a limit is exceeded. The caller adds the row's location to the message.
    """
    if not isinstance(messages, list):
        raise BadSampleError(
            f"`messages` must be a list of turns with a role and content, got {describe_value(messages)}"
        )
    if len(messages) > MAX_TURN_COUNT:
        raise BadSampleError(
            f"the conversation has {len(messages):,} turns, and the limit is {MAX_TURN_COUNT:,}. Split it"
        )
    for turn_index, turn in enumerate(messages):
        _validate_turn(turn, turn_index)
    if not any(turn["role"] == "assistant" for turn in messages):
        raise BadSampleError("the conversation has no assistant turn, so it has no training target. Add one")
    _validate_clip_references([part.get("audio") for part in iterate_audio_parts(messages)], media_names)


def describe_value(value: Any) -> str:
    """Return the start of an invalid value's `repr`, without credentials, for an error message."""
    return redact_credentials(repr(value))[:100]


def _validate_turn(turn: Any, turn_index: int) -> None:
    if not isinstance(turn, dict):
        raise BadSampleError(f"turn {turn_index} must be an object with a role and content, got {describe_value(turn)}")
    role = turn.get("role")
    if role not in ROLES:
        raise BadSampleError(f"turn {turn_index} has the unknown role {role!r:.40}. Use system, user or assistant")
    content = turn.get("content")
    if isinstance(content, str):
        return
    if not isinstance(content, list):
        raise BadSampleError(
            f"the content of turn {turn_index} must be a string or a list of parts, got {describe_value(content)}"
        )
    for part in content:
        part_type = part.get("type") if isinstance(part, dict) else None
        is_text = part_type == "text" and isinstance(part.get("text"), str)
        if not is_text and part_type != "audio":
            raise BadSampleError(
                f"turn {turn_index} has the unsupported part {describe_value(part)}. "
                'Use {"type": "text", "text": ...} or {"type": "audio", "audio": ...}'
            )


def _validate_clip_references(references: list[Any], media_names: Collection[str]) -> None:
    if len(references) > MAX_CLIP_COUNT:
        raise BadSampleError(
            f"the conversation has {len(references):,} audio clips, and the limit is {MAX_CLIP_COUNT}. Split it"
        )
    expected_names = list(map(format_clip_name, range(len(references))))
    clip_names = select_clip_names(media_names)
    if references != expected_names or clip_names != expected_names:
        raise BadSampleError(
            f"the audio parts of `messages` refer to {describe_value(references)}, but the sample's clips are "
            f"{clip_names!r:.100}. Each clip must have one audio part, in order"
        )
