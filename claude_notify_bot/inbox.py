"""The owner's messages, one at a time and in the order in which they were written."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable

from callback_server import run_logged
from claude_notify_bot.commands import command_in
from claude_notify_bot.reply import Reply, ReplyStage
from claude_notify_bot.wording import say

CATCH_UP_PATIENCE_SECONDS = 30  # that a message waits for older ones, which may have been missed
STOP_WAIT_SECONDS = 0.5  # and a /stop for anything at all
DISORDER_SECONDS = 2  # messages that are sent together arrive in any order


def is_stop(reply: Reply) -> bool:
    return command_in(reply.text)[0] == "stop"


class Inbox:
    def __init__(self, obey: Callable[[Reply], None], must_wait: Callable[[Reply], bool]) -> None:
        """`must_wait` tells whether we cannot know yet where a message should go."""
        self._obey, self._must_wait = obey, must_wait
        self._waiting: list[Reply] = []
        self._catching_up = 0
        self._too_old: dict[str, float] = {}  # for each owner: words from before this would run out of order
        self._changed = threading.Condition()
        self._is_closed = False

    def put(self, reply: Reply) -> None:
        with self._changed:
            self._waiting = sorted([*self._waiting, reply], key=lambda each: each.message.sent)
            self._changed.notify()

    def note_catching_up(self, change: int) -> None:
        with self._changed:
            self._catching_up += change
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def take(self, now: float) -> Reply | None:
        """The message whose turn it is, if it need not wait."""
        if not self._waiting:
            return None
        first = self._waiting[0]
        may_have_missed = self._catching_up and now < first.received + CATCH_UP_PATIENCE_SECONDS
        if may_have_missed or self._must_wait(first):
            stops = [each for each in self._waiting if is_stop(each) and now > each.received + STOP_WAIT_SECONDS]
            if not stops:
                return None
            first = stops[0]
        self._waiting.remove(first)
        return first

    def is_overtaken(self, reply: Reply) -> bool:
        """Whether it is for Claude, and later words or a later /stop have been acted on already."""
        owner, sent, name = reply.owner.app.owner, reply.message.sent, command_in(reply.text)[0]
        if name not in ("", "new", "stop"):
            return False
        too_old = self._too_old.get(owner, 0)
        self._too_old[owner] = max(too_old, sent if name == "stop" else sent - DISORDER_SECONDS)
        return sent < too_old

    def work(self) -> None:
        while True:
            with self._changed:
                while not (reply := self.take(time.time())):
                    if self._is_closed and not self._waiting:
                        return
                    self._changed.wait(0.02 if self._waiting else None)
            if self.is_overtaken(reply):
                reply.refuse(say(reply.lang, "overtaken"))
            elif reply.stage is ReplyStage.RECEIVED:
                run_logged(functools.partial(self._obey, reply))
