"""The NeMo keys that select samples or set their proportions."""

import re
import shutil
from collections import Counter

import numpy as np
import pytest
import soundfile
import yaml

import shardio
from shardio import Mix, SettingsError, Source, Writer, from_nemo_config
from shardio.config import translate_nemo_config
from tests.support.corpora import generate_keys, write_jsonl, write_manifest

FILTER_BINS = [[0.5, 10], [0.5, 20], [1, 15], [1, 30], [1.5, 25]]


def load_keys(config, **overrides):
    dataset = from_nemo_config({"batch_size": 500, "metadata_only": True} | config, **overrides)
    return [key for batch in dataset for key in batch["key"]]


def count_by_source(config):
    return Counter(key.partition("-")[0] for key in load_keys(config))


def build_entry(project, name, **settings):
    """`de` has 60 samples, and `no` has 15."""
    return {"type": "nemo", "manifest_filepath": str(project / "data" / name), **settings}


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    directory = tmp_path_factory.mktemp("selection")
    soundfile.write(directory / "a.wav", np.zeros(160), 16000)
    values = {"low": 1, "high": 9.5, "true": True, "string": "x", "null": None, "list": [1]}
    rows = [{"key": key, "audio_filepath": "a.wav", "snr": value} for key, value in values.items()]
    rows.append({"key": "missing", "audio_filepath": "a.wav"})
    return write_jsonl(directory / "manifest.json", rows)


@pytest.mark.parametrize(
    ("condition", "expected_keys"),
    [
        ("x", "string missing"),
        ("yes", "low true missing"),
        ({"gt": 1, "le": 9.5}, "high missing"),
        ({"lt": 5, "keep_if_missing": False}, "low true"),
        ({"neq": "x"}, "low high true null missing"),
        ({"in": [9.5, "x"]}, "high string missing"),
        ({"keep_if_missing": False}, "low high true string null list"),
    ],
)
def test_custom_field_filter_selects_samples(manifest, condition, expected_keys):
    config = {"manifest_filepath": manifest, "custom_field_filter": {"snr": condition}}
    assert load_keys(config) == load_keys(config, filters=["key != ''"]) == expected_keys.split()


def test_custom_field_filter_sees_tags_and_warns_about_an_absent_field(project, caplog):
    entries = [build_entry(project, name, tags={"verified": name == "de"}) for name in ("de", "no")]
    config = {"input_cfg": entries, "custom_field_filter": {"verified": True, "verifed": False}}
    assert count_by_source(config) == {"de": 60}
    assert "no sample has that field. Did you mean 'verified'?" in caplog.text


def test_default_validation_status_warns_when_it_drops_samples(project, caplog):
    entries = [build_entry(project, "de", tags={"validation_status": "passed"}), build_entry(project, "no")]
    assert count_by_source({"input_cfg": entries}) == {"no": 15}
    assert re.search(r"WARNING.*dropped 60 .* by validation_status", caplog.text)


def test_filter_duration_bins_uses_only_the_bins_of_the_lowest_duration(tmp_path):
    lengths = [(seconds, count) for seconds in (0.25, 0.5, 0.75, 1.5, 1.75) for count in (10, 20, 21, 25, 26, 31)]
    with Writer(tmp_path, codec="wav") as writer:
        writer.write("text", text="a" * 99)
        for seconds, count in lengths:
            audio = np.zeros(int(16000 * seconds), np.int16)
            writer.write(f"{seconds} {count}", audio, sample_rate=16000, text="a" * count)
    config = {"manifest_filepath": tmp_path, "filter_duration_bins": FILTER_BINS}
    max_counts = {0.25: 20, 0.5: 20, 0.75: 30, 1.5: 25, 1.75: 0}
    expected_keys = ["text", *(f"{seconds} {count}" for seconds, count in lengths if count <= max_counts[seconds])]
    assert load_keys(config, tokenizer=str.encode) == expected_keys
    rate_limited_keys = load_keys(config | {"max_tps": [20, 80, 99, 30, "inf"]}, tokenizer=str.encode)
    assert set(expected_keys) - set(rate_limited_keys) == {"0.25 10", "0.75 25", "0.75 26"}


def test_repetitions_multiply_and_fractional_passes_continue(project, tmp_path):
    members = [build_entry(project, "de", repetitions="1/4"), build_entry(project, "no", repetitions=1.5)]
    disabled_group = {"type": "group", "input_cfg": [build_entry(project, "absent", repetitions=0)]}
    entries = [{"type": "group", "repetitions": 2, "input_cfg": members}, disabled_group]
    config = {"input_cfg": entries, "sampling_mode": "finite_epochs", "batch_size": 8, "metadata_only": True}
    assert count_by_source(config) == {"de": 30, "no": 45}
    (tmp_path / "translated.yaml").write_text(translate_nemo_config(config).to_yaml())
    loader = shardio.load_config(tmp_path / "translated.yaml").loader()
    counts = Counter(key for _ in range(2) for batch in loader for key in batch["key"])
    assert Counter((key[:2], count) for key, count in counts.items()) == {("de", 1): 60, ("no", 6): 15}
    with pytest.raises(SettingsError, match="repetitions cannot be combined with weights"):
        shardio.Dataset(Mix([Source(project / "data/no", repetitions=2)], epoch_size=5), batch_size=1)


def test_force_finite_reads_each_sample_once(project):
    entries = [build_entry(project, name, weight=weight) for name, weight in [("de", 1), ("no", 9), ("absent", 0)]]
    assert count_by_source({"input_cfg": entries, "force_finite": True}) == {"de": 60, "no": 15}


def test_reweight_temperature_applies_only_inside_input_cfg(project, tmp_path):
    paths = [[project / "data/de", 4], [project / "data/no", 1]]
    with pytest.warns(UserWarning, match=r"reweight_temperature \(without input_cfg\)"):
        assert count_by_source({"manifest_filepath": paths, "reweight_temperature": 0}) == {"de": 60, "no": 15}
    members = [build_entry(project, "de", weight=4), build_entry(project, "no", weight=1)]
    (tmp_path / "inner.yaml").write_text(yaml.safe_dump(members))
    (tmp_path / "outer.yaml").write_text("- {type: group, input_cfg: inner.yaml, reweight_temperature: [0]}")
    assert count_by_source({"input_cfg": tmp_path / "outer.yaml"}) == {"de": 38, "no": 37}


def test_shar_path_mapping_reads_the_listed_files(tmp_path):
    import lhotse

    write_manifest(tmp_path, 4)
    cuts = [lhotse.Recording.from_file(tmp_path / f"audio/{key}.flac").to_cut() for key in generate_keys(4)]
    lhotse.CutSet(cuts).to_shar(tmp_path, {"recording": "flac"}, shard_size=2)
    (tmp_path / "other").mkdir()
    for index in range(2):
        shutil.move(tmp_path / f"cuts.00000{index}.jsonl.gz", tmp_path / f"other/part_{index}.jsonl.gz")
        rows = [{"cut_id": cut.id, "score": index} for cut in cuts[2 * index : 2 * index + 2]]
        write_jsonl(tmp_path / f"scores_{index}.jsonl", rows)
    shar_path = {
        "cuts": f"{tmp_path}/other/part__OP_0..1_CL_.jsonl.gz",
        "recording": f"{tmp_path}/recording.{{000000..000001}}.tar",
        "score": [tmp_path / "scores_0.jsonl", tmp_path / "scores_1.jsonl"],
    }
    for config in ({"shar_path": shar_path}, {"input_cfg": [{"type": "lhotse_shar", "shar_path": shar_path}]}):
        [batch] = from_nemo_config(config | {"batch_size": 4})
        assert (batch["key"], batch["score"]) == (generate_keys(4), [0, 0, 1, 1])
        assert batch["audio_lens"].tolist() == [cut.num_samples for cut in cuts]
    with pytest.raises(SettingsError, match="'score' has 1 files, but there are 2 cuts files"):
        load_keys({"shar_path": shar_path | {"score": tmp_path / "scores_0.jsonl"}})


@pytest.mark.parametrize(
    ("settings", "entry_settings", "message"),
    [
        ({"excluded_manifest_lines": [3]}, {}, "excluded_manifest_lines: this would change the data"),
        ({"audio_token_estimator": {"subsampling": []}}, {}, "set token_equivalent_duration"),
        ({"batch_output_tokens": 9}, {}, "batch_output_tokens: this would change the data"),
        ({"use_packed_sequence_sampling": True}, {}, "use_packed_sequence_sampling: shardio does not implement it"),
        ({"max_wer": 0.2}, {}, "max_wer: this may change the data"),
        ({"min_snr": 0}, {}, "min_snr: this may change the data"),
        ({"trim_silence": True}, {}, "trim_silence: this may change the data"),
        ({"repetitions": 2}, {}, "Set it on the entries of input_cfg"),
        ({}, {"max_duration": 2}, "input_cfg.0.max_duration: it has no effect here"),
        ({}, {"repetitions": -1}, "input_cfg.0.repetitions: expected a number"),
        ({}, {"repetitions": 0}, "at least one entry needs repetitions"),
        ({}, {"repetitions": 2, "weight": 1}, "weight: it cannot be combined with repetitions"),
        ({"shar_path": {"recording": "a.tar"}, "input_cfg": None}, {}, "shar_path.cuts: a path"),
        ({"filter_duration_bins": [[2, 9], [1, 9]]}, {}, "filter_duration_bins: expected a non-empty, ascending"),
        ({"filter_duration_bins": FILTER_BINS}, {}, "a tokenizer is required"),
        ({"custom_field_filter": {"snr": {"gte": 1}}}, {}, "custom_field_filter.snr: unknown operator 'gte'"),
        ({"custom_field_filter": {"snr": {"gt": "1"}}}, {}, "gt must be a number"),
        ({"custom_field_filter": {"snr": [1, 2]}}, {}, "eq must be a boolean, a number or a string"),
    ],
)
def test_invalid_or_unsupported_keys_raise(project, settings, entry_settings, message):
    with pytest.raises(SettingsError, match=re.escape(message)):
        load_keys({"input_cfg": [build_entry(project, "no", **entry_settings)]} | settings)
