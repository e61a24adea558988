"""LJSpeech: `id|text|normalized text` rows without a header or quoting, next to a `wavs/` directory.

Piper and VITS write `id|speaker|text` in the same layout, and other toolkits `id|text|speaker`.
"""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import islice
from statistics import median

from shardio.errors import BadSampleError, SettingsError
from shardio.importers.file_names import is_audio
from shardio.importers.input_path import InputPath
from shardio.importers.parsers.json_rows import is_json
from shardio.importers.parsers.table_rows import find_header, split_cells
from shardio.importers.record import Audio, Records, SampleParts

_ROW_START_PATTERN = re.compile(r"^ *[^\s|,;{]+ *\|", re.MULTILINE)
_DETECTION_CHARACTER_COUNT = 2000
_PREVIEW_LINE_COUNT = 200
_IDENTIFIER_PATTERN = re.compile(r"[\w-]{1,40}", re.ASCII)
_MIN_TEXT_SIMILARITY = 0.5


def matches_format(source: InputPath) -> bool:
    """Return whether `source` has `id|...` rows and no header, and is `metadata.csv` or has a `wavs/` sibling."""
    first_row = _ROW_START_PATTERN.search(source.head, 0, _DETECTION_CHARACTER_COUNT)
    header = find_header(source)
    if not first_row or is_json(source):
        return False
    first_row_line_number = 1 + source.head.count("\n", 0, first_row.start())
    if header and header.line <= first_row_line_number:
        return False
    return source.name.lower() == "metadata.csv" or (source.parent / "wavs").exists()


def read_records(source: InputPath) -> Records:
    """Return a record for each row, with `text` and, if there are three columns, `normalized_text` or `speaker`."""
    wavs_url = source.find_audio_directory("wavs")
    column_names = _infer_column_names(source)

    def convert_line(line: str) -> SampleParts | None:
        key, *texts = _split_line(line)
        if key in ("", "sep=") and not any(texts):  # An empty row, or Excel's `sep=|` line.
            return None
        if not key or not texts or any(texts[2:]):
            raise BadSampleError(f"the row must be id|text or id|text|normalized text, got {line!r:.60}")
        if len(column_names) == 1 and any(texts[1:]):
            raise BadSampleError(f"the row has an extra '|', which would truncate its text: {line!r:.60}")
        if len(texts) == 1 and column_names[0] in ("speaker", "column_2"):
            raise BadSampleError(f"the row must be id|speaker|text, like the others, got {line!r:.60}")
        path = key.removeprefix("wavs/") if is_audio(key) else f"{key}.wav"
        fields = dict(zip(column_names, texts, strict=False)) if len(texts) > 1 else {"text": texts[0]}
        return key, {"audio": Audio(source.locate(path, wavs_url))}, fields

    return source.records(source.lines(), convert_line)


def _split_line(line: str) -> list[str]:
    # An id starts with a quote only if a spreadsheet program has quoted every cell.
    return [cell.strip() for cell in split_cells(line, "|", may_be_quoted=line.startswith('"'))]


def _infer_column_names(source: InputPath) -> tuple[str, ...]:
    """Return the field names of the columns after the id. Raise `SettingsError` if one may be a speaker."""
    speaker_field = source.options.speaker_field
    if speaker_field in ("column_2", "column_3"):
        return (speaker_field, "text") if speaker_field == "column_2" else ("text", speaker_field)
    rows = [_split_line(line) for _, line in islice(source.lines(), _PREVIEW_LINE_COUNT)]
    pairs = [(row[1], row[2]) for row in rows if len(row) > 2 and row[1] and row[2]]
    if speaker_field == "" or not pairs or median(map(_compute_similarity, pairs)) >= _MIN_TEXT_SIMILARITY:
        return "text", "normalized_text"
    if sum(len(row) == 2 for row in rows) >= len(rows) / 2:
        return ("text",)

    columns = list(zip(*pairs, strict=True))
    has_identifiers = [all(map(_resembles_speaker, column)) for column in columns]
    has_repeats = [len(set(column)) <= 0.75 * len(column) for column in columns]
    is_speaker = has_identifiers if sum(has_identifiers) == 1 else has_repeats
    if sum(is_speaker) != 1:
        return "text", "normalized_text"
    index = is_speaker.index(True)
    if not has_repeats[index]:
        raise SettingsError(
            f"{source.redacted_url}: column {index + 2}, with values like {columns[index][0]!r}, may be a speaker or "
            f"a text. For a speaker, pass --speaker-field column_{index + 2}. For a text, pass --speaker-field ''",
            parameter="speaker_field",
        )
    return ("speaker", "text") if index == 0 else ("text", "speaker")


def _resembles_speaker(cell: str) -> bool:
    """Return whether `cell` is an ASCII identifier, up to three capitalized words, or as short as a Chinese name."""
    words = cell.split()
    is_name = len(words) <= 3 and all(map(str.isalpha, words)) and (cell.istitle() or len(cell) <= 3)
    return is_name or bool(_IDENTIFIER_PATTERN.fullmatch(cell))


def _compute_similarity(texts: Sequence[str]) -> float:
    return SequenceMatcher(None, texts[0][:100].lower(), texts[1][:100].lower()).ratio()
