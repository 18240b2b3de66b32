"""A request's message in the chat: sending it, answering its presses, and changing it once it has ended."""

from __future__ import annotations

import functools
import queue
import secrets
import time

import claude_notify as core
from callback_server import ENDING_WORDS, Action, Ending, Form, Request, Requests, Stage, View, missing_answers
from claude_notify import Delivery, Json, Notice, OutboxEntry, Outcome, string
from claude_notify_bot.cards.controls import new_card, toast
from claude_notify_bot.cards.request import RequestCard
from claude_notify_bot.wording import say

CLICK_SECONDS = 1  # of the 3 that Feishu allows for the answer to a click
AFTER_CLICK_SECONDS = 1.5  # Feishu undoes an update that overlaps with the answer to a click


class ChatView(View):
    def __init__(self, request: Request, requests: Requests) -> None:
        super().__init__(request, requests)
        self.message_id = ""
        self.shown_at = float("inf")
        self._quiet_until = 0.0

    @functools.cached_property
    def card(self) -> RequestCard:
        return RequestCard(self.request.event, self.request.token)

    def notice(self) -> Notice:
        return self.card.notice()

    def for_audit(self, notice: Notice) -> Notice:
        with self.request.lock:
            return self.card.for_audit()._replace(key=notice.key)

    def _closed_notice(self, ending: Ending) -> Notice:
        verdict = self.request.verdict
        lang, choice = verdict.lang, verdict.choice
        if ending is not Ending.ANSWERED or not choice:
            outcome = {Ending.TERMINAL: "was_terminal", Ending.EXPIRED: "was_expired"}.get(ending, "was_over")
            return self.card.closed(outcome, "grey", [say(lang, ENDING_WORDS[ending], "")])
        lines = [say(lang, "you_chose", verdict.actions[choice.action])]
        lines += [core.short_line(words, 300) for words in choice.words]
        if not choice.action.approves:
            is_plan = core.request_headline(self.request.event.fields) == "plan"
            is_sent_back = is_plan and choice.action is Action.DENY
            return self.card.closed("was_sent_back" if is_sent_back else "was_denied", "red", lines)
        if core.questions_of(self.request.event.fields):
            return self.card.closed("was_answered", "green", [say(lang, "you_answered", line) for line in lines[1:]])
        return self.card.closed("was_approved", "green", lines, granted=choice.action)

    def _change(self, notice: Notice, file: core.OutboxFile) -> OutboxEntry:
        return OutboxEntry(notice, self.destination._replace(replaces=self.message_id), file)

    def _owe_change(self, ending: Ending) -> None:
        """What the card is to say if no hook comes back after this server."""
        if self.message_id:
            self._change(self._closed_notice(ending), self.request.record.file).store(is_shown=True)

    def resume(self, record: Json) -> None:
        self.was_told, self.message_id, self.shown_at = True, string(record.get("replaces")), time.time()
        self._owe_change(Ending.STOPPED)

    def note_decision(self) -> None:
        self._owe_change(self.request.verdict.if_confirmed)

    def note_delivery(self, result: Delivery) -> None:
        assert self._entry
        if result.outcome is Outcome.WITHDRAWN:
            # A card that may have arrived is looked for under its key, which posts it if it has not.
            self.was_told = self.was_told or bool(self._entry.unanswered)
            return
        self.was_told = self.was_told or result.outcome is Outcome.SENT
        if result.is_card and result.message_id:
            if self.message_id not in ("", result.message_id):
                moved = self.card.closed("was_moved", "grey", [say(self.request.verdict.lang, "moved")])
                self._requests.outbox.add(self._change(moved, core.new_outbox_file()))
            self.message_id, self.shown_at = result.message_id, min(self.shown_at, self._entry.attempted_at)
            self._owe_change(Ending.STOPPED if self.request.verdict.is_open else self.request.verdict.if_confirmed)
        self.is_undeliverable = not self.message_id

    def summon(self, words: str = "") -> bool:
        """Bring its card to the bottom of the chat, whatever holds it. True if a new one is sent.

        That one has a button that denies with `words`.
        """
        with self.request.lock:
            self.is_wanted_now, is_sent = True, False
            if self._entry and not self._entry.finished.is_set():
                self._entry.notice = self._entry.notice._replace(awaited=True)
                self._requests.outbox.wake()
            elif is_sent := self.request.verdict.stage is Stage.SHOWN:
                self.card.words = words or self.card.words
                self.card.start_over(reveal=False)
                self.request.record.key = secrets.token_hex(12)
                self.send(self.card.notice())
        self.request.changed.set()
        return is_sent

    def offer_mode(self, mode: str) -> None:
        with self.request.lock:
            self.request.offer_mode(mode)
            words, self.card = self.card.words, RequestCard(self.request.event, self.request.token)
            self.card.words = words
            if not self.summon() and self._entry:
                self._entry.notice = self.card.notice()._replace(key=self._entry.notice.key, awaited=True)

    def _look_at(self, value: Json, action: Action | None) -> Json:
        """The response to a press that decides nothing, or {}."""
        if value.get("reveal"):
            self.card.start_over(reveal=True)
        elif "page" in value:
            self.card.turn_to(int(core.number(value["page"])))
        elif not action or (action.approves and not self.card.can_be_approved()):
            return {**toast("error", say(self.request.verdict.lang, "not_offered")), **new_card(self.card.notice())}
        else:
            return {}
        return new_card(self.card.notice())

    def click(self, value: Json, form: Form) -> Json:
        """The response to a press."""
        request, verdict = self.request, self.request.verdict
        self._quiet_until = time.monotonic() + AFTER_CLICK_SECONDS
        action = next((action for action in verdict.actions if action.value == value.get("action")), None)
        with request.lock:
            if not verdict.ending and (response := self._look_at(value, action)):
                return response
        if verdict.ending:
            action = None
        if action and (warning := missing_answers(request.event.fields, action, form, verdict.lang)):
            return toast("warning", warning)
        if action and request.decide(action, form, CLICK_SECONDS):
            response = toast("success", f"✓ {verdict.actions[action]}")
        else:
            response = toast("warning", verdict.describe())
        if verdict.ending:
            response.update(new_card(self._closed_notice(verdict.ending)))
        return response

    def close(self) -> None:
        record, ending = self.request.record, self.request.verdict.ending
        assert ending
        if self._entry and self._entry.unanswered and not self.message_id:
            # It may have arrived. The same key finds out which message it is.
            record.file.write(b"")
            finder = OutboxEntry(self._closed_notice(ending)._replace(key=record.key), self.destination)
            results: queue.SimpleQueue[Delivery] = queue.SimpleQueue()
            finder.on_end = results.put
            self._requests.outbox.add(finder)
            self.message_id = results.get().message_id
        if not self.message_id:
            record.file.discard()
            return
        # Also after a click, whose response carried the new card: nothing says that it arrived.
        change = self._change(self._closed_notice(ending), record.file)
        change.due = max(change.due, self._quiet_until)
        change.store()
        self._requests.outbox.add(change)


def view_of(request: Request) -> ChatView:
    """For a request of an app's."""
    assert isinstance(request.view, ChatView)
    return request.view
