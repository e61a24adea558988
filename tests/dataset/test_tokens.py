"""Tokenizers, token budgets and the token-count cache."""

import io
import logging
import random
import shutil

import pytest
import sentencepiece
import tokenizers
import torch
from transformers import PreTrainedTokenizerFast

from shardio import Buckets, Dataset, Fields, Loader, ResumeError, SettingsError, Tokens, Writer
from shardio.dataset.tokenizer import Tokenizer
from tests.support.corpora import SAMPLE_RATE, get_expected_pcm, read_samples_by_key, run_cli, write_jsonl
from tests.support.feature_corpora import tokenize_text

TRAINING_LINES = [f"w{first} w{second} mot {'ab' * first}" for first in range(8) for second in range(8)]
VOCABULARY_SIZE = 24
TOKEN_COUNTS_BY_WORD = {"zebra": 1}


def train_sentencepiece_tokenizer():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TRAINING_LINES),
        model_writer=model,
        vocab_size=VOCABULARY_SIZE,
        model_type="bpe",
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def train_transformers_tokenizer():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=VOCABULARY_SIZE, show_progress=False)
    backend.train_from_iterator(TRAINING_LINES, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def create_tokenizer(tokenizer_type):
    """Return a newly trained tokenizer to pass to `Tokens`, and a function that returns the expected ids of a text."""
    if tokenizer_type == "sentencepiece":
        processor = train_sentencepiece_tokenizer()
        return processor.encode, processor.encode
    tokenizer = train_transformers_tokenizer()
    tokenizers_by_type = {
        "transformers": tokenizer,
        "transformers encode method": tokenizer.encode,
        "tokenizers": tokenizer.backend_tokenizer.encode,
    }
    return tokenizers_by_type[tokenizer_type], tokenizer.encode


def tokenize_with_global_state(text):
    return [0] * sum(TOKEN_COUNTS_BY_WORD.get(word, 1) for word in text.split())


class StatefulTokenizer:
    def __init__(self):
        self.extra_token_count = 0

    def __call__(self, text):
        return [0] * (1 + self.extra_token_count * text.count("zebra"))


def create_closure_tokenizer(extra_token_count):
    return lambda text: [0] * (1 + extra_token_count * text.count("zebra"))


@pytest.mark.parametrize(
    "tokenizer_type", ["sentencepiece", "transformers", "transformers encode method", "tokenizers"]
)
def test_library_tokenizers_produce_padded_ids_and_their_counts_are_cached(multi_field_corpus, caplog, tokenizer_type):
    caplog.set_level(logging.INFO, "shardio")
    for _ in range(2):
        tokenizer, get_expected_ids = create_tokenizer(tokenizer_type)
        tokens = Tokens(tokenizer, batch_tokens=50, pad_id=-100)
        for batch in Dataset(multi_field_corpus, batch_duration=9, tokens=tokens):
            for token_field, text_field in [("tokens", "text"), ("target_tokens", "target_text")]:
                assert batch[token_field].numel() <= 50
                rows = zip(batch[text_field], batch[token_field].tolist(), batch[f"{token_field}_lens"], strict=True)
                for text, token_ids, length in rows:
                    assert token_ids == get_expected_ids(text) + [-100] * (len(token_ids) - length)
    assert caplog.text.count("Scanning the index") == 1


@pytest.mark.parametrize(
    "tokenizer",
    [lambda text, language: [len(text), len(language)], lambda text, *, lang="": [len(text), len(lang)]],
    ids=["positional", "keyword"],
)
def test_tokenizer_receives_the_language_of_each_text_field(tmp_path, tokenizer):
    with Writer(tmp_path) as writer:
        writer.write("a", text="x", lang="en", target_text="yy", target_lang="fra")
    sample = read_samples_by_key(tmp_path, tokens=tokenizer)["a"]
    assert sample["tokens"].tolist() == [1, 2]
    assert sample["target_tokens"].tolist() == [2, 3]


def test_tokenizer_change_that_affects_one_rare_word_invalidates_the_cache(tmp_path, monkeypatch):
    with Writer(tmp_path) as writer:
        for index in range(400):
            writer.write(str(index), text="zebra" if index == 399 else "horse")

    def count_outliers(tokenizer):
        dataset = Dataset(tmp_path, tokens=Tokens(tokenizer, batch_tokens=5), buckets=Buckets(drop_outliers=True))
        return dataset.removed[0].samples

    stateful_tokenizer = StatefulTokenizer()
    for tokenizer in (tokenize_with_global_state, stateful_tokenizer, create_closure_tokenizer(0)):
        assert count_outliers(tokenizer) == 0

    monkeypatch.setitem(TOKEN_COUNTS_BY_WORD, "zebra", 9)
    stateful_tokenizer.extra_token_count = 9
    for tokenizer in (tokenize_with_global_state, stateful_tokenizer, create_closure_tokenizer(9)):
        assert count_outliers(tokenizer) == 1
        assert Tokenizer(tokenizer).compute_fingerprint([])  # Without a fingerprint, nothing would have been cached.


def test_filtered_out_samples_are_neither_tokenized_nor_validated(tmp_path):
    # The French sample has an invalid channel, and a language that makes the tokenizer raise.
    with Writer(tmp_path) as writer:
        for lang, channel in [("fr", 9), ("en", 0), ("de", 0)]:
            writer.write(lang, get_expected_pcm("utt-0"), sample_rate=SAMPLE_RATE, text=lang, lang=lang, mic=channel)
    tokens = Tokens(lambda text, lang: {"en": [1], "de": [2, 3]}[lang], batch_tokens=9)
    for condition, expected_ids in [("lang == 'en'", [[1]]), ("mic == 0", [[1], [2, 3]])]:
        samples = read_samples_by_key(tmp_path, tokens=tokens, channel_selector="mic", filters=[condition])
        assert [sample["tokens"].tolist() for sample in samples.values()] == expected_ids


def test_annotating_the_text_invalidates_the_cache(text_corpus, tmp_path):
    corpus = shutil.copytree(text_corpus, tmp_path / "corpus")
    Dataset(corpus, tokens=Tokens(tokenize_text, batch_tokens=50))
    annotations = write_jsonl(tmp_path / "new.jsonl", [{"key": "text-3", "text": "a" * 99}])
    run_cli("annotate", corpus, annotations)
    with pytest.raises(SettingsError, match="1 of 40 samples cannot fit"):
        Dataset(corpus, tokens=Tokens(tokenize_text, batch_tokens=50))


def test_tokenizer_that_changes_after_counting_raises_until_the_dataset_is_rebuilt(text_corpus, tmp_path):
    repeat_count_file = tmp_path / "repeat_count"
    repeat_count_file.write_text("1")

    def tokenize_repeatedly(text):
        return tokenize_text(text) * int(repeat_count_file.read_text())

    dataset = Dataset(text_corpus, tokens=Tokens(tokenize_repeatedly, batch_tokens=99))
    repeat_count_file.write_text("2")
    with pytest.raises(SettingsError, match="the tokenizer has changed"):
        list(dataset)
    assert list(Dataset(text_corpus, tokens=Tokens(tokenize_repeatedly, batch_tokens=99)))


@pytest.mark.parametrize(
    ("tokenizer", "message"),
    [
        (str.split, "must return a list of ids"),
        (len, "must return a list of ids"),
        (lambda text: [random.randrange(99)], "is not deterministic"),
    ],
)
def test_invalid_tokenizer_raises(text_corpus, tokenizer, message):
    with pytest.raises(SettingsError, match=message):
        Dataset(text_corpus, tokens=Tokens(tokenizer, batch_tokens=99))


def test_text_only_corpus_is_bucketed_by_source_and_target_token_counts(text_corpus):
    buckets = Buckets(bins=[[10, 20], [30, 10], [30, 20]], batch_sizes=[4, 3, 2], pad_to_bin=True)
    batches = list(Dataset(text_corpus, tokens=tokenize_text, buckets=buckets, fields=Fields(int_dtype=torch.int16)))
    widths = {(batch["tokens"].shape[1], batch["target_tokens"].shape[1]) for batch in batches}
    assert widths == {(10, 20), (30, 10), (30, 20)}
    assert batches[0]["tokens"].dtype == torch.int16
    assert "audio" not in batches[0]


def test_mixing_text_only_and_audio_samples_requires_a_budget_for_both(multi_field_corpus, text_corpus):
    corpora = [multi_field_corpus, text_corpus]
    with pytest.raises(SettingsError, match="40 of 100 samples have no audio or clean"):
        Dataset(corpora, batch_duration=5)
    dataset = Dataset(corpora, tokens=Tokens(tokenize_text, batch_tokens=200, token_equivalent_duration=0.05))
    batches = list(dataset)
    assert any(0 < batch["audio_lens"].count_nonzero() < len(batch["key"]) for batch in batches)


def test_loading_a_state_with_a_different_tokenizer_raises(text_corpus):
    def create_loader(tokenizer):
        return Loader(Dataset(text_corpus, tokens=Tokens(tokenizer, batch_tokens=50)))

    loader = create_loader(tokenize_text)
    next(loader.stream())
    with pytest.raises(ResumeError, match="the tokenizer or the text is different"):
        create_loader(tokenize_with_global_state).load_state_dict(loader.state_dict())
