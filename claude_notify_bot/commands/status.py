"""/status, and its buttons."""

from __future__ import annotations

import secrets
import time
from pathlib import Path

import claude_notify as core
from callback_server import start_thread
from claude_notify import HookEvent, Json, Notice, OutboxEntry, Settings, string
from claude_notify_bot.cards.books import with_earlier_pages
from claude_notify_bot.cards.controls import new_card, toast
from claude_notify_bot.cards.request_view import view_of
from claude_notify_bot.cards.status import status_card, status_notes, status_rows
from claude_notify_bot.commands.message import MessageHandler, Services
from claude_notify_bot.owner import Owner
from claude_notify_bot.session import Session
from claude_notify_bot.wording import say


def status_for(owner: Owner, services: Services, value: Json) -> Notice:
    lang, rows = owner.settings.lang, status_rows(services.courier, services.requests, owner)
    return status_card(rows, status_notes(services.outbox, lang), lang, value)


def status(handler: MessageHandler, arguments: str) -> None:
    handler.voice.conclude_with(status_for(handler.owner, handler.services, {}))


def press_status(owner: Owner, services: Services, value: Json) -> Json:
    return new_card(status_for(owner, services, value))


def last_answer(session: Session, owner: Owner) -> Notice:
    """From its transcript, since a quick turn has had no card."""
    settings = Settings(Path(session.launch.project), owner.settings.environment, owner.settings.script)
    fields = {"hook_event_name": "Stop", "session_id": session.id, "transcript_path": session.launch.transcript}
    event = HookEvent(
        {**fields, "cwd": session.launch.folder}, settings, time.time(), from_chat=True, takes_replies=True
    )
    notice = core.plan_stop(event, core.read_turn(session.transcript, "", "", event.fired)).notice
    assert notice
    return with_earlier_pages(notice._replace(key=secrets.token_hex(12)), owner.app)


def press_show(owner: Owner, services: Services, value: Json) -> Json:
    """Bring a session's waiting request, or else its last answer, to the bottom of the chat."""
    if not (session := services.sessions.find(string(value.get("session")), owner)):
        return toast("warning", say(owner.settings.lang, "used"))
    if waiting := services.requests.of_session(session.id):
        view_of(waiting[0]).summon()
    else:
        start_thread(lambda: services.outbox.add(OutboxEntry(last_answer(session, owner), owner.app)))
    return toast("info", session.name)
