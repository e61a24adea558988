"""Every type of corruption is detected by loading, by `verify` and by an index rebuild."""

import json
import logging
import multiprocessing
import os
import shutil
import traceback
from contextlib import suppress

import pytest
from torch.utils.data import DataLoader

from shardio import CorruptIndexError, CorruptShardError, Dataset, Loader, SettingsError, ShardioError, Writer
from shardio.corpus.operations.rebuild import rebuild_index
from shardio.corpus.operations.verify import verify
from shardio.format.rows import add_checksum, encode_json, parse_checksummed_json
from shardio.format.shard import pad_to_tar_block
from shardio.storage import open_store
from tests.support.corpora import flip_bit, generate_keys, read_directory, read_index_rows, run_cli, write_corpus
from tests.support.invariants import (
    assert_audio_matches_source,
    assert_epoch_invariants,
    get_non_repeat_keys,
    to_comparable,
)

SHARD_ID = 1
TAR_NAME = "shard-000001.tar"
TAR_HEADER_BYTES = 512


def get_audio_offset(row):
    return row["_media"]["audio"]["offset"]


def flip_audio_bit(corpus):
    rows = read_index_rows(corpus, SHARD_ID)
    flip_bit(corpus / TAR_NAME, get_audio_offset(rows[3]) + 500)
    return rows[3:4]


def truncate_inside_member(corpus):
    rows = read_index_rows(corpus, SHARD_ID)
    os.truncate(corpus / TAR_NAME, get_audio_offset(rows[3]) + 500)
    return rows[3:]


def truncate_between_members(corpus):
    rows = read_index_rows(corpus, SHARD_ID)
    os.truncate(corpus / TAR_NAME, get_audio_offset(rows[3]) - TAR_HEADER_BYTES)
    return rows[3:]


def delete_shard(corpus):
    (corpus / TAR_NAME).unlink()
    return read_index_rows(corpus, SHARD_ID)


@pytest.fixture(params=[flip_audio_bit, truncate_inside_member, truncate_between_members, delete_shard])
def corrupt_keys(request, corpus_copy):
    """Corrupt one shard of `corpus_copy`, and return the keys of the unreadable samples."""
    return {row["key"] for row in request.param(corpus_copy)}


def update_manifest(corpus, changes):
    """Apply `changes` to the manifest, and store it with a valid checksum."""
    path = corpus / "shardio.json"
    document = parse_checksummed_json(path.read_bytes())
    path.write_bytes(encode_json(add_checksum(document | changes)))


@pytest.mark.parametrize("read_mode", ["threads", "processes", "DataLoader", "http"])
def test_loading_error_names_shard_and_key(corpus_copy, corrupt_keys, http_server, read_mode):
    dataset = Dataset(http_server.url if read_mode == "http" else corpus_copy, batch_duration=2)
    if read_mode == "DataLoader":
        loader = DataLoader(dataset, batch_size=None, num_workers=2)
    else:
        loader = Loader(dataset, num_workers=2 if read_mode == "processes" else 0)
    with pytest.raises(CorruptShardError, match=TAR_NAME) as error:
        list(loader)
    assert any(f"sample {key!r}" in str(error.value) for key in corrupt_keys)
    if read_mode == "DataLoader":
        traceback.clear_frames(error.tb)  # The frames reference the iterator, which keeps its workers alive.
    assert not multiprocessing.active_children()


def test_failed_batch_is_retried_when_iteration_continues(corpus_copy, corpus):
    flip_audio_bit(corpus_copy)
    for iterable in (Loader(Dataset(corpus_copy, batch_duration=2)), iter(Dataset(corpus_copy, batch_duration=2))):
        batches = []
        with pytest.raises(CorruptShardError):
            batches.extend(iterable)
        shutil.copy(corpus / TAR_NAME, corpus_copy)
        assert sorted(get_non_repeat_keys([*batches, *iterable])) == sorted(generate_keys(120))
        flip_audio_bit(corpus_copy)


@pytest.mark.parametrize("batch_size", [1, 6])
def test_max_bad_samples_skips_and_logs_with_equal_step_counts(corpus_copy, corpus, corrupt_keys, caplog, batch_size):
    def create_loader(rank, world_size, source=corpus_copy):
        return Loader(Dataset(source, batch_size=batch_size, rank=rank, world_size=world_size, max_bad_samples=50))

    with caplog.at_level(logging.WARNING, "shardio"):
        assert_epoch_invariants(create_loader, set(generate_keys(120)) - corrupt_keys, world_size=3)
    assert {key for key in generate_keys(120) if repr(key) in caplog.text} == corrupt_keys
    batches = list(create_loader(1, 3))
    assert_audio_matches_source(batches)
    for batch, intact_batch in zip(batches, create_loader(1, 3, corpus), strict=True):
        assert get_non_repeat_keys([batch]) == [key for key in intact_batch["key"] if key not in corrupt_keys]


def test_max_bad_samples_is_a_limit_per_epoch(corpus_copy):
    corrupt_count = len(truncate_between_members(corpus_copy))
    loader = Loader(Dataset(corpus_copy, batch_size=4, max_bad_samples=corrupt_count))
    for _ in range(2):
        assert len(get_non_repeat_keys(loader)) == 120 - corrupt_count
    with pytest.raises(CorruptShardError, match=f"more than max_bad_samples={corrupt_count - 1}"):
        list(Loader(Dataset(corpus_copy, batch_size=4, max_bad_samples=corrupt_count - 1)))


def test_restarted_validation_loop_resets_the_bad_sample_count(corpus_copy):
    flip_audio_bit(corpus_copy)
    loader = Loader(Dataset(corpus_copy, batch_size=60, shuffle=False, max_bad_samples=1))
    assert len(next(iter(loader))["key"]) == 59
    assert len(get_non_repeat_keys(loader)) == 119


def test_verify_reports_corrupt_samples_and_rebuild_raises(corpus_copy, corrupt_keys):
    tar_path = corpus_copy / TAR_NAME
    corruptions = verify(corpus_copy, jobs=2).corruptions
    assert {corruption.url for corruption in corruptions} == {str(tar_path)}
    assert {corruption.key for corruption in corruptions} == (corrupt_keys if tar_path.exists() else {None})
    (corpus_copy / "shardio.json").unlink()
    with pytest.raises(CorruptShardError, match=TAR_NAME) as error:
        rebuild_index(open_store(corpus_copy), jobs=2)
    assert error.value.url == str(tar_path)


def test_bit_flip_in_any_file_is_detected_and_never_changes_a_batch(tmp_path):
    corpus = write_corpus(tmp_path, 5, shard_size="30kB")
    expected_batches = to_comparable(Dataset(corpus, batch_size=2))
    for name, data in read_directory(corpus).items():
        stride = 401 if name.endswith(".tar") else 37
        for offset in range(3, len(data), stride):
            flip_bit(corpus / name, offset)
            corrupt_urls = {corruption.url for corruption in verify(corpus, jobs=2).corruptions}
            assert corrupt_urls == {str(corpus / name)}, (name, offset)
            with suppress(ShardioError):
                assert to_comparable(Dataset(corpus, batch_size=2)) == expected_batches
            flip_bit(corpus / name, offset)


@pytest.mark.parametrize("pattern", ["index/shard-000002.jsonl", "index/frames-*", "index/pages-*", "shardio.json"])
def test_corrupt_index_raises_and_is_repaired_by_a_rebuild(corpus_copy, corpus, pattern):
    flip_bit(next(corpus_copy.glob(pattern)), 140)
    with pytest.raises(CorruptIndexError, match="shardio index"):
        list(Dataset(corpus_copy, batch_size=8, max_bad_samples=1000))
    run_cli("index", corpus_copy)
    assert read_directory(corpus_copy) == read_directory(corpus)


def test_index_is_rebuilt_from_the_tars_alone(corpus_copy):
    write_corpus(corpus_copy, 40, overwrite=True)
    expected_files = read_directory(corpus_copy)
    shutil.rmtree(corpus_copy / "index")
    (corpus_copy / "shardio.json").unlink()
    assert "shardio index" in run_cli("info", corpus_copy, expected_status=1).stderr
    run_cli("index", corpus_copy)
    assert read_directory(corpus_copy) == expected_files


def test_rebuild_preserves_rows_that_do_not_round_trip_through_json(tmp_path):
    with Writer(tmp_path) as writer:
        writer.write("a", labels={1: "integer", "1": "string"}, surrogate_pair="\ud83d\ude00")
    expected_files = read_directory(tmp_path)
    (tmp_path / "shardio.json").unlink()
    rebuild_index(open_store(tmp_path), jobs=1)
    assert read_directory(tmp_path) == expected_files


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"samples": "120"}, "is malformed at samples"),
        ({"samples": 119}, "expected 119 items of dtype uint32"),
        ({"shards": 2**31}, "inconsistent with each other or with its table sizes"),
        ({"counts": {"fields": {}, "media": {}}}, "does not list the tables"),
    ],
)
def test_invalid_manifest_with_a_valid_checksum_is_detected(corpus_copy, changes, message):
    update_manifest(corpus_copy, changes)
    with pytest.raises(CorruptIndexError, match=message):
        list(Dataset(corpus_copy, batch_size=8))
    assert not verify(corpus_copy).ok


def test_unknown_manifest_keys_are_ignored(corpus_copy):
    update_manifest(corpus_copy, {"written_by": "a later release"})
    assert verify(corpus_copy).ok


@pytest.mark.parametrize("table", ["frames", "shards"])
def test_verify_reports_all_corruption_in_one_pass(corpus_copy, table):
    assert run_cli("verify", corpus_copy).stdout == "No corruption found.\n"
    metadata_row = read_index_rows(corpus_copy, 0)[2]
    audio_bytes = pad_to_tar_block(metadata_row["_media"]["audio"]["size"])
    flip_bit(corpus_copy / "shard-000000.tar", get_audio_offset(metadata_row) + audio_bytes + TAR_HEADER_BYTES + 30)
    audio_row = read_index_rows(corpus_copy, 2)[5]
    flip_bit(corpus_copy / "shard-000002.tar", get_audio_offset(audio_row))
    table_path = next(corpus_copy.glob(f"index/{table}-*"))
    flip_bit(table_path, 200)

    corruptions = json.loads(run_cli("verify", corpus_copy, "--json", expected_status=1).stdout)["damage"]
    file_names = [os.path.basename(corruption["url"]) for corruption in corruptions]
    assert file_names == [table_path.name, "shard-000000.tar", "shard-000002.tar"]
    # Without the shard table, the only copy of the key is in the corrupt member.
    metadata_key = metadata_row["key"] if table == "frames" else None
    assert [corruption["key"] for corruption in corruptions] == [None, metadata_key, audio_row["key"]]


def test_verify_accepts_brace_patterns_and_lists(tmp_path):
    corpora = [write_corpus(tmp_path / f"part-{index}", 1) for index in range(3)]
    missing_path = corpora[1] / "shard-000000.tar"
    missing_path.unlink()
    progress_events = []
    report = verify(f"{tmp_path}/part-{{0..2}}", on_progress=lambda *event: progress_events.append(event))
    assert report.corruptions == [(str(missing_path), None, "the file is missing")]
    assert progress_events == [(f"Verifying {corpus}", 1, 1) for corpus in corpora]
    assert verify(corpora) == report


@pytest.mark.parametrize(("parameter", "value"), [("jobs", 0), ("corpus", [])])
def test_verify_rejects_invalid_arguments(corpus, parameter, value):
    with pytest.raises(SettingsError) as error:
        verify(**{"corpus": corpus, parameter: value})
    assert error.value.parameter == parameter
