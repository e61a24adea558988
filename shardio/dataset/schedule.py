"""`Schedule`: a weight or a temperature that changes during a run."""

from bisect import bisect_right
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

from shardio.errors import SettingsError
from shardio.validation import Bounds, Convert, NonNegativeFloat, validate_fields, validate_value

MAX_SCHEDULE_POINTS = 1000


def _parse_position(value: Any) -> Any:
    """Accept `50e6`, and the strings that the keys of a config are."""
    with suppress(ValueError):
        if isinstance(value, str | float) and float(value).is_integer():
            return int(float(value))
    return value


_Position = Annotated[int, Bounds(0, 10**15), Convert(_parse_position)]


@dataclass(frozen=True, slots=True)
class Schedule:
    """A weight or a temperature, as a function of the number of samples that all ranks have drawn from the dataset.

    Attributes:
        points: Maps sample counts to values. The first value also holds before its count, and the last one after it.
        interpolate: Change linearly from each point to the next. Otherwise each value holds until the next point.

    Example:
        source = shardio.Source("german", weight=shardio.Schedule({0: 1.0, 50_000_000: 4.0}))
    """

    points: Mapping[_Position, NonNegativeFloat]
    _: KW_ONLY
    interpolate: bool = False

    def __post_init__(self) -> None:
        for position in self.points if isinstance(self.points, Mapping) else ():
            validate_value("each key of points", position, _Position, prefix="Schedule: ")
        validate_fields(self)
        if not 1 <= len(self.points) <= MAX_SCHEDULE_POINTS:
            raise SettingsError(
                f"Schedule: points must have 1 to {MAX_SCHEDULE_POINTS:,} entries, got {len(self.points):,}",
                parameter="points",
            )
        object.__setattr__(self, "points", dict(sorted(self.points.items())))

    def __str__(self) -> str:
        points = ", ".join(f"{position:_}: {value:g}" for position, value in self.points.items())
        return f"Schedule({{{points}}}{', interpolate=True' if self.interpolate else ''})"

    def get_value(self, sample_count: int) -> float:
        """Return the value after `sample_count` samples."""
        positions = list(self.points)
        next_index = bisect_right(positions, sample_count)
        start = positions[max(0, next_index - 1)]
        if not self.interpolate or next_index in (0, len(positions)):
            return self.points[start]
        stop = positions[next_index]
        return self.points[start] + (self.points[stop] - self.points[start]) * ((sample_count - start) / (stop - start))


def get_scheduled_value[T](setting: T | Schedule, sample_count: int) -> T | float:
    """Return the value of `setting` after `sample_count` samples, whether or not it is a schedule."""
    return setting.get_value(sample_count) if isinstance(setting, Schedule) else setting
