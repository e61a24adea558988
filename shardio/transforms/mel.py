"""Log-mel feature extractors that match torchaudio, Kaldi and Whisper."""

import math
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Annotated, Literal

import torch
from torch import Tensor

from shardio.audio.frames import seconds_to_frames
from shardio.errors import SettingsError
from shardio.transforms.base import EXTRACTOR_FLOW, Batch, Context, Transform
from shardio.transforms.dsp import round_up_to_power_of_two
from shardio.transforms.padded import length_mask
from shardio.transforms.stft import StftConfig, compute_mel_energies, split_into_bands
from shardio.validation import Bounds, raise_invalid_value, validate_fields

_WHISPER_SAMPLE_RATE = 16000
_WHISPER_FFT_SIZE = 400
_WHISPER_HOP = 160
_WHISPER_AUDIO_LENGTH = 30 * _WHISPER_SAMPLE_RATE
_POVEY_EXPONENT = 0.85

_MelBinCount = Annotated[int, Bounds(4, 1024)]
_FrameSeconds = Annotated[float, Bounds(0.001, 1)]
_Frequency = Annotated[float, Bounds(0)]


@dataclass(frozen=True, kw_only=True, slots=True)
class _MelTransform(Transform):
    """The settings that `LogMel` and `Fbank` share."""

    bins: _MelBinCount = 80
    window_seconds: _FrameSeconds = 0.025
    hop_seconds: _FrameSeconds = 0.01
    low_hz: _Frequency = 0.0
    high_hz: float = 0.0
    needs_audio = True
    data_flow = EXTRACTOR_FLOW

    def __post_init__(self) -> None:
        validate_fields(self)

    def draw(self, context: Context) -> int:
        """Return the sample rate, which the batch does not contain."""
        return context.sample_rate

    def _get_window_size_and_hop(self, sample_rate: int) -> tuple[int, int]:
        """Return both in audio frames, rounded down as in Kaldi."""
        return seconds_to_frames(self.window_seconds, sample_rate), seconds_to_frames(self.hop_seconds, sample_rate)

    def _get_frequency_range(self, sample_rate: int) -> tuple[float, float]:
        nyquist_hz = sample_rate / 2
        high_hz = self.high_hz if self.high_hz > 0 else nyquist_hz + self.high_hz
        if not self.low_hz < high_hz <= nyquist_hz:
            raise SettingsError(
                f"{type(self).__name__}: the frequency range {self.low_hz:g} to {high_hz:g} Hz is invalid at "
                f"sample_rate={sample_rate}. Set low_hz < high_hz <= {nyquist_hz:g}"
            )
        return self.low_hz, high_hz


@dataclass(frozen=True, kw_only=True, slots=True)
class LogMel(_MelTransform):
    """Compute `log(MelSpectrogram(audio) + offset)` as torchaudio does, with centered frames.

    It adds `features`, float32 `[B, frames, bins]`, and `features_lens`, int64 `[B]`. Audio of length `n` has
    `n // hop + 1` frames.

    Attributes:
        bins: The number of mel bins.
        window_seconds: The duration of the Hann window.
        hop_seconds: The interval between frames.
        low_hz: The lower edge of the first filter.
        high_hz: The upper edge of the last filter. A value <= 0 is an offset from the Nyquist frequency.
        fft_size: An even FFT size, at least the window size. The default is the smallest such power of two.
        mel_scale: `"slaney"` has filters of equal area, as in librosa and NeMo. `"htk"` has filters of equal height.
        offset: The value that is added before the logarithm.

    Raises:
        SettingsError: If a setting is invalid or incompatible with the sample rate, or if the audio is not mono.

    Example:
        transforms = [LogMel(bins=128)]
    """

    fft_size: Annotated[int, Bounds(2, 2**18)] | None = None
    mel_scale: Literal["slaney", "htk"] = "slaney"
    offset: Annotated[float, Bounds(1e-30)] = 2**-24

    def apply(self, batch: Batch, drawn: int) -> Batch:
        audio, lengths = _get_mono_audio(batch, self)
        config = _create_centered_config(self, drawn, audio.device)
        energies = compute_mel_energies(audio, lengths, config, audio.shape[1] // config.hop + 1)
        return _add_features(batch, energies.add_(self.offset).log_(), self.count_frames(lengths, drawn))

    def count_frames(self, audio_lengths: Tensor, sample_rate: int) -> Tensor:
        """Return `features_lens` for `audio_lengths`."""
        _, hop = self._get_window_size_and_hop(sample_rate)
        return audio_lengths // hop + (audio_lengths > 0)


@dataclass(frozen=True, kw_only=True, slots=True)
class Fbank(_MelTransform):
    """Compute Kaldi's filterbank features without dither: `torchaudio.compliance.kaldi.fbank(audio * scale)`.

    It adds `features`, float32 `[B, frames, bins]`, and `features_lens`, int64 `[B]`. Audio of length `n` has
    `(n - window) // hop + 1` frames, or `(n + hop // 2) // hop` with `snip_edges=False`.

    Attributes:
        bins: The number of mel bins.
        window_seconds: The duration of the window.
        hop_seconds: The interval between frames, at most `window_seconds`.
        low_hz: The lower edge of the first filter.
        high_hz: The upper edge of the last filter. A value <= 0 is an offset from the Nyquist frequency.
        window: The window function.
        preemphasis: The pre-emphasis coefficient.
        snip_edges: Whether to keep only the frames that are entirely inside the sample.
        scale: A factor for the audio. Use 32768 to match Kaldi's own programs and WeNet, which read raw 16-bit values.

    Raises:
        SettingsError: If a setting is invalid or incompatible with the sample rate, or if the audio is not mono.

    Example:
        transforms = [Fbank(snip_edges=False, high_hz=-400)]  # Lhotse's defaults
    """

    low_hz: _Frequency = 20.0
    window: Literal["povey", "hanning", "hamming"] = "povey"
    preemphasis: Annotated[float, Bounds(0, 1)] = 0.97
    snip_edges: bool = True
    scale: Annotated[float, Bounds(1e-6, 2**31)] = 1.0

    def __post_init__(self) -> None:
        validate_fields(self)
        if self.hop_seconds > self.window_seconds:
            expected = f"<= window_seconds={self.window_seconds:g}"
            raise_invalid_value("hop_seconds", self.hop_seconds, expected, prefix="Fbank: ")

    def apply(self, batch: Batch, drawn: int) -> Batch:
        audio, lengths = _get_mono_audio(batch, self)
        config = _create_kaldi_config(self, drawn, audio.device)
        frame_count = max(0, self._count_kaldi_frames(audio.shape[1], drawn))
        write_frames = partial(_write_kaldi_frames, self.preemphasis)
        energies = compute_mel_energies(audio, lengths, config, frame_count, write_frames)
        features = energies.clamp_(min=torch.finfo(torch.float32).eps).log_()
        return _add_features(batch, features, self.count_frames(lengths, drawn))

    def count_frames(self, audio_lengths: Tensor, sample_rate: int) -> Tensor:
        """Return `features_lens` for `audio_lengths`."""
        return self._count_kaldi_frames(audio_lengths, sample_rate).clamp(min=0)

    def _count_kaldi_frames[Length: (int, Tensor)](self, audio_length: Length, sample_rate: int) -> Length:
        """The result can be negative for audio that is shorter than a window."""
        window_size, hop = self._get_window_size_and_hop(sample_rate)
        adjustment = hop - window_size if self.snip_edges else hop // 2
        return (audio_length + adjustment) // hop


@dataclass(frozen=True, kw_only=True, slots=True)
class WhisperLogMel(Transform):
    """Compute Whisper's input features from 16 kHz audio, as transformers' `WhisperFeatureExtractor` does.

    It adds `features`, float32 `[B, frames, bins]`, and `features_lens`, int64 `[B]`. Pass `features.mT` to the model.

    Attributes:
        bins: The number of mel bins. Whisper large-v3 requires 128.
        pad_to_30_seconds: Whether to pad each sample with silence to the 3,000 frames that Whisper requires. They all
            count in `features_lens`, because the model also reads the silence. If False, audio of length `n` has
            `n // 160` frames.

    Raises:
        SettingsError: If a setting is invalid, if the audio is not mono at 16 kHz, or if `pad_to_30_seconds` is set and
            a sample is longer than 30 s.

    Example:
        transforms = [WhisperLogMel(bins=128)]
    """

    bins: _MelBinCount = 80
    pad_to_30_seconds: bool = True
    needs_audio = True
    data_flow = EXTRACTOR_FLOW

    def __post_init__(self) -> None:
        validate_fields(self)

    def draw(self, context: Context) -> None:
        """Validate the sample rate and the lengths on the host, where reading them does not synchronize the GPU."""
        if context.sample_rate != _WHISPER_SAMPLE_RATE:
            raise SettingsError(
                f"WhisperLogMel requires sample_rate={_WHISPER_SAMPLE_RATE}, got {context.sample_rate}",
                parameter="sample_rate",
            )
        if self.pad_to_30_seconds and context.lengths.max() > _WHISPER_AUDIO_LENGTH:
            max_seconds = context.lengths.max() / _WHISPER_SAMPLE_RATE
            raise SettingsError(
                f"WhisperLogMel: a sample of {max_seconds:g} s exceeds the maximum of 30 s. "
                "Set max_duration=30, crop samples with Truncate or Windows, or set pad_to_30_seconds=False"
            )

    def apply(self, batch: Batch, drawn: None) -> Batch:
        audio, lengths = _get_mono_audio(batch, self)
        config = _create_whisper_config(self.bins, audio.device)
        feature_lengths = self.count_frames(lengths, _WHISPER_SAMPLE_RATE)
        if self.pad_to_30_seconds:
            features = _compute_padded_whisper_features(audio, lengths, config)
            return {**batch, "features": features, "features_lens": feature_lengths}
        energies = compute_mel_energies(audio, lengths, config, audio.shape[1] // config.hop)
        energies.mul_(length_mask(energies, feature_lengths))  # Padding must not determine a row's peak.
        return _add_features(batch, _apply_whisper_log_scale(energies), feature_lengths)

    def count_frames(self, audio_lengths: Tensor, sample_rate: int) -> Tensor:
        """Return `features_lens` for `audio_lengths`."""
        if self.pad_to_30_seconds:
            return torch.full_like(audio_lengths, _WHISPER_AUDIO_LENGTH // _WHISPER_HOP)
        return audio_lengths // _WHISPER_HOP


def _get_mono_audio(batch: Batch, transform: Transform) -> tuple[Tensor, Tensor]:
    """Return the audio, `[B, T]`, and its lengths."""
    audio: Tensor | None = batch.get("audio")
    if audio is None:
        raise SettingsError(f"{type(transform).__name__} requires mono audio, but the batch has no 'audio' field")
    if audio.ndim != 2:
        raise SettingsError(
            f"{type(transform).__name__} requires mono audio of shape [B, T], got {list(audio.shape)}. "
            "Set channel_selector to 'average' or to a channel index",
            parameter="channel_selector",
        )
    return audio, batch["audio_lens"]


def _add_features(batch: Batch, features: Tensor, lengths: Tensor) -> Batch:
    """Zero the padding of `features` in place, and return a copy of `batch` that includes them."""
    features.mul_(length_mask(features, lengths))
    return {**batch, "features": features, "features_lens": lengths}


def _compute_padded_whisper_features(audio: Tensor, lengths: Tensor, config: StftConfig) -> Tensor:
    """Return `[B, 3000, bins]`. Only the first frames of the silence are computed, and the last one is repeated."""
    audio = torch.nn.functional.pad(audio, (0, 2 * len(config.window)))[:, :_WHISPER_AUDIO_LENGTH]
    width = audio.shape[1]
    frame_count = width // config.hop
    energies = compute_mel_energies(audio, torch.full_like(lengths, width), config, frame_count)
    features = _apply_whisper_log_scale(energies)
    silence = features[:, -1:].expand(-1, _WHISPER_AUDIO_LENGTH // config.hop - frame_count, -1)
    return torch.cat([features, silence], 1)


def _apply_whisper_log_scale(energies: Tensor) -> Tensor:
    """Clamp `energies` to 80 dB below each row's peak, and map their logarithms to about [-1, 1], in place."""
    if energies.numel():
        floors = (energies.amax((1, 2), keepdim=True) * 1e-8).clamp_(min=1e-10)
        energies.clamp_(min=floors)
    return energies.log_().div_(4 * math.log(10)).add_(1)


def _write_kaldi_frames(preemphasis: float, audio: Tensor, config: StftConfig, out: Tensor) -> None:
    """Fill `out` with frames after DC removal, pre-emphasis and windowing.

    Kaldi subtracts each frame's mean before pre-emphasis. Both steps are linear, so this applies pre-emphasis first,
    once for all overlapping frames.
    """
    window_size = len(config.window)
    frames = audio.unfold(1, window_size, config.hop)
    means = frames.mean(2, keepdim=True)
    emphasized_audio = torch.sub(audio[:, 1:], audio[:, :-1], alpha=preemphasis)
    emphasized_frames = emphasized_audio.unfold(1, window_size - 1, config.hop)
    torch.sub(emphasized_frames, means, alpha=1 - preemphasis, out=out[..., 1:])
    out[..., :1] = (1 - preemphasis) * (frames[..., :1] - means)
    out *= config.window


@lru_cache(maxsize=64)
def _create_centered_config(settings: LogMel, sample_rate: int, device: torch.device) -> StftConfig:
    from torchaudio.functional import melscale_fbanks

    window_size, hop = settings._get_window_size_and_hop(sample_rate)
    fft_size = settings.fft_size or round_up_to_power_of_two(window_size)
    if fft_size < window_size or fft_size % 2:
        expected = f"even and >= the window size of {window_size} at sample_rate={sample_rate}"
        raise_invalid_value("fft_size", fft_size, expected, prefix="LogMel: ")
    low_hz, high_hz = settings._get_frequency_range(sample_rate)
    norm = "slaney" if settings.mel_scale == "slaney" else None
    filters = melscale_fbanks(fft_size // 2 + 1, low_hz, high_hz, settings.bins, sample_rate, norm, settings.mel_scale)
    return StftConfig(
        window=torch.hann_window(window_size, dtype=torch.float32).to(device),
        fft_size=fft_size,
        hop=hop,
        left_padding=(window_size + 1) // 2,
        padding_mode="reflect",
        bands=split_into_bands(filters, device),
    )


@lru_cache(maxsize=64)
def _create_whisper_config(bin_count: int, device: torch.device) -> StftConfig:
    return _create_centered_config(LogMel(bins=bin_count, fft_size=_WHISPER_FFT_SIZE), _WHISPER_SAMPLE_RATE, device)


@lru_cache(maxsize=64)
def _create_kaldi_config(settings: Fbank, sample_rate: int, device: torch.device) -> StftConfig:
    from torchaudio.compliance.kaldi import get_mel_banks

    window_size, hop = settings._get_window_size_and_hop(sample_rate)
    fft_size = round_up_to_power_of_two(window_size)
    low_hz, high_hz = settings._get_frequency_range(sample_rate)
    filters, _ = get_mel_banks(
        settings.bins, fft_size, sample_rate, low_hz, high_hz, vtln_low=100, vtln_high=-500, vtln_warp_factor=1
    )
    create_window = torch.hamming_window if settings.window == "hamming" else torch.hann_window
    window = create_window(window_size, periodic=False, dtype=torch.float32)
    if settings.window == "povey":
        window **= _POVEY_EXPONENT
    window *= settings.scale
    return StftConfig(
        window=window.to(device),
        fft_size=fft_size,
        hop=hop,
        left_padding=0 if settings.snip_edges else window_size // 2 - hop // 2,
        padding_mode="symmetric",
        bands=split_into_bands(filters.T, device),
    )
