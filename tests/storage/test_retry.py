"""Which failures are retried and for how long, and the requests that each client sends."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
from gcsfs.retry import validate_response
from huggingface_hub import constants as hub_constants

from shardio import RemoteOptions, StorageError
from shardio.storage import open_store, retry
from shardio.storage.library_errors import is_retryable
from shardio.storage.resolver import StoreResolver
from shardio.storage.store import RequestContext
from tests.storage.test_remote import write_gcs_and_hub_responses
from tests.support.servers import FaultyServer, get_s3_options, reserve_closed_port


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A server with the files `bucket/a/file` and `bucket/b/file`. Retries have almost no backoff."""
    monkeypatch.setattr(retry, "_INITIAL_BACKOFF_SECONDS", 0.001)
    for name in "ab":
        open_store(tmp_path).write_file(f"bucket/{name}/file", b"data")
    with FaultyServer(tmp_path) as server:
        yield server


@pytest.mark.parametrize(
    "fault", [(400, "RequestTimeout"), (400, "ExpiredToken"), (403, "RequestLimitExceeded"), (503, "SlowDown"), 429]
)
def test_transient_s3_error_is_retried(server, fault):
    server.next_faults["GET"] = [fault] * 3
    assert open_store("s3://bucket", get_s3_options(server.port)).read_range("a/file", 1, 2) == b"at"
    assert server.range_encodings == {"identity"}


@pytest.mark.parametrize("fault", [(400, "InvalidArgument"), (403, "AccessDenied"), (409, "BucketNotEmpty"), 507])
def test_permanent_s3_error_is_not_retried(server, fault):
    server.faults = [fault]
    context = RequestContext()
    with pytest.raises(StorageError):
        open_store("s3://bucket", get_s3_options(server.port)).read_range("a/file", 1, 2, context)
    assert not context.pop_counts()


@pytest.mark.parametrize(("status", "expected"), [(400, False), (403, False), (429, True), (502, True), (503, True)])
def test_gcs_error_is_retried_by_status(status, expected):
    with pytest.raises(Exception) as exception_info:  # noqa: PT011 (gcsfs has no common base class)
        validate_response(status, b"", "path")
    assert is_retryable(exception_info.value) == expected


@pytest.mark.parametrize("error_type", [AssertionError, AttributeError, KeyError, OSError, RuntimeError, TypeError])
def test_programming_error_is_not_retried(error_type):
    assert not is_retryable(error_type())


def test_retry_seconds_applies_to_each_directory_of_a_host_that_has_responded(server, monkeypatch):
    monkeypatch.setattr(retry, "_MAX_RETRY_SECONDS_BEFORE_FIRST_RESPONSE", 0)
    resolver = StoreResolver("", None)
    server.next_faults["GET"] = [503] * 5
    with pytest.raises(StorageError, match="after 2 attempts"):
        resolver.read_bytes(f"{server.url}/bucket/a/file")
    assert open_store(server.url).read_range("bucket/a/file", 0, 4, RequestContext()) == b"data"
    resolver.read_bytes(f"{server.url}/bucket/a/file")
    server.next_faults["GET"] = [503] * 3
    assert pickle.loads(pickle.dumps(resolver)).read_bytes(f"{server.url}/bucket/b/file") == b"data"


def test_http_range_request_keeps_other_headers_and_requests_no_compression(server):
    store = open_store(server.url, {"headers": {"accept-encoding": "gzip", "X-Team": "speech"}})
    assert store.read_range("bucket/a/file", 1, 2) == b"at"
    assert server.last_headers.get_all("Accept-Encoding") == ["identity"]
    assert server.last_headers["X-Team"] == "speech"


@pytest.mark.parametrize("scheme", ["hf", "http", "s3"])
def test_rejected_connection_is_retried(scheme, monkeypatch):
    monkeypatch.setattr(hub_constants, "HF_HUB_OFFLINE", False)
    with reserve_closed_port() as port:
        url, storage_options = {
            "hf": ("hf://datasets/team/data", {"endpoint": f"http://127.0.0.1:{port}", "token": False}),
            "http": (f"http://127.0.0.1:{port}", None),
            "s3": ("s3://bucket", get_s3_options(port)),
        }[scheme]
        with pytest.raises(StorageError, match="after 2 attempts"):
            open_store(url, storage_options, RemoteOptions(retry_seconds=0)).read_file("file")


def test_threads_share_the_hub_api_calls(corpus, server, monkeypatch):
    monkeypatch.setattr(hub_constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(hub_constants, "HF_HUB_ETAG_TIMEOUT", 10)  # The default, which the environment may override.
    write_gcs_and_hub_responses(corpus, server.directory)
    resolver = StoreResolver("", {"endpoint": server.url, "token": False})
    paths = list(corpus.glob("*.tar")) * 5
    with ThreadPoolExecutor(16) as pool:
        sizes = list(pool.map(lambda path: resolver.get_status(f"hf://datasets/team/data/{path.name}")[0], paths))
    assert sizes == [path.stat().st_size for path in paths]
    assert len(server.requests) == 2
    server.next_faults["GET"] = [429, "drop", "short body"]
    assert resolver.read_bytes(f"hf://datasets/team/data/{paths[0].name}", 5, 10) == paths[0].read_bytes()[5:15]
