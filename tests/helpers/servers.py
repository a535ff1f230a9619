"""Servers on loopback that record requests and inject network faults."""

import http.client
import re
import threading
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

HOST = "127.0.0.1"
SHUTDOWN_POLL_SECONDS = 0.01


class RecordingServer(ThreadingHTTPServer):
    """A server whose attributes a test reads and sets."""

    request_queue_size = 64

    def __init__(self, handler):
        super().__init__((HOST, 0), handler)
        self.url = f"http://{HOST}:{self.server_port}"
        self.downloads = []  # The path and the size of the body of each GET.
        self.should_drop = lambda path: False  # Whether to close the connection in the middle of a GET's body.
        self.is_authorized = lambda handler: True
        self.supports_ranges = True
        self.states_size = True

    def send_body(self, handler, body):
        """Send the body of a GET, or its first half."""
        self.downloads.append((handler.path, len(body)))
        handler.wfile.write(body[: len(body) // 2] if self.should_drop(handler.path) else body)

    def handle_error(self, request, client_address):
        """Ignore the clients that disconnect."""


class FileHandler(SimpleHTTPRequestHandler):
    """Serves a directory, with listings and byte ranges."""

    def send_head(self):
        if not self.server.is_authorized(self):
            return self.send_error(HTTPStatus.FORBIDDEN)
        path = Path(self.translate_path(self.path))
        if self.command == "HEAD" or not path.is_file():
            return super().send_head()
        body = path.read_bytes()
        byte_range = self.server.supports_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if byte_range:
            body = body[int(byte_range[1]) : int(byte_range[2]) + 1]
        self.send_response(HTTPStatus.PARTIAL_CONTENT if byte_range else HTTPStatus.OK)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return self.server.send_body(self, body)

    def send_header(self, name, value):
        if name != "Content-Length" or self.server.states_size:
            super().send_header(name, value)

    def log_message(self, *arguments):
        pass


class ProxyHandler(BaseHTTPRequestHandler):
    """Forwards reads unchanged to another port of loopback."""

    def __init__(self, *arguments, port):
        self.port = port
        super().__init__(*arguments)

    def forward_request(self):
        connection = http.client.HTTPConnection(HOST, self.port)
        connection.request(self.command, self.path, headers=self.headers)
        response = connection.getresponse()
        body = response.read()
        connection.close()
        self.send_response_only(response.status)
        for name, value in response.getheaders():
            if name.lower() != "transfer-encoding":
                self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.server.send_body(self, body)

    do_GET = do_HEAD = forward_request


@contextmanager
def run_server(handler, **options):
    """Yield a `RecordingServer` that runs in a thread."""
    with RecordingServer(partial(handler, **options)) as server:
        threading.Thread(target=server.serve_forever, args=(SHUTDOWN_POLL_SECONDS,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
