"""`CausalLmInputs` against transformers' own collator, processor and models."""

from itertools import islice

import numpy as np
import pytest
import torch
import transformers

from shardio import Dataset, SettingsError, Tokens
from shardio.collators import CausalLmInputs
from shardio.dataset.audio_tokens import AudioTokenCounter, Subsampling
from shardio.transforms import Speed, WhisperLogMel
from tests.support.chats import create_chat, create_chat_tokens

FEATURE_FRAME_COUNT = 64


def pad_features(batch, rng):
    """Pad to the input size of the test's encoder, which is shorter than Whisper's 30 s."""
    padding = FEATURE_FRAME_COUNT - batch["features"].shape[1]
    return batch | {"features": torch.nn.functional.pad(batch["features"], (0, 0, 0, padding))}


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    chat = create_chat()
    audio_config = {"num_mel_bins": 80, "d_model": 8, "encoder_layers": 1, "encoder_attention_heads": 1}
    text_config = {"model_type": "qwen2", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    text_config |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.5}
    config = transformers.Qwen2AudioConfig(
        audio_config=audio_config | {"encoder_ffn_dim": 8, "max_source_positions": FEATURE_FRAME_COUNT // 2},
        text_config=text_config | {"vocab_size": len(chat.tokenizer)},
        audio_token_index=chat.audio_token_id,
    )
    return transformers.Qwen2AudioForConditionalGeneration(config).eval()


def compute_loss_sum(model, inputs):
    with torch.no_grad():
        return model(**inputs).loss.item() * (inputs["labels"][:, 1:] != -100).sum().item()


@pytest.mark.parametrize("options", [{}, {"sequence_multiple": 16, "pad_to_budget": True}, {"packed": False}])
def test_loss_of_a_batch_equals_that_of_its_samples_run_one_at_a_time(model, conversation_corpus, options):
    transforms = [Speed(), WhisperLogMel(pad_to_30_seconds=False), pad_features]
    settings = {"tokens": create_chat_tokens(**options), "transforms": transforms}
    batches = Dataset(conversation_corpus, collate_fn=CausalLmInputs(), **settings)
    single_batches = Dataset(
        conversation_corpus, batch_size=1, **settings | {"tokens": create_chat_tokens(packed=False)}
    )
    single_inputs = {batch["key"][0]: CausalLmInputs()(batch) for batch in single_batches}
    for inputs, batch in islice(zip(batches, Dataset(conversation_corpus, **settings), strict=True), 3):
        assert len(batch["key"]) > 1
        expected = sum(compute_loss_sum(model, single_inputs[key]) for key in batch["key"])
        assert compute_loss_sum(model, inputs) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("is_chat", [False, True])
def test_packed_inputs_equal_those_of_data_collator_with_flattening(conversation_corpus, corpus, is_chat):
    tokens = create_chat_tokens() if is_chat else Tokens(str.encode, batch_tokens=400, packed=True)
    source = conversation_corpus if is_chat else corpus
    reference = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batches = Dataset(source, tokens=tokens, fields=[], collate_fn=CausalLmInputs())
    for inputs, samples in zip(batches, Dataset(source, tokens=tokens, fields=[], collate_fn=list), strict=True):
        expected = reference([sample | {"input_ids": sample["tokens"]} for sample in samples])
        assert inputs.pop("use_cache") is False
        torch.testing.assert_close(inputs, expected)
        assert type(inputs["max_length_q"]) is int


def test_padding_and_audio_positions_of_a_plain_tokenizer_have_no_label(corpus):
    options = {"sequence_multiple": 8, "pad_to_budget": True, "token_equivalent_duration": 0.04}
    tokens = Tokens(str.encode, batch_tokens=400, packed=True, **options)
    for inputs in Dataset(corpus, tokens=tokens, collate_fn=CausalLmInputs()):
        assert torch.equal(inputs["labels"], inputs["input_ids"].where(inputs["input_ids"] > 0, -100))
        assert inputs["cu_seq_lens_q"][-1] == 400
        assert inputs["cu_seq_lens_q"].diff().max() == inputs["max_length_q"]


def test_inputs_equal_those_of_the_qwen2_audio_processor(conversation_corpus):
    chat = create_chat("strings or parts")
    processor = transformers.Qwen2AudioProcessor(transformers.WhisperFeatureExtractor(), chat.tokenizer)
    tokens = Tokens(
        chat, audio_token_count=Subsampling([[159, 160], [1, 2], [0, 2]]), pad_id=chat.tokenizer.pad_token_id
    )
    batch = next(
        iter(Dataset(conversation_corpus, tokens=tokens, batch_size=3, transforms=[WhisperLogMel()], shuffle=False))
    )
    clips = [row[:length].numpy() for row, length in zip(batch["audio"], batch["audio_lens"], strict=True)]
    texts = chat.tokenizer.apply_chat_template(batch["messages"], tokenize=False)
    expected = processor(text=texts, audio=clips, sampling_rate=16000, padding=True, return_tensors="pt")
    inputs = CausalLmInputs()(batch)
    del inputs["labels"]
    torch.testing.assert_close(inputs, dict(expected), atol=1e-3, rtol=0)


def test_token_counts_equal_those_of_qwen2_audio_for_every_length():
    frame_counts = np.arange(1, 30 * 16000 + 1)
    mel_frame_counts = np.cumsum(np.arange(30 * 16000) % 160 == 0)[frame_counts - 1]
    expected = ((mel_frame_counts - 1) // 2 + 1 - 2) // 2 + 1
    assert np.array_equal(AudioTokenCounter(Subsampling([[159, 160], [1, 2], [0, 2]]))(frame_counts), expected)


def test_batch_without_tokens_is_rejected(corpus):
    with pytest.raises(SettingsError, match="no tokens"):
        list(Dataset(corpus, batch_size=2, collate_fn=CausalLmInputs()))
