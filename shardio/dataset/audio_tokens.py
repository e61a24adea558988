"""The number of tokens that an audio encoder produces for a number of frames."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from shardio.errors import SettingsError
from shardio.length_transforms.lengths import Lengths
from shardio.validation import NonNegativeInt, PositiveInt, raise_invalid_value, validate_fields

# Ascending lengths of feature matrices and of up to 30 s of 16 kHz audio. The steps are coprime to common strides.
_PROBE_FRAME_COUNTS = np.concatenate([np.arange(1, 3000, 7), np.arange(3000, 480_000, 997)])


@dataclass(frozen=True, slots=True)
class Subsampling:
    """An `audio_token_count` that is defined by data, so that a config can hold it.

    Attributes:
        stages: `[offset, stride]` pairs. Each in turn maps a length `n` to `(n + offset) // stride`. A convolution has
            the offset `2 * padding - kernel_size + stride`.
        chunk_frames: If set, the encoder processes the audio in separate chunks of this many frames.
        min_chunk_frames: A last chunk that is shorter than this is joined to the previous one.
        min_chunk_tokens: The minimum token count of a chunk, or of all audio without `chunk_frames`.

    Example:
        qwen2_audio = shardio.Subsampling([[159, 160], [1, 2], [0, 2]])
    """

    stages: Sequence[Sequence[int]]
    _: KW_ONLY
    chunk_frames: PositiveInt | None = None
    min_chunk_frames: PositiveInt = 1
    min_chunk_tokens: NonNegativeInt = 0

    def __post_init__(self) -> None:
        validate_fields(self)
        if any(len(stage) != 2 or stage[1] < 1 for stage in self.stages):
            expected = "a list of [offset, stride] pairs with stride >= 1"
            raise_invalid_value("stages", self.stages, expected, prefix="Subsampling: ")

    def __call__(self, frame_counts: Any) -> Any:
        if not self.chunk_frames:
            return self._count_chunk_tokens(frame_counts)
        leading_chunk_counts = np.maximum(0, frame_counts - self.min_chunk_frames) // self.chunk_frames
        last_chunk_tokens = self._count_chunk_tokens(frame_counts - leading_chunk_counts * self.chunk_frames)
        return leading_chunk_counts * self._count_chunk_tokens(self.chunk_frames) + last_chunk_tokens

    def _count_chunk_tokens(self, lengths: Any) -> Any:
        for offset, stride in self.stages:
            lengths = (lengths + offset) // stride
        return np.maximum(lengths, self.min_chunk_tokens)


class AudioTokenCounter:
    """Applies a scalar or vectorized `audio_token_count` to arrays. Absent audio, of 0 frames, has 0 tokens.

    Attributes:
        probe_counts: The result for a fixed set of lengths, which identifies the function in a saved state.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._cached_counts = np.zeros(0, np.int32)
        self._is_vectorized = False
        with suppress(Exception):  # A scalar function can reject an array with any exception.
            self._is_vectorized = np.shape(function(_PROBE_FRAME_COUNTS.copy())) == _PROBE_FRAME_COUNTS.shape
        self.probe_counts = self._call_function(_PROBE_FRAME_COUNTS)
        # A sample is checked against the budget at its slowest speed only.
        if (np.diff(self.probe_counts) < 0).any():
            raise SettingsError("audio_token_count must not decrease as the frame count increases")

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_cached_counts": np.zeros(0, np.int32)}

    def __call__(self, frame_counts: Lengths) -> Lengths:
        """Return the token count for each of `frame_counts`. The function is called once per distinct length."""
        cache = self._cached_counts  # Indexed by frame count. It holds the token count plus 1, or 0 if that is unknown.
        max_frame_count = int(frame_counts.max(initial=0))
        if max_frame_count >= len(cache):
            cache = np.zeros(2 * max_frame_count + 1, np.int32)  # Only the pages that are written take memory.
            cache[0] = 1
            self._cached_counts = cache
        counts = cache.take(frame_counts)
        if not counts.all():
            new_frame_counts = np.unique(frame_counts[counts == 0])
            cache[new_frame_counts] = self._call_function(new_frame_counts) + 1
            counts = cache.take(frame_counts)
        return np.subtract(counts, 1, dtype=np.int64)

    def _call_function(self, frame_counts: Lengths) -> Lengths:
        try:
            if self._is_vectorized:
                counts = np.asarray(self._function(frame_counts.copy()), np.float64)
            else:
                counts = np.fromiter(map(self._function, frame_counts.tolist()), np.float64)
        except Exception as error:
            raise SettingsError(
                f"audio_token_count must map a frame count, or a NumPy array of them, to tokens. It raised {error!r}"
            ) from error
        is_invalid = (counts != np.round(counts)) | (counts >= np.iinfo(np.int32).max)
        if is_invalid.any():
            raise SettingsError(
                f"audio_token_count must return an integer, got {counts[is_invalid][0]} for "
                f"{frame_counts[is_invalid][0]:,} frames. Round as the encoder does"
            )
        # A convolution's formula is negative for an input that is much shorter than its kernel.
        return np.maximum(counts, 0).astype(np.int64)
