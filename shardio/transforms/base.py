"""The `Transform` interface. This module must not import torch.

A transform has two stages: `draw` samples random parameters and does I/O on the host, and `apply` processes the batch
on its device.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Batch = dict[str, Any]
"""A mapping from field names to padded tensors and lists. A padded field `x` has its lengths in `x_lens`."""

CorpusRef = Any
"""A corpus that a transform reads: a path, a URL, a `Source` or a list of them. `Dataset` validates it on opening."""


class ClipReader(Protocol):
    """Reads the samples of an auxiliary corpus, such as noise, as mono clips at the batch's sample rate.

    Attributes:
        lengths: The frame count of each clip, int64 `[clip_count]`.
        bank_key: Identifies the corpus if the loader keeps it in device memory, and is otherwise None.
    """

    lengths: NDArray[np.int64]
    bank_key: str | None

    def read_into(self, out: NDArray[np.float32], clip_index: int, start: int, /) -> None:
        """Fill `out` from frame `start` of a clip. `start + len(out)` must not exceed `lengths[clip_index]`."""


class Context(NamedTuple):
    """The host-side description of a batch, which is passed to `Transform.draw`.

    Attributes:
        lengths: The audio frame count of each row, int64 `[B]`. It is 0 for a sample without audio.
        width: The frame count of a row, including padding.
        sample_rate: The sample rate of the audio, in Hz.
        rng: A generator that is seeded for this batch and this transform.
        clips: Returns the reader for an entry of `Transform.corpora`. A reader has the frame count of each clip in
            `lengths`, and `read_into(out, clip_index, start)`.
        empty: Returns an uninitialized float32 array of a shape, from a buffer pool. Its memory is pinned if the batch
            will be copied to a GPU.
    """

    lengths: NDArray[np.int64]
    width: int
    sample_rate: int
    rng: np.random.Generator
    clips: Callable[[CorpusRef], ClipReader]
    empty: Callable[[tuple[int, ...]], NDArray[np.float32]]


class DataFlow(NamedTuple):
    """The batch key that a transform reads, and the one that it writes."""

    input_key: str
    output_key: str


WAVEFORM_FLOW = DataFlow("audio", "audio")
EXTRACTOR_FLOW = DataFlow("audio", "features")


class Transform(ABC):
    """The base class of transforms that change a batch's values but not its lengths.

    For each batch, the loader calls `draw` on the host, moves the result to the batch's device, and calls `apply`.
    Threads share one instance, so it must be stateless.

    Attributes:
        needs_audio: If True, `apply` receives the main audio field under the key `audio`, and a dataset without audio
            raises `SettingsError`.

    Example:
        class RandomGain(Transform):
            def draw(self, context):
                return torch.tensor(context.rng.uniform(0.5, 2, len(context.lengths)), dtype=torch.float32)

            def apply(self, batch, drawn):
                batch["audio"] *= drawn[:, None]
                return batch
    """

    __slots__ = ()
    needs_audio: ClassVar[bool] = False

    @property
    def data_flow(self) -> tuple[str, str] | None:
        """The batch keys that it reads and writes, if known. `Dataset` rejects an order in which it has no effect."""
        return None

    @property
    def corpora(self) -> Sequence[CorpusRef]:
        """The corpora that `draw` reads through `context.clips`. They are opened when the dataset is built."""
        return ()

    def draw(self, context: Context) -> Any:
        """Sample all random parameters and do all I/O for one batch, on the host.

        Args:
            context: The batch's lengths, sample rate and random generator.

        Returns:
            The `drawn` argument of `apply`. Tensors in it, nested ones too, are moved to the batch's device.
        """
        return None

    @abstractmethod
    def apply(self, batch: Batch, drawn: Any) -> Batch:
        """Transform `batch` on its device, without synchronizing with the GPU.

        Args:
            batch: The batch, which may be modified in place.
            drawn: The result of `draw`.

        Returns:
            The transformed batch. Its padding must still be zero.
        """
