"""Lhotse manifests and Shar. Lhotse writes the input files, and is the oracle for their audio and features."""

import shutil

import lhotse
import numpy as np
import pytest
import soundfile
from lhotse import CutSet, Recording, RecordingSet, SupervisionSegment, SupervisionSet
from lhotse.audio import AudioSource
from lhotse.supervision import AlignmentItem
from lhotse.utils import fastcopy

from shardio import SettingsError, ShardioError
from shardio.importers.record import FileRange
from tests.importers.reading import get_causes, get_texts_by_key, load_values
from tests.support.corpora import SAMPLE_RATE, generate_tone
from tests.support.files import write_files
from tests.support.servers import FaultyServer

SUPERVISIONS = [
    SupervisionSegment("s2", "mono", 3.0, 1.0, text="second", language="en", speaker="B"),
    SupervisionSegment("s3", "stereo", 0.5, 1.0, channel=1, text="right", speaker="C", custom={"mood": "calm"}),
    SupervisionSegment("s1", "mono", 1.0, 1.5, text="first", language="en", speaker="A"),
]


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    directory = tmp_path_factory.mktemp("recordings")
    left = generate_tone(2, frequency=300)
    right = generate_tone(2, frequency=700, amplitude=0.2)
    waveforms = {"mono": generate_tone(12), "stereo": np.stack([left, right], 1), "left": left, "right": right}
    for name, waveform in waveforms.items():
        soundfile.write(directory / f"{name}.wav", waveform, SAMPLE_RATE)
    single_file_recordings = [Recording.from_file(directory / f"{name}.wav") for name in waveforms]
    sources = [AudioSource("file", [0], f"{directory}/left.wav"), AudioSource("file", [1], f"{directory}/right.wav")]
    two_file_recording = Recording("two files", sources, SAMPLE_RATE, 2 * SAMPLE_RATE, 2.0)
    return RecordingSet.from_recordings([*single_file_recordings, two_file_recording])


@pytest.fixture(scope="module")
def cuts(recordings):
    """One cut for each recording, by recording id."""
    cut_set = CutSet.from_manifests(recordings, SupervisionSet.from_segments(SUPERVISIONS)).to_eager()
    return {cut.recording_id: cut for cut in cut_set}


@pytest.fixture
def read_cuts(read_records, tmp_path):
    """A function that writes cuts to a manifest with Lhotse, and imports that manifest."""

    def write_and_read_cuts(*cuts, file_name="cuts.jsonl.gz", **options):
        CutSet.from_cuts(cuts).to_file(tmp_path / file_name)
        return read_records(tmp_path / file_name, **options)

    return write_and_read_cuts


def add_stored_arrays(cut, writer):
    """Return `cut` with features, and with a custom array, temporal array and recording."""
    cut = cut.compute_and_store_features(lhotse.Fbank(), writer)
    rng = np.random.default_rng(0)
    voice = rng.random(8, np.float32)
    pitch = rng.random((round(cut.duration * 50), 2), np.float32)
    cut.custom = {
        "voice": writer.store_array(f"{cut.id}-voice", voice),
        "pitch": writer.store_array(f"{cut.id}-pitch", pitch, frame_shift=0.02, temporal_dim=0),
        "target": cut.recording.perturb_volume(0.5),
    }
    return cut


def assert_media_match_cut(record, cut):
    expected = {"audio": cut.load_audio(), "features": cut.load_features()}
    expected |= {name: cut.load_custom(name) for name in ("voice", "pitch", "target")}
    assert record.media.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(load_values(record.media[name]), values, strict=True)


@pytest.mark.parametrize("file_name", ["cuts.json", "cuts.jsonl", "cuts.json.gz"])
def test_supervisions_become_segments(read_cuts, cuts, file_name):
    cut = cuts["mono"].truncate(offset=0.5, duration=4)
    cut.custom = {"text": "of the cut", "audio": 1, "score": 0.5}
    [record] = read_cuts(cut, file_name=file_name)
    assert record.key == cut.id
    segments = [(segment["start"], segment["duration"], segment["speaker"]) for segment in record.fields["segments"]]
    assert segments == [(0.5, 1.5, "A"), (2.5, 1.0, "B")]
    expected = {"text": "first second", "lang": "en", "source_text": "of the cut", "source_audio": 1, "score": 0.5}
    assert record.fields.items() >= expected.items()
    assert "speaker" not in record.fields


def test_custom_value_may_be_nan(read_cuts, cuts):
    [record] = read_cuts(fastcopy(cuts["left"], custom={"snr": float("nan")}), file_name="cuts.jsonl")
    assert np.isnan(record.fields["snr"])


CUT_FACTORIES = {
    "truncated": lambda cuts: cuts["mono"].truncate(offset=0.5, duration=4),
    "one channel": lambda cuts: cuts["stereo"].to_mono()[1],
    "two files": lambda cuts: cuts["two files"].truncate(offset=0.5),
    "one of two files": lambda cuts: cuts["two files"].to_mono()[1],
    "volume": lambda cuts: cuts["left"].perturb_volume(0.3),
    "padded": lambda cuts: cuts["left"].pad(3.00003, direction="both"),
    "padding only": lambda cuts: cuts["left"].pad(3).tracks[1].cut,
    "appended": lambda cuts: cuts["left"].append(cuts["right"], snr=3),
    "mixed": lambda cuts: (
        cuts["left"].pad(3, direction="left").mix(cuts["mono"].truncate(offset=1, duration=3), 0.7, snr=10)
    ),
    "mono mixed into stereo": lambda cuts: cuts["stereo"].mix(cuts["left"], 1.0, snr=-5),
    "truncated mix": lambda cuts: cuts["left"].mix(cuts["right"], 1.5, snr=10).truncate(offset=1, duration=2),
}


@pytest.mark.parametrize("create_cut", CUT_FACTORIES.values(), ids=CUT_FACTORIES)
def test_audio_matches_lhotse(read_cuts, cuts, create_cut):
    cut = create_cut(cuts)
    [record] = read_cuts(cut)
    np.testing.assert_allclose(load_values(record.media["audio"]), cut.load_audio(), atol=1e-6, strict=True)
    start_times = [segment["start"] for segment in record.fields.get("segments", [])]
    assert start_times == sorted(supervision.start for supervision in cut.supervisions)


def test_resampled_audio_approximates_lhotse(read_cuts, cuts):
    resampled_cuts = [cuts["mono"].truncate(offset=1, duration=2).perturb_speed(0.9), cuts["left"].resample(8000)]
    for record, cut in zip(read_cuts(*resampled_cuts), resampled_cuts, strict=True):
        actual = load_values(record.media["audio"])
        expected = cut.load_audio()
        assert actual.shape == expected.shape
        assert np.abs(actual - expected)[:, 100:-100].max() < 0.05  # The two may be offset by half a frame.


def test_unsupported_and_malformed_cuts_are_problems(read_cuts, read_records, cuts, tmp_path):
    assert "the transform Tempo is not supported" in get_causes(read_cuts(cuts["left"].perturb_tempo(1.1)))[0]
    assert "the cut has no features" in get_causes(read_cuts(cuts["left"], media="features"))[0]
    row = cuts["left"].to_dict()
    invalid_rows = [{**row, "type": "VideoCut"}, {**row, "recording": {"id": "x"}}]
    assert get_causes(read_records(write_files(tmp_path, {"invalid.jsonl": invalid_rows}))) == [
        "the cut type 'VideoCut' is not supported",
        "invalid Lhotse row: the field `sources` is missing",
    ]


def test_zero_duration_does_not_select_the_rest_of_the_file(read_cuts, cuts):
    empty_cut = fastcopy(cuts["mono"], start=1, duration=0)
    assert get_causes(read_cuts(empty_cut)) == ["the duration must be > 0, got 0"]


def test_command_source_requires_allow_commands(read_records, cuts, tmp_path):
    row = cuts["left"].to_dict()
    row["recording"]["sources"][0]["type"] = "command"
    with pytest.raises(SettingsError, match="--allow-commands"):
        read_records(write_files(tmp_path, {"command.jsonl": [row]}))


@pytest.mark.parametrize("writer_type", [lhotse.NumpyFilesWriter, lhotse.LilcomFilesWriter, lhotse.LilcomChunkyWriter])
def test_stored_arrays_match_lhotse(read_cuts, cuts, tmp_path, writer_type):
    with writer_type(tmp_path / "arrays") as writer:
        complete_cut = add_stored_arrays(cuts["mono"], writer)
    input_cuts = [complete_cut, complete_cut.truncate(offset=5.5, duration=5.125), complete_cut.truncate(offset=11)]
    for record, cut in zip(read_cuts(*input_cuts, media="both"), input_cuts, strict=True):
        assert_media_match_cut(record, cut)
    assert "features" not in read_cuts(complete_cut)[0].media


def test_recordings_without_supervisions_are_samples(read_records, recordings, tmp_path):
    recordings.to_file(tmp_path / "x_recordings_dev.jsonl.gz")
    assert [record.key for record in read_records(tmp_path)] == list(recordings.ids)


def test_supervisions_are_joined_with_recordings(read_records, recordings, tmp_path, caplog):
    recordings.to_file(tmp_path / "x_recordings_dev.jsonl.gz")
    unmatched = SupervisionSegment("s4", "absent", 0, 1)
    SupervisionSet.from_segments([*SUPERVISIONS, unmatched]).to_file(tmp_path / "x_supervisions_dev.jsonl.gz")

    *records, problem = read_records(tmp_path)

    assert list(get_texts_by_key(records).items()) == [("s2", "second"), ("s1", "first"), ("s3", "right")]
    stereo_record = records[2]
    assert stereo_record.fields["speaker"] == "C"
    assert stereo_record.fields["mood"] == "calm"
    assert np.array_equal(load_values(stereo_record.media["audio"]), recordings["stereo"].load_audio(1, 0.5, 1.0))
    assert problem.line == 4
    assert problem.cause.startswith("the recording 'absent' is not in")
    assert "3 recordings, such as 'left', have no supervision" in caplog.text
    assert read_records(tmp_path / "x_recordings_dev.jsonl.gz") == [*records, problem]


@pytest.fixture(scope="module")
def shar_directory(cuts, tmp_path_factory):
    """Three cuts in two shards, with a field of every storage type."""
    directory = tmp_path_factory.mktemp("shar")
    audio_cuts = [cuts["mono"].truncate(offset=0.5, duration=4), cuts["left"], cuts["right"]]
    with lhotse.NumpyFilesWriter(tmp_path_factory.mktemp("arrays")) as writer:
        shar_cuts = [add_stored_arrays(cut, writer) for cut in audio_cuts]
    shar_cuts[0] = shar_cuts[0].with_id("a/b.c")
    for cut in shar_cuts:
        cut.custom |= {"pitch": fastcopy(cut.pitch, start=cut.start), "note": f"on {cut.id}"}
    formats_by_field = {
        "recording": "original",
        "features": "lilcom",
        "voice": "numpy",
        "pitch": "numpy",
        "target": "flac",
        "note": "jsonl",
    }
    CutSet.from_cuts(shar_cuts).to_shar(directory, formats_by_field, shard_size=2)
    return directory


@pytest.mark.parametrize("pattern", ["", "cuts.{000000..000001}.jsonl.gz", "recording.{000000..000001}.tar"])
def test_shar_matches_lhotse(read_records, shar_directory, pattern):
    records = read_records(shar_directory / pattern, media="both")
    assert len(records) == 3
    for record, cut in zip(records, CutSet.from_shar(in_dir=shar_directory), strict=True):
        assert record.key == cut.id
        assert record.fields["note"] == cut.note
        assert isinstance(record.media["audio"].origin, FileRange)
        assert_media_match_cut(record, cut)
    assert records[0].fields["text"] == "first second"


def test_shar_is_read_over_http_without_a_directory_listing(read_records, shar_directory):
    expected_audio = load_values(read_records(shar_directory)[2].media["audio"])
    with FaultyServer(shar_directory) as server:
        records = read_records(server.url + "/cuts.{000000..000001}.jsonl.gz")
        assert [set(record.media) for record in records] == [{"audio", "pitch", "target", "voice"}] * 3
        assert np.array_equal(load_values(records[2].media["audio"]), expected_audio)


def test_mismatched_and_missing_shar_files_are_problems(read_records, shar_directory, tmp_path):
    shutil.copytree(shar_directory, tmp_path, dirs_exist_ok=True)
    shutil.copy(shar_directory / "recording.000001.tar", tmp_path / "recording.000000.tar")
    (tmp_path / "voice.000001.tar").unlink()
    assert get_causes(read_records(tmp_path)) == [
        f"{tmp_path}/recording.000000.tar has 1 entries, but its shard has 2 cuts",
        f"{tmp_path}/voice.000001.tar: no such file",
    ]


def test_shar_without_a_cuts_file_raises(read_records, tmp_path):
    with pytest.raises(ShardioError, match=r"has no Shar cuts file, such as cuts\.000000"):
        read_records(write_files(tmp_path, {"x.jsonl": ""}), format="lhotse_shar")


@pytest.fixture
def aligned_cuts(cuts):
    """A cut with a word alignment, and a part of it that starts at 0.75 s."""
    words = [AlignmentItem("fir", 1.0, 0.5), AlignmentItem("st", 1.75, 0.75, 0.9)]
    complete_cut = fastcopy(cuts["mono"], supervisions=[fastcopy(SUPERVISIONS[2], alignment={"word": words})])
    return complete_cut, complete_cut.truncate(offset=0.75, duration=2)


def get_start_times(record):
    """Return the start of the record's only segment, then that of each of its words."""
    [segment] = record.fields["segments"]
    return [segment["start"], *(word["start"] for word in segment["alignment"]["word"])]


def test_alignment_times_are_relative_to_the_sample(read_cuts, aligned_cuts):
    complete_cut, truncated_cut = aligned_cuts
    records = read_cuts(complete_cut, truncated_cut, truncated_cut.pad(3, direction="left"))
    assert list(map(get_start_times, records)) == [[1, 1, 1.75], [0.25, 0.25, 1], [1.25, 1.25, 2]]
    last_word = records[1].fields["segments"][0]["alignment"]["word"][1]
    assert last_word == {"symbol": "st", "start": 1, "duration": 0.75, "score": 0.9}


def test_shar_alignment_outside_its_supervision_is_renamed(read_records, aligned_cuts, tmp_path):
    CutSet.from_cuts(aligned_cuts).to_shar(tmp_path, {"recording": "wav"})
    complete_record, truncated_record = read_records(tmp_path)
    assert get_start_times(complete_record) == [1, 1, 1.75]
    segment = truncated_record.fields["segments"][0]
    assert "alignment" not in segment
    assert "source_alignment" in segment
