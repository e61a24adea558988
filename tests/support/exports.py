"""Corpora to export, and readers that use each format's own tool."""

import io
import json
import shlex
from pathlib import Path

import numpy as np
import soundfile

import shardio
from tests.support.cli import get_json_report, invoke_cli

FORMATS = ["lhotse", "nemo", "parquet", "webdataset"]
SHARDED_FORMATS = ["parquet", "webdataset"]
AWKWARD_KEYS = ["plain", "PLAIN", "a.b.wav", "../up/x", "", "__meta__", "語 ?", "k" * 300, "README", "train-1"]


def generate_pcm(seed, frame_count, channel_count=1):
    return np.random.default_rng(seed).integers(-9000, 9000, (frame_count, channel_count), np.int16)


def write_annotated_corpus(directory):
    """Write two audio fields and an array for each of `AWKWARD_KEYS`, then annotate `text` and the sidecar `codes`."""
    with shardio.Writer(directory) as writer:
        for index, key in enumerate(AWKWARD_KEYS):
            writer.write(
                key,
                shardio.Audio(generate_pcm(index, 801 + index, 1 + index % 2), 16000),
                clean=shardio.Audio(generate_pcm(index, 700), 8000),
                features=np.arange(6 + 3 * index, dtype=np.float32).reshape(-1, 3),
                text="packed",
                speaker=f"s{index}",
                score=index / 4,
            )
    annotations = {
        key: {"text": f" Grüße\n{index}", "codes": np.arange(index + 1)} for index, key in enumerate(AWKWARD_KEYS)
    }
    shardio.annotate(directory, annotations)
    return directory


def decode_audio(source):
    """Return a path's or bytes' audio with the shape that `shardio.Corpus` gives it."""
    waveform, _ = soundfile.read(io.BytesIO(source) if isinstance(source, bytes) else source, dtype="float32")
    return waveform.T


def read_export(format, directory):
    """Return the samples of the export in `directory`, as dicts of fields and decoded media."""
    readers = {"lhotse": _read_lhotse, "nemo": _read_nemo, "parquet": _read_parquet, "webdataset": _read_webdataset}
    return list(readers[format](Path(directory)))


def export_and_pack(corpus, directory, format, *options):
    """Export to `directory/out`, run the `pack` command that this prints, and return the new corpus."""
    report = get_json_report("export", corpus, directory / "out", "--format", format, *options)
    arguments = [directory / "packed" if word == "DEST" else word for word in shlex.split(report["pack"])[1:]]
    invoke_cli(*arguments, "--jobs", 1)
    return shardio.Corpus(directory / "packed")


def assert_contains_samples(actual_samples, expected_samples):
    """Each sample must have the expected fields and media, and may have more. Sample rates are not compared."""
    actual_by_key = {sample["key"]: sample for sample in actual_samples}
    assert len(actual_by_key) == len(actual_samples) == len(expected_samples)
    for expected in expected_samples:
        actual = actual_by_key[expected["key"]]
        for name, value in expected.items():
            if isinstance(value, np.ndarray):
                np.testing.assert_array_equal(actual[name], value)
                assert np.shape(actual[name]) == value.shape
            elif not name.endswith("sample_rate"):
                assert actual[name] == value, (name, actual[name], value)


def _read_lhotse(directory):
    import lhotse
    from lhotse.array import Array

    for cut in lhotse.load_manifest_lazy(directory / "cuts.jsonl.gz"):
        lhotse.validate(cut)
        supervision = cut.supervisions[0]
        sample = {"key": cut.id, "audio": cut.load_audio().squeeze(), "text": supervision.text}
        sample["speaker"] = supervision.speaker
        assert cut.num_samples == sample["audio"].shape[-1]
        for name, value in (cut.custom or {}).items():
            if isinstance(value, lhotse.Recording):
                value = cut.load_custom(name).squeeze()
            sample[name] = cut.load_custom(name) if isinstance(value, Array) else value
        yield sample


def _read_nemo(directory):
    """NeMo is not a dependency. Like it, this resolves paths against the manifest and decodes with libsndfile."""
    for line in (directory / "manifest.jsonl").read_bytes().splitlines():
        sample = json.loads(line)
        if "duration" not in sample:
            raise ValueError(f"NeMo rejects a row without a duration: {line}")
        sample["audio"] = sample["audio_filepath"]
        assert sample["duration"] == soundfile.info(directory / sample["audio"]).duration
        for name, path in sample.items():
            if isinstance(path, str) and path.startswith("media-"):
                sample[name] = np.load(directory / path) if path.endswith(".npy") else decode_audio(directory / path)
        yield sample


def _read_parquet(directory):
    """`datasets` decodes audio with torchcodec, which is not a dependency, so this decodes the cells' bytes."""
    import datasets

    dataset = datasets.load_dataset(str(directory), split="train", streaming=True)
    for name, feature in dataset.features.items():
        if isinstance(feature, datasets.Audio):
            dataset = dataset.cast_column(name, datasets.Audio(decode=False))
        elif feature == datasets.List(datasets.Audio()):
            dataset = dataset.cast_column(name, datasets.List(datasets.Audio(decode=False)))
    for sample in dataset:
        for name, feature in dataset.features.items():
            if isinstance(feature, datasets.Audio) and sample[name]:
                sample[name] = decode_audio(sample[name]["bytes"])
        yield sample


def _read_webdataset(directory):
    import webdataset

    for members in webdataset.WebDataset(sorted(map(str, directory.glob("*.tar"))), shardshuffle=False).decode():
        sample = members.pop("json")
        for suffix, value in members.items():
            if not suffix.startswith("__"):
                sample[suffix.rpartition(".")[0] or "audio"] = (
                    decode_audio(value) if isinstance(value, bytes) else value
                )
        yield sample
