"""`load_config` and `Config`: validated settings that build a `Dataset` or a `Loader`."""

import os
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from shardio.config.documents import format_yaml
from shardio.config.layers import KeyPath, Layer, LayerStack, read_layer
from shardio.config.schema import LoaderSettings, build_keywords, get_setting_types
from shardio.config.tokenizers import TokenizerName, resolve_tokenizer
from shardio.dataset.chat import Chat
from shardio.dataset.config import Buckets, DatasetConfig, Tokens
from shardio.dataset.field_condition import FieldCondition
from shardio.dataset.filters import Filter, OptionalFilter
from shardio.dataset.sample_index import SampleIndex, build_sample_index
from shardio.errors import SettingsError
from shardio.redaction import redact_setting
from shardio.storage import StorageOptions
from shardio.tuning.bins import estimate_dataset_bins
from shardio.validation import PositiveInt, validate_value

if TYPE_CHECKING:
    from shardio.loading.dataset import Dataset
    from shardio.loading.loader import Loader


class Config:
    """The merged and validated layers of a config. `load_config` returns one.

    Keyword arguments of its methods override its settings, and can be any Python objects.
    """

    def __init__(self, layers: Sequence[Layer], *, sampling_only: bool = False) -> None:
        """With `sampling_only`, the settings that require torch are skipped, and only `build_index` can be used."""
        self._stack = LayerStack(layers)
        self._sampling_only = sampling_only
        self._keywords = build_keywords(self._stack, sampling_only)

    def __repr__(self) -> str:
        return f"<Config of {', '.join(layer.name for layer in self._stack.layers)}>"

    @property
    def settings(self) -> dict[str, Any]:
        """The merged settings as plain data with absolute paths, without `storage_options` or credentials in URLs."""
        return {key: redact_setting(value) for key, value in self._stack.merged.items() if key != "storage_options"}

    def get(self, key: str) -> Any:
        """Return the value of a dotted key such as `"buckets.bins"`, or None if no layer sets it."""
        value: Any = self._stack.merged
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return value

    def to_yaml(self) -> str:
        """Return `settings` as a YAML document."""
        return format_yaml(self.settings)

    def dataset(self, corpus: Any = None, *, tokenizer: Any = None, **overrides: Any) -> Dataset:
        """Build the dataset. The settings under `loader` become the defaults of a `Loader` over it.

        Args:
            corpus: Overrides the config's corpus.
            tokenizer: Overrides the tokenizer, and keeps the other settings under `tokens`.
            overrides: Keyword arguments of `Dataset`.
        """
        from shardio.loading.dataset import Dataset
        from shardio.loading.device import use_expandable_segments

        if corpus is not None:
            overrides["corpus"] = corpus
        settings = self._keywords | overrides
        if settings.get("cuda_expandable_segments"):
            try:
                use_expandable_segments()
            except SettingsError:
                warnings.warn("cuda_expandable_segments has no effect: CUDA is already initialized", stacklevel=2)
        keywords = self._resolve_dataset_keywords(tokenizer, overrides)
        with self._add_error_location((), self._keywords.keys() - overrides.keys()):
            dataset = Dataset(**keywords)
        dataset.loader_defaults = self._keywords.get("loader", {}) | (overrides.get("loader") or {})
        return dataset

    def loader(self, corpus: Any = None, **overrides: Any) -> Loader:
        """Build the dataset and a loader over it. Each keyword argument goes to the one that has that parameter."""
        import torch

        from shardio.loading.loader import Loader

        loader_overrides = {key: overrides.pop(key) for key in get_setting_types(LoaderSettings) if key in overrides}
        dataset = self.dataset(corpus, **overrides)
        configured = {key: value for key, value in dataset.loader_defaults.items() if key not in loader_overrides}
        dataset.loader_defaults = configured  # An override of None must not fall back to the config.
        device = configured.get("device")
        if device is not None and torch.device(device).type == "cuda" and not torch.cuda.is_available():
            raise self._stack.create_error(("loader", "device"), "this machine has no CUDA device")
        with self._add_error_location(("loader",), configured.keys()):
            return Loader(dataset, **configured, **loader_overrides)

    def build_index(self, **overrides: Any) -> SampleIndex:
        keywords = self._resolve_dataset_keywords(None, overrides)
        with self._add_error_location((), self._keywords.keys() - overrides.keys()):
            return build_sample_index(DatasetConfig(**keywords))

    def add_layer(self, settings: Mapping[str, Any]) -> Config:
        return Config([*self._stack.layers, read_layer(settings)], sampling_only=self._sampling_only)

    def _resolve_dataset_keywords(self, tokenizer: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments of `DatasetConfig`. This replaces the keys that only a config has."""
        keywords = self._keywords | dict(overrides)
        keywords.pop("loader", None)
        keywords.pop("cuda_expandable_segments", None)
        if "corpus" not in keywords:
            raise self._stack.create_error((), "the key 'corpus' is missing")

        tokens = keywords.get("tokens")
        if tokenizer is not None or isinstance(getattr(tokens, "tokenizer", None), TokenizerName):
            function = self._load_tokenizer(tokenizer, tokens, keywords.get("storage_options"))
            keywords["tokens"] = replace(tokens, tokenizer=function) if isinstance(tokens, Tokens) else function

        filters = self._build_field_conditions(keywords.pop("custom_field_filter", None) or {})
        status = keywords.pop("validation_status", None)
        if status is not None:
            filters.append(OptionalFilter(f"validation_status in [None, {status!r}]"))
        keywords["filters"] = [*filters, *validate_value("filters", keywords.get("filters"), Sequence[Any])]

        bin_count = keywords.pop("num_buckets", None)
        buckets = keywords.get("buckets") or Buckets()
        if bin_count is not None and not buckets.bins:
            with self._add_error_location((), self._keywords.keys() - overrides.keys()):
                bin_count = validate_value("num_buckets", bin_count, PositiveInt)
                bins = estimate_dataset_bins(build_sample_index(DatasetConfig(**keywords)), bin_count)
            keywords["buckets"] = replace(buckets, bins=bins)
        return keywords

    def _build_field_conditions(self, conditions: Mapping[str, Any]) -> list[Filter]:
        filters: list[Filter] = []
        for field, condition in conditions.items():
            try:
                filters.append(FieldCondition(field, condition))
            except SettingsError as error:
                raise self._stack.create_error(("custom_field_filter", field), error) from None
        return filters

    def _load_tokenizer(
        self, override: Any, tokens: Any, storage_options: StorageOptions | None
    ) -> Chat | Callable[..., Any]:
        placeholder = getattr(tokens, "tokenizer", None)
        if not isinstance(placeholder, TokenizerName):
            return resolve_tokenizer(override, storage_options)
        if override is not None:
            return resolve_tokenizer(override, storage_options, placeholder.chat_settings)
        if not placeholder.name:
            problem = "a tokenizer is required. Set tokens.tokenizer, or pass tokenizer="
            raise self._stack.create_error(("tokens",), problem)
        try:
            return resolve_tokenizer(placeholder.name, storage_options, placeholder.chat_settings)
        except SettingsError as error:
            is_chat_setting = error.parameter in (placeholder.chat_settings or ())
            key = ("tokens", "chat", str(error.parameter)) if is_chat_setting else ("tokens", "tokenizer")
            raise self._stack.create_error(key, error) from None

    @contextmanager
    def _add_error_location(self, parent_key: KeyPath, configured_keys: Collection[str]) -> Iterator[None]:
        """Add the file and key to an error about one of `configured_keys`."""
        try:
            yield
        except SettingsError as error:
            if error.parameter and error.parameter in configured_keys:
                raise self._stack.create_error((*parent_key, error.parameter), error) from None
            raise


def load_config(*layers: str | os.PathLike[str] | Mapping[str, Any] | Config) -> Config:
    """Read, merge and validate settings. Each layer overrides those before it.

    Args:
        layers: Paths or URLs of YAML files, mappings, other configs, and overrides such as `"buckets.pad_to_bin=true"`.

    Raises:
        SettingsError: If a key is unknown or a value is invalid. The message names the file and the key.

    Example:
        loader = shardio.load_config("configs/asr.yaml", "batch_duration=120").loader()
    """
    flat_layers: list[Layer] = []
    for layer in layers or [{}]:
        flat_layers += layer._stack.layers if isinstance(layer, Config) else [read_layer(layer)]
    return Config(flat_layers)
