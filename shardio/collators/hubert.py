"""Batches for HuBERT: cropped or padded audio, with frame labels or transcripts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardio.collators.samples import Sample, collate_identity_fields, get_required_field, parse_integer_sequence
from shardio.errors import BadSampleError
from shardio.transforms.base import Batch
from shardio.transforms.dsp import clear_padding, compute_row_norms, copy_from_host
from shardio.transforms.padded import pad_right
from shardio.validation import Bounds, PositiveInt, raise_invalid_value, validate_fields

# The durations of audio and labels may differ by the larger of these tolerances, because the receptive field of the
# labeling model drops one or two labels at the end.
_TOLERANCE_SECONDS = 0.1
_TOLERANCE_LABELS = 2
# The default of `layer_norm`, with which fairseq normalizes waveforms.
_VARIANCE_EPSILON = 1e-5


@dataclass(frozen=True, kw_only=True, slots=True)
class _HubertCollator:
    """The audio settings and processing that pre-training and fine-tuning share."""

    normalize: bool = False
    max_sample_size: PositiveInt | None = None
    random_crop: bool = True

    def __post_init__(self) -> None:
        validate_fields(self)

    def _collate_audio(
        self, samples: Sequence[Sample], rng: np.random.Generator | None, *, pad_audio: bool
    ) -> tuple[Batch, list[int]]:
        """Return the batch without labels, and the start frame of each crop."""
        waveforms = [_get_waveform(sample) for sample in samples]
        lengths = np.array([waveform.shape[0] for waveform in waveforms])
        width = int(lengths.max() if pad_audio else lengths.min())
        if self.max_sample_size is not None:
            width = min(width, self.max_sample_size)
        max_starts = np.maximum(lengths - width, 0) if self.random_crop else np.zeros_like(lengths)
        starts = np.random.default_rng(rng).integers(max_starts + 1)

        audio, device_lengths = pad_right(waveforms)
        if self.normalize:
            _normalize_rows(audio, device_lengths, min_length=int(lengths.min()))
        batch = collate_identity_fields(samples)
        batch["audio"] = _crop_rows(audio, starts, width)
        batch["audio_lens"] = device_lengths.clamp(max=width)
        frame_indices = torch.arange(width, dtype=torch.int32, device=audio.device)
        batch["padding_mask"] = frame_indices >= device_lengths.int()[:, None]
        return batch, starts.tolist()


def _get_waveform(sample: Sample) -> Tensor:
    waveform: Tensor = get_required_field(sample, "audio")
    if waveform.ndim != 1 or not waveform.shape[0]:
        raise BadSampleError(
            f"sample {sample['key']!r}: HuBERT requires non-empty mono audio of shape [T], "
            f"got {list(waveform.shape)}. Check channel_selector and min_duration"
        )
    return waveform


def _normalize_rows(audio: Tensor, lengths: Tensor, min_length: int) -> None:
    """Give each row of zero-padded `audio` zero mean and unit variance, in place."""
    audio.sub_((audio.sum(1) / lengths)[:, None])
    clear_padding(audio[:, min_length:], lengths - min_length)
    variances = compute_row_norms(audio).square() / lengths
    audio.mul_((variances + _VARIANCE_EPSILON).rsqrt()[:, None])


def _crop_rows(audio: Tensor, starts: NDArray[np.int64], width: int) -> Tensor:
    """Return `audio[row, starts[row] : starts[row] + width]` for all rows, as `[B, width]`."""
    if width == audio.shape[1]:
        return audio
    flat_starts = torch.from_numpy(starts + np.arange(len(starts)) * audio.shape[1])
    return audio.view(-1).unfold(0, width, 1)[copy_from_host(flat_starts, audio.device)]


@dataclass(frozen=True, kw_only=True, slots=True)
class HubertPretraining(_HubertCollator):
    """Crop audio to the shortest sample or pad it to the longest, and crop its frame labels to match.

    Attributes:
        normalize: Whether to normalize each waveform to zero mean and unit variance, before cropping.
        max_sample_size: The maximum number of audio frames in a row.
        random_crop: Whether a crop starts at a random frame, instead of at frame 0.
        num_classes: The number of label classes. Labels are padded with `num_classes - 1`.
        field: The name of the labels in the sample and in the batch. In a sample they are an array, a list or a line of
            a `.km` file.
        label_rate: The number of labels per second.
        sample_rate: The sample rate of the audio, in Hz.
        pad_audio: Whether to pad to the longest sample, instead of cropping to the shortest.

    Example:
        collate = HubertPretraining(num_classes=504, max_sample_size=250_000)
    """

    num_classes: PositiveInt
    field: str = "kmeans"
    label_rate: Annotated[float, Bounds(0.001)] = 50.0
    sample_rate: PositiveInt = 16000
    pad_audio: bool = False

    def __post_init__(self) -> None:
        validate_fields(self)
        if self.label_rate > self.sample_rate:
            expected = f"<= sample_rate={self.sample_rate}"
            raise_invalid_value("label_rate", self.label_rate, expected, prefix="HubertPretraining: ")

    @property
    def host_fields(self) -> list[str]:
        """The fields whose values it reads. A loader passes them on the host."""
        return [self.field]

    def __call__(self, samples: Sequence[Sample], rng: np.random.Generator | None = None) -> Batch:
        """Collate `samples`.

        Args:
            samples: The unpadded samples of one batch.
            rng: The generator of the crop offsets. A dataset passes one that is derived from its seed.

        Returns:
            A dict of `key`, `is_repeat`, `audio` (float32 `[B, T]`), `audio_lens`, `padding_mask` (bool `[B, T]`, True
            on padding), and the labels (int64 `[B, labels]`) and their lengths under `field` and `{field}_lens`.

        Raises:
            BadSampleError: If audio is empty or not mono, if labels are missing or out of range, or if the durations of
                labels and audio differ by more than both 0.1 s and two labels.
        """
        batch, starts = self._collate_audio(samples, rng, pad_audio=self.pad_audio)
        label_rows = [
            self._parse_labels(sample)[self._count_labels(start) :]
            for sample, start in zip(samples, starts, strict=True)
        ]
        label_count = self._count_labels(batch["audio"].shape[1])
        if not self.pad_audio:
            label_count = min(label_count, *map(len, label_rows))
        labels, lengths = pad_right([row[:label_count] for row in label_rows], self.num_classes - 1)
        return {**batch, self.field: labels, f"{self.field}_lens": lengths}

    def _count_labels(self, frame_count: int) -> int:
        return round(frame_count * self.label_rate / self.sample_rate)

    def _parse_labels(self, sample: Sample) -> Tensor:
        labels = parse_integer_sequence(sample, self.field)
        audio_seconds = sample["audio"].shape[0] / self.sample_rate
        tolerance_seconds = max(_TOLERANCE_SECONDS, _TOLERANCE_LABELS / self.label_rate)
        if abs(len(labels) / self.label_rate - audio_seconds) > tolerance_seconds:
            raise BadSampleError(
                f"sample {sample['key']!r}: {len(labels):,} labels at label_rate={self.label_rate:g} do not match "
                f"{audio_seconds:.2f} s of audio at sample_rate={self.sample_rate}. Check both rates"
            )
        if labels.is_cpu:  # Reading labels that are on a GPU would synchronize with it.
            values = labels.numpy()
            invalid_labels = values[(values < 0) | (values >= self.num_classes)]
            if len(invalid_labels):
                raise BadSampleError(
                    f"sample {sample['key']!r}: label {int(invalid_labels[0])} is out of range for "
                    f"num_classes={self.num_classes}. Labels must be from 0 to {self.num_classes - 1}"
                )
        return labels


@dataclass(frozen=True, kw_only=True, slots=True)
class HubertFinetuning(_HubertCollator):
    """Pad audio to the longest sample, and list the transcripts.

    Attributes:
        normalize: Whether to normalize each waveform to zero mean and unit variance, before cropping.
        max_sample_size: The maximum number of audio frames in a row. A transcript is not cropped with its audio.
        random_crop: Whether a crop starts at a random frame, instead of at frame 0.
        field: The name of the transcript in the sample and in the batch.

    Example:
        collate = HubertFinetuning(normalize=True)
    """

    field: str = "text"

    def __call__(self, samples: Sequence[Sample], rng: np.random.Generator | None = None) -> Batch:
        """Collate `samples`.

        Args:
            samples: The unpadded samples of one batch.
            rng: The generator of the crop offsets. A dataset passes one that is derived from its seed.

        Returns:
            A dict of `key`, `is_repeat`, `audio` (float32 `[B, T]`), `audio_lens`, `padding_mask` (bool `[B, T]`, True
            on padding), and the list of transcripts under `field`.

        Raises:
            BadSampleError: If audio is empty or not mono, or if a sample lacks `field`.
        """
        batch, _ = self._collate_audio(samples, rng, pad_audio=True)
        return {**batch, self.field: [get_required_field(sample, self.field) for sample in samples]}
