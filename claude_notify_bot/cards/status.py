"""Every live session, as a card or as text."""

from __future__ import annotations

import os
import time
from typing import NamedTuple

import claude_notify as core
from callback_server import Request, Requests, button_rows, mode_name
from claude_notify import Block, Json, Notice, Outbox, Settings, plain, string
from claude_notify_bot.cards.controls import callback_button
from claude_notify_bot.cards.pages import page_asked_for, page_of, paginate
from claude_notify_bot.claude.clients import likely_transcript, open_clients
from claude_notify_bot.claude.transcripts import running_tool
from claude_notify_bot.courier import Courier
from claude_notify_bot.owner import Owner
from claude_notify_bot.session import Session, Sighting, State
from claude_notify_bot.wording import say

# In the order in which sessions are listed, each with its key of WORDING.
STATE_WORDS = {
    State.IN_DIALOG: "waits_dialog",
    State.FAILED: "has_failed",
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

    @property
    def can_stop(self) -> bool:
        return self.state in (State.IN_DIALOG, State.WORKING) or bool(self.session and self.session.replies)

    def text(self, lang: str) -> str:
        state = say(lang, STATE_WORDS[self.state])
        if self.request:
            state = say(lang, "waits_answer" if core.questions_of(self.request.event.fields) else "waits_approval")
        if self.tool:
            state += f" ({core.short_line(self.tool, 40)})"
        if self.since:
            state += f" {core.duration(time.time() - self.since, lang)}"
        mode = self.session.launch.mode if self.session else ""
        return " · ".join(filter(None, [self.name, state, mode_name(mode, lang)]))


def session_row(session: Session, sighting: Sighting, requests: list[Request]) -> Row:
    row = Row(session.name, session.state(sighting), sighting.since or session.launch.as_of, session=session)
    for request in requests:
        if request.event.session == session.id:
            tool = "" if core.questions_of(request.event.fields) else request.event.field("tool_name")
            return row._replace(state=State.IN_DIALOG, since=request.event.fired, tool=tool, request=request)
    if row.state is State.WORKING:
        return row._replace(tool=running_tool(session.transcript))
    return row


def stranger_row(record: Json) -> Row:
    """For a Claude Code that has neither our mod nor a finished turn."""
    folder, session = string(record.get("cwd")), core.plain_session_id(record.get("sessionId"))
    transcript = likely_transcript(folder, session)
    name = f"{core.short_line(os.path.basename(folder), 40)} · {core.session_name(transcript, session)}"
    state = {"busy": State.WORKING, "waiting": State.IN_DIALOG}.get(string(record.get("status")), State.IDLE)
    return Row(name, state, core.number(record.get("statusUpdatedAt")) / 1000, running_tool(transcript))


def status_rows(courier: Courier, requests: Requests, owner: Owner | None) -> list[Row]:
    """Of the live ones. An owner sees their own; the one in the user's .env also those that have not spoken yet."""
    records, waiting, sessions = open_clients(), requests.waiting(), courier.sessions
    rows = []
    for session in sessions.of_owner(owner) if owner else sessions.all():
        row = session_row(session, courier.sight(session, records), waiting)
        if row.state is not State.CLOSED or row.can_stop:
            courier.learn_title(session)
            rows.append(row._replace(name=session.name))
    strangers = [each for each in records if string(each.get("sessionId")) and not sessions.find(each["sessionId"])]
    if strangers and (not owner or owner.has(Settings(core.HOME, {}, owner.settings.script).app)):
        rows += map(stranger_row, strangers)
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
    pages = paginate([row_block(row, lang) for row in rows] or [plain(say(lang, "no_sessions"))], frame)
    return page_of(frame, pages, page_asked_for(value, len(pages)), {"do": "status"})
