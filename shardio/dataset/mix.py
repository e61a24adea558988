"""Sources with weights and tags, and weighted mixes of them."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Annotated, Any, Literal

from shardio.corpus.concat_index import PathOrUrl, expand_urls
from shardio.dataset.filters import Filter
from shardio.dataset.schedule import Schedule, get_scheduled_value
from shardio.errors import BadSampleError, SettingsError
from shardio.format.rows import RESERVED_NAMES, Row, encode_json, prepare_row_fields
from shardio.importers.options import ImportOptions
from shardio.redaction import format_redacted_repr, redact_credentials
from shardio.validation import (
    Bounds,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    raise_invalid_value,
    validate_fields,
    validate_value,
)

STORED_KEY = "_key"
"""The field that holds the row's own key in a sample that was made from an alternative text."""

_MAX_DEPTH = 64
_Temperature = Annotated[float, Bounds(0, 10)]


@dataclass(frozen=True, slots=True)
class Source:
    """One or more corpora that are read as one, with options for a `Mix`.

    Attributes:
        corpus: A path, URL or brace pattern, or a list of them.
        name: Identifies the source in statistics, in messages and in saved states. The default is its location.
        weight: The sampling weight, relative to the other entries of its mix. It can be a `Schedule`.
        repetitions: The number of passes over this source in an epoch, instead of weights. It can be fractional.
        tags: Fields to set on every sample.
        rename: A mapping from stored field names to new names, such as `{"answer": "text"}`.
        filters: Filters like those of `Dataset`, for this source alone.
        options: How to import it, if it is a manifest or another tool's shards.

    Example:
        source = shardio.Source("german", weight=2, tags={"lang": "de"})
    """

    corpus: PathOrUrl | Sequence[PathOrUrl]
    _: KW_ONLY
    name: str | None = None
    weight: NonNegativeFloat | Schedule | None = None
    repetitions: PositiveFloat = 1.0
    tags: Mapping[str, Any] = field(default_factory=dict)
    rename: Mapping[str, str] = field(default_factory=dict)
    filters: Sequence[Filter] = ()
    options: ImportOptions | None = None

    __repr__ = format_redacted_repr

    def __post_init__(self) -> None:
        paths = self.corpus if isinstance(self.corpus, list | tuple) else [self.corpus]
        if not all(isinstance(path, str | os.PathLike) for path in paths):
            expected = "a path or URL, or a list of them (for a weight, use Source(path, weight=))"
            raise_invalid_value("corpus", self.corpus, expected, prefix="Source: ")
        validate_fields(self)
        object.__setattr__(self, "tags", _normalize_tags(self.tags))
        _validate_field_values("rename", dict.fromkeys([*self.rename, *self.rename.values()]))

    def __str__(self) -> str:
        first_url, *other_urls = self.list_locations() or ["an empty list"]
        return self.name or first_url + (f" and {len(other_urls)} more" if other_urls else "")

    def list_locations(self) -> list[str]:
        """Return the path or URL of each corpus, without credentials."""
        return list(map(redact_credentials, expand_urls(self.corpus)))

    def remove_filters(self) -> Source:
        """Return this source without its filters."""
        return replace(self, filters=()) if self.filters else self

    def format_weight(self) -> str:
        """Return the weight or the repetitions, for a message."""
        if self.weight is not None:
            return f"weight={_format_setting(self.weight)}"
        return "no weight" if self.repetitions == 1 else f"repetitions={self.repetitions:g}"


@dataclass(frozen=True, slots=True)
class Mix:
    """Sources that are sampled in given proportions.

    No sample of a source is repeated until all of its samples have been drawn. A pass over a source continues from
    one epoch into the next.

    Attributes:
        sources: Paths, `Source`s and nested mixes. If they have no weights, their sizes are used.
        by: Whether the weights are proportions of samples, of hours, or of the tokens that count against
            `Tokens.batch_tokens`.
        temperature: Replace each weight `w` with `w ** temperature`. Values below 1 upsample small sources. It can be
            a `Schedule`.
        epoch_size: The number of samples in an epoch. The default is the total of the sources.
        epoch_hours: The approximate hours of audio in an epoch, as an alternative to `epoch_size`.
        weight: The sampling weight of this mix inside another one. It can be a `Schedule`.
        tags: Fields to set on every sample. The tags of an entry take precedence.

    Example:
        mix = shardio.Mix([shardio.Source("english", weight=3), shardio.Source("german", weight=1)])
    """

    sources: Sequence[PathOrUrl | Source | Mix]
    _: KW_ONLY
    by: Literal["samples", "hours", "tokens"] = "samples"
    temperature: _Temperature | Schedule = 1.0
    epoch_size: PositiveInt | None = None
    epoch_hours: PositiveFloat | None = None
    weight: NonNegativeFloat | Schedule | None = None
    tags: Mapping[str, Any] = field(default_factory=dict)

    __repr__ = format_redacted_repr

    def __post_init__(self) -> None:
        if isinstance(self.sources, str | Mapping) or not isinstance(self.sources, Iterable) or not self.sources:
            expected = "a non-empty list, such as [Source(path, weight=2)]"
            raise_invalid_value("sources", self.sources, expected, prefix="Mix: ")
        entries = [entry if isinstance(entry, Source | Mix) else Source(entry) for entry in self.sources]
        object.__setattr__(self, "sources", entries)
        validate_fields(self)
        object.__setattr__(self, "tags", _normalize_tags(self.tags))
        if self.epoch_size and self.epoch_hours:
            raise SettingsError("Mix: epoch_size and epoch_hours are mutually exclusive", parameter="epoch_size")
        if any(isinstance(entry, Mix) and (entry.epoch_size or entry.epoch_hours) for entry in entries):
            raise SettingsError("Mix: only the outermost mix can set epoch_size or epoch_hours")
        if isinstance(self.temperature, Schedule):
            validate_value("temperature", max(self.temperature.points.values()), _Temperature, prefix="Mix: ")
        _validate_weights(entries)

    def __str__(self) -> str:
        return f"the mix of {', '.join(map(str, self.entries[:2]))}{' ...' if len(self.sources) > 2 else ''}"

    @property
    def entries(self) -> tuple[Source | Mix, ...]:
        """The entries of `sources` whose weight is not 0."""
        return tuple(entry for entry in self.sources if isinstance(entry, Source | Mix) and entry.weight != 0)

    @property
    def is_weighted(self) -> bool:
        """Whether an epoch can be anything other than every sample once."""
        return self.has_weights or self.has_repetitions

    @property
    def is_by_tokens(self) -> bool:
        """Whether this mix or a nested one is weighted by tokens."""
        return self.by == "tokens" or any(isinstance(entry, Mix) and entry.is_by_tokens for entry in self.entries)

    @property
    def has_weights(self) -> bool:
        """Whether this mix or a nested one has weights, a temperature or an epoch size."""
        if self.epoch_size or self.epoch_hours or self.temperature != 1:
            return True
        return any(item.weight is not None or (isinstance(item, Mix) and item.has_weights) for item in self.entries)

    @property
    def has_repetitions(self) -> bool:
        """Whether a source at any depth has `repetitions`."""
        return any(item.has_repetitions if isinstance(item, Mix) else item.repetitions != 1 for item in self.entries)

    def list_schedule_points(self) -> list[int]:
        """Return the points of all schedules at every depth, ascending and from 0, or `[]` if there is no schedule."""
        points = _collect_points([self.temperature, *(entry.weight for entry in self.entries)])
        points.update(*(entry.list_schedule_points() for entry in self.entries if isinstance(entry, Mix)))
        return sorted(points | {0}) if points else []

    def iterate_sources(self) -> Iterator[Source]:
        """Yield the sources at every depth whose weight is not 0, with the tags that they inherit."""
        return (source for source in self.iterate_all_sources() if source.weight != 0)

    def iterate_all_sources(self, depth: int = 0) -> Iterator[Source]:
        """Yield the sources at every depth, with the tags and the weight of 0 that they inherit."""
        if depth > _MAX_DEPTH:
            raise SettingsError(f"mixes are nested more than {_MAX_DEPTH} levels deep")
        for entry in self.sources:
            assert isinstance(entry, Source | Mix)
            for source in [entry] if isinstance(entry, Source) else entry.iterate_all_sources(depth + 1):
                if self.tags or entry.weight == 0:
                    weight = 0 if entry.weight == 0 else source.weight
                    source = replace(source, tags={**self.tags, **source.tags}, weight=weight)
                yield source

    def validate_names(self) -> None:
        """Raise `SettingsError` if two sources have one name."""
        names = Counter(source.name for source in self.iterate_all_sources() if source.name)
        for name, count in names.most_common(1):
            if count > 1:
                raise SettingsError(f"{count} sources have name={name!r}. Names must be unique", parameter="corpus")

    def remove_filters(self) -> Mix:
        """Return this mix without the filters of its sources."""
        entries = [entry for entry in self.sources if isinstance(entry, Source | Mix)]
        return replace(self, sources=[entry.remove_filters() for entry in entries])

    def format_settings(self) -> dict[str, str]:
        """Return the settings that apply to all sources, for a message."""
        return {"by": repr(self.by), "temperature": _format_setting(self.temperature)}


Sources = PathOrUrl | Source | Mix | Sequence[PathOrUrl | Source | Mix]


def to_mix(corpus: Sources) -> Mix:
    """Return the `corpus` argument of `Dataset` as a `Mix`. A list of paths becomes a single source."""
    if isinstance(corpus, Mix):
        return corpus
    if isinstance(corpus, str | os.PathLike | Source):
        return Mix([corpus])
    if isinstance(corpus, Mapping) or not isinstance(corpus, Iterable):
        raise_invalid_value("corpus", corpus, "a path or URL, a list of them, a Source or a Mix")
    entries = list(corpus)
    paths = [entry for entry in entries if not isinstance(entry, Source | Mix)]
    return Mix([Source(paths)] if len(paths) == len(entries) else entries)


def get_alternative_texts(row: Row) -> dict[str, Any]:
    """Return the `alt_text` field of `row`, which maps each alternative's name to its fields."""
    alternatives = row.get("alt_text") or {}
    if not isinstance(alternatives, dict) or not all(isinstance(fields, dict) for fields in alternatives.values()):
        raise SettingsError(f"sample {row['key']!r}: alt_text must map names to fields, got {alternatives!r:.60}")
    return alternatives


def apply_source_overrides(row: Row, source: Source, alternative_index: int) -> Row:
    """Return `row` with `Source.rename`, `Source.tags` and an alternative text applied. Index 0 is its own text."""
    sample = row | {new_name: row[name] for name, new_name in source.rename.items() if name in row}
    sample |= {name: deepcopy(tag) if isinstance(tag, dict | list) else tag for name, tag in source.tags.items()}
    if alternative_index:
        alternative_name, fields = list(get_alternative_texts(sample).items())[alternative_index - 1]
        sample.pop("segments", None)  # They contain the row's own text.
        sample |= {name: value for name, value in fields.items() if name not in RESERVED_NAMES}
        sample |= {"key": f"{row['key']}:{alternative_name}", STORED_KEY: row["key"]}
    return sample


def _validate_weights(entries: Sequence[Source | Mix]) -> None:
    weights = [entry.weight for entry in entries]
    if 0 < weights.count(None) < len(weights):
        raise SettingsError(f"Mix: {entries[weights.index(None)]} has no weight, but other entries have one")
    points = _collect_points(weights)
    for position in sorted(points | {0}):  # Between two points, a weight is 0 only if it is 0 at the first.
        if all(get_scheduled_value(weight, position) == 0 for weight in weights):
            location = f" after {position:,} samples" if points else ""
            raise SettingsError(f"Mix: all weights are 0{location}. At least one must be positive")


def _collect_points(settings: Iterable[object]) -> set[int]:
    return {point for setting in settings if isinstance(setting, Schedule) for point in setting.points}


def _format_setting(value: float | Schedule) -> str:
    return str(value) if isinstance(value, Schedule) else f"{value:g}"


def _normalize_tags(tags: Mapping[str, Any]) -> Any:
    """Return `tags` as they would be read from a stored row."""
    _validate_field_values("tags", tags)
    return json.loads(encode_json(dict(tags)))


def _validate_field_values(parameter: str, fields: Mapping[str, Any]) -> None:
    try:
        prepare_row_fields(dict(fields))
    except BadSampleError as error:
        raise SettingsError(f"{parameter}: {error}", parameter=parameter) from None
