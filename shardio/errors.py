"""The exception hierarchy.

Code branches on an error's type and attributes, never on its message. Every error can be constructed from one string,
because that is how torch re-raises it from a `DataLoader` worker; such a copy has the default attribute values.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from shardio.redaction import escape_control_characters


class ShardioError(Exception):
    """The base class of every error about data, storage, settings or saved state."""

    def __str__(self) -> str:
        return escape_control_characters(super().__str__())  # Messages quote file names and other data.


class SettingsError(ShardioError, ValueError):
    """A setting is invalid, or is incompatible with the corpus.

    Attributes:
        parameter: The name of the invalid parameter, or None if the error is not about a single one.
    """

    def __init__(self, message: str, *, parameter: str | None = None) -> None:
        super().__init__(message)
        self.parameter = parameter


class BadSampleError(ShardioError):
    """A sample's audio, key or fields are invalid."""


class MissingSampleFileError(BadSampleError):
    """A sample refers to a file that does not exist."""


class CorpusError(ShardioError):
    """A corpus cannot be opened or written: it is missing, incomplete, of a newer format version, or already exists."""


class CorruptShardError(CorpusError):
    """A shard is missing, or a sample's bytes differ from those that were written.

    Attributes:
        url: The shard's path or URL, without credentials.
        key: The sample's key.
    """

    def __init__(self, message: str, *, url: str | None = None, key: str | None = None) -> None:
        super().__init__(message)
        self.url = url
        self.key = key


class CorruptIndexError(CorpusError):
    """The index or the manifest is corrupt. `shardio index` rebuilds both from the shards."""


class StorageError(ShardioError):
    """A file system or an object store rejected a request, or failed until the retry deadline.

    Attributes:
        reason: The message without the URL.
        url: The path or URL of the request, without credentials.
    """

    def __init__(self, reason: str, *, url: str | None = None) -> None:
        super().__init__(reason if url is None else f"{url}: {reason}")
        self.reason = reason
        self.url = url


class MissingFileError(StorageError):
    """The file does not exist."""


class IsDirectoryError(StorageError):
    """The path is a directory where a file is required."""


class ExistingFileError(StorageError):
    """An exclusive create failed because the file exists."""


class UnsupportedRequestError(StorageError):
    """The store does not implement the request, such as a conditional write."""


class CorruptDataError(StorageError):
    """A byte range is missing, truncated or fails its checksum.

    The message is a predicate such as "does not match its checksum". The caller adds the subject.
    """


class ResumeError(ShardioError):
    """A saved state is corrupt, or was saved for a different dataset."""


class MapError(ShardioError):
    """`map_batches` could not compute or publish its results. Those that were already computed are kept.

    Attributes:
        keys: The keys of the samples that caused the error, if it is about particular samples.
    """

    def __init__(self, message: str, *, keys: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.keys = list(keys)


class MissingPackageError(ShardioError, ModuleNotFoundError):
    """A feature requires an optional package that is not installed."""


@contextmanager
def require_package(package: str, feature: str) -> Iterator[None]:
    """Wrap the import of an optional `package`, and raise `MissingPackageError` with the install command."""
    try:
        yield
    except ModuleNotFoundError:
        raise MissingPackageError(f"{feature} requires an optional package: pip install {package}") from None
