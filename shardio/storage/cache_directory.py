"""Private cache directories, their file locks and their LRU eviction.

Each disk cache is one directory under the cache root, shared by the processes of one user. An *entry* is a file or a
directory directly inside it. Its timestamps record its last use, so a cache hit calls `os.utime`. Names that end
in `.lock` are lock files, not entries.

Some file systems, such as Lustre without its `flock` option, have no locks. The functions here then proceed without
one, so a cache must be correct without mutual exclusion, and use locks to avoid duplicate work.

All functions raise `OSError`. The caller decides whether an unusable cache is an error.

Example:
    path = create_private_directory(cache_root, "columns") / cache_key
    with lock_key(path):
        write_atomically(path, data)
    evict_entries(path.parent, max_count=256, max_bytes=10**9)
"""

import errno
import fcntl
import math
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from xxhash import xxh3_64_intdigest

_LOCK_SUFFIX = ".lock"
_ENTRY_LOCKS_NAME = "versions.lock"
_LOCKS_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_MIN_POLL_SECONDS = 0.001
_MAX_POLL_SECONDS = 0.1
# Without locks, an entry counts as pinned for this long after its last use.
_UNLOCKED_PIN_SECONDS = 30 * 24 * 3600

# POSIX record locks belong to the process. It never conflicts with itself, so it tracks its own pins here, and it
# loses all locks on a file when it closes any descriptor of that file, so the descriptors stay open.
_pinned_entries: set[Path] = set()
_entry_lock_descriptors: dict[tuple[int, int], int] = {}


def get_private_directory(cache_root: Path, cache_name: str) -> Path:
    """Return the path of this user's directory for the cache `cache_name`, without creating it."""
    return cache_root / f"{cache_name}-{os.getuid()}"


def create_private_directory(cache_root: Path, cache_name: str) -> Path:
    """Create this user's directory for the cache `cache_name` with mode 0700, and return its path.

    Raises:
        PermissionError: The directory exists and belongs to another user.
    """
    directory = get_private_directory(cache_root, cache_name)
    os.makedirs(directory, 0o700, exist_ok=True)
    if directory.lstat().st_uid != os.getuid():
        raise PermissionError(f"{directory} belongs to another user")
    directory.chmod(0o700)
    return directory


@contextmanager
def lock_file(
    path: str | Path, *, timeout: float = math.inf, on_wait: Callable[[], None] | None = None
) -> Iterator[bool]:
    """Hold an exclusive lock on `path`, and yield False if the file system has no locks. A missing file is created.

    The lock excludes other threads as well as other processes. The kernel releases it if the process dies.

    Args:
        path: The file to lock. The holder may delete it.
        timeout: How long to wait for another holder, in seconds. After that, `BlockingIOError` is raised.
        on_wait: Called once before waiting for another holder.
    """
    deadline = time.monotonic() + timeout
    poll_seconds = _MIN_POLL_SECONDS
    with ExitStack() as stack:
        while True:
            try:
                is_locked = stack.enter_context(_lock_without_waiting(path))
                break
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise
            if on_wait:
                on_wait()
                on_wait = None
            time.sleep(poll_seconds)
            poll_seconds = min(2 * poll_seconds, _MAX_POLL_SECONDS)
        yield is_locked


@contextmanager
def lock_key(path: Path, *, timeout: float = math.inf, on_wait: Callable[[], None] | None = None) -> Iterator[bool]:
    """Like `lock_file`, for a `path` that need not exist. It uses a lock file that exists only while it is held."""
    lock_path = path.with_name(path.name + _LOCK_SUFFIX)
    with lock_file(lock_path, timeout=timeout, on_wait=on_wait) as is_locked:
        try:
            yield is_locked
        finally:
            lock_path.unlink(missing_ok=True)


@contextmanager
def lock_entry(entry: Path, *, exclusive: bool = False, blocking: bool = False) -> Iterator[None]:
    """Hold this process's lock on `entry`, which need not exist: shared to use it, `exclusive` to delete it.

    Each entry maps to one byte of a single lock file, because a process may pin a thousand entries.

    Raises:
        BlockingIOError: The entry is being deleted, or `exclusive` is set and the entry is locked or pinned.
            With `blocking`, the call waits for other processes instead.
    """
    if exclusive and entry in _pinned_entries:
        raise BlockingIOError(f"{entry} is pinned by this process")
    descriptor = _get_entry_lock_descriptor(entry.parent)
    offset = xxh3_64_intdigest(entry.name.encode()) >> 2  # An offset must fit a signed 64-bit integer.
    mode = (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | (0 if blocking else fcntl.LOCK_NB)
    is_locked = _lock_if_supported(fcntl.lockf, descriptor, mode, 1, offset)
    if exclusive and not is_locked and time.time() - entry.stat().st_mtime < _UNLOCKED_PIN_SECONDS:
        raise BlockingIOError(f"{entry} may be in use")
    try:
        yield
    finally:
        if is_locked and entry not in _pinned_entries:
            fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, offset)


def pin_entry(entry: Path) -> None:
    """Keep a shared lock on `entry` until this process exits.

    To pin an entry only if it is valid, check it and call this function inside one `lock_entry` block.
    """
    with lock_entry(entry):
        _pinned_entries.add(entry)


def list_entries(directory: Path, pattern: str = "*") -> list[Path]:
    """Return the entries of `directory` whose names match the glob `pattern`, most recently used first."""
    return [Path(path) for path, _ in _stat_entries(directory, pattern)]


def evict_entries(
    directory: Path,
    *,
    max_bytes: float,
    max_count: float = math.inf,
    pattern: str = "*",
    remove_entry: Callable[[Path], None] = os.unlink,
) -> int:
    """Remove the least recently used entries that exceed the limits, and return the total size of the others.

    Args:
        directory: The cache directory.
        max_bytes: The total size to keep. The size of a directory entry includes its contents.
        max_count: The number of entries to keep.
        pattern: A glob. Entries with other names are neither counted nor removed.
        remove_entry: Deletes one entry, or raises `OSError` to keep it. A cache that pins entries passes a function
            that deletes inside `lock_entry(entry, exclusive=True)`.
    """
    total_bytes = 0
    removed_bytes = 0
    for entry_count, (path, status) in enumerate(_stat_entries(directory, pattern), start=1):
        size = _measure_directory(path) if stat.S_ISDIR(status.st_mode) else status.st_size
        total_bytes += size
        if entry_count > max_count or total_bytes > max_bytes:
            with suppress(OSError):
                remove_entry(Path(path))
                removed_bytes += size
    return total_bytes - removed_bytes


@contextmanager
def _lock_without_waiting(path: str | Path) -> Iterator[bool]:
    with ExitStack() as stack:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        stack.callback(os.close, descriptor)
        is_locked = _lock_if_supported(fcntl.flock, descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if is_locked:
            # Closing is not enough: a forked worker may hold a duplicate.
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            if not _is_same_file(descriptor, path):
                raise BlockingIOError(f"the previous holder has deleted {path}")
        yield is_locked


def _lock_if_supported(lock: Callable[..., object], *arguments: int) -> bool:
    try:
        lock(*arguments)
    except OSError as error:
        if error.errno == errno.ESTALE:  # The previous holder has deleted the file on another NFS client.
            raise BlockingIOError(*error.args) from None
        if error.errno not in _LOCKS_UNSUPPORTED_ERRNOS:
            raise
        return False
    return True


def _is_same_file(descriptor: int, path: str | Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except OSError:
        return False


def _get_entry_lock_descriptor(directory: Path) -> int:
    status = directory.stat()
    directory_id = (status.st_dev, status.st_ino)
    if directory_id not in _entry_lock_descriptors:
        _entry_lock_descriptors[directory_id] = os.open(directory / _ENTRY_LOCKS_NAME, os.O_RDWR | os.O_CREAT, 0o600)
    return _entry_lock_descriptors[directory_id]


def _stat_entries(directory: Path, pattern: str) -> list[tuple[str, os.stat_result]]:
    """Return the path and status of each entry that matches `pattern`, most recently used first."""
    statuses = {}
    for entry in os.scandir(directory):
        if fnmatchcase(entry.name, pattern) and not entry.name.endswith(_LOCK_SUFFIX):
            with suppress(FileNotFoundError):  # Another process has just removed it.
                statuses[entry.path] = entry.stat()
    return sorted(statuses.items(), key=lambda item: _get_last_use(item[1]), reverse=True)


def _get_last_use(status: os.stat_result) -> int:
    """The access time of a directory does not count, because measuring its size may update that."""
    return status.st_mtime_ns if stat.S_ISDIR(status.st_mode) else max(status.st_mtime_ns, status.st_atime_ns)


def _measure_directory(directory: str) -> int:
    """Return the total size of the contents of `directory`, or 0 if another process is removing it."""
    try:
        return sum(path.stat().st_size for path in Path(directory).rglob("*"))
    except FileNotFoundError:
        return 0
