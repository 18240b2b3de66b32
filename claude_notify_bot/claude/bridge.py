"""The way into an open Claude Code: its mod."""

from __future__ import annotations

import json

from callback_server import Peer
from claude_notify import HookEvent, Json, mapping
from claude_notify_bot.claude.channel import ON_A_PHONE, Channel, OnAnswer, listed_commands


class Bridge(Channel):
    """Its reports come through other connections, which name the same process."""

    def __init__(self, peer: Peer, event: HookEvent, umask: int) -> None:
        super().__init__()
        self.peer, self.event, self.umask = peer, event, umask
        self.conversation = ""  # the id of the session that it has open, which changes with /clear and /resume

    def _write_order(self, order_id: str, order: Json) -> None:
        self.peer.tell("print " + json.dumps({"id": order_id, **order}))

    def show(self, line: str) -> None:
        self.send({"do": "log", "text": line})

    def submit(self, session_id: str, prompt: str, on_answer: OnAnswer) -> None:
        order = {"do": "submit", "session": session_id, "text": prompt, "steers": self.steers}
        self.send({**order, "context": ON_A_PHONE}, on_answer)

    def commands(self) -> dict[str, bool]:
        return listed_commands(self.ask({"do": "commands"}).get("result"))

    def run_command(self, session_id: str, name: str, arguments: str, *, is_own: bool) -> Json:
        return self.ask({"do": "command", "session": session_id, "command": name, "args": arguments}, None)

    def set_model(self, session_id: str, model: str) -> Json:
        answer = self.ask({"do": "setModel", "session": session_id, "model": model})
        if not answer:  # a mod from before the upgrade
            return {"error": "run /reload-plugins in its terminal"}
        if refusal := mapping(answer.get("result")).get("deny"):
            return {"error": refusal}
        return answer

    def abort_turn(self, session_id: str) -> Json:
        return self.ask({"do": "abort", "session": session_id}, 2)

    def stop_task(self, session_id: str, task_id: str) -> Json:
        answer = self.ask({"do": "stopTask", "session": session_id, "task": task_id}, 2)
        result = mapping(answer.get("result"))
        if result.get("isError") or result.get("deny"):
            return {"error": result.get("deny") or result.get("text")}
        return answer
