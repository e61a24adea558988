"""Conditional writes through gcsfs, against a loopback imitation of the JSON API for one object."""

import json
import os
import subprocess
import sys
import threading
from email import message_from_bytes
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

SCRIPT = """
import sys
from shardio.storage import open_store
store = open_store("gs://bucket", {"endpoint_url": sys.argv[1], "token": "anon", "project": "dummy"})
print([store.compare_and_swap("file", *values) for values in [(None, b"a"), (None, b"a"), (b"a", b"b"), (b"a", b"b")]])
"""


class GcsHandler(BaseHTTPRequestHandler):
    """Each upload is applied twice, as if its first response had been lost, so the client always receives 412."""

    def do_GET(self):
        if not self.server.generation:
            self.respond(404)
        elif self.path.startswith("/download/"):
            self.respond(200, self.server.data)
        elif urlsplit(self.path).path.endswith("/file"):
            info = {"name": "file", "size": "1", "generation": str(self.server.generation)}
            self.respond(200, json.dumps(info | {"metadata": self.server.metadata}).encode())
        else:
            self.respond(200, b'{"kind": "storage#objects"}')

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        message = message_from_bytes(f"Content-Type: {self.headers['Content-Type']}\n\n".encode() + body)
        resource, data = (part.get_payload(decode=True) for part in message.get_payload())
        if parse_qs(urlsplit(self.path).query)["ifGenerationMatch"] == [str(self.server.generation)]:
            self.server.generation += 1
            self.server.metadata = json.loads(resource)["metadata"]
            self.server.data = data
        self.respond(412)

    def respond(self, status, body=b""):
        self.send_response_only(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def test_swap_uses_the_generation_and_recognizes_its_own_write():
    with HTTPServer(("127.0.0.1", 0), GcsHandler) as server:
        server.generation = 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        # Without this variable, gcsfs also contacts Google's control service.
        environment = os.environ | {"GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false"}
        command = [sys.executable, "-c", SCRIPT, f"http://127.0.0.1:{server.server_port}"]
        output = subprocess.check_output(command, env=environment, text=True)
        server.shutdown()
    assert output == "[True, False, True, False]\n"
    assert (server.generation, server.data) == (2, b"b")
