"""What Claude Code's own files tell of its sessions."""

from __future__ import annotations

from pathlib import Path

import claude_notify as core
from claude_notify import Json, string


def open_clients() -> list[Json]:
    """Claude Code's record of each of its running processes."""
    records = []
    for path in core.CLAUDE_SESSIONS.glob("*.json"):
        if path.stem.isdecimal() and core.is_alive(int(path.stem)):
            records.append({**core.read_state(path), "pid": int(path.stem)})
    return records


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


def running_tool(transcript: Path) -> str:
    """The name of the last call, if it has no result yet."""
    finished = b""

    def wanted(head: bytes) -> bool:
        nonlocal finished
        if core.is_tool_result(head):
            finished += head
        return core.is_conversation(head) and (b'"assistant"' in head or b'"user"' in head)

    for entry in map(core.parse_object, core.lines_backwards(transcript, 4 * core.BLOCK_BYTES, wanted)):
        calls = core.content_blocks(entry, "tool_use")
        open_calls = [call for call in calls if core.encode_text(string(call.get("id"))) not in finished]
        if open_calls:
            return string(open_calls[0].get("name"))
        if core.is_reply(entry) or core.starts_turn(entry):
            break
    return ""
