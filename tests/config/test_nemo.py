"""`from_nemo_config`: each NeMo key has the effect that it has in NeMo, or raises an error."""

import math
import os
import re
import warnings
from collections import Counter

import numpy as np
import pyloudnorm
import pytest
import sentencepiece
import soundfile
import tokenizers
import torch
import yaml
from omegaconf import OmegaConf

import shardio
from shardio import SettingsError, from_nemo_config
from shardio.config import translate_nemo_config
from tests.support.corpora import (
    SAMPLE_RATE,
    encode_audio_file,
    generate_keys,
    generate_tone,
    get_expected_pcm,
    write_jsonl,
    write_manifest,
)
from tests.support.files import write_tar

TRAIN_SAMPLE_COUNT = 200


class AggregateTokenizer:
    """Has the interface of NeMo's multilingual tokenizers. Each word becomes the length of the language code."""

    def text_to_ids(self, text, lang_id):
        return [len(lang_id)] * len(text.split())


@pytest.fixture
def load_batches(project):
    """A function that returns the batches of the `train` corpus. Its keywords are NeMo keys."""

    def load_batches(tokenizer=None, **settings):
        config = {"manifest_filepath": project / "data/train", "batch_size": 8} | settings
        return list(from_nemo_config(config, tokenizer=tokenizer))

    return load_batches


def get_column(batches, name):
    return [value.item() if torch.is_tensor(value) else value for batch in batches for value in batch[name]]


def get_durations(batches):
    return [frame_count / SAMPLE_RATE for frame_count in get_column(batches, "audio_lens")]


def get_waveforms(batches):
    """Return the audio of every sample, without padding."""
    return [
        row[:length].numpy()
        for batch in batches
        for row, length in zip(batch["audio"], batch["audio_lens"], strict=True)
    ]


def get_max_batch_sizes(batches, boundary_seconds):
    """Return the maximum size of the batches within `boundary_seconds`, and of the batches that exceed it."""
    short_sizes = [len(batch["key"]) for batch in batches if max(get_durations([batch])) <= boundary_seconds]
    long_sizes = [len(batch["key"]) for batch in batches if max(get_durations([batch])) > boundary_seconds]
    return max(short_sizes), max(long_sizes)


def measure_fractions(config, field="key"):
    """Return the approximate fraction of an epoch for each value of `field`, ignoring a `-N` suffix."""
    batches = from_nemo_config({"batch_size": 500, "metadata_only": True} | config)
    counts = Counter(value.partition("-")[0] for value in get_column(batches, field))
    return pytest.approx({name: count / counts.total() for name, count in counts.items()}, abs=0.01)


def get_process_id(samples):
    return os.getpid()


def write_tarred_dataset(directory, start):
    """Write two tars of three samples each. Return the manifest's path and the tars' pattern."""
    directory.mkdir()
    rows = []
    for shard_id in range(2):
        keys = generate_keys(3, start + 3 * shard_id)
        members = {f"{key}.wav": encode_audio_file(get_expected_pcm(key)) for key in keys}
        write_tar(directory / f"part_{shard_id}.tar", members)
        rows += [{"id": key, "audio_filepath": f"{key}.wav", "shard_id": shard_id, "text": key} for key in keys]
    return str(write_jsonl(directory / "manifest.json", rows)), f"{directory}/part__OP_0..1_CL_.tar"


def assert_yields_samples(config, expected_keys):
    batches = list(from_nemo_config({"batch_size": 5} | config))
    keys = get_column(batches, "key")
    assert sorted(keys) == sorted(expected_keys)
    for key, waveform in zip(keys, get_waveforms(batches), strict=True):
        assert np.array_equal(waveform * 2**15, get_expected_pcm(key))


def test_defaults_match_nemo(tmp_path):
    soundfile.write(tmp_path / "a.wav", generate_tone(1, 8000), 8000)
    rows = [{"key": f"k{index}", "audio_filepath": "a.wav", "duration": 1, "text": "x"} for index in range(9)]
    rows[0]["alt_text"] = {"de": {"text": "y", "lang": "de"}}
    config = {"manifest_filepath": write_jsonl(tmp_path / "manifest.json", rows), "batch_size": 20}
    no_op_settings = {"min_duration": -1, "max_duration": math.inf, "max_tps": "inf", "shuffle": None, "seed": "trng"}
    for equivalent_config in (config, config | no_op_settings):
        [batch] = from_nemo_config(equivalent_config)
        assert batch["key"] == ["k0", "k0:de", *(f"k{index}" for index in range(1, 9))]
        assert batch["text"][:2] == ["x", "y"]
        assert batch["audio"].shape[1] == 16000
    [batch] = from_nemo_config(config | {"sample_rate": 24000})
    assert batch["audio"].shape[1] == 24000


def test_batches_stay_within_the_budget(load_batches):
    assert {len(batch["key"]) for batch in load_batches()} == {8}
    max_frame_count = max(batch["audio"].numel() for batch in load_batches(batch_size=None, batch_duration=10))
    assert 8 < max_frame_count / SAMPLE_RATE <= 10
    for batch in load_batches(batch_size=None, batch_duration=10, quadratic_duration=1):
        max_duration = max(get_durations([batch]))
        assert len(batch["key"]) * (max_duration + max_duration**2) <= 10


def test_duration_bounds_filter_samples(load_batches):
    durations = get_durations(load_batches(min_duration=0.5, max_duration=1))
    assert 0.5 <= min(durations) < max(durations) <= 1


def test_seed_and_buffer_sizes_determine_the_order(load_batches):
    def get_shuffled_keys(**settings):
        return get_column(load_batches(shuffle=True, metadata_only=True, **settings), "key")

    default_order = get_shuffled_keys(seed=0)
    assert get_shuffled_keys(seed="randomized") == default_order
    assert get_shuffled_keys(seed=1) != default_order
    assert get_shuffled_keys(shuffle_buffer_size=16) != default_order
    assert get_shuffled_keys(bucket_buffer_size=16) != default_order


def test_metadata_only_omits_audio(load_batches):
    assert "audio" not in load_batches(metadata_only=True)[0]


@pytest.mark.parametrize(("drop_last", "step_count", "sample_count"), [(False, 14, 40), (True, 13, 39)])
def test_ranks_have_equal_step_counts(project, drop_last, step_count, sample_count):
    config = {"manifest_filepath": project / "data/dev", "batch_size": 1, "drop_last": drop_last}
    keys_by_rank = [get_column(from_nemo_config(config, global_rank=rank, world_size=3), "key") for rank in range(3)]
    assert {len(keys) for keys in keys_by_rank} == {step_count}
    assert len({key for keys in keys_by_rank for key in keys}) == sample_count


def test_use_bucketing_groups_similar_durations(load_batches):
    def measure_duration_range(**settings):
        return np.mean([np.ptp(get_durations([batch])) for batch in load_batches(metadata_only=True, **settings)])

    assert measure_duration_range() == measure_duration_range(num_buckets=4) > 1.2
    assert measure_duration_range(use_bucketing=True) < 0.2
    assert 0.2 < measure_duration_range(use_bucketing=True, num_buckets=4) < 0.7
    assert measure_duration_range(use_bucketing=True, shuffle=True) < 0.3


def test_duration_bins_without_batch_sizes_keep_longer_samples(load_batches):
    batches = load_batches(bucket_duration_bins=[0.5, 1])
    assert len(get_column(batches, "key")) == TRAIN_SAMPLE_COUNT
    assert all(len(set(np.searchsorted([0.5, 1], get_durations([batch])))) == 1 for batch in batches)


def test_bucket_batch_size_replaces_other_budgets_and_drops_longer_samples(load_batches):
    batches = load_batches(bucket_duration_bins=[0.5, 1], bucket_batch_size=[12, 5], batch_duration=1)
    assert get_max_batch_sizes(batches, 0.5) == (12, 5)
    assert max(get_durations(batches)) <= 1


@pytest.mark.parametrize("library", ["sentencepiece", "tokenizers"])
def test_token_counts_determine_2d_bins_and_filters(load_batches, project, caplog, library):
    if library == "sentencepiece":
        tokenizer = sentencepiece.SentencePieceProcessor(str(project / "data/tokenizer.model"))
    else:
        tokenizer = tokenizers.Tokenizer.from_file(str(project / "data/words.json"))
    unfiltered_batches = load_batches()
    token_counts = np.array([len(tokenizer.encode(text)) for text in get_column(unfiltered_batches, "text")])

    batches = load_batches(tokenizer, bucket_duration_bins=[[1, 4], [1, 8], [2, 10]], bucket_batch_size=[9, 6, 3])
    dropped_count = sum(token_counts > 10)
    assert 0 < dropped_count == TRAIN_SAMPLE_COUNT - len(get_column(batches, "key"))
    assert re.search(rf"dropped {dropped_count} \(.* h\) by drop_outliers", caplog.text)
    for batch in batches:
        max_token_count = batch["tokens"].shape[1]
        if max(get_durations([batch])) > 1 or max_token_count > 8:
            assert len(batch["key"]) <= 3
        else:
            assert len(batch["key"]) <= (6 if max_token_count > 4 else 9)

    tokens_per_second = token_counts / get_durations(unfiltered_batches)
    expected_count = sum(3 <= rate <= 9 for rate in tokens_per_second)
    assert len(get_column(load_batches(tokenizer, min_tps=3, max_tps=9), "key")) == expected_count
    assert len(get_column(load_batches(tokenizer, max_tps=9, pretokenize=False), "key")) == TRAIN_SAMPLE_COUNT


def test_multimodal_sampling_mixes_text_and_audio(project, tmp_path):
    for name, word_count in {"a_0.txt": 3, "a_1.txt": 3, "b_0.txt": 6, "b_1.txt": 6}.items():
        (tmp_path / name).write_text(f"{'w ' * word_count}\n" * 10)
    pair_paths = {"source_paths": f"{tmp_path}/a__OP_0..1_CL_.txt", "target_paths": f"{tmp_path}/b_{{0..1}}.txt"}
    text_entries = [
        {"type": "txt", "paths": tmp_path / "b_0.txt", "language": "nor"},
        {"type": "txt_pair", "source_language": "de", "target_language": "engl", **pair_paths},
    ]
    audio_entry = {"type": "nemo", "manifest_filepath": project / "data/dev", "tags": {"lang": "x"}}
    config = {
        "input_cfg": [audio_entry, *text_entries],
        "use_multimodal_sampling": True,
        "token_equivalent_duration": 0.1,
        "shuffle": True,
    }

    def load_multimodal_batches(**settings):
        return list(from_nemo_config(config | settings, tokenizer=AggregateTokenizer()))

    batches = load_multimodal_batches(batch_tokens=120, quadratic_factor=20, batch_duration=1)
    assert Counter(get_column(batches, "lang")) == {"x": 40, "nor": 10, "de": 20}
    for batch in batches:
        max_length = max(batch["audio"].shape[1] / 1600, batch["tokens"].shape[1], batch["target_tokens"].shape[1])
        assert len(batch["key"]) * (max_length + max_length**2 / 20) <= 120
        for row_index, language in enumerate(batch["lang"]):
            if language == "de":
                assert batch["tokens"][row_index, :3].tolist() == [2] * 3
                assert batch["target_tokens"][row_index].tolist() == [4] * 6
    bucketed_batches = load_multimodal_batches(bucket_duration_bins=[10, 20], bucket_batch_size=[7, 2])
    assert get_max_batch_sizes(bucketed_batches, 1) == (7, 2)
    text_batches = load_multimodal_batches(input_cfg=text_entries, batch_tokens=30, max_duration=20)
    for batch in text_batches:
        assert len(batch["key"]) * (batch["tokens_lens"] + batch["target_tokens_lens"]).max() <= 30
    input_batches = load_multimodal_batches(input_cfg=text_entries[1:], batch_tokens=30, measure_total_length=False)
    assert {len(batch["key"]) for batch in input_batches} == {10}


def test_groups_apply_weights_tags_and_temperatures(project, tmp_path):
    def build_entry(name, **settings):
        return {"type": "nemo", "manifest_filepath": str(project / "data" / name), **settings}

    members = [build_entry("de", weight=9, tags={"task": "inner"}), build_entry("no", weight=1)]
    (tmp_path / "group.yaml").write_text(yaml.safe_dump(members))
    group = {"type": "group", "weight": 4, "input_cfg": tmp_path / "group.yaml", "tags": {"task": "ast"}}
    config = {"input_cfg": [build_entry("train", weight=1, tags={"task": "asr"}), group]}
    assert measure_fractions(config) == {"train": 0.2, "de": 0.72, "no": 0.08}
    assert measure_fractions(config, "task") == {"asr": 0.2, "ast": 0.8}
    assert measure_fractions(config | {"reweight_temperature": 0.5}) == {"train": 1 / 3, "de": 0.5, "no": 1 / 6}
    assert measure_fractions(config | {"reweight_temperature": [1, 0]}) == {"train": 0.2, "de": 0.4, "no": 0.4}
    assert measure_fractions({"input_cfg": [build_entry("de"), build_entry("no")]}) == {"de": 0.8, "no": 0.2}
    message = "reweight_temperature: expected one value, or one for each of the 2 levels, got 3"
    with pytest.raises(SettingsError, match=message):
        measure_fractions(config | {"reweight_temperature": [1, 1, 1]})


def test_manifest_filepath_accepts_lists_patterns_and_weights(project):
    german = str(project / "data/de")
    norwegian = str(project / "data/no")
    pattern = str(project / "data/{de,no}")
    for value in ([german, norwegian], [[german], [norwegian]], f"{german},{norwegian}", pattern):
        assert measure_fractions({"manifest_filepath": value}) == {"de": 0.8, "no": 0.2}
    assert measure_fractions({"manifest_filepath": [[german, 1], [norwegian, 3.0]]}) == {"de": 0.25, "no": 0.75}


def test_tarred_datasets_are_read_as_data_and_as_noise(tmp_path, load_batches):
    first_manifest, first_tars = write_tarred_dataset(tmp_path / "first", 0)
    second_manifest, second_tars = write_tarred_dataset(tmp_path / "second", 6)
    first_config = {"manifest_filepath": first_manifest, "tarred_audio_filepaths": first_tars}
    assert_yields_samples(first_config, generate_keys(6))
    combined_config = {
        "manifest_filepath": [[first_manifest], [second_manifest]],
        "tarred_audio_filepaths": [[first_tars], [second_tars]],
    }
    assert_yields_samples(combined_config, generate_keys(12))
    entry = {"type": "nemo_tarred", "manifest_filepath": second_manifest, "tarred_audio_filepath": second_tars}
    assert_yields_samples({"input_cfg": [entry], "manifest_filepath": "???"}, generate_keys(6, 6))
    noisy_batches = load_batches(noise_path=first_config, noise_mix_prob=1)
    assert not np.array_equal(get_waveforms(noisy_batches)[0], get_waveforms(load_batches())[0])


def test_lhotse_and_parquet_sources_are_read(tmp_path):
    import lhotse
    import pyarrow.parquet

    write_manifest(tmp_path, 8)
    cuts = [lhotse.Recording.from_file(tmp_path / f"audio/{key}.flac").to_cut() for key in generate_keys(8)]
    cuts_path = tmp_path / "cuts.jsonl.gz"
    lhotse.CutSet(cuts).to_file(cuts_path)
    first_shar = tmp_path / "first"
    second_shar = tmp_path / "second"
    for directory, shar_cuts in [(first_shar, cuts[:4]), (second_shar, cuts[4:])]:
        directory.mkdir()
        lhotse.CutSet(shar_cuts).to_shar(directory, {"recording": "flac"})
    rows = [
        {"id": key, "sound": {"bytes": encode_audio_file(get_expected_pcm(key)), "path": None}, "said": key}
        for key in generate_keys(2, 8)
    ]
    table_path = tmp_path / "table.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), table_path)
    parquet_entry = {"type": "parquet", "manifest_filepath": table_path, "audio_field": "sound", "text_field": "said"}

    assert_yields_samples({"cuts_path": cuts_path}, generate_keys(8))
    assert_yields_samples({"shar_path": first_shar}, generate_keys(4))
    assert_yields_samples({"shar_path": [first_shar, second_shar]}, generate_keys(8))
    assert_yields_samples({"input_cfg": [{"type": "lhotse", "cuts_path": cuts_path}, parquet_entry]}, generate_keys(10))
    assert_yields_samples({"input_cfg": [{"type": "lhotse_shar", "shar_path": second_shar}]}, generate_keys(4, 4))
    assert_yields_samples({"shar_path": [[first_shar, 3], [second_shar, 0]]}, generate_keys(4))


def test_channel_selector_and_field_names_are_applied(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.full((800, 2), [0.25, 0.75]), SAMPLE_RATE)
    row = {"audio_filepath": "a.wav", "text": "no", "answer": "yes", "to": "de", "mic": 1}
    manifest = write_jsonl(tmp_path / "manifest.json", [row])
    config = {"manifest_filepath": manifest, "batch_size": 1}
    for selector, expected_amplitude in [(None, 0.5), (0, 0.25), ("mic", 0.75)]:
        [batch] = from_nemo_config(config | {"channel_selector": selector})
        assert batch["audio"].unique().tolist() == [expected_amplitude]
    entries = [{"type": "nemo", "manifest_filepath": manifest, "lang_field": "to"}]
    [batch] = from_nemo_config({"input_cfg": entries, "text_field": "answer", "batch_size": 1})
    assert (batch["text"], batch["lang"]) == (["yes"], ["de"])
    with pytest.raises(SettingsError, match="no row has the field 'anser'"):
        from_nemo_config(config | {"text_field": "anser"})


def test_rows_are_filtered_by_validation_status(tmp_path):
    soundfile.write(tmp_path / "a.wav", generate_tone(0.1), SAMPLE_RATE)
    fields_by_key = {"good": {"validation_status": "pass"}, "bad": {"validation_status": "fail"}, "unchecked": {}}
    rows = [{"key": key, "audio_filepath": "a.wav", **fields} for key, fields in fields_by_key.items()]
    config = {"manifest_filepath": write_jsonl(tmp_path / "manifest.json", rows), "batch_size": 3}
    assert get_column(from_nemo_config(config), "key") == ["good", "unchecked"]
    assert get_column(from_nemo_config(config | {"keep": "fail"}), "key") == ["bad", "unchecked"]
    assert get_column(from_nemo_config(config, filters="key != 'good'"), "key") == ["unchecked"]
    unfiltered_dataset = shardio.load_config(translate_nemo_config(config), "validation_status=null").dataset()
    assert get_column(unfiltered_dataset, "key") == list(fields_by_key)


def test_noise_reverb_and_speed_keys_enable_their_transforms(load_batches, project):
    clean_waveforms = get_waveforms(load_batches())
    noise_path = project / "data/noise"

    def load_waveform_pairs(**settings):
        return zip(clean_waveforms, get_waveforms(load_batches(**settings)), strict=True)

    def measure_changed_fraction(**settings):
        return np.mean([not np.array_equal(clean, augmented) for clean, augmented in load_waveform_pairs(**settings)])

    for clean, noisy in load_waveform_pairs(noise_path=noise_path, noise_snr=[7, 7], noise_mix_prob=1):
        assert 10 * np.log10(np.square(clean).sum() / np.square(noisy - clean).sum()) == pytest.approx(7, abs=0.1)
    assert 0.4 < measure_changed_fraction(noise_path=noise_path) < 0.6
    assert measure_changed_fraction(rir_path=noise_path) == 0
    assert 0.1 < measure_changed_fraction(rir_enabled=True, rir_prob=0.2) < 0.3
    assert 0.4 < measure_changed_fraction(rir_enabled=True, rir_path=noise_path) < 0.6
    factors = {round(len(clean) / len(perturbed), 1) for clean, perturbed in load_waveform_pairs(perturb_speed=True)}
    assert factors == {0.9, 1.0, 1.1}


def test_truncation_crops_audio_and_optionally_drops_text(load_batches):
    original_batches = load_batches()
    for offset_type, frames in [("start", slice(4800)), ("end", slice(-4800, None))]:
        batches = load_batches(truncate_duration=0.3, truncate_offset_type=offset_type)
        for cropped, original in zip(get_waveforms(batches), get_waveforms(original_batches), strict=True):
            assert np.array_equal(cropped, original[frames])
        assert get_column(batches, "text") == get_column(original_batches, "text")
    texts = get_column(load_batches(truncate_duration=0.3, keep_excessive_supervisions=False), "text")
    assert [bool(text) for text in texts] == [duration <= 0.3 for duration in get_durations(original_batches)]


def test_windows_cover_all_audio(load_batches):
    total_duration = sum(get_durations(load_batches()))
    assert sum(get_durations(load_batches(cut_into_windows_duration=0.5))) == pytest.approx(total_duration)
    overlapping_batches = load_batches(cut_into_windows_duration=0.5, cut_into_windows_hop=0.25)
    assert sum(get_durations(overlapping_batches)) > 1.5 * total_duration


def test_concatenation_inserts_gaps_and_merges_text(load_batches):
    original_batches = load_batches()
    batches = load_batches(concatenate_samples=True, concatenate_gap_seconds=0.2, concatenate_duration_factor=2)
    durations = get_durations(batches)
    gap_count = TRAIN_SAMPLE_COUNT - len(durations)
    assert sum(durations) == pytest.approx(sum(get_durations(original_batches)) + 0.2 * gap_count)
    assert 2 < max(durations) <= 4
    expected_words = " ".join(get_column(original_batches, "text")).split()
    assert sorted(" ".join(get_column(batches, "text")).split()) == sorted(expected_words)


@pytest.mark.parametrize(
    ("settings", "expected_lufs"),
    [({}, -25), ({"db_norm": -35}, -35), ({"db_norm": None}, -23.7)],
    ids=["default", "explicit", "disabled"],
)
def test_db_norm_sets_the_loudness_of_concatenated_samples(load_batches, settings, expected_lufs):
    batches = load_batches(concatenate_samples=True, concatenate_merge_supervisions=False, **settings)
    rows = zip(get_waveforms(batches), get_column(batches, "text"), strict=True)
    single_sample = next(waveform for waveform, texts in rows if len(texts) == 1)
    assert pyloudnorm.Meter(SAMPLE_RATE).integrated_loudness(single_sample) == pytest.approx(expected_lufs, abs=0.2)


def test_loader_defaults_come_from_the_config(project):
    config = {"manifest_filepath": project / "data/no", "batch_size": 8, "num_workers": 2, "pin_memory": True}
    dataset = from_nemo_config(config, tokenizer=project / "data/words.json", collate_fn=get_process_id)
    loader = shardio.Loader(dataset)
    assert len(set(loader) - {os.getpid()}) == 2
    assert loader._pin_memory
    assert set(shardio.Loader(dataset, num_workers=0)) == {os.getpid()}


def test_expandable_segments_are_enabled_unless_cuda_is_initialized(project, monkeypatch):
    config = {"manifest_filepath": project / "data/no", "batch_size": 8}
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    from_nemo_config(config | {"cuda_expandable_segments": False})
    assert not os.environ["PYTORCH_CUDA_ALLOC_CONF"]
    from_nemo_config(config)
    assert os.environ["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:True"
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    with pytest.warns(UserWarning, match="CUDA is already initialized"):
        from_nemo_config(config)


def test_example_config_is_accepted_as_a_file_an_object_or_a_section(project, tmp_path):
    path = project / "nemo.yaml"
    expected_keys = get_column(from_nemo_config(path), "key")
    assert Counter(key.partition("-")[0] for key in expected_keys) == {"utt": 50, "de": 22}
    translated_path = tmp_path / "translated.yaml"
    translated_path.write_text(translate_nemo_config(path).to_yaml())
    assert get_column(shardio.load_config(translated_path).dataset(), "key") == expected_keys
    assert len(get_column(from_nemo_config(str(path), section="validation_ds"), "key")) == 40
    root = OmegaConf.create(path.read_text().replace("data/", f"{project}/data/"))
    root_with_source_key = OmegaConf.to_container(root) | {"manifest_filepath": "unused"}
    for config in (root, root.model, root.model.train_ds, root_with_source_key):
        assert get_column(from_nemo_config(config), "key") == expected_keys


def test_unknown_keys_cause_one_warning_and_are_not_resolved(project):
    config = {"manifest_filepath": project / "data/no", "batch_size": 8, "use_lhotse": True, "shard_seed": "trng"}
    config |= {"lowpass_enabled": False, "lowpass_prob": 0.9, "max_cer": math.inf, "prompt_format": None}
    with warnings.catch_warnings(action="error"):
        from_nemo_config(config)
    with pytest.warns(UserWarning, match=r"ignored: shufle \(Did you mean 'shuffle'\?\), labels, trim$") as records:
        from_nemo_config(config | {"shufle": True, "labels": "${absent}", "trim": "???"})
    assert len(records) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lowpass_enabled": True}, "lowpass_enabled: this would change the data"),
        ({"prompt_format": "canary"}, "prompt_format: this would change the data"),
        ({"pad_min_duration": 1}, "pad_min_duration: this would change the data"),
        ({"max_tps": [1, 2]}, "max_tps must be a number"),
        ({"max_tps": 9}, "a tokenizer is required"),
        ({"manifest_filepath": "???"}, "manifest_filepath: a value is required"),
        ({"batch_size": "???"}, "batch_size: a value is required"),
        ({"batch_size": None}, "batch_size: a value is required"),
        ({"batch_size": "${nothing}"}, "batch_size: Interpolation key 'nothing' not found"),
        ({"bucket_batch_size": [1]}, "bucket_batch_size: it requires bucket_duration_bins"),
        ({"input_cfg": [{"type": "lhotse_share"}]}, "input_cfg.0.type: 'lhotse_share' is not supported. Did you mean"),
        ({"input_cfg": [{"type": "nemo"}]}, "input_cfg.0.manifest_filepath: a path"),
        ({"input_cfg": [{"type": "nemo", "extra_fields": [{}]}]}, "input_cfg.0.extra_fields: this would change"),
        ({"input_cfg": "recursive.yaml"}, "input_cfg: the limit is"),
        ({"manifest_filepath": ["a", "b"], "tarred_audio_filepaths": ["c"]}, "one for each of the 2 manifests"),
    ],
)
def test_invalid_or_unsupported_settings_raise(load_batches, tmp_path, monkeypatch, settings, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recursive.yaml").write_text("- {type: group, input_cfg: recursive.yaml}")
    with pytest.raises(SettingsError, match=re.escape(message)):
        load_batches(**settings)


def test_ambiguous_config_error_lists_the_sections():
    section = {"manifest_filepath": "a", "batch_size": 1}
    with pytest.raises(SettingsError, match=r"Pass section=, one of: model\.validation_ds, model\.test_ds"):
        from_nemo_config({"model": {"validation_ds": section, "test_ds": section}})
