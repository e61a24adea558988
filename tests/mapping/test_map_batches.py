"""`map_batches` in one process: what it stores, what it recomputes, and invalid input."""

import numpy as np
import pytest
import torch

import shardio
from shardio.corpus.operations.verify import verify
from shardio.errors import MapError, SettingsError
from shardio.transforms import Concatenate, Speed, Truncate, Windows
from tests.support.cli import get_json_report, invoke_cli
from tests.support.corpora import (
    SAMPLE_RATE,
    flip_bit,
    generate_keys,
    get_expected_pcm,
    read_index_rows,
    write_corpus,
    write_manifest,
)


@pytest.fixture
def small_corpus(tmp_path):
    return write_corpus(tmp_path / "corpus", 12, shard_size="60kB")


def run_job(corpus, function, name="job", overwrite=False, **settings):
    dataset = shardio.Dataset(corpus, **{"batch_size": 4} | settings)
    return shardio.map_batches(dataset, function, name=name, overwrite=overwrite)


def read_values(corpus, name):
    return {sample["key"]: sample.get(name) for sample in shardio.Corpus(corpus)}


def measure_lengths(batch):
    return {"length": batch["audio_lens"]}


def get_expected_lengths(count=12, start=0):
    return {key: len(get_expected_pcm(key)) for key in generate_keys(count, start)}


def test_stores_fields_and_unpadded_arrays_and_audio(small_corpus):
    def compute_features(batch):
        assert not torch.is_grad_enabled()
        audio = batch["audio"]
        return {
            "frames": torch.stack([audio, -audio], -1)[:, ::100],
            "frames_lens": batch["audio_lens"] // 100,
            "half": shardio.Audio(audio / 2, SAMPLE_RATE),
            "half_lens": batch["audio_lens"],
            "embedding": audio[:, :3].half(),
            "words": [text.split() for text in batch["text"]],
            "first": audio[:, 0],
        }

    loader = shardio.Loader(shardio.Dataset(small_corpus, batch_duration=2), device="cpu", num_threads=2)
    report = shardio.map_batches(loader, compute_features)
    assert (report.name, report.computed, report.is_published, loader.epoch) == ("compute_features", 12, True, 0)
    for sample in shardio.Corpus(small_corpus):
        audio = sample["audio"]
        np.testing.assert_array_equal(sample["frames"], np.stack([audio, -audio], -1)[::100][: len(audio) // 100])
        np.testing.assert_array_equal(sample["half"], audio / 2)
        np.testing.assert_array_equal(sample["embedding"], audio[:3].astype(np.float16), strict=True)
        assert (sample["words"], sample["first"]) == (["text", "of", sample["key"]], audio[0])
    assert verify(small_corpus).ok
    assert not (small_corpus / "staging").exists()
    assert shardio.map_batches(loader, compute_features).computed == 0


def test_computes_only_appended_samples_even_if_the_function_returned_none(small_corpus):
    def compute_even_samples(batch):
        return [{"codes": np.arange(2)} if int(key[4:]) % 2 == 0 else None for key in batch["key"]]

    assert run_job(small_corpus, compute_even_samples).computed == 12
    write_corpus(small_corpus, 3, start=12, append=True)
    assert run_job(small_corpus, compute_even_samples).computed == 3
    assert [codes is not None for codes in read_values(small_corpus, "codes").values()] == [True, False] * 7 + [True]
    shardio.annotate(small_corpus, remove="codes")
    assert run_job(small_corpus, compute_even_samples).computed == 8


def test_weighted_mix_with_a_filter_computes_each_selected_sample_once(small_corpus, tmp_path):
    other_corpus = write_corpus(tmp_path / "other", 5, start=20)
    mix = shardio.Mix([shardio.Source(small_corpus, weight=1), shardio.Source(other_corpus, weight=9)])
    assert run_job(mix, measure_lengths, filters=["key != 'utt-21'"]).computed == 16
    assert read_values(small_corpus, "length") == get_expected_lengths()
    assert read_values(other_corpus, "length") == get_expected_lengths(5, 20) | {"utt-21": None}
    assert run_job(mix, measure_lengths).computed == 1


def test_rows_are_matched_by_key_after_a_collate_fn(small_corpus):
    def measure_samples(samples):
        return [{"length": len(sample["audio"])} for sample in samples]

    with pytest.raises(MapError, match="return 'key'"):
        run_job(
            small_corpus,
            lambda audio: {"length": list(map(len, audio))},
            collate_fn=lambda samples: [sample["audio"] for sample in samples],
        )
    run_job(small_corpus, measure_samples, collate_fn=lambda samples: samples[::-1])
    assert read_values(small_corpus, "length") == get_expected_lengths()


def test_returning_the_batch_stores_only_what_changed(small_corpus):
    run_job(small_corpus, lambda batch: batch | measure_lengths(batch))
    assert shardio.Corpus(small_corpus).to_arrow("_map.job").to_pylist()[0] == {"_map.job": ["length"]}


def test_job_marker_is_returned_only_on_request(small_corpus):
    run_job(small_corpus, measure_lengths)
    corpus = shardio.Corpus(small_corpus)
    for output in (
        next(iter(shardio.Dataset(small_corpus, batch_size=2))),
        corpus[0],
        repr(corpus),
        corpus.to_arrow().column_names,
        invoke_cli("ls", small_corpus).stdout,
        invoke_cli("ls", small_corpus, "--where", "length > 0").stdout,
        invoke_cli("info", small_corpus).stdout,
    ):
        assert "length" in output
        assert "_map.job" not in output
    batch = next(iter(shardio.Dataset(small_corpus, batch_size=1, fields=["_map.job"])))
    assert batch["_map.job"] == [["length"]]


def test_other_values_are_replaced_only_with_overwrite(small_corpus):
    def create_function(value):
        return lambda batch: {"codes": [value if key != "utt-0" or value.sum() else None for key in batch["key"]]}

    with pytest.raises(MapError, match=r"12 samples, such as 'utt-0'.* 'text' .*overwrite=True"):
        run_job(small_corpus, lambda batch: {"text": batch["key"]})
    run_job(small_corpus, create_function(np.ones(2)), name="v1")
    with pytest.raises(MapError, match="'codes' that the job 'v2' did not write"):
        run_job(small_corpus, create_function(np.zeros(2)), name="v2")
    run_job(small_corpus, create_function(np.zeros(2)), name="v2", overwrite=True)
    first_codes, *other_codes = read_values(small_corpus, "codes").values()
    assert first_codes is None
    assert not np.any(other_codes)
    assert run_job(small_corpus, create_function(np.ones(2)), name="v1", overwrite=True).computed == 12


@pytest.mark.parametrize(
    ("create_output", "message"),
    [
        (lambda: 1 / 0, "the function raised ZeroDivisionError"),
        (lambda: {"length": [1]}, "'length' has 1 rows, but the batch has 4"),
        (lambda: [{}], "the list has 1 rows"),
        (lambda: {"length": "four"}, "must be a list"),
        (lambda: torch.ones(4), "expected a dict"),
        (lambda: {"length": list("four")}, "'length' is a string for the sample 'utt-4', but a number for 'utt-0'"),
        (lambda: {"length": torch.ones(4, 2)}, "a 1-D array of float32"),
        (lambda: {"codes": torch.ones(4, 2), "codes_lens": [1, 2, 3, 1]}, "integers from 0 to 2"),
        (lambda: {"audio": torch.ones(4, 2)}, "was packed"),
        (lambda: {"audio_lens": [1] * 4}, "reserved"),
        (lambda: {"other": [object()] * 4}, "not JSON serializable"),
        (lambda: {"key": list("four")}, "Do not change 'key'"),
    ],
)
def test_invalid_output_names_the_keys_and_keeps_finished_results(small_corpus, create_output, message):
    with pytest.raises(MapError, match=message) as error:
        run_job(
            small_corpus,
            lambda batch: create_output() if "utt-4" in batch["key"] else measure_lengths(batch),
            shuffle=False,
        )
    assert "utt-4" in error.value.keys
    assert "'utt-4'" in str(error.value)
    assert set(read_values(small_corpus, "length").values()) == {None}
    assert run_job(small_corpus, measure_lengths).computed == 8
    assert read_values(small_corpus, "length") == get_expected_lengths()


def test_type_must_match_the_published_results(small_corpus):
    run_job(small_corpus, measure_lengths)
    write_corpus(small_corpus, 1, start=12, append=True)
    with pytest.raises(MapError, match="a string for the sample 'utt-12', but a number for 'utt-0'"):
        run_job(small_corpus, lambda batch: {"length": batch["key"]})


def test_padded_array_without_lengths_is_rejected(small_corpus):
    with pytest.raises(MapError, match="'copy_lens'"):
        run_job(small_corpus, lambda batch: {"copy": batch["audio"]})


@pytest.mark.parametrize("transform", [Speed(), Truncate(0.1), Windows(0.1), Concatenate()])
def test_length_transforms_are_rejected(small_corpus, transform):
    with pytest.raises(SettingsError, match=type(transform).__name__):
        run_job(small_corpus, measure_lengths, transforms=[transform], batch_duration=9, fields=["audio"])


def test_invalid_arguments_are_rejected(small_corpus, tmp_path):
    for name in (None, "a/b"):
        with pytest.raises(SettingsError, match="name"):
            run_job(small_corpus, lambda batch: None, name=name)
    with pytest.raises(SettingsError, match="shardio index"):
        run_job(write_manifest(tmp_path, 2), measure_lengths)
    shardio.annotate(small_corpus, {"utt-0": {"alt_text": [{"text": "other", "lang": "de"}]}})
    with pytest.raises(SettingsError, match="alt_text"):
        run_job(small_corpus, measure_lengths, fields=shardio.Fields(alt_text=True))


def test_corrupt_sample_is_skipped_and_retried(small_corpus):
    offset = read_index_rows(small_corpus, 0)[1]["_media"]["audio"]["offset"] + 99
    flip_bit(small_corpus / "shard-000000.tar", offset)
    for expected_count in (11, 0):
        report = run_job(small_corpus, measure_lengths, max_bad_samples=1)
        assert (report.computed, report.skipped) == (expected_count, 1)
    flip_bit(small_corpus / "shard-000000.tar", offset)
    assert run_job(small_corpus, measure_lengths).computed == 1
    assert read_values(small_corpus, "length") == get_expected_lengths()


def test_subcommand_imports_the_function_from_the_working_directory(small_corpus, tmp_path, monkeypatch):
    (tmp_path / "mapped_functions.py").write_text("def measure(batch): return {'length': batch['audio_lens']}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(small_corpus)  # This restores `sys.path` afterwards.
    (tmp_path / "config.yaml").write_text("corpus: corpus\nfilters: [key != 'utt-0']")
    report = get_json_report("map", "config.yaml", "mapped_functions:measure", "--where", "key != 'utt-1'")
    assert report == {"name": "measure", "selected": 10, "computed": 10, "skipped": 0, "published": True}
    assert get_json_report("map", "corpus", "mapped_functions:measure", "--device", "cpu")["computed"] == 2
    assert read_values(small_corpus, "length") == get_expected_lengths()
    for reference in ("mapped_functions", "mapped_functions:absent", "absent_module:measure"):
        with pytest.raises(SettingsError, match=reference):
            get_json_report("map", "corpus", reference)
