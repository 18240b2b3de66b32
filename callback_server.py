#!/usr/bin/env python3
"""claude-notify's server: the one process that holds, watches and sends for every session.

A hook starts it when needed. By hand: `callback_server.py [status|stop]`.
Each section uses only those above it:

     1. Wording           of buttons, grants, the page and the chat
     2. Connections       threads, and the hooks and commands that are connected to our socket
     3. Decisions         what a request offers, and what each choice tells Claude Code
     4. Buttons           buttons, and cards that have pages
     5. Request cards     a request in the chat: its pages, what it hides, its outcome
     6. Requests          from HELD to CLOSED
     7. Web page          what a webhook card's buttons open
     8. Server            its socket, its lifetime, and its successor
     9. Plugin            the files that `install` writes for Claude Code
    10. App set-up        registration, pairing, the test press
    11. Command line      this file's own, and its part of claude_notify.py's
"""

from __future__ import annotations

import contextlib
import functools
import hmac
import html
import json
import marshal
import os
import queue
import re
import resource
import secrets
import signal
import socket
import socketserver
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from email.message import Message
from enum import Enum, auto
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple, NoReturn, Protocol
from urllib.parse import parse_qs, urlsplit

sys.path.append(os.path.dirname(os.path.abspath(__file__)))  # `python3 -I` leaves our own folder out

import claude_notify as core
from claude_notify import (
    Block,
    BlockKind,
    Deadline,
    Delivery,
    Destination,
    HookEvent,
    Json,
    Notice,
    Outbox,
    OutboxEntry,
    Outcome,
    Problem,
    SessionKind,
    Settings,
    mapping,
    mappings,
    plain,
    string,
    visible,
)

if TYPE_CHECKING:
    from claude_notify_bot import Bot

# --- 1. Wording -------------------------------------------------------------------------------------------------------

# Key: (zh, en).
WORDING = {
    # Buttons, and what they grant.
    "approve": ("批准运行", "Approve"),
    "always_allow": ("始终允许", "Always allow"),
    "refuse": ("拒绝运行", "Deny"),
    "refuse_and_stop": ("拒绝并中断", "Deny and interrupt"),
    "answer": ("回答", "Answer"),
    "decline": ("不回答", "Decline to answer"),
    "approve_plan": ("批准计划", "Approve the plan"),
    "revise_plan": ("退回修改", "Send back with feedback"),
    "accept_edits": ("批准，并自动接受所有编辑", "Approve, and accept all edits"),
    "switch_mode": ("批准，并切换权限模式", "Approve, and change the permission mode"),
    "grants": ("「{}」还会：", '"{}" will also:'),
    "grant_rules": ("以后不再询问 {}", "stop asking about {}"),
    "wildcard": ("，其中 * 匹配任意内容", ", where * matches anything"),
    "grant_folders": ("允许访问目录 {}", "give access to the folder {}"),
    "grant_mode": ("把权限模式切换为 {}", "change the permission mode to {}"),
    "edits_unasked": ("：文件编辑和 rm、mv 等文件命令都不再询问", ": edits, and file commands such as rm, run unasked"),
    "other_grant": ("应用这项更改：{}", "apply this change: {}"),
    "for_session": ("（仅本次会话）", " (this session only)"),
    "for_project": ("（本项目，写入 .claude/settings.local.json）", " (this project, in .claude/settings.local.json)"),
    "for_team": ("（本项目的所有人，写入 .claude/settings.json）", " (everyone here, in .claude/settings.json)"),
    "for_user": ("（你的所有项目）", " (all your projects)"),
    "mode_after_plan": (
        "「批准计划」之后的权限模式是 default：每次编辑都会询问。",
        'After "Approve the plan", the permission mode is default: each edit is asked about.',
    ),
    # The page.
    "cut": (
        "内容过长，卡片未完整显示。只能在显示完整内容的网页上批准。",
        "Too long to show whole. It can be approved only on the page, which shows all of it.",
    ),
    "local_links": ("按钮链接只能在这台电脑（{}）上打开。", "These links open on this computer ({}) only."),
    "dead_links": ("链接打不开时，请查看终端。", "If a link does not open, check the terminal."),
    "reason": ("理由（可选）", "Reason (optional)"),
    "feedback": ("修改意见", "Feedback"),
    "unsent": ("这个按钮不会发送你填写的文字。", "This will not send what you wrote."),
    "see_grants": ("先看它还会授予什么 ↓", "See what it grants ↓"),
    "question_number": ("第 {} 题，共 {} 题", "Question {} of {}"),
    "none_of_these": ("都不选", "None of these"),
    "send_anyway": ("跳过没答的，直接发送", "Send anyway"),
    "unanswered": ("请至少回答一个问题。", "Answer at least one question."),
    "left_open": ("还没有回答：{}", "Not answered: {}"),
    "confirm_again": ("请再确认一次。", "Please confirm once more."),
    "passcode": ("输入口令", "Enter the passcode"),
    "passcode_help": (
        "每个浏览器只需输入一次。在运行 Claude Code 的电脑上执行这条命令可以看到口令：",
        "Each browser is asked once. To see the passcode, run this where Claude Code runs:",
    ),
    "passcode_wrong": ("口令不对。", "That is not the passcode."),
    "continue": ("继续", "Continue"),
    "received": ("Claude Code 已收到。可以关闭此页面。", "Claude Code has it. You can close this page."),
    "over": ("此请求已结束", "This request is over"),
    "too_late": ("你的这次操作没有生效。", "What you just sent had no effect."),
    "unknown": ("链接无效，或请求早已结束。", "This link is not valid, or its request ended a while ago."),
    "needs_folder": (
        "要在聊天里批准和回复，请把 {} 文件夹复制到 {}",
        "For buttons and replies in the chat, copy the folder {} to {}",
    ),
    # How a request ended.
    "answered": ("已有人先从飞书作答：{}。", "It was answered from Feishu first: {}."),
    "terminal": ("它已在终端里处理。", "It was settled in the terminal."),
    "cancelled": (
        "这一轮已被停止，或 Claude Code 已放弃等待。",
        "Its turn was stopped, or Claude Code gave up waiting.",
    ),
    "keyboard": ("有人回到了电脑前，请到终端处理。", "Someone is back at the keyboard: answer in the terminal."),
    "expired": (
        "等待已超时。如果终端还在询问，请到终端处理。",
        "The wait ran out. Answer in the terminal if it still asks.",
    ),
    "gone": (
        "Claude Code 已不再等待飞书的答复。如果终端还在询问，请到终端处理。",
        "Claude Code no longer waits for Feishu. Answer in the terminal if it still asks.",
    ),
    "unsure": (
        "拒绝已发出，但没有中断。有人动过终端：如果那边先批准了，以终端为准。",
        "A refusal was passed on, without interrupting. If someone at the terminal approved first, that stands.",
    ),
    "unconfirmed": (
        "已有答复发出，但 Claude Code 没有确认。请查看终端。",
        "An answer was passed on, but Claude Code has not confirmed it. Check the terminal.",
    ),
    "stopped": (
        "这台电脑已不再等待飞书的答复。如果终端还在询问，请到终端处理。",
        "This computer no longer waits for an answer from Feishu. Answer in the terminal if it still asks.",
    ),
    "moved": ("已移到下面的新卡片。", "Moved to a new card below."),
    "was_approved": ("已批准", "Approved"),
    "was_answered": ("已回答", "Answered"),
    "was_denied": ("已拒绝", "Denied"),
    "was_terminal": ("已在终端处理", "Answered in the terminal"),
    "was_expired": ("已过期", "Expired"),
    "was_over": ("已结束", "No longer waiting"),
    "you_chose": ("你选择了：{}", "You chose: {}"),
}
say = functools.partial(core.say, wording=WORDING)

# --- 2. Connections ---------------------------------------------------------------------------------------------------


def run_logged(job: Callable[[], object]) -> None:
    """The error boundary of the server's threads."""
    try:
        job()
    except Exception as error:
        core.log(f"the server met an error: {core.describe_error(error)}")


def start_thread(job: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=run_logged, args=[functools.partial(job, *arguments)], daemon=True).start()


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    """For what lasts moments, and gives no signal."""
    patience = Deadline(time.time() + seconds)
    while not condition():
        if not patience.left():
            return False
        time.sleep(0.02)
    return True


class Counter:
    """How many threads are inside it."""

    def __init__(self) -> None:
        self.count = 0
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            self.count += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self.count -= 1


class Peer:
    """A hook, a bridge or a command, at the other end of our socket."""

    def __init__(self, connection: socket.socket, reader: IO[bytes]) -> None:
        self._connection, self.reader = connection, reader
        self._speaking = threading.Lock()

    def tell(self, line: str) -> None:
        with self._speaking, contextlib.suppress(OSError):
            self._connection.sendall(line.encode() + b"\n")

    def tell_json(self, message: Json) -> None:
        self.tell(json.dumps(message))

    def lines(self) -> Iterator[bytes]:
        """For as long as it stays."""
        with contextlib.suppress(OSError):
            self._connection.settimeout(None)
            yield from self.reader

    def wait_until_gone(self) -> None:
        for _ in self.lines():
            pass

    def dismiss(self) -> None:
        self.tell("done")
        self.hang_up()

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)


def random_code() -> str:
    return "-".join("".join(secrets.choice("abcdefghjkmnpqrstuvwxyz23456789") for _ in range(4)) for _ in range(3))


def same(given: str, expected: str) -> bool:
    return hmac.compare_digest(core.encode(given), core.encode(expected))


# --- 3. Decisions -----------------------------------------------------------------------------------------------------

Form = dict[str, list[str]]  # `reason`; `anyway`; and for question N, `qN` (the indexes of options) and `textN`

SCOPES = {
    "session": "for_session",
    "localSettings": "for_project",
    "projectSettings": "for_team",
    "userSettings": "for_user",
}


class Action(str, Enum):
    """The values stand in links and buttons."""

    ALLOW = "allow"
    ALWAYS = "always"
    DENY = "deny"
    INTERRUPT = "interrupt"

    @property
    def approves(self) -> bool:
        return self in (Action.ALLOW, Action.ALWAYS)


def is_plan(fields: Json) -> bool:
    return fields.get("tool_name") == "ExitPlanMode"


def mode_change(mode: str) -> Json:
    return {"type": "setMode", "mode": mode, "destination": "session"}


def suggestions_of(fields: Json) -> list[Json]:
    """What "always" would apply."""
    if core.questions_of(fields):
        return []
    if is_plan(fields):
        return [mode_change("acceptEdits")]
    return mappings(fields.get("permission_suggestions"))


def offered_actions(fields: Json, lang: str) -> dict[Action, str]:
    """Each with its label."""
    allow, deny = "approve", "refuse"
    if core.questions_of(fields):
        allow, deny = "answer", "decline"
    elif is_plan(fields):
        allow, deny = "approve_plan", "revise_plan"
    labels = {Action.ALLOW: allow}
    modes = [suggestion.get("mode") for suggestion in suggestions_of(fields) if suggestion.get("type") == "setMode"]
    if modes == ["acceptEdits"]:
        labels[Action.ALWAYS] = "accept_edits"
    elif modes:
        labels[Action.ALWAYS] = "switch_mode"
    elif suggestions_of(fields):
        labels[Action.ALWAYS] = "always_allow"
    labels.update({Action.DENY: deny, Action.INTERRUPT: "refuse_and_stop"})
    return {action: say(lang, label) for action, label in labels.items()}


def describe_grant(suggestion: Json, lang: str) -> str:
    kind, scope = suggestion.get("type"), SCOPES.get(string(suggestion.get("destination")))
    if scope and kind == "addRules" and suggestion.get("behavior") == "allow":
        rules = mappings(suggestion.get("rules"))
        listed = ", ".join(f"{rule.get('toolName')}({rule.get('ruleContent') or '*'})" for rule in rules)
        grant = say(lang, "grant_rules", listed)
        if "*" in listed:
            grant += say(lang, "wildcard")
    elif scope and kind == "addDirectories" and isinstance(suggestion.get("directories"), list):
        grant = say(lang, "grant_folders", ", ".join(map(str, suggestion["directories"])))
    elif scope and kind == "setMode":
        grant = say(lang, "grant_mode", suggestion.get("mode"))
        if suggestion.get("mode") == "acceptEdits":
            grant += say(lang, "edits_unasked")
    else:
        return say(lang, "other_grant", core.encode(suggestion).decode())
    return grant + say(lang, scope)


def grant_blocks(fields: Json, lang: str) -> list[Block]:
    """What approving gives beyond this one call: one block, or none."""
    if not (label := offered_actions(fields, lang).get(Action.ALWAYS)):
        return []
    lines = [say(lang, "grants", label), *(f"• {describe_grant(each, lang)}" for each in suggestions_of(fields))]
    if is_plan(fields):
        lines.insert(0, say(lang, "mode_after_plan"))
    return [plain("\n".join(lines))]


def reason_label(fields: Json, lang: str) -> str:
    return say(lang, "feedback" if is_plan(fields) else "reason")


def typed_text(form: Form, name: str) -> str:
    return form.get(name, [""])[0].replace("\r\n", "\n").strip()


def chosen_answers(questions: list[Json], form: Form) -> dict[int, str]:
    """By the question's index. Own words add to what was ticked."""
    answers = {}
    for number, question in enumerate(questions):
        options = enumerate(mappings(question.get("options")))
        chosen = [string(option.get("label")) for index, option in options if str(index) in form.get(f"q{number}", [])]
        if own_words := typed_text(form, f"text{number}"):
            chosen.append(own_words)
        if chosen:
            answers[number] = ", ".join(chosen)
    return answers


def missing_answers(fields: Json, action: Action, form: Form, lang: str) -> str:
    """What to say instead of sending a form. Only "Send anyway" sends one with open questions."""
    questions = core.questions_of(fields)
    if action is not Action.ALLOW or not questions:
        return ""
    answers = chosen_answers(questions, form)
    if not answers:
        return say(lang, "unanswered")
    left_open = [question for number, question in enumerate(questions) if number not in answers]
    if not left_open or "anyway" in form:
        return ""
    names = [core.short_line(string(question.get("question")), 40) for question in left_open]
    return say(lang, "left_open", core.listing(names, 4))


def decision_for(fields: Json, action: Action, form: Form) -> Json:
    """What an offered action tells Claude Code."""
    if action is Action.INTERRUPT:
        return {"behavior": "deny", "message": "The user stopped this from Feishu.", "interrupt": True}
    if action is Action.DENY:
        return {"behavior": "deny", "message": typed_text(form, "reason") or "The user declined this from Feishu."}
    decision: Json = {"behavior": "allow"}
    # Without updatedInput, Claude Code silently ignores an "allow" for a question or a plan.
    if questions := core.questions_of(fields):
        chosen = chosen_answers(questions, form)
        answers = {string(questions[number].get("question")): answer for number, answer in chosen.items()}
        decision["updatedInput"] = {**fields["tool_input"], "answers": answers}
    elif is_plan(fields):
        decision["updatedInput"] = mapping(fields.get("tool_input"))
        # Without this, the mode from before the plan would return unseen.
        decision["updatedPermissions"] = [mode_change("default")]
    if action is Action.ALWAYS:
        decision["updatedPermissions"] = suggestions_of(fields)
    return decision


class Choice(NamedTuple):
    """What the user chose, and the words that went with it."""

    action: Action
    words: list[str]

    @classmethod
    def of(cls, fields: Json, action: Action, form: Form) -> Choice:
        if action is Action.ALLOW:
            return cls(action, list(chosen_answers(core.questions_of(fields), form).values()))
        if action is Action.DENY and typed_text(form, "reason"):
            return cls(action, [typed_text(form, "reason")])
        return cls(action, [])


# --- 4. Buttons -------------------------------------------------------------------------------------------------------


def button(label: str, behavior: Json, style: str = "default") -> Json:
    return {"tag": "button", "type": style, "text": core.plain_text(label), "behaviors": [behavior]}


def action_style(action: Action) -> str:
    return {Action.ALLOW: "primary_filled", Action.ALWAYS: "default"}.get(action, "danger")


def button_rows(buttons: list[Json]) -> list[Json]:
    """One element that holds them, or none."""
    if len(buttons) < 2:
        return buttons
    columns = [{"tag": "column", "width": "auto", "elements": [each]} for each in buttons]
    return [{"tag": "column_set", "flex_mode": "flow", "columns": columns}]


# --- 5. Request cards -------------------------------------------------------------------------------------------------


class Address(NamedTuple):
    """Where the page listens, and where links point if that is somewhere else."""

    host: str
    port: int
    url: str

    @classmethod
    def of(cls, settings: Settings) -> Address:
        host, port, url = (settings[f"CALLBACK_SERVER_{part}"] for part in ("HOST", "PORT", "URL"))
        return cls(host.strip("[]").lower(), port, url)

    @property
    def links_are_local(self) -> bool:
        return core.is_loopback(core.host_of(self.url) or self.host)

    @property
    def is_exposed(self) -> bool:
        return not (self.links_are_local and core.is_loopback(self.host))

    def page(self, port: int) -> str:
        host = self.host
        if host in ("0.0.0.0", "::"):
            host = socket.gethostname()
        elif ":" in host:
            host = f"[{host}]"
        return self.url or f"http://{host}:{port}"


def with_links(event: HookEvent, page: str, token: str) -> Notice:
    """For a webhook: the card only points to the page, which shows the whole request."""
    lang, address = event.settings.lang, Address.of(event.settings)
    notes = [say(lang, "dead_links")]
    if address.links_are_local:
        notes.insert(0, say(lang, "local_links", core.host_name()))
    notice = core.permission_notice(event, grant_blocks(event.fields, lang), " ".join(notes))
    links, buttons = [], []
    for action, label in offered_actions(event.fields, lang).items():
        url = f"{page}/{action.value}?id={token}"
        links.append((action.value, label, url))
        buttons.append(button(label, {"type": "open_url", "default_url": url}, action_style(action)))
    return notice._replace(cut_note=say(lang, "cut"), buttons=tuple(links), controls=tuple(button_rows(buttons)))


# --- 6. Requests ------------------------------------------------------------------------------------------------------

CONFIRM_SECONDS = 3  # for a hook to say that it has printed a decision
CLICK_SECONDS = 1  # of the 3 that Feishu allows for the answer to a click
AFTER_CLICK_SECONDS = 1.5  # Feishu undoes an update that overlaps with the answer to a click
SIGN_SECONDS = 1.0  # after a hook has been ended, for Claude Code to record why
HIDDEN_DIALOG_SECONDS = 120  # for a subagent, where no keystroke can tell that the user is back
REQUEST_FILE = "_request-{}.json"
REMEMBERED_ENDINGS = 2000
NEVER = float("inf")


class Stage(Enum):
    HELD = auto()  # no card yet: the user is at the desk, or Feishu is out of reach
    SHOWN = auto()
    DECIDED = auto()  # the hook has been told, and has not confirmed it
    CLOSED = auto()


class Ending(Enum):
    ANSWERED = auto()
    UNSURE = auto()  # a refusal went out while a Yes in the terminal may have gone unseen
    TERMINAL = auto()
    CANCELLED = auto()  # by /stop, or by a Claude Code that has no terminal, or has lost it
    KEYBOARD = auto()  # the user is back, and a subagent's dialog must appear
    EXPIRED = auto()
    GONE = auto()  # the hook or Claude Code
    STOPPED = auto()  # the server
    UNDELIVERED = auto()  # no card with buttons could be sent


ENDING_WORDS = {
    None: "unconfirmed",
    Ending.ANSWERED: "answered",
    Ending.UNSURE: "unsure",
    Ending.TERMINAL: "terminal",
    Ending.CANCELLED: "cancelled",
    Ending.KEYBOARD: "keyboard",
    Ending.EXPIRED: "expired",
    Ending.GONE: "gone",
    Ending.STOPPED: "stopped",
    Ending.UNDELIVERED: "stopped",
}


def seconds_to_wait(event: HookEvent) -> float:
    """How long a PermissionRequest hook may wait for an answer from Feishu."""
    seconds: float = min(event.settings["PERMISSION_REQUEST_TIMEOUT"], core.DAY)
    is_headless = event.session_kind is SessionKind.HEADLESS
    hides_dialog = event.is_attended and bool(event.field("agent_id"))
    if (is_headless or hides_dialog) and core.muted_until() and not event.from_chat:  # waiting would hold up the work
        return 0
    if is_headless and not event.from_chat:
        return min(seconds, float(event.settings["PERMISSION_HEADLESS_WAIT"]))
    if hides_dialog:
        desk = core.Desk(event)
        if desk.holds_card():
            return 0
        if not desk.terminal:
            return min(seconds, HIDDEN_DIALOG_SECONDS)
    return seconds


class Verdict:
    """What became of a request. This outlives it by a day, for late clicks."""

    def __init__(self, event: HookEvent, destination: Destination) -> None:
        self.lang, self.destination = event.settings.lang, destination
        self.actions = offered_actions(event.fields, self.lang)
        self.choice: Choice | None = None
        self.form_digest = ""  # of the page's form that made the choice
        self.ending: Ending | None = None
        self.ended = threading.Event()
        self.ended_at = 0.0

    def describe(self) -> str:
        label = self.choice and self.actions[self.choice.action]
        return say(self.lang, ENDING_WORDS[self.ending], label)


class ChatView(Protocol):
    """A request's card in an app's chat. The bot provides it."""

    def notice(self) -> Notice: ...

    def for_audit(self) -> Notice: ...

    def start_over(self, *, reveal: bool) -> None: ...

    def closed(self, outcome: str, colour: str, lines: list[str], *, granted: bool = False) -> Notice: ...


class RequestEntry(OutboxEntry):
    """A card with buttons. Its token must not reach the disk, so the request keeps a record of its own."""

    def __init__(self, request: Request, notice: Notice) -> None:
        super().__init__(notice, request.verdict.destination)
        self._request = request
        self.project = core.project_digest(request.event.settings)
        self.finished = threading.Event()

    def is_wanted(self) -> bool:
        return not self._request.look()

    def attempt(self) -> Delivery:
        request = self._request

        def for_audit(notice: Notice) -> Notice:
            if not request.card:
                return core.for_audit(notice)
            return request.card.for_audit()._replace(key=notice.key)

        result = core.send(self.notice, self.destination, core.Attempt(self.patience(), request.note_posted, for_audit))
        if result.outcome is not Outcome.SENT and not request.message_id:
            request.store_fallback()
        return result

    def is_final(self, result: Delivery) -> bool:
        return super().is_final(result) or result.outcome in (Outcome.BROKEN, Outcome.REFUSED)

    def finish(self, result: Delivery) -> None:
        self._request.note_delivery(result)
        self.finished.set()


class Request:
    """A permission request that hooks wait on. Only `decide` ever approves."""

    def __init__(self, event: HookEvent, token: str, seconds: float, requests: Requests) -> None:
        assert event.settings.destination
        self.event, self.token, self.identity = event, token, core.digest(event.fields)
        self.verdict = Verdict(event, event.settings.destination)
        self.stage = Stage.HELD
        self.form_key = secrets.token_hex(16)  # unlike the token, known only to those who were shown the page
        self.card: ChatView | None = None  # in the chat
        self.message_id = ""
        self.shown_at = NEVER
        self.is_being_stopped = False
        self.deadline = Deadline(event.fired + seconds)
        self.changed = threading.Event()
        self._requests, self._outbox = requests, requests.outbox
        self._lock = threading.RLock()
        self._hooks: list[Peer] = []
        self._entry: RequestEntry | None = None
        self._was_told = False  # whether the user has any message about it
        self._is_undeliverable = self._is_unsure = self._is_summoned = False
        self._statuses: list[str] = []  # of its session since it began
        self._quiet_until = 0.0
        self._hides_dialog = event.is_attended and bool(event.field("agent_id"))
        self._desk = core.Desk(event)
        if self._hides_dialog:
            self._desk.notice_next_keystroke()
        self._keystroke = self._desk.last_keystroke() or 0
        self._watch = core.RequestWatch(event, dialog_is_hidden=bool(event.field("agent_id")))
        self._key = secrets.token_hex(12)

    # The hooks' side.

    def join(self, hook: Peer) -> bool:
        """False if it is too late: the same event is then a new request."""
        with self._lock:
            if self.stage in (Stage.DECIDED, Stage.CLOSED) or (self._hooks and self.look()):
                return False
            self._hooks.append(hook)
            hook.tell(f"wait {self.deadline.left() + core.START_SECONDS:.0f} {self.token}")
            return True

    def listen_to(self, hook: Peer) -> None:
        """A hook's only word is that it has printed the decision."""
        for _ in hook.lines():
            self.close(Ending.UNSURE if self._is_unsure else Ending.ANSWERED)
        with self._lock:
            self._hooks.remove(hook)
        self.changed.set()

    # The terminal's side.

    def note_status(self, status: str) -> None:
        """The mod tells at once when a dialog has opened, and when none is open any more."""
        if status and not self.event.field("agent_id"):  # a subagent's dialog is not among them while we wait
            self._statuses.append(status)
        self.changed.set()

    def _dialog_has_closed(self) -> bool:
        return ("waiting" in self._statuses and self._statuses[-1] != "waiting") or self._watch.answered()

    def _ending_by_claude(self) -> Ending:
        if self.is_being_stopped or self._desk.has_hung_up() or self.event.session_kind is SessionKind.HEADLESS:
            return Ending.CANCELLED
        return Ending.TERMINAL

    def _key_was_pressed(self) -> bool:
        return (self._desk.last_keystroke() or 0) > self._keystroke

    def look(self) -> Ending | None:
        """Why the wait is over, if it is."""
        with self._lock:
            if self.stage is Stage.CLOSED:
                return self.verdict.ending
            if self.stage is not Stage.DECIDED and self._dialog_has_closed():  # our own decision leaves the same signs
                return self._ending_by_claude()
            if not self._hooks or self.event.client.has_died():
                return Ending.GONE
            if self._hides_dialog and self._key_was_pressed():
                return Ending.KEYBOARD
            if not self.deadline.left():
                return Ending.EXPIRED
            if self._is_undeliverable:
                return Ending.UNDELIVERED
            return None

    def _may_be_approved_unseen(self) -> bool:
        """While a second dialog keeps the session "waiting", most tools leave no sign of a "Yes" until they finish."""
        leaves_sign = self.event.field("tool_name") in ("Bash", "Write") and not self.event.field("agent_id")
        return self._key_was_pressed() and not leaves_sign and len(self._requests.of_session(self.event.session)) > 1

    # The user's side.

    def decide(self, action: Action, form: Form, patience: float, form_digest: str = "") -> bool:
        """True if this was the first answer, and Claude Code has it."""
        decision = decision_for(self.event.fields, action, form)
        is_unsure = not action.approves and self._may_be_approved_unseen()
        with self._lock:
            # A last look: after a "Yes" in the terminal, an interrupt would abort the running command.
            is_first = self.stage in (Stage.HELD, Stage.SHOWN) and not self.look()
            if is_first:
                if is_unsure:
                    decision.pop("interrupt", None)  # a late refusal is merely ignored
                self.stage, self._is_unsure = Stage.DECIDED, is_unsure
                self.verdict.choice, self.verdict.form_digest = Choice.of(self.event.fields, action, form), form_digest
                self._store_last_state(Ending.UNSURE if is_unsure else Ending.ANSWERED)
                output = {"hookSpecificOutput": {"hookEventName": "PermissionRequest", "decision": decision}}
                for hook in self._hooks:
                    hook.tell(f"print {json.dumps(output)}")
        self.changed.set()
        self.verdict.ended.wait(patience)
        return is_first and self.verdict.ending is Ending.ANSWERED

    def note_click(self) -> None:
        self._quiet_until = time.monotonic() + AFTER_CLICK_SECONDS

    def summon(self) -> None:
        """Bring its card to the bottom of the chat, whatever holds it."""
        with self._lock:
            self._is_summoned = True
            if self._entry and not self._entry.finished.is_set():
                self._entry.notice = self._entry.notice._replace(awaited=True)
                self._outbox.wake()
            elif self.card and self.stage is Stage.SHOWN:
                self.card.start_over(reveal=False)
                self._key = secrets.token_hex(12)
                self._send(self.card.notice())
        self.changed.set()

    # The card, and the record that stands for it on disk.

    def _make_fallback(self) -> OutboxEntry:
        """What is owed if the server and the hook both die: a card without buttons."""
        notice = core.plan_request(self.event).notice
        assert notice
        entry = OutboxEntry(notice._replace(key=self._key), self.verdict.destination, self._file)
        entry.fired, entry.watch = self.event.fired, self._watch
        entry.project = core.project_digest(self.event.settings)
        return entry

    def store_fallback(self) -> None:
        self._fallback.store()

    def note_posted(self) -> None:
        """A webhook cannot tell a second post from a new card, so the next server must not send one."""
        self._file.write(core.encode({**self._fallback.record(), "is_shown": True}))

    def _change_of_card(self, notice: Notice, message_id: str, file: core.OutboxFile) -> OutboxEntry:
        return OutboxEntry(notice, self.verdict.destination._replace(replaces=message_id), file)

    def _store_last_state(self, ending: Ending) -> None:
        """What its card is to say if no hook comes back after this server."""
        if self.card and self.message_id:
            self._change_of_card(self.closed_notice(ending), self.message_id, self._file).store(is_shown=True)

    def note_delivery(self, result: Delivery) -> None:
        with self._lock:
            self._was_told = self._was_told or result.outcome is Outcome.SENT
            if result.outcome is Outcome.WITHDRAWN:
                # A card that may have arrived is looked for under its key, which posts it if it has not.
                self._was_told = self._was_told or bool(self.card and self._entry and self._entry.unanswered)
                return
            if self.card and result.is_card and result.message_id:
                if self.message_id not in ("", result.message_id):
                    moved = self.card.closed("was_over", "grey", [say(self.verdict.lang, "moved")])
                    self._outbox.add(self._change_of_card(moved, self.message_id, core.new_outbox_file()))
                assert self._entry
                self.message_id, self.shown_at = result.message_id, min(self.shown_at, self._entry.attempted_at)
                self._store_last_state(Ending.STOPPED)
            elif self.card or not (self._was_told or result.may_have_arrived):
                self._is_undeliverable = not self.message_id
            if self.stage is Stage.HELD and not self._is_undeliverable:
                self.stage = Stage.SHOWN
        self.changed.set()

    def closed_notice(self, ending: Ending) -> Notice:
        assert self.card
        lang, choice = self.verdict.lang, self.verdict.choice
        if ending is not Ending.ANSWERED or not choice:
            outcome = {Ending.TERMINAL: "was_terminal", Ending.EXPIRED: "was_expired"}.get(ending, "was_over")
            return self.card.closed(outcome, "grey", [say(lang, ENDING_WORDS[ending], "")])
        lines = [say(lang, "you_chose", self.verdict.actions[choice.action])]
        lines += [core.short_line(words, 300) for words in choice.words]
        if not choice.action.approves:
            return self.card.closed("was_denied", "red", lines)
        outcome = "was_answered" if core.questions_of(self.event.fields) else "was_approved"
        return self.card.closed(outcome, "green", lines, granted=choice.action is Action.ALWAYS)

    def _send(self, notice: Notice) -> None:
        notice = notice._replace(key=self._key, awaited=notice.awaited or self._is_summoned)
        self._entry = RequestEntry(self, notice)
        self._outbox.add(self._entry)

    def _make_card(self) -> Notice:
        if not self.verdict.destination.app_id:
            return with_links(self.event, self._requests.page_for(Address.of(self.event.settings)), self.token)
        self.card = self._requests.chat_view(self.event, self.token)
        return self.card.notice()

    def _resume(self) -> None:
        """Take up the card that an earlier server sent, or was about to."""
        path = core.OUTBOX / REQUEST_FILE.format(core.digest(self.token))
        self._file = core.OutboxFile(path, "r+b" if path.exists() else "x+b")
        record = self._file.read()
        self._key = string(mapping(record.get("notice")).get("key")) or self._key
        self._fallback = self._make_fallback()
        if record:
            self._watch.has_seen_dialog = True
        if record.get("is_shown"):
            self._make_card()
            self.stage, self._was_told, self.message_id = Stage.SHOWN, True, string(record.get("replaces"))
            self.shown_at = time.time()
            self._store_last_state(Ending.STOPPED)
        else:
            self.store_fallback()

    # Its life.

    def _pause(self) -> Ending | None:
        self.changed.wait(self._requests.poll_seconds())
        self.changed.clear()
        return self.look()

    def _show(self) -> None:
        if self.event.client.record():  # a real client, whose transcript lags: wait for what Claude said before asking
            lag = self.event.fired + core.CATCH_UP_SECONDS - time.time()
            wait_until(lambda: self.look() or self._watch.has_seen_call(), min(lag, core.CATCH_UP_SECONDS))
        self._send(self._make_card())

    def _wait(self) -> Ending:
        with self._requests.unsaved:
            self._resume()
        ending = self.look()
        while not ending and self.stage is Stage.HELD and self._desk.holds_card() and not self._is_summoned:
            ending = self._pause()
        if not ending and self.stage is Stage.HELD:
            self._show()
        while not ending:
            ending = self._pause()
        # Esc or No in the terminal ends the hook a moment before Claude Code records it.
        may_have_sign = ending is Ending.GONE and self.event.is_attended and self.stage is not Stage.DECIDED
        if may_have_sign and wait_until(self._dialog_has_closed, SIGN_SECONDS):
            return self._ending_by_claude()
        return ending

    def close(self, ending: Ending) -> None:
        with self._lock:
            if self.stage is Stage.CLOSED:
                return
            self.stage, self.verdict.ending, self.verdict.ended_at = Stage.CLOSED, ending, time.monotonic()
            for hook in self._hooks:
                hook.tell("done")
        self.verdict.ended.set()
        self.changed.set()

    def _still_needs_user(self) -> bool:
        """Whether the user may be needed, and has no card that says so."""
        ending = self.verdict.ending
        if ending in (Ending.ANSWERED, Ending.UNSURE, Ending.TERMINAL, Ending.CANCELLED):
            return False
        if ending is Ending.GONE and self.event.client.has_died():  # a dropped SSH connection is no answer
            return not self._was_told and self._desk.has_hung_up()
        return not self._was_told or (self._hides_dialog and ending is not Ending.STOPPED)

    def _close_card(self, ending: Ending) -> None:
        if self.card and self._entry and self._entry.unanswered and not self.message_id:
            # It may have arrived. The same key finds out which message it is.
            self._file.write(b"")
            finder = OutboxEntry(self.closed_notice(ending)._replace(key=self._key), self.verdict.destination)
            results: queue.SimpleQueue[Delivery] = queue.SimpleQueue()
            finder.on_end = results.put
            self._outbox.add(finder)
            self.message_id = results.get().message_id
        if not (self.card and self.message_id):
            self._file.discard()
            return
        # Also after a click, whose response carried the new card: nothing says that it arrived.
        change = self._change_of_card(self.closed_notice(ending), self.message_id, self._file)
        change.due = max(change.due, self._quiet_until)
        change.store()
        self._outbox.add(change)

    def attend(self, send_plain_card: Callable[[HookEvent], None]) -> None:
        """From HELD to CLOSED, and what is owed after that."""
        try:
            self.close(self._wait())
        except Exception as error:  # whatever went wrong, the hook is let go and the user is told
            core.log(f"no buttons: {core.describe_error(error)}", self.event)
            self.close(Ending.UNDELIVERED)
        assert self.verdict.ending
        core.log(f"stopped waiting: {self.verdict.ending.name.lower()}", self.event)
        if self._entry and not self._entry.finished.is_set():
            self._outbox.wake()
            self._entry.finished.wait()
        if self._still_needs_user():
            send_plain_card(self.event)
        self._close_card(self.verdict.ending)


class Requests:
    """Those that are open, and what became of the others."""

    chat_view: Callable[[HookEvent, str], ChatView]  # set by the bot

    def __init__(self, outbox: Outbox, page_for: Callable[[Address], str], unsaved: Counter) -> None:
        self.outbox, self.page_for, self.unsaved = outbox, page_for, unsaved
        self._by_token: dict[str, Request] = {}
        self._verdicts: dict[str, Verdict] = {}
        self._lock, self._registering = threading.Lock(), threading.Lock()

    def all(self) -> list[Request]:
        """With those whose card is still being closed."""
        with self._lock:
            return list(self._by_token.values())

    def waiting(self) -> list[Request]:
        return [request for request in self.all() if request.stage is not Stage.CLOSED]

    def of_session(self, session: str) -> list[Request]:
        return [request for request in self.waiting() if request.event.session == session]

    def find(self, token: str) -> Request | None:
        return self._by_token.get(token)

    def verdict(self, token: str) -> Verdict | None:
        with self._lock:
            if request := self._by_token.get(token):
                return request.verdict
            verdict = self._verdicts.get(token)
        if verdict and time.monotonic() < verdict.ended_at + core.DAY:
            return verdict
        return None

    def poll_seconds(self) -> float:
        """A crowd of requests looks at its terminals less often. A decision always looks first."""
        return max(core.POLL_SECONDS, len(self._by_token) / 40)

    def register(self, event: HookEvent, hook: Peer, token: str, seconds: float) -> tuple[Request, bool]:
        """The hook's request, and whether it is new. An event that is fired twice makes one."""
        request = Request(event, token or secrets.token_hex(16), seconds, self)
        with self._registering:
            for other in self.waiting():
                if other.identity == request.identity and other.event.client == event.client and other.join(hook):
                    return other, False
            request.join(hook)
            with self._lock:
                self._by_token[request.token] = request
        return request, True

    def forget(self, request: Request) -> None:
        with self._lock:
            self._by_token.pop(request.token, None)
            self._verdicts[request.token] = request.verdict
            if len(self._verdicts) > REMEMBERED_ENDINGS:
                del self._verdicts[next(iter(self._verdicts))]


# --- 7. Web page ------------------------------------------------------------------------------------------------------

PORT_FILE = core.STATE / "page-port"
MAX_FORM_BYTES = 1_000_000
HTTP_SECONDS = 5  # for a client to send its whole request
COOKIE = "claude_notify"
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; form-action 'self'; "
    "frame-ancestors 'none'; base-uri 'none'",
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
}
STYLE = """
:root { color-scheme: light dark; --back: #fff; --text: #1f2329; --soft: #f2f3f5; --dim: #5f6670; --link: #1456f0 }
@media (prefers-color-scheme: dark) {
  :root { --back: #17181a; --text: #ebebeb; --soft: #2a2c30; --dim: #a6a9ae; --link: #82a7fc }
}
* { box-sizing: border-box }
body { max-width: 44rem; margin: auto; padding: 1rem 1rem 0; background: var(--back); color: var(--text);
  font: 16px/1.5 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { font-size: 1.3rem; margin: .5rem 0 } h2 { font-size: 1.05rem; margin: 1rem 0 0 }
p, pre, legend { white-space: pre-wrap; margin: .6rem 0 }
pre, code { background: var(--soft); font: 14px/1.45 ui-monospace, monospace }
pre { padding: .75rem; border-radius: 8px }
pre.columns { white-space: pre; overflow-x: auto }
.plan p { margin: .3rem 0 } .plan .item { padding-left: 1.2em; text-indent: -1.2em }
ins, del { text-decoration: none } ins { background: #2ea04340 } del { background: #f8514940 }
.note, small { color: var(--dim); font-size: .875rem } .error { color: #e5484d; font-weight: 600 }
fieldset { border: 0; margin: 1rem 0; padding: 0; min-width: 0 } legend { font-weight: 600; padding: 0 }
label { display: block; margin: .5rem 0 }
.choice { background: var(--soft); padding: .7rem; border-radius: 8px } .choice small { display: block }
textarea, input[type=password] { width: 100%; margin-top: .25rem; padding: .6rem; font: inherit; color: inherit;
  background: var(--back); border: 1px solid var(--dim); border-radius: 8px }
button, .jump { display: block; width: 100%; margin: .4rem 0; padding: .7rem .5rem; text-align: center;
  font: 600 1rem/1.3 system-ui, sans-serif; color: #fff; background: #1456f0; border: 0; border-radius: 8px;
  cursor: pointer }
button.deny, button.interrupt { background: #c9302c }
.jump, button.anyway { color: var(--link); background: var(--soft); text-decoration: none }
.wide { overflow-x: auto } table { border-collapse: collapse; font-size: .875rem }
th, td { min-width: 4em; padding: .3rem .5rem; border: 1px solid var(--dim); text-align: left; vertical-align: top }
footer { position: sticky; bottom: 0; padding: .2rem 0; background: var(--back); border-top: 1px solid var(--dim) }
nav { display: flex; gap: .2rem }
nav label { flex: 1; display: grid; place-items: center; min-height: 44px; margin: 0; padding: .2rem;
  border-radius: 8px; font-size: .8rem; line-height: 1.15; text-align: center; overflow-wrap: normal;
  color: var(--link) }
.row { display: flex; gap: .4rem; align-items: center } .row textarea { flex: 3; margin: 0; resize: none }
.row button { flex: 2; padding: .5rem .2rem; min-height: 44px }
.tab { position: fixed; top: 0; opacity: 0; pointer-events: none }
.only, .unsent, [hidden] { display: none } .unsent { margin: .2rem 0 0; font-size: .8rem; line-height: 1.2 }
form:has(#reason:not(:placeholder-shown)) .only:not(.deny) .unsent,
form:has(fieldset textarea:not(:placeholder-shown)) .only:not(.allow) .unsent { display: block }
"""
# The tabs are radio buttons, so switching needs no script and no new page.
TAB_STYLE = """
#NAME:checked ~ * .only.NAME { display: block }
#NAME:checked ~ footer [for=NAME] { background: var(--soft); color: var(--text); font-weight: 600 }
#NAME:focus-visible ~ footer [for=NAME] { outline: 2px solid var(--link) }
"""
STYLE += "".join(TAB_STYLE.replace("NAME", action.value) for action in Action)


def passcode() -> str:
    """Made on first use. Its 59 bits need no lock-out, which would let anyone in the group lock the owner out."""
    with core.open_private(core.STATE / "passcode", "a+b") as file:
        core.lock(file)
        file.seek(0)
        code = file.read().decode("utf-8", "replace").strip()
        if sum(map(str.isalnum, code)) < 12:  # what is left of a damaged one would be easy to guess
            code = random_code()
            file.truncate(0)
            file.write(code.encode())
        return code


def cookie_for(code: str) -> str:
    """However it was typed: in capitals, with spaces, without the hyphens."""
    return hmac.new(core.encode("".join(filter(str.isalnum, code.lower()))), COOKIE.encode(), "sha256").hexdigest()


def shown(text: object, *, prose: bool = False) -> str:
    if prose:
        text = string(text).replace("\r\n", "\n")
    return html.escape(visible(string(text), prose=prose))


def paragraph(text: str, style: str = "", *, prose: bool = False) -> str:
    if not text:
        return ""
    return f'<p class="{style}">{shown(text, prose=prose)}</p>'


def document(lang: str, title: str, *parts: str) -> str:
    return (
        f'<!doctype html><html lang="{lang}"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><meta name="robots" content="noindex">'
        f"<title>claude-notify</title><style>{STYLE}</style></head>"
        f"<body><h1>{shown(title)}</h1>{''.join(parts)}</body></html>"
    )


def columns_html(text: str) -> str:
    """For text whose lines must not wrap."""
    return f'<pre class="columns">\n{shown(text, prose=True)}</pre>'


def inline_html(text: str) -> str:
    """Bold and code. Everything else, links included, stays as it was written."""

    def marked(found: re.Match[str]) -> str:
        if found["code"]:
            return f"<code>{found['code'][len(found['ticks']) : -len(found['ticks'])]}</code>"
        return f"<strong>{re.sub(pattern, marked, found['bold'])}</strong>"

    pattern = f"{core.INLINE_CODE}|{core.BOLD}"
    return re.sub(pattern, marked, shown(text, prose=True))


def prose_line_html(line: str) -> str:
    if heading := re.match(r"#{1,6} +", line):
        return f"<h2>{inline_html(line[heading.end() :])}</h2>"
    if re.match(core.LIST_ITEM, line):
        return f'<p class="item">{inline_html(line)}</p>'
    return f"<p>{inline_html(line)}</p>"


def table_html(table: str) -> str:
    """Every cell is kept, however many its row has. A bar inside code divides none."""
    rows: list[str] = []
    for line in table.split("\n"):
        if not re.match(core.TABLE_RULE, line):
            cells = re.findall(r"((?:`[^`]*`|\\\||[^|])*)\|", line.strip().removeprefix("|").removesuffix("|") + "|")
            tag = "td" if rows else "th"
            rows.append("".join(f"<{tag}>{inline_html(cell.strip())}</{tag}>" for cell in cells))
    return f'<div class="wide"><table><tr>{"</tr><tr>".join(rows)}</tr></table></div>'


def plan_html(markdown: str) -> str:
    parts = []
    for language, text in core.split_fences(markdown):
        if language is not None:
            parts.append(f"<pre>\n{shown(text)}</pre>")
            continue
        for index, part in enumerate(re.split(core.TABLE, text)):  # prose, table, prose, ...
            if index % 2:
                parts.append(table_html(part))
            else:
                parts += [prose_line_html(line) for line in part.split("\n") if line.strip()]
    return f'<div class="plan">{"".join(parts)}</div>'


def block_html(block: Block) -> str:
    if block.kind is BlockKind.PLAN:
        return plan_html(block.text)
    if block.kind is BlockKind.PLAIN:
        return paragraph(block.text)
    text = shown(block.text)
    if block.language == "diff":
        marked = {"+": "<ins>{}</ins>", "-": "<del>{}</del>"}
        text = "\n".join(marked.get(line[:1], "{}").format(line) for line in text.split("\n"))
    return f"{paragraph(block.label, 'note')}<pre>\n{text}</pre>"


def text_area(name: str, hint: str, form: Form, rows: int) -> str:
    attributes = f'id="{name}" name="{name}" rows="{rows}" placeholder="{shown(hint)}" aria-label="{shown(hint)}"'
    return f"<textarea {attributes}>{html.escape(typed_text(form, name))}</textarea>"


def checked(is_checked: bool) -> str:
    return " checked" if is_checked else ""


def question_html(number: int, count: int, question: Json, lang: str, form: Form) -> str:
    kind = "checkbox" if question.get("multiSelect") else "radio"
    parts = [f"<legend>{shown(question.get('question'), prose=True)}</legend>"]
    notes = [say(lang, "question_number", number + 1, count) if count > 1 else "", string(question.get("header"))]
    parts.append(paragraph(" · ".join(filter(None, notes)), "note", prose=True))
    for index, option in enumerate(mappings(question.get("options"))):
        state = checked(str(index) in form.get(f"q{number}", []))
        parts.append(f'<label class="choice"><input type="{kind}" name="q{number}" value="{index}"{state}> ')
        parts.append(shown(option.get("label"), prose=True))
        parts.append(f"<small>{shown(option.get('description'), prose=True)}</small>")
        if preview := string(option.get("preview")):
            parts.append(columns_html(preview))
        parts.append("</label>")
    if kind == "radio" and question.get("options"):  # a tick cannot be taken back otherwise
        parts.append(f'<label class="choice"><input type="radio" name="q{number}" value=""> ')
        parts.append(f"{say(lang, 'none_of_these')}</label>")
    return f"<fieldset>{''.join(parts)}{text_area(f'text{number}', say(lang, 'own_words'), form, 2)}</fieldset>"


def actions_html(request: Request, form: Form) -> str:
    """The grants, each beside the only button that gives it; then a bar that stays on the screen."""
    fields, lang = request.event.fields, request.verdict.lang
    unsent = paragraph(say(lang, "unsent"), "unsent error")
    grants, tabs, panels = [], [], []
    for action, label in request.verdict.actions.items():
        name = action.value
        control = f'<button type="submit" class="{name}">{shown(label)}</button>'
        if action is Action.ALWAYS:
            grants += [*map(block_html, grant_blocks(fields, lang)), f'<div class="only {name}">{control}</div>']
            control = f'<a class="jump" href="#grants">{say(lang, "see_grants")}</a>'
        if action is Action.DENY:
            control = f'<div class="row">{text_area("reason", reason_label(fields, lang), form, 1)}{control}</div>'
        tabs.append(f'<label for="{name}">{shown(label)}</label>')
        panels.append(f'<div class="only {name}">{unsent}{control}</div>')
    return f'<div id="grants">{"".join(grants)}</div><footer><nav>{"".join(tabs)}</nav>{"".join(panels)}</footer>'


def warning_html(warning: str, lang: str, *, may_send: bool) -> str:
    """At the top, far from the button that was just pressed, so that a double tap does not send the form."""
    if not may_send:
        return paragraph(warning, "error")
    anyway = f'<button type="submit" name="anyway" value="1" class="anyway">{say(lang, "send_anyway")}</button>'
    return f'<div><div class="only allow">{paragraph(warning, "error")}{anyway}</div></div>'


def request_page(request: Request, action: Action, form: Form, error: str = "") -> str:
    """The whole request, unmasked: this is where the user sees exactly what they approve."""
    event, lang = request.event, request.verdict.lang
    questions = core.questions_of(event.fields)
    title = core.say(lang, core.request_headline(event.fields))
    if core.request_headline(event.fields) == "permission":
        title += f" · {event.field('tool_name')}"
    where = core.new_notice(event, "permission", "", "", []).where
    context = [where, core.subagent_line(event), core.say(lang, "folder", event.field("cwd"))]
    return document(
        lang,
        title,
        f'<form method="post" action="{action.value}?id={request.token}">',
        f'<input type="hidden" name="key" value="{request.form_key}">',
        '<button type="submit" disabled hidden></button>',  # Enter sends nothing
        *(
            f'<input class="tab" type="radio" name="action" id="{each.value}" value="{each.value}"'
            f"{checked(each is action)}>"
            for each in request.verdict.actions
        ),
        warning_html(error, lang, may_send=bool(error) and 0 < len(chosen_answers(questions, form)) < len(questions)),
        paragraph("\n".join(filter(None, context)), "note"),
        *map(block_html, core.lead_in(event)),
        *(question_html(number, len(questions), question, lang, form) for number, question in enumerate(questions)),
        *map(block_html, core.request_blocks(event.fields, lang)[len(questions) :]),
        f"{actions_html(request, form)}</form>",
    )


def passcode_page(lang: str, form: Form) -> str:
    """It carries along what was typed before the cookie went missing."""
    kept = [
        f'<input type="hidden" name="{html.escape(name)}" value="{html.escape(value)}">'
        for name, values in form.items()
        for value in values
        if name != "passcode"
    ]
    return document(
        lang,
        say(lang, "passcode"),
        paragraph(say(lang, "passcode_help"), "note"),
        f"<pre>{shown(core.our_command('doctor'))}</pre>",
        paragraph(say(lang, "passcode_wrong"), "error") if "passcode" in form else "",
        '<form method="post"><input type="password" name="passcode" autocomplete="current-password" required ',
        f'aria-label="{say(lang, "passcode")}">',
        *kept,
        f'<button type="submit">{say(lang, "continue")}</button></form>',
    )


class PageResponse(NamedTuple):
    status: int
    page: str = ""
    headers: tuple[tuple[str, str], ...] = ()


def outcome_page(verdict: Verdict, action: Action, *, was_late: bool) -> PageResponse:
    lang, choice = verdict.lang, verdict.choice
    if verdict.ending is Ending.ANSWERED and choice and choice.action is action and not was_late:
        sent = [paragraph(words, "choice", prose=True) for words in choice.words]
        return PageResponse(
            200, document(lang, f"✓ {verdict.actions[action]}", *sent, paragraph(say(lang, "received")))
        )
    parts = [paragraph(verdict.describe())]
    if was_late and verdict.ending not in (None, Ending.UNSURE):
        parts.append(paragraph(say(lang, "too_late")))
    return PageResponse(410, document(lang, say(lang, "over"), *parts))


def submit_page(request: Request | None, verdict: Verdict, action: Action, form: Form, token: str) -> PageResponse:
    """It redirects, so that a reload sends nothing; and the same form sent twice is the same success."""
    form_digest = core.digest(action, sorted(item for item in form.items() if item[0] != "action"))
    if request and request.stage in (Stage.HELD, Stage.SHOWN):
        if not same(typed_text(form, "key"), request.form_key):
            return PageResponse(403, request_page(request, action, form, say(verdict.lang, "confirm_again")))
        if warning := missing_answers(request.event.fields, action, form, verdict.lang):
            return PageResponse(400, request_page(request, action, form, warning))
        request.decide(action, form, 0, form_digest)
    location = f"{action.value}?id={token}"
    if form_digest != verdict.form_digest:
        location += "&late=1"
    return PageResponse(303, headers=(("Location", location),))


def admit(lang: str, form: Form, is_secure: bool) -> PageResponse:
    """The passcode's page, or a 303 that sets the cookie."""
    given = cookie_for(typed_text(form, "passcode"))
    if not same(given, cookie_for(passcode())):
        return PageResponse(403 if form else 200, passcode_page(lang, form))
    cookie = f"{COOKIE}={given}; Max-Age={400 * core.DAY}; Path=/; HttpOnly; SameSite=Lax"
    if is_secure:
        cookie += "; Secure"
    return PageResponse(303, headers=(("Set-Cookie", cookie),))


class PageHandler(BaseHTTPRequestHandler):
    server: PageServer
    timeout = 30
    default_request_version = "HTTP/1.0"  # so that a garbled request line still gets a status
    error_message_format = "%(code)d %(explain)s\n"
    error_content_type = "text/plain; charset=utf-8"

    def handle(self) -> None:
        # A timeout on each read would let a client that drips bytes stay for ever.
        deadline = threading.Timer(HTTP_SECONDS, self._stop_reading)
        deadline.start()
        try:
            super().handle()
        finally:
            deadline.cancel()

    def _stop_reading(self) -> None:
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RD)

    def log_message(self, format: str, *args: Any) -> None:
        """Nothing: the request line holds the token."""

    def version_string(self) -> str:
        return "claude-notify"

    def send_response(self, code: int, message: str | None = None) -> None:
        super().send_response(code)  # without the message, which can quote the request
        for name, value in HEADERS.items():
            self.send_header(name, value)

    def _reply(self, form: Form | None) -> None:
        response = self.server.respond(self.path, self.headers, form)
        body = core.encode_text(response.page)
        self.send_response(response.status)
        self.send_header("Content-Type", "text/html; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        for name, value in response.headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self) -> None:
        self._reply(None)

    do_HEAD = do_GET

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if not length:
            self.send_error(411)
        elif not length.isdecimal() or "Transfer-Encoding" in self.headers:
            self.send_error(400)
        elif len(length) > 9 or int(length) > MAX_FORM_BYTES:
            self.send_error(413, explain=f"Nothing was sent: a form may have {MAX_FORM_BYTES:,} bytes. Go back.")
        elif len(body := self.rfile.read(int(length))) < int(length):
            self.send_error(408)
        else:
            self._reply(parse_qs(body.decode("utf-8", "replace")))


class PageServer(socketserver.ThreadingTCPServer):
    """Not http.server's own, which waits for a reverse DNS look-up before it listens."""

    daemon_threads = allow_reuse_address = True
    request_queue_size = 512

    def __init__(self, host: str, port: int, requests: Requests) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), PageHandler)
        self.requests = requests
        self.is_exposed = False

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(error := sys.exc_info()[1], OSError):
            core.log(f"the page failed: {type(error).__name__}")  # its message might hold the token

    def _is_admitted(self, headers: Message) -> bool:
        """Another Host, or a proxy's header, means a tunnel that we were not told of, or DNS rebinding."""
        is_forwarded = any(name in headers for name in ("Forwarded", "X-Forwarded-For", "X-Forwarded-Host"))
        with contextlib.suppress(ValueError):
            host = urlsplit("//" + headers.get("Host", "localhost")).hostname or ""
            if core.is_loopback(host) and not (self.is_exposed or is_forwarded):
                return True
        cookies = ";".join(headers.get_all("Cookie", [])).split(";")
        return any(same(cookie.strip(), f"{COOKIE}={cookie_for(passcode())}") for cookie in cookies)

    def respond(self, target: str, headers: Message, form: Form | None) -> PageResponse:
        """`form` is None for a GET, which never decides anything."""
        path, _, query_text = target.partition("?")
        query = parse_qs(query_text)
        token = typed_text(query, "id")
        verdict, request = self.requests.verdict(token), self.requests.find(token)
        name = typed_text(form or {}, "action") or path.rpartition("/")[2]  # a tunnel may put its own path in front
        action = next((action for action in Action if action.value == name), None)
        if not verdict or verdict.destination.app_id or not action or action not in verdict.actions:
            return PageResponse(404, document("zh", "404", *(paragraph(say(lang, "unknown")) for lang in ("zh", "en"))))
        if request and request.stage in (Stage.DECIDED, Stage.CLOSED):
            request = None
        if not self._is_admitted(headers) or "passcode" in (form or {}):
            response = admit(verdict.lang, form or {}, headers.get("X-Forwarded-Proto") == "https")
            if response.status == 303 and request and form and "key" in form:  # with what was typed, to confirm again
                return response._replace(status=200, page=request_page(request, action, form))
            return response._replace(headers=(*response.headers, ("Location", f"{action.value}?id={token}")))
        if form is not None:
            return submit_page(request, verdict, action, form, token)
        if request and "late" not in query and not request.look():
            return PageResponse(200, request_page(request, action, {}))
        verdict.ended.wait(CONFIRM_SECONDS)
        return outcome_page(verdict, action, was_late="late" in query)


class Pages:
    """A listener for each address that a session has asked for."""

    def __init__(self) -> None:
        self._listeners: dict[tuple[str, int], PageServer] = {}
        self._lock = threading.Lock()

    def _listen(self, address: Address, requests: Requests) -> PageServer:
        """Where any port will do, the last one is tried first, so that links outlive a server."""
        if address.port:
            return PageServer(address.host, address.port, requests)
        try:
            listener = PageServer(address.host, int(core.read_state(PORT_FILE)["port"]), requests)
        except (OSError, LookupError, TypeError, ValueError, OverflowError):
            listener = PageServer(address.host, 0, requests)
        core.write_state(PORT_FILE, {"port": listener.server_address[1]})
        return listener

    def open(self, address: Address, requests: Requests) -> str:
        """Where links should point."""
        with self._lock:
            if not (listener := self._listeners.get(address[:2])):
                try:
                    listener = self._listeners[address[:2]] = self._listen(address, requests)
                except (OSError, TypeError) as error:
                    raise Problem(
                        f"the page cannot listen on {address.host}, port {address.port} ({error}): "
                        "check CALLBACK_SERVER_HOST and CALLBACK_SERVER_PORT"
                    ) from None
                listener.is_exposed = address.is_exposed
                start_thread(listener.serve_forever, core.DAY)  # it ends with the process, so need not wake to check
            listener.is_exposed = listener.is_exposed or address.is_exposed  # a tunnel reaches all that is on its port
        return address.page(listener.server_address[1])

    def urls(self) -> list[str]:
        with self._lock:
            return [Address(host, 0, "").page(each.server_address[1]) for (host, _), each in self._listeners.items()]


# --- 8. Server --------------------------------------------------------------------------------------------------------

BOT_FOLDER = "claude_notify_bot"
FOLDER_WAS_NAMED = core.STATE / "folder-was-named"
TICK_SECONDS = 10
REGISTER_SECONDS = 4  # for waiting hooks to find a new server before it closes their cards
LINGER_SECONDS = 20  # after the last event, if nothing else keeps the server
CLOSING_SECONDS = 4  # for what is under way when the server leaves
MAX_PROJECTS = 50
MAX_MESSAGE_BYTES = 2 * core.MAX_EVENT_BYTES


def installed_version() -> list[float]:
    return [core.modified(Path(part)) for part in (core.SCRIPT, core.SERVER_SCRIPT, bot_folder() / "__init__.py")]


@contextlib.contextmanager
def no_upgrade() -> Iterator[None]:
    """install.py takes the same lock to replace our files."""
    with contextlib.ExitStack() as on_exit:
        with contextlib.suppress(OSError):
            core.lock(on_exit.enter_context(core.open_private(Path(core.START_LOCK), "ab")))
        yield


def with_word_of_the_folder(event: HookEvent) -> HookEvent:
    """For an app without the bot: its first card, and the terminal, say what to copy."""
    if event.name not in ("Stop", "PermissionRequest") or bot_folder().is_dir() or FOLDER_WAS_NAMED.exists():
        return event
    return event._replace(remarks=(say(event.settings.lang, "needs_folder", BOT_FOLDER, bot_folder()),))


def note_word_of_the_folder() -> None:
    core.write_state(FOLDER_WAS_NAMED, {})
    text = say("en", "needs_folder", BOT_FOLDER, bot_folder())
    core.write_state(Path(core.ALERT_FILE), {"fault": "sends cards without buttons", "text": text})


def is_newer(header: Json) -> bool:
    def version(text: object) -> list[int]:
        return [int(part) for part in re.findall("[0-9]{1,9}", string(text))]

    theirs = core.number(header.get("protocol")), version(header.get("version"))
    return theirs > (core.PROTOCOL, version(core.__version__))


def take_server_lock() -> IO[bytes]:
    """The server before us may be just leaving. Raises Problem if it stays."""
    file = core.open_private(core.STATE / "server.lock", "ab")
    patience = Deadline(time.time() + 2 * CLOSING_SECONDS)
    while not core.lock(file, wait=False):
        if not patience.left() or core.ask_server({"do": "status"}):
            raise Problem("the server is already running")
        time.sleep(0.02)
    return file


def bot_folder() -> Path:
    """Beside this file, or beside the file that it is a link to."""
    beside = Path(core.SERVER_SCRIPT).with_name(BOT_FOLDER)
    if beside.is_dir():
        return beside
    return Path(core.SERVER_SCRIPT).resolve().with_name(BOT_FOLDER)


def bot_class() -> type[Bot]:
    """The one place where this file reaches the bot. Raises Problem."""
    if not bot_folder().is_dir():
        raise Problem(say("en", "needs_folder", BOT_FOLDER, bot_folder()))
    sys.modules.setdefault("callback_server", sys.modules[__name__])  # or it would load a second copy of this file
    sys.path.insert(0, str(bot_folder().parent))
    try:
        from claude_notify_bot import Bot
    except Exception as error:
        raise Problem(f"{bot_folder()} is damaged, or of another version ({error!r}): copy it again") from None
    return Bot


class Server(socketserver.ThreadingUnixStreamServer):
    """Each connection has a thread, which sees its event through from beginning to end."""

    daemon_threads = True
    request_queue_size = 512

    def __init__(self) -> None:
        self._server_lock = take_server_lock()
        self._version, self._sandbox = installed_version(), core.sandbox_id()
        self._started = self._last_used = time.monotonic()
        self._lock, self._leaving = threading.Lock(), threading.Lock()
        self._unsaved = Counter()  # events that we have taken, and whose cards are not on disk yet
        self._under_way = Counter()
        self._pages = Pages()
        self._bot: Bot | None = None  # once an app is in use
        self._bridges: set[Peer] = set()
        self._clients: set[int] = set()  # the process ids of the Claude Codes that have spoken
        self._projects: dict[tuple[Path, core.NetworkSettings], Settings] = {}  # the latest last
        self.outbox = Outbox(self._note_sent)
        self.requests = Requests(self.outbox, self.page_for, self._unsaved)
        os.chdir(core.STATE)  # a socket's path may have only about 100 bytes
        os.umask(0o177)
        core.remove(core.SOCKET_NAME)
        super().__init__(core.SOCKET_NAME, socketserver.BaseRequestHandler)
        os.umask(0o077)
        self._socket_id = self._current_socket_id()
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # macOS starts at 256
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 8192)), hard))
        sys.setswitchinterval(0.001)  # so that one session's long text does not slow the others

    def _current_socket_id(self) -> int | None:
        try:
            return (core.STATE / core.SOCKET_NAME).stat().st_ino
        except OSError:
            return None

    # Destinations.

    def page_for(self, address: Address) -> str:
        return self._pages.open(address, self.requests)

    def _load_bot(self) -> Bot:
        """Raises Problem."""
        with self._lock:
            if not self._bot:
                with no_upgrade():
                    if installed_version() != self._version:
                        raise Problem("an upgrade is under way: try again")
                    self._bot = bot_class()(self.outbox, self.requests)
                self._renew_bridges()
            return self._bot

    def _renew_bridges(self) -> None:
        """Each connects again at once, with today's settings."""
        for peer in list(self._bridges):
            peer.hang_up()

    def note_settings(self, settings: Settings) -> None:
        with self._lock:
            self._projects.pop((settings.project, settings.network), None)
            self._projects[settings.project, settings.network] = settings
            if len(self._projects) > MAX_PROJECTS:
                del self._projects[next(iter(self._projects))]
        if settings.app:
            with contextlib.suppress(Problem):  # cards go out without the bot
                self._load_bot().note_settings(settings)

    def _note_sent(self, destination: Destination, result: Delivery) -> None:
        if self._bot:
            self._bot.note_sent(destination, result)

    def _adopt(self, candidates: list[Settings]) -> None:
        is_young = time.monotonic() < self._started + REGISTER_SECONDS
        self.outbox.adopt(candidates, "[!_]*.json" if is_young else "*.json")

    # Events.

    def _send_when_due(self, card: core.PendingCard) -> None:
        if self._bot:
            self._bot.send_when_due(card)
        elif card.hold():
            self.outbox.add(card.entry)

    def _take_bridge(self, event: HookEvent, peer: Peer, umask: int) -> None:
        self._bridges.add(peer)
        peer.tell(f"wait {20 * core.DAY} -")
        self._adopt([event.settings])
        if self._bot:
            self._bot.serve_bridge(event, peer, umask)
        else:
            peer.wait_until_gone()
        self._bridges.discard(peer)

    def _take_report(self, report: HookEvent, peer: Peer) -> None:
        if self._bot:
            self._bot.note_report(report)
        peer.dismiss()
        for request in self.requests.of_session(report.session):
            request.note_status(report.field("status"))

    def _send_plain_card(self, event: HookEvent) -> None:
        if card := core.prepare_card(event):
            start_thread(self._send_when_due, card)

    def _take_request(self, event: HookEvent, peer: Peer, token: str, seconds: float) -> None:
        request, is_new = self.requests.register(event, peer, token, seconds)

        def attend() -> None:
            try:
                request.attend(self._send_plain_card)
            finally:
                self.requests.forget(request)

        if is_new:
            start_thread(attend)
        request.listen_to(peer)

    def _has_card_of_its_own(self, event: HookEvent) -> bool:
        def has_request() -> bool:  # a subagent's dialog is hidden while we wait, so it cannot be the one
            return any(not each.event.field("agent_id") for each in self.requests.of_session(event.session))

        if event.field("notification_type") != "permission_prompt":
            return False
        if any(core.OUTBOX.glob(REQUEST_FILE.format("*"))):  # its hook may be on its way from the server before us
            return wait_until(has_request, self._started + REGISTER_SECONDS - time.monotonic())
        return has_request()

    def _take_card_event(self, event: HookEvent, peer: Peer) -> None:
        with self._under_way:
            with self._unsaved:
                peer.dismiss()
                if self._has_card_of_its_own(event):
                    core.log("no card: the permission request has its own", event)
                    return
                card = core.prepare_card(event)
            if card and event.remarks and not self._bot:
                note_word_of_the_folder()
            if card and card.is_held:
                start_thread(self._send_when_due, card)
            elif card:
                self._send_when_due(card)
            if self._bot:
                self._bot.after_event(event)
            self.outbox.wake(Outcome.BROKEN)  # the user may have mended it since
            self._adopt([event.settings])
            core.prune_state()

    def _take_envelope(self, envelope: Json, peer: Peer) -> None:
        event = core.parse_event(envelope)
        if event.name == "ModReport":
            self._take_report(event, peer)
            return
        self.note_settings(event.settings)
        if event.name == "ModBridge":
            self._take_bridge(event, peer, envelope["umask"])
            return
        self._clients.add(event.client.pid)
        if self._bot:
            event = self._bot.in_context(event, envelope["umask"])
        elif event.settings.app:
            event = with_word_of_the_folder(event)
        has_buttons = event.settings.destination and (self._bot or not event.settings.app)
        if (
            event.name == "PermissionRequest"
            and envelope["waits"]
            and has_buttons
            and (seconds := seconds_to_wait(event))
        ):
            self._take_request(event, peer, string(envelope.get("token")), seconds)
        else:
            self._take_card_event(event, peer)

    def _take_event(self, header: Json, peer: Peer) -> None:
        """A hook that gets no word at all starts the next server."""
        may_leave = header.get("protocol") != core.PROTOCOL or not self._has_replies()
        if may_leave and is_newer(header):
            script = os.fsdecode(bytes.fromhex(string(header.get("script"))))
            self.hand_over(os.path.join(os.path.dirname(script), "callback_server.py"), peer)
        if may_leave and installed_version() != self._version:
            self.hand_over(core.SERVER_SCRIPT, peer)
        if header.get("protocol") != core.PROTOCOL:
            peer.tell("work")
            return
        envelope = marshal.loads(peer.reader.read(min(header["size"], MAX_MESSAGE_BYTES)))
        if envelope["sandbox"] != self._sandbox:  # its processes and files are not those that we see
            peer.tell("work")
            return
        try:
            self._take_envelope(envelope, peer)
        except Exception as error:
            core.log(f"no card: {core.describe_error(error)}")
            peer.dismiss()

    # Orders from the command line, and from the server before us.

    def status(self) -> Json:
        events, now, senders = self._under_way.count, time.monotonic(), self.outbox.senders()
        sending = [each for sender in senders if not sender.failure for each in list(sender.entries) if each.due <= now]
        return {
            "protocol": core.PROTOCOL,
            "pid": os.getpid(),
            "waiting": len(self.requests.waiting()),
            "under_way": events + sum(each.notice.awaited or not core.muted_until() for each in sending),
            "pages": self._pages.urls(),
            **(self._bot.status() if self._bot else {"apps": {}, "bridges": [""] * len(self._bridges)}),
        }

    def take_sessions(self, order: Json) -> None:
        """From the server before us: they exist only in memory."""
        for session_id, fields in mapping(order.get("sessions")).items():
            settings = Settings(Path(fields["project"]), fields["environment"], fields["script"])
            self.note_settings(settings)
            if self._bot:
                self._bot.inherit(session_id, fields, settings)
            self._adopt([settings])

    def _obey(self, order: Json, peer: Peer) -> Json:
        name = order.get("do")
        if name == "stop":
            peer.tell_json(self.status())
            self.stop()
        if name == "listen":
            self.take_sessions(order)
        if name == "wake":
            self.outbox.wake()
        if name not in ("connect", "try_app", "sessions"):
            return self.status()
        settings = Settings(Path(order["project"]), order["environment"], order["script"])
        if name == "connect":
            self.note_settings(settings)
        if order.get("is_new_app"):  # sessions that were open before `setup` belong to it too
            self._renew_bridges()
        if name == "connect" and not settings.app:
            return {"page": self.page_for(Address.of(settings))}
        if name == "sessions" and not self._bot:
            return self.status()
        with self._under_way:
            return {**self._load_bot().obey(order, settings, peer), **self.status()}

    def finish_request(self, request: Any, client_address: Any) -> None:
        request.settimeout(core.START_SECONDS)
        with request.makefile("rb") as reader:
            peer, header = Peer(request, reader), core.parse_object(reader.readline(MAX_MESSAGE_BYTES))
            if not header or self._leaving.locked():
                return
            if header.get("do") != "status":
                self._last_used = time.monotonic()
            if header.get("do") == "event":
                self._take_event(header, peer)
                return
            try:
                peer.tell_json(self._obey(header, peer))
            except Problem as problem:
                peer.tell_json({"error": str(problem)})

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(error := sys.exc_info()[1], (OSError, EOFError)):
            core.log(f"the server could not serve a hook: {type(error).__name__}")  # its message might hold a key

    # Its lifetime.

    def _has_replies(self) -> bool:
        return self._bot is not None and self._bot.has_replies()

    def _stop_listening(self) -> None:
        self._leaving.acquire()  # for good: a second caller waits here for the end of the process
        if self._current_socket_id() == self._socket_id:
            core.remove(core.STATE / core.SOCKET_NAME)

    def _exit(self) -> NoReturn:
        if self._bot:
            self._bot.leave()
        os._exit(0)

    def _finish_sends(self) -> None:
        """And begin no other, so that the next server neither loses a card nor repeats one."""
        patience = Deadline(time.time() + CLOSING_SECONDS)
        wait_until(lambda: not self._unsaved.count, patience.left())
        for sender in self.outbox.senders():
            sender.sending.acquire(timeout=patience.left())

    def hand_over(self, script: str, caller: Peer | None = None) -> NoReturn:
        """Start a successor, and tell it our sessions. Hooks and bridges find it by themselves."""
        with no_upgrade():  # nor does any hook start a server meanwhile
            self._stop_listening()
            if caller:
                caller.hang_up()
            self._finish_sends()
            sessions = self._bot.for_successor() if self._bot else {}
            with contextlib.suppress(OSError):
                reader, writer = os.pipe()
                core.spawn_server(script, {0: reader})
                os.close(reader)
                with open(writer, "wb") as pipe:
                    pipe.write(json.dumps({"do": "listen", "sessions": sessions}).encode())
            self._exit()

    def leave(self) -> NoReturn:
        """Hooks that wait start the next server, as they do after a kill."""
        self._stop_listening()
        self._finish_sends()
        self._exit()

    def stop(self) -> NoReturn:
        """Leave waiting requests to the terminal, and tell those who wait for a reply to run."""
        self._stop_listening()
        for peer in list(self._bridges):
            peer.tell("done")
        for request in self.requests.waiting():
            request.close(Ending.STOPPED)
        if self._bot:
            self._bot.say_last_words()

        def is_done() -> bool:
            is_sending = any(sender.entries and not sender.failure for sender in self.outbox.senders())
            return not self.requests.all() and not is_sending

        wait_until(is_done, CLOSING_SECONDS)
        self._finish_sends()
        self._exit()

    def _is_needed(self) -> bool:
        if time.monotonic() < self._last_used + LINGER_SECONDS or core.age(core.MARKS / core.LAST_CARD) < core.DAY:
            return True
        if self._under_way.count or self.requests.all() or self.outbox.entries():
            return True
        if any(record.get("held") for record in map(core.read_state, core.OUTBOX.glob("*.json"))):
            return True
        return bool(self._bridges or self._clients or (self._bot and self._bot.is_needed()))

    def _tidy(self) -> None:
        if self._bot:
            self._bot.tidy()
        self._clients -= {pid for pid in list(self._clients) if not pid or not core.is_alive(pid)}
        with self._lock:
            projects = list(self._projects.values())[::-1]
        if self.outbox.entries() or any(core.OUTBOX.glob("*.json")):  # the user may have mended their settings
            self._adopt([settings.reread() for settings in projects])

    def run(self, *, leaves_when_idle: bool) -> NoReturn:
        signal.signal(signal.SIGINT, lambda *_: start_thread(self.stop))
        signal.signal(signal.SIGTERM, lambda *_: start_thread(self.leave))
        start_thread(self.serve_forever, core.DAY)  # it ends with the process, so need not wake to check
        time.sleep(min(REGISTER_SECONDS, TICK_SECONDS))
        while True:
            if self._current_socket_id() != self._socket_id:  # the state folder was deleted: nobody can reach us
                self._stop_listening()
                self._exit()
            if installed_version() != self._version and not self._has_replies():
                self.hand_over(core.SERVER_SCRIPT)
            run_logged(self._tidy)
            if leaves_when_idle and not self._is_needed():
                self.leave()
            time.sleep(TICK_SECONDS)


# --- 9. Plugin --------------------------------------------------------------------------------------------------------

OLDEST_CLIENT_WITH_PLUGINS = (2, 1, 157)
MANIFEST = {
    "name": core.PLUGIN_NAME,
    "version": core.__version__,
    "description": "claude-notify: Feishu/Lark cards when Claude needs you, and your replies from the phone",
    "author": {"name": "claude-notify"},
}


def plugin_files(hooks: dict[str, Json]) -> dict[Path, str]:
    registered: Json = {"hooks": {event: [{"hooks": [entry]}] for event, entry in hooks.items()}}
    files = {core.PLUGIN / ".claude-plugin" / "plugin.json": json.dumps(MANIFEST, indent=2) + "\n"}
    with contextlib.suppress(Problem):  # without the bot there is no mod
        files[core.PLUGIN / "hooks" / "register.js"] = bot_class().mod_text()
        registered["modules"] = ["./register.js"]
    return {**files, core.PLUGIN_HOOKS: json.dumps(registered, indent=2) + "\n"}


def find_program(name: str, environment: Mapping[str, str]) -> str:
    """As a session would find it, but never in a folder that its PATH names relatively."""
    import shutil

    folders = filter(os.path.isabs, environment.get("PATH", os.defpath).split(os.pathsep))
    return shutil.which(os.path.expanduser(name), path=os.pathsep.join(folders)) or ""


def claude_program(command: str, environment: Mapping[str, str]) -> list[str]:
    """CLAUDE_COMMAND is a program's path, or a program with arguments. [] if there is no such program."""
    import shlex

    if program := find_program(command, environment):
        return [program]
    with contextlib.suppress(ValueError):
        name, *arguments = shlex.split(command)
        if program := find_program(name, environment):
            return [program, *arguments]
    return []


def client_version(settings: Settings) -> tuple[int, ...] | None:
    """None if there is no Claude Code to ask."""
    import subprocess

    if not (program := claude_program(settings["CLAUDE_COMMAND"], os.environ)):
        return None
    try:
        done = subprocess.run([*program, "--version"], stdin=subprocess.DEVNULL, capture_output=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired):
        return None
    if found := re.match(rb"\s*([0-9]+)\.([0-9]+)\.([0-9]+)", done.stdout):
        return tuple(map(int, found.groups()))
    return None


# --- 10. App set-up ---------------------------------------------------------------------------------------------------


def server_connection() -> Any:
    """To a server that is started if need be, and is of this version or a later one."""
    envelope = core.new_envelope(core.encode({"hook_event_name": "ModReport"}), time.time(), "")
    if core.forward(envelope, may_start=True) == b"done" and (connection := core.connect_to_server()):
        return connection
    if core.ask_server({"do": "status"}):
        raise Problem(f"the running server is in another container. To end it: python3 {core.SERVER_SCRIPT} stop")
    raise Problem(f"the server did not start: run python3 {core.SERVER_SCRIPT} to see why")


def order_for(name: str, settings: Settings) -> Json:
    environment = dict(settings.environment)
    return {"do": name, "project": str(settings.project), "environment": environment, "script": settings.script}


def answers_to(name: str, settings: Settings, **fields: object) -> Iterator[Json]:
    """The server's lines in answer to an order. Raises Problem for one that tells of an error."""
    order = {"protocol": core.PROTOCOL, **order_for(name, settings), **fields}
    with socket.socket(fileno=server_connection().detach()) as connection, connection.makefile("rb") as reader:
        connection.settimeout(None)
        connection.sendall(json.dumps(order).encode() + b"\n")
        for answer in map(core.parse_object, reader):
            if "error" in answer:
                raise Problem(answer["error"])
            yield answer
    raise Problem("The server has stopped. Try again")


# --- 11. Command line -------------------------------------------------------------------------------------------------


def client_lacks_plugins() -> bool:
    version = client_version(Settings(core.HOME))
    return version is not None and version < OLDEST_CLIENT_WITH_PLUGINS


def write_plugin(hooks: dict[str, Json]) -> bool:
    """Whether anything had to change."""
    has_changed = False
    for path, text in plugin_files(hooks).items():
        if not path.is_file() or path.read_bytes() != text.encode():
            core.write_atomically(path, text.encode())
            has_changed = True
    return has_changed


def write_launcher() -> None:
    import shlex
    import shutil

    is_on_path = core.LAUNCHER.parent in map(Path, os.get_exec_path())
    is_taken = os.path.lexists(core.LAUNCHER) or shutil.which(core.LAUNCHER.name)
    if core.INSTALLED_BY_PIP or not is_on_path or (is_taken and not core.is_our_launcher()):
        return
    command = shlex.join(["python3", "-I", "-c", core.RUN_CACHED, core.SCRIPT])
    content = core.LAUNCHER_HEAD + os.fsencode(f'exec {command} "$@"\n')
    core.LAUNCHER.parent.mkdir(parents=True, exist_ok=True)
    if not is_taken or core.LAUNCHER.read_bytes() != content:
        core.write_atomically(core.LAUNCHER, content, 0o755)
    print(f"The command claude-notify is in {core.LAUNCHER.parent}.")


def check_page(settings: Settings) -> str:
    """`doctor` is the only command that shows the passcode."""
    page = next(answers_to("connect", settings))["page"]
    reach = "on this computer only" if Address.of(settings).links_are_local else "wherever that can be reached"
    return f"links point to {page}, and open {reach}. Passcode: {passcode()}"


def checks(settings: Settings) -> dict[str, Callable[[], str]]:
    """For `doctor`."""
    if settings.app:
        return bot_class().checks(settings)
    return {"Buttons": lambda: check_page(settings)}


def connect_app(options: Json) -> None:
    bot_class().setup_app(options)


def list_sessions(settings: Settings) -> str:
    return bot_class().status_text(settings)


def with_buttons(event: HookEvent, notice: Notice) -> Notice:
    """For --dry-run."""
    if event.name != "PermissionRequest" or not seconds_to_wait(event):
        return notice
    if event.settings.app:
        return bot_class().request_notice(event)
    address = Address.of(event.settings)
    return with_links(event, address.page(address.port or 80), "dry-run")


def serve_on_demand() -> NoReturn:
    """Its stdin holds the sessions of the server before it, if that is who started it."""
    inheritance = core.parse_object(sys.stdin.buffer.read())
    try:
        server = Server()
    except (Problem, OSError) as problem:
        if not (inheritance and core.ask_server(inheritance)):  # a hook's server may have been quicker
            core.log(f"the server cannot start: {problem}")
        sys.exit(1)
    os.dup2(2, 1)  # closes the pipe on which the hook waits for us
    run_logged(lambda: server.take_sessions(inheritance))
    server.run(leaves_when_idle=True)


def serve_in_foreground() -> NoReturn:
    settings = Settings(Path.cwd())
    server = Server()
    server.note_settings(settings)
    if settings.app:
        print(f"Listening to {settings.app}. Ctrl-C stops the server.", flush=True)
    else:
        print(f"Links point to {server.page_for(Address.of(settings))}. Ctrl-C stops the server.", flush=True)
    server.run(leaves_when_idle=False)


def print_status(order: str) -> None:
    if not (status := core.ask_server({"do": order})):
        print("Not running. The hook starts the server when it is needed.")
    elif order == "stop":
        print(f"Stopped: pid {status['pid']}, {status['waiting']} waiting")
    else:
        apps = [
            f"{name} connected" if app["up"] else f"{name} not connected {app['problem']}".strip()
            for name, app in status["apps"].items()
        ]
        print(f"Running: pid {status['pid']}", f"{status['waiting']} waiting", *status["pages"], *apps, sep=", ")


def main(arguments: list[str]) -> int:
    commands: dict[str, Callable[[], None]] = {
        "": serve_in_foreground,
        "status": functools.partial(print_status, "status"),
        "stop": functools.partial(print_status, "stop"),
        "--on-demand": serve_on_demand,  # not for users
    }
    if not (command := commands.get(" ".join(arguments))):
        print("usage: callback_server.py [status|stop]\nWith no argument, runs the server in the foreground.")
        return int(arguments not in (["-h"], ["--help"]))
    try:
        command()
    except (Problem, OSError) as problem:
        print(problem, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
