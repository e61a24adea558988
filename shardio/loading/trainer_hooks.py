"""The interface between a `Loader` and a trainer that calls `len()` and `iter()` on it without further context.

This module imports neither torch nor a trainer: Lightning loads it in every environment that has shardio installed.
"""

import gc
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any, Protocol

_MAX_SEARCH_DEPTH = 12
_MAX_SEARCHED_OBJECTS = 20_000
_MAX_CONTAINER_LENGTH = 2_000


class TrainerRun(Protocol):
    """A running `fit`, `validate` or `test` call of a trainer. Its methods return None for a loader that it lacks."""

    def count_steps(self, loader: Any) -> int | None:
        """Return the value of `len(loader)`."""

    def start_loop(self, loader: Any) -> Iterator[Any] | None:
        """Return the batches of a `for` loop over `loader`."""


active_runs: list[TrainerRun] = []
"""Outermost first: a hook of one trainer may run another trainer."""


def count_trainer_steps(loader: Any) -> int | None:
    """Return the length of `loader` in the innermost active trainer that uses it, if there is one."""
    step_counts = (run.count_steps(loader) for run in reversed(active_runs))
    return next((step_count for step_count in step_counts if step_count is not None), None)


def start_trainer_loop(loader: Any) -> Iterator[Any] | None:
    """Return the batches of `loader` in the innermost active trainer that uses it, if there is one."""
    return next(filter(None, (run.start_loop(loader) for run in reversed(active_runs))), None)


def find_wrapped_instances[T](wrapper: object, target_class: type[T], opaque_classes: tuple[type, ...] = ()) -> list[T]:
    """Return the instances of `target_class` that `wrapper` is or refers to, in a deterministic order.

    The search follows attributes, containers and closures. It does not enter modules, classes, function globals,
    `opaque_classes`, or containers that are long enough to hold data instead of loaders.
    """
    instances = []
    visited = {id(wrapper): wrapper}
    level = [wrapper]
    for _ in range(_MAX_SEARCH_DEPTH):
        next_level = []
        for value in level:
            if issubclass(type(value), target_class):  # `isinstance` would run a proxy object's `__class__` property.
                instances.append(value)
            elif len(visited) < _MAX_SEARCHED_OBJECTS:
                referents = {id(referent): referent for referent in _get_referents(value, opaque_classes)}
                next_level += [referent for identity, referent in referents.items() if identity not in visited]
                visited |= referents
        level = next_level
    return instances  # type: ignore[return-value]


def _get_referents(value: Any, opaque_classes: tuple[type, ...]) -> list[object]:
    value_class = type(value)
    if issubclass(value_class, (ModuleType, type, *opaque_classes)):
        return []
    if value_class is FunctionType:
        return [value.__closure__, value.__defaults__]
    if issubclass(value_class, list | tuple | dict | set) and len(value) > _MAX_CONTAINER_LENGTH:
        return []
    return gc.get_referents(value)
