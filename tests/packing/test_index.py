"""`shardio index` and `pack(in_place=True)`: corpora that reference their source files."""

import json
import os
import shutil
import struct
import tarfile
from pathlib import Path

import numpy as np
import pytest
import s3fs

from shardio import CorruptShardError, Dataset, ImportOptions, Loader, SettingsError
from shardio.audio.decode import decode_audio
from shardio.corpus.operations.verify import verify_store
from shardio.packing.pack import PackSettings, pack
from shardio.storage import open_store
from tests.support.corpora import (
    SAMPLE_RATE,
    encode_audio_file,
    flip_bit,
    generate_keys,
    read_directory,
    read_index_rows,
    read_samples_by_key,
    run_cli,
    write_jsonl,
)
from tests.support.foreign import SOURCE_WRITERS, write_nemo_manifest, write_webdataset
from tests.support.invariants import (
    assert_audio_matches_source,
    assert_epoch_invariants,
    assert_resume_matches_at_every_step,
)
from tests.support.media import (
    ENCODERS,
    assert_same_media,
    assert_waveforms_match,
    clear_flac_frame_count,
    generate_chirp,
    read_corpus_media,
)
from tests.support.servers import FaultyServer

# Formats in which a segment can be read from a byte range of the file, and formats that require the entire file.
RANGE_READ_ENCODERS = {
    **{name: ENCODERS[name] for name in ("wav", "wav 24", "wav ulaw", "flac", "mp3", "ogg", "opus")},
    "flac of unknown length": lambda waveform: clear_flac_frame_count(encode_audio_file(waveform, "FLAC")),
    "flac with a tag": lambda waveform: b"ID3\4\0\0\0\0\1\0" + bytes(128) + encode_audio_file(waveform, "FLAC"),
    "flac in stereo": lambda waveform: encode_audio_file(np.stack([waveform, waveform[::-1]], 1), "FLAC"),
}
FULL_READ_ENCODERS = {
    "aiff": ENCODERS["aiff"],
    "m4a": ENCODERS["m4a"],
    "wav adpcm": lambda waveform: encode_audio_file(waveform, "WAV", "IMA_ADPCM"),
}
SEGMENT_ENCODERS = RANGE_READ_ENCODERS | FULL_READ_ENCODERS


@pytest.fixture
def source_directory(tmp_path):
    """The path for a test's source files. It does not exist yet."""
    return tmp_path / "data"


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "corpus"


def build_index(source, dest, **options):
    return pack(source, dest, PackSettings(in_place=True, jobs=1), **options)


def read_change_times(directory):
    return {path: path.stat().st_ctime_ns for path in [directory, *directory.rglob("*")]}


@pytest.mark.parametrize("source_format", SOURCE_WRITERS)
def test_indexed_source_is_unmodified_and_satisfies_the_invariants(source_directory, dest, source_format):
    source = SOURCE_WRITERS[source_format](source_directory, 40)
    for path in [source_directory, *source_directory.rglob("*")]:
        path.chmod(0o555)
    change_times = read_change_times(source_directory)
    assert "40 samples" in run_cli("index", source, dest).stdout
    assert read_change_times(source_directory) == change_times
    assert not list(dest.glob("*.tar"))
    texts = [sample["text"] for sample in read_samples_by_key(dest).values()]
    assert texts == [f"text of {key}" for key in generate_keys(40)]
    assert_audio_matches_source(Dataset(dest, batch_size=8))

    def create_loader(rank, world_size):
        return Loader(Dataset(dest, batch_duration=2, rank=rank, world_size=world_size))

    assert_epoch_invariants(create_loader, generate_keys(40), 3)
    assert_resume_matches_at_every_step(create_loader, stride=3)
    assert not list(verify_store(open_store(dest), 1))


@pytest.mark.parametrize("source_format", SOURCE_WRITERS)
def test_source_in_an_object_store(tmp_path, source_directory, dest, minio, s3_url, source_format):
    source = SOURCE_WRITERS[source_format](source_directory, 20)
    s3fs.S3FileSystem(**minio.options).put(str(source_directory), f"{s3_url}/data", recursive=True)
    remote_source = source.replace(str(tmp_path), s3_url)
    expected_id = build_index(source, tmp_path / "reference").manifest.id
    for corpus_url in (dest, f"{s3_url}/corpus"):
        assert build_index(remote_source, corpus_url, storage_options=minio.options).manifest.id == expected_id
        assert_audio_matches_source(Dataset(corpus_url, batch_size=8, storage_options=minio.options))
        assert not list(verify_store(open_store(corpus_url, minio.options), 1, storage_options=minio.options))
    assert minio.options["secret"].encode() not in b"".join(read_directory(dest).values())


def test_remote_tar_reads_are_coalesced_and_a_signed_url_is_rejected(tmp_path, source_directory, dest):
    write_webdataset(source_directory, 10)
    with FaultyServer(source_directory) as server:
        build_index(f"{server.url}/shard-000000.tar", dest)
        assert len(server.requests) < 10
        assert_audio_matches_source(Dataset(dest, batch_size=8))
        with pytest.raises(SettingsError, match="never stores") as error:
            build_index(f"{server.url}/shard-000000.tar?signature=s3cr3t", tmp_path / "signed")
    assert "s3cr3t" not in str(error.value)
    assert "s3cr3t" not in str(read_directory(tmp_path / "signed"))


def test_output_is_independent_of_jobs_parts_and_dask(tmp_path, source_directory, start_dask_cluster):
    source = write_webdataset(source_directory, 40)

    def build_small_shards(name, **options):
        return build_index(source, tmp_path / name, shard_size="60kB", **options)

    assert build_small_shards("reference").manifest.shard_count > 4
    build_small_shards("jobs", jobs=2)
    assert build_small_shards("parts", part=(1, 2)).status == "waiting for other parts"
    assert build_small_shards("parts", part=(0, 2)).status == "published"
    build_small_shards("dask", scheduler=start_dask_cluster(worker_count=1, threads_per_worker=2))
    for name in ("jobs", "parts", "dask"):
        assert read_directory(tmp_path / name) == read_directory(tmp_path / "reference")


def test_resume_append_and_overwrite(tmp_path, source_directory, dest):
    source = write_nemo_manifest(source_directory, 20)
    (source_directory / "audio/utt-19.flac").write_bytes(b"")
    assert build_index(source, dest, shard_size="60kB").status == "refused"
    result = build_index(source, dest, shard_size="60kB", skip_bad=True)
    assert result.reused_shard_count == result.manifest.shard_count > 1

    second_source = write_webdataset(tmp_path / "second", 10, start=19)
    build_index(second_source, dest, append=True)
    pack(write_webdataset(tmp_path / "third", 5, start=29), dest, jobs=1, append=True)
    assert list(read_corpus_media(dest)) == generate_keys(34)
    assert not list(verify_store(open_store(dest), 1))

    for _ in range(2):
        old_files = set(dest.glob("index/shard-*"))
        build_index(second_source, dest, overwrite=True)
        assert old_files.isdisjoint(dest.glob("index/shard-*")), "the old corpus must stay intact until the commit"
    assert list(read_corpus_media(dest)) == generate_keys(10, 19)


def test_corrupt_truncated_and_missing_source_files_are_reported(source_directory, dest):
    build_index(write_webdataset(source_directory, 30), dest)
    rows = read_index_rows(dest, 0)
    entry = rows[3]["_media"]["audio"]
    flip_bit(Path(entry["file"]), entry["offset"] + 100)
    with pytest.raises(CorruptShardError, match=r"shard-000000\.tar: sample 'utt-3'"):
        read_samples_by_key(dest)

    os.truncate(source_directory / "shard-000001.tar", rows[19]["_media"]["audio"]["offset"])
    (source_directory / "shard-000002.tar").unlink()
    corruptions = json.loads(run_cli("verify", dest, "--json", expected_status=1).stdout)["damage"]
    assert [(Path(corruption["url"]).name, corruption["key"]) for corruption in corruptions] == [
        ("shard-000000.tar", "utt-3"),
        ("shard-000001.tar", "utt-19"),
        ("shard-000002.tar", None),
    ]


def test_index_is_relocatable_and_corpus_id_is_independent_of_source_path(tmp_path, source_directory, dest):
    original = build_index(write_webdataset(source_directory, 10), dest).manifest
    moved_dest = dest.rename(tmp_path / "moved corpus")
    assert list(read_corpus_media(moved_dest)) == generate_keys(10)
    moved_source = source_directory.rename(tmp_path / "data, moved")
    rebuilt = build_index(moved_source, moved_dest, overwrite=True).manifest
    assert rebuilt.id == original.id
    assert rebuilt.size_bytes == original.size_bytes


def test_source_that_cannot_be_indexed_is_rejected_with_the_reason(tmp_path, source_directory, dest):
    write_nemo_manifest(source_directory, 1)
    with tarfile.open(tmp_path / "a.tgz", "w:gz") as tar:
        tar.add(source_directory / "audio", "audio")
    with pytest.raises(SettingsError, match=r"utt-0' must be unpacked.*shardio pack"):
        build_index(tmp_path / "a.tgz", dest, skip_bad=True)

    wav_scp = source_directory / "audio/wav.scp"
    wav_scp.write_text("a cat utt-0.flac |")
    with pytest.raises(SettingsError, match=r"must be computed \(command\).*shardio pack"):
        build_index(wav_scp, dest, import_options=ImportOptions(allow_commands=True))


def test_overwrite_never_deletes_source_tars_that_are_named_like_shards(tmp_path, source_directory):
    write_webdataset(source_directory, 10)
    tar_path = source_directory / "shard-000000.tar"
    list_path = tmp_path / "lists/shards.list"
    list_path.parent.mkdir()
    list_path.write_text(f"{tar_path}\n")
    for source in (source_directory, tar_path, list_path):
        with pytest.raises(SettingsError, match="separate output directory"):
            build_index(source, source_directory, overwrite=True)
    assert tar_path.exists()


def test_wav_with_unknown_length_is_indexed_without_repairing_its_header(source_directory, dest):
    wav_bytes = encode_audio_file(generate_chirp(2))
    unknown_size = struct.pack("<I", 0xFFFFFFFF)
    streamed_bytes = wav_bytes[:4] + unknown_size + wav_bytes[8:40] + unknown_size + wav_bytes[44:]
    source_directory.mkdir()
    (source_directory / "a.wav").write_bytes(streamed_bytes)
    rows = [{"audio_filepath": "a.wav"}, {"audio_filepath": "a.wav", "offset": 1.5}]
    build_index(write_jsonl(source_directory / "m.jsonl", rows), dest)
    waveform, segment = (sample["audio"] for sample in read_corpus_media(dest).values())
    assert np.array_equal(waveform, decode_audio(wav_bytes)[0])
    assert np.array_equal(segment, waveform[24000:])


@pytest.mark.parametrize("encoder_name", SEGMENT_ENCODERS)
def test_segment_references_only_its_byte_range(source_directory, dest, encoder_name):
    file_bytes = SEGMENT_ENCODERS[encoder_name](generate_chirp(30))
    source_directory.mkdir()
    (source_directory / "long").write_bytes(file_bytes)
    waveform, info = decode_audio(file_bytes)
    offsets = [0, 0.01, 7.77, 20, 29.2]
    rows = [{"key": str(offset), "audio_filepath": "long", "offset": offset, "duration": 1} for offset in offsets]
    build_index(write_jsonl(source_directory / "m.jsonl", rows), dest)
    for offset, sample in zip(offsets, read_corpus_media(dest).values(), strict=True):
        start_frame = round(offset * SAMPLE_RATE)
        assert_waveforms_match(sample["audio"], waveform[start_frame : start_frame + SAMPLE_RATE], info.format)

    range_sizes = [row["_media"]["audio"]["size"] for row in read_index_rows(dest, 0)]
    if encoder_name == "opus":
        # The last segment needs the entire file: libsndfile drops the final frames of a stream not starting at 0.
        del range_sizes[-1]
    if encoder_name in RANGE_READ_ENCODERS:
        assert max(range_sizes) < len(file_bytes) / 6
    else:
        assert min(range_sizes) == len(file_bytes)


def test_indexed_nemo_tarred_set_matches_the_packed_one(tmp_path, source_directory):
    write_nemo_manifest(tmp_path / "raw", 6)
    source_directory.mkdir()
    with tarfile.open(source_directory / "audio_0.tar", "w", format=tarfile.PAX_FORMAT) as tar:
        for key in generate_keys(6):
            tar.add(tmp_path / f"raw/audio/{key}.flac", f"{key}.flac")
    rows = [{"audio_filepath": f"{key}.flac", "shard_id": 0} for key in generate_keys(6)]
    rows.append({"audio_filepath": "utt-0-sub1.flac", "shard_id": 0, "offset": 0.1, "duration": 0.1})
    manifest = write_jsonl(source_directory / "tarred_audio_manifest.json", rows)
    assert build_index(manifest, tmp_path / "indexed").segment_count == 1
    pack(manifest, tmp_path / "packed", jobs=1)
    shutil.rmtree(tmp_path / "raw")
    assert_same_media(read_corpus_media(tmp_path / "indexed"), read_corpus_media(tmp_path / "packed"))
