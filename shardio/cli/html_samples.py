"""Render samples for an HTML page: their text, and their audio as FLAC, which every browser plays."""

from collections.abc import Iterable

import numpy as np

from shardio.audio.decode import compute_resampled_length
from shardio.audio.encode import encode_audio
from shardio.cli.html_page import Html, render_sample, render_section
from shardio.corpus.concat_index import ConcatIndex
from shardio.corpus.reader import LazySample, SampleReader, request_samples
from shardio.format.media import MediaEntry, read_audio
from shardio.format.rows import encode_json

_MAX_SECONDS = 30
_MAX_TEXT_CHARACTERS = 2000
_MAX_VALUE_CHARACTERS = 120
_MAX_DETAILS_CHARACTERS = 1000


def render_samples_section(index: ConcatIndex, row_ids: Iterable[int]) -> Html:
    audio_fields = list(filter(index.is_audio, index.media))
    with SampleReader(index, audio_fields) as reader:
        return render_section("Samples", *map(_render_lazy_sample, request_samples(reader, row_ids)))


def _render_lazy_sample(sample: LazySample) -> Html:
    sample = sample._replace(media=[(media, read) for media, read in sample.media if "sample_rate" in media.entry])
    flac_files = sample.read_media(_encode_excerpt)
    files_by_caption = {}
    for media, _ in sample.media:
        seconds = media.entry["frames"] / media.entry["sample_rate"]
        excerpt_note = f"the first {_MAX_SECONDS} of " if seconds > _MAX_SECONDS else ""
        files_by_caption[f"{media.name}, {excerpt_note}{seconds:,.2f} s"] = flac_files[media.name]

    fields = dict(sample.row)
    key = _truncate_value(fields.pop("key"), _MAX_TEXT_CHARACTERS)
    text = _truncate_value(fields.pop("text", ""), _MAX_TEXT_CHARACTERS)
    details = " · ".join(f"{name}: {_truncate_value(value, _MAX_VALUE_CHARACTERS)}" for name, value in fields.items())
    return render_sample(key, text, _truncate_value(details, _MAX_DETAILS_CHARACTERS), files_by_caption)


def _encode_excerpt(data: bytes, entry: MediaEntry) -> bytes:
    sample_rate = min(max(entry["sample_rate"], 8000), 48000)
    frame_count = compute_resampled_length(entry["frames"], entry["sample_rate"], sample_rate)
    audio = np.empty((min(frame_count, _MAX_SECONDS * sample_rate), 1), np.float32)
    read_audio(audio, data, entry, sample_rate, "average")
    return encode_audio(audio / np.abs(audio).max(initial=1), sample_rate, "flac", 16)


def _truncate_value(value: object, max_characters: int) -> str:
    text = value if isinstance(value, str) else encode_json(value).decode()
    return text if len(text) <= max_characters else text[:max_characters] + "…"
