"""A file descriptor that threads can share without a lock."""

import os
from collections.abc import Callable


class OpenFile:
    """A descriptor that closes with its last reference, because a thread may still use it after a cache evicts it.

    Args:
        path: The file. If `flags` create it, only this user can access it.
        flags: The flags of `os.open`.
    """

    descriptor = -1

    def __init__(self, path: str, flags: int = os.O_RDONLY) -> None:
        self.descriptor = os.open(path, flags, 0o600)

    def is_deleted(self) -> bool:
        """Return whether the file no longer has a name. NFS reports that as an error."""
        try:
            return os.fstat(self.descriptor).st_nlink == 0
        except OSError:
            return True

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        # `close` is bound early, because the global `os` may be cleared at interpreter shutdown.
        if self.descriptor >= 0:
            close(self.descriptor)
