"""Media entries. A row has one for each audio field and array, with its format and its byte range."""

import re
from base64 import b64decode
from collections.abc import Callable, Collection
from typing import Any, NotRequired, TypedDict, cast

from numpy.typing import NDArray

from shardio.audio.arrays import StoredArray, view_array
from shardio.audio.convert import StoredAudio
from shardio.audio.decode import ChannelSelector, decode_into, find_source_range
from shardio.audio.types import BytesLike
from shardio.errors import BadSampleError
from shardio.storage.ranges import ByteRange
from shardio.storage.store import Store

MEDIA_KEY = "_media"
"""The key under which a row maps each media name to its entry."""
ARRAY_FORMAT = "npy"
MAX_MEDIA_COUNT = 256

StoredMedia = StoredAudio | StoredArray

_MEDIA_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")


class MediaEntry(TypedDict):
    """The description of one audio file or array, with the stored keys that docs/format.md specifies."""

    format: str
    frames: int
    file: NotRequired[str]
    sidecar: NotRequired[str]
    offset: int
    size: int
    xxh3: str
    # Audio only:
    sample_rate: NotRequired[int]
    channels: NotRequired[int]
    int16: NotRequired[bool]
    gain: NotRequired[float]
    sequential: NotRequired[bool]
    start: NotRequired[int]
    head: NotRequired[str]
    select: NotRequired[list[int]]
    # Arrays only:
    dtype: NotRequired[str]
    shape: NotRequired[list[int]]
    transposed: NotRequired[bool]


def build_media_entry(media: StoredMedia, offset: int, checksum: str) -> MediaEntry:
    """Return the entry for `media`, stored at byte `offset`. The order of its keys is part of the stored bytes."""
    entry: dict[str, Any]
    if isinstance(media, StoredArray):
        entry = {"format": ARRAY_FORMAT, "dtype": media.dtype, "shape": media.shape, "frames": media.shape[0]}
        if media.is_transposed:
            entry["transposed"] = True
    else:
        info = media.info
        entry = {
            "format": info.format,
            "sample_rate": info.sample_rate,
            "channels": info.channel_count,
            "frames": info.frame_count,
        }
        if media.gain != 1:
            entry["gain"] = media.gain
        elif info.is_int16:
            entry["int16"] = True
        if info.is_sequential:
            entry["sequential"] = True
    entry.update(offset=offset, size=len(media.data), xxh3=checksum)
    return cast("MediaEntry", entry)


def locate_media(
    entry: MediaEntry, store: Store, tar_name: str, resolve_url: Callable[[str], tuple[Store, str]]
) -> ByteRange:
    """Return the byte range of `entry`: in an external file, in a sidecar, or in the shard's tar.

    Args:
        entry: A media entry of a row.
        store: The corpus directory.
        tar_name: The name of the tar of the row's shard.
        resolve_url: Returns the store and the name of an external file.
    """
    if "file" in entry:
        store, file_name = resolve_url(entry["file"])
    else:
        file_name = entry.get("sidecar", tar_name)
    return ByteRange(store, file_name, entry["offset"], entry["size"], entry["xxh3"])


def sort_media_entries(entries: dict[str, MediaEntry]) -> dict[str, MediaEntry]:
    """Return a row's `entries` in their stored order: as they were packed, and then those in sidecars by name."""
    return {
        name: entries[name] for name in sorted(entries, key=lambda name: name if "sidecar" in entries[name] else "")
    }


def get_batch_keys(name: str) -> tuple[str, ...]:
    """Return the keys that the media field `name` may occupy in a batch."""
    return name, f"{name}_lens", f"{name}_channels"


def validate_media_names(names: Collection[str], fields: Collection[str]) -> None:
    """Validate the media `names` of a sample whose metadata fields are `fields`.

    Raises:
        BadSampleError: There are too many names, one is not valid in a tar member name, or two collide in a batch.
    """
    if len(names) > MAX_MEDIA_COUNT:
        raise BadSampleError(
            f"the sample has {len(names):,} audio fields and arrays, and the limit is {MAX_MEDIA_COUNT}"
        )
    for name in names:
        if not _MEDIA_NAME_PATTERN.fullmatch(name) or name in ("key", "is_repeat"):
            raise BadSampleError(
                f"{name!r} cannot name an audio field or array. Use up to 64 of A-Z, a-z, 0-9, '_', '.' and '-', "
                "starting with a letter or digit, other than 'key' and 'is_repeat'"
            )
        for batch_key in get_batch_keys(name):
            if batch_key in fields or (batch_key != name and batch_key in names):
                raise BadSampleError(
                    f"the field {batch_key!r} collides with a batch key of the media field {name!r}. "
                    f"Rename it, for example to 'source_{batch_key}'"
                )


def read_audio(
    out: NDArray[Any], data: BytesLike, entry: MediaEntry, sample_rate: int, selector: ChannelSelector, start: int = 0
) -> None:
    """Decode the audio of `entry` into `out`.

    Args:
        out: The output buffer, `[frames, channels]`.
        data: The bytes of the entry's range.
        entry: An audio entry.
        sample_rate: The sample rate of `out`.
        selector: The channels to decode.
        start: The first frame to decode, counted at `sample_rate`.

    Raises:
        BadSampleError: `data` cannot be decoded, or does not match `entry`.
    """
    first_frame, stop_frame, margin_frames = find_source_range(start, len(out), entry["sample_rate"], sample_rate)
    if "head" in entry:
        data = b64decode(entry["head"]) + data
    try:
        decode_into(
            out,
            data,
            frame_count=min(stop_frame, entry["frames"]) - first_frame,
            sample_rate=sample_rate,
            channel_selector=selector,
            start_frame=entry.get("start", 0) + first_frame,
            channels=entry.get("select"),
            is_sequential=entry.get("sequential", False),
            margin_frames=margin_frames,
        )
    except (IndexError, ValueError) as error:
        raise BadSampleError(f"the audio does not match its index entry ({error})") from None
    if "gain" in entry:
        out *= entry["gain"]


def read_array(data: BytesLike, entry: MediaEntry) -> NDArray[Any]:
    """Return the array of `entry` as a read-only view of `data`."""
    return view_array(data, entry["dtype"], entry["shape"], entry.get("transposed", False))
