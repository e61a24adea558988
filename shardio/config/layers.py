"""Merge files, mappings and `a.b=value` overrides, and keep track of the layer that each value came from."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shardio.config.documents import parse_yaml, read_document, to_builtin_types
from shardio.errors import SettingsError
from shardio.redaction import redact_credentials
from shardio.storage import urls

KeyPath = tuple[str | int, ...]

OVERRIDE_PATTERN = re.compile(r"([\w-]+(?:\.[\w-]+)*) *=(.*)", re.DOTALL)
# Shorthand forms are expanded before merging, so that overriding `fields.metadata_only` keeps a list under `fields`.
_SHORTHAND_KEYS = {"fields": "names", "tokens": "tokenizer"}


class Layer(NamedTuple):
    name: str
    directory: str
    """The base of its relative paths."""
    settings: dict[str, Any]


def read_layer(source: str | os.PathLike[str] | Mapping[str, Any]) -> Layer:
    """Return the layer for a mapping, an override, or the path or URL of a YAML file."""
    directory = os.getcwd()
    override = OVERRIDE_PATTERN.fullmatch(source) if isinstance(source, str) and not os.path.exists(source) else None
    if override:
        name = "an override"
        dotted_key, text = override.groups()
        settings = parse_yaml(text, f"the override of {dotted_key}")
        for part in reversed(dotted_key.split(".")):
            settings = {part: settings}
        settings = to_builtin_types(settings, name)
    elif isinstance(source, str | os.PathLike):
        path = os.fspath(source)
        name = redact_credentials(path)
        directory = urls.split(urls.to_absolute(path))[0]
        document = read_document(path)
        settings = {} if document is None else document
    else:
        name = "the config"
        settings = to_builtin_types(source, name)
    if not isinstance(settings, dict):
        raise SettingsError(f"{name}: a config must be a mapping of `key: value`, got a {type(settings).__name__}")
    for key, inner_key in _SHORTHAND_KEYS.items():
        if isinstance(settings.get(key), str | list):
            settings[key] = {inner_key: settings[key]}
    return Layer(name, directory, settings)


class LayerStack:
    def __init__(self, layers: Sequence[Layer]) -> None:
        self.layers = layers
        self.merged: dict[str, Any] = {}
        for layer in layers:
            self.merged = _merge_values(self.merged, to_builtin_types(layer.settings, layer.name), layer.name, ())

    def find_layer(self, key: KeyPath) -> Layer:
        """Return the last layer that sets `key`, or else the last that sets its nearest parent."""
        return max(self.layers[::-1], key=lambda layer: _count_matching_parts(layer.settings, key))

    def set_value(self, key: KeyPath, value: Any) -> None:
        """Replace a merged value with its normalized form, such as an absolute path."""
        parent: Any = self.merged
        for part in key[:-1]:
            parent = parent[part]
        parent[key[-1]] = value

    def create_error(self, key: KeyPath, problem: object) -> SettingsError:
        parts = [self.find_layer(key).name, _format_key(key), str(problem)]
        return SettingsError(": ".join(filter(None, parts)), parameter=_format_key(key) or None)


def _merge_values(base: Any, override: Any, layer_name: str, key: KeyPath) -> Any:
    """Mappings are merged, and a mapping with indices as keys changes the items of a list. Anything else replaces."""
    if not isinstance(override, dict):
        return override
    if isinstance(base, dict):
        is_other_collator = key == ("collate_fn",) and override.keys() != base.keys()
        if is_other_collator:
            return override
        return base | {
            part: _merge_values(base.get(part), value, layer_name, (*key, part)) for part, value in override.items()
        }
    if not isinstance(base, list) or not override or not all(map(str.isdecimal, override)):
        return override
    for part, value in override.items():
        index = int(part)
        if index >= len(base):
            location = f"{layer_name}: {_format_key((*key, part))}"
            raise SettingsError(
                f"{location}: the index is out of range. The list has {len(base)} items, counted from 0"
            )
        base[index] = _merge_values(base[index], value, layer_name, (*key, part))
    return base


def _count_matching_parts(value: Any, key: KeyPath) -> int:
    """Return the length of the longest prefix of `key` that exists in `value`."""
    for depth, part in enumerate(key):
        if isinstance(value, dict) and str(part) in value:
            value = value[str(part)]
        elif isinstance(value, list) and isinstance(part, int) and part < len(value):
            value = value[part]
        else:
            return depth
    return len(key)


def _format_key(key: KeyPath) -> str:
    return ".".join(map(str, key))
