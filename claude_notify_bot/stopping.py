"""A /stop that is under way, and our word on it."""

from __future__ import annotations

from collections.abc import Callable

from claude_notify_bot.claude.channel import Channel
from claude_notify_bot.wording import say

STOP_PATIENCE_SECONDS = 3  # before we say that a session has not stopped yet


class Stop:
    def __init__(self, lang: str, began: float) -> None:
        self.lang, self._began = lang, began
        self.must_look = True  # for work to end: at first, and again after each reply that still enters
        self._channels: list[Channel] = []  # that have yet to be stopped
        self._has_met_work = self._has_warned = False
        self._error = ""
        self._listeners: list[Callable[[str], None]] = []

    def ask(self, tell: Callable[[str], None], *, has_met_work: bool) -> None:
        """For the first time, or again."""
        self._listeners.append(tell)
        self._has_met_work |= has_met_work
        self._has_warned = False
        self.look_again()

    def look_again(self) -> None:
        self.must_look, self._error = True, ""

    def note_work(self, channels: list[Channel]) -> None:
        self.must_look, self._channels = False, channels
        self._has_met_work |= bool(channels)

    def next_channel(self) -> Channel | None:
        return self._channels.pop() if self._channels else None

    def note_error(self, error: str) -> None:
        self._error = error or self._error

    def warn_if_slow(self, name: str, now: float) -> None:
        if not self._has_warned and now > self._began + STOP_PATIENCE_SECONDS:
            self._has_warned = True
            self._listeners[-1](say(self.lang, "not_stopped", name, say(self.lang, "stops_later")))

    def conclude(self, name: str, *, is_out_of_reach: bool) -> None:
        line = say(self.lang, "has_stopped" if self._has_met_work else "not_working", name)
        if self._error:
            line = say(self.lang, "not_stopped", name, self._error)
        elif is_out_of_reach:
            line = say(self.lang, "cannot_stop", name)
        for tell in self._listeners:
            tell(line)
