"""`pack` with corpora as sources: merge, subset, reshuffle and compaction."""

import json
import shutil

import numpy as np
import pytest

import shardio
from shardio import BadSampleError, CorpusError, SettingsError
from tests.support.cli import get_json_report
from tests.support.corpora import encode_audio_file, read_directory, write_corpus, write_jsonl, write_manifest
from tests.support.media import generate_chirp
from tests.support.operations import assert_same_samples, iterate_crashes, read_keys


@pytest.fixture
def first(tmp_path):
    return write_corpus(tmp_path / "first", 12, shard_size="60kB")


@pytest.fixture
def second(tmp_path):
    return write_corpus(tmp_path / "second", 6, start=12)


def test_merge_copies_bytes_and_annotations_without_decoding(first, second, tmp_path, monkeypatch):
    keys = read_keys(first)
    shardio.annotate(first, {key: {"wer": 0.5, "codes": np.arange(index + 1)} for index, key in enumerate(keys)})
    with monkeypatch.context() as patch:
        patch.setattr("shardio.audio.convert.Recording.__init__", None)
        result = shardio.pack([first, second], tmp_path / "merged", jobs=1)

    assert_same_samples(shardio.Corpus(tmp_path / "merged"), shardio.Corpus([first, second]))
    assert "sidecars" not in result.manifest.tables
    assert shardio.verify(tmp_path / "merged").ok


@pytest.mark.parametrize("name", ["corpus", "multi_field_corpus", "text_corpus", "conversation_corpus"])
def test_copy_has_the_same_samples(name, request, tmp_path):
    corpus = shardio.Corpus(request.getfixturevalue(name))
    shardio.pack(corpus, tmp_path / "copy", jobs=1)
    assert_same_samples(shardio.Corpus(tmp_path / "copy"), corpus)


def test_copy_of_one_shard_is_byte_identical(second, tmp_path):
    shardio.pack(second, tmp_path / "copy", jobs=1)
    assert read_directory(tmp_path / "copy") == read_directory(second)


def test_where_and_shuffle(first, second, tmp_path):
    samples = list(shardio.Corpus([first, second]))
    limit = int(np.median([len(sample["audio"]) for sample in samples]))
    expected = [sample["key"] for sample in samples if len(sample["audio"]) < limit]
    arguments = ("--where", f"audio_lens < {limit}", "--shuffle", "-j1")
    assert get_json_report("pack", f"{tmp_path}/{{first,second}}", tmp_path / "out", *arguments)["samples"] == 9
    assert read_keys(tmp_path / "out") != expected
    assert sorted(read_keys(tmp_path / "out")) == sorted(expected)


def test_corpora_mix_with_other_sources_and_append(first, second, tmp_path):
    manifest = write_manifest(tmp_path / "raw", 3, start=18)
    shardio.pack([second, manifest, [{"key": "text", "text": "only"}]], first, append=True, jobs=1)
    assert len(read_keys(first)) == 22
    assert read_keys(first)[12:18] == read_keys(second)


def test_duplicate_keys_are_listed_or_prefixed(second, tmp_path):
    copy = shutil.copytree(second, tmp_path / "de" / "second")
    with pytest.raises(BadSampleError, match=r"(?s)6 bad rows.*duplicate key.*prefix_keys=True"):
        shardio.pack([second, copy], tmp_path / "out", jobs=1)
    shardio.pack([second, copy], tmp_path / "out", prefix_keys=True, jobs=1)
    expected = [prefix + key for prefix in ("second/", "de/second/") for key in read_keys(second)]
    assert read_keys(tmp_path / "out") == expected


def test_keys_that_are_paths_get_no_suffix(tmp_path):
    for name, value in (("a", 0), ("b", 1)):
        sample = {"key": "1.wav", "audio": np.full(800, value, np.int16), "sample_rate": 8000, "path": "1.wav"}
        shardio.pack([sample], tmp_path / name, jobs=1)
    assert shardio.pack(f"{tmp_path}/[ab]", tmp_path / "out", check=False, jobs=1).status == "refused"


def test_source_is_replaced_only_with_overwrite(first):
    expected = list(shardio.Corpus(first))
    files = read_directory(first)
    with pytest.raises(CorpusError, match="already exists"):
        shardio.pack(first, first, jobs=1)
    with pytest.raises(SettingsError, match="overlaps the source"):
        shardio.pack(first, first, in_place=True, overwrite=True, jobs=1)
    assert read_directory(first) == files
    assert shardio.pack(first, first, overwrite=True, jobs=1).manifest.shard_count == 1
    assert_same_samples(shardio.Corpus(first), expected)


def test_compaction_does_not_undo_a_later_annotation(first):
    snapshot = shardio.Corpus(first)
    shardio.annotate(first, {read_keys(first)[0]: {"wer": 1}})
    with pytest.raises(CorpusError):
        shardio.pack(snapshot, first, overwrite=True, jobs=1)
    assert shardio.Corpus(first)[0]["wer"] == 1


def test_corrupt_sample_is_a_bad_row(second, tmp_path):
    with (second / "shard-000000.tar").open("r+b") as file:
        file.seek(600)
        file.write(b"corrupt")
    with pytest.raises(BadSampleError, match=r"utt-12.*does not match its checksum"):
        shardio.pack(second, tmp_path / "out", jobs=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": "txet == 'a'"}, "no sample has the field 'txet'"),
        ({"where": "duration > 1000"}, "selects no sample"),
        ({"import_options": shardio.ImportOptions(text_field="a")}, "do not apply to corpora"),
    ],
)
def test_invalid_options_write_nothing(second, tmp_path, options, message):
    with pytest.raises(SettingsError, match=message):
        shardio.pack(second, tmp_path / "out", jobs=1, **options)
    assert not (tmp_path / "out").exists()


def test_where_requires_corpora(second, manifest, tmp_path):
    with pytest.raises(SettingsError, match=r"train\.jsonl is not a corpus"):
        shardio.pack([second, manifest], tmp_path / "out", where="duration > 0")


@pytest.mark.parametrize("container", [("WAV", "PCM_16"), ("FLAC", "PCM_24"), ("OGG", "OPUS")])
def test_indexed_segments_are_cut(container, tmp_path):
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw/a.wav").write_bytes(encode_audio_file(generate_chirp(3), *container))
    rows = [{"key": f"{offset}", "audio_filepath": "a.wav", "offset": offset, "duration": 1} for offset in (0, 1.5)]
    manifest = write_jsonl(tmp_path / "raw/rows.jsonl", [*rows, {"key": "all", "audio_filepath": "a.wav"}])
    shardio.pack(manifest, tmp_path / "index", in_place=True, jobs=1)
    shardio.pack(tmp_path / "index", tmp_path / "second-index", in_place=True, jobs=1)
    assert shardio.pack(tmp_path / "second-index", tmp_path / "packed", jobs=1).segment_count == 2
    expected = list(shardio.Corpus(tmp_path / "index"))
    shutil.rmtree(tmp_path / "raw")
    assert_same_samples(shardio.Corpus(tmp_path / "packed"), expected, atol=2**-15 * (container[0] == "OGG"))


def test_conversion_matches_that_of_the_files(tmp_path):
    manifest = write_manifest(tmp_path / "raw", 3)
    shardio.pack(manifest, tmp_path / "corpus", jobs=1)
    for name, source in (("a", manifest), ("b", tmp_path / "corpus")):
        shardio.pack(source, tmp_path / name, codec="wav", sample_rate=8000, jobs=1)
    assert read_directory(tmp_path / "a") == read_directory(tmp_path / "b")


def test_from_and_to_an_object_store(first, tmp_path, minio, s3_url):
    get_json_report("pack", first, s3_url, "--storage-options", json.dumps(minio.options), "-j1")
    shardio.pack(s3_url, tmp_path / "by-url", storage_options=minio.options, jobs=1)
    shardio.pack(shardio.Corpus(s3_url, minio.options), tmp_path / "by-object", jobs=1)
    for name in ("by-url", "by-object"):
        assert_same_samples(shardio.Corpus(tmp_path / name), shardio.Corpus(first))


@pytest.mark.parametrize("is_remote", [False, True])
def test_killed_compaction_leaves_the_old_or_the_new_corpus(is_remote, request, tmp_path):
    storage_options = request.getfixturevalue("minio").options if is_remote else None
    root = request.getfixturevalue("s3_url") if is_remote else tmp_path
    settings = {"overwrite": True, "jobs": 1}
    for attempt, crash in iterate_crashes():
        url = f"{root}/{attempt}"
        old_keys = read_keys(write_corpus(url, 3, storage_options=storage_options), storage_options)
        settings["where"] = f"key != {old_keys[0]!r}"
        with crash:
            shardio.pack(url, url, storage_options=storage_options, **settings)
        assert read_keys(url, storage_options) in (old_keys, old_keys[1:])
        shardio.pack(url, url, storage_options=storage_options, **settings)
        assert read_keys(url, storage_options) == old_keys[1:]
    assert attempt > 5
