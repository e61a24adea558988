"""`--format txt` and `txt_pair`: a text-only sample on each line of a file, or of two line-aligned files."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardio.errors import SettingsError, ShardioError
from shardio.importers.input_path import InputPath
from shardio.importers.record import Record, Records


class LineCounts(NamedTuple):
    """The number of lines in a file, counted in three ways.

    Attributes:
        non_blank: The lines that contain more than whitespace.
        without_trailing_blanks: The lines up to and including the last non-blank one.
        total: All lines.
    """

    non_blank: int
    without_trailing_blanks: int
    total: int


def read_records(source: InputPath) -> Records:
    """Yield a record for each non-blank line, with the key `FILE_NAME:LINE_NUMBER` and the field `text`."""
    for line_number, line in source.lines():
        key = f"{source.key_prefix}{source.name}:{line_number}"
        yield Record(source.redacted_url, line_number, key, {}, {"text": line})


def read_paired_records(sources: Sequence[InputPath]) -> Records:
    """Yield a record with `text` and `target_text` for each pair of lines. `sources` alternates source and target.

    Raises:
        SettingsError: The number of `sources` is odd.
        ShardioError: The files of a pair differ in line count.
    """
    if len(sources) % 2:
        raise SettingsError(
            f"txt_pair requires each source file to be followed by its target file, got {len(sources)} files",
            parameter="sources",
        )
    for source, target in zip(sources[::2], sources[1::2], strict=True):
        yield from _read_file_pair(source, target)


def _read_file_pair(source: InputPath, target: InputPath) -> Records:
    source_counts = count_lines(source)
    target_counts = count_lines(target)
    # A blank line is an empty text if the files align with their blank lines. Otherwise it is skipped.
    required_line_count = max(source_counts.without_trailing_blanks, target_counts.without_trailing_blanks)
    keep_blank = required_line_count <= min(source_counts.total, target_counts.total)
    if not keep_blank and source_counts.non_blank != target_counts.non_blank:
        raise ShardioError(
            f"{source.redacted_url} has {source_counts.non_blank:,} lines, "
            f"but {target.redacted_url} has {target_counts.non_blank:,}. The line counts must be equal"
        )
    line_pairs = zip(source.lines(keep_blank), target.lines(keep_blank), strict=False)
    for (line_number, text), (_, target_text) in line_pairs:
        if text.strip() or target_text.strip():
            key = f"{source.key_prefix}{source.name}:{line_number}"
            yield Record(source.redacted_url, line_number, key, {}, {"text": text, "target_text": target_text})


def count_lines(source: InputPath) -> LineCounts:
    """Read `source` and return its line counts."""
    non_blank_count = last_non_blank_line_number = line_number = 0
    for line_number, line in source.lines(keep_blank=True):
        if line.strip():
            non_blank_count += 1
            last_non_blank_line_number = line_number
    return LineCounts(non_blank_count, last_non_blank_line_number, total=line_number)


def read_aligned_lines(source: InputPath, row_count: int, manifest: InputPath) -> Iterator[str]:
    """Return a line of `source` for each of the `row_count` rows of `manifest`.

    Blank lines are skipped unless they are needed to reach `row_count`.

    Raises:
        ShardioError: The counts differ, both with and without blank lines.
    """
    counts = count_lines(source)
    keep_blank = counts.non_blank != row_count
    if keep_blank and not counts.without_trailing_blanks <= row_count <= counts.total:
        raise ShardioError(
            f"{source.redacted_url} has {counts.non_blank:,} lines, "
            f"but {manifest.redacted_url} has {row_count:,} rows. Expected one line per row"
        )
    return (line for _, line in source.lines(keep_blank=keep_blank))
