"""Every way of reading a file gives the waveform that the ffmpeg program decodes.

ffmpeg encodes each codec with random settings, and then cuts, remuxes and concatenates it with `-c copy`.
`SHARDIO_FUZZ_ROUNDS=300` runs 50 seeds instead of one.
"""

import random
from pathlib import Path
from typing import NamedTuple

import pytest

from shardio.audio.decode import resample_waveform
from shardio.transforms import Truncate, Windows
from tests.support.corpora import read_index_rows
from tests.support.ffmpeg import Job, decode_with_ffmpeg, run_ffmpeg, write_noise_bursts
from tests.support.fuzzing import FUZZ_ROUNDS
from tests.support.waveforms import assert_similar, load_waveforms, pack_rows


class Codec(NamedTuple):
    """The choices for encoding. The errors are the power of a difference, relative to that of the signal."""

    options: list[str]
    extension: str
    remux_extensions: list[str]
    sample_rates: tuple[int, ...] = (8000, 16000, 22050, 44100, 48000)
    channel_counts: tuple[int, ...] = (1, 1, 2)
    max_reference_error: float = 1e-5
    max_seek_error: float = 1e-5
    seconds: float = 2


MULTICHANNEL = (1, 1, 2, 6)
# FFmpeg has its own Opus decoder, and any Opus decoder rounds differently after a seek.
OPUS_ERRORS = {"max_reference_error": 1e-2, "max_seek_error": 1e-4}
CODECS = {
    "pcm": Codec(["-c pcm_s16le", "-c pcm_s24le", "-c pcm_f32le"], "wav", ["w64", "caf", "mka"]),
    "big-endian": Codec(["-c pcm_s16be", "-c pcm_s24be"], "aiff", ["au", "caf", "mov"]),
    "adpcm": Codec(["-c adpcm_ms", "-c adpcm_ima_wav", "-c adpcm_yamaha", "-c pcm_alaw"], "wav", ["avi"]),
    "flac": Codec(["-c flac"], "flac", ["oga", "mka", "mp4"], channel_counts=MULTICHANNEL),
    "mp3": Codec(["-q:a 4", "-b:a 32k", "-q:a 7 -write_xing 0"], "mp3", ["mka", "mp4", "wav", "avi"]),
    "mp2": Codec(["-b:a 64k"], "mp2", ["ts", "mka"], (16000, 44100, 48000)),
    "vorbis": Codec(["-c libvorbis -q:a 1", "-c libvorbis -q:a 6"], "ogg", ["webm"], channel_counts=MULTICHANNEL),
    "opus": Codec(["", "-frame_duration 60"], "opus", ["webm", "mp4"], channel_counts=MULTICHANNEL, **OPUS_ERRORS),
    "webm": Codec(["-c libopus", "-c libvorbis"], "webm", ["ogg"], **OPUS_ERRORS),
    # A decoder seeks in M4A only beyond 10 s. After a seek, the random noise that AAC substitutes for a band differs.
    "aac": Codec(["-c aac -aac_pns 0"], "m4a", ["aac", "mka", "ts"], (8000, 16000), seconds=10.5),
    "alac": Codec(["-c alac"], "m4a", ["mka", "caf"], (8000, 16000), seconds=10.5),
    "wma": Codec(["-c wmav2 -b:a 64k"], "wma", ["mka"], (16000, 44100)),
    "wavpack": Codec(["-c wavpack"], "wv", ["mka"]),
}


class Variants(NamedTuple):
    """The files that were generated from `seed`, and ffmpeg's waveform and sample rate for each, by file name."""

    seed: int
    directory: Path
    references: dict


@pytest.fixture(scope="module", params=range(max(1, FUZZ_ROUNDS // 6)))
def variants(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("variants")
    rng = random.Random(request.param)
    encode_jobs = []
    edit_jobs = []
    for name, codec in CODECS.items():
        seconds = codec.seconds + rng.random()
        sample_rate = rng.choice(codec.sample_rates)
        write_noise_bursts(
            directory / f"{name}.wav", seconds, sample_rate, rng.choice(codec.channel_counts), request.param
        )
        original = f"{name}.original.{codec.extension}"
        encode_jobs.append(Job(f"{name}.wav", original, rng.choice(codec.options)))

        cut_options = f"-ss {rng.uniform(0.05, 1.2):.4f} -t {rng.uniform(0.7, seconds):.4f}"
        remux_extension = rng.choice(codec.remux_extensions)
        (directory / f"{name}.txt").write_text(f"file {original}\n" * 2)
        edit_jobs += [
            Job(original, f"{name}.input-cut.{codec.extension}", input_options=cut_options),
            Job(original, f"{name}.output-cut.{codec.extension}", f"-c copy {cut_options}"),
            Job(
                original,
                f"{name}.remuxed.{remux_extension}",
                "-c copy -strict -1",
                input_options=rng.choice(["", cut_options]),
            ),
            Job(f"{name}.txt", f"{name}.concatenated.{codec.extension}", input_options="-f concat"),
        ]
    run_ffmpeg(directory, encode_jobs)
    run_ffmpeg(directory, edit_jobs)
    names = [job.output_name for job in encode_jobs + edit_jobs]
    for name in ("mp3", "vorbis", "opus"):
        parts = [directory / f"{name}.{part}.{CODECS[name].extension}" for part in ("original", "output-cut")]
        names.append(f"{name}.appended.{CODECS[name].extension}")
        (directory / names[-1]).write_bytes(b"".join(part.read_bytes() for part in parts))
    return Variants(request.param, directory, decode_with_ffmpeg(directory, dict.fromkeys(names, "")))


@pytest.mark.parametrize("codec_name", CODECS)
def test_every_read_matches_ffmpeg(variants, codec_name, tmp_path):
    rng = random.Random(f"{variants.seed} {codec_name}")
    codec = CODECS[codec_name]
    names = [name for name in variants.references if name.startswith(f"{codec_name}.")]
    rows = [{"key": name, "name": name, "audio_filepath": str(variants.directory / name)} for name in names]
    corpus = tmp_path / "complete"
    waveforms = pack_rows(rows, corpus)
    sample_rates = {row["key"]: row["_media"]["audio"]["sample_rate"] for row in read_index_rows(corpus, 0)}
    for name in names:
        expected, reference_rate = variants.references[name]
        # FFmpeg decodes Opus at 48 kHz, and shardio at the rate in its header.
        max_error = codec.max_reference_error if sample_rates[name] == reference_rate else 0.1
        expected = resample_waveform(expected, reference_rate, sample_rates[name])
        actual = waveforms[name]
        # FFmpeg miscalculates the padding of a Vorbis stream that has only one page.
        is_short_vorbis = name.endswith(".ogg") and len(actual) < 1.2 * reference_rate
        max_length_error = 1024 if is_short_vorbis else int(sample_rates[name] != reference_rate)
        assert abs(len(actual) - len(expected)) <= max_length_error, name
        assert_similar(actual[: len(expected)], expected[: len(actual)], max_error, name)

    segment_rows = []
    expected_segments = {}
    for row, (name, waveform) in zip(rows, waveforms.items(), strict=True):
        for start in (rng.randrange(len(waveform) - 100), max(0, len(waveform) - rng.randrange(100, 3000))):
            length = rng.randrange(1000, 4000)
            key = f"{name} {start} {length}"
            times = {"offset": start / sample_rates[name], "duration": length / sample_rates[name]}
            segment_rows.append(row | times | {"key": key})
            expected_segments[key] = waveform[start : start + length]
    for in_place in (False, True):
        for key, actual in pack_rows(segment_rows, tmp_path / f"in_place={in_place}", in_place=in_place).items():
            assert_similar(actual, expected_segments[key], codec.max_seek_error, f"{key} {in_place=}")

    output_rate = rng.choice([sample_rates[names[0]], 8000, 16000, 24000])
    resampled = load_waveforms(corpus, output_rate, [])
    window_seconds = rng.uniform(0.3, 0.6) * codec.seconds
    for name, actual in load_waveforms(corpus, output_rate, [Windows(window_seconds)]).items():
        assert_similar(actual, resampled[name], codec.max_seek_error, f"{name} Windows")
    length = rng.randrange(1000, output_rate // 2)
    for name, actual in load_waveforms(corpus, output_rate, [Truncate(length / output_rate, "end")]).items():
        assert_similar(actual, resampled[name][-length:], codec.max_seek_error, f"{name} Truncate")
