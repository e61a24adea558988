"""Test signals, and batches and contexts for running a transform without a loader."""

import copy

import numpy as np
import soundfile
import soxr
import torch

from shardio.loading.device import to_device
from shardio.transforms import Context
from tests.support.corpora import SAMPLE_RATE


def load_speech(data_directory, sample_rate=SAMPLE_RATE, count=4):
    """Return `count` LJSpeech utterances as float32 arrays at `sample_rate`."""
    paths = sorted((data_directory / "coqui_ljspeech/tests/data/ljspeech/wavs").glob("*.wav"))[:count]
    return [soxr.resample(*soundfile.read(path, dtype="float32"), sample_rate) for path in paths]


def generate_noise(*shape, seed=0, std=0.1):
    return np.random.default_rng(seed).normal(0, std, shape).astype(np.float32)


def build_batch(waveforms, extra_padding=0):
    """Return `audio` and `audio_lens` for `waveforms`, with `extra_padding` zeros after the longest."""
    lengths = [waveform.shape[-1] for waveform in waveforms]
    audio = np.zeros((len(waveforms), *waveforms[0].shape[:-1], max(lengths) + extra_padding), np.float32)
    for row, waveform, length in zip(audio, waveforms, lengths, strict=True):
        row[..., :length] = waveform
    return {"audio": torch.from_numpy(audio), "audio_lens": torch.tensor(lengths)}


def compute_snr_db(signal, noise):
    """Return the energy ratio of `signal` to `noise`, in decibels."""
    signal_energy = np.square(np.asarray(signal), dtype=float).sum()
    noise_energy = np.square(np.asarray(noise)).sum()
    return 10 * np.log10(signal_energy / noise_energy)


class InMemoryClipReader:
    bank_key = None

    def __init__(self, clips):
        self._clips = clips
        self.lengths = np.array([len(clip) for clip in clips])

    def read_into(self, out, clip_index, start):
        out[:] = self._clips[clip_index][start : start + len(out)]


def build_context(batch, clips=(), seed=0, sample_rate=SAMPLE_RATE):
    """Return a context whose buffers are filled with NaN, which exposes any use of uninitialized memory."""
    has_audio = "audio" in batch
    return Context(
        lengths=batch["audio_lens"].numpy() if has_audio else np.zeros(len(batch["features"]), np.int64),
        width=batch["audio"].shape[-1] if has_audio else 0,
        sample_rate=sample_rate,
        rng=np.random.default_rng(seed),
        clips=lambda corpus: InMemoryClipReader(clips),
        empty=lambda shape: np.full(shape, np.nan, np.float32),
    )


def apply_transform(transform, batch, device="cpu", host_batch=None, **context_options):
    """Return a transformed copy of `batch`. If `batch` is not on the CPU, `host_batch` must provide its lengths."""
    drawn = transform.draw(build_context(host_batch or batch, **context_options))
    return transform.apply(*to_device((copy.deepcopy(batch), drawn), device))
