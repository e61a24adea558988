"""The conversion of a segment's times to frames, and segments that end after their recording."""

import numpy as np
import pytest
from lhotse.utils import compute_num_samples

from shardio import BadSampleError
from shardio.audio.frames import round_seconds_to_frames
from tests.support.cli import invoke_cli
from tests.support.corpora import SAMPLE_RATE, encode_audio_file, write_jsonl
from tests.support.waveforms import pack_rows

RAMP = np.arange(SAMPLE_RATE, dtype=np.int16)


@pytest.fixture(autouse=True)
def recording(tmp_path):
    """A recording of 1 s, in which each value is its frame index."""
    (tmp_path / "talk.wav").write_bytes(encode_audio_file(RAMP))


@pytest.mark.parametrize("command", ["pack", "index"])
@pytest.mark.parametrize("source", ["manifest.jsonl", "kaldi"])
def test_segment_far_past_the_end_is_a_bad_row(tmp_path, command, source):
    write_jsonl(tmp_path / "manifest.jsonl", [{"audio_filepath": "talk.wav", "offset": 0.7, "duration": 3.0}])
    (tmp_path / "kaldi").mkdir()
    (tmp_path / "kaldi/wav.scp").write_text(f"r {tmp_path}/talk.wav\n")
    (tmp_path / "kaldi/segments").write_text("u r 0.7 3.7\n")
    corpus = tmp_path / "corpus"
    with pytest.raises(BadSampleError, match="1 bad row"):
        invoke_cli(command, tmp_path / source, corpus, "-j1")
    assert "ends at 3.700 s, but the audio duration is 1.000 s" in (corpus / "bad-samples.jsonl").read_text()


@pytest.mark.parametrize("in_place", [False, True], ids=["pack", "index"])
def test_small_overshoot_is_clipped_and_half_frames_round_up(tmp_path, in_place):
    rows = [
        {"key": "overshoot", "audio_filepath": "talk.wav", "offset": 0.7, "duration": 0.79},
        {"key": "half", "audio_filepath": "talk.wav", "offset": 2.5 / SAMPLE_RATE, "duration": 4.5 / SAMPLE_RATE},
    ]
    samples = pack_rows(rows, tmp_path / "corpus", in_place=in_place)
    assert np.array_equal(samples["overshoot"][:, 0] * 2**15, RAMP[11200:])
    assert np.array_equal(samples["half"][:, 0] * 2**15, RAMP[3:8])


def test_rounding_matches_lhotse():
    times = [centiseconds / 100 for centiseconds in range(3000)]
    expected = [compute_num_samples(seconds, 22050) for seconds in times]
    assert [round_seconds_to_frames(seconds, 22050) for seconds in times] == expected
