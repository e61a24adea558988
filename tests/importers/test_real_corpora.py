"""End-to-end imports of public sample corpora, from the source to the committed corpus."""

import csv
import shutil

import pytest

from shardio.corpus.index import CorpusIndex
from shardio.importers.options import ImportOptions
from shardio.packing.pack import PackSettings, pack
from shardio.storage import open_store

LHOTSE = "lhotse/test/fixtures"
SPEECHBRAIN = "speechbrain/tests/samples"
AUDIOMATE = "audiomate/tests/resources/sample_corpora"
LJSPEECH = "coqui_ljspeech/tests/data/ljspeech"
WENET = "wenet/test/resources/dataset"
LIBRISPEECH = "hf_datasets/librispeech"
SPEECHLM = "fairseq_speechlm/SpeechLM/dataset"


@pytest.fixture(scope="module")
def reference_rows(data_directory):
    """The path, sample rate, channel count and frame count of each audio file."""
    with open(data_directory / "audio_truth.tsv", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t"))


@pytest.fixture
def pack_source(data_directory, tmp_path):
    """A function that packs a source, and returns the index rows by key and the causes of the problems."""

    def pack_and_read(source, root=None, in_place=False, skip_bad=False, **options):
        options = ImportOptions(audio_root=root and data_directory / root, **options)
        settings = PackSettings(import_options=options, in_place=in_place, skip_bad=skip_bad, jobs=1, overwrite=True)
        result = pack([str(data_directory / source)], str(tmp_path), settings)
        rows = CorpusIndex(open_store(tmp_path)).iterate_rows() if result.manifest else []
        return {row["key"]: row for row in rows}, [problem.cause for problem in result.problems]

    return pack_and_read


def get_audio_shapes(rows, name="audio"):
    entries = (row["_media"][name] for row in rows.values())
    return sorted((entry["sample_rate"], entry["channels"], entry["frames"]) for entry in entries)


# Source, audio root, prefix and suffix of the audio paths, sample count, and the start of one sample's text.
COMPLETE_FILE_CASES = [
    ("nemo_an4/tests/data/asr/an4_train.json", "nemo_an4", "nemo_an4/tests/data/asr/train", "", 30, "repeat"),
    ("nemo_an4/tests/data/asr/an4_val.json", "nemo_an4", "nemo_an4/tests/data/asr/test", "", 10, "go"),
    (f"{LJSPEECH}/metadata.csv", None, LJSPEECH, "wav", 8, "in being comparatively modern."),
    (f"{LJSPEECH}/metadata_mp3.csv", None, LJSPEECH, "mp3", 8, "in being comparatively modern."),
    ("hf_datasets/ljspeech", None, "hf_datasets/ljspeech", "", 1, "in being comparatively modern."),
    ("hf_datasets/audiofolder", None, "hf_datasets/audiofolder", "", 3, "nawet w obecności matki"),
    (
        f"{LIBRISPEECH}/dummy_data/train-clean-100.tar.gz",
        None,
        LIBRISPEECH,
        "103-1240-0000.flac",
        1,
        "CHAPTER ONE MISSUS",
    ),
    (f"{WENET}/data.list", "wenet", WENET, "", 2, "广州市房地产中介协会分析"),
    (f"{WENET}/wav.scp", "wenet", WENET, "", 2, "广州市房地产中介协会分析"),
    (f"{WENET}/data.shards.list", "wenet", WENET, "", 2, "广州市房地产中介协会分析"),
    (f"{LHOTSE}/ljspeech/cuts.json", "lhotse", f"{LHOTSE}/ljspeech", "", 2, "IN EIGHTEEN THIRTEEN"),
    (f"{LHOTSE}/ami/cuts.json", "lhotse", f"{LHOTSE}/ami", "", 1, "I'M ABIGAIL CLAFLIN YOU CAN CALL ME ABBIE"),
    (
        f"{SPEECHBRAIN}/annotation/ASR_dev.json",
        f"{SPEECHBRAIN}/ASR",
        f"{SPEECHBRAIN}/ASR",
        "snt5.wav",
        2,
        "SUNDAY IS THE BEST PART",
    ),
    (f"{SPEECHBRAIN}/annotation/RIRs.csv", f"{SPEECHBRAIN}/RIRs", f"{SPEECHBRAIN}/RIRs", "", 4, ""),
    (f"{SPEECHBRAIN}/multi-mic", None, f"{SPEECHBRAIN}/multi-mic", "", 1, ""),
    ("mfa", None, "mfa", "", 10, "Fire fox"),
    ("fairseq_hubert", None, "fairseq_hubert", "", 1, ""),
    ("flac_ietf", None, "flac_ietf", "", 19, ""),
]


@pytest.mark.parametrize(
    ("source", "root", "path_prefix", "path_suffix", "sample_count", "text"),
    COMPLETE_FILE_CASES,
    ids=[case[0] for case in COMPLETE_FILE_CASES],
)
def test_complete_files_match_the_reference_shapes(
    pack_source, reference_rows, source, root, path_prefix, path_suffix, sample_count, text
):
    rows, causes = pack_source(source, root)
    files = [
        file for file in reference_rows if file["path"].startswith(path_prefix) and file["path"].endswith(path_suffix)
    ]
    assert (len(rows), causes) == (sample_count, [])
    expected_shapes = [(int(file["sample_rate"]), int(file["channels"]), int(file["frames"])) for file in files]
    assert get_audio_shapes(rows) == sorted(expected_shapes)
    assert any(row.get("text", "").startswith(text) for row in rows.values())


SEGMENT_CASES = [
    (f"{SPEECHBRAIN}/annotation/ASR_train.csv", "speechbrain", [16000, 16000]),
    (f"{SPEECHBRAIN}/annotation/VAD_dev.json", f"{SPEECHBRAIN}/VAD", [32000] * 4),
    (f"{LHOTSE}/libri/cuts.json", "lhotse", [160_000]),
    (f"{LHOTSE}/mix_cut_test/overlayed_audio_cut_manifest.json", "lhotse", [230_400]),
    (f"{LHOTSE}/mix_cut_test/offseted_audio_cut_manifest.json", "lhotse", [266_560]),
]


@pytest.mark.parametrize(("source", "root", "frame_counts"), SEGMENT_CASES, ids=[case[0] for case in SEGMENT_CASES])
def test_segments_and_mixes_have_the_expected_frame_counts(pack_source, source, root, frame_counts):
    rows, causes = pack_source(source, root)
    assert ([shape[2] for shape in get_audio_shapes(rows)], causes) == (frame_counts, [])


FEATURE_CASES = [
    ("nemo_an4/tests/data/asr/kaldi_an4", "nemo_an4", 20, "fcaw-an406-b", [398, 13]),
    (f"{LHOTSE}/mini_librispeech2/feats.scp", None, 3, "lbi-3536-23268-0000", [1987, 13]),
    (f"{LHOTSE}/libri/cuts_no_recording.json", "lhotse", 1, "e3e70682-c209-4cac-629f-6fbed82c07cd", [1000, 40]),
    (f"{LHOTSE}/dummy_feats", "lhotse", 4, "recording-2-1", [100, 23]),
    (f"{LHOTSE}/lsmix", None, 2, "24a97854-afcd-492f-85b7-0870994e9829", [985, 80]),
]


@pytest.mark.parametrize(
    ("source", "root", "sample_count", "key", "shape"), FEATURE_CASES, ids=[case[0] for case in FEATURE_CASES]
)
def test_features_have_the_expected_shapes(pack_source, source, root, sample_count, key, shape):
    rows, causes = pack_source(source, root)
    assert (len(rows), rows[key]["_media"]["features"]["shape"], causes) == (sample_count, shape, [])


@pytest.mark.skipif(not shutil.which("sox"), reason="the manifests run sox")
def test_shell_commands_produce_the_expected_audio(pack_source, data_directory):
    rows, causes = pack_source(f"{LHOTSE}/mini_librispeech", allow_commands=True)
    assert (len(rows), causes) == (38, [])
    assert all(row["_media"]["audio"]["frames"] == round(row["duration"] * 16000) for row in rows.values())
    rows, causes = pack_source(f"{LHOTSE}/mini_librispeech2", allow_commands=True)
    assert (
        rows["lbi-3536-23268-0000"]["_media"]["audio"]["frames"] == 318_240 - 16_000
    )  # The segment overruns its file.
    rows, causes = pack_source(f"{LHOTSE}/audio.json", "lhotse", allow_commands=True)
    assert (get_audio_shapes(rows), causes) == (
        [(8000, 2, frame_count) for frame_count in (4000, 4444, 8000, 8000)],
        [],
    )


# Source, audio root, valid sample count, bad row count, and a substring of every cause.
BAD_ROW_CASES = [
    (f"{AUDIOMATE}/kaldi", None, 3, 2, "15.000 s"),
    (f"{AUDIOMATE}/common_voice/train.tsv", None, 0, 5, "the file is empty"),
    ("audiomate/tests/resources/wav_files", None, 1, 1, "the audio has no frames"),
    ("hf_datasets/commonvoice_macos/dummy_data/*/ab/dev.tsv", None, 0, 2, "the file is empty"),
    (LIBRISPEECH, None, 2, 2, "key"),
    ("coqui_ljspeech/tests/inputs/common_voice.tsv", None, 0, 5, "no such file"),
    (f"{SPEECHLM}/LibriSpeech/hidden_unit", SPEECHLM, 0, 100, "no such file"),
    (f"{SPEECHLM}/LibriSpeech/asr", SPEECHLM, 0, 100, "no such file"),
    (f"{SPEECHBRAIN}/annotation/noise.csv", f"{SPEECHBRAIN}/noise", 2, 3, "no such file"),
    (f"{SPEECHBRAIN}/lang-shards", None, 0, 3, "is a pickle"),
    (f"{LHOTSE}/libri/cuts_multi.json", "lhotse", 0, 1, "no such file"),
    (f"{LHOTSE}/mix_cut_test/overlayed_cut_manifest.json", "lhotse", 0, 1, "the features of a MixedCut"),
]


@pytest.mark.parametrize(
    ("source", "root", "valid_count", "bad_count", "cause"), BAD_ROW_CASES, ids=[case[0] for case in BAD_ROW_CASES]
)
def test_bad_rows_are_reported_with_their_cause(
    pack_source, data_directory, source, root, valid_count, bad_count, cause
):
    rows, causes = pack_source(next(data_directory.glob(source)), root, skip_bad=valid_count > 0, splits="all")
    assert (len(rows), len(causes)) == (valid_count, bad_count)
    assert all(cause in actual_cause for actual_cause in causes)


def test_fairseq_labels_are_not_truncated(read_records, data_directory):
    for record in read_records(data_directory / SPEECHLM / "LibriSpeech/hidden_unit"):
        assert len(record.fields["km"].split()) == (record.fields["n_frames"] - 400) // 320 + 1


@pytest.mark.parametrize("source", [f"{WENET}/shards", f"{LHOTSE}/lsmix"])
def test_indexing_tars_gives_the_same_checksums_as_packing(pack_source, source):
    def get_checksums(rows):
        return {key: {name: entry["xxh3"] for name, entry in row["_media"].items()} for key, row in rows.items()}

    indexed_rows, _ = pack_source(source, in_place=True)
    packed_rows, _ = pack_source(source)
    assert get_checksums(indexed_rows) == get_checksums(packed_rows) != {}
