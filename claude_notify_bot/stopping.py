"""A /stop that is under way, and our word on it."""

from __future__ import annotations

from collections.abc import Callable

from claude_notify_bot.claude.channel import Channel
from claude_notify_bot.wording import say

STOP_PATIENCE_SECONDS = 3  # before we say that a session has not stopped yet


class Stop:
    def __init__(self, lang: str, began: float) -> None:
        self.lang, self._began = lang, began
        self.must_abort = True  # at first, and again after each reply that still enters
        self.channels: list[Channel] = []  # that have yet to be stopped
        self.has_met_work = self._has_warned = False
        self.error = ""
        self._listeners: list[Callable[[str], None]] = []

    def ask(self, tell: Callable[[str], None], *, has_met_work: bool) -> None:
        """For the first time, or again."""
        self._listeners.append(tell)
        self.has_met_work |= has_met_work
        self.must_abort, self._has_warned, self.error = True, False, ""

    def warn_if_slow(self, name: str, now: float) -> None:
        if not self._has_warned and now > self._began + STOP_PATIENCE_SECONDS:
            self._has_warned = True
            self._listeners[-1](say(self.lang, "not_stopped", name, say(self.lang, "stops_later")))

    def conclude(self, name: str, *, is_out_of_reach: bool) -> None:
        line = say(self.lang, "has_stopped" if self.has_met_work else "not_working", name)
        if self.error:
            line = say(self.lang, "not_stopped", name, self.error)
        elif is_out_of_reach:
            line = say(self.lang, "cannot_stop", name)
        for tell in self._listeners:
            tell(line)
