"""Random parameters that several augmentations share: which rows to augment, and a value from a range."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardio.transforms.base import Context
from shardio.validation import raise_invalid_value


def select_random_rows(context: Context, probability: float) -> NDArray[np.intp]:
    """Return row indices, selecting each row that has audio with `probability`."""
    is_selected = context.rng.random(len(context.lengths)) < probability
    return np.flatnonzero(is_selected & (context.lengths > 0))


def draw_uniform(rng: np.random.Generator, value_range: tuple[float, float] | float) -> float:
    """Return a uniform random value from `(minimum, maximum)`. A scalar is returned unchanged."""
    return rng.uniform(*value_range) if isinstance(value_range, tuple) else value_range


def normalize_range(settings: Any, parameter: str) -> None:
    """Store the validated field `parameter` of the frozen dataclass `settings` as an ordered `(minimum, maximum)`.

    A scalar `x` becomes `(x, x)`, so that both spellings compare equal and consume the same random numbers.
    """
    value = getattr(settings, parameter)
    if not isinstance(value, tuple):
        object.__setattr__(settings, parameter, (value, value))
    elif value[0] > value[1]:
        expected = "(minimum, maximum) with minimum <= maximum"
        raise_invalid_value(parameter, value, expected, prefix=f"{type(settings).__name__}: ")
