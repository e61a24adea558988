"""Reverberation with recorded or synthetic room impulse responses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardio.redaction import format_redacted_repr
from shardio.transforms.base import WAVEFORM_FLOW, Batch, ClipReader, Context, CorpusRef, Transform
from shardio.transforms.clip_bank import ClipSegments
from shardio.transforms.dsp import (
    clear_padding,
    compute_gains,
    compute_row_norms,
    convolve,
    count_chunk_rows,
    unsqueeze_like,
)
from shardio.transforms.randomization import draw_uniform, normalize_range, select_random_rows
from shardio.validation import Bounds, Probability, validate_fields

_MAX_RESPONSE_SECONDS = 10
_RT60_AMPLITUDE_RATIO = 1e-3

_Rt60Seconds = Annotated[float, Bounds(0.01, _MAX_RESPONSE_SECONDS)]
_RatioDb = Annotated[float, Bounds(-20, 60)]


class _Response(NamedTuple):
    """An impulse response without trailing zeros."""

    tap_count: int
    peak_index: int
    taps: NDArray[np.float32] | None
    """None if the loader keeps its corpus in device memory."""


# The responses of such corpora by clip index, so that the host reads each only once.
_measured_responses: WeakKeyDictionary[ClipReader, dict[int, _Response]] = WeakKeyDictionary()


class _ReverbParams(NamedTuple):
    """The lengths are NumPy arrays so that they stay on the host, where reading them does not synchronize the GPU."""

    rows: Tensor
    """The indices of the batch rows to convolve, `[N]`."""
    responses: Tensor | ClipSegments
    """Their zero-padded impulse responses, `[N, taps]`."""
    audio_lengths: NDArray[np.int64]
    response_lengths: NDArray[np.intp]
    peak_index: int
    """The tap at which every response has its direct sound."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Reverb(Transform):
    """Convolve a sample with a random room impulse response, preserving its length, timing and power.

    A response's highest peak causes no delay, and a silent response changes nothing. All channels get the same
    response. The result is not clipped.

    Attributes:
        source: A corpus of impulse responses: a path, a URL, a `Source` or a list of them. The first 10 s of the first
            channel are read. If None, each response is synthetic: an impulse, then exponentially decaying noise.
        probability: The probability that a sample is reverberated.
        rt60_seconds: The time in which a synthetic response decays by 60 dB, or a `(minimum, maximum)` range to draw it
            from uniformly.
        direct_to_reverberant_db: The energy ratio of a synthetic response's impulse to its tail, or a range.

    Raises:
        SettingsError: If a setting is invalid.

    Example:
        transforms = [Reverb(probability=0.3, rt60_seconds=(0.2, 0.5))]
    """

    source: CorpusRef | None = None
    probability: Probability = 0.5
    rt60_seconds: tuple[_Rt60Seconds, _Rt60Seconds] | _Rt60Seconds = (0.2, 0.8)
    direct_to_reverberant_db: tuple[_RatioDb, _RatioDb] | _RatioDb = (-3.0, 12.0)
    needs_audio = True
    data_flow = WAVEFORM_FLOW

    __repr__ = format_redacted_repr

    def __post_init__(self) -> None:
        validate_fields(self)
        normalize_range(self, "rt60_seconds")
        normalize_range(self, "direct_to_reverberant_db")

    @property
    def corpora(self) -> Sequence[CorpusRef]:
        return [] if self.source is None else [self.source]

    def draw(self, context: Context) -> _ReverbParams | None:
        rows = select_random_rows(context, self.probability)
        if self.source is None:
            return _align_responses([self._synthesize_response(context) for _ in rows], rows, context)
        clips = context.clips(self.source)
        clip_indices = context.rng.integers(len(clips.lengths), size=len(rows))
        responses = [_load_response(clips, clip_index, context.sample_rate) for clip_index in clip_indices.tolist()]
        return _align_responses(responses, rows, context, clips.bank_key, clip_indices)

    def apply(self, batch: Batch, drawn: _ReverbParams | None) -> Batch:
        if drawn is None:
            return batch
        audio = batch["audio"]
        assert isinstance(drawn.responses, Tensor)
        rows_per_chunk = count_chunk_rows(audio)
        for start in range(0, len(drawn.audio_lengths), rows_per_chunk):
            chunk = slice(start, start + rows_per_chunk)
            rows = drawn.rows[chunk]
            min_length = drawn.audio_lengths[chunk].min()
            max_length = drawn.audio_lengths[chunk].max()
            responses = drawn.responses[chunk, : drawn.response_lengths[chunk].max()]
            dry = audio[..., :max_length].index_select(0, rows)
            wet = convolve(dry, responses, drawn.peak_index)
            clear_padding(wet[..., min_length:], batch["audio_lens"][rows] - min_length)
            gains = compute_gains(compute_row_norms(dry), compute_row_norms(wet))
            wet.mul_(unsqueeze_like(gains, wet))
            audio[..., :max_length].index_copy_(0, rows, wet)
        return batch

    def _synthesize_response(self, context: Context) -> _Response:
        tap_count = math.ceil(draw_uniform(context.rng, self.rt60_seconds) * context.sample_rate) + 1
        envelope = np.exp(np.arange(tap_count, dtype=np.float32) * (math.log(_RT60_AMPLITUDE_RATIO) / tap_count))
        response: NDArray[np.float32] = (context.rng.random(tap_count, np.float32) - 0.5) * envelope
        direct_ratio = 10 ** (draw_uniform(context.rng, self.direct_to_reverberant_db) / 20)
        tail_norm = np.sqrt(np.square(response[1:]).sum())
        # The first tap must be the peak, because the peak determines the timing.
        response[0] = max(direct_ratio * tail_norm, abs(response).max())
        return _Response(tap_count, 0, response)


def _load_response(clips: ClipReader, clip_index: int, sample_rate: int) -> _Response:
    if not clips.bank_key:
        return _read_response(clips, clip_index, sample_rate)
    responses = _measured_responses.setdefault(clips, {})
    if clip_index not in responses:
        responses[clip_index] = _read_response(clips, clip_index, sample_rate)._replace(taps=None)
    return responses[clip_index]


def _read_response(clips: ClipReader, clip_index: int, sample_rate: int) -> _Response:
    taps = np.empty(min(clips.lengths[clip_index], _MAX_RESPONSE_SECONDS * sample_rate), np.float32)
    clips.read_into(taps, clip_index, 0)
    is_nonzero = taps != 0
    if not is_nonzero.any():
        return _Response(0, 0, None)
    tap_count = len(taps) - int(is_nonzero[::-1].argmax())
    return _Response(tap_count, int(abs(taps).argmax()), taps[:tap_count])


def _align_responses(
    responses: list[_Response],
    rows: NDArray[np.intp],
    context: Context,
    bank_key: str | None = None,
    clip_indices: NDArray[np.int64] | None = None,
) -> _ReverbParams | None:
    """Stack the `responses` of `rows` so that their peaks are at the same tap. Silent ones are left out."""
    tap_counts = np.array([response.tap_count for response in responses])
    if not tap_counts.any():
        return None
    peak_indices = np.array([response.peak_index for response in responses])
    starts = peak_indices.max() - peak_indices
    ends = starts + tap_counts
    # A chunk costs as much as its longest response, so responses of similar length should be adjacent.
    order = ends.argsort(kind="stable")
    order = order[tap_counts[order] > 0]
    stacked: Tensor | ClipSegments
    if bank_key and clip_indices is not None:
        stacked = ClipSegments(
            bank_key=bank_key,
            clip_indices=clip_indices[order],
            clip_starts=np.zeros_like(order),
            row_starts=starts[order],
            lengths=tap_counts[order],
            width=int(ends.max()),
        )
    else:
        taps = context.empty((len(order), int(ends.max())))
        taps.fill(0)
        for row, index in zip(taps, order, strict=True):
            row[starts[index] : ends[index]] = responses[index].taps
        stacked = torch.from_numpy(taps)
    return _ReverbParams(
        rows=torch.from_numpy(rows[order]),
        responses=stacked,
        audio_lengths=context.lengths[rows[order]],
        response_lengths=ends[order],
        peak_index=int(peak_indices.max()),
    )
