"""Every live session, as a card or as text."""

from __future__ import annotations

import os
import time
from enum import Enum
from typing import NamedTuple

import claude_notify as core
from callback_server import Request, Requests, button_rows
from claude_notify import Json, Notice, Outbox, Settings, plain, string
from claude_notify_bot.cards.controls import callback_button
from claude_notify_bot.cards.pages import PAGE_SLACK_BYTES, size_on_card
from claude_notify_bot.claude.clients import likely_transcript, open_clients
from claude_notify_bot.claude.transcripts import running_tool
from claude_notify_bot.owner import Owner
from claude_notify_bot.session import Session
from claude_notify_bot.sessions import Sessions
from claude_notify_bot.wording import say


class Activity(Enum):
    """In the order in which sessions are listed. Each value is a key of WORDING."""

    APPROVAL = "waits_approval"
    ANSWER = "waits_answer"  # to a question with a form
    DIALOG = "waits_dialog"
    REPLY = "waits_reply"
    WORKING = "works"
    IDLE = "idles"


class Row(NamedTuple):
    """What one live session is doing."""

    name: str
    activity: Activity
    since: float
    tool: str = ""
    mode: str = ""
    session: Session | None = None  # None if it has not spoken to us yet
    request: Request | None = None

    @property
    def can_stop(self) -> bool:
        return self.activity not in (Activity.REPLY, Activity.IDLE)

    def text(self, lang: str) -> str:
        state = say(lang, self.activity.value)
        if self.tool:
            state += f" ({core.short_line(self.tool, 40)})"
        if self.since:
            state += f" {core.duration(max(0, time.time() - self.since))}"
        return " · ".join(filter(None, [self.name, state, core.short_line(self.mode, 20)]))


def client_activity(record: Json) -> tuple[Activity, float]:
    activity = {"busy": Activity.WORKING, "waiting": Activity.DIALOG}.get(string(record.get("status")), Activity.IDLE)
    return activity, core.number(record.get("statusUpdatedAt")) / 1000


def session_row(session: Session, records: list[Json], requests: list[Request]) -> Row | None:
    """None unless it is live: open, running, or waiting for a reply."""
    row = Row(session.name, Activity.IDLE, session.launch.as_of, mode=session.launch.mode, session=session)
    for request in requests:
        if request.event.session == session.id:
            row = row._replace(since=request.event.fired, request=request)
            if core.questions_of(request.event.fields):
                return row._replace(activity=Activity.ANSWER)
            return row._replace(activity=Activity.APPROVAL, tool=request.event.field("tool_name"))
    own_records = [record for record in records if record.get("sessionId") == session.id] or session.clients(records)
    activity, since = client_activity(next(iter(own_records), {}))
    row = row._replace(activity=activity, since=since or row.since)
    if activity is Activity.DIALOG:
        return row
    if session.is_in_turn(records):
        since = since or next((reply.received for reply in list(session.replies)), row.since)
        return row._replace(activity=Activity.WORKING, since=since, tool=running_tool(session.transcript))
    if session.waits_for_reply():
        return row._replace(activity=Activity.REPLY, since=session.questions[-1].watch.fired)
    if session.channel or session.is_open(records):
        return row
    return None


def stranger_row(record: Json) -> Row:
    """For a Claude Code that has neither our mod nor a finished turn."""
    folder, session = string(record.get("cwd")), core.plain_session_id(record.get("sessionId"))
    transcript = likely_transcript(folder, session)
    name = f"{core.short_line(os.path.basename(folder), 40)} · {core.session_name(transcript, session)}"
    return Row(name, *client_activity(record), tool=running_tool(transcript))


def status_rows(sessions: Sessions, requests: Requests, owner: Owner | None) -> list[Row]:
    """An owner sees their own sessions; the one in the user's .env also those that have not spoken yet."""
    records, waiting = open_clients(), requests.waiting()
    own = sessions.of_owner(owner) if owner else sessions.all()
    rows = [row for session in own if (row := session_row(session, records, waiting))]
    strangers = [each for each in records if string(each.get("sessionId")) and not sessions.find(each["sessionId"])]
    if strangers and (not owner or owner.has(Settings(core.HOME, {}, owner.settings.script).app)):
        rows += map(stranger_row, strangers)
    return sorted(rows, key=lambda row: (list(Activity).index(row.activity), row.since))


def status_notes(outbox: Outbox, lang: str) -> list[str]:
    notes = []
    if until := core.muted_until():
        notes.append(say(lang, "is_muted", core.duration(until - time.time())))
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


def status_pages(rows: list[Row], notes: list[str], lang: str, value: Json) -> list[Notice]:
    """Each button's value names a row and what to do with it."""
    blocks = [plain(line) for line in notes]
    if not rows:
        blocks.append(plain(say(lang, "no_sessions")))
    frame = Notice(lang, "blue", say(lang, "sessions"), core.host_name(), "", blocks)
    pages: list[list[Json]] = [[]]
    size = count = 0
    for index, row in enumerate(rows):
        buttons = []
        if row.request or (row.session and row.session.last_answer and not row.can_stop):
            label = "show_request" if row.request else "show_answer"
            buttons.append(callback_button(say(lang, label), {**value, "row": index}))
        if row.can_stop:
            buttons.append(callback_button(say(lang, "stop_button"), {**value, "row": index, "stop": True}, "danger"))
        elements = [core.block_element(plain(row.text(lang)), 0), *button_rows(buttons)]
        row_size, row_count = size_on_card(elements), core.encode(elements).count(b'{"tag":')
        if size + row_size > core.MAX_BODY_BYTES - 2 * PAGE_SLACK_BYTES or count + row_count > core.MAX_ELEMENTS - 25:
            pages.append([])
            size = count = 0
        pages[-1] += elements
        size, count = size + row_size, count + row_count
    return [frame._replace(controls=tuple(page)) for page in pages]
