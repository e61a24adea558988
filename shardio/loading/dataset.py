"""`Dataset`: a corpus and the settings that turn it into batches."""

import inspect
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import fields
from functools import partial
from typing import Any, Concatenate, cast

from torch.utils.data import IterableDataset, get_worker_info

from shardio.concurrency import exit_with_parent
from shardio.dataset.batch_spec import build_batch_spec, get_sample_rate, get_signal_transforms
from shardio.dataset.config import DatasetConfig
from shardio.dataset.filter_mask import FilterStats
from shardio.dataset.sample_index import build_sample_index
from shardio.errors import SettingsError
from shardio.loading.distributed import DistributedInfo, get_distributed_info, has_process_group, validate_not_resharded
from shardio.loading.iterator import BatchIterator
from shardio.loading.pipeline import PipelineOptions
from shardio.loading.postprocess import resolve_transforms
from shardio.loading.rank_agreement import RankAgreement
from shardio.loading.shared_epoch import SharedEpoch
from shardio.loading.transfer import DataLoaderWorkerTransfer, SynchronousTransfer
from shardio.sampling.sampler import SamplerState
from shardio.validation import NonNegativeInt, validate_value

# These are too long for a `repr`, or can hold credentials.
_PARAMETERS_OMITTED_FROM_REPR = ("corpus", "storage_options", "remote", "tokens", "transforms")


def _take_parameters_from[**P](source: Callable[P, Any]) -> Callable[[Any], Callable[Concatenate[Any, P], None]]:
    """Give an `__init__` the signature of `source`, for type checkers, editors and `help`."""

    def set_signature(initializer: Any) -> Callable[Concatenate[Any, P], None]:
        source_initializer = cast(Any, source).__init__
        initializer.__signature__ = inspect.signature(source_initializer)
        initializer.__annotations__ = source_initializer.__annotations__
        return cast(Callable[Concatenate[Any, P], None], initializer)

    return set_signature


class Dataset(IterableDataset[Any]):
    """This rank's batches for one epoch. Iterate it with `Loader`, directly, or in a `DataLoader(batch_size=None)`.

    A batch is a dict. It has `key` (a list), `audio` (float32 `[batch, frames]`, zero-padded), `audio_lens` (int64
    `[batch]`), `is_repeat` (bool `[batch]`), a padded tensor and `NAME_lens` for each other audio field and array, and
    a list for each metadata field.

    Args:
        corpus: A directory, URL or brace pattern, or a list of them that is read as one corpus. Manifests and other
            tools' shards are indexed on first use. A `Source` adds tags and options, and a `Mix` adds weights.
        batch_duration: The maximum of batch size times longest sample, in seconds. It applies to each audio field; a
            mapping sets it per field.
        quadratic_duration: Count a sample of `d` seconds as `d + d² / quadratic_duration`, for models whose memory use
            is superlinear in the length. Lower it if only batches of long samples run out of memory.
        batch_frames: A budget like `batch_duration`, in frames of audio or of an array.
        batch_size: The maximum number of samples in a batch.
        buckets: Bins, categories and padding.
        tokens: A tokenizer, or `Tokens` with a tokenizer and its budgets.
        drop_last: If the samples cannot be split evenly across ranks, drop the remainder instead of repeating samples.
        min_duration: Drop samples that are shorter, in seconds.
        max_duration: Drop samples that are longer, in seconds.
        filters: Keep only the samples that pass all of these: conditions such as `"wer < 0.2"`, functions of a
            sample's metadata, and `Keys`.
        fields: The names of the metadata fields, audio fields and arrays to return, or `Fields`.
        sample_rate: Resample to this rate in Hz; a mapping sets it per field. Required if the corpus has several rates.
        channel_selector: `"average"`, `"all"`, a channel index, or the name of a field with each sample's index.
        shuffle: Shuffle and bucket. Otherwise batches follow the order of the corpus.
        seed: The seed of shuffling and augmentation. It must be the same on all ranks.
        shuffle_buffer_size: The number of samples that a rank shuffles and buckets at a time. It holds no audio.
        rank: This process's data-parallel rank. The default comes from `torch.distributed` or the environment, and is
            looked up when it is first needed.
        world_size: The number of data-parallel ranks, with a default like that of `rank`.
        transforms: Augmentations and features from `shardio.transforms`, and functions of `(batch, rng)`.
        preprocess: A function of `(sample, rng)` that returns the sample. It must not make audio longer.
        collate_fn: A function of a batch's samples, whose result replaces the dict. If it has a parameter named `rng`,
            it receives a seeded generator.
        max_bad_samples: The number of corrupt samples per epoch that a rank skips and logs before it raises.
        storage_options: Keyword arguments for the fsspec file system.
        remote: The cache, timeout and retry settings for an object store.

    Raises:
        SettingsError: If a setting is invalid, or if a sample cannot fit in a batch.
        CorpusError: If the corpus cannot be opened.

    Example:
        dataset = shardio.Dataset("corpus", batch_duration=360, sample_rate=16000)
        batch = next(iter(dataset))
    """

    @_take_parameters_from(DatasetConfig)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        config = DatasetConfig(*args, **kwargs)
        if config.rank is not None and config.world_size is not None:
            get_distributed_info(config.rank, config.world_size)
        resolve_transforms(get_signal_transforms(config.transforms))  # Reject an invalid one before any scan.
        self.index = build_sample_index(config)
        self.spec = build_batch_spec(self.index)
        self._validate_transforms_have_audio()
        self.loader_defaults: Mapping[str, Any] = {}
        """A config's `loader` settings, for a `Loader` that does not set them."""
        self.set_epoch_count = 0
        self.replica_size: int | None = None  # A trainer sets it under tensor or context parallelism.
        self._shared_epoch = SharedEpoch()
        self._rank_agreement = RankAgreement(self.index)
        self._parent_distributed: DistributedInfo | None = None
        self._unpickling_process_id: int | None = None

    def __repr__(self) -> str:
        settings = [repr(str(self.index.corpus)), f"samples={len(self.index)}"]
        for parameter in fields(self.config):
            value = getattr(self.config, parameter.name)
            if parameter.name not in _PARAMETERS_OMITTED_FROM_REPR and value != parameter.default:
                settings.append(f"{parameter.name}={getattr(value, '__name__', None) or repr(value)}")
        if self.config.transforms:
            names = [getattr(transform, "__name__", type(transform).__name__) for transform in self.config.transforms]
            settings.append(f"transforms=[{', '.join(names)}]")
        return f"{type(self).__name__}({', '.join(settings)})"

    def __getstate__(self) -> dict[str, Any]:
        distributed = self._find_distributed()  # A spawned worker has no process group, so it uses its parent's rank.
        if distributed:
            self.validate_ranks(self)
        return {**self.__dict__, "_parent_distributed": distributed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._unpickling_process_id = os.getpid()

    def __iter__(self) -> BatchIterator:
        worker = get_worker_info()
        if worker:
            exit_with_parent()
        self.validate_ranks(self)
        distributed = self.distributed
        options = PipelineOptions(
            distributed=distributed,
            transfer=DataLoaderWorkerTransfer() if worker else SynchronousTransfer(),
            worker_index=worker.id if worker else 0,
            worker_count=worker.num_workers if worker else 1,
        )
        iterator = BatchIterator(self.index, self.spec, SamplerState(self.epoch), options)
        if self.config.shuffle and options.worker_index == 0:
            self._shared_epoch.warn_if_finished(distributed)
            iterator.on_exhausted = partial(self._shared_epoch.mark_finished, distributed, self.epoch)
        return iterator

    def __len__(self) -> int:
        """Return the number of steps in this epoch. It is the same on all ranks, and can vary between epochs."""
        return self.count_steps(SamplerState(self.epoch))

    @property
    def config(self) -> DatasetConfig:
        return self.index.config

    @property
    def sample_rate(self) -> int:
        """The sample rate of the main audio in the batches, in Hz."""
        return get_sample_rate(self.index)

    @property
    def removed(self) -> list[FilterStats]:
        """A `(filter, samples, hours)` named tuple for each filter, with what it dropped."""
        return self.index.filter_stats

    @property
    def distributed(self) -> DistributedInfo:
        # A forked worker inherits its parent's process group, which can be newer than the pickle that the parent got.
        is_spawned_worker = get_worker_info() and self._unpickling_process_id == os.getpid() and not has_process_group()
        if self._parent_distributed and is_spawned_worker:
            return self._parent_distributed
        return get_distributed_info(self.config.rank, self.config.world_size, self.replica_size)

    @property
    def epoch(self) -> int:
        """The epoch that iteration yields."""
        return self._shared_epoch.get_epoch(self._find_distributed())

    def set_epoch(self, epoch: int) -> None:
        """Select the epoch that iteration yields. A `Loader` advances by itself; a `DataLoader` requires this call."""
        distributed = self._find_distributed()
        if distributed:  # Accelerate calls this on every rank, so all of them fail together.
            validate_not_resharded(self, distributed.world_size)
        self._shared_epoch.set_epoch(distributed, validate_value("epoch", epoch, NonNegativeInt))
        self.set_epoch_count += 1

    def get_loader_setting(self, name: str, argument: Any, default: Any = None) -> Any:
        """Return the first that is not None of a `Loader`'s `argument`, the config's setting and `default`."""
        return next((value for value in (argument, self.loader_defaults.get(name)) if value is not None), default)

    def count_steps(self, state: SamplerState) -> int:
        return self.index.count_steps(state, self.distributed.world_size)

    def validate_ranks(self, iterable: object) -> None:
        distributed = self.distributed
        validate_not_resharded(iterable, distributed.world_size)
        self._rank_agreement.validate(distributed)

    def _find_distributed(self) -> DistributedInfo | None:
        """Return None if the launcher has not yet provided this process's rank."""
        with suppress(SettingsError):
            return self.distributed
        return None

    def _validate_transforms_have_audio(self) -> None:
        schema = self.spec.schema
        for transform in resolve_transforms(self.spec.signal_transforms):
            if transform.needs_audio and schema.length_field not in schema.audio_fields:
                name = type(transform).__name__
                raise SettingsError(f"{self.index.corpus}: {name} requires audio, but the batches have none")
