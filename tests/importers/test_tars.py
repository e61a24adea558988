"""Tars of samples, archives of complete corpora, and shard lists."""

import io
import os
import pickle
import resource
import stat
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import webdataset

import shardio
from shardio import SettingsError, ShardioError
from tests.importers.reading import create_wav_bytes, get_causes, get_texts_by_key, load_bytes, load_values
from tests.support.corpora import SAMPLE_RATE, generate_tone
from tests.support.files import encode_npy, write_files, write_tar

WAV_0, WAV_1, WAV_2 = map(create_wav_bytes, range(3))
SAMPLE_MEMBERS = {"a.wav": WAV_0, "a.txt": "A", "b.wav": WAV_1, "b.txt": "B"}


def load_media_by_key(records):
    return {record.key: {name: load_bytes(media) for name, media in record.media.items()} for record in records}


def write_zip(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def run_tar_command(directory):
    """Archive `directory` with the system's `tar`, and return the path of the archive."""
    path = directory.parent / "x.tar"
    subprocess.run(["tar", "cf", path, "-C", directory, "."], check=True)
    return path


def test_webdataset_shards_round_trip(read_records, tmp_path):
    expected_media = {}
    with webdataset.ShardWriter(f"{tmp_path}/s-%d.tar", maxcount=2, verbose=0) as writer:
        for index in range(3):
            key = f"v1.0/{index}"
            input_audio = create_wav_bytes(index)
            output_audio = create_wav_bytes(index + 9)
            codes = np.arange(index + 1)
            media = {"input.mp3": input_audio, "output.mp3": output_audio, "codes.npy": codes}
            writer.write({"__key__": key, **media, "json": {"text": "007", "language": "de"}, "cls": index})
            expected_media[key] = {"input": input_audio, "output": output_audio, "codes": encode_npy(codes)}

    records = read_records(tmp_path / "s-{0..1}.tar")

    assert load_media_by_key(records) == expected_media
    assert records[2].fields == {"text": "007", "language": "de", "lang": "de", "cls": "2"}
    assert read_records(tmp_path) == records
    assert set(read_records(tmp_path, audio_field="input")[0].media) == {"audio", "output", "codes"}


LAYOUTS = {
    "Emilia": ({"E/1.json": '{"text": "A"}', "E/1.mp3": WAV_0}, {"E/1": "A"}),
    "WeNet": (
        {"x/a.1.txt": "A", "x/a.1.wav": WAV_0, "x/a.2.txt": "B", "x/a.2.wav": WAV_1},
        {"x/a.1": "A", "x/a.2": "B"},
    ),
    "dotted keys": ({"a.x.wav": WAV_0, "a.x.txt": "A", "b.y.wav": WAV_1, "b.y.txt": "B"}, {"a.x": "A", "b.y": "B"}),
    "numbered audio": ({"a.1.wav": WAV_0, "a.2.wav": WAV_1}, {"a.1": None, "a.2": None}),
    "two directories": ({"wav/a.wav": WAV_0, "README.txt": "Hi", "txt/a.lab": "\ufeffA\r\n"}, {"wav/a": "A"}),
}


@pytest.mark.parametrize(("members", "expected_texts"), LAYOUTS.values(), ids=LAYOUTS)
def test_naming_convention_is_detected(read_records, tmp_path, members, expected_texts):
    records = read_records(write_tar(tmp_path / "x.tar", members))
    assert get_texts_by_key(records) == expected_texts
    expected_media = {key: {"audio": create_wav_bytes(index)} for index, key in enumerate(expected_texts)}
    assert load_media_by_key(records) == expected_media


def test_spk_member_is_the_speaker_field(read_records, tmp_path):
    [record] = read_records(write_tar(tmp_path / "x.tar", {"id1/v.1.spk": "id1", "id1/v.1.wav": WAV_0}))
    assert record.key == "id1/v.1"
    assert record.fields == {"speaker": "id1"}


def test_tar_without_media_has_text_samples(read_records, tmp_path):
    records = read_records(write_tar(tmp_path / "x.tar", {"1.txt": "A", "2.txt": "B"}))
    assert get_texts_by_key(records) == {"1": "A", "2": "B"}


def test_named_audio_members_without_metadata_form_one_sample(read_records, tmp_path):
    records = read_records(write_tar(tmp_path / "x.tar", {"1.input.mp3": WAV_0, "1.output.mp3": WAV_1}))
    assert load_media_by_key(records) == {"1": {"input": WAV_0, "output": WAV_1}}


def test_links_are_followed_and_hidden_files_are_skipped(read_records, tmp_path):
    directory = tmp_path / "input"
    write_files(directory, {"Dr. No.WAV": WAV_0, "d/Dr. No.wav": WAV_1, "Dr. No.txt": "A"})
    write_files(directory, {"._Dr. No.WAV": b"\0", ".DS_Store": b"\0", "__MACOSX/x.wav": b"\0"})
    os.link(directory / "Dr. No.WAV", directory / "hard.wav")
    os.symlink("../Dr. No.txt", directory / "d/Dr. No.txt")
    records = read_records(run_tar_command(directory))
    assert get_texts_by_key(records) == {"Dr. No": "A", "d/Dr. No": "A", "hard": None}
    assert load_media_by_key(records) == {
        "Dr. No": {"audio": WAV_0},
        "d/Dr. No": {"audio": WAV_1},
        "hard": {"audio": WAV_0},
    }


def test_dangling_link_is_a_problem_unless_excluded(read_records, tmp_path):
    directory = tmp_path / "input"
    write_files(directory, {"wav.scp": "a d/a.wav", "d/a.wav": WAV_0})
    for name, target in {"text": "../text", "directory": "d", ".hidden": "missing"}.items():
        os.symlink(target, directory / name)
    path = run_tar_command(directory)
    assert "'text' is a link to no file in the archive" in get_causes(read_records(path))[0]
    assert load_media_by_key(read_records(path, exclude="text")) == {"a": {"audio": WAV_0}}


def test_keys_that_restart_in_each_tar_get_a_prefix(read_records, tmp_path):
    paths = [write_tar(tmp_path / name, SAMPLE_MEMBERS) for name in ("0.tar", "1.tar")]
    assert list(get_texts_by_key(read_records(*paths))) == ["a", "b", "1.tar/a", "1.tar/b"]


@pytest.mark.parametrize("codec", ["", "gz", "bz2", "xz", "zst"])
@pytest.mark.parametrize("uses_stdin", [False, True])
def test_compressed_and_piped_tars_are_copied_to_scratch(
    read_records, tmp_path, scratch_directory, monkeypatch, codec, uses_stdin
):
    path = tmp_path / "shard"
    if codec == "zst":
        tar_bytes = write_tar(path, SAMPLE_MEMBERS).read_bytes()
        path.write_bytes(pyarrow.compress(tar_bytes, "zstd", asbytes=True))
    else:
        write_tar(path, SAMPLE_MEMBERS, f"w:{codec}")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(path.read_bytes())))
    records = read_records("-" if uses_stdin else path)
    assert load_media_by_key(records) == {"a": {"audio": WAV_0}, "b": {"audio": WAV_1}}
    assert any(scratch_directory.iterdir()) == bool(codec or uses_stdin)


def test_every_truncation_and_corrupt_header_is_a_problem(read_records, tmp_path):
    path = write_tar(tmp_path / "x.tar", SAMPLE_MEMBERS)
    original = path.read_bytes()
    with tarfile.open(path) as tar:
        header_offsets = [offset for info in tar for offset in (info.offset, info.offset_data - tarfile.BLOCKSIZE)]
        end_offset = tar.offset
    truncated = [original[:size] for size in [*header_offsets, *range(100, end_offset, 1500), end_offset]]
    overwritten = [
        original[:offset] + block + original[offset + tarfile.BLOCKSIZE :]
        for offset in header_offsets
        for block in (b"x" * tarfile.BLOCKSIZE, bytes(tarfile.BLOCKSIZE))
    ]
    concatenated = original + original
    for data in [*truncated, *overwritten, concatenated]:
        path.write_bytes(data)
        [problem] = read_records(path)
        assert str(problem).startswith(f"{path}: the tar is truncated or corrupt")


def test_truncated_compressed_tar_is_a_problem(read_records, tmp_path):
    path = write_tar(tmp_path / "x.tar", SAMPLE_MEMBERS, "w:gz")
    path.write_bytes(path.read_bytes()[:-4])
    assert "compressed file is truncated" in get_causes(read_records(path))[0]


@pytest.mark.parametrize("size", [-1024, 2**45, 2**70])
@pytest.mark.parametrize("member_type", [tarfile.REGTYPE, tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME])
def test_header_with_an_invalid_size_is_a_problem(read_records, tmp_path, member_type, size):
    header = tarfile.TarInfo("b.txt")
    header.type = member_type
    header.size = size
    path = write_tar(tmp_path / "x.tar", {"a.txt": "hello"})
    valid_member = path.read_bytes()[:2048]
    path.write_bytes(valid_member + header.tobuf(tarfile.GNU_FORMAT) + bytes(1024))
    [cause] = get_causes(read_records(path))
    assert cause.startswith("the tar is truncated or corrupt")


def test_excessive_directory_depth_raises(read_records, tmp_path):
    path = write_tar(tmp_path / "x.tar", {"a/" * 50_000 + "b.wav": WAV_0})
    with pytest.raises(ShardioError, match="more than 100 directories deep"):
        read_records(path)


INVALID_MEMBERS = {
    "pickle": ("a.audio.pth", pickle.dumps(1), "'a.audio.pth' is a pickle, which is never loaded"),
    "image": ("a.jpg", b"\xff\xd8\0", "'a.jpg' is not audio, .npy, or UTF-8 text"),
    "malformed JSON": ("a.json", "{", "'a.json' is not JSON"),
    "duplicate": ("a.wav", create_wav_bytes(5), "the tar has a duplicate member 'a.wav'"),
    "unmatched": ("z.txt", "unmatched", "no audio member has the same key"),
}


@pytest.mark.parametrize(("name", "content", "expected_cause"), INVALID_MEMBERS.values(), ids=INVALID_MEMBERS)
def test_invalid_member_affects_only_its_sample(read_records, tmp_path, name, content, expected_cause):
    path = write_tar(tmp_path / "x.tar", [(name, content), *SAMPLE_MEMBERS.items()])
    results = read_records(path)
    [cause] = get_causes(results)
    assert expected_cause in cause
    assert "b" in [getattr(result, "key", None) for result in results]
    assert not get_causes(read_records(path, exclude="a.*" if name == "a.wav" else name))


def test_member_that_resembles_a_manifest_is_a_sidecar(read_records, tmp_path):
    path = write_tar(tmp_path / "x.tar", {"a.wav": WAV_0, "b.json": [{"audio_filepath": "b.wav"}]})
    record, problem = read_records(path)
    assert record.key == "a"
    assert problem.source == f"{path}/b.json"


def test_shardio_shards_round_trip_and_are_checksummed(read_records, tmp_path):
    loud_waveform = generate_tone(0.1, amplitude=3)
    codes = np.arange(6).reshape(3, 2)
    with shardio.Writer(tmp_path / "corpus") as writer:
        writer.write("a/b.c", WAV_0, text="A", codes=codes, **{"other.x": shardio.Audio(WAV_1)})
        writer.write("text only", text="B")
        writer.write("loud", loud_waveform, sample_rate=SAMPLE_RATE)
    shard_path = tmp_path / "corpus/shard-000000.tar"

    media_record, text_record, loud_record = read_records(shard_path)

    assert load_media_by_key([media_record, text_record]) == {
        "a/b.c": {"audio": WAV_0, "codes": encode_npy(codes), "other.x": WAV_1},
        "text only": {},
    }
    assert media_record.fields == {"text": "A"}
    assert text_record.fields == {"text": "B"}
    np.testing.assert_allclose(load_values(loud_record.media["audio"])[0], loud_waveform, atol=1e-3)
    shard_path.write_bytes(shard_path.read_bytes().replace(WAV_1[100:120], bytes(20)))
    assert "does not match its checksum" in get_causes(read_records(shard_path))[0]


def test_include_selects_the_tars_of_a_directory(read_records, tmp_path):
    write_tar(tmp_path / "train-0.tar", SAMPLE_MEMBERS)
    write_tar(tmp_path / "test-0.tar", {"c.wav": WAV_2})
    assert list(get_texts_by_key(read_records(tmp_path, include="train-*"))) == ["a", "b"]


def test_shard_list_names_the_tars(read_records, tmp_path):
    write_tar(tmp_path / "0.tar", SAMPLE_MEMBERS)
    write_tar(tmp_path / "1.tar.gz", {"c.wav": WAV_2, "c.txt": "C"}, "w:gz")
    shard_list = write_files(tmp_path, {"data.list": "0.tar\r\n1.tar.gz\r\n"})
    assert get_texts_by_key(read_records(shard_list)) == {"a": "A", "b": "B", "c": "C"}


LJSPEECH_MEMBERS = {
    "LJ/metadata.csv": "a|A\nb|B\n",
    "LJ/wavs/a.wav": WAV_0,
    "../../outside.txt": "x",
    "/absolute.txt": "x",
}


@pytest.mark.parametrize(("name", "scratch_file_count"), [("lj.tar", 0), ("lj.tar.bz2", 1), ("lj.zip", 1)])
def test_archived_corpus_is_read_without_extraction(
    read_records, tmp_path, scratch_directory, name, scratch_file_count
):
    path = tmp_path / name
    if path.suffix == ".zip":
        write_zip(path, LJSPEECH_MEMBERS)
    else:
        write_tar(path, LJSPEECH_MEMBERS, "w:bz2" if path.suffix == ".bz2" else "w")

    record, problem = read_records(path)

    assert get_texts_by_key([record]) == {"a": "A"}
    assert load_media_by_key([record]) == {"a": {"audio": WAV_0}}
    assert str(problem).startswith(f"{path}/LJ/metadata.csv:2: the archive has no member 'LJ/wavs/b.wav'")
    scratch_entries = list(scratch_directory.iterdir())
    assert len(scratch_entries) == scratch_file_count
    assert all(entry.is_file() for entry in scratch_entries)
    assert not (scratch_directory / "../../outside.txt").exists()


def test_zip_of_audio_files_is_read_as_a_directory(read_records, tmp_path):
    records = read_records(write_zip(tmp_path / "x.zip", SAMPLE_MEMBERS))
    assert get_texts_by_key(records) == {"a.wav": "A", "b.wav": "B"}


def test_nested_archives_are_read_up_to_a_depth_limit(read_records, tmp_path):
    inner_path = write_tar(tmp_path / "inner.tar", SAMPLE_MEMBERS)
    outer_path = write_tar(tmp_path / "x.tar", {"s/0.tar": inner_path.read_bytes()})
    assert load_media_by_key(read_records(outer_path)) == load_media_by_key(read_records(inner_path))
    nested_path = inner_path
    for _ in range(4):
        nested_path = write_zip(tmp_path / "x.zip", {"inner.zip": nested_path.read_bytes()})
    with pytest.raises(ShardioError, match="nested more than 4 deep"):
        read_records(nested_path)


def test_archive_with_several_manifests_requires_include(read_records, tmp_path):
    manifests = {f"c/{split}.jsonl": f'{{"audio_filepath": "a.wav", "text": "{split}"}}' for split in ("dev", "test")}
    path = write_zip(tmp_path / "x.zip", manifests | {"c/audio/a.wav": WAV_0})
    with pytest.raises(SettingsError, match=r"contains c/dev\.jsonl \(nemo\), c/test\.jsonl \(nemo\)"):
        read_records(path)
    assert get_texts_by_key(read_records(path, include="dev.jsonl", audio_root="c/audio")) == {"a.wav": "dev"}


def test_truncated_zip_is_a_problem(read_records, tmp_path):
    path = write_zip(tmp_path / "x.zip", SAMPLE_MEMBERS)
    path.write_bytes(path.read_bytes()[:-30])
    assert "the zip is truncated" in get_causes(read_records(path))[0]


@pytest.mark.skipif(sys.platform != "linux", reason="requires RLIMIT_DATA and /proc")
def test_zip_member_that_exhausts_memory_raises_with_the_archive_name(read_records, tmp_path):
    path = tmp_path / "a.zip"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_LZMA) as archive:
        archive.writestr("a.wav", WAV_0)
    data = bytearray(path.read_bytes())
    data[40:44] = b"\xff" * 4  # The LZMA dictionary size.
    path.write_bytes(data)

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    data_page_count = int(Path("/proc/self/statm").read_text().split()[5])
    resource.setrlimit(resource.RLIMIT_DATA, (data_page_count * resource.getpagesize() + 2**30, hard_limit))
    try:
        with pytest.raises(ShardioError, match=r"a\.zip: .* needs more memory"):
            read_records(path)
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft_limit, hard_limit))


def create_zip_symlink(name):
    info = zipfile.ZipInfo(name)
    info.external_attr = (stat.S_IFLNK | 0o777) << 16
    return info


def test_zip_supports_backslashes_symlinks_and_unflagged_utf8(read_records, tmp_path):
    windows_member = zipfile.ZipInfo("wav\\a.wav")
    windows_member.create_system = 0
    members = {
        windows_member: WAV_0,
        "txt/a.txt": "A",
        "wav/XX.wav": WAV_1,
        create_zip_symlink("wav/XX.txt"): "../txt/a.txt",
    }
    path = write_zip(tmp_path / "x.zip", members)
    path.write_bytes(path.read_bytes().replace(b"wav/XX", "wav/é".encode()))  # macOS does not set the UTF-8 flag.
    assert get_texts_by_key(read_records(path)) == {"wav/a.wav": "A", "wav/é.wav": "A"}


def test_dangling_zip_symlink_is_a_problem(read_records, tmp_path):
    path = write_zip(tmp_path / "x.zip", {create_zip_symlink("wav/XX.txt"): "missing", "a.wav": WAV_0})
    assert "is a link to no file in the archive" in get_causes(read_records(path))[0]
