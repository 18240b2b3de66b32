"""The long connection, on which an app hears clicks and messages."""

from __future__ import annotations

import base64
import contextlib
import os
import re
import secrets
import selectors
import socket
import threading
import time
from collections.abc import Callable, Iterator
from email.utils import mktime_tz, parsedate_tz
from http.client import parse_headers
from typing import NamedTuple, NoReturn

import claude_notify as core
from callback_server import start_thread
from claude_notify import Destination, Json, Outcome, Problem, mapping, string
from claude_notify_bot.feishu.wire import (
    BINARY,
    CLOSE,
    METHOD,
    PAYLOAD,
    PING,
    PONG,
    Fields,
    PayloadJoiner,
    WebSocketReader,
    ack_frame,
    bytes_in,
    decode_fields,
    frame_headers,
    ping_frame,
    websocket_accept,
    websocket_frame,
)

DEFAULT_PING_SECONDS = 120
LONGEST_PAUSE = 120  # between attempts to connect
STEADY_SECONDS = 10  # a connection that lasted this long resets the back-off
CLOCK_CHECK_SECONDS = 15
LET_THROUGH = "a proxy or firewall must let WebSocket connections to Feishu through"


class Endpoint(NamedTuple):
    url: str  # as http(s). It holds secrets, and goes into no message
    service: int
    config: Json
    clock_offset: float  # Feishu's time less ours


def discover(app: Destination) -> Endpoint:
    credentials = {"AppID": app.app_id, "AppSecret": app.secret}
    url = f"{app.url}/callback/ws/endpoint"
    response = core.fetch(url, credentials, core.REQUEST_SECONDS, app.network, {"locale": "zh"})
    if (result := core.classify_response(response, app.url)).outcome is not Outcome.SENT:
        raise Problem(result.detail)
    data = mapping(response.body.get("data"))
    url = string(data.get("URL"))
    if not re.fullmatch(r"wss?://[!-~]+", url) or (app.url.startswith("https") and not url.startswith("wss")):
        raise Problem("Feishu named no secure address for the long connection")
    service, clock_offset = 0, 0.0
    if found := re.search(r"[?&]service_id=([0-9]{1,10})", url):
        service = int(found[1])
    if date := parsedate_tz(response.headers.get("date", "")):
        clock_offset = mktime_tz(date) - time.time()
    return Endpoint("http" + url[2:], service, mapping(data.get("ClientConfig")), clock_offset)


def open_websocket(url: str, network: core.NetworkSettings) -> socket.socket:
    key = base64.b64encode(os.urandom(16)).decode()
    upgrade = {"Upgrade": "websocket", "Connection": "Upgrade", "Sec-WebSocket-Version": "13", "Sec-WebSocket-Key": key}
    with contextlib.ExitStack() as on_failure:
        connection: socket.socket = core.send_request("GET", url, None, upgrade, core.REQUEST_SECONDS, network).sock
        on_failure.enter_context(connection)
        with connection.makefile("rb", buffering=0) as stream:  # a buffer would swallow the first frames
            status = stream.readline(1000).partition(b" ")[2][:3].decode("ascii", "replace")
            headers = parse_headers(stream)
        if status != "101" or headers["Sec-WebSocket-Accept"] != websocket_accept(key):
            code = headers.get("handshake-autherrcode", "")[:12]
            cure = core.REMEDIES.get(int(code)) if code.isdecimal() else ""
            said = cure or f"{headers.get('handshake-msg', '')[:100]} {code}".strip() or LET_THROUGH
            raise Problem(f"{core.host_of(url)} refused the long connection (HTTP {status}): {said}")
        on_failure.pop_all()
    return connection


class Link:
    """Keeps an app connected. Messages are handled in its own thread, in order; each click in another."""

    def __init__(self, app: Destination, handle: Callable[[Json], Json | None], on_connect: Callable[[], None]) -> None:
        self.connected = False
        self.problem = ""  # why the last attempt failed
        self._ways = [app]  # sessions may reach it through different proxies; the first is tried next
        self._handle, self._on_connect = handle, on_connect
        self._clock_offset = 0.0
        self._ping_seconds: float = DEFAULT_PING_SECONDS
        self._needed, self._closed = threading.Event(), False
        self._connection: socket.socket | None = None
        self._using = threading.Lock()  # a TLS socket takes one thread at a time

    @property
    def app(self) -> Destination:
        return self._ways[0]

    def start(self) -> None:
        start_thread(self._keep_connected)

    def close(self) -> None:
        self._closed = True
        self._needed.set()
        if self._connection:
            with contextlib.suppress(OSError):  # beneath TLS, which belongs to the link's own thread
                socket.socket.shutdown(self._connection, socket.SHUT_RDWR)

    def wake(self, app: Destination) -> None:
        """If we are between attempts, try now, and this way."""
        others = [way for way in self._ways if way.network != app.network][:3]
        if not self.connected or app.network == self.app.network:
            self._ways = [app, *others]
        else:
            self._ways = [*others, app]
        if not self.connected:
            self.problem = ""
            self._needed.set()

    def now(self) -> float:
        """By Feishu's clock, which is the one that stamps its messages."""
        return time.time() + self._clock_offset

    def _keep_connected(self) -> None:
        pause, logged = core.FIRST_RETRY_SECONDS, ""
        while not self._closed:
            self._needed.clear()
            began = time.monotonic()
            try:
                self._connect_and_listen()
            except (Problem, OSError) as error:
                problem = str(error)
            except Exception as error:
                problem = type(error).__name__  # its message might quote the URL
            if not self._needed.is_set():  # otherwise another way has been offered meanwhile, and is yet to be tried
                self.problem = problem
                if not self.connected:
                    self._ways = [*self._ways[1:], self._ways[0]]
            if self.connected and time.monotonic() > began + STEADY_SECONDS:
                pause, logged = core.FIRST_RETRY_SECONDS, ""
            self.connected = False
            if problem != logged and not self._closed:
                core.log(f"long connection of {self.app.app_id}: {problem}; reconnecting")
                logged = problem
            self._needed.wait(pause * (0.5 + secrets.randbelow(50) / 100))
            pause = min(pause * 2, LONGEST_PAUSE)

    def _connect_and_listen(self) -> NoReturn:
        app = self.app
        endpoint = discover(app)
        self._clock_offset = endpoint.clock_offset
        self._configure(endpoint.config)
        with open_websocket(endpoint.url, app.network) as connection:
            self._connection, self.connected, self.problem = connection, True, ""
            self._on_connect()
            joiner = PayloadJoiner()
            for opcode, payload in self._messages(connection, ping_frame(endpoint.service)):
                if opcode == CLOSE:
                    self._send(connection, CLOSE, payload)
                    break
                if opcode == PING:
                    self._send(connection, PONG, payload)
                if opcode == BINARY:
                    self._take_frame(connection, payload, joiner)
        raise Problem("Feishu closed it")

    def _configure(self, config: Json) -> None:
        self._ping_seconds = min(max(core.number(config.get("PingInterval")) or self._ping_seconds, 0.1), 600)

    def _send(self, connection: socket.socket, opcode: int, payload: bytes) -> None:
        with self._using:
            connection.settimeout(core.REQUEST_SECONDS)
            connection.sendall(websocket_frame(opcode, payload, os.urandom(4)))

    def _receive(self, connection: socket.socket, seconds: float) -> bytes | None:
        """None if nothing came. It waits without the lock."""
        with selectors.DefaultSelector() as selector:
            selector.register(connection, selectors.EVENT_READ)
            if not selector.select(seconds):
                return None
        with self._using, contextlib.suppress(socket.timeout):
            connection.settimeout(0.05)  # for the rest of a TLS record, of which none is larger than we read
            return connection.recv(1 << 16)
        return None

    def _messages(self, connection: socket.socket, ping: bytes) -> Iterator[tuple[int, bytes]]:
        """Until the peer closes. Pings it meanwhile, and raises Problem once it cannot be trusted to be there."""
        reader, heard, pinged = WebSocketReader(), time.monotonic(), float("-inf")
        clock = time.time() - time.monotonic()
        while not self._closed:
            if time.monotonic() >= pinged + self._ping_seconds:
                pinged = time.monotonic()
                self._send(connection, BINARY, ping)
            seconds = min(max(pinged + self._ping_seconds - time.monotonic(), 0.01), CLOCK_CHECK_SECONDS)
            if (data := self._receive(connection, seconds)) is not None:
                heard = time.monotonic()
            if abs(time.time() - time.monotonic() - clock) > 30:  # the steady clock stands still during sleep
                raise Problem("this computer slept, or its clock jumped")
            if time.monotonic() > heard + 2 * self._ping_seconds:
                raise Problem("Feishu went silent")
            if data == b"":
                return
            yield from reader.feed(data or b"")

    def _take_frame(self, connection: socket.socket, data: bytes, joiner: PayloadJoiner) -> None:
        try:
            frame = decode_fields(data)
            headers, part = frame_headers(frame), b"".join(bytes_in(frame, PAYLOAD))
            if (METHOD, 1) not in frame:
                self._configure(core.parse_object(part))
                return
            if (payload := joiner.add(headers, part, time.monotonic())) is None:
                return
        except Problem as problem:
            core.log(f"long connection: skipped, since {problem}")
            return
        event = core.parse_object(payload)
        if mapping(event.get("header")).get("event_type") == "card.action.trigger":
            start_thread(self._answer, connection, frame, event)
        else:
            self._answer(connection, frame, event)

    def _answer(self, connection: socket.socket, frame: Fields, event: Json) -> None:
        began = time.monotonic()
        try:
            code, response = 200, self._handle(event)
        except Exception as error:
            core.log(f"the server could not handle an event: {error!r}")
            code, response = 500, None
        with contextlib.suppress(OSError):  # the link's own thread finds that out too
            self._send(connection, BINARY, ack_frame(frame, code, response, int((time.monotonic() - began) * 1000)))
