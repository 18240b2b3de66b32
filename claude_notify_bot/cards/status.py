"""Every live session, as a card or as text."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import NamedTuple

import claude_notify as core
from callback_server import Request, Requests, button_rows, mode_name
from claude_notify import Block, Json, Notice, Outbox, Settings, open_clients, plain, string
from claude_notify_bot.cards.controls import callback_button
from claude_notify_bot.cards.pages import page_asked_for, page_of, paginate
from claude_notify_bot.claude.transcripts import Progress, likely_transcript, progress_of
from claude_notify_bot.claude.usage import Usage
from claude_notify_bot.courier import Courier
from claude_notify_bot.owner import Owner
from claude_notify_bot.session import Session
from claude_notify_bot.wording import say
from claude_notify_bot.world import Sighting, State

# In the order in which sessions are listed, each with its key of WORDING.
STATE_WORDS = {
    State.IN_DIALOG: "waits_dialog",
    State.PROMPTING: "waits_dialog",
    State.FAILED: "has_failed",
    State.HALTED: "is_halted",
    State.ASKING: "waits_reply",
    State.WORKING: "works",
    State.IDLE: "idles",
    State.CLOSED: "is_closed",
}


class Row(NamedTuple):
    """What one session is doing."""

    name: str
    state: State
    since: float
    tool: str = ""
    session: Session | None = None  # None if it has not spoken to us yet
    request: Request | None = None
    details: tuple[str, ...] = ()
    is_busy: bool = False  # if only with background work

    @property
    def can_stop(self) -> bool:
        has_replies = bool(self.session and self.session.replies)
        return self.state in (State.IN_DIALOG, State.WORKING) or self.is_busy or has_replies

    def state_in_words(self, lang: str) -> str:
        if self.request:
            return say(lang, f"waits_{core.request_headline(self.request.event.fields)}")
        return say(lang, STATE_WORDS[self.state])

    def text(self, lang: str) -> str:
        state = self.state_in_words(lang)
        if self.tool:
            state += f" ({core.short_line(self.tool, 40)})"
        if self.since:
            state += f" {core.duration(time.time() - self.since, lang)}"
        mode = self.session.launch.mode if self.session else ""
        return "\n".join([" · ".join(filter(None, [self.name, state, mode_name(mode, lang)])), *self.details])


def usage_line(progress: Progress, usage: Usage, lang: str) -> str:
    parts = []
    if progress.tokens and usage.window:
        parts.append(say(lang, "context_use", 100 * progress.tokens / usage.window))
    for kind, percent in usage.limits:
        if kind in ("five_hour", "seven_day"):
            parts.append(say(lang, f"{kind}_use", percent))
    if usage.cost >= 0.01:
        parts.append(say(lang, "cost", usage.cost))
    return ", ".join(parts)


def with_progress(row: Row, transcript: Path, usage: Usage, lang: str) -> Row:
    progress, details = progress_of(transcript), []
    if row.state is State.WORKING:
        row = row._replace(tool=string(progress.call.get("name")))
        if progress.call:
            details.append(f"▶ {core.call_summary(progress.call)}")
        if progress.words:
            details.append(core.say(lang, "said", core.short_line(progress.words, 200)))
    return row._replace(details=tuple(filter(None, [*details, usage_line(progress, usage, lang)])))


def session_row(session: Session, sighting: Sighting, requests: list[Request]) -> Row:
    row = Row(session.name, session.state(sighting), sighting.since or session.launch.as_of, session=session)
    row = row._replace(is_busy=sighting.is_busy)
    for request in requests:
        if request.event.session == session.id:
            is_permission = core.request_headline(request.event.fields) == "permission"
            tool = request.event.field("tool_name") if is_permission else ""
            return row._replace(state=State.IN_DIALOG, since=request.event.fired, tool=tool, request=request)
    return row


def stranger_row(record: Json, lang: str) -> Row:
    """For a Claude Code that has neither our mod nor a finished turn."""
    folder, session = string(record.get("cwd")), core.plain_session_id(record.get("sessionId"))
    transcript = likely_transcript(folder, session)
    name = f"{core.short_line(os.path.basename(folder), 40)} · {core.session_name(transcript, session)}"
    state = {"busy": State.WORKING, "waiting": State.IN_DIALOG}.get(string(record.get("status")), State.IDLE)
    return with_progress(Row(name, state, core.number(record.get("statusUpdatedAt")) / 1000), transcript, Usage(), lang)


def status_rows(courier: Courier, requests: Requests, owner: Owner | None, lang: str) -> list[Row]:
    """Of the live ones. An owner sees their own; the one in the user's .env also those that have not spoken yet."""
    records, waiting, sessions = open_clients(), requests.waiting(), courier.sessions
    rows = []
    for session in sessions.of_owner(owner) if owner else sessions.all():
        row = session_row(session, courier.sight(session, records), waiting)
        if row.state is not State.CLOSED or row.can_stop:
            courier.learn_title(session)
            rows.append(with_progress(row._replace(name=session.name), session.transcript, session.usage, lang))
    strangers = [each for each in records if string(each.get("sessionId")) and not sessions.find(each["sessionId"])]
    if strangers and (not owner or owner.has(Settings(core.HOME, {}, owner.settings.script).app)):
        rows += [stranger_row(record, lang) for record in strangers]
    return sorted(rows, key=lambda row: (list(STATE_WORDS).index(row.state), not row.request, row.since))


def status_notes(outbox: Outbox, lang: str) -> list[str]:
    notes = []
    if until := core.muted_until():
        notes.append(say(lang, "is_muted", core.duration(until - time.time(), lang)))
    entries = outbox.entries()
    owned = {entry.file.path for entry in entries if entry.file}
    parked = [core.read_state(path) for path in core.OUTBOX.glob("[!_]*.json") if path not in owned]
    # Held cards are not due yet, and our words on a reply that is under way are only for a server's death.
    count = sum(not (record.get("held") or record.get("reply_to")) for record in parked)
    count += sum(not entry.destination.follows_up for entry in entries)
    if count:
        notes.append(say(lang, "undelivered", count))
    return notes


def status_text(rows: list[Row], notes: list[str], lang: str) -> str:
    return "\n".join([*([row.text(lang) for row in rows] or [say(lang, "no_sessions")]), *notes])


def row_block(row: Row, lang: str) -> Block:
    buttons, value = [], {"session": row.session.id if row.session else ""}
    if row.request or (row.session and row.session.last_card and not row.can_stop):
        label = "show_request" if row.request else "show_answer"
        buttons.append(callback_button(say(lang, label), {"do": "show", **value}))
    if row.can_stop and row.session:
        buttons.append(callback_button(say(lang, "stop_button"), {"do": "stop", **value}, "danger"))
    return plain(row.text(lang))._replace(controls=tuple(button_rows(buttons)))


def status_card(rows: list[Row], notes: list[str], lang: str, value: Json) -> Notice:
    """The page that `value` asks for."""
    frame = Notice(lang, "blue", say(lang, "sessions"), "", "", [plain(line) for line in notes])
    frame = frame._replace(footer=say(lang, "as_of", time.strftime("%H:%M:%S")))
    pages = paginate([row_block(row, lang) for row in rows] or [plain(say(lang, "no_sessions"))], frame)
    index = page_asked_for(value, len(pages))
    refresh = callback_button(say(lang, "refresh"), {"do": "status", "page": index})
    return page_of(frame._replace(controls=(refresh,)), pages, index, {"do": "status"})
