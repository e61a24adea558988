"""Public corpora pack as downloaded, and their evaluation splits are never merged unless that is requested."""

import json

import pytest

import shardio
from shardio import ImportOptions, SettingsError
from shardio.errors import MissingFileError
from tests.importers.layouts import AUDIO, LAYOUTS, TEXT, build_gzip_tar
from tests.importers.reading import get_causes, load_bytes, load_values
from tests.support.cli import invoke_cli, list_samples
from tests.support.files import build_tar, write_files

MIX_MESSAGE = "both training and evaluation splits"


@pytest.mark.parametrize("is_archive", [False, True])
@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_provides_text_speaker_and_segment(read_records, tmp_path, name, is_archive):
    files, expected = LAYOUTS[name]
    files = {f"corpus/{path}": content for path, content in files.items()}
    write_files(tmp_path, {"corpus.tgz": build_gzip_tar(files)} if is_archive else files)
    source = tmp_path / ("corpus.tgz" if is_archive else "corpus")
    with pytest.raises(SettingsError, match=MIX_MESSAGE):
        read_records(source)
    [record] = read_records(source, splits="train")
    frame_count = load_values(record.media["audio"]).shape[1]
    assert (record.fields.get("text"), record.fields.get("speaker"), frame_count) == expected
    assert len({record.key for record in read_records(source, splits="all")}) == 2


def test_vctk_shares_a_transcript_between_microphones(read_records, tmp_path, caplog):
    names = ["p225/p225_001_mic1", "p225/p225_001_mic2", "p315/p315_001_mic1"]
    files = {f"wav48_silence_trimmed/{name}.flac": AUDIO for name in names}
    write_files(tmp_path, files | {"txt/p225/p225_001.txt": f"{TEXT}\n"})
    expected = [{"text": TEXT, "speaker": "p225", "microphone": microphone} for microphone in ("mic1", "mic2")]
    assert [record.fields for record in read_records(tmp_path)] == expected
    assert "skipped 1 incomplete VCTK" in caplog.text


def test_manifest_takes_precedence_over_a_layout(read_records, tmp_path):
    files, _ = LAYOUTS["mls"]
    write_files(tmp_path, files | {"m.csv": "id,path\nchosen,train/audio/1/5/1_5_000.flac\n"})
    assert [record.key for record in read_records(tmp_path)] == ["chosen"]


def test_missing_audio_and_missing_transcript_are_bad_rows(read_records, tmp_path):
    write_files(tmp_path, {"transcripts.txt": "1_1_0\ta\n1_1_1\tb", "1_1_0.flac": AUDIO, "1_1_2.flac": AUDIO})
    assert get_causes(read_records(tmp_path)) == ["the file has no MLS transcript", "'1_1_1' has no audio file"]


@pytest.mark.parametrize(
    ("name", "content"),
    [("list.txt", "utt1 hello"), ("etc/txt.done.data", '( utt1 "hello" )'), ("utt1.TextGrid", "x"), ("text", "1 a")],
)
def test_unknown_transcripts_require_the_folder_format(read_records, tmp_path, name, content):
    write_files(tmp_path, {"wav/utt1.wav": AUDIO, "README.txt": "utt1 is an example", "files.txt": "wav/utt1.wav"})
    assert len(read_records(tmp_path)) == 1
    write_files(tmp_path, {name: content})
    with pytest.raises(SettingsError, match="seems to hold transcripts"):
        read_records(tmp_path)
    assert len(read_records(tmp_path, format="folder")) == 1


def create_manifest(*keys, **fields):
    return "".join(json.dumps({"key": key, "audio_filepath": "a.wav", **fields}) + "\n" for key in keys)


SPLIT_SOURCES = {
    "directories": ("d", {"d/train/a.wav": AUDIO, "d/dev/train/b.wav": AUDIO}),
    "audio names": ("d", {"d/train_01.wav": AUDIO, "d/dev_01.wav": AUDIO}),
    "file names": ("d", {"d/train.jsonl": create_manifest("a"), "d/x_dev.jsonl": create_manifest("b")}),
    "glob": ("d/*.jsonl", {"d/train.jsonl": create_manifest("a"), "d/dev.jsonl": create_manifest("b")}),
    "recursive glob": ("**/*.jsonl", {"d/train.jsonl": create_manifest("a"), "d/dev.jsonl": create_manifest("b")}),
    "members": ("d/a.tar", {"d/a.tar": build_tar({"train/a.wav": AUDIO, "dev/b.wav": AUDIO})}),
    "tars": (
        "d",
        {"d/0.tar": build_tar({"train/a.wav": AUDIO}), "d/1.tar": build_tar({"dev/b.wav": AUDIO})},
    ),
    "column": ("d/m.jsonl", {"d/m.jsonl": create_manifest("a", split="train") + create_manifest("b", split="dev")}),
}


@pytest.mark.parametrize("case", SPLIT_SOURCES)
def test_mixed_splits_require_a_choice(tmp_path, case):
    pattern, files = SPLIT_SOURCES[case]
    has_manifest = any(name.endswith(".jsonl") for name in files)
    write_files(tmp_path / "in", files | ({"d/a.wav": AUDIO} if has_manifest else {}))
    source = f"{tmp_path}/in/{pattern}"
    for in_place in (False, True):
        with pytest.raises(SettingsError, match=f"{MIX_MESSAGE}: dev, train. Select with --split"):
            shardio.pack(source, tmp_path / f"out{in_place}", in_place=in_place, jobs=1)
    with pytest.raises(SettingsError, match=MIX_MESSAGE):
        shardio.Dataset(source, batch_size=1)
    for splits, sample_count in [("train", 1), ("dev", 1), (["train", "dev"], 2), ("all", 2)]:
        dataset = shardio.Dataset(shardio.Source(source, options=ImportOptions(splits=splits)), batch_size=1)
        assert len(list(dataset)) == sample_count
    with pytest.raises(SettingsError, match=r"no split 'trian'\. Its splits are dev, train"):
        shardio.pack(source, tmp_path / "typo", import_options=ImportOptions(splits="trian"), jobs=1)
    invoke_cli("index", source, tmp_path / "outTrue", "--split", "train", "--jobs", 1)
    assert len(list_samples(tmp_path / "outTrue")) == 1


def test_split_names_select_by_prefix(read_records, tmp_path):
    names = ["train-clean-100", "train-clean-360", "train_dev", "test-other"]
    write_files(tmp_path, {f"{name}/a.wav": AUDIO for name in names})
    assert [record.key for record in read_records(tmp_path, splits="train")] == [f"{n}/a.wav" for n in names[:2]]
    assert len(read_records(tmp_path, splits="train-clean-100")) == 1
    assert len(read_records(tmp_path / names[0], splits="train")) == 1
    assert len(read_records(tmp_path / names[0], tmp_path / names[1])) == 2
    with pytest.raises(SettingsError, match=MIX_MESSAGE):
        read_records(tmp_path / names[0], tmp_path / names[3])


def test_glob_without_a_match_raises(read_records, tmp_path):
    with pytest.raises(MissingFileError, match="no file matches"):
        read_records(tmp_path / "train-*.parquet")


def test_save_to_disk_directory_is_read_in_place(read_records, tmp_path):
    datasets = pytest.importorskip("datasets")
    cells = [{"bytes": AUDIO + bytes(index), "path": f"{index}.wav"} for index in range(1, 4)]
    dataset = datasets.Dataset.from_dict({"audio": cells, "text": ["a", "b", "c"]})
    dataset = dataset.cast_column("audio", datasets.Audio(decode=False))
    datasets.DatasetDict(train=dataset, test=dataset).save_to_disk(tmp_path / "in", num_shards={"train": 2, "test": 1})
    with pytest.raises(SettingsError, match=MIX_MESSAGE):
        read_records(tmp_path / "in")
    records = read_records(tmp_path / "in", splits="train")
    assert [load_bytes(record.media["audio"]) for record in records] == [cell["bytes"] for cell in cells]
    invoke_cli("index", tmp_path / "in/train", tmp_path / "out", "--jobs", 1)
    assert [row["text"] for row in list_samples(tmp_path / "out")] == ["a", "b", "c"]
