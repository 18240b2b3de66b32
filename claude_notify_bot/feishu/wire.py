"""WebSocket messages and Feishu's frames, as functions of bytes."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Iterator
from typing import Union

import claude_notify as core
from claude_notify import Json, Problem

MAX_FRAME_BYTES = 2_000_000  # Feishu's own messages end at 150 KB
MAX_PARTS = 1000
PART_SECONDS = 10
CONTINUATION, TEXT, BINARY, CLOSE, PING, PONG = 0, 1, 2, 8, 9, 10
# A protobuf message: (tag, value) in the order of the wire, so that an acknowledgement keeps what we do not know.
Fields = list[tuple[int, Union[int, bytes]]]
SEQ_ID, LOG_ID, SERVICE, METHOD, HEADER, PAYLOAD = 0x08, 0x10, 0x18, 0x20, 0x2A, 0x42
HEADER_KEY, HEADER_VALUE = 0x0A, 0x12
FIXED_WIDTHS = {1: 8, 5: 4}  # by wire type


def websocket_frame(opcode: int, payload: bytes, key: bytes) -> bytes:
    """One whole message from a client, masked with a four-byte key."""
    size = len(payload)
    if size < 126:
        length = bytes([0x80 | size])
    elif size < 1 << 16:
        length = bytes([0x80 | 126]) + size.to_bytes(2, "big")
    else:
        length = bytes([0x80 | 127]) + size.to_bytes(8, "big")
    repeated_key = (key * (size // 4 + 1))[:size]
    masked = int.from_bytes(payload, "big") ^ int.from_bytes(repeated_key, "big")
    return bytes([0x80 | opcode]) + length + key + masked.to_bytes(size, "big")


def websocket_accept(key: str) -> str:
    return base64.b64encode(hashlib.sha1(f"{key}258EAFA5-E914-47DA-95CA-C5AB0DC85B11".encode()).digest()).decode()


class WebSocketReader:
    """Turns a server's bytes, however they are split, into (opcode, payload). Raises Problem on anything else."""

    def __init__(self) -> None:
        self._unread, self._fragments = bytearray(), bytearray()
        self._opcode = CONTINUATION  # of the message that is being continued

    def feed(self, data: bytes) -> Iterator[tuple[int, bytes]]:
        self._unread += data
        while frame := self._next_frame():
            final, opcode, payload = frame
            if opcode >= CLOSE:
                yield opcode, payload
                continue
            if bool(opcode) == bool(self._opcode):
                raise Problem("WebSocket fragments are out of order")
            self._opcode = self._opcode or opcode
            self._fragments += payload
            if final:
                message = self._opcode, bytes(self._fragments)
                self._opcode, self._fragments = CONTINUATION, bytearray()
                yield message

    def _next_frame(self) -> tuple[bool, int, bytes] | None:
        if len(self._unread) < 2:
            return None
        first, second = self._unread[:2]
        final, opcode = bool(first & 0x80), first & 0x7F  # with the reserved bits, which must be 0
        control = opcode in (CLOSE, PING, PONG) and final and second < 126
        if second & 0x80 or not (control or opcode in (CONTINUATION, TEXT, BINARY)):
            raise Problem("a WebSocket frame is malformed")
        start = {126: 4, 127: 10}.get(second, 2)
        if len(self._unread) < start:
            return None
        size = int.from_bytes(self._unread[2:start], "big") if start > 2 else second
        if not control and len(self._fragments) + size > MAX_FRAME_BYTES:
            raise Problem(f"a WebSocket message is larger than {MAX_FRAME_BYTES:,} bytes")
        if len(self._unread) < start + size:
            return None
        payload = bytes(self._unread[start : start + size])
        del self._unread[: start + size]
        return final, opcode, payload


def varint(value: int) -> bytes:
    groups = [value >> shift & 0x7F for shift in range(0, value.bit_length() or 1, 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


def read_varint(data: bytes, position: int) -> tuple[int, int]:
    """The value, and the position after it."""
    value = 0
    for count, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise Problem("a frame holds a broken number")


def encode_fields(fields: Fields) -> bytes:
    parts = []
    for tag, value in fields:
        parts.append(varint(tag))
        if isinstance(value, int):
            parts.append(varint(value))
        elif tag & 7 == 2:
            parts += [varint(len(value)), value]
        else:
            parts.append(value)
    return b"".join(parts)


def decode_fields(data: bytes) -> Fields:
    fields: Fields = []
    position = 0
    while position < len(data):
        tag, position = read_varint(data, position)
        if tag & 7 == 0:
            value, position = read_varint(data, position)
            fields.append((tag, value))
            continue
        size = FIXED_WIDTHS.get(tag & 7, -1)
        if tag & 7 == 2:
            size, position = read_varint(data, position)
        if not 0 <= size <= len(data) - position:
            raise Problem("a frame holds a broken field")
        fields.append((tag, data[position : position + size]))
        position += size
    return fields


def bytes_in(fields: Fields, wanted: int) -> list[bytes]:
    return [value for tag, value in fields if tag == wanted and isinstance(value, bytes)]


def frame_headers(frame: Fields) -> dict[str, str]:
    def text(header: Fields, tag: int) -> str:
        return b"".join(bytes_in(header, tag)).decode("utf-8", "replace")

    return {text(each, HEADER_KEY): text(each, HEADER_VALUE) for each in map(decode_fields, bytes_in(frame, HEADER))}


def header_field(key: str, value: str) -> tuple[int, bytes]:
    return HEADER, encode_fields([(HEADER_KEY, key.encode()), (HEADER_VALUE, value.encode())])


def ping_frame(service: int) -> bytes:
    return encode_fields([(SEQ_ID, 0), (LOG_ID, 0), (SERVICE, service), (METHOD, 0), header_field("type", "ping")])


def ack_frame(frame: Fields, code: int, response: Json | None, milliseconds: int) -> bytes:
    """The frame sent back, with our verdict as its payload. `response` answers a click."""
    verdict: Json = {"code": code}
    if response is not None:
        verdict["data"] = base64.b64encode(core.encode(response)).decode()
    fields = [field for field in frame if field[0] != PAYLOAD]
    fields += [header_field("biz_rt", str(milliseconds)), (PAYLOAD, json.dumps(verdict).encode())]
    return encode_fields(sorted(fields, key=lambda field: field[0]))


class PayloadJoiner:
    """Feishu splits a large payload over several frames, which come in any order."""

    def __init__(self) -> None:
        self._sets: dict[tuple[str, int], tuple[float, dict[int, bytes]]] = {}  # when each began, and its parts

    def add(self, headers: dict[str, str], payload: bytes, now: float) -> bytes | None:
        """The whole payload, if this part completes it."""
        try:
            count, index = int(headers.get("sum", "1")[:9]), int(headers.get("seq", "0")[:9])
        except ValueError:
            count = index = 0
        if count == 1:
            return payload
        if not 0 <= index < count <= MAX_PARTS:
            raise Problem("a frame's parts are misnumbered")
        self._sets = {key: parts for key, parts in self._sets.items() if now - parts[0] < PART_SECONDS}
        key = headers.get("message_id", ""), count
        parts = self._sets.setdefault(key, (now, {}))[1]
        parts[index] = payload
        held = [len(part) for _, each in self._sets.values() for part in each.values()]
        if sum(held) > MAX_FRAME_BYTES or len(held) > MAX_PARTS:
            self._sets.clear()
            raise Problem(f"split payloads are larger than {MAX_FRAME_BYTES:,} bytes")
        if len(parts) < count:
            return None
        del self._sets[key]
        return b"".join(parts[each] for each in range(count))
