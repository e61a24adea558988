"""Classify, match and expand file names, without any I/O."""

import fnmatch
import posixpath
import re
from collections.abc import Callable, Sequence
from functools import lru_cache

from shardio.importers.options import ImportOptions
from shardio.storage import urls

AUDIO_EXTENSIONS = frozenset(
    "wav wave flac mp3 mp2 opus ogg oga spx m4a m4b mp4 aac webm mka mkv mov wma wv ape amr ac3 caf "  # noqa: SIM905
    "sph wv1 wv2 aif aiff aifc au snd w64 rf64".split()
)
ARCHIVE_PATTERN = re.compile(r"\.(tar(\.(gz|bz2|xz|zst))?|tgz|tbz2?|txz|zip)$", re.IGNORECASE)
HIDDEN_PATTERN = re.compile(r"(^|/)(\.[^/]|__MACOSX(/|$))")
DOCUMENTATION_PATTERN = re.compile(
    r"(.*/)?(readme|licen[cs]e|copying|notice|citation|changelog)[^/]*|.*\.(md|pdf)"
    r"|(.*/)?((?-i:ANNOTATIONS)|rir_list|noise_list)",  # The file lists of MUSAN and RIRS_NOISES.
    re.IGNORECASE,
)
_NEVER_MATCHING_REGEX = "(?!)"


def get_extension(name: str) -> str:
    """Return the last extension of `name` in lower case and without the dot, or "" if it has none."""
    _, dot, extension = name.rpartition(".")
    return extension.lower() if dot and "/" not in extension else ""


def strip_extension(path: str) -> str:
    """Return `path` without its last extension."""
    return posixpath.splitext(path)[0]


def split_at_first_dot(path: str) -> tuple[str, str]:
    """Split `path` at the first dot of its base name, into WebDataset's key and suffix."""
    directory, slash, name = path.rpartition("/")
    stem, _, suffix = name.partition(".")
    return directory + slash + stem, suffix


def is_audio(name: str) -> bool:
    """Return whether `name` has the extension of an audio format."""
    return get_extension(name) in AUDIO_EXTENSIONS


def is_absolute(path: str) -> bool:
    """Return whether `path` is an absolute path, a path in the home directory, or a URL."""
    return path.startswith(("/", "~/", "file://")) or ("://" in path and bool(urls.get_scheme(path)))


@lru_cache(16)  # Called with the same patterns for each of thousands of tars.
def compile_patterns(patterns: Sequence[str]) -> Callable[[str], object]:
    """Return a function whose result is truthy for a path that matches any of the glob `patterns`.

    A pattern can match the complete path, its trailing components, or any parent directory. `*` also matches `/`.
    """
    regexes: list[str] = []
    for pattern in patterns:
        glob = pattern.replace("**/", "*").removeprefix("./").strip("/")
        variants = (glob, f"{glob}/*", f"*/{glob}", f"*/{glob}/*")
        regexes.extend(map(fnmatch.translate, variants))
    return re.compile("|".join(regexes) or _NEVER_MATCHING_REGEX).match


def create_path_filter(options: ImportOptions) -> Callable[[str], bool]:
    """Return a predicate for the paths that match `options.include` and do not match `options.exclude`."""
    is_included = compile_patterns(options.include or ("*",))
    is_excluded = compile_patterns(options.exclude)
    return lambda path: bool(is_included(path)) and not is_excluded(path)


def restore_braces(pattern: str) -> str:
    """Replace `_OP_` and `_CL_` with braces. NeMo uses these escapes because job schedulers alter literal braces."""
    if "_OP_" in pattern and "_CL_" in pattern:
        return pattern.replace("_OP_", "{").replace("_CL_", "}")
    return pattern


def expand_braces(pattern: str) -> list[str]:
    """Expand a brace pattern such as `shard-{0..9}.tar`, which may use NeMo's escapes."""
    return urls.expand_braces(restore_braces(pattern))
