"""Make the rows of a corpus usable outside it."""

from collections.abc import Callable, Iterable

from shardio.format.media import MEDIA_KEY
from shardio.format.rows import Row


def make_entries_external(rows: Iterable[Row], tar_name: str, to_url: Callable[[str], str]) -> None:
    """Give each media entry of `rows` the `file` that `locate_media` resolves it to, in place.

    Args:
        rows: Rows of one shard.
        tar_name: The name of that shard's tar.
        to_url: Returns the absolute path or URL of a file of the corpus.
    """
    for row in rows:
        for entry in row[MEDIA_KEY].values():
            if "file" not in entry:
                entry["file"] = to_url(entry.pop("sidecar", tar_name))
