"""Weighted mixes of sources."""

import shutil
from collections import Counter

import numpy as np
import psutil
import pytest

from shardio import Dataset, Fields, Loader, Mix, ResumeError, SettingsError, Source, Writer
from shardio.transforms import Truncate
from tests.support.corpora import SAMPLE_RATE, write_corpus, write_manifest
from tests.support.invariants import get_non_repeat_keys

METADATA_ONLY = Fields(["audio", "name"], metadata_only=True)


@pytest.fixture
def create_sources(corpus, multi_field_corpus):
    """A factory of the sources "a" (120 samples of about 0.27 s) and "b" (60 samples of about 1.1 s)."""

    def create_weighted_sources(weight_a=None, weight_b=None):
        return [
            Source(corpus, weight=weight_a, tags={"name": "a"}),
            Source(multi_field_corpus, weight=weight_b, tags={"name": "b"}),
        ]

    return create_weighted_sources


def measure_fractions(mix, by_duration=False, **options):
    """Return each source's fraction of an epoch, and the epoch's size. The unit is samples, or else seconds."""
    totals = Counter()
    for batch in Dataset(mix, batch_size=500, fields=METADATA_ONLY, **options):
        for name, frame_count in zip(batch["name"], batch["audio_lens"].tolist(), strict=True):
            totals[name] += frame_count / SAMPLE_RATE if by_duration else 1
    fractions = {name: total / totals.total() for name, total in totals.items()}
    return fractions, totals.total()


def count_open_files():
    return psutil.Process().num_fds()


def test_nested_weights_multiply_and_tags_are_inherited(create_sources, corpus):
    inner_mix = Mix(create_sources(1, 3), weight=0.8, tags={"group": "inner", "name": "unused"})
    outer_source = Source(corpus, weight=0.2, tags={"name": "c"})
    mix = Mix([inner_mix, outer_source], epoch_size=100_000, tags={"group": "outer"})
    assert measure_fractions(mix) == ({"a": 0.2, "b": 0.6, "c": 0.2}, 100_000)
    batch = next(iter(Dataset(mix, batch_size=500, fields=["name", "group"], shuffle=False)))
    assert set(zip(batch["name"], batch["group"], strict=True)) == {("a", "inner"), ("b", "inner"), ("c", "outer")}


def test_weights_default_to_source_sizes(create_sources):
    assert measure_fractions(Mix(create_sources())) == (pytest.approx({"a": 2 / 3, "b": 1 / 3}), 180)


def test_source_with_weight_zero_is_excluded(create_sources):
    assert measure_fractions(create_sources(1, 0)) == ({"a": 1}, 120)


def test_temperature_is_the_exponent_of_the_weights(create_sources):
    fractions, _ = measure_fractions(Mix(create_sources(), temperature=0))
    assert fractions == {"a": 0.5, "b": 0.5}
    fractions, _ = measure_fractions(Mix(create_sources(9, 1), temperature=0.5, epoch_size=1000))
    assert fractions == {"a": 0.75, "b": 0.25}


def test_weights_by_hours_set_the_fractions_of_the_duration(create_sources):
    fractions, total_seconds = measure_fractions(Mix(create_sources(1, 3), by="hours", epoch_hours=2), by_duration=True)
    assert fractions == pytest.approx({"a": 0.25, "b": 0.75}, abs=0.005)
    assert total_seconds == pytest.approx(7200, rel=0.005)


def test_weights_by_hours_use_the_truncated_durations(create_sources):
    mix = Mix(create_sources(1, 1), by="hours", epoch_hours=0.5)
    fractions, _ = measure_fractions(mix, by_duration=True, transforms=[Truncate(0.3)])
    assert fractions == pytest.approx({"a": 0.5, "b": 0.5}, abs=0.01)


def test_lengths_of_many_samples_are_shared_through_the_cache(corpus, multi_field_corpus, cache_dir, monkeypatch):
    def list_batches():
        dataset = Dataset(Mix([corpus, multi_field_corpus]), batch_duration=5, fields=["audio"])
        return [(batch["key"], batch["audio_lens"].tolist()) for batch in dataset]

    expected_batches = list_batches()
    monkeypatch.setattr("shardio.corpus.concat_index._MIN_CACHED_SAMPLES", 1)
    assert list_batches() == list_batches() == expected_batches
    assert len([path for path in cache_dir.rglob("columns*/*") if path.stat().st_size]) == 1


def test_pass_over_a_source_continues_across_epochs_and_resumes(create_sources):
    def create_loader(rank=0, world_size=1, weights=(1, 1)):
        mix = Mix(create_sources(*weights), epoch_size=80)
        return Loader(Dataset(mix, batch_size=7, rank=rank, world_size=world_size, fields=METADATA_ONLY))

    state = create_loader().state_dict()
    draw_counts = Counter()
    for world_size in (1, 3, 2):
        for rank in range(world_size):
            loader = create_loader(rank, world_size)
            loader.load_state_dict(state)
            for batch in loader:
                draw_counts.update(zip(batch["name"], batch["key"], strict=True))
        state = loader.state_dict()

    histogram = Counter((name, draw_count) for (name, _), draw_count in draw_counts.items())
    assert histogram == {("a", 1): 120, ("b", 2): 60}
    with pytest.raises(ResumeError, match="had weight=1 and now has weight=2"):
        create_loader(weights=(1, 2)).load_state_dict(state)


def test_duplicates_from_a_small_source_are_spread_across_batches(create_sources):
    dataset = Dataset(Mix(create_sources(1, 1), epoch_size=600), batch_size=8, fields=METADATA_ONLY)
    distinct_count = sum(len(set(zip(batch["name"], batch["key"], strict=True))) for batch in dataset)
    assert distinct_count > 0.9 * 600


def test_spreading_duplicates_keeps_padding_low_in_a_short_epoch(multi_field_corpus):
    mix = Mix([multi_field_corpus], epoch_size=900)
    dataset = Dataset(mix, batch_duration=40, fields=Fields(["audio"], metadata_only=True))
    batch_lengths = [batch["audio_lens"] for batch in dataset]
    audio_frames = sum(lengths.sum() for lengths in batch_lengths)
    padded_frames = sum(len(lengths) * lengths.max() for lengths in batch_lengths)
    assert audio_frames > 0.85 * padded_frames


def test_open_file_count_does_not_grow_with_the_source_count(tmp_path):
    def measure_epoch(corpora):
        """Return the peak number of additional open files, and the sample count."""
        mix = Mix([Source(path, weight=1) for path in corpora])
        initial_count = count_open_files()
        open_file_counts = []
        batches = []
        for batch in Dataset(mix, batch_size=20):
            open_file_counts.append(count_open_files())
            batches.append(batch)
        return max(open_file_counts) - initial_count, len(get_non_repeat_keys(batches))

    many_shard_corpus = write_corpus(tmp_path / "many", 200, shard_size="1kB")
    with Writer(tmp_path / "one") as writer:
        writer.write("a", np.zeros(100, np.int16), sample_rate=SAMPLE_RATE)
    one_sample_corpora = [shutil.copytree(tmp_path / "one", tmp_path / str(index)) for index in range(1000)]

    thousand_source_peak, sample_count = measure_epoch(one_sample_corpora)
    two_source_peak, _ = measure_epoch([many_shard_corpus, one_sample_corpora[0]])
    assert thousand_source_peak <= two_source_peak
    assert sample_count == 1000


def test_automatically_indexed_manifests_keep_no_files_open(tmp_path):
    manifests = [write_manifest(tmp_path / str(index), 1) for index in range(30)]
    initial_count = count_open_files()
    dataset = Dataset(Mix([Source(manifest, weight=1) for manifest in manifests]), batch_size=30)
    assert count_open_files() <= initial_count + 3
    assert len(get_non_repeat_keys(dataset)) == 30
    with pytest.raises(SettingsError, match=r"0/train.jsonl: fields has the invalid field name 'absent'"):
        Dataset(manifests[0], batch_size=1, fields=["absent"])


@pytest.mark.parametrize(
    ("create_mix", "message"),
    [
        (lambda create_sources: Mix(create_sources(1, None)), "{corpus_b} has no weight"),
        (lambda create_sources: Mix(create_sources(0, 0)), "all weights are 0"),
        (lambda create_sources: Mix(create_sources(-1, 1)), "weight must be a number >= 0"),
        (lambda _: Mix({"a": 0.9, "b": 0.1}), "sources must be a non-empty list"),
        (lambda _: Mix([]), "sources must be a non-empty list"),
        (lambda create_sources: Mix([Mix(create_sources(), epoch_size=5)]), "only the outermost"),
        (lambda create_sources: Mix(create_sources(), tags={"audio": 1}), "tags: the field name 'audio' is reserved"),
    ],
)
def test_invalid_mix_raises(create_sources, multi_field_corpus, create_mix, message):
    with pytest.raises(SettingsError, match=message.format(corpus_b=multi_field_corpus.name)):
        create_mix(create_sources)


def test_weights_in_nested_lists_raise():
    with pytest.raises(SettingsError, match=r"use Source\(path, weight=\)"):
        Dataset([["a", 0.9], ["b", 0.1]], batch_size=1)


def test_renaming_an_unknown_field_raises(corpus):
    with pytest.raises(SettingsError, match="Did you mean 'text'"):
        Dataset(Source(corpus, rename={"txet": "a"}), batch_size=1)


def test_epoch_size_below_the_source_count_raises(create_sources):
    with pytest.raises(SettingsError, match="an epoch must have 2 to"):
        Dataset(Mix(create_sources(), epoch_size=1), batch_size=1)


def test_weighted_source_that_the_filters_empty_raises(create_sources, corpus):
    with pytest.raises(SettingsError, match=f"{corpus.name} has weight=1, but no samples"):
        Dataset(create_sources(1, 1), batch_size=1, min_duration=1)
