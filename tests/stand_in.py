"""What the loopback stand-ins share."""

import contextlib
import json
import socket
import socketserver
import threading
import time
from http.server import BaseHTTPRequestHandler


def until(check, timeout=30):
    """Poll until `check` returns something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (value := check()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting after {timeout} s")
        time.sleep(0.02)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        with contextlib.suppress(ConnectionError):
            self.server.respond(self, self.rfile.read(int(self.headers.get("Content-Length", 0))))

    do_GET = do_PATCH = do_CONNECT = do_POST

    def reply(self, status, body, headers=()):
        payload = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(payload)

    def drip(self):
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        while not self.server.closing.wait(0.2):
            self.wfile.write(b" ")

    def date_time_string(self, timestamp=None):
        return super().date_time_string(time.time() + self.server.clock_offset)

    def log_message(self, *args):
        pass


class StandIn(socketserver.ThreadingTCPServer):
    """Subclasses define respond(handler, body)."""

    daemon_threads = True
    request_queue_size = 512
    clock_offset = 0

    def __init__(self, tls=None):
        """`tls` is a server's SSLContext."""
        super().__init__(("127.0.0.1", 0), Handler)
        self.tls = tls
        self.origin = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_address[1]}"
        self.closing = threading.Event()
        self._is_down = False
        self._while_down = set()  # the addresses of clients that connected then
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    @property
    def down(self):
        return self._is_down

    @down.setter
    def down(self, is_down):
        """What was sent during an outage still fails, also if its sender has been killed since."""
        if self._is_down and not is_down:
            with socket.create_connection(self.server_address) as last:  # connections are accepted in order
                until(lambda: last.getsockname() in self._while_down)
        self._is_down = is_down

    def process_request(self, request, client_address):
        self._while_down.discard(client_address)
        if self._is_down:
            self._while_down.add(client_address)
        super().process_request(request, client_address)

    def is_down_for(self, handler):
        return self._is_down or handler.client_address in self._while_down

    def finish_request(self, request, client_address):
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):  # as from a client that does not trust us
            connection = self.tls.wrap_socket(request, server_side=True) if self.tls else request
            with connection:
                super().finish_request(connection, client_address)

    def __exit__(self, *error):
        self.closing.set()
        self.shutdown()
        self.server_close()
