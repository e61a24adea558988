"""Vectorized scans give the results and the errors of plain Python evaluation on whole rows."""

import math
import os
import random
from functools import partial

import numpy as np
import pytest
from xxhash import xxh3_64_intdigest

from shardio import Audio, Buckets, Corpus, Dataset, Fields, Keys, RemoteOptions, SettingsError, Source, Writer
from shardio.corpus.column_scan import MetadataBatch
from shardio.corpus.concat_index import ConcatIndex
from shardio.corpus.expressions import Expression
from shardio.corpus.metadata import iterate_metadata, list_metadata_names, scan_listing
from shardio.corpus.operations.describe import describe_corpus
from shardio.dataset.field_condition import FieldCondition
from shardio.dataset.sample_ids import build_sample_id_map
from shardio.format.rows import encode_json
from shardio.format.values import MISSING, Values
from tests.support.segments import shrink_segments, write_numbered_samples

VALUE_POOLS = [
    [0, 1, -3, 7],
    [0.0, -0.0, 0.25, 1.0, math.nan, math.inf],
    [0, 1, 0.25, -0.0, 7],
    [2**53, 2**53 + 1, 2**53 - 1, -(2**63), 2**70, 3, float(2**53)],
    [2**53 - 1, 2**52 + 1, 3],
    ["", "en", "de", "é語", "a\0en", "\U0001f600", "\uffff"],
    ["en", "\udcff"],
    [True, False],
    [[], [1, "en"], [0.25], {"mos": 4}, {"mos": None, "en": 1}, {}],
    [1, True, 1.0, "1", [1]],
    [],
]
CONSTANTS = [
    *("0", "1", "-0.0", "0.25", "7", "9007199254740992", "9007199254740993", "1e999", "None", "True", "False"),
    *("''", "'en'", "'é'", "'\\uffff'", "'\\udcff'", "[]", "[0, 1]", "['en', None]", "[0.25, 'en']", "(True,)", "b'a'"),
]
BINARY_OPERATORS = ["==", "!=", "<", "<=", ">", ">=", "in", "not in", "+", "-", "*", "/", "and", "or"]


def generate_samples(rng, count=12):
    pools = {name: [*rng.choice(VALUE_POOLS), *rng.sample([None, MISSING], rng.randrange(3))] for name in "ab"}
    samples = [{name: rng.choice(pool or [MISSING]) for name, pool in pools.items()} for _ in range(count)]
    samples = [{name: value for name, value in sample.items() if value is not MISSING} for sample in samples]
    return [sample | {"key": f"utt-{index}"} for index, sample in enumerate(samples)]


def generate_condition(rng, depth):
    if not depth:
        return rng.choice("ab") if rng.random() < 0.6 else rng.choice(CONSTANTS)
    left, right = (generate_condition(rng, rng.randrange(depth)) for _ in range(2))
    unary_forms = ["not {}", "-{}", "len({})", "{}[0]", "{}['mos']", "{} is None", "{} is not True", "0 <= {} < 1"]
    if rng.random() < 0.25:
        return f"({rng.choice(unary_forms).format(f'({left})')})"
    return f"({left} {rng.choice(BINARY_OPERATORS)} {right})"


def create_batch(samples):
    def read_values(name):
        values = Values.from_list([sample.get(name, MISSING) for sample in samples])
        return Values.decode(values.encode(), len(samples)) if values.parts else values

    return MetadataBatch(None, 0, len(samples), read_values)


def get_outcome(evaluate):
    try:
        return list(evaluate())
    except SettingsError as error:
        return str(error)


def test_random_conditions_match_python_evaluation():
    rng = random.Random(15)
    error_count = 0
    for _ in range(1200):
        samples = generate_samples(rng)
        condition = Expression(generate_condition(rng, rng.randrange(4)))
        expected = get_outcome(partial(map, condition, samples))
        assert get_outcome(partial(condition.evaluate_batch, create_batch(samples))) == expected, condition.text
        error_count += isinstance(expected, str)
    assert 100 < error_count < 600


def test_random_field_conditions_match_python_evaluation():
    rng = random.Random(15)
    for _ in range(300):
        operands = {name: rng.choice([0, 0.25, 2**53 + 1]) for name in rng.sample(["gt", "le", "eq", "neq"], 1)}
        condition = FieldCondition("a", operands | {"keep_if_missing": rng.random() < 0.5})
        samples = generate_samples(rng)
        assert condition.evaluate_batch(create_batch(samples)).tolist() == list(map(condition, samples))


@pytest.mark.parametrize(
    "text", ["a < 0.5 and b == 'en'", "b in ['en', None] or not a", "len(b) / (a + 1) > 1", "'e' in b or a is None"]
)
def test_common_conditions_convert_no_sample_to_python(text, monkeypatch):
    monkeypatch.setattr(Values, "to_list", pytest.fail)
    samples = [{"a": 0, "b": "en"}, {"a": 0.75, "b": None}, {"b": "de"}]
    assert Expression(text).evaluate_batch(create_batch(samples)).tolist() == list(map(Expression(text), samples))


@pytest.fixture(scope="module")
def irregular_corpus(tmp_path_factory):
    """The last rows have no column file. Some stored fields have the names of derived ones."""
    directory = tmp_path_factory.mktemp("irregular")
    rng = random.Random(15)
    optional_fields = {
        "audio": Audio(np.zeros((80, 2), np.int16), 8000),
        "target": Audio(np.zeros(70, np.int16), 16000),
        "codes": np.zeros((3, 2), np.int16),
        "alt_text": {"de": {"text": "Wort", "a": None}, "fr": {"lang": "fr"}},
        "segments": [],
        **dict.fromkeys(["duration", "codes_frames", "text"], 9),
    }
    with pytest.MonkeyPatch.context() as monkeypatch:
        shrink_segments(monkeypatch)
        with Writer(directory, shard_size="40kB", codec="wav") as writer:
            for index in range(45):
                fields = generate_samples(rng, 1)[0] | {"key": f"utt-{index}"}
                writer.write(**fields, **dict(rng.sample(list(optional_fields.items()), 4)))
        with Writer(directory, append=True) as writer:
            writer.write("last", target_lens=5, target_duration="long")
    return directory


def assert_columns_match_rows(batches, samples, names):
    actual = [row for batch in batches for row in batch]
    expected = [{name: sample[name] for name in names if name in sample} for sample in samples]
    assert list(map(encode_json, actual)) == list(map(encode_json, expected))


@pytest.mark.parametrize("use_alt_text", [False, True])
@pytest.mark.parametrize("duration_field", ["audio", "target", None])
def test_batches_have_the_fields_that_function_filters_see(irregular_corpus, use_alt_text, duration_field):
    overridden = Source(irregular_corpus, rename={"a": "b", "text": "b", "duration": "c"}, tags={"lang": ["en"]})
    id_map = build_sample_id_map([Source(irregular_corpus), overridden], use_alt_text, None, RemoteOptions())
    names = list(dict.fromkeys([*list_metadata_names(id_map.corpus), *id_map.field_names, "_key"]))
    batches = id_map.scan_metadata(lambda batch: batch.to_rows(names), duration_field)
    assert_columns_match_rows(batches, id_map.iterate_metadata(duration_field), names)


def test_listing_batches_have_the_fields_of_listed_rows(irregular_corpus, monkeypatch):
    shrink_segments(monkeypatch)
    index = ConcatIndex(irregular_corpus, None, RemoteOptions())
    names = list_metadata_names(index)
    samples = [sample.metadata for sample in iterate_metadata(index, columns=names)]
    assert_columns_match_rows(scan_listing(index, lambda batch: batch.to_rows(names)), samples, names)

    for text in ["target_duration == 'long' or codes_frames == 3", "a is None", "duration > 99", "a < 1"]:
        condition = Expression(text)
        select_samples = partial(iterate_metadata, index, where=condition)
        actual = get_outcome(partial(select_samples, where_batch=condition.evaluate_batch))
        assert repr(actual) == repr(get_outcome(select_samples))
    assert [sample.row_id for sample in iterate_metadata(index, keys=["last", "utt-30"])] == [30, 45]


def test_category_ids_are_the_ranks_of_the_hashes_that_saved_states_depend_on(irregular_corpus):
    options = {"buckets": Buckets(category="a"), "fields": Fields(["a"]), "filters": [Keys(["utt-3"], exclude=True)]}
    index = Dataset(irregular_corpus, batch_size=2, **options).index
    hashes = []
    for row in index.corpus.iterate_rows():
        value = row.get("a")
        value = int(value) if isinstance(value, float) and value.is_integer() else value
        hashes.append(0 if row["key"] == "utt-3" else xxh3_64_intdigest(encode_json(value)))
    expected_ids = np.unique(np.array(hashes, np.uint64), return_inverse=True)[1].astype(np.uint32)
    assert index.lengths.columns["_category"].tobytes() == expected_ids.tobytes()


def test_function_filter_sees_changes_of_external_state(tmp_path):
    corpus = write_numbered_samples(tmp_path / "corpus", range(9))

    def is_allowed(is_blocked, directory, sample):
        return not is_blocked(f"{directory}/{sample['key']}")

    filters = [partial(is_allowed, os.path.isfile, str(tmp_path))]
    assert len(Dataset(corpus, batch_size=1, filters=filters)) == 9
    (tmp_path / "utt-3").touch()
    assert len(Dataset(corpus, batch_size=1, filters=filters)) == 8


@pytest.mark.parametrize("has_plain_sample", [False, True])
def test_duration_of_a_conversation_is_the_sum_of_its_clips(tmp_path, has_plain_sample):
    clips = [Audio(np.zeros(frame_count, np.int16), 8000) for frame_count in range(801, 813)]
    with Writer(tmp_path, codec="wav") as writer:
        for clip_count in (1, 12, 0):
            parts = [{"type": "audio", "audio": clip} for clip in clips[:clip_count]]
            turns = [{"role": "user", "content": parts or "Hello"}, {"role": "assistant", "content": "Yes"}]
            writer.write(f"chat-{clip_count}", messages=turns)
        if has_plain_sample:
            writer.write("plain", audio=clips[1])
    index = ConcatIndex(tmp_path, None, RemoteOptions())
    total_seconds = sum(range(801, 813)) / 8000
    durations = [sample.metadata.get("duration") for sample in iterate_metadata(index)]
    assert durations == [801 / 8000, pytest.approx(total_seconds), None, *[802 / 8000] * has_plain_sample]
    assert Corpus(tmp_path).to_arrow(["duration"])["duration"].to_pylist() == durations

    report = describe_corpus(index)
    assert report["media"].keys() == {"clip.*", *["audio"] * has_plain_sample}
    clip_report = report["media"]["clip.*"]
    assert (clip_report["samples"], clip_report["clips"]) == (2, 13)
    assert clip_report["hours"] == pytest.approx((801 / 8000 + total_seconds) / 3600)
    assert report["hours"] == report["media"]["audio" if has_plain_sample else "clip.*"]["hours"]
