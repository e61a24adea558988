"""Fixtures for the importer tests."""

from functools import partial

import pytest

from tests.importers.reading import read_all_records


@pytest.fixture
def scratch_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("scratch")


@pytest.fixture
def read_records(scratch_directory):
    """A function `(*sources, **import_options)` that returns a list of records and problems."""
    return partial(read_all_records, scratch_directory)
