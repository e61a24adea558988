"""The kinds of filters on sample metadata: conditions, key lists and functions."""

import os
import tempfile
from collections.abc import Callable, Collection, Iterable
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Any

from shardio.importers.input_path import InputPath
from shardio.importers.options import ImportOptions
from shardio.storage.resolver import StoreResolver
from shardio.validation import Convert, raise_invalid_value, validate_fields


@dataclass(frozen=True, slots=True)
class Keys:
    """A filter that keeps the samples with the listed keys.

    Attributes:
        keys: The keys, or the path or URL of a file with one key per line.
        exclude: Keep all other samples instead.

    Example:
        filters = [shardio.Keys(["utt-1", "utt-2"], exclude=True)]
    """

    keys: str | os.PathLike[str] | Collection[Annotated[str, Convert(str)]]
    _: KW_ONLY
    exclude: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.keys, os.PathLike | Iterable):
            expected = "a list of keys, or the path of a file with one key per line"
            raise_invalid_value("keys", self.keys, expected, prefix="Keys: ")
        if not isinstance(self.keys, str | os.PathLike):
            object.__setattr__(self, "keys", tuple(self.keys))  # A mapping gives its keys.
        validate_fields(self)


class OptionalFilter(str):
    """A condition that is skipped, instead of being an error, if it names a field that no sample has."""


Filter = str | Keys | Callable[[dict[str, Any]], Any]


def read_keys(path: str | os.PathLike[str], resolver: StoreResolver) -> list[str]:
    """Return the keys in a text file with one key per line."""
    with tempfile.TemporaryDirectory(prefix="shardio-") as scratch_directory:
        input_path = InputPath.from_argument(os.fspath(path), ImportOptions(), resolver, Path(scratch_directory))
        return [line.strip() for _, line in input_path.lines()]
