"""A corpus with every field type, in which each frame and label encodes its own offset, and a text-only corpus."""

import numpy as np

import shardio
from tests.support.corpora import SAMPLE_RATE, generate_keys

MULTI_FIELD_SAMPLE_COUNT = 60
LABEL_FRAMES = 320
"""The hop between two `km` labels, in audio frames."""
WORD_SECONDS = 0.25


def get_frame_count(key):
    """Return the stored length of `key` (0.25 to 2 s). A window (`#`) or alternative text (`:`) suffix is ignored."""
    stored_key = key.split("#")[0].split(":")[0]
    sample_index = int(stored_key.partition("-")[2])
    return 4000 + sample_index * 7919 % 28_000


def get_source_frames(audio):
    """Return the offset in the stored audio of each frame of `audio`. The stored audio is the ramp 0, 1, 2, ..."""
    return np.asarray(audio, float) * 2**15


def tokenize_text(text):
    """Return one token per character."""
    return [ord(character) for character in text]


def write_multi_field_corpus(output_directory):
    with shardio.Writer(output_directory, shard_size="1MB") as writer:
        for sample_index, key in enumerate(generate_keys(MULTI_FIELD_SAMPLE_COUNT)):
            ramp = np.arange(get_frame_count(key), dtype=np.int16)
            writer.write(key, ramp, sample_rate=SAMPLE_RATE, **_build_fields(sample_index, ramp))
    return output_directory


def _build_fields(sample_index, ramp):
    """Return the fields other than `audio`. Only some samples have `alt_text` and `wer`."""
    frame_count = len(ramp)
    label_count = (frame_count - 400) // LABEL_FRAMES + 1
    word_count = frame_count // int(WORD_SECONDS * SAMPLE_RATE)
    segments = [
        {"start": index * WORD_SECONDS, "duration": WORD_SECONDS, "text": f"w{index}"} for index in range(word_count)
    ]
    fields = {
        "clean": shardio.Audio(-ramp, SAMPLE_RATE),
        "features": np.arange(frame_count // 160, dtype=np.float16)[:, None].repeat(3, 1),
        "km": " ".join(map(str, range(label_count))),
        "text": " ".join(segment["text"] for segment in segments),
        "target_text": "mot " * (sample_index % 5 + 1),
        "segments": segments,
        "speaker": f"s{sample_index % 3}",
    }
    if sample_index % 2:
        fields["alt_text"] = {"de": {"text": "Wort " * word_count, "lang": "de"}}
    if sample_index % 10:
        fields["wer"] = sample_index / MULTI_FIELD_SAMPLE_COUNT
    return fields


def write_text_corpus(output_directory, sample_count=40):
    """Write samples without audio. `text` has 1 to 30 characters, and `target_text` 1 to 20."""
    with shardio.Writer(output_directory) as writer:
        for index in range(sample_count):
            writer.write(f"text-{index}", text="a" * (1 + index * 7 % 30), target_text="b" * (1 + index * 11 % 20))
    return output_directory
