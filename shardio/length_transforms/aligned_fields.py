"""The fields that are aligned with a sample's audio, and how frame labels are cropped, resampled and concatenated."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np


@dataclass(frozen=True, slots=True)
class AlignedFields:
    """The fields that length transforms change together with the main audio."""

    audio_fields: list[str] = field(default_factory=list)
    """The main audio first, then any audio that is aligned with it."""
    label_rates: dict[str, float] = field(default_factory=dict)
    """The frame rate in Hz of each array, list or space-separated string of frame labels."""
    timed_list_fields: list[str] = field(default_factory=list)
    """Lists of items that have a `start` and a `duration` or `end`."""


class TimeTransform(NamedTuple):
    """A sample plays its recording from `start` seconds at `speed`, and lasts `duration` seconds."""

    start: float
    speed: float
    duration: float
    is_cropped: bool


def count_labels(seconds: Any, frame_rate: float) -> Any:
    """Return the number of labels in `seconds`, a number or an array, rounded half up."""
    return np.floor(np.float64(seconds) * frame_rate + 0.5).astype(np.int64)


def retime_labels(labels: Any, frame_rate: float, transform: TimeTransform) -> Any:
    """Return `labels` after `transform`. Each output label is the input label at the center of its frame."""
    frame_centers = np.arange(max(1, count_labels(transform.duration, frame_rate))) + 0.5
    indices = (transform.start * frame_rate + frame_centers * transform.speed + 1e-6).astype(np.int64)
    return _restore_type(_to_array(labels).take(indices, 0, mode="clip"), labels)


def concatenate_labels(labels_by_sample: list[Any], frame_rate: float, offsets_seconds: list[float]) -> Any:
    """Concatenate the labels of samples that start at `offsets_seconds`. Each last label fills the next gap."""
    *leading_arrays, last_array = map(_to_array, labels_by_sample)
    label_counts = np.diff(count_labels(np.array(offsets_seconds), frame_rate))
    extended_arrays = [
        array.take(np.arange(count), 0, mode="clip") for array, count in zip(leading_arrays, label_counts, strict=True)
    ]
    return _restore_type(np.concatenate([*extended_arrays, last_array]), labels_by_sample[0])


def _to_array(labels: Any) -> Any:
    if isinstance(labels, np.ndarray):
        return labels
    return np.fromiter(labels.split() if isinstance(labels, str) else labels, object)


def _restore_type(array: Any, original: Any) -> Any:
    if isinstance(original, str):
        return " ".join(array)
    return array.tolist() if isinstance(original, list) else array
