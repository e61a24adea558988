"""Translate the config of NeMo's Lhotse data loader to shardio's schema."""

import math
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from shardio.config.config import Config
from shardio.config.documents import to_builtin_types
from shardio.config.layers import Layer
from shardio.config.nemo_keys import NemoReader, NemoSettings
from shardio.config.nemo_packing import translate_packing, translate_token_estimator
from shardio.config.nemo_sources import SourceTranslator, drop_none
from shardio.errors import SettingsError

if TYPE_CHECKING:
    from shardio.loading.dataset import Dataset

NemoConfig = str | os.PathLike[str] | Mapping[Any, Any]

_UNLIMITED_TOKENS = 10**9


def from_nemo_config(
    config: NemoConfig,
    *,
    tokenizer: Any = None,
    global_rank: int | None = None,
    section: str | None = None,
    **overrides: Any,
) -> Dataset:
    """Return the dataset that a NeMo config describes. A `Loader` over it uses its `num_workers` and `pin_memory`.

    Args:
        config: A mapping, an OmegaConf object or the path of a YAML file, with a complete model config or one section.
        tokenizer: A function, a NeMo, SentencePiece or Hugging Face tokenizer, or the name of one.
        global_rank: NeMo's name for `rank`.
        section: The section of a complete config to use, such as `"validation_ds"`. The default is `train_ds`.
        overrides: Keyword arguments of `Dataset`, such as `rank` and `world_size`.

    Raises:
        SettingsError: If the config sets a key that changes the data and that shardio does not implement.

    Example:
        dataset = shardio.from_nemo_config("configs/nemo.yaml")
    """
    if global_rank is not None and overrides.setdefault("rank", global_rank) != global_rank:
        raise SettingsError(f"rank={overrides['rank']} and global_rank={global_rank} differ. Pass only one of them")
    return Config([translate_nemo_layer(config, section)]).dataset(tokenizer=tokenizer, **overrides)


def translate_nemo_config(config: NemoConfig, section: str | None = None) -> Config:
    """Return a NeMo config as a shardio `Config`, to print with `to_yaml`, override with `load_config`, or build.

    Args:
        config: A mapping, an OmegaConf object or the path of a YAML file.
        section: The section of a complete model config to use. The default is `train_ds`.
    """
    return Config([translate_nemo_layer(config, section)])


def translate_nemo_layer(config: NemoConfig, section: str | None = None) -> Layer:
    reader = NemoReader(config)
    nemo = reader.read_settings(section)
    translator = SourceTranslator(reader, nemo)
    corpus = translator.translate_corpus()
    buffer_sizes = [size for size in (nemo.shuffle_buffer_size, nemo.bucket_buffer_size) if size is not None]
    settings = drop_none(
        corpus=corpus["corpus"] if corpus.keys() == {"corpus"} else corpus,
        **_translate_budgets(nemo, translator.has_audio, reader),
        **(_translate_audio_settings(nemo, translator) if translator.has_audio else {}),
        custom_field_filter=nemo.custom_field_filter or None,
        fields=drop_none(alt_text=True, metadata_only=nemo.metadata_only or None),
        shuffle=nemo.shuffle,
        shuffle_buffer_size=max(buffer_sizes, default=None),
        seed=nemo.seed if isinstance(nemo.seed, int) else 0,
        drop_last=nemo.drop_last,
        cuda_expandable_segments=nemo.cuda_expandable_segments,
        loader={"num_workers": nemo.num_workers, "pin_memory": nemo.pin_memory},
    )
    if reader.ignored_keys:
        warnings.warn(f"{reader.name}: these keys are ignored: {', '.join(reader.ignored_keys.values())}", stacklevel=3)
    return Layer(f"{reader.name}, as translated", os.getcwd(), to_builtin_types(settings, reader.name))


def _translate_budgets(nemo: NemoSettings, has_audio: bool, reader: NemoReader) -> dict[str, Any]:
    """As in NeMo, `bucket_batch_size` replaces every other budget, and multimodal sampling those in seconds."""
    bins: Any = nemo.bucket_duration_bins
    batch_sizes = nemo.bucket_batch_size
    is_multimodal = nemo.use_multimodal_sampling
    if batch_sizes and not bins:
        raise reader.create_error("bucket_batch_size", "it requires bucket_duration_bins")

    settings = {} if batch_sizes else drop_none(batch_size=nemo.batch_size)
    if not batch_sizes and not is_multimodal:
        quadratic_duration = nemo.quadratic_duration if nemo.batch_duration else None
        settings |= drop_none(batch_duration=nemo.batch_duration, quadratic_duration=quadratic_duration)
        if nemo.batch_tokens:
            reader.ignored_keys["batch_tokens"] = "batch_tokens (without use_multimodal_sampling)"
    tokens: dict[str, Any] = {}
    if is_multimodal:
        tokens, bins = _translate_multimodal_budget(nemo, has_audio, reader)
    elif translate_token_estimator(nemo, reader):
        reader.ignored_keys["audio_token_estimator"] = "audio_token_estimator (without use_multimodal_sampling)"
    if not (settings or batch_sizes or (is_multimodal and nemo.batch_tokens)):
        alternative = "batch_tokens" if is_multimodal else "batch_duration"
        raise reader.create_error("batch_size", f"a value is required for it, {alternative} or bucket_batch_size")
    if has_audio:
        tokens |= _translate_token_filters(nemo, reader)
    tokens |= translate_packing(nemo, reader)
    if tokens.get("packed"):
        bins = None  # Packs have no padding for bins to reduce.

    if bins:
        has_last_bound = bool(batch_sizes) or isinstance(bins[0], tuple)
        settings["buckets"] = drop_none(
            bins=bins,
            batch_sizes=batch_sizes,
            in_tokens=_has_total_length_bins(nemo) or None,
            drop_outliers=has_last_bound or None,
        )
    elif nemo.use_bucketing and not nemo.shuffle:  # Shuffled samples are sorted by length, which bins cannot improve.
        settings["num_buckets"] = nemo.num_buckets
    if nemo.max_tokens < math.inf:
        if nemo.max_tokens != tokens.get("batch_tokens") or nemo.quadratic_factor:
            problem = "this would change the data, and shardio implements it only if it equals batch_tokens"
            raise reader.create_error("max_tokens", f"{problem}, without quadratic_factor. Set it to that, or to null")
        settings["buckets"] = settings.get("buckets", {}) | {"drop_outliers": True}
    return settings | drop_none(tokens=tokens or None)


def _translate_multimodal_budget(nemo: NemoSettings, has_audio: bool, reader: NemoReader) -> tuple[dict[str, Any], Any]:
    """Return the settings of `Tokens`, and the bins. A bound on the audio alone is converted to seconds."""
    bins: Any = nemo.bucket_duration_bins
    seconds_per_token = nemo.token_equivalent_duration if has_audio else None
    subsampling = translate_token_estimator(nemo, reader) if has_audio else None
    if subsampling and bins and not seconds_per_token and not _has_total_length_bins(nemo):
        raise reader.create_error("token_equivalent_duration", "it is required to convert the bins to seconds")
    if has_audio and not (seconds_per_token or subsampling) and (bins or nemo.batch_tokens):
        raise reader.create_error("token_equivalent_duration", "use_multimodal_sampling requires it to measure audio")
    tokens = {}
    if nemo.batch_tokens and not nemo.bucket_batch_size:
        tokens = drop_none(batch_tokens=nemo.batch_tokens, quadratic_factor=nemo.quadratic_factor)
    if not (bins or tokens):
        return tokens, bins
    tokens = (
        drop_none(
            batch_tokens=_UNLIMITED_TOKENS,  # Bins need only the next two settings, but those require a budget.
            token_equivalent_duration=None if subsampling else seconds_per_token,
            audio_token_count=subsampling,
            cost_mode="sum" if nemo.measure_total_length else "input",
        )
        | tokens
    )
    if not seconds_per_token or _has_total_length_bins(nemo):
        return tokens, bins
    return tokens, [
        (bound[0] * seconds_per_token, *bound[1:]) if isinstance(bound, tuple) else bound * seconds_per_token
        for bound in bins or ()
    ]


def _has_total_length_bins(nemo: NemoSettings) -> bool:
    """2D bins bound the input and the output separately, whatever `measure_total_length` is."""
    bins = nemo.bucket_duration_bins
    return bool(bins and nemo.use_multimodal_sampling and nemo.measure_total_length and not isinstance(bins[0], tuple))


def _translate_token_filters(nemo: NemoSettings, reader: NemoReader) -> dict[str, Any]:
    filter_bins: Any = nemo.filter_duration_bins
    max_tps = nemo.max_tps
    if filter_bins is not None and (not filter_bins or list(filter_bins) != sorted(filter_bins)):
        raise reader.create_error("filter_duration_bins", "expected a non-empty, ascending list of [seconds, tokens]")
    if isinstance(max_tps, tuple):
        if len(max_tps) != len(filter_bins or ()):
            raise reader.create_error("max_tps", "max_tps must be a number, or one per bin of filter_duration_bins")
        filter_bins = [
            (*bounds, min(rate, _UNLIMITED_TOKENS)) for bounds, rate in zip(filter_bins or (), max_tps, strict=True)
        ]
        max_tps = math.inf
    rate_bounds = _translate_bounds("tps", nemo.min_tps, max_tps) if nemo.pretokenize else {}
    return rate_bounds | drop_none(filter_bins=filter_bins)


def _translate_audio_settings(nemo: NemoSettings, translator: SourceTranslator) -> dict[str, Any]:
    return {
        **_translate_bounds("duration", nemo.min_duration, nemo.max_duration),
        "validation_status": nemo.keep,
        "sample_rate": nemo.sample_rate,
        "channel_selector": nemo.channel_selector,
        "transforms": [{name: settings} for name, settings in _iterate_transforms(nemo, translator)] or None,
    }


def _translate_bounds(name: str, minimum: float, maximum: float) -> dict[str, Any]:
    bounds = {}
    if minimum > 0:
        bounds[f"min_{name}"] = minimum
    if maximum < math.inf:
        bounds[f"max_{name}"] = maximum
    return bounds


def _iterate_transforms(nemo: NemoSettings, translator: SourceTranslator) -> Iterator[tuple[str, dict[str, Any]]]:
    crop_settings = {"keep_excessive_supervisions": nemo.keep_excessive_supervisions}
    if nemo.noise_path:
        source = translator.translate_auxiliary_corpus("noise_path")
        yield "AddNoise", {"source": source, "snr_db": nemo.noise_snr, "probability": nemo.noise_mix_prob}
    if nemo.perturb_speed:
        yield "Speed", {"factors": [0.9, 1.0, 1.1]}
    if nemo.truncate_duration is not None:
        yield "Truncate", {"duration": nemo.truncate_duration, "offset_type": nemo.truncate_offset_type} | crop_settings
    if nemo.cut_into_windows_duration is not None:
        yield (
            "Windows",
            drop_none(duration=nemo.cut_into_windows_duration, hop=nemo.cut_into_windows_hop) | crop_settings,
        )
    if nemo.concatenate_samples:
        concatenate_settings = {
            "gap_seconds": nemo.concatenate_gap_seconds,
            "duration_factor": nemo.concatenate_duration_factor,
            "merge_supervisions": nemo.concatenate_merge_supervisions,
            "lufs": nemo.db_norm,
        }
        yield "Concatenate", concatenate_settings
    if nemo.rir_enabled:
        source = translator.translate_auxiliary_corpus("rir_path") if nemo.rir_path else None
        yield "Reverb", drop_none(source=source, probability=nemo.rir_prob)
