"""fairseq's TSV manifests: the audio root directory, then a path and a frame count on each line.

Label files such as `train.wrd` have one line for each row of `train.tsv`.
"""

import re
from collections.abc import Iterator

from shardio.errors import BadSampleError, ShardioError
from shardio.format.rows import Row
from shardio.importers.file_names import is_absolute, is_audio
from shardio.importers.formats.text import count_lines, read_aligned_lines
from shardio.importers.input_path import InputPath
from shardio.importers.parsers.table_rows import find_header, get_normalized_names
from shardio.importers.record import Audio, Records, SampleParts
from shardio.redaction import redact_credentials

_LABEL_EXTENSIONS = ("km", "ltr", "wrd", "phn")
_FIRST_LINES_PATTERN = re.compile(r"\s*[^\t\n{|]+\s*\n(?P<path>[^\t\n]+)\t(?P<frame_count> *\d+\s*\n)?")
_MAX_FRAME_COUNT_DIGITS = 15


def matches_format(source: InputPath) -> bool:
    """Return whether `source` starts with a one-column line, followed by a path and a tab."""
    match = _FIRST_LINES_PATTERN.match(source.head + "\n")
    has_header = len(get_normalized_names(find_header(source)) - {""}) > 1
    if not match or has_header:
        return False
    return bool(match["frame_count"]) or is_audio(match["path"].strip())


def read_records(source: InputPath) -> Records:
    """Return a record for each row, with the fields `path`, `n_frames`, and one for each label file.

    Raises:
        ShardioError: The first line is not a directory, or the label files are missing or differ in line count.
    """
    lines = source.lines()
    root_url = _read_root_url(source, lines)
    labels = _open_label_files(source)

    def convert_line(line: str) -> SampleParts:
        # Advance the label files first, so that they stay aligned after an invalid row.
        fields: Row = {name: next(label_lines).strip() for name, label_lines in labels.items()}
        path, _, frame_count = map(str.strip, line.strip().partition("\t"))
        if not frame_count.isdecimal() or len(frame_count) > _MAX_FRAME_COUNT_DIGITS:
            raise BadSampleError(
                f"the row must be a path, a tab and a frame count, got {redact_credentials(line)!r:.80}"
            )
        fields["path"] = redact_credentials(path)
        fields["n_frames"] = int(frame_count)
        if "ltr" in fields and "wrd" not in fields:
            fields["text"] = fields["ltr"].replace(" ", "").replace("|", " ").strip()
        key = fields["path"] if is_absolute(path) else source.key_prefix + path
        return key, {"audio": Audio(source.locate(path, root_url))}, fields

    return source.records(lines, convert_line)


def _read_root_url(source: InputPath, lines: Iterator[tuple[int, str]]) -> str:
    """Consume the first of `lines` and return the directory that it names, unless `audio_root` overrides it."""
    _, first_line = next(lines, (0, ""))
    root = first_line.strip()
    if "\t" in root:
        raise ShardioError(f"{source.redacted_url}: the first line must be the audio directory, got {root!r:.80}")
    return source.root_url if source.options.audio_root else source.resolve_path(root)


def _open_label_files(source: InputPath) -> dict[str, Iterator[str]]:
    """Return the lines of each label file of the manifest `source`, by extension."""
    label_dir = source.options.label_dir
    directory = source.with_url(source.resolve_directory(label_dir)) if label_dir else source.parent
    stem = re.sub(r"(\.tsv)?(\.gz)?$", "", source.name, count=1, flags=re.IGNORECASE)
    candidates = {extension: directory / f"{stem}.{extension}" for extension in _LABEL_EXTENSIONS}
    label_files = {extension: file for extension, file in candidates.items() if file.exists()}
    if not label_files:
        if label_dir:
            expected_names = ", ".join(f"{stem}.{extension}" for extension in _LABEL_EXTENSIONS)
            raise ShardioError(f"{directory.redacted_url} has none of {expected_names}. Check --label-dir")
        return {}
    row_count = count_lines(source).non_blank - 1
    return {extension: read_aligned_lines(file, row_count, source) for extension, file in label_files.items()}
