"""What Claude Code's own files tell of its sessions."""

from __future__ import annotations

from pathlib import Path

import claude_notify as core


def likely_transcript(folder: str, session_id: str) -> Path:
    """For a session that no hook has told us of."""
    return Path(core.CLAUDE_DIR, "projects", core.transcript_folder_name(folder), f"{session_id}.jsonl")
