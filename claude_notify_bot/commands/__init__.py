"""What a message from the owner asks for."""

from __future__ import annotations

import functools
import os
import re
import time
from collections.abc import Callable
from typing import NamedTuple

import claude_notify as core
from callback_server import CONFIRM_SECONDS, Action, Request, Requests, start_thread
from claude_notify import Deadline, Json, Notice, Outbox, OutboxEntry, Problem, plain, string
from claude_notify_bot.cards.controls import callback_button, new_card, toast
from claude_notify_bot.cards.pages import Book, Menus, paginate, with_earlier_pages
from claude_notify_bot.cards.request_view import view_of
from claude_notify_bot.cards.status import Activity, Row, status_notes, status_pages, status_rows
from claude_notify_bot.commands.diff import Changes
from claude_notify_bot.courier import COMMAND, Courier
from claude_notify_bot.reply import Reply, text_notice
from claude_notify_bot.session import Session
from claude_notify_bot.sessions import Sessions
from claude_notify_bot.wording import say

MAX_CHOICES = 10
FOREIGN_SLASH = r"^[、／](?=[A-Za-z][\w:-]*(?:\s|$))"  # as a Chinese input method types it


class State(NamedTuple):
    """All that the server owns."""

    outbox: Outbox
    requests: Requests
    sessions: Sessions
    courier: Courier
    menus: Menus


class Order:
    """One message from the owner, and what it can ask for."""

    def __init__(self, reply: Reply, state: State) -> None:
        self._reply, self._state = reply, state
        self._owner, self._lang = reply.owner, reply.lang

    # Which session.

    def _quoted_session_id(self) -> str:
        for quoted in self._reply.message.quoted:
            record = core.read_state(core.MESSAGES / core.digest(quoted))
            if record.get("owner") == self._owner.app.owner and string(record.get("session")):
                return string(record["session"])
        return ""

    def _quoted_session(self) -> Session | None:
        """Raises Problem if the quoted message is about a session that we no longer know."""
        if not (session_id := self._quoted_session_id()):
            return None
        if not (session := self._state.sessions.find(session_id)):
            raise Problem(say(self._lang, "lost", session_id))
        self._reply.session = session_id
        return session

    def _rows(self) -> list[Row]:
        return status_rows(self._state.sessions, self._state.requests, self._owner)

    def _candidates(self, rows: list[Row]) -> list[Session]:
        """The live sessions, then the latest others."""
        live = [row.session for row in rows if row.session]
        others = [session for session in self._state.sessions.of_owner(self._owner)[::-1] if session.last_answer]
        return list(dict.fromkeys([*live, *others]))

    def _offer(self, headline: str, choices: list[tuple[str, Callable[[], object]]]) -> None:
        """A card with a button for each choice. It keeps the owner's words, and one press uses it up."""
        reply, lang = self._reply, self._lang
        words = plain(core.short_line(reply.text, 300) or "…")
        notice = Notice(lang, "blue", say(lang, headline), core.host_name(), "", [words])
        choices, unused = choices[:MAX_CHOICES], Deadline(time.time() + core.DAY)

        def press(value: Json) -> Json:
            nonlocal unused
            if not unused.left() or reply.is_withdrawn:
                return toast("warning", say(lang, "used"))
            label, act = choices[int(core.number(value.get("choice")))]
            unused = Deadline(0)
            self._in_thread(act)
            chosen = notice._replace(colour="grey", blocks=[*notice.blocks, plain(say(lang, "you_chose", label))])
            return {**toast("success", f"✓ {label}"), **new_card(chosen)}

        value = self._state.menus.add(self._owner.app, press, len(reply.text))
        buttons = [
            callback_button(core.clip(label, 90), {**value, "choice": n}) for n, (label, _) in enumerate(choices)
        ]
        reply.conclude_with(notice._replace(controls=tuple(buttons)))

    def _with_session(self, sessions: list[Session], act: Callable[[Session], object]) -> None:
        if not sessions:
            self._reply.conclude(say(self._lang, "hint"))
        else:
            self._offer("which_session", [(session.name, functools.partial(act, session)) for session in sessions])

    def _guarded(self, act: Callable[[], object]) -> None:
        """Whatever goes wrong, the owner hears of it."""
        try:
            act()
        except Exception as error:
            self._reply.refuse(error)

    def _in_thread(self, act: Callable[..., object], *arguments: object) -> None:
        """For what takes a while, so that the next message need not wait."""
        start_thread(self._guarded, functools.partial(act, *arguments))

    def _send_pages(self, pages: list[Notice], text_length: int = 0) -> None:
        notice = pages[0]
        if len(pages) > 1:
            notice = Book(self._state.menus, self._owner.app, lambda: pages, text_length).page(0)
        self._reply.conclude_with(notice)

    def _stop_row(self, row: Row) -> Notice:
        """Stop its session, and say what came of that."""
        if not row.session:
            return text_notice(self._lang, say(self._lang, "cannot_stop", row.name))
        for request in self._state.requests.of_session(row.session.id):
            request.is_being_stopped = row.session.channel is not None
        return text_notice(self._lang, self._state.courier.stop(row.session, self._lang), session=row.session.id)

    # Commands.

    def status(self, arguments: str) -> None:
        rows, lang, state, app = self._rows(), self._lang, self._state, self._owner.app

        def tell(notice: Notice) -> None:
            state.outbox.add(OutboxEntry(notice._replace(awaited=True, key=""), app))

        def press(value: Json) -> Json:
            row = rows[int(core.number(value.get("row")))]
            if value.get("stop"):
                start_thread(lambda: tell(self._stop_row(row)))
            elif row.session and (waiting := state.requests.of_session(row.session.id)):
                view_of(waiting[0]).summon()
            elif row.session and row.session.last_answer:
                tell(with_earlier_pages(row.session.last_answer, state.menus, app)[0])
            else:
                return toast("warning", say(lang, "over"))
            return toast("info", row.name)

        self._send_pages(status_pages(rows, status_notes(state.outbox, lang), lang, state.menus.add(app, press)))

    def stop(self, arguments: str) -> None:
        def stop_row(row: Row) -> None:
            notice = self._stop_row(row)
            self._reply.session = notice.session
            self._reply.conclude_with(notice)

        if session := self._quoted_session():
            self._in_thread(stop_row, Row(session.name, Activity.WORKING, 0, session=session))
            return
        working = [row for row in self._rows() if row.can_stop or (row.session and row.session.replies)]
        if not working:
            self._reply.conclude(say(self._lang, "nothing_runs"))
        elif len(working) == 1 and not self._reply.message.quoted:
            self._in_thread(stop_row, working[0])
        else:
            self._offer("which_session", [(row.name, functools.partial(stop_row, row)) for row in working])

    def new(self, arguments: str) -> None:
        latest = {session.settings.project: session for session in self._state.sessions.of_owner(self._owner)}
        projects = sorted(latest.values(), key=lambda session: session.launch.as_of, reverse=True)
        first_word, *rest = arguments.split(maxsplit=1) or [""]
        named = [each for each in projects if each.settings.project.name.lower() == first_word.lower()]
        quoted = self._quoted_session()
        if quoted and quoted.settings.project in [each.settings.project for each in named]:
            named = [quoted]
        self._reply.text = "".join(rest) if named else arguments
        if not (self._reply.text or self._reply.message.attachments):
            raise Problem(say(self._lang, "new_usage"))
        if not projects:
            raise Problem(say(self._lang, "no_projects"))
        start = functools.partial(self._state.courier.start_session, reply=self._reply)
        if len(named) == 1:
            start(named[0])
        elif quoted and not named:
            start(quoted)
        else:
            labels = [core.mask(os.path.join(*each.settings.project.parts[-2:])) for each in named or projects]
            choices = [functools.partial(start, each) for each in named or projects]
            self._offer("which_project", list(zip(labels, choices)))

    def diff(self, arguments: str) -> None:
        def show(session: Session) -> None:
            self._reply.session = session.id
            try:
                blocks = Changes(session.launch, self._lang).blocks()
            except (Problem, OSError) as problem:
                raise Problem(say(self._lang, "git_failed", core.short_line(str(problem), 300))) from None
            frame = Notice(self._lang, "blue", say(self._lang, "changes"), session.name, "", [])
            pages = [frame._replace(blocks=page) for page in paginate(blocks, frame)]
            self._send_pages(pages, len(blocks[-1].text))

        quoted = self._quoted_session()
        sessions = [quoted] if quoted else self._candidates(self._rows())
        if len({session.launch.folder for session in sessions}) == 1:
            self._in_thread(show, sessions[0])
        else:
            self._with_session(sessions, show)

    def mute(self, arguments: str) -> None:
        try:
            seconds = core.start_mute(arguments or core.DEFAULT_MUTE)
        except ValueError:
            self._reply.conclude(say(self._lang, "mute_usage"))
        else:
            self._reply.conclude(say(self._lang, "muted", core.duration(seconds)))

    def unmute(self, arguments: str) -> None:
        core.MUTE_FILE.unlink(missing_ok=True)
        self._reply.conclude(say(self._lang, "unmuted"))
        self._state.outbox.wake()

    def help(self, arguments: str) -> None:
        lines = [f"{command.usage}  {say(self._lang, command.summary)}" for command in COMMANDS.values()]
        self._reply.conclude(say(self._lang, "help"), plain("\n".join(lines)), plain(say(self._lang, "help_rest")))

    # Words.

    def _answer_request(self, request: Request) -> None:
        """Words never approve. They answer a single question, or can become the reason for a refusal."""
        reply, lang = self._reply, self._lang
        reply.session, questions = request.event.session, core.questions_of(request.event.fields)
        session = self._state.sessions.find(reply.session)

        def decide(action: Action, field: str, receipt: str = "") -> None:
            if session and not request.event.field("agent_id"):
                session.is_chat_turn = True  # whoever writes to Claude expects its answer
            if not request.decide(action, {field: [reply.text]}, CONFIRM_SECONDS):
                raise Problem(request.verdict.describe())
            if receipt:
                reply.conclude(receipt)

        if reply.message.attachments or len(questions) > 1 or re.fullmatch(COMMAND, reply.text):
            raise Problem(say(lang, "card_is_open"))
        if not questions:
            deny = functools.partial(decide, Action.DENY, "reason")
            self._offer("words_decide_nothing", [(say(lang, "deny_with_words"), deny)])
        elif view_of(request).card.can_be_approved():
            receipt = say(lang, "answered_with", session.name if session else "Claude")
            self._in_thread(decide, Action.ALLOW, "text0", receipt)
        else:
            raise Problem(say(lang, "card_is_open"))

    def _pass_to(self, session: Session) -> None:
        for request in self._state.requests.of_session(session.id):
            if view_of(request).message_id and len(core.questions_of(request.event.fields)) == 1:
                self._answer_request(request)
                return
        self._state.courier.submit(session, self._reply)

    def _pass_unquoted(self) -> None:
        def is_asked(row: Row) -> bool:
            """Words cannot answer a question that was not in the chat when they were written."""
            if row.request:
                return row.activity is Activity.ANSWER and view_of(row.request).shown_at < self._reply.written
            if row.session and row.activity is Activity.REPLY:
                return all(question.shown_at < self._reply.written for question in row.session.questions)
            return False

        rows = self._rows()
        waiting = [row for row in rows if is_asked(row)]
        if any(row.activity is Activity.APPROVAL and row.request and view_of(row.request).message_id for row in rows):
            waiting = []  # a "yes" may be meant for that card, and must not reach another session
        if len(waiting) == 1 and waiting[0].request:
            self._answer_request(waiting[0].request)
        elif len(waiting) == 1 and waiting[0].session:
            self._state.courier.submit(waiting[0].session, self._reply)
        else:
            self._with_session(self._candidates(rows), self._pass_to)

    def _pass_words(self) -> None:
        quoted = self._reply.message.quoted
        for request in self._state.requests.waiting():
            if self._owner.has(request.view.destination) and view_of(request).message_id in quoted:
                self._answer_request(request)
                return
        if session := self._quoted_session():
            self._state.courier.submit(session, self._reply)
        elif quoted:
            raise Problem(say(self._lang, "unknown_card"))
        else:
            self._pass_unquoted()

    def _carry_out(self) -> None:
        reply = self._reply
        if not reply.message.is_supported:
            raise Problem(say(self._lang, "unsupported"))
        reply.text = re.sub(FOREIGN_SLASH, "/", reply.text)
        found = re.fullmatch(COMMAND, reply.text)
        if found and (command := COMMANDS.get(found["name"].lower())):
            command.run(self, found["arguments"] or "")
        else:
            self._pass_words()

    def carry_out(self) -> None:
        self._guarded(self._carry_out)


class ChatCommand(NamedTuple):
    usage: str
    summary: str  # a key of WORDING
    run: Callable[[Order, str], None]


COMMANDS = {
    "status": ChatCommand("/status", "help_status", Order.status),
    "stop": ChatCommand("/stop", "help_stop", Order.stop),
    "new": ChatCommand("/new [PROJECT] TEXT", "help_new", Order.new),
    "diff": ChatCommand("/diff", "help_diff", Order.diff),
    "mute": ChatCommand("/mute [30m|2h|1d]", "help_mute", Order.mute),
    "unmute": ChatCommand("/unmute", "help_unmute", Order.unmute),
    "help": ChatCommand("/help", "help_help", Order.help),
}
