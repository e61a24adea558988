"""Simulate, within the test process, a process that is killed while it modifies a store."""

import itertools
import secrets
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from shardio.corpus import session
from shardio.storage.local import LocalStore
from shardio.storage.remote import RemoteStore

UNUSED_PROCESS_ID = "999999999"


class SimulatedCrashError(Exception):
    """Raised in place of a store operation."""


@contextmanager
def crash_at_store_operation(operation_index, is_other_host=False):
    """Fail the modifying operation with `operation_index` and all later ones, so that no cleanup runs either.

    Later writers see the process as exited. With `is_other_host`, they cannot tell it from a stalled one.
    """
    counter = itertools.count()
    crash = SimpleNamespace(has_occurred=False)

    def wrap_method(method):
        def call_or_crash(*arguments, **options):
            if next(counter) >= operation_index:
                crash.has_occurred = True
                raise SimulatedCrashError
            return method(*arguments, **options)

        return call_or_crash

    with pytest.MonkeyPatch.context() as patch:
        host_id = "otherhost" if is_other_host else session._get_host_id()
        owner_ids = ((host_id, UNUSED_PROCESS_ID, secrets.token_hex(8)) for _ in itertools.count())
        patch.setattr(session, "_create_owner_id", owner_ids.__next__)
        for store_class in (LocalStore, RemoteStore):
            patch.setattr(store_class, "create_file", wrap_method(store_class.create_file))
            patch.setattr(store_class, "compare_and_swap", wrap_method(store_class.compare_and_swap))
            patch.setattr(store_class, "remove_files", _skip_empty_removal(wrap_method(store_class.remove_files)))
        yield crash


def _skip_empty_removal(remove_files):
    """Removing no file modifies nothing, so a test would only repeat the case of the next operation."""

    def remove_files_if_any(store, names):
        if names := list(names):
            remove_files(store, names)

    return remove_files_if_any


@contextmanager
def stall_at_store_operation(operation_index, run_other_writer):
    """Call `run_other_writer` immediately before the modifying operation with `operation_index` takes effect."""
    counter = itertools.count()
    stall = SimpleNamespace(has_occurred=False)

    def count_operation():
        if next(counter) == operation_index:
            stall.has_occurred = True
            run_other_writer()

    def wrap_method(method):
        def stall_and_call(*arguments):
            count_operation()
            return method(*arguments)

        return stall_and_call

    create_file = LocalStore.create_file

    @contextmanager
    def create_file_and_stall(*arguments, **options):
        with create_file(*arguments, **options) as file:
            yield file
            count_operation()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalStore, "create_file", create_file_and_stall)
        for name in ("compare_and_swap", "remove_files"):
            patch.setattr(LocalStore, name, wrap_method(getattr(LocalStore, name)))
        yield stall
