"""Build settings objects from plain data. The schema is the signatures of `DatasetConfig`, `Loader` and their parts.

The shape of a value (mapping, list or scalar) selects the member of a union, so that a mistake gets one message with
one key. The objects then validate their own values.
"""

import inspect
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import is_dataclass
from functools import cache, reduce
from operator import or_
from types import ModuleType, NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from shardio import collators, transforms
from shardio.config.layers import KeyPath, LayerStack
from shardio.config.tokenizers import TokenizerName, is_path_like
from shardio.dataset.chat import Chat
from shardio.dataset.config import DatasetConfig, Tokens
from shardio.dataset.mix import Source
from shardio.dataset.schedule import Schedule
from shardio.errors import SettingsError
from shardio.length_transforms.lengths import LengthTransform
from shardio.redaction import redact_setting
from shardio.storage import urls
from shardio.validation import format_suggestion, validate_value

_Path = str | os.PathLike[str]


class LoaderSettings:
    """The type of the key `loader`. It represents `Loader`, whose import requires torch."""


class _BuiltInClass:
    """The type of a value that names a class of `package`, as `Name` or as `Name: {settings}`."""

    def __init__(self, package: ModuleType) -> None:
        self.package = package

    def find_class(self, name: str) -> Any:
        is_built_in = name in self.package.__all__ and is_dataclass(getattr(self.package, name))
        return getattr(self.package, name) if is_built_in else None


_AUXILIARY_CORPUS = _Path | Source | list[_Path | Source]
# The keys that only a config has, and those whose type in a config differs from their annotation. By class name.
_TYPE_OVERRIDES: dict[str, dict[str, Any]] = {
    "DatasetConfig": {
        "transforms": list[_BuiltInClass(transforms)],  # type: ignore[misc]
        "collate_fn": _BuiltInClass(collators),
        "num_buckets": int,
        "validation_status": str,
        "custom_field_filter": Mapping[str, Any],
        "cuda_expandable_segments": bool,
        "loader": LoaderSettings,
    },
    "Fields": {"names": str | list[str]},
    "Tokens": {"tokenizer": TokenizerName | None, "chat": Chat},
    "ImportOptions": {
        **dict.fromkeys(["audio_root", "key_file", "label_dir"], _Path),
        **dict.fromkeys(["tarred_audio_filepaths", "shar_files"], _Path | list[_Path]),
        "allow_commands": Callable,  # A config must not be able to run commands.
    },
    "AddNoise": {"source": _AUXILIARY_CORPUS},
    "Reverb": {"source": _AUXILIARY_CORPUS},
}
_SCALAR_DESCRIPTIONS: dict[Any, str] = {bool: "true or false", int: "an integer", float: "a number", str: "a string"}
_LENGTH_TRANSFORM_NAMES = [transform_class.__name__ for transform_class in get_args(LengthTransform)]
_NEMO_KEYS = ("model", "train_ds", "input_cfg", "manifest_filepath")


@cache
def get_setting_types(settings_class: Any) -> dict[str, Any]:
    """Return the type of each key that `settings_class` has in a config."""
    if settings_class is LoaderSettings:
        from shardio.loading.loader import Loader

        hints = get_type_hints(Loader.__init__)
        return {name: hint for name, hint in hints.items() if name not in ("dataset", "return")}
    hints = get_type_hints(settings_class)
    types = {name: hints[name] for name in inspect.signature(settings_class).parameters}
    if settings_class is Chat:  # It wraps `tokens.tokenizer`.
        del types["tokenizer"]
    return types | _TYPE_OVERRIDES.get(settings_class.__name__, {})


def build_keywords(stack: LayerStack, sampling_only: bool) -> dict[str, Any]:
    """Return the keyword arguments of `Dataset`, with those of `Loader` under "loader". This normalizes `stack`.

    `sampling_only` skips the settings that cannot affect the sampler, so that torch is not imported.
    """
    settings = stack.merged
    if sampling_only:
        settings = {key: value for key, value in settings.items() if key not in ("loader", "collate_fn")}
    keywords = _SettingsBuilder(stack, sampling_only).build_keywords(DatasetConfig, settings, ())
    if sampling_only and "transforms" in keywords:
        keywords["transforms"] = [transform for transform in keywords["transforms"] if transform is not None]
    return keywords


class _SettingsBuilder:
    def __init__(self, stack: LayerStack, sampling_only: bool) -> None:
        self._stack = stack
        self._sampling_only = sampling_only

    def build_keywords(self, settings_class: Any, settings: dict[str, Any], key: KeyPath) -> dict[str, Any]:
        """A null selects the default, unless None is a valid value of that setting."""
        types = get_setting_types(settings_class)
        for name in settings:
            if name not in types:
                raise self._stack.create_error((*key, name), f"unknown key. {_suggest_key(name, settings_class)}")
        return {
            name: self._build_value(types[name], value, (*key, name))
            for name, value in settings.items()
            if value is not None or NoneType in _get_union_members(types[name])
        }

    def _build_value(self, annotation: Any, value: Any, key: KeyPath) -> Any:
        members = _get_union_members(annotation)
        if Any in members or (value is None and NoneType in members):
            return value
        if isinstance(annotation, _BuiltInClass):
            return self._build_built_in(annotation, value, key)
        if TokenizerName in members and isinstance(value, str):
            is_path = is_path_like(value) or os.path.exists(self._to_absolute(value, key))
            return TokenizerName(self._normalize_path(value, key) if is_path else value)
        if Schedule in members and isinstance(value, dict) and "points" not in value:
            points = {name: item for name, item in value.items() if name != "interpolate"}
            value = {"points": points, "interpolate": value.get("interpolate", False)}
            self._stack.set_value(key, value)
        if isinstance(value, dict):
            if settings_classes := list(filter(_is_settings_class, members)):
                settings_class = max(settings_classes, key=lambda member: _score_schema_match(value, member))
                return self._build_object(settings_class, value, key)
            if mapping_type := next(filter(_is_mapping_type, members), None):
                item_type = get_args(mapping_type)[1]
                return {name: self._build_value(item_type, item, (*key, name)) for name, item in value.items()}
        elif isinstance(value, list):
            if item_types := [get_args(member)[0] for member in members if _is_list_type(member)]:
                item_type = reduce(or_, item_types)
                return tuple(self._build_value(item_type, item, (*key, index)) for index, item in enumerate(value))
        elif isinstance(value, str) and value and os.PathLike[str] in members:
            return self._normalize_path(value, key)
        elif (scalar := _parse_scalar(value, list(filter(_is_scalar_type, members)))) is not None:
            if key == ("loader", "device"):
                self._validate_device(scalar, key)
            self._stack.set_value(key, scalar)
            return scalar
        raise self._stack.create_error(key, _format_type_error(members, None if key[0] == "storage_options" else value))

    def _build_built_in(self, annotation: _BuiltInClass, value: Any, key: KeyPath) -> Any:
        if isinstance(value, str):
            value = {value: None}
        if not isinstance(value, dict) or len(value) != 1:
            problem = "expected one `Name`, or `Name: {setting: value}` with the settings indented under it"
            raise self._stack.create_error(key, problem)
        [(name, settings)] = value.items()
        if self._sampling_only and name in annotation.package.__all__ and name not in _LENGTH_TRANSFORM_NAMES:
            return None
        built_in_class = annotation.find_class(name)
        if built_in_class is None:
            suggestion = format_suggestion(name, filter(annotation.find_class, annotation.package.__all__))
            raise self._stack.create_error(key, f"{name!r:.60} is not built in. {suggestion}")
        return self._build_value(built_in_class, {} if settings is None else settings, (*key, name))

    def _build_object(self, settings_class: Any, settings: dict[str, Any], key: KeyPath) -> Any:
        keywords = self.build_keywords(settings_class, settings, key)
        if settings_class in (LoaderSettings, Chat):
            return keywords
        if settings_class is Tokens:  # The tokenizer can still be passed to `Config.dataset`.
            tokenizer = keywords.setdefault("tokenizer", TokenizerName(None))
            if "chat" in keywords:
                keywords["tokenizer"] = TokenizerName(tokenizer and tokenizer.name, keywords.pop("chat"))
        for name, parameter in inspect.signature(settings_class).parameters.items():
            if parameter.default is parameter.empty and name not in keywords:
                raise self._stack.create_error(key, f"the key {name!r} is missing")
        try:
            return settings_class(**keywords)
        except SettingsError as error:
            error_key = (*key, error.parameter) if error.parameter in settings else key
            raise self._stack.create_error(error_key, error) from None

    def _to_absolute(self, path: str, key: KeyPath) -> str:
        if "://" in path or path.startswith(("/", "~")):
            return path
        return urls.join(self._stack.find_layer(key).directory, path)

    def _normalize_path(self, path: str, key: KeyPath) -> str:
        absolute_path = self._to_absolute(path, key)
        self._stack.set_value(key, absolute_path)
        return absolute_path

    def _validate_device(self, name: str | int, key: KeyPath) -> None:
        import torch

        try:
            torch.device(name)
        except RuntimeError:
            raise self._stack.create_error(key, f"expected a device, such as cpu or cuda:0, got {name!r}") from None


def _parse_scalar(value: Any, scalar_types: list[Any]) -> Any:
    """Return `value` as one of `scalar_types`, or None. `no` can be a bool and `1e3` an int, but `true` no number."""
    if type(value) in scalar_types:
        return value
    if isinstance(value, bool) or not scalar_types:
        return None
    try:
        return validate_value("value", value, reduce(or_, scalar_types), strict=False)
    except SettingsError:
        return None


def _get_union_members(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _is_scalar_type(annotation: Any) -> bool:
    return annotation in _SCALAR_DESCRIPTIONS or get_origin(annotation) is Literal


def _is_settings_class(annotation: Any) -> bool:
    return annotation is LoaderSettings or (is_dataclass(annotation) and annotation is not TokenizerName)


def _is_mapping_type(annotation: Any) -> bool:
    origin = get_origin(annotation)
    return isinstance(origin, type) and issubclass(origin, Mapping)


def _is_list_type(annotation: Any) -> bool:
    origin = get_origin(annotation)
    return isinstance(origin, type) and issubclass(origin, Collection) and not issubclass(origin, Mapping)


def _score_schema_match(settings: dict[str, Any], settings_class: Any) -> tuple[bool, int]:
    """The first parameter of a class identifies it. If that key is misspelled, the count of other matches does."""
    names = list(get_setting_types(settings_class))
    return names[0] in settings, len(settings.keys() & names)


def _suggest_key(name: str, settings_class: Any) -> str:
    """A valid key at the wrong level is more likely than a misspelling."""
    if settings_class is DatasetConfig and name in _NEMO_KEYS:
        return "For a NeMo config, use shardio.from_nemo_config or --nemo-config"
    types = get_setting_types(settings_class)
    for parent_name, annotation in types.items():
        child_classes = filter(_is_settings_class, _get_union_members(annotation))
        if any(name in get_setting_types(child_class) for child_class in child_classes):
            return f"Did you mean '{parent_name}.{name}'?"
    if name in get_setting_types(DatasetConfig):
        return f"Did you mean {name!r} at the top level?"
    return format_suggestion(name, [*types, "sources"] if settings_class is Source else types)


def _describe_type(annotation: Any) -> str | None:
    if get_origin(annotation) is Literal:
        return " or ".join(map(repr, get_args(annotation)))
    if _is_settings_class(annotation) or _is_mapping_type(annotation):
        return "a mapping"
    if _is_list_type(annotation):
        return "a list"
    return _SCALAR_DESCRIPTIONS.get(str if annotation is TokenizerName else annotation)


def _format_type_error(members: tuple[Any, ...], value: Any) -> str:
    """A `value` of None is omitted from the message."""
    descriptions = dict.fromkeys(filter(None, map(_describe_type, members)))
    if not descriptions:
        return "a config cannot set this. Pass it from Python"
    message = f"expected {' or '.join(descriptions)}"
    if value is None:
        return message
    if isinstance(value, dict | list):
        return f"{message}, got {'a mapping' if isinstance(value, dict) else 'a list'}"
    return f"{message}, got {redact_setting(value)!r:.60}"
