"""Transcript lines, shaped like Claude Code's."""

import json
import time
import uuid
from datetime import datetime, timezone


def timestamp(ago=0):
    return datetime.fromtimestamp(time.time() - ago, timezone.utc).isoformat(timespec="milliseconds")[:-6] + "Z"


def entry(kind, content, ago=0, message=(), **extra):
    body = {"role": kind, "content": content, **dict(message)}
    return {"type": kind, "message": body, "uuid": str(uuid.uuid4()), "timestamp": timestamp(ago), **extra}


def user(content, ago=0, **extra):
    return entry("user", content, ago, **extra)


def assistant(*blocks, **extra):
    return entry("assistant", [text(block) if isinstance(block, str) else block for block in blocks], **extra)


def text(value):
    return {"type": "text", "text": value}


def thinking(value):
    return {"type": "thinking", "thinking": value, "signature": "c2ln"}


def tool(name, call=None, /, **arguments):
    return {"type": "tool_use", "id": call or f"toolu_{uuid.uuid4().hex[:24]}", "name": name, "input": arguments}


def result(call="call", content="ok", **extra):
    return user([{"tool_use_id": call, "type": "tool_result", "content": content}], **extra)


def started(call, name, ago=0, **arguments):
    return {"type": "call-started", "timestamp": timestamp(ago), "toolUseId": call, "name": name, "input": arguments}


def append(path, *entries):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        for each in entries:
            line = json.dumps(each, ensure_ascii=False, separators=(",", ":")) if isinstance(each, dict) else each
            file.write((line if isinstance(line, bytes) else line.encode()) + b"\n")
    return path
