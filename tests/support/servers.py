"""Test servers on the loopback interface: MinIO, and an HTTP server or proxy with fault injection."""

import http.client
import os
import random
import re
import shutil
import socket
import subprocess
import threading
import time
from collections import defaultdict
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

MINIO_EXECUTABLE = shutil.which("minio") or shutil.which("minio", path=Path(__file__).parents[2] / ".tools/bin")
ACCESS_KEY = "dummy-access-key"
SECRET_KEY = "dummy-secret-key"

TRANSIENT_FAULTS = [500, 503, 429, "drop", "short body", "short body, no length", "stall"]
"""The values of `FaultyServer.faults` that a client must retry."""

_MINIO_START_TIMEOUT_SECONDS = 30
_STALL_SECONDS = 60


def find_free_port():
    """Return a loopback port that is currently unused."""
    with socket.create_server(("127.0.0.1", 0)) as server_socket:
        return server_socket.getsockname()[1]


@contextmanager
def reserve_closed_port():
    """Yield a loopback port that rejects connections. It stays bound, so that no other process can listen on it."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield bound_socket.getsockname()[1]


def get_s3_options(port):
    """Return the `storage_options` for an S3 server on the loopback `port`."""
    return {"endpoint_url": f"http://127.0.0.1:{port}", "key": ACCESS_KEY, "secret": SECRET_KEY}


class Minio:
    """A MinIO process that stores the bucket `corpora` under `directory`. A restart keeps its port."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self.port = find_free_port()
        self.options = get_s3_options(self.port)
        (self.directory / "data/corpora").mkdir(parents=True, exist_ok=True)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        """Start the process, and wait until it is healthy."""
        environment = {
            "MINIO_ROOT_USER": ACCESS_KEY,
            "MINIO_ROOT_PASSWORD": SECRET_KEY,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "HOME": str(self.directory),
            "PATH": os.environ["PATH"],
        }
        addresses = ["--address", f"127.0.0.1:{self.port}", "--console-address", f"127.0.0.1:{find_free_port()}"]
        self.process = subprocess.Popen(
            [MINIO_EXECUTABLE, "server", "--quiet", *addresses, self.directory / "data"],
            env=environment,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        deadline = time.monotonic() + _MINIO_START_TIMEOUT_SECONDS
        while not self._is_healthy():
            if time.monotonic() > deadline:
                self.kill()
                raise TimeoutError(f"MinIO did not start within {_MINIO_START_TIMEOUT_SECONDS} s")
            time.sleep(0.05)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _is_healthy(self):
        with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
        return False


class FaultyServer(ThreadingHTTPServer):
    """An HTTP server that serves a directory or proxies to a loopback port, and injects faults.

    Args:
        directory: The directory to serve. A request for a subdirectory returns its `index.json`.
        upstream_port: The port to forward requests to, instead of serving `directory`.
        region: If set, requests that are signed for another region are redirected, as in S3.
        ssl_context: If set, the server uses HTTPS.

    Attributes:
        faults: The faults to choose from at random: HTTP statuses, pairs of a status and an S3 error code, or the
            strings in `TRANSIENT_FAULTS`.
        next_faults: The faults for the next requests, by HTTP method. With "lost response", the request takes effect.
        fault_rate: The probability that a request gets a fault.
        fault_path_filter: Only requests whose path contains this string get faults.
        supports_range_requests: If False, the `Range` header is ignored.
        requests: The path and body size of each response.
        injected_faults: The faults injected so far.
        last_headers: The headers of the latest request.
        range_encodings: The `Accept-Encoding` values of the range requests.
    """

    request_queue_size = 256

    def __init__(self, directory=None, upstream_port=None, region=None, ssl_context=None):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.directory = directory
        self.upstream_port = upstream_port
        self.region = region
        if ssl_context:
            self.socket = ssl_context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.port = self.server_address[1]
        self.url = f"{'https' if ssl_context else 'http'}://127.0.0.1:{self.port}"
        self.faults = []
        self.next_faults = defaultdict(list)
        self.fault_rate = 1.0
        self.fault_path_filter = ""
        self.supports_range_requests = True
        self.requests = []
        self.injected_faults = []
        self.last_headers = {}
        self.range_encodings = set()
        self.shutdown_event = threading.Event()
        self._rng = random.Random(0)
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown_event.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Print nothing: a client that times out closes its connection, which is expected."""

    def count_bytes_sent(self, path_filter=""):
        """Return the total body size of the responses whose request path contains `path_filter`."""
        return sum(size for path, size in self.requests if path_filter in path)

    def choose_fault(self, method, path):
        """Return and record the fault for a request for `path`, or return None."""
        if self.next_faults[method] and self.fault_path_filter in path:
            self.injected_faults.append(self.next_faults[method].pop(0))
            return self.injected_faults[-1]
        faults = self.faults
        if not faults or self.fault_path_filter not in path or self._rng.random() >= self.fault_rate:
            return None
        fault = self._rng.choice(faults)
        self.injected_faults.append(fault)
        return fault


class _RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _handle_request(self):
        request_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.last_headers = self.headers
        if "Range" in self.headers:
            self.server.range_encodings.add(self.headers["Accept-Encoding"])
        fault = self.server.choose_fault(self.command, self.path)
        if fault == "stall":
            self.server.shutdown_event.wait(_STALL_SECONDS)
        if fault in ("stall", "drop"):
            self.close_connection = True
            return
        status, headers, body = self._build_response(request_body, fault)
        if fault == "lost response":
            self.close_connection = True
            return
        headers.setdefault("Content-Length", len(body))
        if fault in ("short body", "short body, no length") and body:
            body = body[: len(body) // 2]
            self.close_connection = True
            if fault == "short body, no length" and status == 206:
                del headers["Content-Length"]
        self._write_response(status, headers, b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _handle_request

    def log_message(self, *_):
        pass

    def _build_response(self, request_body, fault):
        """Return the status, headers and body."""
        region = self.server.region
        if isinstance(fault, int):
            return fault, {}, b""
        if isinstance(fault, tuple):
            return fault[0], {}, f"<Error><Code>{fault[1]}</Code></Error>".encode()
        if region and f"/{region}/" not in self.headers["Authorization"]:
            return 301, {"x-amz-bucket-region": region}, b""
        return self._forward_request(request_body) if self.server.upstream_port else self._read_file()

    def _write_response(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.server.requests.append((self.path, len(body)))
        self.wfile.write(body)

    def _read_file(self):
        path = self.server.directory / unquote(urlsplit(self.path).path).lstrip("/")
        if path.is_dir():
            path /= "index.json"
        if not path.is_file():
            return 404, {}, b""
        data = path.read_bytes()
        range_match = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not range_match or not self.server.supports_range_requests:
            return 200, {}, data
        body = data[int(range_match[1]) : int(range_match[2]) + 1]
        return (206 if body else 416), {}, body

    def _forward_request(self, request_body):
        with closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)) as connection:
            connection.request(self.command, self.path, request_body or None, dict(self.headers))
            response = connection.getresponse()
            headers = {name: value for name, value in response.getheaders() if name != "Transfer-Encoding"}
            return response.status, headers, response.read()
