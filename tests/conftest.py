"""Fixtures and process-wide settings for all tests."""

import multiprocessing
import os
import shutil
import signal
import uuid
from multiprocessing import forkserver

import pytest
from hypothesis import HealthCheck, settings

from tests.support.chats import write_conversations
from tests.support.corpora import DATA_DIRECTORY, write_corpus
from tests.support.feature_corpora import write_multi_field_corpus, write_text_corpus
from tests.support.servers import MINIO_EXECUTABLE, FaultyServer, Minio

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
# A shell's background job ignores SIGINT, and the subprocesses that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def fork_server():
    """Start the process's only fork server with preloaded modules, so that workers do not each import torch."""
    if multiprocessing.get_start_method() == "forkserver":
        modules = ["shardio.loading.loader", "shardio.packing.pack", "shardio.storage.s3", "shardio.cli", "pytest"]
        forkserver.set_forkserver_preload(modules)
        forkserver.ensure_running()


@pytest.fixture(autouse=True)
def cache_dir(tmp_path_factory, monkeypatch):
    """An empty cache directory for each test."""
    directory = tmp_path_factory.getbasetemp() / f"cache-{uuid.uuid4().hex}"
    monkeypatch.setenv("SHARDIO_CACHE_DIR", str(directory))
    return directory


@pytest.fixture(scope="session")
def data_directory():
    """The directory of the public sample corpora."""
    if not DATA_DIRECTORY.is_dir():
        pytest.skip(f"the public sample corpora are not in {DATA_DIRECTORY}; set SHARDIO_TEST_DATA")
    return DATA_DIRECTORY


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A shared corpus of 120 samples in several shards. Tests that modify it use `corpus_copy`."""
    return write_corpus(tmp_path_factory.mktemp("shared") / "corpus", 120)


@pytest.fixture
def corpus_copy(corpus, tmp_path):
    """A private copy of `corpus`."""
    return shutil.copytree(corpus, tmp_path / "copy")


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """A local S3 server. It is optional, except in CI."""
    if not MINIO_EXECUTABLE:
        reason = "MinIO is not installed; .ci/run shows how to install it"
        if os.environ.get("CI"):
            pytest.fail(reason)
        pytest.skip(reason)
    with Minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def s3_url(minio):
    """An unused URL in MinIO."""
    return f"s3://corpora/{uuid.uuid4().hex}"


@pytest.fixture
def http_server(corpus_copy):
    """An HTTP server with fault injection that serves `corpus_copy`."""
    with FaultyServer(corpus_copy) as server:
        yield server


@pytest.fixture(scope="session")
def multi_field_corpus(tmp_path_factory):
    return write_multi_field_corpus(tmp_path_factory.mktemp("shared") / "multi_field")


@pytest.fixture(scope="session")
def text_corpus(tmp_path_factory):
    return write_text_corpus(tmp_path_factory.mktemp("shared") / "text")


@pytest.fixture(scope="session")
def conversation_corpus(tmp_path_factory):
    return write_conversations(tmp_path_factory.mktemp("conversations"))
