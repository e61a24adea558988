"""The schema of a dataset's batches: their fields, sample rates, channel counts and dtypes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardio.corpus.concat_index import ConcatIndex
from shardio.dataset.chat import LABELS_FIELD
from shardio.dataset.config import DatasetConfig, Fields, Tokens
from shardio.dataset.tokenizer import TOKEN_FIELDS
from shardio.errors import SettingsError
from shardio.format.media import get_batch_keys
from shardio.format.messages import MESSAGES_FIELD, select_clip_names
from shardio.format.rows import JOB_MARKER_PREFIX, Row
from shardio.sampling.constraints import CLIPS_FIELD
from shardio.validation import format_suggestion

CLIP_KEYS = ("clip_sample_indices", "clip_token_counts", "clip_token_starts")
"""The batch keys that have one entry per clip, besides those of the audio and its features."""
PACKING_KEYS = ("input_ids", "position_ids", "cu_seqlens", "sequence_lens", "max_seqlen", "packed_length")

_CHANNEL_MODES = ("average", "all")

type _MediaCounts = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True, slots=True)
class BatchSchema:
    available_fields: list[str]
    """The metadata fields that the samples have."""
    metadata_fields: list[str]
    """The subset of `available_fields` that batches contain."""
    audio_fields: list[str]
    array_fields: list[str]
    token_fields: list[str]
    duration_field: str | None
    """The audio that durations refer to. Batches need not contain it."""
    length_field: str | None
    """The audio or array that samples are sorted by. Batches need not contain it."""
    measured_fields: list[str]
    """The audio and arrays whose lengths are taken from the index."""
    loaded_fields: list[str]
    """The audio and arrays whose bytes are read."""
    sample_rates: dict[str, int]
    """The output rate of each measured audio field."""
    channel_counts: dict[str, int | None]
    """The size of each audio field's channel axis, or None if it has no such axis."""
    channel_field: str | None
    """The metadata field that holds each sample's channel index."""
    array_dtypes: dict[str, str]
    """The dtype of each loaded array and of each token field."""
    array_ndims: dict[str, int]
    clip_fields: list[str]
    """For conversations, the stored audio fields that `CLIPS_FIELD` stands for in the other attributes."""

    @property
    def stored_duration_field(self) -> str | None:
        """The stored audio that the metadata field `duration` refers to."""
        return self.clip_fields[0] if self.clip_fields else self.duration_field

    @property
    def duration_sample_rate(self) -> int:
        """The rate of `duration_field`, or 1 if there is no audio."""
        return self.sample_rates.get(self.duration_field or "", 1)

    @property
    def sample_rate(self) -> int | None:
        """The rate of `length_field`, if that is audio."""
        return self.sample_rates.get(self.length_field or "")


def build_batch_schema(corpus: ConcatIndex, available_fields: list[str], config: DatasetConfig) -> BatchSchema:
    """Resolve `config` against the audio and arrays of `corpus` and the metadata fields `available_fields`."""
    options = config.field_options
    tokens = config.token_options
    chat = tokens.chat if tokens else None
    clip_fields = select_clip_fields(corpus, available_fields, is_chat=chat is not None)
    media = _merge_clip_counts(corpus, clip_fields)
    token_fields = _select_token_fields(corpus, available_fields, tokens)
    label_fields = [LABELS_FIELD] if chat else []
    possible_token_fields = list(TOKEN_FIELDS) if token_fields else []
    valid_names = [*available_fields, *media, "key", *possible_token_fields, *label_fields]
    validate_field_names(corpus, "fields", options.names or (), valid_names)

    if options.names is None:
        metadata_fields = [name for name in available_fields if not name.startswith(JOB_MARKER_PREFIX)]
    else:
        metadata_fields = [name for name in available_fields if name in options.names]
    media_fields = [name for name in media if options.names is None or name in options.names]
    stored_audio_fields = [name for name in media if "sample_rates" in media[name]]
    audio_fields = [name for name in media_fields if name in stored_audio_fields]
    array_fields = [name for name in media_fields if name not in audio_fields]
    array_dtypes = {name: _get_array_dtype(corpus, name, options) for name in array_fields}
    if tokens:
        validate_field_names(corpus, "array_fields", tokens.array_fields, array_fields)
    generated_keys = [*(CLIP_KEYS if clip_fields else ()), *(PACKING_KEYS if tokens and tokens.packed else ())]
    if tokens and "input_ids" in tokens.array_fields and tokens.packed:  # The packed form replaces the padded one.
        generated_keys.remove("input_ids")
    _validate_unique_batch_keys(
        corpus, media, [*metadata_fields, *generated_keys], media_fields, [*token_fields, *label_fields]
    )

    duration_field: str | None = CLIPS_FIELD
    length_field: str | None = CLIPS_FIELD
    if not clip_fields:
        duration_field = corpus.select_main_field(audio_fields or stored_audio_fields)
        is_text_only = not media_fields and token_fields and not config.batch_duration
        length_field = None if is_text_only else corpus.select_main_field(media_fields or list(media))
    measured_fields = list(dict.fromkeys(filter(None, [length_field, duration_field, *media_fields]))) or ["audio"]

    if isinstance(config.sample_rate, Mapping):
        validate_field_names(corpus, "sample_rate", config.sample_rate, stored_audio_fields)
    sample_rates = {
        name: _get_sample_rate(corpus, name, media[name], config, is_loaded=name in audio_fields)
        for name in stored_audio_fields
        if name in measured_fields
    }
    channel_field = None
    if isinstance(config.channel_selector, str) and config.channel_selector not in _CHANNEL_MODES:
        channel_field = config.channel_selector
        validate_field_names(corpus, "channel_selector", [channel_field], [*available_fields, *_CHANNEL_MODES])

    loaded_clip_fields = clip_fields if CLIPS_FIELD in audio_fields else []
    token_dtypes = dict.fromkeys([*token_fields, *label_fields], options.int_dtype)
    return BatchSchema(
        available_fields=available_fields,
        metadata_fields=metadata_fields,
        audio_fields=audio_fields,
        array_fields=array_fields,
        token_fields=token_fields,
        duration_field=duration_field,
        length_field=length_field,
        measured_fields=measured_fields,
        loaded_fields=[] if options.metadata_only else [*audio_fields, *array_fields, *loaded_clip_fields],
        sample_rates=sample_rates,
        channel_counts={
            name: _get_channel_count(corpus, name, media[name], config.channel_selector) for name in audio_fields
        },
        channel_field=channel_field,
        array_dtypes=({} if options.metadata_only else array_dtypes) | token_dtypes,
        clip_fields=clip_fields,
        array_ndims={name: int(next(iter(corpus.media[name]["axes"]))) for name in array_fields},
    )


def select_clip_fields(corpus: ConcatIndex, available_fields: Sequence[str], is_chat: bool) -> list[str]:
    """Return the stored audio that is batched as clips, in order. Among conversations, a plain sample has one clip."""
    audio_fields = list(filter(corpus.is_audio, corpus.media))
    clip_fields = select_clip_names(audio_fields) if MESSAGES_FIELD in available_fields else []
    if clip_fields:
        return [CLIPS_FIELD, *clip_fields] if CLIPS_FIELD in audio_fields else clip_fields
    main_field = corpus.select_main_field(audio_fields)
    return [main_field] if is_chat and main_field else []


def validate_field_names(corpus: ConcatIndex, parameter: str, names: Iterable[str], valid_names: Sequence[str]) -> None:
    """Raise if one of `names`, which were passed in `parameter`, is not in `valid_names`."""
    for name in names:
        if name not in valid_names:
            raise SettingsError(
                f"{corpus}: {parameter} has the invalid field name {name!r}. {format_suggestion(name, valid_names)}",
                parameter=parameter,
            )


def get_sample_channel(sample: Row, channel_field: str) -> Any:
    """Return the channel index in `sample[channel_field]`, which may be a string of digits, or else "average"."""
    value = sample.get(channel_field)
    if value is None:
        return "average"
    return int(value) if isinstance(value, str) and value.isdecimal() else value


def _merge_clip_counts(corpus: ConcatIndex, clip_fields: list[str]) -> dict[str, _MediaCounts]:
    """Return `corpus.media`, with `CLIPS_FIELD` in place of `clip_fields`."""
    clip_counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for name in clip_fields:
        for attribute in corpus.media[name].keys() & {"sample_rates", "channels", "dtypes"}:
            clip_counts[attribute].update(corpus.media[name][attribute])
    media: dict[str, _MediaCounts] = {CLIPS_FIELD: clip_counts} if clip_fields else {}
    media.update((name, counts) for name, counts in corpus.media.items() if name not in clip_fields)
    return media


def _select_token_fields(corpus: ConcatIndex, available_fields: list[str], tokens: Tokens | None) -> list[str]:
    if not tokens or tokens.tokenizer is None:
        return []
    if tokens.chat:
        return ["tokens"]
    token_fields = [name for name, source in TOKEN_FIELDS.items() if source.text_field in available_fields]
    if not token_fields:
        remedy = ". Tokenize `messages` with Tokens(Chat(tokenizer))" if MESSAGES_FIELD in available_fields else ""
        raise SettingsError(f"{corpus}: tokens= is set, but no sample has a `text` or `target_text` field{remedy}")
    return token_fields


def _validate_unique_batch_keys(
    corpus: ConcatIndex,
    media: dict[str, _MediaCounts],
    other_keys: list[str],
    media_fields: list[str],
    token_fields: list[str],
) -> None:
    for name in media_fields:
        if {"dtypes", "sample_rates"} <= media[name].keys():
            raise SettingsError(
                f"{corpus}: batch key {name!r} is audio in some samples and an array in others. "
                "Exclude it with fields=, or store it as one type"
            )
    tensor_keys = [key for name in (*media_fields, *token_fields) for key in get_batch_keys(name)]
    for key, count in Counter([*other_keys, *tensor_keys]).items():
        if count > 1:
            raise SettingsError(
                f"{corpus}: batch key {key!r} would hold both a tensor and another field. Exclude one with fields="
            )


def _get_array_dtype(corpus: ConcatIndex, name: str, options: Fields) -> str:
    """Return a dtype of the widest kind that is stored under `name`."""
    counts = corpus.media[name]
    if len(counts["axes"]) > 1:
        raise SettingsError(
            f"{corpus}: the arrays {name!r} have different numbers of axes ({', '.join(counts['axes'])}). "
            "Exclude them with fields="
        )
    stored_kinds = {np.dtype(dtype).kind for dtype in counts["dtypes"]}
    dtypes = {"c": "complex64", "f": options.float_dtype, "i": options.int_dtype, "u": options.int_dtype, "b": "bool"}
    return next(dtype for kind, dtype in dtypes.items() if kind in stored_kinds)


def _get_sample_rate(
    corpus: ConcatIndex, name: str, counts: _MediaCounts, config: DatasetConfig, is_loaded: bool
) -> int:
    stored_rates = sorted(map(int, counts["sample_rates"]))
    requested_rate = config.sample_rate.get(name) if isinstance(config.sample_rate, Mapping) else config.sample_rate
    if len(stored_rates) > 1 and not requested_rate and is_loaded:
        raise SettingsError(
            f"{corpus}: {name!r} has several sample rates: {stored_rates}. Pass sample_rate= to resample"
        )
    return requested_rate or stored_rates[-1]


def _get_channel_count(corpus: ConcatIndex, name: str, counts: _MediaCounts, channel_selector: int | str) -> int | None:
    sample_counts = {int(channels): count for channels, count in counts["channels"].items()}
    if isinstance(channel_selector, int):
        missing_count = sum(count for channels, count in sample_counts.items() if channels <= channel_selector)
        if missing_count:
            raise SettingsError(
                f"{corpus}: {missing_count:,} samples have no channel {channel_selector} in {name!r} (channels start "
                "at 0). Use a lower channel_selector, or 'average'"
            )
    return max(sample_counts) if channel_selector == "all" else None
