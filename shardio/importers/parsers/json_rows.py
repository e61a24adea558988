"""Parse rows from JSON Lines, or from the entries of a single JSON document."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

from pydantic_core import from_json

from shardio.errors import BadSampleError, ShardioError
from shardio.format.rows import MAX_NESTING_DEPTH, Row
from shardio.importers.input_path import InputPath
from shardio.importers.streams import read_up_to

MAX_DOCUMENT_CHARACTERS = 2**31

_DETECTION_ROW_COUNT = 20
_JSON_NAME_PATTERN = re.compile(r"\.jsonl?(\.gz)?$", re.IGNORECASE)
_DOCUMENT_START_PATTERN = re.compile(r'\s*(\[|\{\s*\n|\{\s*"[^"]*"\s*:\s*\{)')
_ARRAY_START_PATTERN = re.compile(r"\s*\[\s*\{")
_CONSECUTIVE_OBJECTS_PATTERN = re.compile(r"\}\s*\n\s*\{")
_NESTING_MESSAGE = f"the fields are nested more than {MAX_NESTING_DEPTH} deep"


def is_json(input_path: InputPath) -> bool:
    """Return whether the file is JSON or JSON Lines, by its first character or its extension."""
    return input_path.head.lstrip().startswith(("{", "[")) or bool(_JSON_NAME_PATTERN.search(input_path.name))


def is_single_object(input_path: InputPath) -> bool:
    """Return whether the file is one small JSON object, other than a mapping from ids to rows."""
    try:
        document = from_json(input_path.head)
    except ValueError:
        return False
    return isinstance(document, dict) and set(map(type, document.values())) != {dict}


@lru_cache(16)  # The `detect` function of each JSON format calls it.
def get_representative_row(input_path: InputPath) -> Row:
    """Return a row with the most common field names among the first rows, for format detection, or `{}`."""
    if not is_json(input_path):
        return {}
    first_rows = islice(read_json_rows(input_path), _DETECTION_ROW_COUNT)
    rows = [row for _, row in first_rows if isinstance(row, dict)]
    schema_counts = Counter(map(frozenset, rows))
    return max(rows, key=lambda row: schema_counts[frozenset(row)], default={})


def read_json_rows(input_path: InputPath) -> Iterator[tuple[int, Row | BadSampleError]]:
    """Yield each line number with its row, or with the error if the row is not a JSON object.

    The entries of a single document are numbered from 1. If it maps ids to rows, each row gets its id as `ID`.
    """
    if _is_single_document(input_path):
        for entry_number, row in enumerate(_read_document_entries(input_path), 1):
            yield entry_number, row if isinstance(row, dict) else _create_type_error(row)
        return
    for line_number, line in input_path.lines():
        try:
            row = from_json(line, cache_strings="keys")
        except ValueError as error:
            yield line_number, _create_syntax_error(error)
        else:
            yield line_number, row if type(row) is dict else _create_type_error(row)


def _is_single_document(input_path: InputPath) -> bool:
    start_pattern = _ARRAY_START_PATTERN if ".jsonl" in input_path.name else _DOCUMENT_START_PATTERN
    return bool(start_pattern.match(input_path.head)) and not _CONSECUTIVE_OBJECTS_PATTERN.search(input_path.head)


def _read_document_entries(input_path: InputPath) -> list[Any]:
    """Return the items of an array, the rows of a mapping from ids to rows, or any other object as the only row."""
    url = input_path.redacted_url
    with input_path.open_text() as stream:
        text = read_up_to(stream, MAX_DOCUMENT_CHARACTERS + 1)
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        raise ShardioError(f"{url}: the JSON document is larger than 2 GiB. Save it as JSON Lines")
    input_path.validate_utf8(text)
    try:
        document = json.loads(text, object_pairs_hook=_build_object_with_unique_keys)
    except RecursionError:
        raise ShardioError(f"{url}: the file is not valid JSON: {_NESTING_MESSAGE}") from None
    except ValueError as error:
        raise ShardioError(f"{url}: the file is not valid JSON: {error}") from None
    if isinstance(document, list):
        return document
    if all(isinstance(row, dict) for row in document.values()):
        return [{"ID": key, **row} for key, row in document.items()]
    return [document]


def _build_object_with_unique_keys(pairs: list[tuple[str, Any]]) -> Row:
    row = dict(pairs)
    if len(row) < len(pairs):
        [(duplicate_key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the duplicate key {duplicate_key!r}")
    return row


def _create_syntax_error(error: ValueError) -> BadSampleError:
    """Reword an error of `from_json`, which has no attribute or subclass for its cause."""
    detail = str(error).replace("line 1 ", "")  # The parser saw only one line, so its line number would mislead.
    if "recursion" in detail:
        return BadSampleError(_NESTING_MESSAGE)
    return BadSampleError(f"the line is not JSON: {detail}. Each line must contain one complete object")


def _create_type_error(value: object) -> BadSampleError:
    return BadSampleError(f"the row is a JSON {type(value).__name__}, and must be an object")
