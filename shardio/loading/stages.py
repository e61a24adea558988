"""The types that the stages of the pipeline share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from shardio.corpus.reader import SampleReader
from shardio.dataset.batch_plan import BatchPlan
from shardio.dataset.batch_spec import BatchSpec
from shardio.errors import CorruptShardError
from shardio.loading.auxiliary_audio import AuxiliaryAudioReader
from shardio.loading.buffers import BufferPool
from shardio.loading.sample_executor import SampleExecutor
from shardio.loading.stats import StatsAccumulator
from shardio.sampling.sampler import SamplerState
from shardio.transforms.base import Batch, CorpusRef
from shardio.transforms.clip_bank import BankRead, ClipSegments

SpeedGroups = list[tuple[Fraction, Tensor]]
"""Each speed factor in a batch, with the indices of the rows that have it."""
RowShapes = dict[str, list[tuple[int, ...] | None]]
"""For each audio field and array, the shape of each row without padding, or None if the sample has no such field."""
HostTensors = dict[str, Tensor]


class UnresampledAudio(NamedTuple):
    """Rows of an audio field that are still at their stored `sample_rate`."""

    audio: Tensor
    sample_rate: int
    row_indices: Tensor
    lengths: Tensor
    """Their lengths after resampling."""


class DecodedBatch(NamedTuple):
    """A batch before its transforms, with everything that they need from the host. It can be moved to a device."""

    batch: Batch
    unresampled_audio: dict[str, list[UnresampledAudio]]
    speed_groups: SpeedGroups
    widths: dict[str, int]
    """The padded width of each field after the speed change."""
    transform_params: list[Any]
    """The result of each transform's `draw`."""
    row_shapes: RowShapes
    """Only set if `collate_fn` takes samples."""
    is_repeat: bool
    collate_rng: np.random.Generator | None
    flat_lengths: dict[str, list[int]]
    """The row lengths of each field that is concatenated after the transforms."""
    clip_rows: list[range] | None
    """For conversations, the rows of each sample's clips."""
    host_tensors: HostTensors | None = None
    """Host copies of entries of a `batch` that is on a device."""


class BatchResult(NamedTuple):
    """One step on its way through the stages."""

    batch: Any
    """First a `BatchPlan`, then a `DecodedBatch`, and finally what the training loop receives."""
    next_state: SamplerState
    errors: list[CorruptShardError]
    """One for each corrupt sample that was dropped."""
    stats: StatsAccumulator
    failed_plan: BatchPlan | None = None
    """Set if corruption left no batch. The remaining stages are then skipped."""
    source_seconds: tuple[Any, Any] = ([], [])
    """The source index and the duration of each decoded sample."""

    @classmethod
    def from_plan(cls, plan: BatchPlan) -> BatchResult:
        return cls(plan, plan.next_state, [], StatsAccumulator())


@dataclass(frozen=True, slots=True)
class StageResources:
    """What the stages use in one process. Threads share it."""

    spec: BatchSpec
    reader: SampleReader
    buffer_pool: BufferPool
    """The memory that batches are decoded into."""
    transforms_on_device: bool
    """Whether `apply_transforms` runs on a device. It then also converts int16 and resamples MP3."""
    executor: SampleExecutor = field(default_factory=SampleExecutor)
    speed_buffer_pool: BufferPool = field(default_factory=BufferPool)
    auxiliary_readers: dict[str, AuxiliaryAudioReader] = field(default_factory=dict)

    def get_auxiliary_reader(self, corpus: CorpusRef) -> AuxiliaryAudioReader:
        """Return the reader for an entry of `Transform.corpora`."""
        return self._get_reader_by_key(repr(corpus))

    def prepare_bank_read(self, segments: ClipSegments) -> BankRead:
        return self._get_reader_by_key(segments.bank_key).bank.prepare_read(segments)

    def _get_reader_by_key(self, key: str) -> AuxiliaryAudioReader:
        if key not in self.auxiliary_readers:
            bank_key = key if self.transforms_on_device else None
            reader = AuxiliaryAudioReader(self.spec.auxiliary_corpora[key], self.reader.fetcher, bank_key)
            self.auxiliary_readers.setdefault(key, reader)  # Of two threads, both must get the same one.
        return self.auxiliary_readers[key]


Stage = Callable[[BatchResult, StageResources], BatchResult]


def run_stages(stages: Sequence[Stage], resources: StageResources, result: BatchResult) -> BatchResult:
    for stage in stages:
        if result.failed_plan is None:
            result = stage(result, resources)
    return result


def add_request_counts(reader: SampleReader, result: BatchResult) -> BatchResult:
    """Add the cache hits, cache misses and retries that this process has counted since the previous call."""
    result.stats.add(**reader.fetcher.request_context.pop_counts())
    return result
