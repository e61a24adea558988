"""Column files through a corpus's life: commits, staleness, corruption, cleanup and the node's cache."""

import os
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import fsspec
import pytest

import shardio
from shardio.corpus import segments
from shardio.corpus.index import CorpusIndex
from shardio.corpus.operations.rebuild import rebuild_index
from shardio.corpus.process_pool import ProcessPool
from shardio.errors import CorruptIndexError
from shardio.format.columns import SparseColumns
from shardio.format.manifest import Manifest
from shardio.format.rows import encode_json
from shardio.storage import open_store
from shardio.storage.local import LocalStore
from tests.support.segments import shrink_segments, write_numbered_samples


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    shrink_segments(monkeypatch)
    return write_numbered_samples(tmp_path / "corpus", range(60))


def read_manifest(corpus):
    return Manifest.read(open_store(corpus))


def read_numbers(corpus):
    return shardio.Corpus(corpus).to_arrow(["number"])["number"].to_pylist()


def count_uncovered_rows(corpus):
    all_segments = segments.list_segments(CorpusIndex(open_store(corpus)))
    return sum(len(segment.row_ids) for segment in all_segments if not segment.file)


def remove_column_entries(corpus):
    """Release 0.1 omits the keys that it does not know when it writes a manifest."""
    replace(read_manifest(corpus), column_files=[]).write(open_store(corpus))


def test_scan_reads_neither_rows_nor_other_columns(corpus):
    assert count_uncovered_rows(corpus) == 0
    for path in corpus.glob("index/*.jsonl"):
        path.unlink()
    for path in corpus.glob("index/columns-*"):
        path.write_bytes(path.read_bytes()[:-1])  # `text` is the last column.
    assert read_numbers(corpus) == list(range(60))
    with pytest.raises(CorruptIndexError, match=r"columns-\w+\.bin.*shardio index"):
        shardio.Corpus(corpus).to_arrow(["text"])


@pytest.mark.parametrize("has_columns", [True, False])
def test_appends_read_no_earlier_rows_and_small_ones_share_a_file(corpus, monkeypatch, has_columns):
    if not has_columns:
        remove_column_entries(corpus)
    before = read_manifest(corpus)
    encoded_row_counts = []
    encode_shards = segments._encode_shards

    def record_shards(shards, validate):
        encoded_row_counts.append([row_count for _, row_count in shards])
        return encode_shards(shards, validate)

    monkeypatch.setattr(segments, "_encode_shards", record_shards)
    if has_columns:
        for start in (60, 63, 66):
            write_numbered_samples(corpus, range(start, start + 3), append=True)
    else:
        write_numbered_samples(corpus, range(60, 69), append=True)
    assert list(map(sum, encoded_row_counts)) == [9]
    assert read_manifest(corpus).column_files[:-1] == before.column_files
    assert read_numbers(corpus) == list(range(69))


def test_annotation_rewrites_only_its_segment_and_the_old_file_expires(corpus):
    before = read_manifest(corpus).column_files
    reader = shardio.Corpus(corpus)
    shardio.annotate(corpus, {"utt-0": {"number": 100}})
    assert read_manifest(corpus).column_files[1:] == before[1:]
    assert read_numbers(corpus)[:2] == [100, 1]
    assert reader.to_arrow(["number"])["number"][0].as_py() == 0
    shardio.annotate(corpus, keep_days=0)
    assert not (corpus / before[0]["file"]).exists()
    assert shardio.verify(corpus).ok


def test_entries_of_other_rows_are_ignored(corpus):
    stale_files = read_manifest(corpus).column_files
    shardio.annotate(corpus, {"utt-30": {"number": -1}})
    replace(read_manifest(corpus), column_files=stale_files).write(open_store(corpus))
    assert read_numbers(corpus)[29:32] == [29, -1, 31]


def test_overwrite_deletes_the_old_files(corpus):
    write_numbered_samples(corpus, range(100, 110), overwrite=True)
    [file] = read_manifest(corpus).column_files
    assert list(corpus.glob("index/columns-*")) == [corpus / file["file"]]


def test_verify_reports_a_corrupt_file_and_rebuilding_repairs_it(corpus):
    manifest = read_manifest(corpus)
    path = corpus / manifest.column_files[1]["file"]
    path.write_bytes(path.read_bytes()[::-1])
    assert [corruption.url for corruption in shardio.verify(corpus).corruptions] == [str(path)]
    assert rebuild_index(open_store(corpus), 1) == manifest
    assert shardio.verify(corpus).ok


def test_corpus_without_columns_builds_them_once_in_processes(corpus, monkeypatch, cache_dir):
    shrink_segments(monkeypatch, process_count=2)
    remove_column_entries(corpus)
    assert read_numbers(corpus) == list(range(60))
    cached_paths = list(cache_dir.glob("metadata-*/*"))
    assert len(cached_paths) == 3

    shrink_segments(monkeypatch)
    cached_paths[0].write_bytes(b"corrupt")
    assert read_numbers(corpus) == list(range(60))
    monkeypatch.setattr(LocalStore, "read_range", pytest.fail)
    assert read_numbers(corpus) == list(range(60))


def test_scan_of_an_object_store_requests_only_headers_and_its_column(corpus):
    file_system = fsspec.filesystem("memory")
    file_system.put(str(corpus), "/columns", recursive=True)
    try:
        reader = shardio.Corpus("memory://columns")
        store_class = type(open_store("memory://columns"))
        with mock.patch.object(store_class, "read_range", autospec=True, side_effect=store_class.read_range) as read:
            assert reader.to_arrow(["number"])["number"].to_pylist() == list(range(60))
    finally:
        file_system.rm("/columns", recursive=True)
    names = [call.args[1] for call in read.call_args_list]
    assert sorted(names) == sorted(2 * [file["file"] for file in read_manifest(corpus).column_files])


def test_process_pool_runs_closures_and_raises_their_errors(monkeypatch):
    shrink_segments(monkeypatch, process_count=2)

    class UnpicklableError(Exception):
        pass

    def get_process_id(item):
        if item:
            raise UnpicklableError
        return os.getpid()

    with ProcessPool(get_process_id, 2) as pool:
        assert os.getpid() not in pool.map([0, 0])
        with pytest.raises(UnpicklableError):
            pool.map([0, 1])


def test_small_corpus_is_written_and_opened_without_pyarrow(tmp_path):
    script = f"""
import sys, shardio
from shardio.dataset import sample_index
with shardio.Writer({str(tmp_path)!r}) as writer:
    writer.write("a", text="b")
assert shardio.Corpus({str(tmp_path)!r})["a"]["text"] == "b" and "pyarrow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_sparse_fields_keep_their_rows_across_chunks(monkeypatch):
    monkeypatch.setattr("shardio.format.columns._CHUNK_BYTES", 100)
    rows = [{"key": str(index), f"rare{index % 7}": [index, "a", None][index % 3], "_media": {}} for index in range(40)]
    columns = SparseColumns(validate=True)
    for shard_rows in (rows[:15], rows[15:]):
        columns.add_rows(b"".join(encode_json(row) + b"\n" for row in shard_rows), len(shard_rows))
    assert len(columns) == 8
    for name, values in columns.items():
        assert values.to_list("missing") == [row.get(name.removeprefix("field/"), "missing") for row in rows]
