"""`InputPath`, the handle through which an importer reads a file or directory."""

import io
import os
import posixpath
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import compress
from pathlib import Path
from typing import IO

from shardio.errors import BadSampleError, IsDirectoryError, MissingFileError, StorageError
from shardio.importers.archive_index import ArchiveIndex, ArchiveMember
from shardio.importers.file_names import ARCHIVE_PATTERN, HIDDEN_PATTERN, get_extension, is_absolute, is_audio
from shardio.importers.options import ImportOptions
from shardio.importers.record import FileRange, Problem, Record, Records, SampleParts
from shardio.importers.splits import SplitSelector, find_split_names
from shardio.importers.streams import (
    LARGE_READ_BYTES,
    SMALL_READ_BYTES,
    open_decompressed,
    open_file_range,
    read_numbered_lines,
    validate_utf8,
)
from shardio.redaction import redact_credentials
from shardio.storage import urls
from shardio.storage.resolver import StoreResolver

type NumberedRows[T] = Iterable[tuple[int, T | BadSampleError]]
"""Pairs of a line number and either the parsed row or its parse error."""


@dataclass(frozen=True, eq=False)
class InputPath:
    """A file or directory on a disk, in an object store or inside an archive. Importers receive it as `source`.

    Attributes:
        url: The absolute path or URL. It can contain credentials, so messages use `redacted_url`.
        options: The user's import options.
        resolver: Maps URLs to stores.
        scratch_directory: The directory for decompressed copies. It exists until packing ends.
        on_read: Called with the URL of each file that is opened and each directory that is listed.
        is_random_access: Whether the records will be packed in a different order than they are read.
        key_prefix: The prefix for keys that are derived from relative paths, which other inputs can also have.
        archive: The archive that contains this path, if any.
        pipe_copy: The scratch file that holds the content, if the path is a pipe or standard input.
        split_selector: Applies `options.splits`. All inputs of one import share it.
        is_in_split: Whether this path is known to be, or to be inside, a split.

    Example:
        def read(source):
            return source.records(source.lines(), lambda path: (path, {"audio": Audio(source.locate(path))}, {}))
    """

    url: str
    options: ImportOptions
    resolver: StoreResolver
    scratch_directory: Path
    on_read: Callable[[str], None] = lambda url: None
    is_random_access: bool = False
    key_prefix: str = ""
    archive: ArchiveIndex | None = None
    pipe_copy: FileRange | None = None
    split_selector: SplitSelector = field(default_factory=SplitSelector)
    is_in_split: bool = False

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.redacted_url!r})"

    @classmethod
    def from_argument(
        cls, path: str, options: ImportOptions, resolver: StoreResolver, scratch_directory: Path
    ) -> InputPath:
        """Create an input from a `path` that the user passed.

        Standard input (`-`) and pipes can be read only once, so they are copied to `scratch_directory`.
        """
        url = urls.to_absolute(path.rstrip("/") or "/")
        input_path = cls(url, options, resolver, scratch_directory)
        if path == "-":
            return replace(input_path, pipe_copy=input_path.copy_to_scratch(sys.stdin.buffer))
        if _is_pipe(url):
            with open(url, "rb") as pipe:
                return replace(input_path, pipe_copy=input_path.copy_to_scratch(pipe))
        return input_path

    # Path operations

    @cached_property
    def redacted_url(self) -> str:
        """`url` without credentials."""
        return redact_credentials(self.url)

    @property
    def name(self) -> str:
        """The last component of the path, such as `train.jsonl`."""
        return urls.split(self.url)[1]

    @property
    def parent(self) -> InputPath:
        """The directory that contains this path."""
        return self.with_url(urls.split(self.url)[0])

    def with_url(self, url: str) -> InputPath:
        """Return an input for `url` with the same options and context."""
        return replace(self, url=url, pipe_copy=None)

    def __truediv__(self, name: str) -> InputPath:
        return self.with_url(urls.join(self.url, name))

    # Paths that a manifest contains

    @cached_property
    def root_url(self) -> str:
        """The base of this manifest's relative paths: `options.audio_root`, or else the manifest's directory."""
        if self.options.audio_root:
            return self.resolve_directory(self.options.audio_root)
        return urls.split(self.url)[0]

    def find_audio_directory(self, default_name: str) -> str:
        """Return the URL of the subdirectory `default_name` of `root_url`, such as `clips`.

        If it does not exist and `options.audio_root` is set, `audio_root` is itself the audio directory.
        """
        directory = self.with_url(self.root_url) / default_name
        if self.options.audio_root and not directory.exists():
            return self.root_url
        return directory.url

    def resolve_directory(self, directory: str) -> str:
        """Return the URL of a `directory` option. In an archive, it is first looked up from the archive's root."""
        if self.archive and posixpath.normpath(directory) in self.archive.directories:
            return self.archive.root_url + directory
        return urls.to_absolute(directory)

    def resolve_path(self, path: str, root: str | None = None) -> str:
        """Return the URL of a `path` in this manifest. A relative one is joined to `root`, by default `root_url`."""
        if is_absolute(path):
            return urls.to_absolute(path)
        root = root or self.root_url
        if "?" in root or root[-1] == "/":
            return urls.join(root, path)
        return f"{root}/{path}"  # Faster than `urls.join`, and this runs once per row.

    def locate(self, path: str, root: str | None = None) -> FileRange:
        """Return the location of the file that a `path` in this manifest refers to, without opening it.

        Args:
            path: An absolute or relative path, or a URL.
            root: The base of a relative `path`. The default is `--audio-root`, or else the manifest's directory.

        Returns:
            A location for the `origin` of an `Audio` or an `Array`.

        Raises:
            BadSampleError: If `path` points into this manifest's archive, and the archive has no such member.
        """
        url = path if path[:1] == "/" else self.resolve_path(path, root)
        if not self.archive:
            return FileRange(url)
        member_name = self.archive.get_member_name(url)
        if member_name is None:
            return FileRange(url)
        if member_name not in self.archive.members:
            raise BadSampleError(
                f"the archive has no member {member_name!r}. "
                "If paths are relative to another directory in it, pass --audio-root"
            )
        return self.archive.members[member_name].file_range

    # File system queries

    @cached_property
    def _member_name(self) -> str | None:
        return self.archive.get_member_name(self.url) if self.archive else None

    @cached_property
    def _member(self) -> ArchiveMember | None:
        if self.archive and self._member_name:
            return self.archive.members.get(self._member_name)
        return None

    @property
    def file_range(self) -> FileRange:
        """The location of this file's bytes."""
        if self._member:
            return self._member.file_range
        return self.pipe_copy or FileRange(self.url)

    @cached_property
    def is_directory(self) -> bool:
        """Whether this is a directory. Raises `MissingFileError` if the path does not exist."""
        if self.archive and self._member_name:
            if not self._member and self._member_name not in self.archive.directories:
                raise MissingFileError("no such file", url=self.redacted_url)
            return not self._member
        is_bucket = urls.get_scheme(self.url) and self.url.count("/") == 2
        if is_bucket:
            return True
        store, name = self.resolver.resolve_url(self.file_range.path)
        try:
            store.get_status(name)
        except IsDirectoryError:
            return True
        return False

    def exists(self) -> bool:
        """Return whether this path is an existing file or directory."""
        try:
            _ = self.is_directory
        except MissingFileError:
            return False
        return True

    def list_directory(self) -> list[str]:
        """Return the sorted names of this directory's non-hidden entries. Those of subdirectories end in `/`."""
        names: Iterable[str]
        if self.archive and self._member_name:
            names = self.archive.directories.get(self._member_name, ())
        elif urls.get_scheme(self.url) in ("http", "https"):
            names = ()  # HTTP has no directory listing.
        else:
            self.on_read(urls.join(self.url, ""))
            store, _ = self.resolver.resolve_url(urls.join(self.url, "."))
            names = store.list_directory()
        return sorted(name for name in names if not HIDDEN_PATTERN.match(name))

    def walk_files(self, ancestors: Sequence[str] = ()) -> Iterator[str]:
        """Yield the relative path of each file under this directory, following symbolic links.

        `ancestors` holds the real paths of the enclosing directories, to detect link cycles.
        """
        is_on_disk = not self.archive and not urls.get_scheme(self.url)
        real_path = os.path.realpath(self.url) if is_on_disk else self.url
        if real_path in ancestors:
            return
        for name in self.list_directory():
            if not name.endswith("/"):
                yield name
                continue
            subdirectory = self / name.removesuffix("/")
            for path in subdirectory.walk_files([*ancestors, real_path]):
                yield name + path

    def select_splits(self, paths: Sequence[str], names: Sequence[str | None] | None = None) -> list[str]:
        """Return the relative `paths` that are in the requested splits. `names` replaces their detected splits."""
        names = names or find_split_names(paths)
        mask = self.split_selector.select_paths(self.redacted_url, paths, names, self.is_in_split)
        return list(compress(paths, mask))

    # Reading

    @contextmanager
    def open(self, buffer_size: int = LARGE_READ_BYTES) -> Iterator[IO[bytes]]:
        """Open the file as a seekable byte stream. `buffer_size` is the request size for a remote file."""
        if self._member and self._member.data is not None:
            yield io.BytesIO(self._member.data)
            return
        if not self._member_name and not self.pipe_copy:
            self.on_read(self.url)
        with open_file_range(self.resolver, self.file_range, buffer_size) as stream:
            yield stream

    @contextmanager
    def open_text(self) -> Iterator[IO[str]]:
        """Open the decompressed file as UTF-8 text. Invalid bytes become surrogates; see `validate_utf8`."""
        with self.open() as stream, open_decompressed(stream, self.redacted_url) as decompressed_stream:
            yield io.TextIOWrapper(decompressed_stream, "utf-8-sig", "surrogateescape")

    @property
    @lru_cache(32)  # noqa: B019 (a `cached_property` would keep the text of each of thousands of inputs)
    def head(self) -> str:
        """The start of the text, for format detection. It is empty if the extension determines the format."""
        if ARCHIVE_PATTERN.search(self.name) or get_extension(self.name) in ("parquet", "arrow") or is_audio(self.name):
            return ""
        with self.open_text() as stream:
            return stream.read(SMALL_READ_BYTES)

    def lines(self, keep_blank: bool = False) -> Iterator[tuple[int, str]]:
        """Iterate over the lines of this text file, which can be compressed.

        Args:
            keep_blank: Whether to include the lines that contain only whitespace.

        Returns:
            An iterator of the one-based line number and the text without its line terminator.

        Raises:
            ShardioError: During iteration, if the file is not UTF-8 or a line is longer than 16 MiB.
        """
        return read_numbered_lines(self.open_text, self.redacted_url, keep_blank)

    def validate_utf8(self, text: str) -> str:
        """Return `text`, which `open_text` read from the start of this file, or raise if it is not valid UTF-8."""
        return validate_utf8(text, self.redacted_url)

    def records[T](
        self, rows: NumberedRows[T], convert: Callable[[T], SampleParts | None], redacted_url: str = ""
    ) -> Records:
        """Convert `rows` to records that carry their file and line number.

        Args:
            rows: Pairs of a line number and a row, such as those of `lines`. A row can be a `BadSampleError`.
            convert: Returns a row's `(key, media, fields)`, or None to skip the row. It can raise `BadSampleError`.
            redacted_url: The `source` of the results. The default is this file.

        Yields:
            A `Record` for each sample, and a `Problem` for each `BadSampleError`.
        """
        redacted_url = redacted_url or self.redacted_url
        for line_number, row in rows:
            try:
                if isinstance(row, BadSampleError):
                    raise row
                if sample := convert(row):
                    key, media, fields = sample
                    yield Record(redacted_url, line_number, key, media, fields)
            except BadSampleError as error:
                yield Problem.from_error(redacted_url, line_number, None, error)

    # Scratch files

    @contextmanager
    def create_scratch_file(self) -> Iterator[IO[bytes]]:
        """Create and open a file in `scratch_directory`. It is kept until packing ends."""
        with self.translate_scratch_errors(), self.open_scratch_file() as scratch_file:
            yield scratch_file

    def open_scratch_file(self) -> IO[bytes]:
        """Like `create_scratch_file`, for a caller that closes the file and translates its errors."""
        return tempfile.NamedTemporaryFile(dir=self.scratch_directory, delete=False)

    @contextmanager
    def translate_scratch_errors(self) -> Iterator[None]:
        """Convert an `OSError` from writing a scratch file, such as a full disk, to a `StorageError`."""
        try:
            yield
        except OSError as error:
            if not error.errno:
                raise
            reason = f"unpacking into {self.scratch_directory} failed: {error.strerror}"
            raise StorageError(reason, url=self.redacted_url) from None

    def copy_to_scratch(self, stream: IO[bytes]) -> FileRange:
        """Copy `stream` to a new scratch file, and return its location."""
        with self.create_scratch_file() as scratch_file:
            shutil.copyfileobj(stream, scratch_file, LARGE_READ_BYTES)
        return FileRange(scratch_file.name)


def _is_pipe(url: str) -> bool:
    with suppress(OSError, ValueError):
        return stat.S_ISFIFO(os.stat(url).st_mode)
    return False
