"""Leave the resampling of MP3 to the device: on the host it takes a quarter of the time of loading such a sample."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch

from shardio.audio.decode import compute_resampled_length
from shardio.audio.types import BytesLike
from shardio.loading.batch_layout import AudioSlices
from shardio.loading.buffers import BufferPool
from shardio.loading.stages import UnresampledAudio
from shardio.loading.waveforms import WaveformBatch


class DeviceWaveformBatch(WaveformBatch):
    """Decodes uncropped MP3 samples at their stored rates into separate arrays, and leaves their own rows zero.

    Lossless audio is resampled on the host, so that its values do not depend on the device. Each row must hold one
    sample, and have no channel axis.
    """

    def __init__(self, *arguments: Any, buffer_pool: BufferPool, **options: Any) -> None:
        super().__init__(*arguments, buffer_pool=buffer_pool, **options)
        self._rows_by_rate: defaultdict[int, list[int]] = defaultdict(list)
        for row, entry in self._entries.items():
            rate = entry["sample_rate"]
            if entry["format"] != "mp3" or rate == self._sample_rate:
                continue
            if self._slices.frame_counts[row] == compute_resampled_length(entry["frames"], rate, self._sample_rate):
                self._rows_by_rate[rate].append(row)
        self._groups = {rate: self._create_group(rate, rows, buffer_pool) for rate, rows in self._rows_by_rate.items()}
        self._group_rows = {
            row: (self._groups[rate], group_row)
            for rate, rows in self._rows_by_rate.items()
            for group_row, row in enumerate(rows)
        }
        self._valid_lengths = [
            0 if row in self._group_rows else length for row, length in enumerate(self._valid_lengths)
        ]

    def decode_sample(self, sample_index: int, data: BytesLike) -> None:
        if sample_index in self._group_rows:
            group, group_row = self._group_rows[sample_index]
            group.decode_sample(group_row, data)
        else:
            super().decode_sample(sample_index, data)

    def zero_padding(self) -> None:
        super().zero_padding()
        for group in self._groups.values():
            group.zero_padding()

    def list_unresampled_audio(self) -> list[UnresampledAudio]:
        lengths = np.array(self._slices.frame_counts)
        return [
            UnresampledAudio(self._groups[rate].to_tensor(), rate, torch.tensor(rows), torch.from_numpy(lengths[rows]))
            for rate, rows in self._rows_by_rate.items()
        ]

    def _create_group(self, sample_rate: int, rows: list[int], buffer_pool: BufferPool) -> WaveformBatch:
        entries = [self._entries[row] for row in rows]
        lengths = [entry["frames"] for entry in entries]
        return WaveformBatch(
            AudioSlices.from_lengths(lengths),
            list(range(len(rows))),
            dict(enumerate(entries)),
            [self._channel_selectors[row] for row in rows],
            channel_count=None,
            width=max(lengths),
            sample_rate=sample_rate,
            buffer_pool=buffer_pool,
            keep_int16=False,
        )
