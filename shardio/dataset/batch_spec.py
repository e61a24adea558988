"""`BatchSpec`: how to turn a `BatchPlan` into tensors. Decoding uses nothing else of a dataset."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardio.corpus.concat_index import ConcatIndex
from shardio.dataset.audio_tokens import AudioTokenCounter
from shardio.dataset.chat import Chat
from shardio.dataset.config import DatasetConfig, PreprocessFunction, Tokens
from shardio.dataset.mix import Source, to_mix
from shardio.dataset.sample_index import SampleIndex, build_sample_index
from shardio.dataset.schema import BatchSchema
from shardio.dataset.tokenizer import Tokenizer
from shardio.errors import SettingsError
from shardio.length_transforms.aligned_fields import AlignedFields
from shardio.length_transforms.lengths import LengthTransform, LengthTransforms
from shardio.sampling.constraints import BatchConstraints


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class AuxiliaryCorpus:
    """A corpus from which a transform reads noise or impulse responses."""

    corpus: ConcatIndex
    sample_rate: int
    row_ids: NDArray[np.uint32]
    """The rows that have audio."""
    lengths: NDArray[np.int64]
    """Their lengths in frames at `sample_rate`."""


@dataclass(frozen=True, kw_only=True, slots=True)
class PackingSpec:
    """The layout of a packed batch."""

    sequence_multiple: int
    """Each sequence is padded to a multiple of this many tokens."""
    total_length: int | None
    """The token count that the batch is padded to, if it is fixed."""
    flat_audio: bool

    @classmethod
    def from_tokens(cls, tokens: Tokens) -> PackingSpec:
        return cls(
            sequence_multiple=tokens.sequence_multiple or 1,
            total_length=tokens.batch_tokens if tokens.pad_to_budget else None,
            flat_audio=tokens.flat_audio,
        )


@dataclass(frozen=True, kw_only=True, slots=True, eq=False, repr=False)
class BatchSpec:
    corpus: ConcatIndex
    schema: BatchSchema
    sources: Sequence[Source]
    """Indexed by `BatchPlan.source_ids`. Empty if no source changes its rows with tags, renames or `alt_text`."""
    channel_selector: int | str
    constraints: BatchConstraints
    """They determine the padded width."""
    length_transforms: LengthTransforms
    aligned_fields: AlignedFields
    tokenizer: Tokenizer | None
    chat: Chat | None
    audio_token_counter: AudioTokenCounter | None
    packing: PackingSpec | None
    """None unless batches are packed."""
    pad_id: int
    token_cache_paths: Sequence[Path]
    """The cached token counts, which are deleted if the tokenizer contradicts them."""
    preprocess: PreprocessFunction | None
    signal_transforms: Sequence[Any]
    auxiliary_corpora: dict[str, AuxiliaryCorpus]
    """Keyed by the `repr` of each entry of `Transform.corpora`."""
    collate_fn: Callable[..., Any] | None
    collate_takes_rng: bool
    seed: int
    max_bad_samples: int

    @property
    def collates_samples(self) -> bool:
        """Whether `collate_fn` takes a list of samples. Otherwise the default batch is built."""
        return bool(self.collate_fn) and not getattr(self.collate_fn, "takes_batch", False)

    @property
    def has_transforms(self) -> bool:
        return bool(self.signal_transforms or self.length_transforms)


def build_batch_spec(index: SampleIndex) -> BatchSpec:
    """Return the spec of the dataset that `index` was built for. This opens the corpora that its transforms read."""
    config = index.config
    tokens = config.token_options
    signal_transforms = () if config.field_options.metadata_only else get_signal_transforms(config.transforms)
    return BatchSpec(
        corpus=index.corpus,
        schema=index.schema,
        sources=index.id_map.sources if index.id_map.has_overrides else (),
        channel_selector=config.channel_selector,
        constraints=index.constraints,
        length_transforms=index.lengths.length_transforms,
        aligned_fields=index.lengths.aligned_fields,
        tokenizer=Tokenizer(tokens.tokenizer) if tokens and callable(tokens.tokenizer) else None,
        chat=tokens.chat if tokens else None,
        audio_token_counter=index.lengths.audio_token_counter,
        packing=PackingSpec.from_tokens(tokens) if tokens and tokens.packed else None,
        pad_id=tokens.pad_id if tokens else 0,
        token_cache_paths=index.token_cache_paths,
        preprocess=config.preprocess,
        signal_transforms=signal_transforms,
        auxiliary_corpora={
            repr(corpus): _open_auxiliary_corpus(corpus, index)
            for transform in signal_transforms
            if not isinstance(transform, type)
            for corpus in getattr(transform, "corpora", ())
        },
        collate_fn=config.collate_fn,
        collate_takes_rng=_has_rng_parameter(config.collate_fn),
        seed=config.seed,
        max_bad_samples=config.max_bad_samples,
    )


def get_signal_transforms(transforms: Sequence[Any]) -> tuple[Any, ...]:
    """Return `transforms` without the length-changing ones, which the sampler applies."""
    return tuple(transform for transform in transforms if not isinstance(transform, LengthTransform))


def get_sample_rate(index: SampleIndex) -> int:
    """Return the rate of the main audio, or raise `SettingsError` if there is none."""
    if not index.schema.sample_rate:
        raise SettingsError(f"{index.corpus}: the batches have no audio, so there is no sample rate")
    return index.schema.sample_rate


def _has_rng_parameter(function: Any) -> bool:
    with suppress(TypeError, ValueError):  # It is None, or a built-in without a signature.
        return "rng" in inspect.signature(function).parameters
    return False


def _open_auxiliary_corpus(corpus: Any, main_index: SampleIndex) -> AuxiliaryCorpus:
    mix = to_mix(corpus)
    if mix.is_weighted:
        raise SettingsError(f"{mix}: noise and impulse responses are sampled uniformly, so they cannot have weights")
    sample_rate = get_sample_rate(main_index)
    config = DatasetConfig(
        mix,
        batch_size=1,
        fields=["audio"],
        sample_rate=sample_rate,
        storage_options=main_index.config.storage_options,
        remote=main_index.config.remote,
    )
    index = build_sample_index(config)
    lengths = index.lengths.get_original_lengths(index.id_map.locate_samples(slice(0, len(index.id_map))))
    row_ids = np.flatnonzero(lengths if index.filter_mask is None else lengths * index.filter_mask).astype(np.uint32)
    return AuxiliaryCorpus(corpus=index.corpus, sample_rate=sample_rate, row_ids=row_ids, lengths=lengths[row_ids])
