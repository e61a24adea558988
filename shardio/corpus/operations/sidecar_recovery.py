"""Check a shard's sidecars while its rows are rebuilt, and restore their entries to the rows that were lost."""

from collections.abc import Iterable

from shardio.corpus.scan import Corruption, IndexLine, compute_file_checksum, scan_shard
from shardio.errors import CorruptShardError, MissingFileError
from shardio.format.media import MEDIA_KEY, MediaEntry, sort_media_entries
from shardio.format.rows import encode_json
from shardio.format.shard_index import SidecarFile
from shardio.storage.store import Store


class ShardSidecars:
    """The sidecars of one shard. Each is read once, when a row first needs it.

    Args:
        store: The corpus directory.
        listed_names: The shard's sidecars according to the `sidecars` table or the annotation log.

    Attributes:
        files: The sidecars that the returned rows reference.
        missing_names: The sidecars that do not exist. The returned rows do not reference them.
    """

    def __init__(self, store: Store, listed_names: Iterable[str]) -> None:
        self.files: set[SidecarFile] = set()
        self.missing_names: set[str] = set()
        self._store = store
        self._listed_names = list(listed_names)
        self._contents: dict[str, tuple[SidecarFile | None, dict[str, dict[str, MediaEntry]]]] = {}

    def check_line(self, line: IndexLine) -> IndexLine:
        """Return an intact annotated `line`, without the entries of missing sidecars."""
        entries = line.row[MEDIA_KEY]
        kept_entries = {
            name: entry
            for name, entry in entries.items()
            if "sidecar" not in entry or self._find_entries(entry["sidecar"], line.row["key"])
        }
        if len(kept_entries) == len(entries):
            return line
        row = line.row | {MEDIA_KEY: kept_entries}
        return IndexLine(row, encode_json(row))

    def restore_line(self, line: IndexLine) -> IndexLine:
        """Return a packed `line`, with the entries that the listed sidecars have for its sample."""
        entries: dict[str, MediaEntry] = {}
        for sidecar_name in self._listed_names:
            entries |= self._find_entries(sidecar_name, line.row["key"])
        if not entries:
            return line
        row = {name: value for name, value in line.row.items() if name not in entries}
        row[MEDIA_KEY] = sort_media_entries(row[MEDIA_KEY] | entries)
        return IndexLine(row, encode_json(row))

    def _find_entries(self, sidecar_name: str, key: str) -> dict[str, MediaEntry]:
        if sidecar_name not in self._contents:
            try:
                self._contents[sidecar_name] = self._scan_sidecar(sidecar_name)
            except MissingFileError:
                self._contents[sidecar_name] = (None, {})
                self.missing_names.add(sidecar_name)
        file, entries_by_key = self._contents[sidecar_name]
        if file and key in entries_by_key:
            self.files.add(file)
        return entries_by_key.get(key, {})

    def _scan_sidecar(self, name: str) -> tuple[SidecarFile, dict[str, dict[str, MediaEntry]]]:
        entries_by_key = {}
        with self._store.open_file(name) as file:
            for result in scan_shard(file, self._store.get_url(name)):
                if isinstance(result, Corruption):
                    message = f"{result}. Restore the sidecar from a backup, or delete it to rebuild without its values"
                    raise CorruptShardError(message, url=result.url, key=result.key)
                entries_by_key[result.row["key"]] = result.row[MEDIA_KEY]
            checksum = compute_file_checksum(file)
            return SidecarFile(name, file.tell(), checksum), entries_by_key
