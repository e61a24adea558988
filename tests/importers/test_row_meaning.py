"""Each row gives the audio that matches its transcript, or an error that names the cause and a lossless remedy."""

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import shardio
from shardio import BadSampleError, SettingsError
from tests.importers.layouts import AUDIO, LAYOUTS, TEXT
from tests.importers.reading import get_causes
from tests.support.cli import invoke_cli, list_samples
from tests.support.corpora import encode_audio_file, read_samples_by_key
from tests.support.files import write_files

PCM = np.random.default_rng(0).integers(-(2**15), 2**15, (16000, 2), np.int16)
WAVEFORM = PCM.T / 2**15
MONO = encode_audio_file(PCM[:, 0])
COMMONVOICE_HEADER = "client_id\tpath\tsentence\tup_votes\tsegment\n"


@pytest.fixture(params=["pack", "index"])
def import_samples(request, tmp_path):
    """A function that writes `files`, packs or indexes `source`, and returns the samples."""

    def write_and_import(source, files, **options):
        write_files(tmp_path / "in", files)
        settings = {"in_place": request.param == "index", "import_options": shardio.ImportOptions(**options)}
        shardio.pack(tmp_path / "in" / source, tmp_path / "out", jobs=1, **settings)
        return list(read_samples_by_key(tmp_path / "out").values())

    return write_and_import


@pytest.mark.parametrize(
    ("names", "first", "second", "options"),
    [
        ("start_seconds,end_seconds", "0,0.25", "0.5,0.75", {}),
        ("Begin Time (s),End Time (s)", "0,0.25", "00:00:00.5,00:00.75", {}),
        ("startMs,endMs", "0,250", "500,750", {}),
        ("offset_ms,duration_ms", "0,250", "500,250", {}),
        ("start_sample,end_sample", "0,4000", "8000,12000", {}),
        ("offset,end", "0,0.25", "0.5,0.75", {}),
        ("start,stop", "0,0.25", "0.5,0.75", {"start_field": "start"}),
    ],
)
def test_time_columns_select_segments(import_samples, names, first, second, options):
    table = f"id,path,{names},text\nS0,a.wav,{first},one\nS1,a.wav,{second},two\n"
    samples = import_samples("m.csv", {"m.csv": table, "a.wav": MONO}, **options)
    np.testing.assert_array_equal(
        [sample["audio"] for sample in samples], [WAVEFORM[0, :4000], WAVEFORM[0, 8000:12000]]
    )


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"start": 0, "end": 1}, {"start": 1, "end": 2}),
        ({"von": 0, "bis": 1}, {"von": 1, "bis": 2}),
        ({"t0": "0:00"}, {"t0": "0:01"}),
        ({"timestamp": [0, 1]}, {"timestamp": [1, 2]}),
    ],
)
def test_rows_with_unused_times_are_not_entire_recordings(read_records, tmp_path, first, second):
    row = {"audio_filepath": "a.wav", "duration": 1}
    manifest = write_files(tmp_path, {"m.jsonl": [row | first | {"text": "a"}, row | second | {"text": "b"}]})
    with pytest.raises(SettingsError, match="--start-field"):
        read_records(manifest)
    assert len(read_records(manifest, start_field="")) == 2


@pytest.mark.parametrize("row_format", ["{}|anna|{}", "{0}|{1}|anna"])
def test_speaker_column_is_not_text(import_samples, row_format):
    table = row_format.format("a0", "The kettle is warm.") + "\n" + row_format.format("a1", "Two boats left early.")
    sample, _ = import_samples("", {"metadata.csv": table, "wavs/a0.wav": AUDIO, "wavs/a1.wav": AUDIO})
    assert (sample["text"], sample["speaker"]) == ("The kettle is warm.", "anna")


def test_ambiguous_speaker_column_requires_an_option(read_records, tmp_path):
    table = write_files(tmp_path, {"metadata.csv": "a|1984|nineteen eighty-four"})
    with pytest.raises(SettingsError, match="--speaker-field column_2"):
        read_records(table)
    assert read_records(table, speaker_field="column_2")[0].fields["speaker"] == "1984"
    assert read_records(table, speaker_field="")[0].fields["text"] == "1984"


def test_stray_tab_is_a_bad_row(import_samples):
    files = {"train.tsv": f"{COMMONVOICE_HEADER}c\ta.mp3\tDer Kessel\tist warm.\t2\t\n", "clips/a.mp3": AUDIO}
    with pytest.raises(BadSampleError, match=r"train\.tsv:2: the row has 6 cells, but the header has 5"):
        import_samples("train.tsv", files)


def test_line_break_in_a_commonvoice_sentence_is_kept(read_records, tmp_path):
    table = write_files(tmp_path, {"train.tsv": f"{COMMONVOICE_HEADER}c\ta.mp3\tone\ntwo\t2\t\nc\tb.mp3\tthree\t1\t\n"})
    rows = [(record.fields["text"], record.fields["up_votes"]) for record in read_records(table)]
    assert rows == [("one\ntwo", "2"), ("three", "1")]


def test_libritts_is_packed_and_indexed(import_samples):
    files, _ = LAYOUTS["libritts"]
    assert [sample["text"] for sample in import_samples("", files, splits="train")] == [TEXT]


def test_fleurs_id_is_not_the_key(tmp_path):
    rows = [{"id": 7, "audio": {"bytes": AUDIO, "path": "a.wav"}, "transcription": "a", "raw_transcription": "A"}] * 3
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "train-00000-of-00001.parquet")
    assert shardio.pack(tmp_path / "train-*.parquet", tmp_path / "out", jobs=1).manifest.sample_count == 3


def test_rows_over_the_same_audio_are_samples(import_samples):
    row = {"audio_filepath": "a.wav", "offset": 0.25, "duration": 0.5}
    rows = [row | {"channel_selector": channel, "text": text} for channel, text in [(0, "a"), (1, "b"), (1, "c")]]
    samples = import_samples("m.jsonl", {"m.jsonl": rows, "a.wav": encode_audio_file(PCM)})
    assert [sample["key"] for sample in samples] == ["a.wav@0.25", "a.wav@0.25#2", "a.wav@0.25#3"]
    np.testing.assert_array_equal([sample["audio"] for sample in samples], WAVEFORM[[0, 1, 1], 4000:12000])


def test_list_of_files_becomes_channels(tmp_path):
    files = {f"{channel}.wav": encode_audio_file(PCM[:, channel]) for channel in (0, 1)}
    write_files(tmp_path / "in", files | {"m.jsonl": [{"audio_filepath": list(files), "duration": 1.0}]})
    shardio.pack(tmp_path / "in/m.jsonl", tmp_path / "out", jobs=1)
    [sample] = read_samples_by_key(tmp_path / "out", channel_selector="all").values()
    np.testing.assert_array_equal(sample["audio"], WAVEFORM)
    with pytest.raises(SettingsError, match="Use `shardio pack`"):
        shardio.pack(tmp_path / "in/m.jsonl", tmp_path / "index", in_place=True, jobs=1)


def test_duplicate_keys_get_a_lossless_remedy(tmp_path):
    write_files(tmp_path, {"m.csv": "id,path\n7,a.wav\n7,b.wav\n", "a.wav": AUDIO, "b.wav": AUDIO})
    arguments = ["pack", tmp_path / "m.csv", tmp_path / "out", "--jobs", 1]
    with pytest.raises(BadSampleError, match="--key-field") as error:
        invoke_cli(*arguments)
    assert "skip" not in str(error.value)
    invoke_cli(*arguments, "--key-field", "")
    assert [row["key"] for row in list_samples(tmp_path / "out")] == ["7#1", "7#2"]


def test_audio_root_is_not_advised_for_an_absolute_path(tmp_path):
    manifest = write_files(tmp_path, {"m.jsonl": [{"audio_filepath": f"{tmp_path}/missing.wav"}]})
    with pytest.raises(BadSampleError, match="no such file") as error:
        shardio.pack(manifest, tmp_path / "out", jobs=1)
    assert "audio_root=" not in str(error.value)


def test_row_in_no_nemo_tar_names_the_cause(read_records, tmp_path):
    manifest = write_files(tmp_path, {"tarred_audio_manifest.json": [{"audio_filepath": "a.wav", "shard_id": -1}]})
    assert get_causes(read_records(manifest))[0].startswith("shard_id=-1 marks a row whose audio is in no tar")


def test_repeated_extract_and_pack_add_no_fields(tmp_path):
    write_files(tmp_path / "0", {"manifest.jsonl": [{"audio_filepath": "a.wav", "clean": "a.wav"}], "a.wav": AUDIO})
    field_names = []
    for index in range(4):
        corpus = tmp_path / f"corpus{index}"
        invoke_cli("pack", tmp_path / f"{index}/manifest.jsonl", corpus, "--extra-audio-field", "clean", "--jobs", 1)
        invoke_cli("extract", corpus, tmp_path / str(index + 1))
        field_names.append(set(list_samples(corpus)[0]))
    assert field_names[1] == field_names[3]
    assert not any("source_source_" in name for name in field_names[3])
