"""Cards that ask for a reply, and turn grey once they have one."""

from __future__ import annotations

import threading
import time
from pathlib import Path

import claude_notify as core
from claude_notify import Delivery, Destination, Json, Notice, Outbox, OutboxEntry, mappings, string
from claude_notify_bot.cards.books import restyle_book
from claude_notify_bot.wording import say

QUESTIONS = core.STATE / "questions"  # for each session, its cards that still ask
MAX_QUESTIONS = 5  # of one session


class Question:
    def __init__(self, notice: Notice, watch: core.Watch, app: str) -> None:
        self.notice, self.watch, self.app = notice, watch, app  # `app` is a fingerprint
        self.message_id = ""  # until its card is out
        self.is_answered = False

    def record(self) -> Json:
        where = {"transcript": str(self.watch.transcript), "message_id": self.message_id, "app": self.app}
        return {"fired": self.watch.fired, "notice": core.notice_fields(self.notice), **where}

    @classmethod
    def from_record(cls, record: Json) -> Question:
        watch = core.Watch(Path(string(record.get("transcript"))), core.number(record.get("fired")))
        question = cls(core.notice_from(record.get("notice")), watch, string(record.get("app")))
        question.message_id = string(record.get("message_id"))
        return question


def as_replied(notice: Notice) -> Notice:
    return notice._replace(headline=f"{say(notice.lang, 'was_replied')} · {notice.headline}", colour="grey")


class Questions:
    def __init__(self, outbox: Outbox) -> None:
        self.apps: dict[str, Destination] = {}  # by fingerprint
        self._outbox = outbox
        self._by_session: dict[str, list[Question]] = {}
        self._lock = threading.RLock()

    def _of(self, session_id: str) -> list[Question]:
        if session_id not in self._by_session:
            records = mappings(core.read_state(QUESTIONS / core.digest(session_id)).get("questions"))
            self._by_session[session_id] = list(map(Question.from_record, records))
        return self._by_session[session_id]

    def _store(self, session_id: str) -> None:
        if records := [question.record() for question in self._of(session_id) if not question.is_answered]:
            core.write_state(QUESTIONS / core.digest(session_id), {"questions": records})
        else:
            core.remove(QUESTIONS / core.digest(session_id))

    def add(self, entry: OutboxEntry, watch: core.Watch) -> None:
        notice = entry.notice
        with self._lock:
            others = [each for each in self._of(notice.session) if each.notice.key != notice.key]
            question = Question(notice, watch, core.fingerprint(entry.destination))
            self._by_session[notice.session] = [*others, question][-MAX_QUESTIONS:]

    def store(self, session_id: str) -> None:
        with self._lock:
            self._store(session_id)

    def note_sent(self, notice: Notice, result: Delivery) -> None:
        with self._lock:
            for question in [each for each in self._of(notice.session) if each.notice.key == notice.key]:
                question.notice, question.message_id = notice, result.message_id if result.is_card else ""
                if question.is_answered:  # while its card was on the way
                    self._grey(question)
                self._store(notice.session)

    def _grey(self, question: Question) -> None:
        # 0.3.0 did not record the app.
        app = self.apps.get(question.app or next(iter(self.apps), ""))
        if question.message_id and app:
            restyle_book(question.notice.key, as_replied)
            notice = as_replied(question.notice)._replace(awaited=True, key="")
            change = OutboxEntry(notice, app._replace(replaces=question.message_id), core.new_outbox_file())
            change.store()
            self._outbox.add(change)

    def close_answered(self, session_id: str, replied_at: float = 0) -> None:
        """Those that were answered at the desk, or were asked before a reply from the chat."""
        with self._lock:
            for question in self._of(session_id):
                if not question.is_answered and (question.watch.fired < replied_at or question.watch.answered()):
                    question.is_answered = True
                    self._grey(question)
                    self._store(session_id)
        if replied_at:
            core.withdraw_held_cards(session_id, lambda record: core.number(record.get("fired")) < replied_at)

    def asked_at(self, session_id: str) -> float:
        """When the latest question that is still open was asked, or 0."""
        with self._lock:
            times = [question.watch.fired for question in self._of(session_id) if not question.is_answered]
        return max((asked for asked in times if asked > time.time() - core.DAY), default=0)

    def tidy(self) -> None:
        with self._lock:
            for session_id in list(self._by_session):
                self.close_answered(session_id)
                if not self.asked_at(session_id) and not self._outbox.entries():
                    del self._by_session[session_id]
        core.prune(QUESTIONS, core.CARD_SECONDS, 400)
