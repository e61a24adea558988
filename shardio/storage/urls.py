"""String operations that apply to both local paths and URLs."""

import os
import re
from itertools import islice

from braceexpand import braceexpand

from shardio.errors import SettingsError
from shardio.redaction import redact_credentials

MAX_EXPANSION = 1_000_000
"""The maximum number of URLs that one brace pattern may expand to."""

_SCHEME_PATTERN = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*)://")


def get_scheme(url: str) -> str:
    """Return the lowercase scheme, such as `s3` for `s3://bucket`, or "" for a local path or a `file://` URL."""
    match = _SCHEME_PATTERN.match(url)
    return match[1].lower() if match and match[1] != "file" else ""


def to_absolute(url: str) -> str:
    """Return a local path or a `file://` URL as an absolute path, with `~` expanded. Other URLs are unchanged."""
    if get_scheme(url):
        return url
    path = os.path.expanduser(url.removeprefix("file://"))
    # The path is not normalized, because removing `..` after a symbolic link would change its target.
    return path if path.startswith("/") else os.path.join(os.getcwd(), path)


def to_canonical(url: str) -> str:
    """Return a form of `url` for equality tests: without credentials, a trailing slash or symbolic links."""
    if get_scheme(url):
        return redact_credentials(url).rstrip("/")
    return os.path.realpath(to_absolute(url))


def join(directory: str, name: str) -> str:
    """Return the URL of `name` in `directory`. An HTTP query stays at the end."""
    path, query = _split_query(directory)
    return f"{path.rstrip('/')}/{name}{query}"


def split(url: str) -> tuple[str, str]:
    """Return the directory and the name of an absolute path or a URL. This is the inverse of `join`."""
    path, query = _split_query(url)
    directory, _, name = path.rpartition("/")
    return (directory or "/") + query, name


def expand_braces(pattern: str | os.PathLike[str]) -> list[str]:
    """Expand `part-{0..3}` and `{train,dev}`. An existing local path or an unbalanced pattern is taken literally.

    Raises:
        SettingsError: `pattern` expands to more than `MAX_EXPANSION` URLs.
    """
    pattern = os.fspath(pattern)
    if "{" not in pattern or os.path.exists(pattern):
        return [pattern]
    try:
        urls = list(islice(braceexpand(pattern, escape=False), MAX_EXPANSION + 1))
    except ValueError:  # The braces are unbalanced.
        return [pattern]
    if len(urls) > MAX_EXPANSION:
        raise SettingsError(
            f"{redact_credentials(pattern)} expands to more than {MAX_EXPANSION:,} names. Use smaller brace ranges"
        )
    return urls


def _split_query(url: str) -> tuple[str, str]:
    """Return `url` without its query, and the query with its `?`. In other schemes than HTTP, `?` is part of a name."""
    if get_scheme(url) not in ("http", "https"):
        return url, ""
    path, separator, query = url.partition("?")
    return path, separator + query
