"""claude-notify's chat bot. The server reaches all of it through `Bot`."""

from __future__ import annotations

import threading
from collections import deque

import claude_notify as core
from callback_server import Peer, Requests, settings_in, wait_until
from claude_notify import (
    Delivery,
    Destination,
    HookEvent,
    Json,
    Outbox,
    OutboxEntry,
    Problem,
    Settings,
    mapping,
    string,
)
from claude_notify_bot.autostart import enable_autostart, start_at_login
from claude_notify_bot.cards.answer import with_continue_button, with_file_buttons
from claude_notify_bot.cards.books import BOOKS, MAX_BOOKS, with_earlier_pages
from claude_notify_bot.cards.request import RequestCard
from claude_notify_bot.cards.request_view import ChatView
from claude_notify_bot.cards.status import status_notes, status_rows, status_text
from claude_notify_bot.chat import MAX_RECALLABLE, Chat
from claude_notify_bot.claude.bridge import Bridge
from claude_notify_bot.claude.environment import traces_of
from claude_notify_bot.claude.launch import Launch
from claude_notify_bot.claude.mod import mod_text
from claude_notify_bot.commands.message import CHOICES, Choices, Services
from claude_notify_bot.commands.mode import takes_mode
from claude_notify_bot.courier import Courier
from claude_notify_bot.feishu.files import FILE_SECONDS, FILES, was_sent_to
from claude_notify_bot.listener import Listeners
from claude_notify_bot.owner import Owner
from claude_notify_bot.questions import Questions
from claude_notify_bot.setup import checks, list_sessions, setup_app
from claude_notify_bot.topics import Mention, Topics
from claude_notify_bot.trial import Trial, await_link


class Bot:
    """All that the server knows of the chat."""

    def __init__(self, outbox: Outbox, requests: Requests) -> None:
        requests.chat_view = ChatView
        self._questions = Questions(outbox)
        self._courier = Courier(requests, self._questions)
        self._sessions = self._courier.sessions
        self._services = Services(
            outbox, requests, self._sessions, self._courier, Choices(outbox), Topics(), deque(maxlen=MAX_RECALLABLE)
        )
        self._chats: dict[tuple[str, str], Chat] = {}
        self._listeners = Listeners()
        self._is_leaving = False
        self._lock = threading.Lock()

    def _chat_for(self, app: Destination, owner: Owner | None) -> Chat:
        """Without an owner, the app is on trial."""
        with self._lock:
            is_new = (app.url, app.app_id) not in self._chats
            if self._is_leaving:
                raise Problem("The server has stopped. Try again")
            if holder := self._listeners.other_holder(app):
                raise Problem(core.say("en", "bot_elsewhere", holder))
            if is_new:
                self._chats[app.url, app.app_id] = Chat(app, self._services)
            chat = self._chats[app.url, app.app_id]
            if owner:
                chat.add_owner(owner)
            else:
                chat.trial = app
        if is_new:
            chat.start()
        else:
            chat.link.wake(app)
        return chat

    def note_settings(self, settings: Settings) -> None:
        if app := settings.app:
            self._questions.apps[core.fingerprint(app)] = app
            self._chat_for(app, Owner(app, settings))

    def listens_to(self, app: Destination) -> bool:
        return (app.url, app.app_id) in self._chats

    # Events, and their cards.

    def note_event(self, event: HookEvent, umask: int) -> HookEvent:
        """Returns the event with what only the bot knows about it."""
        app = event.settings.app
        if app and not self.listens_to(app) and (holder := self._listeners.other_holder(app)):
            return event._replace(remarks=(core.say(event.settings.lang, "bot_elsewhere", holder),))
        event = event._replace(takes_replies=bool(app))
        if not event.session:
            return event
        session = self._sessions.note_event(event, umask)
        event = event._replace(from_chat=event.from_chat or session.is_chat_turn)
        if takes_mode(event):
            event = event._replace(modes=session.wished_modes)
        if event.name in ("Stop", "StopFailure"):
            event = event._replace(remarks=session.take_remarks())
            session.note_turn_end(has_failed=event.name == "StopFailure")
        return event

    def needs_no_approval(self, event: HookEvent) -> bool:
        """Reading a file that the owner sent to that very session."""
        path = string(mapping(event.fields.get("tool_input")).get("file_path"))
        return event.field("tool_name") == "Read" and bool(event.session) and was_sent_to(event.session, path)

    def note_card(self, card: core.PendingCard) -> None:
        """Before it is held."""
        if card.plan.topic is core.Topic.QUESTION:
            self._questions.add(card.entry, card.watch)

    def finish_card(self, card: core.PendingCard) -> None:
        """It is due."""
        entry = card.entry
        if card.plan.topic is core.Topic.FAILURE and entry.notice.session:
            entry.notice = with_continue_button(entry.notice)
        elif session := self._sessions.find(entry.notice.session):
            entry.notice = with_file_buttons(entry.notice, session)
        entry.notice = with_earlier_pages(entry.notice, entry.destination)
        if entry.notice.controls:
            entry.store()

    def after_event(self, event: HookEvent) -> None:
        """What need not hold its card up."""
        if session := self._sessions.find(event.session):
            self._courier.learn_title(session, again=event.name == "Stop")
            self._questions.close_answered(session.id)
            self._questions.store(session.id)
            if event.name == "SessionEnd" and (bridge := session.bridge):  # its process may go on with another
                threading.Timer(1, bridge.send, [{"do": "report"}]).start()

    def note_sent(self, entry: OutboxEntry, result: Delivery) -> None:
        destination = entry.destination
        if not (chat := self._chats.get((destination.url, destination.app_id))):
            return
        chat.link.wake(destination._replace(reply_to="", replaces=""))  # a card's buttons must be heard
        if entry.notice.session and result.message_id and not destination.replaces:
            mention = Mention(entry.attempted_at, entry.notice.session, is_unprompted=True)
            self._services.topics.note(destination, mention)
        if not destination.follows_up:
            chat.note_chat(destination, result.chat_id)
            if session := self._sessions.find(entry.notice.session):
                session.note_card()
                self._questions.note_sent(entry.notice, result)

    # The mod.

    def serve_bridge(self, event: HookEvent, peer: Peer, umask: int) -> None:
        bridge = Bridge(peer, event, umask)
        self._sessions.add_bridge(bridge)
        bridge.send({"do": "report"})
        peer.wait_until_gone()
        self._sessions.remove_bridge(bridge)

    def note_report(self, report: HookEvent) -> None:
        session = self._sessions.note_report(report)
        if session and report.field("about") == "turn.start" and self._questions.asked_at(session.id):
            # By then the transcript tells who began the turn.
            threading.Timer(core.CATCH_UP_SECONDS, self._questions.close_answered, [session.id]).start()

    # Orders, and the server's lifetime.

    def obey(self, order: Json, settings: Settings, peer: Peer) -> Json:
        """An order from `setup`, `doctor` or `status`."""
        if order["do"] == "sessions":
            wait_until(lambda: not self._sessions.bridges_are_due(), core.RECONNECT_SECONDS + 1)
            rows = status_rows(self._courier, self._services.requests, None, settings.lang)
            return {"text": status_text(rows, status_notes(self._services.outbox, settings.lang), settings.lang)}
        if order["do"] == "try_app":
            app = Destination(*order["app"])._replace(network=settings.network)
            Trial(peer, self._chat_for(app, None), self._services.outbox, settings).run(app)
        elif settings.app:
            if order.get("is_new_app"):
                self._sessions.expect_bridges()
            await_link(self._chat_for(settings.app, Owner(settings.app, settings)).link)
        return {}

    def status(self) -> Json:
        with self._lock:
            links = [chat.link for chat in self._chats.values()]
        return {
            "apps": {link.app.app_id: {"up": link.connected, "problem": link.problem} for link in links},
            "bridges": [bridge.conversation for bridge in self._sessions.bridges()],
        }

    def bequest(self) -> Json:
        sessions = [each for each in self._sessions.all() if each.launch.environment is not None and not each.is_new]
        return {each.id: {**each.launch._asdict(), "has_ended": each.has_ended} for each in sessions}

    def inherit(self, sessions: Json) -> None:
        for session_id, fields in sessions.items():
            launch = Launch(**{name: fields[name] for name in Launch._fields if name in fields})
            if "app" not in fields and (app := settings_in(fields).app):  # 0.3.0 kept no records
                launch = launch._replace(app=core.fingerprint(app), traces=traces_of(fields["environment"]))
            session = self._sessions.add(session_id, launch)
            session.inherit(launch)
            if fields.get("has_ended"):
                session.note_exit(launch.pid)

    def has_replies(self) -> bool:
        return any(session.has_work for session in self._sessions.all())

    def is_needed(self) -> bool:
        return self.has_replies() or bool(self._chats or self._courier.runs())

    def tidy(self) -> None:
        for run in self._courier.runs():
            run.close_if_idle()
        self._questions.tidy()
        self._sessions.tidy()
        self._courier.watch_modes()
        with self._lock:
            for key in [key for key, chat in self._chats.items() if chat.is_retired()]:
                self._close(self._chats.pop(key))
        core.prune(FILES, FILE_SECONDS, 2000)
        core.prune(BOOKS, core.CARD_SECONDS, MAX_BOOKS)
        core.prune(CHOICES, core.DAY, 100)

    def give_up(self) -> None:
        for session in self._sessions.all():
            session.give_up()

    def stop_listening(self) -> None:
        """What is written from now on is for the next server."""
        self._is_leaving = True
        with self._lock:
            for chat in self._chats.values():
                self._close(chat)

    def _close(self, chat: Chat) -> None:
        chat.close()
        self._listeners.release(chat.link.app)

    def leave(self) -> None:
        for run in self._courier.runs():
            run.leave_running()

    # What the commands need, in their own process.

    mod_text = staticmethod(mod_text)
    setup_app = staticmethod(setup_app)
    list_sessions = staticmethod(list_sessions)
    checks = staticmethod(checks)
    enable_autostart = staticmethod(enable_autostart)
    start_at_login = staticmethod(start_at_login)
    request_card = RequestCard
