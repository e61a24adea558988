"""A chat tokenizer, chat templates in the styles of public models, and conversation corpora."""

from functools import cache

import numpy as np

import shardio
from tests.support.corpora import SAMPLE_RATE, get_expected_pcm

AUDIO_TOKEN = "<|AUDIO|>"
CONVERSATION_KEYS = [f"chat-{index}" for index in range(40)]
WORDS = "the quick brown fox jumps over a lazy dog while seven wizards box".split()  # noqa: SIM905

_GENERATION_PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
_RENDER_PARTS = (
    "{% for part in message.content %}"
    "{% if part.type == 'audio' %}Audio: <|audio_bos|><|AUDIO|><|audio_eos|>\n{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}"
)
TEMPLATES = {
    "strings": (
        "{% for message in messages %}"
        "{% if loop.first and message.role != 'system' %}<|im_start|>system\nBe brief.<|im_end|>\n{% endif %}"
        "{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
        "{% endfor %}" + _GENERATION_PROMPT
    ),
    "strings or parts": (
        "{% for message in messages %}<|im_start|>{{ message.role }}\n"
        "{% if message.content is string %}{{ message.content }}{% else %}" + _RENDER_PARTS + "{% endif %}<|im_end|>\n"
        "{% endfor %}" + _GENERATION_PROMPT
    ),
    "parts": (
        "{% for message in messages %}<|im_start|>{{ message.role }}\n" + _RENDER_PARTS + "<|im_end|>\n"
        "{% endfor %}" + _GENERATION_PROMPT
    ),
    "generation tags": (
        "{% for message in messages %}<|im_start|>{{ message.role }}\n"
        "{% if message.role == 'assistant' %}{% generation %}{{ message.content | trim }}<|im_end|>{% endgeneration %}"
        "{% else %}{{ message.content | trim }}<|im_end|>{% endif %}{{ '\n' }}"
        "{% endfor %}" + _GENERATION_PROMPT
    ),
    "no generation prompt": (
        "{% for message in messages %}"
        "{% if (message.role == 'assistant') == (loop.index0 is even) %}{{ raise_exception('roles must alternate') }}"
        "{% elif message.role == 'user' %}[INST] {{ message.content }} [/INST]"
        "{% else %}{{ message.content }}<|im_end|>{% endif %}"
        "{% endfor %}"
    ),
    "reasoning": (
        "{% for message in messages %}<|im_start|>{{ message.role }}\n"
        "{% if message.role == 'assistant' and loop.last %}"
        "<think>{{ message.content.rpartition('</think>')[0].split('<think>')[-1] }}</think>"
        "{% endif %}"
        "{{ message.content.split('</think>')[-1] }}<|im_end|>\n"
        "{% endfor %}" + _GENERATION_PROMPT
    ),
}


def create_chat_tokenizer(template="strings"):
    """Return a byte-level BPE tokenizer. `[INST]`, `[/INST]` and the reasoning tags are added, but not special."""
    import tokenizers
    import transformers

    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<|pad|>", "<|im_start|>", "<|im_end|>", AUDIO_TOKEN, "<|audio_bos|>", "<|audio_eos|>"],
        show_progress=False,
    )
    backend.train_from_iterator([" ".join(WORDS * 2), "system\nuser\nassistant\n"], trainer)
    backend.add_tokens(["[INST]", "[/INST]", "<think>", "</think>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|pad|>", chat_template=TEMPLATES[template]
    )


def count_qwen2_audio_tokens(frame_count):
    """Qwen2-Audio's token count for `frame_count` frames at 16 kHz."""
    mel_frame_count = -(-frame_count // 160)
    return ((mel_frame_count - 1) // 2 + 1 - 2) // 2 + 1


def generate_clips(key):
    """Return the clips of the conversation `key`: none to three of int16 noise, each of 0.05 to 0.5 s."""
    index = int(key.rpartition("-")[2])
    return [get_expected_pcm(f"clip-{10 * index + clip_index}") for clip_index in range(index % 4)]


def write_conversations(directory, sample_count=None):
    """Write `CONVERSATION_KEYS`, each with two exchanges. The first user turn has at most one clip."""
    rng = np.random.default_rng(0)
    with shardio.Writer(directory, shard_size="200kB") as writer:
        for key in CONVERSATION_KEYS[:sample_count]:
            parts = [{"type": "audio", "audio": shardio.Audio(clip, SAMPLE_RATE)} for clip in generate_clips(key)]
            messages = []
            for clips in (parts[:1], parts[1:]):
                question, answer = (" ".join(rng.choice(WORDS, rng.integers(1, 9))) for _ in range(2))
                messages.append({"role": "user", "content": [{"type": "text", "text": question}, *clips]})
                messages.append({"role": "assistant", "content": answer})
            writer.write(key, messages=messages)
    return directory


@cache
def create_chat(template="strings", **options):
    return shardio.Chat(create_chat_tokenizer(template), audio_token=AUDIO_TOKEN, **options)


def create_chat_tokens(**options):
    """Return packed `Tokens` that also view a plain sample as a conversation."""
    defaults = {"batch_tokens": 400, "packed": True, "audio_token_count": count_qwen2_audio_tokens}
    return shardio.Tokens(create_chat(instruction="the box"), **defaults | options)


def write_chat_model(directory):
    """Write a minimal, untrained language model and its tokenizer."""
    import torch
    import transformers

    tokenizer = create_chat_tokenizer()
    tokenizer.save_pretrained(directory)
    sizes = {"hidden_size": 64, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(
            directory
        )
