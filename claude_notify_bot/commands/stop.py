"""/stop, and the Stop button."""

from __future__ import annotations

import claude_notify as core
from claude_notify import Json, OutboxEntry
from claude_notify_bot.cards.controls import toast
from claude_notify_bot.commands.message import MessageHandler, Services
from claude_notify_bot.owner import Owner
from claude_notify_bot.reply import text_notice
from claude_notify_bot.session import Session
from claude_notify_bot.wording import say


def stop(handler: MessageHandler, arguments: str) -> None:
    session, lang = handler.named_session(), handler.lang
    if not session:
        working = [row for row in handler.rows() if row.can_stop]
        sessions = [row.session for row in working if row.session]
        if not working:
            handler.voice.conclude(say(lang, "nothing_runs"))
        elif not sessions:
            handler.voice.conclude(say(lang, "cannot_stop", core.listing([row.name for row in working], 3)))
        elif len(working) > 1 or handler.reply.message.quoted:
            handler.ask_which(sessions)
        else:
            session = sessions[0]
    if session:
        handler.is_about(session)
        session.stop(lang, handler.voice.conclude)


def press_stop(owner: Owner, services: Services, session: Session, value: Json) -> Json:
    lang = owner.settings.lang
    session.stop(
        lang, lambda line: services.outbox.add(OutboxEntry(text_notice(lang, line, session=session.id), owner.app))
    )
    return toast("info", session.name)
