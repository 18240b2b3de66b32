"""Writes or reads frames with Feishu's own SDK, as JSON on stdin and stdout. It runs in a Python that has the SDK."""

import json
import sys

from lark_oapi.ws.pb.pbbp2_pb2 import Frame

NUMBERS = ("SeqID", "LogID", "service", "method")


def write(fields):
    frame = Frame(payload=bytes.fromhex(fields["payload"]), **{name: fields[name] for name in NUMBERS})
    for key, value in fields["headers"].items():
        frame.headers.add(key=key, value=value)
    return frame.SerializeToString().hex()


def read(data):
    frame = Frame.FromString(bytes.fromhex(data))
    assert frame.IsInitialized()
    headers = {header.key: header.value for header in frame.headers}
    return {**{name: getattr(frame, name) for name in NUMBERS}, "headers": headers, "payload": frame.payload.hex()}


print(json.dumps(list(map({"write": write, "read": read}[sys.argv[1]], json.load(sys.stdin)))))
