"""One message from the owner: which session it is about, and asking if that is not clear."""

from __future__ import annotations

import functools
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import claude_notify as core
from callback_server import Requests, start_thread
from claude_notify import Json, Notice, Outbox, Problem, mapping, note, plain, string
from claude_notify_bot.cards.controls import callback_button
from claude_notify_bot.cards.status import Row, status_rows
from claude_notify_bot.courier import Courier
from claude_notify_bot.feishu.messages import Attachment, Incoming
from claude_notify_bot.owner import Owner
from claude_notify_bot.reply import Reply, Voice
from claude_notify_bot.session import Session
from claude_notify_bot.sessions import Sessions
from claude_notify_bot.topics import Mention, Topics
from claude_notify_bot.wording import say

MAX_CHOICES = 10
CHOICES = core.STATE / "choices"  # messages that wait for the owner to choose their session


class Services(NamedTuple):
    """What the commands work with."""

    outbox: Outbox
    requests: Requests
    sessions: Sessions
    courier: Courier
    choices: Choices
    topics: Topics
    recallable: deque[Reply]  # the latest messages


class Choices:
    """Each keeps a message for a day, until one press uses it up. Words with a secret are kept only in memory."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._unstored: dict[str, str] = {}
        self._lock = threading.Lock()

    def add(self, reply: Reply, labels: dict[str, str]) -> None:
        message, is_secret = reply.message, core.mask(reply.message.text) != reply.message.text
        if is_secret:
            self._unstored = dict([*self._unstored.items(), (message.id, message.text)][-50:])
        record = {"app": core.fingerprint(reply.owner.app), "labels": labels, "is_secret": is_secret}
        record.update(message=message._replace(text="" if is_secret else message.text), written=reply.written)
        core.write_state(CHOICES / core.digest(message.id), record)

    def is_open(self, message_id: str) -> bool:
        return (CHOICES / core.digest(message_id)).exists()

    def drop(self, message_id: str) -> bool:
        was_open = self.is_open(message_id)
        core.remove(CHOICES / core.digest(message_id))
        return was_open

    def take(self, message_id: str, session_id: str, owner: Owner) -> tuple[Reply, str] | None:
        """The message, and the label that was pressed. None if it is used up, or too old."""
        path = CHOICES / core.digest(message_id)
        with self._lock:
            record = core.read_state(path) if core.age(path) < core.DAY else {}
            label = mapping(record.get("labels")).get(session_id)
            if not label or record.get("app") != core.fingerprint(owner.app):
                return None
            self.drop(message_id)
        message = Incoming(*record["message"])
        if record["is_secret"] and message_id not in self._unstored:
            return None
        attachments = [Attachment(*each) for each in message.attachments]
        message = message._replace(text=self._unstored.pop(message_id, message.text), attachments=attachments)
        delay = time.time() - core.number(record.get("written"))
        return Reply(message, owner, Voice(message.id, owner, self._outbox), delay), label


def choice_card(lang: str, headline: str, text: str) -> Notice:
    return Notice(lang, "blue", say(lang, headline), "", "", [plain(core.short_line(text, 300) or "…")])


def labels_of(sessions: list[Session]) -> dict[str, str]:
    """By id. Those that share a name are told apart by when they last spoke."""
    names, labels = [session.name for session in sessions], {}
    for session, name in zip(sessions, names):
        labels[session.id] = name
        if names.count(name) > 1:
            labels[session.id] += time.strftime(" · %m-%d %H:%M:%S", time.localtime(session.launch.as_of))
    return labels


class MessageHandler:
    """`chosen` is the session that the owner picked, once we had asked."""

    def __init__(self, reply: Reply, services: Services, chosen: Session | None = None) -> None:
        self.reply, self.services, self.chosen = reply, services, chosen
        self.owner, self.lang, self.voice = reply.owner, reply.lang, reply.voice

    def guarded(self, act: Callable[[], object]) -> None:
        """Whatever goes wrong, the owner hears of it."""
        try:
            act()
        except Exception as error:
            self.reply.refuse(error)

    def in_thread(self, act: Callable[..., object], *arguments: object) -> None:
        """For what takes a while, so that the next message need not wait."""
        start_thread(self.guarded, functools.partial(act, *arguments))

    def rows(self) -> list[Row]:
        return status_rows(self.services.courier, self.services.requests, self.owner, self.lang)

    def recent_sessions(self) -> list[Session]:
        """The live ones, then the latest others that have had a card."""
        live = [row.session for row in self.rows() if row.session]
        others = [session for session in self.services.sessions.of_owner(self.owner)[::-1] if session.last_card]
        return list(dict.fromkeys([*live, *others]))

    def quoted_records(self) -> list[Json]:
        """Of the quoted messages that this computer knows. That of a list, such as /status's, names no session."""
        records = [core.read_state(core.MESSAGES / core.digest(quoted)) for quoted in self.reply.message.quoted]
        return [record for record in records if record.get("owner") == self.owner.app.owner]

    def quotes_the_unknown(self) -> bool:
        return bool(self.reply.message.quoted) and not self.quoted_records()

    def named_session(self) -> Session | None:
        """The one that the owner chose or quoted. Raises Problem if we no longer know it."""
        self.reply.is_plain = True
        if self.chosen:
            return self.chosen
        for record in self.quoted_records():
            if session_id := string(record.get("session")):
                if not (session := self.services.sessions.find(session_id, self.owner)):
                    pick_up = core.resume_command(core.plain_session_id(session_id))
                    raise Problem(say(self.lang, "forgotten", core.host_name(), pick_up))
                return session
        self.reply.is_plain = False
        return None

    def current_session(self) -> Session | None:
        """The one that the message is meant for. None if we have had to ask."""
        reply, sessions = self.reply, self.services.sessions
        if session := self.named_session():
            return session
        meant = [] if reply.message.quoted else self.services.topics.meant(self.owner.app, reply.written)
        known = [session for session_id in meant if (session := sessions.find(session_id, self.owner))]
        if len(meant) == len(known) == 1:
            reply.is_plain = True
            return known[0]
        candidates = list(dict.fromkeys([*known, *self.recent_sessions()]))
        # A list that is quoted may have shown a session that we cannot reach.
        may_mean_another = reply.message.quoted and (
            self.quotes_the_unknown() or not all(row.session for row in self.rows())
        )
        if len(candidates) == 1 and not may_mean_another and len(meant) == len(known):
            return candidates[0]
        self.ask_which(candidates)
        return None

    def is_about(self, session: Session) -> None:
        """So that the message can be quoted, and the next one follows it."""
        self.voice.session, app = session.id, self.owner.app
        core.record_message(self.reply.message.id, session.id, app)
        self.services.topics.note(app, Mention(self.reply.written, session.id, is_unprompted=False))
        self.services.courier.learn_title(session)

    def offer(self, headline: str, labels: dict[str, str], remark: str = "") -> None:
        """A card with a button for each session's id. A press handles the message again, with that session."""
        labels = dict(list(labels.items())[:MAX_CHOICES])
        self.services.choices.add(self.reply, labels)
        value = {"do": "choose", "message": self.reply.message.id}
        buttons = [callback_button(core.clip(label, 90), {**value, "session": key}) for key, label in labels.items()]
        card = choice_card(self.lang, headline, self.reply.text)
        remarks = [note(remark)] if remark else []
        self.voice.conclude_with(card._replace(blocks=[*card.blocks, *remarks], controls=tuple(buttons)))

    def ask_which(self, sessions: list[Session]) -> None:
        if sessions:
            self.offer("which_session", labels_of(sessions))
        else:
            self.voice.conclude(say(self.lang, "hint"))
