"""What the two ways into a conversation share."""

from __future__ import annotations

import functools
import queue
import uuid
from collections.abc import Callable

from callback_server import start_thread
from claude_notify import Json, mappings, string

ON_A_PHONE = (
    "The user is writing from a phone, and can fetch any file in the working folder whose path your answer names."
)
ORDER_SECONDS = 30  # for Claude Code to answer an order that needs no model


LOST = {"error": "it has ended", "is_lost": True}
OnAnswer = Callable[[Json], None]


class Channel:
    """Takes orders for one conversation, and never makes the sender wait. Each gets one answer.

    An answer has a `result` or an `error`; or it `is_lost`, `has_moved` or `was_cancelled`.
    """

    def __init__(self) -> None:
        self.takes_prompts = True
        self.steers = False  # whether a prompt can enter a running turn
        self._has_ended = False
        self._awaited: dict[str, OnAnswer] = {}
        self._unwritten: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        start_thread(self._write_in_order)

    def _write_in_order(self) -> None:
        while write := self._unwritten.get():
            write()

    def _write_order(self, order_id: str, order: Json) -> None:
        raise NotImplementedError

    def send(self, order: Json, on_answer: OnAnswer = lambda answer: None) -> None:
        order_id = str(uuid.uuid4())
        self._awaited[order_id] = on_answer
        self._unwritten.put(functools.partial(self._write_order, order_id, order))
        if self._has_ended:
            start_thread(self.note_answer, order_id, LOST)

    def ask(self, order: Json, seconds: float | None = ORDER_SECONDS) -> Json:
        answers: queue.SimpleQueue[Json] = queue.SimpleQueue()
        self.send(order, answers.put)
        try:
            return answers.get(timeout=seconds)
        except queue.Empty:
            return {"error": "no answer in time"}

    def note_answer(self, order_id: str, answer: Json) -> None:
        if on_answer := self._awaited.pop(order_id, None):
            on_answer(answer)

    def note_end(self, answer: Json = LOST) -> None:
        self.takes_prompts, self._has_ended = False, True
        self._unwritten.put(None)
        for order_id in list(self._awaited):
            self.note_answer(order_id, answer)

    def close(self) -> None:
        """Only a run is ours to close."""

    def show(self, line: str) -> None:
        """To whoever is at its terminal, if it has one."""

    def submit(self, session_id: str, prompt: str, on_answer: OnAnswer) -> None:
        """The answer comes as the prompt enters."""
        raise NotImplementedError

    def commands(self) -> dict[str, bool]:
        """Each slash command, and whether it is the user's own: a prompt, which opens no panel."""
        raise NotImplementedError

    def run_command(self, session_id: str, name: str, arguments: str, *, is_own: bool) -> Json:
        """The user's own is answered as it enters; Claude Code's once it is done."""
        raise NotImplementedError

    def set_model(self, session_id: str, model: str) -> Json:
        raise NotImplementedError

    def abort_turn(self, session_id: str) -> Json:
        raise NotImplementedError

    def stop_task(self, session_id: str, task_id: str) -> Json:
        raise NotImplementedError


def listed_commands(commands: object) -> dict[str, bool]:
    own = {}
    for command in mappings(commands):
        name, source = string(command.get("name")), command.get("source")
        # A plugin's prompts have its name in front. Its other commands are code, and may draw.
        own[name] = not command.get("builtin") and source != "builtin" and (source != "plugin" or ":" in name)
    return own
