"""Corpora with sidecars."""

import numpy as np

import shardio
from tests.support.corpora import SAMPLE_RATE


def write_sidecar_corpus(output_directory, multi_field_corpus, **options):
    """Write the samples of `multi_field_corpus`, and add their `clean` and `features` in reverse order."""
    annotations = []
    with shardio.Writer(output_directory, shard_size="500kB", **options) as writer:
        for sample in shardio.Corpus(multi_field_corpus):
            del sample["clean_sample_rate"]
            clean = shardio.Audio(_to_pcm(sample.pop("clean")), SAMPLE_RATE)
            annotations.append({"key": sample["key"], "clean": clean, "features": sample.pop("features")})
            writer.write(**sample | {"audio": _to_pcm(sample["audio"])})
    shardio.annotate(output_directory, reversed(annotations), **options)
    return output_directory


def _to_pcm(waveform):
    return (waveform * 2**15).astype(np.int16)
