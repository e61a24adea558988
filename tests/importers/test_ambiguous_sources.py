"""Sources that resemble other sources: neither is misread, and an ordinary one is not rejected."""

import pytest

from shardio import SettingsError
from shardio.importers.splits import find_split_names
from tests.importers.layouts import AUDIO, LAYOUTS, TEXT
from tests.importers.reading import get_causes
from tests.support.files import write_files

MIX_MESSAGE = "both training and evaluation splits"


@pytest.mark.parametrize(
    "expected",
    [
        {"training/train/a.wav": "train", "training/test/a.wav": "test", "noise/a.wav": None},
        {"train_test_split/train.jsonl": "train", "train_test_split/test.jsonl": "test", "a.jsonl": None},
        {"/mnt/training/test.jsonl": "test", "/home/dev/project/train.jsonl": "train"},
        {"train/dev/a.wav": "train", "test/train/a.wav": "test"},
        {"LibriTrain/a.wav": "train", "LibriTest/a.wav": "test"},
        {"trainval/a.wav": "trainval", "devtest/a.wav": "devtest", "holdout/a.wav": "holdout"},
    ],
)
def test_split_of_each_path(expected):
    assert find_split_names(list(expected)) == list(expected.values())


def test_evaluation_manifest_in_a_training_directory_is_not_selected(read_records, tmp_path):
    write_files(tmp_path, {"train/test.csv": "path\na.wav"})
    with pytest.raises(SettingsError, match="no split 'train'"):
        read_records(tmp_path / "train/test.csv", splits="train")


def test_every_split_column_is_checked(read_records, tmp_path, caplog):
    table = write_files(tmp_path, {"m.csv": "path,subset,partition\na.wav,clean,train\nb.wav,clean,test\nc.wav,,"})
    with pytest.raises(SettingsError, match=MIX_MESSAGE):
        read_records(table)
    assert [record.key for record in read_records(table, splits="train")] == ["a.wav"]
    assert "skipped 1 rows in no split" in caplog.text


def test_audiofolder_table_over_split_directories(read_records, tmp_path):
    write_files(tmp_path, {"metadata.csv": "file_name,text\ndata/train/a.wav,a\ndata/test/b.wav,b"})
    with pytest.raises(SettingsError, match=MIX_MESSAGE):
        read_records(tmp_path)
    assert [record.key for record in read_records(tmp_path, splits="train")] == ["data/train/a.wav"]


def test_commonvoice_table_is_selected_by_name(read_records, tmp_path):
    write_files(tmp_path, LAYOUTS["commonvoice"][0])
    assert [record.key for record in read_records(tmp_path, splits=["train", "validated"])] == ["1.mp3", "3.mp3"]


def test_commonvoice_validated_table_contains_the_evaluation_splits(read_records, tmp_path):
    clips_by_table = {"validated": "abcd", "train": "a", "dev": "b", "test": "c"}
    for name, clips in clips_by_table.items():
        rows = "".join(f"speaker\t{clip}.mp3\ttext\n" for clip in clips)
        write_files(tmp_path, {f"{name}.tsv": "client_id\tpath\tsentence\n" + rows})
    table = tmp_path / "validated.tsv"
    with pytest.raises(SettingsError, match=f"{MIX_MESSAGE}: dev, test, train"):
        read_records(table)
    assert [record.key for record in read_records(table, splits="train")] == ["a.mp3", "d.mp3"]
    assert len(read_records(table, splits="all")) == 4


@pytest.mark.parametrize(
    ("names", "values", "expected"),
    [
        ("start_sample,num_samples", "8000,4000", (8000, 4000)),
        ("start_sec,len_sec", "0.5,0.25", (0.5, 0.25)),
        ("start_us,end_us", "500000,750000", (0.5, 0.25)),
        ("start_minutes,end_minutes", "0.5,0.75", (30, 15)),
        ("onset_s,offset_s", "0.5,0.75", (0.5, 0.25)),
        ("start_ms,end_ms,duration", "500,750,60", (0.5, 0.25)),
    ],
)
def test_length_column_belongs_to_the_start(read_records, tmp_path, names, values, expected):
    first_values = "0," + values.partition(",")[2]
    table = write_files(tmp_path, {"m.csv": f"path,{names}\na.wav,{first_values}\na.wav,{values}"})
    audio = read_records(table)[1].media["audio"]
    assert (audio.offset, audio.duration) == expected


@pytest.mark.parametrize(
    "create_times",
    [
        lambda start: {"start_seconds": start},
        lambda start: {"offset": 0, "start_time": start, "end_time": start + 1},
        lambda start: {"meta": {"start": start, "end": start + 1, "speaker": "anna"}},
        lambda start: {"duration": 2, "start": f"{start}s"},
    ],
)
def test_unused_times_are_rejected(read_records, tmp_path, create_times):
    rows = [{"audio_filepath": "a.wav", "text": str(start), **create_times(start)} for start in (0, 1)]
    with pytest.raises(SettingsError, match="--start-field"):
        read_records(write_files(tmp_path, {"m.jsonl": rows}))


def test_unused_times_are_rejected_late_in_a_table(read_records, tmp_path):
    clips = "".join(f"{index}.wav,,,x\n" for index in range(20_001))
    table = write_files(tmp_path, {"m.csv": f"path,von,bis,text\n{clips}a.wav,0,1,a\na.wav,1,2,b"})
    with pytest.raises(SettingsError, match="seem to be times"):
        read_records(table)


def test_date_is_not_a_segment_start(read_records, tmp_path):
    [record] = read_records(write_files(tmp_path, {"m.csv": "path,start\na.wav,2020-01-31 10:00"}))
    assert record.media["audio"].offset is None


@pytest.mark.parametrize("speakers", [("Anna Smith", "Bob Jones"), ("Zoë", "Jürgen"), ("张三", "李四")])
def test_personal_name_is_not_text(read_records, tmp_path, speakers):
    table = write_files(tmp_path, {"metadata.csv": f"a|{speakers[0]}|{TEXT}\nb|{speakers[1]}|two boats left"})
    with pytest.raises(SettingsError, match="--speaker-field column_2"):
        read_records(table)


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (f"a|{TEXT}\nb|two boats | left early", "an extra '|'"),
        (f"a|anna|{TEXT}\nb|anna|two boats\nc|anna", "must be id|speaker|text"),
    ],
)
def test_ljspeech_row_with_another_cell_count_is_bad(read_records, tmp_path, table, cause):
    assert cause in read_records(write_files(tmp_path, {"metadata.csv": table}))[-1].cause


def test_unexpected_missing_transcript_is_a_bad_row(read_records, tmp_path):
    files = {"1_5.trans.tsv": "1_5_0_0\ta\ta", "1_5_0_1.normalized.txt": "b\n"}
    write_files(tmp_path, files | {f"1_5_0_{index}.wav": AUDIO for index in range(3)})
    first, second, third = read_records(tmp_path)
    assert (first.fields["text"], second.fields["text"]) == ("a", "b")
    assert get_causes([third]) == ["the file has no LibriTTS transcript"]


def test_emilia_shards_are_read_together(read_records, tmp_path):
    write_files(tmp_path, {f"DE_B0000{n}.jsonl": [{"id": n, "wav": f"DE_B0000{n}/a.mp3"}] for n in range(2)})
    assert [record.key for record in read_records(tmp_path)] == ["0", "1"]


@pytest.mark.parametrize("name", ["ANNOTATIONS", "rir_list"])
def test_noise_corpus_lists_are_not_transcripts(read_records, tmp_path, name):
    write_files(tmp_path, {"music-0000.wav": AUDIO, name: "music-0000 blues Y artist"})
    assert len(read_records(tmp_path)) == 1


@pytest.mark.parametrize(
    "files",
    [{"ES2002a.Headset-0.wav": AUDIO, "words/ES2002a.A.words.xml": "<a/>"}, {"1.wav": AUDIO, "labels.txt": "1 hello"}],
)
def test_unknown_transcripts_are_detected(read_records, tmp_path, files):
    write_files(tmp_path, files)
    with pytest.raises(SettingsError, match="seems to hold transcripts"):
        read_records(tmp_path)
