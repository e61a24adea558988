"""The commit protocol, which every operation that modifies a corpus follows. It has no locks and no timeouts.

1. The writer registers itself with a file in the transaction directory.
2. It writes data files. A name never gets different content while any writer may reference it.
3. It replaces the manifest with a compare-and-swap. If that fails, it rebases on the new manifest or raises.

A deletion can take effect arbitrarily late, so it is announced first. The deleter writes its announcement and then
lists the writers; a writer registers and then lists the announcements. At least one of the two sees the other: either
the deleter keeps the files, or the writer does not publish their names.
"""

import json
import logging
import os
import secrets
import socket
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

from shardio.corpus.index import CorpusIndex
from shardio.errors import CorpusError, CorruptIndexError, MissingFileError, UnsupportedRequestError
from shardio.format import layout
from shardio.format.manifest import Manifest
from shardio.storage.ranges import compute_checksum
from shardio.storage.store import Store

_NONE = "none"
_EXACT_PLAN_PREFIX = "exact"
_MAX_REGISTRATION_ATTEMPTS = 10

_logger = logging.getLogger("shardio")


class Snapshot(NamedTuple):
    """The bytes of the manifest file, or None if it is missing, and its content, or None if it is also unreadable."""

    data: bytes | None
    manifest: Manifest | None

    @classmethod
    def read(cls, store: Store) -> Self:
        """Return the committed version of the corpus in `store`."""
        data = store.read_optional_file(layout.MANIFEST_FILE)
        with suppress(CorpusError):
            return cls(data, Manifest.parse(store, data) if data else None)
        return cls(data, None)

    @property
    def checksum(self) -> str | None:
        """The checksum of `data`."""
        return None if self.data is None else compute_checksum(self.data)

    @property
    def generation(self) -> str:
        """The first shard id. Creating or overwriting a corpus changes it, and no other operation does."""
        return str(self.manifest.first_shard_id) if self.manifest else _NONE

    @property
    def exact_plan_id(self) -> str:
        """The plan id of a writer that can replace only this version, so that any other commit unregisters it."""
        return f"{_EXACT_PLAN_PREFIX}{self.checksum}"

    def open_index(self, store: Store) -> CorpusIndex:
        """Return the index of this version, or raise the `CorpusError` that explains why there is none."""
        return CorpusIndex(store, manifest=self.manifest or Manifest.parse(store, self.data))


class Registration(NamedTuple):
    """A running writer, as the name of its file describes it.

    Attributes:
        host_id: Identifies the namespace of `process_id`.
        process_id: The writer's process.
        token: Makes the name unique.
        generation: The `Snapshot.generation` that the writer started from. It cannot commit to any other.
        plan_id: Equal for the processes that write the same shards from the same input. "none" if it writes no shards.
    """

    host_id: str
    process_id: str
    token: str
    generation: str
    plan_id: str

    @property
    def file_name(self) -> str:
        """The name of the registration's file."""
        return layout.WRITER_PREFIX + "-".join(self)

    def is_superseded(self, current: Snapshot) -> bool:
        """Return whether the writer can commit neither to `current` nor to any later version."""
        if self.plan_id.startswith(_EXACT_PLAN_PREFIX):
            return self.plan_id != current.exact_plan_id
        return current.generation not in (_NONE, self.generation)


class Activity(NamedTuple):
    """What the other writers are doing, as `WriteSession.read_activity` observed it.

    Attributes:
        writers: The other writers that may still commit.
        deleted_names: The files whose deletion is announced, each with the name of the announcement.
        transaction_files: The names in the transaction directory.
        current: The committed version, which was read last.
    """

    writers: list[Registration]
    deleted_names: dict[str, str]
    transaction_files: Collection[str]
    current: Snapshot

    @property
    def shard_writers(self) -> list[Registration]:
        """Those of `writers` that write shards."""
        return [writer for writer in self.writers if writer.plan_id != _NONE]


class WriteSession:
    """One process's registration as a writer, until `close`. It can be pickled.

    Args:
        store: The corpus directory.
        generation: The `Snapshot.generation` that the operation can commit to.
        plan_id: The `Registration.plan_id`, if it is already known.

    Attributes:
        is_in_doubt: Whether the conditional write raised. It may still take effect, so its files must not be deleted.
    """

    def __init__(self, store: Store, generation: str, plan_id: str = _NONE) -> None:
        self.store = store
        self.is_in_doubt = False
        self.registration = Registration(*_create_owner_id(), generation, plan_id)
        self._write_record(self.registration.file_name)

    def set_plan_id(self, plan_id: str) -> None:
        """Register as a writer of shards."""
        previous_name = self.registration.file_name
        self.registration = self.registration._replace(plan_id=plan_id)
        self._write_record(self.registration.file_name)
        self.store.remove_files([previous_name])

    def close(self) -> None:
        """Remove the registration. Uncommitted files are then no longer protected from deletion."""
        if not self.is_in_doubt:
            self.store.remove_files([self.registration.file_name])

    def read_activity(self, ignored_name: str = "") -> Activity:
        """Return the other writers and announcements, and remove those of exited processes and replaced corpora."""
        names = self.store.list_file_sizes(layout.TRANSACTION_DIRECTORY).keys()
        current = Snapshot.read(self.store)
        writers = []
        deleted_names: dict[str, str] = {}
        obsolete_names = []
        for name in names - {self.registration.file_name, ignored_name}:
            if match := layout.WRITER_PATTERN.fullmatch(name):
                writer = Registration(*match.groups())
                if writer.is_superseded(current) or _has_exited(writer.host_id, writer.process_id):
                    obsolete_names.append(name)
                else:
                    writers.append(writer)
            elif match := layout.DELETION_PATTERN.fullmatch(name):
                if _has_exited(*match.groups()):
                    obsolete_names.append(name)
                else:
                    deleted_names |= dict.fromkeys(json.loads(self.store.read_optional_file(name) or b"[]"), name)
        self.store.remove_files(obsolete_names)
        return Activity(writers, deleted_names, names, current)

    def commit(self, build_manifest: Callable[[Snapshot], Manifest]) -> Manifest:
        """Replace the manifest with `build_manifest(current version)`, calling it again after each lost race.

        This is the only way in which a manifest is written.

        Args:
            build_manifest: Stores the files of the new version and returns its manifest. It raises if the operation
                conflicts with the version that it receives.

        Raises:
            CorpusError: The corpus was overwritten, the registration was removed, or a new file is being deleted.
        """
        deleted_names: dict[str, str] = {}
        while True:
            activity = self.read_activity()
            deleted_names |= activity.deleted_names
            manifest = build_manifest(activity.current)
            if manifest == activity.current.manifest:
                return manifest
            self.check_generation(activity.current)
            self._check_not_deleted(manifest, deleted_names)
            if self.store.read_optional_file(self.registration.file_name) is None:
                raise CorpusError(
                    f"{self.store}: another writer committed first, or {self.registration.file_name} was deleted, so "
                    "this operation was not committed. Run it again"
                )
            self.is_in_doubt = True
            is_committed = swap_file(self.store, layout.MANIFEST_FILE, activity.current.data, manifest.encode())
            self.is_in_doubt = False
            if is_committed:
                return manifest

    def check_generation(self, current: Snapshot) -> None:
        """Raise if `current` is a corpus that was created or overwritten after this session started."""
        if current.generation not in (_NONE, self.registration.generation):
            raise create_conflict_error(self.store) from None

    @contextmanager
    def detect_replacement(self) -> Iterator[None]:
        """Report a missing file as a conflict if the corpus was created or overwritten, whose cleanup deleted it."""
        try:
            yield
        except MissingFileError, CorruptIndexError:
            self.check_generation(Snapshot.read(self.store))
            raise

    def delete_files(self, select_names: Callable[[Activity], set[str]]) -> set[str]:
        """Delete the files that `select_names` returns both before and after the announcement, and return their names.

        `select_names` must omit the files that the current version references, or that another writer may publish.
        """
        names = select_names(self.read_activity())
        if not names:
            return names
        with self._announce_deletion(names) as activity:
            names &= select_names(activity)
            # A checkpoint is deleted last, because a writer that finds none expects no deletion in progress.
            checkpoint_names = set(filter(layout.TRANSACTION_FILE_PATTERN.fullmatch, names))
            self.store.remove_files(names - checkpoint_names)
            self.store.remove_files(checkpoint_names)
        return names

    @contextmanager
    def _announce_deletion(self, names: set[str]) -> Iterator[Activity]:
        announcement_name = layout.DELETION_PREFIX + "-".join(_create_owner_id())
        self._write_record(announcement_name, json.dumps(sorted(names)).encode())
        try:
            yield self.read_activity(ignored_name=announcement_name)
        finally:
            self.store.remove_files([announcement_name])

    def _check_not_deleted(self, manifest: Manifest, deleted_names: dict[str, str]) -> None:
        if not deleted_names:
            return
        names = deleted_names.keys() & manifest.table_files
        if names := names or deleted_names.keys() & CorpusIndex(self.store, manifest=manifest).list_files():
            name = min(names)
            raise CorpusError(
                f"{self.store}: another writer is deleting {name}, so this operation was not committed. Run it again. "
                f"If that writer is no longer running, first delete {self.store.get_url(deleted_names[name])}"
            )

    def _write_record(self, name: str, data: bytes = b"") -> None:
        # The cleanup of another writer may remove the empty directory, or the partial file of an unregistered process.
        for _ in range(_MAX_REGISTRATION_ATTEMPTS - 1):
            with suppress(MissingFileError):
                return self.store.write_file(name, data)
        return self.store.write_file(name, data)


def swap_file(store: Store, name: str, expected: bytes | None, data: bytes) -> bool:
    """Call `Store.compare_and_swap`, or compare and then write if the store has no conditional write."""
    try:
        return store.compare_and_swap(name, expected, data)
    except UnsupportedRequestError:
        _logger.warning("%s has no conditional write, so two simultaneous commits are not detected", store)
    if store.read_optional_file(name) != expected:
        return False
    store.write_file(name, data)
    return True


def create_conflict_error(store: Store) -> CorpusError:
    """Return the error for an operation that cannot be applied to the current version."""
    return CorpusError(
        f"{store}: another writer committed after this operation started, so this one was not committed. Run it again"
    )


def _create_owner_id() -> tuple[str, str, str]:
    return _get_host_id(), str(os.getpid()), secrets.token_hex(8)


@cache
def _get_host_id() -> str:
    """Return an id that two processes share only if they see the same process ids."""
    try:
        identity = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return secrets.token_hex(8)
    return compute_checksum(f"{socket.gethostname()} {identity}".encode())


def _has_exited(host_id: str, process_id: str) -> bool:
    """Return whether a process has certainly exited. On another host, it cannot be told from a stalled process."""
    if host_id != _get_host_id():
        return False
    try:
        with suppress(PermissionError):
            os.kill(int(process_id), 0)  # Signal 0 only checks that the process exists.
    except ProcessLookupError:
        return True
    return False
