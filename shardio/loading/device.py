"""Move nested batches to a device, and configure the CUDA allocator."""

import copy
import dataclasses
import gc
import os
from collections.abc import Callable, MutableMapping
from typing import Any

import torch

from shardio.errors import SettingsError
from shardio.format.rows import MAX_NESTING_DEPTH

# torch reads only the first of these that is set.
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_JSON_TYPES = frozenset({dict, list, str, int, float, bool, type(None)})


def to_device(batch: Any, device: torch.device | str | int) -> Any:
    """Return `batch` with every tensor in its nested mappings, sequences and dataclasses on `device`.

    Copies to a CUDA device are non-blocking. Other values are returned unchanged.

    Example:
        batch = to_device({"audio": torch.zeros(2, 16000), "text": ["a", "b"]}, "cuda")
    """
    device = torch.device(device)
    return map_tensors(batch, lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"))


class MovableBatch(dict[str, Any]):
    """A batch for Lightning, which calls `to` if it exists. In a plain dict it visits every nested metadata value."""

    def to(self, device: torch.device) -> dict[str, Any]:
        def move_value(value: Any) -> Any:
            has_own_method = hasattr(value, "to") and not isinstance(value, torch.Tensor)
            return value.to(device) if has_own_method else to_device(value, device)

        return {name: move_value(value) for name, value in self.items()}


def map_tensors(value: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Return a copy of the nested `value` in which each tensor is replaced by `function(tensor)`."""
    return map_instances(value, torch.Tensor, function)


def map_instances[T](value: Any, leaf_type: type[T], function: Callable[[T], Any]) -> Any:
    """Return a copy of the nested `value` in which `function` has replaced each instance of `leaf_type`."""
    if isinstance(value, leaf_type):
        return function(value)
    if _is_json(value):
        return value
    if isinstance(value, MutableMapping):
        mapping = copy.copy(value)
        mapping.update({name: map_instances(item, leaf_type, function) for name, item in value.items()})
        return mapping
    if isinstance(value, list | tuple):
        items = [map_instances(item, leaf_type, function) for item in value]
        return getattr(value, "_make", type(value))(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        instance = copy.copy(value)
        for field in dataclasses.fields(value):
            if hasattr(value, field.name):  # `object.__setattr__` also works on a frozen dataclass.
                object.__setattr__(instance, field.name, map_instances(getattr(value, field.name), leaf_type, function))
        return instance
    return value


def _is_json(value: Any) -> bool:
    """This checks one nesting level per call. A call per word timestamp would take longer than decoding the audio."""
    level = [value]
    for _ in range(MAX_NESTING_DEPTH):
        if not level or not _JSON_TYPES.issuperset(map(type, level)):
            break
        level = gc.get_referents(*level)
    return not level


def use_expandable_segments() -> None:
    """Enable expandable segments in the CUDA allocator, so that batches of varying shapes do not fragment memory.

    It adds `expandable_segments:True` to torch's allocator variable and keeps the other settings. It does nothing if
    that variable already sets `expandable_segments` or selects `cudaMallocAsync`.

    Raises:
        SettingsError: If CUDA is already initialized.

    Example:
        shardio.use_expandable_segments()
    """
    variable = next((name for name in _ALLOCATOR_VARIABLES if name in os.environ), _ALLOCATOR_VARIABLES[0])
    settings = os.environ.get(variable, "").strip(", ")
    if "expandable_segments" in settings or "cudaMallocAsync" in settings:
        return
    if torch.cuda.is_initialized():
        raise SettingsError("CUDA is already initialized. Call use_expandable_segments() before any use of it")
    os.environ[variable] = f"{settings},expandable_segments:True".lstrip(",")
