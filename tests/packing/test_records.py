"""Each kind of record through `pack`, and the scan, the PCM cache and the scratch directory."""

import io
import os
import subprocess
import sys
import tarfile
import tempfile
import tracemalloc

import numpy as np
import pytest
import soundfile

from shardio import ImportOptions, SettingsError
from shardio.audio.decode import decode_audio
from shardio.importers.record import Array, Audio, DerivedBlob, FileRange, Operation, Record
from shardio.packing import scan
from shardio.packing.pack import PackSettings, pack
from shardio.packing.pcm_cache import PcmCacheEntry
from shardio.packing.scratch import create_scratch_directory
from tests.support.corpora import (
    SAMPLE_RATE,
    build_cli_command,
    encode_audio_file,
    generate_keys,
    get_expected_pcm,
    read_directory,
    run_cli,
    write_jsonl,
    write_manifest,
)
from tests.support.media import assert_same_media, generate_chirp, read_corpus_media

TEXT_ONLY_OPTIONS = ImportOptions(format="nemo", audio_field="")
KALDI_RECORDING_COUNT = 3
KALDI_SEGMENT_COUNT = 42


@pytest.fixture
def pack_records(monkeypatch, tmp_path):
    """A function that packs `(key, media, fields)` tuples into `tmp_path / "corpus"`, without an importer."""

    def pack_samples(samples, **options):
        records = [Record("manifest", line, *sample) for line, sample in enumerate(samples, 1)]
        monkeypatch.setattr("shardio.packing.pack.read_sources", lambda *_: iter(records))
        return pack("manifest", tmp_path / "corpus", jobs=1, **options)

    return pack_samples


@pytest.fixture
def kaldi_directory(tmp_path):
    """Segments that cycle through the recordings. Each recording's command logs its runs to `tmp_path / "runs"`."""
    directory = tmp_path / "kaldi"
    directory.mkdir()
    with (directory / "wav.scp").open("w") as file:
        for index in range(KALDI_RECORDING_COUNT):
            (directory / f"{index}.opus").write_bytes(encode_audio_file(generate_chirp(8 + index), "OGG", "OPUS"))
            print(f"r{index} echo {index} >> {tmp_path}/runs; cat {directory}/{index}.opus |", file=file)
    with (directory / "segments").open("w") as file:
        for index in range(KALDI_SEGMENT_COUNT):
            recording_index, start_seconds = locate_kaldi_segment(index)
            print(f"u{index:02} r{recording_index} {start_seconds} {start_seconds + 1}", file=file)
    return directory


def locate_kaldi_segment(segment_index):
    """Return the recording index and the start time in seconds."""
    round_index, recording_index = divmod(segment_index, KALDI_RECORDING_COUNT)
    return recording_index, round_index / 2


def write_compressed_tar(path, keys_by_name):
    """Write a WAV member per name, with the audio of its key. A key of None gives a corrupt member."""
    with tarfile.open(path, "w:gz") as tar:
        for name, key in keys_by_name.items():
            data = encode_audio_file(get_expected_pcm(key)[:800]) if key else b"no audio"
            member = tarfile.TarInfo(f"{name}.wav")
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return path


@pytest.mark.parametrize("in_place", [False, True], ids=["pack", "index"])
def test_byte_ranges_segments_channels_and_multiple_media(pack_records, tmp_path, in_place):
    pcm = get_expected_pcm("utt-0")[:1500].reshape(-1, 3)
    prefix = b"other bytes"
    wav_bytes = encode_audio_file(pcm)
    npy_file = io.BytesIO()
    np.save(npy_file, np.asfortranarray(pcm))
    path = tmp_path / "container"
    path.write_bytes(prefix + wav_bytes + npy_file.getvalue())
    wav = FileRange(str(path), len(prefix), len(wav_bytes))
    npy = FileRange(str(path), len(prefix) + len(wav_bytes), len(npy_file.getvalue()))

    pack_records(
        [
            ("text", {}, {"text": "no audio"}),
            ("three", {"audio": Audio(wav, channels=[1]), "far": Audio(wav, channels=[2, 0]), "x": Array(npy)}, {}),
            ("frames", {"audio": Audio(wav, 7, 492, in_frames=True)}, {}),
            ("seconds", {"audio": Audio(wav, 0.01, 0.01, channels=[0])}, {}),
        ],
        in_place=in_place,
    )
    waveform = pcm / 2**15
    expected = {
        "text": {"key": "text", "text": "no audio"},
        "three": {"key": "three", "audio": waveform[:, [1]], "far": waveform[:, [2, 0]], "x": pcm},
        "frames": {"key": "frames", "audio": waveform[7:499]},
        "seconds": {"key": "seconds", "audio": waveform[160:320, :1]},
    }
    assert_same_media(read_corpus_media(tmp_path / "corpus"), expected)


def test_each_bad_record_reports_its_cause(pack_records, tmp_path):
    path = str(tmp_path / "a.wav")
    soundfile.write(path, get_expected_pcm("utt-0"), SAMPLE_RATE)
    oversized_path = str(tmp_path / "oversized.wav")
    with open(oversized_path, "wb") as file:
        file.truncate(2**31)
    valid_audio = Audio(FileRange(path))
    nested_lists = []
    for _ in range(3000):
        nested_lists = [nested_lists]
    records_by_cause = {
        "channel 1 is out of range": ({"audio": valid_audio._replace(channels=[1])}, {}),
        "clean: not audio": ({"audio": valid_audio, "clean": Audio(FileRange(path, 50, 50))}, {}),
        "truncated: read 0 of 9": ({"audio": Audio(FileRange(path, 10**6, 9))}, {}),
        "not a .npy file": ({"x": Array(FileRange(path))}, {}),
        "no such file": ({"audio": valid_audio, "clean": Audio(FileRange(path + "x"))}, {}),
        "limit is 2 GiB": ({"audio": Audio(FileRange(oversized_path), 1, 1)}, {}),
        "overflow": ({"audio": Audio(DerivedBlob(Operation.STACK, [[valid_audio], [["Volume", 1e300]], None]))}, {}),
        "cannot name": ({"a b": valid_audio}, {}),
        "Rename it": ({"audio": valid_audio}, {"is_repeat": 1}),
        "nested": ({}, {"deep": nested_lists}),
    }
    samples = [(f"bad-{index}", media, fields) for index, (media, fields) in enumerate(records_by_cause.values())]
    samples.append(("valid", {"x": Array(DerivedBlob(Operation.NUMBERS, [[1, 2], "int64"]))}, {}))

    problems = pack_records(samples, skip_bad=True).problems
    for expected_cause, problem in zip(records_by_cause, problems, strict=True):
        assert expected_cause in problem.cause
    assert_same_media(read_corpus_media(tmp_path / "corpus"), {"valid": {"key": "valid", "x": [1, 2]}})


@pytest.mark.parametrize(
    "options", [["-j1"], ["-j2", "--shard-size=100kB"], ["-j2", "--shard-size=100kB", "--shuffle"]], ids=str
)
def test_each_recording_is_decoded_once(kaldi_directory, tmp_path, options):
    corpus = tmp_path / "corpus"
    interleaved_order = ["--key-file", kaldi_directory / "segments"]
    run_cli("pack", kaldi_directory, corpus, *interleaved_order, "--allow-commands", "--codec=wav", *options)
    assert sorted((tmp_path / "runs").read_text().split()) == ["0", "1", "2"]

    recordings = [decode_audio(path.read_bytes())[0] for path in sorted(kaldi_directory.glob("*.opus"))]
    samples = read_corpus_media(corpus)
    assert (list(samples) == sorted(samples)) != ("--shuffle" in options)
    for index in range(KALDI_SEGMENT_COUNT):
        recording_index, start_seconds = locate_kaldi_segment(index)
        start_frame = round(start_seconds * SAMPLE_RATE)
        expected = recordings[recording_index][start_frame : start_frame + SAMPLE_RATE]
        np.testing.assert_allclose(samples[f"u{index:02}"]["audio"], expected, atol=2**-15)
    if "--shard-size=100kB" in options:
        assert all(tar.stat().st_size < 110_000 for tar in corpus.glob("*.tar"))


def test_pcm_cache_deletes_finished_recordings_and_tolerates_a_full_disk(kaldi_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    settings = PackSettings(jobs=1, shard_size="100kB", codec="wav", import_options=ImportOptions(allow_commands=True))
    entry_counts = []

    def count_entries(*_):
        entry_counts.append(len(list(tmp_path.glob("*/pcm/*"))))

    pack(kaldi_directory, tmp_path / "cached", settings, on_progress=count_entries)
    assert max(entry_counts) == KALDI_RECORDING_COUNT
    assert entry_counts[-1] == 1
    monkeypatch.setattr(PcmCacheEntry, "min_free_bytes", 2**62)
    pack(kaldi_directory, tmp_path / "uncached", settings)
    assert read_directory(tmp_path / "cached") == read_directory(tmp_path / "uncached")


def test_unpacked_source_resumes_unless_its_content_changes(tmp_path, monkeypatch):
    keys_by_name = {key: key for key in generate_keys(20)} | {"corrupt": None}
    source = write_compressed_tar(tmp_path / "a.tar.gz", keys_by_name)
    dest = tmp_path / "corpus"
    settings = PackSettings(jobs=1, shard_size="20kB")
    first_result = pack(source, dest, settings)

    temp_directory = tmp_path / "other temporary directory"
    temp_directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temp_directory))
    second_result = pack(source, dest, settings)
    assert second_result.reused_shard_count == len(list(dest.glob("*.tar"))) > 2
    assert first_result.problems == second_result.problems

    write_compressed_tar(source, keys_by_name | {"utt-0": "utt-99"})
    pack(source, dest, settings, skip_bad=True)
    assert np.array_equal(read_corpus_media(dest)["utt-0"]["audio"][:, 0] * 2**15, get_expected_pcm("utt-99")[:800])
    assert not list(temp_directory.iterdir())


def test_tar_on_standard_input_resumes(tmp_path):
    tar_bytes = write_compressed_tar(tmp_path / "a.tar.gz", {"a": "utt-0", "corrupt": None}).read_bytes()
    command = build_cli_command("pack", "-", tmp_path / "corpus", "-j1")
    assert subprocess.run(command, input=tar_bytes, capture_output=True).returncode == 1
    assert b"Reused 1 shard" in subprocess.check_output([*command, "--skip-bad"], input=tar_bytes)


def test_unpacked_source_is_rejected_before_connecting_to_dask(tmp_path):
    source = write_compressed_tar(tmp_path / "a.tar.gz", {"a": "utt-0"})
    with pytest.raises(SettingsError, match="Dask workers cannot read"):
        pack(source, tmp_path / "corpus", jobs=1, scheduler="unused address")


def test_only_stale_scratch_directories_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with create_scratch_directory() as active:
        stale_path = active.path.with_name(active.path.name[:-8] + "deadbeef")
        stale_path.mkdir()
        (stale_path / "in-use").touch()
        with create_scratch_directory():
            assert active.path.exists()
            assert not stale_path.exists()


def test_tmpdir_longer_than_the_socket_path_limit(tmp_path):
    temp_directory = tmp_path / ("x" * 110)
    temp_directory.mkdir()
    command = build_cli_command("pack", write_manifest(tmp_path, 8), tmp_path / "corpus", "-j2", "--shard-size=30kB")
    subprocess.run(command, env={**os.environ, "TMPDIR": str(temp_directory)}, check=True)
    assert list(read_corpus_media(tmp_path / "corpus")) == generate_keys(8)


def test_scan_in_worker_processes_matches_a_serial_scan(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "_CHUNK_BYTES", 1)
    rows = [{"key": str(index), "text": "a"} for index in range(400)]
    rows[390]["key"] = "5"
    manifest = write_jsonl(tmp_path / "m.jsonl", rows)
    for job_count in (1, 2):
        dest = tmp_path / str(job_count)
        [problem] = pack(manifest, dest, import_options=TEXT_ONLY_OPTIONS, skip_bad=True, jobs=job_count).problems
        assert str(problem) == f"{manifest}:391: duplicate key '5': it is already at {manifest}:6"
    assert read_directory(tmp_path / "1") == read_directory(tmp_path / "2")


def test_fields_are_deserialized_one_record_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "_CHUNK_BYTES", 1)
    manifest = write_jsonl(tmp_path / "m.jsonl", [{"words": [{"n": 1}] * 100}] * 400)
    tracemalloc.start()
    try:
        pack(manifest, tmp_path / "corpus", import_options=TEXT_ONLY_OPTIONS, jobs=1)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 400 * 100 * sys.getsizeof({"n": 1})
