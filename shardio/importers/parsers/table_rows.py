"""Parse CSV and TSV files, in the dialects that programs, editors and spreadsheets write. Every value is a string."""

import csv
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from shardio.errors import BadSampleError, ShardioError
from shardio.format.rows import MAX_ROW_BYTES, Row
from shardio.importers.fields import AUDIO_FIELD_NAMES, TEXT_FIELD_NAMES, find_field_name, normalize_name
from shardio.importers.file_names import is_audio
from shardio.importers.input_path import InputPath
from shardio.importers.parsers.json_rows import is_json

_SEPARATORS = "\t,;|"
_HEADER_SEARCH_LINE_COUNT = 20

_NumberedCells = Iterator[tuple[int, list[str] | BadSampleError]]


class TableHeader(NamedTuple):
    """The header line of a table.

    Attributes:
        line: The one-based line number.
        text: The unparsed line.
        separator: The cell separator.
        names: The column names, stripped of whitespace.
    """

    line: int
    text: str
    separator: str
    names: list[str]


@lru_cache(16)  # The `detect` function of each table format calls it.
def find_header(input_path: InputPath) -> TableHeader | None:
    """Return the first line that names a known column, or None. The lines before it are a title, and are ignored."""
    lines = input_path.head.split("\n")[:_HEADER_SEARCH_LINE_COUNT]
    is_binary = "\0" in lines[0]  # A tar can contain a table, but is not one.
    if is_json(input_path) or is_binary:
        return None
    options = input_path.options
    known_names = {
        *AUDIO_FIELD_NAMES,
        *TEXT_FIELD_NAMES,
        "normed_text",
        *map(normalize_name, options.get_requested_fields()),
    }
    candidates = list(_find_header_candidates(lines, known_names))
    # A title or a data row can also contain a known name, so prefer lines with an audio column and several columns.
    with_audio = [
        header for header in candidates if find_field_name(header.names, options.audio_field, AUDIO_FIELD_NAMES)
    ]
    candidates = with_audio or candidates
    with_several_columns = [header for header in candidates if sum(map(bool, header.names)) > 1]
    candidates = with_several_columns or candidates
    return candidates[0] if candidates else None


def _find_header_candidates(lines: list[str], known_names: set[str]) -> Iterator[TableHeader]:
    """Yield each combination of a line and a separator that gives one of `known_names`."""
    for line_number, line in enumerate(lines, 1):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            names = [cell.strip() for cell in cells]
            is_data_row = line_number > 1 and any(map(is_audio, names))
            if known_names.intersection(map(normalize_name, names)) and not is_data_row:
                yield TableHeader(line_number, line, separator, names)


def get_normalized_names(header: TableHeader | None) -> set[str]:
    """Return the column names of `header` after `normalize_name`, or an empty set if there is no header."""
    return set(map(normalize_name, header.names)) if header else set()


def read_table_rows(input_path: InputPath, tabs_are_quoted: bool = True) -> Iterator[tuple[int, Row | BadSampleError]]:
    """Yield each line number with its row or its parse error. Blank rows are skipped, and short rows are padded.

    Args:
        input_path: The table.
        tabs_are_quoted: Whether cells that are separated by tabs or bars can be quoted. See `split_cells`.

    Raises:
        ShardioError: If the table has no header, or a duplicate column name.
    """
    header = find_header(input_path)
    if not header:
        input_path.validate_utf8(input_path.head)
        raise ShardioError(
            f"{input_path.redacted_url}: none of the first {_HEADER_SEARCH_LINE_COUNT} lines is a header with a column "
            f"such as {', '.join(AUDIO_FIELD_NAMES[:4])} or text. Add one, or name the column with --audio-field. "
            "The only formats without a header are LJSpeech (id|text) and fairseq (a directory, then path<tab>frames)"
        )
    names = _get_column_names(input_path, header)
    column_count = len(names)
    non_data_starts = ("", header.names[0])  # The first cell decides for most rows, which is faster.
    max_cell_count = _get_max_cell_count(input_path, header, names, tabs_are_quoted)
    numbered_cells = _read_cells(input_path, header, tabs_are_quoted)
    if not tabs_are_quoted:
        numbered_cells = _join_broken_lines(numbered_cells, names)
    for line_number, cells in numbered_cells:
        if isinstance(cells, BadSampleError):
            yield line_number, cells
        elif len(cells) > column_count and "".join(cells[0 if len(cells) > max_cell_count else column_count :]).strip():
            remedy = "must be quoted" if tabs_are_quoted else "shifts the later columns: replace it with a space"
            message = (
                f"the row has {len(cells)} cells, but the header has {column_count}. "
                f"A value that contains {header.separator!r} {remedy}"
            )
            yield line_number, BadSampleError(message)
        elif (cells and cells[0].strip() not in non_data_starts) or _is_data_row(cells, header):
            if len(cells) < column_count:
                cells += [""] * (column_count - len(cells))
            yield line_number, dict(zip(names, cells))  # noqa: B905 (a keyword makes `zip` slower)


def _is_data_row(cells: list[str], header: TableHeader) -> bool:
    """Return whether `cells` are neither blank nor the header, which concatenated files repeat."""
    stripped_cells = [*map(str.strip, cells)]
    return any(stripped_cells) and stripped_cells != header.names


def _get_max_cell_count(input_path: InputPath, header: TableHeader, names: list[str], tabs_are_quoted: bool) -> float:
    """Return the cell count above which a row has a stray separator, even if its extra cells are empty.

    Empty extra cells are harmless if the text is the last column, or if every row ends with a separator.
    """
    if len(names) == 1 or find_field_name(names[-1:], input_path.options.text_field, TEXT_FIELD_NAMES):
        return math.inf
    first_rows = islice(_read_cells(input_path, header, tabs_are_quoted), _HEADER_SEARCH_LINE_COUNT)
    cell_counts = [len(cells) for _, cells in first_rows if isinstance(cells, list) and any(cells)]
    common_count = min(cell_counts) if tabs_are_quoted and len(cell_counts) > 1 else 0
    return max(len(header.names), common_count)


def _join_broken_lines(numbered_cells: _NumberedCells, names: list[str]) -> _NumberedCells:
    """Join a line that ends inside the text column with the following lines that have no audio path."""
    text_name = find_field_name(names, None, TEXT_FIELD_NAMES)
    broken_cell_count = names.index(text_name) + 1 if text_name else 0
    row: list[str] = []
    row_line_number = 0
    for line_number, cells in numbered_cells:
        if not row and type(cells) is list and len(cells) > broken_cell_count:
            yield line_number, cells
            continue
        if isinstance(cells, list) and not any(map(str.strip, cells)):
            continue
        is_open = row and len(row) == broken_cell_count
        if (
            is_open
            and isinstance(cells, list)
            and len(row) + len(cells) - 1 <= len(names)
            and not any(map(is_audio, cells))
        ):
            row[-1:] = [f"{row[-1]}\n{cells[0]}", *cells[1:]]
            continue
        if row:
            yield row_line_number, row
            row = []
        if isinstance(cells, list) and len(cells) == broken_cell_count:
            row = cells
            row_line_number = line_number
        else:
            yield line_number, cells
    if row:
        yield row_line_number, row


def split_cells(line: str, separator: str, may_be_quoted: bool) -> list[str]:
    """Split a `line` of a table that is separated by tabs or bars.

    Most such files never quote. A quote is therefore literal, unless `may_be_quoted` is set and the line is valid CSV.
    """
    if may_be_quoted and '"' in line:
        with suppress(csv.Error):
            return next(csv.reader([line], delimiter=separator, strict=True))
    return line.split(separator)


def _get_column_names(input_path: InputPath, header: TableHeader) -> list[str]:
    """Return the field name of each column. Trailing unnamed columns are dropped, and others become `column_N`."""
    names = list(header.names)
    while names and not names[-1]:
        names.pop()
    names = [name or f"column_{position}" for position, name in enumerate(names, 1)]
    duplicate_names = [name for name, count in Counter(names).items() if count > 1]
    if duplicate_names:
        raise ShardioError(
            f"{input_path.redacted_url}:{header.line}: the header has the duplicate column {min(duplicate_names)!r}"
        )
    return names


def _read_cells(input_path: InputPath, header: TableHeader, tabs_are_quoted: bool) -> _NumberedCells:
    """Split the lines after `header` into cells."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    lines = islice(input_path.lines(keep_blank=True), header.line, None)
    if header.separator in ",;" or '"' in header.text:
        return _parse_quoted_csv(lines, header)
    return ((line_number, split_cells(line, header.separator, tabs_are_quoted)) for line_number, line in lines)


def _parse_quoted_csv(lines: Iterator[tuple[int, str]], header: TableHeader) -> _NumberedCells:
    """Parse `lines` as strict CSV, in which a quoted cell can span lines."""
    reader = csv.reader(
        (line + "\n" for _, line in lines),
        delimiter=header.separator,
        skipinitialspace=f"{header.separator} " in header.text,
        strict=True,
    )
    while True:
        line_number = header.line + reader.line_num + 1
        try:
            yield line_number, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            message = (
                f"the quotes from here to line {header.line + reader.line_num} are unbalanced ({error}). "
                "Enclose such a value in quotes, and double the quotes inside it"
            )
            yield line_number, BadSampleError(message)
