"""The manifests of corpora of long recordings: TED-LIUM's STM files, GigaSpeech, WenetSpeech and VoxPopuli."""

import json
import re
from collections.abc import Iterator
from typing import IO

from shardio.errors import BadSampleError, ShardioError
from shardio.format.rows import Row
from shardio.importers.file_names import get_extension, is_audio, strip_extension
from shardio.importers.input_path import InputPath
from shardio.importers.parsers.columns import ManifestColumns
from shardio.importers.parsers.manifest import read_manifest, read_table
from shardio.importers.parsers.table_rows import find_header, get_normalized_names
from shardio.importers.record import FileRange, Records
from shardio.importers.splits import TRAINING_SPLIT, parse_split_name
from shardio.importers.streams import LARGE_READ_BYTES

_STM_LINE_PATTERN = re.compile(
    r"\s*(?P<recording>\S+)\s+(?P<channel>\S+)\s+(?P<speaker>\S+)\s+(?P<start>\S+)\s+(?P<end>\S+)"
    r"(\s+<(?!unk>|sil>)(?P<labels>\S*)>)?\s*(?P<text>.*?)\s*"
)
_STM_IGNORED_TEXT = "ignore_time_segment_in_scoring"
_STM_CHANNEL_INDICES = {"A": 0, "1": 0, "B": 1, "2": 1}
_RECORDINGS_START_PATTERN = re.compile(r'"audios"\s*:\s*\[')
_ITEM_SEPARATOR_PATTERN = re.compile(r"[\s,]*")
_MAX_RECORDING_CHARACTERS = 2**27

type _NumberedRows = Iterator[tuple[int, Row | BadSampleError]]


def is_stm(source: InputPath) -> bool:
    """Return whether `source` has the extension of NIST's segment time mark format."""
    return get_extension(source.name) == "stm"


def get_stm_split(source: InputPath) -> str | None:
    """Return `train` for `data/stm/` of TED-LIUM 3, whose evaluation splits are in `legacy/`."""
    directory = source.parent.parent
    return TRAINING_SPLIT if directory.name == "data" and (directory.parent / "legacy").exists() else None


def is_redundant_stm(source: InputPath) -> bool:
    """Return whether `source` is in one of TED-LIUM 3's other views of the talks in `data/`."""
    view = source.parent.parent.parent
    is_view = view.name == "speaker-adaptation" or (view.name, source.parent.parent.name) == ("legacy", "train")
    return is_view and (view.parent / "data/stm").exists()


def read_stm(source: InputPath) -> Records:
    """Return a record for each scored segment. The audio is in `../sph/`, or else next to `source`."""
    directory = source.parent.parent / "sph"
    if source.options.audio_root or not directory.exists():
        directory = source.with_url(source.root_url)
    file_names = {strip_extension(name): name for name in directory.list_directory() if is_audio(name)}
    lines = [(number, line) for number, line in source.lines() if not line.startswith(";;")]
    matches = [(number, _STM_LINE_PATTERN.fullmatch(line)) for number, line in lines]
    has_second_channel = any(match and match["channel"] in ("B", "2") for _, match in matches)

    def iterate_rows() -> _NumberedRows:
        for line_number, match in matches:
            if not match:
                yield line_number, BadSampleError("the line must be: recording channel speaker start end text")
            elif match["text"].lower() != _STM_IGNORED_TEXT:
                row: Row = match.groupdict("")
                row["key"] = f"{match['recording']}-{line_number - 1}"
                row["path"] = file_names.get(match["recording"], f"{match['recording']}.sph")
                if has_second_channel:
                    row["channel_selector"] = _STM_CHANNEL_INDICES.get(match["channel"])
                yield line_number, row

    columns = ManifestColumns(audio=["path"], start=["start"], end=["end"])
    return read_manifest(source, iterate_rows(), columns, lambda path, _: source.locate(path, directory.url))


def is_gigaspeech(source: InputPath) -> bool:
    """Return whether `source` is like `GigaSpeech.json` and `WenetSpeech.json`: `audios`, each with `segments`."""
    head = source.head
    return head.lstrip().startswith("{") and bool(_RECORDINGS_START_PATTERN.search(head)) and '"aid"' in head


def read_gigaspeech(source: InputPath) -> Records:
    """Return a record for each segment. Its line number is the position of its recording in `audios`."""

    def iterate_rows() -> _NumberedRows:
        with source.open_text() as stream:
            for position, recording in enumerate(_iterate_recordings(source, stream), 1):
                try:
                    rows = [_convert_segment(recording, segment) for segment in recording["segments"]]
                except KeyError, TypeError, AttributeError:
                    yield position, BadSampleError("a recording must have `aid`, `path` and a list of `segments`")
                else:
                    yield from ((position, row) for row in rows)

    columns = ManifestColumns(audio=["path"], key=["sid"], start=["begin_time"], end=["end_time"])
    return read_manifest(source, iterate_rows(), columns)


def _convert_segment(recording: Row, segment: Row) -> Row:
    """Return a manifest row. A training subset such as `{XL}` becomes the split `train-xl`."""
    subsets = [name.strip("{}").lower() for name in segment.get("subsets", ())]
    row = {**segment, "aid": recording["aid"], "path": recording["path"]}
    row["split"] = [parse_split_name(name) or f"{TRAINING_SPLIT}-{name}" for name in subsets]
    if "text_tn" in row:
        row.setdefault("text", row["text_tn"])
    if row.get("speaker") == "N/A":
        del row["speaker"]
    return row


def _iterate_recordings(source: InputPath, stream: IO[str]) -> Iterator[Row]:
    """Yield the items of `audios` one at a time, because the document is several gigabytes."""
    decoder = json.JSONDecoder()
    text = _RECORDINGS_START_PATTERN.split(stream.read(LARGE_READ_BYTES), maxsplit=1)[-1]
    position = 0
    while True:
        if separator := _ITEM_SEPARATOR_PATTERN.match(text, position):
            position = separator.end()
        if text.startswith("]", position):
            return
        try:
            recording, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            chunk = stream.read(max(LARGE_READ_BYTES, len(text) - position))
            if not chunk or len(text) > _MAX_RECORDING_CHARACTERS:
                raise ShardioError(f"{source.redacted_url}: `audios` is truncated or is not JSON: {error}") from None
            text = text[position:] + chunk
            position = 0
        else:
            yield recording


def is_voxpopuli(source: InputPath) -> bool:
    """Return whether `source` has the columns of VoxPopuli's `asr_LANG.tsv.gz`."""
    return {"session_id", "start_time", "end_time", "normed_text"} <= get_normalized_names(find_header(source))


def read_voxpopuli(source: InputPath) -> Records:
    """Return a record for each row, which is a segment of a session in `raw_audios/original/` or `raw_audios/LANG/`."""
    language = source.name.partition(".")[0].removeprefix("asr_")
    root = source.with_url(source.root_url)
    if root.name == "annotations":
        root = root.parent
    variant = "original" if (root / "raw_audios/original").exists() else language

    def locate_audio(session_id: str, row: Row) -> FileRange:
        row["text"] = row["normed_text"]
        row["lang"] = language
        return source.locate(f"raw_audios/{variant}/{session_id[:4]}/{session_id}_{variant}.ogg", root.url)

    columns = ManifestColumns(audio=["session_id"], key=[], start=["start_time"], end=["end_time"])
    return read_table(source, columns, locate_audio)
