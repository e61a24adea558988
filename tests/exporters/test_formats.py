"""Each export is read back by its own tool, and by `shardio pack`."""

import sys

import av
import numpy as np
import pytest
import soundfile

import shardio
from shardio import Audio, Corpus, SettingsError
from shardio.errors import MissingPackageError
from shardio.format.messages import iterate_audio_parts
from tests.support.chats import write_conversations
from tests.support.cli import invoke_cli
from tests.support.exports import (
    FORMATS,
    SHARDED_FORMATS,
    assert_contains_samples,
    decode_audio,
    export_and_pack,
    generate_pcm,
    read_export,
    write_annotated_corpus,
)
from tests.support.media_corpora import write_media_corpus

AUDIO = Audio(generate_pcm(0, 16000), 16000)


@pytest.fixture(scope="module")
def annotated_corpus(tmp_path_factory):
    return write_annotated_corpus(tmp_path_factory.mktemp("annotated"))


def write_samples(directory, *samples):
    with shardio.Writer(directory / "corpus") as writer:
        for index, sample in enumerate(samples):
            writer.write(f"utt-{index}", **sample)
    return directory / "corpus"


def read_output_bytes(directory):
    return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())


@pytest.mark.parametrize("format", FORMATS)
def test_annotations_media_and_awkward_keys_survive(format, annotated_corpus, tmp_path):
    expected = list(Corpus(annotated_corpus))
    packed = export_and_pack(annotated_corpus, tmp_path, format, "--shard-size", "30kB")
    assert_contains_samples(read_export(format, tmp_path / "out"), expected)
    assert_contains_samples(list(packed), expected)
    assert {(sample["sample_rate"], sample["clean_sample_rate"]) for sample in packed} == {(16000, 8000)}


@pytest.mark.parametrize("format", FORMATS)
def test_segments_channels_and_gain_are_exact_and_complete_files_are_unchanged(format, tmp_path):
    corpus = write_media_corpus("external", tmp_path / "corpus")
    packed = export_and_pack(corpus, tmp_path, format)
    assert_contains_samples(read_export(format, tmp_path / "out"), list(Corpus(corpus)))
    assert_contains_samples(list(packed), list(Corpus(corpus)))
    assert (tmp_path / "corpus.flac").read_bytes() in read_output_bytes(tmp_path / "packed")


@pytest.mark.parametrize("format", FORMATS)
def test_lossy_audio_is_converted_only_if_the_tool_cannot_read_it(format, tmp_path):
    (tmp_path / "in").mkdir()
    pcm = generate_pcm(0, 8000)
    soundfile.write(tmp_path / "in/a.mp3", pcm, 16000)
    with av.open(tmp_path / "in/b.m4a", "w") as container:
        stream = container.add_stream("aac", 16000, layout="mono")
        frame = av.AudioFrame.from_ndarray(pcm.T, "s16", "mono")
        frame.sample_rate = 16000
        container.mux([*stream.encode(frame), *stream.encode(None)])
    invoke_cli("pack", tmp_path / "in", tmp_path / "corpus", "--jobs", 1)

    packed = export_and_pack(tmp_path / "corpus", tmp_path, format)
    assert_contains_samples(list(packed), list(Corpus(tmp_path / "corpus")))
    stored_bytes = read_output_bytes(tmp_path / "packed")
    assert (tmp_path / "in/a.mp3").read_bytes() in stored_bytes
    assert ((tmp_path / "in/b.m4a").read_bytes() in stored_bytes) == (format in SHARDED_FORMATS)
    if format not in SHARDED_FORMATS:
        for sample in read_export(format, tmp_path / "out"):
            np.testing.assert_allclose(sample["audio"], packed[sample["key"]]["audio"], atol=1e-4)


@pytest.mark.parametrize("format", SHARDED_FORMATS)
def test_conversations_survive(format, tmp_path):
    corpus = write_conversations(tmp_path / "corpus", 8)
    packed_samples = list(export_and_pack(corpus, tmp_path, format))
    for sample in packed_samples:
        for part in iterate_audio_parts(sample["messages"]):
            part.pop("source_audio", None)  # The importer records the path of a Parquet cell.
    assert_contains_samples(packed_samples, list(Corpus(corpus)))
    for sample in read_export(format, tmp_path / "out"):
        expected = Corpus(corpus)[sample["key"]]
        assert sample["messages"][1] == expected["messages"][1]
        if format == "parquet" and "clip.0" in expected:
            np.testing.assert_array_equal(decode_audio(sample["audios"][0]["bytes"]), expected["clip.0"])


@pytest.mark.parametrize("format", SHARDED_FORMATS)
@pytest.mark.parametrize("corpus_type", ["text", "features"])
def test_samples_without_audio_survive(format, corpus_type, tmp_path):
    corpus = write_media_corpus(corpus_type, tmp_path / "corpus")
    assert_contains_samples(list(export_and_pack(corpus, tmp_path, format)), list(Corpus(corpus)))
    assert_contains_samples(read_export(format, tmp_path / "out"), list(Corpus(corpus)))


@pytest.mark.parametrize("format", FORMATS)
def test_fields_of_varying_type_and_optional_media_survive(format, tmp_path):
    values = [1, "1", [0.5, True], {"a": None}, 2**64 - 1]
    samples = [{"audio": AUDIO, "value": value} for value in values]
    samples[1] |= {"clean": AUDIO, "mask": np.ones((2, 1, 3), bool), "note": "only here"}
    if format in SHARDED_FORMATS:
        samples.insert(0, {"text": "no audio"})
    corpus = write_samples(tmp_path, *samples)
    assert_contains_samples(list(export_and_pack(corpus, tmp_path, format, "--shard-size", 1)), list(Corpus(corpus)))
    assert_contains_samples(read_export(format, tmp_path / "out"), list(Corpus(corpus)))


def test_lhotse_supervisions_come_from_segments(tmp_path):
    import lhotse

    alignment = {"word": [{"symbol": "hi", "start": 0.1, "duration": 0.2, "score": None}]}
    segments = [
        {"start": 0.0, "duration": 0.4, "text": "hi", "speaker": "a", "alignment": alignment},
        {"start": 0.5, "end": 1.0, "text": "there", "speaker": "b", "emotion": "calm"},
    ]
    corpus = write_samples(
        tmp_path,
        {"audio": AUDIO, "text": "hi there", "lang": "en", "segments": segments},
        {"audio": AUDIO, "text": "corrected", "segments": segments[:1]},
    )
    packed = export_and_pack(corpus, tmp_path, "lhotse")
    dialogue, corrected = lhotse.load_manifest(tmp_path / "out/cuts.jsonl.gz")
    first, second = dialogue.supervisions
    assert (first.alignment["word"][0].symbol, first.language) == ("hi", "en")
    assert (second.end, second.text, second.speaker, second.emotion) == (1.0, "there", "b", "calm")
    assert (corrected.supervisions[0].text, corrected.supervisions[0].source_text) == ("corrected", "hi")
    assert [sample["text"] for sample in packed] == ["hi there", "corrected"]
    assert packed[0]["segments"][0]["alignment"] == alignment


def test_nemo_fields_that_would_select_other_audio_are_renamed(tmp_path):
    stale_fields = {"offset": 3.0, "duration": 1.004, "audio_filepath": "old.wav", "sampling_rate": 8000, "_skipme": 1}
    shardio.export(write_samples(tmp_path, {"audio": AUDIO, **stale_fields}), tmp_path / "out", format="nemo")
    [row] = read_export("nemo", tmp_path / "out")
    assert {name: row[f"source_{name}"] for name in stale_fields} == stale_fields
    assert (row["duration"], row["sampling_rate"], row.get("offset"), row.get("_skipme")) == (1, 16000, None, None)


@pytest.mark.parametrize(
    ("format", "fields", "message"),
    [
        ("nemo", {"text": "a"}, "no audio field named 'audio'.*--where"),
        ("lhotse", {"features": np.ones(3)}, "no audio field"),
        ("lhotse", {"messages": [{"role": "assistant", "content": [{"type": "audio", "audio": AUDIO}]}]}, "conversat"),
        ("lhotse", {"audio": AUDIO, "video": {"width": 3}}, "--exclude 'video'"),
        ("lhotse", {"audio": AUDIO, "path": "\udcff"}, "surrogate in 'path'"),
        ("parquet", {"hashes": [{"md5": 2**70}]}, "more than 64 bits in 'hashes'"),
        ("parquet", {"spectrum": np.ones(3, np.complex64)}, "complex64"),
        ("parquet", {"codes": np.ones((3, 1), np.int16)}, "2-dimensional int16.*1-dimensional int16"),
        ("webdataset", {"Mel": np.ones(3), "mel": np.ones(3)}, "ignores case"),
    ],
)
def test_sample_that_the_format_cannot_hold_is_rejected_before_any_write(format, fields, message, tmp_path):
    corpus = write_samples(tmp_path, {"audio": AUDIO, "codes": np.ones(3, np.int16)}, fields)
    with pytest.raises(SettingsError, match=f"sample 'utt-1' .*{message}"):
        shardio.export(corpus, tmp_path / "out", format=format)
    assert not (tmp_path / "out").exists()


def test_where_and_exclude_select_samples_and_fields(annotated_corpus, tmp_path):
    progress = []
    result = shardio.export(
        annotated_corpus,
        tmp_path,
        format="webdataset",
        where="key.matches('(?i)^plain$')",
        exclude=["clean", "score", "features"],
        on_progress=lambda *update: progress.append(update),
    )
    samples = read_export("webdataset", tmp_path)
    assert [sample["key"] for sample in samples] == ["plain", "PLAIN"]
    assert samples[0].keys() == {"key", "audio", "codes", "text", "speaker"}
    assert result.sample_count == progress.count(("Exporting", 2, 1)) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "kaldi"}, "one of lhotse"),
        ({"where": "score > 99"}, "no sample matches"),
        ({"where": "scor > 1"}, "Did you mean 'score'"),
        ({"exclude": "key"}, "not an excludable field"),
        ({"shard_size": 0}, "shard_size"),
        ({"jobs": 0}, "jobs"),
    ],
)
def test_invalid_option_is_rejected(options, message, annotated_corpus, tmp_path):
    with pytest.raises(SettingsError, match=message):
        shardio.export(annotated_corpus, tmp_path, **{"format": "nemo", **options})


def test_key_in_two_corpora_is_rejected(annotated_corpus, tmp_path):
    with pytest.raises(SettingsError, match="10 keys, such as"):
        shardio.export([annotated_corpus, annotated_corpus], tmp_path, format="nemo")


def test_missing_package_is_named(annotated_corpus, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "shardio.exporters.webdataset", raising=False)
    monkeypatch.setitem(sys.modules, "webdataset", None)
    with pytest.raises(MissingPackageError, match="pip install webdataset"):
        shardio.export(annotated_corpus, tmp_path, format="webdataset")


def test_parquet_arrays_keep_their_dtype_and_job_markers_are_omitted(tmp_path):
    arrays = {dtype: np.array([[0, 1]], dtype) for dtype in ("bool", "uint8", "int16", "float16")}
    arrays |= {"uint64": np.array([1, 2**64 - 1], np.uint64), "float64": np.array([0.1, -np.inf])}
    corpus = write_samples(tmp_path, {"audio": AUDIO, "_map.job": ["int16"], **arrays})
    [sample] = export_and_pack(corpus, tmp_path, "parquet")
    assert "_map.job" not in sample
    for name, expected in arrays.items():
        np.testing.assert_array_equal(sample[name], expected, strict=True)
