"""The CPU time of S3 clients against loopback MinIO: to start, per request and per byte. Also that of the proxy.

Each client runs in a new interpreter, so that its imports count. A client that is not installed is skipped.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

type RangeReader = Callable[[int, int], object]
"""Takes an offset and a size in the object `corpora/clients/file`."""

KEY = "clients/file"
REGION = "us-east-1"
THREAD_COUNT = 8
SMALL_RANGE_BYTES = 200_000
LARGE_RANGE_BYTES = 8 * 2**20
FILE_BYTES = 8 * LARGE_RANGE_BYTES
SMALL_REQUEST_COUNT = 300
LARGE_REQUEST_COUNT = 40


def create_shardio_reader(options: dict[str, str]) -> RangeReader:
    from shardio.storage import open_store
    from shardio.storage.store import RequestContext

    store = open_store("s3://corpora", options)
    context = RequestContext()
    return lambda offset, size: store.stream_range(KEY, offset, size, lambda *_: None, context)


def create_s3fs_reader(options: dict[str, str]) -> RangeReader:
    import s3fs

    filesystem = s3fs.S3FileSystem(**options)
    return lambda offset, size: filesystem.cat_file(f"corpora/{KEY}", start=offset, end=offset + size)


def create_botocore_reader(options: dict[str, str]) -> RangeReader:
    from botocore.session import Session

    credentials = {"aws_access_key_id": options["key"], "aws_secret_access_key": options["secret"]}
    client = Session().create_client("s3", endpoint_url=options["endpoint_url"], **credentials)

    def read_range(offset: int, size: int) -> bytes:
        return client.get_object(Bucket="corpora", Key=KEY, Range=f"bytes={offset}-{offset + size - 1}")["Body"].read()

    return read_range


def create_obstore_reader(options: dict[str, str]) -> RangeReader:
    from obstore.store import S3Store

    credentials = {"access_key_id": options["key"], "secret_access_key": options["secret"]}
    store = S3Store(
        "corpora", endpoint=options["endpoint_url"], region=REGION, client_options={"allow_http": True}, **credentials
    )
    return lambda offset, size: store.get_range(KEY, start=offset, length=size)


def create_pyarrow_reader(options: dict[str, str]) -> RangeReader:
    from pyarrow.fs import S3FileSystem

    credentials = {"access_key": options["key"], "secret_key": options["secret"]}
    filesystem = S3FileSystem(endpoint_override=options["endpoint_url"], region=REGION, **credentials)
    file = filesystem.open_input_file(f"corpora/{KEY}")
    return lambda offset, size: file.read_at(size, offset)


READER_FACTORIES = {
    "shardio": create_shardio_reader,
    "s3fs": create_s3fs_reader,
    "botocore": create_botocore_reader,
    "obstore": create_obstore_reader,
    "pyarrow": create_pyarrow_reader,
}
"""By package."""


def measure_client(package: str, options: dict[str, str]) -> dict[str, float]:
    """Return the CPU time of this process up to the first response, per small request, and per GB of large ones."""
    import shardio.storage  # noqa: F401  A loader has imported it, and numpy, before it opens a store.

    start_time = time.process_time()
    read_range = READER_FACTORIES[package](options)
    read_range(0, 1)
    start_seconds = time.process_time() - start_time
    small_seconds = _measure_requests(read_range, SMALL_REQUEST_COUNT, SMALL_RANGE_BYTES)
    large_seconds = _measure_requests(read_range, LARGE_REQUEST_COUNT, LARGE_RANGE_BYTES)
    return {
        "start, ms": 1e3 * start_seconds,
        "200 kB request, ms": 1e3 * small_seconds / SMALL_REQUEST_COUNT,
        "8 MiB requests, ms per GB": 1e12 * large_seconds / (LARGE_REQUEST_COUNT * LARGE_RANGE_BYTES),
    }


def _measure_requests(read_range: RangeReader, request_count: int, size: int) -> float:
    def read_and_discard(request_index: int) -> None:
        read_range(request_index % (FILE_BYTES // size) * size, size)

    start_time = time.process_time()
    with ThreadPoolExecutor(THREAD_COUNT) as executor:
        list(executor.map(read_and_discard, range(request_count)))
    return time.process_time() - start_time


def _run_client(package: str, options: dict[str, str]) -> dict[str, float]:
    return json.loads(subprocess.check_output([sys.executable, "-m", __name__, package, json.dumps(options)]))


def main(round_count: int) -> None:
    # These import the clients, which the child processes must not have done.
    from benchmarks.harness import compute_medians, print_table
    from benchmarks.object_store import serve_object_store
    from shardio.storage import open_store

    packages = [package for package in READER_FACTORIES if find_spec(package)]
    with serve_object_store() as store:
        options = store.storage_options
        open_store("s3://corpora", options).write_file(KEY, os.urandom(FILE_BYTES))
        rounds = [{package: _run_client(package, options) for package in packages} for _ in range(round_count)]
        start_time = time.process_time()  # The proxy's threads are in this process.
        _run_client("shardio", store.proxy.storage_options)
        proxy_seconds = time.process_time() - start_time
        proxied_bytes = sum(store.proxy.response_chunk_sizes)
    results = compute_medians(rounds)
    rows = [[package, *(f"{value:,.1f}" for value in metrics.values())] for package, metrics in results.items()]
    print_table(["client CPU time", *results["shardio"]], rows)
    print(f"The latency proxy takes {1e12 * proxy_seconds / proxied_bytes:,.0f} ms per GB of these requests.\n")


if __name__ == "__main__":
    print(json.dumps(measure_client(sys.argv[1], json.loads(sys.argv[2]))))
