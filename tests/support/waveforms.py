"""Read audio files in each of the ways that users can, and compare the waveforms."""

from collections import defaultdict

import numpy as np

import shardio
from shardio.packing.pack import PackSettings, pack
from tests.support.corpora import write_jsonl
from tests.support.media import read_corpus_media


def pack_rows(rows, corpus, *, in_place=False):
    """Pack or index the manifest `rows`, and return each sample's `[frames, channels]` by key."""
    result = pack(write_jsonl(corpus.with_suffix(".jsonl"), rows), corpus, PackSettings(in_place=in_place, jobs=1))
    assert result.status == "published", (corpus / "bad-samples.jsonl").read_text()
    return {key: row["audio"] for key, row in read_corpus_media(corpus).items()}


def load_waveforms(corpus, sample_rate, transforms):
    """Return the `[frames, channels]` of each row of `corpus` by its field `name`, with its windows concatenated."""
    settings = {"sample_rate": sample_rate, "channel_selector": "all", "fields": ["audio", "name"], "collate_fn": list}
    windows_by_name = defaultdict(list)
    for batch in shardio.Dataset(corpus, batch_size=1, shuffle=False, transforms=transforms, **settings):
        [sample] = batch
        windows_by_name[sample["name"]].append(sample["audio"].numpy().T)
    return {name: np.concatenate(windows) for name, windows in windows_by_name.items()}


def assert_similar(actual, expected, max_relative_error=1e-5, description=""):
    """Assert equal shapes, and that the power of the difference is at most `max_relative_error` of the signal's.

    The signal counts as at least -40 dBFS, so that 16-bit quantization passes where it is nearly silent.
    """
    assert actual.shape == expected.shape, description
    relative_error = np.square(actual - expected).mean() / max(np.square(expected).mean(), 1e-4)
    assert relative_error <= max_relative_error, description
