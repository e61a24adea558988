"""Update a sample's transcript, segments and labels to match its cropped, resampled or concatenated audio."""

from collections.abc import Container
from contextlib import suppress
from typing import Any

import numpy as np

from shardio.format.rows import Row, has_time_range, is_timed_list
from shardio.length_transforms.aligned_fields import AlignedFields, TimeTransform, concatenate_labels, retime_labels

_TOLERANCE_SECONDS = 1e-3


def has_untimed_text(sample: Row) -> bool:
    """Return whether `sample` has a `text` that cannot be rebuilt from timed `segments`."""
    segments = sample.get("segments")
    has_timed_text = isinstance(segments, list) and any(has_time_range(item) and item.get("text") for item in segments)
    return bool(sample.get("text")) and not has_timed_text


def retime_supervisions(sample: Row, transform: TimeTransform, fields: AlignedFields, keep_excessive: bool) -> None:
    """Apply `transform` to the aligned fields of `sample`, in place.

    `keep_excessive` keeps the items that are only partly inside the crop.
    """
    for name, frame_rate in fields.label_rates.items():
        if sample.get(name) is not None:
            sample[name] = retime_labels(sample[name], frame_rate, transform)
    if "duration" in sample:
        sample["duration"] = transform.duration

    is_text_untimed = "segments" not in fields.timed_list_fields or has_untimed_text(sample)
    original_segments = sample.get("segments")
    for name in fields.timed_list_fields:
        items = _select_nearby_items(sample.get(name), transform)
        if is_timed_list(items):
            if transform.is_cropped:
                items = [item for item in items if _is_in_crop(item, transform, keep_excessive)]
            sample[name] = _shift_times(items, -transform.start, transform.speed)

    if is_text_untimed:
        if transform.is_cropped and not keep_excessive and sample.get("text"):
            sample["text"] = ""
    elif original_segments and len(sample["segments"]) < len(original_segments) and "text" in sample:
        sample["text"] = " ".join(str(segment["text"]) for segment in sample["segments"] if segment.get("text"))


def concatenate_samples(
    samples: list[Row],
    offsets: list[float],
    durations: list[float],
    fields: AlignedFields,
    token_fields: Container[str],
    merge_texts: bool,
) -> Row:
    """Return one sample for `samples`, which start at `offsets` seconds. Differing values become a list."""
    for sample, duration in zip(samples, durations, strict=True):
        if "segments" not in fields.timed_list_fields or not sample.get("segments"):
            attributes = {name: sample[name] for name in ("text", "speaker") if name in sample}
            sample["segments"] = [{"start": 0.0, "duration": duration, **attributes}]

    result: Row = {}
    for name in dict.fromkeys(name for sample in samples for name in sample):
        values: list[Any] = [sample.get(name) for sample in samples]
        if name in fields.label_rates and len(samples) > 1:
            result[name] = concatenate_labels(values, fields.label_rates[name], offsets)
        elif name == "segments" or (name in fields.timed_list_fields and all(is_timed_list(v or []) for v in values)):
            result[name] = [
                _shift_times(_clip_times(item, duration), offset, speed=1)
                for items, offset, duration in zip(values, offsets, durations, strict=True)
                for item in items or ()
            ]
        elif name in token_fields and isinstance(values[0], np.ndarray):
            result[name] = np.concatenate(values)
        elif name in ("text", "target_text"):
            result[name] = " ".join(str(text) for text in values if text) if merge_texts else values
        else:
            result[name] = values[0] if all(value == values[0] for value in values[1:]) else values
    if "duration" in result:
        result["duration"] = offsets[-1] + durations[-1]
    keys = [sample["key"] for sample in samples]
    return result | {"key": "+".join(keys), "keys": keys}


def _get_interval(item: Row) -> tuple[float, float]:
    end = item["start"] + item["duration"] if "duration" in item else item["end"]
    return item["start"], end


def _select_nearby_items(items: Any, transform: TimeTransform) -> Any:
    """Drop the items that are more than a second outside the crop. A long recording has thousands of them."""
    if transform.is_cropped and isinstance(items, list):
        start = transform.start - 1
        end = transform.start + transform.duration * transform.speed + 1
        with suppress(KeyError, TypeError):  # The items are not timed.
            return [item for item in items if item["start"] < end and _get_interval(item)[1] > start]
    return items


def _is_in_crop(item: Row, transform: TimeTransform, allow_overlap: bool) -> bool:
    start, end = ((time - transform.start) / transform.speed for time in _get_interval(item))
    if start >= -_TOLERANCE_SECONDS and end <= transform.duration + _TOLERANCE_SECONDS:
        return True
    return allow_overlap and end > _TOLERANCE_SECONDS and start < transform.duration - _TOLERANCE_SECONDS


def _clip_times(item: Row, duration: float) -> Row:
    """After concatenation, an item that extends past its sample would refer to the next sample's audio."""
    start, end = (min(max(time, 0), duration) for time in _get_interval(item))
    times = {"start": start, "end": end, "duration": end - start}
    return item | {name: time for name, time in times.items() if name in item}


def _shift_times(value: Any, shift: float, speed: float) -> Any:
    """Return `value` with each time `t` replaced by `(t + shift) / speed`, also in nested items such as words."""
    if isinstance(value, list):
        return [_shift_times(item, shift, speed) for item in value]
    if not isinstance(value, dict):
        return value
    result = {name: _shift_times(item, shift, speed) for name, item in value.items()}
    if has_time_range(value):
        for name, field_shift in (("start", shift), ("end", shift), ("duration", 0)):
            if isinstance(value.get(name), int | float):
                result[name] = round((value[name] + field_shift) / speed, 7)
    return result
