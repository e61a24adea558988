"""`annotate`, and its effect on readers, later writers and index rebuilds."""

import itertools
import math
import shutil
import time

import numpy as np
import pytest

import shardio
from shardio.corpus.concat_index import ConcatIndex
from shardio.corpus.corpus import Corpus
from shardio.corpus.operations.annotate import annotate
from shardio.corpus.operations.describe import describe_corpus
from shardio.corpus.operations.rebuild import rebuild_index
from shardio.corpus.operations.verify import verify
from shardio.format.manifest import Manifest
from shardio.storage import open_store
from tests.support.corpora import flip_bit, generate_keys, read_directory, write_corpus
from tests.support.crashes import SimulatedCrashError, crash_at_store_operation
from tests.support.media_corpora import MEDIA_CORPUS_TYPES, to_comparable_samples, write_media_corpus

LARGE_ANNOTATIONS = {key: {"text": key * 300, "score": index} for index, key in enumerate(generate_keys(120))}


def read_column(corpus, name):
    return Corpus(corpus).to_arrow([name])[name].to_pylist()


def read_description(corpus):
    return describe_corpus(ConcatIndex(corpus, None, shardio.RemoteOptions()))


def delete_matching_files(directory, pattern):
    for path in list(directory.glob(pattern)):
        path.unlink()


def test_adds_replaces_and_removes_fields(corpus_copy, corpus):
    report = annotate(corpus_copy, LARGE_ANNOTATIONS | {"utt-3": {"labels": np.arange(3).tolist(), "score": None}})
    assert report.changed == 120
    assert report.mismatches == {}
    expected = [sample | LARGE_ANNOTATIONS[sample["key"]] for sample in to_comparable_samples(Corpus(corpus))]
    expected[3] |= {"text": "text of utt-3", "labels": [0, 1, 2], "score": None}
    assert to_comparable_samples(Corpus(corpus_copy)) == expected
    assert read_description(corpus_copy)["fields"] == {"text": 120, "score": 120, "labels": 1}

    annotate(corpus_copy, [{"key": "utt-5", "score": 0.5}], remove=["score", "labels"])
    description = read_description(corpus_copy)
    assert description["fields"] == {"text": 120, "score": 1}
    assert description["id"] == read_description(corpus)["id"]
    assert description["revision"] != read_description(corpus)["revision"]
    replaced_files = read_directory(corpus).items() - read_directory(corpus_copy).items()
    assert [name for name, _ in replaced_files] == ["shardio.json"]
    assert verify(corpus_copy).ok


def test_only_changed_shards_are_written(corpus_copy):
    assert annotate(corpus_copy, {"utt-0": {"n": 1}, "utt-119": {"text": "text of utt-119"}}).changed == 1
    assert len(list(corpus_copy.glob("index/shard-*-*"))) == 1
    assert [annotate(corpus_copy, {"utt-0": {"n": value}}).changed for value in (1, True, 1.0)] == [0, 1, 1]


@pytest.mark.parametrize("corpus_type", MEDIA_CORPUS_TYPES)
def test_every_corpus_type_can_be_annotated_and_rebuilt(tmp_path, corpus_type):
    corpus = write_media_corpus(corpus_type, tmp_path / "corpus")
    *other_samples, last_sample = to_comparable_samples(Corpus(corpus))
    annotate(corpus, {last_sample["key"]: {"text": "new"}})
    (corpus / Manifest.read(open_store(corpus)).tables["pages"]["file"]).unlink()
    rebuild_index(open_store(corpus), jobs=1)
    assert to_comparable_samples(Corpus(corpus)) == [*other_samples, last_sample | {"text": "new"}]
    assert verify(corpus).ok


def test_annotate_and_rebuild_on_s3(s3_url, minio):
    write_corpus(s3_url, 20, storage_options=minio.options)
    annotate(s3_url, {"utt-19": {"text": "new"}}, storage_options=minio.options, keep_days=0)
    store = open_store(s3_url, minio.options)
    store.remove_files(["shardio.json"])
    rebuild_index(store, jobs=2)
    assert Corpus(s3_url, minio.options)["utt-19"]["text"] == "new"
    assert verify(s3_url, storage_options=minio.options).ok


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"annotations": {"utt-1": {"a": 1}, "nobody": {"a": 1}}}, r"key 'nobody' \(annotation 2\).*'utt-0', 'utt-2'"),
        ({"annotations": [{"key": "utt-1", "a": 1}] * 2}, "twice for 'utt-1' .annotation 1 and annotation 2"),
        ({"annotations": {"utt-1": {"audio_lens": 1}}}, "the field name 'audio_lens' is reserved"),
        ({"annotations": {"utt-1": {"a": {1, 2}}}}, "not JSON"),
        ({"annotations": {"utt-1": "words"}}, "a dict of fields with string names"),
        ({"annotations": [{"text": "words"}]}, "expected a string key"),
        ({"annotations": "labels.jsonl"}, "run `shardio annotate`"),
        ({"remove": "txet"}, "no field 'txet' to remove. Did you mean 'text'"),
        ({"keep_days": -1}, "keep_days must be a number >= 0"),
        ({"keep_days": math.nan}, "keep_days must be a number >= 0"),
    ],
)
def test_invalid_arguments_leave_the_corpus_unchanged(corpus_copy, corpus, arguments, message):
    with pytest.raises(shardio.ShardioError, match=message):
        annotate(corpus_copy, **arguments)
    assert read_directory(corpus_copy) == read_directory(corpus)


def test_mismatches_are_reported_in_both_directions(corpus_copy):
    rows = [{"key": "utt-1", "a": 1}, {"key": "\udcff", "a": 2}, {"key": "utt-1", "b": 3}, {"key": "utt-1", "a": 4}]
    mismatches = []
    report = annotate(corpus_copy, rows, skip_unknown=True, keep_last=True, on_mismatch=mismatches.append)
    assert report.mismatches == {"unknown": 1, "repeated": 1, "unannotated": 119}
    assert [mismatch.key for mismatch in mismatches] == ["\udcff", "utt-1", "utt-0", *generate_keys(118, 2)]
    assert read_column(corpus_copy, "a")[1] == 4
    assert read_column(corpus_copy, "b")[1] == 3


def test_open_readers_keep_their_version_and_states_resume_on_the_new_one(corpus_copy):
    def get_texts_by_key(batches):
        return {key: text for batch in batches for key, text in zip(batch["key"], batch["text"], strict=True)}

    running_loader = shardio.Loader(shardio.Dataset(corpus_copy, batch_size=8))
    consumed_texts = get_texts_by_key(itertools.islice(running_loader, 3))
    state = running_loader.state_dict()
    open_corpus = Corpus(corpus_copy)
    annotate(corpus_copy, {key: {"text": "draft"} for key in generate_keys(120)})
    annotate(corpus_copy, LARGE_ANNOTATIONS)
    epoch_texts = consumed_texts | get_texts_by_key(running_loader)
    assert epoch_texts == {sample["key"]: sample["text"] for sample in open_corpus}
    assert open_corpus[0]["text"] == "text of utt-0"

    resumed_loader = shardio.Loader(shardio.Dataset(corpus_copy, batch_size=8))
    resumed_loader.load_state_dict(state)
    expected = {key: LARGE_ANNOTATIONS[key]["text"] for key in generate_keys(120) if key not in consumed_texts}
    assert get_texts_by_key(resumed_loader) == expected


def test_replaced_files_are_deleted_after_keep_days(corpus_copy, corpus, monkeypatch):
    start_time = time.time()
    for day, text in ((0, "a"), (20, "b"), (40, "a")):
        monkeypatch.setattr(time, "time", lambda day=day: start_time + day * 86400)
        previous_version = Corpus(corpus_copy)
        annotate(corpus_copy, {key: {"text": text} for key in generate_keys(120)})
    assert not list(corpus_copy.glob("index/shard-??????.jsonl"))
    assert previous_version[0]["text"] == "b"
    assert Corpus(corpus_copy)[0]["text"] == "a"
    assert annotate(corpus_copy, keep_days=math.inf).removed_files == 0
    annotate(corpus_copy, keep_days=0)
    assert len(list(corpus_copy.glob("index/*"))) == len(list(corpus.glob("index/*")))
    assert verify(corpus_copy).ok


def test_append_keeps_annotations_and_overwrite_deletes_them(corpus_copy):
    annotate(corpus_copy, LARGE_ANNOTATIONS)
    write_corpus(corpus_copy, 5, start=120, append=True)
    (corpus_copy / "shardio.json").unlink()
    rebuild_index(open_store(corpus_copy), jobs=1)
    assert read_column(corpus_copy, "score") == [*range(120), *[None] * 5]
    assert verify(corpus_copy).ok
    write_corpus(corpus_copy, 5, overwrite=True)
    assert not list(corpus_copy.glob("index/shard-*-*"))
    assert not list(corpus_copy.glob("*annotations*"))


def test_crash_at_any_store_operation_leaves_the_old_or_the_new_version(tmp_path):
    def set_version(corpus, version, **options):
        annotate(corpus, {key: {"version": version} for key in generate_keys(20)}, **options)

    original = write_corpus(tmp_path / "original", 20, shard_size="100kB")
    set_version(original, 1)
    observed_versions = set()
    for operation_index in itertools.count():
        corpus = shutil.copytree(original, tmp_path / str(operation_index))
        try:
            with crash_at_store_operation(operation_index):
                set_version(corpus, 2, keep_days=0)
            break
        except SimulatedCrashError:
            pass
        [version] = set(read_column(corpus, "version"))
        observed_versions.add(version)
        assert verify(corpus).ok
        set_version(corpus, 3, keep_days=0)
        assert set(read_column(corpus, "version")) == {3}
        assert len(list(corpus.glob("index/*"))) == len(list(corpus.glob("*.tar"))) + 3
    assert observed_versions == {1, 2}


@pytest.mark.parametrize("pattern", ["shardio.json", "index/*.npy", "shardio-annotations.json", "index/shard-??????.*"])
def test_rebuild_restores_the_latest_annotations(corpus_copy, pattern):
    annotate(corpus_copy, {"utt-0": {"score": -1}})
    annotate(corpus_copy, LARGE_ANNOTATIONS)
    expected_manifest = Manifest.read(open_store(corpus_copy))
    delete_matching_files(corpus_copy, pattern)
    assert rebuild_index(open_store(corpus_copy), jobs=2) == expected_manifest
    assert read_column(corpus_copy, "score") == list(range(120))


def test_rebuild_keeps_intact_pages_and_reports_lost_rows(corpus_copy):
    annotate(corpus_copy, LARGE_ANNOTATIONS)
    rows_path = next(corpus_copy.glob("index/shard-000001-*"))
    flip_bit(rows_path, 100)
    with pytest.raises(shardio.CorpusError, match=rf"annotations were lost with index/{rows_path.name} \(\d of \d\d"):
        rebuild_index(open_store(corpus_copy), jobs=2)
    reverted_samples = [sample for sample in Corpus(corpus_copy) if "score" not in sample]
    assert 0 < len(reverted_samples) < 10
    assert all(sample["text"] == f"text of {sample['key']}" for sample in reverted_samples)
    assert verify(corpus_copy).ok
    rebuild_index(open_store(corpus_copy), jobs=2)


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (["index/*", "shardio.json"], "annotations were lost"),
        (["index/*", "shardio-annotations.json"], "the annotation log is lost"),
        (["shardio*.json"], "the annotation log is lost"),
    ],
)
def test_rebuild_reports_unrecoverable_annotations(corpus_copy, corpus, patterns, message):
    annotate(corpus_copy, LARGE_ANNOTATIONS)
    for pattern in patterns:
        delete_matching_files(corpus_copy, pattern)
    with pytest.raises(shardio.CorpusError, match=message):
        rebuild_index(open_store(corpus_copy), jobs=2)
    assert read_column(corpus_copy, "text") == read_column(corpus, "text")


@pytest.mark.parametrize("pattern", ["shardio.json", "index/shards-*", "index/*.jsonl"])
def test_lost_index_of_external_files_cannot_be_rebuilt(tmp_path, pattern):
    corpus = write_media_corpus("external", tmp_path / "corpus")
    next(corpus.glob(pattern)).unlink()
    with pytest.raises(shardio.CorpusError, match="index its sources again"):
        rebuild_index(open_store(corpus), jobs=1)
