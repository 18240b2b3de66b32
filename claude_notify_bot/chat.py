"""An app's chat: the owner check, and where each message and click goes."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from enum import Enum, auto
from pathlib import Path

import claude_notify as core
from callback_server import Ending, Form, Request, same, start_thread
from claude_notify import Destination, Json, OutboxEntry, Problem, mapping, string
from claude_notify_bot.cards.controls import toast
from claude_notify_bot.cards.request_view import view_of
from claude_notify_bot.commands import answer_press, carry_out, command_in
from claude_notify_bot.commands.message import MessageHandler, Services
from claude_notify_bot.feishu.link import Link
from claude_notify_bot.feishu.messages import Incoming, history, read_message
from claude_notify_bot.feishu.scopes import MissingScope
from claude_notify_bot.inbox import Inbox
from claude_notify_bot.owner import Owner
from claude_notify_bot.reply import Reply, Voice, text_notice
from claude_notify_bot.wording import say

CATCH_UP_RETRY_SECONDS = 1.0
MAX_RECALLABLE = 100  # the latest messages
LATE_SECONDS = 600  # an older message is reported, not run
CHATS = core.STATE / "chats"  # for each owner, their chat's id and up to when it has been heard


def heard_file(app: Destination) -> Path:
    """It exists once a message has come over the app's long connection."""
    return core.STATE / f"heard-{core.digest(app.url, app.app_id)}"


def clicked(action: Json) -> tuple[Json, Form]:
    """A click's value, and its form's fields."""
    words = string(action.get("name")).split("_")
    value = mapping(action.get("value")) or dict(zip(words[::2], words[1::2]))
    form = {"anyway": ["1"]} if "anyway" in value else {}
    if "option" in value:
        form["q0"] = [string(value["option"])]
    if "words" in value:
        form["reason"] = [string(value["words"])]
    for field, given in mapping(action.get("form_value")).items():
        if field.startswith("q") and isinstance(given, str):  # a multiple choice may come as JSON in a string
            given = re.findall("[0-9]+", given)
        if given and isinstance(given, list):
            form[field] = [str(each) for each in given]
        elif given:
            form[field] = [str(given)]
    return value, form


class Claim(Enum):
    """Whether a message is ours to act on."""

    FIRST = auto()
    REPEATED = auto()
    UNRECORDED = auto()  # the disk refused, so nothing could tell a repeat


class Chat:
    """One app's long connection. Only an owner is obeyed."""

    def __init__(self, app: Destination, services: Services) -> None:
        self.link = Link(app, self._handle, self._on_connect)
        self.lang = "zh"
        self.trial: Destination | None = None  # an app that `setup` is trying out, and has not saved yet
        self.pairing_code = ""
        self._owners: dict[str, Owner] = {}  # by source, since a project may name another owner
        self.test_press: Callable[[], Json] = dict  # answers the press on that app's test card
        self._services = services
        self._inbox = Inbox(lambda reply: carry_out(MessageHandler(reply, services)), self._must_wait)

    def start(self) -> None:
        start_thread(self._inbox.work)
        self.link.start()

    def close(self) -> None:
        self.link.close()
        self._inbox.close()

    def add_owner(self, owner: Owner) -> None:
        self._owners = {**self._owners, owner.app.source: owner}
        self.lang = owner.settings.lang

    def is_retired(self) -> bool:
        """An app that is no longer ours must be let go: another computer may be waiting for its events."""
        return not self.trial and not any(owner.current() for owner in self._owners.values())

    def _owner(self, open_id: object) -> Owner | None:
        for owner in self._owners.values():
            if owner.app.owner == open_id and (current := owner.current()):
                return current
        return None

    def _handle(self, payload: Json) -> Json | None:
        """But for a click, this runs in the link's thread, so nothing here waits for the network."""
        kind, event = mapping(payload.get("header")).get("event_type"), mapping(payload.get("event"))
        sender = mapping(event.get("sender"))
        if kind == "card.action.trigger":
            open_id, card = mapping(event.get("operator")).get("open_id"), mapping(event.get("context"))
            return self._take_click(string(open_id), mapping(event.get("action")), string(card.get("open_message_id")))
        if kind == "im.message.receive_v1" and sender.get("sender_type") != "bot":
            core.write_state(heard_file(self.link.app), {})
            self._take_message(string(mapping(sender.get("sender_id")).get("open_id")), mapping(event.get("message")))
        if kind == "im.message.recalled_v1":
            self._take_recall(string(event.get("message_id")))
        return None

    def _take_click(self, open_id: str, action: Json, card: str) -> Json:
        value, form = clicked(action)
        if value.get("do") == "test" and self.trial and open_id and open_id == self.trial.owner:
            return self.test_press()
        token, requests = string(value.get("id")), self._services.requests
        owner, verdict = self._owner(open_id), requests.verdict(token) if token else None
        # A request for the page is no app's, so its token is worth nothing here.
        if not owner or (verdict and verdict.app != core.fingerprint(owner.app)):
            core.log("ignored a click that is not the owner's")
            return toast("error", say(self.lang, "not_owner"))
        if verdict and (request := requests.find(token)):
            return self._click_on(request, value, form)
        if verdict:
            return toast("warning", verdict.describe())
        if value.get("do") == "stop":
            self._inbox.note_stop(owner, self.link.now())
        return answer_press(owner, self._services, {**value, "card": card})

    def _click_on(self, request: Request, value: Json, form: Form) -> Json:
        session = self._services.sessions.find(request.event.session)
        turn_ends, was_open = session.turn_ends if session else 0, request.verdict.is_open
        response = view_of(request).click(value, form)
        has_written = value.get("words") and was_open and request.verdict.ending is Ending.ANSWERED
        if session and has_written and not request.event.field("agent_id"):
            session.note_words_from_chat(turn_ends)
        return response

    def _claim(self, message_id: str) -> Claim:
        """On disk, since Feishu may deliver a message again to the server after us."""
        path = core.MESSAGES / core.digest(message_id)
        try:
            core.open_private(path, "xb").close()
        except OSError:
            if not path.exists():
                return Claim.UNRECORDED
            return Claim.REPEATED
        return Claim.FIRST

    def _pair(self, open_id: str, message: Incoming) -> None:
        assert self.trial
        self._claim(message.id)
        self.pairing_code, self.trial = "", self.trial._replace(owner=open_id)
        notice = text_notice(self.lang, say(self.lang, "paired"))
        self._services.outbox.add(OutboxEntry(notice, self.trial._replace(reply_to=message.id)))

    def _take_message(self, open_id: str, fields: Json) -> None:
        message = read_message(fields)
        if not (message.id and open_id):
            return
        if self.pairing_code and same(message.text.lower(), self.pairing_code):
            self._pair(open_id, message)
            return
        if not (owner := self._owner(open_id)):
            core.log("ignored a message that is not the owner's")
            return
        if (claim := self._claim(message.id)) is Claim.REPEATED:
            return
        message = message._replace(sent=message.sent or self.link.now())
        delay, voice = self.link.now() - message.sent, Voice(message.id, owner, self._services.outbox)
        self._services.recallable.append(reply := Reply(message, owner, voice, delay))
        if claim is Claim.UNRECORDED:
            reply.refuse(say(reply.lang, "unrecorded"))
        elif delay > LATE_SECONDS:
            reply.refuse(say(reply.lang, "arrived_late", core.duration(delay, reply.lang)))
        else:
            reply.expect_no_run()
            self._inbox.put(reply)

    def _must_wait(self, reply: Reply) -> bool:
        """A quick reply can overtake Feishu's answer to our send, which is what names the card."""
        if self._services.sessions.bridges_are_due():
            return True
        quoted = reply.message.quoted
        if not quoted and command_in(reply.text)[0] in ("stop", "status", "help", "mute", "unmute"):
            return False
        records = [core.read_state(core.MESSAGES / core.digest(each)) for each in quoted]
        sending = [sender.current for sender in self._services.outbox.senders(reply.owner.app.app_id)]
        earlier = [each for each in sending if each and each.notice.session and each.attempted_at < reply.received]
        if records and all(records):  # a request learns its card's id just after the record is written
            return any(each.notice.controls and each.notice.session == records[0].get("session") for each in earlier)
        return bool(earlier)

    def _take_recall(self, message_id: str) -> None:
        self._claim(message_id)  # in case the message itself comes after this
        self._services.choices.drop(message_id)
        for reply in [each for each in list(self._services.recallable) if each.message.id == message_id]:
            reply.recall()

    def note_chat(self, app: Destination, chat_id: str) -> None:
        """Feishu names the owner's chat in its answer to each send."""
        path = CHATS / core.fingerprint(app)
        if chat_id and core.read_state(path).get("chat_id") != chat_id:
            core.write_state(path, {"chat_id": chat_id, "heard": self.link.now() - 5})

    def _on_connect(self) -> None:
        self._services.outbox.wake()
        for owner in {core.fingerprint(owner.app): owner for owner in self._owners.values()}.values():
            chat = core.read_state(CHATS / core.fingerprint(owner.app))
            if string(chat.get("chat_id")):
                self._inbox.note_catching_up(+1)
                start_thread(self._keep_catching_up, owner, chat)

    def _keep_catching_up(self, owner: Owner, chat: Json) -> None:
        """A few tries, since each costs an API call. The next connection asks for the same time again."""
        try:
            for attempt in range(7):
                try:
                    self._catch_up(owner, chat)
                    return
                except (Problem, OSError) as problem:
                    why = str(problem)
                    time.sleep(CATCH_UP_RETRY_SECONDS * 2**attempt)
            lang = owner.settings.lang
            core.log(f"cannot fetch missed messages: {why}")
            self._services.outbox.add(OutboxEntry(text_notice(lang, say(lang, "cannot_catch_up", why)), owner.app))
        finally:
            self._inbox.note_catching_up(-1)

    def _catch_up(self, owner: Owner, chat: Json) -> None:
        """Take what was sent while nobody listened. Those that were heard before have been claimed."""
        app, lang, now = owner.app._replace(network=self.link.app.network), owner.settings.lang, self.link.now()
        since = max(core.number(chat.get("heard")), now - core.DAY)
        try:
            for open_id, message in history(app, string(chat.get("chat_id")), since, lang):
                self._take_message(open_id, message)
        except MissingScope as problem:
            if not chat.get("knows_of_scope"):
                core.write_state(CHATS / core.fingerprint(app), {**chat, "knows_of_scope": True})
                self._services.outbox.add(OutboxEntry(text_notice(lang, say(lang, "cannot_catch_up", problem)), app))
        else:
            core.write_state(CHATS / core.fingerprint(app), {**chat, "heard": now - 5})
