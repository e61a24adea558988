"""The validation of `RemoteOptions`."""

import math

import numpy as np
import pytest

from shardio import RemoteOptions, SettingsError


@pytest.mark.parametrize(
    ("cache_size", "expected_bytes"),
    [(0, 0), (np.int64(7), 7), (5e10, 5 * 10**10), ("256MB", 256 * 10**6), ("1.5 GiB", 3 * 2**29)],
)
def test_cache_size_accepts_numbers_and_units(cache_size, expected_bytes):
    assert RemoteOptions(cache_size=cache_size).cache_bytes == expected_bytes


def test_infinite_durations_are_accepted():
    options = RemoteOptions(timeout_seconds=math.inf, retry_seconds=math.inf)
    assert options.timeout_seconds == options.retry_seconds == 1e9


@pytest.mark.parametrize(
    ("parameter", "value"),
    [
        ("cache_dir", 1),
        ("cache_size", -1),
        ("cache_size", "large"),
        ("timeout_seconds", 0),
        ("timeout_seconds", math.nan),
        ("retry_seconds", -1),
    ],
)
def test_invalid_value_raises_an_error_that_names_the_parameter(parameter, value):
    with pytest.raises(SettingsError, match=f"{parameter} must be") as exception_info:
        RemoteOptions(**{parameter: value})
    assert exception_info.value.parameter == parameter
