"""Parquet files, written by Hugging Face `datasets` and by pyarrow."""

import datetime

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from shardio import BadSampleError, Corpus, ShardioError
from shardio.packing.pack import PackSettings, pack
from tests.importers.reading import create_wav_bytes, load_bytes, load_values
from tests.support.corpora import generate_keys, get_expected_pcm
from tests.support.files import write_files


def write_parquet(path, columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), path, row_group_size=2)
    return path


def record_row_group_reads(monkeypatch):
    """Return a list that receives `(row_group, columns)` for each later read of a row group."""
    reads = []
    read_row_group = pyarrow.parquet.ParquetFile.read_row_group

    def record_and_read(parquet_file, row_group, columns, **options):
        reads.append((row_group, columns))
        return read_row_group(parquet_file, row_group, columns, **options)

    monkeypatch.setattr(pyarrow.parquet.ParquetFile, "read_row_group", record_and_read)
    return reads


def test_datasets_output_round_trips(read_records, tmp_path, monkeypatch):
    sentences = ["null", "007", "", "a", "b", "c", "d"]
    indices = range(len(sentences))
    dataset = datasets.Dataset.from_dict(
        {
            "id": [f"u{index}" for index in indices],
            "sentence": sentences,
            "tags": [[1, 2] for _ in indices],
            "x": [{"bytes": create_wav_bytes(index + 9), "path": f"{index}.wav"} for index in indices],
            "audio": [{"bytes": create_wav_bytes(index), "path": f"{index}.wav"} for index in indices],
        }
    )
    for column in ("audio", "x"):
        dataset = dataset.cast_column(column, datasets.Audio(decode=False))
    dataset.to_parquet(tmp_path / "data/train-0.parquet", batch_size=3)

    records = read_records(tmp_path)

    assert [record.fields["text"] for record in records] == sentences
    assert records[1].key == "u1"
    assert records[1].fields == {
        "id": "u1",
        "sentence": "007",
        "text": "007",
        "tags": [1, 2],
        "source_audio": "1.wav",
        "source_x": "1.wav",
    }
    reads = record_row_group_reads(monkeypatch)
    for index, record in enumerate(records):
        media_bytes = {name: load_bytes(media) for name, media in record.media.items()}
        assert media_bytes == {"audio": create_wav_bytes(index), "x": create_wav_bytes(index + 9)}
    assert len(reads) == 2 * 3  # Each of the two columns is read once in each of the three row groups.


def test_binary_column_is_the_complete_sample_and_dates_become_strings(read_records, tmp_path):
    columns = {"speech": [create_wav_bytes(0)], "day": [datetime.date(2020, 1, 2)], "offset": [60.0]}
    [record] = read_records(write_parquet(tmp_path / "bytes.parquet", columns))
    assert record.key == "bytes.parquet:1"
    assert record.fields["day"] == "2020-01-02"
    assert record.media["audio"].offset is None
    assert load_bytes(record.media["audio"]) == create_wav_bytes(0)


def test_cell_without_bytes_falls_back_to_its_path(read_records, tmp_path):
    write_files(tmp_path, {"1.wav": create_wav_bytes(1)})
    path_cell = {"bytes": None, "path": "1.wav"}
    cells = [
        {"bytes": create_wav_bytes(0), "path": None},
        path_cell,
        path_cell,
        path_cell,
        {"bytes": b"", "path": None},
    ]
    *records, empty_record = read_records(write_parquet(tmp_path / "mixed.parquet", {"audio": cells}))
    expected = [create_wav_bytes(seed) for seed in (0, 1, 1, 1)]
    assert [load_bytes(record.media["audio"]) for record in records] == expected
    with pytest.raises(BadSampleError, match="the row's `audio` is empty"):
        load_bytes(empty_record.media["audio"])


def test_string_column_holds_paths(read_records, tmp_path):
    write_files(tmp_path, {"1.wav": create_wav_bytes(1)})
    [record] = read_records(write_parquet(tmp_path / "paths.parquet", {"path": ["1.wav"]}))
    assert load_bytes(record.media["audio"]) == create_wav_bytes(1)


def test_unsupported_binary_column_raises_unless_excluded(read_records, tmp_path):
    path = write_parquet(tmp_path / "x.parquet", {"audio": [create_wav_bytes(0)], "frames": [[b"x"]]})
    with pytest.raises(ShardioError, match="column 'frames' has the unsupported type list<"):
        read_records(path)
    assert len(read_records(path, exclude="frames")) == 1


def test_truncated_file_raises(read_records, tmp_path):
    path = write_parquet(tmp_path / "x.parquet", {"audio": [create_wav_bytes(0)]})
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ShardioError, match=r"x\.parquet: the Parquet file is truncated"):
        read_records(path)


@pytest.mark.parametrize("shape", [(800,), (2, 800)])
def test_decoded_audio_and_numeric_lists_round_trip(read_records, tmp_path, shape):
    waveform = np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
    cells = [
        {"array": waveform.tolist(), "path": "missing.wav", "sampling_rate": 8000},
        {"array": [], "sampling_rate": 1},
    ]
    path = write_parquet(tmp_path / "x.parquet", {"audio": cells, "codes": [[[1, 2], [3, 4]], None]})
    record, empty_record = read_records(path, array_fields="codes")
    np.testing.assert_array_equal(load_values(record.media["audio"]), np.atleast_2d(waveform))
    np.testing.assert_array_equal(load_values(record.media["codes"]), [[1, 2], [3, 4]], strict=True)
    assert record.fields == {"source_audio": "missing.wav"}
    assert list(empty_record.media) == ["audio"]
    with pytest.raises(BadSampleError):
        load_bytes(empty_record.media["audio"])


def test_shuffled_pack_reads_each_row_group_once(tmp_path, monkeypatch):
    columns = {"key": generate_keys(40), "audio": [*map(create_wav_bytes, range(39)), None]}
    path = write_parquet(tmp_path / "x.parquet", columns)
    reads = record_row_group_reads(monkeypatch)

    result = pack([str(path)], str(tmp_path / "corpus"), PackSettings(shuffle=True, jobs=1, skip_bad=True))

    assert [row_group for row_group, read_columns in reads if "audio" in read_columns] == list(range(20))
    assert [problem.line for problem in result.problems] == [40]
    pcm_by_key = {sample["key"]: (sample["audio"] * 2**15).tolist() for sample in Corpus(tmp_path / "corpus")}
    assert pcm_by_key == {key: get_expected_pcm(key).tolist() for key in generate_keys(39)}


def test_time_columns_apply_to_a_path_column(read_records, tmp_path):
    with pytest.raises(ShardioError, match="'start' may select a part of each file"):
        read_records(write_parquet(tmp_path / "x.parquet", {"path": ["1.wav"], "start": [1.0], "end": [3.0]}))
    path = write_parquet(tmp_path / "x.parquet", {"path": ["1.wav"], "offset": [1.0], "noise": [create_wav_bytes(0)]})
    [record] = read_records(path, audio_field="path")
    assert record.media["audio"].offset == 1


def test_directory_with_a_missing_numbered_file_raises(read_records, tmp_path):
    for name in ("dev-00000-of-00001", "train-00000-of-00003-ab", "train-00002-of-00003-cd"):
        write_parquet(tmp_path / f"{name}.parquet", {"audio": [create_wav_bytes(0)]})
    with pytest.raises(ShardioError, match="has only 2 of the 3 files like train-00000-of-00003-ab"):
        read_records(tmp_path)
    assert len(read_records(tmp_path, include="train-*")) == 2
    assert len(read_records(tmp_path, exclude="train-*")) == 1
