"""`pack` with Python objects as sources, tested with the real libraries."""

import json
import tarfile

import numpy as np
import pytest

import shardio
from shardio import BadSampleError, SettingsError
from tests.support.corpora import write_corpus, write_manifest
from tests.support.operations import assert_same_samples, read_keys


@pytest.fixture
def rows(tmp_path):
    """Manifest rows with absolute paths."""
    rows = [json.loads(line) for line in write_manifest(tmp_path / "raw", 4).read_text().splitlines()]
    return [{**row, "audio_filepath": tmp_path / "raw" / row["audio_filepath"]} for row in rows]


def assert_packs_files_unchanged(source, rows, dest):
    shardio.pack(source, dest, jobs=1)
    assert [(sample["key"], sample["text"]) for sample in shardio.Corpus(dest)] == [
        (row["key"], row["text"]) for row in rows
    ]
    with tarfile.open(dest / "shard-000000.tar") as tar:
        files = [tar.extractfile(member).read() for member in tar if member.name.endswith(".flac")]
    assert files == [row["audio_filepath"].read_bytes() for row in rows]


def test_hugging_face_datasets(rows, tmp_path):
    datasets = pytest.importorskip("datasets")
    cells = [{"bytes": row["audio_filepath"].read_bytes(), "path": "a.flac"} for row in rows]
    cells[0] = {"bytes": None, "path": str(rows[0]["audio_filepath"])}
    columns = {"id": [row["key"] for row in rows], "sentence": [row["text"] for row in rows], "audio": cells}
    dataset = datasets.Dataset.from_dict(columns).cast_column("audio", datasets.Audio())
    assert_packs_files_unchanged(dataset, rows, tmp_path / "all")
    assert_packs_files_unchanged([dataset.select([3]), dataset.select([1])], rows[3:0:-2], tmp_path / "selected")
    assert_packs_files_unchanged(dataset.to_iterable_dataset().skip(1), rows[1:], tmp_path / "iterable")
    with pytest.raises(SettingsError, match="Select one split"):
        shardio.pack(datasets.DatasetDict(train=dataset), tmp_path / "dict")


def test_lhotse_cuts(rows, tmp_path):
    lhotse = pytest.importorskip("lhotse")
    cuts = [lhotse.Recording.from_file(row["audio_filepath"], row["key"]).to_cut() for row in rows]
    for cut, row in zip(cuts, rows, strict=True):
        cut.supervisions = [lhotse.SupervisionSegment(cut.id, cut.id, 0, cut.duration, text=row["text"])]
    cuts[1] = cuts[1].move_to_memory().attach_tensor("codes", np.arange(5))
    assert_packs_files_unchanged(lhotse.CutSet.from_cuts(cuts), rows, tmp_path / "cuts")
    assert shardio.Corpus(tmp_path / "cuts")[1]["codes"].tolist() == list(range(5))

    edited = [cuts[0].truncate(offset=0.05, duration=0.1), cuts[2].append(cuts[3])]
    shardio.pack(iter(edited), tmp_path / "edited", jobs=1)
    for sample, cut in zip(shardio.Corpus(tmp_path / "edited"), edited, strict=True):
        np.testing.assert_allclose(sample["audio"], cut.load_audio()[0], atol=1e-6)


def test_webdataset_pipelines(rows, tmp_path):
    webdataset = pytest.importorskip("webdataset")
    with webdataset.TarWriter(str(tmp_path / "a.tar")) as writer:
        for row in rows:
            audio = row["audio_filepath"].read_bytes()
            writer.write(
                {"__key__": row["key"], "flac": audio, "txt": row["text"], "json": {"a": 1}, "npy": np.ones(3)}
            )

    def open_pipeline(path):
        return webdataset.WebDataset(str(path), shardshuffle=False)

    assert_packs_files_unchanged(open_pipeline(tmp_path / "a.tar"), rows, tmp_path / "raw-bytes")
    assert_packs_files_unchanged(open_pipeline(tmp_path / "a.tar").decode(), rows, tmp_path / "decoded")
    assert_packs_files_unchanged(open_pipeline(tmp_path / "decoded/shard-000000.tar"), rows, tmp_path / "own")
    assert_same_samples(shardio.Corpus(tmp_path / "own"), shardio.Corpus(tmp_path / "raw-bytes"))
    with pytest.raises(SettingsError, match="got tuple"):
        shardio.pack(open_pipeline(tmp_path / "a.tar").to_tuple("flac", "txt"), tmp_path / "tuples", jobs=1)


def test_dicts_with_paths_or_bytes(rows, tmp_path, monkeypatch):
    monkeypatch.setattr("shardio.importers.objects._MAX_SPOOL_FILE_BYTES", 1)
    assert_packs_files_unchanged(rows, rows, tmp_path / "paths")
    samples = ({"key": row["key"], "text": row["text"], "audio": row["audio_filepath"].read_bytes()} for row in rows)
    assert_packs_files_unchanged(samples, rows, tmp_path / "bytes")


@pytest.mark.parametrize("name", ["multi_field_corpus", "conversation_corpus", "text_corpus"])
def test_decoded_samples_of_a_corpus(name, request, tmp_path):
    corpus = shardio.Corpus(request.getfixturevalue(name))
    samples = [corpus[index] for index in range(6)]
    shardio.pack(iter(samples), tmp_path / "copy", jobs=1)
    assert_same_samples(shardio.Corpus(tmp_path / "copy"), samples)


def test_generator_may_reuse_its_buffers(tmp_path):
    def generate_samples():
        sample = {"codes": np.zeros(2), "history": []}
        for index in range(3):
            sample["codes"][:] = index
            sample["history"].append(np.int64(index))
            yield sample

    shardio.pack(generate_samples(), tmp_path / "out", jobs=1)
    actual = [(sample["key"], sample["codes"][0], sample["history"]) for sample in shardio.Corpus(tmp_path / "out")]
    assert actual == [("0", 0, [0]), ("1", 1, [0, 1]), ("2", 2, [0, 1, 2])]


def test_rerun_after_a_bad_sample_reuses_shards(tmp_path):
    samples = [*shardio.Corpus(write_corpus(tmp_path / "corpus", 3)), {"key": "bad", "audio": np.zeros(9)}]
    with pytest.raises(BadSampleError, match=r"<list>:4: .*sample_rate"):
        shardio.pack(samples, tmp_path / "out", jobs=1)
    assert shardio.pack(samples, tmp_path / "out", skip_bad=True, jobs=1).reused_shard_count == 1
    assert read_keys(tmp_path / "out") == read_keys(tmp_path / "corpus")
