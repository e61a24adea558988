"""Find the columns that hold a segment's times, convert their units, and detect time columns that are not used."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, Literal

from shardio.errors import BadSampleError, SettingsError
from shardio.format.rows import Row
from shardio.importers.fields import as_seconds

TimeRole = Literal["start", "end", "duration"]
TimeUnit = Literal["seconds", "milliseconds", "microseconds", "minutes", "frames"]

_ROLE_PATTERNS = {
    "start": "start|begin|beg|onset|offset|from",
    "end": "end|stop|finish|to",
    "duration": "duration|dur|length|len",
}
_UNIT_PATTERNS: dict[TimeUnit, str] = {
    "seconds": "s|secs?|seconds?",
    "milliseconds": "ms|msecs?|millis|milliseconds?",
    "microseconds": "us|usecs?|micros|microseconds?",
    "minutes": "mins|minutes?",
    "frames": "samples?|frames?",
}
_UNITS_PER_SECOND = {"milliseconds": 1e3, "microseconds": 1e6, "minutes": 1 / 60}
_NAME_TEMPLATE = (
    r"((seg|segment|utt|utterance|clip|audio|speech|time|t|{units})_?)?({role})_?(time|ts)?_?(in_)?({units})?"
)
_TIME_WORD_PATTERN = re.compile(
    r"start|begin|onset|offset|stop|time(?!stamp_)|(^|_)(end|from|to|t\d|span|interval)(_|$)"
)
_WORD_BOUNDARY_PATTERN = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")
_INITIAL_WINDOW_SIZE = 20_000
_WINDOW_SIZE = 1000
"""The number of recent recordings that a row is compared with. Retaining more rows slows parsing down."""
_MAX_TIME_VALUE = 1e15


def find_time_column(names: Iterable[str], role: TimeRole) -> str | None:
    """Return the first of `names` that is a common name for `role`, such as `start_ms` or `Begin Time (s)`."""
    pattern = _NAME_TEMPLATE.format(role=_ROLE_PATTERNS[role], units="|".join(_UNIT_PATTERNS.values()))
    # Without a unit, `from` and `to` are as likely to be languages or speakers.
    candidates = (name for name in names if name.lower() not in ("from", "to"))
    return next((name for name in candidates if re.fullmatch(pattern, _to_snake_case(name))), None)


@lru_cache(256)
def get_time_unit(name: str | None) -> TimeUnit | None:
    """Return the unit that the column `name` states, or None."""
    words = _to_snake_case(name or "").split("_")
    units = (unit for unit, pattern in _UNIT_PATTERNS.items() for word in words[::-1] if re.fullmatch(pattern, word))
    return next(units, None)


def parse_scaled_time(value: Any, name: str, unit: TimeUnit) -> float:
    """Return a `value` in frames as an integer, and one in any other `unit` as seconds."""
    number = _parse_number(value)
    if number is None or (unit == "frames" and not number.is_integer()):
        raise BadSampleError(f"`{name}` must be a number of {unit}, not {value!r:.40}")
    return int(number) if unit == "frames" else number / _UNITS_PER_SECOND[unit]


def find_possible_time_columns(row: Row, used_names: Iterable[str | None]) -> list[str]:
    """Return the other fields of `row` that may hold times: those with a time-like name, or several numbers."""
    values = {name: 0 if value in (None, "") else value for name, value in row.items() if name not in used_names}
    names = [name for name, value in values.items() if _has_time_word(name) or _parse_numbers([value])]
    return names if any(map(_has_time_word, names)) or len(_parse_numbers(values.values())) > 1 else []


class UnusedTimesGuard:
    """Rejects rows that are imported as entire recordings, but seem to be different segments of one recording.

    Args:
        location: The manifest, for the error message.
    """

    def __init__(self, location: str) -> None:
        self._location = location
        self._first_rows: dict[str, Row] = {}
        self._window_size = _INITIAL_WINDOW_SIZE

    def validate_row(self, row: Row, audio_path: str, text_name: str | None, time_names: Sequence[str]) -> None:
        """Raise `SettingsError` if an earlier row has this `audio_path`, but another transcript and other times."""
        if len(self._first_rows) == self._window_size:
            self._first_rows.clear()
            self._window_size = _WINDOW_SIZE
        first_row = self._first_rows.setdefault(audio_path, row)
        if first_row is row or (text_name and first_row.get(text_name) == row[text_name]):
            return
        names = [name for name in time_names if first_row.get(name) != row[name]]
        names = [name for name in names if _parse_numbers([row[name]]) or find_time_column([name], "start")]
        if any(map(_has_time_word, names)) or _has_successive_intervals(first_row, row, names):
            raise SettingsError(
                f"{self._location}: several rows have the recording {audio_path!r} but differ in {names}, which seem "
                "to be times. If they select segments, pass --start-field and --end-field, each with a top-level "
                "column that holds one time. If each row is the entire recording, pass --start-field ''",
                parameter="start_field",
            )


def _has_successive_intervals(first_row: Row, second_row: Row, names: Sequence[str]) -> bool:
    """Return whether two adjacent numbers are a start and an end in both rows, and one interval is the later one."""
    first_numbers = _parse_numbers(first_row.get(name) for name in names)
    second_numbers = _parse_numbers(second_row[name] for name in names)
    for intervals in zip(pairwise(first_numbers), pairwise(second_numbers), strict=False):
        (start, end), (later_start, later_end) = sorted(intervals)
        if start < end < later_end and (start + end) / 2 < later_start < later_end:
            return True
    return False


def _parse_numbers(values: Iterable[Any]) -> list[float]:
    """Return the numbers among `values`, including those of a pair such as `[0.5, 1.2]` or `0.5-1.2`."""
    numbers = []
    for value in values:
        items = [value]
        if isinstance(value, dict):
            items = [item for name, item in value.items() if _has_time_word(name)] or list(value.values())
        elif isinstance(value, list):
            items = value
        elif isinstance(value, str):
            items = re.split(r"\s*-+>?\s*|,\s+", value.strip("[]() "), maxsplit=2)
        parsed = [_parse_number(item) for item in items[:3]]
        if len(parsed) <= 2 and None not in parsed:
            numbers += [number for number in parsed if number is not None]
    return numbers


def _parse_number(value: Any) -> float | None:
    try:
        number = as_seconds(value, "") if isinstance(value, str) and not value.isdecimal() else float(value)
    except BadSampleError, TypeError, OverflowError:
        return None
    return number if 0 <= number < _MAX_TIME_VALUE and type(value) is not bool else None


@lru_cache(256)
def _has_time_word(name: str) -> bool:
    return bool(_TIME_WORD_PATTERN.search(_to_snake_case(name)))


def _to_snake_case(name: str) -> str:
    return _WORD_BOUNDARY_PATTERN.sub("_", name).strip("_").lower()
