"""A gcsfs file system with conditional writes and uncompressed responses."""

from typing import Any

import gcsfs

from shardio.storage.conditional_write import ObjectVersion
from shardio.storage.ranges import request_identity_encoding


class GcsFileSystem(gcsfs.GCSFileSystem):  # type: ignore[misc]
    """Takes the options of `gcsfs.GCSFileSystem`, and adds the methods that `conditional_write.py` requires."""

    def __init__(self, session_kwargs: dict[str, Any] | None = None, **options: Any) -> None:
        super().__init__(session_kwargs=request_identity_encoding(session_kwargs or {}), **options)

    def read_version(self, path: str, *, timeout: float) -> ObjectVersion:
        """Return the generation and the custom metadata of the object `path`."""
        self.invalidate_cache(path)
        info = self.info(path, timeout=timeout)
        return ObjectVersion(info["generation"], info.get("metadata") or {})

    def write_if_match(
        self, path: str, tag: str | None, data: bytes, metadata: dict[str, str], *, timeout: float
    ) -> None:
        """Write the object `path` if its generation is `tag`, or with None if it does not exist."""
        self.pipe_file(path, data, metadata=metadata, if_generation_match=int(tag or 0), timeout=timeout)
