"""Batched token counting, and the counts that are stored with a corpus."""

import json
import os
from functools import partial

import pytest
import tokenizers

import shardio
from shardio import Dataset, SettingsError, Source, Tokens
from shardio.dataset import token_counts
from shardio.dataset.token_counts import count_tokens
from shardio.dataset.tokenizer import Tokenizer
from tests.support.corpora import run_cli
from tests.support.segments import shrink_segments, write_numbered_samples

EXPECTED_COUNTS = [1 + number % 7 for number in range(30)]


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    shrink_segments(monkeypatch)
    return write_numbered_samples(tmp_path / "corpus", range(30))


@pytest.fixture
def counted_keys(monkeypatch):
    keys = []
    count = Tokenizer.count_tokens

    def record_keys(self, samples, token_field):
        keys.extend(sample["key"] for sample in samples)
        return count(self, samples, token_field)

    monkeypatch.setattr(Tokenizer, "count_tokens", record_keys)
    monkeypatch.setattr(token_counts, "_RECOUNTED_ROWS", 1)
    return keys


def read_counts(corpus, tokenizer=str.encode, **options):
    return (
        Dataset(corpus, tokens=Tokens(tokenizer, batch_tokens=99), **options).index.lengths.columns["tokens"].tolist()
    )


def create_character_tokenizer():
    return tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, []))


def test_stored_counts_are_used_until_their_text_changes(corpus, counted_keys):
    assert count_tokens(corpus, str.encode) == {"tokens": sum(EXPECTED_COUNTS)}
    counted_keys.clear()
    assert read_counts(corpus, filters=["number != 1"]) == [1, 0, *EXPECTED_COUNTS[2:]]
    shardio.annotate(corpus, {"utt-0": {"wer": 0.5}}, keep_days=0)
    write_numbered_samples(corpus, [30], append=True)
    assert read_counts(corpus) == [*EXPECTED_COUNTS, 3]
    assert counted_keys == ["utt-0", "utt-0", "utt-30"]  # Each dataset checks the first stored count.
    assert shardio.verify(corpus).ok

    assert read_counts(corpus, lambda text: [0]) == [1] * 31
    assert read_counts(Source(corpus, tags={"text": "ab"})) == [2] * 31
    shardio.annotate(corpus, {"utt-0": {"text": "abcd"}})
    assert read_counts(corpus)[0] == 4


def test_command_stores_counts_for_a_tokenizer_file(corpus, tmp_path, counted_keys):
    path = str(tmp_path / "tokenizer.json")
    create_character_tokenizer().save(path)
    output = run_cli("annotate", corpus, "--count-tokens", path, "--json").stdout
    assert json.loads(output)["tokens"] == sum(EXPECTED_COUNTS)
    counted_keys.clear()
    assert read_counts(corpus, tokenizers.Tokenizer.from_file(path).encode) == EXPECTED_COUNTS
    assert counted_keys == ["utt-0"]


def test_tokenizer_with_undetectable_changes_is_not_stored(corpus):
    with pytest.raises(SettingsError, match="cannot be stored"):
        count_tokens(corpus, lambda text: [os.getuid()])


@pytest.mark.parametrize("is_padded", [False, True])
def test_batch_call_counts_like_single_calls(is_padded):
    tokenizer = create_character_tokenizer()
    if is_padded:
        tokenizer.enable_padding()
    adapter = Tokenizer(tokenizer.encode)
    assert adapter.is_parallel != is_padded
    assert adapter.count_tokens([{"text": "aaa"}, {}, {"text": "a"}], "tokens") == [3, 0, 1]


def test_stored_counts_are_ignored_after_a_change_that_the_fingerprint_misses(corpus, tmp_path):
    path = tmp_path / "vocabulary"
    tokenizer = partial(lambda get_size, path, text: [0] * get_size(path), os.path.getsize, str(path))
    path.write_text("a")
    count_tokens(corpus, tokenizer)
    path.write_text("ab")
    assert read_counts(corpus, tokenizer) == [2] * 30


def test_only_a_tokenizer_with_a_fingerprint_is_called_in_other_processes(corpus, monkeypatch, counted_keys):
    shrink_segments(monkeypatch, process_count=2)
    monkeypatch.setattr(token_counts, "_MIN_SAMPLES_PER_PROCESS", 1)
    assert read_counts(corpus) == EXPECTED_COUNTS
    assert not counted_keys
    assert read_counts(corpus, lambda text: [os.getpid()] * len(text)) == EXPECTED_COUNTS
    assert len(counted_keys) == 30
