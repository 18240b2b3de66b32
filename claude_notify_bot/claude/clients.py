"""What Claude Code's own files tell of its sessions."""

from __future__ import annotations

from pathlib import Path

import claude_notify as core
from claude_notify import Json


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
