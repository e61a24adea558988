"""Translate the data sources of a NeMo config to the config form of `Source` and `Mix`."""

import os
from contextlib import suppress
from fractions import Fraction
from typing import Any, NamedTuple

from shardio.config.documents import read_document, to_builtin_types
from shardio.config.nemo_keys import SOURCE_KEYS, TAR_KEYS, NemoReader, NemoSettings
from shardio.config.nemo_paths import CONVERSATION_TYPES, KEYS_BY_TYPE, Entry, PathTranslator
from shardio.redaction import redact_credentials
from shardio.storage import urls
from shardio.validation import format_suggestion, to_tuple, validate_value

_TYPE_BY_SOURCE_KEY = {
    "input_cfg": "group",
    "shar_path": "lhotse_shar",
    "cuts_path": "lhotse",
    "manifest_filepath": "nemo",
}
_INHERITED_KEYS = ("text_field", "lang_field")
_TAG_BY_LANGUAGE_KEY = {"language": "lang", "source_language": "lang", "target_language": "target_lang"}
# Each of these is an optimization in NeMo, or is set for the complete dataset in shardio.
_UNUSED_KEYS = ("shuffle", "duration_field", "sampling_rate", "token_equivalent_duration", "reweight_temperature")
_PROMPT_TAGS = ("system_prompt", "context")
_AUDIO_MARKERS = ("<sound>", "<speech>", "<audio>")
_MAX_DEPTH = 32
_MAX_ENTRIES = 100_000
_MAX_REPETITIONS = 10**6


class _Scope(NamedTuple):
    """What an entry inherits from the groups around it."""

    tags: Entry
    depth: int = 0
    repetitions: Fraction = Fraction(1)
    temperatures: float | tuple[float, ...] = 1.0
    """One value for all levels, or one for each level from this one down."""
    directory: str | None = None
    """That of the YAML file in which the entry is, unless that is the config itself."""


class SourceTranslator:
    """In its methods, `prefix` is the dotted key of an entry, for error messages.

    Attributes:
        has_audio: Whether any entry that has been translated has audio.
    """

    def __init__(self, reader: NemoReader, nemo: NemoSettings) -> None:
        self._reader = reader
        self._nemo = nemo
        self._paths = PathTranslator(reader)
        self._entry_count = 0
        self._level_count = 0
        self._weight_key: str | None = None
        self._has_repetitions = nemo.sampling_mode == "finite_epochs"
        self.has_audio = False

    def translate_corpus(self) -> Entry:
        corpus = self._translate_entry(_add_entry_type(vars(self._nemo)), "", _Scope({}))
        if self._has_repetitions and self._weight_key:
            problem = "it cannot be combined with repetitions or sampling_mode=finite_epochs. Use repetitions alone"
            raise self._reader.create_error(self._weight_key, problem)
        if not corpus:
            raise self._reader.create_error("input_cfg", "at least one entry needs repetitions or a weight above 0")
        temperatures = self._nemo.reweight_temperature
        if temperatures != 1 and not self._nemo.input_cfg:
            self._reader.ignored_keys["reweight_temperature"] = "reweight_temperature (without input_cfg)"
        elif isinstance(temperatures, tuple) and len(temperatures) != self._level_count:
            problem = f"expected one value, or one for each of the {self._level_count} levels, got {len(temperatures)}"
            raise self._reader.create_error("reweight_temperature", problem)
        return corpus

    def translate_auxiliary_corpus(self, key: str) -> Any:
        """Translate `noise_path` or `rir_path`."""
        value = getattr(self._nemo, key)
        if isinstance(value, str):
            if not value.endswith((".yaml", ".yml")):
                return self._reader.resolve_path(value)
            value = {"input_cfg": value}
        elif not isinstance(value, dict):
            value = {"cuts_path": value}
        entry = _add_entry_type(self._reader.read_values(value, [*SOURCE_KEYS, *TAR_KEYS], f"{key}.", _UNUSED_KEYS))
        corpus = SourceTranslator(self._reader, NemoSettings())._translate_entry(entry, f"{key}.", _Scope({}))
        sources = corpus.get("sources", [corpus])
        if any("sources" in source for source in sources) or len({source.get("weight") for source in sources}) > 1:
            raise self._reader.create_error(key, "clips are sampled uniformly, so list them without weights or groups")
        return [{name: item for name, item in source.items() if name != "weight"} for source in sources]

    def _translate_entry(self, entry: Entry, prefix: str, scope: _Scope) -> Entry:
        """Return an empty mapping for a disabled entry. In NeMo the tags of a group override those inside it."""
        tags = entry.get("tags") or {}
        if not isinstance(tags, dict):
            raise self._reader.create_error(f"{prefix}tags", f"expected a mapping, got a {type(tags).__name__}")
        repetitions = scope.repetitions * self._parse_repetitions(entry, prefix)
        if not repetitions:
            return {}
        scope = scope._replace(tags=tags | scope.tags, repetitions=repetitions)
        self.has_audio |= entry["type"] not in ("group", "txt", "txt_pair")
        if entry["type"] in CONVERSATION_TYPES:
            self._validate_conversation_entry(entry, prefix, scope)
        if entry["type"] == "group":
            result = self._translate_group(entry, prefix, scope)
        else:
            shared = _translate_shared_settings(entry, scope)
            sources = [_merge_source_settings(source, shared) for source in self._paths.translate_paths(entry, prefix)]
            sources = self._resolve_weights(sources, prefix + KEYS_BY_TYPE[entry["type"]][0])
            result = sources[0] if len(sources) == 1 else drop_none(sources=sources or None)
        return result and result | drop_none(weight=entry.get("weight"))

    def _validate_conversation_entry(self, entry: Entry, prefix: str, scope: _Scope) -> None:
        for name in _PROMPT_TAGS:
            if scope.tags.get(name):
                problem = "shardio does not add turns to stored conversations. Remove it, and add it to the template"
                raise self._reader.create_error(f"{prefix}tags.{name}", problem)
        for marker in to_tuple(entry.get("audio_placeholders")):
            if marker not in _AUDIO_MARKERS:
                problem = f"expected any of {', '.join(_AUDIO_MARKERS)}, got {marker!r:.40}. Replace it in the data"
                raise self._reader.create_error(f"{prefix}audio_placeholders", problem)

    def _parse_repetitions(self, entry: Entry, prefix: str) -> Fraction:
        value = entry.get("repetitions", 1)
        self._has_repetitions |= "repetitions" in entry
        with suppress(ValueError, ZeroDivisionError):
            # Going through float bounds the exponent, which Fraction would expand.
            repetitions = Fraction(str(value) if "/" in str(value) else str(float(str(value))))
            if 0 <= repetitions <= _MAX_REPETITIONS:
                return repetitions
        problem = f"expected a number or a fraction such as 3/2, from 0 to {_MAX_REPETITIONS:,}, got {value!r:.60}"
        raise self._reader.create_error(f"{prefix}repetitions", problem)

    def _resolve_weights(self, sources: list[Entry], key: str) -> list[Entry]:
        """With `force_finite`, NeMo reads each source once, so a positive weight affects only the order."""
        if any("weight" in source for source in sources):
            self._weight_key = key
        if not self._nemo.force_finite:
            return sources
        return [drop_none(**source | {"weight": None}) for source in sources if source.get("weight") != 0]

    def _translate_group(self, group: Entry, prefix: str, scope: _Scope) -> Entry:
        key = f"{prefix}input_cfg"
        members, directory = self._read_group_members(group.get("input_cfg"), key, scope.directory)
        self._entry_count += len(members)
        self._level_count = max(self._level_count, scope.depth + 1)
        if scope.depth >= _MAX_DEPTH or self._entry_count > _MAX_ENTRIES:
            problem = f"the limit is {_MAX_ENTRIES:,} entries, nested {_MAX_DEPTH} levels deep"
            raise self._reader.create_error("input_cfg", problem)
        temperature, inner_temperatures = self._split_temperatures(group, prefix, scope)
        scope = scope._replace(depth=scope.depth + 1, temperatures=inner_temperatures, directory=directory)
        inherited = {name: group[name] for name in _INHERITED_KEYS if name in group}
        sources = []
        for index, member in enumerate(members):
            member_prefix = f"{key}.{index}."
            entry_type = str(member.get("type"))
            if entry_type not in KEYS_BY_TYPE:
                problem = f"{entry_type!r:.60} is not supported. {format_suggestion(entry_type, KEYS_BY_TYPE)}"
                raise self._reader.create_error(f"{member_prefix}type", problem)
            known_keys = ["type", "weight", "repetitions", "tags", *_INHERITED_KEYS, *KEYS_BY_TYPE[entry_type]]
            values = drop_none(**self._reader.read_values(member, known_keys, member_prefix, _UNUSED_KEYS))
            sources.append(self._translate_entry(inherited | values, member_prefix, scope))
        sources = self._resolve_weights(list(filter(None, sources)), f"{key}: weight")
        if not sources:
            return {}
        return drop_none(
            sources=sources, temperature=None if temperature == 1 or self._nemo.force_finite else temperature
        )

    def _split_temperatures(self, group: Entry, prefix: str, scope: _Scope) -> tuple[float, float | tuple[float, ...]]:
        """Return the temperature of `group`, and those of the levels below it."""
        key = f"{prefix}reweight_temperature"
        value = group.get("reweight_temperature", scope.temperatures)
        value = validate_value(key, value, float | tuple[float, ...], prefix=f"{self._reader.name}: ", strict=False)
        temperature, inner_temperatures = ((*value, 1)[0], value[1:]) if isinstance(value, tuple) else (value, value)
        if temperature != 1:
            self._weight_key = key
        return temperature, inner_temperatures

    def _read_group_members(self, input_cfg: Any, key: str, directory: str | None) -> tuple[list[Entry], str | None]:
        """Return the entries and their directory. In NeMo, one YAML file refers to another relative to itself."""
        members = input_cfg
        if isinstance(input_cfg, str):
            sibling_path = os.path.join(directory or "", input_cfg)
            path = self._reader.resolve_path(sibling_path if os.path.exists(sibling_path) else input_cfg)
            directory = urls.split(path)[0]
            document = self._reader.enable_interpolation(read_document(path))
            members = to_builtin_types(document, redact_credentials(path))
            if isinstance(members, dict):
                members = members.get("input_cfg")
        if not (members and isinstance(members, list) and all(isinstance(member, dict) for member in members)):
            raise self._reader.create_error(key, "expected a list of entries, or the path of a YAML file with one")
        return members, directory


def drop_none(**values: Any) -> Entry:
    return {name: value for name, value in values.items() if value is not None}


def _add_entry_type(settings: Entry) -> Entry:
    """Give top-level settings the `type` of the equivalent `input_cfg` entry."""
    entry_type = next((_TYPE_BY_SOURCE_KEY[key] for key in SOURCE_KEYS if settings.get(key)), "nemo")
    return settings | {"type": entry_type}


def _translate_shared_settings(entry: Entry, scope: _Scope) -> Entry:
    """Return the settings that every source of `entry` has."""
    rename = {}
    if entry["type"] in ("nemo", "nemo_tarred", "parquet"):
        for new_name in ("text", "lang"):
            stored_name = entry.get(f"{new_name}_field", new_name)
            if stored_name != new_name:
                rename[str(stored_name)] = new_name
    options = drop_none(
        format=entry["type"] if entry["type"] in ("txt", "txt_pair", *CONVERSATION_TYPES) else None,
        # It is also an import option, so that a field that no row has is an error.
        text_field=entry["text_field"] if "text" in rename.values() else None,
        audio_field=entry.get("audio_field"),
        audio_root=entry.get("audio_root"),
    )
    language_tags = {tag: entry[key] for key, tag in _TAG_BY_LANGUAGE_KEY.items() if key in entry}
    return drop_none(
        repetitions=None if scope.repetitions == 1 else float(scope.repetitions),
        tags=(language_tags | scope.tags) or None,
        rename=rename or None,
        options=options or None,
    )


def _merge_source_settings(source: Entry, shared: Entry) -> Entry:
    options = source.get("options", {}) | shared.get("options", {})
    return source | shared | drop_none(options=options or None)
