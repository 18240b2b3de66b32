"""A session's state and transitions."""

from __future__ import annotations

import math
import os
import threading
import time
from collections import deque
from pathlib import Path

import claude_notify as core
from claude_notify import Deadline, Delivery, Json, Notice, Outbox, OutboxEntry, Outcome, Settings, mappings, string
from claude_notify_bot.cards.pages import Book
from claude_notify_bot.claude.bridge import Bridge
from claude_notify_bot.claude.channel import Channel
from claude_notify_bot.claude.clients import open_clients
from claude_notify_bot.claude.launch import Launch
from claude_notify_bot.claude.run import Run
from claude_notify_bot.claude.transcripts import turn_is_over
from claude_notify_bot.reply import Reply
from claude_notify_bot.wording import say

QUESTIONS = core.STATE / "questions"  # for each session, its cards that still ask for a reply
MAX_QUESTIONS = 5


class Question:
    """A card that asks for a reply, and turns grey once it has one."""

    def __init__(self, notice: Notice, watch: core.Watch, message_id: str = "", shown_at: float = math.inf) -> None:
        self.notice, self.watch, self.message_id, self.shown_at = notice, watch, message_id, shown_at
        self.is_answered = False
        self.book: Book | None = None


def as_replied(notice: Notice) -> Notice:
    return notice._replace(headline=f"{say(notice.lang, 'was_replied')} · {notice.headline}", colour="grey")


class Session:
    def __init__(self, session_id: str, launch: Launch, settings: Settings, outbox: Outbox) -> None:
        self.id, self.launch, self.settings = session_id, launch, settings
        self.title = ""
        self.is_attended = self.has_ended = False
        self.is_new = False  # it has no transcript yet: a run of ours is to make it
        self.is_chat_turn = False
        self.last_turn_end = 0.0  # that its hooks have told us of
        self.bridge: Bridge | None = None
        self.run: Run | None = None
        self.parent: Session | None = None  # that it is a fork of
        self.fork: Session | None = None
        self.forked_at = 0.0
        self.parting = Deadline(0)  # its Claude Code outlives its bridge by moments
        self.replies: deque[Reply] = deque()  # the first is being seen through
        self.last_answer: Notice | None = None
        self.changed = threading.Event()
        self.lock = threading.RLock()
        self._outbox = outbox
        self.questions = self._stored_questions()

    @property
    def transcript(self) -> Path:
        return Path(self.launch.transcript)

    @property
    def name(self) -> str:
        self.title = self.title or core.session_title(self.transcript)
        project = core.short_line(self.settings.project.name, 40)
        return f"{project} · {core.short_line(self.title or self.id[:8], 40)}"

    @property
    def channel(self) -> Channel | None:
        if self.run and self.run.is_open and (self.run.is_in_turn or not self.bridge):
            return self.run
        return self.bridge

    def for_successor(self) -> Json:
        """What the next server needs to know of it."""
        where = {"project": str(self.settings.project), "script": self.settings.script}
        return {**self.launch._asdict(), **where, "is_attended": self.is_attended, "has_ended": self.has_ended}

    def clients(self, records: list[Json]) -> list[Json]:
        """The running Claude Codes that have it open, other than our own run."""
        found = []
        for record in records:
            is_own_process = record["pid"] == self.launch.pid and "sessionId" not in record
            if (is_own_process or record.get("sessionId") == self.id) and not self._is_our_run(record["pid"]):
                found.append(record)
        return found

    def _is_our_run(self, pid: int) -> bool:
        try:
            return self.run is not None and os.getsid(pid) == self.run.process.pid
        except OSError:
            return False

    def is_open(self, records: list[Json]) -> bool:
        """Whether a Claude Code other than our own run has it."""
        if self.bridge or self.clients(records):
            return True
        pid = self.launch.pid
        if self.has_ended or any(record["pid"] == pid for record in records) or (pid and self._is_our_run(pid)):
            return False
        if pid:
            return core.is_alive(pid)
        return self.is_attended and time.time() < self.launch.as_of + core.DAY  # its process cannot be traced

    def is_in_turn(self, records: list[Json]) -> bool:
        """Background work alone does not count."""
        if self.channel and (self.channel.is_in_turn or self.bridge):
            return self.channel.is_in_turn
        return self.has_status(records, "busy") and not turn_is_over(self.transcript)

    def has_status(self, records: list[Json], *statuses: str) -> bool:
        return any(client.get("status") in statuses for client in self.clients(records))

    def is_busy(self) -> bool:
        records = open_clients()
        return self.is_in_turn(records) or self.has_status(records, "waiting")

    def current_fork(self) -> Session | None:
        """Its fork, unless the conversation has gone on without it."""
        if not self.fork or self.bridge:
            return None
        if self.fork.is_new:
            return self.fork
        prompt = core.last_prompt(self.transcript, self.fork.forked_at, time.time())
        if self.launch.as_of > self.fork.forked_at or (prompt and prompt.time > self.fork.forked_at):
            return None
        return self.fork

    def _stored_questions(self) -> list[Question]:
        questions = []
        for record in mappings(core.read_state(QUESTIONS / core.digest(self.id)).get("questions")):
            watch = core.Watch(Path(string(record.get("transcript"))), core.number(record.get("fired")))
            notice, shown_at = core.notice_from(record.get("notice")), core.number(record.get("shown_at"))
            questions.append(Question(notice, watch, string(record.get("message_id")), shown_at))
        return questions

    def _store_questions(self) -> None:
        records = [
            {
                "fired": question.watch.fired,
                "transcript": str(question.watch.transcript),
                "message_id": question.message_id,
                "shown_at": question.shown_at,
                "notice": core.notice_fields(question.notice._replace(controls=())),
            }
            for question in self.questions
            if question.message_id
        ]
        if records:
            core.write_state(QUESTIONS / core.digest(self.id), {"questions": records})
        else:
            core.remove(QUESTIONS / core.digest(self.id))

    def add_question(self, question: Question) -> None:
        with self.lock:
            self.questions = [*self.questions, question][-MAX_QUESTIONS:]

    def note_question_card(self, question: Question, entry: OutboxEntry, result: Delivery) -> None:
        with self.lock:
            question.shown_at = entry.attempted_at
            if result.is_card:
                question.message_id = result.message_id
            if result.outcome is not Outcome.SENT and question in self.questions:
                self.questions.remove(question)
            if question.is_answered:  # while its card was on the way
                self._grey(question)
            self._store_questions()

    def _grey(self, question: Question) -> None:
        if question.book:
            question.book.restyle = as_replied
        if question.message_id and (app := self.settings.app):
            notice = as_replied(question.notice)._replace(awaited=True, key="")
            change = OutboxEntry(notice, app._replace(replaces=question.message_id), core.new_outbox_file())
            change.store()
            self._outbox.add(change)

    def close_answered_questions(self, replied_at: float = 0) -> None:
        """Those that were answered at the desk, or were asked before a reply from the chat."""
        with self.lock:
            answered = [each for each in self.questions if each.watch.fired < replied_at or each.watch.answered()]
            for question in answered:
                question.is_answered = True
                self.questions.remove(question)
                self._grey(question)
            if answered:
                self._store_questions()
        if replied_at:
            core.withdraw_held_cards(self.id, lambda record: core.number(record.get("fired")) < replied_at)

    def waits_for_reply(self) -> bool:
        self.close_answered_questions()
        has_left = self.has_ended and self.is_attended
        return not has_left and any(question.watch.fired > time.time() - core.DAY for question in self.questions)
