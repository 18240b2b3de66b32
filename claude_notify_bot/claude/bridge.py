"""The way into an open Claude Code: its mod."""

from __future__ import annotations

import json

from callback_server import Peer
from claude_notify import HookEvent, Json, mapping
from claude_notify_bot.claude.channel import Channel, listed_commands


class Bridge(Channel):
    """The mod in an open Claude Code. Its reports come through other connections, which name the same process."""

    def __init__(self, peer: Peer, event: HookEvent, umask: int) -> None:
        super().__init__()
        self.peer, self.event, self.umask = peer, event, umask
        self.session = ""  # it changes with /clear and /resume
        self.has_mode = False  # older clients do not tell it

    def _write_order(self, order_id: str, order: Json) -> None:
        self.peer.tell("print " + json.dumps({"id": order_id, **order}))

    def abort_turn(self) -> Json:
        return self.ask({"do": "abort", "session": self.session}, 2)

    def stop_task(self, task_id: str) -> Json:
        answer = self.ask({"do": "stopTask", "session": self.session, "task": task_id}, 2)
        result = mapping(answer.get("result"))
        if result.get("isError") or result.get("deny"):
            return {"error": result.get("deny") or result.get("text")}
        return answer

    def commands(self) -> dict[str, bool]:
        return listed_commands(self.ask({"do": "commands"}).get("result"))
