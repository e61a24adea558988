"""Assertions and simulated kills for the operations that write one corpus from another."""

import itertools
import os
from contextlib import contextmanager, suppress

import numpy as np
import pytest

import shardio
from tests.support.crashes import SimulatedCrashError, crash_at_store_operation


def read_keys(url, storage_options=None):
    """Return the keys of a corpus. Every sample is decoded, which verifies its checksum."""
    return [sample["key"] for sample in shardio.Corpus(url, storage_options)]


def assert_same_samples(actual, expected, atol=0):
    for actual_sample, expected_sample in zip(actual, expected, strict=True):
        assert actual_sample.keys() == expected_sample.keys()
        for name, value in expected_sample.items():
            if isinstance(value, np.ndarray):
                np.testing.assert_allclose(actual_sample[name], value, rtol=0, atol=atol, strict=True)
            else:
                assert actual_sample[name] == value


def iterate_crashes():
    """Yield 0, 1, ... with a context that is killed at that write to any store, until one is not killed."""
    crashes = {}

    @contextmanager
    def crash_at_write(write_index):
        with suppress(SimulatedCrashError), crash_at_store_operation(write_index) as crashes[write_index]:
            yield

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)  # A kill, unlike a power failure, keeps the page cache.
        for write_index in itertools.count():
            yield write_index, crash_at_write(write_index)
            if not crashes[write_index].has_occurred:
                return
