#!/usr/bin/env python3
"""claude-notify: everything that waits for the user's answer to a permission request.

The hook starts the server when a card needs it. By hand: `callback_server.py [status|stop]`.
Each section uses only those above it:

    1. Wording                 of buttons, grants and the page
    2. Requests and decisions  what is on offer, what each choice tells Claude Code, who is waiting
    3. Hook socket             how hooks reach the server, and start it
    4. Waiting hook            the PermissionRequest hook's side: hold, send the card, wait
    5. Web page                what the buttons open
    6. Server                  its listeners and its lifetime
    7. Main
"""

from __future__ import annotations

import contextlib
import functools
import hmac
import html
import json
import os
import resource
import secrets
import select
import signal
import socket
import socketserver
import sys
import threading
import time
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any, NamedTuple, NoReturn
from urllib.parse import parse_qs, urlsplit

sys.path.append(os.path.dirname(os.path.abspath(__file__)))  # `python3 -I` leaves our own folder out

import claude_notify as core
from claude_notify import Block, Hook, Json, Notice, Problem, Settings, mapping, mappings, string, visible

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
    "unknown": ("链接无效，或请求早已结束。", "This link is not valid, or its request ended a while ago."),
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


def send_line(connection: socket.socket, message: Json) -> None:
    connection.sendall(json.dumps(message).encode() + b"\n")


class Request:
    """A hook that waits. It lives as long as its connection."""

    def __init__(self, registration: Json, connection: socket.socket) -> None:
        self.token = secrets.token_hex(16)
        self.form_key = secrets.token_hex(16)  # unlike the token, known only to those who were shown the page
        self.event: Json = registration["event"]
        self.lang: str = registration["lang"]
        self.heading: list[str] = registration["heading"]
        self.actions = offered_actions(self.event, self.lang)
        self.action = ""  # the first answer
        self.ending = ""  # "answered", or why the hook left without one: a key of WORDING
        self.ended = threading.Event()
        self._connection = connection
        self._first = threading.Lock()

    def answer(self, action: str, decision: Json) -> bool:
        """Pass a decision on. True only if it was the first and the hook says that Claude Code got it."""
        first = not self.ending and self._first.acquire(blocking=False)
        if first:
            self.action = action
            with contextlib.suppress(OSError):
                send_line(self._connection, {"decision": decision})
        self.ended.wait(CONFIRM_SECONDS)
        return first and self.ending == "answered"

    def describe_ending(self) -> str:
        return say(self.lang, self.ending or "unconfirmed", self.actions.get(self.action))


class Requests:
    """Those that wait, and what became of the latest others."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.waiting: dict[str, Request] = {}
        self._ended: dict[str, Request] = {}

    def add(self, request: Request) -> None:
        with self.changed:
            self.waiting[request.token] = request
            self.changed.notify()

    def end(self, request: Request, ending: str) -> None:
        with self.changed:
            request.ending = ending
            self._ended[request.token] = self.waiting.pop(request.token)
            if len(self._ended) > REMEMBERED_ENDINGS:
                del self._ended[next(iter(self._ended))]
            self.changed.notify()
        request.event = {}  # it can be megabytes
        request.ended.set()

    def find(self, token: str) -> Request | None:
        with self.changed:
            return self.waiting.get(token) or self._ended.get(token)


# --- 3. Hook socket --------------------------------------------------------------------------------------------------
#
# One JSON object a line. The hook opens with {"do": "register", ...} and gets {"page", "token"} or {"error"}.
# Later the server may send {"decision"}, and the hook closes with {"ending"}. "status", "check" and "stop" get a reply.

PROTOCOL = 1
SOCKET_NAME = "server.sock"
START_SECONDS = 5
MAX_LINE_BYTES = 7 * core.MAX_EVENT_BYTES  # JSON's ASCII escapes take up to six bytes for one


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


def receive_line(connection: socket.socket) -> Json:
    """The next message, or {} if the other side has gone. Each side waits for a reply, so none follows it."""
    with contextlib.suppress(OSError), connection.makefile("rb") as stream:
        return core.parse_entry(stream.readline(MAX_LINE_BYTES))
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


def start_server() -> None:
    """Return once the new server listens, or has failed to."""
    reader, writer = os.pipe()
    # Claude Code ends a hook together with all its descendants. The shell leaves at once, so the server is none.
    command = ["/bin/sh", "-c", '"$@" &', "sh", *core.python_command(os.path.abspath(__file__)), "--on-demand"]
    environment = {"CLAUDE_CONFIG_DIR": core.CLAUDE_DIR}  # it outlives the session, and needs none of its keys
    environment.update((name, value) for name, value in os.environ.items() if name in ("HOME", "LD_LIBRARY_PATH", "TZ"))
    with contextlib.suppress(ChildProcessError):
        os.waitpid(core.spawn_detached(command, environment, stdout=writer), 0)
    os.close(writer)
    select.select([reader], [], [], START_SECONDS)
    os.close(reader)


def call_or_start_server(message: Json) -> tuple[socket.socket, Json]:
    if not (answer := call_server(message)):
        with core.open_private(core.STATE / "start.lock", "ab") as start_lock:
            core.lock(start_lock)
            if not (answer := call_server(message)):  # unless a hook ahead of us has started it
                start_server()
                answer = call_server(message)
    if not answer:
        raise Problem(f"the server did not start: run python3 {__file__} to see why")
    if "error" in answer[1]:
        answer[0].close()
        raise Problem(answer[1]["error"])
    return answer


# --- 4. Waiting hook -------------------------------------------------------------------------------------------------


def card_with_buttons(hook: Hook, page: str, token: str) -> Notice:
    lang = hook.settings["NOTIFY_LANG"]
    notes = [say(lang, "local_links", core.host_name())] if Address.of(hook.settings).links_are_local else []
    closing = [*grant_blocks(hook.event, lang), Block("note", " ".join([*notes, say(lang, "dead_links")]))]
    actions = offered_actions(hook.event, lang)
    buttons = tuple((action, label, f"{page}/{action}?id={token}") for action, label in actions.items())
    return core.permission_notice(hook, closing)._replace(buttons=buttons, cut_note=say(lang, "cut"))


class WaitingHook:
    """Waits for an answer from Feishu for as long as the terminal has given none. Only `_decide` ever approves."""

    def __init__(self, raw_event: bytes, fired: float, seconds: float) -> None:
        self._raw_event = raw_event
        self._hook = hook = core.parse_event(raw_event, fired)
        self._deadline = fired + seconds
        self._hides_dialog = core.is_interactive() and bool(hook.field("agent_id"))
        self._desk = core.Desk(hook)
        if self._hides_dialog:
            self._desk.notice_next_keystroke()
        self._keystroke = self._desk.last_keystroke() or 0
        self._watch = core.RequestWatch(hook, dialog_hidden=bool(hook.field("agent_id")))
        self._parent = os.getppid()
        self._delivery = ""  # the outcome, once there is one
        self._signalled = False
        self._wake, wake_up = socket.socketpair()
        wake_up.setblocking(False)
        signal.set_wakeup_fd(wake_up.detach())
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "_signalled", True))

    def run(self) -> NoReturn:
        while not (ending := self._ending()) and self._desk.holds_card():
            select.select([self._wake], [], [], core.POLL_SECONDS)
        if ending or core.muted_until():
            self._leave(ending or "muted")
        connection, card = self._register()
        threading.Thread(target=self._send, args=[card], daemon=True).start()
        while not (ending := self._ending()):
            if connection in select.select([connection, self._wake], [], [], core.POLL_SECONDS)[0]:
                ending = self._decide(mapping(receive_line(connection).get("decision")))
                break
        with contextlib.suppress(OSError):
            send_line(connection, {"ending": ending})
        self._leave(ending)

    def _register(self) -> tuple[socket.socket, Notice]:
        hook, lang = self._hook, self._hook.settings["NOTIFY_LANG"]
        heading = [
            core.say(lang, core.request_headline(hook.event)),
            core.session_label(hook),
            core.subagent_line(hook),
        ]
        registration = {"event": hook.event, "lang": lang, "heading": heading}
        try:
            connection, reply = call_or_start_server(
                {"do": "register", "address": Address.of(hook.settings), **registration}
            )
        except (Problem, OSError) as problem:
            self._leave(f"no buttons, since {problem}")
        return connection, card_with_buttons(hook, reply["page"], reply["token"])

    def _send(self, card: Notice) -> None:
        """In a thread, so that a slow Feishu delays no answer. Not through the outbox: the links die with us."""
        destination = self._hook.settings.destination
        assert destination
        result = core.Delivery("broken", "an error of ours")
        try:
            result = core.deliver(card, destination)
        finally:
            self._delivery = result.outcome
            core.log(f"{result.outcome} (permission is needed) {result.detail}", self._hook)

    def _claude_is_gone(self) -> bool:
        stdout = select.poll()
        stdout.register(1, 0)
        if any(flags & (select.POLLERR | select.POLLHUP) for _, flags in stdout.poll(0)):
            return True
        try:
            os.kill(core.claude_pid() or os.getpid(), 0)
        except ProcessLookupError:
            return True
        except PermissionError:
            pass
        return self._signalled or os.getppid() != self._parent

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
        if time.time() >= self._deadline:
            return "expired"
        return "" if self._delivery in ("", "sent") else "the card was not delivered"

    def _decide(self, decision: Json) -> str:
        if not decision:
            return "the server went away"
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
        return self._hides_dialog or self._delivery != "sent"

    def _leave(self, ending: str) -> NoReturn:
        if self._owes_card(ending):
            core.start_worker(self._raw_event)
        elif ending in ("answered", "unsure", "terminal", "gone"):
            self._watch.uncover()
        said = {"answered": "answered from Feishu", "terminal": "settled in the terminal", "gone": "Claude Code let go"}
        core.log(f"stopped waiting: {said.get(ending, ending)}", self._hook)
        os._exit(0)  # without waiting for the sending thread


# --- 5. Web page -----------------------------------------------------------------------------------------------------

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
        if not os.fstat(file.fileno()).st_size:
            groups = ["".join(secrets.choice("abcdefghjkmnpqrstuvwxyz23456789") for _ in range(4)) for _ in range(3)]
            file.write("-".join(groups).encode())
        file.seek(0)
        return file.read().decode().strip()


def cookie_for(code: str) -> str:
    """However it was typed: in capitals, with spaces, without the hyphens."""
    return hmac.new(core.encode("".join(filter(str.isalnum, code.lower()))), COOKIE.encode(), "sha256").hexdigest()


def same(given: str, expected: str) -> bool:
    return hmac.compare_digest(core.encode(given), core.encode(expected))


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
        fields = [text_area("reason", say(lang, "feedback" if event.get("tool_name") == "ExitPlanMode" else "reason"))]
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
        super().__init__((address.host, address.port), PageHandler)
        self.requests = requests
        self.exposed = False

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(error := sys.exc_info()[1], OSError):
            core.log(f"the page failed: {type(error).__name__}")  # its message might hold the token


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
        body = page.encode("utf-8", "replace")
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
            self._route(parse_qs(body.decode("utf-8", "replace")))

    def _route(self, form: Form | None) -> None:
        path, _, query = self.path.partition("?")
        action = path.rpartition("/")[2]  # a tunnel may put a path of its own in front
        request = self.server.requests.find(parse_qs(query).get("id", [""])[0])
        if not request or action not in request.actions:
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
        elif not (decision := decision_for(event, action, form)):
            self._reply(400, request_page(request, event, action, say(request.lang, "unanswered")))
        elif request.answer(action, decision):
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


# --- 6. Server -------------------------------------------------------------------------------------------------------

LINGER_SECONDS = 20  # after the last request, to tell a late click what happened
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
                server.leave()
        elif message.get("protocol") != PROTOCOL:
            raise Problem("a server of another version is still answering earlier requests")
        elif order == "check":
            send_line(self.request, {"page": server.page_for(Address(*message["address"]))})
        elif order == "register":
            self._attend(Request(message, self.request), Address(*message["address"]))

    def _attend(self, request: Request, address: Address) -> None:
        with self.server.requests.changed:
            self.server.leave_if_outdated()  # the hook then starts the new version
            page = self.server.page_for(address)
            self.server.requests.add(request)
        ending = ""
        try:
            send_line(self.request, {"page": page, "token": request.token})
            self.request.settimeout(None)
            ending = string(receive_line(self.request).get("ending"))
        finally:
            self.server.requests.end(request, ending if ending in ENDINGS else "gone")


class Server(socketserver.ThreadingUnixStreamServer):
    """The hook socket, and a page listener for each address that a hook has asked for."""

    daemon_threads = True
    request_queue_size = 512

    def __init__(self) -> None:
        self.requests = Requests()
        self._pages: dict[tuple[str, int], PageServer] = {}
        self._version = installed_version()
        self._lock = core.open_private(core.STATE / "server.lock", "ab")
        for _ in range(10):  # the one before us may be just leaving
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
            core.log(f"the server could not serve a hook: {error!r}")

    def page_for(self, address: Address) -> str:
        with self.requests.changed:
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

    def status(self) -> Json:
        with self.requests.changed:
            pages = [Address(host, 0, "").page(page.server_address[1]) for (host, _), page in self._pages.items()]
            return {"pid": os.getpid(), "waiting": len(self.requests.waiting), "pages": pages}

    def leave(self) -> NoReturn:
        core.remove(SOCKET_NAME)
        os._exit(0)

    def leave_if_outdated(self) -> None:
        if not self.requests.waiting and installed_version() != self._version:
            self.leave()

    def run(self, linger: float) -> NoReturn:
        """Serve until no request has been waiting for `linger` seconds."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self.leave())
        serve_in_thread(self)
        with self.requests.changed:
            deadline = time.monotonic() + linger
            while self.requests.waiting or time.monotonic() < deadline:
                if self.requests.changed.wait(None if self.requests.waiting else 2):
                    deadline = time.monotonic() + linger
                self.leave_if_outdated()
            self.leave()


# --- 7. Main ---------------------------------------------------------------------------------------------------------


def local_address() -> Address:
    return Address.of(Settings(Path.cwd()))


def serve_on_demand() -> NoReturn:
    try:
        server = Server()
    except (Problem, OSError) as problem:
        core.log(f"the server cannot start: {problem}")
        sys.exit(1)
    os.dup2(2, 1)  # closes the pipe on which the hook waits for us
    server.run(LINGER_SECONDS)


def serve_in_foreground() -> NoReturn:
    address = local_address()
    server = Server()
    print(f"Links point to {server.page_for(address)}. Ctrl-C stops the server.", flush=True)
    server.run(float("inf"))


def ask_server(order: str) -> None:
    if not (answer := call_server({"do": order})):
        print("Not running. The hook starts the server when a card needs it.")
        return
    connection, status = answer
    with connection:
        connection.recv(1)  # ends when the server has done as told
    state = "Stopped" if order == "stop" else "Running"
    print(f"{state}: pid {status['pid']}, {status['waiting']} waiting, {', '.join(status['pages']) or 'no page yet'}")


def check() -> None:
    """For `doctor`, the only command that shows the passcode."""
    address = local_address()
    connection, reply = call_or_start_server({"do": "check", "address": address})
    connection.close()
    reach = "on this computer only" if address.links_are_local else "wherever that address can be reached"
    print(f"links point to {reply['page']}, and open {reach}" + f". Passcode: {passcode()}" * address.exposed)


def dry_run() -> None:
    hook = core.parse_event(core.read_stdin(), time.time())
    address = Address.of(hook.settings)
    core.print_message(card_with_buttons(hook, address.page(address.port or 80), "dry-run"), hook.settings)


def main(arguments: list[str]) -> int:
    if arguments[:1] == ["--wait"]:
        WaitingHook(core.read_stdin(), float(arguments[1]), float(arguments[2])).run()
    commands: dict[str, Callable[[], None]] = {
        "": serve_in_foreground,
        "status": functools.partial(ask_server, "status"),
        "stop": functools.partial(ask_server, "stop"),
        # These three, like --wait, are claude_notify.py's to call.
        "--on-demand": serve_on_demand,
        "--check": check,
        "--dry-run": dry_run,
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
