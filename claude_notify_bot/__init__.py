"""claude-notify's chat bot. The server reaches all of it through `Bot`."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable

import claude_notify as core
from callback_server import Peer, Requests, order_for, settings_in
from claude_notify import Delivery, Destination, HookEvent, Json, Notice, Outbox, OutboxEntry, Problem, Settings
from claude_notify_bot.cards.pages import Menus, with_earlier_pages
from claude_notify_bot.cards.request import RequestCard
from claude_notify_bot.cards.request_view import ChatView
from claude_notify_bot.cards.status import status_notes, status_rows, status_text, stranger_row
from claude_notify_bot.chat import Chat
from claude_notify_bot.claude.bridge import Bridge
from claude_notify_bot.claude.clients import open_clients
from claude_notify_bot.claude.launch import Launch
from claude_notify_bot.claude.mod import mod_text
from claude_notify_bot.commands import State
from claude_notify_bot.courier import Courier
from claude_notify_bot.feishu.files import FILE_SECONDS, FILES
from claude_notify_bot.owner import Owner
from claude_notify_bot.session import QUESTIONS, Question
from claude_notify_bot.sessions import MAX_SESSIONS, Sessions
from claude_notify_bot.setup import check_chat, check_sessions, setup_app
from claude_notify_bot.trial import Trial, await_link


class Bot:
    """All that the server knows of the chat."""

    def __init__(self, outbox: Outbox, requests: Requests) -> None:
        sessions = Sessions(outbox)
        requests.chat_view = ChatView
        self.state = State(outbox, requests, sessions, Courier(sessions), Menus())
        self._chats: dict[tuple[str, str], Chat] = {}
        self._lock = threading.Lock()

    def _chat_for(self, app: Destination, owner: Owner | None) -> Chat:
        """Without an owner, the app is on trial."""
        with self._lock:
            is_new = (app.url, app.app_id) not in self._chats
            if is_new:
                self._chats[app.url, app.app_id] = Chat(app, self.state)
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
        if settings.app:
            self._chat_for(settings.app, Owner(settings.app, settings))

    def note_sent(self, entry: OutboxEntry, result: Delivery) -> None:
        destination = entry.destination
        if chat := self._chats.get((destination.url, destination.app_id)):
            chat.link.wake(destination._replace(reply_to="", replaces=""))  # a card's buttons must be heard
            if not destination.follows_up:
                chat.note_chat(destination, result.chat_id)

    def note_card(self, card: core.PendingCard) -> None:
        entry, session = card.entry, self.state.sessions.find(card.event.session)
        if session and card.plan.topic is not core.Topic.DIALOG:
            session.last_answer = entry.notice
            if card.plan.topic is core.Topic.QUESTION:
                session.add_question(question := Question(entry.notice, card.watch))
                entry.on_end = functools.partial(session.note_question_card, question, entry)

    def finish_card(self, card: core.PendingCard) -> None:
        card.entry.notice = with_earlier_pages(card.entry.notice, self.state.menus, card.entry.destination)[0]

    def note_event(self, event: HookEvent, umask: int) -> HookEvent:
        """The event, with what only the server knows about it."""
        event = event._replace(takes_replies=bool(event.settings.app))
        if not event.session:
            return event
        session = self.state.sessions.note_event(event, umask)
        event = event._replace(from_chat=event.from_chat or session.is_chat_turn)
        if event.name in ("Stop", "StopFailure") and not session.bridge:  # which would tell of the turn's end
            session.is_chat_turn = False
        return event

    def after_event(self, event: HookEvent) -> None:
        if session := self.state.sessions.find(event.session):
            session.close_answered_questions()
            if event.name == "SessionEnd" and (bridge := session.bridge):  # its process may go on with another
                threading.Timer(1, bridge.send, [{"do": "report"}]).start()

    def serve_bridge(self, event: HookEvent, peer: Peer, umask: int) -> None:
        bridge = Bridge(peer, event, umask)
        self.state.sessions.add_bridge(bridge)
        bridge.send({"do": "report"})
        peer.wait_until_gone()
        self.state.sessions.remove_bridge(bridge)

    def note_report(self, report: HookEvent) -> None:
        session = self.state.sessions.note_report(report)
        if session and session.questions and report.field("about") == "turn.start":
            threading.Timer(core.CATCH_UP_SECONDS, session.close_answered_questions).start()

    def obey(self, order: Json, settings: Settings, peer: Peer) -> Json:
        """An order from `setup`, `doctor` or `status`."""
        if order["do"] == "sessions":
            self.state.sessions.await_bridges()
            rows = status_rows(self.state.sessions, self.state.requests, None)
            return {"text": status_text(rows, status_notes(self.state.outbox, settings.lang), settings.lang)}
        if order["do"] == "try_app":
            app = Destination(*order["app"])._replace(network=settings.network)
            Trial(peer, self._chat_for(app, None), self.state, settings).run(app)
        elif settings.app:
            await_link(self._chat_for(settings.app, Owner(settings.app, settings)).link)
        return {}

    def status(self) -> Json:
        with self._lock:
            links = [chat.link for chat in self._chats.values()]
        return {
            "apps": {link.app.app_id: {"up": link.connected, "problem": link.problem} for link in links},
            "bridges": [bridge.session for bridge in self.state.sessions.bridges()],
        }

    def bequest(self) -> Json:
        return {each.id: each.for_successor() for each in self.state.sessions.all() if not each.is_new}

    def inherit(self, sessions: Json) -> None:
        for session_id, fields in sessions.items():
            launch = Launch(**{name: fields[name] for name in Launch._fields if name in fields})
            session = self.state.sessions.add(session_id, launch, settings_in(fields))
            session.is_attended, session.has_ended = bool(fields.get("is_attended")), bool(fields.get("has_ended"))

    def has_replies(self) -> bool:
        """A successor could take over neither those that are queued nor a run's turn, so an upgrade waits for them."""
        return any(session.replies for session in self.state.sessions.all())

    def is_needed(self) -> bool:
        return any(each.channel or each.replies for each in self.state.sessions.all())

    def tidy(self) -> None:
        for session in self.state.sessions.all():
            if session.run:
                session.run.close_if_idle()
            session.close_answered_questions()
        with self._lock:
            for key in [key for key, chat in self._chats.items() if chat.is_retired()]:
                self._chats.pop(key).close()
        core.prune(FILES, FILE_SECONDS, 2000)
        core.prune(QUESTIONS, core.CARD_SECONDS, 2 * MAX_SESSIONS)

    def give_up(self) -> None:
        for session in self.state.sessions.all():
            for reply in list(session.replies):
                reply.say_last_words()

    def leave(self) -> None:
        for session in self.state.sessions.all():
            if session.run:
                session.run.leave_running()

    # What the commands need, in their own process.

    @staticmethod
    def mod_text() -> str:
        return mod_text()

    @staticmethod
    def setup_app(options: Json) -> None:
        try:
            setup_app(options)
        except OSError as error:
            raise Problem(f"{error}. Check the network and HTTPS_PROXY") from None

    @staticmethod
    def status_text(settings: Settings) -> str:
        if text := core.ask_server(order_for("sessions", settings)).get("text"):
            return str(text)
        rows = [stranger_row(record) for record in open_clients() if record.get("sessionId")]
        return status_text(rows, status_notes(Outbox(), settings.lang), settings.lang)

    @staticmethod
    def request_notice(event: HookEvent) -> Notice:
        return RequestCard(event, "dry-run").notice()

    @staticmethod
    def checks(settings: Settings) -> dict[str, Callable[[], str]]:
        return {"Buttons": lambda: check_chat(settings), "Sessions": lambda: check_sessions(settings)}
