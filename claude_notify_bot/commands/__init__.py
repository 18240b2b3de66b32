"""The table of commands and buttons, and those too small for a file of their own."""

from __future__ import annotations

import re
import time
from collections.abc import Callable

import claude_notify as core
from claude_notify import Json, plain, string
from claude_notify_bot.cards.books import turn_page
from claude_notify_bot.cards.controls import new_card, toast
from claude_notify_bot.commands.diff import diff
from claude_notify_bot.commands.file import file, press_file
from claude_notify_bot.commands.message import MessageHandler, Services, choice_card
from claude_notify_bot.commands.mode import mode, model
from claude_notify_bot.commands.new import new
from claude_notify_bot.commands.status import list_sessions, press_show, status, status_for
from claude_notify_bot.commands.stop import press_stop, stop
from claude_notify_bot.commands.words import pass_words, send_to
from claude_notify_bot.feishu.messages import Incoming
from claude_notify_bot.owner import Owner
from claude_notify_bot.reply import Reply, Voice
from claude_notify_bot.session import Session
from claude_notify_bot.wording import say

FOREIGN_SLASH = r"^[、／](?=[A-Za-z][\w:-]*(?:\s|$))"  # as a Chinese input method types it
OTHER_NAMES = {
    **{"状态": "status", "会话": "sessions", "停止": "stop", "新建": "new", "改动": "diff", "文件": "file"},
    **{"模式": "mode", "模型": "model", "静音": "mute", "取消静音": "unmute", "帮助": "help"},
    **dict.fromkeys(["cost", "usage", "context"], "status"),  # in the terminal, these open a panel
    "resume": "sessions",
}
DOUBLE_TAP_SECONDS = 10
CHINESE_UNITS = {"秒钟?": "s", "分钟?": "m", "个?小时": "h", "天": "d", "^半 ?h": "30m", "^一": "1", "^两": "2"}
# Chinese needs no space after a name.
UNSPACED_NAME = r"^[/／](?:(?:新建|文件|模型)(?=[!-~])|(?:模式|静音)(?=\w))"


def mute(handler: MessageHandler, arguments: str) -> None:
    for unit, letter in CHINESE_UNITS.items():
        arguments = re.sub(unit, letter, arguments)
    try:
        seconds = core.start_mute(arguments or core.DEFAULT_MUTE)
    except ValueError:
        handler.voice.conclude(say(handler.lang, "mute_usage"))
    else:
        handler.voice.conclude(say(handler.lang, "muted", core.duration(seconds, handler.lang)))


def unmute(handler: MessageHandler, arguments: str) -> None:
    core.MUTE_FILE.unlink(missing_ok=True)
    handler.voice.conclude(say(handler.lang, "unmuted"))
    handler.services.outbox.wake()


def list_commands(handler: MessageHandler, arguments: str) -> None:
    lines = [f"/{name} {say(handler.lang, f'help_{name}')}" for name in COMMANDS]
    handler.voice.conclude(say(handler.lang, "help"), plain("\n".join(lines)), plain(say(handler.lang, "help_rest")))


# Each has a line in WORDING, under "help_" and its name.
COMMANDS: dict[str, Callable[[MessageHandler, str], None]] = {
    "status": status,
    "sessions": list_sessions,
    "stop": stop,
    "new": new,
    "mode": mode,
    "model": model,
    "diff": diff,
    "file": file,
    "mute": mute,
    "unmute": unmute,
    "help": list_commands,
}


def command_in(text: str) -> tuple[str, str]:
    """The name of one of ours, or "", and its arguments."""
    text = re.sub(UNSPACED_NAME, r"\g<0> ", text)
    if found := re.fullmatch(r"(?s)(?:[/／] ?|、)(\w+)[。.！!？?]*(?:\s+(.*))?", text):
        name = OTHER_NAMES.get(found[1].lower(), found[1].lower())
        if name in COMMANDS:
            return name, (found[2] or "").rstrip("" if name == "new" else "。！？")
    return "", ""


def carry_out(handler: MessageHandler) -> None:
    reply = handler.reply
    reply.text = re.sub(FOREIGN_SLASH, "/", reply.text)
    name, arguments = command_in(reply.text)
    if not reply.message.is_supported:
        reply.refuse(say(handler.lang, "unsupported"))
    elif name:
        handler.guarded(lambda: COMMANDS[name](handler, arguments))
    else:
        handler.guarded(lambda: pass_words(handler))


def press_choose(owner: Owner, services: Services, session: Session, value: Json) -> Json:
    lang = owner.settings.lang
    if not (taken := services.choices.take(string(value.get("message")), session.id, owner)):
        return toast("warning", say(lang, "used"))
    reply, label = taken
    services.recallable.append(reply)
    reply.expect_no_run()
    carry_out(MessageHandler(reply, services, session))
    card = choice_card(lang, "which_session", reply.message.text)
    card = card._replace(headline=say(lang, "you_chose", label), colour="grey")
    return {**toast("success", f"✓ {label}"), **new_card(card)}


def press_continue(owner: Owner, services: Services, session: Session, value: Json) -> Json:
    """As if the owner had replied with the button's label."""
    lang = owner.settings.lang
    if not core.claim_once(f"continued-{core.digest(value['card'])}", DOUBLE_TAP_SECONDS):
        return toast("warning", say(lang, "used"))
    message = Incoming(value["card"], say(lang, "continue"), [], True, [], time.time())
    reply = Reply(message, owner, Voice(message.id, owner, services.outbox))
    reply.is_plain = True
    send_to(MessageHandler(reply, services), session)
    return toast("success", f"✓ {message.text}")


# By what a button's value says to `do`. Each gets that value, with its `card`'s id, and returns the response.
SESSION_PRESSES: dict[str, Callable[[Owner, Services, Session, Json], Json]] = {
    "choose": press_choose,
    "show": press_show,
    "stop": press_stop,
    "file": press_file,
    "continue": press_continue,
}


def answer_press(owner: Owner, services: Services, value: Json) -> Json:
    """For any button but a request's."""
    lang, name = owner.settings.lang, string(value.get("do"))
    if name == "status":
        return new_card(status_for(owner, services, value))
    if name == "turn" and (page := turn_page(value, owner.app)):
        return new_card(page)
    if name not in SESSION_PRESSES:
        return toast("warning", say(lang, "not_here" if value.get("id") else "card_lost", core.host_name()))
    if session := services.sessions.find(string(value.get("session")), owner):
        return SESSION_PRESSES[name](owner, services, session, value)
    return toast("warning", say(lang, "used"))
