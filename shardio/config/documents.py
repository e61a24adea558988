"""Read and write YAML as plain data. A document can hold credentials, so no error message quotes its values."""

import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import yaml

from shardio.errors import SettingsError
from shardio.redaction import redact_credentials
from shardio.storage import open_parent_store

MAX_BYTES = 16 * 2**20
MAX_VALUES = 1_000_000
MAX_DEPTH = 100

# A long scalar counts as several values, because each alias of it is a copy.
_CHARACTERS_PER_VALUE = 64
_INTEGER_PATTERN = r"(0|[1-9]\d{0,99}|[1-9]\d{0,2}(_\d{3})+)"
# These replace the rules of YAML 1.1, under which `no`, `007`, `1:30`, `84_121123` and `2024-01-01` are not strings,
# and `1e3` is one.
_SCALAR_PATTERNS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": rf"[-+]?{_INTEGER_PATTERN}",
    "float": rf"[-+]?(({_INTEGER_PATTERN}(\.\d*)?|\.\d+)([eE][-+]?\d+)?|\.(inf|Inf|INF))",
    "merge": r"<<",
}


class _YamlLoader(yaml.CSafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [
            (f"tag:yaml.org,2002:{tag}", re.compile(rf"({pattern})\Z", re.ASCII))
            for tag, pattern in _SCALAR_PATTERNS.items()
        ]
    }


class _YamlDumper(yaml.SafeDumper):
    """Writes a list of numbers on one line, and quotes strings such as `1e3` that would be read back as numbers."""

    def represent_data(self, data: Any) -> Any:
        node = super().represent_data(data)
        if isinstance(node, yaml.SequenceNode):
            node.flow_style = all(isinstance(item, int | float) for item in data)
        elif isinstance(node, yaml.ScalarNode) and isinstance(data, str) and data[:1] in "+-.0123456789":
            node.style = "'"
        return node


def format_yaml(settings: Mapping[str, Any]) -> str:
    return yaml.dump(settings, Dumper=_YamlDumper, sort_keys=False, allow_unicode=True, width=120)


def read_document(path: str | os.PathLike[str]) -> Any:
    store, file_name = open_parent_store(path)
    redacted_url = redact_credentials(os.fspath(path))
    if store.get_status(file_name).size > MAX_BYTES:
        raise SettingsError(f"{redacted_url}: the file exceeds the limit of {MAX_BYTES // 2**20} MiB for a config")
    return parse_yaml(store.read_file(file_name), redacted_url)


def parse_yaml(text: str | bytes, location: str) -> Any:
    """Return `text` as plain data. Error messages start with `location`."""
    try:
        _StructureValidator().validate_document(text)
        return to_builtin_types(yaml.load(text, _YamlLoader), location)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        if error.problem_mark and _has_tab_indentation(text, error.problem_mark.line):
            raise SettingsError(
                f"{location}{line}: the indentation has a tab, which YAML does not allow. Replace it with spaces"
            ) from None
        problem = re.sub(r"(?<=tag) '.*", "", error.problem or "")  # A password that starts with ! is parsed as a tag.
        raise SettingsError(f"{location}{line}: {' '.join(filter(None, [problem, error.context]))}") from None
    except SettingsError:
        raise
    except (
        yaml.YAMLError,
        ValueError,
        LookupError,
        AttributeError,
        RecursionError,
    ):  # An invalid tag raises any of these.
        raise SettingsError(f"{location}: this is not YAML in UTF-8, or a value does not match its !!tag") from None


def _has_tab_indentation(text: str | bytes, line_index: int) -> bool:
    if isinstance(text, bytes):
        text = text.decode(json.detect_encoding(text), "replace")
    return any(re.match(r"[ -]*\t", line) for line in text.splitlines()[line_index : line_index + 1])


def to_builtin_types(value: Any, location: str, depth: int = 0) -> Any:
    """Return a copy of `value` that consists of dicts, lists, strings, numbers, booleans and None."""
    if depth > MAX_DEPTH:
        raise SettingsError(f"{location}: the config is nested more than {MAX_DEPTH} levels deep")
    if is_omegaconf(value):
        value = resolve_interpolations(value, location)
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {str(key): to_builtin_types(item, location, depth + 1) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return [to_builtin_types(item, location, depth + 1) for item in value]
    raise SettingsError(f"{location}: a config cannot hold a {type(value).__name__}. Pass objects to .dataset()")


def is_omegaconf(value: Any) -> bool:
    return "omegaconf" in sys.modules and sys.modules["omegaconf"].OmegaConf.is_config(value)


def resolve_interpolations(config: Any, location: str, key: str | None = None) -> Any:
    """Return the OmegaConf object `config`, or its value at `key`, as plain data."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        value = config if key is None else config[key]
        return OmegaConf.to_container(value, resolve=True, throw_on_missing=True) if is_omegaconf(value) else value
    except (OmegaConfBaseException, RecursionError) as error:
        full_key = getattr(error, "full_key", key)
        cause = redact_credentials(str(error).splitlines()[0])
        raise SettingsError(f"{location}: {full_key}: {cause}") from None


@dataclass(slots=True)
class _OpenCollection:
    anchor: str | None
    initial_value_count: int
    keys: set[str] | None
    """None for a list."""
    child_count: int = 0


class _StructureValidator:
    """Checks for duplicate keys and enforces the limits on parser events, so it builds no object and cannot recurse."""

    def __init__(self) -> None:
        self._stack = [_OpenCollection(None, 0, None)]
        self._value_count = 0
        self._value_counts_by_anchor: dict[str | None, int] = {}

    def validate_document(self, text: str | bytes) -> None:
        for event in yaml.parse(text, _YamlLoader):
            if isinstance(event, yaml.CollectionEndEvent):
                collection = self._stack.pop()
                self._value_counts_by_anchor[collection.anchor] = self._value_count - collection.initial_value_count
            elif isinstance(event, yaml.NodeEvent):
                self._record_key(event)
                self._count_values(event)
            if len(self._stack) > MAX_DEPTH:
                raise _create_event_error(event, f"the config is nested more than {MAX_DEPTH} levels deep")
            if self._value_count > MAX_VALUES:
                raise _create_event_error(event, f"the config has more than {MAX_VALUES:,} values, aliases included")

    def _record_key(self, event: yaml.NodeEvent) -> None:
        parent = self._stack[-1]
        if parent.keys is not None and parent.child_count % 2 == 0 and isinstance(event, yaml.ScalarEvent):
            if event.value in parent.keys:
                raise _create_event_error(event, f"duplicate key {event.value!r:.60}")
            parent.keys.add(event.value)
        parent.child_count += 1

    def _count_values(self, event: yaml.NodeEvent) -> None:
        if isinstance(event, yaml.CollectionStartEvent):
            keys: set[str] | None = set() if isinstance(event, yaml.MappingStartEvent) else None
            self._stack.append(_OpenCollection(event.anchor, self._value_count, keys))
            self._value_count += 1
            return
        if isinstance(event, yaml.ScalarEvent):
            self._value_counts_by_anchor[event.anchor] = 1 + len(event.value) // _CHARACTERS_PER_VALUE
        elif event.anchor not in self._value_counts_by_anchor:
            raise _create_event_error(event, "an alias has no preceding anchor. Quote a string that starts with *")
        self._value_count += self._value_counts_by_anchor[event.anchor]


def _create_event_error(event: Any, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
