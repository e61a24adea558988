"""Expand the wildcards in a source, on a local disk or in an object store."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

from shardio.errors import MissingFileError
from shardio.importers.input_path import InputPath
from shardio.storage import urls

_WILDCARD_PATTERN = re.compile(r"[*?[]")


def expand_glob(pattern: InputPath) -> list[InputPath]:
    """Return the paths that match `pattern`, sorted. An existing path and an HTTP URL are taken literally.

    Raises:
        MissingFileError: Nothing matches.
    """
    wildcard = _WILDCARD_PATTERN.search(pattern.url)
    if not wildcard or urls.get_scheme(pattern.url) in ("http", "https") or pattern.exists():
        return [pattern]
    directory_url = pattern.url[: wildcard.start()].rpartition("/")[0]
    components = pattern.url[len(directory_url) + 1 :].split("/")
    directory = pattern.with_url(directory_url or "/")
    matches = list(_match_components(directory, components)) if directory.exists() else []
    if not matches:
        raise MissingFileError("no file matches the pattern", url=pattern.redacted_url)
    return matches


def _match_components(directory: InputPath, components: list[str]) -> Iterator[InputPath]:
    component, *remaining = components
    if component == "**":
        subdirectories = {path.rpartition("/")[0] for path in directory.walk_files()}
        ancestors = {path[: slash.start()] for path in subdirectories for slash in re.finditer("/", path)}
        for path in sorted({"", *subdirectories, *ancestors}) if remaining else ():
            yield from _match_components(directory / path if path else directory, remaining)
        if not remaining:
            yield directory
        return
    for entry in directory.list_directory():
        name = entry.removesuffix("/")
        if name != component and not fnmatchcase(name, component):
            continue
        if not remaining:
            yield directory / name
        elif entry.endswith("/"):
            yield from _match_components(directory / name, remaining)
