"""Batches of conversations: one row per clip, and the token positions of each."""

import shutil

import numpy as np
import pytest
import torch
import yaml

import shardio
from shardio import BadSampleError, Buckets, Dataset, Fields, Loader, SettingsError, Tokens, Writer
from shardio.dataset.chat import Chat
from shardio.transforms import AddNoise, LogMel, Speed, Truncate
from tests.support.chats import (
    AUDIO_TOKEN,
    CONVERSATION_KEYS,
    count_qwen2_audio_tokens,
    create_chat,
    create_chat_tokens,
    generate_clips,
)
from tests.support.corpora import SAMPLE_RATE, flip_bit, get_expected_pcm, read_index_rows, write_jsonl, write_manifest
from tests.support.invariants import get_non_repeat_keys, to_comparable


def split_clips(batch):
    if "audio_offsets" in batch:
        return list(batch["audio"].split(batch["audio_offsets"].diff().tolist())) if len(batch["audio_lens"]) else []
    return [row[:length] for row, length in zip(batch["audio"], batch["audio_lens"], strict=True)]


def assert_clips_match_source(batch):
    expected = [
        (index, clip)
        for index, key in enumerate(batch["key"])
        for clip in (generate_clips(key) if key.startswith("chat") else [get_expected_pcm(key)])
    ]
    assert batch["clip_sample_indices"].tolist() == [index for index, _ in expected]
    for clip, (_, expected_clip) in zip(split_clips(batch), expected, strict=True):
        assert np.array_equal(clip.numpy() * 2**15, expected_clip)


def assert_clips_match_audio_tokens(batch):
    """Each clip must have its encoder's number of audio tokens, inside its own sample, and there must be no others."""
    assert batch["clip_token_counts"].tolist() == list(map(count_qwen2_audio_tokens, batch["audio_lens"].tolist()))
    is_packed = "cu_seqlens" in batch
    tokens = batch["input_ids" if is_packed else "tokens"]
    expected = torch.zeros_like(tokens, dtype=torch.bool)
    clips = zip(batch["clip_sample_indices"], batch["clip_token_starts"], batch["clip_token_counts"], strict=True)
    for sample_index, start, count in clips:
        (expected if is_packed else expected[sample_index])[start : start + count] = True
        assert not is_packed or batch["cu_seqlens"][sample_index] < start < batch["cu_seqlens"][sample_index + 1]
    assert torch.equal(tokens == create_chat().audio_token_id, expected)


@pytest.mark.parametrize("options", [{}, {"packed": False}, {"flat_audio": True, "sequence_multiple": 8}])
def test_clips_of_conversations_and_plain_samples_match_their_tokens(conversation_corpus, corpus, options):
    for batch in Dataset([conversation_corpus, corpus], tokens=create_chat_tokens(**options)):
        assert_clips_match_source(batch)
        assert_clips_match_audio_tokens(batch)


def test_corpus_without_a_chat_gives_messages_and_clips(conversation_corpus):
    for batch in Dataset(conversation_corpus, batch_duration=3, batch_size=8):
        assert batch.keys() == {"key", "audio", "audio_lens", "clip_sample_indices", "is_repeat", "messages"}
        assert_clips_match_source(batch)


@pytest.mark.parametrize("flat_audio", [False, True])
def test_each_clip_is_resampled_and_augmented(conversation_corpus, corpus, flat_audio):
    transforms = [Speed([0.8]), AddNoise(source=corpus, probability=1), LogMel()]
    options = {"tokens": create_chat_tokens(flat_audio=flat_audio), "sample_rate": 8000, "batch_size": 2}
    clean_batches = Dataset(conversation_corpus, transforms=transforms[:1], **options)
    batches = list(Dataset(conversation_corpus, transforms=transforms, **options))
    assert any(not len(batch["audio_lens"]) for batch in batches)
    for batch, clean_batch in zip(batches, clean_batches, strict=True):
        expected_lengths = [len(clip) / 2 / 0.8 for key in batch["key"] for clip in generate_clips(key)]
        assert batch["audio_lens"].tolist() == pytest.approx(expected_lengths, abs=2)
        assert len(batch["features"]) == len(batch["features_lens"]) == len(expected_lengths)
        assert not any(map(torch.equal, split_clips(batch), split_clips(clean_batch), strict=True))
        assert_clips_match_audio_tokens(batch)


def test_token_equivalent_duration_rounds_each_clip_up(conversation_corpus):
    tokens = Tokens(create_chat(), token_equivalent_duration=0.08)
    for batch in Dataset(conversation_corpus, tokens=tokens, batch_size=8, fields=Fields(metadata_only=True)):
        assert torch.equal(batch["clip_token_counts"], -(-batch["audio_lens"] // 1280))


def test_hooks_receive_a_list_of_clips(conversation_corpus):
    def negate_clips(sample, rng):
        return sample | {"audio": [-clip for clip in sample["audio"]]}

    options = {"tokens": create_chat_tokens(), "batch_size": 2, "transforms": [LogMel()], "collate_fn": list}
    for samples in Dataset(conversation_corpus, preprocess=negate_clips, **options):
        for sample in samples:
            expected_clips = generate_clips(sample["key"])
            assert [(clip * -(2**15)).tolist() for clip in sample["audio"]] == [c.tolist() for c in expected_clips]
            assert list(map(len, sample["features"])) == [len(clip) // 160 + 1 for clip in expected_clips]
            assert (sample["tokens"][sample["clip_token_starts"]] == create_chat().audio_token_id).all()
            assert len(sample["labels"]) == len(sample["tokens"])
    with pytest.raises(BadSampleError, match="list of clips with the lengths"):
        list(Dataset(conversation_corpus, preprocess=lambda sample, rng: sample | {"audio": []}, **options))


def test_corrupt_clip_drops_its_conversation(conversation_corpus, tmp_path):
    corpus = shutil.copytree(conversation_corpus, tmp_path / "corpus")
    row = next(row for row in read_index_rows(corpus, 0) if row["key"] == "chat-3")
    flip_bit(corpus / "shard-000000.tar", row["_media"]["clip.1"]["offset"] + 100)
    with pytest.raises(shardio.CorruptShardError, match="'chat-3'"):
        list(Dataset(corpus, tokens=create_chat_tokens()))
    batches = list(Dataset(corpus, tokens=create_chat_tokens(), max_bad_samples=1))
    assert set(get_non_repeat_keys(batches)) == set(CONVERSATION_KEYS) - {"chat-3"}
    for batch in batches:
        assert_clips_match_source(batch)
        assert_clips_match_audio_tokens(batch)


def test_durations_limit_the_total_and_the_longest_clip(conversation_corpus):
    tokens = Tokens(create_chat(max_clip_duration=0.4), token_equivalent_duration=0.08)
    keys = get_non_repeat_keys(Dataset(conversation_corpus, tokens=tokens, batch_size=8, max_duration=0.6))
    durations = {key: [len(clip) / SAMPLE_RATE for clip in generate_clips(key)] for key in CONVERSATION_KEYS}
    assert set(keys) == {key for key, clips in durations.items() if sum(clips) <= 0.6 and max(clips, default=0) <= 0.4}


def test_text_only_conversations_need_no_audio_settings(tmp_path):
    messages = [{"role": "user", "content": "a dog"}, {"role": "assistant", "content": "a fox"}]
    with Writer(tmp_path) as writer:
        writer.write("a", messages=messages)
    tokenizer = create_chat().tokenizer
    [batch] = Dataset(tmp_path, tokens=Chat(tokenizer), batch_size=2)
    assert batch["tokens"].tolist() == [tokenizer.apply_chat_template(messages)["input_ids"]]


def test_stored_token_counts_and_workers_give_the_same_batches(conversation_corpus, tmp_path):
    corpus = shutil.copytree(conversation_corpus, tmp_path / "corpus")
    tokens = create_chat_tokens()
    shardio.count_tokens(corpus, tokens.chat)
    batches = Loader(Dataset(corpus, tokens=tokens), num_workers=1)
    assert to_comparable(batches) == to_comparable(Dataset(conversation_corpus, tokens=tokens))


@pytest.mark.parametrize(
    ("create_options", "message"),
    [
        (lambda: {"tokens": create_chat()}, "audio_token_count"),
        (lambda: {"tokens": str.encode}, r"Chat\(tokenizer\)"),
        (lambda: {"transforms": [Truncate(0.1)]}, "cannot be cropped"),
        (lambda: {"buckets": Buckets(bins=[9], pad_to_bin=True)}, "pad_to_bin"),
        (lambda: {"tokens": create_chat_tokens(batch_tokens=60)}, r"\d+ of 40 samples cannot fit.*drop_outliers=True"),
    ],
)
def test_invalid_settings_are_rejected(conversation_corpus, create_options, message):
    with pytest.raises(SettingsError, match=message):
        Dataset(conversation_corpus, batch_size=4, **create_options())


def test_sample_that_is_no_conversation_is_rejected_when_the_dataset_is_built(conversation_corpus, corpus):
    with pytest.raises(BadSampleError, match=r"'utt-0'.*instruction="):
        Dataset([conversation_corpus, corpus], tokens=Tokens(create_chat(), token_equivalent_duration=1), batch_size=4)


def test_chat_is_built_from_yaml(conversation_corpus, tmp_path):
    create_chat().tokenizer.save_pretrained(tmp_path / "model")
    tokens = {
        "tokenizer": "./model",
        "chat": {"audio_token": AUDIO_TOKEN},
        "batch_tokens": 400,
        "packed": True,
        "audio_token_count": {"stages": [[159, 160], [1, 2], [0, 2]]},
    }
    path = tmp_path / "config.yaml"
    path.write_text(yaml.safe_dump({"corpus": str(conversation_corpus), "tokens": tokens}))
    expected = to_comparable(Dataset(conversation_corpus, tokens=create_chat_tokens()))
    assert to_comparable(shardio.load_config(path).dataset()) == expected
    with pytest.raises(SettingsError, match=r"tokens\.chat\.audio_token: .*does not have"):
        shardio.load_config(path, "tokens.chat.audio_token=missing").dataset()


def test_chat_is_built_from_nemo_keys(tmp_path):
    turns = [
        {"from": "User", "type": "audio", "value": "audio/utt-0.flac"},
        {"from": "Assistant", "type": "text", "value": "fox"},
    ]
    asr_entry = {"type": "lhotse_as_conversation", "manifest_filepath": str(write_manifest(tmp_path, 1))}
    chat_path = write_jsonl(tmp_path / "chats.jsonl", [{"id": "chat", "conversations": turns}])
    config = {
        "input_cfg": [
            asr_entry | {"tags": {"context": "Transcribe."}},
            {"type": "multimodal_conversation", "manifest_filepath": str(chat_path), "tags": {"system_prompt": "Hi."}},
        ],
        "force_finite": True,
        "use_multimodal_sampling": True,
        "use_packed_sequence_sampling": True,
        "batch_tokens": 400,
        "token_equivalent_duration": 1,
        "audio_locator_tag": AUDIO_TOKEN,
        "prompt_format": "qwen",
        "cuda_expandable_segments": False,
    }
    tokenizer = create_chat().tokenizer
    with pytest.warns(match="prompt_format"):
        [batch] = shardio.from_nemo_config(config, tokenizer=tokenizer)
    text = tokenizer.decode(batch["input_ids"])
    assert f"user\nTranscribe.\n{AUDIO_TOKEN}<|im_end|>\n<|im_start|>assistant\ntext of utt-0" in text
    assert f"system\nHi.<|im_end|>\n<|im_start|>user\n{AUDIO_TOKEN}<|im_end|>\n<|im_start|>assistant\nfox" in text


def test_duration_filter_applies_to_conversations_among_plain_samples(conversation_corpus, corpus):
    keys = get_non_repeat_keys(Dataset([conversation_corpus, corpus], batch_size=8, filters=["duration > 0.6"]))
    assert set(keys) == {key for key in CONVERSATION_KEYS if sum(map(len, generate_clips(key))) > 0.6 * SAMPLE_RATE}
