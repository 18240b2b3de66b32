"""/status, and its buttons."""

from __future__ import annotations

import secrets
import time
from pathlib import Path

import claude_notify as core
from callback_server import start_thread
from claude_notify import HookEvent, Json, Notice, OutboxEntry, Settings, note, open_clients
from claude_notify_bot.cards.answer import with_continue_button, with_file_buttons
from claude_notify_bot.cards.books import with_earlier_pages
from claude_notify_bot.cards.controls import callback_button, toast
from claude_notify_bot.cards.request_view import view_of
from claude_notify_bot.cards.status import session_row, status_card, status_notes, status_rows
from claude_notify_bot.commands.message import MessageHandler, Services
from claude_notify_bot.owner import Owner
from claude_notify_bot.session import Session
from claude_notify_bot.topics import Mention
from claude_notify_bot.wording import say
from claude_notify_bot.world import State

MAX_LISTED_SESSIONS = 15


def status_for(owner: Owner, services: Services, value: Json) -> Notice:
    lang = owner.settings.lang
    rows = status_rows(services.courier, services.requests, owner, lang)
    return status_card(rows, status_notes(services.outbox, lang), lang, value)


def status(handler: MessageHandler, arguments: str) -> None:
    handler.voice.conclude_with(status_for(handler.owner, handler.services, {}))


def list_sessions(handler: MessageHandler, arguments: str) -> None:
    """The recent ones, closed ones too."""
    lang, courier, records = handler.lang, handler.services.courier, open_clients()
    sessions = sorted(handler.services.sessions.of_owner(handler.owner), key=lambda each: -each.launch.as_of)
    buttons, waiting = [], handler.services.requests.waiting()
    for session in [each for each in sessions if not each.is_new][:MAX_LISTED_SESSIONS]:
        courier.learn_title(session)
        state = session_row(session, courier.sight(session, records), waiting).state_in_words(lang)
        ago = say(lang, "ago", core.duration(time.time() - session.launch.as_of, lang, parts=1))
        label = f"{core.clip(session.name, 60)} · {state} · {ago}"
        buttons.append(callback_button(label, {"do": "show", "session": session.id}))
    text = say(lang, "choose_session" if buttons else "no_sessions")
    handler.voice.conclude_with(
        Notice(lang, "blue", say(lang, "recent"), "", "", [note(text)], controls=tuple(buttons))
    )


def last_answer(session: Session, state: State, owner: Owner) -> Notice:
    """From its transcript, since a quick turn has had no card."""
    settings = Settings(Path(session.launch.project), owner.settings.environment, owner.settings.script)
    fields = {"hook_event_name": "Stop", "session_id": session.id, "transcript_path": session.launch.transcript}
    event = HookEvent(
        {**fields, "cwd": session.launch.folder}, settings, time.time(), from_chat=True, takes_replies=True
    )
    notice = core.plan_stop(event, core.read_turn(session.transcript, "", "", event.fired)).notice
    assert notice
    if state is State.FAILED:
        notice = with_continue_button(notice._replace(headline=core.say(notice.lang, "failed"), colour="red"))
    elif state in (State.WORKING, State.IN_DIALOG, State.PROMPTING):
        notice = notice._replace(headline=core.say(notice.lang, "still_working"), colour="blue")
    return with_earlier_pages(with_file_buttons(notice._replace(key=secrets.token_hex(12)), session), owner.app)


def press_show(owner: Owner, services: Services, session: Session, value: Json) -> Json:
    """Bring a session's waiting request, or else its last answer, to the bottom of the chat."""
    services.topics.note(owner.app, Mention(time.time(), session.id, is_unprompted=False))
    if waiting := services.requests.of_session(session.id):
        view_of(waiting[0]).summon()
    else:
        state = session.state(services.courier.sight(session))
        start_thread(lambda: services.outbox.add(OutboxEntry(last_answer(session, state, owner), owner.app)))
    return toast("info", session.name)
