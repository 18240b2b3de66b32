#!/usr/bin/env python3
"""claude-notify: everything that waits for the user: permission requests, the web page, and the chat.

The hook starts the server when a card needs it. By hand: `callback_server.py [status|stop]`.
Each section uses only those above it:

     1. Wording                 of buttons, grants, the page and the chat
     2. Requests and decisions  what is on offer, what each choice tells Claude Code, who is waiting
     3. Sessions                what a reply needs to know in order to continue one
     4. Hook socket             how hooks reach the server, and start it
     5. Waiting hook            the PermissionRequest hook's side: hold, get the card sent, wait
     6. Web page                what a webhook card's buttons open
     7. Wire formats            WebSocket messages and Feishu's frames, as functions of bytes
     8. Long connection         the socket on which an app hears clicks and messages
     9. Cards in the chat       buttons and forms, and the outcome that replaces them
    10. Replies                 from the owner's message to `claude -p --resume`
    11. Chat                    whose clicks and messages count, and where each goes
    12. Server                  its listeners and its lifetime
    13. App set-up              registration, pairing, the test press
    14. Main
"""

from __future__ import annotations

import base64
import contextlib
import functools
import hashlib
import hmac
import html
import json
import os
import queue
import re
import resource
import secrets
import select
import signal
import socket
import socketserver
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Union
from urllib.parse import parse_qs, urlencode, urlsplit

sys.path.append(os.path.dirname(os.path.abspath(__file__)))  # `python3 -I` leaves our own folder out

import claude_notify as core
from claude_notify import (
    Block,
    Deadline,
    Destination,
    Hook,
    Json,
    Notice,
    Problem,
    Settings,
    mapping,
    mappings,
    string,
    visible,
)

# --- 1. Wording ------------------------------------------------------------------------------------------------------

# Key: (zh, en).
WORDING = {
    "allow": ("批准运行", "Approve"),
    "always": ("始终允许", "Always allow"),
    "deny": ("拒绝运行", "Deny"),
    "interrupt": ("拒绝并中断", "Deny and interrupt"),
    "answer": ("回答", "Answer"),
    "approve_plan": ("批准计划", "Approve the plan"),
    "revise_plan": ("退回修改", "Send back with feedback"),
    "accept_edits": ("批准，并自动接受所有编辑", "Approve, and accept all edits"),
    "switch_mode": ("批准，并切换权限模式", "Approve, and change the permission mode"),
    "grants": ("「{}」还会：", '"{}" will also:'),
    "addRules": ("以后不再询问 {}", "stop asking about {}"),
    "wildcard": ("，其中 * 匹配任意内容", ", where * matches anything"),
    "addDirectories": ("允许访问目录 {}", "give access to the folder {}"),
    "setMode": ("把权限模式切换为 {}", "change the permission mode to {}"),
    "acceptEdits": ("：文件编辑和 rm、mv 等文件命令都不再询问", ": edits, and file commands such as rm, run unasked"),
    "other_grant": ("应用这项更改：{}", "apply this change: {}"),
    "session": ("（仅本次会话）", " (this session only)"),
    "localSettings": (
        "（本项目，写入 .claude/settings.local.json）",
        " (this project, in .claude/settings.local.json)",
    ),
    "projectSettings": ("（本项目的所有人，写入 .claude/settings.json）", " (everyone here, in .claude/settings.json)"),
    "userSettings": ("（你的所有项目）", " (all your projects)"),
    "cut": (
        "内容过长，卡片未完整显示。只能在显示完整内容的网页上批准。",
        "Too long to show whole. It can be approved only on the page, which shows all of it.",
    ),
    "local_links": ("按钮链接只能在这台电脑（{}）上打开。", "These links open on this computer ({}) only."),
    "dead_links": ("链接打不开时，请查看终端。", "If a link does not open, check the terminal."),
    "folder": ("工作目录：{}", "Working folder: {}"),
    "reason": ("理由（可选，Claude 会收到）", "Reason (optional; Claude receives it)"),
    "feedback": ("修改意见（Claude 会收到）", "Feedback (Claude receives it)"),
    "own_words": ("或者自己写", "Or in your own words"),
    "unanswered": ("请至少回答一个问题。", "Answer at least one question."),
    "instead": ("或改为：", "Or instead:"),
    "passcode": ("输入口令", "Enter the passcode"),
    "passcode_help": (
        "每个浏览器只需输入一次。在运行 Claude Code 的电脑上执行 claude_notify.py doctor 可以看到口令。",
        "Each browser is asked once. To see it, run claude_notify.py doctor where Claude Code runs.",
    ),
    "passcode_wrong": ("口令不对。", "That is not the passcode."),
    "continue": ("继续", "Continue"),
    "received": ("Claude Code 已收到。可以关闭此页面。", "Claude Code has it. You can close this page."),
    "over": ("此请求已结束", "This request is over"),
    "too_late": ("你的这次操作没有生效。", "What you just sent had no effect."),
    "answered": ("已有人先从飞书作答：{}。", "It was answered from Feishu first: {}."),
    "terminal": ("它已在终端里处理。", "It was settled in the terminal."),
    "keyboard": ("有人回到了电脑前，请到终端处理。", "Someone is back at the keyboard: answer in the terminal."),
    "expired": (
        "等待已超时。如果终端还在询问，请到终端处理。",
        "The wait ran out. Answer in the terminal if it still asks.",
    ),
    "gone": (
        "Claude Code 已不再等待：它在终端里被拒绝，或会话已结束。",
        "Claude Code stopped waiting: it was refused in the terminal, or the session ended.",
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
    "unknown": ("链接无效，或请求早已结束。", "This link is not valid, or its request ended a while ago."),
    # Cards in the chat.
    "deny_only_cut": (
        "⚠️ 内容过长，卡片无法完整显示，所以在聊天里只能拒绝。要批准，请到终端。",
        "⚠️ Too long to show whole, so from the chat it can only be denied. To approve it, use the terminal.",
    ),
    "deny_only_masked": (
        "⚠️ 被 *** 遮住的部分可能含有代码，所以在聊天里只能拒绝。要批准，请到终端。",
        "⚠️ What *** hides might be code, so from the chat it can only be denied. To approve it, use the terminal.",
    ),
    "choose": ("请选择", "Choose"),
    "press": ("点一下，完成设置", "Press to finish the set-up"),
    "setup_over": ("设置没有完成，请重新运行。", "The set-up was not finished. Run it again."),
    "was_approved": ("已批准", "Approved"),
    "was_answered": ("已回答", "Answered"),
    "was_confirmed": ("已确认", "Confirmed"),
    "was_denied": ("已拒绝", "Denied"),
    "was_terminal": ("已在终端处理", "Answered in the terminal"),
    "was_expired": ("已过期", "Expired"),
    "was_over": ("已结束", "No longer waiting"),
    "you_chose": ("你选择了：{}", "You chose: {}"),
    "not_owner": ("只有这个应用的主人可以作答。", "Only this app's owner can answer."),
    "not_here": (
        "{} 不认识这个请求：它来自共用此应用的另一台电脑，或服务已重启。每台电脑应使用自己的应用。",
        "{} does not know this request: another computer shares this app, or the server restarted. "
        "Give each computer its own app.",
    ),
    "not_offered": ("这个请求不能这样作答。", "That is not on offer for this request."),
    # Replies.
    "hint": (
        "回复某张卡片即可继续它的会话；/mute 2h 静音，/unmute 恢复",
        "Reply to a card to continue its session; /mute 2h and /unmute work too",
    ),
    "muted": ("已静音 {}，/unmute 恢复", "Muted for {}; /unmute ends that"),
    "unmuted": ("已恢复通知", "Cards are on"),
    "mute_usage": ("未静音：请写成 /mute 30m、2h 或 1d", "Not muted: write /mute 30m, 2h or 1d"),
    "paired": ("已配对，请回到终端", "Paired. Back to the terminal"),
    "running": (
        "已交给 Claude（权限模式 {}），答复稍后送到",
        "Claude has it, in permission mode {}. The answer follows",
    ),
    "stays_in_plan": (
        "。从聊天里无法退出计划模式，要动手请回到电脑前",
        ". A reply cannot leave plan mode: to start the work, go to the desk",
    ),
    "card_is_open": ("那张卡片还在等答复，请用它的按钮或表单", "that card still waits: use its buttons or its form"),
    "out_of_sight": (
        "服务在这条回复运行期间停止了。如果没有收到答复，{}",
        "The server stopped while this ran. If no answer has come or comes: {}",
    ),
    "queued": (
        "已排队：会话正忙或正等你处理请求，空闲后按顺序运行",
        "Queued: the session is busy or has a request open. Replies run in order once it is free",
    ),
    "not_run": ("没有运行：{}", "Not run: {}"),
    "at_the_desk": ("{}。回到电脑前继续：{}", "{}. To go on at the desk: {}"),
    "run_failed": ("Claude 运行失败或被中断（退出码 {}）", "Claude's run failed or was interrupted (exit code {})"),
    "no_hook": ("Claude 已答复", "Claude has answered"),
    "arrived_late": (
        "这条消息迟到了 {}，如仍需要请重发",
        "this message arrived {} late. Send it again if you still mean it",
    ),
    "not_text": ("只能转交文字，不含图片或文件", "only text can be passed on, without pictures or files"),
    "unknown_card": (
        "这台电脑不知道那条消息属于哪个会话：它不是会话的卡片、已经太旧，或来自共用此应用的另一台电脑",
        "this computer knows no session for that message. It is not a session's card, is too old, "
        "or comes from another computer that shares this app",
    ),
    "lost": (
        "会话 {0} 的环境只存在内存里，已随服务重启丢失。回到电脑前继续：claude --resume {0}",
        "the environment of session {0} was only in memory, and was lost when the server restarted. "
        "To go on at the desk: claude --resume {0}",
    ),
    "interrupted": ("还没轮到它，服务就停止了。如仍需要请重发", "the server stopped before its turn. Send it again"),
    "unrecorded": ("状态目录无法写入，不能保证只运行一次", "the state folder cannot be written, so it might run twice"),
    "too_many": ("这个会话已有 {} 条回复在排队", "{} replies are already queued for this session"),
    "still_busy": ("会话一整天都没有空闲", "the session stayed busy for a day"),
    "no_folder": ("会话的目录已不存在", "the session's folder is gone"),
    "no_command": ("找不到 {}，请设置 CLAUDE_COMMAND", "{} was not found; set CLAUDE_COMMAND"),
    "no_options": (
        "读不到这个会话的启动参数，无法保证权限不变宽",
        "the options that the session was started with could not be read, so its limits might be lost",
    ),
    "other_sandbox": (
        "这个会话与服务不在同一个容器或沙箱里",
        "the session ran in another container or sandbox than the server does",
    ),
    "other_gateway": (
        "Claude Code 设置里的 {} 已经变了，对话会被发往另一个模型网关",
        "{} has changed in Claude Code's settings, so the conversation would go to another model gateway",
    ),
}
say = functools.partial(core.say, wording=WORDING)

# --- 2. Requests and decisions ---------------------------------------------------------------------------------------

Form = dict[str, list[str]]

CONFIRM_SECONDS = 3
REMEMBERED_ENDINGS = 1000


def offered_actions(event: Json, lang: str) -> dict[str, str]:
    """The decisions on offer, each with its label."""
    suggestions = mappings(event.get("permission_suggestions"))
    modes = [suggestion.get("mode") for suggestion in suggestions if suggestion.get("type") == "setMode"]
    always = "always" if not modes else "accept_edits" if modes == ["acceptEdits"] else "switch_mode"
    if core.questions_of(event):
        labels = {"allow": "answer", "deny": "deny"}
    elif event.get("tool_name") == "ExitPlanMode":
        labels = {"allow": "approve_plan", "deny": "revise_plan"}
    else:
        labels = {"allow": "allow", **({"always": always} if suggestions else {}), "deny": "deny"}
    return {action: say(lang, label) for action, label in {**labels, "interrupt": "interrupt"}.items()}


def describe_grant(suggestion: Json, lang: str) -> str:
    kind, place = suggestion.get("type"), string(suggestion.get("destination"))
    scope = say(lang, place) if place in ("session", "localSettings", "projectSettings", "userSettings") else ""
    if kind == "addRules" and suggestion.get("behavior") == "allow" and scope:
        rules = mappings(suggestion.get("rules"))
        listed = ", ".join(f"{rule.get('toolName')}({rule.get('ruleContent') or '*'})" for rule in rules)
        return say(lang, kind, listed) + (say(lang, "wildcard") if "*" in listed else "") + scope
    if kind == "addDirectories" and isinstance(folders := suggestion.get("directories"), list) and scope:
        return say(lang, kind, ", ".join(map(str, folders))) + scope
    if kind == "setMode" and scope:
        mode = string(suggestion.get("mode"))
        return say(lang, kind, mode) + (say(lang, mode) if mode == "acceptEdits" else "") + scope
    return say(lang, "other_grant", core.encode(suggestion).decode())


def grant_blocks(event: Json, lang: str) -> list[Block]:
    """What "always" gives beyond this one call, if it is on offer."""
    if not (label := offered_actions(event, lang).get("always")):
        return []
    grants = [f"• {describe_grant(suggestion, lang)}" for suggestion in mappings(event["permission_suggestions"])]
    return [Block("plain", "\n".join([say(lang, "grants", label), *grants]))]


def reason_label(event: Json, lang: str) -> str:
    return say(lang, "feedback" if event.get("tool_name") == "ExitPlanMode" else "reason")


def typed_text(form: Form, name: str) -> str:
    return form.get(name, [""])[0].replace("\r\n", "\n").strip()


def chosen_answers(questions: list[Json], form: Form) -> dict[str, str]:
    """The form's fields are `qN`, an option's index, and `textN`. Own words replace a single choice."""
    answers = {}
    for number, question in enumerate(questions):
        options = enumerate(mappings(question.get("options")))
        chosen = [string(option.get("label")) for index, option in options if str(index) in form.get(f"q{number}", [])]
        chosen += filter(None, [typed_text(form, f"text{number}")])
        if chosen:
            answers[string(question.get("question"))] = ", ".join(chosen) if question.get("multiSelect") else chosen[-1]
    return answers


def decision_for(event: Json, action: str, form: Form) -> Json | None:
    """What an offered action tells Claude Code, or None if the form answers no question."""
    if action == "interrupt":
        return {"behavior": "deny", "message": "The user stopped this from Feishu.", "interrupt": True}
    if action == "deny":
        return {"behavior": "deny", "message": typed_text(form, "reason") or "The user declined this from Feishu."}
    if action == "always":
        return {"behavior": "allow", "updatedPermissions": mappings(event["permission_suggestions"])}
    # Without updatedInput, Claude Code silently ignores an "allow" for these two.
    if questions := core.questions_of(event):
        answers = chosen_answers(questions, form)
        return {"behavior": "allow", "updatedInput": {**event["tool_input"], "answers": answers}} if answers else None
    if event.get("tool_name") == "ExitPlanMode":
        return {"behavior": "allow", "updatedInput": mapping(event.get("tool_input"))}
    return {"behavior": "allow"}


def button(action: str, label: str, behavior: Json) -> Json:
    style = {"allow": "primary_filled", "always": "default"}.get(action, "danger")
    return {"tag": "button", "type": style, "text": core.plain_text(label), "behaviors": [behavior]}


def button_row(buttons: list[Json]) -> Json:
    columns = [{"tag": "column", "width": "auto", "elements": [each]} for each in buttons]
    return {"tag": "column_set", "flex_mode": "flow", "columns": columns}


def random_code() -> str:
    return "-".join("".join(secrets.choice("abcdefghjkmnpqrstuvwxyz23456789") for _ in range(4)) for _ in range(3))


def same(given: str, expected: str) -> bool:
    return hmac.compare_digest(core.encode(given), core.encode(expected))


def send_line(connection: socket.socket, message: Json) -> None:
    connection.sendall(json.dumps(message).encode() + b"\n")


def run_logged(job: Callable[[], object]) -> None:
    """The error boundary of the server's threads."""
    try:
        job()
    except Exception as error:
        core.log(f"the server met an error: {error!r}")


class Request:
    """A hook that waits. It lives as long as its connection."""

    def __init__(self, registration: Json, connection: socket.socket) -> None:
        self.token = secrets.token_hex(16)
        self.form_key = secrets.token_hex(16)  # unlike the token, known only to those who were shown the page
        self.event: Json = registration["event"]
        self.lang: str = registration["lang"]
        self.heading: list[str] = registration.get("heading", [])  # of its page; a request in the chat has none
        self.actions: dict[str, str] = registration.get("actions") or offered_actions(self.event, self.lang)
        self.action = ""  # the first answer
        self.ending = ""  # "answered", or why the hook left without one: a key of WORDING
        self.ended = threading.Event()
        self.card: ChatCard | None = None  # in the chat, for as long as it may show buttons
        self._connection = connection
        self._first, self._speaking = threading.Lock(), threading.Lock()

    def tell_hook(self, message: Json) -> None:
        with self._speaking, contextlib.suppress(OSError):
            send_line(self._connection, message)

    def dismiss_hook(self) -> None:
        self.ending = self.ending or "stopped"
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def answer(self, action: str, form: Form, patience: float = CONFIRM_SECONDS) -> str:
        """From the page or the chat. "taken" if it was first and Claude Code got it; or "incomplete", or "late"."""
        event = self.event
        decision = decision_for(event, action, form) if event else None
        if event and not decision:
            return "incomplete"
        first = bool(decision) and not self.ending and self._first.acquire(blocking=False)
        if first:
            self.action = action
            self.tell_hook({"decision": decision})
        self.ended.wait(patience)
        return "taken" if first and self.ending == "answered" else "late"

    def describe_ending(self) -> str:
        return say(self.lang, self.ending or "unconfirmed", self.actions.get(self.action))


class Requests:
    """Those that wait, and what became of the latest others. Also the other work that the server must stay for."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.waiting: dict[str, Request] = {}
        self.jobs = 0
        self._ended: dict[str, Request] = {}

    def add(self, request: Request) -> None:
        with self.changed:
            self.waiting[request.token] = request
            self.changed.notify()

    def end(self, request: Request, ending: str) -> None:
        with self.changed:
            request.ending = request.ending or ending
            self._ended[request.token] = self.waiting.pop(request.token)
            if len(self._ended) > REMEMBERED_ENDINGS:
                del self._ended[next(iter(self._ended))]
            self.changed.notify()
        request.event = {}  # it can be megabytes
        request.ended.set()

    def find(self, token: str) -> Request | None:
        with self.changed:
            return self.waiting.get(token) or self._ended.get(token)

    @contextlib.contextmanager
    def job(self) -> Iterator[None]:
        with self.changed:
            self.jobs += 1
        try:
            yield
        finally:
            with self.changed:
                self.jobs -= 1
                self.changed.notify()

    def start_job(self, work: Callable[[], object]) -> None:
        def run(job: contextlib.ExitStack) -> None:
            with job:
                run_logged(work)

        job = contextlib.ExitStack()
        job.enter_context(self.job())
        threading.Thread(target=run, args=[job], daemon=True).start()


# --- 3. Sessions -----------------------------------------------------------------------------------------------------

# What Claude Code adds to a hook's environment. A new run that inherited it would take itself for that one's child.
RUN_VARIABLES = (
    r"CLAUDECODE|AI_AGENT|CLAUDE_(?:PID|PROJECT_DIR|ENV_FILE|EFFORT|NOTIFY_ARGUMENTS|NOTIFY_REPLY_SESSION)|TMUX\w*"
    r"|CLAUDE_CODE_(?:ENTRYPOINT|SSE_PORT|SESSION_(?:ID|ATTENDED)|(?:CHILD|MESSAGING|STARTER|PERSONS)_\w+)"
)
# The options that narrow what a session may do or choose its model, each with the most values that it takes.
CARRIED_OPTIONS = {
    **dict.fromkeys(["--disallowedTools", "--disallowed-tools", "--tools"], sys.maxsize),
    **dict.fromkeys(["--settings", "--setting-sources", "--agent", "--agents", "--plugin-dir", "--plugin-url"], 1),
    **dict.fromkeys(["--model", "--max-turns", "--max-budget-usd", "--permission-prompts"], 1),
    **dict.fromkeys(["--restricted", "--safe-mode", "--strict-mcp-config", "--disable-slash-commands"], 0),
    "--no-chrome": 0,
}

MODES = ("plan", "dontAsk", "default", "manual", "acceptEdits", "auto", "bypassPermissions")  # narrowest first


class Session(NamedTuple):
    """Its environment holds keys, so this is never written to disk."""

    id: str
    folder: str
    transcript: str
    environment: dict[str, str]
    command: str
    options: list[str] | None  # None if they could not be read
    mode: str
    umask: int
    sandbox: str
    as_of: float
    from_chat: bool
    pid: int  # of its Claude Code: 0 if there is none, -1 if it has a terminal that cannot be traced


def carried_options(words: list[str]) -> list[str]:
    kept: list[str] = []
    wanted = 0
    for word in words[: words.index("--")] if "--" in words else words:
        name, equals, _ = word.partition("=")
        if wanted == 1 or (wanted and not word.startswith("-")):
            kept, wanted = [*kept, word], wanted - 1
        elif name in CARRIED_OPTIONS:
            kept, wanted = [*kept, word], 0 if equals else CARRIED_OPTIONS[name]
        else:
            wanted = 0
    return kept


def launch_options() -> list[str] | None:
    if line := os.environ.get(core.ARGUMENTS_VARIABLE) or core.claude_arguments():
        options = carried_options(line.split(core.NEXT_ARGUMENT))
        return None if core.LOST_ARGUMENT in options else options
    if not core.claude_pid():
        return []
    if not (words := core.ask_ps(core.claude_pid(), "args").split()):
        return None
    options = carried_options(words)  # ps loses the quoting, which only a model's name is sure to survive
    return options if all(word.startswith("--model") for word in options if word.startswith("--")) else None


def recorded_mode(transcript: Path, after: float = -1) -> str:
    """The permission mode that the transcript last names, or "" if that was not `after` a given time."""
    for line in core.lines_backwards(transcript, core.CALL_SEARCH_BYTES):
        entry = core.parse_object(line) if b'"permissionMode"' in line else {}
        if (mode := string(entry.get("permissionMode"))) and (after < 0 or "timestamp" in entry):
            return mode if (core.stamp(entry) or 0) > after else ""
    return ""


def current_mode(session: Session) -> str:
    """A later turn may be narrower, and not yet have told us: its card can be held for minutes."""
    modes = filter(None, [session.mode, recorded_mode(Path(session.transcript), session.as_of)])
    return min(modes, key=lambda mode: MODES.index(mode) if mode in MODES else -1)


def sandbox_id() -> str:
    """Containers often share ~/.claude, and with it our socket."""
    with contextlib.suppress(OSError):
        return " ".join(os.readlink(f"/proc/self/ns/{kind}") for kind in ("mnt", "net", "user"))
    return ""


def session_of(hook: Hook) -> Session:
    os.umask(umask := os.umask(0o077))
    mode = "" if hook.field("agent_id") else hook.field("permission_mode")  # a subagent may have its own
    return Session(
        id=hook.session,
        folder=str(hook.folder),
        transcript=str(hook.transcript),
        environment={name: value for name, value in os.environ.items() if not re.fullmatch(RUN_VARIABLES, name)},
        command=hook.settings["CLAUDE_COMMAND"],
        options=launch_options(),
        mode=mode or recorded_mode(hook.transcript) or "default",
        umask=umask,
        sandbox=sandbox_id(),
        as_of=hook.fired,
        from_chat=hook.from_chat,
        pid=core.claude_pid() or -core.is_interactive(),
    )


def is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except (ProcessLookupError, OverflowError):
        return False
    except PermissionError:
        pass
    return True


def client_statuses(session: Session) -> list[str]:
    """The status of each running Claude Code that has the session open."""
    statuses = []
    for path in core.CLAUDE_SESSIONS.glob("*.json"):
        record, pid = core.read_state(path), int(path.stem) if path.stem.isdecimal() else 0
        if pid and record.get("sessionId", pid == session.pid and session.id) == session.id and is_alive(pid):
            statuses.append(string(record.get("status")))
    return statuses


def is_busy(session: Session) -> bool:
    return any(status in ("busy", "waiting") for status in client_statuses(session))


def is_open(session: Session) -> bool:
    return session.pid < 0 or (session.pid > 0 and is_alive(session.pid)) or bool(client_statuses(session))


# --- 4. Hook socket --------------------------------------------------------------------------------------------------
#
# One JSON object a line. A hook opens with {"do": "register", ...} and gets {"page", "token"} or {"error"}. Later the
# server may send {"delivery"} and {"decision"}, in either order, and the hook closes with {"ending"}.
# "listen", "status" and "stop" get one reply.

PROTOCOL = 2
NETWORK_VARIABLES = r"(?i:(?:https?|no)_proxy)|SSL_CERT_(?:FILE|DIR)"
SOCKET_NAME = "server.sock"
START_SECONDS = 5
MAX_MESSAGE_BYTES = 7 * core.MAX_EVENT_BYTES  # JSON's ASCII escapes take up to six bytes for one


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
        return core.is_loopback(core.host_of(self.url) if self.url else self.host)

    @property
    def exposed(self) -> bool:
        return not (self.links_are_local and core.is_loopback(self.host))

    def page(self, port: int) -> str:
        host = socket.gethostname() if self.host in ("0.0.0.0", "::") else self.host
        return self.url or (f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")


def network_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if re.fullmatch(NETWORK_VARIABLES, name)}


def chat_fields(app: Destination, lang: str, hook: Hook | None = None) -> Json:
    """What the server needs to listen to an app, and to continue a hook's session."""
    sessions = {hook.session: session_of(hook)._asdict()} if hook and hook.session else {}
    return {"app": app._asdict(), "lang": lang, "network": network_variables(), "sessions": sessions}


def receive_line(connection: socket.socket) -> Json:
    """The next message, or {} if the other side has gone. What follows it stays in the socket, for select() to see."""
    line = bytearray()
    with contextlib.suppress(OSError):
        while len(line) < MAX_MESSAGE_BYTES and (ahead := connection.recv(1 << 18, socket.MSG_PEEK)):
            line += connection.recv(ahead.find(b"\n") + 1 or len(ahead))
            if line.endswith(b"\n"):
                return core.parse_object(bytes(line))
    return {}


@contextlib.contextmanager
def inside(folder: Path) -> Iterator[None]:
    """A socket's path may have about 100 bytes, so ours is always named from within its folder."""
    previous = os.open(".", os.O_RDONLY)
    try:
        os.chdir(folder)
        yield
    finally:
        os.fchdir(previous)
        os.close(previous)


def call_server(message: Json) -> tuple[socket.socket, Json] | None:
    """The open connection and the reply, or None if no server answers."""
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(START_SECONDS)
    with contextlib.suppress(OSError):
        with inside(core.STATE):
            connection.connect(SOCKET_NAME)
        send_line(connection, {"protocol": PROTOCOL, **message})
        if reply := receive_line(connection):
            return connection, reply
    connection.close()
    return None


def spawn_server() -> int:
    """Returns a pipe that closes once the new server listens, or has failed to."""
    reader, writer = os.pipe()
    # Claude Code ends a hook together with all its descendants. The shell leaves at once, so the server is none.
    command = ["/bin/sh", "-c", '"$@" &', "sh", *core.python_command(os.path.abspath(__file__)), "--on-demand"]
    environment = {"CLAUDE_CONFIG_DIR": core.CLAUDE_DIR}  # it outlives the session, and needs none of its keys
    environment.update((name, value) for name, value in os.environ.items() if name in ("HOME", "LD_LIBRARY_PATH", "TZ"))
    with contextlib.suppress(ChildProcessError):
        os.waitpid(core.spawn_detached(command, environment, stdout=writer), 0)
    os.close(writer)
    return reader


def query_server(order: str) -> Json:
    """{} if none is running."""
    if answer := call_server({"do": order}):
        answer[0].close()
    return answer[1] if answer else {}


@contextlib.contextmanager
def while_server_starts() -> Iterator[None]:
    """Start one if none answers. The caller can do its own work meanwhile."""
    with contextlib.ExitStack() as on_exit:
        if not query_server("listen"):
            core.lock(on_exit.enter_context(start_lock := core.open_private(core.STATE / "start.lock", "ab")))
            if query_server("listen"):  # a hook ahead of us has started it
                start_lock.close()
            else:
                on_exit.callback(os.close, ready := spawn_server())
                on_exit.callback(select.select, [ready], [], [], START_SECONDS)
        yield


def call_or_start_server(message: Json) -> tuple[socket.socket, Json]:
    if not (answer := call_server(message)):
        with while_server_starts():
            pass  # there is nothing to do meanwhile
        answer = call_server(message)
    if not answer:
        raise Problem(f"the server did not start: run python3 {__file__} to see why")
    if "error" in answer[1]:
        answer[0].close()
        cure = f". Answer them, or run: python3 {__file__} stop" if "another version" in answer[1]["error"] else ""
        raise Problem(answer[1]["error"] + cure)
    return answer


def start_tidying(project: str) -> None:
    """A server that is gone has left in the outbox what its cards and replies should be told. A worker sends it."""
    core.start_worker(core.encode({"hook_event_name": "ServerStopped", "cwd": project}))


def order_server(message: Json) -> Json:
    connection, reply = call_or_start_server(message)
    connection.close()
    return reply


# --- 5. Waiting hook -------------------------------------------------------------------------------------------------


def chat_notice(hook: Hook) -> Notice:
    return core.permission_notice(hook, grant_blocks(hook.event, hook.settings["NOTIFY_LANG"]))


def page_notice(hook: Hook) -> Notice:
    lang = hook.settings["NOTIFY_LANG"]
    notes = [say(lang, "local_links", core.host_name())] if Address.of(hook.settings).links_are_local else []
    closing = [*grant_blocks(hook.event, lang), Block("note", " ".join([*notes, say(lang, "dead_links")]))]
    return core.permission_notice(hook, closing)._replace(cut_note=say(lang, "cut"))


def with_links(notice: Notice, event: Json, page: str, token: str) -> Notice:
    actions = offered_actions(event, notice.lang)
    buttons = tuple((action, label, f"{page}/{action}?id={token}") for action, label in actions.items())
    row = button_row([button(name, label, {"type": "open_url", "default_url": url}) for name, label, url in buttons])
    return notice._replace(buttons=buttons, controls=(row,))


class WaitingHook:
    """Waits for an answer from Feishu for as long as the terminal has given none. Only `_decide` ever approves."""

    def __init__(self, raw_event: bytes, fired: float, seconds: float) -> None:
        self._raw_event = raw_event
        self._hook = hook = core.parse_event(raw_event, fired)
        self._deadline = Deadline(fired + seconds)
        self._in_chat = core.can_chat(hook.settings)
        self._hides_dialog = core.is_interactive() and bool(hook.field("agent_id"))
        self._desk = core.Desk(hook)
        if self._hides_dialog:
            self._desk.notice_next_keystroke()
        self._keystroke = self._desk.last_keystroke() or 0
        self._watch = core.RequestWatch(hook, dialog_hidden=bool(hook.field("agent_id")))
        self._parent = os.getppid()
        self._delivery = ""  # the outcome, once there is one; "plain" if the card went without its buttons
        self._signalled = False
        self._wake, wake_up = socket.socketpair()
        wake_up.setblocking(False)
        signal.set_wakeup_fd(wake_up.detach())
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "_signalled", True))

    def run(self) -> NoReturn:
        while not (ending := self._ending()) and self._desk.holds_card():
            select.select([self._wake], [], [], core.POLL_SECONDS)
        if ending or self._hook.muted:
            self._leave(ending or "muted")
        try:
            connection = self._ask_in_chat() if self._in_chat else self._ask_on_page()
        except (Problem, OSError) as problem:
            self._leave(f"no buttons, since {problem}")
        while not (ending := self._ending()):
            if connection in select.select([connection, self._wake], [], [], core.POLL_SECONDS)[0]:
                if "delivery" not in (message := receive_line(connection)):
                    ending = self._decide(message["decision"]) if message else "stopped"
                    break
                self._note_delivery(message["delivery"], message["detail"])
        with contextlib.suppress(OSError):
            send_line(connection, {"ending": ending})
        self._leave(ending)

    def _ask_in_chat(self) -> socket.socket:
        """The server sends this card, since it is still there to change it when Claude Code has killed us."""
        hook, lang = self._hook, self._hook.settings["NOTIFY_LANG"]
        assert hook.settings.app
        core.mark(core.session_mark(hook.session, "carded"))
        with while_server_starts():
            notice = core.notice_fields(chat_notice(hook))
            chat = chat_fields(hook.settings.app, lang, hook)
        return call_or_start_server({"do": "register", "event": hook.event, "notice": notice, **chat})[0]

    def _ask_on_page(self) -> socket.socket:
        hook, lang = self._hook, self._hook.settings["NOTIFY_LANG"]
        with while_server_starts():
            import http.client  # noqa: F401 (sending needs it, and it is slow to load)

            notice = page_notice(hook)
        page = {
            "address": Address.of(hook.settings),
            "heading": [notice.headline, notice.where, core.subagent_line(hook)],
        }
        connection, reply = call_or_start_server({"do": "register", "event": hook.event, "lang": lang, **page})
        card = with_links(notice, hook.event, reply["page"], reply["token"])
        threading.Thread(target=self._send, args=[card], daemon=True).start()
        return connection

    def _note_delivery(self, outcome: str, detail: str) -> None:
        self._delivery = outcome
        core.log(f"{outcome} (permission is needed) {detail}", self._hook)

    def _send(self, card: Notice) -> None:
        """In a thread, so that a slow Feishu delays no answer. Not through the outbox: the links die with us."""
        destination = self._hook.settings.destination
        assert destination
        result = core.Delivery("broken", "an error of ours")
        try:
            result = core.deliver(card, destination)
        finally:
            self._note_delivery(result.outcome, result.detail)

    def _claude_is_gone(self) -> bool:
        stdout = select.poll()
        stdout.register(1, 0)
        if any(flags & (select.POLLERR | select.POLLHUP) for _, flags in stdout.poll(0)):
            return True
        return self._signalled or os.getppid() != self._parent or not is_alive(core.claude_pid() or os.getpid())

    def _key_was_pressed(self) -> bool:
        return (self._desk.last_keystroke() or 0) > self._keystroke

    def _may_be_approved_unseen(self) -> bool:
        """While a second dialog keeps the session "waiting", most tools leave no sign of a "Yes" until they finish."""
        leaves_sign = self._hook.field("tool_name") in ("Bash", "Write") and not self._hook.field("agent_id")
        return self._key_was_pressed() and not leaves_sign and core.open_requests(self._hook) > 1

    def _ending(self) -> str:
        """Why the wait is over, or ""."""
        if self._watch.answered():
            return "terminal"
        if self._claude_is_gone():
            return "gone"
        if self._hides_dialog and self._key_was_pressed():
            return "keyboard"
        if not self._deadline.left():
            return "expired"
        return "" if self._delivery in ("", "sent") else "no card with buttons was delivered"

    def _decide(self, decision: Json) -> str:
        # Looked at once more: after a "Yes" in the terminal, an interrupt would abort the running command.
        if ending := self._ending():
            return ending
        unsure = decision["behavior"] == "deny" and self._may_be_approved_unseen()
        if unsure:
            decision.pop("interrupt", None)  # a late refusal is merely ignored
        core.print_json({"hookSpecificOutput": {"hookEventName": "PermissionRequest", "decision": decision}})
        return "unsure" if unsure else "answered"

    def _owes_card(self, ending: str) -> bool:
        """Whether the user may still be needed and has no card that says so."""
        if ending in ("answered", "unsure", "muted") or self._watch.answered():
            return False
        if ending == "gone":  # a dropped SSH connection is no answer
            return not self._delivery and bool(self._desk.terminal) and self._desk.last_keystroke() is None
        return self._hides_dialog or self._delivery not in ("sent", "plain")

    def _leave(self, ending: str) -> NoReturn:
        if self._owes_card(ending):
            core.start_worker(self._raw_event)
        elif ending in ("answered", "unsure", "terminal", "gone"):
            self._watch.uncover()
        elif ending == "stopped" and self._in_chat:
            start_tidying(self._hook.field("cwd"))
        said = {"answered": "answered from Feishu", "terminal": "settled in the terminal", "gone": "Claude Code let go"}
        said["stopped"] = "the server went away"
        core.log(f"stopped waiting: {said.get(ending, ending)}", self._hook)
        os._exit(0)  # without waiting for the sending thread


# --- 6. Web page -----------------------------------------------------------------------------------------------------

MAX_FORM_BYTES = 100_000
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
body { max-width: 44rem; margin: auto; padding: 1rem; background: var(--back); color: var(--text);
  font: 16px/1.5 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { font-size: 1.3rem; margin: .5rem 0 } h2 { font-size: 1rem; margin: 1rem 0 0 }
p, pre { white-space: pre-wrap; margin: .6rem 0 }
pre { background: var(--soft); padding: .75rem; border-radius: 8px; font: 14px/1.45 ui-monospace, monospace }
ins, del { text-decoration: none } ins { background: #2ea04340 } del { background: #f8514940 }
.note, small { color: var(--dim); font-size: .875rem } .error { color: #e5484d; font-weight: 600 }
fieldset { border: 0; margin: 1rem 0; padding: 0; min-width: 0 } legend { font-weight: 600; padding: 0 }
label { display: block; margin: .5rem 0 }
.choice { background: var(--soft); padding: .7rem; border-radius: 8px } .choice small { display: block }
textarea, input[type=password] { width: 100%; margin-top: .25rem; padding: .6rem; font: inherit; color: inherit;
  background: var(--back); border: 1px solid var(--dim); border-radius: 8px }
button { width: 100%; margin: .75rem 0; padding: .85rem; font: inherit; font-weight: 600; color: #fff;
  background: #1456f0; border: 0; border-radius: 8px; cursor: pointer }
button.deny, button.interrupt { background: #c9302c }
nav a { display: block; padding: .6rem 0; color: var(--link) }
"""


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


def shown(text: object) -> str:
    return html.escape(visible(string(text)))


def paragraph(text: str, style: str = "") -> str:
    return f'<p class="{style}">{shown(text)}</p>' if text else ""


def document(lang: str, title: str, *parts: str) -> str:
    return (
        f'<!doctype html><html lang="{lang}"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><meta name="robots" content="noindex">'
        f"<title>claude-notify</title><style>{STYLE}</style></head>"
        f"<body><h1>{shown(title)}</h1>{''.join(parts)}</body></html>"
    )


def block_html(block: Block) -> str:
    if block.kind == "plain":
        return paragraph(block.text)
    text = shown(block.text)
    if block.language == "diff":
        marked = {"+": "<ins>{}</ins>", "-": "<del>{}</del>"}
        text = "\n".join(marked.get(line[:1], "{}").format(line) for line in text.split("\n"))
    return (f"<h2>{shown(block.label)}</h2>" if block.label else "") + f"<pre>\n{text}</pre>"


def text_area(name: str, label: str) -> str:
    return f'<label>{shown(label)}<textarea name="{name}" rows="2" maxlength="2000"></textarea></label>'


def question_html(number: int, question: Json, lang: str) -> str:
    kind = "checkbox" if question.get("multiSelect") else "radio"
    choices = [
        f'<label class="choice"><input type="{kind}" name="q{number}" value="{index}"> {shown(option.get("label"))}'
        f"<small>{shown(option.get('description'))}</small>"
        + (block_html(Block("code", string(option["preview"]))) if option.get("preview") else "")
        + "</label>"
        for index, option in enumerate(mappings(question.get("options")))
    ]
    own_words = text_area(f"text{number}", say(lang, "own_words"))
    return f"<fieldset><legend>{shown(question.get('question'))}</legend>{''.join(choices)}{own_words}</fieldset>"


def request_page(request: Request, event: Json, action: str, error: str = "") -> str:
    """The whole request, unmasked: this is where the user sees exactly what they approve."""
    lang, (headline, *context) = request.lang, request.heading
    blocks = core.request_blocks(event, lang) + (grant_blocks(event, lang) if action == "always" else [])
    fields = []
    if action == "allow" and (questions := core.questions_of(event)):
        blocks = blocks[len(questions) :]
        fields = [question_html(number, question, lang) for number, question in enumerate(questions)]
    elif action == "deny":
        fields = [text_area("reason", reason_label(event, lang))]
    others = {other: label for other, label in request.actions.items() if other != action}
    return document(
        lang,
        f"{headline} · {event.get('tool_name')}" if core.request_headline(event) == "permission" else headline,
        paragraph("\n".join(filter(None, [*context, say(lang, "folder", string(event.get("cwd")))])), "note"),
        *map(block_html, blocks),
        paragraph(error, "error"),
        f'<form method="post" action="{action}?id={request.token}">',
        f'<input type="hidden" name="key" value="{request.form_key}">',
        *fields,
        f'<button type="submit" class="{action}">{shown(request.actions[action])}</button></form>',
        f"<nav>{paragraph(say(lang, 'instead'), 'note')}",
        *(f'<a href="{other}?id={request.token}">{shown(label)}</a>' for other, label in others.items()),
        "</nav>",
    )


def passcode_page(lang: str, wrong: bool) -> str:
    return document(
        lang,
        say(lang, "passcode"),
        paragraph(say(lang, "passcode_help"), "note"),
        paragraph(say(lang, "passcode_wrong") if wrong else "", "error"),
        '<form method="post"><input type="password" name="passcode" autocomplete="current-password" required ',
        f'aria-label="{say(lang, "passcode")}"><button type="submit">{say(lang, "continue")}</button></form>',
    )


def ending_page(request: Request, *, tried: bool) -> str:
    too_late = say(request.lang, "too_late") if tried and request.ending not in ("", "unsure") else ""
    return document(request.lang, say(request.lang, "over"), paragraph(request.describe_ending()), paragraph(too_late))


class PageServer(socketserver.ThreadingTCPServer):
    """Not http.server's own, which waits for a reverse DNS look-up before it listens."""

    daemon_threads = allow_reuse_address = True
    request_queue_size = 512

    def __init__(self, address: Address, requests: Requests) -> None:
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        super().__init__((address.host, address.port), page_handler())
        self.requests = requests
        self.exposed = False

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(error := sys.exc_info()[1], OSError):
            core.log(f"the page failed: {type(error).__name__}")  # its message might hold the token


@functools.cache
def page_handler() -> type[socketserver.BaseRequestHandler]:
    """Made on first use: http.server takes longer to import than a hook takes to reach the server."""
    from http.server import BaseHTTPRequestHandler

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

        def _reply(self, status: int, page: str, headers: dict[str, str] | None = None) -> None:
            body = core.encode_text(page)
            self.send_response(status)
            fixed = {"Content-Type": "text/html; charset=utf-8", "Content-Length": str(len(body))}
            for name, value in {**fixed, **(headers or {})}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        def do_GET(self) -> None:
            self._route(None)

        do_HEAD = do_GET

        def do_POST(self) -> None:
            length = self.headers.get("Content-Length", "")
            if not length.isdecimal() or "Transfer-Encoding" in self.headers:
                self.send_error(400 if length else 411)
            elif len(length) > 9 or int(length) > MAX_FORM_BYTES:
                self.send_error(413)
            elif len(body := self.rfile.read(int(length))) < int(length):
                self.send_error(408)
            else:
                with self.server.requests.job():  # the server must not leave before this page is out
                    self._route(parse_qs(body.decode("utf-8", "replace")))

        def _route(self, form: Form | None) -> None:
            path, _, query = self.path.partition("?")
            action = path.rpartition("/")[2]  # a tunnel may put a path of its own in front
            request = self.server.requests.find(parse_qs(query).get("id", [""])[0])
            if not request or not request.heading or action not in request.actions:
                self._reply(404, document("zh", "404", *(paragraph(say(lang, "unknown")) for lang in ("zh", "en"))))
            elif not self._is_admitted():
                self._ask_passcode(request, action, form)
            elif not (event := request.event) or request.action:
                request.ended.wait(CONFIRM_SECONDS)
                self._reply(410, ending_page(request, tried=form is not None))
            elif form is None:
                self._reply(200, request_page(request, event, action))
            elif not same(typed_text(form, "key"), request.form_key):
                self._reply(403, request_page(request, event, action))
            elif (result := request.answer(action, form)) == "incomplete":
                self._reply(400, request_page(request, event, action, say(request.lang, "unanswered")))
            elif result == "taken":
                title = f"✓ {request.actions[action]}"
                self._reply(200, document(request.lang, title, paragraph(say(request.lang, "received"))))
            else:
                self._reply(410, ending_page(request, tried=True))

        def _is_admitted(self) -> bool:
            """Another Host, or a proxy's header, means a tunnel that we were not told of, or DNS rebinding."""
            forwarded = any(name in self.headers for name in ("Forwarded", "X-Forwarded-For", "X-Forwarded-Host"))
            with contextlib.suppress(ValueError):
                host = urlsplit("//" + self.headers.get("Host", "localhost")).hostname or ""
                if core.is_loopback(host) and not (self.server.exposed or forwarded):
                    return True
            cookies = ";".join(self.headers.get_all("Cookie", [])).split(";")
            return any(same(cookie.strip(), f"{COOKIE}={cookie_for(passcode())}") for cookie in cookies)

        def _ask_passcode(self, request: Request, action: str, form: Form | None) -> None:
            given = cookie_for(typed_text(form or {}, "passcode"))
            if not same(given, cookie_for(passcode())):
                self._reply(200 if form is None else 403, passcode_page(request.lang, wrong=form is not None))
                return
            secure = "; Secure" if self.headers.get("X-Forwarded-Proto") == "https" else ""
            cookie = f"{COOKIE}={given}; Max-Age={400 * core.DAY}; Path=/; HttpOnly; SameSite=Lax{secure}"
            self._reply(303, "", {"Location": f"{action}?id={request.token}", "Set-Cookie": cookie})

    return PageHandler


# --- 7. Wire formats -------------------------------------------------------------------------------------------------

MAX_FRAME_BYTES = 2_000_000  # Feishu's own messages end at 150 KB
MAX_PARTS = 1000
PART_SECONDS = 10
CONTINUATION, TEXT, BINARY, CLOSE, PING, PONG = 0, 1, 2, 8, 9, 10

# A protobuf message: (tag, value) in the order of the wire, so that an acknowledgement keeps what we do not know.
Fields = list[tuple[int, Union[int, bytes]]]
SEQ_ID, LOG_ID, SERVICE, METHOD, HEADER, PAYLOAD = 0x08, 0x10, 0x18, 0x20, 0x2A, 0x42
HEADER_KEY, HEADER_VALUE = 0x0A, 0x12
FIXED_WIDTHS = {1: 8, 5: 4}  # by wire type


def websocket_frame(opcode: int, payload: bytes, key: bytes) -> bytes:
    """One whole message from a client, masked with a four-byte key."""
    size = len(payload)
    code, width = (size, 0) if size < 126 else (126, 2) if size < 1 << 16 else (127, 8)
    masked = int.from_bytes(payload, "big") ^ int.from_bytes((key * (size // 4 + 1))[:size], "big")
    length = size.to_bytes(width, "big") if width else b""
    return bytes([0x80 | opcode, 0x80 | code]) + length + key + masked.to_bytes(size, "big")


def websocket_accept(key: str) -> str:
    return base64.b64encode(hashlib.sha1(f"{key}258EAFA5-E914-47DA-95CA-C5AB0DC85B11".encode()).digest()).decode()


class WebSocketReader:
    """Turns a server's bytes, however they are split, into (opcode, payload). Raises Problem on anything else."""

    def __init__(self) -> None:
        self._unread, self._fragments = bytearray(), bytearray()
        self._opcode = CONTINUATION  # of the message that is being continued

    def feed(self, data: bytes) -> Iterator[tuple[int, bytes]]:
        self._unread += data
        while frame := self._next_frame():
            final, opcode, payload = frame
            if opcode >= CLOSE:
                yield opcode, payload
                continue
            if bool(opcode) == bool(self._opcode):
                raise Problem("WebSocket fragments are out of order")
            self._opcode = self._opcode or opcode
            self._fragments += payload
            if final:
                message = self._opcode, bytes(self._fragments)
                self._opcode, self._fragments = CONTINUATION, bytearray()
                yield message

    def _next_frame(self) -> tuple[bool, int, bytes] | None:
        if len(self._unread) < 2:
            return None
        first, second = self._unread[:2]
        final, opcode = bool(first & 0x80), first & 0x7F  # with the reserved bits, which must be 0
        control = opcode in (CLOSE, PING, PONG) and final and second < 126
        if second & 0x80 or not (control or opcode in (CONTINUATION, TEXT, BINARY)):
            raise Problem("a WebSocket frame is malformed")
        start = {126: 4, 127: 10}.get(second, 2)
        if len(self._unread) < start:
            return None
        size = int.from_bytes(self._unread[2:start], "big") if start > 2 else second
        if not control and len(self._fragments) + size > MAX_FRAME_BYTES:
            raise Problem(f"a WebSocket message is larger than {MAX_FRAME_BYTES:,} bytes")
        if len(self._unread) < start + size:
            return None
        payload = bytes(self._unread[start : start + size])
        del self._unread[: start + size]
        return final, opcode, payload


def varint(value: int) -> bytes:
    groups = [value >> shift & 0x7F for shift in range(0, value.bit_length() or 1, 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


def read_varint(data: bytes, position: int) -> tuple[int, int]:
    """The value, and the position after it."""
    value = 0
    for count, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise Problem("a frame holds a broken number")


def encode_fields(fields: Fields) -> bytes:
    def encoded(tag: int, value: int | bytes) -> bytes:
        return varint(value) if isinstance(value, int) else value if tag & 7 != 2 else varint(len(value)) + value

    return b"".join(varint(tag) + encoded(tag, value) for tag, value in fields)


def decode_fields(data: bytes) -> Fields:
    fields: Fields = []
    position = 0
    while position < len(data):
        tag, position = read_varint(data, position)
        if tag & 7 == 0:
            value, position = read_varint(data, position)
            fields.append((tag, value))
            continue
        size, position = read_varint(data, position) if tag & 7 == 2 else (FIXED_WIDTHS.get(tag & 7, -1), position)
        if not 0 <= size <= len(data) - position:
            raise Problem("a frame holds a broken field")
        fields.append((tag, data[position : position + size]))
        position += size
    return fields


def bytes_in(fields: Fields, wanted: int) -> list[bytes]:
    return [value for tag, value in fields if tag == wanted and isinstance(value, bytes)]


def frame_headers(frame: Fields) -> dict[str, str]:
    def text(header: Fields, tag: int) -> str:
        return b"".join(bytes_in(header, tag)).decode("utf-8", "replace")

    return {text(each, HEADER_KEY): text(each, HEADER_VALUE) for each in map(decode_fields, bytes_in(frame, HEADER))}


def header_field(key: str, value: str) -> tuple[int, bytes]:
    return HEADER, encode_fields([(HEADER_KEY, key.encode()), (HEADER_VALUE, value.encode())])


def ping_frame(service: int) -> bytes:
    return encode_fields([(SEQ_ID, 0), (LOG_ID, 0), (SERVICE, service), (METHOD, 0), header_field("type", "ping")])


def ack_frame(frame: Fields, code: int, response: Json | None, milliseconds: int) -> bytes:
    """The frame sent back, with our verdict as its payload. `response` answers a click."""
    verdict: Json = {"code": code}
    if response is not None:
        verdict["data"] = base64.b64encode(json.dumps(response).encode()).decode()
    fields = [field for field in frame if field[0] != PAYLOAD]
    fields += [header_field("biz_rt", str(milliseconds)), (PAYLOAD, json.dumps(verdict).encode())]
    return encode_fields(sorted(fields, key=lambda field: field[0]))


class PayloadJoiner:
    """Feishu splits a large payload over several frames, which come in any order."""

    def __init__(self) -> None:
        self._sets: dict[tuple[str, int], tuple[float, dict[int, bytes]]] = {}  # when each began, and its parts

    def add(self, headers: dict[str, str], payload: bytes, now: float) -> bytes | None:
        """The whole payload, if this part completes it."""
        try:
            count, index = int(headers.get("sum", "1")[:9]), int(headers.get("seq", "0")[:9])
        except ValueError:
            count = index = 0
        if count == 1:
            return payload
        if not 0 <= index < count <= MAX_PARTS:
            raise Problem("a frame's parts are misnumbered")
        self._sets = {key: parts for key, parts in self._sets.items() if now - parts[0] < PART_SECONDS}
        key = headers.get("message_id", ""), count
        parts = self._sets.setdefault(key, (now, {}))[1]
        parts[index] = payload
        held = [len(part) for _, each in self._sets.values() for part in each.values()]
        if sum(held) > MAX_FRAME_BYTES or len(held) > MAX_PARTS:
            self._sets.clear()
            raise Problem(f"split payloads are larger than {MAX_FRAME_BYTES:,} bytes")
        if len(parts) < count:
            return None
        del self._sets[key]
        return b"".join(parts[each] for each in range(count))


# --- 8. Long connection ----------------------------------------------------------------------------------------------

DEFAULT_PING_SECONDS = 120
LONGEST_PAUSE = 120  # between attempts to connect
STEADY_SECONDS = 10  # a connection that lasted this long resets the back-off
CLOCK_CHECK_SECONDS = 5
LET_THROUGH = "a proxy or firewall must let WebSocket connections to Feishu through"


class Endpoint(NamedTuple):
    url: str  # as http(s). It holds secrets, and goes into no message
    service: int
    config: Json
    clock_offset: float  # Feishu's time less ours


def discover(app: Destination) -> Endpoint:
    from email.utils import mktime_tz, parsedate_tz

    credentials = {"AppID": app.app_id, "AppSecret": app.secret}
    response = core.fetch(f"{app.url}/callback/ws/endpoint", credentials, core.REQUEST_SECONDS, {"locale": "zh"})
    if (result := core.judge(response, app.url)).outcome != "sent":
        raise Problem(result.detail)
    data = mapping(response.body.get("data"))
    url = string(data.get("URL"))
    if not re.fullmatch(r"wss://[!-~]+" if app.url.startswith("https") else r"wss?://[!-~]+", url):
        raise Problem("Feishu named no secure address for the long connection")
    service = re.search(r"[?&]service_id=([0-9]{1,10})", url)
    date = parsedate_tz(response.headers.get("date", ""))
    offset = mktime_tz(date) - time.time() if date else 0
    return Endpoint("http" + url[2:], int(service[1]) if service else 0, mapping(data.get("ClientConfig")), offset)


def open_websocket(url: str) -> socket.socket:
    from http.client import parse_headers

    key = base64.b64encode(os.urandom(16)).decode()
    upgrade = {"Upgrade": "websocket", "Connection": "Upgrade", "Sec-WebSocket-Version": "13", "Sec-WebSocket-Key": key}
    with contextlib.ExitStack() as on_failure:
        connection: socket.socket = core.send_request("GET", url, None, upgrade, core.REQUEST_SECONDS).sock
        on_failure.enter_context(connection)
        with connection.makefile("rb", buffering=0) as stream:  # a buffer would swallow the first frames
            status = stream.readline(1000).partition(b" ")[2][:3].decode("ascii", "replace")
            headers = parse_headers(stream)
        if status != "101" or headers["Sec-WebSocket-Accept"] != websocket_accept(key):
            code = headers.get("handshake-autherrcode", "")[:12]
            cure = core.REMEDIES.get(int(code)) if code.isdecimal() else ""
            said = cure or f"{headers.get('handshake-msg', '')[:100]} {code}".strip() or LET_THROUGH
            raise Problem(f"{core.host_of(url)} refused the long connection (HTTP {status}): {said}")
        on_failure.pop_all()
    return connection


class Network:
    """Sessions may disagree about proxies and certificates. What works is kept, and the other is tried if it fails."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._other: dict[str, str] | None = None

    def offer(self, variables: dict[str, str]) -> None:
        with self._lock:
            self._other = self._other if variables == network_variables() else variables

    def switch(self) -> None:
        with self._lock:
            if (chosen := self._other) is not None:
                self._other = network_variables()
                for name in self._other.keys() - chosen.keys():
                    del os.environ[name]
                os.environ.update(chosen)


NETWORK = Network()


class Link:
    """Keeps an app connected. One thread does all its reading and writing, as a TLS socket demands."""

    def __init__(self, app: Destination, handle: Callable[[Json], Json | None], on_connect: Callable[[], None]) -> None:
        self.app = app
        self.connected = False
        self.problem = ""  # why the last attempt failed
        self._handle, self._on_connect = handle, on_connect
        self._clock_offset = 0.0
        self._ping_seconds: float = DEFAULT_PING_SECONDS
        self._needed, self._closed = threading.Event(), False

    def start(self) -> None:
        threading.Thread(target=self._keep_connected, daemon=True).start()

    def close(self) -> None:
        self._closed = True

    def need(self, app: Destination, network: dict[str, str]) -> None:
        """A card is going out: if we are between attempts, try now, and as its session would."""
        NETWORK.offer(network)
        if not self.connected and network != network_variables():
            NETWORK.switch()
        self.app, self.problem = app, ""
        self._needed.set()

    def now(self) -> float:
        """By Feishu's clock, which is the one that stamps its messages."""
        return time.time() + self._clock_offset

    def _keep_connected(self) -> None:
        pause, logged = 1.0, ""
        while not self._closed:
            self._needed.clear()
            began = time.monotonic()
            try:
                self._connect_and_listen()
            except Exception as error:
                told = isinstance(error, (Problem, OSError))
                self.problem = str(error) if told else type(error).__name__  # others might quote the URL
            if not self.connected and not self._needed.is_set():
                NETWORK.switch()
            if self.connected and time.monotonic() > began + STEADY_SECONDS:
                pause, logged = 1, ""
            self.connected = False
            if self.problem != logged and not self._closed:
                core.log(f"long connection of {self.app.app_id}: {self.problem}; reconnecting")
                logged = self.problem
            self._needed.wait(pause * (0.5 + secrets.randbelow(50) / 100))
            pause = min(pause * 2, LONGEST_PAUSE)

    def _connect_and_listen(self) -> NoReturn:
        endpoint = discover(self.app)
        self._clock_offset = endpoint.clock_offset
        self._configure(endpoint.config)
        with open_websocket(endpoint.url) as connection:
            self.connected, self.problem = True, ""
            self._on_connect()
            joiner = PayloadJoiner()
            for opcode, payload in self._messages(connection, ping_frame(endpoint.service)):
                if opcode in (PING, CLOSE):
                    self._send(connection, PONG if opcode == PING else CLOSE, payload)
                if opcode == CLOSE:
                    break
                if opcode == BINARY and (ack := self._take_frame(payload, joiner)):
                    self._send(connection, BINARY, ack)
        raise Problem("Feishu closed it")

    def _configure(self, config: Json) -> None:
        self._ping_seconds = min(max(core.number(config.get("PingInterval")) or self._ping_seconds, 0.1), 600)

    def _send(self, connection: socket.socket, opcode: int, payload: bytes) -> None:
        connection.settimeout(core.REQUEST_SECONDS)
        connection.sendall(websocket_frame(opcode, payload, os.urandom(4)))

    def _messages(self, connection: socket.socket, ping: bytes) -> Iterator[tuple[int, bytes]]:
        """Until the peer closes. Pings it meanwhile, and raises Problem once it cannot be trusted to be there."""
        reader, heard, pinged = WebSocketReader(), time.monotonic(), float("-inf")
        clock = time.time() - time.monotonic()
        while not self._closed:
            if time.monotonic() >= pinged + self._ping_seconds:
                pinged = time.monotonic()
                self._send(connection, BINARY, ping)
            connection.settimeout(min(max(pinged + self._ping_seconds - time.monotonic(), 0.01), CLOCK_CHECK_SECONDS))
            data = None
            with contextlib.suppress(socket.timeout):
                data, heard = connection.recv(1 << 16), time.monotonic()
            if abs(time.time() - time.monotonic() - clock) > 30:  # the steady clock stands still during sleep
                raise Problem("this computer slept, or its clock jumped")
            if time.monotonic() > heard + 2 * self._ping_seconds:
                raise Problem("Feishu went silent")
            if data == b"":
                return
            yield from reader.feed(data or b"")

    def _take_frame(self, data: bytes, joiner: PayloadJoiner) -> bytes:
        """The acknowledgement, if one is due."""
        began = time.monotonic()
        try:
            frame = decode_fields(data)
            headers, part = frame_headers(frame), b"".join(bytes_in(frame, PAYLOAD))
            if (METHOD, 1) not in frame:
                self._configure(core.parse_object(part))
                return b""
            if (payload := joiner.add(headers, part, began)) is None:
                return b""
        except Problem as problem:
            core.log(f"long connection: skipped, since {problem}")
            return b""
        try:
            code, response = 200, self._handle(core.parse_object(payload))
        except Exception as error:
            core.log(f"the server could not handle an event: {error!r}")
            code, response = 500, None
        return ack_frame(frame, code, response, int((time.monotonic() - began) * 1000))


# --- 9. Cards in the chat --------------------------------------------------------------------------------------------

CLICK_SECONDS = 1  # of the 3 that Feishu allows for the answer to a click
APPROVALS = ("allow", "always")


def chat_button(request: Request, action: str, *, submits: bool = False) -> Json:
    value = {"id": request.token, "action": action}
    plain = button(action, request.actions[action], {"type": "callback", "value": value})
    # The name says it all again, since Feishu has been seen to drop a submit button's value.
    return {**plain, "name": f"{action}_{request.token}", "form_action_type": "submit"} if submits else plain


def label_text(text: object) -> Json:
    return core.plain_text(visible(core.clip(core.mask(string(text)), 90)) or "-")


def text_input(name: str, hint: str) -> Json:
    return {"tag": "input", "name": name, "placeholder": core.plain_text(hint), "width": "fill"}


def question_controls(number: int, question: Json, lang: str) -> list[Json]:
    options = enumerate(mappings(question.get("options")))
    choices = [{"text": label_text(option.get("label")), "value": str(index)} for index, option in options]
    menu = {
        "tag": "multi_select_static" if question.get("multiSelect") else "select_static",
        "name": f"q{number}",
        "placeholder": core.plain_text(say(lang, "choose")),
        "options": choices,
        "width": "fill",
    }
    heading = {"tag": "div", "text": label_text(question.get("question"))}
    return [heading, *[menu] * bool(choices), text_input(f"text{number}", say(lang, "own_words"))]


def chat_controls(request: Request) -> tuple[Json, ...]:
    """A control for each action on offer. The fields have the names of the page's, and are read by the same code."""
    controls, questions = [], core.questions_of(request.event)
    approvals = [action for action in APPROVALS if action in request.actions]
    if approvals and questions:
        fields = [field for n, each in enumerate(questions) for field in question_controls(n, each, request.lang)]
        submit = chat_button(request, "allow", submits=True)
        controls.append({"tag": "form", "name": "answers", "elements": [*fields, submit]})
    elif approvals:
        controls.append(button_row([chat_button(request, action) for action in approvals]))
    if "deny" in request.actions:
        reason = text_input("reason", reason_label(request.event, request.lang))
        submit = chat_button(request, "deny", submits=True)
        controls.append({"tag": "form", "name": "refusal", "elements": [reason, submit]})
        controls.append(chat_button(request, "interrupt"))  # outside the form: Claude Code drops its reason
    return tuple(controls)


def clicked(action: Json) -> tuple[str, str, Form]:
    """The token, the action and the form's fields of a click."""
    value, form = mapping(action.get("value")), {}
    name, _, token = string(action.get("name")).partition("_")
    for field, given in mapping(action.get("form_value")).items():
        if field.startswith("q") and isinstance(given, str):  # a multiple choice may come as JSON in a string
            given = re.findall("[0-9]+", given)
        if given:
            form[field] = [str(each) for each in (given if isinstance(given, list) else [given])]
    return string(value.get("id")) or token, string(value.get("action")) or name, form


def toast(kind: str, text: str) -> Json:
    return {"toast": {"type": kind, "content": text}}


class ChatCard:
    """A request's card, from its sending until it shows the outcome."""

    def __init__(self, request: Request, notice: Notice, app: Destination) -> None:
        self._request, self.app, self.message_id = request, app, ""
        self._parcel: core.Parcel | None = None
        self._grants = say(request.lang, "grants", request.actions.get("always"))
        self._questions = core.questions_of(request.event)
        is_test = "tool_name" not in request.event
        self._approved = "was_confirmed" if is_test else "was_answered" if self._questions else "was_approved"
        self._typed: list[str] = []
        self._quiet = Deadline(0)  # Feishu undoes an update that overlaps with the answer to a click
        self.notice = self._with_controls(notice._replace(cut_note="", key=core.digest(request.token)))

    @property
    def waits(self) -> bool:
        return not self._request.ending

    def _with_controls(self, notice: Notice) -> Notice:
        """Nothing can be approved here that the card does not show."""
        request = self._request
        whole = notice._replace(controls=chat_controls(request))
        hides_code = any(block.hides_code for block in notice.blocks)
        if not hides_code and core.shows_whole(whole):
            return whole
        request.actions = {action: label for action, label in request.actions.items() if action not in APPROVALS}
        why = Block("plain", say(request.lang, "deny_only_masked" if hides_code else "deny_only_cut"))
        return notice._replace(blocks=[*self._without_grants(notice.blocks), why], controls=chat_controls(request))

    def _without_grants(self, blocks: list[Block]) -> list[Block]:
        return [block for block in blocks if not (block.kind == "plain" and block.text.startswith(self._grants))]

    def _closed(self, ending: str) -> Notice:
        request, notice = self._request, self.notice
        if ending == "answered":
            outcome, colour = (self._approved, "green") if request.action in APPROVALS else ("was_denied", "red")
            lines = [say(request.lang, "you_chose", request.actions[request.action]), *self._typed]
        else:
            outcome, colour = {"terminal": "was_terminal", "expired": "was_expired"}.get(ending, "was_over"), "grey"
            lines = [say(request.lang, "setup_over" if self._approved == "was_confirmed" else ending)]
        granted = ending == "answered" and request.action == "always"
        blocks = [Block("plain", "\n".join(lines))]
        blocks += notice.blocks if granted else self._without_grants(notice.blocks)
        headline = f"{say(request.lang, outcome)} · {notice.headline}"
        return notice._replace(headline=headline, colour=colour, blocks=blocks, controls=(), awaited=True)

    def _send(self) -> None:
        """Also tells the hook, but only once the card's last state is safe in the outbox."""
        result = core.Delivery("broken", "an error of ours")
        try:
            result = core.deliver(self.notice, self.app, wanted=lambda: not self._request.ending)
            if result.may_have_arrived and self._request.ending:  # the same key finds out which message it is
                result = core.deliver(self._closed(self._request.ending), self.app)
            elif result.outcome == "sent" and result.card:
                self.notice = result.card
            if result.card and result.message_id:
                self.message_id, self._parcel = result.message_id, core.Parcel.new()
                self._parcel.write(self._closed("stopped"), self.app._replace(replaces=self.message_id), time.time())
        finally:
            plain = result.outcome == "sent" and not result.card
            self._request.tell_hook({"delivery": "plain" if plain else result.outcome, "detail": result.detail})

    def send_and_close(self) -> None:
        self._send()
        self._request.ended.wait()
        while self._quiet.left():
            time.sleep(self._quiet.left())
        if self._parcel:  # also after a click, whose answer carried the new card: nothing says that it arrived
            route = self.app._replace(replaces=self.message_id)
            result = self._parcel.deliver(self._closed(self._request.ending), route, time.time())
            if result.outcome != "sent":
                core.log(f"a card may still show its buttons: {result.detail}")
                return
        self._request.card = None

    def click(self, action: str, form: Form) -> Json:
        request = self._request
        if action not in request.actions:
            return toast("error", say(request.lang, "not_offered"))
        self._quiet = Deadline(time.time() + CLICK_SECONDS + 0.5)
        if not request.action:
            answers = chosen_answers(self._questions, form).values() if action == "allow" else []
            typed = [*answers, typed_text(form, "reason") if action == "deny" else ""]
            self._typed = [visible(core.clip(core.mask(text), 300)) for text in typed if text]
        result = request.answer(action, form, 0 if request.action else CLICK_SECONDS)
        if result == "incomplete":
            return toast("warning", say(request.lang, "unanswered"))
        said = toast("success", f"✓ {request.actions[action]}")
        said = said if result == "taken" else toast("warning", request.describe_ending())
        card = core.render(self._closed(request.ending)).get("card") if request.ending else None
        return {**said, "card": {"type": "raw", "data": card}} if card else said


# --- 10. Replies -----------------------------------------------------------------------------------------------------

MAX_QUEUED_REPLIES = 20
MAX_SESSIONS = 200
REPORT_SECONDS = 3  # for a finished run's own hook to take up its report
GATEWAY_VARIABLES = r"ANTHROPIC_\w*BASE_URL|CLAUDE_CODE_USE_(?:BEDROCK|VERTEX|FOUNDRY)"


def post_text(node: Json) -> str | None:
    """A piece of a formatted message as Markdown, or None if it is not text."""
    tag, text, link = node.get("tag"), string(node.get("text")), string(node.get("href"))
    if tag == "code_block":
        fence = core.fence_for(text)
        return f"{fence}{string(node.get('language')).lower()}\n{text.rstrip(chr(10))}\n{fence}"
    if tag == "a":
        return link if text in ("", link) else f"[{text}]({link})"
    others = {"at": string(node.get("user_id")), "hr": "---", "emotion": f":{node.get('emoji_type')}:"}
    return text if "text" in node else others.get(string(tag))


def message_text(message: Json) -> str:
    """What the user wrote, or "" if some of it cannot be passed on."""
    content = core.parse_object(core.encode_text(string(message.get("content"))))
    text = string(content.get("text")) if message.get("message_type") == "text" else ""
    if message.get("message_type") == "post" and isinstance(content.get("content"), list):
        lines = [[post_text(node) for node in mappings(line)] for line in content["content"]]
        if not any(None in line for line in lines):
            text = "\n".join([string(content.get("title")), *("".join(filter(None, line)) for line in lines)])
    names = {
        string(mention.get("key")): "" if mention.get("mentioned_type") == "bot" else f"@{mention.get('name')}"
        for mention in mappings(message.get("mentions"))
    }
    return re.sub(r"@_user_[0-9]+", lambda found: names.get(found[0], found[0]), text).strip()


class Reply:
    """A message from the owner, who is told what became of it even if this server dies first."""

    def __init__(self, message: Json, app: Destination, lang: str) -> None:
        self.text, self.lang, self.owner = message_text(message), lang, app.owner
        self.quoted = list(filter(None, [string(message.get("parent_id")), string(message.get("root_id"))]))
        self._route = app._replace(reply_to=message["message_id"])
        self._parcel = core.Parcel.new()
        self.if_we_die(say(lang, "not_run", say(lang, "interrupted")))

    def _notice(self, line: str, *blocks: Block) -> Notice:
        key = core.digest(self._route.reply_to, line)
        return Notice(self.lang, "grey", line, core.host_name(), "", list(blocks), as_text=True, awaited=True, key=key)

    def if_we_die(self, line: str) -> None:
        self._parcel.write(self._notice(line), self._route, time.time())

    def confirm(self, line: str) -> None:
        core.deliver(self._notice(line), self._route, 60)

    def conclude(self, line: str = "", *blocks: Block) -> None:
        """With a last word, unless a card has said it."""
        if line:
            core.log(f"a reply from Feishu: {line}")
            self._parcel.deliver(self._notice(line, *blocks), self._route, time.time())
        else:
            self._parcel.discard()


def changed_gateway(session: Session) -> str:
    """A variable with which Claude Code's settings would now send the conversation elsewhere, or ""."""
    folder, options = Path(session.folder), session.options or []
    files = [core.CLAUDE_SETTINGS, folder / ".claude" / "settings.json", folder / ".claude" / "settings.local.json"]
    layers = list(map(core.read_state, files))
    for option, value in zip(options, [*options[1:], ""]):
        if option.partition("=")[0] == "--settings":
            given = option.partition("=")[2] or value
            layers.append(core.parse_object(core.encode_text(given)) or core.read_state(folder / given))
    forced = {name: str(value) for layer in layers for name, value in mapping(layer.get("env")).items()}
    changed = (name for name, value in forced.items() if value != session.environment.get(name, ""))
    return next((name for name in changed if re.fullmatch(GATEWAY_VARIABLES, name)), "")


def claude_program(session: Session) -> list[str]:
    """CLAUDE_COMMAND as the session would find it, or []. It is a program's path, or a program with arguments."""
    import shlex
    import shutil

    for split in (lambda command: [command], shlex.split):
        with contextlib.suppress(ValueError):
            name, *arguments = split(session.command)
            if found := shutil.which(os.path.expanduser(name), path=session.environment.get("PATH", os.defpath)):
                return [os.path.abspath(found), *arguments]
    return []


def obstacle(session: Session, lang: str) -> str:
    """Why a reply must not run in this session, or ""."""
    if not os.path.isdir(session.folder):
        return say(lang, "no_folder")
    if session.sandbox != sandbox_id():
        why = say(lang, "other_sandbox")
    elif session.options is None:
        why = say(lang, "no_options")
    elif variable := changed_gateway(session):
        why = say(lang, "other_gateway", variable)
    elif not claude_program(session):
        why = say(lang, "no_command", core.mask(session.command))
    else:
        return ""
    return say(lang, "at_the_desk", why, core.resume_command(session.id, session.folder))


def run_claude(session: Session, run_id: str, prompt: str) -> tuple[int, str]:
    """The exit code and the end of the output. A `run_id` other than the session's makes a fork."""
    import subprocess
    import tempfile

    fork = ["--fork-session", "--session-id", run_id] if run_id != session.id else []
    limits = ["--permission-mode", session.mode, *(session.options or [])]
    with tempfile.TemporaryFile() as output:  # not a pipe, so that the run can outlive us
        done = subprocess.run(
            [*claude_program(session), "-p", "--resume", session.id, *fork, *limits],
            input=core.encode_text(prompt),
            stdout=output,
            stderr=output,
            cwd=session.folder,
            env={**session.environment, "PWD": session.folder, core.REPLY_VARIABLE: run_id},
            umask=session.umask,
            start_new_session=True,
            check=False,
        )
        output.seek(max(0, output.seek(0, os.SEEK_END) - 3 * core.MAX_BODY_BYTES))
        return done.returncode, output.read().decode("utf-8", "replace").strip()


class Conversation:
    """A session and the replies that wait for it. After a fork, it is the fork that they continue."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.waiting: deque[Reply] = deque()  # the first is being run

    def run_first(self) -> Callable[[], None]:
        """Returns what is left to do, which need not hold up the next reply."""
        import uuid

        reply, patience = self.waiting[0], Deadline(time.time() + core.DAY)
        while is_busy(self.session) and patience.left():
            time.sleep(2 * core.POLL_SECONDS)
        session = self.session._replace(mode=current_mode(self.session))
        if why := obstacle(session, reply.lang) if patience.left() else say(reply.lang, "still_busy"):
            return functools.partial(reply.conclude, say(reply.lang, "not_run", why))
        run_id = str(uuid.uuid4()) if is_open(session) else session.id
        transcript = Path(session.transcript).with_name(f"{run_id}.jsonl")
        self.session = session._replace(id=run_id, transcript=str(transcript), pid=0, as_of=time.time())
        reports = [core.MARKS / core.session_mark(run_id, event) for event in ("Stop", "StopFailure")]
        for report in reports:
            core.remove(report)
        reply.if_we_die(say(reply.lang, "out_of_sight", core.resume_command(run_id, session.folder)))
        core.log(f"a reply from Feishu: running in {run_id[:8]}")
        try:
            code, output = run_claude(session, run_id, reply.text)
        except (OSError, ValueError) as error:
            code, output = 127, str(error)
        if code and run_id != session.id and not transcript.exists():
            self.session = session  # the fork never came to be
        patience = Deadline(time.time() + REPORT_SECONDS)
        while not (reported := reports[bool(code)].exists()) and patience.left():
            time.sleep(0.05)
        if reported:
            return reply.conclude
        line = say(reply.lang, "run_failed", code) if code else say(reply.lang, "no_hook")
        pick_up = core.say(reply.lang, "pick_up", core.resume_command(self.session.id, session.folder))
        blocks = [Block("markdown", core.mask(output), limit=5000), Block("note", pick_up)]
        return functools.partial(reply.conclude, line, *blocks)


class Conversations:
    """The sessions that can be continued, by the id on their cards."""

    def __init__(self, start_job: Callable[[Callable[[], object]], None]) -> None:
        self._start_job = start_job
        self._lock = threading.Lock()
        self._by_id: dict[str, Conversation] = {}

    def remember(self, name: str, session: Session) -> None:
        """A session that speaks again after a fork has moved on: its cards no longer lead to that fork."""
        with self._lock:
            if current := self._by_id.get(name):
                held_up = session.as_of < current.session.as_of <= time.time()
                if held_up or (current.waiting and current.session.id != session.id):  # one queue, in one order
                    return
            known = next((each for each in self._by_id.values() if each.session.id == session.id), None)
            if known and session.options is None and session.from_chat:
                session = session._replace(options=known.session.options)
            self._by_id.pop(name, None)
            self._by_id[name] = known or Conversation(session)
            self._by_id[name].session = session
            if len(self._by_id) > MAX_SESSIONS:
                del self._by_id[next(iter(self._by_id))]

    def has_replies(self) -> bool:
        with self._lock:
            return any(conversation.waiting for conversation in self._by_id.values())

    def sessions(self) -> dict[str, Json]:
        with self._lock:
            return {name: conversation.session._asdict() for name, conversation in self._by_id.items()}

    def _find(self, reply: Reply) -> tuple[str, Conversation | None]:
        """The session of the quoted card. Its hook tells us just after sending it, so we give it a moment."""
        patience = Deadline(time.time() + 2)
        while True:
            cards = [core.read_state(core.MESSAGES / core.digest(quoted)) for quoted in reply.quoted]
            name = next((string(card.get("session")) for card in cards if card.get("owner") == reply.owner), "")
            if name in self._by_id or not patience.left():
                return name, self._by_id.get(name)
            time.sleep(0.05)

    def submit(self, reply: Reply) -> str:
        """Queue a reply and send its receipt, or return why not."""
        name, conversation = self._find(reply)
        if not conversation:
            return say(reply.lang, "lost", name) if name else say(reply.lang, "unknown_card")
        if why := obstacle(conversation.session, reply.lang):
            return why
        busy = is_busy(conversation.session)
        with self._lock:
            if (ahead := len(conversation.waiting)) >= MAX_QUEUED_REPLIES:
                return say(reply.lang, "too_many", ahead)
            conversation.waiting.append(reply)
        mode = current_mode(conversation.session)
        receipt = say(reply.lang, "queued" if ahead or busy else "running", mode)
        self._start_job(functools.partial(reply.confirm, receipt + say(reply.lang, "stays_in_plan") * (mode == "plan")))
        if not ahead:
            self._start_job(functools.partial(self._work_through, conversation))
        return ""

    def _work_through(self, conversation: Conversation) -> None:
        while True:
            run_logged(lambda: self._start_job(conversation.run_first()))
            with self._lock:
                conversation.waiting.popleft()
                if not conversation.waiting:
                    return


# --- 11. Chat --------------------------------------------------------------------------------------------------------

LATE_SECONDS = 600
TRIAL = "set-up process "  # with its id: the source of an app that counts only while that process tries it out


def file_of(app: Destination) -> Path | None:
    """The user's .env that names an app, if one does. Overrides add their own name to a source."""
    return next((path for path in map(Path, core.USER_ENV_FILES) if f"{app.source} ".startswith(f"{path} ")), None)


def is_still_named(app: Destination) -> bool:
    """False once the user has taken an app or its owner out of their .env, whatever a running hook remembers."""
    if app.source.startswith(TRIAL):
        return is_alive(int(app.source.removeprefix(TRIAL)))
    if not (path := file_of(app)):
        return True
    with contextlib.suppress(Problem):
        on_file = core.Source("", core.parse_env(core.read_settings_file(path))[0])
        overridden = app.source != str(path)
        return on_file.get("FEISHU_APP_ID") == app.app_id and (
            overridden or on_file.get("FEISHU_OWNER_ID") == app.owner
        )
    return False


def is_owner(user: object, app: Destination) -> bool:
    return bool(app.owner) and mapping(user).get("open_id") == app.owner and is_still_named(app)


class Chat:
    """One app: its long connection, its open cards and its sessions. Only an owner is obeyed."""

    def __init__(self, app: Destination, requests: Requests) -> None:
        self.link = Link(app, self._handle, self._catch_up)
        self.conversations = Conversations(requests.start_job)
        self.apps: dict[str, Destination] = {}  # by source, since a project may name another owner
        self.open_cards: list[ChatCard] = []
        self.lang = "zh"
        self.paired = ""  # who sent the pairing code
        self._pairing_code = ""
        self._requests = requests
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        threading.Thread(target=self._work_through_inbox, daemon=True).start()

    def update(self, app: Destination, message: Json) -> None:
        is_new = not self.apps
        self.apps = {**{source: each for source, each in self.apps.items() if is_still_named(each)}, app.source: app}
        self.lang, self._pairing_code, self.paired = message["lang"], message.get("pairing_code", ""), ""
        for name, session in message["sessions"].items():
            self.conversations.remember(name, Session(**session))
        self.link.need(app, message["network"])
        if is_new:
            self.link.start()

    def is_retired(self) -> bool:
        """An app that is no longer ours must be let go: another computer may be waiting for its events."""
        return not (self.open_cards or self.conversations.has_replies() or any(map(is_still_named, self.apps.values())))

    def ask(self, request: Request, notice: Notice, app: Destination) -> None:
        def attend() -> None:
            try:
                card.send_and_close()
            finally:
                self.open_cards.remove(card)

        card = request.card = ChatCard(request, notice, app)
        self.open_cards.append(card)
        self._requests.start_job(attend)

    def _catch_up(self) -> None:
        """Send what could not be sent, and close the cards of a server that died."""
        apps = [app for app in self.apps.values() if app.owner and is_still_named(app)]
        self._requests.start_job(lambda: core.flush_outbox(apps, successors=False))

    def _handle(self, payload: Json) -> Json | None:
        """In the link's thread, so nothing here waits for the network."""
        kind, event = mapping(payload.get("header")).get("event_type"), mapping(payload.get("event"))
        if kind == "card.action.trigger":
            return self._take_click(event)
        sender, message = mapping(event.get("sender")), mapping(event.get("message"))
        if kind == "im.message.receive_v1" and sender.get("sender_type") != "bot" and string(message.get("message_id")):
            self._take_message(mapping(sender.get("sender_id")), message)
        return None

    def _app_of(self, user: object) -> Destination | None:
        return next((app for app in self.apps.values() if is_owner(user, app)), None)

    def _take_click(self, event: Json) -> Json:
        token, action, form = clicked(mapping(event.get("action")))
        request = self._requests.find(token)
        card = request.card if request else None
        if not (is_owner(event.get("operator"), card.app) if card else self._app_of(event.get("operator"))):
            core.log("ignored a click that is not the owner's")
            return toast("error", say(self.lang, "not_owner"))
        if card:
            return card.click(action, form)
        if request and request.ending:
            return toast("warning", request.describe_ending())
        return toast("warning", say(self.lang, "not_here", core.host_name()))

    def _take_message(self, sender: Json, message: Json) -> None:
        pairing = self._pairing_code and is_still_named(self.link.app)
        if pairing and same(message_text(message).lower(), self._pairing_code):
            self._pairing_code, self.paired = "", string(sender.get("open_id"))
            self._conclude(Reply(message, self.link.app, self.lang), say(self.lang, "paired"))
            return
        if not (app := self._app_of(sender)):
            core.log("ignored a message that is not the owner's")
            return
        refusal = ""
        try:  # on disk, since Feishu may deliver it again to the server after us
            core.open_private(core.MESSAGES / core.digest(message["message_id"]), "xb").close()
        except OSError:
            if (core.MESSAGES / core.digest(message["message_id"])).exists():
                return
            refusal = say(self.lang, "unrecorded")
        sent = str(message.get("create_time"))[:15]
        if (delay := self.link.now() - int(sent) / 1000 if sent.isdecimal() else 0) > LATE_SECONDS:
            refusal = say(self.lang, "arrived_late", core.duration(delay))
        self._inbox.put(functools.partial(self._obey, Reply(message, app, self.lang), refusal))

    def _work_through_inbox(self) -> NoReturn:
        while True:
            run_logged(self._inbox.get())

    def _conclude(self, reply: Reply, line: str) -> None:
        self._requests.start_job(functools.partial(reply.conclude, line))

    def _obey(self, reply: Reply, refusal: str) -> None:
        command = re.fullmatch(r"(?is)/(mute|unmute)(?:\s+(.*))?", reply.text)
        if command and not refusal:
            self._conclude(reply, self._switch_mute(command[1].lower(), command[2] or core.DEFAULT_MUTE))
        elif not command and not reply.quoted:
            self._conclude(reply, say(reply.lang, "hint"))
        elif why := refusal or self._pass_on(reply):
            self._conclude(reply, say(reply.lang, "not_run", why))

    def _pass_on(self, reply: Reply) -> str:
        """Returns why not. Words to a waiting card are no decision, and would be stale by the time they ran."""
        if any(card.message_id == reply.quoted[0] and card.waits for card in list(self.open_cards)):
            return say(reply.lang, "card_is_open")
        return self.conversations.submit(reply) if reply.text else say(reply.lang, "not_text")

    def _switch_mute(self, command: str, length: str) -> str:
        try:
            if command == "mute":
                return say(self.lang, "muted", core.start_mute(length))
            core.MUTE_FILE.unlink(missing_ok=True)
        except ValueError:
            return say(self.lang, "mute_usage")
        except (Problem, OSError) as problem:
            return say(self.lang, "not_run", problem)
        self._catch_up()
        return say(self.lang, "unmuted")


# --- 12. Server ------------------------------------------------------------------------------------------------------

LINGER_SECONDS = 20  # after the last request, to tell a late click what happened
CLOSING_SECONDS = 4  # for cards to lose their buttons when we are stopped
ENDINGS = ("answered", "unsure", "terminal", "keyboard", "expired", "gone")


def installed_version() -> list[float]:
    return [core.modified(Path(script)) for script in (core.SCRIPT, str(core.SERVER_SCRIPT))]


def serve_in_thread(server: socketserver.BaseServer) -> None:
    # It is never shut down, only ended with the process, so it need not wake to check.
    threading.Thread(target=server.serve_forever, args=[core.DAY], daemon=True).start()


class HookHandler(socketserver.BaseRequestHandler):
    server: Server

    def handle(self) -> None:
        self.request.settimeout(START_SECONDS)
        message = receive_line(self.request)
        try:
            self._obey(message)
        except Problem as problem:
            send_line(self.request, {"error": str(problem)})

    def _obey(self, message: Json) -> None:
        server, order = self.server, message.get("do")
        if order in ("status", "stop"):
            send_line(self.request, server.status())
            if order == "stop":
                server.stop()
            return
        with server.requests.changed:
            server.requests.changed.notify()
            if server.is_leaving():
                return  # the caller then starts the next server
            if message.get("protocol") != PROTOCOL:
                raise Problem("a server of another version is still answering earlier requests")
            server.last_used = time.monotonic()
            chat = server.chat_for(message) if "app" in message else None
            page = server.page_for(Address(*message["address"])) if "address" in message else ""
            if order != "register":
                send_line(self.request, {"page": page})
                return
            server.requests.add(request := Request(message, self.request))
        self._attend(request, page, chat, message)

    def _attend(self, request: Request, page: str, chat: Chat | None, message: Json) -> None:
        ending = ""
        try:
            request.tell_hook({"page": page, "token": request.token})
            self.request.settimeout(None)
            if chat:
                core.mark(core.LAST_CARD)
                chat.ask(request, core.notice_from(message["notice"]), Destination(**message["app"]))
            message.clear()
            ending = string(receive_line(self.request).get("ending"))
        finally:
            self.server.last_used = time.monotonic()
            self.server.requests.end(request, ending if ending in ENDINGS else "gone")


class Server(socketserver.ThreadingUnixStreamServer):
    """The hook socket, with a page listener for each address and a chat for each app that a hook has asked for."""

    daemon_threads = True
    request_queue_size = 512

    def __init__(self) -> None:
        self.requests = Requests()
        self.last_used = time.monotonic()
        self._pages: dict[tuple[str, int], PageServer] = {}
        self._chats: dict[tuple[str, str], Chat] = {}
        self._version = installed_version()
        self._leaving = False
        self._lock = core.open_private(core.STATE / "server.lock", "ab")
        for _ in range(20):  # the one before us may be just leaving
            if core.lock(self._lock, wait=False):
                break
            time.sleep(0.05)
        else:
            raise Problem("the server is already running")
        os.chdir(core.STATE)
        os.umask(0o177)
        core.remove(SOCKET_NAME)
        super().__init__(SOCKET_NAME, HookHandler)
        os.umask(0o077)
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # macOS starts at 256
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 8192)), hard))

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(error := sys.exc_info()[1], OSError):
            core.log(f"the server could not serve a hook: {type(error).__name__}")  # its message might hold a key

    def page_for(self, address: Address) -> str:
        if not (listener := self._pages.get(address[:2])):
            try:
                listener = self._pages[address[:2]] = PageServer(address, self.requests)
            except (OSError, TypeError) as error:
                raise Problem(
                    f"the page cannot listen on {address.host}, port {address.port} ({error}): "
                    "check CALLBACK_SERVER_HOST and CALLBACK_SERVER_PORT"
                ) from None
            listener.exposed = address.exposed
            serve_in_thread(listener)
        listener.exposed = listener.exposed or address.exposed  # one tunnel reaches every request on its port
        return address.page(listener.server_address[1])

    def chat_for(self, message: Json) -> Chat:
        app = Destination(**message["app"])
        if not (chat := self._chats.get((app.url, app.app_id))):
            chat = self._chats[app.url, app.app_id] = Chat(app, self.requests)
        chat.update(app, message)
        return chat

    def status(self) -> Json:
        with self.requests.changed:
            self.requests.changed.notify()
            pages = [Address(host, 0, "").page(page.server_address[1]) for (host, _), page in self._pages.items()]
            apps = {
                chat.link.app.app_id: {"up": chat.link.connected, "problem": chat.link.problem, "paired": chat.paired}
                for chat in self._chats.values()
            }
            return {"pid": os.getpid(), "waiting": len(self.requests.waiting), "pages": pages, "apps": apps}

    def _is_idle(self) -> bool:
        return not self.requests.waiting and not self.requests.jobs

    def is_leaving(self) -> bool:
        return self._leaving or (self._is_idle() and installed_version() != self._version)

    def _is_needed(self, linger: float) -> bool:
        awaits_replies = bool(self._chats) and core.age(core.MARKS / core.LAST_CARD) < core.DAY
        return not self._is_idle() or awaits_replies or time.monotonic() < self.last_used + linger

    def stop(self) -> NoReturn:
        """Leave waiting requests to the terminal."""
        with self.requests.changed:
            self._leaving = True
            for request in self.requests.waiting.values():
                request.dismiss_hook()
        patience = Deadline(time.time() + CLOSING_SECONDS)
        while any(chat.open_cards for chat in self._chats.values()) and patience.left():
            time.sleep(0.02)
        core.remove(SOCKET_NAME)
        if any(chat.conversations.has_replies() for chat in self._chats.values()):
            start_tidying(str(core.HOME))
        os._exit(0)

    def _hand_over(self) -> NoReturn:
        """After an upgrade, start the new version and tell it our sessions, which exist only in memory."""
        core.remove(SOCKET_NAME)
        for page in self._pages.values():
            page.server_close()
        self._lock.close()
        for chat in self._chats.values():
            for app in chat.apps.values():
                fields = {**chat_fields(app, chat.lang), "sessions": chat.conversations.sessions()}
                run_logged(functools.partial(order_server, {"do": "listen", **fields}))
        os._exit(0)

    def run(self, linger: float) -> NoReturn:
        """Serve until `linger` seconds after the last request and, for an app, a day after the last card."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: threading.Thread(target=self.stop).start())
        serve_in_thread(self)
        with self.requests.changed:
            while self._leaving or ((needed := self._is_needed(linger)) and not self.is_leaving()):
                self.requests.changed.wait(None if not self._is_idle() else 60 if self._chats else 2)
                for key in [key for key, chat in self._chats.items() if not self._leaving and chat.is_retired()]:
                    self._chats.pop(key).link.close()
            self._leaving = True
        if needed and self._chats and all(installed_version()):
            self._hand_over()
        self.stop()


# --- 13. App set-up --------------------------------------------------------------------------------------------------

PRESS_SECONDS = 600
CONNECT_SECONDS = 25
# In place of the 35 or so scopes that a new app would get, which include editing documents.
APP_RIGHTS = {
    "preset": False,
    "scopes": {"tenant": ["im:message:send_as_bot", "im:message.p2p_msg:readonly"]},
    "events": {"items": {"tenant": ["im.message.receive_v1"]}},
    "callbacks": {"items": ["card.action.trigger"]},
}
CONSOLE_STEPS = (
    "In the developer console, the app needs the bot capability; the scopes im:message:send_as_bot and "
    "im:message.p2p_msg:readonly; the event im.message.receive_v1 and the callback card.action.trigger, both in "
    "long-connection mode; and a published version. No other program may use it."
)
REGISTRATION_ERRORS = {
    "access_denied": "The request was refused. If your admin allows no apps, use setup --webhook URL",
    **dict.fromkeys(["expired_token", "invalid_grant"], "The link has expired. Run setup --app again"),
}
FEISHU_HOSTS = r"^(https://\w+\.)(?:feishu\.cn|larksuite\.com)$"
MAKE_BY_HAND = "Make one in the developer console, then run setup --app-id ID"


def on_brand(url: str, brand: object) -> str:
    """One of Feishu's addresses as Lark's, or the reverse. Private deployments stay as they are."""
    domain = {"lark": "larksuite.com", "feishu": "feishu.cn"}.get(string(brand))
    return re.sub(FEISHU_HOSTS, rf"\g<1>{domain}", url) if domain else url


def registration_step(accounts: str, **fields: str) -> Json:
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    url = f"{accounts}/oauth/v1/app/registration"
    return core.fetch(url, urlencode(fields).encode(), core.REQUEST_SECONDS, form).body


def registration_link(link: str) -> str:
    import gzip

    rights = base64.urlsafe_b64encode(gzip.compress(core.encode(APP_RIGHTS), mtime=0)).rstrip(b"=")
    # Without createOnly, an existing app could be chosen, and would then share its events with us at random.
    query = urlencode({"createOnly": "true", "name": f"Claude {core.host_name()}", "addons": rights})
    return link + ("&" if "?" in link else "?") + query


def open_in_browser(link: str) -> None:
    import webbrowser

    # Without a desktop it would start a text browser in this terminal.
    if sys.platform == "darwin" or any(map(os.environ.get, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY"))):
        threading.Thread(target=webbrowser.open, args=[link], daemon=True).start()


def await_registration(accounts: str, begun: Json) -> Json:
    interval = core.number(begun.get("interval")) or 5
    deadline = Deadline(time.time() + (core.number(begun.get("expires_in") or begun.get("expire_in")) or 600))
    brand, failure = None, None
    while deadline.left():
        try:
            poll = {"action": "poll", "device_code": begun["device_code"]}
            reply, failure = registration_step(on_brand(accounts, brand), **poll), None
        except OSError as hiccup:  # the app may exist by now, and must not be lost
            reply, failure = {}, hiccup
        user, error = mapping(reply.get("user_info")), string(reply.get("error"))
        if string(reply.get("client_id")) and string(reply.get("client_secret")):
            return {**reply, "user_info": {"tenant_brand": brand, **user}}
        if user.get("tenant_brand") == "lark" and not brand:
            brand = "lark"
            continue
        if error not in ("", "authorization_pending", "slow_down"):
            raise Problem(REGISTRATION_ERRORS.get(error) or f"Feishu made no app ({visible(error)}). {MAKE_BY_HAND}")
        interval += 5 * (error == "slow_down")
        time.sleep(min(interval, deadline.left()))
    raise failure or Problem(REGISTRATION_ERRORS["expired_token"])


def register_app(settings: Settings) -> Destination:
    accounts = settings["FEISHU_ACCOUNTS_URL"]
    kind = {"archetype": "PersonalAgent", "auth_method": "client_secret", "request_user_info": "open_id"}
    begun = registration_step(accounts, action="begin", **kind)
    link = string(begun.get("verification_uri_complete"))
    if not (re.fullmatch(r"https?://[!-~]+", link) and string(begun.get("device_code"))):
        raise Problem(f"{core.host_of(accounts)} does not offer to create an app. {MAKE_BY_HAND}")
    print(f"Open this link and confirm, to create an app for this computer:\n\n{registration_link(link)}\n", flush=True)
    open_in_browser(registration_link(link))
    made = await_registration(accounts, begun)
    url = on_brand(settings["FEISHU_BASE_URL"], made["user_info"]["tenant_brand"])
    return Destination(url, made["client_secret"], "", made["client_id"], string(made["user_info"].get("open_id")))


def checked_id(text: str, prefix: str, option: str) -> str:
    try:
        return core.feishu_id(prefix)(text.strip())
    except ValueError as error:
        raise Problem(f"{option}: {error}") from None


def save_app(app: Destination) -> Destination:
    """Where it was set, if that is a file of the user's."""
    path = file_of(app) or core.HOME / ".env"
    core.save_variables(path, dict(zip(core.APP_SETTINGS, (app.url, app.secret, app.app_id, app.owner))))
    print(f"Saved app {app.app_id} in {path}.", flush=True)
    return app._replace(source=str(path))


def given_app(settings: Settings, options: Json) -> Destination | None:
    """The app that the options name, or the one that is set up, with what the options change."""
    apps = [each for each in settings.destinations if each.app_id] + settings.unfinished_apps
    secret, owner = string(options.get("secret")).strip(), string(options.get("owner"))
    if options.get("app_id"):
        named = Destination(settings["FEISHU_BASE_URL"], app_id=checked_id(options["app_id"], "cli_", "--app-id"))
        app = next((app for app in apps if app.app_id == named.app_id), named)
    elif apps and not options.get("new"):
        print(f"Using {(app := apps[0])}. To create another: setup --app --new", flush=True)
    elif secret or owner:
        raise Problem("--secret and --owner are for an app that exists: name it with --app-id")
    else:
        return None
    if not (secret or app.secret):
        raise Problem(f"Give the app's secret too: setup --app-id {app.app_id} --secret SECRET")
    return app._replace(secret=secret or app.secret, owner=checked_id(owner, "ou_", "--owner") if owner else app.owner)


def app_status(app: Destination) -> Json:
    if not (status := query_server("status")):
        raise Problem("The server has stopped. Try again")
    return mapping(mapping(status.get("apps")).get(app.app_id))


def connect_app(app: Destination, lang: str, **extra: str) -> None:
    core.mark(core.LAST_CARD)
    order_server({"do": "listen", **chat_fields(app, lang), **extra})
    patience = Deadline(time.time() + CONNECT_SECONDS)
    while not (status := app_status(app)).get("up"):
        if status.get("problem") or not patience.left():
            raise Problem(f"The long connection failed: {status.get('problem') or LET_THROUGH}")
        time.sleep(0.05)


def pair_owner(app: Destination, lang: str) -> Destination:
    """An open_id is valid in one app only, so the one way to learn it is to hear from its user."""
    connect_app(app, lang, pairing_code=(code := random_code()))
    print(f"To become the bot's owner, send it this in a direct chat: {code}\n{CONSOLE_STEPS}", flush=True)
    patience = Deadline(time.time() + PRESS_SECONDS)
    while not (owner := app_status(app).get("paired")):
        if not patience.left():
            raise Problem(f"The code did not arrive. {CONSOLE_STEPS} Then run this again")
        time.sleep(0.2)
    return app._replace(owner=owner)


def await_test_press(app: Destination, settings: Settings) -> None:
    """As a permission request would go, from end to end."""
    lang, notice = settings["NOTIFY_LANG"], core.notice_fields(core.welcome_notice(settings))
    test = {"event": {"cwd": ""}, "actions": {"allow": say(lang, "press")}, "notice": notice}
    with call_or_start_server({"do": "register", **test, **chat_fields(app, lang)})[0] as connection:
        connection.settimeout(3 * core.REQUEST_SECONDS)
        sent = receive_line(connection)  # a quick press can overtake it
        if sent.get("delivery") != "sent" and "decision" not in sent:
            raise Problem(f"The test card was not delivered. {sent.get('detail') or f'See {core.LOG_FILE}'}")
        print("Sent a test card. Press its button in Feishu...", flush=True)
        connection.settimeout(PRESS_SECONDS)
        pressed = "decision" in sent or "decision" in receive_line(connection)
        with contextlib.suppress(OSError):
            send_line(connection, {"ending": "answered" if pressed else "expired"})
    if not pressed:
        raise Problem(f"No press arrived. {CONSOLE_STEPS} Then run this again")


def setup_app() -> None:
    settings = Settings(core.HOME)
    lang, app = settings["NOTIFY_LANG"], given_app(settings, core.parse_object(core.read_stdin()))
    if not re.search(FEISHU_HOSTS, url := app.url if app else settings["FEISHU_BASE_URL"]):
        print(f"Feishu's address is {url}, from FEISHU_BASE_URL.", flush=True)
    order_server({"do": "listen"})  # fails now rather than after an app is made
    if not app:  # saved at once, since its secret is shown nowhere else; without an owner it displaces no webhook
        made = register_app(settings)
        has_webhook = settings.destination and not settings.app
        app = save_app(made._replace(owner="") if has_webhook else made)._replace(owner=made.owner)
    if not isinstance(token := core.app_token(app), str):
        raise Problem(token.detail)
    trial = app._replace(source=f"{TRIAL}{os.getpid()}")  # what is pasted replaces nothing until it has worked
    trial = trial if trial.owner else pair_owner(trial, lang)
    connect_app(trial, lang)
    await_test_press(trial, settings)
    if (app := trial._replace(source=app.source)) not in Settings(core.HOME).destinations:
        app = save_app(app)
    connect_app(app, lang)
    print("The press arrived. You can now approve, answer and reply in that chat.")
    if (first := Settings(core.HOME).destination) != app:
        print(f"Note: {first or 'a mistyped setting'} comes before it. Remove that to use this app.")


# --- 14. Main --------------------------------------------------------------------------------------------------------


def serve_on_demand() -> NoReturn:
    try:
        server = Server()
    except (Problem, OSError) as problem:
        core.log(f"the server cannot start: {problem}")
        sys.exit(1)
    os.dup2(2, 1)  # closes the pipe on which the hook waits for us
    server.run(LINGER_SECONDS)


def serve_in_foreground() -> NoReturn:
    settings = Settings(Path.cwd())
    server = Server()
    if app := settings.app:
        server.chat_for(chat_fields(app, settings["NOTIFY_LANG"]))
        print(f"Listening to {app}. Ctrl-C stops the server.", flush=True)
    else:
        print(f"Links point to {server.page_for(Address.of(settings))}. Ctrl-C stops the server.", flush=True)
    server.run(float("inf"))


def ask_server(order: str) -> None:
    if not (answer := call_server({"do": order})):
        print("Not running. The hook starts the server when a card needs it.")
        return
    connection, status = answer
    with connection:
        connection.recv(1)  # ends when the server has done as told
    apps = [
        f"{name} {'connected' if app['up'] else 'not connected ' + app['problem']}".strip()
        for name, app in status.get("apps", {}).items()
    ]
    state, places = ("Stopped", []) if order == "stop" else ("Running", status["pages"] + apps)
    print(f"{state}: pid {status['pid']}", f"{status['waiting']} waiting", *places, sep=", ")


def check() -> None:
    """For `doctor`, the only command that shows the passcode."""
    settings = Settings(core.current_project())
    if app := settings.app:
        connect_app(app, settings["NOTIFY_LANG"])
        print("in the chat: the long connection is up. To test a press, run setup --app")
        return
    address = Address.of(settings)
    page = order_server({"do": "listen", "address": address})["page"]
    reach = "on this computer only" if address.links_are_local else "wherever that address can be reached"
    print(f"links point to {page}, and open {reach}" + f". Passcode: {passcode()}" * address.exposed)


def listen_for_replies(fired: float) -> int:
    """After an event. A session that has no card cannot be replied to, so the server is not told of it."""
    hook = core.parse_event(core.read_stdin(), fired)
    assert hook.settings.app
    if carded := (core.MARKS / core.session_mark(hook.session, "carded")).exists():
        core.mark(core.session_mark(hook.session, "carded"))  # its cards outlast a mark
    fields = chat_fields(hook.settings.app, hook.settings["NOTIFY_LANG"], hook if carded else None)
    try:
        order_server({"do": "listen", **fields})
    except (Problem, OSError) as problem:
        core.log(f"no replies, since {problem}", hook)
    return 0


def dry_run() -> None:
    hook = core.parse_event(core.read_stdin(), time.time())
    lang, address = hook.settings["NOTIFY_LANG"], Address.of(hook.settings)
    if app := hook.settings.app:
        with socket.socket(socket.AF_UNIX) as unconnected:
            request = Request({"event": hook.event, "lang": lang}, unconnected)
        notice = ChatCard(request, chat_notice(hook), app).notice
    else:
        notice = with_links(page_notice(hook), hook.event, address.page(address.port or 80), "dry-run")
    core.print_message(notice, hook.settings)


def main(arguments: list[str]) -> int:
    if arguments[:1] == ["--wait"]:
        WaitingHook(core.read_stdin(), float(arguments[1]), float(arguments[2])).run()
    if arguments[:1] == ["--listen"]:
        return listen_for_replies(float(arguments[1]))
    commands: dict[str, Callable[[], None]] = {
        "": serve_in_foreground,
        "status": functools.partial(ask_server, "status"),
        "stop": functools.partial(ask_server, "stop"),
        # The rest, like --wait and --listen, are not for users.
        "--on-demand": serve_on_demand,
        "--check": check,
        "--setup": setup_app,
        "--dry-run": dry_run,
    }
    if not (command := commands.get(" ".join(arguments))):
        print("usage: callback_server.py [status|stop]\nWith no argument, runs the server in the foreground.")
        return int(arguments not in (["-h"], ["--help"]))
    try:
        command()
    except (Problem, OSError) as problem:
        offline = str(problem).startswith(("cannot reach", "no answer"))
        print(f"{problem}. Check the network and HTTPS_PROXY" if offline else problem, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
