"""What the two ways into a conversation share."""

from __future__ import annotations

import queue
import secrets

from claude_notify import Json, mappings, string

ORDER_SECONDS = 30  # for Claude Code to answer an order that needs no model


class Channel:
    """Takes orders for one conversation. Each order's answer is {"result": ...} or {"error": ...}."""

    def __init__(self) -> None:
        self.is_open = True
        self.is_in_turn = False
        self._answers: dict[str, queue.SimpleQueue[Json]] = {}

    def _write_order(self, order_id: str, order: Json) -> None:
        raise NotImplementedError

    def send(self, order: Json) -> queue.SimpleQueue[Json]:
        """Returns where the answer will come."""
        order_id = secrets.token_hex(8)
        answer = self._answers[order_id] = queue.SimpleQueue()
        self._write_order(order_id, order)
        if not self.is_open:
            self.note_answer(order_id, {"error": "it has ended", "is_lost": True})
        return answer

    def ask(self, order: Json, seconds: float = ORDER_SECONDS) -> Json:
        try:
            return self.send(order).get(timeout=seconds)
        except queue.Empty:
            return {"error": "no answer in time"}

    def note_answer(self, order_id: str, answer: Json) -> None:
        if waiting := self._answers.pop(order_id, None):
            waiting.put(answer)

    def note_end(self) -> None:
        self.is_open = self.is_in_turn = False
        for order_id in list(self._answers):
            self.note_answer(order_id, {"error": "it has ended", "is_lost": True})

    def abort_turn(self) -> Json:
        raise NotImplementedError

    def stop_task(self, task_id: str) -> Json:
        raise NotImplementedError

    def commands(self) -> dict[str, bool]:
        """Each slash command, and whether it is the user's own: a prompt, which opens no panel."""
        raise NotImplementedError


def listed_commands(commands: object) -> dict[str, bool]:
    own = {}
    for command in mappings(commands):
        name, source = string(command.get("name")), command.get("source")
        # A plugin's prompts have its name in front. Its other commands are code, and may draw.
        own[name] = not command.get("builtin") and source != "builtin" and (source != "plugin" or ":" in name)
    return own
