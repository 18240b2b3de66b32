"""A message from the owner: its stages, and our word on each."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import NamedTuple

import claude_notify as core
from claude_notify import Block, Delivery, Json, Notice, Outbox, OutboxEntry, Outcome, plain
from claude_notify_bot.claude.channel import Channel
from claude_notify_bot.feishu.messages import Incoming, react
from claude_notify_bot.feishu.scopes import MISSING_SCOPE, REACTION_SCOPE
from claude_notify_bot.owner import Owner
from claude_notify_bot.wording import say

RETRY_REACTIONS_SECONDS = 600  # each refusal costs an API call


class ReplyStage(Enum):
    RECEIVED = auto()
    QUEUED = auto()
    HANDED_OVER = auto()  # to Claude Code, which cannot give it back
    ENTERED = auto()
    REFUSED = auto()
    WITHDRAWN = auto()  # by a recall, or by /stop


class Fate(Enum):
    """What came of handing a reply over."""

    ENTERED = auto()
    DONE = auto()  # an errand that begins no turn, and has said what came of it
    DECLINED = auto()
    CANCELLED = auto()  # by /stop, before it entered
    MOVED = auto()  # the terminal has another conversation by now
    LOST = auto()  # the connection broke, so nobody knows


def text_notice(lang: str, line: str, *blocks: Block, session: str = "") -> Notice:
    """A short word of ours in answer to the owner, which no mute holds back. It may quote any error."""
    return Notice(lang, "grey", core.mask(line), "", "", list(blocks), as_text=True, session=session, awaited=True)


class Receipt(OutboxEntry):
    """A reaction on the owner's message. Where Feishu takes none, its notice goes instead."""

    def attempt(self) -> Delivery:
        app, lang = self.destination, self.notice.lang
        refusal = core.STATE / f"no-reactions-{core.digest(app.url, app.app_id)}"
        if core.age(refusal) > RETRY_REACTIONS_SECONDS:
            if (result := react(app, app.reply_to)).outcome in (Outcome.SENT, Outcome.BUSY, Outcome.WITHDRAWN):
                return result._replace(message_id="")
            if result.code in MISSING_SCOPE and not refusal.exists():
                self.notice = self.notice._replace(blocks=[plain(say(lang, "no_reactions", REACTION_SCOPE))])
            if result.code in MISSING_SCOPE:
                core.write_state(refusal, {})
        return super().attempt()


class Voice:
    """Our answers to one message. Its writer is told what became of it even if this server dies first."""

    def __init__(self, message_id: str, owner: Owner, outbox: Outbox) -> None:
        self.session = ""  # that our words are about, so that they can be replied to
        self.has_spoken = False
        self._outbox, self._route, self._lang = outbox, owner.app._replace(reply_to=message_id), owner.settings.lang
        self._since = time.time()
        self._file: core.OutboxFile | None = None
        self._last_words = ""

    def _notice(self, line: str, *blocks: Block) -> Notice:
        notice = text_notice(self._lang, line, *blocks, session=self.session)
        return notice._replace(key=core.digest(self._route.reply_to, self._since, line))

    def _send(self, entry: OutboxEntry) -> None:
        self.has_spoken = True
        entry.fired = self._since  # so that it goes before any card that the message has caused
        entry.store()
        self._outbox.add(entry)

    def if_we_die(self, line: str) -> None:
        self._file, self._last_words = self._file or core.new_outbox_file(), line
        OutboxEntry(self._notice(line), self._route, self._file).store()

    def say_last_words(self) -> None:
        """For a server that is being stopped."""
        if self._file:
            self.conclude(self._last_words)

    def tell(self, line: str) -> None:
        self._send(OutboxEntry(self._notice(line), self._route))

    def tell_apart(self, line: str) -> None:
        """Without quoting the message, which is gone."""
        self._send(OutboxEntry(self._notice(line), self._route._replace(reply_to="")))

    def react(self, line: str) -> None:
        self._send(Receipt(self._notice(line), self._route))

    def conclude_with(self, notice: Notice) -> None:
        notice = notice._replace(awaited=True, session=self.session)
        self._send(OutboxEntry(notice, self._route, core.new_outbox_file()))
        self.conclude_quietly()

    def conclude(self, line: str, *blocks: Block) -> None:
        self.conclude_with(self._notice(line, *blocks))

    def conclude_quietly(self) -> None:
        """A card will say it."""
        file, self._file = self._file, None
        if file:
            file.discard()


class Errand(NamedTuple):
    """What a command does with a session's channel, in place of a prompt.

    It may wait, and raise Problem. It returns the channel's answer to a prompt, or None once it has said its piece.
    """

    run: Callable[[Channel, str], Json | None]
    waits_for_idle: bool


class Reply:
    """Each transition returns whether it was made: a recall can come from another thread at any time."""

    def __init__(self, message: Incoming, owner: Owner, voice: Voice, delay: float = 0) -> None:
        self.message, self.owner, self.voice, self.lang = message, owner, voice, owner.settings.lang
        self.text = message.text
        self.errand: Errand | None = None
        self.received = time.time()
        self.written = self.received - max(delay, 0)
        self.stage = ReplyStage.RECEIVED
        self.is_plain = False  # whether its writer knows which session gets it
        self._lock = threading.Lock()

    def _move(self, origins: tuple[ReplyStage, ...], target: ReplyStage) -> bool:
        with self._lock:
            if self.stage not in origins:
                return False
            self.stage = target
            return True

    def expect_no_run(self) -> None:
        self.voice.if_we_die(say(self.lang, "not_run", say(self.lang, "interrupted")))

    def queue(self, session_id: str) -> bool:
        """Also after a terminal has given it back, or for a fork."""
        if not self._move((ReplyStage.RECEIVED, ReplyStage.QUEUED, ReplyStage.HANDED_OVER), ReplyStage.QUEUED):
            return False
        self.voice.session = session_id
        self.expect_no_run()
        return True

    def hand_over(self) -> bool:
        if not self._move((ReplyStage.QUEUED,), ReplyStage.HANDED_OVER):
            return False
        self.voice.if_we_die(say(self.lang, "bridge_lost"))
        return True

    def enter(self) -> bool:
        return self._move((ReplyStage.HANDED_OVER,), ReplyStage.ENTERED)

    def serve_as_answer(self) -> bool:
        """To a question, with no prompt of its own."""
        return self._move((ReplyStage.RECEIVED,), ReplyStage.ENTERED)

    def end(self, line: str, blocks: Iterable[Block] = ()) -> bool:
        """It will not run, or not as far as we can tell."""
        if not self._move((ReplyStage.RECEIVED, ReplyStage.QUEUED, ReplyStage.HANDED_OVER), ReplyStage.REFUSED):
            return False
        self.voice.conclude(line, *blocks)
        return True

    def refuse(self, why: str | Exception) -> bool:
        if isinstance(why, Exception):
            why = core.describe_error(why)
            core.log(f"a message from Feishu was not run: {why}")
        return self.end(say(self.lang, "not_run", why))

    def recall(self) -> None:
        if not self.withdraw() and self.stage in (ReplyStage.HANDED_OVER, ReplyStage.ENTERED):
            self.voice.tell_apart(say(self.lang, "recalled_late"))

    def withdraw(self, why: str = "") -> bool:
        """Without `why`, its writer has taken it back."""
        if not self._move((ReplyStage.RECEIVED, ReplyStage.QUEUED), ReplyStage.WITHDRAWN):
            return False
        if why:
            self.voice.conclude(say(self.lang, "not_run", why))
        else:
            self.voice.conclude_quietly()
        return True
