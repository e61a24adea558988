"""`Speed`, `Truncate`, `Windows` and `Concatenate`, on audio and labels whose values encode their own offsets."""

import math
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pyloudnorm
import pytest
import soundfile
import soxr

from shardio import Dataset, Fields, Loader, SettingsError, Tokens, Writer
from shardio.storage.ranges import ByteRange
from shardio.transforms import AddNoise, Concatenate, Fbank, NormalizeLoudness, Speed, Truncate, Windows
from tests.support.corpora import (
    SAMPLE_RATE,
    flip_bit,
    generate_keys,
    generate_tone,
    read_index_rows,
    read_samples_by_key,
)
from tests.support.feature_corpora import (
    LABEL_FRAMES,
    MULTI_FIELD_SAMPLE_COUNT,
    WORD_SECONDS,
    get_frame_count,
    get_source_frames,
    tokenize_text,
)
from tests.support.invariants import get_non_repeat_keys

ALL_KEYS = generate_keys(MULTI_FIELD_SAMPLE_COUNT)
ALIGNED_FIELDS = Fields(
    ["audio", "clean", "features", "km", "text", "segments"], aligned={"clean": True, "features": 100, "km": 50}
)
GAP_FRAMES = 1600
"""The default silence between the samples that `Concatenate` puts in one row."""


def read_transformed(corpus, *transforms, fields=ALIGNED_FIELDS, **options):
    """Return the samples of `corpus` by key, after `transforms`."""
    return read_samples_by_key(corpus, transforms=transforms, fields=fields, **options)


def assert_fields_aligned(sample, start=0, stop=None):
    """Assert that in the frames from `start` to `stop`, each label and segment has the source offset of its audio."""
    source_frames = get_source_frames(sample["audio"])
    stop = stop or len(source_frames)
    assert sample["clean"].equal(-sample["audio"])

    km_labels = np.array(sample["km"].split(), int)
    feature_labels = sample["features"][:, 0].numpy()
    for labels, hop in [(km_labels, LABEL_FRAMES), (feature_labels, 160)]:
        assert -3 <= len(labels) - len(source_frames) / hop <= 1
        for index in range(math.ceil(start / hop) + 1, stop // hop - 3):
            center_frame = index * hop + hop // 2
            assert abs(source_frames[center_frame] - (labels[index] + 0.5) * hop) <= 1.1 * hop

    for segment in sample["segments"]:
        center_frame = round((segment["start"] + segment["duration"] / 2) * SAMPLE_RATE)
        if start + 100 < center_frame < stop - 100:
            word_index = int(segment["text"][1:])
            assert source_frames[center_frame] == pytest.approx((word_index + 0.5) * WORD_SECONDS * SAMPLE_RATE, abs=25)
    assert sample["text"] == " ".join(segment["text"] for segment in sample["segments"])


@pytest.mark.parametrize("preprocess", [None, lambda sample, rng: sample])
@pytest.mark.parametrize(
    "transforms",
    [[Speed()], [Truncate(0.6)], [Windows(0.5, 0.3)], [Speed(), Truncate(0.6)], [Speed(), Truncate(1.2), Windows(0.5)]],
)
def test_labels_and_segments_stay_aligned_with_the_audio(multi_field_corpus, transforms, preprocess):
    max_duration = min(getattr(transform, "duration", 9) for transform in transforms)
    for sample in read_transformed(multi_field_corpus, *transforms, preprocess=preprocess).values():
        assert_fields_aligned(sample)
        assert len(sample["audio"]) <= max_duration * SAMPLE_RATE


@pytest.mark.parametrize(("offset_type", "expected_mean_offset"), [("start", 0), ("end", 1), ("random", 0.5)])
def test_truncate_returns_an_exact_slice_at_the_requested_offset(multi_field_corpus, offset_type, expected_mean_offset):
    relative_offsets = []
    for key, sample in read_transformed(multi_field_corpus, Truncate(0.5, offset_type)).items():
        source_frames = get_source_frames(sample["audio"])
        max_offset = max(0, get_frame_count(key) - 8000)
        assert np.array_equal(source_frames, source_frames[0] + np.arange(get_frame_count(key) - max_offset))
        if max_offset:
            relative_offsets.append(source_frames[0] / max_offset)
    assert np.mean(relative_offsets) == pytest.approx(expected_mean_offset, abs=0.1)
    assert (np.std(relative_offsets) > 0.2) == (offset_type == "random")


@pytest.mark.parametrize("hop_frames", [4000, 8000, 12000])
def test_each_window_is_a_sample(multi_field_corpus, hop_frames):
    window_frames = 8000
    expected_frames = {}
    for key in ALL_KEYS:
        frame_count = get_frame_count(key)
        for window_index, start in enumerate(range(0, frame_count, hop_frames)):
            stop = min(start + window_frames, frame_count)
            expected_frames[f"{key}#{window_index}"] = list(range(start, stop))
            if stop == frame_count:
                break

    samples = read_transformed(multi_field_corpus, Windows(window_frames / SAMPLE_RATE, hop_frames / SAMPLE_RATE))
    assert {key: get_source_frames(sample["audio"]).tolist() for key, sample in samples.items()} == expected_frames


@pytest.mark.parametrize(("keep_excessive", "expected_text"), [(None, "w2 w3 w4"), (True, "w2 w3 w4"), (False, "w3")])
def test_keep_excessive_supervisions_controls_partly_cropped_segments(
    multi_field_corpus, keep_excessive, expected_text
):
    samples = read_transformed(multi_field_corpus, Windows(0.6, keep_excessive_supervisions=keep_excessive))
    assert samples["utt-3#1"]["text"] == expected_text


def test_cropping_untimed_text_requires_keep_excessive_supervisions(corpus):
    message = r"\d+ samples, such as 'utt-\d+', would be cropped, but their `text` has no timed"
    with pytest.raises(SettingsError, match=message):
        read_transformed(corpus, Truncate(0.3), fields=None)
    assert len(read_transformed(corpus, Truncate(0.3), fields=["audio"])) == 120
    assert len(read_transformed(corpus, Truncate(0.5), fields=None)) == 120  # No sample is longer than 0.5 s.

    for keep_excessive in (True, False):
        samples = read_transformed(corpus, Truncate(0.3, keep_excessive_supervisions=keep_excessive), fields=None)
        for key, sample in samples.items():
            keeps_text = keep_excessive or len(sample["audio"]) < 4800
            assert sample["text"] == (f"text of {key}" if keeps_text else "")


def test_speed_factors_are_uniform_and_resampled_each_epoch(multi_field_corpus):
    fields = Fields(["audio"], metadata_only=True)
    loader = Loader(Dataset(multi_field_corpus, batch_duration=9, transforms=[Speed()], fields=fields))
    keys_and_lengths = []
    for _ in range(20):
        for batch in loader:
            keys_and_lengths += zip(batch["key"], batch["audio_lens"].tolist(), strict=True)
    factor_counts = Counter(round(get_frame_count(key) / length, 2) for key, length in keys_and_lengths)
    assert factor_counts == pytest.approx({0.9: 400, 1.0: 400, 1.1: 400}, rel=0.15)
    assert len(set(keys_and_lengths)) > 2.9 * MULTI_FIELD_SAMPLE_COUNT


def test_duration_bounds_and_budget_apply_after_speed(multi_field_corpus):
    samples = read_transformed(multi_field_corpus, Speed(), min_duration=0.5, max_duration=1.5)
    assert all(0.5 <= len(sample["audio"]) / SAMPLE_RATE <= 1.5 for sample in samples.values())
    assert list(samples) == [key for key in ALL_KEYS if 0.45 <= get_frame_count(key) / SAMPLE_RATE <= 1.65]
    with pytest.raises(SettingsError, match="cannot fit"):
        Dataset(multi_field_corpus, batch_duration=2, transforms=[Speed()], fields=["audio"])


@pytest.mark.parametrize("codec", ["wav", "flac", "opus"])
def test_resampled_window_matches_the_slice_of_the_complete_audio(tmp_path, codec):
    fade_in = np.linspace(0, 1, 144000, dtype=np.float32)
    with Writer(tmp_path, codec=codec) as writer:
        writer.write("a", generate_tone(3, 48000, 313) * fade_in, sample_rate=48000)
    complete_audio = read_samples_by_key(tmp_path, sample_rate=SAMPLE_RATE)["a"]["audio"].numpy()

    windows = read_transformed(tmp_path, Speed([1.1]), Windows(1), fields=None, sample_rate=SAMPLE_RATE)
    source_frames_per_window = 17600
    for window_index, sample in enumerate(windows.values()):
        start = window_index * source_frames_per_window
        expected_audio = soxr.resample(complete_audio[start : start + source_frames_per_window], 11, 10)
        errors = np.abs(sample["audio"].numpy()[: len(expected_audio)] - expected_audio)
        assert errors[200:-200].max() < 0.01


def test_checksum_of_a_long_recording_is_verified_once_for_all_windows(tmp_path, monkeypatch):
    pcm = np.random.default_rng(0).integers(-9999, 9999, 200 * SAMPLE_RATE, np.int16)
    with Writer(tmp_path, codec="wav") as writer:
        writer.write("a", pcm, sample_rate=SAMPLE_RATE)
    verified_ranges = []
    matches_checksum = ByteRange.matches_checksum

    def record_verification(byte_range, data):
        verified_ranges.append(byte_range)
        return matches_checksum(byte_range, data)

    monkeypatch.setattr(ByteRange, "matches_checksum", record_verification)
    windows = read_transformed(tmp_path, Windows(2), fields=None).values()
    assert np.array_equal(np.concatenate([get_source_frames(sample["audio"]) for sample in windows]), pcm)
    assert len(verified_ranges) == 1


@pytest.mark.parametrize("speed_factors", [[1], [0.9, 1.1]])
def test_concatenated_samples_keep_their_audio_labels_and_tokens(multi_field_corpus, speed_factors):
    transforms = [Speed(speed_factors), Concatenate(lufs=None, duration_factor=1.5)]
    rows = read_transformed(multi_field_corpus, *transforms, tokens=tokenize_text).values()
    assert sorted(key for row in rows for key in row["keys"]) == sorted(ALL_KEYS)
    assert len(rows) < 0.6 * MULTI_FIELD_SAMPLE_COUNT
    for row in rows:
        gap_count = len(row["keys"]) - 1
        source_frame_count = sum(map(get_frame_count, row["keys"]))
        speed_factor = round(source_frame_count / (len(row["audio"]) - gap_count * GAP_FRAMES), 2)
        start = 0
        for key in row["keys"]:
            stop = start + round(get_frame_count(key) / speed_factor)
            assert_fields_aligned(row, start, stop)
            assert not row["audio"][stop + 50 : stop + GAP_FRAMES - 50].any()
            start = stop + GAP_FRAMES
        assert len(row["audio"]) <= 1.5 * 32000 / min(speed_factors)
        assert len(row["tokens"]) == len(row["text"]) - gap_count


def test_concatenate_normalizes_the_loudness_of_each_sample(tmp_path):
    with Writer(tmp_path) as writer:
        for key, duration, amplitude in [("long", 3, 0.5), ("soft", 1, 0.01), ("loud", 1.5, 0.9)]:
            audio = generate_tone(duration, amplitude=amplitude)
            writer.write(key, audio, sample_rate=SAMPLE_RATE, text=key, lang="en", amplitude=amplitude)
    row = read_transformed(tmp_path, Concatenate(merge_supervisions=False), fields=None)["soft+loud"]
    assert row["text"] == ["soft", "loud"]
    assert row["lang"] == "en"
    assert row["amplitude"] == [0.01, 0.9]
    assert row["segments"][1] == {"start": 1.1, "duration": 1.5, "text": "loud"}
    for audio in (row["audio"][:SAMPLE_RATE], row["audio"][SAMPLE_RATE + GAP_FRAMES :]):
        assert pyloudnorm.Meter(SAMPLE_RATE).integrated_loudness(audio.numpy()) == pytest.approx(-25, abs=0.2)


def test_only_the_corrupt_sample_is_dropped_from_a_concatenated_row(multi_field_corpus, tmp_path):
    corrupt_corpus = shutil.copytree(multi_field_corpus, tmp_path / "corpus")
    audio_offset = read_index_rows(corrupt_corpus, 0)[0]["_media"]["audio"]["offset"]
    flip_bit(corrupt_corpus / "shard-000000.tar", audio_offset + 99)

    options = {"batch_duration": 9, "fields": ALIGNED_FIELDS, "transforms": [Concatenate()], "max_bad_samples": 1}
    reference_dataset = Dataset(multi_field_corpus, **options)
    for reference_batch, batch in zip(reference_dataset, Dataset(corrupt_corpus, **options), strict=True):
        expected_keys = [key for key in get_non_repeat_keys([reference_batch]) if key != "utt-0"]
        assert get_non_repeat_keys([batch]) == expected_keys


def test_real_hubert_labels_are_cropped_with_the_audio(data_directory, tmp_path):
    hubert_directory = data_directory / "fairseq_hubert/examples/hubert/tests"
    [audio_path] = hubert_directory.glob("*.flac")
    labels = (hubert_directory / "sample.base.L9.km500.km").read_text().split()
    with Writer(tmp_path) as writer:
        writer.write("a", audio_path, km=" ".join(labels))
    complete_audio, _ = soundfile.read(audio_path, dtype="float32")

    for seed in range(5):
        sample = read_transformed(tmp_path, Truncate(4), fields=Fields(aligned={"km": 50}), seed=seed)["a"]
        byte_offset = complete_audio.tobytes().index(sample["audio"].numpy().tobytes())
        label_offset = round(byte_offset / complete_audio.itemsize / LABEL_FRAMES)
        assert sample["km"].split() == labels[label_offset : label_offset + 200]

    message = "1 samples, such as 'a', have km whose length does not match the frame rate of 100 Hz"
    with pytest.raises(SettingsError, match=message):
        read_transformed(tmp_path, Truncate(4), fields=Fields(aligned={"km": 100}))


@pytest.mark.parametrize(
    ("transforms", "max_frames"),
    [([Speed([0.9])], 450), ([Truncate(0.5)], 60), ([Speed(), Concatenate(gap_seconds=0.25)], 450)],
)
def test_aligned_arrays_stay_within_budget_and_have_their_planned_lengths(multi_field_corpus, transforms, max_frames):
    options = {"batch_frames": {"features": max_frames}, "transforms": transforms}
    dataset = Dataset(multi_field_corpus, fields=ALIGNED_FIELDS, **options)
    metadata_dataset = Dataset(multi_field_corpus, fields=replace(ALIGNED_FIELDS, metadata_only=True), **options)
    for batch, metadata_batch in zip(dataset, metadata_dataset, strict=True):
        assert batch["features"][..., 0].numel() <= max_frames
        assert batch["features_lens"].equal(metadata_batch["features_lens"])


def test_timed_fields_are_retimed_or_raise_when_the_dataset_is_built(tmp_path):
    word = {"start": 2.5, "end": 3, "word": "b"}
    audio = generate_tone(4)
    with Writer(tmp_path) as writer:
        segments = [{"start": 0, "duration": 4}]
        writer.write("a", audio, sample_rate=SAMPLE_RATE, words=[word], text="b", segments=segments)
        writer.write("b", audio, sample_rate=SAMPLE_RATE, segments=[{"start": 0, "end": None}], km="1 2")

    with pytest.raises(SettingsError, match="1 samples, such as 'b', have segments that are not all of the form"):
        Dataset(tmp_path, batch_size=1, fields=["audio", "segments"], transforms=[Truncate(2, "end")])
    label_fields = Fields(["audio", "km"], aligned={"km": 50})
    with pytest.raises(SettingsError, match="such as 'b', have km whose length does not match the frame rate of 50 Hz"):
        Dataset(tmp_path, batch_size=1, fields=label_fields, transforms=[Truncate(2, "end")])
    with pytest.raises(SettingsError, match="such as 'a', would be cropped"):
        Dataset(tmp_path, batch_size=1, fields=["audio", "text"], transforms=[Truncate(2)], filters=["key == 'a'"])

    samples = read_transformed(tmp_path, Truncate(2, "end"), fields=Fields(["audio", "words"], aligned={"km": 50}))
    assert samples["a"]["words"] == [word | {"start": 0.5, "end": 1}]


def test_segments_of_a_concatenated_row_do_not_overlap_or_exceed_the_audio(multi_field_corpus):
    for row in read_transformed(multi_field_corpus, Truncate(0.3), Concatenate(duration_factor=3)).values():
        boundaries = [0]
        for segment in row["segments"]:
            boundaries += [segment["start"], segment["start"] + segment["duration"]]
        boundaries.append(len(row["audio"]) / SAMPLE_RATE)
        assert (np.diff(boundaries) > -1e-6).all()


def test_signal_transforms_apply_to_the_main_audio_field_under_any_name(multi_field_corpus):
    sample = read_transformed(multi_field_corpus, NormalizeLoudness(), Fbank(), fields=["clean", "features"])["utt-3"]
    assert sample["features"].shape == ((get_frame_count("utt-3") - 400) // 160 + 1, 80)
    assert "audio" not in sample
    with pytest.raises(SettingsError, match="Fbank requires audio"):
        read_transformed(multi_field_corpus, Fbank(), fields=["features"])


def test_noise_from_another_corpus_is_added_at_the_requested_snr(multi_field_corpus, corpus):
    clean_samples = read_samples_by_key(multi_field_corpus, fields=["audio"])
    add_noise = AddNoise(source=corpus, snr_db=12, probability=1)
    for key, noisy_sample in read_transformed(multi_field_corpus, add_noise, fields=["audio"]).items():
        clean_audio = clean_samples[key]["audio"]
        noise = noisy_sample["audio"] - clean_audio
        assert 20 * np.log10(float(clean_audio.norm() / noise.norm())) == pytest.approx(12, abs=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": ["audio", "km"]}, "'km' might no longer match 'audio' after Speed.*its frame rate in Hz"),
        ({"fields": ["audio", "features"]}, "'features' might no longer match"),
        ({"fields": ["audio", "clean"]}, "True if it is aligned with that audio"),
        ({"fields": ["features"]}, "Speed requires audio"),
        ({"fields": ["audio", "target_text"], "transforms": [Truncate(1)]}, "'target_text' might no longer match"),
        (
            {"fields": Fields(["audio", "clean"], aligned={"clean": False}), "transforms": [Concatenate()]},
            r"aligned with that audio\. Or exclude it",
        ),
        ({"transforms": [Speed(), Speed()]}, "transforms must contain at most one Speed, got 2"),
        ({"transforms": [Speed]}, r"instances, such as Speed\(\)"),
        (
            {"transforms": [Truncate(1)], "tokens": Tokens(tokenize_text, batch_tokens=99)},
            "Truncate changes the text at load time, so token counts cannot be computed in advance",
        ),
        (
            {"transforms": [lambda batch, rng: {**batch, "audio": batch["audio"].repeat(1, 2)}]},
            "changed the shape of audio .* The sampler determines lengths",
        ),
    ],
)
def test_invalid_transform_settings_raise(multi_field_corpus, options, message):
    with pytest.raises(SettingsError, match=message):
        list(Dataset(multi_field_corpus, **{"batch_size": 4, "fields": ["audio"], "transforms": [Speed()], **options}))
