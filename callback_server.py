#!/usr/bin/env python3
"""claude-notify's server: the one process that holds, watches and sends for every session.

A hook starts it when needed. By hand: `callback_server.py [status|stop]`.
Each section uses only those above it:

     1. Wording           of buttons, grants and the page
     2. Connections       threads, and the hooks and commands that are connected to our socket
     3. Decisions         what a request offers, and what each choice tells Claude Code
     4. Buttons           a card whose buttons open the page
     5. Requests          from HELD to CLOSED
     6. Web page          what a webhook card's buttons open
     7. Dispatch          where each event and order goes; the bot, if there is an app
     8. Lifetime          the socket, leaving, and the next server
     9. Plugin            the files that `install` writes for Claude Code
    10. Command line      this file's own, and its part of claude_notify.py's
"""

from __future__ import annotations

import contextlib
import functools
import hmac
import html
import json
import marshal
import os
import re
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
from typing import IO, TYPE_CHECKING, Any, NamedTuple, NoReturn
from urllib.parse import parse_qs, urlsplit

sys.path.append(os.path.dirname(os.path.abspath(__file__)))  # `python3 -I` leaves our own folder out

import claude_notify as core
from claude_notify import (
    SERVER_LOCK,
    Block,
    BlockKind,
    Deadline,
    Delivery,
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
    "approve_edit": ("批准", "Approve"),
    "refuse_edit": ("拒绝", "Deny"),
    "always_allow": ("始终允许", "Always allow"),
    "refuse": ("拒绝运行", "Deny"),
    "refuse_and_stop": ("拒绝并中断", "Deny and interrupt"),
    "answer": ("回答", "Answer"),
    "decline": ("不回答", "Decline to answer"),
    "approve_plan": ("批准计划", "Approve the plan"),
    "revise_plan": ("退回修改", "Send back with feedback"),
    "accept_edits": ("批准，并自动接受所有编辑", "Approve, and accept all edits"),
    "switch_mode": ("批准，并切换到{}", "Approve, and switch to {}"),
    "grants": ("「{}」还会：", '"{}" will also:'),
    "grant_rules": ("以后不再询问 {}", "stop asking about {}"),
    "wildcard": ("，其中 * 匹配任意内容", ", where * matches anything"),
    "grant_folders": ("允许访问目录 {}", "give access to the folder {}"),
    "grant_mode": ("把权限模式切换为「{}」", 'change the permission mode to "{}"'),
    "edits_unasked": ("：文件编辑和 rm、mv 等文件命令都不再询问", ": edits, and file commands such as rm, run unasked"),
    "auto_decides": ("：Claude Code 自行判断哪些操作不用询问", ": Claude Code judges for itself what runs unasked"),
    "other_grant": ("应用这项更改：{}", "apply this change: {}"),
    "for_session": ("（仅本次会话）", " (this session only)"),
    "for_project": ("（本项目，写入 .claude/settings.local.json）", " (this project, in .claude/settings.local.json)"),
    "for_team": ("（本项目的所有人，写入 .claude/settings.json）", " (everyone here, in .claude/settings.json)"),
    "for_user": ("（你的所有项目）", " (all your projects)"),
    "mode_after_plan": (
        "「批准计划」之后的权限模式是「手动审批」：每次编辑都会询问。",
        'After "Approve the plan", the permission mode is "manual": each edit is asked about.',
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
    "auto_tab": ("自动模式", "Auto mode"),
    "see_grants": ("先看它还会授予什么 ↓", "See what it grants ↓"),
    "question_number": ("第 {} 题，共 {} 题", "Question {} of {}"),
    "none_of_these": ("都不选", "None of these"),
    "own_words": ("或者自己写", "Or in your own words"),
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
    "waits_elsewhere": ("另一个会话在等你：{}", "Another session waits for you: {}"),
    "needs_folder": (
        "要在聊天里批准和回复，请把 {} 文件夹复制到 {} 里",
        "For `status`, and buttons and replies in the chat, copy the folder {} into {}",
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
}
say = functools.partial(core.say, wording=WORDING)
# As the terminal names them.
MODE_NAMES = {
    "default": ("手动审批", "manual mode"),
    "manual": ("手动审批", "manual mode"),
    "acceptEdits": ("自动接受编辑", "accept edits"),
    "plan": ("计划模式", "plan mode"),
    "auto": ("自动模式", "auto mode"),
    "dontAsk": ("不询问", "don't ask"),
    "bypassPermissions": ("跳过权限检查", "bypass permissions"),
}


def mode_name(mode: str, lang: str) -> str:
    if mode in MODE_NAMES:
        return core.say(lang, mode, wording=MODE_NAMES)
    return core.short_line(mode, 30)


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

    def has_left(self) -> bool:
        """As a hook does that has given up on a frozen server."""
        self._connection.settimeout(0)
        try:
            return not self._connection.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        finally:
            self._connection.settimeout(None)

    def wait_until_gone(self) -> None:
        for _ in self.lines():
            pass

    def dismiss(self) -> None:
        self.tell("done")
        self.hang_up()

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)


class Terminals:
    """The bridges of the open Claude Codes. The one in use shows a line about sessions whose cards are held for it."""

    def __init__(self) -> None:
        self.bridges: dict[Peer, int] = {}  # each with the process id of its Claude Code
        self._waiting: dict[core.Desk, HookEvent] = {}
        self._lines: dict[Peer, str] = {}
        self._title = functools.lru_cache(maxsize=50)(core.session_name)
        self._is_showing = False
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def holding(self, desk: core.Desk, event: HookEvent) -> Iterator[None]:
        with self._lock:
            self._waiting[desk] = event
            if not self._is_showing:
                self._is_showing = True
                start_thread(self._keep_showing)
        try:
            yield
        finally:
            del self._waiting[desk]

    def _line(self, pid: int) -> str:
        events = [event for desk, event in list(self._waiting.items()) if desk.elsewhere == pid]
        if not events:
            return ""
        names = [
            f"{core.project_name(each.settings.project)} · {self._title(each.transcript, each.session)}"
            for each in events
        ]
        return say(events[0].settings.lang, "waits_elsewhere", core.listing(list(dict.fromkeys(names)), 2))

    def _keep_showing(self) -> None:
        self._title.cache_clear()
        while True:
            time.sleep(core.POLL_SECONDS)
            lines = {peer: self._line(pid) for peer, pid in list(self.bridges.items())}
            for peer, line in lines.items():
                if line != self._lines.get(peer, ""):
                    peer.tell("print " + json.dumps({"id": "", "do": "status", "text": line}))
            self._lines = lines
            with self._lock:
                if not (self._waiting or any(lines.values())):
                    self._is_showing = False
                    return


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
    # Each of these switches to the mode that it names, so that an older card's button cannot grant another.
    AUTO = "auto"
    MANUAL = "default"
    EDITS = "acceptEdits"
    PLAN = "plan"
    DENY = "deny"
    INTERRUPT = "interrupt"

    @property
    def approves(self) -> bool:
        return self not in (Action.DENY, Action.INTERRUPT)


def is_plan(fields: Json) -> bool:
    return fields.get("tool_name") == "ExitPlanMode"


def mode_change(mode: str) -> Json:
    return {"type": "setMode", "mode": mode, "destination": "session"}


def grants_of(event: HookEvent) -> dict[Action, list[Json]]:
    """For each way of approving that gives more than this one call, what it applies."""
    if core.questions_of(event.fields):
        return {}
    suggestions = mappings(event.fields.get("permission_suggestions"))
    if is_plan(event.fields):
        suggestions = [mode_change("acceptEdits")]
    grants = {Action.ALWAYS: suggestions} if suggestions else {}
    for mode in event.modes:
        if [mode_change(mode)] not in grants.values():
            grants[Action(mode)] = [mode_change(mode)]
    return grants


def auto_mode_mark(project: Path) -> Path:
    """It exists once a session of that project has been seen in auto mode."""
    return core.STATE / "auto-mode" / core.digest(str(project))


def settings_layers(project: Path, options: list[str]) -> list[Json]:
    """All of Claude Code's settings that apply to a session with these options."""
    layers = [core.read_state(path) for path in core.claude_settings_files(project) if path.is_file()]
    for option, value in zip(options, [*options[1:], ""]):
        if option.partition("=")[0] == "--settings":
            given = option.partition("=")[2] or value
            layers.append(core.parse_object(core.encode_text(given)) or core.read_state(project / given))
    return layers


def may_offer_auto(project: Path, options: list[str]) -> bool:
    """A hook's change of mode ignores disableAutoMode, and nothing tells whether the terminal would offer it."""
    if core.LOST_ARGUMENT in options and "--settings" in " ".join(options):
        return False
    if not auto_mode_mark(project).exists():
        return False
    layers = settings_layers(project, options)
    return not any(
        each.get("disableAutoMode") for layer in layers for each in (layer, mapping(layer.get("permissions")))
    )


def with_auto_mode(event: HookEvent) -> HookEvent:
    """A request offers it where the terminal would."""
    is_pointless = event.field("permission_mode") == "auto" or event.field("agent_id")
    if is_pointless or not may_offer_auto(event.settings.project, event.arguments.split(core.NEXT_ARGUMENT)):
        return event._replace(modes=tuple(mode for mode in event.modes if mode != "auto"))
    return event._replace(modes=tuple(dict.fromkeys(["auto", *event.modes])))


def grant_label(grants: list[Json], lang: str) -> str:
    modes = [string(grant.get("mode")) for grant in grants if grant.get("type") == "setMode"]
    if modes == ["acceptEdits"]:
        return say(lang, "accept_edits")
    if modes:
        return say(lang, "switch_mode", mode_name(modes[-1], lang))
    return say(lang, "always_allow")


def offered_actions(event: HookEvent) -> dict[Action, str]:
    """Each with its label."""
    fields, lang = event.fields, event.settings.lang
    allow, deny = "approve", "refuse"
    if core.questions_of(fields):
        allow, deny = "answer", "decline"
    elif is_plan(fields):
        allow, deny = "approve_plan", "revise_plan"
    elif fields.get("tool_name") in core.EDITING_TOOLS:
        allow, deny = "approve_edit", "refuse_edit"
    return {
        Action.ALLOW: say(lang, allow),
        **{action: grant_label(grants, lang) for action, grants in grants_of(event).items()},
        Action.DENY: say(lang, deny),
        Action.INTERRUPT: say(lang, "refuse_and_stop"),
    }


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
        grant = say(lang, "grant_mode", mode_name(string(suggestion.get("mode")), lang))
        if suggestion.get("mode") == "acceptEdits":
            grant += say(lang, "edits_unasked")
        if suggestion.get("mode") == "auto":
            grant += say(lang, "auto_decides")
    else:
        return say(lang, "other_grant", core.encode(suggestion).decode())
    return grant + say(lang, scope)


def grant_blocks(event: HookEvent) -> dict[Action, Block]:
    """What each way of approving gives beyond this one call."""
    lang, blocks = event.settings.lang, {}
    if is_plan(event.fields):
        blocks[Action.ALLOW] = plain(say(lang, "mode_after_plan"))
    for action, grants in grants_of(event).items():
        lines = [
            say(lang, "grants", grant_label(grants, lang)),
            *(f"• {describe_grant(each, lang)}" for each in grants),
        ]
        blocks[action] = plain("\n".join(lines))
    return blocks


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


def decision_for(event: HookEvent, action: Action, form: Form) -> Json:
    """What an offered action tells Claude Code."""
    fields = event.fields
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
    if grants := grants_of(event).get(action):
        decision["updatedPermissions"] = grants
    return decision


def hook_output(decision: Json) -> str:
    return json.dumps({"hookSpecificOutput": {"hookEventName": "PermissionRequest", "decision": decision}})


def form_digest(action: Action, form: Form) -> str:
    """The same for a form that is sent twice."""
    return core.digest(action, sorted(item for item in form.items() if item[0] != "action"))


class Choice(NamedTuple):
    """What the user chose, and the words that went with it."""

    action: Action
    words: list[str]
    form_digest: str

    @classmethod
    def of(cls, fields: Json, action: Action, form: Form) -> Choice:
        words = []
        if action is Action.ALLOW:
            words = list(chosen_answers(core.questions_of(fields), form).values())
        if action is Action.DENY and typed_text(form, "reason"):
            words = [typed_text(form, "reason")]
        return cls(action, words, form_digest(action, form))


# --- 4. Buttons -------------------------------------------------------------------------------------------------------


def button(label: str, behavior: Json, style: str = "default") -> Json:
    return {"tag": "button", "type": style, "text": core.plain_text(label), "behaviors": [behavior]}


def action_style(action: Action) -> str:
    if action is Action.ALLOW:
        return "primary_filled"
    return "default" if action.approves else "danger"


def button_rows(buttons: list[Json]) -> list[Json]:
    """One element that holds them, or none."""
    if len(buttons) < 2:
        return buttons
    columns = [{"tag": "column", "width": "auto", "elements": [each]} for each in buttons]
    return [{"tag": "column_set", "flex_mode": "flow", "columns": columns}]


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
    notice = core.permission_notice(event, list(grant_blocks(event).values()), " ".join(notes))
    links, buttons = [], []
    for action, label in offered_actions(event).items():
        url = f"{page}/{action.value}?id={token}"
        links.append((action.value, label, url))
        buttons.append(button(label, {"type": "open_url", "default_url": url}, action_style(action)))
    return notice._replace(cut_note=say(lang, "cut"), buttons=tuple(links), controls=tuple(button_rows(buttons)))


# --- 5. Requests ------------------------------------------------------------------------------------------------------

CONFIRM_SECONDS = 3  # for a hook to say that it has printed a decision
SIGN_SECONDS = 1.0  # after a hook has been ended, for Claude Code to record why
HIDDEN_DIALOG_SECONDS = 120  # for a subagent, where no keystroke can tell that the user is back
KEYSTROKE_SECONDS = 8  # Linux does not move a terminal's access time more often
REQUEST_FILE = "_request-{}.json"
VERDICTS = core.STATE / "verdicts"
MAX_VERDICTS = 2000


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
        if desk.is_here():
            return 0
        if not desk.terminal:
            return min(seconds, HIDDEN_DIALOG_SECONDS)
    return seconds


class Verdict:
    """A request's stage, and its transitions. It outlives the request by a day, on disk, for late clicks."""

    def __init__(self, lang: str, actions: dict[Action, str], app: str) -> None:
        self.lang, self.actions = lang, actions
        self.app = app  # the fingerprint of the app whose chat has the card; "" for the page
        self.stage = Stage.HELD
        self.choice: Choice | None = None
        self.ending: Ending | None = None
        self.if_confirmed = Ending.ANSWERED

    @property
    def is_open(self) -> bool:
        return self.stage in (Stage.HELD, Stage.SHOWN)

    def show(self) -> None:
        if self.stage is Stage.HELD:
            self.stage = Stage.SHOWN

    def decide(self, choice: Choice, *, is_unsure: bool) -> bool:
        """False if this is not the first answer."""
        if not self.is_open:
            return False
        self.stage, self.choice = Stage.DECIDED, choice
        if is_unsure:
            self.if_confirmed = Ending.UNSURE
        return True

    def close(self, ending: Ending) -> bool:
        """False if it had ended already."""
        if self.stage is Stage.CLOSED:
            return False
        self.stage, self.ending = Stage.CLOSED, ending
        return True

    def describe(self) -> str:
        label = self.choice and self.actions[self.choice.action]
        return say(self.lang, ENDING_WORDS[self.ending], label)


def store_verdict(token: str, verdict: Verdict) -> None:
    """A decision is stored as if it were confirmed: if it was not, its hook comes back, and the record goes."""
    record: Json = {"lang": verdict.lang, "actions": verdict.actions, "app": verdict.app, "at": time.time()}
    record["ending"] = (verdict.ending or verdict.if_confirmed).name
    if choice := verdict.choice:
        record["choice"] = choice._replace(words=[core.mask(words) for words in choice.words])
    core.write_state(VERDICTS / core.digest(token), record)


def stored_verdict(token: str) -> Verdict | None:
    record = core.read_state(VERDICTS / core.digest(token))
    if time.time() > core.number(record.get("at")) + core.DAY:
        return None
    try:
        actions = {Action(name): label for name, label in record["actions"].items()}
        verdict = Verdict(record["lang"], actions, record["app"])
        if "choice" in record:
            action, words, form_digest = record["choice"]
            verdict.decide(Choice(Action(action), words, form_digest), is_unsure=False)
        verdict.close(Ending[record["ending"]])
    except (LookupError, TypeError, ValueError, AttributeError):
        return None
    return verdict


class RequestRecord:
    """What is owed if the server and the hook both die. The token itself must not reach the disk."""

    def __init__(self, event: HookEvent, token: str, watch: core.Watch) -> None:
        path = core.OUTBOX / REQUEST_FILE.format(core.digest(token))
        self.file = core.OutboxFile(path, "r+b" if path.exists() else "x+b")
        self.earlier = self.file.read()  # what the server before us wrote
        self.key = string(mapping(self.earlier.get("notice")).get("key")) or secrets.token_hex(12)
        assert event.settings.destination
        self._event, self._has_plain_card = event, False
        self._entry = OutboxEntry(core.bare_notice(event)._replace(key=self.key), event.settings.destination, self.file)
        self._entry.fired, self._entry.watch = event.fired, watch
        self._entry.project = core.project_digest(event.settings)
        core.remove(VERDICTS / core.digest(token))

    def owe_bare_card(self) -> None:
        """Enough for the moment until the card with buttons is out, and it costs no second search for secrets."""
        self._entry.store()

    def owe_plain_card(self) -> None:
        if not self._has_plain_card and (notice := core.plan_request(self._event).notice):
            self._entry.notice, self._has_plain_card = notice._replace(key=self.key), True
        self._entry.store()

    def owe_nothing(self) -> None:
        """A webhook cannot tell a second post from a new card, so the next server must not send one."""
        self.file.write(core.encode({**self._entry.record(), "is_shown": True}))


class Signs:
    """What shows that a request was settled at the desk."""

    def __init__(self, event: HookEvent) -> None:
        self._event = event
        self._statuses: list[str] = []  # of its session since it began
        self.hides_dialog = event.is_attended and bool(event.field("agent_id"))
        self.desk = core.Desk(event)
        if self.hides_dialog:
            self._notice_next_keystroke()
        self.keystroke = self.desk.last_keystroke() or 0
        self.watch = core.RequestWatch(event, dialog_is_hidden=bool(event.field("agent_id")))

    def _notice_next_keystroke(self) -> None:
        """Make the terminal's access time old enough to move."""
        with contextlib.suppress(OSError):
            status = os.stat(self.desk.terminal)
            if status.st_atime > time.time() - KEYSTROKE_SECONDS:
                os.utime(self.desk.terminal, (time.time() - KEYSTROKE_SECONDS, status.st_mtime))

    def has_hung_up(self) -> bool:
        return bool(self.desk.terminal) and self.desk.last_keystroke() is None

    def note_status(self, status: str) -> None:
        """The mod tells at once when a dialog has opened, and when none is open any more."""
        if status and not self._event.field("agent_id"):  # a subagent's dialog is not among them while we wait
            self._statuses.append(status)

    def dialog_has_closed(self) -> bool:
        return ("waiting" in self._statuses and self._statuses[-1] != "waiting") or self.watch.answered()

    def key_was_pressed(self) -> bool:
        return (self.desk.last_keystroke() or 0) > self.keystroke

    def yes_leaves_sign(self) -> bool:
        """While a second dialog keeps the session "waiting", most tools leave no sign of a "Yes" until they finish."""
        return self._event.field("tool_name") in ("Bash", "Write") and not self._event.field("agent_id")


class RequestEntry(OutboxEntry):
    """A card with buttons. It has no file: its request's record stands for it."""

    def __init__(self, view: View, notice: Notice) -> None:
        super().__init__(notice, view.destination)
        self._view = view
        self.project = core.project_digest(view.request.event.settings)
        self.finished = threading.Event()

    def is_wanted(self) -> bool:
        return not self._view.request.look()

    def attempt(self) -> Delivery:
        view = self._view
        attempt = core.Attempt(self.patience(), view.request.record.owe_nothing, view.for_audit)
        result = core.send(self.notice, self.destination, attempt)
        if result.outcome is not Outcome.SENT and not view.was_told:
            view.request.record.owe_plain_card()
        return result

    def is_final(self, result: Delivery) -> bool:
        return super().is_final(result) or result.outcome in (Outcome.BROKEN, Outcome.REFUSED)

    def finish(self, result: Delivery) -> None:
        try:
            self._view.request.note_delivery(result)
        finally:
            self.finished.set()


class View:
    """A request's card with links to the page. The bot has a subclass for the chat. The request's lock guards it."""

    def __init__(self, request: Request, requests: Requests) -> None:
        assert request.event.settings.destination
        self.request, self.destination = request, request.event.settings.destination
        self.was_told = False  # whether the user has any message about it
        self.is_undeliverable = False
        self.is_wanted_now = False  # whatever would hold it
        self._requests = requests
        self._entry: RequestEntry | None = None

    def notice(self) -> Notice:
        event = self.request.event
        return with_links(event, self._requests.page_for(Address.of(event.settings)), self.request.token)

    def for_audit(self, notice: Notice) -> Notice:
        return core.for_audit(notice)

    def send(self, notice: Notice) -> None:
        notice = notice._replace(key=self.request.record.key, awaited=notice.awaited or self.is_wanted_now)
        self._entry = RequestEntry(self, notice)
        self._requests.outbox.add(self._entry)

    def resume(self, record: Json) -> None:
        """Take up the card that an earlier server sent."""
        self.notice()  # which opens the page
        self.was_told = True

    def note_delivery(self, result: Delivery) -> None:
        self.was_told = self.was_told or result.outcome is Outcome.SENT
        if result.outcome is not Outcome.WITHDRAWN:
            self.is_undeliverable = not (self.was_told or result.may_have_arrived)

    def note_decision(self) -> None:
        """Before the hook hears of it. A webhook's card cannot be changed."""

    def await_delivery(self) -> None:
        if self._entry and not self._entry.finished.is_set():
            self._requests.outbox.wake()
            self._entry.finished.wait()

    def close(self) -> None:
        self.request.record.file.discard()


class Request:
    """A permission request that hooks wait on. Only `decide` ever approves."""

    def __init__(self, event: HookEvent, token: str, seconds: float, requests: Requests) -> None:
        self.event, self.token = event, token
        app, lang = event.settings.app, event.settings.lang
        self.verdict = Verdict(lang, offered_actions(event), core.fingerprint(app) if app else "")
        self.is_being_stopped = False
        self.lock = threading.RLock()
        self.changed, self.ended = threading.Event(), threading.Event()
        self._requests = requests
        self._deadline = Deadline(event.fired + seconds)
        self._hooks: list[Peer] = []
        self._signs = Signs(event)
        self.view = requests.chat_view(self, requests) if app else View(self, requests)

    @functools.cached_property
    def record(self) -> RequestRecord:
        return RequestRecord(self.event, self.token, self._signs.watch)

    # The hooks' side.

    def join(self, hook: Peer) -> bool:
        """False if it is too late: the same event is then a new request."""
        with self.lock:
            if not self.verdict.is_open or (self._hooks and self.look()):
                return False
            self._hooks.append(hook)
            hook.tell(f"wait {self._deadline.left() + core.START_SECONDS:.0f} {self.token}")
            if self._signs.hides_dialog and self._signs.desk.terminal:
                hook.tell(f"watch {self._signs.keystroke!r} {self._signs.desk.terminal}")
            return True

    def listen_to(self, hook: Peer) -> None:
        """A hook's only word is that it has printed the decision."""
        for _ in hook.lines():
            self.close(self.verdict.if_confirmed)
        with self.lock:
            self._hooks.remove(hook)
        self.changed.set()

    # The terminal's side.

    def note_status(self, status: str) -> None:
        self._signs.note_status(status)
        self.changed.set()

    def _ending_by_claude(self) -> Ending:
        has_no_terminal = self._signs.has_hung_up() or self.event.session_kind is SessionKind.HEADLESS
        if self.is_being_stopped or has_no_terminal:
            return Ending.CANCELLED
        return Ending.TERMINAL

    def look(self) -> Ending | None:
        """Why the wait is over, if it is."""
        with self.lock:
            if self.verdict.stage is Stage.CLOSED:
                return self.verdict.ending
            if self.verdict.is_open and self._signs.dialog_has_closed():  # our own decision leaves the same signs
                return self._ending_by_claude()
            if not self._hooks or self.event.client.has_died():
                return Ending.GONE
            if self._signs.hides_dialog and self._signs.key_was_pressed():
                return Ending.KEYBOARD
            if not self._deadline.left():
                return Ending.EXPIRED
            if self.view.is_undeliverable:
                return Ending.UNDELIVERED
            return None

    # The user's side.

    def offer_mode(self, mode: str) -> None:
        with self.lock:
            self.event = with_auto_mode(self.event._replace(modes=(mode,)))
            self.verdict.actions = offered_actions(self.event)

    def decide(self, action: Action, form: Form, patience: float) -> bool:
        """True if this was the first answer, and Claude Code has it."""
        if action is Action.AUTO and "auto" not in with_auto_mode(self.event).modes:  # it has been disabled since
            action = Action.ALLOW
        decision = decision_for(self.event, action, form)
        is_one_of_several = len(self._requests.of_session(self.event.session)) > 1
        may_have_yes = is_one_of_several and self._signs.key_was_pressed() and not self._signs.yes_leaves_sign()
        if is_unsure := may_have_yes and not action.approves:
            decision.pop("interrupt", None)  # a late refusal is merely ignored
        with self.lock:
            # A last look: after a "Yes" in the terminal, an interrupt would abort the running command.
            choice = Choice.of(self.event.fields, action, form)
            if is_first := not self.look() and self.verdict.decide(choice, is_unsure=is_unsure):
                store_verdict(self.token, self.verdict)
                self.view.note_decision()
                for hook in self._hooks:
                    hook.tell(f"print {hook_output(decision)}")
        self.changed.set()
        self.ended.wait(patience)
        return is_first and self.verdict.ending is Ending.ANSWERED

    # Its life.

    def note_delivery(self, result: Delivery) -> None:
        with self.lock:
            self.view.note_delivery(result)
            if result.outcome is not Outcome.WITHDRAWN and not self.view.is_undeliverable:
                self.verdict.show()
        self.changed.set()

    def _pause(self) -> Ending | None:
        self.changed.wait(self._requests.poll_seconds())
        self.changed.clear()
        return self.look()

    def _show(self) -> None:
        if self.event.client.record():  # a real client, whose transcript lags: wait for what Claude said before asking
            lag = self.event.fired + core.CATCH_UP_SECONDS - time.time()
            wait_until(lambda: self.look() or self._signs.watch.has_seen_call(), min(lag, core.CATCH_UP_SECONDS))
        self.view.send(self.view.notice())

    def _is_held(self) -> bool:
        if self.view.was_told or self.view.is_wanted_now or self._signs.hides_dialog:  # nobody could answer at the desk
            return False
        return self._signs.desk.holds_card()

    def _wait(self) -> Ending:
        if earlier := self.record.earlier:
            self._signs.watch.has_seen_dialog = True
        if earlier.get("is_shown"):
            with self.lock:
                self.view.resume(earlier)
                self.verdict.show()
        else:
            self.record.owe_bare_card()
        ending = self.look()
        if not ending and self._is_held():
            self.record.owe_plain_card()
            with self._requests.terminals.holding(self._signs.desk, self.event):
                while not ending and self._is_held():
                    ending = self._pause()
        if not ending and not self.view.was_told:
            self._show()
        while not ending:
            ending = self._pause()
        # Esc or No in the terminal ends the hook a moment before Claude Code records it.
        may_have_sign = ending is Ending.GONE and self.event.is_attended and self.verdict.is_open
        if may_have_sign and wait_until(self._signs.dialog_has_closed, SIGN_SECONDS):
            return self._ending_by_claude()
        return ending

    def close(self, ending: Ending) -> None:
        with self.lock:
            if not self.verdict.close(ending):
                return
            for hook in self._hooks:
                hook.tell("done")
            store_verdict(self.token, self.verdict)
        self.ended.set()
        self.changed.set()

    def _still_needs_user(self) -> bool:
        """Whether the user may be needed, and has no card that says so."""
        ending = self.verdict.ending
        if ending in (Ending.ANSWERED, Ending.UNSURE, Ending.TERMINAL, Ending.CANCELLED):
            return False
        if ending is Ending.GONE and self.event.client.has_died():  # a dropped SSH connection is no answer
            return not self.view.was_told and self._signs.has_hung_up()
        return not self.view.was_told or (self._signs.hides_dialog and ending is not Ending.STOPPED)

    def attend(self, send_plain_card: Callable[[HookEvent], None]) -> None:
        """From HELD to CLOSED, and what is owed after that."""
        try:
            self.close(self._wait())
        except Exception as error:  # whatever went wrong, the hook is let go and the user is told
            core.log(f"no buttons: {core.describe_error(error)}", self.event)
            self.close(Ending.UNDELIVERED)
        assert self.verdict.ending
        core.log(f"stopped waiting: {self.verdict.ending.name.lower()}", self.event)
        self.view.await_delivery()
        if self._still_needs_user():
            send_plain_card(self.event)
        self.view.close()


class Requests:
    """Those that are open, and what became of the others."""

    def __init__(self, outbox: Outbox, page_for: Callable[[Address], str]) -> None:
        self.outbox, self.page_for = outbox, page_for
        self.terminals = Terminals()
        self.chat_view = View  # until the bot puts its own here
        self._by_token: dict[str, Request] = {}
        self._registering = threading.Lock()

    def all(self) -> list[Request]:
        """With those whose card is still being closed."""
        return list(self._by_token.values())

    def waiting(self) -> list[Request]:
        return [request for request in self.all() if request.verdict.stage is not Stage.CLOSED]

    def of_session(self, session: str) -> list[Request]:
        return [request for request in self.waiting() if request.event.session == session]

    def find(self, token: str) -> Request | None:
        return self._by_token.get(token)

    def verdict(self, token: str) -> Verdict | None:
        if request := self.find(token):
            return request.verdict
        return stored_verdict(token)

    def poll_seconds(self) -> float:
        """A crowd of requests looks at its terminals less often. A decision always looks first."""
        return max(core.POLL_SECONDS, len(self._by_token) / 40)

    def register(self, event: HookEvent, hook: Peer, token: str, seconds: float) -> tuple[Request, bool]:
        """The hook's request, and whether it is new. An event that is fired twice makes one."""
        request = Request(event, token or secrets.token_hex(16), seconds, self)
        with self._registering:
            for other in self.waiting():
                if other.event.client == event.client and other.event.fields == event.fields and other.join(hook):
                    return other, False
            request.join(hook)
            self._by_token[request.token] = request
        return request, True

    def forget(self, request: Request) -> None:
        self._by_token.pop(request.token, None)
        core.prune(VERDICTS, 2 * core.DAY, MAX_VERDICTS)


# --- 6. Web page ------------------------------------------------------------------------------------------------------

PORT_FILE = core.STATE / "page-port"
MAX_FORM_BYTES = 1_000_000
HTTP_SECONDS = 5  # for a client to send its whole request
COOKIE = "claude_notify"
PROCESS_KEY = secrets.token_hex(16)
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


def form_key(token: str) -> str:
    """Unlike the token, it is known only to those who were shown the page. The next server makes the same."""
    try:
        return cookie_for(f"{passcode()} form {token}")
    except OSError:  # the disk is full
        return cookie_for(f"{PROCESS_KEY} form {token}")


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
    if block.kind in (BlockKind.PLAIN, BlockKind.NOTE):
        return paragraph(block.text, "note" if block.kind is BlockKind.NOTE else "")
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
        if block := grant_blocks(request.event).get(action):
            grants.append(f'<div id="by-{name}">{block_html(block)}</div>')
        if block and action is not Action.ALLOW:
            grants.append(f'<div class="only {name}">{control}</div>')
            control = f'<a class="jump" href="#by-{name}">{say(lang, "see_grants")}</a>'
        if action is Action.DENY:
            control = f'<div class="row">{text_area("reason", reason_label(fields, lang), form, 1)}{control}</div>'
        tab = say(lang, "auto_tab") if action is Action.AUTO else label  # five whole labels do not fit a phone
        tabs.append(f'<label for="{name}">{shown(tab)}</label>')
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
        f'<input type="hidden" name="key" value="{form_key(request.token)}">',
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
    if request and request.verdict.is_open:
        if not same(typed_text(form, "key"), form_key(token)):
            return PageResponse(403, request_page(request, action, form, say(verdict.lang, "confirm_again")))
        if warning := missing_answers(request.event.fields, action, form, verdict.lang):
            return PageResponse(400, request_page(request, action, form, warning))
        request.decide(action, form, 0)
    location = f"{action.value}?id={token}"
    if not verdict.choice or verdict.choice.form_digest != form_digest(action, form):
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

    daemon_threads = True
    allow_reuse_address = sys.platform != "win32"  # where it would let another program take the port over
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
        request = self.requests.find(token)
        verdict = request.verdict if request else stored_verdict(token)
        name = typed_text(form or {}, "action") or path.rpartition("/")[2]  # a tunnel may put its own path in front
        action = next((action for action in Action if action.value == name), None)
        if not verdict or verdict.app or not action or action not in verdict.actions:
            return PageResponse(404, document("zh", "404", *(paragraph(say(lang, "unknown")) for lang in ("zh", "en"))))
        if not self._is_admitted(headers) or "passcode" in (form or {}):
            response = admit(verdict.lang, form or {}, headers.get("X-Forwarded-Proto") == "https")
            has_typed = response.status == 303 and "key" in (form or {})
            if request and form and has_typed and verdict.is_open:  # it is shown again, to be confirmed
                return response._replace(status=200, page=request_page(request, action, form))
            return response._replace(headers=(*response.headers, ("Location", f"{action.value}?id={token}")))
        if form is not None:
            return submit_page(request, verdict, action, form, token)
        if request and verdict.is_open and "late" not in query and not request.look():
            return PageResponse(200, request_page(request, action, {}))
        if request:
            request.ended.wait(CONFIRM_SECONDS)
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


# --- 7. Dispatch ------------------------------------------------------------------------------------------------------

BOT_FOLDER = "claude_notify_bot"
FOLDER_WAS_NAMED = core.STATE / "folder-was-named"
REGISTER_SECONDS = 4  # for waiting hooks to find a new server before it closes their cards
CLOSING_SECONDS = 4  # for what is under way when the server leaves
LET_GO_SECONDS = 0.01  # the longest that a hook waits for its own card to reach the disk
MAX_PROJECTS = 50
CAFFEINATE = "/usr/bin/caffeinate"  # only macOS has it
VIGIL_SECONDS = 1


class Vigil:
    """Keeps a Mac awake while a card waits, since one that sleeps hears no answer."""

    def __init__(self) -> None:
        self._waits: list[tuple[Deadline, Callable[[], bool]]] = []
        self._lock = threading.Lock()

    def keep(self, event: HookEvent, is_waiting: Callable[[], bool]) -> None:
        if not (seconds := event.settings["NOTIFY_KEEP_AWAKE"]) or not os.path.exists(CAFFEINATE):
            return
        with self._lock:
            if not self._waits:
                start_thread(self._stay_awake)
            self._waits.append((Deadline(event.fired + seconds), is_waiting))

    def _anything_waits(self) -> bool:
        with self._lock:
            self._waits = [(end, is_waiting) for end, is_waiting in self._waits if end.left() and is_waiting()]
            return bool(self._waits)

    def _stay_awake(self) -> None:
        import subprocess

        # -s counts only on mains power, and -w ends it with this process.
        with subprocess.Popen([CAFFEINATE, "-s", "-w", str(os.getpid())]) as caffeinate:
            while self._anything_waits():
                time.sleep(VIGIL_SECONDS)
            caffeinate.terminate()


class Release:
    """Lets a hook go once its card is on disk. If that takes long, a bare card stands for it there meanwhile."""

    def __init__(self, event: HookEvent, hook: Peer) -> None:
        self._event, self._hook = event, hook
        self._stand_in: core.OutboxFile | None = None
        self._timer = threading.Timer(LET_GO_SECONDS, self._let_go_early)
        self._timer.start()

    def _let_go_early(self) -> None:
        if (destination := self._event.settings.destination) and self._event.name != "SessionEnd":
            self._stand_in = core.new_outbox_file()
            OutboxEntry(core.bare_notice(self._event), destination, self._stand_in).store()
        self._hook.dismiss()

    def let_go(self) -> None:
        """Its card is on disk, or it gets none."""
        self._hook.dismiss()
        self._timer.cancel()
        self._timer.join()
        if self._stand_in:
            self._stand_in.discard()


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
    return event._replace(remarks=(say(event.settings.lang, "needs_folder", BOT_FOLDER, bot_folder().parent),))


def note_word_of_the_folder() -> None:
    core.write_state(FOLDER_WAS_NAMED, {})
    text = say("en", "needs_folder", BOT_FOLDER, bot_folder().parent)
    core.write_state(Path(core.ALERT_FILE), {"fault": "sends cards without buttons", "text": text})


def bot_folder() -> Path:
    """Beside this file, or beside the file that it is a link to."""
    beside = Path(core.SERVER_SCRIPT).with_name(BOT_FOLDER)
    if beside.is_dir():
        return beside
    return Path(core.SERVER_SCRIPT).resolve().with_name(BOT_FOLDER)


def bot_class() -> type[Bot]:
    """The one place where this file reaches the bot. Raises Problem."""
    if not bot_folder().is_dir():
        raise Problem(say("en", "needs_folder", BOT_FOLDER, bot_folder().parent))
    sys.modules.setdefault("callback_server", sys.modules[__name__])  # or it would load a second copy of this file
    sys.path.insert(0, str(bot_folder().parent))
    try:
        from claude_notify_bot import Bot
    except Exception as error:
        raise Problem(f"{bot_folder()} is damaged, or of another version ({error!r}): copy it again") from None
    return Bot


def order_for(name: str, settings: Settings) -> Json:
    environment = dict(settings.environment)
    return {"do": name, "project": str(settings.project), "environment": environment, "script": settings.script}


def settings_in(order: Json) -> Settings:
    return Settings(Path(order["project"]), order["environment"], order["script"])


class Dispatcher:
    """Sees each event and order through, in the thread of its connection."""

    def __init__(self) -> None:
        self.version = installed_version()
        self.bot: Bot | None = None  # once an app is in use
        self.under_way = Counter()  # events and orders
        self.outbox = Outbox(self._note_sent)
        self.outbox.go_on_holding = self._go_on_holding
        self.requests = Requests(self.outbox, self.page_for)
        self._pages, self._vigil = Pages(), Vigil()
        self._young = Deadline(time.time() + REGISTER_SECONDS)
        self._bridges = self.requests.terminals.bridges
        self._clients: set[int] = set()  # the process ids of those that have spoken
        self._projects: dict[tuple[Path, core.NetworkSettings], Settings] = {}  # the latest last
        self._lock = threading.Lock()

    # Destinations.

    def page_for(self, address: Address) -> str:
        return self._pages.open(address, self.requests)

    def _load_bot(self) -> Bot:
        """Raises Problem."""
        with self._lock:
            if not self.bot:
                with no_upgrade():
                    if installed_version() != self.version and os.path.isfile(core.SERVER_SCRIPT):
                        raise Problem("an upgrade is under way: try again")
                    self.bot = bot_class()(self.outbox, self.requests)
                self._renew_bridges()
            return self.bot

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

    def _note_sent(self, entry: OutboxEntry, result: Delivery) -> None:
        if self.bot:
            self.bot.note_sent(entry, result)

    def _take_up(self, candidates: list[Settings]) -> None:
        """What a server before us has left: cards, and links that still tell how their request ended."""
        # At first, the hooks of its requests may be on their way to us.
        self.outbox.adopt(candidates, include_requests=not self._young.left())
        for settings in candidates:
            if not settings.app and core.age(VERDICTS) < core.DAY and not self._pages.urls():
                with contextlib.suppress(Problem):
                    self.page_for(Address.of(settings))

    # Cards.

    def _send_when_due(self, card: core.PendingCard) -> None:
        bot = self.bot if self.bot and self.bot.listens_to(card.entry.destination) else None
        if bot and card.plan.topic is core.Topic.QUESTION:
            watch = core.Watch(card.watch.transcript, card.watch.fired)
            self._vigil.keep(card.event, lambda: not watch.answered())
        if bot:
            bot.note_card(card)
        with self.requests.terminals.holding(card.desk, card.event) if card.is_held else contextlib.nullcontext():
            is_wanted = card.hold()
        if is_wanted:
            if bot:
                bot.finish_card(card)
            self.outbox.add(card.entry)

    def _go_on_holding(self, entry: OutboxEntry, record: Json, candidates: list[Settings]) -> None:
        try:
            start_thread(self._send_when_due, core.PendingCard.resume(entry, record, candidates))
        except LookupError:
            self.outbox.add(entry)

    def _send_plain_card(self, event: HookEvent) -> None:
        if card := core.prepare_card(event):
            start_thread(self._send_when_due, card)

    def _has_card_of_its_own(self, event: HookEvent) -> bool:
        def has_request() -> bool:  # a subagent's dialog is hidden while we wait, so it cannot be the one
            return any(not each.event.field("agent_id") for each in self.requests.of_session(event.session))

        if event.field("notification_type") != "permission_prompt":
            return False
        if any(core.OUTBOX.glob(REQUEST_FILE.format("*"))):  # its hook may be on its way from the server before us
            return wait_until(has_request, self._young.left())
        return has_request()

    # Events.

    def _take_card_event(self, event: HookEvent, release: Release) -> None:
        card = None
        if self._has_card_of_its_own(event):
            core.log("no card: the permission request has its own", event)
        else:
            card = core.prepare_card(event, on_stored=release.let_go)
        release.let_go()
        if card and event.remarks and not self.bot:
            note_word_of_the_folder()
        if card and card.is_held:
            start_thread(self._send_when_due, card)
        elif card:
            self._send_when_due(card)
        if self.bot:
            self.bot.after_event(event)
        self.outbox.wake(Outcome.BROKEN)  # the user may have mended it since
        self._take_up([event.settings])
        core.prune_state()

    def _take_request(self, event: HookEvent, peer: Peer, token: str, seconds: float) -> None:
        request, is_new = self.requests.register(event, peer, token, seconds)

        def attend() -> None:
            try:
                request.attend(self._send_plain_card)
            finally:
                self.requests.forget(request)

        if is_new:
            start_thread(attend)
            self._vigil.keep(event, lambda: request.verdict.stage is not Stage.CLOSED)
        if self.bot:
            self.bot.after_event(event)
        request.listen_to(peer)

    def _take_bridge(self, event: HookEvent, peer: Peer, umask: int) -> None:
        self._bridges[peer] = event.pid
        try:
            self._take_up([event.settings])
            if self.bot:
                self.bot.serve_bridge(event, peer, umask)
            else:
                peer.wait_until_gone()
        finally:
            del self._bridges[peer]

    def _take_report(self, report: HookEvent, peer: Peer) -> None:
        if self.bot:
            self.bot.note_report(report)
        peer.dismiss()
        for request in self.requests.of_session(report.session):
            request.note_status(report.field("status"))

    def _in_context(self, event: HookEvent, umask: int) -> HookEvent:
        """The event, with what only the server knows about it."""
        self._clients.add(event.pid)
        self.note_settings(event.settings)
        if self.bot:
            return self.bot.note_event(event, umask)
        if event.settings.app:
            return with_word_of_the_folder(event)
        return event

    def take_envelope(self, envelope: Json, peer: Peer) -> None:
        event, umask = core.parse_event(envelope), envelope["umask"]
        if event.field("permission_mode") == "auto" and not auto_mode_mark(event.settings.project).exists():
            core.write_state(auto_mode_mark(event.settings.project), {})
        if event.name == "ModReport":
            self._take_report(event, peer)
        elif event.name == "ModBridge":
            peer.tell(f"wait {20 * core.DAY} -")
            self.note_settings(event.settings)
            self._take_bridge(event, peer, umask)
        elif event.name == "PermissionRequest" and envelope["waits"] and not peer.has_left():
            event = with_auto_mode(self._in_context(event, umask))
            has_buttons = event.settings.destination and (event.takes_replies or not event.settings.app)
            if self.bot and self.bot.needs_no_approval(event):
                peer.tell(f"print {hook_output({'behavior': 'allow'})}")
                next(peer.lines(), None)
                peer.dismiss()
            elif has_buttons and (seconds := seconds_to_wait(event)):
                self._take_request(event, peer, string(envelope.get("token")), seconds)
            else:
                with self.under_way:
                    self._take_card_event(event, Release(event, peer))
        else:
            with self.under_way:
                release = Release(event, peer)
                self._take_card_event(self._in_context(event, umask), release)

    # Orders from the command line, and from the server before us.

    def status(self) -> Json:
        events, now, senders = self.under_way.count, time.monotonic(), self.outbox.senders()
        sending = [each for sender in senders if not sender.failure for each in list(sender.entries) if each.due <= now]
        status = {
            "protocol": core.PROTOCOL,
            "pid": os.getpid(),
            "waiting": len(self.requests.waiting()),
            "under_way": events + sum(each.notice.awaited or not core.muted_until() for each in sending),
            "pages": self._pages.urls(),
            "apps": {},
            "bridges": [""] * len(self._bridges),  # only the bot knows their sessions
        }
        return {**status, **self.bot.status()} if self.bot else status

    def bequest(self) -> Json:
        """All that the next server cannot find on disk: environments."""
        with self._lock:
            projects = [order_for("listen", settings) for settings in self._projects.values()]
        return {"do": "listen", "projects": projects, "sessions": self.bot.bequest() if self.bot else {}}

    def inherit(self, bequest: Json) -> None:
        sessions = mapping(bequest.get("sessions"))
        candidates = list(map(settings_in, mappings(bequest.get("projects")) or sessions.values()))
        for settings in candidates:
            self.note_settings(settings)
        if self.bot:
            self.bot.inherit(sessions)
        self._take_up(candidates)

    def obey(self, order: Json, peer: Peer) -> Json:
        name = order.get("do")
        if name == "listen":
            self.inherit(order)
        if name == "wake":
            self.outbox.wake()
        if name not in ("connect", "try_app", "sessions") or (name == "sessions" and not self.bot):
            return self.status()
        settings = settings_in(order)
        if name == "connect":
            self.note_settings(settings)
        if order.get("is_new_app"):  # sessions that were open before `setup` belong to it too
            self._renew_bridges()
        if name == "connect" and not settings.app:
            return {"page": self.page_for(Address.of(settings))}
        with self.under_way:
            return {**self._load_bot().obey(order, settings, peer), **self.status()}

    # What its lifetime depends on.

    def is_needed(self) -> bool:
        if self.under_way.count or self.requests.all() or self.outbox.entries() or core.OutboxFile.all_owned():
            return True
        return bool(self._bridges or self._clients or (self.bot and self.bot.is_needed()))

    def tidy(self) -> None:
        if self.bot:
            self.bot.tidy()
        self._clients -= {pid for pid in list(self._clients) if not pid or not core.is_alive(pid)}
        with self._lock:
            projects = list(self._projects.values())[::-1]
        if self.outbox.entries() or any(core.OUTBOX.glob("*.json")):  # the user may have mended their settings
            self._take_up([settings.reread() for settings in projects])

    def give_up(self) -> None:
        """Leave waiting requests to the terminal, and tell those who wait for a reply to run."""
        for request in self.requests.waiting():
            request.close(Ending.STOPPED)
        if self.bot:
            self.bot.give_up()
        for peer in list(self._bridges):
            peer.tell("done")

        def is_done() -> bool:
            is_sending = any(sender.entries and not sender.failure for sender in self.outbox.senders())
            return not self.requests.all() and not is_sending

        wait_until(is_done, CLOSING_SECONDS)

    def finish_sends(self) -> None:
        """And begin no other, so that the next server neither loses a card nor repeats one."""
        patience = Deadline(time.time() + CLOSING_SECONDS)
        if self.bot:
            self.bot.stop_listening()
        wait_until(lambda: not self.under_way.count, patience.left())
        for sender in self.outbox.senders():
            sender.sending.acquire(timeout=patience.left())


# --- 8. Lifetime ------------------------------------------------------------------------------------------------------

TICK_SECONDS = 10
LINGER_SECONDS = 20  # after the last event, if nothing else keeps the server
MAX_MESSAGE_BYTES = 2 * core.MAX_EVENT_BYTES
SOCKET = core.STATE / core.SOCKET_NAME


def is_newer(header: Json) -> bool:
    def version(text: object) -> list[int]:
        return [int(part) for part in re.findall("[0-9]{1,9}", string(text))]

    theirs = core.number(header.get("protocol")), version(header.get("version"))
    return theirs > (core.PROTOCOL, version(core.__version__))


def identity_of(path: Path) -> tuple[int, int] | None:
    try:
        return path.stat().st_ino, path.stat().st_mtime_ns
    except OSError:
        return None


def take_server_lock() -> IO[bytes]:
    """The server before us may be just leaving. Raises Problem if it stays."""
    file = core.open_private(SERVER_LOCK, "ab")
    patience = Deadline(time.time() + 2 * CLOSING_SECONDS)
    while not core.lock(file, wait=False):
        if host := core.server_host():
            raise Problem(f"the server runs on {host}, which shares this home")
        if not patience.left() or core.ask_server({"do": "status"}):
            raise Problem("the server is already running")
        time.sleep(0.02)
    core.sign_lock(file)
    return file


def allow_many_files() -> None:
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # macOS starts at 256
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 8192)), hard))


class Door:
    """A socket that only this user gets through. `core.open_connection` is its other side."""

    def __init__(self) -> None:
        self.socket = socket.socket(core.socket_family())
        self._theirs, self._ours = secrets.token_hex(16).encode(), secrets.token_hex(16).encode()
        os.chdir(core.STATE)  # a socket's path may have only about 100 bytes
        core.remove(SOCKET)
        os.umask(0o077)
        if sys.platform == "win32":
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_EXCLUSIVEADDRUSE, 1)
            self.socket.bind(("127.0.0.1", 0))
            self.socket.listen(512)
            core.write_atomically(SOCKET, b"%d %s %s" % (self.socket.getsockname()[1], self._theirs, self._ours))
        else:
            self.socket.bind(core.SOCKET_NAME)
            SOCKET.chmod(0o600)
            self.socket.listen(512)

    def admits(self, connection: socket.socket, reader: IO[bytes]) -> bool:
        if sys.platform == "win32":
            if not hmac.compare_digest(reader.read(len(self._theirs)), self._theirs):
                return False
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.sendall(self._ours)
        return True


class Server:
    """The socket, and when to leave. However it ends, the next one comes back from what is on disk."""

    def __init__(self) -> None:
        self.dispatcher = Dispatcher()
        self._sandbox = core.sandbox_id()
        self._last_used = time.monotonic()
        self._leaving = threading.Lock()
        self._server_lock = take_server_lock()
        self._listener = self._listen()
        allow_many_files()
        sys.setswitchinterval(0.001)  # so that one session's long text does not slow the others

    def _listen(self) -> Door:
        door = Door()
        self._socket_id, self._lock_id = identity_of(SOCKET), identity_of(SERVER_LOCK)
        return door

    def _accept(self, door: Door) -> None:
        while door is self._listener:
            try:
                start_thread(self._serve, door, door.socket.accept()[0])
            except OSError:  # out of descriptors for now
                time.sleep(0.1)

    def _serve(self, door: Door, connection: socket.socket) -> None:
        connection.settimeout(core.START_SECONDS)
        with connection, connection.makefile("rb") as reader, contextlib.suppress(OSError, EOFError):
            if not door.admits(connection, reader):
                return
            peer, header = Peer(connection, reader), core.parse_object(reader.readline(MAX_MESSAGE_BYTES))
            if not header or self._leaving.locked():
                return
            if header.get("do") != "status":
                self._last_used = time.monotonic()
            if header.get("do") == "event":
                self._take_event(header, peer)
            elif header.get("do") == "stop":
                peer.tell_json(self.dispatcher.status())
                self.stop()
            else:
                try:
                    peer.tell_json(self.dispatcher.obey(header, peer))
                except Problem as problem:
                    peer.tell_json({"error": str(problem)})

    def _take_event(self, header: Json, peer: Peer) -> None:
        """A hook that gets no word at all starts the next server."""
        is_neighbour = header.get("sandbox", self._sandbox) == self._sandbox  # it sees our processes and files
        if is_neighbour and (successor := self._successor(header)):
            self.hand_over(successor, peer)
        if header.get("protocol") != core.PROTOCOL:
            peer.tell("work")
            return
        envelope = marshal.loads(peer.reader.read(min(header["size"], MAX_MESSAGE_BYTES)))
        if envelope["sandbox"] != self._sandbox:
            peer.tell("work")
            return
        try:
            self.dispatcher.take_envelope(envelope, peer)
        except Exception as error:
            core.log(f"no card: {core.describe_error(error)}")
            peer.dismiss()

    def _successor(self, header: Json) -> str:
        """The script that should take over now, or "". `header` is a hook's, or {}."""
        bot = self.dispatcher.bot
        # A successor could take over neither replies that are queued nor a run's turn, so an upgrade waits for them.
        if bot and bot.has_replies() and header.get("protocol", core.PROTOCOL) == core.PROTOCOL:
            return ""
        is_deleted = not (os.path.isfile(core.SCRIPT) and os.path.isfile(core.SERVER_SCRIPT))
        if header and (is_newer(header) or is_deleted):
            hook = os.fsdecode(bytes.fromhex(string(header.get("script"))))
            script = os.path.join(os.path.dirname(hook), "callback_server.py")
            return script if os.path.isfile(script) else ""
        if not is_deleted and installed_version() != self.dispatcher.version:
            return core.SERVER_SCRIPT
        return ""

    def _stop_listening(self) -> None:
        self._leaving.acquire()  # for good: a second caller waits here for the end of the process
        core.sign_lock(self._server_lock)  # a Mac's name changes with its network
        if identity_of(SOCKET) == self._socket_id:
            core.remove(SOCKET)

    def _exit(self) -> NoReturn:
        if self.dispatcher.bot:
            self.dispatcher.bot.leave()
        os._exit(0)

    def leave(self) -> NoReturn:
        """Hooks and bridges that wait start the next server, as they do after a kill."""
        self._stop_listening()
        self.dispatcher.finish_sends()
        self._exit()

    def stop(self) -> NoReturn:
        self._stop_listening()
        self.dispatcher.give_up()
        self.dispatcher.finish_sends()
        self._exit()

    def hand_over(self, script: str, caller: Peer | None = None) -> NoReturn:
        """The same as `leave`, but the next server is started from here, and gets the environments."""
        with no_upgrade():  # nor does any hook start a server meanwhile
            self._stop_listening()
            if caller:
                caller.hang_up()
            self.dispatcher.finish_sends()
            self._server_lock.close()
            with contextlib.suppress(OSError):
                core.spawn_server(script, json.dumps(self.dispatcher.bequest()).encode())
            self._exit()

    def _keep_listening(self) -> None:
        """Someone may have deleted our socket, or all of the state folder."""
        if identity_of(SOCKET) == self._socket_id or not core.HOME.is_dir():
            return
        for file in core.OutboxFile.all_owned():
            file.restore()
        try:
            if identity_of(SERVER_LOCK) != self._lock_id:
                self._server_lock = take_server_lock()
        except Problem:  # another has started since
            core.ask_server(self.dispatcher.bequest())
            self.leave()
        self._listener = self._listen()
        start_thread(self._accept, self._listener)

    def _is_needed(self) -> bool:
        if time.monotonic() < self._last_used + LINGER_SECONDS or core.age(core.MARKS / core.LAST_CARD) < core.DAY:
            return True
        return self.dispatcher.is_needed()

    def run(self, bequest: Json, *, leaves_when_idle: bool) -> NoReturn:
        signal.signal(signal.SIGINT, lambda *_: start_thread(self.stop))
        signal.signal(signal.SIGTERM, lambda *_: start_thread(self.leave))
        start_thread(self._accept, self._listener)
        with self.dispatcher.under_way:
            run_logged(lambda: self.dispatcher.inherit(bequest))
        time.sleep(min(REGISTER_SECONDS, TICK_SECONDS))
        while True:
            if not self._leaving.locked():
                run_logged(self._keep_listening)
            if successor := self._successor({}):
                self.hand_over(successor)
            run_logged(self.dispatcher.tidy)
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
    program = shutil.which(os.path.expanduser(name), path=os.pathsep.join(folders)) or ""
    return program if os.path.isabs(program) else ""  # Windows looks in the current folder first


def claude_program(command: str, environment: Mapping[str, str]) -> list[str]:
    """CLAUDE_COMMAND is a program's path, or a program with arguments. [] if there is no such program."""
    import shlex

    if program := find_program(command, environment):
        return [program]
    with contextlib.suppress(ValueError):
        name, *arguments = shlex.split(command.replace("\\", "\\\\") if sys.platform == "win32" else command)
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


# --- 10. Command line -------------------------------------------------------------------------------------------------


def server_connection() -> Any:
    """To a server that is started if need be, and is of this version or a later one."""
    envelope = core.new_envelope(core.encode({"hook_event_name": "ModReport"}), time.time(), "")
    if core.forward(envelope, may_start=True) == b"done" and (connection := core.connect_to_server()):
        return connection
    if core.ask_server({"do": "status"}):
        stop = core.python_to_paste(core.SERVER_SCRIPT, "stop")
        raise Problem(f"the running server is in another container. To end it: {stop}")
    if host := core.server_host():
        raise Problem(
            f"the server runs on {host}, which shares this home. Give each computer its own CLAUDE_CONFIG_DIR"
        )
    raise Problem(f"the server did not start: run {core.python_to_paste(core.SERVER_SCRIPT)} to see why")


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

    is_on_path = sys.platform != "win32" and core.LAUNCHER.parent in map(Path, os.get_exec_path())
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


def enable_autostart() -> str:
    return bot_class().enable_autostart()


def connect_app(options: Json) -> None:
    bot_class().setup_app(options)


def list_sessions(settings: Settings) -> str:
    return bot_class().list_sessions(settings)


def with_buttons(event: HookEvent, notice: Notice) -> Notice:
    """For --dry-run."""
    if event.name != "PermissionRequest" or not seconds_to_wait(event):
        return notice
    event = with_auto_mode(event)
    if event.settings.app:
        return bot_class().request_card(event, "dry-run").notice()
    address = Address.of(event.settings)
    return with_links(event, address.page(address.port or 80), "dry-run")


def serve_on_demand() -> NoReturn:
    """Its stdin holds the bequest of the server before it, if that is who started it."""
    bequest = core.parse_object(sys.stdin.buffer.read())
    try:
        server = Server()
    except (Problem, OSError) as problem:
        if not (bequest and core.ask_server(bequest)):  # a hook's server may have been quicker
            core.log(f"the server cannot start: {problem}")
        sys.exit(1)
    os.dup2(2, 1)  # closes the pipe on which the hook waits for us
    server.run(bequest, leaves_when_idle=True)


def serve_in_foreground() -> NoReturn:
    settings = Settings(Path.cwd())
    server = Server()
    server.dispatcher.note_settings(settings)
    if settings.app:
        print(f"Listening to {settings.app}. Ctrl-C stops the server.", flush=True)
    else:
        print(
            f"Links point to {server.dispatcher.page_for(Address.of(settings))}. Ctrl-C stops the server.", flush=True
        )
    server.run({}, leaves_when_idle=False)


def print_status(order: str) -> None:
    if not (status := core.ask_server({"do": order})):
        host = core.server_host()
        print(f"Running on {host}." if host else "Not running. The hook starts the server when it is needed.")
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
        "--at-login": lambda: bot_class().start_at_login(),
        "--on-demand": serve_on_demand,  # not for users
    }
    if not (command := commands.get(" ".join(arguments))):
        print(
            "usage: callback_server.py [status|stop|--at-login]\nWith no argument, runs the server in the foreground."
        )
        return int(arguments not in (["-h"], ["--help"]))
    try:
        command()
    except (Problem, OSError) as problem:
        print(problem, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
