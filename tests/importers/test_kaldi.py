"""Kaldi data directories and ESPnet triples, with kaldiio as the oracle for ark files."""

import kaldiio
import numpy as np
import pytest

from shardio import BadSampleError, SettingsError, ShardioError
from shardio.importers.record import Audio, FileRange
from tests.importers.reading import create_wav_bytes, get_causes, get_texts_by_key, load_bytes, load_values
from tests.support.corpora import SAMPLE_RATE, get_expected_pcm
from tests.support.files import encode_npy, write_files

MATRIX = np.random.default_rng(0).normal(size=(30, 5)).astype(np.float32)
DATA_DIRECTORY_FILES = {
    "wav.scp": "r1 my audio/1.wav\nr2\t2.wav \n",
    "segments": "a r1 0 1.5\nb r2 1 -1 1\nc r1\t2 99\n",
    "text": "a  two  spaces\nb\nc\tnull\u3000\n",
    "utt2spk": "a s1\nb s2\nc s1\n",
    "spk2utt": "s1 a c\ns2 b\n",
    "spk2gender": "s1 f\ns2 m\n",
    "utt2lang": "a 007\n",
}


def add_bom_and_crlf(text):
    return "\ufeff" + text.replace("\n", "\r\n\r\n")


def write_ark(directory, arrays, name="feats", **options):
    """Write `NAME.ark` and `NAME.scp` with kaldiio, and return the path of the scp file."""
    kaldiio.save_ark(f"{directory}/{name}.ark", arrays, f"{directory}/{name}.scp", **options)
    return directory / f"{name}.scp"


@pytest.mark.parametrize("format_text", [str, add_bom_and_crlf])
def test_segments_are_joined_with_field_files_and_grouped_by_recording(read_records, tmp_path, format_text):
    files = {name: format_text(text) for name, text in DATA_DIRECTORY_FILES.items()}
    write_files(tmp_path, files | {"split2/1/wav.scp": "r1 x\n"})
    record_a, record_c, record_b = records = read_records(tmp_path)
    assert [record.key for record in records] == ["a", "c", "b"]
    assert get_texts_by_key(records) == {"a": "two  spaces", "b": "", "c": "null\u3000"}
    assert record_a.fields == {
        "text": "two  spaces",
        "recording_id": "r1",
        "wav": "my audio/1.wav",
        "speaker": "s1",
        "gender": "f",
        "lang": "007",
    }
    assert record_b.media == {"audio": Audio(FileRange(f"{tmp_path}/2.wav"), 1, None, channels=[1])}
    audio = record_c.media["audio"]
    assert (audio.offset, audio.duration) == (2, 97)


def test_problems_name_the_file_and_line(read_records, tmp_path):
    write_files(tmp_path, DATA_DIRECTORY_FILES | {"segments": "a r9 0 1\nb r1 2 1\nd r1 0\n"})
    assert [str(problem).removeprefix(f"{tmp_path}/") for problem in read_records(tmp_path)] == [
        "segments:1: 'r9' is not in wav.scp",
        "segments:2: the segment's end (1 s) must be after its start (2 s)",
        "segments:3: a segment must be `key recording start end [channel]`, got 3 columns",
        "text:3: 'c' is not in segments",
    ]


def test_duplicate_key_raises(read_records, tmp_path):
    write_files(tmp_path, DATA_DIRECTORY_FILES | {"text": "a x\na y\n"})
    with pytest.raises(ShardioError, match="text:2: duplicate key 'a', first on line 1"):
        read_records(tmp_path)


def test_unmatched_utt2spk_keys_are_reported_without_a_text_file(read_records, tmp_path):
    wav_scp = write_files(tmp_path, {"wav.scp": "a 1.wav", "utt2spk": "a s\nb s"})
    assert get_causes(read_records(wav_scp)) == ["'b' is not in wav.scp"]


def test_key_file_orders_records_and_extra_audio_uses_the_segment(read_records, tmp_path):
    write_files(tmp_path, DATA_DIRECTORY_FILES | {"keys": "b 100\na 50\n", "spk1.scp": "r1 c1.wav\nr2 c2.wav\n"})
    record_b, record_a = read_records(tmp_path, key_file=tmp_path / "keys", extra_audio_fields="spk1")
    assert record_b.key == "b"
    assert record_a.media["spk1"] == Audio(FileRange(f"{tmp_path}/c1.wav"), 0, 1.5)


def test_commands_run_only_with_allow_commands(read_records, tmp_path):
    wav_scp = "a touch ran; cat 1.wav |\nb sh -c 'echo no disc >&2; exit 3' | cat 1.wav - |\nc true |\n"
    write_files(tmp_path, {"wav.scp": wav_scp, "1.wav": create_wav_bytes(1)})
    with pytest.raises(SettingsError, match=r"such as 'touch ran; cat 1\.wav'.*--allow-commands"):
        read_records(tmp_path)
    assert not (tmp_path / "ran").exists()

    valid, failing, empty = (record.media["audio"] for record in read_records(tmp_path, allow_commands=True))
    assert load_bytes(valid) == create_wav_bytes(1)
    with pytest.raises(BadSampleError, match=r"ended with status 3: no disc$"):
        load_bytes(failing)
    with pytest.raises(BadSampleError, match="ended with status 0 and no output"):
        load_bytes(empty)


ARK_CASES = {
    **{f"compression method {method}": (MATRIX, {"compression_method": method}) for method in (2, 3, 5)},
    "binary matrix": (MATRIX, {"text": False}),
    "text matrix": (MATRIX, {"text": True}),
    "binary vector": (MATRIX[0], {"text": False}),
    "text vector": (MATRIX[0], {"text": True}),
    "float64": (MATRIX.astype(np.float64), {}),
    "int32": (np.arange(7, dtype=np.int32), {}),
    "npy": (MATRIX, {"write_function": "numpy"}),
}


@pytest.mark.parametrize(("array", "options"), ARK_CASES.values(), ids=ARK_CASES)
def test_ark_values_match_kaldiio(read_records, tmp_path, array, options):
    scp_path = write_ark(tmp_path, {"a": array, "b": array[::-1].copy()}, **options)
    expected = kaldiio.load_scp(str(scp_path))
    records = read_records(tmp_path)
    assert len(records) == 2
    for record in records:
        np.testing.assert_allclose(load_values(record.media["features"]), expected[record.key], atol=1e-6, strict=True)


@pytest.fixture
def sliced_feats_scp(tmp_path):
    """A `feats.scp` whose entry has a row range and a column range, next to a `wav.scp`."""
    entry = write_ark(tmp_path, {"a": MATRIX}).read_text().strip()
    return write_files(tmp_path, {"feats.scp": f"{entry}[2:4,1:2]", "wav.scp": "a 1.wav"})


@pytest.mark.parametrize(
    ("media", "expected_names"), [(None, ["audio"]), ("features", ["features"]), ("both", ["audio", "features"])]
)
def test_media_option_selects_audio_or_features(read_records, sliced_feats_scp, media, expected_names):
    [record] = read_records(sliced_feats_scp.parent, media=media)
    assert list(record.media) == expected_names


def test_matrix_ranges_are_inclusive(read_records, sliced_feats_scp):
    [record] = read_records(sliced_feats_scp)
    assert np.array_equal(load_values(record.media["features"]), MATRIX[2:5, 1:3])


def test_pickled_ark_entry_is_not_loaded(read_records, tmp_path):
    [record] = read_records(write_ark(tmp_path, {"a": MATRIX}, write_function="pickle"))
    with pytest.raises(BadSampleError, match="a pickle, which is never loaded"):
        load_bytes(record.media["features"])


def test_truncated_or_missing_ark_is_a_bad_sample(read_records, tmp_path):
    [record] = read_records(write_ark(tmp_path, {"a": MATRIX}))
    ark_path = tmp_path / "feats.ark"
    ark_path.write_bytes(ark_path.read_bytes()[:-1])
    with pytest.raises(BadSampleError, match="the ark is truncated"):
        load_bytes(record.media["features"])
    ark_path.unlink()
    with pytest.raises(BadSampleError, match=r"^no such file$"):
        load_bytes(record.media["features"])


@pytest.mark.parametrize("write_function", [None, "soundfile"])
def test_triples_support_every_value_type(read_records, tmp_path, write_function):
    pcm = get_expected_pcm("utt-1")
    waveforms = {"a": (SAMPLE_RATE, pcm), "b": (SAMPLE_RATE, pcm[::-1])}
    write_ark(tmp_path, {"a": MATRIX})
    write_ark(tmp_path, waveforms, "waves", write_function=write_function)
    lines_by_type = {
        "sound": "a 1.wav",
        "npy": "a 1.npy",
        "text": "a 007",
        "text_int": "a 1 2",
        "csv_int": "a 1,2",
        "text_float": "a 0.5 2",
        "csv_float": "a 0.5,2",
    }
    write_files(tmp_path, lines_by_type)
    write_files(tmp_path, {"1.wav": create_wav_bytes(1), "1.npy": encode_npy(MATRIX), "utt2category": "a short"})
    triples = [f"{tmp_path}/{value_type},{value_type},{value_type}" for value_type in lines_by_type]
    triples += [f"{tmp_path}/{name}.scp,{name},kaldi_ark" for name in ("feats", "waves")]

    record, problem = read_records(*triples)

    assert record.fields == {"text": "007", "category": "short"}
    assert str(problem).startswith(f"{tmp_path}/waves.scp:2: 'b' is not in")
    expected = {
        "sound": [pcm / 2**15],
        "waves": [pcm / 2**15],
        "npy": MATRIX,
        "feats": MATRIX,
        "text_int": [1, 2],
        "csv_int": [1, 2],
        "text_float": [0.5, 2],
        "csv_float": [0.5, 2],
    }
    assert record.media.keys() == expected.keys()
    for name, values in expected.items():
        assert np.array_equal(load_values(record.media[name]), values)
    assert load_values(record.media["csv_int"]).dtype == np.int64
    assert load_values(record.media["csv_float"]).dtype == np.float32


def test_invalid_and_missing_triple_values_are_problems(read_records, tmp_path):
    write_files(tmp_path, {"text": "a x\nb y\nc z\n", "ids": "b 1\nc 1.5\n", "keys": "c\nb\na\n"})
    triples = [f"{tmp_path}/text,text,text", f"{tmp_path}/ids,ids,text_int"]
    invalid, record, missing = read_records(*triples, key_file=tmp_path / "keys")
    assert record.key == "b"
    assert invalid.cause == "the values in ids must be of type int, got '1.5'"
    assert missing.cause == f"'a' is not in {tmp_path}/ids"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["text,text,text", "text,text,text"], "two triples have the name 'text'"),
        ([], "there are no sources"),
        (["empty,x,text"], "empty is empty"),
        (["text,x,pickle"], "the type must be one of sound"),
        (["text,text,text", ""], "every source must be a triple"),
    ],
)
def test_invalid_triple_arguments_raise(read_records, tmp_path, arguments, message):
    write_files(tmp_path, {"text": "a x\n", "empty": ""})
    with pytest.raises(ShardioError, match=message):
        read_records(*(tmp_path / argument for argument in arguments))
