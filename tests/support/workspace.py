"""Directories with small input files under the names that the docs and the example configs use."""

import gzip
import shutil
import tarfile
from pathlib import Path

import numpy as np
import soundfile

import shardio
from tests.support.corpora import (
    REPOSITORY_ROOT,
    SAMPLE_RATE,
    generate_keys,
    generate_tone,
    write_corpus,
    write_manifest,
)
from tests.support.foreign import write_shar, write_webdataset

WORKSPACE_KEYS = generate_keys(12)

_VOCABULARY = "the quick brown fox jumps over a lazy dog while seven wizards box".split()  # noqa: SIM905
_WHISPER_SPECIAL_TOKENS = [
    "<|endoftext|>",
    "<|startoftranscript|>",
    "<|en|>",
    "<|translate|>",
    "<|transcribe|>",
    "<|notimestamps|>",
]


def write_workspace():
    """Write the inputs of the docs' examples to the working directory.

    Manifests use relative audio paths, so the directory can be copied.
    """
    _write_corpora()
    _write_manifests()
    _write_foreign_corpora()
    _write_foreign_shards()
    _write_lines("new.jsonl", ['{"key": "utt-1", "text": "hello", "lang": "en"}'])
    _write_lines("scores.csv", ["key,snr", "utt-1,17.5"])
    _write_lines("train.km", ["utt-1 5 5 17"])
    _write_lines("keys.txt", ["utt-1"])
    _train_sentencepiece("data/tokenizer", [f"text of {key}" for key in WORKSPACE_KEYS], vocab_size=30)
    shutil.copytree(REPOSITORY_ROOT / "configs", "configs")
    Path("configs/data").symlink_to("../data")


def write_example_project(directory):
    """Copy the example configs to `directory`, write the data that they refer to, and return `directory`."""
    shutil.copytree(REPOSITORY_ROOT / "configs", directory)
    data_directory = directory / "data"
    write_manifest(data_directory, 12)
    for name, sample_count in {"train": 200, "dev": 40, "de": 60, "no": 15}.items():
        _write_random_corpus(data_directory / name, sample_count)
    _write_random_corpus(data_directory / "labelled", 10, has_labels=True)
    with shardio.Writer(data_directory / "noise") as writer:
        writer.write("hiss", np.random.default_rng(0).uniform(-0.3, 0.3, SAMPLE_RATE), sample_rate=SAMPLE_RATE)
    texts = [" ".join(_VOCABULARY), "text of utt-0123456789"] * 20
    _train_sentencepiece(data_directory / "tokenizer", texts, vocab_size=60)
    _train_word_tokenizer(data_directory / "words.json", texts)
    return directory


def write_whisper_model(directory):
    """Write a minimal, untrained Whisper model, and a tokenizer with one token per byte."""
    import tokenizers
    import transformers

    tokens = [*_WHISPER_SPECIAL_TOKENS, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    transformers.WhisperTokenizer(vocab=vocabulary, merges=[]).save_pretrained(directory)
    config = transformers.WhisperConfig(
        vocab_size=len(tokens),
        d_model=8,
        encoder_layers=1,
        encoder_attention_heads=1,
        encoder_ffn_dim=8,
        decoder_layers=1,
        decoder_attention_heads=1,
        decoder_ffn_dim=8,
        decoder_start_token_id=1,
        pad_token_id=0,
        bos_token_id=0,
        eos_token_id=0,
        begin_suppress_tokens=None,
    )
    transformers.WhisperForConditionalGeneration(config).save_pretrained(directory)


def _write_corpora():
    durations = [0.3 + 0.1 * index for index in range(len(WORKSPACE_KEYS))]
    _write_segmented_corpus("corpus", durations, has_aligned_fields=True)
    _write_segmented_corpus("dev", durations)
    _write_segmented_corpus("podcasts", [40, 7])
    for name in ("english", "german", "french", "data/dev", "data/de", "data/no"):
        shutil.copytree("dev", name)
    for name in ("noise", "data/noise"):
        write_corpus(name, 3, start=100)


def _write_segmented_corpus(directory, durations, has_aligned_fields=False):
    """Write one sample per duration, with a one-word segment every 0.25 s."""
    with shardio.Writer(directory, codec="wav") as writer:
        for index, duration in enumerate(durations):
            audio = generate_tone(duration, frequency=200 + 50 * index)
            segments = [{"start": i / 4, "duration": 0.25, "text": f"w{i}"} for i in range(int(duration * 4))]
            fields = {
                "text": " ".join(segment["text"] for segment in segments),
                "segments": segments,
                "speaker": f"s{index % 3}",
                "lang": "en",
                "wer": index / 20,
            }
            if has_aligned_fields:
                labels = _generate_labels(audio)
                fields |= {"km": labels, "kmeans": labels, "features": np.ones((len(audio) // 160, 80), np.float16)}
            writer.write(WORKSPACE_KEYS[index], audio, sample_rate=SAMPLE_RATE, **fields)


def _write_random_corpus(directory, sample_count, has_labels=False):
    """Write samples of 0.2 to 2 s with texts of 1 to 12 words. The key prefix is the name of `directory`."""
    rng = np.random.default_rng(sample_count)
    with shardio.Writer(directory, codec="wav") as writer:
        for index in range(sample_count):
            audio = generate_tone(int(rng.integers(10, 101)) / 50, amplitude=0.1)
            fields = {"text": " ".join(rng.choice(_VOCABULARY, rng.integers(1, 13))), "wer": index % 10 / 10}
            if has_labels:
                fields["km"] = _generate_labels(audio)
            writer.write(f"{directory.name}-{index}", audio, sample_rate=SAMPLE_RATE, **fields)


def _generate_labels(audio):
    """Return 50 cluster ids per second, as text."""
    return " ".join(["7"] * (len(audio) // 320))


def _write_manifests():
    write_manifest(Path(), len(WORKSPACE_KEYS))
    write_manifest(Path("data"), len(WORKSPACE_KEYS))
    for index in range(2):
        manifest = write_manifest(Path(), 2, start=20 + 2 * index, name=f"more-{index}.jsonl")
        Path(f"{manifest}.gz").write_bytes(gzip.compress(manifest.read_bytes()))
    soundfile.write("a.flac", generate_tone(1), SAMPLE_RATE)
    soundfile.write("interview.wav", generate_tone(3), SAMPLE_RATE)
    _write_lines("interview.labels", ["0.5\t1\thello", "1,25\t3\tagain"])
    _write_lines("clips.csv", ["Datei;Satz", "a.flac;Hallo"])


def _write_foreign_corpora():
    """Write corpora in the layouts of Common Voice, Kaldi, ESPnet and LibriSpeech."""
    shutil.copytree("audio", "cv-corpus/de/clips")
    rows = [f"c1\t{key}.flac\tHallo" for key in WORKSPACE_KEYS]
    _write_lines("cv-corpus/de/train.tsv", ["client_id\tpath\tsentence", *rows])
    for directory in ("data/train", "dump"):
        shutil.copytree("audio", f"{directory}/audio")
        _write_lines(f"{directory}/wav.scp", (f"{key} audio/{key}.flac" for key in WORKSPACE_KEYS))
        _write_lines(f"{directory}/text", (f"{key} text of {key}" for key in WORKSPACE_KEYS))
    _write_lines("dump/units", (f"{key} 4 4 9" for key in WORKSPACE_KEYS))
    _write_lines("19-198.trans.txt", ["19-198-0000 HELLO"])
    with tarfile.open("train-clean-100.tar.gz", "w:gz") as archive:
        archive.add("19-198.trans.txt", "LibriSpeech/train-clean-100/19/198/19-198.trans.txt")
        archive.add("a.flac", "LibriSpeech/train-clean-100/19/198/19-198-0000.flac")


def _write_foreign_shards():
    """Write WebDataset and Lhotse Shar shards."""
    write_webdataset(Path("shards"), 20)
    Path("store/emilia").mkdir(parents=True)
    for shard_id in ("000000", "000001"):
        shutil.copy(f"shards/shard-{shard_id}.tar", f"store/emilia/EN-B{shard_id}.tar")
        shutil.move(f"shards/shard-{shard_id}.tar", f"shards/train-{shard_id}.tar")
    Path("store/speech/shar").mkdir(parents=True)
    write_shar(Path("store/speech/shar/train"), 3)


def _train_sentencepiece(model_prefix, texts, vocab_size):
    import sentencepiece

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_prefix=str(model_prefix),
        vocab_size=vocab_size,
        model_type="bpe",
        minloglevel=2,
    )


def _train_word_tokenizer(path, texts):
    import tokenizers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    trainer = tokenizers.trainers.WordLevelTrainer(special_tokens=["?"], show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.save(str(path))


def _write_lines(path, lines):
    Path(path).write_text("".join(f"{line}\n" for line in lines))
