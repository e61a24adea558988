"""NeMo manifests, other JSON Lines manifests, and NeMo tarred datasets."""

import gzip
import json

import pytest

from shardio import SettingsError, ShardioError
from shardio.importers.record import Audio, FileRange
from tests.importers.reading import create_wav_bytes, get_causes, get_texts_by_key, load_bytes, load_values
from tests.support.files import encode_npy, write_files, write_tar

VALID_MANIFEST = (
    '{"audio_filepath": "a/x.wav", "text": "née\u2028NA"}\n{"audio_filepath": "/b/x.wav", "id": 7, "text": "007"}\n'
)


@pytest.fixture
def read_manifest(read_records, tmp_path):
    """A function that writes rows, text or bytes to a manifest, and imports that manifest."""

    def write_and_read_manifest(content, file_name="m.json", **options):
        return read_records(write_files(tmp_path, {file_name: content}), **options)

    return write_and_read_manifest


def get_time_range(audio):
    return audio.offset, audio.duration


def get_sample_parts(records):
    return [(record.key, record.media, record.fields) for record in records]


def test_rows_provide_keys_paths_and_fields(read_manifest, tmp_path):
    signed_url = "https://u:pw@host/x.wav?sig=1"
    alt_text = {"de": {"text": "ja", "lang": "de"}}
    extra_rows = [
        {"audio_filepath": signed_url},
        {"audio_filepath": "x.wav", "key": "", "id": "unused"},
        {"audio_filepath": "x.wav", "offset": 1.5, "duration": "2", "alt_text": alt_text},
        {"audio_filepath": "x.wav", "_skipme": "too noisy"},
    ]
    records = read_manifest(VALID_MANIFEST + "\n".join(map(json.dumps, extra_rows)))
    assert [record.key for record in records] == ["a/x.wav", "7", "https://host/x.wav", "", "x.wav@1.5"]
    paths = [record.media["audio"].origin.path for record in records[:3]]
    assert paths == [f"{tmp_path}/a/x.wav", "/b/x.wav", signed_url]
    assert records[1].fields == {"audio_filepath": "/b/x.wav", "id": 7, "text": "007"}
    assert records[2].fields == {"audio_filepath": "https://host/x.wav"}
    assert records[4].media == {"audio": Audio(FileRange(f"{tmp_path}/x.wav"), 1.5, 2)}
    assert records[4].fields["alt_text"] == alt_text


@pytest.mark.parametrize("pattern", ["{dev,train}", "_OP_dev,train_CL_"])
def test_equal_relative_paths_in_two_directories_get_distinct_keys(read_records, tmp_path, pattern):
    write_files(tmp_path, {f"{split}/m.json": [{"audio_filepath": "x.wav"}] for split in ("dev", "train")})
    assert [record.key for record in read_records(tmp_path / pattern / "m.json")] == ["dev/x.wav", "train/x.wav"]


def test_reserved_field_names_get_the_source_prefix(read_manifest):
    row = {
        "audio_filepath": "x",
        "audio": 1,
        "source_audio": 2,
        "audio_lens": 3,
        "_media": 4,
        "is_repeat": 5,
        "clean": "y",
        "clean_lens": 6,
        "segments": "two",
    }
    [record] = read_manifest([row], extra_audio_fields=["clean"])
    assert list(record.media) == ["audio", "clean"]
    assert record.fields == {
        "audio_filepath": "x",
        "source_source_audio": 1,
        "source_audio": 2,
        "source_audio_lens": 3,
        "source__media": 4,
        "source_is_repeat": 5,
        "source_clean": "y",
        "source_clean_lens": 6,
        "source_segments": "two",
    }


def test_field_options_select_the_source_fields(read_manifest):
    row = {"clip": "x", "name": 3, "key": "k", "text": "raw", "pnc": "Raw.", "to": "de", "who": "s", "a": 1, "b": 3}
    options = {"audio_field": "clip", "key_field": "name", "lang_field": "to", "speaker_field": "who"}
    [record] = read_manifest([row], **options, text_field="pnc", start_field="a", end_field="b")
    assert record.key == "3"
    assert get_time_range(record.media["audio"]) == (1, 2)
    expected = {"text": "Raw.", "source_text": "raw", "source_key": "k", "lang": "de", "speaker": "s"}
    assert record.fields.items() >= expected.items()
    with pytest.raises(SettingsError, match=r"no row has the field 'pcn'\. The first one has \['clip'"):
        read_manifest([row], **options, text_field="pcn")


def test_empty_audio_field_imports_text_only(read_manifest):
    [record] = read_manifest([{"text": "a"}], audio_field="")
    assert record.key == "m.json:1"
    assert record.media == {}


def test_extra_audio_uses_the_main_segment_unless_it_has_an_offset(read_manifest):
    row = {"audio_filepath": "x", "other": "y", "duration": 2}
    rows = [row, {**row, "offset": 1}, {**row, "offset": 5, "other_offset": 3}]
    records = read_manifest(rows, extra_audio_fields="other")
    assert [get_time_range(record.media["other"]) for record in records] == [(None, None), (1, 2), (3, None)]


def test_segments_get_durations_and_their_texts_are_joined(read_manifest):
    segments = [{"start": 0, "end": 1.5, "text": " a"}, {"start": 2, "duration": 1, "text": "b"}]
    [record] = read_manifest([{"audio_filepath": "x", "segments": segments}])
    assert [segment["duration"] for segment in record.fields["segments"]] == [1.5, 1]
    assert record.fields["text"] == "a b"


def test_array_and_extra_audio_fields_are_optional_in_each_row(read_records, read_manifest, tmp_path):
    write_files(tmp_path, {"1.wav": create_wav_bytes(1), "u.npy": encode_npy([1, 2])})
    rows = [
        {"audio_filepath": "0.wav", "units": "u.npy", "clean": "1.wav"},
        {"audio_filepath": "0.wav", "Units": [0.5, 1], "clean": None},
        {"audio_filepath": "0.wav", "units": ""},
        {"audio_filepath": "0.wav", "units": 7},
    ]
    *records, problem = read_manifest(rows, "m.jsonl", array_fields="units", extra_audio_fields="clean")
    assert [list(record.media) for record in records] == [["audio", "clean", "units"], ["audio", "units"], ["audio"]]
    assert [load_values(record.media["units"]).tolist() for record in records[:2]] == [[1, 2], [0.5, 1]]
    assert [record.fields for record in records[1:]] == [{"audio_filepath": "0.wav"}] * 2
    assert problem.cause == "`units` must be the path of a .npy file or a list of numbers, not 7"
    with pytest.raises(ShardioError, match="no row has the field 'unit'"):
        read_records(tmp_path / "m.jsonl", array_fields="unit")


def test_ambiguous_start_field_requires_an_option(read_manifest):
    rows = [{"audio": "0.wav", "start": 1, "end": 3}]
    with pytest.raises(ShardioError, match="'start' may select a part of each file"):
        read_manifest(rows, "m.jsonl")
    [record] = read_manifest(rows, "m.jsonl", start_field="start", end_field="end")
    assert get_time_range(record.media["audio"]) == (1, 2)
    with pytest.raises(ShardioError, match="'start' may select a part of each file"):
        read_manifest([{"audio": "0.wav"}, {"audio": "1.wav", "start": 1}], "m.jsonl")


def test_booleans_and_nan_are_not_times(read_manifest):
    rows = [{"audio": "0.wav", "offset": True}, {"audio": "0.wav", "segments": [{"start": 0, "end": float("nan")}]}]
    problem, record = read_manifest(rows, "m.jsonl")
    assert problem.cause == "`offset` must be a number of seconds, not True"
    assert "segments" not in record.fields


EQUIVALENT_MANIFESTS = {
    "byte-order mark": VALID_MANIFEST.encode("utf-8-sig"),
    "CRLF": VALID_MANIFEST.replace("\n", "\r\n"),
    "CR": VALID_MANIFEST.replace("\n", "\r"),
    "blank lines": "\n  \n" + VALID_MANIFEST.replace("\n", " \n\n"),
    "no final newline": VALID_MANIFEST.rstrip("\n"),
    "gzip": gzip.compress(VALID_MANIFEST.encode(), mtime=0),
    "JSON array": json.dumps([json.loads(line) for line in VALID_MANIFEST.split("\n")[:2]], indent=2),
}


@pytest.mark.parametrize("content", EQUIVALENT_MANIFESTS.values(), ids=EQUIVALENT_MANIFESTS)
def test_serialization_does_not_change_the_records(read_manifest, content):
    assert get_sample_parts(read_manifest(content)) == get_sample_parts(read_manifest(VALID_MANIFEST))


MALFORMED_ROWS = {
    "trailing comma": ('{"audio_filepath": "a.wav",}', "not JSON: trailing comma at column 28"),
    "list": ("[1]", "a JSON list"),
    "no audio field": ('{"sound": "a.wav"}', "string field `audio_filepath`. Its fields are ['sound']"),
    "float key": ('{"audio_filepath": "a.wav", "key": 1.5}', "a key must be"),
    "text offset": (
        '{"audio_filepath": "a.wav", "offset": "soon"}',
        "`offset` must be a number of seconds, not 'soon'",
    ),
    "ambiguous comma": ('{"audio_filepath": "a.wav", "offset": "1,500"}', "whose comma may mark decimals or thousands"),
    "deep nesting": ("[" * 100_000, "nested"),
}


@pytest.mark.parametrize(("line", "expected_cause"), MALFORMED_ROWS.values(), ids=MALFORMED_ROWS)
def test_malformed_row_is_a_problem_and_later_rows_are_read(read_manifest, line, expected_cause):
    problem, *records = read_manifest(f"\n{line}\n{VALID_MANIFEST}", "m.jsonl")
    assert problem.line == 2
    assert expected_cause in problem.cause
    assert len(records) == 2


UNREADABLE_MANIFESTS = {
    "long line": (b"x" * (2**24 + 1), "m.json:1: the line is longer than 16 MiB"),
    "truncated gzip": (EQUIVALENT_MANIFESTS["gzip"][:-10], "m.json: the compressed file is truncated or corrupt"),
    "UTF-16": (VALID_MANIFEST.encode("utf-16"), "m.json:1: the file is not UTF-8"),
    "cp1252": ('\n{"audio_filepath": "é.wav"}'.encode("cp1252"), "m.json:2: the file is not UTF-8"),
    "deep nesting": (b"[" * 100_000, "nested more than 64 deep"),
    "empty": (b"\n", "m.json is empty"),
}


@pytest.mark.parametrize(("content", "message"), UNREADABLE_MANIFESTS.values(), ids=UNREADABLE_MANIFESTS)
def test_unreadable_manifest_raises(read_manifest, content, message):
    with pytest.raises(ShardioError, match=message):
        read_manifest(content)


TARRED_ROWS = [
    {"audio_filepath": "_d_a.wav", "text": "a", "duration": 0.1, "source_audio_offset": 9, "shard_id": 0},
    {"audio_filepath": "_d_a-sub1.wav", "text": "a again", "offset": 0.1, "duration": 0.2, "shard_id": 0},
    {"audio_filepath": "b-sub2.wav", "text": "b", "shard_id": 1},
    {"audio_filepath": "c.1.wav", "text": "c", "shard_id": 1},
]


@pytest.fixture
def tarred_directory(tmp_path):
    """A tarred dataset of two shards, with both kinds of manifest. No row refers to the member `b.wav`."""
    write_tar(tmp_path / "audio_0.tar", {"_d_a.wav": create_wav_bytes(0)})
    members = {"c.1.flac": create_wav_bytes(2), "b.wav": create_wav_bytes(3), "b-sub2.wav": create_wav_bytes(1)}
    write_tar(tmp_path / "audio_1.tar", members)
    manifests = {
        "tarred_audio_manifest.json": TARRED_ROWS,
        "sharded_manifests/manifest_0.json": TARRED_ROWS[:2],
        "sharded_manifests/manifest_1.json": TARRED_ROWS[2:],
    }
    write_files(tmp_path, manifests)
    return tmp_path


@pytest.mark.parametrize("pattern", ["", "tarred_audio_manifest.json", "sharded_manifests/manifest__OP_0..1_CL_.json"])
def test_tarred_rows_resolve_to_their_members(read_records, tarred_directory, pattern):
    records = read_records(tarred_directory / pattern)
    assert list(get_texts_by_key(records).values()) == ["a", "a again", "b", "c"]
    expected_audio = [create_wav_bytes(seed) for seed in (0, 0, 1, 2)]
    assert [load_bytes(record.media["audio"]) for record in records] == expected_audio
    assert [get_time_range(record.media["audio"]) for record in records[:2]] == [(None, 0.1), (0.1, 0.2)]


@pytest.mark.parametrize("has_shard_ids", [True, False])
def test_tarred_audio_filepaths_locates_the_tars(read_records, tarred_directory, has_shard_ids):
    rows = [*TARRED_ROWS, {**TARRED_ROWS[3], "audio_filepath": "z"}]
    if not has_shard_ids:
        rows = [{**row, "shard_id": None} for row in rows]
    manifest = write_files(tarred_directory, {"other/m.json": rows})
    tar_pattern = f"{tarred_directory}/audio__OP_0..1_CL_.tar"
    *records, problem = read_records(manifest, format="nemo", tarred_audio_filepaths=tar_pattern)
    assert len(get_texts_by_key(records)) == 4
    assert problem.line == 5
    assert problem.cause.startswith("'z' is not in /")


def test_tar_of_another_shard_is_not_used(read_records, tarred_directory):
    manifest = write_files(tarred_directory, {"m.json": [{**TARRED_ROWS[0], "shard_id": 1}]})
    [cause] = get_causes(read_records(manifest, tarred_audio_filepaths=f"{tarred_directory}/audio_0.tar"))
    assert "no tar matches shard_id=1" in cause


def test_tar_without_its_manifest_raises(read_records, tarred_directory):
    with pytest.raises(ShardioError, match="contains only the audio of a NeMo tarred dataset"):
        read_records(tarred_directory / "audio_0.tar")


def test_truncated_tar_is_one_problem(read_records, tarred_directory):
    tar_path = tarred_directory / "audio_1.tar"
    tar_path.write_bytes(tar_path.read_bytes()[:5000])
    [cause] = get_causes(read_records(tarred_directory))
    assert "audio_1.tar: the tar is truncated" in cause


@pytest.mark.parametrize("format_name", [None, "nemo_tarred"])
def test_members_and_tars_without_rows_are_reported(read_records, tarred_directory, caplog, format_name):
    assert not get_causes(read_records(tarred_directory, format=format_name))
    assert "1 tar members, such as 'b.wav' of" in caplog.text
    for name in ("tarred_audio_manifest.json", "sharded_manifests/manifest_1.json"):
        (tarred_directory / name).unlink()
    *_, problem = read_records(tarred_directory, format=format_name)
    assert str(problem) == f"{tarred_directory}/audio_1.tar: no manifest has a row for this tar"
