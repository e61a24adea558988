"""Detect training and evaluation splits in paths and in a column, and select among them."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from itertools import starmap

from shardio.errors import SettingsError
from shardio.importers.file_names import is_audio, split_at_first_dot, strip_extension

ALL_SPLITS = "all"
TRAINING_SPLIT = "train"
SPLIT_FIELD_NAMES = (
    "split",
    "splits",
    "data_split",
    "dataset_split",
    "split_name",
    "subset",
    "partition",
    "set",
    "fold",
)

_EVALUATION_PATTERN = re.compile(
    r"(?<![a-z])(dev(el(opment)?|test)?|val(id(ation)?)?|test(ing|[ab])?|tst|eval(uation)?|h[eo]ld-?out)"
    r"(set)?(?![a-z]).*"
)
_TRAINING_PATTERN = re.compile(r"(?<![a-z])train(ing|val)?(set)?(?![a-z]).*")
_CAMEL_CASE_PATTERN = re.compile(r"(?<=[a-z]{3})(?=Train|Test|Dev|Val|Eval)")
_FILE_SUFFIX_PATTERN = re.compile(r"([-_.]\d+-of-\d+.*|[-_.]?\d{4,}|[-_.]0\d*)?(\.[a-z][a-z0-9]*)*$")
"""A shard number and the extensions."""
_MAX_LISTED_SPLITS = 30

_logger = logging.getLogger("shardio")


class SplitSelector:
    """Applies `ImportOptions.splits` to the paths and rows of one import, and rejects an unrequested mix of splits.

    Args:
        requested_names: The value of `ImportOptions.splits`.
        named_splits: The splits that the user named in another way. They can be mixed with others.
    """

    def __init__(self, requested_names: Iterable[str] = (), named_splits: Iterable[str] = ()) -> None:
        self._requested_names = {_normalize_split_name(name) for name in requested_names}
        self._named_splits = set(named_splits)
        self._found_names: set[str] = set()
        self._matched_names: set[str] = set()
        self._has_selected_paths = False
        self._unassigned_row_count = 0

    def select_paths(
        self, location: str, paths: Sequence[str], names: Sequence[str | None], is_in_split: bool = False
    ) -> list[bool]:
        """Return whether to import each of `paths`.

        Args:
            location: The directory or archive that contains `paths`, for messages.
            paths: The files to select among.
            names: The split of each path, or None if it has none.
            is_in_split: Whether `location` is itself a split. If so, `names` apply only if they are a mix. A class
                directory `train` in the split `test` is then not taken for a split.

        Raises:
            SettingsError: Training and evaluation splits are present, and none is requested.
        """
        distinct_names = set(filter(None, names))
        if not distinct_names or ALL_SPLITS in self._requested_names or (is_in_split and not _is_mix(distinct_names)):
            return [True] * len(paths)
        self._found_names.update(distinct_names)
        if not self._requested_names:
            self._validate_no_mix(location)
            return [True] * len(paths)
        names = [name or self._find_requested_component(path) for path, name in zip(paths, names, strict=True)]
        selected_names = set(filter(self._match_name, filter(None, set(names))))
        self._has_selected_paths |= bool(selected_names)
        if None in names:
            _logger.warning(
                "%s: skipped %d paths in no split, such as %r. To import them, add --split with their file or "
                "directory name, without the extension",
                location,
                names.count(None),
                paths[names.index(None)],
            )
        return [name in selected_names for name in names]

    def match_source(self, url: str) -> bool:
        """Return whether the source `url` is, or is inside, a requested split."""
        name = _find_first_name(reversed(url.split("/")[-2:])) or self._find_requested_component(url.split("/")[-1])
        if not name or not self._requested_names:
            return False
        self._found_names.add(name)
        is_requested = self._match_name(name)
        self._has_selected_paths |= is_requested
        return is_requested

    def select_row(self, values: Iterable[object]) -> bool:
        """Return whether to import a row whose split columns have `values`. Each is a name, or a list of names."""
        if ALL_SPLITS in self._requested_names:
            return True
        items = [item for value in values for item in (value if isinstance(value, list) else [value])]
        names = [_normalize_split_name(item) for item in items if isinstance(item, str) and item]
        self._found_names.update(names)
        if not self._requested_names or sum(map(self._match_name, names)):
            return True
        if self._has_selected_paths:  # A value such as `clean` is then ordinary metadata.
            return not any(map(parse_split_name, names))
        self._unassigned_row_count += not names
        return False

    def validate_selection(self, location: str) -> None:
        """After the last row, raise `SettingsError` for an unrequested mix, or for a requested split that is absent."""
        if not self._requested_names:
            self._validate_no_mix(location)
        missing_names = self._requested_names - self._matched_names - {ALL_SPLITS}
        if missing_names and ALL_SPLITS not in self._requested_names:
            remedy = f"Its splits are {self._format_names()}" if self._found_names else "It has none: omit --split"
            raise SettingsError(f"{location} has no split {min(missing_names)!r}. {remedy}", parameter="splits")
        if self._unassigned_row_count:
            _logger.warning("%s: skipped %d rows in no split", location, self._unassigned_row_count)

    def _find_requested_component(self, path: str) -> str | None:
        """Return a component of `path`, without its extensions, that is requested although it is no known split."""
        names = (_normalize_split_name(split_at_first_dot(component)[0]) for component in path.split("/"))
        return next((name for name in names if name in self._requested_names and not parse_split_name(name)), None)

    def _match_name(self, name: str) -> bool:
        """Return whether `name` is requested. `train` also selects `train-clean-100` and `train960`."""
        matches = {request for request in self._requested_names if _is_selected_by(name, request)}
        self._matched_names.update(matches)
        return bool(matches)

    def _validate_no_mix(self, location: str) -> None:
        if _is_mix(self._found_names - self._named_splits):
            raise SettingsError(
                f"{location} has both training and evaluation splits: {self._format_names()}. Select with "
                "--split NAME (repeatable), or merge them with --split all. In Python, pass ImportOptions(splits=...)",
                parameter="splits",
            )

    def _format_names(self) -> str:
        names = sorted(self._found_names)
        return ", ".join(names[:_MAX_LISTED_SPLITS]) + (", ..." if len(names) > _MAX_LISTED_SPLITS else "")


def find_split_names(paths: Sequence[str], includes_common_directory: bool = True) -> list[str | None]:
    """Return the split of each path: the outermost component that names one, below the directory common to all.

    A directory that contains a mix of splits, such as `training_data/`, is not one. A file that is not audio and names
    a split is affected only by its parent directory, and not even by that if it is for evaluation. If no path has a
    split and `includes_common_directory` is set, the innermost split name in the common directory applies.
    """
    common_directory, slash, _ = os.path.commonprefix(paths).rpartition("/")  # noqa: RUF071 (cut at a slash)
    start = len(common_directory + slash)
    chains = [_parse_split_chain(path[start:]) for path in paths]
    inner_names = defaultdict(set)
    for chain, _ in set(chains):
        for depth in range(1, len(chain)):
            inner_names[chain[:depth]].add(chain[depth])

    @cache
    def resolve_name(chain: tuple[str, ...], is_evaluation_file: bool) -> str | None:
        if is_evaluation_file:
            return chain[-1]
        depths = (depth for depth in range(1, len(chain)) if not _is_mix(inner_names[chain[:depth]]))
        return chain[next(depths, len(chain)) - 1] if chain else None

    names = list(starmap(resolve_name, chains))
    if any(names) or not includes_common_directory:
        return names
    return [_find_first_name(reversed(common_directory.split("/")))] * len(paths)


@lru_cache(4096)
def parse_split_name(component: str) -> str | None:
    """Return the split that a file or directory name denotes, such as `dev-clean` for `cuts_dev-clean.jsonl.gz`."""
    name = _normalize_split_name(component)
    match = _EVALUATION_PATTERN.search(name) or _TRAINING_PATTERN.search(name)  # `train_dev` is for evaluation.
    if not match:
        return None
    if is_audio(name):  # `train_0001.wav` is in a split, but `train_whistle.wav` is not.
        if not re.search(r"\d", strip_extension(match[0])):
            return None
        return match[1] if match.re is _EVALUATION_PATTERN else TRAINING_SPLIT
    return _FILE_SUFFIX_PATTERN.sub("", match[0], count=1)


def _parse_split_chain(path: str) -> tuple[tuple[str, ...], bool]:
    """Return the split names in `path` from the outermost, and whether it is an evaluation manifest or shard."""
    names = list(map(parse_split_name, path.split("/")))
    if names[-1] and not is_audio(path):
        return tuple(filter(None, names[-2:])), bool(_EVALUATION_PATTERN.search(names[-1]))
    return tuple(filter(None, names)), False


def _find_first_name(components: Iterable[str]) -> str | None:
    return next(filter(None, map(parse_split_name, components)), None)


@lru_cache(4096)
def _normalize_split_name(name: str) -> str:
    return _CAMEL_CASE_PATTERN.sub("-", name).strip().lower().replace("_", "-")


@lru_cache(4096)
def _is_selected_by(name: str, request: str) -> bool:
    if name == request:
        return True
    if _EVALUATION_PATTERN.search(name) and not _EVALUATION_PATTERN.search(request):
        return False
    return bool(re.match(rf"({TRAINING_SPLIT}-)?{re.escape(request)}(ing|set)?([-.]|(?<!\d)\d|$)", name))


def _is_mix(names: set[str]) -> bool:
    evaluation_names = set(filter(_EVALUATION_PATTERN.search, names))
    return bool(evaluation_names) and any(map(_TRAINING_PATTERN.search, names - evaluation_names))
