"""What a transcript tells of a session's work."""

from __future__ import annotations

import contextlib
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

import claude_notify as core
from claude_notify import Json, mapping, string


def likely_transcript(folder: str, session_id: str) -> Path:
    """For a session that no hook has told us of."""
    return Path(core.CLAUDE_DIR, "projects", core.transcript_folder_name(folder), f"{session_id}.jsonl")


def turn_is_over(transcript: Path) -> bool:
    for entry in map(core.parse_object, core.lines_backwards(transcript, core.CALL_SEARCH_BYTES, core.is_conversation)):
        if entry.get("subtype") in ("turn_duration", "stop_hook_summary"):
            return True
        if entry.get("type") in ("user", "assistant"):
            break
    return False


class Progress(NamedTuple):
    """Neither is masked."""

    call: Json  # the last, if it has no result yet
    words: str  # Claude's latest in this turn
    tokens: float  # of the last request


def progress_of(transcript: Path) -> Progress:
    finished = b""

    def wanted(head: bytes) -> bool:
        nonlocal finished
        if core.is_tool_result(head):
            finished += head
        return core.is_conversation(head) and (b'"assistant"' in head or b'"user"' in head)

    replies = []
    for entry in map(core.parse_object, core.lines_backwards(transcript, 4 * core.BLOCK_BYTES, wanted)):
        if core.is_reply(entry):
            replies.append(entry)
        if core.starts_turn(entry) or core.texts(replies[-1:]):
            break
    last = replies[0] if replies else {}
    calls = [
        each
        for each in core.content_blocks(last, "tool_use")
        if core.encode_text(string(each.get("id"))) not in finished
    ]
    usage = mapping(mapping(last.get("message")).get("usage"))
    kinds = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
    tokens = sum(core.number(usage.get(kind)) for kind in kinds)
    return Progress(calls[0] if calls else {}, "".join(core.texts(replies[-1:])[-1:]), tokens)


def tasks_of_turn(transcript: Path, when: float) -> dict[str, bool]:
    """Background tasks since the start of the turn that ran `when`, and whether each was cut off in mid-run."""
    tasks = {}
    for line in core.lines_backwards(transcript, 4 * core.CALL_SEARCH_BYTES, lambda head: b'"user"' in head):
        is_result = core.is_tool_result(line[: core.HEAD_BYTES])
        if is_result and not re.search(rb'"backgroundTaskId"|"async_launched"', line):
            continue
        entry = core.parse_object(line)
        if core.starts_turn(entry) and (core.stamp(entry) or 0) < when:
            break
        result = mapping(entry.get("toolUseResult"))
        if task_id := string(result.get("backgroundTaskId") or result.get("agentId")):
            tasks[task_id] = bool(result.get("backgroundedByTurnAbort"))
    return tasks


def words_in(text: str) -> set[str]:
    """A formatter changes short runs of signs. A long one may be a password."""
    return set(re.findall(r"\w+|[^\w\s]{5,}", text))


def written_by_claude(transcript: Path) -> dict[str, set[str]]:
    """For each file that the session or its subagents wrote or edited, the words that they put there."""
    written: dict[str, set[str]] = {}
    for path in [transcript, *core.subagent_folder(transcript).glob("*.jsonl")]:
        for line in core.lines_backwards(path, wanted=core.is_conversation):
            entry = core.parse_object(line) if b'"file_path"' in line else {}
            for call in core.content_blocks(entry, "tool_use"):
                arguments = mapping(call.get("input"))
                if call.get("name") in core.EDITING_TOOLS:
                    name = os.path.realpath(os.path.join(string(entry.get("cwd")), string(arguments.get("file_path"))))
                    text = string(arguments.get("content") or arguments.get("new_string"))
                    written.setdefault(name, set()).update(words_in(text))
    return written


def began_at(transcript: Path) -> float:
    with contextlib.suppress(OSError), open(transcript, "rb") as file:
        for line in file:
            if written := core.stamp(core.parse_object(line)):
                return written
    return time.time()
