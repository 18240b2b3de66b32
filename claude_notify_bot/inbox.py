"""The owner's messages, one at a time and in the order in which they were written."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable

from callback_server import run_logged
from claude_notify_bot.commands import command_in
from claude_notify_bot.owner import Owner
from claude_notify_bot.reply import Reply, ReplyStage
from claude_notify_bot.wording import say

CATCH_UP_PATIENCE_SECONDS = 30  # that a message waits for older ones, which may have been missed
STOP_WAIT_SECONDS = 0.5  # and a /stop for anything at all
CAPTION_SECONDS = 20  # that pictures and files wait for their words
DISORDER_SECONDS = 2  # messages that are sent together arrive in any order


def is_stop(reply: Reply) -> bool:
    return command_in(reply.text)[0] == "stop"


def lacks_words(reply: Reply) -> bool:
    return reply.message.is_supported and not reply.text


def belongs_to(files: Reply, later: Reply) -> bool:
    """Whether a later message may bring the words for these files."""
    is_same_place = not (files.message.quoted and later.message.quoted) or files.message.quoted == later.message.quoted
    is_for_claude = later.message.is_supported and command_in(later.text)[0] in ("", "new")
    return files.owner.app.owner == later.owner.app.owner and is_same_place and is_for_claude


class Inbox:
    def __init__(self, obey: Callable[[Reply], None], must_wait: Callable[[Reply], bool]) -> None:
        """`must_wait` tells whether we cannot know yet where a message should go."""
        self._obey, self._must_wait = obey, must_wait
        self._waiting: list[Reply] = []
        self._group: list[Reply] = []  # the next message, after the files that belong to it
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

    def note_stop(self, owner: Owner, when: float) -> None:
        """A press on Stop overtakes what still waits here, as /stop does."""
        with self._changed:
            if self._waiting or self._catching_up:
                self._too_old[owner.app.owner] = max([when, *(each.message.sent + 0.001 for each in self._waiting)])

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def _first(self, now: float) -> Reply | None:
        """Files are passed over while more of them, or their words, may still come."""
        group: list[Reply] = []
        for reply in self._waiting:
            if group and not belongs_to(group[-1], reply):
                if command_in(reply.text)[0]:
                    return reply
                break
            group.append(reply)
            if not lacks_words(reply):
                break
        else:
            if not group or now < group[-1].received + CAPTION_SECONDS:
                return None
        self._group = group
        return group[-1]

    def _merge(self, reply: Reply) -> None:
        """Its group's files go with it, as one prompt."""
        if reply not in self._group:
            return
        earlier = [each for each in self._group[:-1] if each.withdraw()]
        attachments = [attachment for each in [*earlier, reply] for attachment in each.message.attachments]
        quoted = next((each.message.quoted for each in [reply, *earlier] if each.message.quoted), [])
        reply.message = reply.message._replace(attachments=attachments, quoted=quoted)
        reply.written = min(each.written for each in [reply, *earlier])

    def take(self, now: float) -> Reply | None:
        """The message whose turn it is, if it need not wait."""
        self._waiting = [each for each in self._waiting if each.stage is ReplyStage.RECEIVED]
        if not (first := self._first(now)):
            return None
        may_have_missed = self._catching_up and now < first.received + CATCH_UP_PATIENCE_SECONDS
        if may_have_missed or self._must_wait(first):
            stops = [each for each in self._waiting if is_stop(each) and now > each.received + STOP_WAIT_SECONDS]
            if not stops:
                return None
            first = stops[0]
        self._waiting.remove(first)
        self._merge(first)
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
