"""Settings for reading from object stores, and the parser of sizes with units."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from shardio.validation import Convert, NonNegativeFloat, PositiveFloat, raise_invalid_value, validate_fields

_SIZE_PATTERN = re.compile(r"(?P<value>\d+(?:\.\d+)?) *(?:(?P<prefix>[kmgt])(?P<binary>i)?)?b?")
_EXPONENT_BY_PREFIX = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}
_MAX_SECONDS = 1e9


def parse_size(size: int | str, parameter: str) -> int:
    """Return the number of bytes in `size`, such as `4096`, `"256MB"` or `"1.5 GiB"`.

    Raises:
        SettingsError: `size` is negative or malformed. The error names `parameter`.
    """
    match = _SIZE_PATTERN.fullmatch(str(size).strip().lower())
    if not match:
        raise_invalid_value(parameter, size, "a number of bytes or a size such as '256MB'")
    base = 1024 if match["binary"] else 1000
    return int(float(match["value"]) * base ** _EXPONENT_BY_PREFIX[match["prefix"]])


def _floor_float(size: Any) -> Any:
    """Accept a size such as `50e9`."""
    return math.floor(size) if isinstance(size, float) and math.isfinite(size) else size


def _clamp_seconds(seconds: Any) -> Any:
    """Accept `math.inf`, and any other duration beyond 31 years, as no limit."""
    return min(seconds, _MAX_SECONDS) if isinstance(seconds, int | float) else seconds


@dataclass(frozen=True, kw_only=True, slots=True)
class RemoteOptions:
    """Cache, timeout and retry settings for corpora in object stores. They never change the batches.

    Attributes:
        cache_dir: The cache directory, preferably on a local disk. Defaults to `$SHARDIO_CACHE_DIR`, then to
            `$XDG_CACHE_HOME/shardio`, then to `~/.cache/shardio`.
        cache_size: The size limit of the cached byte ranges, for all processes together: a number of bytes, or a
            string such as `"200GB"`. For full speed, allow two shuffle buffers for each rank on the node, which is
            7 GB per rank for 12-second FLAC and the default buffer size. 0 disables the cache.
        timeout_seconds: The timeout of one request, to which 1 second is added per megabyte. A request that times out
            is retried with twice the timeout.
        retry_seconds: How long a failing request is retried before `StorageError` is raised. At most 15 seconds apply
            when opening a URL whose host has not responded yet.

    Raises:
        SettingsError: A value has the wrong type or is out of range.

    Example:
        remote = shardio.RemoteOptions(cache_dir="/scratch/shardio", cache_size="200GB")
        dataset = shardio.Dataset("s3://bucket/corpus", batch_duration=600, remote=remote)
    """

    cache_dir: str | os.PathLike[str] | None = None
    cache_size: Annotated[int | str, Convert(_floor_float)] = "50GB"
    timeout_seconds: Annotated[PositiveFloat, Convert(_clamp_seconds)] = 15
    retry_seconds: Annotated[NonNegativeFloat, Convert(_clamp_seconds)] = 300

    def __post_init__(self) -> None:
        validate_fields(self)
        parse_size(self.cache_size, "cache_size")

    @property
    def cache_root(self) -> Path:
        """`cache_dir` or its default, with `~` expanded."""
        default_root = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "shardio")
        return Path(os.path.expanduser(self.cache_dir or os.environ.get("SHARDIO_CACHE_DIR") or default_root))

    @property
    def cache_bytes(self) -> int:
        """`cache_size` in bytes."""
        return parse_size(self.cache_size, "cache_size")
