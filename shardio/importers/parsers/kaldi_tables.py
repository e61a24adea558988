"""Parse the `key value` files of Kaldi and ESPnet, and the paths, ark offsets and commands in their values."""

import re
from collections.abc import Iterator

from shardio.errors import BadSampleError, ShardioError
from shardio.importers.commands import create_command_blob
from shardio.importers.input_path import InputPath
from shardio.importers.record import DerivedBlob, FileRange, Operation
from shardio.redaction import redact_command, redact_credentials
from shardio.storage import urls

_ARK_LOCATION_PATTERN = re.compile(r"(?P<path>.+):(?P<offset>\d{1,18})(?:\[(?P<ranges>[\d:,]*)\])?")


class KaldiTable(dict[str, str]):
    """The values of a `key value` file by key, in file order.

    Attributes:
        line_numbers: The line number of each key, in the same order.
    """

    def __init__(self) -> None:
        super().__init__()
        self.line_numbers: list[int] = []

    def iterate_numbered_keys(self) -> Iterator[tuple[int, str]]:
        """Return an iterator of each line number and its key."""
        return zip(self.line_numbers, self, strict=True)


def split_entry(line: str) -> tuple[str, str]:
    """Split `line` into its key and value at the first run of spaces or tabs. Other whitespace is content."""
    line = line.strip(" \t")
    key, _, value = line.partition(" ")
    if "\t" in key:
        key, _, value = line.partition("\t")
    return key, value.lstrip(" \t")


def read_kaldi_table(input_path: InputPath) -> KaldiTable:
    """Read a `key value` file. A duplicate key raises `ShardioError`."""
    table = KaldiTable()
    for line_number, line in input_path.lines():
        key, value = split_entry(line)
        if key in table:
            first_line_number = table.line_numbers[list(table).index(key)]
            raise ShardioError(
                f"{input_path.redacted_url}:{line_number}: duplicate key {key!r}, first on line {first_line_number}"
            )
        table[key] = value
        table.line_numbers.append(line_number)
    return table


def read_key_file(input_path: InputPath) -> tuple[InputPath, Iterator[tuple[int, str]]] | None:
    """Return the `key_file` of `input_path.options` and its numbered keys, or None if the option is not set."""
    if not input_path.options.key_file:
        return None
    key_file = input_path.with_url(urls.to_absolute(input_path.options.key_file))
    numbered_keys = ((line_number, split_entry(line)[0]) for line_number, line in key_file.lines())
    return key_file, numbered_keys


def parse_audio_entry(input_path: InputPath, entry: str) -> FileRange | DerivedBlob:
    """Return the origin of a `wav.scp` value: a path, `path.ark:offset`, or a command that ends in `|`."""
    if entry.endswith("|"):
        return create_command_blob(input_path, entry.removesuffix("|").strip())
    if not entry:
        raise BadSampleError(f"its line in {input_path.name} has no path")
    # The substring test is faster than the regex, and rules out most plain paths.
    if ":" in entry and (match := _ARK_LOCATION_PATTERN.fullmatch(entry)):
        ark_range = input_path.locate(match["path"])
        return DerivedBlob(Operation.ARK_AUDIO, [ark_range, int(match["offset"])], ark_range.path)
    return input_path.locate(entry)


def parse_matrix_entry(input_path: InputPath, entry: str) -> DerivedBlob:
    """Return the origin of a `feats.scp` value."""
    ark_range, offset, ranges = parse_ark_location(input_path, entry)
    return DerivedBlob(Operation.ARK_MATRIX, [ark_range, offset, ranges], ark_range.path)


def parse_ark_location(input_path: InputPath, entry: str) -> tuple[FileRange, int, str]:
    """Split an `entry` such as `feats.ark:13[0:99]` into the file, the byte offset and the ranges."""
    if not entry or entry.endswith("|"):
        raise BadSampleError(f"features must be in an ark, but {input_path.name} has {redact_entry(entry)!r:.80}")
    match = _ARK_LOCATION_PATTERN.fullmatch(entry)
    if not match:
        return input_path.locate(entry), 0, ""
    path, offset, ranges = match.groups("")
    return input_path.locate(path), int(offset), ranges


def redact_entry(entry: str) -> str:
    """Return the value of a table's line, which is a path, a URL or a command, without credentials."""
    return redact_command(entry) if entry.endswith("|") else redact_credentials(entry)
