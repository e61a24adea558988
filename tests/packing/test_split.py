"""`shardio.split` and `shardio split`."""

import shutil

import numpy as np
import pytest

import shardio
from shardio import CorpusError, CorruptShardError, SettingsError
from shardio.packing.partition import assign_groups
from shardio.packing.split_writer import JOURNAL_NAME
from tests.support.cli import get_json_report
from tests.support.corpora import read_directory, write_corpus
from tests.support.operations import assert_same_samples, iterate_crashes, read_keys

HALVES = {"a": 50, "b": 50}


@pytest.fixture
def speakers(tmp_path):
    """40 samples of 13 speakers, with an array in a sidecar."""
    corpus = write_corpus(tmp_path / "corpus", 40)
    fields = {key: {"speaker": index % 13, "codes": np.full(2, index)} for index, key in enumerate(read_keys(corpus))}
    shardio.annotate(corpus, fields)
    return corpus


@pytest.mark.parametrize("index_only", [False, True])
def test_parts_partition_the_samples(speakers, tmp_path, index_only):
    into = {"train": 80, "dev": 10, "test": 10}
    parts = shardio.split(speakers, tmp_path / "out", into, index_only=index_only, jobs=1)
    assert [part.sample_count for part in parts.values()] == [32, 4, 4]
    samples = [sample for part in parts.values() for sample in shardio.Corpus(part.url)]
    assert_same_samples(
        sorted(samples, key=lambda sample: int(sample["key"].removeprefix("utt-"))), shardio.Corpus(speakers)
    )
    assert all(shardio.verify(part.url).ok for part in parts.values())
    assert any((tmp_path / "out").rglob("*.tar")) != index_only
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == sorted(into)


def test_assignment_depends_on_the_seed_but_not_on_the_order(speakers, tmp_path):
    shardio.pack(speakers, tmp_path / "shuffled", shuffle=True, jobs=1)
    key_sets = []
    for name, seed in (("corpus", 1), ("shuffled", 1), ("corpus", 2)):
        parts = shardio.split(tmp_path / name, tmp_path / f"{name}-{seed}", HALVES, seed=seed, index_only=True, jobs=1)
        key_sets.append(set(read_keys(parts["a"].url)))
    assert key_sets[0] == key_sets[1] != key_sets[2]


def test_command_keeps_speakers_apart(speakers, tmp_path):
    options = ("--into", "a=70,b=30", "--by", "speaker", "--unit", "hours", "--where", "speaker != 0", "--index-only")
    report = get_json_report("split", speakers, tmp_path / "out", *options, "-j1")
    tables = [shardio.Corpus(tmp_path / "out" / name).to_arrow().to_pydict() for name in "ab"]
    assert sorted([*set(tables[0]["speaker"]), *set(tables[1]["speaker"])]) == list(range(1, 13))
    seconds = [sum(table["duration"]) for table in tables]
    assert seconds[1] / sum(seconds) == pytest.approx(0.3, abs=0.01)
    assert report["b"]["hours"] == pytest.approx(seconds[1] / 3600)


def test_worker_processes_write_the_same_index(speakers, tmp_path, monkeypatch):
    monkeypatch.setattr("shardio.packing.index_parts._MAX_SHARD_ROWS", 8)
    for jobs in (1, 2):
        shardio.split(speakers, tmp_path / f"{jobs}", HALVES, index_only=True, jobs=jobs)
    assert read_directory(tmp_path / "1") == read_directory(tmp_path / "2")


@pytest.mark.parametrize(
    ("weights", "shares", "expected_totals"),
    [([100, 1, 1], [1, 1, 1], [1, 1, 100]), ([4, 3, 3, 5, 5], [1, 1], [10, 10]), ([50, 40, 6, 4], [9, 1], [10, 90])],
)
def test_shares_are_as_near_as_the_groups_allow(weights, shares, expected_totals):
    assert sorted(np.bincount(assign_groups(np.array(weights, float), shares), weights)) == expected_totals


def test_shares_of_skewed_groups():
    weights = np.random.default_rng(0).lognormal(sigma=1.5, size=300)
    totals = np.bincount(assign_groups(weights, [0.9, 0.05, 0.05]), weights)
    np.testing.assert_allclose(totals / weights.sum(), [0.9, 0.05, 0.05], rtol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"into": {"a": 90, "b": 5}}, "add up to 100"),
        ({"into": {"a": 100, "b": 0}}, "> 0"),
        ({"into": {"a": 50, "../b": 50}}, "name"),
        ({"into": {"corpus": 50, "b": 50}, "overwrite": True}, "being split"),
        ({"by": "spekaer"}, "no sample has the field"),
        ({"by": "speaker", "where": "speaker == 3"}, "would be empty"),
        ({"by": "lang"}, "has no value for by='lang'"),
    ],
)
def test_invalid_arguments_write_nothing(tmp_path, options, message):
    shardio.pack([{"speaker": 3, "lang": "en"}, {"speaker": 3}, {"speaker": 4}], tmp_path / "corpus", jobs=1)
    with pytest.raises(SettingsError, match=message):
        shardio.split(tmp_path / "corpus", tmp_path, **{"into": HALVES, "jobs": 1, **options})
    assert [path.name for path in tmp_path.iterdir()] == ["corpus"]


def test_existing_parts_are_replaced_only_with_overwrite(speakers, tmp_path):
    write_corpus(tmp_path / "out/b", 2)
    with pytest.raises(CorpusError, match="already exists"):
        shardio.split(speakers, tmp_path / "out", HALVES, jobs=1)
    assert not (tmp_path / "out/a").exists()
    shardio.split(speakers, tmp_path / "out", HALVES, overwrite=True, jobs=1)
    assert len(read_keys(tmp_path / "out/b")) == 20

    shardio.pack(tmp_path / "out/b", tmp_path / "view", in_place=True, jobs=1)
    with pytest.raises(SettingsError, match="being split"):
        shardio.split(tmp_path / "view", tmp_path / "out", HALVES, index_only=True, overwrite=True, jobs=1)


def test_index_only_part_fails_clearly_if_its_source_changes(speakers, tmp_path):
    part_url = shardio.split(speakers, tmp_path / "out", HALVES, index_only=True, jobs=1)["a"].url
    shutil.move(speakers, tmp_path / "moved")
    with pytest.raises(CorruptShardError, match=r"corpus/shard-000000\.tar.*changed since it was indexed"):
        read_keys(part_url)
    shardio.pack(tmp_path / "moved", speakers, shuffle=True, jobs=1)  # The same tar name, with other content.
    with pytest.raises(CorruptShardError, match="changed since it was indexed"):
        read_keys(part_url)


@pytest.mark.parametrize(("is_remote", "index_only"), [(False, False), (False, True), (True, True)])
def test_killed_split_is_completed_by_a_rerun(is_remote, index_only, request, tmp_path):
    storage_options = request.getfixturevalue("minio").options if is_remote else None
    root = request.getfixturevalue("s3_url") if is_remote else tmp_path
    corpus = write_corpus(f"{root}/corpus", 2, storage_options=storage_options)
    options = {"index_only": index_only, "storage_options": storage_options, "jobs": 1}
    expected = shardio.split(corpus, f"{root}/expected", HALVES, **options)
    expected_keys = {name: read_keys(part.url, storage_options) for name, part in expected.items()}
    for attempt, crash in iterate_crashes():
        parts = None
        with crash:
            parts = shardio.split(corpus, f"{root}/{attempt}", HALVES, **options)
        parts = parts or shardio.split(corpus, f"{root}/{attempt}", HALVES, **options)
        assert {name: read_keys(part.url, storage_options) for name, part in parts.items()} == expected_keys
    assert attempt > 10
    assert not any(tmp_path.rglob(JOURNAL_NAME))


def test_deletion_empties_a_shard_and_invalidates_index_only_parts(tmp_path):
    corpus = write_corpus(tmp_path / "corpus", 4, shard_size=1)
    part_url = shardio.split(corpus, tmp_path / "before", HALVES, index_only=True, jobs=1)["a"].url
    shardio.delete(corpus, keys=read_keys(part_url)[0])
    with pytest.raises(CorruptShardError, match="changed since it was indexed"):
        read_keys(part_url)
    with pytest.raises(shardio.BadSampleError, match="repeat the index or split") as error:
        shardio.pack(part_url, tmp_path / "packed", jobs=1)
    assert "audio_root" not in str(error.value)

    for index_only in (False, True):
        parts = shardio.split(corpus, tmp_path / f"after-{index_only}", HALVES, index_only=index_only, jobs=1)
        assert sorted(key for part in parts.values() for key in read_keys(part.url)) == read_keys(corpus)
    assert shardio.export(corpus, tmp_path / "nemo", format="nemo").sample_count == 3
