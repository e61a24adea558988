"""`shardio pack`, run as a subprocess."""

import json
import os
import pty
import re
import subprocess
from contextlib import suppress

import numpy as np
import pytest
import soundfile

from shardio import CorpusError, Dataset
from tests.support.corpora import (
    SAMPLE_RATE,
    build_cli_command,
    generate_keys,
    generate_tone,
    get_expected_pcm,
    read_directory,
    read_samples_by_key,
    read_stored_files,
    run_cli,
    write_jsonl,
    write_manifest,
)
from tests.support.invariants import assert_audio_matches_source

SMALL_SHARDS = ["--shard-size", "100kB"]


def run_pack_command(*arguments, expected_status=0):
    """Return the command's `--json` output."""
    return json.loads(run_cli("pack", *arguments, "--json", expected_status=expected_status).stdout)


def test_sample_order_and_audio_bytes_are_preserved(manifest, tmp_path):
    corpus = tmp_path / "corpus"
    assert run_pack_command(manifest, corpus, *SMALL_SHARDS)["samples"] == 60
    assert list(read_samples_by_key(corpus)) == generate_keys(60)
    assert_audio_matches_source(Dataset(corpus, batch_size=8))
    assert (manifest.parent / "audio/utt-0.flac").read_bytes() in (corpus / "shard-000000.tar").read_bytes()
    assert all(tar.stat().st_size <= 100_000 for tar in corpus.glob("*.tar"))
    assert "already" in run_cli("pack", manifest, corpus, expected_status=1).stderr


@pytest.mark.parametrize(
    "options",
    [SMALL_SHARDS, [], [*SMALL_SHARDS, "--shuffle", "--codec", "opus"]],
    ids=["several shards", "one shard", "shuffled opus"],
)
def test_output_is_independent_of_job_count(manifest, tmp_path, options):
    for job_count in (1, 3):
        run_pack_command(manifest, tmp_path / str(job_count), "--jobs", job_count, *options)
    assert read_directory(tmp_path / "1") == read_directory(tmp_path / "3")
    keys = list(read_samples_by_key(tmp_path / "1"))
    assert sorted(keys) == sorted(generate_keys(60))
    assert (keys != generate_keys(60)) == ("--shuffle" in options)


def test_shard_size_accounts_for_conversion(manifest, tmp_path):
    corpus = tmp_path / "corpus"
    run_pack_command(manifest, corpus, *SMALL_SHARDS, "--codec", "wav", "--sample-rate", 48000, "--channel", "average")
    full_tars = sorted(corpus.glob("*.tar"))[:-1]
    assert all(50_000 < tar.stat().st_size < 110_000 for tar in full_tars)
    assert len(read_samples_by_key(corpus)["utt-0"]["audio"]) == 3 * len(get_expected_pcm("utt-0"))


def test_all_bad_rows_are_reported_and_skip_bad_reuses_finished_shards(manifest, tmp_path):
    audio_directory = manifest.parent / "audio"
    corpus = tmp_path / "corpus"
    (audio_directory / "utt-3.flac").unlink()
    (audio_directory / "utt-20.flac").write_bytes(b"")
    (audio_directory / "utt-40.flac").write_bytes(b"<html>Not found</html>")
    os.truncate(audio_directory / "utt-50.flac", 700)
    nested_lists = "[" * 70 + "]" * 70
    with manifest.open("a") as file:
        print('{"key": "utt-7", "audio_filepath": "audio/utt-8.flac"}', file=file)
        print("{invalid", file=file)
        print(f'{{"audio_filepath": "audio/utt-8.flac", "deep": {nested_lists}}}', file=file)
        print('{"audio_filepath": "audio"}', file=file)
    expected_causes = {
        4: "no such",
        21: "empty",
        41: "not audio",
        51: "truncated",
        61: f"at {manifest}:8",
        62: "not JSON",
        63: "nested",
        64: "a directory",
    }

    stderr = run_cli("pack", manifest, corpus, *SMALL_SHARDS, expected_status=1).stderr
    assert f"{manifest}:4: {audio_directory}/utt-3.flac: no such file" in stderr
    report = [json.loads(line) for line in (corpus / "bad-samples.jsonl").read_text().splitlines()]
    assert [problem["line"] for problem in report] == list(expected_causes)
    for problem in report:
        assert expected_causes[problem["line"]] in problem["cause"]
    with pytest.raises(CorpusError, match="unfinished"):
        Dataset(corpus, batch_size=1)

    result = run_pack_command(manifest, corpus, *SMALL_SHARDS, "--skip-bad")
    assert result["samples"] == 56
    assert result["bad_rows"] == 8
    assert result["reused_shards"] == result["shards"]
    reference = tmp_path / "reference"
    assert "Skipped 8 bad rows" in run_cli("pack", manifest, reference, *SMALL_SHARDS, "--skip-bad").stdout
    assert read_directory(corpus) == read_directory(reference)


def test_changed_input_invalidates_only_its_shard(manifest, tmp_path):
    valid_text = manifest.read_text()
    manifest.write_text(valid_text + "invalid\n")
    run_pack_command(manifest, tmp_path / "corpus", *SMALL_SHARDS, expected_status=1)

    manifest.write_text(valid_text.replace("text of utt-59", "TEXT OF UTT-59"))
    audio_path = manifest.parent / "audio/utt-0.flac"
    original_status = audio_path.stat()
    soundfile.write(audio_path, get_expected_pcm("utt-0")[::-1], SAMPLE_RATE)
    os.utime(audio_path, ns=(original_status.st_atime_ns, original_status.st_mtime_ns))
    result = run_pack_command(manifest, tmp_path / "corpus", *SMALL_SHARDS)
    assert result["reused_shards"] == result["shards"] - 2
    run_pack_command(manifest, tmp_path / "reference", *SMALL_SHARDS)
    assert read_directory(tmp_path / "corpus") == read_directory(tmp_path / "reference")


@pytest.mark.parametrize("audio_path", ["missing.wav", "m.jsonl"])
def test_no_usable_samples_is_an_error(tmp_path, audio_path):
    manifest = write_jsonl(tmp_path / "m.jsonl", [{"audio_filepath": audio_path}])
    process = run_cli("pack", manifest, tmp_path / "corpus", "--skip-bad", expected_status=1)
    assert "no usable samples" in process.stderr


def test_append_and_overwrite(manifest, tmp_path):
    corpus = tmp_path / "corpus"
    run_pack_command(manifest, corpus, *SMALL_SHARDS)
    overlapping = write_manifest(tmp_path / "overlapping", 10, start=58)
    assert "already in the corpus" in run_cli("pack", overlapping, corpus, "--append", expected_status=1).stderr
    assert list(read_samples_by_key(corpus)) == generate_keys(60)
    run_pack_command(overlapping, corpus, "--append", "--skip-bad")
    assert list(read_samples_by_key(corpus)) == generate_keys(68)
    run_pack_command(overlapping, corpus, "--overwrite")
    assert list(read_samples_by_key(corpus)) == generate_keys(10, 58)
    run_cli("verify", corpus)


def test_equal_relative_paths_in_two_directories_get_distinct_keys(tmp_path):
    for name in ("dev", "devtest"):
        write_manifest(tmp_path / name, 1)
        write_jsonl(tmp_path / name / "m.jsonl", [{"audio_filepath": "audio/utt-0.flac"}])
    run_pack_command(tmp_path / "{dev,devtest}/m.jsonl", tmp_path / "corpus")
    assert list(read_samples_by_key(tmp_path / "corpus")) == ["dev/audio/utt-0.flac", "devtest/audio/utt-0.flac"]


def test_offset_and_duration_select_segments_within_the_decoded_length(tmp_path):
    waveform = generate_tone(3, frequency=441.3)
    soundfile.write(tmp_path / "long.wav", waveform, SAMPLE_RATE, "FLOAT")
    cases = {
        "middle": ({"offset": 1, "duration": 0.25}, waveform[16000:20000]),
        "past the end": ({"offset": 2.5, "duration": 0.9}, waveform[40000:]),
        "prefix": ({"duration": 1}, waveform[:16000]),
        "rounded": ({"duration": 2.9}, waveform),
        "doubled": ({"duration": 6}, waveform),
    }
    rows = [{"key": key, "audio_filepath": "long.wav", **fields} for key, (fields, _) in cases.items()]
    rows.append({"audio_filepath": "long.wav", "offset": 3})
    result = run_pack_command(write_jsonl(tmp_path / "m.jsonl", rows), tmp_path / "corpus", "--skip-bad")
    assert result["segments"] == 3
    assert result["bad_rows"] == 1
    samples = read_samples_by_key(tmp_path / "corpus")
    for key, (_, expected) in cases.items():
        assert np.array_equal(samples[key]["audio"], expected)


def test_real_nemo_manifest_requires_audio_root(data_directory, tmp_path):
    manifest = data_directory / "nemo_an4/tests/data/asr/an4_train.json"
    last_line = run_cli("pack", manifest, tmp_path, expected_status=1).stderr.splitlines()[-1]
    assert re.search(rf"30 rows reference missing files, such as {manifest.parent}/\S+wav. .*--audio-root", last_line)
    run_pack_command(manifest, tmp_path, "--audio-root", data_directory / "nemo_an4")
    assert [len(sample["audio"]) for sample in read_samples_by_key(tmp_path).values()] == [16000] * 30


@pytest.mark.parametrize("is_remote", [False, True], ids=["disk", "s3"])
def test_concurrent_parts_publish_once_and_match_a_single_run(manifest, tmp_path, request, is_remote):
    run_pack_command(manifest, tmp_path / "reference", *SMALL_SHARDS, "--shuffle")
    dest = request.getfixturevalue("s3_url") if is_remote else tmp_path / "parts"
    storage_options = request.getfixturevalue("minio").options if is_remote else {}
    options = [*SMALL_SHARDS, "--shuffle", "-j1", "--json", "--storage-options", json.dumps(storage_options)]
    commands = [build_cli_command("pack", manifest, dest, *options, "--part", f"{index}/3") for index in range(3)]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
    statuses = sorted(json.loads(process.communicate()[0])["status"] for process in processes)
    assert statuses == ["published", "waiting for other parts", "waiting for other parts"]
    assert read_stored_files(dest, storage_options) == read_directory(tmp_path / "reference")


def test_dask_output_matches_local_output(manifest, tmp_path, start_dask_cluster):
    run_pack_command(manifest, tmp_path / "local", *SMALL_SHARDS)
    scheduler = start_dask_cluster(worker_count=2, threads_per_worker=1)
    run_pack_command(manifest, tmp_path / "cluster", *SMALL_SHARDS, "--scheduler", scheduler)
    assert read_directory(tmp_path / "cluster") == read_directory(tmp_path / "local")


def test_terminal_progress_shows_rate_and_remaining_time(tmp_path):
    write_manifest(tmp_path, 2)
    rows = [{"key": str(index), "audio_filepath": f"audio/utt-{index % 2}.flac"} for index in range(4000)]
    command = build_cli_command("pack", write_jsonl(tmp_path / "m.jsonl", rows), tmp_path / "corpus", "-j1")
    controller_fd, terminal_fd = pty.openpty()
    output = b""
    with subprocess.Popen(command, stderr=terminal_fd, env={**os.environ, "TERM": "xterm", "COLUMNS": "120"}):
        os.close(terminal_fd)
        with suppress(OSError), open(controller_fd, "rb", buffering=0) as reader:
            while chunk := reader.read(4096):
                output += chunk
    assert re.search(rb"of 4,000 rows, [\d,.]+/s, 0:00:\d\d left", output)
