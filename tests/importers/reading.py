"""Read sources into lists, and load the data that their records refer to."""

import io
import json

import numpy as np

from shardio.audio.decode import decode_audio
from shardio.importers.derived_blobs import materialize_blob
from shardio.importers.options import ImportOptions
from shardio.importers.read import read_sources
from shardio.importers.record import Array, DerivedBlob, Problem
from shardio.storage.resolver import StoreResolver
from tests.support.corpora import encode_audio_file, get_expected_pcm

RESOLVER = StoreResolver("", None)


def read_all_records(scratch_directory, *sources, resolver=RESOLVER, on_read=lambda url: None, **options):
    """Return the records and problems of `sources`. `options` are the fields of `ImportOptions`."""
    paths = [str(source) for source in sources]
    return list(read_sources(paths, ImportOptions(**options), resolver, scratch_directory, on_read))


def load_bytes(media_reference, resolver=RESOLVER):
    """Return the encoded file of an `Audio` or an `Array`."""
    origin = media_reference.origin
    if isinstance(origin, DerivedBlob):
        deserialized_blob = DerivedBlob(*json.loads(json.dumps(origin)))  # A packing worker receives it as JSON.
        return materialize_blob(deserialized_blob, resolver)
    return resolver.read_bytes(origin.path)[origin.offset :][: origin.size]


def load_values(media_reference):
    """Return the values of an `Array`, or the segment of an `Audio` in Lhotse's layout, `[channels, frames]`."""
    data = load_bytes(media_reference)
    if isinstance(media_reference, Array):
        return np.load(io.BytesIO(data))
    waveform, info = decode_audio(data)
    frames_per_unit = 1 if media_reference.in_frames else info.sample_rate
    if media_reference.offset:
        waveform = waveform[round(media_reference.offset * frames_per_unit) :]
    if media_reference.duration is not None:
        waveform = waveform[: round(media_reference.duration * frames_per_unit)]
    if media_reference.channels:
        waveform = waveform[:, media_reference.channels]
    return waveform.T


def get_causes(results):
    return [result.cause for result in results if isinstance(result, Problem)]


def get_texts_by_key(records):
    return {record.key: record.fields.get("text") for record in records}


def create_wav_bytes(sample_index):
    """Return a WAV file whose content is unique to `sample_index`."""
    return encode_audio_file(get_expected_pcm(f"utt-{sample_index}"))
