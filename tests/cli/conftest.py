"""Fixtures for the tests of the command line."""

import pytest

from tests.support.corpora import write_corpus


@pytest.fixture
def small_corpus(tmp_path, monkeypatch):
    """A corpus of three samples. Its parent, `tmp_path`, is the working directory."""
    monkeypatch.chdir(tmp_path)
    return write_corpus(tmp_path / "corpus", 3)
