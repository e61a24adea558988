"""`delete` leaves no data of the deleted samples, and the other samples unchanged."""

import itertools
import shutil
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pytest

import shardio
from shardio.corpus import segments
from shardio.corpus.index import CorpusIndex
from shardio.corpus.operations.rebuild import rebuild_index
from shardio.dataset.token_counts import count_tokens
from shardio.errors import CorpusError, CorruptShardError, SettingsError, ShardioError
from shardio.storage import open_store
from tests.support.cli import get_json_report, invoke_cli
from tests.support.corpora import (
    copy_corpus,
    flip_bit,
    generate_keys,
    get_expected_pcm,
    read_directory,
    read_stored_files,
    write_corpus,
    write_manifest,
)
from tests.support.crashes import SimulatedCrashError, crash_at_store_operation, stall_at_store_operation

KEYS = generate_keys(8, start=10)
DELETED_KEY = "utt-11"
KEPT_KEYS = [key for key in KEYS if key != DELETED_KEY]


def write_annotated_corpus(destination):
    write_corpus(destination, len(KEYS), start=10, shard_size="60kB")
    annotations = {key: {"text": f"new {key}", "codes": get_expected_pcm(key)[:50] // 2} for key in KEYS}
    shardio.annotate(destination, annotations)
    return destination


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    return write_annotated_corpus(tmp_path_factory.mktemp("delete") / "corpus")


@pytest.fixture
def annotated(template, tmp_path):
    return shutil.copytree(template, tmp_path / "corpus")


def read_keys(corpus):
    """Return the keys, after checking each sample's audio and annotations."""
    samples = list(shardio.Corpus(corpus))
    for sample in samples:
        pcm = get_expected_pcm(sample["key"])
        assert sample["text"] == f"new {sample['key']}"
        np.testing.assert_array_equal(np.asarray(sample["audio"]) * 2**15, pcm)
        np.testing.assert_array_equal(sample["codes"], pcm[:50] // 2)
    return [sample["key"] for sample in samples]


def list_files_with_sample(corpus, key, storage_options=None):
    """Search for the key, which each text contains, and for the samples of the noise, which FLAC stores verbatim."""
    pcm = get_expected_pcm(key)
    patterns = [key.encode(), pcm[:16].tobytes(), pcm[:16].byteswap().tobytes(), (pcm[:50] // 2).tobytes()]
    files = read_stored_files(corpus, storage_options)
    return [name for name, data in files.items() if any(pattern in data for pattern in patterns)]


def test_no_file_keeps_a_deleted_sample(annotated):
    with suppress(SimulatedCrashError), crash_at_store_operation(9):
        write_corpus(annotated, 1, start=11, overwrite=True)
    (annotated / "staging").mkdir()
    for name in ("bad-samples.jsonl", ".shardio-partial-1", "staging/job=0123456789abcdef-10"):
        (annotated / name).write_text(DELETED_KEY)
    (annotated / "README.md").write_text("notes")
    audio = next(iter(CorpusIndex(open_store(annotated)).iterate_selected_rows(np.array([1]))))["_media"]["audio"]
    old_files = read_directory(annotated)
    audio_bytes = old_files["shard-000000.tar"][audio["offset"] :][: audio["size"]]

    report = shardio.delete(annotated, where=f'text == "new {DELETED_KEY}"')

    assert (report.deleted, report.remaining, report.rewritten_shards) == (1, 7, 1)
    assert read_keys(annotated) == KEPT_KEYS
    assert not list_files_with_sample(annotated, DELETED_KEY)
    assert not shardio.verify(annotated).corruptions
    files = read_directory(annotated)
    assert not any(audio_bytes[-100:] in data for data in files.values())
    assert files["shard-000001.tar"] == old_files["shard-000001.tar"]
    assert "README.md" in files
    assert not (annotated / "unfinished").exists()


@pytest.mark.parametrize("is_other_host", [False, True])
def test_a_kill_at_any_write_leaves_the_old_or_the_new_corpus(template, tmp_path, is_other_host):
    for operation_index in itertools.count():
        corpus = shutil.copytree(template, tmp_path / str(operation_index))
        with suppress(SimulatedCrashError), crash_at_store_operation(operation_index, is_other_host):
            shardio.delete(corpus, keys=DELETED_KEY)
            break
        keys = read_keys(corpus)
        assert keys in (KEYS, KEPT_KEYS)
        if not is_other_host:
            rebuilt = shutil.copytree(corpus, tmp_path / f"rebuilt-{operation_index}")
            (rebuilt / "shardio.json").unlink()
            rebuild_index(open_store(rebuilt), jobs=1)
            assert read_keys(rebuilt) in (keys, KEPT_KEYS)
        shardio.delete(corpus, keys=DELETED_KEY)
        assert read_keys(corpus) == KEPT_KEYS
        assert not list_files_with_sample(corpus, DELETED_KEY)
    assert operation_index > 10


def test_a_kill_at_any_write_to_s3(minio, s3_url, tmp_path):
    options = {"storage_options": minio.options}
    template = write_corpus(tmp_path / "corpus", 2, start=10)
    for operation_index in itertools.count():
        url = copy_corpus(template, f"{s3_url}/{operation_index}", minio.options)
        store = open_store(url, minio.options)
        with suppress(SimulatedCrashError), crash_at_store_operation(operation_index):
            shardio.delete(url, keys=DELETED_KEY, **options)
            break
        assert [row["key"] for row in CorpusIndex(store).iterate_rows()] in (KEYS[:2], KEYS[:1])
        shardio.delete(url, keys=DELETED_KEY, **options)
        assert not list_files_with_sample(url, DELETED_KEY, minio.options)
    assert shardio.Corpus(url, **options)[0]["key"] == KEYS[0]
    assert not shardio.verify(url, **options).corruptions


@pytest.mark.parametrize("operation", ["annotate", "append", "delete"])
def test_a_concurrent_writer_never_restores_a_sample(template, tmp_path, operation):
    write = {
        "annotate": lambda corpus: shardio.annotate(corpus, {"utt-10": {"score": 1}}, skip_unknown=True),
        "append": lambda corpus: write_corpus(corpus, 1, start=50, append=True),
        "delete": lambda corpus: shardio.delete(corpus, keys="utt-10"),
    }[operation]
    for operation_index in itertools.count():
        corpus = shutil.copytree(template, tmp_path / str(operation_index))
        reports = []

        def delete_sample(corpus=corpus, reports=reports):
            with suppress(CorpusError):
                reports.append(shardio.delete(corpus, keys=DELETED_KEY))

        with stall_at_store_operation(operation_index, delete_sample) as stall, suppress(CorpusError):
            write(corpus)
        if not stall.has_occurred:
            break
        assert DELETED_KEY not in [sample["key"] for sample in shardio.Corpus(corpus)]
        if not reports:
            shardio.delete(corpus, keys=DELETED_KEY)
        assert not list_files_with_sample(corpus, DELETED_KEY)
        assert not shardio.verify(corpus).corruptions


def test_an_open_reader_fails_or_reads_correct_data(annotated):
    reader = shardio.Corpus(annotated)
    idle_reader = shardio.Corpus(annotated)
    assert reader[0]["key"] == KEYS[0]
    shardio.delete(annotated, keys=DELETED_KEY)
    for row_id, key in enumerate(KEYS):
        with suppress(ShardioError):
            np.testing.assert_array_equal(np.asarray(reader[row_id]["audio"]) * 2**15, get_expected_pcm(key))
    with pytest.raises(ShardioError, match="by `shardio delete`, reopen it"):
        idle_reader[1]


def test_the_tars_alone_rebuild_a_corpus_with_an_emptied_shard(tmp_path):
    corpus = write_corpus(tmp_path / "corpus", 8, start=10, shard_size="40kB")
    first_shard_size = CorpusIndex(open_store(corpus)).shard_first_rows[1]
    shardio.delete(corpus, keys=KEYS[:1])
    shardio.delete(corpus, keys=[*KEYS[1:first_shard_size], KEYS[-1]])
    manifest = CorpusIndex(open_store(corpus)).manifest
    shutil.rmtree(corpus / "index")
    (corpus / "shardio.json").unlink()
    assert rebuild_index(open_store(corpus), jobs=1) == manifest
    assert [sample["key"] for sample in shardio.Corpus(corpus)] == KEYS[first_shard_size:-1]


def test_column_files_are_rewritten(tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "MIN_STORED_ROWS", 2)
    corpus = write_corpus(tmp_path / "corpus", 8, start=10)
    shardio.delete(corpus, keys=DELETED_KEY)
    [path] = corpus.glob("index/columns-*")
    stream = pa.BufferReader(path.read_bytes().partition(b"\n")[2])
    text = ""
    while stream.tell() < stream.size():
        text += str(pa.ipc.open_stream(stream).read_all().to_pydict())
    assert "text of utt-10" in text
    assert DELETED_KEY not in text


def test_external_audio_is_reported(tmp_path):
    corpus = tmp_path / "index"
    invoke_cli("index", write_manifest(tmp_path / "source", 4, start=10), corpus)
    with pytest.raises(SettingsError, match=r"would remain in the external files .*utt-11\.flac"):
        shardio.delete(corpus, keys=DELETED_KEY)
    report = get_json_report("delete", corpus, "--key", DELETED_KEY, "--allow-remaining-audio")
    assert report["external_files"] == [str(tmp_path / "source/audio/utt-11.flac")]
    assert not list_files_with_sample(corpus, DELETED_KEY)
    assert [sample["key"] for sample in shardio.Corpus(corpus)] == KEPT_KEYS[:3]
    assert not shardio.verify(corpus).corruptions


def test_audio_that_another_sample_stores_is_reported(annotated):
    with shardio.Writer(annotated, append=True) as writer:
        writer.write("copy", get_expected_pcm(DELETED_KEY), sample_rate=16000)
    assert shardio.delete(annotated, keys=DELETED_KEY, dry_run=True).shared_keys == ["copy"]
    with pytest.raises(SettingsError, match="would remain in the samples 'copy'"):
        shardio.delete(annotated, keys=DELETED_KEY)


def test_only_a_deleted_sample_may_be_corrupt(annotated):
    flip_bit(annotated / "shard-000000.tar", 600)
    with pytest.raises(CorruptShardError, match="'utt-10' is corrupt"):
        shardio.delete(annotated, keys=DELETED_KEY)
    shardio.delete(annotated, keys="utt-10")
    assert read_keys(annotated) == KEYS[1:]


def test_a_rejected_empty_or_dry_run_changes_nothing(annotated, tmp_path):
    files = read_directory(annotated)
    for selection, message in [
        ({}, "no samples are selected"),
        ({"keys": ["utt-10", "typo"]}, "No sample has the key 'typo'"),
        ({"where": "txet == 'a'"}, "no sample has the field 'txet'"),
        ({"where": "duration > 0"}, "a corpus cannot be empty"),
    ]:
        with pytest.raises(SettingsError, match=message):
            shardio.delete(annotated, **selection)
    assert shardio.delete(annotated, keys=[]).deleted == 0
    assert shardio.delete(annotated, keys=DELETED_KEY, where="duration > 9").deleted == 0
    (tmp_path / "keys.txt").write_text("utt-10\nutt-11\n")
    result = invoke_cli("delete", annotated, "--key-file", tmp_path / "keys.txt", "--dry-run")
    assert "Would delete 2 samples" in result.stdout
    assert read_directory(annotated) == files


def test_only_the_exact_selection_can_be_repeated(annotated):
    shardio.delete(annotated, keys=["utt-10", DELETED_KEY])
    assert shardio.delete(annotated, keys=[DELETED_KEY, "utt-10"]).deleted == 0
    with pytest.raises(SettingsError, match="No sample has the key"):
        shardio.delete(annotated, keys=["utt-10", DELETED_KEY, "typo"])
    write_corpus(annotated, 1, overwrite=True)
    assert not list(annotated.glob("index/selection-*"))
    with pytest.raises(SettingsError, match="No sample has the key"):
        shardio.delete(annotated, keys=["utt-10", DELETED_KEY])


def test_cached_ranges_and_column_files_are_removed(template, minio, s3_url, cache_dir):
    copy_corpus(template, s3_url, minio.options)
    corpus = shardio.Corpus(s3_url, minio.options)
    assert len(list(corpus)) == len(corpus.to_arrow()) == len(KEYS)
    assert list_files_with_sample(next(cache_dir.glob("spans-*")), DELETED_KEY)
    assert list(cache_dir.glob("metadata-*/*"))
    shardio.delete(s3_url, keys=DELETED_KEY, storage_options=minio.options)
    assert not list_files_with_sample(next(cache_dir.glob("spans-*")), DELETED_KEY)
    assert not list(cache_dir.glob("metadata-*/*"))


def tokenize_text(text):
    return list(range(int(text.rpartition("-")[2])))


def test_token_counts_of_the_other_samples_are_kept(annotated):
    count_tokens(annotated, tokenize_text)
    shardio.delete(annotated, keys=DELETED_KEY)
    index = CorpusIndex(open_store(annotated))
    [file] = index.manifest.token_counts.values()
    assert segments.is_current(index, file)
    assert index.read_token_counts(file).tolist() == [10, 12, 13, 14, 15, 16, 17]
    assert len(list(annotated.glob("index/tokens-*"))) == 1
