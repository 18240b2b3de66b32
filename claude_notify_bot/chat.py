"""An app's chat: the owner check, and where each message and click goes."""

from __future__ import annotations

import functools
import queue
import re
import weakref
from collections.abc import Callable
from enum import Enum, auto
from pathlib import Path

import claude_notify as core
from callback_server import Form, run_logged, same, start_thread
from claude_notify import Destination, Json, OutboxEntry, Problem, mapping, string
from claude_notify_bot.cards.controls import toast
from claude_notify_bot.cards.request_view import view_of
from claude_notify_bot.commands import Order, State
from claude_notify_bot.feishu.link import Link
from claude_notify_bot.feishu.messages import Incoming, MissingScope, history, read_message
from claude_notify_bot.owner import Owner
from claude_notify_bot.reply import Reply, text_notice
from claude_notify_bot.wording import say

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

    def __init__(self, app: Destination, state: State) -> None:
        self.link = Link(app, self._handle, self._on_connect)
        self.lang = "zh"
        self.trial: Destination | None = None  # an app that `setup` is trying out, and has not saved yet
        self.pairing_code = ""
        self._owners: dict[str, Owner] = {}  # by source, since a project may name another owner
        self._state = state
        self._replies: weakref.WeakValueDictionary[str, Reply] = weakref.WeakValueDictionary()  # that can be recalled
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

    def start(self) -> None:
        start_thread(self._work_through_inbox)
        self.link.start()

    def close(self) -> None:
        self.link.close()
        self._inbox.put(None)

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

    def _work_through_inbox(self) -> None:
        while job := self._inbox.get():
            run_logged(job)

    def _handle(self, payload: Json) -> Json | None:
        """In the link's thread, so nothing here waits for the network."""
        kind, event = mapping(payload.get("header")).get("event_type"), mapping(payload.get("event"))
        sender = mapping(event.get("sender"))
        if kind == "card.action.trigger":
            return self._take_click(string(mapping(event.get("operator")).get("open_id")), mapping(event.get("action")))
        if kind == "im.message.receive_v1" and sender.get("sender_type") != "bot":
            core.write_state(heard_file(self.link.app), {})
            self._take_message(string(mapping(sender.get("sender_id")).get("open_id")), mapping(event.get("message")))
        if kind == "im.message.recalled_v1":
            self._take_recall(string(event.get("message_id")))
        return None

    def _take_click(self, open_id: str, action: Json) -> Json:
        value, form = clicked(action)
        token, requests = string(value.get("id")), self._state.requests
        menu, verdict = self._state.menus.find(string(value.get("menu"))), requests.verdict(token)
        app = None
        if menu:
            app = core.fingerprint(menu.app)
        elif verdict:
            app = verdict.app
        owner = self._owner(open_id)
        is_test_press = menu is not None and menu.app == self.trial and bool(open_id) and open_id == menu.app.owner
        # A request for the page is no app's, so its token is worth nothing here.
        if not is_test_press and not (owner and (app in (None, core.fingerprint(owner.app)))):
            core.log("ignored a click that is not the owner's")
            return toast("error", say(self.lang, "not_owner"))
        if menu:
            return menu.press(value)
        if request := requests.find(token):
            return view_of(request).click(value, form)
        if verdict and verdict.ending:
            return toast("warning", verdict.describe())
        return toast("warning", say(self.lang, "card_lost" if "menu" in value else "not_here", core.host_name()))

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
        self._state.outbox.add(OutboxEntry(notice, self.trial._replace(reply_to=message.id)))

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
        delay = self.link.now() - message.sent if message.sent else 0
        reply = self._replies[message.id] = Reply(message, owner, self._state.outbox, delay)
        if claim is Claim.UNRECORDED:
            reply.refuse(say(reply.lang, "unrecorded"))
        elif delay > LATE_SECONDS:
            reply.refuse(say(reply.lang, "arrived_late", core.duration(delay)))
        else:
            reply.if_we_die(say(reply.lang, "not_run", say(reply.lang, "interrupted")))
            self._inbox.put(functools.partial(self._obey, reply))

    def _obey(self, reply: Reply) -> None:
        self._state.sessions.await_bridges()
        quoted = reply.message.quoted
        quotes_unknown_card = any(not (core.MESSAGES / core.digest(each)).exists() for each in quoted)
        is_plain_answer = not quoted and not reply.text.startswith("/")
        if quotes_unknown_card or is_plain_answer:
            # A quick reply can overtake Feishu's answer to the send, which is what names the card.
            for sender in self._state.outbox.senders(reply.owner.app.app_id):
                if sender.sending.acquire(timeout=core.REQUEST_SECONDS):
                    sender.sending.release()
        if reply.is_withdrawn:
            reply.conclude_quietly()
        else:
            Order(reply, self._state).carry_out()

    def _take_recall(self, message_id: str) -> None:
        self._claim(message_id)  # in case the message itself comes after this
        if reply := self._replies.get(message_id):
            reply.is_withdrawn = True

    def note_chat(self, app: Destination, chat_id: str) -> None:
        """Feishu names the owner's chat in its answer to each send."""
        path = CHATS / core.fingerprint(app)
        if chat_id and core.read_state(path).get("chat_id") != chat_id:
            core.write_state(path, {"chat_id": chat_id, "heard": self.link.now() - 5})

    def _on_connect(self) -> None:
        self._state.outbox.wake()
        for owner in {core.fingerprint(owner.app): owner for owner in self._owners.values()}.values():
            if chat := core.read_state(CHATS / core.fingerprint(owner.app)):
                start_thread(self._catch_up, owner, chat)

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
                self._state.outbox.add(OutboxEntry(text_notice(lang, say(lang, "cannot_catch_up", problem)), app))
        except (Problem, OSError) as problem:
            core.log(f"cannot fetch missed messages: {problem}")
        else:
            core.write_state(CHATS / core.fingerprint(app), {**chat, "heard": now - 5})
