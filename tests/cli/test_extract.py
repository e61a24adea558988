"""`shardio extract`: round trips through `pack`, file names and overwriting."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import soundfile

import shardio
from tests.support.cli import get_json_report, invoke_cli, list_samples
from tests.support.corpora import (
    SAMPLE_RATE,
    encode_audio_file,
    generate_keys,
    generate_tone,
    get_expected_pcm,
    read_directory,
    write_corpus,
    write_jsonl,
)
from tests.support.media_corpora import (
    MEDIA_CORPUS_TYPES,
    SEGMENTS,
    get_expected_features,
    to_comparable_samples,
    write_media_corpus,
)


def extract_and_repack(corpus, *options):
    """Extract `corpus` to the sibling directory `out`, run the suggested `pack` command, and open its result."""
    report = get_json_report("extract", corpus, corpus.parent / "out", *options)
    output_directory = corpus.parent / "repacked"
    _program, *arguments = shlex.split(report["pack"])
    arguments[arguments.index("DEST")] = output_directory
    invoke_cli(*arguments, "-j1")
    return shardio.Corpus(output_directory)


def assert_fields_preserved(original_samples, repacked_samples):
    """A repacked sample can have additional fields, such as its file's path."""
    pairs = zip(to_comparable_samples(original_samples), to_comparable_samples(repacked_samples), strict=True)
    for original, repacked in pairs:
        assert {name: repacked[name] for name in original} == original


@pytest.mark.parametrize("corpus_type", MEDIA_CORPUS_TYPES)
def test_round_trip_preserves_samples(tmp_path, corpus_type):
    corpus = write_media_corpus(corpus_type, tmp_path / "corpus")
    assert_fields_preserved(shardio.Corpus(corpus), extract_and_repack(corpus))
    if corpus_type == "external":
        files = read_directory(tmp_path / "out/audio")
        assert files.pop("complete.flac") == (tmp_path / "corpus.flac").read_bytes()
        assert files.keys() == {f"{key}.wav" for key in SEGMENTS if key != "complete"}


def test_round_trip_preserves_segments_indexed_by_byte_range(tmp_path):
    pcm = np.concatenate([get_expected_pcm(key) for key in generate_keys(100)])
    rows = []
    for file_name in ("long.wav", "long.flac"):
        soundfile.write(tmp_path / file_name, pcm, SAMPLE_RATE)
        rows += [{"audio_filepath": file_name, "offset": offset, "duration": 1} for offset in (0, 20)]
    invoke_cli("index", write_jsonl(tmp_path / "long.jsonl", rows), tmp_path / "corpus", "-j1")
    segments = [(sample["audio"] * 2**15).tolist() for sample in extract_and_repack(tmp_path / "corpus")]
    assert segments == [pcm[row["offset"] * SAMPLE_RATE :][:SAMPLE_RATE].tolist() for row in rows]


@pytest.mark.parametrize("keys", [["a", "b", "c"], ["a", "b"], ["c"]], ids=",".join)
def test_round_trip_preserves_samples_with_different_media_fields(tmp_path, keys):
    corpus = tmp_path / "corpus"
    with shardio.Writer(corpus) as writer:
        clean_audio = shardio.Audio(encode_audio_file(generate_tone(0.5)))
        writer.write("a", encode_audio_file(generate_tone(1)), clean=clean_audio)
        writer.write("b", encode_audio_file(generate_tone(2)), features=get_expected_features("utt-3"))
        writer.write("c", text="no media")
    original_samples = [shardio.Corpus(corpus)[key] for key in keys]
    assert_fields_preserved(original_samples, extract_and_repack(corpus, *(f"--key={key}" for key in keys)))


def test_file_names_are_unique_and_inside_the_output_directory(tmp_path):
    keys = ["../up", "/root", "a/b", "a_b", "A_B", "a_b~3", "", ".", "..", "é", "e\u0301", "É", "\0", "\udcff", "-rf"]
    keys += ["x" * 300, "y" + "x" * 300, "語" * 300]
    waveforms = [get_expected_pcm(key) for key in generate_keys(len(keys))]
    with shardio.Writer(tmp_path / "corpus") as writer:
        for key, waveform in zip(keys, waveforms, strict=True):
            writer.write(key, waveform, sample_rate=SAMPLE_RATE)
    invoke_cli("extract", tmp_path / "corpus", tmp_path / "out")

    rows = [json.loads(line) for line in (tmp_path / "out/manifest.jsonl").read_bytes().splitlines()]
    assert [row["key"] for row in rows] == keys
    output_paths = {path.casefold() for path in read_directory(tmp_path) if not path.startswith("corpus/")}
    assert output_paths == {"out/manifest.jsonl", *(f"out/{row['audio_filepath']}".casefold() for row in rows)}
    for row, expected in zip(rows, waveforms, strict=True):
        actual, _ = soundfile.read(tmp_path / "out" / row["audio_filepath"], dtype="int16")
        assert actual.tolist() == expected.tolist()


def test_stored_manifest_fields_do_not_crop_or_skip_samples_when_repacked(tmp_path):
    fields = {"audio_filepath": "long.wav", "offset": 0.5, "duration": 0.2, "_skipme": True}
    with shardio.Writer(tmp_path / "corpus") as writer:
        writer.write("a", encode_audio_file(generate_tone(1)), **fields)
    [sample] = extract_and_repack(tmp_path / "corpus")
    assert len(sample["audio"]) == SAMPLE_RATE
    assert sample["duration"] == 1
    assert {name: sample[f"source_{name}"] for name in fields} == fields


def test_unknown_key_writes_nothing(small_corpus):
    with pytest.raises(shardio.SettingsError, match="the key 'absent'"):
        invoke_cli("extract", small_corpus, "out", "--key", "utt-0", "--key", "absent")
    assert not Path("out").exists()


def test_replacing_files_requires_overwrite_and_does_not_follow_symlinks(small_corpus, tmp_path):
    invoke_cli("extract", small_corpus, "out", "-n1")
    Path("out/manifest.jsonl").unlink()
    with pytest.raises(shardio.SettingsError, match=r"utt-0\.flac already exists"):
        invoke_cli("extract", small_corpus, "out")
    link_target = tmp_path / "target"
    link_target.write_text("unchanged")
    Path("out/audio/utt-1.flac").symlink_to(link_target)
    invoke_cli("extract", small_corpus, "out", "--overwrite")
    assert link_target.read_text() == "unchanged"
    assert len(read_directory("out")) == 4


def test_round_trip_on_an_object_store(s3_url, minio):
    options = ["--storage-options", json.dumps(minio.options)]
    write_corpus(f"{s3_url}/corpus", 5, storage_options=minio.options)
    invoke_cli("extract", f"{s3_url}/corpus", f"{s3_url}/out", *options)
    invoke_cli("pack", f"{s3_url}/out/manifest.jsonl", f"{s3_url}/repacked", "-j1", *options)
    expected_rows = list_samples(f"{s3_url}/corpus", "-f", "duration", *options)
    assert list_samples(f"{s3_url}/repacked", "-f", "duration", *options) == expected_rows
