"""Which of a user's servers listens to an app. Feishu would share its messages among them at random."""

from __future__ import annotations

import threading
from pathlib import Path
from typing import IO

import claude_notify as core
from claude_notify import Destination, string

LISTENERS = Path.home() / ".local" / "state" / "claude-notify"  # the one folder that all profiles share


class Listeners:
    def __init__(self) -> None:
        self._held: dict[Path, IO[bytes]] = {}
        self._lock = threading.Lock()

    @staticmethod
    def _path(app: Destination) -> Path:
        return LISTENERS / f"app-{core.digest(app.url, app.app_id)}.lock"

    def other_holder(self, app: Destination) -> str:
        """Who listens to the app, or "" if from now on we do."""
        path = self._path(app)
        with self._lock:
            if path in self._held:
                return ""
            try:
                LISTENERS.mkdir(0o700, parents=True, exist_ok=True)
                file = core.open_private(path, "ab")
            except OSError:  # nor can another hold it
                return ""
            if not core.lock(file, wait=False):
                file.close()
                holder = core.read_state(path)
                return f"{string(holder.get('host'))}:{string(holder.get('profile'))}"
            self._held[path] = file
            core.sign_lock(file)
            return ""

    def release(self, app: Destination) -> None:
        with self._lock:
            if file := self._held.pop(self._path(app), None):
                file.close()
