"""Run the ffmpeg program, which is the reference for decoding. It starts slowly, so one run does many jobs."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import soundfile
import soxr

FFMPEG_EXECUTABLE = shutil.which("ffmpeg") or shutil.which("ffmpeg", path=Path(__file__).parents[2] / ".tools/bin")


class Job(NamedTuple):
    """The conversion `ffmpeg INPUT_OPTIONS -i INPUT_NAME OUTPUT_OPTIONS OUTPUT_NAME`."""

    input_name: str
    output_name: str
    output_options: str = "-c copy"
    input_options: str = ""


def run_ffmpeg(directory, jobs):
    """Run `jobs` in `directory`. The program is optional, except in CI."""
    if not FFMPEG_EXECUTABLE:
        reason = "ffmpeg is not installed; .ci/run shows how to install it"
        if os.environ.get("CI"):
            pytest.fail(reason)
        pytest.skip(reason)
    command = [FFMPEG_EXECUTABLE, "-nostdin", "-y", "-loglevel", "error"]
    for job in jobs:
        command += [*job.input_options.split(), "-i", job.input_name]
    for index, job in enumerate(jobs):
        command += ["-map", f"{index}:a", "-map_metadata", str(index), *job.output_options.split(), job.output_name]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def decode_with_ffmpeg(directory, options_by_name):
    """Return the waveform `[frames, channels]` and the sample rate of each file, given its output options."""
    jobs = [
        Job(name, f"{name}.reference", f"{options} -c pcm_f32le -f wav") for name, options in options_by_name.items()
    ]
    run_ffmpeg(directory, jobs)
    return {
        job.input_name: soundfile.read(directory / job.output_name, dtype="float32", always_2d=True) for job in jobs
    }


def write_noise_bursts(path, seconds, sample_rate, channel_count=1, seed=0):
    """Write a WAV file of noise below 3 kHz. Its sudden changes of level make encoders vary their block size."""
    rng = np.random.default_rng(seed)
    noise = rng.normal(0, 0.1, (round(seconds * 6000), channel_count))
    levels = rng.choice([0.1, 1], len(noise) // 700 + 1).repeat(700)[: len(noise), None]
    soundfile.write(path, soxr.resample(noise * levels, 6000, sample_rate), sample_rate)
