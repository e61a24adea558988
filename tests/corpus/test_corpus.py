"""`shardio.Corpus`: indexing, iteration, `repr` and `to_arrow`."""

import pickle
import shutil

import numpy as np
import pytest

import shardio
from shardio import Corpus
from tests.support.corpora import SAMPLE_RATE, flip_bit, generate_keys, generate_tone, get_expected_pcm, write_corpus
from tests.support.media_corpora import STEREO, get_expected_features, to_comparable_samples, write_media_corpus

KEYS = generate_keys(120)


def get_expected_sample(key):
    audio = get_expected_pcm(key) / np.float32(2**15)
    return {"key": key, "text": f"text of {key}", "sample_rate": SAMPLE_RATE, "audio": audio}


def assert_same_samples(actual, expected):
    assert to_comparable_samples(actual) == to_comparable_samples(expected)


def test_iteration_yields_samples_in_stored_order(corpus):
    samples = Corpus(corpus)
    assert len(samples) == 120
    assert_same_samples(samples, map(get_expected_sample, KEYS))


def test_indexing_by_key_and_by_position(corpus):
    samples = Corpus(corpus)
    assert_same_samples([samples[key] for key in KEYS], map(get_expected_sample, KEYS))
    assert_same_samples([samples[np.int64(7)], samples[-1]], map(get_expected_sample, ["utt-7", "utt-119"]))


def test_membership_is_by_key(corpus):
    samples = Corpus(corpus)
    assert "utt-7" in samples
    assert "utt-120" not in samples
    assert 7 not in samples


@pytest.mark.parametrize(
    ("subscript", "error_type"), [(120, IndexError), (-121, IndexError), ("7", KeyError), (1.0, TypeError)]
)
def test_invalid_subscript_raises(corpus, subscript, error_type):
    with pytest.raises(error_type):
        Corpus(corpus)[subscript]


def test_corpus_can_be_pickled_after_a_read(corpus):
    samples = Corpus(corpus)
    assert samples["utt-7"]["key"] == "utt-7"
    assert pickle.loads(pickle.dumps(samples))["utt-7"]["key"] == "utt-7"


def test_key_lookup_resolves_hash_collisions(corpus, monkeypatch):
    monkeypatch.setattr("shardio.corpus.corpus._compute_key_hash", len)
    samples = Corpus(corpus)
    assert [samples[key]["key"] for key in ("utt-3", "utt-77")] == ["utt-3", "utt-77"]
    assert "utt-x" not in samples


def test_duplicate_key_across_corpora_raises(corpus, tmp_path):
    with shardio.Writer(tmp_path / "other") as writer:
        writer.write("utt-3", text="another sample")
    with pytest.raises(shardio.CorpusError, match=r"\[3, 120\] all have the key"):
        Corpus([corpus, tmp_path / "other"])["utt-3"]


def test_second_audio_field_has_its_own_rate_and_duration(tmp_path):
    samples = Corpus(write_media_corpus("pairs", tmp_path / "corpus"))
    sample = samples[3]
    assert (sample["target"] * 2**15).tolist() == get_expected_pcm("utt-3")[::2].tolist()
    assert sample["sample_rate"] == SAMPLE_RATE
    assert sample["target_sample_rate"] == SAMPLE_RATE // 2
    assert samples.to_arrow().column_names == ["key", "text", "duration", "target_duration"]


def test_array_field_has_its_frame_count(tmp_path):
    samples = Corpus(write_media_corpus("features", tmp_path / "corpus"))
    assert_same_samples([samples[3]], [{"key": "utt-3", "text": "utt-3", "features": get_expected_features("utt-3")}])
    expected_frame_counts = [len(get_expected_features(key)) for key in generate_keys(12)]
    assert samples.to_arrow()["features_frames"].to_pylist() == expected_frame_counts


def test_text_only_sample_has_no_derived_fields(tmp_path):
    samples = Corpus(write_media_corpus("text", tmp_path / "corpus"))
    assert samples["utt-3"] == {"key": "utt-3", "text": "utt-3"}
    assert samples.to_arrow().column_names == ["key", "text"]


def test_segments_of_external_file_are_decoded(tmp_path):
    samples = Corpus(write_media_corpus("external", tmp_path / "corpus"))
    pcm_by_key = {sample["key"]: sample["audio"] * 2**15 for sample in samples}
    stereo = STEREO.T.astype(float)
    expected = {
        "complete": stereo,
        "head": stereo[:, :4000],
        "tail": stereo[:, 4000:],
        "right": stereo[1],
        "louder": stereo * 2,
    }
    np.testing.assert_equal(pcm_by_key, expected)


def test_http_corpus_equals_local_corpus(http_server, corpus):
    assert_same_samples(Corpus(http_server.url), Corpus(corpus))


def test_corrupt_sample_error_has_shard_url_and_key(corpus_copy):
    shard_path = corpus_copy / "shard-000000.tar"
    flip_bit(shard_path, 600)
    with pytest.raises(shardio.CorruptShardError, match=r"shard-000000\.tar: sample 'utt-0'") as error:
        Corpus(corpus_copy)[0]
    assert error.value.url == str(shard_path)
    assert error.value.key == "utt-0"


def test_repr_summarizes_manifest_without_io(corpus_copy):
    samples = Corpus(corpus_copy)
    shard_sizes = [path.stat().st_size for path in corpus_copy.glob("*.tar")]
    shutil.rmtree(corpus_copy)
    assert repr(samples) == (
        f"<Corpus {corpus_copy}: samples=120, shards={len(shard_sizes)}, "
        f"bytes={sum(shard_sizes):,}, fields=[audio, text]>"
    )


def test_repr_omits_credentials(http_server):
    text = repr(Corpus(http_server.url.replace("://", "://user:secret@")))
    assert "secret" not in text
    assert http_server.url.partition("://")[2] in text


def test_repr_truncates_long_field_list(tmp_path):
    with shardio.Writer(tmp_path) as writer:
        writer.write("a", **{f"field_{index}": index for index in range(100)})
    assert repr(Corpus(tmp_path)).endswith("field_11, ...]>")


def test_to_arrow_reports_measured_duration_instead_of_stored_field(tmp_path):
    directory = write_corpus(tmp_path / "corpus", 1)
    with shardio.Writer(directory, append=True) as writer:
        writer.write("wrong duration", generate_tone(0.5), sample_rate=SAMPLE_RATE, duration=99, appended=True)
        writer.write("text only", text="no audio")
    assert Corpus(directory).to_arrow(["duration", "appended"]).to_pydict() == {
        "duration": [len(get_expected_pcm("utt-0")) / SAMPLE_RATE, 0.5, None],
        "appended": [None, True, None],
    }


def test_to_arrow_rejects_unknown_column(corpus):
    with pytest.raises(shardio.SettingsError, match=r"no sample has the field 'txet'\. Did you mean 'text'"):
        Corpus(corpus).to_arrow(["txet"])
