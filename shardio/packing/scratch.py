"""The temporary directory of one pack run."""

import os
import re
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from shardio.storage.cache_directory import lock_file

_LOCK_NAME = "in-use"
_RANDOM_SUFFIX_PATTERN = "?" * 8  # What `tempfile` appends to a prefix.


@dataclass(frozen=True)
class ScratchDirectory:
    """A directory that exists until the run ends. Its path is different in each run."""

    path: Path

    @property
    def unpacked(self) -> Path:
        """The subdirectory into which importers unpack archives, compressed files and standard input."""
        return self.path / "unpacked"

    @cached_property
    def unpacked_prefix(self) -> str:
        """The start of every unpacked file's path."""
        return f"{self.unpacked}/"

    def strip_paths(self, text: str) -> str:
        """Return `text` without the paths of unpacked files, so that it is the same in each run."""
        return re.sub(re.escape(self.unpacked_prefix) + r"[\w./-]*", "", text)


@contextmanager
def create_scratch_directory() -> Iterator[ScratchDirectory]:
    """Yield a new scratch directory, after removing those of killed runs on this host."""
    prefix = f"shardio-{os.getuid()}-{socket.gethostname()}-"
    _remove_stale_directories(prefix)
    with (
        tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True) as directory,
        lock_file(f"{directory}/new") as is_locked,
    ):
        if is_locked:  # Another run removes a directory whose lock file exists and is not locked.
            os.rename(f"{directory}/new", f"{directory}/{_LOCK_NAME}")
        scratch = ScratchDirectory(Path(directory))
        scratch.unpacked.mkdir()
        yield scratch


def _remove_stale_directories(prefix: str) -> None:
    for lock_path in Path(tempfile.gettempdir()).glob(f"{prefix}{_RANDOM_SUFFIX_PATTERN}/{_LOCK_NAME}"):
        with suppress(OSError), lock_file(lock_path, timeout=0) as is_locked:
            if is_locked:
                shutil.rmtree(lock_path.parent)
