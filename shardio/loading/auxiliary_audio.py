"""Read noise and impulse responses for transforms."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from shardio.corpus.reader import MediaRef, SampleReader
from shardio.dataset.batch_spec import AuxiliaryCorpus
from shardio.errors import BadSampleError, CorruptDataError, CorruptShardError
from shardio.format.media import read_audio
from shardio.storage.fetcher import Fetcher
from shardio.transforms.clip_bank import ClipBank

# 256 MB, or about 70 minutes at 16 kHz. The clips of a larger corpus are decoded on each use.
_MAX_CACHED_FRAMES = 64_000_000
# 512 MB of device memory. The segments of a larger corpus are read on the host and copied with each batch.
_MAX_BANK_FRAMES = 128_000_000
# The average of a microphone array's impulse responses is not the response of any room.
_CHANNEL = 0

# Decoded clips outlive a pipeline, but are not pickled with their corpus.
_decoded_clips: WeakKeyDictionary[AuxiliaryCorpus, dict[int, NDArray[np.float32]]] = WeakKeyDictionary()


class AuxiliaryAudioReader:
    """The result of `Context.clips`. `bank_key` is None unless the transforms run on a device."""

    def __init__(self, auxiliary: AuxiliaryCorpus, fetcher: Fetcher, bank_key: str | None) -> None:
        self._auxiliary = auxiliary
        self._reader = SampleReader(auxiliary.corpus, ["audio"], fetcher)
        self.lengths = auxiliary.lengths
        frame_count = self.lengths.sum()
        self._cache = _decoded_clips.setdefault(auxiliary, {}) if frame_count <= _MAX_CACHED_FRAMES else None
        self.bank_key = bank_key if frame_count <= _MAX_BANK_FRAMES else None
        # A bound method would form a reference cycle, which would delay freeing the device memory.
        self.bank = ClipBank(self.lengths, partial(_decode_clips, auxiliary, self._reader))

    def read_into(self, out: NDArray[np.float32], clip_index: int, start: int) -> None:
        if self._cache is None:
            self._decode_into(out, clip_index, start)
            return
        clip = self._cache.get(clip_index)
        if clip is None:
            clip = np.empty(self.lengths[clip_index], np.float32)
            self._decode_into(clip, clip_index, 0)
            self._cache[clip_index] = clip
        out[:] = clip[start : start + len(out)]

    def _decode_into(self, out: NDArray[np.float32], clip_index: int, start: int) -> None:
        [row], [media] = self._reader.read_rows(self._auxiliary.row_ids[[clip_index]])
        with _report_corruption(media, row["key"]), self._reader.fetcher.open_mapped(media.byte_range) as data:
            read_audio(out[:, None], data, media.entry, self._auxiliary.sample_rate, _CHANNEL, start)


def _decode_clips(
    auxiliary: AuxiliaryCorpus, reader: SampleReader, clip_indices: NDArray[np.int64]
) -> NDArray[np.float32]:
    """Return the concatenation of whole clips. Remote ones are requested concurrently."""
    rows, media_refs = reader.read_rows(auxiliary.row_ids[clip_indices])
    read_bytes = reader.fetcher.request_ranges({index: media.byte_range for index, media in enumerate(media_refs)})
    clip_ends = auxiliary.lengths[clip_indices].cumsum()
    frames = np.empty(clip_ends[-1], np.float32)
    clips = np.split(frames[:, None], clip_ends[:-1])
    for index, media in enumerate(media_refs):
        with _report_corruption(media, rows[media.row_index]["key"]):
            read_audio(clips[media.row_index], read_bytes(index), media.entry, auxiliary.sample_rate, _CHANNEL, 0)
    return frames


@contextmanager
def _report_corruption(media: MediaRef, key: str) -> Iterator[None]:
    try:
        yield
    except (CorruptDataError, BadSampleError) as error:
        url = media.byte_range.store.get_url(media.byte_range.name)
        raise CorruptShardError(media.format_error(key, error), url=url, key=key) from None
