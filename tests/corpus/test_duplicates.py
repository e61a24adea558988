"""A list of corpora must not contain a sample twice."""

import shutil

import numpy as np
import pytest

import shardio
from shardio import Dataset, Mix, SettingsError, Source, Writer
from shardio.corpus import duplicates


def write_samples(corpus, indices, seed=0, has_audio=True, frame_count=None, **options):
    with Writer(corpus, **{"codec": "wav"} | options) as writer:
        for index in indices:
            rng = np.random.default_rng([seed, index])
            audio = rng.integers(-99, 99, frame_count or rng.integers(100, 3000), np.int16) if has_audio else None
            writer.write(str(index), audio, sample_rate=16000, text=f"word {rng.integers(5)}", padding="x" * 2000)
    return corpus


@pytest.mark.parametrize(
    ("indices", "options"),
    [
        (range(20), {}),
        (range(19, -1, -1), {"shard_size": "20kB"}),
        (range(19, 40), {}),
        (range(10, 30), {"codec": "flac", "sample_rate": 8000}),
    ],
    ids=["copy", "repacked", "one shared sample", "converted"],
)
def test_shared_samples_raise(tmp_path, indices, options):
    corpora = [write_samples(tmp_path / "a", range(20)), write_samples(tmp_path / "b", indices, **options)]
    with pytest.raises(SettingsError, match=r"/a and .*/b both contain"):
        Dataset(corpora, batch_size=1)
    with pytest.raises(SettingsError, match=r"/a and .*/b both contain"):
        shardio.Corpus(corpora)


def test_list_is_checked_once_per_revision(tmp_path, monkeypatch):
    corpora = [write_samples(tmp_path / str(start), range(start, start + 5)) for start in (0, 5)]
    shardio.Corpus(corpora)
    with monkeypatch.context() as patch:
        patch.delattr(duplicates, "parse_rows")
        assert len(Dataset(corpora, batch_size=1)) == 10
    write_samples(corpora[1], [0, 99], append=True)
    with pytest.raises(SettingsError, match="both contain the sample '0'"):
        Dataset(corpora, batch_size=1)


def test_repeated_or_annotated_corpus_raises_except_as_sources_of_a_mix(tmp_path):
    corpus = write_samples(tmp_path / "a", range(5))
    annotated_copy = shutil.copytree(corpus, tmp_path / "b")
    shardio.annotate(annotated_copy, remove="text")
    for source in ([corpus, corpus], [corpus, annotated_copy], Mix([Source([corpus, corpus])])):
        with pytest.raises(SettingsError, match="an identical shard"):
            Dataset(source, batch_size=1)
    assert len(Dataset(Mix([corpus, corpus]), batch_size=1)) == 10


def test_overlapping_text_corpora_raise(tmp_path):
    corpora = [write_samples(tmp_path / str(start), range(start, 30), has_audio=False) for start in (0, 10)]
    with pytest.raises(SettingsError, match="the same key, text and duration"):
        Dataset(corpora, batch_size=1)


@pytest.mark.parametrize("has_audio", [True, False])
def test_independent_corpora_may_have_the_same_keys(tmp_path, has_audio):
    corpora = [
        write_samples(tmp_path / str(seed), range(40), seed, has_audio, frame_count=160, codec=codec)
        for seed, codec in enumerate(["wav", "wav", "flac"])
    ]
    assert len(Dataset(corpora, batch_size=1)) == 120


def test_shuffled_subset_is_detected_within_the_page_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(duplicates, "_LOCAL_PAGE_BUDGET", 0)
    corpus = write_samples(tmp_path / "a", range(600))
    assert len(Dataset([corpus, write_samples(tmp_path / "b", range(50), seed=1)], batch_size=1)) == 650
    subset = write_samples(tmp_path / "subset", np.random.default_rng(0).permutation(600)[:20])
    with pytest.raises(SettingsError, match="both contain the sample"):
        Dataset([corpus, subset], batch_size=1)
