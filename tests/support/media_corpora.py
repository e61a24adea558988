"""One corpus of each media type: two audio fields, arrays, text only, and an index of an external audio file."""

import numpy as np
import soundfile

import shardio
from shardio.format.shard import ExternalShardWriter
from shardio.format.tables import write_tables
from shardio.storage import open_store
from shardio.storage.ranges import compute_checksum
from tests.support.corpora import SAMPLE_RATE, generate_keys, get_expected_pcm

MEDIA_CORPUS_TYPES = ["pairs", "features", "text", "external"]
STEREO = np.random.default_rng(0).integers(-(2**15), 2**15, (SAMPLE_RATE, 2), np.int16)
# The samples of the "external" corpus: each key, and its overrides of the media entry for the complete `STEREO` file.
SEGMENTS = {
    "complete": {},
    "head": {"start": 0, "frames": 4000},
    "tail": {"start": 4000, "frames": SAMPLE_RATE - 4000},
    "right": {"select": [1], "channels": 1},
    "louder": {"gain": 2.0},
}


def get_expected_features(key):
    """Return the float16 array of shape `[frame_count, 4]` that the "features" corpus stores for `key`."""
    pcm = get_expected_pcm(key)
    frame_count = len(pcm) // 80
    return pcm[: frame_count * 4].reshape(-1, 4).astype(np.float16)


def write_media_corpus(corpus_type, output_directory, **writer_options):
    """Write one of `MEDIA_CORPUS_TYPES`. "external" has the keys of `SEGMENTS`, the others `generate_keys(12)`."""
    if corpus_type == "external":
        return _write_external_corpus(output_directory)
    shard_size = "40kB" if corpus_type == "pairs" else "8kB"
    with shardio.Writer(output_directory, shard_size=shard_size, **writer_options) as writer:
        for key in generate_keys(12):
            if corpus_type == "pairs":
                pcm = get_expected_pcm(key)
                target = shardio.Audio(pcm[::2], SAMPLE_RATE // 2)
                writer.write(key, pcm, sample_rate=SAMPLE_RATE, target=target, text=key)
            elif corpus_type == "features":
                writer.write(key, text=key, features=get_expected_features(key))
            else:
                writer.write(key, text=key)
    return output_directory


def _write_external_corpus(output_directory):
    """Write `STEREO` to a FLAC file beside `output_directory`, and an index of its `SEGMENTS`."""
    audio_path = output_directory.with_suffix(".flac")
    soundfile.write(audio_path, STEREO, SAMPLE_RATE)
    audio_bytes = audio_path.read_bytes()
    media_entry = {
        "format": "flac",
        "sample_rate": SAMPLE_RATE,
        "channels": 2,
        "frames": SAMPLE_RATE,
        "file": str(audio_path),
        "offset": 0,
        "size": len(audio_bytes),
        "xxh3": compute_checksum(audio_bytes),
    }
    writer = ExternalShardWriter(0)
    for key, overrides in SEGMENTS.items():
        writer.add_sample(key, {"audio": media_entry | overrides}, {"text": key})
    writer.finish()

    store = open_store(output_directory)
    index = writer.index
    store.write_file(index.summary.rows_name, bytes(index.encoded_rows))
    write_tables(store, [index.summary]).write(store)
    return output_directory


def to_comparable_samples(samples):
    """Return `samples` with each array replaced by its dtype and values, so that `==` compares them exactly."""

    def convert_value(value):
        return (value.dtype, value.tolist()) if hasattr(value, "dtype") else value

    return [{name: convert_value(value) for name, value in sample.items()} for sample in samples]
