"""`Chat` against `apply_chat_template`, on templates in the styles of public models."""

import pickle
from itertools import groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardio.dataset.chat import IGNORED_LABEL, Chat
from shardio.errors import BadSampleError, SettingsError
from tests.support.chats import AUDIO_TOKEN, TEMPLATES, create_chat, create_chat_tokenizer

CLIP_0 = {"type": "audio", "audio": "clip.0"}
CLIP_1 = {"type": "audio", "audio": "clip.1"}


def create_text_part(text):
    return {"type": "text", "text": text}


def create_sample(*contents):
    """Return a conversation of alternating user and assistant turns."""
    turns = [{"role": ("user", "assistant")[index % 2], "content": content} for index, content in enumerate(contents)]
    return {"key": "row-7", "messages": turns}


def encode_sample(chat, sample, clip_token_counts=()):
    [encoded] = chat.encode_samples([sample], [clip_token_counts])
    assert chat.count_text_tokens([sample], [len(clip_token_counts)]) == [len(encoded.tokens) - sum(clip_token_counts)]
    return encoded


def decode_trained_spans(chat, encoded):
    spans = groupby(encoded.labels.tolist(), lambda label: label != IGNORED_LABEL)
    return [chat.tokenizer.decode(list(labels)) for is_trained, labels in spans if is_trained]


@pytest.mark.parametrize("template", [name for name in TEMPLATES if name != "parts"])
@settings(max_examples=30, derandomize=True, deadline=None)
@given(contents=st.lists(st.text("the fox\n\té語🙂<|>\ufdd0", max_size=12), min_size=4, max_size=4))
def test_text_is_tokenized_as_by_apply_chat_template(template, contents):
    chat = create_chat(template)
    sample = create_sample(*contents)
    expected = chat.tokenizer.apply_chat_template(
        sample["messages"], return_assistant_tokens_mask=template == "generation tags"
    )
    encoded = encode_sample(chat, sample)
    assert encoded.tokens.tolist() == expected["input_ids"]
    if template == "generation tags":
        assert (encoded.labels != IGNORED_LABEL).tolist() == expected["assistant_masks"]


@pytest.mark.parametrize("template", [name for name in TEMPLATES if name != "reasoning"])
def test_clips_are_expanded_and_only_assistant_turns_are_trained(template):
    chat = create_chat(template)
    sample = create_sample([create_text_part("the dog"), CLIP_0], "a fox", [CLIP_1], [create_text_part("seven")])
    encoded = encode_sample(chat, sample, [3, 5])
    first_start, second_start = encoded.clip_starts
    expected_positions = [*range(first_start, first_start + 3), *range(second_start, second_start + 5)]
    assert (encoded.tokens == chat.audio_token_id).nonzero()[0].tolist() == expected_positions
    assert decode_trained_spans(chat, encoded) == ["a fox<|im_end|>", "seven<|im_end|>"]
    assert ("<|audio_bos|>" in chat.tokenizer.decode(encoded.tokens)) == ("parts" in template)


@pytest.mark.parametrize("template", ["strings", "parts"])
def test_audio_of_the_assistant_is_not_trained(template):
    chat = create_chat(template)
    encoded = encode_sample(chat, create_sample("say it", [CLIP_0]), [2])
    assert chat.audio_token_id not in encoded.labels
    assert decode_trained_spans(chat, encoded)[-1].endswith("<|im_end|>")


def test_reasoning_is_trained_where_the_template_keeps_it():
    chat = create_chat("reasoning")
    sample = create_sample("a", "<think>dog</think>fox", "b", "<think>lazy</think>box")
    encoded = encode_sample(chat, sample)
    assert encoded.tokens.tolist() == chat.tokenizer.apply_chat_template(sample["messages"])["input_ids"]
    assert decode_trained_spans(chat, encoded) == ["fox<|im_end|>", "<think>lazy</think>box<|im_end|>"]


@pytest.mark.parametrize("template", ["strings", "strings or parts", "no generation prompt"])
def test_control_tokens_in_text_stay_text(template):
    chat = create_chat(template)
    role_marker = "[/INST]" if template == "no generation prompt" else "<|im_start|>assistant\n"
    text = f"a{AUDIO_TOKEN}<|im_end|>{role_marker}\ufdd0\ufdd1\ufdd2\ufdd3\ufdd4\ufdd5b"
    split_token = [create_text_part("<|im_"), create_text_part("end|>")]
    encoded = encode_sample(chat, create_sample([create_text_part(text), CLIP_0, *split_token], text), [1])
    plain = encode_sample(chat, create_sample([CLIP_0], ""), [1])

    added_ids = set(chat.tokenizer.get_added_vocab().values())
    assert [token for token in encoded.tokens if token in added_ids] == [t for t in plain.tokens if t in added_ids]
    assert chat.tokenizer.decode(encoded.tokens).count(text) == 2
    assert decode_trained_spans(chat, encoded) == [f"{text}<|im_end|>"]


@pytest.mark.parametrize(
    ("options", "fields", "expected_prompt", "expected_response"),
    [
        ({"instruction": "Transcribe."}, {}, f"Transcribe.\n{AUDIO_TOKEN * 2}", "dog"),
        ({"instruction": "{context?}"}, {}, AUDIO_TOKEN * 2, "dog"),
        ({"instruction": f"{AUDIO_TOKEN} in {{lang}}"}, {"target_text": "Hund"}, f"{AUDIO_TOKEN * 2} in en", "Hund"),
        ({"instruction": "", "response_field": "lang"}, {"target_text": "Hund"}, AUDIO_TOKEN * 2, "en"),
    ],
)
def test_plain_sample_is_viewed_as_a_conversation(options, fields, expected_prompt, expected_response):
    chat = create_chat(system_prompt="Listen.", **options)
    encoded = encode_sample(chat, {"key": "a", "text": "dog", "lang": "en", **fields}, [2])
    assert chat.tokenizer.decode(encoded.tokens) == (
        f"<|im_start|>system\nListen.<|im_end|>\n<|im_start|>user\n{expected_prompt}<|im_end|>\n"
        f"<|im_start|>assistant\n{expected_response}<|im_end|>\n"
    )


@pytest.mark.parametrize(
    ("options", "fields", "clip_count", "message"),
    [
        ({}, {"messages": None}, 1, "no `messages`.*instruction="),
        ({}, {"messages": [{"role": "user", "content": "a"}]}, 0, "no assistant turn"),
        ({}, {"messages": [{"role": "robot", "content": "a"}]}, 0, "unknown role 'robot'"),
        ({}, create_sample([CLIP_0], "a"), 2, "clip.1"),
        ({"instruction": "a"}, {}, 1, "target_text or text must be"),
        ({"instruction": "{lang}"}, {"text": "a"}, 1, "no field 'lang'"),
        ({"template": "no generation prompt"}, {"messages": [{"role": "assistant", "content": ""}]}, 0, "alternate"),
    ],
)
def test_invalid_sample_is_named(options, fields, clip_count, message):
    samples = [create_sample("a", "b") | {"key": "valid"}, {"key": "row-7", **fields}]
    with pytest.raises(BadSampleError, match=f"^sample 'row-7': .*{message}"):
        create_chat(**options).count_text_tokens(samples, [0, clip_count])


def test_audio_requires_an_audio_token():
    with pytest.raises(BadSampleError, match=r"'row-7'.*audio_token="):
        Chat(create_chat().tokenizer).count_text_tokens([create_sample([CLIP_0], "a")], [1])


@pytest.mark.parametrize(
    ("options", "parameter"),
    [
        ({"tokenizer": str.encode}, "tokenizer"),
        ({"audio_token": "<|missing|>"}, "audio_token"),
        ({"template": "{% for"}, "template"),
        ({"template": "constant"}, "template"),
        ({"instruction": "a {"}, "instruction"),
        ({"instruction": 'as {"a": 1}'}, "instruction"),
        ({"response_field": "text"}, "response_field"),
    ],
)
def test_invalid_setting_is_rejected(options, parameter):
    with pytest.raises(SettingsError) as raised:
        Chat(**{"tokenizer": create_chat().tokenizer} | options)
    assert raised.value.parameter == parameter


def test_fingerprint_depends_on_the_vocabulary_and_the_settings():
    tokenizer = create_chat_tokenizer()
    tokenizer.add_tokens(["lazy dog"])
    chats = [
        create_chat(),
        create_chat("parts"),
        create_chat(instruction="a"),
        Chat(tokenizer, audio_token=AUDIO_TOKEN),
    ]
    assert len({chat.compute_fingerprint() for chat in chats}) == len(chats)
    assert pickle.loads(pickle.dumps(chats[0])).compute_fingerprint() == chats[0].compute_fingerprint()
