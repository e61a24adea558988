"""`HubertPretraining` and `HubertFinetuning`."""

import re
import subprocess

import numpy as np
import pytest
import soundfile
import torch

import shardio
from shardio import BadSampleError, SettingsError
from shardio.collators import HubertFinetuning, HubertPretraining
from tests.support.corpora import REPOSITORY_ROOT, SAMPLE_RATE, build_torchrun_command, generate_tone

HOP = 320


def create_ramp_sample(length, hop=HOP):
    """Return a sample whose audio values and labels equal their indices. As with a real model, the labels end early."""
    labels = " ".join(map(str, range((length - 400) // hop + 1)))
    return {"key": f"k{length}", "audio": torch.arange(length).float(), "kmeans": labels, "is_repeat": length == 9000}


SAMPLES = [create_ramp_sample(length) for length in (16_000, 9000, 31_999, 9001)]


@pytest.mark.parametrize(
    ("settings", "lengths"),
    [
        ({}, [9000] * 4),
        ({"max_sample_size": 5000}, [5000] * 4),
        ({"pad_audio": True}, [16_000, 9000, 31_999, 9001]),
        ({"pad_audio": True, "max_sample_size": 12_000}, [12_000, 9000, 12_000, 9001]),
    ],
)
def test_labels_stay_aligned_after_cropping(settings, lengths):
    for seed in range(30):
        batch = HubertPretraining(num_classes=999, **settings)(SAMPLES, rng=np.random.default_rng(seed))
        assert batch["audio_lens"].tolist() == (~batch["padding_mask"]).sum(1).tolist() == lengths
        assert not batch["audio"][batch["padding_mask"]].any()
        for audio, length, labels, label_count in zip(
            batch["audio"], lengths, batch["kmeans"], batch["kmeans_lens"], strict=True
        ):
            assert (audio[:length].diff() == 1).all()
            assert abs(audio[::HOP][:label_count] - labels[:label_count] * HOP).max() <= HOP / 2
            assert round(length / HOP) - 2 <= label_count <= round(max(lengths) / HOP)
            assert (labels[label_count:] == 998).all()
        assert settings.get("pad_audio") or (batch["kmeans_lens"] == batch["kmeans"].shape[1]).all()
    assert batch["key"] == [sample["key"] for sample in SAMPLES]
    assert batch["is_repeat"].tolist() == [False, True, False, False]


def test_crop_offset_is_seeded_and_zero_without_random_crop():
    def get_crop_start(seed, **settings):
        collate = HubertPretraining(num_classes=99, max_sample_size=8997, **settings)
        return int(collate([create_ramp_sample(9000)], rng=np.random.default_rng(seed))["audio"][0, 0])

    assert [get_crop_start(seed) for seed in range(40)] == [get_crop_start(seed) for seed in range(40)]
    assert {get_crop_start(seed) for seed in range(40)} == {0, 1, 2, 3}
    assert {get_crop_start(seed, random_crop=False) for seed in range(9)} == {0}


def test_real_labels_stay_aligned_through_a_dataset(data_directory, tmp_path):
    directory = data_directory / "fairseq_hubert/examples/hubert/tests"
    path = directory / "6313-76958-0021.flac"
    line = (directory / "sample.base.L9.km500.km").read_text()
    with shardio.Writer(tmp_path / "corpus") as writer:
        writer.write("real", path, kmeans=line)
    waveform = soundfile.read(path, dtype="float32")[0]
    labels = list(map(int, line.split()))
    collate = HubertPretraining(num_classes=504, max_sample_size=32_000)
    starts = set()
    for seed in range(5):
        (batch,) = shardio.Dataset(tmp_path / "corpus", batch_size=1, seed=seed, collate_fn=collate)
        start = waveform.tobytes().index(batch["audio"].numpy().tobytes()) // waveform.itemsize
        starts.add(start)
        assert batch["kmeans"][0].tolist() == labels[round(start / HOP) :][:100]
    assert len(starts) > 1


@pytest.mark.parametrize("convert", [list, np.int16, torch.tensor])
def test_labels_may_be_lists_or_arrays_at_any_rate(convert):
    sample = {"key": "k", "audio": torch.ones(8000), "units": convert(range(100))}
    batch = HubertPretraining(num_classes=100, field="units", label_rate=100, sample_rate=8000)([sample])
    assert batch["units"].equal(torch.arange(100)[None])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"kmeans": None}, "'k9000' has no field 'kmeans'"),
        ({"kmeans": "1,2,3"}, "must be a sequence of integers"),
        ({"kmeans": [0.5] * 27}, "must be a sequence of integers"),
        ({"kmeans": "50 " * 27}, "label 50 is out of range for num_classes=50"),
        ({"kmeans": "1 " * 54}, "54 labels at label_rate=50 do not match 0.56 s"),
        ({"audio": torch.ones(2, 9000)}, "mono audio"),
    ],
)
def test_invalid_sample_raises_bad_sample_error(overrides, message):
    with pytest.raises(BadSampleError, match=message):
        HubertPretraining(num_classes=50)([create_ramp_sample(9000) | overrides])


def test_label_rate_above_sample_rate_raises_settings_error():
    with pytest.raises(SettingsError, match="label_rate must be <= sample_rate=50, got 16000"):
        HubertPretraining(num_classes=50, label_rate=16000, sample_rate=50)


def test_finetuning_pads_keeps_transcripts_and_normalizes_before_cropping():
    samples = [{**create_ramp_sample(length), "text": str(length)} for length in (9000, 500)]
    batch = HubertFinetuning(normalize=True, max_sample_size=1000, random_crop=False)(samples)
    assert batch["text"] == ["9000", "500"]
    assert batch["padding_mask"].sum(1).tolist() == [0, 500]
    waveform = samples[0]["audio"]
    torch.testing.assert_close(batch["audio"][0], ((waveform - waveform.mean()) / waveform.std(correction=0))[:1000])


def test_training_example_improves_accuracy(tmp_path):
    rng = np.random.default_rng(0)
    with shardio.Writer(tmp_path / "corpus") as writer:
        for index in range(100):
            units = rng.integers(8, size=rng.integers(2, 5))
            audio = np.concatenate([generate_tone(0.6, frequency=300 + 400 * unit) for unit in units])
            writer.write(f"utt-{index}", audio, sample_rate=SAMPLE_RATE, kmeans=" ".join(map(str, units.repeat(30))))
    options = ["--classes=8", "--epochs=5", "--batch-duration=10", "--width=64", "--layers=1"]
    log = subprocess.check_output(
        build_torchrun_command(1, REPOSITORY_ROOT / "tools/train_hubert.py", tmp_path / "corpus", *options), text=True
    )
    accuracies = [float(match) for match in re.findall(r"accuracy ([\d.]+)", log)]
    assert len(accuracies) == 5
    assert accuracies[-1] > 0.6 > accuracies[0]
