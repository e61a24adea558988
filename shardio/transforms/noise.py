"""Additive noise from an auxiliary corpus."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardio.redaction import format_redacted_repr
from shardio.transforms.base import WAVEFORM_FLOW, Batch, ClipReader, Context, CorpusRef, Transform
from shardio.transforms.clip_bank import ClipSegments
from shardio.transforms.dsp import compute_gains, compute_row_norms, count_chunk_rows, split_rows, unsqueeze_like
from shardio.transforms.randomization import draw_uniform, normalize_range, select_random_rows
from shardio.validation import Bounds, Probability, raise_invalid_value, validate_fields

_SnrDb = Annotated[float, Bounds(-100, 200)]


class _NoiseParams(NamedTuple):
    rows: Tensor
    """The indices of the batch rows that get noise, `[N]`."""
    noise: Tensor | ClipSegments
    """`[N, T]`, zero-padded like those rows."""
    amplitude_ratios: Tensor
    """The target amplitude of the noise divided by that of the sample, `[N]`."""


@dataclass(frozen=True, kw_only=True, slots=True)
class AddNoise(Transform):
    """Add a random segment of a random noise clip to a sample, over its full length.

    A clip that is shorter than the sample is looped. All channels get the same noise. A silent sample stays silent, and
    a silent segment adds nothing. The result is not clipped.

    Attributes:
        source: The noise corpus: a path, a URL, a `Source` or a list of them. Its first channel is read, at the batch's
            sample rate.
        snr_db: The signal-to-noise ratio, or a `(minimum, maximum)` range to draw it from uniformly.
        probability: The probability that a sample gets noise.

    Raises:
        SettingsError: If a setting is invalid.

    Example:
        transforms = [AddNoise(source="noise", snr_db=(5, 20))]
    """

    source: CorpusRef
    snr_db: tuple[_SnrDb, _SnrDb] | _SnrDb = (10.0, 20.0)
    probability: Probability = 0.5
    needs_audio = True
    data_flow = WAVEFORM_FLOW

    __repr__ = format_redacted_repr

    def __post_init__(self) -> None:
        if not self.source:
            raise_invalid_value("source", self.source, "the path or URL of a corpus", prefix="AddNoise: ")
        validate_fields(self)
        normalize_range(self, "snr_db")

    @property
    def corpora(self) -> Sequence[CorpusRef]:
        return [self.source]

    def draw(self, context: Context) -> _NoiseParams | None:
        rows = select_random_rows(context, self.probability)
        if not len(rows):
            return None
        clips = context.clips(self.source)
        noise = _draw_segments(clips, context.lengths[rows], context)
        amplitude_ratios = [10 ** (draw_uniform(context.rng, self.snr_db) / -20) for _ in rows]
        return _NoiseParams(
            rows=torch.from_numpy(rows),
            noise=noise,
            amplitude_ratios=torch.tensor(amplitude_ratios, dtype=torch.float32),
        )

    def apply(self, batch: Batch, drawn: _NoiseParams | None) -> Batch:
        if drawn is None:
            return batch
        audio = batch["audio"]
        rows, noise, amplitude_ratios = drawn
        assert isinstance(noise, Tensor)
        gains = compute_gains(compute_row_norms(audio)[rows], compute_row_norms(noise)) * amplitude_ratios
        if audio.ndim == 3:
            gains = _distribute_over_channels(gains, batch, rows)
        for chunk_rows, chunk_noise, chunk_gains in split_rows(count_chunk_rows(audio), rows, noise, gains[..., None]):
            audio.index_add_(0, chunk_rows, unsqueeze_like(chunk_noise, audio) * chunk_gains)
        return batch


def _distribute_over_channels(gains: Tensor, batch: Batch, rows: Tensor) -> Tensor:
    """Return gains `[N, C]` that divide each row's noise energy equally among its channels, excluding padding ones."""
    batch_size, max_channel_count, _ = batch["audio"].shape
    default_channel_counts = rows.new_full((batch_size,), max_channel_count)
    channel_counts: Tensor = batch.get("audio_channels", default_channel_counts)[rows, None]
    channel_mask = torch.arange(max_channel_count, device=gains.device) < channel_counts
    return gains[:, None] * channel_counts.float().rsqrt() * channel_mask


def _draw_segments(clips: ClipReader, lengths: NDArray[np.int64], context: Context) -> Tensor | ClipSegments:
    """Return a random segment of a random clip for each of `lengths`."""
    positions = [_draw_position(clips, length, context.rng) for length in lengths.tolist()]
    if clips.bank_key:
        clip_indices, clip_starts = np.array(positions).T
        return ClipSegments(
            bank_key=clips.bank_key,
            clip_indices=clip_indices,
            clip_starts=clip_starts,
            row_starts=np.zeros_like(lengths),
            lengths=lengths,
            width=context.width,
        )
    noise = context.empty((len(lengths), context.width))
    for noise_row, length, (clip_index, start) in zip(noise, lengths, positions, strict=True):
        _read_segment(clips, clip_index, start, out=noise_row[:length])
        noise_row[length:] = 0
    return torch.from_numpy(noise)


def _draw_position(clips: ClipReader, length: int, rng: np.random.Generator) -> tuple[int, int]:
    """Return a clip index and a start frame. A clip that is shorter than `length` can start at any frame."""
    clip_index = int(rng.integers(len(clips.lengths)))
    clip_length = int(clips.lengths[clip_index])
    start_count = clip_length - length + 1 if clip_length >= length else clip_length
    return clip_index, int(rng.integers(max(1, start_count)))


def _read_segment(clips: ClipReader, clip_index: int, start: int, out: NDArray[np.float32]) -> None:
    """Fill `out` from frame `start` of a clip, looping a clip that is too short."""
    clip_length = int(clips.lengths[clip_index])
    if clip_length >= len(out):
        clips.read_into(out, clip_index, start)
    elif clip_length:
        clips.read_into(out[:clip_length], clip_index, 0)
        looped = np.tile(out[:clip_length], len(out) // clip_length + 2)
        out[:] = looped[start : start + len(out)]
    else:
        out[:] = 0
