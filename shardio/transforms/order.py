"""Reject a list of transforms in which one has no effect on the batches. This module must not import torch."""

from collections.abc import Sequence
from typing import Any, NoReturn

from shardio.errors import SettingsError
from shardio.length_transforms.lengths import LengthTransform, Truncate, Windows
from shardio.transforms.base import DataFlow, Transform


def validate_transform_order(transforms: Sequence[Any]) -> None:
    """Raise `SettingsError` if the result of a transform is overwritten, or never reaches the features."""
    _validate_windows_split(transforms)
    signal_transforms = [transform for transform in transforms if not isinstance(transform, LengthTransform)]
    names = [type(transform).__name__ for transform in signal_transforms]
    flows = list(map(_get_data_flow, signal_transforms))
    last_writers = {flow.output_key: index for index, flow in enumerate(flows) if flow}
    unread_writers: dict[str, int] = {}
    for index, flow in enumerate(flows):
        if flow is None:  # A custom transform may read any key.
            unread_writers.clear()
            continue
        unread_writers.pop(flow.input_key, None)
        if flow.output_key in unread_writers:
            _raise_no_effect(
                f"{names[unread_writers[flow.output_key]]} has no effect, because {names[index]} follows it and "
                f"overwrites {flow.output_key!r}. List one feature extractor, before the transforms of its features"
            )
        unread_writers[flow.output_key] = index

    # Each extracted key must be computed from the final value of its input.
    extractors = {flow.output_key: (i, flow) for i, flow in enumerate(flows) if flow and len(set(flow)) == 2}
    for index, flow in extractors.values():
        if last_writers.get(flow.input_key, index) > index:
            name = names[last_writers[flow.input_key]]
            _raise_no_effect(
                f"{name} has no effect on {flow.output_key!r}, because it changes {flow.input_key!r} after "
                f"{names[index]} has read it. Move {name} before {names[index]}"
            )


def _validate_windows_split(transforms: Sequence[Any]) -> None:
    truncate = next((transform for transform in transforms if isinstance(transform, Truncate)), None)
    windows = next((transform for transform in transforms if isinstance(transform, Windows)), None)
    if truncate and windows and truncate.duration <= windows.duration:
        _raise_no_effect(
            f"Windows(duration={windows.duration:g}) has no effect, because Truncate(duration={truncate.duration:g}) "
            "runs first in any order of the list. Remove Truncate to keep every window, or remove Windows"
        )


def _get_data_flow(transform: Any) -> DataFlow | None:
    return DataFlow(*transform.data_flow) if isinstance(transform, Transform) and transform.data_flow else None


def _raise_no_effect(message: str) -> NoReturn:
    raise SettingsError(message, parameter="transforms")
