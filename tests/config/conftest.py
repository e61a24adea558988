"""Fixtures for the tests of config files."""

import pytest

from tests.support.workspace import write_example_project


@pytest.fixture(autouse=True)
def allocator_settings(monkeypatch):
    """Restore PYTORCH_CUDA_ALLOC_CONF after each test, because NeMo configs set it."""
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "")


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    """A copy of the example configs, with the data that they refer to."""
    return write_example_project(tmp_path_factory.mktemp("project") / "configs")
