"""Reading and writing remote stores: each protocol, retries, and the redaction of credentials."""

import json
import os
import shutil
import subprocess
import sys
import threading
import traceback

import fsspec
import pytest
import s3fs
from fsspec.implementations.memory import MemoryFileSystem

from shardio import Corpus, CorpusError, Dataset, Loader, RemoteOptions, StorageError
from shardio.errors import UnsupportedRequestError
from shardio.storage import open_store, retry
from tests.support.corpora import (
    generate_keys,
    read_directory,
    read_samples_by_key,
    read_stored_files,
    run_cli,
    write_corpus,
    write_manifest,
)
from tests.support.invariants import to_comparable
from tests.support.servers import SECRET_KEY, TRANSIENT_FAULTS, FaultyServer, get_s3_options, reserve_closed_port

SHORT_TIMEOUT_NO_CACHE = RemoteOptions(timeout_seconds=0.5, cache_size=0)


def create_loader(url, num_workers=0, **settings):
    return Loader(Dataset(url, batch_duration=2, shuffle_buffer_size=30, **settings), num_workers=num_workers)


def read_epoch(url, **settings):
    return to_comparable(create_loader(url, **settings))


def write_gcs_and_hub_responses(corpus, directory):
    """Write the files that the APIs of GCS and the Hugging Face Hub would return for `corpus` as `team/data`."""
    for prefix in ("download/storage/v1/b/team/o/data", "datasets/team/data/resolve/main"):
        shutil.copytree(corpus, directory / prefix)
    hub_api_directory = directory / "api/datasets/team/data"
    for subdirectory in ("", "index"):
        entries = [
            {
                "type": "file" if path.is_file() else "directory",
                "path": str(path.relative_to(corpus)),
                "oid": "0",
                "size": path.stat().st_size,
            }
            for path in (corpus / subdirectory).iterdir()
        ]
        tree_directory = hub_api_directory / "tree/main" / subdirectory
        tree_directory.mkdir(parents=True)
        (tree_directory / "index.json").write_text(json.dumps(entries))
    (hub_api_directory / "index.json").write_text('{"id": "team/data"}')


def test_writer_and_dataset_work_on_s3(corpus, minio, s3_url):
    write_corpus(s3_url, 120, storage_options=minio.options)
    assert read_stored_files(s3_url, minio.options) == read_directory(corpus)
    expected_batches = read_epoch(corpus)
    assert read_epoch(s3_url, storage_options=minio.options) == expected_batches
    no_cache = RemoteOptions(cache_size=0)
    assert read_epoch(s3_url, num_workers=2, storage_options=minio.options, remote=no_cache) == expected_batches
    with pytest.raises(CorpusError, match="already"):
        write_corpus(s3_url, 1, storage_options=minio.options)
    write_corpus(s3_url, 5, start=120, append=True, storage_options=minio.options)
    assert list(read_samples_by_key(s3_url, storage_options=minio.options)) == generate_keys(125)


def test_subcommands_work_on_s3_with_remote_sources(minio, s3_url, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDIO_STORAGE_OPTIONS", json.dumps(minio.options))
    for index in range(2):
        write_manifest(tmp_path, 10, start=10 * index, name=f"part-{index}.jsonl")
    filesystem = s3fs.S3FileSystem(**minio.options)
    filesystem.put(str(tmp_path), f"{s3_url}/raw", recursive=True)
    corpus_url = f"{s3_url}/odd [name]*"
    run_cli("pack", f"{s3_url}/raw/part-{{0..1}}.jsonl", corpus_url, "--shard-size", "60kB")
    filesystem.rm_file(f"{corpus_url}/shardio.json")
    run_cli("index", corpus_url)
    run_cli("verify", corpus_url)
    assert json.loads(run_cli("info", corpus_url, "--json").stdout)["samples"] == 20
    filesystem.rm_file(f"{corpus_url}/shard-000001.tar")
    assert "shard-000001.tar: the file is missing" in run_cli("verify", corpus_url, expected_status=1).stdout


def test_pack_sends_the_signed_query_and_does_not_store_it(http_server, tmp_path):
    write_manifest(http_server.directory / "raw", 5)
    run_cli("pack", f"{http_server.url}/raw/train.jsonl?signature=hunter2", tmp_path / "packed")
    assert list(read_samples_by_key(tmp_path / "packed")) == generate_keys(5)
    assert not any(b"hunter2" in data for data in read_directory(tmp_path / "packed").values())
    assert all(path.endswith("?signature=hunter2") for path, _ in http_server.requests)


def test_verify_works_over_http(http_server):
    assert run_cli("verify", http_server.url).stdout == "No corruption found.\n"


@pytest.mark.parametrize("scheme", ["gs", "hf"])
def test_gcs_and_hub_clients_read_only_the_requested_ranges(corpus, tmp_path, scheme):
    write_gcs_and_hub_responses(corpus, tmp_path)
    with FaultyServer(tmp_path) as server:
        url, storage_options = {
            "gs": ("gs://team/data", {"endpoint_url": server.url, "token": "anon", "project": "dummy"}),
            "hf": ("hf://datasets/team/data", {"endpoint": server.url, "token": False}),
        }[scheme]
        script = f"""
from shardio import Dataset, RemoteOptions
remote = RemoteOptions(cache_size=0)
print(sum(Dataset({url!r}, batch_size=60, storage_options={storage_options}, remote=remote, collate_fn=len)))
"""
        environment = os.environ | {
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # Otherwise gcsfs also contacts Google's control service.
            "HF_HUB_OFFLINE": "0",
            "HF_ENDPOINT": server.url,
            "HF_HUB_ETAG_TIMEOUT": "10",  # The default, which the environment may override.
        }
        assert subprocess.check_output([sys.executable, "-c", script], env=environment) == b"120\n"
        assert server.count_bytes_sent(".tar") < sum(path.stat().st_size for path in corpus.glob("*.tar"))
        assert server.range_encodings == {"identity"}
        assert not [path for path, _ in server.requests if path.startswith("/api/")]


def test_transient_http_faults_are_retried(corpus, http_server):
    http_server.faults = TRANSIENT_FAULTS
    http_server.fault_rate = 0.2
    assert read_epoch(http_server.url, remote=SHORT_TIMEOUT_NO_CACHE) == read_epoch(corpus)
    assert set(http_server.injected_faults) == set(TRANSIENT_FAULTS)


def test_transient_s3_faults_are_retried(corpus, minio, s3_url):
    with FaultyServer(upstream_port=minio.port) as proxy:
        storage_options = get_s3_options(proxy.port)
        proxy.fault_rate = 0.2
        proxy.faults = [fault for fault in TRANSIENT_FAULTS if fault != "stall"]
        write_corpus(s3_url, 120, storage_options=storage_options)
        proxy.faults = TRANSIENT_FAULTS
        assert read_epoch(s3_url, storage_options=storage_options, remote=SHORT_TIMEOUT_NO_CACHE) == read_epoch(corpus)
        assert set(proxy.injected_faults) == set(TRANSIENT_FAULTS)


def test_epoch_continues_after_a_server_restart(corpus, minio, s3_url):
    write_corpus(s3_url, 120, storage_options=minio.options)
    batches = iter(create_loader(s3_url, storage_options=minio.options, remote=SHORT_TIMEOUT_NO_CACHE))
    first_batches = [next(batches) for _ in range(3)]
    minio.kill()
    restart_timer = threading.Timer(1, minio.start)
    restart_timer.start()
    try:
        assert to_comparable([*first_batches, *batches]) == read_epoch(corpus)
    finally:
        restart_timer.join()


@pytest.mark.parametrize(
    ("status", "error_type", "message"), [(403, StorageError, "denied"), (404, CorpusError, "no corpus")]
)
def test_403_and_404_are_not_retried(http_server, status, error_type, message):
    http_server.faults = [status]
    http_server.fault_path_filter = "shardio.json"
    with pytest.raises(error_type, match=message):
        Corpus(http_server.url)
    assert len(http_server.injected_faults) == 1


def test_persistent_outage_raises_instead_of_skipping_samples(http_server):
    dataset = Dataset(http_server.url, batch_size=1, max_bad_samples=1000, remote=RemoteOptions(retry_seconds=0.3))
    http_server.faults = [503]
    http_server.fault_path_filter = ".tar"
    with pytest.raises(StorageError, match=r"\.tar: HTTP 503.*Failed after \d+ attempts") as exception_info:
        list(Loader(dataset))
    assert exception_info.value.url.startswith(f"{http_server.url}/shard-")
    assert exception_info.value.reason.startswith("HTTP 503")


@pytest.mark.parametrize("threshold_name", ["_ATTEMPTS_BEFORE_WARNING", "_SECONDS_BEFORE_WARNING"])
def test_outage_logs_one_warning(http_server, monkeypatch, caplog, threshold_name):
    monkeypatch.setattr(retry, threshold_name, 0)
    store = open_store(http_server.url, remote=RemoteOptions(retry_seconds=0))
    http_server.faults = [503]
    for _ in range(3):
        with pytest.raises(StorageError):
            store.read_file("shardio.json")
    assert caplog.text.count("HTTP 503") == 1


def test_server_without_range_support_raises(http_server):
    http_server.supports_range_requests = False
    with pytest.raises(StorageError, match="ignores Range"):
        read_epoch(http_server.url)


def test_errors_and_logs_contain_no_credentials(http_server, minio, s3_url, caplog):
    for logger_name in ("shardio", "urllib3"):
        caplog.set_level("DEBUG", logger_name)
    secret = SECRET_KEY + "-mistyped"
    with reserve_closed_port() as closed_port:
        signed_url = f"http://user:{secret}@127.0.0.1:{http_server.port}?token={secret}"
        unreachable_url = f"http://user:{secret}@127.0.0.1:{closed_port}?token={secret}"
        for faults, url, storage_options in [
            ([403], signed_url, None),
            ([500], signed_url, None),
            ([], unreachable_url, None),
            ([], s3_url, {**minio.options, "secret": secret}),
        ]:
            http_server.faults = faults
            with pytest.raises(StorageError) as exception_info:
                Dataset(url, batch_size=1, storage_options=storage_options, remote=RemoteOptions(retry_seconds=0))
            assert secret not in "".join(traceback.format_exception(exception_info.value)) + caplog.text


def test_missing_package_error_gives_the_install_command():
    script = "import sys; sys.modules['botocore'] = None; from shardio.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", script, "info", "s3://b/c"], capture_output=True, text=True)
    assert result.stderr == "error: s3://b/c requires an optional package: pip install botocore\n"


def test_status_501_is_not_retried(http_server):
    http_server.faults = [501]
    with pytest.raises(UnsupportedRequestError, match="HTTP 501"):
        Dataset(http_server.url, batch_size=1)
    assert http_server.injected_faults == [501]


class NoConditionalWriteFileSystem(MemoryFileSystem):
    def pipe_file(self, path, value, mode="overwrite", **options):
        if mode == "create":
            raise NotImplementedError
        super().pipe_file(path, value, mode=mode, **options)


def test_store_without_conditional_write_can_be_written(caplog):
    fsspec.register_implementation("unconditional", NoConditionalWriteFileSystem, clobber=True)
    assert len(Corpus(write_corpus("unconditional://corpus", 3))) == 3
    assert "has no conditional write" in caplog.text
