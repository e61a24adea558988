"""botocore signs each request and urllib3 sends it. Every s3fs option must apply."""

import json
import ssl
import subprocess
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest
import s3fs
import urllib3
from aiobotocore.session import AioSession
from botocore.session import Session

from shardio import RemoteOptions, StorageError
from shardio.errors import ExistingFileError, IsDirectoryError, MissingFileError
from shardio.storage import open_store, s3, s3_client
from shardio.storage.library_errors import is_timeout
from tests.support.servers import ACCESS_KEY, SECRET_KEY, FaultyServer, get_s3_options, reserve_closed_port

DATA = bytes(range(256))


@pytest.fixture
def server_root(tmp_path):
    """A directory that contains the object `bucket/file`."""
    (tmp_path / "bucket").mkdir()
    (tmp_path / "bucket/file").write_bytes(DATA)
    return tmp_path


def open_bucket(server, **overrides):
    storage_options = get_s3_options(server.port) | {"endpoint_url": server.url} | overrides
    return open_store("s3://bucket", storage_options, RemoteOptions(retry_seconds=0))


@pytest.mark.parametrize(("name", "data"), [("a b+c%20&=?#~é", DATA), ("empty", b"")], ids=["special name", "empty"])
def test_each_read_sends_one_request(minio, s3_url, name, data):
    open_store(s3_url, minio.options).write_file(name, data)
    with FaultyServer(upstream_port=minio.port) as proxy:
        store = open_store(s3_url, get_s3_options(proxy.port))
        assert store.read_file(name) == data
        assert store.read_range(name, 5, 10) == data[5:15]
        assert len(proxy.requests) == 2


def test_download_is_signed_again_for_other_keys(minio, s3_url):
    names = ["first %41", "a b+c%20&=?#~é", "directory/name"]
    for signature_version in ("s3v4", "s3"):
        store = open_store(s3_url, minio.options | {"config_kwargs": {"signature_version": signature_version}})
        for name in names:
            open_store(s3_url, minio.options).write_file(name, name.encode())
        assert [store.read_file(name).decode() for name in names] == names
        assert store.read_optional_file("missing") is None


def test_signature_is_reused_for_one_minute(server_root, monkeypatch):
    invocation_ids = []
    with FaultyServer(server_root) as server:
        store = open_bucket(server)
        for seconds in (0, 59, 60):
            monkeypatch.setattr(s3_client, "time", SimpleNamespace(time=lambda now=seconds: now))
            assert store.read_range("file", seconds, 1) == bytes([seconds])
            invocation_ids.append(server.last_headers["amz-sdk-invocation-id"])
    assert invocation_ids[0] == invocation_ids[1] != invocation_ids[2]


def test_profile_and_request_options_apply(server_root, monkeypatch):
    credentials_path = server_root / "credentials"
    credentials_path.write_text(f"[team]\naws_access_key_id={ACCESS_KEY}-team\naws_secret_access_key={SECRET_KEY}\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(credentials_path))
    with FaultyServer(server_root) as server:
        store = open_bucket(
            server,
            key=None,
            secret=None,
            profile="team",
            requester_pays=True,
            s3_additional_kwargs={"ExpectedBucketOwner": "123"},
        )
        store.read_file("file")
        assert f"{ACCESS_KEY}-team/" in server.last_headers["Authorization"]
        assert server.last_headers["x-amz-request-payer"] == "requester"
        assert server.last_headers["x-amz-expected-bucket-owner"] == "123"
        assert open_bucket(server, anon=True).read_file("file") == DATA
        assert "Authorization" not in server.last_headers


def test_bucket_region_is_discovered_once(server_root):
    with FaultyServer(server_root, region="eu-north-1") as server:
        store = open_bucket(server)
        assert store.read_range("file", 1, 2) == DATA[1:3]
        server.requests.clear()
        assert store.read_range("file", 2, 2) == DATA[2:4]
        assert len(server.requests) == 1
        assert store.read_optional_file("missing") is None
        assert len(server.requests) == 2


def test_timeout_is_distinguished_from_a_rejected_connection(server_root):
    """Only a timeout doubles the next attempt's timeout."""
    with FaultyServer(server_root) as server, reserve_closed_port() as closed_port:
        server.faults = ["stall"]
        for port, expected in [(server.port, True), (closed_port, False)]:
            with pytest.raises(urllib3.exceptions.HTTPError) as exception_info:
                s3.S3FileSystem(**get_s3_options(port)).cat_file("bucket/file", timeout=0.1)
            assert is_timeout(exception_info.value) == expected


def test_proxy_option_applies(minio, s3_url):
    open_store(s3_url, minio.options).write_file("file", DATA)
    with FaultyServer(upstream_port=minio.port) as proxy, reserve_closed_port() as closed_port:
        storage_options = get_s3_options(closed_port) | {"config_kwargs": {"proxies": {"http": proxy.url}}}
        assert open_store(s3_url, storage_options, RemoteOptions(retry_seconds=0)).read_file("file") == DATA


def test_tls_certificate_is_verified(server_root, monkeypatch):
    key_path = str(server_root / "key.pem")
    certificate_path = str(server_root / "certificate.pem")
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key_path, "-out", certificate_path], check=True, capture_output=True)
    ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ssl_context.load_cert_chain(certificate_path, key_path)
    with FaultyServer(server_root, ssl_context=ssl_context) as server:
        with pytest.raises(StorageError, match="certificate verify failed"):
            open_bucket(server).read_file("file")
        with pytest.raises(StorageError, match=r"CA bundle.*cannot be read"):
            open_bucket(server, client_kwargs={"verify": str(server_root / "missing.pem")}).read_file("file")
        assert open_bucket(server, client_kwargs={"verify": certificate_path}).read_file("file") == DATA
        with pytest.warns(match="Unverified"):
            assert open_bucket(server, client_kwargs={"verify": False}).read_file("file") == DATA
        monkeypatch.setenv("AWS_CA_BUNDLE", certificate_path)
        assert open_bucket(server, skip_instance_cache=True).read_file("file") == DATA


def test_large_file_is_uploaded_in_parts_and_a_failed_upload_is_aborted(minio, s3_url, monkeypatch):
    monkeypatch.setattr(s3, "_MIN_PART_BYTES", 5 * 2**20)
    data = np.random.default_rng(0).bytes(11 * 2**20)
    store = open_store(s3_url, minio.options)
    with store.create_file("file", exclusive=True) as file:
        file.write(data)
    assert store.get_status("file").version.endswith('-3"')
    with pytest.raises(ExistingFileError), store.create_file("file", exclusive=True) as file:
        file.write(data[::-1])
    with store.open_file("file") as file:
        assert file.read() == data
    key = s3_url.removeprefix("s3://corpora/") + "/file"
    uploads = s3fs.S3FileSystem(**minio.options).call_s3("list_multipart_uploads", Bucket="corpora", Prefix=key)
    assert not uploads.get("Uploads")


def test_listing_is_paginated_and_distinguishes_files_from_directories(minio, s3_url):
    store = open_store(s3_url, minio.options | {"s3_additional_kwargs": {"MaxKeys": 2}})
    with pytest.raises(MissingFileError):
        store.list_directory()
    for name in ["a", "b +%", "c/d", "c/e/f", "g"]:
        store.write_file(name, name.encode())
    assert sorted(store.list_directory()) == ["a", "b +%", "c/", "g"]
    assert store.list_file_sizes("c") == {"c/d": 3}
    with pytest.raises(IsDirectoryError):
        store.get_status("c")
    with pytest.raises(MissingFileError):
        store.get_status("b")


@pytest.mark.parametrize("fault", [(400, "ExpiredToken"), (403, "InvalidAccessKeyId")])
def test_expiring_credentials_are_refreshed(server_root, monkeypatch, fault):
    """Credentials that expire within 10 minutes are refreshed for each signature. Servers differ in the status."""
    expiration = (datetime.now(UTC) + timedelta(minutes=5)).isoformat()
    credentials_path = server_root / "credentials.json"
    (server_root / "config").write_text(f"[profile rotating]\ncredential_process = cat {credentials_path}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(server_root / "config"))
    with FaultyServer(server_root) as server:
        store = open_bucket(server, key=None, secret=None, profile="rotating")
        for access_key, faults in (("dummy-first", [(400, "ExpiredToken")]), ("dummy-second", [fault])):
            credentials = {"AccessKeyId": access_key, "SecretAccessKey": SECRET_KEY, "Expiration": expiration}
            credentials_path.write_text(json.dumps({"Version": 1, **credentials}))
            server.next_faults["GET"] = faults
            assert store.read_file("file") == DATA
            assert f"{access_key}/" in server.last_headers["Authorization"]


def test_s3fs_options_and_fsspec_configuration_are_accepted(server_root, monkeypatch):
    with FaultyServer(server_root) as server:
        monkeypatch.setitem(fsspec.config.conf, "s3", {"client_kwargs": {"endpoint_url": server.url}})
        storage_options = {
            "username": ACCESS_KEY,
            "password": SECRET_KEY,
            "default_block_size": 1,
            "cache_regions": True,
        }
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"{server.url}/unused")
        assert open_store("s3://bucket", storage_options).read_file("file") == DATA
        assert open_bucket(server, session=Session()).read_file("file") == DATA
        with pytest.raises(StorageError, match=r"unknown keys \['endpoint'\]"):
            open_bucket(server, endpoint=server.url).read_file("file")
        with pytest.raises(StorageError, match=r"session must be a botocore.*got AioSession"):
            open_bucket(server, session=AioSession()).read_file("file")


@pytest.mark.parametrize("setting", ["credential_process", "web_identity_token_file"])
def test_missing_credential_file_is_not_reported_as_a_missing_object(server_root, monkeypatch, setting):
    role = "role_arn = arn:aws:iam::123456789012:role/dummy\n" if setting == "web_identity_token_file" else ""
    (server_root / "config").write_text(f"[profile invalid]\n{role}{setting} = {server_root}/missing\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(server_root / "config"))
    with FaultyServer(server_root) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        with pytest.raises(StorageError, match=r"credentials cannot be loaded.*missing"):
            open_bucket(server, key=None, secret=None, profile="invalid").read_optional_file("file")


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        ("s3://bucket", {"key": "sensitive\n"}, "Authorization contains a line break"),
        ("s3://bucket", {"token": "sensitive\n"}, "Token contains a line break"),
        ("s3://user:sensitive/suffix@bucket", {}, "URL cannot contain credentials"),
    ],
)
def test_malformed_credentials_do_not_appear_in_the_error(url, options, message):
    with reserve_closed_port() as port, pytest.raises(StorageError, match=message) as error:
        open_store(url, get_s3_options(port) | options).read_file("file")
    assert "sensitive" not in str(error.value)
    assert "Signature" not in str(error.value)


def test_version_suffix_is_part_of_the_key_unless_version_aware(server_root):
    with FaultyServer(server_root) as server:
        assert open_bucket(server).read_optional_file("file?versionId=1") is None
        assert open_bucket(server, version_aware=True).read_file("file?versionId=1") == DATA
