"""Render audio from other audio, as Lhotse does: stack channels from several files, apply transforms, and mix tracks.

Waveforms are float32 arrays of shape `[frames, channels]`. An audio argument is an `Audio` in its JSON form.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardio.audio.decode import MAX_PCM_VALUES, decode_audio, resample_waveform, validate_audio_format
from shardio.audio.encode import encode_audio, find_lossless_bit_depth
from shardio.audio.frames import round_seconds_to_frames
from shardio.audio.types import Waveform
from shardio.errors import BadSampleError
from shardio.importers.record import Audio

_DURATION_TOLERANCE_SECONDS = 0.5
"""Lhotse accepts a file that is this much shorter than its manifest declares."""

OriginReader = Callable[[Any], bytes]
"""Returns the bytes of an `Audio.origin`."""


def stack_channels(
    read_origin: OriginReader,
    inputs: Sequence[Any],
    transforms: Sequence[tuple[str, float]],
    sample_rate: int | None,
) -> bytes:
    """Stack several audio inputs as the channels of one waveform, and transform it.

    Args:
        read_origin: Reads an input's bytes.
        inputs: The audio of the channels. Each is resampled to the rate of the first.
        transforms: Pairs of a Lhotse transform name (`Volume`, `Speed` or `Resample`) and its parameter.
        sample_rate: The output sample rate. None keeps the rate that the transforms produce.

    Returns:
        A WAV file.
    """
    decoded_inputs = [_decode_segment(read_origin, Audio(*audio)) for audio in inputs]
    _, current_rate = decoded_inputs[0]
    channels = [resample_waveform(waveform, input_rate, current_rate) for waveform, input_rate in decoded_inputs]
    waveform = _pad_and_stack(channels, current_rate)
    for name, parameter in transforms:
        if name == "Volume":
            waveform = waveform * np.float32(parameter)
        elif name == "Speed":
            waveform = _resample_within_limits(waveform, round(current_rate * parameter), current_rate)
        else:
            waveform = _resample_within_limits(waveform, current_rate, int(parameter))
            current_rate = int(parameter)
    output_rate = sample_rate or current_rate
    return encode_wav(_resample_within_limits(waveform, current_rate, output_rate), output_rate)


def mix_tracks(
    read_origin: OriginReader, tracks: Sequence[Any], reference: Any, duration: float, sample_rate: int
) -> bytes:
    """Sum tracks into one waveform.

    Args:
        read_origin: Reads a track's bytes.
        tracks: Triples of an audio, its offset in the mix in seconds, and its SNR: the level below `reference` in dB,
            or None to keep its level.
        reference: The audio whose energy the SNRs are relative to, or None.
        duration: The duration of the mix, in seconds.
        sample_rate: The output sample rate.

    Returns:
        A WAV file.
    """
    frame_count = round_seconds_to_frames(duration, sample_rate)
    _validate_waveform_size(frame_count, 1, sample_rate)
    mix = np.zeros((frame_count, 1), np.float32)

    waveforms = []
    for audio, _, _ in tracks:
        waveform, track_rate = _decode_segment(read_origin, Audio(*audio))
        waveforms.append(_resample_within_limits(waveform, track_rate, sample_rate))
    reference_energy = _compute_reference_energy(read_origin, reference, tracks, waveforms)

    for waveform, (_, offset_seconds, snr) in zip(waveforms, tracks, strict=True):
        if snr is not None and reference_energy:
            waveform = _scale_to_snr(waveform, reference_energy, snr)
        mix = _broadcast_channels(mix, waveform.shape[1], sample_rate)
        start_frame = round_seconds_to_frames(offset_seconds, sample_rate)
        overlap = mix[start_frame:][: len(waveform)]
        overlap += waveform[: len(overlap)]
    return encode_wav(mix, sample_rate)


def encode_wav(waveform: Waveform, sample_rate: int) -> bytes:
    """Encode `waveform` as a WAV file with the smallest lossless bit depth."""
    _validate_waveform_size(len(waveform), waveform.shape[1], sample_rate)
    if not np.isfinite(waveform).all():
        raise BadSampleError("the audio contains NaN or infinity")
    return encode_audio(waveform, sample_rate, "wav", find_lossless_bit_depth(waveform))


def _decode_segment(read_origin: OriginReader, audio: Audio) -> tuple[Waveform, int]:
    """Return the frames and channels that `audio` selects, and their sample rate."""
    waveform, info = decode_audio(read_origin(audio.origin))
    sample_rate = info.sample_rate
    offset_seconds = audio.offset or 0
    waveform = waveform[round_seconds_to_frames(offset_seconds, sample_rate) :]
    if audio.duration:
        if len(waveform) / sample_rate < audio.duration - _DURATION_TOLERANCE_SECONDS or not len(waveform):
            raise BadSampleError(
                f"a track ends at {offset_seconds + audio.duration:.3f} s, "
                f"but the duration of its audio is {info.frame_count / sample_rate:.3f} s"
            )
        waveform = waveform[: round_seconds_to_frames(audio.duration, sample_rate)]
    if audio.channels:
        if max(audio.channels) >= info.channel_count:
            raise BadSampleError(
                f"channel {max(audio.channels)} was requested, but the audio's channel count is {info.channel_count}"
            )
        waveform = waveform[:, audio.channels]
    return waveform, sample_rate


def _pad_and_stack(channels: Sequence[Waveform], sample_rate: int) -> Waveform:
    """Pad `channels` with zeros to the same length, and concatenate them along the channel axis."""
    min_length = min(map(len, channels))
    max_length = max(map(len, channels))
    if max_length - min_length > _DURATION_TOLERANCE_SECONDS * sample_rate:
        raise BadSampleError(
            f"the channel files differ in duration by more than {_DURATION_TOLERANCE_SECONDS} s: "
            f"from {min_length / sample_rate:.3f} s to {max_length / sample_rate:.3f} s"
        )
    return np.hstack([np.pad(channel, ((0, max_length - len(channel)), (0, 0))) for channel in channels])


def _compute_reference_energy(
    read_origin: OriginReader, reference: Any, tracks: Sequence[Any], waveforms: Sequence[Waveform]
) -> float:
    """Return the energy of `reference`, or 0 if there is none. If it is one of `tracks`, it is not decoded again."""
    if not reference:
        return 0
    for (audio, _, _), waveform in zip(tracks, waveforms, strict=True):
        if audio == reference:
            return _compute_energy(waveform)
    waveform, _ = _decode_segment(read_origin, Audio(*reference))
    return _compute_energy(waveform)


def _compute_energy(waveform: Waveform) -> float:
    return float(np.mean(np.square(waveform), dtype=np.float64))


def _scale_to_snr(waveform: Waveform, reference_energy: float, snr: float) -> Waveform:
    """Scale `waveform` to `snr` dB below `reference_energy`. Silence is returned unchanged."""
    energy = _compute_energy(waveform)
    if not energy:
        return waveform
    gain: float = (reference_energy / energy) ** 0.5 * 10 ** (-snr / 20)
    return waveform * np.float32(gain)


def _broadcast_channels(mix: Waveform, channel_count: int, sample_rate: int) -> Waveform:
    """Return `mix` in a shape to which a track of `channel_count` channels can be added."""
    if channel_count in (1, mix.shape[1]):
        return mix
    if mix.shape[1] > 1:
        raise BadSampleError(f"tracks of {mix.shape[1]} and {channel_count} channels cannot be mixed")
    _validate_waveform_size(len(mix), channel_count, sample_rate)
    return mix.repeat(channel_count, axis=1)


def _resample_within_limits(waveform: Waveform, source_rate: int, target_rate: int) -> Waveform:
    """Resample `waveform`, after validating the rates and the output size, which come from the manifest."""
    channel_count = waveform.shape[1]
    validate_audio_format(source_rate, channel_count)
    _validate_waveform_size(len(waveform) * target_rate // source_rate, channel_count, target_rate)
    return resample_waveform(waveform, source_rate, target_rate)


def _validate_waveform_size(frame_count: int, channel_count: int, sample_rate: int) -> None:
    validate_audio_format(sample_rate, channel_count)
    value_count = frame_count * channel_count
    if not 0 < value_count <= MAX_PCM_VALUES:
        raise BadSampleError(f"the audio would have {value_count:,} values, and must have 1 to {MAX_PCM_VALUES:,}")
