"""Conditions, key lists and the other settings that select a dataset's samples."""

import json
import pickle
import shutil

import numpy as np
import pytest

from shardio import (
    Audio,
    Buckets,
    Dataset,
    Fields,
    Keys,
    Loader,
    Mix,
    ResumeError,
    SettingsError,
    Source,
    Tokens,
    Writer,
)
from shardio.corpus.expressions import Expression
from shardio.transforms import Speed
from tests.support.corpora import SAMPLE_RATE, generate_keys, read_samples_by_key, run_cli
from tests.support.feature_corpora import MULTI_FIELD_SAMPLE_COUNT, get_frame_count, tokenize_text
from tests.support.invariants import get_non_repeat_keys

ALL_KEYS = generate_keys(MULTI_FIELD_SAMPLE_COUNT)
SAMPLE = {"key": "k", "lang": "en", "wer": 0.25, "text": "a b", "scores": {"mos": 4}, "none": None}


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("lang == 'en' and wer < 0.3", True),
        ("lang in ['de', 'fr'] or not wer", False),
        ("0.1 < wer <= 0.25 < 1", True),
        ("len(text) / (wer * 4) - 1 > -2 + 3", True),
        ("'b' in text and scores['mos'] >= 4", True),
        ("absent < 1 or absent >= 1 or absent['x'] or len(absent) or 1 / 0", False),
        ("absent is None and none != 1 and lang not in absent", True),
        ("absent in [None, 'pass'] and lang in ('en', None) and absent not in ['en'] and absent not in text", True),
        ("absent not in [None] or absent in ['en'] or absent in text or lang in absent or lang in []", False),
    ],
)
def test_condition_evaluates_to_a_bool(condition, expected):
    assert Expression(condition)(SAMPLE) is expected


@pytest.mark.parametrize(
    "condition",
    [
        "lang = 'en'",
        "open('x')",
        "text.upper",
        "2 ** 99",
        "",
        pytest.param("-" * 9999 + "1", id="deeply nested"),
        "[lang]",
        "{[]}",
    ],
)
def test_unsupported_syntax_in_a_condition_raises(condition):
    with pytest.raises(SettingsError, match="cannot parse the condition"):
        Expression(condition)


def test_filters_report_dropped_samples_and_read_no_audio(multi_field_corpus, tmp_path):
    corpus_without_tars = tmp_path / "index"
    shutil.copytree(multi_field_corpus, corpus_without_tars, ignore=shutil.ignore_patterns("*.tar"))
    key_file = tmp_path / "keys.txt"
    key_file.write_text("utt-1\r\n\r\nutt-2 \r\n\ufeffutt-7\r\n", "utf-8-sig")

    def is_not_s0(sample):
        return sample["speaker"] != "s0"

    filters = ["wer < 0.5", is_not_s0, Keys(key_file, exclude=True), "duration < 1.8"]
    fields = Fields(metadata_only=True)
    dataset = Dataset(corpus_without_tars, batch_size=4, min_duration=0.5, filters=filters, fields=fields)

    # The equivalents of `min_duration` and of each filter, as functions of the sample's index.
    predicates = [
        lambda index: get_frame_count(ALL_KEYS[index]) >= SAMPLE_RATE / 2,
        lambda index: index % 10 and index < 30,
        lambda index: index % 3,
        lambda index: index not in (1, 2, 7),
        lambda index: get_frame_count(ALL_KEYS[index]) < 1.8 * SAMPLE_RATE,
    ]
    remaining_keys = ALL_KEYS
    expected_stats = []
    for predicate in predicates:
        dropped_keys = [key for key in remaining_keys if not predicate(ALL_KEYS.index(key))]
        remaining_keys = [key for key in remaining_keys if key not in dropped_keys]
        dropped_hours = sum(map(get_frame_count, dropped_keys)) / SAMPLE_RATE / 3600
        expected_stats.append((len(dropped_keys), pytest.approx(dropped_hours)))

    assert [stats[1:] for stats in dataset.removed] == expected_stats
    assert [stats.filter for stats in dataset.removed[1:4]] == ["wer < 0.5", "is_not_s0", "none of 3 keys"]
    unpickled_dataset = pickle.loads(pickle.dumps(dataset))
    assert sorted(get_non_repeat_keys(unpickled_dataset)) == sorted(remaining_keys)
    for batch in dataset:
        assert not {"audio", "features"} & batch.keys()
        assert batch["audio_lens"].tolist() == list(map(get_frame_count, batch["key"]))
        assert batch["features_lens"].tolist() == [get_frame_count(key) // 160 for key in batch["key"]]


@pytest.mark.parametrize(
    ("condition", "expected_keys"),
    [
        ("duration > 0.15", ["b", "c"]),
        ("audio_lens == 3200", ["b"]),
        ("audio_channels == 2", ["c"]),
        ("target_duration > 0.4", ["a"]),
        ("target_lens <= 4000", ["a", "b"]),
        ("target_channels == 1", ["b"]),
        ("codes_frames < 6", ["c"]),
        ("codes_lens >= 5", ["a", "c"]),
        # An array has no channels, but the name is valid.
        ("codes_channels is None and audio_lens < 4800", ["a", "b"]),
    ],
)
def test_filters_and_ls_where_select_the_same_samples_by_derived_fields(tmp_path, condition, expected_keys):
    def create_pcm(frame_count, channel_count):
        return np.zeros((frame_count, channel_count), np.int16)

    with Writer(tmp_path) as writer:
        target = Audio(create_pcm(4000, 2), 8000)
        writer.write("a", create_pcm(1600, 1), sample_rate=SAMPLE_RATE, target=target, codes=np.ones((7, 2)))
        writer.write("b", create_pcm(3200, 1), sample_rate=SAMPLE_RATE, target=Audio(create_pcm(2000, 1), 8000))
        writer.write("c", create_pcm(4800, 2), sample_rate=SAMPLE_RATE, codes=np.ones((5, 2)))

    listing = run_cli("ls", tmp_path, "--where", condition).stdout
    assert [json.loads(line)["key"] for line in listing.splitlines()] == expected_keys
    assert list(read_samples_by_key(tmp_path, filters=[condition])) == expected_keys


def test_filters_with_equal_names_all_apply(multi_field_corpus):
    filters = [
        lambda sample: sample["speaker"] == "s1",
        lambda sample: sample["wer"],
        Keys(["utt-1"], exclude=True),
        Keys(["utt-4"], exclude=True),
    ]
    assert list(read_samples_by_key(multi_field_corpus, filters=filters))[:2] == ["utt-7", "utt-13"]


@pytest.mark.parametrize("exclude", [False, True])
def test_unmatched_keys_log_a_warning_even_if_other_keys_match_several_samples(multi_field_corpus, caplog, exclude):
    fields = Fields(alt_text=True, metadata_only=True)

    def select_keys(*keys):
        caplog.clear()
        corpora = Mix([multi_field_corpus, multi_field_corpus])
        return set(read_samples_by_key(corpora, fields=fields, filters=[Keys(keys, exclude=exclude)]))

    unfiltered_keys = set(read_samples_by_key(multi_field_corpus, fields=fields))
    matched_keys = {"utt-1", "utt-1:de", "utt-3:de"}
    expected_keys = unfiltered_keys - matched_keys if exclude else matched_keys
    assert select_keys("utt-1", "utt-1:de", "utt-3:de") == expected_keys
    assert "keys in a filter" not in caplog.text
    for _ in ("cache miss", "cache hit"):
        assert select_keys("utt-1", "utt-3:de", "utt-2.wav") == expected_keys
        assert "1 of the 3 keys in a filter match no sample, such as 'utt-2.wav'" in caplog.text


def test_index_is_scanned_only_by_the_first_dataset(multi_field_corpus, caplog):
    caplog.set_level("INFO", "shardio")
    fields = Fields(["audio", "text", "segments", "km"], alt_text=True, aligned={"km": 50})
    for is_first in (True, False):
        caplog.clear()
        filters = ["wer < 0.5", Keys(generate_keys(9))]
        Dataset(multi_field_corpus, batch_size=4, fields=fields, filters=filters, transforms=[Speed()])
        assert ("Scanning the index" in caplog.text) == is_first


@pytest.mark.parametrize("fields", [["text"], ["features", "text"]])
@pytest.mark.parametrize(
    "options", [{"max_duration": 1}, {"filters": ["duration < 1"]}, {"tokens": Tokens(tokenize_text, max_tps=9)}]
)
def test_duration_refers_to_the_audio_even_if_it_is_not_loaded(multi_field_corpus, fields, options):
    expected_keys = read_samples_by_key(multi_field_corpus, **options).keys()
    assert 0 < len(expected_keys) < MULTI_FIELD_SAMPLE_COUNT
    assert read_samples_by_key(multi_field_corpus, fields=fields, **options).keys() == expected_keys


@pytest.mark.parametrize(
    "options", [{"batch_duration": 9}, {"max_duration": 9}, {"tokens": Tokens(tokenize_text, max_tps=9)}]
)
def test_duration_settings_raise_for_a_text_only_corpus(text_corpus, options):
    with pytest.raises(SettingsError, match="requires audio"):
        read_samples_by_key(text_corpus, **options)


def test_min_tps_and_max_tps_filter_by_tokens_per_second(multi_field_corpus):
    expected_keys = []
    for key, sample in read_samples_by_key(multi_field_corpus).items():
        tokens_per_second = len(sample["text"]) / get_frame_count(key) * SAMPLE_RATE
        if 8 <= tokens_per_second <= 10.5:
            expected_keys.append(key)

    samples = read_samples_by_key(multi_field_corpus, tokens=Tokens(tokenize_text, min_tps=8, max_tps=10.5))
    assert list(samples) == expected_keys
    assert 0 < len(samples) < MULTI_FIELD_SAMPLE_COUNT


def test_filters_apply_to_each_alternative_text(multi_field_corpus):
    filters = ["lang == 'de' or speaker == 's0'"]
    samples = read_samples_by_key(multi_field_corpus, fields=Fields(alt_text=True), filters=filters)
    german_keys = {f"{key}:de" for key in ALL_KEYS[1::2]}
    assert set(samples) == german_keys | set(ALL_KEYS[::3])
    assert samples["utt-3:de"]["text"].startswith("Wort")
    assert samples["utt-3:de"]["segments"] is None
    assert samples["utt-3:de"]["audio"].equal(samples["utt-3"]["audio"])


def test_tags_and_renames_apply_despite_cached_filter_results(multi_field_corpus):
    def count_selected_samples(**source_options):
        return len(read_samples_by_key(Source(multi_field_corpus, **source_options), filters=["speaker == 's1'"]))

    assert count_selected_samples() == 20
    assert count_selected_samples(tags={"speaker": "s1"}) == 60
    assert count_selected_samples() == 20
    renamed_source = Source(multi_field_corpus, rename={"target_text": "text"})
    assert read_samples_by_key(renamed_source)["utt-0"]["text"] == "mot "


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"filters": ["speakr == 's1'"]}, "no sample has the field 'speakr'. Did you mean 'speaker'"),
        ({"filters": ["speaker < 1"]}, "fails on sample 'utt-0'"),
        ({"filters": [Keys(["absent"])]}, r"the filters drop all 60 samples: 60 \(0.02 h\) by one of 1 keys"),
        ({"filters": [7]}, r"filters must be a list in which each item is a string, .*Keys, or a callable, got \[7\]"),
        ({"fields": ["txet"]}, "Did you mean 'text'"),
        ({"buckets": Buckets(category="spk")}, "category has the invalid field name 'spk'"),
        (
            {"buckets": Buckets(bins=[1], batch_sizes=[2])},
            r"3\d of 60 samples cannot fit .* these bins.*max_duration=1.0",
        ),
        ({"tokens": Tokens(tokenize_text, batch_tokens=10)}, r"batch_tokens=10; .*tokens has length 20.*drop_outliers"),
        ({"batch_duration": {"klean": 3}}, "Did you mean 'clean'"),
        ({"filters": {"lang": "en"}}, "filters must be a list"),
        ({"filters": ["speaker is not 's1'"]}, "only for None"),
    ],
)
def test_invalid_selection_settings_raise(multi_field_corpus, options, message):
    with pytest.raises(SettingsError, match=message):
        Dataset(multi_field_corpus, batch_size=4, **options)


def test_drop_outliers_drops_and_counts_samples_that_fit_no_bin(multi_field_corpus, caplog):
    buckets = Buckets(bins=[[1, 5], [2, 14]], batch_sizes=[3, 2], drop_outliers=True)
    dataset = Dataset(multi_field_corpus, tokens=tokenize_text, buckets=buckets)
    outlier_keys = {key for key in ALL_KEYS if get_frame_count(key) >= 1.5 * SAMPLE_RATE}
    assert dataset.removed[0][:2] == ("drop_outliers", len(outlier_keys))
    assert f"dropped {len(outlier_keys)} " in caplog.text
    assert set(get_non_repeat_keys(dataset)) == set(ALL_KEYS) - outlier_keys


def test_state_loads_only_if_the_filters_select_the_same_samples(multi_field_corpus):
    def create_loader(sample_filter):
        return Loader(Dataset(multi_field_corpus, batch_size=4, filters=[sample_filter]))

    loader = create_loader("speaker == 's1'")
    next(iter(loader))
    state = loader.state_dict()
    create_loader(Keys(ALL_KEYS[1::3])).load_state_dict(state)
    with pytest.raises(ResumeError, match=r"now has \[speaker == .s2.\]"):
        create_loader("speaker == 's2'").load_state_dict(state)
