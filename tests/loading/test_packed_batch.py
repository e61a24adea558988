"""The packed default batch of plain tokenizers and of stored token arrays."""

import numpy as np
import pytest
import torch

from shardio import Dataset, Fields, Tokens, Writer
from shardio.transforms import Speed
from tests.support.corpora import get_expected_pcm


def create_tokens(tokenizer=str.encode, **options):
    return Tokens(tokenizer, batch_tokens=300, packed=True, pad_id=-1, **options)


def shorten_audio(sample, rng):
    return sample | {"audio": sample["audio"][:700]}


@pytest.mark.parametrize("preprocess", [None, shorten_audio])
@pytest.mark.parametrize("options", [{}, {"sequence_multiple": 8, "pad_to_budget": True}])
def test_sequence_is_audio_positions_then_text(corpus, options, preprocess):
    tokens = create_tokens(token_equivalent_duration=0.04, **options)
    for batch in Dataset(corpus, tokens=tokens, preprocess=preprocess):
        input_ids = []
        positions = []
        offsets = [0]
        for text, frame_count in zip(batch["text"], batch["audio_lens"].tolist(), strict=True):
            sequence = [-1] * -(-frame_count // 640) + list(text.encode())
            sequence += [-1] * (-len(sequence) % options.get("sequence_multiple", 1))
            input_ids += sequence
            positions += range(len(sequence))
            offsets.append(len(input_ids))
        padding_length = 300 - len(input_ids) if options else 0
        assert batch["input_ids"].tolist() == input_ids + [-1] * padding_length
        assert batch["position_ids"].tolist() == [*positions, *range(padding_length)]
        assert batch["cu_seqlens"].dtype == torch.int32
        assert batch["cu_seqlens"].tolist() == offsets
        assert torch.equal(batch["sequence_lens"], batch["audio_token_counts"] + batch["tokens_lens"])
        assert type(batch["max_seqlen"]) is type(batch["packed_length"]) is int
        assert (batch["max_seqlen"], batch["packed_length"]) == (max(np.diff(offsets)), offsets[-1])


def test_fixed_total_with_batch_size_has_one_shape(text_corpus):
    for batch in Dataset(text_corpus, tokens=create_tokens(pad_to_budget=True), batch_size=30):
        assert (batch["input_ids"].shape, batch["cu_seqlens"].shape) == ((300,), (31,))
        assert (batch["cu_seqlens"][len(batch["key"]) :] == batch["packed_length"]).all()


@pytest.mark.parametrize("options", [{}, {"transforms": [Speed([1.0])]}, {"channel_selector": "all"}])
def test_flat_audio_is_the_concatenation_of_the_samples(corpus, options):
    for batch in Dataset(corpus, tokens=create_tokens(flat_audio=True), batch_duration=3, **options):
        expected = [get_expected_pcm(key) for key in batch["key"]]
        assert np.array_equal(batch["audio"].squeeze(0) * 2**15, np.concatenate(expected))
        assert batch["audio_offsets"].tolist() == np.cumsum([0, *map(len, expected)]).tolist()


def test_flat_audio_applies_to_stored_features(multi_field_corpus):
    tokens = create_tokens(None, audio_token_count=lambda rows: rows // 4, flat_audio=True)
    for batch in Dataset(multi_field_corpus, tokens=tokens, fields=["features"]):
        assert len(batch["features"]) == batch["features_offsets"][-1] == batch["features_lens"].sum()
        assert torch.equal(batch["cu_seqlens"].diff().long(), batch["features_lens"] // 4)


def test_stored_token_arrays_and_their_labels_are_packed(tmp_path):
    with Writer(tmp_path) as writer:
        for length in range(1, 50):
            writer.write(str(length), input_ids=np.full(length, length, np.uint16), labels=np.arange(length))
    tokens = create_tokens(None, array_fields=["input_ids"])
    for batch in Dataset(tmp_path, tokens=tokens):
        lengths = list(map(int, batch["key"]))
        assert np.array_equal(batch["input_ids"], np.repeat(lengths, lengths))
        assert torch.equal(batch["labels"], batch["position_ids"])
    for batch in Dataset(tmp_path, tokens=tokens, fields=Fields(metadata_only=True)):
        assert batch["cu_seqlens"].diff().tolist() == list(map(int, batch["key"]))
