"""Convert durations to frame counts."""

import math


def seconds_to_frames(seconds: float, sample_rate: float) -> int:
    """Return the frame count, rounded down. A small epsilon prevents `0.29 * 100` from rounding down to 28."""
    return int(seconds * sample_rate + 1e-6)


def round_seconds_to_frames(seconds: float, sample_rate: int) -> int:
    """Return the nearest frame count. As in Lhotse, a half rounds up, after floating-point error is removed."""
    return math.floor(round(seconds * sample_rate, 8) + 0.5)
