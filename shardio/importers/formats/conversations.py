"""Manifests of conversations: `messages`, `share_gpt` and `multimodal_conversation`.

The three formats have one reader, because `shardio.importers.parsers.turns` recognizes the layout of each row.
"""

from collections.abc import Sequence

from shardio.corpus.clips import is_turn_list
from shardio.format.rows import Row
from shardio.importers.formats import arrow, nemo, nemo_tarred, parquet
from shardio.importers.input_path import InputPath
from shardio.importers.options import FormatName
from shardio.importers.parsers.json_rows import get_representative_row
from shardio.importers.record import Records


def matches_format(source: InputPath, format_name: str) -> bool:
    """Return whether `source` has JSON rows in the layout `format_name`. If that was requested, any layout matches."""
    detected_format = _detect_layout(get_representative_row(source))
    if source.options.format:
        return bool(detected_format) or parquet.matches_format(source) or arrow.matches_format(source)
    return detected_format == format_name and not nemo.matches_format(source)


def read_records(sources: Sequence[InputPath]) -> Records:
    """Yield a record for each row of JSON, Parquet or Arrow `sources`."""
    if nemo_tarred.is_conversation_manifest(sources[0]):
        yield from nemo_tarred.read_records(sources)
        return
    for source in sources:
        importer = next((module for module in (parquet, arrow) if module.matches_format(source)), nemo)
        yield from importer.read_records(source)


def _detect_layout(row: Row) -> str | None:
    if is_turn_list(row.get("messages")):
        return FormatName.MESSAGES
    turns = row.get("conversations", [])
    if not is_turn_list(turns):
        return None
    has_types = any(isinstance(turn, dict) and "type" in turn for turn in turns)
    return FormatName.MULTIMODAL_CONVERSATION if has_types else FormatName.SHARE_GPT
