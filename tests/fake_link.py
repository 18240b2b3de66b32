"""Feishu's side of a long connection. It shares no code with the product, so neither hides the other's fault."""

import base64
import contextlib
import hashlib
import io
import json
import select
import socket
import struct
import threading
import time

SERVICE = 33554678


def number(value):
    return bytes([value]) if value < 128 else bytes([value % 128 + 128]) + number(value // 128)


def chunk(field, data):
    return number(field * 8 + 2) + number(len(data)) + data


def frame(headers, payload, method=1, seq_id=300, log_id=2**63 + 5):
    head = b"".join(number(n * 8) + number(value) for n, value in enumerate([seq_id, log_id, SERVICE, method], 1))
    pairs = [chunk(5, chunk(1, key.encode()) + chunk(2, value.encode())) for key, value in headers.items()]
    return head + b"".join(pairs) + chunk(8, payload)


def fields_of(data):
    def read_number():
        (byte,) = stream.read(1)
        return byte if byte < 128 else byte - 128 + 128 * read_number()

    stream, fields = io.BytesIO(data), {}
    while stream.tell() < len(data):
        field, kind = divmod(read_number(), 8)
        fields.setdefault(field, []).append(stream.read(read_number()) if kind == 2 else read_number())
    return fields


def websocket(payload, opcode=2, final=True):
    size = len(payload)
    length = (
        bytes([size])
        if size < 126
        else struct.pack("!BH", 126, size)
        if size < 65536
        else struct.pack("!BQ", 127, size)
    )
    return bytes([final * 128 + opcode]) + length + payload


def read_websocket(read):
    """A client's frame, which must be whole, masked and as short as can be."""
    first, second = read(2)
    assert first >> 4 == 8 and second >= 128
    size = second - 128
    if size >= 126:
        least, size = (126, int.from_bytes(read(2), "big")) if size == 126 else (65536, int.from_bytes(read(8), "big"))
        assert size >= least
    key = read(4)
    return first % 16, bytes(byte ^ key[n % 4] for n, byte in enumerate(read(size)))


class Link:
    def __init__(self, handler, config):
        self._socket, self._config = handler.connection, config
        self._lock = threading.Lock()  # a TLS socket takes one thread at a time
        self.acks, self.pings, self.pongs = {}, [], []
        self.silent, self.open = False, True
        key = handler.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        accept = base64.b64encode(hashlib.sha1(key.encode()).digest()).decode()
        assert handler.headers["Upgrade"].lower() == "websocket" and handler.headers["Sec-WebSocket-Version"] == "13"
        lines = ["HTTP/1.1 101 Switching Protocols", "Upgrade: websocket", "Connection: Upgrade"]
        # A frame follows in the same packet, which a client with a read buffer would lose.
        self.write("\r\n".join([*lines, f"Sec-WebSocket-Accept: {accept}", "", ""]).encode() + websocket(b"hello", 9))

    def write(self, data):
        with self._lock, contextlib.suppress(OSError):
            self._socket.sendall(data)

    def drop(self):
        self.open = False
        with self._lock, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _read(self, size):
        data = b""
        while len(data) < size:
            if not getattr(self._socket, "pending", int)():
                select.select([self._socket], [], [])
            with self._lock:
                data += (more := self._socket.recv(size - len(data)))
            if not more:
                raise ConnectionError
        return data

    def serve(self):
        with contextlib.suppress(OSError):
            while (message := read_websocket(self._read))[0] != 8:
                self.pongs.append(message[1]) if message[0] == 10 else self._take(fields_of(message[1]))
        self.open = False

    def _take(self, fields):
        assert {1, 2, 3, 4} <= set(fields) and fields[3] == [SERVICE]
        headers = {pair[1][0].decode(): pair[2][0].decode() for pair in map(fields_of, fields[5])}
        if fields[4] == [1]:
            assert (fields[1], fields[2]) == ([300], [2**63 + 5]) and headers["biz_rt"].isdecimal()
            self.acks[headers["message_id"]] = {**json.loads(fields[8][0]), "headers": headers}
        elif headers["type"] == "ping":
            self.pings.append(time.monotonic())
            if not self.silent:
                self.write(websocket(frame({"type": "pong"}, json.dumps(self._config).encode(), 0, 0, 0)))

    def send_event(self, name, payload, parts=1, fragments=1):
        """The parts go last to first, each in fragments with a ping between them."""
        data = json.dumps(payload, ensure_ascii=False).encode()
        for part in reversed(range(parts)):
            headers = {"type": "event", "message_id": name, "sum": str(parts), "seq": str(part), "trace_id": "t"}
            whole = frame(headers, data[part * len(data) // parts : (part + 1) * len(data) // parts])
            pieces = [whole[n * len(whole) // fragments : (n + 1) * len(whole) // fragments] for n in range(fragments)]
            frames = [websocket(piece, 0 if n else 2, n == fragments - 1) for n, piece in enumerate(pieces)]
            self.write(websocket(b"between", 9).join(frames))
